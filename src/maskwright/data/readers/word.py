"""Reads a Word document as it stands once its tracked changes are accepted, without its hidden text.

python-docx only opens the file: its own `text` passes over every run that is wrapped in another element.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskwright.data.readers import formulas

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Removed text, a paragraph's tab stops, and the pronunciation above a word.
_NOT_TEXT = {"del", "moveFrom", "pPr", "rt"}
# What marks a paragraph's end, a row or a cell as removed, and a content control as showing only its prompt.
_REMOVED_END = (f"{_W}pPr/{_W}rPr/{_W}del", f"{_W}pPr/{_W}rPr/{_W}moveFrom")
_MARKS = {"tr": f"{_W}trPr/{_W}del", "tc": f"{_W}tcPr/{_W}cellDel", "sdt": f"{_W}sdtPr/{_W}showingPlcHdr"}
# Elements whose text is stored in another file, in a format of its own.
_EMBEDDED = {"altChunk": "embedded document", "relIds": "SmartArt diagram"}
# Raised or lowered text may be in several runs, so these non-characters enclose it until the text is whole.
_SHIFTS = {"superscript": "\ufdd0", "subscript": "\ufdd1"}
_SHIFTED = re.compile(r"([\ufdd0\ufdd1])(.*?)\1", re.DOTALL)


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
    styles = {style.get(f"{_W}styleId"): style for style in document.styles.element.iter(f"{_W}style")}
    for run in [run for root in (body, *notes.values()) for run in root.iter(f"{_W}r", f"{_M}r")]:
        if _format(run, "vanish", styles) in ("1", "true", "on"):
            run.clear()
        elif shift := _SHIFTS.get(_format(run, "vertAlign", styles)):
            for piece in run.iterchildren(f"{_W}t"):
                piece.text = f"{shift}{piece.text or ''}{shift}"
    text = formulas.spaced("".join(_pieces(body, notes, []))).replace("\ufdd0" * 2, "").replace("\ufdd1" * 2, "")
    return _SHIFTED.sub(_with_sign, text), gaps


def _format(run: Any, name: str, styles: dict[str, Any]) -> str:
    """Return a property that a run has of itself, from its style, or from its paragraph's style."""
    links = [run.find(f"{_W}rPr/{_W}rStyle"), *(p.find(f"{_W}pPr/{_W}pStyle") for p in run.iterancestors(f"{_W}p"))]
    holders = [run]
    for link in links[:2]:
        while link is not None and styles.get(link.get(f"{_W}val"), run) not in holders:
            holders.append(styles[link.get(f"{_W}val")])
            link = holders[-1].find(f"{_W}basedOn")
    found = (holder.find(f"{_W}rPr/{_W}{name}") for holder in holders)
    return next((setting.get(f"{_W}val", "on") for setting in found if setting is not None), "")


def _with_sign(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - 3) : match.start()]
    return formulas.sign(before, match[2], match[1] == _SHIFTS["superscript"]) + match[2]


def _pieces(elements: Any, notes: dict[tuple[str, str], Any], asides: list[Any]) -> Iterator[str]:
    """Yield the text in some elements. Notes and text boxes wait in `asides`, so that they split no sentence."""
    for element in elements:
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
        elif element.tag.startswith(_M) and name != "r":
            parts = (part for part in element if not _name(part).endswith("Pr"))
            yield _equation(element, ["".join(_pieces([part], notes, asides)) for part in parts])
        else:
            yield from _pieces(element, notes, asides)
        if name == "p" and all(element.find(mark) is None for mark in _REMOVED_END):
            yield "\n"
            while asides:
                yield from _pieces(asides.pop(0), notes, [])


def _equation(element: Any, parts: list[str]) -> str:
    """Write an element of an equation. Brackets and operators such as ∑ are stored as its properties."""
    name = _name(element)
    given = {_name(setting): str(setting.get(f"{_M}val", "")) for setting in element.iterfind(f"{_M}{name}Pr/*")}
    if name == "d":
        return given.get("begChr", "(") + given.get("sepChr", "|").join(parts) + given.get("endChr", ")")
    return (given.get("chr", "∫") if name == "nary" else "") + formulas.structure(name, parts)


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]
