"""Select the reader of a source."""

import os
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.download import DATASET_NAMES, download_dataset
from pathgcn.pipeline.sources.datasets.graph_file import GraphFileReader
from pathgcn.pipeline.sources.datasets.graphsaint import GraphSaintReader
from pathgcn.pipeline.sources.datasets.named_arrays import MatlabReader, NpyDirectoryReader
from pathgcn.pipeline.sources.datasets.npz import NpzReader
from pathgcn.pipeline.sources.datasets.ogb import OgbReader
from pathgcn.pipeline.sources.datasets.pyg_data import PygDataReader
from pathgcn.pipeline.sources.datasets.pyg_raw import GeomGcnReader, PlanetoidReader, PpiReader
from pathgcn.pipeline.sources.datasets.tu import TuReader
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.synthetic import SyntheticReader, is_synthetic_spec
from pathgcn.pipeline.sources.tabular.reader import TableReader

# The first reader that detects a source reads it. `TableReader` accepts any path, so it is the last.
READERS: list[Reader[Any]] = [
    PygDataReader(),
    SyntheticReader(),
    PlanetoidReader(),
    GeomGcnReader(),
    PpiReader(),
    TuReader(),
    GraphSaintReader(),
    OgbReader(),
    NpzReader(),
    MatlabReader(),
    NpyDirectoryReader(),
    GraphFileReader(),
    TableReader(),
]

_NODE_TABLE_SETTINGS = ("id", "label", "split_column", "time_column", "node_header", "vector", "text")
_EDGE_TABLE_SETTINGS = (
    "nodes",
    "features",
    "feature_rows",
    "source_column",
    "target_column",
    "header",
    "comments",
    "edge_layout",
    "bipartite",
    "categorical",
    "numeric",
    "ignore",
    "date",
    "date_order",
    "unknown_nodes",
    "graph_column",
)


def detect_source(source: object, settings: PreprocessSettings) -> tuple[Reader[Any], Source[Any]]:
    """The reader of the `source` argument of `preprocess`, and what that reader detected."""
    location = resolve_location(source)
    for reader in READERS:
        if detected := reader.detect(location, settings):
            _reject_unused_settings(detected)
            return reader, detected
    raise PathGCNError(f"No reader accepts the source {location}.")


def resolve_location(source: object) -> object:
    """A path or a data set's name becomes an existing `Path`. Other sources are returned as they are."""
    if not isinstance(source, str | os.PathLike):
        return source
    text = os.fspath(source)
    if is_synthetic_spec(text):
        return text
    path = Path(text).expanduser().absolute()
    if path.exists():
        return path
    if text.lower() in DATASET_NAMES:
        return download_dataset(text.lower())
    raise PathGCNError(
        f"The source {text} does not exist. Give a file, a directory, synthetic:nodes=N, or one of the names "
        f"{', '.join(DATASET_NAMES)}."
    )


def _reject_unused_settings(source: Source[Any]) -> None:
    if source.settings.label_level and not source.settings.graph_column:
        raise PathGCNError("--label-level needs --graph-column. Leave it out here.")
    unused: tuple[str, ...]
    if not source.edge_file_names:
        unused, requirement = _EDGE_TABLE_SETTINGS + _NODE_TABLE_SETTINGS, "an edge table as the source"
    elif not source.settings.nodes:
        unused, requirement = _NODE_TABLE_SETTINGS, "a node table, given with --nodes"
    else:
        return
    for name in unused:
        if getattr(source.settings, name) is not None:
            raise PathGCNError(f"{format_flag(name)} needs {requirement}. Leave it out here.")
