"""The label columns of a node table: infer their task, and parse their cells for the label encoder."""

import dataclasses
import re
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CLASSES, PreprocessSettings
from pathgcn.pipeline.common.values import canonicalize_array, canonicalize_value, cast_to_text
from pathgcn.pipeline.sources.features import is_finite_float32
from pathgcn.pipeline.sources.label_rules import (
    MAX_INFERRED_CLASSES,
    find_missing_classes,
    find_missing_names,
    find_missing_targets,
    parse_missing_words,
    require_class_numbers,
)
from pathgcn.pipeline.sources.labels import LabelEncoder, check_class_count, count_numbers, try_fit_binary_columns
from pathgcn.pipeline.sources.tabular.cells import (
    FALSE_WORDS,
    TRUE_WORDS,
    UNSET_WORDS,
    ColumnProfile,
    is_number_text,
    is_number_type,
    is_text_type,
    match_words,
    parse_lists,
    parse_numbers,
)
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows, normalize_name
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.store.manifest import TaskName
from pathgcn.pipeline.store.source_schema import ColumnSchema

_MULTICLASS_HINT = ", name it in --missing-label, or use --task multiclass or multilabel"
_BINARY_VALUES = dict.fromkeys(TRUE_WORDS, 1.0) | dict.fromkeys(FALSE_WORDS, 0.0)
_MAX_NEGATIVE_TARGETS = 16  # More than there are markers.


def _has_numeric_classes(profile: ColumnProfile) -> bool:
    """Whether the classes are small whole numbers, so that `1` and `+1` are one class and `NA` is missing."""
    has_codes = any(len(name) > 15 or (name[0] == "0" and name[1:2].isdigit()) for name in profile.distinct_values)
    return profile.kind == "number" and profile.is_integral and "word" not in profile.examples and not has_codes


def _may_be_integer_lists(profile: ColumnProfile) -> bool:
    """Whether cells such as `1,2` may be two classes instead of a number with a decimal comma."""
    cells = [value.split(",") for value in profile.distinct_values]
    items = {item for cell in cells for item in cell}
    if "," not in profile.examples or len(items) > MAX_INFERRED_CLASSES:
        return False
    if not all(re.fullmatch(r"0|[1-9]\d*", item) for item in items):
        return False
    # Between semicolons a decimal comma is the rule, unless what follows it also occurs as a whole number.
    return profile.delimiter != ";" or items == {cell[0] for cell in cells}


class LabelColumns:
    """Call `update` for every batch, then `fit`, then `encode` for every batch."""

    def __init__(self, names: dict[int, str], settings: PreprocessSettings, table: NodeRows) -> None:
        self.profiles = {index: ColumnProfile(name, table.delimiter) for index, name in names.items()}
        self.encoder = LabelEncoder()
        self._requested_task, self._declared = settings.task, settings.missing_label
        self._is_inferred = settings.label is None
        self._origin = f"{table.path}, column {', '.join(map(repr, names.values()))}"
        # The profiles and the numeric parsers see these markers as empty cells.
        self._missing_words = tuple(word for word in parse_missing_words(self._declared) if not is_number_text(word))
        self._counts: Counter[str] = Counter()  # By canonical value. Stops growing once it exceeds `MAX_CLASSES`.
        self._list_items: set[str] = set()
        self._negative_counts: Counter[float] = Counter()
        self._has_empty_cells = self._has_numeric_classes = self._has_display_names = False

    def _blank_missing_words(self, rows: RowBatch, index: int) -> RowBatch:
        """A batch of the one column `index`."""
        values = rows.columns[index]
        if is_text_type(values.type):
            values = pc.utf8_trim_whitespace(cast_to_text(values))
            if self._missing_words:
                values = pc.if_else(match_words(values, self._missing_words), "", values)
        return dataclasses.replace(rows, columns=[values])

    def update(self, rows: RowBatch) -> None:
        for index, profile in self.profiles.items():
            values, blanked = rows.columns[index], self._blank_missing_words(rows, index)
            profile.update(blanked, 0, collect_values=True)
            if len(self.profiles) == 1 and (profile.list_count or self._requested_task == "multilabel"):
                self._list_items.update(pc.unique(canonicalize_array(parse_lists(values).flatten())).to_pylist())
                check_class_count(len(self._list_items), self._origin)
            elif not pa.types.is_nested(values.type):
                self._count_values(values)
                self._count_negative_numbers(blanked.columns[0])

    def _count_values(self, values: pa.Array) -> None:
        if len(self._counts) <= MAX_CLASSES:
            distinct, counts = pc.value_counts(cast_to_text(values)).flatten()
            limit = 2 * MAX_CLASSES if len(distinct) > 8 * MAX_CLASSES else len(distinct)
            for value, count in zip(distinct[:limit].to_pylist(), counts[:limit].to_pylist(), strict=True):
                self._counts[canonicalize_value(value)] += count
            self._has_empty_cells |= self._counts.pop("", 0) > 0

    def _count_negative_numbers(self, values: pa.Array) -> None:
        if is_text_type(values.type):
            values = pc.replace_substring(
                values.filter(pc.match_substring_regex(values, r"^-\d+([.,]\d+)?$")), ",", "."
            )
        elif not is_number_type(values.type):
            return
        if len(self._negative_counts) <= _MAX_NEGATIVE_TARGETS:
            numbers = np.asarray(values.cast(pa.float64(), safe=False).drop_null())
            self._negative_counts.update(count_numbers(numbers[numbers < 0]))

    def fit(self, x_profile: ColumnProfile | None) -> None:
        """Set `encoder`. `x_profile` is that of a column named `x`, beside which `y` may be a coordinate."""
        profiles, task = list(self.profiles.values()), self._requested_task
        if all(profile.kind == "empty" for profile in profiles) and not (self._declared == "" and self._counts):
            return
        first = profiles[0]
        if len(profiles) > 1:
            self.encoder = self._fit_columns(profiles)
        elif first.kind == "list" or task == "multilabel":
            if task not in (None, "multilabel"):
                raise PathGCNError(f"{self._origin} holds lists, which suit only --task multilabel.")
            self.encoder = self._fit_names("multilabel", self._list_items - {""})
        elif task == "regression":
            self.encoder = self._fit_regression(profiles)
        elif task is None and first.kind == "number":
            self._check_coordinates(x_profile, first)
            if _may_be_integer_lists(first):
                reason = f"{first.examples[',']} may be several classes or a number with a decimal comma"
                raise PathGCNError(f"{reason}. Say which with --task multilabel or regression.")
            first.require_numbers(_MULTICLASS_HINT)
            self.encoder = self._fit_classes(first) if first.is_integral else self._fit_regression(profiles)
        else:
            self.encoder = self._fit_classes(first)

    def _check_coordinates(self, x: ColumnProfile | None, y: ColumnProfile) -> None:
        if not self._is_inferred or normalize_name(y.name) != "y" or x is None or x.kind != "number":
            return
        if not y.is_integral or len(self._counts) > (3 if x.is_integral else 20):
            raise PathGCNError(
                f"{self._origin} may be the label or, with {x.name!r}, a coordinate. Name the label with --label, or "
                "give --label none."
            )

    def _list_missing_words(self) -> list[str]:
        return [name for name in self._counts if name.lower() in self._missing_words]

    def _fit_regression(self, profiles: list[ColumnProfile]) -> LabelEncoder:
        for profile in profiles:
            if profile.list_count:
                raise PathGCNError(f"{self._origin}: lists must be the only label column. Name one in --label.")
            profile.require_numbers(_MULTICLASS_HINT)
        markers = find_missing_targets(self._negative_counts, self._declared, self._origin)
        names = [profile.name.casefold() for profile in profiles]
        return LabelEncoder("regression", names, [*markers, *self._list_missing_words()])

    def _fit_columns(self, profiles: list[ColumnProfile]) -> LabelEncoder:
        if self._requested_task == "multiclass":
            raise PathGCNError(f"{self._origin}: --task multiclass takes one label column.")
        if self._requested_task != "regression" and not any(profile.list_count for profile in profiles):
            words = {name.lower() for name in self._counts} - {*self._missing_words, *UNSET_WORDS}
            values = {_parse_binary_value(word) for word in words}
            names = [profile.name.casefold() for profile in profiles]
            if encoder := try_fit_binary_columns(values, names, self._declared, self._origin):
                return encoder
            if self._requested_task:
                word = min(words - _BINARY_VALUES.keys(), default="-1")
                raise PathGCNError(
                    f"{self._origin}: {word!r} is neither 1 nor 0. Correct it, or name it in --missing-label."
                )
        return self._fit_regression(profiles)

    def _fit_names(self, task: TaskName, names: set[str]) -> LabelEncoder:
        markers = find_missing_names(names, self._declared, self._has_empty_cells, self._origin)
        if not names - markers:
            return LabelEncoder(missing_markers=markers)
        encoder = LabelEncoder.from_class_names(task, names - markers, self._origin)
        return dataclasses.replace(encoder, missing_markers=markers)

    def _fit_classes(self, profile: ColumnProfile) -> LabelEncoder:
        check_class_count(len(self._counts), self._origin)  # Past the limit, the counts are incomplete.
        self._has_numeric_classes = _has_numeric_classes(profile)
        if self._has_numeric_classes:
            return self._fit_class_numbers()
        encoder = self._fit_names("multiclass", set(self._counts))
        if self._requested_task is None and encoder.task:
            names = list(map(str, encoder.classes))
            if self._are_display_names(names, profile):
                self._has_display_names = True
                return LabelEncoder()
            self._check_class_names(names)
        return encoder

    def _fit_class_numbers(self) -> LabelEncoder:
        counts: Counter[float] = Counter()
        for name, count in self._counts.items():
            if is_number_text(name):
                counts[float(name.replace(",", "."))] += count
        markers = find_missing_classes(counts, self._declared, self._origin)
        if self._requested_task is None:
            require_class_numbers({value: counts[value] for value in counts.keys() - markers}, self._origin)
        return LabelEncoder.from_class_numbers(counts, [*markers, *self._list_missing_words()], self._origin)

    def _are_display_names(self, names: list[str], profile: ColumnProfile) -> bool:
        """Whether almost every node has a label of its own. Raises if that is so for many but not for almost all."""
        labelled_count = sum(self._counts[name] for name in names)
        singleton_count = sum(self._counts[name] == 1 for name in names)
        if singleton_count < 4 or (singleton_count < labelled_count and singleton_count < max(10, labelled_count / 2)):
            return False
        if self._is_inferred and singleton_count >= 0.9 * profile.row_count:
            return True
        raise PathGCNError(
            f"{self._origin}: {singleton_count:,} of {labelled_count:,} labels occur only once, as display names do. "
            "If they are classes, add --task multiclass; otherwise name the label with --label, or give --label none."
        )

    def _check_class_names(self, names: list[str]) -> None:
        """Raise if a name may be a list of classes, or if two names may be the same class."""
        item_counts = Counter(item.strip() for name in names for item in name.split(","))
        for name in names:
            shares_items = "," in name and all(item_counts[item.strip()] > 1 for item in name.split(","))
            if "|" in name or ";" in name or shares_items:
                raise PathGCNError(
                    f"{self._origin}: labels such as {name!r} may be one class or several. Say what they are with "
                    "--task multiclass or multilabel."
                )
        name_by_normal_form: dict[str, str] = {}
        for name in names:
            normal_form = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            first_name = name_by_normal_form.setdefault(normal_form, name)
            if first_name != name:
                raise PathGCNError(
                    f"{self._origin}: the labels {first_name!r} and {name!r} differ only in case or form. Spell them "
                    "alike, or keep both with --task multiclass."
                )

    def describe(self) -> list[ColumnSchema]:
        if self._has_display_names:
            reason = "display names; --task multiclass makes them classes"
            return [ColumnSchema(profile.name, "ignored", "", reason) for profile in self.profiles.values()]
        return [ColumnSchema(profile.name, "label", self.encoder.task or "empty") for profile in self.profiles.values()]

    def encode(self, rows: RowBatch) -> np.ndarray:
        encoder = self.encoder
        if encoder.task is None:
            return encoder.encode_unlabelled(len(rows))
        index, profile = next(iter(self.profiles.items()))
        if encoder.task == "regression" or self._has_numeric_classes:
            columns = [
                parse_numbers(self._blank_missing_words(rows, column), 0, self.profiles[column].name)
                for column in self.profiles
            ]
            values = np.stack(columns, 1)
            is_infinite = ~is_finite_float32(values) & ~np.isnan(values)
            rows.raise_if_invalid(is_infinite.any(1), index, profile.name, "a label is infinite. Correct it.")
            return encoder.encode_numbers(values)
        if len(self.profiles) > 1:
            columns = [self._parse_binary_column(rows.columns[column]) for column in self.profiles]
            return encoder.encode_numbers(np.stack(columns, 1))
        if encoder.task == "multilabel":
            return encoder.encode_name_lists(parse_lists(rows.columns[index]))
        return encoder.encode_names(rows.columns[index])

    def _parse_binary_column(self, values: pa.Array) -> np.ndarray:
        encoded = pc.utf8_lower(canonicalize_array(values)).dictionary_encode()
        numbers = [
            np.nan if word in (*self._missing_words, *UNSET_WORDS) else _parse_binary_value(word)
            for word in encoded.dictionary.to_pylist()
        ]
        return np.array(numbers, np.float64)[np.asarray(encoded.indices)]


def _parse_binary_value(word: str) -> float:
    """1 or 0 for a boolean word, a number's own value, and infinity for any other word."""
    return float(word.replace(",", ".")) if is_number_text(word) else _BINARY_VALUES.get(word, np.inf)
