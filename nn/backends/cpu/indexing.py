"""Sampling, indexing and transposing on the CPU."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from pathgcn.nn.backends.protocol import CSR, TensorAdjacency
from pathgcn.pipeline.graph import walks as walk_sampler
from pathgcn.pipeline.graph.csr import Adjacency, build_adjacency
from pathgcn.pipeline.graph.prefetch import prefetch


def _to_numpy(adjacency: TensorAdjacency) -> Adjacency:
    indptr, indices, weights = adjacency
    return Adjacency(indptr.numpy(), indices.numpy(), None if weights is None else weights.numpy())


def _to_csr(indptr: np.ndarray, cols: np.ndarray, weights: np.ndarray, step_count: int, column_count: int) -> CSR:
    return CSR(torch.from_numpy(indptr), torch.from_numpy(cols), torch.from_numpy(weights), step_count, column_count)


def group_edges(source: Tensor, target: Tensor, node_count: int, weights: Tensor | None) -> TensorAdjacency:
    targets = np.ascontiguousarray(target.numpy(), np.int64)
    adjacency = build_adjacency(source.numpy(), targets, node_count, None if weights is None else weights.numpy())
    return TensorAdjacency.from_numpy(adjacency)


def sample_walks(adjacency: TensorAdjacency, length: int, count: int, seed: int, starts: range) -> Tensor:
    arrays, threads = _to_numpy(adjacency), torch.get_num_threads()
    return torch.from_numpy(walk_sampler.sample_walks(arrays, length, count, seed, starts=starts, threads=threads))


def index_walks(walks: Tensor, column_count: int) -> CSR:
    """Repeated nodes of a step are merged into one entry."""
    row_count, length, count = walks.shape
    # NumPy asks for huge pages, and Numba's own allocator does not.
    indptr = np.empty(row_count * (length - 1) + 1, np.int64)
    cols = np.empty(row_count * (length - 1) * count, np.int32)
    weights = np.empty(len(cols), np.float32)
    entry_count = _merge_walks(walks.contiguous().numpy(), column_count, indptr, cols, weights)
    return _to_csr(indptr, cols[:entry_count], weights[:entry_count], length - 1, column_count)


def index_transition(adjacency: TensorAdjacency, column_count: int, first_row: int) -> CSR:
    arrays = _to_numpy(adjacency)
    indptr = np.concatenate([[0], np.cumsum(np.maximum(np.diff(arrays.indptr), 1))])
    cols, probabilities = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    _normalize_rows(*arrays, first_row, indptr, cols, probabilities)
    return _to_csr(indptr, cols, probabilities, 1, column_count)


def relabel_nodes(nodes: Tensor, spans: Tensor, node_count: int, first_landmark: int, shift: int) -> None:
    starts, stops, _ = spans.numpy()
    # A bucket of 2**bucket_bits numbers holds the end of at most one span, so a table replaces the search.
    bucket_bits = int((stops - starts).min()).bit_length() - 1
    first_span = np.searchsorted(stops, np.arange((node_count >> bucket_bits) + 1) << bucket_bits, side="right")
    table = np.concatenate([spans.numpy().T, np.full((1, 3), node_count)])
    _relabel_nodes(
        nodes.numpy().reshape(-1), first_span, bucket_bits, np.ascontiguousarray(table), first_landmark, shift
    )


def transpose(matrix: CSR) -> CSR:
    indptr, cols, weights = matrix.indptr.numpy(), matrix.cols.numpy(), matrix.weights.contiguous().numpy()
    starts = np.zeros(matrix.column_count * matrix.step_count + 2, np.int64)
    sources, values = np.empty_like(cols), np.empty_like(weights)
    sources[indptr[-1] :] = values[indptr[-1] :] = 0
    _transpose(indptr, cols, weights, matrix.step_count, starts, sources, values)
    return _to_csr(starts[:-1], sources, values, matrix.step_count, (len(indptr) - 1) // matrix.step_count)


@njit(nogil=True, cache=True)
def _relabel_nodes(
    nodes: np.ndarray, first_span: np.ndarray, bucket_bits: int, spans: np.ndarray, first_landmark: int, shift: int
) -> None:
    """`first_span[node >> bucket_bits]` is the first of two `spans` (start, stop, offset) that may hold the node."""
    for position, node in enumerate(nodes):
        span = np.uint64(first_span[np.uint64(node >> bucket_bits)])
        span += np.uint64(node >= spans[span, 1])
        nodes[position] = node + spans[span, 2] if node >= spans[span, 0] else first_landmark + (node >> shift)


@njit(nogil=True, cache=True)
def _merge_walks(
    walks: np.ndarray, column_count: int, indptr: np.ndarray, cols: np.ndarray, weights: np.ndarray
) -> int:
    row_count, length, count = walks.shape
    # Few paths are faster to compare than to look up.
    last_entry = np.full(column_count if count > 16 else 0, -1, np.int64)
    entry_count, one = np.uint64(0), np.uint64(1)
    path_weight = np.float32(1 / count)
    indptr[0] = 0
    for row in range(row_count):
        for step in range(1, length):
            start = entry_count
            for path in range(count):
                node, position = walks[row, step, path], entry_count
                if count > 16:
                    position = np.uint64(last_entry[node]) if last_entry[node] >= np.int64(start) else entry_count
                    last_entry[node] = position
                else:
                    for earlier in range(start, entry_count):
                        position = np.uint64(earlier) if cols[earlier] == node else position
                cols[entry_count], weights[entry_count] = node, 0
                weights[position] += path_weight
                entry_count += one if position == entry_count else np.uint64(0)
            indptr[row * (length - 1) + step] = entry_count
    return int(entry_count)


@njit(nogil=True, cache=True)
def _normalize_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray | None,
    first_row: int,
    starts: np.ndarray,
    cols: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        start, stop, position = indptr[row], indptr[row + 1], starts[row]
        cols[position], probabilities[position] = first_row + row, 1
        total = float(stop - start) if weights is None else weights[start:stop].astype(np.float64).sum()
        for arc in range(start, stop):
            cols[position + arc - start] = indices[arc]
            probabilities[position + arc - start] = (1.0 if weights is None else weights[arc]) / total


@njit(nogil=True, cache=True)
def _transpose(
    indptr: np.ndarray,
    cols: np.ndarray,
    weights: np.ndarray,
    step_count: int,
    starts: np.ndarray,
    sources: np.ndarray,
    values: np.ndarray,
) -> None:
    """A counting sort by column and step. `starts` comes zeroed, with one extra element."""
    row_count, last_entry = (len(indptr) - 1) // step_count, len(cols) - 1
    for row in range(row_count):
        for step in range(step_count):
            for entry in range(indptr[row * step_count + step], indptr[row * step_count + step + 1]):
                starts[np.uint64(cols[np.uint64(entry)] * step_count + step + 2)] += 1
    for segment in range(1, len(starts)):
        starts[segment] += starts[segment - 1]
    for row in range(row_count):
        for step in range(step_count):
            for entry in range(indptr[row * step_count + step], indptr[row * step_count + step + 1]):
                prefetch(starts, cols[np.uint64(min(entry + 32, last_entry))] * step_count)
                prefetch_position = starts[
                    np.uint64(cols[np.uint64(min(entry + 16, last_entry))] * step_count + step + 1)
                ]
                prefetch(sources, prefetch_position)
                prefetch(values, prefetch_position)
                slot = np.uint64(cols[np.uint64(entry)] * step_count + step + 1)
                position = np.uint64(starts[slot])
                sources[position], values[position] = row, weights[np.uint64(entry)]
                starts[slot] += 1
