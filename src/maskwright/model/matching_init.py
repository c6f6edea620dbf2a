"""Attention that starts out able to compare texts: one head finds repeated tokens, and `[CLS]` reads whole segments.

`init_neighbour_heads` leaves every head local, which suits masked LM and no task on a pair of texts. Trained language
models have "duplicate token heads" in their first layers (Wang et al., "Interpretability in the Wild", 2022); this
builds one. It does not last by itself: repeat detection is what keeps it. The logits were found by trial.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.model.attention import Attention, frequencies
from maskwright.model.attention_init import PEAK_LOGIT, num_waves
from maskwright.model.encoder import Block, Encoder
from maskwright.model.model import Model

# The matching head's logit for an equal token, and the penalty that keeps a token from finding itself.
_MATCH_LOGIT = 12.0
# Its logit for `[CLS]`, where it rests if the token has no equal. Attending there is how it says "no".
_REST_LOGIT = 8.0
# The logit by which a query prefers one segment to the other.
_SEGMENT_LOGIT = 4.0
# Rotary pairs slower than this, in radians per token, hardly turn over a sentence or two, and so can hold content.
_SLOW_ROTATION = 0.02
# The word's share of an embedding's variance, beside the waves of a learned position.
_WORD_SHARE = 2 / 3


@torch.no_grad()
def init_matching(model: Model, cls_id: int) -> None:
    """Turn the first layer's last head into a matching head; and with a pair head, let `[CLS]` read the segments."""
    encoder = model.encoder
    config = encoder.config
    # Narrower heads have no dimensions left beside their position's.
    if config.heads < 2 or config.depth < 2 or config.head_size < 2 * num_waves(config) + 8:
        return
    if config.table_width > config.width:  # the projection drops some of the embeddings' dimensions
        return
    blocks = [block for block in encoder.blocks if isinstance(block, Block)]
    if config.traits.rotary:
        _match_with_rotary_positions(encoder, blocks[0].attention, cls_id)
        return
    marks = _mark_cls_and_segments(encoder, cls_id)
    _match_with_learned_positions(encoder, blocks[0].attention, marks, across_segments="pair" in model.heads)
    if "pair" in model.heads:
        for block in blocks:
            _read_segments_from_cls(encoder, block.attention, marks)


def _match_with_rotary_positions(encoder: Encoder, attention: Attention, cls_id: int) -> None:
    config = encoder.config
    scale = math.sqrt(config.head_size)  # attention divides its logits by this
    waves = num_waves(config)
    slow_pairs = int((frequencies(config.head_size, config.global_theta)[waves:] < _SLOW_ROTATION).sum())
    if slow_pairs < 2:
        return
    # The last head's [half of the rotary pair, pair, ...].
    query_bias = attention.query.bias.view(config.heads, 2, -1)[-1]
    key_bias = attention.key.bias.view(config.heads, 2, -1)[-1]
    query = attention.query.weight.view(config.heads, 2, -1, config.width)[-1]
    key = attention.key.weight.view(config.heads, 2, -1, config.width)[-1]

    query_bias.zero_()
    key_bias[0, :waves] = math.sqrt(_MATCH_LOGIT * scale / waves)
    query_bias[0, :waves] = -key_bias[0, :waves]

    projection = _projection(2 * slow_pairs, config.width, scale).view(2, slow_pairs, -1)
    query[:, -slow_pairs:] = projection
    key[:, -slow_pairs:] = projection

    query[:, -1] = 0
    key[:, -1] = 0
    query_bias[0, -1] = math.sqrt(_REST_LOGIT * scale)
    key[0, -1] = query_bias[0, -1] * F.layer_norm(encoder.words.weight[cls_id], [config.width]) / config.width


def _projection(rows: int, width: int, scale: float) -> Tensor:
    """Return a random projection under which a vector of unit variance gives itself `_MATCH_LOGIT`."""
    return nn.init.orthogonal_(torch.empty(rows, width)) * math.sqrt(_MATCH_LOGIT * scale / rows)


class _Marks(NamedTuple):
    """Two reserved dimensions of the embeddings, and their values after the norm."""

    cls: int
    segment: int
    cls_value: float
    segment_value: float


def _mark_cls_and_segments(encoder: Encoder, cls_id: int) -> _Marks:
    """Reserve one dimension for "this is `[CLS]`" and one for the segment's sign, and take `[CLS]`'s position away."""
    assert encoder.positions
    config = encoder.config
    first = 2 * num_waves(config)
    words = encoder.words.weight
    length = float(words.square().sum(1).mean().sqrt())
    for table in (encoder.words, encoder.positions, encoder.segments, encoder.languages):
        if table:
            table.weight[:, first : first + 2] = 0
    words[cls_id] = 0
    words[cls_id, first] = length
    encoder.positions.weight[0] = 0
    if encoder.segments and config.segments > 1:
        encoder.segments.weight[0, first + 1] = length / 4
        encoder.segments.weight[1, first + 1] = -length / 4
    # The norm scales every vector to the length √width.
    return _Marks(first, first + 1, math.sqrt(config.table_width), math.sqrt(config.table_width * _WORD_SHARE) / 4)


def _match_with_learned_positions(encoder: Encoder, attention: Attention, marks: _Marks, across_segments: bool) -> None:
    """Lay out the last head's dimensions: the first few keep a token from itself, the last finds `[CLS]`, and those
    between compare words.
    """
    config = encoder.config
    scale = math.sqrt(config.head_size)
    query = attention.query.weight.view(config.heads, config.head_size, -1)[-1]
    key = attention.key.weight.view(config.heads, config.head_size, -1)[-1]
    if across_segments:  # preferring the other segment also keeps a token from itself, and needs no position
        free = 1
        query[0] = 0
        key[0] = 0
        key[0, marks.segment] = math.sqrt(_MATCH_LOGIT / 2 * scale) / marks.segment_value
        query[0, marks.segment] = -key[0, marks.segment]
        rest_logit = _REST_LOGIT + _MATCH_LOGIT / 2
    else:
        free = 2 * num_waves(config)
        query[:free] = -key[:free] * _MATCH_LOGIT / PEAK_LOGIT
        rest_logit = _REST_LOGIT

    word_dimensions = slice(marks.segment + 1, config.table_width)
    word_width = config.table_width - word_dimensions.start
    word_variance = config.table_width * _WORD_SHARE / word_width
    query[free:] = 0
    query[free:-1, word_dimensions] = _projection(config.head_size - free - 1, word_width, scale / word_variance)
    key[free:] = query[free:]

    attention.query.bias[-1] = math.sqrt(rest_logit * scale)
    key[-1, marks.cls] = attention.query.bias[-1] / marks.cls_value


def _read_segments_from_cls(encoder: Encoder, attention: Attention, marks: _Marks) -> None:
    """Make `[CLS]` attend evenly to the first segment in some heads, and to the second in the others."""
    config = encoder.config
    gain = math.sqrt(_SEGMENT_LOGIT / 2 * math.sqrt(config.head_size))
    query = attention.query.weight.view(config.heads, config.head_size, -1)
    key = attention.key.weight.view(config.heads, config.head_size, -1)
    for head in range(config.heads - 1):
        query[head, -1] = 0
        key[head, -1] = 0
        query[head, -1, marks.cls] = (-1) ** head * gain / marks.cls_value
        key[head, -1, marks.segment] = gain / marks.segment_value
