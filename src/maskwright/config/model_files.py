"""Reads the `model` settings from `bert_config.json`, ALBERT's config or Transformers' `config.json`."""

from collections.abc import Mapping
from typing import Any

from maskwright import families


def is_model_config(content: Mapping[str, Any]) -> bool:
    return any(key in content for key in ("hidden_size", "emb_dim", "dim"))


def model_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `model` settings that such a file states."""
    # The original files name no model type, and their "gelu" is the tanh approximation.
    is_original = "model_type" not in content
    family = content.get("model_type", "albert" if "embedding_size" in content else "bert")
    keys = families.get(family).config_keys if family in families.NAMES else {}
    values = {ours: content[theirs] for ours, theirs in keys.items() if content.get(theirs) is not None}
    activation = values.get("activation")
    if activation == "gelu_pytorch_tanh" or (is_original and activation == "gelu"):
        values["activation"] = "gelu_new"
    return {"family": family, **values}
