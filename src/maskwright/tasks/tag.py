"""Token classification: a tag for each word, predicted at its first token."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.readers import conll
from maskwright.data.readers.conll import Tagged
from maskwright.data.readers.input_file import TABLES, InputFile
from maskwright.data.readers.plain import numbered_lines
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.tasks import metrics, tfidf
from maskwright.tasks.base import Scores, Task
from maskwright.tasks.dataset import Dataset, Example


def tokenize_words(vocabulary: Vocabulary, sentences: list[list[str]]) -> list[list[list[int]]]:
    """Return each word's ids as in running text, where all but the first follow a space. Each gets at least one."""
    spaced = [[f" {word}" if index else word for index, word in enumerate(words)] for words in sentences]
    distinct = list(set(chain.from_iterable(spaced)))
    encodings = vocabulary.for_text().encode_batch(distinct, add_special_tokens=False)
    ids = {word: encoding.ids or [vocabulary.ids["unk"]] for word, encoding in zip(distinct, encodings, strict=True)}
    return [[ids[word] for word in words] for words in spaced]


class Tag(Task):
    head = "token"
    has_linear_head = True
    pipeline = "token-classification"
    labelled_use = "conll"
    unlabelled_use = "conll inputs"
    own_settings = ("text_column", "label_column")
    scores_items = True

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return file.format == "conll" or (file.format in TABLES and len(conll.list_columns(file)) > 1)

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        return conll.find_columns(file, settings.text_column, settings.label_column)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Tagged]:
        return conll.read(file, settings.text_column, settings.label_column, labelled=True)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Tagged]:
        if file.format == "text" and not columns_named:
            return (Tagged(text.split(), [], "", line) for line, text in numbered_lines(file))
        named = settings.text_column if columns_named or settings.text_column in file.columns else None
        found = conll.find_columns(file, named, None, labelled=False)
        return conll.read(file, found.get("text_column"), None, labelled=False)

    @classmethod
    def labels_in(cls, items: list[Tagged], settings: Settings) -> list[str]:
        """Return `O` first, and then the tags by their entity type."""
        return sorted({tag for item in items for tag in item.tags}, key=lambda tag: (tag != "O", tag[2:], tag))

    @classmethod
    def keys(cls, item: Tagged) -> list[str]:
        return [" ".join(item.words)]

    @classmethod
    def stratum(cls, item: Tagged) -> tuple[str, ...]:
        return tuple(sorted({kind for _, _, kind in metrics.entities(item.tags)}))

    def label_counts(self, items: list[Tagged]) -> Counter[str]:
        return Counter(kind for item in items for _, _, kind in metrics.entities(item.tags))

    def describe(self, items: list[Tagged]) -> str | None:
        note = f"{len(self.labels)} tags: {', '.join(self.labels[:20])}"
        if all(label.isdigit() for label in self.labels):
            note += ". They are numbers, so each word is scored alone; write them like O and B-PER to score entities."
        return note

    def encode(self, items: list[Tagged]) -> Dataset:
        data = Dataset(items)
        for item, words in zip(items, tokenize_words(self.vocabulary, [item.words for item in items]), strict=True):
            labels = [self.label_id(tag, f"The sentence at {item.place}") for tag in item.tags]
            data.add(self._rows(words, labels or [IGNORE] * len(words)))
        return data

    def _rows(self, words: list[list[int]], labels: list[int]) -> Iterator[Example]:
        """Encode one sentence. If it is too long it goes on in another row, so that every word gets a tag."""
        before, after = self.vocabulary.frame
        room = self.settings.seq_len - len(before) - len(after)
        start = 0
        while start < len(words):
            word_ends = np.cumsum([len(word) for word in words[start : start + room]])
            end = start + max(1, int(np.searchsorted(word_ends, room, "right")))
            row_words = [word[:room] for word in words[start:end]]
            ids = np.array([*before, *chain(*row_words), *after])
            first_tokens = np.cumsum([len(before), *map(len, row_words[:-1])])
            targets = np.full(len(ids), IGNORE)
            targets[first_tokens] = labels[start:end]
            yield {"ids": ids, "labels": targets, "firsts": first_tokens}
            start = end

    def tfidf_logits(self, items: list[Tagged], valid: Dataset) -> list[np.ndarray]:
        train, held_out = ([item.words for item in each] for each in (items, valid.items))
        targets = np.array([self.label_id(tag, item.place) for item in items for tag in item.tags])
        by_word = iter(tfidf.predict_words(train, targets, len(self.labels), held_out))
        logits = []
        for row in valid.rows:
            logits.append(np.zeros((len(row["ids"]), len(self.labels)), np.float32))
            logits[-1][row["firsts"]] = list(islice(by_word, len(row["firsts"])))
        return logits

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = [item.tags for item in valid.items]
        predicted = self._tags(valid, logits)
        return Scores(
            metrics=metrics.tagging(truth, predicted),
            trivial=metrics.tagging(truth, _commonest_tags(train, valid)),
            distinct_predictions=len(set(chain(*predicted))),
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        answers = []
        for item, tags in zip(data.items, self._tags(data, logits), strict=True):
            spans = metrics.entities(tags)
            entities = [{"label": kind, "text": " ".join(item.words[start:end])} for start, end, kind in spans]
            answers.append({"tokens": item.words, "tags": tags, "entities": entities})
        return answers

    def baseline_without_training(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, float]:
        """Give every word the commonest tag. Each word's own would be read off the answers."""
        truth = [item.tags for item in data.items]
        commonest, _ = Counter(chain(*truth)).most_common(1)[0]
        return metrics.tagging(truth, [[commonest] * len(tags) for tags in truth])

    def per_class(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, dict[str, float]]:
        def spans(sentences: list[list[str]]) -> list[tuple[str, Any]]:
            return [(span[2], (row, span)) for row, tags in enumerate(sentences) for span in metrics.entities(tags)]

        return metrics.per_class(spans([item.tags for item in data.items]), spans(self._tags(data, logits)))

    def confusions(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[str, str]]:
        """Pair the kinds of each entity that is expected or found. `O` stands for none with just those words."""
        for item, tags in zip(data.items, self._tags(data, logits), strict=True):
            expected, found = ({span[:2]: span[2] for span in metrics.entities(each)} for each in (item.tags, tags))
            yield from ((expected.get(place, "O"), found.get(place, "O")) for place in expected | found)

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        for item, tags in zip(data.items, self._tags(data, logits), strict=True):
            expected, predicted = (set(metrics.entities(each)) for each in (item.tags, tags))
            missed = [f"{' '.join(item.words[start:end])}: {kind}" for start, end, kind in sorted(expected - predicted)]
            wrong = [f"{' '.join(item.words[start:end])}: {kind}" for start, end, kind in sorted(predicted - expected)]
            yield len(missed) + len(wrong), {"text": " ".join(item.words), "expected": missed, "predicted": wrong}

    def _tags(self, data: Dataset, logits: list[np.ndarray]) -> list[list[str]]:
        by_row = (scores[row["firsts"]].argmax(-1) for row, scores in zip(data.rows, logits, strict=True))
        by_word = chain.from_iterable(by_row)
        return [[self.labels[next(by_word)] for _ in item.words] for item in data.items]


def _commonest_tags(train: Dataset, valid: Dataset) -> list[list[str]]:
    """Give each validation word the tag that it had most often in training."""
    pairs = Counter(pair for item in train.items for pair in zip(item.words, item.tags, strict=True))
    usual: dict[str, str] = {}
    for (word, tag), _ in pairs.most_common():
        usual.setdefault(word, tag)
    default, _ = Counter(tag for item in train.items for tag in item.tags).most_common(1)[0]
    return [[usual.get(word, default) for word in item.words] for item in valid.items]


TASK = Tag
