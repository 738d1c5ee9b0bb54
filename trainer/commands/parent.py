"""Open the run that --init-from names, and derive a new run's record and initial state from it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from msgspec import UNSET
from msgspec.structs import replace

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.locks import holds_own_record
from pathgcn.pipeline.common.storage import Directory, compute_checksum, compute_digest
from pathgcn.pipeline.store.reader import VALID, Store
from pathgcn.trainer.commands.compatibility import require_same_positions
from pathgcn.trainer.commands.exclusion import (
    count_masked_rows,
    count_remaining_rows,
    find_overlap,
    merge_masks,
    open_training_rows,
)
from pathgcn.trainer.commands.resume import create_record
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.overlap.search import PackedMasks, is_subset
from pathgcn.trainer.overlap.training_rows import StoreTrainingRows, TrainingRows
from pathgcn.trainer.records import SPLITS_FILE, InitialState, Origin, ResolvedSettings, RunRecord, StateDict
from pathgcn.trainer.run import Run
from pathgcn.trainer.tasks.registry import get_task_class
from pathgcn.trainer.tensor_files import compute_weights_digest, serialize_tensor_file
from pathgcn.trainer.warm_start.encoding import extend_encoding, log_changes
from pathgcn.trainer.warm_start.origin import Ancestor, OriginFiles, list_ancestors
from pathgcn.trainer.warm_start.settings import require_same_model
from pathgcn.trainer.warm_start.weights import extend_weights


@dataclass(frozen=True)
class Parent:
    """It is read on first use, which a run that resumes never reaches, and is never written to."""

    location: str
    overlap: str
    split: str | None  # The new run's, if it is given.

    @cached_property
    def _run(self) -> Run:
        """Of a cross-validation, the run of the same split."""
        directory = Directory(self.location)
        if self.split and holds_own_record(directory, SPLITS_FILE):
            return Run(directory.get_path(self.split))
        return Run(self.location)

    @cached_property
    def _record(self) -> RunRecord:
        return self._run.read_record()

    @cached_property
    def _weights(self) -> StateDict:
        return self._run.load_best_model(self._record).weights

    @contextlib.contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except PathGCNError as error:
            raise type(error)(f"Cannot use --init-from {self.location}. {error}") from None

    def read_compatible_record(self, store: Store, given: TrainSettings) -> RunRecord:
        """Raises if the task, the level or the settings of the model differ."""
        with self._prefix_errors():
            encoding, task_name = self._record.encoding, get_task_class(store).name
            if (encoding.task, encoding.level) != (task_name, store.level):
                raise PathGCNError(
                    f"It has {encoding.task} labels of {encoding.level}s, but {store.directory} has {task_name} labels "
                    f"of {store.level}s. Preprocess with the same --label and --task, or train without --init-from."
                )
            require_same_model(given, self._record)
        return self._record

    def is_origin(self, origin: Origin) -> bool:
        """Whether it is where `origin` was, or has its weights."""
        if origin.run in (self.location, f"{self.location}/{self.split}"):
            return True
        with self._prefix_errors():
            return compute_weights_digest(self._weights) == origin.weights_digest

    def derive_run(
        self, store: Store, given: TrainSettings, settings: ResolvedSettings
    ) -> tuple[RunRecord, OriginFiles]:
        with self._prefix_errors():
            extended = extend_encoding(self._record.encoding, store, settings.split)
            require_same_positions(self._record, store)
            weights = extend_weights(self._weights, extended)
            record = create_record(store, given, settings, extended.encoding)
            masks, ancestors = self._search_ancestors(store, record)
        log_changes(self._record.encoding, extended, store)
        state = InitialState(weights, {shard: torch.from_numpy(mask) for shard, mask in masks.items()})
        state_data = serialize_tensor_file(state)
        origin = Origin(
            run=str(self._run.directory),
            identity=self._record.identity,
            weights_digest=compute_weights_digest(self._weights),
            overlap=self.overlap,
            excluded_row_count=count_masked_rows(masks),
            state_file=f"initial-{compute_checksum(state_data)}.pt",
            ancestors=[ancestor.location for ancestor, _ in ancestors],
            unrecorded_ancestors=[number for number, (_, rows) in enumerate(ancestors) if rows is None],
        )
        identity = compute_digest(record.identity, origin.identity, origin.weights_digest, origin.overlap)
        copies = [(replace(ancestor.record, result=None, model_file=UNSET), rows) for ancestor, rows in ancestors]
        return replace(record, identity=identity, origin=origin), OriginFiles(state_data, copies)

    def _search_ancestors(
        self, store: Store, record: RunRecord
    ) -> tuple[PackedMasks, list[tuple[Ancestor, TrainingRows | None]]]:
        """The validation and test rows that an ancestor trained on, and the ancestors whose rows must be copied.

        An ancestor whose rows the new run all trains on is dropped, so a chain of runs on a growing graph keeps none.
        """
        directory, split = self._run.directory, record.settings.split
        own_rows = StoreTrainingRows(store, record)
        masks: PackedMasks = {}
        ancestors: list[tuple[Ancestor, TrainingRows | None]] = []
        for ancestor in [Ancestor(str(directory), self._record, directory), *list_ancestors(directory, self._record)]:
            overlap = find_overlap(ancestor, store, split, self.overlap, World())
            masks = merge_masks(masks, overlap.masks)
            rows = None
            with contextlib.suppress(PathGCNError):  # `find_overlap` has raised it if it needs the rows.
                rows = open_training_rows(ancestor, store)
            if not (overlap.has_same_ids and (rows is None or is_subset(rows, own_rows))):
                ancestors.append((ancestor, rows))
        if store.get_labelled_counts(split, VALID).any() and not count_remaining_rows(store, split, VALID, masks):
            raise PathGCNError(
                f"It or one of its ancestors trained on all the validation rows of the split {split!r} of "
                f"{store.directory}, so none is left to select a model. Choose another --split."
            )
        return masks, ancestors
