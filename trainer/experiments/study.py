"""Distribute a study's trials over processes or Ray, and keep each result so that no trial runs twice."""

import contextlib
import math
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import msgspec

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import TaskExecutor
from pathgcn.pipeline.common.locks import acquire_lock, holds_own_record, require_empty
from pathgcn.pipeline.common.options import count_usable_cores
from pathgcn.pipeline.common.ray_cluster import (
    compute_requestable_bytes,
    connect_ray,
    require_host_resources,
    require_shared,
)
from pathgcn.pipeline.common.storage import Directory
from pathgcn.trainer.config import StudyCompute, TrainCompute
from pathgcn.trainer.experiments.records import Trial, TrialResult, get_result_name
from pathgcn.trainer.runtime import raise_gc_threshold, set_allocator_variables

_STUDY_MARKER = "study.json"


def _run_trial_in_worker(trial: Trial, directory: Directory, compute: TrainCompute) -> None:
    set_allocator_variables()  # Before the next import creates a tensor.
    from pathgcn.trainer.experiments.runner import run_trial

    run_trial(trial, directory, compute)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _initialize_pool_worker(started_count: "Synchronized[int]", gpu_ids: list[str]) -> None:
    if gpu_ids:
        with started_count.get_lock():
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu_ids[started_count.value % len(gpu_ids)]
            started_count.value += 1
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    raise_gc_threshold()


@contextlib.contextmanager
def _open_process_pool(worker_count: int, gpu_ids: list[str]) -> Iterator[ProcessPoolExecutor]:
    """Each worker sees one of `gpu_ids`, assigned round-robin.

    After an exception the workers are killed. Each trial later resumes from its last checkpoint.
    """
    context = multiprocessing.get_context("spawn")
    initializer_arguments = (context.Value("i", 0), gpu_ids)
    other_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(worker_count, context, _initialize_pool_worker, initializer_arguments) as pool:
        try:
            yield pool
        except BaseException:
            # `pool.kill_workers()` requires Python 3.14.
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.kill()
            raise


@dataclass(frozen=True)
class Study:
    directory: Directory
    executor: TaskExecutor
    trial_compute: TrainCompute

    def read_result(self, trial: Trial) -> TrialResult | None:
        """None if the result is missing or corrupt."""
        record = self.directory.try_read_record(get_result_name(trial))
        return msgspec.convert(record, TrialResult) if record else None

    def run_trials(self, trials: Sequence[Trial]) -> None:
        """Run each distinct trial that has no result."""
        pending = {trial.key: trial for trial in trials if self.read_result(trial) is None}
        arguments = [(trial, self.directory, self.trial_compute) for trial in pending.values()]
        try:
            self.executor.map("runs", _run_trial_in_worker, arguments)
        except BrokenExecutor:
            raise PathGCNError(
                "A worker process was terminated, possibly for lack of memory. Run the same command again to resume, "
                "with fewer --workers if it recurs."
            ) from None


def _list_gpu_ids(device: str) -> list[str]:
    """The GPUs that the --device value allows, as entries of `CUDA_VISIBLE_DEVICES`."""
    from pathgcn.trainer.distributed.world import count_gpus

    gpu_count = count_gpus(device)
    if visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu_id.strip() for gpu_id in visible_ids.split(",")][:gpu_count]
    return [str(index) for index in range(gpu_count)]


@contextlib.contextmanager
def _open_local_executor(compute: StudyCompute) -> Iterator[TaskExecutor]:
    gpu_ids = _list_gpu_ids(compute.device)
    worker_count = compute.workers or len(gpu_ids) or count_usable_cores()
    with _open_process_pool(worker_count, gpu_ids) as pool:
        yield TaskExecutor(worker_count, pool=pool, gpus=min(len(gpu_ids), 1), host_bytes=compute.memory_bytes)


def _create_ray_executor(ray: Any, compute: StudyCompute) -> TaskExecutor:
    """A trial requests a CPU, a GPU if the cluster has any, and the smallest share of memory that any host has."""
    hosts = require_host_resources(ray)
    gpu_hosts = [host for host in hosts if host.get("GPU") and compute.device != "cpu"]
    if compute.device == "cuda" and not gpu_hosts:
        raise PathGCNError("--device cuda needs a GPU, and the Ray cluster has none. Add a GPU host.")
    shares = []
    for host in gpu_hosts or hosts:
        trial_count = min(host["CPU"], host["GPU"] if gpu_hosts else math.inf, compute.workers or math.inf)
        host_bytes = min(compute_requestable_bytes(host), compute.memory_bytes if compute.memory else math.inf)
        shares.append((int(host_bytes), math.ceil(trial_count)))
    host_bytes, trial_count = min(shares, key=lambda share: share[0] / share[1])
    gpus = min(len(gpu_hosts), 1)
    return TaskExecutor(trial_count, ray, gpus=gpus, host_bytes=host_bytes, max_running_tasks=compute.workers)


@contextlib.contextmanager
def open_study(out: str | os.PathLike[str], compute: StudyCompute) -> Iterator[Study]:
    """Lock the directory `out` and start the workers."""
    directory = Directory(out)
    if not holds_own_record(directory, _STUDY_MARKER):
        require_empty(directory, "a study")
    with contextlib.ExitStack() as stack:
        stack.enter_context(acquire_lock(directory))
        directory.write_record(_STUDY_MARKER, {"format": "pathgcn-study"})
        if compute.ray:
            ray = stack.enter_context(connect_ray(compute.ray, compute.workers or count_usable_cores()))
            require_shared(ray, directory, "--out")
            executor = _create_ray_executor(ray, compute)
        else:
            executor = stack.enter_context(_open_local_executor(compute))
        trial_compute = TrainCompute(
            memory=str(executor.host_bytes // executor.threads),
            scratch=compute.scratch and str(compute.scratch_directory),  # A Ray task has another working directory.
            device="cuda" if executor.gpus else "cpu",  # A trial that cannot use its GPU fails.
            threads=1,
        )
        yield Study(directory, executor, trial_compute)
