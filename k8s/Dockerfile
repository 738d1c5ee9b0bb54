# From the repository's root:
#   CPU:   docker build -f k8s/Dockerfile -t pathgcn .
#   CUDA:  docker build -f k8s/Dockerfile -t pathgcn-cuda --build-arg TORCH_INDEX=https://pypi.org/simple .
FROM python:3.14-slim-trixie

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_VERSION=2.15.0

# Triton compiles a launcher with gcc, Numba's threads need libgomp, and KubeRay's probes may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 wget && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch==$TORCH_VERSION"
COPY . /src
RUN pip install --no-cache-dir "/src[s3]"

# GKE mounts the driver under /usr/local/nvidia and does not add it to the loader's path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --create-home --uid 1000 pathgcn
USER 1000
WORKDIR /home/pathgcn
CMD ["pathgcn", "--help"]
