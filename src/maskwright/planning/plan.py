"""A training command as plain data, and what pretraining and fine-tuning each contribute to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from maskwright.config.request import Request
from maskwright.config.schema import Settings

if TYPE_CHECKING:
    from maskwright.data.tokenizer.vocabulary import Vocabulary
    from maskwright.model.model import Model
    from maskwright.training.task import Task


@dataclass(frozen=True)
class RunRequest:
    command: Literal["pretrain", "finetune"]
    request: Request
    out: Path
    dry_run: bool = False
    # Whether a GPU that torch cannot use is an error, rather than a note.
    needs_gpu: bool = True


@dataclass(frozen=True)
class RunPlan:
    settings: Settings
    task: "Task"
    vocabulary: "Vocabulary"
    heads: list[str]
    # The data's audit, with its `fingerprint`.
    data: dict[str, Any]
    initialise: "Callable[[Model], None]"
    labels: list[str] = field(default_factory=list)
