"""Opens a prepared corpus, which is a folder of these files:

    corpus.json           format, fingerprint, parts and audit; written last, so its presence means complete
    tokenizer.json
    SPLIT.tokens          token ids without special tokens, little-endian, 16 bits if the vocabulary allows, else 32
    SPLIT.sentences       64-bit offsets into the tokens, one more than there are sentences
    SPLIT.documents       the same for documents
    SPLIT.counts.npy      how often each token occurs in each part

SPLIT is `train` or `valid`. A part is a run of documents that is sampled as one, such as a language.
"""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright.data.corpus.tokenization import token_type
from maskwright.data.readers.sources import Group
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, first_line

FORMAT = 1
INDEX = "corpus.json"
OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class Partition:
    """The documents of one group in one split, such as the English training text.

    `documents` holds this partition's offsets; `tokens` and `sentences` are the whole split's.
    """

    group: Group
    tokens: np.ndarray
    sentences: np.ndarray
    documents: np.ndarray
    counts: np.ndarray
    # Tokens in documents of at least two sentences.
    pairable_tokens: int

    @property
    def num_documents(self) -> int:
        return len(self.documents) - 1

    @property
    def num_tokens(self) -> int:
        return int(self.documents[-1] - self.documents[0])


@dataclass(frozen=True)
class Corpus:
    """An opened corpus. `num_tokens` and `counts` describe its training split."""

    folder: Path
    index: dict[str, Any]
    vocabulary: Vocabulary
    train: list[Partition]
    valid: list[Partition]

    @property
    def num_tokens(self) -> int:
        return sum(part.num_tokens for part in self.train)

    @property
    def counts(self) -> np.ndarray:
        return np.asarray(sum(part.counts for part in self.train))


def is_corpus(path: Path) -> bool:
    """Return whether the folder holds a complete corpus."""
    try:
        with (path / INDEX).open("rb") as index:
            return b'"maskwright_corpus"' in index.read(64)
    except OSError:
        return False


def open_corpus(folder: Path) -> Corpus:
    """Memory-map the corpus in a folder, and check that its files agree in length."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["maskwright_corpus"] > FORMAT:
            raise InputError("newer-format", f"{folder} was prepared by a newer Maskwright.", "Upgrade Maskwright.")
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        vocabulary = Vocabulary(tokenizer, index["special_ids"])
        train = _parts(folder, "train", index["train"], vocabulary.size)
        valid = _parts(folder, "valid", index["valid"], vocabulary.size)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        message = f"The corpus in {folder} is damaged: {first_line(error)}."
        raise InputError("damaged-corpus", message, "Copy it again, or delete it and prepare it anew.") from None
    return Corpus(folder, index, vocabulary, train, valid)


def _parts(folder: Path, split: str, entries: list[dict[str, Any]], vocabulary_size: int) -> list[Partition]:
    """Return a split's partitions, without the empty ones."""
    tokens = _mapped(folder / f"{split}.tokens", token_type(vocabulary_size))
    sentences = _mapped(folder / f"{split}.sentences", OFFSET)
    documents = _mapped(folder / f"{split}.documents", OFFSET)
    num_documents = sum(entry["documents"] for entry in entries)
    ends_agree = len(tokens) == sentences[-1] == documents[-1]
    if not ends_agree or len(documents) != num_documents + 1:
        raise ValueError(f"its {split} files do not agree in length")
    counts = np.load(folder / f"{split}.counts.npy")
    parts = []
    first = 0
    for entry, part_counts in zip(entries, counts, strict=True):
        offsets = documents[first : first + entry["documents"] + 1]
        group = Group(**entry["group"])
        parts.append(Partition(group, tokens, sentences, offsets, part_counts, entry["pairable_tokens"]))
        first += entry["documents"]
    return [part for part in parts if part.num_documents]


def _mapped(path: Path, dtype: np.dtype[Any]) -> np.ndarray:
    """Return a file as a read-only, memory-mapped array."""
    if not path.stat().st_size:
        return np.zeros(0, dtype)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        memory.madvise(mmap.MADV_RANDOM)  # rows are scattered, so reading ahead only fills memory
    return np.frombuffer(memory, dtype)
