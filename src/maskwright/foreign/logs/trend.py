"""Measures a noisy curve: its level, and whether it has moved or still falls."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from maskwright.foreign.logs.assembly import Point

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
# Still: within the first share of its level throughout, and lower at the end by less than the second.
_STILL_RANGE = 0.03
_STILL_FALL = 0.005


def levels(points: Sequence[Point]) -> list[float]:
    """Return the median in each short stretch of the curve, oldest first."""
    width = _window(points)
    ends = reversed(range(len(points), width - 1, -width))
    return [statistics.median(point.value for point in points[end - width : end]) for end in ends]


def present(points: Sequence[Point]) -> float:
    """Return the value now: the last one if the curve ends smoothly, or else the median of the last few."""
    values = [point.value for point in points[-_window(points) :]]
    is_smooth = values in (sorted(values), sorted(values, reverse=True))
    return values[-1] if is_smooth else statistics.median(values)


def initial(points: Sequence[Point]) -> float:
    """Return the value at the start of the log, smoothed as `present` is."""
    return present(points[::-1])


def noise(points: Sequence[Point]) -> float:
    """Return the standard deviation of one logged value, from how much its neighbours' differences vary."""
    if len(points) < _FEWEST_FOR_NOISE:
        return 0
    changes = [after.value - before.value for before, after in pairwise(points)]
    # For normal noise, the median second difference is 1.65 standard deviations.
    return statistics.median_low(abs(after - before) for before, after in pairwise(changes)) / 1.65


def has_fallen(points: Sequence[Point], share: float = 0.05) -> bool:
    """Say whether the loss is below its start by this share and by more than noise, and has kept half of its fall."""
    first, third = initial(points), max(1, len(points) // 3)
    fall = first - present(points)
    early, late = (statistics.fmean(point.value for point in part) for part in (points[:third], points[-third:]))
    # A quick fall shows at the curve's ends, and a slow one in the means of its first and last thirds.
    is_clear = max(fall / 5, (early - late) / math.sqrt(2 / third) / 3.5) > noise(points)
    return is_clear and fall > max(share * abs(first), (first - min(levels(points))) / 2)


def is_still(points: Sequence[Point]) -> bool:
    found = levels(points)
    return max(found) - min(found) < _STILL_RANGE * found[0] and found[0] - found[-1] < _STILL_FALL * found[0]


def slope(points: Sequence[Point], since_share: float) -> Slope:
    """Say how the loss has moved since this share of the run, by a straight line through that part of the log."""
    end = points[-1].position
    stretch = [point for point in points if point.position >= since_share * end]
    if len(stretch) < 2:
        stretch = list(points[-2:])
    positions = [point.position for point in stretch]
    if positions[0] >= end:
        return "unknown"
    line = statistics.linear_regression(positions, [point.value for point in stretch])
    length = (1 - since_share) * end
    fall = -line.slope * length
    standard_error = noise(stretch) / (statistics.pstdev(positions) * math.sqrt(len(stretch))) * length
    is_long_enough = end - positions[0] >= _MIN_SPAN_SHARE * end
    if not is_long_enough and len(stretch) < _FEWEST_FOR_NOISE:
        return "unknown"
    if fall > max(min(_MIN_FALL, _MIN_FALL_SHARE * stretch[-1].value), 3 * standard_error):
        return "falling"
    return "flat" if is_long_enough else "unknown"


def _window(points: Sequence[Point]) -> int:
    return 1 if len(points) < _FEWEST_SMOOTHED else min(_WIDEST_WINDOW, max(3, len(points) // 20))
