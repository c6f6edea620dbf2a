"""Multi-label classification: any number of labels for each text, or pair of texts. A prediction is their logits."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.readers import label_lists, tables
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers.columns import as_listed, find_columns, flag_columns
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError
from maskwright.tasks import metrics
from maskwright.tasks.base import Marks, Metrics, Mistake
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.table import TableTask, given_columns, require_table


class Multilabel(TableTask):
    own_options = ("top",)
    hf_config: ClassVar[Mapping[str, Any]] = {"problem_type": "multi_label_classification"}

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        require_table(file)
        sample = tables.spread_sample(file)
        given = given_columns(settings)
        if flags := flag_columns(sample, given):
            others = [{name: cell for name, cell in row.items() if name not in flags} for row in sample]
            columns = find_columns(others, given._replace(label_column=None), file.path, labelled=False)
            return columns._replace(label_column=as_listed(flags))._asdict()
        columns = find_columns(sample, given, file.path)
        separator = settings.label_separator or label_lists.separator(file, str(columns.label_column))
        return {**columns._asdict(), "label_separator": separator}

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Labelled]:
        require_table(file)
        return label_lists.examples(file, given_columns(settings), settings.label_separator)

    @classmethod
    def tidied(
        cls, items: list[Labelled], known: Collection[str], file: InputFile, settings: Settings
    ) -> list[Labelled]:
        flags = label_lists.columns_of_flags(file, given_columns(settings))
        if 0 < len(flags) < len(known):
            message = f"{file.path} has columns for {len(flags)} labels, and the model has {len(known)}."
            raise InputError("label-column", message, f"Give each its column: {', '.join(list(known)[:20])}.")
        items = items if flags else label_lists.with_places_as_labels(items, known)
        return super().tidied(items, known, file, settings)

    @classmethod
    def labels_in(cls, items: list[Labelled], settings: Settings) -> list[str]:
        labels = label_kinds.in_order({label for item in items for label in item.labels})
        if not 1 < len(labels) <= max(20, len(items)):
            message = (
                f"{settings.text[0]}: {settings.label_column!r} has {len(labels):,} labels in {len(items):,} rows."
            )
            raise InputError("label-column", message, "Name the right column with --label-column.")
        return labels

    @classmethod
    def stratum(cls, item: Labelled) -> tuple[str, ...]:
        return tuple(sorted(item.labels))

    def expected(self, item: Labelled) -> Marks:
        return {(label, None) for label in item.labels}

    def describe(self, counts: Mapping[str, int], items: int) -> str:
        commonest = ", ".join(f"{label!r} {count:,}" for label, count in Counter(counts).most_common(10))
        return f"{len(counts)} labels, {sum(counts.values()) / items:.1f} a row. The commonest: {commonest}"

    def target(self, item: Labelled) -> np.ndarray:
        flags = np.zeros((1, len(self.labels)), np.int8)
        flags[0, [self.label_id(label, item.place) for label in item.labels]] = 1
        return flags

    def predictions(self, logits: np.ndarray) -> list[np.ndarray]:
        return list(logits)

    def answer(self, item: Labelled, prediction: np.ndarray) -> dict[str, Any]:
        probabilities = _sigmoid(prediction)
        scores = dict(zip(self.labels, probabilities.tolist(), strict=True))
        return {"labels": self._labels_of(prediction), "scores": scores, **self.top(probabilities)}

    def _labels_of(self, prediction: np.ndarray) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(prediction > 0)]

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        as_two_classes = np.stack([np.zeros(logits.size, logits.dtype), logits.ravel()], 1)
        return metrics.inverse_temperature(as_two_classes, labels.ravel())

    def compare(self, data: Dataset, predictions: list[np.ndarray]) -> tuple[Any, Any]:
        from scipy import sparse  # serving does without it

        return sparse.csr_array(data.targets > 0), sparse.csr_array([logits > 0 for logits in predictions])

    def measure(self, truth: Any, predicted: Any) -> Metrics:
        return metrics.several_labels(truth, predicted)

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        """Give so many of the commonest labels as have the highest F1."""
        counts = train.targets.sum(0)
        descending = np.sort(counts)[::-1]
        f1 = descending.cumsum() / (counts.sum() + len(train.row_counts) * np.arange(1, len(counts) + 1))
        return self.score(train, valid, [counts >= descending[f1.argmax()]] * len(valid.items))

    def mistakes(self, data: Dataset, predictions: list[np.ndarray]) -> Iterator[Mistake]:
        for item, truth, logits in zip(data.items, data.targets, predictions, strict=True):
            wrong = (logits > 0) != truth
            shown = {"text": item.shown, "expected": list(item.labels), "predicted": self._labels_of(logits)}
            yield float(_sigmoid(np.abs(logits[wrong])).sum()), shown

    def given(self, prediction: np.ndarray) -> Marks:
        return {(label, None) for label in self._labels_of(prediction)}

    def confusions(self, expected: Marks, given: Marks) -> Iterator[tuple[str, str]]:
        """Pair the labels of a row where one was given in place of another."""
        yield from ((label, label) for label, _ in sorted(expected & given))
        missed, wrong = expected - given, given - expected
        if len(missed) == len(wrong) == 1:
            yield missed.pop()[0], wrong.pop()[0]

    def confidences(self, data: Dataset, predictions: list[np.ndarray]) -> Iterator[tuple[float, bool]]:
        """Judge the labels that are given. The many that are plainly absent would flatter any model."""
        for truth, logits in zip(data.targets, predictions, strict=True):
            yield from zip(_sigmoid(logits[logits > 0]), truth[logits > 0] > 0, strict=True)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
