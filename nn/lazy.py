"""Parameters whose width comes from the first input or from a loaded state dict, as with PyG's `in_channels=-1`.

Torch's `LazyModuleMixin` works through forward hooks, which a call of `PathGCN.embed` would bypass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter

LAZY = -1


def is_lazy(parameter: Tensor) -> bool:
    """Unlike torch's function of this name, `torch.compile` can trace it."""
    return isinstance(parameter, UninitializedParameter)


class LazyModule(nn.Module):
    """A lazy parameter is materialised in place, so an optimizer that was created earlier trains it."""

    _lazy_shapes: dict[str, tuple[int, ...]] = {}  # noqa: RUF012 (an instance replaces it and never mutates it)

    def create_parameter(self, name: str, shape: tuple[int, ...]) -> nn.Parameter:
        """For the attribute `name`. It is lazy if a dimension is -1."""
        if min(shape) < LAZY:
            raise ValueError(f"a number of channels must be at least 0, or -1 to infer it, not {min(shape)}")
        if LAZY not in shape:
            return nn.Parameter(torch.empty(shape))
        self._lazy_shapes = self._lazy_shapes | {name: shape}
        return UninitializedParameter()  # type: ignore[return-value]

    def materialize_parameter(self, name: str, width: int, initialize: Callable[[], None]) -> None:
        """If the parameter is still lazy, give it `width` for -1 and call `initialize`."""
        if is_lazy(getattr(self, name)):
            allocate = torch.compiler.disable(self._allocate) if torch.compiler.is_compiling() else self._allocate
            allocate(name, width, initialize)

    def _allocate(self, name: str, width: int, initialize: Callable[[], None]) -> None:
        with torch.inference_mode(False), torch.no_grad():  # An inference tensor could not be trained later.
            getattr(self, name).materialize([width if size == LAZY else size for size in self._lazy_shapes[name]])
            initialize()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        has_lazy_parameters = any(is_lazy(getattr(self, name)) for name in self._lazy_shapes)  # They cannot detach.
        super()._save_to_state_dict(destination, prefix, keep_vars or has_lazy_parameters)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, shape in self._lazy_shapes.items():
            saved = state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and not is_lazy(saved):
                # Only the width is taken from `saved`, so torch reports any other difference in shape.
                width = saved.shape[shape.index(LAZY)] if saved.dim() == len(shape) else 1
                self.materialize_parameter(name, width, lambda: None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class LazyLinear(LazyModule, nn.Linear):
    """A `Linear` that takes `in_features` from its first input."""

    def __init__(self, out_features: int, bias: bool) -> None:
        super().__init__(1, out_features, bias)
        self.in_features = LAZY
        self.weight = self.create_parameter("weight", (out_features, LAZY))

    def _allocate(self, name: str, width: int, initialize: Callable[[], None]) -> None:
        self.in_features = width
        super()._allocate(name, width, initialize)

    def reset_parameters(self) -> None:
        if not is_lazy(self.weight):
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        self.materialize_parameter("weight", input.shape[-1], self.reset_parameters)
        return super().forward(input)


def create_linear(in_features: int, out_features: int, bias: bool) -> nn.Linear:
    return LazyLinear(out_features, bias) if in_features == LAZY else nn.Linear(in_features, out_features, bias)
