"""Reads any source as pretraining text. A new format is a function in `READERS`, and a line in `detect`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from maskwright.config.catalogue import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import binarised, columns, conll, detect, documents, layouts, plain, records, trees
from maskwright.data.readers.input_file import TABLES, InputFile, Split
from maskwright.data.readers.open import encoding_of, record_lines
from maskwright.data.readers.plain import END, Item, ReaderContext, by_document
from maskwright.data.readers.sources import Source
from maskwright.errors import InputError

READERS: dict[str, Callable[[InputFile, ReaderContext], Iterator[Item]]] = {
    "text": plain.read,
    "wikiextractor": plain.read_wikiextractor,
    "trees": trees.read,
    "conll": conll.read_text,
    "tfrecord": binarised.read_tfrecord,
    "xlm": binarised.read_xlm,
    **dict.fromkeys(TABLES, records.read),
    **dict.fromkeys(documents.EXTRACTORS, documents.read),
}


def inspect(source: Source, options: ReadingSettings, split: Split = "train", among_many: bool = False) -> InputFile:
    """Inspect a source, and find where its text is and where its documents end.

    `among_many` says that its group has several files, in which case a short file is probably one document.
    """
    if source.aligned:
        return InputFile(source.path, "aligned")
    if kind := detect.document_format(source.path, options):
        remark = "the main text of a web page (--file-format)" if kind == "html" else f"the text of a {kind.upper()}"
        return InputFile(source.path, kind, remarks=(remark,))
    named = source.text_column or options.text_column
    file, head, sample = detect.inspect_with_evidence(source.path, options, "text", split, [named] if named else [])
    if sample and named:
        return replace(file, text_column=columns.named_column(named, list(file.columns), file.path, "--text-column"))
    if sample:
        column = columns.evident_text_column(sample, file.path)
        return replace(file, text_column=column).with_remark(f"text from the field {column!r} (--text-column)")
    if file.format != "text":
        return file
    if options.documents != "auto":
        return replace(file, documents=options.documents)
    layout = layouts.of_text(head, among_many)
    return replace(file, documents=layout).with_remark(f"{plain.LAYOUTS[layout]} (--documents)")


def refuse_idle_options(files: Sequence[InputFile], options: ReadingSettings) -> None:
    """Refuse reading options that apply to none of these files."""
    detect.refuse_idle_options(files, options)
    formats = {file.format for file in files}
    read_as = f"the text is read as {', '.join(sorted(formats))} (--file-format)"
    if formats.isdisjoint({*TABLES, "conll"}):
        refuse_idle(options, ["text_column"], f"{read_as}, which has no columns")
    is_true_anyway = options.documents == "file" and formats <= documents.EXTRACTORS.keys()
    if "text" not in formats and not is_true_anyway:
        refuse_idle(options, ["documents"], f"{read_as}, where each record is a document")


def read(source: Source, file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Return a source's lines and document ends."""
    if source.aligned:
        items = read_aligned(source.path, source.aligned, context)
    else:
        items = READERS[file.format](file, context)
    return _without(items, file.dropped) if any(file.dropped) else items


def _without(items: Iterator[Item], dropped: bytes) -> Iterator[Item]:
    for is_dropped, lines in zip(dropped, by_document(items), strict=False):
        if not is_dropped:
            yield from lines
            yield END


def read_aligned(path: Path, other: Path, context: ReaderContext) -> Iterator[Item]:
    """Yield each line and its translation as a document of two lines."""
    source = _AlignedFile(path, context.options.encoding)
    target = _AlignedFile(other, context.options.encoding)
    for source_text, target_text in zip_longest(source, target, fillvalue=""):
        if source_text and target_text:
            yield source_text
            yield target_text
            yield END
        elif source_text or target_text:
            context.skipped["a pair with an empty side"] += 1
    # Files that differ only by blank lines at the end are still aligned.
    if source.num_lines != target.num_lines and source.last_text_line != target.last_text_line:
        raise InputError(
            "misaligned",
            f"{path} has {source.num_lines} lines and {other} has {target.num_lines}, "
            "so they cannot be aligned line by line.",
            "Find the missing or extra lines; every line must have its translation at the same number.",
        )


class _AlignedFile:
    """Yields the stripped lines of one side of a parallel text, and counts them."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        if path.suffix == ".pth":
            self._lines = binarised.xlm_sentences(path)
        else:
            self._lines = record_lines(path, encoding_of(path, encoding))
        self.num_lines = 0
        self.last_text_line = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.num_lines += 1
            text = line.strip()
            if text:
                self.last_text_line = self.num_lines
            yield text
