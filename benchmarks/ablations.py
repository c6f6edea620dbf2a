"""What each default gives: the change in every task of the pretraining suite without it, over pretraining seeds."""

import argparse
import contextlib
import io
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import labelled
import numpy as np
from common import MASKWRIGHT, data, events, measure, once, spread, table

import maskwright
from maskwright.tasks.examples import Examples

VARIANTS = {
    "Defaults": {},
    "No topics": {"fast.topic_init": False},
    "No sub-word features": {"fast.subword_init": False},
    "No counted embeddings": {"fast.cooccurrence_init": False},
    "No pooled loss": {"objective.pooled_weight": 0},
    "No matching head or repeat detection": {"fast.matching_init": False, "objective.repeat_weight": 0},
    "No neighbour heads, and so no matching head": {"fast.neighbour_init": False},
    "Targets not kept apart": {"objective.spread_targets": False},
    "No sampled softmax": {"fast.sampled_softmax": False},
    "No Muon": {"optimizer.name": "adamw"},
}
# These change nothing where each token is a character.
_FOR_WORDS = ("No topics", "No sub-word features", "No pooled loss", "No sampled softmax")
_OF_CHARACTERS = ("Molecules", "Proteins")
# So that hundreds of them are affordable, a fine-tuning run is short, and its scored rows choose no checkpoint.
_QUICK = {"tokens": 100_000, "seq_len": 128, "eval_every": 10**9, "keep_best": False}
_QUICK_ROWS = 1000


def quick_score(model: Path, task: str, out: Path, seed: int) -> float:
    """Fine-tune on a sample of the task's training file, and score on another part of it."""
    files = labelled.files(task, out / task, choosing=True, most_rows=_QUICK_ROWS)
    # The run's TF-IDF reference would take longer than its training.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Examples, "reference", return_value=None):
        result = maskwright.finetune(model, *files, Path(scratch, "run"), seed=seed, set=_QUICK)
    return result.metrics[labelled.TASKS[task].metric]


def trial(corpus: str, settings: dict[str, object], tasks: list[str], run: Path) -> dict[str, float]:
    """Pretrain, and return the validation loss, the speed and each task's score."""
    out = run.parent
    if not (out / corpus).exists():
        measure(*MASKWRIGHT, "prepare", data(labelled.CORPORA[corpus][0]), "--out", out / corpus)
    shutil.rmtree(run, ignore_errors=True)  # what an interrupted trial left
    with contextlib.redirect_stderr(io.StringIO()):
        loss = maskwright.pretrain(out / corpus, run, set=settings).loss
        speed = statistics.median(step["tokens_per_second"] for step in events(run, "step"))
        scores = {task: quick_score(run, task, out, settings["seed"]) for task in tasks}
    shutil.rmtree(run)
    return {"loss": loss, "speed": speed, **scores}


def results(variant: str, seed: int, options: argparse.Namespace, out: Path) -> dict[str, dict[str, float]]:
    found = {}
    for corpus in options.corpora:
        name = "Defaults" if variant in _FOR_WORDS and corpus in _OF_CHARACTERS else variant
        run = out / f"{corpus}-{name.replace(' ', '-')}-{seed}"
        settings = {"size": options.size, "tokens": options.tokens, "precision": options.precision, "seed": seed}
        compute = partial(trial, corpus, settings | VARIANTS[name], list(labelled.CORPORA[corpus][1]), run)
        found[corpus] = once(Path(f"{run}.json"), compute)
    return found


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    suites = {corpus: list(labelled.CORPORA[corpus][1]) for corpus in options.corpora}
    usual = [results("Defaults", seed, options, out) for seed in options.seeds]
    for variant in options.only:
        runs = [results(variant, seed, options, out) for seed in options.seeds]
        first = [run[options.corpora[0]] for run in runs]
        means = [
            spread([statistics.fmean(run[corpus][task] for task in tasks) for run in runs])
            for corpus, tasks in suites.items()
        ]
        changes = {
            task: np.mean([run[corpus][task] - base[corpus][task] for run, base in zip(runs, usual, strict=True)])
            for corpus, tasks in suites.items()
            for task in tasks
        }
        ends = [pick(changes, key=changes.get) for pick in (min, max)]
        extremes = [f"{task} {changes[task]:+.3f}" if changes[task] else "" for task in ends]
        speed = f"{statistics.fmean(run['speed'] for run in first):,.0f}"
        yield [variant, speed, spread([run["loss"] for run in first]), *means, *extremes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", nargs="+", choices=labelled.CORPORA, default=list(labelled.CORPORA))
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--tokens", default="600k", help="of each pretraining run")
    parser.add_argument("--precision", default="auto", help="of pretraining; bf16 is faster on some processors")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, help="keep the results here, for one size and budget; none is made twice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        header = ["Run", "Tokens/s", "Validation loss", *arguments.corpora, "Falls most", "Rises most"]
        table(header, rows(arguments, folder))
