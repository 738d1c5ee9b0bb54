"""The path convolution over one index: its passes in both directions, without argument checks or autograd."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.sparse import StackedCSR


@dataclass(frozen=True, eq=False)
class Propagator:
    """Applies a kernel [k, c] over sampled walks or, if `is_exact`, over the powers of a transition matrix.

    The index may have more columns than rows. The inputs then have a row for each column, beginning with the index's
    own rows. The exact operator over such an index needs other rows' results between its hops: call `hop` for each.
    """

    index: StackedCSR
    is_exact: bool

    def to(self, device: torch.device | str) -> Self:
        return replace(self, index=self.index.to(device))

    def prepare_backward(self) -> None:
        """Build now what the backward pass would build on first use."""
        _ = self.index.scheduled, self.index.transposed.scheduled

    def count_hops(self, length: int) -> int:
        """The passes over the index for a kernel of `length` weights."""
        return length - 1 if self.is_exact else 1

    def hop(
        self,
        hop: int,
        kernel: Tensor,
        own: Tensor,
        source: Tensor,
        skip: Tensor | None = None,
        skip_weight: float = 0.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """One pass of Horner's rule for the index's rows, whose inputs are `own`.

        Hops run from `count_hops(k) - 1` down to 0. The first reads the inputs of all columns as `source`, and each
        other one the results of the hop before it.
        """
        backend = get_backend(own.device)
        if out is None:
            out = backend.allocate_rows(self.index.row_count, own)
        step_weights = self._select_step_weights(hop, kernel)
        backend.gather(self.index.scheduled, kernel[hop], step_weights, own, source, skip, skip_weight, out)
        return out

    def add_hop(self, hop: int, kernel: Tensor, source: Tensor, out: Tensor) -> None:
        """Add this index's entries to `out`, the result of `hop` over other columns of the same rows."""
        step_weights = self._select_step_weights(hop, kernel)
        get_backend(out.device).gather(self.index.scheduled, None, step_weights, out, source, None, 0.0, out)

    def _select_step_weights(self, hop: int, kernel: Tensor) -> Tensor | None:
        return kernel[hop + 1 :] if hop == self.count_hops(kernel.shape[0]) - 1 else None

    def iterate_hops(self, x: Tensor, kernel: Tensor, out: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each hop with its source and its target. The last target is `out`."""
        hop_count = self.count_hops(kernel.shape[0])
        buffers = [out, get_backend(x.device).allocate_rows(out.shape[0], x)] if hop_count > 1 else [out]
        source = x
        for hop in reversed(range(hop_count)):
            yield hop, source, buffers[hop % 2]
            source = buffers[hop % 2]

    def forward(self, x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, out: Tensor) -> Tensor | None:
        """Write the convolution of x, plus `skip_weight * skip`, to `out`. Returns `backward`'s argument `saved`."""
        own = x if x.shape[0] == out.shape[0] else x[: out.shape[0]]
        for hop, source, target in self.iterate_hops(x, kernel, out):
            self.hop(hop, kernel, own, source, skip if hop == 0 else None, skip_weight, target)
        return None

    def backward(
        self, grad_y: Tensor, x: Tensor, kernel: Tensor, grad_x: Tensor, saved: Tensor | None = None
    ) -> Tensor:
        """Write the gradient of x to `grad_x`, and return that of the kernel."""
        backend, transposed = get_backend(x.device), self.index.transposed.scheduled
        extra_row_count, hop_count = x.shape[0] - grad_y.shape[0], self.count_hops(kernel.shape[0])
        if hop_count == 1:
            own = pad(grad_y, (0, 0, 0, extra_row_count)) if extra_row_count else grad_y
            return backend.gather_backward(transposed, kernel[0], kernel[1:], own, grad_y, x, None, grad_x)
        carries = [backend.allocate_rows(x.shape[0], x) for _ in range(min(hop_count - 1, 2))]
        parts = [backend.gather_backward(transposed, kernel[0], kernel[1:2], grad_y, grad_y, x, carries[0], grad_x)]
        for hop in range(1, hop_count):  # Each adds its term to `grad_x`.
            source, carry = carries[(hop - 1) % 2], carries[hop % 2] if hop + 1 < hop_count else None
            sums = backend.gather_backward(
                transposed, None, kernel[hop + 1 : hop + 2], grad_x, source, x, carry, grad_x
            )
            parts.append(sums[1:])
        return torch.cat(parts)
