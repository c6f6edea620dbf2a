"""Finds documents that repeat earlier ones, exactly or nearly, by MinHash (Broder, 1997) of their 5-grams of words.

The signatures and their index are kept in a temporary database on disk, so memory grows by one byte a document.
"""

import hashlib
import os
import re
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import rensa

from maskwright.data.corpus.sharing import Inspected
from maskwright.data.readers import text
from maskwright.data.readers.plain import by_document
from maskwright.data.readers.text import ReaderContext
from maskwright.errors import MaskwrightError
from maskwright.runtime.context import RankContext

# The n-gram and the threshold are near FineWeb's (Penedo et al., 2024). With these bands, a pair that shares 80% of
# its n-grams is compared with a chance of 99.8%.
_NGRAM = 5
_NGRAM_OF_CHARACTERS = 24
_LEAST_SIMILARITY = 0.7
_BANDS = 20
_ROWS = 6
# In scripts without spaces, each character counts as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\s!-/:-@\[-`{-~\u0e00-\u0eff\u3040-\u9fff]+")
_EXAMPLES = 3


class _Index:
    """The signatures of the documents that are kept, found by any of their bands."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536;"
            "CREATE TABLE documents (id INTEGER PRIMARY KEY, signature BLOB, is_valid INTEGER);"
            "CREATE TABLE bands (hash INTEGER PRIMARY KEY, document INTEGER);"
        )

    def kind_of_copy(self, signature: np.ndarray, bands: list[int]) -> str | None:
        """Say what the document is: a copy of `validation` text, or an `exact` or a `near` one of other text."""
        places = ", ".join("?" * _BANDS)
        candidates = f"SELECT document FROM bands WHERE hash IN ({places})"
        query = f"SELECT signature, is_valid FROM documents WHERE id IN ({candidates}) ORDER BY id"
        for stored, is_valid in self._database.execute(query, bands):
            similarity = (np.frombuffer(stored, np.uint32) == signature).mean()
            if similarity >= _LEAST_SIMILARITY:
                return "validation" if is_valid else "exact" if similarity == 1 else "near"
        return None

    def add(self, signature: np.ndarray, bands: list[int], is_valid: bool) -> None:
        row = self._database.execute("INSERT INTO documents VALUES (NULL, ?, ?)", (signature.tobytes(), is_valid))
        entries = [(band, row.lastrowid) for band in bands]
        self._database.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", entries)


def deduplicate(
    train: Inspected, valid: Inspected, context: ReaderContext, rank: RankContext
) -> tuple[Inspected, dict[str, Any]]:
    """Return the training sources with their duplicates marked, and a report. The first of each kind stays."""
    rank.stage("looking for duplicates")
    counts: Counter[str] = Counter()
    examples: list[str] = []
    marked = {}
    by_character = context.options.tokenizer == "char"
    try:
        with closing(sqlite3.connect("")) as database:
            index = _Index(database)
            for source, file in valid.items():
                for lines in by_document(text.read(source, file, context)):
                    signature, _, _ = _signature(lines, by_character, rank)
                    index.add(signature, _bands(signature), is_valid=True)
            for source, file in train.items():
                dropped = bytearray()
                for lines in by_document(text.read(source, file, context)):
                    signature, start, characters = _signature(lines, by_character, rank)
                    bands = _bands(signature)
                    kind = index.kind_of_copy(signature, bands)
                    dropped.append(kind is not None)
                    if not kind:
                        index.add(signature, bands, is_valid=False)
                        continue
                    counts.update({"documents": 1, kind: 1, "characters": characters})
                    if len(examples) < _EXAMPLES:
                        examples.append(f"{source.path}: {start!r}")
                marked[source] = replace(file, dropped=bytes(dropped))
    except sqlite3.OperationalError as error:
        fix = "It takes 1 KB a document: set TMPDIR to a larger disk, and repeat the command."
        message = f"Cannot write the index of --dedup in {_sqlite_folder()}: {error}."
        raise MaskwrightError("low-disk", message, fix) from None
    report = {name: counts[name] for name in ("documents", "exact", "near", "validation", "characters")}
    return marked, report | {"examples": examples}


def _sqlite_folder() -> str:
    """Return where SQLite keeps a database without a name (https://sqlite.org/tempfiles.html)."""
    named = [os.environ.get("SQLITE_TMPDIR", ""), os.environ.get("TMPDIR", ""), "/var/tmp"]
    return next((folder for folder in named if os.access(folder, os.W_OK)), None) or tempfile.gettempdir()


def _signature(lines: Iterator[str], by_character: bool, rank: RankContext) -> tuple[np.ndarray, str, int]:
    """Return a document's MinHash signature, its first words and its length.

    Case and punctuation count only `by_character`, as they must in a molecule.
    """
    size = _NGRAM_OF_CHARACTERS if by_character else _NGRAM
    minhash = rensa.RMinHash(_BANDS * _ROWS, 0)
    start = ""
    characters = 0
    has_ngrams = False
    words: list[str] = []
    for line in lines:
        start = start or line[:60]
        characters += len(line)
        words = words[1 - size :] + (list(line) if by_character else _WORD.findall(line.casefold()) or [line])
        if len(words) >= size:
            minhash.update(list(map(" ".join, zip(*(words[at:] for at in range(size)), strict=False))))
            has_ngrams = True
        rank.advance(len(line))
    if not has_ngrams:
        minhash.update([" ".join(words)])
    return np.array(minhash.digest(), np.uint32), start, characters


def _bands(signature: np.ndarray) -> list[int]:
    digests = (hashlib.blake2b(band.tobytes(), digest_size=8).digest() for band in signature.reshape(_BANDS, _ROWS))
    return [int.from_bytes(digest, signed=True) for digest in digests]
