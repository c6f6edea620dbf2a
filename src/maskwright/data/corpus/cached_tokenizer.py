"""Trains the tokenizer of a corpus once, for every rank and every attempt."""

import gzip
import string
import zlib
from pathlib import Path

from tokenizers import Tokenizer

from maskwright.config.schema import ReadingSettings
from maskwright.data.corpus.scan import TextStats
from maskwright.data.tokenizer import train as tokenizer_train
from maskwright.data.tokenizer.vocabulary import Vocabulary, complete
from maskwright.runtime.context import RankContext
from maskwright.storage import files


def train_once(options: ReadingSettings, stats: TextStats, draft: Path, origin: str, rank: RankContext) -> Vocabulary:
    """Train a tokenizer on rank 0, unless an earlier attempt left it intact, and send it to every rank."""
    cache = draft / f"{origin}.gz"  # compressed for the sake of gzip's checksum
    if rank.world.is_main and not _read_cache(cache):
        kind = options.tokenizer or "bpe"
        alphabet_size = len(stats.alphabet) + len(string.printable)
        size = options.vocab_size or tokenizer_train.suggested_size(kind, stats.characters.total(), alphabet_size)
        rank.stage(f"training a {kind} tokenizer of {size:,} pieces")
        vocabulary = tokenizer_train.train(kind, stats.sample, stats.alphabet, size, bool(options.lowercase))
        if options.vocab_size and vocabulary.size < 0.98 * size:
            rank.log.note(f"This text supports only {vocabulary.size:,} pieces.")
        content = gzip.compress(vocabulary.tokenizer.to_str().encode(), 1)
        try:
            draft.mkdir(exist_ok=True)
            files.write_atomically(cache, content)
        except OSError as error:
            raise files.write_failure(error, "the tokenizer", draft.parent, len(content)) from None
    trained = rank.world.broadcast_object(_read_cache(cache) if rank.world.is_main else "")
    return complete(Tokenizer.from_str(trained))


def _read_cache(cache: Path) -> str:
    """Return the cached tokenizer's JSON, or nothing if it is absent or damaged."""
    try:
        return gzip.decompress(cache.read_bytes()).decode()
    except (OSError, EOFError, zlib.error):
        return ""
