"""Progress in a notebook: one output that is redrawn in place."""

import sys
from typing import Any

from maskwright.health.verdict import assess
from maskwright.reporting import formatting
from maskwright.reporting.safe_stream import SafeStream, printable
from maskwright.reporting.text_plot import loss_plot
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log, StageKind

_BAR_WIDTH = 60


def is_running() -> bool:
    """Say whether this process is a notebook's kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class NotebookDisplay:
    def __init__(self) -> None:
        # Notebooks show stderr as a warning.
        self._stream = SafeStream(sys.stdout)
        self._handle = sys.modules["IPython.display"].display(_plain(""), raw=True, display_id=True)
        self._summary = ""

    def print(self, text: str, style: str) -> None:
        self._stream.write(text + "\n")

    def show(self, history: History, log: Log) -> None:
        now = log.activity
        if now.kind is StageKind.TRAINING and history.steps and history.plan:
            last = history.steps[-1]
            bar = "█" * round(_BAR_WIDTH * formatting.share_done(last, history))
            self._summary = "\n".join(loss_plot(history, _BAR_WIDTH, 5))
            lines = [self._summary, f"{bar:░<{_BAR_WIDTH}}", formatting.step(last, history), assess(history).verdict]
        else:
            lines = [self._summary, formatting.activity(now)]
        self._handle.update(_plain("\n".join(filter(None, lines))), raw=True)

    def close(self) -> None:
        self._handle.update(_plain(self._summary), raw=True)


def _plain(text: str) -> dict[str, Any]:
    return {"text/plain": printable(text)}
