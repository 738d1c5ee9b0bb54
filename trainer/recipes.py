"""The default settings for each kind of data. docs/results.md says how they were chosen."""

from typing import TYPE_CHECKING, Any

from pathgcn.trainer.config import TrainSettings

if TYPE_CHECKING:  # `--help` reads the tables, and imports no array library.
    from pathgcn.pipeline.store.reader import Store
    from pathgcn.trainer.tasks.base import Task

_MAX_FEW_COLUMNS = 16
_MIN_WORDS = 8  # Sparse entries in a mean row. A table's few categories would not survive the dropout that words do.

_DEFAULTS: dict[str, Any] = {
    "preset": None, "seed": 0, "variant": "depthwise", "paths": "stored", "readout": "mean", "alpha": 0.1, "theta": 0.5,
    "node_dropout": 0.0, "consistency": 0.0, "kernel_lr": 1.0, "weight_decay": 0.0, "layer_decay": 0.0,
    "degree_power": 0.0, "feature_power": 1.0, "counts": False, "decay_epochs": 0, "average": True, "batch_graphs": 64,
    "sparse_weight": 1.0,
}  # fmt: skip
_RECIPES: dict[str, dict[str, Any]] = {
    "few labels": {
        "block": "initial", "layers": 8, "channels": 64, "walk_length": 5, "dropout": 0.5, "input_dropout": 0.6,
        "node_dropout": 0.3, "alpha": 0.2, "lr": 0.01, "kernel_lr": 0.1, "weight_decay": 5e-4, "layer_decay": 0.02,
        "consistency": 1.5,
        "epochs": 500, "patience": 200,
    },
    "many labels": {
        "block": "residual", "layers": 3, "channels": 128, "walk_length": 3, "dropout": 0.3, "input_dropout": 0.2,
        "lr": 0.005, "weight_decay": 1e-4, "epochs": 200, "patience": 50,
    },
    "few labels, bare": {
        "block": "bare", "layers": 8, "channels": 64, "walk_length": 3, "dropout": 0.0, "input_dropout": 0.8,
        "node_dropout": 0.3, "lr": 0.01, "kernel_lr": 0.02, "weight_decay": 2e-3, "epochs": 200, "patience": 50,
    },
    "many targets": {
        "block": "residual", "layers": 4, "channels": 512, "walk_length": 2, "dropout": 0.1, "input_dropout": 0.0,
        "lr": 0.015, "kernel_lr": 3.0, "epochs": 40, "patience": 30,
    },
    "graphs": {
        "block": "residual", "layers": 4, "channels": 64, "walk_length": 3, "dropout": 0.1, "input_dropout": 0.0,
        "counts": True, "lr": 0.003, "epochs": 100, "patience": 40,
    },
}  # fmt: skip
# Changes to "many labels" by the kind of features, for one graph that is small enough to be trained whole.
_FEATURE_RECIPES: dict[str, dict[str, Any]] = {
    "words": {"input_dropout": 0.4, "dense_dropout": 0.0, "epochs": 300},
    "few columns": {
        "layers": 10, "channels": 32, "walk_length": 2, "dropout": 0.2, "input_dropout": 0.0, "node_dropout": 0.1,
        "lr": 0.03, "layer_decay": 1e-4, "epochs": 500, "patience": 100,
    },
    "other": {"epochs": 300},
}  # fmt: skip


def list_default_values(name: str) -> list[Any]:
    """The setting's distinct defaults. The first is the usual one: that of one graph with many labels and columns."""
    usual = _DEFAULTS | _RECIPES["many labels"] | _FEATURE_RECIPES["other"]
    recipes = [usual, *_RECIPES.values(), *_FEATURE_RECIPES.values()]
    return list(dict.fromkeys(recipe[name] for recipe in recipes if name in recipe))


def choose_recipe(
    given: TrainSettings, store: "Store", task_class: "type[Task]", labelled_count: int
) -> dict[str, Any]:
    """The defaults for `store`, which has `labelled_count` training rows."""
    from pathgcn.trainer.memory import MAX_WHOLE_GRAPH_NODES
    from pathgcn.trainer.tasks.heads import HEADS

    class_count = len(store.training.classes)
    name = HEADS[store.level].recipe or task_class.choose_recipe(class_count, labelled_count, given.block)
    recipe = _DEFAULTS | _RECIPES[name]
    is_one_small_graph = store.graph_count == 1 and store.node_count <= MAX_WHOLE_GRAPH_NODES
    if name != "many labels" or given.preset or given.block or not is_one_small_graph:
        return recipe
    recipe["counts"] = store.training is store  # An inductive store's training subgraph has lower degrees.
    if store.get_counts("features", "entries").sum() >= _MIN_WORDS * store.node_count:
        return recipe | _FEATURE_RECIPES["words"]
    width = store.get_feature_width("dense") + store.get_feature_width("sparse")
    return recipe | _FEATURE_RECIPES["few columns" if width <= _MAX_FEW_COLUMNS else "other"]
