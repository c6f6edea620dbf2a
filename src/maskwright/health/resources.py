"""Checks that the hardware is used well, from the usage events."""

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


def data_starved(history: History) -> Iterator[Finding]:
    """Warn when training keeps waiting for the data loader."""
    recent = _recent_usage(history)
    if recent and min(usage.waiting_share for usage in recent) > _MAX_WAITING_SHARE:
        share = statistics.fmean(usage.waiting_share for usage in recent)
        seconds = sum(usage.seconds for usage in recent)
        message = f"{share:.0%} of the last {units.duration(seconds)} was spent waiting for data."
        fix = "Put the corpus on a local disk, and give each process a free core."
        yield Finding("data-starved", "warning", message, fix, recent[-1].step)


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


def slow_rank(history: History) -> Iterator[Finding]:
    """Warn of each rank that keeps taking much longer than the others."""
    recent = _recent_usage(history)
    num_ranks = min((len(usage.rank_seconds) for usage in recent), default=0)
    if num_ranks < 2 or not history.plan or history.plan.batch_size < num_ranks:
        return
    # If the batch does not divide evenly, some ranks have one sequence more, and rightly take longer.
    most_sequences = math.ceil(history.plan.batch_size / num_ranks)
    fewest_sequences = history.plan.batch_size // num_ranks
    allowed_slowdown = _MAX_RANK_SLOWDOWN * most_sequences / fewest_sequences
    for rank in range(num_ranks):
        slowdowns = [_slowdown(usage, rank) for usage in recent]
        if min(slowdowns) > allowed_slowdown:
            message = (
                f"Rank {rank} takes {statistics.fmean(slowdowns):.1f} times as long as the others, which wait for it."
            )
            fix = "Look for another program or for throttling on its device, or resume without its machine."
            yield Finding("slow-rank", "warning", message, fix, recent[-1].step, f"rank {rank}")


def _recent_usage(history: History) -> list[Usage]:
    """Return the latest usage events, or none until there are enough. Step 1 is left out: it pays for starting up."""
    recent = [usage for usage in history.usage[-_WINDOW:] if usage.step > 1]
    return recent if len(recent) == _WINDOW else []


def _slowdown(usage: Usage, rank: int) -> float:
    """Return the rank's time as a multiple of the other ranks' median."""
    others = usage.rank_seconds[:rank] + usage.rank_seconds[rank + 1 :]
    return usage.rank_seconds[rank] / max(statistics.median(others), 1e-6)
