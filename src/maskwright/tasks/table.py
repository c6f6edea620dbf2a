"""What the tasks on a table of labelled texts, or pairs of texts, share; and which of them a table is for."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers import records, tables
from maskwright.data.readers.columns import Columns, find_columns, flag_columns, input_columns, may_have_labels
from maskwright.data.readers.input_file import TABLES, InputFile
from maskwright.data.readers.plain import numbered_lines
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError
from maskwright.tasks import tfidf, windows
from maskwright.tasks.base import MOST_CHARACTERS_PER_TOKEN, Task, as_texts, no_examples
from maskwright.tasks.dataset import Dataset

_WORD = re.compile(r"[^\W\d_]{2,}")
_INNER_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


class TableTask(Task):
    head = "sequence"
    has_linear_head = True
    pipeline = "text-classification"
    new_run_settings: ClassVar[Mapping[str, Any]] = {"windows": True}

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        return columns_and_task(file, settings)

    @classmethod
    def has_labels(cls, file: InputFile, settings: Settings) -> bool:
        if settings.label_column or not file.columns:
            return bool(settings.label_column)
        return may_have_labels(tables.spread_sample(file), given_columns(settings), file.path)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Labelled]:
        require_table(file)
        return tables.examples(file, given_columns(settings))

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Labelled]:
        if file.format == "text" and not columns_named:
            if settings.pair_column:
                message = f"The model takes pairs of texts, and {file.path} has no columns."
                raise InputError("text-column", message, "Give a table with a column for each text.")
            return (Labelled(text, None, None, "", line) for line, text in numbered_lines(file))
        require_table(file)
        columns = given_columns(settings)._replace(label_column=None)
        if not columns_named:
            columns = input_columns(records.first_records(file), columns, file.path)
        return tables.examples(file, columns)

    def item(self, value: Any) -> Labelled:
        # A model from elsewhere may take pairs without saying so.
        counts = [2] if self.settings.pair_column else [1] if self.settings.label_column else [1, 2]
        text, *pair = map(str.strip, as_texts(value, counts))
        return Labelled(text, pair[0] if pair else None, None, "")

    @classmethod
    def tidied(
        cls, items: list[Labelled], known: Collection[str], file: InputFile, settings: Settings
    ) -> list[Labelled]:
        items = tables.with_one_spelling(items, known, file)
        of_texts = {*known, *(label for item in items if item.text or item.pair for label in item.all_labels)}
        return tables.without_headings(items, of_texts.__contains__, file)

    @classmethod
    def texts(cls, item: Labelled) -> list[str]:
        return [item.text] if item.pair is None else [item.text, item.pair]

    def names_as_examples(self) -> list[Labelled]:
        if self.settings.pair_column or len(self.labels) < 2:
            return []
        words = (" ".join(_WORD.findall(_INNER_CAPITAL.sub(" ", label))) for label in self.labels)
        items = [
            Labelled(text, None, label, "", labels=(label,)) for text, label in zip(words, self.labels, strict=True)
        ]
        # Names such as `class_1` and `class_2` say nothing.
        return items if len({item.text for item in items} - {""}) == len(items) else []

    def encode(self, items: list[Labelled]) -> Dataset:
        settings = self.settings
        most = MOST_CHARACTERS_PER_TOKEN * (settings.model.max_positions or settings.seq_len)
        texts = [item.text[:most] if item.pair is None else (item.text[:most], item.pair[:most]) for item in items]
        data = Dataset(items)
        for item, encoding in zip(items, self.tokenizer.encode_batch_fast(texts), strict=True):
            is_cut = bool(encoding.overflowing) or max(map(len, self.texts(item))) > most
            rows = [{"ids": np.array(encoding.ids), "segments": np.array(encoding.type_ids)}]
            weights = [1.0]
            if is_cut and settings.windows:
                rows, weights, is_cut = windows.of_sequence(
                    self.vocabulary, self.texts(item), settings.seq_len, settings.key_sentence
                )
            data.add([row | {"labels": self.target(item)} for row in rows], is_cut, weights)
        return data

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[Any]:
        return self.predictions(data.means(outputs))

    @abstractmethod
    def predictions(self, logits: np.ndarray) -> list[Any]:
        """Return each item's, given [items, labels]."""

    @abstractmethod
    def target(self, item: Labelled) -> np.ndarray:
        """Return an item's label as the loss reads it, [1, ...]."""

    def as_labelled(self, items: list[Labelled], predictions: list[Any]) -> tuple[list[Labelled], list[Any]]:
        answers = map(self.answer, items, predictions)
        labelled = [
            replace(item, labels=tuple(answer["labels"]))
            if "labels" in answer
            else replace(item, label=str(answer.get("label", answer["score"])))
            for item, answer in zip(items, answers, strict=True)
        ]
        return labelled, predictions

    def tfidf(self, items: list[Labelled], valid: Dataset) -> list[Any]:
        train, held_out = ([self.texts(item) for item in each] for each in (items, valid.items))
        targets = np.concatenate([self.target(item) for item in items])
        return self.predictions(tfidf.predict(train, targets, len(self.labels), held_out))


def columns_and_task(file: InputFile, settings: Settings) -> dict[str, Any]:
    """Find the columns. Unless a task was named, the labels can make it `regress` or `multilabel`."""
    require_table(file)
    sample = tables.spread_sample(file)
    if not settings.task and settings.label_column and flag_columns(sample, given_columns(settings)):
        return {"task": "multilabel"}
    columns = find_columns(sample, given_columns(settings), file.path)
    cells = (row.get(str(columns.label_column)) for row in sample)
    several = label_kinds.several(Counter(label_kinds.as_label(cell) or "" for cell in cells if cell is not None))
    if not settings.task and several and several.is_sure:  # its rows may have no label, which classes refuse
        return {"task": "multilabel"}
    counts = Counter(str(item.label) for item in tables.examples(file, columns))
    column = f"{file.path}: the column {columns.label_column!r}"
    is_regression = settings.task not in (None, "classify")
    if not is_regression and (several := label_kinds.several(counts)):
        if not settings.task and several.is_sure:
            return {"task": "multilabel"}
        _refuse_several_labels(several, column, file, settings)
    if is_regression or (not settings.task and label_kinds.are_scores(counts)):
        label_kinds.require_clear_commas(counts, column)
        return {"task": settings.task or "regress", **columns._asdict()}
    if doubtful := label_kinds.perhaps_missing(counts):
        rows = units.plural(counts[doubtful], "row")
        message = f"{column} has the label {doubtful!r} in {rows}, which becomes a class."
        tables.note_oddity(file, "missing", message, "If it stands for a missing label, remove those rows.")
    return columns._asdict()


def require_table(file: InputFile) -> None:
    if file.format not in TABLES and next(numbered_lines(file), None):
        fix = "Put a tab between the cells; or, if each line's first word is its label, pass --delimiter space."
        raise InputError("label-column", f"{file.path} has no columns: it is read as {file.format}.", fix)
    if not file.columns:
        raise no_examples(file)


def _refuse_several_labels(several: label_kinds.Several, column: str, file: InputFile, settings: Settings) -> None:
    """Refuse rows that may have several labels. A user who asks for classes gets them, unless they are true lists."""
    message = f"{column} has rows that seem to have several labels, such as {several.example[:80]}."
    if not settings.task:
        other = "if each is one class, --task classify"
        if label_kinds.as_number(several.example) is not None:
            other = "if they are scores with a decimal comma, --task regress"
        raise InputError("label-column", message, f"Pass --task multilabel; or, {other}.")
    fix = "Pass --task multilabel, or keep one label a row."
    if several.example.startswith("["):
        raise InputError("label-column", message, fix)
    if several.is_sure:
        tables.note_oddity(file, "several", f"{message} Each combination becomes a class.", fix)


def given_columns(settings: Settings) -> Columns:
    return Columns(settings.text_column, settings.pair_column, settings.label_column)
