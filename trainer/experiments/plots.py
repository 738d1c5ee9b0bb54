"""Plots of a table's test accuracy against depth, k or p."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pathgcn.trainer.experiments.records import PATHGCN
from pathgcn.trainer.experiments.summaries import CellSummary, Panel, group_into_panels, list_columns, select_scored
from pathgcn.trainer.experiments.tables import read_quoted_rows

type LegendHandles = dict[str, Any]  # By label.

# The plotted panels of each table, and their x-axis labels.
_X_LABELS = {"semi": {"Cora": "layers", "CiteSeer": "layers", "PubMed": "layers"}, "ablation": {"k": "k", "p": "p"}}


def _plot_panel(axes: Axes, table: str, title: str, panel: Panel) -> LegendHandles:
    handles: LegendHandles = {}
    ticks = [int(column) for column in list_columns(panel)]
    for index, (row, cells) in enumerate(panel.items()):
        if scored_cells := select_scored(cells):
            x = [int(cell.column) for cell in scored_cells]
            means = [100 * cell.mean for cell in scored_cells]
            stds = [100 * cell.std for cell in scored_cells]
            handles[row] = axes.errorbar(x, means, stds, marker="o", ms=4, color=f"C{index}", capsize=2)
    quoted_scores = [float(text) for text in read_quoted_rows(table, title).get(PATHGCN, [])]
    if quoted_scores:
        handles[f"{PATHGCN}, quoted"] = axes.plot(ticks, quoted_scores, "--", color="C0")[0]
        axes.set_ylim(max(axes.get_ylim()[0], quoted_scores[0] - 16), quoted_scores[-1] + 1)
        axes.set_title(title)
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlabel=_X_LABELS[table][title], ylabel="test accuracy, %")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    return handles


def render_plots(table: str, cells: Sequence[CellSummary]) -> dict[str, bytes]:
    """PNG images by file name. A table with no numeric columns has none."""
    if table not in _X_LABELS:
        return {}
    titles, panels = list(_X_LABELS[table]), group_into_panels(cells)
    figure = Figure((3.6 * len(titles) + 1.6, 3.2), layout="constrained")
    handles: LegendHandles = {}
    for axes, title in zip(figure.subplots(1, len(titles)), titles, strict=True):
        handles |= _plot_panel(axes, table, title, panels[title])
    figure.legend(list(handles.values()), list(handles), loc="outside right center", frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return {f"{table}.png": buffer.getvalue()}
