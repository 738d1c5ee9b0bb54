"""GraphML and GML files. NetworkX parses them, and their edges and node attributes are staged as tables."""

import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any
from xml.parsers import expat

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.scratch import StageWriter
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.files import (
    estimate_content_size,
    get_content_suffix,
    is_documentation,
    list_unassigned_files,
    open_decompressed,
    read_head,
    require_memory,
    translate_read_errors,
)
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.schema import StagedSource
from pathgcn.pipeline.sources.tabular.reader import TableReader
from pathgcn.pipeline.sources.tabular.staging import stage_tables

_BYTES_PER_FILE_BYTE = 30


def _is_graph_file(path: Path) -> bool:
    suffix = get_content_suffix(path)
    return suffix in (".graphml", ".gml") or (suffix == ".xml" and b"<graphml" in read_head(path))


def _check_xml(path: Path, content: bytes) -> None:
    """Raise if the document declares an entity or holds several graphs."""
    graph_count = 0

    def reject_entity(name: str, *_: Any) -> None:
        raise PathGCNError(f"{path} declares the XML entity {name!r}, and pathgcn expands none. Remove the DOCTYPE.")

    def count_graph(name: str, _: Any) -> None:
        nonlocal graph_count
        graph_count += name.rpartition(":")[2] == "graph"

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = reject_entity, count_graph
    parser.Parse(content, True)
    if graph_count != 1:
        raise PathGCNError(f"{path} holds {graph_count} graphs. Save one graph, without nested ones, in each file.")


def _parse_gml(text: str) -> Any:
    """GML's `label` names a node. It is the id if every node has its own, and otherwise the attribute `name`."""
    import networkx as nx

    if not re.search(r"\bmultigraph\s+\d", text):  # NetworkX otherwise refuses repeated edges.
        text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)
    graph = nx.parse_gml(text, label=None)
    labels = {node: str(values.pop("label")) for node, values in graph.nodes(data=True) if "label" in values}
    if len(set(labels.values())) == len(graph):
        return nx.relabel_nodes(graph, labels)
    nx.set_node_attributes(graph, labels, "name")
    return graph


def _parse_graph(path: Path) -> Any:
    import networkx as nx

    with translate_read_errors(path), open_decompressed(path) as file, warnings.catch_warnings(action="ignore"):
        content = file.read()
        if get_content_suffix(path) == ".gml":
            return _parse_gml(content.decode("utf-8-sig"))
        _check_xml(path, content)
        return nx.parse_graphml(content, force_multigraph=True)


def _create_table(keys: dict[str, list[Any]], attributes: list[dict[str, Any]], defaults: dict[str, Any]) -> pa.Table:
    """The `keys` as text, and a column for each attribute except those with a key's name or with nested values."""
    columns = {name: pa.array(list(map(str, values)), pa.string()) for name, values in keys.items()}
    for name in dict.fromkeys(name for values in (*attributes, defaults) for name in values):
        cells = [values.get(name, defaults.get(name)) for values in attributes]
        if name.casefold() in keys or any(isinstance(cell, dict) for cell in cells):
            continue
        try:
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError):  # Values of several types.
            columns[name] = pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
    return pa.table(columns)


def _write_tables(path: Path, edge_path: Path, node_path: Path) -> None:
    graph = _parse_graph(path)
    edges = list(graph.edges(data=True))
    if not graph.is_directed():
        edges += [(target, source, values) for source, target, values in edges if source != target]
    endpoints = {"source": [edge[0] for edge in edges], "target": [edge[1] for edge in edges]}
    edge_defaults = dict(graph.graph.get("edge_default", {}))
    if any("weight" in edge[2] for edge in edges):  # Gephi omits a weight of 1.
        edge_defaults.setdefault("weight", 1)
    pq.write_table(_create_table(endpoints, [edge[2] for edge in edges], edge_defaults), edge_path)
    node_attributes = [values for _, values in graph.nodes(data=True)]
    pq.write_table(_create_table({"id": list(graph)}, node_attributes, graph.graph.get("node_default", {})), node_path)


class GraphFileReader(TableReader):
    """A GraphML or GML file, or a directory with nothing else. It is also the node table, unless `--nodes` is given."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[list[Path]] | None:
        if not isinstance(location, Path):
            return None
        files = list_unassigned_files(location, settings) if location.is_dir() else [location]
        files = [path for path in files if path == location or not is_documentation(path.name)]
        if len(files) != 1 or not _is_graph_file(files[0]):
            return None
        return super().detect(files[0], dataclasses.replace(settings, nodes=settings.nodes or str(files[0])))

    def stage(self, writer: StageWriter, source: Source[list[Path]], memory: int) -> StagedSource:
        (path,), settings = source.handle, source.settings
        require_memory(_BYTES_PER_FILE_BYTE * estimate_content_size(path), memory, path)
        edge_path, node_path = writer.path / "edges.parquet", writer.path / "nodes.parquet"
        _write_tables(path, edge_path, node_path)
        if settings.nodes == str(path):
            settings = dataclasses.replace(settings, nodes=str(node_path), id=settings.id or "id")
        try:
            staged = stage_tables(writer, [edge_path], settings, memory)
        except PathGCNError as error:
            message = str(error).replace(str(edge_path), f"{path} (edges)").replace(str(node_path), f"{path} (nodes)")
            raise PathGCNError(message) from error
        pieces = [msgspec.structs.replace(piece, origin=str(path)) for piece in staged.edges]
        features = staged.edge_features and msgspec.structs.replace(staged.edge_features, pieces=pieces)
        return msgspec.structs.replace(staged, edges=pieces, edge_features=features)
