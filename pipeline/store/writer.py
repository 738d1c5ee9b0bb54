"""Write the shards of a store, find those that an earlier job finished, and delete those no longer in use."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import zarr
from zarr.codecs import BloscCodec
from zarr.storage import MemoryStore

from pathgcn.pipeline.common.executors import TaskExecutor
from pathgcn.pipeline.common.scratch import COMPLETION_MARKER
from pathgcn.pipeline.common.storage import Directory, compute_checksum
from pathgcn.pipeline.store.manifest import Part, ShardEntry
from pathgcn.pipeline.store.shard import TABLE_FILE, Shard, open_shard, to_numpy

_CHUNK_BYTES = 64 << 20
_PART_DIRECTORY_NAME = re.compile(r"(graph|features|labels|walks)-[0-9a-f]{16}")


class _ShardCompletion(msgspec.Struct, frozen=True):
    entry: ShardEntry


def format_part_directory_name(kind: str, key_digest: str) -> str:
    return f"{kind}-{key_digest[:16]}"


def is_part_directory_name(name: str) -> bool:
    return _PART_DIRECTORY_NAME.fullmatch(name) is not None


def compute_content_digest(arrays: dict[str, np.ndarray], table: pa.Table | None) -> str:
    """Covers the values, not their encoding, so that it does not depend on library versions."""
    digest = hashlib.sha256()

    def add_array(name: str, values: np.ndarray) -> None:
        digest.update(f"{name} {values.dtype.str} {values.shape}".encode())
        digest.update(np.ascontiguousarray(values).reshape(-1).data)

    for name in sorted(arrays):
        add_array(name, arrays[name])
    if table is not None:
        for name in table.column_names:
            if pa.types.is_large_string(table[name].type):
                digest.update(repr(table[name].to_pylist()).encode())
            else:
                add_array(name, to_numpy(table[name]))
    return digest.hexdigest()[:32]


def _encode_arrays(arrays: dict[str, np.ndarray]) -> dict[str, bytes]:
    """The files of a Zarr group."""
    buffers: dict[str, Any] = {}
    group = zarr.create_group(MemoryStore(buffers))
    for name, values in sorted(arrays.items()):
        chunk_rows = min(len(values), _CHUNK_BYTES // max(values[:1].nbytes, 1))
        group.create_array(
            name,
            data=values,
            chunks=tuple(max(size, 1) for size in (chunk_rows, *values.shape[1:])),
            compressors=BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"),
            config={"write_empty_chunks": True},
        )
    return {name: buffer.to_bytes() for name, buffer in buffers.items()}


def _encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def write_shard(
    directory: Directory, arrays: dict[str, np.ndarray], table: pa.Table | None = None, **counts: Any
) -> ShardEntry:
    """Write `arrays` as a Zarr group and `table` as an Arrow file. `counts` are fields of `ShardEntry`."""
    files = _encode_arrays(arrays) if arrays else {}
    if table is not None:
        files[TABLE_FILE] = _encode_table(table)
    for name, data in files.items():
        directory.write(name, data)
    file_entries = {name: (len(data), compute_checksum(data)) for name, data in sorted(files.items())}
    return ShardEntry(file_entries, compute_content_digest(arrays, table), **counts)


def run_shard_task(directory: Directory, task: Callable[..., ShardEntry], *args: Any) -> ShardEntry:
    """Run `task(directory, *args)` and write its entry to a completion marker, from which a job can resume."""
    entry = task(directory, *args)
    directory.write_record(COMPLETION_MARKER, _ShardCompletion(entry))
    return entry


def find_valid_entry(directory: Directory, published: ShardEntry | None) -> ShardEntry | None:
    """The shard's `published` entry or else that of its completion marker, if the files match its checksums."""
    entry = published
    if entry is None and (completion := directory.try_read_struct(COMPLETION_MARKER, _ShardCompletion)):
        entry = completion.entry
    if entry is None or Shard(directory, entry).verify_checksums():
        return None
    return entry


def remove_unreferenced_files(store_directory: Directory, parts: list[Part]) -> None:
    """Delete every part that is not in `parts`, and the completion markers of those that are."""
    referenced = {part.directory_name for part in parts}
    for name in store_directory.list_names():
        if is_part_directory_name(name) and name not in referenced:
            store_directory.remove(name)
    shards = [open_shard(store_directory, part, index) for part in parts for index in range(len(part.shards))]
    TaskExecutor(8).map("clean", Directory.remove, [(shard.folder, COMPLETION_MARKER) for shard in shards])
