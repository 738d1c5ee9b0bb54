"""Stage new tables, in files or in memory, by a model's schema. No column's role or type is inferred from its cells."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.values import format_names
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_ids import index_edge_ids
from pathgcn.pipeline.sources.tabular.edge_layout import has_endpoint_names
from pathgcn.pipeline.sources.tabular.edge_table import EdgePlan
from pathgcn.pipeline.sources.tabular.edge_values import list_other_columns, read_edge_cells
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.node_ids import check_id_column
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.sources.tabular.node_staging import (
    StagedNodes,
    has_qualified_edge_ids,
    index_nodes,
    require_graph_columns,
    stage_nodes,
)
from pathgcn.pipeline.sources.tabular.schema_cells import UnseenValues, require_scalar_cells
from pathgcn.pipeline.sources.tabular.schema_nodes import SchemaNodeTable
from pathgcn.pipeline.sources.tabular.table import Table, is_integer


class EdgeSource(ABC):
    origin: str  # Names it in errors.
    header: Table | None  # The first table. None for an array, whose columns have no names.

    @abstractmethod
    def plan(self, writer: StageWriter, settings: PreprocessSettings, id_index: IdIndexWriter | None) -> EdgePlan:
        """Find the columns that `settings` select."""


class NewTables(NamedTuple):
    edges: EdgeSource
    nodes: NodeRows | None
    features: FeatureFile | None
    feature_rows: str | None


class StagedTables(NamedTuple):
    id_index: IdIndexWriter
    node_rows: NodeRows | None
    nodes: StagedNodes
    pieces: list[EdgePiece]


def stage_by_schema(
    writer: StageWriter, tables: NewTables, schema: InputSchema, unseen: UnseenValues, memory: int
) -> StagedTables:
    """Write the id index, the features and missing labels, and check the columns of the edges."""
    edges, node_rows, feature_file, _ = tables
    _require_inputs(tables, schema)
    edge_names = {name.casefold() for name in edges.header.names} if edges.header else set()
    settings = schema.replace_settings(
        nodes=str(node_rows.path) if node_rows else None,
        features=str(feature_file.path) if feature_file else None,
        **_select_edge_columns(edges.header, schema),
    )
    has_qualified_ids = has_qualified_edge_ids(settings, edge_names)
    node_table = SchemaNodeTable(writer, node_rows, schema, unseen, has_qualified_ids, memory) if node_rows else None
    id_index = index_nodes(writer, node_table, feature_file, memory)
    pieces, layouts = edges.plan(writer, settings, id_index)
    require_graph_columns(layouts, has_qualified_ids, settings)
    if schema.conventions.is_weighted and layouts[0].weight is None and layouts[0].form != "matrix":
        raise _create_missing_column_error(edges.origin, [schema.edge_names.get("weight", "weight")], layouts[0].names)
    if id_index is None:
        id_index = index_edge_ids(writer, pieces, edges.origin, memory, schema.has_text_ids)
    elif node_table and not node_table.rows.has_header and schema.id_column is None:
        check_id_column(node_table, pieces, settings)
    if node_table and feature_file:
        settings = dataclasses.replace(settings, feature_rows=tables.feature_rows or _get_row_order(id_index, settings))
    nodes = stage_nodes(id_index, node_table, feature_file, pieces, settings)
    _check_edge_columns(edges.origin, pieces, schema, unseen)
    unseen.require_mostly_seen()
    return StagedTables(id_index, node_table.rows if node_table else None, nodes, pieces)


def _require_inputs(tables: NewTables, schema: InputSchema) -> None:
    if schema.node_parsers and not tables.nodes:
        names = format_names([parser.name for parser in schema.node_parsers])
        raise PathGCNError(f"The model reads the node columns {names}, so it needs a node table. Give one as --nodes.")
    if schema.matrix_column and not tables.features:
        raise PathGCNError(
            f"The model reads a matrix of {schema.matrix_column.width:,} features for each node. Give it as --features."
        )
    if tables.features and not schema.matrix_column:
        raise PathGCNError("The model was trained without a matrix of features. Leave out --features.")


def _get_row_order(id_index: IdIndexWriter, settings: PreprocessSettings) -> str | None:
    """The training source's --feature-rows. Its `id` applies only to ids that are row numbers."""
    keys = id_index.keys
    are_row_numbers = id_index.all_integers and keys[0] == 0 and keys[-1] == len(keys) - 1
    return settings.feature_rows if are_row_numbers else None


def _select_edge_columns(header: Table | None, schema: InputSchema) -> dict[str, Any]:
    """The settings that select the training table's columns, or else columns with the usual names."""
    names, given = schema.edge_names, schema.settings
    values: dict[str, Any] = {} if schema.conventions.is_weighted else {"weight_column": "none"}
    if header is None:
        return values | {"source_column": None, "target_column": None, "header": None}
    present_names = {name.casefold() for name in header.names}
    if not names and (given.source_column or given.target_column or not has_endpoint_names(header)):
        return values  # The flags find the columns as they did in training.
    selectors = {role: _select_column(name, schema.has_numbered_edges) for role, name in names.items()}
    ends = [selectors.get("source", ""), selectors.get("target", "")]
    are_named = all(end and end.casefold() in present_names and not is_integer(end) for end in ends)
    if has_endpoint_names(header) and not are_named:
        weight = names.get("weight") or given.weight_column or ""
        weight_column = weight if weight.casefold() in present_names or (weight.isdecimal() and not names) else None
        defaults = {"source_column": None, "target_column": None, "header": True, "edge_layout": None}
        return defaults | {"weight_column": weight_column} | values
    missing = [
        name for role, name in names.items() if not (selectors[role].isdecimal() or name.casefold() in present_names)
    ]
    if missing:
        raise _create_missing_column_error(header.path, missing, header.names)
    has_header = not schema.has_numbered_edges
    return {f"{role}_column": selector for role, selector in selectors.items()} | {"header": has_header} | values


def _select_column(name: str, is_numbered: bool) -> str:
    """A flag's value for a column of the training table. Flags number from 1 the columns that pandas numbers from 0."""
    if is_numbered:
        return name.removeprefix("column ")
    return str(int(name) + 1) if name.isdecimal() else name


def _create_missing_column_error(origin: str, missing: list[str], names: list[str]) -> PathGCNError:
    return PathGCNError(
        f"{origin} lacks the column{'s' * (len(missing) > 1)} {format_names(missing)}, which the model reads. Its "
        f"columns are {names[:20]}."
    )


def _check_edge_columns(origin: str, pieces: list[EdgePiece], schema: InputSchema, unseen: UnseenValues) -> None:
    """As in training, one of several files may lack a column."""
    columns = {column.name: column for column in schema.edge_columns}
    pieces = [piece for piece in pieces if len(piece.columns) > 1]
    if not (columns and pieces):
        return
    names = [[name.casefold() for _, name in list_other_columns(piece)] for piece in pieces]
    if missing := [name for name in columns if not any(name in piece_names for piece_names in names)]:
        raise _create_missing_column_error(origin, missing, pieces[0].table.names)
    for piece, piece_names in zip(pieces, names, strict=True):
        if repeated := [name for name in columns if piece_names.count(name) > 1]:
            raise PathGCNError(f"{piece.table.path} has two columns named {repeated[0]!r}. Rename one.")
        for _, cells in read_edge_cells(piece, columns, [name for name in columns if columns[name].keeps_text]):
            for name, column_cells in cells.items():
                column = columns[name]
                is_number = column.kind == "number" and not column.date_format
                require_scalar_cells(column_cells, 0, name, is_number, piece.table.delimiter)
                if column.kind == "category":
                    unseen.add_edge_cells(column, column_cells)
