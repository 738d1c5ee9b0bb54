"""Index the nodes that edges name."""

import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices
from pathgcn.pipeline.sources.id_index import (
    IdIndexWriter,
    classify_ids,
    create_text_array,
    get_text_buffers,
    match_text,
    parse_float_ids,
    require_index_memory,
)
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_rows import read_edge_batches

_OFFSETS, _TEXT = "edge_id_offsets", "edge_id_text"
_ROUNDED_NUMBER = r"^\d\.\d{1,5}E\+[1-9]\d$"  # What a spreadsheet leaves of a long integer.
# A missing value, or an integer with thousands separators or digits of another script.
_DAMAGED_INTEGER = (
    r"(?i)^(nan?|n/a|#n/a|null|none|-|\?|-?inf|\d{1,3}([.,'\x{a0}\x{202f} ]\d{3})+|[\x{ff10}-\x{ff19}]+)$"
)
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_LIST_AS_NODES = "list them in a --nodes table"


def search_sorted(values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The insertion point of each query in the sorted `values`, and whether it is among them."""
    points = np.searchsorted(values, queries)
    if not len(values):
        return points, np.zeros(len(queries), bool)
    return points, values[np.minimum(points, len(values) - 1)] == queries


def merge_sorted(values: np.ndarray, additions: np.ndarray) -> np.ndarray:
    """The union of the sorted, distinct `values` and any `additions`."""
    additions = np.sort(additions)
    additions = additions[np.diff(additions, prepend=~additions[:1]) != 0]
    points, is_known = search_sorted(values, additions)
    return values if is_known.all() else np.insert(values, points[~is_known], additions[~is_known])


class _DistinctIds:
    """A set of ids. Keys stay in memory, and text goes to the scratch disk."""

    def __init__(self, writer: StageWriter) -> None:
        self._writer = writer
        self.integers = np.empty(0, np.int64)  # Sorted.
        self._text_keys = np.empty(0, np.int64)  # Sorted.
        self._text_rows = np.empty(0, np.int32)  # The row in `text` of each key.
        self._append_text(pa.array([], pa.large_string()))

    def __len__(self) -> int:
        return len(self.integers) + len(self._text_keys)

    @property
    def text(self) -> pa.Array:
        """The ids that are not integers."""
        return create_text_array(self._writer.read(_OFFSETS), self._writer.read(_TEXT))

    def _append_text(self, ids: pa.Array) -> None:
        offsets, data = get_text_buffers(ids)
        self._writer.append_offsets(_OFFSETS, offsets)
        self._writer.append(_TEXT, data[offsets[0] : offsets[-1]])

    def add(self, ids: pa.Array) -> np.ndarray:
        """Returns which of `ids` are integers."""
        keys, is_integer = classify_ids(ids)
        self.integers = merge_sorted(self.integers, keys[is_integer])
        if not is_integer.all():
            self._add_text(pc.unique(ids.filter(~is_integer) if is_integer.any() else ids))
        return is_integer

    def _add_text(self, ids: pa.Array) -> None:
        keys = classify_ids(ids)[0]
        order = np.argsort(keys)
        ids, keys = ids.take(order), keys[order]
        points, has_key = search_sorted(self._text_keys, keys)
        positions = np.where(has_key, points, -1).astype(np.int32)
        known_text = self._writer.read(_OFFSETS), self._writer.read(_TEXT)
        match_text(positions, self._text_keys, self._text_rows, *known_text, *get_text_buffers(ids))
        if (is_new := positions < 0).any():
            new_rows = len(self._text_rows) + np.arange(is_new.sum())
            self._text_keys = np.insert(self._text_keys, points[is_new], keys[is_new])
            self._text_rows = np.insert(self._text_rows, points[is_new], new_rows)
            self._append_text(ids.filter(is_new))


def _reject_malformed_integers(text: pa.Array, has_integers: bool, origin: str) -> None:
    """`text` holds the ids that are not whole numbers."""
    if len(rounded := text.filter(pc.match_substring_regex(text, _ROUNDED_NUMBER))):
        raise PathGCNError(
            f"{origin}: the id {rounded[0]} was rounded by a spreadsheet, which merges nodes. Export the ids as text."
        )
    if has_integers and len(text) and pc.all(pc.match_substring_regex(text, _DAMAGED_INTEGER)).as_py():
        raise PathGCNError(
            f"{origin}: the id {text[0].as_py()!r} is a missing value or a formatted number among integer ids. Correct "
            f"or remove such rows or, if they name nodes, {_LIST_AS_NODES}."
        )


def _reject_equivalent_text(text: pa.Array, id_index: IdIndexWriter, origin: str) -> None:
    """Raise if the finished `id_index` has one of the ids `text` in two Unicode normalization forms."""
    non_ascii = text.filter(pc.invert(pc.string_is_ascii(text)))
    for block in iter_slices(len(non_ascii), 256):
        ids = non_ascii[block].to_pylist()
        others = [other for name in ids for form in _FORMS if (other := unicodedata.normalize(form, name)) != name]
        if others and (is_known := id_index.find_positions(pa.array(others)) >= 0).any():
            raise PathGCNError(
                f"{origin}: the id {others[is_known.argmax()]!r} is written in two Unicode forms, NFC and NFD. Write "
                f"them alike or, if they are different nodes, {_LIST_AS_NODES}."
            )


def _write_ids(id_index: IdIndexWriter, pieces: list[EdgePiece], origin: str, is_finished: bool) -> int:
    """Add the ids of `pieces` that `id_index` lacks, finish it, and return their count."""
    distinct = _DistinctIds(id_index.writer)
    has_mixed_column = False  # Whether one column holds both integers and other ids.
    for piece in pieces:
        forms: list[set[bool]] = [set(), set()]
        for batch in read_edge_batches(piece):
            for ids, column_forms in zip((batch.source, batch.target), forms, strict=True):
                if len(ids := ids.filter(id_index.find_positions(ids) < 0) if is_finished else ids):
                    is_integer = distinct.add(ids)
                    require_index_memory(id_index.count + len(distinct), id_index.memory, origin)
                    column_forms |= {bool(is_integer.any()), bool(is_integer.all())}
        has_mixed_column |= max(map(len, forms)) > 1
    integers, text = distinct.integers, distinct.text
    values, is_float = parse_float_ids(text)
    has_integers = id_index.all_integers and bool(is_finished or len(integers) or is_float.any())
    _reject_malformed_integers(text.filter(~is_float), has_integers, origin)
    # pandas saves a whole column as floats if it once had a missing value.
    if is_float.all() and id_index.all_integers and not has_mixed_column:
        integers, text = merge_sorted(integers, values), text[:0]
    elif (is_conflict := is_float & search_sorted(integers, values)[1]).any():
        row = int(is_conflict.argmax())
        raise PathGCNError(
            f"{origin} has both the ids {values[row]} and {text[row]}. Write them alike or, if they are different "
            f"nodes, {_LIST_AS_NODES}."
        )
    if count := len(integers) + len(text):
        if is_finished:
            id_index.reopen()
        for ids in (pa.array(integers), text):
            for block in iter_slices(len(ids), 32):
                id_index.add(ids[block])
        id_index.finish()
        _reject_equivalent_text(text, id_index, origin)
    id_index.writer.discard(_OFFSETS)
    id_index.writer.discard(_TEXT)
    return count


def index_edge_ids(
    writer: StageWriter, pieces: list[EdgePiece], origin: str, memory: int, keeps_text: bool = False
) -> IdIndexWriter:
    """The index of a graph whose nodes are those that its edges name."""
    id_index = IdIndexWriter(writer, origin, memory, keeps_text)
    if not _write_ids(id_index, pieces, origin, is_finished=False):
        raise PathGCNError(f"{origin} is empty: it has no edges. Export it again, or list the nodes with --nodes.")
    return id_index


def add_edge_ids(id_index: IdIndexWriter, pieces: list[EdgePiece], origin: str) -> int:
    """Extend the finished `id_index` with rows for the ids that only edges name. Returns their count."""
    return _write_ids(id_index, pieces, origin, is_finished=True)
