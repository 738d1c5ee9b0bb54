"""The tasks that write one shard of each part of a store. Each is idempotent and is its shard's only writer."""

from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageOutput
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.graph.csr import find_graph_starts, gather_rows, select_rows
from pathgcn.pipeline.graph.walks import sample_walks
from pathgcn.pipeline.sources.features import stack_sparse_blocks
from pathgcn.pipeline.sources.id_index import read_original_ids, try_read_id_column
from pathgcn.pipeline.sources.schema import ExternalMatrix
from pathgcn.pipeline.stages.adjacency import map_adjacency
from pathgcn.pipeline.stages.edge_aggregates import ShardValues, compute_aggregates
from pathgcn.pipeline.stages.generated_features import compute_degree_features, compute_position_features
from pathgcn.pipeline.store.manifest import LabelLevel, ShardEntry
from pathgcn.pipeline.store.reader import has_label
from pathgcn.pipeline.store.shard import Shard, to_arrow, to_numpy
from pathgcn.pipeline.store.writer import write_shard

GRAPH_BYTES_PER_ARC = 20  # The memory of `write_graph_shard` without weights, which double it.

type FeatureBlocks = tuple[list[np.ndarray], list[sp.csr_array]]  # The dense and the sparse ones.


def _count_outside(nodes: np.ndarray, low: int, high: int) -> int:
    return int(np.count_nonzero((nodes < low) | (nodes >= high)))


def _take_rows(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is faster than indexing, but it first copies the whole of a matrix that is not C-contiguous."""
    return matrix.take(rows, 0) if matrix.flags.c_contiguous and matrix.flags.aligned else matrix[rows]


def _cast_features(dense: np.ndarray, float16: bool) -> np.ndarray:
    dense = dense.astype(np.float32, copy=False)
    if not float16:
        return dense
    if (magnitude := np.fmax.reduce(np.abs(dense), axis=None)) > np.finfo(np.float16).max:
        raise PathGCNError(f"A feature of size {magnitude:g} does not fit in float16. Leave out --float16.")
    return dense.astype(np.float16)


def read_id_columns(nodes: StageOutput, id_index: StageOutput, positions: np.ndarray) -> dict[str, Any]:
    """The columns of a graph shard's table, for the nodes at `positions` of the id index."""
    columns = {"id": read_original_ids(nodes, id_index, positions), "position": positions}
    if "graph" in nodes:
        columns["graph"] = nodes["graph"][positions]
        user_ids = {
            "graph_id": try_read_id_column(nodes, "graph_id", columns["graph"]),
            "local_id": try_read_id_column(nodes, "graph_local_id", nodes["rows"][positions]),
        }
        columns |= {name: ids for name, ids in user_ids.items() if ids is not None}
    return columns


def write_graph_shard(
    directory: Directory,
    nodes: StageOutput,
    id_index: StageOutput,
    graph: StageOutput,
    partition: StageOutput,
    low: int,
    high: int,
) -> ShardEntry:
    positions = np.array(partition["order"][low:high])
    indptr, neighbours = gather_rows(graph["indptr"], graph["indices"], positions)
    neighbours = partition["rank"][neighbours]
    arrays = {"indptr": indptr, "indices": neighbours}
    if "weights" in graph:
        arrays["weights"] = gather_rows(graph["indptr"], graph["weights"], positions)[1]
    columns = read_id_columns(nodes, id_index, positions)
    graph_count = len(np.unique(columns["graph"])) if "graph" in columns else 0
    return write_shard(
        directory,
        arrays,
        pa.table(columns),
        nodes=high - low,
        arcs=len(neighbours),
        graphs=graph_count,
        leaving=_count_outside(neighbours, low, high),
    )


def write_walk_shard(
    directory: Directory, graph: StageOutput, low: int, high: int, length: int, count: int, seed: int, walk_set: int
) -> ShardEntry:
    walks = sample_walks(
        map_adjacency(graph), length, count, seed, walk_set, range(low, high), cumulative=graph.get("cumulative")
    )
    return write_shard(directory, {"walks": walks}, leaving=_count_outside(walks, low, high))


def merge_feature_blocks(
    blocks: FeatureBlocks, float16: bool, edge_values: ShardValues | None
) -> tuple[np.ndarray | None, sp.csr_array | None]:
    """The dense and the sparse features as a store holds them, with the aggregates of the edge columns."""
    dense_blocks, sparse_blocks = blocks
    if edge_values:
        dense_aggregates, sparse_aggregates = compute_aggregates(edge_values)
        dense_blocks, sparse_blocks = dense_blocks + dense_aggregates, sparse_blocks + sparse_aggregates
    dense = _cast_features(np.hstack(dense_blocks), float16) if dense_blocks else None
    return dense, stack_sparse_blocks(sparse_blocks) if sparse_blocks else None


def _write_feature_blocks(
    directory: Directory, blocks: FeatureBlocks, float16: bool, edge_values: ShardValues | None
) -> ShardEntry:
    dense, sparse = merge_feature_blocks(blocks, float16, edge_values)
    arrays = {} if dense is None else {"dense": dense}
    if sparse is not None:
        arrays["indptr"] = sparse.indptr.astype(np.int64, copy=False)
        arrays |= {"indices": sparse.indices.astype(np.int32, copy=False), "values": sparse.data}
    return write_shard(directory, arrays, entries=len(arrays.get("values", ())))


def _read_matrix_rows(matrix: np.ndarray, matrix_rows: np.ndarray, has_row: np.ndarray) -> np.ndarray:
    """A node that `--unknown-nodes add` added has no row, and gets NaN."""
    block = _take_rows(matrix, np.where(has_row, matrix_rows, 0)).reshape(len(has_row), -1)
    return block if has_row.all() else np.where(has_row[:, None], block, np.float32(np.nan))


def write_feature_shard(
    directory: Directory,
    nodes: StageOutput,
    id_index: StageOutput,
    graph_shard: Shard,
    matrix: ExternalMatrix | None,
    sparse_width: int,
    float16: bool,
    edge_values: ShardValues | None,
) -> ShardEntry:
    positions = to_numpy(graph_shard.read_table()["position"])
    blocks = read_feature_blocks(nodes, id_index, positions, matrix, sparse_width)
    return _write_feature_blocks(directory, blocks, float16, edge_values)


def read_feature_blocks(
    nodes: StageOutput, id_index: StageOutput, positions: np.ndarray, matrix: ExternalMatrix | None, sparse_width: int
) -> FeatureBlocks:
    """The staged features of the nodes at `positions` of the id index."""
    rows = id_index["rows"][positions]
    dense_blocks, sparse_blocks = [_take_rows(nodes["x_dense"], rows)] if "x_dense" in nodes else [], []
    if matrix:
        values, matrix_rows = nodes.map_npy(matrix.path), id_index["id_keys"][positions] if matrix.by_id else rows
        dense_blocks.append(_read_matrix_rows(values, matrix_rows, rows < len(values)))
    if "x_indptr" in nodes:
        indptr, entries = select_rows(nodes["x_indptr"], rows)
        indptr = indptr.astype(sp.get_index_dtype(maxval=len(entries)))  # SciPy would otherwise widen the indices.
        arrays = nodes["x_values"][entries], nodes["x_indices"][entries], indptr
        sparse_blocks.append(sp.csr_array(arrays, shape=(len(rows), sparse_width)))
    return dense_blocks, sparse_blocks


def write_generated_feature_shard(
    directory: Directory,
    graph: StageOutput,
    smoothed: StageOutput | None,
    low: int,
    high: int,
    float16: bool,
    edge_values: ShardValues | None,
) -> ShardEntry:
    blocks = [compute_degree_features(graph["indptr"], graph["indices"], low, high)]
    if smoothed:
        blocks.append(compute_position_features(smoothed, low, high))
    return _write_feature_blocks(directory, (blocks, []), float16, edge_values)


def write_label_shard(
    directory: Directory, nodes: StageOutput, id_index: StageOutput, graph_shard: Shard, level: LabelLevel
) -> ShardEntry:
    node_table = graph_shard.read_table()
    if level == "graph":
        graph_index = to_numpy(node_table["graph"])
        rows = graph_index[find_graph_starts(graph_index)]
    else:
        rows = id_index["rows"][to_numpy(node_table["position"])]
    labels, roles = nodes["y_labels"][rows], nodes["y_roles"][rows]
    role_counts = [np.bincount(split, minlength=4).tolist() for split in roles[has_label(labels)].T]
    table = pa.table({"label": to_arrow(labels), "roles": to_arrow(roles)})
    return write_shard(directory, {}, table, labelled=role_counts)
