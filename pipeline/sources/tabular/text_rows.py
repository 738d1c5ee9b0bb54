"""Stream the rows of a text table with Arrow's CSV reader."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import create_encoding_error, open_decompressed
from pathgcn.pipeline.sources.tabular.arrow_stream import open_arrow_stream
from pathgcn.pipeline.sources.tabular.dialect import (
    COMMENT_MARKS,
    COMMENT_START,
    WHITESPACE,
    Dialect,
    create_comment_error,
    create_parse_options,
    has_number,
    trim_cells,
)
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

_MIN_BLOCK_BYTES = 4 << 20
_MAX_BLOCK_BYTES = 16 << 20
_BLOCK_BYTES_PER_COLUMN = 4096  # A wide table gets larger blocks, which bounds the overhead for each column.


def _create_width_error(path: str, line_number: int, width: int, expected_width: int) -> PathGCNError:
    return PathGCNError(
        f"{path}, line {line_number}: {width} columns where {expected_width} are expected. The file may be truncated, "
        "or end with a note; complete or remove the line."
    )


def _is_skippable(line: str, dialect: Dialect) -> bool:
    """Whether a line of the wrong width is empty or a comment."""
    if dialect.marked_rows == "data-unless-comment-start":
        return not line.strip(' \t,;"#%') or bool(re.match(COMMENT_START, line))
    return not line.strip(' \t,;"') or (dialect.marked_rows != "data" and line.lstrip().startswith(COMMENT_MARKS))


def _require_closed_quote(path: str, line_number: int) -> None:
    """Arrow lets a quote that is never closed take the rest of the file as the last cell."""
    tail = b""
    with open_decompressed(path) as file:
        while block := file.read(_MIN_BLOCK_BYTES):
            tail = block.rstrip()[-1:] or tail
    if tail != b'"':
        raise PathGCNError(f"{path}, line {line_number}: a quote is never closed. Close it or remove it.")


def _read_blocks(path: str, dialect: Dialect) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
    """Each block's columns as bytes, and its line numbers. A record with line breaks counts as one line."""
    last_line = dialect.skip_lines
    skipped_lines: list[int] = []
    invalid_rows: list[Any] = []
    last_cell = b""

    def handle_invalid_row(row: Any) -> str:
        if _is_skippable(row.text, dialect):
            skipped_lines.append(row.number)
            return "skip"
        invalid_rows.append(row)
        return "error"

    names = list(map(str, range(1 if dialect.delimiter == WHITESPACE else dialect.width)))
    block_size = min(max(_BLOCK_BYTES_PER_COLUMN * dialect.width, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    try:
        for batch in pa.csv.open_csv(
            open_arrow_stream(path),
            pa.csv.ReadOptions(use_threads=False, block_size=block_size, skip_rows=last_line, column_names=names),
            create_parse_options(dialect.delimiter, handle_invalid_row),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        ):
            if not len(batch):
                continue
            line_numbers = np.arange(last_line + 1, last_line + len(batch) + len(skipped_lines) + 1)
            line_numbers = line_numbers[~np.isin(line_numbers, skipped_lines)][: len(batch)]
            last_line = int(line_numbers[-1])
            skipped_lines[:] = [number for number in skipped_lines if number > last_line]
            last_cell = batch.columns[-1][-1].as_py()
            yield batch.columns, line_numbers
    except pa.ArrowInvalid:
        if invalid_rows:
            row = invalid_rows[0]
            raise _create_width_error(path, row.number, row.actual_columns, dialect.width) from None
        raise
    if b"\n" in last_cell and not skipped_lines:
        _require_closed_quote(path, last_line)


def _decode_cells(path: str, cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid as error:
        raise create_encoding_error(path, error) from None


def _split_at_whitespace(path: str, dialect: Dialect, lines: pa.Array, line_numbers: np.ndarray) -> RowBatch:
    lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    widths = np.asarray(pc.list_value_length(lists))
    keep = widths == dialect.width
    for row in np.flatnonzero(~keep):
        if not _is_skippable(lines[row].as_py(), dialect):
            raise _create_width_error(path, line_numbers[row], widths[row], dialect.width)
    if dialect.marked_rows != "data" and pc.any(pc.match_substring(lines, "#")).as_py():
        keep &= ~np.asarray(pc.match_substring_regex(lines, r"^\s*#(\s|$)"))
    if dialect.marked_rows != "data" and pc.any(pc.match_substring(lines, "%")).as_py():
        keep &= ~np.asarray(pc.match_substring_regex(lines, COMMENT_START))
    if not keep.all():
        lists, line_numbers = lists.filter(keep), line_numbers[keep]
    return RowBatch(path, "line", [pc.list_element(lists, index) for index in range(dialect.width)], line_numbers)


def _find_comments(rows: RowBatch, dialect: Dialect, filled_counts: np.ndarray) -> np.ndarray:
    """Which rows are comments although they have the table's width. `filled_counts` counts their non-empty cells."""
    first_cells = rows.columns[0]
    is_marked = np.logical_or(*(np.asarray(pc.starts_with(first_cells, mark)) for mark in COMMENT_MARKS))
    if dialect.marked_rows == "comment" or not is_marked.any():
        return is_marked
    if dialect.marked_rows == "data":
        return np.zeros_like(is_marked)
    is_comment = np.asarray(pc.match_substring_regex(first_cells, COMMENT_START))
    is_comment = is_comment | (np.asarray(pc.equal(first_cells, "#")) & (filled_counts == 1))
    if dialect.marked_rows == "data-unless-comment-start":
        return is_comment
    is_first_row = rows.row_numbers == dialect.skip_lines + 1
    for row in np.flatnonzero(is_marked & ~is_comment & ~is_first_row):
        first_cell, *other_cells = (column[row].as_py() for column in rows.columns)
        is_like_data = has_number(other_cells) or any(cell.startswith(COMMENT_MARKS) for cell in other_cells)
        if dialect.marked_rows == "ambiguous" or is_like_data:
            raise create_comment_error(rows.origin, rows.row_numbers[row], first_cell)
    return is_marked & ~is_first_row


def read_text_rows(path: str, dialect: Dialect, columns: list[int], has_header: bool) -> Iterator[RowBatch]:
    """The given columns as trimmed strings, without empty rows, comments and, if `has_header`, the first row."""
    for raw_columns, line_numbers in _read_blocks(path, dialect):
        # The columns are concatenated so that the number of calls does not grow with the width.
        cells = _decode_cells(path, pa.concat_arrays(raw_columns))
        if dialect.delimiter == WHITESPACE:
            rows = _split_at_whitespace(path, dialect, cells, line_numbers)
            cells, line_numbers = pa.concat_arrays(rows.columns), rows.row_numbers
        cells, row_count = trim_cells(cells), len(line_numbers)
        all_columns = [cells.slice(index * row_count, row_count) for index in range(dialect.width)]
        filled_counts = (np.asarray(pc.binary_length(cells)) > 0).reshape(dialect.width, row_count).sum(0, np.int32)
        keep = filled_counts > 0
        keep &= ~_find_comments(RowBatch(path, "line", all_columns, line_numbers), dialect, filled_counts)
        keep &= line_numbers > dialect.skip_lines + has_header
        if not keep.any():
            continue
        first = int(keep.argmax())
        if keep[first:].all():
            yield RowBatch(path, "line", [all_columns[index][first:] for index in columns], line_numbers[first:])
        else:
            mask = pa.array(keep)
            yield RowBatch(path, "line", [all_columns[index].filter(mask) for index in columns], line_numbers[keep])
