"""Puts a distilling run together: its settings, its student, and the objective on the teacher's outputs."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maskwright.config import catalogue, consistency
from maskwright.config.request import Request, as_request, make_settings, resolved
from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.sampling.rng import hashed
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.health.causes import permuted_labels
from maskwright.hf.load import Pretrained, open_model
from maskwright.inference.tradeoff import HeldOut
from maskwright.model.model import Model
from maskwright.objectives.distillation import Distillation
from maskwright.planning import finetune, starting_head
from maskwright.planning.corpora import require_case
from maskwright.planning.distill import lesson as lessons
from maskwright.planning.distill import student, texts
from maskwright.planning.distill.lesson import Lesson
from maskwright.planning.distill.teacher import Teacher
from maskwright.planning.plan import Rival, RunPlan, inherited_settings
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint
from maskwright.tasks import analysis, examples, renaming
from maskwright.tasks.batches import by_length
from maskwright.tasks.transfer_set import TransferSet
from maskwright.telemetry.events import Reference

# A student that copies a teacher does not overfit as one that learns labels does. So it has no dropout and larger
# steps, and its last checkpoint is better than one that a noisy score would choose.
_DEFAULTS: Request = finetune.DEFAULTS | {"model.dropout": 0.0, "freeze_words": True, "keep_best": False}
_LR_FACTOR = 6
# Epochs bring the training up to so many tokens, and variants the texts up to half as many. Longer runs still gain a
# little; these keep a small teacher's to a few minutes on a CPU. A label for a whole text is the easier to copy.
_TOKENS = {"sequence": 800_000, "token": 1_400_000, "embedding": 1_400_000}
_MOST_VARIANTS = 10
_EPOCHS = (2, 10)
# The units to keep are chosen on so many.
_PRUNING_TOKENS = 16_000
# What differs from the teacher's, and so may be stated, as an earlier run's config.yaml does.
_OF_THE_STUDENT = ("model.layers", "model.ffn_width", "model.layer_groups", "model.vocab_size", "model.stock_config")
_OF_THE_TEACHER = (
    "task",
    "windows",
    "key_sentence",
    "tagging",
    "tag_every_token",
    "model.mean_pooling",
    "model.max_positions",
    "embedding.",
)


def new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    log = context.log
    given = request.given
    source = student.teacher_from(open_model(given["from"], log, context.world))
    _refuse_idle_settings(source, request)
    if not given.get("valid") and (own := texts.teachers_validation_file(source, given["text"][0])):
        log.note(f"The teacher was trained on all of that file, so both models are scored on {own}, as it was.")
        given = given | {"valid": own}
    lesson = _lesson(source, make_settings(_DEFAULTS, given), replace(request, given=given), [], context)
    source = lesson.teacher.source
    for finding in texts.flattered_teacher(source, lesson.texts):
        log.emit(finding)

    choice = student.choose(source, lesson.texts.items.valid, given, context) if context.world.is_main else None
    choice = context.world.broadcast_object(choice)
    assert choice
    cut = student.cut(source, choice.shape)
    vocabulary = source.vocabulary
    if request.settings.trim_vocabulary:
        vocabulary = student.vocabulary_for(cut, lesson.token_counts, lesson.rows)
    log.note(student.describe(source, choice, vocabulary))

    settings = _settings(lesson, cut, vocabulary, choice, given)
    consistency.check(settings)
    plan, transfer = _plan(lesson, settings, vocabulary, context, trains=not request.dry_run, given=given)
    began = time.monotonic()
    init = partial(_init_weights, _first_model(lesson, plan, transfer, context), plan.settings)
    return replace(plan, init_weights=init, provenance=source.provenance, seconds_spent=time.monotonic() - began)


def resumed_plan(
    request: RunRequest, settings: ResolvedSettings, checkpoint: Checkpoint, context: RunContext
) -> RunPlan:
    stored = checkpoint.metadata
    source = student.teacher_from(open_model(str(settings.from_), context.log, context.world))
    as_it_read = replace(request, given=request.given | {"seq_len": stored.longest_input})
    lesson = _lesson(source, settings, as_it_read, stored.held_out, context)
    if lesson.fingerprint != stored.data_fingerprint:  # before the stored outputs would be replaced
        names = ", ".join(filter(None, [*stored.settings.text, stored.settings.valid, *stored.settings.unlabelled]))
        message = f"{request.destination} was distilled from {source.name} on {names}, and one of those has changed."
        raise InputError("changed-corpus", message, "Restore it, or give another --out.")
    is_over = stored.state.finished and settings.budget == stored.settings.budget
    as_stored = as_request(settings)
    return _plan(lesson, settings, checkpoint.vocabulary(), context, not (request.dry_run or is_over), as_stored)[0]


def _refuse_idle_settings(teacher: Pretrained, request: RunRequest) -> None:
    theirs = as_request(teacher.settings({}))
    for key, value in request.given.items():
        if key.startswith(_OF_THE_TEACHER) and value != theirs[key]:
            raise InputError("bad-setting", f"{key} cannot be {value}: the teacher's is {theirs[key]}.", "Drop it.")
    catalogue.refuse_unused(request.settings, "distill", teacher.task)
    require_case(request.settings, teacher.vocabulary, teacher.name)
    inherited_settings(teacher, {key: value for key, value in request.given.items() if key not in _OF_THE_STUDENT})


def _lesson(
    source: Pretrained, settings: Settings, request: RunRequest, held_out: list[int], context: RunContext
) -> Lesson:
    read = texts.read(source, settings, request.given, held_out, context)
    teacher = Teacher(source, read.settings, request.out / "transfer", context)
    # A head that has seen the held-out labels would pass them on, and flatter both models' scores.
    if source.before_refit and read.valid_has_labels and texts.is_held_out_alike(source, read):
        teacher = replace(teacher, source=student.teacher_from(source.before_refit), awaits_refit=True)
    return lessons.gather(teacher, read, settings)


def _settings(
    lesson: Lesson, cut: Pretrained, vocabulary: Vocabulary, choice: student.Choice, given: Request
) -> ResolvedSettings:
    of_student = {key: value for key, value in as_request(cut.settings({})).items() if key in _OF_THE_STUDENT}
    if vocabulary is not cut.vocabulary:
        of_student["model.vocab_size"] = vocabulary.size
    defaults = _DEFAULTS | {"calibrate": lesson.texts.valid_has_labels, "speedup": choice.speedup}
    if (guessed := lesson.texts.guessed) and not any("," in label for label in guessed.values()):
        defaults["label_map"] = ",".join(map("=".join, guessed.items()))  # so that the student reads such files too
    settings = make_settings(as_request(lesson.texts.settings), defaults, given, of_student)

    choices = finetune.default_rates(settings, cut, lesson.teacher.task)
    choices["lr"] = float(f"{_LR_FACTOR * choices['lr']:.1g}")
    tokens = int(lesson.token_counts.sum())
    usual = _TOKENS[lesson.teacher.task.head]
    wanted = min(usual, _tokens_in_budget(settings, tokens / lesson.rows, choice)) / _EPOCHS[0]
    choices["variants"] = given.get("variants", int(np.clip(round(wanted / tokens) - 1, 0, _MOST_VARIANTS)))
    if not settings.has_budget:
        choices["epochs"] = int(np.clip(round(usual / (tokens * (1 + choices["variants"]))), *_EPOCHS))
    return resolved(settings, {key: value for key, value in choices.items() if key not in given})


def _tokens_in_budget(settings: Settings, tokens_per_row: float, choice: student.Choice) -> float:
    """Estimate what a given budget will train on, so that the teacher labels no variants in vain."""
    if not settings.has_budget or settings.epochs:
        return math.inf
    unit, amount = settings.budget
    # Training on a text takes three times as long as answering for it.
    rows = {"steps": settings.batch_size or 1, "time": 1 / (3 * choice.seconds_per_text)}
    return amount * (tokens_per_row * rows[unit] if unit in rows else 1)


def _plan(
    lesson: Lesson,
    settings: ResolvedSettings,
    vocabulary: Vocabulary,
    context: RunContext,
    trains: bool,
    given: Request,
) -> tuple[RunPlan, TransferSet]:
    """Have the teacher label what is needed, beginning with what shows whether it suits these labels.

    The settings that depend on the encoded examples are chosen here, unless they are `given`.
    """
    teacher, read = lesson.teacher, lesson.texts
    task, items = teacher.task, read.items
    for_valid = lessons.for_validation(lesson)
    valid, predictions = items.valid, teacher.predictions(items.valid, for_valid)
    rival = Rival(teacher.source, HeldOut(valid, read.valid_has_labels), predictions)
    if not read.valid_has_labels:
        valid, predictions = task.as_labelled(valid, predictions)
    as_teacher_reads = task.encode_all(valid, context.advance)
    if permutation := analysis.summary(task, as_teacher_reads, predictions).get("permutation"):
        raise renaming.misnumbered(task.labels) if read.guessed else _permuted(permutation)

    ids = student.ids_in(vocabulary, teacher.source.vocabulary)
    transfer = lessons.for_training(lesson, settings, ids >= 0)
    if transfer.bytes_to_come and (trains or not transfer.rows_done):
        context.log.note(lessons.describe(lesson, transfer, settings.variants))
    if trains:
        teacher.label(transfer, "the texts to learn from")
    # Their labels serve only the baselines, which a run that does not train never scores.
    train = list(items.train if read.train_has_labels else valid)
    if trains and not read.train_has_labels:
        train, _ = task.as_labelled(items.train, teacher.predictions(items.train, transfer))

    of_labels = {key: value for key, value in task.settings_for_student(train, predictions).items() if key not in given}
    reading = resolved(settings, of_labels | {"seq_len": teacher.settings.seq_len})
    encoded = examples.encode(items._replace(train=train, valid=valid), reading, vocabulary, context)
    fitting = max(finetune.fitting_length(encoded), min(reading.seq_len, 8 * math.ceil(lesson.longest / 8)))
    settings = reading if reading.embeds else resolved(reading, {"seq_len": given.get("seq_len", fitting)})
    encoded = encoded.under(settings)
    sample = np.concatenate(for_valid.outputs(range(len(for_valid))))
    objective = Distillation(encoded, transfer, ids, sample, settings, context)
    objective.refits_head = teacher.awaits_refit

    def references() -> Iterable[Reference]:
        yield Reference("teacher", task.score(encoded.train, as_teacher_reads, predictions), examples=0)
        yield from encoded.references()

    audit = {
        "examples": lesson.rows,
        "validation_examples": len(valid),
        "has_labels": read.valid_has_labels,
        "refits_head": objective.refits_head,
        "baseline": objective.chance_loss,
        "fingerprint": lesson.fingerprint,
    }
    plan = RunPlan(settings, objective, vocabulary, audit, references=references, rival=rival)
    # Unless texts were cut to it, a given `seq_len` is no bound for new ones.
    longest_input = teacher.source.settings({}).seq_len if lesson.all_fit and not settings.embeds else 0
    return replace(plan, longest_input=max(longest_input, reading.seq_len), held_out=items.held_out), transfer


def _permuted(permutation: dict[str, Any]) -> InputError:
    fix = "Say which of the teacher's labels each of the file's stands for, with --label-map."
    return InputError("unknown-label", permuted_labels(permutation).message.replace("the model", "the teacher"), fix)


def _first_model(lesson: Lesson, plan: RunPlan, transfer: TransferSet, context: RunContext) -> Pretrained:
    context.stage("cutting the student from the teacher")
    teacher = lesson.teacher
    lengths = transfer.lengths[: lesson.rows]
    order = np.argsort(hashed("pruning", np.arange(len(lengths))))
    rows = order[: 1 + np.searchsorted(lengths[order].cumsum(), _PRUNING_TOKENS)].tolist()
    batches = [teacher.inputs(transfer.tokens(batch)) for batch in by_length(rows, lengths, plan.settings.batch_size)]
    ids = student.ids_in(plan.vocabulary, teacher.source.vocabulary)
    return student.first_model(teacher.source, plan.settings.model, ids, batches)


def _init_weights(source: Pretrained, settings: ResolvedSettings, model: Model) -> None:
    starting_head.first_model(source, settings, model)
