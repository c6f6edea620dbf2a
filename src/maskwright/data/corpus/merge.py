"""Joining tokenized shards into the store, and choosing the held-out documents on the way."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.corpus.store import OFFSET
from maskwright.data.readers.sources import Group
from maskwright.telemetry.log import Log

ShardFiles = Sequence[tuple[Group, Path]]
_CANDIDATES = 200_000


def held_out_hashes(shards: ShardFiles, log: Log) -> np.ndarray:
    """From each group, the documents with the lowest hashes: 2% of its tokens, more if it is small, at most 500k.

    The hash is of the tokens, so all copies of a document fall on the same side.
    """
    chosen: list[int] = []
    for group in dict.fromkeys(group for group, _ in shards):
        hashes, total = np.zeros(0, np.uint64), 0
        tokens: np.ndarray = np.zeros(0)
        for path in (path for member, path in shards if member == group):
            with np.load(path) as shard:
                new, lengths = shard["document_hashes"], shard["document_lengths"]
            total += int(lengths.sum())
            low = new <= hashes[-1] if len(hashes) == _CANDIDATES else slice(None)
            hashes, inverse = np.unique(np.concatenate([hashes, new[low]]), return_inverse=True)
            tokens = np.bincount(inverse, np.concatenate([tokens, lengths[low]]))[:_CANDIDATES]
            hashes = hashes[:_CANDIDATES]
            log.beat()
        target = min(max(0.02 * total, min(0.1 * total, 16_000)), 500_000)
        taken = 0.0
        for key, size in zip(hashes.tolist(), tokens.tolist(), strict=True):
            if (taken < target and taken + size <= min(2 * target, total / 2)) or (not taken and size <= total / 3):
                chosen.append(key)
                taken += size
    return np.array(chosen, np.uint64)


def write_split(
    folder: Path, split: str, shards: ShardFiles, hashes: np.ndarray, listed: bool, vocabulary_size: int, log: Log
) -> tuple[list[dict[str, Any]], str]:
    """Write the documents that are `listed` in `hashes`, or those that are not. Returns the parts and a digest."""
    groups = list(dict.fromkeys(group for group, _ in shards))
    parts: list[dict[str, Any]] = [{"group": asdict(group), "documents": 0, "pairable_tokens": 0} for group in groups]
    counts = np.zeros((len(groups), vocabulary_size), np.int64)
    digests = [hashlib.sha256() for _ in range(3)]
    with (
        (folder / f"{split}.tokens").open("wb") as token_file,
        (folder / f"{split}.sentences").open("wb") as sentence_file,
        (folder / f"{split}.documents").open("wb") as document_file,
    ):
        outputs = (token_file, sentence_file, document_file)
        for file in outputs[1:]:
            file.write(bytes(OFFSET.itemsize))
        offset = 0
        for group, path in shards:
            log.advance(1)
            with np.load(path) as shard:
                keep = np.isin(shard["document_hashes"], hashes) == listed
                if not keep.any():
                    continue
                lengths, sentence_counts = shard["document_lengths"], shard["document_sentences"]
                tokens = shard["tokens"][np.repeat(keep, lengths)]
                sentence_lengths = shard["sentence_lengths"][np.repeat(keep, sentence_counts)]
            ends = [offset + np.cumsum(sizes, dtype=OFFSET) for sizes in (sentence_lengths, lengths[keep])]
            for file, digest, array in zip(outputs, digests, (tokens, *ends), strict=True):
                file.write(array.data)
                digest.update(array.data)
            offset += len(tokens)
            index = groups.index(group)
            counts[index] += np.bincount(tokens, minlength=vocabulary_size)
            parts[index]["documents"] += int(keep.sum())
            parts[index]["pairable_tokens"] += int(lengths[keep & (sentence_counts > 1)].sum())
        for file in outputs:
            file.flush()
            os.fsync(file.fileno())
    np.save(folder / f"{split}.counts.npy", counts)
    return parts, "".join(digest.hexdigest() for digest in digests)
