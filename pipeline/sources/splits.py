"""Published splits as roles, and the splits that pathgcn generates.

A generated role is a function of the seed and the row's id. `--stratify`, and the folds of a set of graphs, which are
a published protocol, shuffle within each class instead.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba import njit

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter, iter_slices
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.graph.rng import compute_splitmix64, derive_seed
from pathgcn.pipeline.store.manifest import LabelLevel
from pathgcn.pipeline.store.reader import NONE, TEST, TRAIN, VALID, has_label

ROLE_NAMES = {TRAIN: "train", VALID: "valid", TEST: "test"}
_RANDOM_ROLE_CYCLE = np.array([TRAIN, VALID, TRAIN, TEST, TRAIN], np.int8)
_DEFAULT_FOLD_COUNT = 10
_VALIDATION_PERIOD = 9  # One in this many rows outside a fold's test set validates.
_RANDOM_STREAM, _FOLD_STREAM, _VALIDATION_STREAM = range(1 << 21, (1 << 21) + 3)


def build_roles(selections: Sequence[Any], row_count: int, origin: str) -> np.ndarray:
    """Each row's role. `selections` holds the training, validation and test rows, each as a mask or as indices."""
    roles = np.zeros(row_count, np.int8)
    for (role, name), selection in zip(ROLE_NAMES.items(), map(np.asarray, selections), strict=True):
        if selection.dtype == bool and selection.shape != (row_count,):
            raise PathGCNError(f"{origin}: the {name} mask has shape {selection.shape}; it needs {row_count} rows.")
        rows = np.flatnonzero(selection) if selection.dtype == bool else selection.astype(np.int64).ravel()
        if len(rows) and not 0 <= rows.min() <= rows.max() < row_count:
            raise PathGCNError(f"{origin}: the {name} split names rows outside 0 to {row_count - 1}.")
        if len(overlap := rows[roles[rows] != NONE]):
            raise PathGCNError(
                f"{origin}: the splits overlap. Row {overlap[0]} (from 0) is in both {ROLE_NAMES[roles[overlap[0]]]} "
                f"and {name}; keep it in one."
            )
        roles[rows] = role
    return roles


def split_by_time(times: np.ndarray, labels: np.ndarray, origin: str) -> np.ndarray:
    """Each row's role: about the oldest 60% of the labelled rows train, the next 20% validate, and the newest test.

    Rows with equal times share a role, and a row whose time is NaN has none.
    """
    has_time, is_labelled = ~np.isnan(times), find_labelled_rows(labels)
    if not is_labelled.any():
        return np.full(len(times), NONE, np.int8)
    distinct, counts = np.unique(times[has_time & is_labelled], return_counts=True)
    if len(distinct) < 3:
        raise PathGCNError(
            f"{origin}: the labelled rows have {len(distinct)} different times, and a split by time needs 3. Name "
            "another --time-column, or leave it out."
        )
    shares = np.cumsum(counts) / counts.sum()  # Of the rows up to and including each time.
    last_train = int(np.abs(shares[:-2] - 0.6).argmin())
    last_valid = last_train + 1 + int(np.abs(shares[last_train + 1 : -1] - 0.8).argmin())
    roles = np.array([TRAIN, VALID, TEST], np.int8)[np.searchsorted(distinct[[last_train, last_valid]], times)]
    roles[~has_time] = NONE
    return roles


def find_labelled_rows(labels: np.ndarray) -> np.ndarray:
    """`has_label` for memory-mapped `labels` of any size."""
    return np.concatenate([has_label(labels[block]) for block in iter_slices(len(labels), labels[:1].nbytes)])


@njit(nogil=True, cache=True)
def _assign_buckets(keys: np.ndarray, bucket_count: int, seed: int) -> np.ndarray:
    """A uniform bucket for each id key, which depends on no other key.

    Each aligned range of `bucket_count` keys is a random permutation of the buckets, so consecutive ids fill them
    evenly.
    """
    buckets = np.empty(len(keys), np.int8)
    for row, key in enumerate(keys):
        range_key = compute_splitmix64(np.uint64(seed), key // bucket_count)
        own_draw, rank = compute_splitmix64(range_key, key % bucket_count), 0
        for offset in range(bucket_count):
            rank += compute_splitmix64(range_key, offset) < own_draw
        buckets[row] = rank
    return buckets


def _generate_folds_by_id(keys: np.ndarray, fold_count: int, seed: int) -> Iterator[np.ndarray]:
    """For each fold, the role of each key."""
    test_folds = _assign_buckets(keys, fold_count, derive_seed(seed, _FOLD_STREAM))
    for fold in range(fold_count):
        is_valid = _assign_buckets(keys, _VALIDATION_PERIOD, derive_seed(seed, _VALIDATION_STREAM, fold)) == 0
        roles = np.where(test_folds == fold, TEST, np.where(is_valid, VALID, TRAIN))
        if not np.isin((TRAIN, TEST), roles).all():
            raise PathGCNError(
                f"--folds {fold_count} leaves fold {fold} without training or test rows among {len(keys)} labelled "
                "rows. Add --stratify."
            )
        yield roles


def _expand_roles(roles: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    expanded = np.zeros(row_count, np.int8)
    expanded[rows] = roles
    return expanded


def _shuffle_within_classes(labels: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle `rows` and sort them by class, so that a round-robin assignment is stratified."""
    rows = rng.permutation(rows)
    return rows[np.argsort(labels[rows], kind="stable")] if labels.ndim == 1 else rows


def _generate_stratified_folds(
    labels: np.ndarray,
    rows: np.ndarray,
    fold_count: int,
    published_folds: list[np.ndarray] | None,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """The roles of each fold. A ninth of the `rows` outside a fold's test set are its validation set."""
    shuffled = _shuffle_within_classes(labels, rows, rng)
    if published_folds and len(published_folds) == fold_count:
        test_sets = published_folds
    else:
        test_sets = [shuffled[fold::fold_count] for fold in range(fold_count)]
    for fold, test in enumerate(test_sets):
        if published_folds is None:
            remaining = shuffled[~np.isin(shuffled, test)]
        else:
            remaining = _shuffle_within_classes(labels, np.setdiff1d(rows, test), rng)
        is_valid = np.arange(len(remaining)) % _VALIDATION_PERIOD == 1
        yield build_roles((remaining[~is_valid], remaining[is_valid], test), len(labels), f"fold {fold}")


def write_splits(
    writer: StageWriter,
    labels: np.ndarray,
    row_order: np.ndarray,
    given_splits: dict[str, np.ndarray],
    settings: PreprocessSettings,
    notes: list[str],
    level: LabelLevel = "node",
    published_folds: list[np.ndarray] | None = None,
    graph_keys: np.ndarray | None = None,
) -> list[str]:
    """Write `y_roles` and return the names of the splits, the default first.

    `row_order` lists the rows in the order of the id index. `published_folds` holds each fold's test rows. It is None
    for tables, whose stratified folds share one shuffle; for other sources it is a list, possibly empty, and each fold
    is shuffled again. `graph_keys` holds the key of each graph's id, where that is not its number.
    """
    is_labelled = find_labelled_rows(labels)
    rows = row_order[is_labelled[row_order]]
    if level == "graph":
        keys = rows if graph_keys is None else graph_keys[rows]
    else:
        keys = writer.read("id_keys")[is_labelled[row_order]]
    rng, splits = np.random.default_rng(settings.seed), dict(given_splits)
    if not len(rows):
        if settings.inductive:
            raise PathGCNError("--inductive needs labels. Name them with --label.")
        notes.append("There are no labels, so this store can be predicted on but not trained on.")
    for name, roles in given_splits.items():
        if len(rows) and not (roles[rows] == TRAIN).any():
            raise PathGCNError(f"The training split of {name!r} is empty: mark some labelled rows as train.")
    if "random" not in splits:
        if settings.stratify:
            shuffled = _shuffle_within_classes(labels, rows, rng)
            splits["random"] = _expand_roles(np.resize(_RANDOM_ROLE_CYCLE, len(rows)), shuffled, len(labels))
        else:
            buckets = _assign_buckets(keys, len(_RANDOM_ROLE_CYCLE), derive_seed(settings.seed, _RANDOM_STREAM))
            splits["random"] = _expand_roles(_RANDOM_ROLE_CYCLE[buckets], rows, len(labels))
            if level == "graph":
                rng.permutation(rows)  # The folds of a set of graphs are defined by the generator's later draws.
        if len(rows) and not given_splits:
            notes.append(
                f"No split is given, so 'random' is made: 60% train, 20% valid, 20% test, seed {settings.seed}."
            )
    fold_count = settings.folds
    if fold_count is None and level == "graph" and len(rows) >= 2 * _DEFAULT_FOLD_COUNT:
        fold_count = _DEFAULT_FOLD_COUNT
    if fold_count:
        if 2 * fold_count > len(rows):
            raise PathGCNError(f"--folds {fold_count} is too many for {len(rows)} labelled rows.")
        if settings.stratify or level == "graph":
            folds = _generate_stratified_folds(labels, rows, fold_count, published_folds, rng)
        else:
            fold_roles = _generate_folds_by_id(keys, fold_count, settings.seed)
            folds = (_expand_roles(roles, rows, len(labels)) for roles in fold_roles)
        splits |= {f"fold-{fold}": roles for fold, roles in enumerate(folds)}
    for block in iter_slices(len(labels), len(splits)):
        writer.append("y_roles", np.stack([roles[block] for roles in splits.values()], 1))
    return list(splits)
