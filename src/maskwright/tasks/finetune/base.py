"""Training on labelled examples held in memory: the part that all such tasks share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import hashed, shuffled
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.telemetry.events import Eval
from maskwright.training.task import Batch, RunContext, Tensors, as_tensors

# One row: `ids`, and any other arrays, whose first axis is padded to the batch's longest.
Example = dict[str, np.ndarray]
# Batches are cut from pools of this many, sorted by length, so that little of a batch is padding.
_POOL = 32


@dataclass
class Dataset:
    """`items` are the file's examples as read; a long one may have several `rows`."""

    items: list[Any]
    rows: list[Example] = field(default_factory=list)
    truncated: int = 0


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    trivial: dict[str, float]
    distinct_predictions: int


class SupervisedTask(Protocol):
    """What one kind of labelled data adds. Labels are empty where there are none to name."""

    head: str
    labels: list[str]

    def encode(self, items: list[Any]) -> Dataset: ...

    def logits(self, model: Model, rows: Tensors) -> Tensor: ...

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        """Summed over the targets, which are the entries of `rows["labels"]` that are not IGNORE."""

    def chance_loss(self, train: Dataset) -> float: ...

    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores: ...

    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]: ...


def text_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """A copy that may be told to truncate. It reads text as the exported tokenizer does."""
    return Tokenizer.from_str(vocabulary.tokenizer.to_str())


def collate(examples: Sequence[Example], settings: Settings, pad: int, language: str | None, fixed: bool) -> Rows:
    rows = {}
    for name in examples[0]:
        arrays = [example[name] for example in examples]
        length = settings.seq_len if fixed else max(map(len, arrays))
        filler = pad if name == "ids" else IGNORE if name == "labels" else 0
        rows[name] = np.full((len(arrays), length, *arrays[0].shape[1:]), filler, arrays[0].dtype)
        for row, array in zip(rows[name], arrays, strict=True):
            row[: len(array)] = array
    lengths = np.array([len(example["ids"]) for example in examples])
    rows["documents"] = (np.arange(rows["ids"].shape[1]) < lengths[:, None]).astype(np.int64)
    rows["languages"] = np.full_like(rows["ids"], settings.model.language_id(language))
    return rows


def run_model(
    problem: SupervisedTask,
    model: Model,
    data: Dataset,
    settings: Settings,
    pad: int,
    language: str | None,
    context: RunContext,
    size: int,
) -> tuple[list[np.ndarray], float]:
    """Each row's logits, and the mean loss. The ranks share the work, and all get the whole result."""
    order = sorted(range(len(data.rows)), key=lambda index: len(data.rows[index]["ids"]))
    own: dict[int, np.ndarray] = {}
    total = 0.0
    for indices in list(_chunks(order, size))[context.world.rank :: context.world.size]:
        examples = [data.rows[index] for index in indices]
        rows = context.device.to_device(
            as_tensors(collate(examples, settings, pad, language, context.device.kind == "xla"))
        )
        with torch.no_grad(), context.device.autocast():
            logits = problem.logits(model, rows).float()
            total += float(problem.loss(logits, rows))
        own.update(zip(indices, logits.cpu().numpy(), strict=True))
        context.log.beat("evaluating")
    shares = context.world.all_gather_object((own, total))
    everyone = {index: logits for theirs, _ in shares for index, logits in theirs.items()}
    targets = sum(count_targets(row) for row in data.rows)
    return [everyone[index] for index in range(len(order))], sum(total for _, total in shares) / max(1, targets)


def count_targets(rows: Rows) -> int:
    return int((rows["labels"] != IGNORE).sum())


def _chunks(values: list[int], size: int) -> Iterator[list[int]]:
    return (values[start : start + size] for start in range(0, len(values), size))


class SupervisedAdapter:
    def __init__(
        self, problem: SupervisedTask, train: Dataset, valid: Dataset, settings: Settings, pad: int, fixed: bool
    ) -> None:
        """With `fixed`, every batch has the same shape, as XLA needs."""
        self.problem, self.train, self.valid, self.settings = problem, train, valid, settings
        self.pad, self.fixed = pad, fixed
        self.objectives = [str(settings.task)]
        self.chance_loss = problem.chance_loss(train)
        self._lengths = np.array([len(row["ids"]) for row in train.rows])
        self._pool = lru_cache(2)(self._sorted_pool)

    def rows_per_epoch(self, seq_len: int) -> float:
        return len(self.train.rows)

    def rows(self, numbers: range, mine: slice) -> Rows:
        size = len(numbers)
        # A pool of at most half the data keeps batches from being the same in every epoch.
        batches = max(1, min(_POOL, len(self._lengths) // (2 * size)))
        pool, turn = divmod(numbers.start // size, batches)
        examples = [self.train.rows[index] for index in self._pool(pool, batches, size)[turn][mine]]
        return collate(examples, self.settings, self.pad, self.settings.language, self.fixed)

    def _sorted_pool(self, pool: int, batches: int, size: int) -> np.ndarray:
        seed = self.settings.seed
        drawn = shuffled(pool * batches * size + np.arange(batches * size), len(self._lengths), seed, "order")
        by_length = drawn[np.argsort(self._lengths[drawn], kind="stable")].reshape(batches, size)
        return by_length[np.argsort(hashed(seed, "batches", pool, np.arange(batches)))]

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        own = self.rows(rows, mine)
        return Batch(as_tensors(own), [count_targets(own)], int(own["documents"].sum()))

    def losses(self, model: Model, rows: Tensors, shortcuts: Tensors) -> Tensor:
        return self.problem.loss(self.problem.logits(model, rows).float(), rows)[None]

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        language = self.settings.valid_language or self.settings.language
        logits, loss = run_model(
            self.problem, model, self.valid, self.settings, self.pad, language, context, min(64, 2 * micro_batch)
        )
        scores = self.problem.score(self.train, self.valid, logits)
        return Eval(
            step=step,
            loss=loss,
            baseline=self.chance_loss,
            accuracy=next(iter(scores.metrics.values())),
            metrics=scores.metrics,
            trivial_metrics=scores.trivial,
            distinct_predictions=scores.distinct_predictions,
        )

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return []


def label_entropy(data: Dataset) -> float:
    labels = np.concatenate([row["labels"] for row in data.rows])
    shares = np.unique(labels[labels != IGNORE], return_counts=True)[1] / (labels != IGNORE).sum()
    return float(-(shares * np.log(shares)).sum())


def label_loss(logits: Tensor, rows: Tensors) -> Tensor:
    labels = rows["labels"][:, : logits.shape[1]]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))
