"""The node and graph property sets of the Open Graph Benchmark, in its CSV or binary layout."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.layout import collect_files
from pathgcn.pipeline.sources.datasets.numeric_csv import read_integers, try_read_numbers
from pathgcn.pipeline.sources.edge_attributes import EdgeAttributes
from pathgcn.pipeline.sources.files import open_npz, translate_read_errors
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.schema import StagedSource
from pathgcn.pipeline.sources.splits import build_roles
from pathgcn.pipeline.store.manifest import LabelLevel

_NPZ_COPY_COUNT = 2.5


class _Protocol(NamedTuple):
    """A set's `eval metric` and `add_inverse_edge` in OGB's `master.csv`."""

    metric: str | None
    add_inverse_edge: bool


_MOLECULE_METRICS = {"pcba": "pr-auc", "muv": "pr-auc", "esol": "rmse", "freesolv": "rmse", "lipo": "rmse"}
_MOLECULE_METRICS |= dict.fromkeys(("bace", "bbbp", "clintox", "sider", "tox21", "toxcast", "hiv", "chembl"), "roc-auc")
_PROTOCOLS = {name: _Protocol(metric, True) for name, metric in _MOLECULE_METRICS.items()} | {
    "ppa": _Protocol("accuracy", True),
    "proteins": _Protocol("roc-auc", True),
    "products": _Protocol("accuracy", True),
    "arxiv": _Protocol("accuracy", False),
    "papers100m": _Protocol("accuracy", False),
}
# The directories of OGB's loader (`ogbg_molhiv`) and of its archives (`hiv`).
_DIRECTORY_NAME = re.compile(rf"(?:ogb[gn][-_])?(?:mol)?({'|'.join(_PROTOCOLS)})(?:philicity)?(?:[-_](?:pyg|dgl|bin))?")
_AVERAGE_PRECISION_TASK_COUNTS = (17, 128)  # Those of molmuv and molpcba.


def _find_named_protocol(directory: Path) -> _Protocol | None:
    match = _DIRECTORY_NAME.fullmatch(directory.resolve().name.lower())
    return _PROTOCOLS[match[1]] if match else None


def _infer_protocol(directory: Path, level: LabelLevel, y: np.ndarray | None) -> _Protocol:
    """The protocol of a renamed directory, from the name of its split and from its labels."""
    split_names = {path.name for path in directory.glob("split/*")}
    add_inverse_edge = not split_names.isdisjoint(("scaffold", "species", "sales_ranking"))
    if y is None:
        return _Protocol(None, add_inverse_edge)
    values, task_count, metric = y[~np.isnan(y)], y.shape[-1] if y.ndim > 1 else 1, None
    if (level == "graph" or task_count > 1) and np.isin(values, (0, 1)).all():
        metric = "pr-auc" if "scaffold" in split_names and task_count in _AVERAGE_PRECISION_TASK_COUNTS else "roc-auc"
    elif (values != values.round()).any():
        metric = "rmse"
    return _Protocol(metric, add_inverse_edge)


class _RawArrays(NamedTuple):
    edge_index: np.ndarray  # Nodes are numbered within their graph.
    node_counts: np.ndarray
    edge_counts: np.ndarray
    x: np.ndarray | None
    y: np.ndarray | None


def _read_binary_layout(raw_directory: Path, level: LabelLevel, memory: int) -> _RawArrays:
    data_file, label_file = raw_directory / "data.npz", raw_directory / f"{level}-label.npz"
    with translate_read_errors(label_file), open_npz(label_file, memory, _NPZ_COPY_COUNT) as archive:
        y = archive[f"{level}_label"]
    with translate_read_errors(data_file), open_npz(data_file, memory, _NPZ_COPY_COUNT) as archive:
        return _RawArrays(
            archive["edge_index"], archive["num_nodes_list"], archive["num_edges_list"], archive.get("node_feat"), y
        )


def _read_csv_layout(raw_directory: Path, level: LabelLevel, memory: int) -> _RawArrays:
    edge_index = read_integers(raw_directory / "edge.csv.gz", memory).T
    return _RawArrays(
        edge_index=edge_index,
        node_counts=read_integers(raw_directory / "num-node-list.csv.gz", memory)[:, 0],
        edge_counts=read_integers(raw_directory / "num-edge-list.csv.gz", memory)[:, 0],
        x=try_read_numbers(raw_directory / "node-feat.csv.gz", memory, reserved_bytes=edge_index.nbytes),
        y=try_read_numbers(raw_directory / f"{level}-label.csv.gz", memory, keep_empty_lines=True),
    )


class OgbReader(MemoryGraphReader[tuple[Path, bool]]):
    """The handle is the directory, and whether the store is directed."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[tuple[Path, bool]] | None:
        if not isinstance(location, Path):
            return None
        if any((location / "raw" / name).exists() for name in ("triplet-type-list.csv.gz", "num_nodes_dict.npz")):
            raise PathGCNError(
                f"{location} is a heterogeneous OGB set, with an id space for each node type. pathgcn has no node "
                "types; save the edges among one type as a table."
            )
        if not any((location / "raw" / name).exists() for name in ("num-node-list.csv.gz", "data.npz")):
            return None
        files = collect_files(location, ["raw/*.csv.gz", "raw/*.npz", "split/*/*.csv.gz"])
        return Source((location, settings.directed), settings, files)

    def stage(self, writer: StageWriter, source: Source[tuple[Path, bool]], memory: int) -> StagedSource:
        protocol = _find_named_protocol(source.handle[0])
        if protocol and protocol.metric == "rmse" and not source.settings.task:
            source = dataclasses.replace(source, settings=dataclasses.replace(source.settings, task="regression"))
        return super().stage(writer, source, memory)

    def read(self, handle: tuple[Path, bool], memory: int) -> MemoryGraph:
        directory, is_directed = handle
        raw_directory = directory / "raw"
        level: LabelLevel = "graph" if any(raw_directory.glob("graph-label.*")) else "node"
        read_layout = _read_binary_layout if (raw_directory / "data.npz").exists() else _read_csv_layout
        edge_index, node_counts, edge_counts, x, y = read_layout(raw_directory, level, memory)
        graph_count, edge_count = len(node_counts), edge_index.shape[1]
        if len(edge_counts) != graph_count or edge_counts.sum() != edge_count:
            raise PathGCNError(
                f"{raw_directory}: the edge counts do not add up to the {edge_count} edges. A file is truncated."
            )
        if graph_count > 1:
            edge_index = edge_index + np.repeat(np.cumsum(node_counts) - node_counts, edge_counts)
        protocol = _find_named_protocol(directory) or _infer_protocol(directory, level, y)
        if protocol.add_inverse_edge and is_directed:  # An undirected store has both directions anyway.
            edge_index = np.concatenate([edge_index, edge_index[::-1]], 1)
        graph = MemoryGraph(
            str(directory), int(node_counts.sum()), edge_index, y=y, level=level, metric=protocol.metric
        )
        if graph_count > 1 or level == "graph":
            graph.graph_index = np.repeat(np.arange(graph_count), node_counts)
        if level == "graph" and x is not None and x.dtype.kind == "i":
            graph.categorical_x = x  # Such as atom types.
        else:
            graph.x = x
        label_count = graph_count if level == "graph" else graph.node_count
        for train_file in sorted(directory.glob("split/*/train.csv.gz")):
            split_directory = train_file.parent
            rows = [read_integers(split_directory / f"{role}.csv.gz", memory) for role in ("train", "valid", "test")]
            name = split_directory.name if graph.splits else "public"
            graph.splits[name] = build_roles(rows, label_count, str(split_directory))
        return graph

    def read_edge_attributes(self, handle: tuple[Path, bool], graph: MemoryGraph, memory: int) -> EdgeAttributes | None:
        directory, is_directed = handle
        if (data_file := directory / "raw/data.npz").exists():
            with translate_read_errors(data_file), open_npz(data_file, memory, _NPZ_COPY_COUNT) as archive:
                values = archive.get("edge_feat")
        else:
            values = try_read_numbers(directory / "raw/edge-feat.csv.gz", memory, False, graph.edge_index.nbytes)
        if values is None:
            return None
        protocol = _find_named_protocol(directory) or _infer_protocol(directory, graph.level, graph.y)
        edge_index = graph.edge_index
        if protocol.add_inverse_edge and is_directed:
            edge_index = edge_index[:, : edge_index.shape[1] // 2]
        if graph.level == "graph" and values.dtype.kind == "i":  # Such as bond types.
            return EdgeAttributes(edge_index, categories=values, is_undirected=protocol.add_inverse_edge)
        return EdgeAttributes(edge_index, numbers=values, is_undirected=protocol.add_inverse_edge)
