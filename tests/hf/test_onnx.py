"""ONNX exports, run in onnxruntime from raw text."""

import re
import shutil
from pathlib import Path

import onnx
import onnxruntime
import published
import pytest
import safetensors.torch
import torch
import transformers
from faults import without_extras
from helpers import Command, events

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


@pytest.fixture(scope="module")
def classifier(trained, table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    maskwright.finetune(trained, shutil.copy(table, folder), out=folder / "run", steps=60, lr=3e-3)
    return folder / "run"


def test_int8_is_checked_on_the_runs_held_out_rows_and_cannot_saturate(classifier, table, tmp_path):
    shipped = maskwright.export(classifier, tmp_path / "shipped", onnx=True, int8=True)
    fp32, int8 = shipped.tradeoff.models.values()
    scored = next(each for each in events(classifier, "eval") if each["step"] == shipped.step)
    assert fp32["score"] == pytest.approx(scored["metrics"][shipped.tradeoff.metric])
    assert shipped.tradeoff.examples == events(classifier, "start")[0]["corpus"]["validation_examples"]
    assert int8["agreement"] > 0.9 and int8["megabytes"] == Path(shipped.int8).stat().st_size / 1e6
    assert "| int8 |" in (tmp_path / "shipped/README.md").read_text()
    graph = onnx.load(shipped.int8).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    matrices = [stored[node.input[1]].astype(int) for node in graph.node if node.op_type == "MatMulInteger"]
    # Without VNNI, two products of a weight and an activation of up to 255 are added in 16 bits.
    assert matrices and all(2 * 255 * abs(each).max() < 2**15 for each in matrices)
    assert not [
        name for name, each in stored.items() if each.dtype == "float32" and each.ndim == 2 and min(each.shape) > 8
    ]
    texts = ["The old baker.", "The happy sailor mends nets."]
    exact, rounded = (maskwright.load(shipped.out, backend=backend).predict(texts) for backend in ("torch", "onnx"))
    assert exact != rounded and [each["label"] for each in exact] == [each["label"] for each in rounded]


def test_int8_that_loses_too_much_is_refused_with_the_figures(classifier, tmp_path):
    """One huge weight leaves no digits for the other embeddings."""
    model = shutil.copytree(classifier / "model", tmp_path / "model")
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    next(weight for name, weight in tensors.items() if "tok_embeddings" in name)[1, 0] = 1e4
    safetensors.torch.save_file(tensors, model / "model.safetensors", {"format": "pt"})
    command = ["export", model, "--out", tmp_path / "shipped", "--onnx", "--int8"]
    assert "--valid FILE" in Command(*command).fails(2, "missing-input").stderr
    refused = Command(*command, "--valid", classifier.with_name("table.tsv")).fails(1, "int8-refused")
    assert re.search(r"matthews goes from [01]\.\d+ to -?0\.\d+.* agreement with fp32 is 0\.\d+", refused.stderr)
    assert not (tmp_path / "shipped").exists()


def test_int8_needs_a_task_and_examples(classifier, trained, tmp_path):
    (tmp_path / "few.txt").write_text("One.\nTwo.\n")
    cases = [
        (trained, {"int8": True}, "has not been fine-tuned"),
        (classifier, {"int8": True, "valid": tmp_path / "few.txt"}, "fewer than 10 examples"),
        (classifier, {"int8": True, "valid": tmp_path / "absent.txt"}, "absent.txt"),
        (classifier, {"valid": tmp_path / "few.txt"}, "--valid cannot apply"),
    ]
    for model, options, message in cases:
        with pytest.raises(maskwright.InputError, match=message):
            maskwright.export(model, tmp_path / "shipped", **options)
