"""Fused, compiled and variable-length paths. Each is used only if it matches the plain one on this machine."""

import math
from functools import cache, partial

import torch
from torch import nn

from maskwright.config.schema import Settings
from maskwright.errors import first_line
from maskwright.telemetry.events import Finding
from maskwright.training.optimizer import Optimizer
from maskwright.training.step import TrainStep
from maskwright.training.task import Batch, RunContext

# FlexAttention skips blocks of 128 by 128, so shorter rows have little to skip.
_SHORTEST_ROW_WITH_GAPS = 512


def can_fuse(settings: Settings, context: RunContext) -> bool:
    if not settings.fast.fused_optimizer or context.device.kind == "xla":
        return False
    results = []
    try:
        for fused in (False, True):
            layer = nn.Linear(4, 4, bias=False, device=context.device.torch_device)
            nn.init.ones_(layer.weight).grad = torch.linspace(-1, 1, 16, device=context.device.torch_device).view(4, 4)
            Optimizer(layer, settings.optimizer.model_copy(update={"name": "adamw"}), fused).step(0.1)
            results.append(layer.weight)
        problem = None if torch.allclose(results[0], results[1], atol=1e-5) else "its step differs from the plain one"
    except RuntimeError as error:
        problem = first_line(error)
    return _passes(context, "fused_optimizer", problem)


def compile_model(train_step: TrainStep, batch: Batch) -> None:
    import torch._dynamo

    train_step.context.log.stage("compiling")
    # Each kind of block is compiled for each shape of batch. Under DDP the graphs stay as they are checked here.
    torch._dynamo.config.recompile_limit, torch._dynamo.config.optimize_ddp = 64, False
    model = train_step.model
    # The compiler draws other dropout masks. Without dropout, training mode saves compiling a second time.
    model.train(not (model.shape.dropout or model.shape.attention_dropout))
    expected = train_step.rehearse(batch, use_shortcuts=True)
    for setting in ["variable_length"] * _wants_variable_length(train_step) + ["compile"]:
        model.encoder.use_flex_attention = setting == "variable_length"
        model.encoder.compiler = cache(partial(torch.compile, dynamic=False))
        if _passes(train_step.context, setting, _difference(train_step, batch, expected)):
            break
    else:
        model.encoder.compiler = None
    model.train()


def _wants_variable_length(train_step: TrainStep) -> bool:
    settings = train_step.settings
    pays = train_step.context.device.kind == "cuda" and settings.longest_row >= _SHORTEST_ROW_WITH_GAPS
    wanted = pays if settings.fast.variable_length is None else settings.fast.variable_length
    return wanted and not settings.model.attention_dropout


def _difference(train_step: TrainStep, batch: Batch, expected: list[float]) -> str | None:
    tolerance = 1e-3 if train_step.context.device.precision == "fp32" else 5e-2
    try:
        pairs = zip(expected, train_step.rehearse(batch, use_shortcuts=True), strict=True)
    except RuntimeError as error:
        return first_line(error)
    same = all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)
    return None if same else "its results differ from the plain path's"


def _passes(context: RunContext, setting: str, problem: str | None) -> bool:
    if problem:
        message = f"fast.{setting} failed its check ({problem}), so the plain path is used."
        fix = f"Pass --set fast.{setting}=false to skip the attempt."
        context.log.emit(Finding("slow-path", "warning", message, fix, subject=setting))
    return not problem
