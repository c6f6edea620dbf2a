"""Embedding models: from pairs that match, with or without negatives, or from pairs with a score."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from maskwright.config.schema import Settings
from maskwright.data.readers import columns, pairs, records
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.pairs import Pair
from maskwright.errors import InputError
from maskwright.objectives import contrastive_losses
from maskwright.objectives.contrastive import identity
from maskwright.objectives.packed_texts import TextTokenizer
from maskwright.tasks import metrics, tfidf
from maskwright.tasks.base import Scores, Task
from maskwright.tasks.classify import Classify, require_table
from maskwright.tasks.dataset import Dataset

# A validation text is ranked against the candidates of at most this many examples.
_MOST_RANKED = 1000


class Embed(Task):
    """Each text of an example is a row. Its logits are its vector, and `Pairs` trains it."""

    head = "embedding"
    gives_probabilities = False
    # Examples do not bound what it is later given to embed.
    seq_len_range = (128, None)
    pipeline = "sentence-similarity"
    own_settings = ("text_column", "pair_column", "label_column", "negative_columns")
    header_names = (*pairs.FIRST_NAMES, *pairs.SECOND_NAMES)
    # Of the prompt for texts that come alone.
    prompt_name: str | None = None

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        return pairs.has_evident_columns(file) and not settings.label_column

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        require_table(file)
        return pairs.find_columns(file, settings)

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
        return (Pair((item.text,), None, item.line) for item in Classify.read_unlabelled(file, single, bool(column)))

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

    @cached_property
    def _tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.vocabulary, self.settings)

    def encode(self, items: list[Pair]) -> Dataset:
        count = len(items[0].texts)
        is_symmetric = count == 1 or items[0].score is not None
        names = [self.prompt_name] * count if is_symmetric else ["query", *["document"] * (count - 1)]
        self._tokenizer.truncated = 0
        encoded = [self._tokenizer([item.texts[at] for item in items], name) for at, name in enumerate(names)]
        data = Dataset(items, truncated=min(len(items), self._tokenizer.truncated))
        for item, texts in zip(items, zip(*encoded, strict=True), strict=True):
            rows = []
            for text, (ids, unpooled) in zip(item.texts, texts, strict=True):
                # Datasets store integers in 32 bits, which would let different texts collide.
                key = np.array([identity(" ".join(text.casefold().split()).encode())]).view(np.uint64)
                score = np.array([np.nan if item.score is None else item.score], np.float32)
                rows.append({"ids": ids, "labels": score, "unpooled": np.array([unpooled]), "identity": key})
            data.add(rows)
        return data

    def tfidf_logits(self, items: list[Pair], valid: Dataset) -> list[np.ndarray]:
        train, held_out = ([text for item in each for text in item.texts] for each in (items, valid.items))
        return list(tfidf.embed(train, held_out))

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        truth = valid.targets[:: valid.row_counts[0]]
        if not np.isnan(truth[0]):
            cosines = _cosines(valid, logits)
            scores = metrics.regression(truth, cosines)
            found = {"spearman": scores["spearman"], "pearson": scores["pearson"]}
            return Scores(found, dict.fromkeys(found, 0.0), None)
        ranks, candidates = _ranks(valid, logits)
        harmonic = np.cumsum(1 / np.arange(1, candidates.max() + 1))
        return Scores(
            metrics={"accuracy": float(np.mean(ranks == 1)), "mrr": float(np.mean(1 / ranks))},
            trivial={
                "accuracy": float(np.mean(1 / candidates)),
                "mrr": float(np.mean(harmonic[candidates - 1] / candidates)),
            },
            distinct_predictions=None,
        )

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        # Through text, so that the JSON has only the digits that 32 bits hold.
        return [{"embedding": list(map(float, vector.astype(str)))} for vector in logits]

    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterator[tuple[float, dict[str, Any]]]:
        if data.items[0].score is None:
            for item, rank in zip(data.items, _ranks(data, logits)[0].tolist(), strict=True):
                yield rank - 1, {"text": item.texts[0], "expected": item.texts[1], "predicted": f"rank {rank}"}
            return
        cosines = _cosines(data, logits)
        errors = np.abs(metrics.ranks(cosines) - metrics.ranks(data.targets[::2]))
        for item, cosine, error in zip(data.items, cosines.tolist(), errors.tolist(), strict=True):
            yield error, {"text": " | ".join(item.texts), "expected": item.score, "predicted": round(cosine, 3)}


def _by_example(data: Dataset, vectors: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(vectors)).view(len(data.row_counts), data.row_counts[0], -1)


def _cosines(data: Dataset, vectors: list[np.ndarray]) -> np.ndarray:
    first, second = _by_example(data, vectors).unbind(1)
    return F.cosine_similarity(first, second).numpy()


def _ranks(data: Dataset, vectors: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank of each example's match, counted from 1, and among how many. It loses every tie."""
    identities = data.rows.columns["identity"].between(0, len(data.rows)).view(np.int64)
    by_example = torch.from_numpy(identities).view(len(data.row_counts), -1)
    parts = -(-len(by_example) // _MOST_RANKED)
    ranks = []
    candidates = []
    for part, keys in zip(_by_example(data, vectors).tensor_split(parts), by_example.tensor_split(parts), strict=True):
        logits = contrastive_losses.ranking_logits(part, keys, temperature=1.0)
        ranks.append((~(logits < logits.diagonal()[:, None])).sum(1))
        candidates.append((logits != -torch.inf).sum(1))
    return torch.cat(ranks).numpy(), torch.cat(candidates).numpy()


TASK = Embed
