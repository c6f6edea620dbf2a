"""Sequence classification: one label for each text, or pair of texts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError
from maskwright.tasks import metrics
from maskwright.tasks.base import Marks, Metrics, Mistake, softmax
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.table import TableTask

# Where one label has a larger share, accuracy says little, and Matthews' correlation is the main metric. A guess.
_LOPSIDED_SHARE = 2 / 3


class Choice(NamedTuple):
    label: str
    score: float
    top: dict[str, Any]


class Classify(TableTask):
    own_options = ("top",)

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Take any file that no other task has recognised for a table. Its labels may then name another."""
        return True

    @classmethod
    def labels_in(cls, items: list[Labelled], settings: Settings) -> list[str]:
        labels = label_kinds.in_order({item.label for item in items if item.label is not None})
        if not 1 < len(labels) <= max(20, len(items) / 2):
            message = (
                f"{settings.text[0]}: {settings.label_column!r} has {len(labels):,} labels in {len(items):,} rows."
            )
            fix = "Name the right column with --label-column, or pass --task regress."
            raise InputError("label-column", message, fix)
        return labels

    @classmethod
    def stratum(cls, item: Labelled) -> Any:
        return item.label

    def expected(self, item: Labelled) -> Marks:
        return {(str(item.label), None)}

    def describe(self, counts: Mapping[str, int], items: int) -> str:
        ranked = Counter(counts).most_common()
        shown = ranked if len(ranked) <= 10 else ranked[:5] + ranked[-5:]
        listed = ", ".join(f"{label!r} {count:,}" for label, count in shown)
        return f"{len(ranked)} labels, with their counts: {listed}"

    def target(self, item: Labelled) -> np.ndarray:
        return np.array([self.label_id(item.label, item.place)])

    def predictions(self, logits: np.ndarray) -> list[Choice]:
        probabilities = softmax(logits)
        guesses = zip(self.guesses(probabilities), probabilities, strict=True)
        return [Choice(*guess, self.top(row)) for guess, row in guesses]

    def answer(self, item: Labelled, prediction: Choice) -> dict[str, Any]:
        return {"label": prediction.label, "score": prediction.score, **prediction.top}

    def compare(self, data: Dataset, predictions: list[Choice]) -> tuple[np.ndarray, np.ndarray]:
        """Of two labels the rarer is made the second, so that every sample of the items has the F1 of the same one."""
        truth, predicted = data.targets, np.array([self.label_ids[each.label] for each in predictions])
        return (1 - truth, 1 - predicted) if len(self.labels) == 2 and truth.mean() > 0.5 else (truth, predicted)

    def measure(self, truth: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.classification(truth, predicted, len(self.labels))

    def score(self, train: Dataset, valid: Dataset, predictions: list[Choice]) -> Metrics:
        counts = np.bincount(train.targets)
        main = "matthews" if counts.max() > _LOPSIDED_SHARE * counts.sum() else "accuracy"
        scores = super().score(train, valid, predictions)
        return {main: scores[main]} | scores

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        commonest = Choice(self.labels[np.bincount(train.targets).argmax()], 1.0, {})
        return self.score(train, valid, [commonest] * len(valid.items))

    def mistakes(self, data: Dataset, predictions: list[Choice]) -> Iterator[Mistake]:
        for item, (label, score, _) in zip(data.items, predictions, strict=True):
            error = score * (label != item.label)
            yield error, {"text": item.shown, "expected": item.label, "predicted": label, "score": error}

    def given(self, prediction: Choice) -> Marks:
        return {(prediction.label, None)}

    def confidences(self, data: Dataset, predictions: list[Choice]) -> Iterator[tuple[float, bool]]:
        return ((each.score, each.label == item.label) for item, each in zip(data.items, predictions, strict=True))
