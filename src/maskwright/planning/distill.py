"""Plans a distilling run: the student's shape and vocabulary, and the teacher's outputs that it learns from."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskwright import units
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
from maskwright.planning import distill_texts, finetune, starting_head, student
from maskwright.planning.corpora import require_case
from maskwright.planning.distill_texts import Texts
from maskwright.planning.plan import Rival, RunPlan, inherited_settings
from maskwright.planning.request import RunRequest
from maskwright.planning.teacher import Teacher
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint
from maskwright.tasks import analysis, examples, renaming
from maskwright.tasks.batches import by_length
from maskwright.tasks.dataset import encode_in_chunks
from maskwright.tasks.registry import task_class
from maskwright.tasks.transfer_set import TransferSet
from maskwright.tasks.variants import Variants
from maskwright.telemetry.events import Reference
from maskwright.telemetry.log import Log

# A student that copies a teacher does not overfit as one that learns labels does. So it has no dropout and larger
# steps, and its last checkpoint is better than one that a noisy score would choose.
_DEFAULTS: Request = finetune.DEFAULTS | {"model.dropout": 0.0, "freeze_words": True, "keep_best": False}
_LR_FACTOR = 6
# These were chosen on splits of training files, as benchmarks/README.md describes. Variants bring the texts up to the
# first number of tokens, and epochs bring the training up to the second.
_TRANSFER_TOKENS = 700_000
_TRAINING_TOKENS = 1_600_000
_MOST_VARIANTS = 10
_EPOCHS = (2, 10)
# The units to keep are chosen on so many.
_PRUNING_TOKENS = 16_000
# What the student's own settings may state, as an earlier run's config.yaml does.
_OF_THE_STUDENT = ("model.layers", "model.ffn_width", "model.layer_groups", "model.vocab_size", "model.stock_config")


class _Census(NamedTuple):
    """What the rows to train on are, before any variants."""

    token_counts: np.ndarray
    rows: int
    longest: int
    fingerprint: str


class _Lesson(NamedTuple):
    """A teacher, and the texts that it is to label."""

    teacher: Teacher
    texts: Texts
    census: _Census
    # Of the teacher, those rows, and the validation rows.
    fingerprint: str


def new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    log = context.log
    given = request.given
    source = _open_teacher(given["from"], context)
    student.require_shrinkable(source)
    if given.get("task", source.task) != source.task:
        raise InputError("bad-setting", f"task cannot be {given['task']}: the teacher's is {source.task}.", "Drop it.")
    catalogue.refuse_unused(request.settings, "distill", source.task)
    require_case(request.settings, source.vocabulary, source.name)
    inherited_settings(source, {key: value for key, value in given.items() if key not in _OF_THE_STUDENT})
    if not given.get("valid") and (own := distill_texts.teachers_validation_file(source, given["text"][0])):
        log.note(f"The teacher was trained on all of that file, so both models are scored on {own}, as it was.")
        given = given | {"valid": own}
    lesson = _gather(source, make_settings(_DEFAULTS, given), given, [], request, context)
    texts, census = lesson.texts, lesson.census
    for finding in distill_texts.flattered_teacher(source, texts):
        log.emit(finding)

    choice = student.choose(source, texts.items.valid, given, context) if context.world.is_main else None
    choice = context.world.broadcast_object(choice)
    assert choice
    cut = student.cut(source, choice.shape)
    vocabulary = source.vocabulary
    if request.settings.trim_vocabulary:
        vocabulary = student.vocabulary_for(cut, census.token_counts, census.rows)
    log.note(_describe(source, choice, vocabulary))

    of_student = {key: value for key, value in as_request(cut.settings({})).items() if key in _OF_THE_STUDENT}
    if vocabulary is not source.vocabulary:
        of_student["model.vocab_size"] = vocabulary.size
    tokens = int(census.token_counts.sum())
    variants = given.get("variants", min(_MOST_VARIANTS, max(0, round(_TRANSFER_TOKENS / tokens) - 1)))
    epochs = int(np.clip(round(_TRAINING_TOKENS / (tokens * (1 + variants))), *_EPOCHS))
    defaults = _DEFAULTS | {"epochs": epochs, "calibrate": texts.valid_has_labels, "speedup": choice.speedup}
    settings = make_settings(as_request(texts.settings), defaults, given, of_student, {"variants": variants})
    rates = finetune.default_rates(settings, cut, lesson.teacher.task)
    rates["lr"] = float(f"{_LR_FACTOR * rates['lr']:.1g}")
    settings = resolved(settings, {key: rate for key, rate in rates.items() if key not in given})
    consistency.check(settings)

    plan, transfer = _plan(lesson, settings, vocabulary, request, context, is_new=True)
    began = time.monotonic()
    first = _first_model(lesson, plan, transfer, context)
    init = partial(_init_weights, first, plan.settings)
    return replace(plan, init_weights=init, provenance=source.provenance, seconds_spent=time.monotonic() - began)


def resumed_plan(
    request: RunRequest, settings: ResolvedSettings, checkpoint: Checkpoint, context: RunContext
) -> RunPlan:
    stored = checkpoint.metadata
    source = _open_teacher(str(settings.from_), context)
    given = request.given | {"seq_len": stored.longest_input}
    lesson = _gather(source, settings, given, stored.held_out, request, context)
    if lesson.fingerprint != stored.data_fingerprint:
        names = ", ".join(filter(None, [*stored.settings.text, stored.settings.valid, *stored.settings.unlabelled]))
        message = f"{request.destination} was distilled from {source.name} on {names}, and one of those has changed."
        raise InputError("changed-corpus", message, "Restore it, or give another --out.")
    return _plan(lesson, settings, checkpoint.vocabulary(), request, context, is_new=False)[0]


def _open_teacher(name: str, context: RunContext) -> Pretrained:
    source = open_model(name, context.log, context.world)
    if not source.task:
        message = f"{name} has not been fine-tuned, so it has no answers to teach."
        raise InputError("bad-model", message, "Run `maskwright finetune` on it first, and distil that run.")
    if not (source.task == "embed" or task_class(source.task).has_linear_head):
        message = f"The task of {name} is {source.task}, which cannot be distilled."
        fix = f"Ship it as it is, with `maskwright export {name} --out DIR --onnx --int8`."
        raise InputError("bad-model", message, fix)
    return student.with_weights_kept(source)


def _gather(
    source: Pretrained,
    settings: Settings,
    given: Request,
    held_out: list[int],
    request: RunRequest,
    context: RunContext,
) -> _Lesson:
    """Read all the texts, to count their tokens and to know them again."""
    texts = distill_texts.read(source, settings, given, held_out, context)
    teacher = Teacher(source, texts.settings, request.out / "transfer", context)
    counts = np.zeros(source.vocabulary.size, np.int64)
    rows = longest = 0
    digest = hashlib.sha256(teacher.fingerprint.encode())
    for chunk in filter(len, _own_rows(teacher, texts, settings, context.log)):
        tokens = np.concatenate(chunk)
        digest.update(tokens.tobytes())
        counts += np.bincount(tokens["ids"], minlength=len(counts))
        rows += len(chunk)
        longest = max(longest, *map(len, chunk))
    census = _Census(counts, rows, longest, digest.hexdigest())
    for row in encode_in_chunks(teacher.task.encode, texts.items.valid, context.advance).rows:
        digest.update(row["ids"].tobytes() + row["labels"].tobytes())
    return _Lesson(teacher, texts, census, digest.hexdigest()[:32])


def _own_rows(teacher: Teacher, texts: Texts, settings: Settings, log: Log) -> Iterator[list[np.ndarray]]:
    yield from teacher.encoded(texts.items.train)
    yield from teacher.encoded(distill_texts.unlabelled(teacher.source, texts, settings, log))


def _with_variants(lesson: _Lesson, settings: Settings, is_kept: np.ndarray) -> Iterator[list[np.ndarray]]:
    teacher, texts, census, _ = lesson
    variants = Variants(teacher.source.vocabulary, census.token_counts, is_kept, settings.seed)
    yield from _own_rows(teacher, texts, settings, Log())
    if count := settings.variants:
        for number, rows in enumerate(filter(len, _own_rows(teacher, texts, settings, Log()))):
            yield from (variants.of(rows, number * count + copy) for copy in range(count))


def _plan(
    lesson: _Lesson,
    settings: ResolvedSettings,
    vocabulary: Vocabulary,
    request: RunRequest,
    context: RunContext,
    is_new: bool,
) -> tuple[RunPlan, TransferSet]:
    """Have the teacher label whatever it has not yet, beginning with what shows whether it suits these labels."""
    teacher, texts, census, fingerprint = lesson
    task, items = teacher.task, texts.items
    for_valid = teacher.transfer_set("valid", fingerprint, partial(teacher.encoded, items.valid))
    teacher.label(for_valid, "the validation examples")
    predictions = teacher.predictions(items.valid, for_valid)
    rival = Rival(teacher.source, HeldOut(items.valid, texts.valid_has_labels), predictions)
    valid, predictions = (
        (items.valid, predictions) if texts.valid_has_labels else task.as_labelled(items.valid, predictions)
    )
    as_teacher_reads = encode_in_chunks(task.encode, valid, context.advance)
    if permutation := analysis.summary(task, as_teacher_reads, predictions).get("permutation"):
        raise _not_its_labels(permutation, texts, teacher.source)

    ids = student.ids_in(vocabulary, teacher.source.vocabulary)
    key = f"{census.fingerprint}, {settings.variants} variants of {vocabulary.size} tokens, seed {settings.seed}"
    transfer = teacher.transfer_set("train", key, partial(_with_variants, lesson, settings, ids >= 0))
    if transfer.bytes_to_come:
        variants = f", and on {units.plural(settings.variants, 'variant')} of each" if settings.variants else ""
        context.log.note(
            f"The teacher is run once on {units.plural(census.rows, 'text')}{variants}: "
            f"{units.count(transfer.lengths.sum())} tokens, whose outputs take {units.size(transfer.bytes_to_come)}."
        )
    if not request.dry_run:
        teacher.label(transfer, "the texts to learn from")
    train = list(items.train if texts.train_has_labels else valid)
    if not (texts.train_has_labels or request.dry_run):
        train, _ = task.as_labelled(items.train, teacher.predictions(items.train, transfer))

    if is_new:
        of_labels = type(task).settings_from(train)
        settings = resolved(settings, {key: of_labels[key] for key in of_labels.keys() - request.given.keys()})
    reading = resolved(settings, {"seq_len": teacher.settings.seq_len})
    encoded = examples.encode(items._replace(train=train, valid=valid), reading, vocabulary, context)
    if is_new and not settings.embeds:
        longest = max(finetune.fitting_length(encoded), min(reading.seq_len, 8 * math.ceil(census.longest / 8)))
        settings = resolved(settings, {"seq_len": longest})
    encoded = encoded.under(settings)
    sample = np.concatenate(for_valid.outputs(range(len(for_valid))))
    objective = Distillation(encoded, transfer, ids, sample, settings, context)

    def references() -> Iterable[Reference]:
        yield Reference("teacher", task.score(encoded.train, as_teacher_reads, predictions), examples=0)
        yield from encoded.references()

    audit: dict[str, Any] = {
        "examples": census.rows,
        "validation_examples": len(valid),
        "has_labels": texts.valid_has_labels,
        "baseline": objective.chance_loss,
        "fingerprint": fingerprint,
    }
    plan = RunPlan(
        settings,
        objective,
        vocabulary,
        audit,
        references=references,
        longest_input=reading.seq_len,
        held_out=items.held_out,
        rival=rival,
    )
    return plan, transfer


def _not_its_labels(permutation: dict[str, Any], texts: Texts, teacher: Pretrained) -> InputError:
    if texts.is_guess:
        return renaming.misnumbered(teacher.labels)
    fix = "Say which of the teacher's labels each of the file's stands for, with --label-map."
    return InputError("unknown-label", permuted_labels(permutation).message.replace("the model", "the teacher"), fix)


def _describe(teacher: Pretrained, choice: student.Choice, vocabulary: Vocabulary) -> str:
    config = teacher.config
    kept = [f"{choice.shape.layers} of its {config.layers} layers"]
    if choice.shape.ffn_width < config.inner_width:
        kept.append(f"{choice.shape.ffn_width:,} of {config.inner_width:,} feed-forward units in each")
    if vocabulary is not teacher.vocabulary:
        kept.append(f"{vocabulary.size:,} of {teacher.vocabulary.size:,} tokens")
    return (
        f"The student starts from the teacher, with {', '.join(kept)}. "
        f"By timings on this CPU, it should be {choice.expected:.1f} times as fast, before int8."
    )


def _first_model(lesson: _Lesson, plan: RunPlan, transfer: TransferSet, context: RunContext) -> Pretrained:
    context.stage("cutting the student from the teacher")
    teacher = lesson.teacher
    lengths = transfer.lengths[: lesson.census.rows]
    order = np.argsort(hashed("pruning", np.arange(len(lengths))))
    rows = order[: 1 + np.searchsorted(lengths[order].cumsum(), _PRUNING_TOKENS)].tolist()
    batches = [teacher.inputs(transfer.tokens(batch)) for batch in by_length(rows, lengths, plan.settings.batch_size)]
    ids = student.ids_in(plan.vocabulary, teacher.source.vocabulary)
    return student.first_model(teacher.source, plan.settings.model, ids, batches)


def _init_weights(source: Pretrained, settings: ResolvedSettings, model: Model) -> None:
    starting_head.first_model(source, settings, model)
