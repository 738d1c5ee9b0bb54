"""Decide from fingerprints whether a store's rows are a run's training rows. Equal ids alone do not show it."""

import enum
import math
from typing import NamedTuple

import numpy as np

from pathgcn.trainer.overlap.fingerprints import SKETCH_BITS, Fingerprints, mix_bits

_MIN_AGREEMENT = 0.15
_STRONG_AGREEMENT = 0.8
_CONCLUSIVE_Z_SCORE = 3.5
_SUGGESTIVE_Z_SCORE = 2.0
_CONSTANT_SIMILARITY = 0.99  # Values that are this similar by chance identify nothing.


class IdRelation(enum.Enum):
    """What an id that occurs both in a store and among the training rows stands for."""

    SAME_ROW = enum.auto()
    UNRELATED = enum.auto()
    AMBIGUOUS = enum.auto()


class _Agreement(NamedTuple):
    kappa: float  # Cohen's: 0 by chance, 1 if perfect.
    standard_error: float  # Of `kappa`.
    is_constant: bool = False

    def is_significant(self, z_score: float) -> bool:
        return self.kappa >= max(_MIN_AGREEMENT, z_score * self.standard_error)


def _measure_agreement(paired: np.ndarray, shuffled: np.ndarray) -> _Agreement:
    """Compare the similarities, from 0 to 1, of rows with equal ids to those of rows that are paired at random."""
    chance = float(shuffled.mean())
    if chance > _CONSTANT_SIMILARITY:
        return _Agreement(0.0, 0.0, is_constant=True)
    standard_error = math.sqrt((paired.var() + shuffled.var()) / len(paired))
    return _Agreement((float(paired.mean()) - chance) / (1 - chance), standard_error / (1 - chance))


def _compare_sketches(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(1 - np.bitwise_count(first ^ second) / SKETCH_BITS)


def _shuffle_within_groups(order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's successor in its group, cyclically, in a sort by `order`. A row that is alone gets another group's."""
    rows = np.lexsort([order, groups])
    _, starts, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
    successors = np.roll(rows, -1)
    starts, sizes = starts[sizes > 1], sizes[sizes > 1]
    successors[starts + sizes - 1] = rows[starts]
    return successors[rows.argsort()]


def infer_id_relation(trained: Fingerprints, found: Fingerprints) -> IdRelation:
    """Row i of `trained` and row i of `found` have the same id. There must be a row.

    Labels, features and degrees are three pieces of evidence. The last two are compared within each label, so that
    two graphs that are merely sorted by class agree on the labels alone. Nearly equal features count twice.
    """
    if (trained.content == found.content).all():
        return IdRelation.SAME_ROW
    order = mix_bits(trained.key)
    any_row = _shuffle_within_groups(order, np.zeros_like(order))
    same_label = _shuffle_within_groups(order, mix_bits(trained.label) + found.label)
    labels = _measure_agreement(trained.label == found.label, trained.label == found.label[any_row])
    degrees = _measure_agreement(trained.degree == found.degree, trained.degree == found.degree[same_label])
    features = _measure_agreement(
        _compare_sketches(trained.sketch, found.sketch), _compare_sketches(trained.sketch, found.sketch[same_label])
    )

    def count_votes(z_score: float) -> int:
        vote_count = sum(agreement.is_significant(z_score) for agreement in (labels, degrees, features))
        if features.is_constant:  # They cannot disagree, but the structures of graphs, which contents cover, can.
            has_equal_contents = (trained.content == found.content).mean() >= _MIN_AGREEMENT
            return vote_count + bool(degrees.is_significant(z_score) or has_equal_contents)
        return vote_count + (features.is_significant(z_score) and features.kappa >= _STRONG_AGREEMENT)

    if count_votes(_CONCLUSIVE_Z_SCORE) >= 3:
        return IdRelation.SAME_ROW
    return IdRelation.AMBIGUOUS if count_votes(_SUGGESTIVE_Z_SCORE) >= 2 else IdRelation.UNRELATED


def exceeds_coincidence(trained_counts: np.ndarray, found_counts: np.ndarray, found_row_count: int) -> bool:
    """Whether more contents recur in a store than independent rows would repeat.

    The counts give each distinct content's occurrences among the training rows and among the store's rows. Only those
    that occur once in training are used; the Good-Turing estimate gives their total probability.
    """
    is_unique = trained_counts == 1
    unique_count, repeated_count = int(is_unique.sum()), int((trained_counts == 2).sum())
    max_repeated_count = (1 + math.sqrt(repeated_count)) ** 2  # An upper confidence bound of its Poisson mean.
    rate = 2 * max_repeated_count / max(unique_count, 1) * found_row_count / trained_counts.sum()
    expected_count = unique_count * -math.expm1(-rate)
    threshold = expected_count + _CONCLUSIVE_Z_SCORE * math.sqrt(expected_count)
    return bool(np.count_nonzero(found_counts[is_unique]) > threshold)
