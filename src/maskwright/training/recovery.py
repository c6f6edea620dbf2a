"""Checks that the weights are sound, and takes a diverged run back to a healthy checkpoint."""

import torch
from torch import nn

from maskwright import units
from maskwright.errors import MaskwrightError
from maskwright.health.divergence import Divergence
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import checkpoint_format
from maskwright.storage.checkpoint_format import Checkpoint, TensorGroups
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import Finding, Resume
from maskwright.training import sharding
from maskwright.training.checkpointer import Checkpointer

# What a rollback multiplies the learning rate by. A guess: two of them make a factor of ten.
_LR_CUT = 0.3


def all_finite(tensors: TensorGroups, world: ProcessGroup) -> bool:
    """Say whether every tensor is finite, on every rank."""
    # A sum is non-finite if any term is, and needs no mask of the tensor's size.
    finite = all(
        bool(sharding.local(tensor).sum().isfinite()) for group in tensors.values() for tensor in group.values()
    )
    return all(world.all_gather_object(finite))


def compare_replicas(model: nn.Module, step: int, world: ProcessGroup) -> None:
    """Raise an error if any rank's weights have drifted from rank 0's."""
    if world.size == 1 or sharding.is_sharded(next(model.parameters())):
        return
    sums = torch.stack([weight.detach().abs().sum() for weight in model.parameters()])
    everyone = torch.tensor(world.all_gather_object(sums.tolist()))
    matches = everyone.isclose(everyone[0], rtol=1e-4, atol=1e-6, equal_nan=True).all(1)
    if drifted := [rank for rank in range(world.size) if not matches[rank]]:
        message = f"At step {step} the weights of {units.ranks(drifted)} differ from rank 0's."
        fix = "Repeat the command to resume from the last checkpoint; if it recurs, test that rank's hardware."
        raise MaskwrightError("replica-drift", message, fix)


def roll_back(
    state: TrainState, divergence: Divergence, checkpointer: Checkpointer, tensors: TensorGroups
) -> TrainState:
    """Restore the last healthy checkpoint into `tensors`, and return its state with a lower learning rate."""
    settings = checkpointer.settings
    context = checkpointer.context
    checkpointer.collect(wait=True)
    checkpoint = context.world.broadcast_object(_last_healthy(checkpointer, state) if context.world.is_main else None)
    lr = settings.phase_list()[state.phase].lr * state.lr_scale
    if checkpoint is None or state.rollbacks >= settings.max_rollbacks:
        raise _giving_up(divergence, lr, state.rollbacks, checkpoint, context.device.precision)

    checkpointer.restore(checkpoint, tensors)
    restored = checkpoint.state.model_copy(deep=True)
    restored.spent.time = state.spent.time
    restored.finished = False
    restored.lr_scale = state.lr_scale * _LR_CUT
    restored.rollbacks = state.rollbacks + 1
    restored.rolled_back_to = checkpoint.step
    checkpointer.saved_step = checkpoint.step
    if context.world.is_main:
        checkpoint_format.remove_after(checkpointer.run, checkpoint.step)
        # So that a run which is killed now resumes at the lower rate too.
        checkpoint_format.write_metadata(checkpoint.folder, checkpoint.with_state(restored).metadata)

    context.log.emit(Resume(checkpoint.step))
    message = (
        f"{divergence.evidence} Went back to step {checkpoint.step} and lowered the peak rate from {lr:.2g} to "
        f"{lr * _LR_CUT:.2g} (rollback {restored.rollbacks} of {settings.max_rollbacks})."
    )
    fix = f"Nothing to do now. In a new run, pass --lr {lr * _LR_CUT:.2g}."
    context.log.emit(Finding(divergence.code, "warning", message, fix, checkpoint.step))
    return restored


def _last_healthy(checkpointer: Checkpointer, state: TrainState) -> Checkpoint | None:
    steps = checkpoint_format.healthy_steps(checkpointer.run)
    if len(steps) > 1 and steps[-1] == state.rolled_back_to:
        steps.pop()  # it failed from there before, so the harm was probably done already
    folders = checkpoint_format.folders(checkpointer.run)
    for step in reversed(steps):
        if checkpoint := checkpoint_format.load_verified(folders[step], checkpointer.context.log):
            return checkpoint
    return None


def _giving_up(
    divergence: Divergence, lr: float, rollbacks: int, healthy: Checkpoint | None, precision: str
) -> MaskwrightError:
    kept = f"The checkpoint of step {healthy.step} is healthy, and kept." if healthy else "No checkpoint is healthy."
    message = (
        f"{divergence.evidence} That was at a rate of {lr:.2g}, after {units.plural(rollbacks, 'rollback')}. {kept}"
    )
    fix = f"Start a new run with --lr {min(lr * _LR_CUT, 1e-3):.1g} and a longer --warmup"
    fix += ", or with --set precision=fp32." if precision == "fp16" else "."
    return MaskwrightError(divergence.code, message, fix)
