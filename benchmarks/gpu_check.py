"""The device tests, and ModernBERT-base at length 1,024 beside the Transformers Trainer: one table, in ten minutes.

It needs no network and no data. Without a GPU it rehearses the same steps on the CPU, with a tiny model.
"""

import importlib.util
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from common import events, made_up_corpus, measure, table

ROOT = Path(__file__).parents[1]
SECONDS = 570
# Those that a machine with torch and Transformers is likely to lack.
PACKAGES = ["accelerate", "loky", "matplotlib", "pyarrow", "pydantic", "sentencex", "tensorboard", "typer", "xdist"]
Row = list[object]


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
    command = (
        f"'{sys.executable}' -m pytest -v -n {4 * torch.cuda.is_available()} '{ROOT}/tests/training/test_device.py'"
    )

    def run() -> list[Row]:
        measure("sh", "-c", f"{command} >'{log}' || {{ cat '{log}'; exit 1; }}", deadline=deadline)
        return []

    failure = attempt("Tests", run)
    lines = (line for line in log.read_text().splitlines() if re.search(r"\[ *\d+%\]", line))
    found = [(re.search(r"::(\S+)", line), re.search("PASSED|FAILED|ERROR|SKIPPED", line)) for line in lines]
    return [[name[1], outcome[0], ""] for name, outcome in found if name and outcome] + failure


def speeds(out: Path, deadline: float) -> Iterator[Row]:
    import step_cost

    on_gpu, run, rates = torch.cuda.is_available(), out / "run", {}
    rows = 32 if on_gpu and torch.cuda.get_device_properties(0).total_memory > 60e9 else 8
    shape = {"size": "base", "seq_len": 1024, "batch_size": 256} if on_gpu else {"size": "tiny", "batch_size": 16}
    settings = shape | {"steps": 10, "micro_batch": rows, "fast.compile": True, "fast.sampled_softmax": False}

    def row(name: str, speed: step_cost.Speed) -> list[Row]:
        rates[name] = speed.tokens_per_second
        return [[name, f"{speed.tokens_per_second:,.0f} tokens/s", f"{speed.peak_bytes / 1e9:.1f} GB"]]

    def ours() -> list[Row]:
        speed = step_cost.ours(made_up_corpus(out, 50_368 if on_gpu else 8192), run, settings, deadline)
        slow = [each["message"] for each in events(run, "finding") if each["code"] == "slow-path"]
        return [
            *row("Maskwright", speed),
            ["Utilisation", f"{events(run, 'step')[-2]['utilisation']:.0%} of the peak", ""],
            *(["Fast path", f"FAILED: {message}", ""] for message in slow),
        ]

    def trainer(name: str, *flags: str) -> list[Row]:
        return attempt(name, lambda: row(name, step_cost.trainer(run, rows, *flags, deadline=deadline)))

    yield from attempt("Maskwright", ours)
    if rates:
        yield from trainer("Trainer")
        yield from trainer("Trainer, compiled", "--compiled")
    if len(rates) > 1:
        yield ["Against the Trainer's best", f"{rates.pop('Maskwright') / max(rates.values()):.2f}×", ""]


def check(out: Path, seen: list[Row]) -> Iterator[Row]:
    began = time.monotonic()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU: a rehearsal on the CPU"
    yield ["Device", device, f"torch {torch.__version__}, Python {sys.version.split()[0]}"]
    for stage, deadline in ((tests, began + SECONDS / 3), (speeds, began + SECONDS)):
        for row in stage(out, deadline):
            seen.append(row)
            yield row


if __name__ == "__main__":
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. benchmarks/README.md says how to bring them offline.")
    results: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        table(["Check", "Result", ""], check(Path(scratch), results))
    sys.exit(any(str(row[1]).startswith(("FAILED", "ERROR")) for row in results))
