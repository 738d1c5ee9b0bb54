"""GraphSAINT's directory layout."""

import json
from pathlib import Path

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.layout import collect_files, find_raw_file
from pathgcn.pipeline.sources.datasets.named_arrays import convert_adjacency_matrix
from pathgcn.pipeline.sources.files import load_sparse_matrix, require_memory, translate_read_errors
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.splits import build_roles


def _read_class_map(path: Path, node_count: int) -> np.ndarray:
    class_map = json.loads(path.read_bytes())
    nodes, values = np.array(list(class_map), np.int64), np.array(list(class_map.values()))
    if not 0 <= nodes.min() <= nodes.max() < node_count:
        raise PathGCNError(f"{path} names nodes outside 0 to {node_count - 1}. Remove them.")
    labels = np.full((node_count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else -1)
    labels[nodes] = values
    return labels


class GraphSaintReader(MemoryGraphReader[Path]):
    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        if not isinstance(location, Path) or not (adjacency_file := find_raw_file(location, "adj_full.npz")):
            return None
        files = collect_files(location, ["adj_full.npz", "feats.npy", "class_map.json", "role.json"])
        return Source(adjacency_file.parent, settings, files)

    def read(self, directory: Path, memory: int) -> MemoryGraph:
        graph = convert_adjacency_matrix(load_sparse_matrix(directory / "adj_full.npz", memory), directory)
        if (path := directory / "feats.npy").exists():
            with translate_read_errors(path):
                require_memory(3 * path.stat().st_size, memory, path)
                graph.x = np.load(path, allow_pickle=False)
        if (path := directory / "class_map.json").exists():
            with translate_read_errors(path):
                graph.y = _read_class_map(path, graph.node_count)
        if (path := directory / "role.json").exists():
            with translate_read_errors(path):
                nodes_by_role = json.loads(path.read_bytes())
                selections = [nodes_by_role[name] for name in ("tr", "va", "te")]
                graph.splits["public"] = build_roles(selections, graph.node_count, str(path))
        return graph
