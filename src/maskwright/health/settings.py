"""Risky settings, which are warned about and never refused."""

import math
from collections.abc import Iterator

from maskwright import families, units
from maskwright.health.corpus import audit_findings
from maskwright.recipes import lr_for_width
from maskwright.telemetry.events import Finding, Plan, Start
from maskwright.telemetry.history import History

# In tokens. This and the limits on the learning rate below are guesses.
_SMALLEST_UPDATE = 128
# Repeats are worth ever less after about 16 epochs, and nothing after about 40 (Muennighoff et al., 2023).
_MOST_EPOCHS = 24
# BERT itself took 40 epochs of a corpus far above this many tokens. A guess.
_SMALL_CORPUS = 100e6


class Choices:
    """The settings that the checks care about, beside their usual values."""

    def __init__(self, start: Start, plan: Plan) -> None:
        settings = start.settings
        self.lr = plan.lr
        self.usual_lr = lr_for_width(settings["optimizer"]["base_lr"], settings["model"]["width"])
        given = [level["warmup"] for level in (*settings["phases"][:1], settings) if level["warmup"] is not None]
        by_share = plan.warmup_ends if settings["schedule"]["warmup_share"] else 0
        self.warmup = int(given[0]) if given else by_share
        self.usual_warmup = min(4000, max(10, plan.total_steps // 10))
        self.seq_len = plan.seq_len
        self.tokens_per_update = plan.batch_size * plan.seq_len
        self.post_norm = not families.get(settings["model"]["family"]).pre_norm
        self.fast_start = settings["fast"]["neighbour_init"] and settings["fast"]["cooccurrence_init"]
        self.continues = bool(settings["from"])
        self.audit = start.corpus


def risky_settings(history: History) -> Iterator[Finding]:
    """Warn of a missing warm-up, an unusual learning rate and a tiny batch."""
    if not (history.start and history.plan):
        return
    run = Choices(history.start, history.plan)
    if run.warmup == 0 and run.post_norm and history.pretrains and not run.continues:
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
        fix = f"Start a new run with --batch-size {math.ceil(2048 / run.seq_len)}; it is split to fit in memory."
        yield Finding("small-batch", "warning", message, fix)


def repeated_data(history: History) -> Iterator[Finding]:
    """Warn when the budget would repeat a small corpus dozens of times."""
    if history.start and history.plan and history.guesses_words:
        yield from too_many_epochs(history.plan.passes, history.start.corpus.get("tokens", math.inf))


def too_many_epochs(epochs: float, tokens: float) -> Iterator[Finding]:
    if epochs > _MOST_EPOCHS and tokens < _SMALL_CORPUS:
        message = (
            f"This budget is about {epochs:,.0f} epochs of only {units.count(tokens)} tokens. "
            "The later ones add little, and the model may learn the text by heart."
        )
        fix = "Add text, or give --epochs 20. With --set keep_best=true, the best checkpoint is the one exported."
        yield Finding("repeated-data", "warning", message, fix)


def risky_corpus(history: History) -> Iterator[Finding]:
    """Warn of what the corpus's audit found."""
    if history.start:
        yield from audit_findings(history.start.corpus)
