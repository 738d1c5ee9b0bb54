"""Parse the cells of new data as a model's columns, and refuse those that cannot mean what they meant in training."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.values import (
    BINARY_NUMBERS,
    BOOLEAN_NUMBERS,
    EMPTY_CODE,
    UNSEEN_CODE,
    CategoryIndex,
    format_names,
)
from pathgcn.pipeline.sources.edge_columns import EDGE_COLUMN_PREFIX, EdgeColumn
from pathgcn.pipeline.sources.tabular.cell_parser import CellParser
from pathgcn.pipeline.sources.tabular.cells import (
    has_duration_text,
    is_number_text,
    is_number_type,
    is_scalar_type,
    is_text_type,
    require_certain_decimal_mark,
)
from pathgcn.pipeline.sources.tabular.dates import DateFormat
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.pipeline.store.source_schema import ColumnSchema


def find_date_format(type_name: str, order: str | None) -> DateFormat | None:
    match type_name:
        case "date" | "time" | "duration":
            return DateFormat(type_name, order or "")
    return None


@dataclass
class _CategoryCounts:
    origin: str
    categories: list[str]
    unseen_count: int = 0
    filled_count: int = 0


@dataclass
class UnseenValues:
    """Counts the categories that training never saw. A column with fewer than `min_count` values is not judged."""

    allowed_node_columns: set[str]
    allowed_edge_columns: set[str]
    min_count: int
    _counts: dict[str, _CategoryCounts] = field(default_factory=dict)

    def add_codes(self, name: str, categories: list[str], values: pa.Array, codes: np.ndarray, origin: str) -> None:
        """`codes` are those of `values` among `categories`. `name` is as --allow-unseen takes it."""
        is_unseen = codes == UNSEEN_CODE
        if is_number_type(values.type) and is_unseen.any():
            _require_plain_spellings(name, categories, values.filter(is_unseen), origin)
        counts = self._counts.setdefault(name, _CategoryCounts(origin, categories))
        counts.unseen_count += int(is_unseen.sum())
        counts.filled_count += int((codes != EMPTY_CODE).sum())

    def add_edge_cells(self, column: EdgeColumn, cells: RowBatch) -> None:
        values = cells.columns[0]
        codes = column.category_index.find_codes(values)
        self.add_codes(EDGE_COLUMN_PREFIX + column.name, column.categories, values, codes, cells.origin)

    def require_mostly_seen(self) -> None:
        allowed_names = self.allowed_node_columns | {EDGE_COLUMN_PREFIX + name for name in self.allowed_edge_columns}
        for name, counts in self._counts.items():
            is_judged = counts.filled_count >= self.min_count and name not in allowed_names
            if is_judged and 2 * counts.unseen_count > counts.filled_count:
                raise create_unseen_error(
                    name, counts.unseen_count, counts.filled_count, counts.origin, counts.categories
                )


def create_unseen_error(name: str, unseen_count: int, total_count: int, origin: str, known: list[str]) -> PathGCNError:
    return PathGCNError(
        f"{unseen_count:,} of the {total_count:,} values of {name!r} in {origin} are categories that training never "
        f"saw; it saw {format_names(known)}. Spell them as in training or, to count them as no category, add "
        f"--allow-unseen {name}."
    )


def _require_plain_spellings(name: str, categories: list[str], unseen_numbers: pa.Array, origin: str) -> None:
    """A reader that infers types, as pandas does, turns the category `007` into the number 7."""
    numbers = set(pc.unique(unseen_numbers).cast(pa.float64(), safe=False).to_pylist())
    for category in categories:
        if is_number_text(category) and "," not in category and float(category) in numbers:
            raise PathGCNError(
                f"The model reads {name!r} as categories, but {origin} holds it as numbers, and {float(category):g} "
                f"may or may not be the category {category!r}. Give the column as text."
            )


def require_scalar_cells(rows: RowBatch, index: int, name: str, is_number: bool, delimiter: str | None) -> None:
    data_type = rows.columns[index].type
    if not is_scalar_type(data_type) or (is_number and pa.types.is_temporal(data_type)):
        expected = "number" if is_number else "value"
        raise PathGCNError(
            f"{rows.origin}, column {name!r} has the type {data_type}, but the model reads one {expected} in each "
            "cell. Give it the type that it had in training."
        )
    if is_number:
        require_certain_decimal_mark(rows, index, name, delimiter)


class SchemaParser(CellParser):
    """Reads a column as the model's `column`. `description` is that of the training table's column."""

    column: FeatureColumn

    def __init__(self, column: FeatureColumn, description: ColumnSchema, date_order: str | None) -> None:
        super().__init__(-1, description.name)
        self.column, categories = column, column.categories or []
        self.keeps_text = column.kind in ("text", "hashed") or has_duration_text(categories)
        self._category_index = CategoryIndex(categories)
        self._has_bracketed_category = any(category.startswith("[") for category in categories)
        self._delimiter: str | None = None
        self._unseen: UnseenValues | None = None
        self._origin = ""
        if column.block == "sparse":
            self._has_tags = description.has_lists
        elif column.kind == "vector" and (column.width > 1 or description.has_lists):
            self._vector_width = column.width
        elif description.type == "boolean":
            self._boolean_numbers = BOOLEAN_NUMBERS | BINARY_NUMBERS
        else:
            type_name = description.type if column.kind == "vector" else column.kind
            self._date_format = find_date_format(type_name, description.date_order or date_order)

    def bind(self, index: int, delimiter: str | None, unseen: UnseenValues) -> Self:
        """A copy that reads the column `index` of one table, and reports its categories to `unseen`."""
        parser = copy.copy(self)
        parser.index, parser._delimiter, parser._unseen = index, delimiter, unseen
        return parser

    def parse_scalars(self, rows: RowBatch) -> np.ndarray:
        is_number = not (self._date_format or self._boolean_numbers)
        require_scalar_cells(rows, self.index, self.name, is_number, self._delimiter)
        return super().parse_scalars(rows)

    def parse_dense(self, rows: RowBatch) -> np.ndarray:
        with self._translate_errors(rows):
            return super().parse_dense(rows)

    def parse_sparse(self, rows: RowBatch) -> sp.csr_array:
        self._origin = rows.origin
        self._has_tags = self._has_tags or self._holds_lists(rows.columns[self.index])
        with self._translate_errors(rows):
            return super().parse_sparse(rows)

    def _holds_lists(self, values: pa.Array) -> bool:
        """Earlier stores do not record whether a cell was a set of categories."""
        if self.column.kind == "category" and is_text_type(values.type) and not self._has_bracketed_category:
            return bool(pc.any(pc.starts_with(values, "[")).as_py())
        return bool(pa.types.is_nested(values.type))

    def encode_categories(self, values: pa.Array) -> np.ndarray:
        codes = super().encode_categories(values)
        if self._unseen and self.column.categories:
            self._unseen.add_codes(self.column.name, self.column.categories, values, codes, self._origin)
        return codes

    @contextlib.contextmanager
    def _translate_errors(self, rows: RowBatch) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise PathGCNError(
                f"{rows.origin}, column {self.name!r} has the type {rows.columns[self.index].type}, which cannot be "
                f"read as the model's {self.column.kind} column: {error}. Give it the type that it had in training."
            ) from error
