"""The training step: forward and backward passes over micro-batches, gradient clipping, and the optimizer's step."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.config.schema import ResolvedSettings
from maskwright.errors import MaskwrightError, first_line, is_out_of_memory
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Finding
from maskwright.training.optimizer import Optimizers
from maskwright.training.parallelize import Execution, ModelWithLoss, parallelize
from maskwright.training.task import Batch, Task


@dataclass(frozen=True)
class StepResult:
    """What a step measured, over all ranks. It is the same on each."""

    # The mean loss of each objective that had targets, and their weighted sum.
    losses: dict[str, float]
    loss: float
    auxiliary_losses: dict[str, float]
    grad_norm: float
    tokens: int
    # Seconds that each rank computed before its last backward pass, in which it also waits for the others.
    rank_seconds: list[float]
    # In fp16: the scaled gradients overflowed, which is routine.
    overflowed: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and (math.isfinite(self.grad_norm) or self.overflowed)


class _RankReport(NamedTuple):
    loss_sums: list[float]
    grad_norm: float
    tokens: int
    seconds: float
    execution: Execution


class _Gradients(NamedTuple):
    """What is known once a batch's gradients are in the parameters."""

    loss_sums: Tensor
    last_backward_began: float


class TrainStep:
    """Updates the model from one batch. When memory runs out, it redoes the batch in smaller micro-batches."""

    def __init__(
        self, model: Model, optimizers: Optimizers, task: Task, settings: ResolvedSettings, context: RunContext
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.task = task
        self.settings = settings
        self.context = context
        self.execution = Execution(micro_tokens=settings.longest_row)
        self._module: nn.Module = ModelWithLoss(model, task)

    def set_execution(self, execution: Execution) -> None:
        if execution != self.execution:
            self._module = parallelize(self._module, execution, self.context.world)
            self.execution = execution

    def __call__(self, batch: Batch, step: int, lr: float, loss_scale: float) -> StepResult:
        """Take step number `step`, counted from 1. If its loss or gradient is not finite, no weight changes."""
        world = self.context.world
        targets = [sum(counts) for counts in zip(*world.all_gather_object(batch.targets), strict=True)]
        # DDP averages over ranks, where the sum is wanted. A rank without rows runs one at no weight.
        scale = loss_scale * world.size if batch.tokens else 0.0
        execution_before = self.execution

        began = time.perf_counter()
        world.in_lockstep = False  # an error here cannot be told to ranks that are waiting in their backward pass
        gradients = self._forward_backward(batch, self._loss_factors(targets, scale), step)
        world.in_lockstep = True
        grad_norm = self._unscale_and_clip(loss_scale)

        reports = self._gather_reports(batch, gradients, grad_norm, began)
        self.set_execution(safest([report.execution for report in reports], world.rank))
        if self.execution.micro_tokens < execution_before.micro_tokens:
            self._report_smaller_micro_batch(batch, step)

        result = self._result(reports, targets, loss_scale)
        if result.is_finite and not result.overflowed:
            self.optimizers.step(lr)
            self.context.device.mark_step()
        return result

    def trial(self, batch: Batch) -> list[float]:
        """Run the forward and backward passes alone, on this rank. Returns the losses, then the gradient norm."""
        factors = self._loss_factors(batch.targets, 1.0)
        gradients = self._forward_backward(batch, factors, step=1)
        grad_norm = nn.utils.get_total_norm(self._grads())
        self.model.zero_grad()
        return [*(gradients.loss_sums * factors).tolist(), float(grad_norm)]

    def _loss_factors(self, targets: list[int], scale: float) -> Tensor:
        """Return what turns each objective's summed loss into its weighted mean over the whole update."""
        weights = self.task.loss_weights.values()
        factors = torch.tensor([scale * weight / max(1, count) for weight, count in zip(weights, targets, strict=True)])
        return self.context.device.to_device({"factors": factors}, by_row=False)["factors"]

    def _forward_backward(self, batch: Batch, factors: Tensor, step: int) -> _Gradients:
        candidates = self.context.device.to_device(batch.candidates, by_row=False)
        num_rows, seq_len = batch.rows["ids"].shape
        while True:
            passes = math.ceil(num_rows / self.execution.micro_batch(seq_len))
            micro_batch = math.ceil(num_rows / passes)
            try:
                return self._accumulate(batch.rows, candidates, factors, micro_batch, step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, since the error's traceback holds the activations.
            self._use_less_memory(micro_batch, seq_len)

    def _accumulate(
        self, rows: Tensors, candidates: Tensors, factors: Tensor, micro_batch: int, step: int
    ) -> _Gradients:
        """Accumulate the gradients of all micro-batches. The last backward pass also sums them over the ranks."""
        context = self.context
        ddp = self._module if isinstance(self._module, DistributedDataParallel) else None
        self.model.zero_grad()
        torch.manual_seed(_dropout_seed(self.settings.seed, step, context.world.rank))
        num_rows = len(rows["ids"])
        loss_sums = torch.zeros_like(factors)
        for start in range(0, num_rows, micro_batch):
            end = min(start + micro_batch, num_rows)
            context.log.beat(f"step {step}, rows {start + 1} to {end} of {num_rows}")
            context.check_stop()
            with ExitStack() as stack:
                if ddp and end < num_rows:
                    stack.enter_context(ddp.no_sync())
                with context.device.autocast():
                    inputs = context.device.to_device({name: values[start:end] for name, values in rows.items()})
                    losses = self._module(inputs, candidates)
                backward_began = time.perf_counter()
                if ddp and end == num_rows:
                    self._backward_with_all_reduce((losses * factors).sum(), micro_batch)
                else:
                    (losses * factors).sum().backward()
            loss_sums = loss_sums + losses.detach()
            context.device.mark_step()
        return _Gradients(loss_sums, backward_began)

    def _backward_with_all_reduce(self, loss: Tensor, micro_batch: int) -> None:
        """Run the last backward pass, which cannot be redone: the other ranks receive its gradients as it goes."""
        world = self.context.world
        try:
            with world.collective():
                loss.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"Rank {world.rank} ran out of memory while exchanging gradients: {first_line(error)}."
            fix = f"Repeat the command with --set micro_batch={max(1, micro_batch // 2)} to resume."
            raise MaskwrightError("out-of-memory", message, fix) from None

    def _use_less_memory(self, failed_micro_batch: int, seq_len: int) -> None:
        """Halve the micro-batch; at one row, switch activation checkpointing on; after that, give up."""
        self.model.zero_grad()
        self.context.device.release_cache()
        if failed_micro_batch > 1:
            self.set_execution(replace(self.execution, micro_tokens=failed_micro_batch * seq_len // 2))
        elif not self.execution.recompute and self.settings.activation_checkpointing is None:
            self.set_execution(replace(self.execution, micro_tokens=seq_len, recompute=True))
        else:
            raise MaskwrightError(
                "out-of-memory",
                f"Memory ran out on {self.context.device.name}, even with one row of {seq_len} tokens at a time.",
                "Free the memory that other programs hold and repeat the command, "
                "or use a smaller --size or --seq-len.",
            )

    def _grads(self) -> list[Tensor]:
        return [weight.grad for weight in self.model.parameters() if weight.grad is not None]

    def _unscale_and_clip(self, loss_scale: float) -> Tensor:
        """Undo the loss scale and clip the gradients. Returns their norm before clipping."""
        grads = self._grads()
        if loss_scale != 1:
            torch._foreach_div_(grads, loss_scale)
        norm = nn.utils.get_total_norm(grads)
        if self.settings.optimizer.clip:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), self.settings.optimizer.clip, norm)
        return norm

    def _gather_reports(self, batch: Batch, gradients: _Gradients, norm: Tensor, began: float) -> list[_RankReport]:
        world = self.context.world
        readings = torch.cat([gradients.loss_sums, norm[None]])
        self.context.device.mark_step()
        with world.collective():
            *loss_sums, grad_norm = readings.tolist()  # the step's only wait for the device
        seconds = gradients.last_backward_began - began
        return world.all_gather_object(_RankReport(loss_sums, grad_norm, batch.tokens, seconds, self.execution))

    def _result(self, reports: list[_RankReport], targets: list[int], loss_scale: float) -> StepResult:
        weights = self.task.loss_weights
        with_rows = [report for report in reports if report.tokens]
        losses = {
            name: sum(report.loss_sums[index] for report in with_rows) / targets[index]
            for index, name in enumerate(weights)
            if targets[index]
        }
        auxiliary = {name: losses.pop(name) for name in self.task.auxiliary_objectives if name in losses}
        grad_norm = reports[0].grad_norm
        return StepResult(
            losses=losses,
            loss=sum(weights[name] * loss for name, loss in losses.items()),
            auxiliary_losses=auxiliary,
            grad_norm=grad_norm,
            tokens=sum(report.tokens for report in reports),
            rank_seconds=[report.seconds for report in reports],
            overflowed=loss_scale > 1 and not math.isfinite(grad_norm),
        )

    def _report_smaller_micro_batch(self, batch: Batch, step: int) -> None:
        rows = self.execution.micro_batch(batch.rows["ids"].shape[1])
        message = f"Memory ran out in step {step}; redid it with {rows} rows at a time."
        fix = f"Nothing is lost. To start that way, pass --set micro_batch={rows}."
        self.context.log.emit(Finding("out-of-memory", "warning", message, fix, step))


def safest(executions: list[Execution], own: int) -> Execution:
    """Return the execution of rank `own`, changed to need no more memory than any rank's."""
    return replace(
        executions[own],
        micro_tokens=min(execution.micro_tokens for execution in executions),
        recompute=any(execution.recompute for execution in executions),
    )


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """Return a seed that a resumed run can compute again. Changing it would change stored runs."""
    return (seed * 1_000_003 + step - 1) % 2**48 * 4096 + rank
