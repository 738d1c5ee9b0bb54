"""The raw directories of the TU collection."""

from pathlib import Path

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.layout import collect_files, find_raw_file
from pathgcn.pipeline.sources.datasets.numeric_csv import read_integers, try_read_numbers
from pathgcn.pipeline.sources.edge_attributes import EdgeAttributes
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source


def _reject_local_numbering(edge_index: np.ndarray, graph_index: np.ndarray, edge_file: Path) -> None:
    """Raise if the edges number the nodes of each graph from 1, which leaves the later graphs without edges."""
    _, first_nodes, sizes = np.unique(graph_index, return_index=True, return_counts=True)
    if not edge_index.size or edge_index.max() >= sizes.max():
        return
    unreached_count = int(((first_nodes > edge_index.max()) & (sizes > 1)).sum())
    if unreached_count > 1 or (unreached_count and np.unique(edge_index, axis=1).size < edge_index.size):
        raise PathGCNError(
            f"{edge_file} names no node above {edge_index.max() + 1} of {len(graph_index):,}, so {unreached_count:,} "
            f"of {len(sizes):,} graphs would have no edge: its nodes are numbered within each graph. Number them "
            "across all graphs, by their line in the graph indicator file."
        )


class TuReader(MemoryGraphReader[Path]):
    """Ids in these files start at 1; in the store and in predictions they start at 0, as in PyG."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        if not isinstance(location, Path) or not (edge_file := find_raw_file(location, "*_A.txt")):
            return None
        patterns = [edge_file.name.replace("_A.txt", "_*.txt"), "test_idx-*"]
        return Source(edge_file, settings, collect_files(location, patterns))

    def read(self, edge_file: Path, memory: int) -> MemoryGraph:
        directory, name = edge_file.parent, edge_file.name.removesuffix("_A.txt")
        graph_index = read_integers(directory / f"{name}_graph_indicator.txt", memory)[:, 0] - 1
        graph = MemoryGraph(
            origin=str(directory),
            node_count=len(graph_index),
            edge_index=read_integers(edge_file, memory).T - 1,
            x=try_read_numbers(directory / f"{name}_node_attributes.txt", memory),
            categorical_x=try_read_numbers(directory / f"{name}_node_labels.txt", memory),
            y=try_read_numbers(directory / f"{name}_graph_labels.txt", memory),
            allow_negative_classes=True,
            graph_index=graph_index,
            level="graph",
            dataset=name.lower().removesuffix("_mr"),
        )
        _reject_local_numbering(graph.edge_index, graph_index, edge_file)
        if graph.y is None:
            graph.y = try_read_numbers(directory / f"{name}_graph_attributes.txt", memory)
        for parent in (directory, directory.parent):
            if parent.name in (name, "raw") and (parent / "10fold_idx").is_dir():
                fold_files = [parent / f"10fold_idx/test_idx-{fold}.txt" for fold in range(1, 11)]
                graph.folds = [read_integers(path, memory)[:, 0] for path in fold_files]
        return graph

    def read_edge_attributes(self, edge_file: Path, graph: MemoryGraph, memory: int) -> EdgeAttributes | None:
        numbers, categories = (
            try_read_numbers(edge_file.with_name(edge_file.name.removesuffix("A.txt") + suffix), memory)
            for suffix in ("edge_attributes.txt", "edge_labels.txt")
        )
        return None if numbers is None and categories is None else EdgeAttributes(graph.edge_index, numbers, categories)
