"""How well `tiny` uses two cores: as threads, as two ranks, and beside another busy program."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from common import MASKWRIGHT, data, events, measure, table

BUSY = "import torch\nmatrix = torch.randn(1024, 1024)\nwhile True: matrix @ matrix"
NEIGHBOUR = "Two threads, beside a busy torch process"
# Each run's flags, and the run that it is compared with.
RUNS = {
    "One thread": (["--set", "threads=1"], "One thread"),
    "Two ranks of one thread": (["--set", "threads=1", "--processes", 2], "One thread"),
    "Two threads": (["--set", "threads=2"], "One thread"),
    NEIGHBOUR: (["--set", "threads=2"], "Two threads"),
}


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY]) as process:
        try:
            yield
        finally:
            process.kill()


def tokens_per_second(run: Path) -> float:
    """From the clock, so that every pause counts."""
    steps = events(run, "step")
    return (steps[-1]["tokens"] - steps[0]["tokens"]) / (steps[-1]["time"] - steps[0]["time"])


def rows(out: Path, steps: int, rounds: int) -> Iterator[list[object]]:
    corpus = out / "corpus"
    measure(
        *MASKWRIGHT, "prepare", data("../race/train.txt"), "--tokenizer", data("../race/vocab.txt"), "--out", corpus
    )
    speeds: dict[str, list[float]] = {name: [] for name in RUNS}
    for number in range(rounds):  # in turns, since a shared machine's speed drifts
        for name, (flags, _) in RUNS.items():
            run = out / f"{name} {number}"
            with busy_neighbour() if name == NEIGHBOUR else nullcontext():
                measure(*MASKWRIGHT, "pretrain", corpus, "--size", "tiny", "--steps", steps, "--out", run, *flags)
            speeds[name].append(tokens_per_second(run))
    for name, (_, reference) in RUNS.items():
        ratios = [f"{ours / theirs:.2f}" for ours, theirs in zip(speeds[name], speeds[reference], strict=True)]
        findings = {each["code"] for each in events(out / f"{name} 0", "finding") if each["severity"] != "info"}
        yield [name, f"{statistics.median(speeds[name]):,.0f}", f"{', '.join(ratios)} × {reference.lower()}", *findings]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table(["Run", "Tokens/s", "In each round", "Warnings"], rows(Path(scratch), options.steps, options.rounds))
