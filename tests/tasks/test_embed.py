"""Embedding models, against sentence-transformers; and a contrastive step that no split of the batch changes."""

import json
import signal

import numpy as np
import published
import pytest
import safetensors.torch
import torch
import transformers
from helpers import Command, codes, documents, events, losses, private_network, wait_for_step, weights
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses as their_losses
from sentence_transformers.sentence_transformer import modules

import maskwright
from maskwright import InputError, Texts
from maskwright.objectives import contrastive
from maskwright.tasks.embed import are_right
from maskwright.training.step import TrainStep

LINES = list(dict.fromkeys(line for lines in documents(60, seed=3) for line in lines))
TRIPLETS = [
    (" ".join(line.split()[1:5]), line, " ".join(LINES[at + 100 : at + 102])) for at, line in enumerate(LINES[:64])
]
LAYOUTS = {
    "pairs": (["anchor", "positive"], [row[:2] for row in TRIPLETS]),
    "triplets": (["query", "positive", "negative"], TRIPLETS),
    "scored": (
        ["sentence1", "sentence2", "score"],
        [(row[0], row[1 + at % 2], at % 2 * -4.5 + 5) for at, row in enumerate(TRIPLETS)],
    ),
}


def write(path, layout, count=None):
    header, rows = LAYOUTS[layout]
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows[:count]]))
    return path


@pytest.fixture(scope="module")
def encoder(corpus, tmp_path_factory):
    return published.save(tmp_path_factory.mktemp("encoder"), "bert", corpus)


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_and_gradients_are_those_of_sentence_transformers(
    layout, micro_batch, encoder, run, tmp_path, monkeypatch
):
    seen = {}

    def keep_gradients(step, loss_scale):
        seen.update({name: weight.grad.to_dense().clone() for name, weight in step.model.named_parameters()})
        return torch.ones(())

    monkeypatch.setattr(TrainStep, "unscale_and_clip", keep_gradients)
    path = write(tmp_path / "train.tsv", layout, 12)
    settings = {"micro_batch": micro_batch}
    maskwright.finetune(encoder, path, path, run, task="embed", steps=1, batch_size=12, set=settings)

    model = SentenceTransformer(str(encoder), device="cpu").eval()
    columns = list(zip(*LAYOUTS[layout][1][:12], strict=True))
    scores = torch.tensor(columns.pop()) if layout == "scored" else None
    criterion = their_losses.CoSENTLoss if layout == "scored" else their_losses.MultipleNegativesRankingLoss
    loss = criterion(model)([model.preprocess(list(column)) for column in columns], scores)
    loss.backward()
    assert losses(run) == pytest.approx([loss.item()], abs=1e-5)
    theirs = model[0].auto_model
    torch.testing.assert_close(
        seen["encoder.words.weight"], theirs.embeddings.word_embeddings.weight.grad, atol=1e-4, rtol=1e-3
    )
    torch.testing.assert_close(
        seen["encoder.blocks.1.up.weight"], theirs.encoder.layer[1].intermediate.dense.weight.grad, atol=1e-4, rtol=1e-3
    )


def test_duplicates_are_not_negatives():
    # The first text of examples 0 and 1 is the same; 2 has the match of 0; 3 has the first text of 0 as its match.
    identities = torch.tensor([[1, 10], [1, 11], [2, 10], [3, 1]])
    for each in (identities, identities.numpy()):
        assert (1 * are_right(each)).tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 1]]


def test_running_out_of_memory_changes_nothing(encoder, corpus, run, tmp_path, monkeypatch):
    options = {"recipe": "embed", "from_": encoder, "steps": 3, "batch_size": 16}
    maskwright.pretrain(corpus, tmp_path / "plain", **options)
    vectors = contrastive.Contrastive.vectors

    def with_little_memory(task, model, rows):
        if model.training and len(rows["ids"]) > (2 if torch.is_grad_enabled() else 5):
            raise torch.OutOfMemoryError("out of memory")
        return vectors(task, model, rows)

    monkeypatch.setattr(contrastive.Contrastive, "vectors", with_little_memory)
    maskwright.pretrain(corpus, run, **options)
    assert events(run, "plan")[0]["micro_batch"] < events(tmp_path / "plain", "plan")[0]["micro_batch"]
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


@private_network
def test_two_ranks_train_as_one(encoder, run, tmp_path):
    path = write(tmp_path / "train.tsv", "triplets")
    flags = ["finetune", encoder, "--train", path, "--valid", path, "--steps", 4, "--batch-size", 7, "--out"]
    two = Command(*flags, run, "--processes", 2, "--set", "micro_batch=1")
    Command(*flags, tmp_path / "one").ends()
    two.ends()
    for kind, field in (("step", "loss"), ("step", "grad_norm"), ("eval", "loss")):
        ours, expected = ([event[field] for event in events(each, kind)] for each in (run, tmp_path / "one"))
        assert ours == pytest.approx(expected, rel=1e-3)


def test_crops_teach_search_and_a_killed_run_resumes_exactly(trained, corpus, run, tmp_path):
    flags = [
        "pretrain",
        corpus,
        "--recipe",
        "embed",
        "--from",
        trained,
        "--steps",
        60,
        "--batch-size",
        16,
        "--lr",
        0.01,
    ]
    whole = Command(*flags, "--out", tmp_path / "whole", "--json")
    killed = Command(*flags, "--out", run, "--save-every", 5)
    wait_for_step(run, 12)
    killed.signal(signal.SIGKILL)
    killed.ends(-signal.SIGKILL)
    Command(*flags, "--out", run).ends()
    result = whole.ends().json
    assert losses(run) == losses(tmp_path / "whole")
    assert weights(run) == weights(tmp_path / "whole")
    assert result["loss"] < result["starting_loss"] - 0.3
    assert result["health"] == "healthy"


@pytest.mark.parametrize(
    ("kind", "pooling", "normalize", "include_prompt"),
    [("bert", "cls", False, True), ("modernbert", "max", True, True), ("mpnet", "mean", True, False)],
)
def test_a_sentence_model_keeps_its_pooling_and_prompts(
    kind, pooling, normalize, include_prompt, corpus, run, tmp_path
):
    transformer = modules.Transformer(
        str(published.save(tmp_path / "encoder", kind, corpus, transformers.AutoModel)), max_seq_length=24
    )
    parts = [transformer, modules.Pooling(32, pooling, include_prompt), *([modules.Normalize()] if normalize else [])]
    prompts = {"query": "old judge: ", "document": "happy pilot: "}
    SentenceTransformer(modules=parts, prompts=prompts, device="cpu").save(
        str(tmp_path / "source"), create_model_card=False
    )
    path = write(tmp_path / "train.tsv", "pairs")
    maskwright.finetune(tmp_path / "source", path, out=run, steps=1, lr=1e-9)
    maskwright.pretrain(corpus, tmp_path / "adapted", from_=run / "model", steps=1, lr=1e-9, seq_len=24)

    texts = [LINES[0], "Short", " ".join(LINES[:9])]
    source = SentenceTransformer(str(tmp_path / "source"), device="cpu")
    for prompt in (None, "query", "document"):
        expected = source.encode(texts, prompt_name=prompt)
        for folder in (run / "model", tmp_path / "adapted/model"):
            exported = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name=prompt)
            np.testing.assert_allclose(exported, expected, atol=1e-4)
        for model in (tmp_path / "source", run):
            ours = [
                answer["embedding"] for answer in maskwright.predict(model, Texts(texts), prompt=prompt).predictions
            ]
            np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["passage", "corpus"])
def test_the_prompt_that_documents_were_trained_with_is_the_one_they_are_encoded_with(name, encoder, run, tmp_path):
    settings = {"embedding.prompts": [["query", "old judge: "], [name, "happy pilot: "]]}
    maskwright.finetune(encoder, write(tmp_path / "train.tsv", "pairs"), out=run, steps=1, set=settings)
    model = SentenceTransformer(str(run / "model"), device="cpu")
    ours = maskwright.predict(run, Texts(LINES[:1]), prompt="document").predictions[0]["embedding"]
    np.testing.assert_allclose(ours, model.encode(f"happy pilot: {LINES[0]}"), atol=1e-5)
    np.testing.assert_allclose(ours, model.encode_document(LINES[0]), atol=1e-5)


@pytest.mark.parametrize("similarity", ["euclidean", "manhattan"])
def test_a_sentence_model_keeps_its_similarity_and_its_shorter_vectors(similarity, encoder, run, tmp_path):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32), modules.Normalize()]
    source = SentenceTransformer(modules=parts, similarity_fn_name=similarity, truncate_dim=16, device="cpu")
    source.save(str(tmp_path / "source"), create_model_card=False)
    maskwright.finetune(tmp_path / "source", write(tmp_path / "train.tsv", "pairs"), out=run, steps=1, lr=1e-9)
    exported = SentenceTransformer(str(run / "model"), device="cpu")
    assert (exported.similarity_fn_name, exported.truncate_dim) == (similarity, 16)
    for model in (tmp_path / "source", run):
        ours = maskwright.predict(model, Texts(LINES[:1])).predictions[0]["embedding"]
        np.testing.assert_allclose(ours, source.encode(LINES[0]), atol=1e-4)


def test_a_saved_cross_encoder_scores_pairs(corpus, tmp_path):
    source = published.save(
        tmp_path / "a", "bert", corpus, transformers.AutoModelForSequenceClassification, num_labels=1
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.AutoTokenizer.from_pretrained(source, model_input_names=names).save_pretrained(source)
    model = CrossEncoder(str(source), device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert (tmp_path / "saved/modules.json").exists()
    path = write(tmp_path / "pairs.tsv", "pairs", 4)
    ours = maskwright.predict(tmp_path / "saved", path, text_column="anchor", pair_column="positive").predictions
    expected = model.predict(LAYOUTS["pairs"][1][:4], activation_fn=torch.nn.Identity())
    np.testing.assert_allclose([answer["score"] for answer in ours], expected, atol=1e-4)


def test_pooling_is_not_guessed_when_its_file_is_lost(encoder, tmp_path):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32, "cls")]
    SentenceTransformer(modules=parts, device="cpu").save(str(tmp_path), create_model_card=False)
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(InputError, match="1_Pooling"):
        maskwright.predict(tmp_path, Texts(LINES[:1]))


def test_a_module_that_we_lack_is_refused(encoder, run, tmp_path):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(32), modules.Dense(32, 8)]
    SentenceTransformer(modules=parts, device="cpu").save(str(tmp_path / "source"), create_model_card=False)
    with pytest.raises(InputError, match="Pooling, Dense"):
        maskwright.finetune(tmp_path / "source", write(tmp_path / "train.tsv", "pairs"), out=run)


@pytest.mark.parametrize(("layout", "metric"), [("pairs", "accuracy"), ("scored", "spearman")])
def test_fine_tuning_learns_and_evaluate_agrees(layout, metric, encoder, run, tmp_path):
    path = write(tmp_path / "train.tsv", layout)
    result = maskwright.finetune(encoder, path, path, run, task="embed", steps=40, lr=0.005)
    assert result.metrics[metric] > 0.8
    assert result.references["tfidf"].keys() == result.metrics.keys()
    assert maskwright.evaluate(run / "model", path).metrics == pytest.approx(result.metrics, abs=1e-3)
    (tmp_path / "new.txt").write_text("The old baker\n\nThe sailor\n")
    printed = Command("predict", run, tmp_path / "new.txt").ends().stdout
    assert [(len(each["embedding"]), each["line"]) for each in map(json.loads, printed.splitlines())] == [
        (32, 1),
        (32, 3),
    ]


def test_collapsed_embeddings_are_named(corpus, run, tmp_path):
    source = published.save(tmp_path / "source", "bert", corpus)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    tensors["bert.encoder.layer.1.output.LayerNorm.bias"] += 1000
    safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    result = maskwright.finetune(source, write(tmp_path / "train.tsv", "pairs"), out=run, steps=3)
    assert "collapse" in codes(run)
    assert result.health == "unhealthy"


def test_pairs_that_do_not_match_are_no_better_than_the_baseline(encoder, run, tmp_path):
    rows = [f"{LINES[at]}\t{LINES[-1 - at]}\t{at % 5}\n" for at in range(150)]
    (tmp_path / "train.tsv").write_text("".join(rows))
    (tmp_path / "valid.tsv").write_text("".join(f"{row[:-2]}{4 - at % 5}\n" for at, row in enumerate(rows)))
    maskwright.finetune(
        encoder, tmp_path / "train.tsv", tmp_path / "valid.tsv", run, task="embed", steps=100, batch_size=8
    )
    assert "below-baseline" in codes(run)


def test_an_empty_last_column_is_no_score(trained, run, tmp_path):
    rows = [",".join([*lines[:3], ""]) for lines in documents(30)]
    (tmp_path / "triplets.csv").write_text("\n".join(["query,positive,negative,", *rows]))
    assert maskwright.finetune(trained, tmp_path / "triplets.csv", out=run, steps=1).metrics.keys() == {
        "accuracy",
        "mrr",
    }
