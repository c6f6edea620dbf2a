"""What leaves the machine is what docs/privacy.md lists, and holds nothing of the machine or its user."""

import json
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import faults
import published
import pytest
from helpers import FLAGS, Command, wandb_records

import maskwright
from maskwright.reporting import tracker_clients, trackers
from maskwright.storage.output_folder import OutputFolder

MANUAL = (Path(__file__).parents[1] / "docs" / "privacy.md").read_text()
SECRET = "zq7secret"


def quoted_in(heading):
    return set(re.findall(r"`([^`]+)`", MANUAL.split(f"## {heading}\n")[1].split("\n## ")[0]))


def leaks(content):
    private = [SECRET, str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix]
    return [word for word in private if word.encode() in content]


@pytest.fixture
def project(trained, table, tmp_path, monkeypatch):
    """The working folder: a git clone with a model and data in it, of a user who has a telling name."""
    folder = tmp_path / SECRET
    shutil.copytree(trained / "model", folder / f"{SECRET}-model")
    shutil.copy(table, folder / f"{SECRET}.tsv")
    monkeypatch.chdir(folder)
    for name in ("USER", "LOGNAME", "USERNAME"):
        monkeypatch.setenv(name, SECRET)
    identity = ["-c", "user.name=x", "-c", f"user.email={SECRET}@example.org"]
    for words in (["init"], ["remote", "add", "origin", f"/{SECRET}.git"], ["commit", "--allow-empty", "-m", "x"]):
        subprocess.run(["git", *identity, *words], check=True, capture_output=True)
    return folder


def test_an_export_has_the_listed_files_and_no_path(project, text, corpus):
    model = project / f"{SECRET}-model"
    (model / "README.md").write_text(
        f"---\nbase_model: {SECRET}/last\nlicense: mit\nlicense_link: {model}/LICENSE\n---\n"
    )
    maskwright.finetune(model, f"{SECRET}.tsv", out="tuned", steps=60, lr=3e-3)
    maskwright.export("tuned", "shipped", int8=True)
    maskwright.pretrain(text, "search", from_=f"{SECRET}-model", recipe="embed", steps=1, seq_len=32, batch_size=8)
    stock = published.save(project / "stock", "deberta-v2", corpus, cache_dir=str(project), args={"out": f"{SECRET}/a"})
    (stock / "README.md").write_text(f"---\nbase_model: {model}\nlicense: mit\n---\n")
    maskwright.export(stock, "again")
    names = set()
    for folder in map(Path, ("tuned/model", "shipped", "search/model", "again")):
        for name in OutputFolder(folder, "export").listed():
            names.add(name)
            assert not leaks((folder / name).read_bytes()), folder / name
        assert "license: mit" in (folder / "README.md").read_text()
    listed = {name for name in quoted_in("An export") if "." in name}
    assert names == listed - {"phrase_head.safetensors", "model.onnx.data"}


def test_trackers_get_what_is_listed_and_no_more(project, tmp_path, monkeypatch):
    # Outside the project, since the store notes its own place.
    database = tmp_path / "mlflow.db"
    variables = {"WANDB_MODE": "offline", "WANDB_CACHE_DIR": tmp_path, "MLFLOW_TRACKING_URI": f"sqlite:///{database}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(trackers, "_LAST_WAIT_SECONDS", 150)
    data = project / f"{SECRET}.tsv"
    maskwright.finetune(project / f"{SECRET}-model", data, data, "run", steps=2, tracker="wandb,mlflow")

    with closing(sqlite3.connect(database)) as store:
        sent = {name: store.execute(f"select * from {name}").fetchall() for name in ("params", "tags", "metrics")}
        ((user, source),) = store.execute("select user_id, source_name from runs").fetchall()
    assert not leaks(json.dumps([sent, user, source]).encode())
    assert {row[0] for row in sent["tags"]} == {"maskwright_run", "mlflow.runName"}

    (folder,) = Path("run/wandb").glob("offline-run-*")
    records = list(wandb_records(next(folder.glob("*.wandb"))))
    assert not leaks(b"".join(record.SerializeToString() for record in records))
    assert not [path for path in (folder / "files").rglob("*") if path.is_file()]
    kinds = {record.WhichOneof("record_type") for record in records}
    assert {"run", "history"} <= kinds <= {"header", "run", "telemetry", "metric", "history", "summary", "exit"}
    assert all(record.run.host != socket.gethostname() for record in records)

    listed = quoted_in("Trackers")
    assert {row[0].partition("/")[0] + "/" for row in sent["metrics"]} <= listed
    assert set(tracker_clients._PATHS) <= listed
    assert {row[0] for row in sent["params"]}.isdisjoint(tracker_clients._PATHS)


def test_commands_on_local_files_contact_nobody(project, text, tmp_path):
    noted = tmp_path / "contacts"
    noted.touch()
    for arguments in (
        ("pretrain", text, "--out", "run", *FLAGS, "--steps", 2),
        ("finetune", "run/model", "--train", f"{SECRET}.tsv", "--out", "tuned", "--steps", 2),
        ("evaluate", "tuned/model", f"{SECRET}.tsv"),
        ("export", "tuned", "--out", "shipped"),
    ):
        Command(*arguments, before=partial(faults.note_contacts, noted)).ends(0)
    assert not noted.read_text()
    # The watch sees a contact, here with a port of our own that nobody listens on.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = partial(faults.hub_at, f"http://127.0.0.1:{closed.getsockname()[1]}")
        both = partial(faults.all_of, hub, partial(faults.note_contacts, noted))
        Command("export", "tuned", "--out", "shipped", "--push", "me/x", env={"HF_TOKEN": "x"}, before=both).ends(1)
    assert "127.0.0.1" in noted.read_text()
