"""Reads XLM's binarised `.pth` data, without torch and without running any pickled code."""

import codecs
import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.stream import END, MAX_LINE, Item, ReaderContext, cut
from maskwright.errors import InputError, first_line

# torch's older format writes a magic number, a protocol version and a description of the machine first.
_LEGACY_PREAMBLE = 3


class _Inert:
    """Stands in for an allowed class: it keeps what the pickle gives it and does nothing."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    **{(f"{package}.data.dictionary", "Dictionary"): _Inert for package in ("xlm", "src")},
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Inert for core in ("core", "_core")},
    ("numpy", "ndarray"): _Inert,
    ("numpy", "dtype"): _Inert,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin-1"),
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which XLM data never does")
        return _ALLOWED[module, name]


def read(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Yield each sentence as a document."""
    for sentence in sentences(file.path):
        yield from cut(sentence, MAX_LINE)
        yield END


def sentences(path: Path) -> Iterator[str]:
    """Yield the sentences as text, with their BPE undone so that any tokenizer can read them."""
    try:
        data = _load(path)
        words = data["dico"].state["id2word"]
        ids = _array(data["sentences"])
        for start, end in _array(data["positions"]).reshape(-1, 2):
            yield " ".join(words[index] for index in ids[start:end].tolist()).replace("@@ ", "")
    except (pickle.UnpicklingError, zipfile.BadZipFile, OSError, EOFError, LookupError, AttributeError, TypeError,
            ValueError) as error:  # fmt: skip
        message = f"Cannot read {path} as XLM data: {first_line(error)}."
        raise InputError("bad-input", message, "Use a file made by XLM's preprocess.py, or the text.") from None


def _load(path: Path) -> Any:
    """Unpickle a file that `torch.save` wrote, in its zip format or its older one."""
    stream: IO[bytes]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
            return _Unpickler(io.BytesIO(archive.read(pickles[0]))).load()
    with path.open("rb") as stream:
        for _ in range(_LEGACY_PREAMBLE):
            _Unpickler(stream).load()
        return _Unpickler(stream).load()


def _array(pickled: _Inert) -> np.ndarray:
    """Rebuild an integer array from its pickled state."""
    _, shape, dtype, fortran_order, data = pickled.state
    type_code = dtype.arguments[0]
    if type_code not in ("u2", "i4", "i8"):
        raise ValueError(f"it holds an array of {type_code}")
    byte_order = dtype.state[1]
    flat = np.frombuffer(data, byte_order + type_code)
    return flat.reshape(shape, order="F" if fortran_order else "C")
