"""The training step: forward and backward passes over micro-batches, gradient clipping, and the optimizer's step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.errors import MaskwrightError, first_line, is_out_of_memory
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.runtime.device import Stopwatch
from maskwright.training import cpu_workers, memory, sharding
from maskwright.training.metrics import Fetch, Readings
from maskwright.training.objective import Batch, Objective
from maskwright.training.optimizer import Optimizers
from maskwright.training.parallelize import Execution, ModelWithLoss, parallelize


class StepInputs(NamedTuple):
    rows: Tensors
    candidates: Tensors
    # What turns each loss's sum into its weighted mean over the whole update.
    factors: Tensor
    shared: Tensors


# Runs the micro-batches of a step, given its inputs and its number.
Passes = Callable[[StepInputs, int], Tensor]


class TrainStep:
    """Updates the model from one batch. When memory runs out, it redoes the batch in smaller micro-batches."""

    # How many later steps may be started before a step's readings are fetched.
    steps_ahead = 0

    def __init__(self, model: Model, objective: Objective, context: RunContext, *, sharded: bool) -> None:
        """Move the model to the device, or shard it over all ranks' devices, and make its optimizers."""
        device = context.device
        self.model = model
        self.objective = objective
        self.settings = settings = objective.settings
        self.context = context
        self.execution = Execution(micro_tokens=settings.longest_row)
        self._module: nn.Module = ModelWithLoss(model, objective)
        if sharded:
            self.set_execution(replace(self.execution, sharded_on=device.kind))
        else:
            model.to(device.torch_device)
        self.optimizers = Optimizers(model, settings.optimizer, bf16=device.precision == "bf16")
        self._stopwatch = Stopwatch(on_cuda=device.kind == "cuda" and context.world.size > 1)
        self._least_passes = 0
        # In the last backward pass, which cannot be redone: the other ranks receive its gradients as it goes.
        self._is_exchanging = False

    @property
    def trained(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def rows_that_fit(self, recompute: bool) -> int:
        device = self.context.device
        shards = self.context.world.size if self.execution.sharded_on else 1
        needs = memory.estimate(type(self.objective), self.settings, device, recompute, shards)
        return needs.rows_within(device.memory)

    def expect(self, shapes: Sequence[Sequence[int]]) -> None:
        """Take note of the rows and length of each rank's next batch. Sharded ranks must make equally many passes."""
        if self.execution.sharded_on:
            self._least_passes = max(math.ceil(rows / self.execution.micro_batch(length)) for rows, length in shapes)

    def set_execution(self, execution: Execution) -> None:
        if execution != self.execution:
            self._module = parallelize(self._module, execution, self.context.world)
            self.execution = execution

    def __call__(self, batch: Batch, targets: Sequence[int], step: int, lr: float, loss_scale: float) -> Fetch:
        """Take step number `step`, counted from 1. If its loss or gradient is not finite, no weight changes.

        `targets` counts each loss's targets over all ranks.
        """
        # Gradients are averaged over ranks, where the sum is wanted. A rank without rows runs one at no weight.
        inputs = self.inputs(batch, targets, loss_scale * self.context.replicas.size if batch.tokens else 0.0)
        self.seed_dropout(step)
        self._stopwatch.start()
        with cpu_workers.sharing_cores(self.execution.workers):
            loss_sums = self.forward_backward(inputs, step)
            measured = torch.cat([loss_sums, self.unscale_and_clip(loss_scale)[None]])
            self.context.device.mark_step()
            with self.context.world.collective():
                *sums, grad_norm = measured.tolist()  # the step's only wait for the device
            # Every rank has the same gradient, so they agree on this without an exchange.
            if math.isfinite(grad_norm):
                with self._gathering():
                    self.optimizers.step(lr, in_threads=self.execution.workers > 1)
                self.context.device.mark_step()
        readings = Readings(sums if batch.tokens else [0.0] * len(sums), grad_norm, self._stopwatch.seconds())
        return lambda: readings

    def trial(self, batch: Batch) -> list[float]:
        """Run the forward and backward passes, without an update. Returns the losses, then the gradient norm."""
        inputs = self.inputs(batch, batch.targets, 1.0)
        self.seed_dropout(1)
        with cpu_workers.sharing_cores(self.execution.workers):
            loss_sums = self.forward_backward(inputs, step=1)
        with self._gathering():
            grad_norm = sharding.total_norm(self._grads())
        self.model.zero_grad()
        return [*(loss_sums.cpu() * inputs.factors).tolist(), float(grad_norm)]

    def inputs(self, batch: Batch, targets: Sequence[int], scale: float) -> StepInputs:
        weights = self.objective.loss_weights.values()
        factors = [scale * weight / max(1, count) for weight, count in zip(weights, targets, strict=True)]
        return StepInputs(batch.rows, batch.candidates, torch.tensor(factors), batch.shared)

    def seed_dropout(self, step: int) -> None:
        """Set a seed that a resumed run can compute again. Changing it would change stored runs."""
        self.context.device.seed(
            (self.settings.seed * 1_000_003 + step - 1) % 2**48 * 4096 + self.context.replicas.rank
        )

    def forward_backward(self, inputs: StepInputs, step: int) -> Tensor:
        """Leave the batch's gradients in the parameters, and return each loss's sum."""
        device = self.context.device
        factors = device.to_device({"factors": inputs.factors}, by_row=False)["factors"]
        inputs = inputs._replace(candidates=device.to_device(inputs.candidates, by_row=False), factors=factors)
        world = self.context.world
        # An error cannot be told to ranks that are waiting in their backward pass.
        world.in_lockstep = not (self.execution.data_parallel or self.execution.sharded_on)
        loss_sums = self.until_it_fits(self._accumulate, inputs, step)
        world.in_lockstep = True
        return loss_sums

    def until_it_fits(self, work: Passes, inputs: StepInputs, step: int) -> Tensor:
        """Each time memory runs out, halve the micro-batch; at one row, recompute activations; after that, give up."""
        seq_len = inputs.rows["ids"].shape[1]
        while (result := self.attempt(work, inputs, step)) is None:
            if (rows := len(self.micro_batches(inputs)[0])) > 1:
                self.set_execution(replace(self.execution, micro_tokens=rows * seq_len // 2))
            elif not self.execution.recompute and self.settings.activation_checkpointing is None:
                self.set_execution(replace(self.execution, micro_tokens=seq_len, recompute=True))
            else:
                raise MaskwrightError(
                    "out-of-memory",
                    f"Memory ran out on {self.context.device.name}, even with one row of {seq_len} tokens at a time.",
                    "Free the memory that other programs hold and repeat the command, "
                    "or use a smaller --size or --seq-len.",
                )
        return result

    def attempt(self, work: Passes, inputs: StepInputs, step: int) -> Tensor | None:
        """Return the work's result; or None if memory ran out, with everything ready to redo the step."""
        try:
            with self._gathering():
                return work(inputs, step)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.execution.sharded_on or self._is_exchanging:
                raise self._cannot_redo(error, len(self.micro_batches(inputs)[0])) from None
        # Outside the handler, since the error's traceback holds the activations.
        self.model.zero_grad()
        self.context.device.release_cache()
        self.seed_dropout(step)
        return None

    def micro_batches(self, inputs: StepInputs) -> list[range]:
        """Return the rows of each of as few passes as the execution allows."""
        num_rows, seq_len = inputs.rows["ids"].shape
        passes = math.ceil(num_rows / self.execution.micro_batch(seq_len))
        size = math.ceil(num_rows / passes)
        return [range(start, min(start + size, num_rows)) for start in range(0, num_rows, size)]

    def worker_shares(self, rows: range) -> list[slice]:
        size = math.ceil(len(rows) / self.execution.workers)
        return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]

    def zero_grad(self) -> None:
        self.model.zero_grad()
        if self.execution.sparse_embeddings:
            table = self.model.encoder.words.weight
            table.grad = torch.zeros_like(table)

    def add_gradients(self, grads: Sequence[Tensor | None]) -> None:
        for weight, grad in zip(self.trained, grads, strict=True):
            if grad is not None:
                weight.grad = grad.clone() if weight.grad is None else weight.grad.add_(grad)

    def unscale_and_clip(self, loss_scale: float) -> Tensor:
        """Undo the loss scale and clip the gradients. Returns their norm before clipping."""
        grads = [sharding.local(grad) for grad in self._grads()]
        if loss_scale != 1:
            torch._foreach_div_(grads, loss_scale)
        with self._gathering():
            norm = sharding.total_norm(self._grads())
        if self.settings.optimizer.clip:
            torch._foreach_mul_(grads, (self.settings.optimizer.clip / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _accumulate(self, inputs: StepInputs, step: int) -> Tensor:
        """Accumulate the gradients of all micro-batches. The last backward pass also sums them over the ranks."""
        context = self.context
        ddp = self._module if isinstance(self._module, DistributedDataParallel) else None
        self.zero_grad()
        num_rows = len(inputs.rows["ids"])
        loss_sums = torch.zeros_like(inputs.factors)
        micro_batches = self.micro_batches(inputs)
        for rows in micro_batches:
            context.log.beat(f"step {step}, rows {rows.start + 1} to {rows.stop} of {num_rows}")
            context.check_stop()
            if self.execution.workers > 1:
                loss_sums = loss_sums + self._share_among_workers(inputs, rows)
                continue
            with ddp.no_sync() if ddp and rows.stop < num_rows else nullcontext():
                losses, loss = self._forward(inputs, slice(rows.start, rows.stop))
                self._stopwatch.stop()
                self._is_exchanging = bool(ddp) and rows.stop == num_rows
                with context.world.collective() if self._is_exchanging else nullcontext():
                    loss.backward()
                self._is_exchanging = False
            loss_sums = loss_sums + losses
            context.device.mark_step()
        for _ in range(len(micro_batches), self._least_passes):
            _, weightless = self._forward(inputs._replace(factors=0 * inputs.factors), slice(1))
            weightless.backward()
        return loss_sums

    def _gathering(self) -> AbstractContextManager[None]:
        """Mark work in which a sharded model waits for the other ranks."""
        return self.context.world.collective() if self.execution.sharded_on else nullcontext()

    def _share_among_workers(self, inputs: StepInputs, rows: range) -> Tensor:
        """Add these rows' gradients to the parameters', always in the same order. Returns their summed losses."""
        results = cpu_workers.map_at_once(partial(self._gradients, inputs), self.worker_shares(rows))
        self._stopwatch.stop()
        for _, grads in results:
            self.add_gradients(grads)
        return torch.stack([losses for losses, _ in results]).sum(0)

    def _gradients(self, inputs: StepInputs, rows: slice) -> tuple[Tensor, Sequence[Tensor]]:
        losses, loss = self._forward(inputs, rows)
        return losses, torch.autograd.grad(loss, self.trained)

    def _forward(self, inputs: StepInputs, rows: slice) -> tuple[Tensor, Tensor]:
        """Return each loss's sum over these rows, and the loss to differentiate."""
        device = self.context.device
        with device.autocast():
            own_rows = device.to_device({name: values[rows] for name, values in inputs.rows.items()})
            losses = self._module(own_rows, inputs.candidates)
        loss = (losses * inputs.factors).sum()
        # This factor is 1, or NaN if the loss is not finite. So the gradient alone tells every rank of a bad step.
        return losses.detach(), loss * (1 + 0 * loss.detach())

    def _cannot_redo(self, error: Exception, micro_batch: int) -> MaskwrightError:
        message = f"Rank {self.context.world.rank} ran out of memory while exchanging gradients: {first_line(error)}."
        less = f"micro_batch={micro_batch // 2}" if micro_batch > 1 else "activation_checkpointing=true"
        return MaskwrightError("out-of-memory", message, f"Repeat the command with --set {less} to resume.")

    def _grads(self) -> list[Tensor]:
        return [weight.grad for weight in self.model.parameters() if weight.grad is not None]


def safest(executions: list[Execution], own: int) -> Execution:
    """Return the execution of rank `own`, changed to need no more memory than any rank's."""
    return replace(
        executions[own],
        micro_tokens=min(execution.micro_tokens for execution in executions),
        recompute=any(execution.recompute for execution in executions),
    )
