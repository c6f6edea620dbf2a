"""The health checks on real runs: no warning on a healthy one, the right one on a sick one, and what they cost."""

import argparse
import contextlib
import io
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import data, events, table

import maskwright
from maskwright.health import checks
from maskwright.telemetry.events import Step, decode
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log
from maskwright.training.divergence import DivergenceDetector

SMALL = {"size": "tiny", "seq_len": 64, "batch_size": 8, "steps": 300}
ORIGINAL = {"fast.neighbour_init": False, "fast.cooccurrence_init": False}
DEEP = ORIGINAL | {"model.layers": 8, "model.width": 64, "model.heads": 2}
# Name, text, the finding that is due (None if healthy), and options.
Case = tuple[str, Path, str | None, dict[str, Any]]


def cases(folder: Path) -> list[Case]:
    english, shuffled = folder / "english", folder / "shuffled"
    maskwright.prepare(data("../race/valid.txt"), english, tokenizer="wordpiece")
    pieces = set(data("../race/vocab.txt").read_text(encoding="utf-8").split())
    words = [word for word in data("../race/train.txt").read_text(encoding="utf-8").lower().split() if word in pieces]
    random.Random(0).shuffle(words)
    lines = (" ".join(words[at : at + 20]) + " ." + "\n" * (at % 200 == 0) for at in range(0, 600_000, 20))
    (folder / "shuffled.txt").write_text("\n".join(lines), encoding="utf-8")
    maskwright.prepare(folder / "shuffled.txt", shuffled, tokenizer=data("../race/vocab.txt"))
    recipes = ("modern", "bert", "roberta", "albert", "xlm")
    no_warmup = {"warmup": 0, "lr": 0.02}
    # The second phase's rate wrecks what the first has learned.
    wreck = {"steps": 260, "set": {"phases": [{"share": 3}, {"share": 2, "lr": 0.2, "warmup": 5}], "max_rollbacks": 0}}
    return [
        *((f"{recipe}, English", english, None, {"recipe": recipe}) for recipe in recipes if recipe != "albert"),
        # LAMB needs its usual 2,048 tokens an update; with 512, ALBERT truly is still on the plateau at step 300.
        ("albert, English", english, None, {"recipe": "albert", "batch_size": 32}),
        ("modern mini", english, None, {"size": "mini", "steps": 150}),
        ("modern, German", data("parallel/train.de"), None, {}),
        ("modern, Hindi", data("scripts/hi.txt"), None, {}),
        ("roberta, Russian", data("scripts/ru.txt"), None, {"recipe": "roberta"}),
        ("bert, Chinese", data("scripts/zh.txt"), None, {"recipe": "bert"}),
        ("modern, warm-up of 2,000 steps in 500", english, None, {"warmup": 2000, "steps": 500}),
        ("bert, warm-up of 450 steps in 500", english, None, {"recipe": "bert", "warmup": 450, "steps": 500}),
        *((f"{recipe}, shuffled words", shuffled, "plateau", {"recipe": recipe}) for recipe in recipes),
        *(
            (
                f"{recipe}, 8 layers, original start, no warm-up",
                english,
                "plateau",
                {"recipe": recipe, "set": DEEP} | no_warmup,
            )
            for recipe in ("bert", "roberta", "xlm")
        ),
        *(
            (f"{recipe}, rate raised at step 156", english, "collapse", {"recipe": recipe} | wreck)
            for recipe in recipes
            if recipe != "albert"
        ),
    ]


def train(text: Path, run: Path, options: dict[str, Any]) -> dict[str, int]:
    """The step at which each warning or error was first given."""
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(maskwright.MaskwrightError):
        maskwright.pretrain(text, run, **SMALL | options)
    return {
        found["code"]: found["step"] or 0 for found in reversed(events(run, "finding")) if found["severity"] != "info"
    }


def with_printed_fix(run: Path, options: dict[str, Any]) -> dict[str, Any]:
    fix = next(found.fix for found in maskwright.status(run).findings if found.code == "plateau")
    words, fixed = shlex.split(fix[fix.index("--") :]), options | {"set": dict(options["set"])}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if flag == "--set":
            fixed["set"] |= dict([value.split("=")])
        else:
            fixed[flag[2:].replace("-", "_")] = value
    return fixed


def cost_share(run: Path) -> float:
    """All that the checks do for this run's events, against the time that its steps took."""
    recorded = [event for line in (run / "events.jsonl").read_text().splitlines() if (event := decode(line))]
    history, log, watch = History(), Log(), DivergenceDetector()
    log.listeners += [history.add, checks.monitor(history, log)]
    began = time.perf_counter()
    for event in recorded:
        log.emit(event)
        if isinstance(event, Step):
            watch.observe(event.step, event.loss, 7.0)
    return (time.perf_counter() - began) / (history.steps[-1].time - history.steps[0].time)


def results(folder: Path, only: str, mistakes: list[str]) -> Iterator[list[object]]:
    pending = [case for case in cases(folder) if only in case[0]]
    while pending:
        name, text, due, options = pending.pop(0)
        run = Path(tempfile.mkdtemp(dir=folder))
        given, status = train(text, run, options), maskwright.status(run)
        right = due in given if due else not given and status.health == "healthy"
        mistakes += [] if right else [name]
        verdict = ", ".join(f"{code} at {step}" for code, step in reversed(given.items())) or status.health
        yield [
            name,
            f"{status.loss or 0:.2f} / {status.baseline or 0:.2f}",
            verdict,
            f"{cost_share(run):.2%}",
            "yes" if right else "NO",
        ]
        if name.startswith("bert, 8 layers") and right and due:
            pending.insert(0, ("the same, with the printed fix", text, None, with_printed_fix(run, options)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="runs whose name holds this")
    mistakes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Run", "Held-out loss / baseline", "Verdict, at step", "Cost of the checks", "Right"]
        table(header, results(Path(scratch), parser.parse_args().only, mistakes))
    sys.exit(f"Wrong: {mistakes}" if mistakes else 0)
