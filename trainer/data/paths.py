"""A path sampler for each `--paths` mode."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR, TensorAdjacency, index_transition, index_walks, sample_walk_tensor
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.assembler import RowSource, SubgraphAssembler
from pathgcn.trainer.data.batch import BatchSpec
from pathgcn.trainer.data.rows import NodeRows, Ragged
from pathgcn.trainer.data.subgraph import Subgraph
from pathgcn.trainer.data.tensors import upload
from pathgcn.trainer.records import ResolvedSettings


class AdjacencySource(RowSource):
    name = "adjacency"
    holds_node_numbers = True

    def __init__(self, store: Store) -> None:
        self._store = store

    def read_shard(self, shard: int) -> NodeRows:
        adjacency = self._store.read_adjacency(shard)
        _, indices, weights = TensorAdjacency.from_numpy(adjacency)
        return NodeRows(ragged=Ragged(adjacency.indptr, indices, weights))


class WalkSource(RowSource):
    """A set of stored walks, cut to int32 [nodes, length, count]."""

    holds_node_numbers = True

    def __init__(self, store: Store, walk_set: int, length: int, count: int) -> None:
        self.name = ("walks", walk_set)
        self._store, self._walk_set, self._length, self._count = store, walk_set, length, count

    def read_shard(self, shard: int) -> NodeRows:
        walks = self._store.read_walks(shard, self._walk_set)[:, : self._length, : self._count]
        return NodeRows(torch.from_numpy(np.ascontiguousarray(walks)))

    def create_dense_filler(self, like: Tensor, start: int, stop: int) -> Tensor:
        nodes = torch.arange(start, stop, dtype=like.dtype, device=like.device)
        return nodes[:, None, None].expand(-1, *like.shape[1:]).contiguous()


class PathSampler(ABC):
    """A draw is a number that identifies one sample of the paths."""

    caches_propagators = True  # Those of a recurring subgraph.

    def __init__(self, assembler: SubgraphAssembler, settings: ResolvedSettings) -> None:
        self._assembler = assembler
        self._settings = settings

    def choose_draw(self, spec: BatchSpec, sample: int) -> int:
        """The draw for a batch's sample number `sample`."""
        return spec.seed + sample

    @abstractmethod
    def build_propagator(self, subgraph: Subgraph, draw: int) -> Propagator:
        """Over the subgraph's nodes, with any landmarks and padding."""

    def _assemble_adjacency(self, subgraph: Subgraph) -> TensorAdjacency:
        return convert_adjacency(self._assembler.assemble_rows(AdjacencySource(self._assembler.store), subgraph))


def convert_adjacency(rows: NodeRows) -> TensorAdjacency:
    arcs = rows.ragged
    assert arcs is not None
    return TensorAdjacency(upload(arcs.indptr, arcs.cols.device), arcs.cols, arcs.values)


def index_rows(rows: NodeRows, column_count: int, first_row: int) -> StackedCSR:
    """The index of the walks or arcs of consecutive nodes, from the node `first_row`."""
    if rows.dense is not None:
        return index_walks(rows.dense, column_count)
    return index_transition(convert_adjacency(rows), column_count, first_row)


def _build_walk_propagator(walks: Tensor) -> Propagator:
    return Propagator(index_walks(walks, len(walks)), is_exact=False)


class ExactPathSampler(PathSampler):
    """The expectation over all paths, which is the same for every draw."""

    def build_propagator(self, subgraph: Subgraph, draw: int) -> Propagator:
        def build() -> Propagator:
            adjacency = self._assemble_adjacency(subgraph)
            return Propagator(index_transition(adjacency, adjacency.node_count), is_exact=True)

        return self._assembler.load_cached("transition", subgraph, build)


class FreshPathSampler(PathSampler):
    """New walks within the batch. The draw is their seed."""

    caches_propagators = False

    def build_propagator(self, subgraph: Subgraph, draw: int) -> Propagator:
        adjacency = self._assembler.load_cached("arcs", subgraph, lambda: self._assemble_adjacency(subgraph))
        walks = sample_walk_tensor(adjacency, self._settings.walk_length, self._settings.walks, draw)
        return _build_walk_propagator(walks)


class StoredPathSampler(PathSampler):
    """The store's walks. The draw is the walk set."""

    def choose_draw(self, spec: BatchSpec, sample: int) -> int:
        set_count = self._settings.walk_sets
        position = spec.repetition * self._settings.sample_count + sample
        # The second sample advances by one more set in each cycle, so that the pairs of sets vary.
        offset = sample * (position // set_count % max(set_count - 1, 1))
        return (position + offset) % set_count

    def build_propagator(self, subgraph: Subgraph, draw: int) -> Propagator:
        def build() -> Propagator:
            source = WalkSource(self._assembler.store, draw, self._settings.walk_length, self._settings.walks)
            walks = self._assembler.assemble_rows(source, subgraph).dense
            assert walks is not None
            return _build_walk_propagator(walks)

        return self._assembler.load_cached(("walk_index", draw), subgraph, build)


PATH_SAMPLERS: dict[str, type[PathSampler]] = {
    "stored": StoredPathSampler,
    "fresh": FreshPathSampler,
    "exact": ExactPathSampler,
}
