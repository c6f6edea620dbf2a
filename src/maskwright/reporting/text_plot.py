"""The loss as a few lines of text."""

import math
import statistics

from maskwright.reporting import formatting
from maskwright.telemetry.history import History

_BLOCKS = " ▁▂▃▄▅▆▇█"


def loss_plot(history: History, width: int = 60, height: int = 6) -> list[str]:
    """The first objective's training loss as columns, and the baseline as a dotted line."""
    points = [(event.step, next(iter(event.losses.values()), event.loss)) for event in history.steps]
    points = [(step, loss) for step, loss in points if math.isfinite(loss)]
    if len(points) < 2:
        return []
    first, last = points[0][0], points[-1][0]
    # Several steps to a column, once there are enough, so that the trend shows through the noise.
    width = min(width, len(points), max(12, len(points) // 8))
    columns: list[list[float]] = [[] for _ in range(width)]
    for step, loss in points:
        columns[(step - first) * width // (last - first + 1)].append(loss)
    levels = [statistics.fmean(column) for column in columns if column]
    baseline = formatting.baseline(history)
    marks = [*levels, *([baseline] if math.isfinite(baseline) else [])]
    top = max(marks)
    bottom = min(min(marks) - 0.05 * (top - min(marks)), 0.7 * top - 1e-9)  # so that a flat line looks flat
    per_row = (top - bottom) / height
    baseline_row = min(height - 1, int((baseline - bottom) / per_row)) if math.isfinite(baseline) else None
    lines = []
    for row in reversed(range(height)):
        cells = "".join(_BLOCKS[min(8, max(0, round(8 * ((level - bottom) / per_row - row))))] for level in levels)
        if row == baseline_row:
            cells = f"{cells.replace(' ', '·')} baseline {baseline:.2f}"
        label = {height - 1: f"{top:.2f}", 0: f"{bottom:.2f}"}.get(row, "")
        lines.append(f"{label:>6} │{cells}".rstrip())
    return [*lines, f"{'':6} └ training loss, steps {first:,} to {last:,}"]
