"""Stream the rows of a text, Parquet or Arrow table, with the line or row number of each."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import ARROW_SUFFIXES, PARQUET_SUFFIXES, translate_read_errors
from pathgcn.pipeline.sources.other_formats import reject_other_format
from pathgcn.pipeline.sources.tabular.dialect import Dialect, detect_dialect
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.text_rows import read_text_rows

_ARROW_BATCH_ROWS = 1 << 16
_BATCH_CELLS = 2_000_000
_BATCH_TEXT_BYTES = 16 << 20
_MIN_BATCH_ROWS = 1024  # Bounds the overhead for each column of a wide table.
_INTEGER = re.compile(r"[-+]?\d+")


class Table(msgspec.Struct, frozen=True, dict=True):
    """How to read a file. For text, `names` is the first row after any title, which may be data."""

    path: str
    names: list[str]
    row_count: int  # An estimate, except for Parquet.
    dialect: Dialect | None = None  # None unless the file is text.
    # The start and step of a pandas `RangeIndex`, which a file holds only as metadata. It is the last column.
    range_index: tuple[int, int] | None = None

    @property
    def is_text(self) -> bool:
        return self.dialect is not None

    @property
    def is_parquet(self) -> bool:
        return Path(self.path).suffix.lower() in PARQUET_SUFFIXES

    @property
    def delimiter(self) -> str | None:
        return self.dialect.delimiter if self.dialect else None

    @property
    def skip_lines(self) -> int:
        return self.dialect.skip_lines if self.dialect else 0

    @classmethod
    def open(cls, path: Path, has_comments: bool | None = None) -> Self:
        """`has_comments` says whether text rows that start with `#` or `%` are comments. None infers it."""
        suffix = path.suffix.lower()
        with translate_read_errors(path):
            if suffix in PARQUET_SUFFIXES:
                file = pq.ParquetFile(path)
                return cls._from_schema(path, file.schema_arrow, file.metadata.num_rows)
            if suffix in ARROW_SUFFIXES:
                reader = pa.ipc.open_file(pa.memory_map(str(path)))
                last = reader.num_record_batches - 1  # All batches before the last usually have one size.
                row_count = last * len(reader.get_batch(0)) + len(reader.get_batch(last)) if last >= 0 else 0
                return cls._from_schema(path, reader.schema, row_count)
            reject_other_format(path)
            dialect, names, row_count = detect_dialect(path, has_comments)
            return cls(str(path), names, row_count, dialect)

    @classmethod
    def _from_schema(cls, path: Path, schema: pa.Schema, row_count: int) -> Self:
        match (schema.pandas_metadata or {}).get("index_columns"):
            case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
                name = "__index_level_0__" if name is None else str(name)
                if name not in schema.names and len(range(start, stop, step)) == row_count:
                    return cls(str(path), [*schema.names, name], row_count, range_index=(start, step))
        return cls(str(path), schema.names, row_count)

    def find_pandas_index(self) -> int | None:
        """The column that was the only index of a DataFrame."""
        if self.is_text:
            return 0 if is_pandas_index(self.names[0]) else None
        if self.range_index:
            return len(self.names) - 1
        indices = (self._read_schema().pandas_metadata or {}).get("index_columns", [])
        return self.names.index(indices[0]) if len(indices) == 1 and indices[0] in self.names else None

    def _read_schema(self) -> pa.Schema:
        return pq.read_schema(self.path) if self.is_parquet else pa.ipc.open_file(pa.memory_map(self.path)).schema

    @cached_property
    def _simplified_names(self) -> list[str]:
        return [re.sub(r"[\W_]", "", name.casefold()) for name in self.names]

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(name.casefold(), []).append(index)
        return indices

    def _is_range_index(self, index: int) -> bool:
        return self.range_index is not None and index == len(self.names) - 1

    def match_columns(self, pattern: str) -> list[int]:
        """The columns whose names match `pattern` after case folding and the removal of all but letters and digits."""
        return [index for index, name in enumerate(self._simplified_names) if re.fullmatch(pattern, name)]

    def find_column(self, selector: str, flag: str) -> int:
        """The index of a column, named in any letter case or numbered from 1."""
        matches = self._indices_by_name.get(selector.strip().casefold(), [])
        if len(matches) > 1:
            raise PathGCNError(f"{self.path} has two columns named {selector!r}. Rename one.")
        if not matches and not (selector.isdecimal() and 1 <= int(selector) <= len(self.names)):
            raise PathGCNError(
                f"{self.path} has no column {selector!r} for {flag}. Its first row is {self.names[:20]}; if that is "
                "a title rather than the header, remove it."
            )
        return matches[0] if matches else int(selector) - 1

    def read(
        self, columns: list[int], has_header: bool = True, row_groups: tuple[int, int] | None = None
    ) -> Iterator[RowBatch]:
        """The given columns, without empty rows. `row_groups` limits a Parquet file to that half-open range."""
        with translate_read_errors(self.path):
            if self.dialect:
                yield from read_text_rows(self.path, self.dialect, columns, has_header)
            elif self.is_parquet:
                yield from self._read_parquet(columns, row_groups)
            else:
                yield from self._read_arrow(columns)

    def _read_parquet(self, columns: list[int], row_groups: tuple[int, int] | None) -> Iterator[RowBatch]:
        file = pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        groups = range(*row_groups) if row_groups else range(file.num_row_groups)
        if not groups:
            return
        first_group = file.metadata.row_group(groups.start)
        cell_count = sum(first_group.column(index).num_values for index in range(first_group.num_columns))
        cells_per_row = max(cell_count // max(first_group.num_rows, 1), 1)
        batch_size = max(_BATCH_CELLS // cells_per_row, min(_MIN_BATCH_ROWS, 4 * _BATCH_CELLS // cells_per_row), 1)
        names = list(dict.fromkeys(self.names[index] for index in columns if not self._is_range_index(index)))
        text_bytes = sum(
            chunk.total_uncompressed_size
            for chunk in map(first_group.column, range(first_group.num_columns))
            if chunk.physical_type == "BYTE_ARRAY"
        )
        if text_bytes:
            batch_size = min(batch_size, _BATCH_TEXT_BYTES * first_group.num_rows // text_bytes + 1)
        batches = file.iter_batches(batch_size, list(groups), names, use_threads=False)
        first_row = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        yield from self._convert_record_batches(batches, columns, first_row)

    def _read_arrow(self, columns: list[int]) -> Iterator[RowBatch]:
        reader = pa.ipc.open_file(pa.memory_map(self.path))
        batches = map(reader.get_batch, range(reader.num_record_batches))
        slices = (
            batch.slice(low, _ARROW_BATCH_ROWS) for batch in batches for low in range(0, len(batch), _ARROW_BATCH_ROWS)
        )
        yield from self._convert_record_batches(slices, columns, 0)

    def _convert_record_batches(
        self, batches: Iterable[pa.RecordBatch], columns: list[int], first_row: int
    ) -> Iterator[RowBatch]:
        start, step = self.range_index or (0, 1)
        for batch in batches:
            rows = np.arange(first_row, first_row + len(batch))
            arrays = [
                pa.array(start + step * rows) if self._is_range_index(index) else batch.column(self.names[index])
                for index in columns
            ]
            arrays = [array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in arrays]
            yield RowBatch(self.path, "row", arrays, rows + 1)
            first_row += len(batch)


def is_pandas_index(name: str) -> bool:
    """Whether a column name is one that pandas writes for its index."""
    return bool(re.fullmatch(r"|unnamed: \d+|__index_level_\d+__", name.casefold()))


def is_integer(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text))
