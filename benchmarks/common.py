"""What the benchmarks share: where the data is, running a command while watching its memory, and printing a table."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MASKWRIGHT = [sys.executable, "-m", "maskwright"]
MODELS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "BERT-tiny": "google/bert_uncased_L-2_H-128_A-2"}


def data(name: str) -> Path:
    """A file in the data folder that benchmarks/README.md describes."""
    path = Path(os.environ.get("MASKWRIGHT_TEST_DATA", "../shared/data"), name).resolve()
    if not path.exists():
        sys.exit(f"{path} is missing. Set MASKWRIGHT_TEST_DATA as benchmarks/README.md describes.")
    return path


def made_up_corpus(folder: Path, pieces: int, tokens: int = 1_000_000) -> Path:
    """For measures of speed alone: Zipf-distributed words in documents of 3 to 60 sentences. Its text is beside it."""
    if not (corpus := folder / f"made-up-{pieces}").exists():
        draw, special = np.random.default_rng(0), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
        words = np.array([f"w{number}" for number in range(pieces - len(special))])
        stream = words[(len(words) ** draw.random(tokens)).astype(int) - 1]
        edges = draw.integers(8, 40, tokens // 8).cumsum()
        sentences = [" ".join(part) + " ." for part in np.split(stream, edges[edges < tokens])]
        ends = set(draw.integers(3, 61, len(sentences)).cumsum().tolist())
        text, vocabulary = corpus.with_suffix(".txt"), folder / f"vocab-{pieces}.txt"
        text.write_text("".join(f"{line}\n" + "\n" * (at in ends) for at, line in enumerate(sentences)))
        vocabulary.write_text("\n".join([*special, *words]) + "\n")
        measure(*MASKWRIGHT, "prepare", text, "--tokenizer", vocabulary, "--out", corpus)
    return corpus


@dataclass(frozen=True)
class Measured:
    seconds: float
    # Resident memory of the command and all its children together.
    peak_bytes: int
    stdout: str


def measure(*command: object, deadline: float = math.inf) -> Measured:
    """Exits with the reason if the command fails, or is still running at `deadline` on the monotonic clock."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, peak = time.monotonic(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            if time.monotonic() > deadline:
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        each.kill()
                sys.exit("out of time")
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
                process.wait(0.25)
            except (psutil.Error, subprocess.TimeoutExpired):
                continue
        seconds = time.monotonic() - began
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{(stderr.read() or stdout.read())[-2000:]}")
        return Measured(seconds, peak, stdout.read())


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    lines = (run / "events.jsonl").read_text(encoding="utf-8").splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def once(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row as soon as it is known."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
