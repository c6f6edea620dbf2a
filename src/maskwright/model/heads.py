"""What turns the encoder's states into outputs: one class a head, laid out as its Transformers class lays it out.

Shapes are as in `attention`. The names of the heads, and of their modules, are stored in checkpoints.
"""

from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import Architecture, Embedding, ModelConfig
from maskwright.model.attention import gather_positions
from maskwright.model.dropout import Dropout
from maskwright.model.encoder import ACTIVATIONS, Block, Inputs, layer_norm
from maskwright.model.phrase_head import PhraseHead

if TYPE_CHECKING:
    from maskwright.model.model import Model

# An exported layer that takes the mean still adds the first state, by its residual connection. So it multiplies the
# mean by this, which is small enough for fp16.
MEAN_GAIN = 100.0
# In the order of their definitions, which is that in which a model draws their first weights.
HEADS: dict[str, type["Head"]] = {}


class Head:
    """Makes its modules as attributes, which the model takes as its own. A subclass is known by its `name`."""

    # The linear layer that gives the labels' scores, if there is one.
    output_layer: ClassVar[str | None] = None
    # Where an export keeps the weights, unless a Transformers class holds them.
    file: ClassVar[str | None] = "head.safetensors"

    def __init_subclass__(cls, name: str) -> None:
        HEADS[name] = cls

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        pass

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        """Return [B, targets, ...], where a row's targets are itself, its tokens or its parts.

        A head that adds nothing to the encoder, or serves only in training, leaves the states as they are.
        """
        states: Tensor = model(inputs)
        return states

    def example_inputs(self, ids: Tensor) -> Inputs:
        """Return any inputs that it reads beyond the encoder's, for these rows. ONNX is traced with them."""
        return {}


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


class Words(Head, name="words"):
    """Masked LM. It is tied to the word embeddings, so the model finishes its work."""

    file = None

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        self.transform = Transform(config) if config.traits.lm_transform else nn.Identity()
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size))

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        return model.lm_logits(model(inputs))


class SentencePair(Head, name="pair"):
    """Next-sentence or sentence-order prediction."""

    file = None

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        self.pooler = nn.Linear(config.width, config.width)
        self.activation = ACTIVATIONS[config.traits.pooler_activation]
        self.pair = nn.Linear(config.width, 2)

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        return self.logits(model(inputs, torch.zeros_like(inputs["ids"][:, :1])))

    def logits(self, first_states: Tensor) -> Tensor:
        logits: Tensor = self.pair(self.activation(self.pooler(first_states)))
        return logits


class Tokens(Head, name="token"):
    """A label for each token."""

    output_layer = "classifier"
    file = None

    def __init__(self, config: ModelConfig, num_labels: int, has_pooler: bool = False) -> None:
        self.config = config
        self.transform = Transform(config) if config.traits.classifier_transform else nn.Identity()
        self.pooler = nn.Linear(config.width, config.width) if has_pooler else None
        self.classifier = nn.Linear(config.width, num_labels)
        self.dropout = Dropout(config.dropout)

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        states = model(inputs, self.positions(inputs))
        logits: Tensor = self.classifier(self.dropout(self.features(states, inputs, self.config.mean_pooling)))
        return logits

    def positions(self, inputs: Inputs) -> Tensor | None:
        """Return the only positions whose states it reads; None for all."""
        return None

    def features(self, states: Tensor, inputs: Inputs, mean_pooling: bool) -> Tensor:
        """Return what the output layer reads."""
        activation = ACTIVATIONS[self.config.traits.pooler_activation]
        features: Tensor = activation(self.pooler(states)) if self.pooler else self.transform(states)
        return features


class Sequences(Tokens, name="sequence"):
    """A label for each example, from its first state or from the mean of all. Packed rows have their `starts`."""

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        super().__init__(config, num_labels, has_pooler=config.traits.sequence_pooler and not config.mean_pooling)

    def positions(self, inputs: Inputs) -> Tensor | None:
        return None if self.config.mean_pooling else inputs.get("starts", torch.zeros_like(inputs["ids"][:, :1]))

    def features(self, states: Tensor, inputs: Inputs, mean_pooling: bool) -> Tensor:
        starts = inputs.get("starts")
        slots = 1 if starts is None else starts.shape[1]
        if not mean_pooling:
            return super().features(states[:, :slots], inputs, False)
        mean = pool(states, inputs["documents"], slots, "mean")
        if self.config.traits.classifier_transform:
            return super().features(mean, inputs, False)
        first = states[:, :1] if starts is None else gather_positions(states, starts)
        return F.layer_norm(MEAN_GAIN * mean + first, [self.config.width], eps=self.config.norm_eps)


class Spans(Tokens, name="span"):
    """Each token's scores as an answer's first and last."""

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        super().__init__(config, 2)


class Phrases(Head, name="phrases"):
    """SentiBERT's sentiment of each phrase."""

    output_layer = "phrases.classifier"
    file = "phrase_head.safetensors"

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        self.phrases = PhraseHead(config, num_labels)

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        return self.logits(model(inputs), inputs)

    def logits(self, states: Tensor, inputs: Inputs) -> Tensor:
        # Rows number the parents from 1, so that the zeros which pad a batch are nobody's children.
        start, end, parent = inputs["phrases"].unbind(-1)
        logits: Tensor = self.phrases(states, torch.stack([start, end, parent - 1], -1))
        return logits

    def example_inputs(self, ids: Tensor) -> Inputs:
        phrases = [[1, ids.shape[1] - 1 - depth, depth] for depth in range(ids.shape[1] // 2)]
        return {"phrases": torch.tensor([phrases] * len(ids))}


class Replaced(Head, name="replaced"):
    """ELECTRA's: one logit for each token, high where it was replaced."""

    file = None

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        layers = {"dense": nn.Linear(config.width, config.width), "out": nn.Linear(config.width, 1)}
        self.detector = nn.ModuleDict(layers)
        self.activation = ACTIVATIONS[config.activation]

    def outputs(self, model: "Model", inputs: Inputs) -> Tensor:
        return self.logits(model(inputs))

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.detector["out"](self.activation(self.detector["dense"](states)))
        return logits[..., 0]


class Generator(Head, name="generator"):
    """ELECTRA's generator: blocks of its own, between the encoder's embeddings and `Words`. It is not exported."""

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        blocks = [Block(config, index == 0) for index in range(config.generator_depth)]
        self.generator = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})

    def states(self, model: "Model", inputs: Inputs, positions: Tensor) -> Tensor:
        return model.encoder.encode(inputs, positions, list(self.generator["blocks"].children())).final


class Repeats(Head, name="repeats"):
    """Repeat detection, on the first layer's states. It is not exported."""

    def __init__(self, config: ModelConfig, num_labels: int) -> None:
        self.repeats = nn.Linear(config.width, 1)

    def logits(self, first_layer_states: Tensor) -> Tensor:
        logits: Tensor = self.repeats(F.layer_norm(first_layer_states, [self.repeats.in_features]))
        return logits[..., 0]


class States(Head, name="embedding"):
    """The encoder alone, whose states an embedding model pools."""

    file = None


def pool(states: Tensor, owners: Tensor, texts_per_row: int, mode: str | None) -> Tensor:
    """Return vectors [B, T, W] from states [B, L, W].

    `owners` [B, L] numbers each token's text from 1, and is 0 where a token does not count. A text without any is zero.
    """
    states = states.float()
    belongs = owners[:, None, :] == torch.arange(1, texts_per_row + 1, device=owners.device)[:, None]
    if mode == "max":
        vectors = states.new_zeros(states.shape[0], texts_per_row + 1, states.shape[2])
        return vectors.scatter_reduce(1, owners[..., None].expand_as(states), states, "amax", include_self=False)[:, 1:]
    if mode == "cls":
        belongs = belongs & (belongs.cumsum(-1) == 1)
    weights = belongs / belongs.sum(-1, keepdim=True).clamp(min=1)
    with torch.autocast(states.device.type, enabled=False):  # a low temperature magnifies rounding
        return weights @ states


def finished(vectors: Tensor, embedding: Embedding) -> Tensor:
    """Return vectors [B, W] as the model gives them. As in sentence-transformers, cut ones are not scaled again."""
    return (F.normalize(vectors) if embedding.normalize else vectors)[:, : embedding.truncate_dim]


def text_vectors(states: Tensor, inputs: Inputs, embedding: Embedding) -> Tensor:
    """Return the finished vector of rows that hold one text each, after any `unpooled` [B, 1] first tokens."""
    is_pooled = torch.arange(states.shape[1], device=states.device) >= inputs.get("unpooled", 0)
    return finished(pool(states, inputs["documents"] * is_pooled, 1, embedding.pooling)[:, 0], embedding)
