"""Pools the states of each text in a row into one vector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.architecture import Embedding
from maskwright.model.encoder import Inputs


def pool(states: Tensor, owners: Tensor, texts_per_row: int, mode: str | None) -> Tensor:
    """Return vectors [B, T, W] from states [B, L, W].

    `owners` [B, L] numbers each token's text from 1, and is 0 where a token does not count. A text without any is zero.
    """
    states = states.float()
    belongs = owners[:, None, :] == torch.arange(1, texts_per_row + 1, device=owners.device)[:, None]
    if mode == "max":
        vectors = states.new_zeros(states.shape[0], texts_per_row + 1, states.shape[2])
        return vectors.scatter_reduce(1, owners[..., None].expand_as(states), states, "amax", include_self=False)[:, 1:]
    if mode == "cls":
        belongs = belongs & (belongs.cumsum(-1) == 1)
    weights = belongs / belongs.sum(-1, keepdim=True).clamp(min=1)
    with torch.autocast(states.device.type, enabled=False):  # a low temperature magnifies rounding
        return weights @ states


def finished(vectors: Tensor, embedding: Embedding) -> Tensor:
    """Return vectors [B, W] as the model gives them. As in sentence-transformers, cut ones are not scaled again."""
    return (F.normalize(vectors) if embedding.normalize else vectors)[:, : embedding.truncate_dim]


def text_vectors(states: Tensor, inputs: Inputs, embedding: Embedding) -> Tensor:
    """Return the finished vector of rows that hold one text each, after any `unpooled` [B, 1] first tokens."""
    is_pooled = torch.arange(states.shape[1], device=states.device) >= inputs.get("unpooled", 0)
    return finished(pool(states, inputs["documents"] * is_pooled, 1, embedding.pooling)[:, 0], embedding)
