"""Tasks with one class, or any number of labels, for each row."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from pathgcn.pipeline.store.reader import has_label
from pathgcn.trainer.records import LabelSummary, Scaling, Scores
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.metrics import RANKING_METRICS

_FEW_LABELLED_ROWS = 1000
_MANY_TARGETS = 32
_MIN_INITIAL_PROBABILITY = 1e-4
_RARE_SHARE = 0.15  # Of the training rows.
_MINORITY_SHARE = 0.4  # The first of two classes is positive below it, so the folds of balanced classes agree.


class ClassificationTask(Task):
    """The statistics are each class's true positives, predicted positives and actual positives.

    Class weights w move the optimal logits by log(w). The weighted loss adds that offset to the outputs, so the
    outputs themselves stay calibrated.
    """

    allows_class_weight = True

    def needs_thresholds(self, metric: str) -> bool:
        """Only with a ranking metric, which thresholds do not change."""
        summary = self.label_summary
        if summary is None or not summary.positive_classes:
            return False
        return metric == "pr-auc" or (summary.is_rare and metric in RANKING_METRICS)

    def _get_class_shares(self) -> np.ndarray:
        assert self.label_summary is not None
        return np.array(self.label_summary.means)

    def _apply_thresholds(self, probabilities: Tensor) -> Tensor:
        """The mask of the probabilities that reach their class's threshold."""
        assert self.thresholds is not None
        limits = [math.inf if threshold is None else threshold for threshold in self.thresholds]
        return probabilities >= probabilities.new_tensor(limits)

    def describe_baseline(self, metric: str) -> str:
        return "majority class"

    def compute_scores(self, statistics: np.ndarray, metric: str | None) -> Scores:
        true_positives, predicted, actual = statistics
        denominators = predicted + actual
        occurs = denominators > 0
        class_f1 = 2 * true_positives[occurs] / denominators[occurs]
        return {
            "micro-f1": float(2 * true_positives.sum() / max(denominators.sum(), 1)),
            "macro-f1": float(class_f1.mean()) if occurs.any() else 0.0,
        }

    def compute_class_scores(self, statistics: np.ndarray) -> list[dict[str, Any]]:
        rows = [
            {
                "class": name,
                "rows": int(actual),
                "precision": true_positives / max(predicted, 1),
                "recall": true_positives / max(actual, 1),
                "f1": 2 * true_positives / max(predicted + actual, 1),
            }
            for name, (true_positives, predicted, actual) in zip(self.classes, statistics.T.tolist(), strict=False)
        ]
        if self.thresholds is None:
            return rows
        return [row | {"threshold": threshold} for row, threshold in zip(rows, self.thresholds, strict=True)]


class MulticlassTask(ClassificationTask):
    """Labels are class indices. A class that the model lacks has the index `len(classes)`, and no loss."""

    name = "multiclass"
    metrics = ("accuracy", "micro-f1", "macro-f1", "roc-auc", "pr-auc")
    allows_consistency = True
    _class_weights: Tensor | None = None

    def __init__(self, classes: list[Any], target_scaling: Scaling, device: torch.device) -> None:
        super().__init__(classes, target_scaling, device)
        self.ignored_label = len(classes)

    @classmethod
    def choose_recipe(cls, class_count: int, labelled_count: int, block: str | None) -> str:
        if labelled_count >= _FEW_LABELLED_ROWS or block == "residual":
            return "many labels"
        return "few labels, bare" if block == "bare" else "few labels"

    @classmethod
    def summarize_labels(cls, chunks: Iterable[np.ndarray], row_count: int, class_count: int) -> LabelSummary:
        """The classes other than the most frequent one are rare if together they have under `_RARE_SHARE`."""
        counts = sum((np.bincount(labels, minlength=class_count) for labels in chunks), np.zeros(class_count, np.int64))
        is_rare = bool(0 < row_count - counts.max() < _RARE_SHARE * row_count)
        positive_classes = []
        if is_rare:
            positive_classes = [index for index in np.flatnonzero(counts).tolist() if index != counts.argmax()]
        elif class_count == 2:
            positive_classes = [0 if counts[0] < _MINORITY_SHARE * row_count else 1]
        return LabelSummary(means=(counts / row_count).tolist(), positive_classes=positive_classes, is_rare=is_rare)

    def set_class_weights(self, power: float, device: torch.device) -> None:
        """The mean weight of the training rows is 1."""
        shares = self._get_class_shares()
        weights = np.where(shares > 0, shares, 1) ** -power
        self._class_weights = torch.tensor(weights / (weights @ shares), dtype=torch.float32, device=device)

    def initialize_new_output(self, index: int, known_outputs: Tensor) -> Tensor:
        """The mean of the known logits, which exceeds no row's largest."""
        return known_outputs.sum(0) / max(len(known_outputs), 1)

    def count_labels(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.bincount(labels[labels >= 0], minlength=class_count)

    def map_labels(self, labels: np.ndarray, source_classes: list[Any]) -> np.ndarray:
        if source_classes == self.classes:
            return labels
        indices = self.match_classes(source_classes)
        mapping = np.where(indices < 0, len(self.classes), indices)
        return np.array([*mapping, -1], np.int32)[labels]  # The missing label, -1, selects the last entry.

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = self._class_weights
        logits = outputs if weights is None else outputs + weights.log()
        return functional.cross_entropy(logits, labels.long(), weights, reduction="sum", ignore_index=len(self.classes))

    def _predict_classes(self, outputs: Tensor) -> Tensor:
        """With thresholds: the most probable positive class that reaches its own, or else the most frequent other."""
        if self.thresholds is None:
            return outputs.argmax(1)
        probabilities = outputs.softmax(1)
        is_reached = self._apply_thresholds(probabilities)
        shares = self._get_class_shares()
        shares[self.positive_classes] = -1
        return torch.where(is_reached.any(1), (probabilities * is_reached).argmax(1), int(shares.argmax()))

    def compute_statistics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        predictions = self._predict_classes(outputs)
        groups = labels[predictions == labels], predictions, labels
        return torch.stack([group.bincount(minlength=len(self.classes) + 1) for group in groups])

    def compute_scores(self, statistics: np.ndarray, metric: str | None) -> Scores:
        true_positives, _, actual = statistics
        return super().compute_scores(statistics, metric) | {"accuracy": float(true_positives.sum() / actual.sum())}

    def compute_baseline_statistics(self, labels: np.ndarray, summary: LabelSummary) -> np.ndarray:
        actual = np.bincount(labels, minlength=len(self.classes) + 1)
        is_majority = np.arange(len(actual)) == np.argmax(summary.means)
        return np.stack([actual * is_majority, len(labels) * is_majority, actual])

    def list_pr_auc_classes(self) -> list[int]:
        """In a run that records no positive class, it is the second of two."""
        return [1] if self.label_summary is None and len(self.classes) == 2 else super().list_pr_auc_classes()

    def build_ranked_rows(self, outputs: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_probabilities = outputs.double().log_softmax(1)
        log_odds = log_probabilities - (-log_probabilities.expm1()).log()
        return log_odds.float().numpy(), np.asarray(labels[:, None] == np.arange(len(self.classes)), np.int8)

    def build_output_columns(self, outputs: Tensor) -> dict[str, Any]:
        predictions = pa.array(self.classes).take(self._predict_classes(outputs).numpy())
        return {"prediction": predictions} | self._name_columns("probability", outputs.softmax(1).numpy())


class MultilabelTask(ClassificationTask):
    """Labels are [rows, classes] of 1, 0, or -1 where missing."""

    name = "multilabel"
    metrics = ("micro-f1", "macro-f1", "roc-auc", "pr-auc")
    ignored_label = -1
    _class_weights: Tensor | None = None  # [2, classes]: of the negative and of the positive rows.

    @classmethod
    def choose_recipe(cls, class_count: int, labelled_count: int, block: str | None) -> str:
        return "many targets" if class_count >= _MANY_TARGETS else "many labels"

    @classmethod
    def summarize_labels(cls, chunks: Iterable[np.ndarray], row_count: int, class_count: int) -> LabelSummary:
        """Every label is positive. They are rare if at least half of those that occur have under `_RARE_SHARE`."""
        counts = np.zeros((2, class_count), np.int64)
        for labels in chunks:
            counts += np.stack([(labels == 1).sum(0), (labels >= 0).sum(0)])
        shares = counts[0] / np.maximum(counts[1], 1)
        is_rare = bool(shares.any() and np.mean(shares[shares > 0] < _RARE_SHARE) >= 0.5)
        return LabelSummary(means=shares.tolist(), positive_classes=list(range(class_count)), is_rare=is_rare)

    def set_class_weights(self, power: float, device: torch.device) -> None:
        """For each label, the mean weight of the training rows is 1."""
        shares = np.stack([1 - self._get_class_shares(), self._get_class_shares()])
        weights = np.where(shares > 0, shares, 1) ** -power
        self._class_weights = torch.tensor(weights / (weights * shares).sum(0), dtype=torch.float32, device=device)

    def initialize_new_output(self, index: int, known_outputs: Tensor) -> Tensor:
        """The label's share of the training rows, as a constant probability."""
        output = super().initialize_new_output(index, known_outputs)
        output[-1] = torch.tensor(self._get_class_shares()[index]).logit(_MIN_INITIAL_PROBABILITY)
        return output

    def count_labels(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.asarray(np.count_nonzero(labels == 1, axis=0))

    def map_labels(self, labels: np.ndarray, source_classes: list[Any]) -> np.ndarray:
        if source_classes == self.classes:
            return labels
        return self._reorder_columns(labels, source_classes, np.where(has_label(labels), 0, -1).astype(np.int8))

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = (labels >= 0).float()
        if self._class_weights is not None:
            negative_weights, positive_weights = self._class_weights.unbind()
            weights = weights * torch.where(labels == 1, positive_weights, negative_weights)
            outputs = outputs + (positive_weights / negative_weights).log()
        loss = functional.binary_cross_entropy_with_logits(outputs, labels.float(), weights, reduction="sum")
        return loss / outputs.shape[1]

    def _predict_labels(self, outputs: Tensor) -> Tensor:
        probabilities = outputs.sigmoid()
        return probabilities > 0.5 if self.thresholds is None else self._apply_thresholds(probabilities)

    def compute_statistics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        is_predicted = self._predict_labels(outputs) & (labels >= 0)
        is_positive = labels == 1
        return torch.stack([mask.sum(0) for mask in (is_predicted & is_positive, is_predicted, is_positive)])

    def compute_baseline_statistics(self, labels: np.ndarray, summary: LabelSummary) -> np.ndarray:
        actual, is_majority = (labels == 1).sum(0), np.array(summary.means) > 0.5
        return np.stack([actual * is_majority, (labels >= 0).sum(0) * is_majority, actual])

    def build_ranked_rows(self, outputs: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.numpy(), labels

    def build_output_columns(self, outputs: Tensor) -> dict[str, Any]:
        probabilities, is_predicted = outputs.sigmoid().numpy(), self._predict_labels(outputs).numpy()
        offsets = np.concatenate([[0], np.cumsum(is_predicted.sum(1))])
        predictions = pa.ListArray.from_arrays(offsets, pa.array(self.classes).take(np.nonzero(is_predicted)[1]))
        return {"prediction": predictions} | self._name_columns("probability", probabilities)
