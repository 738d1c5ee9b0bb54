"""What a Ray job needs to run a command: this version of pathgcn, its dependencies and a shell entrypoint."""

import contextlib
import importlib.metadata
import importlib.resources
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathgcn.k8s.command import INPUT_OPTIONS, OUTPUT_OPTIONS, Command
from pathgcn.pipeline.common.ray_cluster import DEFAULT_STOP_TIMEOUT_SECONDS, STOP_TIMEOUT_VARIABLE

_SUBPACKAGES = ("cli", "k8s", "nn", "pipeline", "trainer")
_PACKAGE_BY_SCHEME = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "az": "adlfs"}


def _copy_package(destination: Path) -> None:
    for name in _SUBPACKAGES:
        # In an editable install, each subpackage can have its own location.
        source = Path(str(importlib.resources.files(f"pathgcn.{name}").joinpath("__init__.py"))).parent
        shutil.copytree(source, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    (destination / "__init__.py").touch()  # A regular package shadows any other version on the cluster.


def _list_storage_packages(command: Command) -> set[str]:
    """The fsspec implementations for the command's URLs."""
    locations = [str(command.options.get(name)) for name in OUTPUT_OPTIONS + INPUT_OPTIONS]
    schemes = {location.partition("://")[0] for location in locations if "://" in location}
    if command.options.get("run") and not command.options.get("store"):
        schemes.add("s3")  # The store's location is in the run's record, which may be readable only on the cluster.
    return {_PACKAGE_BY_SCHEME[scheme] for scheme in schemes & _PACKAGE_BY_SCHEME.keys()}


def _list_requirements(command: Command) -> list[str]:
    """The dependencies of `command` except Ray, whose version must be the cluster's."""
    declared = importlib.metadata.requires("pathgcn") or []
    requirements = [line for line in declared if "extra ==" not in line and not re.match(r"ray\b", line)]
    for package in sorted(_list_storage_packages(command)):
        requirements.append(next((line.partition(";")[0] for line in declared if line.startswith(package)), package))
    return requirements


@contextlib.contextmanager
def create_runtime_env(command: Command, install_dependencies: bool) -> Iterator[dict[str, Any]]:
    """Ray's `runtime_env`. It refers to a temporary copy of pathgcn, which is deleted on exit."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        package_directory = Path(temporary_directory, "pathgcn")
        _copy_package(package_directory)
        variables = {STOP_TIMEOUT_VARIABLE: str(DEFAULT_STOP_TIMEOUT_SECONDS)}
        runtime_env = {"py_modules": [str(package_directory)], "env_vars": variables}
        if install_dependencies:
            runtime_env["pip"] = _list_requirements(command)
        yield runtime_env


def _has_relative_paths(command: Command) -> bool:
    for name, path in command.get_local_paths(OUTPUT_OPTIONS + INPUT_OPTIONS).items():
        is_dataset_name = name == "source" and not os.path.exists(path)
        if not os.path.isabs(path) and not is_dataset_name:
            return True
    return False


def format_entrypoint(command: Command) -> str:
    """A command with relative paths runs in the submitter's working directory, and fails if that is not shared."""
    entrypoint = "exec " + shlex.join(["python", "-P", "-m", "pathgcn.cli", *command.argv])
    if not _has_relative_paths(command):
        return entrypoint
    directory = os.getcwd()
    message = (
        f"Error: the command has relative paths, and the cluster cannot see {directory}. Use shared storage or URLs."
    )
    return f"cd {shlex.quote(directory)} 2>/dev/null || {{ echo {shlex.quote(message)}; exit 1; }}; {entrypoint}"
