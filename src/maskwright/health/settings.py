"""Risky settings, which are warned about and never refused."""

from collections.abc import Iterator
from dataclasses import dataclass

from maskwright.health.corpus import audit_findings
from maskwright.telemetry.events import Finding
from maskwright.telemetry.history import History

_SMALLEST_UPDATE = 128


@dataclass(frozen=True)
class Choices:
    lr: float
    usual_lr: float
    warmup: int
    usual_warmup: int
    tokens_per_update: int
    post_norm: bool
    fast_start: bool
    continues: bool


def choices(history: History) -> Choices | None:
    if not (history.start and history.plan):
        return None
    settings, plan = history.start.settings, history.plan
    phases = [phase["warmup"] for phase in settings["phases"][:1] if phase["warmup"] is not None]
    warmup = [*phases, settings["warmup"]][0]
    return Choices(
        lr=plan.lr,
        usual_lr=settings["optimizer"]["base_lr"] * 128 / settings["model"]["width"],
        warmup=(plan.warmup_ends if settings["schedule"]["warmup_share"] else 0) if warmup is None else warmup,
        usual_warmup=min(4000, max(10, plan.total_steps // 10)),
        tokens_per_update=plan.batch_size * plan.seq_len,
        post_norm=settings["model"]["family"] != "modernbert",
        fast_start=settings["fast"]["neighbour_init"] and settings["fast"]["cooccurrence_init"],
        continues=bool(settings["from"]),
    )


def risky_settings(history: History) -> Iterator[Finding]:
    if not (run := choices(history)) or not history.plan:
        return
    if run.warmup == 0 and run.post_norm and history.pretrains:
        message = (
            f"This post-norm model starts at its full rate of {run.lr:.2g}, with no warm-up. "
            "Such runs often stay at the word-frequency loss for good."
        )
        yield Finding("no-warmup", "warning", message, f"Start a new run with --warmup {run.usual_warmup}")
    if run.lr > 10 * run.usual_lr or (run.lr < run.usual_lr / 300 and not run.continues):
        message = (
            f"The learning rate {run.lr:.2g} is far from the {run.usual_lr:.2g} usual for this width and optimizer."
        )
        yield Finding("risky-lr", "warning", message, f"Start a new run without --lr, or with --lr {run.usual_lr:.1g}")
    if run.tokens_per_update < _SMALLEST_UPDATE and history.pretrains:
        message = f"An update sees only {run.tokens_per_update} tokens, so its gradient is mostly noise."
        fix = f"Start a new run with --batch-size {-(-2048 // history.plan.seq_len)}; it is split to fit in memory."
        yield Finding("small-batch", "warning", message, fix)


def risky_corpus(history: History) -> Iterator[Finding]:
    if history.start:
        yield from audit_findings(history.start.corpus)
