"""Runs a `Task` in the trainer: batching of examples held in memory, and evaluation."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.model.model import Model
from maskwright.objectives import head_fit, packed_texts
from maskwright.runtime.context import RunContext, Tensors
from maskwright.runtime.device import Device
from maskwright.tasks import analysis, batches
from maskwright.tasks.base import Task
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.examples import Examples
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, ExampleSizes, as_tensors


class Supervised:
    """The trainer's `Objective` for a supervised task and its data."""

    auxiliary_objectives = ()

    def __init__(self, examples: Examples, settings: ResolvedSettings, device: Device) -> None:
        self.task = task = examples.task
        self.train = examples.train
        self.valid = examples.valid
        self.settings = settings
        # These two need every batch padded to `seq_len`, and to `batch_size`.
        self.fixed_shape = device.kind == "xla" or settings.fast.cuda_graph
        self.labels = task.labels
        self.loss_weights = {str(settings.task): 1.0}
        self.chance_loss = task.chance_loss(self.train)
        self._lengths = self.train.lengths
        self._shortest = int(self._lengths.argmin())
        self._batches = lru_cache(2)(self._cut_batches)
        # A user with few examples cannot spare those that were held out, so the exported head is fitted on them too.
        self.refits_head = (
            settings.fit_head
            and task.has_linear_head
            and bool(examples.held_out)
            and head_fit.is_small(np.concatenate([self._lengths, self.valid.lengths]), len(self.labels))
        )
        refitted_rows = len(self._lengths) + len(self.valid.rows) if self.refits_head else 0
        self.sizes = ExampleSizes(
            tokens_per_row=self._lengths.sum() / self.rows_per_epoch(settings.seq_len),
            validation_rows=len(self.valid.rows) + refitted_rows,
            validation_examples=len(self.valid.row_counts),
            reads_first_token=task.head == "sequence" and not settings.model.mean_pooling,
        )

    def build_model(self, model_class: type[Model] = Model) -> Model:
        model = model_class(self.settings.model, [self.task.head], len(self.labels))
        for table in model.token_tables() if self.settings.freeze_words else []:
            table.requires_grad_(False)
        return model

    def rows_per_epoch(self, seq_len: int) -> float:
        """Count the places in an epoch's batches, a few of which may be empty."""
        size = self.settings.batch_size if self.settings.sampling > 1 else 1
        return size * math.ceil(len(self._lengths) / size)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        own, count = self.rows(rows, mine)
        return Batch(as_tensors(own), [count_targets(own)], int(own["documents"][:count].sum()))

    def rows(self, numbers: range, mine: slice) -> tuple[Rows, int]:
        """Return this rank's rows, and how many are examples. The others have no labels, and only fill a shape."""
        indices = self.indices(numbers)[mine].tolist()
        fillers = (len(numbers[mine]) if self.fixed_shape else 1) - len(indices)
        examples = [self.train.rows[index] for index in indices + [self._shortest] * fillers]
        own = batches.collate(examples, self.task, self.settings.language, self.fixed_shape)
        own["labels"][len(indices) :] = IGNORE
        return own, len(indices)

    def indices(self, numbers: range) -> np.ndarray:
        """Return which training rows the update with these row numbers has."""
        size = len(numbers)
        count = len(self._lengths)
        at_once = math.ceil(count / size) if self.settings.sampling > 1 else batches.per_pool(count, size)
        stretch, batch = divmod(numbers.start // size, at_once)
        return self._batches(stretch, size)[batch]

    def _cut_batches(self, stretch: int, batch_size: int) -> list[np.ndarray]:
        cut = batches.of_epoch if self.settings.sampling > 1 else batches.of_pool
        return cut(stretch, self._lengths, batch_size, self.settings.seed)

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        return self.task.loss(self.task.logits(model, rows).float(), rows)[None]

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        task = self.task
        language = self.settings.valid_language or self.settings.language
        batch_size = min(64, 2 * micro_batch * math.ceil(self.settings.seq_len / 128))
        logits, loss = predict_logits(task, model, self.valid, language, context, batch_size)
        scale = 1.0
        if self.settings.calibrate and task.gives_probabilities and math.isfinite(loss):
            of_targets, labels = self.valid.scored(logits)
            scale = task.logit_scale(of_targets, labels)
            logits = [scale * each for each in logits]
            loss = head_fit.mean_loss(task, torch.from_numpy(scale * of_targets), torch.from_numpy(labels))
        scores = task.score(self.train, self.valid, logits)
        return Eval(
            step=step,
            loss=loss,
            baseline=self.chance_loss,
            accuracy=scores.metrics.get("accuracy", next(iter(scores.metrics.values()))),
            metrics=scores.metrics,
            trivial_metrics=scores.trivial,
            distinct_predictions=scores.distinct_predictions,
            logit_scale=scale,
            analysis=analysis.summary(task, self.valid, logits),
        )

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        closing = head_fit.closing(self.task, model, self.train, context, epochs) if self.settings.fit_head else None
        return (
            {f"{model.output_layer}.weight": closing.weight, f"{model.output_layer}.bias": closing.bias}
            if closing
            else {}
        )

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        if not self.refits_head:
            return {}
        refitted = head_fit.refitted(self.task, model, self.train, self.valid, context)
        return {"weight": refitted.weight, "bias": refitted.bias}

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return []


@torch.no_grad()
def predict_logits(
    task: Task, model: Model, data: Dataset, language: str | None, context: RunContext, batch_size: int
) -> tuple[list[np.ndarray], float]:
    """Return each row's logits, and the mean loss. The ranks share the work, and all get the whole result."""
    device = context.device
    world = context.replicas
    if task.head == "embedding":
        encoded = [packed_texts.Text.of(row) for row in data.rows]
        return list(packed_texts.embed(model, encoded, task.vocabulary.ids["pad"], task.settings, context)), math.nan
    own_logits: dict[int, np.ndarray] = {}
    own_loss = 0.0
    for indices in batches.by_length(range(len(data.rows)), data.lengths, batch_size)[world.rank :: world.size]:
        arrays = batches.collate([data.rows[index] for index in indices], task, language, device.kind == "xla")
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
