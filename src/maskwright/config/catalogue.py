"""The schema as a flat table, and what follows from it: each command's flags, and which settings have an effect."""

import inspect
import json
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from maskwright.config.fields import Use
from maskwright.config.schema import ReadingSettings, Settings
from maskwright.errors import InputError

_JOBS = {"pretrain": "pretraining", "finetune": "fine-tuning", "distill": "distilling"}


@dataclass(frozen=True)
class Setting:
    key: str
    annotation: Any
    default: Any
    description: str
    use: Use
    # That of the group which it is in.
    group_use: Use

    @property
    def flag(self) -> str:
        return f"--{self.key.replace('_', '-')}"

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(_words(self.annotation))

    @property
    def help(self) -> str:
        """The description without its markup, and with the default unless it speaks of that itself."""
        text = self.description.replace("`", "")
        if self.default is False or self.default in (None, [], "auto") or "by default" in text:
            return text
        return f"{text.removesuffix('.')} ({self.default})."


def _words(annotation: Any) -> Iterator[str]:
    for part in get_args(annotation):
        if get_origin(annotation) is not Literal:
            yield from _words(part)
        elif isinstance(part, str):
            yield part


def settings_in(group: type[BaseModel], prefix: str = "", group_use: Use | None = None) -> Iterator[Setting]:
    """Yield a group's settings, and those of the groups in it. No validator is built, so `--help` stays quick."""
    for name, field in group.model_fields.items():
        key = prefix + (field.alias or name)
        use = next((each for each in field.metadata if isinstance(each, Use)), Use())
        if isinstance(field.default_factory, type):
            yield from settings_in(field.default_factory, f"{key}.", use)
        else:
            description = " ".join((field.description or "").split())
            yield Setting(key, field.annotation, field.default, description, use, group_use or Use())


SETTINGS = {setting.key: setting for setting in settings_in(Settings)}


def keywords(command: str) -> dict[str, Setting]:
    """Return the settings that a command has flags for, by their names in Python."""
    flagged = [
        each for each in SETTINGS.values() if each.use.flag and command in (each.use.flag_in or each.use.commands)
    ]
    if command == "pretrain":  # whose help should not open with all the options of `prepare`
        flagged.sort(key=lambda setting: setting.key in ReadingSettings.model_fields)
    return {"from_" if setting.key == "from" else setting.key: setting for setting in flagged}


def with_keywords(function: Callable[..., Any], annotations: Mapping[str, Any]) -> inspect.Signature:
    """Return a function's signature with these keywords in place of its `**settings`, unless it has them already."""
    signature = inspect.signature(function)
    positional = [each for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    own = [each for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
        if name not in signature.parameters
    ]
    return signature.replace(parameters=[*positional, *added, *own])


def flag(key: str) -> str:
    """Return a setting as it is typed, followed by its key where the two differ."""
    if key not in SETTINGS or not SETTINGS[key].use.flag:
        return key
    return f"{SETTINGS[key].flag} ({key})" if "_" in key else SETTINGS[key].flag


def as_typed(key: str, value: Any) -> str:
    """Return the words that give a setting this value on the command line."""
    is_names = isinstance(value, list) and all(isinstance(part, str) for part in value)
    text = ",".join(value) if is_names else value if isinstance(value, str) else json.dumps(value)
    if SETTINGS[key].use.flag and not isinstance(value, bool | list):
        return f"{SETTINGS[key].flag} {shlex.quote(text)}"
    return f"--set {shlex.quote(f'{key}={text}')}"


def refuse_idle(settings: ReadingSettings, keys: Iterable[str], reason: str) -> None:
    """Refuse any of these settings that is not at its default, since it would have no effect."""
    for key in keys:
        if attrgetter(key)(settings) != SETTINGS[key].default:
            raise InputError("bad-setting", f"{flag(key)} cannot apply: {reason}.", "Drop it.")


def refuse_unused(
    settings: Settings, command: str, task: str | None = None, own_settings: Collection[str] = ()
) -> None:
    """Refuse the settings that this command would not act on, or its task.

    `own_settings` are those that the task takes although the schema does not name it there.
    """
    for key, setting in SETTINGS.items():
        if key in own_settings or setting.use.on_resume == "free":  # one file may describe a machine for both jobs
            continue
        if command not in setting.use.commands:
            job = next(job for other, job in _JOBS.items() if other in setting.use.commands)
            refuse_idle(settings, [key], f"it is for {job}")
        if task and setting.use.tasks and task not in setting.use.tasks:
            refuse_idle(settings, [key], f"the task is {task}")


def in_effect(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a run's settings, by dotted key, that had a value and an effect."""
    run = {key: value for key, value in stored.items() if key in SETTINGS and value not in (None, [])}
    command = "distill" if "speedup" in run else "finetune" if "task" in run else "pretrain"

    def has_effect(setting: Setting) -> bool:
        use = setting.use
        # Another task's setting is refused unless it is at its default, or the task has it among its own.
        is_for_task = not use.tasks or run.get("task") in use.tasks or run[setting.key] != setting.default
        return command in use.commands and is_for_task and use.when(run) and setting.group_use.when(run)

    return {key: value for key, value in run.items() if has_effect(SETTINGS[key])}
