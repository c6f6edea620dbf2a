"""The report's charts, as inline SVG."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maskwright.reporting import formatting
from maskwright.telemetry.events import Finding
from maskwright.telemetry.history import History

_BLUE, _GREY, _INK = "#2563eb", "#6b7280", "#111827"
_SEVERITY = {"info": _GREY, "warning": "#d97706", "error": "#dc2626"}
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


def draw(history: History, findings: Sequence[Finding]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 7.6))
        grid = figure.add_gridspec(
            3, 2, height_ratios=[2.2, 1, 1], left=0.08, right=0.98, top=0.96, bottom=0.05, hspace=0.42
        )
        _loss(figure.add_subplot(grid[0, :]), history, findings)
        steps = [event.step for event in history.steps]
        titles = {"lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens a second"}
        for index, (name, title) in enumerate(titles.items()):
            axes = figure.add_subplot(grid[1 + index // 2, index % 2], title=title)
            axes.plot(steps, [getattr(event, name) for event in history.steps], color=_BLUE, linewidth=0.8)
            axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(EngFormatter())
        _memory(figure.add_subplot(grid[2, 1], title="Memory", sharex=axes), history)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _loss(axes: Axes, history: History, findings: Sequence[Finding]) -> None:
    axes.set(title="Loss (nats)", xlabel="step")
    steps = [event.step for event in history.steps]
    losses = np.array([next(iter(event.losses.values()), event.loss) for event in history.steps])
    axes.plot(steps, losses, color=_BLUE, alpha=0.45, linewidth=0.8, label="training")
    held_out = [(event.step, event.loss) for event in history.evals]
    if held_out:
        axes.plot(*zip(*held_out, strict=True), color=_INK, marker="o", markersize=3.5, label="held-out")
    baseline = history.evals[-1].baseline if history.evals else formatting.baseline(history)
    if math.isfinite(baseline):
        axes.axhline(baseline, color=_GREY, linestyle="--", linewidth=1, label=f"baseline {baseline:.2f}")
        low, high = axes.get_ylim()
        axes.set_ylim(max(0, min(low, 0.8 * baseline)), min(high, 3 * baseline))
    for finding in (finding for finding in findings if finding.step is not None):
        colour = _SEVERITY[finding.severity]
        axes.axvline(finding.step or 0, color=colour, linewidth=1)
        place = {"transform": axes.get_xaxis_transform(), "rotation": 90, "ha": "right", "va": "bottom"}
        axes.text(finding.step or 0, 0.03, finding.code, color=colour, **place)  # type: ignore[arg-type]
    axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.98))


def _memory(axes: Axes, history: History) -> None:
    steps = [event.step for event in history.usage]
    for name, label, colour in (("memory", "host", _BLUE), ("device_memory", "device", _INK)):
        if any(values := [getattr(event, name) for event in history.usage]):
            axes.plot(steps, values, color=colour, linewidth=1, marker=".", markersize=3, label=label)
    if axes.lines:
        axes.legend(frameon=False, loc="lower right")
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(EngFormatter("B"))
