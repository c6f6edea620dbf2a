"""The plan of a run, which is all that is decided before the model is built; and what a starting model passes on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from maskwright.config.catalogue import flag
from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.request import Request, flatten
from maskwright.config.schema import ResolvedSettings
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained
from maskwright.inference.tradeoff import HeldOut
from maskwright.model.model import Model
from maskwright.storage.checkpoint_format import Provenance
from maskwright.telemetry.events import NOTHING_TO_DO, Finding, Reference
from maskwright.telemetry.log import Log
from maskwright.training.objective import Objective

_MAY_CHANGE = (
    "model.dropout",
    "model.attention_dropout",
    "model.init_std",
    "model.mean_pooling",
    "model.generator_layers",
    "model.global_theta",
    "model.separate_documents",
)
_HEAD_NAMES = {"pair": "pair head", "phrases": "phrase head", "classifier": "task head", "generator": "generator"}


class Rival(NamedTuple):
    """A model, with its predictions for the validation items."""

    source: Pretrained
    held_out: HeldOut
    predictions: list[Any]


@dataclass(frozen=True)
class RunPlan:
    settings: ResolvedSettings
    objective: Objective
    vocabulary: Vocabulary
    # What the training data is like, with a `fingerprint` of its content.
    audit: dict[str, Any]
    # Gives a new model its first weights. None for a resumed run, which has a checkpoint's.
    init_weights: Callable[[Model], None] | None = None
    # Of a new run's starting model.
    provenance: Provenance = field(default_factory=Provenance)
    # Fine-tuning: scores the cheap alternative, if the task has one, and any teacher.
    references: Callable[[], Iterable[Reference]] | None = None
    # Fine-tuning: the tokens of a new text that the finished model reads, if not the run's `seq_len`.
    longest_input: int | None = None
    # Fine-tuning: which examples of the training file are for validation.
    held_out: list[int] = field(default_factory=list)
    # What making the first weights has already taken of a time budget.
    seconds_spent: float = 0.0
    # Distilling: what the finished student is compared with.
    rival: Rival | None = None


def inherited_settings(source: Pretrained, given: Request) -> Request:
    """Return the source's `model` settings, refusing any given one that would change its shape."""
    inherited = flatten({"model": source.config.model_dump()})
    # A run's own config.yaml states the tables as that run enlarged them.
    may_grow = ("model.vocab_size", "model.max_positions")
    if given.get("tokenizer") in TOKENIZER_KINDS:
        del inherited["model.vocab_size"]
    for key in ("size", *inherited):
        if key not in given or key in _MAY_CHANGE or (key in may_grow and given[key] > inherited[key]):
            continue
        if given[key] != inherited.get(key):
            message = f"{flag(key)} cannot be {given[key]}: the model's shape comes from {source.name}."
            raise InputError("bad-setting", message, "Drop that setting.")
    return inherited


def note_new_heads(source: Pretrained, model: Model, lacking: list[str], log: Log) -> None:
    new_heads = [_HEAD_NAMES[name] for name in lacking if name in _HEAD_NAMES]
    if new_heads:
        verb = "starts" if len(new_heads) == 1 else "start"
        log.note(f"Weights are from {source.name}; the {' and the '.join(new_heads)} {verb} new, as expected.")
    else:
        log.note(f"Weights are from {source.name}.")
    if "words" in model.heads and {"word_bias", "transform"} & {*lacking}:
        message = (
            f"{source.name} has no masked-LM head, so a new one is trained. The loss starts high, and its fall "
            "shows mostly that head learning, and not what the encoder gains."
        )
        log.emit(Finding("missing-head", "info", message, NOTHING_TO_DO))
