"""Train, evaluate, predict, tune and reproduce. The keyword options are the commands' flags, with underscores."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.options import format_flag
from pathgcn.trainer.config import (
    TABLES,
    Compute,
    StudyCompute,
    TrainCompute,
    TrainSettings,
    load_settings,
    omit_unset,
    pop_options,
    require_overlap_mode,
)
from pathgcn.trainer.jobs import EpochCallback, EvaluateJob, Job, PredictJob, TrainJob
from pathgcn.trainer.runtime import set_allocator_variables

if TYPE_CHECKING:
    from pathgcn.nn import PathGCN
    from pathgcn.trainer.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "load_model", "predict", "reproduce", "train", "tune"]

Location = str | os.PathLike[str]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can read the settings without torch."""
    if name == "Predictor":
        from pathgcn.trainer.predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _resolve_location(location: Location) -> str:
    """An absolute path or a URL, because a rank may have another working directory."""
    from pathgcn.pipeline.common.storage import Directory

    return str(Directory(location))


def _parse_compute[T: Compute](compute_class: type[T], options: dict[str, Any]) -> T:
    compute = compute_class.from_mapping(options)
    return dataclasses.replace(compute, scratch=str(compute.scratch_directory)) if compute.scratch else compute


def _launch(job: Job) -> dict[str, Any]:
    from pathgcn.trainer.commands.dispatch import run_command
    from pathgcn.trainer.distributed.launch import launch_job

    return launch_job(job, run_command)


def train(
    store: Location,
    out: Location,
    *,
    config: Location | None = None,
    init_from: Location | None = None,
    overlap: str = "auto",
    callback: EpochCallback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train on `store`, or resume the run `out`. Returns `metric`, `valid`, `test`, `epochs`, `digest` and more.

    A new run starts from the best weights, the encoding and the settings of the run `init_from`. `callback` is called
    in this process after each epoch, with a dictionary of `epoch`, `step`, `loss`, `time`, `valid` and `split`.
    """
    job = TrainJob(
        compute=_parse_compute(TrainCompute, pop_options(TrainCompute, options)),
        store=_resolve_location(store),
        out=_resolve_location(out),
        given=load_settings(options, config),
        init_from=None if init_from is None else _resolve_location(init_from),
        overlap=overlap,
        callback=callback,
    )
    return _launch(job)


def evaluate(
    run: Location,
    *,
    store: Location | None = None,
    split: str | None = None,
    inference: str = "deterministic",
    walks: int | None = None,
    overlap: str = "auto",
    allow_unseen: str | None = None,
    allow_unseen_classes: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score the run's best model on its own store or on another.

    Rows that the run trained on are left out, except by the split `all`, which tests every labelled row.
    """
    require_overlap_mode(overlap)
    if inference not in ("deterministic", "stochastic"):
        raise PathGCNError(f"--inference must be deterministic or stochastic, not {inference!r}.")
    if TrainSettings(walks=walks).walks and inference != "stochastic":
        raise PathGCNError("--walks applies to sampled paths. Add --inference stochastic.")
    job = EvaluateJob(
        compute=_parse_compute(Compute, options),
        run=_resolve_location(run),
        store=None if store is None else _resolve_location(store),
        split=split,
        inference=inference,
        walks=walks,
        overlap=overlap,
        allow_unseen=allow_unseen,
        allow_unseen_classes=allow_unseen_classes,
    )
    return _launch(job)


def predict(
    run: Location,
    out: Location,
    *,
    store: Location | None = None,
    source: Any = None,
    nodes: Any = None,
    features: Any = None,
    feature_rows: str | None = None,
    ids: Location | None = None,
    embeddings: bool = False,
    file_rows: int = 1_000_000,
    allow_unseen: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a row for each node or graph to a `.parquet` or `.csv` file.

    With more than `file_rows` rows, `out` is a directory with a file for each shard, and the same call resumes it.
    Only an earlier prediction is replaced. `run` may be an exported file. The graph is the run's own, `store`, or
    `source` with any `nodes` and `features`, which are as in `preprocess` but are read by the run's schema.
    """
    source_options = omit_unset({"nodes": nodes, "features": features, "feature_rows": feature_rows})
    if source is None and source_options:
        raise PathGCNError(f"{format_flag(next(iter(source_options)))} needs the edges, given with --source.")
    if source is not None and store is not None:
        raise PathGCNError("Give --source or --store, not both.")
    if not os.fspath(out).lower().endswith((".parquet", ".csv")):
        raise PathGCNError(f"--out must end in .parquet or .csv, but is {out}.")
    job = PredictJob(
        compute=_parse_compute(Compute, options),
        run=_resolve_location(run),
        store=None if store is None else _resolve_location(store),
        out=_resolve_location(out),
        ids=None if ids is None else _resolve_location(ids),
        embeddings=embeddings,
        file_rows=file_rows,
        allow_unseen=allow_unseen,
    )
    if source is None:
        return _launch(job)
    set_allocator_variables()
    from pathgcn.trainer.commands.source_store import open_source_store

    with open_source_store(job, source, source_options) as source_job:
        return _launch(source_job)


def export(run: Location, out: Location, *, store: Location | None = None) -> dict[str, Any]:
    """Write the run's best model to one file, with all that `Predictor` and `predict` need. Returns `out` and `bytes`.

    `store` is where the run's store is now. Only unfinished runs and those of earlier releases may need it.
    """
    set_allocator_variables()
    from pathgcn.trainer.commands.export import export_model

    store_location = None if store is None else _resolve_location(store)
    return export_model(_resolve_location(run), _resolve_location(out), store_location)


def tune(
    store: Location,
    out: Location,
    *,
    trials: int = 32,
    repeats: int = 2,
    config: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Search for settings on validation rows, and write the best to `best.toml` in `out`.

    Each trial is the mean of `repeats` runs. Settings given as options stay fixed; a preset or `config` is the start.
    """
    if min(trials, repeats) < 1:
        raise PathGCNError("--trials and --repeats must be at least 1.")
    compute = StudyCompute.from_mapping(pop_options(StudyCompute, options))
    base = load_settings(options, config)
    set_allocator_variables()
    from pathgcn.trainer.experiments.tune import search_settings

    return search_settings(store, out, base, set(omit_unset(options)), trials, repeats, compute)


def reproduce(
    table: str, data: Location, out: Location, *, only: Sequence[str] = (), runs: int | None = None, **options: Any
) -> dict[str, Any]:
    """Run a table's missing cells, and write it to `out` as Markdown, JSON and plots.

    `only` holds patterns of cell names, and `runs` limits each cell's seeds or splits. Training settings among the
    options override those of every cell.
    """
    if table not in TABLES:
        raise PathGCNError(f"There is no table {table!r}. The tables are: {', '.join(TABLES)}.")
    if runs is not None and runs < 0:
        raise PathGCNError(f"--runs must be at least 0, not {runs}.")
    compute = StudyCompute.from_mapping(pop_options(StudyCompute, options))
    overrides = omit_unset(TrainSettings.from_mapping(options).as_dict())
    set_allocator_variables()
    from pathgcn.trainer.experiments.reproduce import reproduce_table

    return reproduce_table(table, data, out, only, runs, overrides, compute)


def load_model(run: Location) -> "PathGCN":
    """The bare network of a run or an exported file, on the CPU and in evaluation mode.

    It expects features that are encoded as in training. `Predictor` takes raw tables.
    """
    from pathgcn.trainer.commands.trained import read_stored_model
    from pathgcn.trainer.model import restore_model

    stored = read_stored_model(_resolve_location(run))
    return restore_model(stored.record.settings, stored.record.encoding, stored.weights)
