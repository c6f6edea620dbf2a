"""Opens a prepared corpus, which is a folder of these files:

    corpus.json           format, fingerprint, parts and audit; written last, so its presence means complete
    corpus.checksums      a CRC-32 for each block of each of the files below
    tokenizer.json
    SPLIT.tokens          token ids without special tokens, little-endian, 16 bits if the vocabulary allows, else 32
    SPLIT.sentences       64-bit offsets into the tokens, one more than there are sentences
    SPLIT.documents       the same for documents
    SPLIT.counts.npy      how often each token occurs in each part

SPLIT is `train` or `valid`. A part is a run of documents that is sampled as one, such as a language.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright.data.corpus import checksums
from maskwright.data.corpus.checksums import MappedFile
from maskwright.data.corpus.tokenization import token_type
from maskwright.data.readers.sources import Group
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, first_line
from maskwright.storage import files

FORMAT = 1
INDEX = "corpus.json"
CHECKSUMS = "corpus.checksums"
_SPLIT_FILES = ("tokens", "sentences", "documents", "counts.npy")
DATA_FILES = ("tokenizer.json", *(f"{split}.{name}" for split in ("train", "valid") for name in _SPLIT_FILES))
# In the order in which they are put in place.
FILES = (*DATA_FILES, CHECKSUMS, INDEX)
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
    """Memory-map the corpus in a folder. Small files are verified at once, and large ones as they are read."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["maskwright_corpus"] > FORMAT:
            raise InputError("newer-format", f"{folder} was prepared by a newer Maskwright.", "Upgrade Maskwright.")
        expected = _checksums(folder, index)
        mapped = {name: MappedFile(folder / name, expected.get(name)) for name in DATA_FILES}
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        vocabulary = Vocabulary(tokenizer, index["special_ids"])
        train = _parts(mapped, "train", index["train"], vocabulary.size)
        valid = _parts(mapped, "valid", index["valid"], vocabulary.size)
        if not expected:
            _check_against_counts(train)
            _check_against_counts(valid)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise checksums.damaged(folder, first_line(error)) from None
    return Corpus(folder, index, vocabulary, train, valid)


def write_checksums(folder: Path, beat: Callable[[], None]) -> dict[str, int]:
    """Write the checksums of the folder's data files, and return how many blocks each has."""
    by_name = {}
    for name in DATA_FILES:
        by_name[name] = checksums.of_file(folder / name, beat)
    files.write_atomically(folder / CHECKSUMS, np.concatenate(list(by_name.values())).tobytes())
    return {name: len(values) for name, values in by_name.items()}


def verify(folder: Path, beat: Callable[[], None]) -> None:
    """Read the whole corpus, and raise an error if any block fails its checksum."""
    for name, expected in _checksums(folder, json.loads((folder / INDEX).read_bytes())).items():
        if not np.array_equal(checksums.of_file(folder / name, beat), expected):
            raise checksums.damaged(folder, f"{name} fails its checksum")


def _checksums(folder: Path, index: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return each file's block checksums. A corpus from release 0.1 has none."""
    if "blocks" not in index:
        return {}
    ends = np.cumsum(list(index["blocks"].values()))
    stored = np.fromfile(folder / CHECKSUMS, checksums.CHECKSUM)
    if len(stored) != ends[-1]:
        raise checksums.damaged(folder, f"{CHECKSUMS} has the wrong length")
    return dict(zip(index["blocks"], np.split(stored, ends[:-1]), strict=True))


def _parts(
    mapped: dict[str, MappedFile], split: str, entries: list[dict[str, Any]], vocabulary_size: int
) -> list[Partition]:
    """Return a split's partitions, without the empty ones."""
    tokens = mapped[f"{split}.tokens"].array(token_type(vocabulary_size))
    sentences = mapped[f"{split}.sentences"].array(OFFSET)
    documents = mapped[f"{split}.documents"].array(OFFSET)
    num_documents = sum(entry["documents"] for entry in entries)
    ends_agree = len(tokens) == sentences[-1] == documents[-1]
    if not ends_agree or len(documents) != num_documents + 1:
        raise ValueError(f"its {split} files do not agree in length")
    counts = np.load(mapped[f"{split}.counts.npy"].path)
    parts = []
    first = 0
    for entry, part_counts in zip(entries, counts, strict=True):
        offsets = mapped[f"{split}.documents"].array(OFFSET, slice(first, first + entry["documents"] + 1))
        group = Group(**entry["group"])
        parts.append(Partition(group, tokens, sentences, offsets, part_counts, entry["pairable_tokens"]))
        first += entry["documents"]
    return [part for part in parts if part.num_documents]


def _check_against_counts(parts: list[Partition]) -> None:
    """Check a small split that has no checksums, by its token counts and the order of its offsets."""
    for part in parts:
        if part.tokens.nbytes > checksums.EAGER_BYTES:
            return
        if (np.diff(part.documents) <= 0).any() or (np.diff(part.sentences) <= 0).any():
            raise ValueError("its offsets are out of order")
        counts = np.zeros_like(part.counts)
        np.add.at(counts, part.tokens[part.documents[0] : part.documents[-1]], 1)
        if not np.array_equal(counts, part.counts):
            raise ValueError("its tokens do not agree with their counts")
