"""The metrics that are computed only if they are the run's --metric."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import TINY_MODEL, create_ring_graph

from pathgcn.pipeline import preprocess
from pathgcn.trainer import evaluate, train
from pathgcn.trainer.records import Scaling
from pathgcn.trainer.run import Run
from pathgcn.trainer.tasks.metrics import MetricAccumulator
from pathgcn.trainer.tasks.registry import TASKS


def compute_score(task_name, metric, outputs, labels):
    width = outputs.shape[1]
    task = TASKS[task_name](list(range(width)), Scaling([0.0] * width, [1.0] * width), torch.device("cpu"))
    accumulator = MetricAccumulator(task, with_ranking=True, metric=metric)
    for rows in (slice(25), slice(25, None)):
        accumulator.add_rows(torch.tensor(outputs[rows]), labels[rows])
    return accumulator.compute_scores()[metric]


@given(st.integers(0, 999))
def test_multilabel_pr_auc_skips_missing_labels_and_one_class_targets(seed):
    rng = np.random.default_rng(seed)
    outputs, labels = rng.integers(-3, 4, (80, 4)).astype(np.float32), rng.integers(-1, 2, (80, 4), np.int8)
    labels[:, 2:] = 0, 1
    expected = [
        metrics.average_precision_score(target[target >= 0], column[target >= 0])
        for target, column in zip(labels.T[:2], outputs.T[:2], strict=True)
    ]
    assert compute_score("multilabel", "pr-auc", outputs, labels) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("class_count", [2, 3])
def test_multiclass_pr_auc_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    outputs, labels = rng.normal(size=(80, class_count)).astype(np.float32), rng.integers(class_count, size=80)
    probabilities = torch.tensor(outputs).softmax(1).numpy()
    expected = metrics.average_precision_score(labels, probabilities[:, 1] if class_count == 2 else probabilities)
    assert compute_score("multiclass", "pr-auc", outputs, labels) == pytest.approx(expected)


def test_rmse_matches_scikit_learn_without_missing_labels():
    outputs, labels = np.random.default_rng(0).normal(size=(2, 80, 3)).astype(np.float32) * np.float32([1, 9, 1])
    labels[:10] = labels[:, 2] = np.nan
    expected = metrics.root_mean_squared_error(labels[10:, :2], outputs[10:, :2])
    assert compute_score("regression", "rmse", outputs, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("metric", "select_best"), [("rmse", min), ("pr-auc", max)])
def test_metric_selects_the_best_epoch(tmp_path, metric, select_best):
    x = create_ring_graph().x
    labels = x[:, 0] if metric == "rmse" else (x[:, :2] > 0).float()
    preprocess(create_ring_graph(y=labels), tmp_path / "store", walk_sets=1)
    result = train(tmp_path / "store", tmp_path / "run", **TINY_MODEL, metric=metric, eval_every=1)
    history = Run(tmp_path / "run").load_latest_checkpoint().progress.history
    assert result["valid"] == pytest.approx(select_best(epoch.valid[metric] for epoch in history))
    assert evaluate(tmp_path / "run")["test"] == result["scores"]["test"][metric]
