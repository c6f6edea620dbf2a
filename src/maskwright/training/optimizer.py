"""The optimizers: AdamW, LAMB and Muon, each for the parameters that it suits."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch._dynamo  # torch.optim imports it on first use, which takes a second that must not come out of `--time`
from torch import Tensor, nn
from torch.optim.adamw import adamw

from maskwright.config.schema import OptimizerSettings
from maskwright.training import cpu_workers, sharding

# Jordan's quintic, tuned for speed rather than for exact convergence.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
# The root mean square of a typical AdamW update (Liu et al., "Muon is Scalable for LLM Training", 2025).
_ADAMW_UPDATE_RMS = 0.2
# torch's names for a parameter's state, and those under which checkpoints store it.
_STORED_NAMES = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "steps"}


class AdamW(torch.optim.Optimizer):
    """torch's AdamW kernels. `torch.optim.AdamW` itself opens any GPU at each step, even to train on the CPU."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, fused: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "skip": None, "betas": betas, "eps": eps, "fused": fused})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self.state[weight] for weight in weights]
            adamw(
                [sharding.local(weight) for weight in weights],
                grads=[sharding.local(weight.grad) for weight in weights],
                exp_avgs=[sharding.local(state["exp_avg"]) for state in states],
                exp_avg_sqs=[sharding.local(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=group["fused"] or None,
                found_inf=None if group["skip"] is None else group["skip"].float(),
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
            )


class Lamb(torch.optim.Optimizer):
    """Adam's step plus weight decay, scaled to the norm of the weights that it changes.

    See You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes" (2020).
    """

    def __init__(self, params: Iterable[Tensor], betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": 0.0, "skip": None, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            taken = _taken(group)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                step = state["step"].add_(taken).clamp(min=1)
                values = sharding.local(weight)
                grad = sharding.local(weight.grad)
                mean = sharding.local(state["exp_avg"]).lerp_(grad, taken * (1 - beta1))
                square = sharding.local(state["exp_avg_sq"]).lerp_(grad.square(), taken * (1 - beta2))
                spread = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
                update = (mean / (1 - beta1**step)).div_(spread).add_(values, alpha=group["weight_decay"])
                weight_norm = sharding.norm(values, weight)
                update_norm = sharding.norm(update, weight)
                trust_ratio = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
                values.sub_(update.mul_(trust_ratio * (taken * group["lr"])))


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made orthogonal (Jordan et al., "Muon", 2024).

    Unlike `torch.optim.Muon`, it takes matrices of one shape together, and can iterate in fp32: bf16 is very slow
    on most CPUs.
    """

    def __init__(self, params: Iterable[Tensor], momentum: float, weight_decay: float, bf16: bool) -> None:
        """All of `params` have one shape, or its transpose."""
        defaults = {"lr": 0.0, "skip": None, "momentum": momentum, "weight_decay": weight_decay, "bf16": bf16}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            taken = _taken(group)
            weights = group["params"]
            # Each matrix is needed whole, and a sharded model has no room for all of them at once.
            for together in [[weight] for weight in weights] if sharding.is_sharded(weights[0]) else [weights]:
                self._update(together, group, taken)

    def _update(self, weights: list[Any], group: dict[str, Any], taken: Any) -> None:
        grads = [weight.grad for weight in weights]
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        lr = taken * group["lr"]
        torch._foreach_lerp_(
            list(map(sharding.local, momenta)),
            list(map(sharding.local, grads)),
            [taken * (1 - group["momentum"])] * len(weights),
        )
        nesterov = map(sharding.whole, torch._foreach_lerp(grads, momenta, group["momentum"]))
        wide = torch.stack([update.T if update.shape[0] > update.shape[1] else update for update in nesterov])
        updates = orthogonalise(wide.bfloat16() if group["bf16"] else wide)
        # Scaled to the size of an AdamW step, so that the two can share a learning rate.
        updates = updates.float().mul_(lr * _ADAMW_UPDATE_RMS * math.sqrt(wide.shape[2]))
        torch._foreach_mul_(list(map(sharding.local, weights)), 1 - lr * group["weight_decay"])
        for weight, update in zip(weights, updates, strict=True):
            upright = update if update.shape == weight.shape else update.T
            sharding.local(weight).sub_(sharding.own_rows(upright, weight))


def _taken(group: dict[str, Any]) -> Any:
    """Return 1, or 0 for a step that is skipped on the device, in which case the gradients are made finite."""
    if group["skip"] is None:
        return 1.0
    for weight in group["params"]:
        if weight.grad is not None:
            weight.grad.masked_fill_(group["skip"], 0)
    return (~group["skip"]).float()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each wide matrix in the stack toward 1, by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices


class Optimizers:
    """A model's optimizers, stepped together. Their state exists from the start, so a checkpoint can be copied in."""

    def __init__(self, model: nn.Module, settings: OptimizerSettings, bf16: bool = False) -> None:
        self.settings = settings
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        vectors: list[Tensor] = []
        matrices: list[Tensor] = []
        for_muon: dict[frozenset[int], list[Tensor]] = defaultdict(list)
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                continue
            if weight.ndim < 2:
                vectors.append(weight)
            elif settings.name == "muon" and ".blocks." in name:
                for_muon[frozenset(weight.shape)].append(weight)
            else:
                matrices.append(weight)

        fused = next(model.parameters()).device.type != "xla"  # which has no such kernel
        betas = (settings.beta1, settings.beta2)
        adamw_groups: list[dict[str, Any]] = [{"params": vectors, "weight_decay": 0.0}]
        self.optimizers: list[torch.optim.Optimizer] = []
        if settings.name == "lamb":
            self.optimizers.append(Lamb(matrices, betas, settings.eps, settings.weight_decay))
        else:
            adamw_groups.append({"params": matrices, "weight_decay": settings.weight_decay})
        self.optimizers.append(AdamW(adamw_groups, betas, settings.eps, fused))
        self.optimizers += [Muon(alike, settings.momentum, settings.weight_decay, bf16) for alike in for_muon.values()]
        for optimizer in self.optimizers:
            _allocate_state(optimizer, fused)

    def step(self, lr: float | Tensor, skip: Tensor | None = None, in_threads: bool = False) -> None:
        """Update the weights. Where the boolean `skip` is true, nothing changes; that is not for XLA."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["skip"] = skip
                group["lr"] = lr * self.settings.muon_lr_ratio if isinstance(optimizer, Muon) else lr
        if in_threads:
            cpu_workers.map_at_once(lambda optimizer: optimizer.step(), self.optimizers)
        else:
            for optimizer in self.optimizers:
                optimizer.step()

    def named_state(self) -> dict[str, Tensor]:
        """Return the live state tensors, under the names that checkpoints use."""
        return {
            f"{self._names[weight]}.{_STORED_NAMES[kind]}": tensor
            for optimizer in self.optimizers
            for weight, state in optimizer.state.items()
            for kind, tensor in state.items()
        }


def _allocate_state(optimizer: torch.optim.Optimizer, fused: bool) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state[weight]
            state["exp_avg"] = torch.zeros_like(weight)
            if not isinstance(optimizer, Muon):
                state["exp_avg_sq"] = torch.zeros_like(weight)
                state["step"] = torch.zeros((), device=weight.device if fused else "cpu")
