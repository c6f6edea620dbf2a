"""`status`, `report` and `export`: what can be had from a run, finished or not."""

from pathlib import Path

from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.health import other_logs
from maskwright.health.verdict import Status, assess
from maskwright.results import Exported, Report
from maskwright.telemetry import heartbeats, jsonl
from maskwright.telemetry.history import History


def status(run: StrPath) -> Status:
    """Is this run normal? Also reads an XLM `train.log` or a Transformers `trainer_state.json`."""
    return examine(run)[1]


def examine(run: StrPath) -> tuple[History, Status]:
    path = _log_in(Path(run).expanduser())
    try:
        with path.open("rb") as file:
            is_ours = path.name == jsonl.NAME or b'"event"' in file.readline(200)
        events = jsonl.read_history(path, History()) if is_ours else other_logs.read(path)
    except OSError as error:
        raise InputError("bad-input", f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    return events, assess(events, heartbeats.read(path.parent) if is_ours else None)


def _log_in(path: Path) -> Path:
    if path.is_file():
        return path
    newest_first = sorted(path.glob("checkpoint-*/trainer_state.json"), key=lambda state: -state.stat().st_mtime)
    for candidate in (path / jsonl.NAME, path / "trainer_state.json", *newest_first, path / "train.log"):
        if candidate.is_file():
            return candidate
    message = f"{path} holds no run or training log." if path.exists() else f"{path} does not exist."
    raise InputError("missing-input", message, "Name a run's --out folder, a train.log or a trainer_state.json.")


def report(run: StrPath) -> Report:
    """Write `report.html` in the run's folder."""
    from maskwright.reporting import report as page

    return Report(str(page.write(_log_in(Path(run).expanduser()).parent, *examine(run))))


def export(run: StrPath, out: StrPath, *, step: int | None = None) -> Exported:
    """Write a checkpoint, by default the newest, as a stock Transformers folder."""
    from maskwright.run import directory, output_folder
    from maskwright.run.session import session

    source, folder = Path(run).expanduser(), Path(out).expanduser()
    with session() as log, output_folder.created(folder.parent):
        log.stage("exporting the model, and checking it in Transformers")
        from maskwright.hf import export as stock_folder
        from maskwright.training import checkpoint_format

        saved = checkpoint_format.to_export(source, log, step)
        if folder.is_file():
            output_folder.refuse_to_overwrite(folder.parent, [folder.name])
        if folder.exists() and not stock_folder.is_ours(folder):
            output_folder.refuse_to_overwrite(folder, sorted(path.name for path in folder.iterdir()))
        events = examine(source)[0] if (source / jsonl.NAME).exists() else History()
        stock_folder.write(saved, folder.resolve(), directory.summary(events, saved.step))
    return Exported(str(folder), saved.step)
