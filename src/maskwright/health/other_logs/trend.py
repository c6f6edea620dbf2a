"""Measures a noisy loss curve: its level, and whether it still falls."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from maskwright.health.other_logs.curves import Point

Slope = Literal["falling", "flat", "unknown"]

# All of these are guesses.
# A curve with fewer points is taken to hold means over many steps, and is not smoothed.
_FEWEST_SMOOTHED = 12
_WIDEST_WINDOW = 25
# Falling: by this many nats over the stretch, or for a low loss by this share of it.
_MIN_FALL = 0.15
_MIN_FALL_SHARE = 0.03
# An excerpt shows that a curve is flat only if it spans this share of the run so far.
_MIN_SPAN_SHARE = 0.1
# With fewer points, the scatter around a line says nothing of the noise.
_FEWEST_FOR_NOISE = 6


def levels(points: Sequence[Point]) -> list[float]:
    """Return the median loss in each short stretch of the curve, oldest first."""
    width = _window(points)
    ends = reversed(range(len(points), width - 1, -width))
    return [statistics.median(point.loss for point in points[end - width : end]) for end in ends]


def present(points: Sequence[Point]) -> float:
    """Return the loss now: the last one if the curve ends smoothly, or else the median of the last few."""
    losses = [point.loss for point in points[-_window(points) :]]
    is_smooth = losses in (sorted(losses), sorted(losses, reverse=True))
    return losses[-1] if is_smooth else statistics.median(losses)


def initial(points: Sequence[Point]) -> float:
    """Return the loss at the start of the log, smoothed as `present` is."""
    return present(points[::-1])


def noise(points: Sequence[Point]) -> float:
    """Return the standard deviation of one logged loss, from how much its neighbours' differences vary."""
    if len(points) < _FEWEST_FOR_NOISE:
        return 0
    changes = [after.loss - before.loss for before, after in pairwise(points)]
    # For normal noise, the median second difference is 1.65 standard deviations.
    return statistics.median(abs(after - before) for before, after in pairwise(changes)) / 1.65


def slope(points: Sequence[Point], since_share: float) -> Slope:
    """Say how the loss has moved since this share of the run, by a straight line through that part of the log."""
    end = points[-1].position
    stretch = [point for point in points if point.position >= since_share * end]
    if len(stretch) < 2:
        stretch = list(points[-2:])
    positions = [point.position for point in stretch]
    if positions[0] >= end:
        return "unknown"
    line = statistics.linear_regression(positions, [point.loss for point in stretch])
    length = (1 - since_share) * end
    fall = -line.slope * length
    standard_error = noise(stretch) / (statistics.pstdev(positions) * math.sqrt(len(stretch))) * length
    is_long_enough = end - positions[0] >= _MIN_SPAN_SHARE * end
    if not is_long_enough and len(stretch) < _FEWEST_FOR_NOISE:
        return "unknown"
    if fall > max(min(_MIN_FALL, _MIN_FALL_SHARE * stretch[-1].loss), 3 * standard_error):
        return "falling"
    return "flat" if is_long_enough else "unknown"


def _window(points: Sequence[Point]) -> int:
    return 1 if len(points) < _FEWEST_SMOOTHED else min(_WIDEST_WINDOW, max(3, len(points) // 20))
