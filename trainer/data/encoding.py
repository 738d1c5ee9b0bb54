"""Fit an `Encoding` to a store. No held-out label has a part in it.

The features of held-out nodes are used only in a single graph that is not inductive, and only to standardise vectors,
wide tables and columns that are constant in the training rows.
"""

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.store.manifest import FeatureColumn, FeatureSchema
from pathgcn.pipeline.store.reader import TRAIN, Store
from pathgcn.trainer.data.alignment import ColumnAligner
from pathgcn.trainer.data.dense_fit import DenseFit, DenseFitter
from pathgcn.trainer.data.distributions import fit_scaling
from pathgcn.trainer.data.encoder import COUNT_FEATURE_WIDTH, compute_log_sizes
from pathgcn.trainer.data.label_summary import summarize_training_labels
from pathgcn.trainer.data.sparse_fit import fit_sparse_columns
from pathgcn.trainer.data.target_fit import TargetScale, fit_target_scaling
from pathgcn.trainer.records import DegreeScaling, Encoding, ResolvedSettings, Scaling, TermWeights
from pathgcn.trainer.tasks.heads import HEADS
from pathgcn.trainer.tasks.registry import get_task_class

_SAMPLE_NODES = 1 << 17
_SPARSE_SAMPLE_NODES = 1 << 22  # Rare words and categories need a larger sample than distributions do.


def fit_encoding(whole_store: Store, settings: ResolvedSettings) -> Encoding:
    store, split = whole_store.training, settings.split
    task_class = get_task_class(store)
    sampled_shards = _sample_training_shards(store, split, _SAMPLE_NODES)
    dense = _fit_dense_columns(store, split, sampled_shards)
    used_sparse_columns, term_weights = fit_sparse_inputs(
        whole_store, split, store.feature_columns, np.empty(0, np.int64)
    )
    sparse_width = store.get_feature_width("sparse") if used_sparse_columns is None else len(used_sparse_columns)
    degree_scaling = None
    if settings.degree_power:
        degree_scaling = DegreeScaling(1 + store.arc_count / store.node_count, settings.degree_power)
    size_scaling = None
    if settings.counts and not HEADS[store.level].selects_graphs:
        size_scaling = fit_scaling(_read_training_sizes(store, split, shard) for shard in sampled_shards)
    count_width = (COUNT_FEATURE_WIDTH if settings.counts else 0) + (len(size_scaling.mean) if size_scaling else 0)
    return Encoding(
        columns=store.feature_columns,
        used_sparse_columns=used_sparse_columns,
        input_width=dense.width + count_width + sparse_width,
        median_graph_size=_compute_median_graph_size(store, split, sampled_shards[0]) if settings.counts else None,
        size_scaling=size_scaling,
        dense_scaling=dense.scaling,
        quantile_scales=dense.quantile_scales,
        indicator_columns=dense.indicator_columns,
        cycles=dense.cycles,
        term_weights=term_weights,
        degree_scaling=degree_scaling,
        feature_power=settings.feature_power,
        target_scaling=fit_targets(store, split),
        sparse_weight=settings.sparse_weight,
        task=task_class.name,
        level=store.level,
        classes=store.classes,
        label_summary=summarize_training_labels(store, split),
    )


def fit_sparse_inputs(
    whole_store: Store, split: str, columns: list[FeatureColumn], known_columns: np.ndarray
) -> tuple[list[int] | None, list[TermWeights]]:
    """The result of `fit_sparse_columns` for the store's features in the layout of `columns`."""
    store, schema = whole_store.training, FeatureSchema(columns)
    aligner = ColumnAligner(store.feature_columns, columns, str(store.directory))

    def read_sparse_rows(shard: int) -> sp.csr_array:
        return aligner.align_features(*store.read_features(shard)).sparse

    is_allowed = None
    if store is not whole_store and (width := schema.get_width("sparse")):  # Only columns that a training node has.
        is_allowed = np.zeros(width, bool)
        for shard in range(store.shard_count):
            is_allowed[read_sparse_rows(shard).indices] = True
    training_rows = (
        read_sparse_rows(shard)[_find_training_nodes(store, split, shard)]
        for shard in _sample_training_shards(store, split, _SPARSE_SAMPLE_NODES)
    )
    return fit_sparse_columns(schema, training_rows, is_allowed, known_columns)


def fit_targets(store: Store, split: str, known_targets: Mapping[int, TargetScale] | None = None) -> Scaling:
    """Empty unless the task scales its targets. `known_targets` are a trained model's, by their index in `store`."""
    if not get_task_class(store).scales_targets:
        return Scaling([], [])
    return fit_target_scaling(store, split, _sample_training_shards(store, split, _SAMPLE_NODES), known_targets or {})


def _sample_training_shards(store: Store, split: str, node_count: int) -> list[int]:
    shards = np.flatnonzero(store.get_labelled_counts(split, TRAIN))
    return list(shards[:: max(int(store.shard_sizes[shards].sum()) // node_count, 1)].tolist())


def _find_training_nodes(store: Store, split: str, shard: int) -> np.ndarray:
    """A mask of the shard's training nodes, or of the nodes of its training graphs."""
    is_training = store.read_labels(shard, split)[1] == TRAIN
    graph_index = HEADS[store.level].read_graph_index(store, shard)
    return np.asarray(is_training if graph_index is None else is_training[graph_index])


def _read_training_sizes(store: Store, split: str, shard: int) -> np.ndarray:
    sizes = compute_log_sizes(store.read_degrees(shard), store.read_features(shard)[1])
    return np.asarray(sizes[_find_training_nodes(store, split, shard)])


def _fit_dense_columns(store: Store, split: str, shards: list[int]) -> DenseFit:
    if not store.get_feature_width("dense"):
        return DenseFit(Scaling([], []), [], [], [])
    fitter = DenseFitter(FeatureSchema(store.feature_columns), len(shards))
    for shard in shards:
        dense, is_training = store.read_features(shard)[0], _find_training_nodes(store, split, shard)
        if store.graph_count > 1:
            dense, is_training = dense[is_training], is_training[is_training]
        fitter.update(dense, is_training)
    return fitter.finish()


def _compute_median_graph_size(store: Store, split: str, shard: int) -> float:
    """Over the shard's training graphs."""
    graph_index = HEADS[store.level].read_graph_index(store, shard)
    if graph_index is None:
        return 1.0
    return float(np.median(np.bincount(graph_index)[store.read_labels(shard, split)[1] == TRAIN]))
