from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pathgcn.trainer.distributed.ownership import assign_nodes, assign_shards


def describe_store(node_counts, arc_counts):
    bounds = np.cumsum([0, *node_counts])
    return SimpleNamespace(
        bounds=bounds, node_count=bounds[-1], arc_count=sum(arc_counts), get_counts=lambda *_: np.array(arc_counts)
    )


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 10_000)), min_size=1, max_size=12), st.integers(1, 40))
def test_ranks_cover_the_nodes_once(shards, rank_count):
    store = describe_store(*zip(*shards, strict=True))
    rank_count = min(rank_count, store.node_count)
    node_bounds, shard_bounds = assign_nodes(store, rank_count), assign_shards(store, rank_count)
    for bounds in (node_bounds, shard_bounds):
        assert (len(bounds), bounds[0], bounds[-1]) == (rank_count + 1, 0, store.node_count)
    assert np.diff(node_bounds).min() >= 1
    assert np.diff(shard_bounds).min() >= 0 and np.isin(shard_bounds, store.bounds).all()


def test_rank_with_more_arcs_owns_fewer_nodes():
    assert assign_nodes(describe_store([1000, 1010], [5000, 5000]), 2).tolist() == [0, 1000, 2010]
    assert assign_nodes(describe_store([1000, 1000], [9000, 1000]), 2)[1] < 950
