"""What the two embedding objectives share: their batches, their loss and their validation."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.sampling.packing import Rows
from maskwright.model import pooling
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks.embed import Text, are_right, unit
from maskwright.training.objective import Batch, CoupledObjective, as_tensors

# Short texts are packed into rows of this length: long enough to leave little padding, and still cheap to attend over.
_LEAST_ROW = 64
_TOKENS_PER_PASS = 4096


class Example(NamedTuple):
    """A text, its match and any negatives; or two texts and the `score` of their likeness."""

    texts: list[Text]
    # For each text, a number that its duplicates share.
    identities: list[int]
    score: float | None = None


def spread(vectors: np.ndarray) -> float:
    """Return one less the mean cosine between vectors: 0 if they have collapsed into one."""
    return float(np.concatenate(unit(vectors)).var(0).sum())


class Contrastive(CoupledObjective):
    """Text c of example e has the number e × columns + c. Vectors are [examples, columns, width]."""

    heads = ("embedding",)

    def __init__(self, settings: ResolvedSettings, pad_id: int, loss_name: str) -> None:
        self.settings = settings
        self.pad_id = pad_id
        self.loss_weights = {loss_name: 1.0}

    @abstractmethod
    def examples(self, numbers: range) -> list[Example]:
        """Return the training examples that have these row numbers."""

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        examples = self.examples(rows)
        columns = len(examples[0].texts)
        own = [text for example in examples[mine] for text in example.texts]
        first = columns * range(len(rows))[mine].start
        packed = _pack(own, range(first, first + len(own)), self.pad_id, self.settings)
        tokens = sum(len(text.ids) for text in own)
        return Batch(as_tensors(packed), [len(own) // columns], tokens, shared=_shared(examples))

    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        return pooling.pool(model(rows), rows["owners"], rows["texts"].shape[1], self.settings.embedding.pooling)

    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        temperature = self.settings.embedding.temperature
        if "scores" in shared:
            return _ordering_losses(vectors, shared["scores"], temperature)
        return _ranking_losses(vectors, shared["identities"], temperature)

    @torch.no_grad()
    def embed(self, model: Model, examples: Sequence[Example], context: RunContext) -> np.ndarray:
        """Return the examples' finished vectors. The ranks share the work, and all get the whole result."""
        world = context.replicas
        texts = [text for example in examples for text in example.texts]
        by_length = sorted(range(len(texts)), key=lambda index: -len(texts[index].ids))[world.rank :: world.size]
        own = torch.zeros(len(texts), self.settings.model.width)
        while by_length:
            count = max(1, _TOKENS_PER_PASS // len(texts[by_length[0]].ids))
            numbers, by_length = by_length[:count], by_length[count:]
            rows = as_tensors(_pack([texts[index] for index in numbers], numbers, self.pad_id, self.settings))
            with context.device.autocast():
                vectors = self.vectors(model, context.device.to_device(rows)).cpu()
            is_text = rows["texts"] >= 0
            own[rows["texts"][is_text]] = vectors[is_text]
            context.advance()
        whole = torch.from_numpy(np.sum(world.all_gather_object(own.numpy()), axis=0))
        return (
            pooling.finished(whole, self.settings.embedding).numpy().reshape(len(examples), len(examples[0].texts), -1)
        )

    def mean_loss(self, vectors: np.ndarray, examples: Sequence[Example]) -> float:
        """Return the loss over batches of the training size."""
        size = self.settings.batch_size
        parts = [slice(start, start + size) for start in range(0, len(examples), size)]
        sums = [self.example_losses(torch.from_numpy(vectors[part]), _shared(examples[part])).sum() for part in parts]
        return math.fsum(map(float, sums)) / len(examples)

    def loss_of_guessing(self, examples: Sequence[Example]) -> float:
        """Return the loss of a model that gives every text the same vector."""
        return self.mean_loss(np.ones((len(examples), len(examples[0].texts), 1), np.float32), examples)


def _shared(examples: Sequence[Example]) -> dict[str, Tensor]:
    shared = {"identities": torch.tensor([example.identities for example in examples])}
    if examples[0].score is not None:
        shared["scores"] = torch.tensor([example.score for example in examples])
    return shared


def _ranking_losses(vectors: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """Return each example's InfoNCE loss, with in-batch negatives (Henderson et al., 2017)."""
    vectors = F.normalize(vectors, dim=-1)
    candidates = vectors[:, 1:].transpose(0, 1).flatten(0, 1)
    is_left_out = are_right(identities).fill_diagonal_(False)
    logits = (vectors[:, 0] @ candidates.T / temperature).masked_fill(is_left_out, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")


def _ordering_losses(vectors: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """Return CoSENT's loss (Huang et al., 2024) once for each pair: their cosines should be ordered as their scores."""
    cosines = F.cosine_similarity(vectors[:, 0], vectors[:, 1]) / temperature
    excesses = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(excesses.flatten(), (0, 1)).logsumexp(0).expand(len(vectors))


def _pack(texts: Sequence[Text], numbers: Sequence[int], pad_id: int, settings: Settings) -> Rows:
    """Pack texts into rows, longest first. `texts` [rows, slots] then holds their numbers, and -1 in empty slots."""
    longest = max(len(text.ids) for text in texts)
    one_a_row = settings.model.traits.is_stock  # its attention cannot keep texts apart
    length = longest if one_a_row else 8 * math.ceil(max(longest, _LEAST_ROW) / 8)
    used = np.zeros(len(texts), np.int64)
    members: list[list[int]] = [[] for _ in texts]
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].ids)):
        size = len(texts[index].ids)
        row = int(np.argmax(used + size <= length))
        used[row] += length if one_a_row else size
        members[row].append(index)
    members = [row for row in members if row]

    rows = {name: np.zeros((len(members), length), np.int64) for name in ("documents", "positions", "owners")}
    rows["ids"] = np.full((len(members), length), pad_id)
    rows["languages"] = np.full_like(rows["ids"], settings.model.language_id(settings.language))
    rows["texts"] = np.full((len(members), max(map(len, members))), -1)
    for row, indices in enumerate(members):
        start = 0
        for slot, index in enumerate(indices):
            ids, unpooled, _ = texts[index]
            end = start + len(ids)
            rows["ids"][row, start:end] = ids
            rows["documents"][row, start:end] = slot + 1
            rows["positions"][row, start:end] = np.arange(len(ids))
            rows["owners"][row, start + unpooled : end] = slot + 1
            rows["texts"][row, slot] = numbers[index]
            start = end
    return rows
