"""SentiBERT's two-level attention, which composes token states into phrase states along a parse tree.

Shapes: B rows, L tokens, P phrases, W width. A phrase is (first token, end token, parent's index); the root's parent
is -1 and an unused slot is an empty span. Masks are made from the spans here, and never stored.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture
from maskwright.model.dropout import Dropout

# As in SentiBERT (Yin et al., 2020).
_DROPOUT = 0.1
_TEMPERATURE = 4


def _query(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, width),
        nn.SELU(),
        Dropout(_DROPOUT),
        nn.Linear(width, width),
        nn.SELU(),
        Dropout(_DROPOUT),
    )


def _fusion(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(2 * width, 2 * width), nn.SELU(), Dropout(_DROPOUT), nn.Linear(2 * width, width), nn.SELU()
    )


def _attend(queries: Tensor, candidates: Tensor, allowed: Tensor) -> Tensor:
    scores = (queries @ candidates.mT / _TEMPERATURE).tanh()
    return scores.masked_fill(~allowed, -1e4).softmax(-1) @ candidates


class PhraseHead(nn.Module):
    def __init__(self, config: Architecture, classes: int) -> None:
        super().__init__()
        width = config.width
        self.tokens = nn.Linear(width, width)
        self.token_query = _query(width)
        self.token_fusion = _fusion(width)
        self.child_query = _query(width)
        self.child_fusion = _fusion(width)
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.dense = nn.Linear(width, width)
        self.shared_norm = nn.LayerNorm(width, config.norm_eps)
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.classifier = nn.Linear(width, classes)

    def forward(self, states: Tensor, phrases: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.norm(F.gelu(self.dense(self.compose(states, phrases)))))
        return logits

    def compose(self, states: Tensor, phrases: Tensor) -> Tensor:
        """Return phrase states [B, P, W]: each phrase attends to its tokens, and then to its children."""
        start, end, parent = phrases.unbind(-1)
        index = torch.arange(states.shape[1], device=states.device)
        covers = (start[..., None] <= index) & (index < end[..., None])  # [B, P, L]
        own = torch.arange(phrases.shape[1], device=states.device)
        children = parent[:, None, :] == own[:, None]  # [B, P, P]
        word_children = covers & (children.float() @ covers.float() == 0)

        tokens = self.tokens(states)
        mean = covers.to(tokens.dtype) @ tokens / (covers.sum(-1, keepdim=True) + 1)
        local = self.token_fusion(torch.cat([mean, _attend(self.token_query(mean), tokens, covers)], -1))
        allowed = torch.cat([children | (own[:, None] == own), word_children], -1)
        context = _attend(self.child_query(local), torch.cat([local, tokens], 1), allowed)
        composed = self.child_fusion(torch.cat([local, context], -1))
        output: Tensor = self.shared_norm(F.gelu(self.second(self.shared_norm(F.gelu(self.first(composed))))))
        return output
