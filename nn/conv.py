"""The slides' layer, for use beside PyTorch Geometric's."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch_geometric.nn import MessagePassing

from pathgcn.nn.edges import Adj, Size, merge_sizes
from pathgcn.nn.lazy import LazyModule, create_linear, is_lazy
from pathgcn.nn.operator import path_conv
from pathgcn.nn.paths import Graph, Paths, resolve_graph


class PathConv(LazyModule, MessagePassing):
    """`y = (K x) W^T + b`, where K is the path convolution with a learned kernel s of any sign.

    Given edges, it samples new paths in training mode and applies the exact operator in evaluation mode.
    To sample once for several layers, pass them the result of `sample_paths` or `transition` instead.

    x may be a pair `(x_src, x_dst)`. If `x_dst` is `x_src` or a slice `x_src[:m]`, they are the same nodes, and the
    result is the first m rows of that for `x_src`. Otherwise the edges are bipartite: a path steps from a target to a
    source and stays there, so `K x = s[0] * x_dst + sum(s[1:]) * mean(x_src)`. An `x_dst` of None counts as zeros.

    Args:
        in_channels: the width of x, or -1 to take it from the first input. With a pair of widths (source, target),
            `linear_dst(x_dst)` replaces the term of `s[0]`, and s holds only the k - 1 later weights.
        out_channels: the width of y.
        length: nodes in a path, k.
        count: paths sampled from each node, p. None always applies the exact operator.
        depthwise: learn a kernel for each input channel, [in, k], rather than one, [k].
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        length: int = 5,
        count: int | None = 5,
        depthwise: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(aggr=None)  # `to_hetero` recognises a graph layer by this base class.
        if length < 1 or (count is not None and count < 1):
            raise ValueError(f"length and count must be at least 1, not {length} and {count}")
        self.in_channels, self.out_channels, self.length, self.count = in_channels, out_channels, length, count
        source_width, target_width = in_channels if isinstance(in_channels, tuple | list) else (in_channels, None)
        weight_count = length if target_width is None else length - 1
        self.s = self.create_parameter("s", (source_width, weight_count) if depthwise else (weight_count,))
        self.linear = create_linear(source_width, out_channels, bias)
        self.linear_dst = None if target_width is None else create_linear(target_width, out_channels, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_kernel()
        self.linear.reset_parameters()
        if self.linear_dst is not None:
            self.linear_dst.reset_parameters()

    def _reset_kernel(self) -> None:
        if not is_lazy(self.s):
            nn.init.constant_(self.s, 1 / max(self.s.shape[-1], 1))

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Graph | Adj,
        edge_weight: Tensor | None = None,
        size: Size | None = None,
    ) -> Tensor:
        """A row for each target. `size` is (sources, targets), which is needed only if `x_dst` is None."""
        if self.explain:
            raise ValueError("PathConv computes no message for each edge, so it supports no explainer's edge mask")
        x_src, x_dst = x if isinstance(x, tuple | list) else (x, x)
        self._check_inputs(x_src, x_dst)
        counts: Size = x_src.shape[0], None if x_dst is None else x_dst.shape[0]
        counts = counts if size is None else merge_sizes(counts, size, "size")
        self.materialize_parameter("s", x_src.shape[1], self._reset_kernel)
        s = self.s if self.linear_dst is None else pad(self.s, (1, 0))
        count = self.count if self.training else None
        if x_dst is not None and _is_prefix(x_dst, x_src):
            graph = resolve_graph(edge_index, counts, self.length, count, edge_weight)
            mixed = path_conv(x_src, s, graph)
            mixed = mixed if x_dst is x_src else mixed[: x_dst.shape[0]]
        else:
            graph = resolve_graph(edge_index, counts, 2, count, edge_weight, is_bipartite=True)
            assert not isinstance(graph, Paths)
            own = x_dst
            if own is None or self.linear_dst is not None:
                own = x_src.new_zeros((graph.index.row_count, x_src.shape[1]))
            mixed = path_conv(torch.cat([own, x_src]), torch.stack([s[..., 0], s[..., 1:].sum(-1)], -1), graph)
        y = self.linear(mixed)
        return y if self.linear_dst is None or x_dst is None else y + self.linear_dst(x_dst)

    def _check_inputs(self, x_src: Any, x_dst: Any) -> None:
        inputs = [("x_src", x_src, self.linear), ("x_dst", x_dst, self.linear_dst or self.linear)]
        for name, x, linear in inputs[:1] if x_dst is None else inputs:
            name = "x" if x_dst is x_src else name
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, not a {type(x).__name__}")
            if x.dim() != 2 or not x.is_floating_point():
                raise ValueError(f"{name} must be floats of shape [n, c], not {x.dtype} {list(x.shape)}")
            if name == "x_dst" and self.linear_dst is None and x.shape[1] != x_src.shape[1]:
                raise ValueError(
                    f"x_src has {x_src.shape[1]} channels and x_dst has {x.shape[1]}; "
                    f"pass in_channels=({x_src.shape[1]}, {x.shape[1]}) or (-1, -1)"
                )
            if not is_lazy(linear.weight) and x.shape[1] != linear.in_features:
                raise ValueError(f"the layer takes {linear.in_features} channels, but {name} has {x.shape[1]}")

    def register_message_forward_hook(self, hook: Callable[..., Any]) -> NoReturn:
        """`to_hetero_with_bases` tells relations apart in this hook, which would never be called."""
        raise ValueError(
            "PathConv computes no message for each edge, so it supports neither message hooks nor "
            "to_hetero_with_bases; use to_hetero or HeteroConv"
        )

    def __repr__(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, length={self.length}, count={self.count})"


def _is_prefix(x_dst: Tensor, x_src: Tensor) -> bool:
    """Whether `x_dst` is `x_src` or a view of its first rows."""
    if x_dst is x_src:
        return True
    if x_dst.shape[1] != x_src.shape[1] or x_dst.dtype != x_src.dtype:
        return False
    # `torch.compile` has no guard for the aliasing of its inputs, so it must test this on every call.
    is_view = torch.compiler.disable(_is_prefix_view) if torch.compiler.is_dynamo_compiling() else _is_prefix_view
    return is_view(x_dst, x_src)


def _is_prefix_view(x_dst: Tensor, x_src: Tensor) -> bool:
    return (
        x_dst.untyped_storage() is x_src.untyped_storage()
        and (x_dst.storage_offset(), x_dst.stride()) == (x_src.storage_offset(), x_src.stride())
        and x_src.stride(0) != 0  # Expanded rows are not distinct nodes.
        and x_dst.shape[0] <= x_src.shape[0]
    )
