"""Scoring a sample of the vocabulary in place of all of it, where the output layer is most of the work."""

import numpy as np
import torch
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.sampling.rng import uniform

# Beyond one place for each target. Targets repeat, and the places they leave are drawn too.
_EXTRA = 416


def num_candidates(settings: Settings, targets: int) -> int | None:
    """None where the full vocabulary is used."""
    shape, candidates = settings.model, (targets + _EXTRA + 7) // 8 * 8  # tensor cores want multiples of 8
    size = shape.vocab_size or 0
    output = settings.objective.mask_rate * size * shape.table_width
    pays = size >= 3 * candidates and output >= 0.25 * shape.layers * shape.block_parameters
    wanted = pays if settings.fast.sampled_softmax is None else settings.fast.sampled_softmax
    return candidates if wanted and settings.fast.sparse_output else None


def draw(targets: np.ndarray, frequencies: np.ndarray, count: int, seed: int, first_row: int) -> dict[str, np.ndarray]:
    """The update's targets, topped up to `count` by draws in proportion to frequency to the power 0.75.

    Subtracting the log of each candidate's chance of being here makes the scores estimate the full softmax's.
    """
    weights = frequencies**0.75
    keys = -np.log(uniform(seed, "candidates", first_row, np.arange(len(weights)))) / weights
    keys[targets] = 0
    order = np.argpartition(keys, count)
    candidates, threshold = np.sort(order[:count]), keys[order[count]]
    absent = np.exp(-threshold * weights[candidates] - len(targets) * frequencies[candidates])
    place = np.zeros(len(weights), np.int64)
    place[candidates] = np.arange(count)
    return {"candidates": candidates, "correction": np.log1p(-absent).astype(np.float32), "place": place}


def on_full_scale(losses: Tensor, places: Tensor, correction: Tensor) -> Tensor:
    """The same gradient, with values that estimate the full softmax's, so that they can stand beside the baseline.

    The correction also favours each row's own target, which was certain to be a candidate; this takes that back.
    """
    own = correction[places.clamp(min=0)]
    offset = torch.log1p((-losses.detach()).exp() * own.expm1().clamp(min=-1 + 1e-6)) - own
    return losses + offset * (places >= 0)
