"""Fingerprints of a store's labelled rows. Runs record them, so a change to any hash here is a new format."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.sources.id_index import compute_keys
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.alignment import ColumnAligner
from pathgcn.trainer.records import Encoding
from pathgcn.trainer.tasks.heads import HEADS
from pathgcn.trainer.tasks.registry import create_task

SKETCH_BITS = 64
_PROJECTION_ROWS = 4096  # Wider features reuse them.
_THRESHOLDS = np.linspace(-1, 1, SKETCH_BITS, dtype=np.float32)
_MAX_DEVIATIONS = 3
_REFINEMENT_ROUNDS = 2
_CHUNK_CELLS = 1 << 20


class Fingerprints(NamedTuple):
    """A uint64 for each row in each field."""

    key: np.ndarray  # Of the id.
    content: np.ndarray  # A hash of the label and the unscaled features, and for a graph of its structure.
    sketch: np.ndarray  # Signs of random projections. Similar features give mostly equal bits.
    label: np.ndarray  # A hash.
    degree: np.ndarray  # For a graph, the sum over its nodes.

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in self))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        empty = [np.empty(0, np.uint64)] * len(cls._fields)
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))


def mix_bits(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 output for each state in `values`."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def _get_float_bits(values: np.ndarray) -> np.ndarray:
    """The addition turns -0 into 0."""
    return np.add(values, 0, dtype=np.float32).view(np.uint32).astype(np.uint64)


def _hash_rows(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(_get_float_bits(matrix) @ (mix_bits(np.arange(matrix.shape[1])) | np.uint64(1)))


def _sum_segments(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Modulo 2^64."""
    return np.diff(np.concatenate([np.zeros(1, np.uint64), values.cumsum(dtype=np.uint64)])[indptr])


def read_row_keys(store: Store, level: str, shard: int) -> np.ndarray:
    """A uint64 for the id of each node or graph. It does not depend on the other ids."""
    ids = HEADS[level].read_row_ids(store, shard)
    return compute_keys(ids.combine_chunks())[0].view(np.uint64)


class FingerprintReader:
    """Features and labels are read in the model's layout, so the store's own columns and classes do not matter."""

    def __init__(self, store: Store, encoding: Encoding) -> None:
        self._store = store
        self._level = encoding.level
        self._task = create_task(encoding)
        self._aligner = ColumnAligner(store.feature_columns, encoding.columns, str(store.directory))
        self._mean = np.array(encoding.dense_scaling.mean, np.float32)
        self._std = np.array(encoding.dense_scaling.std, np.float32)
        states = mix_bits(np.arange(_PROJECTION_ROWS))[:, None] >> np.arange(SKETCH_BITS, dtype=np.uint64)
        self._projection = np.where(states & np.uint64(1), np.float32(1), np.float32(-1))

    def read_shard(self, shard: int, rows: np.ndarray) -> Fingerprints:
        """The fingerprints of the shard's `rows`, which are indices of nodes or graphs."""
        store = self._store
        labels = self._task.map_labels(store.read_labels(shard, store.splits[0])[0], store.classes)[rows]
        label_hashes = mix_bits(_hash_rows(labels if labels.ndim == 2 else labels[:, None]))
        graph_index = HEADS[self._level].read_graph_index(store, shard)
        if graph_index is None:
            hashes, projections = self._read_nodes(shard, rows)
            degrees = np.diff(store.shard("graph", shard).read_array("indptr"))[rows]
        else:
            hashes, projections, degrees = (values[rows] for values in self._read_graphs(shard, graph_index))
        sketches = np.packbits(projections > _THRESHOLDS, axis=1).view("<u8")[:, 0]
        keys = read_row_keys(store, self._level, shard)[rows]
        return Fingerprints(keys, mix_bits(hashes) + label_hashes, sketches, label_hashes, degrees.astype(np.uint64))

    def _read_nodes(self, shard: int, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hash and the random projections of each node's features."""
        dense, sparse = self._aligner.align_features(*self._store.read_features(shard))
        sparse = sparse[nodes]
        sparse.eliminate_zeros()
        entries = sparse.indices.astype(np.uint64) << np.uint64(32) | _get_float_bits(sparse.data)
        hashes = _sum_segments(mix_bits(entries), sparse.indptr)
        entry_counts = np.diff(sparse.indptr)
        signs = np.sign(sparse.data) / np.sqrt(np.repeat(entry_counts, entry_counts), dtype=np.float32)
        folded = sp.csr_array(
            (signs, ~sparse.indices % _PROJECTION_ROWS, sparse.indptr), (len(nodes), _PROJECTION_ROWS)
        )
        projections = folded @ self._projection
        if width := dense.shape[1]:
            dense_projection = self._projection[np.arange(width) % _PROJECTION_ROWS] / np.float32(width**0.5)
            step = max(_CHUNK_CELLS // width, 1)
            for start in range(0, len(nodes), step):
                chunk, span = dense[nodes[start : start + step]], slice(start, start + step)
                scaled = np.clip((chunk - self._mean) / self._std, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
                if (is_missing := np.isnan(chunk)).any():
                    chunk[is_missing], scaled[is_missing] = np.nan, 0  # NaN has many bit patterns.
                hashes[span] += _hash_rows(chunk)
                projections[span] += scaled @ dense_projection
        return hashes, projections

    def _read_graphs(self, shard: int, graph_index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each graph's Weisfeiler-Lehman hash, which no order of its nodes changes, projections and arc count."""
        hashes, projections = self._read_nodes(shard, np.arange(len(graph_index)))
        indptr, indices, _ = self._store.read_adjacency(shard)
        neighbours = indices - self._store.bounds[shard]
        for _ in range(_REFINEMENT_ROUNDS):
            hashes = mix_bits(hashes + _sum_segments(mix_bits(hashes)[neighbours], indptr))
        sizes = np.bincount(graph_index)
        offsets = np.concatenate([[0], sizes.cumsum()])
        mean_projections = np.add.reduceat(projections, offsets[:-1]) / sizes[:, None]
        return _sum_segments(hashes, offsets), mean_projections, np.diff(indptr[offsets])
