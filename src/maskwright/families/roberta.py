"""RoBERTa (Liu et al., 2019): BERT's encoder with other heads."""

from dataclasses import replace

from maskwright.families import bert
from maskwright.families.base import Family

FAMILY = Family(
    recipe="roberta",
    positions_follow_padding_id=True,
    lm_activation="gelu",
    class_prefix="Roberta",
    config_keys=bert.FAMILY.config_keys,
    weights=replace(
        bert.FAMILY.weights,
        prefix="roberta",
        heads={
            "transform.dense": "lm_head.dense",
            "transform.norm": "lm_head.layer_norm",
            "word_bias": "lm_head.bias",
            "pooler": "classifier.dense",
            "sequence": "classifier.out_proj",
        },
    ),
)
