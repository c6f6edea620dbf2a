"""Runs a `SupervisedTask` in the trainer: batching of examples held in memory, and evaluation."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import hashed, shuffled
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.runtime.device import Device
from maskwright.tasks.embedding import texts
from maskwright.tasks.finetune.base import SupervisedTask
from maskwright.tasks.finetune.dataset import Dataset, Example
from maskwright.telemetry.events import Eval
from maskwright.training.task import Batch, as_tensors

# Batches are cut from pools of this many, sorted by length, so that little of a batch is padding. A guess.
_BATCHES_PER_POOL = 32


class SupervisedAdapter:
    """The trainer's `Task` for a supervised task and its data."""

    auxiliary_objectives = ()

    def __init__(
        self, task: SupervisedTask, train: Dataset, valid: Dataset, settings: ResolvedSettings, device: Device
    ) -> None:
        self.task = task
        self.train = train
        self.valid = valid
        self.settings = settings
        # These two need every batch padded to `seq_len`.
        self.fixed_shape = device.kind == "xla" or settings.fast.cuda_graph
        self.labels = task.labels
        self.loss_weights = {str(settings.task): 1.0}
        self.chance_loss = task.chance_loss(train)
        self._lengths = train.lengths
        self._pool = lru_cache(2)(self._sorted_pool)

    def build_model(self, model_class: type[Model] = Model) -> Model:
        return model_class(self.settings.model, [self.task.head], len(self.labels))

    def rows_per_epoch(self, seq_len: int) -> float:
        return len(self.train.rows)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        own = self.rows(rows, mine)
        return Batch(as_tensors(own), [count_targets(own)], int(own["documents"].sum()))

    def rows(self, numbers: range, mine: slice) -> Rows:
        batch_size = len(numbers)
        # A pool of at most half the data keeps batches from being the same in every epoch.
        batches = max(1, min(_BATCHES_PER_POOL, len(self._lengths) // (2 * batch_size)))
        pool, batch = divmod(numbers.start // batch_size, batches)
        indices = self._pool(pool, batches, batch_size)[batch][mine]
        examples = [self.train.rows[index] for index in indices]
        return collate(examples, self.task, self.settings.language, self.fixed_shape)

    def _sorted_pool(self, pool: int, batches: int, batch_size: int) -> np.ndarray:
        """Return example indices [batches, batch_size]: similar lengths together, and the batches shuffled."""
        seed = self.settings.seed
        pool_size = batches * batch_size
        drawn = shuffled(pool * pool_size + np.arange(pool_size), len(self._lengths), seed, "order")
        by_length = drawn[np.argsort(self._lengths[drawn], kind="stable")].reshape(batches, batch_size)
        return by_length[np.argsort(hashed(seed, "batches", pool, np.arange(batches)))]

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        return self.task.loss(self.task.logits(model, rows).float(), rows)[None]

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        language = self.settings.valid_language or self.settings.language
        logits, loss = predict_logits(self.task, model, self.valid, language, context, min(64, 2 * micro_batch))
        scores = self.task.score(self.train, self.valid, logits)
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


def collate(examples: Sequence[Example], task: SupervisedTask, language: str | None, fixed_shape: bool) -> Rows:
    """Pad examples to one length, and stack them."""
    fillers = {"ids": task.vocabulary.ids["pad"], "labels": IGNORE}
    rows = {}
    for name, first in examples[0].items():
        arrays = [example[name] for example in examples]
        length = task.settings.seq_len if fixed_shape else max(map(len, arrays))
        rows[name] = np.full((len(arrays), length, *first.shape[1:]), fillers.get(name, 0), first.dtype)
        for row, array in zip(rows[name], arrays, strict=True):
            row[: len(array)] = array
    lengths = np.array([len(example["ids"]) for example in examples])
    rows["documents"] = (np.arange(rows["ids"].shape[1]) < lengths[:, None]).astype(np.int64)
    rows["languages"] = np.full_like(rows["ids"], task.settings.model.language_id(language))
    return rows


@torch.no_grad()
def predict_logits(
    task: SupervisedTask, model: Model, data: Dataset, language: str | None, context: RunContext, batch_size: int
) -> tuple[list[np.ndarray], float]:
    """Return each row's logits, and the mean loss. The ranks share the work, and all get the whole result."""
    device = context.device
    world = context.replicas
    if task.head == "embedding":
        encoded = [texts.Text.of(row) for row in data.rows]
        return list(texts.embed(model, encoded, task.vocabulary.ids["pad"], task.settings, context)), math.nan
    by_length = np.argsort(data.lengths, kind="stable").tolist()
    own_logits: dict[int, np.ndarray] = {}
    own_loss = 0.0
    for start in range(world.rank * batch_size, len(by_length), world.size * batch_size):
        indices = by_length[start : start + batch_size]
        arrays = collate([data.rows[index] for index in indices], task, language, fixed_shape=device.kind == "xla")
        rows = device.to_device(as_tensors(arrays))
        with device.autocast():
            logits = task.logits(model, rows).float()
            own_loss += float(task.loss(logits, rows))
        own_logits.update(zip(indices, logits.cpu().numpy(), strict=True))
        context.log.beat("evaluating")
        context.check_stop()

    all_logits: dict[int, np.ndarray] = {}
    total_loss = 0.0
    for rank_logits, rank_loss in world.all_gather_object((own_logits, own_loss)):
        all_logits |= rank_logits
        total_loss += rank_loss
    targets = count_targets({"labels": data.targets})
    return [all_logits[index] for index in range(len(data.rows))], total_loss / max(1, targets)


def count_targets(rows: Rows) -> int:
    return int((rows["labels"] != IGNORE).sum())
