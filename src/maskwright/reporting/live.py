"""The part of a terminal or of a notebook that is redrawn in place."""

import sys
import time
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from maskwright.health.verdict import assess
from maskwright.reporting import formatting
from maskwright.reporting.formatting import printable
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log, StageKind

_HEALTH_COLOURS = {"healthy": "green", "unhealthy": "yellow", "unknown": "default"}
_NOTEBOOK_WIDTH = 60


class TerminalDisplay:
    def __init__(self, stream: TextIO) -> None:
        self.console = Console(file=stream, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def print(self, text: str, style: str) -> None:
        self.console.print(Text(text, style))

    def show(self, history: History, log: Log) -> None:
        if not log.speaks:
            self.close()
            return
        self._live.start()
        self.console.show_cursor()  # a killed process could not bring it back
        self._live.update(Group(*self._parts(history, log)), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _parts(self, history: History, log: Log) -> list[RenderableType]:
        now = log.activity
        width = max(20, min(self.console.width, 100) - 24)
        doing = Text(printable(formatting.activity(now)), "dim")
        if now.kind is not StageKind.TRAINING or not (history.steps and history.plan):
            return [doing, ProgressBar(now.total, now.done, width + 8), Text()] if now.total else [doing]
        last = history.steps[-1]
        status = assess(history)
        return [
            Text(),
            Text("\n".join(formatting.loss_plot(history, width, 5)), "cyan"),
            ProgressBar(1, formatting.share_done(last, history), width + 8),
            Text(),
            Text(formatting.step(last, history), "bold"),
            Text(status.verdict, _HEALTH_COLOURS[status.health]),
            *([doing] if time.time() - last.time > 2 else []),
        ]


class NotebookDisplay:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._handle = sys.modules["IPython.display"].display(_plain(""), raw=True, display_id=True)
        self._summary = ""

    def print(self, text: str, style: str) -> None:
        self._stream.write(text + "\n")

    def show(self, history: History, log: Log) -> None:
        now = log.activity
        if now.kind is StageKind.TRAINING and history.steps and history.plan:
            last = history.steps[-1]
            bar = "█" * round(_NOTEBOOK_WIDTH * formatting.share_done(last, history))
            self._summary = "\n".join(formatting.loss_plot(history, _NOTEBOOK_WIDTH, 5))
            lines = [
                self._summary,
                f"{bar:░<{_NOTEBOOK_WIDTH}}",
                formatting.step(last, history),
                assess(history).verdict,
            ]
        else:
            lines = [self._summary, formatting.activity(now)]
        self._handle.update(_plain("\n".join(filter(None, lines))), raw=True)

    def close(self) -> None:
        self._handle.update(_plain(self._summary), raw=True)


def _plain(text: str) -> dict[str, Any]:
    return {"text/plain": printable(text)}
