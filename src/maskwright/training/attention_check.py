"""Checks that a compiled or variable-length attention sees what it should.

A real model's loss hardly moves under a wrong mask, least of all at its initial weights. So attention is checked on a
small encoder with random weights: its hidden states, and exactly which positions a change at one position reaches.
"""

from dataclasses import replace

import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.model.encoder import Encoder
from maskwright.runtime.context import RunContext, Tensors
from maskwright.training.parallelize import Execution, parallelize

_VOCAB_SIZE = 64


def attention_problem(config: ModelConfig, execution: Execution, rows: Tensors, context: RunContext) -> str | None:
    """Say what is wrong with this execution's attention, on rows shaped like these; None if nothing is."""
    device = context.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = _random_encoder(config).to(device.torch_device)
        inputs = device.to_device(_probe_rows(rows))
        states = torch.randn(*rows["ids"].shape, config.width).to(device.torch_device)
    # With gradients, training can reuse the graphs, unless it has dropout. On a CPU, FlexAttention allows none.
    encoder.requires_grad_(device.kind != "cpu")
    states.requires_grad_(device.kind != "cpu")

    with device.autocast():
        with torch.no_grad():
            expected = encoder(inputs)
        parallelize(encoder, replace(execution, sharded_on=None), context.world)
        errors = (encoder(inputs).detach() - expected).norm(dim=-1) / expected.norm(dim=-1)
        if not errors.max() < (1e-3 if device.precision == "fp32" else 0.1):
            return "its hidden states differ from the plain path's"
        for layer in range(len(encoder.block_order)):
            if not _reaches_the_right_positions(encoder, layer, inputs, states):
                return f"its attention mask is wrong in a {'local' if config.is_local(layer) else 'global'} layer"
    return None


def _random_encoder(config: ModelConfig) -> Encoder:
    """Return two layers of the model's shape, of which the second is local if the model has any such."""
    changes = {"layers": min(2, config.layers), "layer_groups": None, "inner_layers": 1, "vocab_size": _VOCAB_SIZE}
    encoder = Encoder(config.model_copy(update=changes | {"dropout": 0.0, "attention_dropout": 0.0}))
    for weight in encoder.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return encoder


def _probe_rows(rows: Tensors) -> dict[str, Tensor]:
    """Return random tokens in three documents a row: a short one at each end, and a long one between them."""
    ids = torch.randint(_VOCAB_SIZE, rows["ids"].shape)
    places = torch.arange(ids.shape[1]).expand_as(ids)
    margin = max(1, ids.shape[1] // 10)
    documents = 1 + (places >= margin).long() + (places >= ids.shape[1] - margin).long()
    causal = {"causal": torch.arange(len(ids)) % 2 == 0} if "causal" in rows else {}
    return {"ids": ids, "documents": documents, **causal}


def _reaches_the_right_positions(encoder: Encoder, layer: int, inputs: Tensors, states: Tensor) -> bool:
    """Change the middle position's state, and see that exactly the positions which may attend to it change."""
    config = encoder.config
    places = torch.arange(states.shape[1], device=states.device)
    middle = states.shape[1] // 2
    expected = inputs["documents"] == inputs["documents"][:, middle, None]
    if config.is_local(layer):
        expected = expected & ((places - middle).abs() <= config.local_window // 2)
    if "causal" in inputs:
        expected = expected & ((places >= middle) | ~inputs["causal"][:, None])

    block = encoder.blocks[layer]
    attention_inputs = encoder.attention_inputs(inputs, config.is_local(layer), positions=None)
    before = block(states, attention_inputs).detach()
    after = block(torch.where((places == middle)[:, None], -states, states), attention_inputs).detach()
    return torch.equal((before != after).any(-1), expected)
