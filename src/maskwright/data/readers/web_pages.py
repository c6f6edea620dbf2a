"""Reads a web page's main text, without its menus, footer, scripts and readers' comments."""

import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from w3lib.encoding import html_body_declared_encoding

from maskwright.data.readers import formulas
from maskwright.data.readers.open import encoding_of, head_bytes, record_lines

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_MAIN = "//main | //*[@role='main']"
_NOT_PROSE = {"a", "aside", "button", "dialog", "footer", "head", "math", "nav", "noscript", "script", "select"}
_NOT_PROSE |= {"style", "svg", "template"}
# The elements of a sentence. trafilatura always drops the first of these, and others for a class such as `author`.
_DROPPED = {"blink", "button", "label", "noindex", "output", "time"}
_INLINE = _DROPPED | {"a", "abbr", "b", "bdi", "big", "cite", "code", "data", "dfn", "em", "font", "i", "ins", "kbd"}
_INLINE |= {"mark", "q", "s", "samp", "small", "span", "strong", "sub", "sup", "tt", "u", "var"}
_UNSEEN = re.compile(r"(^| )(hidden|hide|noprint)( |$)")
_FURNITURE = re.compile(r"(^| )(comments|comment-list|cookie-(banner|notice)|footer|sidebar)( |$)")
# A stretch of text with fewer letters may be a label, or be found elsewhere by chance. A guess.
_LEAST_LETTERS = 20


def text_of(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """Return a page's main text, and the names of the sections that are left out."""
    warnings.filterwarnings("ignore", module="urllib3.contrib.socks")  # trafilatura's downloader is never used
    import trafilatura

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    # Left to decode a page itself, lxml garbles it or cuts it short.
    encoding = encoding_of(path, encoding or html_body_declared_encoding(head_bytes(path)))
    page = trafilatura.load_html("".join(record_lines(path, encoding)))
    if page is None:
        return "", []
    _write_out(page)
    _keep_sentences_whole(page)
    text = trafilatura.extract(deepcopy(page), include_comments=False) or ""
    # trafilatura takes a section called `social-security` or `related-work` for furniture. Yet ids also lead it to
    # the text, so it reads the page both ways.
    if anchors := list(filter(_names_a_topic, page.xpath("//*[@id]"))):
        for element in anchors:
            del element.attrib["id"]
        text = max(text, trafilatura.extract(deepcopy(page), include_comments=False) or "", key=len)
    main = (page.xpath(_MAIN) or [page])[0]
    if missing := _left_out(main, text):  # often whole lists, which it keeps when it is less strict
        fuller = trafilatura.extract(deepcopy(page), include_comments=False, favor_recall=True) or ""
        if (fewer := _left_out(main, fuller)).keys() < missing.keys():
            text, missing = fuller, fewer
    return text, list(filter(None, missing.values()))


def _write_out(page: Any) -> None:
    """Remove deleted text, and put in plain text what trafilatura would run together or drop."""
    for element in page.xpath("//del"):
        if _text_before(element).endswith(" "):
            element.tail = (element.tail or "").removeprefix(" ")
        element.drop_tree()
    for element in page.xpath("//math[not(@alttext or .//annotation[@encoding='application/x-tex'])]"):
        text = formulas.spaced(_equation(element))
        element.clear(keep_tail=True)
        element.tag, element.text = "span", text
    for element in page.xpath("//sup | //sub"):
        sign = formulas.sign(_text_before(element), element.text_content(), element.tag == "sup")
        element.text = sign + (element.text or "")
    for element in page.iter("figure", "figcaption"):
        element.tag = "div" if element.tag == "figure" else "p"


def _text_before(element: Any) -> str:
    """Return the stretch of text that an element follows on its line."""
    previous, parent = element.getprevious(), element.getparent()
    if previous is not None:
        return str(previous.tail or (previous.text_content() if previous.tag in _INLINE else ""))
    return str(parent.text or (_text_before(parent) if parent.tag in _INLINE else ""))


def _equation(element: Any) -> str:
    parts = [_equation(part) for part in element if not part.tag.startswith("annotation")]
    if element.tag in ("msqrt", "mroot"):  # as Word has it, with the degree first
        parts = [parts.pop() if parts and element.tag == "mroot" else "", "".join(parts)]
    return formulas.structure(element.tag, parts) if parts else str(element.text or "").strip()


def _keep_sentences_whole(parent: Any, is_sentence: bool = False) -> None:
    """Take from the elements in running text whatever makes trafilatura drop them."""
    own_text = "".join(filter(None, (parent.text, *(child.tail for child in parent))))
    is_sentence = is_sentence or bool(_letters(own_text))
    for element in parent:
        is_control = element.tag in ("a", "button") and parent.tag in ("pre", *_HEADINGS)  # such as ¶ and Copy
        is_text = is_sentence or (parent.tag in ("p", "td") and element.tag != "button")
        is_inline = is_text and element.tag in _INLINE and not is_control
        if is_inline and not _UNSEEN.search(element.get("class", "")):
            element.tag = "span" if element.tag in _DROPPED else element.tag
            element.attrib.pop("class", None)
            element.attrib.pop("id", None)
        _keep_sentences_whole(element, is_inline)


def _names_a_topic(element: Any) -> bool:
    """Say whether an element's id is there to link to a section, rather than to say what the element is for."""
    if element.tag in ("section", *_HEADINGS) or "section" in element.get("class", "").split():
        return True
    titles = (_letters(heading.text_content()).lstrip("0123456789") for heading in element.iterchildren(*_HEADINGS))
    return any(title and title in _letters(element.get("id")) for title in titles)


def _left_out(main: Any, text: str) -> dict[int, str]:
    """Return the places of the prose that is not in the text. The first in a row has its heading or words as a name."""
    kept = _letters(text)
    missing = {}
    heading = ""
    position = 0
    is_in_gap = False
    for place, (is_heading, piece) in enumerate(_outline(main)):
        if is_heading:
            heading, is_in_gap = piece, False
        elif len(letters := _letters(piece)) >= _LEAST_LETTERS:
            # Searching on from the last piece spares a long page quadratic time.
            if (found := kept.find(letters, position)) >= 0:
                position = found
            elif letters not in kept:
                missing[place] = "" if is_in_gap else repr(" ".join((heading or piece).split())[:60])
            heading, is_in_gap = "", place in missing
    return missing


def _outline(element: Any) -> Iterator[tuple[bool, str]]:
    """Yield the headings and the stretches of text between tags, each after whether it is a heading."""
    names = f"{element.get('id', '')} {element.get('class', '')}"
    if element.tag in _HEADINGS:
        yield True, element.text_content()
    elif element.tag not in _NOT_PROSE and element.get("hidden") is None and not _FURNITURE.search(names):
        yield False, element.text or ""
        for child in element:
            yield from _outline(child)
            yield False, child.tail or ""


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", text)).casefold()
