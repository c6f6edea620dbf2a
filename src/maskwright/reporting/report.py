"""Writes `report.html`: one file that needs no network and runs no script."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from maskwright import units
from maskwright.config.catalogue import in_effect
from maskwright.config.request import flatten
from maskwright.health.verdict import Status
from maskwright.reporting import charts, formatting
from maskwright.storage import output_folder
from maskwright.telemetry.history import History


def write(run: Path, history: History, status: Status, path: Path | None = None) -> Path:
    """Write a run's report, by default in its folder, and return its path."""
    return _save(path or run / "report.html", _render(run.resolve().name, history, status))


def write_several(runs: Mapping[Path, tuple[History, Status]], path: Path) -> Path:
    """Write one page with a table of the runs, and their curves in the same charts."""
    shared = os.path.commonpath([run.absolute() for run in runs])
    named = {os.path.relpath(run.absolute(), shared): examined for run, examined in runs.items()}
    histories = {name: history for name, (history, _) in named.items()}
    settings = [in_effect(flatten(history.start.settings)) if history.start else {} for history in histories.values()]
    by_key = {key: [each.get(key, "") for each in settings] for of_run in settings for key in of_run}
    page = _template("comparison.html").render(
        name=units.plural(len(runs), "run"),
        runs=[(name, status, _exported_scores(history)) for name, (history, status) in named.items()],
        charts=charts.draw_several(histories),
        differences={key: values for key, values in by_key.items() if any(each != values[0] for each in values)},
    )
    return _save(path, page)


def _exported_scores(history: History) -> str:
    return formatting.evaluation(history.exported) if history.exported else ""


def _score_columns(history: History) -> dict[str, dict[str, str]]:
    """Return the exported model's metrics, and those of all that it is compared with."""
    result = history.exported
    if not (result and result.metrics):
        return {}
    start = history.evals[0]
    columns = {
        f"This model (step {result.step:,})": result.metrics,
        "Before training": start.metrics if start.step == 0 < result.step else {},
        "Teacher": history.reference_metrics.get("teacher", {}),
        "TF-IDF": history.reference_metrics.get("tfidf", {}),
        "Trivial answer": result.trivial_metrics,
    }
    return {name: {metric: units.score(metric, of[metric]) for metric in of} for name, of in columns.items() if of}


def _marked(text: str, marks: list[list[Any]]) -> Iterator[tuple[str, str | None, bool]]:
    """Yield a text in parts: each with its label if it is a span, and whether the other side has that span too."""
    done = 0
    for start, end, label, is_right in sorted(marks, key=lambda mark: (mark[0], -mark[1])):
        if start >= done:  # a span within another cannot be drawn
            yield from ((text[done:start], None, False), (text[start:end], label, is_right))
            done = end
    yield text[done:], None, False


def _save(path: Path, page: str) -> Path:
    with output_folder.writing(path, "report") as draft:
        draft.write_bytes(page.encode(errors="backslashreplace"))
    return path


def _template(name: str) -> jinja2.Template:
    return jinja2.Environment(loader=jinja2.PackageLoader("maskwright.reporting"), autoescape=True).get_template(name)


def _render(name: str, history: History, status: Status) -> str:
    corpus = history.start.corpus if history.start else {}
    analysis = history.exported.analysis if history.exported else {}
    return _template("run.html").render(
        name=name,
        status=status,
        is_tagger=bool(history.start and history.start.settings.get("task") == "tag"),
        marked=_marked,
        adaptation=_adaptation(history),
        facts=_facts(history),
        evaluation=_exported_scores(history),
        tradeoff=formatting.tradeoff(history.tradeoff, history.reference_metrics) if history.tradeoff else [],
        conditions=formatting.tradeoff_conditions(history.tradeoff) if history.tradeoff else "",
        scores=_score_columns(history),
        analysis=analysis,
        reliability=charts.draw_reliability(analysis["reliability"]) if "reliability" in analysis else "",
        charts=charts.draw(history, status.findings) if history.steps else "",
        samples=history.samples,
        audit=formatting.audit(corpus) if "sentences" in corpus else [],
        settings=in_effect(flatten(history.start.settings)) if history.start else {},
    )


def _facts(history: History) -> list[str]:
    """Return a line each on the device, the model, the corpus and the last step."""
    facts = formatting.start(history.start).splitlines() if history.start else []
    return facts + [f"Last {formatting.step(last, history, running=False)}" for last in history.steps[-1:]]


def _adaptation(history: History) -> dict[str, str]:
    """Return a continued model's validation scores before and after; none for a run from scratch."""
    if history.starting_loss is None or len(history.evals) < 2:
        return {}
    before, after = history.evals[0], history.exported or history.evals[0]
    return {
        "validation loss": f"{before.loss:.3f} before, {after.loss:.3f} after",
        "accuracy": f"{before.accuracy:.1%} before, {after.accuracy:.1%} after",
    }
