"""Reads web pages, PDF files and Word documents. Each file is one document, whose text a library extracts."""

import logging
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import MAX_RECORD, open_bytes
from maskwright.data.readers.stream import Item, ReaderContext, document
from maskwright.errors import MaskwrightError, first_line

# A PDF with fewer characters a page is taken for a scan, with at most a stamp or page numbers as text. A guess.
_LEAST_CHARACTERS_PER_PAGE = 20


class _NoText(Exception):
    """Says why a sound file gives no text."""


def read(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Yield the text that `extract` has saved."""
    assert file.extracted
    return document(file.extracted.read_text(encoding="utf-8"))


def extract(file: InputFile, encoding: str | None) -> str | None:
    """Save the file's text as `file.extracted`. If it has none, return the reason."""
    assert file.extracted
    try:
        text = EXTRACTORS[file.format](file.path, encoding)
    except _NoText as error:
        return str(error)
    except MaskwrightError as error:
        return error.message.rstrip(".")
    except Exception as error:  # each parser has error classes of its own
        return f"it is damaged or locked ({first_line(error)})"
    if not text.strip():
        return "it has no text"
    file.extracted.write_text(text.replace("\0", ""), encoding="utf-8", errors="ignore")
    return None


def _html(path: Path, encoding: str | None) -> str:
    """Return a page's main text, without its menus, footer, scripts and readers' comments."""
    import trafilatura

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)
    with open_bytes(path) as stream:
        content = stream.read(MAX_RECORD + 1)
    if len(content) > MAX_RECORD:
        raise _NoText(f"it is larger than {units.size(MAX_RECORD)}")
    page = content.decode(encoding) if encoding else content
    return trafilatura.extract(page, include_comments=False) or ""


def _pdf(path: Path, _encoding: str | None) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(path) as pdf:
        pages = [page.get_textpage().get_text_bounded() for page in pdf]
    # PDFium puts this character in place of the hyphen of a word that is divided between two lines.
    text = " ".join(" ".join(pages).replace("\x02", "").split())
    if len(text) < _LEAST_CHARACTERS_PER_PAGE * len(pages):
        raise _NoText("it has next to no text, and is probably scanned, which takes OCR")
    return text


def _docx(path: Path, _encoding: str | None) -> str:
    import docx

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > MAX_RECORD:
            raise _NoText(f"its XML is larger than {units.size(MAX_RECORD)}")
    return "\n".join(_paragraphs(docx.Document(str(path))))


def _paragraphs(container: Any) -> Iterator[str]:
    """Yield the paragraphs of a Word document or a cell in order, with those in its tables."""
    for block in container.iter_inner_content():
        if hasattr(block, "rows"):
            # A merged cell is listed at each place that it covers.
            cells = {cell._tc: cell for row in block.rows for cell in row.cells}
            for cell in cells.values():
                yield from _paragraphs(cell)
        else:
            yield block.text


EXTRACTORS: dict[str, Callable[[Path, str | None], str]] = {"html": _html, "pdf": _pdf, "docx": _docx}
