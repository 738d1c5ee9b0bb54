"""The tensor work of a training step: gradients, the finiteness check and the update."""

import contextlib
import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pathgcn.nn import PathGCN
from pathgcn.trainer.data.batch import Batch
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.model import build_model
from pathgcn.trainer.objective import Objective, compute_ramp
from pathgcn.trainer.records import Encoding, ResolvedSettings
from pathgcn.trainer.tasks.registry import create_task

_BARE_MAP_RATE = 0.5  # Changes of the bare layers' channel maps multiply, so all of them share this multiple of --lr.


def _create_optimizer(model: PathGCN, settings: ResolvedSettings) -> torch.optim.Adam:
    """Checkpoints depend on the order of groups and parameters. `scale` multiplies a group's learning rate."""
    projections = [model.opening, model.opening_bias, *model.closing.parameters()]
    map_scale = _BARE_MAP_RATE / settings.layers if settings.block == "bare" else 1.0
    groups = [
        {"params": projections, "weight_decay": settings.weight_decay, "scale": 1.0},
        {"params": [model.weights], "weight_decay": settings.layer_decay, "scale": map_scale},
        {"params": [model.s], "scale": settings.kernel_lr},
        {"params": list(model.norms.parameters()), "scale": 1.0},
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


class StepExecutor:
    """Owns the model, the running average of its weights and the optimiser, on this rank's device.

    A step is `clear_gradients`, `accumulate_gradients` for each of this rank's batches, `reduce_loss` and
    `apply_update`.
    """

    max_pending_steps: ClassVar[int] = 1  # How many steps may run before the host reads their losses.

    def __init__(self, settings: ResolvedSettings, encoding: Encoding, world: World, recompute: bool) -> None:
        self._world = world
        self.model = build_model(settings, encoding, training=True, recompute=recompute).to(world.device)
        self.average = build_model(settings, encoding).to(world.device).requires_grad_(False)
        self.optimizer = _create_optimizer(self.model, settings)
        self._loss = torch.zeros((), dtype=torch.float64, device=world.device)
        task = create_task(encoding, world.device, settings.class_weight)
        self._objective = Objective(self.model, task, settings.consistency)
        self._synchronized_objective: nn.Module = self._objective
        if world.size > 1:
            # Every rank builds the same initial weights, so they need no broadcast.
            self._synchronized_objective = DistributedDataParallel(self._objective, init_sync=False)

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()
        self._loss.zero_()

    def _compute_loss_scale(self, labelled_count: int) -> float:
        return self._world.size / labelled_count  # DistributedDataParallel divides by the number of ranks.

    def accumulate_gradients(self, batch: Batch | None, step: int, labelled_count: int, is_last: bool) -> None:
        """Add a batch's gradient and its summed loss to the step's.

        `labelled_count` covers the step's batches on all ranks. After the batch that `is_last` on this rank, every
        rank holds the gradient of the step's mean loss.
        """
        objective = self._synchronized_objective
        with contextlib.ExitStack() as stack:
            if isinstance(objective, DistributedDataParallel) and not is_last:
                stack.enter_context(objective.no_sync())
            loss: Tensor = objective(batch, compute_ramp(step))
            if is_last:  # This backward pass all-reduces the gradients.
                stack.enter_context(self._world.translate_collective_errors())
            (loss * self._compute_loss_scale(labelled_count)).backward()
        self._loss += loss.detach()

    def reduce_loss(self) -> None:
        """A collective, so that all ranks log the same loss and stop together."""
        self._world.all_reduce_in_place(self._loss)

    def apply_update(self, learning_rate: float, average_weight: float) -> Tensor:
        """Update the model, and move the running average `average_weight` of the way to it.

        Returns the step's summed loss. If that or a gradient is not finite, it returns NaN and changes nothing.
        """
        sums = [parameter.grad.sum() for parameter in self.model.parameters() if parameter.grad is not None]
        if not (torch.stack(sums).sum() + self._loss).isfinite():
            return torch.full_like(self._loss, math.nan)
        self._update_weights(self._scale_learning_rate(learning_rate), average_weight)
        return self._loss.clone()

    def _scale_learning_rate(self, learning_rate: float) -> list[float]:
        return [learning_rate * group["scale"] for group in self.optimizer.param_groups]

    @torch.no_grad()
    def _update_weights(self, learning_rates: list[float] | Tensor, average_weight: float | Tensor) -> None:
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        self.optimizer.step()
        for average, current in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(current, average_weight)
