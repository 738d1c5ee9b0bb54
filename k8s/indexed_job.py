"""The manifests of `--kind job`: an Indexed Job that runs torchrun, its Service and its NetworkPolicy."""

from collections.abc import Iterable

from pathgcn.k8s.job_spec import JobSpec, Manifest
from pathgcn.k8s.pods import COMPLETION_INDEX_ANNOTATION, render_worker_pod

_RENDEZVOUS_PORT = 29500
_RENDEZVOUS_TIMEOUT_SECONDS = 900  # For a pod to be scheduled and to pull its image.
# torchrun would infer `is_host` from DNS, which may not list the pod yet. The arguments remain text in "$@".
_TORCHRUN_SCRIPT = (
    "exec torchrun --rdzv-conf=is_host=$((POD_INDEX == 0)),"
    f'join_timeout={_RENDEZVOUS_TIMEOUT_SECONDS},read_timeout={_RENDEZVOUS_TIMEOUT_SECONDS} "$@"'
)


def _escape_dollar_signs(argv: Iterable[str]) -> list[str]:
    return [argument.replace("$", "$$") for argument in argv]


def _render_rank_pod(job: JobSpec) -> Manifest:
    launcher = ["pathgcn"]
    arguments = _escape_dollar_signs(job.command.argv)  # Kubernetes expands `$(NAME)` and `$$`.
    if job.command.uses_ranks:
        # Unlike the static rendezvous, c10d restarts the ranks of every pod when one pod's have failed.
        launcher = [
            *_escape_dollar_signs(["sh", "-c", _TORCHRUN_SCRIPT, "torchrun"]),
            f"--nnodes={job.pod_count}",
            f"--nproc-per-node={job.ranks_per_pod}",
            f"--max-restarts={job.settings.restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={job.name}-0.{job.name}:{_RENDEZVOUS_PORT}",
            f"--rdzv-id={job.name}",
            f"--local-addr={job.name}-$(POD_INDEX).{job.name}",  # Ranks follow its order, so pod 0 has rank 0.
            "--module",
            "--",
            "pathgcn.cli",
        ]
        arguments = _escape_dollar_signs(arguments)  # torchrun then expands `$local_rank` and `$$`.
    index_field = f"metadata.annotations['{COMPLETION_INDEX_ANNOTATION}']"
    environment = [
        {"name": "POD_INDEX", "valueFrom": {"fieldRef": {"fieldPath": index_field}}},
        {"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": str(job.stop_timeout)},
        # A shared store would give restarted ranks the addresses of the previous attempt.
        {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},
        {"name": "OMP_NUM_THREADS", "value": str(job.threads_per_rank)},
    ]
    pod = render_worker_pod(job, command=launcher, args=arguments, env=environment)
    pod["spec"] |= {"restartPolicy": "Never", "subdomain": job.name}
    return pod


def render_indexed_job(job: JobSpec) -> list[Manifest]:
    job_spec = {
        "completionMode": "Indexed",
        "completions": job.pod_count,
        "parallelism": job.pod_count,
        "backoffLimit": job.settings.restarts * job.pod_count,  # Losing pod 0 fails every pod.
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {
            "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": _render_rank_pod(job),
    }
    # A headless Service gives each pod a DNS name.
    service_spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": job.labels}
    # torchrun has no authentication, so only the job's own pods may connect.
    policy_spec = {
        "podSelector": {"matchLabels": job.labels},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": job.labels}}]}],
    }
    return [
        job.render_object("batch/v1", "Job", job_spec),
        job.render_object("v1", "Service", service_spec),
        job.render_object("networking.k8s.io/v1", "NetworkPolicy", policy_spec),
    ]
