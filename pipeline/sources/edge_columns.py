"""The columns of edges that become node features, and the names of those features."""

from functools import cached_property
from typing import Literal

import msgspec

from pathgcn.pipeline.common.settings import MAX_EDGE_COLUMNS
from pathgcn.pipeline.common.values import CategoryIndex
from pathgcn.pipeline.sources.tabular.cells import has_duration_text
from pathgcn.pipeline.sources.tabular.dates import DateFormat
from pathgcn.pipeline.store.manifest import FeatureBlock, FeatureColumn
from pathgcn.pipeline.store.source_schema import ColumnSchema

type EdgeColumnKind = Literal["number", "date", "category"]

DIRECTIONS = ("in_edges", "out_edges")
STATISTICS = {
    "number": ("sum", "mean", "min", "max", "std", "missing"),
    "date": ("first", "last", "span", "missing"),
}
MAX_DENSE_CATEGORIES = 32  # The shares of more categories are sparse features.
EDGE_COLUMN_PREFIX = "edges."  # In a flag, it selects the edge column of a name that the node table also has.
WIDTH_LIMIT_REASON = f"beyond the limit of {MAX_EDGE_COLUMNS} edge columns"


class EdgeColumn(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    name: str  # Case-folded.
    kind: EdgeColumnKind
    categories: list[str] = []
    date_format: DateFormat | None = None  # Also for the numbers that are times of day or durations.

    @property
    def is_sparse(self) -> bool:
        return len(self.categories) > MAX_DENSE_CATEGORIES

    @cached_property
    def category_index(self) -> CategoryIndex:
        return CategoryIndex(self.categories)

    @cached_property
    def keeps_text(self) -> bool:
        """The argument of `convert_special_types` for its cells."""
        return has_duration_text(self.categories)


def list_aggregate_columns(columns: list[EdgeColumn]) -> list[FeatureColumn]:
    """The features that `columns` give each node, in the order in which `stages.edge_aggregates` computes them."""
    features = [FeatureColumn(f"{direction}.count", "vector", 1, "dense", None) for direction in DIRECTIONS]
    for column in columns:
        for direction in DIRECTIONS:
            name = f"{direction}.{column.name}"
            if column.kind == "category":
                block: FeatureBlock = "sparse" if column.is_sparse else "dense"
                features.append(
                    FeatureColumn(f"{name}.share", "category", len(column.categories), block, column.categories)
                )
            else:
                features += [
                    FeatureColumn(f"{name}.{statistic}", "vector", 1, "dense", None)
                    for statistic in STATISTICS[column.kind]
                ]
    return features


def find_aggregated_column(feature_name: str) -> str | None:
    """The edge column that a feature aggregates, "" for a count of edges, or None for any other feature."""
    direction, separator, name = feature_name.partition(".")
    return name.rpartition(".")[0] if separator and direction in DIRECTIONS else None


def describe_edge_column(column: EdgeColumn, name: str | None = None) -> ColumnSchema:
    """`name` is the column's spelling in the source."""
    if column.kind == "category":
        detail = f"shares of {len(column.categories):,} values"
    else:
        detail = ", ".join(STATISTICS[column.kind])
    type_name = column.date_format.kind if column.date_format else column.kind
    return ColumnSchema(name or column.name, "feature", type_name, f"{detail}; in and out")
