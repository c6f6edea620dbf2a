"""Converts between our model settings and a Transformers configuration."""

from collections.abc import Mapping
from typing import Any

from maskwright import families
from maskwright.config import model_files
from maskwright.config.architecture import ModelConfig
from maskwright.config.request import flatten, make_settings
from maskwright.errors import InputError

# Options of the Transformers classes that our encoder has only one way.
_FIXED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "decoder_bias": True,
    "asm": False,
}


def to_hf(config: ModelConfig, special_ids: Mapping[str, int]) -> dict[str, Any]:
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


def from_hf(hf_config: Mapping[str, Any], name: str) -> ModelConfig:
    model_type = hf_config["model_type"]
    if model_type not in families.NAMES:
        raise _unsupported(name, f"{model_type} model")
    for key, value in _FIXED.items():
        if hf_config.get(key) not in (value, None):
            raise _unsupported(name, f"{model_type} model with {key}={hf_config[key]}")
    family = families.get(model_type)
    values = model_files.model_settings(hf_config) | dict(family.read_config(hf_config))
    values["max_positions"] -= family.position_offset(hf_config.get("pad_token_id") or 0)
    # Validated as settings first, for their error messages.
    return ModelConfig(**make_settings(flatten({"model": values})).model.model_dump())


def _unsupported(name: str, kind: str) -> InputError:
    fix = f"Use a stock model of one of these types: {', '.join(families.NAMES)}."
    return InputError("bad-model", f"{name} is a {kind}, which Maskwright cannot run.", fix)
