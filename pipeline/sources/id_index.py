"""Map users' ids to positions 0..n-1.

Every id has a 64-bit key: its value if it is an integer in canonical form (`7`, but not `007` or `+7`), and otherwise
a hash of its text. Nodes are ordered by key and then by text, so neither the order of rows nor the file format changes
a store. Keys may collide, so a lookup also compares the text.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import BASE_BYTES
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.scratch import StageOutput, StageWriter, iter_slices
from pathgcn.pipeline.common.settings import MAX_NODES
from pathgcn.pipeline.graph.csr import gather_rows, select_rows
from pathgcn.pipeline.graph.prefetch import prefetch
from pathgcn.pipeline.graph.rng import compute_splitmix64

_INDEX_BYTES_PER_NODE = 48
_MIN_INDEX_BYTES = 32 << 20
_MINUS, _ZERO, _NINE = b"-09"
# Whole numbers as pandas, `numpy.savetxt` and R write them: `7.0`, `7.000000000000000000e+00` and `1e+05`.
_FLOAT_ID = r"^-?((0|[1-9]\d*)\.0+|\d\.\d{15,}e\+\d\d|\d(\.\d+)?[eE]\+0\d)$"


def get_text_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The int64 offsets and the UTF-8 bytes of the values as text."""
    if text.type != pa.large_string():
        text = text.cast(pa.large_string())  # The cast of a slice may have another offset.
    _, offsets, data = text.buffers()
    row_offsets = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return row_offsets, np.frombuffer(data or b"", np.uint8)


@njit(nogil=True, cache=True)
def _compute_text_keys(offsets: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, is_integer = np.empty(len(offsets) - 1, np.int64), np.ones(len(offsets) - 1, np.bool_)
    for row in range(len(keys)):
        start, stop = offsets[row], offsets[row + 1]
        first = start + (stop > start and data[start] == _MINUS)
        is_canonical = 0 < stop - first <= 19 and (data[first] != _ZERO or stop - start == 1)
        value = np.uint64(0)
        for index in range(first, stop):
            is_canonical &= _ZERO <= data[index] <= _NINE
            value = value * np.uint64(10) + np.uint64(data[index] - _ZERO)
        if is_canonical and value < np.uint64(1) << np.uint64(63):
            keys[row] = np.int64(value) if first == start else -np.int64(value)
        else:
            is_integer[row], value = False, np.uint64(stop - start)
            for index in range(start, stop):
                value = compute_splitmix64(value, data[index])
            keys[row] = np.int64(value)
    return keys, is_integer


def classify_ids(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The keys of int64 or text ids, and which of them are integers."""
    if pa.types.is_integer(ids.type):
        return np.array(ids, np.int64), np.ones(len(ids), bool)
    return _compute_text_keys(*get_text_buffers(ids))


def compute_keys(ids: pa.Array) -> tuple[np.ndarray, bool]:
    """The keys of int64 or text ids, and whether all of them are integers."""
    keys, is_integer = classify_ids(ids)
    return keys, bool(is_integer.all())


def parse_float_ids(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The integer that each id such as `7.0` stands for, and which ids have that form."""
    values = np.asarray(pc.if_else(pc.match_substring_regex(text, _FLOAT_ID), text, "nan").cast(pa.float64()))
    is_whole = (np.abs(values) < 2**53) & (values == np.round(values))
    return np.where(is_whole, values, 0).astype(np.int64), is_whole


def create_text_array(offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


@njit(nogil=True, cache=True)
def _build_hash_table(keys: np.ndarray) -> np.ndarray:
    """An open-addressing table of positions, with linear probing. An empty slot holds -1."""
    size = 2
    while size < 2 * len(keys):
        size *= 2
    slots = np.full(size, -1, np.int32)
    for position, key in enumerate(keys):
        slot = np.int64(compute_splitmix64(np.uint64(key), 0)) & (size - 1)
        while slots[slot] >= 0:
            slot = (slot + 1) & (size - 1)
        slots[slot] = position
    return slots


@njit(nogil=True, cache=True)
def _look_up_keys(slots: np.ndarray, keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    positions, mask = np.empty(len(queries), np.int32), len(slots) - 1
    # The first probes have no branches between them, so their cache misses overlap.
    for index, key in enumerate(queries):
        positions[index] = slots[np.int64(compute_splitmix64(np.uint64(key), 0)) & mask]
    for index, key in enumerate(queries):
        if positions[index] >= 0 and keys[positions[index]] != key:
            slot = np.int64(compute_splitmix64(np.uint64(key), 0)) & mask
            while slots[slot] >= 0 and keys[slots[slot]] != key:
                slot = (slot + 1) & mask
            positions[index] = slots[slot]
    return positions


@njit(nogil=True, cache=True)
def match_text(
    positions: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    query_offsets: np.ndarray,
    query_data: np.ndarray,
) -> None:
    """Advance each of `positions`, the first in the sorted `keys` with a query's key, to the query's text or to -1."""
    last = len(positions) - 1
    for query in range(len(positions) if len(keys) else 0):
        # Each of the three dependent loads is prefetched eight queries before the next one needs it.
        prefetch(rows, max(positions[min(query + 24, last)], 0))
        prefetch(offsets, rows[max(positions[min(query + 16, last)], 0)])
        prefetch(data, offsets[rows[max(positions[min(query + 8, last)], 0)]])
        position, query_start = positions[query], query_offsets[query]
        size = query_offsets[query + 1] - query_start
        while position >= 0:
            start = offsets[rows[position]]
            is_equal = offsets[rows[position] + 1] - start == size
            if is_equal:
                for index in range(size):
                    is_equal &= data[start + index] == query_data[query_start + index]
            if is_equal:
                break
            position = position + 1 if position + 1 < len(keys) and keys[position + 1] == keys[position] else -1
        positions[query] = position


@dataclass(frozen=True)
class IdLookup:
    """The arrays of a written index."""

    slots: np.ndarray
    keys: np.ndarray
    rows: np.ndarray
    text: tuple[np.ndarray, np.ndarray] | None  # The offsets and bytes of the ids by row, unless all are integers.

    @classmethod
    def from_stages(cls, nodes: StageOutput, id_index: StageOutput) -> Self:
        """`id_index` is `nodes` or the index of a subgraph."""
        text = (nodes["text_offsets"], nodes["text"]) if "text" in nodes else None
        return cls(id_index["slots"], id_index["id_keys"], id_index["rows"], text)

    def find_positions(self, ids: pa.Array) -> np.ndarray:
        """The position of each id, or -1. Among integers, `7.0` finds 7."""
        keys, is_integer = classify_ids(ids)
        if self.text:
            positions = _look_up_keys(self.slots, self.keys, keys)
            match_text(positions, self.keys, self.rows, *self.text, *get_text_buffers(ids))
            return positions
        if is_integer.all():
            return self._find_integers(keys)
        values, is_float = parse_float_ids(ids)
        positions = self._find_integers(np.where(is_float, values, keys))
        positions[~(is_integer | is_float)] = -1
        return positions

    def _find_integers(self, values: np.ndarray) -> np.ndarray:
        """Consecutive keys need no hash table, whose probes miss the CPU's cache in a large graph."""
        if not len(self.keys) or int(self.keys[-1]) - int(self.keys[0]) != len(self.keys) - 1:
            return _look_up_keys(self.slots, self.keys, values)
        positions = (values - self.keys[0]).astype(np.int32)
        positions[(values < self.keys[0]) | (values > self.keys[-1])] = -1
        return positions


def require_index_memory(node_count: int, memory: int, origin: str) -> None:
    """Raise before an index of `node_count` ids exceeds `memory`. The whole job's estimate follows once it is built."""
    if node_count * _INDEX_BYTES_PER_NODE > max(memory - BASE_BYTES, _MIN_INDEX_BYTES):
        raise PathGCNError(
            f"{origin} has at least {node_count:,} nodes, which need about "
            f"{format_size(BASE_BYTES + node_count * _INDEX_BYTES_PER_NODE)}, but --memory is {format_size(memory)}. "
            "Raise --memory."
        )


def write_index(writer: StageWriter, keys: np.ndarray, rows: np.ndarray) -> None:
    """For each position its key and its row in the source, and the hash table from key to position."""
    writer.append("id_keys", keys)
    writer.append("rows", rows.astype(np.int32))
    writer.append("slots", _build_hash_table(keys))


def write_identity_index(writer: StageWriter, node_count: int) -> None:
    """The index of a source whose ids are its row numbers."""
    write_index(writer, np.arange(node_count), np.arange(node_count))


class IdIndexWriter:
    """Collects ids in the source's row order. `keys`, `rows` and `find_positions` read the written index.

    With `keeps_text`, the ids are text even if all are integers.
    """

    def __init__(self, writer: StageWriter, origin: str, memory: int, keeps_text: bool = False) -> None:
        self.writer, self.origin, self.memory = writer, origin, memory
        self.count = 0
        self.all_integers = not keeps_text
        self._keeps_text = keeps_text

    @property
    def keys(self) -> np.ndarray:
        return self.writer.read("id_keys")

    @property
    def rows(self) -> np.ndarray:
        return self.writer.read("rows")

    def find_positions(self, ids: pa.Array) -> np.ndarray:
        text = None if self.all_integers else (self.writer.read("text_offsets"), self.writer.read("text"))
        return IdLookup(self.writer.read("slots"), self.keys, self.rows, text).find_positions(ids)

    def reopen(self) -> None:
        """Undo `finish`, so that more ids can be added."""
        keys = np.empty_like(self.keys)
        keys[self.rows] = self.keys
        for name in ("id_keys", "rows", "slots"):
            self.writer.discard(name)
        if self.all_integers:
            self.count = 0
            self.add(pa.array(keys))
        else:
            self.writer.append("source_keys", keys)

    def add(self, ids: pa.Array) -> None:
        keys, all_integers = compute_keys(ids)
        self.count += len(keys)
        self.all_integers &= all_integers
        if self.count > MAX_NODES:
            raise PathGCNError(f"{self.origin} has more than {MAX_NODES:,} nodes, the most that a store holds.")
        offsets, data = get_text_buffers(ids)
        self.writer.append("source_keys", keys)
        self.writer.append_offsets("text_offsets", offsets)
        self.writer.append("text", data[offsets[0] : offsets[-1]])

    def finish(self) -> tuple[int, int] | None:
        """Write the index. If an id is repeated, return two rows that hold it instead."""
        require_index_memory(self.count, self.memory, self.origin)
        keys = self.writer.read("source_keys")
        if not (self.all_integers or self._keeps_text) and (integers := self._try_convert_float_ids()) is not None:
            keys, self.all_integers = integers, True
        rows = np.argsort(keys, kind="stable")
        keys = keys[rows]
        for low in np.flatnonzero(keys[1:] == keys[:-1]):
            high = np.searchsorted(keys, keys[low], "right")
            entries = sorted((self.get_id_text(row), row) for row in rows[low:high].tolist())
            for (text, row), (next_text, next_row) in itertools.pairwise(entries):
                if text == next_text:
                    return row, next_row
            rows[low:high] = [row for _, row in entries]
        write_index(self.writer, keys, rows)
        self.writer.discard("source_keys")
        if self.all_integers:
            self.writer.discard("text")
            self.writer.discard("text_offsets")
        return None

    def _try_convert_float_ids(self) -> np.ndarray | None:
        """The ids as integers, if each is an integer or a whole float and no two are equal as numbers."""
        text, blocks = create_text_array(self.writer.read("text_offsets"), self.writer.read("text")), []
        for block in iter_slices(len(text), 1024):
            (keys, is_integer), (values, is_float) = classify_ids(text[block]), parse_float_ids(text[block])
            if not (is_integer | is_float).all():
                return None
            blocks.append(np.where(is_float, values, keys))
        integers = np.concatenate(blocks)
        return integers if len(np.unique(integers)) == len(integers) else None

    def get_id_text(self, row: int) -> str:
        if "text" not in self.writer.layout:
            return str(self.keys[self.rows == row][0])
        start, stop = self.writer.read("text_offsets")[row : row + 2]
        return self.writer.read("text")[start:stop].tobytes().decode()


def read_original_ids(nodes: StageOutput, id_index: StageOutput, positions: np.ndarray) -> pa.Array:
    """The ids as the user wrote them."""
    if "text" not in nodes:
        return pa.array(id_index["id_keys"][positions])
    offsets, entries = select_rows(nodes["text_offsets"], id_index["rows"][positions])
    return create_text_array(offsets, nodes["text"][entries])


def write_id_column(writer: StageWriter, name: str, blocks: Iterable[pa.Array]) -> None:
    """Write ids as the int64 array `name` if all are integers, and otherwise as `NAME_offsets` and `NAME_text`."""
    all_integers = True
    for ids in blocks:
        keys, are_integers = compute_keys(ids)
        all_integers &= are_integers
        offsets, data = get_text_buffers(ids)
        writer.append(name, keys)
        writer.append_offsets(f"{name}_offsets", offsets)
        writer.append(f"{name}_text", data[offsets[0] : offsets[-1]])
    for unused_name in (f"{name}_offsets", f"{name}_text") if all_integers else (name,):
        writer.discard(unused_name)


def try_read_id_column(nodes: StageOutput, name: str, rows: np.ndarray) -> pa.Array | None:
    """Some rows of what `write_id_column` wrote, or None if it wrote no column `name`."""
    if f"{name}_text" in nodes:
        return create_text_array(*gather_rows(nodes[f"{name}_offsets"], nodes[f"{name}_text"], rows))
    return pa.array(nodes[name][rows]) if name in nodes else None
