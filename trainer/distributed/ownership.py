"""Which nodes of a store each rank owns."""

import numpy as np

from pathgcn.pipeline.store.reader import Store

# Of a rank's share, by which a bound may move to the nearest bound between shards. Dividing a shard cuts many arcs.
_MAX_IMBALANCE = 0.05
_ARC_WORK_FRACTION = 0.1  # The weight of the arcs in a rank's work. The nodes have the rest.


def _round_to_shards(store: Store, nodes: np.ndarray) -> np.ndarray:
    midpoints = (store.bounds[:-1] + store.bounds[1:]) / 2
    return np.asarray(store.bounds[np.searchsorted(midpoints, nodes)])


def assign_shards(store: Store, rank_count: int) -> np.ndarray:
    """Rank r owns the nodes `bounds[r]:bounds[r + 1]`, which are whole shards. It may own none."""
    return _round_to_shards(store, np.linspace(0, store.node_count, rank_count + 1))


def assign_nodes(store: Store, rank_count: int) -> np.ndarray:
    """Bounds as from `assign_shards` that give each rank equal work, and a node if there are enough.

    A shard is divided where whole ones would not do that.
    """
    arc_totals = np.concatenate([[0], np.cumsum(store.get_counts("graph", "arcs"))])
    work = _ARC_WORK_FRACTION * arc_totals / max(store.arc_count, 1)
    work += (1 - _ARC_WORK_FRACTION) * store.bounds / store.node_count
    bounds = np.interp(np.linspace(0, work[-1], rank_count + 1), work, store.bounds).round().astype(np.int64)
    shard_bounds = _round_to_shards(store, bounds)
    bounds = np.where(
        np.abs(shard_bounds - bounds) <= _MAX_IMBALANCE * store.node_count / rank_count, shard_bounds, bounds
    )
    ranks = np.arange(rank_count + 1)
    return np.asarray(np.maximum.accumulate(bounds - ranks).clip(max=max(store.node_count - rank_count, 0)) + ranks)


def get_owned_nodes(bounds: np.ndarray, rank: int) -> range:
    return range(int(bounds[rank]), int(bounds[rank + 1]))


def count_overlaps(bounds: np.ndarray, nodes: range) -> list[int]:
    """How many of `nodes` lie between each pair of consecutive `bounds`."""
    return list(np.diff(np.clip(bounds, nodes.start, nodes.stop)).tolist())


def estimate_boundary_nodes(store: Store, bounds: np.ndarray, part: str) -> np.ndarray:
    """For each rank, an upper bound on the other ranks' nodes that its rows of `part` (`graph` or walks) name."""
    other_node_counts = store.node_count - np.diff(bounds)
    if not np.isin(bounds, store.bounds).all():
        return other_node_counts
    leaving_totals = np.concatenate([[0], np.cumsum(store.get_counts(part, "leaving"))])
    return np.asarray(np.minimum(other_node_counts, np.diff(leaving_totals[np.searchsorted(store.bounds, bounds)])))
