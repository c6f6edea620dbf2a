"""The optimizers: AdamW, LAMB and Muon, each for the parameters that it suits."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch.optim imports it on first use, which takes a second that must not come out of `--time`
from torch import Tensor, nn
from torch.optim.adamw import adamw

from maskwright.config.schema import OptimizerSettings
from maskwright.training import cpu_workers, sharding

# Jordan's quintic, tuned for speed rather than for exact convergence.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_USUAL_STEPS = 5
# The root mean square of a typical AdamW update (Liu et al., "Muon is Scalable for LLM Training", 2025).
_ADAMW_UPDATE_RMS = 0.2
_WORDS = "encoder.words.weight"
_TRANSFORM = "transform.dense.weight"


class _Group(NamedTuple):
    weights: list[Any]
    weight_decay: float = 0.0
    lr_ratio: float = 1.0


class Optimizers:
    """Updates a model's weights. Its state exists from the start, so that a checkpoint can be copied in."""

    def __init__(self, model: nn.Module, settings: OptimizerSettings, bf16: bool = False) -> None:
        self.settings = settings
        self._bf16 = bf16
        self._fused = next(model.parameters()).device.type != "xla"  # which has no such kernel
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        # Each weight's moving averages and its count of steps, under the names that checkpoints store.
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        # No two of these share a weight, so threads can run them at once.
        self._updates: list[Callable[[float | Tensor, Tensor | None], None]] = []
        vectors: list[Tensor] = []
        matrices: list[Tensor] = []
        words: list[Tensor] = []
        for_muon: dict[frozenset[int], list[Tensor]] = defaultdict(list)
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                continue
            steps = torch.zeros((), device=weight.device if self._fused else "cpu")
            if name == _WORDS and settings.lazy_words:
                last_used = torch.zeros_like(weight[:, :1], memory_format=torch.contiguous_format)
                self._state[weight] = {"square": torch.zeros_like(weight), "steps": steps, "last_used": last_used}
                self._updates.append(partial(self._lazy_adam, weight))
                continue
            state = self._state[weight] = {"mean": torch.zeros_like(weight)}
            suits_muon = ".blocks." in name or (name == _TRANSFORM and settings.muon_transform)
            if weight.ndim > 1 and settings.name == "muon" and suits_muon:
                for_muon[frozenset(weight.shape)].append(weight)
                continue
            (words if name == _WORDS else matrices if weight.ndim > 1 else vectors).append(weight)
            state |= {"square": torch.zeros_like(weight), "steps": steps}

        if settings.name == "lamb":
            self._updates += [partial(self._lamb, words + matrices), partial(self._adamw, [_Group(vectors)])]
        else:
            decay = settings.weight_decay
            groups = [_Group(vectors), _Group(matrices, decay), _Group(words, decay, settings.word_lr_ratio)]
            self._updates.append(partial(self._adamw, groups))
        self._for_muon = list(for_muon.values())

    def step(self, lr: float | Tensor, skip: Tensor | None = None, workers: int = 1) -> None:
        """Update the weights. Where the boolean `skip` is true, nothing changes; that is not for XLA."""
        shares = [alike[first::workers] for alike in self._for_muon for first in range(min(workers, len(alike)))]
        updates = self._updates + [partial(self._muon, share) for share in shares]
        cpu_workers.map_over(workers, lambda update: update(lr, skip), updates)

    def named_state(self) -> dict[str, Tensor]:
        """Return the live state tensors, under the names that checkpoints use."""
        return {f"{self._names[weight]}.{kind}": state[kind] for weight, state in self._state.items() for kind in state}

    def _own(self, kind: str, weights: list[Tensor]) -> list[Tensor]:
        return [sharding.local(self._state[weight][kind]) for weight in weights]

    @torch.no_grad()
    def _adamw(self, groups: list[_Group], lr: float | Tensor, skip: Tensor | None) -> None:
        """torch's AdamW kernels. `torch.optim.AdamW` itself opens any GPU at each step, even to train on the CPU."""
        for group, weight_decay, lr_ratio in groups:
            weights = [weight for weight in group if weight.grad is not None]
            adamw(
                [sharding.local(weight) for weight in weights],
                grads=[_dense(weight.grad) for weight in weights],
                exp_avgs=self._own("mean", weights),
                exp_avg_sqs=self._own("square", weights),
                max_exp_avg_sqs=[],
                state_steps=self._own("steps", weights),
                fused=self._fused or None,
                found_inf=None if skip is None else skip.float(),
                amsgrad=False,
                maximize=False,
                beta1=self.settings.beta1,
                beta2=self.settings.beta2,
                lr=lr * lr_ratio,
                eps=self.settings.eps,
                weight_decay=weight_decay,
            )

    @torch.no_grad()
    def _lazy_adam(self, table: Tensor, lr: float | Tensor, skip: Tensor | None) -> None:
        """Adam without momentum or weight decay, so that a row without a gradient does not change.

        Momentum would only spread a rare word's step over the next ten. The second moment catches up on its decay
        when a row is next used, so a sparse gradient gives what a dense one does.
        """
        if table.grad is None:
            return
        settings = self.settings
        step = self._state[table]["steps"].add_(_taken([table], skip))
        square, last_used = (self._own(kind, [table])[0] for kind in ("square", "last_used"))
        rows: Tensor | slice = slice(None)
        grad = sharding.local(table.grad)
        if grad.is_sparse:
            grad = grad.coalesce()
            rows, grad = grad.indices()[0], grad.values()
        squares = (square[rows] * settings.beta2 ** (step - last_used[rows])).addcmul_(
            grad, grad, value=1 - settings.beta2
        )
        square[rows] = squares
        last_used[rows] = step
        spread = squares.div_(1 - settings.beta2 ** step.clamp(min=1)).sqrt_().add_(settings.eps)
        sharding.local(table)[rows] -= (grad / spread).mul_(lr * settings.word_lr_ratio)

    @torch.no_grad()
    def _lamb(self, weights: list[Tensor], lr: float | Tensor, skip: Tensor | None) -> None:
        """Adam's step plus weight decay, scaled to the norm of the weights that it changes.

        See You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes" (2020).
        """
        beta1, beta2 = self.settings.beta1, self.settings.beta2
        taken = _taken(weights, skip)
        for weight in weights:
            if weight.grad is None:
                continue
            state = self._state[weight]
            step = state["steps"].add_(taken).clamp(min=1)
            values = sharding.local(weight)
            grad = _dense(weight.grad)
            mean = sharding.local(state["mean"]).lerp_(grad, taken * (1 - beta1))
            square = sharding.local(state["square"]).lerp_(grad.square(), taken * (1 - beta2))
            spread = (square / (1 - beta2**step)).sqrt_().add_(self.settings.eps)
            update = (mean / (1 - beta1**step)).div_(spread).add_(values, alpha=self.settings.weight_decay)
            weight_norm = sharding.whole_norm(values.norm(), weight)
            update_norm = sharding.whole_norm(update.norm(), weight)
            trust_ratio = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
            values.sub_(update.mul_(trust_ratio * (taken * lr)))

    @torch.no_grad()
    def _muon(self, alike: list[Any], lr: float | Tensor, skip: Tensor | None) -> None:
        """Nesterov momentum whose update is made orthogonal (Jordan et al., "Muon", 2024).

        Unlike `torch.optim.Muon`, it takes matrices of one shape, or its transpose, together; and it can iterate in
        fp32, since bf16 is very slow on most CPUs.
        """
        settings = self.settings
        taken = _taken(alike, skip)
        lr = taken * (lr * settings.muon_lr_ratio)
        # Each matrix is needed whole, and a sharded model has no room for all of them at once.
        for weights in [[weight] for weight in alike] if sharding.is_sharded(alike[0]) else [alike]:
            grads = [weight.grad for weight in weights]
            momenta = [self._state[weight]["mean"] for weight in weights]
            shares = [taken * (1 - settings.momentum)] * len(weights)
            torch._foreach_lerp_(self._own("mean", weights), list(map(sharding.local, grads)), shares)
            nesterov = map(sharding.whole, torch._foreach_lerp(grads, momenta, settings.momentum))
            wide = torch.stack([update.T if update.shape[0] > update.shape[1] else update for update in nesterov])
            updates = orthogonalise(wide.bfloat16() if self._bf16 else wide, settings.muon_steps)
            # Scaled to the size of an AdamW step, so that the two can share a learning rate.
            updates = updates.float().mul_(lr * _ADAMW_UPDATE_RMS * math.sqrt(wide.shape[2]))
            torch._foreach_mul_(list(map(sharding.local, weights)), 1 - lr * settings.weight_decay)
            for weight, update in zip(weights, updates, strict=True):
                upright = update if update.shape == weight.shape else update.T
                sharding.local(weight).sub_(sharding.own_rows(upright, weight))


def _dense(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else sharding.local(grad)


def _taken(weights: list[Tensor], skip: Tensor | None) -> Any:
    """Return 1, or 0 for a step that is skipped on the device, in which case the gradients are made finite."""
    if skip is None:
        return 1.0
    for weight in weights:
        if weight.grad is not None:
            weight.grad.masked_fill_(skip, 0)
    return (~skip).float()


def orthogonalise(matrices: Tensor, steps: int = _USUAL_STEPS) -> Tensor:
    """Push the singular values of each wide matrix in the stack toward 1, by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for step in range(steps):
        gram = matrices @ matrices.mT
        if not step and steps < _USUAL_STEPS:
            # This too keeps them below 1, but far nearer to it (Prach and Lampert, "Almost-Orthogonal Layers", 2022).
            scales = gram.abs().sum(2, keepdim=True).clamp(min=1e-12).rsqrt()
            matrices, gram = scales * matrices, scales * gram * scales.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
