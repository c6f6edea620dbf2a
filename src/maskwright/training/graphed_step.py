"""The whole update as one CUDA graph, for models so small that a GPU would wait for the host to launch its kernels.

A graph replays the same kernels on the same addresses. So every input, the learning rate too, is copied into a fixed
tensor, nothing is read back within the update, and a bad step is skipped on the device. A CPU runs the same code
without the capture, which is how it is tested there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from maskwright.errors import first_line
from maskwright.training import verify
from maskwright.training.metrics import Fetch, Readings
from maskwright.training.objective import Batch
from maskwright.training.step import StepInputs, TrainStep

# Guesses. The check's learning rate moves the weights well beyond their rounding. Its tolerances allow for kernels
# that sum in another order each time, whose noise Adam magnifies where a gradient is nearly zero.
_CHECK_LR = 1e-3
_READING_TOLERANCE = 0.02
_UPDATE_TOLERANCE = 0.2
_WARM_UP_RUNS = 2


class _Graph(NamedTuple):
    """An update of the model from fixed tensors. `replay` returns the summed losses, then the gradient norm."""

    inputs: StepInputs
    lr: Tensor
    replay: Callable[[], Tensor]


class GraphedStep(TrainStep):
    """Captures a graph for each new shape of batch. If that fails, or differs from the plain step, it takes those."""

    steps_ahead = 2
    _graph: _Graph | None = None

    def __call__(self, batch: Batch, targets: Sequence[int], step: int, lr: float, loss_scale: float) -> Fetch:
        inputs = self.inputs(batch, targets, 1.0)
        if self.steps_ahead and not (self._graph and _shapes(self._graph.inputs) == _shapes(inputs)):
            self._prepare(batch, targets, step)
        if not self._graph:
            return super().__call__(batch, targets, step, lr, loss_scale)
        return self._replay(inputs, step, lr)

    def _replay(self, inputs: StepInputs, step: int, lr: float) -> Fetch:
        assert self._graph
        device = self.context.device
        fixed = _flat(self._graph.inputs)
        for name, values in _flat(inputs).items():
            fixed[name].copy_(device.pinned(values), non_blocking=True)
        self._graph.lr.fill_(lr)
        self.seed_dropout(step)
        self.context.log.beat(f"step {step}")
        fetch_values = device.fetch_later(self._graph.replay())

        def fetch() -> Readings:
            *loss_sums, grad_norm = fetch_values()
            return Readings(loss_sums, grad_norm, seconds=0.0)

        return fetch

    def _update(self, inputs: StepInputs, lr: Tensor, step: int) -> Tensor:
        loss_sums = self.forward_backward(inputs, step)
        grad_norm = self.unscale_and_clip(1.0)
        self.optimizers.step(lr, skip=~grad_norm.isfinite())
        return torch.cat([loss_sums, grad_norm[None]])

    def _prepare(self, batch: Batch, targets: Sequence[int], step: int) -> None:
        """Capture the update of batches like this one, and compare it with the plain step. No weight changes."""
        self._graph = None
        inputs = self.inputs(batch, targets, 1.0)
        before = [tensor.to("cpu", copy=True) for tensor in self._state()]
        with self._restoring(before):
            expected = super().__call__(batch, targets, step, _CHECK_LR, 1.0)()
            expected_change = self._weights_moved(before)
        if not math.isfinite(expected.grad_norm):  # this batch can prove nothing, so the next one is tried
            return
        try:
            with self._restoring(before):
                self._graph = self._capture(inputs, step)
            with self._restoring(before):
                actual = self._replay(inputs, step, _CHECK_LR)()
                problem = _difference(actual, expected, self._weights_moved(before), expected_change)
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            verify.report_fallback(self.context, "cuda_graph", problem)
            self._graph = None
            self.steps_ahead = 0

    def _capture(self, inputs: StepInputs, step: int) -> _Graph:
        """Capture with the loss weights and the learning rate at zero, so that a graph which keeps them fails."""
        device = self.context.device
        fixed = StepInputs(
            rows={name: values.to(device.torch_device, copy=True) for name, values in inputs.rows.items()},
            candidates={name: values.to(device.torch_device, copy=True) for name, values in inputs.candidates.items()},
            factors=torch.zeros_like(inputs.factors, device=device.torch_device),
            shared={},
        )
        lr = torch.zeros((), device=device.torch_device)
        self.model.zero_grad()
        device.release_cache()
        return _Graph(fixed, lr, capture(partial(self._update, fixed, lr, step), device.kind))

    def _state(self) -> list[Tensor]:
        """Return every tensor that an update changes, the weights first."""
        return [*(weight.detach() for weight in self.model.parameters()), *self.optimizers.named_state().values()]

    @contextmanager
    def _restoring(self, saved: list[Tensor]) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, values in zip(self._state(), saved, strict=True):
                tensor.copy_(values)

    def _weights_moved(self, saved: list[Tensor]) -> Tensor:
        pairs = zip(self.model.parameters(), saved, strict=False)
        return torch.cat([(weight.detach().cpu() - earlier).flatten() for weight, earlier in pairs])


def capture(update: Callable[[], Tensor], kind: str) -> Callable[[], Tensor]:
    """Return a function that replays the update's kernels, and returns the same tensor each time."""
    if kind != "cuda":
        return update
    # Libraries set themselves up on first use, which cannot be captured. torch asks for that on another stream.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_RUNS):
            update()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = update()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _difference(actual: Readings, expected: Readings, change: Tensor, expected_change: Tensor) -> str | None:
    pairs = zip([*actual.loss_sums, actual.grad_norm], [*expected.loss_sums, expected.grad_norm], strict=True)
    if not all(math.isclose(ours, plain, rel_tol=_READING_TOLERANCE) for ours, plain in pairs):
        return "its losses or its gradient differ from the plain step's"
    if not (change - expected_change).norm() <= _UPDATE_TOLERANCE * expected_change.norm():
        return "it moves the weights otherwise than the plain step"
    return None


def _flat(inputs: StepInputs) -> dict[str, Tensor]:
    candidates = {f"candidates.{name}": values for name, values in inputs.candidates.items()}
    return {**inputs.rows, **candidates, "factors": inputs.factors}


def _shapes(inputs: StepInputs) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in _flat(inputs).items()}
