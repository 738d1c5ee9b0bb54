"""Histograms, thresholds, baselines and class weights, against scikit-learn."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import dummy, metrics

from pathgcn.trainer.records import Scaling
from pathgcn.trainer.tasks.metrics import MetricAccumulator
from pathgcn.trainer.tasks.ranking import RankingAccumulator, compute_average_precision, compute_roc_auc
from pathgcn.trainer.tasks.registry import TASKS
from pathgcn.trainer.tasks.thresholds import build_curve, choose_threshold


def create_fitted_task(name, training_labels, width):
    task = TASKS[name](list(range(width)), Scaling([0.0] * width, [1.0] * width), torch.device("cpu"))
    task.label_summary = task.summarize_labels(np.array_split(training_labels, 3), len(training_labels), width)
    return task


def generate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < 0.05).astype(np.int8)
    labels[0] = 1
    return (rng.normal(size=row_count) + 2 * labels - 4).astype(np.float32), labels


def accumulate_rows(log_odds, labels, rank_count=1):
    total = RankingAccumulator(1)
    for rows in np.array_split(np.arange(len(labels)), rank_count):
        ranking = RankingAccumulator(1)
        ranking.add_rows(log_odds[rows, None], labels[rows, None])
        total.merge(ranking)
    return total


def test_many_rows_are_ranked_in_bounded_memory_on_any_number_of_ranks(monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.tasks.ranking._MAX_EXACT_CELLS", 50_000)
    log_odds, labels = generate_rows(300_000)
    log_odds[:3] = np.inf, -np.inf, 1e30
    rankings = [accumulate_rows(log_odds, labels, rank_count) for rank_count in (1, 40)]
    [counts], [merged_counts] = (ranking.iterate_counts() for ranking in rankings)
    np.testing.assert_array_equal(counts, merged_counts)
    assert max(len(pickle.dumps(ranking)) for ranking in rankings) < log_odds.nbytes / 2
    scores = log_odds.clip(-99, 99)
    assert compute_roc_auc(counts) == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-5)
    assert compute_average_precision(counts) == pytest.approx(metrics.average_precision_score(labels, scores), abs=5e-4)


@given(st.integers(0, 999))
def test_threshold_has_the_best_f1_and_curve_counts_match(seed):
    log_odds, labels = generate_rows(300, seed)
    log_odds = log_odds.round(2) + np.float32(0.0003)  # Tied rows, and none on the edge of a bin.
    probabilities = torch.tensor(log_odds).sigmoid().numpy()
    histogram = accumulate_rows(log_odds, labels).compute_histogram(0)
    threshold = choose_threshold(histogram)
    precision, recall, _ = metrics.precision_recall_curve(labels, probabilities)
    expected = (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()
    assert metrics.f1_score(labels, probabilities >= threshold) == pytest.approx(expected)

    curve = build_curve(0, threshold, histogram, RankingAccumulator(1).compute_histogram(0))
    is_predicted = probabilities >= np.array(curve.thresholds)[:, None]
    assert curve.valid.predicted_positives == is_predicted.sum(1).tolist()
    assert curve.valid.true_positives == is_predicted[:, labels == 1].sum(1).tolist()
    assert curve.valid.true_positives[-1] == labels.sum() and curve.test.row_count == 0


@pytest.mark.parametrize(
    ("log_odds", "labels", "expected_log_odds"),
    [([-9, -7, -3], [0, 0, 1], -5), ([-3, -3], [0, 1], 0), ([-3, -2], [0, 0], 0), ([], [], 0)],
)
def test_threshold_is_midway_or_else_one_half(log_odds, labels, expected_log_odds):
    histogram = accumulate_rows(np.float32(log_odds), np.int8(labels)).compute_histogram(0)
    assert choose_threshold(histogram) == pytest.approx(1 / (1 + np.exp(-expected_log_odds)), rel=1e-3)


@pytest.mark.parametrize(
    ("counts", "positive_classes", "is_rare"),
    [
        ([2, 98], [0], True),
        ([98, 2], [1], True),
        ([30, 70], [0], False),
        ([49, 51], [1], False),
        ([100, 0], [1], False),
        ([3, 90, 0, 7], [0, 3], True),
        ([50, 49, 1], [], False),
    ],
)
def test_positive_classes_follow_from_the_counts(counts, positive_classes, is_rare):
    summary = create_fitted_task("multiclass", np.repeat(range(len(counts)), counts), len(counts)).label_summary
    assert (summary.positive_classes, summary.is_rare) == (positive_classes, is_rare)


@pytest.mark.parametrize(("positive_counts", "is_rare"), [([2, 50], True), ([2, 50, 50, 0, 0], False), ([0], False)])
def test_labels_are_rare_if_half_of_them_are(positive_counts, is_rare):
    labels = (np.arange(1000)[:, None] < positive_counts).astype(np.int8)
    labels[100:] = -1
    assert create_fitted_task("multilabel", labels, len(positive_counts)).label_summary.is_rare == is_rare


def test_many_classes_predict_the_most_probable_that_reaches_its_threshold():
    task = create_fitted_task("multiclass", np.repeat(range(3), [5, 90, 5]), 3)
    task.thresholds = [0.1, None, 0.6]
    probabilities = [[0.05, 0.9, 0.05], [0.15, 0.55, 0.3], [0.3, 0.05, 0.65], [0.05, 0.4, 0.55]]
    assert task.build_output_columns(torch.tensor(probabilities).log())["prediction"].to_pylist() == [1, 0, 2, 1]


def compute_baseline_scores(task, labels, metric):
    accumulator = MetricAccumulator(task, with_ranking=True, metric=metric)
    for chunk in np.array_split(labels, 2):
        accumulator.add_rows(torch.randn(len(chunk), len(task.classes)), chunk)
    return accumulator.compute_baseline_scores()


@pytest.mark.parametrize("task_name", ["multiclass", "multilabel"])
def test_class_baselines_match_a_dummy_classifier(task_name):
    """The majority of the training rows is the minority of the scored rows."""
    rng = np.random.default_rng(0)
    training_labels, labels = ((rng.random((200, 2)) < shares).astype(np.int8) for shares in ([0.1, 0.8], [0.7, 0.3]))
    if task_name == "multiclass":
        training_labels, labels = training_labels[:, 0], labels[:, 0]
    predictions = dummy.DummyClassifier().fit(training_labels, training_labels).predict(labels)
    expected = {f"{name}-f1": metrics.f1_score(labels, predictions, average=name) for name in ("micro", "macro")}
    expected |= {"roc-auc": 0.5, "pr-auc": metrics.average_precision_score(labels, np.zeros(labels.shape))}
    if task_name == "multiclass":
        expected["accuracy"] = metrics.accuracy_score(labels, predictions)
    task = create_fitted_task(task_name, training_labels, 2)
    assert compute_baseline_scores(task, labels, "pr-auc") == pytest.approx(expected)


def test_regression_baselines_are_the_training_median_and_mean():
    training_labels, labels = np.random.default_rng(0).lognormal(size=(2, 99, 2)).astype(np.float32)
    expected = {
        name: score(labels, dummy.DummyRegressor(strategy=strategy).fit(labels, training_labels).predict(labels))
        for name, strategy, score in (
            ("mae", "median", metrics.mean_absolute_error),
            ("rmse", "mean", metrics.root_mean_squared_error),
        )
    }
    missing = np.full((9, 2), np.nan, np.float32)
    task = create_fitted_task("regression", np.concatenate([training_labels, missing]), 2)
    assert compute_baseline_scores(task, np.concatenate([missing, labels]), "rmse") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("power", [0.5, 1.0])
@pytest.mark.parametrize("task_name", ["multiclass", "multilabel"])
def test_weighted_loss_is_minimal_at_the_true_probabilities(task_name, power):
    """In a group of rows whose shares differ from those of all the training rows."""

    def create_labels(counts):
        labels = np.repeat(range(3), counts)
        return labels if task_name == "multiclass" else np.eye(3, dtype=np.int8)[labels]

    task = create_fitted_task(task_name, create_labels([90, 8, 2]), 3)
    labels, shares = torch.tensor(create_labels([5, 3, 2])), torch.tensor([0.5, 0.3, 0.2])
    logits = (shares.log() if task_name == "multiclass" else shares.logit()).requires_grad_()
    unweighted_loss = task.compute_loss(logits.expand(10, 3), labels)
    task.set_class_weights(power, torch.device("cpu"))
    loss = task.compute_loss(logits.expand(10, 3), labels)
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-5
    assert loss > 1.2 * unweighted_loss
