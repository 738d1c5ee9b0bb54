"""A block's layers as one autograd node.

Knowing all the layers lets it work in place, reuse its buffers and keep only two activations for each layer: the
input and the output of the path convolution.
"""

from dataclasses import replace
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.blocks import Block, LayerInput
from pathgcn.nn.propagator import Propagator


def run_layers(block: Block, propagator: Propagator, state: Tensor, first_state: Tensor) -> Tensor:
    """The state after the block's layers. `first_state` is the input of the skip connections."""
    skip = first_state.contiguous() if block.skip_weight else None
    parameters = block.kernels, block.maps, block.biases
    return _Layers.apply(block, propagator, torch.is_grad_enabled(), state.contiguous(), skip, *parameters)


def compute_layers(
    block: Block, propagator: Propagator, state: Tensor, skip: Tensor | None, keeps_activations: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """The last state and, with `keeps_activations`, the argument `saved` of `compute_layer_gradients`.

    That is the activations, every layer's gates, every layer's inverse std, and each `Propagator.forward`'s result.
    """
    backend, layer_count, row_count = get_backend(state.device), block.layer_count, state.shape[0]
    slot_count = layer_count if keeps_activations else 1  # Without a backward pass all layers share one pair.
    activations = backend.allocate_rows(2 * slot_count * row_count, state).view(2, slot_count, *state.shape)
    xs, mixed = (part.unbind() for part in activations.expand(-1, layer_count, -1, -1).unbind())
    out = backend.allocate_rows(row_count, state)
    inputs, saved = block.begin(state, xs[0]), []
    for layer, kernel in enumerate(block.kernels.unbind()):
        propagator_saved = propagator.forward(xs[layer], kernel, skip, block.skip_weight, mixed[layer])
        next_x, inverse_std = xs[layer + 1] if layer + 1 < layer_count else None, inputs.inverse_std
        inputs = block.advance(layer, mixed[layer], inputs.state, next_x, out)
        if keeps_activations:
            saved += [inputs.gates, inverse_std, propagator_saved]
    return out, [activations, *saved[::3], *saved[1::3], *saved[2::3]] if keeps_activations else []


def compute_layer_gradients(
    block: Block, propagator: Propagator, saved: list[Any], grad_out: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of the state, the skip input, the kernels, the maps and the biases."""
    kernels, maps = block.kernels, block.maps
    xs, mixed = (part.unbind() for part in saved[0].unbind())
    gates, inverse_stds, propagator_saved = batched(saved[1:], block.layer_count)
    inputs = [LayerInput(x, None, *pair) for x, *pair in zip(xs, (None, *gates[:-1]), inverse_stds, strict=True)]
    gradient = block.begin_backward(grad_out, LayerInput(None, None, gates[-1]))
    grad_mixed = get_backend(grad_out.device).allocate_rows(grad_out.shape[0], grad_out)
    grad_skip = torch.zeros_like(grad_mixed) if block.skip_weight else None
    grad_maps, grad_kernels = torch.empty_like(maps), []
    grad_biases: list[Any] = []
    for layer in reversed(range(block.layer_count)):
        grad_biases.append(gradient.bias_parts)
        torch.mm(mixed[layer].t(), gradient.mapped, out=grad_maps[layer])
        torch.mm(gradient.mapped, maps[layer].t(), out=grad_mixed)
        grad_x = gradient.mapped  # Its contents are no longer needed.
        grad_kernels.append(propagator.backward(grad_mixed, xs[layer], kernels[layer], grad_x, propagator_saved[layer]))
        if grad_skip is not None:
            grad_skip.add_(grad_mixed, alpha=block.skip_weight)
        gradient = block.advance_backward(layer, grad_x, gradient.state, inputs[layer])
    grad_bias = None if block.biases is None else torch.stack(grad_biases[::-1]).sum(1)
    return gradient.mapped, grad_skip, torch.stack(grad_kernels[::-1]), grad_maps, grad_bias


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: Block,
        propagator: Propagator,
        keeps_activations: bool,
        state: Tensor,
        skip: Tensor | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        out, saved = compute_layers(block, propagator, state, skip, keeps_activations)
        ctx.block, ctx.propagator = block, propagator
        ctx.save_for_backward(*parameters, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
        kernels, maps, biases, *saved = ctx.saved_tensors
        block = replace(ctx.block, kernels=kernels, maps=maps, biases=biases)
        return None, None, None, *compute_layer_gradients(block, ctx.propagator, saved, grad_out)
