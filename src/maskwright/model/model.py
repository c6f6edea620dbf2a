"""The encoder with its heads."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from maskwright.config.architecture import ModelConfig
from maskwright.model import sampled_softmax
from maskwright.model.encoder import Encoder, EncoderStates, Inputs
from maskwright.model.heads import HEADS, Head, Tokens, Words

_H = TypeVar("_H", bound=Head)


class Model(nn.Module):
    """The encoder and the named heads, whose modules stand beside it. The first head gives the model's outputs."""

    word_bias: Tensor
    # Whether a pass may leave a weight without a gradient.
    may_skip_weights = False

    def __init__(self, config: ModelConfig, heads: Collection[str], num_labels: int = 0) -> None:
        super().__init__()
        self.config = config
        self.heads = tuple(heads)
        self.build(num_labels)

    def build(self, num_labels: int) -> None:
        self.encoder = Encoder(self.config)
        self.head_objects = {name: kind(self.config, num_labels) for name, kind in HEADS.items() if name in self.heads}
        for head in self.head_objects.values():
            for name, part in vars(head).items():
                if isinstance(part, nn.Module | nn.Parameter):
                    assert not hasattr(self, name), f"Two parts of the model are named {name}."
                    setattr(self, name, part)

    def head(self, kind: type[_H]) -> _H:
        return next(head for head in self.head_objects.values() if isinstance(head, kind))

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return the final states [B, L, W], or [B, Q, W] at `positions`."""
        states: Tensor = self.encoder(inputs, positions)
        return states

    def encode(self, inputs: Inputs, positions: Tensor | None = None) -> EncoderStates:
        """Return the same states, and with them those after the first layer."""
        return self.encoder.encode(inputs, positions)

    def outputs(self, inputs: Inputs, head: str | None = None) -> Tensor:
        return self.head_objects[head or self.heads[0]].outputs(self, inputs)

    def lm_logits(self, states: Tensor, candidates: Mapping[str, Tensor] | None = None) -> Tensor:
        """Score the whole vocabulary, or only the candidates that `sampled_softmax.draw` chose."""
        transformed = self.head(Words).transform(states)
        return sampled_softmax.logits(transformed, self.encoder.words, self.word_bias, candidates or {})

    def lm_losses(self, states: Tensor, targets: Tensor, candidates: Mapping[str, Tensor]) -> Tensor:
        """Return each target's cross-entropy [B, Q]. It is one method so that it can be compiled as one."""
        return sampled_softmax.losses(self.lm_logits(states, candidates), targets, candidates)

    def label_features(self, inputs: Inputs, mean_poolings: Sequence[bool]) -> list[Tensor]:
        """Return what the output layer would read under each of these poolings, [B, 1 or L, W], from one pass."""
        head = self.head(Tokens)
        states = self(inputs, None if any(mean_poolings) else head.positions(inputs))
        return [head.features(states, inputs, mean) for mean in mean_poolings]

    @property
    def output_layer(self) -> str | None:
        """The name of the linear layer that gives the labels' scores, if there is one."""
        return next(filter(None, (HEADS[name].output_layer for name in self.heads)), None)

    def token_tables(self) -> list[Tensor]:
        """Return the weights that have a row for each token."""
        return [self.encoder.words.weight, *([self.word_bias] if "words" in self.heads else [])]

    def head_of(self, weight: str) -> str | None:
        """Return the attribute of the head that a weight belongs to, or None for one of the encoder's."""
        return None if weight.startswith("encoder.") else weight.partition(".")[0]

    def weights_apart(self) -> dict[str, str]:
        """Return the weights of the heads that no Transformers class holds, each with its file in an export."""
        files = {part: head.file for head in self.head_objects.values() if head.file for part in vars(head)}
        return {name: files[part] for name in self.state_dict() if (part := str(self.head_of(name))) in files}

    def set_recomputation(self, enabled: bool) -> None:
        """Switch on activation checkpointing in a model whose blocks `parallelize` does not know."""

    def choose_attention(self, device: str, longest_row: int) -> None:
        """Choose the kernel in a model that does not choose it for each pass."""

    def as_generator(self) -> "Model":
        """Return ELECTRA's generator as a masked LM of its own, which shares this model's weights."""
        weights = generator_weights(self.state_dict())
        return assembled(generator_config(self.config), ["words"], 0, lambda _: weights).train(self.training)


def assembled(
    config: ModelConfig, heads: Collection[str], num_labels: int, weights_for: Callable[[Model], Mapping[str, Tensor]]
) -> Model:
    """Return a model for inference, made of the very tensors that `weights_for` gives for its empty outline."""
    with torch.device("meta"):
        model = Model(config, heads, num_labels)
    weights = weights_for(model)
    model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
    return model.eval()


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
