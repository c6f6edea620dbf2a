"""Is the model learning? Checks on the held-out loss."""

from collections.abc import Iterator, Mapping

from maskwright.health import corpus
from maskwright.health.settings import Choices, choices
from maskwright.telemetry.events import Eval, Finding
from maskwright.telemetry.history import History

_PAIRS = ("nsp", "sop")
_STEPS_AFTER_WARMUP = 200
# A pair task starts to learn only once the model reads fairly well.
_PAIR_TOKENS = 200e6
_SHORTEST_JUDGED = 100


def is_stuck(name: str, scores: Mapping[str, float]) -> bool:
    """No better than frequencies, and not hurt by the wrong context. Knowing the topic alone gains up to 0.2."""
    gain = scores["baseline"] - scores["loss"]
    if name in _PAIRS:
        return gain < 0.005 and scores["accuracy"] < 0.5 + 1 / max(1, scores.get("targets", 1)) ** 0.5
    return gain < 0.03 * scores["baseline"] and scores.get("wrong_context", 0) - scores["loss"] < 0.3


def plateau(history: History) -> Iterator[Finding]:
    run = choices(history)
    if not (run and history.plan and history.evals and history.pretrains):
        return
    last, ended = history.evals[-1], bool(history.end and history.end.state == "finished")
    settled = last.step >= history.plan.warmup_ends + _STEPS_AFTER_WARMUP
    for name, scores in _objectives(last).items():
        if "/" in name:
            continue
        earlier = [_objectives(result)[name] for result in history.evals if name in _objectives(result)]
        level = f"{scores['loss']:.2f}, against {scores['baseline']:.2f}"
        if not is_stuck(name, scores):
            if ("plateau", name) in history.findings:
                message = f"{name} has left its plateau: the held-out loss is {level} for guessing."
                yield Finding("plateau", "info", message, "Nothing to do.", last.step, name)
        elif name in _PAIRS:
            if settled and last.step * run.tokens_per_update >= _PAIR_TOKENS:
                message = f"{name} is at chance after {last.step:,} steps: {scores['accuracy']:.0%} right."
                fix = "Check that documents hold sentences in their order, or drop it with --set objective.names=mlm."
                yield Finding("plateau", "warning", message, fix, last.step, name)
        elif any(one["loss"] < 0.9 * one["baseline"] for one in earlier):
            # It did learn. If the training loss is still low this is overfitting, which has its own check.
            if history.training_loss(last.step, name) > 0.9 * scores["baseline"]:
                message = f"{name} had learned, but its held-out loss is back at {level} for guessing."
                yield Finding(
                    "collapse", "warning", message, f"Start a new run with --lr {run.lr / 3:.1g}", last.step, name
                )
        elif settled or (ended and last.step >= _SHORTEST_JUDGED):
            yield _plateau(name, scores, level, history, run, ended)
        elif ended:
            message = f"After only {last.step} steps the held-out loss is {level} for guessing from word frequencies."
            yield Finding("too-short", "info", message, "Repeat the command with a larger budget.", last.step)


def _objectives(result: Eval) -> Mapping[str, Mapping[str, float]]:
    return result.objectives or {"mlm": {"loss": result.loss, "baseline": result.baseline, "accuracy": result.accuracy}}


def _plateau(
    name: str, scores: Mapping[str, float], level: str, history: History, run: Choices, ended: bool
) -> Finding:
    step = history.evals[-1].step
    wrong = f", and {scores['wrong_context']:.2f} given the wrong context" if "wrong_context" in scores else ""
    suspects = _suspects(history, run)
    message = (
        f"{name} {'ended without learning' if ended else 'is not learning'}: after {step:,} steps the held-out loss is "
        f"{level} for guessing from word frequencies{wrong}. "
        f"Suspects, likeliest first: {'; '.join(cause for cause, _ in suspects)}."
    )
    flags = " ".join(remedy for _, remedy in suspects if remedy)
    fix = f"Start a new run with {flags}" if flags else "Read a sample of the text: it should be running sentences."
    return Finding("plateau", "warning", message, fix, step, name)


def _suspects(history: History, run: Choices) -> list[tuple[str, str]]:
    """Each with the flags that remove it."""
    assert history.start and history.plan
    audit, step = history.start.corpus, history.evals[-1].step
    ranked = [
        (run.lr > 2 * run.usual_lr, f"a high learning rate ({run.lr:.2g})", f"--lr {run.usual_lr / 2:.1g}"),
        (run.lr < run.usual_lr / 30, f"a low learning rate ({run.lr:.2g})", f"--lr {run.usual_lr / 2:.1g}"),
        (run.warmup == 0, "no warm-up", f"--warmup {run.usual_warmup}"),
        (
            not run.fast_start and not run.continues,
            "the original initialisation, which idles here for thousands of steps even when all is well",
            "--set fast.neighbour_init=true --set fast.cooccurrence_init=true",
        ),
        (
            run.tokens_per_update < 1024,
            f"only {run.tokens_per_update} tokens per update",
            f"--batch-size {-(-4096 // history.plan.seq_len)}",
        ),
        (
            audit.get("unknown_rate", 0) > 5 * corpus.UNKNOWN_RATE,
            f"{audit.get('unknown_rate', 0):.0%} unknown tokens",
            "--tokenizer bpe",
        ),
        (
            audit.get("duplicate_rate", 0) > corpus.DUPLICATE_RATE,
            f"{audit.get('duplicate_rate', 0):.0%} duplicates",
            "",
        ),
        (step < run.warmup, f"a warm-up that outlasts the run ({run.warmup:,} steps)", f"--warmup {step // 10}"),
    ]
    found = [(cause, remedy) for applies, cause, remedy in ranked if applies]
    return [*found, ("the text, if it is shuffled or a mere list", "")]


def overfitting(history: History) -> Iterator[Finding]:
    # In fine-tuning the held-out loss often rises while the scores still improve.
    evals = [result for result in history.evals if result.step]
    if not evals or (history.start and not history.pretrains):
        return
    best, last = min(evals, key=lambda result: result.loss), evals[-1]
    rise = last.loss - best.loss
    before, now = history.training_loss(best.step), history.training_loss(last.step)
    lasting = len(evals) > 2 and evals[-2].loss > best.loss + 0.05
    if rise > (0.1 if lasting else 0.25) and now < before - 0.1:
        message = (
            f"The held-out loss rose from {best.loss:.2f} at step {best.step:,} to {last.loss:.2f}, while the training "
            f"loss fell from {before:.2f} to {now:.2f}: the model is learning the text by heart."
        )
        fix = f"Add text; or start a new run with --steps {best.step}, or with --set keep_best=true"
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif _knows_only_its_text(history, last):
        message = (
            f"The training loss is {history.training_loss(last.step, 'mlm'):.2f}, but the held-out loss is "
            f"{last.loss:.2f}, against {last.baseline:.2f} for guessing: the model is learning the text by heart."
        )
        fix = "Add text, or adapt a published model with --from. For this much text, a smaller --vocab-size helps."
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif ("overfitting", "") in history.findings and last is best:
        message = f"The held-out loss is falling again, to {last.loss:.2f}."
        yield Finding("overfitting", "info", message, "Nothing to do.", last.step)


def _knows_only_its_text(history: History, last: Eval) -> bool:
    """With very little text, the held-out loss never falls, and so cannot be seen to rise."""
    audit = history.start.corpus if history.start else {}
    return (
        bool(history.steps and "tokens" in audit and history.steps[-1].tokens >= 3 * audit["tokens"])
        and last.loss > 0.97 * last.baseline
        and history.training_loss(last.step, "mlm") < 0.75 * audit.get("baseline", 0)
    )


def worse_than_start(history: History) -> Iterator[Finding]:
    """Judged at the end only: a continued model often gets worse while the rate is at its peak."""
    if not (history.starting_loss and history.plan and history.end and history.end.state == "finished"):
        return
    before, last = history.starting_loss, history.evals[-1]
    if last.loss > before + 0.05:
        message = f"The held-out loss rose from {before:.2f} to {last.loss:.2f}: the starting model was better."
        fix = f"Start a new run with --lr {history.plan.lr / 5:.1g}, or with a smaller budget."
        yield Finding("worse-than-start", "warning", message, fix, last.step)
    elif ("worse-than-start", "") in history.findings:
        message = f"The held-out loss, {last.loss:.2f}, is no longer above the starting model's."
        yield Finding("worse-than-start", "info", message, "Nothing to do.", last.step)


def constant_predictions(history: History) -> Iterator[Finding]:
    """Judged at the end only: a fine-tuned model often starts out this way."""
    if history.evals and history.end and history.plan and history.evals[-1].distinct_predictions == 1:
        message = "The model gives every validation example the same answer, so it has learned nothing."
        fix = (
            f"Start a new run with more --epochs, or with another --lr (this one had {history.plan.lr:.1g}). "
            "If you pretrained the model, see `maskwright status` on that run."
        )
        yield Finding("constant-predictions", "warning", message, fix, history.step)
