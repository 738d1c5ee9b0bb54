"""Traverse the tensors inside the loaders' values, and copy them to a GPU without blocking."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR

_MIN_OVERLAPPED_BYTES = 1 << 20  # A smaller copy takes less time than switching streams does.


def map_tensors[T](function: Callable[[Tensor], Tensor], value: T) -> T:
    """A copy of nested tuples and indexes with `function` applied to each tensor. Other leaves are shared."""
    result: Any = value
    if isinstance(value, Tensor):
        result = function(value)
    elif isinstance(value, StackedCSR):
        result = value.map_tensors(function)
    elif isinstance(value, Propagator):
        result = replace(value, index=value.index.map_tensors(function))
    elif isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        result = tuple(items) if type(value) is tuple else type(value)(*items)
    return cast(T, result)


def list_tensors(value: Any) -> list[Tensor]:
    tensors = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors


def wrap_read_only(array: np.ndarray) -> Tensor:
    """A tensor over a read-only mapping. torch would warn that it cannot prevent writes."""
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


@functools.cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` through pinned memory. A large copy overlaps with the kernels that are already queued."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or tensor.is_cuda:
        return tensor
    with torch.cuda.device(device):  # A loader's thread starts on the first GPU.
        pinned = tensor.pin_memory()
    if pinned.nbytes < _MIN_OVERLAPPED_BYTES:
        return pinned.to(device, non_blocking=True)
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        result = pinned.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    result.record_stream(compute_stream)
    return result


def upload_nested[T](value: T, device: torch.device) -> T:
    """`upload` each tensor in `value`."""
    return value if device.type == "cpu" else map_tensors(lambda tensor: upload(tensor, device), value)
