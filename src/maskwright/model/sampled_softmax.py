"""Sampled softmax: scoring a sample of the vocabulary, where the output layer is most of the work.

See Bengio and Senécal, "Adaptive Importance Sampling to Accelerate Training of a Neural Probabilistic Language Model"
(2008), and Jean et al., "On Using Very Large Target Vocabulary for Neural Machine Translation" (2015).
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.schema import ResolvedSettings
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.sampling.rng import uniform

# Candidates beyond one for each target. A guess: it gives the smallest default batch, with its 608 targets, 1,024.
_EXTRA_CANDIDATES = 416
# word2vec's exponent for drawing negatives (Mikolov et al., 2013).
_FREQUENCY_POWER = 0.75


def num_candidates(settings: ResolvedSettings, num_targets: int) -> int | None:
    """Return how many tokens an update scores, or None if it scores the whole vocabulary."""
    config = settings.model
    count = 8 * math.ceil((num_targets + _EXTRA_CANDIDATES) / 8)  # tensor cores want multiples of 8
    wanted = settings.fast.sampled_softmax
    if wanted is None:
        # Both thresholds are guesses at where the saving becomes noticeable.
        output_work = settings.objective.mask_rate * config.vocab_size * config.table_width
        wanted = config.vocab_size >= 3 * count and output_work >= 0.25 * config.layers * config.block_parameters
    return count if wanted and not config.traits.is_stock else None


def draw(targets: np.ndarray, frequencies: np.ndarray, count: int, seed: int, first_row: int) -> dict[str, np.ndarray]:
    """Choose `count` candidates: the update's targets, and others drawn by frequency without replacement.

    Returns their `ids`; the log of each one's chance of being chosen, as `correction`; and for every token of the
    vocabulary its `index` among them.
    """
    weights = frequencies**_FREQUENCY_POWER
    # The lowest of these exponential keys are a weighted sample (Efraimidis and Spirakis, 2006).
    keys = -np.log(uniform(seed, "candidates", first_row, np.arange(len(weights)))) / weights
    keys[targets] = 0
    order = np.argpartition(keys, count)
    ids = np.sort(order[:count])
    threshold = keys[order[count]]
    # A token is absent if it is neither drawn nor one of the targets.
    chance_absent = np.exp(-threshold * weights[ids] - len(targets) * frequencies[ids])
    index = np.zeros(len(weights), np.int64)
    index[ids] = np.arange(count)
    return {"ids": ids, "correction": np.log1p(-chance_absent).astype(np.float32), "index": index}


def logits(states: Tensor, words: nn.Embedding, bias: Tensor, candidates: Mapping[str, Tensor]) -> Tensor:
    """Score the candidates; without any, the whole vocabulary."""
    if not candidates:
        return F.linear(states, words.weight, bias)
    ids = candidates["ids"]
    return F.linear(states, words(ids), bias.index_select(0, ids) - candidates["correction"])


def losses(scores: Tensor, targets: Tensor, candidates: Mapping[str, Tensor]) -> Tensor:
    """Return each target's cross-entropy under the full softmax [B, Q]: exact, or estimated from the candidates."""
    if not candidates:
        return _cross_entropies(scores, targets)
    correction = candidates["correction"]
    indices = torch.where(targets == IGNORE, IGNORE, candidates["index"][targets.clamp(min=0)])
    sampled = _cross_entropies(scores, indices)
    # The correction also favours each row's own target, which was certain to be a candidate. This takes that back
    # from the value, but not from the gradient, so that the logged loss can stand beside the baseline.
    own = correction[indices.clamp(min=0)]
    offset = torch.log1p((-sampled.detach()).exp() * own.expm1().clamp(min=-1 + 1e-6)) - own
    return sampled + offset * (indices >= 0)


def _cross_entropies(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each target's loss [B, Q], which is zero for `IGNORE`."""
    return F.cross_entropy(scores.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets)
