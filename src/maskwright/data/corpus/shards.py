"""The second pass: the text is cut into shards, and each is tokenized into a file of its own.

Cuts depend on the text alone, so the result does not depend on the number of workers or machines. A shard's file
is named after its content, so a repeated `prepare` finds the finished ones.
"""

import hashlib
import io
import os
import signal
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from maskwright import files
from maskwright.data.corpus import tokenization
from maskwright.data.corpus.scan import TextStats, read
from maskwright.data.readers.sources import Group, Source
from maskwright.data.readers.stream import END, Context, Ids, cut
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.telemetry.log import Log

SHARD_CHARACTERS = 2_000_000
_worker_encoder: list[tokenization.TextEncoder] = []


@dataclass(frozen=True)
class Shard:
    path: Path
    group: Group
    sentence_mode: str
    documents: list[list[str]]
    characters: int


def cut_shards(
    sources: Sequence[Source], context: Context, surveyed: TextStats, folder: Path, salt: str
) -> Iterator[Shard]:
    for group, characters in surveyed.characters.items():
        members = [source for source in sources if source.group == group]
        mode = "aligned" if group.aligned_language else context.options.sentences
        # Long documents are stored as passages, so that even one giant line can give a held-out share.
        limit = None if group.aligned_language else min(max(characters // 50, 1000), 128_000)
        batch: list[list[str]] = []
        size = 0
        for passage in _passages(members, context, limit):
            batch.append(passage)
            size += sum(map(len, passage))
            if size + 20 * len(batch) >= SHARD_CHARACTERS:
                yield _shard(folder, salt, group, mode, batch, size)
                batch, size = [], 0
        if batch:
            yield _shard(folder, salt, group, mode, batch, size)


def _passages(sources: Sequence[Source], context: Context, limit: int | None) -> Iterator[list[str]]:
    lines: list[str] = []
    size = 0
    for item in chain.from_iterable(read(source, context) for source in sources):
        if item is END:
            if lines:
                yield lines
            lines, size = [], 0
            continue
        for line in cut(item, limit) if limit and len(item) > limit and not isinstance(item, Ids) else (item,):
            if limit and lines and size + len(line) > limit:
                yield lines
                lines, size = [], 0
            lines.append(line)
            size += len(line)


def _shard(folder: Path, salt: str, group: Group, mode: str, documents: list[list[str]], size: int) -> Shard:
    content = "\n\n".join(map("\n".join, documents))
    name = hashlib.sha256(f"{salt}{group.stored_key}{mode}{content}".encode()).hexdigest()[:32]
    return Shard(folder / f"{name}.npz", group, mode, documents, size)


def tokenize_all(
    shards: Iterable[Shard], vocabulary: Vocabulary, workers: int, share: tuple[int, int], log: Log
) -> list[tuple[Group, Path]]:
    """Tokenize this rank's `share` (rank, ranks) of the shards that have no file yet. Returns all shards' files."""
    import loky

    pool = None
    if workers > 1:
        single_threaded = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        arguments = (vocabulary, os.getpid())
        pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=arguments, env=single_threaded)
    encoder = tokenization.TextEncoder(vocabulary)
    paths: list[tuple[Group, Path]] = []
    pending: deque[tuple[Future[None], int]] = deque()
    reused = 0

    def wait_until(at_most: int) -> None:
        while len(pending) > at_most:
            future, characters = pending.popleft()
            future.result()
            log.advance(characters)

    try:
        for index, shard in enumerate(shards):
            paths.append((shard.group, shard.path))
            mine = index % share[1] == share[0]
            if not mine or shard.path.exists():
                reused += mine
                log.advance(shard.characters)
            elif pool:
                pending.append((pool.submit(_tokenize_in_worker, shard), shard.characters))
                wait_until(2 * workers)
            else:
                tokenize(shard, encoder)
                log.advance(shard.characters)
        wait_until(0)
    except loky.BrokenProcessPool:
        log.beat()  # a signal sent to the whole job ends the workers too
        fix = "Repeat the command, perhaps with fewer --workers; finished shards are kept."
        raise MaskwrightError("killed", "A tokenizing process was killed, probably for memory.", fix) from None
    finally:
        if pool:
            pool.shutdown()
    if reused:
        log.note(f"Reused {reused} of {len(paths)} shards that were already tokenized.")
    return paths


def _start_worker(vocabulary: Vocabulary, parent: int) -> None:
    for name in ("SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    host.end_with_parent(parent)
    _worker_encoder.append(tokenization.TextEncoder(vocabulary))


def _tokenize_in_worker(shard: Shard) -> None:
    tokenize(shard, _worker_encoder[0])


def tokenize(shard: Shard, encoder: tokenization.TextEncoder) -> None:
    language, aligned = shard.group.language or "en", shard.sentence_mode == "aligned"
    split = shard.sentence_mode == "split" or (
        shard.sentence_mode == "auto" and not tokenization.one_sentence_a_line(shard.documents, language)
    )
    texts = [lines if aligned else list(tokenization.sentences(lines, language, split)) for lines in shard.documents]
    encoded = iter(encoder(list(chain.from_iterable(texts))))
    # A sentence of control characters alone may come back without tokens.
    documents = [[ids for _ in sentences if (ids := next(encoded))] for sentences in texts]
    documents = [document for document in documents if len(document) >= (2 if aligned else 1)]
    joined = [b"".join(document) for document in documents]
    lines = Counter(chain.from_iterable(shard.documents))
    repeated = sorted((line for line in lines if lines[line] > 1), key=lambda line: (1 - lines[line]) * len(line))[:20]
    content = io.BytesIO()
    np.savez(
        content,
        tokens=np.frombuffer(b"".join(joined), encoder.dtype),
        sentence_lengths=np.array([len(ids) for ids in chain(*documents)], np.uint32) // encoder.dtype.itemsize,
        document_sentences=np.array(list(map(len, documents)), np.uint32),
        document_lengths=np.array(list(map(len, joined)), np.uint32) // encoder.dtype.itemsize,
        document_hashes=_hashes(joined),
        line_hashes=_hashes(line.encode() for line in lines),
        line_lengths=np.array(list(map(len, lines)), np.uint32),
        repeated_lines=np.array([line[:200] for line in repeated], str),
        repeated_counts=np.array([lines[line] for line in repeated], np.int64),
        characters=shard.characters,
    )
    files.write_atomically(shard.path, content.getvalue())


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), "<u8")
