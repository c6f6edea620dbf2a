"""Multi-label classification: any number of labels for each text, or pair of texts."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers import label_lists, tables
from maskwright.data.readers import labels as label_kinds
from maskwright.data.readers.columns import as_listed, find_columns, flag_columns
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.data.sampling.packing import IGNORE
from maskwright.errors import InputError
from maskwright.runtime.context import Tensors
from maskwright.tasks import calibration, metrics
from maskwright.tasks.base import Scores
from maskwright.tasks.classify import Classify, given_columns, require_table
from maskwright.tasks.dataset import Dataset


class Multilabel(Classify):
    own_settings = (*Classify.own_settings, "label_separator")
    hf_config: ClassVar[Mapping[str, Any]] = {"problem_type": "multi_label_classification"}

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Leave the table to `Classify`, which reads its labels anyway."""
        return False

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

    def label_counts(self, items: list[Labelled]) -> Counter[str]:
        return Counter(label for item in items for label in {*item.labels})

    def describe(self, items: list[Labelled]) -> str | None:
        counts = self.label_counts(items)
        commonest = ", ".join(f"{label!r} {count:,}" for label, count in counts.most_common(10))
        return f"{len(counts)} labels, {counts.total() / len(items):.1f} a row. The commonest: {commonest}"

    def target(self, item: Labelled) -> np.ndarray:
        flags = np.zeros((1, len(self.labels)), np.int8)
        flags[0, [self.label_id(label, item.place) for label in item.labels]] = 1
        return flags

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        flags = rows["labels"][:, :1].float()
        return F.binary_cross_entropy_with_logits(logits, flags, weight=(flags != IGNORE).float(), reduction="sum")

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return calibration.inverse_temperature(_as_two_classes(logits), labels.ravel())

    def confidences(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Judge the labels that are given. The many that are plainly absent would flatter any model."""
        return super().confidences(_as_two_classes(logits[logits > 0]), labels[logits > 0])

    def confusions(self, data: Dataset, logits: list[np.ndarray]) -> list[tuple[str, str]]:
        """Pair the labels of the rows where one was given in place of another."""
        pairs = []
        for item, given in zip(data.items, self._given(logits), strict=True):
            missed, wrong = {*item.labels} - {*given}, {*given} - {*item.labels}
            pairs += [(label, label) for label in item.labels if label not in missed]
            if len(missed) == len(wrong) == 1:
                pairs.append((missed.pop(), wrong.pop()))
        return pairs

    def chance_loss(self, train: Dataset) -> float:
        shares = torch.from_numpy(train.targets.mean(0))
        return float(F.binary_cross_entropy(shares, shares))

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = valid.targets > 0
        predicted = np.concatenate(logits) > 0
        constant = np.broadcast_to(_best_constant_answer(train.targets), truth.shape)
        return Scores(
            metrics=metrics.several_labels(truth, predicted),
            trivial=metrics.several_labels(truth, constant),
            distinct_predictions=len(np.unique(predicted, axis=0)),
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        answers = []
        for row in torch.from_numpy(np.concatenate(logits)).sigmoid().tolist():
            scores = dict(zip(self.labels, row, strict=True))
            answers.append({"labels": [label for label, score in scores.items() if score > 0.5], "scores": scores})
        return answers

    def per_class(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, dict[str, float]]:
        expected = [(str(label), row) for row, item in enumerate(data.items) for label in item.labels]
        given = [(label, row) for row, labels in enumerate(self._given(logits)) for label in labels]
        return metrics.per_class(expected, given)

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        joined = torch.from_numpy(np.concatenate(logits))
        truth = torch.from_numpy(data.targets)
        errors = ((joined.sigmoid() - truth).abs() * ((joined > 0) != truth)).sum(1).tolist()
        for item, given, error in zip(data.items, self._given(logits), errors, strict=True):
            yield error, {"text": item.shown, "expected": list(item.labels), "predicted": given}

    def _given(self, logits: list[np.ndarray]) -> list[list[str]]:
        return [[self.labels[index] for index in np.flatnonzero(row > 0)] for row in logits]


def _as_two_classes(logits: np.ndarray) -> np.ndarray:
    return np.stack([np.zeros(logits.size, logits.dtype), logits.ravel()], 1)


def _best_constant_answer(targets: np.ndarray) -> np.ndarray:
    """Return, as booleans, so many of the commonest labels as give the highest F1."""
    counts = targets.sum(0)
    descending = np.sort(counts)[::-1]
    f1 = descending.cumsum() / (counts.sum() + len(targets) * np.arange(1, len(counts) + 1))
    return np.asarray(counts >= descending[f1.argmax()])


TASK = Multilabel
