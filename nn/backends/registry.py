"""The backend of each type of device."""

import torch

from pathgcn.nn.backends.cpu.backend import CpuBackend
from pathgcn.nn.backends.protocol import Backend

BACKENDS: dict[str, Backend] = {"cpu": CpuBackend()}


def get_backend(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        if device.type != "cuda":
            raise ValueError(f"pathgcn runs on the CPU and on CUDA, not on {device.type}")
        from pathgcn.nn.backends.cuda.backend import CudaBackend  # The CPU build of torch comes without Triton.

        BACKENDS["cuda"] = CudaBackend()
    return BACKENDS[device.type]
