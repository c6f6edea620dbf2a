"""What a fine-tuning task provides: how its files are read, its head, its loss and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors

# One row: `ids`, `labels`, and any other arrays, whose first axis is padded to the batch's longest.
Example = dict[str, np.ndarray]


@dataclass
class Dataset:
    """A file's examples: `items` as they were read, and the `rows` that encode them. A long item may have several."""

    items: list[Any]
    rows: list[Example] = field(default_factory=list)
    truncated: int = 0

    @property
    def targets(self) -> np.ndarray:
        return np.concatenate([row["labels"] for row in self.rows])


@dataclass(frozen=True)
class Scores:
    """The model's metrics, main one first, and the same for the trivial answer."""

    metrics: dict[str, float]
    trivial: dict[str, float]
    distinct_predictions: int


class SupervisedTask(ABC):
    """One kind of labelled data. The defaults suit a task that chooses among classes."""

    # One of `Model`'s heads.
    head: ClassVar[str]
    default_seq_len: ClassVar[int] = 128
    # The Transformers pipeline that runs the exported model, and further keys for its `config.json`.
    pipeline: ClassVar[str | None] = None
    hf_config: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels = labels
        self.vocabulary = vocabulary
        self.settings = settings

    @classmethod
    def recognises(cls, path: Path, settings: Settings) -> bool:
        """Say whether a training file is evidently for this task. Asked only when the user has named none."""
        return False

    @classmethod
    def infer_settings(cls, path: Path, settings: Settings) -> dict[str, Any]:
        """Return the settings that the training file decides, such as its columns."""
        return {}

    @classmethod
    @abstractmethod
    def read(cls, path: Path, settings: Settings) -> list[Any]:
        """Read a file of labelled items."""

    @classmethod
    @abstractmethod
    def read_unlabelled(cls, path: Path, settings: Settings, columns_named: bool) -> list[Any]:
        """Read items to predict for. Unless the user has named the columns, `settings` has the training file's."""

    @classmethod
    @abstractmethod
    def labels_in(cls, items: list[Any], settings: Settings) -> list[str]:
        """Return the names of the head's outputs, given the training items."""

    def describe(self, items: list[Any]) -> str | None:
        """Return a note about the training items that the user should see, if there is one."""
        return None

    @abstractmethod
    def encode(self, items: list[Any]) -> Dataset: ...

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        """Return scores [rows, targets, labels]."""
        return model.label_logits(model(rows))

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        """Return the loss summed over the targets: the entries of `rows["labels"]` that are not `IGNORE`."""
        labels = rows["labels"][:, : logits.shape[1]]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    def chance_loss(self, train: Dataset) -> float:
        """Return the loss of a model that knows only how frequent each label is."""
        targets = train.targets
        _, counts = np.unique(targets[targets != IGNORE], return_counts=True)
        shares = counts / counts.sum()
        return float(-(shares * np.log(shares)).sum())

    @abstractmethod
    def score(self, train: Dataset, valid: Dataset, logits: list[np.ndarray]) -> Scores:
        """Score the logits of the validation rows."""

    @abstractmethod
    def answers(self, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
        """Return what `predict` prints for each item."""


def own_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Return a copy that may be told to truncate. It reads text as the exported tokenizer does."""
    return Tokenizer.from_str(vocabulary.tokenizer.to_str())


def label_index(label: str | None, labels: list[str], place: str) -> int:
    if label is None:
        return IGNORE
    if label not in labels:
        message = f"{place} has the label {label!r}, which the training file never has ({', '.join(labels[:20])})."
        raise InputError("unknown-label", message, "Correct it, or add training examples of it.")
    return labels.index(label)


def require_examples(items: list[Any], path: Path) -> list[Any]:
    if not items:
        raise InputError("empty-input", f"{path} holds no examples.", "Name a file that does.")
    return items


def may_be_plain_text(path: Path) -> bool:
    return path.suffix.lower() in (".txt", "")


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))
