"""The record that holds everything particular to one architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The `model` settings, or the contents of a Transformers `config.json`.
Values = Mapping[str, Any]
# The ways to take a step faster or in less memory, which some models and objectives cannot.
FastPath = Literal["compile", "cuda_graph", "shard", "sparse_last_block", "cpu_workers"]

SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "init_std": "initializer_range",
}
_CLASS_SUFFIXES = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
    "pair": "ForPreTraining",
    "replaced": "ForPreTraining",
    "words": "ForMaskedLM",
    "embedding": "Model",
}


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Transformers' name for each of our modules. Modules that share a name are stacked into one tensor there."""

    # The attribute that holds the encoder in Transformers' task classes.
    prefix: str
    # The encoder's modules outside its blocks.
    encoder: Mapping[str, str]
    # A block's modules, with `{block}` for its index, or ALBERT's `{group}` and `{inner}`.
    block: Mapping[str, str]
    heads: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Family:
    """An architecture's structure, and how Transformers names its parts. The defaults describe BERT's structure."""

    # The recipe that trains it unless another is named.
    recipe: str
    # Whether Transformers' own class runs it, in place of our encoder.
    is_stock: bool = False
    # Why it cannot take a fast path.
    obstacles: Mapping[FastPath, str] = field(default_factory=dict)

    # Blocks.
    pre_norm: bool = False
    gated_ffn: bool = False
    # Biases in norms, feed-forward layers and the LM head's transform.
    biases: bool = True
    fused_qkv: bool = False
    local_attention: bool = False
    # Layers that share weights, after a projection of the embeddings.
    shared_layers: bool = False

    # Embeddings.
    factorised_embeddings: bool = False
    rotary: bool = False
    segments: bool = True
    # Language embeddings, and with them causal LM.
    languages: bool = False
    positions_follow_padding_id: bool = False

    # Heads.
    lm_transform: bool = True
    # The transform's activation, where it is not the blocks'.
    lm_activation: str | None = None
    pair_head: bool = False
    detection_head: bool = False
    # What the states pass through before a classifier: a pooler (sequences only), or the LM head's transform.
    sequence_pooler: bool = True
    pooler_activation: str = "tanh"
    classifier_transform: bool = False

    # Whether linear layers keep torch's initial weights, in place of a truncated normal.
    torch_init: bool = False
    # Given the `model` settings, returns a message and a fix if Transformers cannot represent them.
    refusal: Callable[[Values], tuple[str, str] | None] = lambda model: None

    # Transformers.
    class_prefix: str
    class_suffixes: Mapping[str, str] = field(default_factory=dict)
    weights: WeightNames
    # Our `model` settings, each with its key in `config.json`.
    config_keys: Mapping[str, str]
    # What that table cannot say: more keys from the settings and special token ids, and more settings from the keys.
    write_config: Callable[[Values, Mapping[str, int]], Values] = lambda model, special_ids: {}
    read_config: Callable[[Values], Values] = lambda config: {}
    # Keys of `config.json` whose values must be those that we would write, since our encoder has them only one way.
    fixed_keys: tuple[str, ...] = ()

    @property
    def can_pool_by_mean(self) -> bool:
        """Whether a classifier that does so can be exported: by an option of its class, or with one more layer."""
        return not (self.is_stock or self.shared_layers)

    def class_name(self, heads: tuple[str, ...]) -> str:
        """Return the name of the Transformers class that holds these heads; without any that it has, the masked LM."""
        suffixes = {**_CLASS_SUFFIXES, **self.class_suffixes}
        head = next((head for head in suffixes if head in heads), "words")
        return self.class_prefix.removesuffix(suffixes[head]) + suffixes[head]

    def position_offset(self, pad_id: int) -> int:
        """Return the row of Transformers' position table that holds position 0."""
        return pad_id + 1 if self.positions_follow_padding_id else 0
