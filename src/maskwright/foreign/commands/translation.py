"""An old command's launcher and settings, and the new command as a tool's rule builds it from them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from maskwright.errors import InputError
from maskwright.foreign.commands import substitutions
from maskwright.foreign.commands.tools import is_true

# From one of these on, the words are dropped: Maskwright starts one process for each GPU itself.
_REPLACED = re.compile(r"(.*/)?(python[\d.]*|bash|sh|torchrun|accelerate|deepspeed|horovodrun|uv|poetry)")
_STARTS_TASKS = re.compile(r"\b(srun|mpirun|mpiexec|horovodrun)\b")


class Launcher(NamedTuple):
    """What stood before the program: variables, SLURM, MPI, and torch's launchers."""

    # The words that stay in front of the new command.
    prefix: list[str]
    # None where the command does not say.
    processes: int | None
    visible_gpus: int | None
    notes: list[str]


def read_launcher(words: Sequence[str], batch_options: Sequence[str]) -> Launcher:
    """Return the launcher in these words. `srun` takes the counts that it is not given from the `#SBATCH` options."""
    line = substitutions.hidden(" ".join([*words, *batch_options] if "srun" in words else words))
    notes = []

    def count(flags: str) -> int:
        found = re.search(rf"(?:^| )({flags})(?:[= ]?(\d+)|[= ]([$`]\S+))", line)
        if found and found[3]:
            value = substitutions.shown(found[3])
            notes.append(f"{found[1]} is {value}, which counts as 1 here. Write it out to get the right batch size.")
        return int(found[2] or 0) if found else 0

    tasks = 0
    if _STARTS_TASKS.search(line):
        tasks = count("--ntasks|-np|-n") or max(1, count("--nodes|-N")) * max(1, count("--ntasks-per-node"))
    nodes = max(1, count("--nnodes|--num_nodes"))
    per_node = count("--nproc[_-]per[_-]node|--num_gpus|--num_cores")
    processes = count("--num_processes") or max(tasks, nodes) * max(1, per_node)
    if nodes > 1:
        notes.append(f"The old job had {nodes} nodes: start this as the manual's page on clusters shows.")
    elif processes > max(1, tasks):
        notes.append("The torch launcher is not needed on one machine: every GPU is used.")
    kept = list(takewhile(lambda word: not _REPLACED.fullmatch(word), words))
    if kept == list(words[:1]) and kept == substitutions.found_in(" ".join(words)):  # such as $PYTHON
        kept = []
    gpus = re.search(r"CUDA_VISIBLE_DEVICES=(\d[\d,]*)", line)
    return Launcher(
        prefix=["env", *kept] if kept and "=" in kept[0] else kept,
        processes=processes if processes > 1 or per_node else None,
        visible_gpus=len(gpus[1].strip(",").split(",")) if gpus else None,
        notes=notes,
    )


@dataclass
class Translation:
    """`old` includes the old tool's `defaults`; `options` are keyed `--flag` or `setting.name`."""

    old: dict[str, str]
    defaults: dict[str, str]
    program: str
    launcher: Launcher
    command: list[str]
    text: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    # The model, the file and the options of a `predict` that follows this command.
    prediction: tuple[str, str, dict[str, str]] | None = None
    notes: list[str] = field(default_factory=list)
    # The flags that the rule has looked at. Any other that it should have is reported as left out.
    read: set[str] = field(default_factory=set)

    def value(self, flag: str, default: str = "") -> str:
        """Return an old flag's value."""
        self.read.add(flag)
        return self.old.get(flag) or default

    def is_known(self, flag: str) -> bool:
        """Return whether an old flag's value is free of substitutions that only a shell can fill in."""
        return not substitutions.found_in(self.value(flag))

    def number(self, flag: str) -> float:
        """Return an old flag's value as a number, or 0 if it has none. One that is not known counts as its default."""
        value = self.value(flag, "0")
        if not self.is_known(flag):
            value = self.defaults.get(flag, "0")
            self.notes.append(f"{flag} is {self.old[flag]}, which counts as {value} where other settings follow it.")
        try:
            return float(value)
        except ValueError:
            raise InputError("bad-setting", f"{flag} is {value!r}, which is not a number.", "Correct it.") from None

    def count(self, flag: str) -> str:
        """Return a whole number for the new command, or nothing if it is below 1. One that is not known stays."""
        if not self.is_known(flag):
            return self.value(flag)
        return str(int(self.number(flag))) if self.number(flag) >= 1 else ""

    def is_on(self, flag: str) -> bool:
        """Return whether an old boolean flag is true, or may be."""
        return is_true(self.value(flag)) or not self.is_known(flag)

    def set_batch_size(self, per_device: Sequence[str], devices: int | None) -> None:
        """Set the global batch size from the counts that multiply to a device's, and say how it was found."""
        self.options["--batch-size"] = _product([*per_device, str(devices or 1)])
        size = f"{int(size):,}" if (size := _product(per_device)).isdecimal() else size
        unknown = ". The command does not say how many devices it had: multiply by their number."
        self.notes.append(
            f"The old batch was {size} sequences a device, accumulation included; --batch-size is global"
            + (f", here for {devices}." if devices else unknown)
        )

    def evaluate_only(self, model: str = "") -> None:
        """Make the new command `evaluate`, since the old one did not train."""
        self.command = ["evaluate", model or "MODEL"]
        self.options = {key: value for key, value in self.options.items() if key == "--seq-len"}
        self.notes.append("The old command evaluates without training, and so does this.")
        if not model:
            self.notes.append("Replace MODEL with a run, a Transformers folder or a Hub name, not an old checkpoint.")


def _product(counts: Sequence[str]) -> str:
    """Return a number; or, if some counts are substitutions, the product as a shell would write it."""
    number = math.prod(int(count) for count in counts if count.isdecimal())
    factors = [count for count in counts if count and not count.isdecimal()]
    if number != 1 or not factors:
        factors.append(str(number))
    return factors[0] if len(factors) == 1 else f"$(({' * '.join(factors)}))"
