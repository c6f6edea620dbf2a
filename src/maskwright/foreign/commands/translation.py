"""An old command's settings, and the new command as a tool's rule builds it from them."""

from dataclasses import dataclass, field

from maskwright.errors import InputError
from maskwright.foreign.commands.launchers import Launcher
from maskwright.foreign.commands.tools import is_true

NO_WARMUP = (
    "no-warmup: without a warm-up, this post-norm model is likely to stay at the word-frequency loss (about 7.3). "
    "Change --warmup 0 to --warmup 4000 or more."
)


@dataclass
class Translation:
    """`old` includes the old tool's defaults; `options` are keyed `--flag` or `setting.name`."""

    old: dict[str, str]
    program: str
    launcher: Launcher
    command: str
    text: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The flags that the rule has looked at. Any other that it should have is reported as left out.
    read: set[str] = field(default_factory=set)

    def value(self, flag: str, default: str = "") -> str:
        """Return an old flag's value."""
        self.read.add(flag)
        return self.old.get(flag) or default

    def number(self, flag: str) -> float:
        """Return an old flag's value as a number, or 0 if it has none."""
        try:
            return float(self.value(flag, "0"))
        except ValueError:
            message = f"{flag} is {self.old[flag]!r}, which is not a number."
            raise InputError("bad-setting", message, "Write out any shell variable.") from None

    def is_on(self, flag: str) -> bool:
        """Return whether an old boolean flag is true."""
        return is_true(self.value(flag))

    def set_batch_size(self, per_device: float, devices: int | None) -> int:
        """Set the global batch size, say how it was found, and return it."""
        batch_size = int(per_device) * (devices or 1)
        self.options["--batch-size"] = str(batch_size)
        note = (
            f"The old batch was {int(per_device):,} sequences a device, accumulation included; --batch-size is global"
        )
        if devices:
            self.notes.append(f"{note}, here for {devices}.")
        else:
            self.notes.append(f"{note}. The command does not say how many devices it had: multiply by their number.")
        return batch_size

    def set_text(self, names: list[str]) -> None:
        """Set the text to train on, or a placeholder for it."""
        self.text = [name for name in names if name] or ["TEXT"]
        if not any(names):
            self.notes.append("Replace TEXT with your text: the old command names no input.")

    def evaluate_only(self, model: str, text: list[str]) -> None:
        """Make the new command `evaluate`, since the old one did not train."""
        self.command = "evaluate"
        self.set_text(text)
        self.text.insert(0, model or "MODEL")
        self.options = {key: value for key, value in self.options.items() if key == "--seq-len"}
        note = "The old command only evaluates, and so does this."
        if not model:
            note += " Replace MODEL with a run, a Transformers folder or a Hub name; the old checkpoints are not read."
        self.notes.append(note)
