"""The validated description of a Kubernetes job, from which its manifests are rendered."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pathgcn.k8s.command import OUTPUT_OPTIONS, Command
from pathgcn.k8s.settings import PodSettings
from pathgcn.pipeline.common.errors import PathGCNError

type Manifest = dict[str, Any]

JOB_LABEL = "pathgcn/job"
POD_SCRATCH_DIRECTORY = "/pathgcn-scratch"  # On each pod's own disk.

_DEFAULT_CPUS = 4
_SHUTDOWN_SECONDS = 10  # The part of the grace period that torchrun or Ray needs to exit.
_JOB_NAME = re.compile(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?")
_TOLERATION = re.compile(r"([^=:]+)(?:=([^:]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")


@dataclass(frozen=True)
class JobSpec:
    command: Command
    image: str
    settings: PodSettings
    name: str
    namespace: str | None
    node_selector: Mapping[str, str]
    tolerations: Sequence[Manifest]

    @property
    def labels(self) -> dict[str, str]:
        return {JOB_LABEL: self.name}

    @property
    def ranks_per_pod(self) -> int:
        return max(self.settings.gpus, 1)

    @property
    def required_cpus(self) -> int:
        """The CPUs that Ray reserves for the ranks or trials of one pod."""
        return self.ranks_per_pod * (self.command.options.get("threads") or 1) if self.command.uses_device else 1

    @property
    def cpus(self) -> int:
        """The CPUs of a worker pod."""
        return self.settings.cpus or max(_DEFAULT_CPUS, self.required_cpus)

    @property
    def threads_per_rank(self) -> int:
        return max(self.cpus // self.ranks_per_pod, 1)

    @property
    def stop_timeout(self) -> int:
        """The seconds that the ranks have to write a checkpoint."""
        return self.settings.grace_seconds - _SHUTDOWN_SECONDS

    @property
    def pod_count(self) -> int:
        """The number of worker pods."""
        requested_workers = self.command.options.get("workers") or 1
        if self.command.uses_ranks:
            return self.settings.workers or math.ceil(requested_workers / self.ranks_per_pod)
        if self.settings.kind == "job":
            return 1
        if self.command.runs_trials:
            return self.settings.workers or math.ceil(requested_workers / (self.settings.gpus or self.cpus))
        return self.settings.workers or 1

    @property
    def rank_count(self) -> int:
        return self.pod_count * self.ranks_per_pod

    def render_object(self, api_version: str, kind: str, spec: Manifest) -> Manifest:
        """A Kubernetes object with this job's name, labels and namespace."""
        metadata: Manifest = {"name": self.name, "labels": self.labels}
        if self.namespace:
            metadata["namespace"] = self.namespace
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _parse_node_selector(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise PathGCNError(f"--node-selector {text!r} is not KEY=VALUE.")
    return key, value


def _parse_toleration(text: str) -> Manifest:
    match = _TOLERATION.fullmatch(text)
    if not match:
        raise PathGCNError(f"--toleration {text!r} is not KEY[=VALUE][:EFFECT], such as gpu=true:NoSchedule.")
    key, value, effect = match.groups()
    fields = {"key": key, "operator": "Exists" if value is None else "Equal", "value": value, "effect": effect}
    return {name: field for name, field in fields.items() if field is not None}


def _is_on_volume(path: str, settings: PodSettings) -> bool:
    if not settings.volume_claim or path.startswith("~"):
        return False
    absolute_path = posixpath.normpath(posixpath.join(settings.mount, path))
    return f"{absolute_path}/".startswith(f"{posixpath.normpath(settings.mount)}/")


def _validate_command(command: Command, settings: PodSettings) -> None:
    if not settings.mount.startswith("/"):
        raise PathGCNError(f"--mount must be an absolute path, not {settings.mount!r}.")
    for name, path in command.get_local_paths(OUTPUT_OPTIONS).items():
        if name != "scratch" and not _is_on_volume(path, settings):
            raise PathGCNError(
                f"{path} would be on a pod's own disk, which other pods cannot read and which is deleted with the pod. "
                f"Use a URL, or a path under {settings.mount} with --volume-claim."
            )
    if settings.kind == "rayjob" and command.name == "preprocess" and not settings.volume_claim:
        raise PathGCNError("Preprocessing on Ray needs shared scratch space. Add --volume-claim, or use --kind job.")
    if settings.kind == "job" and command.options.get("ray"):
        raise PathGCNError("--kind job runs without Ray. Remove --ray from the command.")
    if settings.kind == "job" and command.runs_trials and (settings.workers or 1) > 1:
        raise PathGCNError(f"--kind job runs {command.name} in one pod. Use --kind rayjob for {settings.workers} pods.")
    device = command.options.get("device")
    if settings.gpus and device not in (None, "cuda"):
        raise PathGCNError(f"--device {device} may leave --gpus {settings.gpus} unused. Remove one of the two flags.")


def _add_default_flags(command: Command, settings: PodSettings) -> Command:
    if command.uses_device and settings.gpus:
        command = command.with_defaults(device="cuda")  # Unlike `auto`, it fails in a pod that cannot use its GPUs.
    if command.name == "preprocess" and settings.volume_claim:  # Its tasks share these files, and resume from them.
        return command.with_defaults(scratch=posixpath.join(settings.mount, ".scratch"))
    return command.with_defaults(scratch=POD_SCRATCH_DIRECTORY)


def create_job_spec(
    command: Command,
    image: str,
    settings: PodSettings,
    namespace: str | None = None,
    node_selectors: Sequence[str] = (),
    tolerations: Sequence[str] = (),
) -> JobSpec:
    """Validate the flags of `submit k8s` against each other and against `command`."""
    name = settings.name or command.generate_job_name()
    if not _JOB_NAME.fullmatch(name):
        raise PathGCNError(
            f"--name {name!r} must be at most 47 lower-case letters, digits and hyphens, starting with a letter."
        )
    node_selector = dict(map(_parse_node_selector, node_selectors))
    parsed_tolerations = list(map(_parse_toleration, tolerations))
    _validate_command(command, settings)
    command = _add_default_flags(command, settings)
    job = JobSpec(command, image, settings, name, namespace, node_selector, parsed_tolerations)
    requested_ranks = command.options.get("workers")
    if command.uses_ranks and requested_ranks not in (None, job.rank_count):
        raise PathGCNError(
            f"The command asks for {requested_ranks} ranks, but {job.pod_count} pod(s) hold {job.rank_count}. Give "
            "--workers only once, before the `--`."
        )
    if settings.kind == "rayjob" and job.cpus < job.required_cpus:
        raise PathGCNError(
            f"--cpus is {job.cpus}, but Ray needs {job.required_cpus} in each pod: a CPU for each thread of "
            f"{job.ranks_per_pod} rank(s). Raise --cpus or omit it."
        )
    return job
