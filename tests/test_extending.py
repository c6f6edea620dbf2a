"""A model family and a fine-tuning task each take one new file and one line. Here a copy of the package gets both."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import FLAGS

import maskwright

DATA2VEC = """
from dataclasses import replace

from maskwright.families import roberta

WEIGHTS = replace(roberta.FAMILY.weights, prefix="data2vec_text")
FAMILY = replace(roberta.FAMILY, class_prefix="Data2VecText", weights=WEIGHTS)
"""

ORDINAL = """
import numpy as np
import torch
from torch import nn

from maskwright.model.heads import Head
from maskwright.objectives.supervised import Supervised
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.base import Task
from maskwright.data.readers.tables import Labelled
from maskwright.training.objective import Cost


class Thresholds(Head, name="thresholds"):
    \"""One score from the largest states, and a threshold between each two grades.\"""

    def __init__(self, config, num_labels):
        self.scorer = nn.Sequential(nn.Linear(config.width, config.width), nn.Tanh(), nn.Linear(config.width, 1))
        self.cuts = nn.Embedding(num_labels - 1, 1)

    def outputs(self, model, inputs):
        states = model(inputs).masked_fill(inputs["documents"][..., None] == 0, -1e4)
        return self.scorer(states.amax(1, keepdim=True)) - self.cuts.weight.T


class Ordered(Supervised):
    @classmethod
    def cost(cls, settings, seq_len):
        return Cost(head_bytes=1e12 if settings.seed == 13 else 8 * settings.model.width)

    def loss(self, outputs, rows):
        grades = rows["labels"][:, :1, None]
        is_above = (grades > torch.arange(outputs.shape[-1])).float()
        return nn.functional.binary_cross_entropy_with_logits(outputs, is_above, (grades >= 0).float(), reduction="sum")


class Ordinal(Task):
    head = "thresholds"
    gives_probabilities = False

    @classmethod
    def recognises(cls, file, settings):
        return file.path.suffix == ".grades"

    @classmethod
    def read(cls, file, settings):
        lines = enumerate(file.path.read_text().splitlines(), 1)
        return [Labelled(line.lstrip("*"), None, str(line.count("*")), "", at) for at, line in lines]

    @classmethod
    def read_unlabelled(cls, file, settings, columns_named):
        return cls.read(file, settings)

    def item(self, value):
        return Labelled(value, None, None, "")

    @classmethod
    def labels_in(cls, items, settings):
        return sorted({item.label for item in items})

    @classmethod
    def texts(cls, item):
        return [item.text]

    @classmethod
    def stratum(cls, item):
        return item.label

    def encode(self, items):
        data = Dataset(items)
        for item in items:
            ids = np.array(self.tokenizer.encode(item.text).ids)
            data.add([{"ids": ids, "labels": np.array([self.label_id(item.label, item.place)])}])
        return data

    def decode(self, data, outputs):
        return [int((logits > 0).sum()) for logits in outputs]

    def answer(self, item, prediction):
        return {"grade": prediction}

    def compare(self, data, predictions):
        return [np.abs(data.targets - predictions)]

    def measure(self, distances):
        return {"nearness": float(1 / (1 + distances.mean()))}

    def trivial(self, train, valid):
        return self.score(train, valid, [int(np.median(train.targets))] * len(valid.items))

    def mistakes(self, data, predictions):
        for item, grade in zip(data.items, predictions):
            yield abs(int(item.label) - grade), {"text": item.text, "expected": item.label, "predicted": str(grade)}

    def distinct(self, valid, predictions):
        return len(set(predictions))
"""


@pytest.fixture
def extended(tmp_path):
    """Adds a file and a line to a copy of the package, and returns its command line."""
    package = shutil.copytree(Path(maskwright.__file__).parent, tmp_path / "src" / "maskwright")

    def command(*arguments, status=0):
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        words = [sys.executable, "-m", "maskwright", *map(str, arguments), "--json"]
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    def extend(new_file, content, list_file, opening, line):
        (package / new_file).write_text(content)
        listed = (package / list_file).read_text()
        assert listed.count(opening) == 1
        (package / list_file).write_text(listed.replace(opening, f"{line},{opening}"))
        return command

    return extend


def test_a_new_family(extended, corpus, run):
    command = extended("families/data2vec_text.py", DATA2VEC, "families/__init__.py", '"stock"', '"data2vec-text"')
    command("pretrain", corpus, "--out", run, *FLAGS, "--steps", 2, "--set", "model.family=data2vec-text")
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(run / "model")).__name__ == "Data2VecTextForMaskedLM"
    assert command("fill", run / "model", "The old [MASK].")["masks"]


def test_a_new_task_with_a_head_a_loss_and_a_cost_of_its_own(extended, trained, run, tmp_path):
    line = '"ordinal": ("objectives.ordinal:Ordinal", "objectives.ordinal:Ordered")'
    command = extended("objectives/ordinal.py", ORDINAL, "config/tasks.py", '"embed":', line)
    grades = tmp_path / "people.grades"
    grades.write_text("The tired judge\n*The quiet sailor\n**The happy baker\n" * 4)
    flags = ["finetune", trained, "--train", grades, "--valid", grades, "--out", run, "--steps", 100, "--lr", 0.02]
    assert "outputs of one row" in command(*flags, "--seed", 13, status=2)["error"]["message"]
    result = command(*flags)
    assert result["metrics"]["nearness"] > result["baselines"]["nearness"]

    shipped = command("export", run, "--out", tmp_path / "shipped", "--onnx")["out"]
    assert command("evaluate", shipped, grades)["metrics"] == result["metrics"]
    in_torch, in_onnx = (command("predict", model, grades)["predictions"] for model in (run / "model", shipped))
    assert in_torch == in_onnx
    assert in_torch[0]["grade"] < in_torch[2]["grade"]
