"""The fine-tuning tasks. Each has a `Task`, which needs no torch, and the `Objective` that trains it."""

# When the task is inferred from a file, later ones are asked first.
TASKS = {
    "classify": ("tasks.classify:Classify", "objectives.supervised:Supervised"),
    "regress": ("tasks.regress:Regress", "objectives.supervised:Numbers"),
    "tag": ("tasks.tag:Tag", "objectives.tagging:Tags"),
    "answer": ("tasks.answer:Answer", "objectives.supervised:Spans"),
    "phrases": ("tasks.phrases:Phrases", "objectives.supervised:Supervised"),
    "multilabel": ("tasks.multilabel:Multilabel", "objectives.supervised:Flags"),
    "embed": ("tasks.embed:Embed", "objectives.contrastive:Pairs"),
}


def known_task(name: str | None) -> str | None:
    if name not in (None, *TASKS):
        raise ValueError(f"it should be one of {', '.join(TASKS)}")
    return name


def task_and_objective(name: str | None) -> list[str]:
    """Return the full names of a task's two classes, for `pkgutil.resolve_name`."""
    return [f"maskwright.{place}" for place in TASKS[str(name)]]
