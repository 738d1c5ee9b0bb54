"""The headerless CSV files of numbers that TU and OGB data sets consist of."""

import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import open_decompressed, require_memory, translate_read_errors

_BYTES_PER_CELL = 16  # The 8 of the matrix, and the copies that staging makes.


def _measure_shape(path: Path) -> tuple[int, int]:
    """An upper bound on the row count, and the width of the first row."""
    with open_decompressed(path) as file:
        block = file.read(1 << 22)
        row_count, width = 1, block.lstrip().partition(b"\n")[0].count(b",") + 1
        while block:
            row_count += block.count(b"\n") or block.count(b"\r")
            block = file.read(1 << 22)
    return row_count, width


def _read_matrix(path: Path, shape: tuple[int, int], dtype: type, keep_empty_lines: bool) -> np.ndarray | None:
    """None if `dtype` is int64 and a cell is missing."""
    names = list(map(str, range(shape[1])))
    matrix: np.ndarray = np.empty(shape, dtype)
    row_count, missing_counts = 0, np.zeros(shape[1], np.int64)
    for batch in pa.csv.open_csv(
        path,
        pa.csv.ReadOptions(column_names=names, block_size=max(1 << 20, 256 * shape[1]), use_threads=False),
        pa.csv.ParseOptions(ignore_empty_lines=not keep_empty_lines),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype))),
    ):
        for index, column in enumerate(batch.columns):
            missing_counts[index] += column.null_count
            values = column.fill_null(0) if dtype is np.int64 else column
            matrix[row_count : row_count + len(batch), index] = np.asarray(values)
        row_count += len(batch)
    width = shape[1] - bool(shape[1] > 1 and missing_counts[-1] == row_count)  # Every line may end with a comma.
    return None if dtype is np.int64 and missing_counts[:width].any() else matrix[:row_count, :width]


def try_read_numbers(
    path: Path, memory: int, keep_empty_lines: bool = False, reserved_bytes: int = 0
) -> np.ndarray | None:
    """The file as int64 or else as float64, or None if it is missing.

    With `keep_empty_lines`, an empty line is a row of NaN. `reserved_bytes` of `memory` are in use already.
    """
    if not path.exists():
        return None
    with translate_read_errors(path):
        shape = _measure_shape(path)
        require_memory(reserved_bytes + _BYTES_PER_CELL * shape[0] * shape[1], memory, path)
        with contextlib.suppress(pa.ArrowInvalid):
            if (integers := _read_matrix(path, shape, np.int64, keep_empty_lines)) is not None:
                return integers
        return _read_matrix(path, shape, np.float64, keep_empty_lines)


def read_integers(path: Path, memory: int) -> np.ndarray:
    """The file as an int64 matrix. Raises if it is missing or holds other values."""
    values = try_read_numbers(path, memory)
    if values is None:
        raise PathGCNError(f"{path} is missing. Restore it.")
    if values.dtype.kind != "i":
        is_integer = (np.abs(values) < 2**53) & (values == values.round())
        if not is_integer.all():
            row = int(is_integer.all(1).argmin())
            raise PathGCNError(f"Row {row + 1} of {path} is truncated or holds something other than integers.")
    return values.astype(np.int64, copy=False)
