"""A checkpoint that cannot be read is set aside or refused, and never deleted."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import codes, weights

from maskwright import MaskwrightError
from maskwright.config import upgrade
from maskwright.config.request import gather
from maskwright.storage import checkpoint_format, files


@pytest.fixture
def last(trained, run):
    return shutil.copytree(trained, run) / "checkpoints" / "step-00000150"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_one_gives_way_to_the_one_before_and_is_kept(train, run, trained, last, name):
    flip_a_bit(last / name)
    damaged = contents(last)
    last.with_name("damaged-00000150").mkdir()
    train(steps=150)
    assert codes(run) == {"damaged-checkpoint"}
    assert weights(run) == weights(trained)
    assert contents(last.with_name("damaged-00000150-2")) == damaged


def test_one_that_only_seemed_damaged_is_kept(train, last, monkeypatch):
    checksum, answers = files.checksum, [0]
    monkeypatch.setattr(
        files, "checksum", lambda path: answers.pop() if answers and path.parent == last else checksum(path)
    )
    before = contents(last)
    train(steps=150)
    assert contents(last.with_name("damaged-00000150")) == before


def test_an_old_one_that_is_damaged_is_not_rotated_away(train, run):
    train(steps=2, save_every=1, set={"schedule.shape": "constant"})
    (run / "checkpoints/step-00000001/state.json").write_text("{")
    train(steps=8, save_every=1, set={"schedule.shape": "constant"})
    assert (run / "checkpoints/damaged-00000001/model.safetensors").exists()


def store_setting(checkpoint, change):
    stored = json.loads((checkpoint / "state.json").read_text())
    change(stored["record"]["settings"])
    stored["checksum"] = checkpoint_format._json_checksum(stored["record"])
    (checkpoint / "state.json").write_text(json.dumps(stored))


def test_a_later_releases_setting_is_refused_by_name(train, run, last):
    store_setting(last, lambda settings: settings.update(novelty=1))
    before = contents(run / "checkpoints")
    with pytest.raises(MaskwrightError, match=r"settings\.novelty") as refusal:
        train(steps=200)
    assert refusal.value.code == "newer-format"
    assert contents(run / "checkpoints") == before


@pytest.mark.parametrize("name", ["state.json", "optimizer.safetensors"])
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.EMFILE])
def test_a_passing_error_changes_nothing(train, run, last, monkeypatch, name, number):
    before = contents(run / "checkpoints")
    opened = Path.open

    def failing(path, *arguments, **options):
        if path == last / name:
            raise OSError(number, os.strerror(number), str(path))
        return opened(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(MaskwrightError, match=name) as refusal:
        patch.setattr(Path, "open", failing)
        train(steps=150)
    assert refusal.value.code == "io-error"
    assert train(steps=150).health == "healthy"
    assert contents(run / "checkpoints") == before


def test_a_removed_setting_is_dropped_from_checkpoints_and_config_files(train, run, last, monkeypatch, tmp_path):
    monkeypatch.setattr(upgrade, "REMOVED", ("fast.retired",))
    store_setting(last, lambda settings: settings["fast"].update(retired=True))
    assert train(steps=150).step == 150
    (tmp_path / "config.yaml").write_text("seed: 3\nfast:\n  retired: false\n")
    assert gather({}, tmp_path / "config.yaml") == {"seed": 3}
