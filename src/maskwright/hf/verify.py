"""Compares our model with Transformers', on export and on import."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model

_PROBES = [("The first text, of Two: café 字.", "And its pair."), ("Short", "one")]
# The first is longer than the usual local window, so that a wrong one shows.
_PROBE_LENGTH = 200
_SHORT_PROBE_LENGTH = 24
# Relative to the largest output.
_TOLERANCE = 1e-3


@torch.no_grad()
def difference(transformers: Any, folder: Path, model: Model, vocabulary: Vocabulary) -> str | None:
    """Say how the folder, loaded in Transformers, differs from the model; None if it does not."""
    hf_class = getattr(transformers, model.config.traits.class_name(model.heads))
    hf_model, info = hf_class.from_pretrained(folder, output_loading_info=True)
    missing = info["missing_keys"]
    if model.heads == ("phrases",):  # Transformers has no such head, so only the encoder counts
        missing = [key for key in missing if key.startswith(hf_model.base_model_prefix)]
        hf_model = hf_model.base_model
    if model.heads == ("embedding",):  # pooling replaces this layer
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing:
        return f"it misses {min(missing)}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer(_PROBES, verbose=False)["input_ids"] != [vocabulary.tokenizer.encode(*pair).ids for pair in _PROBES]:
        return "it tokenizes differently"
    return output_difference(hf_model, model, probe(vocabulary, model.config, _PROBE_LENGTH))


def probe(vocabulary: Vocabulary, config: ModelConfig, length: int) -> dict[str, Tensor]:
    """Return Transformers' inputs for two rows of random tokens: one of this length, and one that is padded to it."""
    length = min(length, config.max_positions)
    ordinary = torch.from_numpy(np.flatnonzero(~vocabulary.is_special[: config.vocab_size]))
    ids = ordinary[torch.randint(len(ordinary), (2, length), generator=torch.Generator().manual_seed(0))]
    is_token = torch.arange(length) < torch.tensor([[length], [max(2, length // 3)]])
    ids[:, 0] = vocabulary.ids["cls"]
    batch = {"input_ids": ids.masked_fill(~is_token, vocabulary.ids["pad"]), "attention_mask": is_token.long()}
    if config.segments > 1:
        batch["token_type_ids"] = (is_token & (torch.arange(length) >= length // 2)).long()
    return batch


def import_difference(hf_model: Any, model: Model, vocabulary: Vocabulary) -> str | None:
    """Say how our encoder differs from a Transformers model whose weights it has; None if it does not."""
    length = _PROBE_LENGTH if model.config.traits.local_attention else _SHORT_PROBE_LENGTH
    return output_difference(hf_model, model, probe(vocabulary, model.config, length))


@torch.no_grad()
def output_difference(hf_model: Any, model: Model, batch: dict[str, Tensor]) -> str | None:
    attention_mask = batch["attention_mask"]
    inputs = {
        "ids": batch["input_ids"],
        "documents": attention_mask,
        "segments": batch.get("token_type_ids", torch.zeros_like(attention_mask)),
    }
    if len(model.config.languages) > 1:
        inputs["languages"] = attention_mask  # any ids would do
        batch["langs"] = attention_mask
    if getattr(hf_model.config, "causal", False):
        inputs["causal"] = torch.ones(len(attention_mask), dtype=torch.bool)
    theirs = list(hf_model(**batch, return_dict=True).values())
    if "sequence" in model.heads:
        pairs = [(model.sequence_logits(inputs)[:, 0], theirs[0])]
    else:
        pairs = _outputs(model, model(inputs), theirs, attention_mask.bool())
    gap = max(float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)) for ours, theirs in pairs)
    return None if gap < _TOLERANCE else f"its outputs differ by {gap:.2g}"


def _outputs(model: Model, states: Tensor, theirs: list[Tensor], is_token: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pair each of our heads' outputs with Transformers', leaving padding out."""
    if "span" in model.heads:
        return [(model.label_logits(states)[is_token], torch.stack(theirs, -1)[is_token])]
    if "token" in model.heads:
        return [(model.label_logits(states)[is_token], theirs[0][is_token])]
    if "replaced" in model.heads:
        return [(model.detection_logits(states)[is_token], theirs[0][is_token])]
    if "words" not in model.heads:
        return [(states[is_token], theirs[0][is_token])]
    pairs = [(model.lm_logits(states)[is_token], theirs[0][is_token])]
    if "pair" in model.heads:
        pairs.append((model.pair_logits(states[:, 0]), theirs[1]))
    return pairs
