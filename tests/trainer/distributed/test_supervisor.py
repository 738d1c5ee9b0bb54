"""Stop signals and failed ranks."""

import contextlib
import signal

import psutil
import pytest
import torch
from faults import read_metrics
from support import LONG_RUN, assert_same_weights, count_checkpoint_steps, start_training

from pathgcn.pipeline.common.errors import Interrupted, PathGCNError
from pathgcn.trainer import evaluate, train
from pathgcn.trainer.distributed.rank import RankOutcome
from pathgcn.trainer.distributed.supervisor import combine_outcomes
from pathgcn.trainer.distributed.world import World


@pytest.mark.parametrize(
    ("first_workers", "second_workers", "signal_number"), [(2, 1, signal.SIGTERM), (1, 2, signal.SIGINT)]
)
def test_stopped_run_resumes_with_other_rank_count(
    store, reference_run, tmp_path, first_workers, second_workers, signal_number
):
    process = start_training(store, tmp_path, LONG_RUN | {"workers": first_workers})
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number and "again to resume" in stderr and "Traceback" not in stderr
    assert "leaked semaphore" not in stderr
    assert 0 < count_checkpoint_steps(tmp_path) < 300
    assert evaluate(tmp_path)["test"] > 0
    train(store, tmp_path, workers=second_workers, **LONG_RUN)
    assert_same_weights(tmp_path, reference_run, 2e-3)
    expected_losses = [row["loss"] for row in read_metrics(reference_run)]
    assert [row["loss"] for row in read_metrics(tmp_path)] == pytest.approx(expected_losses, abs=1e-4)


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [(signal.SIGKILL, "Rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "Rank 1 stopped responding")],
)
def test_killed_or_unresponsive_rank_fails_job(store, tmp_path, signal_number, message):
    process = start_training(store, tmp_path, LONG_RUN | {"workers": 2, "timeout": 15})
    ranks = sorted(process.children(), key=lambda child: child.environ()["RANK"])
    ranks[1].send_signal(signal_number)
    try:
        stderr = process.communicate(timeout=90)[1]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks[1].send_signal(signal.SIGCONT)
    assert process.returncode == 1 and message in stderr and "Traceback" not in stderr
    assert not any(rank.is_running() for rank in ranks)


def create_connection_error(time):
    return RankOutcome(time, error="connection lost", is_connection_error=True)


@pytest.mark.parametrize(
    ("outcomes", "error_class", "message"),
    [
        ([create_connection_error(0), RankOutcome(1, error="disk full")], PathGCNError, "disk full"),
        ([RankOutcome(0, signal_number=15), RankOutcome(1, error="disk full")], PathGCNError, "disk full"),
        ([create_connection_error(1), RankOutcome(0, signal_number=15)], Interrupted, "15"),
        ([create_connection_error(0), RankOutcome(1, signal_number=15)], PathGCNError, "connection lost"),
    ],
)
def test_reports_root_cause(outcomes, error_class, message):
    with pytest.raises(error_class, match=message):
        combine_outcomes(outcomes)


@pytest.mark.parametrize(
    ("size", "raised", "expected"),
    [
        (2, RuntimeError, ConnectionError),
        (2, torch.OutOfMemoryError, torch.OutOfMemoryError),
        (1, RuntimeError, RuntimeError),
    ],
)
def test_failed_collective_raises_connection_error(size, raised, expected):
    with pytest.raises(expected, match="cause"), World(size=size).translate_collective_errors():
        raise raised("cause")
