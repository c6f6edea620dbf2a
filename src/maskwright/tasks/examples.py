"""Reads a fine-tuning run's two files into encoded examples, and tells the user what is amiss with them."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.data.readers import detect
from maskwright.data.readers.input_file import InputFile, Split
from maskwright.data.sampling.rng import hashed
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.health.corpus import UNKNOWN_RATE
from maskwright.runtime.context import RankContext
from maskwright.storage.buckets import inputs
from maskwright.tasks import analysis, holdout, registry, renaming, tfidf
from maskwright.tasks.base import Task, no_examples
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.holdout import Overlap
from maskwright.telemetry.events import Eval, Finding, Reference, Severity
from maskwright.telemetry.log import Log

# All of these are guesses. From this share of the examples on, a finding is a warning.
_NOTABLE_SHARE = 0.05
# With this share of copies, or of copies and near ones, the validation score says little about new text.
_LEAKED_COPIES = 0.25
_LEAKED_NEAR = 0.75
# A label is rare with fewer examples than the first; or than the second, if the commonest has so many times more.
_FEWEST_EXAMPLES = 5
_FEW_EXAMPLES = 20
_RARE_RATIO = 10
_LISTED_LABELS = 8


class Items(NamedTuple):
    """A run's examples as they were read, and what is amiss with their division."""

    train: list[Any]
    valid: list[Any]
    labels: list[str]
    # Where in the training file the validation items stood, if they are from there.
    held_out: list[int]
    findings: list[Finding]


class Examples(NamedTuple):
    task: Task
    train: Dataset
    valid: Dataset
    held_out: list[int]
    # As many training items as TF-IDF is fitted on.
    sample: list[Any]

    def under(self, settings: Settings) -> "Examples":
        """Return the same examples, under settings that would encode them alike."""
        return self._replace(task=type(self.task)(self.task.labels, self.task.vocabulary, settings))

    def encoded_under(self, settings: Settings, beat: Callable[[], None]) -> "Examples":
        task = self.under(settings).task
        train, valid = (task.encode_all(data.items, beat) for data in (self.train, self.valid))
        return self._replace(task=task, train=train, valid=valid)

    def fingerprints(self) -> dict[str, str]:
        """Return hashes of the training rows, and of all rows. Checkpoints store them."""
        digest = hashlib.sha256()
        found = {}
        for name, data in (("train_fingerprint", self.train), ("fingerprint", self.valid)):
            for row in data.rows:
                digest.update(row["ids"].tobytes() + row["labels"].tobytes())
            found[name] = digest.hexdigest()[:32]
        return found

    def validation(self, outputs: Sequence[np.ndarray], **measured: Any) -> Eval:
        """Score the outputs for the validation rows. `measured` has the event's other fields."""
        task = self.task
        predictions = task.decode(self.valid, outputs)
        metrics = task.score(self.train, self.valid, predictions)
        return Eval(
            accuracy=metrics.get("accuracy", next(iter(metrics.values()))),
            metrics=metrics,
            trivial_metrics=task.trivial(self.train, self.valid),
            distinct_predictions=task.distinct(self.valid, predictions),
            analysis=analysis.summary(task, self.valid, predictions),
            **measured,
        )

    def references(self) -> Iterator[Reference]:
        """Yield the validation scores of TF-IDF, if the task has such a model."""
        if (predictions := self.task.tfidf(self.sample, self.valid)) is not None:
            yield Reference("tfidf", self.task.score(self.train, self.valid, predictions), len(self.sample))


def inspect_file(settings: Settings, split: Split, log: Log) -> InputFile:
    """Inspect the training or the validation file, and say what was inferred."""
    name = settings.text[0] if split == "train" else str(settings.valid)
    file = registry.inspect(Path(inputs.cached(name)).expanduser(), settings, split)
    note_remarks(file, log)
    return file


def note_remarks(file: InputFile, log: Log) -> None:
    if file.remarks:
        log.note(f"In {file.path}: {'; '.join(file.remarks)}.")


def read_both(
    train_file: InputFile,
    settings: Settings,
    context: RankContext,
    held_out: Sequence[int] = (),
    known: Collection[str] = (),
) -> Items:
    """Read the training file and the validation file; without the second, hold out a share of the first.

    A resumed run gives the share that it has `held_out` and its `known` labels, which so outlast any change of rules.
    """
    log = context.log
    valid_file = inspect_file(settings, "valid", log) if settings.valid else train_file
    detect.refuse_idle_options([train_file, valid_file], settings)
    context.stage("reading the examples")
    task_class = registry.task_class(settings.task)
    items = read_items(task_class, train_file, settings, log, known)
    labels = task_class.labels_in(items, settings)
    valid = None
    if settings.valid and not (settings.sampling > 1 and is_one_split(train_file, valid_file)):
        valid = renaming.as_spelt_in(labels, read_items(task_class, valid_file, settings, log, labels), log)
    return divide(items, valid, labels, held_out, valid_file.path, settings, context)


def divide(
    items: list[Any],
    valid: list[Any] | None,
    labels: list[str],
    held_out: Sequence[int],
    valid_path: Path,
    settings: Settings,
    context: RankContext,
) -> Items:
    """Check the validation items for overlap; or, without any, hold out a share of the others."""
    task_class = registry.task_class(settings.task)
    is_held_out = valid is None
    if valid is not None:
        split = holdout.Split(items, valid, [], may_overlap=True)
    elif held_out:
        split = holdout.divided(items, set(held_out))
    elif settings.sampling == 1:
        split = holdout.split_by_keys(items, task_class)._replace(may_overlap=True)
    else:
        split = holdout.split(items, task_class, context.advance)
    if is_held_out and len(split.valid) < 2:
        message = f"{valid_path} has too few different examples to hold any out."
        raise InputError("too-small", message, "Give more, or validation examples with --valid.")
    findings: list[Finding] = []
    if split.may_overlap:
        found = holdout.overlap(split.train, split.valid, task_class, context.advance)
        findings += overlap(found, len(split.valid), valid_path, is_held_out=is_held_out)
    return Items(split.train, split.valid, labels, split.places, findings)


def read_items(
    task_class: type[Task], file: InputFile, settings: Settings, log: Log, known: Collection[str] = ()
) -> list[Any]:
    """Read a labelled file, for a model that has the `known` labels or else for a new one."""
    items = task_class.tidied(list(task_class.read(file, settings)), known, file, settings)
    for finding in file.findings.values():
        log.emit(finding)
    if not items:
        raise no_examples(file)
    return items


def encode(items: Items, settings: Settings, vocabulary: Vocabulary, context: RankContext) -> Examples:
    """Encode and audit the items. The list of training items is emptied, unless it is needed again."""
    log = context.log
    task = registry.task_class(settings.task)(items.labels, vocabulary, settings)
    in_file = [*items.train, *items.valid] if items.held_out else items.train
    counts = Counter(label for item in in_file for label, _ in sorted(task.expected(item), key=str))
    if description := task.describe(counts, len(in_file)):
        log.note(description)
    if items.held_out:
        log.note(f"Holding out {len(items.valid):,} examples for validation.")
    train, valid = (task.encode_all(each, context.advance) for each in (items.train, items.valid))
    for finding in (
        *items.findings,
        *rare_labels(counts),
        *unknown_tokens(task, train),
        *truncated(task, train, valid),
        *task.findings(train, "training"),
        *task.findings(valid, "validation"),
    ):
        log.emit(finding)
    note_windows(task, log, train, valid)
    sample = _bounded_sample(items.train, task)
    if not (task.keeps_training_items or train.is_averaged):
        items.train.clear()
    return Examples(task, train, valid, items.held_out, sample)


def is_one_split(train_file: InputFile, valid_file: InputFile) -> bool:
    """Say whether both flags name one data set, which could have had a split for each."""
    has_splits = bool(train_file.parts or train_file.json.key)
    same_split = (train_file.parts, train_file.json.key) == (valid_file.parts, valid_file.json.key)
    return has_splits and same_split and train_file.path == valid_file.path


def _bounded_sample(items: list[Any], task: Task) -> list[Any]:
    characters = sum(len(text) for item in items for text in task.texts(item))
    count = min(tfidf.MOST_EXAMPLES, math.ceil(len(items) * task.tfidf_characters / max(1, characters)))
    return [items[index] for index in np.sort(np.argsort(hashed("sample", np.arange(len(items))))[:count])]


def unknown_tokens(task: Task, data: Dataset) -> Iterator[Finding]:
    ids = data.rows.columns["ids"].values
    unknown = int((ids == task.vocabulary.ids["unk"]).sum())
    rate = unknown / max(1, unknown + int((~task.vocabulary.is_special[ids]).sum()))
    if rate > UNKNOWN_RATE:
        message = f"The model's tokenizer makes {rate:.1%} of the tokens unknown, so the model cannot read those words."
        fix = "Start from a model that knows this script, such as FacebookAI/xlm-roberta-base, or pretrain one."
        yield Finding("unknown-tokens", "warning" if rate > _NOTABLE_SHARE else "info", message, fix)


def note_windows(task: Task, log: Log, *datasets: Dataset) -> None:
    counts = [count for data in datasets for count in data.row_counts]
    if task.has_linear_head and (long := sum(count > 1 for count in counts)):
        how = "whose answers are averaged (--no-windows cuts them)" if task.head == "sequence" else "that overlap"
        longer = f"{long:,} of {len(counts):,} texts are longer than {task.settings.seq_len:,} tokens"
        log.note(f"{longer}, and are read whole, in windows {how}.")


def truncated(task: Task, *datasets: Dataset) -> Iterator[Finding]:
    cut = sum(data.truncated for data in datasets)
    total = sum(len(data.row_counts) for data in datasets)
    if not cut:
        return
    seq_len = task.settings.seq_len
    most = task.settings.model.max_positions or seq_len
    message = f"{cut:,} of {total:,} examples are cut at {seq_len:,} tokens, and the model never sees their ends."
    fix = f"If the ends matter, raise --seq-len: the model takes {most:,}."
    if seq_len >= most:
        fix = "If the ends matter, split the texts, or start from a model with a longer context, such as ModernBERT."
    if task.head == "sequence" and not task.settings.windows:
        fix = "If the ends matter, pass --windows, which reads them too."
    elif task.head == "sequence":
        message = f"{cut:,} of {total:,} pairs have two long texts, of which the shorter is cut to half of a window."
    elif task.head == "span":  # its passages go on in further rows
        message = f"{cut:,} of {total:,} questions are cut short."
        fix = "Check that the questions and the passages are not swapped."
    yield Finding("truncated", "warning" if cut > _NOTABLE_SHARE * total else "info", message, fix)


def rare_labels(counts: Mapping[str, int]) -> Iterator[Finding]:
    enough = np.clip(max(counts.values(), default=0) / _RARE_RATIO, _FEWEST_EXAMPLES, _FEW_EXAMPLES)
    rare = sorted((label for label in counts if counts[label] < enough), key=lambda label: (counts[label], label))
    if rare:
        listed = ", ".join(f"{label[:60]!r} ({counts[label]})" for label in rare[:_LISTED_LABELS])
        more = f" and {len(rare) - _LISTED_LABELS:,} more" if len(rare) > _LISTED_LABELS else ""
        message = f"Too few examples to learn or to score well, for {units.plural(len(rare), 'label')}: {listed}{more}."
        yield Finding("rare-labels", "warning", message, "Add examples of those labels, or merge them with others.")


def overlap(found: Overlap, total: int, path: Path, *, is_held_out: bool) -> Iterator[Finding]:
    count = found.copies + found.near
    if not count:
        return
    first = f", the first on line {found.first_line:,}" if found.first_line else ""
    message = (
        f"{count:,} of {total:,} validation examples in {path.name} overlap the training examples{first}: "
        f"{found.copies:,} are copies, and {found.near:,} are near copies or share a text. They flatter the score."
    )
    fix = "Remove them from one of the files; or drop --valid, and a share without any is held out."
    if is_held_out:
        fix = "The examples are too alike to be divided. For a true score, give different ones with --valid."
    if found.copies >= _LEAKED_COPIES * total or (count >= _LEAKED_NEAR * total and not is_held_out):
        yield Finding("leaked-validation", "warning", message, fix)
    else:
        severity: Severity = "warning" if count > _NOTABLE_SHARE * total else "info"
        yield Finding("duplicates", severity, message, fix, subject="validation")
