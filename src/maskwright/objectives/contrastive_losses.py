"""Losses that compare the vectors of a whole batch. Vectors are [examples, columns, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ranking_logits(vectors: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """Score each example's first text against every second and later one: [examples, (columns - 1) × examples].

    Example i's own match is candidate i. `identities` [examples, columns] is equal for equal texts. A copy of the
    first text or of its match is no negative, and neither is the match of another example with the same first text.
    """
    unit = F.normalize(vectors, dim=-1)
    candidates = unit[:, 1:].transpose(0, 1).flatten(0, 1)
    candidate_identities = identities[:, 1:].T.flatten()
    same_first = identities[:, None, 0] == identities[None, :, 0]
    is_copy_of_match = identities[:, 1, None] == candidate_identities
    is_right = (same_first.float() @ is_copy_of_match.float() > 0) | (identities[:, :1] == candidate_identities)
    is_right.fill_diagonal_(False)
    return (unit[:, 0] @ candidates.T / temperature).masked_fill(is_right, -torch.inf)


def ranking_losses(vectors: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """Return each example's InfoNCE loss, with in-batch negatives (Henderson et al., 2017)."""
    logits = ranking_logits(vectors, identities, temperature)
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")


def ordering_losses(vectors: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """Return CoSENT's loss (Huang et al., 2024) once for each pair: their cosines should be ordered as their scores."""
    cosines = F.cosine_similarity(vectors[:, 0], vectors[:, 1]) / temperature
    excesses = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(excesses.flatten(), (0, 1)).logsumexp(0).expand(len(vectors))
