"""The gather kernels on CUDA, balanced for hubs.

The entries are divided into aligned chunks. One launch sums each chunk that lies inside a single row. The main launch
then reads a row as its entries before those chunks, the chunks' sums and its entries after them, so a row of degree d
costs at most `2 * chunk_size + d / chunk_size` loads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathgcn.nn.backends.cuda.dropout import multiply, widen
from pathgcn.nn.backends.cuda.launch import divide_up, launch_kernel, round_up_to_power_of_two
from pathgcn.nn.backends.cuda.search import find_row
from pathgcn.nn.backends.protocol import CSR

_UNROLL = 4  # Rows that a warp loads before it waits for any.
_MAX_PROGRAMS = 4224  # 32 for each multiprocessor of an H100. It bounds the partial sums of the kernel's gradient.
_WARP_BYTES = 512  # 16 for each thread, the widest load.
_SCHEDULE_BLOCK_SIZE = 128


@triton.jit(do_not_specialize=["row_count", "chunk_count", "chunk_size"])
def schedule_kernel(indptr, is_inner, row_count, chunk_count, chunk_size, BLOCK_SIZE: tl.constexpr):
    chunk = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row = find_row(indptr, row_count, chunk * chunk_size)
    stop = tl.load(indptr + row + 1, mask=row < row_count, other=0)
    tl.store(is_inner + chunk, (stop >= (chunk + 1) * chunk_size).to(tl.int8), mask=chunk < chunk_count)


@triton.jit
def _load_rows(source, row, is_valid, channel, CHANNELS: tl.constexpr):
    pointers = source + row.to(tl.int64)[:, None] * CHANNELS + channel
    return widen(tl.load(pointers, mask=is_valid[:, None] & (channel < CHANNELS), other=0.0))


@triton.jit
def _store_rows(out, row, is_valid, channel, value, CHANNELS: tl.constexpr):
    pointers = out + row.to(tl.int64)[:, None] * CHANNELS + channel
    tl.store(pointers, value.to(out.dtype.element_ty), mask=is_valid[:, None] & (channel < CHANNELS))


@triton.jit
def _scale_channels(value, weights, row, channel, CHANNELS: tl.constexpr):
    if weights is not None:
        value *= tl.load(weights + row * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
    return value


@triton.jit
def _load_entries(cols, weights, source, entry, is_valid, channel, CHANNELS: tl.constexpr, IS_WEIGHTED: tl.constexpr):
    rows = _load_rows(source, tl.load(cols + entry, mask=is_valid, other=0), is_valid, channel, CHANNELS)
    if IS_WEIGHTED:
        rows *= tl.load(weights + entry, mask=is_valid, other=0.0)[:, None]
    return rows


@triton.jit(do_not_specialize=["chunk_count", "chunk_shift"])
def chunk_sum_kernel(
    is_inner, cols, weights, source, chunk_sums, chunk_count, chunk_shift,
    CHANNELS: tl.constexpr, IS_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    is_valid = tl.load(is_inner + chunk, mask=chunk < chunk_count, other=0) != 0
    if tl.max(is_valid.to(tl.int32)) > 0:
        total = tl.zeros((ROWS, LANES), chunk_sums.dtype.element_ty)
        for offset in range(0, 1 << chunk_shift, 2 * UNROLL):
            for lane in tl.static_range(2 * UNROLL):
                entry = (chunk << chunk_shift) + offset + lane
                total += _load_entries(cols, weights, source, entry, is_valid, channel, CHANNELS, IS_WEIGHTED)
        _store_rows(chunk_sums, chunk, is_valid, channel, total, CHANNELS)


@triton.jit
def _sum_segments(
    indptr, cols, weights, chunk_sums, chunk_shift, row_length, source, segment, is_valid, channel,
    CHANNELS: tl.constexpr, IS_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """The product of each CSR row in `segment` with `source`."""
    total = widen(tl.zeros((ROWS, LANES), source.dtype.element_ty))
    if indptr is None:
        start, count = segment * row_length, tl.where(is_valid, row_length, 0)
        max_count = row_length
    else:
        start = tl.load(indptr + segment, mask=is_valid, other=0)
        stop = tl.load(indptr + segment + 1, mask=is_valid, other=0)
        count = (stop - start).to(tl.int32)
        if chunk_sums is not None:
            first_chunk = ((start - 1) >> chunk_shift) + 1
            chunk_count = tl.maximum((stop >> chunk_shift) - first_chunk, 0).to(tl.int32)
            head_count, skipped_count = ((first_chunk << chunk_shift) - start).to(tl.int32), chunk_count << chunk_shift
            count -= skipped_count
            for offset in range(0, tl.max(chunk_count), UNROLL):
                for lane in tl.static_range(UNROLL):
                    total += _load_rows(
                        chunk_sums, first_chunk + offset + lane, offset + lane < chunk_count, channel, CHANNELS
                    )
        max_count = tl.max(count)
    for offset in range(0, max_count, UNROLL):
        for lane in tl.static_range(UNROLL):
            entry = start + (offset + lane)
            if chunk_sums is not None:
                entry += tl.where(offset + lane >= head_count, skipped_count, 0)
            total += _load_entries(cols, weights, source, entry, offset + lane < count, channel, CHANNELS, IS_WEIGHTED)
    if not IS_WEIGHTED:
        total *= tl.load(weights)
    return total


_UNSPECIALIZED = ["chunk_shift", "row_length", "row_count"]


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "step_count"])
def gather_kernel(
    source, indptr, cols, weights, chunk_sums, chunk_shift, row_length,
    own_weights, step_weights, own, skip, skip_weight: tl.float64, out, row_count, step_count,
    CHANNELS: tl.constexpr, IS_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel, is_valid = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :], row < row_count
    result = widen(tl.zeros((ROWS, LANES), source.dtype.element_ty))
    if own is not None:
        result += _scale_channels(_load_rows(own, row, is_valid, channel, CHANNELS), own_weights, 0, channel, CHANNELS)
    if skip is not None:
        result += multiply(_load_rows(skip, row, is_valid, channel, CHANNELS), skip_weight)
    for step in range(step_count):
        product = _sum_segments(
            indptr, cols, weights, chunk_sums, chunk_shift, row_length, source, row * step_count + step, is_valid,
            channel, CHANNELS, IS_WEIGHTED, ROWS, LANES, UNROLL,
        )  # fmt: skip
        result += _scale_channels(product, step_weights, step, channel, CHANNELS)
    _store_rows(out, row, is_valid, channel, result, CHANNELS)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def gather_backward_kernel(
    source, indptr, cols, weights, chunk_sums, chunk_shift, row_length,
    own_weights, step_weights, own, x, carry, out, partial_sums, row_count, STEPS: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, IS_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    channel, tap = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :], tl.arange(0, TAPS)[:, None]
    sums = tl.zeros((TAPS, LANES), partial_sums.dtype.element_ty)
    for first_row in range(program * ROWS, row_count, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)
        is_valid = row < row_count
        value, product = (
            _load_rows(x, row, is_valid, channel, CHANNELS),
            _load_rows(own, row, is_valid, channel, CHANNELS),
        )
        result = _scale_channels(product, own_weights, 0, channel, CHANNELS)
        sums += tl.where(tap == 0, tl.sum(product * value, 0)[None, :], 0.0)
        for step in range(STEPS):
            product = _sum_segments(
                indptr, cols, weights, chunk_sums, chunk_shift, row_length, source, row * STEPS + step, is_valid,
                channel, CHANNELS, IS_WEIGHTED, ROWS, LANES, UNROLL,
            )  # fmt: skip
            result += _scale_channels(product, step_weights, step, channel, CHANNELS)
            sums += tl.where(tap == step + 1, tl.sum(product * value, 0)[None, :], 0.0)
        if carry is not None:
            _store_rows(carry, row, is_valid, channel, product, CHANNELS)
        _store_rows(out, row, is_valid, channel, result, CHANNELS)
    pointers = partial_sums + (program * (STEPS + 1) + tap) * CHANNELS + channel
    tl.store(pointers, sums, mask=(tap <= STEPS) & (channel < CHANNELS))


def _choose_chunk_shift(entry_count: int) -> int:
    """log2 of the chunk size. Small chunks shorten the longest row, and large ones save memory traffic."""
    return 4 if entry_count < 1 << 20 else 5 if entry_count < 1 << 24 else 7


def schedule_rows(matrix: CSR) -> Tensor | None:
    """Whether each chunk lies inside a single row."""
    chunk_shift = _choose_chunk_shift(len(matrix.cols))
    chunk_count = len(matrix.cols) >> chunk_shift
    if matrix.row_length or not chunk_count:
        return None
    is_inner = matrix.cols.new_empty(chunk_count, dtype=torch.int8)
    launch_kernel(
        schedule_kernel, (divide_up(chunk_count, _SCHEDULE_BLOCK_SIZE),), matrix.indptr, is_inner,
        len(matrix.indptr) - 1, chunk_count, 1 << chunk_shift, _SCHEDULE_BLOCK_SIZE,
    )  # fmt: skip
    return is_inner


def choose_tile(matrix: CSR, source: Tensor) -> dict[str, Any]:
    """A warp covers LANES channels of ROWS rows."""
    channels, warp_elements = source.shape[1], _WARP_BYTES // source.itemsize
    lanes = min(warp_elements, max(round_up_to_power_of_two(channels), 16))
    return {
        "CHANNELS": channels,
        "IS_WEIGHTED": matrix.weights.stride(0) != 0,
        "ROWS": warp_elements // lanes,
        "LANES": lanes,
        "UNROLL": _UNROLL,
        "num_warps": 1,
    }


def _sum_chunks(matrix: CSR, source: Tensor, tile: dict[str, Any]) -> tuple[Any, ...]:
    """Launch the chunk sums, and return the leading arguments of the main kernels."""
    chunk_sums, chunk_shift = None, _choose_chunk_shift(matrix.cols.numel())
    if matrix.schedule is not None:
        chunk_count, channels = matrix.schedule.numel(), source.shape[1]
        chunk_sums = source.new_empty((chunk_count, channels), dtype=torch.promote_types(source.dtype, torch.float32))
        launch_kernel(
            chunk_sum_kernel, (divide_up(chunk_count, tile["ROWS"]), divide_up(channels, tile["LANES"])),
            matrix.schedule, matrix.cols, matrix.weights, source, chunk_sums, chunk_count, chunk_shift, **tile,
        )  # fmt: skip
    indptr = None if matrix.row_length else matrix.indptr
    return source, indptr, matrix.cols, matrix.weights, chunk_sums, chunk_shift, matrix.row_length or 0


def gather(
    matrix: CSR,
    own_weights: Tensor | None,
    step_weights: Tensor | None,
    own: Tensor | None,
    source: Tensor,
    skip: Tensor | None,
    skip_weight: float,
    out: Tensor,
) -> None:
    (row_count, channels), tile = out.shape, choose_tile(matrix, source)
    launch_kernel(
        gather_kernel, (divide_up(row_count, tile["ROWS"]), divide_up(channels, tile["LANES"])),
        *_sum_chunks(matrix, source, tile), own_weights, step_weights, own, skip, skip_weight, out, row_count,
        matrix.step_count, **tile,
    )  # fmt: skip


def gather_backward(
    matrix: CSR,
    own_weights: Tensor | None,
    step_weights: Tensor,
    own: Tensor,
    source: Tensor,
    x: Tensor,
    carry: Tensor | None,
    out: Tensor,
) -> Tensor:
    (row_count, channels), tile = x.shape, choose_tile(matrix, source)
    tile_count, tap_count = divide_up(channels, tile["LANES"]), matrix.step_count + 1
    program_count = min(divide_up(row_count, tile["ROWS"]), max(_MAX_PROGRAMS // tile_count, 1))
    partial_sums = step_weights.new_empty((program_count, tap_count, channels))
    launch_kernel(
        gather_backward_kernel, (program_count, tile_count), *_sum_chunks(matrix, source, tile), own_weights,
        step_weights, own, x, carry, out, partial_sums, row_count, matrix.step_count,
        round_up_to_power_of_two(tap_count), **tile,
    )  # fmt: skip
    return partial_sums.sum(0)
