"""CSR adjacencies and ragged arrays."""

from typing import NamedTuple

import numpy as np
from numba import njit

from pathgcn.pipeline.graph.prefetch import prefetch


class Adjacency(NamedTuple):
    """Row j lists the nodes that a walk at j can step to, which are the sources of j's edges."""

    indptr: np.ndarray  # int64 [n + 1]
    indices: np.ndarray  # int32 [arcs]
    weights: np.ndarray | None = None  # positive float32 [arcs]

    @property
    def node_count(self) -> int:
        return len(self.indptr) - 1

    def select_rows(self, rows: np.ndarray) -> "Adjacency":
        indptr, entries = select_rows(self.indptr, rows)
        return Adjacency(indptr, self.indices[entries], None if self.weights is None else self.weights[entries])


def build_adjacency(source: np.ndarray, target: np.ndarray, nodes: int, weights: np.ndarray | None = None) -> Adjacency:
    """Group edges by target. Repeated edges stay repeated; edges of weight zero are dropped."""
    if weights is not None:
        keep = weights > 0
        source, target, weights = source[keep], target[keep], weights[keep]
    indptr, order = group_by(target, nodes)
    return Adjacency(indptr, source[order].astype(np.int32), None if weights is None else weights[order])


@njit(nogil=True, cache=True)
def group_by(keys: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable counting sort: `order[indptr[g]:indptr[g + 1]]` are the positions whose key is g."""
    indptr = np.zeros(groups + 2, np.int64)
    for key in keys:
        indptr[key + 2] += 1
    for group in range(groups):
        indptr[group + 2] += indptr[group + 1]
    order = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        order[indptr[key + 1]] = position
        indptr[key + 1] += 1
    return indptr[:-1], order


@njit(nogil=True, cache=True)
def select_rows(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the given rows of a ragged array: their new offsets, and the positions of their entries."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        starts[index + 1] = starts[index] + indptr[row + 1] - indptr[row]
    positions = np.empty(starts[-1], np.int64)
    for index, row in enumerate(rows):
        for entry in range(starts[index + 1] - starts[index]):
            positions[starts[index] + entry] = indptr[row] + entry
    return starts, positions


@njit(nogil=True, cache=True)
def gather_rows(indptr: np.ndarray, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the given rows of a ragged array: their new offsets, and their `values`."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        starts[index + 1] = starts[index] + indptr[row + 1] - indptr[row]
    out = np.empty(starts[-1], values.dtype)
    for index, row in enumerate(rows):
        ahead = rows[min(index + 8, len(rows) - 1)]
        prefetch(values, indptr[ahead])
        prefetch(values, indptr[ahead + 1])
        for entry in range(starts[index + 1] - starts[index]):
            out[starts[index] + entry] = values[indptr[row] + entry]
    return starts, out


def find_graph_starts(graph: np.ndarray) -> np.ndarray:
    """The first row of each graph in a shard."""
    return np.flatnonzero(np.diff(graph, prepend=-1))
