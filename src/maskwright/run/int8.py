"""The check that `export --int8` passes, on the held-out examples of the model's run or on a file of others."""

from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.data.readers.detect import FILE_OPTIONS
from maskwright.errors import InputError, MaskwrightError
from maskwright.health.scores import FEWEST_EXAMPLES
from maskwright.health.verdict import Outcome
from maskwright.hf.load import Pretrained
from maskwright.inference import input_files, tradeoff
from maskwright.inference.tradeoff import HeldOut
from maskwright.runtime.context import RankContext
from maskwright.storage.buckets import inputs
from maskwright.telemetry.events import Tradeoff
from maskwright.telemetry.log import Log

_NAME_A_FILE = "Give examples to check it on, with or without labels, as --valid FILE."


@dataclass
class Int8Check:
    source: Pretrained
    held_out: HeldOut
    outcome: Outcome
    context: RankContext
    measured: Tradeoff | None = None

    def __call__(self, draft: Path) -> Outcome:
        entrants = {"fp32": tradeoff.in_torch(self.source), "int8": tradeoff.in_int8(draft)}
        self.measured = tradeoff.measure(entrants, self.held_out, self.context)
        if refusal := self.measured.int8_refusal:
            raise MaskwrightError("int8-refused", refusal, "Nothing was written. Export without --int8.")
        # A student's own table has its teacher too.
        own = self.outcome.tradeoff
        if own and "int8" in own.models and not own.int8_refusal:
            return self.outcome
        return replace(self.outcome, tradeoff=self.measured, references={})


def held_out(source: Pretrained, valid: str | None, log: Log) -> HeldOut:
    if not source.task:
        message = f"{source.name} has not been fine-tuned, so int8 has no answers to be checked by."
        raise InputError("bad-model", message, "Fine-tune it first, or drop --int8.")
    if valid:
        read = input_files.read(source, Path(inputs.fetch(valid, log)).expanduser(), "valid", {}, {}, None, log)
        found = HeldOut(read.items, read.has_labels)
    else:
        found = _of_its_run(source, log)
    if len(found.items) < FEWEST_EXAMPLES:
        message = f"int8 cannot be checked on fewer than {FEWEST_EXAMPLES} examples, and there are {len(found.items)}."
        raise InputError("too-small", message, _NAME_A_FILE)
    return found


def _of_its_run(source: Pretrained, log: Log) -> HeldOut:
    run = source.origin
    if isinstance(run, Path) or not run.settings.task:
        message = f"int8 is checked on held-out examples, and {source.name} is no fine-tuning run that has any."
        raise InputError("missing-input", message, _NAME_A_FILE)
    name = run.settings.text[0] if run.held_out else str(run.settings.valid)
    if not (path := Path(inputs.fetch(name, log)).expanduser()).exists():
        message = f"int8 is checked on the run's held-out examples, and {name}, which has them, is not here."
        raise InputError("missing-input", message, _NAME_A_FILE)
    options = run.settings.model_dump(include={*FILE_OPTIONS}, exclude_none=True)
    columns = input_files.columns_in(run.settings) if run.settings.embeds else {}  # any other model knows its own
    read = input_files.read(source, path, "train" if run.held_out else "valid", options, columns, None, log)
    places = [place for place in run.held_out if place < len(read.items)]
    items = [read.items[place] for place in places] if run.held_out else read.items
    return HeldOut(items, read.has_labels, are_fitted=bool(source.before_refit))
