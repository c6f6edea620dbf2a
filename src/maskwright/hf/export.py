"""Writes a stock Transformers folder. It is reloaded and compared before it takes its place."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from maskwright import files
from maskwright.errors import MaskwrightError
from maskwright.hf import configs, export_folder, model_card, tokenizers, verify, weights
from maskwright.hf.export_folder import PHRASE_HEAD
from maskwright.hf.library import quiet_transformers
from maskwright.hf.load import Pretrained, from_checkpoint
from maskwright.model.model import Model, exported_heads
from maskwright.tasks.finetune.registry import task_class
from maskwright.training import checkpoint_format
from maskwright.training.checkpoint_format import Checkpoint, CheckpointMetadata


def export_checkpoint(checkpoint: Checkpoint, folder: Path, verdict: str) -> None:
    """Write the checkpoint's model to the folder, with the verdict on its run in the model card."""
    metadata = checkpoint.metadata
    source = from_checkpoint(checkpoint, str(checkpoint.folder))
    vocabulary = source.vocabulary
    with torch.device("meta"):
        model = Model(source.config, exported_heads(metadata.heads), len(source.labels))
    trained = source.read_weights(model)
    model.load_state_dict({name: trained[name] for name in model.state_dict()}, assign=True)
    try:
        with export_folder.replacing(folder) as draft, quiet_transformers() as transformers:
            hf_config = transformers.AutoConfig.for_model(source.config.family, **_hf_config(source, metadata))
            hf_config.save_pretrained(draft)
            _save_tensors(weights.to_hf(model, vocabulary.ids["pad"]), draft / "model.safetensors")
            if model.phrases:
                _save_tensors(model.phrases.state_dict(prefix="phrases."), draft / PHRASE_HEAD)
            tokenizers.save(vocabulary, source.config, draft)
            (draft / "README.md").write_text(model_card.text(metadata, vocabulary, verdict), encoding="utf-8")
            if problem := verify.difference(transformers, draft, model.eval(), vocabulary):
                message = f"Transformers {transformers.__version__} does not reproduce the exported model: {problem}."
                raise MaskwrightError("export-mismatch", message, "The checkpoints are intact. Please report this.")
    except (OSError, safetensors.SafetensorError) as error:
        needed = checkpoint_format.size_of({"model": model.state_dict()})
        raise files.write_failure(error, "the model", folder.parent, needed) from None


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def _hf_config(source: Pretrained, metadata: CheckpointMetadata) -> dict[str, Any]:
    settings = metadata.settings
    family = source.config.traits
    hf_config = configs.to_hf(source.config, source.vocabulary.ids)
    # As on the Hub, a model with a pair head is listed as a masked LM, which is how pipelines use it.
    listed_heads = tuple(head for head in exported_heads(metadata.heads) if head != "pair")
    hf_config["architectures"] = [family.class_name(listed_heads)]
    hf_config["dtype"] = "float32"
    if family.languages:
        hf_config["causal"] = settings.objective.names == ["clm"] and "words" in metadata.heads
    if source.task_settings:
        hf_config["maskwright"] = source.task_settings
    if source.labels:
        hf_config["id2label"] = dict(enumerate(source.labels))
        hf_config["label2id"] = {label: index for index, label in enumerate(source.labels)}
    if settings.task:
        hf_config |= task_class(settings.task).hf_config
    return hf_config
