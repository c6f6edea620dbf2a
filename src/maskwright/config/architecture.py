"""The `model` and `embedding` settings: the encoder's shape, and how its states become one vector."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from maskwright import families
from maskwright.config.fields import (
    UNREPORTED,
    Count,
    Dropout,
    Names,
    Positive,
    SettingsGroup,
    Use,
    Whole,
    chosen,
    family_has,
    listed,
)
from maskwright.errors import InputError, nearest
from maskwright.families.base import Family

Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
# The names that sentence-transformers looks for, in its order.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_FOR_CROPS = Use(when=chosen("objective.names", "contrastive"))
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
    stock_config: Annotated[str | None, UNREPORTED] = None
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


def is_model_config(content: Mapping[str, Any]) -> bool:
    return any(key in content for key in ("hidden_size", "emb_dim", "dim"))


def model_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `model` settings in `bert_config.json`, ALBERT's config or Transformers' `config.json`."""
    # The original files name no model type, and their "gelu" is the tanh approximation.
    is_original = "model_type" not in content
    family = content.get("model_type", "albert" if "embedding_size" in content else "bert")
    keys = families.get(family).config_keys if family in families.NAMES else {}
    values = {ours: content[theirs] for ours, theirs in keys.items() if content.get(theirs) is not None}
    activation = values.get("activation")
    if activation == "gelu_pytorch_tanh" or (is_original and activation == "gelu"):
        values["activation"] = "gelu_new"
    return {"family": family, **values}


def _ascending(values: list[int]) -> list[int]:
    if len(values) != 2 or values[0] > values[1]:
        raise ValueError("it should be the least and the most, such as 10,30")
    return values


Range = Annotated[list[Count], BeforeValidator(listed), AfterValidator(_ascending)]


class Embedding(SettingsGroup):
    pooling: Literal["mean", "cls", "max"] | None = None
    """How the states become one vector. An embedding model gets `mean`, unless its starting model has another."""
    normalize: bool = True
    """Scale vectors to length 1."""
    similarity: Similarity = "cosine"
    """How vectors are compared in search. Training always uses the cosine."""
    truncate_dim: Count | None = None
    """Keep only so many of a vector's first numbers, as a Matryoshka model allows. Training uses them all."""
    prompts: list[Annotated[list[str], Field(min_length=2, max_length=2)]] = []
    """Pairs of a name and a text to put before each input. Those named `query` and `document` are trained with."""
    default_prompt: str | None = None
    """The name of the prompt for inputs that are neither."""
    pool_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""
    lowercase: bool = False
    """Lower-case each input, whatever the tokenizer does."""
    temperature: Positive = 0.05
    """Similarities are divided by this in the loss."""
    query_tokens: Annotated[Range, _FOR_CROPS] = [10, 30]
    """`embed` recipe: the least and most tokens in a document's first crop."""
    passage_tokens: Annotated[Range, _FOR_CROPS] = [50, 100]
    """`embed` recipe: the same for its second."""

    @property
    def prompts_by_name(self) -> dict[str, str]:
        return {pair[0]: pair[1] for pair in self.prompts}

    def prompt(self, name: str | None) -> str:
        """Return the prompt for a role or of a name; without either, the default one."""
        prompts = self.prompts_by_name
        names = _PROMPT_NAMES.get(name, (name,)) if name else (self.default_prompt,)
        return next((prompts[each] for each in names if each and prompts.get(each)), "")
