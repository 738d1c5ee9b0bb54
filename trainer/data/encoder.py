"""Apply a fitted `Encoding` to feature arrays from any source."""

import copy

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.store.manifest import FeatureColumn
from pathgcn.trainer.data.alignment import ColumnAligner, FeatureMatrices
from pathgcn.trainer.records import Encoding

_MAX_DEVIATIONS = 5  # Of a column with a heavy tail. Its quantile score still orders the values beyond.
_DEGREE_BINS = 15  # Two for each doubling of the degree.
COUNT_FEATURE_WIDTH = _DEGREE_BINS + 1  # The one-hot degree and the graph's size.


class FeatureEncoder:
    """Encodes arrays laid out as `columns`, which may differ from the encoding's in order, type and categories.

    `source_name` names the data in errors.
    """

    def __init__(self, encoding: Encoding, columns: list[FeatureColumn], source_name: str) -> None:
        self._encoding = encoding
        self._mean = np.array(encoding.dense_scaling.mean, np.float32)
        self._std = np.array(encoding.dense_scaling.std, np.float32)
        used_columns = encoding.used_sparse_columns
        self._used_sparse_columns = None if used_columns is None else np.array(used_columns, np.int64)
        self._term_weights = [(terms.start, np.array(terms.weights, np.float32)) for terms in encoding.term_weights]
        self._aligner = ColumnAligner(columns, encoding.columns, source_name)
        self.adds_counts = bool(encoding.median_graph_size)
        self.needs_degrees = self.adds_counts or encoding.degree_scaling is not None

    def encode_features(
        self,
        dense: np.ndarray,
        sparse: sp.csr_array,
        degrees: np.ndarray | None = None,
        graph_index: np.ndarray | None = None,
    ) -> FeatureMatrices:
        """Scale and impute dense columns, and scale sparse rows to unit length. The arguments are not modified.

        `degrees` is required if `needs_degrees`. In a graph task that `adds_counts`, so is each node's `graph_index`.
        """
        encoding = self._encoding
        dense, aligned_sparse = self._aligner.align_features(dense, sparse)
        dense = self._encode_dense(dense)
        sparse = self._normalize_sparse(aligned_sparse)
        if encoding.degree_scaling is not None:
            assert degrees is not None
            scaling = encoding.degree_scaling
            factors = ((scaling.reference / (1 + degrees)) ** scaling.power).astype(np.float32)
            dense *= factors[:, None]
            sparse.data = sparse.data * np.repeat(factors, np.diff(sparse.indptr))
        if encoding.median_graph_size:
            assert degrees is not None
            blocks = [dense, _build_count_features(degrees, graph_index, encoding.median_graph_size)]
            if sizes := encoding.size_scaling:
                blocks.append((compute_log_sizes(degrees, aligned_sparse) - sizes.mean) / sizes.std)
            dense = np.hstack(blocks, dtype=np.float32)
        return FeatureMatrices(dense, sparse)

    def _encode_dense(self, raw: np.ndarray) -> np.ndarray:
        """The standardised columns, the indicators, the quantile scores and the cycles. A missing value becomes 0."""
        encoding = self._encoding
        dense = np.subtract(raw, self._mean, dtype=np.float32)
        dense /= self._std
        if encoding.quantile_scales or encoding.indicator_columns or encoding.cycles:
            blocks = [dense, np.isnan(raw[:, encoding.indicator_columns])]
            for scale in encoding.quantile_scales:
                dense[:, scale.column] = dense[:, scale.column].clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
                blocks.append(np.interp(raw[:, scale.column, None], scale.values, scale.scores).astype(np.float32))
            for cycle in encoding.cycles:
                turns = raw[:, cycle.column, None].astype(np.float64) / cycle.period
                phases = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
                blocks += [np.sin(phases), np.cos(phases)]
            dense = np.hstack(blocks, dtype=np.float32)
        if np.isnan(dense.min(initial=0)):
            np.copyto(dense, 0, where=np.isnan(dense))
        return dense

    def _normalize_sparse(self, sparse: sp.csr_array) -> sp.csr_array:
        encoding = self._encoding
        sparse = copy.copy(sparse)  # It shares the arrays, which are replaced and never written to.
        if self._used_sparse_columns is not None:
            sparse = sparse[:, self._used_sparse_columns]
        for start, weights in self._term_weights:
            sparse.data = _weight_terms(sparse, start, weights)
        if encoding.feature_power != 1:
            sparse.data = np.sign(sparse.data) * np.abs(sparse.data) ** encoding.feature_power
        if not encoding.sparse_weight:
            return sp.csr_array(sparse.shape, dtype=np.float32)
        if sparse.nnz:
            norms = np.sqrt(sparse.astype(np.float64).power(2).sum(1)) / encoding.sparse_weight
            sparse.data = (sparse.data / np.repeat(norms, np.diff(sparse.indptr))).astype(np.float32)
        return sparse


def _weight_terms(sparse: sp.csr_array, start: int, weights: np.ndarray) -> np.ndarray:
    """`sparse.data` with one text column as (1 + log tf) idf. It has unit length, and so the weight of one category."""
    entries = np.flatnonzero((sparse.indices >= start) & (sparse.indices < start + len(weights)))
    rows = np.repeat(np.arange(sparse.shape[0]), np.diff(sparse.indptr))[entries]
    values = (1 + np.log(sparse.data[entries])) * weights[sparse.indices[entries] - start]
    data = sparse.data.copy()
    data[entries] = values / np.sqrt(np.bincount(rows, np.square(values)))[rows]
    return np.asarray(data)


def compute_log_sizes(degrees: np.ndarray, sparse: sp.csr_array) -> np.ndarray:
    """[n, 2]: the logarithms of each node's degree and of its count of sparse entries, which unit length hides."""
    return np.log1p(np.stack([degrees, np.diff(sparse.indptr)], 1))


def _build_count_features(degrees: np.ndarray, graph_index: np.ndarray | None, median_graph_size: float) -> np.ndarray:
    """A path convolution averages, so its output depends on neither a node's degree nor its graph's size."""
    bins = np.minimum(np.rint(2 * np.log2(1 + degrees)), _DEGREE_BINS - 1).astype(int)
    features = np.eye(COUNT_FEATURE_WIDTH, dtype=np.float32)[bins]
    if graph_index is not None:
        features[:, -1] = np.log(np.bincount(graph_index) / median_graph_size)[graph_index]
    return features
