"""The Muon optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nanokit.steps import chunks

STACK = 2**24  # numbers in a stack of matrices, at most: it is copied several times


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) on the groups marked `muon`, and AdamW on the rest, as one optimizer with one rate.

    The settings and the update are torch.optim.Muon's. That takes one matrix at a time, which on a small model costs
    as much as the forward pass, so here the matrices of one shape are stacked.
    """

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        self.parts: list[torch.optim.Optimizer] = []
        for group in groups:
            settings: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay)
            if group.get("muon"):
                self.parts.append(torch.optim.Muon([group], adjust_lr_fn="match_rms_adamw", **settings))
            else:
                self.parts.append(torch.optim.AdamW([group], betas=betas, fused=True, **settings))
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            if group.get("muon"):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for shape in dict.fromkeys(weight.shape for weight in weights):
                    alike = [weight for weight in weights if weight.shape == shape]
                    for stack in chunks(alike, max(STACK // shape.numel(), 1)):
                        self.step_alike(list(stack), group)
            else:
                part.param_groups = [group]  # loading a checkpoint replaces both of these
                part.state = self.state
                part.step()

    def step_alike(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        means = [self.state[weight]["momentum_buffer"] for weight in weights]
        grads = [weight.grad for weight in weights]
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])
        nesterov = torch._foreach_lerp(grads, means, group["momentum"])
        updates = orthogonalise(torch.stack(nesterov), group).to(weights[0], memory_format=torch.contiguous_format)
        rate = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5  # as large an update as AdamW's
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-rate)


def orthogonalise(x: Tensor, settings: dict[str, Any]) -> Tensor:
    """Newton-Schulz steps take the singular values of each matrix of (count, rows, columns) to about 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, settings).mT
    if x.is_cuda or torch.cpu.get_capabilities().get("avx512_bf16"):  # other CPUs only emulate it
        x = x.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=settings["eps"])
    a, b, c = settings["ns_coefficients"]
    for _ in range(settings["ns_steps"]):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def layer_matrices(layers: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The weights that Muon suits."""
    weights = [(name, weight) for layer in layers for name, weight in layer.named_parameters()]
    return [weight for name, weight in weights if weight.requires_grad and weight.ndim == 2 and "bias" not in name]
