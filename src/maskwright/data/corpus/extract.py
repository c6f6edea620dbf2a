"""Extracts the text of web pages, PDF files and Word documents: once, on all cores, for every later pass to read.

The text waits in a temporary file without a name, which the system removes however the process ends.
"""

import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from maskwright import units
from maskwright.data.corpus.sharing import Inspected, worker_pool
from maskwright.data.readers import documents
from maskwright.data.readers.input_file import InputFile
from maskwright.errors import InputError, MaskwrightError
from maskwright.runtime.context import RankContext

# Guesses. Fewer files do not repay starting a process.
_FILES_PER_WORKER = 50
_MOST_FILES_NAMED = 100
_MOST_GAPS_NAMED = 20


@contextmanager
def extracted(
    sources: Inspected, encoding: str | None, cores: int, rank: RankContext
) -> Iterator[tuple[Inspected, list[str]]]:
    """Yield the sources that have text, ready to read, and messages that name each file, page or section without."""
    pending = {source: file for source, file in sources.items() if file.format in documents.EXTRACTORS}
    if not pending:
        yield sources, []
        return
    rank.stage(f"extracting the text of {units.plural(len(pending), 'document')}", len(pending))
    ready = dict(sources)
    skipped = []
    partly_read = []
    gaps = 0
    results = _extract_all(list(pending.values()), encoding, min(cores, len(pending) // _FILES_PER_WORKER), rank)
    with _spool() as keep, closing(results):
        for (source, file), result in zip(pending.items(), results, strict=True):
            if result.problem:
                del ready[source]
                skipped.append(f"Skipped {source.path}: {result.problem}.")
                continue
            ready[source] = replace(file, extracted=keep(result.text))
            if result.gaps:
                gaps += len(result.gaps)
                count = units.plural(len(result.gaps), "page" if file.format == "pdf" else "section")
                names = ", ".join(result.gaps[:_MOST_GAPS_NAMED]) + " and more" * (len(result.gaps) > _MOST_GAPS_NAMED)
                partly_read.append(f"In {source.path}, {count} gave no text: {names}.")
        if not ready:
            others = f" No other of the {len(sources):,} files has text either." if len(sources) > 1 else ""
            raise InputError("empty-input", skipped[0] + others, "Convert such files to text; a scan takes OCR.")
        if len(skipped) > _MOST_FILES_NAMED:
            rest = f"Skipped {len(skipped) - _MOST_FILES_NAMED:,} more files that give no text."
            skipped[_MOST_FILES_NAMED:] = [rest]
        if len(partly_read) > _MOST_FILES_NAMED:
            total = f"In all, {gaps:,} pages or sections of {len(partly_read):,} files gave no text."
            partly_read[_MOST_FILES_NAMED:] = [total]
        yield ready, skipped + partly_read


def _extract_all(
    files: list[InputFile], encoding: str | None, workers: int, rank: RankContext
) -> Generator[documents.Extracted, None, None]:
    with worker_pool(workers, rank) as pool:
        for result in (pool.map if pool else map)(partial(documents.extract, encoding=encoding), files):
            rank.advance(1)
            yield result


@contextmanager
def _spool() -> Iterator[Callable[[str], Callable[[], str]]]:
    """Yield a function that stores a text, and returns a function to read it back."""
    with _writing():
        file = tempfile.TemporaryFile()  # noqa: SIM115

    def keep(text: str) -> Callable[[], str]:
        with _writing():
            start = file.tell()
            size = file.write(text.encode(errors="ignore"))
            file.flush()
        return partial(read, start, size)

    def read(start: int, size: int) -> str:
        file.seek(start)
        return file.read(size).decode()

    try:
        yield keep
    finally:
        with suppress(OSError):  # closing tries a failed write again
            file.close()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # If no temporary folder has room, the error lists those that were tried.
        message = f"Cannot keep the documents' text in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}."
        raise MaskwrightError("low-disk", message, "Set TMPDIR to a larger disk, and repeat the command.") from None
