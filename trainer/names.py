"""Match the names of columns, categories and classes between a store and a run."""

from collections.abc import Sequence

import numpy as np

from pathgcn.pipeline.common.values import canonicalize_value

_MAX_LISTED_NAMES = 5


def match_names(names: Sequence[object], known_names: Sequence[object]) -> np.ndarray:
    """The index of each name in `known_names`, by canonical form, or -1.

    Stores and runs of version 0.1.0 may hold several spellings of one value, so an equal spelling takes precedence.
    """
    exact_indices = {str(name): index for index, name in enumerate(known_names)}
    indices = np.array([exact_indices.get(str(name), -1) for name in names], np.int64)
    if unmatched := np.flatnonzero(indices < 0).tolist():
        canonical_indices: dict[str, int] = {}
        for index, name in enumerate(known_names):
            canonical_indices.setdefault(canonicalize_value(name), index)
        indices[unmatched] = [canonical_indices.get(canonicalize_value(names[index]), -1) for index in unmatched]
    return indices


def format_names(names: Sequence[object]) -> str:
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) or "none"
    return f"{text} and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else text
