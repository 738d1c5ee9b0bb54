"""Stage the edge attributes of a graph that is read whole, such as PyG's `edge_attr`, as an edge table."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices
from pathgcn.pipeline.common.settings import MAX_CATEGORIES, MAX_EDGE_COLUMNS
from pathgcn.pipeline.common.values import canonicalize_value
from pathgcn.pipeline.sources.edge_columns import WIDTH_LIMIT_REASON, EdgeColumn, describe_edge_column
from pathgcn.pipeline.sources.schema import EdgeFeatures
from pathgcn.pipeline.sources.tabular.edge_rows import split_into_pieces
from pathgcn.pipeline.sources.tabular.table import Table
from pathgcn.pipeline.store.source_schema import ColumnSchema, TableSchema

ATTRIBUTE_FILE = "attributes.parquet"
EDGE_ATTR_FINGERPRINT = "edge_attr"  # Apart from the source's own, which stores of earlier releases hold.


class EdgeAttributes(NamedTuple):
    edge_index: np.ndarray  # [2, m]
    numbers: Any = None  # dense or sparse [m, f]
    categories: np.ndarray | None = None  # [m, c]
    is_undirected: bool = False  # Whether each edge also stands for its reverse.


def _split_columns(matrix: Any, name: str, edge_count: int, origin: str) -> tuple[dict[str, np.ndarray], int]:
    """Up to `MAX_EDGE_COLUMNS` columns by name, and the number of all."""
    if matrix is None:
        return {}, 0
    if matrix.shape[:1] != (edge_count,) or matrix.dtype.kind not in "biuf":
        raise PathGCNError(
            f"{origin} has edge attributes of type {matrix.dtype} and shape {matrix.shape}, but they must be numbers "
            f"with a row for each of the {edge_count:,} edges."
        )
    matrix = matrix.reshape(edge_count, int(np.prod(matrix.shape[1:])))
    kept = matrix.tocsc()[:, :MAX_EDGE_COLUMNS].toarray() if sp.issparse(matrix) else matrix[:, :MAX_EDGE_COLUMNS]
    return {f"{name} {index}": values for index, values in enumerate(kept.T)}, matrix.shape[1]


def _create_category_column(name: str, values: np.ndarray, origin: str) -> EdgeColumn:
    distinct = np.unique(values)
    if len(distinct) > MAX_CATEGORIES:
        raise PathGCNError(f"{origin}: the edges' {name!r} has over {MAX_CATEGORIES:,} categories, the limit.")
    return EdgeColumn(name, "category", sorted(set(map(canonicalize_value, distinct.tolist())) - {""}))


def write_edge_attributes(
    writer: StageWriter, attributes: EdgeAttributes, weights: np.ndarray | None, origin: str
) -> tuple[EdgeFeatures | None, TableSchema]:
    source, target = attributes.edge_index
    categories, category_width = _split_columns(attributes.categories, "type", len(source), origin)
    numbers, number_width = _split_columns(attributes.numbers, "attribute", len(source), origin)
    columns = [_create_category_column(name, values, origin) for name, values in categories.items()]
    columns = [column for column in columns if column.categories] + [EdgeColumn(name, "number") for name in numbers]
    columns = columns[:MAX_EDGE_COLUMNS]
    described = list(map(describe_edge_column, columns))
    if (excess_count := category_width + number_width - MAX_EDGE_COLUMNS) > 0:
        described.append(ColumnSchema(f"{excess_count:,} more", "ignored", "", WIDTH_LIMIT_REASON))
    table = TableSchema("edges", "arrays", described)
    if not columns:
        return None, table

    arrays = {} if weights is None else {"weight": weights}
    key_count = 2 + len(arrays)
    arrays |= {column.name: (categories | numbers)[column.name] for column in columns}

    def create_batch(ends: tuple[np.ndarray, np.ndarray], rows: slice) -> pa.Table:
        batch = {name: values[rows].astype(np.float64) for name, values in arrays.items()}
        return pa.table({"source": ends[0][rows].astype(np.int64), "target": ends[1][rows].astype(np.int64)} | batch)

    path = writer.path / ATTRIBUTE_FILE
    with pq.ParquetWriter(path, create_batch((source, target), slice(0)).schema) as file:
        for ends in ((source, target), (target, source))[: 1 + attributes.is_undirected]:
            for rows in iter_slices(len(source), 8 * (2 + len(arrays))):
                file.write_table(create_batch(ends, rows))
    return EdgeFeatures(columns, split_into_pieces(Table.open(path), list(range(key_count)), True, origin)), table
