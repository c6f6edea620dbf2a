"""What a fine-tuning task provides: how its files are read, its head, its loss and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.readers.detect import Use
from maskwright.data.readers.input_file import InputFile
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.tasks import calibration
from maskwright.tasks.dataset import Dataset


@dataclass(frozen=True)
class Scores:
    """The model's metrics, main one first, and the same for the trivial answer."""

    metrics: dict[str, float]
    trivial: dict[str, float]
    distinct_predictions: int | None


class Task(ABC):
    """One kind of labelled data. The defaults suit a task that chooses among classes."""

    # One of `Model`'s heads.
    head: ClassVar[str]
    # Bounds on a default `seq_len`, which otherwise fits the longest example.
    seq_len_range: ClassVar[tuple[int, int | None]] = (8, None)
    # Whether a linear layer on the frozen encoder's features can be fitted with `loss`.
    has_linear_head: ClassVar[bool] = False
    # Whether its answers have probabilities, from logits [rows, targets, labels].
    gives_probabilities: ClassVar[bool] = True
    # What its labelled files, and the files that it predicts for, are inspected as.
    labelled_use: ClassVar[Use] = "table"
    unlabelled_use: ClassVar[Use] = "table inputs"
    # Which of the settings that only some tasks have are this one's.
    own_settings: ClassVar[tuple[str, ...]] = ()
    # Column names that, for this task alone, show a table's first row to be its header.
    header_names: ClassVar[tuple[str, ...]] = ()
    # Whether `score` reads the training items, and not only their rows.
    scores_items: ClassVar[bool] = False
    # The Transformers pipeline that runs the exported model, and further keys for its `config.json`.
    pipeline: ClassVar[str | None] = None
    hf_config: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels = labels
        self._label_ids = {label: index for index, label in enumerate(labels)}
        self.vocabulary = vocabulary
        self.settings = settings

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Say whether a training file is evidently for this task. Asked only when the user has named none."""
        return False

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        """Return the settings that the training file decides, such as its columns."""
        return {}

    @classmethod
    @abstractmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterable[Any]:
        """Read a file of labelled items."""

    @classmethod
    def tidied(cls, items: list[Any], known: Collection[str], file: InputFile, settings: Settings) -> list[Any]:
        """Return the items of a file, mended where only all of them together show what was meant.

        The `known` labels, which a model already has, stay as they are: so a stored run reads what it always has.
        """
        return items

    @classmethod
    @abstractmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterable[Any]:
        """Read items to predict for. Unless the user has named the columns, `settings` has the training file's."""

    @classmethod
    @abstractmethod
    def labels_in(cls, items: list[Any], settings: Settings) -> list[str]:
        """Return the names of the head's outputs, given the training items."""

    @classmethod
    @abstractmethod
    def keys(cls, item: Any) -> list[str]:
        """Return the texts by which items are duplicates: those that share one stay on one side of a split."""

    @classmethod
    def texts(cls, item: Any) -> list[str]:
        """Return the texts of an item that the model reads, and could know again: both sides of a pair."""
        return cls.keys(item)

    @classmethod
    def settings_from(cls, items: list[Any]) -> dict[str, Any]:
        """Return the settings that the labels of the training items decide."""
        return {}

    def label_counts(self, items: list[Any]) -> Mapping[str, int]:
        """Return how many examples each class has, if the task has classes."""
        return {}

    @classmethod
    @abstractmethod
    def stratum(cls, item: Any) -> Any:
        """Return what a held-out share should be balanced by, as a value that can be sorted."""

    def names_as_examples(self) -> list[Any]:
        """Return an item for each label whose name is an example of it, as `card_arrival` is."""
        return []

    def describe(self, items: list[Any]) -> str | None:
        """Return a note about the training items that the user should see, if there is one."""
        return None

    @abstractmethod
    def encode(self, items: list[Any]) -> Dataset: ...

    def label_id(self, label: str | None, place: str) -> int:
        if label is None:
            return IGNORE
        if label not in self._label_ids:
            known = ", ".join(self.labels[:20])
            message = f"{place} has the label {label!r}, which the training file never has ({known})."
            raise InputError("unknown-label", message, "Correct it, or add training examples of it.")
        return self._label_ids[label]

    def logits(self, model: Model, rows: Tensors) -> Tensor:
        """Return scores [rows, targets, labels]."""
        return model.label_logits(model(rows))

    def loss(self, logits: Tensor, rows: Tensors) -> Tensor:
        """Return the loss summed over the targets: the entries of `rows["labels"]` that are not `IGNORE`."""
        labels = rows["labels"][:, : logits.shape[1]]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """Return the factor that makes the logits [targets, labels] of held-out targets give true probabilities."""
        return calibration.inverse_temperature(logits, labels)

    def confidences(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the same, the probability that each answer is given, and whether it is right."""
        return softmax(logits).max(-1), logits.argmax(-1) == labels

    def tfidf_logits(self, items: list[Any], valid: Dataset) -> list[np.ndarray] | None:
        """Return the logits for the validation rows of a TF-IDF model that is fitted on these items, if one can be."""
        return None

    def confusions(self, data: Dataset, logits: list[np.ndarray]) -> Iterable[tuple[str, str]]:
        """Return the expected and the predicted class of each answer, if each is one class."""
        return []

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
        """Return what `predict` prints for each item, apart from its line."""

    @abstractmethod
    def mistakes(self, data: Dataset, logits: list[np.ndarray]) -> Iterable[tuple[float, dict[str, Any]]]:
        """Return for each item how wrong the model is, 0 if not at all, and its `text`, `expected` and `predicted`."""

    def per_class(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, dict[str, float]]:
        """Return the scores of each class, if the task has classes."""
        return {}

    def baseline_without_training(self, data: Dataset, logits: list[np.ndarray]) -> dict[str, float]:
        """Return the scores of the trivial answer where only a test set is at hand to choose it by."""
        return self.score(data, data, logits).trivial


def own_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Return a copy that may be told to truncate. It reads text as the exported tokenizer does."""
    return Tokenizer.from_str(vocabulary.tokenizer.to_str())


def no_examples(file: InputFile) -> InputError:
    return InputError("empty-input", f"{file.path} holds no examples.", "Name a file that does.")


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))
