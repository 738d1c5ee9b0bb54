"""Run the stages of one layout within the job's memory, find finished ones, and delete those no longer needed."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from pathgcn.pipeline.common.allocator import release_free_memory
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.executors import BASE_BYTES, TaskExecutor
from pathgcn.pipeline.common.options import format_size
from pathgcn.pipeline.common.scratch import StageOutput, run_stage, try_load_stage
from pathgcn.pipeline.common.storage import Directory

_TASK_COUNT_FILE = "task-count.json"  # Written when all tasks of a stage have finished.


@dataclass
class BuildStatistics:
    """Totals over the layouts of one job."""

    written_shard_count: int = 0
    stage_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class _TaskCount(msgspec.Struct, frozen=True):
    count: int


@dataclass
class StageRunner:
    """A stage's name is that of its directory. The name up to the first hyphen labels its progress and its time."""

    work_directory: Path
    executor: TaskExecutor
    memory: int
    statistics: BuildStatistics
    _outputs: dict[str, list[StageOutput]] = field(default_factory=dict)

    def run_tasks[T](
        self, name: str, function: Callable[..., T], arguments: Sequence[Sequence[Any]], task_bytes: int = 0
    ) -> list[T]:
        """`task_bytes`, the memory of the largest task, limits the number of threads."""
        label, start, threads = name.partition("-")[0], time.perf_counter(), self.executor.threads
        if task_bytes:
            if BASE_BYTES + task_bytes > self.memory:
                raise PathGCNError(
                    f"The nodes with the most arcs need about {format_size(BASE_BYTES + task_bytes)} in the {label} "
                    f"stage, but --memory is {format_size(self.memory)}. Raise --memory."
                )
            self.executor.threads = min(threads, (self.memory - BASE_BYTES) // task_bytes)
        release_free_memory()
        try:
            return self.executor.map(label, function, arguments)
        finally:
            self.executor.threads = threads
            self.statistics.stage_seconds[label] += time.perf_counter() - start

    def run_stages(
        self, name: str, function: Callable[..., Any], arguments: Sequence[Sequence[Any]], task_bytes: int = 0
    ) -> list[StageOutput]:
        directory = self.work_directory / name
        calls = [(directory / str(index), function, *args) for index, args in enumerate(arguments)]
        outputs = self._outputs[name] = self.run_tasks(name, run_stage, calls, task_bytes)
        Directory(directory).write_record(_TASK_COUNT_FILE, _TaskCount(len(outputs)))
        return outputs

    def run_stage(self, name: str, function: Callable[..., Any], *args: Any) -> StageOutput:
        return self.run_stages(name, function, [args])[0]

    def try_load_stages(self, name: str) -> list[StageOutput] | None:
        """The outputs of an earlier `run_stages`, if all are valid. The inputs of that call may have been deleted."""
        directory = self.work_directory / name
        if not (tasks := Directory(directory).try_read_struct(_TASK_COUNT_FILE, _TaskCount)):
            return None
        results = self.run_tasks("verify", try_load_stage, [(directory / str(index),) for index in range(tasks.count)])
        if len(outputs := list(filter(None, results))) < tasks.count:
            return None
        self._outputs[name] = outputs
        return outputs

    def remove_stages(self, name: str) -> None:
        for output in self._outputs.pop(name, []):
            output.unmap_arrays()
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
