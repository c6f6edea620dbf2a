"""Results on stdout, errors on stderr."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from maskwright.errors import MaskwrightError, Stopped
from maskwright.reporting.safe_stream import SafeStream, printable
from maskwright.runtime import launchers
from maskwright.telemetry.events import without_nan


@dataclass(frozen=True)
class Output:
    """A command's result, and the same for people."""

    result: Any
    lines: Iterable[str]


def table(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{label:<16} {value}" for label, value in rows]


def print_result(output: Output, as_json: bool) -> None:
    if launchers.detect().rank == 0:
        stdout = SafeStream(sys.stdout)
        for line in [json.dumps(without_nan(asdict(output.result)))] if as_json else map(printable, output.lines):
            stdout.write(line + "\n")


def print_error(error: MaskwrightError, as_json: bool) -> None:
    text = str(error) if isinstance(error, Stopped) else f"error [{error.code}]: {error.message}\n  Fix: {error.fix}"
    SafeStream(sys.stderr).write(printable(text) + "\n")
    if as_json:
        SafeStream(sys.stdout).write(
            json.dumps({"error": {"code": error.code, "message": error.message, "fix": error.fix}}) + "\n"
        )
