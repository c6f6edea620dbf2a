"""Converts between our model settings and a Transformers configuration."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from maskwright import families
from maskwright.config.architecture import ModelConfig, model_settings
from maskwright.config.request import flatten, make_settings
from maskwright.errors import InputError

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


def from_hf(hf_config: Mapping[str, Any], name: str) -> ModelConfig | None:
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
    written = to_hf(config, defaultdict(int))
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
