"""Our encoder against stock Transformers, from raw text; and the exact shortcuts against the plain path."""

import socket
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
import transformers
from helpers import MICRO, as_text, documents

from maskwright import recipes
from maskwright.config.request import make_settings, resolved
from maskwright.data.corpus.store import open_corpus
from maskwright.health.verdict import Outcome
from maskwright.hf import export
from maskwright.hf import load as hf_load
from maskwright.model.heads import SentencePair
from maskwright.objectives.language_model import LanguageModel
from maskwright.runtime.process_group import ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.storage import checkpoint_format
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.log import Log
from maskwright.training.checkpointer import save_checkpoint
from maskwright.training.parallelize import Execution, parallelize

TEXTS = [(as_text(documents(2)).replace("\n", " "), "A pair, Café naïve 東京!"), ("Short [MASK] one", "and two")]
CASES = {
    "modern": ("ModernBertForMaskedLM", {"model.layers": 4}),
    "bert": ("BertForPreTraining", {"model.layers": 2}),
    "roberta": ("RobertaForMaskedLM", {"model.layers": 2}),
    "albert": (
        "AlbertForPreTraining",
        {"model.layers": 4, "model.layer_groups": 2, "model.inner_layers": 2, "model.embedding_width": 16},
    ),
    "electra": ("ElectraForMaskedLM", {"model.layers": 2, "model.embedding_width": 16}),
    "xlm": ("XLMWithLMHeadModel", {"model.layers": 2, "model.languages": ["de", "en"]}),
}


def random_model(recipe, corpus):
    values = {"model.vocab_size": corpus.vocabulary.size, "model.max_positions": 512, "batch_size": 4, "seq_len": 96}
    values["objective.repeat_weight"] = 0  # its head is not exported
    values["objective.pooled_weight"] = 0  # a stock class has no such loss
    settings = resolved(make_settings(recipes.load(recipe).defaults, MICRO, CASES[recipe][1], values), {"lr": 1e-3})
    torch.manual_seed(0)
    model = LanguageModel(corpus, settings, None).build_model()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return settings, model.eval()


@torch.no_grad()
def assert_same(model, vocabulary, stock, tokenizer, tolerance=1e-4):
    assert tokenizer(TEXTS)["input_ids"] == [vocabulary.tokenizer.encode(*pair).ids for pair in TEXTS]
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    real = batch["attention_mask"].bool()
    assert real.shape[1] > 70  # beyond ModernBERT's local window
    inputs = {"ids": batch["input_ids"], "documents": real.long(), "segments": batch.get("token_type_ids", 0 * real)}
    if model.config.languages:
        inputs["languages"] = batch["langs"] = real.long()
    states, expected = model.encoder(inputs), stock.eval()(**batch)
    torch.testing.assert_close(model.lm_logits(states)[real], expected[0][real], atol=tolerance, rtol=0)
    if "pair" in model.heads:
        torch.testing.assert_close(model.outputs(inputs, "pair")[:, 0], expected[1], atol=tolerance, rtol=0)


@pytest.mark.parametrize("recipe", CASES)
def test_exports_match_and_come_back(recipe, corpus, tmp_path):
    opened = open_corpus(corpus)
    settings, model = random_model(recipe, opened)
    record = checkpoint_format.CheckpointMetadata(
        settings=settings, state=TrainState(), data_fingerprint="", special_ids=opened.vocabulary.ids, heads=model.heads
    )
    save_checkpoint(tmp_path, record, opened.vocabulary, {"model": model.state_dict()})
    folder = tmp_path / "model"
    export.export_model(hf_load.open_model(str(tmp_path), Log()), folder, Outcome(), StopFlag())
    stock, info = getattr(transformers, CASES[recipe][0]).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert_same(model, opened.vocabulary, stock, transformers.AutoTokenizer.from_pretrained(folder))
    again = hf_load.open_model(str(folder), Log()).with_heads(*model.heads)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("google-bert/bert-base-uncased", "bert"),
        ("answerdotai/ModernBERT-base", "modern"),
        ("albert/albert-base-v2", "albert"),
        ("FacebookAI/roberta-base", "roberta"),
    ],
)
def test_published_models_match(name, recipe):
    try:
        # Without a network this fails at once, where a download keeps retrying for minutes.
        socket.getaddrinfo(urlsplit(huggingface_hub.constants.ENDPOINT).hostname, 443)
        stock, info = getattr(transformers, CASES[recipe][0]).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    source = hf_load.open_model(name, Log())
    model = source.with_heads("words", *(["pair"] if recipe in ("bert", "albert") and not info["missing_keys"] else []))
    assert_same(model, source.vocabulary, stock, transformers.AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize("recipe", CASES)
def test_exact_shortcuts_give_the_plain_loss_and_gradients(recipe, corpus):
    opened = open_corpus(corpus)
    settings, model = random_model(recipe, opened)
    objective = LanguageModel(opened, settings, None)
    rows = objective.batch(range(4), slice(None), 96).rows
    weights = list(model.double().train().parameters())
    logits = model.outputs(rows, "words").take_along_dim(rows["target_positions"][..., None], 1)
    plain = torch.nn.functional.cross_entropy(logits.float().mT, rows["targets"], reduction="sum")
    if "pair" in model.heads:
        logits = model.head(SentencePair).logits(model(rows)[:, 0])
        plain = plain + torch.nn.functional.cross_entropy(logits, rows["pair_labels"], reduction="sum")
    expected = [plain, *torch.autograd.grad(plain, weights)]
    for recompute in (False, True):
        parallelize(model, Execution(96, recompute=recompute), ProcessGroup())
        loss = objective.losses(model, rows, {}).sum()
        torch.testing.assert_close([loss, *torch.autograd.grad(loss, weights)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recipe", ["modern", "roberta"])
@torch.no_grad()
def test_documents_in_one_row_do_not_see_each_other(recipe, corpus):
    opened = open_corpus(corpus)
    settings, model = random_model(recipe, opened)
    rows = LanguageModel(opened, settings, None).batch(range(1), slice(None), 256).rows
    second = rows["documents"] == 2
    assert second.sum() > 10
    torch.testing.assert_close(
        model.encoder(rows)[second], model.encoder({"ids": rows["ids"][second][None]})[0], atol=1e-4, rtol=0
    )
