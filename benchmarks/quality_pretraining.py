"""Pretraining: how good our encoder is after fine-tuning, beside BERT-tiny, random weights and the Trainer's."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import MASKWRIGHT, data, events, measure, spread, table
from contest import Peer
from downstream import TASKS, score_with_defaults, scores_when_tuned

from maskwright import units

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
MODELS = ("Maskwright", "BERT-tiny", "Random weights", "Trainer")
SHORT = {"time": "2m", "tasks": ["STS-B", "WNUT-17"], "seeds": 1, "no_search": True, "models": ["Maskwright"]}


def pretrain_ours(options: argparse.Namespace, out: Path) -> tuple[str, str]:
    """Return the model, and the tokens that it saw."""
    run = out / "pretrained"
    flags = [word for setting in options.set for word in ("--set", setting)]
    if not (run / "model").exists():
        measure(*MASKWRIGHT, "pretrain", options.text, "--time", options.time, "--out", run, *flags)
    return str(run / "model"), units.count(events(run, "step")[-1]["tokens"])


def pretrain_with_trainer(options: argparse.Namespace, out: Path) -> tuple[str, str]:
    """Give the Trainer our tokens and our tokenizer, the same time, and the same precision."""
    tokenizer, _ = pretrain_ours(options, out)
    run = out / "trainer"
    if not (record := run / "tokens.txt").exists():
        corpus = out / "pretrained" / "corpus"
        bits = 32 if events(out / "pretrained", "start")[0]["precision"] == "fp32" else 16
        arguments = [corpus if corpus.exists() else options.text, tokenizer, units.parse_duration(options.time), run]
        printed = measure(sys.executable, Path(__file__).with_name("peer.py"), *arguments, *Peer(bits=bits)).stdout
        record.write_text(printed.split()[-1])
    return str(run), units.count(int(record.read_text()))


def starting_point(name: str, options: argparse.Namespace, out: Path) -> tuple[str, str, dict[str, Any]]:
    """Return the model to fine-tune, its pretraining tokens, and any settings for fine-tuning it."""
    if name == "BERT-tiny":
        return BERT_TINY, "", {}
    if name == "Trainer":
        return *pretrain_with_trainer(options, out), {}
    model, tokens = pretrain_ours(options, out)
    return (model, "0", {"random_weights": True}) if name == "Random weights" else (model, tokens, {})


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    for name in options.models:
        model, tokens, settings = starting_point(name, options, out)
        settings["precision"] = options.precision
        if options.no_search:
            by_task = [
                [score_with_defaults(model, task, out / name, seed, **settings) for seed in range(options.seeds)]
                for task in options.tasks
            ]
        else:
            by_task = [scores_when_tuned(model, task, out / name, options.seeds, **settings) for task in options.tasks]
        means = [statistics.fmean(of_seed) for of_seed in zip(*by_task, strict=True)]
        yield [name, tokens, *map(spread, by_task), spread(means)]


def main(arguments_given: list[str]) -> None:
    parser = argparse.ArgumentParser("quality.py pretraining", description=__doc__)
    parser.add_argument("--short", action="store_true", help="ours alone: two minutes, two tasks and one seed")
    parser.add_argument("--text", type=Path, help="to pretrain on; by default the data folder's English")
    parser.add_argument("--time", default="15m", help="of pretraining")
    parser.add_argument("--set", action="append", default=[], help="a setting for our pretraining")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    parser.add_argument("--no-search", action="store_true", help="fine-tune at the default learning rate alone")
    parser.add_argument("--precision", default="auto", help="of fine-tuning")
    parser.add_argument("--out", type=Path, help="keep the results here, for one text and time; none is done twice")
    if parser.parse_args(arguments_given).short:
        parser.set_defaults(**SHORT)
    arguments = parser.parse_args(arguments_given)
    arguments.text = arguments.text or data("english")
    with tempfile.TemporaryDirectory() as scratch:
        results = arguments.out or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        table(["Start", "Tokens", *arguments.tasks, "Mean"], rows(arguments, results))
