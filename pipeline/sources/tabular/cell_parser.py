"""Parse the cells of a node table's feature column whose type is known."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.values import MISSING_PATTERN, CategoryIndex, cast_to_text
from pathgcn.pipeline.sources.features import (
    append_sparse_features,
    encode_one_hot,
    is_finite_float32,
    stack_sparse_blocks,
)
from pathgcn.pipeline.sources.hashing import count_terms, hash_categories
from pathgcn.pipeline.sources.tabular.cells import match_pattern, parse_lists, parse_numbers
from pathgcn.pipeline.sources.tabular.dates import SECONDS_PER_DAY, DateFormat, parse_dates
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.vector_cells import split_vectors
from pathgcn.pipeline.store.manifest import FeatureColumn


class CellParser:
    """Converts the column `index` of each batch to `column`. A subclass sets the attributes that give its type."""

    def __init__(self, index: int, name: str) -> None:
        self.index, self.name = index, name
        self.column: FeatureColumn | None = None
        self._has_tags = False  # Whether each cell is a list of categories.
        self._vector_width = 0  # For several numbers in a cell.
        self._date_format: DateFormat | None = None
        self._boolean_numbers: dict[str, float] | None = None  # By lower-case spelling.
        self._category_index = CategoryIndex([])

    @property
    def is_scalar(self) -> bool:
        """Whether each cell holds one value."""
        return not (self._has_tags or self._vector_width)

    def _split_cells(self, rows: RowBatch) -> pa.Array:
        values = rows.columns[self.index]
        return (parse_lists if self._has_tags or pa.types.is_nested(values.type) else split_vectors)(values)

    def parse_scalars(self, rows: RowBatch) -> np.ndarray:
        """For a dense column that `is_scalar`: a float64 for each cell, or NaN. Dates and times are in seconds."""
        if self._date_format:
            return parse_dates(rows, self.index, self.name, self._date_format)
        if numbers := self._boolean_numbers:
            words = pc.utf8_lower(cast_to_text(rows.columns[self.index]))
            codes = np.asarray(pc.index_in(words, pa.array(list(numbers))).fill_null(-1))
            if (codes < 0).any():
                is_invalid = (codes < 0) & ~match_pattern(words, MISSING_PATTERN)
                rows.raise_if_invalid(is_invalid, self.index, self.name, "{} is neither true nor false. Correct it.")
            return np.array([*numbers.values(), np.nan])[codes]
        return parse_numbers(rows, self.index, self.name)

    def _parse_vectors(self, rows: RowBatch) -> np.ndarray:
        lists, width = self._split_cells(rows), self._vector_width
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        is_present = np.asarray(lists.is_valid())
        message = f"{{}} does not have {width} numbers. For lists of tags, use --categorical."
        rows.raise_if_invalid(is_present & (lengths != width), self.index, self.name, message)
        items = RowBatch(rows.origin, rows.unit, [lists.flatten()], np.repeat(rows.row_numbers, lengths))
        values = np.full((len(rows), width), np.nan)
        values[is_present] = parse_numbers(items, 0, self.name).reshape(-1, width)
        return values

    def parse_dense(self, rows: RowBatch) -> np.ndarray:
        """NaN where a value is missing or infinite."""
        assert self.column is not None
        values = self._parse_vectors(rows) if self._vector_width else self.parse_scalars(rows)[:, None]
        if self.column.kind == "date":  # One float32 of seconds would be exact only to two minutes.
            days = np.floor(values / SECONDS_PER_DAY)
            values = np.hstack([days, np.round(values - days * SECONDS_PER_DAY, 3)])
        if (is_usable := is_finite_float32(values)).all():
            return values
        message = "the feature {} is too large for float32. Rescale the column, or leave it out with --ignore."
        rows.raise_if_invalid((np.isfinite(values) & ~is_usable).any(1), self.index, self.name, message)
        return np.where(is_usable, values, np.nan)

    def encode_categories(self, values: pa.Array) -> np.ndarray:
        """The index of each value's category, or a negative code for an empty cell or another category."""
        assert self.column is not None
        if self.column.kind == "hashed":
            return hash_categories(values)
        return self._category_index.find_codes(values)

    def parse_sparse(self, rows: RowBatch) -> sp.csr_array:
        assert self.column is not None
        if self.column.kind == "text":
            return count_terms(_join_lists(rows, self.index, self.name))
        if not self._has_tags:
            return encode_one_hot(self.encode_categories(rows.columns[self.index]), self.column.width)
        lists = self._split_cells(rows)
        row_index = np.repeat(np.arange(len(rows)), np.asarray(pc.list_value_length(lists).fill_null(0)))
        codes = self.encode_categories(lists.flatten())
        entries = np.ones(int((codes >= 0).sum()), np.float32), (row_index[codes >= 0], codes[codes >= 0])
        return sp.csr_array(entries, shape=(len(rows), self.column.width))


def append_features(
    writer: StageWriter,
    parsers: Sequence[CellParser],
    rows: RowBatch,
    extra_features: sp.csr_array | None,
    first_row: int,
) -> None:
    """Write the features of `rows`, and as their last sparse columns the rows of `extra_features` from `first_row`."""
    dense_blocks, sparse_blocks = [], []
    for parser in parsers:
        if parser.column and parser.column.block == "dense":
            dense_blocks.append(parser.parse_dense(rows))
        elif parser.column:
            sparse_blocks.append(parser.parse_sparse(rows))
    if dense_blocks:
        writer.append("x_dense", np.hstack(dense_blocks, dtype=np.float32))
    if extra_features is not None:
        sparse_blocks.append(extra_features[first_row : first_row + len(rows)])
    if sparse_blocks:
        append_sparse_features(writer, stack_sparse_blocks(sparse_blocks))


def _join_lists(rows: RowBatch, index: int, name: str) -> pa.Array:
    """A column for --text as one value in each cell."""
    values = rows.columns[index]
    try:
        if pa.types.is_nested(values.type):
            return pc.binary_join(values.cast(pa.list_(pa.string())), " ")
        return cast_to_text(values)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        location = rows.format_location(0, name)
        raise PathGCNError(f"{location}: {values.type} is not text. Leave it out with --ignore.") from None
