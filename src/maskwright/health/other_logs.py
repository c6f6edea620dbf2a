"""Reads other trainers' logs: XLM's `train.log` and the Transformers Trainer's `trainer_state.json`.

They hold no word-frequency baseline, so a plateau is judged from the level and the slope of the training loss.
"""

import json
import math
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.errors import InputError
from maskwright.health import learning
from maskwright.telemetry.events import End, Eval, Finding, Step
from maskwright.telemetry.history import History

# Guessing from word frequencies gives 6 to 8 nats on natural text, with the usual vocabularies.
_FREQUENCY_LOSS = 6.0
# The other thresholds are guesses.
_MIN_FALL_IN_SECOND_HALF = 0.15
_SHORTEST_JUDGED_RUN = 300
_COLLAPSE_RISE = 1.0
_COLLAPSE_RISE_SHARE = 0.3
_STALE_LOG_SECONDS = 600

_XLM_STEP = re.compile(r"(\d+) -\s+[\d.]+ sent/s -\s+[\d.]+ words/s - (.*?)LR: ([-+.\de]+)")
_XLM_LOSS = re.compile(r"([A-Z]+-[\w-]+):\s*(nan|inf|[\d.]+)")


class _XlmLine(NamedTuple):
    losses: dict[str, float]
    lr: float


def read(path: Path) -> History:
    """Return the history of another trainer's log, with the findings that it allows."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = data.decode(encoding, errors="replace")
    try:
        history = _trainer_state(json.loads(text)) if text.lstrip().startswith("{") else _xlm(text, path)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        history = History()
    if not history.steps:
        fix = "Name a run folder, its events.jsonl, an XLM train.log or a Transformers trainer_state.json."
        raise InputError("bad-input", f"{path} holds no training steps that Maskwright can read, or is cut short.", fix)
    for finding in [*_non_finite(history), *_levels(history), *learning.overfitting(history), _LIMITS]:
        history.add(finding)
    return history


_LIMITS = Finding(
    "limited-log",
    "info",
    "This log cannot tell the text's word-frequency baseline (usually 6 to 8), whether the model uses context, or "
    "anything about the data, the devices and the process. The checks assume that it is a masked LM's loss in nats.",
    "For a direct measure, run `maskwright evaluate MODEL TEXT` on a model in Transformers format.",
)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _trainer_state(state: dict[str, Any]) -> History:
    """Return the history in a Transformers `trainer_state.json`."""
    history = History()
    for entry in state["log_history"]:
        step = int(entry["step"])
        if "loss" in entry:
            loss = _number(entry["loss"])
            lr = _number(entry.get("learning_rate"))
            norm = _number(entry.get("grad_norm"))
            # The Trainer leaves non-finite losses out of its mean, so that broken weights are logged as 0.
            hidden = loss == 0 and not (math.isfinite(norm) and norm > 0)
            history.add(Step(step=step, loss=math.nan if hidden else loss, lr=lr, grad_norm=norm))
        if "eval_loss" in entry:
            history.add(Eval(step=step, loss=_number(entry["eval_loss"]), baseline=math.nan, accuracy=math.nan))
    finished = state.get("global_step", 0) >= (state.get("max_steps") or math.inf)
    history.add(End("finished" if finished else "stopped", history.step))
    return history


def _xlm(text: str, path: Path) -> History:
    """Return the history in an XLM log. Ranks that share a log repeat each step's line; their losses are averaged."""
    by_step: dict[int, list[_XlmLine]] = {}
    history = History()
    step = 0
    for line in text.splitlines():
        if (match := _XLM_STEP.search(line)) and (losses := _XLM_LOSS.findall(match[2])):
            step = int(match[1])
            parsed = _XlmLine({name: float(loss) for name, loss in losses}, lr=float(match[3]))
            by_step.setdefault(step, []).append(parsed)
        elif match := re.search(r"valid_[mc]lm_ppl -> ([\d.]+)", line):
            history.add(Eval(step=step, loss=math.log(float(match[1])), baseline=math.nan, accuracy=math.nan))
    for step, lines in sorted(by_step.items()):
        loss = statistics.fmean(loss for parsed in lines for loss in parsed.losses.values())
        history.add(Step(step=step, loss=loss, losses=lines[0].losses, lr=lines[0].lr))
    if len(history.steps) > 1 and len({event.lr for event in history.steps}) == 1:
        message = f"The learning rate is {history.steps[0].lr:.2g} throughout: this post-norm model has no warm-up."
        fix = "In XLM, use --optimizer adam_inverse_sqrt,lr=0.0001,warmup_updates=30000; or try `maskwright migrate`."
        history.add(Finding("no-warmup", "warning", message, fix))
    if "Ending the experiment" in text[-2000:]:
        history.add(End("finished", history.step))
    elif time.time() - path.stat().st_mtime > _STALE_LOG_SECONDS:
        history.add(End("stopped", history.step))
    return history


def _non_finite(history: History) -> Iterator[Finding]:
    """Report a training loss that ends as NaN or infinity."""
    if not math.isfinite(history.steps[-1].loss):
        good = max((event.step for event in history.steps if math.isfinite(event.loss)), default=0)
        message = (
            f"The loss has not been finite since step {good:,} (the Trainer logs that as 0): the weights are broken."
        )
        fix = "Go back to a checkpoint before that step, with a lower rate."
        yield Finding("non-finite", "error", message, fix, good)


def _levels(history: History) -> Iterator[Finding]:
    """Report a collapse or a plateau, judged from the smoothed training loss."""
    steps = [event for event in history.steps if math.isfinite(event.loss)]
    if len(steps) < 4:
        return
    width = max(1, len(steps) // 20)
    # The median loss of each stretch of the log, newest first.
    levels = [
        statistics.median(event.loss for event in steps[at - width : at]) for at in range(len(steps), width - 1, -width)
    ]
    now = levels[0]
    best = min(levels)
    halfway = levels[len(levels) // 2]
    last = steps[-1]
    is_flat = halfway - now < _MIN_FALL_IN_SECOND_HALF
    warming_up = last.lr > steps[-2].lr
    if now > best + max(_COLLAPSE_RISE, _COLLAPSE_RISE_SHARE * best):
        message = f"The training loss had fallen to {best:.2f}, and is back at {now:.2f} at step {last.step:,}."
        fix = "Go back to a checkpoint before the rise, with a lower rate."
        yield Finding("collapse", "error", message, fix, last.step)
    elif now > _FREQUENCY_LOSS and is_flat and last.step >= _SHORTEST_JUDGED_RUN and not warming_up:
        message = (
            f"The training loss is {now:.2f} at step {last.step:,}, and was {halfway:.2f} halfway through the log. "
            "That is about the loss of guessing from word frequencies, so the model is probably not learning."
        )
        fix = "Restart with a warm-up of some thousand steps, a lower rate and a larger batch."
        yield Finding("plateau", "warning", message, fix, last.step)
