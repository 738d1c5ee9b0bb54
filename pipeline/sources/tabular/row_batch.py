"""Consecutive rows of a table, and errors that name their location."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_ID_BYTES

_EMPTY_ID = "the id is empty. Fill it in or remove the row."


@dataclasses.dataclass(frozen=True)
class RowBatch:
    """Consecutive rows of a table. Cells of a text file are trimmed strings."""

    origin: str
    unit: str  # What errors call a row, such as `line`.
    columns: list[pa.Array]
    row_numbers: np.ndarray  # The line or row number of each, from 1.

    def __len__(self) -> int:
        return len(self.row_numbers)

    def format_location(self, row: int, column_name: str | None = None) -> str:
        location = f"{self.origin}, {self.unit} {self.row_numbers[row]}"
        return f"{location}, column {column_name!r}" if column_name else location

    def raise_if_invalid(self, is_invalid: Any, index: int, name: str, message: str) -> None:
        """Raise for the first row where `is_invalid` is true. `{}` in `message` stands for its cell in that column."""
        is_invalid = np.asarray(is_invalid)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cell = self.columns[index][row].as_py()
            cell_text = repr("" if cell is None else cell)[:60]
            raise PathGCNError(f"{self.format_location(row, name)}: {message.format(cell_text)}")

    def parse_ids(self, index: int, name: str) -> pa.Array:
        """A column of ids as int64 or text."""
        values = self.columns[index]
        if values.null_count or pa.types.is_floating(values.type):
            self.raise_if_invalid(values.is_null(nan_is_null=True), index, name, _EMPTY_ID)
        if pa.types.is_floating(values.type):
            floats = np.asarray(values)
            is_inexact = (floats != np.round(floats)) | (np.abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1))
            self.raise_if_invalid(is_inexact, index, name, "the id {} is a float. Save ids as integers or text.")
            return values.cast(pa.int64())
        if pa.types.is_integer(values.type) and values.type != pa.uint64():
            return values if values.type == pa.int64() else values.cast(pa.int64())
        values = values if values.type == pa.large_string() else values.cast(pa.large_string())
        sizes = np.asarray(pc.binary_length(values))
        self.raise_if_invalid(sizes == 0, index, name, _EMPTY_ID)
        message = f"the id {{}} is longer than the limit of {MAX_ID_BYTES} bytes."
        self.raise_if_invalid(sizes > MAX_ID_BYTES, index, name, message)
        return values
