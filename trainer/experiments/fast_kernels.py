"""Run a baseline's sparse products and dropout on pathgcn's kernels. In stock torch they take most of its time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pathgcn.nn.dropout import DropoutMask, apply_dropout
from pathgcn.nn.matmul import sparse_matmul
from pathgcn.nn.paths import draw_seed
from pathgcn.nn.sparse import StackedCSR


class FastKernels(TorchFunctionMode):
    """Replaces torch's functions within a `with` block. A sparse matrix must not be modified in place there."""

    def __init__(self) -> None:
        super().__init__()
        self.indexes = WeakIdKeyDictionary()  # Each matrix is converted and transposed once in its lifetime.

    def _multiply(self, matrix: Tensor, dense: Tensor) -> Tensor:
        if matrix not in self.indexes:
            csr = matrix.to_sparse_csr()
            # Copies, since a view would keep its matrix alive.
            arrays = csr.crow_indices().long().clone(), csr.col_indices().int(), csr.values().clone()
            self.indexes[matrix] = StackedCSR(*arrays, step_count=1, column_count=csr.shape[1])
        return sparse_matmul(self.indexes[matrix], dense)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.sparse.mm and len(args) == 2 and not kwargs:
            return self._multiply(*args)
        if func is functional.linear and args[0].is_sparse:
            x, weight, bias = args
            return self._multiply(x, weight.t()) + (0 if bias is None else bias)
        if func is functional.dropout and kwargs and kwargs["training"]:
            x = args[0]
            mask = DropoutMask(rate=kwargs["p"], seed=draw_seed())
            return apply_dropout(x.reshape(len(x), -1), mask).view_as(x)
        return func(*args, **(kwargs or {}))
