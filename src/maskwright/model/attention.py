"""Self-attention within documents, optionally for a few query positions only.

Shapes: B rows, L tokens, Q queries (L, or the selected positions), H heads, D head size, W width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture


class View(NamedTuple):
    """What a layer's queries may see ([B, 1, L, L], or None for everything), and its rotation ([L, 1, D] each)."""

    mask: Tensor | None
    cos: Tensor | None = None
    sin: Tensor | None = None


def pick(values: Tensor, positions: Tensor | None) -> Tensor:
    """[B, L, ...] at positions [B, Q]."""
    if positions is None:
        return values
    flat = positions + values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return torch.unflatten(values.flatten(0, 1).index_select(0, flat.flatten()), 0, positions.shape)


def frequencies(head_size: int, theta: float, device: torch.device | None = None) -> Tensor:
    return 1.0 / torch.pow(theta, torch.arange(0, head_size, 2, device=device).float() / head_size)


def rotation(length: int, head_size: int, theta: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Dimension i pairs with i + D/2, as in Transformers. The sine carries the sign, so a roll can do the swap."""
    angles = torch.arange(length, device=device)[:, None, None] * frequencies(head_size, theta, device)
    return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


def _rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # Not `addcmul`: it rounds differently from Transformers, and a trained model magnifies that.
    return (values * cos + values.roll(values.shape[-1] // 2, -1) * sin).to(values.dtype)


def side_by_side(states: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Equal layers as one product, as ModernBERT has them. Apart, they would round differently from Transformers."""
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return F.linear(states, torch.cat([layer.weight for layer in layers]), bias).chunk(len(layers), -1)


class Attention(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads, self.dropout, self.one_product = shape.heads, shape.attention_dropout, shape.modern
        self.query, self.key, self.value, self.out = (
            nn.Linear(shape.width, shape.width, bias=shape.attention_bias) for _ in range(4)
        )

    def forward(self, states: Tensor, view: View, positions: Tensor | None) -> Tensor:
        if self.one_product and positions is None:
            parts = side_by_side(states, self.query, self.key, self.value)
        else:
            parts = (self.query(pick(states, positions)), self.key(states), self.value(states))
        query, key, value = (torch.unflatten(part, -1, (self.heads, -1)) for part in parts)
        if view.cos is not None and view.sin is not None:
            at = slice(None) if positions is None else positions
            query, key = _rotate(query, view.cos[at], view.sin[at]), _rotate(key, view.cos, view.sin)
        mask = view.mask
        if mask is not None and positions is not None:
            mask = pick(mask[:, 0].expand(len(states), -1, -1), positions)[:, None]
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, mask, self.dropout if self.training else 0.0)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output
