"""An architecture as a Transformers configuration, and back."""

from collections.abc import Mapping
from typing import Any

from maskwright.config import model_files
from maskwright.config.architecture import Architecture
from maskwright.config.request import flatten, make_settings
from maskwright.errors import InputError
from maskwright.hf.weights import position_offset

# Options of the stock classes that our encoder has only one way.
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


def to_stock(shape: Architecture, ids: Mapping[str, int]) -> dict[str, Any]:
    values = shape.model_dump() | {
        "ffn_width": shape.inner_width,
        "embedding_width": shape.table_width,
        "layer_groups": shape.layer_groups or shape.layers,
        "max_positions": (shape.max_positions or 0) + position_offset(shape.family, ids["pad"]),
    }
    config = {theirs: values[ours] for ours, theirs in model_files.KEYS[shape.family].items()}
    config |= {"pad_token_id": ids["pad"], "bos_token_id": ids["cls"], "eos_token_id": ids["sep"]}
    if shape.modern:
        thetas = {"full_attention": shape.global_theta, "sliding_attention": shape.local_theta}
        config |= {
            "cls_token_id": ids["cls"],
            "sep_token_id": ids["sep"],
            "embedding_dropout": shape.dropout,
            "classifier_activation": shape.activation,
            "classifier_pooling": "mean" if shape.mean_pooling else "cls",
            "global_attn_every_n_layers": shape.global_every,
            "layer_types": [list(thetas)[shape.is_local(layer)] for layer in range(shape.layers)],
            "rope_parameters": {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        }
    if shape.family == "xlm":
        config |= {
            "gelu_activation": shape.activation == "gelu",
            "n_langs": max(1, len(shape.languages)),
            "lang2id": {language: index for index, language in enumerate(shape.languages)},
            "id2lang": dict(enumerate(shape.languages)),
            "mask_token_id": ids["mask"],
            **{f"{name}_index": ids[role] for name, role in _XLM_INDICES.items()},
        }
    return config


_XLM_INDICES = {"bos": "cls", "eos": "sep", "pad": "pad", "unk": "unk", "mask": "mask"}


def from_stock(config: Mapping[str, Any], name: str) -> Architecture:
    family = config["model_type"]
    odd = [f"{key}={config[key]}" for key, value in _FIXED.items() if config.get(key) not in (value, None)]
    if family not in model_files.KEYS or odd:
        variant = f" with {odd[0]}" if family in model_files.KEYS else ""
        message = f"{name} is a {family} model{variant}, which Maskwright cannot run."
        raise InputError("bad-model", message, "Use a stock BERT, RoBERTa, ALBERT, XLM or ModernBERT.")
    values = model_files.architecture(config)
    values["max_positions"] -= position_offset(family, config.get("pad_token_id") or 0)
    if family == "modernbert":
        kinds = config["layer_types"]
        values |= {
            "global_every": [*kinds, "full_attention"].index("full_attention", 1),
            "mean_pooling": config["classifier_pooling"] == "mean",
            "global_theta": config["rope_parameters"]["full_attention"]["rope_theta"],
            "local_theta": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        }
    if family == "xlm":
        numbers = config.get("lang2id") or {str(index): index for index in range(config["n_langs"])}
        values["activation"] = "gelu" if config["gelu_activation"] else "relu"
        values["languages"] = (
            sorted(numbers, key=numbers.__getitem__) if config["use_lang_emb"] and len(numbers) > 1 else []
        )
    return make_settings(flatten({"model": values})).model
