"""Starts two jobs on one bucket folder at random offsets, and checks that one is refused and the other's run is whole.

It needs `minio`, and the tests' helpers. Each job has a cache of its own, and takes a random time to read its text.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from common import table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import helpers
import local_s3

import maskwright
from maskwright.run import train
from maskwright.storage import checkpoint_format
from maskwright.telemetry.log import Log

RIVALS = {"Another seed": 1, "The same command": 0}


def slow_planning(seconds: float) -> None:
    make_plan = train.make_plan
    train.make_plan = lambda *arguments: time.sleep(seconds) or make_plan(*arguments)


def start(out: str, seed: int, cache: Path, port: int, steps: int, delay: float = 0) -> helpers.Command:
    flags = [*helpers.FLAGS, "--steps", steps, "--save-every", 20, "--seed", seed, "--json"]
    env = local_s3.variables(port) | {"MASKWRIGHT_CACHE": cache}
    arguments = ("pretrain", "s3://bucket/corpus", "--out", out, *flags)
    return helpers.Command(*arguments, env=env, before=partial(slow_planning, delay))


def is_whole(run: Path, undisturbed: Path) -> bool:
    checkpoints = checkpoint_format.folders(run)
    return (
        helpers.weights(run) == helpers.weights(undisturbed)
        and helpers.losses(run) == helpers.losses(undisturbed)
        and maskwright.status(run).state == "finished"
        and max(checkpoints) == max(checkpoint_format.folders(undisturbed))
        and all(checkpoint_format.load_verified(folder, Log()) for folder in checkpoints.values())
    )


def main(options: argparse.Namespace, folder: Path) -> None:
    draw = random.Random(options.seed)
    with local_s3.serving(shutil.which("minio") or sys.exit("minio is not installed."), folder) as (port, s3):
        maskwright.prepare(
            maskwright.Texts(map(" ".join, helpers.documents(400))), folder / "corpus", tokenizer="wordpiece"
        )
        s3.put(f"{folder}/corpus/", "bucket/corpus/", recursive=True)

        def fetched(name: str) -> Path:
            s3.get(f"bucket/{name}/", f"{folder}/copies/{name}/", recursive=True)
            return folder / "copies" / name

        alone = {}
        for seed in RIVALS.values():
            began = time.monotonic()
            start(f"s3://bucket/alone-{seed}", seed, folder / "cache", port, options.steps).ends(0)
            duration = time.monotonic() - began
            alone[seed] = fetched(f"alone-{seed}")

        def race(name: str, seeds: tuple[int, int]) -> str:
            jobs = []
            # Squared, so that close starts are common.
            for number, offset in enumerate((0, draw.random() ** 2 * duration / 2)):
                time.sleep(offset)
                delay = draw.choice((0, draw.uniform(0, 1.5 * duration)))
                cache = folder / f"{name}-{number}"
                jobs.append(start(f"s3://bucket/{name}", seeds[number], cache, port, options.steps, delay))
            for job in jobs:
                job.process.join()
            statuses = [job.process.exitcode for job in jobs]
            if sorted(statuses) == [0, 2] and is_whole(fetched(name), alone[seeds[statuses.index(0)]]):
                return f"{('first', 'second')[statuses.index(2)]}: {jobs[statuses.index(2)].json['error']['code']}"
            print(name, statuses, *(job.stderr for job in jobs), sep="\n", file=sys.stderr)
            return "wrong"

        results = {
            rival: Counter(race(f"run-{seed}-{number}", (0, seed)) for number in range(options.tries))
            for rival, seed in RIVALS.items()
        }
    rows = [
        [
            rival,
            f"{options.tries - ends['wrong']} of {options.tries}",
            "; ".join(f"{end} ({ends[end]})" for end in ends),
        ]
        for rival, ends in results.items()
    ]
    table(["The second job", "One whole run and one refusal", "Which was refused"], rows)
    sys.exit(any(ends["wrong"] for ends in results.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=50)
    parser.add_argument("--steps", type=int, default=200, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
