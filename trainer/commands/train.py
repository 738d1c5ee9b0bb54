"""What each rank does for `train`: start or resume the run, fit it, and score its best model."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec

from pathgcn.pipeline.common.allocator import release_free_memory
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.locks import acquire_lock, holds_own_record, require_empty
from pathgcn.pipeline.common.storage import Directory, compute_digest
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.parent import Parent
from pathgcn.trainer.commands.results import average_results, summarize_evaluation, warn_about_validation
from pathgcn.trainer.commands.run_setup import RunSetup
from pathgcn.trainer.config import TrainCompute, TrainSettings
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.inference.scoring import fit_thresholds_and_evaluate
from pathgcn.trainer.jobs import TrainJob
from pathgcn.trainer.loop import Trainer
from pathgcn.trainer.records import (
    SPLITS_FILE,
    Origin,
    ResolvedSettings,
    Result,
    RunRecord,
    SavedModel,
)
from pathgcn.trainer.resolve import match_splits
from pathgcn.trainer.run import Run
from pathgcn.trainer.tensor_files import compute_weights_digest
from pathgcn.trainer.warm_start.origin import (
    load_initial_state,
)

log = logging.getLogger("pathgcn")


def run_train_job(job: TrainJob, world: World) -> Result:
    store = Store.open(job.store)
    if job.given.split is None or job.given.split in store.splits:
        return _train_run(_create_setup(job, world, store, job.out, job.given.split))
    return _cross_validate(job, world, store)


def _create_setup(job: TrainJob, world: World, store: Store, location: str, split: str | None) -> RunSetup:
    """A collective."""
    parent = Parent(job.init_from, job.overlap, split) if job.init_from else None
    given, host_bytes = replace(job.given, split=split), world.negotiate_host_bytes(job.compute)
    return RunSetup(world, job.compute, store, Run(location), given, host_bytes, parent, job.callback)


def _cross_validate(job: TrainJob, world: World, store: Store) -> Result:
    """Train a run for each split that the pattern matches."""
    splits = match_splits(store, job.given.split)
    directory = Directory(job.out)
    setups = [_create_setup(job, world, store, directory.get_path(split), split) for split in splits]
    metric = world.run_and_broadcast(lambda: _choose_shared_metric(setups))
    setups = [replace(setup, default_metric=metric) for setup in setups]
    summary_file = _SummaryFile(directory, splits)
    with contextlib.ExitStack() as lock_stack:
        world.run_and_broadcast(lambda: summary_file.open(setups, lock_stack))
        results = []
        for setup in setups:
            result = _train_run(setup)
            log.info("%s: valid %s, test %s", setup.given.split, result["valid"], result["test"])
            results.append(result)
        summary = {
            "metric": results[-1]["metric"],
            "epochs": max(result["epochs"] for result in results),
            "runs": dict(zip(splits, results, strict=True)),
            "digest": compute_digest([result["digest"] for result in results]),
            **average_results(results),
            "baseline": results[-1].get("baseline"),
        }
        world.run_and_broadcast(lambda: summary_file.write_result(summary))
    return summary


def _choose_shared_metric(setups: list[RunSetup]) -> str:
    """That of a started run, or else the first split's. A class may be rare in only some splits' training rows."""
    record = next(filter(None, (setup.run.try_read_record() for setup in setups)), None)
    return (record.settings if record else setups[0].resolve_settings()).metric


class _SummaryFile:
    """The `splits.json` of a cross-validation. Only rank 0 calls its methods."""

    def __init__(self, directory: Directory, splits: list[str]) -> None:
        self._directory = directory
        self._splits = splits
        self._check_lock: Callable[[], None] = lambda: None

    def open(self, setups: list[RunSetup], lock_stack: contextlib.ExitStack) -> None:
        """Lock the directory until `lock_stack` closes. Nothing changes unless every run accepts the command."""
        directory, splits = self._directory, self._splits
        if not holds_own_record(directory, SPLITS_FILE):
            require_empty(directory, "this run")
            setups[0].check_command()  # Rejects invalid settings before the directory is created.
        self._check_lock = lock_stack.enter_context(acquire_lock(directory))
        previous = directory.try_read_record(SPLITS_FILE)
        if (
            previous
            and "result" in previous
            and (omitted := [name for name in previous["splits"] if name not in splits])
        ):
            raise PathGCNError(
                f"{directory} holds a finished cross-validation that includes the split {omitted[0]!r}, which --split "
                "does not match. Repeat the first command, or choose another --out."
            )
        are_finished = [setup.check_command() for setup in setups]
        # Every run copies its origin now, so that none needs it after a restart.
        new_runs = [(setup, setup.create_run()) for setup in setups if setup.parent and not setup.run.exists()]
        if not (previous and all(are_finished)):
            directory.write_record(SPLITS_FILE, {"splits": splits})
        for setup, new_run in new_runs:
            with contextlib.ExitStack() as run_lock_stack:
                setup.open_run(run_lock_stack, new_run)

    def write_result(self, summary: Result) -> None:
        self._check_lock()
        self._directory.write_record(SPLITS_FILE, {"splits": self._splits, "result": summary})


def train_split(world: World, compute: TrainCompute, store: Store, run: Run, given: TrainSettings) -> Result:
    """Train one run to completion, or return the result of a finished one."""
    return _train_run(RunSetup(world, compute, store, run, given, world.negotiate_host_bytes(compute)))


def _train_run(setup: RunSetup) -> Result:
    world, compute, store, run = setup.world, setup.compute, setup.store, setup.run
    with contextlib.ExitStack() as lock_stack:
        record, checkpoint = world.run_and_broadcast(lambda: setup.open_run(lock_stack))
        if record.result:
            log.info("%s is finished. A larger --epochs continues it, unless --patience stopped it.", run.directory)
            return record.result
        trainer, engine = setup.create_trainer(record)
        if checkpoint:
            trainer.restore_checkpoint(checkpoint)
            log.info("Resuming after step %d, in epoch %d.", trainer.progress.steps, trainer.progress.epoch + 1)
        elif record.origin:
            trainer.load_initial_weights(
                world.run_and_broadcast(lambda: load_initial_state(run.directory, record).weights)
            )
        del checkpoint  # Frees its copy of the weights.
        release_free_memory()
        _log_start(record.settings, store.training.shard_count, world)
        if record.origin:
            _log_origin(record.origin)
        trainer.fit(compute.checkpoint_seconds)
        return _finalize_run(run, record, trainer, engine)


def _log_origin(origin: Origin) -> None:
    log.info("The initial weights are those of %s.", origin.run)
    if origin.excluded_row_count:
        log.warning(
            "Leaving out %d validation and test rows that it or its ancestors trained on.", origin.excluded_row_count
        )


def _log_start(settings: ResolvedSettings, shard_count: int, world: World) -> None:
    batch_size = f"{min(settings.batch_shards, shard_count)} of {shard_count} shards"
    if settings.batch_nodes:
        batch_size = f"{settings.batch_nodes:,} nodes from {batch_size}"
    batch_size = (
        "the whole graph divided among"
        if settings.parallel == "graph" and world.size > 1
        else f"{batch_size} in a batch,"
    )
    log.info(
        "Training %s: split %s, %s %d rank(s) on %s.",
        settings.describe_model(),
        settings.split,
        batch_size,
        world.size,
        world.device.type,
    )


def _finalize_run(run: Run, record: RunRecord, trainer: Trainer, engine: InferenceEngine) -> Result:
    progress, model, task = trainer.progress, trainer.executor.average, engine.loader.task
    if trainer.best_weights:
        model.load_state_dict(trainer.best_weights)
    else:
        log.info("The split has no validation rows, so the last model is kept.")
    if engine.plan.mode == "layerwise":  # It reads each shard once, and its tiles need the memory.
        engine.loader.clear_cache()
    release_free_memory()
    with trainer.measure_time("final evaluation"):
        evaluation = fit_thresholds_and_evaluate(engine, model)
    result: Result = summarize_evaluation(record.settings, task, evaluation) | {
        "epochs": progress.epoch,
        "best_epoch": progress.selected_epoch,
        "digest": compute_weights_digest(trainer.executor.model.state_dict()),
        "seconds": progress.seconds,
    }
    if record.origin:
        result |= {
            "init_from": record.origin.run,
            "initial_valid": (progress.initial_scores or {}).get(record.settings.metric),
            "excluded_rows": record.origin.excluded_row_count,
        }
    warn_about_validation(result, task)
    class_scores = result["class_scores"]["test"] or result["class_scores"]["valid"]
    saved_model = SavedModel(
        weights={name: values.cpu() for name, values in model.state_dict().items()},
        progress=msgspec.structs.replace(progress, class_scores=class_scores, curves=evaluation.build_curves(task)),
        thresholds=task.thresholds,
    )
    engine.world.run_and_broadcast(lambda: run.write_result(record, saved_model, result))
    return result
