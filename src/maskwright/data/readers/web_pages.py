"""Reads a web page's main text, without its menus, footer, scripts and readers' comments."""

import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from charset_normalizer.utils import any_specified_encoding

from maskwright.data.readers.open import encoding_of, head_bytes, record_lines

# What browsers take a declared encoding to mean (https://encoding.spec.whatwg.org). None says nothing.
_MEANT = {
    **{"latin_1": "cp1252", "iso8859_9": "cp1254", "gb2312": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"},
    **dict.fromkeys(("ascii", "utf_8", "utf_16")),
}
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_MAIN = "//main | //*[@role='main']"
_NOT_PROSE = {
    "a",
    "aside",
    "dialog",
    "footer",
    "head",
    "nav",
    "noscript",
    "script",
    "select",
    "style",
    "svg",
    "template",
}
# A stretch of text with fewer letters may be a label, or be found elsewhere by chance. A guess.
_LEAST_LETTERS = 20


def text_of(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """Return a page's main text, and the names of the sections that gave none."""
    warnings.filterwarnings("ignore", module="urllib3.contrib.socks")  # trafilatura's downloader is never used
    import trafilatura

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    declared = any_specified_encoding(head_bytes(path)) or "ascii"
    lines = record_lines(path, encoding_of(path, _MEANT.get(declared, declared) or encoding))
    page = trafilatura.load_html("".join(lines))
    if page is None:
        return "", []
    text = trafilatura.extract(deepcopy(page), include_comments=False) or ""
    # trafilatura takes a section called `social-security` or `related-work` for furniture. Yet ids also lead it to
    # the text, so it reads the page both ways.
    if anchors := list(filter(_names_a_topic, page.xpath("//*[@id]"))):
        for element in anchors:
            del element.attrib["id"]
        text = max(text, trafilatura.extract(deepcopy(page), include_comments=False) or "", key=len)
    return text, _missing_sections((page.xpath(_MAIN) or [page])[0], text)


def _names_a_topic(element: Any) -> bool:
    """Say whether an element's id is there to link to a section, rather than to say what the element is for."""
    if element.tag in ("section", *_HEADINGS) or "section" in element.get("class", "").split():
        return True
    titles = (_letters(heading.text_content()) for heading in element.iterchildren(*_HEADINGS))
    return any(title and title in _letters(element.get("id")) for title in titles)


def _missing_sections(main: Any, text: str) -> list[str]:
    """Name the headings under which there is prose, none of which is in the text."""
    sections: list[tuple[str, list[str]]] = []
    for is_heading, piece in _outline(main):
        if is_heading:
            sections.append((" ".join(piece.split())[:60], []))
        elif sections and len(letters := _letters(piece)) >= _LEAST_LETTERS:
            sections[-1][1].append(letters)
    kept = _letters(text)
    return [repr(title) for title, prose in sections if prose and not any(piece in kept for piece in prose)]


def _outline(element: Any) -> Iterator[tuple[bool, str]]:
    """Yield the headings and the stretches of text between tags, each after whether it is a heading."""
    if element.tag in _HEADINGS:
        yield True, element.text_content()
    elif element.tag not in _NOT_PROSE and element.get("hidden") is None:
        yield False, element.text or ""
        for child in element:
            yield from _outline(child)
            yield False, child.tail or ""


def _letters(text: str) -> str:
    return re.sub(r"[\W\d_]+", "", unicodedata.normalize("NFC", text)).casefold()
