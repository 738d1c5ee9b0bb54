"""Estimate the width of a model's input from a store's manifest, before an encoding is fitted."""

from typing import NamedTuple

from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.dense_fit import MAX_CYCLES
from pathgcn.trainer.data.sparse_fit import HASHED_KINDS, MAX_HASHED_INPUTS, MIN_ROW_COUNT


class InputWidths(NamedTuple):
    dense: int
    sparse: int


def estimate_input_widths(store: Store) -> InputWidths:
    """Upper bounds, unless the columns of one vector are missing in different rows. They exclude count features."""
    dense_width = sparse_width = hashed_width = 0
    for column in store.feature_columns:
        if column.block == "dense":
            quantile_width = column.width if column.width == 1 or column.kind in MAX_CYCLES else 0
            dense_width += column.width + 1 + quantile_width + 2 * MAX_CYCLES.get(column.kind, 0)
        elif column.kind in HASHED_KINDS:
            hashed_width = MAX_HASHED_INPUTS
        else:
            sparse_width += column.width
    if hashed_width:
        hashed_width = min(hashed_width, int(store.get_counts("features", "entries").sum()) // MIN_ROW_COUNT + 1)
    return InputWidths(dense_width, sparse_width + hashed_width)
