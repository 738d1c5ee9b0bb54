"""Create the record of a new run, or check that a command continues an existing one."""

import logging

import msgspec
from msgspec.structs import asdict, replace

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.options import describe_changes
from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.pipeline.sources.conventions import read_conventions
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.logs import write_logs
from pathgcn.trainer.records import Encoding, Progress, ResolvedSettings, RunRecord
from pathgcn.trainer.run import Run

log = logging.getLogger("pathgcn")


def _get_part_digests(store: Store, settings: ResolvedSettings) -> dict[str, str]:
    """The digests of the parts that a run with these settings reads."""
    digests = {name: store.get_part_digest(name) for name in ("graph", "features", "labels")}
    if settings.paths == "stored":
        for walk_set in range(settings.walk_sets):
            digests[f"walks-{walk_set}"] = store.training.get_part_digest(f"walks-{walk_set}")
    return digests


def create_record(store: Store, given: TrainSettings, settings: ResolvedSettings, encoding: Encoding) -> RunRecord:
    part_digests = _get_part_digests(store, settings)
    return RunRecord(
        identity=compute_digest(msgspec.to_builtins(settings) | {"epochs": None}, part_digests),
        store=str(store.directory),
        part_digests=part_digests,
        conventions=read_conventions(store),
        given=given,
        settings=settings,
        encoding=encoding,
    )


def require_same_command(run: Run, record: RunRecord, progress: Progress, store: Store, given: TrainSettings) -> None:
    """Raise unless `store` and `given` continue the run."""
    settings = record.settings
    epochs = given.epochs or settings.epochs
    changes = describe_changes(given.as_dict(), record.given.as_dict(), asdict(settings))
    started_epochs = progress.epoch + (1 if progress.epoch_step else 0)
    if epochs >= started_epochs:
        changes.pop("epochs", None)
    if changes:
        raise PathGCNError(
            f"{run.directory} was started with other settings: {'; '.join(changes.values())}. Repeat the first command "
            "to resume it, or choose another --out."
        )
    part_digests = _get_part_digests(store, settings)
    changed_parts = [name for name, digest in part_digests.items() if digest != record.part_digests[name]]
    if changed_parts:
        raise PathGCNError(
            f"{run.directory} was trained on other data: {', '.join(changed_parts[:4])} of {store.directory} changed. "
            "Choose another --out."
        )


def update_record(run: Run, record: RunRecord, progress: Progress, store: Store, given: TrainSettings) -> RunRecord:
    """The record to continue with. It keeps its result only if there is nothing left to train or to restore."""
    require_same_command(run, record, progress, store, given)
    settings = record.settings
    epochs = given.epochs or settings.epochs
    record = replace(record, store=str(store.directory), given=given, settings=replace(settings, epochs=epochs))
    if record.result and epochs == settings.epochs:
        try:
            write_logs(run.directory, run.load_best_model(record).progress.history)
            return record
        except CorruptDataError:
            path = run.directory.get_path(str(record.model_file))
            log.warning("%s is missing or corrupt, so it is restored from a checkpoint.", path)
    return replace(record, result=None)
