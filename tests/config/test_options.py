"""Flags, Python keywords and where a setting applies all come from the schema."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import maskwright
from maskwright import InputError
from maskwright.cli import app
from maskwright.config.catalogue import in_effect, refuse_unused
from maskwright.config.request import as_request, gather, make_settings

DECLARATION = '''
    max_lines: Annotated[Count | None, Use(TOKENIZING, flag="N")] = None
    """Read only so many lines of each file."""
'''


def test_a_new_setting_with_a_flag_is_one_declaration(tmp_path):
    package = shutil.copytree(Path(maskwright.__file__).parent, tmp_path / "src" / "maskwright")
    schema = package / "config" / "schema.py"
    heading = '    """How files become a corpus."""\n'
    schema.write_text(schema.read_text().replace(heading, heading + DECLARATION))
    (tmp_path / "text.txt").write_text("\n\n".join(f"The baker sold {number} loaves." for number in range(300)))

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(package.parent), "COLUMNS": "200"}
        return subprocess.run([sys.executable, *words], env=environment, cwd=tmp_path, capture_output=True, text=True)

    def stored(corpus):
        return json.loads((tmp_path / corpus / "corpus.json").read_text())["options"]["max_lines"]

    assert "Read only so many lines of each file." in python("-m", "maskwright", "pretrain", "--help").stdout
    python("-m", "maskwright", "prepare", "text.txt", "--out", "typed", "--max-lines", "2k")
    assert stored("typed") == 2000
    script = """import maskwright
from maskwright.config import catalogue, request
maskwright.prepare("text.txt", "called", max_lines=7)
help(maskwright.prepare)
catalogue.refuse_unused(request.make_settings({"max_lines": 7}), "finetune", "classify")
"""
    called = python("-c", script)
    assert stored("called") == 7
    assert "max_lines: Read only so many" in called.stdout
    assert "--max-lines (max_lines) cannot apply: it is for pretraining" in called.stderr


def test_each_function_has_its_commands_options():
    for name, command in typer.main.get_command(app).commands.items():
        assert {option.name for option in command.params} == {*inspect.signature(getattr(maskwright, name)).parameters}


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [("skiprows", "Did you mean skip_rows?"), ("patience", "set={'patience'"), ("zzz", "help(maskwright.pretrain)")],
)
def test_an_unknown_keyword_is_refused_before_any_work(keyword, fix, tmp_path):
    with pytest.raises(InputError, match=f"has no keyword '{keyword}'") as refusal:
        maskwright.pretrain(["Some text in memory."], tmp_path / "run", **{keyword: 1})
    assert fix in refusal.value.fix
    assert not any(tmp_path.iterdir())


def test_our_own_words_are_taken_in_any_case_and_the_users_as_typed():
    given = gather(
        {"device": "CPU", "recipe": "BERT", "tracker": ["WandB"], "text_column": "Body"}, None, ["size=Tiny"]
    )
    assert given == {"device": "cpu", "recipe": "bert", "tracker": ["wandb"], "text_column": "Body", "size": "tiny"}


@pytest.mark.parametrize(
    ("given", "task", "reason"),
    [
        ({"stride": 64}, None, "it is for fine-tuning"),
        ({"dedup": True}, "classify", "it is for pretraining"),
        ({"stride": 64}, "classify", "the task is classify"),
        ({"pair_column": "b"}, "a-new-task", "the task is a-new-task"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(given, task, reason):
    with pytest.raises(InputError, match=f"cannot apply: {reason}"):
        refuse_unused(make_settings(given), "finetune" if task else "pretrain", task)


def test_a_task_that_the_schema_does_not_name_has_its_own_settings():
    settings = make_settings({"stride": 64, "workers": 2})
    refuse_unused(settings, "finetune", "a-new-task", ["stride"])
    shown = in_effect(as_request(settings) | {"task": "a-new-task"})
    assert shown["stride"] == 64
    assert not shown.keys() & {"classes", "workers", "objective.mask_rate", "optimizer.momentum"}
