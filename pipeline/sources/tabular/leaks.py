"""Columns that give the label away: row counters, since tables are often sorted by label, and copies of the label."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from pathgcn.pipeline.sources.tabular.cells import ColumnProfile
from pathgcn.pipeline.sources.tabular.node_rows import normalize_name

_COUNTER_NAME = re.compile(r"index\d*|idx|level\d+|unnamed\d+|row(s|num|number|no|nr|id|idx|index|names?)?")
_MIN_ROWS = 8  # In fewer rows, a real feature has either pattern by chance too often.
_MIN_ROWS_FOR_ANY_START = 20
_MIN_ROWS_FOR_GAPS = 50


def is_row_counter(profile: ColumnProfile) -> bool:
    """Whether the numbers are consecutive in some order, or are what filtering or concatenating left of such."""
    count = profile.number_count
    if not profile.is_integral or not math.isfinite(profile.maximum - profile.minimum):
        return False
    span = profile.maximum - profile.minimum + 1
    if _COUNTER_NAME.fullmatch(normalize_name(profile.name)) and span >= min(count, _MIN_ROWS_FOR_ANY_START):
        return True
    if profile.is_increasing and count >= max(_MIN_ROWS_FOR_GAPS, span / 2):
        return True
    if count != span or count < (_MIN_ROWS if profile.minimum in (0, 1) else _MIN_ROWS_FOR_ANY_START):
        return False
    mean = (profile.minimum + profile.maximum) / 2
    return math.isclose(profile.square_sum / count, mean**2 + (count**2 - 1) / 12, rel_tol=1e-9)


@dataclass
class CopyDetector:
    """Whether a column and one label column determine each other, in the rows that have both.

    Any two columns without repeats do, so a regression target and its copy must also be in the same or reverse order.
    """

    is_regression: bool
    is_named_after_label: bool  # If so, the label need only determine the column, as it does `label_cat`.
    is_rejected: bool = False
    row_count: int = 0
    _value_by_label: dict[float, object] = field(default_factory=dict)

    def update(self, labels: np.ndarray, values: np.ndarray) -> None:
        """`values` are floats or the integer codes of categories, and none is missing."""
        self.row_count += len(labels)
        distinct, first_rows, codes = np.unique(labels, return_index=True, return_inverse=True)
        if self.is_regression:
            self._value_by_label = dict(list(self._value_by_label.items())[:1024])  # Bounds the memory.
        known = self._value_by_label
        pairs = zip(distinct.tolist(), values[first_rows].tolist(), strict=True)
        self.is_rejected |= (
            bool((values[first_rows][codes] != values).any())
            or any(known.setdefault(label, value) != value for label, value in pairs)
            or (len(set(known.values())) < len(known) and not self.is_named_after_label)
        )
        if self.is_regression and not self.is_rejected and values.dtype.kind == "f":
            steps = np.diff(np.array([known[label] for label in sorted(known)], np.float64))
            self.is_rejected = not ((steps > 0).all() or (steps < 0).all())

    def is_copy(self, is_numeric: bool) -> bool:
        label_count = len(self._value_by_label)
        if self.is_rejected or len(set(self._value_by_label.values())) < 2 or self.row_count < _MIN_ROWS:
            return False
        return (self.is_regression and is_numeric) or self.row_count >= 2 * label_count
