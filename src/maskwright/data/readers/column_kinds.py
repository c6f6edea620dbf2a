"""Says what a table's column holds, by its name and a sample of its cells. All thresholds are guesses."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from maskwright.data.readers import labels
from maskwright.data.readers.records import as_text

# `keys` are ids, row numbers and dates. `sources` say where a row is from: addresses, users and files. `strings` have
# no spaces, as SMILES and single words have none.
Kind = Literal["empty", "keys", "sources", "nested", "numbers", "classes", "names", "strings", "prose"]

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
_ID_NAME = re.compile(r"(id|unnamed)\b.*|(.* )?(id|idx|index|uuid|guid|no|nr|number)")
_DATE_NAME = re.compile(r"date\b.*|(created|updated) (on|utc|time)|(.* )?(date|datetime|timestamp|at|created|updated)")
_SOURCE_NAME = re.compile(r"(.* )?url|author|user|(author|user|customer|screen|nick|file) ?name")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY = rf"[12]\d{{3}}([-/.]\d\d?){{2}}|(19|20)\d\d-\d\d|(\d\d?[-/.]){{2}}\d\d|(\d\d?\w*[- ])?{_MONTH}\w*\.?[- ]\d"
_KEY = re.compile(
    rf"((mon|tue|wed|thu|fri|sat|sun)\w*,? )?({_DAY})([\d\W]|[tz]|[ap]m|utc|gmt|[ecmp][sd]t|st|nd|rd|th)*"
    r"|(?=.*\d)[\da-f-]{16,}",
    re.IGNORECASE,
)
# A year in any language, a time of day, or a count of days or seconds.
_TIME = re.compile(r"\d{4}|\d:\d\d")
_ADDRESS = re.compile(r"\w+://\S+|[^\s@]+@\S+\.\w+")
_CODE = re.compile(r"[A-Za-z_#-]+\d[\d_-]*")
_LONGEST_KEY = 300


class Column(NamedTuple):
    kind: Kind
    # In characters, over the whole sample.
    length: int
    # Whether nearly every row has a value, and the values are numbers or recur, as labels do.
    is_label_like: bool
    # Whether the values say yes or no.
    is_flag: bool
    has_words: bool


def describe(name: str, sample: Sequence[dict[str, Any]]) -> Column:
    values = [value for record in sample if (value := record.get(name)) is not None]
    found = [value if isinstance(value, str) else as_text(value) for value in values]
    texts = [*filter(None, map(str.strip, filter(None, found)))]
    cells = [*texts, *(str(value) for value, text in zip(values, found, strict=True) if text is None or value == [])]
    different = len(set(cells))
    recurs = different <= len(cells) / 2
    has_words = sum(" " in text or not text.isascii() for text in texts) > len(texts) / 5
    kind = _kind(name, cells, texts, recurs) or ("prose" if has_words else "strings")
    is_full = kind not in ("keys", "sources") and len(cells) > 0.9 * len(sample)
    is_number = _mostly(cells, lambda cell: labels.as_number(cell) is not None)
    is_flag = kind != "keys" and _mostly(cells, lambda cell: cell == "-1" or labels.as_flag(cell) is not None)
    return Column(kind, sum(map(len, cells)), is_full and different > 1 and (recurs or is_number), is_flag, has_words)


def _kind(name: str, cells: list[str], texts: list[str], recurs: bool) -> Kind | None:
    words = _WORD_START.sub(" ", name.replace("#", " no ")).casefold().strip()
    if not cells:
        return "empty"
    if _are_keys(words, cells, recurs):
        return "keys"
    if _count(texts, lambda text: any(map(str.isalpha, text))) <= len(cells) / 2:
        return "nested" if not texts and any("'" in cell for cell in cells) else "numbers"
    if _mostly(texts, lambda text: len(text) <= _LONGEST_KEY and _ADDRESS.fullmatch(text)):
        return "sources"
    if recurs and _mostly(texts, lambda text: len(text.split()) <= 2 and (text.isascii() or len(text) <= 12)):
        return "classes"
    if _SOURCE_NAME.fullmatch(words) and not recurs:
        return "sources"
    is_name = (lambda text: len(text.split(maxsplit=4)) <= 3) if words.endswith("name") else _is_proper_name
    return "names" if _mostly(texts, is_name) else None


def _are_keys(name: str, cells: list[str], recurs: bool) -> bool:
    is_date = _DATE_NAME.fullmatch(name)
    if _mostly(cells, lambda cell: len(cell) <= _LONGEST_KEY and _KEY.fullmatch(cell)):
        return True
    if is_date and _mostly(cells, _TIME.search):
        return True
    # A name such as `dept_id` or `out of date` does not outweigh values that are like labels.
    if recurs or labels.are_scores(Counter(cells)):
        return False
    if is_date or _ID_NAME.fullmatch(name):
        return True
    if len(cells) < 3:
        return False
    if all(cell.isdecimal() and len(cell) <= _LONGEST_KEY for cell in cells):
        return all(int(first) < int(second) for first, second in pairwise(cells))
    has_one_width = len(set(map(len, cells))) == 1
    return _mostly(
        cells, lambda cell: _CODE.fullmatch(cell) or (has_one_width and cell.isalnum() and not cell.isalpha())
    )


def _is_proper_name(text: str) -> bool:
    words = text.split(maxsplit=4)
    has_capitals = words[0][0].isupper() and words[-1][0].isupper() and not text.isupper()
    return text.istitle() if len(words) == 1 else len(words) <= 3 and has_capitals


def _count(cells: list[str], holds: Callable[[str], object]) -> int:
    return sum(count for cell, count in Counter(cells).items() if holds(cell))


def _mostly(cells: list[str], holds: Callable[[str], object]) -> bool:
    return _count(cells, holds) > 0.9 * len(cells)
