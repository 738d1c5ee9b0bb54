"""The manifest of `--kind rayjob`: a KubeRay RayJob whose cluster ends with the job."""

import importlib.metadata
import shlex

from pathgcn.k8s.job_spec import JobSpec, Manifest
from pathgcn.k8s.pods import SUBMITTER_ROLE, render_pod, render_worker_pod
from pathgcn.pipeline.common.options import parse_size
from pathgcn.pipeline.common.ray_cluster import STOP_TIMEOUT_VARIABLE

# KubeRay asks Ray to stop the job and then deletes the pods without waiting. This hook delays a pod's SIGTERM, which
# ends its Ray node, until the job's processes in that pod have exited or the grace period is over.
WAIT_FOR_JOB_SCRIPT = "while grep -Eqsa '^ray::(JobSupervisor|RayTrainWorker)' /proc/[0-9]*/cmdline; do sleep 1; done"


def _quote_argument(argument: str) -> str:
    """Quote for a shell, and separate each `$` from what follows, since Kubernetes expands `$(NAME)` and `$$`."""
    return shlex.quote(argument).replace("$", "$''")


def _format_entrypoint(job: JobSpec) -> str:
    # The driver runs on the smaller head pod, so it is given the workers' memory. Ray's processes get a quarter of it.
    memory_mebibytes = parse_size(job.settings.memory) * 3 // 4 // 2**20
    command = job.command.with_defaults(ray="auto", memory=f"{memory_mebibytes}MiB")
    if command.uses_device:
        command = command.with_defaults(device="cpu")  # With --gpus, the command has --device=cuda already.
    if command.uses_ranks:
        command = command.with_defaults(workers=job.rank_count, threads=job.threads_per_rank)
    return " ".join(map(_quote_argument, ["pathgcn", *command.argv]))


def render_ray_job(job: JobSpec) -> list[Manifest]:
    submitter_pod = render_pod(job, SUBMITTER_ROLE, cpus=1, memory_bytes=1 << 30)
    submitter_pod["spec"]["restartPolicy"] = "Never"
    container_fields: Manifest = {
        "env": [{"name": STOP_TIMEOUT_VARIABLE, "value": str(job.stop_timeout)}],
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", WAIT_FOR_JOB_SCRIPT]}}},
    }
    head_group = {
        "serviceType": "ClusterIP",
        "rayStartParams": {"num-cpus": "0"},
        "template": render_pod(job, "head", cpus=2, memory_bytes=8 << 30, **container_fields),
    }
    worker_group = {
        "groupName": "workers",
        "replicas": job.pod_count,
        "minReplicas": job.pod_count,
        "maxReplicas": job.pod_count,
        "rayStartParams": {},
        "template": render_worker_pod(job, **container_fields),
    }
    spec = {
        "entrypoint": _format_entrypoint(job),
        "backoffLimit": job.settings.restarts,
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": submitter_pod,
        "rayClusterSpec": {
            "rayVersion": job.settings.ray_version or importlib.metadata.version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": head_group,
            "workerGroupSpecs": [worker_group],
        },
    }
    return [job.render_object("ray.io/v1", "RayJob", spec)]
