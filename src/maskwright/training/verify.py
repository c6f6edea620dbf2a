"""Compares the compiled and variable-length paths with the plain ones, and falls back where they differ.

A real model's loss hardly moves under a wrong mask, least of all at its initial weights. So attention is checked on a
small encoder with random weights: its hidden states, and exactly which positions a change at one position reaches.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.errors import first_line
from maskwright.model.encoder import Encoder
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Finding
from maskwright.training.objective import Batch, Objective
from maskwright.training.parallelize import Execution, parallelize
from maskwright.training.step import TrainStep

# FlexAttention skips blocks of 128 by 128, so shorter rows have little to skip.
_SHORTEST_ROW_WITH_GAPS = 512
_VOCAB_SIZE = 64


def obstacle_to_graph(objective: Objective, context: RunContext) -> str | None:
    """Say why the update cannot be captured as a graph."""
    obstacles = {
        f"it is not for {context.device.kind}": context.device.kind not in ("cuda", "cpu"),
        "it takes one process": context.world.size > 1,
        "fp16's loss scale needs each step's result at once": context.device.precision == "fp16",
    }
    return objective.obstacle("cuda_graph") or next((reason for reason, holds in obstacles.items() if holds), None)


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


def attention_problem(config: ModelConfig, execution: Execution, rows: Tensors, context: RunContext) -> str | None:
    """Say what is wrong with this execution's attention, on rows shaped like these; None if nothing is."""
    device = context.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = _random_encoder(config).to(device.torch_device)
        inputs = device.to_device(_probe_rows(rows))
        states = torch.randn(*rows["ids"].shape, config.width).to(device.torch_device)
    # With gradients, training can reuse the graphs, unless it has dropout. On a CPU, FlexAttention allows none.
    encoder.requires_grad_(device.kind != "cpu")
    states.requires_grad_(device.kind != "cpu")

    with device.autocast():
        with torch.no_grad():
            expected = encoder(inputs)
        parallelize(encoder, replace(execution, sharded_on=None), context.world)
        errors = (encoder(inputs).detach() - expected).norm(dim=-1) / expected.norm(dim=-1)
        if not errors.max() < (1e-3 if device.precision == "fp32" else 0.1):
            return "its hidden states differ from the plain path's"
        for layer in range(len(encoder.block_order)):
            if not _reaches_the_right_positions(encoder, layer, inputs, states):
                return f"its attention mask is wrong in a {'local' if config.is_local(layer) else 'global'} layer"
    return None


def _random_encoder(config: ModelConfig) -> Encoder:
    """Return two layers of the model's shape, of which the second is local if the model has any such."""
    changes = {"layers": min(2, config.layers), "layer_groups": None, "inner_layers": 1, "vocab_size": _VOCAB_SIZE}
    encoder = Encoder(config.model_copy(update=changes | {"dropout": 0.0, "attention_dropout": 0.0}))
    for weight in encoder.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return encoder


def _probe_rows(rows: Tensors) -> dict[str, Tensor]:
    """Return random tokens in three documents a row: a short one at each end, and a long one between them."""
    ids = torch.randint(_VOCAB_SIZE, rows["ids"].shape)
    places = torch.arange(ids.shape[1]).expand_as(ids)
    margin = max(1, ids.shape[1] // 10)
    documents = 1 + (places >= margin).long() + (places >= ids.shape[1] - margin).long()
    causal = {"causal": torch.arange(len(ids)) % 2 == 0} if "causal" in rows else {}
    return {"ids": ids, "documents": documents, **causal}


def _reaches_the_right_positions(encoder: Encoder, layer: int, inputs: Tensors, states: Tensor) -> bool:
    """Change the middle position's state, and see that exactly the positions which may attend to it change."""
    config = encoder.config
    places = torch.arange(states.shape[1], device=states.device)
    middle = states.shape[1] // 2
    expected = inputs["documents"] == inputs["documents"][:, middle, None]
    if config.is_local(layer):
        expected = expected & ((places - middle).abs() <= config.local_window // 2)
    if "causal" in inputs:
        expected = expected & ((places >= middle) | ~inputs["causal"][:, None])

    block = encoder.blocks[layer]
    attention_inputs = encoder.attention_inputs(inputs, config.is_local(layer), positions=None)
    before = block(states, attention_inputs).detach()
    after = block(torch.where((places == middle)[:, None], -states, states), attention_inputs).detach()
    return torch.equal((before != after).any(-1), expected)
