"""First weights: the papers' own, and word embeddings that start from co-occurrence counts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskwright.data.corpus.store import Corpus
from maskwright.model.heads import Transform
from maskwright.model.model import Model

# Smooths the contexts' counts (Levy, Goldberg and Dagan, "Improving Distributional Similarity", 2015).
_CONTEXT_POWER = 0.75
# Each row's length: a root mean square of 0.1 at width 128, found by trial on WikiText-2. It is the same at every
# width, so that the tied output layer starts with scores of the same spread.
_EMBEDDING_NORM = 1.13
# A pre-norm model starts with larger embeddings and a fainter output, so that early updates do not wash the counts
# out. Also found by trial.
_PRE_NORM_SCALE = 2.0
# Guesses: enough noise to tell rare words apart, and a rank and a sample that keep the SVD to seconds.
_NOISE = 0.1
_MAX_RANK = 256
_MOST_TOKENS = 4_000_000
_STRETCH = 16_384


@torch.no_grad()
def init_weights(model: Model) -> None:
    """Draw every weight from a normal distribution cut at two deviations, as BERT does, and zero the biases."""
    config = model.config
    if config.traits.is_stock:  # its class has initialised it
        return
    if config.traits.torch_init:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=config.width**-0.5)
        return
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.startswith("phrases") and module.out_features >= config.width:
            # Eight layers without a residual path: only SELU's own scale lets a signal through.
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
        elif isinstance(module, nn.Linear | nn.Embedding):
            std = config.init_std
            if config.traits.pre_norm and name.endswith((".out", ".down")):
                std /= math.sqrt(2 * config.layers)  # as in GPT-2, so that the residual stream does not grow with depth
            module.weight.normal_(std=std).clamp_(-2 * std, 2 * std)
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()


class _SparseMatrix(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def adjacent_tokens(corpus: Corpus) -> np.ndarray:
    """Return pairs of adjacent tokens [N, 2], from stretches spread evenly over the training text."""
    tokens = corpus.train[0].tokens
    if len(tokens) <= _MOST_TOKENS:
        return np.stack([tokens[:-1], tokens[1:]], 1)
    starts = np.linspace(0, len(tokens) - _STRETCH, _MOST_TOKENS // _STRETCH).astype(np.int64)
    sample = np.stack([tokens[start : start + _STRETCH] for start in starts])
    return np.stack([sample[:, :-1].ravel(), sample[:, 1:].ravel()], 1)


@torch.no_grad()
def init_embeddings(model: Model, pairs: np.ndarray, log_frequencies: np.ndarray, beat: Callable[[], None]) -> None:
    """Set the word embeddings from pairs of adjacent tokens [N, 2], and the output bias from token frequencies.

    The model so knows at once which words go together. The embeddings are the truncated SVD of the tokens' positive
    pointwise mutual information (PPMI), as in Levy and Goldberg, "Neural Word Embedding as Implicit Matrix
    Factorization" (2014).
    """
    table = model.encoder.words.weight
    vocab_size, width = table.shape
    if "words" in model.heads:
        model.word_bias.fill_(float(log_frequencies.min()))  # for rows beyond the tokenizer's
        model.word_bias[: len(log_frequencies)] = torch.from_numpy(log_frequencies)
    ppmi = _ppmi(pairs, vocab_size)
    if not len(ppmi.values):
        return
    rank = min(width, vocab_size, _MAX_RANK)
    vectors = _leading_vectors(ppmi, vocab_size, rank, beat)

    seen = torch.from_numpy(np.bincount(pairs.ravel(), minlength=vocab_size) > 0)
    rotation = torch.linalg.qr(torch.randn(width, rank)).Q.T  # spreads the variance over all dimensions
    vectors = (vectors - vectors[seen].mean(0)) @ rotation
    vectors[~seen] = torch.randn(int((~seen).sum()), width)
    vectors = nn.functional.normalize(vectors, dim=1) * math.sqrt(width) + _NOISE * torch.randn(vocab_size, width)
    table.copy_(vectors * _EMBEDDING_NORM / math.sqrt(width))
    if model.config.traits.pre_norm and isinstance(transform := getattr(model, "transform", None), Transform):
        table.mul_(_PRE_NORM_SCALE)
        transform.norm.weight.div_(_PRE_NORM_SCALE)


def _ppmi(pairs: np.ndarray, vocab_size: int) -> _SparseMatrix:
    """Return the PPMI [V, 2V] of each word with its right neighbours and, in further columns, its left ones."""
    keys, pair_counts = np.unique(pairs[:, 0].astype(np.int64) * vocab_size + pairs[:, 1], return_counts=True)
    left, right = np.divmod(keys, vocab_size)
    words = np.concatenate([left, right])
    contexts = np.concatenate([right, left + vocab_size])
    counts = np.concatenate([pair_counts, pair_counts])
    word_counts = np.bincount(words, counts, vocab_size)
    context_weights = np.bincount(contexts, counts, 2 * vocab_size) ** _CONTEXT_POWER
    information = np.log(counts * context_weights.sum() / (word_counts[words] * context_weights[contexts]))
    positive = information > 0
    return _SparseMatrix(words[positive], contexts[positive], information[positive])


def _leading_vectors(matrix: _SparseMatrix, vocab_size: int, rank: int, beat: Callable[[], None]) -> Tensor:
    """Return U·√S of the matrix, by randomised subspace iteration (Halko, Martinsson and Tropp, 2011)."""
    times = _multiplier(matrix, vocab_size)
    transposed_times = _multiplier(_SparseMatrix(matrix.columns, matrix.rows, matrix.values), 2 * vocab_size)
    basis = torch.randn(vocab_size, min(vocab_size, rank + 16))
    for _ in range(3):
        basis = torch.linalg.qr(times(transposed_times(basis))).Q
        beat()
    projected = transposed_times(basis).double()
    squared_values, directions = torch.linalg.eigh(projected.T @ projected)
    scaled = directions * squared_values.clamp(min=0) ** 0.25
    vectors: Tensor = basis @ scaled[:, -rank:].float()
    return vectors


def _multiplier(matrix: _SparseMatrix, height: int) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies the sparse matrix by a dense one."""
    order = np.argsort(matrix.rows, kind="stable")
    row_starts = torch.from_numpy(np.searchsorted(matrix.rows[order], np.arange(height)))
    columns = torch.from_numpy(matrix.columns[order])
    values = torch.from_numpy(matrix.values[order]).float()

    def multiply(dense: Tensor) -> Tensor:
        # A weighted embedding bag is a sparse product, and a far faster one than torch.sparse offers on a CPU.
        weight = dense.contiguous()
        return nn.functional.embedding_bag(columns, weight, row_starts, mode="sum", per_sample_weights=values)

    return multiply
