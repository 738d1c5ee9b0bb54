"""Run the same task functions on local threads or as Ray tasks."""

import contextlib
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from pathgcn.pipeline.common.options import Resources, count_usable_cores
from pathgcn.pipeline.common.ray_cluster import compute_requestable_bytes, connect_ray, require_host_resources

TASK_BYTES = 384 << 20  # The memory of one task, excluding its shard.
BASE_BYTES = 256 << 20  # The interpreter and its libraries.

log = logging.getLogger("pathgcn")


class _ProgressBar(tqdm):
    """tqdm's default lock is a named semaphore, which a process that ends with `os._exit` or a signal leaks."""


_ProgressBar.set_lock(threading.RLock())


def create_progress_bar(name: str, total: int, done: int = 0, unit: str = "task") -> tqdm:
    """A progress bar. When stderr is not a terminal, it refreshes rarely and only for slow stages."""
    interval = 0.2 if sys.stderr.isatty() else 15
    quiet = not log.isEnabledFor(logging.INFO)
    return _ProgressBar(
        desc=name,
        total=total,
        initial=done,
        unit=unit,
        mininterval=interval,
        delay=interval,
        disable=quiet,
        leave=False,
    )


@dataclass
class TaskExecutor:
    """Tasks take and return small records; their arrays go through files."""

    threads: int  # Concurrent tasks on a host. On Ray, each task requests `host_bytes` divided by this.
    ray: Any = None
    pool: Executor | None = None  # Replaces the thread pool.
    gpus: int = 0  # For each task.
    host_bytes: int = 0  # For all of a host's tasks.
    # The remaining fields apply only to Ray.
    single_task_bytes: int = 0  # The least that a stage with one task requests.
    max_task_bytes: int = sys.maxsize  # The most that the largest host can grant.
    max_running_tasks: int | None = None  # On the whole cluster.

    def map[T](self, name: str, function: Callable[..., T], arguments: Iterable[Sequence[Any]]) -> list[T]:
        arguments = list(arguments)
        with create_progress_bar(name, len(arguments)) as bar:
            if self.ray:
                return self._map_on_ray(function, arguments, bar)
            if len(arguments) == 1 and not self.pool:
                return [function(*arguments[0])]
            pool = self.pool or ThreadPoolExecutor(self.threads)
            try:
                futures = [pool.submit(function, *args) for args in arguments]
                for future in as_completed(futures):
                    future.result()
                    bar.update()
                return [future.result() for future in futures]
            finally:
                if not self.pool:
                    pool.shutdown(cancel_futures=True)

    def run_task[T](self, name: str, function: Callable[..., T], *args: Any) -> T:
        return self.map(name, function, [args])[0]

    def _map_on_ray[T](self, function: Callable[..., T], arguments: list[Sequence[Any]], bar: tqdm) -> list[T]:
        memory = max(self.host_bytes // self.threads, self.single_task_bytes if len(arguments) == 1 else 0)
        memory = min(memory, self.max_task_bytes)
        task = self.ray.remote(num_cpus=1, num_gpus=self.gpus, memory=memory or None, max_retries=5)(function)
        submissions = (task.remote(*args) for args in arguments)
        max_pending = self.max_running_tasks or len(arguments)
        references: list[Any] = []
        pending: list[Any] = []
        try:
            while pending or len(references) < len(arguments):
                for reference in itertools.islice(submissions, max_pending - len(pending)):
                    references.append(reference)
                    pending.append(reference)
                done, pending = self.ray.wait(pending, num_returns=len(pending), timeout=0.2)
                self.ray.get(done)
                bar.update(len(done))
            return list(self.ray.get(references))
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self.ray.exceptions.RayError as error:
            raise OSError(f"Ray could not finish a task: {error}") from error
        finally:
            for reference in pending:
                self.ray.cancel(reference, force=True)


@contextlib.contextmanager
def open_executor(resources: Resources) -> Iterator[TaskExecutor]:
    max_threads = max((resources.memory_bytes - BASE_BYTES) // TASK_BYTES, 1)
    threads = min(resources.workers or count_usable_cores(), max_threads)
    if not resources.ray:
        yield TaskExecutor(threads)
        return
    with connect_ray(resources.ray, threads) as ray:
        requestable_bytes = max(map(compute_requestable_bytes, require_host_resources(ray)))
        # A stage with one task, such as the partition, may use all of --memory. The default, a whole host, is not
        # reserved, because that would wait for every other job on the host to end.
        single_task_bytes = resources.memory_bytes if resources.memory else 0
        yield TaskExecutor(
            max_threads,
            ray,
            host_bytes=resources.memory_bytes,
            single_task_bytes=single_task_bytes,
            max_task_bytes=requestable_bytes,
        )
