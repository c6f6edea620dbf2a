"""A tag for each word, predicted at its first piece."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers.conll import Tagged
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.tasks.finetune import metrics
from maskwright.tasks.finetune.base import Dataset, Example, Scores, label_entropy, label_loss
from maskwright.tasks.finetune.classify import label_index
from maskwright.training.task import Tensors


def word_pieces(vocabulary: Vocabulary, sentences: list[list[str]]) -> list[list[list[int]]]:
    """Each word's ids as in running text, where all but the first follow a space. No word is left without one."""
    spaced = [[f" {word}" if index else word for index, word in enumerate(words)] for words in sentences]
    distinct = list(set(chain.from_iterable(spaced)))
    encodings = vocabulary.for_text().encode_batch(distinct, add_special_tokens=False)
    ids = {word: encoding.ids or [vocabulary.ids["unk"]] for word, encoding in zip(distinct, encodings, strict=True)}
    return [[ids[word] for word in words] for words in spaced]


class Tag:
    head = "token"

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels, self.vocabulary, self.room = labels, vocabulary, settings.seq_len - 2

    @staticmethod
    def labels_in(items: list[Tagged]) -> list[str]:
        return sorted({tag for item in items for tag in item.tags}, key=lambda tag: (tag != "O", tag[2:], tag))

    def encode(self, items: list[Tagged]) -> Dataset:
        """A sentence that is too long goes on in another row, so every word gets a tag."""
        data = Dataset(items)
        for item, pieces in zip(items, word_pieces(self.vocabulary, [item.words for item in items]), strict=True):
            labels = [
                label_index(tag, self.labels, f"{item.path}, line {item.line + at}") for at, tag in enumerate(item.tags)
            ]
            data.rows += self._rows(pieces, labels or [IGNORE] * len(pieces))
        return data

    def _rows(self, pieces: list[list[int]], labels: list[int]) -> Iterator[Example]:
        start = 0
        while start < len(pieces):
            end = start + max(
                1, int(np.searchsorted(np.cumsum([len(ids) for ids in pieces[start:]]), self.room, "right"))
            )
            words = [ids[: self.room] for ids in pieces[start:end]]
            ids = np.array([self.vocabulary.ids["cls"], *chain(*words), self.vocabulary.ids["sep"]])
            firsts = np.cumsum([1, *map(len, words[:-1])])
            targets = np.full(len(ids), IGNORE)
            targets[firsts] = labels[start:end]
            yield {"ids": ids, "labels": targets, "firsts": firsts}
            start = end

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        return model.label_logits(model.encoder(rows))

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        return label_loss(logits, rows)

    def chance_loss(self, train: Dataset) -> float:
        return label_entropy(train)

    def _tags(self, data: Dataset, logits: list[np.ndarray]) -> list[list[str]]:
        best = chain.from_iterable(
            scores[row["firsts"]].argmax(-1) for row, scores in zip(data.rows, logits, strict=True)
        )
        return [[self.labels[next(best)] for _ in item.words] for item in data.items]

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        """The trivial tagger gives each word the tag that it had most often in training."""
        seen = Counter(pair for item in train.items for pair in zip(item.words, item.tags, strict=True))
        usual = {word: tag for (word, tag), _ in reversed(seen.most_common())}
        default = Counter(tag for item in train.items for tag in item.tags).most_common(1)[0][0]
        truth, predicted = [item.tags for item in valid.items], self._tags(valid, logits)
        trivial = [[usual.get(word, default) for word in item.words] for item in valid.items]
        return Scores(metrics.tagging(truth, predicted), metrics.tagging(truth, trivial), len(set(chain(*predicted))))

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        return [
            {
                "tokens": item.words,
                "tags": tags,
                "entities": [
                    {"label": kind, "text": " ".join(item.words[start:end])}
                    for start, end, kind in metrics.entities(tags)
                ],
            }
            for item, tags in zip(data.items, self._tags(data, logits), strict=True)
        ]
