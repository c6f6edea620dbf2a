"""The events that a run emits, and their JSON encoding.

`events.jsonl` holds one event per line, and every display and health check reads them. Each class's `kind` and its
field names are a stored format: a class may be renamed, but they may not.
"""

import json
import math
import time
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, get_args

FORMAT = 1
Severity = Literal["info", "warning", "error"]
EndState = Literal["finished", "stopped", "failed"]
# The fix of a finding that only informs.
NOTHING_TO_DO = "Nothing to do."


@dataclass(frozen=True, kw_only=True)
class _Event:
    kind: ClassVar[str]
    time: float = field(default_factory=time.time, compare=False)

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind


@dataclass(frozen=True)
class Stage(_Event, kind="stage"):
    """A new stage of the work has begun, such as tokenizing or exporting."""

    name: str


@dataclass(frozen=True)
class Note(_Event, kind="note"):
    """A message for the user that is no finding."""

    message: str


@dataclass(frozen=True, kw_only=True)
class Start(_Event, kind="start"):
    """Training has started or restarted, with these settings, data and hardware."""

    command: str
    version: str
    device: str
    precision: str
    processes: int
    model: str
    parameters: int
    corpus: dict[str, Any]
    settings: dict[str, Any]
    # The published model that the run descends from.
    base_model: str | None = None
    format: int = FORMAT


@dataclass(frozen=True, kw_only=True)
class Plan(_Event, kind="plan"):
    """The expected length and speed of the run; emitted again when they change."""

    step: int
    total_steps: int
    warmup_ends: int
    lr: float
    batch_size: int
    seq_len: int
    micro_batch: int
    passes: float
    tokens_per_second: float
    seconds_left: float
    # Which fast paths were taken or passed over, and why.
    execution: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Step(_Event, kind="step"):
    """The training loss, learning rate and throughput of one optimizer step."""

    step: int
    loss: float
    losses: dict[str, float] = field(default_factory=dict)
    # Trained on, but not part of `loss`.
    auxiliary_losses: dict[str, float] = field(default_factory=dict)
    lr: float = math.nan
    grad_norm: float = math.nan
    tokens: int = 0
    tokens_per_second: float = math.nan
    seconds_left: float = math.nan
    utilisation: float = math.nan


@dataclass(frozen=True, kw_only=True)
class Eval(_Event, kind="eval"):
    """The results of one evaluation on the validation set.

    `objectives` repeats loss, baseline and accuracy for each objective (and language, as `mlm/en`).
    A `wrong_context` among them is the loss when each target is shown another sequence's tokens.
    """

    step: int
    loss: float
    baseline: float
    accuracy: float
    objectives: dict[str, dict[str, float]] = field(default_factory=dict)
    # Fine-tuning: the task's scores, the same for the trivial answer, and how many different answers were given.
    metrics: dict[str, float] = field(default_factory=dict)
    trivial_metrics: dict[str, float] = field(default_factory=dict)
    distinct_predictions: int | None = None
    # Of an embedding model: one less the mean cosine between the validation texts' vectors.
    vector_spread: float | None = None
    # Fine-tuning: the inverse temperature at which `loss` was measured, and what the report shows of the mistakes.
    logit_scale: float = 1.0
    analysis: dict[str, Any] = field(default_factory=dict)
    # With `keep_best`: the step that would now be exported.
    best_step: int | None = None


@dataclass(frozen=True)
class Reference(_Event, kind="reference"):
    """The validation `metrics` of a cheap alternative, which was fitted on so many of the training `examples`."""

    name: str
    metrics: dict[str, float]
    examples: int


@dataclass(frozen=True, kw_only=True)
class Tradeoff(_Event, kind="tradeoff"):
    """What smaller models gain and lose beside the first of the `models`, on so many held-out `examples`.

    Each has its `score` by the `metric`, unless there were no labels; its `agreement` with the first; the
    `milliseconds` for one text and the `texts_per_second` on so many `threads` of the CPU; and its `megabytes`.
    """

    metric: str | None
    examples: int
    threads: int
    models: dict[str, dict[str, float]]
    # Whether the head has been fitted on the examples after all, which flatters every score alike.
    are_fitted: bool = False
    # Why the int8 model is not shipped, if it was made and is not.
    int8_refusal: str | None = None


@dataclass(frozen=True, kw_only=True)
class Usage(_Event, kind="usage"):
    """Resource use: memory now, and waiting and swapping over the `seconds` since the last such event."""

    step: int
    seconds: float
    memory: int
    memory_limit: int
    device_memory: int
    waiting_share: float
    swapped_bytes: int
    # Of the cores that a run on the CPU has threads for, the share that went to other programs.
    lost_core_share: float = 0.0
    rank_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class CheckpointSaved(_Event, kind="checkpoint"):
    """A checkpoint of this step has been written."""

    step: int


@dataclass(frozen=True)
class Resume(_Event, kind="resume"):
    """Training has gone back to this step, which supersedes earlier events of later steps."""

    step: int


@dataclass(frozen=True)
class Finding(_Event, kind="finding"):
    """A diagnosis and its fix. A later finding with the same code and subject replaces an earlier one."""

    code: str
    severity: Severity
    message: str
    fix: str
    step: int | None = None
    subject: str = ""

    @property
    def needs_action(self) -> bool:
        """Whether the fix asks anything of the user."""
        return self.fix != NOTHING_TO_DO


@dataclass(frozen=True)
class Samples(_Event, kind="samples"):
    """Sample predictions on the validation set, each with `text`, `answer` and `guesses`."""

    step: int
    samples: list[dict[str, Any]]


@dataclass(frozen=True)
class End(_Event, kind="end"):
    """The run has finished, been stopped or failed."""

    state: EndState
    step: int


Event = (
    Stage | Note | Start | Plan | Step | Eval | Reference | Tradeoff | Usage | CheckpointSaved | Resume | Finding
    | Samples | End
)  # fmt: skip
_CLASSES = {event_class.kind: event_class for event_class in get_args(Event)}
_FIELD_TYPES = {kind: {f.name: f.type for f in fields(event_class)} for kind, event_class in _CLASSES.items()}


def encode(event: Event) -> str:
    """Return the event as one line of JSON.

    `jsonl.read_history` searches long logs by the start of each line, so the kind comes first, with this spacing.
    """
    return json.dumps(without_nan({"event": event.kind, **vars(event)}))


def decode(line: str | bytes) -> Event | None:
    """Return the event on this line, or None if the line is torn or its kind is from a later release."""
    try:
        record = json.loads(line)
        types = _FIELD_TYPES[record["event"]]
        known_fields = {name: _with_nan(value, types[name]) for name, value in record.items() if name in types}
        event: Event = _CLASSES[record["event"]](**known_fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return event


def without_nan(value: Any) -> Any:
    """Return the value with None for every NaN and infinity, which JSON cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return value


def _with_nan(value: Any, annotation: Any) -> Any:
    """Return the value with NaN for every None where the annotation expects a float."""
    if value is None and annotation is float:
        return math.nan
    if isinstance(value, dict) and get_args(annotation):
        return {key: _with_nan(item, get_args(annotation)[1]) for key, item in value.items()}
    return value
