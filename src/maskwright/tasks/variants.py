"""Makes more rows for a teacher to label, by replacing some of a row's tokens with others of the vocabulary.

A small set of texts shows a student few of the words that its teacher knows. See Jiao et al., "TinyBERT" (2020).
"""

from collections.abc import Sequence

import numpy as np

from maskwright.data.sampling.rng import uniform
from maskwright.data.tokenizer.vocabulary import Vocabulary

# A token's chance of being replaced is the first, plus the second over the root of its count: where this text has rare
# words, new text has others.
_RATE = 0.05
_RATE_IF_RARE = 0.7


class Variants:
    def __init__(self, vocabulary: Vocabulary, counts: np.ndarray, is_kept: np.ndarray, seed: int) -> None:
        """The rows have these `counts` of each token. Only kept tokens in the rows' alphabet are put in."""
        alphabet = {character for token in np.flatnonzero(counts) for character in vocabulary.pieces[token]}
        is_usable = is_kept & ~vocabulary.is_special & [alphabet.issuperset(piece) for piece in vocabulary.pieces]
        self._starts_word = vocabulary.word_edges[0]
        self._choices = {starts: np.flatnonzero(is_usable & (self._starts_word == starts)) for starts in (False, True)}
        self._rates = (_RATE + _RATE_IF_RARE / np.sqrt(counts.clip(min=1))) * is_usable
        self._seed = seed

    def of(self, rows: Sequence[np.ndarray], number: int) -> list[np.ndarray]:
        """Return a variant of each row of `TOKEN` records. Another `number` gives others."""
        tokens = np.concatenate(rows)
        ids = tokens["ids"]
        whether, which = (uniform(self._seed, key, number, np.arange(len(ids))) for key in ("vary", "variant"))
        is_replaced = whether < self._rates[ids]
        for starts, choices in self._choices.items():
            here = is_replaced & (self._starts_word[ids] == starts)
            ids[here] = choices[(which[here] * len(choices)).astype(int)]
        return np.split(tokens, np.cumsum([len(row) for row in rows])[:-1])
