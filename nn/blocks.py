"""The kinds of layer. A block is everything between one path convolution and the next, and acts on each node alone.

Training and whole-graph inference run a block through `stack.py`; layer-wise inference calls `begin` and `advance`
on one shard at a time.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from pathgcn.nn.backends.protocol import GATE_WORD_BITS, DropoutMask, Normalized, Update
from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.dropout import apply_dropout

_BARE_INITIAL_STEPS = 6  # At most, the mean length of the random walk that all the initial bare layers add up to.


class LayerParameters(NamedTuple):
    """A model's parameters and constants for all its layers."""

    s: Tensor  # [1, k], [layers, k] or [layers, c, k]
    weights: Tensor  # [layers, c, c]
    norms: nn.ModuleList
    alpha: float
    theta: float


class LayerInput(NamedTuple):
    """What a layer takes from the one before it."""

    x: Tensor | None  # The input of the path convolution. None after the last layer.
    state: Tensor | None  # The residual stream, if the block has one. After the last layer, the result.
    gates: Tensor | None = None  # This and `inverse_std` are for the backward pass.
    inverse_std: Tensor | None = None


class LayerGradient(NamedTuple):
    """The gradients that a layer takes from the one after it."""

    mapped: Tensor  # Of its channel map's output. Before the first layer, of the state.
    state: Tensor | None = None  # Of the residual stream.
    bias_parts: Tensor | None = None  # [parts, c], which sum to the gradient of its bias.


@dataclass(frozen=True)
class Block(ABC):
    """Consecutive layers of one kind, with the block's constants folded into their parameters."""

    kernels: Tensor  # [layers, k, c]
    maps: Tensor  # [layers, c, c]
    biases: Tensor | None  # [layers, c]
    skip_weight: float  # Of the model's first state, which is added to each path convolution.
    mask: DropoutMask  # Of the first layer. Each later layer takes the next stream.

    has_norms: ClassVar[bool] = False
    has_residual_stream: ClassVar[bool] = False  # Whether `advance` reads the state.

    @classmethod
    def initialize(cls, parameters: LayerParameters) -> None:
        bound = math.sqrt(1 / parameters.weights.shape[1])
        parameters.weights.uniform_(-bound, bound)
        parameters.s.fill_(1 / parameters.s.shape[-1])

    @classmethod
    def create(cls, parameters: LayerParameters, dtype: torch.dtype, mask: DropoutMask) -> Self:
        """The block of all layers, for activations of `dtype`."""
        return cls(_expand_kernels(parameters, dtype).contiguous(), parameters.weights.to(dtype), None, 0.0, mask)

    @property
    def layer_count(self) -> int:
        return self.maps.shape[0]

    def select_layers(self, start: int, stop: int) -> Self:
        biases = None if self.biases is None else self.biases[start:stop]
        mask = self.mask.offset_stream(start)
        return replace(self, kernels=self.kernels[start:stop], maps=self.maps[start:stop], biases=biases, mask=mask)

    @staticmethod
    @abstractmethod
    def activate_input(projected: Tensor) -> Tensor:
        """The model's first state, from the input map's output."""

    @staticmethod
    @abstractmethod
    def activate_output(state: Tensor, parameters: LayerParameters, mask: DropoutMask) -> Tensor:
        """The embedding, from the last layer's state."""

    @abstractmethod
    def begin(self, state: Tensor, x_out: Tensor | None = None) -> LayerInput:
        """The first layer's input, without autograd. `x_out` is a buffer for its x."""

    @abstractmethod
    def advance(
        self,
        layer: int,
        mixed: Tensor,
        state: Tensor | None,
        x_out: Tensor | None = None,
        state_out: Tensor | None = None,
    ) -> LayerInput:
        """The next layer's input from the path convolution's output `mixed`. `state_out` may be `state`."""

    @abstractmethod
    def begin_backward(self, grad_state: Tensor, output: LayerInput) -> LayerGradient:
        """The last layer's gradients, in buffers of their own."""

    @abstractmethod
    def advance_backward(
        self, layer: int, grad_x: Tensor, grad_state: Tensor | None, inputs: LayerInput
    ) -> LayerGradient:
        """The gradients of the layer before `layer`. It reuses the buffers `grad_x` and `grad_state`."""


def _expand_kernels(parameters: LayerParameters, dtype: torch.dtype, factor: float = 1.0) -> Tensor:
    """`factor * s` as [layers, k, c]. A kernel of length 1 gets a second weight of zero."""
    s, (layer_count, channels, _) = parameters.s, parameters.weights.shape
    kernels = (s * factor if factor != 1 else s).expand(layer_count, *s.shape[1:])
    kernels = kernels.reshape(layer_count, -1, s.shape[-1]).mT.expand(-1, -1, channels)
    if s.shape[-1] == 1:
        kernels = torch.cat([kernels, torch.zeros_like(kernels)], 1)
    return kernels.to(torch.promote_types(dtype, torch.float32))


def _allocate_unless_given(buffer: Tensor | None, like: Tensor) -> Tensor:
    return get_backend(like.device).allocate_rows(like.shape[0], like) if buffer is None else buffer


class BareBlock(Block):
    """`x' = relu(W K x)`, as in the slides."""

    @classmethod
    def initialize(cls, parameters: LayerParameters) -> None:
        """With no skip connection, a deep stack trains only if each layer starts close to the identity."""
        s, (layer_count, channels, _) = parameters.s, parameters.weights.shape
        length = s.shape[-1]
        neighbour_weight = min(1 - 1 / length, 2 * _BARE_INITIAL_STEPS / (layer_count * length))
        parameters.weights.copy_(torch.eye(channels))
        s.fill_(neighbour_weight / max(length - 1, 1))
        s[..., 0] = 1 - neighbour_weight

    @staticmethod
    def activate_input(projected: Tensor) -> Tensor:
        return projected.relu()

    @staticmethod
    def activate_output(state: Tensor, parameters: LayerParameters, mask: DropoutMask) -> Tensor:
        return apply_dropout(state, mask, relu=True)

    def _activate(self, layer: int, state: Tensor, x: Tensor) -> LayerInput:
        get_backend(x.device).apply_dropout(state, state, self.mask.scale, self.mask.offset_stream(layer), x)
        return LayerInput(x, None)

    def begin(self, state: Tensor, x_out: Tensor | None = None) -> LayerInput:
        return self._activate(0, state, _allocate_unless_given(x_out, state))

    def advance(
        self,
        layer: int,
        mixed: Tensor,
        state: Tensor | None,
        x_out: Tensor | None = None,
        state_out: Tensor | None = None,
    ) -> LayerInput:
        if layer + 1 == self.layer_count:
            return LayerInput(None, torch.mm(mixed, self.maps[layer], out=_allocate_unless_given(state_out, mixed)))
        mapped = torch.mm(mixed, self.maps[layer], out=_allocate_unless_given(x_out, mixed))
        return self._activate(layer + 1, mapped, mapped)

    def begin_backward(self, grad_state: Tensor, output: LayerInput) -> LayerGradient:
        return LayerGradient(_allocate_unless_given(None, grad_state).copy_(grad_state))

    def advance_backward(
        self, layer: int, grad_x: Tensor, grad_state: Tensor | None, inputs: LayerInput
    ) -> LayerGradient:
        get_backend(grad_x.device).apply_dropout(grad_x, inputs.x, self.mask.scale, None, grad_x)
        return LayerGradient(grad_x)


class InitialBlock(BareBlock):
    """`h = (1 - alpha) K x + alpha x0` and `x' = relu((1 - b) h + b W h)`, with `b = log(1 + theta / layer)`.

    These are GCNII's initial residual and identity mapping (Chen et al. 2020).
    """

    @classmethod
    def initialize(cls, parameters: LayerParameters) -> None:
        Block.initialize(parameters)

    @classmethod
    def create(cls, parameters: LayerParameters, dtype: torch.dtype, mask: DropoutMask) -> Self:
        weights, alpha = parameters.weights, parameters.alpha
        kernels = _expand_kernels(parameters, dtype, 1 - alpha).contiguous()
        layer = torch.arange(1, len(weights) + 1, device=weights.device, dtype=weights.dtype)
        identity = torch.eye(weights.shape[1], device=weights.device, dtype=weights.dtype)
        maps = torch.lerp(identity, weights, torch.log1p(parameters.theta / layer)[:, None, None])
        return cls(kernels, maps.to(dtype), None, alpha, mask)


class ResidualBlock(Block):
    """`x' = x + relu(W K LayerNorm(x))`."""

    has_norms = True
    has_residual_stream = True

    @classmethod
    def initialize(cls, parameters: LayerParameters) -> None:
        super().initialize(parameters)
        if parameters.s.dim() == 3:  # Channels start with different filters, of either sign.
            parameters.s.normal_(0, parameters.s.shape[-1] ** -0.5)

    @classmethod
    def create(cls, parameters: LayerParameters, dtype: torch.dtype, mask: DropoutMask) -> Self:
        """Each step of a path is an average, so LayerNorm's gain and shift commute with the convolution."""
        kernels = _expand_kernels(parameters, dtype)
        # The view sums the gradients of the maps' two uses first, which fixes their rounding in resumed runs.
        maps = parameters.weights.to(dtype).view_as(parameters.weights)
        norms = cast(list[nn.LayerNorm], list(parameters.norms)[:-1])
        gains = torch.stack([norm.weight for norm in norms])[:, None]
        shifts = torch.stack([norm.bias for norm in norms])[:, None]
        biases = ((shifts * kernels.sum(1, keepdim=True)).to(dtype) @ maps)[:, 0].to(kernels.dtype)
        return cls((kernels * gains).contiguous(), maps, biases, 0.0, mask)

    @staticmethod
    def activate_input(projected: Tensor) -> Tensor:
        return projected

    @staticmethod
    def activate_output(state: Tensor, parameters: LayerParameters, mask: DropoutMask) -> Tensor:
        gain, shift = (parameter.to(state.dtype) for parameter in parameters.norms[-1].parameters())
        return layer_norm(state, state.shape[1:], gain, shift)

    def begin(self, state: Tensor, x_out: Tensor | None = None) -> LayerInput:
        normalized = Normalized(_allocate_unless_given(x_out, state), self.kernels.new_empty(state.shape[0]))
        get_backend(state.device).add_and_normalize(state, None, normalized)
        return LayerInput(normalized.values, state, None, normalized.inverse_std)

    def advance(
        self,
        layer: int,
        mixed: Tensor,
        state: Tensor | None,
        x_out: Tensor | None = None,
        state_out: Tensor | None = None,
    ) -> LayerInput:
        assert state is not None and self.biases is not None
        backend, (row_count, channels) = get_backend(mixed.device), mixed.shape
        mapped = torch.mm(mixed, self.maps[layer], out=_allocate_unless_given(x_out, mixed))
        gates = mixed.new_empty((row_count, -(-channels // GATE_WORD_BITS)), dtype=torch.int64)
        mask, state_out = self.mask.offset_stream(layer), _allocate_unless_given(state_out, mixed)
        update = Update(mapped, self.biases[layer], mask, gates, state_out)
        if layer + 1 == self.layer_count:
            backend.add_and_normalize(state, update, None)
            return LayerInput(None, state_out, gates)
        normalized = Normalized(mapped, self.kernels.new_empty(row_count))
        backend.add_and_normalize(state, update, normalized)
        return LayerInput(mapped, state_out, gates, normalized.inverse_std)

    def begin_backward(self, grad_state: Tensor, output: LayerInput) -> LayerGradient:
        grad_state = _allocate_unless_given(None, grad_state).copy_(grad_state)
        grad_mapped = _allocate_unless_given(None, grad_state)
        bias_parts = get_backend(grad_state.device).add_and_normalize_backward(
            grad_state, None, None, output.gates, self.mask.scale, grad_state, grad_mapped
        )
        return LayerGradient(grad_mapped, grad_state, bias_parts)

    def advance_backward(
        self, layer: int, grad_x: Tensor, grad_state: Tensor | None, inputs: LayerInput
    ) -> LayerGradient:
        assert grad_state is not None and inputs.x is not None and inputs.inverse_std is not None
        normalized = Normalized(inputs.x, inputs.inverse_std)
        bias_parts = get_backend(grad_x.device).add_and_normalize_backward(
            grad_state, grad_x, normalized, inputs.gates, self.mask.scale, grad_state, grad_x
        )
        return LayerGradient(grad_x, grad_state, bias_parts) if layer else LayerGradient(grad_state)


BLOCKS: dict[str, type[Block]] = {"initial": InitialBlock, "residual": ResidualBlock, "bare": BareBlock}
