"""Resumable stages, and their arrays on the scratch disk: written by appending, read by memory map."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.storage import Directory, compute_digest, compute_file_checksum

COMPLETION_MARKER = "receipt.json"
_LAYOUT_FILE = "arrays.json"


class StageWriter:
    """Collects the arrays of one stage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layout: dict[str, tuple[str, list[int]]] = {}
        self._last_offsets: dict[str, int] = {}

    def append(self, name: str, rows: np.ndarray) -> None:
        dtype, shape = self.layout.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
        shape[0] += len(rows)
        self._write_rows(name, np.ascontiguousarray(rows, dtype))

    def _write_rows(self, name: str, rows: np.ndarray) -> None:
        with open(self.path / name, "ab") as file:
            file.write(rows.reshape(-1).data)

    def append_offsets(self, name: str, indptr: np.ndarray) -> None:
        """Extend the 64-bit offsets `name` with the rows of `indptr`."""
        if name not in self._last_offsets:
            self._last_offsets[name] = 0
            self.append(name, np.zeros(1, np.int64))
        self.append(name, indptr[1:].astype(np.int64) - int(indptr[0]) + self._last_offsets[name])
        self._last_offsets[name] += int(indptr[-1]) - int(indptr[0])

    def read(self, name: str) -> np.ndarray:
        return map_array(self.path / name, *self.layout[name])

    def discard(self, name: str) -> None:
        del self.layout[name]
        self._last_offsets.pop(name, None)
        self._remove_rows(name)

    def _remove_rows(self, name: str) -> None:
        (self.path / name).unlink()


@dataclass(frozen=True)
class StageOutput:
    """A finished stage: its directory, its return value as JSON values, and each file's checksum."""

    path: Path
    result: Any
    files: dict[str, str]

    @cached_property
    def _layout(self) -> dict[str, Any]:
        return dict(json.loads((self.path / _LAYOUT_FILE).read_text()))

    def __contains__(self, name: str) -> bool:
        return name in self.files

    @cached_property
    def _mapped_arrays(self) -> dict[str, np.ndarray]:
        """Shared by the tasks of a process, so that each page is faulted in only once."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return StageOutput, (self.path, self.result, self.files)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._mapped_arrays:
            self._mapped_arrays[name] = self.map_uncached(name)
        return self._mapped_arrays[name]

    def map_uncached(self, name: str) -> np.ndarray:
        """An array that is unmapped after use, for callers that read more stages than can stay open."""
        return map_array(self.path / name, *self._layout[name])

    def map_npy(self, path: str) -> np.ndarray:
        """A user's `.npy` file, which the stage refers to instead of copying."""
        if path not in self._mapped_arrays:
            self._mapped_arrays[path] = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        return self._mapped_arrays[path]

    def unmap_arrays(self) -> None:
        """A deleted file keeps its disk space while it is mapped, and NFS does not delete it."""
        self._mapped_arrays.clear()

    def get(self, name: str) -> np.ndarray | None:
        return self[name] if name in self.files else None

    def compute_digest(self, *prefixes: str) -> str:
        """A digest of the files whose names start with one of `prefixes`."""
        return compute_digest({name: value for name, value in self.files.items() if name.startswith(prefixes)})


class _Completion(msgspec.Struct, frozen=True):
    result: Any
    files: dict[str, str]


def try_load_stage(path: Path) -> StageOutput | None:
    """The output of an earlier `run_stage` in the directory `path`, if it is complete and matches its checksums."""
    completion = Directory(path).try_read_struct(COMPLETION_MARKER, _Completion)
    with contextlib.suppress(FileNotFoundError):
        if completion and all(compute_file_checksum(path / name) == value for name, value in completion.files.items()):
            return StageOutput(path, completion.result, completion.files)
    return None


def run_stage(path: Path, function: Callable[..., Any], *args: Any) -> StageOutput:
    """Run `function(writer, *args)` in the directory `path`, unless that holds valid output of an earlier call."""
    if output := try_load_stage(path):
        return output
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    writer = StageWriter(path)
    # The JSON round trip gives the result the same types as one read from the completion marker.
    result = json.loads(json.dumps(function(writer, *args), default=msgspec.to_builtins))
    (path / _LAYOUT_FILE).write_text(json.dumps(writer.layout))
    files = {file.name: compute_file_checksum(file) for file in path.iterdir()}
    Directory(path).write_record(COMPLETION_MARKER, _Completion(result, files))
    return StageOutput(path, result, files)


def map_array(path: Path, dtype: Any, shape: list[int]) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=tuple(shape)))


def load_into_page_cache(path: Path) -> None:
    """Read a file sequentially before it is read at random, if it takes at most 3/4 of the host's available memory."""
    if path.stat().st_size > 0.75 * psutil.virtual_memory().available:
        return
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def iter_slices(row_count: int, row_bytes: int = 8) -> Iterator[slice]:
    """Split `row_count` rows into slices of about 32 MiB."""
    step = max((32 << 20) // max(row_bytes, 1), 1)
    return (slice(low, min(low + step, row_count)) for low in range(0, row_count, step))


def require_disk(required_bytes: dict[Path, float], remedy: str) -> None:
    """Raise if the directories in `required_bytes` need more space than their disks have free."""
    by_disk: dict[int, float] = {}
    for path, size in required_bytes.items():
        existing = next(parent for parent in (path, *path.parents) if parent.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        by_disk[disk] = by_disk.get(disk, 0) + size
        if by_disk[disk] > free:
            raise PathGCNError(
                f"This job needs about {format_size(by_disk[disk])} on the disk of {path}, which has "
                f"{format_size(free)} free. {remedy}"
            )
