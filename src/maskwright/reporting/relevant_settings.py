"""Picks the settings that had a part in a run, out of all that it stored."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwright import families
from maskwright.config.request import flatten
from maskwright.config.schema import FinetuneSettings
from maskwright.telemetry.events import Start

_CORPUS = ("tokenizer", "vocab_size", "documents", "sentences", "max_unknown", "workers", "dedup")
_MASKED_LM_SHORTCUTS = ("fast.unpadded", "fast.sparse_output", "fast.sparse_last_block", "fast.sampled_softmax")
_INITIALISATION = ("fast.neighbour_init", "fast.matching_init", "fast.cooccurrence_init")


def of_run(start: Start) -> dict[str, Any]:
    """Return the settings that have a value and an effect, by dotted name."""
    settings = {key: value for key, value in flatten(start.settings).items() if value not in (None, [])}
    unused = {"format", "model.stock_config", *_unused(start.command, settings)}
    return {key: value for key, value in settings.items() if key not in unused}


def _unused(command: str, settings: Mapping[str, Any]) -> Iterator[str]:
    if command == "pretrain":
        yield from FinetuneSettings.model_fields
    else:
        yield from (*_CORPUS, *_MASKED_LM_SHORTCUTS)
        yield from (key for key in settings if key.startswith("objective."))
    if "from" in settings:
        yield from _INITIALISATION
    # Settings that serve one choice alone, and whether that choice was made.
    objectives = settings["objective.names"]
    family = families.get(settings["model.family"])
    serves = {
        tuple(key for key in settings if key.startswith("embedding.")): "embedding.pooling" in settings,
        ("embedding.query_tokens", "embedding.passage_tokens"): "contrastive" in objectives,
        (*_MASKED_LM_SHORTCUTS, *(key for key in settings if key.startswith("objective."))): "contrastive"
        not in objectives,
        ("classes",): settings.get("task") == "phrases",
        ("stride",): settings.get("task") == "answer",
        ("optimizer.muon_lr_ratio", "optimizer.momentum"): settings["optimizer.name"] == "muon",
        ("schedule.decay_share",): settings["schedule.shape"] == "wsd",
        ("schedule.power",): settings["schedule.shape"] == "polynomial",
        ("schedule.warmup_share",): "warmup" not in settings,
        ("objective.short_rate",): "nsp" in objectives or "sop" in objectives,
        ("objective.rtd_weight",): "rtd" in objectives,
        ("objective.lexicon_boost",): "objective.lexicon" in settings,
        ("model.global_every", "model.local_window"): family.local_attention,
        ("model.global_theta", "model.local_theta"): family.rotary,
        ("model.attention_bias",): "attention_bias" in family.config_keys,
        ("model.mean_pooling",): family.classifier_transform or command == "finetune",
        ("target_mean", "target_std"): settings.get("task") == "regress",
        ("model.inner_layers",): family.shared_layers,
        ("model.separate_documents",): family.is_stock and command == "pretrain",
        ("model.segments",): family.segments,
    }
    yield from (key for keys, is_chosen in serves.items() if not is_chosen for key in keys)
