"""The Transformer encoder. Every family is a set of its traits. Shapes are as in `attention`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture, ModelConfig
from maskwright.model.attention import (
    Attention,
    AttentionInputs,
    MaskMod,
    dense_mask,
    fused_linear,
    gather_positions,
    mask_mod,
    rotary_tables,
)
from maskwright.model.dropout import Dropout

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# `ids` [B, L], and optionally: `documents` [B, L], equal where tokens may see each other, 0 for padding;
# `positions`, `segments` and `languages` [B, L]; `causal` [B].
Inputs = Mapping[str, Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}


class EncoderStates(NamedTuple):
    # After the first layer, and after the last.
    first: Tensor
    final: Tensor


def layer_norm(config: Architecture, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, config.norm_eps, bias=config.traits.biases)


class Block(nn.Module):
    """One layer: attention and a feed-forward network, each with a residual connection and a norm."""

    def __init__(self, config: Architecture, is_first: bool) -> None:
        super().__init__()
        family = config.traits
        self.pre_norm = family.pre_norm
        self.attention = Attention(config)
        # The embeddings have just been normalised, so a first pre-norm block does not do it again.
        self.attention_norm = nn.Identity() if family.pre_norm and is_first else layer_norm(config, config.width)
        self.up = nn.Linear(config.width, config.inner_width, bias=family.biases)
        self.gate = nn.Linear(config.width, config.inner_width, bias=family.biases) if family.gated_ffn else None
        self.down = nn.Linear(config.inner_width, config.width, bias=family.biases)
        self.ffn_norm = layer_norm(config, config.width)
        self.activation = ACTIVATIONS[config.activation]
        self.dropout = Dropout(config.dropout)

    def forward(self, states: Tensor, inputs: AttentionInputs) -> Tensor:
        if self.pre_norm:
            attended = self.attention(self.attention_norm(states), inputs)
            states = gather_positions(states, inputs.positions) + self.dropout(attended)
            output: Tensor = states + self._feed_forward(self.ffn_norm(states))
        else:
            attended = self.attention(states, inputs)
            states = self.attention_norm(gather_positions(states, inputs.positions) + self.dropout(attended))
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
    """Embeddings and blocks. Attribute names are the keys in checkpoints, and so a stored format."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        family = config.traits
        width = config.table_width
        self.words = nn.Embedding(config.vocab_size, width)
        self.positions = None if family.rotary else nn.Embedding(config.max_positions, width)
        self.segments = nn.Embedding(config.segments, width) if config.segments else None
        self.languages = nn.Embedding(len(config.languages), width) if len(config.languages) > 1 else None
        self.embedding_norm = layer_norm(config, width)
        self.dropout = Dropout(config.dropout)
        projects = family.shared_layers or width != config.width
        self.projection = nn.Linear(width, config.width) if projects else nn.Identity()
        groups = config.layer_groups or config.layers
        self.blocks = nn.ModuleList(Block(config, index == 0) for index in range(groups * config.inner_layers))
        # The index of the block that each layer runs; ALBERT's layers share blocks.
        self.block_order = [
            layer * groups // config.layers * config.inner_layers + inner
            for layer in range(config.layers)
            for inner in range(config.inner_layers)
        ]
        self.final_norm = layer_norm(config, config.width) if family.pre_norm else nn.Identity()

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return the final states [B, L, W]; or [B, Q, W] at `positions`, where alone the last block then works."""
        return self.encode(inputs, positions).final

    def encode(
        self, inputs: Inputs, positions: Tensor | None = None, blocks: Sequence[nn.Module] | None = None
    ) -> EncoderStates:
        """Run the embeddings through the encoder's own blocks, or through the given ones."""
        blocks = blocks or [self.blocks[index] for index in self.block_order]
        states = self._embed(inputs)
        # Layers of one kind share their mask and rotary tables.
        by_kind: dict[tuple[bool, bool], AttentionInputs] = {}
        for layer, block in enumerate(blocks):
            is_local = self.config.is_local(layer)
            is_sparse = positions is not None and layer == len(blocks) - 1
            kind = (is_local, is_sparse)
            if kind not in by_kind:
                by_kind[kind] = self.attention_inputs(inputs, is_local, positions if is_sparse else None)
            states = block(states, by_kind[kind])
            if layer == 0:
                first = states
        return EncoderStates(first, self.final_norm(states))

    def attention_mask(self, visible: MaskMod, ids: Tensor, positions: Tensor | None) -> "Tensor | BlockMask":
        """Build a layer's mask. `parallelize` may replace this with FlexAttention's."""
        return dense_mask(visible, ids, positions)

    def _embed(self, inputs: Inputs) -> Tensor:
        ids = inputs["ids"]
        states = self.words(ids)  # summed in Transformers' order, so that it rounds alike
        if self.segments:
            given = "segments" in inputs and self.config.segments > 1
            states = states + (self.segments(inputs["segments"]) if given else self.segments.weight[0])
        if self.positions:
            states = states + self.positions(inputs.get("positions", torch.arange(ids.shape[1], device=ids.device)))
        if self.languages and "languages" in inputs:
            states = states + self.languages(inputs["languages"])
        output: Tensor = self.projection(self.dropout(self.embedding_norm(states)))
        return output

    def attention_inputs(self, inputs: Inputs, is_local: bool, positions: Tensor | None) -> AttentionInputs:
        config = self.config
        ids = inputs["ids"]
        visible = mask_mod(inputs, config.local_window // 2 if is_local else None)
        mask = self.attention_mask(visible, ids, positions) if visible else None
        if not config.traits.rotary:
            return AttentionInputs(mask, positions=positions)
        theta = config.local_theta if is_local else config.global_theta
        cos, sin = rotary_tables(ids.shape[1], config.head_size, theta, ids.device)
        if ids.device.type == "cpu":  # its kernels are faster without broadcasting over the heads
            cos = cos.repeat(1, config.heads, 1)
            sin = sin.repeat(1, config.heads, 1)
        return AttentionInputs(mask, cos, sin, positions)
