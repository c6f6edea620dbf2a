"""Reads a table with a word in each row as a record for each sentence. The thresholds are guesses."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

from maskwright.data.readers import columns, labels, records
from maskwright.data.readers.conll import ENTITY_TAG, MAX_WORDS
from maskwright.data.readers.input_file import InputFile, Record, Use
from maskwright.data.readers.tables import Tally
from maskwright.errors import InputError

_WORD_NAMES = ("word", "token", "words", "tokens", "form", "char", "character")
_TAG_NAMES = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "entity", "upos", "pos")
_SENTENCE_NAME = re.compile(r"(sent|sentence|doc|document)[ _.-]?(#|id|idx|index|no\.?|nr|num|number)?", re.IGNORECASE)
_LAST_WORDS = (".", "!", "?", "。", "！", "？")
_SAMPLE_ROWS = 2000
_Cells = dict[str, list[str]]
# So that 1 and 1.0 are one sentence, and NaN none. Each comes in many rows running.
_as_id = lru_cache(8)(labels.as_label)


class _Layout(NamedTuple):
    word: str
    tag: str | None
    # A sentence starts where one of these gets another value; or, without any, where this counter starts again;
    ids: list[str]
    counter: str | None
    # or after more than this many lines from the row above; or else after a full stop.
    spacing: int | None


def is_table(lines: list[str], is_csv: bool) -> bool:
    """Say whether lines with a word each have what CoNLL lacks: commas, a header, or their sentences' numbers."""
    marks = "[\t,;]" if is_csv and "\t" not in lines[-1] else "\t"
    lines = [line for line in lines[:_SAMPLE_ROWS] if not line.startswith(("#", "-DOCSTART-"))]
    rows = [[cell.strip(' "') for cell in re.split(marks, line)] for line in lines if line.strip()]
    if any(map(_is_header, rows[:10])):
        return True
    if not rows or len(rows[0]) < 2:
        return False
    by_column = [[row[at] if at < len(row) else "" for row in rows] for at in range(min(len(rows[0]), 50) - 1)]
    by_column.append([row[-1] for row in rows])  # the word may be a comma
    tags = [cells for cells in by_column if _are_entity_tags(cells)]
    has_names = all(cells[0].isalpha() and cells[0] not in cells[1:] and len(cells[0]) > 1 for cells in tags)
    has_ids = len(rows) == len(lines) and any(map(_are_ids, by_column))
    return bool(tags) and (marks != "\t" or has_names or has_ids)


def has_bare_quotes(lines: list[str]) -> bool:
    """Say whether a quote mark is a word by itself, in a table that has tabs."""
    return any('"' in line.split("\t") for line in lines) and is_table(lines, is_csv=False)


def _is_header(row: list[str]) -> bool:
    names = {*map(str.casefold, row)}
    has_others = not names.isdisjoint(_TAG_NAMES) or any(map(_SENTENCE_NAME.fullmatch, row))
    return has_others and not names.isdisjoint(_WORD_NAMES) and not any(map(ENTITY_TAG.fullmatch, row))


def converted(file: InputFile, sample: list[dict[str, Any]], use: Use, names: Collection[str]) -> InputFile | None:
    """Return the file as sentences, if it has a word in each row."""
    if use in ("table", "table inputs", "trees") or len(file.columns) < 2:
        return None
    has_words = columns.first_named(file.columns, _WORD_NAMES)
    if not (has_words or use == "conll" or any(cell == "O" for fields in sample for cell in fields.values())):
        return None
    rows = [row for row in islice(records.records(file), _SAMPLE_ROWS) if not _is_remark(row)]
    if any(isinstance(cell, list) for row in rows for cell in row.fields.values()):
        return None
    named = [column for name in names if (column := columns.first_named(file.columns, [name.casefold()]))]
    if not (layout := _layout(file, rows, use, named)) or (use == "text" and named not in ([], [layout.word])):
        return None
    word = layout.word if layout.word in named else "text" if use == "text" else "tokens"
    # A resumed run names this column, which must then not stand for another of the file's.
    tag = layout.tag if layout.tag in named else "ner_tags" if columns.first_named(file.columns, ["tags"]) else "tags"
    ends = (
        f"where {', '.join(layout.ids)} changes"
        if layout.ids
        else "at empty rows"
        if layout.spacing
        else "at full stops"
    )
    ends = f"where {layout.counter} starts again" if layout.counter else ends
    tags = f", its tag in {layout.tag!r} (--label-column)" if layout.tag and use != "text" else ""
    remark = f"a word a row in {layout.word!r} (--text-column){tags}, and sentences that end {ends}"
    return replace(file, table=None, converted=partial(_sentences, file, layout, word, str(tag), use)).with_remark(
        remark
    )


def _layout(file: InputFile, rows: list[Record], use: Use, named: list[str]) -> _Layout | None:
    cells = {name: [_cell(row, name) for row in rows] for name in file.columns}
    filled = {name: found for name, column in cells.items() if (found := [*filter(None, column)])}
    of_entities = [name for name in filled if _are_entity_tags(filled[name])]
    ids = [name for name in filled if _SENTENCE_NAME.fullmatch(name) and _has_runs(cells[name])]
    if not (word := _word_column({name: filled[name] for name in filled if name not in (*of_entities, *ids)}, named)):
        return None
    others = [name for name in filled if name not in (word, *ids)]
    steps = [second.line - first.line for first, second in pairwise(rows) if first.line and second.line]
    spacing = min(steps, default=1)
    has_gaps = any(step > spacing for step in steps) or not all(any(row.fields.values()) for row in rows)
    tags = [name for name in named if name in others][-1:] or of_entities
    tags = tags or [name for name in [columns.first_named(others, _TAG_NAMES)] if name]
    tags = tags or (others[-1:] if use == "conll" else [])
    if not of_entities:
        # Words with classes are also what a lexicon holds, or a list of words with a sentence that has each.
        if any(map(_is_prose, filled.values())):
            return None
        is_named = word.casefold() in _WORD_NAMES
        has_outside = any(filled[name].count("O") > len(rows) / 3 for name in tags)
        is_asked = use == "conll" and bool(ids or has_gaps)
        if not (is_asked or (is_named and (has_outside or (ids and (tags or use != "examples"))))):
            return None
    if len(tags) > 1 and use in ("examples", "conll"):
        tags = [name for name in tags if name.casefold() in _TAG_NAMES] or tags
        if len(tags) > 1:
            raise columns.unclear(file.path, "label", tags)
    others = [name for name in others if name not in (*tags, *of_entities)]
    if not (ids or has_gaps):
        ids = [name for name in others if _are_ids(cells[name])]
    counter = None if ids else next((name for name in others if _is_counter(cells[name])), None)
    return _Layout(word, next(iter(tags), None), ids, counter, spacing if has_gaps else None)


def _word_column(filled: _Cells, named: list[str]) -> str | None:
    """Return the column of words: the named one, one with a usual name, or the one with most different words."""
    single = [name for name, cells in filled.items() if sum(" " in cell for cell in cells) <= len(cells) / 10]
    variety = {name: len({cell for cell in filled[name] if not re.search(r"\d", cell)}) for name in single}
    usual = columns.first_named(single, (*_WORD_NAMES, "text")) or max(single, key=variety.__getitem__, default=None)
    word = named[0] if len(named) > 1 and named[0] in single else usual
    is_text_elsewhere = any(_is_prose(filled[name]) for name in named if name in filled)
    return word if word and variety[word] and not is_text_elsewhere else None


def _is_prose(cells: list[str]) -> bool:
    return (
        sum(cell.count(" ") > 2 or len(cell) > 40 or cell[:2] in ("[]", "[[", "[{") for cell in cells) > len(cells) / 2
    )


def _are_entity_tags(cells: list[str]) -> bool:
    """A few odd cells are for the tagger to report."""
    tags = Counter(cell for cell in cells if ENTITY_TAG.fullmatch(cell))
    return len(tags) > 1 and "O" in tags and tags.total() > 0.9 * len(cells)


def _runs(cells: Sequence[str]) -> list[str]:
    return [cell for cell, _ in groupby(filter(None, cells))]


def _has_runs(cells: Sequence[str]) -> bool:
    return len(_runs(cells)) <= len(cells) / 2


def _are_ids(cells: Sequence[str]) -> bool:
    """Say whether each value has a run of rows, and never comes again."""
    runs = _runs(cells)
    return 1 < len(runs) == len({*runs}) and _has_runs(cells)


def _is_counter(cells: Sequence[str]) -> bool:
    numbers = [int(cell) if cell.isdecimal() and len(cell) < 10 else -1 for cell in cells if cell]
    is_counting = all(second in (first + 1, numbers[0]) for first, second in pairwise(numbers))
    return is_counting and numbers[0] in (0, 1) and 1 < numbers.count(numbers[0]) < len(numbers)


def _cell(row: Record, name: str | None) -> str:
    value = row.fields.get(name or "")
    return "" if value is None or value != value else str(value).strip()


def _is_remark(row: Record) -> bool:
    """Say whether a row is one of CoNLL's comments or marks of documents."""
    cells = [cell for name in row.fields if (cell := _cell(row, name))]
    return "-DOCSTART-" in cells or (len(cells) == 1 and cells[0].startswith("# "))


def _sentences(file: InputFile, layout: _Layout, word_name: str, tag_name: str, use: Use) -> Iterator[Record]:
    is_labelled = use in ("examples", "conll")
    wordless = Tally()
    for _, numbered in groupby(_numbered(file, layout), lambda each: each[0]):
        rows = [row for _, row in islice(numbered, MAX_WORDS + 1)]
        place, line, _ = first = rows[0]
        if len(rows) > MAX_WORDS:
            message = f"{place} starts a sentence of more than {MAX_WORDS:,} words."
            raise InputError("record-too-large", message, "Number the sentences in a column named sentence.")
        rows = [row for row in rows if _cell(row, layout.word) or _cell(row, layout.tag)]
        rows = [row for row in rows if not wordless.add(not _cell(row, layout.word), row.place)]
        words = [_cell(row, layout.word) for row in rows]
        tags = [_cell(row, layout.tag) for row in rows]
        if joined := [row for row in rows if "\n" in _cell(row, layout.word)]:
            message = f"{joined[0].place} opens a quote that takes in the rows below it."
            raise InputError("bad-record", message, "Pass --no-quotes if quote marks are words.")
        if is_labelled and "" in tags:
            message = f"{rows[tags.index('')].place} has a word, but no tag in the column {layout.tag!r}."
            raise InputError("bad-record", message, "Give each word a tag: O, if it is in no entity.")
        if words and use == "text":
            yield Record(place, line, {word_name: " ".join(words)})
        elif words:
            fields = {name: first.fields[name] for name in layout.ids} | {word_name: words}
            yield Record(place, line, fields | ({tag_name: tags} if layout.tag else {}))
    fix = "Restore the words. pandas loses NA, None and null unless it is given keep_default_na=False."
    wordless.report(file, "have a tag but no word, and are left out", fix)


def _numbered(file: InputFile, layout: _Layout) -> Iterator[tuple[int, Record]]:
    """Yield each row after the number of its sentence."""
    number = 0
    ids = dict.fromkeys(layout.ids, "")
    above = None
    for row in records.records(file):
        if layout.ids:
            given = {name: cell for name in layout.ids if (cell := _as_id(_cell(row, name)))}
            number += not given.items() <= ids.items()
            ids |= given
        elif above:
            number += _starts_sentence(row, above, layout)
        if not _is_remark(row):
            yield number, row
        above = row


def _starts_sentence(row: Record, above: Record, layout: _Layout) -> bool:
    if layout.counter:
        count, before = (_cell(each, layout.counter) for each in (row, above))
        return (len(count), count) <= (len(before), before)
    if layout.spacing:
        return (row.line or 0) - (above.line or 0) > layout.spacing or not any(above.fields.values())
    return _cell(above, layout.word) in _LAST_WORDS and _cell(above, layout.tag)[:2] not in ("B-", "I-", "M-")
