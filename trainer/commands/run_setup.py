"""Open or create one run, and build its trainer."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.locks import require_empty
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.parent import Parent
from pathgcn.trainer.commands.resume import create_record, require_same_command, update_record
from pathgcn.trainer.config import TrainCompute, TrainSettings
from pathgcn.trainer.data.cache import CacheLimits
from pathgcn.trainer.data.encoding import fit_encoding
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.partition_loader import PartitionLoader
from pathgcn.trainer.data.schedule import Schedule
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.inference.scoring import validate_model
from pathgcn.trainer.jobs import EpochCallback
from pathgcn.trainer.loop import Trainer
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.records import (
    RECORD_FILE,
    Checkpoint,
    Encoding,
    Progress,
    ResolvedSettings,
    RunRecord,
)
from pathgcn.trainer.resolve import resolve_settings
from pathgcn.trainer.run import Run
from pathgcn.trainer.static_step import StaticStepExecutor
from pathgcn.trainer.step import StepExecutor
from pathgcn.trainer.warm_start.origin import (
    OriginFiles,
    find_origin_error,
    list_origin_directories,
    load_excluded_rows,
    remove_stale_origins,
    write_origin,
)

log = logging.getLogger("pathgcn")


class NewRun(NamedTuple):
    record: RunRecord
    origin_files: OriginFiles | None = None


@dataclass(frozen=True)
class RunSetup:
    world: World
    compute: TrainCompute
    store: Store
    run: Run
    given: TrainSettings
    host_bytes: int
    parent: Parent | None = None
    callback: EpochCallback | None = None
    default_metric: str | None = None  # Replaces the metric that the split's labels would choose.

    def resolve_settings(self) -> ResolvedSettings:
        given = replace(self.given, metric=self.given.metric or self.default_metric)
        parent_record = self.parent.read_compatible_record(self.store, given) if self.parent else None
        return resolve_settings(given, self.store, self.world, self.host_bytes, parent_record)

    def _require_empty(self) -> None:
        require_empty(self.run.directory, "this run", *list_origin_directories(self.run.directory))

    def _require_same_origin(self, record: RunRecord) -> None:
        """A run has its own copy of its origin, so it also resumes without --init-from."""
        parent, origin = self.parent, record.origin
        if parent is None or (origin and parent.overlap == origin.overlap and parent.is_origin(origin)):
            return
        start = f"with --init-from {origin.run} --overlap {origin.overlap}" if origin else "without --init-from"
        raise PathGCNError(
            f"{self.run.directory} was started {start}. Repeat the first command to resume it, or choose another --out."
        )

    def check_command(self) -> bool:
        """Raise if the run would refuse the command, and return whether it is finished. Nothing is written."""
        run = self.run
        if not run.exists():
            self._require_empty()
        record = run.try_read_record()
        if record is None:
            checkpoint = run.load_latest_checkpoint()
            if checkpoint is None:
                self._choose_recompute(self.resolve_settings())
                return False
            record = checkpoint.record
        else:
            checkpoint = run.load_latest_checkpoint(record.identity)
        self._require_same_origin(record)
        require_same_command(run, record, checkpoint.progress if checkpoint else Progress(), self.store, self.given)
        self._choose_recompute(record.settings)
        return bool(record.result) and self.given.epochs in (None, record.settings.epochs)

    def open_run(
        self, lock_stack: contextlib.ExitStack, new_run: NewRun | None = None
    ) -> tuple[RunRecord, Checkpoint | None]:
        """On rank 0: lock the run until `lock_stack` closes, and write the record to continue with."""
        run = self.run
        if new_run is None and not run.exists():
            self._require_empty()
            new_run = self.create_run()  # Rejects invalid settings before anything is written.
        lock_stack.enter_context(run.acquire_lock())
        record = run.try_read_record()
        checkpoint = run.load_latest_checkpoint(record.identity if record else None)
        if record is None and checkpoint:
            record = checkpoint.record
        origin_files = None
        if record is None:
            if new_run is None:
                path = run.directory.get_path(RECORD_FILE)
                log.warning("%s is corrupt and there is no checkpoint, so the run starts again.", path)
            record, origin_files = new_run or self.create_run()
        self._require_same_origin(record)
        record = update_record(run, record, checkpoint.progress if checkpoint else Progress(), self.store, self.given)
        self._choose_recompute(record.settings)  # Raises if a batch no longer fits.
        if origin_files is None and (error := find_origin_error(run.directory, record)):
            record, origin_files = self._restore_origin(record, error)
        if origin_files:  # Before the record, so that a run that exists never needs its parent.
            write_origin(run.directory, record, origin_files)
        run.write_record(record)
        remove_stale_origins(run.directory, record)
        run.record_training_rows(record, self.store)
        run.remove_corrupt_checkpoints()
        return record, checkpoint

    def _restore_origin(self, record: RunRecord, error: str) -> NewRun:
        with contextlib.suppress(PathGCNError):
            if self.parent and (new_run := self.create_run()).record.identity == record.identity:
                return NewRun(msgspec.structs.replace(record, origin=new_run.record.origin), new_run.origin_files)
        raise CorruptDataError(
            f"{error} To restore it, repeat the first command with --init-from and the run that this one started from, "
            "unchanged. Otherwise choose another --out."
        )

    def create_run(self) -> NewRun:
        """Nothing is written."""
        settings = self.resolve_settings()
        self._choose_recompute(settings)  # Raises if a batch does not fit.
        if self.parent:
            new_run = NewRun(*self.parent.derive_run(self.store, self.given, settings))
        else:
            new_run = NewRun(create_record(self.store, self.given, settings, fit_encoding(self.store, settings)))
        self._create_engine(
            Loader(self.store, new_run.record.encoding, settings, CacheLimits(0))
        ).require_scratch_space()
        return new_run

    def _plan_memory(self, store: Store, settings: ResolvedSettings) -> MemoryPlan:
        return MemoryPlan(store, settings, self.world, self.host_bytes)

    def _choose_recompute(self, settings: ResolvedSettings) -> bool:
        return self._plan_memory(self.store.training, settings).choose_recompute(self.compute.recompute)

    def _create_engine(self, loader: Loader, partition: PartitionLoader | None = None) -> InferenceEngine:
        plan, job_name = self._plan_memory(self.store, loader.settings).plan_inference(), str(self.run.directory)
        return InferenceEngine(loader, partition, self.world, plan, self.compute.scratch_directory, job_name)

    def create_trainer(self, record: RunRecord) -> tuple[Trainer, InferenceEngine]:
        """A collective. An inductive store has separate loaders for training and evaluation, with a cache each."""
        store, world, settings, encoding = self.store, self.world, record.settings, record.encoding
        is_inductive = store.training is not store
        plan, recompute = self._plan_memory(store.training, settings), self._choose_recompute(settings)
        limits = plan.get_cache_limits(cache_count=2 if is_inductive else 1)
        loader, executor = create_loader_and_executor(plan, encoding, limits, recompute)
        partition = PartitionLoader(loader, world, plan.count_cached_walk_sets()) if plan.is_partitioned else None
        if is_inductive:
            engine = self._create_engine(Loader(store, encoding, settings, limits))
        else:
            engine = self._create_engine(loader, partition)
        engine.loader.labels.excluded_rows = world.run_and_broadcast(
            lambda: load_excluded_rows(self.run.directory, record)
        )
        loader.prepare_landmarks(world)
        if is_inductive and settings.validation == "sample":
            engine.loader.prepare_landmarks(world)
        trainer = Trainer(
            run=self.run,
            record=record,
            world=world,
            executor=executor,
            schedule=Schedule(store.training, settings),
            load_batches=(partition or loader).load_batches,
            validate=functools.partial(validate_model, engine),
            callback=self.callback,
        )
        return trainer, engine


def create_loader_and_executor(
    plan: MemoryPlan, encoding: Encoding, limits: CacheLimits, recompute: bool
) -> tuple[Loader, StepExecutor]:
    replay_bytes = plan.get_replay_bytes(recompute)
    loader = Loader(plan.store, encoding, plan.settings, limits, has_static_shapes=bool(replay_bytes))
    if replay_bytes is None:
        return loader, StepExecutor(plan.settings, encoding, plan.world, recompute)
    return loader, StaticStepExecutor(plan.settings, encoding, plan.world, recompute, replay_bytes)
