"""The stages that assign nodes to shards.

Each writes `order`, which maps a node's number in the store to its position in the id index, and its inverse `rank`.
Each returns the bounds of the shards.
"""

import numpy as np

from pathgcn.pipeline.common.scratch import StageOutput, StageWriter
from pathgcn.pipeline.graph.csr import group_by
from pathgcn.pipeline.graph.partition import pack_graphs, partition_graph


def _write_order(writer: StageWriter, order: np.ndarray, shard_sizes: np.ndarray) -> list[int]:
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order), dtype=np.int32)
    writer.append("order", order.astype(np.int32, copy=False))
    writer.append("rank", rank)
    return [0, *np.cumsum(shard_sizes[shard_sizes > 0]).tolist()]


def _sort_by_shard(shards: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.lexsort((clusters, shards))` by two counting sorts, and the size of each shard."""
    by_cluster = group_by(clusters, int(clusters.max()) + 1)[1].astype(np.int32)
    shard_offsets, by_shard = group_by(shards[by_cluster], int(shards.max()) + 1)
    return by_cluster[by_shard], np.diff(shard_offsets)


def assign_nodes(
    writer: StageWriter, graph: StageOutput, shard_nodes: int, metis_limit: int, coarse_limit: int, seed: int
) -> list[int]:
    """Partition one graph."""
    node_count = len(graph["indptr"]) - 1
    if node_count <= shard_nodes:
        return _write_order(writer, np.arange(node_count), np.array([node_count]))
    shard_count = -(-node_count // shard_nodes)
    shards, clusters = partition_graph(graph["indptr"], graph["indices"], shard_count, metis_limit, seed, coarse_limit)
    # Ordering each shard by cluster improves cache locality.
    return _write_order(writer, *_sort_by_shard(shards, clusters))


def assign_graphs(writer: StageWriter, nodes: StageOutput, shard_nodes: int, shuffle: bool, seed: int) -> list[int]:
    """Put each of many graphs whole into one shard."""
    return _write_order(writer, *pack_graphs(nodes["graph"], shard_nodes, shuffle, seed))
