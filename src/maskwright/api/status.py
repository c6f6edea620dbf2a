"""`status`: whether a run is healthy, and if not, why."""

import time
from pathlib import Path

from maskwright.errors import InputError
from maskwright.foreign.logs import files as foreign_files
from maskwright.foreign.logs import verdict as foreign_verdict
from maskwright.health.verdict import Status, assess
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.files import StrPath
from maskwright.telemetry import events, heartbeats, jsonl
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# A bucket has no heartbeats, so a run there counts as running while its log is this fresh. A guess.
_UPLOAD_SECONDS = 300


def status(run: StrPath) -> Status:
    """Say whether a run is normal. Also reads other trainers' console logs, JSON, CSV and TensorBoard files."""
    return examine(run)[1]


def examine(run: StrPath) -> tuple[History, Status]:
    """Read a run's log, ours or another trainer's, and assess it."""
    path = find_log(run)
    try:
        if not _is_ours(path):
            return foreign_verdict.examine(path)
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
    if found := next(filter(Path.is_file, [path, path / jsonl.NAME]), None) or foreign_files.find(path):
        return found
    message = f"{path} holds no run or training log." if path.exists() else f"{path} does not exist."
    raise InputError("missing-input", message, "Name a run's --out folder, or another trainer's log.")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name == jsonl.NAME or events.decode(file.readline(1 << 20)) is not None
