"""The `.npz` layouts of gnn-benchmark, heterophilous-graphs, PyG's names and `scipy.sparse.save_npz`."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.datasets.named_arrays import convert_adjacency_matrix, convert_named_arrays
from pathgcn.pipeline.sources.files import (
    find_single_file,
    load_sparse_matrix,
    open_npz,
    translate_read_errors,
)
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.splits import build_roles


def _try_read_csr(archive: Any, name: str) -> sp.csr_array | None:
    """gnn-benchmark stores a matrix as `NAME_data`, ... or as `NAME_matrix.data`, ..."""
    for prefix in (f"{name}_", f"{name}_matrix."):
        if f"{prefix}data" in archive:
            data, indices, indptr, shape = (archive[prefix + key] for key in ("data", "indices", "indptr", "shape"))
            matrix = sp.csr_array((data, indices, indptr), shape=tuple(shape))
            matrix.check_format()
            return matrix
    return None


def _read_gnn_benchmark(archive: Any, adjacency: sp.csr_array, path: Path) -> MemoryGraph:
    graph = convert_adjacency_matrix(adjacency, path)
    features, labels = _try_read_csr(archive, "attr"), _try_read_csr(archive, "labels")
    graph.x = archive.get("attr_matrix") if features is None else features
    graph.y = archive.get("labels") if labels is None else labels.toarray()
    return graph


def _read_heterophilous(archive: Any, path: Path) -> MemoryGraph:
    x = archive["node_features"]
    graph = MemoryGraph(str(path), len(x), archive["edges"].T, x=x, y=archive.get("node_labels"))
    if graph.y is not None and np.array_equal(np.unique(graph.y), [0, 1]):
        graph.metric = "roc-auc"  # The protocol of Platonov et al. (2023) for two classes.
    if "train_masks" in archive:
        masks = [np.atleast_2d(archive[f"{role}_masks"]).astype(bool) for role in ("train", "val", "test")]
        for index, split_masks in enumerate(zip(*masks, strict=True)):
            graph.splits[f"public-{index}"] = build_roles(split_masks, len(x), f"{path}, split {index}")
    return graph


def _is_sparse_matrix(path: Path) -> bool:
    with translate_read_errors(path), np.load(path, allow_pickle=False) as archive:
        return "format" in archive


class NpzReader(MemoryGraphReader[Path]):
    """An `.npz` file, or a directory that holds one and no table."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        path = find_single_file(location, settings, ".npz")
        if path is None or (path == location and (settings.nodes or settings.features) and _is_sparse_matrix(path)):
            return None  # The table reader joins an adjacency matrix with nodes and features.
        return Source(path, settings, {"the source": path})

    def read(self, path: Path, memory: int) -> MemoryGraph:
        with translate_read_errors(path), open_npz(path, memory) as archive:
            if (adjacency := _try_read_csr(archive, "adj")) is not None:
                return _read_gnn_benchmark(archive, adjacency, path)
            if "edges" in archive and "node_features" in archive:
                return _read_heterophilous(archive, path)
            if "format" in archive:
                return convert_adjacency_matrix(load_sparse_matrix(path, memory), path)
            if not {"edge_index", "edges", "adj"}.isdisjoint(archive):
                return convert_named_arrays(archive, path)
            raise PathGCNError(
                f"{path} holds {list(archive)[:12]}, which is no known layout. pathgcn reads gnn-benchmark (adj_data, "
                "...), heterophilous-graphs (edges, node_features, ...), PyG's names (edge_index, x, y) and "
                "scipy.sparse.save_npz."
            )
