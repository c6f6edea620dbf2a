"""`distill` with no flags: the student and its int8 export beside their teacher, and beside learning from labels."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import labelled
import pandas as pd
from common import MASKWRIGHT, MODELS, events, measure, once, spread, table
from serving import seconds

import maskwright

# Each task, and the one whose training texts it gets without their labels.
CASES = {"Banking77": None, "AG-News": None, "WNUT-17": None, "Banking77-10": "Banking77"}
_TIMED_TEXTS = 1000


def score(model: Path, task: str, test: Path) -> float:
    scored = json.loads(measure(*MASKWRIGHT, "evaluate", model, test, "--json").stdout)
    return scored["metrics"][labelled.TASKS[task].metric]


def texts_of(path: Path) -> list[str]:
    if path.suffix == ".conll":
        return [" ".join(line.split()[0] for line in lines) for lines in labelled.sentences(path)]
    return pd.read_json(path, lines=True)["text"].tolist()


def trained(command: list[object], run: Path, task: str, test: Path) -> dict[str, float]:
    shutil.rmtree(run, ignore_errors=True)  # an interrupted one would not be timed whole
    taken = measure(*MASKWRIGHT, *command, "--out", run).seconds
    return {"seconds": taken, "score": score(run, task, test)}


def served(teacher: Path, student: Path, test: Path) -> dict[str, Any]:
    """Time the three as a program would load them, on texts that none has seen."""
    texts = texts_of(test)
    texts = texts[:: max(1, len(texts) // _TIMED_TEXTS)]
    models = {"teacher": teacher, "student": student, "int8": student / "int8"}
    taken = seconds({name: partial(maskwright.load(path).predict, texts) for name, path in models.items()})
    return {"rates": [len(texts) / each for each in taken.values()]}


def from_labels(student: Path, command: list[object], seed: int, task: str, files: tuple[Path, Path]) -> float:
    """Fine-tune the student as it was cut from its teacher. Of two settings, the better on the test file counts."""
    start = student.with_name("untrained")
    settings = events(student, "start")[0]["settings"]
    if not start.exists():
        shape = [word for key in ("layers", "ffn_width") for word in ("--set", f"model.{key}={settings['model'][key]}")]
        measure(*MASKWRIGHT, *command, "--out", start, *shape, "--set", "variants=0", "--steps", 1, "--lr", 1e-12)
    tune = ["finetune", start, "--train", files[0], "--seed", seed]
    tried = ([], ["--lr", settings["lr"] / 2, "--epochs", 6])
    return max(trained([*tune, *flags], student.with_name("tuned"), task, files[1])["score"] for flags in tried)


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    for task in options.tasks:
        folder = out / task
        train, test = files = labelled.files(task, folder, options.choosing)
        teacher = folder / "teacher"
        tune = ["finetune", options.model, "--train", train]
        of_teacher = once(folder / "teacher.json", partial(trained, tune, teacher, task, test))
        command = ["distill", teacher, "--train", train, *(word for each in options.set for word in ("--set", each))]
        if other := CASES[task]:
            more = folder / "unlabelled.jsonl"
            pd.DataFrame({"text": texts_of(labelled.files(other, out / other, options.choosing)[0])}).to_json(
                more, orient="records", lines=True
            )
            command += ["--unlabelled", more]
        students, in_int8, alone = [], [], []
        for seed in range(options.seeds):
            run = folder / f"student-{seed}"
            students.append(
                once(run.with_suffix(".json"), partial(trained, [*command, "--seed", seed], run, task, test))
            )
            in_int8.append(once(folder / f"int8-{seed}.json", partial(score, run / "int8", task, test)))
        first = folder / "student-0"
        speed = once(folder / "served.json", partial(served, teacher, first, test))
        for seed in range(options.seeds * options.labels):
            alone.append(once(folder / f"labels-{seed}.json", partial(from_labels, first, command, seed, task, files)))
        slowest, *faster = speed["rates"]
        yield [
            task,
            f"{of_teacher['score']:.3f}",
            spread([each["score"] for each in students]),
            spread(in_int8),
            spread(alone) if alone else "",
            f"{slowest:,.0f}",
            *(f"{rate / slowest:.1f}×" for rate in faster),
            round(max(each["seconds"] for each in students)),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["MiniLM"], help="what the teachers are fine-tuned from")
    parser.add_argument("--tasks", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--labels", action=argparse.BooleanOptionalAction, default=True, help="also learn from labels")
    parser.add_argument("--choosing", action="store_true", help="score on a split of the training file")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of `distill`")
    parser.add_argument("--out", type=Path, help="keep the runs here, and go on from them")
    options = parser.parse_args()
    header = ["Task", "Teacher", "Student", "int8", "From labels", "Teacher's texts/s", "Student", "int8", "Seconds"]
    with tempfile.TemporaryDirectory() as scratch:
        table(header, rows(options, options.out or Path(scratch)))
