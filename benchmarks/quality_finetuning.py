"""Fine-tuning: `finetune` with no flags, beside TF-IDF, the frozen encoder and the Transformers Trainer."""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import labelled
import pandas as pd
import transformers
from common import MASKWRIGHT, MODELS, measure, once, spread, table
from finetune_peers import PEERS, tfidf_tagger

SHORT = {"tasks": ["Banking77-10", "AG-News-50"], "seeds": 1, "peers": ["TF-IDF", "Frozen"]}
# A run that takes longer gets one seed.
_SECONDS_FOR_SEEDS = 120


def ours(model: str, train: Path, test: Path, run: Path, flags: list[object]) -> dict[str, Any]:
    """The run is given the training file alone, and its export is scored on the test file."""
    shutil.rmtree(run, ignore_errors=True)  # an interrupted one would not be timed whole
    trained = measure(*MASKWRIGHT, "finetune", model, "--train", train, "--out", run, "--json", *flags)
    scored = json.loads(measure(*MASKWRIGHT, "evaluate", run / "model", test, "--json").stdout)
    shutil.rmtree(run / "checkpoints")
    return {"seconds": trained.seconds, "run": json.loads(trained.stdout), "test": scored}


def peer_score(peer: str, model: str, task: str, folder: Path, choosing: bool) -> float | None:
    """Of the peers, only TF-IDF tags."""
    files = labelled.files(task, folder, choosing)
    record = folder / (f"{peer}.json" if peer == "TF-IDF" else f"{model.replace('/', '-')}-{peer}.json")
    if (metric := labelled.TASKS[task].metric) == "f1":
        return once(record, partial(tfidf_tagger, *map(labelled.sentences, files))) if peer == "TF-IDF" else None
    tables = [pd.read_json(path, lines=True, dtype=False) for path in files]
    return once(record, partial(PEERS[peer], model, *tables, metric))


def row(name: str, task: str, options: argparse.Namespace, out: Path) -> list[object]:
    model = MODELS.get(name, name)
    folder = out / (f"{task}-choosing" if options.choosing else task)
    train, test = labelled.files(task, folder, options.choosing)
    metric = labelled.TASKS[task].metric
    stem = name.replace("/", "-")
    results: list[dict[str, Any]] = []
    while len(results) < options.seeds and not (results and results[0]["seconds"] > _SECONDS_FOR_SEEDS):
        run = folder / "-".join([stem, *options.set, "seed", str(len(results))])
        flags = ["--seed", len(results), *(word for setting in options.set for word in ("--set", setting))]
        results.append(once(Path(f"{run}.json"), partial(ours, model, train, test, run, flags)))
    peers = [peer_score(peer, model, task, folder, options.choosing) for peer in options.peers]
    errors = [each["test"]["calibration_error"] for each in results]
    return [
        name,
        f"{task}{' (held out)' if labelled.TASKS[task].is_held_out else ''}",
        metric,
        spread([each["test"]["metrics"][metric] for each in results]),
        *("" if score is None else f"{score:.3f}" for score in peers),
        "" if None in errors else f"{statistics.fmean(errors):.3f}",
        round(statistics.fmean(each["seconds"] for each in results)),
    ]


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    tasks = [task for task in options.tasks if not (options.choosing and labelled.TASKS[task].is_held_out)]
    return (row(name, task, options, out) for name in options.models for task in tasks)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("quality.py finetuning", description=__doc__)
    parser.add_argument("--short", action="store_true", help="two few-shot tasks, one seed, and no Trainer")
    parser.add_argument("--models", nargs="+", default=list(MODELS), help=f"{', '.join(MODELS)}, or any encoder")
    parser.add_argument("--tasks", nargs="+", choices=labelled.TASKS, default=list(labelled.ENGLISH))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=3, help="for runs of under two minutes")
    parser.add_argument("--choosing", action="store_true", help="score on a split of each training file")
    parser.add_argument("--set", action="append", default=[], help="a setting to try in place of a default")
    parser.add_argument("--out", type=Path, help="keep the results here; none is made twice")
    if parser.parse_args(arguments).short:
        parser.set_defaults(**SHORT)
    options = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Model", "Task", "Metric", "Maskwright", *options.peers, "Calibration error", "Seconds"]
        table(header, rows(options, options.out or Path(scratch)))
