"""Sequence classification: one label for each text, or pair of texts."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers import tables
from maskwright.data.readers.open import head_text, record_lines
from maskwright.data.readers.tables import Columns, Labelled
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.tasks.finetune import metrics
from maskwright.tasks.finetune.base import (
    Dataset,
    Scores,
    SupervisedTask,
    label_index,
    may_be_plain_text,
    own_tokenizer,
    require_examples,
    softmax,
)


class Classify(SupervisedTask):
    head = "sequence"
    pipeline = "text-classification"

    @classmethod
    def recognises(cls, path: Path, settings: Settings) -> bool:
        """Take any file that no other task has recognised for a table."""
        return True

    @classmethod
    def infer_settings(cls, path: Path, settings: Settings) -> dict[str, Any]:
        """Find the columns. Unless a task was named, labels with fractions make it a regression."""
        table = require_examples(tables.load(path, settings.encoding), path)
        columns = tables.find_columns(table, _columns(settings), path)
        if not settings.task and tables.looks_continuous(tables.examples(table, columns, path)):
            return {"task": "regress", **columns._asdict()}
        return columns._asdict()

    @classmethod
    def read(cls, path: Path, settings: Settings) -> list[Labelled]:
        table = require_examples(tables.load(path, settings.encoding), path)
        return tables.examples(table, _columns(settings), path)

    @classmethod
    def read_unlabelled(cls, path: Path, settings: Settings, columns_named: bool) -> list[Labelled]:
        if may_be_plain_text(path) and not settings.pair_column:
            first_line = head_text(path, settings.encoding).partition("\n")[0]
            if "\t" not in first_line:
                lines = map(str.strip, record_lines(path, settings.encoding))
                return [Labelled(line, None, None, "") for line in lines if line]
        table = require_examples(tables.load(path, settings.encoding), path)
        columns = _columns(settings)._replace(label_column=None)
        if not columns_named:
            columns = tables.input_columns(table, columns, path)
        return tables.examples(table, columns, path)

    @classmethod
    def labels_in(cls, items: list[Labelled], settings: Settings) -> list[str]:
        # Numbers sort in their own order, so that the label 10 gets the id 10.
        distinct = {str(item.label) for item in items}
        labels = sorted(distinct, key=lambda label: (len(label) if label.isdigit() else 0, label))
        if not 1 < len(labels) <= max(20, len(items) / 2):
            raise InputError(
                "label-column",
                f"{settings.text[0]}: {settings.label_column!r} has {len(labels):,} labels in {len(items):,} rows.",
                "Name the right column with --label-column, or pass --task regress.",
            )
        return labels

    def describe(self, items: list[Labelled]) -> str | None:
        counts = Counter(item.label for item in items).most_common()
        shown = counts if len(counts) <= 10 else counts[:5] + counts[-5:]
        listed = ", ".join(f"{label!r} {count:,}" for label, count in shown)
        return f"{len(counts)} labels, with their counts: {listed}"

    def encode(self, items: list[Labelled]) -> Dataset:
        tokenizer = own_tokenizer(self.vocabulary)
        tokenizer.enable_truncation(self.settings.seq_len)
        texts = [item.text if item.pair is None else (item.text, item.pair) for item in items]
        data = Dataset(items)
        for item, encoding in zip(items, tokenizer.encode_batch(texts), strict=True):
            data.rows.append(
                {"ids": np.array(encoding.ids), "segments": np.array(encoding.type_ids), "labels": self.target(item)}
            )
            if encoding.overflowing:
                data.truncated += 1
        return data

    def target(self, item: Labelled) -> np.ndarray:
        return np.array([label_index(item.label, self.labels, item.place)])

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        if model.config.mean_pooling:
            is_token = rows["documents"][..., None]
            pooled = (model(rows) * is_token).sum(1, keepdim=True) / is_token.sum(1, keepdim=True)
        else:
            pooled = model(rows, torch.zeros_like(rows["ids"][:, :1]))
        return model.label_logits(pooled)

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = valid.targets
        predicted = np.concatenate(logits).argmax(-1)
        commonest, _ = Counter(train.targets.tolist()).most_common(1)[0]
        return Scores(
            metrics=metrics.classification(truth, predicted, len(self.labels)),
            trivial=metrics.classification(truth, np.full_like(truth, commonest), len(self.labels)),
            distinct_predictions=len(set(predicted.tolist())),
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        probabilities = softmax(np.concatenate(logits))
        return [{"label": self.labels[row.argmax()], "score": float(row.max())} for row in probabilities]


def _columns(settings: Settings) -> Columns:
    return Columns(settings.text_column, settings.pair_column, settings.label_column)


TASK = Classify
