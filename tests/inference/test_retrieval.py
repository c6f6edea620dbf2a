"""Retrieval scores, against trec_eval's own results."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import published
import pytest
import pytrec_eval
from helpers import Command, documents
from sentence_transformers import SentenceTransformer, SimilarityFunction

import maskwright
from maskwright import InputError
from maskwright.inference import retrieval

TEXTS = [" ".join(lines[:2]) for lines in documents(150, seed=5)]
QUERIES = [" ".join(text.split()[1:7]) for text in TEXTS[:20]]


@pytest.fixture
def judgements():
    draw = random.Random(0)
    return {at: {draw.randrange(150): draw.randrange(3) for _ in range(4)} | {at: 3} for at in range(20)}


@pytest.fixture
def beir(tmp_path, judgements):
    (folder := tmp_path / "beir/qrels").mkdir(parents=True)
    rows = [
        f"q{query}\t{document}\t{grade}\n" for query, grades in judgements.items() for document, grade in grades.items()
    ]
    (folder / "test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    corpus = [
        {"_id": at, "title": text[:7], "text": text[8:]} if text[7] == " " else {"_id": at, "text": text}
        for at, text in enumerate(TEXTS)
    ]
    queries = [{"_id": f"q{at}", "text": text} for at, text in enumerate([*QUERIES, "never judged"])]
    for name, records in (("corpus", corpus), ("queries", queries)):
        (folder.parent / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder.parent


def by_trec_eval(found, grades):
    names = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}
    evaluator = pytrec_eval.RelevanceEvaluator({"q": grades}, {*names.values(), "recip_rank"})
    scores = evaluator.evaluate({"q": found})["q"]
    mrr = scores["recip_rank"] if scores["recip_rank"] >= 1 / 10 else 0
    return {ours: scores[theirs] for ours, theirs in names.items()} | {"mrr_at_10": mrr}


def test_scores_follow_the_definitions(beir, judgements, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.inference.retrieval._DOCUMENTS_PER_BLOCK", 64)
    source = published.save(tmp_path / "source", "bert", corpus)
    result = maskwright.evaluate(source, beir)
    model = SentenceTransformer(str(source), device="cpu")
    similarities = model.similarity(model.encode(QUERIES), model.encode(TEXTS)).tolist()
    scores = [
        by_trec_eval(*({str(document): value for document, value in each} for each in (enumerate(row), grades.items())))
        for row, grades in zip(similarities, judgements.values(), strict=True)
    ]
    assert result.metrics == pytest.approx({name: sum(each[name] for each in scores) / 20 for name in scores[0]})
    assert result.baselines["mrr_at_10"] > 0.7
    assert [finding.code for finding in result.findings] == ["below-baseline"]
    assert "BM25" in Command("evaluate", source, beir).ends().stdout


def test_ties_negative_grades_and_short_results_are_scored_as_by_trec_eval():
    draw = random.Random(1)
    for _ in range(300):
        found = {f"d{at}": draw.randrange(6) / 2 for at in draw.sample(range(130), draw.choice([1, 5, 30, 100]))}
        grades = {f"d{at}": draw.randrange(-1, 4) for at in draw.sample(range(130), draw.randrange(1, 40))} | {"d0": 1}
        ours = {name: values[0] for name, values in retrieval.per_query({"q": found}, {"q": grades}).items()}
        assert ours == pytest.approx(by_trec_eval(found, grades))


@pytest.mark.parametrize("similarity", SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES)
def test_vectors_are_compared_as_in_sentence_transformers(similarity):
    queries, vectors = np.split(np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32), [5])
    indices, scores = retrieval.by_vectors(queries, range(35), lambda block: vectors[block], similarity)
    expected = SimilarityFunction.to_similarity_fn(similarity)(queries, vectors).sort(descending=True)
    assert indices.tolist() == expected.indices.tolist()
    np.testing.assert_allclose(scores, expected.values, atol=1e-5)


@pytest.mark.parametrize(
    ("language", "query", "others", "relevant"),
    [
        (None, "谁修补渔网", ["面包师在厨房揉面", "医生在病房看图表"], "水手每天在港口修补渔网"),
        ("ja", "網を直す人", ["パン屋が生地をこねる", "医者がカルテを読む"], "船乗りは港で網を直す"),
        ("zh-TW", "USB", ["螢幕壞了", "鍵盤壞了"], "這個USB接口壞了"),
        ("th", "ซ่อมอวน", ["หมออ่านหนังสือ", "ครูตรวจการบ้าน"], "ชาวประมงซ่อมอวนที่ท่าเรือ"),
        ("hi", "पानी", ["रोटी गरम है", "किताब नई है"], "पानी ठंडा है"),
        ("de", "die der das Netz", ["die der das", "die Küche"], "ein Netz liegt im Hafen"),
        ("fr", "but", ["une cuisine", "un port"], "un but"),
    ],
)
def test_bm25_finds_the_words_of_each_language(language, query, others, relevant):
    indices, scores = retrieval.by_bm25([query], [*others, relevant], language)
    assert indices[0, 0] == 2
    assert scores[0, 0] > 2 * scores[0, 1]


def test_bm25_does_not_start_jax(tmp_path):
    """The JAX here is a package that ends the process. It must still be there to import afterwards."""
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").write_text("raise SystemExit(7)")
    script = "from maskwright.inference.retrieval import by_bm25; print(by_bm25(['net'], ['net'])[0]); import jax.lax"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "[[0]]\n"), done.stderr


def test_ids_that_match_nothing_are_refused(beir, trained):
    (beir / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq1\tdoc7\t1\n")
    with pytest.raises(InputError, match="match no document"):
        maskwright.evaluate(trained, beir)


def test_a_row_of_totals_is_no_judgement(beir, trained):
    with (beir / "qrels/test.tsv").open("a") as file:
        file.write("Total\t\t57\n")
    with pytest.raises(InputError, match="lacks a query's or a document's id"):
        maskwright.evaluate(trained, beir)
