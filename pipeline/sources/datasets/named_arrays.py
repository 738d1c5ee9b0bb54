"""A graph saved as named arrays: the variables of a MATLAB file, the members of an `.npz` file, or `.npy` files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.edge_attributes import EdgeAttributes
from pathgcn.pipeline.sources.features import check_adjacency_matrix
from pathgcn.pipeline.sources.files import (
    find_single_file,
    is_table_file,
    list_unassigned_files,
    require_memory,
    translate_read_errors,
)
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.splits import build_roles

# Names are compared in lower case. Within each tuple, the first that is present is used.
EDGE_INDEX_NAMES = ("edge_index", "edges")
_ADJACENCY_NAMES = ("network", "adj", "adjacency", "a", "homo", "w", "net")
_WEIGHT_NAMES = ("edge_weight", "edge_weights", "weights")
_EDGE_ATTRIBUTE_NAMES = ("edge_attr", "edge_feat", "edge_features")
_FEATURE_NAMES = (
    "x",
    "features",
    "feature",
    "feats",
    "feat",
    "node_features",
    "node_feat",
    "attributes",
    "attrb",
    "fea",
)
_LABEL_NAMES = ("y", "labels", "label", "node_labels", "node_label", "group", "gnd", "class")
_ROLE_NAMES = (("train",), ("val", "valid"), ("test",))


def convert_adjacency_matrix(matrix: sp.csr_array, origin: Path) -> MemoryGraph:
    """Entry (i, j) is an edge from i to j."""
    check_adjacency_matrix(matrix, origin)
    entries = matrix.tocoo()
    weights = None if (entries.data == 1).all() else entries.data
    return MemoryGraph(str(origin), matrix.shape[0], np.stack([entries.row, entries.col]), weights)


def _convert_labels(y: Any, node_count: int) -> np.ndarray:
    """A row vector becomes a column, and one-hot rows become classes."""
    y = y.toarray() if sp.issparse(y) else y
    if y.size == node_count:
        return y.reshape(node_count)
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and y.sum(1).max() == 1:
        return np.where(y.any(1), y.argmax(1), -1)
    return y


def _convert_edge_index(edges: np.ndarray, is_transposed: bool, origin: Path) -> np.ndarray:
    """`is_transposed` says whether a 2 x 2 array has an edge in each column."""
    if edges.ndim != 2 or 2 not in edges.shape or edges.dtype.kind not in "iuf" or (edges != edges.round()).any():
        raise PathGCNError(
            f"{origin}: edges must be integers of shape [2, E] or [E, 2], not {edges.dtype} of shape {edges.shape}."
        )
    return (edges if len(edges) == 2 and (is_transposed or edges.shape[1] != 2) else edges.T).astype(np.int64)


def convert_named_arrays(arrays: Mapping[str, Any], origin: Path, is_one_based: bool = False) -> MemoryGraph:
    """With `is_one_based`, an edge index or a list of a split's rows counts from 1 unless it holds a 0."""
    name_by_key = {name.lower(): name for name in arrays}

    def find_array(keys: tuple[str, ...]) -> Any:
        return next((arrays[name_by_key[key]] for key in keys if key in name_by_key), None)

    x, y, edges = find_array(_FEATURE_NAMES), find_array(_LABEL_NAMES), find_array(EDGE_INDEX_NAMES)
    adjacency = find_array(_ADJACENCY_NAMES)
    if edges is None and adjacency is None:
        others = (arrays[name] for key, name in name_by_key.items() if key not in _FEATURE_NAMES + _LABEL_NAMES)
        squares = [array for array in others if array.ndim == 2 and array.shape[0] == array.shape[1] > 1]
        if len(squares) != 1:
            raise PathGCNError(
                f"{origin} holds {list(arrays)[:12]}, and {len(squares)} of them are square matrices. Save the "
                "adjacency matrix under the name adj, or the edges as edge_index."
            )
        adjacency = squares[0]
    first_row = 0
    if adjacency is not None:
        graph = convert_adjacency_matrix(sp.csr_array(adjacency), origin)
    else:
        edge_index = _convert_edge_index(edges, "edge_index" in name_by_key, origin)
        node_count = int(edge_index.max(initial=-1)) + 1
        if x is not None or y is not None:
            node_count = x.shape[0] if x is not None else max(y.shape) if 1 in y.shape else y.shape[0]
        if is_one_based and edge_index.size and edge_index.min() > 0:
            first_row, node_count = 1, node_count - (x is None and y is None)
        weights = find_array(_WEIGHT_NAMES)
        graph = MemoryGraph(
            str(origin), node_count, edge_index - first_row, None if weights is None else weights.ravel()
        )
        if (attributes := find_array(_EDGE_ATTRIBUTE_NAMES)) is not None:
            graph.edge_attributes = EdgeAttributes(graph.edge_index, numbers=attributes)
    graph.x, graph.y = x, None if y is None else _convert_labels(y, graph.node_count)
    masks = [find_array(tuple(f"{name}_mask" for name in names)) for names in _ROLE_NAMES]
    rows = [find_array(tuple(key for name in names for key in (f"{name}_idx", f"idx_{name}"))) for names in _ROLE_NAMES]
    if masks[0] is not None:
        selections = [np.empty(0, np.int64) if mask is None else mask.ravel().astype(bool) for mask in masks]
        graph.splits["public"] = build_roles(selections, graph.node_count, str(origin))
    elif rows[0] is not None:
        selections = [
            np.empty(0, np.int64) if indices is None else indices.ravel().astype(np.int64) for indices in rows
        ]
        first_row = int(is_one_based and np.concatenate(selections).min() > 0)
        graph.splits["public"] = build_roles([s - first_row for s in selections], graph.node_count, str(origin))
    return graph


class MatlabReader(MemoryGraphReader[Path]):
    """A `.mat` file, or a directory that holds one and no table."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        path = find_single_file(location, settings, ".mat")
        return Source(path, settings, {"the source": path}) if path else None

    def read(self, path: Path, memory: int) -> MemoryGraph:
        import scipy.io

        with translate_read_errors(path):
            if scipy.io.matlab.matfile_version(path)[0] == 2:
                raise PathGCNError(f"{path} is a MATLAB 7.3 (HDF5) file. Save it again with save(..., '-v7').")
            dense_cells = sum(
                np.prod(shape, dtype=float) for _, shape, kind in scipy.io.whosmat(path) if kind == "double"
            )
            require_memory(12 * dense_cells + 8 * path.stat().st_size, memory, path)
            variables = scipy.io.loadmat(path, spmatrix=False)
            for value in list(variables.values()):  # A struct, such as SuiteSparse's `Problem`.
                if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
                    variables = {name: value[name].item() for name in value.dtype.names} | variables
            arrays = {
                name: value
                for name, value in variables.items()
                if sp.issparse(value) or (isinstance(value, np.ndarray) and not value.dtype.names)
            }
            return convert_named_arrays(arrays, path, is_one_based=True)


class NpyDirectoryReader(MemoryGraphReader[Path]):
    """A directory with `edge_index.npy` or `edges.npy`, other `.npy` files and no table."""

    def detect(self, location: object, settings: PreprocessSettings) -> Source[Path] | None:
        if not isinstance(location, Path) or not location.is_dir() or settings.nodes or settings.features:
            return None
        files = {path.name: path for path in sorted(location.glob("*.npy"))}
        if len(files) < 2 or not any(f"{name}.npy" in files for name in EDGE_INDEX_NAMES):
            return None
        has_table = any(map(is_table_file, list_unassigned_files(location, settings)))
        return None if has_table else Source(location, settings, files)

    def read(self, directory: Path, memory: int) -> MemoryGraph:
        paths, arrays = sorted(directory.glob("*.npy")), {}
        require_memory(3 * sum(path.stat().st_size for path in paths), memory, directory)
        for path in paths:
            with translate_read_errors(path):
                arrays[path.stem] = np.load(path, "r", allow_pickle=False)
        return convert_named_arrays(arrays, directory)
