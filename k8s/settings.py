"""The settings of `submit k8s`."""

from dataclasses import dataclass
from typing import ClassVar

from pathgcn.pipeline.common.options import Options, define_option


@dataclass(frozen=True)
class KubernetesTarget(Options):
    """The cluster and namespace to use."""

    HEADINGS: ClassVar = {"namespace": "Kubernetes cluster"}

    namespace: str | None = define_option(None, "Default: the kubeconfig context's.")
    kubeconfig: str | None = define_option(None, "Default: $KUBECONFIG or ~/.kube/config.", path=True)
    context: str | None = define_option(None, "The kubeconfig context. Default: the current one.")


@dataclass(frozen=True)
class PodSettings(Options):
    HEADINGS: ClassVar = {"kind": "Job and pods"}

    kind: str = define_option("rayjob", "A KubeRay RayJob, or an Indexed Job that runs torchrun.", ("rayjob", "job"))
    name: str | None = define_option(None, "The job's name. Default: a generated one.")
    workers: int | None = define_option(
        None, "Worker pods. Default: enough for the command's --workers.", low=1, high=4096
    )
    gpus: int = define_option(0, "GPUs in each worker pod; each gets a rank or a trial.", high=64)
    cpus: int | None = define_option(
        None, "Cores in each worker pod. Default: 4, or more if its ranks and their --threads need them.", low=1
    )
    memory: str = define_option("16GiB", "Memory in each worker pod.")
    volume_claim: str | None = define_option(
        None, "A ReadWriteMany claim to mount in every pod, as the working directory."
    )
    mount: str = define_option("/data", "Where the claim is mounted.")
    secret: str | None = define_option(
        None, "A Secret whose keys become environment variables, such as object-store credentials."
    )
    restarts: int = define_option(3, "The number of restarts after a failure. Each restart resumes.")
    grace_seconds: int = define_option(120, "Time to write a checkpoint before a stopped pod is killed.", low=20)
    ray_version: str | None = define_option(None, "The Ray version in the image. Default: the one installed here.")
