"""A run's directory: what may stand in it, its event log, and the record of how the run ends."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.data.corpus import store
from maskwright.errors import InputError, MaskwrightError, Stopped, first_line
from maskwright.health import checks
from maskwright.health.verdict import Outcome, assess
from maskwright.reporting.trackers import TensorBoard, Trackers
from maskwright.storage import files, output_folder
from maskwright.storage.output_folder import OutputFolder
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Finding, encode
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# A smaller corpus is prepared again in seconds, so a refused command does not leave it behind.
_CORPUS_WORTH_KEEPING = 50e6
_CONFIG = "config.yaml"
# A student's export with its int8 graph. That in `model` would change what the run itself answers.
INT8 = "int8"
# What a run's directory holds.
ENTRIES = (_CONFIG, jsonl.NAME, "report.html", "checkpoints", "corpus", "transfer", "model", INT8, "tensorboard")
# What a killed command may leave.
_DRAFT = re.compile(
    r"\.step-\d{8}\.(old|partial)|\.(model|int8|export)\.partial|\.(config\.yaml|report\.html|\.maskwright-\w+)\.\d+\.partial"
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
    _trackers: Trackers | None = None

    @property
    def output(self) -> OutputFolder:
        return OutputFolder(self.path, "run")

    @contextmanager
    def owned(self, dry_run: bool, tracker_names: Sequence[str]) -> Iterator[None]:
        """Log events to the locked directory, run the health checks on them, and record any failure."""
        run = self.path
        with closing(jsonl.EventFile(run)) as events, closing(TensorBoard(run)) as board:
            check_destinations(run)
            is_new = not events.path.exists()
            written_early = (events.path, self.output.marker, run / "corpus", run / "transfer")
            traces = [path for path in written_early if not path.exists()]
            if not is_new:
                jsonl.read_history(events.path, self.history)
                self.had_steps = bool(self.history.steps)
                self.was_finished = bool(self.history.end and self.history.end.state == "finished")
            earlier_listeners = list(self.log.listeners)
            self._trackers = Trackers(tracker_names, run, self.log)
            if not dry_run:
                for folder in (run, run / "checkpoints", run / "model"):
                    files.remove([path for path in folder.glob(".*") if _DRAFT.fullmatch(path.name)])
                self.output.mark()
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
                    files.remove(path for path in traces if files.bytes_within(path) < _CORPUS_WORTH_KEEPING)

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
        try:
            from maskwright.reporting import report  # slow to import

            report.write(self.path, self.history, assess(self.history))
        except (MaskwrightError, ImportError, MemoryError) as error:  # without memory, a library cannot be loaded
            self.log.note(f"The report was not written: {first_line(error)}.")

    def claim_model(self) -> None:
        """Mark a `model/` that is really elsewhere, since its path does not show that it is a run's."""
        if (self.path / "model").is_symlink():
            OutputFolder(self.path / "model", "run").mark()

    def write_config(self, content: str) -> None:
        """Write `config.yaml`, unless the user has written or changed it."""
        if self.output.foreign([_CONFIG]):
            self.log.note(f"{self.path / _CONFIG} is yours, so it is kept. The settings in use are in {jsonl.NAME}.")
            return
        with self.output.writing(_CONFIG) as draft:
            draft.write_bytes(content.encode())

    def _report_failure(self, error: Exception) -> None:
        # In a job of several ranks, the launcher would not wait for the report.
        is_alone = self.history.start and self.history.start.processes == 1
        if is_alone and self.history.steps and not isinstance(error, Stopped | InputError):
            self.write_report()


def check_destinations(run: Path) -> None:
    """Refuse a folder where the run cannot write, or where it would overwrite what is not its own."""
    for folder in (run, run / "checkpoints", run / "model"):
        files.require_writable(folder)
    output = OutputFolder(run, "run")
    is_ours = output.is_ours()
    if os.path.lexists(run / jsonl.NAME) and not jsonl.is_ours(run / jsonl.NAME, may_be_torn=is_ours):
        raise output_folder.would_overwrite(run / jsonl.NAME)
    if not any(run.glob("checkpoints/step-*/state.json")):
        output_folder.require_empty(run / "model")
    if is_ours:
        return
    output_folder.require_empty(run / "checkpoints")
    output.require_own(["report.html", store.INDEX])
    if (run / "config.json").exists() and [*run.glob("*.safetensors"), *run.glob("pytorch_model*")]:
        message = f"{run} holds a model, which the checkpoints of a run there would stand in for."
        raise InputError("output-exists", message, "Give another --out.")
    corpus = OutputFolder(run / "corpus", "corpus")
    if not (store.is_corpus(corpus.path) or corpus.draft.is_dir()):
        output_folder.require_empty(corpus.path)
    # Another run's settings may be put here to start from. They are kept.
    if not ((run / _CONFIG).is_file() and b"\nformat: 1" in (run / _CONFIG).read_bytes()):
        output.require_own([_CONFIG])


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
        history = replace(history, evals=[*scored[:-1], replace(result, best_step=result.step)], tradeoff=None)
    verdict = assess(replace(history, end=End("finished", step))).verdict
    cut = history.findings.get(("truncated", ""))
    scores = result.metrics or {"loss": result.loss, "accuracy": result.accuracy}
    verdict = f"{verdict} {cut.message}" if cut else verdict
    if result.step != step:
        return Outcome(verdict)
    return Outcome(verdict, scores, history.tradeoff, history.reference_metrics)
