"""Makes the second pass over the text: cuts it into shards, and tokenizes each into a file of its own.

Cuts depend on the input alone, so the result does not depend on the number of workers or machines. A shard's file
is named after its content, so a repeated `prepare` finds the finished ones.
"""

import hashlib
import io
import sys
import zipfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

from maskwright.data.corpus import sharing, tokenization
from maskwright.data.corpus.scan import TextStats
from maskwright.data.corpus.sharing import Inspected, Part, worker_pool
from maskwright.data.readers.plain import Ids, by_document, cut
from maskwright.data.readers.sources import Group
from maskwright.data.readers.text import ReaderContext, read
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.runtime.context import RankContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import files

# The size of a shard, and what each document adds to it besides its text. Both are guesses.
SHARD_CHARACTERS = 2_000_000
_DOCUMENT_OVERHEAD = 20
# In a worker process, this holds its one encoder, so that the cache of words lasts from shard to shard.
_worker_encoder: list[tokenization.TextEncoder] = []


@dataclass(frozen=True)
class Shard:
    """Documents that are tokenized together, each as a list of lines, and the file that their tokens go to."""

    path: Path
    group: Group
    sentence_mode: str
    documents: list[list[str]]
    characters: int


def own_parts(surveyed: TextStats, world: ProcessGroup) -> list[int]:
    """Return the numbers of the parts that this rank reads."""
    count = len(surveyed.parts)
    return [number for number in range(count) if world.rank in sharing.readers(number, count, world.size)]


def _cut_shards(part: Part, group_characters: int, context: ReaderContext, folder: Path, salt: str) -> Iterator[Shard]:
    """Yield a part's text in shards of about `SHARD_CHARACTERS`."""
    group = part.group
    mode = "aligned" if group.aligned_language else context.options.sentences
    # Long documents are divided, so that even one giant line gives a validation split. A fiftieth matches that
    # split's 2%. The bounds are guesses.
    limit = sys.maxsize if group.aligned_language else min(max(group_characters // 50, 1000), 128_000)

    def shard(documents: list[list[str]], size: int) -> Shard:
        content = "\n\n".join(map("\n".join, documents))
        name = hashlib.sha256(f"{salt}{group.stored_key}{mode}{content}".encode()).hexdigest()[:32]
        return Shard(folder / f"{name}.npz", group, mode, documents, size)

    batch: list[list[str]] = []
    size = 0
    for passage in _passages(part.sources, context, limit):
        batch.append(passage)
        size += sum(map(len, passage))
        if size + _DOCUMENT_OVERHEAD * len(batch) >= SHARD_CHARACTERS:
            yield shard(batch, size)
            batch = []
            size = 0
    if batch:
        yield shard(batch, size)


def _passages(sources: Inspected, context: ReaderContext, limit: int) -> Iterator[list[str]]:
    """Yield each document as its lines; one of more than `limit` characters comes in several passages."""
    for document in by_document(chain.from_iterable(read(source, file, context) for source, file in sources.items())):
        lines: list[str] = []
        size = 0
        for whole in document:
            for line in (whole,) if len(whole) <= limit or isinstance(whole, Ids) else cut(whole, limit):
                if lines and size + len(line) > limit:
                    yield lines
                    lines = []
                    size = 0
                lines.append(line)
                size += len(line)
        yield lines


def tokenize_all(
    surveyed: TextStats, context: ReaderContext, vocabulary: Vocabulary, folder: Path, workers: int, rank: RankContext
) -> list[tuple[Group, Path]]:
    """Tokenize this rank's shards that have no file yet, and return the files of all ranks' shards, in order."""
    world = rank.world
    encoder = tokenization.TextEncoder(vocabulary)
    # By the number of their part.
    names: dict[int, list[str]] = defaultdict(list)
    pending: deque[tuple[Future[None], int]] = deque()
    reused = 0

    def own_shards() -> Iterator[Shard]:
        for number in own_parts(surveyed, world):
            part, _ = surveyed.parts[number]
            readers = sharing.readers(number, len(surveyed.parts), world.size)
            cut = _cut_shards(part, surveyed.characters[part.group], context, folder, vocabulary.fingerprint)
            for shard, reader in zip(cut, cycle(readers), strict=False):
                names[number].append(shard.path.name)
                if reader == world.rank:
                    yield shard
                else:
                    rank.advance(shard.characters)

    def wait_until(at_most: int) -> None:
        while len(pending) > at_most:
            future, characters = pending.popleft()
            future.result()
            rank.advance(characters)

    with worker_pool(workers, rank, partial(_start_worker, vocabulary)) as pool:
        for shard in own_shards():
            if _is_intact(shard.path):
                reused += 1
                rank.advance(shard.characters)
            elif pool:
                pending.append((pool.submit(_tokenize_in_worker, shard), shard.characters))
                wait_until(2 * workers)  # keeps the workers busy without holding all the text in memory
            else:
                tokenize(shard, encoder)
                rank.advance(shard.characters)
        wait_until(0)
    for theirs in world.all_gather_object(names):
        names |= theirs
    paths = [(part.group, folder / name) for number, (part, _) in enumerate(surveyed.parts) for name in names[number]]
    if reused:
        rank.log.note(f"Reused {reused} of {len(paths)} shards that were already tokenized.")
    return paths


def _is_intact(path: Path) -> bool:
    """Say whether a shard's file exists, and passes the checksums that its zip format has."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False


def _start_worker(vocabulary: Vocabulary) -> None:
    _worker_encoder.append(tokenization.TextEncoder(vocabulary))


def _tokenize_in_worker(shard: Shard) -> None:
    tokenize(shard, _worker_encoder[0])


def tokenize(shard: Shard, encoder: tokenization.TextEncoder) -> None:
    """Write the shard's file: its tokens, their division into sentences and documents, and counts for the audit."""
    documents = _encode_documents(shard, encoder)
    joined = [b"".join(document) for document in documents]
    sentence_bytes = np.array([len(sentence) for document in documents for sentence in document], np.uint32)
    document_bytes = np.array(list(map(len, joined)), np.uint32)
    line_counts = Counter(chain.from_iterable(shard.documents))
    wasted = Counter({line: (count - 1) * len(line) for line, count in line_counts.items() if count > 1})
    repeated = [line for line, _ in wasted.most_common(20)]
    content = io.BytesIO()
    np.savez(
        content,
        tokens=np.frombuffer(b"".join(joined), encoder.dtype),
        sentence_lengths=sentence_bytes // encoder.dtype.itemsize,
        document_sentences=np.array(list(map(len, documents)), np.uint32),
        document_lengths=document_bytes // encoder.dtype.itemsize,
        document_hashes=_hashes(joined),
        line_hashes=_hashes(line.encode() for line in line_counts),
        line_lengths=np.array(list(map(len, line_counts)), np.uint32),
        repeated_lines=np.array([line[:200] for line in repeated], str),
        repeated_counts=np.array([line_counts[line] for line in repeated], np.int64),
        characters=shard.characters,
    )
    files.write_atomically(shard.path, content.getvalue())


def _encode_documents(shard: Shard, encoder: tokenization.TextEncoder) -> list[list[bytes]]:
    """Return each document's sentences as token ids, without empty documents or pairs that lack a side."""
    texts = shard.documents
    mode = shard.sentence_mode
    if mode != "aligned":
        language = shard.group.language or "en"
        split = mode == "split" or (mode == "auto" and not tokenization.one_sentence_a_line(texts, language))
        texts = [list(tokenization.sentences(lines, language, split)) for lines in texts]
    encoded = iter(encoder(list(chain.from_iterable(texts))))
    # A sentence of control characters alone may come back without tokens.
    documents = ([ids for ids in islice(encoded, len(sentences)) if ids] for sentences in texts)
    return [document for document in documents if len(document) >= (2 if mode == "aligned" else 1)]


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    """Return a 64-bit hash of each content."""
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(digests, "<u8")
