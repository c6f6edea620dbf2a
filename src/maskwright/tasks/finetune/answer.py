"""Extractive question answering: the answer's first and last token, in windows that slide over the passage."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers.squad import Question
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.tasks.finetune import metrics
from maskwright.tasks.finetune.base import Dataset, Example, Scores, text_tokenizer
from maskwright.training.task import Tensors

_LONGEST_ANSWER = 30
# The model's two outputs; and whether its training had questions without an answer.
_LABELS = {False: ["start", "end"], True: ["start or no answer", "end or no answer"]}


class Answer:
    head = "span"

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels, self.settings, self.tokenizer = labels, settings, text_tokenizer(vocabulary)

    @staticmethod
    def labels_in(items: list[Question]) -> list[str]:
        return _LABELS[any(not item.answers for item in items)]

    def encode(self, items: list[Question]) -> Dataset:
        data, longest_question = Dataset(items), min(64, self.settings.seq_len // 3)
        pairs = self.tokenizer.encode_batch([(item.question.strip(), item.context) for item in items])
        for number, (item, encoding) in enumerate(zip(items, pairs, strict=True)):
            sides = np.array([-1 if side is None else side for side in encoding.sequence_ids])
            dropped = np.flatnonzero(sides == 0)[longest_question:]
            data.truncated += bool(len(dropped))
            frame = np.setdiff1d(np.flatnonzero(sides != 1), dropped)
            data.rows += self._windows(number, item, encoding, frame, np.flatnonzero(sides == 1))
        return data

    def _windows(
        self, number: int, item: Question, encoding: Encoding, frame: np.ndarray, passage: np.ndarray
    ) -> Iterator[Example]:
        """`frame` is the question and the special tokens. A window without the whole answer points at position 0."""
        ids, segments, offsets = np.array(encoding.ids), np.array(encoding.type_ids), np.array(encoding.offsets)
        answer = passage[:0]
        if item.answers:
            answer = passage[
                (offsets[passage, 1] > item.start) & (offsets[passage, 0] < item.start + len(item.answers[0]))
            ]
        room = self.settings.seq_len - len(frame)
        stride = min(self.settings.stride, max(1, room // 2))
        for start in range(0, max(1, len(passage) - room + stride), stride):
            window = passage[start : start + room]
            kept = np.union1d(frame, window)
            inside = len(answer) and window[0] <= answer[0] and answer[-1] <= window[-1]
            yield {
                "ids": ids[kept],
                "segments": segments[kept],
                "labels": kept.searchsorted(answer[[0, -1]]) if inside else np.zeros(2, np.int64),
                "offsets": np.where(np.isin(kept, window)[:, None], offsets[kept], -1),
                "item": np.array([number]),
            }

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        return model.label_logits(model.encoder(rows)).masked_fill(rows["documents"][..., None] == 0, -1e4)

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return F.cross_entropy(logits, rows["labels"][:, :2], reduction="sum")

    def chance_loss(self, train: Dataset) -> float:
        return float(np.mean([math.log(len(row["ids"])) for row in train.rows]))

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth, predicted = (
            [item.answers for item in valid.items],
            [found["answer"] for found in self.answers(valid, logits)],
        )
        return Scores(
            metrics.answering(truth, predicted), metrics.answering(truth, [""] * len(truth)), len(set(predicted))
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        best, nothing = [(-math.inf, 0, 0)] * len(data.items), [math.inf] * len(data.items)
        for row, scores in zip(data.rows, logits, strict=True):
            number, offsets = int(row["item"][0]), row["offsets"]
            nothing[number] = min(nothing[number], float(scores[0].sum()))
            if len(inside := np.flatnonzero(offsets[:, 0] >= 0)):
                lengths = inside - inside[:, None]
                sums = np.where(
                    (lengths >= 0) & (lengths < _LONGEST_ANSWER), scores[inside, :1] + scores[inside, 1], -np.inf
                )
                first, last = inside[list(divmod(int(sums.argmax()), len(inside)))]
                best[number] = max(best[number], (float(sums.max()), int(offsets[first, 0]), int(offsets[last, 1])))
        results = []
        for item, (score, start, end), silence in zip(data.items, best, nothing, strict=True):
            text = "" if self.labels == _LABELS[True] and silence > score else item.context[start:end]
            start += len(text) - len(text.lstrip())
            results.append({"id": item.id, "answer": text.strip(), "start": start if text else None})
        return results
