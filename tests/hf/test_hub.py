"""Downloading from and pushing to the Hub, with the real client and a local stand-in."""

import json
import threading

import huggingface_hub
import local_hub
import published
import pytest
import safetensors.torch
import torch
from helpers import as_text, documents, private_network, weights

import maskwright

SHORT = ["--steps", 2, "--seq-len", 32, "--batch-size", 4]


@pytest.fixture
def hub(tmp_path):
    with local_hub.Hub(tmp_path / "hub") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_from_a_slow_download_to_a_pushed_model_and_its_card(hub, corpus, table, tmp_path, run):
    base = published.save(hub.folder / "acme/base", "distilbert", corpus)
    (base / "README.md").write_text("---\nlicense: apache-2.0\nlanguage:\n- en\n- no\n---\n# Base\n")
    torch.save(safetensors.torch.load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    hub.seconds_for_weights = 4
    hub.command("pretrain", corpus, "--from", "acme/base@v1", "--out", run, *SHORT, "--stall-timeout", "2s")
    assert not [path for _, path in hub.requests if "discussions" in path or "/commits/" in path]  # no conversion

    tuned = maskwright.finetune(run / "model", table, table, tmp_path / "tuned", steps=2)
    maskwright.export(tuned.out, tmp_path / "shipped")
    (tmp_path / "shipped/notes.txt").write_text("not for the Hub")
    pushed = hub.command("export", tuned.out, "--out", tmp_path / "shipped", "--push", "me/mine", "--json")
    assert json.loads(pushed.stdout)["url"] == f"{hub.url}/me/mine"
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    mine = hub.folder / "me/mine"
    assert {path.name for path in mine.iterdir()} == {
        "README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    }  # fmt: skip
    assert (mine / "model.safetensors").read_bytes() == weights(tmp_path / "tuned")
    card = huggingface_hub.ModelCard.load(mine / "README.md").data
    assert (card.base_model, card.license, card.language) == ("acme/base", "apache-2.0", ["en", "no"])
    scores = {result.metric_type: result.metric_value for result in card.eval_results}
    assert scores == pytest.approx(tuned.metrics, abs=1e-4)


@private_network
def test_only_one_rank_asks_the_hub(hub, corpus, run):
    published.save(hub.folder / "acme/base", "bert", corpus)
    hub.command("pretrain", corpus, "--from", "acme/base", "--out", run, *SHORT, "--processes", 2)
    assert hub.requests.count(("HEAD", "/acme/base/resolve/main/config.json")) == 1
    assert sum(method == "GET" and path.endswith(".safetensors") for method, path in hub.requests) == 1


def test_a_data_set_is_read_without_its_test_split(hub, tmp_path):
    (folder := hub.folder / "datasets/acme/notes/data").mkdir(parents=True)
    for name, count in (("train-0.txt", 30), ("train-1.txt", 20), ("test-0.txt", 7)):
        (folder / name).write_text(as_text(documents(count, seed=count)))
    (folder.parent / "README.md").write_text("# Notes\n\nAbout them.")
    done = hub.command("prepare", "hf://datasets/acme/notes", "--out", tmp_path / "all", "--json")
    assert json.loads(done.stdout)["documents"] == 50
    assert "data/test-0.txt" in done.stderr
    done = hub.command("prepare", "hf://datasets/acme/notes/data/test-*", "--out", tmp_path / "named", "--json")
    assert json.loads(done.stdout)["documents"] == 7
    assert (
        "holds no data files" in hub.command("prepare", "hf://datasets/a/b", "--out", tmp_path / "x", status=2).stderr
    )
