"""Writes `report.html`: one file that needs no network and runs no script."""

from pathlib import Path

import jinja2

from maskwright import files
from maskwright.health.verdict import Status
from maskwright.ownership import Ledger
from maskwright.reporting import charts, formatting, relevant_settings
from maskwright.telemetry.history import History


def write(run: Path, history: History, status: Status) -> Path:
    """Write the report in the run's folder, and return its path."""
    page = _render(run.resolve().name, history, status)
    path = run / "report.html"
    try:
        Ledger(run, "report", _looks_like_a_report).write(path.name, page)
    except OSError as error:
        raise files.write_failure(error, "the report", run, len(page)) from None
    return path


def _looks_like_a_report(path: Path) -> bool:
    page = path.read_bytes()
    return b": Maskwright report</title>" in page and page.endswith(b"</html>")


def _render(name: str, history: History, status: Status) -> str:
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    corpus = history.start.corpus if history.start else {}
    return template.render(
        name=name,
        status=status,
        adaptation=formatting.adaptation(history),
        facts=_facts(history),
        evaluation=formatting.evaluation(history.evals[-1]) if history.evals else "",
        charts=charts.draw(history, status.findings) if history.steps else "",
        samples=history.samples,
        audit=formatting.audit(corpus) if "sentences" in corpus else [],
        settings=relevant_settings.of_run(history.start) if history.start else {},
    )


def _facts(history: History) -> list[str]:
    """Return a line each on the device, the model, the corpus and the last step."""
    facts = []
    if history.start:
        facts += formatting.start(history.start).splitlines()
    if history.steps:
        facts.append(f"Last {formatting.step(history.steps[-1], history, running=False)}")
    return facts
