"""The part of a terminal that is redrawn in place."""

import time
from typing import IO, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from maskwright.health.verdict import assess
from maskwright.reporting import formatting
from maskwright.reporting.safe_stream import SafeStream, printable
from maskwright.reporting.text_plot import loss_plot
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log, StageKind

HEALTH_COLOURS = {"healthy": "green", "unhealthy": "yellow", "unknown": "default"}


class LiveDisplay:
    def __init__(self, stream: SafeStream) -> None:
        self.console = Console(file=cast(IO[str], stream), markup=False, highlight=False, emoji=False)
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
            Text("\n".join(loss_plot(history, width, 5)), "cyan"),
            ProgressBar(1, formatting.share_done(last, history), width + 8),
            Text(),
            Text(formatting.step(last, history), "bold"),
            Text(status.verdict, HEALTH_COLOURS[status.health]),
            *([doing] if time.time() - last.time > 2 else []),
        ]
