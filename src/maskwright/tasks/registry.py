"""Finds a task by its name, or by a training file."""

import pkgutil
from pathlib import Path
from typing import Any

from maskwright.config import catalogue, tasks
from maskwright.config.schema import Settings
from maskwright.data.readers import detect
from maskwright.data.readers.columns import listed_columns
from maskwright.data.readers.input_file import InputFile, Split
from maskwright.tasks.base import Task


def task_class(name: str | None) -> type[Task]:
    place, _ = tasks.task_and_objective(name)
    task: type[Task] = pkgutil.resolve_name(place)
    return task


def inspect(path: Path, settings: Settings, split: Split) -> InputFile:
    """Inspect a file of labelled examples, as the kind that the task reads if the settings name one."""
    use = task_class(settings.task).labelled_use if settings.task else "examples"
    header_names = task_class(settings.task).header_names if settings.task else ()
    return detect.inspect(path, settings, use, split, [*named_columns(settings), *header_names])


def named_columns(settings: Settings) -> list[str]:
    label = settings.label_column
    labels = listed_columns(label) if label and settings.task == "multilabel" else [label]
    return [name for name in (settings.text_column, settings.pair_column, *labels) if name]


def infer_settings(file: InputFile, settings: Settings) -> dict[str, Any]:
    """Return the task and the columns of a training file, as far as the settings leave them open."""
    most_specific_first = reversed(tasks.TASKS)
    name = settings.task or next(name for name in most_specific_first if task_class(name).recognises(file, settings))
    inferred = {"task": name, **task_class(name).infer_settings(file, settings)}
    if inferred["task"] == "multilabel":  # which finds more than `classify` does
        inferred |= task_class("multilabel").infer_settings(file, settings)
    refuse_idle_settings(inferred["task"], settings)
    return inferred


def refuse_idle_settings(name: str, settings: Settings) -> None:
    """Refuse settings that this task would not act on."""
    catalogue.refuse_unused(settings, "finetune", name, task_class(name).own_settings)
