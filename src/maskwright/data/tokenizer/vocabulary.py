"""A tokenizer together with the roles of its special tokens."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tokenizers import AddedToken, Tokenizer, processors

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
    tokenizer: Tokenizer
    ids: dict[str, int]

    @cached_property
    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @cached_property
    def pieces(self) -> list[str]:
        return [self.tokenizer.id_to_token(index) or "" for index in range(self.size)]

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.tokenizer.to_str(), sorted(self.ids.items())]).encode()).hexdigest()

    @cached_property
    def is_special(self) -> np.ndarray:
        """Tokens that are never predicted, nor used as random replacements."""
        added = self.tokenizer.get_added_tokens_decoder()
        flags = np.zeros(self.size, bool)
        flags[[*self.ids.values(), *(index for index, token in added.items() if token.special)]] = True
        return flags

    @cached_property
    def word_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token: whether a word surely starts with it, and whether one surely ends with it."""
        model = self.tokenizer.model
        prefix, suffix = getattr(model, "continuing_subword_prefix", None), getattr(model, "end_of_word_suffix", None)
        texts = self.tokenizer.decode_batch([[index] for index in range(self.size)])
        alone = np.array([_stands_alone(text.strip()) for text in texts]) | self.is_special
        if prefix:
            return np.array([not piece.startswith(prefix) for piece in self.pieces]), self.is_special
        if suffix:
            return self.is_special, alone | np.array([piece.endswith(suffix) for piece in self.pieces])
        return alone | np.array([piece.startswith(("Ġ", "▁")) for piece in self.pieces]), alone

    def token(self, role: str) -> str:
        return str(self.tokenizer.id_to_token(self.ids[role]))

    def text_of(self, token: int) -> str:
        text = str(self.tokenizer.decode([token], skip_special_tokens=False))
        return text.strip() or text or " "

    def for_text(self) -> Tokenizer:
        """A copy for which a literal `[MASK]` in the text is text."""
        description = json.loads(self.tokenizer.to_str())
        description["post_processor"] = None
        if description["model"]["type"] == "Unigram":
            # Unigram would still find the special tokens among its own pieces.
            for index in np.flatnonzero(self.is_special[: len(description["model"]["vocab"])]):
                description["model"]["vocab"][index][1] = -1e6
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        return tokenizer


def complete(tokenizer: Tokenizer, known: dict[str, str] | None = None) -> Vocabulary:
    """Find the special tokens by their usual names, and append any that the tokenizer lacks."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    registered = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    ids: dict[str, int] = {}
    for role, usual in SPECIALS.items():
        names = [name for name in ((known or {}).get(role), usual, *_OTHER_NAMES[role]) if name]
        name = next((name for name in names if tokenizer.token_to_id(name) is not None), usual)
        if name not in registered:
            # The mask stands for a piece together with the space before it.
            tokenizer.add_special_tokens([AddedToken(name, lstrip=role == "mask", normalized=False, special=True)])
        ids[role] = tokenizer.token_to_id(name)
    if tokenizer.encode("").ids != [ids["cls"], ids["sep"]]:
        cls, sep = (tokenizer.id_to_token(ids[role]) for role in ("cls", "sep"))
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{cls} $A {sep}",
            pair=f"{cls} $A {sep} $B:1 {sep}:1",
            special_tokens=list({cls: ids["cls"], sep: ids["sep"]}.items()),
        )
    return Vocabulary(tokenizer, ids)


def _stands_alone(text: str) -> bool:
    """Punctuation, and scripts written without spaces, where a "word" would run to the end of the clause."""
    return bool(text) and (
        unicodedata.category(text[0])[0] == "P" or "\u0e00" <= text[0] <= "\u0eff" or "\u3040" <= text[0] <= "\u9fff"
    )
