"""Checkpoints on disk: folders that are complete or absent, and hold no pickle.

    checkpoints/step-N/model.safetensors, optimizer.safetensors, tokenizer.json
    checkpoints/step-N/state.json    format, settings, state, and a checksum of every file and of itself

A finished run's last checkpoint is renamed `finished-N` when a larger budget goes back behind it. A damaged one
is renamed `damaged-N`, and one that cannot be read for another reason stops the command: neither is ever deleted.
"""

import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError
from tokenizers import Tokenizer

from maskwright.config.request import flatten, unflatten
from maskwright.config.schema import ResolvedSettings
from maskwright.config.upgrade import upgraded
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.storage import files
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
FORMAT = 1
_METADATA = "state.json"
_FILES = (_METADATA, "model.safetensors", "optimizer.safetensors", "tokenizer.json")
# Beside a model's weights: the output layer that is exported in place of its own, if it has one.
REFITTED = "refitted"
# Named tensors by file: `model` and `optimizer`.
TensorGroups = Mapping[str, Mapping[str, "Tensor"]]


class Provenance(BaseModel):
    """The published model that a run descends from, as its card describes it. The names are the Hub's."""

    base_model: str | None = None
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    language: list[str] = []


class CheckpointMetadata(BaseModel):
    """What a checkpoint says about itself. The field names are a stored format."""

    settings: ResolvedSettings
    state: TrainState
    data_fingerprint: str
    # Fine-tuning: the same for the training examples alone.
    train_fingerprint: str | None = None
    # Fine-tuning: which examples of the training file are for validation, counted from 0.
    held_out: list[int] = []
    special_ids: dict[str, int]
    heads: list[str]
    labels: list[str] = []
    # The tokens of a new text that the model reads, if not the run's `seq_len`.
    longest_input: int | None = None
    provenance: Provenance = Provenance()
    # Of a student: what its teacher's `config.json` says is done with the logits.
    activation: dict[str, Any] | None = None
    checksums: dict[str, int] = {}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    metadata: CheckpointMetadata
    # The content of tokenizer.json, once the checkpoint has been verified.
    tokenizer: str = ""

    @property
    def state(self) -> TrainState:
        return self.metadata.state

    @property
    def step(self) -> int:
        return self.state.step

    def with_state(self, state: TrainState) -> "Checkpoint":
        return replace(self, metadata=self.metadata.model_copy(update={"state": state}))

    def model_weights(self) -> dict[str, "Tensor"]:
        import safetensors.torch

        return safetensors.torch.load_file(self.folder / "model.safetensors")

    def has_refitted_head(self) -> bool:
        import safetensors

        with safetensors.safe_open(self.folder / "model.safetensors", "np") as file:
            return f"{REFITTED}.weight" in set(file.keys())

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(Tokenizer.from_str(self.tokenizer), self.metadata.special_ids)


@contextmanager
def saving(run: Path, metadata: CheckpointMetadata, vocabulary: Vocabulary) -> Iterator[Path]:
    """Yield a temporary folder for the tensors' files. It is then completed, synced, and renamed into place."""
    with files.building(run / "checkpoints" / f"step-{metadata.state.step:08}", _scratch(run)) as draft:
        yield draft
        (draft / "tokenizer.json").write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
        checksums = {path.name: files.checksum(path) for path in sorted(draft.iterdir())}
        write_metadata(draft, metadata.model_copy(update={"checksums": checksums}))


def write_metadata(folder: Path, metadata: CheckpointMetadata) -> None:
    record = metadata.model_dump()
    content = {"format": FORMAT, "checksum": _json_checksum(record), "record": record}
    files.write_atomically(folder / _METADATA, json.dumps(content, indent=1))


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Open a checkpoint without checking its tensors. Returns None if its metadata is damaged."""
    try:
        content = json.loads(_read(Path.read_bytes, folder / _METADATA) or b"")
        if content["format"] > FORMAT:
            raise InputError("newer-format", f"{folder} was written by a newer Maskwright.", "Upgrade Maskwright.")
        if content["checksum"] != _json_checksum(content["record"]):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    settings = unflatten(upgraded(flatten(content["record"]["settings"])))
    try:
        return Checkpoint(folder, CheckpointMetadata.model_validate(content["record"] | {"settings": settings}))
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        message = f"{folder} is intact, but this Maskwright cannot use its `{name}`: a newer one wrote it."
        raise InputError("newer-format", message, "Upgrade Maskwright.") from None


def load_verified(folder: Path, log: Log) -> Checkpoint | None:
    """Open a checkpoint and verify every file. If one is damaged, log that and return None."""
    checkpoint = load_checkpoint(folder)
    damaged = _METADATA
    if checkpoint:
        saved = checkpoint.metadata.checksums
        damaged = next((name for name in saved if _read(files.checksum, folder / name) != saved[name]), "")
    if checkpoint and not damaged:
        return replace(checkpoint, tokenizer=(folder / "tokenizer.json").read_text(encoding="utf-8"))
    message = f"{folder / damaged} is missing or fails its checksum, so that checkpoint is passed over, and kept."
    log.emit(Finding("damaged-checkpoint", "warning", message, "Check the disk, or the copy that brought it here."))
    return None


def _read(reader: Callable[[Path], T], path: Path) -> T | None:
    """Return None for a missing file. Refuse on an error that says nothing about the file itself, and may pass."""
    try:
        return reader(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. No checkpoint has been changed."
        fix = "Check the disk and the permissions, and repeat the command. If it cannot be mended, move it away."
        raise InputError("io-error", message, fix) from None


def folders(run: Path, *, with_finished: bool = False) -> dict[int, Path]:
    """Return the run's checkpoint folders by step, oldest first."""
    pattern = r"(?:step|finished)-(\d+)" if with_finished else r"step-(\d+)"
    found = []
    for path in files.entries(run / "checkpoints"):
        match = re.fullmatch(pattern, path.name)
        # A folder that has only other files was kept for their sake.
        if match and (not files.entries(path) or any((path / name).exists() for name in _FILES)):
            found.append((int(match[1]), path))
    return dict(sorted(found))


def newest(run: Path, log: Log) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None if the run has never saved one."""
    found = folders(run)
    for folder in reversed(found.values()):
        if checkpoint := load_verified(folder, log):
            return checkpoint
    if found:
        message = f"Every checkpoint in {run / 'checkpoints'} is damaged."
        raise InputError("damaged-checkpoint", message, "Restore one from a copy, or give another --out to start anew.")
    return None


def to_export(run: Path, log: Log, step: int | None = None) -> Checkpoint:
    """Return the checkpoint of this step; by default the best one if the run keeps it, and otherwise the newest."""
    found = folders(run, with_finished=True)
    if step is None and (latest := newest(run, log)):
        if not latest.state.finished:
            message = f"{run} has not finished: its newest checkpoint is of step {latest.step:,}."
            log.emit(Finding("unfinished-run", "info", message, "Repeat its command for the finished model."))
        best_step = latest.state.best_step
        if best_step == latest.step or best_step not in found:
            return latest
        if best := load_verified(found[best_step], log):
            log.note(f"Using step {best.step:,} of {latest.step:,}, which was the best on validation.")
        return best or latest
    if step in found and (checkpoint := load_verified(found[step], log)):
        return checkpoint
    if not found:
        raise InputError("missing-input", f"{run} has no checkpoints.", "Name a run's --out folder.")
    fix = f"Choose --step from: {', '.join(map(str, found))}."
    raise InputError("missing-input", f"{run} has no intact checkpoint of step {step}.", fix)


def healthy_steps(run: Path) -> list[int]:
    """Return the steps of the checkpoints that were saved while the loss showed no sign of diverging."""
    checkpoints = filter(None, map(load_checkpoint, folders(run).values()))
    return [checkpoint.step for checkpoint in checkpoints if not checkpoint.state.detector.suspect]


def remove_old(run: Path, keep: int, state: TrainState) -> None:
    """Remove all but the newest checkpoints, the newest healthy ones, the best, and the one before the decay."""
    found = folders(run)
    kept = {*list(found)[-keep:], *healthy_steps(run)[-keep:], state.decay_step, state.best_step}
    # A run that goes back to one of those needs what was best then.
    earlier = [load_checkpoint(found[step]) for step in found if step in kept]
    kept |= {checkpoint.state.best_step for checkpoint in earlier if checkpoint}
    for step, folder in found.items():
        if step in kept:
            continue
        if load_checkpoint(folder):
            files.discard(folder, _FILES, _scratch(run))
        else:
            _set_aside(folder, "damaged")


def remove_after(run: Path, step: int, passed_over_after: float = math.inf) -> None:
    """Remove the checkpoints of later steps, except those that are damaged or finished a run, which are set aside.

    Those that were passed over count as damaged, whether or not they can be read by now.
    """
    for later, folder in reversed(folders(run).items()):
        if later <= step:
            break
        checkpoint = load_verified(folder, Log()) if later <= passed_over_after else None
        if checkpoint and not checkpoint.state.finished:
            files.discard(folder, _FILES, _scratch(run))
        else:
            _set_aside(folder, "finished" if checkpoint else "damaged")


def _set_aside(folder: Path, prefix: str) -> None:
    """Give a checkpoint a free name with this prefix. Files that are not ours stay where they are."""
    name = folder.name.replace("step", prefix)
    choices = (folder.with_name(f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    aside = folder.rename(next(path for path in choices if not path.exists()))
    for foreign in files.entries(aside, without=_FILES):
        folder.mkdir(exist_ok=True)
        foreign.rename(folder / foreign.name)


def size_of(tensors: TensorGroups) -> int:
    return sum(tensor.nbytes for group in tensors.values() for tensor in group.values())


def _scratch(run: Path) -> Path:
    """Return where drafts go: outside `checkpoints`, unless a rename could not reach it on another disk."""
    checkpoints = run / "checkpoints"
    return checkpoints if checkpoints.is_symlink() or os.path.ismount(checkpoints) else run


def _json_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
