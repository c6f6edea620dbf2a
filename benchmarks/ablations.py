"""What each learning shortcut gives in one minute, and whether they still give anything in a longer, larger run."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import finetune
from common import spread, table
from contest import Contest, from_command_line

OFF = {
    "neighbour initialisation": ["fast.neighbour_init=false"],
    "co-occurrence initialisation": ["fast.cooccurrence_init=false"],
    "sampled softmax": ["fast.sampled_softmax=false"],
    "Muon": ["optimizer.name=adamw"],
}
ALL_OFF = [setting for settings in OFF.values() for setting in settings]


def each(contest: Contest, seeds: int) -> Iterator[list[object]]:
    for name, settings in {"Defaults": [], **{f"No {name}": off for name, off in OFF.items()}}.items():
        results = [contest.ours(60, *settings, f"seed={seed}") for seed in range(seeds)]
        yield [f"{name}, 1 minute", spread([result.loss for result in results]), ""]


def lasting(contest: Contest, seeds: int) -> Iterator[list[object]]:
    for name, settings in (("All on", []), ("All off", ALL_OFF)):
        result = contest.ours(1200, "size=mini", *settings)
        scores = [_accuracy(Path(result.model), seed) for seed in range(seeds)]
        yield [f"{name}, `mini`, 20 minutes", f"{result.loss:.3f}", spread(scores)]


def _accuracy(model: Path, seed: int) -> float:
    run = model.with_name(f"SST-2-{seed}")
    return finetune.ours(model, "SST-2", run, steps=200, seed=seed, set={"eval_every": 200}).metrics["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"each": each, "lasting": lasting}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=3)
    with from_command_line(parser) as (contest, options):
        rows = (row for part in options.only for row in parts[part](contest, options.seeds))
        table(["Run", "Held-out loss", "SST-2 accuracy"], rows)
