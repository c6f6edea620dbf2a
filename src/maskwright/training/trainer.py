"""The training loop, for pretraining and fine-tuning alike. Every rank runs it and takes the same turns."""

import math

import torch

from maskwright.errors import Stopped
from maskwright.telemetry.events import Eval, Finding
from maskwright.training.checkpointer import Checkpointer
from maskwright.training.divergence import Divergence
from maskwright.training.loader import DataLoader
from maskwright.training.metrics import Meter
from maskwright.training.schedule import Schedule, eval_is_due
from maskwright.training.state import Progress, State
from maskwright.training.step import TrainStep

# The last part of training uses the exact loss, so that the model is fitted to what it will be scored on.
EXACT_FROM = 0.93


def train(state: State, train_step: TrainStep, checkpointer: Checkpointer, meter: Meter) -> State:
    """Returns once the budget is spent and the last checkpoint is written."""
    settings, task, world, log = train_step.settings, train_step.task, train_step.context.world, train_step.context.log
    batches = DataLoader(task, train_step.context)
    while True:
        checkpointer.collect()
        # Clocks and signals differ between ranks, so rank 0's clock and anyone's signal are agreed on here.
        table = timetable(state, train_step, meter)
        views = world.all_gather_object((meter.lap(), table.cost.time, checkpointer.is_due(state), log.stop_signal))
        seconds, table.cost.time, save_is_due, _ = views[0]
        stop_signal = next((view[3] for view in views if view[3]), None)
        state.spent.time += seconds

        out_of_patience = bool(settings.patience and state.evals_since_best >= settings.patience)
        if not table.steps_left() and not table.is_last_phase:
            state.phase, state.leg = state.phase + 1, None
            continue
        if state.leg is None:
            state.leg = table.new_leg()
        state.finished = out_of_patience or not table.steps_left()

        divergence = None
        must_save = state.finished or bool(stop_signal) or not checkpointer.has_saved
        is_due = eval_is_due(settings, state, state.step + table.steps_left(in_run=True))
        if state.step > state.last_eval and (state.finished or (is_due and not stop_signal)):
            divergence = _track_best(state, evaluate(train_step, state.step), settings.keep_best)
            checkpointer.compare_replicas(state)
            must_save |= state.best_step == state.step
        if table.decay_begins() and not state.finished:
            state.decay_step, must_save = state.step, True
        if not divergence and (must_save or save_is_due):
            divergence = checkpointer.save(state, essential=must_save)
        if divergence:
            state = checkpointer.roll_back(state, divergence)
            continue
        if state.finished:
            return state
        if stop_signal:
            raise Stopped(
                "stopped", f"Stopped by {stop_signal}; step {state.step} is saved.", "Repeat the command to resume."
            )

        meter.announce(table, train_step.micro_batch(table.phase.seq_len))
        with meter.waiting_for_data():
            log.beat("reading the corpus")
            batch = batches.at(state.rows, table.phase)
        lr = table.next_lr()
        use_shortcuts = table.progress() < EXACT_FROM or not table.is_last_phase
        outcome = train_step(batch, lr, state, use_shortcuts)
        state.rows += table.phase.batch_size
        state.spent.steps += 1
        state.spent.tokens += outcome.tokens
        state.spent.epochs += table.cost.epochs
        meter.record(state, outcome, lr, table, batch.scored_pieces if use_shortcuts else None)

        loss = outcome.loss if outcome.is_finite else math.nan
        divergence = state.watch.observe(state.step, loss, task.chance_loss, is_last=not table.steps_left(in_run=True))
        if divergence:
            state = checkpointer.roll_back(state, divergence)
        elif not outcome.is_finite:
            message = f"Step {state.step} had a non-finite loss or gradient, and was skipped."
            log.emit(Finding("non-finite", "info", message, "Nothing to do unless it recurs.", state.step, "skipped"))


def timetable(state: State, train_step: TrainStep, meter: Meter) -> Schedule:
    phase = train_step.settings.phase_list()[state.phase]
    slots = phase.batch_size * phase.seq_len
    steps = state.step - state.leg.start.steps if state.leg else 0
    tokens = (state.spent.tokens - state.leg.start.tokens) // steps if state.leg and steps else slots
    epochs = phase.batch_size / train_step.task.rows_per_epoch(phase.seq_len)
    cost = Progress(steps=1, tokens=tokens, epochs=epochs, time=meter.seconds_per_step(slots))
    return Schedule(train_step.settings, state, phase, cost)


def evaluate(train_step: TrainStep, step: int) -> Eval:
    context, micro_batch = train_step.context, train_step.micro_batch(train_step.settings.seq_len)
    context.log.beat("evaluating")
    with torch.no_grad():
        result = train_step.task.evaluate(train_step.model.eval(), context, micro_batch, step)
    train_step.model.train()
    context.log.emit(result)
    return result


def _track_best(state: State, result: Eval, keep_best: bool) -> Divergence | None:
    if not math.isfinite(result.loss):
        return Divergence("non-finite", f"The held-out loss was not finite at step {state.step}.")
    state.last_eval, state.evals_since_best = state.step, state.evals_since_best + 1
    if state.best_loss is None or result.loss < state.best_loss:
        state.best_loss, state.evals_since_best = result.loss, 0
        state.best_step = state.step if keep_best else None
    return None
