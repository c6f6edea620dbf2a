"""Adds words to a tokenizer, leaving every old token its id.

A word goes into the tokenizer's own vocabulary where it can. An added token would cut the text around itself, which
changes the spaces and the tokens beside it, so only phrases and words with punctuation become those.
"""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from maskwright.data.readers.open import record_lines
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError

# Listed words, or how many to choose.
Words = list[str] | int
_MOST_WORDS = 1_000_000
_MEASURED_LINES = 5000


def requested(setting: str | None) -> Words | None:
    """Return what `--add-words` asks for: a number, or a file's words and phrases, one a line."""
    if setting is None:
        return None
    path = Path(setting).expanduser()
    if setting.isdecimal() and not path.is_file():
        if not 0 < int(setting) <= _MOST_WORDS:
            raise InputError("bad-setting", f"--add-words cannot be {setting}.", f"Give 1 to {_MOST_WORDS:,}.")
        return int(setting)
    words = list(dict.fromkeys(line.strip() for line in record_lines(path) if line.strip()))
    if not 0 < len(words) <= _MOST_WORDS:
        message = f"{path} lists {len(words):,} words for --add-words."
        raise InputError("bad-input", message, f"List 1 to {_MOST_WORDS:,}, one a line.")
    if row := next(filter(re.compile(r"[\t;]|,( |$)").search, words), None):
        message = f"{path} has the line {row[:80]!r}, which could be several words, or a row of a table."
        raise InputError("bad-input", message, "List one word or phrase a line, and nothing else.")
    return words


def extend(vocabulary: Vocabulary, words: Words, sample: Sequence[str]) -> tuple[Vocabulary, dict[str, Any]]:
    """Return the vocabulary with these words, or with so many of those that save most tokens; and what they save."""
    tokenizer = vocabulary.for_text()
    if getattr(tokenizer.model, "end_of_word_suffix", None):
        raise InputError("bad-setting", "--add-words cannot apply to a fastBPE tokenizer, such as XLM's.", "Drop it.")
    counts = Counter(word for line in sample for word in line.split())
    phrases: list[str] = []
    if isinstance(words, int):
        entries = _most_saving(tokenizer, counts, words)
    else:
        phrases = [word for word in words if len(_units(tokenizer, word)) > 1]
        # Byte-level tokenizers spell a word otherwise at the start of a text than after a space.
        forms = [form for word in words if len(_units(tokenizer, word)) == 1 for form in (f" {word}", word)]
        entries = list(dict.fromkeys(_units(tokenizer, form)[-1] for form in forms))
    known = vocabulary.tokenizer.get_vocab()
    entries = [entry for entry in entries if entry not in known]
    extended = _with_entries(vocabulary, entries)
    marks_spaces = not vocabulary.inner_prefix
    extended.add_tokens([AddedToken(phrase, single_word=True, lstrip=marks_spaces) for phrase in phrases])
    result = Vocabulary(extended, vocabulary.ids)
    return result, {
        "tokens": result.size - vocabulary.size,
        "examples": [result.text_of(token) for token in range(vocabulary.size, result.size)[:5]],
        "tokens_per_word_before": _tokens_per_word(vocabulary, sample),
        "tokens_per_word_after": _tokens_per_word(result, sample),
    }


def _units(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the parts of a text that no token can span, as the vocabulary would spell them."""
    if tokenizer.normalizer:
        text = tokenizer.normalizer.normalize_str(text)
    return [unit for unit, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] if tokenizer.pre_tokenizer else [text]


def _most_saving(tokenizer: Tokenizer, counts: Counter[str], number: int) -> list[str]:
    units: Counter[str] = Counter()
    for word, count in counts.items():
        # SentencePiece leaves punctuation on a word, which is no part of it.
        bare = word.strip(string.punctuation + "“”‘’«»…")
        for unit in _units(tokenizer, f" {bare}") if any(map(str.isalpha, bare)) else []:
            units[unit] += count
    savings = {unit: count * (len(tokenizer.model.tokenize(unit)) - 1) for unit, count in units.items() if count > 1}
    best_first = sorted(savings, key=lambda unit: (-savings[unit], unit))
    return [unit for unit in best_first[:number] if savings[unit] > 0]


def _with_entries(vocabulary: Vocabulary, entries: list[str]) -> Tokenizer:
    """Return a copy of the tokenizer that has these entries after all its old tokens."""
    description = json.loads(vocabulary.tokenizer.to_str())
    model = description["model"]
    # Added tokens are numbered after the model's on loading, so they keep their ids only as entries too.
    if model["type"] == "Unigram":
        old = model["vocab"]
        tokenize = vocabulary.tokenizer.model.tokenize
        added = [[piece, -1e6] for piece in vocabulary.pieces[len(old) :]]
        # Just likely enough to beat its old pieces.
        new = [[entry, sum(old[piece.id][1] for piece in tokenize(entry)) + 1e-2] for entry in entries]
        model["vocab"] = [*old, *added, *new]
    else:
        new_ids = {entry: vocabulary.size + index for index, entry in enumerate(entries)}
        model["vocab"] |= {token["content"]: token["id"] for token in description["added_tokens"]} | new_ids
    if model["type"] == "BPE":
        model["ignore_merges"] = True  # a word that is in the vocabulary needs no merges that lead to it
    return Tokenizer.from_str(json.dumps(description))


def _tokens_per_word(vocabulary: Vocabulary, sample: Sequence[str]) -> float:
    lines = list(sample[:_MEASURED_LINES])
    encodings = vocabulary.for_text().encode_batch_fast(lines, add_special_tokens=False)
    return sum(len(encoding.ids) for encoding in encodings) / max(1, sum(len(line.split()) for line in lines))
