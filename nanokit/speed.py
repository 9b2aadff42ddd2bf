"""Speed tricks that suit any model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from common import Args, say
from nanokit.origin import trains

LARGE = 2**26  # tokens x layers x width whose activations are too many for a CPU
ACTIVATION_BYTES = 90  # for each of those in half precision, as counted on a 7B model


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


def settle_recompute(lm: Any, tokens: int, args: Args) -> None:
    """Rerun a stock model's layers in the backward pass if --recompute says so or, without it, if memory is short."""
    if args.recompute is None:
        config = lm.config.get_text_config(decoder=True)
        size = tokens * config.num_hidden_layers * config.hidden_size
        args.recompute = size > LARGE
        if lm.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(lm.device)
            trained = sum(weight.numel() for weight in lm.parameters() if weight.requires_grad)
            needed = size * ACTIVATION_BYTES * (2 if args.dtype == "fp32" else 1)
            args.recompute = needed + 12 * trained > 0.7 * free  # 12 bytes for a gradient and Adam's two means
        if args.recompute and trains(args):
            say("memory is short, so layers are rerun in the backward pass; --recompute False is faster")
    if args.recompute:
        lm.activation_checkpointing_enable()
