"""The settings that a run inherits from the run that it starts from."""

from typing import Any

from msgspec.structs import asdict

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import describe_changes
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.config import TrainSettings, apply_preset, omit_unset
from pathgcn.trainer.records import RunRecord

# With another value of one of these, the same weights would not fit or would compute another function.
_MODEL_SETTINGS = (
    "layers", "channels", "variant", "block", "readout", "walk_length", "alpha", "theta", "counts", "degree_power",
    "feature_power", "sparse_weight",
)  # fmt: skip
_BATCH_SETTINGS = ("parallel", "batch_shards", "batch_nodes", "step_batches")
# Their defaults follow from the size of the graph and from the hardware, so only given values are inherited.
_SCALE_SETTINGS = (*_BATCH_SETTINGS, "precision", "eval_every")


def require_same_model(given: TrainSettings, parent: RunRecord) -> None:
    values = omit_unset({name: getattr(apply_preset(given), name) for name in _MODEL_SETTINGS})
    if changes := describe_changes(values, {}, asdict(parent.settings)):
        raise PathGCNError(
            f"Its weights need the settings that it was trained with, but {'; '.join(changes.values())}. Remove "
            "those from the flags, --config and --preset, or train without --init-from."
        )


def inherit_settings(given: TrainSettings, parent: RunRecord, store: Store) -> tuple[TrainSettings, dict[str, Any]]:
    """`given` with the parent's split and given scale settings, and the values that replace the other defaults."""
    given, parent_given = apply_preset(given), apply_preset(parent.given)
    inherited = {name: getattr(parent_given, name) for name in _SCALE_SETTINGS}
    if any(getattr(given, name) is not None for name in _BATCH_SETTINGS):  # They constrain each other.
        inherited |= dict.fromkeys(_BATCH_SETTINGS)
    trainable_splits = store.splits if store.training is store else store.training.splits[:1]
    if parent.settings.split in trainable_splits:
        inherited["split"] = parent.settings.split

    defaults = asdict(parent.settings)
    for name in (*_SCALE_SETTINGS, "split", "preset", "validation"):
        del defaults[name]
    defaults["walk_sets"] = store.walk_set_count
    if (given.paths or parent.settings.paths) == "stored":
        defaults["walks"] = min(defaults["walks"], store.walk_count)
        defaults["walk_sets"] = min(parent_given.walk_sets or store.walk_set_count, store.walk_set_count)
    return TrainSettings.from_mapping(inherited | omit_unset(given.as_dict())), defaults
