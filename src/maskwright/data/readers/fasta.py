"""Reads FASTA: sequences of residues or bases, each under a line that starts with `>`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from maskwright.data.readers import plain
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.open import MAX_RECORD, too_large
from maskwright.data.readers.plain import END, MAX_LINE, Item
from maskwright.errors import InputError

_RESIDUES = re.compile(r"[A-Za-z*.-]+")
# Shorter runs of letters are taken for words, unless they are capitals. A guess.
_LEAST_RUN = 20


def is_fasta(lines: list[str]) -> bool:
    """Say whether a file's first lines are FASTA's. Quoted mail also has lines that start with `>`."""
    filled = [line.strip() for line in lines if line.strip() and not line.startswith((";", "#"))]
    first = next((at for at, line in enumerate(filled[:10]) if line.startswith(">")), None)
    if first is None:
        return False
    others = [line for line in filled[first:] if not line.startswith(">")]
    characters = sum(map(len, others))
    return sum(len(line) for line in others if _is_sequence(line)) > 0.8 * characters


def read(file: InputFile) -> Iterator[Item]:
    """Yield each sequence as a document, whatever its length. Headers are left out."""
    for _, pieces in _sequences(file):
        line = ""
        for piece in pieces:
            line += piece
            if len(line) > MAX_LINE:
                yield line[:MAX_LINE]
                line = line[MAX_LINE:]
        if line:
            yield line
        yield END


def records(file: InputFile) -> Iterator[Record]:
    """Yield each sequence with the first word of its header, as the fields `text` and `id`."""
    for (line, header), pieces in _sequences(file):
        place = f"{file.path}, line {line}"
        sequence = []
        length = 0
        for piece in pieces:
            sequence.append(piece)
            if (length := length + len(piece)) > MAX_RECORD:
                raise too_large(place)
        yield Record(place, line, {"id": "".join(header.split()[:1]), "text": "".join(sequence)})


def _is_sequence(line: str) -> bool:
    blocks = line.split()
    in_tens = all(len(block) == 10 for block in blocks[:-1])
    letters = "".join(blocks)
    return in_tens and bool(_RESIDUES.fullmatch(letters)) and (letters.isupper() or len(letters) >= _LEAST_RUN)


def _sequences(file: InputFile) -> Iterator[tuple[tuple[int, str], Iterator[str]]]:
    """Yield each header, after its line's number, with the pieces of its sequence."""
    for header, pieces in groupby(_pieces(file), lambda each: each[0]):
        yield header, (piece for _, piece in pieces)


def _pieces(file: InputFile) -> Iterator[tuple[tuple[int, str], str]]:
    header = None
    number = 1
    has_text = False
    # The rest of a header's or a comment's line, which comes in several items if it is very long.
    is_skipping = False
    for item in plain.read(replace(file, documents="line")):
        if item is END:
            number += 1
            is_skipping = False
        elif is_skipping or item.startswith((";", "#")):
            is_skipping = True
        else:
            # Files that were joined end to end may have a header right after the last residue.
            residues, mark, title = item.partition(">")
            has_text = True
            if header:
                yield header, "".join(residues.split())
            elif len(residues) >= _LEAST_RUN and _is_sequence(residues):
                raise _lacks_header(f"{file.path}, line {number} is a sequence, but no earlier line starts with >.")
            if mark:
                header, is_skipping = (number, title), True
                yield header, ""
    if not header and has_text:
        raise _lacks_header(f"{file.path} is read as FASTA, but no line of it starts with >.")


def _lacks_header(message: str) -> InputError:
    return InputError("bad-record", message, "Add such a line; or, for one sequence a line, pass --file-format text.")
