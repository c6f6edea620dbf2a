"""Models and tokenizers by name: a run, a Transformers folder or a Hub model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from maskwright.config.architecture import Architecture
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf import configs, tokenizers, weights
from maskwright.hf import library as hf_library
from maskwright.model.model import Model
from maskwright.telemetry.log import Log
from maskwright.training import checkpoint_format

PHRASE_HEAD = "phrase_head.safetensors"


@dataclass(frozen=True)
class Pretrained:
    name: str
    shape: Architecture
    vocabulary: Vocabulary
    # Of a fine-tuned model: its labels, and the settings that say how its input is read.
    labels: list[str]
    reading: dict[str, Any]
    # Gives those of a model's weights that this one has.
    read: Callable[[Model], dict[str, Tensor]]

    @torch.no_grad()
    def load_into(self, model: Model) -> list[str]:
        """Returns the heads that keep their initial weights."""
        given, new = self.read(model), []
        for name, tensor in model.state_dict().items():
            if name in given and given[name].shape == tensor.shape:
                tensor.copy_(given[name])
            elif name.startswith("encoder."):
                message = f"{self.name} has no weights of the shape {list(tensor.shape)} for {name}."
                raise InputError("bad-model", message, "Check that its config.json belongs to its weights.")
            else:
                new.append(name.partition(".")[0])
        return list(dict.fromkeys(new))

    def with_heads(self, *heads: str) -> Model:
        """Ready to predict."""
        model = Model(self.shape, heads, len(self.labels))
        if self.load_into(model):
            wanted = "masked-LM" if "words" in heads else "fine-tuned"
            fix = "Name a pretrained model." if "words" in heads else "Name the output of `maskwright finetune`."
            raise InputError("bad-model", f"{self.name} has no {wanted} head.", fix)
        return model.eval()


def open_model(name: str, log: Log) -> Pretrained:
    folder = Path(name).expanduser()
    if checkpoint_format.folders(folder):
        return from_checkpoint(checkpoint_format.to_export(folder, log), name)
    log.stage(f"loading {name}")
    source = hf_library.locate(name, "model")
    with hf_library.library() as library, hf_library.loading(name, "model"):
        config = library.AutoConfig.from_pretrained(source).to_dict()
    shape, vocabulary = configs.from_stock(config, name), tokenizers.from_stock(source, name)
    labels = [label for _, label in sorted(config["id2label"].items())]
    reading = config.get("maskwright") or _reading(config.get("architectures") or [], labels)
    return Pretrained(name, shape, vocabulary, labels, reading, lambda model: _read_stock(model, source, name))


def from_checkpoint(saved: checkpoint_format.Checkpoint, name: str) -> Pretrained:
    settings = saved.record.settings
    reading = settings.model_dump(include=READING_KEYS) if settings.task or "phrases" in saved.record.heads else {}
    reading |= {"task": "phrases"} if "phrases" in saved.record.heads else {}
    return Pretrained(
        name, settings.model, saved.vocabulary(), saved.record.labels, reading, lambda _: saved.tensors("model")
    )


READING_KEYS = {"task", "text_column", "pair_column", "label_column", "seq_len", "stride", "classes", "language"}


def _reading(architectures: list[str], labels: list[str]) -> dict[str, Any]:
    """For a model that was fine-tuned elsewhere."""
    tasks = {"Sequence": "classify" if len(labels) > 1 else "regress", "Token": "tag", "Question": "answer"}
    return next(({"task": task} for word, task in tasks.items() if f"For{word}" in "".join(architectures)), {})


def _read_stock(model: Model, source: str, name: str) -> dict[str, Tensor]:
    with hf_library.library() as library, hf_library.loading(name, "model"):
        loaded, info = getattr(library, hf_library.class_name(model.shape, model.heads)).from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    tensors = {key: tensor for key, tensor in loaded.state_dict().items() if key not in absent}
    state = weights.from_stock(model, tensors, loaded.config.pad_token_id or 0)
    if "word_bias" in state:  # some published models store two different copies; this is the one in use
        state["word_bias"] = loaded.get_output_embeddings().bias.detach()
    phrases = Path(source, PHRASE_HEAD)
    return state | (safetensors.torch.load_file(phrases) if phrases.is_file() else {})
