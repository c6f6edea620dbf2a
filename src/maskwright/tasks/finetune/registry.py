"""Finds fine-tuning tasks by name. To add one, write a module here that defines `TASK`, and add it to `TaskName`."""

import importlib
from pathlib import Path
from typing import Any, get_args

from maskwright.config.schema import Settings, TaskName
from maskwright.tasks.finetune.base import SupervisedTask


def task_class(name: str | None) -> type[SupervisedTask]:
    task: type[SupervisedTask] = importlib.import_module(f"{__package__}.{name}").TASK
    return task


def infer_settings(path: Path, settings: Settings) -> dict[str, Any]:
    """Return the task and the columns of a training file, as far as the settings leave them open."""
    most_specific_first = reversed(get_args(TaskName))
    name = settings.task or next(name for name in most_specific_first if task_class(name).recognises(path, settings))
    return {"task": name, **task_class(name).infer_settings(path, settings)}
