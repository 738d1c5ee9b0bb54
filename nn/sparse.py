"""The one sparse format that the kernels read, and its construction from walks and adjacencies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pathgcn.nn.backends.protocol import CSR, TensorAdjacency
from pathgcn.nn.backends.registry import get_backend

__all__ = ["StackedCSR", "TensorAdjacency", "index_graphs", "index_transition", "index_walks", "sample_walk_tensor"]


@dataclass(frozen=True, eq=False)
class StackedCSR:
    """`step_count` sparse matrices of equal shape, interleaved: row j of matrix i is CSR row `j * step_count + i`."""

    indptr: Tensor  # int64 [row_count * step_count + 1]
    cols: Tensor  # int32 [entries]
    weights: Tensor  # float32 [entries]
    step_count: int
    column_count: int
    row_length: int | None = None  # Set if every CSR row has this many entries.

    @classmethod
    def from_arrays(cls, arrays: tuple[np.ndarray, np.ndarray, np.ndarray], step_count: int, column_count: int) -> Self:
        indptr, cols, weights = map(torch.from_numpy, arrays)
        return cls(indptr, cols, weights, step_count, column_count)

    @classmethod
    def from_csr(cls, matrix: CSR) -> Self:
        return cls(
            matrix.indptr, matrix.cols, matrix.weights, matrix.step_count, matrix.column_count, matrix.row_length
        )

    @property
    def row_count(self) -> int:
        return (self.indptr.numel() - 1) // self.step_count

    @property
    def device(self) -> torch.device:
        return self.cols.device

    @property
    def nbytes(self) -> int:
        """Without the transpose."""
        return self.indptr.nbytes + self.cols.nbytes + self.weights.nbytes

    @property
    def csr(self) -> CSR:
        return CSR(self.indptr, self.cols, self.weights, self.step_count, self.column_count, self.row_length)

    @cached_property
    def schedule(self) -> Tensor | None:
        return get_backend(self.device).schedule_rows(self.csr)

    @cached_property
    def scheduled(self) -> CSR:
        """The form that the backend's gathers take."""
        return self.csr._replace(schedule=self.schedule)

    @cached_property
    def transposed(self) -> "StackedCSR":
        """Each matrix transposed. With it the backward pass is a gather too, and needs no atomics."""
        return StackedCSR.from_csr(get_backend(self.device).transpose(self.csr))

    @cached_property
    def transposed_order(self) -> "StackedCSR":
        """The transpose with each entry's index in this matrix in place of its weight."""
        return replace(self, weights=torch.arange(len(self.cols), device=self.device)).transposed

    def with_weights(self, weights: Tensor) -> "StackedCSR":
        """The same entries with other weights. The transpose is permuted, not computed again."""
        order = self.transposed_order
        matrix = _replace_weights(self, weights)
        matrix.__dict__["transposed"] = _replace_weights(order, weights.index_select(0, order.weights))
        return matrix

    def select_entries(self, is_selected: Tensor) -> "StackedCSR":
        """The same shape, with only the entries where the mask `is_selected` is true."""
        entries = is_selected.nonzero()[:, 0]
        indptr = pad(is_selected.cumsum(0), (1, 0)).index_select(0, self.indptr)
        cols, weights = self.cols.index_select(0, entries), self.weights.index_select(0, entries)
        return StackedCSR(indptr, cols, weights, self.step_count, self.column_count)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "StackedCSR":
        """Apply `function` to its tensors, and to those of the schedule and transposes that have been built."""
        indptr, cols, weights = function(self.indptr), function(self.cols), function(self.weights)
        result = StackedCSR(indptr, cols, weights, self.step_count, self.column_count, self.row_length)
        cached = self.__dict__
        if cached.get("schedule") is not None:
            result.__dict__["schedule"] = function(cached["schedule"])
        for name in ("transposed", "transposed_order"):
            if name in cached:
                result.__dict__[name] = cached[name].map_tensors(function)
        return result

    def to(self, device: torch.device | str) -> "StackedCSR":
        moved = self.map_tensors(lambda tensor: tensor.to(device))
        return self if moved.cols is self.cols else moved


def _replace_weights(matrix: StackedCSR, weights: Tensor) -> StackedCSR:
    result = replace(matrix, weights=weights)
    result.__dict__["schedule"] = matrix.schedule
    return result


def sample_walk_tensor(
    adjacency: TensorAdjacency, length: int, count: int, seed: int, starts: range | None = None
) -> Tensor:
    """`count` walks of `length` nodes from each of `starts`, by default every node, as int32 [n, length, count]."""
    starts = range(adjacency.node_count) if starts is None else starts
    return get_backend(adjacency.indptr.device).sample_walks(adjacency, length, count, seed, starts)


def index_walks(walks: Tensor, column_count: int) -> StackedCSR:
    """Matrix i averages the nodes at step i + 1 of `walks` [rows, k, p]. Walks of one node get one step in place."""
    if walks.shape[1] == 1:
        walks = walks.expand(-1, 2, -1)
    return StackedCSR.from_csr(get_backend(walks.device).index_walks(walks.int(), column_count))


def index_transition(adjacency: TensorAdjacency, column_count: int, first_row: int = 0) -> StackedCSR:
    """D^-1 A. A row with no neighbours stays at its own node, which for row j is column `first_row + j`."""
    backend = get_backend(adjacency.indptr.device)
    return StackedCSR.from_csr(backend.index_transition(adjacency, column_count, first_row))


def index_graphs(graph_index: Tensor, graph_count: int) -> StackedCSR:
    """The 0/1 matrix [nodes, graphs] in which node j belongs to graph `graph_index[j]`."""
    node_count, device = graph_index.shape[0], graph_index.device
    indptr = torch.arange(node_count + 1, device=device)
    weights = torch.ones(node_count, dtype=torch.float32, device=device)
    return StackedCSR(indptr, graph_index.int().contiguous(), weights, 1, graph_count, row_length=1)
