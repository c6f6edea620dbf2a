"""One update: micro-batches, gradient exchange, loss scaling, clipping and the optimizer's step."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.config.schema import Settings
from maskwright.errors import MaskwrightError, first_line
from maskwright.model.model import Model
from maskwright.runtime.device import is_out_of_memory
from maskwright.telemetry.events import Finding
from maskwright.training.optimizer import Optimizer
from maskwright.training.state import State
from maskwright.training.task import Batch, RunContext, Task, Tensors

_STEPS_BEFORE_LARGER_SCALE = 1000


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    losses: dict[str, float]
    grad_norm: float
    tokens: int
    # Seconds that each rank computed before its last backward pass, in which it also waits for the others.
    rank_seconds: list[float]
    overflowed: bool

    @property
    def loss(self) -> float:
        return sum(self.losses.values())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and (math.isfinite(self.grad_norm) or self.overflowed)


class Losses(nn.Module):
    """The model and its task's loss as one module, which is what DDP needs to see."""

    def __init__(self, model: Model, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, rows: Tensors, shortcuts: Tensors) -> Tensor:
        return self.task.losses(self.model, rows, shortcuts)


class TrainStep:
    def __init__(self, model: Model, task: Task, settings: Settings, context: RunContext, fused: bool) -> None:
        self.model, self.task, self.settings, self.context = model, task, settings, context
        self.optimizer = Optimizer(model, settings.optimizer, fused, context.device.precision == "bf16")
        self.losses = Losses(model, task)
        self.replicated: DistributedDataParallel | None = None
        self.micro_tokens = settings.longest_row

    def micro_batch(self, seq_len: int) -> int:
        return max(1, self.micro_tokens // seq_len)

    def replicate(self) -> None:
        if self.context.world.size > 1:
            self.context.world.barrier()
            # Looking for unused parameters also keeps DDP's buckets, and so its sums, the same after a resume.
            with self.context.world.collective():
                self.replicated = DistributedDataParallel(self.losses, find_unused_parameters=True)

    def __call__(self, batch: Batch, lr: float, state: State, use_shortcuts: bool) -> StepResult:
        world, device, seq_len = self.context.world, self.context.device, batch.rows["ids"].shape[1]
        targets = [sum(counts) for counts in zip(*world.all_gather_object(batch.targets), strict=True)]
        scale = state.loss_scale if device.precision == "fp16" else 1.0
        # DDP averages over ranks, where the sum is wanted. A rank without rows runs one at no weight.
        share = scale * world.size * bool(batch.tokens)
        weights, shortcuts = self._on_device([share / max(1, count) for count in targets], batch, use_shortcuts)
        world.in_step, before = False, self.micro_tokens
        began = time.perf_counter()
        while (result := self._try_accumulate(batch.rows, shortcuts, weights, state)) is None:
            self._shrink(seq_len)
        world.in_step = True
        sums, computed_until = result

        grads = [parameter.grad for parameter in self.optimizer.parameters.values() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads) / scale
        clip = self.settings.optimizer.clip or math.inf
        torch._foreach_mul_(grads, (clip / (norm + 1e-6)).clamp(max=1.0) / scale)
        readings = torch.cat([sums * bool(batch.tokens), norm[None]])
        device.mark_step()
        with world.collective():
            read = readings.tolist()  # the update's only wait for the device
        own = (read, batch.tokens, computed_until - began, self.micro_tokens, self.model.encoder.recompute)
        values, tokens, seconds, micro_tokens, recompute = zip(*world.all_gather_object(own), strict=True)
        self.micro_tokens, self.model.encoder.recompute = min(micro_tokens), any(recompute)
        if self.micro_tokens < before:
            message = (
                f"Memory ran out in step {state.step + 1}; redid it with {self.micro_batch(seq_len)} rows at a time."
            )
            fix = f"Nothing is lost. To start that way, pass --set micro_batch={self.micro_batch(seq_len)}."
            self.context.log.emit(Finding("out-of-memory", "warning", message, fix, state.step + 1))

        names = self.task.objectives
        losses = {name: sum(v[i] for v in values) / targets[i] for i, name in enumerate(names) if targets[i]}
        grad_norm = values[0][-1]
        outcome = StepResult(losses, grad_norm, sum(tokens), list(seconds), scale > 1 and not math.isfinite(grad_norm))
        if outcome.is_finite and not outcome.overflowed:
            self.optimizer.step(lr)
            device.mark_step()
        if device.precision == "fp16" and outcome.is_finite:
            _adapt_scale(state, outcome.overflowed)
        return outcome

    def _on_device(self, weights: list[float], batch: Batch, use_shortcuts: bool) -> tuple[Tensor, Tensors]:
        shortcuts = batch.shortcuts if use_shortcuts else {}
        moved = self.context.device.to_device({"weights": torch.tensor(weights), **shortcuts}, by_row=False)
        return moved.pop("weights"), moved

    def _try_accumulate(
        self, rows: Tensors, shortcuts: Tensors, weights: Tensor, state: State
    ) -> tuple[Tensor, float] | None:
        """The summed losses, and when the last backward pass began; or None if memory ran out."""
        device, world, log = self.context.device, self.context.world, self.context.log
        self.model.zero_grad()
        torch.manual_seed((self.settings.seed * 1_000_003 + state.step) % 2**48 * 4096 + world.rank)
        total, seq_len = rows["ids"].shape
        passes = math.ceil(total / self.micro_batch(seq_len))
        size, sums, exchanging = math.ceil(total / passes), torch.zeros_like(weights), False
        try:
            for start in range(0, total, size):
                log.beat(f"step {state.step + 1}, rows {start + 1} to {min(start + size, total)} of {total}")
                last = start + size >= total
                with self.replicated.no_sync() if self.replicated and not last else nullcontext():
                    with device.autocast():
                        micro = device.to_device({name: value[start : start + size] for name, value in rows.items()})
                        losses = (self.replicated or self.losses)(micro, shortcuts)
                    computed_until, exchanging = time.perf_counter(), last and bool(self.replicated)
                    with world.collective() if exchanging else nullcontext():
                        (losses * weights).sum().backward()
                sums = sums + losses.detach()
                device.mark_step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if exchanging:  # the other ranks already hold part of this rank's gradients
                message = f"Rank {world.rank} ran out of memory while exchanging gradients: {first_line(error)}."
                fix = f"Repeat the command with --set micro_batch={max(1, size // 2)} to resume."
                raise MaskwrightError("out-of-memory", message, fix) from None
            self.micro_tokens = size * seq_len
            return None
        return sums, computed_until

    def _shrink(self, seq_len: int) -> None:
        self.model.zero_grad()
        self.context.device.release_cache()
        if self.micro_batch(seq_len) > 1:
            self.micro_tokens //= 2
        elif not self.model.encoder.recompute and self.settings.activation_checkpointing is None:
            self.model.encoder.recompute = True
        else:
            message = f"Memory ran out on {self.context.device.name}, even with one row of {seq_len} tokens at a time."
            fix = (
                "Free the memory that other programs hold and repeat the command, or use a smaller --size or --seq-len."
            )
            raise MaskwrightError("out-of-memory", message, fix)

    def rehearse(self, batch: Batch, use_shortcuts: bool = False) -> list[float]:
        """The losses, then the gradient norm, of a pass that changes no weight, shrinking until it fits."""
        weights, shortcuts = self._on_device([1 / max(1, count) for count in batch.targets], batch, use_shortcuts)
        while (result := self._try_accumulate(batch.rows, shortcuts, weights, State())) is None:
            self._shrink(batch.rows["ids"].shape[1])
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
        self.model.zero_grad()
        return [*(result[0] * weights).tolist(), float(norm)]


def _adapt_scale(state: State, overflowed: bool) -> None:
    state.steps_at_scale += 1
    if overflowed or state.steps_at_scale >= _STEPS_BEFORE_LARGER_SCALE:
        state.loss_scale *= 0.5 if overflowed else 2.0
        state.steps_at_scale = 0
