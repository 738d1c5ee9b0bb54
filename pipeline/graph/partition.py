"""Partition a graph into balanced parts that keep neighbours together.

A graph that fits goes to METIS as it is. A larger one is first coarsened by size-limited label propagation
(Meyerhenke, Sanders and Schulz 2014), which streams the adjacency from disk and keeps only arrays of one entry per
node; METIS then cuts the coarse graph. Label propagation also refines the result and enforces the balance.
"""

from typing import NamedTuple

import numpy as np
import pymetis
import scipy.sparse as sp
from numba import njit

from pathgcn.pipeline.common.allocator import release_free_memory
from pathgcn.pipeline.graph.csr import group_by
from pathgcn.pipeline.graph.prefetch import prefetch
from pathgcn.pipeline.graph.rng import compute_splitmix64

BYTES_PER_NODE = 48
METIS_BYTES_PER_ARC = 160
_MAX_METIS_ARCS = 6_000_000  # Beyond this METIS takes longer than all neighbour stages together.
MAX_COARSE_ARCS = 3_000_000
_COARSE_NODES = 200_000
_MAX_IMBALANCE = 1.05
_PREFETCH_DISTANCE = 24


def compute_metis_limit(partitioner: str, memory: int) -> int:
    """The maximum number of arcs plus nodes that go to METIS without coarsening."""
    if partitioner == "metis":
        return 2**62
    if partitioner == "out-of-core":
        return 0
    return min(_MAX_METIS_ARCS, memory // (2 * METIS_BYTES_PER_ARC))


def compute_coarse_limit(memory: int, node_count: int) -> int:
    """The number of arcs that a coarse graph keeps so that METIS fits in `memory`, beside the finer levels' arrays."""
    # Symmetrising may double the arcs, and METIS with its input takes up to 128 bytes for each.
    return min(MAX_COARSE_ARCS, max(memory - 16 * node_count, 0) // 256)


@njit(inline="always")
def _accumulate_label_weights(
    indptr: np.ndarray,
    indices: np.ndarray,
    edge_weights: np.ndarray | None,
    node: int,
    labels: np.ndarray,
    sums: np.ndarray,
    touched: np.ndarray,
    touched_count: int,
    streaming: bool,
) -> int:
    """Add the node's arcs to `sums` by their label, listing new labels in `touched[touched_count:]`.

    When `streaming` through the nodes in order, it prefetches for those that come next.
    """
    last = len(indices) - 1
    for arc in range(indptr[node], indptr[node + 1]):
        if streaming:
            prefetch(labels, indices[np.uint64(min(arc + 2 * _PREFETCH_DISTANCE, last))])
            prefetch(sums, labels[np.uint64(indices[np.uint64(min(arc + _PREFETCH_DISTANCE, last))])])
        neighbour = indices[np.uint64(arc)]
        touched[np.uint64(touched_count)] = label = np.uint32(labels[np.uint64(neighbour)])
        touched_count += sums[label] == 0
        sums[label] += (1 if edge_weights is None else edge_weights[arc]) * (1.0 if neighbour != node else 1e-6)
    return touched_count


@njit(nogil=True, cache=True)
def _move_nodes(
    indptr: np.ndarray,
    indices: np.ndarray,
    edge_weights: np.ndarray | None,
    node_weights: np.ndarray,
    labels: np.ndarray,
    loads: np.ndarray,
    limit: int,
    seed: int,
    force: bool,
    sums: np.ndarray,
    touched: np.ndarray,
) -> int:
    """Move each node to the label that most of its arcs have, among those that it fits within `limit`.

    Returns the number of moves. With `force`, a node leaves an overloaded label even if it fits no neighbour's label.
    """
    moves, fallback_label = 0, 0
    for node in range(len(labels)):
        touched_count = _accumulate_label_weights(indptr, indices, edge_weights, node, labels, sums, touched, 0, True)
        current = best = labels[node]
        loads[current] -= node_weights[node]
        score = sums[current] if loads[current] + node_weights[node] <= limit else np.float32(-1)
        best_tie_break = np.uint64(0)
        for index in range(touched_count):
            label = np.uint32(touched[index])
            if sums[label] >= score and loads[label] + node_weights[node] <= limit:
                tie_break = compute_splitmix64(np.uint64(seed + node), label)
                if sums[label] > score or tie_break > best_tie_break:
                    best, score, best_tie_break = label, sums[label], tie_break
            sums[label] = 0
        if force and score < 0:
            while loads[fallback_label] + node_weights[node] > limit:
                fallback_label = (fallback_label + 1) % len(loads)
            best = fallback_label
        loads[best] += node_weights[node]
        labels[node] = best
        moves += best != current
    return moves


@njit(nogil=True, cache=True)
def _merge_singletons(
    indptr: np.ndarray, indices: np.ndarray, node_weights: np.ndarray, labels: np.ndarray, loads: np.ndarray, limit: int
) -> None:
    """Merge single-node clusters that are adjacent to the same full cluster, or to none."""
    open_cluster = np.full(len(loads) + 1, -1, np.int32)
    for node in range(len(labels)):
        if loads[labels[node]] == node_weights[node]:
            adjacent_cluster = labels[indices[indptr[node]]] if indptr[node + 1] > indptr[node] else len(loads)
            cluster = open_cluster[adjacent_cluster]
            if cluster >= 0 and loads[cluster] + node_weights[node] <= limit:
                loads[labels[node]], labels[node] = 0, cluster
                loads[cluster] += node_weights[node]
            else:
                open_cluster[adjacent_cluster] = labels[node]


@njit(nogil=True, cache=True)
def _contract_clusters(
    indptr: np.ndarray,
    indices: np.ndarray,
    edge_weights: np.ndarray | None,
    labels: np.ndarray,
    cluster_count: int,
    max_degree: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The graph of clusters, in which each keeps its `max_degree` heaviest arcs."""
    member_indptr, order = group_by(labels, cluster_count)
    last = len(labels) - 1
    sums, touched = np.zeros(cluster_count, np.float32), np.empty(cluster_count + 1, np.int32)
    starts, size = np.zeros(cluster_count + 1, np.int64), min(cluster_count * max_degree, len(indices))
    neighbours, coarse_weights = np.empty(size, np.int32), np.empty(size, np.float32)
    for cluster in range(cluster_count):
        touched_count, index = 0, starts[cluster]
        for member in range(member_indptr[cluster], member_indptr[cluster + 1]):
            # Each of the three dependent loads is prefetched two nodes before the next one needs it.
            node_6_ahead = order[min(member + 6, last)]
            node_4_ahead = order[min(member + 4, last)]
            node_2_ahead = order[min(member + 2, last)]
            prefetch(indptr, node_6_ahead)
            prefetch(indices, indptr[node_4_ahead])
            prefetch(indices, indptr[node_4_ahead + 1])
            first_arc = indptr[node_2_ahead]
            for arc in range(first_arc, min(indptr[node_2_ahead + 1], first_arc + 2 * _PREFETCH_DISTANCE)):
                prefetch(labels, indices[arc])
            touched_count = _accumulate_label_weights(
                indptr, indices, edge_weights, order[member], labels, sums, touched, touched_count, False
            )
        sums[cluster] = 0
        found = touched[:touched_count]
        for label in found[np.argsort(-sums[found])[:max_degree]]:
            if label != cluster:
                neighbours[index], coarse_weights[index] = label, sums[label]
                index += 1
        sums[found] = 0
        starts[cluster + 1] = index
    return starts, neighbours[: starts[-1]], coarse_weights[: starts[-1]]


class _Level(NamedTuple):
    """The input graph or one of its coarsenings."""

    indptr: np.ndarray
    indices: np.ndarray
    edge_weights: np.ndarray | None
    node_weights: np.ndarray


def _run_round(level: _Level, labels: np.ndarray, loads: np.ndarray, limit: int, seed: int, force: bool) -> int:
    # NumPy allocates the work arrays because, unlike Numba, it requests huge pages.
    sums, touched = np.zeros(len(loads), np.float32), np.empty(len(loads) + 1, np.int32)
    return int(_move_nodes(*level, labels, loads, limit, seed, force, sums, touched))


def _propagate_labels(
    level: _Level, labels: np.ndarray, loads: np.ndarray, limit: int, seed: int, max_rounds: int
) -> None:
    """Run rounds of label propagation until at most 1% of the nodes move."""
    for round_index in range(max_rounds):
        if _run_round(level, labels, loads, limit, seed + (round_index << 32), False) <= len(labels) // 100:
            break


def _find_clusters(level: _Level, limit: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each node's cluster, numbered from 0, and each cluster's weight."""
    labels, loads = np.arange(len(level.node_weights), dtype=np.int32), level.node_weights.copy()
    _propagate_labels(level, labels, loads, limit, seed, 8)
    _merge_singletons(level.indptr, level.indices, level.node_weights, labels, loads, limit)
    return (np.cumsum(loads > 0, dtype=np.int32) - 1)[labels], loads[loads > 0]


def _symmetrise_level(level: _Level) -> tuple[np.ndarray, ...]:
    """The offsets, neighbours and arc weights that METIS reads. The temporary matrices are freed before it starts."""
    indptr, indices, edge_weights, node_weights = level
    values = np.ones(len(indices), np.float32) if edge_weights is None else edge_weights
    matrix = sp.csr_array((values, indices, indptr), shape=(len(node_weights), len(node_weights)))
    upper = sp.triu(matrix + matrix.T, 1, format="csr")
    matrix, dtype = upper + upper.T, pymetis.zero_copy_dtype()
    return matrix.indptr.astype(dtype), matrix.indices.astype(dtype), np.ceil(matrix.data).astype(dtype)


def _run_metis(level: _Level, part_count: int, seed: int) -> np.ndarray:
    indptr, indices, edge_weights = _symmetrise_level(level)
    release_free_memory()
    result = pymetis.part_graph(
        part_count,
        pymetis.CSRAdjacency(indptr, indices),
        vweights=level.node_weights.astype(indptr.dtype),
        eweights=edge_weights if len(indices) else None,
        recursive=False,
        options=pymetis.Options(seed=seed),
    )
    return np.asarray(result.vertex_part, np.int32)


def partition_graph(
    indptr: np.ndarray,
    indices: np.ndarray,
    part_count: int,
    metis_limit: int,
    seed: int,
    coarse_limit: int = MAX_COARSE_ARCS,
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's part and its cluster. No part holds more than 1.05 times the mean part size, rounded up."""
    node_count, seed = len(indptr) - 1, seed % 2**31
    part_size = -(-node_count // part_count)
    max_part_size = max(int(part_size * _MAX_IMBALANCE), part_size)
    max_cluster_size = max(part_size // 32, 2)
    levels = [_Level(indptr, indices, None, np.ones(node_count, np.int32))]
    clusters, cluster_weights = _find_clusters(levels[0], min(max_cluster_size, 2048), seed)
    if part_size < 4:  # Too small for METIS.
        return (np.argsort(np.argsort(clusters, kind="stable")) // part_size).astype(np.int32), clusters
    mappings, mapping = [], clusters
    while len(indices) + node_count > metis_limit:
        mappings.append(mapping)
        cluster_count = len(cluster_weights)
        max_degree = max(coarse_limit // cluster_count, 4)
        coarse_graph = _contract_clusters(*levels[-1][:3], mapping, cluster_count, max_degree)
        levels.append(_Level._make((*coarse_graph, cluster_weights)))
        if cluster_count <= max(_COARSE_NODES, 64 * part_count) or cluster_count > 0.9 * len(mapping):
            break
        mapping, cluster_weights = _find_clusters(levels[-1], max_cluster_size, seed)
    labels = _run_metis(levels[-1], part_count, seed)
    for level in reversed(levels):
        loads = np.bincount(labels, level.node_weights, part_count).astype(np.int32)
        _propagate_labels(level, labels, loads, max_part_size, seed, 6)
        if mappings:
            labels = labels[mappings.pop()]
    if loads.max() > max_part_size:
        _run_round(levels[0], labels, loads, max_part_size, seed, True)
    return labels, clusters


def pack_graphs(graph_index: np.ndarray, max_part_size: int, shuffle: bool, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack whole graphs into parts. Returns the nodes ordered by part, and each part's size, which may be 0."""
    graph_sizes = np.bincount(graph_index)
    graph_count = len(graph_sizes)
    graph_order = np.random.default_rng(seed).permutation(graph_count) if shuffle else np.arange(graph_count)
    part_sizes = [0]
    for size in graph_sizes[graph_order].tolist():
        if part_sizes[-1] + size > max_part_size:
            part_sizes.append(0)
        part_sizes[-1] += size
    return np.argsort(np.argsort(graph_order)[graph_index], kind="stable"), np.array(part_sizes)
