"""A store's graphs as PyG objects, for the baselines."""

import warnings

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from pathgcn.pipeline.store.reader import Store


def _read_features(store: Store, normalizes_rows: bool) -> Tensor:
    """A sparse COO tensor, whose rows have unit L1 norm if `normalizes_rows`."""
    blocks = map(store.read_features, range(store.shard_count))
    x = sp.vstack([sp.hstack([sp.csr_array(dense), sparse]) for dense, sparse in blocks]).tocoo()
    row_norms = np.bincount(x.row, np.abs(x.data)) if normalizes_rows else np.ones(x.shape[0])
    indices, values = torch.from_numpy(np.stack(x.coords)), torch.from_numpy(x.data / row_norms[x.row])
    return torch.sparse_coo_tensor(indices, values, x.shape, dtype=torch.float32, check_invariants=True).coalesce()


def _read_edge_index(store: Store) -> Tensor:
    """Sorted by target."""
    adjacencies = [store.read_adjacency(shard) for shard in range(store.shard_count)]
    sources = np.concatenate([adjacency.indices for adjacency in adjacencies])
    degrees = np.concatenate([np.diff(adjacency.indptr) for adjacency in adjacencies])
    return torch.from_numpy(np.stack([sources, np.repeat(np.arange(store.node_count), degrees)]))


def load_whole_graph(store: Store, split: str, normalizes_rows: bool = True) -> Data:
    """Every node of the store in one `Data`. `roles` gives each label's role in `split`."""
    labels, roles = zip(*(store.read_labels(shard, split) for shard in range(store.shard_count)), strict=True)
    return Data(
        _read_features(store, normalizes_rows),
        _read_edge_index(store),
        y=torch.from_numpy(np.concatenate(labels)).long(),
        roles=torch.from_numpy(np.concatenate(roles)),
    )


def split_graphs(store: Store, data: Data) -> list[Data]:
    """Separate the result of `load_whole_graph` into the store's graphs, with dense features."""
    shard_sizes = [np.bincount(store.read_graph_index(shard)) for shard in range(store.shard_count)]
    node_counts = torch.from_numpy(np.concatenate(shard_sizes))
    node_ends = node_counts.cumsum(0)
    features = data.x.to_dense().split(node_counts.tolist())
    edge_indexes = data.edge_index.tensor_split(torch.searchsorted(data.edge_index[1], node_ends[:-1]), 1)
    graphs = zip(features, edge_indexes, node_ends - node_counts, data.y, strict=True)
    return [Data(x, edge_index - first_node, y=label) for x, edge_index, first_node, label in graphs]


def normalize_adjacency(edge_index: Tensor, node_count: int, is_mean: bool = False) -> Tensor:
    """In CSR form, GCN's propagation matrix or the mean over each node's neighbours."""
    if is_mean:
        edge_weight = 1 / torch.bincount(edge_index[1])[edge_index[1]]
    else:
        edge_index, edge_weight = gcn_norm(edge_index, num_nodes=node_count)
    with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta.
        return to_torch_csr_tensor(edge_index.flip(0), edge_weight, node_count)
