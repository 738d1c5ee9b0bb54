"""The part of a graph that determines some nodes' outputs, and their exact embeddings from it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.nn.model import Features
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import TensorAdjacency, index_transition
from pathgcn.pipeline.graph.csr import Adjacency, build_adjacency
from pathgcn.trainer.data.tensors import upload, upload_nested

MAX_FIELD_SHARE = 0.5  # Of the graph's nodes. A larger receptive field costs more to cut out than it saves.

# Yields the adjacency rows of the given sorted nodes, in one or more consecutive pieces.
type RowReader = Callable[[np.ndarray], Iterable[Adjacency]]


class ReceptiveField(NamedTuple):
    nodes: np.ndarray  # Sorted, in the graph's numbering.
    adjacency: Adjacency  # Of `nodes`, by their indices. The rows of the nodes at the largest distance are empty.
    requested_rows: np.ndarray  # The index in `nodes` of each requested node.


def find_receptive_field(
    model: PathGCN, requested_nodes: np.ndarray, read_rows: RowReader, max_node_count: float, max_arc_count: float
) -> ReceptiveField | None:
    """A breadth-first search, which returns None as soon as the field exceeds a limit."""
    nodes = frontier = np.unique(requested_nodes)
    expanded, pieces, arc_count = [frontier[:0]], list[Adjacency](), 0
    for _ in range(model.num_layers * (model.length - 1)):
        if not len(frontier) or len(nodes) > max_node_count:
            break
        first_piece = len(pieces)
        for piece in read_rows(frontier):
            pieces.append(piece)
            if (arc_count := arc_count + len(piece.indices)) > max_arc_count:
                return None
        expanded.append(frontier)
        neighbours = np.unique(np.concatenate([piece.indices for piece in pieces[first_piece:]]))
        frontier = np.setdiff1d(neighbours, nodes, assume_unique=True)
        nodes = np.sort(np.concatenate([nodes, frontier]))
    if len(nodes) > max_node_count:
        return None
    rows = np.searchsorted(nodes, np.concatenate(expanded))
    return ReceptiveField(nodes, _renumber_rows(pieces, rows, nodes), np.searchsorted(nodes, requested_nodes))


def _renumber_rows(pieces: list[Adjacency], rows: np.ndarray, nodes: np.ndarray) -> Adjacency:
    """The adjacency of `nodes`, whose `rows` are those of the concatenated `pieces`."""
    if not pieces:
        return Adjacency(np.zeros(len(nodes) + 1, np.int64), np.empty(0, np.int32))
    targets = np.repeat(rows, np.concatenate([np.diff(piece.indptr) for piece in pieces]))
    sources = np.searchsorted(nodes, np.concatenate([piece.indices for piece in pieces]))
    weights = [piece.weights for piece in pieces if piece.weights is not None]
    return build_adjacency(sources, targets, len(nodes), np.concatenate(weights) if weights else None)


def build_exact_propagator(adjacency: Adjacency, device: torch.device) -> Propagator:
    tensors = upload_nested(TensorAdjacency.from_numpy(adjacency), device)
    return Propagator(index_transition(tensors, adjacency.node_count), is_exact=True)


@torch.no_grad()
def embed_requested_nodes(model: PathGCN, field: ReceptiveField, features: Features) -> Tensor:
    """`features` are those of `field.nodes`, encoded with their degrees in the whole graph."""
    device = model.opening.device
    embeddings = model.embed(upload_nested(features, device), build_exact_propagator(field.adjacency, device))
    return embeddings[upload(field.requested_rows, device)]
