"""Fit the scale and the range of regression targets to the training rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.store.reader import TRAIN, Store, has_label
from pathgcn.trainer.data.distributions import fit_scaling, has_heavy_tail, select_present_values
from pathgcn.trainer.records import Scaling, TargetTransform

_UNIT_QUANTILE = 0.25  # Of the non-zero magnitudes. Above the unit, asinh is a logarithm.
_RANGE_FACTOR = 10  # How far a prediction's magnitude may go beyond the targets', where it is bounded.


class TargetScale(NamedTuple):
    """One target's part of a `Scaling`."""

    mean: float
    std: float
    transform: TargetTransform


def list_target_scales(scaling: Scaling) -> list[TargetScale]:
    transforms = scaling.transforms or [TargetTransform(None, None, None)] * len(scaling.mean)
    return list(map(TargetScale, scaling.mean, scaling.std, transforms))


def fit_target_scaling(
    store: Store, split: str, sampled_shards: list[int], known_targets: Mapping[int, TargetScale]
) -> Scaling:
    """The range is that of all the training rows. The rest is estimated from `sampled_shards`.

    One of the `known_targets` keeps its scale, and its range can only widen.
    """
    samples, minimum, maximum = [], np.full(len(store.classes), np.nan), np.full(len(store.classes), np.nan)
    for shard in np.flatnonzero(store.get_labelled_counts(split, TRAIN)).tolist():
        labels, roles = store.read_labels(shard, split)
        targets = labels[has_label(labels) & (roles == TRAIN)]
        minimum, maximum = np.fmin(minimum, np.fmin.reduce(targets)), np.fmax(maximum, np.fmax.reduce(targets))
        if shard in sampled_shards:
            samples.append(targets)
    sample, transforms = np.concatenate(samples).astype(np.float64), []
    for index, column in enumerate(sample.T):
        known = known_targets.get(index)
        unit = known.transform.unit if known else _fit_unit(select_present_values(column))
        transform = _fit_transform(unit, float(minimum[index]), float(maximum[index]))
        if known:
            transform = _merge_ranges(known.transform, transform)
        if transform.unit:
            sample[:, index] = np.arcsinh(column / transform.unit)
        transforms.append(transform)
    scaling = fit_scaling([sample])
    for index, known in known_targets.items():
        scaling.mean[index], scaling.std[index] = known.mean, known.std
    return Scaling(scaling.mean, scaling.std, transforms)


def _merge_ranges(first: TargetTransform, second: TargetTransform) -> TargetTransform:
    minimum = None if first.minimum is None or second.minimum is None else min(first.minimum, second.minimum)
    maximum = None if first.maximum is None or second.maximum is None else max(first.maximum, second.maximum)
    return TargetTransform(first.unit, minimum, maximum)


def _fit_unit(values: np.ndarray) -> float | None:
    return float(np.quantile(np.abs(values[values != 0]), _UNIT_QUANTILE)) if has_heavy_tail(values) else None


def _fit_transform(unit: float | None, minimum: float, maximum: float) -> TargetTransform:
    """Predictions keep a sign that all targets share. A heavy tail is bounded too, as sinh magnifies every error."""
    lower = minimum / _RANGE_FACTOR if minimum >= 0 else minimum * _RANGE_FACTOR if unit else None
    upper = maximum / _RANGE_FACTOR if maximum <= 0 else maximum * _RANGE_FACTOR if unit else None
    return TargetTransform(unit, lower, upper)
