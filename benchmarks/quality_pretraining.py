"""Pretraining: a model for each kind of text, fine-tuned, beside TF-IDF, random weights and BERT-tiny."""

import argparse
import math
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import labelled
from common import MASKWRIGHT, MODELS, data, events, measure, once, spread, table
from quality_finetuning import ours, peer_score

from maskwright import units

STARTS = ("Maskwright", "TF-IDF", "Random weights", "BERT-tiny")
SHORT = {"time": "1m", "corpora": ["Yoruba"], "seeds": 1, "starts": ["Maskwright", "TF-IDF"]}


def pretrained(run: Path, *arguments: object) -> dict[str, object]:
    """Pretrain with these arguments, unless that is done. Return what the run was."""

    def train() -> dict[str, object]:
        shutil.rmtree(run, ignore_errors=True)  # a timed run is not resumed
        measure(*MASKWRIGHT, "pretrain", *arguments, "--out", run)
        return {"model": events(run, "start")[0]["model"], "tokens": events(run, "step")[-1]["tokens"]}

    run.parent.mkdir(parents=True, exist_ok=True)
    return once(Path(f"{run}.json"), train)


def score(model: object, name: str, task: str, out: Path, seed: int, *flags: object) -> float:
    """Fine-tune, unless that is done, and return the score on the task's test file. `name` is for the folder."""
    run = out / task / f"{name}-seed-{seed}"
    files = labelled.files(task, run.parent, choosing=False)
    result = once(Path(f"{run}.json"), partial(ours, model, *files, run, ["--seed", seed, *flags]))
    return result["test"]["metrics"][labelled.TASKS[task].metric]


def from_random(model: Path, task: str, out: Path, rate: float, fits_head: bool, seed: int) -> float:
    flags = ["--lr", rate, "--set", "random_weights=true", "--set", f"fit_head={fits_head}"]
    return score(model, f"random-{rate:g}{'-fitted' * fits_head}", task, out, seed, *flags)


def rank(way: Callable[[int], float]) -> float:
    """Return the first seed's score, for choosing only. A run that cannot bear its rate comes last."""
    try:
        return way(0)
    except SystemExit as failure:
        if "error [collapse]" not in str(failure):
            raise
        return -math.inf


def scores(start: str, corpus: str, task: str, options: argparse.Namespace, out: Path) -> list[float]:
    seeds = range(options.seeds)
    if start == "TF-IDF":
        return [peer_score(start, "", task, out / task, choosing=False)]
    if start == "BERT-tiny":
        return [score(MODELS[start], start, task, out, seed) for seed in seeds] if corpus == "English" else []
    if start == "Maskwright":
        return [score(out / corpus, start, task, out, seed) for seed in seeds]
    ways = [
        partial(from_random, out / corpus, task, out, rate, fits) for rate in options.rates for fits in (False, True)
    ]
    best = max(ways, key=rank)
    return [best(seed) for seed in seeds]


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    for corpus in options.corpora:
        text, tasks = labelled.CORPORA[corpus]
        run = pretrained(out / corpus, data(text), "--time", options.time)
        yield [f"**{corpus}**: {run['model']}, {units.count(run['tokens'])} tokens", *[""] * len(options.starts)]
        by_task = []
        for task in (task for task in tasks if task in options.tasks):
            by_task.append([scores(start, corpus, task, options, out) for start in options.starts])
            yield [f"{task} ({tasks[task].metric})", *(spread(each) if each else "" for each in by_task[-1])]
        if len(by_task) > 2:
            means = [
                list(map(statistics.fmean, zip(*of_start, strict=True))) for of_start in zip(*by_task, strict=True)
            ]
            yield ["Mean", *(spread(each) if each else "" for each in means)]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("quality.py pretraining", description=__doc__)
    parser.add_argument("--short", action="store_true", help="one minute of Yoruba, and one seed, beside TF-IDF")
    parser.add_argument("--corpora", nargs="+", choices=labelled.CORPORA, default=list(labelled.CORPORA))
    parser.add_argument("--tasks", nargs="*", choices=labelled.TASKS, default=list(labelled.TASKS))
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--time", default="5m", help="of pretraining")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="for random weights")
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    parser.add_argument("--out", type=Path, help="keep the results here, for one time; none is made twice")
    if parser.parse_args(arguments).short:
        parser.set_defaults(**SHORT)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        table(["Task", *options.starts], rows(options, options.out or Path(scratch)))
