"""Attention heads that start out looking at neighbouring tokens.

A masked LM first learns word frequencies, then idles until attention happens to find that neighbours matter. This
skips the wait. Trained models have such heads (Clark et al., "What Does BERT Look At?", 2019), and starting from them
is in the spirit of Trockman and Kolter, "Mimetic Initialization of Self-Attention Layers" (2023). Only initial values
change. The constants were found by trial on small models and WikiText-2; none is derived.
"""

import math

import torch
from torch import Tensor, nn

from maskwright.config.architecture import Architecture
from maskwright.model.attention import frequencies
from maskwright.model.encoder import Block, Encoder
from maskwright.model.model import Model

# The attention logit at a head's own offset.
PEAK_LOGIT = 8.0
# The fewest rotary pairs that make that peak.
_MIN_WAVES = 4
_VALUE_GAIN = 0.8
# Waves added to learned positions: how many, the fastest in radians per token, and each one's ratio to the last.
_POSITION_WAVES = 8
_FASTEST_WAVE = 1.6
_WAVE_RATIO = 0.62


@torch.no_grad()
def init_neighbour_heads(model: Model) -> None:
    """Make the heads of every layer attend to the tokens at offsets -1, +1, -2, +2 and so on, up to 4."""
    encoder = model.encoder
    pattern = [-1, 1, -2, 2, -3, 3, -4, 4]
    offsets = torch.tensor([pattern[head % len(pattern)] for head in range(encoder.config.heads)])
    blocks = [block for block in model.modules() if isinstance(block, Block)]
    if encoder.config.traits.rotary:
        _with_rotary_positions(encoder, blocks, offsets)
    else:
        _with_learned_positions(encoder, blocks, offsets)


def num_waves(config: Architecture) -> int:
    """Return how many pairs of a head's dimensions carry its position."""
    if config.traits.rotary:
        return min(config.head_size // 2, max(_MIN_WAVES, config.head_size // 8))
    return min(_POSITION_WAVES, config.head_size // 2, config.table_width // 8)


def _with_rotary_positions(encoder: Encoder, blocks: list[Block], offsets: Tensor) -> None:
    """Give keys and queries constant biases on the fastest rotary pairs, whose product peaks at the head's offset."""
    config = encoder.config
    waves = num_waves(config)
    amplitude = math.sqrt(PEAK_LOGIT * math.sqrt(config.head_size) / waves)
    for layer, block in enumerate(blocks):
        attention = block.attention
        theta = config.local_theta if config.is_local(layer) else config.global_theta
        angles = offsets[:, None] * frequencies(config.head_size, theta)[:waves]
        # [head, half of the rotary pair, pair]
        key = attention.key.bias.view(config.heads, 2, -1)
        query = attention.query.bias.view(config.heads, 2, -1)
        key[:, 0, :waves] = amplitude
        query[:, 0, :waves] = amplitude * angles.cos()
        query[:, 1, :waves] = amplitude * angles.sin()
        # Pass on what the heads see at nearly full strength; the usual start would shrink it forty times.
        nn.init.orthogonal_(attention.value.weight, _VALUE_GAIN)
        nn.init.orthogonal_(attention.out.weight, _VALUE_GAIN * math.sqrt(2 / max(2, config.layers)))


def _with_learned_positions(encoder: Encoder, blocks: list[Block], offsets: Tensor) -> None:
    """Reserve a few embedding dimensions for waves of the position, and let each head compare them, shifted."""
    config = encoder.config
    waves = num_waves(config)
    speeds = _FASTEST_WAVE * _WAVE_RATIO ** torch.arange(waves)
    _write_position_waves(encoder, speeds)

    gain = math.sqrt(PEAK_LOGIT * math.sqrt(config.head_size) / (config.table_width / 3))
    angles = offsets[:, None] * speeds
    cos = torch.diag_embed(angles.cos())
    sin = torch.diag_embed(angles.sin())
    shift = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
    reserved = 2 * waves
    for block in blocks:
        for layer, matrix in ((block.attention.key, torch.eye(reserved)), (block.attention.query, shift)):
            rows = layer.weight.view(config.heads, config.head_size, -1)[:, :reserved]
            rows.zero_()
            rows[..., :reserved] = gain * matrix


def _write_position_waves(encoder: Encoder, speeds: Tensor) -> None:
    """Put cosines and sines of the position in the first dimensions, with a third of the embeddings' variance."""
    assert encoder.positions
    config = encoder.config
    reserved = 2 * len(speeds)
    for table in (encoder.words, encoder.segments, encoder.languages):
        if table:
            table.weight[:, :reserved] = 0
    scale = math.sqrt(float(encoder.words.weight.square().sum(1).mean()) / reserved)
    angles = torch.arange(config.max_positions)[:, None] * speeds
    encoder.positions.weight.mul_(0.1)
    encoder.positions.weight[:, :reserved] = scale * torch.cat([angles.cos(), angles.sin()], 1)
    if isinstance(encoder.projection, nn.Linear):  # it must let the waves through
        copies = math.ceil(config.width / config.table_width)
        encoder.projection.weight.mul_(0.1).add_(torch.eye(config.table_width).repeat(copies, 1)[: config.width])
