"""Says how a model's old vocabulary spells each token of a new one, so that its embedding can start from theirs."""

import numpy as np

from maskwright.data.tokenizer.vocabulary import Vocabulary


def of_added_words(before: Vocabulary, after: Vocabulary) -> list[list[int]]:
    """Return each token's old pieces, where `after` is `before` with more tokens."""
    tokenizer = before.for_text()
    phrases = after.tokenizer.get_added_tokens_decoder()
    pieces = [[token] for token in range(before.size)]
    for token in range(before.size, after.size):
        if token in phrases:
            pieces.append(tokenizer.encode(f" {phrases[token].content}", add_special_tokens=False).ids)
        else:
            pieces.append([piece.id for piece in tokenizer.model.tokenize(after.pieces[token])])
    return [ids or [before.ids["unk"]] for ids in pieces]


def of_new_vocabulary(before: Vocabulary, after: Vocabulary) -> list[list[int]]:
    """Return each token's old pieces, as in Gee et al., "Fast Vocabulary Transfer" (2022)."""
    texts = _texts(after)
    encodings = before.for_text().encode_batch_fast(texts, add_special_tokens=False)
    pieces = [
        (encoding.ids if text.startswith(" ") else _inside_word(encoding.ids, before)) or [before.ids["unk"]]
        for text, encoding in zip(texts, encodings, strict=True)
    ]
    for role, token in after.ids.items():
        pieces[token] = [before.ids[role]]
    return pieces


def are_known(before: Vocabulary, after: Vocabulary, old_pieces: list[list[int]]) -> np.ndarray:
    """Return whether the old vocabulary has each token whole, in any letter case but with its marks."""
    old, new = ([text.strip().casefold() for text in _texts(vocabulary)] for vocabulary in (before, after))
    is_same = [len(pieces) == 1 and old[pieces[0]] == text for pieces, text in zip(old_pieces, new, strict=True)]
    return np.asarray(is_same | after.is_special)


def _texts(vocabulary: Vocabulary) -> list[str]:
    """Return each token's text, after a space if it starts a word."""
    inside = vocabulary.inner_prefix
    texts = vocabulary.tokenizer.decode_batch([[token] for token in range(vocabulary.size)])
    return [
        " " * (not piece.startswith(inside) if inside else piece.startswith(("Ġ", "▁")))
        + text.removeprefix(inside).strip()
        for piece, text in zip(vocabulary.pieces, texts, strict=True)
    ]


def _inside_word(ids: list[int], vocabulary: Vocabulary) -> list[int]:
    """Return a word's pieces with the first in the form that continues a word, if the vocabulary has that."""
    if not ids:
        return ids
    inner = vocabulary.tokenizer.token_to_id(vocabulary.inner_prefix + vocabulary.pieces[ids[0]].removeprefix("▁"))
    return ids if inner is None else [inner, *ids[1:]]
