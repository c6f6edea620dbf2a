"""Checks that the hardware is used well. Each warning is withdrawn once its cause has gone."""

import math
import statistics
from collections.abc import Iterator

from maskwright import units
from maskwright.telemetry.events import Finding, Usage
from maskwright.telemetry.history import History

# All of these thresholds are guesses; no benchmark is meant to trigger them.
# Waiting or slowness must show in this many usage events in a row.
_WINDOW = 3
_MAX_WAITING_SHARE = 0.3
# Swap must exceed both this size and this share of the memory in use.
_MAX_SWAPPED_BYTES = 200e6
_MAX_SWAPPED_SHARE = 0.2
_MAX_RANK_SLOWDOWN = 1.5
# A slowdown: over the last seconds, the speed is below the earlier one by the first factor. It ends at the second.
_SLOWDOWN = 3
_RECOVERED = 1.5
_SLOWDOWN_SECONDS = 10
_FEWEST_STEPS = 3
_MAX_LOST_CORE_SHARE = 0.25


def data_starved(history: History) -> Iterator[Finding]:
    """Warn when training keeps waiting for the data loader."""
    recent = _recent_usage(history)
    if recent and min(usage.waiting_share for usage in recent) > _MAX_WAITING_SHARE:
        share = statistics.fmean(usage.waiting_share for usage in recent)
        seconds = sum(usage.seconds for usage in recent)
        message = f"{share:.0%} of the last {units.duration(seconds)} was spent waiting for data."
        fix = "Put the corpus on a local disk, and give each process a free core."
        yield Finding("data-starved", "warning", message, fix, recent[-1].step)
    elif recent and max(usage.waiting_share for usage in recent) <= _MAX_WAITING_SHARE:
        yield from history.withdrawal("data-starved", "Training no longer waits for data.")


def swapping(history: History) -> Iterator[Finding]:
    """Warn when much of the process's memory is in swap."""
    if not (history.usage and history.plan):
        return
    usage = history.usage[-1]
    if usage.swapped_bytes > max(_MAX_SWAPPED_BYTES, _MAX_SWAPPED_SHARE * usage.memory):
        message = (
            f"{units.size(usage.swapped_bytes)} of this process are in swap, beside {units.size(usage.memory)} "
            "in memory. Steps can take many times as long."
        )
        fix = f"Close other programs, or resume with --set micro_batch={max(1, history.plan.micro_batch // 2)}"
        yield Finding("swapping", "warning", message, fix, usage.step)
    elif usage.swapped_bytes < _MAX_SWAPPED_BYTES:
        yield from history.withdrawal("swapping", "The process is no longer in swap.")


def slow_rank(history: History) -> Iterator[Finding]:
    """Warn of each rank that keeps taking much longer than the others."""
    recent = _recent_usage(history)
    num_ranks = min((len(usage.rank_seconds) for usage in recent), default=0)
    for code, subject in history.findings:
        if recent and code == "slow-rank" and subject not in {f"rank {rank}" for rank in range(num_ranks)}:
            yield from history.withdrawal(code, f"The job no longer has a {subject}.", subject)
    if num_ranks < 2 or not history.plan or history.plan.batch_size < num_ranks:
        return
    # If the batch does not divide evenly, some ranks have one sequence more, and rightly take longer.
    sequences = history.plan.batch_size / num_ranks
    allowed_slowdown = _MAX_RANK_SLOWDOWN * math.ceil(sequences) / math.floor(sequences)
    for rank in range(num_ranks):
        slowdowns = [_rank_slowdown(usage, rank) for usage in recent]
        if min(slowdowns) > allowed_slowdown:
            factor = statistics.fmean(slowdowns)
            message = f"Rank {rank} takes {factor:.1f} times as long as the others, which wait for it."
            fix = "Look for another program or for throttling on its device, or resume without its machine."
            yield Finding("slow-rank", "warning", message, fix, recent[-1].step, f"rank {rank}")
        elif max(slowdowns) <= allowed_slowdown:
            yield from history.withdrawal("slow-rank", f"Rank {rank} keeps up with the others again.", f"rank {rank}")


def slowdown(history: History) -> Iterator[Finding]:
    """Warn when other programs take the run's cores, or it has become several times slower than it was."""
    lost_shares = [usage.lost_core_share for usage in _recent_usage(history)] or [0.0]
    usual, now = _usual_and_present_speed(history)
    if min(lost_shares) > _MAX_LOST_CORE_SHARE:
        message = f"Other programs take {statistics.fmean(lost_shares):.0%} of this run's cores"
        if now < usual / _RECOVERED:
            message += f", and it has slowed from {units.count(usual)} to {units.count(now)} tokens/s"
        fix = "Stop them, or give the run cores of its own."
        yield Finding("slowdown", "warning", f"{message}.", fix, history.step)
    elif now < usual / _SLOWDOWN:
        message = f"Training has slowed from {units.count(usual)} to {units.count(now)} tokens/s"
        if lost_shares[-1] > _MAX_LOST_CORE_SHARE:
            message += f": other programs take {lost_shares[-1]:.0%} of its cores"
        fix = "Look for other programs on its cores or its GPU, and for throttling."
        yield Finding("slowdown", "warning", f"{message}.", fix, history.step)
    elif now > usual / _RECOVERED and max(lost_shares) <= _MAX_LOST_CORE_SHARE:
        yield from history.withdrawal("slowdown", f"Training is back at {units.count(now)} tokens/s.")


def _usual_and_present_speed(history: History) -> tuple[float, float]:
    """Return tokens a second in this process and phase, earlier and now; NaN where the two cannot be compared."""
    steps = [event for event in history.steps if event.step > history.steady_since + 1 and event.tokens_per_second > 0]
    num_recent = max(_FEWEST_STEPS, sum(1 for event in steps if event.time > steps[-1].time - _SLOWDOWN_SECONDS))
    earlier = sorted(steps[:-num_recent], key=lambda event: event.tokens_per_second)
    if len(earlier) < _FEWEST_STEPS:
        return math.nan, math.nan
    # The upper quartile, since the slow steps soon count among the earlier ones.
    usual = earlier[3 * len(earlier) // 4]
    now = statistics.median(event.tokens_per_second for event in steps[-num_recent:])
    # A token takes more work once sampled softmax gives way to the exact one.
    work_per_token = steps[-1].utilisation / steps[-1].tokens_per_second
    if work_per_token > _RECOVERED * usual.utilisation / usual.tokens_per_second > 0:
        return math.nan, math.nan
    return usual.tokens_per_second, now


def _recent_usage(history: History) -> list[Usage]:
    """Return the latest usage events, or none until there are enough. Step 1 is left out: it pays for starting up."""
    recent = [usage for usage in history.usage[-_WINDOW:] if usage.step > 1]
    return recent if len(recent) == _WINDOW else []


def _rank_slowdown(usage: Usage, rank: int) -> float:
    """Return the rank's time as a multiple of the other ranks' median."""
    others = usage.rank_seconds[:rank] + usage.rank_seconds[rank + 1 :]
    return usage.rank_seconds[rank] / max(statistics.median(others), 1e-6)
