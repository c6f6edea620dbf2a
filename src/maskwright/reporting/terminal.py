"""Progress on stderr: a live display on a terminal or in a notebook, plain lines in a pipe, and no long silence."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO, cast

from maskwright.reporting import formatting
from maskwright.reporting.formatting import printable
from maskwright.telemetry.events import Eval, Event, Finding, Note, Plan, Reference, Resume, Stage, Start, Step
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from maskwright.reporting.live import NotebookDisplay, TerminalDisplay

# These intervals are guesses at what reads well.
_STEP_LINE_SECONDS = 2.0
_LONGEST_SILENCE = 5.0
_TICK_SECONDS = 0.5
_COLOURS = {"info": "", "warning": "yellow", "error": "red"}


class SafeStream:
    """A text stream that goes quiet, rather than raising, once its pipe or terminal has closed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        if self._stream:
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except (OSError, ValueError):
                # Python flushes the stream again at exit, and would turn the failure into the exit status.
                with suppress(OSError, ValueError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                self._stream = None
        return len(text)

    def flush(self) -> None:
        """Do nothing: every write is flushed already."""

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())


class Terminal:
    """A listener that prints events to stderr."""

    def __init__(self, log: Log, history: History) -> None:
        self.log = log
        self.history = history
        self.stream = SafeStream(sys.stderr)
        self.live = _live_display(self.stream)
        # Long enough ago that the first line is not held back.
        self._spoke_at = self._step_line_at = -_LONGEST_SILENCE
        # A plan is shown again only if more than its estimates has changed.
        self._shown_plan: tuple[int, int, float] | None = None
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            match event:
                case Step() if not self.live and time.monotonic() - self._step_line_at >= _STEP_LINE_SECONDS:
                    self._step_line_at = time.monotonic()
                    self._say(formatting.step(event, self.history))
                case Stage():
                    self._say(f"{event.name[0].upper()}{event.name[1:]}...", "dim")
                case Note():
                    self._say(event.message)
                case Start():
                    self._say(formatting.start(event), "bold")
                case Plan() if (plan := (event.seq_len, event.batch_size, event.lr)) != self._shown_plan:
                    self._shown_plan = plan
                    self._say(formatting.plan(event, self.history))
                case Eval():
                    self._say(formatting.evaluation(event))
                case Reference():
                    self._say(formatting.reference(event))
                case Resume():
                    self._say(f"Resuming from step {event.step:,}.")
                case Finding() if event.severity != "error":  # an error ends the command, which prints it
                    self._say(formatting.finding(event), _COLOURS[event.severity])

    def tick(self) -> None:
        """Redraw the live display or, in a pipe, break a long silence with the current stage."""
        with self._lock:
            if self.live:
                self.live.show(self.history, self.log)
            elif time.monotonic() - self._spoke_at >= _LONGEST_SILENCE:
                self._say(f"  still {formatting.activity(self.log.activity)}")

    def _say(self, text: str, style: str = "") -> None:
        if not self.log.speaks:
            return
        self._spoke_at = time.monotonic()
        if self.live:
            self.live.print(printable(text), style)
        else:
            self.stream.write(printable(text) + "\n")


def _live_display(stream: SafeStream) -> "NotebookDisplay | TerminalDisplay | None":
    in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    if not (in_notebook or (stream.isatty() and os.environ.get("TERM") != "dumb")):
        return None
    from maskwright.reporting import live  # slow to import

    if in_notebook:  # which would show stderr as a warning
        return live.NotebookDisplay(cast(TextIO, SafeStream(sys.stdout)))
    return live.TerminalDisplay(cast(TextIO, stream))


@contextmanager
def showing(log: Log, history: History) -> Iterator[None]:
    """Show the log's events and progress on stderr while the block runs."""
    terminal = Terminal(log, history)
    done = threading.Event()

    def keep_ticking() -> None:
        while not done.wait(_TICK_SECONDS):
            terminal.tick()

    log.listeners.append(terminal)
    thread = threading.Thread(target=keep_ticking, daemon=True, name="terminal")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if terminal.live:
            terminal.live.close()
