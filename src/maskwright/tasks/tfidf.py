"""The cheap alternative that a fine-tuned model has to beat: a linear model on TF-IDF features.

Features are word 1- and 2-grams and character 2- to 5-grams, with sublinear counts. scikit-learn is imported late, as
it is slow to load.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from maskwright.tasks.dataset import chunks

# These, and `Task.tfidf_characters`, bound the time to about half a minute, and the memory to about half a gigabyte.
MOST_EXAMPLES = 50_000
_LONGEST_TEXT = 200_000
_MOST_WEIGHTS = 10_000_000
# Non-zero features of all examples, times the classes. Beyond it, each class is the mean of its examples.
_MOST_WORK = 400_000_000
_EMBEDDING_WIDTH = 1024
# A sparse matrix of SciPy's.
Matrix = Any


def predict(train: Sequence[list[str]], targets: np.ndarray, outputs: int, new: Sequence[list[str]]) -> np.ndarray:
    """Return scores [examples, outputs] for new texts, or pairs. Targets are classes, rows of flags, or numbers."""
    from scipy import sparse

    is_pair = len(train[0]) == 2
    vectors = _vectorizer([text for texts in train for text in texts], _MOST_WEIGHTS // outputs // (1 + is_pair))

    def features(examples: Sequence[list[str]]) -> Matrix:
        first, *second = (vectors(side) for side in zip(*examples, strict=True))
        if not second:
            return first
        both = first.multiply(second[0])
        return sparse.hstack([abs(first - second[0]), both, sparse.csr_matrix(both.sum(1))], "csr")

    scores = _fit(features(train), targets, outputs)
    return np.concatenate([scores(features(chunk)) for chunk in chunks(new, _characters)])


def predict_words(train: list[list[str]], targets: np.ndarray, outputs: int, new: list[list[str]]) -> np.ndarray:
    """Return scores [words, outputs] for the words of new sentences, from their spelling and their neighbours."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    def described(sentences: Iterable[list[str]]) -> Iterable[list[str]]:
        for words in sentences:
            for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
                marked = f"<{word[:40]}>"
                grams = [marked[at : at + size] for size in (2, 3, 4) for at in range(len(marked) - size + 1)]
                capitals = "".join("X" if each[:1].isupper() else "x" for each in (before, word, after))
                yield [marked.lower(), f"after {before.lower()}", f"before {after.lower()}", f"is {capitals}", *grams]

    vectorizer = TfidfVectorizer(analyzer=list, max_features=_MOST_WEIGHTS // outputs, dtype=np.float32)
    scores = _fit(vectorizer.fit_transform(described(train)), targets, outputs)
    return np.concatenate([scores(vectorizer.transform(described(chunk))) for chunk in chunks(new, _characters)])


def embed(train: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """Return dense vectors for new texts, whose cosines are nearly those of their TF-IDF vectors."""
    from sklearn.random_projection import SparseRandomProjection

    vectors = _vectorizer(train, _MOST_WEIGHTS // 100)
    projection = SparseRandomProjection(_EMBEDDING_WIDTH, density=1 / 64, dense_output=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # that a few words have fewer features than that
        projection.fit(vectors(train[:1]))
    return np.concatenate([projection.transform(vectors(chunk)) for chunk in chunks(new)])


def _characters(texts: list[str]) -> int:
    return sum(map(len, texts))


def _vectorizer(texts: Sequence[str], most_features: int) -> Callable[[Sequence[str]], Matrix]:
    """Return a function from texts to vectors of length 1."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.preprocessing import Normalizer

    def cut(strings: Sequence[str]) -> list[str]:
        return [text[:_LONGEST_TEXT] for text in strings]

    options = {"sublinear_tf": True, "max_features": most_features // 2, "dtype": np.float32}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options)
    # The added text keeps a vocabulary from being empty.
    pipeline = make_pipeline(make_union(words, characters), Normalizer()).fit([*cut(texts), "a"])
    return lambda strings: pipeline.transform(cut(strings))


def _fit(features: Matrix, targets: np.ndarray, outputs: int) -> Callable[[Matrix], np.ndarray]:
    """Return a function from features to scores: ridge regression's for numbers, and else an SVM's for each class."""
    from scipy import sparse
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import normalize
    from sklearn.svm import LinearSVC

    if targets.dtype.kind == "f":
        ridge = Ridge().fit(features, targets)
        return lambda new: np.asarray(ridge.predict(new))[:, None]
    if targets.ndim == 1:
        members = sparse.csr_matrix(
            (np.ones(len(targets)), (targets, np.arange(len(targets)))), (outputs, len(targets))
        )
    else:
        members = sparse.csr_matrix(targets.T)
    if features.nnz * outputs > _MOST_WORK:
        centroids = normalize(members @ features).T.tocsr()
        labels_a_row = max(1, round(members.nnz / len(targets)))
        return lambda new: _best_above_zero((new @ centroids).toarray(), labels_a_row)
    weights = np.zeros((features.shape[1], outputs), np.float32)
    biases = np.zeros(outputs, np.float32)
    features = features.astype(float)
    for label in range(outputs):
        is_member = members[label].toarray()[0] > 0
        if is_member.all() or not is_member.any():
            biases[label] = 1e3 if is_member.any() else -1e3
            continue
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            svm = LinearSVC(C=2, dual=True, tol=0.1, max_iter=100, random_state=0).fit(features, is_member)
        weights[:, label], biases[label] = svm.coef_[0], svm.intercept_[0]
    return lambda new: np.asarray(new @ weights + biases)


def _best_above_zero(scores: np.ndarray, count: int) -> np.ndarray:
    """Shift each row so that so many of its scores are positive."""
    rank = min(count + 1, scores.shape[1])
    return np.asarray(scores - np.partition(scores, -rank)[:, -rank, None], np.float32)
