"""A cell's results reduced to a score. The fields are the keys of the cells in a table's JSON file."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from pathgcn.trainer.experiments.records import SettingValues, StochasticScore, TrialResult
from pathgcn.trainer.experiments.tables import Cell, Repetition


class CellSummary(msgspec.Struct, frozen=True):
    panel: str
    row: str
    column: str
    run_count: int = msgspec.field(name="runs")


class ScoredCell(CellSummary, frozen=True):
    """A cell with at least one finished run. Scores range from 0 to 1."""

    mean: float
    std: float  # Over the runs; for stochastic inference, the mean of each model's over its samples.
    valid: float | None  # Only for deterministic scores with a separate validation set.
    scores: list[float]
    settings: SettingValues
    kernel_change: float | None  # The mean of the runs' `kernel_change`. None for a baseline.


type Panel = dict[str, list[CellSummary]]  # The cells of each row.


def summarize_cell(cell: Cell, results: Sequence[TrialResult]) -> CellSummary:
    if not results:
        return CellSummary(cell.panel, cell.row, cell.column, 0)
    valid = None
    if cell.protocol == "held-out":
        curves = np.array([result.curve for result in results])
        scores = curves[:, curves.mean(0).argmax()]
        std = scores.std()
    elif cell.score_field == "test":
        scores = np.array([result.test for result in results])
        std = scores.std()
        valid = float(np.array([result.valid for result in results]).mean())
    else:
        stochastic_scores: list[StochasticScore] = [getattr(result, cell.score_field) for result in results]
        scores = np.array([score.mean for score in stochastic_scores])
        std = np.mean([score.std for score in stochastic_scores])
    settings = {name: value for name, value in results[0].settings.items() if name not in Repetition.__struct_fields__}
    changes = [result.kernel_change for result in results if result.kernel_change is not msgspec.UNSET]
    return ScoredCell(
        cell.panel,
        cell.row,
        cell.column,
        len(results),
        float(scores.mean()),
        float(std),
        valid,
        scores.tolist(),
        settings,
        float(np.mean(changes)) if changes else None,
    )


def group_into_panels(cells: Iterable[CellSummary]) -> dict[str, Panel]:
    panels: dict[str, Panel] = {}
    for cell in cells:
        panels.setdefault(cell.panel, {}).setdefault(cell.row, []).append(cell)
    return panels


def list_columns(panel: Panel) -> list[str]:
    return list(dict.fromkeys(cell.column for cells in panel.values() for cell in cells))


def select_scored(cells: Iterable[CellSummary]) -> list[ScoredCell]:
    return [cell for cell in cells if isinstance(cell, ScoredCell)]
