"""XLM (Lample and Conneau, 2019): language embeddings in place of segments, and bare linear heads."""

from collections.abc import Mapping

from maskwright.families.base import Family, Values, WeightNames


def _refusal(model: Values) -> tuple[str, str] | None:
    if model["ffn_width"] in (None, 4 * model["width"]) and model["activation"] in ("gelu", "relu"):
        return None
    message = "Transformers' XLM has a feed-forward of 4 × width, with gelu or relu."
    return message, "Change model.ffn_width or model.activation."


def _write_config(model: Values, special_ids: Mapping[str, int]) -> Values:
    return {
        "gelu_activation": model["activation"] == "gelu",
        "n_langs": max(1, len(model["languages"])),
        "lang2id": {language: index for index, language in enumerate(model["languages"])},
        "id2lang": dict(enumerate(model["languages"])),
        "mask_token_id": special_ids["mask"],
        "bos_index": special_ids["cls"],
        "eos_index": special_ids["sep"],
        "pad_index": special_ids["pad"],
        "unk_index": special_ids["unk"],
        "mask_index": special_ids["mask"],
    }


def _read_config(config: Values) -> Values:
    ids = config.get("lang2id") or {str(index): index for index in range(config["n_langs"])}
    has_embeddings = config["use_lang_emb"] and len(ids) > 1
    return {
        "activation": "gelu" if config["gelu_activation"] else "relu",
        "languages": sorted(ids, key=lambda language: ids[language]) if has_embeddings else [],
    }


FAMILY = Family(
    recipe="xlm",
    segments=False,
    languages=True,
    lm_transform=False,
    sequence_pooler=False,
    torch_init=True,
    refusal=_refusal,
    class_prefix="XLM",
    class_suffixes={"span": "ForQuestionAnsweringSimple", "words": "WithLMHeadModel"},
    config_keys={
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
    write_config=_write_config,
    read_config=_read_config,
    weights=WeightNames(
        prefix="transformer",
        encoder={
            "words": "embeddings",
            "positions": "position_embeddings",
            "languages": "lang_embeddings",
            "embedding_norm": "layer_norm_emb",
        },
        block={
            "attention.query": "attentions.{block}.q_lin",
            "attention.key": "attentions.{block}.k_lin",
            "attention.value": "attentions.{block}.v_lin",
            "attention.out": "attentions.{block}.out_lin",
            "attention_norm": "layer_norm1.{block}",
            "up": "ffns.{block}.lin1",
            "down": "ffns.{block}.lin2",
            "ffn_norm": "layer_norm2.{block}",
        },
        heads={"word_bias": "pred_layer.proj.bias", "sequence": "sequence_summary.summary"},
    ),
)
