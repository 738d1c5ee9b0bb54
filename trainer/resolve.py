"""Resolve a run's settings from the given ones, its data and its memory."""

import dataclasses
import fnmatch
import math
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.pipeline.store.reader import TRAIN, Store
from pathgcn.trainer.config import EVAL_INTERVAL, MANY_GRAPHS_EVAL_INTERVAL, TrainSettings, apply_preset, omit_unset
from pathgcn.trainer.data.label_summary import choose_default_metric
from pathgcn.trainer.data.landmarks import estimate_batch_count
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.recipes import choose_recipe
from pathgcn.trainer.records import ResolvedSettings, RunRecord
from pathgcn.trainer.tasks.base import Task
from pathgcn.trainer.tasks.heads import HEADS
from pathgcn.trainer.tasks.registry import get_task_class
from pathgcn.trainer.warm_start.settings import inherit_settings

_MAX_EXACT_VALIDATION_NODES = 1 << 19
_LARGE_GRAPH_NODES = 1 << 21  # Above it, the default number of epochs gives about `_LARGE_GRAPH_STEPS` steps.
_LARGE_GRAPH_STEPS = 1000
_MIN_BFLOAT16_WORK = 1 << 23  # Nodes x channels x channels. Below it, matrix products are a small part of a step.

# These depend on the other settings, and `resolve_settings` replaces them once those are known.
_PLACEHOLDERS = {"precision": "float32", "batch_shards": 1, "validation": "exact", "eval_every": 1}


def choose_split(store: Store, name: str | None) -> str:
    if name is not None and name not in store.splits:
        raise PathGCNError(f"{store.directory} has no split {name!r}. Its splits are: {', '.join(store.splits)}.")
    return name or store.splits[0]


def match_splits(store: Store, pattern: str | None) -> list[str]:
    """The splits that `pattern` matches or, without one, the default split."""
    return fnmatch.filter(store.splits, pattern or "") or [choose_split(store, pattern)]


def resolve_settings(
    given: TrainSettings, store: Store, world: World, host_bytes: int, parent: RunRecord | None = None
) -> ResolvedSettings:
    """The settings of `parent`, the run of --init-from, replace the defaults."""
    given, inherited = inherit_settings(given, parent, store) if parent else (apply_preset(given), {})
    training_store = store.training
    split = choose_split(store, given.split)
    task_class = get_task_class(training_store)
    values = _PLACEHOLDERS | _choose_defaults(given, store, split, task_class, inherited)
    values |= {"step_batches": world.size} | omit_unset(given.as_dict())
    settings = msgspec.convert(values, ResolvedSettings)
    _validate_settings(settings, training_store, task_class)

    if given.precision is None and task_class.allows_bfloat16 and _is_bfloat16_faster(settings, training_store, world):
        settings = replace(settings, precision="bfloat16")
    settings = _choose_batches(given, MemoryPlan(training_store, settings, world, host_bytes))
    batch_count = math.ceil(estimate_batch_count(training_store, settings))
    if given.epochs is None and training_store.node_count > _LARGE_GRAPH_NODES:
        max_epochs = max(math.ceil(_LARGE_GRAPH_STEPS * settings.step_batches / batch_count), 3)
        settings = replace(settings, epochs=min(settings.epochs, max_epochs))
    if _is_exact_validation_cheap(MemoryPlan(store, settings, world, host_bytes)) or batch_count == 1:
        default_interval = MANY_GRAPHS_EVAL_INTERVAL if training_store.graph_count > 1 else EVAL_INTERVAL
        return replace(settings, validation="exact", eval_every=given.eval_every or default_interval)
    return replace(settings, validation="sample", eval_every=given.eval_every or 1)


def _choose_batches(given: TrainSettings, plan: MemoryPlan) -> ResolvedSettings:
    """The plan's settings with `parallel` and the size of batches and steps."""
    store, settings = plan.store, plan.settings
    graph_settings = replace(
        settings, parallel="graph", batch_shards=store.shard_count, step_batches=given.step_batches or 1
    )
    obstacle = _find_graph_parallel_obstacle(given, store, plan.world)
    if given.parallel == "graph":
        if obstacle:
            raise PathGCNError(f"--parallel graph {obstacle}. Use --parallel data.")
        return graph_settings
    if given.parallel is None and not obstacle and graph_settings.step_batches == 1:
        is_whole_by_default = (
            store.graph_count == 1 and dataclasses.replace(plan, settings=graph_settings).can_train_whole_graph()
        )
        if given.batch_shards or is_whole_by_default:
            return graph_settings
    if given.batch_shards:
        return settings
    batch_shards, batch_nodes = plan.choose_batch_size(given.batch_nodes)
    return replace(settings, batch_shards=batch_shards, batch_nodes=batch_nodes)


def _find_graph_parallel_obstacle(given: TrainSettings, store: Store, world: World) -> str | None:
    if HEADS[store.level].selects_graphs:
        return "is for node tasks"
    if given.batch_nodes or (given.batch_shards or store.shard_count) < store.shard_count:
        return "trains on the whole graph, which --batch-nodes and --batch-shards would divide"
    if store.node_count < world.size:
        return f"needs a node for each of the {world.size} ranks"
    return None


def _choose_defaults(
    given: TrainSettings, store: Store, split: str, task_class: type[Task], inherited: dict[str, Any]
) -> dict[str, Any]:
    training_store = store.training
    if training_store is not store and split != training_store.splits[0]:
        raise PathGCNError(
            f"{store.directory} is inductive for the split {training_store.splits[0]!r}, not for {split!r}."
        )
    labelled_count = int(training_store.get_labelled_counts(split, TRAIN).sum())
    if not labelled_count:
        raise PathGCNError(
            f"The split {split!r} has no labelled training rows. Choose another --split or, for a generated split of "
            "few rows, preprocess with --stratify."
        )
    defaults = choose_recipe(given, store, task_class, labelled_count)
    defaults |= {
        "split": split,
        "walks": store.walk_count,
        "walk_sets": store.walk_set_count,
        "metric": given.metric or choose_default_metric(store, split),
    }
    if given.paths in (None, "stored"):
        defaults["walk_length"] = min(defaults["walk_length"], store.walk_length)
    defaults |= inherited
    if given.dropout is not None:
        for name in ("input_dropout", "node_dropout"):
            defaults[name] = min(defaults[name], given.dropout)
    return defaults


def _validate_settings(settings: ResolvedSettings, store: Store, task_class: type[Task]) -> None:
    if settings.metric not in task_class.metrics:
        raise PathGCNError(f"--metric must be one of {', '.join(task_class.metrics)} for {task_class.name} labels.")
    if settings.consistency and not task_class.allows_consistency:
        raise PathGCNError("--consistency needs one class for each row. Set it to 0.")
    if settings.class_weight and not task_class.allows_class_weight:
        raise PathGCNError(f"--class-weight does not apply to {task_class.name} labels. Set it to 0.")
    if settings.batch_nodes and HEADS[store.level].selects_graphs:
        raise PathGCNError("--batch-nodes is for node tasks. Use --batch-graphs.")
    if settings.paths == "stored":
        _require_stored_walks(settings, store)


def _require_stored_walks(settings: ResolvedSettings, store: Store) -> None:
    required = {"walk_length": settings.walk_length, "walks": settings.walks, "walk_sets": settings.walk_sets}
    stored = {"walk_length": store.walk_length, "walks": store.walk_count, "walk_sets": store.walk_set_count}
    for name in required:
        if required[name] > stored[name]:
            flags = " ".join(f"{format_flag(key)} {max(required[key], stored[key])}" for key in required)
            raise PathGCNError(
                f"{format_flag(name)} is {required[name]}, but {store.directory} holds {stored[name]}. Use --paths "
                f"fresh, or add to your `pathgcn preprocess SOURCE --out {store.directory}` command: {flags} "
                "--overwrite"
            )


def _is_bfloat16_faster(settings: ResolvedSettings, store: Store, world: World) -> bool:
    if world.device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    work = store.node_count // store.graph_count * settings.channels**2
    return is_native and (settings.channels >= 256 or work >= _MIN_BFLOAT16_WORK)


def _is_exact_validation_cheap(plan: MemoryPlan) -> bool:
    store = plan.store
    if store.node_count > _MAX_EXACT_VALIDATION_NODES:
        return False
    return store.has_no_cut_edges or plan.plan_inference().mode != "layerwise"
