"""Timed runs on one text, all scored alike. Each leaves its result in a folder, and is not repeated if it is there."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from common import MASKWRIGHT, data, events, measure
from scoring import score


@dataclass(frozen=True)
class Result:
    seconds: int
    tokens: int
    loss: float
    model: str


class Peer(NamedTuple):
    lr: float = 2e-3
    batch: int = 16
    width: int = 128
    bits: int = 32
    onednn: int = 0

    def __str__(self) -> str:
        return f"rate {self.lr:g}, {self.batch} rows, width {self.width}, {self.bits}-bit{', oneDNN' * self.onednn}"


@dataclass(frozen=True)
class Contest:
    train: Path
    valid: Path
    tokenizer: str
    out: Path

    def corpus(self) -> Path:
        if not (folder := self.out / "corpus").exists():
            # The peer and the scorer read lines as running text, so a line must not be a document here either.
            flags = ["--tokenizer", self.tokenizer, "--documents", "blank-line"]
            measure(*MASKWRIGHT, "prepare", self.train, *flags, "--out", folder)
        return folder

    def ours(self, seconds: int, *settings: str) -> Result:
        def train(run: Path) -> tuple[int, Path]:
            flags = [word for setting in settings for word in ("--set", setting)]
            measure(*MASKWRIGHT, "pretrain", self.corpus(), "--time", f"{seconds}s", "--out", run, *flags)
            return events(run, "step")[-1]["tokens"], run / "model"

        return self._once("maskwright", seconds, settings, train)

    def peer(self, seconds: int, settings: Peer) -> Result:
        def train(run: Path) -> tuple[int, Path]:
            if not (source := self.out / "tokenizer").exists():
                measure(*MASKWRIGHT, "pretrain", self.corpus(), "--steps", 1, "--out", source)
            script = Path(__file__).with_name("peer.py")
            printed = measure(sys.executable, script, self.train, source / "model", seconds, run, *settings).stdout
            return int(printed.split()[-1]), run

        return self._once("trainer", seconds, settings, train)

    def _once(self, who: str, seconds: int, settings: tuple, train: Callable[[Path], tuple[int, Path]]) -> Result:
        run = self.out / "_".join(map(str, (who, seconds, *settings)))
        if not (record := run / "result.json").exists():
            shutil.rmtree(run, ignore_errors=True)  # a timed run is not resumed
            tokens, model = train(run)
            record.write_text(json.dumps(asdict(Result(seconds, tokens, score(model, self.valid), str(model)))))
        return Result(**json.loads(record.read_text()))


@contextmanager
def from_command_line(parser: argparse.ArgumentParser) -> Iterator[tuple[Contest, argparse.Namespace]]:
    parser.add_argument("--train", type=Path, help="plain text; by default WikiText-2 from the data folder")
    parser.add_argument("--valid", type=Path, help="plain text to score on")
    parser.add_argument("--tokenizer", help="as for `maskwright pretrain`; every run uses it")
    parser.add_argument("--out", type=Path, help="keep the runs here, for one text and machine; none is done twice")
    options = parser.parse_args()
    if bool(options.train) != bool(options.valid):
        parser.error("give both --train and --valid")
    train, valid = options.train or data("../race/train.txt"), options.valid or data("../race/valid.txt")
    tokenizer = options.tokenizer or ("wordpiece" if options.train else str(data("../race/vocab.txt")))
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        yield Contest(train, valid, tokenizer, out), options
