"""Writing a stock Transformers folder. It is reloaded and compared before it takes its place."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from maskwright import files
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import MaskwrightError
from maskwright.hf import configs, model_card, tokenizers, weights
from maskwright.hf import library as hf_library
from maskwright.hf import load as hf_load
from maskwright.model.model import Model
from maskwright.training import checkpoint_format

_FILES = {
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
    hf_load.PHRASE_HEAD,
}
_PROBES = [("The first text, of Two: café 字.", "And its pair."), ("Short", "one")]


def write(saved: checkpoint_format.Checkpoint, folder: Path, summary: str) -> None:
    source = hf_load.from_checkpoint(saved, str(saved.folder))
    with torch.device("meta"):
        model = Model(source.shape, saved.record.heads, len(source.labels))
    model.load_state_dict(source.read(model), assign=True)
    try:
        with files.building(folder) as draft, hf_library.library() as library:
            config = library.AutoConfig.for_model(source.shape.family, **_config(source, saved.record))
            config.save_pretrained(draft)
            _save(weights.to_stock(model, source.vocabulary.ids["pad"]), draft / "model.safetensors")
            if model.phrases:
                _save(model.phrases.state_dict(prefix="phrases."), draft / hf_load.PHRASE_HEAD)
            tokenizers.save(source.vocabulary, source.shape, draft)
            (draft / "README.md").write_text(
                model_card.text(saved.record, source.vocabulary, summary), encoding="utf-8"
            )
            if problem := _difference(library, draft, model.eval(), source.vocabulary):
                message = f"Transformers {library.__version__} does not reproduce the exported model: {problem}."
                raise MaskwrightError("export-mismatch", message, "The checkpoints are intact. Please report this.")
    except (OSError, safetensors.SafetensorError) as error:
        raise files.write_failure(
            error, "the model", folder.parent, checkpoint_format.size_of(model.state_dict())
        ) from None


def is_ours(folder: Path) -> bool:
    """Whether the folder holds an earlier export and nothing else."""
    card = folder / "README.md"
    names = {path.name for path in folder.iterdir()}
    return names <= _FILES and card.is_file() and b"tags: [maskwright]" in card.read_bytes()


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def _config(source: hf_load.Pretrained, record: checkpoint_format.CheckpointMetadata) -> dict[str, Any]:
    config = configs.to_stock(source.shape, source.vocabulary.ids)
    # As on the Hub, a model with a pair head is listed as a masked LM, which is how pipelines use it.
    config |= {"architectures": [hf_library.class_name(source.shape, {*record.heads} - {"pair"})], "dtype": "float32"}
    if source.shape.family == "xlm":
        config["causal"] = record.settings.objective.names == ["clm"] and "words" in record.heads
    if source.reading:
        config["maskwright"] = source.reading
    if source.labels:
        config["id2label"] = dict(enumerate(source.labels))
        config["label2id"] = {label: index for index, label in enumerate(source.labels)}
    if record.settings.task == "regress":
        config["problem_type"] = "regression"
    return config


@torch.no_grad()
def _difference(library: Any, folder: Path, model: Model, vocabulary: Vocabulary) -> str | None:
    stock_class = getattr(library, hf_library.class_name(model.shape, model.heads))
    theirs, info = stock_class.from_pretrained(folder, output_loading_info=True)
    only_encoder = model.heads == ("phrases",)
    if missing := [key for key in info["missing_keys"] if key.startswith(theirs.base_model_prefix) or not only_encoder]:
        return f"it misses {min(missing)}"
    tokenizer = library.AutoTokenizer.from_pretrained(folder)
    if tokenizer(_PROBES)["input_ids"] != [vocabulary.tokenizer.encode(*pair).ids for pair in _PROBES]:
        return "it tokenizes differently"
    batch = dict(tokenizer(_PROBES, padding=True, truncation=True, return_tensors="pt"))
    real = batch["attention_mask"].bool()
    inputs = {"ids": batch["input_ids"], "documents": real.long(), "segments": batch.get("token_type_ids", 0 * real)}
    if len(model.shape.languages) > 1:
        inputs["languages"] = batch["langs"] = real.long()
    if getattr(theirs.config, "causal", False):
        inputs["causal"] = torch.ones(len(real), dtype=torch.bool)
    states, output = model.encoder(inputs), list((theirs.base_model if only_encoder else theirs)(**batch).values())
    if only_encoder:
        pairs = [(states[real], output[0][real])]
    elif "sequence" in model.heads:
        mean = (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        pairs = [(model.label_logits(mean if model.shape.mean_pooling else states[:, 0]), output[0])]
    elif model.classifier:
        pairs = [
            (model.label_logits(states)[real], (torch.stack(output, -1) if "span" in model.heads else output[0])[real])
        ]
    else:
        pairs = [(model.word_logits(states)[real], output[0][real])]
        pairs += [(model.pair_logits(states[:, 0]), output[1])] if model.pair else []
    gap = max(float((ours - expected).abs().max() / expected.abs().max().clamp(min=1)) for ours, expected in pairs)
    return None if gap < 1e-3 else f"its outputs differ by {gap:.2g}"
