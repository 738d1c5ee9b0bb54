"""The column of a node table that --time-column names."""

import numpy as np

from pathgcn.pipeline.sources.tabular.cells import ColumnProfile, parse_numbers
from pathgcn.pipeline.sources.tabular.dates import DateProfile, parse_dates
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows


def read_times(table: NodeRows, index: int, date_order: str | None) -> np.ndarray:
    """Each row's time as float64, or NaN. The cells are dates, or numbers such as years, steps or Unix times."""
    name, hint = table.names[index], ", or name another --time-column"
    dates, numbers = DateProfile(name, date_order), ColumnProfile(name, table.delimiter)
    for rows in table.read():
        dates.update(rows, index)
        numbers.update(rows, index)
    if date_format := dates.infer_format(hint):
        return np.concatenate([parse_dates(rows, index, name, date_format) for rows in table.read()])
    numbers.require_numbers(hint)
    return np.concatenate([parse_numbers(rows, index, name) for rows in table.read()])
