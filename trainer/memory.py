"""Estimate what one rank holds in memory, and size its batches and cache to fit.

On a GPU, batches and evaluation take the GPU's memory, and --memory bounds only what is read and cached on the host.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import count_usable_cores, format_size
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.cache import CacheLimits
from pathgcn.trainer.data.input_width import estimate_input_widths
from pathgcn.trainer.data.landmarks import LANDMARK_RATIO, needs_landmarks
from pathgcn.trainer.distributed.ownership import assign_nodes, assign_shards, estimate_boundary_nodes
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.model import DTYPES
from pathgcn.trainer.records import ResolvedSettings
from pathgcn.trainer.tasks.heads import HEADS

_PROCESS_BYTES = 500 << 20  # Python, torch, Numba and Zarr.
_CACHE_FRACTION = 0.15
_BATCH_FRACTION = 0.7  # The remainder covers allocator overhead.
_GPU_CACHE_FRACTION = 0.35
_GPU_BATCH_FRACTION = 0.5
_GPU_REPLAY_FRACTION = 0.05
_MAX_READERS = 16
_TENSORS_PER_LAYER = 2
# Of a boundary node's memory, relative to an owned node's. Only its inputs to the path convolutions are held.
_BOUNDARY_TRAINING_COST, _BOUNDARY_INFERENCE_COST = 0.4, 0.25

# The batch size is a statistical choice, which memory only caps. Up to this size the whole graph is the best batch.
MAX_WHOLE_GRAPH_NODES = 1 << 18
_EPOCH_BATCHES = 40
_MAX_BATCH_NODES = 1 << 16
_MIN_BATCH_SHARDS = 4  # With larger shards, a batch is made of ranges of them.


class InferencePlan(NamedTuple):
    """How a store is evaluated exactly.

    - `groups`: each rank takes whole groups of up to `group_shards` shards that no arc leaves.
    - `partitioned`: each rank holds its part of the graph in memory.
    - `layerwise`: each rank keeps its part in scratch files, and `tile_bytes` of it in memory.
    """

    mode: Literal["groups", "partitioned", "layerwise"]
    max_node_count: float  # That one rank can embed in memory.
    group_shards: int = 1
    tile_bytes: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    """Apart from the cache's limits, every rank computes the same plan."""

    store: Store
    settings: ResolvedSettings
    world: World
    host_bytes: int  # Shared by the ranks of one host.

    @property
    def fixed_bytes(self) -> int:
        """The process, and the weights with their gradients, moments, average, best copy and a checkpoint."""
        store, channels = self.store, self.settings.channels
        input_width = sum(estimate_input_widths(store))
        parameter_count = channels * (input_width + self.settings.layers * channels + len(store.classes))
        return int(_PROCESS_BYTES + 48 * parameter_count)

    @property
    def _free_bytes(self) -> int:
        return self.host_bytes // self.world.local_size - self.fixed_bytes

    @property
    def _gpu_bytes(self) -> int | None:
        """The GPU's memory without the weights, or None on the CPU."""
        return None if self.world.gpu_bytes is None else self.world.gpu_bytes - self.fixed_bytes

    @property
    def _batch_bytes(self) -> float:
        if self._gpu_bytes is None:
            return self._free_bytes * _BATCH_FRACTION
        return self._gpu_bytes * _GPU_BATCH_FRACTION

    @property
    def _cache_bytes(self) -> int:
        """On the device that trains."""
        if self._gpu_bytes is None:
            return int(max(self._free_bytes, 0) * _CACHE_FRACTION)
        return int(max(self._gpu_bytes, 0) * _GPU_CACHE_FRACTION)

    def get_cache_limits(self, cache_count: int = 1) -> CacheLimits:
        """The limits of each of `cache_count` caches."""
        store, device = self.store, self.world.device
        if self._gpu_bytes is None:
            return CacheLimits(self._cache_bytes // cache_count)
        host_bytes = max(self._free_bytes, 0) // 2  # The other half is for the shards that are being read.
        stored_walk_bytes = 4 * store.walk_length * store.walk_count
        read_bytes = 3 * store.shard_sizes.max() * max(self._data_bytes_per_node, stored_walk_bytes)
        reader_count = min(host_bytes // read_bytes, count_usable_cores() // self.world.local_size, _MAX_READERS)
        # Other processes may share the GPU.
        unused_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        device_bytes = int(min(self._cache_bytes, unused_bytes * _GPU_CACHE_FRACTION)) // cache_count
        set_count = self.settings.walk_sets if self.settings.paths == "stored" else 1
        data_bytes = store.node_count * (self._input_bytes_per_node + 3 * set_count * self._path_bytes_per_node)
        is_resident = data_bytes <= device_bytes
        return CacheLimits(host_bytes // cache_count, device, device_bytes, is_resident, max(int(reader_count), 1))

    def get_replay_bytes(self, recompute: bool) -> int | None:
        """The memory for the inputs of CUDA graphs, or None on the CPU and for a part of a graph.

        It is 0 for a large batch: a graph would keep its activations' memory, and its kernels hide the launch costs.
        """
        if self._gpu_bytes is None or self.is_partitioned:
            return None
        if 4 * self._estimate_batch_nodes() > self._compute_max_training_nodes(recompute):
            return 0
        return int(self._gpu_bytes * _GPU_REPLAY_FRACTION)

    @property
    def _path_bytes_per_node(self) -> float:
        """Of one set of walks, or of the arcs."""
        settings = self.settings
        return 4 * settings.walk_length * settings.walks if settings.paths == "stored" else 8 * self._arcs_per_node

    @property
    def _data_bytes_per_node(self) -> float:
        """What a batch reads from its shards."""
        return self._input_bytes_per_node + self.settings.sample_count * self._path_bytes_per_node

    @property
    def _arcs_per_node(self) -> float:
        return self.store.arc_count / self.store.node_count + 1

    @property
    def _input_bytes_per_node(self) -> float:
        store = self.store
        sparse_bytes = 12 * int(store.get_counts("features", "entries").sum())
        return 4 * estimate_input_widths(store).dense + sparse_bytes / store.node_count

    @property
    def _output_bytes_per_node(self) -> int:
        return 16 * len(self.store.classes)

    def estimate_inference_bytes_per_node(self) -> float:
        activations = 28 * self.settings.channels
        return activations + 3 * self._input_bytes_per_node + 28 * self._arcs_per_node + self._output_bytes_per_node

    def estimate_training_bytes_per_node(self, recompute: bool) -> float:
        settings = self.settings
        if recompute:
            segment_layers = math.isqrt(settings.layers // 2) or 1
            saved_tensors = _TENSORS_PER_LAYER * segment_layers + settings.layers / segment_layers
        else:
            saved_tensors = _TENSORS_PER_LAYER * settings.layers
        activations = (saved_tensors + 6) * settings.channels * DTYPES[settings.precision].itemsize
        # Three batches exist at once: one in use, one queued and one being built.
        paths = 0 if settings.paths == "exact" else 56 * (settings.walk_length - 1) * settings.walks
        arcs = 0 if settings.paths == "stored" else 56 * self._arcs_per_node
        sample_bytes = activations + self._output_bytes_per_node + paths
        return settings.sample_count * sample_bytes + 5 * self._input_bytes_per_node + arcs

    def _compute_max_training_nodes(self, recompute: bool) -> float:
        return self._batch_bytes / self.estimate_training_bytes_per_node(recompute)

    @property
    def is_partitioned(self) -> bool:
        """Whether training divides the graph among several ranks."""
        return self.settings.parallel == "graph" and self.world.size > 1

    def _estimate_part_nodes(self, part: str, boundary_cost: float) -> float:
        """The largest rank's nodes, with each of its boundary nodes counted as `boundary_cost` of one."""
        bounds = assign_nodes(self.store, self.world.size)
        return float((np.diff(bounds) + boundary_cost * estimate_boundary_nodes(self.store, bounds, part)).max())

    def count_cached_walk_sets(self) -> int:
        """The sets of stored walks whose indexes a rank keeps for its part of the graph."""
        index_bytes_per_node = 4 * self._path_bytes_per_node + 40 * self.settings.walk_length
        return int(self._cache_bytes / (index_bytes_per_node * self.store.node_count / self.world.size))

    def can_train_whole_graph(self) -> bool:
        """Whether the default is a single batch of the whole graph, for these settings' `parallel`."""
        node_count = self._estimate_partitioned_nodes() if self.is_partitioned else self.store.node_count
        is_small = HEADS[self.store.level].selects_graphs or self.store.node_count <= MAX_WHOLE_GRAPH_NODES
        return is_small and node_count <= self._compute_max_training_nodes(recompute=True)

    def _estimate_partitioned_nodes(self) -> int:
        """The size of a batch that takes as much memory as a rank's part of the graph."""
        paths, bytes_per_node = self.settings.paths, self.estimate_training_bytes_per_node(recompute=True)
        node_count = self._estimate_part_nodes("graph" if paths == "exact" else "walks-0", _BOUNDARY_TRAINING_COST)
        adjacency_bytes = 8 * self._arcs_per_node * self.store.node_count if paths == "fresh" else 0
        return int(node_count + adjacency_bytes / bytes_per_node)

    def choose_batch_size(self, requested_nodes: int | None) -> tuple[int, int]:
        """The settings `batch_shards` and `batch_nodes`."""
        store = self.store
        if requested_nodes:
            return self._choose_window_shards(requested_nodes), requested_nodes
        selects_graphs = HEADS[store.level].selects_graphs
        if store.graph_count > 1 and not selects_graphs:
            return 1, 0
        if self.can_train_whole_graph():
            return store.shard_count, 0
        is_small = selects_graphs or store.node_count <= MAX_WHOLE_GRAPH_NODES
        node_count = min(
            self._compute_max_training_nodes(recompute=False) / (1 + LANDMARK_RATIO), MAX_WHOLE_GRAPH_NODES
        )
        if not is_small:
            node_count = min(node_count, store.node_count / _EPOCH_BATCHES, _MAX_BATCH_NODES)
        shard_count = int(node_count // store.shard_sizes.max())
        if is_small or requested_nodes == 0 or shard_count >= _MIN_BATCH_SHARDS or node_count < 1:
            return max(shard_count, 1), 0
        return self._choose_window_shards(int(node_count)), int(node_count)

    def _choose_window_shards(self, batch_nodes: int) -> int:
        """How many shards batches of ranges are drawn from at a time: as many as the cache's size."""
        largest_shard = int(self.store.shard_sizes.max())
        count = max(
            self._cache_bytes / self._data_bytes_per_node // largest_shard, math.ceil(batch_nodes / largest_shard)
        )
        return min(int(count), self.store.shard_count)

    def _estimate_batch_nodes(self) -> int:
        if self.is_partitioned:
            return self._estimate_partitioned_nodes()
        store, settings = self.store, self.settings
        node_count = int(sum(sorted(store.shard_sizes)[-settings.batch_shards :]))
        node_count = min(node_count, settings.batch_nodes or node_count)
        if needs_landmarks(store, settings):
            node_count = int(node_count * (1 + LANDMARK_RATIO))
        return HEADS[store.level].estimate_batch_nodes(node_count, store, settings)

    def choose_recompute(self, requested: bool | None) -> bool:
        """Whether to recompute activations in the backward pass. Raises if a batch then does not fit."""
        node_count = self._estimate_batch_nodes()
        recompute = node_count > self._compute_max_training_nodes(recompute=False) if requested is None else requested
        if node_count > self._compute_max_training_nodes(recompute):
            batch_bytes = node_count * self.estimate_training_bytes_per_node(recompute)
            raise self._create_memory_error(batch_bytes, self._suggest_smaller_batches())
        return recompute

    def _suggest_smaller_batches(self) -> str:
        if self.settings.parallel == "graph":
            return "spread the graph over more ranks or use --parallel data"
        if self.settings.batch_shards > 1:
            return "lower --batch-nodes or --batch-shards"
        return "lower --batch-nodes or preprocess with a lower --shard-nodes"

    def plan_inference(self) -> InferencePlan:
        store, rank_count = self.store, self.world.size
        bytes_per_node = self.estimate_inference_bytes_per_node()
        max_nodes, largest_shard = self._batch_bytes / bytes_per_node, int(store.shard_sizes.max())
        has_enough_groups = store.has_no_cut_edges and store.shard_count >= rank_count and largest_shard <= max_nodes
        is_divisible = 1 < rank_count <= store.node_count and not HEADS[store.level].selects_graphs
        part_nodes = self._estimate_part_nodes("graph", _BOUNDARY_INFERENCE_COST)
        if is_divisible and not has_enough_groups and part_nodes <= max_nodes:
            return InferencePlan("partitioned", max_nodes)
        if store.node_count <= max_nodes:
            return InferencePlan("groups", max_nodes, store.shard_count)
        if max_nodes < largest_shard:
            raise self._create_memory_error(largest_shard * bytes_per_node, "preprocess with a lower --shard-nodes")
        if store.has_no_cut_edges:
            return InferencePlan("groups", max_nodes, int(max_nodes // largest_shard))
        # A tile has at least one channel, in two buffers and in the exchange.
        bounds = assign_shards(store, rank_count)
        min_tile_bytes = (8 * np.diff(bounds) + 16 * estimate_boundary_nodes(store, bounds, "graph")).max()
        if min_tile_bytes > self._batch_bytes:
            raise self._create_memory_error(min_tile_bytes, "use more hosts")
        return InferencePlan("layerwise", max_nodes, tile_bytes=int(self._batch_bytes - largest_shard * bytes_per_node))

    def _create_memory_error(self, batch_bytes: float, remedy: str) -> PathGCNError:
        if self._gpu_bytes is not None:
            return PathGCNError(
                f"This job needs about {format_size(self.fixed_bytes + batch_bytes / _GPU_BATCH_FRACTION)} on each "
                f"GPU, and the smallest has {format_size(self.fixed_bytes + self._gpu_bytes)}. Lower --channels or "
                f"--layers, or {remedy}."
            )
        required_bytes = (self.fixed_bytes + batch_bytes / _BATCH_FRACTION) * self.world.local_size
        return PathGCNError(
            f"This job needs about {format_size(required_bytes)} for {self.world.local_size} rank(s), and --memory is "
            f"{format_size(self.host_bytes)}. Raise --memory, lower --workers, --channels or --layers, or {remedy}."
        )
