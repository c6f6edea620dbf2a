"""Opens files as bytes or text. No byte of what is read as data is ever replaced."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line

# In characters. It bounds the memory that one record can take; the value is a guess.
MAX_RECORD = 64_000_000
HEAD_CHARACTERS = 1 << 20
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file and decompress it."""
    from xopen import xopen

    try:
        # Opened by descriptor, the file has no name, so xopen goes by its content and a wrong extension does no harm.
        with (
            os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as raw,
            # pzstd's files start with a frame that xopen does not recognise.
            xopen(raw, "rb", threads=0, format="zst" if path.suffix == ".zst" else None) as stream,
        ):
            yield stream
    except (MaskwrightError, UnicodeError, MemoryError):
        raise
    except Exception as error:  # each decompressor has an error class of its own
        cause = getattr(error, "strerror", None) or first_line(error)
        fix = "Check its path and permissions; if it is damaged or cut short, copy it again."
        raise InputError("bad-input", f"Cannot read {path}: {cause}.", fix) from None


def head_bytes(path: Path, size: int = 1 << 16) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(size)


def encoding_of(path: Path, requested: str | None = None) -> str:
    """Return the encoding that a file's byte-order mark names, or else UTF-8. Nothing is guessed from the text.

    One flag serves all of a command's files, so `requested` is for those alone that are not UTF-8.
    """
    from charset_normalizer.utils import identify_sig_or_bom

    try:
        b" ".decode(requested or "utf-8", "ignore")
    except LookupError:
        message = f"There is no text encoding {requested!r}."
        raise InputError("bad-setting", message, "Use a name such as cp1252, gb18030 or utf-16-le.") from None
    marked, _ = identify_sig_or_bom(head_bytes(path, 4))
    return marked or (requested if requested and not _is_utf8(path) else "utf-8")


def _is_utf8(path: Path) -> bool:
    """Say whether a file decodes as UTF-8 until it has left ASCII. Damage after that is for its reader to report."""
    with suppress(UnicodeError), open_text(path, "utf-8") as stream:
        # UTF-16 and ISO 2022 can be written in ASCII's bytes, with these among them.
        while "\0" not in (block := stream.read(1 << 16)) and "\x1b$" not in block:
            if not (block and block.isascii()):
                return True
    return False


def head_text(path: Path, encoding: str) -> str:
    """Return a file's start, to judge its layout by. Undecodable bytes are left for its reader to report."""
    with open_bytes(path) as stream:
        try:
            return io.TextIOWrapper(stream, encoding, "replace").read(HEAD_CHARACTERS).lstrip("\ufeff")
        except UnicodeError as error:
            raise undecodable(path, 1, error) from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding)


def record_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield whole lines, with their line ends, for formats in which a line cannot be cut."""
    number = 0
    try:
        with open_text(path, encoding or encoding_of(path)) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
                if len(line) > MAX_RECORD:
                    raise too_large(f"{path}, line {number}")
                if "\0" in line:
                    raise holds_nul(path, number)
                yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise undecodable(path, number + 1, error) from None


def whole_text(path: Path, encoding: str | None) -> str:
    """Return a file that is one record, with its line ends as they are. `encoding` is the requested one."""
    try:
        with open_bytes(path) as stream:
            text = io.TextIOWrapper(stream, encoding_of(path, encoding), newline="").read(MAX_RECORD + 1)
    except UnicodeError as error:
        raise undecodable(path, 1, error) from None
    if len(text) > MAX_RECORD:
        raise too_large(str(path))
    if "\0" in text:
        raise holds_nul(path, text.count("\n", 0, text.index("\0")) + 1)
    return text.removeprefix("\ufeff")


def too_large(place: str) -> InputError:
    message = f"{place}: one record is longer than {units.count(MAX_RECORD)} characters."
    return InputError("record-too-large", message, "Split it, or store it as plain text, which has no limit.")


def holds_nul(path: Path, line: int) -> InputError:
    return InputError(
        "encoding",
        f"{path}, line {line} holds NUL bytes: it is binary, damaged there, or UTF-16 without a byte-order mark.",
        "Remove them, or pass --encoding utf-16-le (or utf-16-be).",
    )


def undecodable(path: Path, line: int, error: UnicodeError) -> InputError:
    """Return the error for a file that failed to decode while this line was being read."""
    problem = f"cannot be decoded ({first_line(error)})"
    if isinstance(error, UnicodeDecodeError):
        # The decoder works ahead of the reader, on a block that starts in that line.
        earlier_lines = error.object[: error.start].decode(error.encoding, "replace").replace("\r\n", "\n")
        line += earlier_lines.count("\n") + earlier_lines.count("\r")
        before = earlier_lines.rpartition("\n")[2][-30:]
        problem = f"is not valid {error.encoding.upper()}" + (f", after {before!r}" if before else "")
    return InputError(
        "encoding",
        f"{path}, line {line} {problem}: the file is probably in an older encoding, or damaged there.",
        "Pass its encoding, such as --encoding cp1252 (Western), cp1251 (Cyrillic), gb18030 or shift_jis.",
    )
