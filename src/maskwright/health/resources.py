"""Is the hardware being used well? Checks on the usage events."""

import statistics
from collections.abc import Iterator

from maskwright import units
from maskwright.telemetry.events import Finding, Usage
from maskwright.telemetry.history import History

_WINDOW = 3


def _recent(history: History) -> list[Usage]:
    """Empty until there is enough to judge. Step 1's usage is left out: it pays for starting up."""
    recent = [usage for usage in history.usage[-_WINDOW:] if usage.step > 1]
    return recent if len(recent) == _WINDOW else []


def data_starved(history: History) -> Iterator[Finding]:
    recent = _recent(history)
    if recent and min(usage.waiting_share for usage in recent) > 0.3:
        share = statistics.fmean(usage.waiting_share for usage in recent)
        message = (
            f"{share:.0%} of the last {units.duration(sum(u.seconds for u in recent))} was spent waiting for data."
        )
        fix = "Put the corpus on a local disk, and give each process a free core."
        yield Finding("data-starved", "warning", message, fix, recent[-1].step)


def swapping(history: History) -> Iterator[Finding]:
    for usage in history.usage[-1:]:
        if usage.swapped_bytes > max(200e6, 0.2 * usage.memory) and history.plan:
            message = (
                f"{units.size(usage.swapped_bytes)} of this process are in swap, beside {units.size(usage.memory)} "
                "in memory. Steps can take many times as long."
            )
            fix = f"Close other programs, or resume with --set micro_batch={max(1, history.plan.micro_batch // 2)}"
            yield Finding("swapping", "warning", message, fix, usage.step)


def slow_rank(history: History) -> Iterator[Finding]:
    recent = _recent(history)
    ranks = min((len(usage.rank_seconds) for usage in recent), default=0)
    if ranks < 2 or not history.plan or history.plan.batch_size < ranks:
        return
    # Some ranks have one row more than others.
    rows = history.plan.batch_size / ranks
    allowance = 1.5 * -(-rows // 1) / (rows // 1)
    for rank in range(ranks):
        others = [statistics.median(u.rank_seconds[:rank] + u.rank_seconds[rank + 1 :]) for u in recent]
        ratios = [usage.rank_seconds[rank] / max(typical, 1e-6) for usage, typical in zip(recent, others, strict=True)]
        if min(ratios) > allowance:
            message = (
                f"Rank {rank} takes {statistics.fmean(ratios):.1f} times as long as the others, which wait for it."
            )
            fix = "Look for another program or for throttling on its device, or resume without its machine."
            yield Finding("slow-rank", "warning", message, fix, recent[-1].step, f"rank {rank}")
