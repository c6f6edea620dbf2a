"""The interface between the trainer and what is being learned."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Eval


def as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()}


@dataclass(frozen=True)
class Batch:
    """This rank's part of an update."""

    # Every tensor has one entry per row.
    rows: Tensors
    # How many targets each objective has in these rows.
    targets: list[int]
    # Without padding.
    tokens: int
    # For sampled softmax, and the same on every rank. Empty for the exact loss.
    candidates: Tensors = field(default_factory=dict)
    # A `CoupledObjective`'s facts about the examples of all ranks, such as `identities` [examples, texts of each].
    shared: Tensors = field(default_factory=dict)


class Objective(Protocol):
    """Builds the model and the batches, and computes the losses and the validation scores."""

    @property
    def loss_weights(self) -> Mapping[str, float]:
        """The objectives, in the order of `losses` and `Batch.targets`, each with its weight in the training loss."""

    @property
    def auxiliary_objectives(self) -> Collection[str]:
        """Those that only shape the model. They are logged apart, so that the loss can stand beside its baseline."""

    @property
    def chance_loss(self) -> float:
        """The training loss of a model that knows only how frequent each answer is."""

    @property
    def labels(self) -> list[str]:
        """The names of the classes that the model's head predicts, if any."""

    def build_model(self, model_class: type[Model] = Model) -> Model:
        """Return the model with this objective's heads, not yet initialised."""

    def rows_per_epoch(self, seq_len: int) -> float: ...

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        """Build the `mine` part of the update that has these row numbers. The same numbers give the same batch."""

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        """Return each objective's loss, summed over its targets."""

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        """Score the model on the validation set. All ranks call this together, and get the same result."""

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        """Return a few predictions to show in the report."""


class ExampleSizes(NamedTuple):
    """What a set of labelled examples costs, and how much its scores can tell."""

    # The mean, without padding.
    tokens_per_row: float
    # The rows that one validation runs the model on, counted as in a batch.
    validation_rows: int
    validation_examples: int
    # Whether the last block works on the first token alone.
    reads_first_token: bool = False


@runtime_checkable
class LabelledObjective(Objective, Protocol):
    """An objective on a fixed set of examples. The first of its validations' `metrics` chooses the best model."""

    @property
    def sizes(self) -> ExampleSizes: ...

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        """Return any weights to put in the model after so many epochs have ended its run, before it is validated."""

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        """Return the `weight` and `bias` of an output layer to export in place of the model's own, or nothing."""


@runtime_checkable
class CoupledObjective(Objective, Protocol):
    """An objective whose loss compares all the examples of an update, and so is no sum over rows.

    Its rows have `texts` [rows, slots]: the number of each slot's text in the update, or -1. Its `losses` returns the
    product of the vectors with `rows["gradients"]`, which passes those gradients on to the weights.
    """

    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        """Return the vector in each slot, [rows, slots, width]."""

    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        """Return each example's loss, given all vectors as [examples, texts of each, width]."""
