"""`prepare` at scale: memory, time and disk as the text grows, beside `datasets`; and starting on a huge corpus."""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import MASKWRIGHT, data, events, measure, table

from maskwright.runtime import host


def write_text(path: Path, megabytes: int, one_line: bool) -> None:
    """Real paragraphs with their words rotated, so that no line repeats."""
    lines = [line.split() for line in data("../race/train.txt").read_text(encoding="utf-8").splitlines()]
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while True:
            for words in lines:
                cut = draw.randrange(len(words) + 1)
                extra = [str(draw.randrange(10**5))] if words else []
                file.write(" ".join(words[cut:] + extra + words[:cut]) + (" " if one_line else "\n"))
                if not words and file.tell() >= megabytes * 1e6:
                    return


def with_datasets(text: str, tokenizer_file: str, cache: str) -> None:
    """What Transformers' `run_mlm.py` does: tokenize in parallel, then group into rows."""
    import datasets
    from transformers import TokenizersBackend

    tokenizer = TokenizersBackend(tokenizer_file=tokenizer_file)

    def group(batch: dict[str, list[list[int]]]) -> dict[str, Any]:
        joined = {name: [token for row in rows for token in row] for name, rows in batch.items()}
        return {name: [ids[at : at + 128] for at in range(0, len(ids) - 127, 128)] for name, ids in joined.items()}

    lines = datasets.load_dataset("text", data_files=text, cache_dir=cache, split="train")
    options = {"batched": True, "num_proc": host.cores()}
    tokenized = lines.map(
        lambda batch: tokenizer(batch["text"], return_special_tokens_mask=True), remove_columns="text", **options
    )
    print(128 * len(tokenized.map(group, **options)))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def scaling(folder: Path, sizes: list[int]) -> Iterator[list[object]]:
    text, corpus, vocab = folder / "text.txt", folder / "corpus", data("../race/vocab.txt")
    for megabytes, one_line in ((size, one_line) for size in sizes for one_line in (False, True)):
        write_text(text, megabytes, one_line)
        runs = {"one line" if one_line else "paragraphs": ["--tokenizer", vocab]}
        first = megabytes == sizes[0] and not one_line
        for name, options in ({"paragraphs, training a tokenizer": []} | runs if first else runs).items():
            shutil.rmtree(corpus, ignore_errors=True)
            run = measure(*MASKWRIGHT, "prepare", text, "--out", corpus, "--json", *options)
            stored = _size(corpus) / json.loads(run.stdout)["tokens"]
            yield [
                f"Maskwright, {name}",
                megabytes,
                f"{run.seconds:.0f}",
                f"{run.peak_bytes / 1e6:.0f}",
                f"{stored:.2f}",
            ]
        if first:
            run = measure(sys.executable, __file__, "--datasets", text, corpus / "tokenizer.json", folder / "cache")
            stored = _size(folder / "cache") / int(run.stdout.split()[-1])
            yield [
                "`datasets`, paragraphs",
                megabytes,
                f"{run.seconds:.0f}",
                f"{run.peak_bytes / 1e6:.0f}",
                f"{stored:.2f}",
            ]


def inflate(corpus: Path, tokens: int) -> None:
    """Make the training part a sparse file of this many tokens, in documents of 3,000, all of one ordinary word."""
    ends = np.arange(0, tokens + 1, 3000, dtype="<i8")
    for name in ("train.sentences", "train.documents"):
        ends.tofile(corpus / name)
    with (corpus / "train.tokens").open("r+b") as file:
        file.truncate(2 * int(ends[-1]))
    index = json.loads((corpus / "corpus.json").read_text())
    index["train"][0]["documents"] = index["audit"]["documents"] = len(ends) - 1
    index["audit"]["tokens"] = int(ends[-1])
    (corpus / "corpus.json").write_text(json.dumps(index))


def starting(folder: Path) -> Iterator[list[object]]:
    # A sparse file reads as the id 0, so this vocabulary gives that id to a word.
    vocab, corpus = folder / "vocab.txt", folder / "store"
    pieces = data("../race/vocab.txt").read_text(encoding="utf-8").splitlines()
    vocab.write_text("\n".join(sorted(pieces, key=lambda piece: piece != "the")), encoding="utf-8")
    measure(*MASKWRIGHT, "prepare", data("../race/train.txt"), "--tokenizer", vocab, "--out", corpus)
    for tokens in (None, 30_000_000_000):
        if tokens:
            inflate(corpus, tokens)
        run = folder / f"run-{tokens}"
        began = time.time()
        measured = measure(*MASKWRIGHT, "pretrain", corpus, "--size", "tiny", "--steps", 2, "--out", run)
        yield [
            f"{events(run, 'start')[0]['corpus']['tokens']:,}",
            f"{events(run, 'step')[0]['time'] - began:.1f}",
            f"{events(run, 'usage')[0]['memory'] / 1e6:.0f}",
            f"{measured.peak_bytes / 1e6:.0f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--datasets", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.datasets:
        with_datasets(*options.datasets)
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        table(
            ["Tokens in the corpus", "Seconds to step 1", "Own memory at step 1, MB", "Peak with mapped files, MB"],
            starting(Path(scratch)),
        )
        table(
            ["Tool and layout", "Text, MB", "Seconds", "Peak memory, MB", "Bytes stored per token"],
            scaling(Path(scratch), options.megabytes),
        )
