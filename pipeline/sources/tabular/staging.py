"""Stage a graph that consists of edge tables, an optional node table and an optional feature file."""

import dataclasses
from pathlib import Path

import msgspec

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.edge_columns import list_aggregate_columns
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.schema import EdgePiece, StagedSource
from pathgcn.pipeline.sources.tabular.column_flags import COLUMN_FLAGS, divide_column_flags, require_edge_columns
from pathgcn.pipeline.sources.tabular.column_roles import assign_roles
from pathgcn.pipeline.sources.tabular.edge_features import select_edge_features
from pathgcn.pipeline.sources.tabular.edge_ids import index_edge_ids
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout
from pathgcn.pipeline.sources.tabular.edge_leaks import TrainingNodes
from pathgcn.pipeline.sources.tabular.edge_table import plan_edges, read_column_names
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.node_ids import check_id_column
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.sources.tabular.node_staging import (
    has_qualified_edge_ids,
    index_nodes,
    require_graph_columns,
    stage_nodes,
)
from pathgcn.pipeline.sources.tabular.node_table import NodeTable, scan_node_table
from pathgcn.pipeline.sources.tabular.table_labels import write_table_labels
from pathgcn.pipeline.sources.unknown_nodes import count_unknown_ends
from pathgcn.pipeline.store.source_schema import ColumnSchema, SourceSchema, TableSchema

_EDGE_FORMS = {"list": "a row for each edge", "transposed": "a column for each edge", "matrix": "an adjacency matrix"}


def stage_tables(
    writer: StageWriter, edge_files: list[Path], settings: PreprocessSettings, memory: int, is_generated: bool = False
) -> StagedSource:
    """If the files are pathgcn's own, as `is_generated` tells, their ids are known to agree."""
    feature_file = FeatureFile.open(Path(settings.features), settings.comments, memory) if settings.features else None
    node_rows = NodeRows.open(Path(settings.nodes), settings) if settings.nodes else None
    has_column_flags = any(getattr(settings, name) for name in (*COLUMN_FLAGS, "graph_column"))
    edge_names = read_column_names(edge_files, settings) if has_column_flags else set()
    node_names = node_rows.column_by_name if node_rows else None
    node_settings, flag_by_column = divide_column_flags(settings, node_names, edge_names)
    has_qualified_ids = has_qualified_edge_ids(settings, edge_names)
    node_table = None
    if node_rows:
        node_rows = _reserve_columns(node_rows, node_settings, has_qualified_ids)
        node_table = scan_node_table(writer, node_rows, node_settings, memory)

    id_index = index_nodes(writer, node_table, feature_file, memory)
    pieces, layouts = plan_edges(writer, edge_files, settings, id_index, memory)
    require_graph_columns(layouts, has_qualified_ids, settings)
    if id_index is None:
        id_index = index_edge_ids(writer, pieces, str(edge_files[0]), memory)
    elif node_table and not is_generated:
        check_id_column(node_table, pieces, settings)
    nodes = stage_nodes(id_index, node_table, feature_file, pieces if not is_generated else [], settings)
    columns, notes, encoder = nodes.columns, nodes.notes, nodes.encoder
    dropped_edges = describe_dropped_edges(id_index, pieces) if settings.unknown_nodes == "drop" else ""
    labels = write_table_labels(id_index, node_table.rows if node_table else None, nodes.splits, settings, notes)

    label_names = [node_table.rows.names[index] for index in node_table.roles.labels] if node_table else []
    training = None
    if encoder.task:
        graph_index = labels.graphs.graph_index if labels.graphs and labels.level == "graph" else None
        training = TrainingNodes(id_index, writer.read("y_labels"), writer.read("y_roles")[:, 0], graph_index)
    edge_features, edge_columns = select_edge_features(pieces, flag_by_column, label_names, training, settings)
    require_edge_columns(flag_by_column, layouts, {*edge_columns, *(node_names or ())})
    aggregates = list_aggregate_columns(edge_features.columns) if edge_features else []
    if names := {column.name for column in columns} & {column.name for column in aggregates}:
        raise PathGCNError(f"{settings.nodes}: {min(names)!r} is the name of an edge aggregate. Rename or --ignore it.")

    tables = _describe_edges(layouts, edge_columns, dropped_edges)
    if node_table:
        tables.append(_describe_nodes(node_table, nodes.added_count, labels.details))
    return StagedSource(
        columns=columns,
        labels=encoder.create_schema(labels.level, labels.splits),
        edges=pieces,
        schema=SourceSchema(tables + nodes.feature_tables, encoder.count_labels(writer.read("y_labels"))),
        notes=notes,
        dataset="",
        matrix=nodes.matrix,
        edge_features=edge_features,
    )


def _reserve_columns(rows: NodeRows, settings: PreprocessSettings, has_qualified_ids: bool) -> NodeRows:
    """Keep the graph column and the time column from the other roles."""
    selectors = {"graph": settings.graph_column, "time": settings.time_column}
    reserved = {
        role: rows.find_column(selector, f"--{role}-column") for role, selector in selectors.items() if selector
    }
    if not reserved:
        return rows
    rows = dataclasses.replace(rows, reserved_columns=reserved)
    roles = assign_roles(rows, settings)
    if reserved.get("graph") == roles.id or not set(reserved.values()).isdisjoint((*roles.labels, *roles.splits)):
        raise PathGCNError(f"{rows.path}: --graph-column and --time-column cannot name the id, a label or a split.")
    return dataclasses.replace(rows, qualified_id_column=roles.id) if has_qualified_ids else rows


def describe_dropped_edges(id_index: IdIndexWriter, pieces: list[EdgePiece]) -> str:
    ends = count_unknown_ends(pieces, id_index.find_positions)
    if ends.edge_count and ends.edge_count == ends.total_edge_count:
        raise PathGCNError(
            f"{ends.first_location}: the id {ends.first_id!r} is not among the nodes, and --unknown-nodes drop would "
            f"leave none of the {ends.edge_count:,} edges. Spell and number the ids alike."
        )
    return f"dropped for unknown nodes: {ends.format_counts()}" if ends.edge_count else ""


def _describe_edges(layouts: list[EdgeLayout], others: dict[str, ColumnSchema], remark: str) -> list[TableSchema]:
    """Files with the same layout share one description. `others` describes columns by their case-folded names."""
    tables = []
    for layout in layouts:
        roles = dict(zip(layout.columns, ("source", "target", "weight"), strict=False))
        if layout.graph is not None:
            roles[layout.graph] = "graph"
        columns = [ColumnSchema(layout.names[index], role) for index, role in roles.items()]
        columns += [
            others[name.casefold()]
            for index, name in enumerate(layout.names)
            if name.casefold() in others and roles.get(index, "weight") == "weight"
        ]
        form = _EDGE_FORMS[layout.form] + ("" if layout.has_header or layout.form != "list" else ", no header")
        if (table := TableSchema("edges", f"{form}; {remark}" if remark else form, columns)) not in tables:
            tables.append(table)
    return tables


def _describe_nodes(node_table: NodeTable, added_count: int, details: dict[str, str]) -> TableSchema:
    """`details` describes each of the reserved columns, by its role."""
    table, rows = node_table.describe(added_count), node_table.rows
    reserved = [
        ColumnSchema(rows.names[index], role, "", details[role]) for role, index in rows.reserved_columns.items()
    ]
    names = {column.name for column in reserved}
    columns = [column for column in table.columns if column.role != "ignored" or column.name not in names]
    return msgspec.structs.replace(table, columns=columns[:1] + reserved + columns[1:])
