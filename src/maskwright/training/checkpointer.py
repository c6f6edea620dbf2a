"""The checkpointer: decides when a checkpoint is due, and writes it, in the background where it can."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from maskwright import units
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.runtime.context import RunContext
from maskwright.storage import checkpoint_format, files
from maskwright.storage.checkpoint_format import Checkpoint, CheckpointMetadata, TensorGroups
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import CheckpointSaved, Finding
from maskwright.training import sharding

_MAX_FAILED_SAVES = 3


class Checkpointer:
    """Saves a run's checkpoints. All ranks call its methods together; rank 0 does the writing."""

    def __init__(self, run: Path, metadata: CheckpointMetadata, vocabulary: Vocabulary, context: RunContext) -> None:
        """`metadata` is what every checkpoint says about the run; only its state differs from one to the next."""
        self.run = run
        self.metadata = metadata
        self.settings = metadata.settings
        self.vocabulary = vocabulary
        self.context = context
        self.has_saved = context.world.broadcast_object(bool(checkpoint_format.folders(run)))
        self.saved_step = 0
        self._saved_at = time.monotonic()
        self._failures = 0
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[int] | None = None

    def close(self) -> None:
        """Wait for a write that is under way."""
        self._thread.shutdown()

    def start(self, step: int, tensors: TensorGroups) -> None:
        """Note the step that training starts from, and refuse to start without room on the disk."""
        self.saved_step = step
        if not self.context.world.is_main:
            return
        settings = self.settings
        kept = settings.keep_checkpoints
        if settings.steps and isinstance(settings.save_every, int):
            kept = min(kept, settings.steps // settings.save_every + 2)
        # Those kept, the one before the decay, and one being written.
        to_write = max(1, kept + 2 - len(checkpoint_format.folders(self.run)))
        export_bytes = checkpoint_format.size_of({"model": tensors["model"]})
        purpose = f"{to_write} checkpoints (keep_checkpoints is {settings.keep_checkpoints}) and the exported model"
        needed = to_write * checkpoint_format.size_of(tensors) + export_bytes
        files.require_room(self.run / "checkpoints", needed, purpose)

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint, tensors: TensorGroups) -> None:
        """Overwrite live tensors with the saved ones, one at a time, so that no second copy is held.

        Rank 0 reads them for all, so the others need not see its disk.
        """
        world = self.context.world
        world.barrier()
        for group, members in tensors.items():
            path = checkpoint.folder / f"{group}.safetensors"
            with safetensors.safe_open(path, "pt") if world.is_main else nullcontext() as file:
                for name, tensor in members.items():
                    saved = file.get_tensor(name) if file else torch.empty(tensor.shape, dtype=tensor.dtype)
                    world.broadcast_tensor(saved)
                    sharding.local(tensor).copy_(sharding.own_rows(saved, tensor))

    def is_due(self, step: int) -> bool:
        every = self.settings.save_every
        if isinstance(every, int):
            return step % every == 0 and step != self.saved_step
        return time.monotonic() - self._saved_at >= units.parse_duration(every)

    def save(self, state: TrainState, tensors: TensorGroups, *, essential: bool) -> None:
        """Save a checkpoint. Unless it is essential, training goes on while a copy of the tensors is written."""
        world = self.context.world
        # These devices can only be read by all ranks together.
        is_gathered = self.context.device.kind == "xla" or any(map(sharding.is_sharded, tensors["model"].values()))
        self.collect(wait=True)
        if is_gathered:
            world.barrier()
            with world.collective():
                tensors = _copy_to_host(tensors, keep=world.is_main)
        if world.is_main:
            has_room = is_gathered or host.memory_free() > 2 * checkpoint_format.size_of(tensors)
            in_background = has_room and not essential
            if in_background and not is_gathered:
                tensors = _copy_to_host(tensors, keep=True)
            self._writing = self._thread.submit(self._write, state.model_copy(deep=True), tensors)
            self.collect(wait=not in_background, essential=essential)
        world.barrier()  # where the others learn of a failed write, which they could not in the next step
        self.has_saved = True
        self.saved_step = state.step
        self._saved_at = time.monotonic()

    def collect(self, *, wait: bool = False, essential: bool = False) -> None:
        """Report a finished write. A failed one is left to the next save, unless it was essential or keeps failing."""
        writing = self._writing
        if not writing or not (wait or writing.done()):
            return
        self._writing = None
        try:
            self.context.log.emit(CheckpointSaved(writing.result()))
            self._failures = 0
        except MaskwrightError as error:
            self._failures += 1
            if essential or self._failures >= _MAX_FAILED_SAVES:
                raise
            fix = "Free some space or mend the disk; training goes on, and tries again."
            self.context.log.emit(Finding(error.code, "warning", error.message, fix, self.saved_step))

    def _write(self, state: TrainState, tensors: TensorGroups) -> int:
        metadata = self.metadata.model_copy(update={"state": state})
        save_checkpoint(self.run, metadata, self.vocabulary, tensors)
        with suppress(MaskwrightError, OSError):  # the new one is saved, and the next save tries this again
            checkpoint_format.remove_old(self.run, self.settings.keep_checkpoints, state)
        return state.step


def save_checkpoint(run: Path, metadata: CheckpointMetadata, vocabulary: Vocabulary, tensors: TensorGroups) -> None:
    try:
        with checkpoint_format.saving(run, metadata, vocabulary) as draft:
            for group, members in tensors.items():
                on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in members.items()}
                safetensors.torch.save_file(on_host, draft / f"{group}.safetensors")
    except (OSError, safetensors.SafetensorError) as error:
        raise files.write_failure(error, "a checkpoint", run, checkpoint_format.size_of(tensors)) from None


def _copy_to_host(tensors: TensorGroups, keep: bool) -> TensorGroups:
    """Return whole copies. A rank that does not `keep` them only takes part."""
    copies: dict[str, dict[str, Tensor]] = {group: {} for group in tensors}
    for group, members in tensors.items():
        for name, tensor in members.items():
            copy = sharding.whole(tensor).to("cpu", copy=True)
            if keep:
                copies[group][name] = copy
    return copies
