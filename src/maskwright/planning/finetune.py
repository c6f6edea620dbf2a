"""Setting up a fine-tuning run: its examples, its settings and its first weights."""

import hashlib
import math
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from maskwright.config.request import Request, changed, make_settings
from maskwright.config.schema import BUDGET, Settings
from maskwright.hf import load as hf_load
from maskwright.hf.load import Pretrained
from maskwright.model import init
from maskwright.model.model import Model
from maskwright.planning import pretrained
from maskwright.planning.plan import RunPlan, RunRequest
from maskwright.tasks.finetune import registry
from maskwright.tasks.finetune.base import Dataset, SupervisedAdapter, SupervisedTask
from maskwright.telemetry.log import Log
from maskwright.training.checkpoint_format import Checkpoint
from maskwright.training.task import RunContext

_DEFAULTS: Request = {
    "batch_size": 32,
    "model.dropout": 0.1,
    "optimizer.beta2": 0.999,
    "optimizer.eps": 1e-8,
    "schedule.warmup_share": 0.1,
}
_LEAST_STEPS = 600
# Root mean square. Published BERT, RoBERTa and ALBERT models lie at or below it.
_USUAL_WEIGHT = 0.08


def set_up(job: RunRequest, resumed: tuple[Settings, Checkpoint] | None, context: RunContext) -> RunPlan:
    log, source = context.log, None
    if resumed:
        settings, vocabulary = resumed[0], resumed[1].vocabulary()
    else:
        source = hf_load.open_model(job.request["from"], log)
        settings, vocabulary = _from_files(source, job.request, log), source.vocabulary
    log.stage("reading the examples")
    paths = [Path(name).expanduser() for name in (settings.text[0], str(settings.valid))]
    train_items, valid_items = (registry.read(path, settings, labelled=True) for path in paths)
    problem = registry.problem(registry.labels_in(train_items, settings), vocabulary, settings)
    if settings.task == "classify":
        counts = Counter(item.label for item in train_items).most_common()
        shown = counts if len(counts) <= 10 else counts[:5] + counts[-5:]
        log.note(
            f"{len(counts)} labels, with their counts: {', '.join(f'{label!r} {count:,}' for label, count in shown)}"
        )
    train, valid = problem.encode(train_items), problem.encode(valid_items)
    for path, data in zip(paths, (train, valid), strict=True):
        if data.truncated:
            log.note(
                f"{path}: {data.truncated:,} of {len(data.items):,} examples truncated to --seq-len {settings.seq_len}."
            )
    if source:
        settings = _sized(settings, len(train.rows), source, problem)
    for language in (settings.language, settings.valid_language):
        settings.model.language_id(language)
    task = SupervisedAdapter(problem, train, valid, settings, vocabulary.ids["pad"], context.device.kind == "xla")
    audit = {"examples": len(train.items), "baseline": task.chance_loss, "fingerprint": _fingerprint(train, valid)}
    return RunPlan(
        settings, task, vocabulary, [problem.head], audit, partial(_initialise, source, settings, log), problem.labels
    )


def _from_files(source: Pretrained, request: Request, log: Log) -> Settings:
    inferred = registry.infer(Path(request["text"][0]).expanduser(), make_settings(request))
    if new_findings := [
        f"--{key.replace('_', '-')} {value}" for key, value in inferred.items() if value and key not in request
    ]:
        log.note(f"Inferred from the training file: {' '.join(new_findings)}")
    seq_len = min(384 if inferred["task"] == "answer" else 128, source.shape.max_positions or 0)
    return make_settings(
        pretrained.inherited_settings(source, request), _DEFAULTS, {"seq_len": seq_len}, inferred, request
    )


def _sized(settings: Settings, rows: int, source: Pretrained, problem: SupervisedTask) -> Settings:
    """Small models want a higher rate, and small data more passes: 3e-5 and three epochs suit BERT-base on GLUE."""
    assert settings.batch_size
    lr = 3e-5 * (768 / settings.model.width) ** 1.25
    if not settings.lr and not settings.random_weights:
        with torch.device("meta"):
            outline = Model(settings.model, [problem.head], len(problem.labels))
        lr *= _lr_scale_for_weights(source.read(outline))
    epochs = min(20, max(3, math.ceil(_LEAST_STEPS * settings.batch_size / rows)))
    chosen = {} if any(getattr(settings, unit) for unit in BUDGET) else {"epochs": epochs}
    return changed(settings, chosen | {"lr": settings.lr or float(f"{lr:.1g}")})


def _lr_scale_for_weights(weights: dict[str, Tensor]) -> float:
    """Adam's steps do not grow with the weights, so large ones, as fast pretraining leaves, need a higher rate."""

    def size(prefix: str) -> float:
        matrices = [weight for name, weight in weights.items() if name.startswith(prefix) and weight.ndim == 2]
        return math.sqrt(sum(float(each.norm()) ** 2 for each in matrices) / max(1, sum(map(torch.numel, matrices))))

    return min(10.0, max(1.0, size("encoder.words") * size("encoder.blocks") / _USUAL_WEIGHT**2))


def _fingerprint(*sets: Dataset) -> str:
    digest = hashlib.sha256()
    for row in (row for data in sets for row in data.rows):
        digest.update(row["ids"].tobytes() + row["labels"].tobytes())
    return digest.hexdigest()[:32]


def _initialise(source: Pretrained | None, settings: Settings, log: Log, model: Model) -> None:
    init.original(model)
    if source and not settings.random_weights:
        pretrained.load(source, model, log)
    else:
        log.note("For comparison, this run starts from random weights.")
