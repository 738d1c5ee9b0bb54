"""Compute a model's embeddings of a store, split over the ranks."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import require_disk
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.partition_loader import PartitionLoader
from pathgcn.trainer.data.subgraph import Shards, Subgraph, split_into_ranges
from pathgcn.trainer.data.tensors import upload
from pathgcn.trainer.distributed.outcomes import run_and_gather
from pathgcn.trainer.distributed.ownership import assign_shards, count_overlaps, get_owned_nodes
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.layerwise import SCRATCH_VERSION, LayerwisePasses, RowSelector
from pathgcn.trainer.inference.workspace import ITEM_BYTES, get_workspace_directory, open_workspace, remove_workspaces
from pathgcn.trainer.memory import InferencePlan
from pathgcn.trainer.tensor_files import compute_weights_digest

_MAX_GROUP_NODES = 1 << 15  # For shards that no arc leaves.


@dataclass(frozen=True)
class InferenceEngine:
    """A `draw` identifies a sample of paths to use in place of the exact operator."""

    loader: Loader
    partition: PartitionLoader | None  # Keeps this rank's part in memory between calls. None reads it in each.
    world: World
    plan: InferencePlan
    scratch_directory: Path
    job_name: str  # Distinguishes this job's scratch files from those of other jobs.

    def require_scratch_space(self, used_bytes: int = 0) -> None:
        """For the ranks of this host, each of which has `used_bytes` from an earlier attempt."""
        if self.plan.mode != "layerwise":
            return
        store, settings, world = self.loader.store, self.loader.settings, self.world
        array_count = 3 if settings.block == "initial" else 2
        index_bytes = 8 * (store.arc_count + 2 * store.node_count)
        size = (array_count * store.node_count * settings.channels * ITEM_BYTES + index_bytes) / world.size
        remedy = "Set --scratch to a directory on a larger disk."
        require_disk({self.scratch_directory: (size - used_bytes) * world.local_size}, remedy)

    def group_shards(self, requested_shards: Sequence[int]) -> list[Shards]:
        """Cover the requested shards with groups that no arc leaves."""
        store = self.loader.store
        if not store.has_no_cut_edges:
            return [tuple(range(store.shard_count))] if requested_shards else []
        shards_per_rank = len(requested_shards) // self.world.size
        size = max(min(self.plan.group_shards, _MAX_GROUP_NODES // int(store.shard_sizes.max()), shards_per_rank), 1)
        return [tuple(requested_shards[start : start + size]) for start in range(0, len(requested_shards), size)]

    @torch.no_grad()
    def embed_subgraph(
        self,
        model: PathGCN,
        subgraph: Subgraph,
        row_count: int,
        rows: np.ndarray | None = None,
        draw: int | None = None,
    ) -> Tensor:
        """In memory, the embeddings of the subgraph's `row_count` nodes or graphs, or of `rows` among them."""
        loader = self.loader
        selection = loader.select_rows(subgraph, np.arange(row_count) if rows is None else rows, row_count)
        inputs = loader.load_inputs(subgraph, selection, "exact" if draw is None else "fresh", [draw or 0])
        embeddings = model.embed(inputs.features, inputs.propagators[0], inputs.membership)
        return embeddings if rows is None else embeddings[selection.output_rows]

    @torch.no_grad()
    def embed_shards(
        self,
        model: PathGCN,
        requested_shards: Sequence[int],
        select_rows: RowSelector | None = None,
        draw: int | None = None,
    ) -> Iterator[tuple[int, Tensor]]:
        """A collective. Yield (shard, embeddings) for this rank's share of the shards, exactly as on the whole graph.

        With `select_rows`, the embeddings are those of the selected rows, and a shard with none is omitted.
        """
        if not requested_shards:
            return
        requested, row_counts = set(requested_shards), self.loader.head.get_row_counts(self.loader.store)

        def select_requested_rows(shard: int) -> np.ndarray:
            if select_rows and shard in requested:
                return select_rows(shard)
            return np.full(row_counts[shard], shard in requested)

        if self.plan.mode == "layerwise":
            yield from self._embed_layerwise(model, select_requested_rows, draw)
            return
        embed = self._embed_partitioned if self.plan.mode == "partitioned" else self._embed_groups
        for shards, embeddings in embed(model, requested_shards, draw):
            for shard, rows in zip(shards, embeddings.split(row_counts[list(shards)].tolist()), strict=True):
                if (is_selected := select_requested_rows(shard)).any():
                    yield shard, rows if is_selected.all() else rows[upload(np.flatnonzero(is_selected), rows.device)]

    def _embed_groups(
        self, model: PathGCN, requested_shards: Sequence[int], draw: int | None
    ) -> Iterator[tuple[Shards, Tensor]]:
        row_counts = self.loader.head.get_row_counts(self.loader.store)
        for shards in self.world.select_local(self.group_shards(requested_shards)):
            yield shards, self.embed_subgraph(model, Subgraph(shards), int(row_counts[list(shards)].sum()), draw=draw)

    def _embed_partitioned(self, model: PathGCN, _: Sequence[int], draw: int | None) -> Iterator[tuple[Shards, Tensor]]:
        """The rows of a shard that several ranks divide are sent to one of them."""
        store, world, partition = (
            self.loader.store,
            self.world,
            self.partition or PartitionLoader(self.loader, self.world),
        )
        shard_bounds = assign_shards(store, world.size)
        owned_nodes = get_owned_nodes(shard_bounds, world.rank)
        with world.synchronize_stop():
            propagator = partition.load_propagator("exact" if draw is None else "fresh", draw or 0)
            embeddings = model.embed(partition.features, propagator)
            if (shard_bounds != partition.bounds).any():
                sent_counts = count_overlaps(shard_bounds, get_owned_nodes(partition.bounds, world.rank))
                embeddings = world.start_all_to_all(
                    embeddings, sent_counts, count_overlaps(partition.bounds, owned_nodes)
                )()
        if owned_nodes:
            yield tuple(shard for shard, _, _ in split_into_ranges(store, owned_nodes)), embeddings

    def _embed_layerwise(
        self, model: PathGCN, select_rows: RowSelector, draw: int | None
    ) -> Iterator[tuple[int, Tensor]]:
        store, settings, world = self.loader.store, self.loader.settings, self.world
        if draw is not None and (settings.walk_length > store.walk_length or settings.walks > store.walk_count):
            raise PathGCNError(
                "Stochastic inference on a graph this large uses stored walks, and the store has too few. Use "
                "--inference deterministic."
            )
        weights_digest = compute_weights_digest(model.state_dict())
        key = compute_digest(SCRATCH_VERSION, self.job_name, weights_digest, store.digest, draw, settings.walks)
        directory = get_workspace_directory(self.scratch_directory, key, world.rank)
        used_bytes = sum(path.stat().st_size for path in directory.rglob("*"))
        run_and_gather(world, functools.partial(self.require_scratch_space, used_bytes))
        nodes = get_owned_nodes(assign_shards(store, world.size), world.rank)
        with open_workspace(directory, nodes, settings.channels, world.device) as workspace:
            passes = LayerwisePasses(model, self.loader, world, workspace, draw, self.plan.tile_bytes)
            yield from passes.embed_shards(select_rows)
        world.barrier()  # If a rank fails before this, all can still resume.
        remove_workspaces(self.scratch_directory, key, world.rank, world.size)
