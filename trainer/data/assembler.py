"""Assemble a subgraph's rows of features, walks or arcs on the device, in the batch's numbering."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import ClassVar

import numpy as np
import torch

from pathgcn.nn.backends.registry import get_backend
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.cache import ShardCache
from pathgcn.trainer.data.landmarks import Landmarks
from pathgcn.trainer.data.padding import round_up_node_count, round_up_to_power_of_two
from pathgcn.trainer.data.rows import NodeRows, Ragged, concatenate_rows
from pathgcn.trainer.data.subgraph import Subgraph
from pathgcn.trainer.data.tensors import upload


class RowSource(ABC):
    """One kind of `NodeRows` in a store."""

    name: Hashable  # Its key in the cache.
    holds_node_numbers: ClassVar[bool]

    @abstractmethod
    def read_shard(self, shard: int) -> NodeRows:
        """On the host."""

    def create_dense_filler(self, like: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """The dense rows of the isolated nodes `start:stop`."""
        return like.new_zeros((stop - start, *like.shape[1:]))


class SubgraphAssembler:
    def __init__(self, store: Store, cache: ShardCache) -> None:
        self.store = store
        self.cache = cache
        self.landmarks: Landmarks | None = None

    def get_landmarks(self, subgraph: Subgraph) -> Landmarks | None:
        if not subgraph.has_cut_edges(self.store):
            return None
        assert self.landmarks, "Loader.prepare_landmarks must run first"
        return self.landmarks

    def count_rows(self, subgraph: Subgraph) -> int:
        """The subgraph's nodes, with any landmarks and padding."""
        landmarks = self.get_landmarks(subgraph)
        count = subgraph.count_nodes(self.store) + (landmarks.row_count if landmarks else 0)
        return round_up_node_count(count) if subgraph.is_padded else count

    def load_cached[T](self, name: Hashable, subgraph: Subgraph, build: Callable[[], T]) -> T:
        """`build()`, kept if the subgraph recurs."""
        if not subgraph.is_recurring(self.store):
            return build()
        return self.cache.load_merged((name, subgraph.shards, subgraph.is_padded), build)

    def load_merged[T](self, name: Hashable, subgraph: Subgraph, merge: Callable[[Subgraph], T]) -> T:
        """`merge` of all the subgraph's shards, which the batches that are taken from them share."""
        whole_shards = Subgraph(subgraph.shards)
        return self.cache.load_in_window(
            name, subgraph.shards, lambda: self.load_cached(name, whole_shards, lambda: merge(whole_shards))
        )

    def load_parts[T](self, name: Hashable, subgraph: Subgraph, read: Callable[[int], T]) -> dict[int, T]:
        """`read` of each of the subgraph's shards. A recurring subgraph is cached whole instead."""

        def load() -> dict[int, T]:
            is_cacheable = not subgraph.is_recurring(self.store)
            values = self.cache.load_shards(name, subgraph.shards, read, is_cacheable)
            return dict(zip(subgraph.shards, values, strict=True))

        return load() if subgraph.ranges is None else self.cache.load_in_window(name, subgraph.shards, load)

    def assemble_rows(self, source: RowSource, subgraph: Subgraph) -> NodeRows:
        """The subgraph's rows, then the landmarks', then padding. Landmarks and padding have no neighbours."""
        node_count, landmarks = subgraph.count_nodes(self.store), self.get_landmarks(subgraph)
        if subgraph.nodes is None:
            shard_rows = self.load_parts(source.name, subgraph, source.read_shard)
            parts = [
                shard_rows[shard].slice_rows(start, stop) for shard, start, stop in subgraph.list_ranges(self.store)
            ]
        else:
            parts = [self._select_graphs(source, subgraph, subgraph.nodes)]
        filled_count = node_count
        if landmarks and not source.holds_node_numbers:
            parts.append(landmarks.features)
            filled_count += landmarks.row_count
        row_count = self.count_rows(subgraph)
        if filled_count < row_count or subgraph.is_padded:
            parts.append(_create_filler(source, parts, filled_count, row_count, subgraph.is_padded))
        if not source.holds_node_numbers or subgraph.nodes is not None or subgraph.is_whole_store(self.store):
            return parts[0] if len(parts) == 1 else concatenate_rows(parts)
        rows = concatenate_rows(parts)
        self._relabel(_get_node_numbers(rows.slice_rows(0, node_count)), subgraph)
        return rows

    def _select_graphs(self, source: RowSource, subgraph: Subgraph, nodes: np.ndarray) -> NodeRows:
        merged = self.load_merged(source.name, subgraph, lambda shards: self.assemble_rows(source, shards))
        rows = merged.select_rows(nodes)
        if source.holds_node_numbers:  # All nodes of a graph move by the same offset.
            offsets = (np.arange(len(nodes)) - nodes).astype(np.int32)
            offsets = offsets[:, None, None] if rows.ragged is None else offsets.repeat(np.diff(rows.ragged.indptr))
            _get_node_numbers(rows).add_(upload(offsets, self.cache.device))
        return rows

    def _relabel(self, node_numbers: torch.Tensor, subgraph: Subgraph) -> None:
        shards, starts, stops = np.array(subgraph.list_ranges(self.store)).T
        batch_stops = np.cumsum(stops - starts)
        store_starts, store_stops = self.store.bounds[shards] + starts, self.store.bounds[shards] + stops
        spans = upload(np.stack([store_starts, store_stops, batch_stops - store_stops]), node_numbers.device)
        shift = self.landmarks.shift if self.landmarks else 0
        backend = get_backend(node_numbers.device)
        backend.relabel_nodes(node_numbers, spans, self.store.node_count, int(batch_stops[-1]), shift)


def _get_node_numbers(rows: NodeRows) -> torch.Tensor:
    node_numbers = rows.dense if rows.ragged is None else rows.ragged.cols
    assert node_numbers is not None
    return node_numbers


def _create_filler(source: RowSource, parts: list[NodeRows], start: int, stop: int, is_padded: bool) -> NodeRows:
    """The isolated nodes `start:stop` that follow `parts`, with any padding entries."""
    dense, ragged = parts[0]
    if dense is not None:
        dense = source.create_dense_filler(dense, start, stop)
    if ragged is not None:
        entry_count = sum(len(part.ragged.cols) for part in parts if part.ragged is not None)
        padding_count = round_up_to_power_of_two(entry_count) - entry_count if is_padded else 0
        values = None if ragged.values is None else ragged.values.new_zeros(padding_count)
        ragged = Ragged(np.zeros(stop - start + 1, np.int64), ragged.cols.new_zeros(padding_count), values)
    return NodeRows(dense, ragged)
