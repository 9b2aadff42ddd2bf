"""Speed tricks that suit any model."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """On a CPU, torch draws Bernoulli numbers several times more slowly than uniform ones."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or not self.training or not 0 < self.p < 1:
            return super().forward(x)
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)


def use_faster_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p))


def compile_layers(model: nn.Module) -> None:
    """Layer by layer: all layers share one graph, and the Python around them stays free."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)
