"""Turn the source, `nodes` and `features` of `preprocess` into local paths, by copying objects and URLs."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import require_disk
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.sources.memory_inputs import describe_memory_input, is_memory_input, write_memory_input
from pathgcn.pipeline.sources.registry import resolve_location
from pathgcn.pipeline.sources.remote_inputs import RemoteInput

_MEMORY_DIRECTORY_NAME = "memory"


class Inputs:
    """The constructor checks the inputs' types and lists the URLs. It writes nothing."""

    def __init__(self, source: Any, nodes: Any, features: Any) -> None:
        self._values = {"edges": source, "nodes": nodes, "features": features}
        self._memory_origins: dict[str, str] = {}  # By role, like the other dictionaries.
        urls: dict[str, Directory] = {}
        for role, value in self._values.items():
            if isinstance(value, str | os.PathLike) and "://" in os.fspath(value):
                if (url := Directory(value)).is_remote:
                    urls[role] = url
                else:
                    self._values[role] = url.location
            elif is_memory_input(value) or not (role == "edges" or isinstance(value, str | os.PathLike | None)):
                self._memory_origins[role] = describe_memory_input(value, role)
        if "edges" not in urls:
            self._values["edges"] = resolve_location(self._values["edges"])
        assigned_urls = [url.location for role, url in urls.items() if role != "edges"]
        self._remotes = {
            role: RemoteInput.open(url, assigned_urls if role == "edges" else ()) for role, url in urls.items()
        }
        if "features" in urls and not self._remotes["features"].is_file:
            raise PathGCNError(f"--features {urls['features']} is not a file. Check the key.")

    @contextlib.contextmanager
    def open_local(self, directory: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the source and the settings `nodes` and `features`, with copies in `directory` for objects and URLs.

        A `PathGCNError` from the block names the inputs instead of their copies. The copies of objects are deleted on
        exit. Downloads are left for the next call to resume, so the caller deletes them once the job has ended.
        """
        download_directories = {role: directory / f"{role}-{remote.version}" for role, remote in self._remotes.items()}
        for stale in set(directory.glob("*")) - set(download_directories.values()):
            shutil.rmtree(stale)
        paths = {role: remote.get_local_path(download_directories[role]) for role, remote in self._remotes.items()}
        origins = {role: str(remote.url) for role, remote in self._remotes.items()} | self._memory_origins
        try:
            for role, origin in self._memory_origins.items():
                (role_directory := directory / _MEMORY_DIRECTORY_NAME / role).mkdir(parents=True)
                paths[role] = write_memory_input(self._values[role], role_directory, origin)
            self._download(download_directories)
            values = self._values | paths
            yield values.pop("edges"), values
        except PathGCNError as error:
            message = str(error)
            for role, path in paths.items():
                message = message.replace(str(path), origins[role])
                message = message.replace(str(path.parent), origins[role])
            error.args = (message,)
            raise
        finally:
            shutil.rmtree(directory / _MEMORY_DIRECTORY_NAME, ignore_errors=True)

    def _download(self, directories: dict[str, Path]) -> None:
        required_bytes: dict[Path, float] = {}
        for role, directory in directories.items():
            directory.mkdir(parents=True, exist_ok=True)
            size = self._remotes[role].create_local_files(directory)
            required_bytes[directory.parent] = required_bytes.get(directory.parent, 0) + size
        require_disk(required_bytes, "Inputs at URLs are downloaded there. Free some space, or move --scratch.")
        for role, directory in directories.items():
            self._remotes[role].download(directory)
