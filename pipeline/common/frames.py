"""Convert a table in memory to Arrow. pandas is optional, so it is imported only to convert one of its DataFrames."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from pathgcn.pipeline.common.errors import PathGCNError

_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)
_MIXED_TYPES = ("mixed", "mixed-integer")


def is_frame(value: object) -> bool:
    """Whether `value` is a pandas or Polars DataFrame, an Arrow table, or another object with an Arrow stream."""
    return hasattr(value, "__arrow_c_stream__")


def convert_to_arrow(frame: Any, origin: str) -> pa.Table:
    """The table that `frame.to_parquet` would write. `origin` names it in errors, such as "the nodes table".

    A pandas index becomes the last columns, except that a `RangeIndex` is only in `schema.pandas_metadata`.
    """
    if not is_frame(frame):
        raise PathGCNError(f"Expected a DataFrame or an Arrow table as {origin}, not {type(frame).__name__}.")
    try:
        is_pandas = hasattr(frame, "iloc") and hasattr(frame, "columns")
        table = _convert_pandas(frame, origin) if is_pandas else pa.table(frame)
    except _CONVERSION_ERRORS as error:
        raise PathGCNError(f"Cannot read {origin}, a {type(frame).__name__}, as a table: {error}") from error
    _require_unique_names(table.column_names, origin)
    for index, field in enumerate(table.schema):
        if (plain_type := _replace_view_types(field.type)) != field.type:
            table = table.set_column(index, field.name, table.column(index).cast(plain_type))
    return table


def _require_unique_names(names: list[str], origin: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise PathGCNError(f"There are {count} columns named {name!r} in {origin}. Rename or drop all but one.")


def _replace_view_types(data_type: pa.DataType) -> pa.DataType:
    """Polars exports text as `string_view`, which most of Arrow's kernels do not take."""
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(data_type.index_type, _replace_view_types(data_type.value_type), data_type.ordered)
    if pa.types.is_large_list(data_type):
        return pa.large_list(_replace_view_types(data_type.value_type))
    return data_type


def _convert_pandas(frame: Any, origin: str) -> pa.Table:
    import pandas as pd

    _require_unique_names([str(label) for label in frame.columns], origin)
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.SparseDtype):
            frame.isetitem(index, frame.iloc[:, index].sparse.to_dense())
        elif isinstance(dtype, pd.CategoricalDtype) and isinstance(dtype.categories, pd.IntervalIndex):  # From `cut`.
            frame.isetitem(index, frame.iloc[:, index].cat.rename_categories(str))
        elif dtype == np.dtype(object) and pd.api.types.infer_dtype(frame.iloc[:, index]) in _MIXED_TYPES:
            # Arrow would read a number among dates as a date. pandas also calls lists and UUIDs mixed.
            values = frame.iloc[:, index]
            cells = values.dropna()
            is_mixed = pd.api.types.infer_dtype(cells) in _MIXED_TYPES and len(set(map(type, cells))) > 1
            if is_mixed and not all(map(pd.api.types.is_list_like, cells)):
                raise _create_column_error(f"the column {values.name!r}", values, origin, "its types are mixed")
    try:
        return pa.Table.from_pandas(frame, nthreads=1)
    except _CONVERSION_ERRORS:
        columns = [(f"the column {label!r}", values) for label, values in frame.items()]
        columns += [("the index", frame.index.get_level_values(level)) for level in range(frame.index.nlevels)]
        for description, values in columns:
            try:
                pa.array(values, from_pandas=True)
            except _CONVERSION_ERRORS as error:
                raise _create_column_error(description, values, origin, error) from error
        raise


def _create_column_error(description: str, values: Any, origin: str, reason: object) -> PathGCNError:
    types = ", ".join(sorted({type(cell).__name__ for cell in values.dropna()}))
    return PathGCNError(
        f"Cannot read {description} of {origin}, which holds {types}: {reason}. Convert it to one type of number, "
        "text, date or flat list, or drop it."
    )
