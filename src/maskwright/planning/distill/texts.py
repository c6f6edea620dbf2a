"""Reads the texts of a distilling run, with or without labels, as its teacher reads them."""

import filecmp
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskwright import units
from maskwright.config.request import Request
from maskwright.config.schema import Settings
from maskwright.data.readers.detect import FILE_OPTIONS, refuse_idle_options
from maskwright.data.readers.input_file import Split
from maskwright.data.readers.sources import find_sources
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained
from maskwright.inference import input_files
from maskwright.inference.input_files import Read
from maskwright.runtime.context import RankContext
from maskwright.storage.buckets import inputs
from maskwright.tasks import examples
from maskwright.tasks.base import no_examples, normalised
from maskwright.tasks.examples import Items
from maskwright.tasks.registry import task_class
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log


class Texts(NamedTuple):
    items: Items
    # The teacher's, with the training file's columns.
    settings: Settings
    train_has_labels: bool
    valid_has_labels: bool
    # The teacher's label for each of the files' numbers, where that was only assumed.
    guessed: dict[str, str]


def teachers_validation_file(teacher: Pretrained, train: str) -> str | None:
    """Return it if the teacher was trained on all of this file, of which no share could then score it fairly."""
    run = teacher.origin
    if isinstance(run, Path) or run.held_out or not run.settings.valid:
        return None
    theirs, ours, valid = (_path(name) for name in (run.settings.text[0], train, run.settings.valid))
    is_same = theirs.exists() and (theirs.samefile(ours) or filecmp.cmp(theirs, ours, shallow=False))
    return run.settings.valid if is_same and valid.exists() else None


def is_held_out_alike(teacher: Pretrained, texts: Texts) -> bool:
    """Say whether the validation examples are those that the teacher's own run held out."""
    held_out = texts.items.held_out
    return bool(held_out) and not isinstance(teacher.origin, Path) and teacher.origin.held_out == held_out


def flattered_teacher(teacher: Pretrained, texts: Texts) -> Iterator[Finding]:
    if texts.items.held_out and texts.valid_has_labels and not is_held_out_alike(teacher, texts):
        message = "If the teacher was trained on the held-out examples, its score there overstates the student's loss."
        yield Finding("flattered-teacher", "info", message, "If so, give examples that it has not seen, with --valid.")


def read(teacher: Pretrained, settings: Settings, given: Request, held_out: list[int], context: RankContext) -> Texts:
    """Read the training and the validation file. A resumed run gives the share that it has `held_out`."""
    log = context.log
    # A run's config.yaml names the teacher's columns even if its files lack them, so only other names must be there.
    theirs = input_files.columns_in(teacher.settings({}))
    stated = {key: name for key, name in input_files.columns_in(settings).items() if name != theirs.get(key)}
    usual = theirs | stated if teacher.task == "embed" else stated
    options = settings.model_dump(include={*FILE_OPTIONS, "language", "label_separator"}, exclude_none=True)
    options |= {key: given[key] for key in (*stated, "seq_len") if key in given}

    def read_file(name: str, split: Split) -> Read:
        try:
            found = input_files.read(teacher, _path(name), split, options, usual, settings.label_map, log)
        except InputError as error:
            if error.code != "unknown-label":
                raise
            fix = f"{error.fix} If those are no labels, remove their column: a student needs none."
            raise InputError(error.code, error.message, fix) from None
        if not found.has_labels:
            log.note(f"{found.file.path.name} has no labels, so the teacher's answers stand in for them.")
        return found

    context.stage("reading the examples")
    train = read_file(settings.text[0], "train")
    valid = read_file(settings.valid, "valid") if settings.valid else train
    refuse_idle_options([train.file, valid.file], settings)
    own = None if valid is train or examples.is_one_split(train.file, valid.file) else valid.items
    rules = train.settings.model_copy(update={"sampling": settings.sampling})
    items = examples.divide(train.items, own, teacher.labels, held_out, valid.file.path, rules, context)
    return Texts(items, train.settings, train.has_labels, valid.has_labels, train.guessed | valid.guessed)


def unlabelled(teacher: Pretrained, texts: Texts, settings: Settings, log: Log) -> Iterator[Any]:
    """Yield the items of `--unlabelled` as they are needed, apart from those that the other files have."""
    kind = task_class(teacher.task)
    # Its files may be laid out in any way, but one that has the training file's columns is read by them.
    columns = texts.settings.model_dump(include={"text_column", "pair_column"}, exclude_none=True)
    known = {normalised(text) for item in (*texts.items.train, *texts.items.valid) for text in kind.texts(item)}
    for source in find_sources(settings.unlabelled, None, log):
        given = settings.model_dump(include={"encoding"}, exclude_none=True)
        file = input_files.inspect_unlabelled(teacher, source.path, "train", given)
        named = {"text_column": source.text_column} if source.text_column else {}
        if not (named or kind.head == "token") and {*file.columns} >= {*columns.values()}:
            named = columns
        examples.note_remarks(file, log)
        count = new = 0
        for item in input_files.unlabelled(teacher, file, given | named):
            count += 1
            if any(kind.texts(item)) and not known.issuperset(map(normalised, kind.texts(item))):
                new += 1
                yield item
        if not count:
            raise no_examples(file)
        others = f"; {count - new:,} more are empty, or in the other files" if new < count else ""
        log.note(f"{file.path.name} adds {units.plural(new, 'text')}{others}.")


def _path(name: str) -> Path:
    return Path(inputs.cached(name)).expanduser()
