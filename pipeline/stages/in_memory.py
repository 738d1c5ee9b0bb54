"""Run the stages for new tables in memory, to the arrays that a store of one shard would hold."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.memory_stage import MemoryWriter, run_stage_in_memory
from pathgcn.pipeline.common.scratch import StageOutput
from pathgcn.pipeline.graph.csr import Adjacency
from pathgcn.pipeline.sources.conventions import compute_graph_fingerprint
from pathgcn.pipeline.sources.edge_columns import list_aggregate_columns
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.feature_file import FeatureFile
from pathgcn.pipeline.sources.tabular.graph_column import GraphGroups
from pathgcn.pipeline.sources.tabular.memory_tables import MemoryEdges, MemoryFeatures, MemoryTable
from pathgcn.pipeline.sources.tabular.schema_cells import UnseenValues
from pathgcn.pipeline.sources.tabular.schema_nodes import open_node_frame
from pathgcn.pipeline.sources.tabular.schema_staging import NewTables, stage_by_schema
from pathgcn.pipeline.sources.unknown_nodes import UnknownNodeError
from pathgcn.pipeline.stages import edge_aggregates, edge_sort, generated_features
from pathgcn.pipeline.stages.adjacency import concatenate_buckets, map_adjacency
from pathgcn.pipeline.stages.shard_tasks import merge_feature_blocks, read_feature_blocks
from pathgcn.pipeline.store.manifest import FeatureColumn, FeatureSchema

_EDGES, _NODES, _FEATURES = "the edge table", "the node table", "the feature matrix"
_UNLIMITED_MEMORY = sys.maxsize


class MemoryShard(NamedTuple):
    """A whole graph, whose nodes are numbered by their positions in the id index."""

    nodes: StageOutput  # The staged arrays, with the id index.
    adjacency: Adjacency
    columns: list[FeatureColumn]
    dense: np.ndarray
    sparse: sp.csr_array


def open_tables(schema: InputSchema, edges: Any, nodes: Any, features: Any, feature_rows: str | None) -> NewTables:
    feature_file: FeatureFile | None = None
    if isinstance(features, str | os.PathLike):
        feature_file = FeatureFile.open(Path(features), None, _UNLIMITED_MEMORY)
    elif features is not None:
        column = schema.matrix_column
        feature_file = (
            MemoryFeatures.wrap(features, column, _FEATURES) if column else FeatureFile(Path(_FEATURES), None)
        )
    node_rows = None if nodes is None else open_node_frame(MemoryTable.wrap(nodes, _NODES), schema)
    return NewTables(MemoryEdges(edges, _EDGES), node_rows, feature_file, feature_rows)


def build_shard(tables: NewTables, schema: InputSchema, unseen: UnseenValues) -> MemoryShard:
    writer, settings = MemoryWriter(), schema.settings
    id_index, node_rows, staged, pieces = stage_by_schema(writer, tables, schema, unseen, _UNLIMITED_MEMORY)
    if settings.graph_column:
        GraphGroups.write(id_index, node_rows, settings.graph_column)
    nodes = writer.finish()
    if staged.matrix and tables.features:
        nodes.arrays[staged.matrix.path] = tables.features.matrix
    positions = np.arange(len(nodes["id_keys"]), dtype=np.int32)
    graph = _sort_edges(pieces, nodes, positions, schema)
    if columns := staged.columns:
        sparse_width = FeatureSchema(columns).get_width("sparse")
        blocks = read_feature_blocks(nodes, nodes, positions, staged.matrix, sparse_width)
    else:
        columns, blocks = schema.generated_columns, (_generate_features(graph, schema), [])
    edge_values = None
    if schema.edge_columns:
        columns = columns + list_aggregate_columns(schema.edge_columns)
        edge_values = _scatter_edge_values(pieces, nodes, positions, schema)
    dense, sparse = merge_feature_blocks(blocks, settings.float16, edge_values)
    return MemoryShard(
        nodes,
        map_adjacency(graph),
        columns,
        np.empty((len(positions), 0), np.float32) if dense is None else dense,
        sp.csr_array((len(positions), 0), dtype=np.float32) if sparse is None else sparse,
    )


def _sort_edges(pieces: list[EdgePiece], nodes: StageOutput, positions: np.ndarray, schema: InputSchema) -> StageOutput:
    """The arrays that `concatenate_shards` gives."""
    settings, node_count = schema.settings, len(positions)
    arguments = nodes, nodes, settings.directed, settings.unknown_nodes == "drop"
    try:
        arcs = [run_stage_in_memory(edge_sort.scatter_piece, piece, *arguments) for piece in pieces]
    except UnknownNodeError:
        raise edge_sort.create_counted_error(pieces, nodes) from None
    bucket = run_stage_in_memory(edge_sort.sort_bucket, arcs, 0, edge_sort.count_ranges(node_count), node_count)
    writer = MemoryWriter()
    concatenate_buckets(writer, [bucket])
    writer.append("positions", positions)
    return writer.finish()


def _generate_features(graph: StageOutput, schema: InputSchema) -> list[np.ndarray]:
    positions = graph["positions"]
    blocks = [generated_features.compute_degree_features(graph["indptr"], graph["indices"], 0, len(positions))]
    if schema.has_positions:
        schema.require_training_graph(compute_graph_fingerprint([(positions, map_adjacency(graph))], positions), _EDGES)
        seed, smoothed = generated_features.derive_position_seed(schema.settings.seed), None
        for _ in range(generated_features.SMOOTHING_HOPS + 1):
            smoothed = run_stage_in_memory(
                generated_features.smooth_positions, graph, smoothed, 0, len(positions), seed
            )
        assert smoothed is not None
        blocks.append(generated_features.compute_position_features(smoothed, 0, len(positions)))
    return blocks


def _scatter_edge_values(
    pieces: list[EdgePiece], nodes: StageOutput, positions: np.ndarray, schema: InputSchema
) -> edge_aggregates.ShardValues:
    numbering = run_stage_in_memory(lambda writer: writer.append("numbers", positions))
    arguments = schema.edge_columns, nodes, nodes, numbering, np.array([0, len(positions)])
    values = [run_stage_in_memory(edge_aggregates.scatter_values, piece, *arguments) for piece in pieces]
    return edge_aggregates.ShardValues(schema.edge_columns, values, 0, len(positions))
