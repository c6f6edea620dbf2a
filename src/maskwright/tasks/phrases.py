"""Phrase sentiment: a label for every phrase in a parse tree. A prediction is their probabilities."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright.config.schema import Settings
from maskwright.data.readers import trees
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.trees import UNLABELLED, Tree
from maskwright.data.sampling.packing import IGNORE
from maskwright.errors import InputError
from maskwright.tasks.base import Metrics, Mistake, Task, as_texts, softmax
from maskwright.tasks.dataset import Dataset, Example
from maskwright.tasks.words import one_by_one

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
    own_options = ("top", "phrases")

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
    def texts(cls, item: Tree) -> list[str]:
        return [" ".join(item.words)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.for_text()

    def word_ids(self, items: list[Tree]) -> list[list[list[int]]]:
        return one_by_one(self.tokenizer, self.vocabulary.ids["unk"], [item.words for item in items])

    def item(self, value: Any) -> Tree:
        return trees.parse(as_texts(value, [1])[0], f"The tree {value[:60]!r}")

    @classmethod
    def labels_in(cls, items: list[Tree], settings: Settings) -> list[str]:
        if all(phrase.label == UNLABELLED for tree in items for phrase in tree.phrases):
            message = f"No phrase in {settings.text[0]} has a label from 0 to 4."
            raise InputError("bad-input", message, "Label the roots at least.")
        return LABELS[settings.classes]

    @classmethod
    def stratum(cls, item: Tree) -> int:
        return item.phrases[0].label

    def encode(self, items: list[Tree]) -> Dataset:
        data = Dataset(items)
        for tree, words in zip(items, self.word_ids(items), strict=True):
            data.add([self._row(tree, words)], is_truncated=sum(map(len, words)) > self.settings.seq_len - 2)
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

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [softmax(logits[: len(row["labels"])]) for row, logits in zip(data.rows, outputs, strict=True)]

    def answer(self, item: Tree, prediction: np.ndarray) -> dict[str, Any]:
        phrases = [
            {"text": " ".join(item.words[phrase.start : phrase.end]), **guess._asdict()}
            for phrase, guess in zip(item.phrases, self.guesses(prediction), strict=False)
        ]
        return phrases[0] | self.top(prediction[0]) | ({"phrases": phrases} if self.options.phrases else {})

    def _scorings(self) -> Iterator[tuple[str, slice, np.ndarray]]:
        """Yield each metric, its phrases, and what each class counts as. Five are also scored as three and as two."""
        own = len(self.labels)
        for classes in (5, 3, 2) if own == 5 else (own,):
            merged = np.array(_CLASSES[classes] if own == 5 else range(own))
            for name, part in _SCORED_PHRASES.items():
                yield f"{name}_accuracy" if classes == own else f"{name}_accuracy_{classes}", part, merged

    def compare(self, data: Dataset, predictions: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Count each tree's phrases that are right, and those that are judged, for each metric."""
        labels = [row["labels"] for row in data.rows]
        right = []
        judged = []
        for _, part, merged in self._scorings():
            membership = merged[:, None] == np.arange(merged.max() + 1)
            truths = [_merged(each[part], merged) for each in labels]
            answers = ((each[part] @ membership).argmax(-1) for each in predictions)
            right.append([np.sum(ours == truth) for ours, truth in zip(answers, truths, strict=True)])
            judged.append([np.sum(truth != IGNORE) for truth in truths])
        return np.transpose(right), np.transpose(judged)

    def measure(self, right: np.ndarray, judged: np.ndarray) -> Metrics:
        accuracies = right.sum(0) / np.maximum(1, judged.sum(0))
        return {name: accuracy for (name, *_), accuracy in zip(self._scorings(), accuracies.tolist(), strict=True)}

    def agreement(self, predictions: list[np.ndarray], reference: list[np.ndarray]) -> float:
        return float(np.mean(np.concatenate(predictions).argmax(1) == np.concatenate(reference).argmax(1)))

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        labels = [[row["labels"] for row in data.rows] for data in (train, valid)]
        scores = {}
        for name, part, merged in self._scorings():
            known, truth = (_merged(np.concatenate([each[part] for each in rows]), merged) for rows in labels)
            commonest = np.bincount(known[known != IGNORE], minlength=1).argmax()
            scores[name] = float(np.sum(truth == commonest) / max(1, np.sum(truth != IGNORE)))
        return scores

    def mistakes(self, data: Dataset, predictions: list[np.ndarray]) -> Iterator[Mistake]:
        """Judge each tree by its root."""
        for tree, row, prediction in zip(data.items, data.rows, predictions, strict=True):
            (root,) = self.guesses(prediction[:1])
            expected = root.label if row["labels"][0] == IGNORE else self.labels[row["labels"][0]]
            shown = {"text": " ".join(tree.words), "expected": expected, "predicted": root.label}
            yield root.score * (root.label != expected), shown

    def distinct(self, valid: Dataset, predictions: list[np.ndarray]) -> int:
        return len(set(valid.scored(predictions)[0].argmax(-1).tolist()))

    def confidences(self, data: Dataset, predictions: list[np.ndarray]) -> Iterator[tuple[float, bool]]:
        probabilities, labels = data.scored(predictions)
        return zip(probabilities.max(-1), probabilities.argmax(-1) == labels, strict=True)


def _merged(labels: np.ndarray, merged: np.ndarray) -> np.ndarray:
    return np.where(labels == IGNORE, IGNORE, merged[labels.clip(min=0)])
