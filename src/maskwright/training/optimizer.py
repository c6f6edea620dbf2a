"""AdamW, LAMB and Muon, with all state in one dictionary of tensors that exists from the start."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from maskwright.config import schema

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimizer:
    def __init__(self, model: nn.Module, settings: schema.OptimizerSettings, fused: bool, bf16: bool = False) -> None:
        self.settings, self.fused, self.bf16 = settings, fused, bf16
        self.parameters = dict(model.named_parameters())
        self.state: dict[str, Tensor] = {}
        self._muon: dict[tuple[int, ...], list[str]] = defaultdict(list)
        self._adam: dict[bool, list[str]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            self.state[f"{name}.mean"] = torch.zeros_like(parameter)
            if settings.name == "muon" and parameter.ndim == 2 and ".blocks." in name:
                self._muon[tuple(sorted(parameter.shape))].append(name)
            else:
                self._adam[parameter.ndim > 1].append(name)
                self.state[f"{name}.square"] = torch.zeros_like(parameter)
                self.state[f"{name}.steps"] = torch.zeros((), device=parameter.device if fused else "cpu")

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for is_matrix, names in self._adam.items():
            rule = self._lamb if self.settings.name == "lamb" and is_matrix else self._adamw
            rule([name for name in names if self.parameters[name].grad is not None], lr, is_matrix)
        for names in self._muon.values():
            self._muon_step(names, lr * self.settings.muon_lr_ratio)

    def _tensors(self, names: list[str], *kinds: str) -> list[list[Tensor]]:
        weights: list[Tensor] = [self.parameters[name] for name in names]
        grads = [weight.grad for weight in weights if weight.grad is not None]
        return [weights, grads, *([self.state[f"{name}.{kind}"] for name in names] for kind in kinds)]

    def _adamw(self, names: list[str], lr: float, decays: bool) -> None:
        weights, grads, means, squares, steps = self._tensors(names, "mean", "square", "steps")
        settings = self.settings
        adamw(
            weights, grads, means, squares, [], steps, fused=self.fused or None, amsgrad=False, maximize=False,
            beta1=settings.beta1, beta2=settings.beta2, lr=lr, eps=settings.eps,
            weight_decay=settings.weight_decay if decays else 0.0,
        )  # fmt: skip

    def _lamb(self, names: list[str], lr: float, _decays: bool) -> None:
        """Adam's bias-corrected step plus decay, scaled to the norm of the weights it changes."""
        settings = self.settings
        for weight, grad, mean, square, steps in zip(*self._tensors(names, "mean", "square", "steps"), strict=True):
            steps += 1
            mean.lerp_(grad, 1 - settings.beta1)
            square.mul_(settings.beta2).addcmul_(grad, grad, value=1 - settings.beta2)
            spread = (square / (1 - settings.beta2**steps)).sqrt_().add_(settings.eps)
            update = (mean / (1 - settings.beta1**steps)).div_(spread).add_(weight, alpha=settings.weight_decay)
            weight_norm, update_norm = weight.norm(), update.norm()
            trust = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
            weight.sub_(update.mul_(trust * lr))

    def _muon_step(self, names: list[str], lr: float) -> None:
        """Matrices of one shape go through together. `torch.optim.Muon` always iterates in bf16, slow on most CPUs."""
        weights, grads, means = self._tensors(names, "mean")
        torch._foreach_lerp_(means, grads, 1 - self.settings.momentum)
        nesterov = torch._foreach_lerp(grads, means, self.settings.momentum)
        wide = torch.stack([update.T if update.shape[0] > update.shape[1] else update for update in nesterov])
        updates = orthogonalise(wide.bfloat16() if self.bf16 else wide)
        torch._foreach_mul_(weights, 1 - lr * self.settings.weight_decay)
        for weight, update in zip(weights, updates, strict=True):
            # Scaled to the size of an AdamW step, so that the two can share a learning rate.
            weight.add_(
                update if update.shape == weight.shape else update.T, alpha=-lr * 0.2 * math.sqrt(wide.shape[2])
            )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each wide matrix in the stack toward 1, by five Newton-Schulz iterations."""
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
