"""The function that gives a micro-batch's losses and gradients, and the executors that run it.

`eager` calls it, and `threaded` does for each worker's rows. The compiled executor is `eager` on a module that
`parallelize` has compiled, and the graphed one, in `graphs`, replays it with the optimizer's step. `verify`
checks them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.errors import MaskwrightError, first_line, is_out_of_memory
from maskwright.model import dropout
from maskwright.runtime.context import RunContext, Tensors
from maskwright.runtime.device import Device
from maskwright.training import cpu_workers

_T = TypeVar("_T")


class StepInputs(NamedTuple):
    """A batch, or some of its rows."""

    rows: Tensors
    candidates: Tensors
    shared: Tensors
    # What turns each loss's sum into its weighted mean over the whole update.
    factors: Tensor
    # Of dropout in worker threads: the step's, then where each cut of the rows began.
    seed: tuple[int, ...] = ()

    @property
    def num_rows(self) -> int:
        return len(self.rows["ids"])

    def cut(self, parts: int) -> list["StepInputs"]:
        """Return the rows in at most so many parts, of which only the last may be smaller."""
        size = math.ceil(self.num_rows / parts)
        if size == self.num_rows:
            return [self]
        return [
            self._replace(
                rows={name: values[at : at + size] for name, values in self.rows.items()}, seed=(*self.seed, at)
            )
            for at in range(0, self.num_rows, size)
        ]


class Gradients(NamedTuple):
    # Each loss, summed over its targets.
    loss_sums: Tensor
    # One for each weight, or None where the losses do not depend on it.
    grads: Sequence[Tensor | None]


def loss_and_grads(module: nn.Module, weights: Sequence[Tensor], device: Device, inputs: StepInputs) -> Gradients:
    """Return these rows' losses and gradients. It changes nothing, and waits for no device."""
    loss_sums, loss = _forward(module, device, inputs)
    return Gradients(loss_sums, torch.autograd.grad(loss, weights, allow_unused=True))


def _forward(module: nn.Module, device: Device, inputs: StepInputs) -> tuple[Tensor, Tensor]:
    """Return each loss's sum, and the loss to differentiate."""
    with device.autocast():
        loss_sums = module(device.to_device(inputs.rows), inputs.candidates)
    loss = (loss_sums * inputs.factors).sum()
    # This factor is 1, or NaN if the loss is not finite. So the gradient alone tells every rank of a bad step.
    return loss_sums.detach(), loss * (1 + 0 * loss.detach())


def eager(function: Callable[[StepInputs], _T], inputs: StepInputs) -> list[_T]:
    return [function(inputs)]


def threaded(workers: int, function: Callable[[StepInputs], _T], inputs: StepInputs) -> list[_T]:
    """Return a result for each worker's rows. The same inputs give the same draws of dropout."""

    def with_own_draws(share: StepInputs) -> _T:
        with dropout.seeded(share.seed):
            return function(share)

    return cpu_workers.map_over(workers, with_own_draws, inputs.cut(workers))


def add_gradients(weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Add gradients to the weights', which may take their memory."""
    taken: set[int] = set()
    for weight, grad in zip(weights, grads, strict=True):
        if grad is None:
            continue
        if weight.grad is None:
            # Two weights that are summed get the very same gradient.
            weight.grad = grad.clone() if id(grad) in taken else grad if grad.is_sparse else grad.contiguous()
            taken.add(id(grad))
        elif weight.grad.is_sparse:
            weight.grad = grad + weight.grad
        else:
            weight.grad.add_(grad)


def backward(
    module: nn.Module, context: RunContext, inputs: StepInputs, is_last: bool, after_forward: Callable[[], None]
) -> Tensor:
    """Add the gradients to the weights' as they arise, and return the losses' sums.

    That holds no second copy of them, and is how DDP and FSDP get them. The last pass also sums them over the ranks.
    """
    ddp = module if isinstance(module, DistributedDataParallel) else None
    with ddp.no_sync() if ddp and not is_last else nullcontext():
        loss_sums, loss = _forward(module, context.device, inputs)
        after_forward()
        if not (ddp and is_last):
            loss.backward()
            return loss_sums
    try:
        with context.world.collective():
            loss.backward()
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise cannot_redo(error, context, inputs.num_rows) from None
        raise
    return loss_sums


def cannot_redo(error: Exception, context: RunContext, micro_batch: int) -> MaskwrightError:
    """Return the error for a pass that ran out of memory, of whose gradients the other ranks already have a part."""
    message = f"Rank {context.world.rank} ran out of memory while exchanging gradients: {first_line(error)}."
    less = f"micro_batch={micro_batch // 2}" if micro_batch > 1 else "activation_checkpointing=true"
    return MaskwrightError("out-of-memory", message, f"Repeat the command with --set {less} to resume.")
