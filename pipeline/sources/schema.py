"""The staged form of a source, which every reader produces and the stages consume.

A reader writes these arrays, in the source's row order, and returns a `StagedSource` that describes them:

    x_dense                          dense features, if there are any
    x_indptr, x_indices, x_values    sparse features as CSR, if there are any
    y_labels                         labels, from `labels.LabelEncoder`
    y_roles                          a column of roles for each split, from `splits.write_splits`
    graph                            each node's graph, if there are many graphs, in the order of the id index
    graph_id*, graph_local_id*       the user's id of each graph, and of each node in its graph, from `write_id_column`
    id_keys, rows, slots             the id index, from `id_index.write_index`

The names of a store's parts depend on these array names.
"""

import msgspec

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CATEGORIES, MAX_FEATURES
from pathgcn.pipeline.sources.edge_columns import EdgeColumn, list_aggregate_columns
from pathgcn.pipeline.sources.tabular.table import Table
from pathgcn.pipeline.store.manifest import FeatureBlock, FeatureColumn, FeatureKind, LabelSchema
from pathgcn.pipeline.store.source_schema import ColumnSchema, SourceSchema


class EdgePiece(
    msgspec.Struct,
    frozen=True,
    omit_defaults=True,
    rename={"has_header": "header", "row_groups": "groups", "row_count": "rows"},
):
    """The rows of an edge table that one task reads."""

    table: Table
    columns: list[int]  # The indices of the source, the target and any weight; or one index, of ids that need no edge.
    has_header: bool
    row_groups: tuple[int, int] | None  # A half-open range of Parquet row groups, or None for the whole file.
    row_count: int  # An estimate for text files.
    origin: str | None = None  # Replaces the path in errors if pathgcn wrote the file.
    graph_column: int | None = None  # If set, ids are qualified by this column.


class EdgeFeatures(msgspec.Struct, frozen=True):
    """The columns to aggregate, and the tables that hold them. A table that lacks a column has missing values."""

    columns: list[EdgeColumn]
    pieces: list[EdgePiece]


class ExternalMatrix(msgspec.Struct, frozen=True):
    """Dense features in a user's `.npy` file, which is read in place."""

    path: str
    by_id: bool  # Whether row i belongs to the node with id i, instead of to row i of the node table.
    digest: str


class StagedSource(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    columns: list[FeatureColumn]  # If it is empty, features are generated from the graph.
    labels: LabelSchema
    edges: list[EdgePiece]
    schema: SourceSchema
    notes: list[str]  # Logged for the user.
    dataset: str  # The name of a public data set, which selects defaults; otherwise empty.
    metric: str | None = None
    matrix: ExternalMatrix | None = None
    edge_features: EdgeFeatures | None = None
    generated_columns: list[FeatureColumn] | None = None  # A model's, in place of those that the settings imply.

    @property
    def aggregate_columns(self) -> list[FeatureColumn]:
        """They follow `columns` or the generated features."""
        return list_aggregate_columns(self.edge_features.columns) if self.edge_features else []


def check_feature_width(width: int, name: str) -> None:
    if width > MAX_FEATURES:
        raise PathGCNError(f"{name!r} has {width:,} columns; the limit is {MAX_FEATURES:,}. Renumber or hash them.")


def create_feature_column(
    name: str, kind: FeatureKind, width: int, block: FeatureBlock = "dense", categories: list[str] | None = None
) -> FeatureColumn:
    check_feature_width(width, name)
    return FeatureColumn(name, kind, width, block, categories)


def describe_feature_column(column: FeatureColumn, name: str | None = None) -> ColumnSchema:
    """`name` is the column's spelling in the source."""
    name = name or column.name
    if column.kind == "category":
        return ColumnSchema(name, "feature", "category", f"{column.width:,} values")
    if column.kind == "hashed":
        return ColumnSchema(name, "feature", "category", f"over {MAX_CATEGORIES:,} values, hashed")
    if column.kind in ("text", "date", "time"):
        return ColumnSchema(name, "feature", column.kind)
    if column.width == 1:
        return ColumnSchema(name, "feature", "number")
    return ColumnSchema(name, "feature", "vector", f"{column.width:,} {column.block} columns")
