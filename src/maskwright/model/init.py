"""The papers' own initial weights."""

import math

import torch
from torch import nn

from maskwright.model.model import Model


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
