"""The interface between the trainer and what is being learned."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.families.base import FastPath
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
    # How many targets each loss has in these rows.
    targets: list[int]
    # Without padding.
    tokens: int
    # For sampled softmax, and the same on every rank. Empty for the exact loss.
    candidates: Tensors = field(default_factory=dict)
    # A `CoupledObjective`'s facts about the examples of all ranks, such as `identities` [examples, texts of each].
    shared: Tensors = field(default_factory=dict)


class Cost(NamedTuple):
    """How an objective's work differs from one pass through the encoder. Memory and utilisation follow from it."""

    # Blocks that a step runs beyond the encoder's own, as a generator's.
    extra_blocks: int = 0
    # The shares of the tokens whose final states are read, and at which the vocabulary is scored.
    read_share: float = 1.0
    scored_share: float = 0.0
    # Of any other head, for each token: its multiplications, and what it keeps for the backward pass.
    head_multiplications: float = 0.0
    head_bytes: float = 0.0


class ExampleSizes(NamedTuple):
    """What a set of labelled examples costs, and how much its scores can tell."""

    # The mean, without padding.
    tokens_per_row: float
    # The rows that one validation runs the model on, counted as in a batch.
    validation_rows: int
    validation_examples: int
    # If not 0: the last validation is the best unless another leads it by more than this.
    noise_at_the_end: float = 0.0


class Objective(ABC):
    """Builds the model and the batches, and computes the losses and the validation scores."""

    # Why it cannot take a fast path.
    obstacles: ClassVar[Mapping[FastPath, str]] = {}
    # Whether a batch's loss says little, as that of a few labels does.
    has_noisy_loss: ClassVar[bool] = False
    # Losses that only shape the model. They are logged apart, so that the loss can stand beside its baseline.
    auxiliary_losses: ClassVar[Collection[str]] = ()

    settings: ResolvedSettings
    # The model's heads, and the names of the classes that they predict.
    heads: Sequence[str]
    labels: Sequence[str] = ()
    # The losses, in the order of `losses` and `Batch.targets`, each with its weight in the training loss.
    loss_weights: dict[str, float]
    # The training loss of a model that knows only how frequent each answer is.
    chance_loss: float
    # Only on a fixed set of examples. The first of its validations' `metrics` then chooses the best model.
    sizes: ExampleSizes | None = None
    # Whether `refitted_head` returns weights.
    refits_head = False
    # Set before step 1 if batches must have one of a few shapes, as for a graph or a compiler.
    fixed_shapes = False

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        """Return the cost from the settings alone, so that a size can be chosen by it."""
        return Cost()

    @classmethod
    def obstacle(cls, path: FastPath, settings: Settings) -> str | None:
        """Say why this objective, or its model, cannot take a fast path."""
        return cls.obstacles.get(path) or settings.model.traits.obstacles.get(path)

    def flops_per_token(self, seq_len: int, scored_tokens: int | None = None) -> float:
        """Return the operations in matrix products, forward and backward, without those that are skipped."""
        seq_len = min(seq_len, round(self.sizes.tokens_per_row)) if self.sizes else seq_len
        return self.operations_per_token(self.settings, seq_len, scored_tokens)

    @classmethod
    def operations_per_token(cls, settings: ResolvedSettings, seq_len: int, scored_tokens: int | None) -> float:
        """Return the same from the settings alone, for texts of this length."""
        config = settings.model
        cost = cls.cost(settings, seq_len)
        blocks: list[float] = []
        for layer in range(config.depth + cost.extra_blocks):
            span = min(seq_len, config.local_window) if config.is_local(layer) else seq_len
            blocks.append(config.block_parameters + 2 * config.width * span)
        if "sparse_last_block" not in config.traits.obstacles:
            keys_and_values = 2 * config.width**2
            blocks[-1] = keys_and_values + cost.read_share * (blocks[-1] - keys_and_values)
        output = (config.width + (scored_tokens or config.vocab_size)) * config.table_width
        # A multiplication and an addition, once forward and twice backward.
        return 6 * (sum(blocks) + cost.scored_share * output + cost.head_multiplications)

    def build_model(self, model_class: type[Model] = Model) -> Model:
        """Return the model, not yet initialised."""
        model = model_class(self.settings.model, self.heads, len(self.labels))
        for table in model.token_tables() if self.settings.freeze_words else ():
            table.requires_grad_(False)
        return model

    @abstractmethod
    def rows_per_epoch(self, seq_len: int) -> float: ...

    @abstractmethod
    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        """Build the `mine` part of the update that has these row numbers. The same numbers give the same batch."""

    @abstractmethod
    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        """Return each loss, summed over its targets. It may use only what `without_data` keeps."""

    def without_data(self) -> Self:
        """Return a copy for another process, which can only build the model and compute the losses."""
        outline = object.__new__(type(self))
        vars(outline).update({name: getattr(self, name) for name in ("settings", "heads", "labels", "loss_weights")})
        return outline

    @abstractmethod
    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        """Score the model on the validation set. All ranks call this together, and get the same result."""

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        """Return a few predictions to show in the report."""
        return []

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        """Return any weights to put in the model after so many epochs have ended its run, before it is validated."""
        return {}

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        """Return the `weight` and `bias` of an output layer to export in place of the model's own."""
        return {}


class CoupledObjective(Objective):
    """An objective whose loss needs several rows at once, as to compare all the examples of an update.

    Its rows have `texts` [rows, slots]: the number of each slot's text in the update, or -1.
    """

    obstacles: ClassVar[Mapping[FastPath, str]] = {
        "shard": "a loss over the whole batch runs outside the sharded module",
        "compile": "its batches differ in shape",
    }

    @abstractmethod
    def layout(self, shared: Tensors) -> torch.Size:
        """Return how many examples the update has, and the most texts that each has."""

    @abstractmethod
    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        """Return the vector in each slot, [rows, slots, width]."""

    @abstractmethod
    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        """Return each example's loss, given all vectors as [examples, texts of each, width]."""

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        """Pass the vectors' gradients, which the step has computed and put in the rows, on to the weights."""
        return (self.vectors(model, rows) * rows["gradients"]).sum()[None]
