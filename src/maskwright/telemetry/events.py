"""What a run can say. `events.jsonl` holds one of these a line; every view and health check reads them."""

import json
import math
import time
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

FORMAT = 1
Severity = Literal["info", "warning", "error"]
EndState = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class _Timed:
    time: float = field(default_factory=time.time, compare=False)


@dataclass(frozen=True)
class Stage(_Timed):
    name: str


@dataclass(frozen=True)
class Note(_Timed):
    message: str


@dataclass(frozen=True, kw_only=True)
class Start(_Timed):
    """Opens each stretch of training."""

    command: str
    version: str
    device: str
    precision: str
    processes: int
    model: str
    parameters: int
    corpus: dict[str, Any]
    settings: dict[str, Any]
    format: int = FORMAT


@dataclass(frozen=True, kw_only=True)
class Plan(_Timed):
    """The steps that the budget is expected to buy; emitted again when that changes."""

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


@dataclass(frozen=True, kw_only=True)
class Step(_Timed):
    step: int
    loss: float
    losses: dict[str, float] = field(default_factory=dict)
    lr: float = math.nan
    grad_norm: float = math.nan
    tokens: int = 0
    tokens_per_second: float = math.nan
    seconds_left: float = math.nan
    utilisation: float = math.nan


@dataclass(frozen=True, kw_only=True)
class Eval(_Timed):
    """`objectives` repeats loss, baseline and accuracy for each objective (and language, as `mlm/en`).

    A `wrong_context` among them is the loss when each target is shown another row's words.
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


@dataclass(frozen=True, kw_only=True)
class Usage(_Timed):
    """Memory now; waiting and swapping over the `seconds` since the last such event."""

    step: int
    seconds: float
    memory: int
    memory_limit: int
    device_memory: int
    waiting_share: float
    swapped_bytes: int
    rank_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class CheckpointSaved(_Timed):
    step: int


@dataclass(frozen=True)
class Resume(_Timed):
    """Supersedes earlier events of later steps."""

    step: int


@dataclass(frozen=True)
class Finding(_Timed):
    """A later finding with the same code and subject replaces an earlier one."""

    code: str
    severity: Severity
    message: str
    fix: str
    step: int | None = None
    subject: str = ""


@dataclass(frozen=True)
class Samples(_Timed):
    """Held-out predictions, each with `text`, `answer` and `guesses`."""

    step: int
    samples: list[dict[str, Any]]


@dataclass(frozen=True)
class End(_Timed):
    state: EndState
    step: int


Event = Stage | Note | Start | Plan | Step | Eval | Usage | CheckpointSaved | Resume | Finding | Samples | End
_KINDS = {kind.__name__.lower().removesuffix("saved"): kind for kind in get_args(Event)}
_FIELDS = {name: {f.name: f.type for f in fields(kind)} for name, kind in _KINDS.items()}


def encode(event: Event) -> str:
    return json.dumps(without_nan({"event": type(event).__name__.lower().removesuffix("saved"), **vars(event)}))


def decode(line: str | bytes) -> Event | None:
    """None for a torn line, or for a kind of event that a later release added."""
    try:
        record = json.loads(line)
        types = _FIELDS[record["event"]]
        known = {name: _with_nan(value, types[name]) for name, value in record.items() if name in types}
        event: Event = _KINDS[record["event"]](**known)
    except (ValueError, KeyError, TypeError):
        return None
    return event


def without_nan(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return value


def _with_nan(value: Any, kind: Any) -> Any:
    if value is None and kind is float:
        return math.nan
    if isinstance(value, dict) and get_args(kind):
        return {key: _with_nan(item, get_args(kind)[1]) for key, item in value.items()}
    return value
