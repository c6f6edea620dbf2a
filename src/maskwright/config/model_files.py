"""The keys of `bert_config.json`, ALBERT's config and Transformers' `config.json`, beside our settings."""

from collections.abc import Mapping
from typing import Any

_SIZES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "init_std": "initializer_range",
}
_BERT = _SIZES | {
    "segments": "type_vocab_size",
    "activation": "hidden_act",
    "norm_eps": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
KEYS = {
    "bert": _BERT,
    "roberta": _BERT,
    "albert": _BERT
    | {"embedding_width": "embedding_size", "layer_groups": "num_hidden_groups", "inner_layers": "inner_group_num"},
    "modernbert": _SIZES
    | {
        "activation": "hidden_activation",
        "norm_eps": "norm_eps",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
        "attention_bias": "attention_bias",
        "local_window": "local_attention",
    },
    "xlm": {
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "emb_dim",
        "heads": "n_heads",
        "max_positions": "max_position_embeddings",
        "init_std": "init_std",
        "norm_eps": "layer_norm_eps",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
}


def is_model_config(content: Mapping[str, Any]) -> bool:
    return "hidden_size" in content or "emb_dim" in content


def architecture(content: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` settings that such a file states."""
    family = content.get("model_type", "albert" if "embedding_size" in content else "bert")
    values = {ours: content[theirs] for ours, theirs in KEYS.get(family, {}).items() if content.get(theirs) is not None}
    # The original files name no model type, and their "gelu" is the tanh approximation.
    if values.get("activation") == "gelu_pytorch_tanh" or (
        "model_type" not in content and values.get("activation") == "gelu"
    ):
        values["activation"] = "gelu_new"
    return {"family": family, **values}
