"""Find a run's training rows among the validation and test rows of a store."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.store.reader import TEST, VALID, Store, has_label
from pathgcn.trainer.distributed.outcomes import run_and_gather
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.overlap.fingerprints import FingerprintReader, Fingerprints, read_row_keys
from pathgcn.trainer.overlap.identity import IdRelation, exceeds_coincidence, infer_id_relation
from pathgcn.trainer.overlap.training_rows import TrainingRows, group_shards
from pathgcn.trainer.records import Encoding
from pathgcn.trainer.tasks.heads import HEADS

type PackedMasks = dict[int, np.ndarray]  # By shard: a bit for each of its rows, from `np.packbits`.


class Overlap(NamedTuple):
    masks: PackedMasks  # Of the validation and test rows that the run trained on.
    has_same_ids: bool = False  # Whether every training row that is in the store has its id there.


class _Matches(NamedTuple):
    """What some shards have in common with the sample of training rows."""

    same_id: Fingerprints  # The labelled rows whose id is in the sample.
    content_counts: np.ndarray  # For each distinct content of the sample, the labelled rows that have it.
    row_count: int  # Labelled rows.


def _find_sorted(sorted_values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each query is in `sorted_values`, which is not empty, and its index if it is."""
    indices = np.searchsorted(sorted_values, queries).clip(max=len(sorted_values) - 1)
    return sorted_values[indices] == queries, indices


def is_subset(rows: TrainingRows, other_rows: TrainingRows) -> bool:
    """Whether `other_rows` has the id of each of `rows`."""
    for keys in rows.iterate_keys():
        for other_keys in other_rows.iterate_keys():
            keys = keys[~_find_sorted(other_keys, keys)[0]]
        if len(keys):
            return False
    return True


@dataclass(frozen=True)
class OverlapSearch:
    """Its public methods are collectives."""

    store: Store
    split: str
    encoding: Encoding
    training_rows: TrainingRows
    world: World
    run_name: str  # The subject of "trained on" in errors.

    def find_by_id(self) -> Overlap:
        return Overlap(self._gather_masks(by_id=True, contents=np.empty(0, np.uint64)), has_same_ids=True)

    def find_by_evidence(self) -> Overlap:
        """By id where ids denote the same rows as in training, and by content where rows have other ids."""
        sample = self.world.run_and_broadcast(self.training_rows.read_sample)
        contents, trained_counts = np.unique(sample.content, return_counts=True)
        matches = run_and_gather(self.world, lambda: self._match_sample(sample, contents))
        found = Fingerprints.concatenate([match.same_id for match in matches])
        found = found.select(found.key.argsort())
        trained = sample.select(np.searchsorted(sample.key, found.key))
        relation = infer_id_relation(trained, found) if len(found.key) else IdRelation.UNRELATED
        has_same_ids = relation is IdRelation.SAME_ROW

        unmoved_contents = found.content[found.content == trained.content]
        is_moved = np.bincount(np.searchsorted(contents, unmoved_contents), minlength=len(contents)) < trained_counts
        found_counts = np.sum([match.content_counts for match in matches], axis=0)
        has_all_contents = (found_counts >= trained_counts).all()
        is_renumbered = has_all_contents and (self._has_training_size() or (found_counts == trained_counts).all())
        # A held-out row may equal a training row by coincidence. It is no copy if that row still has its id.
        copy_counts = found_counts * is_moved
        row_count = sum(match.row_count for match in matches)
        if (is_renumbered and not has_same_ids) or exceeds_coincidence(trained_counts, copy_counts, row_count):
            self._require_identifying_contents(trained_counts)
            if has_all_contents or relation is IdRelation.UNRELATED:
                return Overlap(self._gather_masks(by_id=False, contents=contents))
            if has_same_ids:
                return Overlap(self._gather_masks(by_id=True, contents=contents[is_moved]))
        if relation is IdRelation.AMBIGUOUS:
            raise PathGCNError(
                f"{self.store.directory} has ids of rows that {self.run_name} trained on, but their labels, features "
                "and degrees agree only in part, so they may or may not be the same rows. Add --overlap ids to leave "
                "them out of the scores, or --overlap none if it is another graph."
            )
        return self.find_by_id() if has_same_ids else Overlap({})

    def _has_training_size(self) -> bool:
        summary = self.training_rows.summary
        return (summary.node_count, summary.arc_count) == (self.store.node_count, self.store.arc_count)

    def _require_identifying_contents(self, trained_counts: np.ndarray) -> None:
        """Graphs with equal contents are the same input to a model. Nodes with equal contents are not."""
        is_complete = trained_counts.sum() == self.training_rows.summary.row_count
        is_mostly_unique = 2 * np.count_nonzero(trained_counts == 1) >= trained_counts.sum()
        if not (is_complete and (is_mostly_unique or HEADS[self.encoding.level].selects_graphs)):
            raise PathGCNError(
                f"{self.store.directory} seems to hold rows that {self.run_name} trained on under other ids, and they "
                "cannot all be identified. Preprocess it with the training graph's ids. Otherwise add --overlap ids to "
                "leave out only the rows with a training row's id, or --overlap none if it is another graph."
            )

    def _match_sample(self, sample: Fingerprints, contents: np.ndarray) -> _Matches:
        store, reader = self.store, FingerprintReader(self.store, self.encoding)
        parts, content_counts, row_count = [], np.zeros(len(contents), np.int64), 0
        for shard in self.world.select_local(range(store.shard_count)):
            if len(rows := np.flatnonzero(has_label(store.read_labels(shard, self.split)[0]))):
                fingerprints = reader.read_shard(shard, rows)
                has_content, content_indices = _find_sorted(contents, fingerprints.content)
                np.add.at(content_counts, content_indices[has_content], 1)
                parts.append(fingerprints.select(_find_sorted(sample.key, fingerprints.key)[0]))
                row_count += len(rows)
        return _Matches(Fingerprints.concatenate(parts), content_counts, row_count)

    def _gather_masks(self, by_id: bool, contents: np.ndarray) -> PackedMasks:
        row_counts = self.store.get_labelled_counts(self.split, VALID) + self.store.get_labelled_counts(
            self.split, TEST
        )
        row_counts[np.arange(len(row_counts)) % self.world.size != self.world.rank] = 0
        rank_masks = run_and_gather(
            self.world, lambda: [self._mask_block(shards, by_id, contents) for shards in group_shards(row_counts)]
        )
        return {shard: mask for blocks in rank_masks for masks in blocks for shard, mask in masks.items()}

    def _mask_block(self, shards: list[int], by_id: bool, contents: np.ndarray) -> PackedMasks:
        """Mark the validation and test rows that have one of the sorted `contents` or, `by_id`, a training row's id."""
        store, rows = self.store, {}
        for shard in shards:
            labels, roles = store.read_labels(shard, self.split)
            rows[shard] = np.flatnonzero(has_label(labels) & np.isin(roles, (VALID, TEST)))
        is_trained = np.zeros(sum(map(len, rows.values())), bool)
        if by_id:
            keys = np.concatenate([read_row_keys(store, self.encoding.level, shard)[rows[shard]] for shard in shards])
            order = keys.argsort()  # Sorted queries are several times faster.
            for trained_keys in self.training_rows.iterate_keys():
                is_trained[order] |= _find_sorted(trained_keys, keys[order])[0]
        if len(contents):
            reader = FingerprintReader(store, self.encoding)
            queries = np.concatenate([reader.read_shard(shard, rows[shard]).content for shard in shards])
            is_trained |= _find_sorted(contents, queries)[0]
        masks, start = {}, 0
        for shard, row_count in zip(shards, HEADS[self.encoding.level].get_row_counts(store)[shards], strict=True):
            mask = np.zeros(row_count, bool)
            mask[rows[shard]] = is_trained[start : start + len(rows[shard])]
            masks[shard], start = np.packbits(mask), start + len(rows[shard])
        return masks
