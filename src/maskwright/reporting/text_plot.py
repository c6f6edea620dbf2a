"""Plots the training loss in a few lines of text."""

import math
import statistics

from maskwright.reporting import formatting
from maskwright.telemetry.events import Step
from maskwright.telemetry.history import History

_BLOCKS = " ▁▂▃▄▅▆▇█"
# Several steps share a column once there are enough, so that the trend shows through the noise. Both are guesses.
_STEPS_PER_COLUMN = 8
_MIN_COLUMNS = 12


def loss_plot(history: History, width: int = 60, height: int = 6, counted: str = "steps") -> list[str]:
    """Return the lines of a bar chart of the first objective's training loss, with the baseline dotted."""
    steps = [event for event in history.steps if math.isfinite(formatting.first_objective_loss(event))]
    if len(steps) < 2:
        return []
    levels = _column_means(steps, width)
    baseline = formatting.baseline(history)
    has_baseline = math.isfinite(baseline)
    bottom, top = _axis_range([*levels, baseline] if has_baseline else levels)
    loss_per_row = (top - bottom) / height
    bar_heights = [(level - bottom) / loss_per_row for level in levels]
    baseline_row = min(height - 1, int((baseline - bottom) / loss_per_row)) if has_baseline else None
    labels = {height - 1: f"{top:.2f}", 0: f"{bottom:.2f}"}
    lines = []
    for row in reversed(range(height)):
        cells = "".join(_block(bar_height - row) for bar_height in bar_heights)
        if row == baseline_row:
            cells = f"{cells.replace(' ', '·')} baseline {baseline:.2f}"
        lines.append(f"{labels.get(row, ''):>6} │{cells}".rstrip())
    lines.append(f"{'':6} └ training loss, {counted} {steps[0].step:,} to {steps[-1].step:,}")
    return lines


def _column_means(steps: list[Step], max_columns: int) -> list[float]:
    """Return the mean loss in each of several equal ranges of steps, leaving out empty ranges."""
    wanted_columns = max(_MIN_COLUMNS, len(steps) // _STEPS_PER_COLUMN)
    num_columns = min(max_columns, len(steps), wanted_columns)
    first = steps[0].step
    span = steps[-1].step - first + 1
    columns: list[list[float]] = [[] for _ in range(num_columns)]
    for event in steps:
        index = (event.step - first) * num_columns // span
        columns[index].append(formatting.first_objective_loss(event))
    return [statistics.fmean(column) for column in columns if column]


def _axis_range(losses: list[float]) -> tuple[float, float]:
    """Return the bottom and top of the vertical axis."""
    top = max(losses)
    lowest = min(losses)
    below_lowest = lowest - 0.05 * (top - lowest)
    # The axis spans at least 30% of the top value, so that a flat line looks flat, and is never empty.
    return min(below_lowest, 0.7 * top - 1e-9), top


def _block(filled: float) -> str:
    """Return the character that fills this share of a cell, to the nearest eighth."""
    eighths = round(8 * filled)
    return _BLOCKS[min(8, max(0, eighths))]
