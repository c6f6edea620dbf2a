"""Regression: one number for each text, or pair of texts.

A model trains on labels less `target_mean`, over `target_std`. It is exported in the labels' own units.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers import tables
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.data.sampling.packing import IGNORE
from maskwright.errors import InputError
from maskwright.runtime.context import Tensors
from maskwright.tasks import metrics
from maskwright.tasks.base import Scores
from maskwright.tasks.classify import Classify
from maskwright.tasks.dataset import Dataset


class Regress(Classify):
    gives_probabilities = False
    hf_config: ClassVar[Mapping[str, Any]] = {"problem_type": "regression"}

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Leave the table to `Classify`, which reads its labels anyway."""
        return False

    @classmethod
    def tidied(
        cls, items: list[Labelled], known: Collection[str], file: InputFile, settings: Settings
    ) -> list[Labelled]:
        return tables.without_headings(items, lambda label: label_kinds.as_number(label) is not None, file)

    @classmethod
    def labels_in(cls, items: list[Labelled], settings: Settings) -> list[str]:
        return ["score"]

    @classmethod
    def stratum(cls, item: Labelled) -> float:
        return item.number or 0.0

    @classmethod
    def settings_from(cls, items: list[Labelled]) -> dict[str, Any]:
        numbers = [number for item in items if (number := item.number) is not None] or [0.0]
        return {"target_mean": float(np.mean(numbers)), "target_std": float(np.std(numbers)) or 1.0}

    def label_counts(self, items: list[Labelled]) -> Counter[str]:
        return Counter()

    def names_as_examples(self) -> list[Labelled]:
        return []

    def describe(self, items: list[Labelled]) -> str | None:
        return None

    def target(self, item: Labelled) -> np.ndarray:
        if item.label is None:
            return np.array([IGNORE], np.float32)
        number = item.number
        if number is None:
            message = f"{item.place} has the label {item.label!r}, which is not a number."
            raise InputError("bad-record", message, "Correct it, or pass --task classify.")
        number = (number - self.settings.target_mean) / self.settings.target_std
        if number == IGNORE:  # a true label of -100 must not read as the mark of no label
            number += 1e-4
        return np.array([number], np.float32)

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        labels = rows["labels"][:, 0]
        return ((logits[:, 0, 0] - labels) * (labels != IGNORE)).square().sum()

    def confusions(self, data: Dataset, logits: list[np.ndarray]) -> list[tuple[str, str]]:
        return []

    def _in_units(self, scaled: np.ndarray) -> np.ndarray:
        return np.asarray(scaled.astype(float) * self.settings.target_std + self.settings.target_mean)

    def chance_loss(self, train: Dataset) -> float:
        return float(train.targets.var())

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = self._in_units(valid.targets)
        predicted = self._in_units(np.concatenate(logits)[:, 0])
        varies = predicted.std() > 1e-3 * truth.std()
        return Scores(
            metrics=metrics.regression(truth, predicted),
            trivial=metrics.regression(truth, np.full_like(truth, self._in_units(train.targets).mean())),
            distinct_predictions=len(set(predicted.tolist())) if varies else 1,
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        return [{"score": score} for score in self._in_units(np.concatenate(logits)[:, 0]).tolist()]

    def per_class(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, dict[str, float]]:
        return {}

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        for item, answer in zip(data.items, self.answers(data, logits), strict=True):
            shown = {"text": item.shown, "expected": item.number, "predicted": float(f"{answer['score']:.4g}")}
            yield abs(answer["score"] - item.number), shown


TASK = Regress
