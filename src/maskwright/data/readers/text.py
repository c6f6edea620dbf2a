"""Reads any source as pretraining text. A new format is a function in `READERS`, and a line in `detect`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from maskwright.config.consistency import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import columns, conll, detect, plain, records, tfrecord, trees, xlm
from maskwright.data.readers.input_file import TABLES, InputFile, Split
from maskwright.data.readers.sources import Source
from maskwright.data.readers.stream import Item, ReaderContext

READERS: dict[str, Callable[[InputFile, ReaderContext], Iterator[Item]]] = {
    "text": plain.read,
    "wikiextractor": plain.read_wikiextractor,
    "trees": trees.read,
    "conll": conll.read_text,
    "tfrecord": tfrecord.read,
    "xlm": xlm.read,
    **dict.fromkeys(TABLES, records.read),
}
_MARKUP = {".htm", ".html", ".rtf", ".xhtml", ".xml"}


def inspect(source: Source, options: ReadingSettings, split: Split = "train", among_many: bool = False) -> InputFile:
    """Inspect a source, and find where its text is and where its documents end.

    `among_many` says that its group has several files, in which case a short file is probably one document.
    """
    if source.aligned:
        return InputFile(source.path, "aligned")
    named = source.text_column or options.text_column
    file, head, sample = detect.inspect_with_evidence(source.path, options, "text", split, [named] if named else [])
    if sample and named:
        return replace(file, text_column=columns.named_column(named, list(file.columns), file.path, "--text-column"))
    if sample:
        column = columns.evident_text_column(sample, file.path)
        return replace(file, text_column=column).with_remark(f"text from the field {column!r} (--text-column)")
    if file.format != "text":
        return file
    if _MARKUP.intersection(suffix.lower() for suffix in file.path.suffixes):
        file = file.with_remark("markup is read as text, tags and all (convert it to text first to leave them out)")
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
    if "text" not in formats:
        refuse_idle(options, ["documents"], f"{read_as}, where each record is a document")


def read(source: Source, file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Return a source's lines and document ends."""
    if source.aligned:
        return plain.read_aligned(source.path, source.aligned, context)
    return READERS[file.format](file, context)
