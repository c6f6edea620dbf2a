"""The training step for a loss that compares a whole batch, with gradient caching (Gao et al., 2021).

All vectors are computed first, without activations, and gathered over the ranks. The loss gives each its gradient, and
an ordinary step then carries those into the weights. So neither the micro-batch nor the ranks change the result.
"""

import torch
from torch import Tensor

from maskwright.training import cpu_workers
from maskwright.training.objective import CoupledObjective
from maskwright.training.step import StepInputs, TrainStep


class CoupledStep(TrainStep):
    objective: CoupledObjective
    _has_run_out_of_memory = False

    def forward_backward(self, inputs: StepInputs, step: int) -> Tensor:
        if self._can_keep_activations(inputs):
            if (loss_sum := self.attempt(self._in_one_pass, inputs, step)) is not None:
                return loss_sum
            self._has_run_out_of_memory = True
        vectors = self.until_it_fits(self._vectors_without_activations, inputs, step)
        loss_sum, gradients = self._loss_and_gradients(vectors, inputs)
        self.seed_dropout(step)  # the second pass must drop what the first did
        super().forward_backward(inputs._replace(rows={**inputs.rows, "gradients": gradients}), step)
        return loss_sum

    def _can_keep_activations(self, inputs: StepInputs) -> bool:
        """Say whether the whole batch fits at once, which spares the second forward pass."""
        settings = self.settings
        if self.context.world.size > 1 or settings.micro_batch or self._has_run_out_of_memory:
            return False
        return inputs.rows["ids"].numel() <= self.rows_that_fit(self.execution.recompute) * settings.longest_row

    def _in_one_pass(self, inputs: StepInputs, step: int) -> Tensor:
        self.zero_grad()
        vectors = self._embed(inputs, step, with_activations=True)
        loss_sum, gradients = self._loss_and_gradients(_joined(vectors), inputs)
        gradients = gradients * float(inputs.factors[0])
        for rows, parts in zip(self.micro_batches(inputs), vectors, strict=True):
            work = [(part, gradients[share]) for part, share in zip(parts, self.worker_shares(rows), strict=True)]
            for grads in cpu_workers.map_at_once(self._weight_gradients, work):
                self.add_gradients(grads)
        return loss_sum

    def _weight_gradients(self, vectors_and_gradients: tuple[Tensor, Tensor]) -> tuple[Tensor | None, ...]:
        vectors, gradients = vectors_and_gradients
        return torch.autograd.grad(vectors, self.trained, gradients, allow_unused=True)

    def _vectors_without_activations(self, inputs: StepInputs, step: int) -> Tensor:
        return _joined(self._embed(inputs, step, with_activations=False))

    def _embed(self, inputs: StepInputs, step: int, with_activations: bool) -> list[list[Tensor]]:
        """Return for each micro-batch the vectors of each worker's rows."""
        device = self.context.device

        def embed(rows: slice) -> Tensor:
            with torch.set_grad_enabled(with_activations), device.autocast():
                own_rows = device.to_device({name: values[rows] for name, values in inputs.rows.items()})
                return self.objective.vectors(self.model, own_rows)

        vectors = []
        for rows in self.micro_batches(inputs):
            self.context.log.beat(f"step {step}, embedding its batch")
            self.context.check_stop()
            vectors.append(cpu_workers.map_at_once(embed, self.worker_shares(rows)))
        return vectors

    def _loss_and_gradients(self, slots: Tensor, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        """Return the summed loss of this rank's examples, and the whole loss's gradient for each of its slots."""
        device = self.context.device
        examples, columns = inputs.shared["identities"].shape
        is_text = inputs.rows["texts"] >= 0
        numbers = inputs.rows["texts"][is_text]
        vectors = slots.new_zeros(examples * columns, slots.shape[2])
        vectors[numbers] = slots[is_text]
        if len(numbers) < len(vectors):
            everyone = self.context.replicas.all_gather_object((numbers.numpy(), slots[is_text].cpu().numpy()))
            for their_numbers, their_vectors in everyone:
                vectors[their_numbers] = torch.from_numpy(their_vectors).to(vectors.device)
        shared = device.to_device(inputs.shared, by_row=False)
        losses = self.objective.example_losses(vectors.requires_grad_().view(examples, columns, -1), shared)
        (whole_gradient,) = torch.autograd.grad(losses.sum(), vectors)
        gradients = torch.zeros_like(slots)
        gradients[is_text] = whole_gradient[numbers]
        own_examples = numbers[numbers % columns == 0] // columns
        return losses.detach()[own_examples].sum()[None], gradients


def _joined(vectors: list[list[Tensor]]) -> Tensor:
    return torch.cat([part.detach() for parts in vectors for part in parts])
