"""Reads a fine-tuning run's two files into encoded examples, and tells the user what it found there."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.buckets import inputs
from maskwright.config.schema import Settings
from maskwright.data.readers import detect
from maskwright.data.readers.input_file import InputFile, Split
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.runtime.context import RankContext
from maskwright.tasks.finetune import holdout, registry
from maskwright.tasks.finetune.base import SupervisedTask, no_examples
from maskwright.tasks.finetune.dataset import Dataset, encode_in_chunks
from maskwright.telemetry.log import Log


class Examples(NamedTuple):
    task: SupervisedTask
    train: Dataset
    valid: Dataset

    def fingerprints(self) -> dict[str, str]:
        """Return hashes of the training rows, and of all rows. Checkpoints store them."""
        digest = hashlib.sha256()
        found = {}
        for name, data in (("train_fingerprint", self.train), ("fingerprint", self.valid)):
            for row in data.rows:
                digest.update(row["ids"].tobytes() + row["labels"].tobytes())
            found[name] = digest.hexdigest()[:32]
        return found


def inspect_file(settings: Settings, split: Split, log: Log) -> InputFile:
    """Inspect the training or the validation file, and say what was inferred."""
    name = settings.text[0] if split == "train" else str(settings.valid)
    file = registry.inspect(Path(inputs.cached(name)).expanduser(), settings, split)
    note_remarks(file, log)
    return file


def note_remarks(file: InputFile, log: Log) -> None:
    if file.remarks:
        log.note(f"In {file.path}: {'; '.join(file.remarks)}.")


def read_examples(train_file: InputFile, settings: Settings, vocabulary: Vocabulary, context: RankContext) -> Examples:
    """Read the training file and the validation file; without the second, hold out a share of the first."""
    log = context.log
    valid_file = inspect_file(settings, "valid", log) if settings.valid else train_file
    detect.refuse_idle_options([train_file, valid_file], settings)
    context.stage("reading the examples")
    task_class = registry.task_class(settings.task)
    items = read_items(task_class, train_file, settings, log)
    task = task_class(task_class.labels_in(items, settings), vocabulary, settings)
    if description := task.describe(items):
        log.note(description)
    if settings.valid:
        valid_items = read_items(task_class, valid_file, settings, log)
    else:
        items, valid_items = holdout.split(items, task_class)
        if len(valid_items) < 2:
            message = f"{train_file.path} has too few different examples to hold any out."
            raise InputError("too-small", message, "Give more, or validation examples with --valid.")
        log.note(f"Holding out {len(valid_items):,} examples for validation, none of which is also trained on.")
    return Examples(task, _encode(task, items, train_file, context), _encode(task, valid_items, valid_file, context))


def read_items(task_class: type[SupervisedTask], file: InputFile, settings: Settings, log: Log) -> list[Any]:
    items = list(task_class.read(file, settings))
    for finding in file.findings.values():
        log.emit(finding)
    if not items:
        raise no_examples(file)
    return items


def _encode(task: SupervisedTask, items: list[Any], file: InputFile, context: RankContext) -> Dataset:
    """Encode the items, and empty their list unless the task needs them for its scores."""
    data = encode_in_chunks(task.encode, items, context.advance)
    if data.truncated:
        share = f"{data.truncated:,} of {len(items):,}"
        context.log.note(f"{file.path}: {share} examples truncated to --seq-len {task.settings.seq_len}.")
    if not task.scores_items:
        items.clear()
    return data
