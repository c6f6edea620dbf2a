"""The suites' tasks, each as a training and a test table in one layout."""

import csv
import lzma
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from common import data

_MOST_SCORED_WHEN_CHOOSING = 1000


class Task(NamedTuple):
    train: str
    test: str
    metric: str = "accuracy"
    # Of the texts, and last of the label; by default all.
    columns: tuple[str | int, ...] = ()
    sample: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    # A published sample of the same kind, which takes the place of `sample` except when choosing.
    fixed_sample: str | None = None
    # Whether it had no part in choosing the defaults.
    is_held_out: bool = False


def _per_class(count: int) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda table: table.sample(frac=1, random_state=0).groupby("label").head(count)


def _long_tail(table: pd.DataFrame) -> pd.DataFrame:
    """From 60 rows of the first class down to 2, by a twentieth from each class to the next."""
    classes = table.sample(frac=1, random_state=0).groupby("label", sort=False)
    return pd.concat(rows.head(max(2, int(60 * 0.95**rank))) for rank, (_, rows) in enumerate(classes))


def _classify(name: str, train: str = "train.csv", test: str = "test.csv", **options: object) -> Task:
    return Task(f"classify/{name}/{train}", f"classify/{name}/{test}", **options)


def _glue(name: str, metric: str, *columns: str | int) -> Task:
    return Task(f"glue/{name}/train.tsv", f"glue/{name}/dev.tsv", metric, columns)


ENGLISH = {
    "Banking77-10": _classify("banking77", sample=_per_class(10), fixed_sample="classify/banking77/train_10.csv"),
    "Banking77": _classify("banking77"),
    "Banking77-imbalanced": _classify("banking77", sample=_long_tail),
    "AG-News-50": _classify("ag-news", sample=_per_class(50), fixed_sample="classify/ag-news/train_50.csv"),
    "AG-News": _classify("ag-news"),
    "TREC": _classify("trec", is_held_out=True),
    "ChemProt": _classify("chemprot", "train.jsonl.xz", "dev.jsonl.xz"),
    "BBC-News": _classify("bbc-news", "train.jsonl.xz", "dev.jsonl.xz", is_held_out=True),
    "SST-2": _glue("SST-2", "accuracy", "sentence", "label"),
    "STS-B": _glue("STS-B", "pearson", "sentence1", "sentence2", "score"),
    "RTE": _glue("RTE", "accuracy", "sentence1", "sentence2", "label"),
    "CoLA": _glue("CoLA", "matthews", 3, 1),
    "WNUT-17": Task("ner/wnut17/train.conll", "ner/wnut17/dev.conll", "f1"),
}
YORUBA = {
    "Yoruba-headlines": Task("yoruba/headlines_train.csv", "yoruba/headlines_test.csv"),
    "Yoruba-entities": Task("yoruba/ner_train.txt.xz", "yoruba/ner_dev.txt", "f1"),
}
MOLECULES = {
    "BBBP": Task("sequences/smiles/bbbp_train.csv", "sequences/smiles/bbbp_test.csv"),
    "Lipophilicity": Task(
        "sequences/smiles/lipophilicity_train.csv", "sequences/smiles/lipophilicity_test.csv", "pearson"
    ),
}
PROTEINS = {
    "Signal-peptides": Task(
        "sequences/protein/signal_peptide_train.csv.xz",
        "sequences/protein/signal_peptide_test.csv",
        columns=("seq", "label"),
    ),
}
TASKS = ENGLISH | YORUBA | MOLECULES | PROTEINS
# The text to pretrain on, and the tasks that score it.
CORPORA = {
    "English": ("english", ENGLISH),
    "Yoruba": ("yoruba/plain.txt.xz", YORUBA),
    "Molecules": ("sequences/smiles/unlabelled.txt.xz", MOLECULES),
    "Proteins": ("sequences/protein/unlabelled.fasta.xz", PROTEINS),
}


def files(name: str, folder: Path, choosing: bool, most_rows: int | None = None) -> tuple[Path, Path]:
    """Write the task's two files. When `choosing`, the second is the end of its training file, and both may be cut."""
    task = TASKS[name]
    folder.mkdir(parents=True, exist_ok=True)
    if task.metric == "f1":
        return (
            _divided_sentences(data(task.train), folder, most_rows) if choosing else (data(task.train), data(task.test))
        )
    train = _table(task.train, task.columns)
    if choosing:
        # Unless it is sorted by label, it keeps its order, so that rows of one source stay together.
        train = train.sample(frac=1, random_state=0) if _is_sorted(train["label"]) else train
        count = min(_MOST_SCORED_WHEN_CHOOSING, len(train) // 5)
        train, test = train[:-count], train[-count:]
    else:
        test = _table(task.test, task.columns)
    if task.fixed_sample and not choosing:
        train = _table(task.fixed_sample, task.columns)
    elif task.sample:
        train = task.sample(train)
    if most_rows and len(train) > most_rows:
        train = train.sample(most_rows, random_state=0)
        if task.metric != "pearson":
            test = test[test["label"].isin(train["label"])]
    paths = folder / "train.jsonl", folder / "test.jsonl"
    for table, path in zip((train, test), paths, strict=True):
        if not path.exists():  # another run may be reading it
            table.to_json(path, orient="records", lines=True)
    return paths


def _is_sorted(labels: pd.Series) -> bool:
    return (labels != labels.shift()).sum() < len(labels) / 10


def _table(name: str, columns: tuple[str | int, ...]) -> pd.DataFrame:
    if ".jsonl" in name:
        table = pd.read_json(data(name), lines=True)
    elif name.endswith(".tsv"):
        header = None if isinstance(columns[0], int) else 0
        table = pd.read_csv(data(name), sep="\t", quoting=csv.QUOTE_NONE, header=header, keep_default_na=False)
    else:
        table = pd.read_csv(data(name), keep_default_na=False)
    table = table[list(columns)] if columns else table
    return table.set_axis(["text", "label"] if table.shape[1] == 2 else ["text1", "text2", "label"], axis=1)


def sentences(path: Path) -> list[list[str]]:
    """Return the lines of each sentence of a file with a word and its tag on each line."""
    content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    return [part.strip("\n").split("\n") for part in content.decode().replace("\n\t\n", "\n\n").strip().split("\n\n")]


def write_sentences(parts: Sequence[list[list[str]]], folder: Path) -> tuple[Path, Path]:
    paths = folder / "train.conll", folder / "test.conll"
    for part, to in zip(parts, paths, strict=True):
        if not to.exists():  # another run may be reading it
            to.write_text("\n\n".join(map("\n".join, part)) + "\n", encoding="utf-8")
    return paths


def _divided_sentences(path: Path, folder: Path, most_rows: int | None) -> tuple[Path, Path]:
    everything = sentences(path)
    count = len(everything) // 5
    return write_sentences([everything[:-count][:most_rows], everything[-count:][:most_rows]], folder)
