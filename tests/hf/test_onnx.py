"""ONNX exports, run in onnxruntime from raw text."""

import onnx
import onnxruntime
import published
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


def test_a_causal_model_from_a_folder_stays_causal(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(published.CONFIGS, "xlm", {"emb_dim": 32, "n_layers": 2, "n_heads": 2, "pad_index": 0})
    source = published.save(tmp_path / "source", "xlm", corpus, causal=True)
    shipped = maskwright.export(source, tmp_path / "shipped", onnx=True)
    ids = torch.randint(10, 100, (2, 9))
    expected = transformers.AutoModelForMaskedLM.from_pretrained(source)(ids).logits
    torch.testing.assert_close(transformers.AutoModelForMaskedLM.from_pretrained(shipped.out)(ids).logits, expected)
    inputs = {"input_ids": ids.numpy(), "attention_mask": torch.ones_like(ids).numpy()}
    (logits,) = onnxruntime.InferenceSession(shipped.onnx).run(None, inputs)
    torch.testing.assert_close(torch.tensor(logits), expected)


@pytest.mark.parametrize(
    ("inputs", "backend"),
    [
        ("int64[B, L] input_ids", "onnx"),
        ("int32[B, L] input_ids", "torch"),
        ("int64[B, L] input_ids, int64[B, L] position_ids", "torch"),
    ],
)
def test_another_exporters_graph_is_run_only_if_it_can_be_fed(inputs, backend, corpus, tmp_path):
    published.save(tmp_path, "bert", corpus, transformers.AutoModelForTokenClassification)
    graph = f"other ({inputs}) => (float[B, L] logits) {{logits = Cast<to = 1>(input_ids)}}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {graph}'), tmp_path / "model.onnx")
    assert maskwright.load(tmp_path).backend == backend


def test_a_missing_extra_gives_its_install_command(trained, start, run):
    export = Command("export", trained, "--out", run, "--onnx", before=without_extras)
    assert '"onnxruntime>=' in export.fails(2, "missing-extra").stderr
    assert 'pip install "wandb>=' in start("--tracker", "wandb", before=without_extras).fails(2, "missing-extra").stderr
    assert not run.exists()
