"""What a saved model does, and how its input is read. It needs neither torch nor Transformers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskwright.config.architecture import Architecture
from maskwright.config.request import Request, flatten, make_settings
from maskwright.config.schema import Settings
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf import sentence

# Transformers' name, and so ONNX's, for each array of a batch. Any other keeps its own.
INPUT_NAMES = {
    "ids": "input_ids",
    "documents": "attention_mask",
    "segments": "token_type_ids",
    "languages": "langs",
    "unpooled": "prompt_length",
}


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    config: Architecture
    vocabulary: Vocabulary
    # Of a fine-tuned model: its labels, and the settings that say how its input is read.
    labels: list[str]
    task_settings: dict[str, Any]
    # Whether it was last trained to guess words.
    is_masked_lm: bool = False
    # Of an embedding model: the settings that describe it, or else in words the part of it that we cannot run.
    embedding: Request = field(default_factory=dict)
    unsupported_module: str | None = None

    @property
    def task(self) -> str | None:
        return self.task_settings.get("task")

    @property
    def is_published(self) -> bool:
        """Whether it was fine-tuned elsewhere, so that its training file's columns are unknown."""
        return "label_column" not in self.task_settings

    def embedding_settings(self) -> Request:
        """Return the settings for using or training it as an embedding model: its own, if it is one already."""
        if self.unsupported_module:
            message = f"{self.name} has {self.unsupported_module}, which Maskwright's embedding models cannot have."
            raise InputError("bad-model", message, "Name a model with mean, CLS or max pooling, and no further layer.")
        # Without dropout a step is much faster on a CPU, and does not depend on how the batch is split.
        settings: Request = {"embedding.pooling": "mean", "model.dropout": 0.0, "model.attention_dropout": 0.0}
        if self.task == "embed":
            settings["seq_len"] = self.task_settings["seq_len"]
        return settings | self.embedding

    def settings(self, given: Request, *, embeds: bool = False) -> Settings:
        """Return its own settings for new input, under the given ones. With `embeds`, any encoder gives vectors."""
        positions = self.config.max_positions or 512
        if given.get("seq_len", 0) > positions:
            message = f"Rows of {given['seq_len']} tokens are longer than the model's {positions} positions."
            raise InputError("bad-setting", message, f"Use --seq-len {positions} or less.")
        inherited = flatten({"model": self.config.model_dump(), "seq_len": min(512, positions)})
        if embeds or self.task == "embed":
            return make_settings(inherited, self.embedding_settings(), {"task": "embed"}, given)
        # Whether a published model takes pairs is a guess, which a named column overrules.
        overruled = {"pair_column": None} if self.is_published and "text_column" in given else {}
        return make_settings(inherited, self.task_settings | overruled, given)


def described(folder: Path, hf_config: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """Return the fields of a `Description` that a folder's configuration and its sentence-transformers files give."""
    names = hf_config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}  # the default is not saved
    labels = [names[number] for number in sorted(names, key=int)]
    task_settings = hf_config.get("maskwright") or _task_from_class(hf_config, labels, folder)
    if not (modules := sentence.read(folder)):
        return {"labels": labels, "task_settings": task_settings}
    seq_len = min(modules.seq_len or max_positions, max_positions)
    return {
        "labels": labels,
        "task_settings": task_settings | {"task": "embed", "seq_len": seq_len},
        "embedding": modules.settings,
        "unsupported_module": modules.unsupported,
    }


def _task_from_class(hf_config: dict[str, Any], labels: list[str], folder: Path) -> dict[str, Any]:
    """Return the task settings of a model that was fine-tuned elsewhere."""
    of_sequences = "classify" if len(labels) > 1 else "regress"
    if hf_config.get("problem_type") == "multi_label_classification":
        of_sequences = "multilabel"
    takes_pairs = sentence.is_cross_encoder(folder, hf_config) or any("entail" in label.lower() for label in labels)
    pair: dict[str, Any] = {"text_column": "text1", "pair_column": "text2"} if takes_pairs else {}
    tasks = {"ForSequence": of_sequences, "ForToken": "tag", "ForQuestion": "answer"}
    for marker, task in tasks.items():
        if any(marker in name for name in hf_config.get("architectures") or []):
            return {"task": task} | {of_sequences: pair, "tag": {"tagging": 2}}.get(task, {})
    return {}
