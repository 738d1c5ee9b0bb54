"""The path convolution over a rank's part of an index that stays in scratch files, one block for each shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.graph.csr import select_rows
from pathgcn.trainer.data.tensors import upload, upload_nested, wrap_read_only
from pathgcn.trainer.distributed.exchange import BoundaryExchange

_ARRAY_NAMES = ("indptr", "cols", "weights")

type Block = Sequence[StackedCSR]  # The local entries and, with several ranks, the remote ones.


def spill_blocks(directory: Path, blocks: Iterable[Block]) -> list[Block]:
    """Write the blocks to a new directory, and return them memory-mapped."""
    directory.mkdir()
    writer, shapes = StageWriter(directory), []
    for block in blocks:
        shapes.append([(len(index.indptr), len(index.cols), index.step_count, index.column_count) for index in block])
        for index in block:
            for name in _ARRAY_NAMES:
                writer.append(name, getattr(index, name).cpu().numpy())
    if not shapes:
        return []
    sizes = np.concatenate(shapes)
    indptrs, cols, weights = (
        iter(wrap_read_only(writer.read(name)).split(sizes[:, 0 if name == "indptr" else 1].tolist()))
        for name in _ARRAY_NAMES
    )
    return [[StackedCSR(next(indptrs), next(cols), next(weights), *shape[2:]) for shape in block] for block in shapes]


def _select_rows(index: StackedCSR, is_selected: np.ndarray) -> StackedCSR:
    """The same shape, with no entries in the other rows."""
    indptr, segments = index.indptr.numpy(), np.flatnonzero(is_selected.repeat(index.step_count))
    selected_indptr, entries = select_rows(indptr, segments)
    lengths = np.zeros_like(indptr)
    lengths[segments + 1] = np.diff(selected_indptr)
    arrays = lengths.cumsum(), index.cols.numpy()[entries], index.weights.numpy()[entries]
    return StackedCSR.from_arrays(arrays, index.step_count, index.column_count)


@dataclass(frozen=True)
class SpilledPropagator:
    """`blocks[i]` has the rank's rows `block_rows[i]`. With an `exchange`, the methods are collectives."""

    blocks: list[Block]
    block_rows: list[slice]
    is_exact: bool
    exchange: BoundaryExchange | None
    device: torch.device

    def _load_propagator(self, index: StackedCSR) -> Propagator:
        return Propagator(upload_nested(index, self.device), self.is_exact)

    def hop(self, hop: int, kernel: Tensor, own_blocks: list[Tensor], source: Tensor, out: Tensor) -> None:
        """As `Propagator.hop`. `own_blocks` are the inputs of each block's rows, on the host."""
        wait_for_boundary = self.exchange.start_fetch(source) if self.exchange else None
        for rows, block, own in zip(self.block_rows, self.blocks, own_blocks, strict=True):
            self._load_propagator(block[0]).hop(hop, kernel, upload(own, self.device), source, out=out[rows])
        if wait_for_boundary:
            boundary = wait_for_boundary()
            for rows, (_, remote) in zip(self.block_rows, self.blocks, strict=True):
                self._load_propagator(remote).add_hop(hop, kernel, boundary, out[rows])

    def _iterate_selected_blocks(self, is_selected: np.ndarray) -> Iterable[Block]:
        for rows, block in zip(self.block_rows, self.blocks, strict=True):
            yield [_select_rows(index, is_selected[rows]) for index in block]

    def select_rows(self, is_selected: np.ndarray, directory: Path) -> Self:
        """A propagator whose results are valid only in the selected rows."""
        return replace(self, blocks=spill_blocks(directory, self._iterate_selected_blocks(is_selected)))

    def find_sources(self, is_selected: np.ndarray) -> np.ndarray:
        """The mask of this rank's rows that one hop for the selected rows of all ranks reads."""
        is_source = is_selected.copy()
        boundary_marks = torch.zeros(len(self.exchange.boundary_nodes) if self.exchange else 0, 1)
        for local, *remote in self._iterate_selected_blocks(is_selected):
            is_source[local.cols.numpy()] = True
            if remote:
                boundary_marks[remote[0].cols] = 1
        if self.exchange:
            marks = torch.zeros(len(is_source), 1, device=self.device)
            self.exchange.start_return(boundary_marks.to(self.device))(marks)
            is_source |= marks[:, 0].bool().cpu().numpy()
        return is_source
