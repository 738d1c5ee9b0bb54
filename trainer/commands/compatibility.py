"""Refuse a store whose features or classes do not mean what they meant in training."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.pipeline.common.values import format_names
from pathgcn.pipeline.sources.conventions import POSITION_PREFIX
from pathgcn.pipeline.sources.edge_columns import DIRECTIONS, EDGE_COLUMN_PREFIX
from pathgcn.pipeline.sources.schema_reader import SCHEMA_FINGERPRINT
from pathgcn.pipeline.sources.tabular.schema_cells import create_unseen_error
from pathgcn.pipeline.store.manifest import FeatureSchema
from pathgcn.pipeline.store.reader import Store
from pathgcn.pipeline.store.writer import compute_content_digest
from pathgcn.trainer.data.alignment import SEED_SEPARATOR, ColumnAligner
from pathgcn.trainer.distributed.outcomes import run_and_gather
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.names import match_names
from pathgcn.trainer.records import RunRecord
from pathgcn.trainer.tasks.base import Task


def require_matching_features(record: RunRecord, store: Store, world: World, allow_unseen: str | None) -> None:
    """A collective. `allow_unseen` names the columns, separated by commas, whose values may be mostly unseen."""
    aligner = ColumnAligner(store.feature_columns, record.encoding.columns, str(store.directory))
    _require_same_direction(record, store)
    require_same_positions(record, store)
    allowed_names = select_unseen_columns(record, allow_unseen)
    if not aligner.depends_on_values:
        return
    counts = run_and_gather(
        world, lambda: _count_unseen_values(aligner, store, world.select_local(range(store.shard_count)))
    )
    for name in counts[0]:
        unseen_count, total_count = np.sum([totals[name] for totals in counts if totals], axis=0)
        if 2 * unseen_count > total_count and name not in allowed_names:
            [known] = [column.categories or [] for column in record.encoding.columns if column.name == name]
            raise create_unseen_error(name, unseen_count, total_count, str(store.directory), known)


def _require_same_direction(record: RunRecord, store: Store) -> None:
    is_directed = bool(store.manifest.given.get("directed"))
    if record.conventions and bool(record.conventions.settings.get("directed")) != is_directed:
        used, unused = ("without", "with") if is_directed else ("with", "without")
        raise PathGCNError(
            f"The model was trained on a store made {used} --directed, and {store.directory} was made {unused} it, so "
            f"its nodes have other neighbours. Preprocess it {used} --directed."
        )


def _count_unseen_values(aligner: ColumnAligner, store: Store, shards: Sequence[int]) -> dict[str, Any]:
    totals: dict[str, Any] = defaultdict(int)
    for shard in shards:
        for name, counts in aligner.count_unseen_values(*store.read_features(shard)).items():
            totals[name] += counts
    return totals


def select_unseen_columns(record: RunRecord, selector: str | None) -> list[str]:
    """The columns in a comma-separated `selector`, or the one column whose name is all of it.

    `edges.NAME` stands for both shares of an edge column.
    """
    if not selector:
        return []
    known_names = [column.name for column in record.encoding.columns if column.kind == "category"]
    selector = selector.casefold()
    names = []
    for name in [selector] if selector in known_names else selector.split(","):
        is_edge_column = name.startswith(EDGE_COLUMN_PREFIX) and name not in known_names
        shares = [f"{direction}.{name.removeprefix(EDGE_COLUMN_PREFIX)}.share" for direction in DIRECTIONS]
        names += shares if is_edge_column else [name]
    indices = match_names(names, known_names)
    if (indices < 0).any():
        raise PathGCNError(
            f"--allow-unseen {selector} must name category columns of the model, which has {format_names(known_names)}."
        )
    return [known_names[index] for index in indices]


def require_same_positions(record: RunRecord, store: Store) -> None:
    """Position features of one graph differ with the seed. Where no name holds it, their values are compared."""
    name = next((column.name for column in record.encoding.columns if column.name.startswith(POSITION_PREFIX)), None)
    if SCHEMA_FINGERPRINT in store.manifest.sources:  # `predict --source` has compared the graphs themselves.
        return
    if name is None or (SEED_SEPARATOR in name and any(column.name == name for column in store.feature_columns)):
        return
    schema, digests = FeatureSchema(record.encoding.columns), store.parts["features"].get_counts("digest")
    if len(store.feature_columns) > len(schema.columns):  # Aggregates of edge columns follow the generated features.
        blocks = (store.read_features(shard)[0][:, : schema.get_width("dense")] for shard in range(store.shard_count))
        digests = [compute_content_digest({"dense": dense}, None) for dense in blocks]
    if compute_digest(msgspec.to_builtins(schema), digests) != record.part_digests["features"]:
        seed = name.partition(SEED_SEPARATOR)[2]
        remedy = f"--seed {seed}" if seed else "the --seed and --float16 of the run's own store"
        raise PathGCNError(
            f"The model was trained on generated features that describe positions, and those of {store.directory} "
            f"have other values. Preprocess it with {remedy}."
        )


def require_matching_classes(task: Task, store: Store) -> None:
    """Raise if the store's classes look renamed, or if most of its labels are of classes that the model lacks."""
    indices = task.match_classes(store.classes)
    if (indices >= 0).all():
        return
    known_indices = set(indices.tolist())
    absent_names = [name for index, name in enumerate(task.classes) if index not in known_indices]
    if absent_names:
        consequence = f"and lacks its {format_names(absent_names)}"
    else:
        counts = sum(
            task.count_labels(store.read_labels(shard, store.splits[0])[0], len(indices))
            for shard in range(store.shard_count)
        )
        if np.dot(counts, np.where(indices < 0, 1, -1)) <= 0:
            return
        consequence = "for most of its labels"
    unseen_names = [name for name, index in zip(store.classes, indices, strict=True) if index < 0]
    raise PathGCNError(
        f"{store.directory} has classes or targets that the model never saw, {format_names(unseen_names)}, "
        f"{consequence}. Name them as in training or, if they are new, add --allow-unseen-classes."
    )
