"""The product of a sparse and a dense matrix, and the readout that is built on it."""

from typing import Any, cast

import torch
from torch import Tensor

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.op_arguments import flatten_index, unflatten_index
from pathgcn.nn.sparse import StackedCSR, index_graphs


def _compute_product(dense: Tensor, matrix: StackedCSR, is_transposed: bool) -> Tensor:
    backend, factor = get_backend(dense.device), matrix.transposed if is_transposed else matrix
    out = backend.allocate_rows(factor.row_count, dense)
    backend.gather(factor.scheduled, None, None, None, dense.contiguous(), None, 0.0, out)
    return out


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: StackedCSR, is_transposed: bool) -> Tensor:
        ctx.matrix, ctx.is_transposed = matrix, is_transposed
        return _compute_product(dense, matrix, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SparseProduct.apply(grad, ctx.matrix, not ctx.is_transposed), None, None


@torch.library.custom_op("pathgcn::sparse_matmul", mutates_args=())
def _product_op(dense: Tensor, matrix: list[Tensor], column_count: int, is_transposed: bool) -> Tensor:
    return _compute_product(dense, unflatten_index(matrix, 1, column_count), is_transposed)


@_product_op.register_fake
def _infer_product(dense: Tensor, matrix: list[Tensor], column_count: int, is_transposed: bool) -> Tensor:
    return dense.new_empty((column_count if is_transposed else matrix[0].shape[0] - 1, dense.shape[1]))


def _save_op_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, matrix, ctx.column_count, ctx.is_transposed = inputs
    ctx.save_for_backward(*matrix)


def _differentiate_op(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    matrix = list(ctx.saved_tensors)
    return _product_op(grad, matrix, ctx.column_count, not ctx.is_transposed), [None] * len(matrix), None, None


_product_op.register_autograd(_differentiate_op, setup_context=_save_op_inputs)


@torch.library.custom_op("pathgcn::check_batch", mutates_args=())
def _check_batch_op(batch: Tensor) -> Tensor:
    """A copy of `batch`, so that the kernels that read it depend on the check."""
    _count_graphs(batch)
    return batch.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


@_check_batch_op.register_fake
def _infer_batch(batch: Tensor) -> Tensor:
    return batch.new_empty(batch.shape, dtype=torch.int32)


def _count_graphs(batch: Tensor) -> int:
    low, high = torch.stack(torch.aminmax(batch)).long().tolist() if len(batch) else (0, -1)
    if low < 0:
        raise ValueError(f"batch must number the graphs from 0, but it holds {low}")
    return high + 1


def index_batch(batch: Tensor | None, x: Tensor) -> StackedCSR:
    """The membership matrix for PyG's `batch` vector. Without one, all rows of x are one graph."""
    row_count = x.shape[0]
    if batch is None:
        return index_graphs(x.new_zeros(row_count, dtype=torch.int32), 1 if row_count else 0)
    if batch.shape != (row_count,) or batch.device != x.device:
        raise ValueError(f"batch must have shape [{row_count}] and be on {x.device}")
    if not torch.compiler.is_compiling():
        return index_graphs(batch, _count_graphs(batch))
    graph_index = _check_batch_op(batch)
    graph_count = cast(int, (graph_index.max() + 1).item()) if row_count else 0
    torch._check(graph_count >= 0)
    return index_graphs(graph_index, graph_count)


def sparse_matmul(matrix: StackedCSR, dense: Tensor, transpose: bool = False) -> Tensor:
    """`matrix @ dense`, or `matrix.T @ dense`, for a matrix of one step. It is differentiable in `dense`."""
    inner_size = matrix.row_count if transpose else matrix.column_count
    if matrix.step_count != 1 or inner_size != dense.shape[0]:
        raise ValueError(f"a sparse matrix of {inner_size} columns cannot multiply {dense.shape[0]} rows")
    if dense.dtype == torch.float16:
        return sparse_matmul(matrix, dense.float(), transpose).half()
    if torch.compiler.is_compiling():
        return _product_op(dense, flatten_index(matrix), matrix.column_count, transpose)
    return _SparseProduct.apply(dense, matrix, transpose)


def pool_graphs(x: Tensor, membership: StackedCSR, readout: str) -> Tensor:
    """The `mean`, `sum` or `max` of each graph's rows of x, for a `membership` from `index_graphs`."""
    if readout == "max":  # A maximum does not depend on the order of its operands.
        out = x.new_zeros((membership.column_count, x.shape[1]))
        return out.scatter_reduce(0, membership.cols.long()[:, None].expand_as(x), x, "amax", include_self=False)
    sums = sparse_matmul(membership, x, transpose=True)
    if readout == "sum":
        return sums
    if torch.compiler.is_compiling():
        graph_index = membership.cols.long()
        sizes = graph_index.new_zeros(membership.column_count).index_add(0, graph_index, torch.ones_like(graph_index))
    else:
        sizes = membership.transposed.indptr.diff()
    return sums / sizes.clamp(min=1)[:, None]
