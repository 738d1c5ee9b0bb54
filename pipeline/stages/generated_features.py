"""Features for graphs that have none.

`degree` describes a node's degree and its neighbours', and means the same in any graph. `position` is a random
projection of where walks from the node end up (as in FastRP, Chen et al. 2019), and means something only in its own
graph.
"""

import numpy as np
from numba import njit

from pathgcn.pipeline.common.scratch import StageOutput, StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.graph.rng import compute_splitmix64, derive_seed

DEGREE_WIDTH = 5
POSITION_WIDTH = 128
SMOOTHING_HOPS = 8


def has_position_features(settings: PreprocessSettings, nodes: StageOutput) -> bool:
    """Whether one graph is both trained on and evaluated on."""
    return not settings.inductive and "graph" not in nodes


@njit(nogil=True, cache=True)
def compute_degree_features(indptr: np.ndarray, indices: np.ndarray, low: int, high: int) -> np.ndarray:
    """The log of the node's degree, then the mean, std, minimum and maximum of its neighbours'."""
    out = np.zeros((high - low, DEGREE_WIDTH), np.float32)
    for node in range(low, high):
        degree = indptr[node + 1] - indptr[node]
        total, squares, minimum, maximum = 0.0, 0.0, np.inf, 0.0
        for neighbour in indices[indptr[node] : indptr[node + 1]]:
            value = np.log1p(indptr[neighbour + 1] - indptr[neighbour])
            total += value
            squares += value**2
            minimum, maximum = min(minimum, value), max(maximum, value)
        if degree:
            std = np.sqrt(max(squares / degree - (total / degree) ** 2, 0.0))
            for column, value in enumerate((np.log1p(degree), total / degree, std, minimum, maximum)):
                out[node - low, column] = value
    return out


@njit(nogil=True, cache=True)
def _sample_projection(indptr: np.ndarray, positions: np.ndarray, low: int, high: int, seed: int) -> np.ndarray:
    """Random signs, smaller on hubs so that these do not dominate every average. No partition changes them."""
    out = np.empty((high - low, POSITION_WIDTH), np.float32)
    for node in range(low, high):
        key = compute_splitmix64(np.uint64(seed), positions[node])
        scale = (1 + indptr[node + 1] - indptr[node]) ** -0.5
        for column in range(POSITION_WIDTH):
            out[node - low, column] = scale if np.int64(compute_splitmix64(key, column)) < 0 else -scale
    return out


@njit(nogil=True, cache=True)
def _average_neighbours(indptr: np.ndarray, indices: np.ndarray, low: int, high: int, x: np.ndarray) -> np.ndarray:
    out = x[low:high].copy()
    for node in range(low, high):
        row = out[node - low]
        for neighbour in indices[indptr[node] : indptr[node + 1]]:
            for column in range(POSITION_WIDTH):
                row[column] += x[neighbour, column]
        row /= np.float32(1 + indptr[node + 1] - indptr[node])
    return out


def derive_position_seed(seed: int) -> int:
    return derive_seed(seed, 1 << 20)


def smooth_positions(
    writer: StageWriter, graph: StageOutput, previous: StageOutput | None, low: int, high: int, seed: int
) -> None:
    """One hop of smoothing for the nodes `low:high`. Without a `previous` hop, writes their initial random values."""
    if previous is None:
        writer.append("x", _sample_projection(graph["indptr"], graph["positions"], low, high, seed))
    else:
        writer.append("x", _average_neighbours(graph["indptr"], graph["indices"], low, high, previous["x"]))


def concatenate_positions(writer: StageWriter, outputs: list[StageOutput]) -> None:
    for output in outputs:
        writer.append("x", output.map_uncached("x"))


def compute_position_features(smoothed: StageOutput, low: int, high: int) -> np.ndarray:
    """The smoothed rows `low:high`, scaled to unit length."""
    rows = smoothed["x"][low:high]
    return rows / np.maximum(np.sqrt(np.square(rows).sum(1, keepdims=True)), np.float32(1e-30))
