"""Split an edge table into the pieces that tasks read, and parse their rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pathgcn.pipeline.sources.features import is_finite_float32
from pathgcn.pipeline.sources.qualified_ids import parse_graph_ids, qualify_ids
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.cells import ColumnProfile, parse_numbers
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.table import Table, is_integer

_PIECE_EDGES = 8_000_000


class EdgeBatch(NamedTuple):
    source: pa.Array
    target: pa.Array
    weights: np.ndarray | None
    rows: RowBatch


def split_into_pieces(
    table: Table, columns: list[int], has_header: bool, origin: str | None = None, graph_column: int | None = None
) -> list[EdgePiece]:
    """A Parquet file is split between row groups. Any other file is one piece."""
    if not table.is_parquet:
        return [EdgePiece(table, columns, has_header, None, table.row_count, origin, graph_column)]
    metadata = pq.read_metadata(table.path)
    pieces, first_group, row_count = [], 0, 0
    for group in range(metadata.num_row_groups):
        row_count += metadata.row_group(group).num_rows
        if row_count >= _PIECE_EDGES or group + 1 == metadata.num_row_groups:
            row_groups = first_group, group + 1
            pieces.append(EdgePiece(table, columns, has_header, row_groups, row_count, origin, graph_column))
            first_group, row_count = group + 1, 0
    return pieces


def _parse_weights(rows: RowBatch, index: int, name: str) -> np.ndarray:
    weights = parse_numbers(rows, index, name)
    rows.raise_if_invalid(~is_finite_float32(weights), index, name, "the weight {} is not a finite number. Correct it.")
    message = "the weight {} is negative. Use a weight of 0 or more, or pass --weight-column none."
    rows.raise_if_invalid(weights < 0, index, name, message)
    # The lower bound keeps a positive weight from rounding to 0 in float32.
    return np.where(weights > 0, np.maximum(weights, 1e-37), 0).astype(np.float32)


def read_edge_batches(piece: EdgePiece, extra_columns: Sequence[int] = ()) -> Iterator[EdgeBatch]:
    """A piece with one column has it as both the source and the target. `extra_columns` are the last of the `rows`."""
    table, columns = piece.table, piece.columns * 2 if len(piece.columns) == 1 else piece.columns
    names = [table.names[index] if piece.has_header else str(index + 1) for index in columns]
    weight_profile = ColumnProfile(names[-1], table.delimiter)
    graph_columns = [] if piece.graph_column is None else [piece.graph_column]
    for rows in table.read([*columns, *graph_columns, *extra_columns], piece.has_header, piece.row_groups):
        if piece.origin is not None:
            rows = dataclasses.replace(rows, origin=piece.origin, unit="edge", row_numbers=rows.row_numbers - 1)
        elif table.is_text and piece.has_header and not is_integer(names[0]):
            is_header = pc.and_(pc.equal(rows.columns[0], names[0]), pc.equal(rows.columns[1], names[1]))
            rows.raise_if_invalid(is_header, 0, names[0], "the header is repeated here. Remove the line.")
        weights = None
        if len(names) == 3:
            weight_profile.update(rows, 2)
            weights = _parse_weights(rows, 2, names[2])
        source, target = rows.parse_ids(0, names[0]), rows.parse_ids(1, names[1])
        if graph_columns:
            graph_ids = parse_graph_ids(rows, len(columns), table.names[graph_columns[0]])
            source, target = qualify_ids(graph_ids, source), qualify_ids(graph_ids, target)
        yield EdgeBatch(source, target, weights, rows)
    weight_profile.require_numbers("")
