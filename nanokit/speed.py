"""Speed tricks that suit any model, and the proof that the others must pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from common import Args, say
from nanokit.origin import trains

LARGE = 2**26  # tokens x layers x width whose activations are too many for a CPU
ACTIVATION_BYTES = 90  # for each of those in half precision, as counted on a 7B model


class Proof:
    """A trick that replaces part of a stock model must give that very model's result, or the run takes the stock path.

    with Proof("the trick", args) as proof:    # any exception in here only fails the proof
        proof.check(ours, stock)
    if not proof.holds: ...
    """

    def __init__(self, trick: str, args: Args) -> None:
        self.trick = trick
        self.is_exact = args.dtype == "fp32"
        self.holds = False

    def __enter__(self) -> Proof:
        return self

    def check(self, ours: Tensor, stock: Tensor) -> None:
        """Compare equal shapes with the same head: in half precision, anything else rounds far apart."""
        tolerance = 1e-3 if self.is_exact and stock.is_cpu else 0.05  # a card's fp32 may be TF32
        if not is_near(ours.flatten(0, -2).float(), stock.flatten(0, -2).float(), tolerance):
            raise ValueError("its result is not the stock model's")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self.holds = error is None
        if isinstance(error, Exception):
            reason = str(error).strip().split("\n")[0][:200]
            say(f"{self.trick} doesn't suit this model, so the stock path is taken: {reason}")
        return isinstance(error, Exception)


def is_near(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    centred = theirs - theirs.mean(1, keepdim=True)
    return bool((ours - theirs).norm() <= tolerance * centred.norm())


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
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
            # A hook's side effect would leave a whole recomputed layer uncompiled, so compile within the hooks.
            for part in [part for child in layer.children() for part in _parts(child)]:
                part.forward = torch.compile(part.forward, dynamic=True)
        elif isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)


def _parts(module: nn.Module) -> list[Any]:
    return list(module) if isinstance(module, nn.ModuleList) else [module]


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
