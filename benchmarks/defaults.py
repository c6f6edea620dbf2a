"""Evidence for the default batch, rate and size: at each budget, the default beside its half and its double."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import events, table
from contest import Contest, from_command_line

from maskwright import recipes


def best_of(value: float, half: float, same: float, double: float) -> float:
    """The lowest point of a parabola in the logarithm, within the range that was tried."""
    powers = np.linspace(-1, 1, 41)
    return float(value * 2 ** powers[np.polyval(np.polyfit([-1, 0, 1], [half, same, double], 2), powers).argmin()])


def around_the_defaults(contest: Contest, budgets: list[int]) -> Iterator[list[object]]:
    for seconds in budgets:
        default = contest.ours(seconds)
        settings = events(Path(default.model).parent, "start")[0]["settings"]
        row: list[object] = [seconds, f"{default.tokens / 1e6:.2f}M", f"{default.loss:.2f}"]
        for name in ("batch_size", "lr"):
            value = settings[name]
            half, double = (contest.ours(seconds, f"{name}={type(value)(value * by)}").loss for by in (0.5, 2))
            row += [f"{half:.2f} / {double:.2f}", f"{best_of(value, half, default.loss, double):.2g} ({value:g})"]
        sizes = list(recipes.load("modern").sizes)
        larger = sizes[sizes.index(settings["size"]) + 1]
        yield [*row, f"{contest.ours(seconds, f'size={larger}').loss:.2f}" if seconds == max(budgets) else ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, nargs="+", default=[10, 25, 60])
    with from_command_line(parser) as (contest, options):
        header = ["Seconds", "Tokens", "Loss", "Half / double rows", "Best rows (default)", "Half / double rate"]
        table([*header, "Best rate (default)", "Next size"], around_the_defaults(contest, options.seconds))
