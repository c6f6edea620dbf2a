"""Reads a tagger's texts from either kind of file: one with spans, or one with a tag for each word."""

from collections.abc import Iterator

from maskwright.config.schema import Settings
from maskwright.data.readers import columns, conll, records, spans
from maskwright.data.readers.annotated import Annotated
from maskwright.data.readers.input_file import TABLES, InputFile
from maskwright.data.readers.open import record_lines
from maskwright.errors import InputError

_CLASS_NAMES = ("label", "labels", "gold_label", "intent", "class", "category", "sentiment")


def has_tags(file: InputFile) -> bool:
    return file.format == "conll" or (file.format in TABLES and len(conll.list_columns(file)) > 1)


def has_spans(file: InputFile, settings: Settings) -> bool:
    """Say whether a file is to be read by its spans. Where it has tags too, that takes their column's name."""
    found = {name.casefold() for name in spans.span_columns(file)} if file.format in TABLES else set()
    named = (settings.label_column or "").casefold()
    return named in found if named in map(str.casefold, [*file.columns, *found]) else bool(found) and not has_tags(file)


def are_evident(file: InputFile, settings: Settings) -> bool:
    """Say whether a file is for a tagger. One with both spans and classes is refused."""
    if not has_spans(file, settings):
        return has_tags(file)
    found = spans.span_columns(file)
    sample = records.first_records(file)
    others = [name for name in file.columns if name not in found and any(row.get(name) for row in sample)]
    if not settings.label_column and (rival := columns.first_named(others, _CLASS_NAMES)):
        message = f"{file.path} has entities in {found[0]!r}, and {rival!r} may be each text's class."
        raise InputError("label-column", message, "Pass --task tag or --task classify.")
    return True


def find_columns(file: InputFile, settings: Settings) -> dict[str, str]:
    find = spans.find_columns if _is_of_raw_texts(file, settings) else conll.find_columns
    return find(file, settings.text_column, settings.label_column)


def read(file: InputFile, settings: Settings) -> Iterator[Annotated]:
    is_raw = _is_of_raw_texts(file, settings)
    names = (settings.text_column, settings.label_column)
    # A validation file may be of the other kind, with columns of its own.
    if file.columns and not all(name and columns.first_named(file.columns, [name.casefold()]) for name in names):
        names = (None, None) if is_raw or any(names) else names
    if is_raw:
        found = spans.find_columns(file, *names)
        return spans.read(file, found["text_column"], found["label_column"])
    return conll.read(file, *names, labelled=True)


def _is_of_raw_texts(file: InputFile, settings: Settings) -> bool:
    return bool(file.columns) and (has_spans(file, settings) or not conll.list_columns(file))


def read_unlabelled(file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Annotated]:
    """Yield texts exactly as they are written, since offsets count their spaces too."""
    if file.format == "text" and not columns_named:
        lines = enumerate(record_lines(file.path, file.encoding), 1)
        return (Annotated(text.removesuffix("\n"), line=number) for number, text in lines if text.strip())
    lists = conll.list_columns(file) if file.columns else []
    is_known = settings.text_column in file.columns and not str(settings.text_column).isdigit()
    named = settings.text_column if columns_named or is_known else None
    if not named and lists and not columns.first_named(lists, conll.WORD_NAMES):
        named = columns.first_named(file.columns, ["text"])
    if file.columns and not (columns.first_named(lists, [named.casefold()]) if named else lists):
        column = spans.text_column(file, named, spans.span_columns(file))
        rows = records.records(file)
        return (Annotated(records.text_of(fields, column, place), None, place, line) for place, line, fields in rows)
    found = conll.find_columns(file, named, None, labelled=False)
    return conll.read(file, found.get("text_column"), None, labelled=False)
