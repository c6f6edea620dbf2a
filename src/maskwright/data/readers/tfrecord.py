"""BERT's and ALBERT's pretraining TFRecords, with their masks undone."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskwright.data.readers.open import MAX_RECORD, open_bytes
from maskwright.data.readers.stream import END, Context, Ids, Item
from maskwright.errors import InputError


def recognises(start: bytes) -> bool:
    return len(start) > 12 and start[4:8] == bytes(4) and start[8:12] == _checksum(start[:8])


def read(path: Path, context: Context) -> Iterator[Item]:
    """A record becomes one document if its halves are in order, and otherwise two."""
    from google.protobuf.message import DecodeError

    vocabulary = context.vocabulary
    if not vocabulary:
        message = f"{path} holds token ids, which only their own vocabulary can read."
        raise InputError("tokenizer-mismatch", message, "Pass it: --tokenizer vocab.txt (or the .model file).")
    example = _example_class()()
    for number, payload in enumerate(_payloads(path), 1):
        try:
            example.ParseFromString(payload)
            fields = {entry.key: list(entry.value.int64_list.value) for entry in example.features.feature}
            ids = fields["input_ids"][: sum(fields["input_mask"])]
            for position, original in zip(fields["masked_lm_positions"], fields["masked_lm_ids"], strict=True):
                if position:  # 0 is [CLS], so it marks an unused slot
                    ids[position] = original
            second = sum(segment == 0 for segment in fields["segment_ids"][: len(ids)])
            in_order = fields["next_sentence_labels"] == [0]
        except (DecodeError, KeyError, IndexError, ValueError):
            message = f"{path}, record {number} is not a BERT or ALBERT pretraining example."
            raise InputError("bad-record", message, "Use create_pretraining_data's output, or the text.") from None
        if not ids or ids[0] != vocabulary["cls"] or not 0 <= min(ids) <= max(ids) < vocabulary["size"]:
            message = f"{path}, record {number} was not made with this tokenizer."
            raise InputError("tokenizer-mismatch", message, "Pass the vocabulary that made it as --tokenizer.")
        for half in (ids[1 : second - 1], ids[second:-1]):
            if half:
                yield Ids(" ".join(map(str, half)))
            if not in_order:
                yield END
        yield END


def _payloads(path: Path) -> Iterator[bytes]:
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
    """The part of tf.train.Example's schema that holds integers."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    schema: dict[str, list[tuple[str, int, int, str | None, bool]]] = {
        "Int64List": [("value", 1, Field.TYPE_INT64, None, True)],
        "Feature": [("int64_list", 3, Field.TYPE_MESSAGE, "Int64List", False)],
        "Entry": [("key", 1, Field.TYPE_STRING, None, False), ("value", 2, Field.TYPE_MESSAGE, "Feature", False)],
        "Features": [("feature", 1, Field.TYPE_MESSAGE, "Entry", True)],
        "Example": [("features", 1, Field.TYPE_MESSAGE, "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field, number, kind, type_name, repeated in fields:
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            message.field.add(name=field, number=number, type=kind, type_name=type_name, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
