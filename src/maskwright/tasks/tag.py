"""Token classification: a tag for each word, predicted at its first token."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright.config.schema import Settings
from maskwright.data.readers import conll, records, tables
from maskwright.data.readers.columns import Columns, evident_text_column
from maskwright.data.readers.conll import Tagged
from maskwright.data.readers.input_file import TABLES, InputFile
from maskwright.data.readers.plain import numbered_lines
from maskwright.data.sampling.packing import IGNORE
from maskwright.tasks import metrics, tag_order, tfidf
from maskwright.tasks.base import Guess, Marks, Metrics, Mistake, Task, as_texts, softmax
from maskwright.tasks.dataset import Dataset, Example

# Keeps a logarithm finite.
_LEAST_PROBABILITY = 1e-30


class WordTask(Task):
    """A task whose items are already split into `words`."""

    @classmethod
    def texts(cls, item: Any) -> list[str]:
        return [" ".join(item.words)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.for_text()

    def word_ids(self, items: list[Any]) -> list[list[list[int]]]:
        """Return each word's ids as in running text, where all but the first follow a space. Each gets at least one."""
        spaced = [[f" {word}" if index else word for index, word in enumerate(item.words)] for item in items]
        distinct = list(set(chain.from_iterable(spaced)))
        encodings = self.tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {word: each.ids or [self.vocabulary.ids["unk"]] for word, each in zip(distinct, encodings, strict=True)}
        return [[ids[word] for word in words] for words in spaced]


class Tag(WordTask):
    head = "token"
    has_linear_head = True
    pipeline = "token-classification"
    labelled_use = "conll"
    unlabelled_use = "conll inputs"
    keeps_training_items = True
    tfidf_characters = 1_000_000

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return file.format == "conll" or (file.format in TABLES and len(conll.list_columns(file)) > 1)

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        return conll.find_columns(file, settings.text_column, settings.label_column)

    @classmethod
    def has_labels(cls, file: InputFile, settings: Settings) -> bool:
        if file.format == "conll":
            return file.conll.width > 1 + file.conll.is_numbered
        return cls.recognises(file, settings)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Tagged]:
        return conll.read(file, settings.text_column, settings.label_column, labelled=True)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Tagged]:
        if file.format == "text" and not columns_named:
            return (Tagged(text.split(), [], "", line) for line, text in numbered_lines(file))
        if file.columns and not conll.list_columns(file):
            column = settings.text_column if columns_named else None
            column = column or evident_text_column(records.first_records(file), file.path)
            rows = tables.examples(file, Columns(column, None, None))
            return (Tagged(row.text.split(), [], row.place, row.line) for row in rows)
        named = settings.text_column if columns_named or settings.text_column in file.columns else None
        found = conll.find_columns(file, named, None, labelled=False)
        return conll.read(file, found.get("text_column"), None, labelled=False)

    def item(self, value: Any) -> Tagged:
        """Take a text, or the list of its words."""
        if isinstance(value, list | tuple):
            return Tagged([as_texts(word, [1])[0] for word in value], [], "", None)
        return Tagged(as_texts(value, [1])[0].split(), [], "", None)

    @classmethod
    def labels_in(cls, items: list[Tagged], settings: Settings) -> list[str]:
        """Return `O` first, and then the tags by their entity type."""
        return sorted({tag for item in items for tag in item.tags}, key=lambda tag: (tag != "O", tag[2:], tag))

    @classmethod
    def settings_from(cls, items: list[Tagged]) -> dict[str, Any]:
        return {"ordered_tags": tag_order.is_kept([item.tags for item in items])}

    @classmethod
    def stratum(cls, item: Tagged) -> tuple[str, ...]:
        return tuple(sorted({kind for _, _, kind in metrics.entities(item.tags)}))

    def expected(self, item: Tagged) -> Marks:
        return _entities(item.tags)

    def describe(self, counts: Mapping[str, int], items: int) -> str:
        note = f"{len(self.labels)} tags: {', '.join(self.labels[:20])}"
        if all(label.isdigit() for label in self.labels):
            note += ". They are numbers, so each word is scored alone; write them like O and B-PER to score entities."
        return note

    def encode(self, items: list[Tagged]) -> Dataset:
        data = Dataset(items)
        for item, words in zip(items, self.word_ids(items), strict=True):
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

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[list[Guess]]:
        by_row = (softmax(logits[row["firsts"]]) for row, logits in zip(data.rows, outputs, strict=True))
        return [self._tags(np.concatenate(rows)) if rows else [] for rows in data.by_item(by_row)]

    def _tags(self, probabilities: np.ndarray) -> list[Guess]:
        """Return a sentence's tags, given [words, labels]."""
        if not self.settings.ordered_tags:
            return self.guesses(probabilities)
        path = tag_order.best_path(np.log(probabilities.clip(min=_LEAST_PROBABILITY)), self._transitions)
        return [Guess(self.labels[index], float(word[index])) for index, word in zip(path, probabilities, strict=True)]

    @cached_property
    def _transitions(self) -> np.ndarray:
        return tag_order.transitions(self.labels)

    def answer(self, item: Tagged, prediction: list[Guess]) -> dict[str, Any]:
        tags = [guess.label for guess in prediction]
        entities = [{"label": kind, "text": " ".join(item.words[at:end])} for at, end, kind in metrics.entities(tags)]
        return {"tokens": item.words, "tags": tags, "entities": entities}

    def as_labelled(self, items: list[Tagged], predictions: list[list[Guess]]) -> tuple[list[Tagged], list[Any]]:
        tags = ([guess.label for guess in prediction] for prediction in predictions)
        return [replace(item, tags=own) for item, own in zip(items, tags, strict=True)], predictions

    def compare(self, data: Dataset, predictions: list[list[Guess]]) -> list[np.ndarray]:
        pairs = zip(map(self.expected, data.items), map(self.given, predictions), strict=True)
        return list(np.array([(len(expected & given), len(expected), len(given)) for expected, given in pairs]).T)

    def measure(self, right: np.ndarray, expected: np.ndarray, given: np.ndarray) -> Metrics:
        return metrics.matches(int(right.sum()), int(expected.sum()), int(given.sum()))

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        """Give each word the tag that it had most often in training; but a test set's would be its own answers."""
        pairs = Counter(pair for item in train.items for pair in zip(item.words, item.tags, strict=True))
        usual = {} if train is valid else dict(pair for pair, _ in reversed(pairs.most_common()))
        default, _ = Counter(tag for item in train.items for tag in item.tags).most_common(1)[0]
        guesses = [[Guess(usual.get(word, default), 1.0) for word in item.words] for item in valid.items]
        return self.score(train, valid, guesses)

    def tfidf(self, items: list[Tagged], valid: Dataset) -> list[list[Guess]]:
        train, held_out = ([item.words for item in each] for each in (items, valid.items))
        targets = np.array([self.label_id(tag, item.place) for item in items for tag in item.tags])
        scores = tfidf.predict_words(train, targets, len(self.labels), held_out)
        return [self._tags(softmax(each)) for each in np.split(scores, np.cumsum([*map(len, held_out)])[:-1])]

    def mistakes(self, data: Dataset, predictions: list[list[Guess]]) -> Iterator[Mistake]:
        for item, prediction in zip(data.items, predictions, strict=True):
            truth, found = (set(metrics.entities(tags)) for tags in (item.tags, [each.label for each in prediction]))
            missed = [f"{' '.join(item.words[start:end])}: {kind}" for start, end, kind in sorted(truth - found)]
            wrong = [f"{' '.join(item.words[start:end])}: {kind}" for start, end, kind in sorted(found - truth)]
            yield len(missed) + len(wrong), {"text": " ".join(item.words), "expected": missed, "predicted": wrong}

    def distinct(self, valid: Dataset, predictions: list[list[Guess]]) -> int:
        return len({guess.label for guess in chain(*predictions)})

    def given(self, prediction: list[Guess]) -> Marks:
        return _entities([guess.label for guess in prediction])

    def confidences(self, data: Dataset, predictions: list[list[Guess]]) -> Iterator[tuple[float, bool]]:
        tags = (tag for item in data.items for tag in item.tags)
        return ((guess.score, guess.label == tag) for guess, tag in zip(chain(*predictions), tags, strict=True))


def _entities(tags: list[str]) -> Marks:
    return {(kind, (start, end)) for start, end, kind in metrics.entities(tags)}
