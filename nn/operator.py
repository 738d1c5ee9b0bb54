"""The path convolution with autograd: a torch custom op for compilers, and a direct call otherwise."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.op_arguments import flatten_index, unflatten_propagator
from pathgcn.nn.paths import Graph, get_propagator
from pathgcn.nn.propagator import Propagator


def path_conv(x: Tensor, s: Tensor, paths: Graph, skip: Tensor | None = None, skip_weight: float = 1.0) -> Tensor:
    """`y[j] = mean over paths of sum_i s[i] * x[paths.nodes[j, i]]`, plus `skip_weight * skip` if given.

    Args:
        x: node features [n, c], of any floating type.
        s: the kernel, [k] or one for each channel, [c, k].
        paths: from `sample_paths`; or from `transition`, for the exact operator `sum_i s[i] * (D^-1 A)^i x`.
        skip: of the result's shape, added in the same pass over memory.
    """
    if x.dim() != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floats of shape [n, c], not {x.dtype} {list(x.shape)}")
    if x.dtype == torch.float16:
        return path_conv(x.float(), s, paths, skip, skip_weight).half()
    channels = x.shape[1]
    if s.dim() not in (1, 2) or (s.dim() == 2 and len(s) != channels) or s.shape[-1] == 0:
        raise ValueError(f"s must have shape [k] or [{channels}, k], not {list(s.shape)}")
    propagator = get_propagator(paths, x, s.shape[-1])
    shape = (propagator.index.row_count, channels)
    if s.device != x.device or (skip is not None and (skip.shape, skip.device) != (shape, x.device)):
        raise ValueError(f"s and skip must be on {x.device} like x, and skip must have shape {list(shape)}")
    kernel = s.expand(channels, -1).t().to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    if len(kernel) == 1 or 0 in shape:
        y = x[: shape[0]] * kernel[0].to(x.dtype)
        return y if skip is None else y + skip_weight * skip
    x, skip = x.contiguous(), None if skip is None else skip.to(x.dtype).contiguous()
    if not torch.compiler.is_compiling():
        return _PathConvolution.apply(x, kernel, skip, skip_weight, propagator)
    return _forward_op(x, kernel, skip, skip_weight, flatten_index(propagator.index), propagator.is_exact)


def _compute_output(
    x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, propagator: Propagator
) -> Tensor:
    out = get_backend(x.device).allocate_rows(propagator.index.row_count, x)
    propagator.forward(x, kernel, skip, skip_weight, out)
    return out


def _compute_gradients(grad_y: Tensor, x: Tensor, kernel: Tensor, propagator: Propagator) -> tuple[Tensor, Tensor]:
    grad_x = get_backend(x.device).allocate_rows(x.shape[0], x)
    return grad_x, propagator.backward(grad_y.contiguous(), x, kernel, grad_x)


def _compute_skip_gradient(ctx: Any, grad_y: Tensor) -> Tensor | None:
    return grad_y * ctx.skip_weight if ctx.needs_input_grad[2] else None


class _PathConvolution(torch.autograd.Function):
    """The custom op without its dispatch."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, propagator: Propagator
    ) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.skip_weight, ctx.propagator = skip_weight, propagator
        return _compute_output(x, kernel, skip, skip_weight, propagator)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
        x, kernel = ctx.saved_tensors
        return *_compute_gradients(grad_y, x, kernel, ctx.propagator), _compute_skip_gradient(ctx, grad_y), None, None


@torch.library.custom_op("pathgcn::path_conv", mutates_args=())
def _forward_op(
    x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, index: list[Tensor], is_exact: bool
) -> Tensor:
    propagator = unflatten_propagator(index, is_exact, len(kernel), len(x))
    skip = None if skip is None else skip.contiguous()
    return _compute_output(x.contiguous(), kernel.contiguous(), skip, skip_weight, propagator)


@torch.library.custom_op("pathgcn::path_conv_backward", mutates_args=())
def _backward_op(
    grad_y: Tensor, x: Tensor, kernel: Tensor, index: list[Tensor], is_exact: bool
) -> tuple[Tensor, Tensor]:
    propagator = unflatten_propagator(index, is_exact, len(kernel), len(x))
    return _compute_gradients(grad_y, x.contiguous(), kernel.contiguous(), propagator)


@_forward_op.register_fake
def _infer_output(
    x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, index: list[Tensor], is_exact: bool
) -> Tensor:
    step_count = 1 if is_exact else kernel.shape[0] - 1
    return x.new_empty(((index[0].shape[0] - 1) // step_count, x.shape[1]))


@_backward_op.register_fake
def _infer_gradients(
    grad_y: Tensor, x: Tensor, kernel: Tensor, index: list[Tensor], is_exact: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), kernel.new_empty(kernel.shape)


def _save_op_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, kernel, _, ctx.skip_weight, index, ctx.is_exact = inputs
    ctx.save_for_backward(x, kernel, *index)


def _differentiate_op(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
    x, kernel, *index = ctx.saved_tensors
    gradients = _backward_op(grad_y, x, kernel, index, ctx.is_exact)
    return *gradients, _compute_skip_gradient(ctx, grad_y), None, [None] * len(index), None


_forward_op.register_autograd(_differentiate_op, setup_context=_save_op_inputs)
