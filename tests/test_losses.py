"""Stored runs repeat: 20 losses for every recipe and fine-tuning task, and the names in their checkpoints.

Each file in `losses/` holds a run's resolved settings beside its results, so a changed default does not touch it.
To add a case, give it a line in `CASES` and run this file. Never rewrite one that exists.
"""

import json
import os
import random
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import safetensors
from helpers import as_text, documents, events, losses

import maskwright

STORED = Path(__file__).with_name("losses")
FORMAT_1 = Path(__file__).with_name("formats") / "1"
SMALL = {"model.layers": 2, "model.width": 32, "model.heads": 2, "seq_len": 32}
PHASES = [{"share": 1}, {"share": 1, "seq_len": 48, "lr": 0.001, "warmup": 2}]


def pretraining(recipe, text="corpus", **settings):
    return SMALL | {"recipe": recipe, "text": [text]} | settings


def finetuning(task, file):
    return {"task": task, "from": "run", "text": [file], "valid": file, "seq_len": 32, "lr": 0.01}


CASES = {
    "modern": pretraining("modern", "many-words.txt", vocab_size=900, **{"fast.sampled_softmax": True}),
    "modern-padded": pretraining("modern", **{"fast.unpadded": False, "model.local_window": 8}),
    "bert": pretraining("bert", phases=PHASES, **{"model.dropout": 0.1, "model.attention_dropout": 0.1}),
    "roberta": pretraining("roberta"),
    "albert": pretraining("albert", **{"model.embedding_width": 16}),
    "electra": pretraining("electra", **{"model.embedding_width": 16}),
    "xlm": pretraining("xlm", "languages.yaml", **{"objective.names": "mlm,tlm,clm"}),
    "sentibert": pretraining("sentibert", "trees.txt"),
    "continued": {"from": "run", "text": ["text.txt"], "seq_len": 32},
    "embed": {"recipe": "embed", "from": "run", "text": ["text.txt"], "seq_len": 32},
    "embed-pairs": finetuning("embed", "pairs.tsv"),
    "multilabel": finetuning("multilabel", "classes.tsv"),
    "classify": finetuning("classify", "classes.tsv"),
    "regress": finetuning("regress", "pairs.tsv"),
    "tag": finetuning("tag", "tags.conll"),
    "answer": finetuning("answer", "questions.jsonl"),
    "phrases": finetuning("phrases", "trees.txt"),
}


def write_inputs(folder):
    """The corpus and run of format 1, and beside them made-up files for every task."""
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    lines = [line for document in documents(30, seed=7) for line in document]
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=4)) for _ in range(700)]
    contents = {
        "many-words.txt": as_text([[" ".join(draw.choices(words, k=30))] for _ in range(300)]),
        "pairs.en": "\n".join(lines),
        "pairs.up": "\n".join(lines).upper(),
        "languages.yaml": "- {path: text.txt, language: en}\n- {path: pairs.en, aligned: pairs.up}\n",
        "classes.tsv": "text\tlabel\n" + "".join(f"{line}\t{len(line) % 3}\n" for line in lines),
        "pairs.tsv": "text1\ttext2\tscore\n" + "".join(f"{a}\t{b}\t{len(a) / 50}\n" for a, b in pairwise(lines)),
        "tags.conll": "\n".join("{1} O\n{2} B-person\n{3} O\n".format(*line.split()) for line in lines),
        "trees.txt": "".join("({0} (2 {2}) (3 (2 {3}) (2 {5})))\n".format(len(s) % 5, *s.split()) for s in lines),
        "questions.jsonl": "".join(json.dumps(question(first, second)) + "\n" for first, second in pairwise(lines)),
    }
    for name, content in contents.items():
        (folder / name).write_text(content)


def question(first, second):
    context = f"{first} {second}"
    who = second.split()[2]
    return {"question": "Who?", "context": context, "answers": [{"text": who, "answer_start": context.rindex(who)}]}


def train(settings, run, **options):
    if settings.get("task"):
        maskwright.finetune(settings["from"], settings["text"][0], settings["valid"], run, **options)
    else:
        maskwright.pretrain([], run, **options)


def results(run):
    names = {}
    for part in ("model", "optimizer"):
        with safetensors.safe_open(run / "checkpoints" / "step-00000020" / f"{part}.safetensors", "np") as file:
            names[part] = " ".join(sorted(file.keys()))
    return {"losses": losses(run), "validation_loss": events(run, "eval")[-1]["loss"], "tensors": names}


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_repeats(case, tmp_path, monkeypatch):
    stored = json.loads((STORED / f"{case}.json").read_text())
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(stored["settings"]))
    train(stored["settings"], "again", config="config.json")
    repeated = results(Path("again"))
    # Processors round differently.
    assert repeated["losses"] == pytest.approx(stored["losses"], abs=1e-3)
    assert repeated["validation_loss"] == pytest.approx(stored["validation_loss"], abs=1e-3)
    assert repeated["tensors"] == stored["tensors"]


def record(case):
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        os.chdir(folder)
        train(CASES[case], "new", set=CASES[case] | {"steps": 20, "batch_size": 8, "device": "cpu"})
        content = {"settings": events(Path("new"), "start")[0]["settings"], **results(Path("new"))}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in content.items()]
    (STORED / f"{case}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for name in CASES:
        if not (STORED / f"{name}.json").exists():
            record(name)
