"""No command harms a file that it did not write, and no damage passes as success."""

import contextlib
import os
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path

import faults
import numpy as np
import pytest
from helpers import Command, documents, losses, wait_until, weights

import maskwright
from maskwright import InputError
from maskwright.data.corpus import store
from maskwright.storage import files, output_folder
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"
NAMES = [
    *store.FILES,
    *("config.yaml", "events.jsonl", "report.html", "README.md", "config.json", "model.safetensors", "notes.txt"),
    *("model/README.md", "model/notes.txt", "model/config.json", "corpus/tokenizer.json", "corpus/notes.txt"),
    *("checkpoints/notes.txt", "checkpoints/step-00000001/notes.txt", "checkpoints/step-00000002/notes.txt"),
    *("tensorboard/notes.txt", ".shards/notes.txt", ".lock", ".maskwright-run", ".maskwright-export"),
]


@pytest.fixture
def labelled(tmp_path):
    path = tmp_path / "labelled.tsv"
    path.write_text("".join(f"{lines[0]}\t{number % 2}\n" for number, lines in enumerate(documents(20))))
    return path


@pytest.fixture
def copied(trained, run):
    return shutil.copytree(trained, run)


@pytest.mark.parametrize("command", ["prepare", "pretrain", "finetune", "export", "report"])
def test_foreign_files_stay_as_they_are(command, train, trained, labelled, tmp_path):
    text = FORMAT_1 / "text.txt"

    def report(out, _):
        out.mkdir(exist_ok=True)
        if not (out / "events.jsonl").exists():
            shutil.copy(FORMAT_1 / "run" / "events.jsonl", out)
        maskwright.report(out)

    write = {
        "prepare": lambda out, _: maskwright.prepare(text, out),
        "pretrain": lambda out, steps: train(text, out, steps=steps, save_every=1),
        "finetune": lambda out, steps: maskwright.finetune(trained, labelled, labelled, out, steps=steps),
        "export": lambda out, _: maskwright.export(trained, out),
        "report": report,
    }[command]
    draw = random.Random(command)

    def plant_and_write(out, names, steps):
        planted = {out / name: f'{{"event": "mine", "value": {draw.random()}}}' for name in names}
        for path, content in planted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        with contextlib.suppress(InputError):
            write(out, steps)
        assert {path: path.read_text() for path in planted} == planted

    write(tmp_path / "first", 2)
    for attempt in range(4):
        plant_and_write(tmp_path / f"new-{attempt}", draw.sample(NAMES, 4), 2)
        # A folder that is ours already, to which files are added, and in which some are edited.
        plant_and_write(shutil.copytree(tmp_path / "first", tmp_path / f"used-{attempt}"), draw.sample(NAMES, 4), 4)


def test_a_longer_run_keeps_what_the_user_added_or_edited(train, run):
    train(steps=4, save_every=1)
    before = weights(run)
    names = ["model/README.md", "model/notes.txt", "config.yaml", "report.html", "checkpoints/step-00000004/notes.txt"]
    for name in names:
        with (run / name).open("a") as file:
            file.write("# mine\n")
    assert train(steps=12, save_every=1).step == 12
    assert all((run / name).read_text().endswith("# mine\n") for name in names)
    assert weights(run) != before


FIRST_RELEASES_CARD = """---
library_name: transformers
pipeline_tag: fill-mask
tags: [maskwright]
---

# modernbert, 1 layers of width 32

Trained with Maskwright 0.1.0 (mlm) for 2 steps and 512 tokens, in rows of up to 32.

```python
from transformers import pipeline

pipeline("fill-mask", model=FOLDER)('The capital of France is [MASK].')
```
"""


def test_a_run_without_markers_is_still_ours(train, run):
    train(steps=2)
    for marker in run.rglob(".maskwright-*"):
        marker.unlink()
    card = run / "model" / "README.md"
    card.write_text(FIRST_RELEASES_CARD)
    before = {name: (run / name).read_bytes() for name in ("config.yaml", "report.html", "model/README.md")}
    train(steps=6)
    assert all((run / name).read_bytes() != content for name, content in before.items())


def test_an_input_is_never_overwritten(text, tmp_path):
    path = Path(shutil.copy(text, tmp_path / "train.sentences"))
    with pytest.raises(InputError, match=r"overwrite .*train\.sentences"):
        maskwright.prepare(path, tmp_path)
    assert path.read_bytes() == text.read_bytes()


def test_destinations_are_checked_before_the_work(train, text, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="only local folders"):
        maskwright.prepare(text, "ftp://server/corpus")
    run.mkdir()
    (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="leads nowhere"):
        train(steps=2)
    assert sorted(tmp_path.rglob("*")) == [run, run / "checkpoints"]


def test_checkpoints_and_exports_may_be_on_another_disk(train, trained, run, tmp_path):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        run.mkdir()
        for name in ("checkpoints", "model"):
            Path(other, name).mkdir()
            (run / name).symlink_to(Path(other, name))
        assert train(steps=6, save_every=1).step == 6
        assert Path(other, "model", "model.safetensors").exists()
        with pytest.raises(InputError, match="belongs to a run"):
            maskwright.export(trained, Path(other, "model"))
        assert maskwright.export(run, Path(other, "model")).step == 6


def test_a_run_that_is_moved_is_not_split(start, run, tmp_path):
    command = start("--steps", 4, before=partial(faults.move_run_at, 3, run, tmp_path / "moved")).fails(
        1, "write-failed"
    )
    assert "was moved" in command.stderr
    assert not run.exists()


def test_a_finished_run_is_completed_and_a_damaged_export_is_named(train, copied, trained):
    (copied / "report.html").unlink()
    (copied / ".step-00000007.old").mkdir()
    train(steps=150)
    assert (copied / "report.html").exists()
    assert not (copied / ".step-00000007.old").exists()
    os.truncate(copied / "model" / "model.safetensors", 1000)
    with pytest.raises(InputError, match=r"model\.safetensors is not what was exported"):
        train(steps=150)
    (copied / "model" / "model.safetensors").unlink()
    train(steps=150)
    assert weights(copied) == weights(trained)


def zero_a_third(path):
    content = bytearray(path.read_bytes())
    third = len(content) // 3
    content[third : 2 * third] = bytes(third)
    path.write_bytes(content)


@pytest.mark.parametrize("name", store.DATA_FILES)
def test_a_damaged_corpus_is_named(name, corpus, text, train, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    zero_a_third(copy / name)
    for call in (partial(train, copy, steps=1), partial(maskwright.prepare, text, copy, tokenizer="wordpiece")):
        with pytest.raises(InputError, match=f"{name} fails its checksum"):
            call()


def test_a_damaged_corpus_without_checksums_is_named(tmp_path):
    zero_a_third(shutil.copytree(FORMAT_1 / "corpus", tmp_path / "copy") / "train.tokens")
    with pytest.raises(InputError, match="damaged"):
        store.open_corpus(tmp_path / "copy")


def test_a_large_corpus_is_verified_as_it_is_read(text, train, run, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BLOCK_BYTES", 4096)
    corpus = Path(maskwright.prepare(text, tmp_path / "corpus").out)
    train(corpus, tmp_path / "eager", recipe="bert", steps=3)
    monkeypatch.setattr(store, "EAGER_BYTES", 0)
    train(corpus, recipe="bert", steps=3)
    assert losses(run) == losses(tmp_path / "eager")
    zero_a_third(corpus / "train.tokens")
    tokens = store.open_corpus(corpus).train[0].tokens
    assert tokens[:100].all()
    for index in (len(tokens) // 2, slice(None), np.array([[0, len(tokens) // 2]])):
        with pytest.raises(InputError, match=r"train\.tokens fails its checksum"):
            tokens[index]


def test_damaged_shards_and_a_damaged_tokenizer_are_rebuilt(text, tmp_path):
    def prepare(name, kill_after=None):
        fault = partial(faults.small_shards, 5000, kill_after)
        return Command("prepare", text, "--out", tmp_path / name, "--workers", 1, "--json", before=fault)

    prepare("killed", kill_after=4).ends(-9)
    for number, path in enumerate(sorted((tmp_path / "killed" / ".corpus.partial").iterdir())):
        zero_a_third(path) if number % 2 else os.truncate(path, number * 50)
    assert prepare("killed").ends(0).json["audit"] == prepare("whole").ends(0).json["audit"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_failed_write_to_stdout_is_a_failure(trained):
    Command("status", trained, before=faults.full_stdout).fails(1, "write-failed")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_the_end_of_a_run_is_kept_on_a_full_disk(copied):
    with contextlib.closing(jsonl.EventFile(copied)) as log:
        log(End("stopped", 150))
        os.dup2(os.open("/dev/full", os.O_WRONLY), log._descriptor)
        log(End("failed", 150))
    assert maskwright.status(copied).state == "failed"


def test_a_changed_validation_file_is_blamed(trained, labelled, run, tmp_path):
    valid = Path(shutil.copy(labelled, tmp_path / "valid.tsv"))
    maskwright.finetune(trained, labelled, valid, run, steps=1)
    valid.write_text(valid.read_text() + "One more line.\t1\n")
    with pytest.raises(InputError, match=r"other validation examples \(.*valid\.tsv"):
        maskwright.finetune(trained, labelled, valid, run, steps=2)


def test_flags_that_cannot_apply_are_refused(trained, corpus, text, labelled, run):
    calls = {
        "--vocab-size": partial(maskwright.pretrain, text, run, from_=trained, vocab_size=31000),
        "--lowercase": partial(maskwright.pretrain, text, run, from_=trained, lowercase=True),
        "--documents": partial(maskwright.pretrain, corpus, run, documents="file"),
        "--text-column": partial(maskwright.prepare, text, run, text_column="body"),
        "--skip-rows": partial(maskwright.prepare, text, run, skip_rows=1),
        "--set lr": partial(maskwright.prepare, text, run, set={"lr": 0.1}),
        "stride": partial(maskwright.finetune, trained, labelled, labelled, run, set={"stride": 5}),
    }
    for flag, call in calls.items():
        with pytest.raises(InputError, match=f"{flag}.* cannot apply"):
            call()
    assert not run.exists()


def test_a_run_alone_changes_its_model(train, trained, run, tmp_path):
    train(steps=4, save_every=2)
    before = weights(run)
    (tmp_path / "link").symlink_to(run / "model")
    for out in (run / "model", tmp_path / "link", run / "checkpoints" / ".." / "model"):
        with pytest.raises(InputError, match="belongs to a run"):
            maskwright.export(trained, out)
    with pytest.raises(InputError, match="belongs to a run"):
        maskwright.export(run, run / "model", step=2)
    maskwright.export(run, run / "model")
    with pytest.raises(InputError, match="holds a model"):
        train(out=run / "model", steps=1)
    assert weights(run) == before
    shutil.rmtree(run / "model")
    with pytest.raises(InputError, match="belongs to a run"):
        maskwright.export(trained, run / "model")


def test_of_two_exports_to_one_folder_the_second_is_refused(train, trained, run, tmp_path):
    train(steps=2)
    gate, out = tmp_path / "gate", tmp_path / "out" / "model"
    first = Command("export", trained, "--out", out, before=partial(faults.hold_export, gate))
    wait_until(gate.exists)
    Command("export", run, "--out", out).fails(2, "already-running")
    gate.unlink()
    first.ends(0)
    assert weights(out.parent) == weights(trained)
    assert not (out / ".lock").exists()


def test_a_foreign_comparison_is_refused_before_any_training(trained, labelled, run):
    run.mkdir()
    (run / "comparison.html").write_text("Mine")
    with pytest.raises(InputError, match=r"comparison\.html"):
        maskwright.compare(trained, labelled, out=run)
    assert list(run.iterdir()) == [run / "comparison.html"]


@pytest.mark.parametrize("was_merging_in_place", [False, True])
def test_the_shards_of_an_earlier_releases_killed_build_are_used(was_merging_in_place, text, tmp_path):
    out = tmp_path / "killed"
    arguments = ("prepare", text, "--out", out, "--workers", 1)
    Command(*arguments, before=partial(faults.small_shards, 5000, 4)).ends(-9)
    (out / ".corpus.partial").rename(out / ".shards")
    (out / "train.tokens").write_text("part") if was_merging_in_place else (out / ".corpus.partial").mkdir()
    Command(*arguments, before=partial(faults.small_shards, 5000, 3)).ends(-9)
    assert len(list(out.glob(".corpus.partial/*.npz"))) == 4 + 3
    assert [path.name for path in files.entries(out, without=[".lock", ".heartbeats"])] == []


def test_a_streamed_file_appears_whole_and_replaces_only_its_own_kind(tmp_path):
    path = tmp_path / "answers.csv"

    def write(content, meanwhile=lambda: None):
        with output_folder.writing(path, "predictions") as draft:
            draft.write_text(content)
            meanwhile()

    write("first")
    write("second")
    with pytest.raises(ZeroDivisionError):
        write("torn", lambda: 1 / 0)
    assert path.read_text() == "second"
    with pytest.raises(InputError, match=r"overwrite .*answers\.csv"):
        write("third", partial(path.write_text, "mine"))
    assert {each.name for each in tmp_path.iterdir()} == {"answers.csv", ".maskwright-predictions"}
    assert path.read_text() == "mine"
