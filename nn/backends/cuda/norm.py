"""The residual update and LayerNorm on CUDA, in one pass over memory in each direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathgcn.nn.backends.cuda.dropout import MASK_ARGUMENTS, multiply, unpack_mask, widen
from pathgcn.nn.backends.cuda.launch import divide_up, launch_kernel, round_up_to_power_of_two
from pathgcn.nn.backends.cuda.rng import compute_keep_mask
from pathgcn.nn.backends.protocol import LAYER_NORM_EPSILON, Normalized, Update

_EPSILON = tl.constexpr(LAYER_NORM_EPSILON)
_TILE_ELEMENTS = 1024
_MAX_PROGRAMS = 2048  # Bounds the partial sums of the bias's gradient.


@triton.jit
def _locate_gate_bytes(gates, row, row_count, CHANNELS: tl.constexpr, LANES: tl.constexpr):
    """A row's gates are a bit for each channel, in 64-bit words."""
    byte = tl.arange(0, LANES // 8)[None, :]
    pointers = gates.to(tl.pointer_type(tl.uint8)) + row * ((CHANNELS + 63) // 64 * 8) + byte
    return pointers, (row < row_count) & (byte * 8 < CHANNELS)


@triton.jit(do_not_specialize=[*MASK_ARGUMENTS, "row_count"])
def add_norm_kernel(
    state, mapped, bias, gates, out, normalized, inverse_std, row_count, scale: tl.float64,
    seed_pointer, seed_offset: tl.int64, first_element: tl.int64, threshold: tl.int64,
    HAS_MASK: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    is_inside, offset = (row < row_count) & (channel < CHANNELS), row * CHANNELS + channel
    value = widen(tl.load(state + offset, mask=is_inside, other=0.0))
    if mapped is not None:
        update = widen(tl.load(mapped + offset, mask=is_inside, other=0.0))
        update += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0)
        is_kept = ~(update <= 0)
        if HAS_MASK:
            is_kept &= compute_keep_mask(seed_pointer, seed_offset, threshold, first_element + offset)
        value += tl.where(is_kept, multiply(update, scale), 0.0)
        tl.store(out + offset, value.to(out.dtype.element_ty), mask=is_inside)
        bits = tl.reshape(is_kept.to(tl.int32) << (channel % 8), (ROWS, LANES // 8, 8))
        pointers, is_byte_inside = _locate_gate_bytes(gates, row, row_count, CHANNELS, LANES)
        tl.store(pointers, tl.sum(bits, 2).to(tl.uint8), mask=is_byte_inside)
    if normalized is not None:
        centered = tl.where(is_inside, value - tl.sum(value, 1)[:, None] / CHANNELS, 0.0)
        factor = 1 / tl.sqrt(tl.sum(centered * centered, 1)[:, None] / CHANNELS + _EPSILON)
        tl.store(normalized + offset, (centered * factor).to(normalized.dtype.element_ty), mask=is_inside)
        tl.store(inverse_std + row, factor, mask=row < row_count)


@triton.jit(do_not_specialize=["row_count"])
def add_norm_backward_kernel(
    grad_state, grad_normalized, normalized, inverse_std, gates, grad_state_out, grad_mapped_out, grad_bias, row_count,
    scale: tl.float64, CHANNELS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    program, channel = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    bias_sums = widen(tl.zeros((ROWS, LANES), grad_state.dtype.element_ty))
    for first_row in range(program * ROWS, row_count, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        is_inside, offset = (row < row_count) & (channel < CHANNELS), row * CHANNELS + channel
        value = widen(tl.load(grad_state + offset, mask=is_inside, other=0.0))
        if grad_normalized is not None:
            grad = widen(tl.load(grad_normalized + offset, mask=is_inside, other=0.0))
            unit = widen(tl.load(normalized + offset, mask=is_inside, other=0.0))
            grad -= (tl.sum(grad, 1)[:, None] + unit * tl.sum(grad * unit, 1)[:, None]) / CHANNELS
            value += grad * tl.load(inverse_std + row, mask=row < row_count, other=0.0)
            tl.store(grad_state_out + offset, value.to(grad_state_out.dtype.element_ty), mask=is_inside)
        if gates is not None:
            pointers, is_byte_inside = _locate_gate_bytes(gates, row, row_count, CHANNELS, LANES)
            packed = tl.load(pointers, mask=is_byte_inside, other=0).to(tl.int32)
            bits = tl.reshape(packed[:, :, None] >> tl.arange(0, 8)[None, None, :], (ROWS, LANES))
            value = tl.where((bits & 1) != 0, multiply(value, scale), 0.0)
            tl.store(grad_mapped_out + offset, value.to(grad_mapped_out.dtype.element_ty), mask=is_inside)
            bias_sums += value
    if gates is not None:
        tl.store(grad_bias + program * CHANNELS + channel, tl.sum(bias_sums, 0)[None, :], mask=channel < CHANNELS)


def choose_tile(channels: int) -> dict[str, int]:
    """A program holds whole rows."""
    lanes = max(round_up_to_power_of_two(channels), 8)
    rows = max(_TILE_ELEMENTS // lanes, 1)
    return {"CHANNELS": channels, "ROWS": rows, "LANES": lanes, "num_warps": min(rows * lanes // 256, 16)}


def add_and_normalize(state: Tensor, update: Update | None, normalized: Normalized | None) -> None:
    row_count, tile = state.shape[0], choose_tile(state.shape[1])
    mapped, bias, mask, gates, out = update or (None,) * 5
    values, inverse_std = normalized or (None, None)
    launch_kernel(
        add_norm_kernel, (divide_up(row_count, tile["ROWS"]),), state, mapped, bias, gates, out, values, inverse_std,
        row_count, mask.scale if mask else 1.0, *unpack_mask(mask, state.shape[1]), **tile,
    )  # fmt: skip


def add_and_normalize_backward(
    grad_state: Tensor,
    grad_normalized: Tensor | None,
    normalized: Normalized | None,
    gates: Tensor | None,
    scale: float,
    grad_state_out: Tensor,
    grad_mapped_out: Tensor,
) -> Tensor | None:
    (row_count, channels), tile = grad_state.shape, choose_tile(grad_state.shape[1])
    program_count = min(divide_up(row_count, tile["ROWS"]), _MAX_PROGRAMS * 4 // tile["num_warps"])
    sum_dtype = torch.promote_types(grad_state.dtype, torch.float32)
    grad_bias = None if gates is None else grad_state.new_empty((program_count, channels), dtype=sum_dtype)
    values, inverse_std = normalized or (None, None)
    launch_kernel(
        add_norm_backward_kernel, (program_count,), grad_state, grad_normalized, values, inverse_std, gates,
        grad_state_out, grad_mapped_out, grad_bias, row_count, scale, **tile,
    )  # fmt: skip
    return grad_bias
