"""Our weights under Transformers' names, and back."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from maskwright.model.model import Model

_BERT_EMBEDDINGS = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
_BERT_BLOCK = {
    **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "ffn_norm": "output.LayerNorm",
}
# By family: the encoder's prefix and its modules outside the blocks. Tensors that share a name are stacked.
_ENCODERS = {
    "bert": ("bert", _BERT_EMBEDDINGS),
    "roberta": ("roberta", _BERT_EMBEDDINGS),
    "albert": ("albert", _BERT_EMBEDDINGS | {"projection": "encoder.embedding_hidden_mapping_in"}),
    "modernbert": (
        "model",
        {"words": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm", "final_norm": "final_norm"},
    ),
    "xlm": (
        "transformer",
        {
            "words": "embeddings",
            "positions": "position_embeddings",
            "languages": "lang_embeddings",
            "embedding_norm": "layer_norm_emb",
        },
    ),
}
_BLOCKS = {
    "bert": ("encoder.layer.{block}.{name}", _BERT_BLOCK),
    "roberta": ("encoder.layer.{block}.{name}", _BERT_BLOCK),
    "albert": (
        "encoder.albert_layer_groups.{group}.albert_layers.{inner}.{name}",
        {
            **{f"attention.{name}": f"attention.{name}" for name in ("query", "key", "value")},
            "attention.out": "attention.dense",
            "attention_norm": "attention.LayerNorm",
            "up": "ffn",
            "down": "ffn_output",
            "ffn_norm": "full_layer_layer_norm",
        },
    ),
    "modernbert": (
        "layers.{block}.{name}",
        {
            **{f"attention.{name}": "attn.Wqkv" for name in ("query", "key", "value")},
            "attention.out": "attn.Wo",
            "attention_norm": "attn_norm",
            "up": "mlp.Wi",
            "gate": "mlp.Wi",
            "down": "mlp.Wo",
            "ffn_norm": "mlp_norm",
        },
    ),
    "xlm": (
        "{name}",
        {
            **{f"attention.{name}": f"attentions.{{block}}.{name[0]}_lin" for name in ("query", "key", "value")},
            "attention.out": "attentions.{block}.out_lin",
            "attention_norm": "layer_norm1.{block}",
            "up": "ffns.{block}.lin1",
            "down": "ffns.{block}.lin2",
            "ffn_norm": "layer_norm2.{block}",
        },
    ),
}
_HEADS = {
    "bert": {
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "word_bias": "cls.predictions.bias",
        "pooler": "bert.pooler.dense",
        "pair": "cls.seq_relationship",
    },
    "roberta": {
        "transform.dense": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "word_bias": "lm_head.bias",
        "pooler": "classifier.dense",
        "sequence": "classifier.out_proj",
    },
    "albert": {
        "transform.dense": "predictions.dense",
        "transform.norm": "predictions.LayerNorm",
        "word_bias": "predictions.bias",
        "pooler": "albert.pooler",
        "pair": "sop_classifier.classifier",
    },
    "modernbert": {
        "transform.dense": "head.dense",
        "transform.norm": "head.norm",
        "word_bias": "decoder.bias",
        "span": "classifier",
    },
    "xlm": {"word_bias": "pred_layer.proj.bias", "sequence": "sequence_summary.summary"},
}
_CLASSIFIERS = {"sequence": "classifier", "token": "classifier", "span": "qa_outputs"}


def stock_names(model: Model) -> dict[str, list[str]]:
    """For each of Transformers' tensors, ours that make it up. The phrase head has no place there."""
    names: dict[str, list[str]] = {}
    for ours in model.state_dict():
        if not ours.startswith("phrases."):
            module, _, kind = ours.rpartition(".")
            theirs = f"{_stock_module(model, module)}.{kind}" if module else _HEADS[model.shape.family][kind]
            names.setdefault(theirs, []).append(ours)
    return names


def _stock_module(model: Model, module: str) -> str:
    shape = model.shape
    prefix, outside = _ENCODERS[shape.family]
    if match := re.fullmatch(r"encoder\.blocks\.(\d+)\.(.+)", module):
        pattern, inside = _BLOCKS[shape.family]
        group, inner = divmod(int(match[1]), shape.inner_layers)
        return f"{prefix}." + pattern.replace("{name}", inside[match[2]]).format(
            block=match[1], group=group, inner=inner
        )
    if module.startswith("encoder."):
        return f"{prefix}.{outside[module.removeprefix('encoder.')]}"
    if module == "classifier":
        module = next(head for head in model.heads if head in _CLASSIFIERS)
    return (_CLASSIFIERS | _HEADS[shape.family])[module]


def position_offset(family: str, pad_id: int) -> int:
    """RoBERTa's positions start after its padding id."""
    return pad_id + 1 if family == "roberta" else 0


def to_stock(model: Model, pad_id: int) -> dict[str, Tensor]:
    state = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
    if offset := position_offset(model.shape.family, pad_id):
        state["encoder.positions.weight"] = torch.nn.functional.pad(
            state["encoder.positions.weight"], (0, 0, offset, 0)
        )
    return {theirs: torch.cat([state[name] for name in ours]) for theirs, ours in stock_names(model).items()}


def from_stock(model: Model, tensors: Mapping[str, Tensor], pad_id: int) -> dict[str, Tensor]:
    """Those of the model's weights that `tensors` has."""
    state: dict[str, Tensor] = {}
    for theirs, ours in stock_names(model).items():
        if theirs in tensors:
            state.update(zip(ours, tensors[theirs].chunk(len(ours)), strict=True))
    if "encoder.positions.weight" in state:
        state["encoder.positions.weight"] = state["encoder.positions.weight"][
            position_offset(model.shape.family, pad_id) :
        ]
    return state
