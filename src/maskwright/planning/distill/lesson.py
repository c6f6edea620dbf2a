"""What a teacher is to label: the run's texts as rows, counted and fingerprinted, and then with their variants."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.planning.distill.teacher import Teacher
from maskwright.planning.distill.texts import Texts, unlabelled
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.transfer_set import TransferSet, as_tokens
from maskwright.tasks.variants import Variants
from maskwright.telemetry.log import Log


class Lesson(NamedTuple):
    teacher: Teacher
    texts: Texts
    # Of the rows to train on, before any variants.
    token_counts: np.ndarray
    rows: int
    longest: int
    # Whether no text was cut, or went on in another row.
    all_fit: bool
    # Of the teacher and those rows; and of the validation rows too.
    train_fingerprint: str
    fingerprint: str


def gather(teacher: Teacher, texts: Texts, settings: Settings) -> Lesson:
    counts = np.zeros(teacher.source.vocabulary.size, np.int64)
    rows = longest = 0
    all_fit = True
    digest = hashlib.sha256(teacher.fingerprint.encode())
    for data in _to_train_on(teacher, texts, settings, teacher.context.log):
        tokens = np.concatenate(_as_tokens(data))
        digest.update(tokens.tobytes())
        counts += np.bincount(tokens["ids"], minlength=len(counts))
        rows += len(data.rows)
        longest = max(longest, int(data.lengths.max()))
        all_fit &= data.all_fit
    of_train = digest.hexdigest()[:32]
    for data in teacher.encoded(texts.items.valid):
        all_fit &= data.all_fit
        for row in data.rows:
            digest.update(row["ids"].tobytes() + row["labels"].tobytes())
    return Lesson(teacher, texts, counts, rows, longest, all_fit, of_train, digest.hexdigest()[:32])


def for_validation(lesson: Lesson) -> TransferSet:
    """Return the validation rows, with the teacher's outputs."""
    teacher = lesson.teacher
    transfer = teacher.transfer_set(
        "valid", lesson.fingerprint, map(_as_tokens, teacher.encoded(lesson.texts.items.valid))
    )
    teacher.label(transfer, "the validation examples")
    return transfer


def for_training(lesson: Lesson, settings: Settings, is_kept: np.ndarray) -> TransferSet:
    """Return the rows to train on, whose variants have only the tokens that are kept. They may lack outputs yet."""
    key = f"{lesson.train_fingerprint}, {settings.variants} variants of {is_kept.sum()} tokens, seed {settings.seed}"
    return lesson.teacher.transfer_set("train", key, _with_variants(lesson, settings, is_kept))


def describe(lesson: Lesson, transfer: TransferSet, variants: int | None) -> str:
    also = f", and on {units.plural(variants, 'variant')} of each" if variants else ""
    return (
        f"The teacher is run once on {units.plural(lesson.rows, 'text')}{also}: "
        f"{units.count(transfer.lengths.sum())} tokens, whose outputs take {units.size(transfer.bytes_to_come)}."
    )


def _to_train_on(teacher: Teacher, texts: Texts, settings: Settings, log: Log) -> Iterator[Dataset]:
    for items in (texts.items.train, unlabelled(teacher.source, texts, settings, log)):
        yield from (data for data in teacher.encoded(items) if len(data.rows))


def _as_tokens(data: Dataset) -> list[np.ndarray]:
    return list(map(as_tokens, data.rows))


def _with_variants(lesson: Lesson, settings: Settings, is_kept: np.ndarray) -> Iterator[list[np.ndarray]]:
    chunks = partial(_to_train_on, lesson.teacher, lesson.texts, settings, Log())  # `gather` has said all there is
    yield from map(_as_tokens, chunks())
    if count := settings.variants:
        variants = Variants(lesson.teacher.source.vocabulary, lesson.token_counts, is_kept, settings.seed)
        for number, rows in enumerate(map(_as_tokens, chunks())):
            yield from (variants.of(rows, number * count + copy) for copy in range(count))
