"""Choose the rows that scores leave out because the run or one of its ancestors trained on them."""

from collections.abc import Sequence

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.manifest import MANIFEST, Manifest
from pathgcn.pipeline.store.reader import TEST, VALID, Store
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.jobs import EvaluateJob
from pathgcn.trainer.overlap.search import Overlap, OverlapSearch, PackedMasks
from pathgcn.trainer.overlap.training_rows import (
    RecordedTrainingRows,
    StoreTrainingRows,
    TrainingRows,
    find_recording_error,
)
from pathgcn.trainer.records import RunRecord
from pathgcn.trainer.warm_start.origin import Ancestor, list_ancestors, load_excluded_rows


def count_masked_rows(masks: PackedMasks) -> int:
    return sum(int(np.bitwise_count(mask).sum()) for mask in masks.values())


def merge_masks(first: PackedMasks, second: PackedMasks) -> PackedMasks:
    return first | {shard: mask | first.get(shard, 0) for shard, mask in second.items()}


def count_remaining_rows(store: Store, split: str, role: int, masks: PackedMasks) -> int:
    """The labelled rows with this role that `masks` do not exclude."""
    row_count = int(store.get_labelled_counts(split, role).sum())
    for shard, mask in masks.items():
        if mask.any():
            roles = store.read_labels(shard, split)[1]
            row_count -= int(np.count_nonzero(np.unpackbits(mask, count=len(roles))[roles == role]))
    return row_count


def find_excluded_rows(job: EvaluateJob, record: RunRecord, store: Store, split: str, world: World) -> PackedMasks:
    """A collective. Raises if the run and its ancestors trained on all the validation and test rows of `split`."""
    if split not in store.splits:  # --split all
        return {}
    directory = Directory(job.run)
    if _is_own_split(store, record, split):
        return world.run_and_broadcast(lambda: load_excluded_rows(directory, record))
    masks = find_overlap(Ancestor("this run", record, directory), store, split, job.overlap, world).masks
    ancestor_mode = job.overlap
    if record.origin and _is_training_graph(store, record):  # `train` has been told how this graph relates to theirs.
        ancestor_mode = record.origin.overlap if job.overlap == "auto" else job.overlap
    for ancestor in world.run_and_broadcast(lambda: list_ancestors(directory, record)):
        masks = merge_masks(masks, find_overlap(ancestor, store, split, ancestor_mode, world).masks)
    row_count = sum(int(store.get_labelled_counts(split, role).sum()) for role in (VALID, TEST))
    if row_count and count_masked_rows(masks) == row_count:
        raise create_no_rows_error(store, split, "validation and test")
    return masks


def find_overlap(run: Ancestor, store: Store, split: str, mode: str, world: World) -> Overlap:
    """A collective: the rows that `run` itself trained on. `mode` is a value of --overlap."""
    if _is_own_split(store, run.record, split):
        return Overlap({}, has_same_ids=True)
    is_training_graph = _is_training_graph(store, run.record)
    if mode == "none" and not is_training_graph:
        return Overlap({})
    training_rows = world.run_and_broadcast(lambda: open_training_rows(run, store))
    search = OverlapSearch(store, split, run.record.encoding, training_rows, world, run.location)
    return search.find_by_id() if is_training_graph or mode == "ids" else search.find_by_evidence()


def require_unseen_rows(job: EvaluateJob, record: RunRecord, has_excluded_rows: bool, store: Store, split: str) -> None:
    """An exported model does not list its training rows, so it scores only a split that is known to have none."""
    is_test_split = _is_own_split(store, record, split) and not has_excluded_rows
    is_other_graph = job.overlap == "none" and not _is_training_graph(store, record)
    if split in store.splits and not (is_test_split or is_other_graph):
        raise PathGCNError(
            f"{job.run} is an exported model, which does not list the rows that it trained on, so they cannot be left "
            f"out of the scores. Evaluate its run instead. If {store.directory} is another graph, add --overlap none. "
            "--split all scores every labelled row, trained on or not."
        )


def create_no_rows_error(store: Store, split: str, role_name: str) -> PathGCNError:
    return PathGCNError(
        f"This run trained on all the {role_name} rows of the split {split!r} of {store.directory}, so none is left "
        "to score. Choose another --split; --split all scores every labelled row, trained on or not."
    )


def _has_same_parts(store: Store, record: RunRecord, parts: Sequence[str]) -> bool:
    return all(store.get_part_digest(name) == record.part_digests[name] for name in parts)


def _is_own_split(store: Store, record: RunRecord, split: str) -> bool:
    return split == record.settings.split and _has_same_parts(store, record, ("graph", "labels"))


def _is_training_graph(store: Store, record: RunRecord) -> bool:
    return _has_same_parts(store, record, ("graph", "features"))


def open_training_rows(run: Ancestor, store: Store) -> TrainingRows:
    """The recorded rows. Runs of version 0.1.0 have none, and need a store that equals their own."""
    name, record, run_directory = run
    error = find_recording_error(run_directory, record)
    if error is None:
        return RecordedTrainingRows(run_directory, record)
    parts = ("graph", "features", "labels")
    if _has_same_parts(store, record, parts):
        return StoreTrainingRows(store, record)
    directory = Directory(record.store)
    manifest = directory.try_read_struct(MANIFEST, Manifest)
    if manifest and _has_same_parts(own_store := Store(directory, manifest), record, parts):
        return StoreTrainingRows(own_store, record)
    raise PathGCNError(
        f"The rows that {name} trained on are unknown, so they cannot be left out of the scores: {error} Its store, "
        f"{record.store}, is gone or has changed. To record them, run the same `pathgcn train` command on a copy of "
        f"that store. If {store.directory} is another graph, add --overlap none. `evaluate --split all` scores every "
        "labelled row, trained on or not."
    )
