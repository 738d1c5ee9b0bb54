"""The pathGCN network: an input map, layers of path convolutions and an output map."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from pathgcn.nn.backends.protocol import DropoutMask, Seed
from pathgcn.nn.blocks import BLOCKS, Block, LayerParameters
from pathgcn.nn.dropout import apply_dropout, apply_sparse_dropout
from pathgcn.nn.edges import Adj
from pathgcn.nn.lazy import LazyModule, is_lazy
from pathgcn.nn.matmul import index_batch, pool_graphs, sparse_matmul
from pathgcn.nn.paths import Graph, draw_seed, get_propagator, resolve_graph
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR
from pathgcn.nn.stack import run_layers
from pathgcn.nn.stack_op import trace_layers

VARIANTS = ("global", "layer", "depthwise")
READOUTS = ("mean", "sum", "max")
# Offsets from the seed of each dropout mask. The seed itself is that of the paths.
_SPARSE_STREAM, _DENSE_STREAM, _NODE_STREAM, _FIRST_LAYER_STREAM = 1, 2, 3, 4


class Features(NamedTuple):
    """Input columns in two blocks: `dense` [n, d] first, then any `sparse` [n, in_channels - d].

    A part of a graph gets the whole graph's dropout masks if it gives the rows and sparse entries that precede it.
    """

    dense: Tensor
    sparse: StackedCSR | None = None
    first_row: int = 0
    first_entry: int = 0

    def prepare_backward(self, has_dropout: bool) -> None:
        """Build now what a training step would build on first use."""
        if self.sparse:
            transposed = self.sparse.transposed_order if has_dropout else self.sparse.transposed
            _ = self.sparse.scheduled, transposed.scheduled


class PathGCN(LazyModule):
    """A pathGCN for node or graph tasks. Call it as `model(x, edge_index)`, `model(x, paths)` or `model(data)`.

    With K the path convolution and x0 the input map's output, `block` chooses the layer:

    - `bare`: `x' = relu(W K x)`, as in the slides.
    - `initial`: `h = (1 - alpha) K x + alpha x0`, `x' = relu((1 - b) h + b W h)` with `b = log(1 + theta / layer)`.
      These are GCNII's initial residual and identity mapping (Chen et al. 2020).
    - `residual`: `x' = x + relu(W K LayerNorm(x))`.

    Given edges, it samples `count` paths in training mode and applies the exact operator in evaluation mode.

    Args:
        in_channels: the width of x, or -1 to take it from the first input.
        variant: one kernel for the network (`global`), each layer (`layer`) or each layer and channel (`depthwise`).
        input_dropout: the rate on input features; by default `dropout`.
        dense_dropout: the rate on the dense ones among them; by default `input_dropout`.
        node_dropout: the rate at which whole nodes are zeroed after the input map.
        readout: `mean`, `sum` or `max` gives one output row for each graph rather than each node.
        recompute: keep only some layers' activations and compute the rest again in the backward pass.
        activations: the type that layers compute in; by default that of `torch.autocast`, or of the weights.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 8,
        *,
        length: int = 5,
        count: int | None = 5,
        variant: str = "depthwise",
        block: str = "initial",
        dropout: float = 0.5,
        input_dropout: float | None = None,
        dense_dropout: float | None = None,
        node_dropout: float = 0.0,
        alpha: float = 0.1,
        theta: float = 0.5,
        readout: str | None = None,
        recompute: bool = False,
        activations: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if variant not in VARIANTS or block not in BLOCKS or readout not in (None, *READOUTS):
            raise ValueError(
                f"variant must be one of {VARIANTS}, block of {tuple(BLOCKS)} and readout of {READOUTS} or None, "
                f"not {variant!r}, {block!r} and {readout!r}"
            )
        self.input_dropout = dropout if input_dropout is None else input_dropout
        self.dense_dropout = dense_dropout
        rates = dropout, self.input_dropout, dense_dropout or 0.0, node_dropout
        if min(num_layers, length) < 1 or not all(0 <= rate < 1 for rate in rates):
            raise ValueError("num_layers and length must be at least 1, and dropout rates in [0, 1)")
        self.num_layers, self.length, self.count, self.variant, self.block = num_layers, length, count, variant, block
        self.dropout, self.node_dropout, self.alpha, self.theta = dropout, node_dropout, alpha, theta
        self.readout, self.recompute, self.activations = readout, recompute, activations
        channels = hidden_channels
        kernel_shape = {"global": (1,), "layer": (num_layers,), "depthwise": (num_layers, channels)}[variant]
        norm_count = num_layers + 1 if BLOCKS[block].has_norms else 0
        # These attributes' names are the keys of saved weights.
        self.opening = self.create_parameter("opening", (in_channels, channels))
        self.opening_bias = nn.Parameter(torch.empty(channels))
        self.s = nn.Parameter(torch.empty(*kernel_shape, length))
        self.weights = nn.Parameter(torch.empty(num_layers, channels, channels))
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(norm_count))
        self.closing = nn.Linear(channels, out_channels)
        if not self.s.is_meta:  # There is nothing to initialise, and `normal_` would spend seconds on imports.
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self._reset_opening()
        self.opening_bias.zero_()
        BLOCKS[self.block].initialize(self._get_layer_parameters())
        for module in (*self.norms, self.closing):
            module.reset_parameters()  # type: ignore[operator]

    def _reset_opening(self) -> None:
        if not is_lazy(self.opening):
            bound = len(self.opening) ** -0.5
            self.opening.uniform_(-bound, bound)

    def forward(
        self,
        x: Any,
        edge_index: Graph | Adj | None = None,
        batch: Tensor | StackedCSR | None = None,
        edge_weight: Tensor | None = None,
        seed: Seed | None = None,
    ) -> Tensor:
        """Logits for each node or, with a readout, for each graph that `batch` [n] numbers.

        `seed` fixes the paths and the dropout; by default it is drawn from torch's generator.
        """
        return self.project_output(self.embed(x, edge_index, batch, edge_weight, seed))

    def embed(
        self,
        x: Any,
        edge_index: Graph | Adj | None = None,
        batch: Tensor | StackedCSR | None = None,
        edge_weight: Tensor | None = None,
        seed: Seed | None = None,
    ) -> Tensor:
        """The input of the output map. Takes the arguments of `forward`."""
        graph = edge_index
        if graph is None:
            if not hasattr(x, "edge_index"):
                raise TypeError("pass x with an edge_index or paths, or one PyG Data or Batch object")
            graph = x.adj_t if x.edge_index is None and hasattr(x, "adj_t") else x.edge_index
            x, batch, edge_weight = x.x, x.batch, x.edge_weight
        if not isinstance(x, (Tensor, Features)):
            raise TypeError(
                f"x must be a tensor, not a {type(x).__name__}. PathGCN takes one type of node; "
                "for (x_src, x_dst) or to_hetero, build a model from PathConv"
            )
        features = x if isinstance(x, Features) else Features(x)
        if not self.training:
            seed = 0
        elif seed is None:
            seed = draw_seed()
        count = self.count if self.training else None
        node_count = features.dense.shape[0]
        graph = resolve_graph(graph, (node_count, node_count), self.length, count, edge_weight, seed)
        state = self.project_input(features, seed)
        propagator = get_propagator(graph, state, self.length)
        if propagator.index.row_count != node_count:
            raise ValueError(f"x has {node_count} rows, but the paths start from {propagator.index.row_count} nodes")
        if node_count:
            state = self._run_layers(self.create_block(seed, features.first_row), state, propagator)
        return self._pool(self.activate_output(state, seed, features.first_row), batch)

    def _run_layers(self, block: Block, first_state: Tensor, propagator: Propagator) -> Tensor:
        dtype = first_state.dtype
        state = first_state = first_state.to(block.maps.dtype)
        recompute = self.recompute and torch.is_grad_enabled()
        segment_length = (math.isqrt(self.num_layers // 2) or 1) if recompute else self.num_layers
        for start in range(0, self.num_layers, segment_length):
            segment = block.select_layers(start, start + segment_length) if recompute else block
            if torch.compiler.is_compiling():
                state = trace_layers(segment, propagator, state, first_state, recompute)
            elif recompute:
                state = checkpoint(
                    run_layers, segment, propagator, state, first_state, use_reentrant=False, preserve_rng_state=False
                )
            else:
                state = run_layers(segment, propagator, state, first_state)
        return state.to(dtype)

    def _pool(self, x: Tensor, batch: Tensor | StackedCSR | None) -> Tensor:
        if self.readout is None:
            return x
        membership = batch if isinstance(batch, StackedCSR) else index_batch(batch, x)
        return pool_graphs(x.to(self.closing.weight.dtype), membership, self.readout)

    def _get_activation_dtype(self) -> torch.dtype:
        if self.activations is not None:
            return self.activations
        weights = self.weights
        if torch.is_autocast_enabled(weights.device.type) and weights.dtype != torch.float64:
            return torch.get_autocast_dtype(weights.device.type)
        return weights.dtype

    def _get_layer_parameters(self) -> LayerParameters:
        return LayerParameters(self.s, self.weights, self.norms, self.alpha, self.theta)

    def _create_mask(self, rate: float, seed: Seed, stream: int, first_row: int) -> DropoutMask:
        return DropoutMask(rate if self.training else 0.0, seed, stream, first_row)

    # The steps below act on each node alone, so inference can apply them to a graph one shard at a time.

    def project_input(self, features: Features, seed: Seed = 0) -> Tensor:
        """The first state."""
        dense, sparse, first_row, first_entry = features
        dense_width = dense.shape[1]
        width = dense_width + (sparse.column_count if sparse else 0)
        self.materialize_parameter("opening", width, self._reset_opening)
        if width != len(self.opening):
            raise ValueError(f"the model takes {len(self.opening)} input channels, but x has {width}")
        state: Tensor = self.opening_bias
        if sparse:
            sparse = apply_sparse_dropout(
                sparse, self._create_mask(self.input_dropout, seed, _SPARSE_STREAM, first_entry)
            )
            state = state + sparse_matmul(sparse, self.opening[dense_width:] if dense_width else self.opening)
        state = state.to(self._get_activation_dtype())
        if dense_width:
            rate = self.input_dropout if self.dense_dropout is None else self.dense_dropout
            mask = self._create_mask(rate, seed, _DENSE_STREAM, first_row)
            dense = apply_dropout(dense.to(state.dtype), mask)
            state = torch.addmm(state, dense, self.opening[:dense_width].to(state.dtype))
        state = BLOCKS[self.block].activate_input(state)
        if self.training and self.node_dropout:
            mask = self._create_mask(self.node_dropout, seed, _NODE_STREAM, first_row)
            state = state * apply_dropout(state.new_ones((state.shape[0], 1)), mask)
        return state

    def create_block(self, seed: Seed = 0, first_row: int = 0) -> Block:
        """All the layers. The kernels have no float16, so such a model's layers compute in float32."""
        dtype = self._get_activation_dtype()
        mask = self._create_mask(self.dropout, seed, _FIRST_LAYER_STREAM, first_row)
        layer_dtype = torch.float32 if dtype == torch.float16 else dtype
        return BLOCKS[self.block].create(self._get_layer_parameters(), layer_dtype, mask)

    def activate_output(self, state: Tensor, seed: Seed = 0, first_row: int = 0) -> Tensor:
        """Each node's embedding, from the last layer's state."""
        mask = self._create_mask(self.dropout, seed, _FIRST_LAYER_STREAM + self.num_layers, first_row)
        return BLOCKS[self.block].activate_output(state, self._get_layer_parameters(), mask)

    def project_output(self, embedding: Tensor) -> Tensor:
        weight, bias = self.closing.weight, self.closing.bias
        return linear(embedding, weight.to(embedding.dtype)).to(bias.dtype) + bias
