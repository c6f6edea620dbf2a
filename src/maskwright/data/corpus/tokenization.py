"""Trains a corpus's tokenizer, splits documents into sentences, and encodes sentences as token ids."""

import gzip
import json
import string
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import sentencex
from tokenizers import Tokenizer

from maskwright.config.schema import ReadingSettings
from maskwright.data.corpus.scan import TextStats
from maskwright.data.corpus.store import token_type
from maskwright.data.readers.plain import Ids, is_wrapped
from maskwright.data.tokenizer import train as tokenizer_train
from maskwright.data.tokenizer.vocabulary import Vocabulary, complete
from maskwright.runtime.context import RankContext
from maskwright.storage import files

# These trade time against memory. All are guesses.
_CACHED_WORDS = 250_000
_PROBE_TEXTS = 200
_BATCH_TEXTS = 2000
_WINDOW_CHARACTERS = 2000
# A batch's words are walked over three times, which is faster while they fit the processor's cache. Found by trial.
_BATCH_TEXTS_BY_WORD = 50


def train_once(options: ReadingSettings, stats: TextStats, draft: Path, origin: str, rank: RankContext) -> Vocabulary:
    """Train a tokenizer on rank 0, unless an earlier attempt left it intact, and send it to every rank."""
    cache = draft / f"{origin}.gz"  # compressed for the sake of gzip's checksum
    if rank.world.is_main and not _read_cache(cache):
        kind = options.tokenizer or "bpe"
        alphabet_size = len(stats.alphabet) + len(string.printable)
        size = options.vocab_size or tokenizer_train.suggested_size(kind, stats.characters.total(), alphabet_size)
        rank.stage(f"training a {kind} tokenizer" + f" of up to {size:,} pieces" * (kind != "char"))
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


def one_sentence_a_line(documents: Sequence[Sequence[str]], language: str) -> bool:
    """Return whether the text is already split into sentences, judged from its start. The thresholds are guesses."""
    lines = [line[:1000] for line in islice(chain.from_iterable(documents), 200)]
    lines_with_several = sum(len(sentencex.segment(language, line)) > 1 for line in lines)
    return lines_with_several <= len(lines) / 10 and not any(map(is_wrapped, documents[:20]))


def sentences(lines: Sequence[str], language: str, split: bool) -> Iterator[str]:
    """Yield a document's sentences: found by the sentence splitter if `split`, and otherwise one a line.

    The space between two sentences opens the second, where byte-level tokenizers expect it.
    """
    if isinstance(lines[0], Ids):
        yield from lines
        return
    if split and is_wrapped(lines):
        lines = [" ".join(lines)]
    space = ""
    for line in lines:
        parts = _segments(line, language) if split else [line]
        for part in parts:
            text = part.rstrip()
            if text:
                yield space + text
                space = ""
            space += part[len(text) :]
        space = " "


def _segments(line: str, language: str) -> Iterator[str]:
    """Yield the line's sentences with their spaces, so that they add up to the line.

    The splitter's time grows with the square of its input, so it gets one window at a time.
    """
    start = 0
    while start < len(line):
        end = start + _WINDOW_CHARACTERS
        window = line[start:end]
        line_goes_on = end < len(line)
        parts = sentencex.segment(language, window)
        found_boundary = len(parts) > 1 and sum(map(len, parts)) == len(window)
        if found_boundary:
            if line_goes_on:
                parts.pop()  # the last sentence may go on past the window
        elif line_goes_on and " " in window[1:]:
            parts = [window[: window.rfind(" ")]]
        else:
            parts = [window]
        yield from parts
        start += sum(map(len, parts))


class TextEncoder:
    """Encodes texts as token ids, tokenizing each distinct word only once.

    That is faster than tokenizing running text, and exact when no token spans a space, as the tokenizer's description
    and a probe of each batch must show.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.dtype = token_type(vocabulary.size)
        self._tokenizer = vocabulary.for_text()
        self._words: dict[str, bytes] = {}
        self._by_word = _splits_at_spaces(vocabulary)

    def __call__(self, texts: list[str]) -> list[bytes]:
        """Return each text's token ids, as the bytes of an array."""
        if self._by_word:
            probe = texts[:: len(texts) // _PROBE_TEXTS + 1]
            self._by_word = self._encode_by_word(probe) == self._encode_whole(probe)
        encode = self._encode_by_word if self._by_word else self._encode_whole
        batch_size = _BATCH_TEXTS_BY_WORD if self._by_word else _BATCH_TEXTS
        return [ids for start in range(0, len(texts), batch_size) for ids in encode(texts[start : start + batch_size])]

    def _encode_whole(self, texts: list[str]) -> list[bytes]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [
            np.array(text.split() if isinstance(text, Ids) else encoding.ids, self.dtype).tobytes()
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _encode_by_word(self, texts: list[str]) -> list[bytes]:
        if len(self._words) > _CACHED_WORDS:
            self._words.clear()
        word_lists = [_split_words(text) for text in texts]
        all_words = set(chain.from_iterable(words for words in word_lists if words is not None))
        new_words = list(all_words.difference(self._words))
        self._words.update(zip(new_words, self._encode_whole(new_words), strict=True))

        unsplit = [text for text, words in zip(texts, word_lists, strict=True) if words is None]
        unsplit_ids = iter(self._encode_whole(unsplit))
        lookup = self._words.__getitem__
        return [next(unsplit_ids) if words is None else b"".join(map(lookup, words)) for words in word_lists]


def _split_words(text: str) -> list[str] | None:
    """Return the words, each with the space before it, or None for a text that must be encoded whole."""
    if isinstance(text, Ids) or "  " in text or not text.isprintable():
        return None
    # NUL is not printable, so it is free to mark the cuts.
    return text.replace(" ", "\0 ").lstrip("\0").split("\0")


def _splits_at_spaces(vocabulary: Vocabulary) -> bool:
    """Return whether the tokenizer seems to cut at every space, so that no token can span two words."""
    description = json.loads(vocabulary.tokenizer.to_str())
    if any(" " in token["content"].strip() or token["rstrip"] for token in description["added_tokens"]):
        return False
    splitter = vocabulary.tokenizer.pre_tokenizer
    probe = "a b 1 2 . , 字 字 a . 1"
    return splitter is not None and len(splitter.pre_tokenize_str(probe)) >= len(probe.split())
