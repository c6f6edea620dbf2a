"""A run's folder while its rank 0 owns it: the event log, the health checks and how the run ends."""

import contextlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from maskwright.errors import InputError, MaskwrightError, Stopped, first_line
from maskwright.health import checks
from maskwright.health.verdict import assess
from maskwright.planning.plan import RunRequest
from maskwright.run import output_folder
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Finding
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

# A smaller corpus is prepared again in seconds, so a refused command does not leave it behind.
_CORPUS_WORTH_KEEPING = 50e6


@contextmanager
def owned(job: RunRequest, history: History, log: Log) -> Iterator[None]:
    from maskwright.reporting.tensorboard import TensorBoard

    run = job.out
    with output_folder.locked(run), closing(jsonl.EventFile(run)) as events, closing(TensorBoard(run)) as board:
        is_new, had_corpus = not events.path.exists(), (run / "corpus").exists()
        if not any((run / "checkpoints").glob("step-*")):
            ours = ["config.yaml", "corpus", "checkpoints", "report.html", "corpus.json"] if is_new else []
            output_folder.refuse_to_overwrite(run, ["model", *(name for name in ours if not _is_ours(run / name))])
        if not is_new:
            jsonl.read_history(events.path, history)
        earlier_start = history.start
        log.listeners += [] if job.dry_run else [events, board]
        log.listeners.append(checks.monitor(history, log))
        refused = job.dry_run
        try:
            yield
        except InputError as error:
            refused = history.start is earlier_start
            if not refused:
                record_failure(error, history, log)
            raise
        except Exception as error:
            record_failure(error, history, log)
            if history.steps and not isinstance(error, Stopped) and history.start and history.start.processes == 1:
                write_report(run, history)  # in a job, the launcher would not wait for it
            raise
        finally:
            if refused and is_new and not (run / "checkpoints").exists():
                corpus_size = sum(path.stat().st_size for path in run.glob("corpus/**/*") if path.is_file())
                keep_corpus = had_corpus or corpus_size >= _CORPUS_WORTH_KEEPING
                output_folder.remove(run, [jsonl.NAME, *([] if keep_corpus else ["corpus"])])


def _is_ours(path: Path) -> bool:
    if path.name == "config.yaml":
        return path.is_file() and b"\nformat: 1\n" in path.read_bytes()
    return any((path / name).exists() for name in ("corpus.json", ".shards"))


def record_failure(error: Exception, history: History, log: Log) -> None:
    if not isinstance(error, MaskwrightError):
        error = MaskwrightError(
            "internal-error", f"{type(error).__name__}: {first_line(error)}.", "Rerun with --debug."
        )
    if not isinstance(error, Stopped):
        log.emit(Finding(error.code, "error", error.message, error.fix, history.step))
    log.emit(End("stopped" if isinstance(error, Stopped) else "failed", history.step))


def write_report(run: Path, history: History) -> None:
    """The model matters more: a report that cannot be written now can be asked for later."""
    from maskwright.reporting import report

    with contextlib.suppress(MaskwrightError):
        report.write(run, history, assess(history))


def summary(history: History, step: int) -> str:
    """For the model card: the verdict on the run up to this step."""
    evals = [result for result in history.evals if result.step <= step]
    return assess(replace(history, evals=evals, end=End("finished", step))).verdict if evals else ""
