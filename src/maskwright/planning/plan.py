"""The plan of a run: everything that is decided before the model is built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from maskwright.config.schema import ResolvedSettings
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.storage.checkpoint_format import Provenance
from maskwright.telemetry.events import Reference
from maskwright.training.objective import Objective


@dataclass(frozen=True)
class RunPlan:
    settings: ResolvedSettings
    objective: Objective
    vocabulary: Vocabulary
    # What the training data is like, with a `fingerprint` of its content.
    audit: dict[str, Any]
    # Gives a new model its first weights. None for a resumed run, which has a checkpoint's.
    init_weights: Callable[[Model], None] | None
    # Of a new run's starting model.
    provenance: Provenance = field(default_factory=Provenance)
    # Fine-tuning: scores the cheap alternative, if the task has one.
    reference: Callable[[], Reference | None] | None = None
    # Fine-tuning: the tokens of a new text that the finished model reads, if not the run's `seq_len`.
    longest_input: int | None = None
    # Fine-tuning: which examples of the training file are for validation.
    held_out: list[int] = field(default_factory=list)
    # What making the first weights has already taken of a time budget.
    seconds_spent: float = 0.0
