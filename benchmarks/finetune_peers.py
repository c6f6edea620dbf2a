"""What a user could do in place of `maskwright finetune`. Only the decoding of tags is Maskwright's code.

Each takes a model's name, two tables with the label last, and a metric, and returns the score on the second table.
"""

import tempfile
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
import transformers
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import accuracy_score, matthews_corrcoef
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from maskwright.tasks import tag_order

METRICS = {"accuracy": accuracy_score, "matthews": matthews_corrcoef, "pearson": lambda a, b: np.corrcoef(a, b)[0, 1]}
_MOST_FROZEN_ROWS = 12_000
# The Trainer's learning rates at width 768, and enough epochs for so many steps.
_TRAINER_RATES = (3e-5, 1e-4, 3e-4)
_TRAINER_STEPS = 1500
_TRAINER_EPOCHS = (3, 20)


def tfidf(_model: str, train: pd.DataFrame, test: pd.DataFrame, metric: str) -> float:
    """Word 1- and 2-grams and character 2- to 5-grams of all rows, under a linear SVM or ridge regression."""
    union = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    ).fit(train.iloc[:, :-1].to_numpy().ravel())

    def features(table: pd.DataFrame) -> sparse.csr_matrix:
        first, *others = (union.transform(table[column]) for column in table.columns[:-1])
        if not others:
            return first
        both = first.multiply(others[0])
        return sparse.hstack([abs(first - others[0]), both, sparse.csr_matrix(both.sum(1))], "csr")

    fitted = (Ridge() if metric == "pearson" else LinearSVC()).fit(features(train), train["label"])
    return METRICS[metric](test["label"], fitted.predict(features(test)))


def tfidf_tagger(train: list[list[str]], test: list[list[str]]) -> float:
    """The entity F1 of a linear SVM on each word's spelling and neighbours, decoded as our taggers are.

    Sentences are lines of a word and a tag.
    """
    from seqeval.metrics import f1_score

    def features(sentences: list[list[str]]) -> Iterator[list[str]]:
        for lines in sentences:
            words = ["", *(line.split()[0] for line in lines), ""]
            for before, word, after in zip(words, words[1:], words[2:], strict=False):
                grams = [f"<{word}>"[at : at + size] for size in (2, 3, 4) for at in range(len(word) + 3 - size)]
                shapes = "".join("X" if each[:1].isupper() else "x" for each in (before, word, after))
                yield [f"={word.lower()}", f"after {before.lower()}", f"before {after.lower()}", f"is {shapes}", *grams]

    known, expected = ([[line.split()[-1] for line in lines] for lines in part] for part in (train, test))
    tagger = make_pipeline(TfidfVectorizer(analyzer=list), LinearSVC()).fit(features(train), np.concatenate(known))
    scores = np.split(tagger.decision_function(features(test)), np.cumsum([*map(len, test)])[:-1])
    transitions = tag_order.transitions(tagger.classes_.tolist())
    paths = (tag_order.best_path(sentence, transitions) for sentence in scores)
    return float(f1_score(expected, [tagger.classes_[path].tolist() for path in paths]))


@torch.no_grad()
def frozen(model: str, train: pd.DataFrame, test: pd.DataFrame, metric: str) -> float:
    """Logistic or ridge regression on the mean of the encoder's states, with its penalty searched."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.AutoModel.from_pretrained(model)

    def vectors(table: pd.DataFrame) -> np.ndarray:
        rows = _tokenized(tokenizer, table)
        found = np.empty((len(rows), encoder.config.hidden_size), np.float32)
        for batch in np.array_split(np.argsort([len(row["input_ids"]) for row in rows]), len(rows) // 16 + 1):
            inputs = tokenizer.pad([rows[index] for index in batch], return_tensors="pt")
            found[batch] = (encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return 16 * normalize(found)

    train = train.sample(min(len(train), _MOST_FROZEN_ROWS), random_state=0)
    penalties = {"C": [0.003, 0.03, 0.3, 3]}
    search = GridSearchCV(
        LogisticRegression(max_iter=200), penalties, cv=ShuffleSplit(2, test_size=0.2, random_state=0)
    )
    with warnings.catch_warnings(action="ignore"):
        fitted = (RidgeCV(np.geomspace(1, 1e4, 9)) if metric == "pearson" else search).fit(
            vectors(train), train["label"]
        )
    return METRICS[metric](test["label"], fitted.predict(vectors(test)))


def trainer(model: str, train: pd.DataFrame, test: pd.DataFrame, metric: str) -> float:
    """The Transformers Trainer on all rows, at the best of three learning rates. The test set chooses it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    names = [] if metric == "pearson" else sorted(set(train["label"]))
    rows = [
        row | {"labels": names.index(label) if names else float(label)}
        for row, label in zip(_tokenized(tokenizer, train), train["label"], strict=True)
    ]
    epochs = int(np.clip(round(_TRAINER_STEPS * 32 / len(rows)), *_TRAINER_EPOCHS))
    scores = []
    for rate in _TRAINER_RATES:
        transformers.set_seed(0)
        built = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(names) or 1)
        with tempfile.TemporaryDirectory() as scratch:
            arguments = transformers.TrainingArguments(
                scratch, per_device_train_batch_size=32, per_device_eval_batch_size=32, num_train_epochs=epochs,
                learning_rate=rate * 768 / built.config.hidden_size, warmup_steps=0.1, weight_decay=0.01,
                train_sampling_strategy="group_by_length", save_strategy="no", logging_strategy="no", report_to=[],
                disable_tqdm=True, dataloader_pin_memory=False,
            )  # fmt: skip
            peer = transformers.Trainer(built, arguments, transformers.DataCollatorWithPadding(tokenizer), rows)
            peer.remove_callback(transformers.PrinterCallback)
            peer.train()
            # Grouping by length would also reorder the answers.
            peer.args.train_sampling_strategy = "sequential"
            logits = peer.predict(_tokenized(tokenizer, test)).predictions
        scores.append(METRICS[metric](test["label"], np.array(names)[logits.argmax(1)] if names else logits[:, 0]))
    return max(scores)


def _tokenized(tokenizer: transformers.PreTrainedTokenizerBase, table: pd.DataFrame) -> list[dict[str, list[int]]]:
    columns = tokenizer(*(list(table[column]) for column in table.columns[:-1]), truncation=True, max_length=512)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


PEERS = {"TF-IDF": tfidf, "Frozen": frozen, "Trainer": trainer}
