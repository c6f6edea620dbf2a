"""The encoder with its heads, each laid out as its Transformers class lays it out."""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture, ModelConfig
from maskwright.model import sampled_softmax
from maskwright.model.encoder import ACTIVATIONS, Encoder, Inputs, layer_norm
from maskwright.model.phrase_head import PhraseHead

CLASSIFIER_HEADS = ("sequence", "token", "span")


class Transform(nn.Module):
    """The layer between the encoder and the LM's output embeddings."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.table_width, bias=config.traits.biases)
        self.activation = ACTIVATIONS[config.traits.lm_activation or config.activation]
        self.norm = layer_norm(config, config.table_width)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.norm(self.activation(self.dense(states)))
        return output


class Model(nn.Module):
    """The encoder and some heads. The heads' names and the attributes' names are stored in checkpoints.

    words      masked LM, tied to the word embeddings
    pair       next-sentence or sentence-order prediction
    phrases    SentiBERT's phrase sentiment
    sequence   a label for each row
    token      a label for each token
    span       an answer's first and last token
    """

    def __init__(self, config: ModelConfig, heads: Collection[str], num_labels: int = 5) -> None:
        super().__init__()
        self.config = config
        self.heads = tuple(heads)
        family = config.traits
        classifies = any(head in CLASSIFIER_HEADS for head in heads)
        has_transform = ("words" in heads and family.lm_transform) or (classifies and family.classifier_transform)
        has_pooler = "pair" in heads or ("sequence" in heads and family.sequence_pooler)

        self.encoder = Encoder(config)
        self.transform = Transform(config) if has_transform else nn.Identity()
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size)) if "words" in heads else None
        self.pooler = nn.Linear(config.width, config.width) if has_pooler else None
        self.pair = nn.Linear(config.width, 2) if "pair" in heads else None
        self.classifier = nn.Linear(config.width, 2 if "span" in heads else num_labels) if classifies else None
        self.phrases = PhraseHead(config, num_labels) if "phrases" in heads else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return the final states [B, L, W], or [B, Q, W] at `positions`. The methods below turn them into scores."""
        states: Tensor = self.encoder(inputs, positions)
        return states

    def lm_logits(self, states: Tensor) -> Tensor:
        return F.linear(self.transform(states), self.encoder.words.weight, self.word_bias)

    def lm_losses(self, states: Tensor, targets: Tensor, candidates: Mapping[str, Tensor]) -> Tensor:
        """Return each target's cross-entropy [B, Q]: exact, or estimated from `sampled_softmax.draw`'s candidates."""
        if not candidates:
            return sampled_softmax.cross_entropies(self.lm_logits(states), targets)
        assert self.word_bias is not None
        weight = self.encoder.words.weight
        return sampled_softmax.losses(self.transform(states), weight, self.word_bias, targets, candidates)

    def pair_logits(self, first_states: Tensor) -> Tensor:
        assert self.pooler and self.pair
        logits: Tensor = self.pair(self.pooler(first_states).tanh())
        return logits

    def label_logits(self, states: Tensor) -> Tensor:
        assert self.classifier
        states = self.pooler(states).tanh() if self.pooler else self.transform(states)
        logits: Tensor = self.classifier(self.dropout(states))
        return logits
