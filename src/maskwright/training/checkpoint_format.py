"""Checkpoints: folders that are complete or absent, and hold no pickle.

    checkpoints/step-N/model.safetensors, optimizer.safetensors, tokenizer.json
    checkpoints/step-N/state.json    format, settings, state, and a checksum of every file and of itself

A finished run's last checkpoint is renamed `finished-N` when a larger budget goes back behind it.
"""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from tokenizers import Tokenizer
from torch import Tensor

from maskwright import files
from maskwright.config.schema import Settings
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log
from maskwright.training.state import State

FORMAT = 1


class CheckpointMetadata(BaseModel):
    """What a checkpoint says about itself."""

    settings: Settings
    state: State
    data_fingerprint: str
    special_ids: dict[str, int]
    heads: list[str]
    labels: list[str] = []
    checksums: dict[str, int] = {}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: CheckpointMetadata

    @property
    def step(self) -> int:
        return self.record.state.step

    def tensors(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.folder / f"{name}.safetensors")

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(Tokenizer.from_file(str(self.folder / "tokenizer.json")), self.record.special_ids)


def folders(run: Path, kinds: str = "step") -> dict[int, Path]:
    """By step, oldest first."""
    matches = [(re.fullmatch(rf"(?:{kinds})-(\d+)", path.name), path) for path in (run / "checkpoints").glob("*")]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read(folder: Path, log: Log | None = None) -> Checkpoint | None:
    """None if it is damaged. With a `log`, the tensors' checksums are verified too, and damage is reported."""
    damaged = "state.json"
    try:
        content = json.loads((folder / damaged).read_bytes())
        if content["format"] > FORMAT:
            raise InputError("newer-format", f"{folder} was written by a newer Maskwright.", "Upgrade Maskwright.")
        if content["checksum"] == _text_checksum(content["record"]):
            saved = Checkpoint(folder, CheckpointMetadata.model_validate(content["record"]))
            for damaged, checksum in saved.record.checksums.items() if log else ():
                if _file_checksum(folder / damaged) != checksum:
                    break
            else:
                return saved
    except (OSError, ValueError, KeyError, TypeError):
        pass
    if log:
        message = f"{folder / damaged} is missing or fails its checksum, so that checkpoint is passed over."
        log.emit(Finding("damaged-checkpoint", "warning", message, "Check the disk, or the copy that brought it here."))
    return None


def newest(run: Path, log: Log) -> Checkpoint | None:
    found = folders(run)
    for folder in reversed(found.values()):
        if saved := read(folder, log):
            return saved
    if found:
        message = f"Every checkpoint in {run / 'checkpoints'} is damaged."
        raise InputError("damaged-checkpoint", message, "Restore one from a copy, or give another --out to start anew.")
    return None


def to_export(run: Path, log: Log, step: int | None = None) -> Checkpoint:
    """The checkpoint of this step; by default the best one if the run keeps it, and otherwise the newest."""
    latest = newest(run, log) if step is None else None
    if latest and latest.record.state.best_step in (None, latest.step):
        return latest
    found = folders(run, "step|finished")
    wanted = latest.record.state.best_step if latest else step
    if wanted in found and (saved := read(found[wanted], log) or latest):
        return saved
    if latest:
        return latest
    problem = f"no intact checkpoint of step {step}" if found else "no checkpoints"
    fix = f"Choose --step from: {', '.join(map(str, found))}." if found else "Name a run's --out folder."
    raise InputError("missing-input", f"{run} has {problem}.", fix)


def healthy_steps(run: Path) -> list[int]:
    readable = [saved for folder in folders(run).values() if (saved := read(folder))]
    return [saved.step for saved in readable if not saved.record.state.watch.suspect]


def size_of(*groups: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for group in groups for tensor in group.values())


def all_finite(*groups: Mapping[str, Tensor]) -> bool:
    # A sum is non-finite if any term is, and needs no mask of the tensor's size.
    return all(bool(tensor.sum().isfinite()) for group in groups for tensor in group.values())


def write(
    run: Path, record: CheckpointMetadata, vocabulary: Vocabulary, tensors: Mapping[str, Mapping[str, Tensor]]
) -> None:
    try:
        with files.building(run / "checkpoints" / f"step-{record.state.step:08}", scratch=run) as draft:
            for name, group in tensors.items():
                on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in group.items()}
                safetensors.torch.save_file(on_host, draft / f"{name}.safetensors")
            (draft / "tokenizer.json").write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
            checksums = {path.name: _file_checksum(path) for path in sorted(draft.iterdir())}
            rewrite_record(draft, record.model_copy(update={"checksums": checksums}))
    except (OSError, safetensors.SafetensorError) as error:
        raise files.write_failure(error, "a checkpoint", run, size_of(*tensors.values())) from None


def rewrite_record(folder: Path, record: CheckpointMetadata) -> None:
    content = record.model_dump()
    wrapped = {"format": FORMAT, "checksum": _text_checksum(content), "record": content}
    files.write_atomically(folder / "state.json", json.dumps(wrapped, indent=1))


@torch.no_grad()
def restore(saved: Checkpoint, tensors: Mapping[str, Mapping[str, Tensor]]) -> None:
    for name, group in tensors.items():
        with safetensors.safe_open(saved.folder / f"{name}.safetensors", "pt") as file:
            for key, tensor in group.items():
                tensor.copy_(file.get_tensor(key))


def rotate(run: Path, keep: int, state: State) -> None:
    found = folders(run)
    kept = {*list(found)[-keep:], *healthy_steps(run)[-keep:], state.decay_step, state.best_step}
    for step, folder in found.items():
        if step not in kept:
            files.discard(folder, run)


def drop_after(run: Path, step: int) -> None:
    for later, folder in reversed(folders(run).items()):
        if later > step:
            saved, kept = read(folder), folder.with_name(f"finished-{later:08}")
            if saved and saved.record.state.finished and not kept.exists():
                folder.rename(kept)
            else:
                files.discard(folder, run)


def _text_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
