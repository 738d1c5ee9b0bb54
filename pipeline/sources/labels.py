"""The label encoder of every source: from numbers, names or lists of names to the labels of a store.

multiclass    int32 [n], the index of the class, or -1
multilabel    int8 [n, classes], 1, 0 or -1
regression    float32 [n, targets], or NaN
no task       int32 [n], all -1
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import iter_slices
from pathgcn.pipeline.common.settings import MAX_CLASSES
from pathgcn.pipeline.common.values import canonicalize_array, canonicalize_value
from pathgcn.pipeline.sources.label_rules import (
    MAX_INFERRED_CLASSES,
    find_missing_classes,
    find_missing_targets,
    is_class_numbering,
    require_class_numbers,
)
from pathgcn.pipeline.store.manifest import LabelLevel, LabelSchema, TaskName
from pathgcn.pipeline.store.reader import has_label
from pathgcn.pipeline.store.source_schema import LabelCounts


def check_class_count(count: int, origin: str) -> None:
    if count > MAX_CLASSES:
        raise PathGCNError(
            f"{origin} has more than {MAX_CLASSES:,} classes, which is the limit. For numbers, use --task regression; "
            "for a table's display names, --label none."
        )


def _is_canonical_integer(name: str) -> bool:
    return len(name) < 19 and name.removeprefix("-").isdecimal() and str(int(name)) == name


@dataclass(frozen=True)
class LabelEncoder:
    """The default encoder is that of a source without labels."""

    task: TaskName | None = None
    classes: list[Any] = field(default_factory=list)
    missing_markers: Collection[Any] = field(default=(), compare=False)  # Canonical names, or numbers.

    @classmethod
    def from_class_numbers(cls, values: Collection[float], markers: Collection[Any], origin: str) -> Self:
        """A multiclass encoder whose classes are the distinct whole numbers `values`, except the `markers`."""
        classes = sorted(int(value) for value in values if value not in markers)
        check_class_count(len(classes), origin)
        return cls("multiclass" if classes else None, classes, markers)

    @classmethod
    def from_class_names(cls, task: TaskName, names: Collection[str], origin: str) -> Self:
        """If all `names` are integers in canonical form, the classes are integers."""
        check_class_count(len(names), origin)
        if all(map(_is_canonical_integer, names)):
            return cls(task, sorted(map(int, names)))
        return cls(task, sorted(names))

    def create_schema(self, level: LabelLevel, splits: list[str]) -> LabelSchema:
        return LabelSchema(self.task, level, self.classes, splits)

    def count_labels(self, labels: np.ndarray) -> LabelCounts:
        """`labels` are the encoded labels of every row."""
        counts, unlabelled_count = np.zeros(len(self.classes), np.int64), 0
        for rows in iter_slices(len(labels), labels[:1].nbytes):
            block = labels[rows]
            unlabelled_count += int((~has_label(block)).sum())
            if block.ndim == 1:
                counts += np.bincount(block[block >= 0], minlength=len(counts))
            else:
                counts += (~np.isnan(block) if self.task == "regression" else block == 1).sum(0)
        class_counts = dict(zip(map(str, self.classes), counts.tolist(), strict=True))
        return LabelCounts(class_counts, unlabelled_count, sorted(map(canonicalize_value, self.missing_markers)))

    def encode_unlabelled(self, row_count: int) -> np.ndarray:
        if self.task in ("multilabel", "regression"):
            return self.encode_numbers(np.full((row_count, len(self.classes)), np.nan))
        return np.full(row_count, -1, np.int32)

    def encode_numbers(self, values: np.ndarray) -> np.ndarray:
        """`values` is float [n, columns], with NaN for a missing label."""
        if self.task is None:
            return self.encode_unlabelled(len(values))
        if markers := [marker for marker in self.missing_markers if not isinstance(marker, str)]:
            values = np.where(np.isin(values, markers), np.nan, values)
        if self.task == "regression":
            return values.astype(np.float32)
        if self.task == "multilabel":
            return np.where(np.isnan(values), -1, values > 0).astype(np.int8)
        codes = np.searchsorted(np.array(self.classes, np.float64), values[:, 0])
        return np.where(np.isnan(values[:, 0]), -1, codes).astype(np.int32)

    def encode_names(self, names: pa.Array) -> np.ndarray:
        """The index of each name's class, or -1."""
        class_names = pa.array(map(str, self.classes), pa.string())
        return np.asarray(pc.index_in(canonicalize_array(names), class_names).fill_null(-1))

    def encode_name_lists(self, lists: pa.Array) -> np.ndarray:
        """Multilabel rows from lists of class names. A null list, or one of markers alone, is a missing label."""
        labels = np.zeros((len(lists), len(self.classes)), np.int8)
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        row_index, codes = np.repeat(np.arange(len(lists)), lengths), self.encode_names(lists.flatten())
        labels[row_index[codes >= 0], codes[codes >= 0]] = 1
        labels[np.asarray(lists.is_null()) | ((lengths > 0) & ~labels.any(1))] = -1
        return labels


def count_numbers(values: np.ndarray) -> dict[float, int]:
    """How often each value other than NaN occurs."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def try_fit_binary_columns(
    values: Collection[float], names: list[Any], declared: str | None, origin: str
) -> LabelEncoder | None:
    """The multilabel encoder of columns with the distinct `values`, if these are 0 and 1, or -1 and 1, and markers."""
    markers = {-1.0} & set(values) if 0 in values or 1 not in values else set()
    if declared is not None:
        markers = find_missing_classes(values, declared, origin)
    present = set(values) - markers
    if not (present <= {0, 1} or present == {-1, 1}):
        return None
    check_class_count(len(names), origin)
    return LabelEncoder("multilabel", names, markers)


def _fit_class_array(
    counts: Mapping[float, int], is_float: bool, requested_task: str | None, declared: str | None, origin: str
) -> LabelEncoder | None:
    """The encoder of one column of whole numbers, or None if they are regression targets."""
    if requested_task is None and is_float and len(counts) > MAX_INFERRED_CLASSES:
        return None
    markers = find_missing_classes(counts, declared, origin)
    class_counts = {value: count for value, count in counts.items() if value not in markers}
    # PyG and the published layouts number their classes from 0, however rare some are.
    if requested_task is None and class_counts and not is_class_numbering(class_counts):
        require_class_numbers(class_counts, origin)
    return LabelEncoder.from_class_numbers(counts, markers, origin)


def encode_label_array(
    y: np.ndarray, requested_task: str | None, allow_negative_classes: bool, origin: str, declared: str | None = None
) -> tuple[LabelEncoder, np.ndarray]:
    """Infer the encoder of the numeric labels `y` and apply it.

    NaN is a missing label. `declared` is `--missing-label`, which `allow_negative_classes` makes empty by default.
    """
    if y.dtype.kind not in "biuf" or np.isinf(y).any():
        raise PathGCNError(f"{origin}: labels must be finite numbers, or NaN where missing.")
    if allow_negative_classes and declared is None:
        declared = ""
    values = y.reshape(len(y), -1).astype(np.float64)
    names = list(range(values.shape[1]))
    encoder = None
    if requested_task != "regression" and (np.isnan(values) | (values == np.round(values))).all():
        counts = count_numbers(values)
        if len(names) == 1 and requested_task != "multilabel":
            encoder = _fit_class_array(counts, y.dtype.kind == "f", requested_task, declared, origin)
        elif requested_task != "multiclass":
            encoder = try_fit_binary_columns(counts, names, declared, origin)
    if encoder is None:
        if requested_task not in (None, "regression"):
            raise PathGCNError(
                f"{origin}: labels of shape {y.shape} and these values do not suit --task {requested_task}."
            )
        markers = find_missing_targets(count_numbers(values[values < 0]), declared, origin)
        encoder = LabelEncoder("regression", names, markers)
    return encoder, encoder.encode_numbers(values)
