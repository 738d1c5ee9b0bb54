"""The figures of a run's report."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from pathgcn.trainer.records import PrecisionRecallCurve, Progress

_BLUE, _ORANGE = "#2563a8", "#d9730d"
_MAX_PANELS = 16
_MAX_MARKED_EPOCHS = 40


def _create_figure(height: float) -> Figure:
    return Figure((10, height), layout="constrained")


def plot_learning_curves(progress: Progress, metric: str) -> Figure:
    figure = _create_figure(3.2)
    loss_axes, score_axes = figure.subplots(1, 2)
    history = progress.history
    validated = [row for row in history if row.valid]
    style = ".-" if len(history) < _MAX_MARKED_EPOCHS else "-"
    loss_axes.plot([row.epoch for row in history], [row.loss for row in history], style, color=_BLUE, label="training")
    for axes, name in ((loss_axes, "loss"), (score_axes, metric)):
        values = [row.valid.get(name, np.nan) for row in validated]
        axes.plot([row.epoch for row in validated], values, style, color=_ORANGE, label="validation")
        if progress.best_epoch:
            axes.axvline(progress.best_epoch, color="grey", linestyle=":", label="best epoch")
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    loss_axes.legend(frameon=False)
    return figure


def plot_precision_recall(curve: PrecisionRecallCurve) -> Figure:
    """It shows no class name, because Matplotlib would interpret one that contains dollar signs."""
    figure = _create_figure(3.6)
    axes = figure.add_subplot()
    model_point = curve.thresholds.index(curve.model_threshold)
    for label, counts, color in (("validation", curve.valid, _ORANGE), ("test", curve.test, _BLUE)):
        if not counts.positive_count:
            continue
        true_positives, predicted = np.array(counts.true_positives), np.array(counts.predicted_positives)
        recall, precision = true_positives / counts.positive_count, true_positives / np.maximum(predicted, 1)
        is_drawn = np.diff(true_positives, prepend=0) > 0  # The highest threshold of each recall.
        step_recall, step_precision = np.r_[0, recall[is_drawn]], np.r_[precision[is_drawn][0], precision[is_drawn]]
        axes.step(step_recall, step_precision, where="pre", color=color, label=label)
        axes.plot(recall[model_point], precision[model_point], "o", color=color, label=f"{label}, at the threshold")
        axes.axhline(counts.positive_count / counts.row_count, color=color, linestyle=":", label=f"{label} baseline")
    axes.set(xlabel="recall", ylabel="precision", xlim=(-0.01, 1.01), ylim=(-0.02, 1.02))
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def _draw_heatmap(axes: Axes, values: np.ndarray, limit: float, label: str, first_index: int) -> AxesImage:
    """`values` is [n, k], and its rows are numbered from `first_index`. The colours span [-limit, limit]."""
    extent = (first_index - 0.5, first_index + len(values) - 0.5, values.shape[1] - 0.5, -0.5)
    image = axes.imshow(
        values.T, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="none", extent=extent
    )
    axes.set(xlabel=label, ylabel="step")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return image


def _compute_color_limit(values: np.ndarray) -> float:
    return float(np.abs(values).max()) or 1.0


def plot_layer_kernels(kernels: np.ndarray) -> Figure:
    """`kernels` is [1, k], [L, k] or [L, c, k]."""
    label = "layer" if len(kernels) > 1 else "all layers"
    if kernels.ndim == 3:
        kernels, label = kernels.mean(1), "layer (mean over channels)"
    figure = _create_figure(2.2)
    image = _draw_heatmap(figure.add_subplot(), kernels, _compute_color_limit(kernels), label, first_index=1)
    figure.colorbar(image, label="weight")
    return figure


def plot_channel_kernels(kernels: np.ndarray) -> Figure:
    """`kernels` is [L, c, k]. A deep model shows evenly spaced layers."""
    layers = np.unique(np.linspace(0, len(kernels) - 1, _MAX_PANELS).round().astype(int))
    limit = _compute_color_limit(kernels)
    row_count = math.ceil(len(layers) / 2)
    figure = _create_figure(0.4 + 1.5 * row_count)
    for panel, layer in enumerate(layers, 1):
        axes = figure.add_subplot(row_count, 2, panel, title=f"layer {layer + 1}")
        image = _draw_heatmap(axes, kernels[layer], limit, "channel", first_index=0)
    figure.colorbar(image, ax=figure.axes, label="weight", aspect=12 * row_count)
    return figure


def plot_durations(seconds: dict[str, float]) -> Figure:
    activities = sorted(seconds, key=lambda activity: seconds[activity])
    durations = [seconds[activity] for activity in activities]
    total = sum(durations) or 1
    figure = _create_figure(2)
    axes = figure.add_subplot()
    bars = axes.barh(activities, durations, color=_BLUE)
    axes.bar_label(bars, [f"{duration:.1f} s, {duration / total:.0%}" for duration in durations], padding=4)
    axes.set(xlabel="seconds")
    axes.margins(x=0.15)
    return figure
