"""Self-attention within documents, optionally for a few query positions only.

Shapes: B rows, L tokens, Q queries (L, or the selected positions), H heads, D head size, W width.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class AttentionInputs(NamedTuple):
    """What a layer's queries may see (None for everything), its rotation ([L, 1, D] each), and where they are."""

    mask: "Tensor | BlockMask | None"
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None


def gather_positions(values: Tensor, positions: Tensor | None) -> Tensor:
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
    return values * cos.to(values.dtype) + values.roll(values.shape[-1] // 2, -1) * sin.to(values.dtype)


def fused_linear(states: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Equal layers as one product, as ModernBERT has them. Apart, they would round differently from Transformers."""
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return F.linear(states, torch.cat([layer.weight for layer in layers]), bias).chunk(len(layers), -1)


def use_math_attention(device: str, dtype: torch.dtype, length: int) -> bool:
    """On a CPU in bf16, plain products take at most half the fused kernel's time. But they store Q × L weights."""
    return device == "cpu" and dtype == torch.bfloat16 and length <= 512


def _as_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    return F.dropout(scores.softmax(-1), dropout) @ value


class Attention(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads, self.dropout, self.one_product = shape.heads, shape.attention_dropout, shape.modern
        self.query, self.key, self.value, self.out = (
            nn.Linear(shape.width, shape.width, bias=shape.attention_bias) for _ in range(4)
        )

    def forward(self, states: Tensor, view: AttentionInputs) -> Tensor:
        positions = view.positions
        if self.one_product and positions is None:
            parts = fused_linear(states, self.query, self.key, self.value)
        else:
            parts = (self.query(gather_positions(states, positions)), self.key(states), self.value(states))
        query, key, value = (torch.unflatten(part, -1, (self.heads, -1)) for part in parts)
        if view.cos is not None and view.sin is not None:
            at = slice(None) if positions is None else positions
            query, key = _rotate(query, view.cos[at], view.sin[at]), _rotate(key, view.cos, view.sin)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        if view.mask is None or isinstance(view.mask, Tensor):
            attend = (
                _as_products
                if use_math_attention(key.device.type, key.dtype, key.shape[2])
                else F.scaled_dot_product_attention
            )
            mixed = attend(query, key, value, view.mask, self.dropout if self.training else 0.0)
        else:
            from torch.nn.attention.flex_attention import flex_attention

            mixed = flex_attention(query, key, value, block_mask=view.mask)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output
