"""Runs an architecture that our encoder lacks through its own Transformers class, in the same trainer."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.config.architecture import ModelConfig
from maskwright.errors import InputError
from maskwright.hf.hub import quiet_transformers
from maskwright.model.attention import gather_positions, use_math_attention
from maskwright.model.encoder import EncoderStates, Inputs
from maskwright.model.heads import HEADS
from maskwright.model.model import Model

# Classes that pool or convolve fail on very short rows.
_SHORTEST_ROW = 16


class StockModel(Model):
    """A Transformers model with one head. That head cannot be run apart, so `forward` already returns its scores."""

    may_skip_weights = True

    def build(self, num_labels: int) -> None:
        config, heads = self.config, self.heads
        if any(HEADS[head].file for head in heads):
            message = f"A {config.model_type} model runs through its stock class, which has no {heads[0]} head."
            raise InputError("bad-setting", message, "Start from a BERT, RoBERTa or ModernBERT model.")
        self.head_objects = {}
        with quiet_transformers() as transformers:
            settings = hf_config(transformers, config, {"num_labels": 2 if "span" in heads else max(1, num_labels)})
            try:
                built = getattr(transformers, config.traits.class_name(self.heads)).from_config(settings)
            except ValueError:
                message = f"Transformers has no {config.traits.class_name(self.heads)} for a {config.model_type} model."
                raise InputError("bad-model", message, "Start from another model.") from None
        # The encoder's weights have the same names with any head, and without one.
        self.encoder_prefix = f"stock.{built.base_model_prefix}."
        self.hf_prefix = self.encoder_prefix if built.base_model is built else "stock."
        self.stock = nn.ModuleDict({built.base_model_prefix: built}) if built.base_model is built else built
        # The positions that the output layer has yet to select, during a forward pass.
        self._wanted: Tensor | None = None
        if "words" in heads and (output_layer := built.get_output_embeddings()):
            output_layer.register_forward_pre_hook(self._select_positions)
        self.register_state_dict_post_hook(_drop_tied_copies)  # type: ignore[no-untyped-call]

    @property
    def hf_model(self) -> Any:
        return self.get_submodule(self.hf_prefix.rstrip("."))

    def forward(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        """Return the head's scores, or without a head the states."""
        # Only a masked LM is given rows of several documents.
        is_packed = "words" in self.heads and "documents" in inputs and bool(inputs["documents"].max() > 1)
        run = self._run_apart if is_packed and self.config.separate_documents else self._run
        return run(inputs, positions)

    def _run_apart(self, inputs: Inputs, positions: Tensor | None) -> Tensor:
        """Give each document a row of its own, since no attention mask keeps them apart in every stock class."""
        ids = inputs["ids"]
        places = torch.arange(ids.numel(), device=ids.device)
        wanted = gather_positions(places.view_as(ids), positions)
        begins = F.pad(inputs["documents"].diff() != 0, (1, 0), value=True).flatten()
        starts = places[begins]
        lengths = starts.diff(append=places[-1:] + 1)
        owners = (begins.cumsum(0) - 1)[wanted.flatten()]
        # Documents of like length share a pass, so that at most half of it is padding.
        passes, order = lengths[owners].clamp(min=_SHORTEST_ROW).log2().ceil().sort(stable=True)
        scores = []
        for chosen in order.split(passes.unique_consecutive(return_counts=True)[1].tolist()):
            members, rows = owners[chosen].unique(return_inverse=True)
            length = min(max(int(lengths[members].max()), _SHORTEST_ROW), ids.shape[1])
            is_token = places[:length] < lengths[members, None]
            sources = (starts[members, None] + places[:length]).clamp(max=ids.numel() - 1)
            padded = ids.flatten()[sources].where(is_token, self.hf_model.config.pad_token_id or 0)
            moved = rows * length + wanted.flatten()[chosen] - starts[owners[chosen]]
            scores.append(self._run({"ids": padded, "documents": is_token}, moved))
        return torch.cat(scores)[order.argsort().view_as(wanted)]

    def _run(self, inputs: Inputs, positions: Tensor | None) -> Tensor:
        ids = inputs["ids"]
        is_token = inputs["documents"] > 0 if "documents" in inputs else torch.ones_like(ids)
        arguments = {"input_ids": ids, "attention_mask": is_token.long()}
        if self.config.segments > 1 and "segments" in inputs:
            arguments["token_type_ids"] = inputs["segments"]
        self._wanted = positions
        output = self.hf_model(**arguments, return_dict=True)
        if "sequence" in self.heads:
            return torch.unsqueeze(output.logits, 1)
        if "span" in self.heads:
            return torch.stack([output.start_logits, output.end_logits], -1)
        return _select(output[0], self._wanted)

    def _select_positions(self, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        states = _select(arguments[0], self._wanted)
        self._wanted = None
        return (states,)

    def encode(self, inputs: Inputs, positions: Tensor | None = None) -> EncoderStates:
        scores = self(inputs, positions)
        return EncoderStates(scores, scores)

    def lm_logits(self, states: Tensor, candidates: Mapping[str, Tensor] | None = None) -> Tensor:
        return states

    def outputs(self, inputs: Inputs, head: str | None = None) -> Tensor:
        return self._run(inputs, None)

    @property
    def output_layer(self) -> str | None:
        layers = [name for name, part in self.named_modules() if isinstance(part, nn.Linear)]
        return next((name for name in reversed(layers) if self.head_of(f"{name}.weight") == "classifier"), None)

    def label_features(self, inputs: Inputs, mean_poolings: Sequence[bool]) -> list[Tensor]:
        read: list[Tensor] = []
        layer = self.get_submodule(str(self.output_layer))
        with layer.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0])):
            self(inputs)
        features = read[0].view(len(read[0]), -1, read[0].shape[-1])
        if "sequence" in self.heads and features.shape[1] > 1:  # EuroBERT's head averages the scores of all tokens
            is_token = inputs["documents"][..., None] > 0
            features = (features * is_token).sum(1, keepdim=True) / is_token.sum(1, keepdim=True)
        return [features] * len(mean_poolings)

    def token_tables(self) -> list[Tensor]:
        return [weight for weight in self.parameters() if weight.shape[:1] == (self.config.vocab_size,)]

    def set_recomputation(self, enabled: bool) -> None:
        if enabled and self.hf_model.supports_gradient_checkpointing:
            self.hf_model.gradient_checkpointing_enable({"use_reentrant": False})

    def choose_attention(self, device: str, longest_row: int) -> None:
        if use_math_attention(device, torch.float32, longest_row):
            with quiet_transformers():
                self.hf_model.set_attn_implementation("eager")

    def head_of(self, weight: str) -> str | None:
        if weight.startswith(self.encoder_prefix):
            return "pooler" if ".pooler." in weight else None
        return "word_bias" if "words" in self.heads else "classifier"


def _select(values: Tensor, positions: Tensor | None) -> Tensor:
    """Select positions [B, Q] in each row, or positions [N] that count through all the rows."""
    if positions is not None and positions.ndim == 1:
        return values.flatten(0, 1).index_select(0, positions)
    return gather_positions(values, positions)


def model_class(config: ModelConfig) -> type[Model]:
    return StockModel if config.traits.is_stock else Model


def position_offset(hf_model: Any) -> int:
    """Return how many rows of a model's position table are not positions, as in RoBERTa and MPNet."""
    table = getattr(getattr(hf_model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def hf_config(transformers: Any, config: ModelConfig, extra: Mapping[str, Any]) -> Any:
    """Return a stock model's Transformers configuration, with those of our settings that may have changed."""
    assert config.stock_config
    # Training scripts leave their own arguments there, with paths. No architecture's setting has a slash.
    values = json.loads(config.stock_config)
    values = {key: value for key, value in values.items() if not re.search(r"[/\\]", str(value))}
    ours = {
        "vocab_size": config.vocab_size,
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": config.attention_dropout,
    }
    values |= {key: value for key, value in ours.items() if key in values}
    return transformers.AutoConfig.for_model(**values | dict(extra))


def with_special_ids(stock_config: str, ids: Mapping[str, int]) -> str:
    """Return a stock model's configuration for a new vocabulary, whose special tokens have these ids."""
    by_key = {f"{role}_token_id": token for role, token in {**ids, "bos": ids["cls"], "eos": ids["sep"]}.items()}
    return json.dumps({key: by_key.get(key, value) for key, value in json.loads(stock_config).items()}, sort_keys=True)


def _drop_tied_copies(model: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    """Leave each tensor under its first name alone, as safetensors requires."""
    every_name = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name in every_name - {name for name, _ in model.named_parameters()}:
        del state[prefix + name]
