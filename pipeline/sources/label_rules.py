"""Which label values mean "no label", and which whole numbers are classes. Every source follows these rules.

`declared` is the value of `--missing-label`. If it is given, it replaces the default markers.
"""

import contextlib
import re
from collections.abc import Collection, Mapping

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.values import canonicalize_value

MISSING_WORDS = (
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "nil", "none", "?", "??", "???", "-", "--", "."),
    *("unknown", "unk", "unlabeled", "unlabelled", "missing", "undefined", "no label", "no_label", "not available"),
)
_MISSING_NUMBERS = frozenset({-1, -9, -99, -100, -999, -9999})
# With more distinct whole numbers than this, labels are not assumed to be classes.
MAX_INFERRED_CLASSES = 200
_MAX_ARBITRARY_CODES = 20  # The same limit for whole numbers that do not count up from 0 or 1.


def parse_missing_words(declared: str | None) -> tuple[str, ...]:
    """The markers in canonical form and lower case."""
    if declared is None:
        return MISSING_WORDS
    return tuple(filter(None, (canonicalize_value(item).lower() for item in declared.split(","))))


def _parse_missing_numbers(declared: str) -> set[float]:
    numbers = set()
    for word in parse_missing_words(declared):
        with contextlib.suppress(ValueError):
            numbers.add(float(word))
    return numbers


def _create_marker_error(markers: Collection[object], origin: str) -> PathGCNError:
    text = ",".join(sorted(map(canonicalize_value, markers)))
    return PathGCNError(
        f"{origin}: {text!r} may be a label or mean that there is none. List the values that mean no label with "
        f"--missing-label {text!r}, or give --missing-label '' if there are no such values."
    )


def find_missing_names(names: Collection[str], declared: str | None, has_empty_cells: bool, origin: str) -> set[str]:
    """The markers among the canonical class `names`."""
    words = parse_missing_words(declared)
    if declared is not None:
        return {name for name in names if name.lower() in words}
    numbers = set(map(str, _MISSING_NUMBERS))
    markers = {name for name in names if name.lower() in words or name in numbers}
    classes = set(names) - markers
    if not classes:
        return markers
    ambiguous = {name for name in markers if name.lower() in ("none", "nil") or len(classes) == 1}
    if "-" in markers and "+" in classes:
        return markers - {"-"}
    if "NA" in markers and all(re.fullmatch("[A-Z]{2}", name) for name in classes):  # Such as EU and AS.
        if has_empty_cells:
            return markers - {"NA"}
        ambiguous.add("NA")
    if ambiguous:
        raise _create_marker_error(ambiguous, origin)
    return markers


def find_missing_classes(values: Collection[float], declared: str | None, origin: str) -> set[float]:
    """The markers among the distinct whole numbers `values`. -1 and 1 alone are classes, as is a scale through -2."""
    distinct = set(values)
    if declared is not None:
        return distinct & _parse_missing_numbers(declared)
    negative = {value for value in distinct if value < 0}
    if distinct == {-1, 1} or {-2, -1} <= distinct:
        return set()
    if negative and (not negative <= _MISSING_NUMBERS or len(distinct - negative) == 1):
        raise _create_marker_error(negative, origin)
    return negative


def find_missing_targets(negative_counts: Mapping[float, int], declared: str | None, origin: str) -> set[float]:
    """The markers of regression targets, given how often each negative target occurs."""
    if declared is not None:
        return _parse_missing_numbers(declared)
    repeated = {value for value, count in negative_counts.items() if count > 1} & _MISSING_NUMBERS
    if repeated and negative_counts.keys() <= _MISSING_NUMBERS:
        raise _create_marker_error(repeated, origin)
    return set()


def is_class_numbering(values: Collection[float]) -> bool:
    """Whether the distinct whole numbers `values` count up from about 0, with few gaps."""
    return min(values) <= 1 and len(values) >= 0.8 * (max(values) - min(values) + 1)


def _has_decaying_tail(frequencies: np.ndarray) -> bool:
    """Whether the frequencies of ascending values fall from their mode to almost nothing, as those of counts do."""
    tail = frequencies[frequencies.argmax() :]
    if len(frequencies) < 7 or len(tail) < 5 or tail[-2:].mean() > 0.1 * tail[0]:
        return False
    return bool((np.diff(tail) <= 2 * np.sqrt(tail[1:])).all())  # Rises within the sampling noise are allowed.


def require_class_numbers(counts: Mapping[float, int], origin: str) -> None:
    """Raise if whole numbers with these row `counts` may be quantities instead of classes."""
    frequencies = np.array([counts[value] for value in sorted(counts)])
    class_count, singleton_count = len(counts), int((frequencies == 1).sum())
    if class_count < 5:
        return
    if is_class_numbering(counts):
        is_ambiguous = class_count > MAX_INFERRED_CLASSES or singleton_count > 0.8 * class_count
    else:
        is_ambiguous = class_count > _MAX_ARBITRARY_CODES or singleton_count >= max(3, class_count / 4)
    if is_ambiguous or _has_decaying_tail(frequencies):
        raise PathGCNError(
            f"{origin}: the labels are {class_count:,} different integers from {min(counts):.0f} to "
            f"{max(counts):.0f}, which may be classes or quantities. Say what they are with --task multiclass or "
            "regression."
        )
