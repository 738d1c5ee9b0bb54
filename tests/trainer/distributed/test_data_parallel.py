import json

import pytest
import torch
from support import TINY_MODEL, assert_same_weights, create_ring_graph, format_flags

from pathgcn.pipeline import preprocess
from pathgcn.trainer import train


@pytest.mark.parametrize(
    "options",
    [
        {"step_batches": 2},
        {"batch_shards": 5, "step_batches": 3, "paths": "fresh", "block": "initial", "consistency": 1.0},
    ],
    ids=["idle rank in last step", "single batch drawn three times"],
)
def test_two_ranks_match_one_rank(store, tmp_path, options):
    options = TINY_MODEL | {"dropout": 0.4} | options
    one_rank = train(store, tmp_path / "one", **options)
    two_ranks = train(store, tmp_path / "two", workers=2, **options)
    assert_same_weights(tmp_path / "one", tmp_path / "two")
    assert two_ranks["scores"]["test"] == pytest.approx(one_rank["scores"]["test"], abs=1e-4)
    train(store, tmp_path / "other_seed", seed=1, **options)
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "one", tmp_path / "other_seed")


def test_batches_are_weighted_by_labelled_count(tmp_path):
    """With separate graphs and no randomness, a step over single shards equals a step over all of them at once."""
    graphs = [
        create_ring_graph(node_count, train_mask=torch.arange(node_count) < labelled_count)
        for node_count, labelled_count in ((30, 2), (40, 0), (35, 30), (32, 9))
    ]
    preprocess(graphs, tmp_path / "store", shard_nodes=40, walk_sets=1)
    options = TINY_MODEL | {"dropout": 0.0, "paths": "exact"}
    train(tmp_path / "store", tmp_path / "whole", **options | {"batch_shards": 4})
    result = train(tmp_path / "store", tmp_path / "split", **options | {"batch_shards": 1}, step_batches=4, workers=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "split")
    assert result["valid"] is None


def test_torchrun_matches_one_rank(store, tmp_path, sandbox):
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--module", "--", "pathgcn.cli"]
    completed = sandbox.run(*launcher, "train", store, "--out", tmp_path / "two", *format_flags(TINY_MODEL), "--json")
    assert json.loads(completed.stdout)["epochs"] == 4
    train(store, tmp_path / "one", **TINY_MODEL, step_batches=2)
    assert_same_weights(tmp_path / "one", tmp_path / "two")
