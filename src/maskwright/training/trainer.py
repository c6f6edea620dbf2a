"""The trainer: the training loop, for pretraining and fine-tuning alike."""

import math
from collections import deque
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from maskwright.errors import Stopped
from maskwright.health.divergence import LEAST_GAIN, LEAST_GAIN_ON_LABELS, Divergence
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import REFITTED, Checkpoint, TensorGroups
from maskwright.storage.train_state import Progress, TrainState
from maskwright.telemetry.events import Eval, Finding, Samples
from maskwright.telemetry.log import StageKind
from maskwright.training import best, preflight, recovery, sharding
from maskwright.training.checkpointer import Checkpointer
from maskwright.training.coupled_step import train_step_for
from maskwright.training.loader import DataLoader
from maskwright.training.metrics import MetricsLogger, Readings, StartedStep, StepResult, combine
from maskwright.training.objective import Batch, Objective
from maskwright.training.parallelize import Execution
from maskwright.training.schedule import Schedule
from maskwright.training.step import safest

# fp16: the loss scale halves at an overflow, and doubles after this many steps without one, as in Megatron-LM.
_LOSS_SCALE_WINDOW = 1000


class _RankStatus(NamedTuple):
    """All that a rank tells the others between two steps."""

    seconds_elapsed: float
    seconds_per_step: float
    save_is_due: bool
    stop_signal: str | None
    execution: Execution
    # Of the oldest step that is not yet logged, if its turn has come.
    readings: Readings | None
    # Of the next batch.
    shape: tuple[int, ...]
    targets: list[int]
    tokens: int


class Trainer:
    """Trains a model on an objective. It alone changes the training state, and every rank runs it in lockstep."""

    # From `prepare` on.
    metrics: MetricsLogger

    def __init__(
        self, model: Model, objective: Objective, checkpointer: Checkpointer, context: RunContext, sharded: bool
    ) -> None:
        self.model = model
        self.objective = objective
        self.settings = objective.settings
        self.context = context
        self.checkpointer = checkpointer
        self.state = TrainState()
        self.update = train_step_for(model, objective, context, sharded=sharded)
        self.loader = DataLoader(objective, context)
        self._started: deque[StartedStep] = deque()

    def prepare(self, checkpoint: Checkpoint | None, began: float) -> None:
        """Restore the checkpoint, if any, and tune the execution. The clock runs from the monotonic time `began`."""
        tensors = self._tensors()
        if checkpoint:
            self.checkpointer.restore(checkpoint, tensors)
            self.state = checkpoint.state.model_copy(deep=True)
        self.checkpointer.start(self.state.step, tensors)
        seconds_per_token, choices = preflight.tune_execution(self.update)
        self.metrics = MetricsLogger(self.context, began, seconds_per_token, self.update.execution, choices)

    def fit(self) -> None:
        """Train until the budget is spent and the last checkpoint is written. A signal saves, and raises `Stopped`."""
        self.context.log.stage("training", kind=StageKind.TRAINING)
        self.context.log.step = self.state.step
        with self.context.stop.deferred(), closing(self.checkpointer):
            while True:
                status, divergence = self._synchronise()
                schedule = self._schedule(status.seconds_per_step)
                if not divergence:
                    if not schedule.steps_left_in_phase() and not schedule.is_last_phase:
                        self.state.phase += 1
                        self.state.segment = None
                        continue
                    self._update_progress(schedule)
                    divergence = self._validate_and_save(schedule, status)
                if divergence:
                    self._started.clear()
                    self.state = recovery.roll_back(self.state, divergence, self.checkpointer, self._tensors())
                elif self.state.finished:
                    self._log_samples()
                    return
                elif status.stop_signal:
                    message = f"Stopped by {status.stop_signal}; step {self.state.step} is saved."
                    raise Stopped("stopped", message, "Repeat the command to resume.")
                else:
                    self.train_step(schedule, status.targets, status.tokens)

    def evaluate(self) -> Eval:
        """Score the model on the validation set, note whether it is the best so far, and log the result."""
        state = self.state
        self.context.log.beat("evaluating")
        micro_batch = self.update.execution.micro_batch(self.settings.seq_len)
        with torch.no_grad():
            result = self.objective.evaluate(self._whole_model(), self.context, micro_batch, state.step)
        if math.isfinite(result.loss):
            best.track(state, result, self.objective)
        self.model.train()
        self.context.log.emit(replace(result, best_step=state.best_step))
        return result

    def log_plan(self) -> None:
        """Log the steps that the budget is expected to buy, as `fit` does before its first one."""
        schedule = self._schedule(self._seconds_per_step())
        self.state.segment = self.state.segment or schedule.new_segment()
        self.metrics.log_plan(schedule, self.update.execution)

    def train_step(self, schedule: Schedule, targets: list[int], tokens: int) -> None:
        """Train on the next batch, which has so many targets and tokens over all ranks. It is logged later."""
        state = self.state
        self.metrics.log_plan(schedule, self.update.execution)
        self.metrics.begin_step(schedule.phase)
        batch = self._next_batch()
        if schedule.is_last_phase and 1 - schedule.progress() <= self.settings.fast.exact_share:
            batch = replace(batch, candidates={})
        if state.segment and schedule.timed_warmup_is_ending():
            state.segment.warmup = schedule.next_step_in_segment
        lr = schedule.lr()
        loss_scale = state.loss_scale if self.context.device.precision == "fp16" else 1.0

        fetch = self.update(batch, targets, state.step + 1, lr, loss_scale)

        state.rows += schedule.phase.batch_size
        state.spent.steps += 1
        state.spent.tokens += tokens
        state.spent.epochs += schedule.step_cost.epochs
        scored_tokens = len(batch.candidates["ids"]) if batch.candidates else None
        started = StartedStep(
            fetch=fetch,
            step=state.step,
            lr=lr,
            loss_scale=loss_scale,
            targets=targets,
            tokens=tokens,
            total_tokens=state.spent.tokens,
            flops=tokens * self.objective.flops_per_token(schedule.phase.seq_len, scored_tokens),
            seconds_left=schedule.steps_left() * schedule.step_cost.time,
            is_last=not schedule.steps_left(),
        )
        self._started.append(started)

    def _next_batch(self) -> Batch:
        self.context.log.beat("reading the corpus")
        with self.metrics.waiting_for_data():
            return self.loader.batch_at(self.state.rows, self.settings.phase_list()[self.state.phase])

    def _synchronise(self) -> tuple[_RankStatus, Divergence | None]:
        """Make the ranks' one exchange between two steps, and log the step whose readings it brings.

        Returns rank 0's status, with any rank's signal and all their counts; and the evidence if the run has diverged.
        """
        world = self.context.world
        self.checkpointer.collect()
        batch = self._next_batch()
        is_due = len(self._started) > self.update.steps_ahead
        readings = self._started[0].fetch() if is_due else None
        own = _RankStatus(
            seconds_elapsed=self.metrics.lap(),
            seconds_per_step=self._seconds_per_step(),
            save_is_due=self.checkpointer.is_due(self.state.step),
            stop_signal=self.context.stop.signal,
            execution=self.update.execution,
            readings=readings,
            shape=tuple(batch.rows["ids"].shape),
            targets=batch.targets,
            tokens=batch.tokens,
        )
        everyone = world.all_gather_object(own)
        self.metrics.end_step()
        self.state.spent.time += everyone[0].seconds_elapsed
        self.update.set_execution(safest([status.execution for status in everyone], world.rank))
        self.metrics.log_smaller_micro_batch(self.update.execution, self.state.step)
        self.update.expect([status.shape for status in everyone])
        replicas = everyone[: self.context.replicas.size]
        agreed = everyone[0]._replace(
            stop_signal=next((status.stop_signal for status in everyone if status.stop_signal), None),
            targets=[sum(counts) for counts in zip(*(status.targets for status in replicas), strict=True)],
            tokens=sum(status.tokens for status in replicas),
        )
        all_readings = [status.readings for status in replicas if status.readings]
        return agreed, self._finish_step(all_readings) if is_due else None

    def _finish_step(self, readings: list[Readings]) -> Divergence | None:
        """Log the oldest started step. Returns the evidence if the run has diverged."""
        started = self._started.popleft()
        result = combine(readings, started, self.objective)
        if self.context.device.precision == "fp16" and result.is_finite:
            self._update_loss_scale(result.overflowed)
        self.metrics.log_step(started, result)
        return self._check_for_divergence(result, started.step, started.is_last)

    def _finish_all_steps(self) -> Divergence | None:
        while self._started:
            if divergence := self._finish_step(self.context.replicas.all_gather_object(self._started[0].fetch())):
                return divergence
        return None

    def _update_progress(self, schedule: Schedule) -> None:
        """Begin a segment of the schedule if none is under way, and note whether the run is finished."""
        state = self.state
        state.segment = state.segment or schedule.new_segment()
        out_of_patience = bool(self.settings.patience and state.evals_since_best >= self.settings.patience)
        state.finished = out_of_patience or not schedule.steps_left_in_phase()

    def _validate_and_save(self, schedule: Schedule, status: _RankStatus) -> Divergence | None:
        """Validate and save a checkpoint, each if it is due. Returns the evidence if the run has diverged."""
        state = self.state
        decay_begins = schedule.decay_begins() and not state.finished
        must_save = state.finished or decay_begins or bool(status.stop_signal) or not self.checkpointer.has_saved
        wants_validation = state.finished or (schedule.eval_is_due() and not status.stop_signal)
        if (wants_validation or must_save or status.save_is_due) and (divergence := self._finish_all_steps()):
            return divergence
        if wants_validation and state.step > state.last_eval:
            if state.finished:
                self._close()
            loss = self.evaluate().loss
            recovery.compare_replicas(self.model, state.step, self.context.world)
            if not math.isfinite(loss):
                return Divergence("non-finite", f"The validation loss was not finite at step {state.step}.")
            must_save = must_save or state.best_step == state.step
        if decay_begins:
            state.decay_step = state.step
        if must_save or status.save_is_due:
            self.context.log.beat("saving a checkpoint")
            if not recovery.all_finite(self._tensors(), self.context.world):
                return Divergence("non-finite", f"The weights were not finite after step {state.step}.")
            recovery.compare_replicas(self.model, state.step, self.context.world)
            self.checkpointer.save(state, self._tensors_to_save(), essential=must_save)
        return None

    @torch.no_grad()
    def _close(self) -> None:
        if self.objective.sizes:
            live = self.model.state_dict()
            weights = self.objective.closing_weights(self._whole_model(), self.context, self.state.spent.epochs)
            for name, weight in weights.items():
                sharding.local(live[name]).copy_(sharding.own_rows(weight, live[name]))

    def _check_for_divergence(self, result: StepResult, step: int, is_last: bool) -> Divergence | None:
        loss = result.loss if result.is_finite else math.nan
        least_gain = LEAST_GAIN_ON_LABELS if self.objective.has_noisy_loss else LEAST_GAIN
        # A few hard batches of labels at the end prove nothing, and validation passes over a model that has exploded.
        cannot_wait = is_last and not (self.objective.has_noisy_loss and self.settings.keep_best)
        divergence = self.state.detector.observe(step, loss, self.objective.chance_loss, cannot_wait, least_gain)
        if not divergence and not result.is_finite:
            message = f"Step {step} had a non-finite loss or gradient, and was skipped."
            fix = "Nothing to do unless it recurs."
            self.context.log.emit(Finding("non-finite", "info", message, fix, step, "skipped"))
        return divergence

    def _update_loss_scale(self, overflowed: bool) -> None:
        state = self.state
        state.steps_at_scale += 1
        if overflowed or state.steps_at_scale >= _LOSS_SCALE_WINDOW:
            state.loss_scale *= 0.5 if overflowed else 2.0
            state.steps_at_scale = 0

    def _schedule(self, seconds_per_step: float) -> Schedule:
        state = self.state
        phase = self.settings.phase_list()[state.phase]
        sizes = self.objective.sizes
        tokens_per_step = round(phase.batch_size * (sizes.tokens_per_row if sizes else phase.seq_len))
        if state.segment and state.step > state.segment.start.steps:  # padding makes it fewer
            start = state.segment.start
            tokens_per_step = (state.spent.tokens - start.tokens) // (state.step - start.steps)
        epochs_per_step = phase.batch_size / self.objective.rows_per_epoch(phase.seq_len)
        step_cost = Progress(steps=1, tokens=tokens_per_step, epochs=epochs_per_step, time=seconds_per_step)
        return Schedule(self.settings, state, step_cost, sizes.validation_rows if sizes else None)

    def _seconds_per_step(self) -> float:
        phase = self.settings.phase_list()[self.state.phase]
        return phase.batch_size * phase.seq_len * self.metrics.seconds_per_token()

    def _tensors(self) -> TensorGroups:
        return {"model": self.model.state_dict(), "optimizer": self.update.optimizers.named_state()}

    def _tensors_to_save(self) -> TensorGroups:
        """Return the live tensors, with the objective's refitted head if this checkpoint may be the one exported."""
        state = self.state
        tensors = self._tensors()
        may_be_exported = state.finished if state.best_step is None else state.best_step == state.step
        if not (may_be_exported and self.objective.refits_head):
            return tensors
        head = self.objective.refitted_head(self._whole_model(), self.context)
        self.model.train()
        return {**tensors, "model": {**tensors["model"], **{f"{REFITTED}.{name}": head[name] for name in head}}}

    @torch.no_grad()
    def _log_samples(self) -> None:
        model = self._whole_model()
        if self.context.replicas.is_main:
            self.context.log.emit(Samples(self.state.step, self.objective.samples(model, self.context)))

    @torch.no_grad()
    def _whole_model(self) -> Model:
        """Return the model for inference. A sharded one is copied, so that the ranks need not run it in step."""
        if not self.update.execution.sharded_on:
            return self.model.eval()
        self.model.zero_grad()
        with self.context.device.torch_device:
            copy = self.objective.build_model()
        self.context.world.barrier()
        with self.context.world.collective():
            for weight, shard in zip(copy.state_dict().values(), self.model.state_dict().values(), strict=True):
                weight.copy_(sharding.whole(shard))
        return copy.eval()
