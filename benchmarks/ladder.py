"""Whether the shortcuts last: whole runs on English at three sizes and three budgets, with them and without."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ablations import trial
from common import once, table

# All that shapes the first weights or adds a loss. Muon and the sampled softmax stay, as they only save time.
WITHOUT = {
    "fast.cooccurrence_init": False,
    "fast.neighbour_init": False,
    "objective.repeat_weight": 0,
    "objective.pooled_weight": 0,
}
TASKS = ["Banking77-10", "AG-News-50", "STS-B", "WNUT-17"]


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    for size in options.sizes:
        for tokens in options.tokens:
            pair = []
            for name, changes in (("with", {}), ("without", WITHOUT)):
                run = out / f"ladder-{size}-{tokens}-{name}"
                settings = {"size": size, "tokens": tokens, "precision": options.precision, "seed": 0} | changes
                pair.append(once(Path(f"{run}.json"), partial(trial, "English", settings, TASKS, run)))
            losses = [run["loss"] for run in pair]
            scores = [statistics.fmean(run[task] for task in TASKS) for run in pair]
            figures = [*losses, losses[1] - losses[0], *scores, scores[0] - scores[1]]
            yield [f"`{size}`", tokens, *(f"{figure:.3f}" for figure in figures)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["tiny", "tiny-wide", "mini"])
    parser.add_argument("--tokens", nargs="+", default=["250k", "1M", "4M"])
    parser.add_argument("--precision", default="auto", help="of pretraining; bf16 is faster on some processors")
    parser.add_argument("--out", type=Path, help="keep the results here; none is made twice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        header = ["Size", "Tokens", "Loss with", "Without", "Lead", "Mean score with", "Without", "Lead"]
        table(header, rows(arguments, folder))
