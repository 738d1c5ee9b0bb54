"""Load the labels and roles of shards, in the model's numbering."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.store.reader import NONE, TEST, has_label
from pathgcn.trainer.data.assembler import SubgraphAssembler
from pathgcn.trainer.data.subgraph import NodeRange, Subgraph
from pathgcn.trainer.tasks.base import Task

ALL_ROWS_SPLIT = "all"  # Unless the store has a split of this name, every labelled row is a test row in it.


class Labels(NamedTuple):
    values: np.ndarray
    roles: np.ndarray  # NONE for a row that has no label.


def _concatenate_labels(parts: Iterable[Labels]) -> Labels:
    values, roles = zip(*parts, strict=True)
    return Labels(np.concatenate(values), np.concatenate(roles))


class LabelLoader:
    def __init__(self, assembler: SubgraphAssembler, split: str, task: Task) -> None:
        self._assembler = assembler
        self._store = assembler.store
        self._split = split
        self._task = task
        # By shard: the packed mask of the rows that lose their role. Set it before any labels are loaded.
        self.excluded_rows: Mapping[int, np.ndarray] = {}

    def require_matching_task(self) -> None:
        store = self._store
        if store.task != self._task.name:
            raise PathGCNError(
                f"The model's labels are {self._task.name}, but those of {store.directory} are "
                f"{store.task or 'missing'}. Preprocess it with the same --label and --task, or use `pathgcn predict`."
            )

    def find_shards(self, *roles: int) -> list[int]:
        """The shards that may have labelled rows in one of the roles."""
        store = self._store
        if self._split not in store.splits:
            return list(range(store.shard_count))
        return np.flatnonzero(sum(store.get_labelled_counts(self._split, role) for role in roles)).tolist()

    def load_labels(self, subgraph: Subgraph, is_reused: bool = False) -> Labels:
        """On the host. `is_reused` tells that the next batch is likely to need the same labels."""
        if is_reused:
            return self._assembler.load_merged("labels", subgraph, self._merge_labels)
        return self._assembler.load_cached(
            "labels", replace(subgraph, is_padded=False), lambda: self._merge_labels(subgraph)
        )

    def _merge_labels(self, subgraph: Subgraph) -> Labels:
        by_shard = self._assembler.load_parts("labels", subgraph, self.read_shard)
        if subgraph.ranges is None:
            return _concatenate_labels(by_shard.values())
        return self.read_ranges(subgraph.ranges, by_shard.__getitem__)

    def read_ranges(self, ranges: Iterable[NodeRange], read_shard: Callable[[int], Labels] | None = None) -> Labels:
        read_shard = read_shard or self.read_shard
        return _concatenate_labels(
            Labels(*(array[start:stop] for array in read_shard(shard))) for shard, start, stop in ranges
        )

    def read_shard(self, shard: int) -> Labels:
        self.require_matching_task()
        store = self._store
        is_stored_split = self._split in store.splits
        values, roles = store.read_labels(shard, self._split if is_stored_split else store.splits[0])
        roles = np.where(has_label(values), roles if is_stored_split else TEST, NONE).astype(np.int8)
        if shard in self.excluded_rows:
            roles[np.unpackbits(self.excluded_rows[shard], count=len(roles)) == 1] = NONE
        return Labels(self._task.map_labels(values, store.classes), roles)
