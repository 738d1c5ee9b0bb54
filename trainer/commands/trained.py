"""Open a trained run or an exported model for `evaluate` or `predict`."""

from typing import NamedTuple

import msgspec
import torch

from pathgcn.nn import PathGCN
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.compatibility import require_matching_features
from pathgcn.trainer.data.labels import ALL_ROWS_SPLIT
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.partition_loader import PartitionLoader
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.export_file import is_file, read_export
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.inference.scoring import fit_thresholds_and_evaluate
from pathgcn.trainer.jobs import EvaluateJob, PredictJob
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.model import restore_model
from pathgcn.trainer.records import ResolvedSettings, RunRecord, StateDict, Thresholds
from pathgcn.trainer.resolve import choose_split
from pathgcn.trainer.run import Run
from pathgcn.trainer.tasks.registry import create_task
from pathgcn.trainer.warm_start.origin import load_excluded_rows

_SCORED_PARTS = ("graph", "features", "labels")


class StoredModel(NamedTuple):
    record: RunRecord
    weights: StateDict
    thresholds: Thresholds | None  # An unfinished run has none yet.
    is_export: bool = False
    has_excluded_rows: bool = False  # Whether an --init-from ancestor trained on validation or test rows.


class TrainedRun(NamedTuple):
    stored: StoredModel
    model: PathGCN
    engine: InferenceEngine


def read_record(location: str) -> RunRecord:
    """Of a run or an exported file."""
    return read_export(location).record if is_file(location) else Run(location).read_record()


def read_stored_model(location: str) -> StoredModel:
    """A run's best model, or an exported one."""
    if is_file(location):
        record, arrays, thresholds, has_excluded_rows = read_export(location)
        weights = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return StoredModel(record, weights, thresholds, True, has_excluded_rows)
    run = Run(location)
    record = run.read_record()
    saved_model = run.load_best_model(record)
    has_excluded_rows = bool(record.origin and record.origin.excluded_row_count)
    return StoredModel(record, saved_model.weights, saved_model.thresholds, False, has_excluded_rows)


def open_trained_run(
    job: EvaluateJob | PredictJob,
    world: World,
    *,
    job_name: str,
    required_parts: tuple[str, ...],
    split: str | None = None,
    walks: int | None = None,
) -> TrainedRun:
    """The run's best model, and an engine on `job.store` or on the run's own store, whose `required_parts` must be
    unchanged. The engine's task has the model's thresholds."""
    stored = world.run_and_broadcast(lambda: read_stored_model(job.run))
    record = stored.record
    if stored.is_export and not job.store:
        flags = "--store or --source" if isinstance(job, PredictJob) else "--store"
        raise PathGCNError(f"{job.run} is an exported model, which has no store of its own. Add {flags}.")
    store = Store.open(job.store) if job.store else _open_own_store(record, required_parts)
    settings = record.settings
    if not split and settings.split in store.splits:
        split = settings.split
    if split != ALL_ROWS_SPLIT:
        split = choose_split(store, split or None)
    settings = msgspec.structs.replace(settings, split=split, walks=walks or settings.walks)
    engine = _create_engine(job, world, job_name, store, record, settings)
    require_matching_features(record, store, world, job.allow_unseen)
    engine.loader.task.thresholds = choose_thresholds(job, world, stored, store)
    return TrainedRun(stored, restore_model(settings, record.encoding, stored.weights).to(world.device), engine)


def _create_engine(
    job: EvaluateJob | PredictJob,
    world: World,
    job_name: str,
    store: Store,
    record: RunRecord,
    settings: ResolvedSettings,
) -> InferenceEngine:
    plan = MemoryPlan(store, settings, world, world.negotiate_host_bytes(job.compute))
    loader = Loader(store, record.encoding, settings, plan.get_cache_limits())
    partition, scratch_directory = PartitionLoader(loader, world), job.compute.scratch_directory
    return InferenceEngine(loader, partition, world, plan.plan_inference(), scratch_directory, job_name)


def choose_thresholds(
    job: EvaluateJob | PredictJob, world: World, stored: StoredModel, store: Store | None
) -> Thresholds | None:
    """An unfinished run has stored none, so they are chosen on its validation rows, as `train` would choose them."""
    record = stored.record
    if stored.is_export or record.result or not create_task(record.encoding).needs_thresholds(record.settings.metric):
        return stored.thresholds
    model = restore_model(record.settings, record.encoding, stored.weights).to(world.device)
    if store is None or any(store.get_part_digest(name) != record.part_digests[name] for name in _SCORED_PARTS):
        try:
            store = _open_own_store(record, _SCORED_PARTS)
        except PathGCNError as error:
            raise PathGCNError(
                f"{job.run} is unfinished, so it has no threshold, and its validation rows in {record.store} are gone "
                "or have changed. Run its `pathgcn train` command to completion on a copy of that store."
            ) from error
    engine = _create_engine(job, world, f"thresholds {job!r}", store, record, record.settings)
    engine.loader.labels.excluded_rows = load_excluded_rows(Directory(job.run), record)
    fit_thresholds_and_evaluate(engine, model)
    return engine.loader.task.thresholds


def _open_own_store(record: RunRecord, required_parts: tuple[str, ...]) -> Store:
    if not Directory(record.store).list_names():
        raise PathGCNError(f"The run's store is no longer at {record.store}. Give its location with --store.")
    store = Store.open(record.store)
    changed_parts = [name for name in required_parts if store.get_part_digest(name) != record.part_digests[name]]
    if changed_parts:
        raise PathGCNError(
            f"The {' and '.join(changed_parts)} of {store.directory} changed after this run was trained. To apply the "
            f"model to the changed data, add --store {store.directory}."
        )
    return store
