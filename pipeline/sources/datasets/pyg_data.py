"""PyTorch Geometric's `Data`, `Batch` and `Dataset` objects."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.pyg import import_pyg
from pathgcn.pipeline.common.settings import PreprocessSettings
from pathgcn.pipeline.sources.edge_attributes import EDGE_ATTR_FINGERPRINT, EdgeAttributes
from pathgcn.pipeline.sources.files import translate_read_errors
from pathgcn.pipeline.sources.memory_graph import MemoryGraph, MemoryGraphReader
from pathgcn.pipeline.sources.reader import Source
from pathgcn.pipeline.sources.splits import build_roles

MASK_NAMES = ("train_mask", "val_mask", "test_mask")


def _convert_tensor(tensor: Any) -> Any:
    """A NumPy array, or a SciPy matrix for a sparse tensor. None stays None."""
    if tensor is None:
        return None
    import torch

    tensor = torch.as_tensor(tensor).detach().cpu()
    if tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    tensor = tensor.to_sparse_coo().coalesce()
    return sp.csr_array((tensor.values().numpy(), tuple(tensor.indices().numpy())), shape=tuple(tensor.shape))


def _list_graphs(source: Any) -> list[Any]:
    pyg = import_pyg()
    if isinstance(source, pyg.data.Batch):
        items = source.to_data_list()
    elif isinstance(source, pyg.data.Dataset | Sequence):
        items = list(source)
    else:
        items = [source]
    if not items or not all(isinstance(item, pyg.data.Data) and item.edge_index is not None for item in items):
        raise PathGCNError(
            "A source must be a path, a URL, a DataFrame, an Arrow table, an array, a sparse matrix, or PyG Data with "
            "an edge_index, or a Dataset or list of those."
        )
    return items


def _has_graph_labels(y: np.ndarray | None, node_count: int, graph_count: int) -> bool:
    if y is None:
        return graph_count > 1
    row_count = len(np.atleast_1d(y))
    if row_count == node_count:
        return False
    return row_count == 1 if graph_count == 1 else y.size % graph_count == 0


def _read_splits(data: Any, row_count: int, prefix: str, origin: str) -> dict[str, np.ndarray]:
    """One split for each column of the masks. A mask with fewer columns repeats its last."""
    valid_name = next((name for name in ("val_mask", "valid_mask") if name in data), "validation_mask")
    names = ("train_mask", valid_name, "test_mask")
    arrays = [_convert_tensor(data[name]) if name in data else np.zeros(row_count) for name in names]
    masks = [array.astype(bool).reshape(len(array), -1) for array in arrays]
    split_count = max(mask.shape[1] for mask in masks)
    splits = {}
    for index in range(split_count):
        name = f"{prefix}-{index}" if split_count > 1 else "public"
        splits[name] = build_roles([mask[:, min(index, mask.shape[1] - 1)] for mask in masks], row_count, origin)
    return splits


def convert_pyg_data(source: Any, origin: str = "the PyG data", split_prefix: str = "public") -> MemoryGraph:
    """One `Data` is a graph. Several, or a `Batch`, are separate graphs, labelled by node or by graph."""
    items = _list_graphs(source)
    graph_count = len(items)
    with translate_read_errors(origin):
        data = items[0] if graph_count == 1 else import_pyg().data.Batch.from_data_list(items)
    graph = MemoryGraph(
        origin=origin,
        node_count=data.num_nodes,
        edge_index=_convert_tensor(data.edge_index),
        edge_weights=_convert_tensor(data.edge_weight),
        x=_convert_tensor(data.x),
        y=_convert_tensor(data.y),
        graph_index=_convert_tensor(data.batch) if graph_count > 1 else None,
    )
    if data.edge_attr is not None:
        graph.edge_attributes = EdgeAttributes(graph.edge_index, numbers=_convert_tensor(data.edge_attr))
    if _has_graph_labels(graph.y, graph.node_count, graph_count):
        graph.level = "graph"
        if graph.y is not None:
            graph.y = graph.y.reshape(graph_count, -1)
        if graph.graph_index is None:
            graph.graph_index = np.zeros(graph.node_count, np.int64)
    if "train_mask" in data:
        row_count = graph_count if graph.level == "graph" else graph.node_count
        graph.splits = _read_splits(data, row_count, split_prefix, origin)
    return graph


def _hash_arrays(prefix: str, arrays: Sequence[Any]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for matrix in arrays:
        for array in (matrix.data, matrix.indices, matrix.indptr) if sp.issparse(matrix) else (matrix,):
            digest.update(b"none" if array is None else f"{array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:32]


def _compute_fingerprints(graph: MemoryGraph) -> dict[str, str]:
    arrays = graph.edge_index, graph.edge_weights, graph.x, graph.y, graph.graph_index, *graph.splits.values()
    fingerprints = {"the source": _hash_arrays(f"{graph.node_count} {graph.level} {list(graph.splits)}", arrays)}
    if graph.edge_attributes:
        fingerprints[EDGE_ATTR_FINGERPRINT] = _hash_arrays("", [graph.edge_attributes.numbers])
    return fingerprints


class PygDataReader(MemoryGraphReader[MemoryGraph]):
    def detect(self, location: object, settings: PreprocessSettings) -> Source[MemoryGraph] | None:
        if isinstance(location, str | Path):
            return None
        graph = convert_pyg_data(location)
        return Source(graph, settings, fingerprints=_compute_fingerprints(graph), in_memory=True)

    def read(self, graph: MemoryGraph, memory: int) -> MemoryGraph:
        return graph
