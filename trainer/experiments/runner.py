"""Run one trial in a worker process."""

import logging
import time

import msgspec

from pathgcn.pipeline.common.errors import DivergedError
from pathgcn.pipeline.common.pyg import import_pyg
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.commands.evaluate import run_evaluate_job
from pathgcn.trainer.commands.train import train_split
from pathgcn.trainer.config import TrainCompute, TrainSettings
from pathgcn.trainer.distributed.signals import handle_stop_signals
from pathgcn.trainer.distributed.world import World, init_process_group
from pathgcn.trainer.experiments.protocols import ProtocolStore
from pathgcn.trainer.experiments.records import (
    MANY_WALKS,
    PATHGCN,
    StochasticScore,
    Trial,
    TrialResult,
    get_result_name,
)
from pathgcn.trainer.jobs import EvaluateJob
from pathgcn.trainer.model import build_model
from pathgcn.trainer.run import Run


def _train_pathgcn(world: World, compute: TrainCompute, store: Store, run: Run, trial: Trial) -> TrialResult:
    def score_stochastic_inference(walks: int | None) -> StochasticScore:
        job = EvaluateJob(compute=compute, run=str(run.directory), inference="stochastic", walks=walks)
        evaluation = run_evaluate_job(job, world)
        return StochasticScore(evaluation["test"], evaluation["test_std"])

    try:
        summary = train_split(world, compute, store, run, TrainSettings.from_mapping(trial.settings))
    except DivergedError:
        if trial.protocol != "blind":
            raise
        return TrialResult(valid=None)  # In a search, divergence only disqualifies the candidate.
    record = run.read_record()
    best_model, initial_kernels = run.load_best_model(record), build_model(record.settings, record.encoding).s.detach()
    details = {
        "settings": msgspec.to_builtins(record.settings),
        "curve": [epoch.valid.get(record.settings.metric) for epoch in best_model.progress.history if epoch.valid],
        "kernel_change": (best_model.weights["s"] - initial_kernels).abs().mean().item(),
    }
    result = msgspec.convert(summary | details, TrialResult)
    if not trial.stochastic:
        return result
    return msgspec.structs.replace(
        result, stochastic=score_stochastic_inference(None), many_walks=score_stochastic_inference(MANY_WALKS)
    )


def run_trial(trial: Trial, study_directory: Directory, compute: TrainCompute) -> None:
    """Train or resume, write the result to `study_directory`, and delete the run."""
    start = time.perf_counter()
    store = ProtocolStore(Store.open(trial.store), trial.protocol)
    run_name = f"runs/{trial.key}"
    logging.getLogger("pathgcn").setLevel(logging.WARNING)
    with handle_stop_signals() as stop, init_process_group(compute, stop=stop) as world:
        if trial.method == PATHGCN:
            result = _train_pathgcn(world, compute, store, Run(study_directory.get_path(run_name)), trial)
        else:
            import_pyg()  # Suppresses a warning that the next import would show.
            from pathgcn.trainer.experiments.baselines import train_baseline

            result = train_baseline(store, trial.method, trial.settings, world.device)
    result = msgspec.structs.replace(result, trial=trial, wall_seconds=time.perf_counter() - start)
    study_directory.write_record(get_result_name(trial), msgspec.to_builtins(result))
    study_directory.remove(run_name)
