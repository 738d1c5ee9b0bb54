"""Dropout whose mask is a hash of a seed and is never stored."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pathgcn.nn.backends.protocol import DropoutMask
from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.op_arguments import convert_seed
from pathgcn.nn.sparse import StackedCSR

__all__ = ["DropoutMask", "apply_dropout", "apply_sparse_dropout"]


def _mask_rows(x: Tensor, gate: Tensor | None, scale: float, mask: DropoutMask | None) -> Tensor:
    backend = get_backend(x.device)
    out = backend.allocate_rows(x.shape[0], x)
    backend.apply_dropout(x.contiguous(), gate, scale, mask, out)
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: DropoutMask, relu: bool) -> Tensor:
        ctx.mask, ctx.relu = mask, relu
        y = _mask_rows(x, x if relu else None, mask.scale, mask)
        if relu:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
        if ctx.relu:  # The output is positive exactly where both the ReLU and the mask kept a value.
            return _mask_rows(grad_y, ctx.saved_tensors[0], ctx.mask.scale, None), None, None
        return _mask_rows(grad_y, None, ctx.mask.scale, ctx.mask), None, None


@torch.library.custom_op("pathgcn::dropout", mutates_args=())
def _dropout_op(x: Tensor, rate: float, seed: Tensor, stream: int, first_row: int) -> Tensor:
    mask = DropoutMask(rate, int(seed), stream, first_row)
    return _mask_rows(x, None, mask.scale, mask)


@_dropout_op.register_fake
def _infer_output(x: Tensor, rate: float, seed: Tensor, stream: int, first_row: int) -> Tensor:
    return x.new_empty(x.shape)


def _save_op_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.rate, seed, ctx.stream, ctx.first_row = inputs
    ctx.save_for_backward(seed)


def _differentiate_op(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
    return _dropout_op(grad_y, ctx.rate, ctx.saved_tensors[0], ctx.stream, ctx.first_row), None, None, None, None


_dropout_op.register_autograd(_differentiate_op, setup_context=_save_op_inputs)


def apply_dropout(x: Tensor, mask: DropoutMask, relu: bool = False) -> Tensor:
    """Dropout on x [n, c], after a ReLU if `relu`."""
    if not mask.rate:
        return x.relu() if relu else x
    if x.dtype == torch.float16:
        return apply_dropout(x.float(), mask, relu).half()
    if torch.compiler.is_compiling():
        return _dropout_op(x.relu() if relu else x, mask.rate, convert_seed(mask.seed), mask.stream, mask.first_row)
    return _Dropout.apply(x.contiguous(), mask, relu)


def apply_sparse_dropout(matrix: StackedCSR, mask: DropoutMask) -> StackedCSR:
    """Dropout on the stored values of a sparse matrix."""
    if not mask.rate:
        return matrix
    weights = apply_dropout(matrix.weights[:, None], mask)[:, 0]
    if torch.compiler.is_compiling():  # The product's backward pass builds the transpose.
        return StackedCSR(matrix.indptr, matrix.cols, weights, matrix.step_count, matrix.column_count)
    return matrix.with_weights(weights)
