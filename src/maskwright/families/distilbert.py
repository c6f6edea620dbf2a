"""DistilBERT (Sanh et al., 2019): BERT's encoder without segments, under other names."""

from maskwright.families.base import Family, Values, WeightNames

_LAYER = "transformer.layer.{block}"


def _refusal(model: Values) -> tuple[str, str] | None:
    if model["norm_eps"] == 1e-12:
        return None
    return "Transformers' DistilBERT has a LayerNorm epsilon of 1e-12.", "Drop model.norm_eps."


FAMILY = Family(
    recipe="bert",
    segments=False,
    pooler_activation="relu",
    refusal=_refusal,
    class_prefix="DistilBert",
    config_keys={
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "ffn_width": "hidden_dim",
        "max_positions": "max_position_embeddings",
        "init_std": "initializer_range",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    write_config=lambda model, special_ids: {"seq_classif_dropout": model["dropout"], "qa_dropout": model["dropout"]},
    weights=WeightNames(
        prefix="distilbert",
        encoder={
            "words": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "embedding_norm": "embeddings.LayerNorm",
        },
        block={
            "attention.query": f"{_LAYER}.attention.q_lin",
            "attention.key": f"{_LAYER}.attention.k_lin",
            "attention.value": f"{_LAYER}.attention.v_lin",
            "attention.out": f"{_LAYER}.attention.out_lin",
            "attention_norm": f"{_LAYER}.sa_layer_norm",
            "up": f"{_LAYER}.ffn.lin1",
            "down": f"{_LAYER}.ffn.lin2",
            "ffn_norm": f"{_LAYER}.output_layer_norm",
        },
        heads={
            "transform.dense": "vocab_transform",
            "transform.norm": "vocab_layer_norm",
            "word_bias": "vocab_projector.bias",
            "pooler": "pre_classifier",
        },
    ),
)
