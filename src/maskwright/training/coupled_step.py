"""The training step for a loss that compares a whole batch, with gradient caching (Gao et al., 2021).

All vectors are computed first, without activations, and gathered over the ranks. The loss gives each its gradient, and
an ordinary step then carries those into the weights. So neither the micro-batch nor the ranks change the result.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.model.model import Model
from maskwright.runtime.context import RunContext
from maskwright.training import cpu_workers, executors
from maskwright.training.executors import StepInputs
from maskwright.training.objective import CoupledObjective, Objective
from maskwright.training.step import TrainStep


def train_step_for(model: Model, objective: Objective, context: RunContext, *, sharded: bool) -> TrainStep:
    kind = CoupledStep if isinstance(objective, CoupledObjective) else TrainStep
    return kind(model, objective, context, sharded=sharded)


class CoupledStep(TrainStep):
    objective: CoupledObjective
    _has_run_out_of_memory = False

    def forward_backward(self, inputs: StepInputs) -> Tensor:
        if self.can_keep_activations(inputs.rows["ids"].numel()):
            if (loss_sum := self.attempt(self.all_passes, inputs)) is not None:
                return loss_sum
            self._has_run_out_of_memory = True
        vectors = self.until_it_fits(self._vectors_without_activations, inputs)
        loss_sum, gradients = self._loss_and_gradients(vectors, inputs)
        self.seed_dropout()  # the second pass must drop what the first did
        super().forward_backward(inputs._replace(rows={**inputs.rows, "gradients": gradients}))
        return loss_sum

    def can_keep_activations(self, tokens: int) -> bool:
        """Say whether a whole batch fits at once, which spares the second forward pass."""
        settings = self.settings
        if self.context.world.size > 1 or settings.micro_batch or self._has_run_out_of_memory:
            return False
        return tokens <= self.rows_that_fit(self.execution.recompute) * settings.longest_row

    def all_passes(self, inputs: StepInputs) -> Tensor:
        self.zero_grad()
        by_pass = self._embed(inputs, with_activations=True)
        loss_sum, gradients = self._loss_and_gradients(_joined(by_pass), inputs)
        factor = self.context.device.to_device({"factors": inputs.factors}, by_row=False)["factors"]
        shares = iter((gradients * factor).split([len(part) for parts in by_pass for part in parts]))
        for parts in by_pass:
            work = [(part, next(shares)) for part in parts]
            for grads in cpu_workers.map_over(self.execution.workers, self._weight_gradients, work):
                executors.add_gradients(self.weights, grads)
        return loss_sum

    def _weight_gradients(self, vectors_and_gradients: tuple[Tensor, Tensor]) -> tuple[Tensor | None, ...]:
        vectors, gradients = vectors_and_gradients
        return torch.autograd.grad(vectors, self.weights, gradients, allow_unused=True)

    def _vectors_without_activations(self, inputs: StepInputs) -> Tensor:
        return _joined(self._embed(inputs, with_activations=False))

    def _embed(self, inputs: StepInputs, with_activations: bool) -> list[list[Tensor]]:
        """Return for each micro-batch the vectors of each worker's rows."""
        vectors = []
        for micro_batch in self.micro_batches(inputs):
            self.context.log.beat("encoding a step's batch")
            self.context.check_stop()
            vectors.append(self.execute(partial(self._vectors, with_activations), micro_batch))
        return vectors

    def _vectors(self, with_activations: bool, inputs: StepInputs) -> Tensor:
        device = self.context.device
        with torch.set_grad_enabled(with_activations), device.autocast():
            return self.objective.vectors(self.model, device.to_device(inputs.rows))

    def _loss_and_gradients(self, slots: Tensor, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        """Return the summed loss of this rank's examples, and the whole loss's gradient for each of its slots."""
        shared = self.context.device.to_device({**inputs.shared, "texts": inputs.rows["texts"]}, by_row=False)
        examples, columns = self.objective.layout(shared)
        # Empty slots go to a spare vector at the end, so that no shape depends on the values.
        numbers = shared["texts"].flatten() % (examples * columns + 1)
        everyone = [(numbers, slots)]
        if self.context.replicas.size > 1:
            gathered = self.context.replicas.all_gather_object((numbers.cpu().numpy(), slots.cpu().numpy()))
            everyone = [(numbers.new_tensor(theirs), slots.new_tensor(values)) for theirs, values in gathered]
        vectors = slots.new_zeros(examples * columns + 1, slots.shape[2])
        for their_numbers, their_slots in everyone:
            vectors.index_copy_(0, their_numbers, their_slots.flatten(0, 1))
        losses = self.objective.example_losses(vectors.requires_grad_()[:-1].view(examples, columns, -1), shared)
        (whole_gradient,) = torch.autograd.grad(losses.sum(), vectors)
        own_losses = F.pad(losses.detach(), (0, 1))[numbers // columns] * (numbers % columns == 0)
        return own_losses.sum()[None], whole_gradient[numbers].view_as(slots)


def _joined(vectors: list[list[Tensor]]) -> Tensor:
    return torch.cat([part.detach() for parts in vectors for part in parts])
