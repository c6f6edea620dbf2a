"""Searches a corpus by vectors, by BM25 and by both, and scores the results as trec_eval does."""

import math
import statistics
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from maskwright.config.architecture import Similarity
from maskwright.data.readers.beir import Judgements
from maskwright.tasks.embed import unit

# By query and then by document: the score of each that was found.
Results = dict[str, dict[str, float]]
_DEPTH = 100
_DOCUMENTS_PER_BLOCK = 4096
# As in Cormack et al., "Reciprocal Rank Fusion" (2009).
_FUSION_OFFSET = 60
# Thai and Lao, Burmese, Khmer, kana, Han and Hangul, where spaces do not mark off the words.
_UNSPACED = r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3]"
# `\w` leaves out combining marks, and with them the vowels of Indic scripts.
_MARKS = "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark).startswith("M"))
_LETTER = rf"(?:(?!{_UNSPACED})[\w{_MARKS}])"
# A word of two letters or more; or, as in Lucene's CJK analyser, each two unspaced characters, or one that is alone.
_TERM = rf"(?=((?<!{_LETTER}){_LETTER}{{2,}}|{_UNSPACED}{{2}}|(?<!{_UNSPACED}){_UNSPACED}))"


def by_vectors(
    queries: np.ndarray,
    documents: Sequence[str],
    embed: Callable[[Sequence[str]], np.ndarray],
    similarity: Similarity,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's best documents and their scores. Only one block of the documents' vectors is held."""
    scores = np.zeros((len(queries), 0), np.float32)
    indices = np.zeros((len(queries), 0), np.int64)
    for start in range(0, len(documents), _DOCUMENTS_PER_BLOCK):
        block = embed(documents[start : start + _DOCUMENTS_PER_BLOCK])
        scores = np.hstack([scores, _similarities(queries, block, similarity)])
        indices = np.hstack([indices, np.tile(np.arange(start, start + len(block)), (len(queries), 1))])
        best = np.argpartition(-scores, min(_DEPTH, scores.shape[1]) - 1)[:, :_DEPTH]
        scores = np.take_along_axis(scores, best, 1)
        indices = np.take_along_axis(indices, best, 1)
    return indices, scores


def _similarities(queries: np.ndarray, documents: np.ndarray, similarity: Similarity) -> Any:
    from sklearn.metrics import pairwise_distances  # slow to import

    if similarity in ("euclidean", "manhattan"):
        return -pairwise_distances(queries, documents, similarity)
    return unit(queries) @ unit(documents).T if similarity == "cosine" else queries @ documents.T


def by_bm25(queries: list[str], documents: list[str], language: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the same for Lucene's BM25, without stemming, and without the language's stop words if bm25s has them."""
    bm25s = _import_bm25s()
    tokenize = partial(bm25s.tokenize, token_pattern=_TERM, show_progress=False)
    stop_words: str | None = (language or "en").lower().replace("_", "-").partition("-")[0]
    try:
        tokenize([], stopwords=stop_words)
    except ValueError:
        stop_words = None
    index = bm25s.BM25()
    index.index(tokenize(documents, stopwords=stop_words), show_progress=False)
    words = tokenize(queries, stopwords=stop_words, return_ids=False)
    indices, scores = index.retrieve(words, k=min(_DEPTH, len(documents)), show_progress=False)
    return indices, scores


def _import_bm25s() -> Any:
    """Import bm25s as if there were no JAX, which it would start, and which then takes most of a GPU's memory."""
    modules: dict[str, Any] = sys.modules
    loaded = modules.get("jax.lax")
    modules["jax.lax"] = None
    try:
        import bm25s
    finally:
        del modules["jax.lax"]
        if loaded:
            modules["jax.lax"] = loaded
    return bm25s


def named(indices: np.ndarray, scores: np.ndarray, queries: Mapping[str, str], documents: Mapping[str, str]) -> Results:
    """Return what was found, by id. In some tests each query is also a document, which is not to be found."""
    ids = list(documents)
    results = {}
    for query, best, values in zip(queries, indices.tolist(), scores.tolist(), strict=True):
        found = zip((ids[index] for index in best), values, strict=True)
        results[query] = {name: value for name, value in found if (name, documents[name]) != (query, queries[query])}
    return results


def fused(by_vectors: Results, by_bm25: Results) -> Results:
    """Rank the documents by the sum of their reciprocal ranks. BM25 has not found one that it scores 0."""
    results: Results = {}
    for query in by_vectors:
        totals = results[query] = {}
        for found in (by_vectors[query], {name: score for name, score in by_bm25[query].items() if score}):
            for rank, name in enumerate(_ranking(found), 1):
                totals[name] = totals.get(name, 0.0) + 1 / (_FUSION_OFFSET + rank)
    return results


def _ranking(found: dict[str, float]) -> list[str]:
    # trec_eval breaks ties by the document's id, the last first.
    return sorted(found, key=lambda document: (found[document], document), reverse=True)[:_DEPTH]


def per_query(results: Results, judgements: Judgements) -> dict[str, list[float]]:
    """Return each measure for each query."""
    measured = [_measures(found, judgements[query]) for query, found in results.items()]
    return {name: [each[name] for each in measured] for name in measured[0]}


def _measures(found: dict[str, float], grades: dict[str, int]) -> dict[str, float]:
    gains = [max(0, grades.get(document, 0)) for document in _ranking(found)]
    best = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
    return {
        "ndcg_at_10": _discounted(gains[:10]) / (_discounted(best[:10]) or 1),
        "recall_at_10": sum(rank <= 10 for rank in ranks) / (len(best) or 1),
        "recall_at_100": sum(rank <= 100 for rank in ranks) / (len(best) or 1),
        "mrr_at_10": next((1 / rank for rank in ranks if rank <= 10), 0.0),
    }


def _discounted(gains: Iterable[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def interval(values: list[float]) -> list[float]:
    """Return the 95% interval of a mean over queries."""
    from scipy import stats  # slow to import

    mean = statistics.fmean(values)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else 1.0
    return [max(0.0, mean - margin), min(1.0, mean + margin)]
