"""Opens files as bytes or text, handling compression, encodings and line ends. No byte is ever replaced."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from maskwright import units
from maskwright.errors import InputError, first_line

# In characters. It bounds the memory that one record can take; the value is a guess.
MAX_RECORD = 64_000_000
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODABLE = "\udcff"
codecs.register_error("maskwright-mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file and decompress it. Compression is recognised by content, so a wrong extension does no harm."""
    try:
        with path.open("rb") as raw, _decompressed(raw) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        fix = "Check its permissions; if it is damaged or cut short, copy it again."
        raise InputError("bad-input", f"Cannot read {path}: {cause}.", fix) from None


def head_bytes(path: Path, size: int = 1 << 16) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(size)


def head_text(path: Path, encoding: str | None, size: int = 1 << 20) -> str:
    with open_text(path, encoding) as stream:
        return stream.read(size).lstrip("\ufeff")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open a file as text. An undecodable byte raises an error that names its line."""
    chosen = _choose_encoding(path, encoding)
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, chosen)
    except UnicodeError:
        raise _undecodable(path, chosen) from None


def record_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield whole lines, with their line ends, for formats in which a line cannot be cut."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_large(f"{path}, line {number}")
            if "\0" in line:
                raise holds_nul(path, number)
            yield line.lstrip("\ufeff")


def too_large(place: str) -> InputError:
    message = f"{place}: one record is longer than {units.count(MAX_RECORD)} characters."
    return InputError("record-too-large", message, "Split it, or store it as plain text, which has no limit.")


def holds_nul(path: Path, line: int) -> InputError:
    return InputError(
        "encoding",
        f"{path}, line {line} holds NUL bytes: it is a binary file, or UTF-16 without a byte-order mark.",
        "Convert it to text, or pass --encoding utf-16-le (or utf-16-be).",
    )


def _decompressed(raw: io.BufferedReader) -> Any:
    magic = raw.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", magic):
        return bz2.open(raw)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(raw)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    return raw


def _choose_encoding(path: Path, requested: str | None) -> str:
    """Return a file's encoding: by its byte-order mark, else as requested, else UTF-8 or unmarked UTF-16."""
    head = head_bytes(path)
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if requested:
        try:
            b" ".decode(requested, "ignore")
        except LookupError:
            message = f"There is no text encoding {requested!r}."
            raise InputError("bad-setting", message, "Use a name such as cp1252, gb18030 or utf-16-le.") from None
        # A folder may mix encodings, and other text is almost never valid UTF-8 by accident.
        return "utf-8" if _evidently_utf8(head) else requested
    # In UTF-16, spaces and Latin letters put NULs on one side of each pair of bytes. The thresholds are guesses.
    even = head[::2].count(0)
    odd = head[1::2].count(0)
    if max(even, odd) > len(head) / 40 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _evidently_utf8(head: bytes) -> bool:
    try:
        return b"\0" not in head and not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


def _undecodable(path: Path, encoding: str) -> InputError:
    """Return the error for an undecodable file. Decoding runs ahead, so the line is found by reading again."""
    number = 1
    with open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="maskwright-mark")
        try:
            while (line := text.readline(1 << 16)) and _UNDECODABLE not in line:
                number += line.endswith("\n")
        except UnicodeError:
            line = ""
    if "\0" in line:
        return holds_nul(path, number)
    before = line.partition(_UNDECODABLE)[0][-30:]
    near = f", after {before!r}" if before else ""
    return InputError(
        "encoding",
        f"{path}, line {number} is not valid {encoding.removesuffix('-sig').upper()}{near}: "
        "the file is probably in an older encoding, or damaged there.",
        "Pass its encoding, such as --encoding cp1252 (Western), cp1251 (Cyrillic), gb18030 or shift_jis.",
    )
