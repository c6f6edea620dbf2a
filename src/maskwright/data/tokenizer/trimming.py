"""Drops the tokens that a task's text will hardly have. Their words are then spelt with shorter ones, never unknown."""

import json
import re
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright.data.tokenizer.vocabulary import Vocabulary

# The share of new texts that may have a dropped token. A guess.
_RESPELT_TEXTS = 0.02
# With fewer texts, that share cannot be estimated.
_FEWEST_TEXTS = 500
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def tokens_to_keep(vocabulary: Vocabulary, counts: np.ndarray, texts: int) -> np.ndarray:
    """Mark the tokens that these counts have, those that new text is likely to have, and all that they depend on."""
    model = json.loads(vocabulary.tokenizer.to_str())["model"]
    if texts < _FEWEST_TEXTS or model["type"] not in ("WordPiece", "Unigram", "BPE"):
        return np.ones(vocabulary.size, bool)
    pieces = vocabulary.pieces
    # New text has about as many unseen tokens as this has tokens seen once, and of like rarity (Good, 1953).
    # Vocabularies list commoner tokens first.
    seen_once = np.flatnonzero(counts == 1)[::-1]
    allowed = int(_RESPELT_TEXTS * texts)
    last_likely = seen_once[allowed] if allowed < len(seen_once) else 0
    alphabet = {character for token in np.flatnonzero(counts) for character in pieces[token]}
    is_likely = [token <= last_likely and alphabet.issuperset(piece) for token, piece in enumerate(pieces)]
    is_kept: np.ndarray = (counts > 0) | is_likely | vocabulary.is_special
    is_kept[list(vocabulary.tokenizer.get_added_tokens_decoder())] = True
    if model["type"] == "BPE":
        return _with_parts(is_kept, model)
    is_kept |= _cannot_be_spelt(pieces, vocabulary.inner_prefix)
    return is_kept


def _cannot_be_spelt(pieces: list[str], prefix: str) -> list[bool]:
    """Mark single characters and bytes, and the pieces with a character that has no piece of its own."""
    known = set(pieces)

    def characters(piece: str) -> list[str]:
        first = len(prefix) + 1 if piece.startswith(prefix) else 1
        return [piece[:first], *(prefix + character for character in piece[first:])]

    spellings = zip(pieces, map(characters, pieces), strict=True)
    return [
        len(parts) == 1 or not known.issuperset(parts) or bool(_BYTE.fullmatch(piece)) for piece, parts in spellings
    ]


def _merges(model: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Return each merge's result and its two parts, as ids."""
    ids, prefix = model["vocab"], model.get("continuing_subword_prefix") or ""
    return [(ids[left + right.removeprefix(prefix)], ids[left], ids[right]) for left, right in model["merges"]]


def _with_parts(is_kept: np.ndarray, model: dict[str, Any]) -> np.ndarray:
    """Add the tokens that no merge makes, and all that the kept ones can be merged from."""
    merges = np.array(_merges(model), int).reshape(-1, 3)
    is_kept |= ~np.isin(np.arange(len(is_kept)), merges[:, 0])
    while not is_kept[parts := merges[is_kept[merges[:, 0]], 1:]].all():
        is_kept[parts] = True
    return is_kept


def trimmed(vocabulary: Vocabulary, is_kept: np.ndarray) -> Vocabulary:
    """Return the vocabulary of the kept tokens, in their order."""
    new_ids = (is_kept.cumsum() - 1).tolist()
    description = json.loads(vocabulary.tokenizer.to_str())
    model = description["model"]
    if model["type"] == "BPE":
        kept_merges = zip(model["merges"], _merges(model), strict=True)
        model["merges"] = [merge for merge, (result, *_) in kept_merges if is_kept[result]]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for token, entry in enumerate(model["vocab"]) if is_kept[token]]
        model["unk_id"] = model["unk_id"] and new_ids[model["unk_id"]]
    else:
        model["vocab"] = {piece: new_ids[token] for piece, token in model["vocab"].items() if is_kept[token]}
    for added in description["added_tokens"]:
        added["id"] = new_ids[added["id"]]
    last_step = description["post_processor"] or {}
    for processor in last_step.get("processors", [last_step]):
        for role in processor.keys() & {"cls", "sep"}:
            processor[role][1] = new_ids[processor[role][1]]
        for special in processor.get("special_tokens", {}).values():
            special["ids"] = [new_ids[token] for token in special["ids"]]
    ids = {role: new_ids[token] for role, token in vocabulary.ids.items()}
    return Vocabulary(Tokenizer.from_str(json.dumps(description)), ids)
