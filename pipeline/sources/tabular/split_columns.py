"""The split columns and mask columns of a node table."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.tabular.cells import UNSET_WORDS, ColumnProfile, match_words, parse_booleans
from pathgcn.pipeline.sources.tabular.node_rows import NodeRows
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch
from pathgcn.pipeline.store.reader import NONE, TEST, TRAIN, VALID

_ROLE_WORDS = {
    TRAIN: ("train", "training", "tr"),
    VALID: ("valid", "val", "validation", "dev", "va"),
    TEST: ("test", "testing", "te"),
    NONE: UNSET_WORDS,
}
_ROLE_BY_WORD = {word: role for role, words in _ROLE_WORDS.items() for word in words}
_MASK_NAME = re.compile(
    r"(?P<prefix>is|in|mask|split)?(?P<word>train|training|val|valid|validation|dev|test|testing)"
    r"(?P<suffix>masks?|set|split|flag)?(?P<number>\d*)"
)


def has_split_name(normalized_name: str) -> bool:
    return normalized_name == "split" or bool(_MASK_NAME.fullmatch(normalized_name))


def find_mask_columns(table: NodeRows, excluded: Collection[int]) -> dict[str, dict[int, int]]:
    """For each split, the mask column of each role. A number after the names, as in `train_mask_0`, tells the split."""
    matches = [
        (index, match)
        for index, name in enumerate(table.normalized_names)
        if index not in excluded and (match := _MASK_NAME.fullmatch(name)) and ("mask" in name or not match["number"])
    ]
    matches.sort(key=lambda item: ("mask" not in item[1][0], len(item[1]["number"]), item[1]["number"]))
    splits: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for index, match in matches:
        name = f"masks-{match['number']}" if match["number"] else "masks"
        splits[name].setdefault(_ROLE_BY_WORD[match["word"]], index)
    masks = {}
    for name, columns in splits.items():
        names = [table.normalized_names[index] for index in columns.values()]
        if TRAIN in columns and names != ["training"]:
            masks[name] = columns
        elif any("mask" in column_name or column_name == "istest" for column_name in names):
            raise PathGCNError(
                f"{table.path} has the masks {[table.names[index] for index in columns.values()]} but no train_mask. "
                "Add one, or name them in --ignore."
            )
    return masks


def holds_roles(profile: ColumnProfile, origin: str) -> bool:
    """Whether a column of any name is a split. Raises if it has other words besides those of a split."""
    if profile.kind != "text":
        return False
    words = {value.strip().lower() for value in profile.distinct_values}
    roles = {_ROLE_BY_WORD.get(word) for word in words}
    if None not in roles:
        return TRAIN in roles and not roles.isdisjoint((VALID, TEST))
    if len(words) <= 8 and words & {"train", "training"} and words & {"val", "valid", "validation", "test", "testing"}:
        other_word = min(words - _ROLE_BY_WORD.keys())
        raise PathGCNError(
            f"{origin}, column {profile.name!r} looks like a split, but {other_word!r} is not one. Write train, valid "
            "or test, or name the column in --categorical or --ignore."
        )
    return False


def parse_roles(rows: RowBatch, index: int, name: str) -> np.ndarray:
    """Roles from one column of words such as `train`."""
    roles = np.full(len(rows), -1, np.int8)
    for role, words in _ROLE_WORDS.items():
        roles[match_words(rows.columns[index], words)] = role
    message = "{} is not a split. Write train, valid or test, or leave the cell empty. For times, use --time-column."
    rows.raise_if_invalid(roles < 0, index, name, message)
    return roles


def parse_masks(rows: RowBatch, column_by_role: dict[int, int], names: list[str]) -> np.ndarray:
    """Roles from one boolean column for each role."""
    roles = np.zeros(len(rows), np.int8)
    for role, index in column_by_role.items():
        mask = parse_booleans(rows, index, names[index]) == 1
        message = "the splits overlap: this row is in two. Keep it in one."
        rows.raise_if_invalid(mask & (roles != NONE), index, names[index], message)
        roles[mask] = role
    return roles
