"""Arrays with a row for each node, and how batches slice, select and concatenate them on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pathgcn.pipeline.graph.csr import select_rows
from pathgcn.trainer.data.tensors import upload


class Ragged(NamedTuple):
    """Row j has the entries `indptr[j]:indptr[j + 1]`. The offsets stay on the host, which sizes the results."""

    indptr: np.ndarray  # int64, from 0
    cols: Tensor  # int32
    values: Tensor | None  # float32

    @classmethod
    def from_scipy(cls, matrix: sp.csr_array) -> "Ragged":
        cols = torch.from_numpy(matrix.indices.astype(np.int32, copy=False))
        return cls(matrix.indptr.astype(np.int64, copy=False), cols, torch.from_numpy(matrix.data))

    def take_entries(self, indptr: np.ndarray, take: Callable[[Tensor], Tensor]) -> "Ragged":
        return Ragged(indptr, take(self.cols), None if self.values is None else take(self.values))


class NodeRows(NamedTuple):
    """Features are both parts, walks only `dense` and an adjacency only `ragged`."""

    dense: Tensor | None = None
    ragged: Ragged | None = None

    def slice_rows(self, start: int, stop: int) -> "NodeRows":
        ragged = self.ragged
        if ragged is not None:
            first, last = int(ragged.indptr[start]), int(ragged.indptr[stop])
            ragged = ragged.take_entries(ragged.indptr[start : stop + 1] - first, lambda array: array[first:last])
        return NodeRows(None if self.dense is None else self.dense[start:stop], ragged)

    def select_rows(self, nodes: np.ndarray) -> "NodeRows":
        dense, ragged = self
        if dense is not None:
            dense = dense.index_select(0, upload(nodes, dense.device))
        if ragged is not None:
            indptr, entries = select_rows(ragged.indptr, nodes)
            device_entries = upload(entries, ragged.cols.device)
            ragged = ragged.take_entries(indptr, lambda array: array.index_select(0, device_entries))
        return NodeRows(dense, ragged)


def concatenate_rows(parts: Sequence[NodeRows]) -> NodeRows:
    """The result has tensors of its own."""
    dense = [part.dense for part in parts if part.dense is not None]
    raggeds = [part.ragged for part in parts if part.ragged is not None]
    return NodeRows(torch.cat(dense) if dense else None, _concatenate_ragged(raggeds) if raggeds else None)


def _concatenate_ragged(parts: Sequence[Ragged]) -> Ragged:
    """Only the last part may have padding entries."""
    offsets = np.cumsum([0, *(part.indptr[-1] for part in parts[:-1])])
    indptr = np.concatenate([[0], *(part.indptr[1:] + offset for part, offset in zip(parts, offsets, strict=True))])
    values = [part.values for part in parts if part.values is not None]
    return Ragged(indptr, torch.cat([part.cols for part in parts]), torch.cat(values) if values else None)
