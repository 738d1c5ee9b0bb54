"""Fit the scales, missing-value indicators and calendar cycles of dense feature columns."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.sources.tabular.dates import SECONDS_PER_DAY
from pathgcn.pipeline.store.manifest import FeatureSchema
from pathgcn.trainer.data.distributions import (
    compute_moments,
    fit_scaling,
    has_heavy_tail,
    merge_moments,
    select_present_values,
)
from pathgcn.trainer.records import Cycle, QuantileScale, Scaling

_MAX_TABLE_WIDTH = 256  # Wider tables are embeddings or bags of words, and are standardised like vectors.
_CHUNK_ROWS = 4096  # Bounds the float64 copies of dense features.
_SAMPLE_ROWS = 1 << 16
_KNOT_RANKS = np.array([NormalDist().cdf(score) for score in np.linspace(-3, 3, 31)])
_SUPPRESSING_STD = 1e30  # Scales every date and time to 0.
_DAY_PERIODS = (7.0, 365.2425)
MAX_CYCLES = {"date": len(_DAY_PERIODS) + 1, "time": 1}


class DenseFit(NamedTuple):
    scaling: Scaling
    quantile_scales: list[QuantileScale]
    indicator_columns: list[int]
    cycles: list[Cycle]

    @property
    def width(self) -> int:
        """The model's inputs."""
        return len(self.scaling.mean) + len(self.quantile_scales) + len(self.indicator_columns) + 2 * len(self.cycles)


class DenseFitter:
    """Call `update` for each of `shard_count` shards, then `finish`."""

    def __init__(self, schema: FeatureSchema, shard_count: int) -> None:
        spans = schema.list_spans("dense")
        # The columns whose distributions are examined, with the group of each.
        self._groups = {
            index: (column, span)
            for column, span in spans
            if (column.width == 1 and len(spans) <= _MAX_TABLE_WIDTH) or column.kind in MAX_CYCLES
            for index in span
        }
        self._shard_sample_rows = math.ceil(_SAMPLE_ROWS / shard_count)
        self._moments: list[np.ndarray] = []
        self._samples: list[np.ndarray] = []
        self._missing_keys = np.zeros(schema.get_width("dense"), np.uint64)  # Equal if missing in the same rows.
        self._rng = np.random.default_rng(0)

    def update(self, dense: np.ndarray, is_training: np.ndarray) -> None:
        for start in range(0, len(dense), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            self._moments.append(compute_moments(dense[rows]))
            if np.isnan(dense[rows].min()):
                is_missing = np.isnan(dense[rows][is_training[rows]])
                is_missing = is_missing[is_missing.any(1)]
                self._missing_keys += self._rng.integers(1, 2**64, len(is_missing), np.uint64) @ is_missing
        training_rows = np.flatnonzero(is_training)
        sampled_rows = training_rows[:: math.ceil(len(training_rows) / self._shard_sample_rows)]
        self._samples.append(dense[np.ix_(sampled_rows, np.array(list(self._groups), np.int64))])

    def finish(self) -> DenseFit:
        scaling, quantile_scales, cycles = merge_moments(self._moments), [], []
        for position, (index, (column, span)) in enumerate(self._groups.items()):
            values = select_present_values(np.concatenate([sample[:, position] for sample in self._samples]))
            value_range = float(np.ptp(values)) if len(values) else 0.0
            if value_range:
                own_scaling = fit_scaling([values[:, None]])
                scaling.mean[index], scaling.std[index] = own_scaling.mean[0], own_scaling.std[0]
            if has_heavy_tail(values):
                quantile_scales.append(_fit_quantile_scale(index, values))
            if column.kind not in MAX_CYCLES:
                continue
            if not value_range:  # Otherwise a time of day would reach a model of plain dates unscaled.
                scaling.mean[index], scaling.std[index] = 0.0, _SUPPRESSING_STD
            elif index == span[-1]:
                cycles.append(Cycle(index, SECONDS_PER_DAY))
            else:
                cycles += [Cycle(index, period) for period in _DAY_PERIODS if value_range >= 2 * period]
        keys, first_columns = np.unique(self._missing_keys, return_index=True)
        return DenseFit(scaling, quantile_scales, sorted(first_columns[keys != 0].tolist()), cycles)


def _fit_quantile_scale(index: int, values: np.ndarray) -> QuantileScale:
    """Map some quantiles to the normal scores of their mid-ranks, shifted and scaled to mean 0 and variance 1."""
    values = np.sort(values)
    knots = np.unique(values[np.rint(_KNOT_RANKS * (len(values) - 1)).astype(np.int64)])
    if len(knots) < 3:  # Nearly all values are equal.
        knots = np.unique([values[0], *knots, values[-1]])
    ranks = (np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")) / (2 * len(values))
    scores = np.array([NormalDist().inv_cdf(rank) for rank in ranks])
    mapped = np.interp(values, knots, scores)
    return QuantileScale(index, knots.tolist(), ((scores - mapped.mean()) / mapped.std()).tolist())
