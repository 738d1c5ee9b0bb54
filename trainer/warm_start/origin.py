"""A run's copy of everything that it needs from its ancestors. `docs/store.md` describes the format."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.errors import CorruptDataError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer.overlap.training_rows import TrainingRows, find_recording_error, write_training_rows
from pathgcn.trainer.records import InitialState, RunRecord
from pathgcn.trainer.tensor_files import load_tensor_file

_DIRECTORY_PATTERN = re.compile(r"origin-[0-9a-f]{32}")
_ANCESTOR_RECORD_FILE = "record.json"


class Ancestor(NamedTuple):
    location: str  # Where the run was, for messages.
    record: RunRecord
    directory: Directory  # The parent of its `training-rows`.


class OriginFiles(NamedTuple):
    """What is written before the record of a run that starts from another."""

    state_data: bytes  # A serialised `InitialState`.
    ancestors: Sequence[tuple[RunRecord, TrainingRows | None]]  # None if the training rows are unknown.


def _get_directory(run_directory: Directory, record: RunRecord) -> Directory:
    return run_directory / f"origin-{record.identity}"


def list_origin_directories(run_directory: Directory) -> list[str]:
    """Without a record beside them, they were left by a job that was killed while it started."""
    return list(filter(_DIRECTORY_PATTERN.fullmatch, run_directory.list_names()))


def remove_stale_origins(run_directory: Directory, record: RunRecord) -> None:
    for name in list_origin_directories(run_directory):
        if run_directory.get_path(name) != str(_get_directory(run_directory, record)):
            run_directory.remove(name)


def write_origin(run_directory: Directory, record: RunRecord, files: OriginFiles) -> None:
    assert record.origin
    directory = _get_directory(run_directory, record)
    directory.write(record.origin.state_file, files.state_data)
    for number, (ancestor_record, rows) in enumerate(files.ancestors):
        ancestor_directory = directory / f"ancestor-{number}"
        if rows:
            write_training_rows(ancestor_directory, ancestor_record, rows)
        ancestor_directory.write_record(_ANCESTOR_RECORD_FILE, ancestor_record)


def load_initial_state(run_directory: Directory, record: RunRecord) -> InitialState:
    assert record.origin
    return load_tensor_file(_get_directory(run_directory, record), record.origin.state_file, InitialState)


def load_excluded_rows(run_directory: Directory, record: RunRecord) -> dict[int, np.ndarray]:
    """The packed masks of the validation and test rows of the run's own split that an ancestor trained on."""
    if not record.origin or not record.origin.excluded_row_count:
        return {}
    return {shard: mask.numpy() for shard, mask in load_initial_state(run_directory, record).excluded_rows.items()}


def list_ancestors(run_directory: Directory, record: RunRecord) -> list[Ancestor]:
    """Those that trained on rows that this run does not train on."""
    ancestors = []
    for number, location in enumerate(record.origin.ancestors if record.origin else []):
        directory = _get_directory(run_directory, record) / f"ancestor-{number}"
        ancestors.append(Ancestor(location, directory.read_struct(_ANCESTOR_RECORD_FILE, RunRecord), directory))
    return ancestors


def find_origin_error(run_directory: Directory, record: RunRecord) -> str | None:
    """Describe the first of these files that is missing or corrupt."""
    if not record.origin:
        return None
    try:
        load_initial_state(run_directory, record)
        ancestors = list_ancestors(run_directory, record)
    except CorruptDataError as error:
        return str(error)
    errors = (
        find_recording_error(ancestor.directory, ancestor.record)
        for number, ancestor in enumerate(ancestors)
        if number not in record.origin.unrecorded_ancestors
    )
    return next(filter(None, errors), None)
