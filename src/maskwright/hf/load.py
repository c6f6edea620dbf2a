"""Opens a pretrained model by name: a run, a Transformers folder or a Hub model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf import configs, tokenizers, weights
from maskwright.hf.export_folder import PHRASE_HEAD
from maskwright.hf.library import loading, locate, quiet_transformers
from maskwright.model.model import Model, generator_config, generator_weights
from maskwright.telemetry.log import Log, StageKind
from maskwright.training import checkpoint_format
from maskwright.training.checkpoint_format import Checkpoint

_TASK_SETTINGS = {"task", "text_column", "pair_column", "label_column", "seq_len", "stride", "classes", "language"}


@dataclass(frozen=True)
class Pretrained:
    """A model whose configuration and tokenizer are loaded, and whose weights are read on demand."""

    name: str
    config: ModelConfig
    vocabulary: Vocabulary
    # Of a fine-tuned model: its labels, and the settings that say how its input is read.
    labels: list[str]
    task_settings: dict[str, Any]
    # Returns those of a model's weights that this one has.
    read_weights: Callable[[Model], dict[str, Tensor]]
    generator: "Pretrained | None" = None

    @torch.no_grad()
    def load_into(self, model: Model) -> list[str]:
        """Copy the weights into a model. Returns the modules outside the encoder that keep their initial ones."""
        given = self.read_weights(model)
        new = []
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
        """Return the model in evaluation mode, refusing if it lacks one of these heads."""
        model = Model(self.config, heads, len(self.labels))
        if not self.load_into(model):
            return model.eval()
        if "words" in heads and self.config.traits.detection_head:
            message = f"{self.name} has no masked-LM head: an ELECTRA encoder detects replaced words, and guesses none."
            raise InputError(
                "bad-model", message, "Fine-tune it; or name its run, whose checkpoints hold the generator."
            )
        if "words" in heads:
            raise InputError("bad-model", f"{self.name} has no masked-LM head.", "Name a pretrained model.")
        raise InputError(
            "bad-model", f"{self.name} has no fine-tuned head.", "Name the output of `maskwright finetune`."
        )


def open_model(name: str, log: Log) -> Pretrained:
    folder = Path(name).expanduser()
    if checkpoint_format.folders(folder):
        return from_checkpoint(checkpoint_format.to_export(folder, log), name)
    log.stage(f"loading {name}", kind=StageKind.LOADING)
    source = locate(name, "model")
    with quiet_transformers() as transformers, loading(name, "model"):
        hf_config = transformers.AutoConfig.from_pretrained(source).to_dict()
    labels = [label for _, label in sorted(hf_config["id2label"].items())]
    return Pretrained(
        name=name,
        config=configs.from_hf(hf_config, name),
        vocabulary=tokenizers.from_hf(source, name),
        labels=labels,
        task_settings=hf_config.get("maskwright") or _task_from_class(hf_config.get("architectures") or [], labels),
        read_weights=partial(_read_hf_weights, source, name),
    )


def open_masked_lm(name: str, log: Log) -> Pretrained:
    """Open a model for guessing words. Of an ELECTRA run that is the generator, which only its checkpoints hold."""
    source = open_model(name, log)
    if not source.generator:
        return source
    log.note("An ELECTRA encoder does not guess words, so this uses the run's generator.")
    return source.generator


def from_checkpoint(checkpoint: Checkpoint, name: str) -> Pretrained:
    metadata = checkpoint.metadata
    task = "phrases" if "phrases" in metadata.heads else metadata.settings.task
    source = Pretrained(
        name=name,
        config=metadata.settings.model,
        vocabulary=checkpoint.vocabulary(),
        labels=metadata.labels,
        task_settings=metadata.settings.model_dump(include=_TASK_SETTINGS) | {"task": task} if task else {},
        read_weights=partial(_read_checkpoint_weights, checkpoint),
    )
    if "generator" not in metadata.heads:
        return source
    generator = replace(
        source,
        config=generator_config(source.config),
        read_weights=lambda _: generator_weights(checkpoint.model_weights()),
    )
    return replace(source, generator=generator)


def _read_checkpoint_weights(checkpoint: Checkpoint, model: Model) -> dict[str, Tensor]:
    weights = checkpoint.model_weights()
    if "generator" in checkpoint.metadata.heads and "generator" not in model.heads:
        # The masked-LM head was trained on the generator's states, and means nothing on the encoder's.
        return {name: weights[name] for name in weights if not name.startswith(("transform.", "word_bias"))}
    return weights


def _task_from_class(class_names: list[str], labels: list[str]) -> dict[str, Any]:
    """Return the task settings of a model that was fine-tuned elsewhere."""
    tasks = {"ForSequence": "classify" if len(labels) > 1 else "regress", "ForToken": "tag", "ForQuestion": "answer"}
    for marker, task in tasks.items():
        if any(marker in name for name in class_names):
            return {"task": task}
    return {}


def _read_hf_weights(source: str, name: str, model: Model) -> dict[str, Tensor]:
    with quiet_transformers() as transformers, loading(name, "model"):
        hf_class = getattr(transformers, model.config.traits.class_name(model.heads))
        loaded, info = hf_class.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    tensors = {key: tensor for key, tensor in loaded.state_dict().items() if key not in absent}
    state = weights.from_hf(model, tensors, loaded.config.pad_token_id or 0)
    if "word_bias" in state:  # some published models store two different copies; this is the one in use
        state["word_bias"] = loaded.get_output_embeddings().bias.detach()
    phrase_head = Path(source, PHRASE_HEAD)
    if phrase_head.is_file():
        state |= safetensors.torch.load_file(phrase_head)
    return state
