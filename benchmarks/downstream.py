"""Fine-tuning a model on public tasks, and scoring it on their development sets. No test set is read."""

import contextlib
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import data

import maskwright

# Each task's files, and the metric that is usually reported for it.
TASKS = {
    "SST-2": ("glue/SST-2/{}.tsv", "accuracy"),
    "STS-B": ("glue/STS-B/{}.tsv", "pearson"),
    "RTE": ("glue/RTE/{}.tsv", "accuracy"),
    "CoLA": ("glue/CoLA/{}.tsv", "matthews"),
    "WNUT-17": ("ner/wnut17/{}.conll", "f1"),
}


@dataclass(frozen=True)
class Score:
    value: float
    lr: float


def finetune(model: str, task: str, folder: Path, seed: int, lr: float | None = None, **settings: Any) -> Score:
    """Fine-tune with the defaults, or at this learning rate. The score is kept in `folder`, and not measured twice."""
    record = folder / f"{task}-seed{seed}-lr{lr or 'default'}.json"
    if not record.exists():
        pattern, metric = TASKS[task]
        files = [data(pattern.format(split)) for split in ("train", "dev")]
        run = record.with_suffix(".run")
        settings["eval_every"] = 10**9  # only the last validation is wanted
        with contextlib.redirect_stderr(io.StringIO()):
            result = maskwright.finetune(model, *files, run, seed=seed, lr=lr, set=settings)
        record.write_text(json.dumps({"value": result.metrics[metric], "lr": result.plan["lr"]}))
        shutil.rmtree(run)
    return Score(**json.loads(record.read_text()))
