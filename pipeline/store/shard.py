"""One shard of one part of a store: a Zarr group, an Arrow table or both, with a checksum for every file.

Zarr and Arrow do not detect missing or corrupt files, so they are only given bytes that have been verified.
"""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.graph.csr import Adjacency, select_rows
from pathgcn.pipeline.store.chunk_rows import decode_rows
from pathgcn.pipeline.store.manifest import Part, ShardEntry

TABLE_FILE = "table.arrow"
REPAIR_HINT = "Run the same `pathgcn preprocess` command again to rebuild it."


@dataclass(frozen=True)
class Shard:
    folder: Directory
    entry: ShardEntry

    def _read_file(self, name: str) -> bytes:
        _, checksum = self.entry.files[name]
        try:
            return self.folder.read(name, checksum)
        except CorruptDataError as error:
            raise CorruptDataError(f"{error} {REPAIR_HINT}") from None

    def read_array(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The whole array or its `rows`."""
        if rows is not None:
            return self._read_rows(name, rows)
        prefix = f"{name}/"
        files: dict[str, Any] = {
            file.removeprefix(prefix): Buffer.from_bytes(self._read_file(file))
            for file in self.entry.files
            if file.startswith(prefix)
        }
        return np.asarray(zarr.open_array(MemoryStore(files, read_only=True), mode="r", zarr_format=3)[...])

    def _read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        metadata = json.loads(self._read_file(f"{name}/zarr.json"))
        chunk_rows, *row_shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        result = np.empty((len(rows), *row_shape), metadata["data_type"])
        chunks, offsets = np.divmod(rows.astype(np.int64), chunk_rows)
        for chunk in np.flatnonzero(np.bincount(chunks)).tolist():
            data, is_inside = self._read_file(f"{name}/c/{chunk}{'/0' * len(row_shape)}"), chunks == chunk
            row_bytes = decode_rows(data, result[:1].nbytes, offsets[is_inside])
            result[is_inside] = row_bytes.view(result.dtype).reshape(-1, *row_shape)
        return result

    def read_offsets(self, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """The `indptr` of the shard's CSR arrays or of their `rows`, and the indices of those rows' entries."""
        if rows is None:
            return self.read_array("indptr"), None
        bounds = self.read_array("indptr", np.stack([rows, rows + 1], 1).ravel())
        return select_rows(bounds, np.arange(0, len(bounds), 2))

    def read_adjacency(self, rows: np.ndarray | None = None) -> Adjacency:
        """All or some `rows` of a shard of the `graph` part, with neighbours in the store's numbering."""
        indptr, entries = self.read_offsets(rows)
        weights = self.read_array("weights", entries) if "weights/zarr.json" in self.entry.files else None
        return Adjacency(indptr, self.read_array("indices", entries), weights)

    def read_table(self) -> pa.Table:
        return pa.ipc.open_file(pa.py_buffer(self._read_file(TABLE_FILE))).read_all()

    def verify_checksums(self) -> list[str]:
        """An error message for each file that is missing or corrupt."""
        errors = []
        for name, (_, checksum) in self.entry.files.items():
            try:
                self.folder.read(name, checksum)
            except CorruptDataError as error:
                errors.append(str(error))
        return errors


def get_shard_directory(store_directory: Directory, part_directory_name: str, index: int) -> Directory:
    return store_directory / f"{part_directory_name}/{index:05d}"


def open_shard(store_directory: Directory, part: Part, index: int) -> Shard:
    return Shard(get_shard_directory(store_directory, part.directory_name, index), part.shards[index])


def to_arrow(values: np.ndarray) -> pa.Array:
    """A matrix becomes a column of fixed-size lists."""
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    array = column.combine_chunks()
    if pa.types.is_fixed_size_list(array.type):
        return np.array(array.flatten()).reshape(len(array), array.type.list_size)
    return np.array(array)
