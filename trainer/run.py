"""A run's directory: its record, checkpoints and best model. `docs/store.md` describes the format."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator

import msgspec

from pathgcn.pipeline.common.errors import CorruptDataError, PathGCNError
from pathgcn.pipeline.common.locks import acquire_lock, holds_own_record
from pathgcn.pipeline.common.storage import Directory, compute_checksum
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.logs import verify_metrics_file, write_logs
from pathgcn.trainer.overlap.training_rows import StoreTrainingRows, find_recording_error, write_training_rows
from pathgcn.trainer.records import (
    CHECKPOINT_DIRECTORY,
    RECORD_FILE,
    SPLITS_FILE,
    TRAINING_ROWS_DIRECTORY,
    Checkpoint,
    EpochMetrics,
    Result,
    RunRecord,
    SavedModel,
)
from pathgcn.trainer.tensor_files import load_tensor_file, read_verified_bytes, serialize_tensor_file
from pathgcn.trainer.warm_start.origin import find_origin_error

_CHECKPOINT_PATTERN = re.compile(r"\d{8}-[0-9a-f]{32}\.pt")
_MODEL_PATTERN = re.compile(r"model-[0-9a-f]{32}\.pt")
_MAX_CHECKPOINTS = 3
_REPAIR_HINT = "Run the same `pathgcn train` command again to restore it."

log = logging.getLogger("pathgcn")


class Run:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.directory = Directory(location)
        self._check_lock: Callable[[], None] = lambda: None

    def exists(self) -> bool:
        return bool(self.list_checkpoints()) or holds_own_record(self.directory, RECORD_FILE)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Become the only writer. A later write raises if the lock has been lost."""
        with acquire_lock(self.directory) as self._check_lock:
            self.directory.remove_partial_files()
            yield

    def read_record(self) -> RunRecord:
        if not self.exists():
            if holds_own_record(self.directory, SPLITS_FILE):
                example = self.directory.get_path(self.directory.read_record(SPLITS_FILE)["splits"][0])
                raise PathGCNError(f"{self.directory} holds a run for each split. Name one, such as {example}.")
            raise PathGCNError(f"There is no run at {self.directory}. Create one with `pathgcn train STORE --out RUN`.")
        try:
            return self._parse_record()
        except CorruptDataError as error:
            raise CorruptDataError(f"{error} {_REPAIR_HINT}") from None

    def try_read_record(self) -> RunRecord | None:
        """None if the record is missing or corrupt."""
        try:
            return self._parse_record()
        except CorruptDataError:
            return None

    def _parse_record(self) -> RunRecord:
        try:
            return msgspec.convert(self.directory.read_record(RECORD_FILE), RunRecord)
        except msgspec.ValidationError as error:
            raise CorruptDataError(f"{self.directory.get_path(RECORD_FILE)} is corrupt: {error}.") from None

    def write_record(self, record: RunRecord) -> None:
        self._check_lock()
        self.directory.write_record(RECORD_FILE, msgspec.to_builtins(record))

    def record_training_rows(self, record: RunRecord, store: Store) -> None:
        """Write the rows that the run trains on in `store`, unless they are recorded and intact."""
        if find_recording_error(self.directory, record):
            self._check_lock()
            write_training_rows(self.directory, record, StoreTrainingRows(store, record))

    def list_checkpoints(self) -> list[str]:
        """Paths relative to the run's directory, newest first."""
        names = reversed((self.directory / CHECKPOINT_DIRECTORY).list_names())
        return [f"{CHECKPOINT_DIRECTORY}/{name}" for name in names if _CHECKPOINT_PATTERN.fullmatch(name)]

    def load_latest_checkpoint(self, identity: str | None = None) -> Checkpoint | None:
        """The newest valid checkpoint. With `identity`, those of other runs are skipped."""
        names = self.list_checkpoints()
        for name in names:
            try:
                checkpoint = load_tensor_file(self.directory, name, Checkpoint)
                if identity in (None, checkpoint.record.identity):
                    return checkpoint
                reason = f"{self.directory.get_path(name)} belongs to another run."
            except CorruptDataError as error:
                reason = str(error)
            consequence = "No checkpoint is left." if name == names[-1] else "Falling back to the previous checkpoint."
            log.warning("%s %s", reason, consequence)
        return None

    def write_checkpoint(self, data: bytes, history: list[EpochMetrics]) -> None:
        """Write a serialised `Checkpoint` and its logs, and remove the oldest checkpoints."""
        self._check_lock()
        previous = self.list_checkpoints()
        serial = int(os.path.basename(previous[0]).partition("-")[0]) + 1 if previous else 0
        self.directory.write(f"{CHECKPOINT_DIRECTORY}/{serial:08d}-{compute_checksum(data)}.pt", data)
        for name in previous[_MAX_CHECKPOINTS - 1 :]:
            self.directory.remove(name)
        write_logs(self.directory, history)

    def remove_corrupt_checkpoints(self) -> None:
        """They would otherwise count towards `_MAX_CHECKPOINTS` and displace valid ones."""
        for name in self.list_checkpoints():
            try:
                read_verified_bytes(self.directory, name)
            except CorruptDataError:
                self.directory.remove(name)

    def load_best_model(self, record: RunRecord) -> SavedModel:
        """An unfinished run gives its best model so far."""
        if record.result:
            try:
                return self._load_final_model(record)
            except CorruptDataError as error:
                raise CorruptDataError(f"{error} {_REPAIR_HINT}") from None
        checkpoint = self.load_latest_checkpoint(record.identity)
        if checkpoint is None:
            raise PathGCNError(f"{self.directory} has no model yet. Run its `pathgcn train` command to completion.")
        log.warning(
            "%s is unfinished; using its best model after %d epochs.", self.directory, checkpoint.progress.epoch
        )
        return SavedModel(checkpoint.best or checkpoint.average, checkpoint.progress)

    def _load_final_model(self, record: RunRecord) -> SavedModel:
        assert record.model_file is not msgspec.UNSET
        return load_tensor_file(self.directory, record.model_file, SavedModel)

    def write_result(self, record: RunRecord, model: SavedModel, result: Result) -> None:
        """Mark the run as finished. The record is written after the files that it refers to."""
        data = serialize_tensor_file(model)
        model_file = f"model-{compute_checksum(data)}.pt"
        self.directory.write(model_file, data)
        write_logs(self.directory, model.progress.history)
        self.write_record(msgspec.structs.replace(record, model_file=model_file, result=result))
        for name in self.directory.list_names():
            if _MODEL_PATTERN.fullmatch(name) and name != model_file:
                self.directory.remove(name)

    def verify_checksums(self) -> list[str]:
        """Describe each checkpoint, model, metrics or training rows file that is missing or corrupt."""
        record = self.read_record()
        errors = []
        for name in self.list_checkpoints():
            try:
                load_tensor_file(self.directory, name, Checkpoint)
            except CorruptDataError as error:
                errors.append(str(error))
        if self.directory.exists(TRAINING_ROWS_DIRECTORY):  # Runs of version 0.1.0 lack it.
            errors += filter(None, [find_recording_error(self.directory, record)])
        errors += filter(None, [find_origin_error(self.directory, record)])
        if record.result:
            try:
                verify_metrics_file(self.directory, self._load_final_model(record).progress.history)
            except CorruptDataError as error:
                errors.append(str(error))
        return errors
