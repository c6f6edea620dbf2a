"""Merges tokenized shards into a corpus's files, and chooses the validation split on the way."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from maskwright.data.corpus.store import OFFSET
from maskwright.data.readers.sources import Group
from maskwright.runtime.context import RankContext
from maskwright.storage import files

ShardFiles = Sequence[tuple[Group, Path]]
# How many documents of a group are considered for validation, which bounds the memory. A guess.
_CANDIDATES = 200_000


def held_out_hashes(shards: ShardFiles, rank: RankContext) -> np.ndarray:
    """Return the hashes of the validation documents: from each group, those with the lowest hashes.

    The hash is of the tokens, so all copies of a document fall on the same side of the split.
    """
    chosen: list[int] = []
    for group in _groups(shards):
        paths = [path for member, path in shards if member == group]
        hashes, sizes, total_tokens = _lowest_hashes(paths, rank)
        target = _validation_tokens(total_tokens)
        limit = min(2 * target, total_tokens / 2)
        taken = 0.0
        for document_hash, size in zip(hashes.tolist(), sizes.tolist(), strict=True):
            fits = taken < target and taken + size <= limit
            better_than_nothing = taken == 0 and size <= total_tokens / 3
            if fits or better_than_nothing:
                chosen.append(document_hash)
                taken += size
    return np.array(chosen, np.uint64)


def _groups(shards: ShardFiles) -> list[Group]:
    return list(dict.fromkeys(group for group, _ in shards))


def _validation_tokens(total_tokens: int) -> float:
    """Return how many tokens to hold out: 2%, up to 10% of a small group, and at most 500,000. All are guesses."""
    least = min(0.1 * total_tokens, 16_000)
    return min(max(0.02 * total_tokens, least), 500_000)


def _lowest_hashes(paths: Sequence[Path], rank: RankContext) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the lowest document hashes in order, the tokens in all copies of each, and the shards' total tokens."""
    hashes = np.zeros(0, np.uint64)
    sizes: np.ndarray = np.zeros(0)
    total_tokens = 0
    for path in paths:
        with np.load(path) as shard:
            new_hashes = shard["document_hashes"]
            new_sizes = shard["document_lengths"]
        total_tokens += int(new_sizes.sum())
        if len(hashes) == _CANDIDATES:
            is_low = new_hashes <= hashes[-1]
            new_hashes = new_hashes[is_low]
            new_sizes = new_sizes[is_low]
        hashes, inverse = np.unique(np.concatenate([hashes, new_hashes]), return_inverse=True)
        sizes = np.bincount(inverse, weights=np.concatenate([sizes, new_sizes]))
        hashes = hashes[:_CANDIDATES]
        sizes = sizes[:_CANDIDATES]
        rank.advance()
    return hashes, sizes, total_tokens


class _ArrayWriter:
    """Appends arrays to a file, and hashes them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()

    def append(self, array: np.ndarray) -> None:
        self._file.write(array.data)
        self._digest.update(array.data)

    def finish(self) -> str:
        """Flush the file to the disk, and return the digest of the arrays."""
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._digest.hexdigest()


def write_split(
    folder: Path,
    split: str,
    shards: ShardFiles,
    hashes: np.ndarray,
    listed: bool,
    vocabulary_size: int,
    rank: RankContext,
) -> tuple[list[dict[str, Any]], str]:
    """Write one split's files, and return its partitions' entries for the index and a digest of its content.

    The split takes the documents that are in `hashes` if `listed`, and otherwise all the others.
    """
    groups = _groups(shards)
    parts: list[dict[str, Any]] = [{"group": asdict(group), "documents": 0, "pairable_tokens": 0} for group in groups]
    counts = np.zeros((len(groups), vocabulary_size), np.int64)
    with (
        (folder / f"{split}.tokens").open("wb") as token_file,
        (folder / f"{split}.sentences").open("wb") as sentence_file,
        (folder / f"{split}.documents").open("wb") as document_file,
    ):
        # Offsets start with a zero, which is not part of the digest.
        sentence_file.write(bytes(OFFSET.itemsize))
        document_file.write(bytes(OFFSET.itemsize))
        token_writer = _ArrayWriter(token_file)
        sentence_writer = _ArrayWriter(sentence_file)
        document_writer = _ArrayWriter(document_file)
        offset = 0
        for group, path in shards:
            rank.advance(1)
            with np.load(path) as shard:
                keep = np.isin(shard["document_hashes"], hashes, invert=not listed)
                if not keep.any():
                    continue
                document_lengths = shard["document_lengths"]
                sentence_counts = shard["document_sentences"]
                tokens = shard["tokens"][np.repeat(keep, document_lengths)]
                sentence_lengths = shard["sentence_lengths"][np.repeat(keep, sentence_counts)]
            token_writer.append(tokens)
            sentence_writer.append(offset + np.cumsum(sentence_lengths, dtype=OFFSET))
            document_writer.append(offset + np.cumsum(document_lengths[keep], dtype=OFFSET))
            offset += len(tokens)

            index = groups.index(group)
            counts[index] += np.bincount(tokens, minlength=vocabulary_size)
            parts[index]["documents"] += int(keep.sum())
            parts[index]["pairable_tokens"] += int(document_lengths[keep & (sentence_counts > 1)].sum())
        digest = token_writer.finish() + sentence_writer.finish() + document_writer.finish()
    np.save(folder / f"{split}.counts.npy", counts)
    files.sync(folder / f"{split}.counts.npy")
    return parts, digest
