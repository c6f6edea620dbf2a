"""Events and results as lines of text, shared by the terminal, `status` and the report."""

import math
import time
from collections.abc import Mapping
from typing import Any

from maskwright import units
from maskwright.telemetry.events import Eval, Finding, Plan, Start, Step
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Activity


def start(event: Start) -> str:
    devices = event.device + (f" × {event.processes} processes" if event.processes > 1 else "")
    data = event.corpus
    amount = f"{units.count(data['tokens'])} tokens in " if "tokens" in data else ""
    amount += (
        units.plural(data["documents"], "document")
        if "documents" in data
        else units.plural(data["examples"], "example")
    )
    model = f"{event.model}, {units.count(event.parameters)} parameters"
    return f"Device: {devices}, {event.precision}\nModel: {model}\nCorpus: {amount}"


def plan(event: Plan) -> str:
    return (
        f"Plan: {units.plural(event.total_steps, 'step')} of {event.batch_size} × {event.seq_len} tokens "
        f"(micro-batch {event.micro_batch}), {event.passes:.3g} passes over the data; peak rate {event.lr:.2g}; "
        f"about {units.count(event.tokens_per_second)} tokens/s, {units.duration(event.seconds_left)} to go"
    )


def baseline(history: History) -> float:
    if history.evals and history.pretrains:
        return history.evals[-1].baseline
    return float(history.start.corpus.get("baseline", math.nan)) if history.start else math.nan


def step(event: Step, history: History, running: bool = True) -> str:
    finished = history.end and history.end.state == "finished"
    total = f"/{max(event.step, history.plan.total_steps):,}" if history.plan and not finished else ""
    several = len(event.losses) > 1
    parts = [f"step {event.step:,}{total}", f"loss {event.loss:.3f}"]
    parts += [f"= {' + '.join(f'{name} {loss:.3f}' for name, loss in event.losses.items())}"] if several else []
    for value, text in (
        (baseline(history), f"(baseline {baseline(history):.2f})"),
        (event.lr, f"lr {event.lr:.2e}"),
        (event.tokens_per_second, f"{units.count(event.tokens_per_second)} tokens/s"),
        (event.utilisation, f"({event.utilisation:.0%} of peak)"),
    ):
        parts += [text] if math.isfinite(value) else []
    if math.isfinite(event.seconds_left) and running:
        parts.append(f"{units.duration(event.seconds_left)} left")
    return "  ".join(parts)


def evaluation(event: Eval) -> str:
    head = f"held-out at step {event.step:,}: loss {event.loss:.3f} (baseline {event.baseline:.3f})"
    if event.metrics:
        return f"{head}, {metrics(event.metrics, event.trivial_metrics)}"
    lines = [f"{head}, accuracy {event.accuracy:.1%}"]
    for name, scores in event.objectives.items() if len(event.objectives) > 1 else ():
        perplexity = f", perplexity {scores['perplexity']:.1f}" if "perplexity" in scores else ""
        lines.append(
            f"  {name}: loss {scores['loss']:.3f} (baseline {scores['baseline']:.3f}), "
            f"accuracy {scores['accuracy']:.1%}{perplexity}"
        )
    return "\n".join(lines)


def metrics(scores: Mapping[str, float], trivial: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f} (baseline {trivial[name]:.3f})" for name, value in scores.items())


def finding(event: Finding) -> str:
    fix = "" if event.fix.startswith("Nothing to do.") else f"\n  Fix: {event.fix}"
    return f"{'note' if event.severity == 'info' else event.severity} [{event.code}]: {event.message}{fix}"


def activity(now: Activity) -> str:
    elapsed = time.monotonic() - now.since
    parts = [now.name, now.detail]
    if now.total and now.done:
        share = min(1.0, now.done / now.total)
        parts += [f"{share:.0%}", f"{units.duration(elapsed * (1 - share) / share)} left"]
    elif now.done:
        parts.append(f"{units.count(now.done)} characters")
    return f"{', '.join(filter(None, parts))} ({units.duration(elapsed)})"


def audit(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    def lengths(name: str) -> str:
        return "median {median:,} tokens, 95% within {p95:,}, longest {max:,}".format(**report[name])

    def such_as(examples: list[str]) -> str:
        return f", such as {', '.join(examples)}" if examples else ""

    worst = f"; worst: {report['worst_duplicate'][:60]!r}" if report["worst_duplicate"] else ""
    return [
        ("documents", f"{report['documents']:,}; stored as passages of {lengths('document_tokens')}"),
        ("sentences", f"{report['sentences']:,}; {lengths('sentence_tokens')}"),
        ("tokens", f"{report['tokens']:,}, of which {report['held_out_tokens']:,} held out"),
        ("vocabulary", f"{report['vocab_size']:,} pieces, {report['characters_per_token']:.1f} characters a token"),
        ("unknown tokens", f"{report['unknown_rate']:.3%}{such_as(list(map(repr, report['unknown_examples'])))}"),
        ("characters lost", f"{report['lost_rate']:.3%}{such_as(report['lost_examples'])}"),
        ("duplicates", f"{report['duplicate_rate']:.1%} of the text{worst}"),
        ("baseline", f"{report['baseline']:.2f} nats from word frequencies alone"),
    ]
