"""Run a job as one rank, under any launcher."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from pathgcn.trainer.distributed.signals import StopSignal, handle_stop_signals
from pathgcn.trainer.jobs import Job
from pathgcn.trainer.runtime import log_to_stderr, raise_gc_threshold, set_allocator_variables

if TYPE_CHECKING:
    import torch

    from pathgcn.trainer.distributed.world import World

type Command = Callable[[Job, World], dict[str, Any]]


class RankRequest(msgspec.Struct, frozen=True):
    """What a launcher sends to each rank. It is pickled, so `command` must be a module-level function."""

    job: Job
    command: Command
    log_level: int


class RankOutcome(msgspec.Struct, frozen=True):
    """What a rank process reports: a result, the signal that stopped it, or an error."""

    time: float
    result: dict[str, Any] | None = None
    signal_number: int | None = None
    error: str | None = None
    is_connection_error: bool = False  # Usually the consequence of another rank's failure.


def configure_rank_process(request: RankRequest) -> None:
    """For a process that a launcher started only to be a rank."""
    log_to_stderr(request.log_level)
    raise_gc_threshold()


def run_rank(
    request: RankRequest,
    rendezvous: str = "env://",
    device: "torch.device | None" = None,
    stop: StopSignal | None = None,
) -> dict[str, Any]:
    set_allocator_variables()
    from pathgcn.trainer.distributed.world import init_process_group  # A launcher needs no torch.

    with handle_stop_signals(stop) as stop, init_process_group(request.job.compute, rendezvous, device, stop) as world:
        if not world.is_rank_zero:
            logging.getLogger("pathgcn").setLevel(logging.ERROR)
        return request.command(request.job, world)
