"""Run Numba kernels on torch's tensors and torch's threads."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_MIN_PARALLEL_ELEMENTS = 100_000  # Elements below which waking other threads costs more than it saves.
_HUGE_PAGE_BYTES = 32 << 20  # From here on the C allocator maps new pages for every tensor.


def compile_threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a `prange` loop twice, and call it as `kernel(element_count, *args)` with tensors for arrays.

    The serial build serves one-thread processes, such as forked DataLoader workers, where OpenMP would abort.
    """
    parallel = numba.njit(nogil=True, cache=True, parallel=True)(function)
    serial_function = types.FunctionType(function.__code__, function.__globals__)
    serial_function.__qualname__ = f"{function.__qualname__}_serial"  # Numba names its cache files after this.
    serial = numba.njit(nogil=True, cache=True)(serial_function)

    def run(element_count: int, *args: Any) -> None:
        args = tuple(as_array(arg) if isinstance(arg, Tensor) else arg for arg in args)
        threads = torch.get_num_threads()
        if threads == 1 or element_count < _MIN_PARALLEL_ELEMENTS:
            serial(*args)
        else:
            _start_threads()
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            parallel(*args)

    return run


@functools.cache
def _start_threads() -> None:
    """Starting Numba's OpenMP layer overwrites torch's thread count, so restore it."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)


def replace_none(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An absent kernel argument as a tensor without row_count. Numba would compile a kernel again for each None."""
    return like[:0] if tensor is None else tensor


def as_array(tensor: Tensor) -> np.ndarray:
    """A view of a CPU tensor, with bfloat16 as uint16."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def allocate_rows(row_count: int, like: Tensor) -> Tensor:
    """An uninitialised [row_count, channels] tensor. Large ones come from NumPy, which asks for huge pages."""
    size = row_count * like.shape[1] * like.element_size()
    if size < _HUGE_PAGE_BYTES:
        return like.new_empty((row_count, like.shape[1]))
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return (
        torch.frombuffer(raw.data, dtype=like.dtype, count=row_count * like.shape[1], offset=start)
        .view(row_count, -1)
        .detach()
    )
