"""A training command as plain data."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from maskwright.config.request import Request, make_settings
from maskwright.config.schema import Settings
from maskwright.storage.buckets.outputs import Destination


@dataclass(frozen=True)
class RunRequest:
    command: Literal["pretrain", "finetune", "distill"]
    # Only what the user stated.
    given: Request
    out: Path
    dry_run: bool = False
    # Whether a GPU that torch cannot use is an error, rather than a note.
    needs_gpu: bool = True
    # The place in a bucket that `out` is uploaded to.
    address: str | None = None
    # GPUs that are not here, to make a forecast for.
    plan_for: str | None = None

    @property
    def destination(self) -> Destination:
        return Destination(self.out, self.address)

    @cached_property
    def settings(self) -> Settings:
        """What was given, over the schema's defaults: enough to find the inputs, open a device and join a job."""
        return make_settings(self.given)
