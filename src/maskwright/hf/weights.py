"""Converts between our weights and Transformers', by the family's table of names."""

import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.hf.stock import StockModel
from maskwright.model.model import Model

_POSITIONS = "encoder.positions.weight"
# Unless the family names them otherwise.
_CLASSIFIERS = {"sequence": "classifier", "token": "classifier", "span": "qa_outputs"}


def to_hf(model: Model, pad_id: int) -> dict[str, Tensor]:
    state = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
    if isinstance(model, StockModel):
        return {name.removeprefix(model.hf_prefix): tensor.contiguous() for name, tensor in state.items()}
    if offset := model.config.traits.position_offset(pad_id):
        state[_POSITIONS] = F.pad(state[_POSITIONS], (0, 0, offset, 0))
    return {theirs: torch.cat([state[name] for name in ours]) for theirs, ours in _hf_names(model).items()}


def from_hf(model: Model, tensors: Mapping[str, Tensor], pad_id: int) -> dict[str, Tensor]:
    """Return those of the model's weights that `tensors` has, under our names."""
    if isinstance(model, StockModel):
        return {model.hf_prefix + name: tensor for name, tensor in tensors.items()}
    state: dict[str, Tensor] = {}
    for theirs, ours in _hf_names(model).items():
        if theirs in tensors:
            state.update(zip(ours, tensors[theirs].chunk(len(ours)), strict=True))
    if _POSITIONS in state:
        offset = model.config.traits.position_offset(pad_id)
        state[_POSITIONS] = state[_POSITIONS][offset:]
    return state


def _hf_names(model: Model) -> dict[str, list[str]]:
    """Map each of Transformers' tensors to ours that make it up. Our own heads have no place there."""
    names: dict[str, list[str]] = {}
    apart = model.weights_apart()
    for ours in model.state_dict():
        if ours in apart:
            continue
        module, _, kind = ours.rpartition(".")
        theirs = f"{_hf_module(model, module)}.{kind}" if module else model.config.traits.weights.heads[ours]
        names.setdefault(theirs, []).append(ours)
    return names


def _hf_module(model: Model, module: str) -> str:
    names = model.config.traits.weights
    prefix = "" if model.heads == ("embedding",) else f"{names.prefix}."  # without a head, the encoder is the model
    if match := re.fullmatch(r"encoder\.blocks\.(\d+)\.(.+)", module):
        block = int(match[1])
        group, inner = divmod(block, model.config.inner_layers)
        return f"{prefix}{names.block[match[2]].format(block=block, group=group, inner=inner)}"
    if module.startswith("encoder."):
        return f"{prefix}{names.encoder[module.removeprefix('encoder.')]}"
    if module == "classifier":
        head = next(head for head in model.heads if head in _CLASSIFIERS)
        return names.heads.get(head, _CLASSIFIERS[head])
    return names.heads[module]
