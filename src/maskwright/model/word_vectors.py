"""Word vectors from counts: which tokens a token stands beside, which passages it occurs in, and how it is spelt.

Counting a token takes about a three-hundredth of the time that training on it does, so a short run can start out
knowing far more text than it will see. The constants were found by trial, on splits of tasks' training files.
"""

import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from maskwright.config.schema import Fast
from maskwright.data.corpus.store import Corpus
from maskwright.data.tokenizer.vocabulary import Vocabulary

# Smooths the contexts' counts (Levy, Goldberg and Dagan, "Improving Distributional Similarity", 2015).
_CONTEXT_POWER = 0.75
_PASSAGE_TOKENS = 256
# Of the dimensions; and of the variance of a word that is in one passage of e^`_RARE` or fewer.
_TOPIC_DIMENSIONS = 0.5
_TOPIC_VARIANCE = 0.6
_RARE = 5.0
# A word's weight in a passage falls with the number of passages that have it, to this power.
_TOPIC_POWER = 0.35
# A token that was seen this often is placed as much by its spelling as by its own contexts.
_COUNT_OF_EQUAL_TRUST = 10
# What marks a capital, a digit or a word's start, beside a vector of length 1.
_SHAPE = 0.2
_GRAM_SIZES = (3, 4, 5)
# Guesses. Narrower vectors have no room for more than neighbours, and the rank keeps the decompositions to seconds.
_LEAST_WIDTH = 16
_MAX_RANK = 256
# Text is sampled in stretches of so many tokens, and counted so many stretches at a time.
_STRETCH = 16_384
_STRETCHES_AT_ONCE = 256

Multiplier = Callable[[Tensor], Tensor]
Beat = Callable[[], None]


def word_vectors(corpus: Corpus, width: int, most_tokens: int, fast: Fast, beat: Beat) -> Tensor:
    """Return a vector of length 1 for each token, or zeros where the counts say nothing. It may be under `width`."""
    size = corpus.vocabulary.size
    texts = corpus.vocabulary.tokenizer.decode_batch([[token] for token in range(size)])
    spellings = list(map(_folded, texts))
    has_words = not corpus.vocabulary.is_alphabet and width >= _LEAST_WIDTH
    by_spelling = fast.subword_init and has_words
    shapes = _shapes(texts, corpus.vocabulary) if by_spelling else torch.empty(size, 0)
    rank = min(width - shapes.shape[1], size, _MAX_RANK)
    topic_rank = round(_TOPIC_DIMENSIONS * rank) if fast.topic_init and has_words else 0
    word_of = np.unique(np.array(spellings, object), return_inverse=True)[1].astype(np.int32)

    pairs = sparse.csr_matrix((size, size), dtype=np.int64)
    occurrences = []
    for tokens, starts_passage in _chunks(corpus, most_tokens):
        pairs += _distinct_pairs(tokens[:-1], tokens[1:], (size, size))
        if topic_rank:
            occurrences.append(_occurrences(word_of[tokens], starts_passage, int(word_of.max()) + 1))
        beat()

    parts = [_neighbours(pairs, rank - topic_rank, beat)]
    shares = [torch.ones(size, 1)]
    if topic_rank:
        topics, rarity = (each[word_of] for each in _topics(occurrences, topic_rank, beat))
        share = _TOPIC_VARIANCE * (rarity[:, None] / _RARE).clamp(0, 1)
        parts, shares = [*parts, topics], [1 - share, share]
    if by_spelling:
        grams, counts = _grams(spellings), np.asarray(pairs.sum(1)).ravel()
        parts = [_with_spelling(part, grams, counts) for part in parts]
    counted = torch.cat([part * share.sqrt() for part, share in zip(parts, shares, strict=True)], 1)
    return F.normalize(torch.cat([counted, shapes * counted.any(1, keepdim=True)], 1))


def _shapes(texts: list[str], vocabulary: Vocabulary) -> Tensor:
    """Return whether each token starts a word, and with a capital or a digit. Taggers lean on that."""
    firsts = [text.strip().removeprefix(vocabulary.inner_prefix)[:1] for text in texts]
    flags = np.stack([vocabulary.word_edges[0], [c.isupper() for c in firsts], [c.isdigit() for c in firsts]], 1)
    return _SHAPE * (2 * torch.from_numpy(flags).float() - 1)


def _folded(text: str) -> str:
    """Return a token without its space, its case and its marks, which people type unevenly."""
    return "".join(c for c in unicodedata.normalize("NFD", text.strip().casefold()) if not unicodedata.combining(c))


def _chunks(corpus: Corpus, most_tokens: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the training text, or stretches spread evenly over it, with a flag for each token that starts a passage."""
    stretches = _stretches(corpus, min(1.0, most_tokens / corpus.num_tokens))
    while chunk := list(islice(stretches, _STRETCHES_AT_ONCE)):
        tokens, starts_passage = zip(*chunk, strict=True)
        yield np.concatenate(tokens), np.concatenate(starts_passage)


def _stretches(corpus: Corpus, share: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for part in corpus.train:
        first, last = int(part.documents[0]), int(part.documents[-1])
        for start in range(first, last, round(_STRETCH / share)):
            end = min(start + _STRETCH, last)
            low, high = part.documents.searchsorted([start, end])
            edges = np.unique([start, *part.documents[low:high], end])
            place_in_document = np.arange(start, end) - np.repeat(edges[:-1], np.diff(edges))
            yield part.tokens[start:end], place_in_document % _PASSAGE_TOKENS == 0


def _distinct_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_matrix:
    """Count each pair of a row and a column. Sorting narrow keys is several times as fast as SciPy's own way."""
    kind = np.promote_types(np.uint32, np.min_scalar_type(shape[0] * shape[1]))
    keys, counts = np.unique(rows.astype(kind) * kind.type(shape[1]) + columns.astype(kind), return_counts=True)
    row_starts = keys.searchsorted((np.arange(shape[0] + 1) * shape[1]).astype(kind))
    return sparse.csr_matrix((counts, (keys % kind.type(shape[1])).astype(np.int32), row_starts), shape)


def _occurrences(words: np.ndarray, starts_passage: np.ndarray, size: int) -> sparse.csr_matrix:
    """Return which words each passage has, [passages, words]."""
    passages = starts_passage.cumsum() - 1
    return _distinct_pairs(passages, words, (int(passages[-1]) + 1, size)).astype(bool)


def _neighbours(pairs: sparse.csr_matrix, rank: int, beat: Beat) -> Tensor:
    """Factorise each token's positive pointwise mutual information (PPMI) with its right and its left neighbours.

    See Levy and Goldberg, "Neural Word Embedding as Implicit Matrix Factorization" (2014).
    """
    counts = sparse.hstack([pairs, pairs.T], "coo")
    of_words = np.bincount(counts.row, counts.data, counts.shape[0])
    of_contexts = np.bincount(counts.col, counts.data, counts.shape[1]) ** _CONTEXT_POWER
    information = np.log(counts.data * of_contexts.sum() / (of_words[counts.row] * of_contexts[counts.col]))
    ppmi = sparse.csr_matrix((information.clip(min=0).astype(np.float32), (counts.row, counts.col)), counts.shape)
    ppmi.eliminate_zeros()
    times, transposed_times = _multiplier(ppmi), _multiplier(ppmi.T)
    directions, squared_values = _eigenvectors(lambda basis: times(transposed_times(basis)), len(of_words), rank, beat)
    return _centred(directions * squared_values**0.25, of_words > 0)


def _topics(occurrences: list[sparse.csr_matrix], rank: int, beat: Beat) -> tuple[Tensor, Tensor]:
    """Return each word's topics, by latent semantic analysis, and its inverse document frequency in nats."""
    passages = sum(chunk.shape[0] for chunk in occurrences)
    counts = sum(chunk.getnnz(0) for chunk in occurrences)
    shares = torch.from_numpy((counts + 1) / (passages + 1)).float()
    weights = (shares**-_TOPIC_POWER * (1 - shares))[:, None]
    products = [(_multiplier(chunk), _multiplier(chunk.T)) for chunk in occurrences]

    def gram_times(basis: Tensor) -> Tensor:
        weighted = weights * basis
        return weights * sum(transposed_times(times(weighted)) for times, transposed_times in products)

    directions, _ = _eigenvectors(gram_times, len(shares), rank + 1, beat)
    # The last direction says only how common a word is.
    return F.normalize(directions[:, :-1] * torch.from_numpy(counts > 0)[:, None]), -shares.log()


def _grams(spellings: list[str]) -> sparse.csr_matrix:
    """Return which character n-grams each token has, [tokens, n-grams]. Its whole spelling counts as one."""
    numbers: dict[str, int] = {}
    rows = []
    for spelling in spellings:
        marked = f"<{spelling}"
        grams = [marked[at : at + size] for size in _GRAM_SIZES for at in range(len(marked) - size + 1)]
        rows.append([numbers.setdefault(gram, len(numbers)) for gram in dict.fromkeys([f"{marked}>", *grams])])
    columns = np.concatenate(rows)
    return sparse.csr_matrix((np.ones(len(columns), bool), columns, np.cumsum([0, *map(len, rows)])))


def _with_spelling(vectors: Tensor, grams: sparse.csr_matrix, counts: np.ndarray) -> Tensor:
    """Move each token toward those that share its n-grams, the further the less often it was seen.

    So "transfers" borrows from "Transfer", as in Bojanowski et al., "Enriching Word Vectors with Subword Information"
    (2017). An n-gram's vector is the mean of its tokens', and counts for more the fewer they are.
    """
    trust = torch.from_numpy(counts / (counts + _COUNT_OF_EQUAL_TRUST)).float()[:, None]
    times, transposed_times = _multiplier(grams), _multiplier(grams.T)
    of_grams = transposed_times(trust * vectors) / (transposed_times(trust) + 1)
    rarity = torch.from_numpy(np.log(grams.shape[0] / grams.getnnz(0))).float()[:, None]
    return F.normalize(trust * vectors + (1 - trust) * F.normalize(times(rarity * of_grams)))


def _centred(vectors: Tensor, is_known: np.ndarray) -> Tensor:
    known = torch.from_numpy(is_known)[:, None]
    mean = (vectors * known).sum(0) / known.sum().clamp(min=1)
    return F.normalize((vectors - mean) * known)


def _eigenvectors(times: Multiplier, size: int, rank: int, beat: Beat) -> tuple[Tensor, Tensor]:
    """Return a positive semi-definite matrix's leading eigenvectors [size, rank] and eigenvalues, the largest last.

    The method is randomised subspace iteration (Halko, Martinsson and Tropp, 2011).
    """
    basis = torch.randn(size, min(size, rank + 16))
    for _ in range(3):
        basis = torch.linalg.qr(times(basis)).Q
        beat()
    values, directions = torch.linalg.eigh(basis.T.double() @ times(basis).double())
    return basis @ directions[:, -rank:].float(), values[-rank:].clamp(min=0).float()


def _multiplier(matrix: sparse.spmatrix) -> Multiplier:
    """Return a function that multiplies the sparse matrix by a dense one."""
    matrix = matrix.tocsr()
    columns, row_starts = torch.from_numpy(matrix.indices), torch.from_numpy(matrix.indptr[:-1])
    values = None if matrix.dtype == bool else torch.from_numpy(matrix.data)

    def multiply(dense: Tensor) -> Tensor:
        # An embedding bag is a sparse product, and a far faster one than SciPy or torch.sparse offers on a CPU.
        return F.embedding_bag(columns, dense.contiguous(), row_starts, mode="sum", per_sample_weights=values)

    return multiply
