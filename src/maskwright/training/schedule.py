"""The learning rate schedule. It runs on the share of the budget spent, in whatever unit that was given."""

import math
from dataclasses import dataclass

from maskwright.config.schema import ResolvedPhase, ResolvedSettings, Settings
from maskwright.storage.train_state import Progress, ScheduleSegment, TrainState


def budget_in_tokens(settings: Settings, per_epoch: float, per_second: float) -> float:
    unit, amount = settings.budget
    per_step = (settings.batch_size or 1) * settings.seq_len
    return amount * {"steps": per_step, "tokens": 1, "epochs": per_epoch, "time": per_second}[unit]


@dataclass(frozen=True)
class Schedule:
    """Computes the learning rate and the steps left from the training state, which it never changes."""

    settings: ResolvedSettings
    state: TrainState
    # What one step of the current phase is expected to spend.
    step_cost: Progress
    # Fine-tuning: the rows that a validation runs the model on.
    validation_rows: int | None = None

    @property
    def phase(self) -> ResolvedPhase:
        return self.settings.phase_list()[self.state.phase]

    @property
    def is_last_phase(self) -> bool:
        return self.state.phase + 1 >= len(self.settings.phases)

    def lr(self) -> float:
        """Return the learning rate of the next step."""
        shape = self.settings.schedule.shape
        warmup = self._segment.warmup
        if warmup is None:
            factor = min(1.0, self.progress(steps_ahead=1) / max(self.settings.schedule.warmup_share, 1e-9))
        else:
            factor = min(1.0, self.next_step_in_segment / max(1, warmup))
        if shape == "wsd":
            factor *= min(1.0, (1 - self.progress()) / self.settings.schedule.decay_share)
        elif shape == "polynomial":
            factor *= (1 - self.progress()) ** self.settings.schedule.power
        elif shape == "inverse-sqrt" and warmup is not None:
            factor *= min(1.0, math.sqrt(max(1, warmup) / self.next_step_in_segment))
        return float(self.phase.lr * self.state.lr_scale * factor)

    def progress(self, steps_ahead: int = 0) -> float:
        """Return the share of the current segment that is spent, now or some steps from now."""
        start = self._amount(self._segment.start)
        spent = self._amount(self.state.spent) + steps_ahead * self._amount(self.step_cost)
        return min(1.0, (spent - start) / max(self._phase_end() - start, 1e-9))

    def steps_left_in_phase(self) -> int:
        return self._steps_until(self._phase_end())

    def steps_left(self) -> int:
        return self._steps_until(self.settings.budget.amount)

    def new_segment(self) -> ScheduleSegment:
        """Return a segment that starts now and lasts to the end of the phase."""
        warmup = self.phase.warmup
        if self.state.finished and warmup is not None:  # a larger budget, perhaps only a little larger
            warmup = min(warmup, self.steps_left_in_phase() // 4)
        if warmup is None and self.settings.budget.unit != "time":
            warmup = math.ceil(self.settings.schedule.warmup_share * self.steps_left_in_phase())
        return ScheduleSegment(start=self.state.spent.model_copy(), warmup=warmup)

    @property
    def next_step_in_segment(self) -> int:
        return self.state.step + 1 - self._segment.start.steps

    def timed_warmup_is_ending(self) -> bool:
        """Say whether the next step completes a warm-up that is a share of a time budget."""
        return self._segment.warmup is None and self.progress(steps_ahead=1) >= self.settings.schedule.warmup_share

    def warmup_ends(self) -> int:
        """Return the step at which the warm-up ended, or is expected to."""
        if self._segment.warmup is not None:
            return self._segment.start.steps + self._segment.warmup
        share_left = (self.settings.schedule.warmup_share - self.progress()) / max(1 - self.progress(), 1e-9)
        return self.state.step + max(1, math.ceil(share_left * self.steps_left_in_phase()))

    def decay_begins(self) -> bool:
        """Say whether this is the last moment from which a larger budget could go on at the full learning rate."""
        schedule = self.settings.schedule
        if schedule.shape != "wsd" or self.state.decay_step is not None or not self.is_last_phase:
            return False
        return self.progress() > 1 - schedule.decay_share

    def eval_is_due(self) -> bool:
        """Say whether to validate now: often at first, when a verdict is wanted, and later about 20 times a run."""
        since_last = self.state.step - self.state.last_eval
        if self.settings.eval_every:
            return since_last >= self.settings.eval_every
        total_steps = self.state.step + self.steps_left()
        if self.validation_rows:
            # Each is a chance to be the best model. A row costs a third as much there, so they add a ninth at most.
            gap = max(10, min(total_steps // 10, 2000), 3 * self.validation_rows // self.phase.batch_size)
            return since_last >= gap and self.steps_left() >= gap // 2
        doubling_gap = max(self.state.last_eval, 100)
        gap = min(doubling_gap, max(300, total_steps // 20), 2000)
        end_is_near = self.steps_left() < gap // 5
        return since_last >= gap and not end_is_near

    @property
    def _segment(self) -> ScheduleSegment:
        assert self.state.segment
        return self.state.segment

    def _amount(self, progress: Progress) -> float:
        amount: float = getattr(progress, self.settings.budget.unit)
        return amount

    def _phase_end(self) -> float:
        unit, amount = self.settings.budget
        if self.is_last_phase:
            return amount
        shares = [phase.share for phase in self.settings.phases]
        end = amount * sum(shares[: self.state.phase + 1]) / sum(shares)
        return round(end) if unit == "steps" else end

    def _steps_until(self, end: float) -> int:
        steps = (end - self._amount(self.state.spent)) / self._amount(self.step_cost)
        if self.settings.budget.unit == "time":  # a step that would end late is not started, unless it is the first
            return max(math.floor(steps), 0 if self.state.step else 1)
        return max(0, math.ceil(steps - 1e-6))
