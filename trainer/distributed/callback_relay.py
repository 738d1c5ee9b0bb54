"""Call `train`'s callback in the caller's process while rank 0 runs in another process of the same host."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import msgspec

from pathgcn.trainer.distributed.rank import RankRequest
from pathgcn.trainer.jobs import EpochCallback, TrainJob


def _append_metrics(path: Path, metrics: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(metrics) + "\n")


class CallbackRelay:
    """Rank 0 appends each epoch's metrics to the file `path`, so it never waits for the callback."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._callback: EpochCallback | None = None
        self._offset = 0

    def redirect_callback(self, request: RankRequest) -> RankRequest:
        """The request to send to the ranks. It can be pickled, whatever the callback is."""
        job = request.job
        if not isinstance(job, TrainJob) or job.callback is None:
            return request
        self._callback = job.callback
        self._path.touch()
        job = dataclasses.replace(job, callback=functools.partial(_append_metrics, self._path))
        return msgspec.structs.replace(request, job=job)

    def deliver_metrics(self) -> None:
        """Call the callback for each complete line that is new."""
        if self._callback is None:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            self._callback(json.loads(line))
