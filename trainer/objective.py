"""The training loss of a batch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pathgcn.nn import PathGCN
from pathgcn.trainer.data.batch import Batch
from pathgcn.trainer.tasks.base import Task

_SHARPENING_TEMPERATURE = 0.5
_RAMP_STEPS = 100  # At full weight from the first step, the consistency loss can collapse all nodes into one class.
_SAMPLE_SEED_STRIDE = 1 << 12  # The model uses consecutive seeds for its layers.


class Objective(nn.Module):
    """A batch's summed loss. DistributedDataParallel wraps this, so several samples count as one forward pass."""

    def __init__(self, model: PathGCN, task: Task, consistency: float) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.consistency = consistency

    def forward(self, batch: Batch | None, ramp: float | Tensor) -> Tensor:
        if batch is None:  # A rank with no batch in this step still joins the all-reduce.
            return torch.cat([parameter.reshape(-1) for parameter in self.parameters()]).sum() * 0
        model, (features, propagators, membership) = self.model, batch.inputs
        embeddings = [
            model.embed(features, propagator, membership, seed=batch.seed + sample * _SAMPLE_SEED_STRIDE)
            for sample, propagator in enumerate(propagators)
        ]
        if not self.consistency:
            return self.task.compute_loss(model.project_output(embeddings[0].index_select(0, batch.rows)), batch.labels)
        if isinstance(batch.row_count, int):
            embeddings = [embedding[: batch.row_count] for embedding in embeddings]
        outputs = torch.stack([model.project_output(embedding) for embedding in embeddings])
        losses = [self.task.compute_loss(sample, batch.labels) for sample in outputs.index_select(1, batch.rows)]
        consistency_loss = _compute_consistency_loss(outputs, batch.row_count)
        return torch.stack(losses).mean() + self.consistency * ramp * consistency_loss * batch.labelled_count


def compute_ramp(step: int) -> float:
    """The factor of the consistency loss."""
    return min(step / _RAMP_STEPS, 1)


def _compute_consistency_loss(outputs: Tensor, row_count: int | Tensor) -> Tensor:
    """As in GRAND (Feng et al. 2020): the mean squared distance of each sample from the samples' sharpened mean.

    `outputs` is [samples, rows, classes]. A `row_count` on the device excludes the rows after it.
    """
    probabilities = outputs.softmax(2)
    target = functional.normalize(probabilities.detach().mean(0) ** (1 / _SHARPENING_TEMPERATURE), p=1, dim=1)
    distances = (probabilities - target).square().sum(2)
    if isinstance(row_count, int):
        return distances.mean()
    is_counted = torch.arange(outputs.shape[1], device=outputs.device) < row_count
    return (distances.mean(0) * is_counted).sum() / row_count
