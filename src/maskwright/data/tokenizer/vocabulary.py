"""Pairs a tokenizer with the roles of its special tokens."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers, processors

SPECIALS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_OTHER_NAMES = {
    "pad": ["<pad>"],
    "unk": ["<unk>"],
    "cls": ["<s>", "<cls>"],
    "sep": ["</s>", "<sep>"],
    "mask": ["<mask>", "<special1>"],
}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and the ids of its special tokens by role: "pad", "unk", "cls", "sep" and "mask"."""

    tokenizer: Tokenizer
    ids: dict[str, int]

    @cached_property
    def size(self) -> int:
        """The vocabulary size: one more than the highest id, since ids may have gaps."""
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @cached_property
    def pieces(self) -> list[str]:
        """Each token as the tokenizer spells it, by id."""
        return [self.tokenizer.id_to_token(index) or "" for index in range(self.size)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer and the special ids. Corpora store it."""
        description = json.dumps([self.tokenizer.to_str(), sorted(self.ids.items())])
        return hashlib.sha256(description.encode()).hexdigest()

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens before and after a text: `[CLS]` and `[SEP]`, unless a published model has another template."""
        return template(self.tokenizer, self.token("mask"))

    @cached_property
    def is_special(self) -> np.ndarray:
        """For each token, whether it is special: never predicted, nor used as a random replacement."""
        added = self.tokenizer.get_added_tokens_decoder()
        flags = np.zeros(self.size, bool)
        flags[list(self.ids.values())] = True
        flags[[index for index, token in added.items() if token.special]] = True
        return flags

    @cached_property
    def is_alphabet(self) -> bool:
        """Whether each token is one character."""
        return all(len(self.pieces[token]) == 1 for token in np.flatnonzero(~self.is_special))

    @cached_property
    def inner_prefix(self) -> str:
        """What marks a token that continues a word, as WordPiece's ## does; or nothing."""
        return getattr(self.tokenizer.model, "continuing_subword_prefix", None) or ""

    @cached_property
    def word_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token: whether a word surely starts with it, and whether one surely ends with it."""
        if self.is_alphabet:  # words of characters would not fit into a row's few targets
            return np.ones(self.size, bool), self.is_special
        prefix = self.inner_prefix
        suffix = getattr(self.tokenizer.model, "end_of_word_suffix", None)
        if prefix:  # WordPiece marks the tokens that continue a word
            continues_word = np.array([piece.startswith(prefix) for piece in self.pieces])
            return ~continues_word, self.is_special
        texts = self.tokenizer.decode_batch([[index] for index in range(self.size)])
        alone = np.array([_stands_alone(text.strip()) for text in texts]) | self.is_special
        if suffix:  # fastBPE marks those that end one
            ends_word = np.array([piece.endswith(suffix) for piece in self.pieces])
            return self.is_special, alone | ends_word
        # Byte-level BPE and SentencePiece mark the space before a word.
        starts_word = np.array([piece.startswith(("Ġ", "▁")) for piece in self.pieces])
        return alone | starts_word, alone

    @cached_property
    def lowercases(self) -> bool:
        normalizer = self.tokenizer.normalizer
        return normalizer is not None and normalizer.normalize_str("A").islower()

    def in_lower_case(self) -> "Vocabulary":
        """Return the same tokens, with a tokenizer that lower-cases its input."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        own = [self.tokenizer.normalizer] if self.tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return Vocabulary(tokenizer, self.ids)

    def token(self, role: str) -> str:
        """Return the spelling of the special token with this role."""
        return str(self.tokenizer.id_to_token(self.ids[role]))

    def text_of(self, token: int) -> str:
        """Return a token as text to show to the user, which is never empty."""
        text = str(self.tokenizer.decode([token], skip_special_tokens=False))
        return text.strip() or text or " "

    def for_text(self) -> Tokenizer:
        """Return a copy of the tokenizer that adds no special tokens, and reads a literal `[MASK]` as plain text."""
        description = json.loads(self.tokenizer.to_str())
        description["post_processor"] = None
        if description["model"]["type"] == "Unigram":
            # Unigram would still find the special tokens among its own pieces.
            entries = description["model"]["vocab"]
            for index in np.flatnonzero(self.is_special[: len(entries)]):
                entries[index] = [entries[index][0], -1e6]
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        return tokenizer


def template(tokenizer: Tokenizer, token: str) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before and after a text, which it is shown one of its tokens as."""
    encoding = tokenizer.encode(token)
    places = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: places[0]], encoding.ids[places[-1] + 1 :]


def as_published(tokenizer: Tokenizer, known: dict[str, str]) -> Vocabulary:
    """Return the `Vocabulary` of a trained model's tokenizer, which keeps its template and gains at most a mask.

    `known` may also name "bos" and "eos". The mask stands in for any role that no token has, as it is in no text.
    """
    _make_plain(tokenizer)
    mask = _special_id(tokenizer, "mask", [known.get("mask")])
    mask_name = tokenizer.id_to_token(mask)
    before, after = ([tokenizer.id_to_token(token) for token in side] for side in template(tokenizer, mask_name))
    first_choices = {"cls": before[:1], "sep": after[-1:]}
    later_choices = {"cls": known.get("bos"), "sep": known.get("eos"), "pad": known.get("eos")}
    ids = {}
    for role in SPECIALS:
        names = [*first_choices.get(role, []), known.get(role)]
        ids[role] = _special_id(tokenizer, role, names, [later_choices.get(role), mask_name])
    return Vocabulary(tokenizer, ids)


def _make_plain(tokenizer: Tokenizer) -> None:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None


def _special_id(
    tokenizer: Tokenizer, role: str, names: Sequence[str | None], stand_ins: Sequence[str | None] = ()
) -> int:
    """Return the first token among these names, the role's usual ones and the stand-ins; or else append one."""
    choices = filter(None, (*names, SPECIALS[role], *_OTHER_NAMES[role], *stand_ins))
    name = next((name for name in choices if tokenizer.token_to_id(name) is not None), SPECIALS[role])
    if not any(token.special and token.content == name for token in tokenizer.get_added_tokens_decoder().values()):
        # The mask stands for a piece together with the space before it.
        tokenizer.add_special_tokens([AddedToken(name, lstrip=role == "mask", normalized=False, special=True)])
    return int(tokenizer.token_to_id(name))


def complete(tokenizer: Tokenizer, known: dict[str, str] | None = None) -> Vocabulary:
    """Return the `Vocabulary` for a new model, after appending any special tokens that the tokenizer lacks.

    Special tokens are found by the names in `known`, or else by their usual names. The tokenizer is changed in place.
    """
    _make_plain(tokenizer)
    ids = {role: _special_id(tokenizer, role, [(known or {}).get(role)]) for role in SPECIALS}
    if tokenizer.encode("").ids != [ids["cls"], ids["sep"]]:
        cls = tokenizer.id_to_token(ids["cls"])
        sep = tokenizer.id_to_token(ids["sep"])
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{cls} $A {sep}",
            pair=f"{cls} $A {sep} $B:1 {sep}:1",
            special_tokens=list({cls: ids["cls"], sep: ids["sep"]}.items()),
        )
    return Vocabulary(tokenizer, ids)


def _stands_alone(text: str) -> bool:
    """Return whether a token counts as a word by itself.

    Punctuation does, and so do scripts written without spaces, where a "word" would run to the end of the clause.
    """
    if not text:
        return False
    first = text[0]
    is_punctuation = unicodedata.category(first).startswith("P")
    is_thai_or_lao = "\u0e00" <= first <= "\u0eff"
    is_kana_or_han = "\u3040" <= first <= "\u9fff"
    return is_punctuation or is_thai_or_lao or is_kana_or_han
