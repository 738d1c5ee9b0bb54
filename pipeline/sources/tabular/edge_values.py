"""Read the columns of an edge table other than its ends."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from pathgcn.pipeline.sources.edge_columns import EdgeColumn
from pathgcn.pipeline.sources.features import is_finite_float32
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.cells import convert_special_types, parse_numbers
from pathgcn.pipeline.sources.tabular.dates import SECONDS_PER_DAY, parse_dates
from pathgcn.pipeline.sources.tabular.edge_rows import EdgeBatch, read_edge_batches
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

VALUE_TYPES: dict[str, np.dtype] = {
    "number": np.dtype(np.float32),
    "date": np.dtype(np.float64),
    "category": np.dtype(np.int16),
}


def list_other_columns(piece: EdgePiece) -> list[tuple[int, str]]:
    """The index and name of each column but the ends and the graph."""
    return [
        (index, name if piece.has_header else f"column {index + 1}")
        for index, name in enumerate(piece.table.names)
        if index not in (*piece.columns[:2], piece.graph_column)
    ]


def read_edge_cells(
    piece: EdgePiece, names: Collection[str], text_names: Collection[str] = ()
) -> Iterator[tuple[EdgeBatch, dict[str, RowBatch]]]:
    """Each batch, and a batch of one column for each of the case-folded `names` that the piece has.

    Text that spells durations stays text in the columns `text_names`.
    """
    indices = {name.casefold(): index for index, name in list_other_columns(piece) if name.casefold() in names}
    for batch in read_edge_batches(piece, list(indices.values())):
        arrays = batch.rows.columns[len(batch.rows.columns) - len(indices) :]
        cells = {
            name: dataclasses.replace(batch.rows, columns=[convert_special_types(values, name in text_names)])
            for name, values in zip(indices, arrays, strict=True)
        }
        yield batch, cells


def _parse_cells(column: EdgeColumn, cells: RowBatch) -> np.ndarray:
    if column.kind == "category":
        return np.maximum(column.category_index.find_codes(cells.columns[0]), -1)
    if column.date_format:
        seconds = parse_dates(cells, 0, column.name, column.date_format)
        return seconds / SECONDS_PER_DAY if column.kind == "date" else seconds
    numbers = parse_numbers(cells, 0, column.name)
    numbers = np.where(np.isinf(numbers), np.nan, numbers)
    message = "{} is too large for a feature. Correct it, or leave the column out with --ignore."
    cells.raise_if_invalid(~is_finite_float32(numbers) & ~np.isnan(numbers), 0, column.name, message)
    return numbers


def read_edge_values(piece: EdgePiece, columns: list[EdgeColumn]) -> Iterator[tuple[EdgeBatch, Iterator[np.ndarray]]]:
    """Each batch, and the values of each of `columns` as its `VALUE_TYPES` entry.

    Dates are days since 1970, and times and durations are seconds. A missing value is NaN, or the category -1.
    """

    def parse_columns(cells: dict[str, RowBatch], row_count: int) -> Iterator[np.ndarray]:
        for column in columns:
            if column.name in cells:
                yield _parse_cells(column, cells[column.name]).astype(VALUE_TYPES[column.kind])
            else:
                yield np.full(row_count, -1 if column.kind == "category" else np.nan, VALUE_TYPES[column.kind])

    text_names = {column.name for column in columns if column.keeps_text}
    for batch, cells in read_edge_cells(piece, {column.name for column in columns}, text_names):
        yield batch, parse_columns(cells, len(batch.rows))
