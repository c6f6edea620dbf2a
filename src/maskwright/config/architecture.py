"""The `model` settings: all that decides the encoder's shape."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from maskwright import families
from maskwright.config.fields import Count, Dropout, Names, Positive, SettingsGroup, Use, Whole, family_has
from maskwright.errors import InputError, nearest
from maskwright.families.base import Family

_LOCAL = Use(when=family_has("local_attention"))
_ROTARY = Use(when=family_has("rotary"))


def _pretrains_stock(run: Mapping[str, Any]) -> bool:
    return "task" not in run and families.get(run["model.family"]).is_stock


def _may_drop_attention_bias(run: Mapping[str, Any]) -> bool:
    return "attention_bias" in families.get(run["model.family"]).config_keys


def _exports_pooling(run: Mapping[str, Any]) -> bool:
    return "task" in run or families.get(run["model.family"]).classifier_transform


class Architecture(SettingsGroup):
    family: families.FamilyName = "modernbert"
    """The Transformers architecture that the model is exported as; `stock` for one that our encoder lacks."""
    stock_config: str | None = None
    """`stock`: its `config.json`, which `from` brings."""
    separate_documents: Annotated[bool, Use(when=_pretrains_stock, added_later=True)] = False
    """`stock`: run the documents of a packed sequence apart, so that they cannot see each other. A new run does."""
    layers: Count = 2
    """Transformer layers."""
    width: Count = 128
    """Hidden size."""
    heads: Count = 2
    """Attention heads."""
    ffn_width: Count | None = None
    """Feed-forward size: 4 × width unless set (1.5 × for ModernBERT, which gates it)."""
    embedding_width: Count | None = None
    """ALBERT and ELECTRA: size of the factorised embeddings."""
    layer_groups: Count | None = None
    """ALBERT: distinct sets of weights that the layers share."""
    inner_layers: Annotated[Count, Use(when=family_has("shared_layers"))] = 1
    """ALBERT: blocks in each group."""
    generator_layers: Count | None = None
    """ELECTRA: layers of the generator; a third of `layers` unless set."""
    vocab_size: Count | None = None
    """Rows of the embedding table; at least the tokenizer's size."""
    max_positions: Count | None = None
    """Longest input: 512, or the longest sequence if that is more."""
    segments: Annotated[Whole, Use(when=family_has("segments"))] = 0
    """Rows of the segment (token type) table."""
    languages: Names = []
    """XLM: languages with an embedding; by default the corpus's."""
    activation: Literal["gelu", "gelu_new", "relu", "silu"] = "gelu"
    """`gelu_new` is the tanh approximation."""
    norm_eps: Positive = 1e-12
    """LayerNorm's epsilon."""
    dropout: Dropout = 0.0
    """Dropout on embeddings and on each block's outputs."""
    attention_dropout: Dropout = 0.0
    """Dropout on attention weights."""
    init_std: Positive = 0.02
    """Spread of the initial weights."""
    attention_bias: Annotated[bool, Use(when=_may_drop_attention_bias)] = True
    """ModernBERT: biases in attention, which the neighbour initialisation needs."""
    mean_pooling: Annotated[bool, Use(when=_exports_pooling)] = False
    """Classify from the mean of all states, rather than from the first; by default where a fitted head is better so."""
    global_every: Annotated[Count, _LOCAL] = 3
    """ModernBERT: every how many layers attention is global."""
    local_window: Annotated[Count, _LOCAL] = 128
    """ModernBERT: total span of the other layers' attention."""
    global_theta: Annotated[Positive, _ROTARY] = 160_000.0
    """ModernBERT: rotary base of the global layers."""
    local_theta: Annotated[Positive, _ROTARY] = 10_000.0
    """ModernBERT: rotary base of the local layers."""

    @property
    def traits(self) -> Family:
        return families.get(self.family)

    @property
    def model_type(self) -> str:
        """The architecture's name in Transformers."""
        return str(json.loads(self.stock_config)["model_type"]) if self.stock_config else self.family

    @property
    def has_mean_layer(self) -> bool:
        """Whether a classifier pools by the mean although its Transformers class cannot. See `hf/mean_layer.py`."""
        return self.mean_pooling and not self.traits.classifier_transform

    def is_local(self, layer: int) -> bool:
        """Say whether this layer attends only within `local_window`."""
        return self.traits.local_attention and layer % self.global_every > 0

    def language_id(self, language: str | None) -> int:
        """Return a language's row in the embeddings: the first unless one is named. Without such rows, any will do."""
        if language is None or len(self.languages) < 2:
            return 0
        if language not in self.languages:
            raise InputError(
                "bad-setting", f"The model has no language {language!r}.", nearest(language, self.languages)
            )
        return self.languages.index(language)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def inner_width(self) -> int:
        """The feed-forward size in use."""
        return self.ffn_width or (3 * self.width // 2 if self.traits.gated_ffn else 4 * self.width)

    @property
    def table_width(self) -> int:
        """The embedding size in use."""
        return self.embedding_width or self.width

    @property
    def depth(self) -> int:
        """The blocks that a token passes through, shared ones counted each time."""
        return self.layers * self.inner_layers

    @property
    def generator_depth(self) -> int:
        return self.generator_layers or max(1, self.layers // 3)

    @property
    def block_parameters(self) -> int:
        ffn_matrices = 3 if self.traits.gated_ffn else 2
        return 4 * self.width**2 + ffn_matrices * self.width * self.inner_width


class ModelConfig(Architecture):
    """An architecture with nothing left open, from which a model can be built."""

    vocab_size: Count
    max_positions: Count

    @property
    def parameters(self) -> int:
        """An estimate of the parameter count that needs no allocation."""
        blocks = (self.layer_groups or self.layers) * self.inner_layers
        return blocks * self.block_parameters + (self.vocab_size + self.width) * self.table_width
