"""The cost of a step, through `maskwright pretrain`, beside the Transformers Trainer on the same BERT and batch."""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from common import MASKWRIGHT, events, made_up_corpus, measure, table

from maskwright.config.schema import ResolvedSettings
from maskwright.training import flops


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    # Of the GPU if there is one, and otherwise of the whole command.
    peak_bytes: int


def ours(command: list[object], run: Path, settings: dict[str, object], deadline: float = math.inf) -> Speed:
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    measured = measure(*MASKWRIGHT, *command, "--out", run, *flags, deadline=deadline)
    rate = _rate(run, [step["time"] for step in events(run, "step")])
    return Speed(rate, events(run, "usage")[-1]["device_memory"] or measured.peak_bytes)


def trainer(run: Path, *arguments: object, deadline: float = math.inf) -> Speed:
    measured = measure(sys.executable, Path(__file__).with_name("step_peer.py"), run, *arguments, deadline=deadline)
    printed = json.loads(measured.stdout.splitlines()[-1])
    return Speed(_rate(run, printed["times"]), printed["device_memory"] or measured.peak_bytes)


def _rate(run: Path, times: list[float]) -> float:
    """From the median time between the ends of steps, so that logging and batch building count."""
    plan = events(run, "plan")[0]
    return plan["batch_size"] * plan["seq_len"] / statistics.median(b - a for a, b in pairwise(times))


def _matmul_rate(size: int = 2048) -> float:
    matrix, seconds = torch.randn(size, size), []
    for _ in range(9):
        began = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / statistics.median(seconds)


def compare(out: Path, cases: list[str]) -> Iterator[list[object]]:
    corpus = made_up_corpus(out, 30_522)
    for case in cases:
        size, dropout = case.split(":")
        settings = {
            "recipe": "bert", "size": size, "objective.names": "mlm", "seq_len": 128, "batch_size": 16,
            "model.dropout": dropout, "model.attention_dropout": dropout, "fast.sampled_softmax": False,
            "steps": 4 if size == "base" else 12, "device": "cpu",
        }  # fmt: skip
        run, before = out / f"{size}-{dropout}", _matmul_rate()
        we = ours(["pretrain", corpus], run, settings)
        peak = (before + _matmul_rate()) / 2
        work = we.tokens_per_second * flops.per_token(ResolvedSettings(**events(run, "start")[0]["settings"]), 128)
        they = trainer(run, 16)
        yield [
            f"`{size}`, dropout {dropout}",
            f"{we.tokens_per_second:,.0f} / {they.tokens_per_second:,.0f}",
            f"{we.tokens_per_second / they.tokens_per_second:.2f}×",
            f"{we.peak_bytes / 1e9:.2f} / {they.peak_bytes / 1e9:.2f}",
            f"{work / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["mini:0.1", "mini:0", "base:0.1", "base:0"], metavar="SIZE:DROPOUT"
    )
    with tempfile.TemporaryDirectory() as scratch:
        header = ["BERT", "Tokens/s, ours / Trainer", "Ratio", "Peak GB, ours / Trainer", "Share of a matrix product"]
        table(header, compare(Path(scratch), parser.parse_args().cases))
