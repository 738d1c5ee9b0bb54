"""Pod templates. Every pod passes the `restricted` pod security level."""

import math
from typing import Any

from pathgcn.k8s.job_spec import POD_SCRATCH_DIRECTORY, JobSpec, Manifest
from pathgcn.pipeline.common.options import parse_size

CONTAINER_NAME = "pathgcn"
ROLE_LABEL = "pathgcn/role"
SUBMITTER_ROLE = "submitter"
COMPLETION_INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

_USER_ID = 1000


def render_pod(
    job: JobSpec, role: str, cpus: int, memory_bytes: int, gpus: int = 0, **container_fields: Any
) -> Manifest:
    """A pod with one container, whose requests equal its limits."""
    memory = f"{math.ceil(memory_bytes / 2**20)}Mi"
    resources = {"cpu": str(cpus), "memory": memory}
    if gpus:
        resources["nvidia.com/gpu"] = str(gpus)
    container = {
        "name": CONTAINER_NAME,
        "image": job.image,
        **container_fields,
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod_spec: Manifest = {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": job.settings.grace_seconds,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "fsGroup": _USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
    if job.node_selector:
        pod_spec["nodeSelector"] = dict(job.node_selector)
    if job.tolerations:
        pod_spec["tolerations"] = list(job.tolerations)
    if role != SUBMITTER_ROLE:  # The submitter only calls Ray's Jobs API.
        _add_environment_and_volumes(job, pod_spec, container, memory)
    return {"metadata": {"labels": job.labels | {ROLE_LABEL: role}}, "spec": pod_spec}


def render_worker_pod(job: JobSpec, **container_fields: Any) -> Manifest:
    settings = job.settings
    return render_pod(job, "worker", job.cpus, parse_size(settings.memory), settings.gpus, **container_fields)


def _add_environment_and_volumes(job: JobSpec, pod_spec: Manifest, container: Manifest, memory: str) -> None:
    settings = job.settings
    container["env"] = [*container.get("env", []), {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"}]
    container["volumeMounts"] = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    pod_spec["volumes"] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": memory}}]
    container["volumeMounts"].append({"name": "scratch", "mountPath": POD_SCRATCH_DIRECTORY})
    pod_spec["volumes"].append({"name": "scratch", "emptyDir": {}})
    if settings.secret:
        container["envFrom"] = [{"secretRef": {"name": settings.secret}}]
    if settings.volume_claim:
        container["workingDir"] = settings.mount
        container["volumeMounts"].append({"name": "data", "mountPath": settings.mount})
        pod_spec["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": settings.volume_claim}})
