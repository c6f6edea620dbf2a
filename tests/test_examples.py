"""Every command in the manual and in `--help` runs, on stand-ins for the files that it names and for a few steps."""

import gzip
import json
import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import published
import pytest
import typer.main
from helpers import Command, documents

import maskwright
from maskwright.cli import app

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app).commands
TEXTS = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS |= {f"{name} --help": command.help for name, command in COMMANDS.items() if name != "demo"}
EXAMPLES = {
    name: [shlex.split(line, comments=True) for line in lines]
    for name, text in TEXTS.items()
    if (lines := re.findall(r"^ *maskwright ([^>\n]*)", text, re.MULTILINE)) or "```python" in text
}

# Distilling is slow, and the manual has this one too.
EXAMPLES["distill --help"].remove(EXAMPLES["distilling.md"][0])


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, text, corpus, trained):
    """A folder named like a Hub model takes its place."""
    folder, lines = tmp_path_factory.mktemp("examples"), [line for lines in documents(40) for line in lines]
    table = "sentence\tlabel\n" + "".join(f"{line}\t{'old' in line}\n" for line in lines)
    tagged = "\n".join(f"{line.split()[1]} O\n{line.split()[2]} B-person\n" for line in lines)
    log_line = (
        "INFO - 08/01/19 14:20:30 - 2:02:14 - 3555 - 6.83 sent/s - 260.45 words/s - MLM-en: 7.4089 - - model LR: 1e-04"
    )
    contents = {
        **dict.fromkeys(["corpus.txt", "test.txt", "books/one.txt", "my-documents/one.md"], text.read_text()),
        **dict.fromkeys(["train.tsv", "dev.tsv", "test.tsv"], table),
        **dict.fromkeys(["train.conll", "dev.conll"], tagged),
        "spans.jsonl": "".join(json.dumps({"text": line, "entities": [[0, 3, "X"]]}) + "\n" for line in lines),
        "label-studio.json": (ROOT / "tests/cases/label-studio.json").read_bytes(),
        "pairs.tsv": "query\tpositive\n" + "".join(f"{line[4:30]}\t{line}\n" for line in lines),
        "proteins.fasta": "".join(f">{at}\n{re.sub('[^A-Z]', '', line.upper())}\n" for at, line in enumerate(lines)),
        **dict.fromkeys(["passages.txt", "messages.txt"], "\n".join(lines)),
        "my-test/corpus.jsonl": "".join(json.dumps({"_id": at, "text": line}) + "\n" for at, line in enumerate(lines)),
        "my-test/queries.jsonl": json.dumps({"_id": "q", "text": lines[0][4:30]}),
        "my-test/qrels/test.tsv": "query-id\tcorpus-id\tscore\nq\t0\t1\n",
        "reviews.csv": "id,body\n" + "".join(f"{number},{line}\n" for number, line in enumerate(lines)),
        "trees.txt": "".join(f"(3 (2 {line.split()[1]}) (3 {line.split()[2]}))\n" for line in lines),
        "output/trainer_state.json": json.dumps({"log_history": [{"step": 500, "loss": 4.2}]}),
        "dumped/xlm_en/train.log": log_line + "\n",
        "wiki/one.jsonl.gz": gzip.compress("".join(json.dumps({"text": line}) + "\n" for line in lines).encode()),
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    shutil.copytree(corpus, folder / "corpus")
    shutil.copytree(trained, folder / "run")
    for name in ("bert-base-cased", "bert-base-uncased"):
        shutil.copytree(trained / "model", folder / "google-bert" / name)
    two_layers = published.save(folder / "two-layers", "bert", corpus, max_position_embeddings=128)
    maskwright.finetune(two_layers, folder / "train.tsv", out=folder / "classifier", steps=60, lr=3e-3)
    embedder = maskwright.finetune(two_layers, folder / "pairs.tsv", out=folder / "embedder", task="embed", steps=1)
    shutil.copytree(embedder.model, folder / "sentence-transformers/all-MiniLM-L6-v2")
    published.save(folder / "distilbert/distilbert-base-uncased", "distilbert", corpus, max_position_embeddings=128)
    maskwright.finetune(trained, folder / "train.tsv", folder / "dev.tsv", folder / "sentiment", steps=1)
    return folder


def shortened(words):
    if words[0] == "distill":  # a stand-in is too small for any speed-up to be sure
        return [*words, "--steps", 10, "--set", "model.layers=2", "--set", "model.ffn_width=56"]
    if words[0] not in ("pretrain", "finetune", "compare"):
        return words
    budget = next((at for at, word in enumerate(words) if word in ("--time", "--steps", "--tokens", "--epochs")), None)
    words = words if budget is None else words[:budget] + words[budget + 2 :]
    return [*("tiny" if word == "base" else word for word in words), "--steps", 10, "--batch-size", 4]


def test_every_command_has_examples_in_its_help():
    assert all(f"maskwright {name}" in command.help for name, command in COMMANDS.items())


@pytest.mark.parametrize("source", EXAMPLES)
def test_the_commands_run(source, stand_ins, tmp_path, monkeypatch):
    folder = shutil.copytree(stand_ins, tmp_path / "here")
    for words in EXAMPLES[source]:
        out = folder / words[words.index("--out") + 1] if "--out" in words else None
        if out and out.exists():
            shutil.rmtree(out)
        Command(*shortened(words), before=partial(os.chdir, folder)).ends(0)
        assert not out or "--dry-run" in words or (out.read_text() if out.is_file() else any(out.iterdir()))
    monkeypatch.chdir(folder)
    for code in re.findall(r"```python\n(.*?)```", TEXTS[source], re.DOTALL):
        exec(code.replace('out="run", time="10m"', 'out="new", steps=3'), {})
