"""Whether a classifier learns a label that only a long text's last sentence gives, beside one that cuts the text."""

import argparse
import json
import lzma
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MASKWRIGHT, MODELS, data, measure, spread, table

import maskwright

_SUBJECTS = ["The committee", "In the end the board", "After a long debate, the panel", "Last week our editor"]
_VERBS = {
    "yes": ["approved", "accepted", "agreed to", "voted for"],
    "no": ["rejected", "refused", "turned down", "voted against"],
}
_OBJECTS = ["the proposal.", "this draft.", "the request.", "the plan."]
# Always more than the models' 512 tokens.
_WORDS = (500, 1200)
_TEST_TEXTS = 300


def write(folder: Path, count: int) -> tuple[Path, Path]:
    """Each text is a stretch of Wikipedia that no other has, and then one sentence."""
    draw = random.Random(0)
    with lzma.open(data("english/wikipedia.txt.xz"), "rt") as file:
        words = (word for line in file for word in line.split())
        records = []
        for label in draw.choices(list(_VERBS), k=count + _TEST_TEXTS):
            opening = " ".join(next(words) for _ in range(draw.randint(*_WORDS)))
            ending = " ".join(map(draw.choice, (_SUBJECTS, _VERBS[label], _OBJECTS)))
            records.append(json.dumps({"text": f"{opening}. {ending}", "label": label}) + "\n")
    paths = folder / "train.jsonl", folder / "test.jsonl"
    for path, part in zip(paths, (records[:count], records[count:]), strict=True):
        path.write_text("".join(part))
    return paths


def rows(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    train, test = write(folder, options.texts)
    for name, flags in (("No flag", []), ("`--no-windows`", ["--no-windows"])):
        scores, seconds = [], []
        for seed in range(1 if flags else options.seeds):
            run = folder / f"run-{len(flags)}-{seed}"
            command = ["finetune", MODELS[options.model], "--train", train, "--out", run, "--seed", seed, *flags]
            seconds.append(measure(*MASKWRIGHT, *command).seconds)
            scores.append(maskwright.evaluate(run, test).metrics["accuracy"])
        yield [options.model, options.texts, name, spread(scores), f"{max(seconds):.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="BERT-tiny")
    parser.add_argument("--texts", type=int, default=400, help="in the training file")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table(["Model", "Texts", "Flags", "Accuracy", "Seconds"], rows(Path(scratch), options))
