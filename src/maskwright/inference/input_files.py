"""Reads a file for a finished model, which may have been trained on other columns and other spellings of its labels."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.config.catalogue import as_typed
from maskwright.config.fields import listed
from maskwright.config.request import Request, make_settings
from maskwright.config.schema import Settings
from maskwright.data.readers import detect
from maskwright.data.readers.columns import require_same_texts
from maskwright.data.readers.input_file import InputFile, Split
from maskwright.hf.description import Description
from maskwright.tasks import registry, renaming
from maskwright.tasks.base import no_examples
from maskwright.tasks.examples import note_remarks, read_items
from maskwright.tasks.table import given_columns
from maskwright.telemetry.log import Log


class Read(NamedTuple):
    file: InputFile
    items: list[Any]
    # The model's, with this file's columns.
    settings: Settings
    has_labels: bool
    # The model's label for each of the file's numbers, where that was only assumed.
    guessed: dict[str, str]


def read(
    source: Description,
    path: Path,
    split: Split,
    given: Request,
    usual: Request,
    label_map: renaming.LabelMap,
    log: Log,
) -> Read:
    """Read a file's items, with their labels if it has any. The `usual` columns count as given if it has them."""
    file = inspect_unlabelled(source, path, split, usual | given)
    has = {key: file.format == "conll" or {*listed(names)} <= {*file.columns} for key, names in usual.items()}
    given = {key: names for key, names in usual.items() if has[key]} | given
    settings = source.settings(given)
    is_as_trained = settings.label_column and _has_columns(file, settings)
    task_class = registry.task_class(source.task)
    if is_as_trained or task_class.has_labels(file, make_settings(given)):
        return labelled(source, registry.inspect(path, settings, split), given, label_map, log)
    note_remarks(file, log)
    items = list(unlabelled(source, file, given))
    if not any(text for item in items for text in task_class.texts(item)):
        raise no_examples(file)
    return Read(file, items, settings, has_labels=False, guessed={})


def columns_in(settings: Settings) -> Request:
    """Return the settings that name a column."""
    keys = ("text_column", "pair_column", "label_column", "negative_columns")
    return {key: names for key in keys if (names := getattr(settings, key))}


def inspect_unlabelled(source: Description, path: Path, split: Split, given: Request) -> InputFile:
    settings = source.settings(given)
    use = registry.task_class(source.task).unlabelled_use
    return detect.inspect(path, settings, use, split, registry.named_columns(settings))


def unlabelled(source: Description, file: InputFile, given: Request) -> Iterable[Any]:
    """Read a file's items as they are needed, without any labels."""
    are_named = "text_column" in given or "pair_column" in given
    return registry.task_class(source.task).read_unlabelled(file, source.settings(given), are_named)


def labelled(source: Description, file: InputFile, given: Request, label_map: renaming.LabelMap, log: Log) -> Read:
    """Read a file's items with the model's labels, refusing any other."""
    settings = source.settings(given)
    task_class = registry.task_class(settings.task)
    note_remarks(file, log)
    has_others = file.columns and not _has_columns(file, settings)
    if has_others or not settings.label_column or settings.embeds or source.is_published:
        found = task_class.infer_settings(file, make_settings(given, {"task": settings.task}))
        as_trained, settings = given_columns(settings), settings.model_copy(update=found)
        if task_class.head == "sequence":
            require_same_texts(as_trained, given_columns(settings), file.path, file.columns)
    if file.columns:
        used = (as_typed(key, name) for key, name in given_columns(settings)._asdict().items() if name)
        log.note(f"Reading {file.path.name} with {' '.join(used)}")
    items = read_items(task_class, file, settings, log, source.labels)
    label_map = label_map or settings.label_map
    items, guessed = renaming.for_model(source.labels, items, label_map, source.is_published, log)
    return Read(file, items, settings, has_labels=True, guessed=guessed)


def _has_columns(file: InputFile, settings: Settings) -> bool:
    return {name.casefold() for name in file.columns}.issuperset(map(str.casefold, registry.named_columns(settings)))
