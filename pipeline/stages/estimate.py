"""Estimate the memory and disk space of a `preprocess` job from its staged source."""

from dataclasses import dataclass
from typing import NamedTuple

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import BASE_BYTES
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.scratch import StageOutput
from pathgcn.pipeline.common.settings import PreprocessSettings, resolve_walks
from pathgcn.pipeline.graph.partition import BYTES_PER_NODE
from pathgcn.pipeline.sources.schema import EdgeFeatures, StagedSource
from pathgcn.pipeline.sources.tabular.edge_values import VALUE_TYPES
from pathgcn.pipeline.stages.generated_features import DEGREE_WIDTH, POSITION_WIDTH, has_position_features
from pathgcn.pipeline.store.manifest import FeatureSchema


class DiskUsage(NamedTuple):
    scratch_bytes: float
    store_bytes: float


@dataclass(frozen=True)
class ResourceEstimate:
    node_count: int
    shard_task_bytes: float  # The memory of one task that writes a shard.
    disk_usages: list[DiskUsage]  # One for each time at which the usage may peak.

    def require_memory(self, memory: int) -> None:
        required = BASE_BYTES + max(self.node_count * BYTES_PER_NODE, self.shard_task_bytes)
        if required > memory:
            shard_fits = BASE_BYTES + self.shard_task_bytes <= memory
            alternative = "" if shard_fits else ", or lower --shard-nodes or --walks"
            raise PathGCNError(
                f"Preprocessing {self.node_count:,} nodes needs about {format_size(required)}, but --memory is "
                f"{format_size(memory)}. Raise --memory{alternative}."
            )

    def compute_max_threads(self, memory: int) -> int:
        return max(int((memory - BASE_BYTES) // self.shard_task_bytes), 1)


def _estimate_edge_value_bytes(features: EdgeFeatures | None, node_count: int) -> tuple[int, int]:
    """The size of the edge columns on the scratch disk, and at most that of the sparse shares of their categories."""
    if features is None:
        return 0, 0
    end_count = 2 * sum(piece.row_count for piece in features.pieces)
    value_bytes = end_count * (4 + sum(VALUE_TYPES[column.kind].itemsize for column in features.columns))
    sparse_widths = [len(column.categories) for column in features.columns if column.is_sparse]
    return value_bytes, sum(8 * min(end_count, 2 * node_count * width) for width in sparse_widths)


def estimate_resources(
    source: StagedSource, settings: PreprocessSettings, nodes: StageOutput, shard_nodes: int
) -> ResourceEstimate:
    """The disk usages exclude `nodes`, which is written already."""
    node_count = len(nodes["id_keys"])
    arc_count = sum(piece.row_count for piece in source.edges) * (1 if settings.directed else 2)
    weight_bytes = 4 * arc_count if any(len(piece.columns) > 2 for piece in source.edges) else 0
    walks = resolve_walks(settings, source.dataset, node_count, arc_count)
    position_width = POSITION_WIDTH if not source.columns and has_position_features(settings, nodes) else 0
    dense_width = FeatureSchema(source.columns).get_width("dense") if source.columns else DEGREE_WIDTH + position_width
    copied_names = ("x_indices", "x_values", "y_labels", "y_roles", "text")
    copied_bytes = sum(nodes[name].nbytes for name in copied_names if name in nodes)
    dense_width += FeatureSchema(source.aggregate_columns).get_width("dense")
    value_bytes, share_bytes = _estimate_edge_value_bytes(source.edge_features, node_count)
    copied_bytes += share_bytes
    task_bytes_per_node = (
        10 * walks["walk_length"] * walks["walks"] + 12 * dense_width + (24 * arc_count + 4 * copied_bytes) / node_count
    )

    adjacency_bytes = 4 * arc_count + weight_bytes + 8 * node_count
    partition_bytes = 8 * node_count
    link_bytes = partition_bytes + adjacency_bytes + 2 * weight_bytes + 4 * node_count
    position_bytes = 4 * position_width * node_count
    # A store for --inductive also has the subgraph of the training nodes, which are usually 60% of the nodes.
    layout_count = 1.6 if settings.inductive else 1
    graph_bytes = layout_count * (2.5 * arc_count + weight_bytes + 14 * node_count)
    feature_bytes = layout_count * (node_count * (2 if settings.float16 else 4) * dense_width + copied_bytes)
    step_count = node_count * (walks["walk_length"] - 1) * walks["walks"] * walks["walk_sets"]
    walk_bytes = layout_count * 2.8 * step_count
    return ResourceEstimate(
        node_count=node_count,
        shard_task_bytes=min(shard_nodes, node_count) * task_bytes_per_node,
        disk_usages=[
            DiskUsage(8 * arc_count + weight_bytes + adjacency_bytes, 0),  # The `sort` stage and its input.
            DiskUsage(link_bytes + 2 * position_bytes, graph_bytes),  # A hop of the generated features.
            DiskUsage(link_bytes + position_bytes + value_bytes, graph_bytes + feature_bytes),
            DiskUsage(link_bytes, graph_bytes + feature_bytes + walk_bytes),
        ],
    )
