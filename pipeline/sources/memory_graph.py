"""Stage a graph that is read whole into memory."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.common.values import canonicalize_value
from pathgcn.pipeline.sources.edge_attributes import EdgeAttributes, write_edge_attributes
from pathgcn.pipeline.sources.features import (
    GENERATED_FEATURES_NOTE,
    append_sparse_features,
    check_feature_matrix,
    encode_one_hot,
)
from pathgcn.pipeline.sources.id_index import write_identity_index
from pathgcn.pipeline.sources.labels import LabelEncoder, encode_label_array
from pathgcn.pipeline.sources.reader import Reader, Source
from pathgcn.pipeline.sources.schema import EdgePiece, StagedSource, create_feature_column, describe_feature_column
from pathgcn.pipeline.sources.splits import write_splits
from pathgcn.pipeline.sources.tabular.edge_rows import split_into_pieces
from pathgcn.pipeline.sources.tabular.table import Table
from pathgcn.pipeline.store.manifest import FeatureColumn, LabelLevel
from pathgcn.pipeline.store.source_schema import ColumnSchema, SourceSchema, TableSchema

_MAX_SPARSE_DENSITY = 0.15


@dataclass
class MemoryGraph:
    """One graph or many. Nodes and graphs are numbered from 0."""

    origin: str  # Names the source in errors.
    node_count: int
    edge_index: np.ndarray  # [2, m], source and target
    edge_weights: np.ndarray | None = None
    edge_attributes: EdgeAttributes | None = None
    x: Any = None  # dense or sparse [node_count, f]
    categorical_x: np.ndarray | None = None  # [node_count, c]
    y: np.ndarray | None = None
    allow_negative_classes: bool = False  # Whether the format has no marker for a missing label.
    graph_index: np.ndarray | None = None  # Each node's graph.
    level: LabelLevel = "node"
    splits: dict[str, np.ndarray] = field(default_factory=dict)
    folds: list[np.ndarray] = field(default_factory=list)  # The test rows of published folds.
    dataset: str = ""
    metric: str | None = None


class MemoryGraphReader[T](Reader[T]):
    """The base of the readers that load a whole source."""

    @abstractmethod
    def read(self, handle: T, memory: int) -> MemoryGraph:
        """Load the source whose `Source.handle` is `handle`, using at most `memory` bytes."""

    def read_edge_attributes(self, handle: T, graph: MemoryGraph, memory: int) -> EdgeAttributes | None:
        """Override this to load the attributes only if they are used."""
        return graph.edge_attributes

    def stage(self, writer: StageWriter, source: Source[T], memory: int) -> StagedSource:
        graph = self.read(source.handle, memory)
        _check_edges(graph)
        staged = _stage_graph(writer, graph, source.settings)
        if source.settings.edge_features is False:
            return staged
        weights = graph.edge_weights if source.settings.weight_column != "none" else None
        try:
            if not (attributes := self.read_edge_attributes(source.handle, graph, memory)):
                return staged
            features, table = write_edge_attributes(writer, attributes, weights, graph.origin)
        except PathGCNError as error:
            raise PathGCNError(f"{error} --no-edge-features leaves out the edges' attributes.") from error
        schema = msgspec.structs.replace(staged.schema, tables=[*staged.schema.tables, table])
        return msgspec.structs.replace(staged, edge_features=features, schema=schema)


def _stage_graph(writer: StageWriter, graph: MemoryGraph, settings: PreprocessSettings) -> StagedSource:
    label_count = graph.node_count
    if graph.graph_index is not None:
        _check_graph_index(graph, graph.graph_index)
        writer.append("graph", graph.graph_index.astype(np.int32))
        if graph.level == "graph":
            label_count = int(graph.graph_index.max()) + 1
    write_identity_index(writer, graph.node_count)
    pieces = _write_edges(writer, graph, use_weights=settings.weight_column != "none")
    for name, roles in graph.splits.items():
        _check_row_count(roles, label_count, f"rows in the split {name}", graph.origin)
    if graph.y is None:
        encoder, labels = LabelEncoder(), LabelEncoder().encode_unlabelled(label_count)
    else:
        _check_row_count(graph.y, label_count, "labels", graph.origin)
        encoder, labels = encode_label_array(
            graph.y, settings.task, graph.allow_negative_classes, graph.origin, settings.missing_label
        )
    writer.append("y_labels", labels)
    notes: list[str] = []
    splits = write_splits(
        writer, labels, np.arange(label_count), graph.splits, settings, notes, graph.level, graph.folds
    )
    columns = _write_features(writer, graph)
    if not columns:
        notes.append(GENERATED_FEATURES_NOTE)
    return StagedSource(
        columns=columns,
        labels=encoder.create_schema(graph.level, splits),
        edges=pieces,
        schema=SourceSchema([_describe_graph(graph, encoder, columns)], encoder.count_labels(labels)),
        notes=notes,
        dataset=graph.dataset,
        metric=graph.metric,
    )


def _describe_graph(graph: MemoryGraph, encoder: LabelEncoder, columns: list[FeatureColumn]) -> TableSchema:
    described = [ColumnSchema("y", "label", encoder.task, f"by {graph.level}")] if encoder.task else []
    return TableSchema("graph", "arrays", described + list(map(describe_feature_column, columns)))


def _check_row_count(array: Any, expected: int, description: str, origin: str) -> None:
    if array.shape[:1] != (expected,):
        raise PathGCNError(
            f"{origin} has {description} of shape {array.shape}, but {expected} rows are needed. Correct the source."
        )


def _check_edges(graph: MemoryGraph) -> None:
    edges, node_count = graph.edge_index, graph.node_count
    if node_count < 1 or edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise PathGCNError(f"{graph.origin} needs at least one node, and edges that are integers of shape [2, m].")
    is_out_of_range = ((edges < 0) | (edges >= node_count)).any(0)
    if is_out_of_range.any():
        edge = int(is_out_of_range.argmax())
        raise PathGCNError(
            f"{graph.origin}: edge {edge} joins {edges[:, edge].tolist()}, but there are {node_count} nodes."
        )


def _check_graph_index(graph: MemoryGraph, graph_index: np.ndarray) -> None:
    _check_row_count(graph_index, graph.node_count, "graph numbers", graph.origin)
    if graph_index.min() < 0 or graph_index.max() >= graph.node_count or not np.bincount(graph_index).all():
        raise PathGCNError(f"{graph.origin} has a graph with no nodes. Remove it and number the graphs without gaps.")
    source, target = graph.edge_index
    joins_graphs = graph_index[source] != graph_index[target]
    if joins_graphs.any():
        raise PathGCNError(f"{graph.origin}: edge {int(joins_graphs.argmax())} joins two different graphs. Remove it.")


def _write_edges(writer: StageWriter, graph: MemoryGraph, use_weights: bool) -> list[EdgePiece]:
    source, target = graph.edge_index.astype(np.int64, copy=False)
    columns = {"source": source, "target": target}
    if graph.edge_weights is not None and use_weights:
        _check_row_count(graph.edge_weights, len(source), "edge weights", graph.origin)
        columns["weight"] = graph.edge_weights.astype(np.float64)
    path = writer.path / "edges.parquet"
    pq.write_table(pa.table(columns), path)
    return split_into_pieces(Table.open(path), list(range(len(columns))), has_header=True, origin=graph.origin)


def _write_features(writer: StageWriter, graph: MemoryGraph) -> list[FeatureColumn]:
    columns, sparse_blocks = [], []
    if graph.x is not None:
        x = sp.csr_array(graph.x) if sp.issparse(graph.x) else graph.x
        check_feature_matrix(x, graph.origin)
        _check_row_count(x, graph.node_count, "features", graph.origin)
        x = x.reshape(graph.node_count, -1)
        is_sparse = (x != 0).sum() < _MAX_SPARSE_DENSITY * graph.node_count * x.shape[1]
        if is_sparse:
            sparse_blocks.append(sp.csr_array(x.astype(np.float32)))
        else:
            writer.append("x_dense", (x.toarray() if sp.issparse(x) else x).astype(np.float32))
        columns.append(create_feature_column("features", "vector", x.shape[1], "sparse" if is_sparse else "dense"))
    if graph.categorical_x is not None:
        _check_row_count(graph.categorical_x, graph.node_count, "node labels", graph.origin)
        for index, values in enumerate(graph.categorical_x.T):
            categories, codes = np.unique(values, return_inverse=True)
            names = [canonicalize_value(category) for category in categories]
            sparse_blocks.append(encode_one_hot(codes, len(names)))
            columns.append(create_feature_column(f"type {index}", "category", len(names), "sparse", names))
    if sparse_blocks:
        append_sparse_features(writer, sp.hstack(sparse_blocks, format="csr"))
    return columns
