"""Pools the states of each text in a row into one vector."""

import torch
from torch import Tensor


def pool(states: Tensor, owners: Tensor, texts_per_row: int, mode: str | None) -> Tensor:
    """Return vectors [B, T, W] from states [B, L, W].

    `owners` [B, L] numbers each token's text from 1, and is 0 where a token does not count. A text without any is zero.
    """
    states = states.float()
    belongs = owners[:, None, :] == torch.arange(1, texts_per_row + 1, device=owners.device)[:, None]
    if mode == "max":
        vectors = states.new_zeros(len(states), texts_per_row + 1, states.shape[2])
        return vectors.scatter_reduce(1, owners[..., None].expand_as(states), states, "amax", include_self=False)[:, 1:]
    if mode == "cls":
        belongs = belongs & (belongs.cumsum(-1) == 1)
    weights = belongs / belongs.sum(-1, keepdim=True).clamp(min=1)
    with torch.autocast(states.device.type, enabled=False):  # a low temperature magnifies rounding
        return weights @ states
