"""The settings that `tune` searches, and the values that it tries for each."""

from typing import Any

import numpy as np

from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.data.label_summary import summarize_training_labels
from pathgcn.trainer.records import ResolvedSettings

type SearchSpace = dict[str, list[Any]]

_DROPOUT_RATES = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
_WEIGHT_DECAYS = [0.0, 1e-5, 3e-5, 1e-4, 3e-4, 5e-4, 1e-3, 3e-3, 1e-2]


def build_search_space(initial: ResolvedSettings, store: Store, fixed: set[str]) -> SearchSpace:
    """The sorted values of each setting that is not `fixed`. They include the `initial` value."""
    space: SearchSpace = {
        "layers": [1, 2, 3, 4, 6, 10, 16] if initial.block == "residual" else [1, 2, 4, 8, 16],
        "walk_length": [k for k in (2, 3, 4, 5, 7) if initial.paths != "stored" or k <= store.walk_length],
        "dropout": _DROPOUT_RATES,
        "input_dropout": _DROPOUT_RATES,
        "node_dropout": _DROPOUT_RATES if initial.consistency else [0.0, 0.05, 0.1, 0.15, 0.2, 0.3],
        "lr": [0.001, 0.003, 0.005, 0.01, 0.02, 0.05],
        "kernel_lr": [0.02, 0.1, 0.3, 1.0, 3.0, 10.0],
        "weight_decay": _WEIGHT_DECAYS,
        "layer_decay": [*_WEIGHT_DECAYS, 0.02, 0.05],
    }
    if initial.block == "initial":
        space["alpha"] = [0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9]
        space["theta"] = [0.1, 0.5, 1.0, 1.5]
    if initial.consistency:
        space["consistency"] = [0.3, 0.7, 1.0, 1.5, 2.0, 3.0]
    if initial.class_weight or summarize_training_labels(store, initial.split).is_rare:
        space["class_weight"] = [0.0, 0.25, 0.5, 1.0]
    if store.level == "graph":
        space["readout"] = ["mean", "max", "sum"]
    else:
        space["degree_power"] = [0.0, 0.25, 0.5]
    _, sparse_features = store.read_features(0)
    if sparse_features.nnz:
        space["sparse_weight"] = [0.0, 0.3, 1.0, 3.0, 10.0]
    if len(np.unique(sparse_features.data)) > 1:
        space["feature_power"] = [0.0, 0.25, 0.5, 1.0]
    return {name: sorted({*values, getattr(initial, name)}) for name, values in space.items() if name not in fixed}
