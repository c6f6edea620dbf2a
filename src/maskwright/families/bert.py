"""BERT (Devlin et al., 2019)."""

from maskwright.families.base import SIZE_KEYS, Family, WeightNames

FAMILY = Family(
    recipe="bert",
    pair_head=True,
    class_prefix="Bert",
    config_keys={
        **SIZE_KEYS,
        "segments": "type_vocab_size",
        "activation": "hidden_act",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    weights=WeightNames(
        prefix="bert",
        encoder={
            "words": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "segments": "embeddings.token_type_embeddings",
            "embedding_norm": "embeddings.LayerNorm",
        },
        block={
            "attention.query": "encoder.layer.{block}.attention.self.query",
            "attention.key": "encoder.layer.{block}.attention.self.key",
            "attention.value": "encoder.layer.{block}.attention.self.value",
            "attention.out": "encoder.layer.{block}.attention.output.dense",
            "attention_norm": "encoder.layer.{block}.attention.output.LayerNorm",
            "up": "encoder.layer.{block}.intermediate.dense",
            "down": "encoder.layer.{block}.output.dense",
            "ffn_norm": "encoder.layer.{block}.output.LayerNorm",
        },
        heads={
            "transform.dense": "cls.predictions.transform.dense",
            "transform.norm": "cls.predictions.transform.LayerNorm",
            "word_bias": "cls.predictions.bias",
            "pooler": "bert.pooler.dense",
            "pair": "cls.seq_relationship",
        },
    ),
)
