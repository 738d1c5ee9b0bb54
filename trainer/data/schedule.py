"""Which nodes each step trains on. It depends on the seed and the epoch alone, never on the ranks."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pathgcn.pipeline.graph.rng import derive_seed
from pathgcn.pipeline.store.reader import TRAIN, Store, has_label
from pathgcn.trainer.data.batch import BatchSpec, GraphSlice
from pathgcn.trainer.data.subgraph import NodeRange, Subgraph
from pathgcn.trainer.records import ResolvedSettings
from pathgcn.trainer.tasks.heads import HEADS

_MAX_RANGE_NODES = 4096
_MIN_BATCH_RANGES = 8


def split_shard(store: Store, shard: int, batch_nodes: int) -> list[NodeRange]:
    """Ranges of equal size, small enough that a batch mixes several."""
    size = int(store.shard_sizes[shard])
    count = math.ceil(size / min(_MAX_RANGE_NODES, math.ceil(batch_nodes / _MIN_BATCH_RANGES)))
    bounds = (size * index // count for index in range(count + 1))
    return [NodeRange(shard, start, stop) for start, stop in itertools.pairwise(bounds)]


def shuffle_into_subgraphs(
    store: Store, shards: np.ndarray, settings: ResolvedSettings, seed: int | list[int]
) -> Iterator[Subgraph]:
    """Partition `shards` at random into groups of `batch_shards`, and each group into batches of `batch_nodes`."""
    generator = np.random.default_rng(seed)
    for group in np.array_split(generator.permutation(shards), math.ceil(len(shards) / settings.batch_shards)):
        group_shards = tuple(sorted(group.tolist()))
        if not settings.batch_nodes:
            yield Subgraph(group_shards)
            continue
        ranges = [item for shard in group_shards for item in split_shard(store, shard, settings.batch_nodes)]
        batch_count = math.ceil(store.shard_sizes[group].sum() / settings.batch_nodes)
        for indices in np.array_split(generator.permutation(len(ranges)), batch_count):
            yield Subgraph(group_shards, tuple(ranges[index] for index in sorted(indices.tolist())))


class Schedule:
    def __init__(self, store: Store, settings: ResolvedSettings) -> None:
        self._store = store
        self._settings = settings
        self._head = HEADS[store.level]
        self._shard_counts = store.get_labelled_counts(settings.split, TRAIN)
        self._range_counts = dict(self._count_labelled_in_ranges()) if settings.batch_nodes else {}
        # Walks from labelled shards pass through unlabelled ones, unless no arc leaves a shard.
        if store.has_no_cut_edges and settings.batch_shards < store.shard_count:
            self._shards = np.flatnonzero(self._shard_counts)
        else:
            self._shards = np.arange(store.shard_count)

    def _count_labelled_in_ranges(self) -> Iterator[tuple[NodeRange, int]]:
        """The manifest has counts only for whole shards."""
        for shard in np.flatnonzero(self._shard_counts).tolist():
            labels, roles = self._store.read_labels(shard, self._settings.split)
            is_training = has_label(labels) & (roles == TRAIN)
            for node_range in split_shard(self._store, shard, self._settings.batch_nodes):
                yield node_range, int(is_training[node_range.start : node_range.stop].sum())

    def list_steps(self, epoch: int) -> list[list[BatchSpec]]:
        """The epoch's steps, each a list of batches. Batches with no labelled training rows are omitted."""
        step_size = self._settings.step_batches
        batches = list(self._iterate_batches(epoch))
        copies = step_size if len(batches) == 1 else 1  # A single batch is drawn repeatedly to fill the step.
        specs = []
        for index, (subgraph, labelled_count, graph_slice) in enumerate(batches * copies):
            seed, repetition = derive_seed(self._settings.seed, epoch, index, 0) >> 1, epoch * copies + index % copies
            specs.append(BatchSpec(subgraph.shards, labelled_count, seed, repetition, graph_slice, subgraph.ranges))
        return [specs[start : start + step_size] for start in range(0, len(specs), step_size)]

    def _count_labelled(self, subgraph: Subgraph) -> int:
        if subgraph.ranges is None:
            return int(self._shard_counts[list(subgraph.shards)].sum())
        return sum(self._range_counts.get(node_range, 0) for node_range in subgraph.ranges)

    def _iterate_batches(self, epoch: int) -> Iterator[tuple[Subgraph, int, GraphSlice | None]]:
        """Yield each batch's subgraph, number of labelled rows and slice."""
        settings = self._settings
        for subgraph in shuffle_into_subgraphs(self._store, self._shards, settings, [settings.seed, epoch]):
            labelled_count = self._count_labelled(subgraph)
            batch_count = self._head.count_batches(labelled_count, settings)
            if batch_count == 1:
                yield subgraph, labelled_count, None
                continue
            seed = derive_seed(settings.seed, epoch, subgraph.shards[0])
            for start in range(batch_count):
                yield subgraph, len(range(start, labelled_count, batch_count)), GraphSlice(seed, start, batch_count)
