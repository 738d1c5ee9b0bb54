"""Infer the delimiter, the title and the comments of a text table from its first lines. Arrow does the tokenising."""

import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import estimate_content_size, open_decompressed

WHITESPACE = "\x1f"  # Stands for any run of whitespace. No text holds this character, so Arrow splits nothing at it.
COMMENT_MARKS = ("#", "%")
COMMENT_START = r"^\s*(# |%[ %])"  # No id starts like this.
MAX_COLUMNS = 1 << 17

_SAMPLE_LINES = 400
_SAMPLE_CHARACTERS = 1 << 22
_MAX_LINE_LENGTH = 1 << 24
_NUMBER_START = re.compile(r'\s*"?[-+]?\d+\b')
_MARKED_HEADER = re.compile(r"(?i)#(node)?_?(id)?")  # The name of an id or row number column.
# Two ids and then a decimal comma, or NetworkX's dictionary of attributes.
_WHITESPACE_ROW = re.compile(r"\s*(\d+ +\d+ +[-+]?\d|[^\s,;|]+ [^\s,;|]+ \{.*\}\s*$)")

# What a row is if it starts with a comment mark but has the table's width. `ambiguous` makes it an error, and so does
# `comment-unless-numeric` if it has a number, as an edge or a node that is commented out does.
type MarkedRows = Literal["comment", "comment-unless-numeric", "ambiguous", "data", "data-unless-comment-start"]


class Dialect(msgspec.Struct, frozen=True):
    delimiter: str
    width: int
    skip_lines: int  # Lines before the first row.
    has_title: bool
    marked_rows: MarkedRows


def create_parse_options(delimiter: str, handle_invalid_row: Callable[[Any], str]) -> Any:
    """With `WHITESPACE` as the delimiter, each line is one cell."""
    return pa.csv.ParseOptions(
        delimiter=delimiter,
        quote_char=False if delimiter == WHITESPACE else '"',
        newlines_in_values=delimiter != WHITESPACE,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )


def trim_cells(cells: pa.Array) -> pa.Array:
    """Remove surrounding whitespace, and the quotes that Arrow keeps because whitespace precedes them."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(cells, '"')).as_py():
        return pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1")
    return cells


def _parse_lines(lines: list[str], delimiter: str, width: int) -> tuple[pa.Table, dict[int, int]]:
    """The records that have `width` cells, and the width of each other record by its number from 1."""
    other_widths = {}

    def record_width(row: Any) -> str:
        other_widths[row.number] = row.actual_columns
        return "skip"

    text, names = "".join(lines).encode() + b"\n" * (not lines[-1].endswith("\n")), list(map(str, range(width)))
    table = pa.csv.read_csv(
        pa.py_buffer(text),
        pa.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        create_parse_options(delimiter, record_width),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return table, other_widths


def _measure_widths(lines: list[str], delimiter: str) -> list[int]:
    """The number of cells in each record."""
    if delimiter == WHITESPACE:
        return [len(line.split()) for line in lines]
    table, widths = _parse_lines(lines, delimiter, 1)
    return [widths.get(number, 1) for number in range(1, len(table) + len(widths) + 1)]


def _split_first_record(lines: list[str], delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        return trim_cells(pa.array(lines[0].split(), pa.string())).to_pylist()
    table, _ = _parse_lines(lines, delimiter, _measure_widths(lines, delimiter)[0])
    return trim_cells(pa.concat_arrays([column.chunk(0)[:1] for column in table.columns])).to_pylist()


def _detect_delimiter(lines: list[str]) -> tuple[str, int]:
    """The delimiter that gives the most records, and at least half, one width above 1; and that width."""
    groups = ["\t;,|", WHITESPACE]
    if any(re.search(r'(^| )"[^"]* [^"]*"( |$)', line) for line in lines):
        groups[1] = f" {WHITESPACE}"  # Only single spaces can separate quoted cells that hold spaces.
    if 2 * sum(bool(_WHITESPACE_ROW.match(line)) and "\t" not in line for line in lines) > len(lines):
        groups.reverse()
    for delimiters in groups:
        candidates = []
        for delimiter in delimiters:
            widths = _measure_widths(lines, delimiter)
            width, count = Counter(reversed(widths)).most_common(1)[0]
            if width > 1 and 2 * count >= len(widths):
                candidates.append((count / len(widths), delimiter, width))
        if candidates:
            return max(candidates, key=lambda candidate: candidate[0])[1:]
    return ",", 1


def _read_sample(path: Path) -> tuple[list[str], bool]:
    """The first lines, and whether they are the whole file."""
    lines: list[str] = []
    size = 0
    with io.TextIOWrapper(open_decompressed(path), "utf-8-sig") as file:
        while len(lines) < _SAMPLE_LINES and (size < _SAMPLE_CHARACTERS or len(lines) < 8):
            if not (line := file.readline(_MAX_LINE_LENGTH)):
                return lines, True
            lines.append(line)
            size += len(line)
    return lines, False


def _is_marked(line: str) -> bool:
    return line.lstrip().startswith(COMMENT_MARKS)


def has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER_START.match, cells))


def _classify_marked_rows(lines: list[str], delimiter: str, width: int, has_preamble: bool) -> MarkedRows:
    """`#tag` is an id, unless the unmarked rows start with numbers and nothing else shows that ids have marks."""
    unmarked = [line for line in lines if not _is_marked(line)]
    if not unmarked or not all(map(_NUMBER_START.match, unmarked[1:] or unmarked)):
        return "data-unless-comment-start"
    marked_cell = re.compile(rf'\S\s*{r"\s" if delimiter == WHITESPACE else re.escape(delimiter)}\s*"?[#%]\w')
    if any(marked_cell.search(line) and _measure_widths([line], delimiter) == [width] for line in lines):
        return "data-unless-comment-start"
    body = lines[lines.index(unmarked[0]) + 1 :]
    tag_lines = [line for line in body if re.match(r"\s*[#%]\D", line)]
    if len(tag_lines) > 1 and 4 * _measure_widths(tag_lines, delimiter).count(width) > len(body):
        return "data-unless-comment-start"
    return "comment-unless-numeric" if has_preamble else "ambiguous"


def create_comment_error(path: str | Path, line_number: int, first_cell: str) -> PathGCNError:
    return PathGCNError(
        f"{path}, line {line_number}: cannot tell whether {first_cell[:60]!r} is an id or starts a comment. Say which "
        "with --no-comments or --comments."
    )


def detect_dialect(path: Path, has_comments: bool | None) -> tuple[Dialect, list[str], int]:
    """The dialect, the cells of the first row, and an estimate of the row count."""
    sample, is_complete = _read_sample(path)
    if any("\0" in line for line in sample):
        raise PathGCNError(f"{path} is not UTF-8 text. Save it as CSV with the UTF-8 encoding, or as Parquet.")
    lines = {index: line for index, line in enumerate(sample) if line.strip(' \t\r\n,;"#%') or line.strip() == '"'}
    has_preamble = bool(lines) and _is_marked(lines[min(lines)])
    if has_comments is not False:
        comment_start = r"\s*[#%]" if has_comments else COMMENT_START
        lines = {index: line for index, line in lines.items() if not re.match(comment_start, line)}
    if not lines:
        raise PathGCNError(f"{path} is empty: it has no rows. Export it again.")
    unmarked = [line for line in lines.values() if not _is_marked(line)]
    is_numeric = bool(unmarked) and bool(_NUMBER_START.match(unmarked[-1]))
    delimiter, width = _detect_delimiter(unmarked if is_numeric else list(lines.values()))
    if width > MAX_COLUMNS:
        raise PathGCNError(
            f"{path} has {width:,} columns; the limit for text is {MAX_COLUMNS:,}. Save a wide array as .npy."
        )
    marked_rows = _classify_marked_rows(list(lines.values()), delimiter, width, has_preamble)
    if has_comments is not None:
        marked_rows = "comment" if has_comments else "data"

    has_title = False
    for index, line in lines.items():
        cells = _split_first_record([line], delimiter)
        if _is_marked(line) and len(cells) != width:
            continue
        if _is_marked(line) and marked_rows == "comment-unless-numeric" and not _MARKED_HEADER.fullmatch(cells[0]):
            if has_number(cells[1:]):
                raise create_comment_error(path, index + 1, cells[0])
            continue
        if sum(map(bool, cells)) >= min(width, 2):  # A title has a single non-empty cell.
            break
        if width == len(cells) == 2 and not cells[0]:
            next_line = next((text for number, text in lines.items() if number > index), "")
            if next_line and has_number(_split_first_record([next_line], delimiter)):
                break  # The header that pandas writes for an index and one column: data follows it, not names.
        has_title = True
    else:
        index, has_title = min(lines), False
    names = _split_first_record(sample[index:], delimiter)
    if len(names) != width:
        raise PathGCNError(
            f"{path}, line {index + 1}: {len(names)} columns where most lines have {width}. If this line is a "
            "title, remove it; if the others use decimal commas, quote them or separate the columns with semicolons."
        )
    row_count = len(lines) if is_complete else estimate_content_size(path) // (len(max(sample[-4:], key=len)) + 2)
    return Dialect(delimiter, width, index, has_title, marked_rows), names, row_count
