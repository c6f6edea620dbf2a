"""The encoder. BERT, RoBERTa, ALBERT, XLM and ModernBERT are settings of it."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskwright.config.architecture import Architecture
from maskwright.model.attention import Attention, View, pick, rotation, side_by_side

# `ids` [B, L], and optionally: `documents` [B, L], equal where tokens may see each other, 0 for padding;
# `positions`, `segments` and `languages` [B, L]; `causal` [B].
Inputs = Mapping[str, Tensor]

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

    def forward(self, states: Tensor, view: View, positions: Tensor | None) -> Tensor:
        if self.pre_norm:
            attended = self.attention(self.attention_norm(states), view, positions)
            states = pick(states, positions) + self.dropout(attended)
            output: Tensor = states + self._feed_forward(self.ffn_norm(states))
        else:
            attended = self.attention(states, view, positions)
            states = self.attention_norm(pick(states, positions) + self.dropout(attended))
            output = self.ffn_norm(states + self._feed_forward(states))
        return output

    def _feed_forward(self, states: Tensor) -> Tensor:
        if self.gate:
            up, gate = side_by_side(states, self.up, self.gate)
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
        self.recompute = False

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Final states [B, L, W]; or [B, Q, W] at `positions`, for which the last block does only the work needed."""
        states = self._embed(inputs)
        views = self._views(inputs)
        for layer, index in enumerate(self.block_order):
            view = views[-1] if layer % self.shape.global_every else views[0]
            arguments = (states, view, positions if layer == len(self.block_order) - 1 else None)
            if self.recompute and self.training:
                states = checkpoint(self.blocks[index], *arguments, use_reentrant=False)
            else:
                states = self.blocks[index](*arguments)
        output: Tensor = self.final_norm(states)
        return output

    def _embed(self, inputs: Inputs) -> Tensor:
        ids = inputs["ids"]
        states = self.words(ids)
        if self.positions:
            states = states + self.positions(inputs.get("positions", torch.arange(ids.shape[1], device=ids.device)))
        if self.segments:
            given = "segments" in inputs and self.shape.segments > 1
            states = states + (self.segments(inputs["segments"]) if given else self.segments.weight[0])
        if self.languages and "languages" in inputs:
            states = states + self.languages(inputs["languages"])
        output: Tensor = self.projection(self.dropout(self.embedding_norm(states)))
        return output

    def _views(self, inputs: Inputs) -> list[View]:
        """The global layers' view, followed by the local layers' if the architecture has any."""
        length, device = inputs["ids"].shape[1], inputs["ids"].device
        ahead = torch.arange(length, device=device) - torch.arange(length, device=device)[:, None]
        mask = None
        if "documents" in inputs:
            mask = inputs["documents"][:, None, :, None] == inputs["documents"][:, None, None, :]
        if "causal" in inputs:
            mask = _both(mask, (ahead <= 0) | ~inputs["causal"][:, None, None, None])
        if not self.shape.modern:
            return [View(mask)]
        head_size, reach = self.shape.width // self.shape.heads, self.shape.local_window // 2
        local = _both(mask, (ahead.abs() <= reach)[None, None]) if length > reach + 1 else mask
        return [
            View(mask, *rotation(length, head_size, self.shape.global_theta, device)),
            View(local, *rotation(length, head_size, self.shape.local_theta, device)),
        ]


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else mask & other
