"""`reproduce`: run the missing trials of a table's cells, and write the table."""

import fnmatch
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from pathgcn.pipeline import preprocess
from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.manifest import MANIFEST
from pathgcn.pipeline.store.reader import Store
from pathgcn.trainer.config import StudyCompute
from pathgcn.trainer.experiments.markdown import format_markdown
from pathgcn.trainer.experiments.plots import render_plots
from pathgcn.trainer.experiments.records import PATHGCN, SettingValues, Trial
from pathgcn.trainer.experiments.study import Study, open_study
from pathgcn.trainer.experiments.summaries import CellSummary, select_scored, summarize_cell
from pathgcn.trainer.experiments.tables import Cell, list_cells


def _select_cells(cells: list[Cell], patterns: Sequence[str]) -> list[Cell]:
    """The cells that match any pattern, ignoring case; all of them if there is no pattern."""
    if not patterns:
        return cells
    selected_names = set()
    for pattern in patterns:
        names = {cell.name for cell in cells if fnmatch.fnmatchcase(cell.name.lower(), pattern.lower())}
        if not names:
            raise PathGCNError(f"--only {pattern!r} matches no cell. Their names are like {cells[0].name!r}.")
        selected_names |= names
    return [cell for cell in cells if cell.name in selected_names]


def _find_dataset(data_directory: Path, name: str) -> Path:
    for pattern in ("*", "*/*"):
        for path in sorted(data_directory.glob(pattern)):
            if path.name.lower() == (name.lower() if path.is_dir() else f"{name.lower()}.npz"):
                return path
    raise PathGCNError(
        f"{data_directory} has no directory named {name} in its first two levels, and no {name}.npz. Add it, or "
        "exclude it with --only."
    )


def _get_store_directory(study: Study, dataset: str) -> Directory:
    return study.directory / f"stores/{dataset}"


def _open_stores(study: Study, cells: list[Cell]) -> dict[str, Store]:
    """The study's complete stores, by data set."""
    directories = {cell.dataset: _get_store_directory(study, cell.dataset) for cell in cells}
    return {name: Store.open(str(directory)) for name, directory in directories.items() if directory.exists(MANIFEST)}


def _create_trials(cell: Cell, store: Store, overrides: SettingValues) -> list[Trial]:
    settings, stochastic = cell.expand_settings(overrides), cell.scores_stochastic_inference
    return [
        Trial(
            str(store.directory),
            store.digest,
            cell.method,
            settings | msgspec.structs.asdict(repetition),
            cell.protocol,
            stochastic,
        )
        for repetition in cell.repetitions
    ]


def _order_trials(trials_by_cell: list[list[Trial]]) -> list[Trial]:
    """pathGCN before the baselines, and every cell's first repetition before any cell's second."""
    queue = [(index, trial) for trials in trials_by_cell for index, trial in enumerate(trials)]
    queue.sort(key=lambda entry: (entry[1].method != PATHGCN, entry[0]))
    return [trial for _, trial in queue]


def _write_table(directory: Directory, table: str, summaries: list[CellSummary], overrides: SettingValues) -> None:
    images = render_plots(table, summaries)
    for name, image in images.items():
        directory.write(name, image)
    record = {"overrides": overrides, "cells": msgspec.to_builtins(summaries)}
    directory.write(f"{table}.json", json.dumps(record).encode())
    directory.write(f"{table}.md", format_markdown(table, summaries, overrides, list(images)).encode())


def reproduce_table(
    table: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    only: Sequence[str],
    runs: int | None,
    overrides: SettingValues,
    compute: StudyCompute,
) -> dict[str, Any]:
    """Run up to `runs` repetitions of the cells that `only` matches. The table includes every result in `out`."""
    cells = list_cells(table)
    selected_cells = _select_cells(cells, only)
    if runs == 0:
        selected_cells = []
    data_directory = Directory(data)
    if data_directory.is_remote:
        raise PathGCNError(f"--data must be a directory on a file system, not the URL {data_directory}.")
    sources = {cell.dataset: _find_dataset(Path(data_directory.location), cell.dataset) for cell in selected_cells}
    with open_study(out, compute) as study:
        for dataset, source in sources.items():
            store_directory = _get_store_directory(study, dataset)
            resources = {"workers": compute.workers, "memory": compute.memory, "scratch": compute.scratch}
            # The published protocols use no edge labels.
            preprocess(source, str(store_directory), overwrite=False, edge_features=False, **resources)
        stores = _open_stores(study, cells)
        trials = {
            cell.name: _create_trials(cell, stores[cell.dataset], overrides) for cell in cells if cell.dataset in stores
        }
        try:
            study.run_trials(_order_trials([trials[cell.name][:runs] for cell in selected_cells]))
        finally:  # After an interruption, the table shows the finished runs.
            summaries = []
            for cell in cells:
                results = map(study.read_result, trials.get(cell.name, []))
                summaries.append(summarize_cell(cell, [result for result in results if result is not None]))
            _write_table(study.directory, table, summaries, overrides)
    return {
        "table": study.directory.get_path(f"{table}.md"),
        "data": study.directory.get_path(f"{table}.json"),
        "cells": len(cells),
        "filled": len(select_scored(summaries)),
        "runs": sum(summary.run_count for summary in summaries),
    }
