"""Reads any source as pretraining text. A new format is a function in `READERS`, and its signs in `detect`."""

import html
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from maskwright.config.catalogue import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import binarised, conll, detect, documents, fasta, plain, records, subtitles, trees
from maskwright.data.readers.input_file import TABLES, InputFile, Split
from maskwright.data.readers.open import encoding_of, record_lines
from maskwright.data.readers.plain import END, MAX_LINE, Item, by_document, cut
from maskwright.data.readers.sources import Source
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError


@dataclass(frozen=True)
class ReaderContext:
    """What a reader needs besides its file, and where it counts what the user should be told."""

    options: ReadingSettings
    # None if the tokenizer is yet to be trained.
    vocabulary: Vocabulary | None = None
    # What readers left out, such as "a pair with an empty side", and how many times.
    skipped: Counter[str] = field(default_factory=Counter)


def inspect(source: Source, options: ReadingSettings, split: Split = "train", among_many: bool = False) -> InputFile:
    if source.aligned:
        return InputFile(source.path, "aligned")
    named = source.text_column or options.text_column
    return detect.inspect(source.path, options, "text", split, [named] if named else [], among_many)


def refuse_idle_options(files: Sequence[InputFile], options: ReadingSettings) -> None:
    """Refuse reading options that apply to none of these files."""
    detect.refuse_idle_options(files, options)
    formats = {file.format for file in files}
    read_as = f"the text is read as {', '.join(sorted(formats))} (--file-format)"
    if formats.isdisjoint({*TABLES, "conll"} - {"fasta", "brat"}):
        refuse_idle(options, ["text_column"], f"{read_as}, which has no columns")
    is_true_anyway = options.documents == "file" and formats <= documents.EXTRACTORS.keys()
    if "text" not in formats and not is_true_anyway:
        refuse_idle(options, ["documents"], f"{read_as}, where each record is a document")


def read(source: Source, file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Return a source's lines and document ends."""
    items = _aligned(source.path, source.aligned, context) if source.aligned else READERS[file.format](file, context)
    return _without(items, file.dropped) if any(file.dropped) else items


def _without(items: Iterator[Item], dropped: bytes) -> Iterator[Item]:
    for is_dropped, lines in zip(dropped, by_document(items), strict=False):
        if not is_dropped:
            yield from lines
            yield END


def _as_documents(texts: Iterable[str]) -> Iterator[Item]:
    for text in texts:
        for line in text.replace("\r", "\n").split("\n"):
            yield from cut(line.lstrip("\ufeff"), MAX_LINE)
        yield END


def _records(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    for place, _, fields in records.records(file):
        text = records.text_of(fields, file.text_column, place)
        if text.strip():
            yield from _as_documents([text])
        else:
            context.skipped[f"a record whose {file.text_column!r} is empty"] += 1


def _extracted(file: InputFile, _: ReaderContext) -> Iterator[Item]:
    assert file.extracted
    return _as_documents([file.extracted()])


def _conll(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    column = conll.find_columns(file, context.options.text_column, None, labelled=False).get("text_column")
    return _as_documents(" ".join(sentence.words) for sentence in conll.read(file, column, None, labelled=False))


def _wikiextractor(file: InputFile, _: ReaderContext) -> Iterator[Item]:
    for text in map(str.strip, record_lines(file.path, file.encoding)):
        if text == "</doc>" or (text.startswith(("<doc ", "<doc>")) and text.endswith(">")):
            yield END
        else:
            yield from cut(html.unescape(text), MAX_LINE)
    yield END


def _xlm(file: InputFile, _: ReaderContext) -> Iterator[Item]:
    for sentence in binarised.xlm_sentences(file.path):
        yield from cut(sentence, MAX_LINE)
        yield END


def _aligned(path: Path, other: Path, context: ReaderContext) -> Iterator[Item]:
    """Yield each line and its translation as a document of two lines."""

    def lines(path: Path) -> Iterator[str]:
        if path.suffix == ".pth":
            return binarised.xlm_sentences(path)
        return record_lines(path, encoding_of(path, context.options.encoding))

    counts = [0, 0]
    ends_in_a_pair = True
    for pair in zip_longest(lines(path), lines(other)):
        counts = [count + (line is not None) for count, line in zip(counts, pair, strict=True)]
        source, target = ((line or "").strip() for line in pair)
        if source and target:
            yield from (source, target, END)
            ends_in_a_pair = True
        elif source or target:
            context.skipped["a pair with an empty side"] += 1
            ends_in_a_pair = False
    # Files that differ only by blank lines at the end are still aligned.
    if counts[0] != counts[1] and not ends_in_a_pair:
        message = f"{path} has {counts[0]} lines and {other} has {counts[1]}, so they cannot be aligned line by line."
        fix = "Find the missing or extra lines; every line must have its translation at the same number."
        raise InputError("misaligned", message, fix)


READERS: dict[str, Callable[[InputFile, ReaderContext], Iterator[Item]]] = {
    "text": lambda file, _: plain.read(file),
    "wikiextractor": _wikiextractor,
    "trees": lambda file, _: _as_documents(" ".join(tree.words) for tree in trees.read_trees(file)),
    "conll": _conll,
    "subtitles": lambda file, _: subtitles.read(file),
    "tfrecord": lambda file, context: binarised.read_tfrecord(file.path, context.vocabulary),
    "xlm": _xlm,
    **dict.fromkeys(TABLES, _records),
    "fasta": lambda file, _: fasta.read(file),  # one record may be a whole chromosome
    **dict.fromkeys(documents.EXTRACTORS, _extracted),
}
