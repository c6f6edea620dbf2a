"""`status`: whether a run is healthy, and if not, why."""

from pathlib import Path

from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.health import other_logs
from maskwright.health.verdict import Status, assess
from maskwright.telemetry import heartbeats, jsonl
from maskwright.telemetry.history import History


def status(run: StrPath) -> Status:
    """Say whether a run is normal. Also reads an XLM `train.log` or a Transformers `trainer_state.json`."""
    _, result = examine(run)
    return result


def examine(run: StrPath) -> tuple[History, Status]:
    """Read a run's log, ours or another trainer's, and assess it."""
    path = find_log(run)
    try:
        with path.open("rb") as file:
            is_ours = path.name == jsonl.NAME or b'"event"' in file.readline(200)
        history = jsonl.read_history(path, History()) if is_ours else other_logs.read(path)
    except OSError as error:
        raise InputError("bad-input", f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    return history, assess(history, heartbeats.read(path.parent) if is_ours else None)


def find_log(run: StrPath) -> Path:
    path = Path(run).expanduser()
    if path.is_file():
        return path
    newest_first = sorted(path.glob("checkpoint-*/trainer_state.json"), key=lambda state: -state.stat().st_mtime)
    for candidate in (path / jsonl.NAME, path / "trainer_state.json", *newest_first, path / "train.log"):
        if candidate.is_file():
            return candidate
    message = f"{path} holds no run or training log." if path.exists() else f"{path} does not exist."
    raise InputError("missing-input", message, "Name a run's --out folder, a train.log or a trainer_state.json.")
