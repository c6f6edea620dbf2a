"""Sequence classification: one label for each text, or pair of texts."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers import records, tables
from maskwright.data.readers.columns import Columns, find_columns, flag_columns, input_columns
from maskwright.data.readers.input_file import TABLES, InputFile
from maskwright.data.readers.plain import numbered_lines
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.tasks import metrics, tfidf
from maskwright.tasks.base import (
    Scores,
    Task,
    no_examples,
    own_tokenizer,
    softmax,
)
from maskwright.tasks.dataset import Dataset

_MOST_CHARACTERS_PER_TOKEN = 200
# Where one label has a larger share, accuracy says little, and Matthews' correlation is the main metric. A guess.
_LOPSIDED_SHARE = 2 / 3
_TAG = re.compile(r"O|[BIESLUM]-\S+")
_WORD = re.compile(r"[^\W\d_]{2,}")
_INNER_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


class Classify(Task):
    head = "sequence"
    has_linear_head = True
    pipeline = "text-classification"
    own_settings: ClassVar[tuple[str, ...]] = ("text_column", "pair_column", "label_column")

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Take any file that no other task has recognised for a table."""
        return True

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        """Find the columns. Unless a task was named, the labels can make it `regress` or `multilabel`."""
        require_table(file)
        sample = tables.spread_sample(file)
        if not settings.task:
            _refuse_tags(sample, file)
            if settings.label_column and flag_columns(sample, given_columns(settings)):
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

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Labelled]:
        require_table(file)
        return tables.examples(file, given_columns(settings))

    @classmethod
    def tidied(
        cls, items: list[Labelled], known: Collection[str], file: InputFile, settings: Settings
    ) -> list[Labelled]:
        items = tables.with_one_spelling(items, known, file)
        of_texts = {*known, *(label for item in items if item.text or item.pair for label in item.all_labels)}
        return tables.without_headings(items, of_texts.__contains__, file)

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

    @classmethod
    def labels_in(cls, items: list[Labelled], settings: Settings) -> list[str]:
        labels = label_kinds.in_order({item.label for item in items if item.label is not None})
        if not 1 < len(labels) <= max(20, len(items) / 2):
            raise InputError(
                "label-column",
                f"{settings.text[0]}: {settings.label_column!r} has {len(labels):,} labels in {len(items):,} rows.",
                "Name the right column with --label-column, or pass --task regress.",
            )
        return labels

    @classmethod
    def keys(cls, item: Labelled) -> list[str]:
        return [item.shown]

    @classmethod
    def texts(cls, item: Labelled) -> list[str]:
        return [item.text] if item.pair is None else [item.text, item.pair]

    @classmethod
    def stratum(cls, item: Labelled) -> Any:
        return item.label

    def label_counts(self, items: list[Labelled]) -> Counter[str]:
        return Counter(str(item.label) for item in items)

    def names_as_examples(self) -> list[Labelled]:
        if self.settings.pair_column:
            return []
        words = (" ".join(_WORD.findall(_INNER_CAPITAL.sub(" ", label))) for label in self.labels)
        items = [
            Labelled(text, None, label, "", labels=(label,)) for text, label in zip(words, self.labels, strict=True)
        ]
        # Names such as `class_1` and `class_2` say nothing.
        return items if len({item.text for item in items} - {""}) == len(items) else []

    def describe(self, items: list[Labelled]) -> str | None:
        counts = self.label_counts(items).most_common()
        shown = counts if len(counts) <= 10 else counts[:5] + counts[-5:]
        listed = ", ".join(f"{label!r} {count:,}" for label, count in shown)
        return f"{len(counts)} labels, with their counts: {listed}"

    def encode(self, items: list[Labelled]) -> Dataset:
        tokenizer = own_tokenizer(self.vocabulary)
        tokenizer.enable_truncation(self.settings.seq_len)
        # The tokenizer would work through all of a huge text before it truncates it.
        most = _MOST_CHARACTERS_PER_TOKEN * (self.settings.model.max_positions or self.settings.seq_len)
        texts = [item.text[:most] if item.pair is None else (item.text[:most], item.pair[:most]) for item in items]
        data = Dataset(items)
        for item, encoding in zip(items, tokenizer.encode_batch(texts), strict=True):
            row = {"ids": np.array(encoding.ids), "segments": np.array(encoding.type_ids), "labels": self.target(item)}
            data.add([row])
            if encoding.overflowing:
                data.truncated += 1
        return data

    def target(self, item: Labelled) -> np.ndarray:
        return np.array([self.label_id(item.label, item.place)])

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        return model.sequence_logits(rows)

    def tfidf_logits(self, items: list[Labelled], valid: Dataset) -> list[np.ndarray] | None:
        train, held_out = ([self.texts(item) for item in each] for each in (items, valid.items))
        targets = np.concatenate([self.target(item) for item in items])
        return list(tfidf.predict(train, targets, len(self.labels), held_out)[:, None])

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = valid.targets
        predicted = np.concatenate(logits).argmax(-1)
        counts = np.bincount(train.targets)
        main = "matthews" if counts.max() > _LOPSIDED_SHARE * counts.sum() else "accuracy"
        ours = metrics.classification(truth, predicted, len(self.labels))
        trivial = metrics.classification(truth, np.full_like(truth, counts.argmax()), len(self.labels))
        return Scores(
            metrics={main: ours[main]} | ours,
            trivial={main: trivial[main]} | trivial,
            distinct_predictions=len(set(predicted.tolist())),
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        probabilities = softmax(np.concatenate(logits))
        return [{"label": self.labels[row.argmax()], "score": float(row.max())} for row in probabilities]

    def per_class(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, dict[str, float]]:
        expected = [(str(item.label), row) for row, item in enumerate(data.items)]
        return metrics.per_class(
            expected, [(each["label"], row) for row, each in enumerate(self.answers(data, logits))]
        )

    def confusions(self, data: Dataset, logits: list[np.ndarray]) -> list[tuple[str, str]]:
        return [(str(item.label), self.labels[row.argmax()]) for item, row in zip(data.items, logits, strict=True)]

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        for item, answer in zip(data.items, self.answers(data, logits), strict=True):
            error = answer["score"] * (answer["label"] != item.label)
            yield error, {"text": item.shown, "expected": item.label, "predicted": answer["label"], "score": error}


def require_table(file: InputFile) -> None:
    if file.format not in TABLES and next(numbered_lines(file), None):
        fix = "Put a tab between the cells; or, if each line's first word is its label, pass --delimiter space."
        raise InputError("label-column", f"{file.path} has no columns: it is read as {file.format}.", fix)
    if not file.columns:
        raise no_examples(file)


def _refuse_tags(sample: list[dict[str, Any]], file: InputFile) -> None:
    for name in file.columns:
        cells = {str(row[name]).strip() for row in sample if row.get(name)}
        if "O" in cells and len(cells) > 1 and all(map(_TAG.fullmatch, cells)):
            message = f"{file.path} seems to have one word a row, with its tag in the column {name!r}."
            fix = "Save it as CoNLL: a word and its tag on each line, and an empty line after each sentence."
            raise InputError("label-column", message, f"{fix} To classify each row, pass --task classify.")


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


TASK = Classify
