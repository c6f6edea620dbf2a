"""Results on stdout, errors on stderr."""

import errno
import json
import os
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from maskwright.errors import MaskwrightError, Stopped
from maskwright.reporting import formatting
from maskwright.reporting.formatting import printable
from maskwright.reporting.terminal import SafeStream
from maskwright.runtime import launchers
from maskwright.telemetry.events import Tradeoff, without_nan


@dataclass(frozen=True)
class Output:
    """A command's result, and the same for people."""

    result: Any
    lines: Iterable[str]
    # In place of a result that is too large to hold: its JSON, in pieces.
    json: Iterable[str] | None = None


def table(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{label:<16} {value}" for label, value in rows]


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return rows as lines, with their cells aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def tradeoff_lines(tradeoff: Tradeoff | None, references: Mapping[str, Mapping[str, float]]) -> list[str]:
    if not tradeoff:
        return []
    return ["", *columns(formatting.tradeoff(tradeoff, references)), formatting.tradeoff_conditions(tradeoff)]


def print_result(output: Output, as_json: bool) -> None:
    """Write the result to stdout. A failed write is an error, unless the reader or the terminal has left."""
    if launchers.detect().rank != 0:
        return
    if as_json:
        pieces = output.json or [json.dumps(without_nan(asdict(output.result))) + "\n"]
    else:
        pieces = (printable(line) + "\n" for line in output.lines)
    stdout = sys.stdout
    if stdout is None:
        raise _unwritten("it is closed")
    for piece in pieces:
        try:
            stdout.write(piece.encode(stdout.encoding, "backslashreplace").decode(stdout.encoding))
            stdout.flush()
        except OSError as error:
            is_device = stat.S_ISCHR(os.fstat(stdout.fileno()).st_mode)
            # Python flushes the stream again at exit, and would turn the failure into another exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
            if isinstance(error, BrokenPipeError) or (is_device and error.errno == errno.EIO):
                return
            raise _unwritten(str(error.strerror)) from None


def _unwritten(cause: str) -> MaskwrightError:
    message = f"Could not write the whole result to stdout: {cause}."
    return MaskwrightError("write-failed", message, "Free some space, or send it elsewhere, and repeat the command.")


def print_error(error: MaskwrightError, as_json: bool) -> None:
    text = str(error) if isinstance(error, Stopped) else f"error [{error.code}]: {error.message}\n  Fix: {error.fix}"
    SafeStream(sys.stderr).write(printable(text) + "\n")
    if as_json:
        SafeStream(sys.stdout).write(
            json.dumps({"error": {"code": error.code, "message": error.message, "fix": error.fix}}) + "\n"
        )
