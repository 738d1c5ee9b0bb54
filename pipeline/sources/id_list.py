"""Read a table that lists some of a store's nodes or graphs, as `predict --ids` takes."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.id_index import classify_ids, parse_float_ids
from pathgcn.pipeline.sources.inputs import Inputs
from pathgcn.pipeline.sources.qualified_ids import parse_graph_ids, qualify_ids
from pathgcn.pipeline.sources.tabular.multipart import list_part_files, read_parts
from pathgcn.pipeline.sources.tabular.node_rows import ID_NAME, normalize_name
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.table import Table, is_pandas_index
from pathgcn.pipeline.store.source_schema import SourceSchema, TableSchema

_GRAPH_NAME = r"graph(ids?|s)?"


class IdList(NamedTuple):
    ids: pa.Array  # Of the store's type. An id that cannot have that type is null.
    batches: list[RowBatch]  # The ids as the user wrote them.

    def raise_if_unknown(self, is_unknown: np.ndarray, level: str) -> None:
        message = f"the store has no {level} {{}}; the table has {is_unknown.sum():,} unknown id(s)."
        if is_unknown[0] and self.batches[0].unit == "line":
            message += " If this line is a header, name the column id and remove any title above it."
        start = 0
        for batch in self.batches:
            batch.raise_if_invalid(is_unknown[start : start + len(batch)], 0, "", message)
            start += len(batch)


def read_id_list(
    location: str, schema: SourceSchema | None, level: str, id_type: pa.DataType, is_qualified: bool
) -> IdList:
    """The ids of nodes or graphs, by `level`. With `is_qualified`, a node is named by its graph and its id."""
    if "://" not in location and not Path(location).exists():
        raise PathGCNError(f"--ids {location} does not exist.")
    with tempfile.TemporaryDirectory() as directory, Inputs(location, None, None).open_local(Path(directory)) as inputs:
        parts, tables = [Table.open(part) for part in list_part_files(inputs[0])], schema.tables if schema else []
        rows = read_id_batches(parts, f"--ids {location}", tables, level, pa.types.is_integer(id_type), is_qualified)
        batches = [dataclasses.replace(batch, origin=location) if "://" in location else batch for batch in rows]
    if not any(map(len, batches)):
        raise PathGCNError(f"--ids {location} lists no ids.")
    return IdList(pa.concat_arrays([convert_ids(batch.columns[0], id_type) for batch in batches]), batches)


def read_id_batches(
    parts: Sequence[Table],
    origin: str,
    schema: list[TableSchema],
    level: str,
    has_integer_ids: bool,
    is_qualified: bool,
) -> Iterator[RowBatch]:
    """Batches of one column. `schema` describes the tables of the source, whose column names are also accepted."""
    table = parts[0]
    graph_column = _find_column(table, [*_list_source_names(schema, "graph"), _GRAPH_NAME])
    id_column = _find_column(table, [*_list_source_names(schema, "id"), ID_NAME])
    if level == "graph" and graph_column is not None:
        id_column = graph_column
    has_header = True
    if id_column is None:
        candidates = [index for index, name in enumerate(table.names) if not is_pandas_index(name)]
        if len(candidates) != 1:
            raise PathGCNError(f"{origin} must have one column, or one named id. Its first row is {table.names[:20]}.")
        [id_column] = candidates
        is_integer = convert_ids(pa.array([table.names[id_column]]), pa.int64()).null_count == 0
        has_header = not table.is_text or len(table.names) > 1 or (has_integer_ids and not is_integer)
    if is_qualified and graph_column is None:
        raise PathGCNError(f"Node ids restart in each graph, so {origin} needs the columns graph and id.")
    for rows in read_parts(parts, has_header):
        ids = (parse_graph_ids if level == "graph" else RowBatch.parse_ids)(rows, id_column, table.names[id_column])
        if is_qualified and graph_column is not None:
            ids = qualify_ids(parse_graph_ids(rows, graph_column, table.names[graph_column]), ids)
        yield RowBatch(rows.origin, rows.unit, [ids], rows.row_numbers)


def _list_source_names(schema: list[TableSchema], role: str) -> list[str]:
    """Patterns for the names that the store's source gave to the columns of `role`."""
    columns = [column for table in schema for column in table.columns]
    names = [normalize_name(column.name) for column in columns if column.role == role]
    return [re.escape(name) for name in names if name and not name.isdecimal()]


def _find_column(table: Table, patterns: Sequence[str]) -> int | None:
    return next((index for pattern in patterns for index in table.match_columns(pattern)), None)


def convert_ids(ids: pa.Array, id_type: pa.DataType) -> pa.Array:
    """Among integer ids, `7.0` is 7."""
    if not pa.types.is_integer(id_type) or pa.types.is_integer(ids.type):
        return ids.cast(pa.int64() if pa.types.is_integer(id_type) else id_type)
    (keys, is_integer), (values, is_float) = classify_ids(ids), parse_float_ids(ids)
    return pa.array(np.where(is_float, values, keys), mask=~(is_integer | is_float))
