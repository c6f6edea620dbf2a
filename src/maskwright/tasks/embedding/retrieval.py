"""Searches a corpus by vectors and by BM25, and scores the results with trec_eval."""

import statistics
from collections.abc import Callable, Sequence

import bm25s
import numpy as np
import pytrec_eval
import torch
from scipy import stats

from maskwright.data.readers.beir import Judgements

# By query and then by document: the score of each that was found.
Results = dict[str, dict[str, float]]
_DEPTH = 100
_DOCUMENTS_PER_BLOCK = 4096
# Our names for trec_eval's measures, each with the depth that the results are cut to.
_MEASURES = {
    "ndcg_at_10": ("ndcg_cut_10", 10),
    "recall_at_10": ("recall_10", 10),
    "recall_at_100": ("recall_100", 100),
    "mrr_at_10": ("recip_rank", 10),
}


def by_vectors(
    queries: np.ndarray, documents: Sequence[str], embed: Callable[[Sequence[str]], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's best documents and their scores. Only one block of the documents' vectors is held."""
    scores = torch.zeros(len(queries), 0)
    indices = torch.zeros(len(queries), 0, dtype=torch.int64)
    for start in range(0, len(documents), _DOCUMENTS_PER_BLOCK):
        block = torch.from_numpy(embed(documents[start : start + _DOCUMENTS_PER_BLOCK]))
        scores = torch.cat([scores, torch.from_numpy(queries) @ block.T], 1)
        indices = torch.cat([indices, torch.arange(start, start + len(block)).expand(len(queries), -1)], 1)
        scores, best = scores.topk(min(_DEPTH, scores.shape[1]))
        indices = indices.gather(1, best)
    return indices.numpy(), scores.numpy()


def by_bm25(queries: list[str], documents: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the same for Lucene's BM25, without English stop words and without stemming."""
    index = bm25s.BM25()
    index.index(bm25s.tokenize(documents, stopwords="en", show_progress=False), show_progress=False)
    words = bm25s.tokenize(queries, stopwords="en", return_ids=False, show_progress=False)
    indices, scores = index.retrieve(words, k=min(_DEPTH, len(documents)), show_progress=False)
    return indices, scores


def per_query(results: Results, judgements: Judgements) -> dict[str, list[float]]:
    """Return each measure for each query."""
    measured = {}
    for name, (measure, depth) in _MEASURES.items():
        # trec_eval breaks ties by the document's id, the last first.
        cut = {
            query: dict(sorted(found.items(), key=lambda each: (each[1], each[0]), reverse=True)[:depth])
            for query, found in results.items()
        }
        scores = pytrec_eval.RelevanceEvaluator(judgements, {measure}).evaluate(cut)
        measured[name] = [scores.get(query, {}).get(measure, 0.0) for query in results]
    return measured


def interval(values: list[float]) -> list[float]:
    """Return the 95% interval of a mean over queries."""
    mean = statistics.fmean(values)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else 1.0
    return [max(0.0, mean - margin), min(1.0, mean + margin)]
