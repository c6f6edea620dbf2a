"""A run's directory: its lock, its event log, and the record of how the run ends."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from maskwright.data.corpus import folder as corpus_folder
from maskwright.errors import InputError, MaskwrightError, Stopped, first_line
from maskwright.health import checks
from maskwright.health.verdict import Outcome, assess
from maskwright.reporting.trackers import Trackers
from maskwright.storage import files, output_folder, ownership
from maskwright.storage.ownership import Ledger
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Finding, encode
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# A smaller corpus is prepared again in seconds, so a refused command does not leave it behind.
_CORPUS_WORTH_KEEPING = 50e6
_CONFIG = "config.yaml"
# What a run's directory holds.
ENTRIES = (_CONFIG, jsonl.NAME, "report.html", "checkpoints", "corpus", "model", "tensorboard")
_DRAFT = re.compile(
    r"\.step-\d{8}\.(old|partial)|\.(model|export)\.partial|\.(config\.yaml|report\.html|\.maskwright-\w+)\.\d+\.partial"
)


@dataclass
class RunDirectory:
    """Every rank has one, but only rank 0 owns it and writes there."""

    path: Path
    history: History
    log: Log
    # What earlier commands left: any steps, and the end of a finished run.
    had_steps: bool = False
    was_finished: bool = False
    # Until training starts, a refused command leaves no trace, and nothing is uploaded.
    has_started: bool = False
    _earlier_settings: dict[str, Any] | None = None
    _trackers: Trackers | None = None

    @contextmanager
    def owned(self, dry_run: bool, tracker_names: Sequence[str]) -> Iterator[None]:
        """Log events to the locked directory, run the health checks on them, and record any failure."""
        from maskwright.reporting.tensorboard import TensorBoard  # slow to import

        run = self.path
        with closing(jsonl.EventFile(run)) as events, closing(TensorBoard(run)) as board:
            is_new = not events.path.exists()
            had_corpus = (run / "corpus").exists()
            had_marker = self._ledger.marker.exists()
            check_destinations(run)
            if not is_new:
                self._read_earlier_events(events.path)
            earlier_listeners = list(self.log.listeners)
            self._trackers = Trackers(tracker_names, run, self.log)
            if not dry_run:
                self._remove_drafts()
                if is_new:
                    self._ledger.mark([_CONFIG])
                self.log.listeners += [events, board, self._trackers]
            self.log.listeners.append(checks.monitor(self.history, self.log))
            refused = False
            try:
                yield
            except Exception as error:
                refused = isinstance(error, InputError) and not self.has_started
                if not refused:
                    self.record_failure(error)
                    self._report_failure(error)
                raise
            finally:
                self.close_trackers()
                self.log.listeners[:] = earlier_listeners
                if (refused or dry_run) and is_new and not files.entries(run / "checkpoints"):
                    self._remove_traces(had_corpus, had_marker)

    def close_trackers(self) -> None:
        if self._trackers:
            self._trackers.close()

    def record_failure(self, error: Exception) -> None:
        step = self.history.step
        if isinstance(error, Stopped):
            self.log.emit(End("stopped", step))
            return
        if not isinstance(error, MaskwrightError):
            message = f"{type(error).__name__}: {first_line(error)}."
            error = MaskwrightError("internal-error", message, "Rerun with --debug.")
        self.log.emit(Finding(error.code, "error", error.message, error.fix, step))
        self.log.emit(End("failed", step))

    def write_report(self) -> None:
        """Write `report.html` if that can be done. If not, the run has still succeeded, and `report` can retry."""
        from maskwright.reporting import report  # slow to import

        try:
            report.write(self.path, self.history, assess(self.history))
        except MaskwrightError as error:
            self.log.note(f"The report was not written. {error.message}")

    def claim_model(self) -> None:
        """Mark a `model/` that is really elsewhere, since its path does not show that it is a run's."""
        if (self.path / "model").is_symlink():
            Ledger(self.path / "model", "run").mark([])

    def write_config(self, content: str) -> None:
        """Write `config.yaml`, unless the user has written or changed it."""
        if self._ledger.foreign([_CONFIG]):
            self.log.note(f"{self.path / _CONFIG} is yours, so it is kept. The settings in use are in {jsonl.NAME}.")
        else:
            self._ledger.write(_CONFIG, content)

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self.path, "run", self._has_logged_settings)

    def _has_logged_settings(self, config: Path) -> bool:
        """Say whether a config file is just as a run that had no marker wrote it."""
        if not self._earlier_settings:
            return False
        written = yaml.safe_dump(self._earlier_settings, sort_keys=False, allow_unicode=True)
        return config.read_bytes() == written.encode(errors="backslashreplace")

    def _remove_drafts(self) -> None:
        """Remove the drafts that a killed command left."""
        for folder in (self.path, self.path / "checkpoints", self.path / "model"):
            output_folder.remove(folder, [path.name for path in folder.glob(".*") if _DRAFT.fullmatch(path.name)])

    def _report_failure(self, error: Exception) -> None:
        # In a job of several ranks, the launcher would not wait for the report.
        is_alone = self.history.start and self.history.start.processes == 1
        if is_alone and self.history.steps and not isinstance(error, Stopped | InputError):
            self.write_report()

    def _read_earlier_events(self, path: Path) -> None:
        history = jsonl.read_history(path, self.history)
        self.had_steps = bool(history.steps)
        self.was_finished = bool(history.end and history.end.state == "finished")
        self._earlier_settings = history.start.settings if history.start else None

    def _remove_traces(self, had_corpus: bool, had_marker: bool) -> None:
        names = [jsonl.NAME] if had_marker else [jsonl.NAME, self._ledger.marker.name]
        corpus_bytes = sum(path.stat().st_size for path in self.path.glob("corpus/**/*") if path.is_file())
        if not had_corpus and corpus_bytes < _CORPUS_WORTH_KEEPING:
            names.append("corpus")
        output_folder.remove(self.path, names)


def check_destinations(run: Path) -> None:
    """Refuse a folder where the run cannot write, or where it would overwrite what is not its own."""
    for folder in (run, run / "checkpoints", run / "model"):
        files.require_writable(folder)
    log = run / jsonl.NAME
    is_marked = Ledger(run, "run").read() is not None
    if os.path.lexists(log) and not jsonl.is_ours(log, may_be_torn=is_marked):
        raise ownership.would_overwrite(log)
    has_checkpoints = _has_checkpoints(run)
    if not has_checkpoints:
        ownership.require_absent(run / "model", [path.name for path in files.entries(run / "model")])
    if is_marked or has_checkpoints or log.exists():
        return
    ownership.require_absent(run / "checkpoints", [path.name for path in files.entries(run / "checkpoints")])
    ownership.require_absent(run, ["report.html", "corpus.json"])
    if (run / "config.json").exists() and [*run.glob("*.safetensors"), *run.glob("pytorch_model*")]:
        message = f"{run} holds a model, which the checkpoints of a run there would stand in for."
        raise InputError("output-exists", message, "Give another --out.")
    if not corpus_folder.is_ours(run / "corpus"):
        ownership.require_absent(run / "corpus", [path.name for path in files.entries(run / "corpus")])
    # Another run's settings may be put here to start from. They are kept.
    if not ((run / _CONFIG).is_file() and b"\nformat: 1" in (run / _CONFIG).read_bytes()):
        ownership.require_absent(run, [_CONFIG])


def holds_a_runs_model(folder: Path) -> bool:
    """Say whether a run's model is, or is to be, in this folder."""
    paths = (Path(os.path.abspath(folder)), folder.resolve())  # noqa: PTH100 - a run's `model` may be a link
    return is_run(folder) or any(path.name == "model" and is_run(path.parent) for path in paths)


def is_run(folder: Path) -> bool:
    return Ledger(folder, "run").read() is not None or _has_checkpoints(folder)


def _has_checkpoints(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*/state.json"))


def record_for_rank_0(run: Path, error: MaskwrightError, step: int) -> None:
    """Leave a failure where `status` finds it, from another rank: rank 0 may be too stuck to log it."""
    last_events = (Finding(error.code, "error", error.message, error.fix, step), End("failed", step))
    jsonl.write_to_reserve(run, "".join(f"{encode(event)}\n" for event in last_events).encode())


def outcome_at(history: History, step: int) -> Outcome:
    """Return the verdict on a run up to this step and its last scores, for the model card."""
    scored = [result for result in history.evals if result.step <= step]
    if not scored:
        return Outcome()
    result = scored[-1]
    if result is not history.exported:
        history = replace(history, evals=[*scored[:-1], replace(result, best_step=result.step)])
    verdict = assess(replace(history, end=End("finished", step))).verdict
    cut = history.findings.get(("truncated", ""))
    scores = result.metrics or {"loss": result.loss, "accuracy": result.accuracy}
    return Outcome(f"{verdict} {cut.message}" if cut else verdict, scores if result.step == step else {})
