"""Compares the compiled and variable-length paths with the plain ones, and falls back where they differ."""

import math
from dataclasses import replace

from maskwright.errors import first_line
from maskwright.runtime.context import RunContext
from maskwright.telemetry.events import Finding
from maskwright.training.attention_check import attention_problem
from maskwright.training.objective import Batch, Objective
from maskwright.training.step import TrainStep

# FlexAttention skips blocks of 128 by 128, so shorter rows have little to skip.
_SHORTEST_ROW_WITH_GAPS = 512


def can_capture(objective: Objective, context: RunContext) -> bool:
    """Say whether the update is wanted as a graph, and has what that needs."""
    if not objective.settings.fast.cuda_graph:
        return False
    obstacles = {
        f"it is not for {context.device.kind}": context.device.kind not in ("cuda", "cpu"),
        "it takes one process": context.world.size > 1,
        "fp16's loss scale needs each step's result at once": context.device.precision == "fp16",
    }
    problem = objective.obstacle("cuda_graph") or next((reason for reason, holds in obstacles.items() if holds), None)
    if problem:
        report_fallback(context, "cuda_graph", problem)
    return not problem


def compile_if_correct(train_step: TrainStep, batch: Batch) -> None:
    """Switch to the fastest compiled path that attends rightly, and matches the plain path on this batch."""
    train_step.context.stage("compiling")
    model = train_step.model
    # The compiler draws other dropout masks. Without dropout, training mode saves compiling a second time.
    model.train(not (model.config.dropout or model.config.attention_dropout))
    expected = train_step.trial(batch)
    paths = ["variable_length", "compile"] if _wants_variable_length(train_step) else ["compile"]
    for path in paths:
        train_step.set_execution(replace(train_step.execution, compile=True, flex_attention=path == "variable_length"))
        problem = _difference(train_step, batch, expected)
        if not problem:
            break
        report_fallback(train_step.context, path, problem)
        train_step.set_execution(replace(train_step.execution, compile=False, flex_attention=False))
    model.train()


def _wants_variable_length(train_step: TrainStep) -> bool:
    settings = train_step.settings
    wanted = settings.fast.variable_length
    if wanted is None:
        wanted = train_step.context.device.kind == "cuda" and settings.longest_row >= _SHORTEST_ROW_WITH_GAPS
    return wanted and not settings.model.attention_dropout  # FlexAttention has none


def _difference(train_step: TrainStep, batch: Batch, expected: list[float]) -> str | None:
    tolerance = 1e-3 if train_step.context.device.precision == "fp32" else 5e-2
    try:
        problem = attention_problem(train_step.model.config, train_step.execution, batch.rows, train_step.context)
    except RuntimeError as error:
        problem = first_line(error)
    if problem := _agreed(problem, train_step):
        return problem
    try:
        actual = train_step.trial(batch)
    except RuntimeError as error:
        if train_step.execution.sharded_on:  # the others are in the middle of that pass
            raise
        return first_line(error)
    same = all(math.isclose(ours, plain, rel_tol=tolerance) for ours, plain in zip(actual, expected, strict=True))
    return _agreed(None if same else "its results differ from the plain path's", train_step)


def _agreed(problem: str | None, train_step: TrainStep) -> str | None:
    """Return any rank's problem if the model is sharded, since they must then take the same passes."""
    if not train_step.execution.sharded_on:
        return problem
    return next(filter(None, train_step.context.world.all_gather_object(problem)), None)


def report_fallback(context: RunContext, setting: str, problem: str) -> None:
    message = f"fast.{setting} failed its check ({problem}), so the plain path is used."
    fix = f"Pass --set fast.{setting}=false to skip the attempt."
    context.log.emit(Finding("slow-path", "warning", message, fix, subject=setting))
