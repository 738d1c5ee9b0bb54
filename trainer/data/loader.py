"""Assemble batches from a store."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from pathgcn.nn.sparse import index_graphs
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.store.reader import TRAIN, Store
from pathgcn.trainer.data.assembler import SubgraphAssembler
from pathgcn.trainer.data.batch import Batch, BatchSpec, ModelInput
from pathgcn.trainer.data.cache import CacheLimits, ShardCache
from pathgcn.trainer.data.features import FeatureSource
from pathgcn.trainer.data.labels import LabelLoader
from pathgcn.trainer.data.landmarks import compute_landmarks, needs_landmarks
from pathgcn.trainer.data.padding import round_up_to_power_of_two
from pathgcn.trainer.data.paths import PATH_SAMPLERS
from pathgcn.trainer.data.prefetch import prefetch_map
from pathgcn.trainer.data.subgraph import Subgraph
from pathgcn.trainer.data.tensors import upload
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.records import Encoding, ResolvedSettings
from pathgcn.trainer.tasks.heads import HEADS, RowSelection
from pathgcn.trainer.tasks.registry import create_task


class Loader:
    """The loaders of one store, over one cache. They read only the shards that they are asked for.

    With `has_static_shapes`, batches are for a step that is replayed: they are padded to a few shapes, and the step
    builds the transposed indexes that no later batch can reuse.
    """

    def __init__(
        self,
        store: Store,
        encoding: Encoding,
        settings: ResolvedSettings,
        limits: CacheLimits,
        has_static_shapes: bool = False,
    ) -> None:
        self.store = store
        self.settings = settings
        self.task = create_task(encoding)
        self.head = HEADS[encoding.level]
        # A store without labels has no level of its own, but only one of many graphs serves a graph model.
        if store.level != encoding.level and (store.task or self.head.selects_graphs):
            raise PathGCNError(
                f"The model predicts for each {encoding.level}, but {store.directory} is a {store.level} task."
            )
        self._device, self._is_resident = limits.device, limits.is_resident
        self._has_static_shapes = has_static_shapes
        self._assembler = SubgraphAssembler(store, ShardCache(limits))
        self.samplers = {mode: sampler(self._assembler, settings) for mode, sampler in PATH_SAMPLERS.items()}
        self.features = FeatureSource(store, encoding)
        self.labels = LabelLoader(self._assembler, settings.split, self.task)

    def prepare_landmarks(self, world: World) -> None:
        """A collective, which must precede loading a subgraph that has cut edges."""
        if needs_landmarks(self.store, self.settings):
            shards, source = world.select_local(range(self.store.shard_count)), self.features
            features = self._assembler.cache.load_shards(source.name, shards, source.read_shard, is_cacheable=True)
            self._assembler.landmarks = compute_landmarks(
                self.store, self.settings, features, source.input_width, world
            )

    def clear_cache(self) -> None:
        self._assembler.cache.clear()

    def select_rows(self, subgraph: Subgraph, rows: np.ndarray, row_count: int) -> RowSelection:
        """Select `rows` out of the subgraph's `row_count` nodes or graphs."""

        def merge_offsets(shards: Subgraph) -> np.ndarray:
            graph_indices = self._assembler.load_parts("graph_index", shards, self.store.read_graph_index)
            return np.cumsum(np.concatenate([[0], *map(np.bincount, graph_indices.values())]))

        return self.head.select_rows(
            rows, row_count, lambda: self._assembler.load_merged("graph_indptr", subgraph, merge_offsets)
        )

    def load_inputs(self, subgraph: Subgraph, selection: RowSelection, paths: str, draws: Sequence[int]) -> ModelInput:
        """The model's input for the selected rows, with a propagator for each draw of the mode `paths`."""
        assembler, subgraph = self._assembler, replace(subgraph, nodes=selection.nodes)
        propagators = tuple(self.samplers[paths].build_propagator(subgraph, draw) for draw in draws)
        features = assembler.load_cached(
            "inputs", subgraph, lambda: self.features.convert_rows(assembler.assemble_rows(self.features, subgraph))
        )
        if selection.graph_index is None:
            return ModelInput(features, propagators, None)
        graph_index, graph_count = selection.graph_index.astype(np.int32), selection.output_row_count
        if subgraph.is_padded:  # The padding nodes form a graph of their own.
            graph_count = round_up_to_power_of_two(graph_count) + 1
            graph_index = _extend_rows(graph_index, len(features.dense), graph_count - 1)
        return ModelInput(features, propagators, index_graphs(upload(graph_index, self._device), graph_count))

    def load_batches(self, specs: Iterable[BatchSpec]) -> Generator[Batch]:
        """From resident data a batch is a few kernel launches, which another thread would only slow down."""
        if self._is_resident:
            return (self.load_batch(spec) for spec in specs)
        return prefetch_map(self.load_batch, specs)

    def load_batch(self, spec: BatchSpec) -> Batch:
        subgraph = Subgraph(spec.shards, spec.ranges)
        if self._has_static_shapes and (self.head.selects_graphs or not subgraph.is_whole_store(self.store)):
            subgraph = replace(subgraph, is_padded=True)
        if spec.graph_slice:
            selection, rows, labels = self._load_targets(subgraph, spec)
        else:
            selection, rows, labels = self._assembler.load_cached(
                "targets", subgraph, lambda: self._load_targets(subgraph, spec)
            )
        settings, sampler = self.settings, self.samplers[self.settings.paths]
        draws = [sampler.choose_draw(spec, sample) for sample in range(settings.sample_count)]
        inputs = self.load_inputs(subgraph, selection, settings.paths, draws)

        is_recurring = selection.nodes is None and subgraph.is_recurring(self.store)
        if is_recurring or not self._has_static_shapes:
            inputs.features.prepare_backward(has_dropout=settings.input_dropout > 0)
        if (is_recurring and sampler.caches_propagators) or not self._has_static_shapes:
            for propagator in inputs.propagators:
                propagator.prepare_backward()
        return Batch(inputs, rows, labels, spec.seed, selection.output_row_count, spec.labelled_count)

    def _load_targets(self, subgraph: Subgraph, spec: BatchSpec) -> tuple[RowSelection, Tensor, Tensor]:
        """The batch's training rows, and on the device their indexes in the model's output and their labels."""
        labels = self.labels.load_labels(subgraph, is_reused=spec.graph_slice is not None)
        rows = np.flatnonzero(labels.roles == TRAIN)
        if spec.graph_slice:
            seed, start, stride = spec.graph_slice
            rows = np.sort(np.random.default_rng(seed).permutation(rows)[start::stride])
        selection = self.select_rows(subgraph, rows, len(labels.roles))
        output_rows, values = selection.output_rows, labels.values[rows]
        if subgraph.is_padded:
            padded_count = round_up_to_power_of_two(len(rows))
            output_rows = _extend_rows(output_rows, padded_count, 0)
            values = _extend_rows(values, padded_count, self.task.ignored_label)
        return selection, upload(output_rows, self._device), upload(values, self._device)


def _extend_rows(array: np.ndarray, row_count: int, fill_value: float) -> np.ndarray:
    return np.concatenate([array, np.full((row_count - len(array), *array.shape[1:]), fill_value, array.dtype)])
