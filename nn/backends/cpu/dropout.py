"""ReLU and dropout in one pass on the CPU."""

import numpy as np
from numba import njit, prange
from torch import Tensor

from pathgcn.nn.backends.cpu.simd import LANES, drop_lanes, fma, load, store, where_positive, zeros
from pathgcn.nn.backends.cpu.threads import compile_threaded, replace_none
from pathgcn.nn.backends.protocol import MASK_STRIDE, DropoutMask
from pathgcn.pipeline.graph.rng import compute_splitmix64

_BLOCK_COUNT = 24


@njit(inline="always")
def compute_mask_key(seed: int, offset: int) -> np.uint32:
    """The key of the vector at `offset`. An element's mask does not depend on where its vector starts."""
    return np.uint32(compute_splitmix64(seed, 0) + np.uint64(offset * MASK_STRIDE))


def unpack_mask(mask: DropoutMask | None, channels: int) -> tuple[int, int, int]:
    """The kernels' `seed`, `first_element` and `threshold`."""
    return (0, 0, 0) if mask is None else (int(mask.seed) + mask.stream, mask.first_row * channels, mask.threshold)


@njit(nogil=True, cache=True)
def _mask_block(
    block: int,
    x: np.ndarray,
    gate: np.ndarray,
    scale: float,
    seed: int,
    first_element: int,
    threshold: int,
    out: np.ndarray,
) -> None:
    vector_count = (x.size + LANES - 1) // LANES
    start, stop = vector_count * block // _BLOCK_COUNT, vector_count * (block + 1) // _BLOCK_COUNT
    for offset in range(start * LANES, stop * LANES, LANES):
        width = x.size - offset
        value = fma(scale, load(x, offset, width), zeros(x))
        if gate.size:
            value = where_positive(load(gate, offset, width), value)
        if threshold:
            value = drop_lanes(value, compute_mask_key(seed, first_element + offset), threshold)
        store(out, offset, width, value)


@compile_threaded
def _mask(x, gate, scale, seed, first_element, threshold, out) -> None:  # type: ignore[no-untyped-def]
    for block in prange(_BLOCK_COUNT):
        _mask_block(np.int64(block), x, gate, scale, seed, first_element, threshold, out)


def apply_dropout(x: Tensor, gate: Tensor | None, scale: float, mask: DropoutMask | None, out: Tensor) -> None:
    _mask(x.numel(), x, replace_none(gate, x), scale, *unpack_mask(mask, x.shape[1]), out)
