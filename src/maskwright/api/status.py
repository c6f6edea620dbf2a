"""`status`: whether a run is healthy, and if not, why."""

import time
from pathlib import Path

import charset_normalizer

from maskwright import units
from maskwright.errors import InputError
from maskwright.foreign.logs import verdict as other_logs
from maskwright.health.verdict import Status, assess
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.files import StrPath
from maskwright.telemetry import events, heartbeats, jsonl
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# Another trainer's log is read whole, at a few megabytes a second.
_LARGEST_OTHER_LOG = 200e6
# A bucket has no heartbeats, so a run there counts as running while its log is this fresh. A guess.
_UPLOAD_SECONDS = 300
# Only the ASCII in a log matters, so Latin-1 serves for every encoding of single bytes, and for damaged UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "latin_1"]
# Where trainers leave their logs, the most telling first.
_PLACES = (
    jsonl.NAME,
    "trainer_state.json",
    "checkpoint-*/trainer_state.json",
    "train.log",
    "metrics.csv",
    "*/metrics.csv",
    "*/*/metrics.csv",
    "*tfevents*",
    "*/*tfevents*",
    "*/*/*tfevents*",
)


def status(run: StrPath) -> Status:
    """Say whether a run is normal. Also reads other trainers' console logs, JSON, CSV and TensorBoard files."""
    _, result = examine(run)
    return result


def examine(run: StrPath) -> tuple[History, Status]:
    """Read a run's log, ours or another trainer's, and assess it."""
    path = find_log(run)
    try:
        if not _is_ours(path):
            return _examine_other(path)
        history = jsonl.read_history(path, History())
    except OSError as error:
        raise InputError("bad-input", f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    if remote.is_address(run) and history.steps and time.time() - history.steps[-1].time < _UPLOAD_SECONDS:
        return history, assess(history)
    return history, assess(history, heartbeats.read(path.parent))


def find_log(run: StrPath) -> Path:
    """Return the file that was named, or else the newest log in the folder."""
    if remote.is_address(run):
        return Path(inputs.fetch(f"{str(run).rstrip('/')}/{jsonl.NAME}", Log()))
    path = Path(run).expanduser()
    if path.is_file():
        return path
    for place in _PLACES:
        if found := [file for file in path.glob(place) if file.is_file()]:
            return max(found, key=lambda file: file.stat().st_mtime)
    message = f"{path} holds no run or training log." if path.exists() else f"{path} does not exist."
    raise InputError("missing-input", message, "Name a run's --out folder, or another trainer's log.")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name == jsonl.NAME or events.decode(file.readline(1 << 20)) is not None


def _examine_other(path: Path) -> tuple[History, Status]:
    size = path.stat().st_size
    if size > _LARGEST_OTHER_LOG:
        message = f"{path} has {units.size(size)}; another trainer's log may have {units.size(_LARGEST_OTHER_LOG)}."
        raise InputError("bad-input", message, "Give its end, as `tail -c 50M LOG > end.log` writes it.")
    if "tfevents" in path.name:
        return other_logs.assess_event_files(path)
    # Colour codes and progress bars would count as a sign of the wrong encoding, hence the threshold.
    text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=float("inf")).best()
    return other_logs.assess_text(str(text or ""), path)
