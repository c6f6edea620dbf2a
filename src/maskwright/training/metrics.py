"""The run's clock and pace, and the events that report them."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from maskwright.runtime import host
from maskwright.telemetry.events import Plan, Step, Usage
from maskwright.training import flops
from maskwright.training.schedule import Schedule
from maskwright.training.state import State
from maskwright.training.step import StepResult
from maskwright.training.task import RunContext

_USAGE_SECONDS = 5.0
_PACE_STEPS = 50


class Meter:
    def __init__(self, context: RunContext, began: float, seconds_per_token: float) -> None:
        """`began` is when this stretch's work started; `seconds_per_token` is the preflight's estimate."""
        self.context = context
        self._peak_rate = context.device.peak_rate * context.world.size
        self._read_at = began
        self._step_ended = self._usage_at = time.monotonic()
        self._recent: deque[float] = deque([seconds_per_token], maxlen=_PACE_STEPS)
        self._waited, self._rank_seconds = 0.0, [0.0] * context.world.size
        self._announced: tuple[object, int, int] | None = None

    def lap(self) -> float:
        """Seconds since the last lap."""
        before, self._read_at = self._read_at, time.monotonic()
        return self._read_at - before

    def seconds_per_step(self, tokens: int) -> float:
        """A median, since one step that also compiled something must not cut a time budget short."""
        return tokens * statistics.median_low(self._recent)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        self._step_ended = time.monotonic()
        yield
        self._waited += time.monotonic() - self._step_ended

    def announce(self, table: Schedule, micro_batch: int) -> None:
        """Emit the plan for a new leg, and again whenever the pace has moved its end by a tenth."""
        state, left = table.state, table.steps_left(in_run=True)
        total = state.step + left
        if self._announced and self._announced[0] is state.leg:
            _, old_total, at_step = self._announced
            if abs(total - old_total) < 0.1 * old_total or state.step < at_step + _PACE_STEPS:
                return
        self._announced = (state.leg, total, state.step)
        self.context.log.emit(plan(table, micro_batch))

    def record(self, state: State, outcome: StepResult, lr: float, table: Schedule, scored_pieces: int | None) -> None:
        now = time.monotonic()
        seconds = max(now - self._step_ended, 1e-9)
        self._recent.append(seconds / (table.phase.batch_size * table.phase.seq_len))
        work = outcome.tokens * flops.per_token(table.settings, table.phase.seq_len, scored_pieces)
        log = self.context.log
        log.step = state.step
        log.emit(
            Step(
                step=state.step,
                loss=outcome.loss,
                losses=outcome.losses,
                lr=lr,
                grad_norm=outcome.grad_norm,
                tokens=state.spent.tokens,
                tokens_per_second=round(outcome.tokens / seconds, 1),
                seconds_left=round(table.steps_left(in_run=True) * table.cost.time, 1),
                utilisation=round(work / seconds / self._peak_rate, 3),
            )
        )
        self._rank_seconds = [sum(pair) for pair in zip(self._rank_seconds, outcome.rank_seconds, strict=True)]
        if (period := now - self._usage_at) >= _USAGE_SECONDS or state.step == 1:
            log.emit(
                Usage(
                    step=state.step,
                    seconds=period,
                    memory=host.memory_used(),
                    memory_limit=host.memory_limit(),
                    device_memory=self.context.device.peak_memory(),
                    waiting_share=self._waited / period,
                    swapped_bytes=host.swapped_bytes(),
                    rank_seconds=[round(seconds, 3) for seconds in self._rank_seconds],
                )
            )
            self._usage_at, self._waited, self._rank_seconds = now, 0.0, [0.0] * self.context.world.size


def plan(table: Schedule, micro_batch: int) -> Plan:
    state, phase, left = table.state, table.phase, table.steps_left(in_run=True)
    return Plan(
        step=state.step,
        total_steps=state.step + left,
        warmup_ends=table.warmup_ends(),
        lr=phase.lr * state.lr_scale,
        batch_size=phase.batch_size,
        seq_len=phase.seq_len,
        micro_batch=min(micro_batch, phase.batch_size),
        passes=state.spent.epochs + left * table.cost.epochs,
        tokens_per_second=table.cost.tokens / table.cost.time,
        seconds_left=left * table.cost.time,
    )
