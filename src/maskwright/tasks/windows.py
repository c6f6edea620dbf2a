"""Reads a text of any length: tokenizes it in bounded memory, and covers its tokens with windows that overlap."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from maskwright.data.characters import SENTENCE_END
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.tasks.dataset import Example, chunks

# The tokenizer takes hundreds of bytes for each token of what it is given at once.
_PIECE_CHARACTERS = 50_000
# Neighbouring windows share this much of their length, but no more tokens than a few sentences have.
_OVERLAP_SHARE = 0.25
_MOST_OVERLAP = 128
_SENTENCE_CHARACTERS = (12, 300)
_KEY_SENTENCE_WEIGHT = 0.5


class Tokens(NamedTuple):
    ids: np.ndarray
    # [tokens, 2], in characters.
    offsets: np.ndarray


class Window(NamedTuple):
    """The tokens that it reads; and those that it answers for, which no other window has nearer its middle."""

    read: slice
    own: slice


class Covered(NamedTuple):
    rows: list[Example]
    # Each row's share in the mean of their logits.
    weights: list[float]
    is_cut: bool


def tokenized(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Tokens]:
    """Return each text's tokens, without special ones. The tokenizer must not truncate."""
    parts: list[list[Tokens]] = [[] for _ in texts]
    pieces = ((number, start, text[start:end]) for number, text in enumerate(texts) for start, end in _pieces(text))
    for chunk in chunks(pieces, lambda piece: len(piece[2])):
        encodings = tokenizer.encode_batch([piece for _, _, piece in chunk], add_special_tokens=False)
        for (number, start, _), encoding in zip(chunk, encodings, strict=True):
            offsets = start + np.array(encoding.offsets, int).reshape(-1, 2)
            parts[number].append(Tokens(np.array(encoding.ids, int), offsets))
    return list(map(joined, parts))


def joined(parts: Sequence[Tokens]) -> Tokens:
    return parts[0] if len(parts) == 1 else Tokens(*map(np.concatenate, zip(*parts, strict=True)))


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Cut before a space where there is one, which changes no token."""
    start = 0
    while len(text) > (limit := start + _PIECE_CHARACTERS):
        end = text.rfind(" ", start + 1, limit)
        yield start, (start := end if end > 0 else limit)
    yield start, len(text)


def windows(tokens: int, room: int) -> list[Window]:
    """Return as few windows of at most `room` tokens as cover so many, all of one length."""
    if tokens <= room:
        return [Window(slice(0, tokens), slice(0, tokens))]
    overlap = min(int(_OVERLAP_SHARE * room), _MOST_OVERLAP)
    count = math.ceil((tokens - overlap) / (room - overlap))
    length = math.ceil((tokens - overlap) / count) + overlap
    starts = [number * (tokens - length) // (count - 1) for number in range(count)]
    edges = [0, *((start + length + later) // 2 for start, later in pairwise(starts)), tokens]
    return [Window(slice(at, at + length), slice(*own)) for at, own in zip(starts, pairwise(edges), strict=True)]


def key_sentence(text: str, which: str) -> slice:
    """Return the place of a text's `first` or `last` sentence. A very short one takes in its neighbour."""
    least, most = _SENTENCE_CHARACTERS
    if which == "first":
        found = SENTENCE_END.search(text, least, most)
        return slice(0, found.end() if found else most)
    earliest = max(0, len(text) - most)
    starts = [found.end() for found in SENTENCE_END.finditer(text, earliest, len(text) - least)]
    return slice(starts[-1] if starts else earliest, len(text))


def of_sequence(vocabulary: Vocabulary, texts: Sequence[str], seq_len: int, key: str = "neither") -> Covered:
    """Cover a classifier's text, or pair, with windows; and then add one for any `key` sentence.

    The windows slide over the longer text of a pair. Each has the other, up to half of its room.
    """
    sides = tokenized(vocabulary.tokenizer, texts)
    # One token in place of each text shows where the special ones go.
    template = vocabulary.tokenizer.encode(*[vocabulary.token("mask")] * len(texts))
    layout = list(zip(template.ids, template.type_ids, template.sequence_ids, strict=True))
    layout = [each for at, each in enumerate(layout) if each[2] is None or template.sequence_ids.index(each[2]) == at]
    room = seq_len - template.sequence_ids.count(None)
    longer = int(np.argmax([len(side.ids) for side in sides]))
    ids, offsets = sides[longer]
    kept = [side.ids[: room // 2] for side in sides]
    others = sum(len(each) for side, each in enumerate(kept) if side != longer)
    room -= others

    def row(own: np.ndarray) -> Example:
        parts = [np.array([at]) if side is None else own if side == longer else kept[side] for at, _, side in layout]
        segments = np.repeat([segment for _, segment, _ in layout], [len(part) for part in parts])
        return {"ids": np.concatenate(parts), "segments": segments}

    rows = [row(ids[read]) for read, _ in windows(len(ids), room)]
    weights = [1 / len(rows)] * len(rows)
    if key != "neither" and len(rows) > 1:
        place = key_sentence(texts[longer], key)
        sentence = ids[(offsets[:, 1] > place.start) & (offsets[:, 0] < place.stop)]
        rows.append(row(sentence[:room] if key == "first" else sentence[-room:]))
        weights = [*((1 - _KEY_SENTENCE_WEIGHT) * weight for weight in weights), _KEY_SENTENCE_WEIGHT]
    return Covered(rows, weights, others + len(ids) < sum(len(side.ids) for side in sides))
