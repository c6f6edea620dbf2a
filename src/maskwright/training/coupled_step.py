"""The training step for a loss that compares a whole batch, with gradient caching (Gao et al., 2021).

All vectors are computed first, without activations, and gathered over the ranks. The loss gives each its gradient, and
an ordinary step then carries those into the weights. So neither the micro-batch nor the ranks change the result.
"""

from functools import partial

import torch
from torch import Tensor

from maskwright.errors import is_out_of_memory
from maskwright.training import cpu_workers
from maskwright.training.objective import CoupledObjective
from maskwright.training.step import StepInputs, TrainStep


class CoupledStep(TrainStep):
    objective: CoupledObjective
    _has_run_out_of_memory = False

    def forward_backward(self, inputs: StepInputs, step: int) -> Tensor:
        if self._can_keep_activations(inputs):
            try:
                return self._in_one_pass(inputs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._has_run_out_of_memory = True
            self.context.device.release_cache()
            self.seed_dropout(step)
        loss_sum, gradients = self._loss_and_gradients(self._vectors_without_activations(inputs, step), inputs)
        self.seed_dropout(step)  # the second pass must drop what the first did
        super().forward_backward(inputs._replace(rows={**inputs.rows, "gradients": gradients}), step)
        return loss_sum

    def _can_keep_activations(self, inputs: StepInputs) -> bool:
        """Say whether the whole batch fits at once, which spares the second forward pass."""
        settings = self.settings
        if self.context.world.size > 1 or settings.micro_batch or self._has_run_out_of_memory:
            return False
        return inputs.rows["ids"].numel() <= self.rows_that_fit(self.execution.recompute) * settings.longest_row

    def _in_one_pass(self, inputs: StepInputs) -> Tensor:
        self.zero_grad()
        groups = self._shares(inputs)
        vectors = [self._embed(inputs, shares, with_activations=True) for shares in groups]
        loss_sum, gradients = self._loss_and_gradients(_joined(vectors), inputs)
        gradients = gradients * float(inputs.factors[0])
        for shares, parts in zip(groups, vectors, strict=True):
            work = [(part, gradients[rows]) for part, rows in zip(parts, shares, strict=True)]
            for grads in cpu_workers.map_at_once(self._weight_gradients, work):
                self.add_gradients(grads)
        return loss_sum

    def _weight_gradients(self, vectors_and_gradients: tuple[Tensor, Tensor]) -> tuple[Tensor | None, ...]:
        vectors, gradients = vectors_and_gradients
        return torch.autograd.grad(vectors, self.trained, gradients, allow_unused=True)

    def _vectors_without_activations(self, inputs: StepInputs, step: int) -> Tensor:
        num_rows, seq_len = inputs.rows["ids"].shape
        while True:
            try:
                return _joined([self._embed(inputs, shares, with_activations=False) for shares in self._shares(inputs)])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.use_less_memory(self.even_micro_batch(num_rows, seq_len), seq_len)
            self.seed_dropout(step)

    def _shares(self, inputs: StepInputs) -> list[list[slice]]:
        """Return for each micro-batch the rows of each worker."""
        num_rows, seq_len = inputs.rows["ids"].shape
        size = self.even_micro_batch(num_rows, seq_len)
        return [self.worker_shares(range(start, min(start + size, num_rows))) for start in range(0, num_rows, size)]

    def _embed(self, inputs: StepInputs, shares: list[slice], with_activations: bool) -> list[Tensor]:
        self.context.log.beat("embedding a batch")
        self.context.check_stop()
        return cpu_workers.map_at_once(partial(self._embed_rows, inputs, with_activations), shares)

    def _embed_rows(self, inputs: StepInputs, with_activations: bool, rows: slice) -> Tensor:
        device = self.context.device
        with torch.set_grad_enabled(with_activations), device.autocast():
            own_rows = device.to_device({name: values[rows] for name, values in inputs.rows.items()})
            return self.objective.vectors(self.model, own_rows)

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
