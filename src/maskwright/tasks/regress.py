"""Regression: one number for each text, or pair of texts.

A model trains on labels less `target_mean`, over `target_std`. It is exported in the labels' own units.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers import tables
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.data.sampling.packing import IGNORE
from maskwright.errors import InputError
from maskwright.tasks import metrics
from maskwright.tasks.base import Metrics, Mistake
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.table import TableTask


class Regress(TableTask):
    gives_probabilities = False
    hf_config: ClassVar[Mapping[str, Any]] = {"problem_type": "regression"}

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

    def _in_units(self, scaled: np.ndarray) -> np.ndarray:
        return np.asarray(scaled.astype(float) * self.settings.target_std + self.settings.target_mean)

    def predictions(self, logits: np.ndarray) -> list[float]:
        return list(map(float, self._in_units(logits[:, 0])))

    def answer(self, item: Labelled, prediction: float) -> dict[str, Any]:
        return {"score": prediction}

    def compare(self, data: Dataset, predictions: list[float]) -> tuple[np.ndarray, np.ndarray]:
        return self._in_units(data.targets), np.array(predictions)

    def measure(self, truth: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.regression(truth, predicted)

    def agreement(self, predictions: list[float], reference: list[float]) -> float:
        """Return R², which unlike a correlation shows a shift."""
        error = np.square(np.subtract(predictions, reference)).mean()
        return float(1 - error / max(float(np.var(reference)), np.finfo(float).tiny))

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        return self.score(train, valid, [self._in_units(train.targets).mean()] * len(valid.items))

    def mistakes(self, data: Dataset, predictions: list[float]) -> Iterator[Mistake]:
        for item, score in zip(data.items, predictions, strict=True):
            shown = {"text": item.shown, "expected": item.number, "predicted": float(f"{score:.4g}")}
            yield abs(score - item.number), shown

    def distinct(self, valid: Dataset, predictions: list[float]) -> int:
        truth, predicted = self.compare(valid, predictions)
        return len(set(predictions)) if predicted.std() > 1e-3 * truth.std() else 1
