"""The arguments of each command that runs on ranks. Locations are absolute paths or URLs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.trainer.config import Compute, TrainCompute, TrainSettings, require_overlap_mode

type EpochCallback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    compute: TrainCompute
    store: str
    out: str
    given: TrainSettings
    init_from: str | None = None
    overlap: str = "auto"
    callback: EpochCallback | None = None

    def __post_init__(self) -> None:
        require_overlap_mode(self.overlap)
        if self.overlap != "auto" and not self.init_from:
            raise PathGCNError("--overlap applies to the rows that another run trained on. Add --init-from RUN.")
        if self.init_from and _are_nested(self.init_from, self.out):
            raise PathGCNError(
                f"--out {self.out} and --init-from {self.init_from} must be separate directories, neither inside the "
                "other. To continue a run in place, repeat its command with a larger --epochs."
            )
        if self.callback is not None and not callable(self.callback):
            raise PathGCNError(f"callback must be a function of one epoch's metrics, not {self.callback!r}.")
        if self.callback is not None and self.compute.ray:
            raise PathGCNError("callback is not supported with ray. Read the run's metrics.jsonl or tensorboard/.")


def _are_nested(first: str, second: str) -> bool:
    first, second = (f"{path if '://' in path else os.path.realpath(path)}/" for path in (first, second))
    return first.startswith(second) or second.startswith(first)


@dataclass(frozen=True, kw_only=True)
class EvaluateJob:
    compute: Compute
    run: str
    store: str | None = None  # None is the run's own store.
    split: str | None = None
    inference: str = "deterministic"
    walks: int | None = None
    overlap: str = "auto"
    allow_unseen: str | None = None
    allow_unseen_classes: bool = False


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    compute: Compute
    run: str
    store: str | None  # None is the run's own store.
    out: str
    embeddings: bool
    file_rows: int
    ids: str | None = None  # A file that lists the nodes or graphs to predict. None predicts all of them.
    allow_unseen: str | None = None


type Job = TrainJob | EvaluateJob | PredictJob
