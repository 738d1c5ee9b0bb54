"""Random walks over a CSR adjacency.

A walk is a pure function of (seed, walk set, start node, path number), so threads, workers, the number of walks
and their length change no walk. The first steps of a node's walks are stratified: they visit every neighbour once
before any is visited twice, from a random offset that keeps each single walk uniform.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numba import njit

from pathgcn.pipeline.common.settings import MAX_COUNT, MAX_LENGTH
from pathgcn.pipeline.graph.csr import Adjacency
from pathgcn.pipeline.graph.prefetch import prefetch
from pathgcn.pipeline.graph.rng import GOLDEN_GAMMA, compute_splitmix64, compute_uniform, derive_seed

GOLDEN_FRACTION = 0.6180339887498949
STRIDE_PRIME = 2654435761  # Larger than any degree, so stepping by it modulo the degree visits every neighbour.
_MAX_CACHED_ARCS = 1 << 17
_BLOCK_WALKS = 512  # Walks advanced together, so that their cache misses overlap.


@njit(nogil=True, cache=True)
def compute_cumulative_weights(indptr: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Running sums of the weights, restarting in each row."""
    sums = np.empty(len(weights), np.float64)
    for row in range(len(indptr) - 1):
        total = 0.0
        for arc in range(indptr[row], indptr[row + 1]):
            total += weights[arc]
            sums[arc] = total
    return sums


@njit(nogil=True, cache=True)
def _select_arc(start: int, stop: int, cumulative: np.ndarray | None, u: float) -> int:
    """The arc at quantile u of the row `start:stop`, or -1 if the row is empty."""
    if cumulative is None:
        return start + int(u * (stop - start)) if stop > start else -1
    if stop == start:
        return -1
    return start + int(np.searchsorted(cumulative[start : stop - 1], u * cumulative[stop - 1], side="right"))


@njit(nogil=True, cache=True, error_model="numpy")
def _sample_first_steps(
    indptr: np.ndarray,
    indices: np.ndarray,
    cumulative: np.ndarray | None,
    first: int,
    keys: np.ndarray,
    out: np.ndarray,
) -> None:
    """The stratified first steps, which read the adjacency in order."""
    rows, length, count = out.shape
    for row in range(rows):
        node = first + row
        start, stop, shift = indptr[node], indptr[node + 1], compute_uniform(keys[row], 0)
        if length > 1 and cumulative is None and stop > start:
            degree = stop - start
            stride, offset = int(np.int64(np.uint32(STRIDE_PRIME) % np.uint32(degree))), int(shift * degree)
            for path in range(count):
                out[row, 0, path], out[row, 1, path] = node, indices[np.uint64(start + offset)]
                offset += stride
                offset -= degree if offset >= degree else 0
            continue
        for path in range(count):
            arc = _select_arc(start, stop, cumulative, (shift + path * GOLDEN_FRACTION) % 1.0)
            out[row, min(1, length - 1), path] = indices[arc] if arc >= 0 else node
            out[row, 0, path] = node


@njit(nogil=True, cache=True, error_model="numpy")
def _fill_walks(
    indptr: np.ndarray, indices: np.ndarray, cumulative: np.ndarray | None, first: int, seed: np.uint64, out: np.ndarray
) -> None:
    """Each phase of a step is one flat loop over a block of walks, and prefetches what the next phase reads."""
    nodes, length, count = out.shape
    block, flat = max(1, _BLOCK_WALKS // count), out.reshape(-1)
    use_prefetch = len(indices) > _MAX_CACHED_ARCS
    walks = np.arange(block * count)
    start_rows = (walks // count).astype(np.uint32)
    # Each walk's offset in `out`, from the block's start.
    offsets = (walks // count * length * count + walks % count).astype(np.uint64)
    # Adding n * GOLDEN_GAMMA to a key skips n outputs of its stream.
    streams = (walks % count * MAX_LENGTH).astype(np.uint64) * GOLDEN_GAMMA
    arcs, current, quantiles = np.empty(len(walks), np.int64), np.empty(len(walks), np.uint32), np.empty(len(walks))
    node_keys, keys = np.empty(block, np.uint64), np.empty(len(walks), np.uint64)
    for low in range(0, nodes, block):
        rows, base = min(block, nodes - low), np.uint64((low * length + 1) * count)
        for row in range(rows):
            node_keys[row] = compute_splitmix64(seed, first + low + row)
        _sample_first_steps(indptr, indices, cumulative, first + low, node_keys, out[low : low + rows])
        for walk in range(rows * count if length > 2 else 0):
            keys[walk], current[walk] = node_keys[start_rows[walk]] + streams[walk], flat[base + offsets[walk]]
            if use_prefetch:
                prefetch(indptr, current[walk])
        for step in range(2, length):
            for walk in range(rows * count):
                quantiles[walk] = compute_uniform(keys[walk], step)
            for walk in range(rows * count):
                node = np.uint64(current[walk])
                arcs[walk] = arc = _select_arc(indptr[node], indptr[node + np.uint64(1)], cumulative, quantiles[walk])
                if use_prefetch:
                    prefetch(indices, arc)
            base += np.uint64(count)
            for walk in range(rows * count):
                if arcs[walk] >= 0:
                    current[walk] = indices[np.uint64(arcs[walk])]
                flat[base + offsets[walk]] = current[walk]
                if use_prefetch and step + 1 < length:
                    prefetch(indptr, current[walk])


@functools.cache
def _get_thread_pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """Starting threads takes longer than walking a small graph. A forked process needs its own pool."""
    return ThreadPoolExecutor(threads)


def sample_walks(
    adjacency: Adjacency,
    length: int,
    count: int,
    seed: int,
    walk_set: int = 0,
    starts: range | None = None,
    threads: int = 1,
    cumulative: np.ndarray | None = None,
) -> np.ndarray:
    """`count` walks of `length` nodes from each start node, as int32 [starts, length, count].

    A node with no neighbours repeats itself. `cumulative` may hold a cached `compute_cumulative_weights`.
    """
    if not (1 <= length <= MAX_LENGTH and 1 <= count <= MAX_COUNT):
        raise ValueError(f"length must be 1 to {MAX_LENGTH} and count 1 to {MAX_COUNT}, not {length} and {count}")
    starts = range(adjacency.node_count) if starts is None else starts
    if cumulative is None and adjacency.weights is not None:
        cumulative = compute_cumulative_weights(adjacency.indptr, adjacency.weights)
    out = np.empty((len(starts), length, count), np.int32)
    key = np.uint64(derive_seed(seed, walk_set))

    def fill_rows(low: int, high: int) -> None:
        _fill_walks(adjacency.indptr, adjacency.indices, cumulative, starts.start + low, key, out[low:high])

    parts = max(min(threads, out.size // 50_000), 1)
    bounds = [len(starts) * part // parts for part in range(parts + 1)]
    first_span, *other_spans = pairwise(bounds)
    futures = [_get_thread_pool(threads - 1, os.getpid()).submit(fill_rows, *span) for span in other_spans]
    fill_rows(*first_span)
    for future in futures:
        future.result()
    return out
