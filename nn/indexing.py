"""Walks and indexes from a caller's edges, built directly or by a custom op.

An op pads its index to a length that follows from its inputs' shapes, so new paths cause no recompilation.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pathgcn.nn.backends.protocol import Seed
from pathgcn.nn.edges import INDEX_DTYPES, Edges, check_index_range, group_edges
from pathgcn.nn.op_arguments import convert_seed, unflatten_index
from pathgcn.nn.sparse import StackedCSR, index_transition, index_walks, sample_walk_tensor
from pathgcn.pipeline.common.settings import MAX_COUNT, MAX_LENGTH


def sample_edge_walks(edges: Edges, length: int, count: int, seed: Seed) -> Tensor:
    """The int32 walks [rows, length, count]. Over bipartite edges `length` must be at most 2."""
    if not (1 <= length <= MAX_LENGTH and 1 <= count <= MAX_COUNT):
        raise ValueError(f"length must be 1 to {MAX_LENGTH} and count 1 to {MAX_COUNT}, not {length} and {count}")
    if torch.compiler.is_compiling():
        return _sample_walks_op(*edges, length, count, convert_seed(seed))
    return sample_walk_tensor(group_edges(edges), length, count, int(seed))


def build_walk_index(walks: Tensor, column_count: int, is_trusted: bool) -> StackedCSR:
    """`index_walks`, after checking the walks unless they are trusted to be the sampler's."""
    if torch.compiler.is_compiling():
        tensors = _index_walks_op(walks, column_count, is_trusted)
        return unflatten_index(tensors, _count_steps(walks), column_count)
    return _index_walks(walks, column_count, is_trusted)


def build_transition_index(edges: Edges) -> StackedCSR:
    if torch.compiler.is_compiling():
        return unflatten_index(_index_transition_op(*edges), 1, edges.node_count)
    return index_transition(group_edges(edges), edges.node_count)


def check_walk_shape(walks: Tensor) -> None:
    if walks.dim() != 3 or walks.dtype not in INDEX_DTYPES or 0 in walks.shape[1:]:
        raise ValueError(f"paths must be integers of shape [n, k, p], not {walks.dtype} {list(walks.shape)}")


def _index_walks(walks: Tensor, column_count: int, is_trusted: bool) -> StackedCSR:
    if not is_trusted:
        check_index_range(walks, column_count, "paths")
        if (walks[:, 0] != torch.arange(len(walks), device=walks.device)[:, None]).any():
            raise ValueError("the paths in row j must start at node j")
    return index_walks(walks, column_count)


def _count_steps(walks: Tensor) -> int:
    return max(walks.shape[1] - 1, 1)


def _count_rows(source_count: int, target_count: int, is_bipartite: bool) -> int:
    return target_count if is_bipartite else source_count


def _pad_index(index: StackedCSR, entry_count: int) -> list[Tensor]:
    return [index.indptr, *(pad(tensor, (0, entry_count - len(tensor))) for tensor in (index.cols, index.weights))]


def _allocate_index(like: Tensor, csr_row_count: int, entry_count: int) -> list[Tensor]:
    indptr = like.new_empty(csr_row_count + 1, dtype=torch.int64)
    return [indptr, like.new_empty(entry_count, dtype=torch.int32), like.new_empty(entry_count, dtype=torch.float32)]


@torch.library.custom_op("pathgcn::sample_walks", mutates_args=())
def _sample_walks_op(
    edge_index: Tensor,
    edge_weight: Tensor | None,
    source_count: int,
    target_count: int,
    is_bipartite: bool,
    length: int,
    count: int,
    seed: Tensor,
) -> Tensor:
    edges = Edges(edge_index, edge_weight, source_count, target_count, is_bipartite)
    return sample_walk_tensor(group_edges(edges), length, count, int(seed))


@_sample_walks_op.register_fake
def _infer_walks(
    edge_index: Tensor,
    edge_weight: Tensor | None,
    source_count: int,
    target_count: int,
    is_bipartite: bool,
    length: int,
    count: int,
    seed: Tensor,
) -> Tensor:
    row_count = _count_rows(source_count, target_count, is_bipartite)
    return edge_index.new_empty((row_count, length, count), dtype=torch.int32)


@torch.library.custom_op("pathgcn::index_walks", mutates_args=())
def _index_walks_op(walks: Tensor, column_count: int, is_trusted: bool) -> list[Tensor]:
    index = _index_walks(walks, column_count, is_trusted)
    return _pad_index(index, index.row_count * index.step_count * walks.shape[2])


@_index_walks_op.register_fake
def _infer_walk_index(walks: Tensor, column_count: int, is_trusted: bool) -> list[Tensor]:
    csr_row_count = walks.shape[0] * _count_steps(walks)
    return _allocate_index(walks, csr_row_count, csr_row_count * walks.shape[2])


@torch.library.custom_op("pathgcn::index_transition", mutates_args=())
def _index_transition_op(
    edge_index: Tensor, edge_weight: Tensor | None, source_count: int, target_count: int, is_bipartite: bool
) -> list[Tensor]:
    edges = Edges(edge_index, edge_weight, source_count, target_count, is_bipartite)
    index = index_transition(group_edges(edges), edges.node_count)
    return _pad_index(index, edge_index.shape[1] + index.row_count)


@_index_transition_op.register_fake
def _infer_transition_index(
    edge_index: Tensor, edge_weight: Tensor | None, source_count: int, target_count: int, is_bipartite: bool
) -> list[Tensor]:
    row_count = _count_rows(source_count, target_count, is_bipartite)
    return _allocate_index(edge_index, row_count, edge_index.shape[1] + row_count)
