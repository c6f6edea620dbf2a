"""Reads any source as pretraining text. A new format is a function in `READERS`, and a line in `detect`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from maskwright.config.catalogue import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import columns, conll, detect, documents, plain, records, tfrecord, trees, xlm
from maskwright.data.readers.input_file import TABLES, InputFile, Split
from maskwright.data.readers.sources import Source
from maskwright.data.readers.stream import END, Item, ReaderContext, by_document

READERS: dict[str, Callable[[InputFile, ReaderContext], Iterator[Item]]] = {
    "text": plain.read,
    "wikiextractor": plain.read_wikiextractor,
    "trees": trees.read,
    "conll": conll.read_text,
    "tfrecord": tfrecord.read,
    "xlm": xlm.read,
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
    layout = plain.infer_layout(head, among_many)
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
        items = plain.read_aligned(source.path, source.aligned, context)
    else:
        items = READERS[file.format](file, context)
    return _without(items, file.dropped) if any(file.dropped) else items


def _without(items: Iterator[Item], dropped: bytes) -> Iterator[Item]:
    for is_dropped, lines in zip(dropped, by_document(items), strict=False):
        if not is_dropped:
            yield from lines
            yield END
