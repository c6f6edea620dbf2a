"""One label or one number for each text, or pair of texts."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers.tables import Labelled
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.tasks.finetune import metrics
from maskwright.tasks.finetune.base import Dataset, Scores, label_entropy, label_loss, softmax, text_tokenizer
from maskwright.training.task import Tensors


def label_index(label: str | None, labels: list[str], place: str) -> int:
    if label is not None and label not in labels:
        message = f"{place} has the label {label!r}, which the training file never has ({', '.join(labels[:20])})."
        raise InputError("unknown-label", message, "Correct it, or add training examples of it.")
    return IGNORE if label is None else labels.index(label)


class Classify:
    head = "sequence"

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels, self.tokenizer = labels, text_tokenizer(vocabulary)
        self.tokenizer.enable_truncation(settings.seq_len)

    @staticmethod
    def labels_in(items: list[Labelled]) -> list[str]:
        """Numbers in their own order, so that the label 10 gets the id 10."""
        return sorted({str(item.label) for item in items}, key=lambda label: (len(label) * label.isdigit(), label))

    def encode(self, items: list[Labelled]) -> Dataset:
        data = Dataset(items)
        texts = [item.text if item.pair is None else (item.text, item.pair) for item in items]
        for item, encoding in zip(items, self.tokenizer.encode_batch(texts), strict=True):
            data.rows.append(
                {"ids": np.array(encoding.ids), "segments": np.array(encoding.type_ids), "labels": self._target(item)}
            )
            data.truncated += bool(encoding.overflowing)
        return data

    def _target(self, item: Labelled) -> np.ndarray:
        return np.array([label_index(item.label, self.labels, item.place)])

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        if model.shape.mean_pooling:
            real = rows["documents"][..., None]
            return model.label_logits((model.encoder(rows) * real).sum(1, keepdim=True) / real.sum(1, keepdim=True))
        return model.label_logits(model.encoder(rows, torch.zeros_like(rows["ids"][:, :1])))

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return label_loss(logits, rows)

    def chance_loss(self, train: Dataset) -> float:
        return label_entropy(train)

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth, predicted = _targets(valid), np.concatenate(logits).argmax(-1)
        commonest = np.full_like(truth, Counter(_targets(train).tolist()).most_common(1)[0][0])
        ours, trivial = (metrics.classification(truth, answers, len(self.labels)) for answers in (predicted, commonest))
        return Scores(ours, trivial, len(set(predicted.tolist())))

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        return [
            {"label": self.labels[row.argmax()], "score": float(row.max())} for row in softmax(np.concatenate(logits))
        ]


class Regress(Classify):
    @staticmethod
    def labels_in(items: list[Labelled]) -> list[str]:
        return ["score"]

    def _target(self, item: Labelled) -> np.ndarray:
        if item.label is not None and item.number is None:
            message = f"{item.place} has the label {item.label!r}, which is not a number."
            raise InputError("bad-record", message, "Correct it, or pass --task classify.")
        return np.array([IGNORE if item.number is None else _not_ignored(item.number)], np.float32)

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return (logits[:, 0, 0] - rows["labels"][:, 0]).square().sum()

    def chance_loss(self, train: Dataset) -> float:
        return float(_targets(train).var())

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth, predicted = _targets(valid), np.concatenate(logits)[:, 0]
        trivial = metrics.regression(truth, np.full_like(truth, _targets(train).mean()))
        varies = predicted.std() > 1e-3 * truth.std()
        return Scores(metrics.regression(truth, predicted), trivial, len(set(predicted.tolist())) if varies else 1)

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        return [{"score": float(row[0, 0])} for row in logits]


def _not_ignored(number: float) -> float:
    """A true label of -100 must not read as the mark of no label."""
    return number + 1e-4 if number == IGNORE else number


def _targets(data: Dataset) -> np.ndarray:
    return np.concatenate([row["labels"] for row in data.rows])
