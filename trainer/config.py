"""The settings of `train`, and how a preset, a TOML file and flags combine."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import Options, Resources, define_option
from pathgcn.pipeline.common.settings import MAX_COUNT, MAX_LENGTH, PRESETS

TABLES = ("semi", "inference", "full", "ppi", "graphs", "ablation", "tuned")
METRICS = ("accuracy", "micro-f1", "macro-f1", "roc-auc", "pr-auc", "mae", "rmse")
OVERLAP_MODES = ("auto", "ids", "none")
EVAL_INTERVAL = 5
MANY_GRAPHS_EVAL_INTERVAL = 2


@dataclass(frozen=True)
class TrainSettings(Options):
    """The settings that determine a run's result. One left at None is resolved from the data."""

    HEADINGS: ClassVar = {
        "preset": "Run", "epochs": "Duration and validation", "layers": "Model", "paths": "Paths",
        "dropout": "Dropout", "degree_power": "Features", "consistency": "Loss and optimiser",
        "batch_shards": "Batches",
    }  # fmt: skip

    preset: str | None = define_option(None, "Settings tuned for a known data set. Default: none.", PRESETS)
    split: str | None = define_option(
        None, "The split's name. A pattern such as 'fold-*' trains one run for each match. Default: the store's first."
    )
    seed: int | None = define_option(None, "Seeds the weights, the shard order, the paths and dropout.", high=2**63 - 1)
    epochs: int | None = define_option(None, "Passes over the training data. Raise it later to continue.", low=1)
    patience: int | None = define_option(
        None, "Stop after this many epochs without a better validation score; 0 never stops."
    )
    eval_every: int | None = define_option(
        None,
        f"Epochs between validations. Default: {EVAL_INTERVAL}; {MANY_GRAPHS_EVAL_INTERVAL} for many graphs; 1 for a "
        "large graph.",
        low=1,
    )
    metric: str | None = define_option(
        None, "The metric that selects the best model. Default: from the labels; pr-auc for rare classes.", METRICS
    )
    layers: int | None = define_option(None, "Path convolutions, L.", low=1, high=256)
    channels: int | None = define_option(None, "Width, c.", low=1, high=16384)
    variant: str | None = define_option(
        None, "One kernel for the network, each layer, or each layer and channel.", ("global", "layer", "depthwise")
    )
    block: str | None = define_option(
        None, "The layer: with an initial residual, a pre-norm residual, or bare.", ("initial", "residual", "bare")
    )
    alpha: float | None = define_option(None, "Weight of the initial residual.", high=1)
    theta: float | None = define_option(None, "Strength of the channel maps in the initial block.")
    readout: str | None = define_option(None, "How a graph's nodes are pooled, in graph tasks.", ("mean", "sum", "max"))
    paths: str | None = define_option(
        None,
        "Stream stored walks, sample fresh ones each step, or use the exact operator.",
        ("stored", "fresh", "exact"),
    )
    walk_length: int | None = define_option(None, "Nodes in a path, k.", low=2, high=MAX_LENGTH)
    walks: int | None = define_option(None, "Paths from each node, p. Default: the store's.", low=1, high=MAX_COUNT)
    walk_sets: int | None = define_option(None, "Stored walk sets to cycle through. Default: all.", low=1)
    dropout: float | None = define_option(None, "Dropout rate between layers.", high=0.99)
    input_dropout: float | None = define_option(None, "Dropout rate on the input features.", high=0.99)
    dense_dropout: float | None = define_option(
        None,
        "Dropout rate on the dense input features, in place of --input-dropout. Default: that rate, or 0 beside words.",
        high=0.99,
    )
    node_dropout: float | None = define_option(None, "Rate at which whole nodes are zeroed.", high=0.99)
    degree_power: float | None = define_option(None, "Divide each node's features by its degree to this power.", high=1)
    feature_power: float | None = define_option(
        None, "Raise sparse features to this power; 0 keeps only signs.", high=1
    )
    sparse_weight: float | None = define_option(
        None, "The length of each node's vector of sparse features; 0 ignores their values.", high=100
    )
    counts: bool | None = define_option(
        None,
        "Add each node's degree, and its count of sparse features or its graph's size, to its features. "
        "Default: from the data, usually on.",
    )
    consistency: float | None = define_option(
        None, "Weight of the agreement between two samples' predictions on all nodes."
    )
    class_weight: float | None = define_option(
        None,
        "Weight each class's loss by its inverse frequency to this power; 1 balances the classes. Default: 0.",
        high=1,
    )
    lr: float | None = define_option(None, "Adam's learning rate.")
    kernel_lr: float | None = define_option(None, "The learning rate of the kernels s, as a multiple of --lr.")
    weight_decay: float | None = define_option(None, "L2 penalty on the input and output projections.")
    layer_decay: float | None = define_option(None, "L2 penalty on the layers' channel maps.")
    decay_epochs: int | None = define_option(
        None, "Epochs over which the learning rate decays on a cosine schedule; 0 keeps it constant."
    )
    average: bool | None = define_option(None, "Validate and keep a running average of the weights.")
    precision: str | None = define_option(
        None, "The dtype of activations in training. Default: bfloat16 where it is faster.", ("float32", "bfloat16")
    )
    batch_shards: int | None = define_option(None, "Shards that a batch is drawn from. Default: from the size.", low=1)
    batch_nodes: int | None = define_option(None, "Nodes in a batch; 0 takes its shards whole. Default: from the size.")
    batch_graphs: int | None = define_option(None, "Graphs in a batch, in graph tasks.", low=1)
    step_batches: int | None = define_option(
        None, "Batches averaged in a step. Default: the ranks at the start, or 1 with --parallel graph.", low=1
    )
    parallel: str | None = define_option(
        None,
        "Give each rank whole batches, or a part of the whole graph. Default: graph, where it is the only batch.",
        ("data", "graph"),
    )


@dataclass(frozen=True)
class StudyCompute(Resources):
    device: str = define_option("auto", "'auto' uses the GPUs if there are any.", ("auto", "cpu", "cuda"))


@dataclass(frozen=True)
class Compute(StudyCompute):
    threads: int | None = define_option(None, "CPU threads for each rank. Default: an equal share of the cores.", low=1)
    timeout: float = define_option(600.0, "Seconds that a rank waits for the others before the job fails.", low=1)


@dataclass(frozen=True)
class TrainCompute(Compute):
    checkpoint_seconds: float = define_option(30.0, "Seconds between checkpoints.")
    recompute: bool | None = define_option(
        None, "Recompute activations in the backward pass. Default: when memory is short."
    )
    restarts: int = define_option(3, "With --ray, how often the workers restart after a failure.")


def require_overlap_mode(overlap: str) -> None:
    if overlap not in OVERLAP_MODES:
        raise PathGCNError(f"--overlap must be one of {', '.join(OVERLAP_MODES)}, not {overlap!r}.")


def pop_options(option_class: type[Options], options: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of `option_class` from `options` and return them, validated."""
    values = {field.name: options.pop(field.name, None) for field in fields(option_class)}
    return option_class.from_mapping(values).as_dict()


def omit_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def load_settings(flags: Mapping[str, Any], config_path: str | os.PathLike[str] | None = None) -> TrainSettings:
    """Flags override the file. The preset is not expanded, so a run can resume after the preset's values change."""
    file_values = _read_config_file(Path(config_path)) if config_path else {}
    return TrainSettings.from_mapping(file_values | omit_unset(flags))


def _read_config_file(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PathGCNError(f"Cannot read the settings file {path}: {error}") from error
    values = {name.replace("-", "_"): value for name, value in document.items()}
    TrainSettings.from_mapping(values, str(path))  # Validated alone, so that an error names the file.
    return values


@functools.cache
def load_presets() -> dict[str, dict[str, Any]]:
    import tomllib  # `--help` needs neither of these.
    from importlib import resources

    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text())


def apply_preset(given: TrainSettings) -> TrainSettings:
    """Fill the unset settings from the preset that `given` names."""
    return TrainSettings.from_mapping(load_presets().get(given.preset or "", {}) | omit_unset(given.as_dict()))
