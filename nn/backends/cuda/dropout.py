"""ReLU and dropout in one pass on CUDA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathgcn.nn.backends.cuda.launch import divide_up, launch_kernel, split_seed
from pathgcn.nn.backends.cuda.rng import compute_keep_mask
from pathgcn.nn.backends.protocol import DropoutMask

_BLOCK_SIZE = 1024
MASK_ARGUMENTS = ["seed_offset", "first_element", "threshold"]  # They vary, so kernels must not specialise on them.


@triton.jit
def widen(value):
    """To the type that the kernels compute in."""
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def multiply(value, factor):
    """By a scalar argument, at the precision of `value`."""
    return value * tl.full([], factor, value.dtype)


@triton.jit(do_not_specialize=MASK_ARGUMENTS)
def dropout_kernel(
    x, gate, out, size, scale: tl.float64, seed_pointer, seed_offset: tl.int64, first_element: tl.int64,
    threshold: tl.int64, HAS_MASK: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    offset = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    is_inside = offset < size
    value = multiply(widen(tl.load(x + offset, mask=is_inside)), scale)
    if gate is not None:
        value = tl.where(widen(tl.load(gate + offset, mask=is_inside)) <= 0, 0.0, value)
    if HAS_MASK:
        value = tl.where(compute_keep_mask(seed_pointer, seed_offset, threshold, first_element + offset), value, 0.0)
    tl.store(out + offset, value.to(out.dtype.element_ty), mask=is_inside)


def unpack_mask(mask: DropoutMask | None, channels: int) -> tuple[torch.Tensor | None, int, int, int, bool]:
    """The kernel arguments `seed_pointer`, `seed_offset`, `first_element`, `threshold` and `HAS_MASK`."""
    if mask is None or not mask.rate:
        return None, 0, 0, 0, False
    return *split_seed(mask.seed, mask.stream), mask.first_row * channels, mask.threshold, True


def apply_dropout(x: Tensor, gate: Tensor | None, scale: float, mask: DropoutMask | None, out: Tensor) -> None:
    grid = (divide_up(x.numel(), _BLOCK_SIZE),)
    launch_kernel(dropout_kernel, grid, x, gate, out, x.numel(), scale, *unpack_mask(mask, x.shape[1]), _BLOCK_SIZE)
