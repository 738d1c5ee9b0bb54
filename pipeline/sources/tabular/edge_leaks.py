"""Edge columns that give the labels of their nodes away. Only the labels of training nodes are read."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.scratch import iter_slices
from pathgcn.pipeline.sources.edge_columns import EdgeColumn
from pathgcn.pipeline.sources.files import split_words
from pathgcn.pipeline.sources.id_index import IdIndexWriter
from pathgcn.pipeline.sources.tabular.cells import ColumnProfile
from pathgcn.pipeline.sources.tabular.edge_rows import EdgeBatch
from pathgcn.pipeline.sources.tabular.leaks import CopyDetector
from pathgcn.pipeline.sources.tabular.node_rows import normalize_name
from pathgcn.pipeline.store.reader import TRAIN, has_label

_OUTCOME_NAME = re.compile(
    r"(edge|source|src|target|dst)?(labels?|class)|y|groundtruth"
    r"|(is)?(fraud(ulent)?|(money)?laundering|sar|illicit|anomal(y|ous)|spam|attack|malicious)(flag|label)?"
)
_FILLER_WORDS = frozenset({"is", "has", "was", "flag", "node"})
_ENDS = ("source", "target", "source or target")
_MAX_TARGETS = 16  # The label columns, and the rarest classes, that are compared.
_MAX_SINGLE_STATES = 8  # With more states, some belong to one class by chance.
_MIN_EDGES = 8
_MIN_PURITY = 0.95
_MAX_CHANCE = 1e-6
_SAMPLE_ROWS = 256  # Most columns contradict a copy within these.


def has_label_name(name: str, label_names: list[str]) -> bool:
    """Whether an edge column is named like labels in general, or has all the words of one of `label_names`."""
    words = set(split_words(name))
    return bool(_OUTCOME_NAME.fullmatch(normalize_name(name))) or any(
        normalize_name(label) == normalize_name(name) or set() < set(split_words(label)) - _FILLER_WORDS <= words
        for label in label_names
    )


class EndLabels(NamedTuple):
    """What is known about the ends of a batch of edges. The lists have an entry for each of `_ENDS`."""

    is_training_edge: np.ndarray  # Whether both ends are training nodes.
    labelled_edges: list[np.ndarray]  # The edges whose end, or both ends, have a training label.
    class_edges: list[list[np.ndarray]]  # Of those, the edges with an end in each compared class.
    labels: list[np.ndarray]  # For the first two: the labels at `labelled_edges`, [edges, columns].


class TrainingNodes:
    """The labels that the default split trains on. With `graph_index`, a node has its graph's label and role."""

    def __init__(
        self, id_index: IdIndexWriter, labels: np.ndarray, roles: np.ndarray, graph_index: np.ndarray | None
    ) -> None:
        self._id_index, self._roles, self._graph_index = id_index, roles, graph_index
        self._labels = labels if labels.ndim == 1 else labels[:, :_MAX_TARGETS]
        self.is_regression = labels.dtype.kind == "f"
        self.label_width = 1 if labels.ndim == 1 else self._labels.shape[1]
        self.classes = [] if self.is_regression else self._select_classes()

    def _select_classes(self) -> list[tuple[int, int]]:
        """The label column and the value of the rarest classes, of those that at most half of the rows have."""
        counts = np.zeros((self.label_width, max(int(self._labels.max()), 0) + 1), np.int64)
        for block in iter_slices(len(self._labels), self.label_width * 8):
            labels = self._labels[block][self._roles[block] == TRAIN].reshape(-1, self.label_width)
            for column_counts, values in zip(counts, labels.T, strict=True):
                column_counts += np.bincount(values[values >= 0], minlength=len(column_counts))
        classes = np.argwhere((counts > 0) & (2 * counts <= counts.sum(1, keepdims=True))).tolist()
        return sorted(((column, value) for column, value in classes), key=lambda key: int(counts[key]))[:_MAX_TARGETS]

    def look_up_ends(self, batch: EdgeBatch) -> EndLabels:
        is_training, is_labelled, labels = [], [], []
        for ids in (batch.source, batch.target):
            positions = self._id_index.find_positions(ids)
            rows = self._id_index.rows[positions]
            if self._graph_index is not None:
                rows = self._graph_index[rows]
            labels.append(self._labels[rows].reshape(len(rows), self.label_width))
            is_training.append((positions >= 0) & (self._roles[rows] == TRAIN))
            is_labelled.append(is_training[-1] & has_label(labels[-1]))
        labelled_edges = [np.flatnonzero(mask) for mask in (*is_labelled, is_labelled[0] & is_labelled[1])]
        class_edges: list[list[np.ndarray]] = [[] for _ in _ENDS]
        for column, value in self.classes:
            source, target = (end_labels[:, column] == value for end_labels in labels)
            for end, mask in enumerate((source, target, source | target)):
                class_edges[end].append(labelled_edges[end][mask[labelled_edges[end]]])
        end_labels = [labels[end][labelled_edges[end]] for end in range(2)]
        return EndLabels(is_training[0] & is_training[1], labelled_edges, class_edges, end_labels)


class LeakDetector:
    """Whether a column copies the label of an end, or marks edges that almost always have an end in one class.

    A cell's state is its category, or whether its number is missing, at the floor or above it. The floor is 0, or the
    least of whole numbers. Candidates for the mark are all states but the most frequent, and each of few states.
    """

    def __init__(self, column: EdgeColumn, profile: ColumnProfile, training: TrainingNodes) -> None:
        self._is_category, self._is_regression = column.kind == "category", training.is_regression
        self._floor = profile.minimum if profile.is_integral and math.isfinite(profile.minimum) else 0
        self._state_count = 1 + (len(column.categories) or 2)
        self._edge_counts = np.zeros((len(_ENDS), self._state_count), np.int64)
        self._class_counts = np.zeros((len(_ENDS), len(training.classes), self._state_count), np.int64)
        self._copies = [
            [CopyDetector(self._is_regression, False) for _ in range(training.label_width)] for _ in range(2)
        ]

    def update(self, values: np.ndarray, ends: EndLabels) -> None:
        is_present = values >= 0 if self._is_category else ~np.isnan(values)
        states = values + 1 if self._is_category else is_present.astype(np.int8) + (values > self._floor)
        for end, edges in enumerate(ends.labelled_edges):
            self._edge_counts[end] += np.bincount(states[edges], minlength=self._state_count)
            for counts, class_edges in zip(self._class_counts[end], ends.class_edges[end], strict=True):
                counts += np.bincount(states[class_edges], minlength=self._state_count)
        for detectors, edges, labels in zip(self._copies, ends.labelled_edges, ends.labels, strict=False):
            for detector, column_labels in zip(detectors, labels.T, strict=True):
                if detector.is_rejected:
                    continue
                compared = np.flatnonzero(is_present[edges] & has_label(column_labels))
                for block in (compared[:_SAMPLE_ROWS], compared[_SAMPLE_ROWS:]):
                    if not detector.is_rejected:
                        detector.update(column_labels[block], values[edges[block]])

    def _list_marks(self, edge_counts: np.ndarray) -> Iterator[np.ndarray]:
        states = np.arange(self._state_count)
        yield states != edge_counts.argmax()
        if np.count_nonzero(edge_counts) <= _MAX_SINGLE_STATES:
            yield from (states == state for state in np.flatnonzero(edge_counts))

    def describe_leak(self) -> str | None:
        for name, detectors in zip(_ENDS, self._copies, strict=False):
            if any(detector.is_copy(is_numeric=not self._is_category) for detector in detectors):
                return f"a copy of the {name}'s label"
        for name, edge_counts, class_counts in zip(_ENDS, self._edge_counts, self._class_counts, strict=True):
            for is_marked in self._list_marks(edge_counts):
                marked_count, other_count = edge_counts[is_marked].sum(), edge_counts[~is_marked].sum()
                if min(marked_count, other_count) < _MIN_EDGES:
                    continue
                hit_counts = class_counts[:, is_marked].sum(1)
                other_shares = np.maximum(class_counts[:, ~is_marked].sum(1), 1) / other_count
                is_pure = (hit_counts >= _MIN_PURITY * marked_count) & (other_shares <= 0.5)
                if (is_pure & (hit_counts * np.log(other_shares) <= math.log(_MAX_CHANCE))).any():
                    return f"gives away the label of the {name}"
        return None
