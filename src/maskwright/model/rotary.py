"""Rotary position embeddings (Su et al., "RoFormer", 2021). Dimension i pairs with i + D/2, as in Transformers."""

import torch
from torch import Tensor


def frequencies(head_size: int, theta: float, device: torch.device | None = None) -> Tensor:
    """Return each pair's rotation in radians per token, fastest first."""
    return 1.0 / torch.pow(theta, torch.arange(0, head_size, 2, device=device).float() / head_size)


def rotary_tables(length: int, head_size: int, theta: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return cosines and sines, [L, 1, D] each. The sines carry the sign, so that a roll can swap the halves."""
    angles = torch.arange(length, device=device)[:, None, None] * frequencies(head_size, theta, device)
    cos = torch.cat([angles.cos(), angles.cos()], -1)
    sin = torch.cat([-angles.sin(), angles.sin()], -1)
    return cos, sin


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # Not `addcmul`: it rounds differently from Transformers, and a trained model magnifies that.
    return values * cos.to(values.dtype) + values.roll(values.shape[-1] // 2, -1) * sin.to(values.dtype)
