"""From documents to sentences to token ids."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import sentencex

from maskwright.data.readers.plain import is_wrapped
from maskwright.data.readers.stream import Ids
from maskwright.data.tokenizer.vocabulary import Vocabulary

_CACHED_WORDS = 250_000
_PROBE = 200
_WINDOW = 2000


def token_type(vocabulary_size: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def one_sentence_a_line(documents: Sequence[Sequence[str]], language: str) -> bool:
    lines = [line[:1000] for line in islice(chain.from_iterable(documents), 200)]
    several = sum(len(sentencex.segment(language, line)) > 1 for line in lines)
    return several <= len(lines) / 10 and not any(map(is_wrapped, documents[:20]))


def sentences(lines: Sequence[str], language: str, split: bool) -> Iterator[str]:
    """The space between two sentences opens the second, where byte-level tokenizers expect it."""
    if isinstance(lines[0], Ids):
        yield from lines
        return
    space = ""
    for line in [" ".join(lines)] if split and is_wrapped(lines) else lines:
        for part in _segments(line, language) if split else [line]:
            text = part.rstrip()
            if text:
                yield space + text
                space = ""
            space += part[len(text) :]
        space = " "


def _segments(line: str, language: str) -> Iterator[str]:
    """Pieces that add up to the line. The splitter's time grows with the square of its input, so it gets windows."""
    start = 0
    while start < len(line):
        window = line[start : start + _WINDOW]
        parts = sentencex.segment(language, window)
        if sum(map(len, parts)) != len(window) or len(parts) < 2:
            # No boundary to trust: cut before a word, if this is not the end.
            parts = [window[: window.rfind(" ")] if " " in window[1:] and len(line) > start + _WINDOW else window]
        elif len(line) > start + _WINDOW:
            parts.pop()  # it may go on past the window
        yield from parts
        start += sum(map(len, parts))


class TextEncoder:
    """Tokenizes each distinct word once, which is several times faster than tokenizing running text.

    That is exact when no token spans a space, as the tokenizer's description and a probe of each batch must show.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.dtype = token_type(vocabulary.size)
        self._tokenizer = vocabulary.for_text()
        self._words: dict[str, bytes] = {}
        self._by_word = _splits_at_spaces(vocabulary)

    def __call__(self, texts: list[str]) -> list[bytes]:
        """Each text's ids, as the bytes of an array."""
        if self._by_word:
            probe = texts[:: len(texts) // _PROBE + 1]
            self._by_word = self._cached(probe) == self._plain(probe)
        encode = self._cached if self._by_word else self._plain
        return [ids for start in range(0, len(texts), 2000) for ids in encode(texts[start : start + 2000])]

    def _plain(self, texts: list[str]) -> list[bytes]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        pairs = zip(texts, encodings, strict=True)
        return [np.array(t.split() if isinstance(t, Ids) else e.ids, self.dtype).tobytes() for t, e in pairs]

    def _cached(self, texts: list[str]) -> list[bytes]:
        if len(self._words) > _CACHED_WORDS:
            self._words.clear()
        split = [text.replace(" ", "\0 ").lstrip("\0").split("\0") if _is_simple(text) else None for text in texts]
        new = list(set(chain.from_iterable(filter(None, split))).difference(self._words))
        self._words.update(zip(new, self._plain(new), strict=True))
        others = iter(self._plain([text for text, words in zip(texts, split, strict=True) if words is None]))
        lookup = self._words.__getitem__
        return [next(others) if words is None else b"".join(map(lookup, words)) for words in split]


def _is_simple(text: str) -> bool:
    return type(text) is str and "  " not in text and text.isprintable()


def _splits_at_spaces(vocabulary: Vocabulary) -> bool:
    description = json.loads(vocabulary.tokenizer.to_str())
    if any(" " in token["content"].strip() or token["rstrip"] for token in description["added_tokens"]):
        return False
    splitter = vocabulary.tokenizer.pre_tokenizer
    probe = "a b 1 2 . , 字 字 a . 1"
    return splitter is not None and len(splitter.pre_tokenize_str(probe)) >= len(probe.split())
