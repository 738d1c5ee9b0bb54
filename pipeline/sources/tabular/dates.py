"""Recognise columns of dates, times of day and durations, and parse their cells as seconds."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.values import EMPTY_TEXT, MISSING_PATTERN, NULL_TEXT, cast_to_text
from pathgcn.pipeline.sources.tabular.cells import (
    TICKS_PER_SECOND,
    cast_to_float,
    is_number_text,
    is_number_type,
    is_text_type,
    match_pattern,
    parse_numbers,
)
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

type DateKind = Literal["date", "time", "duration"]

SECONDS_PER_DAY = 86_400

_ORDERS = ("dmy", "mdy", "ymd")
_SAMPLE_CELLS = 32
_CENTURY_PIVOT = 69  # As in POSIX, a two-digit year below it is after 2000.
_MIN_AMBIGUOUS_YEAR = 40  # From here to the pivot, a two-digit year is as likely a birth as a maturity.
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_NAME = r"(?P<name>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_MINUTES = r":(?P<minute>[0-5]\d)(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?"
_MERIDIEM = "(?:[ \u202f]?(?P<meridiem>[ap])\\.?m\\.?)?"
_ZONE = r" ?(?:z|utc|gmt|[a-z]{2,3}t)?(?:(?P<zone>[-+]\d\d?):?(?P<zone_minute>\d\d)?(?: utc)?)?"
_CLOCK = rf"(?P<hour>[01]?\d|2[0-3]){_MINUTES}{_MERIDIEM}{_ZONE}"
_OPTIONAL_CLOCK = rf"(?:(?:t|,? +| at ){_CLOCK})?"
_DECIMAL = r"\d+(?:\.\d+)?"
# Valid for both `re` and Arrow. The order of the fields `first`, `middle` and `year` is a property of the column.
_DATE_PATTERNS = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_OPTIONAL_CLOCK}",
    rf"(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/]{_YEAR}{_OPTIONAL_CLOCK}",
    rf"(?P<first>\d\d?)(?P<dot>\.) ?(?P<middle>\d\d?)\. ?(?P<year>\d{{4}}){_OPTIONAL_CLOCK}",
    rf"(?P<first>\d\d)(?P<dot>\.)(?P<middle>\d\d)\.(?P<year>\d\d){_OPTIONAL_CLOCK}",
    rf"{_NAME}[- ](?P<year>\d{{4}})",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_NAME},?[-/ ]?{_YEAR}{_OPTIONAL_CLOCK}",
    rf"{_WEEKDAY}{_NAME}[- ]{_DAY},?[- ]{_YEAR}{_OPTIONAL_CLOCK}",
    rf"{_WEEKDAY}{_NAME} +{_DAY} {_CLOCK} (?P<year>\d{{4}})",
    rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}{_OPTIONAL_CLOCK}",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?:\.0|t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)z?)?",
)
_DURATION_PATTERNS = (
    rf"(?P<minus>-)?(?P<hour>\d+){_MINUTES}",
    rf"(?P<days>-?\d+) days?(?:,? \+?(?P<hour>\d+){_MINUTES})?",
    r"(?P<minus>-)?p(?P<days>\d+)d",
    rf"(?P<minus>-)?p(?:(?P<days>\d+)d)?t(?:(?P<hour>{_DECIMAL})h)?(?:(?P<minute>{_DECIMAL})m)?"
    rf"(?:(?P<second>{_DECIMAL})s)?",
)
_PATTERNS: list[tuple[DateKind, str]] = [
    *(("date", pattern) for pattern in _DATE_PATTERNS),
    ("time", _CLOCK),
    *(("duration", pattern) for pattern in _DURATION_PATTERNS),
]


class DateFormat(msgspec.Struct, frozen=True):
    kind: DateKind
    order: str = "dmy"  # Applies to the cells whose spelling leaves it open. With "", such cells are invalid.


class _Cells(NamedTuple):
    """The cells of a batch that match one pattern."""

    kind: DateKind
    rows: np.ndarray
    groups: dict[str, pa.Array]  # The text of each of the pattern's groups.

    def get_numbers(self, name: str, default: float = 0.0) -> np.ndarray:
        if name not in self.groups:
            return np.full(len(self.rows), default)
        text = self.groups[name]
        is_filled = np.asarray(pc.binary_length(text)) > 0
        numbers = np.full(len(text), float(default))
        if is_filled.any():
            text = text if is_filled.all() else text.filter(is_filled)
            numbers[is_filled] = (pc.replace_substring(text, ",", ".") if name == "second" else text).cast(pa.float64())
        return numbers

    def match_prefix(self, name: str, prefix: str) -> np.ndarray:
        if name not in self.groups:
            return np.zeros(len(self.rows), bool)
        return np.asarray(pc.starts_with(self.groups[name], prefix))

    def find_short_years(self) -> np.ndarray:
        return np.asarray(pc.binary_length(self.groups["year"])) == 2

    def compute_clock_seconds(self) -> np.ndarray:
        """A time of day in UTC if it has an offset, or a duration."""
        hours, is_afternoon = self.get_numbers("hour"), self.match_prefix("meridiem", "p")
        hours = np.where(is_afternoon | self.match_prefix("meridiem", "a"), hours % 12 + 12 * is_afternoon, hours)
        zone_minutes = np.where(self.match_prefix("zone", "-"), -1, 1) * self.get_numbers("zone_minute")
        minutes = 60 * (hours - self.get_numbers("zone")) + self.get_numbers("minute") - zone_minutes
        seconds = SECONDS_PER_DAY * self.get_numbers("days") + 60 * minutes + self.get_numbers("second")
        if self.kind == "time":
            return seconds % SECONDS_PER_DAY
        return np.where(self.match_prefix("minus", "-"), -seconds, seconds)

    def compute_days(self, order: str) -> np.ndarray:
        """Days since 1970, or NaN where the calendar has no such date."""
        if not order and "first" in self.groups and "dot" not in self.groups:
            readings = np.stack([self.compute_days(candidate) for candidate in _ORDERS])
            earliest, latest = np.fmin.reduce(readings), np.fmax.reduce(readings)
            return np.where(earliest == latest, earliest, np.nan)
        year, month, day = self.get_numbers("year"), self.get_numbers("month"), self.get_numbers("day", 1)
        is_short_year = self.find_short_years()
        if "name" in self.groups:
            month = np.asarray(pc.index_in(self.groups["name"], pa.array(_MONTHS))) + 1
        elif "first" in self.groups:
            first, middle = self.get_numbers("first"), self.get_numbers("middle")
            fields = {"dmy": (year, middle, first), "mdy": (year, first, middle), "ymd": (first, middle, year)}
            year, month, day = fields[order or "dmy"]
        year = np.where(is_short_year, year + np.where(year < _CENTURY_PIVOT, 2000, 1900), year)
        months = (12 * (year - 1970) + month - 1).astype(np.int64)
        month_start, month_end = np.stack([months, months + 1]).astype("M8[M]").astype("M8[D]").astype(np.int64)
        days = month_start + day - 1
        is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (days < month_end)
        return np.where(is_valid, days, np.nan)


def _match_cells(text: pa.Array, is_present: np.ndarray) -> Iterator[_Cells]:
    """Each cell is matched by the first pattern that fits it."""
    rows = np.flatnonzero(is_present)
    text = pc.utf8_lower(text.filter(is_present))
    for kind, pattern in _PATTERNS:
        if not len(rows):
            return
        groups = pc.extract_regex(text, f"^(?:{pattern})$")
        is_match = np.asarray(groups.is_valid())
        if kind == "duration":  # It needs a number.
            is_match = is_match & ~np.asarray(pc.equal(text, "pt"))
        if is_match.any():
            names = [group.name for group in groups.type]
            yield _Cells(kind, rows[is_match], dict(zip(names, groups.filter(is_match).flatten(), strict=True)))
            rows, text = rows[~is_match], text.filter(~is_match)


def _get_typed_kind(data_type: pa.DataType) -> DateKind | None:
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return "date"
    if pa.types.is_time(data_type):
        return "time"
    return "duration" if pa.types.is_duration(data_type) else None


def _convert_typed_values(values: pa.Array) -> np.ndarray:
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    elif pa.types.is_time32(values.type):
        values = values.cast(pa.time64("us"))
    return cast_to_float(values.view(pa.int64())) / TICKS_PER_SECOND[values.type.unit]


def _try_cast_iso_dates(text: pa.Array) -> pa.Array | None:
    """Arrow's ISO 8601 parser, which is faster than the patterns."""
    text = pc.if_else(pc.equal(text, EMPTY_TEXT), NULL_TEXT, text)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:_SAMPLE_CELLS].cast(pa.timestamp("us", zone))  # A cast that fails still visits every cell.
            return text.cast(pa.timestamp("us", zone))
    return None


def _sample_present_cells(text: pa.Array) -> list[str]:
    cells = text[:_SAMPLE_CELLS].to_pylist()
    if any(re.match(MISSING_PATTERN, cell) for cell in cells):
        return list(text.filter(~match_pattern(text, MISSING_PATTERN))[:_SAMPLE_CELLS].to_pylist())
    return list(cells)


def _resembles_date(cell: str) -> bool:
    return not is_number_text(cell) and any(re.fullmatch(pattern, cell.lower()) for _, pattern in _PATTERNS)


@dataclass
class DateProfile:
    """Whether a column holds dates, times or durations. Call `update` for every batch, then `infer_format`.

    `order` is the value of --date-order. With `is_forced`, the column must hold them, and 20250131 is a date.
    """

    name: str
    order: str | None = None
    is_forced: bool = False
    _is_rejected: bool = False
    _present_count: int = 0
    _kind_counts: Counter[DateKind] = field(default_factory=Counter)
    _has_number_batches: bool = False  # `convert_special_types` turns some batches of durations into seconds.
    # The location and text of the first cell of each description. An order's name stands for a cell that refutes it.
    _examples: dict[str, str] = field(default_factory=dict)
    _first_fields: set[float] = field(default_factory=set)  # Of cells such as 25/01/08, like `_last_fields`.
    _last_fields: set[float] = field(default_factory=set)

    def update(self, rows: RowBatch, index: int) -> None:
        values = rows.columns[index]
        if self._is_rejected:
            return
        if kind := _get_typed_kind(values.type):
            self._count_typed_values(kind, values)
        elif is_text_type(values.type) or self.is_forced:
            text = cast_to_text(values)
            if not (self._present_count or self.is_forced):
                cells = _sample_present_cells(text)
                self._is_rejected = bool(cells) and not any(map(_resembles_date, cells))
                if self._is_rejected or not cells:
                    return
            if (dates := _try_cast_iso_dates(text)) is not None:
                self._count_typed_values("date", dates)
            else:
                self._classify_cells(text, rows)
        elif is_number_type(values.type):
            self._has_number_batches = True

    def _count_typed_values(self, kind: DateKind, values: pa.Array) -> None:
        self._present_count += len(values) - values.null_count
        self._kind_counts[kind] += len(values) - values.null_count

    def _classify_cells(self, text: pa.Array, rows: RowBatch) -> None:
        def record_example(key: str, example_rows: np.ndarray) -> None:
            if len(example_rows) and key not in self._examples:
                row = int(example_rows[0])
                self._examples[key] = f"{rows.format_location(row, self.name)}: {text[row].as_py()[:60]!r}"

        is_unmatched = ~match_pattern(text, MISSING_PATTERN)
        self._present_count += int(is_unmatched.sum())
        for cells in _match_cells(text, is_unmatched.copy()):
            is_valid = np.ones(len(cells.rows), bool)
            if cells.kind == "date":
                orders = _ORDERS if "first" in cells.groups else _ORDERS[:1]
                days = np.stack([cells.compute_days(order) for order in orders])
                is_valid = ~np.isnan(days).all(0)
                is_short_year, years = cells.find_short_years(), cells.get_numbers("year")
                is_near_pivot = (years >= _MIN_AMBIGUOUS_YEAR) & (years < _CENTURY_PIVOT)
                record_example("century", cells.rows[is_short_year & is_near_pivot])
                if "first" in cells.groups:
                    for order, order_days in zip(orders, days, strict=True):
                        record_example(order, cells.rows[np.isnan(order_days)])
                    if "dot" not in cells.groups:  # No country writes the month first with dots.
                        record_example("day or month", cells.rows[days[0] != days[1]])
                    record_example("short year", cells.rows[is_short_year])
                    self._first_fields.update(np.unique(cells.get_numbers("first")[is_short_year]).tolist())
                    self._last_fields.update(np.unique(years[is_short_year]).tolist())
            elif "second" in cells.groups and "days" not in cells.groups:
                has_seconds = np.asarray(pc.not_equal(cells.groups["second"], ""))
                is_padded_time = (np.asarray(pc.binary_length(cells.groups["hour"])) == 2) & (cells.kind == "time")
                record_example("three fields", cells.rows[has_seconds])
                record_example("two fields", cells.rows[~has_seconds & ~is_padded_time])
            self._kind_counts[cells.kind] += int(is_valid.sum())
            is_unmatched[cells.rows[is_valid]] = False
        record_example("unmatched", np.flatnonzero(is_unmatched))

    def infer_format(self, hint: str = "") -> DateFormat | None:
        """None unless most cells are dates, times or durations. Raises if others are not, or if they are ambiguous.

        `hint` extends the messages, as in ", or name the column in --ignore".
        """
        counts, examples = self._kind_counts, self._examples
        if self._is_rejected or not (self.is_forced or 2 * counts.total() > self._present_count):
            return None
        if "unmatched" in examples:
            raise PathGCNError(f"{examples['unmatched']} is not a date or time, unlike its column. Correct it{hint}.")
        if counts["date"] >= counts["time"] + counts["duration"]:
            if "century" in examples:
                raise PathGCNError(f"{examples['century']} may be in either century. Save four-digit years{hint}.")
            return DateFormat("date", self.order or self._infer_order(hint))
        if "two fields" in examples and "three fields" in examples:
            raise PathGCNError(
                f"{examples['two fields']} may be hours and minutes, or minutes and seconds. Write every cell as "
                f"H:MM:SS{hint}."
            )
        return DateFormat("duration" if counts["duration"] or self._has_number_batches else "time")

    def get_settled_order(self, date_format: DateFormat | None) -> str:
        """The order of the inferred `date_format`, or "" if it is only the default, as for ISO 8601 dates."""
        is_settled = self.order or not self._examples.keys().isdisjoint(("dmy", "mdy", "short year"))
        return date_format.order if date_format and date_format.kind == "date" and is_settled else ""

    def _infer_order(self, hint: str) -> str:
        examples = self._examples
        # Days take more values than years do, unless the column spans decades.
        if "ymd" not in examples and len(self._first_fields) < len(self._last_fields):
            raise PathGCNError(
                f"{examples['short year']} may start or end with the year. Add --date-order ymd, dmy or mdy{hint}."
            )
        if "dmy" in examples and "mdy" in examples:
            raise PathGCNError(
                f"{examples['dmy']} cannot start with the day, but {examples['mdy']} cannot start with the month. "
                f"Save the dates as YYYY-MM-DD{hint}."
            )
        if "dmy" not in examples and "mdy" not in examples and "day or month" in examples:
            raise PathGCNError(
                f"{examples['day or month']} may start with the day or with the month, and no other cell tells. Add "
                f"--date-order dmy or mdy{hint}."
            )
        return "mdy" if "dmy" in examples else "dmy"


def parse_dates(rows: RowBatch, index: int, name: str, date_format: DateFormat) -> np.ndarray:
    """float64 seconds: since 1970 for dates, since midnight for times. NaN where a cell is missing."""
    values, is_date = rows.columns[index], date_format.kind == "date"
    if kind := _get_typed_kind(values.type):
        if (kind == "date") != is_date:
            rows.raise_if_invalid(values.is_valid(), index, name, f"{{}} is not a {date_format.kind}. Correct it.")
        return _convert_typed_values(values)
    if is_number_type(values.type) and not is_date:
        return parse_numbers(rows, index, name)
    text = cast_to_text(values)
    if is_date and (dates := _try_cast_iso_dates(text)) is not None:
        return _convert_typed_values(dates)
    encoded = text.dictionary_encode()  # The patterns are slow, and dates repeat.
    text, codes = encoded.dictionary, np.asarray(encoded.indices)
    seconds, is_present = np.full(len(text), np.nan), ~match_pattern(text, MISSING_PATTERN)
    for cells in _match_cells(text, is_present):
        if (cells.kind == "date") == is_date:
            days = cells.compute_days(date_format.order) if is_date else 0
            seconds[cells.rows] = SECONDS_PER_DAY * days + cells.compute_clock_seconds()
    expected = f"date in the order {date_format.order}" if is_date else date_format.kind
    if is_date and not date_format.order:
        expected = "date with a certain order of day and month, as YYYY-MM-DD has"
    rows.raise_if_invalid(
        (is_present & np.isnan(seconds))[codes], index, name, f"{{}} is not a {expected}. Correct it."
    )
    return np.asarray(seconds[codes])
