import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from pathgcn.trainer.records import Scaling
from pathgcn.trainer.tasks.metrics import MetricAccumulator
from pathgcn.trainer.tasks.registry import TASKS


def compute_scores(task_name, outputs, labels):
    """Accumulated as on three ranks, one of which has no rows."""
    task = TASKS[task_name](list("abc"), Scaling([0.0] * 3, [1.0] * 3), torch.device("cpu"))
    total = MetricAccumulator(task, with_ranking=True)
    for rows in (slice(25), slice(25, None)):
        accumulator = MetricAccumulator(task, with_ranking=True)
        accumulator.add_rows(torch.tensor(outputs[rows]), labels[rows])
        total.merge(accumulator)
    return total.compute_scores()


def assert_f1_matches(scores, labels, predictions):
    for average in ("micro", "macro"):
        assert scores[f"{average}-f1"] == pytest.approx(metrics.f1_score(labels, predictions, average=average))


@given(st.integers(0, 999))
def test_multiclass_scores_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    outputs, labels = rng.uniform(-3, 4, (80, 3)).astype(np.float32), rng.permutation(80) % 3
    scores = compute_scores("multiclass", outputs, labels)
    assert_f1_matches(scores, labels, outputs.argmax(1))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, outputs.argmax(1)))
    probabilities = torch.tensor(outputs).softmax(1)
    assert scores["roc-auc"] == pytest.approx(metrics.roc_auc_score(labels, probabilities, multi_class="ovr"))


@given(st.integers(0, 999))
def test_multilabel_scores_with_ties_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    outputs, labels = rng.integers(-3, 4, (80, 3)).astype(np.float32), rng.integers(2, size=(80, 3), dtype=np.int8)
    scores = compute_scores("multilabel", outputs, labels)
    assert_f1_matches(scores, labels, outputs > 0)
    assert scores["roc-auc"] == pytest.approx(metrics.roc_auc_score(labels, outputs))


@given(st.integers(0, 999))
def test_regression_scores_match_scikit_learn(seed):
    outputs, labels = np.random.default_rng(seed).normal(size=(2, 80, 3)).astype(np.float32)
    scores = compute_scores("regression", outputs, labels)
    assert scores.keys() == {"loss", "mae"}
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(labels, outputs), rel=1e-5)
