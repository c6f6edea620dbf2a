"""What users have stored or programmed against keeps working. Add to the samples and the list; never change them."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer.main
import yaml
from helpers import events, losses

import maskwright
from maskwright.cli import app
from maskwright.config.request import flatten
from maskwright.config.upgrade import REMOVED, upgraded
from maskwright.telemetry.events import decode, encode

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", sorted(path.name for path in FORMATS.iterdir() if path.name.isdigit()))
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
    assert upgraded(stored).items() <= repeated.items()


def test_a_stored_fine_tuning_run_resumes_with_its_own_split_order_and_settings(tmp_path, monkeypatch):
    """Its log is that of all 16 steps, and its one checkpoint that of step 4."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "finetuning", tmp_path / "copy"))
    stored = FORMATS / "finetuning" / "run"
    best = min(events(stored, "eval"), key=lambda result: result["loss"])
    assert maskwright.status("run").loss == best["loss"]
    result = maskwright.finetune("base", "classes.tsv", out="run", set={"eval_every": 4})
    assert [step["step"] for step in events(Path("run"), "step")] == [*range(1, 17), *range(5, 17)]
    assert losses(Path("run")) == pytest.approx(losses(stored), abs=1e-3)
    assert (result.exported_step, result.loss) == (best["step"], pytest.approx(best["loss"], abs=1e-3))
    before, after = (flatten(yaml.safe_load((run / "config.yaml").read_text())) for run in (stored, Path("run")))
    free = {"save_every", "fast.cuda_graph"}  # each command chooses these anew
    assert {key for key in upgraded(before) if before.get(key, after[key]) != after[key]} <= free


def test_the_same_text_gives_the_stored_corpus(tmp_path):
    """`origin` hashes how the text's groups are spelled; if it moved, stored corpora would count as other text."""
    maskwright.prepare(FORMATS / "1" / "text.txt", tmp_path, tokenizer="wordpiece")
    stored = json.loads((FORMATS / "1" / "corpus" / "corpus.json").read_text())
    repeated = json.loads((tmp_path / "corpus.json").read_text())
    for key in ("origin", "train", "valid", "special_ids"):
        assert repeated[key] == stored[key]
    assert repeated["audit"]["fingerprint"] == stored["audit"]["fingerprint"]


def test_checkpoints_keep_the_names_of_their_fields(trained):
    stored = json.loads((FORMATS / "1" / "run" / "checkpoints" / "step-00000004" / "state.json").read_text())
    written = json.loads((trained / "checkpoints" / "step-00000150" / "state.json").read_text())
    assert flatten(stored).keys() - flatten(written).keys() == {f"record.settings.{key}" for key in REMOVED}


def test_events_keep_their_kinds_and_fields():
    for line in (FORMATS / "1" / "run" / "events.jsonl").read_text().splitlines():
        assert json.loads(line).items() <= json.loads(encode(decode(line))).items()


def public_surface(trained):
    for name, command in typer.main.get_command(app).commands.items():
        yield f"maskwright {name}", [flag for option in command.params for flag in option.opts if flag.startswith("--")]
        yield name, list(inspect.signature(getattr(maskwright, name)).parameters)
    yield "__all__", maskwright.__all__
    for name in maskwright.__all__:
        if dataclasses.is_dataclass(result := getattr(maskwright, name)):
            yield name, [field.name for field in dataclasses.fields(result)]
    yield "Trained.plan", list(events(trained, "plan")[0].keys() - {"event", "time"})
    yield "Prepared.audit", list(events(trained, "start")[0]["corpus"])
    yield "Checkup.machine", list(maskwright.doctor().machine)
    settings = maskwright.Settings(phases=[{}]).model_dump()
    yield "Settings", list(flatten(settings))
    yield "Settings.phases", list(settings["phases"][0])


def test_nothing_public_goes_missing(trained):
    now = dict(public_surface(trained))
    for line in (FORMATS / "surface.txt").read_text().splitlines():
        name, _, members = line.partition(":")
        assert {*members.split()} <= {*now[name]}, name
