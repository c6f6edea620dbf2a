"""Finds fine-tuning tasks by name. To add one, write a module here that defines `TASK`, and add it to `TaskName`."""

import importlib
from pathlib import Path
from typing import Any, get_args

from maskwright.config.consistency import refuse_idle
from maskwright.config.schema import Settings, TaskName
from maskwright.data.readers import detect
from maskwright.data.readers.columns import listed_columns
from maskwright.data.readers.input_file import InputFile, Split
from maskwright.tasks.base import Task

_FOR_PRETRAINING = (
    "tokenizer",
    "vocab_size",
    "lowercase",
    "documents",
    "sentences",
    "max_unknown",
    "recipe",
    "dedup",
    "add_words",
)
_FOR_SOME_TASKS = (
    "text_column",
    "pair_column",
    "label_column",
    "classes",
    "stride",
    "negative_columns",
    "label_separator",
)


def task_class(name: str | None) -> type[Task]:
    task: type[Task] = importlib.import_module(f"{__package__}.{name}").TASK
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
    most_specific_first = reversed(get_args(TaskName))
    name = settings.task or next(name for name in most_specific_first if task_class(name).recognises(file, settings))
    inferred = {"task": name, **task_class(name).infer_settings(file, settings)}
    if inferred["task"] == "multilabel":  # which finds more than `classify` does
        inferred |= task_class("multilabel").infer_settings(file, settings)
    refuse_idle_settings(inferred["task"], settings)
    return inferred


def refuse_idle_settings(name: str, settings: Settings) -> None:
    """Refuse settings that this task would not act on."""
    refuse_idle(settings, _FOR_PRETRAINING, "it is for pretraining")
    others = [setting for setting in _FOR_SOME_TASKS if setting not in task_class(name).own_settings]
    refuse_idle(settings, others, f"the task is {name}")
