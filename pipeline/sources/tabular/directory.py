"""Assign the files of a directory their roles, by the words in their names."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Literal

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import (
    TEXT_SUFFIXES,
    is_table_file,
    list_unassigned_files,
    reject_transactional_table,
    split_words,
)
from pathgcn.pipeline.sources.other_formats import reject_other_format

type _Role = Literal["edges", "nodes", "features", "edge attributes"]

_WORD_PATTERNS: dict[_Role, re.Pattern[str]] = {
    "edges": re.compile(r"(all|train|valid|val|test|graph|my|raw)?edge(s|list|lists|index)?|cites"),
    "nodes": re.compile(r"\w*(nodes?(list|table|data)?|labels?|targets?)|vert(ex|ices|s)?|content"),
    "features": re.compile(r"(node)?feat(s|ures?)?"),
}
_ATTRIBUTE_WORD = re.compile(r"feat(s|ures?)?|attr(s|ibutes?)?|labels?|types?|weights?|times?|counts?|stats")
_NODE_DIRECTORY = re.compile(r"(nodes?|vertex|vertices)(\.\w+)?")
_PART_WORDS = {"train", "training", "valid", "val", "validation", "dev", "test"}


def _find_role(name: str) -> _Role | None:
    """The last word with a role decides: `edge_nodes` holds nodes, and `node_edges` holds edges."""
    role: _Role | None = None
    words = split_words(name)
    for previous_word, word in zip(["", *words], words, strict=False):
        if previous_word == "edge" and _ATTRIBUTE_WORD.fullmatch(word):
            return "edge attributes"
        for candidate, pattern in _WORD_PATTERNS.items():
            if pattern.fullmatch(word) and (role != "edges" or word in ("node", "nodes")):
                role = candidate
    return role


def _find_table_role(relative_path: Path) -> _Role | None:
    """A file whose name has no role takes that of its directory."""
    if role := _find_role(relative_path.name):
        return role
    return "edges" if "edges" in map(_find_role, relative_path.parent.parts) else None


def _get_series_name(path: Path) -> list[str]:
    """What the names of the parts of one table have in common."""
    words = split_words(path.name)
    return words[:1] if words[:1] == ["part"] else [word for word in words if word not in _PART_WORDS]


def _classify_files(directory: Path, files: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """The edge files, and the candidates for the node table and for the feature file."""
    roles = {path: _find_table_role(path.relative_to(directory)) for path in files}
    tables = [path for path in files if is_table_file(path) or (path.suffix == ".npy" and roles[path] == "edges")]
    feature_files = [
        path
        for path in files
        if path.suffix.lower() in (".json", ".npy", ".npz")
        and (path.name == "x.npy" or ("feat" in path.name.lower() and roles[path] != "edge attributes"))
    ]
    edge_files, node_files, feature_tables = (
        [path for path in tables if roles[path] == role] for role in ("edges", "nodes", "features")
    )
    node_tables = node_files
    if not node_files:
        node_files = [p for p in tables if _NODE_DIRECTORY.fullmatch(str(p.parent.relative_to(directory)).lower())]
        node_tables = sorted({path.parent for path in node_files})
    if not node_tables:
        node_tables = [path for path in feature_tables if "node" in path.name.lower()]
    feature_files += [path for path in feature_tables if path not in node_tables]
    other_files = sorted(set(tables) - {*edge_files, *node_files, *feature_tables})
    if edge_files and other_files:
        raise PathGCNError(
            f"Cannot tell whether {other_files[0]} holds edges. Move it, give it as --nodes, or name the edge file as "
            "the source."
        )
    for path in other_files:
        if _get_series_name(path) != _get_series_name(other_files[0]):
            raise PathGCNError(
                f"Cannot tell whether both {other_files[0]} and {path} hold edges. Put 'edges' in the name of each "
                "edge file, give the node table as --nodes, or name one file as the source."
            )
    if not edge_files and not other_files:
        for path in sorted(set(files) - {*tables, *feature_files}):
            reject_other_format(path)
        raise PathGCNError(
            f"{directory} holds no known data set and no edge table. Name the data set's own directory or a file."
        )
    return edge_files or other_files, node_tables, feature_files


def scan_directory(directory: Path, settings: PreprocessSettings) -> tuple[list[Path], PreprocessSettings]:
    """The edge files, and `settings` with `nodes` and `features` filled in where the directory has them."""
    files = list_unassigned_files(directory, settings)
    for parent in sorted({parent for path in files for parent in path.parents if parent.is_relative_to(directory)}):
        reject_transactional_table(parent)
    # Spark writes an empty text file for an empty partition.
    files = [p for p in files if p.stat().st_size or not (p.name.startswith("part-") and p.suffix in TEXT_SUFFIXES)]
    edge_files, node_tables, feature_files = _classify_files(directory, files)
    found: dict[str, Any] = {}
    for name, candidates in (("nodes", node_tables), ("features", feature_files)):
        if getattr(settings, name) is None and candidates:
            if len(candidates) > 1:
                raise PathGCNError(
                    f"{candidates[0]} and {candidates[1]} may both be the {name}. Choose with {format_flag(name)}."
                )
            found[name] = str(candidates[0])
    return edge_files, dataclasses.replace(settings, **found)
