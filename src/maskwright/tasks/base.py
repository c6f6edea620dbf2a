"""What a task provides. Its *items* are encoded as *rows*, whose outputs are decoded as one *prediction* an item."""

import copy
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from maskwright.config.schema import Settings
from maskwright.data.readers.input_file import InputFile, Use
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.tasks import metrics
from maskwright.tasks.dataset import Dataset, chunks
from maskwright.telemetry.events import Finding

# The tokenizer would work through all of a huge text before it truncates it.
MOST_CHARACTERS_PER_TOKEN = 200
# Of a text in the event log.
LONGEST_SHOWN = 300
Metrics = dict[str, float]
# Classes, each with where in an item it is.
Marks = set[tuple[str, Hashable]]
# How wrong a prediction is, 0 if not at all; and its `text`, `expected` and `predicted`.
Mistake = tuple[float, dict[str, Any]]


class Options(NamedTuple):
    """What a user may ask of the predictions."""

    top: int | None = None
    prompt: str | None = None
    phrases: bool = False


class Guess(NamedTuple):
    label: str
    score: float


class Task(ABC):
    """One kind of labelled data. The defaults suit a task that chooses among classes."""

    # The name of the model's head.
    head: ClassVar[str]
    # Bounds on a default `seq_len`, which otherwise fits the longest example.
    seq_len_range: ClassVar[tuple[int, int | None]] = (8, None)
    # What a default batch of long rows should have, if not 32 rows whatever their length.
    tokens_per_batch: ClassVar[int | None] = None
    # Lower bounds on the defaults that follow a fitted head's loss. The rate rises only as far as a high loss takes it.
    least_lr: ClassVar[float] = 0.0
    least_epochs: ClassVar[int] = 1
    # Whether its head can be fitted on the frozen encoder's features.
    has_linear_head: ClassVar[bool] = False
    # Whether its outputs [targets, labels] are the logits of probabilities.
    gives_probabilities: ClassVar[bool] = True
    # What its labelled files, and the files that it predicts for, are inspected as.
    labelled_use: ClassVar[Use] = "table"
    unlabelled_use: ClassVar[Use] = "table inputs"
    # Settings that it takes although the schema does not name it there, and the `Options` that it acts on.
    own_settings: ClassVar[tuple[str, ...]] = ()
    own_options: ClassVar[tuple[str, ...]] = ()
    # What a new run has, where the schema's default is what stored runs did.
    new_run_settings: ClassVar[Mapping[str, Any]] = {}
    # Column names that, for this task alone, show a table's first row to be its header.
    header_names: ClassVar[tuple[str, ...]] = ()
    # Whether training needs its items, and not only their rows.
    keeps_training_items: ClassVar[bool] = False
    # How much of the training text the TF-IDF reference is fitted on.
    tfidf_characters: ClassVar[int] = 3_000_000
    # How many of its worst classes each validation logs, for the report.
    classes_shown: ClassVar[int] = 10
    # The Transformers pipeline that runs the exported model, and further keys for its `config.json`.
    pipeline: ClassVar[str | None] = None
    hf_config: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, labels: list[str], vocabulary: Vocabulary, settings: Settings) -> None:
        self.labels = labels
        self.label_ids = {label: index for index, label in enumerate(labels)}
        self.vocabulary = vocabulary
        self.settings = settings
        self.options = Options()

    # Items.

    @classmethod
    def recognises(cls, file: InputFile, settings: Settings) -> bool:
        """Say whether a training file is evidently for this task. Asked only when the user has named none."""
        return False

    @classmethod
    def infer_settings(cls, file: InputFile, settings: Settings) -> dict[str, Any]:
        """Return the settings that the training file decides, such as its columns."""
        return {}

    @classmethod
    def has_labels(cls, file: InputFile, settings: Settings) -> bool:
        """Say whether a file that was inspected as `unlabelled_use` is to be read with labels."""
        return True

    @classmethod
    @abstractmethod
    def read(cls, file: InputFile, settings: Settings) -> Iterable[Any]:
        """Read a file of labelled items."""

    @classmethod
    @abstractmethod
    def read_unlabelled(cls, file: InputFile, settings: Settings, columns_named: bool) -> Iterable[Any]:
        """Read items to predict for. Unless the user has named the columns, `settings` has the training file's."""

    @abstractmethod
    def item(self, value: Any) -> Any:
        """Return the item to predict for, given what a program passes: a string, or a pair of them."""

    @classmethod
    def tidied(cls, items: list[Any], known: Collection[str], file: InputFile, settings: Settings) -> list[Any]:
        """Return the items of a file, mended where only all of them together show what was meant.

        The `known` labels, which a model already has, stay as they are: so a stored run reads what it always has.
        """
        return items

    @classmethod
    @abstractmethod
    def labels_in(cls, items: list[Any], settings: Settings) -> list[str]:
        """Return the names of the head's outputs, given the training items."""

    @classmethod
    def settings_from(cls, items: list[Any]) -> dict[str, Any]:
        """Return the settings that the labels of the training items decide."""
        return {}

    def settings_for_student(self, items: list[Any], predictions: list[Any]) -> dict[str, Any]:
        """Return the same for a model that learns from this one, given also some of this one's predictions."""
        return self.settings_from(items)

    @classmethod
    @abstractmethod
    def texts(cls, item: Any) -> list[str]:
        """Return the texts of an item that the model reads, and could know again: both sides of a pair."""

    @classmethod
    def keys(cls, item: Any) -> list[str]:
        """Return the texts by which items are exact copies."""
        return [" | ".join(cls.texts(item))]

    @classmethod
    @abstractmethod
    def stratum(cls, item: Any) -> Any:
        """Return what a held-out share should be balanced by, as a value that can be sorted."""

    @classmethod
    def cases(cls, item: Any) -> int:
        """Return how many answers an item is scored on. The more, the fewer items need to be held out."""
        return 1

    def expected(self, item: Any) -> Marks:
        """Return an item's classes, if the task has classes."""
        return set()

    def describe(self, counts: Mapping[str, int], items: int) -> str | None:
        """Return any note for the user on so many training items, which have these classes."""
        return None

    def names_as_examples(self) -> list[Any]:
        """Return an item for each label whose name is an example of it, as `card_arrival` is."""
        return []

    # Encoding and decoding.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It reads text as the exported one does, and truncates it. Nothing changes it, so threads can share it."""
        tokenizer = Tokenizer.from_str(self.vocabulary.tokenizer.to_str())
        tokenizer.enable_truncation(self.settings.seq_len)
        return tokenizer

    def asked(self, options: Options) -> Self:
        """Return the task with these options, refusing those that are not its own."""
        if options == self.options:
            return self
        for name, value, default in zip(Options._fields, options, Options(), strict=True):
            if value != default and name not in self.own_options:
                raise InputError("bad-setting", f"--{name} cannot apply: the task is {self.settings.task}.", "Drop it.")
        if options.top is not None and not (isinstance(options.top, int | np.integer) and options.top > 0):
            raise InputError("bad-setting", f"--top cannot be {options.top!r}.", "Give a whole number from 1.")
        task = copy.copy(self)
        task.tokenizer = self.tokenizer
        task.options = options
        return task

    def chunks(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield as many items at a time as can be encoded in bounded memory."""
        return chunks(items, lambda item: sum(map(len, self.texts(item))))

    @abstractmethod
    def encode(self, items: list[Any]) -> Dataset: ...

    def encode_all(self, items: list[Any], beat: Callable[[], None]) -> Dataset:
        """Return what `encode` would, in bounded working memory."""
        data = Dataset(items)
        for chunk in self.chunks(items):
            data.extend(self.encode(chunk))
            beat()
        return data

    def findings(self, data: Dataset, name: str) -> Iterable[Finding]:
        """Return what encoding has shown to be amiss with the labels of the items that have this name."""
        return []

    def label_id(self, label: str | None, place: str) -> int:
        if label is None:
            return IGNORE
        if label not in self.label_ids:
            known = ", ".join(self.labels[:20])
            message = f"{place} has the label {label!r}, which the training file never has ({known})."
            raise InputError("unknown-label", message, "Correct it, or add training examples of it.")
        return self.label_ids[label]

    @abstractmethod
    def decode(self, data: Dataset, outputs: Sequence[np.ndarray]) -> list[Any]:
        """Return each item's prediction, given each row's outputs. It should be small, as a test set's are all held."""

    @abstractmethod
    def answer(self, item: Any, prediction: Any) -> dict[str, Any]:
        """Return a prediction as the user gets it."""

    def as_labelled(self, items: list[Any], predictions: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return items whose labels are these predictions, and the predictions for those. A teacher's task can."""
        raise NotImplementedError

    def guesses(self, probabilities: np.ndarray) -> list[Guess]:
        """Return the likeliest label of each target, given [targets, labels]."""
        best = zip(probabilities.argmax(-1).tolist(), probabilities.max(-1).tolist(), strict=True)
        return [Guess(self.labels[index], score) for index, score in best]

    def top(self, probabilities: np.ndarray) -> dict[str, Any]:
        """Return one target's likeliest labels as part of an answer, if they are asked for."""
        if not self.options.top:
            return {}
        best = np.argsort(-probabilities, kind="stable")[: self.options.top].tolist()
        return {"top": [{"label": self.labels[index], "score": float(probabilities[index])} for index in best]}

    def logit_scale(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """Return the factor that makes the logits [targets, labels] of held-out targets give true probabilities."""
        return metrics.inverse_temperature(logits, labels)

    # Scores and references.

    @abstractmethod
    def compare(self, data: Dataset, predictions: list[Any]) -> Sequence[Any]:
        """Return arrays with an entry for each item, from which `measure` can score any sample of the items."""

    @abstractmethod
    def measure(self, *compared: Any, **_: Any) -> Metrics:
        """Return the metrics, the main one first."""

    def score(self, train: Dataset, valid: Dataset, predictions: list[Any]) -> Metrics:
        """Score predictions for the validation items. Where only a test set is at hand, it is `train` too."""
        return self.measure(*self.compare(valid, predictions))

    def agreement(self, predictions: list[Any], reference: list[Any]) -> float:
        """Return how far a model answers as another does, at most 1: the F1 of its classes on the other's."""
        pairs = list(zip(map(self.given, predictions), map(self.given, reference), strict=True))
        total = sum(len(ours) + len(theirs) for ours, theirs in pairs)
        return 2 * sum(len(ours & theirs) for ours, theirs in pairs) / total if total else 1.0

    @abstractmethod
    def trivial(self, train: Dataset, valid: Dataset) -> Metrics:
        """Return the scores of the best answer that ignores the text."""

    def tfidf(self, items: list[Any], valid: Dataset) -> list[Any] | None:
        """Return the predictions of a TF-IDF model that is fitted on these items, if one can be."""
        return None

    @abstractmethod
    def mistakes(self, data: Dataset, predictions: list[Any]) -> Iterable[Mistake]:
        """Judge each item's prediction."""

    def distinct(self, valid: Dataset, predictions: list[Any]) -> int | None:
        """Count the different answers, which shows a model that always gives one."""
        return len({frozenset(self.given(prediction)) for prediction in predictions})

    def given(self, prediction: Any) -> Marks:
        """Return a prediction's classes, as `expected` does an item's."""
        return set()

    def confusions(self, expected: Marks, given: Marks) -> Iterable[tuple[str, str]]:
        """Pair the expected and the given class at each of an item's places. `O` stands for none."""
        truth, found = ({place: label for label, place in marks} for marks in (expected, given))
        return ((truth.get(place, "O"), found.get(place, "O")) for place in sorted(truth | found, key=str))

    def confidences(self, data: Dataset, predictions: list[Any]) -> Iterable[tuple[float, bool]]:
        """Return the probability of each label that is given, and whether it is right."""
        return []


def as_texts(value: Any, counts: Collection[int]) -> list[str]:
    """Return a string or a pair of them as a list, refusing it unless it has one of these lengths."""
    texts = [value] if isinstance(value, str) else value
    is_text = isinstance(texts, list | tuple | np.ndarray) and all(isinstance(text, str) for text in texts)
    if not is_text or len(texts) not in counts:
        wanted = " or ".join({1: "a string", 2: "a pair of strings"}[count] for count in counts)
        message = f"The model takes {wanted} for each answer, and not {reprlib.repr(value)}."
        raise InputError("text-column", message, "Pass a list of those.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        message = f"{reprlib.repr(value)} holds half a character (a lone surrogate), as when an emoji is cut in two."
        raise InputError("encoding", message, "Remove or complete it.") from None
    return list(texts)


def normalised(text: str) -> str:
    """Return a text as it is compared with others, to find its copies."""
    return " ".join(text.casefold().split())


def no_examples(file: InputFile) -> InputError:
    return InputError("empty-input", f"{file.path} holds no examples.", "Name a file that does.")


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))
