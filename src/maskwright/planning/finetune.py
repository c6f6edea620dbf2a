"""Plans a fine-tuning run: its examples, its settings and its first weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from maskwright.config.request import Request, as_typed, make_settings, resolved
from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.readers.input_file import InputFile
from maskwright.hf.load import Pretrained, open_model
from maskwright.model.init import init_weights
from maskwright.model.model import Model
from maskwright.planning import pretrained
from maskwright.planning.plan import RunPlan
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.tasks.finetune import registry
from maskwright.tasks.finetune.adapter import SupervisedAdapter
from maskwright.tasks.finetune.base import SupervisedTask
from maskwright.tasks.finetune.examples import Examples, inspect_file, read_examples
from maskwright.tasks.finetune.pair_adapter import PairAdapter
from maskwright.telemetry.log import Log
from maskwright.training.checkpoint_format import Checkpoint
from maskwright.training.task import Task

# BERT's fine-tuning settings (Devlin et al., 2019), with Transformers' epsilon.
_DEFAULTS: Request = {
    "model.dropout": 0.1,
    "optimizer.beta2": 0.999,
    "optimizer.eps": 1e-8,
    "schedule.warmup_share": 0.1,
}
_BATCH_SIZE = 32
_LEAST_EPOCHS = 3
_BERT_BASE_LR = 3e-5
# Guesses: a small set gets more epochs until it has this many steps, and a narrow model a higher learning rate.
_LEAST_STEPS = 600
_MOST_EPOCHS = 20
_LR_WIDTH_POWER = 1.25
# A root mean square. The weights of published BERT, RoBERTa and ALBERT models lie at or below it.
_USUAL_WEIGHT = 0.08


def new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    log = context.log
    source = open_model(request.given["from"], log, context.world)
    train_file = inspect_file(request.settings, "train", log)
    reading = _settings_for_reading(request, train_file, source, log)
    examples = read_examples(train_file, reading, source.vocabulary, context)
    batch_size = reading.batch_size or _BATCH_SIZE
    choices: Request = {"batch_size": batch_size, "lr": reading.lr or _default_lr(reading, source, examples.task)}
    if not reading.has_budget:
        per_epoch = len(examples.train.row_counts if reading.embeds else examples.train.rows)
        epochs = math.ceil(_LEAST_STEPS * batch_size / per_epoch)
        choices["epochs"] = min(_MOST_EPOCHS, max(_LEAST_EPOCHS, epochs))
    settings = resolved(reading, choices)
    plan = _plan(settings, examples, context, partial(_init_weights, source, settings, log))
    return replace(plan, provenance=source.provenance)


def resumed_plan(settings: ResolvedSettings, checkpoint: Checkpoint, context: RunContext) -> RunPlan:
    train_file = inspect_file(settings, "train", context.log)
    examples = read_examples(train_file, settings, checkpoint.vocabulary(), context)
    return _plan(settings, examples, context, None)


def _plan(
    settings: ResolvedSettings, examples: Examples, context: RunContext, init: Callable[[Model], None] | None
) -> RunPlan:
    task, train, valid = examples
    for language in (settings.language, settings.valid_language):
        settings.model.language_id(language)  # refuses one that the model lacks
    adapter: Task
    if settings.embeds:
        adapter = PairAdapter(task, train, valid, settings)
    else:
        adapter = SupervisedAdapter(task, train, valid, settings, context.device)
    audit = {
        "examples": len(train.row_counts),
        "validation_examples": len(valid.row_counts),
        "baseline": adapter.chance_loss,
    }
    return RunPlan(settings, adapter, task.vocabulary, audit | examples.fingerprints(), init)


def _settings_for_reading(request: RunRequest, train_file: InputFile, source: Pretrained, log: Log) -> Settings:
    """Return the settings with the task, the columns and the length decided, and say what was inferred."""
    given = request.given
    inferred = registry.infer_settings(train_file, request.settings)
    flags = [as_typed(key, value) for key, value in inferred.items() if value and key not in given]
    if flags:
        log.note(f"Inferred from the training file: {' '.join(flags)}")
    seq_len = min(registry.task_class(inferred["task"]).default_seq_len, source.config.max_positions)
    defaults = _DEFAULTS | {"seq_len": seq_len}
    if inferred["task"] == "embed":
        defaults |= pretrained.embedding_settings(source)
    return make_settings(pretrained.inherited_settings(source, given), defaults, inferred, given)


def _default_lr(settings: Settings, source: Pretrained, task: SupervisedTask) -> float:
    lr = _BERT_BASE_LR * (768 / settings.model.width) ** _LR_WIDTH_POWER
    if not (settings.random_weights or source.config.traits.is_stock):
        with torch.device("meta"):
            outline = Model(source.config, [task.head], len(task.labels))
        lr *= _lr_scale_for_weights(source.read_weights(outline))
    return float(f"{lr:.1g}")


def _lr_scale_for_weights(weights: dict[str, Tensor]) -> float:
    """Return a factor from 1 to 10 that grows with the size of the weights.

    Adam's steps do not grow with the weights, so large ones, as fast pretraining leaves, need a higher learning rate.
    The rule was checked with one such model, on STS-B, WNUT-17, CoLA and RTE.
    """
    sizes = _root_mean_square(weights, "encoder.words") * _root_mean_square(weights, "encoder.blocks")
    return min(10.0, max(1.0, math.sqrt(sizes) / _USUAL_WEIGHT))


def _root_mean_square(weights: dict[str, Tensor], prefix: str) -> float:
    matrices = [weight for name, weight in weights.items() if name.startswith(prefix) and weight.ndim == 2]
    squares = sum(float(matrix.norm()) ** 2 for matrix in matrices)
    return math.sqrt(squares / max(1, sum(matrix.numel() for matrix in matrices)))


def _init_weights(source: Pretrained, settings: Settings, log: Log, model: Model) -> None:
    init_weights(model)
    if settings.random_weights:
        log.note("For comparison, this run starts from random weights.")
    else:
        pretrained.load_weights(source, model, log)
