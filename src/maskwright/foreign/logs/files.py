"""Reads the scalars in TensorBoard's event files as records."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.util import tensor_util

from maskwright.foreign.logs import names
from maskwright.foreign.logs.records import Record

# Keras, fairseq and TensorFlow's estimators keep one run's files in folders with these names.
_SPLIT_FOLDERS = ("train", "train_inner", "eval", "valid", "validation")


def of_run(path: Path) -> list[Path]:
    """Return the event files of the run that this one belongs to, oldest first."""
    folder = path.parent.parent if path.parent.name in _SPLIT_FOLDERS else path.parent
    found = [file for name in (".", *_SPLIT_FOLDERS) for file in (folder / name).glob("*tfevents*") if file.is_file()]
    return sorted(found, key=lambda file: file.name)


def read(paths: list[Path]) -> tuple[list[Record], str]:
    """Return a record for each step, and the files' tags, by which the trainer can be known."""
    step_figure = names.figure("step")
    assert step_figure
    by_step: dict[int, Record] = defaultdict(Record)
    tags: set[str] = set()
    for path in paths:
        section = path.parent.name if path.parent.name in _SPLIT_FOLDERS else ""
        for step, tag, value in _scalars(path):
            tags.add(tag)
            figure = names.figure(tag, section)
            if figure and figure.kind != "step":
                by_step[step].figures |= {step_figure: float(step), figure: value}
    return [by_step[step] for step in sorted(by_step)], " ".join(sorted(tags))


def _scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    """Yield the step, tag and value of each scalar, up to any damage."""
    for data in RawEventFileLoader(str(path)).Load():
        try:
            event = event_pb2.Event.FromString(data)
        except DecodeError:
            return
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                yield event.step, value.tag, float(tensor_util.make_ndarray(value.tensor))
