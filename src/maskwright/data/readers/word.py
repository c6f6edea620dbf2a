"""Reads a Word document as it stands once its tracked changes are accepted.

python-docx only opens the file: its own `text` passes over every run that is wrapped in another element.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Removed text, a paragraph's tab stops, and the pronunciation above a word.
_NOT_TEXT = {"del", "moveFrom", "pPr", "rt"}
# What marks a paragraph's end, a row or a cell as removed, and a content control as showing only its prompt.
_REMOVED_END = (f"{_W}pPr/{_W}rPr/{_W}del", f"{_W}pPr/{_W}rPr/{_W}moveFrom")
_MARKS = {"tr": f"{_W}trPr/{_W}del", "tc": f"{_W}tcPr/{_W}cellDel", "sdt": f"{_W}sdtPr/{_W}showingPlcHdr"}
# Elements whose text is stored in another file, in a format of its own.
_EMBEDDED = {"altChunk": "embedded document", "relIds": "SmartArt diagram"}


def text_of(path: Path) -> tuple[str, list[str]]:
    """Return a document's text, and the names of its parts that cannot be read."""
    import docx

    document = docx.Document(str(path))
    notes = {
        (f"{_name(note)}Reference", note.get(f"{_W}id")): note
        for link in document.part.rels.values()
        if link.reltype.endswith(("/footnotes", "/endnotes"))
        for note in docx.oxml.parse_xml(link.target_part.blob)
    }
    body = document.element.body
    gaps = [
        f"{kind} {number}" for name, kind in _EMBEDDED.items() for number, _ in enumerate(body.iter(f"{{*}}{name}"), 1)
    ]
    return "".join(_pieces(body, notes, [])), gaps


def _pieces(parent: Any, notes: dict[tuple[str, str], Any], asides: list[Any]) -> Iterator[str]:
    """Yield the text in an element. Notes and text boxes wait in `asides`, so that they split no sentence."""
    for element in parent.iterchildren("{*}*"):
        name = _name(element)
        if name in _NOT_TEXT or (name in _MARKS and element.find(_MARKS[name]) is not None):
            continue
        if name == "t":
            yield element.text or ""
        elif name in _CHARACTERS:
            yield _CHARACTERS[name]
        elif name == "sym":
            yield chr(int(element.get(f"{_W}char", "20"), 16))
        elif name == "txbxContent":
            asides.append(element)
        elif (note := notes.pop((name, element.get(f"{_W}id")), None)) is not None:
            asides.append(note)
        elif name == "AlternateContent":  # the same thing several times, for different versions of Word
            with_text = [form for form in element if form.find(".//{*}t") is not None]
            yield from _pieces(with_text[0] if with_text else element, notes, asides)
        else:
            yield from _pieces(element, notes, asides)
        if name == "p" and all(element.find(mark) is None for mark in _REMOVED_END):
            yield "\n"
            while asides:
                yield from _pieces(asides.pop(0), notes, [])


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]
