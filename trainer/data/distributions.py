"""Statistics of the columns of a sample, in which NaN is a missing value."""

from collections.abc import Iterable

import numpy as np

from pathgcn.trainer.records import Scaling

# Those of an exponential distribution are 2 and 9.
_MAX_SKEWNESS = 2.0
_MAX_KURTOSIS = 9.0


def compute_moments(chunk: np.ndarray) -> np.ndarray:
    """[3, columns]: the count of values, their mean and the sum of their squared deviations."""
    values = chunk.astype(np.float64)
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    mean = np.nansum(values, 0) / np.maximum(counts, 1)
    return np.stack([counts, mean, np.nansum(np.square(values - mean), 0)])


def merge_moments(moments: list[np.ndarray]) -> Scaling:
    """Each column's mean and standard deviation. A constant or empty column gets a deviation of 1."""
    counts, means, square_sums = np.stack(moments, 1)
    total_counts = np.maximum(counts.sum(0), 1)
    mean = (counts * means).sum(0) / total_counts
    std = np.sqrt((square_sums + counts * np.square(means - mean)).sum(0) / total_counts)
    is_constant = std <= 1e-7 * np.abs(mean) + 1e-30  # To the precision of float32.
    return Scaling(mean.tolist(), np.where(is_constant, 1, std).tolist())


def fit_scaling(chunks: Iterable[np.ndarray]) -> Scaling:
    return merge_moments(list(map(compute_moments, chunks)))


def select_present_values(column: np.ndarray) -> np.ndarray:
    return column[~np.isnan(column)].astype(np.float64)


def has_heavy_tail(values: np.ndarray) -> bool:
    """Whether a few of the `values`, none of them NaN, dominate the variance. No scale changes two distinct values."""
    if not len(values) or not ((values > values.min()) & (values < values.max())).any():
        return False
    scores = (values - values.mean()) / values.std()
    squares = np.square(scores)
    return bool(abs((squares * scores).mean()) > _MAX_SKEWNESS or np.square(squares).mean() > _MAX_KURTOSIS)
