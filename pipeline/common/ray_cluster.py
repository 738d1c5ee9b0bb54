"""Start a private Ray or join a cluster, and check that its hosts can access the job's directories."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import PARTIAL_SUFFIX, Directory

STOP_TIMEOUT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"  # The seconds between SIGTERM and SIGKILL when Ray stops a job.
DEFAULT_STOP_TIMEOUT_SECONDS = 120
# A host that replaces a failed one can report slightly less memory, and a request that no host can meet waits forever.
_REQUESTABLE_MEMORY_FRACTION = 0.9


def create_private_environment(home: Path) -> dict[str, str]:
    """The variables under which a Ray head listens on loopback and makes no outbound connection.

    A head queries the cloud metadata addresses, whatever the usage setting, unless it finds
    `~/ray_bootstrap_config.yaml`. It therefore gets its own home directory with that file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }


def get_stop_timeout() -> int:
    return int(os.environ.get(STOP_TIMEOUT_VARIABLE, DEFAULT_STOP_TIMEOUT_SECONDS))


def list_host_resources(ray: Any) -> list[dict[str, float]]:
    """The resources of each live host that can run tasks."""
    return [host["Resources"] for host in ray.nodes() if host["Alive"] and host["Resources"].get("CPU")]


def require_host_resources(ray: Any) -> list[dict[str, float]]:
    if hosts := list_host_resources(ray):
        return hosts
    raise PathGCNError("The Ray cluster has no CPUs for tasks. Add a worker node, or leave out --ray.")


def compute_requestable_bytes(host: Mapping[str, float]) -> int:
    """The memory that a job's tasks may request on a host with these resources."""
    return int(host.get("memory", 0) * _REQUESTABLE_MEMORY_FRACTION)


@contextlib.contextmanager
def override_environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the duration of the block; None unsets one."""

    def apply_changes(changes: Mapping[str, str | None]) -> None:
        for name, value in changes.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in values}
    apply_changes(values)
    try:
        yield
    finally:
        apply_changes(previous)


def require_listening(address: str, default_port: int, service_name: str) -> None:
    """Raise unless `address` accepts a connection. Ray's clients would retry it for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or default_port), timeout=8).close()
    except (OSError, ValueError) as error:
        raise PathGCNError(f"Cannot reach {service_name} at {address}: {error}. Check the address and port.") from error


@contextlib.contextmanager
def connect_ray(address: str, cpus: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller already has is used and left open."""
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": address, "logging_level": logging.ERROR}
        if address == "local":
            user_home = str(Path.home())
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pathgcn-ray-")))
            stack.enter_context(override_environment(create_private_environment(home)))
            options |= {"include_dashboard": False, "num_cpus": cpus, "object_store_memory": 100 << 20}
            options["runtime_env"] = {"env_vars": {"HOME": user_home}}  # Tasks look there for credentials.
        elif address != "auto":
            require_listening(address, 6379, "a Ray cluster")
        import ray

        if not ray.is_initialized():
            if address == "local" and ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
                raise PathGCNError(
                    "Ray was imported before pathgcn could confine it to loopback. Set "
                    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing it, or call ray.init() yourself."
                )
            handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(**options)
            except (ConnectionError, ray.exceptions.RayError) as error:
                raise PathGCNError(f"Cannot join Ray at {address}: {error}") from error
            stack.callback(ray.shutdown)
            if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's own handler exits without a checkpoint.
                signal.signal(signal.SIGTERM, handler)
            if address == "local":
                os.environ["HOME"] = user_home
        yield ray


def _check_file_exists(location: str, name: str) -> bool:
    return Directory(location).exists(name)


def require_shared(ray: Any, directory: Directory, setting: str, name: str | None = None) -> None:
    """Raise unless every host that can run tasks finds the file `name` in `directory`, by default a probe file."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe = name or f".{secrets.token_hex(16)}{PARTIAL_SUFFIX}"
    if not name:
        directory.write(probe, b"")
    try:
        task = ray.remote(num_cpus=0)(_check_file_exists)
        hosts = [host for host in ray.nodes() if host["Alive"] and host["Resources"].get("CPU")]
        strategies = [NodeAffinitySchedulingStrategy(host["NodeID"], soft=True) for host in hosts]
        host_tasks = [task.options(scheduling_strategy=strategy) for strategy in strategies]
        results = ray.get([host_task.remote(str(directory), probe) for host_task in host_tasks])
    finally:
        if not name:
            directory.remove(probe)
    hosts_without_access = [
        host["NodeManagerHostname"] for host, found in zip(hosts, results, strict=True) if not found
    ]
    if hosts_without_access:
        raise PathGCNError(
            f"{directory} is not visible on {', '.join(hosts_without_access)}. "
            f"Put {setting} on storage that every host shares."
        )
