"""The report's charts, as inline SVG."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maskwright.reporting import formatting
from maskwright.telemetry.events import Finding
from maskwright.telemetry.history import History

_BLUE = "#2563eb"
_GREY = "#6b7280"
_INK = "#111827"
_SEVERITY_COLOURS = {"info": _GREY, "warning": "#d97706", "error": "#dc2626"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlelocation": "left",
    "text.parse_math": False,
}


@matplotlib.rc_context(_STYLE)
def draw(history: History, findings: Sequence[Finding]) -> str:
    """Return one SVG element: the loss and any score, above the learning rate, gradient norm, speed and memory."""
    figure = Figure((9, 7.6))
    grid = figure.add_gridspec(
        3, 2, height_ratios=[2.2, 1, 1], left=0.08, right=0.98, top=0.96, bottom=0.05, hspace=0.42
    )
    if history.evals and history.evals[-1].metrics:
        loss = figure.add_subplot(grid[0, 0])
        _plot_score(figure.add_subplot(grid[0, 1], sharex=loss), history)
    else:
        loss = figure.add_subplot(grid[0, :])
    _plot_loss(loss, history, findings)
    _plot_step_field(figure.add_subplot(grid[1, 0], title="Learning rate"), history, "lr")
    _plot_step_field(figure.add_subplot(grid[1, 1], title="Gradient norm"), history, "grad_norm")
    throughput = figure.add_subplot(grid[2, 0], title="Tokens a second")
    _plot_step_field(throughput, history, "tokens_per_second")
    throughput.yaxis.set_major_formatter(EngFormatter())
    _plot_memory(figure.add_subplot(grid[2, 1], title="Memory", sharex=throughput), history)
    return _as_svg(figure)


@matplotlib.rc_context(_STYLE)
def draw_several(histories: Mapping[str, History]) -> str:
    """Return one SVG element with every run's losses, score and speed."""
    figure = Figure((9, 6 + 0.1 * len(histories)), layout="constrained")
    (training, validation), (score, speed) = figure.subplots(2, 2, sharex=True)
    metrics = set()
    for number, (name, history) in enumerate(histories.items()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        steps = _smoothed([event.step for event in history.steps])
        losses = _smoothed([formatting.first_objective_loss(event) for event in history.steps])
        training.plot(steps, losses, label=f"{number + 1}. {name[-70:]}", **style)
        speed.plot(steps, _smoothed([event.tokens_per_second for event in history.steps]), **style)
        eval_steps = [event.step for event in history.evals]
        validation.plot(eval_steps, [event.loss for event in history.evals], marker=".", **style)
        values = [next(iter(event.metrics.values()), event.accuracy) for event in history.evals]
        score.plot(eval_steps, values, marker=".", **style)
        metrics |= {next(iter(event.metrics), "accuracy") for event in history.evals}
    training.set(title="Training loss, smoothed")
    validation.set(title="Validation loss")
    score.set(title=f"Validation {' or '.join(sorted(metrics))}", xlabel="step")
    speed.set(title="Tokens a second", xlabel="step", ylim=(0, None))
    speed.yaxis.set_major_formatter(EngFormatter())
    figure.legend(loc="outside lower left", frameon=False, ncols=2)
    return _as_svg(figure)


@matplotlib.rc_context(_STYLE)
def draw_reliability(bins: Sequence[Mapping[str, float]]) -> str:
    """Return one SVG element: how often answers are right, against their probability. A dot's area is their number."""
    figure = Figure((4.4, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="probability given", ylabel="share right", xlim=(0, 1.04), ylim=(-0.04, 1.08))
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    confidence, accuracy, answers = (
        np.array([each[key] for each in bins], float) for key in ("confidence", "accuracy", "answers")
    )
    axes.scatter(confidence, accuracy, 8 + 300 * answers / answers.sum(), _BLUE, alpha=0.7)
    return _as_svg(figure)


def _smoothed(values: Sequence[float]) -> list[float]:
    """Return the means of at most a hundred equal stretches."""
    return [float(part.mean()) for part in np.array_split(np.array(values), min(100, len(values)))] if values else []


def _as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    # The XML declaration before the element has no place inside HTML.
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _plot_loss(axes: Axes, history: History, findings: Sequence[Finding]) -> None:
    """Plot the training and validation losses, the baseline, and the step of each finding."""
    axes.set(title="Loss", xlabel="step")
    steps = [event.step for event in history.steps]
    losses = np.array([formatting.first_objective_loss(event) for event in history.steps])
    axes.plot(steps, losses, color=_BLUE, alpha=0.45, linewidth=0.8, label="training")
    if history.evals and not history.distils:  # a student trains on another loss than that of the labels
        _plot_validation(axes, history, [event.loss for event in history.evals], "validation")
    if math.isfinite(baseline := formatting.baseline(history)):
        _mark_level(axes, baseline, f"baseline {baseline:.2f}", _GREY)
        # Leave room below the baseline, and keep a spike from flattening the rest of the curve.
        low, high = axes.get_ylim()
        axes.set_ylim(bottom=max(0, min(low, 0.8 * baseline)), top=min(high, 3 * baseline))
    for finding in findings:
        if finding.step is not None:
            _mark_step(axes, finding.step, finding.code, _SEVERITY_COLOURS[finding.severity])
    _legend_above(axes)


def _plot_score(axes: Axes, history: History) -> None:
    """Plot the task's main metric at each validation, against those of TF-IDF and the trivial answer."""
    last = history.evals[-1]
    name = next(iter(last.metrics))
    axes.set(title=name, xlabel="step")
    _plot_validation(axes, history, [event.metrics.get(name, math.nan) for event in history.evals])
    _mark_level(axes, last.trivial_metrics[name], f"baseline {last.trivial_metrics[name]:.3f}", _GREY)
    if tfidf := history.references.get("tfidf"):
        _mark_level(axes, tfidf.metrics[name], f"TF-IDF {tfidf.metrics[name]:.3f}", _BLUE)
    if teacher := history.references.get("teacher"):
        _mark_level(axes, teacher.metrics[name], f"teacher {teacher.metrics[name]:.3f}", _SEVERITY_COLOURS["warning"])
    if history.exported and history.exported is not last:
        _mark_step(axes, history.exported.step, "exported", _GREY)
    _legend_above(axes)


def _plot_validation(axes: Axes, history: History, values: list[float], label: str = "") -> None:
    axes.plot([event.step for event in history.evals], values, color=_INK, marker="o", markersize=3.5, label=label)


def _mark_level(axes: Axes, level: float, label: str, colour: str) -> None:
    axes.axhline(level, color=colour, linestyle="--", linewidth=1, label=label)


def _legend_above(axes: Axes) -> None:
    axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.98), columnspacing=1, handlelength=1.5)


def _mark_step(axes: Axes, step: int, label: str, colour: str) -> None:
    axes.axvline(step, color=colour, linewidth=1)
    axes.text(
        step, 0.03, label, color=colour, transform=axes.get_xaxis_transform(), rotation=90, ha="right", va="bottom"
    )


def _plot_step_field(axes: Axes, history: History, field: str) -> None:
    values = [getattr(event, field) for event in history.steps]
    axes.plot([event.step for event in history.steps], values, color=_BLUE, linewidth=0.8)
    axes.set_ylim(bottom=0)


def _plot_memory(axes: Axes, history: History) -> None:
    steps = [event.step for event in history.usage]
    host = [event.memory for event in history.usage]
    device = [event.device_memory for event in history.usage]
    for values, label, colour in ((host, "host", _BLUE), (device, "device", _INK)):
        if any(values):
            axes.plot(steps, values, color=colour, linewidth=1, marker=".", markersize=3, label=label)
    if axes.lines:
        axes.legend(frameon=False, loc="lower right")
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(EngFormatter("B"))
