"""The feature columns of a node table: infer their types."""

import re

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CATEGORIES, PreprocessSettings
from pathgcn.pipeline.common.values import (
    BINARY_NUMBERS,
    MISSING_PATTERN,
    CategoryIndex,
    canonicalize_value,
    cast_to_text,
    select_boolean_numbers,
)
from pathgcn.pipeline.sources.hashing import HASH_WIDTH, WordProfile
from pathgcn.pipeline.sources.schema import create_feature_column, describe_feature_column
from pathgcn.pipeline.sources.tabular.cell_parser import CellParser
from pathgcn.pipeline.sources.tabular.cells import ColumnProfile, is_text_type, parse_lists
from pathgcn.pipeline.sources.tabular.dates import DateFormat, DateProfile
from pathgcn.pipeline.sources.tabular.leaks import is_row_counter
from pathgcn.pipeline.sources.tabular.node_rows import split_typed_name
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.vector_cells import VectorProfile, split_vectors
from pathgcn.pipeline.store.source_schema import ColumnSchema

_MIN_TEXT_WORDS = 3  # In the mean cell. Names of people have fewer.
_MAX_PHRASE_CATEGORIES = 1000  # More distinct phrases than this are free text, even if they repeat.
_MAX_BOOLEAN_SPELLINGS = 32


class FeatureParser(CellParser):
    """One column. Call `update` for every batch, then `fit`, then `parse_dense` or `parse_sparse` for every batch."""

    def __init__(
        self, index: int, name: str, delimiter: str | None, forced_type: str | None, settings: PreprocessSettings
    ) -> None:
        super().__init__(index, name)
        self.forced_type = forced_type
        self.profile = ColumnProfile(name, delimiter)
        self.ignore_reason = ""  # Why `column` is None.
        self._is_float16 = settings.float16
        declared_type = split_typed_name(name)[1]
        self._is_declared_tags = declared_type in ("string[]", "char[]", "boolean[]")
        if declared_type.endswith("[]") and not self._is_declared_tags:
            self.forced_type = forced_type or "vector"
        self._is_declared_text = declared_type in ("string", "char")
        self._vector_profile = VectorProfile(name, is_rejected=self.forced_type is not None)
        self._tags: set[str] = set()
        self._word_profile = WordProfile()
        self._date_profile = DateProfile(name, settings.date_order, is_forced=forced_type == "date")

    def update(self, rows: RowBatch) -> None:
        if self.forced_type == "text":
            return
        values, profile = rows.columns[self.index], self.profile
        is_text = is_text_type(values.type)
        profile.update(rows, self.index, collect_values=is_text or self.forced_type == "categorical")
        self._vector_profile.update(rows, self.index)
        if self.forced_type in (None, "numeric", "date"):
            self._date_profile.update(rows, self.index)
        if profile.kind == "list" or self._is_declared_tags or self.forced_type == "vector":
            self._profile_lists(rows)
        elif is_text and self.forced_type is None and (profile.word_count or self._is_declared_text):
            self._word_profile.update(values)

    def _split_cells(self, rows: RowBatch) -> pa.Array:
        has_lists = self.profile.kind == "list" or self._is_declared_tags
        return (parse_lists if has_lists else split_vectors)(rows.columns[self.index])

    def _profile_lists(self, rows: RowBatch) -> None:
        """Lists of numbers are vectors. Lists of text, and those named by --categorical, are sets of categories."""
        lists = self._split_cells(rows)
        items = lists.flatten()
        if self.is_scalar and len(items):
            item_profile = ColumnProfile(self.name, None)
            item_profile.update(RowBatch(rows.origin, rows.unit, [items[:1000]], np.resize(rows.row_numbers, 1000)), 0)
            has_tags = item_profile.kind == "text" or self._is_declared_tags or self.forced_type == "categorical"
            if has_tags and self.forced_type != "vector":
                self._has_tags = True
            else:
                self._vector_width = pc.max(pc.list_value_length(lists)).as_py()
        if self._has_tags and len(self._tags) <= MAX_CATEGORIES:
            self._tags.update(pc.unique(cast_to_text(items)).to_pylist())

    def fit(self, origin: str) -> None:
        """Set `column`, or else `ignore_reason`."""
        profile, name, forced_type = self.profile, self.name.casefold(), self.forced_type
        if date_format := self._date_profile.infer_format(", or name the column in --categorical or --ignore"):
            self._fit_dates(date_format, origin)
            return
        if self._vector_profile.is_vector(profile.delimiter):
            self._vector_width = self._vector_profile.width
        if self.is_scalar and forced_type in (None, "numeric") and not self._is_declared_text:
            self._boolean_numbers = _find_boolean_numbers(profile.distinct_values) if profile.word_count else None
        is_number = profile.kind == "number" and self.is_scalar and not self._is_declared_text
        if self._vector_width or self._boolean_numbers:
            self.column = create_feature_column(name, "vector", self._vector_width or 1)
        elif forced_type == "numeric" or (is_number and forced_type is None):
            profile.require_numbers(", or name the column in --categorical, --vector or --ignore")
            if forced_type is None and is_row_counter(profile):
                self.ignore_reason = "counts rows; --numeric keeps it"
            else:
                self.column = create_feature_column(name, "vector", 1)
        elif forced_type == "text" or self._holds_free_text():
            self.column = create_feature_column(name, "text", HASH_WIDTH, "sparse")
        else:
            self._fit_categories()

    def _fit_dates(self, date_format: DateFormat, origin: str) -> None:
        self._date_format, name = date_format, self.name.casefold()
        if date_format.kind == "duration":
            self.column = create_feature_column(name, "vector", 1)
            return
        if self._is_float16:
            raise PathGCNError(
                f"{origin}, column {self.name!r} holds {date_format.kind}s, which float16 cannot represent. Leave out "
                "--float16, or name the column in --ignore."
            )
        self.column = create_feature_column(name, date_format.kind, 2 if date_format.kind == "date" else 1)

    def _holds_free_text(self) -> bool:
        words = self._word_profile
        if not self.is_scalar or words.word_count < _MIN_TEXT_WORDS * words.filled_count:
            return False
        count = words.estimate_distinct_count()
        return count > _MAX_PHRASE_CATEGORIES or (count >= 8 and count > words.filled_count / 2)

    def _fit_categories(self) -> None:
        values, name = self._tags if self._has_tags else self.profile.distinct_values, self.name.casefold()
        is_hashed = len(values) > MAX_CATEGORIES
        categories = [] if is_hashed else sorted(set(map(canonicalize_value, values)) - {""})
        count, row_count = float(len(categories)), self.profile.row_count
        if is_hashed:
            count, row_count = self._word_profile.estimate_distinct_count(), self._word_profile.filled_count
        is_mostly_unique = count == row_count >= 8 or count > max(row_count / 2, 50)
        if not (categories or is_hashed):
            self.ignore_reason = "empty"
        elif is_mostly_unique and self.forced_type != "categorical" and not self._has_tags:
            self.ignore_reason = "almost no repeats; --categorical or --text keeps it"
        elif is_hashed:
            self.column = create_feature_column(name, "hashed", HASH_WIDTH, "sparse")
        else:
            self.column = create_feature_column(name, "category", len(categories), "sparse", categories)
            self._category_index = CategoryIndex(categories)

    def describe(self) -> ColumnSchema:
        assert self.column is not None
        schema = msgspec.structs.replace(
            describe_feature_column(self.column, self.name),
            date_order=self._date_profile.get_settled_order(self._date_format),
            has_lists=not self.is_scalar,
        )
        if self._date_format:
            return msgspec.structs.replace(schema, type=self._date_format.kind)
        if self._boolean_numbers:
            return msgspec.structs.replace(schema, type="boolean")
        if schema.type == "number" and (missing_count := self.profile.row_count - self.profile.number_count):
            return msgspec.structs.replace(schema, detail=f"{missing_count:,} missing")
        return schema


def _find_boolean_numbers(values: set[str]) -> dict[str, float] | None:
    """The number for each lower-case spelling, or None unless all of `values` are booleans or missing."""
    if len(values) > _MAX_BOOLEAN_SPELLINGS:
        return None
    numbers = select_boolean_numbers(values) | BINARY_NUMBERS
    return numbers if all(value.lower() in numbers or re.match(MISSING_PATTERN, value) for value in values) else None
