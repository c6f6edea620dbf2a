"""Reads tagged sentences: from CoNLL-style files, which have a word on each line, or from records that hold lists."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from maskwright.data.readers import columns, records
from maskwright.data.readers.annotated import Annotated, from_words
from maskwright.data.readers.input_file import ConllLayout, InputFile
from maskwright.data.readers.open import record_lines
from maskwright.errors import InputError

MAX_WORDS = 1_000_000
# Such as "# sent_id = 1".
_METADATA = re.compile(r"# \S+ ?[=:] ")
ENTITY_TAG = re.compile(r"O|[BIESLUM]-\S+")
# In CoNLL-U, 3-4 is a contraction whose words follow, and 3.1 is a word that was left unsaid.
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
WORD_NAMES = ("tokens", "words")
_TAG_NAMES = ("ner_tags", "tags", "labels", "ner", "upos", "pos_tags")


def fields_of(line: str) -> list[str]:
    """Split a line at tabs, or at spaces if it has none."""
    separator = "\t" if "\t" in line.strip() else " "
    return [field.strip(" ") for field in line.strip(" \t\n").split(separator) if field.strip(" ")]


def find_columns(file: InputFile, words: str | None, tags: str | None, labelled: bool = True) -> dict[str, str]:
    """Return the columns of the words and the tags, as settings. CoNLL's usual first and last are left unsaid."""
    if file.format == "conll":
        layout = file.conll
        names = [str(number) for number in range(1, layout.width + 1)]
        words = words or ("2" if layout.is_numbered else None)
        tags = tags or (str(layout.tag_column) if layout.tag_column else None)
    else:
        names = list(file.columns)
        lists = list_columns(file)
        words = words or _choose(lists, WORD_NAMES, "text", file)
        if labelled:
            tags = tags or _choose([name for name in lists if name != words], _TAG_NAMES, "label", file)
    found = {"text": words, "label": tags if labelled else None}
    return {
        f"{what}_column": columns.named_column(name, names, file.path, f"--{what}-column")
        for what, name in found.items()
        if name
    }


def list_columns(file: InputFile) -> list[str]:
    """Return the columns that hold lists of words or tags, which in every record are as long as the first of them."""
    sample = records.first_records(file)
    lists = [name for name in file.columns if all(_is_flat_list(fields.get(name)) for fields in sample)]
    lists.sort(key=lambda name: name.casefold() not in WORD_NAMES)
    return [
        name
        for name in lists
        if name.casefold() in _TAG_NAMES[:1]
        or sum(len(fields[name]) == len(fields[lists[0]]) for fields in sample) > 0.8 * len(sample)
    ]


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | int) for item in value)


def _choose(candidates: list[str], usual: tuple[str, ...], what: str, file: InputFile) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if named := columns.first_named(candidates, usual):
        return named
    if candidates:
        raise columns.unclear(file.path, what, candidates)
    message = f"{file.path} has no column with a list of {'words' if what == 'text' else 'tags, one for each word'}."
    raise InputError(f"{what}-column", message, 'Write records like {"tokens": ["Hi", "Ann"], "tags": ["O", "B-PER"]}.')


def read(file: InputFile, word_column: str | None, tag_column: str | None, labelled: bool) -> Iterator[Annotated]:
    """Yield the file's sentences. In CoNLL, the word is by default in the first column and the tag in the last."""
    if file.format != "conll":
        found = find_columns(file, word_column, tag_column, labelled)
        return _from_records(file, found["text_column"], found.get("label_column"))
    if not f"{word_column or 1}{tag_column or 1}".isdigit():  # named after a training file of records
        found = find_columns(file, None, None)
        return read(file, found.get("text_column"), found.get("label_column"), labelled)
    tag_index = int(tag_column) - 1 if tag_column else -1
    return _from_lines(file, int(word_column or 1) - 1, tag_index if labelled else None)


def _from_lines(file: InputFile, word_index: int, tag_index: int | None) -> Iterator[Annotated]:
    least_fields = word_index + 1 if tag_index is None else max(word_index + 1, tag_index + 1, 2)
    words: list[str] = []
    tags: list[str] = []
    first_line = 0
    for number, line in enumerate(record_lines(file.path, file.encoding), 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            if words:
                yield from_words(words, tags, f"{file.path}, line {first_line}", first_line)
            words, tags = [], []
            continue
        fields = fields_of(line)
        if line.startswith("#") and _is_comment(line, fields, file.conll, bool(words)):
            continue
        if file.conll.is_numbered and word_index and not fields[0].isdigit() and WORD_NUMBER.fullmatch(fields[0]):
            continue
        if len(fields) < least_fields:
            message = f"{file.path}, line {number} has a word or a tag, but not both."
            raise InputError("bad-record", message, "Write the word, a tab and its tag.")
        first_line = first_line if words else number
        words.append(sys.intern(fields[word_index]))
        if tag_index is not None:
            tags.append(sys.intern(fields[tag_index]))
        if len(words) > MAX_WORDS:
            message = f"{file.path}, line {first_line} starts a sentence of more than {MAX_WORDS:,} words."
            raise InputError("record-too-large", message, "Put a blank line between sentences.")
    if words:
        yield from_words(words, tags, f"{file.path}, line {first_line}", first_line)


def _is_comment(line: str, fields: list[str], layout: ConllLayout, in_sentence: bool) -> bool:
    """Say whether a line that starts with # is a comment. It may also be the word #, or a hashtag."""
    if layout.is_numbered:
        return True
    if in_sentence:
        return False
    lacks_tag = layout.has_entity_tags and not any(map(ENTITY_TAG.fullmatch, fields[1:]))
    has_other_shape = len(fields) != layout.width or (layout.has_tabs and "\t" not in line)
    return bool(_METADATA.match(line)) or lacks_tag or has_other_shape


def _from_records(file: InputFile, word_column: str, tag_column: str | None) -> Iterator[Annotated]:
    for place, line, fields in records.records(file):
        words = _strings(fields, word_column, place)
        tags = _strings(fields, tag_column, place) if tag_column else []
        if tag_column and len(tags) != len(words):
            message = f"{place} has {len(words)} words in {word_column!r}, but {len(tags)} tags in {tag_column!r}."
            raise InputError("bad-record", message, "Give each word one tag.")
        if words:
            yield from_words(words, tags, place, line)


def _strings(fields: dict[str, Any], column: str, place: str) -> list[str]:
    if not _is_flat_list(fields.get(column)):
        raise InputError("bad-record", f"{place} has no list of words or tags in {column!r}.", "Mend that record.")
    return [sys.intern(str(item).strip()) for item in fields[column]]
