"""Create, inspect and stop jobs through the Kubernetes API, with the user's kubeconfig."""

import contextlib
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec
import urllib3
from kubernetes import client, config

from pathgcn.k8s.job_client import ACTIVE_STATES, JobState, KubernetesJobStatus
from pathgcn.k8s.job_spec import JOB_LABEL, Manifest
from pathgcn.k8s.pods import COMPLETION_INDEX_ANNOTATION, CONTAINER_NAME, ROLE_LABEL, SUBMITTER_ROLE
from pathgcn.k8s.settings import KubernetesTarget
from pathgcn.pipeline.common.errors import PathGCNError

# Seconds to connect, and seconds to read.
_REQUEST_TIMEOUT = (8, 15)
_LOG_TIMEOUT = (8, 10**6)

_PLURALS = {"RayJob": "rayjobs", "Job": "jobs", "NetworkPolicy": "networkpolicies"}
_JOB_API_VERSIONS = {"RayJob": "ray.io/v1", "Job": "batch/v1"}
_STATES_BY_PHASE: dict[str, JobState] = {
    "Complete": "succeeded",
    "Failed": "failed",
    "ValidationFailed": "failed",
    "Running": "running",
}
_UNSUCCESSFUL_RAY_STATES: dict[str, JobState] = {"FAILED": "failed", "STOPPED": "stopped"}


class _ErrorDetails(msgspec.Struct, frozen=True):
    kind: str | None = None  # The type of the resource that caused the error.


class _ErrorStatus(msgspec.Struct, frozen=True):
    """The fields that pathgcn reads from the API server's `Status` object."""

    message: str
    details: _ErrorDetails = _ErrorDetails()


def _parse_error_status(error: client.ApiException) -> _ErrorStatus:
    try:
        return msgspec.json.decode(error.body or b"", type=_ErrorStatus)
    except msgspec.DecodeError:
        return _ErrorStatus(error.reason)


def _parse_job_status(status: Manifest) -> tuple[JobState, str | None]:
    """The state and the message in the `status` field of a Job or a RayJob."""
    for condition in status.get("conditions") or []:
        if condition["status"] == "True" and condition["type"] in ("Complete", "Failed"):
            phase, message = condition["type"], condition.get("message")
            break
    else:
        phase = status.get("jobDeploymentStatus") or ("Running" if status.get("active") else "Pending")
        message = status.get("message")
    state = _STATES_BY_PHASE.get(phase, "pending")
    if state == "succeeded":  # KubeRay reports `Complete` whatever the Ray job's outcome.
        state = _UNSUCCESSFUL_RAY_STATES.get(status.get("jobStatus", ""), state)
    return state, message


def _find_scheduling_error(pods: list[client.V1Pod]) -> str | None:
    for pod in pods:
        for condition in pod.status.conditions or []:
            if condition.type == "PodScheduled" and condition.status == "False":
                return condition.message
    return None


def _has_job_logs(pod: client.V1Pod) -> bool:
    """Whether `pod` has started, and is a RayJob's submitter or an Indexed Job's first pod."""
    is_submitter = pod.metadata.labels.get(ROLE_LABEL) == SUBMITTER_ROLE
    is_first = (pod.metadata.annotations or {}).get(COMPLETION_INDEX_ANNOTATION) == "0"
    return (is_submitter or is_first) and pod.status.phase != "Pending"


class KubernetesClient:
    def __init__(self, target: KubernetesTarget) -> None:
        configuration = client.Configuration()
        try:
            config.load_kube_config(target.kubeconfig, target.context, configuration, persist_config=False)
            contexts, current_context = config.list_kube_config_contexts(target.kubeconfig)
        except Exception as error:  # The loader propagates whatever YAML, base64 and credential plug-ins raise.
            reason = error if isinstance(error, config.ConfigException | OSError) else "it is not a valid kubeconfig"
            raise PathGCNError(
                f"Cannot use the kubeconfig {target.kubeconfig or ''}: {reason}. Check --kubeconfig and --context."
            ) from error
        context = next((context for context in contexts if context["name"] == target.context), current_context)
        configuration.retries = 0
        api_client = client.ApiClient(configuration)
        self._namespace: str = target.namespace or context["context"].get("namespace") or "default"
        self._host: str = configuration.host
        self._core_api = client.CoreV1Api(api_client)
        self._objects_api = client.CustomObjectsApi(api_client)

    def submit_job(self, manifests: list[Manifest]) -> str:
        """Create nothing unless every object is valid. The first is the job, which owns the others."""
        with self._translate_errors():
            for manifest in manifests:
                self._create_object(manifest, dry_run="All")
            job = self._create_object(manifests[0])
            name: str = job["metadata"]["name"]
            owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": name, "uid": job["metadata"]["uid"]}
            for manifest in manifests[1:]:
                self._create_object(manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}})
        return name

    def get_status(self, name: str) -> KubernetesJobStatus:
        with self._translate_errors():
            job = self._find_job(name)
            pods = self._list_pods(name)
        state, message = _parse_job_status(job.get("status") or {})
        pod_phases = [f"{pod.metadata.name} ({pod.status.phase})" for pod in pods]
        return KubernetesJobStatus(name, job["kind"], state, message or _find_scheduling_error(pods), pod_phases)

    def stream_logs(self, name: str, follow: bool) -> Iterator[str]:
        """The output of the newest attempt."""
        with self._translate_errors():
            self._find_job(name)
            while not (pods := list(filter(_has_job_logs, self._list_pods(name)))):
                if not follow or self.get_status(name).status not in ACTIVE_STATES:
                    raise PathGCNError(
                        f"{name} has no started pod, so no logs. `pathgcn submit status {name}` gives the reason."
                    )
                time.sleep(2)
            response = self._core_api.read_namespaced_pod_log(
                pods[-1].metadata.name,
                self._namespace,
                container=CONTAINER_NAME,
                follow=follow,
                _preload_content=False,
                _request_timeout=_LOG_TIMEOUT,
            )
            for line in response:
                yield line.decode(errors="replace")

    def stop_job(self, name: str) -> None:
        """Delete the job. Its pods get SIGTERM and their grace period."""
        with self._translate_errors():
            job = self._find_job(name)
            self._objects_api.delete_namespaced_custom_object(
                **self._locate_collection(job["apiVersion"], job["kind"]),
                name=name,
                propagation_policy="Background",
                _request_timeout=_REQUEST_TIMEOUT,
            )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except client.ApiException as error:
            message = f"Kubernetes at {self._host} rejected the request ({error.status}): "
            message += f"{_parse_error_status(error).message}."
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                message += " Check the kubeconfig's credentials."
            raise PathGCNError(message) from error
        except urllib3.exceptions.HTTPError as error:
            raise PathGCNError(
                f"Cannot reach Kubernetes at {self._host}: {getattr(error, 'reason', error)}. Check the kubeconfig."
            ) from error

    def _locate_collection(self, api_version: str, kind: str) -> dict[str, str]:
        """The arguments by which `CustomObjectsApi` addresses the objects of `kind`."""
        group, version = api_version.split("/")
        return {"group": group, "version": version, "namespace": self._namespace, "plural": _PLURALS[kind]}

    def _create_object(self, manifest: Manifest, **options: Any) -> Manifest:
        options |= {"field_validation": "Strict", "_request_timeout": _REQUEST_TIMEOUT}
        if manifest["kind"] == "Service":  # `CustomObjectsApi` cannot address the core API group.
            self._core_api.create_namespaced_service(self._namespace, manifest, **options)
            return manifest
        collection = self._locate_collection(manifest["apiVersion"], manifest["kind"])
        try:
            return dict(self._objects_api.create_namespaced_custom_object(**collection, body=manifest, **options))
        except client.ApiException as error:
            is_unknown_kind = (
                error.status == HTTPStatus.NOT_FOUND and _parse_error_status(error).details.kind != "namespaces"
            )
            if is_unknown_kind and manifest["kind"] == "RayJob":
                raise PathGCNError(
                    f"The cluster at {self._host} has no KubeRay. Install it, or use --kind job."
                ) from error
            raise

    def _find_job(self, name: str) -> Manifest:
        for kind, api_version in _JOB_API_VERSIONS.items():
            try:
                job: Manifest = self._objects_api.get_namespaced_custom_object(
                    **self._locate_collection(api_version, kind), name=name, _request_timeout=_REQUEST_TIMEOUT
                )
            except client.ApiException as error:
                # A user of Indexed Jobs may have no permission to read RayJobs.
                if error.status == HTTPStatus.NOT_FOUND or (error.status == HTTPStatus.FORBIDDEN and kind == "RayJob"):
                    continue
                raise
            if job["metadata"].get("labels", {}).get(JOB_LABEL) == name:
                return job
        raise PathGCNError(
            f"pathgcn submitted no job {name!r} to the namespace {self._namespace!r}. Check --namespace; for Ray, give "
            "--address."
        )

    def _list_pods(self, name: str) -> list[client.V1Pod]:
        """The job's pods, oldest first."""
        response = self._core_api.list_namespaced_pod(
            self._namespace, label_selector=f"{JOB_LABEL}={name}", _request_timeout=_REQUEST_TIMEOUT
        )
        return sorted(response.items, key=lambda pod: pod.metadata.creation_timestamp)
