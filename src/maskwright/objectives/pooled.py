"""The pooled loss, which keeps a text's words readable from the mean of its final states.

Masked LM trains only the states of hidden tokens, so in a small model the blocks soon drown what the visible ones are.
But the mean of just those states is what a classifier reads. This loss asks that it point the way of the mean of the
words' embeddings, rare words counting most. It compares the two halves of a window by their difference, which frees
the states to have any constant part, and needs no other row.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.data.sampling.packing import Rows
from maskwright.data.sampling.rng import uniform
from maskwright.runtime.context import Tensors

# Of a row. The last block has to work there too.
WINDOW_SHARE = 0.125
# A token counts in full from this many nats of surprise on, and least below the other. Found by trial.
_RARE = 10.5
_COMMON = 5.5
_LEAST_WEIGHT = 0.02


def token_weights(frequencies: np.ndarray, is_special: np.ndarray) -> np.ndarray:
    weights = np.interp(-np.log(frequencies), [_COMMON, _RARE], [_LEAST_WEIGHT, 1])
    return np.where(is_special, 0, weights).astype(np.float32)


def windows(rows: Rows, numbers: np.ndarray, seed: int, weights: np.ndarray) -> Rows:
    """Return each masked row's window: its positions, and their weights. A hidden token has none."""
    length = 2 * max(1, round(WINDOW_SHARE * rows["ids"].shape[1] / 2))
    last_starts = ((rows["documents"] > 0).sum(1) - length).clip(min=0)
    positions = (uniform(seed, "window", numbers) * (last_starts + 1)).astype(np.int64)[:, None] + np.arange(length)
    return {"window_positions": positions, "window_weights": weights[np.take_along_axis(rows["ids"], positions, 1)]}


def loss(states: Tensor, words: nn.Embedding, rows: Tensors) -> Tensor:
    """Return the cosine distance, summed over the rows. `states` are the final ones at the windows' positions."""
    positions = rows["window_positions"]
    embeddings = F.layer_norm(words(rows["ids"].gather(1, positions)).detach().float(), states.shape[-1:])
    wanted = _difference_of_halves(embeddings * rows["window_weights"][..., None])
    is_token = rows["documents"].gather(1, positions)[..., None] > 0
    return (1 - F.cosine_similarity(_difference_of_halves(states.float() * is_token), wanted, eps=1e-3)).sum()


def _difference_of_halves(vectors: Tensor) -> Tensor:
    first, second = vectors.chunk(2, 1)
    return (first - second).sum(1)
