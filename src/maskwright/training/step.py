"""The training step: gradients over micro-batches, their clipping, and the optimizer's step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from maskwright.errors import MaskwrightError, first_line, is_out_of_memory
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext
from maskwright.runtime.device import Stopwatch
from maskwright.telemetry.events import Finding
from maskwright.training import executors, memory, sharding
from maskwright.training.executors import StepInputs
from maskwright.training.graphs import Graphs
from maskwright.training.metrics import Fetch, Readings
from maskwright.training.objective import Batch, Objective
from maskwright.training.optimizer import Optimizers
from maskwright.training.parallelize import Execution, ModelWithLoss, parallelize

_T = TypeVar("_T")
# Runs the micro-batches of a step.
Passes = Callable[[StepInputs], Tensor]


class TrainStep:
    """Updates the model from one batch. When memory runs out, it redoes the batch in smaller micro-batches."""

    def __init__(self, model: Model, objective: Objective, context: RunContext, *, sharded: bool) -> None:
        """Move the model to the device, or shard it over all ranks' devices, and make its optimizers."""
        device = context.device
        self.model = model
        self.objective = objective
        self.settings = settings = objective.settings
        self.context = context
        self.execution = Execution(micro_tokens=settings.longest_row)
        self._module: nn.Module = ModelWithLoss(model, objective)
        self._graphs: Graphs | None = None
        self.graph_failure: str | None = None
        model.choose_attention(device.kind, settings.longest_row)
        if sharded:
            self.set_execution(replace(self.execution, sharded_on=device.kind, in_place=True))
        else:
            model.to(device.torch_device)
        self.weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizers = Optimizers(model, settings.optimizer, bf16=device.precision == "bf16")
        self._stopwatch = Stopwatch(on_cuda=device.kind == "cuda" and context.world.size > 1)
        self._least_passes = 0
        self._step = 1

    @property
    def steps_ahead(self) -> int:
        """How many later steps may be started before a step's readings are fetched."""
        return 2 if self._graphs else 0

    def memory_needs(self, recompute: bool) -> memory.MemoryEstimate:
        shards = self.context.world.size if self.execution.sharded_on else 1
        return memory.estimate(type(self.objective), self.settings, self.context.device, recompute, shards)

    def rows_that_fit(self, recompute: bool) -> int:
        return self.memory_needs(recompute).rows_within(self.context.device.memory)

    def expect(self, shapes: Sequence[Sequence[int]]) -> None:
        """Take note of the rows and length of each rank's next batch. Sharded ranks must make equally many passes."""
        if self.execution.sharded_on:
            self._least_passes = max(math.ceil(rows / self.execution.micro_batch(length)) for rows, length in shapes)

    def set_execution(self, execution: Execution) -> None:
        if execution != self.execution:
            self._module = parallelize(self._module, execution, self.context.world)
            self._graphs = Graphs(self._update_on_device, self.context.device) if execution.graphed else None
            self.execution = execution

    def __call__(self, batch: Batch, targets: Sequence[int], step: int, lr: float, loss_scale: float) -> Fetch:
        """Take step number `step`, counted from 1. If its loss or gradient is not finite, no weight changes.

        `targets` counts each loss's targets over all ranks.
        """
        self._step = step
        # Gradients are averaged over ranks, where the sum is wanted. A rank without rows runs one at no weight.
        inputs = self.inputs(batch, targets, loss_scale * self.context.replicas.size if batch.tokens else 0.0)
        if fetch := self._replay(inputs, lr):
            return fetch
        self.seed_dropout()
        self._stopwatch.start()
        measured = torch.cat([self.forward_backward(inputs), self.unscale_and_clip(loss_scale)[None]])
        self.context.device.mark_step()
        with self.context.world.collective():
            *sums, grad_norm = measured.tolist()  # the step's only wait for the device
        # Every rank has the same gradient, so they agree on this without an exchange.
        if math.isfinite(grad_norm):
            with self._gathering():
                self.optimizers.step(lr, workers=self.execution.workers)
            self.context.device.mark_step()
        readings = Readings(sums if batch.tokens else [0.0] * len(sums), grad_norm, self._stopwatch.seconds())
        return lambda: readings

    def _replay(self, inputs: StepInputs, lr: float) -> Fetch | None:
        """Start the update as a graph, if there are graphs. One that cannot be captured ends them."""
        if not self._graphs:
            return None
        try:
            fetch_values = self.context.device.fetch_later(self._graphs(inputs, lr, self.seed_dropout))
        except RuntimeError as error:  # such as for want of memory, at a new shape
            self.graph_failure = first_line(error)
            report_fallback(self.context, "cuda_graph", self.graph_failure)
            self.set_execution(replace(self.execution, graphed=False))
            return None

        def fetch() -> Readings:
            *loss_sums, grad_norm = fetch_values()
            return Readings(loss_sums, grad_norm, seconds=0.0)

        self.context.log.beat(f"step {self._step}")
        return fetch

    def _update_on_device(self, inputs: StepInputs, lr: Tensor) -> Tensor:
        loss_sums = self.all_passes(inputs)
        grad_norm = self.unscale_and_clip(1.0)
        self.optimizers.step(lr, skip=~grad_norm.isfinite())
        self.zero_grad()
        return torch.cat([loss_sums, grad_norm[None]])

    def trial(self, batch: Batch) -> Tensor:
        """Run the forward and backward passes, without an update. Returns the losses, then the gradient norm."""
        inputs = self.inputs(batch, batch.targets, 1.0)
        self.seed_dropout()
        loss_sums = self.forward_backward(inputs)
        with self._gathering():
            grad_norm = sharding.total_norm(self._grads())
        self.zero_grad()
        return torch.cat([loss_sums.cpu() * inputs.factors, grad_norm.cpu()[None]])

    def inputs(self, batch: Batch, targets: Sequence[int], scale: float) -> StepInputs:
        weights = self.objective.loss_weights.values()
        factors = [scale * weight / max(1, count) for weight, count in zip(weights, targets, strict=True)]
        return StepInputs(batch.rows, batch.candidates, batch.shared, torch.tensor(factors), (self._seed,))

    @property
    def _seed(self) -> int:
        """A seed that a resumed run can compute again. Changing it would change stored runs."""
        return (self.settings.seed * 1_000_003 + self._step - 1) % 2**48 * 4096 + self.context.replicas.rank

    def seed_dropout(self) -> None:
        self.context.device.seed(self._seed)

    def forward_backward(self, inputs: StepInputs) -> Tensor:
        """Leave the batch's gradients in the parameters, and return each loss's sum."""
        world = self.context.world
        # An error cannot be told to ranks that are waiting in their backward pass.
        world.in_lockstep = not (self.execution.data_parallel or self.execution.sharded_on)
        loss_sums = self.until_it_fits(self._accumulate, inputs)
        world.in_lockstep = True
        return loss_sums

    def all_passes(self, inputs: StepInputs) -> Tensor:
        """Do the same once, and without a wait for the device, as a graph must."""
        return self._accumulate(inputs)

    def _accumulate(self, inputs: StepInputs) -> Tensor:
        context = self.context
        device = context.device
        inputs = inputs._replace(
            candidates=device.to_device(inputs.candidates, by_row=False),
            factors=device.to_device({"factors": inputs.factors}, by_row=False)["factors"],
        )
        self.zero_grad()
        loss_sums = torch.zeros_like(inputs.factors)
        micro_batches = self.micro_batches(inputs)
        for number, micro_batch in enumerate(micro_batches, 1):
            context.log.beat(f"step {self._step}, micro-batch {number} of {len(micro_batches)}")
            context.check_stop()
            loss_sums = loss_sums + self._add_gradients(micro_batch, is_last=number == len(micro_batches))
            device.mark_step()
        for _ in range(len(micro_batches), self._least_passes):
            self._add_gradients(inputs.cut(inputs.num_rows)[0]._replace(factors=0 * inputs.factors), is_last=True)
        return loss_sums

    def _add_gradients(self, inputs: StepInputs, is_last: bool) -> Tensor:
        """Add a micro-batch's gradients to the weights', always in the same order. Returns its losses' sums."""
        if self.execution.in_place:
            return executors.backward(self._module, self.context, inputs, is_last, self._stopwatch.stop)
        results = self.execute(
            partial(executors.loss_and_grads, self._module, self.weights, self.context.device), inputs
        )
        self._stopwatch.stop()
        for _, grads in results:
            executors.add_gradients(self.weights, grads)
        return torch.stack([loss_sums for loss_sums, _ in results]).sum(0)

    def execute(self, function: Callable[[StepInputs], _T], inputs: StepInputs) -> list[_T]:
        """Return the function's result for each worker's share of these rows."""
        workers = self.execution.workers
        return executors.threaded(workers, function, inputs) if workers > 1 else executors.eager(function, inputs)

    def micro_batches(self, inputs: StepInputs) -> list[StepInputs]:
        """Return the rows of each of as few passes as the execution allows."""
        return inputs.cut(math.ceil(inputs.num_rows / self.execution.micro_batch(inputs.rows["ids"].shape[1])))

    def until_it_fits(self, work: Passes, inputs: StepInputs) -> Tensor:
        """Each time memory runs out, halve the micro-batch; at one row, recompute activations; after that, give up."""
        seq_len = inputs.rows["ids"].shape[1]
        while (result := self.attempt(work, inputs)) is None:
            if (rows := self.micro_batches(inputs)[0].num_rows) > 1:
                self.set_execution(replace(self.execution, micro_tokens=rows * seq_len // 2))
            elif not self.execution.recompute and self.settings.activation_checkpointing is None:
                self.set_execution(replace(self.execution, micro_tokens=seq_len).recomputing())
            else:
                raise MaskwrightError(
                    "out-of-memory",
                    f"Memory ran out on {self.context.device.name}, even with one row of {seq_len} tokens at a time.",
                    "Free the memory that other programs hold and repeat the command, "
                    "or use a smaller --size or --seq-len.",
                )
        return result

    def attempt(self, work: Passes, inputs: StepInputs) -> Tensor | None:
        """Return the work's result; or None if memory ran out, with everything ready to redo the step."""
        try:
            with self._gathering():
                return work(inputs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.execution.sharded_on:
                raise executors.cannot_redo(error, self.context, self.micro_batches(inputs)[0].num_rows) from None
        # Outside the handler, since the error's traceback holds the activations.
        self.zero_grad()
        self.context.device.release_cache()
        self.seed_dropout()
        return None

    def zero_grad(self) -> None:
        if self.execution.data_parallel:  # new gradients would lie beside DDP's buckets, rather than in them
            self.model.zero_grad(set_to_none=False)
            return
        for weight in self.weights:
            weight.grad = None

    def unscale_and_clip(self, loss_scale: float) -> Tensor:
        """Undo the loss scale and clip the gradients. Returns their norm before clipping."""
        whole = self._grads()
        grads = [sharding.local(grad) for grad in whole]
        if loss_scale != 1:
            torch._foreach_div_(grads, loss_scale)
        with self._gathering():
            norm = sharding.total_norm(whole)
        if self.settings.optimizer.clip:
            torch._foreach_mul_(grads, (self.settings.optimizer.clip / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _grads(self) -> list[Tensor]:
        """Return the gradients to read or scale: of a sparse one, the rows that it has, each once."""
        grads = []
        for weight in self.weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
                grads.append(weight.grad.values())
            elif weight.grad is not None:
                grads.append(weight.grad)
        return grads

    def _gathering(self) -> AbstractContextManager[None]:
        """Mark work in which a sharded model waits for the other ranks."""
        return self.context.world.collective() if self.execution.sharded_on else nullcontext()


def report_fallback(context: RunContext, path: str, problem: str) -> None:
    message = f"fast.{path} failed its check ({problem}), so the plain path is used."
    fix = f"Pass --set fast.{path}=false to skip the attempt."
    context.log.emit(Finding("slow-path", "warning", message, fix, subject=path))


def safest(executions: list[Execution], own: int) -> Execution:
    """Return the execution of rank `own`, changed to need no more memory than any rank's."""
    smallest = replace(executions[own], micro_tokens=min(execution.micro_tokens for execution in executions))
    return smallest.recomputing() if any(execution.recompute for execution in executions) else smallest
