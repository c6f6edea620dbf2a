"""Converts our settings and weights to those of Transformers and back, by the family's tables of names."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright import families
from maskwright.config.architecture import ModelConfig, model_settings
from maskwright.config.request import flatten, make_settings
from maskwright.errors import InputError
from maskwright.hf.stock import StockModel
from maskwright.model.model import Model

# Options of the Transformers classes that our encoder has only one way.
_FIXED = {
    "is_decoder": False,
    "is_causal": False,
    "tie_word_embeddings": True,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "decoder_bias": True,
    "asm": False,
}
# What describes one saved model, rather than its architecture.
_NOT_ARCHITECTURE = (
    "_name_or_path", "architectures", "dtype", "id2label", "label2id", "maskwright", "problem_type",
    "transformers_version",
)  # fmt: skip
_POSITIONS = "encoder.positions.weight"
# Unless the family names them otherwise.
_CLASSIFIERS = {"sequence": "classifier", "token": "classifier", "span": "qa_outputs"}


def config_to_hf(config: ModelConfig, special_ids: Mapping[str, int]) -> dict[str, Any]:
    family = config.traits
    values = config.model_dump() | {
        "ffn_width": config.inner_width,
        "embedding_width": config.table_width,
        "layer_groups": config.layer_groups or config.layers,
        "max_positions": config.max_positions + family.position_offset(special_ids["pad"]),
    }
    return {
        **{theirs: values[ours] for ours, theirs in family.config_keys.items()},
        "pad_token_id": special_ids["pad"],
        "bos_token_id": special_ids["cls"],
        "eos_token_id": special_ids["sep"],
        **family.write_config(values, special_ids),
    }


def config_from_hf(hf_config: Mapping[str, Any], name: str) -> ModelConfig | None:
    """Return the settings of our encoder for this configuration, or None if it does not implement that."""
    model_type = hf_config["model_type"]
    if model_type not in families.NAMES:
        return None
    family = families.get(model_type)
    if not family.rotary and hf_config.get("position_embedding_type") not in ("absolute", None):
        message = f"{name} has {hf_config['position_embedding_type']} positions, which Transformers 5 no longer runs."
        raise InputError("bad-model", message, "Start from another model.")
    if any(hf_config.get(key) not in (value, None) for key, value in _FIXED.items()):
        return None
    values = model_settings(hf_config) | dict(family.read_config(hf_config))
    values["max_positions"] -= family.position_offset(hf_config.get("pad_token_id") or 0)
    try:
        config = ModelConfig(**make_settings(flatten({"model": values})).model.model_dump())
    except InputError:  # such as an activation that we lack
        return None
    written = config_to_hf(config, defaultdict(int))
    return config if all(written[key] == hf_config[key] for key in family.fixed_keys) else None


def as_stock(hf_config: Any, position_offset: int) -> ModelConfig:
    """Return the settings that run a Transformers configuration object through its own class."""
    architecture = {key: value for key, value in hf_config.to_dict().items() if key not in _NOT_ARCHITECTURE}
    return ModelConfig(
        family="stock",
        stock_config=json.dumps(architecture, sort_keys=True),
        separate_documents=True,
        vocab_size=hf_config.vocab_size,
        layers=hf_config.num_hidden_layers,
        width=hf_config.hidden_size,
        heads=getattr(hf_config, "num_attention_heads", 1),
        max_positions=getattr(hf_config, "max_position_embeddings", 512) - position_offset,
        segments=getattr(hf_config, "type_vocab_size", 0),
        dropout=getattr(hf_config, "hidden_dropout_prob", 0.0),
        attention_dropout=getattr(hf_config, "attention_probs_dropout_prob", 0.0),
    )


def weights_to_hf(model: Model, pad_id: int) -> dict[str, Tensor]:
    state = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
    if isinstance(model, StockModel):
        return {name.removeprefix(model.hf_prefix): tensor.contiguous() for name, tensor in state.items()}
    if offset := model.config.traits.position_offset(pad_id):
        state[_POSITIONS] = F.pad(state[_POSITIONS], (0, 0, offset, 0))
    return {theirs: torch.cat([state[name] for name in ours]) for theirs, ours in _hf_names(model).items()}


def weights_from_hf(model: Model, tensors: Mapping[str, Tensor], pad_id: int) -> dict[str, Tensor]:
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
