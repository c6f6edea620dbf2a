"""What the steps measure, the run's clock and speed, and the events that report them."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from maskwright.config.schema import ResolvedPhase
from maskwright.runtime import host
from maskwright.runtime.context import RunContext
from maskwright.storage.train_state import ScheduleSegment
from maskwright.telemetry.events import Finding, Plan, Step, Usage
from maskwright.training.objective import Objective
from maskwright.training.parallelize import Execution
from maskwright.training.schedule import Schedule

_USAGE_SECONDS = 5.0
# The speed is the median of this many steps.
_SPEED_WINDOW = 50


class Readings(NamedTuple):
    """One rank's measurements of a step."""

    # Each objective's loss, summed over this rank's targets.
    loss_sums: list[float]
    # Of the gradient over all ranks, before clipping.
    grad_norm: float
    # Computing time before the last backward pass, in which the rank also waits for the others.
    seconds: float


# Returns a step's readings, and waits for the device if they are not there yet.
Fetch = Callable[[], Readings]


class StartedStep(NamedTuple):
    """What is known of a step that the device may still be working on."""

    fetch: Fetch
    step: int
    lr: float
    loss_scale: float
    # Of each objective. These and the tokens are counted over all ranks.
    targets: list[int]
    tokens: int
    total_tokens: int
    flops: float
    seconds_left: float
    is_last: bool


class StepResult(NamedTuple):
    """What a step measured, over all ranks. It is the same on each."""

    # The mean loss of each objective that had targets, and their weighted sum.
    losses: dict[str, float]
    loss: float
    auxiliary_losses: dict[str, float]
    grad_norm: float
    rank_seconds: list[float]
    # In fp16: the scaled gradients overflowed, which is routine.
    overflowed: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and (math.isfinite(self.grad_norm) or self.overflowed)


def combine(ranks: Sequence[Readings], started: StartedStep, objective: Objective) -> StepResult:
    weights = objective.loss_weights
    losses = {
        name: sum(rank.loss_sums[index] for rank in ranks) / targets
        for index, (name, targets) in enumerate(zip(weights, started.targets, strict=True))
        if targets
    }
    auxiliary = {name: losses.pop(name) for name in objective.auxiliary_losses if name in losses}
    grad_norm = ranks[0].grad_norm
    return StepResult(
        losses=losses,
        loss=sum(weights[name] * loss for name, loss in losses.items()),
        auxiliary_losses=auxiliary,
        grad_norm=grad_norm,
        rank_seconds=[rank.seconds for rank in ranks],
        overflowed=started.loss_scale > 1 and not math.isfinite(grad_norm),
    )


class MetricsLogger:
    """Times the steps, and logs `plan`, `step` and `usage` events."""

    def __init__(
        self, context: RunContext, began: float, seconds_per_token: float, execution: Execution, choices: list[str]
    ) -> None:
        """Run the clock from the monotonic time `began`, with a first estimate of the speed and `Plan.execution`."""
        self.context = context
        self._choices = choices
        self._peak_flops = context.device.peak_rate * context.replicas.size
        self._seconds_per_token = deque([seconds_per_token], maxlen=_SPEED_WINDOW)
        self.plan: Plan | None = None
        self._planned_segment: ScheduleSegment | None = None
        self._lap_began = self._step_began = began
        self._step_seconds = math.nan
        # The phase of the step that is being timed, if one is.
        self._timed_phase: ResolvedPhase | None = None
        self._micro_tokens = execution.micro_tokens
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
        began = time.monotonic()
        yield
        self._waited += time.monotonic() - began

    def begin_step(self, phase: ResolvedPhase) -> None:
        self._step_began = time.monotonic()
        self._timed_phase = phase

    def end_step(self) -> None:
        """Time the step that was begun, if any. Its time includes loading the next batch, and the ranks' exchange."""
        if phase := self._timed_phase:
            self._step_seconds = max(time.monotonic() - self._step_began, 1e-9)
            self._seconds_per_token.append(self._step_seconds / (phase.batch_size * phase.seq_len))
            self._timed_phase = None

    def log_smaller_micro_batch(self, execution: Execution, step: int) -> None:
        """Report that memory ran out, if the micro-batch has shrunk since the last call."""
        if self.plan and execution.micro_tokens < self._micro_tokens:
            rows = execution.micro_batch(self.plan.seq_len)
            message = f"Memory ran out in step {step}; redid it with {rows} rows at a time."
            fix = f"Nothing is lost. To start that way, pass --set micro_batch={rows}."
            self.context.log.emit(Finding("out-of-memory", "warning", message, fix, step))
        self._micro_tokens = execution.micro_tokens

    def log_plan(self, schedule: Schedule, execution: Execution) -> None:
        """Log the plan for a new segment, and again when its end has moved by a tenth, or its speed twofold."""
        state = schedule.state
        steps_left = schedule.steps_left()
        total_steps = state.step + steps_left
        phase = schedule.phase
        cost = schedule.step_cost
        if self.plan and self._planned_segment is state.segment:
            has_moved = abs(total_steps - self.plan.total_steps) >= 0.1 * self.plan.total_steps
            has_its_speed = 0.5 < cost.tokens / cost.time / self.plan.tokens_per_second < 2
            if (has_its_speed and not has_moved) or state.step < self.plan.step + _SPEED_WINDOW:
                return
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
            execution=self._choices,
        )
        self._planned_segment = state.segment
        self.context.log.emit(self.plan)

    def log_step(self, record: StartedStep, result: StepResult) -> None:
        """Log a step, at the speed that was timed last; and every few seconds the use of resources."""
        self.context.log.step = record.step
        # A peak that was measured while the machine was busy is too low.
        self._peak_flops = max(self._peak_flops, record.flops / self._step_seconds)
        self.context.log.emit(
            Step(
                step=record.step,
                loss=result.loss,
                losses=result.losses,
                auxiliary_losses=result.auxiliary_losses,
                lr=record.lr,
                grad_norm=result.grad_norm,
                tokens=record.total_tokens,
                tokens_per_second=round(record.tokens / self._step_seconds, 1),
                seconds_left=round(record.seconds_left, 1),
                utilisation=round(record.flops / self._step_seconds / self._peak_flops, 3),
            )
        )
        for rank, rank_seconds in enumerate(result.rank_seconds):
            self._rank_seconds[rank] += rank_seconds
        if time.monotonic() - self._usage_began >= _USAGE_SECONDS or record.step == 1:
            self._log_usage(record.step)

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
                lost_core_share=round(self._lost_core_share(period), 2),
                rank_seconds=[round(seconds, 3) for seconds in self._rank_seconds],
            )
        )
        self._begin_usage_period()

    def _lost_core_share(self, period: float) -> float:
        if self.context.device.kind != "cpu" or self.context.world.local_size > 1:
            return 0.0
        spare_cores = (host.spare_core_seconds() - self._spare_core_seconds) / period
        lost = 1 - spare_cores / torch.get_num_threads()
        return lost if lost > 0 else 0.0

    def _begin_usage_period(self) -> None:
        self._spare_core_seconds = host.spare_core_seconds()
        self._usage_began = time.monotonic()
        self._waited = 0.0
        self._rank_seconds = [0.0] * self.context.replicas.size
