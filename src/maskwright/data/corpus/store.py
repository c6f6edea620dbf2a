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

import hashlib
import json
import mmap
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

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
# A stored format. Reading one sequence verifies a whole block, so blocks are small.
BLOCK_BYTES = 1 << 16
_CRC = np.dtype("<u4")
# A file up to this size is verified when it is opened, which takes hundredths of a second.
EAGER_BYTES = 64 << 20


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
            _check_against_counts([*train, *valid])
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise _damaged(folder, first_line(error)) from None
    return Corpus(folder, index, vocabulary, train, valid)


def write_checksums(folder: Path, beat: Callable[[], None]) -> dict[str, int]:
    """Write the checksums of the folder's data files, and return how many blocks each has."""
    by_name = {name: _block_checksums(folder / name, beat) for name in DATA_FILES}
    files.write_atomically(folder / CHECKSUMS, np.concatenate(list(by_name.values())).tobytes())
    return {name: len(values) for name, values in by_name.items()}


def verify(folder: Path, beat: Callable[[], None]) -> None:
    """Read the whole corpus, and raise an error if any block fails its checksum."""
    for name, expected in _checksums(folder, json.loads((folder / INDEX).read_bytes())).items():
        if not np.array_equal(_block_checksums(folder / name, beat), expected):
            raise _damaged(folder, f"{name} fails its checksum")


def _checksums(folder: Path, index: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return each file's block checksums. The oldest corpora have none."""
    if "blocks" not in index:
        return {}
    ends = np.cumsum(list(index["blocks"].values()))
    stored = np.fromfile(folder / CHECKSUMS, _CRC)
    if len(stored) != ends[-1]:
        raise _damaged(folder, f"{CHECKSUMS} has the wrong length")
    return dict(zip(index["blocks"], np.split(stored, ends[:-1]), strict=True))


def _parts(
    mapped: dict[str, "MappedFile"], split: str, entries: list[dict[str, Any]], vocabulary_size: int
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
    """Check the small splits of a corpus without checksums, by their token counts and the order of their offsets."""
    for part in (part for part in parts if part.tokens.nbytes <= EAGER_BYTES):
        if (np.diff(part.documents) <= 0).any() or (np.diff(part.sentences) <= 0).any():
            raise ValueError("its offsets are out of order")
        counts = np.zeros_like(part.counts)
        np.add.at(counts, part.tokens[part.documents[0] : part.documents[-1]], 1)
        if not np.array_equal(counts, part.counts):
            raise ValueError("its tokens do not agree with their counts")


def token_type(vocabulary_size: int) -> np.dtype[np.unsignedinteger]:
    """Return the type in which token ids are stored: 16 bits if the vocabulary size allows, else 32."""
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def _block_checksums(path: Path, beat: Callable[[], None]) -> np.ndarray:
    """Return the CRC-32 of each of a file's blocks, calling `beat` after each."""
    values = []
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            values.append(zlib.crc32(block))
            beat()
    return np.array(values, _CRC)


def _damaged(folder: Path, cause: str) -> InputError:
    message = f"The corpus in {folder} is damaged: {cause}."
    return InputError("damaged-corpus", message, "Copy it again, or delete it and prepare it anew.")


class MappedFile:
    """A read-only memory map of a file, which remembers the blocks that it has yet to verify."""

    def __init__(self, path: Path, checksums: np.ndarray | None) -> None:
        """Without `checksums`, as in corpora from before there were any, nothing is verified."""
        self.path = path
        self._checksums = np.zeros(0, _CRC) if checksums is None else checksums
        self._unverified = np.ones(len(self._checksums), bool)
        self.content: mmap.mmap | bytes = b""
        if path.stat().st_size:
            with path.open("rb") as file:
                self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._advise("MADV_RANDOM", 0, len(self.content))  # rows are scattered, so reading ahead only fills memory
        if checksums is not None and len(checksums) != len(range(0, len(self.content), BLOCK_BYTES)):
            raise _damaged(path.parent, f"{path.name} has the wrong length")
        if len(self.content) <= EAGER_BYTES:
            self.verify(np.arange(len(self._checksums)))

    def array(self, dtype: np.dtype[Any], window: slice = slice(None)) -> np.ndarray:
        """Return the file, or a window of its items, as an array."""
        whole = np.frombuffer(self.content, dtype)
        if not self._unverified.any():
            return whole[window]
        lazy = whole[window].view(_VerifyingArray)
        lazy.source = (self, window.start or 0)
        return lazy

    def verify(self, blocks: np.ndarray) -> None:
        """Raise an error if any of these blocks fails its checksum."""
        for block in np.unique(blocks[self._unverified[blocks]]).tolist():
            start = block * BLOCK_BYTES
            self._advise("MADV_WILLNEED", start, BLOCK_BYTES)
            if zlib.crc32(self.content[start : start + BLOCK_BYTES]) != self._checksums[block]:
                raise _damaged(self.path.parent, f"{self.path.name} fails its checksum after byte {start:,}")
            self._unverified[block] = False

    def _advise(self, advice: str, start: int, length: int) -> None:
        if isinstance(self.content, mmap.mmap) and hasattr(mmap, advice):  # Windows takes no advice
            self.content.madvise(getattr(mmap, advice), start, length)


class _VerifyingArray(np.ndarray):
    """An array over a `MappedFile`. Indexing and searching verify what they read, and return plain arrays."""

    # The file, and the index there of this array's first item. NumPy's own copies have none.
    source: tuple[MappedFile, int] | None = None

    def __getitem__(self, index: Any) -> Any:
        values = np.asarray(self)[index]
        if self.source and np.size(values):
            file, first = self.source
            per_block = BLOCK_BYTES // self.itemsize
            if isinstance(index, slice):
                items = range(len(self))[index]
                low, high = sorted((items[0], items[-1]))
                file.verify(np.arange((first + low) // per_block, (first + high) // per_block + 1))
            else:
                file.verify((first + np.ravel(index) % len(self)) // per_block)
        return values

    def searchsorted(self, *arguments: Any, **options: Any) -> Any:
        """Search, and verify the two items around each result: if they are sound, so is the result."""
        found = np.asarray(self).searchsorted(*arguments, **options)
        self[np.clip([found - 1, found], 0, len(self) - 1)]
        return found


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
