"""The task with real-valued targets."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pathgcn.trainer.records import LabelSummary, Scaling, Scores, TargetTransform
from pathgcn.trainer.tasks.base import Task

_MEDIAN_SAMPLE_CELLS = 1 << 22  # Rows x targets. Above it, the medians are those of evenly spaced rows.


class RegressionTask(Task):
    """Labels are [rows, targets] in the user's units, with NaN where missing. Outputs are scaled by `Scaling`.

    The statistics are each target's sum of absolute errors, sum of squared errors and number of labels.
    """

    name = "regression"
    metrics = ("mae", "rmse")
    allows_bfloat16 = False
    scales_targets = True
    ignored_label = np.nan

    def __init__(self, classes: list[Any], target_scaling: Scaling, device: torch.device) -> None:
        super().__init__(classes, target_scaling, device)
        self._mean = torch.tensor(target_scaling.mean, dtype=torch.float32, device=device)
        self._std = torch.tensor(target_scaling.std, dtype=torch.float32, device=device)
        transforms = target_scaling.transforms or [TargetTransform(None, None, None)] * len(classes)

        def collect_values(name: str, default: float) -> Tensor:
            values = [default if (value := getattr(item, name)) is None else value for item in transforms]
            return torch.tensor(values, dtype=torch.float32, device=device)

        self._has_units = any(transform.unit for transform in transforms)
        self._units = collect_values("unit", 0)
        self._minimum, self._maximum = collect_values("minimum", -math.inf), collect_values("maximum", math.inf)

    @classmethod
    def summarize_labels(cls, chunks: Iterable[np.ndarray], row_count: int, class_count: int) -> LabelSummary:
        stride = row_count * class_count // _MEDIAN_SAMPLE_CELLS + 1
        sums, counts, samples = np.zeros(class_count), np.zeros(class_count), []
        for labels in chunks:
            sums += np.nansum(labels, 0, np.float64)
            counts += np.count_nonzero(~np.isnan(labels), axis=0)
            samples.append(labels[::stride].copy())
        means = (sums / np.maximum(counts, 1)).tolist()
        columns = (column[~np.isnan(column)] for column in np.concatenate(samples).T)
        medians = [float(np.median(values)) if len(values) else means[index] for index, values in enumerate(columns)]
        return LabelSummary(means=means, medians=medians)

    def match_classes(self, source_classes: list[Any]) -> np.ndarray:
        """A single target matches under any name."""
        if len(source_classes) == len(self.classes) == 1:
            return np.zeros(1, np.int64)
        return super().match_classes(source_classes)

    def count_labels(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.asarray(np.count_nonzero(~np.isnan(labels), axis=0))

    def map_labels(self, labels: np.ndarray, source_classes: list[Any]) -> np.ndarray:
        if source_classes == self.classes or len(source_classes) == len(self.classes) == 1:
            return labels
        return self._reorder_columns(labels, source_classes, np.full(len(labels), np.nan, np.float32))

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        mean, std = self._mean.to(outputs.device), self._std.to(outputs.device)
        if self._has_units:
            units = self._units.to(outputs.device)
            labels = torch.where(units > 0, torch.asinh(labels / units), labels)
        targets = torch.where(labels.isnan(), outputs.detach(), (labels - mean) / std)
        return functional.smooth_l1_loss(outputs, targets, reduction="sum", beta=0.1) / outputs.shape[1]

    def _unscale_outputs(self, outputs: Tensor) -> Tensor:
        device = outputs.device
        values = outputs * self._std.to(device) + self._mean.to(device)
        if self._has_units:
            units = self._units.to(device)
            values = torch.where(units > 0, torch.sinh(values) * units, values)
        return values.clamp(self._minimum.to(device), self._maximum.to(device))

    def compute_statistics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = (self._unscale_outputs(outputs) - labels).abs().double()
        label_counts = (~labels.isnan()).sum(0, dtype=torch.float64)
        return torch.stack([errors.nansum(0), errors.square().nansum(0), label_counts])

    def compute_scores(self, statistics: np.ndarray, metric: str | None) -> Scores:
        """`rmse` is the mean of the targets' root mean squared errors, as in OGB's evaluator."""
        error_sums, square_sums, label_counts = statistics[:, statistics[-1] > 0]
        scores = {"mae": float(error_sums.sum() / label_counts.sum())}
        if metric == "rmse":
            scores[metric] = float(np.sqrt(square_sums / label_counts).mean())
        return scores

    def compute_baseline_statistics(self, labels: np.ndarray, summary: LabelSummary) -> np.ndarray:
        """The median minimises the absolute errors, and the mean the squared errors."""
        errors = np.abs(labels - np.array(summary.medians)), np.square(labels - np.array(summary.means))
        return np.nansum([*errors, ~np.isnan(labels)], axis=1)

    def describe_baseline(self, metric: str) -> str:
        return "training mean" if metric == "rmse" else "training median"

    def compute_class_scores(self, statistics: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"class": name, "rows": int(label_count), "mae": error_sum / max(label_count, 1)}
            for name, (error_sum, _, label_count) in zip(self.classes, statistics.T.tolist(), strict=True)
        ]

    def build_output_columns(self, outputs: Tensor) -> dict[str, Any]:
        predictions = self._unscale_outputs(outputs).numpy()
        if len(self.classes) == 1:
            return {"prediction": predictions[:, 0]}
        return self._name_columns("prediction", predictions)
