"""Phrase sentiment: a label for every phrase in a parse tree."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers import trees
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.trees import UNLABELLED, Tree
from maskwright.data.sampling.packing import IGNORE
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.tasks.base import Scores, Task, softmax
from maskwright.tasks.dataset import Dataset, Example
from maskwright.tasks.tag import tokenize_words

LABELS = {
    5: ["very negative", "negative", "neutral", "positive", "very positive"],
    3: ["negative", "neutral", "positive"],
    2: ["negative", "positive"],
}
# The class of each of the treebank's five labels.
_CLASSES = {5: [0, 1, 2, 3, 4], 3: [0, 0, 1, 2, 2], 2: [0, 0, IGNORE, 1, 1]}
# A tree's first phrase is its root.
_SCORED_PHRASES = {"phrase": slice(None), "root": slice(1)}


class Phrases(Task):
    head = "phrases"
    labelled_use = "trees"
    unlabelled_use = "trees"
    own_settings = ("classes",)

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return file.format == "trees"

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Tree]:
        return trees.read_trees(file)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Tree]:
        return cls.read(file, settings)

    @classmethod
    def labels_in(cls, items: list[Tree], settings: Settings) -> list[str]:
        if all(phrase.label == UNLABELLED for tree in items for phrase in tree.phrases):
            message = f"No phrase in {settings.text[0]} has a label from 0 to 4."
            raise InputError("bad-input", message, "Label the roots at least.")
        return LABELS[settings.classes]

    @classmethod
    def keys(cls, item: Tree) -> list[str]:
        return [" ".join(item.words)]

    @classmethod
    def stratum(cls, item: Tree) -> int:
        return item.phrases[0].label

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        """Judge each tree by its root."""
        for row, root in zip(data.rows, self.answers(data, logits), strict=True):
            expected = root["label"] if row["labels"][0] == IGNORE else self.labels[row["labels"][0]]
            error = root["score"] * (root["label"] != expected)
            yield error, {"text": root["text"], "expected": expected, "predicted": root["label"]}

    def encode(self, items: list[Tree]) -> Dataset:
        data = Dataset(items)
        for tree, words in zip(items, tokenize_words(self.vocabulary, [tree.words for tree in items]), strict=True):
            data.add([self._row(tree, words)])
            if sum(map(len, words)) > self.settings.seq_len - 2:
                data.truncated += 1
        return data

    def _row(self, tree: Tree, words: list[list[int]]) -> Example:
        """Encode one tree. A phrase that truncation cuts into loses its label, unless it is the root."""
        room = self.settings.seq_len - 2
        tokens = list(chain(*words))[:room]
        word_starts = np.cumsum([1, *map(len, words)])
        spans = []
        labels = []
        for phrase in [phrase for phrase in tree.phrases if word_starts[phrase.start] <= room][:room]:
            end = word_starts[phrase.end]
            # Parents are stored one higher, so that the zeros which pad a batch are nobody's children.
            spans.append((word_starts[phrase.start], min(end, room + 1), phrase.parent + 1))
            keeps_label = phrase.label != UNLABELLED and (phrase.parent < 0 or end <= room + 1)
            labels.append(_CLASSES[len(self.labels)][phrase.label] if keeps_label else IGNORE)
        word_of_token = np.repeat(np.arange(len(words)), list(map(len, words)))[:room]
        return {
            "ids": np.array([self.vocabulary.ids["cls"], *tokens, self.vocabulary.ids["sep"]]),
            "phrases": np.array(spans),
            "labels": np.array(labels),
            "words": np.pad(word_of_token, 1),
        }

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        return phrase_logits(model, model(rows), rows)

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        """Score phrases and roots. A model of five classes is also scored on three and on two."""
        own_classes = len(self.labels)
        probabilities = [softmax(scores[: len(row["labels"])]) for row, scores in zip(valid.rows, logits, strict=True)]
        accuracies = {}
        trivial = {}
        predicted = set()
        for classes in (5, 3, 2) if own_classes == 5 else (own_classes,):
            merged_class = np.array(_CLASSES[classes] if own_classes == 5 else range(classes))
            membership = merged_class[:, None] == np.arange(classes)
            for name, part in _SCORED_PHRASES.items():
                answers = (np.concatenate([each[part] for each in probabilities]) @ membership).argmax(-1)
                truth = _merged_labels(valid, part, merged_class)
                judged = truth != IGNORE
                key = f"{name}_accuracy" if classes == own_classes else f"{name}_accuracy_{classes}"
                commonest = _commonest(_merged_labels(train, part, merged_class))
                accuracies[key] = float((answers == truth).sum() / max(1, judged.sum()))
                trivial[key] = float((truth == commonest).sum() / max(1, judged.sum()))
                if classes == own_classes:
                    predicted.update(answers[judged].tolist())
        return Scores(accuracies, trivial, len(predicted))

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        results = []
        for tree, row, scores in zip(data.items, data.rows, logits, strict=True):
            phrases = []
            for phrase, chances in zip(tree.phrases, softmax(scores[: len(row["labels"])]), strict=False):
                text = " ".join(tree.words[phrase.start : phrase.end])
                phrases.append({"text": text, "label": self.labels[chances.argmax()], "score": float(chances.max())})
            results.append(phrases[0] | {"phrases": phrases})
        return results


def phrase_logits(model: Model, states: Tensor, rows: Tensors) -> Tensor:
    assert model.phrases
    start, end, parent = rows["phrases"].unbind(-1)
    logits: Tensor = model.phrases(states, torch.stack([start, end, parent - 1], -1))
    return logits


def _merged_labels(data: Dataset, part: slice, merged_class: np.ndarray) -> np.ndarray:
    labels = np.concatenate([row["labels"][part] for row in data.rows])
    return np.where(labels == IGNORE, IGNORE, merged_class[labels.clip(min=0)])


def _commonest(labels: np.ndarray) -> int:
    counts = Counter(labels[labels != IGNORE].tolist())
    return int(max(counts, key=lambda label: counts[label], default=0))


TASK = Phrases
