"""`stack.run_layers` as a custom op, for `torch.compile` and `torch.export`."""

from typing import Any

import torch
from torch import Tensor

from pathgcn.nn.backends.protocol import GATE_WORD_BITS, DropoutMask
from pathgcn.nn.blocks import BLOCKS, Block
from pathgcn.nn.op_arguments import convert_seed, flatten_index, unflatten_propagator
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.stack import compute_layer_gradients, compute_layers

# The ops' `inputs` are the state, the kernels, the maps, then any biases, then any input of the skip connections.
_SHARED_SCHEMA = (
    "Tensor[] inputs, Tensor[] index, Tensor seed, bool is_exact, str block_name, float skip_weight, float rate, "
    "SymInt stream, SymInt first_row"
)


def trace_layers(block: Block, propagator: Propagator, state: Tensor, first_state: Tensor, recompute: bool) -> Tensor:
    """With `recompute`, and in an exported program, a backward pass first computes the activations again."""
    inputs = [state, block.kernels, block.maps]
    inputs += [] if block.biases is None else [block.biases]
    inputs += [first_state] if block.skip_weight else []
    block_name = next(name for name, block_class in BLOCKS.items() if type(block) is block_class)
    rate, seed, stream, first_row = block.mask
    keeps_activations = torch.is_grad_enabled() and not recompute and not torch.compiler.is_exporting()
    index, settings = flatten_index(propagator.index), (block_name, block.skip_weight, rate, stream, first_row)
    return _forward_op(keeps_activations, inputs, index, convert_seed(seed), propagator.is_exact, *settings)[0]


def _unflatten_arguments(
    inputs: list[Tensor],
    index: list[Tensor],
    seed: Tensor,
    is_exact: bool,
    block_name: str,
    skip_weight: float,
    rate: float,
    stream: int,
    first_row: int,
) -> tuple[Block, Propagator, Tensor, Tensor | None]:
    state, kernels, maps, *others = (tensor.contiguous() for tensor in inputs)
    skip = others.pop() if skip_weight else None
    mask = DropoutMask(rate, int(seed), stream, first_row)
    block = BLOCKS[block_name](kernels, maps, others[0] if others else None, skip_weight, mask)
    return block, unflatten_propagator(index, is_exact, kernels.shape[1], len(state)), state, skip


@torch.library.custom_op(
    "pathgcn::layers", mutates_args=(), schema=f"(bool keeps_activations, {_SHARED_SCHEMA}) -> Tensor[]"
)
def _forward_op(keeps_activations: bool, *arguments: Any) -> list[Tensor]:
    """The last state, then any tensors for the backward op."""
    out, saved = compute_layers(*_unflatten_arguments(*arguments), keeps_activations)
    return [out, *(tensor for tensor in saved if tensor is not None)]


@torch.library.custom_op(
    "pathgcn::layers_backward", mutates_args=(), schema=f"(Tensor grad, Tensor[] kept, {_SHARED_SCHEMA}) -> Tensor[]"
)
def _backward_op(grad: Tensor, kept: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The gradient of each of `inputs`."""
    block, propagator, state, skip = _unflatten_arguments(*arguments)
    if kept:  # The tensors that the forward op left out are the last ones.
        saved = [*kept, *[None] * (1 + 3 * block.layer_count - len(kept))]
    else:
        _, saved = compute_layers(block, propagator, state, skip, keeps_activations=True)
    grad_state, grad_skip, *others = compute_layer_gradients(block, propagator, saved, grad)
    return [gradient for gradient in (grad_state, *others, grad_skip) if gradient is not None]


@_forward_op.register_fake
def _infer_outputs(
    keeps_activations: bool,
    inputs: list[Tensor],
    index: list[Tensor],
    seed: Tensor,
    is_exact: bool,
    block_name: str,
    *settings: Any,
) -> list[Tensor]:
    state, kernels = inputs[:2]
    (row_count, channels), layers = state.shape, range(kernels.shape[0])
    outputs = [state.new_empty(state.shape)]
    if keeps_activations:
        outputs.append(state.new_empty((2, len(layers), row_count, channels)))
        if BLOCKS[block_name].has_norms:
            word_count = (channels + GATE_WORD_BITS - 1) // GATE_WORD_BITS
            outputs += [state.new_empty((row_count, word_count), dtype=torch.int64) for _ in layers]
            outputs += [kernels.new_empty(row_count) for _ in layers]
    return outputs


@_backward_op.register_fake
def _infer_gradients(grad: Tensor, kept: list[Tensor], inputs: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save_op_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, tensors, index, seed, *ctx.settings = inputs
    ctx.input_count, ctx.index_count = len(tensors), len(index)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(seed, *tensors, *index, *output[1:])


def _differentiate_op(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    inputs, others = tensors[: ctx.input_count], tensors[ctx.input_count :]
    index, kept = others[: ctx.index_count], others[ctx.index_count :]
    gradients = _backward_op(grads[0], kept, inputs, index, seed, *ctx.settings)
    return None, gradients, [None] * len(index), None, *[None] * len(ctx.settings)


_forward_op.register_autograd(_differentiate_op, setup_context=_save_op_inputs)
