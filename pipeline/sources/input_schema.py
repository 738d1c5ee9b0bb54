"""What a trained model needs of new data, and where each of its feature columns comes from."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.conventions import MATRIX_COLUMN, SourceConventions
from pathgcn.pipeline.sources.edge_columns import DIRECTIONS, EdgeColumn, find_aggregated_column
from pathgcn.pipeline.sources.tabular.dates import DateFormat
from pathgcn.pipeline.sources.tabular.schema_cells import SchemaParser, UnseenValues, find_date_format
from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.pipeline.store.source_schema import ColumnSchema, TableSchema

DEFAULT_GRAPH_COLUMN = "graph"  # For a graph model that was trained on arrays.


def _find_role_column(table: TableSchema | None, role: str) -> ColumnSchema | None:
    return next((column for column in table.columns if column.role == role), None) if table else None


def _index_features(tables: list[TableSchema]) -> dict[str, ColumnSchema]:
    return {column.name.casefold(): column for table in tables for column in table.columns if column.role == "feature"}


@dataclass(frozen=True)
class InputSchema:
    conventions: SourceConventions
    columns: list[FeatureColumn]  # The model's.
    level: str

    @cached_property
    def settings(self) -> PreprocessSettings:
        """Those of the training source. Each new table's own columns replace those that they name."""
        defaults = {"graph_column": DEFAULT_GRAPH_COLUMN} if self.level == "graph" else {}
        values = defaults | self.conventions.settings
        return PreprocessSettings.from_mapping(
            values | {"label_level": self.level if "graph_column" in values else None}
        )

    @cached_property
    def _settings_by_changes(self) -> dict[tuple[Any, ...], PreprocessSettings]:
        return {}

    def replace_settings(self, **changes: Any) -> PreprocessSettings:
        """Cached, because validating the settings takes longer than reading a small table."""
        key = tuple(changes.items())
        if key not in self._settings_by_changes:
            self._settings_by_changes[key] = dataclasses.replace(self.settings, **changes)
        return self._settings_by_changes[key]

    def has_node_column(self, name: str) -> bool:
        """Whether the training table had a column of this name."""
        table = self.conventions.nodes
        return table is not None and any(column.name.casefold() == name.casefold() for column in table.columns)

    @cached_property
    def _node_features(self) -> dict[str, ColumnSchema]:
        return _index_features([self.conventions.nodes] if self.conventions.nodes else [])

    @cached_property
    def _other_columns(self) -> list[FeatureColumn]:
        return [column for column in self.columns if column.name not in self._node_features]

    @cached_property
    def node_parsers(self) -> list[SchemaParser]:
        return [
            SchemaParser(column, description, self.settings.date_order)
            for column in self.columns
            if (description := self._node_features.get(column.name))
        ]

    @cached_property
    def matrix_column(self) -> FeatureColumn | None:
        return next((column for column in self._other_columns if column.name == MATRIX_COLUMN), None)

    @cached_property
    def generated_columns(self) -> list[FeatureColumn]:
        """The degree features, and then any position features."""
        return [
            column
            for column in self._other_columns
            if column.name != MATRIX_COLUMN and find_aggregated_column(column.name) is None
        ]

    @property
    def has_positions(self) -> bool:
        return len(self.generated_columns) > 1

    @property
    def tables(self) -> list[TableSchema]:
        """Those of the training source."""
        return [*self.conventions.edges, *filter(None, [self.conventions.nodes])]

    @cached_property
    def edge_columns(self) -> list[EdgeColumn]:
        """Those that `list_aggregate_columns` turns into the model's aggregates."""
        descriptions, columns = _index_features(self.conventions.edges), dict[str, EdgeColumn]()
        for feature in self._other_columns:
            if not (name := find_aggregated_column(feature.name)) or name in columns:
                continue
            date_format: DateFormat | None = None
            if feature.kind == "category":
                columns[name] = EdgeColumn(name, "category", feature.categories or [])
                continue
            if description := descriptions.get(name):
                date_format = find_date_format(description.type, description.date_order or self.settings.date_order)
            columns[name] = EdgeColumn(name, "date" if feature.name.endswith(".first") else "number", [], date_format)
        return list(columns.values())

    @cached_property
    def id_column(self) -> ColumnSchema | None:
        return _find_role_column(self.conventions.nodes, "id")

    @cached_property
    def has_text_ids(self) -> bool:
        return self.id_column is not None and self.id_column.type == "text"

    @cached_property
    def has_only_labels(self) -> bool:
        """Whether the training table had no features, so that it need not have listed every node."""
        return not self.node_parsers and _find_role_column(self.conventions.nodes, "label") is not None

    @cached_property
    def edge_names(self) -> dict[str, str]:
        """By role, the names of the source, the target and any weight, if all edge files agreed on them."""
        layouts = [
            {column.role: column.name for column in table.columns if column.role in ("source", "target", "weight")}
            for table in self.conventions.edges
            if table.layout.startswith("a row for each edge")
        ]
        return layouts[0] if layouts and all(layout == layouts[0] for layout in layouts) else {}

    @cached_property
    def has_numbered_nodes(self) -> bool:
        """Whether the node table had no header, like `has_numbered_edges`."""
        return self.conventions.nodes is not None and "no header" in self.conventions.nodes.layout

    @cached_property
    def has_numbered_edges(self) -> bool:
        return bool(re.fullmatch(r"column \d+", self.edge_names.get("source", "")))

    def create_unseen_values(self, allowed_features: Collection[str], min_count: int = 0) -> UnseenValues:
        """`allowed_features` are names of the model's columns."""
        allowed_edges = {
            column.name
            for column in self.edge_columns
            if any(f"{direction}.{column.name}.share" in allowed_features for direction in DIRECTIONS)
        }
        return UnseenValues(set(allowed_features), allowed_edges, min_count)

    def require_training_graph(self, fingerprint: int, origin: str) -> None:
        """For a model that reads position features."""
        if fingerprint != self.conventions.graph_fingerprint:
            raise PathGCNError(
                "The model was trained on generated features that describe positions in its own graph, and the graph "
                f"of {origin} differs from it. Preprocess the training graph with --inductive, or give features."
            )
