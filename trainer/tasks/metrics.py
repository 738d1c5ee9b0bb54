"""Metrics, accumulated over shards and ranks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pathgcn.trainer.records import Scores
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.ranking import RankedCounts, RankingAccumulator, compute_average_precision, compute_roc_auc

RANKING_METRICS = frozenset({"roc-auc", "pr-auc"})  # They need every row's output.
_MINIMIZED_METRICS = frozenset({"mae", "rmse"})


def orient_score(metric: str, score: float) -> float:
    """The score, negated if smaller is better."""
    return -score if metric in _MINIMIZED_METRICS else score


class MetricAccumulator:
    """Sums the loss and statistics of a model and its baseline. Ranking metrics are computed only `with_ranking`.

    `metric` is the run's metric. The task adds it to the scores if it is not among those that it always reports.
    """

    def __init__(self, task: Task, with_ranking: bool, metric: str | None = None) -> None:
        self._task = task
        self._metric = metric
        self._loss_sum = 0.0
        self._statistics = np.zeros(())  # Broadcasts to the task's shape.
        self._baseline_statistics = np.zeros(())
        is_ranked = with_ranking and not RANKING_METRICS.isdisjoint(task.metrics)
        self.ranking = RankingAccumulator(len(task.classes)) if is_ranked else None
        self.row_count = 0

    def add_rows(self, outputs: Tensor, labels: np.ndarray) -> None:
        """The sums are computed on the device of `outputs`."""
        self.row_count += len(labels)
        device_labels = torch.from_numpy(labels).to(outputs.device)
        self._loss_sum += float(self._task.compute_loss(outputs, device_labels))
        self._statistics = self._statistics + self._task.compute_statistics(outputs, device_labels).cpu().numpy()
        if summary := self._task.label_summary:
            baseline_statistics = self._task.compute_baseline_statistics(labels, summary)
            self._baseline_statistics = self._baseline_statistics + baseline_statistics
        if self.ranking:
            self.ranking.add_rows(*self._task.build_ranked_rows(outputs.cpu(), labels))

    def merge(self, other: Self) -> Self:
        self.row_count += other.row_count
        self._loss_sum += other._loss_sum
        self._statistics = self._statistics + other._statistics
        self._baseline_statistics = self._baseline_statistics + other._baseline_statistics
        if self.ranking and other.ranking:
            self.ranking.merge(other.ranking)
        return self

    def compute_scores(self) -> Scores:
        """Empty if there are no rows."""
        if not self.row_count:
            return {}
        scores = {"loss": self._loss_sum / self.row_count} | self._task.compute_scores(self._statistics, self._metric)
        return scores | self._compute_areas(self.ranking.iterate_counts() if self.ranking else ())

    def compute_baseline_scores(self) -> Scores:
        """The scores of the constant prediction, without a loss. Empty if there are no rows or no `label_summary`."""
        if not self.row_count or self._task.label_summary is None:
            return {}
        scores = self._task.compute_scores(self._baseline_statistics, self._metric)
        counts = self.ranking.iterate_counts() if self.ranking else ()
        return scores | self._compute_areas(map(RankedCounts.merge_groups, counts))

    def _compute_areas(self, counts_by_class: Iterable[RankedCounts]) -> Scores:
        """Areas under curves, averaged over the classes that have both positive and negative rows."""
        areas = defaultdict(list)
        pr_auc_classes = set(self._task.list_pr_auc_classes() if self._metric == "pr-auc" else ())
        for class_index, counts in enumerate(counts_by_class):
            if counts.has_both_labels():
                areas["roc-auc"].append(compute_roc_auc(counts))
                if class_index in pr_auc_classes:
                    areas["pr-auc"].append(compute_average_precision(counts))
        return {name: float(np.mean(values)) for name, values in areas.items()}

    def compute_positive_scores(self) -> Scores:
        """The precision and recall of the positive classes' pooled rows. Each is omitted where it is undefined."""
        if not self.row_count:
            return {}
        true_positives, predicted, actual = self._statistics[:, self._task.positive_classes].sum(1).tolist()
        totals = {"precision": predicted, "recall": actual}
        return {name: true_positives / total for name, total in totals.items() if total}

    def compute_class_scores(self) -> list[dict[str, Any]]:
        """Empty if there are no rows."""
        return self._task.compute_class_scores(self._statistics) if self.row_count else []
