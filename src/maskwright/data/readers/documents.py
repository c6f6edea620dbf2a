"""Reads web pages, PDF files and Word documents. Each file is one document, whose text a library extracts."""

import math
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from maskwright import units
from maskwright.data.readers import web_pages, word
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import MAX_RECORD, head_bytes
from maskwright.errors import MaskwrightError, first_line

# A page with fewer characters has at most its number as text; one that is mostly a picture, a stamp too. Guesses.
_LEAST_CHARACTERS_PER_PAGE = 20
_LEAST_CHARACTERS_BESIDE_A_SCAN = 200


class Extracted(NamedTuple):
    text: str
    # The names of the pages or sections that gave no text.
    gaps: list[str]
    # Why the whole file gave none.
    problem: str = ""


class _NoText(Exception):
    """Says why a sound file gives no text."""


def extract(file: InputFile, encoding: str | None) -> Extracted:
    try:
        text, gaps = EXTRACTORS[file.format](file.path, encoding)
    except _NoText as error:
        return Extracted("", [], str(error))
    except MaskwrightError as error:
        if error.code in ("encoding", "bad-setting"):  # a flag mends these
            raise
        return Extracted("", [], error.message.rstrip("."))
    except Exception as error:  # each parser has error classes of its own
        return Extracted("", [], f"it is damaged or locked ({first_line(error)})")
    return Extracted(text.replace("\0", ""), gaps, "" if text.strip() else "it has no text")


def _html(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    if len(head_bytes(path, MAX_RECORD + 1)) > MAX_RECORD:
        raise _NoText(f"it is larger than {units.size(MAX_RECORD)}")
    return web_pages.text_of(path, encoding)


def _pdf(path: Path, _encoding: str | None) -> tuple[str, list[str]]:
    import pypdfium2

    pages = []
    gaps = []
    with pypdfium2.PdfDocument(path) as pdf:
        for number, page in enumerate(pdf, 1):
            # PDFium puts one of these in place of the hyphen of a word that is divided between two lines.
            pages.append(" ".join(_upright_text(page).replace("\x02", "").replace("\ufffe", "").split()))
            length = len(pages[-1])
            if length < _LEAST_CHARACTERS_PER_PAGE or (length < _LEAST_CHARACTERS_BESIDE_A_SCAN and _is_picture(page)):
                gaps.append(f"page {number}")
    text = " ".join(filter(None, pages))
    if len(text) < _LEAST_CHARACTERS_PER_PAGE * len(pages):
        raise _NoText(f"it has next to no text in {units.plural(len(pages), 'page')}, and is probably scanned")
    return text, gaps


def _upright_text(page: Any) -> str:
    """Return a page's text. PDFium orders it as it is shown, so the page is first turned upright."""
    from pypdfium2.raw import FPDFText_GetCharAngle, FPDFText_IsGenerated

    text = page.get_textpage()
    count = text.count_chars()
    sample = [index for index in range(0, count, count // 100 + 1) if not FPDFText_IsGenerated(text, index)]
    angles = Counter(round(-FPDFText_GetCharAngle(text, index) / math.tau * 4) % 4 * 90 for index in sample)
    if (upright := max(angles, key=angles.__getitem__, default=0)) != page.get_rotation():
        page.set_rotation(upright)
        text = page.get_textpage()
    # The bounded text leaves out what is cropped away, but joins lines that run sideways.
    return str(text.get_text_range() if angles[90] or angles[270] else text.get_text_bounded())


def _is_picture(page: Any) -> bool:
    """Say whether images cover most of a PDF's page."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    boxes = [image.get_bounds() for image in page.get_objects([FPDF_PAGEOBJ_IMAGE])]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(area > page.get_width() * page.get_height() / 2)


def _docx(path: Path, _encoding: str | None) -> tuple[str, list[str]]:
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > MAX_RECORD:
            raise _NoText(f"its XML is larger than {units.size(MAX_RECORD)}")
    return word.text_of(path)


EXTRACTORS: dict[str, Callable[[Path, str | None], tuple[str, list[str]]]] = {"html": _html, "pdf": _pdf, "docx": _docx}
