"""Merges tokenized shards into a corpus's files, and chooses the validation split on the way."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.corpus import audit, store
from maskwright.data.corpus.store import OFFSET, json_digest
from maskwright.data.readers.sources import Group
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.runtime.context import RankContext
from maskwright.storage import files

ShardFiles = Sequence[tuple[Group, Path]]
# How many documents of a group are considered for validation, which bounds the memory. A guess.
_CANDIDATES = 200_000


def write_corpus(
    folder: Path,
    train: ShardFiles,
    valid: ShardFiles,
    vocabulary: Vocabulary,
    index: dict[str, Any],
    report: dict[str, Any],
    rank: RankContext,
) -> None:
    """Join the shards into the store, and write its index last. Without `valid`, some of `train` is held out."""
    rank.stage("writing the corpus", len(train) + len(valid or train))
    held_out = np.zeros(0, np.uint64) if valid else _held_out_hashes(train, rank)
    write = partial(_write_split, folder, hashes=held_out, vocabulary_size=vocabulary.size, rank=rank)
    train_parts, train_counts, train_digest = write("train", train, listed=False)
    valid_parts, valid_counts, valid_digest = write("valid", valid or train, listed=not valid)
    entries = {"train": train_parts, "valid": valid_parts}
    counts = train_counts + valid_counts
    report |= audit.shard_audit([path for _, path in train or valid], rank) | {
        "tokens": int(counts.sum()),
        "held_out_tokens": int(valid_counts.sum()),
        "vocab_size": vocabulary.size,
        "unknown_rate": float(counts[vocabulary.ids["unk"]] / max(1, counts.sum())),
        "baseline": float(-(audit.log_frequencies(train_counts) * counts).sum() / max(1, counts.sum())),
        "fingerprint": json_digest([[vocabulary.fingerprint, train_digest, valid_digest], entries]),
    }
    files.write_atomically(folder / "tokenizer.json", vocabulary.tokenizer.to_str())
    index = index | {"blocks": store.write_checksums(folder, rank.advance)}
    content = {"maskwright_corpus": store.FORMAT, **index, "special_ids": vocabulary.ids, **entries, "audit": report}
    files.write_atomically(folder / store.INDEX, json.dumps(content, indent=1))


def _held_out_hashes(shards: ShardFiles, rank: RankContext) -> np.ndarray:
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
            hashes, inverse = np.unique(np.concatenate([hashes, shard["document_hashes"]]), return_inverse=True)
            sizes = np.bincount(inverse, weights=np.concatenate([sizes, shard["document_lengths"]]))
            total_tokens += int(shard["document_lengths"].sum())
        hashes = hashes[:_CANDIDATES]
        sizes = sizes[:_CANDIDATES]
        rank.advance()
    return hashes, sizes, total_tokens


def _write_split(
    folder: Path,
    split: str,
    shards: ShardFiles,
    hashes: np.ndarray,
    listed: bool,
    vocabulary_size: int,
    rank: RankContext,
) -> tuple[list[dict[str, Any]], np.ndarray, str]:
    """Write one split's files. Return its partitions' entries for the index, its tokens' counts and its digest.

    The split takes the documents that are in `hashes` if `listed`, and otherwise all the others.
    """
    groups = _groups(shards)
    parts: list[dict[str, Any]] = [{"group": asdict(group), "documents": 0, "pairable_tokens": 0} for group in groups]
    counts = np.zeros((len(groups), vocabulary_size), np.int64)
    digests = {name: hashlib.sha256() for name in ("tokens", "sentences", "documents")}
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / f"{split}.{name}").open("wb")) for name in digests}
        # Offsets start with a zero, which is not part of the digest.
        outputs["sentences"].write(bytes(OFFSET.itemsize))
        outputs["documents"].write(bytes(OFFSET.itemsize))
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
            sentence_ends = offset + np.cumsum(sentence_lengths, dtype=OFFSET)
            document_ends = offset + np.cumsum(document_lengths[keep], dtype=OFFSET)
            for name, array in zip(digests, (tokens, sentence_ends, document_ends), strict=True):
                outputs[name].write(array.data)
                digests[name].update(array.data)
            offset += len(tokens)

            index = groups.index(group)
            counts[index] += np.bincount(tokens, minlength=vocabulary_size)
            parts[index]["documents"] += int(keep.sum())
            parts[index]["pairable_tokens"] += int(document_lengths[keep & (sentence_counts > 1)].sum())
    np.save(folder / f"{split}.counts.npy", counts)
    for name in (*digests, "counts.npy"):
        files.sync(folder / f"{split}.{name}")
    return parts, counts.sum(0), "".join(digest.hexdigest() for digest in digests.values())
