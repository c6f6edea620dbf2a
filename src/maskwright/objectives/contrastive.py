"""What the two embedding tasks share: their batches, their loss and their validation."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.model.model import Model
from maskwright.objectives import contrastive_losses, packed_texts
from maskwright.objectives.packed_texts import Text
from maskwright.runtime.context import RunContext, Tensors
from maskwright.training.objective import Batch, as_tensors


class Example(NamedTuple):
    """A text, its match and any negatives; or two texts and the `score` of their likeness."""

    texts: list[Text]
    # For each text, a number that its duplicates share.
    identities: list[int]
    score: float | None = None


def identity(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def spread(vectors: np.ndarray) -> float:
    """Return one less the mean cosine between vectors: 0 if they have collapsed into one."""
    unit = torch.nn.functional.normalize(torch.from_numpy(vectors), dim=-1).flatten(0, -2)
    return float(unit.var(0, correction=0).sum())


class Contrastive(ABC):
    """A `CoupledObjective` over examples. Text c of example e has the number e × columns + c."""

    auxiliary_objectives = ()

    def __init__(self, settings: ResolvedSettings, pad_id: int, objective: str) -> None:
        self.settings = settings
        self.pad_id = pad_id
        self.labels: list[str] = []
        self.loss_weights = {objective: 1.0}

    @abstractmethod
    def examples(self, numbers: range) -> list[Example]:
        """Return the training examples that have these row numbers."""

    def build_model(self, model_class: type[Model] = Model) -> Model:
        return model_class(self.settings.model, ["embedding"])

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        examples = self.examples(rows)
        columns = len(examples[0].texts)
        own = [text for example in examples[mine] for text in example.texts]
        first = columns * range(len(rows))[mine].start
        packed = packed_texts.pack(own, range(first, first + len(own)), self.pad_id, self.settings)
        tokens = sum(len(text.ids) for text in own)
        return Batch(as_tensors(packed), [len(own) // columns], tokens, shared=_shared(examples))

    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        return packed_texts.pooled(model, rows, self.settings.embedding)

    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        temperature = self.settings.embedding.temperature
        if "scores" in shared:
            return contrastive_losses.ordering_losses(vectors, shared["scores"], temperature)
        return contrastive_losses.ranking_losses(vectors, shared["identities"], temperature)

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        return (self.vectors(model, rows) * rows["gradients"]).sum()[None]

    def embed(self, model: Model, examples: Sequence[Example], context: RunContext) -> np.ndarray:
        """Return the examples' vectors, [examples, columns, width]."""
        flat = [text for example in examples for text in example.texts]
        vectors = packed_texts.embed(model, flat, self.pad_id, self.settings, context)
        return vectors.reshape(len(examples), -1, vectors.shape[1])

    def mean_loss(self, vectors: np.ndarray, examples: Sequence[Example]) -> float:
        """Return the loss over batches of the training size."""
        size = self.settings.batch_size
        parts = [slice(start, start + size) for start in range(0, len(examples), size)]
        sums = [self.example_losses(torch.from_numpy(vectors[part]), _shared(examples[part])).sum() for part in parts]
        return math.fsum(map(float, sums)) / len(examples)

    def loss_of_guessing(self, examples: Sequence[Example]) -> float:
        """Return the loss of a model that gives every text the same vector."""
        return self.mean_loss(np.ones((len(examples), len(examples[0].texts), 1), np.float32), examples)

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return []


def _shared(examples: Sequence[Example]) -> dict[str, Tensor]:
    shared = {"identities": torch.tensor([example.identities for example in examples])}
    if examples[0].score is not None:
        shared["scores"] = torch.tensor([example.score for example in examples])
    return shared
