"""The adjacency formats of PyTorch Geometric, read into one list of edges."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pathgcn.nn.backends.protocol import TensorAdjacency
from pathgcn.nn.backends.registry import get_backend
from pathgcn.pipeline.common.settings import MAX_NODES

INDEX_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


class SparseTensor(Protocol):
    """The methods of `torch_sparse.SparseTensor` that are used."""

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]: ...

    def sparse_sizes(self) -> tuple[int, int]: ...


# An `edge_index` [2, edges], PyG's `EdgeIndex`, or a sparse `adj_t` [targets, sources] whose values are the weights.
Adj = Tensor | SparseTensor
Size = tuple[int | None, int | None]  # The numbers of source and of target nodes, where known.


class Edges(NamedTuple):
    """Edges whose shapes have been checked. `group_edges` checks their values."""

    edge_index: Tensor
    edge_weight: Tensor | None
    source_count: int
    target_count: int
    is_bipartite: bool  # Whether the sources are other nodes than the targets. If so, they are numbered after them.

    @property
    def node_count(self) -> int:
        return self.source_count + self.target_count if self.is_bipartite else self.source_count


def read_edges(adjacency: Adj, edge_weight: Tensor | None, size: Size, is_bipartite: bool = False) -> Edges:
    """A count that neither `size` nor the adjacency gives is, as in PyG, that of the other side."""
    edge_index, edge_weight, own_size = _convert_adjacency(adjacency, edge_weight)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in INDEX_DTYPES:
        raise ValueError(
            f"edge_index must be integers of shape [2, edges], not {edge_index.dtype} {list(edge_index.shape)}"
        )
    source_count, target_count = merge_sizes(size, own_size, "the adjacency")
    source_count = target_count if source_count is None else source_count
    target_count = source_count if target_count is None else target_count
    if source_count is None or target_count is None:
        raise ValueError("num_nodes is required, because this edge_index does not hold the number of nodes")
    if edge_weight is not None:
        if edge_weight.requires_grad:
            raise ValueError("edge_weight sets walk probabilities and gets no gradient; pass edge_weight.detach()")
        if edge_weight.shape != edge_index.shape[1:]:
            raise ValueError(f"edge_weight must have shape [{edge_index.shape[1]}], not {list(edge_weight.shape)}")
    return Edges(edge_index, edge_weight, source_count, target_count, is_bipartite)


def merge_sizes(size: Size, other: Size, other_name: str) -> Size:
    """The counts that either gives. They must agree where both do."""
    for side, count, other_count in zip(("source", "target"), size, other, strict=True):
        if count is not None and other_count is not None and count != other_count:
            raise ValueError(f"{other_name} has {other_count} {side} nodes, but the other arguments have {count}")
    return other[0] if size[0] is None else size[0], other[1] if size[1] is None else size[1]


def _convert_adjacency(adjacency: Adj, edge_weight: Tensor | None) -> tuple[Tensor, Tensor | None, Size]:
    if isinstance(adjacency, Tensor):
        if adjacency.layout == torch.strided:
            if type(adjacency).__name__ == "EdgeIndex":  # Importing the class would import PyG.
                return adjacency.as_tensor(), edge_weight, adjacency.sparse_size()  # type: ignore[attr-defined]
            return adjacency, edge_weight, (None, None)
        if adjacency.dim() != 2 or adjacency.dense_dim():
            raise ValueError(f"a sparse adj_t must be a matrix of scalars, not of shape {list(adjacency.shape)}")
        matrix = adjacency.to_sparse_coo().coalesce()
        edge_index, size = matrix.indices().flip(0), (matrix.shape[1], matrix.shape[0])
        values: Tensor | None = matrix.values().clone()  # `torch.compile` fails on a view of a sparse tensor.
    elif hasattr(adjacency, "coo") and hasattr(adjacency, "sparse_sizes"):
        target, source, values = adjacency.coo()
        edge_index, size = torch.stack([source, target]), adjacency.sparse_sizes()[::-1]
    else:
        raise TypeError(
            "edge_index must be a tensor, a sparse adj_t or the result of sample_paths or transition, "
            f"not a {type(adjacency).__name__}"
        )
    if values is not None and edge_weight is not None:
        raise ValueError("the values of a sparse adj_t are its weights; do not pass edge_weight with it")
    return edge_index, edge_weight if values is None else values, size


def group_edges(edges: Edges) -> TensorAdjacency:
    """A row for each node or, if the edges are bipartite, for each target."""
    edge_index, edge_weight, source_count, target_count, is_bipartite = edges
    if not 0 <= edges.node_count <= MAX_NODES:
        raise ValueError(f"num_nodes must be 0 to {MAX_NODES}, not {edges.node_count}")
    source, target = edge_index[0], edge_index[1]
    if source_count == target_count:
        check_index_range(edge_index, source_count, "edge_index")
    else:
        check_index_range(source, source_count, "edge_index[0]")
        check_index_range(target, target_count, "edge_index[1]")
    if edge_weight is not None:
        edge_weight = edge_weight.to(edge_index.device, torch.float32)
        if not (edge_weight.isfinite() & (edge_weight >= 0)).all():
            raise ValueError("edge_weight must hold one finite, non-negative number for each edge")
    backend = get_backend(edge_index.device)
    if is_bipartite:
        return backend.group_edges(source.long() + target_count, target.long(), target_count, edge_weight)
    return backend.group_edges(source, target, source_count, edge_weight)


def check_index_range(indices: Tensor, node_count: int, name: str) -> None:
    """The kernels check no bounds, so this is what keeps them inside their arrays."""
    if indices.numel():
        low, high = torch.stack(torch.aminmax(indices)).tolist()
        if low < 0 or high >= node_count:
            raise ValueError(f"{name} names nodes {low} to {high}, but there are {node_count} nodes")
