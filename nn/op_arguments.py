"""Indexes and seeds as the tensors that a custom op takes.

Compilers cannot trace the kernels. While `torch.compile` or `torch.export` traces, each function that launches one
calls a custom op instead. Otherwise it calls the kernel directly, because an op's dispatch takes longer than the
kernels do on a small graph. An op makes its own inputs contiguous, since an exported program may get any strides.
"""

import torch
from torch import Tensor

from pathgcn.nn.backends.protocol import Seed
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR


def convert_seed(seed: Seed) -> Tensor:
    return seed if isinstance(seed, Tensor) else torch.full((), seed, dtype=torch.int64, device="cpu")


def flatten_index(index: StackedCSR) -> list[Tensor]:
    """The three arrays of the index, then those of its transpose if that has been built."""
    matrices = [index, index.transposed] if "transposed" in index.__dict__ else [index]
    return [tensor for matrix in matrices for tensor in (matrix.indptr, matrix.cols, matrix.weights)]


def unflatten_index(tensors: list[Tensor], step_count: int, column_count: int) -> StackedCSR:
    index = StackedCSR(tensors[0], tensors[1], tensors[2], step_count, column_count)
    if len(tensors) > 3:
        index.__dict__["transposed"] = unflatten_index(tensors[3:], step_count, index.row_count)
    return index


def unflatten_propagator(tensors: list[Tensor], is_exact: bool, length: int, column_count: int) -> Propagator:
    return Propagator(unflatten_index(tensors, 1 if is_exact else length - 1, column_count), is_exact)
