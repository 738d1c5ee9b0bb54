import pytest
import torch
from faults import read_metrics
from support import TINY_MODEL, create_ring_graph, format_flags, run_cli

from pathgcn.pipeline import preprocess
from pathgcn.trainer import evaluate, train


@pytest.mark.parametrize("paths", ["stored", "fresh", "exact"])
def test_each_path_mode_learns_from_graph(store, tmp_path, paths):
    """Features alone give about 0.65 on this store."""
    result = train(store, tmp_path, **TINY_MODEL | {"epochs": 40}, paths=paths)
    assert result["test"] > 0.78
    assert evaluate(tmp_path)["scores"] == result["scores"]
    validated = [row for row in read_metrics(tmp_path) if "valid" in row]
    best = max(validated, key=lambda row: (row["valid"]["accuracy"], -row["valid"]["loss"]))
    assert (result["best_epoch"], result["valid"]) == (best["epoch"], best["valid"]["accuracy"])
    few_walks = evaluate(tmp_path, inference="stochastic")
    assert few_walks["test_std"] > 0 and 0.6 < few_walks["test"] < result["test"] + 0.03
    many_walks = evaluate(tmp_path, inference="stochastic", walks=512)
    assert many_walks["test"] == pytest.approx(result["test"], abs=0.015)
    assert many_walks["test_std"] < few_walks["test_std"]


def test_batches_of_ranges_learn_and_are_validated_on_a_sample(store, tmp_path, monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.resolve._MAX_EXACT_VALIDATION_NODES", 100)
    result = train(store, tmp_path, **TINY_MODEL | {"epochs": 30, "batch_shards": None}, batch_nodes=400)
    assert result["test"] > 0.75
    assert [(row["step"], "valid" in row) for row in read_metrics(tmp_path)[:2]] == [(4, True), (8, True)]


def test_diverged_run_reports_error(store, tmp_path):
    flags = format_flags(TINY_MODEL | {"lr": 1e30, "block": "bare", "workers": 2})
    assert "loss is not finite" in run_cli("train", store, "--out", tmp_path, *flags, fails=True)


def test_patience_stops_early(store, tmp_path):
    assert train(store, tmp_path, **TINY_MODEL | {"epochs": 50}, lr=0.0, patience=3, eval_every=1)["epochs"] == 4


def test_learns_in_bfloat16(store, tmp_path):
    assert train(store, tmp_path, **TINY_MODEL | {"epochs": 40}, precision="bfloat16")["test"] > 0.78


def test_weights_do_not_depend_on_test_labels(tmp_path):
    roles = torch.arange(120) % 3
    results = []
    for shift in (0, 1):
        data = create_ring_graph(train_mask=roles == 0, val_mask=roles == 1, test_mask=roles == 2)
        data.y[roles == 2] = (data.y[roles == 2] + shift) % 3
        preprocess(data, tmp_path / f"store{shift}", shard_nodes=40, walk_sets=1)
        results.append(train(tmp_path / f"store{shift}", tmp_path / f"run{shift}", **TINY_MODEL))
    original, shifted = results
    assert original["digest"] == shifted["digest"]
    assert original["scores"]["valid"] == shifted["scores"]["valid"]
    assert original["scores"]["test"] != shifted["scores"]["test"]
