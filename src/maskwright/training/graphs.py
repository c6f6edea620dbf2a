"""The whole update as one CUDA graph, for steps so small that a GPU would wait for the host to launch its kernels.

A graph replays the same kernels on the same addresses. So every input, the learning rate too, is copied into a fixed
tensor, nothing is read back within the update, and a bad step is skipped on the device. A CPU runs the same code
without the capture, which is how it is tested there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskwright.runtime.device import Device
from maskwright.training.executors import StepInputs

# Takes inputs and a learning rate that are on the device. Returns the summed losses, then the gradient norm.
Update = Callable[[StepInputs, Tensor], Tensor]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class _Graph(NamedTuple):
    inputs: dict[str, Tensor]
    lr: Tensor
    replay: Callable[[], Tensor]


class Graphs:
    """Captures an update once for each shape of batch."""

    def __init__(self, update: Update, device: Device) -> None:
        self._update = update
        self._device = device
        self._graphs: dict[Shapes, _Graph] = {}
        # They can share their memory, since only one runs at a time, and its result is read before the next.
        self._pool = torch.cuda.graph_pool_handle() if device.kind == "cuda" else None

    def __call__(self, inputs: StepInputs, lr: float, before_replay: Callable[[], None]) -> Tensor:
        """Replay the update, and return a tensor that the next one overwrites."""
        if (key := shapes(inputs)) not in self._graphs:
            self._graphs[key] = self._capture(inputs)
        graph = self._graphs[key]
        for name, values in _flat(inputs).items():
            graph.inputs[name].copy_(self._device.pinned(values), non_blocking=True)
        graph.lr.fill_(lr)
        before_replay()
        return graph.replay()

    def _capture(self, inputs: StepInputs) -> _Graph:
        place = self._device.torch_device
        rows, candidates, shared = (
            {name: values.to(place, copy=True) for name, values in group.items()}
            for group in (inputs.rows, inputs.candidates, inputs.shared)
        )
        # Capturing runs the update. With a loss that is not finite it is skipped, so that no weight changes.
        fixed = StepInputs(rows, candidates, shared, torch.full_like(inputs.factors, torch.nan, device=place))
        lr = torch.zeros((), device=place)
        return _Graph(_flat(fixed), lr, capture(partial(self._update, fixed, lr), self._pool))


def capture(update: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Return a function that replays the update's kernels, and returns the same tensor each time."""
    if pool is None:
        return update
    # Libraries set themselves up on first use, which cannot be captured. torch asks for that on another stream.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        update()
        # A wait for the device is harmless here, but within a capture it would leave CUDA unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    # The first restores the stream, which a failed capture does not. Other threads go on loading and saving.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        result = update()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def shapes(inputs: StepInputs) -> Shapes:
    return tuple((name, tuple(values.shape)) for name, values in _flat(inputs).items())


def _flat(inputs: StepInputs) -> dict[str, Tensor]:
    groups = {"rows": inputs.rows, "candidates": inputs.candidates, "shared": inputs.shared}
    named = {f"{group}.{name}": values for group, members in groups.items() for name, values in members.items()}
    return named | {"factors": inputs.factors}
