"""The device tests; then a small run, fine-tuning and `base`, each beside the compiled Trainer. Under nine minutes.

It needs no network and no data. Without a GPU it rehearses the same steps on the CPU, with a tiny model. Arguments name
the stages to run, which then have the time of those before them; `fine-tuning` needs `small`.
"""

import importlib.util
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import torch
from common import events, made_up_corpus, measure, table

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
# When each stage must be over, in seconds from the start. What one leaves goes to the next.
DEADLINES = {"tests": 100, "small": 270, "fine-tuning": 380, "large": 530}
# Those that a machine with torch and Transformers is likely to lack.
PACKAGES = [
    "accelerate", "charset_normalizer", "loky", "matplotlib", "pyarrow", "pydantic", "sentencex", "tensorboard",
    "typer", "xdist", "xopen",
]  # fmt: skip
# Enough for a run to find that a graph repays its check. A CPU takes one only when asked.
SHORT_RUN = {"steps": 2000} if ON_GPU else {"steps": 20, "fast.cuda_graph": True}
Row = list[object]


class Work(NamedTuple):
    """A command of ours, the further settings of each variant of it, and the Trainer's ways to compile it."""

    name: str
    command: list[object]
    settings: dict[str, object]
    variants: dict[str, dict[str, object]]
    peer_modes: list[str | None]


def attempt(name: str, stage: Callable[[], list[Row]]) -> list[Row]:
    """A failure is a row, so that the stages after it still run."""
    try:
        return stage()
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return [[name, f"FAILED: {str(failure).strip().splitlines()[-1][:100]}", ""]]


def tests(out: Path, deadline: float) -> list[Row]:
    """Read from the running log, so that a test that hangs does not take the others' results with it."""
    log = out / "tests.log"
    files = " ".join(f"'{ROOT}/tests/training/{name}.py'" for name in ("test_device", "test_graphs"))
    command = f"'{sys.executable}' -m pytest -v --tb=short --show-capture=no -p no:benchmark -n {12 * ON_GPU} {files}"

    def run() -> list[Row]:
        measure("sh", "-c", f"{command} >'{log}' || {{ cat '{log}'; exit 1; }}", deadline=deadline)
        return []

    failure = attempt("Tests", run)
    lines = (line for line in log.read_text().splitlines() if re.search(r"\[ *\d+%\]", line))
    found = [(re.search(r"::(\S+)", line), re.search("PASSED|FAILED|ERROR|SKIPPED", line)) for line in lines]
    return [[name[1], outcome[0], ""] for name, outcome in found if name and outcome] + failure


def works(out: Path) -> Iterator[Work]:
    corpus = made_up_corpus(out, 8192)
    shape = {"size": "mini", "batch_size": 128} if ON_GPU else {"size": "tiny"}
    variants = {"defaults": {}, "compiled as a long run is": {"fast.compile": True}}
    yield Work("small", ["pretrain", corpus], shape | SHORT_RUN, variants, ["reduce-overhead"])

    sentences = corpus.with_suffix(".txt").read_text().replace("\n\n", "\n").splitlines()[:4000]
    labelled = out / "labelled.tsv"
    labelled.write_text("text\tlabel\n" + "".join(f"{line}\t{int(' w1 ' in line)}\n" for line in sentences))
    command = ["finetune", out / "small-defaults", "--train", labelled, "--valid", labelled]
    yield Work("fine-tuning", command, SHORT_RUN, {"defaults": {}}, [None, "reduce-overhead"])

    rows = 32 if ON_GPU and torch.cuda.get_device_properties(0).total_memory > 60e9 else 8
    shape = {"size": "base", "seq_len": 1024, "batch_size": 256} if ON_GPU else {"size": "tiny", "batch_size": 16}
    settings = shape | {"steps": 10, "micro_batch": rows, "fast.compile": True, "fast.sampled_softmax": False}
    corpus = made_up_corpus(out, 50_368 if ON_GPU else 8192)
    yield Work("large", ["pretrain", corpus], settings, {"compiled": {}}, ["default"])


def speeds(work: Work, out: Path, deadline: float) -> Iterator[Row]:
    import step_cost

    our_rates, peer_rates = [], []
    first_run = out / f"{work.name}-{next(iter(work.variants))}"

    def row(name: str, speed: step_cost.Speed) -> Row:
        rate = f"{speed.tokens_per_second:,.0f} tokens/s"
        if work.command[0] == "finetune":
            rate = f"{speed.tokens_per_second / events(first_run, 'plan')[0]['seq_len']:,.0f} examples/s"
        return [name, rate, f"{speed.peak_bytes / 1e9:.1f} GB"]

    def ours(name: str, variant: str) -> list[Row]:
        run = out / f"{work.name}-{variant}"
        speed = step_cost.ours(work.command, run, work.settings | work.variants[variant], deadline)
        our_rates.append(speed.tokens_per_second)
        slow = [each["message"] for each in events(run, "finding") if each["code"] == "slow-path"]
        choices = ([name, choice, ""] for choice in events(run, "plan")[0]["execution"])
        return [row(name, speed), *choices, *([name, f"FAILED: {message}", ""] for message in slow)]

    def trainer(name: str, mode: str | None) -> list[Row]:
        flags = ["--compile-mode", mode] if mode else []
        micro_batch = events(first_run, "plan")[0]["micro_batch"]
        speed = step_cost.trainer(first_run, micro_batch, *flags, deadline=deadline)
        peer_rates.append(speed.tokens_per_second)
        return [row(name, speed)]

    for variant in work.variants:
        name = f"{work.name}: Maskwright, {variant}"
        yield from attempt(name, partial(ours, name, variant))
    if not (first_run / "model").exists():
        return
    for mode in work.peer_modes:
        name = f"{work.name}: Trainer" + (f", compiled ({mode})" if mode else "")
        yield from attempt(name, partial(trainer, name, mode))
    if peer_rates:
        yield [f"{work.name}: our best against its best", f"{max(our_rates) / max(peer_rates):.2f}×", ""]


def check(out: Path, stages: list[str]) -> Iterator[Row]:
    began = time.monotonic()
    # A rehearsal has no hurry.
    deadlines = {name: began + seconds * (1 if ON_GPU else 10) for name, seconds in DEADLINES.items()}
    device = torch.cuda.get_device_name() if ON_GPU else "No GPU: a rehearsal on the CPU"
    yield ["Device", device, f"torch {torch.__version__}, Python {sys.version.split()[0]}"]
    if "tests" in stages:
        yield from tests(out, deadlines["tests"])
    for work in works(out):
        if work.name in stages:
            yield from speeds(work, out, deadlines[work.name])


if __name__ == "__main__":
    if unknown := {*sys.argv[1:]} - {*DEADLINES}:
        sys.exit(f"There is no stage {min(unknown)}. Choose from: {', '.join(DEADLINES)}.")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Bring the folder that `make gpu-wheels` makes.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MASKWRIGHT_CACHE"] = scratch  # so that each graph is really checked
        shown, results = tee(check(Path(scratch), sys.argv[1:] or list(DEADLINES)))
        table(["Check", "Result", ""], shown)
    sys.exit(any(str(row[1]).startswith(("FAILED", "ERROR")) for row in results))
