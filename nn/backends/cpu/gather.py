"""The gather kernels on the CPU.

Rows are divided into blocks that depend only on the data, and each block writes its own outputs, so results are
bit-identical for any number of threads.
"""

import functools

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from pathgcn.nn.backends.cpu.simd import (
    GROUP_LANES,
    LANES,
    Vector,
    count_line_elements,
    fma,
    has_fast_masks,
    load,
    store,
    zeros,
)
from pathgcn.nn.backends.cpu.threads import compile_threaded, replace_none
from pathgcn.nn.backends.protocol import CSR
from pathgcn.pipeline.graph.prefetch import prefetch

_BLOCK_COUNT = 48
_ROW_COST = 4  # In entries.
_TILE_BYTES = 3 << 20
# Larger sources are prefetched. Without AVX-512, narrow rows gain from it once they leave the second-level cache.
_CACHED_BYTES, _NARROW_CACHED_BYTES = 4 << 20, 512 << 10
_NARROW_LANES = 32  # LLVM compiles only powers of two well.
_SINGLE_LINE_LOOKAHEAD = 128  # In entries, for rows of one cache line, which need more requests in flight.
_VECTOR_COST = 16  # Of the loop around a vector, in lanes.

type Groups = tuple[int, ...]  # Its length gives the vectors' lanes; see `simd.GROUP_LANES`.


@njit(nogil=True, cache=True)
def _find_first_row(indptr: np.ndarray, step_count: int, block: int) -> int:
    """Blocks have equal costs in entries and rows, so that hubs leave no thread idle."""
    row_count = (len(indptr) - 1) // step_count
    target_cost = (indptr[-1] + _ROW_COST * row_count) * block // _BLOCK_COUNT
    low, high = 0, row_count
    while low < high:
        middle = (low + high) // 2
        if indptr[middle * step_count] + _ROW_COST * middle < target_cost:
            low = middle + 1
        else:
            high = middle
    return low


@njit(nogil=True, cache=True)
def choose_tiles(source: np.ndarray, lanes: int) -> tuple[int, int]:
    """The tiles' width and count. A wide source is read one tile at a time if that lets it stay in cache."""
    row_count, channels = source.shape
    width = _TILE_BYTES // (max(row_count, 1) * source.itemsize) // lanes * lanes
    if 2 * lanes <= width < channels // 2:
        return width, -(-channels // width)
    return channels, 1


@njit(inline="always")
def _count_loaded(array: np.ndarray, offset: int, width: int) -> int:
    """Where masks are slow, a vector runs on into the array's next row. Those lanes are never stored."""
    return width if has_fast_masks() else array.size - offset


@njit(inline="always")
def _load_row(array: np.ndarray, offset: int, width: int, groups: Groups) -> Vector:
    return load(array, offset, _count_loaded(array, offset, width), groups)


@njit(inline="always")
def _prefetch_row(cols: np.ndarray, entry: int, source: np.ndarray, channel: int, groups: Groups) -> None:
    offset = cols[np.uint64(min(entry, len(cols) - 1))] * source.shape[1] + channel
    for lane in range(0, GROUP_LANES * len(groups), count_line_elements(source)):
        prefetch(source, offset + lane)


@njit(inline="always")
def _sum_entries(
    cols: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    source: np.ndarray,
    channel: int,
    lookahead: int,
    groups: Groups,
) -> Vector:
    """Only the last loop has masks, which keep AVX2 from holding the sum in registers."""
    channels, lanes = source.shape[1], GROUP_LANES * len(groups)
    result, entry = zeros(source, groups), start
    if lanes <= 2 * GROUP_LANES and channels == lanes and stop + lookahead <= len(cols):
        for index in range(np.uint64(start), np.uint64(stop)):  # Rows this short are limited by the index arithmetic.
            prefetch(source, cols[index + np.uint64(lookahead)] * lanes)
            result = fma(weights[index], load(source, cols[index] * lanes, lanes, groups), result)
        entry = stop
    while entry < stop:
        offset = cols[np.uint64(entry)] * channels + channel
        if _count_loaded(source, offset, channels - channel) < lanes:
            break
        if lookahead:
            _prefetch_row(cols, entry + lookahead, source, channel, groups)
        result = fma(weights[np.uint64(entry)], load(source, offset, lanes, groups), result)
        entry += 1
    for masked_entry in range(entry, stop):
        if lookahead:
            _prefetch_row(cols, masked_entry + lookahead, source, channel, groups)
        row = load(source, cols[np.uint64(masked_entry)] * channels + channel, channels - channel, groups)
        result = fma(weights[np.uint64(masked_entry)], row, result)
    return result


@njit(inline="always")
def _choose_lookahead(source: np.ndarray, entry_count: int) -> int:
    is_narrow = not has_fast_masks() and source.shape[1] <= 2 * LANES
    cached_bytes = _NARROW_CACHED_BYTES if is_narrow else _CACHED_BYTES
    if source.size * source.itemsize <= cached_bytes:
        return 0
    return _SINGLE_LINE_LOOKAHEAD if source.shape[1] <= 2 * GROUP_LANES else min(max(entry_count, 32), 64)


@njit(nogil=True, cache=True)
def _gather_block(
    groups: Groups,
    block: int,
    first_channel: int,
    stop_channel: int,
    indptr: np.ndarray,
    cols: np.ndarray,
    weights: np.ndarray,
    own_weights: np.ndarray,
    step_weights: np.ndarray,
    own: np.ndarray,
    source: np.ndarray,
    skip: np.ndarray,
    skip_weight: float,
    out: np.ndarray,
    is_accumulating: bool,
) -> None:
    (step_count, channels), lanes = step_weights.shape, GROUP_LANES * len(groups)
    for row in range(_find_first_row(indptr, step_count, block), _find_first_row(indptr, step_count, block + 1)):
        entry_count = indptr[(row + 1) * step_count] - indptr[row * step_count]
        if is_accumulating and not entry_count:
            continue
        lookahead = _choose_lookahead(source, entry_count)
        for channel in range(first_channel, stop_channel, lanes):
            width, offset = channels - channel, row * channels + channel
            result = zeros(out, groups)
            if len(own):
                result = fma(
                    _load_row(own_weights, channel, width, groups),
                    _load_row(own, offset, width, groups),
                    result,
                )
            if len(skip):
                result = fma(skip_weight, _load_row(skip, offset, width, groups), result)
            for step in range(step_count):
                start, stop = indptr[row * step_count + step], indptr[row * step_count + step + 1]
                mean = _sum_entries(cols, weights, start, stop, source, channel, lookahead, groups)
                result = fma(_load_row(step_weights, step * channels + channel, width, groups), mean, result)
            store(out, offset, width, result)


@compile_threaded
def _gather(  # type: ignore[no-untyped-def]
    groups, indptr, cols, weights, own_weights, step_weights, own, source, skip, skip_weight, out, is_accumulating
) -> None:
    tile_width, tile_count = choose_tiles(source, GROUP_LANES * len(groups))
    for task in prange(tile_count * _BLOCK_COUNT):
        block, channel = np.int64(task) % _BLOCK_COUNT, np.int64(task) // _BLOCK_COUNT * tile_width
        _gather_block(
            groups, block, channel, min(channel + tile_width, out.shape[1]), indptr, cols, weights, own_weights,
            step_weights, own, source, skip, skip_weight, out, is_accumulating,
        )  # fmt: skip


@njit(nogil=True, cache=True)
def _gather_backward_block(
    groups: Groups,
    block: int,
    first_channel: int,
    stop_channel: int,
    indptr: np.ndarray,
    cols: np.ndarray,
    weights: np.ndarray,
    own_weights: np.ndarray,
    step_weights: np.ndarray,
    own: np.ndarray,
    source: np.ndarray,
    x: np.ndarray,
    carry: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    (step_count, channels), lanes = step_weights.shape, GROUP_LANES * len(groups)
    for row in range(_find_first_row(indptr, step_count, block), _find_first_row(indptr, step_count, block + 1)):
        lookahead = _choose_lookahead(source, indptr[(row + 1) * step_count] - indptr[row * step_count])
        for channel in range(first_channel, stop_channel, lanes):
            width, offset = channels - channel, row * channels + channel
            value, own_value = _load_row(x, offset, width, groups), _load_row(own, offset, width, groups)
            result = fma(_load_row(own_weights, channel, width, groups), own_value, zeros(x, groups))
            store(sums, channel, lanes, fma(own_value, value, _load_row(sums, channel, lanes, groups)))
            for step in range(step_count):
                start, stop = indptr[row * step_count + step], indptr[row * step_count + step + 1]
                if start == stop and not len(carry):
                    continue
                product = _sum_entries(cols, weights, start, stop, source, channel, lookahead, groups)
                result = fma(_load_row(step_weights, step * channels + channel, width, groups), product, result)
                sum_offset = (step + 1) * sums.shape[1] + channel
                store(sums, sum_offset, lanes, fma(product, value, _load_row(sums, sum_offset, lanes, groups)))
                if len(carry):
                    store(carry, offset, width, product)
            store(out, offset, width, result)


@compile_threaded
def _gather_backward(  # type: ignore[no-untyped-def]
    groups, indptr, cols, weights, own_weights, step_weights, own, source, x, carry, out, sums
) -> None:
    tile_width, tile_count = choose_tiles(source, GROUP_LANES * len(groups))
    for task in prange(tile_count * _BLOCK_COUNT):
        block, channel = np.int64(task) % _BLOCK_COUNT, np.int64(task) // _BLOCK_COUNT * tile_width
        _gather_backward_block(
            groups, block, channel, min(channel + tile_width, x.shape[1]), indptr, cols, weights, own_weights,
            step_weights, own, source, x, carry, out, sums[block],
        )  # fmt: skip


@functools.cache
def _choose_groups(channels: int) -> Groups:
    """With AVX-512 unused lanes cost almost nothing. Otherwise take the lanes that cover the channels at least cost."""
    lanes = LANES
    if channels <= 2 * GROUP_LANES:  # A wider vector would also load and prefetch the next row's cache line.
        lanes = -(-channels // GROUP_LANES) * GROUP_LANES
    elif torch.backends.cpu.get_cpu_capability() != "AVX512":
        lanes = min((LANES, _NARROW_LANES), key=lambda count: -(-channels // count) * (count + _VECTOR_COST))
    return (0,) * (lanes // GROUP_LANES)


@functools.lru_cache(16)
def _get_ones(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return np.ones(shape, np.float64 if dtype == torch.float64 else np.float32)


def schedule_rows(matrix: CSR) -> Tensor | None:
    """The kernels divide the rows themselves."""
    return None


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
    row_count, channels = out.shape
    _gather(
        (matrix.cols.numel() + row_count) * channels,
        _choose_groups(channels),
        matrix.indptr,
        matrix.cols,
        matrix.weights,
        _get_ones((channels,), out.dtype) if own_weights is None else own_weights,
        _get_ones((matrix.step_count, channels), out.dtype) if step_weights is None else step_weights,
        replace_none(own, out),
        source,
        replace_none(skip, out),
        skip_weight,
        out,
        own is out and own_weights is None and skip is None,
    )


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
    row_count, channels = x.shape
    padded_channels = -(-channels // LANES) * LANES  # Whole vectors, which are faster to store.
    sums = step_weights.new_zeros((_BLOCK_COUNT, matrix.step_count + 1, padded_channels))
    _gather_backward(
        (matrix.cols.numel() + row_count) * channels,
        _choose_groups(channels),
        matrix.indptr,
        matrix.cols,
        matrix.weights,
        _get_ones((channels,), out.dtype) if own_weights is None else own_weights,
        step_weights,
        own,
        source,
        x,
        replace_none(carry, out),
        out,
        sums,
    )
    return sums.sum(0)[:, :channels].contiguous()
