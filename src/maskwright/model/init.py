"""First weights: the papers' own, and word embeddings that start from counts."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.model.heads import Transform
from maskwright.model.model import Model

# Each row's length: a root mean square of 0.1 at width 128, found by trial on WikiText-2. It is the same at every
# width, so that the tied output layer starts with scores of the same spread.
_EMBEDDING_NORM = 1.13
# A pre-norm model starts with larger embeddings and a fainter output, so that early updates do not wash the counts
# out. Also found by trial.
_PRE_NORM_SCALE = 2.0
# A guess: enough to tell rare words apart.
_NOISE = 0.1
# Of the embedding of a token that a starting model lacks; the rest is its old pieces'. Found by trial.
_SHARE_OF_COUNTS = 0.6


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


@torch.no_grad()
def init_embeddings(model: Model, vectors: Tensor, log_frequencies: np.ndarray) -> None:
    """Set the word embeddings from `word_vectors`, and the output bias from token frequencies."""
    table = model.encoder.words.weight
    vocab_size, width = table.shape
    if "words" in model.heads:
        model.word_bias.fill_(float(log_frequencies.min()))  # for rows beyond the tokenizer's
        model.word_bias[: len(log_frequencies)] = torch.from_numpy(log_frequencies)
    rotation = torch.linalg.qr(torch.randn(width, vectors.shape[1])).Q.T  # spreads the variance over all dimensions
    vectors = F.pad(vectors, (0, 0, 0, vocab_size - len(vectors))) @ rotation
    is_unseen = ~vectors.any(1)
    vectors[is_unseen] = torch.randn(int(is_unseen.sum()), width)
    vectors = F.normalize(vectors) * math.sqrt(width) + _NOISE * torch.randn(vocab_size, width)
    table.copy_(vectors * _EMBEDDING_NORM / math.sqrt(width))
    if model.config.traits.pre_norm and isinstance(transform := getattr(model, "transform", None), Transform):
        table.mul_(_PRE_NORM_SCALE)
        transform.norm.weight.div_(_PRE_NORM_SCALE)


@torch.no_grad()
def mix_in_vectors(table: Tensor, vectors: Tensor, counts: np.ndarray, is_known: np.ndarray) -> None:
    """Move the embeddings that a trained model has only pieces for toward `word_vectors`.

    These are first rotated to fit the table, as Minixhofer et al., "WECHSEL" (2022) align word vectors.
    """
    rows = table[: len(vectors)]
    mean = rows.mean(0)
    centred = rows - mean
    weights = torch.from_numpy(counts).float().log1p()[:, None]
    left, _, right = torch.linalg.svd((vectors * weights).T @ centred, full_matrices=False)
    mixed = F.normalize(F.normalize(centred).lerp(vectors @ left @ right, _SHARE_OF_COUNTS))
    rows.copy_(torch.where(torch.from_numpy(is_known)[:, None], rows, mean + mixed * centred.norm(dim=1).mean()))
