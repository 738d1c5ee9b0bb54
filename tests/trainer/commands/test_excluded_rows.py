"""`evaluate` never scores a row that the run trained on, and scores every row of another graph."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from graph_tables import create_store
from support import ROOT, TINY_MODEL
from torch_geometric.data import Data

from pathgcn.pipeline import PathGCNError, Store, preprocess
from pathgcn.pipeline.store.reader import TEST, TRAIN, VALID
from pathgcn.trainer import evaluate, predict, train
from pathgcn.trainer.overlap.fingerprints import FingerprintReader
from pathgcn.trainer.run import Run

NODE_COUNT = 200
ROLES = np.array(["train", "valid", "train", "test", "train"])


class Graph(NamedTuple):
    columns: dict
    edges: np.ndarray


class TrainedRun(NamedTuple):
    path: Path
    graph: Graph
    is_trained: np.ndarray


def draw_roles(seed, row_count=NODE_COUNT):
    return np.random.default_rng(seed).choice(ROLES, row_count)


def draw_graph(seed, row_count=NODE_COUNT):
    rng = np.random.default_rng([seed, 1])
    columns = {"id": np.arange(row_count), "label": rng.choice(["a", "b"], row_count)}
    columns |= {f"f{index}": rng.normal(size=row_count) for index in range(4)}
    columns |= {"colour": rng.choice(["red", "blue"], row_count), "split": draw_roles(seed, row_count)}
    return Graph(columns, rng.integers(row_count, size=(3 * row_count, 2)))


def train_on_graph(directory, graph, **options):
    store = create_store(directory / "store", *graph, shard_nodes=80, **options)
    train(store, directory / "run", **TINY_MODEL)
    shutil.rmtree(store)
    return TrainedRun(directory / "run", graph, graph.columns["split"] == "train")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its store has been deleted."""
    return train_on_graph(tmp_path_factory.mktemp("trained"), draw_graph(0))


def assert_scores_rows(run, store, columns, is_trained, **options):
    """The result is the accuracy of `predict` on the test rows that are not `is_trained`."""
    out = store.with_suffix(".parquet")
    predict(run, out, store=store)
    predictions = dict(zip(*pq.read_table(out, columns=["id", "prediction"]).to_pydict().values(), strict=True))
    is_correct = np.array([predictions[name] for name in columns["id"].tolist()]) == columns["label"]
    is_scored = (columns["split"] == "test") & ~is_trained
    result = evaluate(run, store=store, **options)
    assert result["excluded_rows"] == np.count_nonzero((columns["split"] != "train") & is_trained)
    assert result["test_rows"] == is_scored.sum()
    assert result["test"] == pytest.approx(is_correct[is_scored].mean())


def flip_labels(labels):
    return np.where(np.arange(len(labels)) % 10, labels, np.where(labels == "a", "b", "a"))


CHANGES = {
    "roles": lambda columns: {},
    "corrected labels": lambda columns: {"label": flip_labels(columns["label"])},
    "updated column": lambda columns: {"f0": columns["f0"][::-1].copy()},
    "rounded features": lambda columns: {f"f{index}": columns[f"f{index}"].round(1) for index in range(4)},
    "renumbered": lambda columns: {"id": np.random.default_rng(0).permutation(NODE_COUNT)},
    "partly renumbered": lambda columns: {"id": columns["id"] + (columns["id"] > 150)},
    "renamed": lambda columns: {"id": np.char.add("user", columns["id"].astype(str))},
}


@pytest.mark.parametrize("change", CHANGES)
def test_excludes_training_rows_from_rebuilt_store(trained, tmp_path, change):
    columns = trained.graph.columns | {"split": draw_roles(1)} | CHANGES[change](trained.graph.columns)
    store = create_store(tmp_path / "store", columns, trained.graph.edges, seed=3, shard_nodes=120)
    assert_scores_rows(trained.path, store, columns, trained.is_trained)


def test_excludes_training_rows_from_grown_graph_on_two_ranks(trained, tmp_path):
    larger = draw_graph(1, 300)
    columns = {
        name: np.concatenate([values, larger.columns[name][NODE_COUNT:]])[::-1].copy()
        for name, values in trained.graph.columns.items()
    } | {"split": larger.columns["split"]}
    store = create_store(tmp_path / "store", columns, larger.edges, shard_nodes=70, float16=True)
    is_trained = np.isin(columns["id"], np.flatnonzero(trained.is_trained))
    assert_scores_rows(trained.path, store, columns, is_trained, workers=2)
    stochastic = evaluate(trained.path, store=store, inference="stochastic")
    assert stochastic["test_rows"] == np.count_nonzero((columns["split"] == "test") & ~is_trained)
    everything = evaluate(trained.path, store=store, split="all")
    assert (everything["test_rows"], everything["excluded_rows"]) == (300, 0)


@pytest.mark.parametrize("has_same_labels", [False, True])
def test_scores_other_graph_with_same_ids_whole(trained, tmp_path, has_same_labels):
    columns, edges = draw_graph(1)
    if has_same_labels:
        columns["label"] = trained.graph.columns["label"]
    store = create_store(tmp_path / "store", columns, edges)
    assert_scores_rows(trained.path, store, columns, np.zeros(NODE_COUNT, bool))


def test_refuses_ambiguous_ids_until_overlap_is_given(trained, tmp_path):
    columns = draw_graph(1).columns | {"label": trained.graph.columns["label"]}
    store = create_store(tmp_path / "store", columns, trained.graph.edges)
    with pytest.raises(PathGCNError, match=r"--overlap ids .* --overlap none"):
        evaluate(trained.path, store=store)
    assert_scores_rows(trained.path, store, columns, trained.is_trained, overlap="ids")
    assert_scores_rows(trained.path, store, columns, np.zeros(NODE_COUNT, bool), overlap="none")


def test_features_with_few_values_do_not_identify_rows(tmp_path):
    def draw_coarse_graph(seed):
        columns, edges = draw_graph(seed)
        return Graph({name: columns[name] for name in ("id", "label", "colour", "split")}, edges)

    run, (columns, edges), is_trained = train_on_graph(tmp_path, draw_coarse_graph(0), inductive=True)
    other = draw_coarse_graph(1)
    assert_scores_rows(run, create_store(tmp_path / "other", *other), other.columns, np.zeros(NODE_COUNT, bool))
    columns = columns | {"split": draw_roles(1)}
    assert_scores_rows(run, create_store(tmp_path / "same", columns, other.edges, inductive=True), columns, is_trained)
    with pytest.raises(PathGCNError, match="under other ids"):
        evaluate(run, store=create_store(tmp_path / "renumbered", columns | {"id": columns["id"][::-1].copy()}, edges))


def test_refuses_split_whose_test_rows_were_all_trained_on(trained, tmp_path):
    for name, other_role in (("test", "valid"), ("validation and test", "train")):
        roles = np.where(trained.is_trained & (np.arange(NODE_COUNT) > 9), "test", other_role)
        roles[0] = "train"
        store = create_store(tmp_path / "store", trained.graph.columns | {"split": roles}, trained.graph.edges)
        with pytest.raises(PathGCNError, match=f"trained on all the {name} rows .* --split all"):
            evaluate(trained.path, store=store)


def test_large_graph_is_matched_in_blocks_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.overlap.training_rows._MAX_BLOCK_ROWS", 30)
    monkeypatch.setattr("pathgcn.trainer.overlap.training_rows._MAX_SAMPLE_NODES", 100)
    run, (columns, edges), is_trained = train_on_graph(tmp_path, draw_graph(0))
    assert len(list(run.glob("training-rows/keys-*"))) > 1
    assert len(pq.read_table(run / "training-rows/fingerprints.parquet")) < is_trained.sum()
    columns = columns | {"split": draw_roles(1)}
    assert_scores_rows(run, create_store(tmp_path / "same", columns, edges, shard_nodes=50), columns, is_trained)
    with pytest.raises(PathGCNError, match="under other ids"):
        evaluate(run, store=create_store(tmp_path / "renumbered", columns | {"id": columns["id"] + 999}, edges))


def read_roles(location, split):
    """By node or graph number."""
    store = Store.open(location)
    ids, roles = [], []
    for shard in range(store.shard_count):
        table = store.shard("graph", shard).read_table()
        ids += dict.fromkeys(table["graph" if store.level == "graph" else "id"].to_pylist())
        roles += store.read_labels(shard, split)[1].tolist()
    return np.array(roles)[np.argsort(ids)]


def count_trained(roles, trained_roles):
    count = np.count_nonzero(np.isin(roles, (VALID, TEST)) & (trained_roles == TRAIN))
    assert count
    return count


def test_excludes_training_graphs_in_other_split_and_order(tmp_path):
    def draw_graphs(seed):
        torch.manual_seed(seed)
        return [Data(torch.ones(12, 1), torch.randint(12, (2, 20)), y=torch.tensor([index % 2])) for index in range(90)]

    graphs, store, run = draw_graphs(0), tmp_path / "store", tmp_path / "run"
    preprocess(graphs, store, folds=3, walk_sets=1, shard_nodes=400)
    train(store, run, **TINY_MODEL, split="fold-0")
    trained_roles = read_roles(store, "fold-0")
    expected = count_trained(read_roles(store, "random"), trained_roles)
    assert evaluate(run, split="random")["excluded_rows"] == expected

    preprocess(graphs[::-1], store, folds=3, walk_sets=1, overwrite=True)
    expected = count_trained(read_roles(store, "random"), trained_roles[::-1])
    assert evaluate(run, store=store, split="random")["excluded_rows"] == expected
    preprocess(draw_graphs(1), store, folds=3, walk_sets=1, overwrite=True)
    assert evaluate(run, store=store, split="random")["excluded_rows"] == 0


def test_run_without_recorded_rows_needs_its_store(tmp_path):
    columns, edges = draw_graph(0)
    store, run = create_store(tmp_path / "store", columns, edges), tmp_path / "run"
    result = train(store, run, **TINY_MODEL)
    shutil.rmtree(run / "training-rows")
    is_trained, columns = columns["split"] == "train", columns | {"split": draw_roles(1)}
    redrawn = create_store(tmp_path / "redrawn", columns, edges)
    assert_scores_rows(run, redrawn, columns, is_trained)

    moved = store.rename(tmp_path / "moved")
    for overlap in ("auto", "none"):  # The graph and the features are the run's own, whatever the flag says.
        with pytest.raises(PathGCNError, match="rows that this run trained on are unknown"):
            evaluate(run, store=redrawn, overlap=overlap)
    assert train(moved, run, **TINY_MODEL) == result
    shutil.rmtree(moved)
    assert_scores_rows(run, redrawn, columns, is_trained)


def test_fingerprints_keep_their_recorded_values():
    directory = ROOT / "tests/fixtures/format-1"
    reader = FingerprintReader(Store.open(directory / "store"), Run(directory / "run").read_record().encoding)
    expected = [17, 12077319492410344065, 36286508508380671, 16294208416658607535, 4]
    assert [int(values[0]) for values in reader.read_shard(0, np.array([2]))] == expected
