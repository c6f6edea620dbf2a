"""Token classification: entities as spans of a text, found by a tag for each word."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from maskwright.config.schema import Settings
from maskwright.data import characters
from maskwright.data.readers import entities, spans, tag_schemes
from maskwright.data.readers.annotated import Annotated, Span, from_words
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tag_schemes import OUTSIDE, has_kind
from maskwright.data.sampling.packing import IGNORE
from maskwright.tasks import metrics, tag_mistakes, tag_order, tag_rows, tfidf, words
from maskwright.tasks.base import Marks, Metrics, Mistake, Task, as_texts, softmax
from maskwright.tasks.dataset import Dataset
from maskwright.telemetry.events import Finding

# Keeps a logarithm finite.
_LEAST_PROBABILITY = 1e-30
# If a larger share of the spans begin or end inside a word, as Korean names do, every token is tagged. A guess.
_MOST_INSIDE_WORDS = 0.05


class Tagging(NamedTuple):
    # For each word: its place [words, 2], and the number of its tag.
    offsets: np.ndarray
    tags: np.ndarray
    # Each with the mean of its words' probabilities.
    entities: dict[Span, float]


class Tag(Task):
    head = "token"
    # Every word is a target, so longer rows and larger batches only leave fewer steps. Found by trial.
    seq_len_range = (8, 128)
    tokens_per_batch = 1024
    # The many words without a tag keep its loss low, however much is left to learn.
    least_lr = 2e-4
    least_epochs = 3
    has_linear_head = True
    pipeline = "token-classification"
    labelled_use = "conll"
    unlabelled_use = "conll inputs"
    keeps_training_items = True
    tfidf_characters = 1_000_000
    classes_shown = 50
    # Names are spelt with rare tokens, whose embeddings have most to learn.
    new_run_settings: ClassVar[Mapping[str, Any]] = {"tagging": 2, "freeze_words": False}
    # The training set that they were counted in, and each word's commonest tag there. "" stands for any other word.
    _usual_tags: tuple[Dataset, dict[str, int]] | None = None

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return entities.are_evident(file, settings)

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        return entities.find_columns(file, settings)

    @classmethod
    def has_labels(cls, file: InputFile, settings: Settings) -> bool:
        if file.format == "conll":
            return file.conll.width > 1 + file.conll.is_numbered
        return entities.has_tags(file) or entities.has_spans(file, settings)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Annotated]:
        return entities.read(file, settings)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Annotated]:
        return entities.read_unlabelled(file, settings, columns_named)

    def item(self, value: Any) -> Annotated:
        """Take a text, or the list of its words."""
        if isinstance(value, list | tuple):
            return from_words([as_texts(word, [1])[0] for word in value])
        return Annotated(as_texts(value, [1])[0])

    @classmethod
    def labels_in(cls, items: list[Annotated], settings: Settings) -> list[str]:
        """Return `O` first, and then B and I for each kind of entity. Tags of another form stay as they are."""
        tags = {tag for item in items for tag in item.tags}
        if settings.tagging > 1 or not tags:
            kinds = {*map(tag_schemes.kind_of, filter(has_kind, tags))}
            kinds |= {label for item in items if not item.tags for label in item.all_labels}
            tags = {tag for tag in tags if not has_kind(tag)} if tags else {OUTSIDE}
            tags |= {f"{position}-{kind}" for position in "BI" for kind in kinds}
        return sorted(tags, key=lambda tag: (tag != OUTSIDE, tag[2:], tag))

    @classmethod
    def settings_from(cls, items: list[Annotated]) -> dict[str, Any]:
        edges = [(item.text, span) for item in items for span in item.spans or ()]
        inside = sum(any(characters.is_inside_word(text, at) for at in span[:2]) for text, span in edges)
        is_converted = not all(item.tags for item in items) or any(map(has_kind, {*_all_tags(items)}))
        return {
            "ordered_tags": is_converted or tag_order.is_kept([item.tags for item in items]),
            "tag_every_token": inside > _MOST_INSIDE_WORDS * len(edges),
        }

    def settings_for_student(self, items: list[Annotated], predictions: list[Tagging]) -> dict[str, Any]:
        """A student learns its teacher's tags, in whatever scheme the file is."""
        tags = [[self.labels[tag] for tag in each.tags] for each in predictions]
        return {"ordered_tags": self.settings.ordered_tags or tag_order.is_kept(tags)}

    @classmethod
    def texts(cls, item: Annotated) -> list[str]:
        return [item.text]

    @classmethod
    def keys(cls, item: Annotated) -> list[str]:
        return [" ".join(item.words) or item.text]

    @classmethod
    def stratum(cls, item: Annotated) -> tuple[str, ...]:
        # Stored runs were divided with M-PER as a kind of its own.
        middles = {tag for tag in item.tags if tag.startswith("M-")}
        return tuple(sorted({span.label for span in item.spans or ()} | middles))

    @classmethod
    def cases(cls, item: Annotated) -> int:
        return max(1, len(item.spans or ()))

    def expected(self, item: Annotated) -> Marks:
        return {(label, (start, end)) for start, end, label in item.spans or ()}

    def describe(self, counts: Mapping[str, int], items: int) -> str:
        listed = ", ".join(f"{kind or 'entity'} {count:,}" for kind, count in Counter(counts).most_common(20))
        note = f"{items:,} texts, with these spans: {listed}."
        if all(label.isdigit() for label in self.labels):
            note += " The tags are numbers, so each word is scored alone; write them like O and B-PER for entities."
        if self.settings.tag_every_token:
            note += " Many begin or end inside a word, so every token is tagged (tag_every_token)."
        return note

    # Encoding and decoding.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.for_text()

    def _words(self, items: list[Annotated]) -> list[words.Words]:
        every_token = self.settings.tag_every_token or self.vocabulary.is_alphabet
        return words.of_texts(self.tokenizer, self.vocabulary.ids["unk"], [item.text for item in items], every_token)

    def encode(self, items: list[Annotated]) -> Dataset:
        data = Dataset(items)
        frame, seq_len = self.vocabulary.frame, self.settings.seq_len
        for item, found in zip(items, self._words(items), strict=True):
            if item.words and self.settings.tagging == 1:
                (ids,) = words.one_by_one(self.tokenizer, self.vocabulary.ids["unk"], [item.words])
                offsets = characters.joined(item.words)[1]
                data.add(tag_rows.end_to_end(ids, offsets, self._targets(item, offsets), frame, seq_len))
            else:
                data.add(tag_rows.in_windows(found, self._targets(item, found.offsets), frame, seq_len))
        return data

    def _targets(self, item: Annotated, offsets: np.ndarray) -> np.ndarray:
        """Return the tag of each word at these places. A span takes every word that it touches, the longest first."""
        if item.spans is None:
            return np.full(len(offsets), IGNORE)
        place = f"The text at {item.place}"
        if self.settings.tagging == 1 and item.tags and self.label_ids.keys() >= {*item.tags}:
            return np.array([self.label_ids[tag] for tag in item.tags])
        targets = np.full(len(offsets), self.label_ids.get(OUTSIDE, IGNORE))
        is_taken = np.zeros(len(offsets), bool)
        starts, ends = np.ascontiguousarray(offsets.T)
        for span in spans.longest_first(item.spans):
            own = slice(ends.searchsorted(span.start, "right"), starts.searchsorted(span.end))
            if own.start < own.stop and not is_taken[own].any():
                is_taken[own] = True
                tags = tag_schemes.tags_of(span.label, own.stop - own.start, self.label_ids)
                targets[own] = [self.label_id(tag, place) for tag in tags]
        # Letters without a kind may be positions, or as well parts of speech. So they stay as they are.
        if any(not span.label for span in item.spans):
            for word, has_word, tag in zip(
                *_words_at(characters.joined(item.words)[1], offsets), item.tags, strict=True
            ):
                if has_word and not has_kind(tag):
                    targets[word] = self.label_id(tag, place)
        return targets

    def findings(self, data: Dataset, name: str) -> Iterator[Finding]:
        faults = spans.Faults()
        for item, rows in zip(data.items, data.by_item(data.rows), strict=True):
            if item.spans and not item.words:
                faults.total += len(item.spans)
                starts, ends = ({at for row in rows for at in row["offsets"][:, side].tolist()} for side in (0, 1))
                for span in item.spans:
                    if span.start not in starts or span.end not in ends:
                        faults.add("begin or end inside a token", span, item.text, item.place)
        for fault, message, is_common in faults.described():
            fix = "The model cannot give such a span. If its edges are not meant, check how the offsets were counted."
            yield Finding("odd-examples", "warning" if is_common else "info", message, fix, subject=f"{name}: {fault}")

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[Tagging]:
        found = []
        for item, rows in zip(data.items, data.by_item(zip(data.rows, outputs, strict=True)), strict=True):
            offsets = np.concatenate([np.zeros((0, 2), int), *(row["offsets"] for row, _ in rows)])
            logits = np.concatenate([np.zeros((0, len(self.labels))), *(each[row["firsts"]] for row, each in rows)])
            probabilities = softmax(logits)
            if item.words:
                given = characters.joined(item.words)[1]
                offsets, probabilities = given, self._of_given_words(given, offsets, probabilities)
            found.append(self._tagging(offsets, probabilities))
        return found

    def _of_given_words(self, given: np.ndarray, offsets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return probabilities for words that came split, from those of the words that the tokenizer found."""
        own, has_word = _words_at(given, offsets)
        found = np.zeros((len(given), len(self.labels)))
        found[has_word] = probabilities[own[has_word]]
        found[~has_word, self.label_ids.get(OUTSIDE, 0)] = 1
        # Where one token holds two words, the second goes on with the first one's entity.
        if len(later := 1 + np.flatnonzero(has_word[1:] & has_word[:-1] & (np.diff(own) == 0))):
            for label, number in self.label_ids.items():
                if label[0] == "B" and (inside := self.label_ids.get(f"I{label[1:]}")) is not None:
                    found[later, inside] += found[later, number]
                    found[later, number] = 0
        return found

    def _tagging(self, offsets: np.ndarray, probabilities: np.ndarray) -> Tagging:
        tags = probabilities.argmax(1)
        if self.settings.ordered_tags and len(tags):
            tags = tag_order.best_path(np.log(probabilities.clip(min=_LEAST_PROBABILITY)), self._transitions)
        return self._with_entities(offsets, tags, probabilities[np.arange(len(tags)), tags])

    def _with_entities(self, offsets: np.ndarray, tags: np.ndarray, scores: np.ndarray) -> Tagging:
        found = {
            Span(int(offsets[first, 0]), int(offsets[end - 1, 1]), kind): float(scores[first:end].mean())
            for first, end, kind in tag_schemes.entities([self.labels[tag] for tag in tags.tolist()])
        }
        return Tagging(offsets, tags, found)

    @cached_property
    def _transitions(self) -> np.ndarray:
        return tag_order.transitions(self.labels)

    def answer(self, item: Annotated, prediction: Tagging) -> dict[str, Any]:
        found = [
            {"label": label, "text": item.text[start:end], "start": start, "end": end, "score": score}
            for (start, end, label), score in prediction.entities.items()
        ]
        tags = [self.labels[tag] for tag in prediction.tags.tolist()]
        # Split words have no text for the offsets to count, until it is given to them.
        text = {"text": item.text} if item.words else {}
        return {"entities": found, "tokens": _spelt(item, prediction.offsets), "tags": tags, **text}

    def as_labelled(self, items: list[Annotated], predictions: list[Tagging]) -> tuple[list[Annotated], list[Any]]:
        labelled = [
            replace(item, spans=list(each.entities), tags=self.answer(item, each)["tags"] if item.words else ())
            for item, each in zip(items, predictions, strict=True)
        ]
        return labelled, predictions

    # Scores and references.

    def compare(self, data: Dataset, predictions: list[Tagging]) -> list[np.ndarray]:
        pairs = zip(map(self.expected, data.items), map(self.given, predictions), strict=True)
        return list(np.array([(len(expected & given), len(expected), len(given)) for expected, given in pairs]).T)

    def measure(self, right: np.ndarray, expected: np.ndarray, given: np.ndarray) -> Metrics:
        return metrics.matches(int(right.sum()), int(expected.sum()), int(given.sum()))

    def _places(self, items: list[Annotated]) -> Iterator[np.ndarray]:
        """Yield the places of the words that each item is answered for."""
        for chunk in self.chunks(items):
            raw = iter(self._words([item for item in chunk if not item.words]))
            yield from (characters.joined(item.words)[1] if item.words else next(raw).offsets for item in chunk)

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        """Give each word the tag that it had most often in training; but a test set's would be its own answers."""
        if not self._usual_tags or self._usual_tags[0] is not train:
            pairs: Counter[tuple[str, int]] = Counter()
            for item, offsets in zip(train.items, self._places(train.items), strict=True):
                tags = self._targets(item, offsets).tolist()
                pairs.update(("", tag) for tag in tags)
                pairs.update(() if train is valid else zip(_spelt(item, offsets), tags, strict=True))
            self._usual_tags = train, {word: tag for (word, tag), _ in reversed(pairs.most_common()) if tag != IGNORE}
        usual = self._usual_tags[1]
        guesses = []
        for item, offsets in zip(valid.items, self._places(valid.items), strict=True):
            guessed = np.array([usual.get(word, usual.get("", 0)) for word in _spelt(item, offsets)], int)
            guesses.append(self._with_entities(offsets, guessed, np.ones(len(guessed))))
        return self.score(train, valid, guesses)

    def tfidf(self, items: list[Annotated], valid: Dataset) -> list[Tagging]:
        known, new = (list(self._places(each)) for each in (items, valid.items))
        targets = np.concatenate(list(map(self._targets, items, known))).clip(min=0)
        train, held_out = list(map(_spelt, items, known)), list(map(_spelt, valid.items, new))
        scores = tfidf.predict_words(train, targets, len(self.labels), held_out)
        return list(map(self._tagging, new, np.split(softmax(scores), np.cumsum([*map(len, new)])[:-1])))

    def mistakes(self, data: Dataset, predictions: list[Tagging]) -> Iterator[Mistake]:
        for item, prediction in zip(data.items, predictions, strict=True):
            yield tag_mistakes.in_worst_sentence(item.text, {*item.spans}, {*prediction.entities})

    def distinct(self, valid: Dataset, predictions: list[Tagging]) -> int:
        return len(np.unique(np.concatenate([each.tags for each in predictions])))

    def given(self, prediction: Tagging) -> Marks:
        return {(label, (start, end)) for start, end, label in prediction.entities}

    def confidences(self, data: Dataset, predictions: list[Tagging]) -> Iterator[tuple[float, bool]]:
        for item, prediction in zip(data.items, predictions, strict=True):
            expected = {*item.spans}
            yield from ((score, span in expected) for span, score in prediction.entities.items())


def _all_tags(items: list[Annotated]) -> Iterator[str]:
    return (tag for item in items for tag in item.tags)


def _spelt(item: Annotated, offsets: np.ndarray) -> list[str]:
    return [item.text[start:end] for start, end in offsets.tolist()]


def _words_at(given: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which word at `offsets` each given word begins in, and whether it has any: a tokenizer may drop one."""
    own = offsets[:, 1].searchsorted(given[:, 0], "right")
    return own, np.append(offsets[:, 0], np.inf)[own] < given[:, 1]
