"""Heads on the encoder, each laid out as its Transformers class lays it out."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture
from maskwright.model.encoder import ACTIVATIONS, Encoder, layer_norm
from maskwright.model.phrase_head import PhraseHead


class Transform(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.dense = nn.Linear(shape.width, shape.table_width, bias=not shape.modern)
        self.activation = ACTIVATIONS["gelu" if shape.family == "roberta" else shape.activation]
        self.norm = layer_norm(shape, shape.table_width)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.norm(self.activation(self.dense(states)))
        return output


class Model(nn.Module):
    """The encoder with named heads: `words`, `pair`, `phrases`; for fine-tuning `sequence`, `token` or `span`."""

    def __init__(self, shape: Architecture, heads: Collection[str], labels: int = 5) -> None:
        super().__init__()
        assert shape.vocab_size
        self.shape, self.heads = shape, tuple(heads)
        self.encoder = Encoder(shape)
        # ModernBERT's fine-tuning classes keep the masked-LM transform; XLM never has one.
        transforms = shape.family != "xlm" and ("words" in heads or (shape.modern and "phrases" not in heads))
        self.transform = Transform(shape) if transforms else nn.Identity()
        self.word_bias = nn.Parameter(torch.zeros(shape.vocab_size)) if "words" in heads else None
        pools = "pair" in heads or ("sequence" in heads and shape.family in ("bert", "albert", "roberta"))
        self.pooler = nn.Linear(shape.width, shape.width) if pools else None
        self.pair = nn.Linear(shape.width, 2) if "pair" in heads else None
        self.classifier = (
            nn.Linear(shape.width, 2 if "span" in heads else labels)
            if {"sequence", "token", "span"} & {*heads}
            else None
        )
        self.phrases = PhraseHead(shape, labels) if "phrases" in heads else None
        self.dropout = nn.Dropout(shape.dropout)

    def word_logits(
        self, states: Tensor, candidate_ids: Tensor | None = None, correction: Tensor | None = None
    ) -> Tensor:
        """Scores for the whole vocabulary, or only for the ids in `among`, less their `correction`."""
        assert self.word_bias is not None
        weight, bias = self.encoder.words.weight, self.word_bias
        if candidate_ids is None:
            return F.linear(self.transform(states), weight, bias)
        assert correction is not None
        return F.linear(
            self.transform(states),
            weight.index_select(0, candidate_ids),
            bias.index_select(0, candidate_ids) - correction,
        )

    def pair_logits(self, first_states: Tensor) -> Tensor:
        assert self.pooler and self.pair
        logits: Tensor = self.pair(self.pooler(first_states).tanh())
        return logits

    def label_logits(self, states: Tensor) -> Tensor:
        assert self.classifier
        states = self.pooler(states).tanh() if self.pooler else self.transform(states)
        logits: Tensor = self.classifier(self.dropout(states))
        return logits
