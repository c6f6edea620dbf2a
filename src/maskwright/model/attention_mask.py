"""Attention masks: which tokens may attend to which, as a dense mask or as FlexAttention's blocks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# Takes row, head, query position and key position, as FlexAttention calls it.
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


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
