"""The interface of a task type: everything that depends on the kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pathgcn.trainer.names import match_names
from pathgcn.trainer.records import LabelSummary, Scaling, Scores, Thresholds


class Task(ABC):
    """`outputs` are the model's [rows, classes]; `labels` are in the model's numbering, as `map_labels` returns them.

    `compute_loss` and `compute_statistics` take tensors on any device, and copy nothing to `device`.
    """

    name: ClassVar[str]  # As in a store's manifest.
    metrics: ClassVar[tuple[str, ...]]  # The first is the default, unless the positive classes are rare.
    allows_consistency: ClassVar[bool] = False
    allows_class_weight: ClassVar[bool] = False
    allows_bfloat16: ClassVar[bool] = True  # As a default; --precision overrides it.
    scales_targets: ClassVar[bool] = False
    ignored_label: float  # A row with this label has no loss.
    label_summary: LabelSummary | None = None  # Without it, there is no baseline and no positive class.
    thresholds: Thresholds | None = None  # If set, the statistics and the `prediction` column follow them.

    def __init__(self, classes: list[Any], target_scaling: Scaling, device: torch.device) -> None:
        self.classes = classes

    @classmethod
    def choose_recipe(cls, class_count: int, labelled_count: int, block: str | None) -> str:
        """The name of the default settings for this data."""
        return "many labels"

    @classmethod
    @abstractmethod
    def summarize_labels(cls, chunks: Iterable[np.ndarray], row_count: int, class_count: int) -> LabelSummary:
        """`chunks` hold the labels of the `row_count` training rows, and are read once."""

    @property
    def positive_classes(self) -> list[int]:
        return self.label_summary.positive_classes if self.label_summary else []

    def needs_thresholds(self, metric: str) -> bool:
        """Whether a run with this metric chooses `thresholds` on its validation rows."""
        return False

    def set_class_weights(self, power: float, device: torch.device) -> None:
        """If `allows_class_weight`: weight `compute_loss` by the classes' inverse frequencies to this `power`."""
        raise NotImplementedError

    def match_classes(self, source_classes: list[Any]) -> np.ndarray:
        """The model's index of each of a store's classes, or -1."""
        return match_names(source_classes, self.classes)

    def initialize_new_output(self, index: int, known_outputs: Tensor) -> Tensor:
        """The output map's row for a class that a trained model lacks, given the rows of the classes that it has.

        A row holds the weights and then the bias. Zeros predict the centre of a scaled target.
        """
        return known_outputs.new_zeros(known_outputs.shape[1])

    @abstractmethod
    def count_labels(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """For a store's labels, in its own numbering: the rows that have each class or target."""

    @abstractmethod
    def map_labels(self, labels: np.ndarray, source_classes: list[Any]) -> np.ndarray:
        """Convert the labels of a store whose classes are `source_classes` to the model's numbering."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The sum of the rows' losses, with no host synchronisation and no copy to the device."""

    @abstractmethod
    def compute_statistics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Sufficient statistics of the scores, of a fixed shape. They are summed over shards and ranks."""

    @abstractmethod
    def compute_scores(self, statistics: np.ndarray, metric: str | None) -> Scores:
        """The metrics that follow from the summed statistics. Some are included only if they are `metric`."""

    @abstractmethod
    def compute_baseline_statistics(self, labels: np.ndarray, summary: LabelSummary) -> np.ndarray:
        """What `compute_statistics` gives for the best constant prediction on the training rows."""

    @abstractmethod
    def describe_baseline(self, metric: str) -> str:
        """The name of the constant prediction that `metric` scores."""

    def build_ranked_rows(self, outputs: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """If the task has a ranking metric: the arguments of `RankingAccumulator.add_rows`, from outputs on the CPU."""
        raise NotImplementedError

    def list_pr_auc_classes(self) -> list[int]:
        """The indices of the classes that `pr-auc` is averaged over."""
        return self.positive_classes or list(range(len(self.classes)))

    @abstractmethod
    def compute_class_scores(self, statistics: np.ndarray) -> list[dict[str, Any]]:
        """A row of the report for each class or target."""

    @abstractmethod
    def build_output_columns(self, outputs: Tensor) -> dict[str, Any]:
        """The columns that `predict` writes, as Arrow or NumPy arrays, from outputs on the CPU."""

    def _name_columns(self, prefix: str, values: np.ndarray) -> dict[str, Any]:
        return {f"{prefix}_{name}": column for name, column in zip(self.classes, values.T.copy(), strict=True)}

    def _reorder_columns(self, labels: np.ndarray, source_classes: list[Any], absent: np.ndarray) -> np.ndarray:
        """For labels with a column for each class. `absent` stands for a class that the source lacks."""
        indices = match_names(self.classes, source_classes)
        return np.stack([labels[:, index] if index >= 0 else absent for index in indices], 1)
