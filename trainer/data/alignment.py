"""Read feature columns by a model's column types, whatever their order, categories and inferred types."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import MAX_CATEGORIES
from pathgcn.pipeline.common.values import BOOLEAN_NUMBERS, MISSING_PATTERN, canonicalize_value, select_boolean_numbers
from pathgcn.pipeline.sources.conventions import POSITION_PREFIX
from pathgcn.pipeline.sources.edge_columns import EDGE_COLUMN_PREFIX, find_aggregated_column
from pathgcn.pipeline.sources.features import encode_one_hot
from pathgcn.pipeline.sources.hashing import count_terms, hash_categories
from pathgcn.pipeline.stages.generated_features import DEGREE_WIDTH
from pathgcn.pipeline.store.manifest import FeatureColumn, FeatureSchema
from pathgcn.trainer.names import match_names

SEED_SEPARATOR = ", seed "  # In the name of a position column, except in the stores of version 0.1.0.

_GENERATED_DEGREE_COLUMN = FeatureColumn("degree", "vector", DEGREE_WIDTH, "dense", None)
_FLAG_BY_KIND = {
    "category": "--categorical",
    "hashed": "--categorical",
    "text": "--text",
    "date": "--date",
    "time": "--date",
}
_KIND_DESCRIPTIONS = {
    "category": "categories",
    "hashed": f"over {MAX_CATEGORIES:,} hashed categories",
    "text": "free text",
    "date": "dates",
    "time": "times of day",
}
_MAX_LISTED_COLUMNS = 12


class FeatureMatrices(NamedTuple):
    dense: np.ndarray
    sparse: sp.csr_array


class _ColumnPair(NamedTuple):
    """One column in the source and in the model, with its first index among all the features of each."""

    source: FeatureColumn
    source_offset: int
    model: FeatureColumn
    model_offset: int

    @property
    def source_span(self) -> slice:
        return slice(self.source_offset, self.source_offset + self.source.width)

    @property
    def model_span(self) -> slice:
        return slice(self.model_offset, self.model_offset + self.model.width)


class ColumnAligner:
    """Converts arrays laid out as `source_columns` to `model_columns`. `source_name` names the data in errors.

    A category that the model lacks becomes no category.
    """

    def __init__(
        self, source_columns: list[FeatureColumn], model_columns: list[FeatureColumn], source_name: str
    ) -> None:
        self._source_name = source_name
        self._dense_width = FeatureSchema(model_columns).get_width("dense")
        self._matrix: sp.csr_array | None = None  # [source features, model features]
        self._numeric_categories: list[_ColumnPair] = []  # Numbers in the source, categories in the model.
        self._categorical_numbers: list[_ColumnPair] = []  # The reverse.
        self._partly_known: list[_ColumnPair] = []  # Those that may hold a category that the model lacks.
        if source_columns != model_columns:
            self._matrix = self._build_matrix(source_columns, model_columns)

    @property
    def depends_on_values(self) -> bool:
        """Whether some rows may be rejected or have unseen categories."""
        return bool(self._partly_known or self._categorical_numbers)

    def _build_matrix(self, source_columns: list[FeatureColumn], model_columns: list[FeatureColumn]) -> sp.csr_array:
        rows, cols, values = [], [], []
        for pair in _pair_columns(source_columns, model_columns, self._source_name):
            block = self._build_block(pair).tocoo()
            rows.append(pair.source_offset + block.row)
            cols.append(pair.model_offset + block.col)
            values.append(block.data)
        shape = sum(column.width for column in source_columns), sum(column.width for column in model_columns)
        return sp.csr_array((np.concatenate(values), (np.concatenate(rows), np.concatenate(cols))), shape=shape)

    def _build_block(self, pair: _ColumnPair) -> sp.sparray:
        """[source width, model width]: the linear part of the conversion."""
        source, model = pair.source, pair.model
        if source.kind != "category" and model.kind != "category":
            return sp.eye_array(source.width, model.width, dtype=np.float32)
        if source.kind != "category":
            self._numeric_categories.append(pair)
            self._partly_known.append(pair)
            return sp.csr_array((1, model.width), dtype=np.float32)
        categories = source.categories or []
        if model.kind == "text":
            return count_terms(pa.array(categories, pa.string()))
        if model.kind == "hashed":
            return encode_one_hot(hash_categories(pa.array(categories, pa.string())), model.width)
        if model.kind == "vector":
            self._categorical_numbers.append(pair)
            return sp.csr_array(self._parse_category_numbers(source)[:, None])
        targets = match_names(categories, model.categories or [])
        if (targets < 0).any():
            self._partly_known.append(pair)
        return encode_one_hot(targets, model.width)

    def _parse_category_numbers(self, column: FeatureColumn) -> np.ndarray:
        numbers = []
        for category in column.categories or []:
            number = math.nan if re.match(MISSING_PATTERN, category) else _parse_number(category, BOOLEAN_NUMBERS)
            if number is None:
                raise self._create_not_numeric_error(column, f"the category {category!r}")
            numbers.append(number)
        return np.array(numbers, np.float32)

    def _create_not_numeric_error(self, column: FeatureColumn, content: str) -> PathGCNError:
        return PathGCNError(
            f"The model reads {column.name!r} as one number for each node, but in {self._source_name} it has "
            f"{content}. Correct the column and preprocess it without --categorical {column.name}, or train on a "
            "store made with that flag."
        )

    def align_features(self, dense: np.ndarray, sparse: sp.csr_array) -> FeatureMatrices:
        """The unscaled features in the model's layout."""
        if self._matrix is None:
            return FeatureMatrices(dense, sparse)
        aligned = self._convert_rows(_stack_blocks(dense, sparse), dense.dtype)
        return FeatureMatrices(
            aligned[:, : self._dense_width].toarray(), aligned[:, self._dense_width :].sorted_indices()
        )

    def count_unseen_values(self, dense: np.ndarray, sparse: sp.csr_array) -> dict[str, np.ndarray]:
        """For each column that may have unseen categories: the counts of its unseen values and of all its values."""
        source = _stack_blocks(dense, sparse)
        source_counts, model_counts = (source != 0).sum(0), (self._convert_rows(source, dense.dtype) != 0).sum(0)
        counts = {}
        for pair in self._partly_known:
            if pair.source.kind == "category":
                total = source_counts[pair.source_span].sum()
            else:
                total = len(dense) - np.count_nonzero(np.isnan(source[:, pair.source_span].data))
            counts[pair.model.name] = np.array([total - model_counts[pair.model_span].sum(), total])
        return counts

    def _convert_rows(self, source: sp.csr_array, stored_type: np.dtype) -> sp.csr_array:
        aligned = source @ self._matrix
        for pair in self._categorical_numbers:
            value_counts = np.diff(source[:, pair.source_span].indptr)
            if (value_counts > 1).any():
                raise self._create_not_numeric_error(pair.source, "lists")
            codes = np.where(value_counts == 0, pair.model_offset, -1)
            aligned = aligned + encode_one_hot(codes, aligned.shape[1]) * np.float32(np.nan)
        for pair in self._numeric_categories:
            codes = self._match_numbers(source[:, pair.source_span].toarray()[:, 0].astype(stored_type), pair.model)
            aligned = aligned + encode_one_hot(np.where(codes >= 0, pair.model_offset + codes, -1), aligned.shape[1])
        return aligned

    def _match_numbers(self, numbers: np.ndarray, column: FeatureColumn) -> np.ndarray:
        """Each number's category, or -1. Raises if a stored number does not determine the text that it came from."""
        categories = column.categories or []
        candidates: dict[float, dict[str, int]] = {}  # By stored number: the index of each canonical name.
        boolean_numbers, has_missing_values = select_boolean_numbers(categories), np.isnan(numbers).any()
        for index, category in enumerate(categories):
            if has_missing_values and re.match(MISSING_PATTERN, category):
                raise self._create_not_categorical_error(column, "a missing value", category)
            if (number := _parse_number(category, boolean_numbers)) is not None:
                with np.errstate(over="ignore"):
                    stored_number = float(numbers.dtype.type(number))
                candidates.setdefault(stored_number, {}).setdefault(canonicalize_value(category), index)
        distinct, inverse = np.unique(numbers, return_inverse=True)
        codes = np.full(len(distinct), -1)
        for index, value in enumerate(distinct):
            if names := candidates.get(float(value)):
                name, codes[index] = next(iter(names.items()))
                if len(names) > 1 or not _is_exact_spelling(name, value):
                    raise self._create_not_categorical_error(column, str(value), name)
        return codes[inverse]

    def _create_not_categorical_error(self, column: FeatureColumn, value: str, category: str) -> PathGCNError:
        return PathGCNError(
            f"The model reads {column.name!r} as categories, but {self._source_name} holds it as numbers, and {value} "
            f"may or may not be the category {category!r}. Preprocess it with --categorical {column.name}."
        )


def _stack_blocks(dense: np.ndarray, sparse: sp.csr_array) -> sp.csr_array:
    return sp.hstack([sp.csr_array(dense.astype(np.float32)), sparse], format="csr")


def _parse_number(text: str, boolean_numbers: dict[str, float]) -> float | None:
    name = canonicalize_value(text)
    with contextlib.suppress(ValueError):
        if "_" not in name and math.isfinite(number := float(name)):
            return number
    return boolean_numbers.get(name.lower())


def _is_exact_spelling(name: str, value: np.floating) -> bool:
    """Whether `name` is the plain spelling of `value`, and a code one digit away would be stored as another value."""
    if name.lower() in BOOLEAN_NUMBERS:
        return True
    last_digit = 10.0 ** -len(name.partition(".")[2])
    return name == np.format_float_positional(value + 0, trim="-") and float(np.spacing(abs(value))) <= last_digit


def _compute_offsets(columns: list[FeatureColumn]) -> dict[str, int]:
    """The first index of each group of columns, with the dense block before the sparse one."""
    offsets, offset = {}, 0
    for column in sorted(columns, key=lambda column: column.block == "sparse"):
        offsets[column.name] = offset
        offset += column.width
    return offsets


def _list_names(columns: Sequence[FeatureColumn]) -> list[str]:
    """A position column's name is listed without its seed, which older runs and stores lack."""
    return [
        column.name.partition(SEED_SEPARATOR)[0] if column.name.startswith(POSITION_PREFIX) else column.name
        for column in columns
    ]


def match_columns(model_columns: list[FeatureColumn], source_columns: list[FeatureColumn]) -> np.ndarray:
    """The index of each of the model's columns among the source's, or -1."""
    return match_names(_list_names(model_columns), _list_names(source_columns))


def _is_convertible(source: FeatureColumn, model: FeatureColumn) -> bool:
    if source.kind == model.kind:
        return source.kind != "vector" or source.width == model.width
    if source.kind == "category" and model.kind in ("hashed", "text"):
        return True
    if source.kind == "vector":
        return source.width == 1 and model.kind == "category"
    # Durations of less than a day may be spelled like times.
    return source.kind in ("category", "time") and model.kind == "vector" and model.width == 1


def _pair_columns(
    source_columns: list[FeatureColumn], model_columns: list[FeatureColumn], source_name: str
) -> list[_ColumnPair]:
    source_offsets, model_offsets = _compute_offsets(source_columns), _compute_offsets(model_columns)
    source_indices = match_columns(model_columns, source_columns)
    pairs = []
    for model, index in zip(model_columns, source_indices, strict=True):
        if index < 0:
            raise _create_missing_column_error(model, source_columns, source_name)
        if not _is_convertible(source := source_columns[index], model):
            raise _create_other_kind_error(source, model, source_name)
        pairs.append(_ColumnPair(source, source_offsets[source.name], model, model_offsets[model.name]))
    return pairs


def _create_missing_column_error(
    expected: FeatureColumn, columns: list[FeatureColumn], source_name: str
) -> PathGCNError:
    if expected.name.startswith(POSITION_PREFIX):
        return PathGCNError(
            "The model was trained on generated features that describe positions in its own graph, so it cannot be "
            f"applied to {source_name}. Preprocess the training graph with --inductive, or give features."
        )
    if expected == _GENERATED_DEGREE_COLUMN:
        names = ",".join(column.name for column in columns if find_aggregated_column(column.name) is None)
        return PathGCNError(
            f"The model was trained on features generated from a graph that had none, but {source_name} has feature "
            f"columns. Leave them out, as with --ignore {names}, or train again."
        )
    if (name := find_aggregated_column(expected.name)) is not None:
        subject = f"the edge column {name!r}" if name else "edge columns"
        return PathGCNError(
            f"The model reads aggregates of {subject}, and {source_name} lacks {expected.name!r}. Give its edges the "
            "columns of the training graph's. If `pathgcn info` shows one as ignored or as another type, name it as "
            f"{EDGE_COLUMN_PREFIX}NAME in --numeric, --categorical or --date."
        )
    available = ", ".join(f"{other.name} ({other.kind}, {other.width})" for other in columns[:_MAX_LISTED_COLUMNS])
    return PathGCNError(
        f"{source_name} has other features than the model: it lacks {expected.name!r} ({expected.kind}, "
        f"{expected.width} columns) and has {available}. Preprocess it with {_suggest_options(expected)}."
    )


def _create_other_kind_error(source: FeatureColumn, model: FeatureColumn, source_name: str) -> PathGCNError:
    found, expected = (
        _KIND_DESCRIPTIONS.get(column.kind, f"{column.width:,} number(s) for each node") for column in (source, model)
    )
    remedy = f"Preprocess it with {_suggest_options(model)}"
    if source.kind == "hashed" and model.kind == "category":
        remedy = f"Keep the column to {MAX_CATEGORIES:,} values"
    return PathGCNError(
        f"{source_name} has other features than the model: it holds {model.name!r} as {found}, and the model reads it "
        f"as {expected}. {remedy}, or train again."
    )


def _suggest_options(expected: FeatureColumn) -> str:
    flag = _FLAG_BY_KIND.get(expected.kind, "--numeric" if expected.width == 1 else None)
    return f"that column and {flag} {expected.name}" if flag else "the training graph's columns and options"
