"""One self-contained HTML page about a run."""

import base64
import bisect
import io
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import msgspec
from matplotlib.figure import Figure

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.trainer.commands import figures
from pathgcn.trainer.commands.outputs import OutputFile
from pathgcn.trainer.records import CurveCounts, PrecisionRecallCurve, Result, RunRecord, SavedModel
from pathgcn.trainer.run import Run

_TABLE_RECALL_PERCENTS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100)
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h3 { overflow-wrap: anywhere; margin-bottom: 0 }
h2 { margin: 2.2rem 0 .3rem } p { color: #4a5568; margin: .3rem 0 .8rem }
img { max-width: 100% } div { overflow: auto; max-height: 32rem; width: fit-content; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .9rem; border-bottom: 1px solid #dde2e9; text-align: right }
th { position: sticky; top: 0; background: #f3f5f8 } th:first-child, td:first-child { text-align: left }
"""


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if isinstance(value, float) else escape(str(value))


def _render_table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def render_row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_format_cell(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(render_row("td", row) for row in rows)
    return f"<div><table>{render_row('th', header)}{body}</table></div>"


def _render_figure(figure: Figure, description: str) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def _render_scores(result: Result) -> Iterator[str]:
    columns = {}
    for role, title in (("valid", "validation"), ("test", "test")):
        columns[title] = result["scores"][role]
        if result.get("baseline"):
            columns[f"{title} baseline"] = result["baseline_scores"][role]
    names = sorted(columns["validation"] | columns["test"], key=lambda name: name != result["metric"])
    yield "<h2>Scores</h2>"
    if result.get("baseline"):
        yield (
            "<p>A baseline is the score of a constant prediction from the training rows: for "
            f"{escape(result['metric'])}, the {escape(result['baseline'])}.</p>"
        )
    rows = [(name, *(scores.get(name) for scores in columns.values())) for name in names]
    yield _render_table(["score", *columns], rows)


def _compute_threshold_cells(counts: CurveCounts, point: int) -> list[float | None]:
    """The predicted positives, precision, recall and F1 at one of a curve's thresholds, or None where undefined."""
    true_positives, predicted = counts.true_positives[point], counts.predicted_positives[point]
    denominators = predicted, counts.positive_count, (predicted + counts.positive_count) / 2
    return [predicted, *(true_positives / denominator if denominator else None for denominator in denominators)]


def _render_threshold_table(curve: PrecisionRecallCurve) -> str:
    """The model's threshold, and the highest that reaches each level of recall on the validation rows."""
    reference = curve.valid if curve.valid.positive_count else curve.test
    model_point = curve.thresholds.index(curve.model_threshold)
    points = {model_point} | {
        bisect.bisect_left(reference.true_positives, percent * reference.positive_count / 100)
        for percent in _TABLE_RECALL_PERCENTS
    }
    roles = {title: counts for title, counts in (("validation", curve.valid), ("test", curve.test)) if counts.row_count}
    header = [f"{title} {name}" for title in roles for name in ("predicted", "precision", "recall", "F1")]
    rows = [
        [
            f"{curve.thresholds[point]:.6g}" + (" (used)" if point == model_point else ""),
            *(cell for counts in roles.values() for cell in _compute_threshold_cells(counts, point)),
        ]
        for point in sorted(points)
    ]
    return _render_table(["threshold", *header], rows)


def _render_curves(curves: list[PrecisionRecallCurve], record: RunRecord, model: SavedModel) -> Iterator[str]:
    yield "<h2>Precision and recall</h2>"
    yield "<p>A row counts as predicted if its probability of the class is at least the threshold."
    if model.thresholds and record.result and record.result["valid"] is not None:
        yield " The one in use has the best F1 on the validation rows, so only its test scores are unbiased."
    summary = record.encoding.label_summary
    if summary and len(curves) < len(summary.positive_classes):
        yield f" These are the most frequent {len(curves)} of {len(summary.positive_classes)} positive classes."
    yield "</p>"
    for curve in curves:
        yield f"<h3>{escape(str(record.encoding.classes[curve.class_index]))}</h3>"
        yield _render_figure(figures.plot_precision_recall(curve), "Precision-recall curve")
        yield _render_threshold_table(curve)


def _render_sections(record: RunRecord, model: SavedModel) -> Iterator[str]:
    settings, progress = record.settings, model.progress
    status = f"{progress.epoch} epochs" if record.result else f"{progress.epoch} epochs so far"
    best_epoch = progress.selected_epoch
    summary = f"{settings.describe_model()}; split {settings.split}; {status}, the best being {best_epoch}."
    yield f"<p>{escape(summary)}</p>"

    if record.result:
        yield from _render_scores(record.result)
    if progress.curves:
        yield from _render_curves(progress.curves, record, model)

    yield "<h2>Learning curves</h2>"
    yield _render_figure(figures.plot_learning_curves(progress, settings.metric), "Learning curves")

    if progress.class_scores:
        test_scores = record.result and record.result["scores"]["test"]
        yield f"<h2>By class</h2><p>On the {'test' if test_scores else 'validation'} rows.</p>"
        yield _render_table(list(progress.class_scores[0]), [row.values() for row in progress.class_scores])

    kernels = model.weights["s"].numpy()
    yield "<h2>Learned kernels</h2><p>The weight of each step of a path. Step 0 is the node itself.</p>"
    yield _render_figure(figures.plot_layer_kernels(kernels), "Kernels by layer")
    if kernels.ndim == 3:
        yield _render_figure(figures.plot_channel_kernels(kernels), "Kernels by layer and channel")

    yield "<h2>Time by activity</h2><p>On rank 0, over all attempts.</p>"
    yield _render_figure(figures.plot_durations(progress.seconds), "Time by activity")

    values = sorted(msgspec.structs.asdict(settings).items())
    yield "<h2>Settings</h2>"
    yield _render_table(["setting", "value"], [(name, str(value)) for name, value in values if value is not None])


def write_report(location: str, out: str) -> None:
    if not out.lower().endswith((".html", ".htm")):
        raise PathGCNError(f"--out must end in .html, but is {out}.")
    output = OutputFile(out)
    output.require_replaceable()
    run = Run(location)
    record = run.read_record()
    title = escape(run.directory.split_parent()[1])
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"<title>{title}: pathgcn report</title><style>{_STYLE}</style>"
    )
    body = f"<h1>{title}</h1>" + "".join(_render_sections(record, run.load_best_model(record)))
    output.write(f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'.encode())
