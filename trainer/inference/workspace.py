"""One rank's scratch directory for layer-wise inference. No other rank reads or writes it."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.scratch import iter_slices, map_array
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer.data.tensors import upload, wrap_read_only

ITEM_BYTES = 4


class ArrayFile:
    """A float32 [nodes, channels] array, read and written in blocks of rows.

    A block is stored either whole or as consecutive tiles of channels, each of which is contiguous.
    """

    def __init__(self, path: Path, nodes: range, channels: int, device: torch.device) -> None:
        self._path = path
        self._nodes = nodes
        self._channels = channels
        self._device = device
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)

    def close(self) -> None:
        self._file.close()

    def _get_offset(self, rows: slice, first_channel: int) -> int:
        return int(rows.start * self._channels + (rows.stop - rows.start) * first_channel) * ITEM_BYTES

    def write(self, rows: slice, values: Tensor, first_channel: int = 0) -> None:
        data, offset = values.cpu().contiguous().numpy().data.cast("B"), self._get_offset(rows, first_channel)
        while data:
            written_count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written_count:], offset + written_count

    def read_into(self, rows: slice, out: Tensor, first_channel: int = 0) -> Tensor:
        buffer = out if out.is_cpu else torch.empty_like(out, device="cpu", pin_memory=True)
        data, offset = buffer.numpy().data.cast("B"), self._get_offset(rows, first_channel)
        while data:
            read_count = os.preadv(self._file.fileno(), [data], offset)
            if not read_count:
                raise CorruptDataError(f"{self._path} was truncated while in use. Run the same command again.")
            data, offset = data[read_count:], offset + read_count
        return out if out.is_cpu else out.copy_(buffer, non_blocking=True)

    def read(self, rows: slice, tiles: Sequence[slice] = ()) -> Tensor:
        """A block that was written whole, or as `tiles`."""
        parts = [
            self.read_into(rows, torch.empty(rows.stop - rows.start, tile.stop - tile.start), tile.start)
            for tile in tiles or [slice(0, self._channels)]
        ]
        parts = [upload(part, self._device) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def map_tile(self, blocks: Iterable[slice], tile: slice) -> list[Tensor]:
        """The tile of each block, memory-mapped."""
        values = wrap_read_only(map_array(self._path, np.float32, [len(self._nodes) * self._channels]))
        starts = {self._get_offset(rows, tile.start) // ITEM_BYTES: rows.stop - rows.start for rows in blocks}
        width = tile.stop - tile.start
        return [values[start : start + row_count * width].view(-1, width) for start, row_count in starts.items()]

    def write_checkpoint(self, layer: int | None, blocks: Iterable[tuple[slice, Tensor]]) -> None:
        """Write all the blocks in order, then a record of the `layer`, if any, that can resume from them."""
        checksum = 0
        for rows, values in blocks:
            host_values = values.cpu().contiguous()
            checksum = zlib.crc32(host_values.numpy().data, checksum)
            self.write(rows, host_values)
        record = {"layer": layer, "nodes": [self._nodes.start, self._nodes.stop], "crc32": checksum}
        Directory(self._path.parent).write_record(f"{self._path.name}.json", record)

    def find_checkpoint(self) -> int | None:
        """The layer whose input an earlier attempt recorded, if the array still holds it."""
        record = Directory(self._path.parent).try_read_record(f"{self._path.name}.json")
        if record is None or record["layer"] is None or range(*record["nodes"]) != self._nodes:
            return None
        if self._path.stat().st_size < len(self._nodes) * self._channels * ITEM_BYTES:
            return None
        checksum = 0
        for rows in iter_slices(len(self._nodes), self._channels * ITEM_BYTES):
            values = self.read_into(rows, torch.empty(rows.stop - rows.start, self._channels))
            checksum = zlib.crc32(values.numpy().data, checksum)
        return int(record["layer"]) if checksum == record["crc32"] else None


class Workspace(NamedTuple):
    """The two `arrays` swap roles in each layer: one holds its input and the other its path convolution."""

    arrays: tuple[ArrayFile, ArrayFile]
    skip: ArrayFile  # The first state, if the block has a skip connection.
    index_directory: Path


def get_workspace_directory(scratch_directory: Path, key: str, rank: int) -> Path:
    return scratch_directory / f"pathgcn-{key}-{rank}"


@contextlib.contextmanager
def open_workspace(directory: Path, nodes: range, channels: int, device: torch.device) -> Iterator[Workspace]:
    """The directory is kept, so that a job that failed can resume from it."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(acquire_lock(Directory(directory)))
        even, odd, skip = (
            stack.enter_context(contextlib.closing(ArrayFile(directory / name, nodes, channels, device)))
            for name in ("even", "odd", "skip")
        )
        index_directory = directory / "index"
        shutil.rmtree(index_directory, ignore_errors=True)
        index_directory.mkdir()
        yield Workspace((even, odd), skip, index_directory)


def remove_workspaces(scratch_directory: Path, key: str, rank: int, rank_count: int) -> None:
    """Remove this rank's directory, and its share of those that an attempt with more ranks left."""
    for directory in scratch_directory.glob(f"pathgcn-{key}-*"):
        if int(directory.name.rpartition("-")[2]) % rank_count == rank:
            shutil.rmtree(directory)
