"""Allocation and kernel launches on CUDA."""

from typing import Any

import torch
from torch import Tensor

from pathgcn.nn.backends.protocol import Seed


def allocate_rows(row_count: int, like: Tensor) -> Tensor:
    return like.new_empty((row_count, like.shape[1]))


def launch_kernel(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    """Launch on the device of the kernel's `first` argument. Triton itself uses the current device."""
    if 0 not in grid:
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, **options)


def split_seed(seed: Seed, offset: int = 0) -> tuple[Tensor | None, int]:
    """`seed + offset` as the two kernel arguments that `rng.load_seed` adds."""
    return (seed, offset) if isinstance(seed, Tensor) else (None, seed + offset)


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
