"""The function that launchers call on each rank. Importing this module does not import torch."""

from typing import TYPE_CHECKING, Any

from pathgcn.trainer.jobs import EvaluateJob, Job, PredictJob, TrainJob

if TYPE_CHECKING:
    from pathgcn.trainer.distributed.world import World


def run_command(job: Job, world: "World") -> dict[str, Any]:
    match job:
        case TrainJob():
            from pathgcn.trainer.commands.train import run_train_job

            return run_train_job(job, world)
        case EvaluateJob():
            from pathgcn.trainer.commands.evaluate import run_evaluate_job

            return run_evaluate_job(job, world)
        case PredictJob():
            from pathgcn.trainer.commands.predict import run_predict_job

            return run_predict_job(job, world)
