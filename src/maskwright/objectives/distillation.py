"""Trains a student on its teacher's stored outputs: its answers, and the features that it gave them from.

See Hinton et al., "Distilling the Knowledge in a Neural Network" (2015), and Romero et al., "FitNets" (2015).
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.families.base import FastPath
from maskwright.model.heads import finished, pool
from maskwright.model.model import Model
from maskwright.objectives.registry import for_task
from maskwright.objectives.supervised import Supervised
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks import batches, packer
from maskwright.tasks.dataset import Example
from maskwright.tasks.examples import Examples
from maskwright.tasks.transfer_set import TOKEN, TransferSet
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, Cost, ExampleSizes, Objective, as_tensors

# Of guessing's loss, where the teacher hardly varies.
_LEAST_SPREAD = 1e-3
_CLOSING_TOKENS = 50_000
_NO_ENTITY = "O"
_OF_TARGETS = ("features", "logits", "is_target")


def features_and_logits(model: Model, rows: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return both for the rows' targets, [B, slots or L, ...]. An embedding model has its vectors, and no logits."""
    if not model.output_layer:
        pooled = pool(
            model(rows), rows["documents"] * rows["is_marked"], rows["starts"].shape[1], settings.embedding.pooling
        )
        vectors = finished(pooled.flatten(0, 1), settings.embedding).unflatten(0, pooled.shape[:2])
        return vectors, vectors[..., :0]
    (features,) = model.label_features(rows, [model.config.mean_pooling])
    with torch.autocast(features.device.type, enabled=False):  # a number to regress needs more digits than 16 bits have
        return features.float(), model.get_submodule(model.output_layer)(features.float())


def as_example(tokens: np.ndarray) -> Example:
    return {name: tokens[name].astype(np.int64) for name in TOKEN.names or ()}


class Distillation(Objective):
    """Each loss is a share of what it is for a constant guess, so that they weigh alike. Validation is on labels."""

    obstacles: ClassVar[Mapping[FastPath, str]] = Supervised.obstacles
    has_noisy_loss = True
    chance_loss = 1.0
    sizes: ExampleSizes

    def __init__(
        self,
        examples: Examples,
        transfer: TransferSet,
        student_ids: np.ndarray,
        sample: np.ndarray,
        settings: ResolvedSettings,
        context: RunContext,
    ) -> None:
        """`student_ids` has the student's id for each of the teacher's; `sample`, some of the teacher's outputs."""
        self.settings = settings
        self.fixed_shapes = context.device.kind == "xla"
        self._transfer = transfer
        self._lengths = transfer.lengths
        self._student_ids = student_ids
        self._pad_id = examples.task.vocabulary.ids["pad"]
        # XLA divides one shape's rows over its chips, and a stock class cannot keep a row's examples apart.
        self._packs = settings.fast.packed_examples and not (self.fixed_shapes or settings.model.traits.is_stock)
        self._epoch = lru_cache(2)(lambda epoch, size: batches.of_epoch(epoch, self._lengths, size, settings.seed))
        self._on_labels = for_task(settings.task)(examples, settings, context)
        self.heads = self._on_labels.heads
        self.labels = self._on_labels.labels
        assert self._on_labels.sizes
        self.sizes = self._on_labels.sizes._replace(tokens_per_row=self._lengths.sum() / self.rows_per_epoch(0))
        features = torch.from_numpy(sample["features"].astype(np.float32))
        logits = torch.from_numpy(self._scaled(sample["logits"]))
        errors = self._errors(features.mean(0), logits.mean(0), {"features": features, "logits": logits})
        self._of_guessing = [max(_LEAST_SPREAD, float(each.mean())) for each in errors.values()]
        self.loss_weights = dict.fromkeys(errors, 1 / len(errors))

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        return Supervised.cost(settings, seq_len)

    def rows_per_epoch(self, seq_len: int) -> float:
        return self.settings.batch_size * math.ceil(len(self._lengths) / self.settings.batch_size)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        size = len(rows)
        epoch, number = divmod(rows.start // size, math.ceil(len(self._lengths) / size))
        indices = self._epoch(epoch, size)[number][mine].tolist()
        # A rank without examples runs one, of which nothing is a target.
        read = indices or [int(self._lengths.argmin())]
        stored = zip(self._transfer.tokens(read), self._transfer.outputs(read), strict=True)
        examples = [self._example(tokens, outputs) for tokens, outputs in stored]
        arrangement = self._arranged(self._lengths[read].tolist(), len(rows[mine]))
        own = batches.packed(
            examples, arrangement, self._pad_id, self.settings, () if self._transfer.by_token else _OF_TARGETS
        )
        own["is_target"] *= bool(indices)
        targets = [int(own["is_target"].sum())] * len(self.loss_weights)
        return Batch(as_tensors(own), targets, int(self._lengths[indices].sum()))

    def _example(self, tokens: np.ndarray, outputs: np.ndarray) -> Example:
        example = as_example(tokens)
        example["ids"] = self._student_ids[example["ids"]]
        if self._transfer.by_token:
            by_place = np.zeros(len(tokens), outputs.dtype)
            by_place[tokens["is_marked"]] = outputs
            targets, is_target = by_place, tokens["is_marked"]
        else:
            targets, is_target = outputs[0], np.array(True)
        stored = (targets["features"], self._scaled(targets["logits"]), is_target)
        return example | dict(zip(_OF_TARGETS, stored, strict=True))

    def _scaled(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray((logits - self.settings.target_mean) / self.settings.target_std)

    def _arranged(self, sizes: list[int], most_examples: int) -> packer.Arrangement:
        settings = self.settings
        if not self._packs:
            rows = most_examples if self.fixed_shapes else len(sizes)
            members = [[at] if at < len(sizes) else [] for at in range(rows)]
            return packer.Arrangement(members, settings.seq_len if self.fixed_shapes else max(sizes), 1)
        if self.fixed_shapes:
            return packer.fixed(sizes, settings.seq_len, most_examples)
        return packer.cheapest(sizes, settings.seq_len, settings.model.width)

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        errors = self._errors(*features_and_logits(model, rows, self.settings), rows).values()
        shares = (each / guessing for each, guessing in zip(errors, self._of_guessing, strict=True))
        return torch.stack([torch.where(rows["is_target"], each, 0).sum() for each in shares])

    def _errors(self, features: Tensor, logits: Tensor, teacher: Tensors) -> dict[str, Tensor]:
        kind = for_task(self.settings.task)
        errors = {"answers": kind.divergence(logits, teacher["logits"])} if issubclass(kind, Supervised) else {}
        return errors | {"features": (features - teacher["features"]).square().sum(-1)}

    def without_data(self) -> Self:
        outline = super().without_data()
        outline._of_guessing = self._of_guessing
        return outline

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        return self._on_labels.evaluate(model, context, micro_batch, step)

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        return self._on_labels.refitted_head(model, context)

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        """Have a tagger leave as many words without a tag as its teacher does.

        A student is less sure than its teacher, and in doubt the commonest tag wins. So it would find fewer entities.
        """
        if not (self._transfer.by_token and _NO_ENTITY in self.labels and len(self.labels) > 1):
            return {}
        outside = self.labels.index(_NO_ENTITY)
        size = self.settings.batch_size

        def leads(steps: list[int]) -> dict[int, Tensor]:
            """Return by how much that tag leads each word's others, for the student and for the teacher."""
            batch = self.batch(range(steps[0] * size, (steps[0] + 1) * size), slice(None), self.settings.seq_len)
            _, logits = features_and_logits(model, context.device.to_device(batch.rows), self.settings)
            both = torch.stack([logits.cpu(), batch.rows["logits"]])[:, batch.rows["is_target"]]
            return {steps[0]: both[..., outside] - both.index_fill(-1, torch.tensor(outside), -torch.inf).amax(-1)}

        steps = math.ceil(min(self._lengths.sum(), _CLOSING_TOKENS) / (size * self.sizes.tokens_per_row))
        ours, theirs = torch.cat([*context.by_row(leads, [[step] for step in range(steps)]).values()], 1)
        bias = model.state_dict()[name := f"{model.output_layer}.bias"].clone()
        if 0 < (tagged := int((theirs < 0).sum())) < len(ours):
            bias[outside] -= float(ours.sort().values[tagged - 1 : tagged + 1].mean())
        return {name: bias}
