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
from maskwright.tasks.dataset import encode_in_chunks
from maskwright.tasks.transfer_set import TransferSet
from maskwright.tasks.variants import Variants
from maskwright.telemetry.log import Log


class Lesson(NamedTuple):
    teacher: Teacher
    texts: Texts
    # Of the rows to train on, before any variants.
    token_counts: np.ndarray
    rows: int
    longest: int
    # Of the teacher and those rows; and of the validation rows too.
    train_fingerprint: str
    fingerprint: str


def gather(teacher: Teacher, texts: Texts, settings: Settings) -> Lesson:
    context = teacher.context
    counts = np.zeros(teacher.source.vocabulary.size, np.int64)
    rows = longest = 0
    digest = hashlib.sha256(teacher.fingerprint.encode())
    for chunk in _own_rows(teacher, texts, settings, context.log):
        tokens = np.concatenate(chunk)
        digest.update(tokens.tobytes())
        counts += np.bincount(tokens["ids"], minlength=len(counts))
        rows += len(chunk)
        longest = max(longest, *map(len, chunk))
    of_train = digest.hexdigest()[:32]
    for row in encode_in_chunks(teacher.task.encode, texts.items.valid, context.advance).rows:
        digest.update(row["ids"].tobytes() + row["labels"].tobytes())
    return Lesson(teacher, texts, counts, rows, longest, of_train, digest.hexdigest()[:32])


def for_validation(lesson: Lesson) -> TransferSet:
    """Return the validation rows, with the teacher's outputs."""
    teacher = lesson.teacher
    transfer = teacher.transfer_set("valid", lesson.fingerprint, partial(teacher.encoded, lesson.texts.items.valid))
    teacher.label(transfer, "the validation examples")
    return transfer


def for_training(lesson: Lesson, settings: Settings, is_kept: np.ndarray) -> TransferSet:
    """Return the rows to train on, whose variants have only the tokens that are kept. They may lack outputs yet."""
    key = f"{lesson.train_fingerprint}, {settings.variants} variants of {is_kept.sum()} tokens, seed {settings.seed}"
    return lesson.teacher.transfer_set("train", key, partial(_with_variants, lesson, settings, is_kept))


def describe(lesson: Lesson, transfer: TransferSet, variants: int | None) -> str:
    also = f", and on {units.plural(variants, 'variant')} of each" if variants else ""
    return (
        f"The teacher is run once on {units.plural(lesson.rows, 'text')}{also}: "
        f"{units.count(transfer.lengths.sum())} tokens, whose outputs take {units.size(transfer.bytes_to_come)}."
    )


def _own_rows(teacher: Teacher, texts: Texts, settings: Settings, log: Log) -> Iterator[list[np.ndarray]]:
    for items in (texts.items.train, unlabelled(teacher.source, texts, settings, log)):
        yield from filter(len, teacher.encoded(items))


def _with_variants(lesson: Lesson, settings: Settings, is_kept: np.ndarray) -> Iterator[list[np.ndarray]]:
    own_rows = partial(_own_rows, lesson.teacher, lesson.texts, settings, Log())  # `gather` has said all there is
    yield from own_rows()
    if count := settings.variants:
        variants = Variants(lesson.teacher.source.vocabulary, lesson.token_counts, is_kept, settings.seed)
        for number, rows in enumerate(own_rows()):
            yield from (variants.of(rows, number * count + copy) for copy in range(count))
