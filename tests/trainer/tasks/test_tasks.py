import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import TINY_MODEL, assert_same_weights, create_ring_graph
from torch_geometric.data import Data

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.store.reader import TEST
from pathgcn.trainer import predict, train
from pathgcn.trainer.records import Scaling
from pathgcn.trainer.tasks.registry import TASKS


def train_and_predict(directory, x, y):
    """The features are far from unit scale."""
    preprocess(create_ring_graph(len(x), x=x * 1e4 + 1e6, y=y), directory / "store", walk_sets=1)
    result = train(directory / "store", directory / "run", layers=2, channels=32, epochs=120, dropout=0.0)
    predict(directory / "run", directory / "out.parquet")
    return result, pq.read_table(directory / "out.parquet")["prediction"]


def test_regression_predicts_in_label_units(tmp_path):
    x = create_ring_graph(600).x
    targets = 1000 + 50 * x[:, 0]
    targets[::7] = torch.nan
    result, predictions = train_and_predict(tmp_path, x, targets)
    assert result["metric"] == "mae" and result["test"] < 10
    assert np.nanmean(np.abs(predictions.to_numpy() - targets.numpy())) < 10


def test_multilabel_predicts_label_lists(tmp_path):
    x = create_ring_graph(600).x
    result, predictions = train_and_predict(tmp_path, x, (x[:, :3] > 0).float())
    assert result["metric"] == "micro-f1" and result["test"] > 0.9
    expected = [np.flatnonzero(row[:3] > 0).tolist() for row in x]
    assert np.mean([actual == labels for actual, labels in zip(predictions.to_pylist(), expected, strict=True)]) > 0.85


@pytest.mark.parametrize(
    ("task_name", "labels", "expected"),
    [
        ("multiclass", [0, 1, -1], [1, 2, -1]),
        ("multilabel", [[1, 0], [-1, -1]], [[0, 1], [-1, -1]]),
        ("regression", [[5.0, 6.0]], [[np.nan, 5.0]]),
    ],
)
def test_maps_labels_to_model_classes(task_name, labels, expected):
    task = TASKS[task_name](["a", "b"], Scaling([], []), torch.device("cpu"))
    np.testing.assert_array_equal(task.map_labels(np.array(labels), ["b", "new"]), expected)


def create_ring_or_star(index):
    nodes = torch.arange(5 + index % 7)
    edge_index = torch.stack([nodes, nodes.roll(1) * (index % 2)])
    return Data(edge_index=edge_index, y=torch.tensor([index % 2]), num_nodes=len(nodes))


@pytest.mark.parametrize("paths", ["stored", "exact"])
def test_graph_classification_with_folds(tmp_path, paths):
    graphs = [create_ring_or_star(index) for index in range(90)]
    summary = preprocess(graphs, tmp_path / "store", shard_nodes=200, folds=3, walk_sets=2)
    assert (summary["graphs"], summary["arcs_leaving_shard"]) == (90, 0)
    options = TINY_MODEL | {"epochs": 8, "batch_graphs": 8, "step_batches": 2, "paths": paths}
    result = train(tmp_path / "store", tmp_path / "run", split="fold-*", **options)
    assert list(result["runs"]) == ["fold-0", "fold-1", "fold-2"] and result["test"] > 0.95
    store = Store.open(tmp_path / "store")
    for shard in range(store.shard_count):
        test_fold_counts = sum(store.read_labels(shard, fold)[1] == TEST for fold in result["runs"])
        assert (test_fold_counts == 1).all()
    predict(tmp_path / "run/fold-0", tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["id"] == list(range(90)) and np.mean(np.arange(90) % 2 == table["prediction"]) > 0.95
    if paths == "stored":
        train(tmp_path / "store", tmp_path / "two", split="fold-1", workers=2, **options)
        assert_same_weights(tmp_path / "run/fold-1", tmp_path / "two")
