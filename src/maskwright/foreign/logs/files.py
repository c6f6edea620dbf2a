"""Finds another trainer's log in a folder, and reads it: as text, or as TensorBoard's event files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from maskwright import units
from maskwright.errors import InputError
from maskwright.foreign.logs import names, records
from maskwright.foreign.logs.records import Record

# Where trainers leave their logs, the most telling first.
_PLACES = (
    "trainer_state.json",
    "checkpoint-*/trainer_state.json",
    "train.log",
    *(f"{folders}{name}" for name in ("metrics.csv", "*tfevents*") for folders in ("", "*/", "*/*/")),
)
# A log is read whole, at a few megabytes a second.
_LARGEST = 200e6
# Only the ASCII in a log matters, so Latin-1 serves for every encoding of single bytes, and for damaged UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "latin_1"]
# Keras, fairseq and TensorFlow's estimators keep one run's event files in folders with these names.
_SPLIT_FOLDERS = ("train", "train_inner", "eval", "valid", "validation")


def find(folder: Path) -> Path | None:
    """Return the newest log of the most telling kind."""
    for place in _PLACES:
        if found := [file for file in folder.glob(place) if file.is_file()]:
            return max(found, key=lambda file: file.stat().st_mtime)
    return None


def read(path: Path) -> tuple[list[Record], str]:
    """Return a log's records, and its text; for event files, their tags, by which the trainer can be known."""
    if (size := path.stat().st_size) > _LARGEST:
        message = f"{path} has {units.size(size)}; another trainer's log may have {units.size(_LARGEST)}."
        raise InputError("bad-input", message, "Give its end, as `tail -c 50M LOG > end.log` writes it.")
    if "tfevents" in path.name:
        return _read_events(path.parent.parent if path.parent.name in _SPLIT_FOLDERS else path.parent)
    # Colour codes and progress bars would count as a sign of the wrong encoding, hence the threshold.
    decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=float("inf")).best()
    text = records.clean(str(decoded or ""))
    return records.scan(text), text


def _read_events(run: Path) -> tuple[list[Record], str]:
    paths = {path: split for split in ("", *_SPLIT_FOLDERS) for path in (run / split).glob("*tfevents*")}
    by_step: dict[int, Record] = defaultdict(Record)
    tags: set[str] = set()
    for path in sorted(filter(Path.is_file, paths), key=lambda path: path.name):  # oldest first
        for step, tag, value in _scalars(path):
            tags.add(tag)
            if (figure := names.figure(tag, paths[path])) and figure.kind != "step":
                by_step[step].figures |= {names.Figure("step", "step"): float(step), figure: value}
    return [by_step[step] for step in sorted(by_step)], " ".join(sorted(tags))


def _scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    """Yield the step, tag and value of each scalar, up to any damage."""
    from google.protobuf.message import DecodeError  # these are slow to import
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util import tensor_util

    with suppress(DecodeError):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield event.step, value.tag, value.simple_value
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                    yield event.step, value.tag, float(tensor_util.make_ndarray(value.tensor))
