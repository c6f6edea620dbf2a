"""Compares our model with Transformers', on export and on import."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.hf.description import INPUT_NAMES
from maskwright.model.heads import HEADS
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
    hf_model, info = hf_class.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    missing = info["missing_keys"]
    if HEADS[model.heads[0]].file:  # Transformers has no such head, so only the encoder counts
        missing = [key for key in missing if key.startswith(hf_model.base_model_prefix)]
        hf_model = hf_model.base_model
    if model.heads == ("embedding",):  # pooling replaces this layer
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing:
        return f"it misses {min(missing)}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer(_PROBES, verbose=False)["input_ids"] != [vocabulary.tokenizer.encode(*pair).ids for pair in _PROBES]:
        return "it tokenizes differently"
    return output_difference(hf_model, model, vocabulary, in_full=True)


def probe(vocabulary: Vocabulary, config: ModelConfig, length: int) -> dict[str, Tensor]:
    """Return two rows of random tokens: one of this length, and one that is padded to it."""
    length = min(length, config.max_positions)
    ordinary = torch.from_numpy(np.flatnonzero(~vocabulary.is_special[: config.vocab_size]))
    ids = ordinary[torch.randint(len(ordinary), (2, length), generator=torch.Generator().manual_seed(0))]
    is_token = torch.arange(length) < torch.tensor([[length], [max(2, length // 3)]])
    ids[:, 0] = vocabulary.ids["cls"]
    inputs = {"ids": ids.masked_fill(~is_token, vocabulary.ids["pad"]), "documents": is_token.long()}
    if config.segments > 1:
        inputs["segments"] = (is_token & (torch.arange(length) >= length // 2)).long()
    if len(config.languages) > 1:
        inputs["languages"] = is_token.long()  # any ids would do
    return inputs


@torch.no_grad()
def output_difference(hf_model: Any, model: Model, vocabulary: Vocabulary, in_full: bool) -> str | None:
    """Compare the outputs of each head that Transformers has, or else the states, leaving padding out."""
    inputs = probe(vocabulary, model.config, _PROBE_LENGTH if in_full else _SHORT_PROBE_LENGTH)
    expected = list(hf_model(**{INPUT_NAMES[name]: inputs[name] for name in inputs}, return_dict=True).values())
    if "span" in model.heads:
        expected = [torch.stack(expected, -1)]
    if getattr(hf_model.config, "causal", False):
        inputs = inputs | {"causal": torch.ones(len(inputs["ids"]), dtype=torch.bool)}
    actual = [model.outputs(inputs, head) for head in model.heads if not HEADS[head].file] or [model(inputs)]
    for ours, theirs in zip(actual, expected, strict=False):
        is_token = inputs["documents"][:, : ours.shape[1]] > 0
        theirs = theirs.view_as(ours)[is_token]
        gap = float((ours[is_token] - theirs).abs().max() / theirs.abs().max().clamp(min=1))
        if not gap < _TOLERANCE:
            return f"its outputs differ by {gap:.2g}"
    return None
