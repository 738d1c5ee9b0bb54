"""Which nodes of a store a batch or an evaluation pass takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.store.reader import Store

type Shards = tuple[int, ...]  # In ascending order.


class NodeRange(NamedTuple):
    """The rows `start:stop` of a shard."""

    shard: int
    start: int
    stop: int


def split_into_ranges(store: Store, nodes: range) -> list[NodeRange]:
    """The parts of shards that hold `nodes`."""
    clipped = np.clip(store.bounds, nodes.start, nodes.stop)
    return [
        NodeRange(shard, int(clipped[shard] - store.bounds[shard]), int(clipped[shard + 1] - store.bounds[shard]))
        for shard in np.flatnonzero(np.diff(clipped)).tolist()
    ]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """All nodes of `shards`, or some `ranges` of them, or the `nodes` that make up some of their graphs."""

    shards: Shards
    ranges: tuple[NodeRange, ...] | None = None  # In ascending order.
    nodes: np.ndarray | None = None  # Numbered from 0 over the shards.
    is_padded: bool = False  # Whether its arrays are extended to sizes that other batches share.

    @property
    def is_partial(self) -> bool:
        """Whether it takes only some of its shards' nodes, so that the next batch may need the same shards."""
        return self.ranges is not None or self.nodes is not None

    def list_ranges(self, store: Store) -> tuple[NodeRange, ...]:
        return self.ranges or tuple(NodeRange(shard, 0, int(store.shard_sizes[shard])) for shard in self.shards)

    def count_nodes(self, store: Store) -> int:
        """Without landmarks and padding."""
        if self.nodes is not None:
            return len(self.nodes)
        return sum(stop - start for _, start, stop in self.list_ranges(store))

    def is_whole_store(self, store: Store) -> bool:
        return len(self.shards) == store.shard_count and not self.is_partial

    def is_recurring(self, store: Store) -> bool:
        """Whether every epoch has a batch of exactly these nodes."""
        return self.is_whole_store(store) or (len(self.shards) == 1 and store.has_no_cut_edges and not self.is_partial)

    def has_cut_edges(self, store: Store) -> bool:
        """Whether an arc can lead to a node outside it."""
        return self.ranges is not None or not (store.has_no_cut_edges or len(self.shards) == store.shard_count)
