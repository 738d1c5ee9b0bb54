"""Download the file or directory at a URL, resuming an earlier download of the same version."""

import itertools
import logging
import re
import uuid
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import create_progress_bar
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.storage import Directory, FileStatus, compute_digest
from pathgcn.pipeline.sources.files import is_hidden, reject_transactional_table
from pathgcn.pipeline.store.manifest import BUILD_REQUEST, MANIFEST
from pathgcn.pipeline.store.writer import is_part_directory_name

_RANGE_BYTES = 8 << 20
_CONCURRENT_REQUESTS = 8
# The files of a run, and PyG's cache. No reader takes them.
_TRAINING_FILE = re.compile(r".*\.pt|run\.json|metrics\.jsonl|events\.out\.tfevents\..*")

log = logging.getLogger("pathgcn")


def _is_readable(name: str) -> bool:
    """Whether a reader may use the file with this path in a directory, unless it is hidden."""
    parts = name.split("/")
    if any(map(is_part_directory_name, parts)):
        return False
    return parts[-1] not in (MANIFEST, BUILD_REQUEST) and not _TRAINING_FILE.fullmatch(parts[-1])


def _require_local_name(name: str, url: Directory) -> None:
    if not {"", ".", ".."}.isdisjoint(name.split("/")) or "\0" in name:
        raise PathGCNError(f"{url} has the key {name!r}, with an empty, '.' or '..' component. Rename the object.")


@dataclass(frozen=True)
class RemoteInput:
    url: Directory
    files: dict[str, FileStatus]  # Those to download, by their path under `url`. A single file has the path "".
    hidden_names: set[str]  # The path of each outermost hidden file or directory, such as a transaction log.

    @classmethod
    def open(cls, url: Directory, assigned_urls: Collection[str]) -> Self:
        """List `url`. A directory's files are skipped if they, or their directory, are among `assigned_urls`."""
        if url.location.lower().startswith(("http://", "https://")):
            raise PathGCNError("An input cannot be at an HTTP URL. Download it first, or give its s3:// or gs:// URL.")
        listing = url.list_files()
        if not listing:
            raise PathGCNError(f"{url} does not exist. Check the bucket and the key.")
        _require_local_name(url.location.rpartition("/")[2], url)
        if "" in listing:
            return cls(url, listing, set())
        files, hidden_names = {}, set()
        for name, status in listing.items():
            _require_local_name(name, url)
            location, parts = url.get_path(name), name.split("/")
            if depth := next((depth for depth, part in enumerate(parts, 1) if is_hidden(part)), 0):
                hidden_names.add("/".join(parts[:depth]))
            elif _is_readable(name) and {location, location.rpartition("/")[0]}.isdisjoint(assigned_urls):
                files[name] = status
        return cls(url, files, hidden_names)

    @property
    def is_file(self) -> bool:
        return "" in self.files

    @cached_property
    def version(self) -> str:
        """Changes when any of the files does. It is random if the storage reports no versions."""
        is_versioned = all(status.version for status in self.files.values())
        return compute_digest(self.url.location, self.files) if is_versioned else uuid.uuid4().hex

    def get_local_path(self, directory: Path) -> Path:
        """The copy keeps its name, by which readers recognise formats and data sets."""
        return directory / self.url.location.rpartition("/")[2]

    def create_local_files(self, directory: Path) -> int:
        """Create the missing files of the copy in `directory`, empty. Returns the number of bytes left to download."""
        root = self.get_local_path(directory)
        for name in self.hidden_names:
            (root / name).mkdir(parents=True, exist_ok=True)
        if not self.is_file:
            root.mkdir(exist_ok=True)
        paths = [root / name for name in self.files]
        parents = {parent for path in paths for parent in path.parents if parent.is_relative_to(root)}
        if conflicts := parents.intersection(paths):
            raise PathGCNError(f"{min(conflicts)} is both an object and a directory. Rename the object.")
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        for parent in sorted(parents):
            reject_transactional_table(parent)
        return sum(status.size - (root / name).stat().st_size for name, status in self.files.items())

    def download(self, directory: Path) -> None:
        """Append to each file of `create_local_files` what it lacks."""
        root = self.get_local_path(directory)
        ranges = [
            (name, start, min(start + _RANGE_BYTES, status.size))
            for name, status in self.files.items()
            for start in range((root / name).stat().st_size, status.size, _RANGE_BYTES)
        ]
        if ranges:
            log.info("Downloading %s of %s.", format_size(sum(stop - start for _, start, stop in ranges)), self.url)
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool, create_progress_bar("download", len(ranges)) as bar:
            for batch in itertools.batched(ranges, _CONCURRENT_REQUESTS):
                blocks = pool.map(self._read_range, *zip(*batch, strict=True))
                for (name, _, _), block in zip(batch, blocks, strict=True):
                    with open(root / name, "ab") as file:
                        file.write(block)
                    bar.update()
        current_files = self.url.list_files()
        for name, status in self.files.items():
            if current_files.get(name) != status:
                raise self._create_changed_error(name)

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            block = self.url.read_range(name, start, stop)
        except OSError:
            if self.url.list_files().get(name) != self.files[name]:
                raise self._create_changed_error(name) from None
            raise
        if len(block) != stop - start:
            raise self._create_changed_error(name)
        return block

    def _create_changed_error(self, name: str) -> PathGCNError:
        return PathGCNError(f"{self.url.get_path(name)} changed during its download. Run the command again.")
