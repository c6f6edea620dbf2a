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

import peer_kernels
import torch
from common import MASKWRIGHT, data, events, made_up_corpus, measure, table

from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus.store import open_corpus
from maskwright.objectives.language_model import LanguageModel
from maskwright.runtime.matmul import fastest_exact_products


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
    with fastest_exact_products():
        for _ in range(9):
            began = time.perf_counter()
            matrix @ matrix
            seconds.append(time.perf_counter() - began)
    return 2 * size**3 / statistics.median(seconds)


def compare(out: Path, cases: list[str], onednn: bool) -> Iterator[list[object]]:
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
        resolved = ResolvedSettings(**events(run, "start")[0]["settings"])
        work = we.tokens_per_second * LanguageModel(open_corpus(corpus), resolved, None).flops_per_token(128)
        yield [
            f"`{size}`, dropout {dropout}",
            *_side_by_side(we, trainer(run, 16, *["--onednn"] * onednn)),
            f"{work / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
        ]


def compare_published(out: Path, names: list[str]) -> Iterator[list[object]]:
    """Continue each model with the defaults of `--from`, which keep its dropout and score its whole vocabulary."""
    for number, name in enumerate(names):
        run = out / f"published-{number}"
        settings = {"from": name, "seq_len": 128, "batch_size": 8, "steps": 6, "device": "cpu"}
        we = ours(["pretrain", data("../race/valid.txt")], run, settings)
        yield [f"`{name}`", *_side_by_side(we, trainer(run, 8))]


def _side_by_side(we: Speed, they: Speed) -> list[str]:
    return [
        f"{we.tokens_per_second:,.0f} / {they.tokens_per_second:,.0f}",
        f"{we.tokens_per_second / they.tokens_per_second:.2f}×",
        f"{we.peak_bytes / 1e9:.2f} / {they.peak_bytes / 1e9:.2f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["mini:0.1", "mini:0", "base:0.1", "base:0"], metavar="SIZE:DROPOUT"
    )
    parser.add_argument("--published", nargs="+", metavar="MODEL", help="continue these, in place of the cases")
    peer_kernels.add_flag(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Model", "Tokens/s, ours / Trainer", "Ratio", "Peak GB, ours / Trainer"]
        if options.published:
            table(header, compare_published(Path(scratch), options.published))
        else:
            table([*header, "Share of a matrix product"], compare(Path(scratch), options.cases, options.onednn))
