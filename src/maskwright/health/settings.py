"""Risky settings, which are warned about and never refused."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from maskwright import families
from maskwright.config import learning_rate
from maskwright.health.corpus import audit_findings
from maskwright.telemetry.events import Finding, Plan
from maskwright.telemetry.history import History

# In tokens. This and the limits on the learning rate below are guesses.
_SMALLEST_UPDATE = 128


@dataclass(frozen=True)
class Choices:
    """The settings that the checks care about, beside their usual values."""

    lr: float
    usual_lr: float
    warmup: int
    usual_warmup: int
    tokens_per_update: int
    post_norm: bool
    fast_start: bool
    continues: bool


def choices(history: History) -> Choices | None:
    """Read them from the log's start and plan events, which other trainers' logs lack."""
    if not (history.start and history.plan):
        return None
    settings = history.start.settings
    plan = history.plan
    return Choices(
        lr=plan.lr,
        usual_lr=learning_rate.for_width(settings["optimizer"]["base_lr"], settings["model"]["width"]),
        warmup=_first_warmup(settings, plan),
        usual_warmup=min(4000, max(10, plan.total_steps // 10)),
        tokens_per_update=plan.batch_size * plan.seq_len,
        post_norm=not families.get(settings["model"]["family"]).pre_norm,
        fast_start=settings["fast"]["neighbour_init"] and settings["fast"]["cooccurrence_init"],
        continues=bool(settings["from"]),
    )


def _first_warmup(settings: Mapping[str, Any], plan: Plan) -> int:
    for level in (*settings["phases"][:1], settings):
        if level["warmup"] is not None:
            return int(level["warmup"])
    return plan.warmup_ends if settings["schedule"]["warmup_share"] else 0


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
        fix = (
            f"Start a new run with --batch-size {math.ceil(2048 / history.plan.seq_len)}; it is split to fit in memory."
        )
        yield Finding("small-batch", "warning", message, fix)


def risky_corpus(history: History) -> Iterator[Finding]:
    if history.start:
        yield from audit_findings(history.start.corpus)
