"""Events and results as lines of text, shared by the terminal, `status` and the report."""

import math
import time
from collections.abc import Mapping
from typing import Any

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.telemetry.events import Eval, Finding, Plan, Reference, Start, Step
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Activity


def start(event: Start) -> str:
    """Return three lines: the device, the model and the corpus."""
    devices = event.device
    if event.processes > 1:
        devices += f" × {event.processes} processes"
    model = f"{event.model}, {units.count(event.parameters)} parameters"
    return f"Device: {devices}, {event.precision}\nModel: {model}\nCorpus: {_corpus_size(event.corpus)}"


def _corpus_size(corpus: Mapping[str, Any]) -> str:
    if "documents" in corpus:
        size = units.plural(corpus["documents"], "document")
    else:
        size = units.plural(corpus["examples"], "example")
    if "tokens" in corpus:
        return f"{units.count(corpus['tokens'])} tokens in {size}"
    return size


def plan(event: Plan, history: History) -> str:
    """Return a line on the run's length, batch size, learning rate and expected speed, and one for each phase."""
    about = "about " if time_budget(history) else ""
    steps = f"{about}{units.plural(event.total_steps, 'step')}"
    speed = f"about {units.count(event.tokens_per_second)} tokens/s, {units.duration(event.seconds_left)} to go"
    shape = f"{event.batch_size} × {event.seq_len} tokens (micro-batch {event.micro_batch})"
    rest = f"{event.passes:.3g} epochs; peak learning rate {event.lr:.2g}; {speed}"
    if not (history.start and len(history.start.settings["phases"]) > 1):
        return f"Plan: {steps} of {shape}, {rest}"
    settings = Settings.model_validate(history.start.settings)
    total_share = sum(phase.share for phase in settings.phases)
    lines = [f"Plan: {steps} in {len(settings.phases)} phases, now of {shape}, {rest}"]
    for number, (given, phase) in enumerate(zip(settings.phases, settings.phase_list(), strict=True), 1):
        lines.append(
            f"  phase {number}: {given.share / total_share:.0%} of the budget, "
            f"{phase.batch_size} × {phase.seq_len} tokens, peak learning rate {phase.lr:.2g}"
        )
    return "\n".join(lines)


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
    """Return the baseline to show beside a loss: always the validation set's, and NaN until it has been scored."""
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
    baseline_loss = baseline(history)
    if math.isfinite(baseline_loss):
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
        return f"{head}, {metrics(event.metrics, event.trivial_metrics)}"
    lines = [f"{head}, accuracy {event.accuracy:.1%}"]
    if len(event.objectives) > 1:
        lines += [f"  {name}: {_objective_scores(scores)}" for name, scores in event.objectives.items()]
    return "\n".join(lines)


def _objective_scores(scores: Mapping[str, float]) -> str:
    text = f"loss {scores['loss']:.3f} (baseline {scores['baseline']:.3f}), accuracy {scores['accuracy']:.1%}"
    if "perplexity" in scores:
        text += f", perplexity {scores['perplexity']:.1f}"
    return text


def metrics(scores: Mapping[str, float], trivial: Mapping[str, float]) -> str:
    """Return a fine-tuning task's scores, each beside that of the trivial answer."""
    return ", ".join(
        f"{name} {units.score(name, value)} (baseline {units.score(name, trivial[name])})"
        for name, value in scores.items()
    )


def reference(event: Reference) -> str:
    scores = ", ".join(f"{name} {units.score(name, value)}" for name, value in event.metrics.items())
    return f"TF-IDF, fitted on {units.plural(event.examples, 'example')}: {scores}"


def finding(event: Finding) -> str:
    """Return a finding's message, and below it the fix if that asks anything of the user."""
    label = "note" if event.severity == "info" else event.severity
    text = f"{label} [{event.code}]: {event.message}"
    if event.needs_action:
        text += f"\n  Fix: {event.fix}"
    return text


def activity(now: Activity) -> str:
    """Return the current stage, with its progress and the time it has taken."""
    elapsed = time.monotonic() - now.since
    parts = [now.name, now.detail]
    if now.total and now.done:
        share = min(1.0, now.done / now.total)
        seconds_left = elapsed * (1 - share) / share
        parts += [f"{share:.0%}", f"{units.duration(seconds_left)} left"]
    elif now.done:
        parts.append(f"{units.count(now.done)} characters")
    return f"{', '.join(filter(None, parts))} ({units.duration(elapsed)})"


def audit(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a corpus's audit as table rows of label and value."""

    def lengths(name: str) -> str:
        return "median {median:,} tokens, 95% within {p95:,}, longest {max:,}".format(**report[name])

    def such_as(examples: list[str]) -> str:
        return f", such as {', '.join(examples)}" if examples else ""

    unknown_examples = [repr(example) for example in report["unknown_examples"]]
    worst = f"; worst: {report['worst_duplicate'][:60]!r}" if report["worst_duplicate"] else ""
    rows = [
        ("documents", f"{report['documents']:,}; stored as passages of {lengths('document_tokens')}"),
        ("sentences", f"{report['sentences']:,}; {lengths('sentence_tokens')}"),
        ("tokens", f"{report['tokens']:,}, of which {report['held_out_tokens']:,} held out"),
        ("vocabulary", f"{report['vocab_size']:,} tokens, {report['characters_per_token']:.1f} characters a token"),
        ("unknown tokens", f"{report['unknown_rate']:.3%}{such_as(unknown_examples)}"),
        ("characters lost", f"{report['lost_rate']:.3%}{such_as(report['lost_examples'])}"),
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
    examples = f", such as {', '.join(map(repr, report['examples']))}" if report["examples"] else ""
    saving = f"{report['tokens_per_word_before']:.3f} tokens a word before, {report['tokens_per_word_after']:.3f} after"
    return f"{units.plural(report['tokens'], 'token')}{examples}; {saving}"


def adaptation(history: History) -> list[tuple[str, str]]:
    """Return table rows of a continued model's validation scores before and after; none for a run from scratch."""
    if history.starting_loss is None or len(history.evals) < 2:
        return []
    before = history.evals[0]
    after = history.exported or before
    return [
        ("validation loss", f"{before.loss:.3f} before, {after.loss:.3f} after"),
        ("accuracy", f"{before.accuracy:.1%} before, {after.accuracy:.1%} after"),
    ]
