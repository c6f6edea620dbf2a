"""Time to a held-out loss: Maskwright with its defaults, beside the Transformers Trainer given much longer."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MASKWRIGHT, data, events, measure, table
from scoring import score


def race(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    train, valid = options.train or data("../race/train.txt"), options.valid or data("../race/valid.txt")
    tokenizer = options.tokenizer or ("wordpiece" if options.train else data("../race/vocab.txt"))
    for seconds in options.seconds:
        run = out / f"maskwright-{seconds}"
        measure(*MASKWRIGHT, "pretrain", train, "--tokenizer", tokenizer, "--time", f"{seconds}s", "--out", run)
        yield ["Maskwright", seconds, f"{events(run, 'step')[-1]['tokens']:,}", f"{score(run / 'model', valid):.3f}"]
    for seconds in options.peer_seconds:
        peer = out / f"trainer-{seconds}"
        printed = measure(sys.executable, Path(__file__).with_name("peer.py"), train, run / "model", seconds, peer)
        yield ["Transformers Trainer", seconds, f"{int(printed.stdout.split()[-1]):,}", f"{score(peer, valid):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, help="plain text; by default WikiText-2 from the data folder")
    parser.add_argument("--valid", type=Path, help="plain text to score on")
    parser.add_argument("--tokenizer", help="as for `maskwright pretrain`; both sides use it")
    parser.add_argument("--seconds", type=int, nargs="+", default=[60])
    parser.add_argument("--peer-seconds", type=int, nargs="*", default=[300])
    parser.add_argument("--out", type=Path, help="keep the models here")
    options = parser.parse_args()
    if bool(options.train) != bool(options.valid):
        parser.error("give both --train and --valid")
    with tempfile.TemporaryDirectory() as scratch:
        table(["Trainer", "Seconds", "Tokens", "Held-out loss"], race(options, options.out or Path(scratch)))
