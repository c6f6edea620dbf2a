"""The one check that every executor passes before it is used: that it gives what the one before it does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from maskwright.errors import first_line
from maskwright.training.attention_check import attention_problem
from maskwright.training.objective import Batch
from maskwright.training.parallelize import Execution
from maskwright.training.step import TrainStep

# Guesses. The learning rate moves the weights well beyond their rounding. The tolerance for that movement allows for
# kernels that sum in another order each time, whose noise Adam magnifies where a gradient is nearly zero.
_LR = 1e-3
_MOVEMENT_TOLERANCE = 0.2


def switch_if_same(train_step: TrainStep, execution: Execution, batches: Sequence[Batch]) -> str | None:
    """Switch to this execution; or keep the present one, and say how the two differ on these batches.

    A graph includes the optimizer's step, so its check trains the model, and is for one that is then thrown away.
    """
    present = train_step.execution
    model = train_step.model
    # Threads and the compiler draw other dropout masks. Without any, training mode saves compiling a second time.
    has_dropout = any(isinstance(part, torch.nn.Dropout) and part.p for part in model.modules())
    model.train(execution.graphed or not (has_dropout or model.config.attention_dropout))
    measure = _from_here(train_step, batches) if execution.graphed else partial(_trials, train_step, batches)
    expected = measure()
    train_step.set_execution(execution)
    problem = _problem_in(train_step, partial(_attention_problem, train_step, batches[0]))
    problem = problem or _problem_in(train_step, lambda: _difference(measure(), expected, train_step))
    if not model.training:
        model.train()
        if execution.compile:  # again, for dropout. It may fail too, and must not be timed as a step
            problem = problem or _problem_in(train_step, partial(_run, train_step, batches[0]))
    if problem:
        train_step.set_execution(replace(present, micro_tokens=train_step.execution.micro_tokens))
    return problem


def _trials(train_step: TrainStep, batches: Sequence[Batch]) -> list[Tensor]:
    return [torch.cat([train_step.trial(batch) for batch in batches])]


def _from_here(train_step: TrainStep, batches: Sequence[Batch]) -> Callable[[], list[Tensor]]:
    """Return a function that trains from the present state, and gives its readings and how the weights have moved."""
    live = [*(weight.detach() for weight in train_step.weights), *train_step.optimizers.named_state().values()]
    saved = [tensor.clone() for tensor in live]

    def train() -> list[Tensor]:
        torch._foreach_copy_(live, saved)
        steps = [train_step(batch, batch.targets, step, _LR, 1.0) for step, batch in enumerate(batches, 1)]
        readings = [value for fetch in steps for value in (*fetch().loss_sums, fetch().grad_norm)]
        moved = [(weight.detach() - start).flatten() for weight, start in zip(train_step.weights, saved, strict=False)]
        return [torch.tensor(readings), torch.cat(moved).cpu()]

    return train


def _difference(actual: list[Tensor], expected: list[Tensor], train_step: TrainStep) -> str | None:
    is_exact = train_step.context.device.precision == "fp32" and not train_step.execution.graphed
    if not torch.allclose(actual[0], expected[0], rtol=1e-3 if is_exact else 5e-2, atol=1e-6, equal_nan=True):
        return "its losses or its gradient differ from the plain path's"
    for moved, expected_move in zip(actual[1:], expected[1:], strict=True):
        if not (moved - expected_move).norm() <= _MOVEMENT_TOLERANCE * expected_move.norm():
            return "it moves the weights otherwise than the plain path"
    return None


def _attention_problem(train_step: TrainStep, batch: Batch) -> str | None:
    if not train_step.execution.compile or train_step.execution.graphed:  # a graph replays what was checked before
        return None
    try:
        return attention_problem(train_step.model.config, train_step.execution, batch.rows, train_step.context)
    except RuntimeError as error:
        return first_line(error)


def _run(train_step: TrainStep, batch: Batch) -> None:
    train_step.trial(batch)


def _problem_in(train_step: TrainStep, check: Callable[[], str | None]) -> str | None:
    """Return what the check finds, or raises. Sharded ranks must take the same passes, so they share their problems."""
    if train_step.execution.sharded_on:  # on an error, the others are in the middle of a pass
        return next(filter(None, train_step.context.world.all_gather_object(check())), None)
    try:
        return check()
    except RuntimeError as error:
        return first_line(error)
