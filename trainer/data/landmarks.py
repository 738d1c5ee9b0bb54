"""Approximations of the nodes outside a batch.

A store numbers neighbours close together, so the mean features of a range of consecutive nodes, a landmark,
approximate each of them. Every batch has all the landmarks as extra nodes with no neighbours, and a step that leaves
the batch goes to the landmark of its destination.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.rows import NodeRows, Ragged
from pathgcn.trainer.data.tensors import map_tensors, upload
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.records import ResolvedSettings

LANDMARK_RATIO = 1 / 4  # The maximum number of landmarks for each node of a batch.
_SPARSE_SAMPLE_SIZE = 4  # A mean of many sparse rows would be dense.


class Landmarks(NamedTuple):
    """Node j belongs to the landmark `j >> shift`."""

    shift: int
    row_count: int
    features: NodeRows


class _PartialMeans(NamedTuple):
    """The landmarks that overlap a shard, and its contribution to each."""

    groups: np.ndarray
    dense: Tensor
    sparse: sp.csr_array | None


def needs_landmarks(store: Store, settings: ResolvedSettings) -> bool:
    """Whether an arc can leave a batch."""
    return bool(settings.batch_nodes) or (not store.has_no_cut_edges and settings.batch_shards < store.shard_count)


def estimate_batch_count(store: Store, settings: ResolvedSettings) -> float:
    """The subgraphs in an epoch."""
    if settings.batch_nodes:
        return max(store.node_count / settings.batch_nodes, store.shard_count / settings.batch_shards)
    return store.shard_count / settings.batch_shards


def _sum_dense_groups(groups: np.ndarray, rows: Tensor) -> Tensor:
    """The sum of the rows in each of the ascending `groups`."""
    lengths = np.bincount(groups - groups[0])
    if not rows.shape[1]:
        return rows.new_empty((len(lengths), 0))
    return torch.segment_reduce(rows, "sum", lengths=upload(lengths, rows.device))


def _sum_sparse_groups(groups: np.ndarray, weights: np.ndarray, rows: sp.csr_array) -> sp.csr_array:
    matrix = sp.csr_array((weights.astype(np.float32), (groups - groups[0], np.arange(len(groups)))))
    matrix.eliminate_zeros()
    return matrix @ rows


def _compute_partial_means(store: Store, shard: int, features: NodeRows, shift: int, width: int) -> _PartialMeans:
    dense, ragged = features
    assert dense is not None
    nodes = np.arange(store.bounds[shard], store.bounds[shard + 1])
    groups = nodes >> shift
    group_sizes = np.minimum(store.node_count - (groups << shift), 1 << shift)
    dense_means = _sum_dense_groups(groups, dense * upload((1 / group_sizes).astype(np.float32), dense.device)[:, None])
    sparse_means = None
    if ragged is not None and ragged.values is not None:
        stride = max((1 << shift) // _SPARSE_SAMPLE_SIZE, 1)
        arrays = ragged.values.cpu().numpy(), ragged.cols.cpu().numpy(), ragged.indptr
        sparse = sp.csr_array(arrays, shape=(len(nodes), width - dense.shape[1]))
        sparse_means = _sum_sparse_groups(groups, (nodes % stride == 0) / np.ceil(group_sizes / stride), sparse)
    return _PartialMeans(np.arange(groups[0], groups[-1] + 1), dense_means.cpu(), sparse_means)


def compute_landmarks(
    store: Store, settings: ResolvedSettings, local_features: Iterable[NodeRows], input_width: int, world: World
) -> Landmarks:
    """A collective, to which each rank brings its shards' features. Sums are in shard order for any number of ranks."""
    shift = (round(max(estimate_batch_count(store, settings), 1) / LANDMARK_RATIO) - 1).bit_length()
    local_means = {
        shard: _compute_partial_means(store, shard, features, shift, input_width)
        for shard, features in zip(world.select_local(range(store.shard_count)), local_features, strict=True)
    }
    means_by_shard = {
        shard: means for rank_means in world.all_gather(local_means) for shard, means in rank_means.items()
    }
    parts = [means_by_shard[shard] for shard in range(store.shard_count)]
    groups = np.concatenate([part.groups for part in parts])
    dense, ragged = _sum_dense_groups(groups, torch.cat([part.dense for part in parts])), None
    if parts[0].sparse is not None:
        sparse = sp.vstack([part.sparse for part in parts], format="csr")
        ragged = Ragged.from_scipy(_sum_sparse_groups(groups, np.ones(len(groups)), sparse).sorted_indices())
    return Landmarks(shift, len(dense), map_tensors(lambda tensor: tensor.to(world.device), NodeRows(dense, ragged)))
