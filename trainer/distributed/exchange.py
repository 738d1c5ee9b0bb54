"""Exchange the rows of boundary nodes: those that a rank's index names and another rank owns."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.sparse import StackedCSR, index_graphs
from pathgcn.trainer.distributed.ownership import get_owned_nodes
from pathgcn.trainer.distributed.world import World


class SplitIndex(NamedTuple):
    """The entries of an index, by the owner of their column."""

    local: StackedCSR  # Its columns are the rank's nodes.
    remote: StackedCSR  # Its columns are the boundary nodes.


class _Routes(NamedTuple):
    sent_rows: Tensor  # The local rows that the other ranks need, in rank order.
    sent_counts: list[int]
    boundary_counts: list[int]


class BoundaryExchange:
    """`indexes` have this rank's rows and a column for each node of the store; `bounds` are from `ownership.py`.

    Creating it and `split_index` need no other rank, so a loader's thread may do both. The rest are collectives.
    """

    def __init__(self, world: World, bounds: np.ndarray, indexes: Iterable[StackedCSR]) -> None:
        self._world = world
        self._bounds = bounds
        self._nodes = get_owned_nodes(bounds, world.rank)
        is_boundary = torch.zeros(int(bounds[-1]), dtype=torch.bool, device=world.device)
        for index in indexes:
            is_boundary[index.cols.to(world.device)] = True
        is_boundary[self._nodes.start : self._nodes.stop] = False
        self.boundary_nodes = is_boundary.nonzero()[:, 0].int()

    def split_index(self, index: StackedCSR) -> SplitIndex:
        nodes = self._nodes
        is_local = (index.cols >= nodes.start) & (index.cols < nodes.stop)
        local, remote = index.select_entries(is_local), index.select_entries(~is_local)
        remote_columns = torch.searchsorted(self.boundary_nodes, remote.cols, out_int32=True)
        return SplitIndex(
            replace(local, cols=local.cols.sub_(nodes.start), column_count=len(nodes)),
            replace(remote, cols=remote_columns, column_count=len(self.boundary_nodes)),
        )

    @cached_property
    def _routes(self) -> _Routes:
        world, ones = self._world, [1] * self._world.size
        bounds = torch.as_tensor(self._bounds, dtype=torch.int32, device=world.device)
        counts = torch.searchsorted(self.boundary_nodes, bounds).diff()
        boundary_counts, sent_counts = counts.tolist(), world.start_all_to_all(counts, ones, ones)().tolist()
        sent_nodes = world.start_all_to_all(self.boundary_nodes, boundary_counts, sent_counts)()
        return _Routes(sent_nodes - self._nodes.start, sent_counts, boundary_counts)

    def count_sent_rows(self) -> int:
        return len(self._routes.sent_rows)

    def start_fetch(self, rows: Tensor) -> Callable[[], Tensor]:
        """Send the rows that the other ranks need. The returned function waits for the boundary nodes' rows."""
        sent_rows, sent_counts, boundary_counts = self._routes
        return self._world.start_all_to_all(rows.index_select(0, sent_rows), sent_counts, boundary_counts)

    def start_return(self, boundary_rows: Tensor) -> Callable[[Tensor], None]:
        """The transpose of `start_fetch`. The returned function adds the other ranks' rows to its argument."""
        _, sent_counts, boundary_counts = self._routes
        wait_for_rows = self._world.start_all_to_all(boundary_rows, boundary_counts, sent_counts)

        def add_returned_rows(out: Tensor) -> None:
            get_backend(out.device).gather(self._sum_index.scheduled, None, None, out, wait_for_rows(), None, 0.0, out)

        return add_returned_rows

    @cached_property
    def _sum_index(self) -> StackedCSR:
        """Sums the returned rows of each node in rank order, so that the result is reproducible."""
        return index_graphs(self._routes.sent_rows, len(self._nodes)).transposed
