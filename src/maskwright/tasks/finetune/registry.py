"""For each fine-tuning task, how its files are read and which problem they pose."""

from pathlib import Path
from typing import Any

from maskwright.config.schema import Settings
from maskwright.data.readers import conll, squad, tables, trees
from maskwright.data.readers.open import head_text, record_lines
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.tasks.finetune import answer, classify, phrases, tag
from maskwright.tasks.finetune.base import SupervisedTask

_PROBLEMS: dict[str, Any] = {
    "classify": classify.Classify,
    "regress": classify.Regress,
    "tag": tag.Tag,
    "answer": answer.Answer,
    "phrases": phrases.Phrases,
}


def infer(path: Path, settings: Settings) -> dict[str, Any]:
    """The task and the columns, as far as the settings leave them open."""
    task, encoding = settings.task, settings.encoding
    if not task and trees.recognises(head_text(path, encoding)):
        task = "phrases"
    task = task or (
        "answer" if squad.recognises(path, encoding) else "tag" if conll.recognises(path, encoding) else None
    )
    if task not in (None, "classify", "regress"):
        return {"task": task}
    table = _not_empty(tables.load(path, encoding), path)
    columns = tables.find_columns(table, _columns(settings), path)
    task = task or ("regress" if tables.looks_continuous(tables.examples(table, columns, path)) else "classify")
    return {"task": task, **columns._asdict()}


def read(path: Path, settings: Settings, *, labelled: bool, guesses_columns: bool = False) -> list[Any]:
    encoding, items = settings.encoding, list[Any]()
    is_plain = not labelled and path.suffix.lower() in (".txt", "")
    if settings.task == "phrases":
        items = list(trees.read_trees(path, encoding))
    elif settings.task == "answer":
        items = squad.read(path, encoding, labelled)
    elif (
        settings.task == "tag"
        and is_plain
        and " " in head_text(path, encoding).strip()
        and not conll.recognises(path, encoding)
    ):
        items = [conll.Tagged(line.split(), [], path, 0) for line in record_lines(path, encoding) if line.strip()]
    elif settings.task == "tag":
        items = conll.read(path, encoding, labelled)
    elif is_plain and not settings.pair_column and "\t" not in head_text(path, encoding).partition("\n")[0]:
        items = [tables.Labelled(line.strip(), None, None, "") for line in record_lines(path, encoding) if line.strip()]
    else:
        table = _not_empty(tables.load(path, encoding), path)
        columns = _columns(settings) if labelled else _columns(settings)._replace(label_column=None)
        columns = tables.input_columns(table, columns, path) if guesses_columns else columns
        items = tables.examples(table, columns, path)
    return _not_empty(items, path)


def labels_in(items: list[Any], settings: Settings) -> list[str]:
    if settings.task == "phrases":
        if all(phrase.label == trees.UNLABELLED for tree in items for phrase in tree.phrases):
            raise InputError(
                "bad-input", f"No phrase in {settings.text[0]} has a label from 0 to 4.", "Label the roots at least."
            )
        return phrases.LABELS[settings.classes]
    labels: list[str] = _PROBLEMS[str(settings.task)].labels_in(items)
    if settings.task == "classify" and not 1 < len(labels) <= max(20, len(items) / 2):
        message = f"{settings.text[0]}: {settings.label_column!r} has {len(labels):,} labels in {len(items):,} rows."
        raise InputError("label-column", message, "Name the right column with --label-column, or pass --task regress.")
    return labels


def problem(labels: list[str], vocabulary: Vocabulary, settings: Settings) -> SupervisedTask:
    posed: SupervisedTask = _PROBLEMS[str(settings.task)](labels, vocabulary, settings)
    return posed


def _columns(settings: Settings) -> tables.Columns:
    return tables.Columns(settings.text_column, settings.pair_column, settings.label_column)


def _not_empty(items: list[Any], path: Path) -> list[Any]:
    if not items:
        raise InputError("empty-input", f"{path} holds no examples.", "Name a file that does.")
    return items
