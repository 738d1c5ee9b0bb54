"""Load this rank's part of the whole graph."""

from collections.abc import Generator, Iterable
from functools import cached_property

import numpy as np
from torch import Tensor

from pathgcn.nn.model import Features
from pathgcn.nn.sparse import StackedCSR, TensorAdjacency, sample_walk_tensor
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.trainer.data.assembler import RowSource
from pathgcn.trainer.data.batch import Batch, BatchSpec, ModelInput
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.paths import AdjacencySource, WalkSource, convert_adjacency, index_rows
from pathgcn.trainer.data.prefetch import prefetch_map
from pathgcn.trainer.data.rows import NodeRows, concatenate_rows
from pathgcn.trainer.data.subgraph import split_into_ranges
from pathgcn.trainer.data.tensors import upload, upload_nested
from pathgcn.trainer.distributed.exchange import BoundaryExchange
from pathgcn.trainer.distributed.ownership import assign_nodes, get_owned_nodes
from pathgcn.trainer.distributed.propagator import PartitionedPropagator
from pathgcn.trainer.distributed.world import World


class PartitionLoader:
    """Keeps this rank's features on the device, and the indexes of the first `cached_walk_sets` sets of walks.

    An index's first use is a collective, so every rank must keep the same ones.
    """

    def __init__(self, loader: Loader, world: World, cached_walk_sets: int = 0) -> None:
        self._loader = loader
        self._store = loader.store
        self._world = world
        self._cached_walk_sets = cached_walk_sets
        self._propagators: dict[tuple[str, int], PartitionedPropagator] = {}
        self.bounds = assign_nodes(self._store, world.size)
        self._nodes = get_owned_nodes(self.bounds, world.rank)

    def _read_rows(self, source: RowSource, nodes: range) -> NodeRows:
        parts = [
            upload_nested(source.read_shard(shard).slice_rows(*rows), self._world.device)
            for shard, *rows in split_into_ranges(self._store, nodes)
        ]
        return concatenate_rows(parts)

    @cached_property
    def features(self) -> Features:
        """The first use is a collective."""
        source, world = self._loader.features, self._world
        features = source.convert_rows(self._read_rows(source, self._nodes))
        entry_counts = world.all_gather(len(features.sparse.cols) if features.sparse else 0)
        return features._replace(first_row=self._nodes.start, first_entry=sum(entry_counts[: world.rank]))

    @cached_property
    def _whole_adjacency(self) -> TensorAdjacency:
        """A fresh walk can reach any node."""
        return convert_adjacency(self._read_rows(AdjacencySource(self._store), range(self._store.node_count)))

    def _build_index(self, paths: str, draw: int) -> StackedCSR:
        store, settings, nodes = self._store, self._loader.settings, self._nodes
        length, count = settings.walk_length, settings.walks
        if paths == "fresh":
            rows = NodeRows(sample_walk_tensor(self._whole_adjacency, length, count, draw, nodes))
        else:
            source = AdjacencySource(store) if paths == "exact" else WalkSource(store, draw, length, count)
            rows = self._read_rows(source, nodes)
        return index_rows(rows, store.node_count, nodes.start)

    def load_propagator(self, paths: str, draw: int = 0) -> PartitionedPropagator:
        """`paths` and `draw` are as in `paths.py`."""
        key = paths, 0 if paths == "exact" else draw
        if key in self._propagators:
            return self._propagators[key]
        index = self._build_index(paths, draw)
        exchange = BoundaryExchange(self._world, self.bounds, [index])
        local, remote = exchange.split_index(index)
        propagator = PartitionedPropagator(local, paths == "exact", remote, exchange)
        if paths == "exact" or (paths == "stored" and draw < self._cached_walk_sets):
            self._propagators[key] = propagator
        return propagator

    def _load_targets(self) -> tuple[Tensor, Tensor]:
        """This rank's training rows and their labels."""
        values, roles = self._loader.labels.read_ranges(split_into_ranges(self._store, self._nodes))
        rows = np.flatnonzero(roles == TRAIN)
        return upload(rows, self._world.device), upload(values[rows], self._world.device)

    def load_batches(self, specs: Iterable[BatchSpec]) -> Generator[Batch]:
        """A collective. Each spec must be of the whole graph."""
        settings, features, node_count = self._loader.settings, self.features, len(self._nodes)
        sampler, (rows, labels) = self._loader.samplers[settings.paths], self._load_targets()
        features.prepare_backward(has_dropout=settings.input_dropout > 0)

        def load_batch(spec: BatchSpec) -> Batch:
            draws = [sampler.choose_draw(spec, sample) for sample in range(settings.sample_count)]
            propagators = tuple(self.load_propagator(settings.paths, draw) for draw in draws)
            for propagator in propagators:
                propagator.prepare_backward()
            labelled_share = spec.labelled_count * node_count / self._store.node_count
            return Batch(ModelInput(features, propagators, None), rows, labels, spec.seed, node_count, labelled_share)

        return prefetch_map(load_batch, specs)
