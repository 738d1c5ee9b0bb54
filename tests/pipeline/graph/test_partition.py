import numpy as np
import pytest

from pathgcn.pipeline import preprocess
from pathgcn.pipeline.graph import partition
from pathgcn.pipeline.graph.csr import build_adjacency


@pytest.mark.parametrize("metis_limit", [0, 2**62])
@pytest.mark.parametrize("shape", ["star", "two hubs", "no edges", "random"])
def test_parts_are_balanced_despite_hubs(shape, metis_limit):
    leaves, rng = np.arange(2, 5000), np.random.default_rng(0)
    source, target = {
        "star": (leaves * 0, leaves),
        "two hubs": (leaves % 2, leaves),
        "no edges": (leaves[:0], leaves[:0]),
        "random": rng.integers(5000, size=(2, 20000)),
    }[shape]
    indptr, indices, _ = build_adjacency(np.concatenate([source, target]), np.concatenate([target, source]), 5000)
    parts, _ = partition.partition_graph(indptr, indices, 10, metis_limit, 0)
    assert np.bincount(parts).max() <= 525


def test_out_of_core_cut_is_close_to_metis(tmp_path, monkeypatch):
    monkeypatch.setattr(partition, "_COARSE_NODES", 100)  # Several levels of coarsening.
    source, options = "synthetic:nodes=16000,features=1", {"shard_nodes": 2000, "walks": 1, "walk_sets": 1}
    cut = {
        name: preprocess(source, tmp_path / name, partitioner=name, **options)["arcs_leaving_shard"]
        for name in ("metis", "out-of-core")
    }
    assert cut["metis"] < 0.25 and cut["out-of-core"] < 1.3 * cut["metis"]


def test_pack_graphs_keeps_each_graph_in_one_part():
    order, part_sizes = partition.pack_graphs(np.array([0, 1, 0, 2, 1, 2, 2]), 4, shuffle=False, seed=0)
    assert (order.tolist(), part_sizes.tolist()) == ([0, 2, 1, 4, 3, 5, 6], [4, 3])
