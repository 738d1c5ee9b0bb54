"""The residual update and LayerNorm on the CPU, in one pass over memory in each direction."""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from pathgcn.nn.backends.cpu.dropout import compute_mask_key, unpack_mask
from pathgcn.nn.backends.cpu.simd import (
    LANES,
    drop_lanes,
    fma,
    load,
    pack_positive_bits,
    store,
    sum_lanes,
    where_bits,
    where_positive,
    zeros,
)
from pathgcn.nn.backends.cpu.threads import compile_threaded, replace_none
from pathgcn.nn.backends.protocol import LAYER_NORM_EPSILON, DropoutMask, Normalized, Update

_BLOCK_COUNT = 24
_NO_GATES = torch.empty((0, 1), dtype=torch.int64, device="cpu")


@njit(nogil=True, cache=True, error_model="numpy")
def _add_norm_block(
    block: int,
    state: np.ndarray,
    mapped: np.ndarray,
    bias: np.ndarray,
    scale: float,
    seed: int,
    first_element: int,
    threshold: int,
    out: np.ndarray,
    gates: np.ndarray,
    normalized: np.ndarray,
    inverse_std: np.ndarray,
) -> None:
    row_count, channels = state.shape
    ones, zero, float_type = np.ones(LANES, bias.dtype), zeros(state), bias.dtype.type
    source = out if len(mapped) else state
    for row in range(row_count * block // _BLOCK_COUNT, row_count * (block + 1) // _BLOCK_COUNT):
        sums = zero
        for channel in range(0, channels, LANES):
            width, offset = channels - channel, row * channels + channel
            value = load(state, offset, width)
            if len(mapped):
                update = fma(1, load(mapped, offset, width), load(bias, channel, width))
                key = compute_mask_key(seed, first_element + offset)
                update = drop_lanes(where_positive(update, update), key, threshold)
                gates[row, channel // LANES] = pack_positive_bits(update)
                value = fma(scale, update, value)
                store(out, offset, width, value)
            sums = fma(1, value, sums)
        if not len(normalized):
            continue
        mean, squares = sum_lanes(sums) / float_type(channels), zero
        for channel in range(0, channels, LANES):
            width, offset = channels - channel, row * channels + channel
            centered = fma(-mean, load(ones, 0, width), load(source, offset, width))
            squares = fma(centered, centered, squares)
        inverse_std[row] = factor = float_type(1) / np.sqrt(
            sum_lanes(squares) / float_type(channels) + float_type(LAYER_NORM_EPSILON)
        )
        for channel in range(0, channels, LANES):
            width, offset = channels - channel, row * channels + channel
            store(
                normalized,
                offset,
                width,
                fma(factor, fma(-mean, load(ones, 0, LANES), load(source, offset, width)), zero),
            )


@compile_threaded
def _add_norm(  # type: ignore[no-untyped-def]
    state, mapped, bias, scale, seed, first_element, threshold, out, gates, normalized, inverse_std
) -> None:
    for block in prange(_BLOCK_COUNT):
        _add_norm_block(
            np.int64(block), state, mapped, bias, scale, seed, first_element, threshold, out, gates, normalized,
            inverse_std,
        )  # fmt: skip


@njit(nogil=True, cache=True, error_model="numpy")
def _add_norm_backward_block(
    block: int,
    grad_state: np.ndarray,
    grad_normalized: np.ndarray,
    normalized: np.ndarray,
    inverse_std: np.ndarray,
    gates: np.ndarray,
    scale: float,
    grad_state_out: np.ndarray,
    grad_mapped_out: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    row_count, channels = grad_state.shape
    ones, zero, float_type = np.ones(LANES, grad_bias.dtype), zeros(grad_state), grad_bias.dtype.type
    for row in range(row_count * block // _BLOCK_COUNT, row_count * (block + 1) // _BLOCK_COUNT):
        sums = products = zero
        for channel in range(0, channels if len(grad_normalized) else 0, LANES):
            width, offset = channels - channel, row * channels + channel
            grad = load(grad_normalized, offset, width)
            sums, products = fma(1, grad, sums), fma(grad, load(normalized, offset, width), products)
        mean, projection = sum_lanes(sums) / float_type(channels), sum_lanes(products) / float_type(channels)
        for channel in range(0, channels, LANES):
            width, offset = channels - channel, row * channels + channel
            value = load(grad_state, offset, width)
            if len(grad_normalized):
                grad = fma(-mean, load(ones, 0, LANES), load(grad_normalized, offset, width))
                value = fma(inverse_std[row], fma(-projection, load(normalized, offset, width), grad), value)
                store(grad_state_out, offset, width, value)
            if len(gates):
                value = where_bits(gates[row, channel // LANES], fma(scale, value, zero))
                store(grad_mapped_out, offset, width, value)
                store(grad_bias, channel, width, fma(1, value, load(grad_bias, channel, width)))


@compile_threaded
def _add_norm_backward(  # type: ignore[no-untyped-def]
    grad_state, grad_normalized, normalized, inverse_std, gates, scale, grad_state_out, grad_mapped_out, grad_bias
) -> None:
    for block in prange(_BLOCK_COUNT):
        _add_norm_backward_block(
            np.int64(block),
            grad_state,
            grad_normalized,
            normalized,
            inverse_std,
            gates,
            scale,
            grad_state_out,
            grad_mapped_out,
            grad_bias[block],
        )


def _create_empty_normalized(like: Tensor) -> Normalized:
    """The stand-in for an absent argument, as in `replace_none`."""
    return Normalized(like[:0], like.new_empty(0, dtype=torch.promote_types(like.dtype, torch.float32)))


def add_and_normalize(state: Tensor, update: Update | None, normalized: Normalized | None) -> None:
    if update is None:
        no_rows, no_bias = _create_empty_normalized(state)
        update = Update(no_rows, no_bias, DropoutMask(0.0), _NO_GATES, no_rows)
    mapped, bias, mask, gates, out = update
    values, inverse_std = normalized or _create_empty_normalized(state)
    mask_arguments = unpack_mask(mask, state.shape[1])
    _add_norm(state.numel(), state, mapped, bias, mask.scale, *mask_arguments, out, gates, values, inverse_std)


def add_and_normalize_backward(
    grad_state: Tensor,
    grad_normalized: Tensor | None,
    normalized: Normalized | None,
    gates: Tensor | None,
    scale: float,
    grad_state_out: Tensor,
    grad_mapped_out: Tensor,
) -> Tensor | None:
    values, inverse_std = normalized or _create_empty_normalized(grad_state)
    grad_bias = inverse_std.new_zeros((_BLOCK_COUNT, grad_state.shape[1]))
    _add_norm_backward(
        grad_state.numel(),
        grad_state,
        replace_none(grad_normalized, grad_state),
        values,
        inverse_std,
        _NO_GATES if gates is None else gates,
        scale,
        grad_state_out,
        grad_mapped_out,
        grad_bias,
    )
    return None if gates is None else grad_bias
