"""ModernBERT (Warner et al., 2024): pre-norm, rotary positions, a gated feed-forward and mostly local attention.

mmBERT and Ettin have this architecture too.
"""

from collections.abc import Mapping

from maskwright.families.base import SIZE_KEYS, Family, Values, WeightNames

_GLOBAL = "full_attention"
_LOCAL = "sliding_attention"


def _write_config(model: Values, special_ids: Mapping[str, int]) -> Values:
    return {
        "cls_token_id": special_ids["cls"],
        "sep_token_id": special_ids["sep"],
        "embedding_dropout": model["dropout"],
        "classifier_dropout": model["dropout"],
        "classifier_activation": model["activation"],
        "classifier_pooling": "mean" if model["mean_pooling"] else "cls",
        "global_attn_every_n_layers": model["global_every"],
        "layer_types": [_LOCAL if layer % model["global_every"] else _GLOBAL for layer in range(model["layers"])],
        "rope_parameters": {
            _GLOBAL: {"rope_type": "default", "rope_theta": model["global_theta"]},
            _LOCAL: {"rope_type": "default", "rope_theta": model["local_theta"]},
        },
        # Transformers 4 reads only these.
        "global_rope_theta": model["global_theta"],
        "local_rope_theta": model["local_theta"],
    }


def _read_config(config: Values) -> Values:
    layer_types = config["layer_types"]
    return {
        "global_every": layer_types.index(_GLOBAL, 1) if _GLOBAL in layer_types[1:] else len(layer_types),
        "mean_pooling": config["classifier_pooling"] == "mean",
        "global_theta": config["rope_parameters"][_GLOBAL]["rope_theta"],
        "local_theta": config["rope_parameters"][_LOCAL]["rope_theta"],
    }


FAMILY = Family(
    recipe="modern",
    pre_norm=True,
    gated_ffn=True,
    biases=False,
    fused_qkv=True,
    local_attention=True,
    rotary=True,
    segments=False,
    sequence_pooler=False,
    classifier_transform=True,
    class_prefix="ModernBert",
    config_keys={
        **SIZE_KEYS,
        "activation": "hidden_activation",
        "norm_eps": "norm_eps",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
        "attention_bias": "attention_bias",
        "local_window": "local_attention",
    },
    write_config=_write_config,
    read_config=_read_config,
    fixed_keys=("layer_types", "rope_parameters", "classifier_activation"),
    weights=WeightNames(
        prefix="model",
        encoder={"words": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm", "final_norm": "final_norm"},
        block={
            "attention.query": "layers.{block}.attn.Wqkv",
            "attention.key": "layers.{block}.attn.Wqkv",
            "attention.value": "layers.{block}.attn.Wqkv",
            "attention.out": "layers.{block}.attn.Wo",
            "attention_norm": "layers.{block}.attn_norm",
            "up": "layers.{block}.mlp.Wi",
            "gate": "layers.{block}.mlp.Wi",
            "down": "layers.{block}.mlp.Wo",
            "ffn_norm": "layers.{block}.mlp_norm",
        },
        heads={
            "transform.dense": "head.dense",
            "transform.norm": "head.norm",
            "word_bias": "decoder.bias",
            "span": "classifier",
        },
    ),
)
