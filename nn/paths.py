"""What a path convolution runs over: sampled `Paths`, or the `Transition` matrix that is their expectation."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pathgcn.nn.backends.protocol import CSR, Seed
from pathgcn.nn.edges import Adj, Edges, Size, read_edges
from pathgcn.nn.indexing import build_transition_index, build_walk_index, check_walk_shape, sample_edge_walks
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR


@dataclass(frozen=True, eq=False)
class Paths:
    """`nodes[j, i, q]` is node i of path q from node j, so `nodes[j, 0] == j`. Do not change it after first use."""

    nodes: Tensor

    @cached_property
    def propagator(self) -> Propagator:
        """Built on first use and shared by every layer."""
        return self.build_propagator()

    def build_propagator(self) -> Propagator:
        check_walk_shape(self.nodes)
        return Propagator(build_walk_index(self.nodes, self.nodes.shape[0], is_trusted=False), is_exact=False)

    def to(self, device: torch.device | str) -> "Paths":
        return Paths(self.nodes.to(device))


@dataclass(frozen=True, eq=False)
class Transition(Propagator):
    """The matrix D^-1 A of one random-walk step. Convolving over it gives the exact operator."""

    is_exact: bool = True

    # `torch.export` addresses an input's tensors as its attributes.
    indptr = property(lambda self: self.index.indptr)
    cols = property(lambda self: self.index.cols)
    weights = property(lambda self: self.index.weights)


Graph = Paths | Propagator


def _flatten_transition(graph: Transition) -> tuple[list[Tensor], None]:
    return [graph.index.indptr, graph.index.cols, graph.index.weights], None


def _unflatten_transition(tensors: Iterable[Any], context: None) -> Transition:
    """The node count follows from a shape, so that it can be dynamic. Torch also passes leaves that are not tensors."""
    indptr, cols, weights = tensors
    return Transition(StackedCSR(indptr, cols, weights, 1, indptr.shape[0] - 1 if isinstance(indptr, Tensor) else 0))


def _flatten_transition_with_keys(graph: Transition) -> tuple[list[tuple[Any, Tensor]], None]:
    return [(pytree.GetAttrKey(name), getattr(graph, name)) for name in ("indptr", "cols", "weights")], None


# Prepared graphs can be inputs of an exported program, whose file holds them as its example inputs.
torch.export.register_dataclass(Paths, serialized_type_name="pathgcn.nn.Paths")
pytree.register_pytree_node(
    Transition,
    _flatten_transition,
    _unflatten_transition,
    serialized_type_name="pathgcn.nn.Transition",
    flatten_with_keys_fn=_flatten_transition_with_keys,
)
torch.serialization.add_safe_globals([Paths, Transition, Propagator, StackedCSR, CSR])


def sample_paths(
    edge_index: Adj,
    num_nodes: int | None = None,
    length: int = 5,
    count: int = 5,
    seed: int | None = None,
    edge_weight: Tensor | None = None,
) -> Paths:
    """Sample `count` random walks of `length` nodes from every node, on the device of `edge_index`.

    A walk steps from a node to the source of one of its incoming edges, in proportion to `edge_weight`. As in
    PyG, a repeated edge counts each time and a self-loop is an edge like any other. A walk stays at a node with no
    incoming edge. Without `seed`, one is drawn from torch's generator. A seed gives the same walks on every device.

    `edge_index` may be a sparse `adj_t` [targets, sources] of weights, which gives `num_nodes` too.
    """
    edges = _read_square_edges(edge_index, num_nodes, edge_weight)
    return Paths(sample_edge_walks(edges, length, count, draw_seed() if seed is None else seed))


def transition(edge_index: Adj, num_nodes: int | None = None, edge_weight: Tensor | None = None) -> Transition:
    """The expectation of `sample_paths` on the same edges, for any length."""
    return Transition(build_transition_index(_read_square_edges(edge_index, num_nodes, edge_weight)))


def _read_square_edges(edge_index: Adj, num_nodes: int | None, edge_weight: Tensor | None) -> Edges:
    edges = read_edges(edge_index, edge_weight, (num_nodes, num_nodes))
    if edges.source_count != edges.target_count:
        raise ValueError(
            f"the adjacency has {edges.source_count} source and {edges.target_count} target nodes; "
            "pass a bipartite one to PathConv with (x_src, x_dst)"
        )
    return edges


def resolve_graph(
    graph: Graph | Adj,
    size: Size,
    length: int,
    count: int | None,
    edge_weight: Tensor | None,
    seed: Seed | None = None,
    is_bipartite: bool = False,
) -> Graph:
    """Turn edges into `count` paths from each node or, without a count, into the exact operator.

    The index of bipartite edges has a row for each target, and columns for the targets and then the sources.
    """
    if isinstance(graph, (Paths, Propagator)):
        if edge_weight is not None:
            raise ValueError("edge_weight goes with an edge_index; pass it to sample_paths or transition instead")
        if is_bipartite:
            raise ValueError("sample_paths and transition cover one set of nodes; pass (x_src, x_dst) with its edges")
        return graph
    edges = read_edges(graph, edge_weight, size, is_bipartite)
    if not count:
        return Propagator(build_transition_index(edges), is_exact=True)
    walks = sample_edge_walks(edges, length, count, draw_seed() if seed is None else seed)
    if length == 1:
        return Paths(walks)
    return Propagator(build_walk_index(walks, edges.node_count, is_trusted=True), is_exact=False)


def get_propagator(graph: Graph, x: Tensor, length: int) -> Propagator:
    """The graph's propagator, after checking it against the inputs x and a kernel of `length` weights."""
    if not isinstance(graph, (Paths, Propagator)):
        raise TypeError(f"paths must come from sample_paths or transition, not be a {type(graph).__name__}")
    if not isinstance(graph, Paths):
        propagator = graph
    elif torch.compiler.is_compiling() and "propagator" not in graph.__dict__:
        propagator = graph.build_propagator()  # Traced tensors must not be cached.
    else:
        propagator = graph.propagator
    index = propagator.index
    path_length = graph.nodes.shape[1] if isinstance(graph, Paths) else index.step_count + 1
    if not propagator.is_exact and length != path_length:
        raise ValueError(f"the kernel has {length} weights, but the paths have length {path_length}")
    if x.shape[0] != index.column_count:
        raise ValueError(f"x has shape {list(x.shape)}; it needs {index.column_count} rows")
    if index.row_count > index.column_count:
        raise ValueError(f"the index has {index.row_count} rows but only {index.column_count} columns")
    if index.row_count < index.column_count and propagator.count_hops(length) > 1:
        raise ValueError(f"the exact operator of length {length} needs a row of the index for each of its columns")
    if index.device != x.device:
        raise ValueError(f"x is on {x.device} and the paths are on {index.device}; move the paths with .to()")
    return propagator


def draw_seed() -> Seed:
    """A seed from torch's CPU generator. Compiled code keeps it in a tensor, and so draws another on each call."""
    seed = torch.randint(2**62, (), device="cpu")
    return seed if torch.compiler.is_compiling() else int(seed)
