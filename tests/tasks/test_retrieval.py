"""Retrieval scores, against trec_eval's definitions written out."""

import json
import math
import random

import published
import pytest
from helpers import Command, documents
from sentence_transformers import SentenceTransformer

import maskwright
from maskwright import InputError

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


def by_definition(ranking, grades):
    def gain(found):
        return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(found[:10], 1))

    found = [grades.get(document, 0) for document in ranking]
    relevant = sum(grade > 0 for grade in grades.values())
    return {
        "ndcg_at_10": gain(found) / gain(sorted(grades.values(), reverse=True)),
        "recall_at_10": sum(grade > 0 for grade in found[:10]) / relevant,
        "recall_at_100": sum(grade > 0 for grade in found[:100]) / relevant,
        "mrr_at_10": next((1 / rank for rank, grade in enumerate(found[:10], 1) if grade), 0),
    }


def test_scores_follow_the_definitions(beir, judgements, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.tasks.embedding.retrieval._DOCUMENTS_PER_BLOCK", 64)
    source = published.save(tmp_path / "source", "bert", corpus)
    result = maskwright.evaluate(source, beir)
    model = SentenceTransformer(str(source), device="cpu")
    rankings = model.similarity(model.encode(QUERIES), model.encode(TEXTS)).argsort(descending=True).tolist()
    scores = [by_definition(ranking, judgements[at]) for at, ranking in enumerate(rankings)]
    assert result.metrics == pytest.approx({name: sum(each[name] for each in scores) / 20 for name in scores[0]})
    assert result.baselines["mrr_at_10"] > 0.7
    assert [finding.code for finding in result.findings] == ["below-baseline"]
    assert "BM25" in Command("evaluate", source, beir).ends().stdout


def test_ids_that_match_nothing_are_refused(beir, trained):
    (beir / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq1\tdoc7\t1\n")
    with pytest.raises(InputError, match="match no document"):
        maskwright.evaluate(trained, beir)


def test_a_row_of_totals_is_no_judgement(beir, trained):
    with (beir / "qrels/test.tsv").open("a") as file:
        file.write("Total\t\t57\n")
    with pytest.raises(InputError, match="lacks a query's or a document's id"):
        maskwright.evaluate(trained, beir)
