"""Where words and sentences may begin and end, judged by the characters alone."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

# Scripts without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3001-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff]"
)
SENTENCE_END = re.compile(r"[.!?।؟][\"'”’)]?\s+|[。！？\n]\s*")
_ZERO_WIDTH_JOINER = "\u200d"
# The soft hyphen, the two zero-width joiners, and the skin tones of emoji.
_JOINERS = re.compile("[\u00ad\u200c\u200d\U0001f3fb-\U0001f3ff]")


@cache
def _class_of(character: str) -> Literal["mark", "unspaced", "letter", "other"]:
    """A mark, such as an accent, belongs to the character before it. Digits count as letters."""
    if unicodedata.category(character).startswith("M") or _JOINERS.match(character):
        return "mark"
    return "unspaced" if _UNSPACED.match(character) else "letter" if character.isalnum() else "other"


def has_unspaced_script(text: str) -> bool:
    return bool(_UNSPACED.search(text))


def is_inside_character(text: str, at: int) -> bool:
    """Say whether a cut here would part a character from its accent, or an emoji from its other parts."""
    if not 0 < at < len(text) or text[at - 1].isspace():
        return False
    return _class_of(text[at]) == "mark" or (text[at - 1] == _ZERO_WIDTH_JOINER and not text[at].isspace())


def is_inside_word(text: str, at: int) -> bool:
    """Say whether a cut here would divide a run of letters and digits. A script without spaces may be cut anywhere."""
    if is_inside_character(text, at):
        return True
    if not 0 < at < len(text) or _class_of(text[at]) != "letter":
        return False
    while at > 1 and _class_of(text[at - 1]) == "mark":
        at -= 1
    return _class_of(text[at - 1]) == "letter"


def runs(text: str) -> list[tuple[int, int]]:
    """Return the places of a text's runs of letters, its runs of symbols, and its characters of unspaced scripts."""
    starts = []
    before = None
    for at, kind in enumerate(map(_class_of, text)):
        if not at or (kind != "mark" and (kind != before or kind == "unspaced")):
            starts.append(at)
            before = kind
    return list(pairwise([*starts, len(text)]))


def joined(words: Sequence[str]) -> tuple[str, np.ndarray]:
    """Return split words as a text, and their places in it [words, 2]. A script without spaces gets none."""
    if not has_unspaced_script("".join(words)):
        gaps = [" "] * len(words)
    elif all(len(word) == 1 for word in words):  # then numbers and names are spelt out too
        gaps = [""] * len(words)
    else:
        gaps = ["" if has_unspaced_script(word[-1:] + after[:1]) else " " for word, after in pairwise([*words, ""])]
    starts = accumulate((len(word) + len(gap) for word, gap in zip(words, gaps, strict=True)), initial=0)
    places = np.array([(start, start + len(word)) for word, start in zip(words, starts, strict=False)], int)
    text = "".join(word + gap for word, gap in zip(words, gaps, strict=True))
    return text[: places[-1, 1]] if words else "", places.reshape(-1, 2)
