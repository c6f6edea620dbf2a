"""ONNX exports, run in onnxruntime from raw text."""

import onnxruntime
import pytest
import torch
import transformers
from faults import without_extras
from helpers import Command

import maskwright


def test_a_classifier_answers_alike_at_any_length(trained, table, run, tmp_path):
    maskwright.finetune(trained, table, table, run, steps=5)
    path = maskwright.export(run, tmp_path / "shipped", onnx=True).onnx
    texts = ["The old baker.", "The happy sailor mends nets. " * 15]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "shipped")(texts, padding=True, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], dict(inputs))
    expected = [answer["score"] for answer in maskwright.predict(run, maskwright.Texts(texts)).predictions]
    assert torch.tensor(logits).softmax(-1).amax(-1).tolist() == pytest.approx(expected, abs=1e-4)

    maskwright.export(run, tmp_path / "shipped")
    assert not (tmp_path / "shipped/model.onnx").exists()
    (tmp_path / "shipped/model.onnx").write_text("mine")
    maskwright.export(run, tmp_path / "shipped")
    with pytest.raises(maskwright.InputError, match=r"would overwrite .*model\.onnx"):
        maskwright.export(run, tmp_path / "shipped", onnx=True)
    assert (tmp_path / "shipped/model.onnx").read_text() == "mine"


def test_a_missing_extra_gives_its_install_command(trained, start, run):
    export = Command("export", trained, "--out", run, "--onnx", before=without_extras)
    assert '"onnxruntime>=' in export.fails(2, "missing-extra").stderr
    assert 'pip install "wandb>=' in start("--tracker", "wandb", before=without_extras).fails(2, "missing-extra").stderr
    assert not run.exists()
