"""Downloading from and pushing to the Hub, with the real client and a local stand-in."""

import getpass
import json
import re
import shutil
import signal
import socket
import threading
from types import SimpleNamespace

import huggingface_hub
import local_hub
import onnxruntime
import published
import pytest
import safetensors.torch
import torch
import transformers
from helpers import as_text, documents, private_network, wait_until, weights
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import maskwright
from maskwright.data.corpus.store import open_corpus
from maskwright.hf.hub import progress_bar
from maskwright.telemetry.log import Log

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
    sent = "".join(headers + body.decode() for headers, body in hub.posted)
    assert tmp_path.name not in sent
    beside_the_files = set(re.findall(r"[\w.-]+", re.sub(r'"(content|sample)": ?"[^"]*"', "", sent)))
    assert not beside_the_files & {getpass.getuser(), socket.gethostname()}
    assert (mine / "model.safetensors").read_bytes() == weights(tmp_path / "tuned")
    card = huggingface_hub.ModelCard.load(mine / "README.md").data
    assert (card.base_model, card.license, card.language) == ("acme/base", "apache-2.0", ["en", "no"])
    scores = {result.metric_type: result.metric_value for result in card.eval_results}
    assert scores == pytest.approx(tuned.metrics, abs=1e-4)


OPEN_EACH = """
import json, sys, time
import huggingface_hub
from maskwright import MaskwrightError
from maskwright.hf import tokenizers
from maskwright.hf.load import open_model
from maskwright.telemetry.log import Log

def outcome(load, name):
    try:
        return load(name)
    except MaskwrightError as error:
        return error.code

def model(name):
    source = open_model(name, Log())
    return [source.embedding["embedding.pooling"], source.vocabulary.size]

time.sleep = lambda seconds: None  # the client's pauses between its tries
loads = {"tokenizer": lambda name: tokenizers.load(name, None).size, "model": model}
found = {name: {kind: outcome(load, name) for kind, load in loads.items()} for name in sys.argv[1:]}
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(json.dumps({name: found[name] | {"offline": outcome(model, name)} for name in found}))
"""


def test_a_fault_at_the_hub_is_never_taken_for_a_missing_file(hub, corpus, tmp_path):
    transformer = modules.Transformer(str(published.save(tmp_path / "encoder", "bert", corpus)))
    source = tmp_path / "source"
    SentenceTransformer(modules=[transformer, modules.Pooling(32, "cls")]).save(str(source), create_model_card=False)
    vocabulary = open_corpus(corpus).vocabulary
    (source / "tokenizer.json").unlink()
    (source / "vocab.txt").write_text("\n".join(vocabulary.pieces))
    (source / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    of_tokenizer = {"tokenizer_config.json": 503, "vocab.txt": 500, "added_tokens.json": 429}
    of_model = {
        "modules.json": 503, "1_Pooling/config.json": 502, "config_sentence_transformers.json": 429,
        "sentence_bert_config.json": 403, "README.md": 500, "model.safetensors": 504,
    }  # fmt: skip
    # A mirror says that a file is missing with no more than the status.
    faults = of_tokenizer | of_model | {"tokenizer.json": 404}
    for number, (file, status) in enumerate(faults.items()):
        shutil.copytree(source, hub.folder / f"acme/{number}")
        hub.faults[f"acme/{number}/{file}"] = status

    printed = hub.python("-c", OPEN_EACH, *(f"acme/{number}" for number in range(len(faults)))).stdout
    found = dict(zip(faults, json.loads(printed).values(), strict=True))
    whole = ["cls", vocabulary.size]
    assert found.pop("tokenizer.json") == {"tokenizer": vocabulary.size, "model": whole, "offline": whole}
    for file, outcomes in found.items():
        tokenizer = "hub-unavailable" if file in of_tokenizer else vocabulary.size
        assert outcomes == {"tokenizer": tokenizer, "model": "hub-unavailable", "offline": "bad-model"}, file


def test_a_xet_download_counts_its_bytes_once():
    log = Log()
    log.listeners.append((stages := []).append)
    options = {"total": 10**7, "log_level": 0, "tqdm_class": progress_bar("model.safetensors", log)}
    with XetDownloadProgressReporter(reconstruction_desc="", **options) as reporter:
        for done in (4 * 10**6, 10**7):
            counts = {"total_bytes": 10**7, "total_bytes_completed": done, "total_transfer_bytes_completed": done}
            rates = {"total_bytes_completion_rate": 1.0, "total_transfer_bytes_completion_rate": 1.0}
            reporter.update_progress(SimpleNamespace(**counts, **rates))
    assert (len(stages), log.activity.done) == (1, 10**7)


PUSH = """
import sys
from pathlib import Path
from maskwright.errors import Stopped
from maskwright.hf import hub
from maskwright.run.session import open_session

try:
    with open_session() as session, session.stop.at_once("pushing"):
        hub.push(Path(sys.argv[1]), ["model.safetensors", "model.onnx"], "me/mine")
except Stopped as stopped:
    sys.exit(stopped.exit_status)
"""


def test_a_published_model_is_shipped_as_onnx_where_transformers_js_looks(hub, corpus, tmp_path):
    base = published.save(hub.folder / "acme/base", "bert", corpus, transformers.AutoModelForSequenceClassification)
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.command("export", "acme/base", "--out", tmp_path / "shipped", "--onnx", "--push", "me/mine")
    mine = hub.folder / "me/mine"
    assert (mine / "onnx/model.onnx").read_bytes() == (tmp_path / "shipped/model.onnx").read_bytes()
    card = huggingface_hub.ModelCard.load(mine / "README.md").data
    assert (card.base_model, card.license) == ("acme/base", "mit")
    inputs = transformers.AutoTokenizer.from_pretrained(mine)(["The old baker kneads dough."], return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(base)(**inputs).logits
    session = onnxruntime.InferenceSession(mine / "onnx/model.onnx")
    (logits,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    assert logits[0].tolist() == pytest.approx(expected[0].tolist(), abs=1e-4)


def test_a_signal_ends_a_push_in_the_middle_of_a_large_file(hub, tmp_path):
    for name in ("model.safetensors", "model.onnx"):
        (tmp_path / name).write_text(name)
    hub.stalled_uploads = []
    pushing = hub.start("-c", PUSH, tmp_path)
    try:
        wait_until(lambda: hub.stalled_uploads or pushing.poll() is not None)
        pushing.send_signal(signal.SIGTERM)
        _, stderr = pushing.communicate(timeout=60)
    finally:
        pushing.kill()
    assert pushing.returncode == 75, stderr
    assert len(hub.stalled_uploads) == 1
    assert not (hub.folder / "me/mine").exists()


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
