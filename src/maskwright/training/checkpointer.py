"""Saving a run as it trains, and taking it back to a healthy checkpoint when it diverges."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from maskwright import units
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.telemetry.events import CheckpointSaved, Finding, Resume
from maskwright.training import checkpoint_format
from maskwright.training.checkpoint_format import CheckpointMetadata
from maskwright.training.divergence import Divergence
from maskwright.training.state import State
from maskwright.training.step import TrainStep

_LR_CUT = 0.3
_FAILED_SAVES = 3


class Checkpointer:
    """All ranks call these methods together; rank 0 does the writing."""

    def __init__(self, run: Path, record: CheckpointMetadata, vocabulary: Vocabulary, train_step: TrainStep) -> None:
        self.run, self.record, self.vocabulary, self.train_step = run, record, vocabulary, train_step
        self.settings, self.world, self.log = record.settings, train_step.context.world, train_step.context.log
        self.has_saved = self.world.broadcast_object(bool(checkpoint_format.folders(run)))
        self._saved_at, self._saved_step, self._failures = time.monotonic(), record.state.step, 0
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[int] | None = None

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        return {"model": self.train_step.model.state_dict(), "optimizer": self.train_step.optimizer.state}

    def is_due(self, state: State) -> bool:
        every = self.settings.save_every
        if isinstance(every, int):
            return state.step % every == 0 and state.step != self._saved_step
        return time.monotonic() - self._saved_at >= units.parse_duration(every)

    def save(self, state: State, *, essential: bool) -> Divergence | None:
        """Non-finite weights are not saved, but returned as trouble. Only an essential write is waited for."""
        self.log.beat("saving a checkpoint")
        self.collect(wait=True)
        tensors = self.tensors()
        if not all(self.world.all_gather_object(checkpoint_format.all_finite(*tensors.values()))):
            return Divergence("non-finite", f"The weights were not finite after step {state.step}.")
        self.compare_replicas(state)
        if self.world.is_main:
            has_room = host.memory_free() > 2 * checkpoint_format.size_of(*tensors.values())
            in_background = has_room and not essential
            if in_background:
                tensors = {name: _host_copy(group) for name, group in tensors.items()}
            self._writing = self._thread.submit(self._write, state.model_copy(deep=True), tensors)
            self.collect(wait=not in_background, essential=essential)
        self.has_saved, self._saved_at, self._saved_step = True, time.monotonic(), state.step
        return None

    def collect(self, *, wait: bool = False, essential: bool = False) -> None:
        """Report a finished write. A failed one is left to the next save, unless it was essential or keeps failing."""
        if not self._writing or not (wait or self._writing.done()):
            return
        writing, self._writing = self._writing, None
        try:
            self.log.emit(CheckpointSaved(writing.result()))
            self._failures = 0
        except MaskwrightError as error:
            self._failures += 1
            if essential or self._failures >= _FAILED_SAVES:
                raise
            fix = "Free some space or mend the disk; training goes on, and tries again."
            self.log.emit(Finding(error.code, "warning", error.message, fix, self._saved_step))

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, state: State, tensors: dict[str, dict[str, Tensor]]) -> int:
        checkpoint_format.write(self.run, self.record.model_copy(update={"state": state}), self.vocabulary, tensors)
        checkpoint_format.rotate(self.run, self.settings.keep_checkpoints, state)
        return state.step

    def compare_replicas(self, state: State) -> None:
        if self.world.size > 1:
            sums = torch.stack([weight.detach().abs().sum() for weight in self.train_step.model.parameters()]).cpu()
            everyone = [torch.tensor(values) for values in self.world.all_gather_object(sums.tolist())]
            if odd := [
                rank for rank, theirs in enumerate(everyone) if not theirs.allclose(everyone[0], 1e-4, 1e-6, True)
            ]:
                message = f"At step {state.step} the weights of {units.ranks(odd)} differ from rank 0's."
                fix = "Repeat the command to resume from the last checkpoint; if it recurs, test that rank's hardware."
                raise MaskwrightError("replica-drift", message, fix)

    def roll_back(self, state: State, divergence: Divergence) -> State:
        self.collect(wait=True)
        saved = self.world.broadcast_object(self._healthy_checkpoint(state) if self.world.is_main else None)
        lr = self.settings.phase_list()[state.phase].lr * state.lr_scale
        if saved is None or state.rollbacks >= self.settings.max_rollbacks:
            kept = (
                f"The checkpoint of step {saved.step} is healthy, and kept." if saved else "No checkpoint is healthy."
            )
            raise MaskwrightError(
                divergence.code,
                f"{divergence.evidence} That was at a rate of {lr:.2g}, "
                f"after {units.plural(state.rollbacks, 'rollback')}. {kept}",
                f"Start a new run with --lr {min(lr * _LR_CUT, 1e-3):.1g} and a longer --warmup"
                + (", or with --set precision=fp32." if self.train_step.context.device.precision == "fp16" else "."),
            )
        checkpoint_format.restore(saved, self.tensors())
        restored = saved.record.state
        restored.spent.time, restored.finished = state.spent.time, False
        restored.lr_scale, restored.rollbacks = state.lr_scale * _LR_CUT, state.rollbacks + 1
        restored.rolled_back_to = self._saved_step = saved.step
        if self.world.is_main:
            checkpoint_format.drop_after(self.run, saved.step)
            checkpoint_format.rewrite_record(saved.folder, saved.record)
        self.log.emit(Resume(saved.step))
        message = (
            f"{divergence.evidence} Went back to step {saved.step} and lowered the peak rate from {lr:.2g} to "
            f"{lr * _LR_CUT:.2g} (rollback {restored.rollbacks} of {self.settings.max_rollbacks})."
        )
        fix = f"Nothing to do now. In a new run, pass --lr {lr * _LR_CUT:.2g}."
        self.log.emit(Finding(divergence.code, "warning", message, fix, saved.step))
        return restored

    def _healthy_checkpoint(self, state: State) -> checkpoint_format.Checkpoint | None:
        steps = checkpoint_format.healthy_steps(self.run)
        if len(steps) > 1 and steps[-1] == state.rolled_back_to:
            steps.pop()  # it failed from there before, so the harm was probably done already
        found = checkpoint_format.folders(self.run)
        return next(
            (saved for step in reversed(steps) if (saved := checkpoint_format.read(found[step], self.log))), None
        )


def _host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
