"""ALBERT (Lan et al., 2020): BERT with factorised embeddings and shared layers."""

from maskwright.families import bert
from maskwright.families.base import Family, WeightNames

_LAYER = "encoder.albert_layer_groups.{group}.albert_layers.{inner}"

FAMILY = Family(
    recipe="albert",
    shared_layers=True,
    factorised_embeddings=True,
    pair_head=True,
    class_prefix="Albert",
    config_keys={
        **bert.FAMILY.config_keys,
        "embedding_width": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "inner_layers": "inner_group_num",
    },
    weights=WeightNames(
        prefix="albert",
        encoder={**bert.FAMILY.weights.encoder, "projection": "encoder.embedding_hidden_mapping_in"},
        block={
            "attention.query": f"{_LAYER}.attention.query",
            "attention.key": f"{_LAYER}.attention.key",
            "attention.value": f"{_LAYER}.attention.value",
            "attention.out": f"{_LAYER}.attention.dense",
            "attention_norm": f"{_LAYER}.attention.LayerNorm",
            "up": f"{_LAYER}.ffn",
            "down": f"{_LAYER}.ffn_output",
            "ffn_norm": f"{_LAYER}.full_layer_layer_norm",
        },
        heads={
            "transform.dense": "predictions.dense",
            "transform.norm": "predictions.LayerNorm",
            "word_bias": "predictions.bias",
            "pooler": "albert.pooler",
            "pair": "sop_classifier.classifier",
        },
    ),
)
