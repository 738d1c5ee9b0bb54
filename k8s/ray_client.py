"""Submit, inspect and stop jobs through Ray's Jobs API."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from pathgcn.k8s.command import Command
from pathgcn.k8s.job_client import ACTIVE_STATES, RayJobStatus
from pathgcn.k8s.ray_environment import create_runtime_env, format_entrypoint
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.ray_cluster import override_environment, require_listening
from pathgcn.pipeline.common.storage import Directory

_REQUEST_TIMEOUT_SECONDS = 20


class _TimeoutJobClient(JobSubmissionClient):
    """Ray's client waits indefinitely for a response, and has no public parameter for a timeout."""

    def _do_request(self, *args: Any, **options: Any) -> Any:
        options.setdefault("timeout", _REQUEST_TIMEOUT_SECONDS)
        return super()._do_request(*args, **options)


class RayClient:
    def __init__(self, address: str) -> None:
        url = address if "://" in address else f"http://{address}"
        self._address = str(Directory(url))  # Rejects a URL with a password.
        if not self._address.startswith(("http://", "https://")):
            raise PathGCNError(f"--address must be the Jobs server's, such as http://HEAD:8265, not {address}.")
        default_port = 443 if self._address.startswith("https://") else 80
        require_listening(self._address, default_port, "Ray's Jobs server")
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        # Either variable would override the address.
        with self._translate_errors(), override_environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
            self._client = _TimeoutJobClient(self._address)

    def submit_job(self, command: Command, name: str | None = None, install_dependencies: bool = False) -> str:
        """Upload this version of pathgcn with the job, and return the job's name."""
        if command.options.get("ray") not in (None, "auto"):
            raise PathGCNError("The command runs on the cluster it is submitted to. Remove --ray from it.")
        entrypoint = format_entrypoint(command.with_defaults(ray="auto"))
        name = name or command.generate_job_name()
        with create_runtime_env(command, install_dependencies) as runtime_env, self._translate_errors():
            return str(self._client.submit_job(entrypoint=entrypoint, submission_id=name, runtime_env=runtime_env))

    def get_status(self, name: str) -> RayJobStatus:
        with self._translate_errors():
            job = self._client.get_job_info(name)
        message = (job.message or "").partition(", last available logs")[0]  # Ray appends the end of the log.
        return RayJobStatus(name, job.status.value.lower(), job.driver_exit_code, message)

    def stream_logs(self, name: str, follow: bool) -> Iterator[str]:
        offset = 0
        while True:
            # The status is read before the logs, so that the last lines are not missed.
            is_active = follow and self.get_status(name).status in ACTIVE_STATES
            with self._translate_errors():
                logs = self._client.get_job_logs(name)
            yield logs[offset:]
            offset = max(offset, len(logs))
            if not is_active:
                return
            time.sleep(1 + offset / 1e6)  # Each request returns the whole log, so poll a long one less often.

    def stop_job(self, name: str) -> None:
        with self._translate_errors():
            self._client.stop_job(name)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise PathGCNError(
                f"Ray at {self._address} rejected the token, or none is set. Set RAY_AUTH_TOKEN to the cluster's "
                "token; for a cluster without one, set RAY_AUTH_MODE=disabled."
            ) from error
        except (OSError, RuntimeError, ValueError) as error:
            lines = str(error).strip().splitlines()  # Ray includes the server's traceback.
            reason = lines[-1] if lines else type(error).__name__
            raise PathGCNError(f"The request to Ray's Jobs server at {self._address} failed: {reason}") from error
