"""Checks that Transformers reads an exported folder as the model that we trained."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model

# The last has at least 200 tokens, so that a wrong local window shows.
_PROBES = [
    ("The first text, of Two: café 字.", "And its pair."),
    ("Short", "one"),
    (" ".join(map(str, range(200))), "a"),
]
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
    if missing:
        return f"it misses {min(missing)}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer(_PROBES, verbose=False)["input_ids"] != [vocabulary.tokenizer.encode(*pair).ids for pair in _PROBES]:
        return "it tokenizes differently"

    batch = dict(tokenizer(_PROBES, padding=True, truncation=True, return_tensors="pt"))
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
        inputs["causal"] = torch.ones(len(_PROBES), dtype=torch.bool)
    pairs = _outputs(model, model(inputs), list(hf_model(**batch).values()), attention_mask.bool())
    gap = max(float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)) for ours, theirs in pairs)
    return None if gap < _TOLERANCE else f"its outputs differ by {gap:.2g}"


def _outputs(model: Model, states: Tensor, theirs: list[Tensor], is_token: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pair each of our heads' outputs with Transformers', leaving padding out."""
    if "sequence" in model.heads:
        mean = (states * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)
        return [(model.label_logits(mean if model.config.mean_pooling else states[:, 0]), theirs[0])]
    if "span" in model.heads:
        return [(model.label_logits(states)[is_token], torch.stack(theirs, -1)[is_token])]
    if "token" in model.heads:
        return [(model.label_logits(states)[is_token], theirs[0][is_token])]
    if "replaced" in model.heads:
        return [(model.detection_logits(states)[is_token], theirs[0][is_token])]
    if "words" not in model.heads:
        return [(states[is_token], theirs[0][is_token])]
    pairs = [(model.lm_logits(states)[is_token], theirs[0][is_token])]
    if model.pair:
        pairs.append((model.pair_logits(states[:, 0]), theirs[1]))
    return pairs
