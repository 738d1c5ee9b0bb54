"""What each rank does for `predict`."""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import torch

from pathgcn.nn import PathGCN
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.locks import acquire_lock, holds_own_record, list_contents, require_empty
from pathgcn.pipeline.common.storage import Directory, compute_checksum, compute_digest
from pathgcn.pipeline.store.writer import compute_content_digest
from pathgcn.trainer.commands.outputs import OutputFile
from pathgcn.trainer.commands.trained import open_trained_run
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.chosen_rows import ChosenRows, embed_rows, locate_ids
from pathgcn.trainer.inference.engine import InferenceEngine
from pathgcn.trainer.inference.tables import build_prediction_table, serialize_table
from pathgcn.trainer.jobs import PredictJob
from pathgcn.trainer.records import Result
from pathgcn.trainer.tensor_files import compute_weights_digest

_MAX_SINGLE_FILE_CELLS = 1 << 25
_STATUS_FILE = "_pathgcn.json"
_PART_PATTERN = re.compile(r"_?part-\d{5}\.(parquet|csv|json)")

log = logging.getLogger("pathgcn")


@torch.no_grad()
def run_predict_job(job: PredictJob, world: World) -> Result:
    _, model, engine = open_trained_run(job, world, job_name=f"predict {job.out}", required_parts=("graph", "features"))
    loader = engine.loader
    chosen = None
    row_count, shards = int(loader.head.get_row_counts(loader.store).sum()), list(range(loader.store.shard_count))
    if ids_location := job.ids:
        chosen = world.run_and_broadcast(lambda: locate_ids(ids_location, loader.store, loader.head))
        row_count, shards = len(chosen.list_order), list(chosen.by_shard)
    column_count = len(loader.task.classes) + (loader.settings.channels if job.embeddings else 0)
    is_small = row_count <= job.file_rows and row_count * column_count <= _MAX_SINGLE_FILE_CELLS
    file_count = 1 if is_small else len(shards)
    writer = _PredictionWriter(job, model, engine, shards, chosen)
    if file_count == 1:
        writer.write_single_file()
    else:
        with contextlib.ExitStack() as lock_stack:
            writer.write_part_files(lock_stack)
    return {"out": job.out, "rows": row_count, "files": file_count}


class _PredictionWriter:
    def __init__(
        self, job: PredictJob, model: PathGCN, engine: InferenceEngine, shards: list[int], chosen: ChosenRows | None
    ) -> None:
        self._shards = shards
        self._chosen = chosen
        self._model = model
        self._engine = engine
        self._world = engine.world
        self._store = engine.loader.store
        self._with_embeddings = job.embeddings
        self._output = Directory(job.out)
        self._file = OutputFile(job.out)
        self._check_lock: Callable[[], None] = lambda: None
        self._file_format = job.out.rsplit(".", 1)[1].lower()

    def _predict_shards(self, shards: Sequence[int]) -> Iterator[tuple[int, pa.Table]]:
        """Yield (shard, table) for this rank's share of `shards`."""
        loader = self._engine.loader
        rows = {shard: self._chosen.by_shard[shard] for shard in shards} if self._chosen else None
        results = (
            embed_rows(self._engine, self._model, rows) if rows else self._engine.embed_shards(self._model, shards)
        )
        for shard, embeddings in results:
            ids = loader.head.read_id_columns(self._store, shard)
            if rows:
                ids = {name: column.take(rows[shard]) for name, column in ids.items()}
            outputs = self._model.project_output(embeddings)
            yield (
                shard,
                build_prediction_table(loader.task, ids, outputs, embeddings if self._with_embeddings else None),
            )

    def write_single_file(self) -> None:
        self._world.run_and_broadcast(self._require_replaceable)
        local_tables = list(self._predict_shards(self._shards))
        tables = dict(itertools.chain.from_iterable(self._world.all_gather(local_tables)))

        def write_file() -> None:
            table = pa.concat_tables(tables[shard] for shard in self._shards)
            sort_keys = [(name, "ascending") for name in ("graph", "id") if name in table.column_names]
            table = table.take(self._chosen.list_order) if self._chosen else table.sort_by(sort_keys)
            data = serialize_table(table, self._file_format)
            self._remove_directory()
            self._file.write(data)

        self._world.run_and_broadcast(write_file)

    def _require_replaceable(self) -> None:
        """Raise if `--out` holds anything but an earlier prediction, as one file or as a directory."""
        if self._file.exists():
            self._file.require_replaceable()
        else:
            names = self._output.list_names() if holds_own_record(self._output, _STATUS_FILE) else []
            own_names = [name for name in names if name == _STATUS_FILE or _PART_PATTERN.fullmatch(name)]
            require_empty(self._output, "a prediction", *own_names)

    def _remove_directory(self) -> None:
        """Remove an earlier prediction of many files, if there is one. Its status file goes last."""
        output = self._output
        if self._file.exists() or not output.exists(""):
            return
        with acquire_lock(output):
            self._require_replaceable()
            output.remove_partial_files()
            for name in sorted(list_contents(output), key=lambda name: name == _STATUS_FILE):
                output.remove(name)
            output.remove_if_empty()

    def write_part_files(self, lock_stack: contextlib.ExitStack) -> None:
        """Write a file for each shard. Files that an earlier attempt completed are kept.

        Rank 0 locks the directory until `lock_stack` closes.
        """
        world, output = self._world, self._output
        weights_digest = compute_weights_digest(self._model.state_dict())
        thresholds = self._engine.loader.task.thresholds or []
        identity = compute_digest(weights_digest, self._store.digest, self._with_embeddings, *thresholds)
        if self._chosen:
            rows = {str(shard): rows for shard, rows in self._chosen.by_shard.items()}
            identity = compute_digest(identity, compute_content_digest(rows, None))
        is_resumed = world.run_and_broadcast(lambda: self._open_directory(identity, lock_stack))
        if not all(world.all_gather(output.exists(_STATUS_FILE))):
            raise PathGCNError(f"{output} is not visible on every host. Put --out on storage that they share.")
        missing_shards = self._find_missing_shards() if is_resumed else self._remove_parts()
        world.run_and_broadcast(lambda: self._write_status(identity, is_complete=False))
        log.info("Writing %d of %d files into the directory %s.", len(missing_shards), len(self._shards), output)
        if missing_shards:
            for shard, table in self._predict_shards(missing_shards):
                part_name, marker_name = self._get_part_names(shard)
                data = serialize_table(table, self._file_format)
                self._check_lock()
                output.write(part_name, data)
                output.write_record(marker_name, {"file": compute_checksum(data)})
        world.barrier()
        world.run_and_broadcast(lambda: self._write_status(identity, is_complete=True))

    def _write_status(self, identity: str | None, is_complete: bool) -> None:
        self._check_lock()
        self._output.write_record(_STATUS_FILE, {"identity": identity, "complete": is_complete})

    def _get_part_names(self, shard: int) -> tuple[str, str]:
        """The shard's data file, and the completion marker that holds its checksum."""
        return f"part-{shard:05d}.{self._file_format}", f"_part-{shard:05d}.json"

    def _open_directory(self, identity: str, lock_stack: contextlib.ExitStack) -> bool:
        """Lock the directory, and return whether its parts are of this prediction."""
        output = self._output
        self._file.remove()
        if not output.exists(_STATUS_FILE):
            require_empty(output, "a prediction")
        self._check_lock = lock_stack.enter_context(acquire_lock(output))
        output.remove_partial_files()
        status = output.try_read_record(_STATUS_FILE)
        is_resumed = status is not None and status["identity"] == identity
        self._write_status(identity if is_resumed else None, is_complete=False)
        return is_resumed

    def _remove_parts(self) -> list[int]:
        """A collective that removes another prediction's parts. Returns all the shards."""
        names = self._world.run_and_broadcast(lambda: list(filter(_PART_PATTERN.fullmatch, self._output.list_names())))
        for name in self._world.select_local(names):
            self._output.remove(name)
        self._world.barrier()
        return self._shards

    def _find_missing_shards(self) -> list[int]:
        """A collective that lists the shards with no complete part."""
        shards = self._world.select_local(self._shards)
        missing_by_rank = self._world.all_gather([shard for shard in shards if not self._is_part_complete(shard)])
        return sorted(shard for missing in missing_by_rank for shard in missing)

    def _is_part_complete(self, shard: int) -> bool:
        part_name, marker_name = self._get_part_names(shard)
        marker = self._output.try_read_record(marker_name)
        if marker is None or not self._output.exists(part_name):
            return False
        return bool(compute_checksum(self._output.read(part_name)) == marker["file"])
