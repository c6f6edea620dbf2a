"""Multi-head self-attention, optionally for a few query positions only; its masks; and rotary positions.

Shapes: B rows, L tokens, Q queries (L, or the selected positions), H heads, D head size, W width.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture
from maskwright.model import dropout
from maskwright.runtime import matmul

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Math attention stores Q × L weights for each head, which gets too large beyond this.
_LONGEST_FOR_MATH_ATTENTION = {torch.bfloat16: 512, torch.float32: 256}
# Up to so many queries MPS has a kernel of its own, which in older torch gives a row the mask of another.
_MOST_QUERIES_MISMASKED_ON_MPS = 8
# Takes row, head, query position and key position, as FlexAttention calls it.
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class AttentionInputs(NamedTuple):
    """What a layer's attention needs besides the states."""

    # Which keys each query may see; None for all.
    mask: "Tensor | BlockMask | None"
    # Rotary tables, [L, 1 or H, D] each.
    cos: Tensor | None = None
    sin: Tensor | None = None
    # [B, Q]: the only queries to compute; None for all.
    positions: Tensor | None = None


def gather_positions(values: Tensor, positions: Tensor | None) -> Tensor:
    """Select positions [B, Q] from values [B, L, ...]. None selects all."""
    if positions is None:
        return values
    row_starts = values.shape[1] * torch.arange(values.shape[0], device=values.device)
    flat_positions = (positions + row_starts[:, None]).flatten()
    return torch.unflatten(values.flatten(0, 1).index_select(0, flat_positions), 0, positions.shape)


def fused_linear(states: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    """Apply layers of equal shape in one matrix product. Apart, they would round differently from Transformers."""
    if torch.compiler.is_exporting():  # a quantiser passes over weights that the graph has yet to join
        return tuple(layer(states) for layer in layers)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return F.linear(states, weight, bias).chunk(len(layers), -1)


def use_math_attention(device: str, dtype: torch.dtype, length: int) -> bool:
    """Say whether plain matrix products beat the fused kernel, as they do on a CPU wherever oneDNN computes them."""
    by_onednn = dtype == torch.bfloat16 or matmul.uses_onednn()
    return device == "cpu" and by_onednn and length <= _LONGEST_FOR_MATH_ATTENTION.get(dtype, 0)


def _math_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    return dropout.dropout(scores.softmax(-1), rate) @ value


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: "Tensor | BlockMask | None", rate: float) -> Tensor:
    """Mix the values [B, H, L, D] with the kernel that suits the mask and the device."""
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention  # loads the compiler

        mixed: Tensor = flex_attention(query, key, value, block_mask=mask)
        return mixed
    would_be_mismasked = key.device.type == "mps" and query.shape[2] <= _MOST_QUERIES_MISMASKED_ON_MPS
    has_own_draws = rate and dropout.is_seeded()
    # In ONNX the fused kernel becomes these same products, and further passes over the scores.
    is_plain = torch.compiler.is_exporting() or would_be_mismasked or has_own_draws
    if is_plain or use_math_attention(key.device.type, key.dtype, key.shape[2]):
        return _math_attention(query, key, value, mask, rate)
    return F.scaled_dot_product_attention(query, key, value, mask, rate)


class Attention(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = config.attention_dropout
        self.fused_qkv = config.traits.fused_qkv
        self.query = nn.Linear(config.width, config.width, bias=config.attention_bias)
        self.key = nn.Linear(config.width, config.width, bias=config.attention_bias)
        self.value = nn.Linear(config.width, config.width, bias=config.attention_bias)
        self.out = nn.Linear(config.width, config.width, bias=config.attention_bias)

    def forward(self, states: Tensor, inputs: AttentionInputs) -> Tensor:
        """Map states [B, L, W] to [B, Q, W]."""
        positions = inputs.positions
        if self.fused_qkv and positions is None:
            projections = fused_linear(states, self.query, self.key, self.value)
        else:
            projections = (self.query(gather_positions(states, positions)), self.key(states), self.value(states))
        query, key, value = (torch.unflatten(each, -1, (self.heads, -1)) for each in projections)
        if inputs.cos is not None and inputs.sin is not None:
            queries = slice(None) if positions is None else positions
            query = rotate(query, inputs.cos[queries], inputs.sin[queries])
            key = rotate(key, inputs.cos, inputs.sin)
        rate = self.dropout if self.training else 0.0
        mixed = _attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), inputs.mask, rate)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def mask_mod(inputs: Mapping[str, Tensor], reach: int | None) -> MaskMod | None:
    """Return the rule that keeps attention inside documents and within `reach`; None if it would hide nothing."""
    documents = inputs.get("documents")
    causal = inputs.get("causal")
    # An exported graph must hold for any length.
    if reach is not None and not torch.compiler.is_exporting() and reach + 1 >= inputs["ids"].shape[1]:
        reach = None
    if documents is None and causal is None and reach is None:
        return None

    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key >= 0 if reach is None else (query - key).abs() <= reach
        if documents is not None:
            seen = seen & (documents[row, query] == documents[row, key])
        if causal is not None:
            seen = seen & ((key <= query) | ~causal[row])
        return seen

    return visible


def dense_mask(visible: MaskMod, ids: Tensor, positions: Tensor | None) -> Tensor:
    """Return booleans [B, 1, Q, L], for all queries or for those at positions [B, Q]."""
    rows = torch.arange(ids.shape[0], device=ids.device)
    keys = torch.arange(ids.shape[1], device=ids.device)
    queries = keys[None] if positions is None else positions
    return visible(rows[:, None, None, None], rows[:1], queries[:, None, :, None], keys)


def block_mask(visible: MaskMod, ids: Tensor) -> "BlockMask":
    """Return the mask in blocks, so that FlexAttention skips those that hide everything."""
    from torch.nn.attention.flex_attention import create_block_mask  # loads the compiler

    return create_block_mask(visible, len(ids), None, ids.shape[1], ids.shape[1], ids.device)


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
    """Apply rotary positions (Su et al., "RoFormer", 2021). Dimension i pairs with i + D/2, as in Transformers."""
    # Not `addcmul`: it rounds differently from Transformers, and a trained model magnifies that.
    return values * cos.to(values.dtype) + values.roll(values.shape[-1] // 2, -1) * sin.to(values.dtype)
