"""`report.html`: one file that needs no network and runs no script."""

from pathlib import Path

import jinja2

from maskwright import files
from maskwright.config.request import flatten
from maskwright.health.verdict import Status
from maskwright.reporting import charts, formatting
from maskwright.telemetry.history import History


def write(run: Path, history: History, status: Status) -> Path:
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    start = history.start
    facts = [*formatting.start(start).splitlines()] if start else []
    facts += [f"Last {formatting.step(history.steps[-1], history, running=False)}"] if history.steps else []
    page = template.render(
        name=run.resolve().name,
        status=status,
        facts=facts,
        evaluation=formatting.evaluation(history.evals[-1]) if history.evals else "",
        charts=charts.draw(history, status.findings) if history.steps else "",
        samples=history.samples,
        audit=formatting.audit(start.corpus) if start and "sentences" in start.corpus else [],
        settings={key: value for key, value in flatten(start.settings).items() if value not in (None, [])}
        if start
        else {},
    )
    try:
        files.write_atomically(run / "report.html", page)
    except OSError as error:
        raise files.write_failure(error, "the report", run, len(page)) from None
    return run / "report.html"
