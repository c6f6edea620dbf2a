"""Time to a held-out loss: Maskwright with its defaults, beside the Transformers Trainer given much longer."""

import argparse
from pathlib import Path

import numpy as np
import peer_kernels
from common import table
from contest import Contest, Peer, Result, from_command_line
from matplotlib.figure import Figure


def search(contest: Contest, seconds: int, start: Peer) -> dict[Peer, Result]:
    """Halve or double one setting at a time, for as long as that helps."""
    best, tried = start, {start: contest.peer(seconds, start)}
    for name in ("batch", "lr", "width"):
        for factor in (0.5, 2):
            while True:
                value = getattr(best, name)
                candidate = best._replace(**{name: type(value)(value * factor)})
                if candidate in tried or not candidate.batch or candidate.width < 32:
                    break
                tried[candidate] = contest.peer(seconds, candidate)
                if not tried[candidate].loss < tried[best].loss:
                    break
                best = candidate
    return tried


def lead(ours: list[Result], peer: Result) -> str:
    """How many times sooner we reach the peer's loss, interpolating in the logarithm of time."""
    first = next((index for index, result in enumerate(ours) if result.loss <= peer.loss), None)
    if first is None:
        return f"under {peer.seconds / ours[-1].seconds:.1f}×"
    if first == 0:
        return f"over {peer.seconds / ours[0].seconds:.1f}×"
    around = [ours[first], ours[first - 1]]
    seconds = np.exp(np.interp(peer.loss, [each.loss for each in around], np.log([each.seconds for each in around])))
    return f"{peer.seconds / seconds:.1f}×"


def plot(curves: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, results in curves.items():
        axes.plot([result.seconds for result in results], [result.loss for result in results], "o-", label=name)
    ticks = sorted({result.seconds for results in curves.values() for result in results})
    axes.set(xscale="log", xlabel="Seconds of training (each point is a whole run)", ylabel="Held-out loss, nats")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper left", frameon=False)
    figure.savefig(path)


def race(contest: Contest, options: argparse.Namespace) -> None:
    start = Peer(bits=options.bits, onednn=int(options.onednn))
    budgets = {start: options.peer_seconds}
    if options.search_seconds:
        tried = search(contest, options.search_seconds, start)
        table(["Trainer, searched", "Held-out loss"], ([peer, f"{each.loss:.3f}"] for peer, each in tried.items()))
        best = min(tried, key=lambda peer: tried[peer].loss)
        budgets[best] = [*budgets.get(best, []), *options.best_seconds]
        budgets = {peer: [options.search_seconds, *seconds] for peer, seconds in budgets.items()}
    precision = "precision=fp32" if options.bits == 32 else "precision=bf16"
    ours = [contest.ours(seconds, precision) for seconds in sorted(options.seconds)]
    curves = {"Maskwright": ours} | {
        f"Trainer ({peer})": [contest.peer(each, peer) for each in sorted({*seconds})]
        for peer, seconds in budgets.items()
    }
    rows = (
        [name, each.seconds, f"{each.tokens:,}", f"{each.loss:.3f}", "" if results is ours else lead(ours, each)]
        for name, results in curves.items()
        for each in results
    )
    table(["Trainer", "Seconds", "Tokens", "Held-out loss", "Maskwright's lead"], rows)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    plot(curves, options.plot)
    print(f"\nThe plot is in {options.plot}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, nargs="+", default=[20, 40, 90, 180], help="Maskwright's budgets")
    parser.add_argument("--peer-seconds", type=int, nargs="+", default=[600], help="the Trainer's, with its defaults")
    parser.add_argument("--best-seconds", type=int, nargs="+", default=[600], help="the Trainer's, after the search")
    parser.add_argument("--search-seconds", type=int, default=180, help="for each of the Trainer's trials; 0 for none")
    parser.add_argument("--bits", type=int, choices=[16, 32], default=32, help="the precision of both")
    peer_kernels.add_flag(parser)
    parser.add_argument("--plot", type=Path, default=Path("runs/race.png"))
    with from_command_line(parser) as (contest, options):
        race(contest, options)
