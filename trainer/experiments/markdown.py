"""A table as Markdown, beside the slides' figures."""

from collections.abc import Iterator, Sequence

from pathgcn.trainer.experiments.records import PATHGCN, SettingValues
from pathgcn.trainer.experiments.summaries import (
    CellSummary,
    Panel,
    ScoredCell,
    group_into_panels,
    list_columns,
    select_scored,
)
from pathgcn.trainer.experiments.tables import read_quoted_rows

_TABLES_WITH_VALIDATION_ROW = ("semi", "ablation", "tuned")


def _format_test_score(cell: CellSummary) -> str:
    if not isinstance(cell, ScoredCell):
        return "not run"
    std = f" ± {100 * cell.std:.1f}" if cell.run_count > 1 or cell.std else ""
    return f"{100 * cell.mean:.1f}{std} ({cell.run_count})"


def _format_validation_score(cell: CellSummary) -> str:
    return f"{100 * cell.valid:.1f}" if isinstance(cell, ScoredCell) and cell.valid is not None else ""


def _format_kernel_change(cell: CellSummary) -> str:
    return f"{cell.kernel_change:.3f}" if isinstance(cell, ScoredCell) and cell.kernel_change is not None else ""


def _format_quoted_label(row: str) -> str:
    return f"_{row}, quoted_"  # With underscores, since a method's name may end in an asterisk.


def _generate_rows(table: str, title: str, panel: Panel) -> Iterator[list[str]]:
    columns = list_columns(panel)
    quoted_rows = read_quoted_rows(table, title)
    yield [title, *columns]
    yield ["---"] * (len(columns) + 1)
    for row, cells in panel.items():
        formatters = {row: _format_test_score}
        if row.startswith(PATHGCN) and table in _TABLES_WITH_VALIDATION_ROW:
            formatters["on validation"] = _format_validation_score
        if any(map(_format_kernel_change, cells)) and table != "inference":
            formatters["kernel change"] = _format_kernel_change
        for label, format_cell in formatters.items():
            texts = {cell.column: format_cell(cell) for cell in cells}
            yield [label, *(texts.get(column, "") for column in columns)]
        if row in quoted_rows:
            yield [_format_quoted_label(row), *quoted_rows[row]]
    for row, values in quoted_rows.items():
        if row not in panel:
            yield [_format_quoted_label(row), *values]


def format_markdown(
    table: str, cells: Sequence[CellSummary], overrides: SettingValues, image_names: Sequence[str]
) -> str:
    paragraphs = ["Test scores in percent: mean ± standard deviation (runs). Quoted rows are published figures."]
    if overrides:
        paragraphs.append(f"Every cell has {', '.join(f'{name} = {value}' for name, value in overrides.items())}.")
    for title, panel in group_into_panels(cells).items():
        paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in _generate_rows(table, title, panel)))
        if table == "semi" and (scored_cells := select_scored(panel[PATHGCN])):
            best = max(scored_cells, key=lambda cell: (cell.run_count, cell.valid))
            paragraphs.append(
                f"Of {title}'s depths with the most runs, {best.column} is best on validation: "
                f"{_format_test_score(best)}."
            )
    paragraphs.extend(f"![Plots of the {table} table]({name})" for name in image_names)
    return "\n\n".join(paragraphs) + "\n"
