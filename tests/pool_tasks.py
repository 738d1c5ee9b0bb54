"""Task functions for spawned worker processes, which cannot import a test module."""

import os
import time


def report_visible_gpus(directory, worker_count):
    """Return once `worker_count` processes have called this, so that each call has its own process."""
    (directory / f"{os.getpid()}.started").touch()
    deadline = time.monotonic() + 60
    while len(list(directory.glob("*.started"))) < worker_count:
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return os.environ["CUDA_VISIBLE_DEVICES"]
