"""A training step that never synchronises with the host, so that a CUDA graph can replay it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from pathgcn.trainer.data.batch import Batch
from pathgcn.trainer.data.tensors import upload
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.objective import compute_ramp
from pathgcn.trainer.records import Encoding, ResolvedSettings
from pathgcn.trainer.replay import Replayer
from pathgcn.trainer.step import StepExecutor


class _GradientArguments(NamedTuple):
    batch: Batch  # Its numbers are replaced by `integers`.
    integers: Tensor  # The batch's seed, row count and labelled count.
    floats: Tensor  # The ramp and the scale of the loss.


class StaticStepExecutor(StepExecutor):
    """Every number that varies between steps is read from the device, and every result is left there.

    Once a step is not finite, it and all later steps change nothing. `max_buffer_bytes` bounds the copies of batches
    that replaying needs; with 0, each kernel is launched from Python.
    """

    max_pending_steps = 64

    def __init__(
        self, settings: ResolvedSettings, encoding: Encoding, world: World, recompute: bool, max_buffer_bytes: int
    ) -> None:
        super().__init__(settings, encoding, world, recompute)
        parameters = list(self.model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self._gradients = torch.zeros(sum(sizes), device=world.device)
        for parameter, gradient in zip(parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self._has_diverged = torch.zeros((), device=world.device)
        self.optimizer.found_inf = self._has_diverged  # type: ignore[attr-defined]  # As `torch.amp.GradScaler` does.
        self._gradient_replayer = Replayer(self._add_gradients, world.device, max_buffer_bytes)
        self._update_replayer = Replayer(self._update_unless_diverged, world.device, math.inf)

    def clear_gradients(self) -> None:
        self._gradients.zero_()
        self._loss.zero_()

    def accumulate_gradients(self, batch: Batch | None, step: int, labelled_count: int, is_last: bool) -> None:
        device = self._world.device
        if batch is not None:
            integers = np.array([batch.seed, batch.row_count, batch.labelled_count], np.int64)
            floats = np.array([compute_ramp(step), self._compute_loss_scale(labelled_count)], np.float32)
            self._gradient_replayer.run(_GradientArguments(batch, upload(integers, device), upload(floats, device)))
        if is_last and self._world.size > 1:  # A pass without a batch all-reduces what has been accumulated.
            super().accumulate_gradients(None, step, labelled_count, is_last)

    def _add_gradients(self, arguments: _GradientArguments) -> None:
        (seed, row_count, labelled_count), (ramp, scale) = arguments.integers.unbind(), arguments.floats.unbind()
        batch = arguments.batch._replace(seed=seed, row_count=row_count, labelled_count=labelled_count)
        # DistributedDataParallel ties the parameters' autograd nodes to the default stream, which cannot be captured.
        aliases = {name: value.detach().requires_grad_() for name, value in self._objective.named_parameters()}
        loss = functional_call(self._objective, aliases, (batch, ramp))
        gradients = torch.autograd.grad(loss, list(aliases.values()), scale)
        self._gradients += torch.cat([gradient.reshape(-1) for gradient in gradients])
        self._loss += loss.detach()

    def apply_update(self, learning_rate: float, average_weight: float) -> Tensor:
        rates = np.array([*self._scale_learning_rate(learning_rate), average_weight], np.float32)
        self._update_replayer.run(upload(rates, self._world.device))
        return self._loss.clone()

    def _update_unless_diverged(self, rates: Tensor) -> None:
        is_finite = (self._gradients.sum() + self._loss).isfinite() & (self._has_diverged == 0)
        self._has_diverged.copy_(~is_finite)
        self._loss.masked_fill_(~is_finite, math.nan)
        groups = self.optimizer.param_groups
        try:
            for group in groups:
                group["capturable"] = rates.is_cuda and torch.cuda.is_current_stream_capturing()
            self._update_weights(rates[:-1], rates[-1] * is_finite)
        finally:
            for group in groups:  # Checkpoints hold these, and resume on any device.
                group.update(lr=0.0, capturable=False)
