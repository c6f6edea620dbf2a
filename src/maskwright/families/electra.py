"""ELECTRA (Clark et al., 2020): BERT's encoder, with factorised embeddings and a head that detects replaced tokens."""

from dataclasses import replace

from maskwright.families import bert
from maskwright.families.base import Family

FAMILY = Family(
    recipe="electra",
    factorised_embeddings=True,
    lm_activation="gelu",
    pooler_activation="gelu",
    detection_head=True,
    class_prefix="Electra",
    config_keys={**bert.FAMILY.config_keys, "embedding_width": "embedding_size"},
    weights=replace(
        bert.FAMILY.weights,
        prefix="electra",
        encoder={**bert.FAMILY.weights.encoder, "projection": "embeddings_project"},
        heads={
            "transform.dense": "generator_predictions.dense",
            "transform.norm": "generator_predictions.LayerNorm",
            "word_bias": "generator_lm_head.bias",
            "detector.dense": "discriminator_predictions.dense",
            "detector.out": "discriminator_predictions.dense_prediction",
            "pooler": "classifier.dense",
            "sequence": "classifier.out_proj",
        },
    ),
)
