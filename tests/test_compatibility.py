"""What users have stored or programmed against keeps working. Add to the samples and the list; never change them."""

import inspect
import shutil
from pathlib import Path

import pytest
import typer.main
import yaml
from helpers import events

import maskwright
from maskwright.cli import app
from maskwright.config.request import flatten

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", sorted(path.name for path in FORMATS.iterdir() if path.is_dir()))
def test_stored_files_open_and_resume(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / version, tmp_path / "copy"))
    status = maskwright.status("run")
    assert (status.state, status.step) == ("finished", 4)
    assert maskwright.prepare("text.txt", "corpus", tokenizer="wordpiece").tokens
    assert maskwright.export("run", "exported").step == 4
    assert maskwright.pretrain("corpus", "run", steps=8).step == 8
    stored, repeated = (step["loss"] for step in events(Path("run"), "step") if step["step"] == 4)
    assert repeated == pytest.approx(stored, abs=1e-3)
    config = FORMATS / version / "run" / "config.yaml"
    assert maskwright.pretrain([], "again", config=config).step == 4
    stored, repeated = (flatten(yaml.safe_load(path.read_text())) for path in (config, Path("again/config.yaml")))
    assert stored.items() <= repeated.items()


def public_surface():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"maskwright {name}", [flag for option in command.params for flag in option.opts if flag.startswith("--")]
        yield name, list(inspect.signature(getattr(maskwright, name)).parameters)
    yield "__all__", maskwright.__all__


def test_nothing_public_goes_missing():
    now = dict(public_surface())
    for line in (FORMATS / "surface.txt").read_text().splitlines():
        name, _, members = line.partition(":")
        assert {*members.split()} <= {*now[name]}, name
