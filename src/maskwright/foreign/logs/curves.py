"""The curves that a log gives, and how a noisy one is measured: its level, and whether it has moved or still falls."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from maskwright.foreign.logs.names import Figure, Trainer

Unit = Literal["step", "epoch", "record"]

# All of these are guesses.
# A curve with fewer points is taken to hold means over many steps, and is not smoothed.
_FEWEST_SMOOTHED = 12
_WIDEST_WINDOW = 25
# Falling: by this many nats over the stretch, or for a low loss by this share of it.
_MIN_FALL, _MIN_FALL_SHARE = 0.15, 0.03
# An excerpt shows that a curve is flat only if it spans this share of the run so far.
_MIN_SPAN_SHARE = 0.1
# With fewer points, the scatter around a line says nothing of the noise.
_FEWEST_FOR_NOISE = 6
# Still: within the first share of its level throughout, and lower at the end by less than the second.
_STILL_RANGE, _STILL_FALL = 0.03, 0.005
# How long a run must be for a flat curve to count: in steps or, where the log has none, in logged losses.
_STEPS, _STEPS_IF_FINISHED = 200, 100
_TRAINING_RECORDS, _VALIDATION_RECORDS = 6, 3


class Point(NamedTuple):
    position: float
    value: float


class Curve(list[Point]):
    """One figure's points, in order. Its measures are cached, so it must not be changed."""

    @cached_property
    def values(self) -> list[float]:
        return [point.value for point in self]

    @cached_property
    def finite(self) -> "Curve":
        return Curve(point for point in self if math.isfinite(point.value))

    def ending(self, holds: Callable[[Point], bool]) -> "Curve":
        """Return the unbroken stretch at the curve's end for which a condition holds."""
        return Curve(list(takewhile(holds, reversed(self)))[::-1])

    @property
    def _window(self) -> int:
        return 1 if len(self) < _FEWEST_SMOOTHED else min(_WIDEST_WINDOW, max(3, len(self) // 20))

    @cached_property
    def levels(self) -> list[float]:
        """The median in each short stretch, oldest first."""
        width = self._window
        return [statistics.median(self.values[at : at + width]) for at in range(len(self) % width, len(self), width)]

    @cached_property
    def present(self) -> float:
        """The value now: the last one if the curve ends smoothly, or else the median of the last few."""
        last = self.values[-self._window :]
        return last[-1] if last in (sorted(last), sorted(last, reverse=True)) else statistics.median(last)

    @cached_property
    def initial(self) -> float:
        return Curve(reversed(self)).present

    @cached_property
    def noise(self) -> float:
        """The standard deviation of one logged value, from how much its neighbours' differences vary."""
        if len(self) < _FEWEST_FOR_NOISE:
            return 0
        changes = [after - before for before, after in pairwise(self.values)]
        # For normal noise, the median second difference is 1.65 standard deviations.
        return statistics.median_low(abs(after - before) for before, after in pairwise(changes)) / 1.65

    @property
    def is_still(self) -> bool:
        first, last = self.levels[0], self.levels[-1]
        return max(self.levels) - min(self.levels) < _STILL_RANGE * first and first - last < _STILL_FALL * first

    def has_fallen(self, share: float = 0.05) -> bool:
        """Say whether it is below its start by this share and by more than noise, and has kept half of its fall."""
        fall, third = self.initial - self.present, max(1, len(self) // 3)
        # A quick fall shows at the curve's ends, and a slow one in the means of its first and last thirds.
        slow_fall = statistics.fmean(self.values[:third]) - statistics.fmean(self.values[-third:])
        is_clear = max(fall / 5, slow_fall / math.sqrt(2 / third) / 3.5) > self.noise
        return is_clear and fall > max(share * abs(self.initial), (self.initial - min(self.levels)) / 2)

    def slope(self, since_share: float = 0.5) -> Literal["falling", "flat", "unknown"]:
        """Say how it has moved since this share of the run, by a straight line through that part of the log."""
        end = self[-1].position
        stretch = Curve(self[-max(2, sum(point.position >= since_share * end for point in self)) :])
        positions = [point.position for point in stretch]
        is_long_enough = end - positions[0] >= _MIN_SPAN_SHARE * end
        if positions[0] >= end or (not is_long_enough and len(stretch) < _FEWEST_FOR_NOISE):
            return "unknown"
        length = (1 - since_share) * end
        fall = -statistics.linear_regression(positions, stretch.values).slope * length
        standard_error = stretch.noise / (statistics.pstdev(positions) * math.sqrt(len(stretch))) * length
        if fall > max(min(_MIN_FALL, _MIN_FALL_SHARE * self[-1].value), 3 * standard_error):
            return "falling"
        return "flat" if is_long_enough else "unknown"


@dataclass(frozen=True)
class Curves:
    """What a log says about learning. Positions count `unit`s, and losses are in nats."""

    trainer: Trainer
    unit: Unit
    training: Curve
    validation: Curve
    # At most 1. They are held-out scores if there are any, and are left out if they date from the run's first half.
    logged_scores: Curve
    rates: Curve
    # Not finite where every step since the last record was skipped, which trainers do after an overflow.
    gradients: Curve
    # The names that the losses and the scores were read from.
    losses: list[Figure]
    score: Figure
    # The furthest step that is mentioned, or 0.
    last_step: int
    # The loss scales since the last finite training loss.
    last_scales: list[float]
    # Whether the log says that its budget is spent; None if it says nothing of that.
    is_finished: bool | None

    @property
    def main(self) -> Curve:
        """The training curve or, without one, the validation curve."""
        return self.training or self.validation

    @cached_property
    def scores(self) -> Curve:
        return Curve(Point(position, self.score.above_chance(value)) for position, value in self.logged_scores)

    @property
    def is_masked_lm(self) -> bool:
        return any(figure.is_masked_lm for figure in self.losses)

    @property
    def accuracy(self) -> float | None:
        return self.scores[-1].value if self.score.is_accuracy else None

    @property
    def is_old_enough(self) -> bool:
        if self.unit == "step":
            return self.main[-1].position >= (_STEPS_IF_FINISHED if self.is_finished else _STEPS)
        return len(self.main) >= (_TRAINING_RECORDS if self.training else _VALIDATION_RECORDS)

    @property
    def is_warming_up(self) -> bool:
        return len(self.rates) > 1 and self.rates[-1].value > self.rates[-2].value

    def place(self, point: Point) -> str:
        """Return where a point is, as `step 1,200`."""
        return f"{self.unit} {point.position:,.10g}"

    def step(self, point: Point) -> int | None:
        return int(point.position) if self.unit == "step" else None

    def describe_score(self, index: int = -1) -> str:
        value = self.logged_scores[index].value
        return f"accuracy {value:.0%}" if self.score.is_accuracy else f"{self.score.name} {value:.2f}"
