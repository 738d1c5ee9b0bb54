"""Recognise a data set's directory by the names of its files."""

from collections.abc import Iterable
from pathlib import Path

_RAW_DIRECTORIES = ("", "raw/", "geom_gcn/raw/")


def find_raw_file(directory: Path, pattern: str) -> Path | None:
    """The first match of `pattern` in `directory` or in one of PyG's subdirectories for raw files."""
    for prefix in _RAW_DIRECTORIES:
        if matches := sorted(directory.glob(prefix + pattern)):
            return matches[0]
    return None


def collect_files(directory: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The matches of `patterns` at any depth, keyed by their path relative to `directory`."""
    paths = [path for pattern in patterns for path in sorted(directory.rglob(pattern))]
    return {str(path.relative_to(directory)): path for path in paths}
