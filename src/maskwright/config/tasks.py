"""The fine-tuning tasks. Each has a `Task`, which needs no torch, and the `Objective` that trains it."""

import pkgutil
from typing import Any

# When the task is inferred from a file, later ones are asked first.
TASKS = {
    "classify": ("tasks.classify:Classify", "objectives.supervised:Supervised"),
    "regress": ("tasks.regress:Regress", "objectives.supervised:Numbers"),
    "tag": ("tasks.tag:Tag", "objectives.supervised:Supervised"),
    "answer": ("tasks.answer:Answer", "objectives.supervised:Spans"),
    "phrases": ("tasks.phrases:Phrases", "objectives.supervised:Supervised"),
    "multilabel": ("tasks.multilabel:Multilabel", "objectives.supervised:Flags"),
    "embed": ("tasks.embed:Embed", "objectives.pairs:Pairs"),
}


def known_task(name: str | None) -> str | None:
    if name not in (None, *TASKS):
        raise ValueError(f"it should be one of {', '.join(TASKS)}")
    return name


def imported(name: str | None, half: int) -> Any:
    """Return one of a task's two classes."""
    return pkgutil.resolve_name(f"maskwright.{TASKS[str(name)][half]}")
