"""The process group: this process's rank and device, and the collectives that the trainer needs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.pipeline.common.options import count_usable_cores
from pathgcn.trainer.config import Compute
from pathgcn.trainer.distributed.network import join_rendezvous
from pathgcn.trainer.distributed.signals import StopSignal
from pathgcn.trainer.runtime import retain_freed_memory


@dataclass(frozen=True)
class World:
    """Tensors travel in the default process group. Python values travel in `host_group`, which always uses Gloo.

    NCCL neither raises when a peer exits nor lets a signal handler run, so collectives of tensors belong inside
    `synchronize_stop`.
    """

    rank: int = 0
    size: int = 1
    local_size: int = 1  # Ranks on this host.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    gpu_bytes: int | None = None  # The memory of the smallest GPU of any rank. None on the CPU.
    stop: StopSignal = field(default_factory=StopSignal)
    host_group: dist.ProcessGroup | None = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def select_local[T](self, items: Sequence[T]) -> Sequence[T]:
        """This rank's items, assigned round-robin."""
        return items[self.rank :: self.size]

    @contextlib.contextmanager
    def translate_collective_errors(self) -> Iterator[None]:
        """Raise `ConnectionError` if the enclosed collective fails. Gloo raises a plain `RuntimeError`."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ConnectionError(f"Rank {self.rank} failed in a collective with the other ranks: {error}") from error

    def all_gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.translate_collective_errors():
                dist.all_gather_object(values, value, self.host_group)
        return values

    def all_reduce_in_place(self, tensor: torch.Tensor) -> None:
        """Sum over the ranks. On a GPU it does not wait for the result."""
        if self.size > 1:
            with self.translate_collective_errors():
                dist.all_reduce(tensor)

    def start_all_to_all(
        self, outgoing: torch.Tensor, outgoing_counts: Sequence[int], incoming_counts: Sequence[int]
    ) -> Callable[[], torch.Tensor]:
        """Send consecutive rows to each rank. The returned function waits for the rows received, in rank order."""
        incoming = outgoing.new_empty((sum(incoming_counts), *outgoing.shape[1:]))
        with self.translate_collective_errors():
            work = dist.all_to_all_single(
                incoming, outgoing, list(incoming_counts), list(outgoing_counts), async_op=True
            )

        def wait_for_rows() -> torch.Tensor:
            assert work is not None
            with self.translate_collective_errors():
                work.wait()
            return incoming

        return wait_for_rows

    def _compute_maximum(self, value: int) -> int:
        if self.size == 1:
            return value
        maximum = torch.tensor(value)
        with self.translate_collective_errors():
            dist.all_reduce(maximum, dist.ReduceOp.MAX, self.host_group)
        return int(maximum)

    def barrier(self) -> None:
        self._compute_maximum(0)

    def raise_if_stopped(self) -> None:
        """A collective: every rank raises `Interrupted` if any has received a stop signal."""
        if signal_number := self._compute_maximum(self.stop.signal_number or 0):
            self.stop.signal_number = signal_number
            raise Interrupted(signal_number)

    @contextlib.contextmanager
    def synchronize_stop(self) -> Iterator[None]:
        """A collective. Inside, several ranks stop only at `raise_if_stopped`, and they leave the block together."""
        if self.size == 1:
            yield
            return
        with self.stop.defer_signals():
            self.raise_if_stopped()
            try:
                yield
            except Interrupted:
                self._wait_for_devices()
                raise
            self._wait_for_devices()
            self.raise_if_stopped()

    def _wait_for_devices(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.barrier()

    def run_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0. Every rank returns its result, or raises its error."""
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome = [function()]
            except (PathGCNError, OSError) as error:
                outcome = [error]
        if self.size > 1:
            with self.translate_collective_errors():
                dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def negotiate_host_bytes(self, compute: Compute) -> int:
        """The memory of this host's ranks, with each limited to the smallest share of any rank."""
        return min(self.all_gather(compute.memory_bytes // self.local_size)) * self.local_size


def count_gpus(device: str) -> int:
    """The GPUs that the --device value allows."""
    count = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and not count:
        raise PathGCNError(
            "--device cuda needs a GPU and a CUDA build of torch, and this host lacks one. Use --device cpu."
        )
    return count


def get_gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _choose_device(compute: Compute, local_size: int) -> torch.device:
    gpu_count = count_gpus(compute.device)
    if not gpu_count:
        return torch.device("cpu")
    if gpu_count < local_size:
        raise PathGCNError(
            f"{local_size} ranks need a GPU each, and there are {gpu_count}. Lower --workers or use --device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextlib.contextmanager
def init_process_group(
    compute: Compute, rendezvous: str = "env://", device: torch.device | None = None, stop: StopSignal | None = None
) -> Iterator[World]:
    """Join the ranks that torchrun's variables describe, or a process group that exists already."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device is None:
        device = _choose_device(compute, local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    retain_freed_memory(compute.memory_bytes // local_size)
    previous_threads = torch.get_num_threads()
    cores = max(count_usable_cores() // local_size, 1)
    torch.set_num_threads(compute.threads or (cores if size > 1 else min(cores, previous_threads)))
    try:
        timeout = timedelta(seconds=compute.timeout)
        owns_group = size > 1 and not dist.is_initialized()
        if owns_group:
            backend = "nccl" if device.type == "cuda" else "gloo"
            store = join_rendezvous(rendezvous, rank := int(os.environ["RANK"]), size, local_size, timeout)
            dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
        host_group = cast(dist.ProcessGroup, dist.new_group(timeout=timeout, backend="gloo")) if size > 1 else None
        world = World(
            dist.get_rank() if size > 1 else 0, size, local_size, device, None, stop or StopSignal(), host_group
        )
        if gpu_bytes := get_gpu_bytes(device):
            world = replace(world, gpu_bytes=min(world.all_gather(gpu_bytes)))
        yield world
        if owns_group:  # Only on success: after a failure this could block on a rank that has exited.
            dist.destroy_process_group()
    except torch.OutOfMemoryError as error:
        raise PathGCNError(
            f"{device} ran out of memory. If another process is using it, end that process and run the same command "
            "again to resume. Otherwise add --recompute, or start a new run with a lower --batch-nodes or --channels."
        ) from error
    finally:
        torch.set_num_threads(previous_threads)
