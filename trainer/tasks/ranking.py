"""Count each class's positive and negative rows by log-odds, in bounded memory, and compute areas under curves."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

_MAX_EXACT_CELLS = 1 << 22  # Rows x classes. Above it, rows are counted in a histogram.
_MAX_HISTOGRAM_CELLS = 1 << 20  # Bins x classes.
_MIN_BINS, _MAX_BINS = 1 << 8, 1 << 16  # For each class.
_LOG_ODDS_LIMIT = 32  # The bins divide [-limit, limit] evenly. The first and the last also count the rows outside it.


class RankedCounts(NamedTuple):
    """One class's rows in groups of tied scores, or in bins, from the lowest score to the highest."""

    negatives: np.ndarray
    positives: np.ndarray

    def has_both_labels(self) -> bool:
        return bool(self.negatives.any() and self.positives.any())

    def count_at_or_above(self) -> tuple[np.ndarray, np.ndarray]:
        """For a threshold just below each group: the true positives and the predicted positives."""
        return np.cumsum(self.positives[::-1])[::-1], np.cumsum((self.positives + self.negatives)[::-1])[::-1]

    def merge_groups(self) -> "RankedCounts":
        """The counts of a model that gives every row the same score."""
        return RankedCounts(self.negatives.sum(keepdims=True), self.positives.sum(keepdims=True))


def compute_roc_auc(counts: RankedCounts) -> float:
    """The Mann-Whitney statistic. Both labels must occur.

    This equals scikit-learn's `roc_auc_score`, whose import alone would add a tenth to a short job.
    """
    negatives, positives = counts
    doubled_wins = int(positives @ (2 * np.cumsum(negatives) - negatives))  # Exact, so equal rankings score equally.
    return doubled_wins / (2 * int(positives.sum()) * int(negatives.sum()))


def compute_average_precision(counts: RankedCounts) -> float:
    """The mean, over the positive rows, of the precision at that row's score. A positive row must occur.

    This equals scikit-learn's `average_precision_score`.
    """
    true_positives, predicted = counts.count_at_or_above()
    has_positives = counts.positives > 0
    precisions = true_positives[has_positives] / predicted[has_positives]
    return float(np.average(precisions, weights=counts.positives[has_positives]))


def compute_bin_thresholds(bin_count: int) -> np.ndarray:
    """The probability at the lower edge of each bin, in float32 like the probabilities that it is compared with."""
    edges = (np.arange(bin_count) / bin_count * 2 - 1) * _LOG_ODDS_LIMIT
    return np.where(edges > -_LOG_ODDS_LIMIT, 1 / (1 + np.exp(-edges)), 0).astype(np.float32)


class RankingAccumulator:
    """Keeps rows up to `_MAX_EXACT_CELLS`, and only a histogram of them above that.

    The result depends on the rows alone, not on their order or on how they are divided among ranks.
    """

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        bin_count = min(max(_MAX_HISTOGRAM_CELLS // class_count, _MIN_BINS), _MAX_BINS)
        self._bin_count = 1 << (bin_count.bit_length() - 1)  # A power of two, so that the edges are exact.
        self._row_count = 0
        self._chunks: list[tuple[np.ndarray, np.ndarray]] = []
        self._histogram: np.ndarray | None = None  # [classes, 2, bins] of the rows that `_chunks` no longer holds.

    def add_rows(self, log_odds: np.ndarray, binary_labels: np.ndarray) -> None:
        """Both are [rows, classes]. A label is 1, 0, or -1 where it is unknown."""
        self._row_count += len(log_odds)
        self._chunks.append((log_odds, binary_labels))
        self.limit_memory(self._row_count)

    def merge(self, other: Self) -> None:
        self._row_count += other._row_count
        self._chunks += other._chunks
        if other._histogram is not None:
            self._histogram = other._histogram + (0 if self._histogram is None else self._histogram)
        self.limit_memory(self._row_count)

    def limit_memory(self, total_row_count: int) -> None:
        """Move the rows to the histogram if `total_row_count`, which may include other ranks' rows, is too large."""
        if total_row_count * self._class_count <= _MAX_EXACT_CELLS:
            return
        if self._histogram is None:
            self._histogram = np.zeros((self._class_count, 2, self._bin_count), np.int32)
        while self._chunks:
            log_odds, binary_labels = self._chunks.pop()
            for index, histogram in enumerate(self._histogram):
                histogram += self._count_in_bins(log_odds[:, index], binary_labels[:, index])

    def _count_in_bins(self, log_odds: np.ndarray, binary_labels: np.ndarray) -> np.ndarray:
        positions = (np.nan_to_num(log_odds).astype(np.float64) / _LOG_ODDS_LIMIT + 1) * (self._bin_count // 2)
        return _count_labels(positions.clip(0, self._bin_count - 1).astype(np.int64), binary_labels, self._bin_count)

    def _gather_column(self, class_index: int) -> tuple[np.ndarray, np.ndarray]:
        log_odds = [np.empty(0, np.float32), *(chunk[:, class_index] for chunk, _ in self._chunks)]
        binary_labels = [np.empty(0, np.int8), *(chunk[:, class_index] for _, chunk in self._chunks)]
        return np.concatenate(log_odds), np.concatenate(binary_labels)

    def compute_histogram(self, class_index: int) -> RankedCounts:
        """The counts in the bins of `compute_bin_thresholds`."""
        if self._histogram is not None:
            return RankedCounts(*self._histogram[class_index].astype(np.int64))
        return RankedCounts(*self._count_in_bins(*self._gather_column(class_index)))

    def iterate_counts(self) -> Iterator[RankedCounts]:
        """Each class's counts: by exact score if the rows were kept, and otherwise by bin."""
        for class_index in range(self._class_count):
            if self._histogram is not None:
                yield self.compute_histogram(class_index)
                continue
            log_odds, binary_labels = self._gather_column(class_index)
            scores, groups = np.unique(log_odds, return_inverse=True)
            yield RankedCounts(*_count_labels(groups, binary_labels, len(scores)))


def _count_labels(groups: np.ndarray, binary_labels: np.ndarray, group_count: int) -> np.ndarray:
    """[2, groups]: the negative and the positive rows of each group."""
    return np.stack([np.bincount(groups[binary_labels == label], minlength=group_count) for label in (0, 1)])
