"""The stages from a staged source to the parts of a store.

A part's directory is named after everything that determines its content. A stage runs only when a shard that needs it
is missing or corrupt, so one code path builds, resumes, repairs and extends a store.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import BASE_BYTES
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.scratch import StageOutput, StageWriter, load_into_page_cache
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.storage import Directory, compute_digest
from pathgcn.pipeline.graph.partition import (
    MAX_COARSE_ARCS,
    METIS_BYTES_PER_ARC,
    compute_coarse_limit,
    compute_metis_limit,
)
from pathgcn.pipeline.sources.edge_attributes import ATTRIBUTE_FILE
from pathgcn.pipeline.sources.id_index import write_index
from pathgcn.pipeline.sources.schema import StagedSource, create_feature_column
from pathgcn.pipeline.sources.unknown_nodes import UnknownNodeError
from pathgcn.pipeline.stages import edge_aggregates, edge_sort, generated_features, shard_tasks
from pathgcn.pipeline.stages.adjacency import concatenate_buckets, concatenate_shards
from pathgcn.pipeline.stages.partition import assign_graphs, assign_nodes
from pathgcn.pipeline.stages.runner import StageRunner
from pathgcn.pipeline.store.manifest import (
    FeatureColumn,
    FeatureSchema,
    LabelSchema,
    Part,
    ResolvedSettings,
    ShardEntry,
)
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.pipeline.store.shard import Shard, get_shard_directory, open_shard
from pathgcn.pipeline.store.writer import find_valid_entry, format_part_directory_name, run_shard_task


def _write_training_index(writer: StageWriter, nodes: StageOutput) -> None:
    is_training = nodes["y_roles"][nodes["rows"], 0] == TRAIN
    write_index(writer, nodes["id_keys"][is_training], nodes["rows"][is_training])


def _format_directory_name(kind: str, graph_key: str, key: Any, metadata: dict[str, Any]) -> str:
    return format_part_directory_name(kind, compute_digest(graph_key, key, metadata))


@dataclass(kw_only=True)
class LayoutBuilder:
    """Builds the whole graph or, with `is_subgraph`, the training nodes and the edges among them."""

    output_directory: Directory
    runner: StageRunner
    settings: PreprocessSettings
    nodes: StageOutput  # The arrays of the staged source.
    source: StagedSource
    edge_digest: str
    shard_nodes: int
    memory: int
    published_parts: dict[str, Part]  # The parts of the current manifest, by directory name.
    kept_parts: dict[str, Part]  # By kind, the published parts that are only repaired, however the source reads now.
    is_subgraph: bool

    def build_parts(self, resolved: ResolvedSettings) -> dict[str, Part]:
        parts = {"graph": self.graph, "features": self._build_features(), "labels": self._build_labels()}
        for walk_set in range(resolved.walk_sets):
            parts[f"walks-{walk_set}"] = self._build_walks(resolved.walk_length, resolved.walks, walk_set)
        self.runner.remove_stages("link")
        return parts

    @cached_property
    def _id_index(self) -> StageOutput:
        return self.runner.run_stage("subgraph", _write_training_index, self.nodes) if self.is_subgraph else self.nodes

    def _sort_edges(self) -> list[StageOutput]:
        """The buckets of adjacency rows, in order."""
        if buckets := self.runner.try_load_stages("sort"):
            return buckets
        node_count = len(self._id_index["id_keys"])
        drops_unknown_ends = self.is_subgraph or self.settings.unknown_nodes == "drop"
        arguments = [
            (piece, self.nodes, self._id_index, self.settings.directed, drops_unknown_ends)
            for piece in self.source.edges
        ]
        try:
            pieces = self.runner.run_stages("read", edge_sort.scatter_piece, arguments)
        except UnknownNodeError:
            [error] = self.runner.run_tasks("count", edge_sort.create_counted_error, [(self.source.edges, self.nodes)])
            raise error from None
        bounds = edge_sort.plan_buckets(pieces, node_count)
        calls = [(pieces, *span, node_count) for span in bounds]
        task_bytes = edge_sort.estimate_bucket_bytes(pieces, bounds, node_count)
        return self.runner.run_stages("sort", edge_sort.sort_bucket, calls, task_bytes=task_bytes)

    @cached_property
    def _adjacency(self) -> StageOutput:
        """Rows and neighbours are positions in the id index."""
        if not (outputs := self.runner.try_load_stages("join")):
            buckets = self._sort_edges()
            self.runner.remove_stages("read")
            outputs = [self.runner.run_stage("join", concatenate_buckets, buckets)]
        self.runner.remove_stages("sort")
        return outputs[0]

    @property
    def _metis_limit(self) -> int:
        return compute_metis_limit(self.settings.partitioner, self.memory)

    @cached_property
    def _coarse_limit(self) -> int:
        """A published graph keeps its limit, which in earlier releases did not depend on the memory."""
        unlimited_name = _format_directory_name("graph", self._compute_graph_key(MAX_COARSE_ARCS), None, {})
        if self.kept_parts or unlimited_name in self.published_parts:
            return MAX_COARSE_ARCS
        return compute_coarse_limit(self.memory - BASE_BYTES, len(self._id_index["id_keys"]))

    @cached_property
    def _partition(self) -> StageOutput:
        name = f"partition-{self._coarse_limit}"
        if outputs := self.runner.try_load_stages(name):
            return outputs[0]
        seed = self.settings.seed
        if "graph" in self.nodes:
            shuffle = self.source.labels.level == "graph"
            return self.runner.run_stage(name, assign_graphs, self.nodes, self.shard_nodes, shuffle, seed)
        metis_bytes = BASE_BYTES + len(self._adjacency["indices"]) * METIS_BYTES_PER_ARC
        if self.settings.partitioner == "metis" and metis_bytes > self.memory:
            raise PathGCNError(
                f"METIS needs about {format_size(metis_bytes)} here. Raise --memory or use --partitioner auto."
            )
        return self.runner.run_stage(
            name, assign_nodes, self._adjacency, self.shard_nodes, self._metis_limit, self._coarse_limit, seed
        )

    def _compute_graph_key(self, coarse_limit: int) -> str:
        """A digest of everything that determines the `graph` part."""
        settings = self.settings
        node_key = [
            self._id_index.compute_digest("id_keys"),
            self.nodes.compute_digest("graph"),
            self.source.labels.level,
        ]
        column_key = [settings.source_column, settings.target_column, settings.weight_column, settings.header]
        if settings.comments is not None or settings.edge_layout:
            column_key += [settings.comments, settings.edge_layout]
        if settings.graph_column:
            column_key.append(settings.graph_column)
        partition_key = [self.shard_nodes, self._metis_limit, settings.seed]
        if coarse_limit < MAX_COARSE_ARCS:
            partition_key.append(coarse_limit)
        return compute_digest(
            node_key, self.edge_digest, column_key, settings.directed, partition_key, self.is_subgraph
        )

    @cached_property
    def graph(self) -> Part:
        def get_arguments(index: int) -> tuple[Any, ...]:
            low, high = self._partition.result[index : index + 2]
            return self.nodes, self._id_index, self._adjacency, self._partition, low, high

        published = self.published_parts.get(self._get_directory_name("graph", None, {}))
        shard_count = len(published.shards) if published else len(self._partition.result) - 1
        part = self._build_part("graph", None, shard_tasks.write_graph_shard, get_arguments, shard_count=shard_count)
        self.runner.remove_stages("join")
        return part

    def _estimate_graph_task_bytes(self) -> int:
        """From the shard with the most arcs: shards are balanced by nodes, so one may hold many hubs."""
        indptr, order = self._adjacency["indptr"], self._partition["order"]
        shard_rows = (order[low:high] for low, high in pairwise(self._partition.result))
        arc_count = max(int((indptr[1:][rows] - indptr[rows]).sum()) for rows in shard_rows)
        return arc_count * shard_tasks.GRAPH_BYTES_PER_ARC * (2 if "weights" in self._adjacency else 1)

    @cached_property
    def _shard_spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.graph.get_counts("nodes"), initial=0)))

    def _open_graph_shard(self, index: int) -> Shard:
        return open_shard(self.output_directory, self.graph, index)

    def _open_graph_shards(self) -> list[Shard]:
        return [self._open_graph_shard(index) for index in range(len(self.graph.shards))]

    @cached_property
    def _renumbered_adjacency(self) -> StageOutput:
        """The adjacency in the store's numbering."""
        return self.runner.run_stage("link", concatenate_shards, self._open_graph_shards())

    @cached_property
    def _smoothed_positions(self) -> StageOutput:
        runner, seed = self.runner, generated_features.derive_position_seed(self.settings.seed)

        def compute_hop(hop: int) -> StageOutput:
            """Resumes from the last hop whose files exist. At most two copies of the matrix are on disk at a time."""
            name, joined_name = f"embed-{hop}", f"embed-{hop}-joined"
            if not (joined := runner.try_load_stages(joined_name)):
                if not (outputs := runner.try_load_stages(name)):
                    previous = compute_hop(hop - 1) if hop else None
                    arguments = [(self._renumbered_adjacency, previous, *span, seed) for span in self._shard_spans]
                    outputs = runner.run_stages(name, generated_features.smooth_positions, arguments)
                runner.remove_stages(f"embed-{hop - 1}-joined")
                joined = [runner.run_stage(joined_name, generated_features.concatenate_positions, outputs)]
            runner.remove_stages(name)
            return joined[0]

        return compute_hop(generated_features.SMOOTHING_HOPS)

    @cached_property
    def _feature_source(self) -> StageOutput:
        """`nodes`, after loading the feature files, which the edge stages may have evicted from the page cache."""
        if not self.runner.executor.ray:
            paths = [self.nodes.path / name for name in self.nodes.files if name.startswith("x_")]
            if self.source.matrix:
                paths.append(Path(self.source.matrix.path))
            for path in paths:
                load_into_page_cache(path)
        return self.nodes

    @cached_property
    def _edge_values(self) -> list[StageOutput]:
        """The values of the edge columns, grouped by shard."""
        features, bounds = self.source.edge_features, np.array([0, *(high for _, high in self._shard_spans)])
        assert features is not None
        numbering = self.runner.run_stage(
            "aggregate-numbers", edge_aggregates.write_node_numbers, self._open_graph_shards(), int(bounds[-1])
        )
        arguments = [
            (piece, features.columns, self.nodes, self._id_index, numbering, bounds) for piece in features.pieces
        ]
        return self.runner.run_stages("aggregate-values", edge_aggregates.scatter_values, arguments)

    def _locate_edge_values(self, index: int) -> edge_aggregates.ShardValues | None:
        if not self.source.edge_features:
            return None
        low, high = self._shard_spans[index]
        return edge_aggregates.ShardValues(self.source.edge_features.columns, self._edge_values, index, high - low)

    def _build_feature_part(
        self,
        key: Any,
        columns: list[FeatureColumn],
        task: Callable[..., ShardEntry],
        get_arguments: Callable[[int], tuple[Any, ...]],
    ) -> Part:
        """`columns` and then the aggregates of the edge columns, whose values are the last argument of `task`."""
        if features := self.source.edge_features:
            key = [key, msgspec.to_builtins(features.columns), self.nodes.compute_digest(ATTRIBUTE_FILE)]
        schema = FeatureSchema(columns + self.source.aggregate_columns)
        part = self._build_part(
            "features", key, task, lambda index: (*get_arguments(index), self._locate_edge_values(index)), schema
        )
        for name in ("aggregate-values", "aggregate-numbers"):
            self.runner.remove_stages(name)
        return part

    def _build_features(self) -> Part:
        if not self.source.columns:
            return self._build_generated_features()
        matrix, float16 = self.source.matrix, self.settings.float16
        sparse_width = FeatureSchema(self.source.columns).get_width("sparse")

        def get_arguments(index: int) -> tuple[Any, ...]:
            return self._feature_source, self._id_index, self._open_graph_shard(index), matrix, sparse_width, float16

        key = [self.nodes.compute_digest("x_", "rows"), matrix.digest if matrix else None, float16]
        return self._build_feature_part(key, self.source.columns, shard_tasks.write_feature_shard, get_arguments)

    def _build_generated_features(self) -> Part:
        float16 = self.settings.float16
        has_positions = generated_features.has_position_features(self.settings, self.nodes)
        columns = [create_feature_column("degree", "vector", generated_features.DEGREE_WIDTH)]
        if has_positions:
            name = f"position in graph {self.graph.digest}, seed {self.settings.seed}"
            columns.append(create_feature_column(name, "vector", generated_features.POSITION_WIDTH))
        if self.source.generated_columns:
            columns, has_positions = self.source.generated_columns, len(self.source.generated_columns) > 1

        def get_arguments(index: int) -> tuple[Any, ...]:
            positions = self._smoothed_positions if has_positions else None
            return self._renumbered_adjacency, positions, *self._shard_spans[index], float16

        part = self._build_feature_part(float16, columns, shard_tasks.write_generated_feature_shard, get_arguments)
        self.runner.remove_stages(f"embed-{generated_features.SMOOTHING_HOPS}-joined")
        return part

    def _build_labels(self) -> Part:
        def get_arguments(index: int) -> tuple[Any, ...]:
            return self.nodes, self._id_index, self._open_graph_shard(index), self.source.labels.level

        key = self.nodes.compute_digest("y_", "rows")
        return self._build_part("labels", key, shard_tasks.write_label_shard, get_arguments, self.source.labels)

    def _build_walks(self, length: int, count: int, walk_set: int) -> Part:
        def get_arguments(index: int) -> tuple[Any, ...]:
            return self._renumbered_adjacency, *self._shard_spans[index], length, count, self.settings.seed, walk_set

        return self._build_part("walks", [length, count, walk_set], shard_tasks.write_walk_shard, get_arguments)

    def _get_directory_name(self, kind: str, key: Any, metadata: dict[str, Any]) -> str:
        if kind in self.kept_parts:
            return self.kept_parts[kind].directory_name
        return _format_directory_name(kind, self._compute_graph_key(self._coarse_limit), key, metadata)

    def _build_part(
        self,
        kind: str,
        key: Any,
        task: Callable[..., ShardEntry],
        get_arguments: Callable[[int], tuple[Any, ...]],
        schema: FeatureSchema | LabelSchema | None = None,
        shard_count: int | None = None,
    ) -> Part:
        """Run `task` for each shard that is missing or corrupt.

        `key` holds what determines the part besides the graph and `schema`. `get_arguments` is called only for the
        shards to write, so it may run the stages that they need. `shard_count` defaults to that of the graph.
        """
        metadata = msgspec.to_builtins(schema) if schema else {}
        name = self._get_directory_name(kind, key, metadata)
        if kind in self.kept_parts:
            metadata = self.kept_parts[kind].metadata
        indices = range(shard_count or len(self.graph.shards))
        directories = [get_shard_directory(self.output_directory, name, index) for index in indices]
        published = dict(enumerate(self.published_parts[name].shards)) if name in self.published_parts else {}
        entries: dict[int, ShardEntry] = {}
        if self.output_directory.exists(name):
            candidates = [(directories[index], published.get(index)) for index in indices]
            verified = self.runner.run_tasks("verify", find_valid_entry, candidates)
            entries = {index: entry for index, entry in enumerate(verified) if entry}
        missing = [index for index in indices if index not in entries]
        calls = [(directories[index], task, *get_arguments(index)) for index in missing]
        task_bytes = self._estimate_graph_task_bytes() if kind == "graph" and missing else 0
        for index, entry in zip(missing, self.runner.run_tasks(kind, run_shard_task, calls, task_bytes), strict=True):
            if index in published and published[index].digest != entry.digest:
                raise PathGCNError(
                    f"{directories[index]} is corrupt, and this release and its libraries do not reproduce it. "
                    "Preprocess into a new --out."
                )
            entries[index] = entry
        self.runner.statistics.written_shard_count += len(missing)
        shards = [entries[index] for index in indices]
        return Part(name, compute_digest(metadata, [entry.digest for entry in shards]), metadata, shards)
