"""Extractive question answering: the answer's first and last token, in windows that slide over the passage."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers import squad
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.squad import Question
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.tasks import metrics
from maskwright.tasks.base import Scores, Task, own_tokenizer
from maskwright.tasks.dataset import Dataset, Example

# In tokens; both as in BERT's run_squad.py.
_LONGEST_ANSWER = 30
_LONGEST_QUESTION = 64
# The model's two outputs. Their names also store whether its training had questions without an answer. A model
# from elsewhere does not say, and so may abstain.
_LABELS = ["start", "end"]
_LABELS_WITH_NO_ANSWER = ["start or no answer", "end or no answer"]


class _Span(NamedTuple):
    score: float
    # In characters of the passage.
    start: int = 0
    end: int = 0


class Answer(Task):
    head = "span"
    seq_len_range = (384, 384)
    gives_probabilities = False
    own_settings = ("stride",)

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return squad.recognises(file)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Question]:
        return squad.read(file, labelled=True)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Question]:
        return squad.read(file, labelled=False)

    @classmethod
    def labels_in(cls, items: list[Question], settings: Settings) -> list[str]:
        return _LABELS if all(item.answers for item in items) else _LABELS_WITH_NO_ANSWER

    @classmethod
    def keys(cls, item: Question) -> list[str]:
        return [item.context]

    @classmethod
    def stratum(cls, item: Question) -> bool:
        return bool(item.answers)

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        for item, found in zip(data.items, self.answers(data, logits), strict=True):
            error = 1 - metrics.answering([item.answers], [found["answer"]])["f1"]
            yield error, {"text": item.question, "expected": item.answers, "predicted": found["answer"]}

    def encode(self, items: list[Question]) -> Dataset:
        data = Dataset(items)
        longest_question = min(_LONGEST_QUESTION, self.settings.seq_len // 3)
        pairs = [(item.question.strip(), item.context) for item in items]
        for item, encoding in zip(items, own_tokenizer(self.vocabulary).encode_batch(pairs), strict=True):
            sides = np.array([-1 if side is None else side for side in encoding.sequence_ids])
            dropped = np.flatnonzero(sides == 0)[longest_question:]
            if len(dropped):
                data.truncated += 1
            frame = np.setdiff1d(np.flatnonzero(sides != 1), dropped)
            data.add(self._windows(item, encoding, frame, np.flatnonzero(sides == 1)))
        return data

    def _windows(self, item: Question, encoding: Encoding, frame: np.ndarray, passage: np.ndarray) -> Iterator[Example]:
        """Encode one question as rows. One that lacks the whole answer points at position 0.

        `passage` holds the positions of the passage's tokens; `frame`, those of the question and the special tokens.
        """
        ids = np.array(encoding.ids)
        segments = np.array(encoding.type_ids)
        offsets = np.array(encoding.offsets)
        answer = passage[:0]
        if item.answers:
            answer_end = item.start + len(item.answers[0])
            answer = passage[(offsets[passage, 1] > item.start) & (offsets[passage, 0] < answer_end)]
        room = self.settings.seq_len - len(frame)
        stride = min(self.settings.stride, max(1, room // 2))
        for start in range(0, max(1, len(passage) - room + stride), stride):
            window = passage[start : start + room]
            kept = np.union1d(frame, window)
            has_answer = len(answer) and window[0] <= answer[0] and answer[-1] <= window[-1]
            yield {
                "ids": ids[kept],
                "segments": segments[kept],
                "labels": kept.searchsorted(answer[[0, -1]]) if has_answer else np.zeros(2, np.int64),
                "offsets": np.where(np.isin(kept, window)[:, None], offsets[kept], -1),
                "window_start": np.array([start]),
            }

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        """Return each token's scores as the answer's start and end, [rows, tokens, 2]."""
        return model.label_logits(model(rows)).masked_fill(rows["documents"][..., None] == 0, -1e4)

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return F.cross_entropy(logits, rows["labels"][:, :2], reduction="sum")

    def chance_loss(self, train: Dataset) -> float:
        return float(np.mean([math.log(len(row["ids"])) for row in train.rows]))

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = [item.answers for item in valid.items]
        predicted = [found["answer"] for found in self.answers(valid, logits)]
        return Scores(
            metrics=metrics.answering(truth, predicted),
            trivial=metrics.answering(truth, [""] * len(truth)),
            distinct_predictions=len(set(predicted)),
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        best_spans = [_Span(-math.inf)] * len(data.items)
        no_answer_scores = [math.inf] * len(data.items)
        number = -1
        for row, scores in zip(data.rows, logits, strict=True):
            if row["window_start"][0] == 0:
                number += 1
            best_spans[number] = max(best_spans[number], _best_span(scores, row["offsets"]))
            no_answer_scores[number] = min(no_answer_scores[number], float(scores[0].sum()))
        results = []
        for item, span, no_answer_score in zip(data.items, best_spans, no_answer_scores, strict=True):
            abstains = self.labels != _LABELS and no_answer_score > span.score
            text = "" if abstains else item.context[span.start : span.end]
            leading_spaces = len(text) - len(text.lstrip())
            start = span.start + leading_spaces if text else None
            results.append({"id": item.id, "answer": text.strip(), "start": start})
        return results


def _best_span(scores: np.ndarray, offsets: np.ndarray) -> _Span:
    """Return the span of one window's passage whose start and end score highest together."""
    passage = np.flatnonzero(offsets[:, 0] >= 0)
    if not len(passage):
        return _Span(-math.inf)
    lengths = passage - passage[:, None]
    sums = scores[passage, :1] + scores[passage, 1]
    sums[(lengths < 0) | (lengths >= _LONGEST_ANSWER)] = -np.inf
    first, last = divmod(int(sums.argmax()), len(passage))
    return _Span(float(sums.max()), int(offsets[passage[first], 0]), int(offsets[passage[last], 1]))


TASK = Answer
