"""This module draws the curves of a comparison, and a scaling law with its runs."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from torchtitan_mini.experiments.comparability import choose_metric
from torchtitan_mini.experiments.compare import UNITS, Comparison
from torchtitan_mini.experiments.fit import Ladder, knows_best_size
from torchtitan_mini.experiments.scaling_law import ScalingLaw
from torchtitan_mini.storage.atomic import write_atomically
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import UserError

# Only the best rows get a color and a line in the legend.
MAX_LABELS = 10
MAX_LABEL_CHARS = 70
MAX_CURVE_POINTS = 1000
# A user's text may hold dollar signs, which would otherwise start a formula.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


@matplotlib.rc_context(STYLE)
def plot_comparison(comparison: Comparison, file: Path) -> None:
    """Draw each run's curve. Seeds share a color, and runs without a rank are dashed."""
    axis = comparison.budget.axis if comparison.budget else "tokens"
    metric = _metric_to_draw(comparison)
    axes = _axes(UNITS[axis], metric)
    later_values = []
    for index, row in enumerate(comparison.rows):
        is_named = index < MAX_LABELS
        label = row.label[:MAX_LABEL_CHARS] + ("" if row.status == "finished" else f" ({row.status})")
        for number, run in enumerate(row.runs):
            positions, values = _thinned(*run.curve(metric, axis))
            axes.plot(
                positions,
                values,
                "-" if row.values else "--",
                marker="." if len(values) < 30 else None,
                color=f"C{index}" if is_named else "lightgray",
                linewidth=1.2,
                zorder=3 if is_named else 2,
                label=label.lstrip("_") if is_named and number == 0 else None,
            )
            if row.values:
                later_values += list(values[len(values) // 10 :])
    # The first steps and the runs that diverge would squeeze the part that matters.
    if later_values and max(later_values) > min(later_values):
        margin = 0.05 * (max(later_values) - min(later_values))
        axes.set_ylim(min(later_values) - margin, max(later_values) + margin)
    if comparison.budget and comparison.budget.amount:
        axes.axvline(comparison.budget.amount, color="gray", linestyle=":")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda amount, _: format_amount(amount)))
    _save(axes, file)


@matplotlib.rc_context(STYLE)
def plot_law(ladder: Ladder, law: ScalingLaw, report: dict[str, Any], file: Path) -> None:
    """Draw the runs against their FLOPs, the law for each size, the best loss for each budget, and the predictions."""
    axes = _axes(f"FLOPs, at {ladder.flops_factor:.2g} for each parameter and token", ladder.metric)
    factor = ladder.flops_factor
    sizes = sorted({point.parameters for point in ladder.points})
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(sizes)))
    if len(sizes) > MAX_LABELS:
        parameters, tokens, losses = np.array(ladder.points, dtype=float).T
        axes.scatter(factor * parameters * tokens, losses, s=16, c=colors[np.searchsorted(sizes, parameters)])
    else:
        for size, color in zip(sizes, colors, strict=True):
            _, tokens, losses = np.array([point for point in ladder.points if point.parameters == size]).T
            label = f"{format_amount(size)} parameters"
            axes.plot(factor * size * tokens, losses, "o", color=color, markersize=4, label=label)
            lengths = np.geomspace(tokens.min() / 1.2, tokens.max() * 2, 30)
            axes.plot(factor * size * lengths, [law.predict(size, each).value for each in lengths], color=color, lw=1)

    targets = list(report["predictions"])
    if report["budget"] and knows_best_size(ladder, law, report["budget"]["flops"] / factor):
        targets.append(report["budget"])
    # Such products of whole numbers overflow numpy's integers.
    products = [float(point.parameters) * point.tokens for point in ladder.points]
    products += [float(target["parameters"]) * target["tokens"] for target in targets]
    if knows_best_size(ladder, law, max(products)):
        span = np.geomspace(min(products), 1.5 * max(products), 50)
        best, low, high = np.array([law.best_for(product)["loss"] for product in span]).T
        axes.plot(factor * span, best, "k--", linewidth=1, label="the best size, with its 90% interval")
        axes.fill_between(factor * span, low, high, color="black", alpha=0.08, linewidth=0)
    for index, target in enumerate(targets):
        errors = [[target["loss"] - target["low"]], [target["high"] - target["loss"]]]
        flops = factor * target["parameters"] * target["tokens"]
        axes.errorbar(
            flops, target["loss"], errors, fmt="*", color="C3", capsize=3, label=None if index else "predicted"
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda flops, _: f"{flops:.0e}"))
    axes.xaxis.set_minor_formatter(FuncFormatter(lambda flops, _: ""))
    _save(axes, file)


def _metric_to_draw(comparison: Comparison) -> str:
    """Return the comparison's metric. If that has no curve, as after one validation, return the training loss."""
    runs = [run for row in comparison.rows for run in row.runs]
    if all(len(run.curve(comparison.metric)[1]) < 2 for run in runs):
        with suppress(UserError):  # The training losses may not be comparable.
            return choose_metric(runs, "loss")[0]
    return comparison.metric


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(7, 3.8), dpi=100, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return axes


def _thinned(positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace a long curve by the means of equal parts."""
    if len(values) <= MAX_CURVE_POINTS:
        return positions, values
    starts = np.linspace(0, len(values), MAX_CURVE_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(values))
    return np.add.reduceat(positions, starts) / counts, np.add.reduceat(values, starts) / counts


def _save(axes: Axes, file: Path) -> None:
    if axes.get_legend_handles_labels()[1]:
        axes.legend(frameon=False, loc="upper right")
    content = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(content, format=file.suffix[1:].lower())
    write_atomically(file, content.getvalue())
