"""Lets a stock classifier that reads the first token pool by the mean.

One more layer attends evenly to all tokens and passes their values on, so that every state becomes their mean. The
pooler after it is set to where its activation is linear, and the output layer undoes that line's slope and offset.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.model.heads import MEAN_GAIN
from maskwright.model.model import Model, assembled

# In the `config.json` of a model that has the layer.
KEY = "maskwright_mean_layer"
# tanh is linear to a few parts in 100,000 over what this leaves of a normalised state.
_TANH_SLOPE = 2.0**-10


def added(model: Model) -> Model:
    """Return a model with the same scores that its Transformers class can hold: this one, if it can already."""
    config = model.config
    if not (config.has_mean_layer and "sequence" in model.heads):
        return model
    weights = model.state_dict()
    layer = f"encoder.blocks.{config.layers}"
    weights[f"{layer}.attention.value.weight"] = torch.eye(config.width)
    weights[f"{layer}.attention.out.weight"] = MEAN_GAIN * torch.eye(config.width)
    if config.traits.sequence_pooler:
        slope, offset = _linear_range(config)
        weights["pooler.weight"] = slope * torch.eye(config.width)
        weights["pooler.bias"] = torch.full([config.width], offset)
        weights["classifier.weight"] = weights["classifier.weight"] / slope
        weights["classifier.bias"] = weights["classifier.bias"] - offset * weights["classifier.weight"].sum(1)

    def completed(outline: Model) -> dict[str, Tensor]:
        lacking = {name: tensor.shape for name, tensor in outline.state_dict().items() if name not in weights}
        return weights | {name: torch.full(lacking[name], float(name.endswith("norm.weight"))) for name in lacking}

    plain = config.model_copy(update={"layers": config.layers + 1, "mean_pooling": False})
    return assembled(plain, model.heads, len(weights["classifier.bias"]), completed)


def readings(config: ModelConfig | None, hf_config: Mapping[str, Any]) -> list[ModelConfig]:
    """Return what a saved model may be in our encoder, the faster first. Others may have trained its mean layer."""
    if config and hf_config.get(KEY):
        return [config.model_copy(update={"layers": config.layers - 1, "mean_pooling": True}), config]
    return [config] if config else []


def without_pooler(weights: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Return the weights of a model that `added` made, with its pooler taken back into the output layer."""
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("pooler.")}
    if config.traits.sequence_pooler and "classifier.weight" in weights:
        slope, offset = _linear_range(config)
        weights["classifier.bias"] = weights["classifier.bias"] + offset * weights["classifier.weight"].sum(1)
        weights["classifier.weight"] = weights["classifier.weight"] * slope
    return weights


def _linear_range(config: ModelConfig) -> tuple[float, float]:
    """Return a slope and an offset that put a normalised state where the pooler's activation changes nothing."""
    if config.traits.pooler_activation == "tanh":
        return _TANH_SLOPE, 0.0
    # No entry of such a state is below -√width, and GELU, like ReLU, is the identity from 6 on.
    return 1.0, math.sqrt(config.width) + 6
