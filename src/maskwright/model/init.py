"""Initial weights: the papers' own, and two head starts that remove the plateau at the beginning of training.

A masked LM first learns word frequencies, then idles until attention happens to find that neighbours matter.
Starting with heads that look at neighbours, and embeddings that say which words go together, skips that wait.
Only initial values change, so the model stays a stock one.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from maskwright.model.attention import frequencies
from maskwright.model.encoder import Block, Encoder
from maskwright.model.model import Model, Transform

_PEAK_LOGIT = 8.0
_WAVES = 4
# The same at every width, so that the tied output layer starts with scores of the same spread.
_EMBEDDING_NORM = 1.13
# ModernBERT starts with larger embeddings and a fainter output, so that early updates do not wash the counts out.
_MODERN_EMBEDDING_SCALE = 2.0
_VALUE_GAIN = 0.8


@torch.no_grad()
def original(model: Model) -> None:
    shape = model.shape
    if shape.family == "xlm":  # its linear layers keep torch's defaults
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=shape.width**-0.5)
        return
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.startswith("phrases") and module.out_features >= shape.width:
            # Eight layers without a residual path: only SELU's own scale lets a signal through.
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
        elif isinstance(module, nn.Linear | nn.Embedding):
            joins_residual = shape.modern and name.endswith((".out", ".down"))
            std = shape.init_std / math.sqrt(2 * shape.layers) if joins_residual else shape.init_std
            module.weight.normal_(std=std).clamp_(-2 * std, 2 * std)
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()


@torch.no_grad()
def from_cooccurrence(model: Model, pairs: np.ndarray, log_frequencies: np.ndarray, beat: Callable[[], None]) -> None:
    """Factorise the positive pointwise mutual information of adjacent tokens (`pairs`, [N, 2])."""
    table = model.encoder.words.weight
    size, width = table.shape
    if model.word_bias is not None:
        model.word_bias.fill_(float(log_frequencies.min()))[: len(log_frequencies)] = torch.from_numpy(log_frequencies)
    keys, together = np.unique(pairs[:, 0].astype(np.int64) * size + pairs[:, 1], return_counts=True)
    left, right = np.divmod(keys, size)
    # A word's contexts are its right neighbours, and in further columns its left ones.
    word, context, counts = np.r_[left, right], np.r_[right, left + size], np.r_[together, together]
    word_counts = np.bincount(word, counts, size)
    context_weights = np.bincount(context, counts, 2 * size) ** 0.75
    information = np.log(counts * context_weights.sum() / (word_counts[word] * context_weights[context]))
    positive = information > 0
    if not positive.any():
        return
    rank = min(width, size, 256)
    vectors = _leading_vectors(word[positive], context[positive], information[positive], size, rank, beat)
    seen = torch.from_numpy(word_counts > 0)
    vectors = (vectors - vectors[seen].mean(0)) @ torch.linalg.qr(torch.randn(width, rank)).Q.T
    vectors[~seen] = torch.randn(int((~seen).sum()), width)
    vectors = nn.functional.normalize(vectors, dim=1) * math.sqrt(width) + 0.1 * torch.randn(size, width)
    table.copy_(vectors * _EMBEDDING_NORM / math.sqrt(width))
    if model.shape.modern and isinstance(model.transform, Transform):
        table.mul_(_MODERN_EMBEDDING_SCALE)
        model.transform.norm.weight.div_(_MODERN_EMBEDDING_SCALE)


def _leading_vectors(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, size: int, rank: int, beat: Callable[[], None]
) -> Tensor:
    """U·√S of a sparse [size, 2·size] matrix, by randomised subspace iteration."""

    def multiplier(rows: np.ndarray, columns: np.ndarray, height: int) -> Callable[[Tensor], Tensor]:
        order = np.argsort(rows, kind="stable")
        starts = torch.from_numpy(np.searchsorted(rows[order], np.arange(height)))
        indices, weights = torch.from_numpy(columns[order]), torch.from_numpy(values[order]).float()
        # A weighted embedding bag is a sparse product, and a far faster one than torch.sparse offers on a CPU.
        return lambda dense: nn.functional.embedding_bag(
            indices, dense.contiguous(), starts, mode="sum", per_sample_weights=weights
        )

    times, transposed_times = multiplier(rows, columns, size), multiplier(columns, rows, 2 * size)
    basis = torch.randn(size, min(size, rank + 16))
    for _ in range(3):
        basis = torch.linalg.qr(times(transposed_times(basis))).Q
        beat()
    projected = transposed_times(basis).double()
    squares, directions = torch.linalg.eigh(projected.T @ projected)
    vectors: Tensor = basis @ (directions * squares.clamp(min=0) ** 0.25)[:, -rank:].float()
    return vectors


@torch.no_grad()
def toward_neighbours(encoder: Encoder) -> None:
    """Head h starts by attending to the token at offset -1, +1, -2, +2 and so on."""
    shape = encoder.shape
    offsets = torch.tensor([(head % 8 // 2 + 1) * (1 if head % 2 else -1) for head in range(shape.heads)])
    blocks = [block for block in encoder.blocks if isinstance(block, Block)]
    if shape.modern:
        _rotary_neighbours(encoder, blocks, offsets)
    else:
        _positional_neighbours(encoder, blocks, offsets)


def _rotary_neighbours(encoder: Encoder, blocks: list[Block], offsets: Tensor) -> None:
    """Constant keys and queries on the fastest rotary pairs, whose product peaks at the head's offset.

    Values pass on what the heads see at nearly full strength; the usual start would shrink it forty times.
    """
    shape = encoder.shape
    head_size = shape.width // shape.heads
    waves = min(head_size // 2, max(_WAVES, head_size // 8))
    amplitude = math.sqrt(_PEAK_LOGIT * math.sqrt(head_size) / waves)
    for layer, block in enumerate(blocks):
        theta = shape.local_theta if shape.is_local(layer) else shape.global_theta
        angles = offsets[:, None] * frequencies(head_size, theta)[:waves]
        key, query = (part.bias.view(shape.heads, 2, -1) for part in (block.attention.key, block.attention.query))
        key[:, 0, :waves] = amplitude
        query[:, 0, :waves], query[:, 1, :waves] = amplitude * angles.cos(), amplitude * angles.sin()
        nn.init.orthogonal_(block.attention.value.weight, _VALUE_GAIN)
        nn.init.orthogonal_(block.attention.out.weight, _VALUE_GAIN * math.sqrt(2 / max(2, shape.layers)))


def _positional_neighbours(encoder: Encoder, blocks: list[Block], offsets: Tensor) -> None:
    """Reserve a few embedding dimensions for waves of the position, and let each head compare them, shifted."""
    shape = encoder.shape
    assert encoder.positions
    head_size, width = shape.width // shape.heads, shape.table_width
    waves = min(8, head_size // 2, width // 8)
    speeds = 1.6 * 0.62 ** torch.arange(waves)
    for table in (encoder.words, encoder.segments, encoder.languages):
        if table:
            table.weight[:, : 2 * waves] = 0
    # The waves hold a third of the summed embedding's variance.
    scale = math.sqrt(float(encoder.words.weight.square().sum(1).mean()) / (2 * waves))
    angles = torch.arange(len(encoder.positions.weight))[:, None] * speeds
    encoder.positions.weight.mul_(0.1)[:, : 2 * waves] = scale * torch.cat([angles.cos(), angles.sin()], 1)
    if isinstance(encoder.projection, nn.Linear):
        copies = torch.eye(width).repeat(math.ceil(shape.width / width), 1)[: shape.width]
        encoder.projection.weight.mul_(0.1).add_(copies)
    gain = math.sqrt(_PEAK_LOGIT * math.sqrt(head_size) / (width / 3))
    cos, sin = (torch.diag_embed(wave(offsets[:, None] * speeds)) for wave in (torch.cos, torch.sin))
    shift = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
    for block in blocks:
        for part, matrix in ((block.attention.key, torch.eye(2 * waves)), (block.attention.query, shift)):
            rows = part.weight.view(shape.heads, head_size, -1)[:, : 2 * waves]
            rows.zero_()[..., : 2 * waves] = gain * matrix
