"""Decision thresholds and precision-recall curves, from histograms of the rows' log-odds.

A threshold is always the edge of a bin, so rounding that differs between devices or ranks rarely changes it.
"""

import numpy as np

from pathgcn.trainer.records import CurveCounts, PrecisionRecallCurve
from pathgcn.trainer.tasks.ranking import RankedCounts, compute_bin_thresholds

DEFAULT_THRESHOLD = 0.5

_CURVE_POINTS = 100  # For each of the validation and test rows, at evenly spaced recalls.


def choose_threshold(histogram: RankedCounts) -> float:
    """The probability that maximises F1, halfway in log-odds between the two rows that it separates.

    The highest wins a tie. Rows that have one label, or one score, give `DEFAULT_THRESHOLD`.
    """
    bins = np.flatnonzero(histogram.positives + histogram.negatives)
    if len(bins) < 2 or not histogram.has_both_labels():
        return DEFAULT_THRESHOLD
    true_positives, predicted = histogram.count_at_or_above()
    f1_scores = (2 * true_positives / (predicted + true_positives[0]))[bins[1:]]
    best = np.flatnonzero(f1_scores == f1_scores.max())[-1]
    edge = (bins[best] + 1 + bins[best + 1]) // 2
    return float(compute_bin_thresholds(len(predicted))[edge])


def build_curve(class_index: int, threshold: float, valid: RankedCounts, test: RankedCounts) -> PrecisionRecallCurve:
    """The counts at `threshold`, and at the highest thresholds that reach each level of recall."""
    bin_thresholds = compute_bin_thresholds(len(valid.positives))
    thresholds = {threshold}
    for histogram in (valid, test):
        if positive_count := int(histogram.positives.sum()):
            levels = -(-positive_count * np.arange(1, _CURVE_POINTS + 1) // _CURVE_POINTS)
            bins_from_top = np.searchsorted(np.cumsum(histogram.positives[::-1]), levels)
            thresholds.update(bin_thresholds[::-1][bins_from_top].tolist())
    descending_thresholds = sorted(thresholds, reverse=True)
    bins = np.searchsorted(bin_thresholds, descending_thresholds)

    def count_rows(histogram: RankedCounts) -> CurveCounts:
        true_positives, predicted = histogram.count_at_or_above()
        return CurveCounts(
            int(predicted[0]), int(true_positives[0]), true_positives[bins].tolist(), predicted[bins].tolist()
        )

    return PrecisionRecallCurve(class_index, threshold, descending_thresholds, count_rows(valid), count_rows(test))
