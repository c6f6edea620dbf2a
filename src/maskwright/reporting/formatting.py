"""Events and results as lines of text, shared by the terminal, `status` and the report."""

import math
import re
import statistics
import time
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.telemetry.events import Eval, Finding, Plan, Reference, Start, Step, Tradeoff
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Activity

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BLOCKS = " ▁▂▃▄▅▆▇█"
# Several steps share a column once there are enough, so that the trend shows through the noise. Both are guesses.
_STEPS_PER_COLUMN = 8
_MIN_COLUMNS = 12


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that users' data cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0]).strip("'"), text)


def start(event: Start) -> str:
    """Return three lines: the device, the model and the corpus."""
    devices = f"{event.device} × {event.processes} processes" if event.processes > 1 else event.device
    model = f"{event.model}, {units.count(event.parameters)} parameters"
    return f"Device: {devices}, {event.precision}\nModel: {model}\nCorpus: {_corpus_size(event.corpus)}"


def _corpus_size(corpus: Mapping[str, Any]) -> str:
    noun = "document" if "documents" in corpus else "example"
    size = units.plural(corpus[f"{noun}s"], noun)
    return f"{units.count(corpus['tokens'])} tokens in {size}" if "tokens" in corpus else size


def plan(event: Plan, history: History) -> str:
    """Return a line on the run's length, batch, learning rate and speed, and one for each phase and fast path."""
    about = "about " if time_budget(history) else ""
    steps = f"{about}{units.plural(event.total_steps, 'step')}"
    speed = f"about {units.count(event.tokens_per_second)} tokens/s, {units.duration(event.seconds_left)} to go"
    shape = f"{event.batch_size} × {event.seq_len} tokens (micro-batch {event.micro_batch})"
    rest = f"{event.passes:.3g} epochs; peak learning rate {event.lr:.2g}; {speed}"
    choices = [f"  {choice}" for choice in event.execution]
    if not (history.start and len(history.start.settings["phases"]) > 1):
        return "\n".join([f"Plan: {steps} of {shape}, {rest}", *choices])
    settings = Settings.model_validate(history.start.settings)
    total_share = sum(phase.share for phase in settings.phases)
    lines = [f"Plan: {steps} in {len(settings.phases)} phases, now of {shape}, {rest}"]
    for number, (given, phase) in enumerate(zip(settings.phases, settings.phase_list(), strict=True), 1):
        lines.append(
            f"  phase {number}: {given.share / total_share:.0%} of the budget, "
            f"{phase.batch_size} × {phase.seq_len} tokens, peak learning rate {phase.lr:.2g}"
        )
    return "\n".join([*lines, *choices])


def forecast(plan: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a forecast as table rows of label and value. Each figure is followed by how it is known."""
    basis = plan["basis"]
    shape = (
        f"{plan['batch_size']:,} × {plan['seq_len']:,} tokens, {plan['micro_batch']:,} rows at a time on each device"
    )
    return [
        ("hardware", plan["hardware"]),
        ("model", ", ".join(filter(None, [plan["size"], f"{units.count(plan['parameters'])} parameters"]))),
        ("text", f"{units.count(plan['corpus_tokens'])} tokens ({basis['corpus_tokens']})"),
        ("batch", shape),
        ("steps", f"{plan['total_steps']:,}, or {plan['passes']:,.2f} epochs"),
        ("memory", f"{units.size(plan['memory'])} on each device ({basis['memory']})"),
        ("speed", f"{units.count(plan['tokens_per_second'])} tokens/s ({basis['tokens_per_second']})"),
        ("time", f"{units.duration(plan['seconds_left'])} ({basis['seconds_left']})"),
    ]


def time_budget(history: History) -> float | None:
    """Return the run's budget in seconds, if it is one of time."""
    budget = history.start.settings.get("time") if history.start else None
    return units.parse_duration(budget) if budget else None


def share_done(event: Step, history: History) -> float:
    """Return how much of the budget is spent at this step."""
    if seconds := time_budget(history):
        return 1 - event.seconds_left / seconds
    return event.step / max(1, history.plan.total_steps) if history.plan else 0


def baseline(history: History) -> float:
    """Return the baseline to show beside a training loss: the validation set's, and NaN until it has been scored."""
    if history.start and history.distils:  # whose validation loss is another one, on labels
        return float(history.start.corpus["baseline"])
    return history.evals[-1].baseline if history.evals else math.nan


def first_objective_loss(event: Step) -> float:
    """Return the training loss that is plotted against the baseline: the first objective's, or else the total."""
    return next(iter(event.losses.values()), event.loss)


def step(event: Step, history: History, running: bool = True) -> str:
    """Return the progress line for a step, without the figures that are unknown."""
    position = f"step {event.step:,}"
    # The steps that a time budget will buy are only an estimate.
    if history.plan and not history.has_finished and not time_budget(history):
        position += f"/{max(event.step, history.plan.total_steps):,}"
    parts = [position, f"loss {event.loss:.3f}"]
    if len(event.losses) > 1:
        # Not shown as a sum, since the objectives may have weights.
        terms = ", ".join(f"{name} {loss:.3f}" for name, loss in event.losses.items())
        parts.append(f"({terms})")
    if math.isfinite(baseline_loss := baseline(history)):
        parts.append(f"(baseline {baseline_loss:.2f})")
    if math.isfinite(event.lr):
        parts.append(f"lr {event.lr:.2e}")
    if math.isfinite(event.tokens_per_second):
        parts.append(f"{units.count(event.tokens_per_second)} tokens/s")
    if math.isfinite(event.utilisation):
        parts.append(f"({event.utilisation:.0%} of peak)")
    if math.isfinite(event.seconds_left) and running:
        parts.append(f"{units.duration(event.seconds_left)} left")
    return "  ".join(parts)


def evaluation(event: Eval) -> str:
    """Return the validation results, with a line for each objective if there are several."""
    head = f"validation at step {event.step:,}: loss {event.loss:.3f} (baseline {event.baseline:.3f})"
    if event.metrics:
        scores = (
            f"{name} {units.score(name, value)} (baseline {units.score(name, event.trivial_metrics[name])})"
            for name, value in event.metrics.items()
        )
        return f"{head}, {', '.join(scores)}"
    lines = [f"{head}, accuracy {event.accuracy:.1%}"]
    if len(event.objectives) > 1:
        lines += [f"  {name}: {_objective_scores(of)}" for name, of in event.objectives.items()]
    return "\n".join(lines)


def _objective_scores(scores: Mapping[str, float]) -> str:
    text = f"loss {scores['loss']:.3f} (baseline {scores['baseline']:.3f}), accuracy {scores['accuracy']:.1%}"
    return f"{text}, perplexity {scores['perplexity']:.1f}" if "perplexity" in scores else text


def reference(event: Reference) -> str:
    scores = ", ".join(f"{name} {units.score(name, value)}" for name, value in event.metrics.items())
    if event.name == "teacher":
        return f"The teacher: {scores}"
    return f"TF-IDF, fitted on {units.plural(event.examples, 'example')}: {scores}"


def tradeoff(event: Tradeoff, references: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    """Return a header, a row for each model, and one for TF-IDF if it is among the references."""
    first = next(iter(event.models.values()))
    rows = [["", event.metric or "score", "agreement", "ms for one text", "texts a second", "MB"]]
    for name, of in event.models.items():
        speed = f"{of['texts_per_second']:,.0f}"
        rows.append(
            [
                f"{name}, refused" if name == "int8" and event.int8_refusal else name,
                f"{of['score']:.3f}" if event.metric else "no labels",
                f"{of['agreement']:.3f}",
                f"{of['milliseconds']:.2f}",
                speed if of is first else f"{speed} ({of['texts_per_second'] / first['texts_per_second']:.1f}×)",
                f"{of['megabytes']:,.1f}",
            ]
        )
    if event.metric and event.metric in (tfidf := references.get("tfidf", {})):
        rows.append(["TF-IDF", f"{tfidf[event.metric]:.3f}", "", "", "", ""])
    return rows


def tradeoff_conditions(event: Tradeoff) -> str:
    return (
        f"On {units.plural(event.examples, 'held-out example')} and {units.plural(event.threads, 'CPU thread')}, "
        "tokenizing included. int8 runs in onnxruntime, and the rest in torch."
    ) + " The head was refitted with these examples, so only the difference in score counts." * event.are_fitted


def finding(event: Finding) -> str:
    """Return a finding's message, and below it the fix if that asks anything of the user."""
    label = "note" if event.severity == "info" else event.severity
    text = f"{label} [{event.code}]: {event.message}"
    return f"{text}\n  Fix: {event.fix}" if event.needs_action else text


def activity(now: Activity) -> str:
    """Return the current stage, with its progress and the time it has taken."""
    elapsed = time.monotonic() - now.since
    parts = [now.name, now.detail]
    if now.total and now.done:
        share = min(1.0, now.done / now.total)
        seconds_left = elapsed * (1 - share) / share
        parts += [f"{share:.0%}", f"{units.duration(seconds_left)} left"]
    elif now.done:
        parts.append(f"{units.count(now.done)} {now.unit}")
    return f"{', '.join(filter(None, parts))} ({units.duration(elapsed)})"


def audit(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a corpus's audit as table rows of label and value."""

    def lengths(name: str) -> str:
        return "median {median:,} tokens, 95% within {p95:,}, longest {max:,}".format(**report[name])

    worst = f"; worst: {report['worst_duplicate'][:60]!r}" if report["worst_duplicate"] else ""
    rows = [
        ("documents", f"{report['documents']:,}; stored as passages of {lengths('document_tokens')}"),
        ("sentences", f"{report['sentences']:,}; {lengths('sentence_tokens')}"),
        ("tokens", f"{report['tokens']:,}, of which {report['held_out_tokens']:,} held out"),
        ("vocabulary", f"{report['vocab_size']:,} tokens, {report['characters_per_token']:.1f} characters a token"),
        ("unknown tokens", f"{report['unknown_rate']:.3%}{_such_as(map(repr, report['unknown_examples']))}"),
        ("characters lost", f"{report['lost_rate']:.3%}{_such_as(report['lost_examples'])}"),
        ("duplicates", f"{report['duplicate_rate']:.1%} of the text{worst}"),
        ("entropy", f"{report['baseline']:.2f} nats a token, from the training text's word frequencies"),
    ]
    if "removed" in report:
        rows.append(("removed", removed(report["removed"])))
    if "added_words" in report:
        rows.append(("added", added_words(report["added_words"])))
    return rows


def removed(report: Mapping[str, Any]) -> str:
    """Return what `--dedup` left out."""
    if not report["documents"]:
        return "no document, since none is a duplicate"
    kinds = f"{report['exact']:,} exact duplicates, {report['near']:,} near ones"
    if report["validation"]:
        kinds += f", {report['validation']:,} copies of validation text"
    size = f"{units.plural(report['documents'], 'document')} of {units.count(report['characters'])} characters"
    return f"{size} ({kinds}), such as {report['examples'][0]}"


def added_words(report: Mapping[str, Any]) -> str:
    """Return what `--add-words` added, and what that saves."""
    saving = f"{report['tokens_per_word_before']:.3f} tokens a word before, {report['tokens_per_word_after']:.3f} after"
    return f"{units.plural(report['tokens'], 'token')}{_such_as(map(repr, report['examples']))}; {saving}"


def _such_as(examples: Iterable[str]) -> str:
    listed = ", ".join(examples)
    return f", such as {listed}" if listed else ""


def loss_plot(history: History, width: int = 60, height: int = 6, counted: str = "steps") -> list[str]:
    """Return the lines of a bar chart of the first objective's training loss, with the baseline dotted."""
    steps = [event for event in history.steps if math.isfinite(first_objective_loss(event))]
    if len(steps) < 2:
        return []
    levels, guessing = _column_means(steps, width), baseline(history)
    shown = [*levels, guessing] if math.isfinite(guessing) else levels
    top, lowest = max(shown), min(shown)
    # The axis spans at least 30% of the top value, so that a flat line looks flat, and is never empty.
    bottom = min(lowest - 0.05 * (top - lowest), 0.7 * top - 1e-9)
    bars = [(level - bottom) / ((top - bottom) / height) for level in shown]
    baseline_row = min(height - 1, int(bars.pop())) if math.isfinite(guessing) else None
    labels = {height - 1: f"{top:.2f}", 0: f"{bottom:.2f}"}
    lines = []
    for row in reversed(range(height)):
        cells = "".join(_BLOCKS[min(8, max(0, round(8 * (bar - row))))] for bar in bars)
        if row == baseline_row:
            cells = f"{cells.replace(' ', '·')} baseline {guessing:.2f}"
        lines.append(f"{labels.get(row, ''):>6} │{cells}".rstrip())
    return [*lines, f"{'':6} └ training loss, {counted} {steps[0].step:,} to {steps[-1].step:,}"]


def _column_means(steps: list[Step], max_columns: int) -> list[float]:
    """Return the mean loss in each of several equal ranges of steps, leaving out empty ranges."""
    num_columns = min(max_columns, len(steps), max(_MIN_COLUMNS, len(steps) // _STEPS_PER_COLUMN))
    first, span = steps[0].step, steps[-1].step - steps[0].step + 1
    columns = groupby(steps, lambda event: (event.step - first) * num_columns // span)
    return [statistics.fmean(map(first_objective_loss, column)) for _, column in columns]
