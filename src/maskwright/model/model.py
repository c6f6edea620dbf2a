"""The encoder with its heads, each laid out as its Transformers class lays it out."""

from collections.abc import Collection, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture, ModelConfig
from maskwright.model import sampled_softmax
from maskwright.model.encoder import ACTIVATIONS, Block, Encoder, EncoderStates, Inputs, layer_norm
from maskwright.model.phrase_head import PhraseHead

CLASSIFIER_HEADS = ("sequence", "token", "span")
# An exported layer that takes the mean still adds the first state, by its residual connection. So it multiplies the
# mean by this, which is small enough for fp16.
MEAN_GAIN = 100.0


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


class Detector(nn.Module):
    """ELECTRA's head: one logit for each token, high where it was replaced."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width)
        self.activation = ACTIVATIONS[config.activation]
        self.out = nn.Linear(config.width, 1)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.out(self.activation(self.dense(states)))
        return output


class Generator(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, index == 0) for index in range(config.generator_depth))


class Model(nn.Module):
    """The encoder and some heads. The heads' names and the attributes' names are stored in checkpoints.

    words      masked LM, tied to the word embeddings
    pair       next-sentence or sentence-order prediction
    phrases    SentiBERT's phrase sentiment
    replaced   ELECTRA's replaced-token detection
    generator  ELECTRA's generator: blocks of its own, between the encoder's embeddings and `words`
    repeats    repeat detection, on the first layer's states
    sequence   a label for each row
    token      a label for each token
    span       an answer's first and last token
    embedding  a vector for each row, pooled from the states; it has no weights
    """

    def __init__(self, config: ModelConfig, heads: Collection[str], num_labels: int = 5) -> None:
        super().__init__()
        self.config = config
        self.heads = tuple(heads)
        family = config.traits
        classifies = any(head in CLASSIFIER_HEADS for head in heads)
        has_transform = ("words" in heads and family.lm_transform) or (classifies and family.classifier_transform)
        has_pooler = "pair" in heads or ("sequence" in heads and family.sequence_pooler and not config.mean_pooling)

        self.encoder = Encoder(config)
        self.transform = Transform(config) if has_transform else nn.Identity()
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size)) if "words" in heads else None
        self.pooler = nn.Linear(config.width, config.width) if has_pooler else None
        self.pair = nn.Linear(config.width, 2) if "pair" in heads else None
        self.classifier = nn.Linear(config.width, 2 if "span" in heads else num_labels) if classifies else None
        self.phrases = PhraseHead(config, num_labels) if "phrases" in heads else None
        self.detector = Detector(config) if "replaced" in heads else None
        self.generator = Generator(config) if "generator" in heads else None
        self.repeats = nn.Linear(config.width, 1) if "repeats" in heads else None
        self.pooler_activation = ACTIVATIONS[family.pooler_activation]
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return the final states [B, L, W], or [B, Q, W] at `positions`. The methods below turn them into scores."""
        states: Tensor = self.encoder(inputs, positions)
        return states

    def encode(self, inputs: Inputs, positions: Tensor | None = None) -> EncoderStates:
        """Return the same states, and with them those after the first layer."""
        return self.encoder.encode(inputs, positions)

    def token_tables(self) -> list[Tensor]:
        """Return the weights that have a row for each token."""
        return [table for table in (self.encoder.words.weight, self.word_bias) if table is not None]

    def head_of(self, weight: str) -> str | None:
        """Return the attribute of the head that a weight belongs to, or None for one of the encoder's."""
        return None if weight.startswith("encoder.") else weight.partition(".")[0]

    def set_recomputation(self, enabled: bool) -> None:
        """Switch on activation checkpointing in a model whose blocks `parallelize` does not know."""

    def lm_logits(self, states: Tensor, candidates: Mapping[str, Tensor] | None = None) -> Tensor:
        """Score the whole vocabulary, or only the candidates that `sampled_softmax.draw` chose."""
        assert self.word_bias is not None
        return sampled_softmax.logits(self.transform(states), self.encoder.words, self.word_bias, candidates or {})

    def lm_losses(self, states: Tensor, targets: Tensor, candidates: Mapping[str, Tensor]) -> Tensor:
        """Return each target's cross-entropy [B, Q]. It is one method so that it can be compiled as one."""
        return sampled_softmax.losses(self.lm_logits(states, candidates), targets, candidates)

    def repeat_logits(self, first_layer_states: Tensor) -> Tensor:
        assert self.repeats
        logits: Tensor = self.repeats(F.layer_norm(first_layer_states, [self.config.width]))
        return logits[..., 0]

    def detection_logits(self, states: Tensor) -> Tensor:
        assert self.detector
        logits: Tensor = self.detector(states)
        return logits[..., 0]

    def generator_states(self, inputs: Inputs, positions: Tensor) -> Tensor:
        assert self.generator
        return self.encoder.encode(inputs, positions, list(self.generator.blocks)).final

    def as_generator(self) -> "Model":
        """Return the generator as a masked LM of its own, which shares this model's weights."""
        with torch.device("meta"):
            generator = Model(generator_config(self.config), ["words"])
        generator.load_state_dict(generator_weights(self.state_dict()), assign=True)
        return generator.train(self.training)

    def pair_logits(self, first_states: Tensor) -> Tensor:
        assert self.pooler and self.pair
        logits: Tensor = self.pair(self.pooler_activation(self.pooler(first_states)))
        return logits

    @property
    def output_layer(self) -> str | None:
        """The name of the linear layer that gives the labels' scores, if there is one."""
        return "classifier" if self.classifier else "phrases.classifier" if self.phrases else None

    def label_logits(self, states: Tensor) -> Tensor:
        return self._classify(self._head_features(states))

    def sequence_logits(self, inputs: Inputs) -> Tensor:
        """Return each row's scores, [B, 1, labels]."""
        mean = self.config.mean_pooling
        states = self(inputs, None if mean else torch.zeros_like(inputs["ids"][:, :1]))
        return self._classify(self._pooled(states, inputs["documents"], mean))

    def label_features(self, inputs: Inputs, mean_poolings: Sequence[bool]) -> list[Tensor]:
        """Return what the output layer would read under each of these poolings, [B, 1 or L, W], from one pass."""
        states = self(inputs)
        if "sequence" not in self.heads:
            return [self._head_features(states)] * len(mean_poolings)
        return [self._pooled(states, inputs["documents"], mean) for mean in mean_poolings]

    def _pooled(self, states: Tensor, is_token: Tensor, mean: bool) -> Tensor:
        if not mean:
            return self._head_features(states[:, :1])
        pooled = (states * is_token[..., None]).sum(1, keepdim=True) / is_token.sum(1)[:, None, None]
        if self.config.traits.classifier_transform:
            return self._head_features(pooled)
        return F.layer_norm(MEAN_GAIN * pooled + states[:, :1], [self.config.width], eps=self.config.norm_eps)

    def _head_features(self, states: Tensor) -> Tensor:
        features: Tensor = self.pooler_activation(self.pooler(states)) if self.pooler else self.transform(states)
        return features

    def _classify(self, features: Tensor) -> Tensor:
        assert self.classifier
        logits: Tensor = self.classifier(self.dropout(features))
        return logits


def exported_heads(heads: Collection[str]) -> list[str]:
    """Return the heads that outlast training. A generator takes the masked-LM head with it."""
    training_only = ("repeats", "generator", "words") if "generator" in heads else ("repeats",)
    return [head for head in heads if head not in training_only]


def generator_config(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"layers": config.generator_depth})


def generator_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a model's generator, named as those of a masked LM with `generator_config`."""
    others = ("encoder.blocks.", "detector.", "repeats.")
    return {name.replace("generator.", "encoder."): weights[name] for name in weights if not name.startswith(others)}
