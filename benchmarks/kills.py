"""Kills runs on a bucket at random moments, resumes them, and compares their weights with an undisturbed run's.

It needs `minio`, and the tests' helpers. After every other kill, the local cache is deleted too.
"""

import argparse
import hashlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import faults
import helpers
import local_s3

# For each kind of moment: the signs that it has come, and the most seconds to wait after that.
MOMENTS = {
    "preparing": (("corpus/.shards", "corpus/.corpus.partial"), 0.3),
    "training": (("tensorboard/*",), 0.6),
    "saving": ((".step-*.partial",), 0.004),
    "uploading": ((".upload.partial",), 0.15),
    "exporting": ((".model.partial",), 0.3),
}


def start(place: str, cache: Path, port: int, steps: int) -> helpers.Command:
    flags = [*helpers.FLAGS, "--steps", steps, "--save-every", 10, "--workers", 1, "--set", "model.dropout=0.1"]
    env = local_s3.variables(port) | {"MASKWRIGHT_CACHE": cache}
    return helpers.Command("pretrain", "s3://bucket/text.txt", "--out", place, *flags, env=env, before=small_shards)


def small_shards() -> None:
    faults.small_shards(20_000)


def kill_at(moment: str, command: helpers.Command, cache: Path, draw: random.Random) -> bool:
    """Kill the command soon after it next shows a sign of this moment. Returns False if it ends first."""
    patterns, longest_wait = MOMENTS[moment]
    began = time.time()
    while command.process.is_alive():
        try:
            signs = [path for pattern in patterns for path in cache.glob(f"outputs/*/{pattern}")]
            has_come = any(path.stat().st_mtime > began for path in signs)
        except OSError:
            continue
        if has_come:
            time.sleep(draw.uniform(0, longest_wait))
            command.process.kill()
            break
        time.sleep(0.002)
    command.process.join()
    if command.process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A resumed run failed:\n{command.stderr}")
    return bool(command.process.exitcode)


def main(options: argparse.Namespace, folder: Path) -> None:
    draw = random.Random(options.seed)
    cache = folder / "cache"
    with local_s3.serving(shutil.which("minio") or sys.exit("minio is not installed."), folder) as (port, s3):
        s3.pipe("bucket/text.txt", helpers.as_text(helpers.documents(1500)).encode())

        def digest(place: str) -> str:
            return hashlib.sha256(s3.cat(f"{place}/model/model.safetensors")).hexdigest()

        start("s3://bucket/straight", cache, port, options.steps).ends(0)
        kills: Counter[str] = Counter()
        identical = []
        for number in itertools.takewhile(lambda _: kills.total() < options.kills, itertools.count()):
            place = f"s3://bucket/run-{number}"
            shutil.rmtree(cache)
            moments = ["preparing"] * 5 + draw.choices(["training", "saving", "uploading"], k=18) + ["exporting"] * 2
            for moment in moments[: options.kills - kills.total()]:
                if not kill_at(moment, start(place, cache, port, options.steps), cache, draw):
                    break
                kills[moment] += 1
                if kills.total() % 2:
                    shutil.rmtree(cache)
            start(place, cache, port, options.steps).ends(0)
            identical.append(digest(place) == digest("s3://bucket/straight"))
    row = [*(kills[moment] for moment in MOMENTS), f"{sum(identical)} of {len(identical)}"]
    table([*(f"Kills while {moment}" for moment in MOMENTS), "Runs with identical weights"], [row])
    sys.exit(not all(identical))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=400, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
