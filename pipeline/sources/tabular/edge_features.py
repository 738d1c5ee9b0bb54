"""Decide which columns of the edge tables become features, and as what."""

import re
from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CATEGORIES, MAX_EDGE_COLUMNS, PreprocessSettings
from pathgcn.pipeline.common.values import canonicalize_value, cast_to_text
from pathgcn.pipeline.sources.edge_columns import (
    EDGE_COLUMN_PREFIX,
    MAX_DENSE_CATEGORIES,
    WIDTH_LIMIT_REASON,
    EdgeColumn,
    describe_edge_column,
)
from pathgcn.pipeline.sources.files import split_words
from pathgcn.pipeline.sources.schema import EdgeFeatures, EdgePiece
from pathgcn.pipeline.sources.tabular.cells import ColumnProfile, is_scalar_type
from pathgcn.pipeline.sources.tabular.dates import DateProfile
from pathgcn.pipeline.sources.tabular.edge_leaks import LeakDetector, TrainingNodes, has_label_name
from pathgcn.pipeline.sources.tabular.edge_values import list_other_columns, read_edge_cells, read_edge_values
from pathgcn.pipeline.sources.tabular.leaks import is_row_counter
from pathgcn.pipeline.sources.tabular.node_rows import normalize_name, split_typed_name
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.sources.tabular.split_columns import has_split_name, holds_roles
from pathgcn.pipeline.sources.tabular.table import is_pandas_index
from pathgcn.pipeline.store.source_schema import ColumnSchema

_CODE_WORD = re.compile(r"(edge|txn?|trans|u+|gu|e)?id|key|code|no|nr|ref|hash|zip|mcc")  # The last word of a name.
_CONCLUSIVE_WORD_COUNT = 10_000  # After so many non-numeric cells, the slow test of each cell is skipped.
_MIN_TEXT_WORDS = 4  # In the median distinct cell of free text.


class _ColumnParser:
    """One column. Call `update` for every batch, then `fit`, unless `ignore_reason` is set."""

    def __init__(self, name: str, flag: str | None, delimiter: str | None, date_order: str | None) -> None:
        self.name, self.flag = name, flag
        self.profile = ColumnProfile(name, delimiter)
        self.column: EdgeColumn | None = None
        self.ignore_reason = ""
        self._dates = DateProfile(name, date_order, is_forced=flag == "date")

    def describe(self) -> ColumnSchema:
        if self.column is None:
            return ColumnSchema(self.name, "ignored", "", self.ignore_reason)
        date_order = self._dates.get_settled_order(self.column.date_format)
        return msgspec.structs.replace(describe_edge_column(self.column, self.name), date_order=date_order)

    def exclude(self, reason: str, keeping_flag: str | None = None) -> None:
        self.column, self.ignore_reason = None, reason
        if keeping_flag:
            self.ignore_reason += f"; --{keeping_flag} {EDGE_COLUMN_PREFIX}NAME keeps it"

    def update(self, cells: RowBatch) -> None:
        data_type = cells.columns[0].type
        if not is_scalar_type(data_type):
            self.exclude("lists, records or bytes")
            return
        if self.flag in (None, "date"):
            self._dates.update(cells, 0)
            if pa.types.is_temporal(data_type):
                return
        profile = self.profile
        if profile.word_count < _CONCLUSIVE_WORD_COUNT or profile.kind != "text":
            profile.update(cells, 0, collect_values=True)
            return
        profile.row_count += len(cells)
        if len(profile.distinct_values) <= MAX_CATEGORIES:
            profile.distinct_values.update(pc.unique(cast_to_text(cells.columns[0])).to_pylist())
            profile.distinct_values.discard("")

    def fit(self, origin: str) -> None:
        profile, name = self.profile, self.name.casefold()
        words = split_words(self.name)
        is_code = bool(words and _CODE_WORD.fullmatch(words[-1])) or split_typed_name(name)[1] in ("string", "char")
        if self.flag in (None, "date") and (
            date_format := self._dates.infer_format(", or name the column in --ignore")
        ):
            self.column = EdgeColumn(name, "date" if date_format.kind == "date" else "number", date_format=date_format)
        elif self.flag == "numeric" or (self.flag is None and profile.kind == "number" and not is_code):
            profile.require_numbers(", or name the column in --categorical or --ignore")
            if self.flag is None and is_row_counter(profile):
                self.exclude("counts rows", "numeric")
            else:
                self.column = EdgeColumn(name, "number")
        elif self.flag is None and profile.kind in ("empty", "list"):
            self.exclude("empty" if profile.kind == "empty" else "lists")
        elif self.flag is None and holds_roles(profile, origin):
            self.exclude("a split", "categorical")
        else:
            self._fit_categories(origin)

    def _fit_categories(self, origin: str) -> None:
        values, row_count = self.profile.distinct_values, self.profile.row_count
        categories = sorted(set(map(canonicalize_value, values)) - {""})
        count, is_forced = len(categories), self.flag == "categorical"
        if len(values) > MAX_CATEGORIES:
            if is_forced:
                raise PathGCNError(f"{origin}, column {self.name!r} has over {MAX_CATEGORIES:,} categories, the limit.")
            self.exclude(f"ids or text: over {MAX_CATEGORIES:,} different values")
        elif not count:
            self.exclude("empty")
        elif not is_forced and (count == row_count >= 8 or count > max(row_count / 2, 50)):
            self.exclude("ids or text: almost no repeats", "categorical")
        elif not is_forced and count > MAX_DENSE_CATEGORIES and _count_median_words(categories) >= _MIN_TEXT_WORDS:
            self.exclude("free text", "categorical")
        else:
            self.column = EdgeColumn(self.name.casefold(), "category", categories)


def _count_median_words(cells: Iterable[str]) -> float:
    return float(np.median([len(cell.split()) for cell in cells]))


def _create_parsers(
    pieces: list[EdgePiece], flag_by_column: dict[str, str], label_names: list[str], settings: PreprocessSettings
) -> dict[str, _ColumnParser]:
    """By case-folded name, in sorted order. Those that their names rule out have an `ignore_reason`."""
    parsers: dict[str, _ColumnParser] = {}
    for piece in pieces:
        columns = [(index, name) for index, name in list_other_columns(piece) if not is_pandas_index(name)]
        name_counts = Counter(name.casefold() for _, name in columns)
        for index, name in columns:
            flag = flag_by_column.get(name.casefold()) or flag_by_column.get(f"column {index + 1}")
            if index in piece.columns and (flag != "numeric" or settings.edge_features is False):
                continue  # The weight.
            parser = _ColumnParser(name, flag, piece.table.delimiter, settings.date_order)
            if settings.edge_features is False:
                parser.exclude("--no-edge-features")
            elif flag == "ignore":
                parser.exclude("--ignore")
            elif name_counts[name.casefold()] > 1:
                raise PathGCNError(f"{piece.table.path} has two columns named {name!r}. Rename one, or --ignore both.")
            elif flag is None and split_typed_name(name)[1] == "ignore":
                parser.exclude("Neo4j's IGNORE")
            elif flag is None and has_label_name(name, label_names):
                parser.exclude("named like a label", "categorical or --numeric")
            elif flag is None and has_split_name(normalize_name(name)):
                parser.exclude("named like a split", "categorical or --numeric")
            parsers.setdefault(name.casefold(), parser)
    return dict(sorted(parsers.items()))


def _fit_parsers(parsers: dict[str, _ColumnParser], pieces: list[EdgePiece]) -> None:
    """The limit applies before any cell is read, since each profile holds many values. Flagged columns come first."""
    names = sorted(
        (name for name in parsers if not parsers[name].ignore_reason), key=lambda name: not parsers[name].flag
    )
    for name in names[MAX_EDGE_COLUMNS:]:
        parsers[name].exclude(WIDTH_LIMIT_REASON)
    candidates = {name: parsers[name] for name in names[:MAX_EDGE_COLUMNS]}
    for piece in pieces if candidates else ():
        for _, cells in read_edge_cells(piece, candidates):
            for name, column_cells in cells.items():
                candidates[name].update(column_cells)
    for parser in candidates.values():
        if not parser.ignore_reason:
            parser.fit(pieces[0].table.path)


def _compare_with_training_nodes(
    parsers: list[_ColumnParser], pieces: list[EdgePiece], training: TrainingNodes, is_inductive: bool
) -> None:
    """Exclude the columns that give labels away and, if `is_inductive`, the categories that training never sees."""
    columns = [parser.column for parser in parsers if parser.column]
    detectors = [
        None if parser.flag else LeakDetector(column, parser.profile, training)
        for parser, column in zip(parsers, columns, strict=True)
    ]
    is_seen = [np.zeros(len(column.categories) + 1, bool) for column in columns]  # The last is for missing cells.
    for piece in pieces if is_inductive or any(detectors) else ():
        for batch, column_values in read_edge_values(piece, columns):
            ends = training.look_up_ends(batch)
            for column, detector, flags, values in zip(columns, detectors, is_seen, column_values, strict=True):
                if detector:
                    detector.update(values, ends)
                if is_inductive and column.kind == "category":
                    flags[values[ends.is_training_edge]] = True
    for parser, column, detector, flags in zip(parsers, columns, detectors, is_seen, strict=True):
        if detector and (reason := detector.describe_leak()):
            flag = "date" if column.date_format else "categorical" if column.kind == "category" else "numeric"
            parser.exclude(reason, flag)
        elif is_inductive and column.kind == "category":
            categories = [category for category, is_kept in zip(column.categories, flags, strict=False) if is_kept]
            parser.column = msgspec.structs.replace(column, categories=categories)
            if not categories:
                parser.exclude("empty among the training nodes")


def select_edge_features(
    pieces: list[EdgePiece],
    flag_by_column: dict[str, str],
    label_names: list[str],
    training: TrainingNodes | None,
    settings: PreprocessSettings,
) -> tuple[EdgeFeatures | None, dict[str, ColumnSchema]]:
    """The columns to aggregate, and by case-folded name what became of each. `training` is None without labels."""
    pieces = [piece for piece in pieces if len(piece.columns) > 1]
    parsers = _create_parsers(pieces, flag_by_column, label_names, settings)
    _fit_parsers(parsers, pieces)
    if training and (kept := [parser for parser in parsers.values() if parser.column]):
        _compare_with_training_nodes(kept, pieces, training, settings.inductive)
    descriptions = {name: parser.describe() for name, parser in parsers.items()}
    columns = [parser.column for parser in parsers.values() if parser.column]
    return EdgeFeatures(columns, pieces) if columns else None, descriptions
