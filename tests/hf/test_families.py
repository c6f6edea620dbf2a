"""Published architectures adapt, fine-tune and export: on our encoder, or else through their stock class."""

import json
import os
import signal
import subprocess
import sys

import published
import pytest
import torch
import transformers
from helpers import SHAPE, Command, codes, events, losses, private_network, wait_for_step, weights

import maskwright
from maskwright import InputError
from maskwright.hf.load import open_model
from maskwright.telemetry.log import Log

STOCK = ("mpnet", "deberta-v2")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
UNIMPLEMENTED = [
    ("modernbert", {"rope_parameters": {"full_attention": YARN, "sliding_attention": YARN}}),
    ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}),
    ("modernbert", {"classifier_activation": "silu"}),
    ("modernbert", {"is_causal": True}),
    ("bert", {"hidden_act": "mish"}),
    ("bert", {"tie_word_embeddings": False}),
]


def stock_guess(folder, text):
    return transformers.pipeline("fill-mask", str(folder))(text)[0]["score"]


@pytest.mark.parametrize("kind", published.CONFIGS)
def test_a_family_adapts_fine_tunes_and_exports_as_itself(kind, corpus, text, table, tmp_path, capsys):
    source = published.save(tmp_path / "source", kind, corpus)
    probability = maskwright.fill(source, "The old [MASK] mends nets.").masks[0][0].probability
    assert probability == pytest.approx(stock_guess(source, "The old [MASK] mends nets."), rel=1e-4)
    assert ("stock Transformers class, which is slower" in capsys.readouterr().err) == (kind in STOCK)

    adapted = maskwright.pretrain(corpus, tmp_path / "adapted", from_=source, steps=12, lr=0.01, **SHAPE)
    assert adapted.loss < adapted.starting_loss - 0.3
    assert (
        f"{adapted.starting_loss:.3f} before, {adapted.loss:.3f} after"
        in (tmp_path / "adapted/report.html").read_text()
    )
    assert maskwright.evaluate(adapted.model, text, seq_len=32).loss == pytest.approx(adapted.loss, abs=0.3)
    tuned = maskwright.finetune(adapted.out, table, table, tmp_path / "tuned", steps=2)
    ours = maskwright.predict(tuned.model, maskwright.Texts(["The old baker."])).predictions[0]
    theirs = transformers.pipeline("text-classification", tuned.model)("The old baker.")[0]
    assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], abs=1e-4)}
    assert {transformers.AutoConfig.from_pretrained(each.model).model_type for each in (adapted, tuned)} == {kind}


@pytest.mark.parametrize(("kind", "changes"), UNIMPLEMENTED, ids=lambda value: str(value)[:30])
def test_a_config_that_we_lack_takes_the_stock_path_and_is_kept(kind, changes, corpus, tmp_path, run):
    source = published.save(tmp_path / "source", kind, corpus, **changes)
    assert open_model(str(source), Log()).config.family == "stock"
    maskwright.pretrain(corpus, run, from_=source, steps=1, **SHAPE)
    exported = json.loads((run / "model/config.json").read_text())
    assert {key: exported[key] for key in changes} == changes


def test_outputs_are_compared_on_import(corpus, tmp_path, monkeypatch):
    """A later Transformers may run the same config otherwise."""
    source = published.save(tmp_path / "source", "bert", corpus)
    assert open_model(str(source), Log()).config.family == "bert"
    layer = transformers.models.bert.modeling_bert.BertIntermediate
    monkeypatch.setattr(layer, "forward", lambda self, states: torch.relu(self.dense(states)))
    assert open_model(str(source), Log()).config.family == "stock"


def test_a_stock_model_tags(corpus, tmp_path, run):
    tagged = tmp_path / "tags.conll"
    tagged.write_text("old O\nbaker B-person\n\nsailor B-person\nmends O\n\n" * 20)
    source = published.save(tmp_path / "source", "mpnet", corpus)
    assert maskwright.finetune(source, tagged, tagged, run, steps=20, lr=0.01).metrics["f1"] == 1


def test_a_stock_model_resumes_exactly(corpus, tmp_path, run):
    source = published.save(tmp_path / "source", "mpnet", corpus)
    flags = ["pretrain", corpus, "--from", source, "--seq-len", 32, "--batch-size", 8, "--steps", 60, "--out"]
    whole = Command(*flags, tmp_path / "whole")
    stopped = Command(*flags, run)
    wait_for_step(run, 3)
    stopped.signal(signal.SIGTERM)
    stopped.ends(75)
    Command(*flags, run).ends()
    whole.ends()
    assert losses(run) == losses(tmp_path / "whole")
    assert weights(run) == weights(tmp_path / "whole")


@private_network
def test_a_stock_model_trains_on_two_ranks_with_recomputation(corpus, tmp_path, run):
    source = published.save(tmp_path / "source", "mpnet", corpus, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    flags = ["pretrain", corpus, "--from", source, "--seq-len", 32, "--batch-size", 8, "--steps", 4, "--out"]
    Command(*flags, run, "--processes", 2, "--set", "activation_checkpointing=true").ends()
    Command(*flags, tmp_path / "alone").ends()
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_a_missing_lm_head_is_named(kind, corpus, tmp_path, run):
    source = published.save(tmp_path / "source", kind, corpus, transformers.AutoModel)
    result = maskwright.pretrain(corpus, run, from_=source, steps=1, **SHAPE)
    assert "missing-head" in [finding.code for finding in result.findings]
    with pytest.raises(InputError, match="has no masked-LM head"):
        maskwright.fill(source, "A [MASK].")


def test_a_decoder_is_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="gpt2 model, which is no masked-LM encoder"):
        maskwright.fill(tmp_path, "A [MASK].")


@pytest.mark.parametrize("kind", ["xlm-roberta", "modernbert"])
def test_a_longer_context_keeps_the_short_one(kind, corpus, tmp_path, run):
    source = published.save(tmp_path / "source", kind, corpus, max_position_embeddings=24)
    maskwright.pretrain(corpus, run, from_=source, steps=1, lr=1e-9, seq_len=96, batch_size=2)
    assert "corpus-layout" not in codes(run)
    assert stock_guess(run / "model", "The old [MASK].") == pytest.approx(stock_guess(source, "The old [MASK]."), 1e-4)
    assert stock_guess(run / "model", "old " * 90 + "[MASK]") > 0
    maskwright.pretrain(corpus, tmp_path / "longer", from_=run, steps=1, seq_len=128, batch_size=2)
    assert "corpus-layout" in codes(tmp_path / "longer")
    assert maskwright.pretrain([], tmp_path / "again", config=run / "config.yaml").step == 1
    assert events(tmp_path / "again", "start")[0]["settings"]["model"]["max_positions"] == 96


@pytest.mark.skipif("MASKWRIGHT_TRANSFORMERS_4" not in os.environ, reason="`make test` installs Transformers 4")
def test_exports_load_in_transformers_4(corpus, tmp_path):
    thetas = {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 3.0}}
    folders = []
    for kind in ("modernbert", "distilbert", "xlm-roberta", "mpnet"):
        changes = {"rope_parameters": thetas} if kind == "modernbert" else {}
        source = published.save(tmp_path / kind, kind, corpus, **changes)
        folders.append(maskwright.pretrain(corpus, tmp_path / f"{kind}-run", from_=source, steps=1, **SHAPE).model)
    text = "The old [MASK] mends 20 nets in the harbour."
    script = (
        "import sys, transformers\n"
        "assert transformers.__version__.startswith('4.')\n"
        f"print([transformers.pipeline('fill-mask', folder)({text!r})[0]['score'] for folder in sys.argv[1:]])"
    )
    environment = os.environ | {"PYTHONPATH": os.environ["MASKWRIGHT_TRANSFORMERS_4"]}
    printed = subprocess.check_output([sys.executable, "-c", script, *folders], env=environment)
    assert json.loads(printed) == pytest.approx([stock_guess(folder, text) for folder in folders], rel=1e-4)
