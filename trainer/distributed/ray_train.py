"""Run a job's ranks on Ray Train workers. Ray restarts them; they resume from the run's own checkpoints."""

import dataclasses
import os
import threading
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.pipeline.common.options import count_usable_cores
from pathgcn.pipeline.common.ray_cluster import connect_ray, get_stop_timeout, list_host_resources, require_shared
from pathgcn.pipeline.common.storage import PARTIAL_SUFFIX, Directory
from pathgcn.pipeline.store.reader import MANIFEST, Store
from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.rank import RankRequest, configure_rank_process, run_rank
from pathgcn.trainer.distributed.signals import StopSignal, handle_stop_signals
from pathgcn.trainer.jobs import Job, PredictJob, TrainJob
from pathgcn.trainer.records import RECORD_FILE
from pathgcn.trainer.run import Run

_HOST_STARTUP_SECONDS = 20
_SHUTDOWN_SECONDS = 5  # The part of the stop timeout that the driver needs to exit.
_MAX_DEFAULT_THREADS = 16


class _ResultActor:
    """Passes the outcome to the driver, which Ray Train does only with its own checkpoints, and signals to the ranks.

    The keys are `result`, `error`, `signal` and `stopped`. The first message for a key is kept.
    """

    def __init__(self) -> None:
        self._messages: dict[str, Any] = {}

    def exchange_messages(self, messages: dict[str, Any]) -> dict[str, Any]:
        self._messages = messages | self._messages
        return self._messages


def _exchange_messages(actor: Any, **messages: Any) -> dict[str, Any]:
    """Post `messages`, and return all that have been posted."""
    import ray

    return dict(ray.get(actor.exchange_messages.remote(messages)))


def _run_worker(config: dict[str, Any]) -> None:
    from ray.train.torch import get_device

    request, actor = config["request"], config["actor"]
    if _exchange_messages(actor):  # The job has already ended in a way that a restart cannot change.
        return
    configure_rank_process(request)
    stop, finished = StopSignal(), threading.Event()

    def poll_for_signal() -> None:
        while not finished.wait(1):
            if signal_number := _exchange_messages(actor).get("signal"):
                stop.signal_number = signal_number

    threading.Thread(target=poll_for_signal, daemon=True).start()
    try:
        _exchange_messages(actor, result=run_rank(request, device=get_device(), stop=stop))
    except Interrupted:
        if os.environ["RANK"] == "0":  # It has written the checkpoint.
            _exchange_messages(actor, stopped=True)
        raise RuntimeError("The job received a stop signal.") from None
    except PathGCNError as error:
        _exchange_messages(actor, error=str(error))
        raise
    finally:
        finished.set()


def _count_worker_slots(ray: Any, resources: dict[str, int]) -> int:
    """How many workers with these resources the live hosts can run."""
    hosts = list_host_resources(ray)
    return sum(min(int(host.get(name, 0) // amount) for name, amount in resources.items()) for host in hosts)


def _plan_workers(ray: Any, compute: Compute) -> tuple[int, dict[str, int]]:
    """The number of workers and the resources of each. Raises if the cluster has too few."""
    deadline = time.monotonic() + _HOST_STARTUP_SECONDS
    while True:
        totals = ray.cluster_resources()
        gpu_count = int(totals.get("GPU", 0))
        resources = {"CPU": compute.threads or 1}
        if compute.device == "cuda" or (compute.device == "auto" and gpu_count):
            resources["GPU"] = 1
        worker_count = compute.workers or (max(gpu_count, 1) if "GPU" in resources else 1)
        slot_count = _count_worker_slots(ray, resources)
        if slot_count >= worker_count:
            break
        if compute.ray == "local" or time.monotonic() > deadline:
            raise PathGCNError(
                f"{worker_count} worker(s) need {resources} each, but the Ray cluster has room for {slot_count} (it "
                f"has {totals.get('CPU', 0):g} CPUs and {gpu_count} GPUs). Lower --workers or --threads, or add hosts."
            )
        time.sleep(1)
    if not compute.threads:
        for cpu_count in range(2, _MAX_DEFAULT_THREADS + 1):
            if _count_worker_slots(ray, resources | {"CPU": cpu_count}) < worker_count:
                break
            resources["CPU"] = cpu_count
    return worker_count, resources


def _require_shared_locations(ray: Any, job: Job) -> None:
    if job.store:
        require_shared(ray, Store.open(job.store).directory, "the store", MANIFEST)
    if isinstance(job, TrainJob):
        require_shared(ray, Directory(job.out), "--out")
        return
    Run(job.run).read_record()  # Reports a missing run as such, and not as unshared storage.
    require_shared(ray, Directory(job.run), "the run", RECORD_FILE)
    if isinstance(job, PredictJob):
        require_shared(ray, Directory(os.path.dirname(job.out)), "--out")


def _create_trainer(ray: Any, request: RankRequest, actor: Any, state_directory: Directory, state_name: str) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from pathgcn.trainer.distributed.ray_backend import NodeInterfaceConfig

    job = request.job
    worker_count, resources = _plan_workers(ray, job.compute)
    restarts = job.compute.restarts if isinstance(job, TrainJob) else 1
    compute: Any = dataclasses.replace(job.compute, threads=resources["CPU"])  # Of the class that the job has.
    worker_job = dataclasses.replace(job, compute=compute)
    return TorchTrainer(
        _run_worker,
        train_loop_config={"request": msgspec.structs.replace(request, job=worker_job), "actor": actor},
        torch_config=NodeInterfaceConfig(timeout_s=int(job.compute.timeout)),
        scaling_config=ScalingConfig(
            num_workers=worker_count, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=RunConfig(
            name=state_name,
            storage_path=str(state_directory),
            failure_config=FailureConfig(
                max_failures=restarts, controller_failure_limit=restarts, max_preemption_failures=restarts
            ),
        ),
    )


def _forward_signal(actor: Any, signal_number: int, fit: Future[Any]) -> None:
    """Post the signal, and wait until a rank posts anything else or `fit` ends."""
    deadline = time.monotonic() + get_stop_timeout() - _SHUTDOWN_SECONDS
    while set(_exchange_messages(actor, signal=signal_number)) == {"signal"}:
        if fit.done() or time.monotonic() > deadline:
            return
        time.sleep(0.2)


def run_ray_ranks(request: RankRequest) -> dict[str, Any]:
    job = request.job
    with connect_ray(str(job.compute.ray), max(count_usable_cores(), job.compute.workers or 1)) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        _require_shared_locations(ray, job)
        on_driver_host = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(num_cpus=0, scheduling_strategy=on_driver_host)(_ResultActor).remote()
        # Ray Train requires a directory that all workers see, for a marker file. No result goes there.
        state_directory = Directory(job.out if isinstance(job, TrainJob) else job.run)
        state_name = f".ray-{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        trainer = _create_trainer(ray, request, actor, state_directory, state_name)
        executor = ThreadPoolExecutor(1)  # On the main thread, Ray Train would install its own SIGINT handler.
        fit = executor.submit(trainer.fit)
        try:
            with handle_stop_signals():
                failure = fit.exception()
        except Interrupted as interruption:
            if isinstance(job, TrainJob):  # Other jobs have no checkpoint to write.
                _forward_signal(actor, interruption.signal_number, fit)
            raise
        finally:
            executor.shutdown(wait=False)
            state_directory.remove(state_name)
        messages = _exchange_messages(actor)
    if "error" in messages and "result" not in messages:
        raise PathGCNError(messages["error"])
    if "result" not in messages:
        raise PathGCNError(f"The Ray workers failed too often. Run the same command again to resume. {failure}")
    return dict(messages["result"])
