"""Trains a task on examples that are held in memory, each with its labels."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.families.base import FastPath
from maskwright.model.model import Model
from maskwright.objectives import head_fit
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks import batches, packer
from maskwright.tasks.examples import Examples
from maskwright.tasks.registry import task_class
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, Cost, ExampleSizes, Objective, as_tensors

# The heads that can read several examples in a row, each with the columns that belong to an example and not its places.
_PACKED_COLUMNS: dict[str, tuple[str, ...]] = {"sequence": ("labels",), "span": ("labels",), "token": (), "phrases": ()}


class Supervised(Objective):
    """Its loss is the cross-entropy of each target's class. Another loss is a subclass."""

    obstacles: ClassVar[Mapping[FastPath, str]] = {"compile": "its batches differ in shape"}
    has_noisy_loss = True
    sizes: ExampleSizes

    def __init__(self, examples: Examples, settings: ResolvedSettings, context: RunContext) -> None:
        self.examples = examples
        self.task = task = examples.task
        self.train = examples.train
        self.valid = examples.valid
        self.settings = settings
        self.fixed_shapes = context.device.kind == "xla"
        # XLA divides one shape's rows over its chips, and a stock class cannot keep a row's examples apart.
        can_pack = task.head in _PACKED_COLUMNS and not (self.fixed_shapes or settings.model.traits.is_stock)
        self.packs = settings.fast.packed_examples and can_pack
        self.heads = [task.head]
        self.labels = task.labels
        self.loss_weights = {str(settings.task): 1.0}
        self.chance_loss = self.loss_of_guessing()
        self._lengths = self.train.example_lengths
        self._shortest = int(self._lengths.argmin())
        self._batches = lru_cache(2)(self._cut_batches)
        # A user with few examples cannot spare those that were held out, so the exported head is fitted on them too.
        self.refits_head = (
            settings.fit_head
            and task.has_linear_head
            and bool(examples.held_out)
            and head_fit.is_small(np.concatenate([self._lengths, self.valid.example_lengths]), len(self.labels))
        )
        validation_rows = len(self.valid.example_lengths)
        refitted_rows = len(self._lengths) + validation_rows if self.refits_head else 0
        self.sizes = ExampleSizes(
            tokens_per_row=self._lengths.sum() / self.rows_per_epoch(settings.seq_len),
            validation_rows=validation_rows + refitted_rows,
            validation_examples=len(self.valid.row_counts),
        )

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        reads_first_token = task_class(settings.task).head == "sequence" and not settings.model.mean_pooling
        return Cost(read_share=1 / seq_len if reads_first_token else 1.0)

    def loss(self, outputs: Tensor, rows: Tensors) -> Tensor:
        """Return the loss summed over the targets: the entries of `rows["labels"]` that are not `IGNORE`."""
        labels = rows["labels"][:, : outputs.shape[1]]
        return F.cross_entropy(outputs.flatten(0, 1), labels.flatten(), reduction="sum")

    @staticmethod
    def divergence(outputs: Tensor, teacher: Tensor) -> Tensor:
        """Return each target's loss with a teacher's outputs for its label, which is 0 where the two agree."""
        return F.kl_div(outputs.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True).sum(-1)

    def loss_of_guessing(self) -> float:
        targets = self.train.targets
        _, counts = np.unique(targets[targets != IGNORE], return_counts=True)
        shares = counts / counts.sum()
        return float(-(shares * np.log(shares)).sum())

    def rows_per_epoch(self, seq_len: int) -> float:
        """Count the places in an epoch's batches, a few of which may be empty."""
        size = self.settings.batch_size if self.settings.sampling > 1 else 1
        return size * math.ceil(len(self._lengths) / size)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        indices = self.indices(rows)[mine]
        own = self._packed(indices, len(rows[mine])) if self.packs and len(indices) else self.rows(rows, mine)[0]
        return Batch(as_tensors(own), [count_targets(own["labels"])], int(self._lengths[indices].sum()))

    def _packed(self, indices: np.ndarray, most_examples: int) -> Rows:
        settings = self.settings
        by_slot = _PACKED_COLUMNS[self.task.head]
        examples = self.train.rows.select(indices, ("ids", "segments", "labels", "phrases"))
        sizes = [packer.size_of(example, by_slot) for example in examples]
        if self.fixed_shapes:
            arrangement = packer.fixed(sizes, settings.seq_len, most_examples)
        else:
            arrangement = packer.cheapest(sizes, settings.seq_len, settings.model.width)
        rows = batches.packed(examples, arrangement, self.task.vocabulary.ids["pad"], settings, by_slot)
        if "phrases" in rows:  # their tokens and parents, which count from 1, move with their example
            starts = np.arange(arrangement.length) - rows["positions"]
            rows["phrases"] += starts[..., None] * (rows["phrases"] > 0)
        return rows

    def rows(self, numbers: range, mine: slice) -> tuple[Rows, int]:
        """Return this rank's examples, one a row, and their number. Further rows only fill a shape."""
        indices = self.indices(numbers)[mine].tolist()
        fillers = (len(numbers[mine]) if self.fixed_shapes else 1) - len(indices)
        examples = [self.train.rows[index] for index in indices + [self._shortest] * fillers]
        own = batches.collate(examples, self.task, self.settings.language, self.fixed_shapes)
        own["labels"][len(indices) :] = IGNORE
        return own, len(indices)

    def indices(self, numbers: range) -> np.ndarray:
        """Return which training examples the update with these row numbers has."""
        size = len(numbers)
        count = len(self._lengths)
        at_once = math.ceil(count / size) if self.settings.sampling > 1 else batches.per_pool(count, size)
        stretch, batch = divmod(numbers.start // size, at_once)
        return self._batches(stretch, size)[batch]

    def _cut_batches(self, stretch: int, batch_size: int) -> list[np.ndarray]:
        cut = batches.of_epoch if self.settings.sampling > 1 else batches.of_pool
        return cut(stretch, self._lengths, batch_size, self.settings.seed)

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        outputs = model.outputs(rows).float()
        if "starts" in rows and _PACKED_COLUMNS[self.heads[0]]:
            outputs, rows = self.unpacked(outputs, rows)
        return self.loss(outputs, rows)[None]

    def unpacked(self, outputs: Tensor, rows: Tensors) -> tuple[Tensor, Tensors]:
        """Return the outputs and labels of packed rows with a row for each slot, which is what `loss` takes."""
        return outputs.flatten(0, 1)[:, None], {"labels": rows["labels"].flatten(0, 1)}

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        batch_size = min(64, 2 * micro_batch * math.ceil(self.settings.seq_len / 128))
        outputs, loss = self.validation_outputs(model, context, batch_size)
        scale = 1.0
        calibrates = self.settings.calibrate and self.task.gives_probabilities and math.isfinite(loss)
        if calibrates or self.valid.is_averaged:
            logits, labels = self.valid.scored(outputs)
            scale = self.task.logit_scale(logits, labels) if calibrates else 1.0
            outputs = [scale * each for each in outputs]
            loss = head_fit.mean_loss(self, torch.from_numpy(scale * logits), torch.from_numpy(labels))
        return self.examples.validation(outputs, step=step, loss=loss, baseline=self.chance_loss, logit_scale=scale)

    @torch.no_grad()
    def validation_outputs(self, model: Model, context: RunContext, batch_size: int) -> tuple[list[np.ndarray], float]:
        """Return each row's outputs, and the mean loss. The ranks share the work, and all get the whole result."""
        data = self.valid
        language = self.settings.valid_language or self.settings.language
        losses = []

        def compute(indices: list[int]) -> dict[int, np.ndarray]:
            examples = [data.rows[index] for index in indices]
            arrays = batches.collate(examples, self.task, language, context.device.kind == "xla")
            rows = context.device.to_device(as_tensors(arrays))
            outputs = model.outputs(rows, self.task.head).float()
            losses.append(float(self.loss(outputs, rows)))
            return dict(zip(indices, outputs.cpu().numpy(), strict=True))

        found = context.by_row(compute, batches.by_length(range(len(data.rows)), data.lengths, batch_size))
        mean_loss = sum(context.replicas.all_gather_object(sum(losses))) / max(1, count_targets(data.targets))
        return [found[index] for index in range(len(data.rows))], mean_loss

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        if not (self.settings.fit_head and (closing := head_fit.closing(self, model, context, epochs))):
            return {}
        return {f"{model.output_layer}.weight": closing.weight, f"{model.output_layer}.bias": closing.bias}

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        refitted = head_fit.refitted(self, model, context)
        return {"weight": refitted.weight, "bias": refitted.bias}


class Numbers(Supervised):
    def loss(self, outputs: Tensor, rows: Tensors) -> Tensor:
        labels = rows["labels"][:, 0]
        return ((outputs[:, 0, 0] - labels) * (labels != IGNORE)).square().sum()

    @staticmethod
    def divergence(outputs: Tensor, teacher: Tensor) -> Tensor:
        return (outputs - teacher).square().sum(-1)

    def loss_of_guessing(self) -> float:
        return float(self.train.targets.var())


class Flags(Supervised):
    def loss(self, outputs: Tensor, rows: Tensors) -> Tensor:
        flags = rows["labels"][:, :1].float()
        return F.binary_cross_entropy_with_logits(outputs, flags, weight=(flags != IGNORE).float(), reduction="sum")

    @staticmethod
    def divergence(outputs: Tensor, teacher: Tensor) -> Tensor:
        as_two_classes = (F.pad(logits[..., None], (1, 0)) for logits in (outputs, teacher))
        return Supervised.divergence(*as_two_classes).sum(-1)

    def loss_of_guessing(self) -> float:
        shares = torch.from_numpy(self.train.targets.mean(0))
        return float(F.binary_cross_entropy(shares, shares))


class Spans(Supervised):
    """A row's two labels are places among its tokens."""

    def unpacked(self, outputs: Tensor, rows: Tensors) -> tuple[Tensor, Tensors]:
        labels = rows["labels"]
        slots = torch.arange(1, labels.shape[1] + 1, device=labels.device)
        own = {
            "documents": (rows["documents"][:, None] == slots[:, None]).flatten(0, 1),
            "labels": labels.where(labels == IGNORE, labels + rows["starts"][..., None]).flatten(0, 1),
        }
        return outputs[:, None].expand(-1, len(slots), -1, -1).flatten(0, 1), own

    def loss(self, outputs: Tensor, rows: Tensors) -> Tensor:
        logits = outputs.masked_fill(rows["documents"][..., None] == 0, -1e4)
        return F.cross_entropy(logits, rows["labels"][:, :2], reduction="sum")

    def loss_of_guessing(self) -> float:
        return float(np.log(self.train.lengths).mean())


def count_targets(labels: np.ndarray) -> int:
    return int((labels != IGNORE).sum())
