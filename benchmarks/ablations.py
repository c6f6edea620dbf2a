"""What each default gives: the validation loss and a downstream score without it, over several pretraining seeds."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MASKWRIGHT, data, events, measure, spread, table
from downstream import TASKS, score_with_defaults

VARIANTS = {
    "defaults": [],
    "no-repeats": ["objective.repeat_weight=0"],
    "no-matching-init": ["fast.matching_init=false"],
    "no-neighbour-init": ["fast.neighbour_init=false"],
    "no-cooccurrence-init": ["fast.cooccurrence_init=false"],
    "no-sampled-softmax": ["fast.sampled_softmax=false"],
    "no-muon": ["optimizer.name=adamw"],
    "electra": ["recipe=electra"],
}


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    corpus = options.corpus or out / "corpus"
    if not corpus.exists():
        measure(*MASKWRIGHT, "prepare", data("english"), "--out", corpus)
    for name in options.only:
        runs = [out / f"{name}-{seed}" for seed in range(options.seeds)]
        for seed, run in enumerate(runs):
            settings = [*options.set, *VARIANTS[name], f"seed={seed}"]
            flags = [word for setting in settings for word in ("--set", setting)]
            if not (run / "model").exists():
                measure(*MASKWRIGHT, "pretrain", corpus, "--out", run, *flags)
        steps = [events(run, "step") for run in runs]
        speed = statistics.median(step["tokens_per_second"] for of_run in steps for step in of_run)
        losses = [events(run, "eval")[-1]["loss"] for run in runs]
        scores = [
            spread([score_with_defaults(str(run), task, run, precision=options.precision) for run in runs])
            for task in options.tasks
        ]
        yield [name, f"{speed:,.0f}", spread(losses), *scores]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="a prepared corpus; by default the data folder's English")
    parser.add_argument("--set", nargs="+", default=["time=60s", "size=tiny"], help="every run's budget and settings")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["STS-B"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="of fine-tuning")
    parser.add_argument("--out", type=Path, help="keep the runs here, for one corpus and budget; none is done twice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Run", "Tokens/s", "Validation loss", *arguments.tasks]
        table(header, rows(arguments, arguments.out or Path(scratch)))
