"""Fine-tuning a model on public tasks, and scoring it on their development sets. No test set is read."""

import contextlib
import io
from pathlib import Path
from typing import Any

from common import data, events

import maskwright

# Each task's files, and the metric that is usually reported for it.
TASKS = {
    "SST-2": ("glue/SST-2/{}.tsv", "accuracy"),
    "STS-B": ("glue/STS-B/{}.tsv", "pearson"),
    "RTE": ("glue/RTE/{}.tsv", "accuracy"),
    "CoLA": ("glue/CoLA/{}.tsv", "matthews"),
    "WNUT-17": ("ner/wnut17/{}.conll", "f1"),
}
# So that the development set, which gives the score, does not also choose the checkpoint.
_ONLY_THE_LAST_VALIDATION = {"eval_every": 10**9, "keep_best": False}


def score_with_defaults(model: str, task: str, folder: Path, seed: int = 0, **settings: Any) -> float:
    """Fine-tune once. The run is kept in `folder`, and not trained twice."""
    with contextlib.redirect_stderr(io.StringIO()):
        run = folder / f"{task}-seed-{seed}"
        result = maskwright.finetune(model, *_files(task), run, seed=seed, set=settings | _ONLY_THE_LAST_VALIDATION)
    return result.metrics[TASKS[task][1]]


def scores_when_tuned(model: str, task: str, folder: Path, seeds: int, **settings: Any) -> list[float]:
    """Return each seed's score from `compare`, which searches the learning rate."""
    metric = TASKS[task][1]
    with contextlib.redirect_stderr(io.StringIO()):
        options = {"out": folder / task, "seeds": seeds, "metric": metric, "set": settings | _ONLY_THE_LAST_VALIDATION}
        (candidate,) = maskwright.compare(model, *_files(task), **options).models
    return [events(Path(run), "eval")[-1]["metrics"][metric] for run in candidate.runs]


def _files(task: str) -> list[Path]:
    return [data(TASKS[task][0].format(split)) for split in ("train", "dev")]
