"""Budgets and learning rates. A schedule runs on the share of the budget spent, in whatever unit that was given."""

import math
from dataclasses import dataclass

from maskwright import units
from maskwright.config.schema import BUDGET, FilledPhase, Settings
from maskwright.training.state import Progress, ScheduleSegment, State


def budget(settings: Settings) -> tuple[str, float]:
    unit = next(unit for unit in BUDGET if getattr(settings, unit))
    return unit, units.parse_duration(settings.time) if settings.time else getattr(settings, unit)


@dataclass(frozen=True)
class Schedule:
    """Answers for the current phase. `cost` is what one of its steps is expected to spend."""

    settings: Settings
    state: State
    phase: FilledPhase
    cost: Progress

    @property
    def unit(self) -> str:
        return budget(self.settings)[0]

    def steps_left(self, *, in_run: bool = False) -> int:
        steps = (self._end(in_run) - getattr(self.state.spent, self.unit)) / getattr(self.cost, self.unit)
        if self.unit == "time":  # a step that would end late is not started, unless it is the only one
            return max(math.floor(steps), 0 if self.state.step else 1)
        return max(0, math.ceil(steps - 1e-6))

    def new_leg(self) -> ScheduleSegment:
        warmup = self.phase.warmup
        if self.state.finished and warmup is not None:
            warmup = min(warmup, self.steps_left() // 4)
        if warmup is None and self.unit != "time":
            warmup = math.ceil(self.settings.schedule.warmup_share * self.steps_left())
        return ScheduleSegment(start=self.state.spent.model_copy(), warmup=warmup)

    def progress(self, steps_ahead: int = 0) -> float:
        start: float = getattr(self._leg.start, self.unit)
        spent: float = getattr(self.state.spent, self.unit) + steps_ahead * getattr(self.cost, self.unit)
        return min(1.0, (spent - start) / max(self._end() - start, 1e-9))

    def warmup_ends(self) -> int:
        if self._leg.warmup is not None:
            return self._leg.start.steps + self._leg.warmup
        share_left = (self.settings.schedule.warmup_share - self.progress()) / max(1 - self.progress(), 1e-9)
        return self.state.step + max(1, math.ceil(share_left * self.steps_left()))

    def next_lr(self) -> float:
        schedule, leg = self.settings.schedule, self._leg
        step = self.state.step + 1 - leg.start.steps
        if leg.warmup is None and self.progress(1) >= schedule.warmup_share:
            leg.warmup = step
        warmed = self.progress(1) / schedule.warmup_share if leg.warmup is None else step / max(1, leg.warmup)
        factor = min(1.0, warmed)
        if schedule.shape == "wsd":
            factor *= min(1.0, (1 - self.progress()) / schedule.decay_share)
        elif schedule.shape == "polynomial":
            factor *= (1 - self.progress()) ** schedule.power
        elif schedule.shape == "inverse-sqrt" and leg.warmup is not None:
            factor *= min(1.0, math.sqrt(max(1, leg.warmup) / step))
        return float(self.phase.lr * self.state.lr_scale * factor)

    def decay_begins(self) -> bool:
        """Whether this is the last moment from which a larger budget could go on at the full rate."""
        schedule = self.settings.schedule
        if schedule.shape != "wsd" or self.state.decay_step is not None or not self.is_last_phase:
            return False
        return self.progress() > 1 - schedule.decay_share

    @property
    def is_last_phase(self) -> bool:
        return self.state.phase + 1 >= len(self.settings.phases)

    @property
    def _leg(self) -> ScheduleSegment:
        assert self.state.leg
        return self.state.leg

    def _end(self, of_run: bool = False) -> float:
        unit, amount = budget(self.settings)
        shares = [phase.share for phase in self.settings.phases]
        if of_run or self.is_last_phase:
            return amount
        end = amount * sum(shares[: self.state.phase + 1]) / sum(shares)
        return round(end) if unit == "steps" else end


def eval_is_due(settings: Settings, state: State, total_steps: int) -> bool:
    """Often at first, when a verdict is wanted, and later about 20 times a run."""
    gap = settings.eval_every or min(max(state.last_eval, 100), max(300, total_steps // 20), 2000)
    last_is_near = not settings.eval_every and total_steps - state.step < gap // 5
    return state.step - state.last_eval >= gap and not last_is_near
