"""Finds the words of a text among its tokens. A tagger gives each one tag, at its first token.

Punctuation is a word of its own, and so is each token of a script without spaces.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from maskwright.data import characters
from maskwright.tasks import windows
from maskwright.tasks.windows import Tokens


class Words(NamedTuple):
    ids: np.ndarray
    # For each word: which token is its first, and its place in the text [words, 2].
    firsts: np.ndarray
    offsets: np.ndarray


def of_texts(tokenizer: Tokenizer, unknown: int, texts: Sequence[str], every_token: bool) -> list[Words]:
    return [
        _words(text, _with_known_parts(text, tokens, tokenizer, unknown), every_token)
        for text, tokens in zip(texts, windows.tokenized(tokenizer, texts), strict=True)
    ]


def one_by_one(tokenizer: Tokenizer, unknown: int, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
    """Return each split word's ids, at least one, as in running text, where all but the first follow a space."""
    spaced = [[f" {word}" if index else word for index, word in enumerate(words)] for words in sentences]
    distinct = list(set(chain.from_iterable(spaced)))
    encodings = tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
    ids = {word: each.ids or [unknown] for word, each in zip(distinct, encodings, strict=True)}
    return [[ids[word] for word in words] for words in spaced]


def _with_known_parts(text: str, tokens: Tokens, tokenizer: Tokenizer, unknown: int) -> Tokens:
    """Take unknown tokens apart: WordPiece makes one of a name and the emoji after it, or of a whole Thai clause."""
    parts = []
    done = 0
    for at in np.flatnonzero(tokens.ids == unknown).tolist():
        start, end = tokens.offsets[at].tolist()
        if len(runs := characters.runs(text[start:end])) > 1:
            parts.append(Tokens(tokens.ids[done:at], tokens.offsets[done:at]))
            again = windows.tokenized(tokenizer, [text[start + first : start + last] for first, last in runs])
            parts += [
                Tokens(ids, start + first + places) for (ids, places), (first, _) in zip(again, runs, strict=True)
            ]
            done = at + 1
    return windows.joined([*parts, Tokens(tokens.ids[done:], tokens.offsets[done:])])


def _words(text: str, tokens: Tokens, every_token: bool) -> Words:
    goes_on = characters.is_inside_character if every_token else characters.is_inside_word
    firsts: list[int] = []
    starts: list[int] = []
    ends: list[int] = []
    after_lone_space = False
    for at, (start, end) in enumerate(zip(*tokens.offsets.T.tolist(), strict=True)):
        piece = text[start:end]
        if not (stripped := piece.strip()):
            after_lone_space = piece == " " and not every_token
            continue
        spaces = len(piece) - len(piece.lstrip())
        start += spaces
        end = max(start + len(stripped), ends[-1] if ends else 0)
        # A normaliser may have dropped an accent.
        while characters.is_inside_character(text, end):
            end += 1
        # The bytes of one character share its place.
        if ends and (start < ends[-1] or goes_on(text, start)):
            ends[-1] = end
        else:
            # The space before a rare word is a token of its own, which taggers are trained to take for its first.
            firsts.append(at - (after_lone_space and not spaces))
            starts.append(start)
            ends.append(end)
        after_lone_space = False
    return Words(tokens.ids, np.array(firsts, int), np.array([starts, ends], int).T)
