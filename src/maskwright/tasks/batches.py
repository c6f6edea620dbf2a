"""Puts examples that are held in memory in batches: which go together, and as what arrays."""

import math
from collections.abc import Sequence

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import hashed, shuffled
from maskwright.tasks import packer
from maskwright.tasks.base import Task
from maskwright.tasks.dataset import Example

# Batches are cut from pools of this many, sorted by length, so that little of a batch is padding. A guess.
_BATCHES_PER_POOL = 32
# A batch to predict for has fewer rows if they are longer.
_TOKENS_PER_ROW = 64


def of_epoch(epoch: int, lengths: np.ndarray, batch_size: int, seed: int) -> list[np.ndarray]:
    """Return batches that hold each row once. Their sizes differ by one at most, and may be below `batch_size`."""
    count = len(lengths)
    batches = math.ceil(count / batch_size)
    edges = np.arange(batches + 1) * count // batches
    drawn = shuffled(epoch * count + np.arange(count), count, seed, "order")
    pools = np.repeat(np.arange(batches) // per_pool(count, batch_size), np.diff(edges))
    in_order = np.split(drawn[np.lexsort((lengths[drawn], pools))], edges[1:-1])
    return [in_order[index] for index in np.argsort(hashed(seed, "batches", epoch, np.arange(batches)))]


def of_pool(pool: int, lengths: np.ndarray, batch_size: int, seed: int) -> list[np.ndarray]:
    """Return the batches of one pool of an endless stream, which may span two epochs. This is `sampling: 1`."""
    batches = per_pool(len(lengths), batch_size)
    pool_size = batches * batch_size
    drawn = shuffled(pool * pool_size + np.arange(pool_size), len(lengths), seed, "order")
    by_length = drawn[np.argsort(lengths[drawn], kind="stable")].reshape(batches, batch_size)
    return list(by_length[np.argsort(hashed(seed, "batches", pool, np.arange(batches)))])


def per_pool(count: int, batch_size: int) -> int:
    # A pool of at most half the data keeps batches from being the same in every epoch.
    return max(1, min(_BATCHES_PER_POOL, count // (2 * batch_size)))


def by_length(rows: Sequence[int], lengths: np.ndarray, most_rows: int) -> list[list[int]]:
    """Return rows to predict for in batches of similar lengths, with fewer rows where they are long."""
    batches: list[list[int]] = []
    for row in sorted(rows, key=lengths.__getitem__):
        if not batches or len(batches[-1]) >= min(most_rows, most_rows * _TOKENS_PER_ROW // lengths[row]):
            batches.append([])
        batches[-1].append(row)
    return batches


def packed(
    examples: Sequence[Example],
    arrangement: packer.Arrangement,
    pad_id: int,
    settings: Settings,
    by_slot: Sequence[str] = (),
) -> Rows:
    """Write examples into the rows of an arrangement, with their language if the model reads one."""
    rows = packer.pack(examples, arrangement, pad_id, by_slot)
    if settings.model.languages:
        rows["languages"] = np.full_like(rows["ids"], settings.model.language_id(settings.language))
    return rows


def collate(examples: Sequence[Example], task: Task, language: str | None, fixed_shape: bool = False) -> Rows:
    """Pad examples to one length, and stack them."""
    fillers = {"ids": task.vocabulary.ids["pad"], "labels": IGNORE}
    rows = {}
    for name, first in examples[0].items():
        arrays = [example[name] for example in examples]
        length = task.settings.seq_len if fixed_shape else max(map(len, arrays))
        rows[name] = np.full((len(arrays), length, *first.shape[1:]), fillers.get(name, 0), first.dtype)
        for row, array in zip(rows[name], arrays, strict=True):
            row[: len(array)] = array
    lengths = np.array([len(example["ids"]) for example in examples])
    rows["documents"] = (np.arange(rows["ids"].shape[1]) < lengths[:, None]).astype(np.int64)
    if task.settings.model.languages:
        rows["languages"] = np.full_like(rows["ids"], task.settings.model.language_id(language))
    return rows
