"""Select the sparse columns that a model reads, and weight the terms of text columns."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.store.manifest import FeatureSchema
from pathgcn.trainer.records import TermWeights

MAX_HASHED_INPUTS = 1 << 16  # For all hashed groups of columns together. It bounds the input map.
HASHED_KINDS = ("text", "hashed")
MIN_ROW_COUNT = 2  # A term or category of one training row only identifies that row.


def fit_sparse_columns(
    schema: FeatureSchema,
    training_rows: Iterable[sp.csr_array],
    is_allowed: np.ndarray | None,
    known_columns: np.ndarray,
) -> tuple[list[int] | None, list[TermWeights]]:
    """The used columns, or None for all, and the weights of each text column.

    Of hashed groups, the columns that are most frequent in `training_rows` are used. Of the others, those in the mask
    `is_allowed`, or all if it is None. The `known_columns` of a trained model are always used.
    """
    spans = [(column, span) for column, span in schema.list_spans("sparse") if column.kind in HASHED_KINDS]
    if is_allowed is not None:
        is_allowed = is_allowed.copy()
        is_allowed[known_columns] = True
    if not spans:
        return None if is_allowed is None else np.flatnonzero(is_allowed).tolist(), []
    width = schema.get_width("sparse")
    frequencies, row_count = np.zeros(width, np.int32), 0
    for rows in training_rows:
        np.add.at(frequencies, rows.indices, np.int32(1))
        row_count += rows.shape[0]
    priorities = frequencies.copy()
    priorities[known_columns] = np.iinfo(np.int32).max
    is_used, candidate_groups = np.ones(width, bool) if is_allowed is None else is_allowed, []
    for _, span in spans:
        is_used[span.start : span.stop] = False
        is_frequent = priorities[span.start : span.stop] >= MIN_ROW_COUNT
        candidate_groups.append(span.start + np.flatnonzero(is_frequent))
    candidates = np.concatenate(candidate_groups)
    is_used[candidates[np.argsort(-priorities[candidates], kind="stable")[:MAX_HASHED_INPUTS]]] = True
    is_used[0] |= not is_used.any()  # A model needs an input.
    used_columns, term_weights = np.flatnonzero(is_used), []
    for column, span in spans:
        if column.kind == "text":
            start, stop = np.searchsorted(used_columns, [span.start, span.stop]).tolist()
            weights = 1 + np.log((1 + row_count) / (1 + frequencies[used_columns[start:stop]]))
            term_weights.append(TermWeights(start, weights.round(4).tolist()))
    return used_columns.tolist(), term_weights
