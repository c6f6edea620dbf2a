"""Other trainers' logs: XLM's `train.log` and the Transformers Trainer's `trainer_state.json`.

They hold no word-frequency baseline, so a plateau is judged from the level and the slope of the training loss.
"""

import json
import math
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskwright.errors import InputError
from maskwright.health import learning
from maskwright.telemetry.events import End, Eval, Finding, Step
from maskwright.telemetry.history import History

# Guessing from word frequencies gives 6 to 8 nats on natural text, with the usual vocabularies.
_FREQUENCY_LOSS = 6.0
_XLM_STEP = re.compile(r"(\d+) -\s+[\d.]+ sent/s -\s+[\d.]+ words/s - (.*?)LR: ([-+.\de]+)")
_XLM_LOSS = re.compile(r"([A-Z]+-[\w-]+):\s*(nan|inf|[\d.]+)")


def read(path: Path) -> History:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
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
    history = History()
    for entry in state["log_history"]:
        step = int(entry["step"])
        if "loss" in entry:
            loss, lr, norm = (_number(entry.get(name)) for name in ("loss", "learning_rate", "grad_norm"))
            # The Trainer leaves non-finite losses out of its mean, so that broken weights are logged as 0.
            hidden = loss == 0 and not (math.isfinite(norm) and norm > 0)
            history.add(Step(step=step, loss=math.nan if hidden else loss, lr=lr, grad_norm=norm))
        if "eval_loss" in entry:
            history.add(Eval(step=step, loss=_number(entry["eval_loss"]), baseline=math.nan, accuracy=math.nan))
    finished = state.get("global_step", 0) >= (state.get("max_steps") or math.inf)
    history.add(End("finished" if finished else "stopped", history.step))
    return history


def _xlm(text: str, path: Path) -> History:
    """Ranks that share a log repeat each step's line; their losses are averaged."""
    by_step: dict[int, list[tuple[dict[str, float], float]]] = {}
    history, step = History(), 0
    for line in text.splitlines():
        if (match := _XLM_STEP.search(line)) and (losses := _XLM_LOSS.findall(match[2])):
            step = int(match[1])
            by_step.setdefault(step, []).append(({name: float(loss) for name, loss in losses}, float(match[3])))
        elif match := re.search(r"valid_[mc]lm_ppl -> ([\d.]+)", line):
            history.add(Eval(step=step, loss=math.log(float(match[1])), baseline=math.nan, accuracy=math.nan))
    for step, lines in sorted(by_step.items()):
        loss = statistics.fmean(loss for losses, _ in lines for loss in losses.values())
        history.add(Step(step=step, loss=loss, losses=lines[0][0], lr=lines[0][1]))
    if len(history.steps) > 1 and len({event.lr for event in history.steps}) == 1:
        message = f"The learning rate is {history.steps[0].lr:.2g} throughout: this post-norm model has no warm-up."
        fix = "In XLM, use --optimizer adam_inverse_sqrt,lr=0.0001,warmup_updates=30000; or try `maskwright migrate`."
        history.add(Finding("no-warmup", "warning", message, fix))
    if time.time() - path.stat().st_mtime > 600 or "Ending the experiment" in text[-2000:]:
        history.add(End("finished" if "Ending the experiment" in text[-2000:] else "stopped", history.step))
    return history


def _non_finite(history: History) -> Iterator[Finding]:
    if not math.isfinite(history.steps[-1].loss):
        good = max((event.step for event in history.steps if math.isfinite(event.loss)), default=0)
        message = (
            f"The loss has not been finite since step {good:,} (the Trainer logs that as 0): the weights are broken."
        )
        yield Finding(
            "non-finite", "error", message, "Go back to a checkpoint before that step, with a lower rate.", good
        )


def _levels(history: History) -> Iterator[Finding]:
    steps = [event for event in history.steps if math.isfinite(event.loss)]
    if len(steps) < 4:
        return
    width = max(1, len(steps) // 20)
    levels = [
        statistics.median(event.loss for event in steps[at - width : at]) for at in range(len(steps), width - 1, -width)
    ]
    now, best, halfway, last = levels[0], min(levels), levels[len(levels) // 2], steps[-1]
    if now > best + max(1.0, 0.3 * best):
        message = f"The training loss had fallen to {best:.2f}, and is back at {now:.2f} at step {last.step:,}."
        yield Finding(
            "collapse", "error", message, "Go back to a checkpoint before the rise, with a lower rate.", last.step
        )
    elif now > _FREQUENCY_LOSS and halfway - now < 0.15 and last.step >= 300 and not last.lr > steps[-2].lr:
        message = (
            f"The training loss is {now:.2f} at step {last.step:,}, and was {halfway:.2f} halfway through the log. "
            "That is about the loss of guessing from word frequencies, so the model is probably not learning."
        )
        fix = "Restart with a warm-up of some thousand steps, a lower rate and a larger batch."
        yield Finding("plateau", "warning", message, fix, last.step)
