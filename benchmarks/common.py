"""What the benchmarks share: where the data is, running a command while watching its memory, and printing a table."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

MASKWRIGHT = [sys.executable, "-m", "maskwright"]


def data(name: str) -> Path:
    """A file in the data folder that docs/contributing.md describes."""
    path = Path(os.environ.get("MASKWRIGHT_TEST_DATA", "../shared/data"), name).resolve()
    if not path.exists():
        sys.exit(f"{path} is missing. Set MASKWRIGHT_TEST_DATA as docs/contributing.md describes.")
    return path


@dataclass(frozen=True)
class Measured:
    seconds: float
    # Resident memory of the command and all its children together.
    peak_bytes: int
    stdout: str


def measure(*command: object) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, peak = time.monotonic(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
                process.wait(0.25)
            except (psutil.Error, subprocess.TimeoutExpired):
                continue
        seconds = time.monotonic() - began
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr.read()[-2000:]}")
        return Measured(seconds, peak, stdout.read())


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    lines = (run / "events.jsonl").read_text(encoding="utf-8").splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row as soon as it is known."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
