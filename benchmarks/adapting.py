"""Whether adapting pays: BERT-tiny fine-tuned as it is, after `pretrain --from`, and with a new vocabulary too."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import labelled
from common import MODELS, data, spread, table
from quality_pretraining import pretrained, score

from maskwright import units

# Each text, and the tasks that go with it. Banking77's is the texts of its training file.
CASES = {
    "Biomedical": ("biomedical/abstracts.txt.xz", ["ChemProt"]),
    "Banking": ("classify/banking77/train.csv", ["Banking77", "Banking77-10"]),
    "Yoruba": (labelled.CORPORA["Yoruba"][0], list(labelled.YORUBA)),
}
WAYS = {"As it is": None, "Adapted": [], "New vocabulary": ["--tokenizer", "bpe"]}


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    for case in options.cases:
        text, tasks = CASES[case]
        for way in options.ways:
            name, model, tokens = "BERT-tiny", MODELS["BERT-tiny"], ""
            if (flags := WAYS[way]) is not None:
                name = f"{case}-{way.replace(' ', '-')}"
                run = pretrained(out / name, data(text), "--from", model, "--time", options.time, *flags)
                model, tokens = out / name, units.count(run["tokens"])
            for task in (task for task in tasks if task in options.tasks):
                yield [
                    task,
                    way,
                    tokens,
                    spread([score(model, name, task, out, seed) for seed in range(options.seeds)]),
                ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--tasks", nargs="*", choices=labelled.TASKS, default=list(labelled.TASKS))
    parser.add_argument("--time", default="5m", help="of adapting")
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    parser.add_argument("--out", type=Path, help="keep the results here, as `quality.py pretraining` does")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table(["Task", "BERT-tiny", "Tokens", "Score"], rows(arguments, arguments.out or Path(scratch)))
