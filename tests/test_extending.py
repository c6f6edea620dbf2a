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

RANK = """
from maskwright.data.readers.tables import Labelled
from maskwright.tasks.base import Scores
from maskwright.tasks.regress import Regress


class Rank(Regress):
    @classmethod
    def recognises(cls, file, settings):
        return file.path.suffix == ".ranking"

    @classmethod
    def infer_settings(cls, file, settings):
        return {}

    @classmethod
    def read(cls, file, settings):
        lines = file.path.read_text().splitlines()
        return [Labelled(line, None, str(at / len(lines)), f"line {at + 1}") for at, line in enumerate(lines)]

    def score(self, train, valid, logits):
        scores = super().score(train, valid, logits)
        return Scores({"order": scores.metrics["spearman"]}, {"order": 0.0}, scores.distinct_predictions)


TASK = Rank
"""


@pytest.fixture
def extended(tmp_path):
    """Adds a file and a name to a copy of the package, and returns its command line."""
    package = shutil.copytree(Path(maskwright.__file__).parent, tmp_path / "src" / "maskwright")

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        words = [sys.executable, "-m", "maskwright", *map(str, arguments), "--json"]
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def extend(new_file, content, list_file, list_name):
        (package / new_file).write_text(content)
        opening = f"{list_name} = Literal["
        before, _, rest = (package / list_file).read_text().partition(opening)
        names, _, after = rest.partition("]")
        name = Path(new_file).stem.replace("_", "-")
        (package / list_file).write_text(f'{before}{opening}{names.rstrip().rstrip(",")}, "{name}"]{after}')
        return command

    return extend


def test_a_new_family(extended, corpus, run):
    command = extended("families/data2vec_text.py", DATA2VEC, "families/__init__.py", "FamilyName")
    command("pretrain", corpus, "--out", run, *FLAGS, "--steps", 2, "--set", "model.family=data2vec-text")
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(run / "model")).__name__ == "Data2VecTextForMaskedLM"
    assert command("fill", run / "model", "The old [MASK].")["masks"]


def test_a_new_fine_tuning_task(extended, trained, run, tmp_path):
    command = extended("tasks/finetune/rank.py", RANK, "config/schema.py", "TaskName")
    ranking = tmp_path / "best-first.ranking"
    ranking.write_text("The happy baker\nThe quiet sailor\nThe old pilot\nThe tired judge\n")
    flags = ["--train", ranking, "--valid", ranking, "--out", run, "--steps", 40, "--lr", 0.01]
    assert command("finetune", trained, *flags)["metrics"]["order"] > 0.7
    (tmp_path / "new.txt").write_text("The happy baker\nThe tired judge\n")
    best, worst = command("predict", run / "model", tmp_path / "new.txt")["predictions"]
    assert best["score"] < worst["score"]
