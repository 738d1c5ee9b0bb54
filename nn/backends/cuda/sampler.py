"""The walks of `pipeline.graph.walks`, bit for bit, on CUDA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathgcn.nn.backends.cuda.launch import divide_up, launch_kernel
from pathgcn.nn.backends.cuda.rng import GOLDEN_GAMMA, compute_splitmix64, compute_uniform
from pathgcn.nn.backends.cuda.search import search_right
from pathgcn.nn.backends.protocol import TensorAdjacency
from pathgcn.pipeline.common.settings import MAX_LENGTH
from pathgcn.pipeline.graph.rng import derive_seed
from pathgcn.pipeline.graph.walks import GOLDEN_FRACTION, STRIDE_PRIME

_BLOCK_SIZE = 128
_MAX_LENGTH = tl.constexpr(MAX_LENGTH)
_GOLDEN_FRACTION = tl.constexpr(GOLDEN_FRACTION)
_STRIDE_PRIME = tl.constexpr(STRIDE_PRIME)


@triton.jit(do_not_specialize=["row_count"])
def cumulative_kernel(indptr, weights, out, row_count, BLOCK_SIZE: tl.constexpr):
    """A lane sums a row in order, so that the rounding is the CPU's."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    start = tl.load(indptr + row, mask=row < row_count, other=0)
    stop = tl.load(indptr + row + 1, mask=row < row_count, other=0)
    total = tl.zeros((BLOCK_SIZE,), tl.float64)
    for offset in range(0, tl.max(stop - start)):
        total += tl.load(weights + start + offset, mask=start + offset < stop, other=0.0).to(tl.float64)
        tl.store(out + start + offset, total, mask=start + offset < stop)


@triton.jit
def _choose_arc(cumulative, start, stop, quantile):
    if cumulative is None:
        return start + (quantile * (stop - start).to(tl.float64)).to(tl.int64)
    else:
        total = tl.load(cumulative + stop - 1, mask=stop > start, other=0.0)
        return search_right(cumulative, start, tl.maximum(stop - 1, start), quantile * total)


@triton.jit(do_not_specialize=["key", "first_node", "node_count", "length", "count"])
def sample_kernel(
    indptr, indices, cumulative, out, key: tl.int64, first_node, node_count, length, count,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    walk = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row, path = walk // count, walk % count
    node, is_inside, walk_out = first_node + row, row < node_count, out + row * length * count + path
    node_key = compute_splitmix64(tl.cast(key, tl.uint64), node.to(tl.uint64))
    walk_key = node_key + (path * _MAX_LENGTH).to(tl.uint64) * GOLDEN_GAMMA
    tl.store(walk_out, node.to(tl.int32), mask=is_inside)
    for step in range(1, length):
        start = tl.load(indptr + node, mask=is_inside, other=0)
        stop = tl.load(indptr + node + 1, mask=is_inside, other=0)
        if step == 1:  # The first steps of a node's walks are stratified.
            shift = compute_uniform(node_key, tl.full([], 0, tl.uint64))
            if cumulative is None:
                degree = tl.maximum(stop - start, 1)
                arc = start + ((shift * degree.to(tl.float64)).to(tl.int64) + path * _STRIDE_PRIME) % degree
            else:
                quantile = shift + path.to(tl.float64) * tl.full([], _GOLDEN_FRACTION, tl.float64)
                arc = _choose_arc(cumulative, start, stop, quantile - tl.floor(quantile))
        else:
            arc = _choose_arc(cumulative, start, stop, compute_uniform(walk_key, tl.cast(step, tl.uint64)))
        node = tl.where(stop > start, tl.load(indices + arc, mask=stop > start, other=0), node)
        tl.store(walk_out + step * count, node.to(tl.int32), mask=is_inside)


def compute_cumulative_weights(adjacency: TensorAdjacency) -> Tensor | None:
    """Running float64 sums of the weights, restarting in each row."""
    if adjacency.weights is None:
        return None
    out = torch.empty_like(adjacency.weights, dtype=torch.float64)
    grid = (divide_up(adjacency.node_count, 32),)
    launch_kernel(
        cumulative_kernel, grid, adjacency.indptr, adjacency.weights, out, adjacency.node_count, 32, num_warps=1
    )
    return out


def sample_walks(adjacency: TensorAdjacency, length: int, count: int, seed: int, starts: range) -> Tensor:
    node_count = len(starts)
    out = adjacency.indices.new_empty((node_count, length, count))
    launch_kernel(
        sample_kernel, (divide_up(node_count * count, _BLOCK_SIZE),), adjacency.indptr, adjacency.indices,
        compute_cumulative_weights(adjacency), out, derive_seed(seed, 0), starts.start, node_count, length, count,
        _BLOCK_SIZE, enable_fp_fusion=False,
    )  # fmt: skip
    return out
