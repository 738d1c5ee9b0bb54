"""Start a job's ranks as processes on this host, and monitor them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.trainer.distributed import worker
from pathgcn.trainer.distributed.callback_relay import CallbackRelay
from pathgcn.trainer.distributed.rank import RankOutcome, RankRequest
from pathgcn.trainer.distributed.signals import handle_stop_signals

_POLL_SECONDS = 0.05
_MAX_HEARTBEAT_TIMEOUT_SECONDS = 30
_FAILURE_GRACE_SECONDS = 8  # For the other ranks to checkpoint once one has failed.
_SIGNAL_GRACE_SECONDS = 100

type Process = subprocess.Popen[bytes]


def run_local_ranks(request: RankRequest, rank_count: int) -> dict[str, Any]:
    heartbeat_timeout = min(request.job.compute.timeout / 2, _MAX_HEARTBEAT_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory(prefix="pathgcn-ranks-") as path, handle_stop_signals() as stop:
        directory = worker.ControlDirectory(Path(path))
        relay = CallbackRelay(directory.path / "epochs.jsonl")
        directory.write_request(relay.redirect_callback(request))
        processes: list[Process] = []
        try:
            for rank in range(rank_count):
                processes.append(_start_rank(directory, rank, rank_count))
            failure = _monitor_ranks(processes, directory, heartbeat_timeout, relay)
        finally:
            # After a signal to one rank, another may still be writing the checkpoint.
            is_stopping = stop.signal_number or any(
                outcome.signal_number for outcome in directory.read_outcomes(rank_count)
            )
            _terminate_ranks(processes, _SIGNAL_GRACE_SECONDS if is_stopping else _FAILURE_GRACE_SECONDS)
        outcomes = directory.read_outcomes(rank_count)
    if failure:
        raise PathGCNError(f"{failure} Run the same command again to resume.")
    return combine_outcomes(outcomes)


def _start_rank(directory: worker.ControlDirectory, rank: int, rank_count: int) -> Process:
    environment = os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(rank_count),
        "LOCAL_WORLD_SIZE": str(rank_count),
    }
    argv = [sys.executable, "-P", "-m", worker.__name__, str(directory.path)]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, env=environment)


def _monitor_ranks(
    processes: list[Process], directory: worker.ControlDirectory, timeout: float, relay: CallbackRelay
) -> str | None:
    """Wait until all ranks have succeeded or one has failed. Returns the cause if that rank could not report it."""
    last_heartbeats = [0.0] * len(processes)
    # Counting polls rather than seconds means that suspending the whole job is not a timeout.
    stale_polls = [0] * len(processes)
    while True:
        exit_codes = [process.poll() for process in processes]
        relay.deliver_metrics()  # After the poll, so that the last epoch of a rank that has exited is included.
        for rank, exit_code in enumerate(exit_codes):
            if exit_code and directory.read_outcome(rank) is None:
                return _describe_exit(rank, exit_code)
            path = directory.get_heartbeat_path(rank)
            heartbeat = path.stat().st_mtime if path.exists() else 0.0
            is_stale = exit_code is None and heartbeat == last_heartbeats[rank]
            stale_polls[rank] = stale_polls[rank] + 1 if is_stale else 0
            last_heartbeats[rank] = heartbeat
            if stale_polls[rank] * _POLL_SECONDS > timeout + worker.HEARTBEAT_SECONDS:
                processes[rank].kill()
                return f"Rank {rank} stopped responding for {timeout:.0f} s."
        if any(exit_codes) or None not in exit_codes:
            return None
        time.sleep(_POLL_SECONDS)


def _describe_exit(rank: int, exit_code: int) -> str:
    if exit_code > 0:
        return f"Rank {rank} exited with status {exit_code}."
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"Rank {rank} was killed by {signal.Signals(-exit_code).name}{hint}."


def _terminate_ranks(processes: list[Process], grace_seconds: float) -> None:
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
        process.communicate()


def combine_outcomes(outcomes: list[RankOutcome]) -> dict[str, Any]:
    """Return the job's result, or raise the root cause of its failure."""
    outcomes = sorted(outcomes, key=lambda outcome: outcome.time)
    errors = [outcome for outcome in outcomes if outcome.error]
    signal_numbers = [outcome.signal_number for outcome in outcomes if outcome.signal_number]
    for outcome in errors:
        if not outcome.is_connection_error:
            raise PathGCNError(outcome.error)
    if errors and not outcomes[0].signal_number:  # A rank that a signal stops first breaks the others' connections.
        raise PathGCNError(errors[0].error)
    if signal_numbers:
        raise Interrupted(signal_numbers[0])
    assert outcomes[0].result is not None
    return outcomes[0].result
