"""Trains a classifier on texts that are longer than its rows. A text's logits are the mean of its windows'.

The loss is that of the mean, as the predictor takes it. So a window that says nothing about the label is not made to.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import IGNORE
from maskwright.families.base import FastPath
from maskwright.model.model import Model
from maskwright.objectives.supervised import Supervised, count_targets
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks import batches, packer
from maskwright.tasks.dataset import Example
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, Cost, CoupledObjective, as_tensors


class Windows(CoupledObjective):
    """Its vectors are the windows' logits. So a text of any length fits, a few windows at a time."""

    obstacles: ClassVar[Mapping[FastPath, str]] = {
        **CoupledObjective.obstacles,
        "shard": "a long text's windows are combined outside the sharded module (--no-windows cuts texts instead)",
        "cuda_graph": "its texts have different numbers of windows",
    }
    has_noisy_loss = True

    def __init__(self, whole: Supervised) -> None:
        """`whole` has the examples, their order and the loss, and validates."""
        self._whole = whole
        self._targets = whole.train.targets
        self._edges = whole.train.example_edges
        for name in ("settings", "heads", "labels", "loss_weights", "chance_loss", "sizes", "refits_head"):
            setattr(self, name, getattr(whole, name))
        self.fixed_shapes = whole.fixed_shapes

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        return Supervised.cost(settings, seq_len)

    def rows_per_epoch(self, seq_len: int) -> float:
        return self._whole.rows_per_epoch(seq_len)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        indices = self._whole.indices(rows)
        counts = np.zeros(len(rows), int)
        counts[: len(indices)] = self._edges[indices + 1] - self._edges[indices]
        labels = np.full((len(rows), *self._targets.shape[1:]), IGNORE, self._targets.dtype)
        labels[: len(indices)] = self._targets[indices]
        columns = _power_of_two(counts.max())
        places = [(at, window) for at in range(len(indices))[mine] for window in range(counts[at])]
        # A rank without examples runs one window, which belongs to none.
        numbers = [at * columns + window for at, window in places] or [-1]
        own = np.array([self._edges[indices[at]] + window for at, window in places] or [0])
        windows = self._whole.train.rows.select(own, ("ids", "segments"))
        packed = self._packed([each | {"texts": np.array(at)} for each, at in zip(windows, numbers, strict=True)])
        weights = np.zeros((len(rows), columns), np.float32)
        for at, first in enumerate(self._edges[indices]):
            weights[at, : counts[at]] = self._whole.train.weights[first : first + counts[at]]
        shared = as_tensors({"weights": weights, "labels": labels})
        tokens = sum(len(window["ids"]) for window in windows) if places else 0
        return Batch(packed, [count_targets(labels[mine])], tokens, shared=shared)

    def _packed(self, windows: list[Example]) -> Tensors:
        settings = self.settings
        sizes = [len(window["ids"]) for window in windows]
        if self.fixed_shapes:
            rows = range(_power_of_two(len(sizes)))
            arrangement = packer.Arrangement([[at] if at < len(sizes) else [] for at in rows], settings.seq_len, 1)
        elif self._whole.packs:
            arrangement = packer.cheapest(sizes, settings.seq_len, settings.model.width)
        else:
            arrangement = packer.first_fit(sizes, max(sizes), slots=1)
        pad = self._whole.task.vocabulary.ids["pad"]
        return as_tensors(batches.packed(windows, arrangement, pad, settings, by_slot=["texts"]))

    def layout(self, shared: Tensors) -> torch.Size:
        return shared["weights"].shape

    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        return model.outputs(rows).float()

    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        means = (vectors * shared["weights"][..., None]).sum(1, keepdim=True)
        pairs = zip(means[:, None], shared["labels"][:, None, None], strict=True)
        return torch.stack([self._whole.loss(logits, {"labels": labels}) for logits, labels in pairs])

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        return self._whole.evaluate(model, context, micro_batch, step)

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        return self._whole.closing_weights(model, context, epochs)

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        return self._whole.refitted_head(model, context)


def _power_of_two(least: int) -> int:
    return 1 << math.ceil(math.log2(least))
