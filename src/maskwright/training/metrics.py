"""The run's clock and speed, and the events that report them."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from maskwright.runtime import host
from maskwright.runtime.context import RunContext
from maskwright.telemetry.events import Plan, Step, Usage
from maskwright.training import flops
from maskwright.training.parallelize import Execution
from maskwright.training.schedule import Schedule
from maskwright.training.state import ScheduleSegment
from maskwright.training.step import StepResult
from maskwright.training.task import Batch

_USAGE_SECONDS = 5.0
# The speed is the median of this many steps.
_SPEED_WINDOW = 50


class MetricsLogger:
    """Times the steps, and logs `plan`, `step` and `usage` events."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self._peak_flops = context.device.peak_rate * context.world.size
        self._seconds_per_token: deque[float] = deque(maxlen=_SPEED_WINDOW)
        self.plan: Plan | None = None
        self._planned_segment: ScheduleSegment | None = None
        self._lap_began = time.monotonic()
        self._step_began = time.monotonic()
        self._begin_usage_period()

    def start(self, began: float, seconds_per_token: float) -> None:
        """Run the clock from the monotonic time `began`, with a first estimate of the speed."""
        self._lap_began = began
        self._seconds_per_token.append(seconds_per_token)
        self._begin_usage_period()

    def lap(self) -> float:
        """Return the seconds since the last call."""
        began = self._lap_began
        self._lap_began = time.monotonic()
        return self._lap_began - began

    def seconds_per_token(self) -> float:
        """Return the recent median, since one step that also compiled something must not cut a time budget short."""
        return statistics.median_low(self._seconds_per_token)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Begin a step, and time the loading of its batch."""
        self._step_began = time.monotonic()
        yield
        self._waited += time.monotonic() - self._step_began

    def log_plan(self, schedule: Schedule, execution: Execution) -> None:
        """Log the plan for a new segment, and again whenever the speed has moved its end by a tenth."""
        state = schedule.state
        steps_left = schedule.steps_left()
        total_steps = state.step + steps_left
        if self.plan and self._planned_segment is state.segment:
            has_moved = abs(total_steps - self.plan.total_steps) >= 0.1 * self.plan.total_steps
            if not has_moved or state.step < self.plan.step + _SPEED_WINDOW:
                return
        phase = schedule.phase
        cost = schedule.step_cost
        self.plan = Plan(
            step=state.step,
            total_steps=total_steps,
            warmup_ends=schedule.warmup_ends(),
            lr=phase.lr * state.lr_scale,
            batch_size=phase.batch_size,
            seq_len=phase.seq_len,
            micro_batch=min(execution.micro_batch(phase.seq_len), phase.batch_size),
            passes=state.spent.epochs + steps_left * cost.epochs,
            tokens_per_second=cost.tokens / cost.time,
            seconds_left=steps_left * cost.time,
        )
        self._planned_segment = state.segment
        self.context.log.emit(self.plan)

    def log_step(self, result: StepResult, lr: float, schedule: Schedule, batch: Batch) -> None:
        """Log the step that has just been counted in the state, and every few seconds the use of resources."""
        state = schedule.state
        phase = schedule.phase
        seconds = max(time.monotonic() - self._step_began, 1e-9)
        self._seconds_per_token.append(seconds / (phase.batch_size * phase.seq_len))
        scored_tokens = len(batch.candidates["ids"]) if batch.candidates else None
        work = result.tokens * flops.per_token(schedule.settings, phase.seq_len, scored_tokens)
        self.context.log.step = state.step
        self.context.log.emit(
            Step(
                step=state.step,
                loss=result.loss,
                losses=result.losses,
                auxiliary_losses=result.auxiliary_losses,
                lr=lr,
                grad_norm=result.grad_norm,
                tokens=state.spent.tokens,
                tokens_per_second=round(result.tokens / seconds, 1),
                seconds_left=round(schedule.steps_left() * schedule.step_cost.time, 1),
                utilisation=round(work / seconds / self._peak_flops, 3),
            )
        )
        for rank, rank_seconds in enumerate(result.rank_seconds):
            self._rank_seconds[rank] += rank_seconds
        if time.monotonic() - self._usage_began >= _USAGE_SECONDS or state.step == 1:
            self._log_usage(state.step)

    def _log_usage(self, step: int) -> None:
        period = time.monotonic() - self._usage_began
        self.context.log.emit(
            Usage(
                step=step,
                seconds=period,
                memory=host.memory_used(),
                memory_limit=host.memory_limit(),
                device_memory=self.context.device.peak_memory(),
                waiting_share=self._waited / period,
                swapped_bytes=host.swapped_bytes(),
                rank_seconds=[round(seconds, 3) for seconds in self._rank_seconds],
            )
        )
        self._begin_usage_period()

    def _begin_usage_period(self) -> None:
        self._usage_began = time.monotonic()
        self._waited = 0.0
        self._rank_seconds = [0.0] * self.context.world.size
