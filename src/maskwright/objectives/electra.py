"""Replaced-token detection (Clark et al., "ELECTRA", 2020).

A generator fills the masks with its own samples, and the encoder says of every token whether it is the original. The
generator shares the encoder's embeddings. As in He et al., "DeBERTaV3" (2021), it is as wide as the encoder but
shallower, where the paper's is narrower.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import uniform
from maskwright.model import sampled_softmax
from maskwright.model.heads import Generator, Repeats, Replaced
from maskwright.model.model import Model
from maskwright.objectives.language_model import LanguageModel, binary_loss
from maskwright.objectives.lm_validation import Validation
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Cost, as_tensors


class Electra(LanguageModel):
    def __init__(self, corpus: Corpus, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(corpus, settings, context)
        self.heads += ["generator", "replaced"]
        weight = settings.objective.rtd_weight
        self.loss_weights = {"mlm": 1.0, "rtd": weight} | self.loss_weights
        self.chance_loss += weight * _binary_entropy(settings.objective.mask_rate)

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        return super().cost(settings, seq_len)._replace(extra_blocks=settings.model.generator_depth)

    def add_targets(self, rows: Rows, numbers: np.ndarray) -> Rows:
        return self._with_draws(super().add_targets(rows, numbers), numbers, self.settings.seed)

    def _with_draws(self, rows: Rows, numbers: np.ndarray, seed: int) -> Rows:
        """Add the random numbers that choose the generator's samples, and mark the tokens that the encoder judges."""
        draws = uniform(seed, "replace", numbers[:, None], np.arange(rows["targets"].shape[1]))
        vocabulary = self.corpus.vocabulary
        judged = ~vocabulary.is_special[rows["ids"]] | (rows["ids"] == vocabulary.ids["mask"])
        return rows | {"draws": draws.astype(np.float32), "judged": judged}

    def count_targets(self, rows: Rows) -> dict[str, int]:
        return super().count_targets(rows) | {"rtd": int(rows["judged"].sum())}

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        generator_states = model.head(Generator).states(model, rows, rows["target_positions"])
        logits = model.lm_logits(generator_states, candidates)
        sums = {"mlm": sampled_softmax.losses(logits, rows["targets"], candidates).sum()}

        ids, labels = _replace_tokens(rows, logits.detach(), candidates)
        states = model.encoder.encode({**rows, "ids": ids})
        sums["rtd"] = binary_loss(model.head(Replaced).logits(states.final), labels)
        if "repeats" in self.heads:
            # The labels are the masked row's. The few that the samples make wrong are noise.
            sums["repeats"] = binary_loss(model.head(Repeats).logits(states.first), rows["repeat_labels"])
        return torch.stack([sums[name] for name in self.loss_weights])

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        """Score the generator as any masked LM, and the encoder beside always giving the share of replaced tokens."""
        result = super().evaluate(model.as_generator(), context, micro_batch, step)
        masked = Validation(self.corpus, self.settings, context, micro_batch).rows(self.validation_tokens)
        rows = self._with_draws(masked, np.arange(len(masked["ids"])), seed=0)

        def measure(batch: Tensors) -> Tensor:
            logits = model.lm_logits(model.head(Generator).states(model, batch, batch["target_positions"]))
            ids, labels = _replace_tokens(batch, logits, {})
            scores = model.outputs({**batch, "ids": ids}, "replaced")
            correct = ((scores > 0) == labels).sum()
            return torch.stack([binary_loss(scores, labels), correct.float(), (labels == 1).sum().float()])

        loss, correct, replaced = context.sum_over_rows(as_tensors(rows), micro_batch, measure)
        judged = int(rows["judged"].sum())
        scores = {
            "loss": loss / judged,
            "baseline": _binary_entropy(replaced / judged),
            "accuracy": correct / judged,
            "replaced": replaced / judged,
            "targets": judged,
        }
        return replace(result, objectives=result.objectives | {"rtd": scores})

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return super().samples(model.as_generator(), context)


def _replace_tokens(rows: Tensors, logits: Tensor, candidates: Tensors) -> tuple[Tensor, Tensor]:
    """Put a sample from the generator at each target. Returns the ids, and 1 where they are not the original."""
    logits = logits.float()
    if candidates:
        # A row's own target was certain to be a candidate, so the correction that favours rare ones is taken back.
        own = candidates["index"][rows["targets"].clamp(min=0)][..., None]
        logits = logits.scatter_add(-1, own, candidates["correction"][own])
    cumulative = logits.softmax(-1).cumsum(-1)
    samples = torch.searchsorted(cumulative, rows["draws"][..., None] * cumulative[..., -1:])[..., 0]
    # Non-finite logits search past the end. The generator's own loss makes the trainer skip that step.
    samples = samples.clamp(max=logits.shape[-1] - 1)
    if candidates:
        samples = candidates["ids"][samples]
    positions = rows["target_positions"]
    is_target = rows["targets"] != IGNORE
    ids = rows["ids"].scatter(1, positions, torch.where(is_target, samples, rows["ids"].gather(1, positions)))
    # A sample that happens to be right counts as original.
    replaced = torch.zeros_like(ids).scatter(1, positions, (is_target & (samples != rows["targets"])).long())
    return ids, torch.where(rows["judged"], replaced, IGNORE)


def _binary_entropy(share: float) -> float:
    return -sum(part * math.log(part) for part in (share, 1 - share) if part > 0)
