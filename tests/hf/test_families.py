"""Published architectures adapt, fine-tune and export: on our encoder, or else through their stock class."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import published
import pytest
import tokenizers
import torch
import transformers
from helpers import SHAPE, Command, codes, events, losses, private_network, wait_for_step, weights
from sentence_transformers import SentenceTransformer
from torch._subclasses import FakeTensorMode

import maskwright
from maskwright import InputError
from maskwright.data.corpus.store import open_corpus
from maskwright.hf.load import open_model
from maskwright.hf.stock import StockModel
from maskwright.model.attention import _attend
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


@pytest.mark.parametrize(("kind", "changes"), [("mpnet", {}), ("deberta-v2", {"conv_kernel_size": 3})])
def test_a_stock_model_reads_each_packed_document_as_if_it_were_alone(kind, changes, corpus, tmp_path):
    folder = published.save(tmp_path / "source", kind, corpus, **changes)
    model = open_model(str(folder), Log()).with_heads("words")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    lengths = [[3, 40, 17], [20, 35, 5]]
    ids = torch.randint(5, 100, (2, 60))
    documents = torch.stack([torch.tensor([1, 2, 3]).repeat_interleave(torch.tensor(row)) for row in lengths])
    alone = [[theirs(text[None]).logits[0] for text in ids[row].split(lengths[row])] for row in range(2)]
    expected = torch.stack(list(map(torch.cat, alone)))
    torch.testing.assert_close(model({"ids": ids, "documents": documents}), expected, atol=1e-4, rtol=1e-4)
    positions = torch.tensor([[59, 1, 20, 0], [4, 56, 19, 20]])
    selected = model({"ids": ids, "documents": documents}, positions)
    torch.testing.assert_close(selected, expected[[[0], [1]], positions], atol=1e-4, rtol=1e-4)


def test_a_stored_run_whose_documents_saw_each_other_keeps_that(corpus, tmp_path, run):
    source = published.save(tmp_path / "source", "mpnet", corpus)
    maskwright.pretrain(corpus, run, from_=source, steps=2, set={"model.separate_documents": False}, **SHAPE)
    stored = [line for line in (run / "config.yaml").read_text().splitlines() if "separate_documents" not in line]
    (tmp_path / "old.yaml").write_text("\n".join(stored))
    maskwright.pretrain([], tmp_path / "again", config=tmp_path / "old.yaml")
    assert losses(tmp_path / "again") == losses(run)
    maskwright.pretrain(corpus, run, from_=source, steps=3, **SHAPE)
    maskwright.pretrain(corpus, tmp_path / "new", from_=run, steps=1, **SHAPE)
    starts = [events(each, "start")[-1] for each in (run, tmp_path / "new")]
    assert [start["settings"]["model"]["separate_documents"] for start in starts] == [False, True]


def eurobert(folder, text, template, **names):
    """Its tokenizer has no [CLS], [SEP] or [UNK], and no embedding is to spare."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], 400, special_tokens=["<|bos|>", "<|eos|>", "<|mask|>"][: 2 + ("mask_token" in names)])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, f"{template} $B:1", special_tokens=[("<|bos|>", 0), ("<|eos|>", 1)]
    )
    names |= {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": "<|eos|>"}
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    transformers.TokenizersBackend(tokenizer_object=backend, **names).save_pretrained(folder)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "mask_token_id": 2}
    config = transformers.EuroBertConfig(vocab_size=tokenizer.get_vocab_size(), **published.SHAPE, **ids)
    config.update({"max_position_embeddings": 64, "initializer_range": 0.1})
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("template", ["$A <|eos|>", "<|bos|> $A", "$A"])
def test_a_model_without_cls_sep_and_unk_keeps_its_template(template, text, table, tmp_path, monkeypatch):
    source = eurobert(tmp_path / "source", text, template, mask_token="<|mask|>")
    probability = maskwright.fill(source, "The old [MASK] mends nets.").masks[0][0].probability
    assert probability == pytest.approx(stock_guess(source, "The old <|mask|> mends nets."), rel=1e-4)

    rows = []
    run_rows = StockModel._run

    def keep_rows(model, inputs, positions):
        if model.training:
            rows.extend(ids[kept > 0].tolist() for ids, kept in zip(inputs["ids"], inputs["documents"], strict=True))
        return run_rows(model, inputs, positions)

    monkeypatch.setattr(StockModel, "_run", keep_rows)
    (tags := tmp_path / "tags.conll").write_text("old O\nbaker B-person\n\nsailor B-person\nmends O\n\n" * 20)
    adapted = maskwright.pretrain(text, tmp_path / "adapted", from_=source, steps=2, **SHAPE)
    search = maskwright.pretrain(text, tmp_path / "search", from_=source, recipe="embed", steps=1, **SHAPE)
    tagger = maskwright.finetune(adapted.model, tags, tags, tmp_path / "tagger", steps=1)
    tuned = maskwright.finetune(adapted.out, table, table, tmp_path / "tuned", steps=1)
    ends = {(row[0] == 0, 0 in row[1:], row[-1] == 1) for row in rows if max(row) > 2}
    assert ends == {("bos" in template, False, "eos" in template)}

    original = transformers.AutoTokenizer.from_pretrained(source)
    for result in (adapted, search, tagger, tuned):
        exported = transformers.AutoTokenizer.from_pretrained(result.model)
        assert exported.get_vocab() == original.get_vocab()
        assert exported("A baker.", "Nets.").input_ids == original("A baker.", "Nets.").input_ids
        assert exported.unk_token is None
    texts = maskwright.Texts(["The old baker."])
    theirs = transformers.pipeline("text-classification", tuned.model)("The old baker.")[0]
    assert maskwright.predict(tuned.model, texts).predictions[0]["score"] == pytest.approx(theirs["score"], abs=1e-4)
    vector = maskwright.predict(search.model, texts).predictions[0]["embedding"]
    np.testing.assert_allclose(vector, SentenceTransformer(search.model).encode("The old baker."), atol=1e-4)


def test_a_head_that_averages_its_scores_is_fitted_on_what_it_reads(text, tmp_path):
    config = open_model(str(eurobert(tmp_path, text, "$A <|eos|>", mask_token="<|mask|>")), Log()).config
    model = StockModel(config, ["sequence"], 3).eval()
    inputs = {"ids": torch.randint(3, 100, (2, 6)), "documents": torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0]])}
    (features,) = model.label_features(inputs, [False])
    torch.testing.assert_close(model.get_submodule(model.output_layer)(features), model.outputs(inputs))


def test_a_corpus_prepared_with_a_models_tokenizer_gains_no_token(text, tmp_path):
    source = eurobert(tmp_path / "source", text, "$A <|eos|>", mask_token="<|mask|>")
    assert maskwright.prepare(text, tmp_path / "corpus", tokenizer=str(source)).unknown_rate == 0
    vocabulary = open_corpus(tmp_path / "corpus").vocabulary
    assert vocabulary.fingerprint == open_model(str(source), Log()).vocabulary.fingerprint


def test_a_model_without_a_mask_token_is_refused(text, tmp_path):
    with pytest.raises(InputError) as refusal:
        maskwright.fill(eurobert(tmp_path, text, "$A <|eos|>"), "A [MASK].")
    assert refusal.value.code == "bad-tokenizer"


@pytest.mark.parametrize(("queries", "is_fused"), [(1, False), (8, False), (9, True)])
def test_few_queries_avoid_the_fused_kernel_of_mps(queries, is_fused, monkeypatch):
    """These tensors hold no numbers, so this shows only which kernel is asked for."""
    calls = []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *arguments: calls.append(arguments))
    with FakeTensorMode():
        query, key = (torch.empty(2, 2, length, 64, device="mps") for length in (queries, 20))
        _attend(query, key, key, torch.empty(2, 1, 1, 20, dtype=torch.bool, device="mps"), 0.0)
    assert bool(calls) == is_fused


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
