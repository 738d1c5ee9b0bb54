"""The temporary store of `predict --source`."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.options import Resources
from pathgcn.pipeline.common.storage import Directory, compute_digest
from pathgcn.pipeline.sources.conventions import compute_store_fingerprint
from pathgcn.pipeline.sources.input_schema import InputSchema
from pathgcn.pipeline.sources.schema_reader import SchemaReading
from pathgcn.pipeline.stages.job import build_store
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.compatibility import select_unseen_columns
from pathgcn.trainer.commands.export import find_conventions
from pathgcn.trainer.commands.outputs import OutputFile
from pathgcn.trainer.commands.trained import read_record
from pathgcn.trainer.jobs import PredictJob


@contextlib.contextmanager
def open_source_store(job: PredictJob, source: Any, options: dict[str, Any]) -> Iterator[PredictJob]:
    """Yield `job` with a store of `source`, read by the model's schema. `options` are those of `preprocess`.

    The store stays after a signal or a fault of the system, so that the same job resumes, and is otherwise deleted.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise PathGCNError("--source builds one store before the ranks start. Use --workers or --ray, not torchrun.")
    record = read_record(job.run)
    schema = InputSchema(find_conventions(job.run, record), record.encoding.columns, record.encoding.level)
    reading = SchemaReading(schema, select_unseen_columns(record, job.allow_unseen))
    OutputFile(job.out).require_replaceable()
    directory = job.compute.scratch_directory / f"pathgcn-source-{compute_digest(job.out)}"
    resources = {field.name: getattr(job.compute, field.name) for field in dataclasses.fields(Resources)}
    try:
        build_store(source, directory, True, options | resources | {"scratch": None}, reading)
        if schema.has_positions:
            origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "the source"
            schema.require_training_graph(compute_store_fingerprint(Store.open(directory)), origin)
        yield dataclasses.replace(job, store=str(directory))
    except PathGCNError:
        _remove_unless_locked(directory)
        raise
    _remove_unless_locked(directory)


def _remove_unless_locked(directory: Path) -> None:
    """Another job with the same --out may be building it."""
    with contextlib.suppress(PathGCNError, OSError), acquire_lock(Directory(directory)):
        shutil.rmtree(directory, ignore_errors=True)
