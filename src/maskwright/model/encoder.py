"""The encoder. BERT, RoBERTa, ALBERT, XLM and ModernBERT are settings of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskwright.config.architecture import Architecture
from maskwright.model import attention_mask
from maskwright.model.attention import Attention, AttentionInputs, fused_linear, gather_positions, rotation

# `ids` [B, L], and optionally: `documents` [B, L], equal where tokens may see each other, 0 for padding;
# `positions`, `segments` and `languages` [B, L]; `causal` [B].
Inputs = Mapping[str, Tensor]
T = TypeVar("T")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def layer_norm(shape: Architecture, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, shape.norm_eps, bias=not shape.modern)


class Block(nn.Module):
    def __init__(self, shape: Architecture, first: bool) -> None:
        super().__init__()
        self.pre_norm = shape.modern
        self.attention = Attention(shape)
        # The embeddings have just been normalised, so ModernBERT's first block does not do it again.
        self.attention_norm = nn.Identity() if shape.modern and first else layer_norm(shape, shape.width)
        self.up = nn.Linear(shape.width, shape.inner_width, bias=not shape.modern)
        self.gate = nn.Linear(shape.width, shape.inner_width, bias=False) if shape.modern else None
        self.down = nn.Linear(shape.inner_width, shape.width, bias=not shape.modern)
        self.ffn_norm = layer_norm(shape, shape.width)
        self.activation = ACTIVATIONS[shape.activation]
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, view: AttentionInputs) -> Tensor:
        if self.pre_norm:
            attended = self.attention(self.attention_norm(states), view)
            states = gather_positions(states, view.positions) + self.dropout(attended)
            output: Tensor = states + self._feed_forward(self.ffn_norm(states))
        else:
            attended = self.attention(states, view)
            states = self.attention_norm(gather_positions(states, view.positions) + self.dropout(attended))
            output = self.ffn_norm(states + self._feed_forward(states))
        return output

    def _feed_forward(self, states: Tensor) -> Tensor:
        if self.gate:
            up, gate = fused_linear(states, self.up, self.gate)
            inner = self.activation(up) * gate
        else:
            inner = self.activation(self.up(states))
        output: Tensor = self.dropout(self.down(inner))
        return output


class Encoder(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        assert shape.vocab_size and shape.max_positions
        self.shape = shape
        width = shape.table_width
        self.words = nn.Embedding(shape.vocab_size, width)
        self.positions = None if shape.modern else nn.Embedding(shape.max_positions, width)
        self.segments = nn.Embedding(shape.segments, width) if shape.segments else None
        self.languages = nn.Embedding(len(shape.languages), width) if len(shape.languages) > 1 else None
        self.embedding_norm = layer_norm(shape, width)
        self.dropout = nn.Dropout(shape.dropout)
        self.projection = nn.Linear(width, shape.width) if shape.family == "albert" else nn.Identity()
        groups = shape.layer_groups or shape.layers
        self.blocks = nn.ModuleList(Block(shape, index == 0) for index in range(groups * shape.inner_layers))
        self.block_order = [
            layer * groups // shape.layers * shape.inner_layers + inner
            for layer in range(shape.layers)
            for inner in range(shape.inner_layers)
        ]
        self.final_norm = layer_norm(shape, shape.width) if shape.modern else nn.Identity()
        self.recompute = self.use_flex_attention = False
        self.compiler: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        """Blocks are compiled one by one, so equal ones share the work."""
        return self.compiler(function) if self.compiler and self._compiles() else function

    def _compiles(self) -> bool:
        return self.compiler is not None and torch.is_grad_enabled()  # evaluations are too short to repay it

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Final states [B, L, W]; or [B, Q, W] at `positions`, for which the last block does only the work needed."""
        states = self._embed(inputs)
        run_block = self.compiled(Block.forward)
        if self.recompute and self.training:
            run_block = partial(checkpoint, run_block, use_reentrant=False)
        views: dict[tuple[bool, bool], AttentionInputs] = {}
        for layer, index in enumerate(self.block_order):
            is_local = self.shape.is_local(layer)
            is_sparse = positions is not None and layer == len(self.block_order) - 1
            if (is_local, is_sparse) not in views:
                views[is_local, is_sparse] = self._view(inputs, is_local, positions if is_sparse else None)
            states = run_block(self.blocks[index], states, views[is_local, is_sparse])
        output: Tensor = self.final_norm(states)
        return output

    def _embed(self, inputs: Inputs) -> Tensor:
        ids = inputs["ids"]
        states = self.words(ids)  # summed in Transformers' order, so that it rounds alike
        if self.segments:
            given = "segments" in inputs and self.shape.segments > 1
            states = states + (self.segments(inputs["segments"]) if given else self.segments.weight[0])
        if self.positions:
            states = states + self.positions(inputs.get("positions", torch.arange(ids.shape[1], device=ids.device)))
        if self.languages and "languages" in inputs:
            states = states + self.languages(inputs["languages"])
        output: Tensor = self.projection(self.dropout(self.embedding_norm(states)))
        return output

    def _view(self, inputs: Inputs, is_local: bool, positions: Tensor | None) -> AttentionInputs:
        shape, ids = self.shape, inputs["ids"]
        visible = attention_mask.rule(inputs, shape.local_window // 2 if is_local else None)
        # Uncompiled, FlexAttention skips nothing.
        if visible and self.use_flex_attention and positions is None and self._compiles():
            view = AttentionInputs(self.compiled(attention_mask.as_blocks)(visible, ids))
        else:
            view = AttentionInputs(
                attention_mask.as_mask(visible, ids, positions) if visible else None, positions=positions
            )
        if not shape.modern:
            return view
        theta = shape.local_theta if is_local else shape.global_theta
        return AttentionInputs(
            view.mask, *rotation(ids.shape[1], shape.width // shape.heads, theta, ids.device), positions
        )
