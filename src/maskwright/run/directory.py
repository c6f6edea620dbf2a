"""A run's directory: its lock, its event log, and the record of how the run ends."""

import contextlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.errors import InputError, MaskwrightError, Stopped, first_line
from maskwright.health import checks
from maskwright.health.verdict import assess
from maskwright.run import output_folder
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Finding
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# A smaller corpus is prepared again in seconds, so a refused command does not leave it behind.
_CORPUS_WORTH_KEEPING = 50e6


@dataclass
class RunDirectory:
    """Every rank has one, but only rank 0 owns it and writes there."""

    path: Path
    history: History
    log: Log
    # What earlier commands left: any steps, and an exported model of the finished run.
    had_steps: bool = False
    was_exported: bool = False
    # Until training starts, a refused command leaves no trace.
    has_started: bool = False

    @contextmanager
    def owned(self, dry_run: bool) -> Iterator[None]:
        """Lock the directory, log events to it, run the health checks on them, and record any failure."""
        from maskwright.reporting.tensorboard import TensorBoard  # slow to import

        run = self.path
        with output_folder.locked(run), closing(jsonl.EventFile(run)) as events, closing(TensorBoard(run)) as board:
            is_new = not events.path.exists()
            had_corpus = (run / "corpus").exists()
            self._refuse_to_overwrite(is_new)
            if not is_new:
                self._read_earlier_events(events.path)
            if not dry_run:
                self.log.listeners += [events, board]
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
                if (refused or dry_run) and is_new and not (run / "checkpoints").exists():
                    self._remove_traces(had_corpus)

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

        with contextlib.suppress(MaskwrightError):
            report.write(self.path, self.history, assess(self.history))

    def _report_failure(self, error: Exception) -> None:
        # In a job of several ranks, the launcher would not wait for the report.
        is_alone = self.history.start and self.history.start.processes == 1
        if is_alone and self.history.steps and not isinstance(error, Stopped | InputError):
            self.write_report()

    def _read_earlier_events(self, path: Path) -> None:
        history = jsonl.read_history(path, self.history)
        self.had_steps = bool(history.steps)
        self.was_exported = bool(history.end and history.end.state == "finished" and (self.path / "model").exists())

    def _refuse_to_overwrite(self, is_new: bool) -> None:
        if any((self.path / "checkpoints").glob("step-*")):
            return
        names = ["config.yaml", "corpus", "checkpoints", "report.html", "corpus.json"] if is_new else []
        foreign = [name for name in names if not _is_ours(self.path / name)]
        output_folder.refuse_to_overwrite(self.path, ["model", *foreign])

    def _remove_traces(self, had_corpus: bool) -> None:
        names = [jsonl.NAME]
        corpus_bytes = sum(path.stat().st_size for path in self.path.glob("corpus/**/*") if path.is_file())
        if not had_corpus and corpus_bytes < _CORPUS_WORTH_KEEPING:
            names.append("corpus")
        output_folder.remove(self.path, names)


def _is_ours(path: Path) -> bool:
    if path.name == "config.yaml":
        return path.is_file() and b"\nformat: 1\n" in path.read_bytes()
    return any((path / name).exists() for name in ("corpus.json", ".shards"))


def verdict_at(history: History, step: int) -> str:
    """Return the verdict on a run up to this step, for the model card."""
    evals = [result for result in history.evals if result.step <= step]
    return assess(replace(history, evals=evals, end=End("finished", step))).verdict if evals else ""
