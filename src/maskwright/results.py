"""What the commands return. With `--json` they print these fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from maskwright.health.verdict import Health
from maskwright.telemetry.events import Finding, Tradeoff


@dataclass(frozen=True)
class Prepared:
    """The counts include the held-out part. `audit` has all that `prepare` prints."""

    out: str
    documents: int
    tokens: int
    unknown_rate: float
    audit: dict[str, Any]
    findings: list[Finding]


@dataclass(frozen=True)
class Trained:
    """`loss` and `baseline` are held-out. After fine-tuning, `baselines` are the `metrics` of the trivial answer.

    All scores are of the exported model, which is that of `exported_step`. `references` has those of TF-IDF.
    `starting_loss` is the held-out loss of the model that pretraining continued from.
    A student's `references` has its `teacher` too, `tradeoff` compares the two, and `int8` is its export in int8.
    """

    state: Literal["finished", "planned"]
    out: str
    model: str | None
    step: int
    health: Health
    verdict: str
    loss: float | None
    baseline: float | None
    findings: list[Finding]
    plan: dict[str, Any]
    metrics: dict[str, float] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    random_weights_metrics: dict[str, float] = field(default_factory=dict)
    starting_loss: float | None = None
    references: dict[str, dict[str, float]] = field(default_factory=dict)
    exported_step: int | None = None
    tradeoff: Tradeoff | None = None
    int8: str | None = None


@dataclass(frozen=True)
class Exported:
    """`onnx` and `int8` are those models' files, and `url` the repository that was pushed to. Only a run has a `step`.

    `tradeoff` compares int8 with fp32.
    """

    out: str
    step: int | None
    onnx: str | None = None
    url: str | None = None
    int8: str | None = None
    tradeoff: Tradeoff | None = None


@dataclass(frozen=True)
class Evaluation:
    """At `targets` masked positions. The baseline guesses from this text's own word frequencies."""

    loss: float
    baseline: float
    accuracy: float
    perplexity: float
    targets: int
    findings: list[Finding]


@dataclass(frozen=True)
class Scored:
    """A model's `metrics` on labelled data or in retrieval, with their 95% `intervals`.

    `baselines` are those of the trivial answer, or of BM25. `classes` has each one's precision, recall, F1 and support,
    the worst first. `calibration_error` is the mean gap between the answers' probabilities and their accuracy.
    In retrieval, `references` has the scores of the `hybrid` of the model and BM25.
    """

    task: str
    examples: int
    metrics: dict[str, float]
    baselines: dict[str, float]
    intervals: dict[str, list[float]]
    classes: dict[str, dict[str, float]]
    mistakes: list[dict[str, Any]]
    findings: list[Finding]
    confusions: list[dict[str, Any]] = field(default_factory=list)
    calibration_error: float | None = None
    references: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    """One model of a comparison. Each of its `metrics` has a `mean` and a `std` over the `runs`, one for each seed."""

    model: str
    metrics: dict[str, dict[str, float]]
    lr: float
    tokens_per_second: float
    runs: list[str]


@dataclass(frozen=True)
class Comparison:
    """`models` are in the order given. `verdict` says whether the best one's lead on `metric` is more than noise."""

    models: list[Candidate]
    metric: str
    baselines: dict[str, float]
    best: str
    significant: bool
    verdict: str
    report: str
    references: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Guess:
    token: str
    probability: float


@dataclass(frozen=True)
class Filled:
    """`masks` holds the guesses for each mask, best first."""

    text: str
    masks: list[list[Guess]]


@dataclass(frozen=True, kw_only=True)
class Demo(Trained):
    """The pretraining run with its `fills`, and the tagger that was `finetuned` from it with its `answers`."""

    fills: list[Filled]
    finetuned: Trained
    answers: list[dict[str, Any]]


@dataclass(frozen=True)
class Report:
    path: str


@dataclass(frozen=True)
class RankCheckup:
    rank: int
    host: str
    device: str
    precision: str
    software: str
    gflops: int
    # Seconds ahead of most ranks' clocks.
    clock_offset: float
    sees_folder: bool


@dataclass(frozen=True)
class Checkup:
    machine: dict[str, str]
    findings: list[Finding]
    # Under a launcher, once all its ranks have met.
    ranks: list[RankCheckup] = field(default_factory=list)


@dataclass(frozen=True)
class Predictions:
    """Answers that were written to the file `out` are not in `predictions`: `written` counts them."""

    predictions: list[dict[str, Any]]
    out: str | None = None
    written: int = 0


@dataclass(frozen=True)
class Migration:
    commands: list[list[str]]
    notes: list[str]
