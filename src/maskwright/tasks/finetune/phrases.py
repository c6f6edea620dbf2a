"""The sentiment of every phrase in a parse tree."""

from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers.trees import UNLABELLED, Tree
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.tasks.finetune.base import Dataset, Example, Scores, label_entropy, label_loss, softmax
from maskwright.tasks.finetune.tag import word_pieces
from maskwright.training.task import Tensors

LABELS = {
    5: ["very negative", "negative", "neutral", "positive", "very positive"],
    3: ["negative", "neutral", "positive"],
    2: ["negative", "positive"],
}
# The class of each of the treebank's five labels.
_CLASSES = {5: [0, 1, 2, 3, 4], 3: [0, 0, 1, 2, 2], 2: [0, 0, IGNORE, 1, 1]}


class Phrases:
    head = "phrases"

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels, self.vocabulary, self.room = labels, vocabulary, settings.seq_len - 2

    def encode(self, items: list[Tree]) -> Dataset:
        data = Dataset(items)
        for tree, pieces in zip(items, word_pieces(self.vocabulary, [tree.words for tree in items]), strict=True):
            data.rows.append(self._row(tree, pieces))
            data.truncated += sum(map(len, pieces)) > self.room
        return data

    def _row(self, tree: Tree, pieces: list[list[int]]) -> Example:
        """A phrase that truncation cuts into keeps its place but loses its label; only the root keeps both."""
        ids = [self.vocabulary.ids["cls"], *list(chain(*pieces))[: self.room], self.vocabulary.ids["sep"]]
        edges = np.cumsum([1, *map(len, pieces)])
        phrases = [phrase for phrase in tree.phrases if edges[phrase.start] <= self.room][: self.room]
        spans = [(edges[phrase.start], min(edges[phrase.end], self.room + 1), phrase.parent) for phrase in phrases]
        known = [p.label != UNLABELLED and (p.parent < 0 or edges[p.end] <= self.room + 1) for p in phrases]
        labels = [_CLASSES[len(self.labels)][p.label] if ok else IGNORE for p, ok in zip(phrases, known, strict=True)]
        words = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))[: self.room]
        # Parents are stored one higher, so that the zeros which pad a batch are nobody's children.
        return {
            "ids": np.array(ids),
            "phrases": np.add(spans, [0, 0, 1]),
            "labels": np.array(labels),
            "words": np.r_[0, words, 0],
        }

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        return phrase_logits(model, model.encoder(rows), rows)

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return label_loss(logits, rows)

    def chance_loss(self, train: Dataset) -> float:
        return label_entropy(train)

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        """A model of five classes is also scored on three and on two, by adding up its probabilities."""
        ours, trivial, predicted = {}, {}, set()
        for classes in (5, 3, 2) if len(self.labels) == 5 else (len(self.labels),):
            merged = np.array(_CLASSES[classes] if len(self.labels) == 5 else range(classes))
            suffix = "" if classes == len(self.labels) else f"_{classes}"
            for name, part in (("phrase", slice(None)), ("root", slice(1))):
                chances = softmax(
                    np.concatenate([s[: len(r["labels"])][part] for r, s in zip(valid.rows, logits, strict=True)])
                )
                answers = (chances @ (merged[:, None] == np.arange(classes))).argmax(-1)
                truth, seen = (
                    _merge(np.concatenate([row["labels"][part] for row in data.rows]), merged)
                    for data in (valid, train)
                )
                commonest = max(
                    Counter(seen[seen != IGNORE].tolist()).items(), key=lambda item: item[1], default=(0, 0)
                )[0]
                judged = max(1, (truth != IGNORE).sum())
                ours[f"{name}_accuracy{suffix}"] = float((answers == truth).sum() / judged)
                trivial[f"{name}_accuracy{suffix}"] = float((truth == commonest).sum() / judged)
                predicted |= set() if suffix else {*answers[truth != IGNORE].tolist()}
        return Scores(ours, trivial, len(predicted))

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        results = []
        for tree, row, scores in zip(data.items, data.rows, logits, strict=True):
            phrases = [
                {
                    "text": " ".join(tree.words[p.start : p.end]),
                    "label": self.labels[s.argmax()],
                    "score": float(s.max()),
                }
                for p, s in zip(tree.phrases, softmax(scores[: len(row["labels"])]), strict=False)
            ]
            results.append(phrases[0] | {"phrases": phrases})
        return results


def phrase_logits(model: Model, states: Tensor, rows: Tensors) -> Tensor:
    assert model.phrases
    start, end, parent = rows["phrases"].unbind(-1)
    logits: Tensor = model.phrases(states, torch.stack([start, end, parent - 1], -1))
    return logits


def _merge(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.where(labels == IGNORE, IGNORE, classes[labels.clip(min=0)])
