"""Infer the type of a column's cells, and parse them."""

import contextlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CATEGORIES
from pathgcn.pipeline.common.values import MISSING_PATTERN, cast_to_text
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
# Such as `12 %` or `1,234.5`.
_FORMATTED_NUMBER = r"^[-+\x{2212}($€£¥ ]*\d[\d.,'\x{2019}\x{a0}\x{202f} ]*[-%$€£¥) ]*$"
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # Its mark may be a thousands separator or a decimal mark.
_DURATION = r"^(?P<d>-?\d+) days(?: \+?(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?))?$"
TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_QUOTED_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"")
TRUE_WORDS = ("1", "1.0", "true", "yes")
FALSE_WORDS = ("0", "0.0", "false", "no")
UNSET_WORDS = ("", "none", "unused", "unlabeled", "unlabelled", "na", "n/a", "nan")
BOOLEAN_WORDS = TRUE_WORDS + FALSE_WORDS + UNSET_WORDS


def match_pattern(values: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(values, pattern))


def is_text_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)
    )


def _is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def is_number_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def _is_usable(data_type: pa.DataType) -> bool:
    """Whether the type is a number, text, a boolean or a point in time, or a list of one of those."""
    if _is_list(data_type):
        return not _is_list(data_type.value_type) and _is_usable(data_type.value_type)
    checks = (is_number_type, is_text_type, pa.types.is_boolean, pa.types.is_null, pa.types.is_dictionary)
    return any(check(data_type) for check in (*checks, pa.types.is_timestamp, pa.types.is_date, pa.types.is_time))


def is_scalar_type(data_type: pa.DataType) -> bool:
    return _is_usable(data_type) and not _is_list(data_type)


def is_number_text(text: str) -> bool:
    return re.match(_NUMBER, text) is not None


def has_duration_text(categories: list[str]) -> bool:
    """Whether `convert_special_types` could turn a batch of some of these categories into numbers."""
    return any(" days" in category and re.match(_DURATION, category) for category in categories)


def convert_special_types(values: pa.Array, keeps_text: bool = False) -> pa.Array:
    """Durations become seconds, also in pandas' text unless `keeps_text`. An extension type becomes its storage."""
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    if pa.types.is_duration(values.type):
        return pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), TICKS_PER_SECOND[values.type.unit])
    if keeps_text or not is_text_type(values.type) or not len(values):
        return values
    if not re.match(_DURATION, values[0].as_py() or ""):
        return values
    text = cast_to_text(values)
    fields = pc.extract_regex(text, _DURATION)
    if fields.null_count > np.count_nonzero(pc.equal(text, "")):
        return values
    days, hours, minutes, seconds = (
        np.asarray(pc.if_else(pc.equal(field, ""), "0", field).cast(pa.float64())) for field in fields.flatten()
    )
    return pa.array(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def cast_to_float(values: pa.Array) -> np.ndarray:
    """float64, with NaN for a null."""
    return np.asarray(values if values.type == pa.float64() else values.cast(pa.float64(), safe=False))


def _try_cast_to_float(text: pa.Array) -> np.ndarray | None:
    try:
        return np.asarray(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


@dataclass
class ColumnProfile:
    """Statistics of a column's cells, from which its type is inferred."""

    name: str
    delimiter: str | None
    row_count: int = 0
    number_count: int = 0
    list_count: int = 0
    word_count: int = 0
    is_integral: bool = True
    # These four describe the numbers only while `is_integral`.
    minimum: float = math.inf
    maximum: float = -math.inf
    square_sum: float = 0.0
    is_increasing: bool = True
    distinct_values: set[str] = field(default_factory=set)  # Stops growing once it exceeds `MAX_CATEGORIES`.
    # The location and text of the first non-numeric cell (`word`), and of the first number with a `.` or a `,`.
    examples: dict[str, str] = field(default_factory=dict)
    decimal_marks: set[str] = field(default_factory=set)  # Those seen where they cannot be thousands separators.

    def update(self, rows: RowBatch, index: int, collect_values: bool = False) -> None:
        """Add the column `index` of `rows`. With `collect_values`, distinct values are collected even for numbers."""
        values = rows.columns[index]
        self.row_count += len(values)
        if not _is_usable(values.type):
            raise PathGCNError(
                f"{rows.format_location(0, self.name)}: {values.type} is not usable. Leave it out with --ignore."
            )
        if _is_list(values.type):
            self.list_count += len(values)
            return
        if is_number_type(values.type):
            self._count_numbers(parse_numbers(rows, index, self.name))
        else:
            self._classify_cells(cast_to_text(values), rows)
        if len(self.distinct_values) <= MAX_CATEGORIES and (collect_values or self.word_count):
            self.distinct_values.update(pc.unique(cast_to_text(values))[: MAX_CATEGORIES + 2].to_pylist())
            self.distinct_values.discard("")

    def _count_numbers(self, numbers: np.ndarray) -> None:
        numbers = numbers[np.isfinite(numbers)]
        self.number_count += len(numbers)
        self.is_integral &= bool((numbers == np.round(numbers)).all())
        if self.is_integral and len(numbers):
            self.is_increasing &= bool(numbers[0] > self.maximum and (numbers[1:] > numbers[:-1]).all())
            self.minimum, self.maximum = (
                min(self.minimum, float(numbers.min())),
                max(self.maximum, float(numbers.max())),
            )
            self.square_sum += float(np.einsum("i,i", numbers, numbers))

    def _classify_cells(self, text: pa.Array, rows: RowBatch) -> None:
        def record_example(key: str, mask: np.ndarray) -> None:
            if mask.any() and key not in self.examples:
                row = int(mask.argmax())
                self.examples[key] = f"{rows.format_location(row, self.name)}: {text[row].as_py()[:60]!r}"

        if self.delimiter != ";" and (numbers := _try_cast_to_float(text)) is not None:
            self._count_numbers(numbers)
            if (numbers != np.round(numbers)).any():
                self.decimal_marks.add(".")
            return
        is_number, is_list = match_pattern(text, _NUMBER), match_pattern(text, r"(?s)^\[.*\]$")
        is_word = ~(is_number | is_list | match_pattern(text, MISSING_PATTERN))
        is_formatted_number = is_word & match_pattern(text, _FORMATTED_NUMBER)
        self._count_numbers(np.asarray(pc.replace_substring(text.filter(is_number), ",", ".").cast(pa.float64())))
        self.number_count += int(is_formatted_number.sum())
        self.list_count += int(is_list.sum())
        self.word_count += int((is_word & ~is_formatted_number).sum())
        record_example("word", is_word)
        is_ambiguous = match_pattern(text, _AMBIGUOUS_NUMBER)
        for mark in ".,":
            has_mark = is_number & np.asarray(pc.match_substring(text, mark))
            record_example(mark, has_mark)
            if (has_mark & ~is_ambiguous).any():
                self.decimal_marks.add(mark)

    @property
    def kind(self) -> Literal["number", "list", "text", "empty"]:
        if self.list_count and not (self.word_count or self.number_count):
            return "list"
        if self.number_count > self.word_count + self.list_count:
            return "number"
        return "text" if self.word_count or self.list_count else "empty"

    def require_numbers(self, hint: str) -> None:
        """Raise if the column has non-numeric cells or an ambiguous decimal mark. `hint` extends the message."""
        if "word" in self.examples:
            raise PathGCNError(f"{self.examples['word']} is not a plain number, unlike its column. Correct it{hint}.")
        default_mark, other_mark = (",", ".") if self.delimiter == ";" else (".", ",")
        has_default_mark = default_mark in self.decimal_marks or default_mark in self.examples
        if other_mark in self.examples and (has_default_mark or other_mark not in self.decimal_marks):
            raise PathGCNError(
                f"{self.examples[other_mark]} is ambiguous: its {other_mark!r} may be a decimal mark or a thousands "
                "separator. Save the table with commas between columns, decimal points and no thousands separators."
            )


def require_certain_decimal_mark(rows: RowBatch, index: int, name: str, delimiter: str | None) -> None:
    """Raise if a column of numbers has text such as `1,234`, in which the mark may separate thousands."""
    values = rows.columns[index]
    if is_text_type(values.type) and pc.any(pc.match_substring(values, "." if delimiter == ";" else ",")).as_py():
        profile = ColumnProfile(name, delimiter)
        profile.update(rows, index)
        profile.require_numbers("")


def parse_numbers(rows: RowBatch, index: int, name: str) -> np.ndarray:
    """float64, with NaN where a cell is missing."""
    values = rows.columns[index]
    if not is_text_type(values.type):
        return cast_to_float(values)
    text = cast_to_text(values)
    if (numbers := _try_cast_to_float(text)) is not None:
        return numbers
    is_number = match_pattern(text, _NUMBER)
    is_valid = is_number | match_pattern(text, MISSING_PATTERN)
    rows.raise_if_invalid(~is_valid, index, name, "{} is not a number. Correct it.")
    return np.asarray(pc.if_else(is_number, pc.replace_substring(text, ",", "."), "nan").cast(pa.float64()))


def match_words(values: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    """Which cells equal one of the lower-case `words`, in any letter case."""
    return np.asarray(pc.is_in(pc.utf8_lower(cast_to_text(values)), pa.array(words)))


def parse_booleans(rows: RowBatch, index: int, name: str) -> np.ndarray:
    """1, 0, or NaN where a cell is unset."""
    values = rows.columns[index]
    rows.raise_if_invalid(~match_words(values, BOOLEAN_WORDS), index, name, "{} is neither 1 nor 0. Correct it.")
    return np.select([match_words(values, TRUE_WORDS), match_words(values, FALSE_WORDS)], [1.0, 0.0], np.nan)


def _split_list_cell(cell: str) -> list[Any]:
    if cell.startswith('["'):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    if cell.startswith(("['", '["')):  # As Python and NumPy print lists of text.
        return [single or double for single, double in _QUOTED_ITEM.findall(cell)]
    content = cell.removeprefix("[").removesuffix("]")
    is_unquoted_list = content != cell and "'" not in content and '"' not in content
    separators = "|;, " if is_unquoted_list else "|;,"
    separator = next((candidate for candidate in separators if candidate in content), "|")
    return [item.strip().strip("'\"") for item in content.split(separator)]


def parse_lists(values: pa.Array) -> pa.Array:
    """A list column as it is, or text such as `[1, 2]`, `['a', 'b']` or `a|b` split into lists of text."""
    if _is_list(values.type):
        return values
    lists = [
        [str(item) for item in _split_list_cell(cell) if item != ""] if cell else None
        for cell in cast_to_text(values).to_pylist()
    ]
    return pa.array(lists, pa.list_(pa.string()))
