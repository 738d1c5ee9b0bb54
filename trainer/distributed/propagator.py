"""The path convolution of a graph whose nodes are divided among the ranks."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.propagator import Propagator
from pathgcn.nn.sparse import StackedCSR, index_graphs
from pathgcn.trainer.distributed.exchange import BoundaryExchange


@dataclass(frozen=True, eq=False)
class PartitionedPropagator(Propagator):
    """Takes and returns this rank's rows. Each pass is a collective, which overlaps with the pass over `index`.

    `index` and `remote` are the two parts from `exchange.split_index`.
    """

    remote: StackedCSR
    exchange: BoundaryExchange

    def prepare_backward(self) -> None:
        super().prepare_backward()
        Propagator(self.remote, self.is_exact).prepare_backward()

    def forward(self, x: Tensor, kernel: Tensor, skip: Tensor | None, skip_weight: float, out: Tensor) -> Tensor | None:
        """Returns the boundary nodes' inputs if the kernel's gradient needs them."""
        for hop, source, target in self.iterate_hops(x, kernel, out):
            wait_for_boundary = self.exchange.start_fetch(source)
            self.hop(hop, kernel, x, source, skip if hop == 0 else None, skip_weight, target)
            boundary = wait_for_boundary()
            Propagator(self.remote, self.is_exact).add_hop(hop, kernel, boundary, target)
        return None if self.is_exact else boundary

    def backward(
        self, grad_y: Tensor, x: Tensor, kernel: Tensor, grad_x: Tensor, saved: Tensor | None = None
    ) -> Tensor:
        if saved is None:
            return self._backward_exact(grad_y, x, kernel, grad_x)
        grad_boundary = torch.zeros_like(saved)
        grad_kernel = get_backend(x.device).gather_backward(
            self.remote.transposed.scheduled, None, kernel[1:], grad_boundary, grad_y, saved, None, grad_boundary
        )
        add_returned_rows = self.exchange.start_return(grad_boundary)
        grad_kernel += super().backward(grad_y, x, kernel, grad_x)
        add_returned_rows(grad_x)
        return grad_kernel

    def _backward_exact(self, grad_y: Tensor, x: Tensor, kernel: Tensor, grad_x: Tensor) -> Tensor:
        """With a single matrix, a node's owner gets the whole product and needs no boundary node's input."""
        backend, remote = get_backend(x.device), self.remote.transposed
        source, parts = grad_y, []
        for hop in range(len(kernel) - 1):
            boundary_product, product = backend.allocate_rows(remote.row_count, x), backend.allocate_rows(len(x), x)
            backend.gather(remote.scheduled, None, None, None, source, None, 0.0, boundary_product)
            add_returned_rows = self.exchange.start_return(boundary_product)
            backend.gather(self.index.transposed.scheduled, None, None, None, source, None, 0.0, product)
            add_returned_rows(product)
            own_weights, own = (None, grad_x) if hop else (kernel[0], grad_y)
            sums = backend.gather_backward(
                self._identity.scheduled, own_weights, kernel[hop + 1 : hop + 2], own, product, x, None, grad_x
            )
            parts.append(sums[1:] if hop else sums)
            source = product
        return torch.cat(parts)

    @cached_property
    def _identity(self) -> StackedCSR:
        return index_graphs(torch.arange(self.index.row_count, device=self.index.device), self.index.row_count)
