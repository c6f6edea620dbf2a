"""Extractive question answering: the answer's first and last token, in windows that slide over the passage."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from maskwright.config.schema import Settings
from maskwright.data.readers import squad
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.squad import Question
from maskwright.tasks import metrics
from maskwright.tasks.base import Metrics, Mistake, Task, as_texts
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


class Found(NamedTuple):
    """Empty, and without a place, where the passage has no answer."""

    answer: str = ""
    start: int | None = None


class Answer(Task):
    head = "span"
    seq_len_range = (384, 384)
    gives_probabilities = False

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return squad.recognises(file)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Question]:
        return squad.read(file, labelled=True)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Question]:
        return squad.read(file, labelled=False)

    def item(self, value: Any) -> Question:
        """Take a question and its passage."""
        question, context = as_texts(value, [2])
        return Question("", question, context, [], 0)

    @classmethod
    def labels_in(cls, items: list[Question], settings: Settings) -> list[str]:
        return _LABELS if all(item.answers for item in items) else _LABELS_WITH_NO_ANSWER

    @classmethod
    def texts(cls, item: Question) -> list[str]:
        return [item.context]

    @classmethod
    def stratum(cls, item: Question) -> bool:
        return bool(item.answers)

    def encode(self, items: list[Question]) -> Dataset:
        data = Dataset(items)
        longest_question = min(_LONGEST_QUESTION, self.settings.seq_len // 3)
        pairs = [(item.question.strip(), item.context) for item in items]
        for item, encoding in zip(items, self.vocabulary.tokenizer.encode_batch(pairs), strict=True):
            sides = np.array([-1 if side is None else side for side in encoding.sequence_ids])
            dropped = np.flatnonzero(sides == 0)[longest_question:]
            frame = np.setdiff1d(np.flatnonzero(sides != 1), dropped)
            data.add(self._windows(item, encoding, frame, np.flatnonzero(sides == 1)), is_truncated=len(dropped) > 0)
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
            }

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[Found]:
        found = []
        for item, windows in zip(data.items, data.by_item(zip(data.rows, outputs, strict=True)), strict=True):
            span = max(_best_span(scores, row["offsets"]) for row, scores in windows)
            abstains = self.labels != _LABELS and min(float(scores[0].sum()) for _, scores in windows) > span.score
            text = "" if abstains else item.context[span.start : span.end]
            found.append(Found(text.strip(), span.end - len(text.lstrip()) if text else None))
        return found

    def answer(self, item: Question, prediction: Found) -> dict[str, Any]:
        return {"id": item.id or None, **prediction._asdict()}

    def compare(self, data: Dataset, predictions: list[Found]) -> list[np.ndarray]:
        pairs = zip(data.items, predictions, strict=True)
        return list(np.array([metrics.answering(item.answers, found.answer) for item, found in pairs]).T)

    def measure(self, overlap: np.ndarray, is_exact: np.ndarray) -> Metrics:
        return {"f1": float(overlap.mean()), "exact_match": float(is_exact.mean())}

    def agreement(self, predictions: list[Found], reference: list[Found]) -> float:
        return float(np.mean([ours == theirs for ours, theirs in zip(predictions, reference, strict=True)]))

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        return self.score(train, valid, [Found()] * len(valid.items))

    def mistakes(self, data: Dataset, predictions: list[Found]) -> Iterator[Mistake]:
        for item, found, overlap in zip(data.items, predictions, self.compare(data, predictions)[0], strict=True):
            yield 1 - overlap, {"text": item.question, "expected": item.answers, "predicted": found.answer}

    def distinct(self, valid: Dataset, predictions: list[Found]) -> int:
        return len({found.answer for found in predictions})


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
