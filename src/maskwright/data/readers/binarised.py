"""Reads what the original tools tokenized: BERT's and ALBERT's TFRecords, and XLM's `.pth` files.

Masking and BPE are undone. Neither TensorFlow nor torch is needed, and no pickled code is run.
"""

import codecs
import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.readers.open import MAX_RECORD, open_bytes
from maskwright.data.readers.plain import END, Ids, Item
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, first_line

# torch's older format writes a magic number, a protocol version and a description of the machine first.
_LEGACY_PREAMBLE = 3


def is_tfrecord(start: bytes) -> bool:
    """Return whether the bytes start with a record's header: a 64-bit length under 4 GiB, and its checksum."""
    return len(start) > 12 and start[4:8] == bytes(4) and start[8:12] == _checksum(start[:8])


def read_tfrecord(path: Path, vocabulary: Vocabulary | None) -> Iterator[Item]:
    """Yield each example's token ids: as one document if its two segments are in order, and otherwise as two."""
    from google.protobuf.message import DecodeError

    if not vocabulary:
        message = f"{path} holds token ids, which only their own vocabulary can read."
        raise InputError("tokenizer-mismatch", message, "Pass it: --tokenizer vocab.txt (or the .model file).")
    example = _example_class()()
    for number, payload in enumerate(_payloads(path), 1):
        try:
            example.ParseFromString(payload)
            fields = {entry.key: list(entry.value.int64_list.value) for entry in example.features.feature}
            ids = _unmasked_ids(fields)
            second_start = fields["segment_ids"][: len(ids)].count(0)
            in_order = fields["next_sentence_labels"] == [0]
        except (DecodeError, KeyError, IndexError, ValueError):
            message = f"{path}, record {number} is not a BERT or ALBERT pretraining example."
            raise InputError("bad-record", message, "Use create_pretraining_data's output, or the text.") from None
        if not ids or ids[0] != vocabulary.ids["cls"] or not 0 <= min(ids) <= max(ids) < vocabulary.size:
            message = f"{path}, record {number} was not made with this tokenizer."
            raise InputError("tokenizer-mismatch", message, "Pass the vocabulary that made it as --tokenizer.")
        # The example is [CLS] first [SEP] second [SEP].
        for segment in (ids[1 : second_start - 1], ids[second_start:-1]):
            if segment:
                yield Ids(" ".join(map(str, segment)))
            if not in_order:
                yield END
        yield END


def _unmasked_ids(fields: dict[str, list[int]]) -> list[int]:
    """Return an example's token ids without padding, and with the masked tokens put back."""
    ids = fields["input_ids"][: sum(fields["input_mask"])]
    for position, original in zip(fields["masked_lm_positions"], fields["masked_lm_ids"], strict=True):
        if position:  # 0 is [CLS], so it marks an unused slot
            ids[position] = original
    return ids


def _payloads(path: Path) -> Iterator[bytes]:
    """Yield each record's data. A record is an 8-byte length, its 4-byte checksum, the data and a 4-byte checksum."""
    with open_bytes(path) as stream:
        while header := stream.read(12):
            length = int.from_bytes(header[:8], "little")
            intact = header[8:] == _checksum(header[:8]) and length <= MAX_RECORD
            payload = stream.read(length + 4) if intact else b""
            if len(payload) != length + 4:
                raise InputError("bad-input", f"{path} is damaged or cut short.", "Copy it again.")
            yield payload[:-4]


def _checksum(data: bytes) -> bytes:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    return struct.pack("<I", masked_crc32c(data))


def _example_class() -> Any:
    """Return a protobuf class for the part of tf.train.Example's schema that holds integers."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    one, many = Field.LABEL_OPTIONAL, Field.LABEL_REPEATED
    schema = {
        "Int64List": [Field(name="value", number=1, label=many, type=Field.TYPE_INT64)],
        "Feature": [Field(name="int64_list", number=3, label=one, type_name="Int64List")],
        "Entry": [
            Field(name="key", number=1, label=one, type=Field.TYPE_STRING),
            Field(name="value", number=2, label=one, type_name="Feature"),
        ],
        "Features": [Field(name="feature", number=1, label=many, type_name="Entry")],
        "Example": [Field(name="features", number=1, label=one, type_name="Features")],
    }
    messages = [descriptor_pb2.DescriptorProto(name=name, field=fields) for name, fields in schema.items()]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3", message_type=messages))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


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


def xlm_sentences(path: Path) -> Iterator[str]:
    """Yield the sentences as text, with their BPE undone so that any tokenizer can read them."""
    try:
        data = _load(path)
        words = data["dico"].state["id2word"]
        ids = _array(data["sentences"])
        for start, end in _array(data["positions"]).reshape(-1, 2):
            yield " ".join(words[index] for index in ids[start:end].tolist()).replace("@@ ", "")
    except Exception as error:  # a damaged pickle can raise anything
        message = f"Cannot read {path} as XLM data: {first_line(error)}."
        raise InputError("bad-input", message, "Use a file made by XLM's preprocess.py, or the text.") from None


def _load(path: Path) -> Any:
    """Unpickle a file that `torch.save` wrote, in its zip format or its older one."""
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
    return np.frombuffer(data, byte_order + type_code).reshape(shape, order="F" if fortran_order else "C")
