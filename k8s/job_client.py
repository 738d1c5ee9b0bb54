"""The interface that the Ray and Kubernetes clients share. A status record's fields are the keys of `--json`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

type JobState = Literal["pending", "running", "succeeded", "failed", "stopped"]

ACTIVE_STATES: tuple[JobState, ...] = ("pending", "running")


@dataclass(frozen=True)
class RayJobStatus:
    name: str
    status: JobState
    exit_code: int | None
    message: str


@dataclass(frozen=True)
class KubernetesJobStatus:
    name: str
    kind: str
    status: JobState
    message: str | None
    pods: list[str]  # Each pod's name and phase.


class JobClient(Protocol):
    """Inspects and stops a submitted job, identified by its name."""

    def get_status(self, name: str) -> RayJobStatus | KubernetesJobStatus: ...

    def stream_logs(self, name: str, follow: bool) -> Iterator[str]: ...

    def stop_job(self, name: str) -> None: ...
