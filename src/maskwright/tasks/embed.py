"""Embedding models: from pairs that match, with or without negatives, or from pairs with a score."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.readers import columns, pairs, records
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.pairs import Pair
from maskwright.errors import InputError, nearest
from maskwright.tasks import metrics, tfidf
from maskwright.tasks.base import MOST_CHARACTERS_PER_TOKEN, Metrics, Mistake, Options, Task, as_texts, normalised
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.table import TableTask, require_table

# A validation text is ranked against the candidates of at most this many examples.
_MOST_RANKED = 1000


class Text(NamedTuple):
    # With the special tokens and any prompt.
    ids: np.ndarray
    # How many of the first tokens are left out of the vector.
    unpooled: int = 0
    is_truncated: bool = False


class Embed(Task):
    """Each text of an example is a row. A prediction is their vectors, [texts, width]."""

    head = "embedding"
    gives_probabilities = False
    # Examples do not bound what it is later given to embed.
    seq_len_range = (128, None)
    pipeline = "sentence-similarity"
    header_names = (*pairs.FIRST_NAMES, *pairs.SECOND_NAMES)
    keeps_training_items = True
    own_options = ("prompt",)

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return pairs.has_evident_columns(file) and not settings.label_column

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        require_table(file)
        return pairs.find_columns(file, settings)

    @classmethod
    def has_labels(cls, file: InputFile, settings: Settings) -> bool:
        """Say whether it has pairs."""
        with suppress(InputError):
            return len(file.columns) > 1 and bool(pairs.find_columns(file, settings))
        return bool(settings.pair_column or settings.label_column)

    @classmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterator[Pair]:
        require_table(file)
        return pairs.read(file, settings)

    @classmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterator[Pair]:
        """Read single texts, whatever columns the model was trained on."""
        column = settings.text_column if columns_named else None
        if file.columns and not column:
            column = columns.evident_text_column(records.first_records(file), file.path)
        single = settings.model_copy(update={"text_column": column, "pair_column": None})
        return (Pair((item.text,), None, item.line) for item in TableTask.read_unlabelled(file, single, bool(column)))

    def item(self, value: Any) -> Pair:
        return Pair((as_texts(value, [1])[0].strip(),))

    @classmethod
    def labels_in(cls, items: list[Pair], settings: Settings) -> list[str]:
        if settings.label_column and len({item.score for item in items}) < 2:
            message = f"{settings.text[0]}: every pair has the same {settings.label_column!r}."
            raise InputError("label-column", message, "If all pairs match, remove that column.")
        return []

    @classmethod
    def keys(cls, item: Pair) -> list[str]:
        return list(item.texts[:2]) if item.score is None else ["\n".join(sorted(item.texts))]

    @classmethod
    def texts(cls, item: Pair) -> list[str]:
        return list(item.texts[:2])

    @classmethod
    def stratum(cls, item: Pair) -> float:
        return item.score or 0.0

    def asked(self, options: Options) -> Self:
        prompts = ["query", "document", *self.settings.embedding.prompts_by_name]
        if options.prompt and options.prompt not in prompts:
            message = f"The model has no prompt {options.prompt!r}."
            raise InputError("bad-setting", message, nearest(options.prompt, prompts))
        return super().asked(options)

    def tokenized(self, texts: Sequence[str], prompt_name: str | None) -> list[Text]:
        """Encode texts as sentence-transformers does: after their prompt, and truncated."""
        embedding = self.settings.embedding
        prompt = embedding.prompt(prompt_name)
        prompted = [prompt + text[: MOST_CHARACTERS_PER_TOKEN * self.settings.seq_len] for text in texts]
        skips_prompt = prompt and not embedding.pool_prompt
        unpooled = len(self.tokenizer.encode(prompt).ids) - len(self.vocabulary.frame[1]) if skips_prompt else 0
        encodings = self.tokenizer.encode_batch_fast(
            [text.lower() if embedding.lowercase else text for text in prompted]
        )
        return [Text(np.array(each.ids, np.int64), unpooled, bool(each.overflowing)) for each in encodings]

    def encode(self, items: list[Pair]) -> Dataset:
        count = len(items[0].texts)
        is_symmetric = count == 1 or items[0].score is not None
        names = [self.options.prompt] * count if is_symmetric else ["query", *["document"] * (count - 1)]
        encoded = [self.tokenized([item.texts[at] for item in items], name) for at, name in enumerate(names)]
        data = Dataset(items)
        for item, texts in zip(items, zip(*encoded, strict=True), strict=True):
            score = np.array([np.nan if item.score is None else item.score], np.float32)
            rows = ({"ids": text.ids, "labels": score, "unpooled": np.array([text.unpooled])} for text in texts)
            data.add(rows, is_truncated=any(text.is_truncated for text in texts))
        return data

    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.array(vectors) for vectors in data.by_item(outputs)]

    def answer(self, item: Pair, prediction: np.ndarray) -> dict[str, Any]:
        # Further digits would double the JSON, and be noise.
        return {"embedding": prediction[0].astype(float).round(8).tolist()}

    def as_labelled(self, items: list[Pair], predictions: list[np.ndarray]) -> tuple[list[Pair], list[np.ndarray]]:
        """Pair each text with the next, and score the two by their vectors' cosine."""
        vectors = [np.concatenate(two) for two in pairwise(predictions)]
        scored = [
            Pair((*first.texts, *second.texts), float(unit(two).prod(0).sum()), first.line)
            for (first, second), two in zip(pairwise(items), vectors, strict=True)
        ]
        return scored, vectors

    def compare(self, data: Dataset, predictions: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return scored pairs' scores and cosines; or else each match's rank and its number of candidates."""
        vectors = unit(np.array(predictions))
        if data.items[0].score is None:
            return ranks(vectors, np.array(list(map(identities, data.items))))
        return data.targets[::2], (vectors[:, 0] * vectors[:, 1]).sum(1)

    def measure(self, first: np.ndarray, second: np.ndarray) -> Metrics:
        if first.dtype.kind == "i":  # ranks
            return {"accuracy": float(np.mean(first == 1)), "mrr": float(np.mean(1 / first))}
        scores = metrics.regression(first, second)
        return {"spearman": scores["spearman"], "pearson": scores["pearson"]}

    def agreement(self, predictions: list[np.ndarray], reference: list[np.ndarray]) -> float:
        """Return the mean cosine between the two models' vectors of a text."""
        return float((unit(np.concatenate(predictions)) * unit(np.concatenate(reference))).sum(1).mean())

    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        """Return what a random order is expected to score."""
        if valid.items[0].score is not None:
            return {"spearman": 0.0, "pearson": 0.0}
        _, candidates = self.compare(valid, [np.ones((len(item.texts), 1)) for item in valid.items])
        harmonic = np.cumsum(1 / np.arange(1, candidates.max() + 1))
        return {
            "accuracy": float(np.mean(1 / candidates)),
            "mrr": float(np.mean(harmonic[candidates - 1] / candidates)),
        }

    def tfidf(self, items: list[Pair], valid: Dataset) -> list[np.ndarray]:
        train, held_out = ([text for item in each for text in item.texts] for each in (items, valid.items))
        return self.decode(valid, list(tfidf.embed(train, held_out)))

    def mistakes(self, data: Dataset, predictions: list[np.ndarray]) -> Iterator[Mistake]:
        from scipy.stats import rankdata  # serving does without it

        first, second = self.compare(data, predictions)
        if data.items[0].score is None:
            for item, rank in zip(data.items, first.tolist(), strict=True):
                yield rank - 1, {"text": item.texts[0], "expected": item.texts[1], "predicted": f"rank {rank}"}
            return
        errors = np.abs(rankdata(first) - rankdata(second))
        for item, cosine, error in zip(data.items, second.tolist(), errors.tolist(), strict=True):
            yield error, {"text": " | ".join(item.texts), "expected": item.score, "predicted": round(cosine, 3)}

    def distinct(self, valid: Dataset, predictions: list[np.ndarray]) -> None:
        return None


def identity(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def identities(item: Pair) -> list[int]:
    """Return for each text a number that its duplicates share."""
    return [identity(normalised(text).encode()) for text in item.texts]


def unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def are_right(identities: Any) -> Any:
    """Mark the candidates that are no negatives, given [examples, texts] as an array or as a tensor.

    An example's candidates are every second text, then every third, and so on; so example i's match is candidate i.
    A copy of its first text or of its match is right too, as is the match of another example with the same first text.
    """
    candidates = identities[:, 1:].T.flatten()
    same_first = identities[:, None, 0] == identities[None, :, 0]
    is_copy_of_match = identities[:, 1, None] == candidates
    return ((1.0 * same_first) @ (1.0 * is_copy_of_match) > 0) | (identities[:, :1] == candidates)


def ranks(unit_vectors: np.ndarray, identities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each example's match, counted from 1, and among how many. It loses every tie."""
    found = []
    candidates = []
    for part in np.array_split(np.arange(len(identities)), math.ceil(len(identities) / _MOST_RANKED)):
        vectors = unit_vectors[part]
        cosines = vectors[:, 0] @ np.concatenate(vectors[:, 1:].swapaxes(0, 1)).T
        is_rival = ~are_right(identities[part])
        found.append(1 + (is_rival & ~(cosines < cosines.diagonal()[:, None])).sum(1))
        candidates.append(1 + is_rival.sum(1))
    return np.concatenate(found), np.concatenate(candidates)
