"""Which tokens may attend to which: as a full mask, or as blocks, so that a kernel skips those that hide everything."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# From row, head, query position and key position, as FlexAttention calls it.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def rule(inputs: Mapping[str, Tensor], reach: int | None) -> Rule | None:
    """None if every token sees the whole row."""
    documents, causal = inputs.get("documents"), inputs.get("causal")
    if reach is not None and reach + 1 >= inputs["ids"].shape[1]:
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


def as_mask(visible: Rule, ids: Tensor, queries: Tensor | None) -> Tensor:
    """[B, 1, Q, L], for all queries or for those at positions [B, Q]."""
    rows, places = (torch.arange(size, device=ids.device) for size in ids.shape)
    queries = places[None] if queries is None else queries
    return visible(rows[:, None, None, None], rows[:1], queries[:, None, :, None], places)


def as_blocks(visible: Rule, ids: Tensor) -> "BlockMask":
    # Imported late, because it loads the compiler.
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(visible, len(ids), None, ids.shape[1], ids.shape[1], ids.device)
