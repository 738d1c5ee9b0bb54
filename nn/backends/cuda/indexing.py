"""Indexing and transposing on CUDA. The results' shapes follow from the arguments' shapes, so nothing synchronises."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathgcn.nn.backends.cuda.launch import divide_up, launch_kernel
from pathgcn.nn.backends.cuda.sampler import compute_cumulative_weights
from pathgcn.nn.backends.cuda.search import find_row, search_right
from pathgcn.nn.backends.protocol import CSR, TensorAdjacency

_BLOCK_SIZE = 256


@triton.jit(do_not_specialize=["row_count", "first_row", "entry_count"])
def transition_kernel(
    indptr, arc_indptr, indices, arc_weights, cumulative, cols, weights, row_count, first_row, entry_count,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row = find_row(indptr, row_count, entry)
    is_used = row < row_count
    start = tl.load(arc_indptr + row, mask=is_used, other=0)
    stop = tl.load(arc_indptr + row + 1, mask=is_used, other=0)
    arc, is_arc = start + entry - tl.load(indptr + row), stop > start
    col = tl.where(is_arc, tl.load(indices + arc, mask=is_arc, other=0), tl.where(is_used, first_row + row, 0))
    if arc_weights is None:
        weight = 1.0 / tl.maximum(stop - start, 1).to(tl.float64)
    else:
        weight = tl.load(arc_weights + arc, mask=is_arc, other=1.0).to(tl.float64)
        weight /= tl.load(cumulative + stop - 1, mask=is_arc, other=1.0)
    tl.store(cols + entry, col.to(tl.int32), mask=entry < entry_count)
    tl.store(weights + entry, weight.to(tl.float32), mask=entry < entry_count)


@triton.jit(do_not_specialize=["segment_count", "row_length", "step_count", "column_count", "entry_count"])
def sort_key_kernel(
    cols, indptr, keys, rows, segment_count, row_length, step_count, column_count, entry_count, BLOCK_SIZE: tl.constexpr
):
    """Each entry's CSR row in the transpose, and its column there. Padding gets the largest key."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    is_inside = entry < entry_count
    segment = entry // row_length if indptr is None else find_row(indptr, segment_count, entry)
    is_used = segment < segment_count
    col = tl.load(cols + entry, mask=is_inside & is_used, other=column_count).to(tl.int64)
    key = col * step_count + tl.where(is_used, segment % step_count, 0)
    tl.store(keys + entry, key.to(keys.dtype.element_ty), mask=is_inside)
    tl.store(rows + entry, tl.where(is_used, segment // step_count, 0).to(tl.int32), mask=is_inside)


@triton.jit(do_not_specialize=["size", "span_count", "first_landmark", "shift"])
def relabel_kernel(nodes, spans, size, span_count, first_landmark, shift, BLOCK_SIZE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    node = tl.load(nodes + index, mask=index < size, other=0)
    span = search_right(spans + span_count, tl.zeros_like(node), tl.zeros_like(node) + span_count, node)
    is_inside = (span < span_count) & (node >= tl.load(spans + span, mask=span < span_count, other=0))
    offset = tl.load(spans + 2 * span_count + span, mask=is_inside, other=0).to(tl.int32)
    tl.store(nodes + index, tl.where(is_inside, node + offset, first_landmark + (node >> shift)), mask=index < size)


def _sort_into_rows(keys: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """The `indptr` and the order of a stable sort."""
    sorted_keys, order = keys.sort(stable=True)
    return torch.searchsorted(sorted_keys, torch.arange(row_count + 1, dtype=keys.dtype, device=keys.device)), order


def group_edges(source: Tensor, target: Tensor, node_count: int, weights: Tensor | None) -> TensorAdjacency:
    keys = target.int()
    if weights is not None:  # Edges of weight zero become padding.
        keys = torch.where(weights > 0, keys, node_count)
    indptr, order = _sort_into_rows(keys, node_count)
    return TensorAdjacency(indptr, source.int()[order], None if weights is None else weights[order])


def index_walks(walks: Tensor, column_count: int) -> CSR:
    """Walks are already a CSR with rows of equal length."""
    _, length, count = walks.shape
    cols = walks[:, 1:].contiguous().view(-1)
    indptr = torch.arange(0, len(cols) + 1, count, device=walks.device)
    weights = torch.full((1,), 1 / count, dtype=torch.float32, device=walks.device).expand(len(cols))
    return CSR(indptr, cols, weights, length - 1, column_count, count)


def index_transition(adjacency: TensorAdjacency, column_count: int, first_row: int) -> CSR:
    """There is room for an entry more in every row; what the rows with neighbours leave unused is padding."""
    row_count = adjacency.node_count
    indptr = torch.zeros_like(adjacency.indptr)
    torch.cumsum(adjacency.indptr.diff().clamp_(min=1), 0, out=indptr[1:])
    entry_count = len(adjacency.indices) + row_count
    cols = adjacency.indices.new_empty(entry_count)
    weights = torch.empty_like(cols, dtype=torch.float32)
    launch_kernel(
        transition_kernel, (divide_up(entry_count, _BLOCK_SIZE),), indptr, *adjacency,
        compute_cumulative_weights(adjacency), cols, weights, row_count, first_row, entry_count, _BLOCK_SIZE,
    )  # fmt: skip
    return CSR(indptr, cols, weights, 1, column_count)


def relabel_nodes(nodes: Tensor, spans: Tensor, node_count: int, first_landmark: int, shift: int) -> None:
    grid = (divide_up(nodes.numel(), _BLOCK_SIZE),)
    launch_kernel(relabel_kernel, grid, nodes, spans, nodes.numel(), spans.shape[1], first_landmark, shift, _BLOCK_SIZE)


def transpose(matrix: CSR) -> CSR:
    segment_count, entry_count = len(matrix.indptr) - 1, len(matrix.cols)
    key_count = matrix.column_count * matrix.step_count
    keys = torch.empty_like(matrix.cols, dtype=torch.int32 if key_count < 2**31 - 1 else torch.int64)
    rows = torch.empty_like(matrix.cols)
    indptr = None if matrix.row_length else matrix.indptr
    launch_kernel(
        sort_key_kernel, (divide_up(entry_count, _BLOCK_SIZE),), matrix.cols, indptr, keys, rows, segment_count,
        matrix.row_length or 0, matrix.step_count, matrix.column_count, entry_count, _BLOCK_SIZE,
    )  # fmt: skip
    indptr, order = _sort_into_rows(keys, key_count)
    weights = matrix.weights if matrix.weights.stride(0) == 0 else matrix.weights.index_select(0, order)
    return CSR(indptr, rows.index_select(0, order), weights, matrix.step_count, segment_count // matrix.step_count)
