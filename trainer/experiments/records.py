"""A study's trials and their results. The fields are the keys of the files in its `results` directory."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from pathgcn.pipeline.common.storage import compute_digest
from pathgcn.trainer.config import TrainSettings, apply_preset, omit_unset

PATHGCN = "pathGCN"
MANY_WALKS = 64  # Paths from each node for `TrialResult.many_walks`.

# Only the settings that have a value, by name. A trial's key is a digest of these entries, so adding a setting to
# pathgcn does not invalidate existing results.
type SettingValues = dict[str, Any]

# `test` uses a split as it is, `blind` hides its test rows, and `held-out` validates on them and trains on the rest.
type SplitProtocol = Literal["test", "blind", "held-out"]


class Trial(msgspec.Struct, frozen=True):
    """One training run of a study."""

    store: str
    store_digest: str = msgspec.field(name="digest")
    method: str
    settings: SettingValues
    protocol: SplitProtocol = "test"
    stochastic: bool = False  # Whether to score stochastic inference too.

    @property
    def key(self) -> str:
        """Names the result. It does not depend on the store's location."""
        return compute_digest(self.store_digest, self.method, self.settings, self.protocol, self.stochastic)


class StochasticScore(msgspec.Struct, frozen=True):
    """A model's test score over several samples of paths."""

    mean: float
    std: float


class TrialResult(msgspec.Struct, frozen=True, kw_only=True):
    valid: float | None  # None if training diverged or the metric is undefined.
    test: float | None = None
    best_epoch: int | None = None
    curve: list[float | None] = []  # The score at each validation.
    settings: SettingValues = {}  # As resolved.
    trial: Trial | UnsetType = UNSET
    wall_seconds: float | UnsetType = msgspec.field(default=UNSET, name="wall")
    # Only for pathGCN: the rest of the result of `train`.
    metric: str | UnsetType = UNSET
    split: str | UnsetType = UNSET
    paths: str | UnsetType = UNSET
    scores: dict[str, dict[str, float | None]] | UnsetType = UNSET
    epochs: int | UnsetType = UNSET
    digest: str | UnsetType = UNSET
    seconds: dict[str, float] | UnsetType = UNSET
    kernel_change: float | UnsetType = UNSET  # The mean absolute change of the kernels' weights in training.
    # Only if `trial.stochastic`: with the training walk count, and with MANY_WALKS.
    stochastic: StochasticScore | UnsetType = UNSET
    many_walks: StochasticScore | UnsetType = msgspec.field(default=UNSET, name="many walks")


def expand_preset(given: TrainSettings) -> SettingValues:
    """The values of `given`, completed by those of the preset that it names."""
    return omit_unset(apply_preset(given).as_dict())


def get_result_name(trial: Trial) -> str:
    """The result's file in the study's directory."""
    return f"results/{trial.key}.json"
