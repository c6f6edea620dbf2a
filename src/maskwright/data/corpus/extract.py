"""Extracts the text of web pages, PDF files and Word documents: once, on all cores, for every later pass to read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskwright import units
from maskwright.data.corpus import workers as worker_pool
from maskwright.data.corpus.parts import Inspected
from maskwright.data.readers import documents
from maskwright.data.readers.input_file import InputFile
from maskwright.errors import InputError
from maskwright.runtime.context import RankContext
from maskwright.telemetry.events import Finding

# Guesses. Fewer files do not repay starting a process.
_FILES_PER_WORKER = 50
_MOST_NAMED = 100


def extract_documents(
    sources: Inspected, folder: Path, encoding: str | None, cores: int, rank: RankContext
) -> Inspected:
    """Return the sources with their documents' text saved in the folder. Those with none are named and left out."""
    pending = {
        source: replace(file, extracted=folder / f"{number}.txt")
        for number, (source, file) in enumerate(sources.items())
        if file.format in documents.EXTRACTORS
    }
    if not pending:
        return sources
    folder.mkdir()
    rank.stage(f"extracting the text of {units.plural(len(pending), 'document')}", len(pending))
    problems = _extract_all(list(pending.values()), encoding, min(cores, len(pending) // _FILES_PER_WORKER), rank)
    skipped = {source: problem for source, problem in zip(pending, problems, strict=True) if problem}
    messages = [f"Skipped {source.path}: {problem}." for source, problem in skipped.items()]
    fix = "Convert such files to text, if they should be read."
    if len(skipped) == len(sources):
        others = f" No other of the {len(sources):,} files has text either." if len(sources) > 1 else ""
        raise InputError("empty-input", messages[0] + others, fix)
    if len(messages) > _MOST_NAMED:
        messages[_MOST_NAMED:] = [f"Skipped {len(messages) - _MOST_NAMED:,} more files that give no text."]
    for message in messages:
        rank.log.emit(Finding("skipped-input", "warning", message, fix, subject=message))
    return {source: pending.get(source, file) for source, file in sources.items() if source not in skipped}


def _extract_all(files: list[InputFile], encoding: str | None, workers: int, rank: RankContext) -> Iterator[str | None]:
    with worker_pool.started(workers, rank) as pool:
        for problem in (pool.map if pool else map)(partial(documents.extract, encoding=encoding), files):
            rank.advance(1)
            yield problem
