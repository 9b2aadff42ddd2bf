"""A stock language model with adapter experts beside each feed-forward block (arXiv 2401.02731)."""

import threading
from argparse import Namespace as Args
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers import LlamaConfig, LlamaForCausalLM


class Experts(nn.Module):
    """One layer's router and adapters. Each matrix is stacked over the experts.

        gates  = softmax of the top k of router(x)
        output = h + scale * sum over the k chosen e of  gate_e * up_e(gelu(down_e(dropout(h))))

    All experts share the stock feed-forward block, which turns x into h, and differ only in an adapter after it.
    So the router reads x, as in any mixture of experts, and the adapters read h.
    """

    def __init__(self, d: int, args: Args) -> None:
        super().__init__()
        E = args.num_experts
        r = args.adapter_dim
        self.k = args.topk
        self.scale = args.moe_scaling
        self.dropout = nn.Dropout(args.dropout)
        self.router = nn.Linear(d, E, bias=False)
        bound = d**-0.5  # as nn.Linear starts
        down = torch.empty(E, r, d).uniform_(-bound, bound)
        up = torch.zeros(E, r, d)  # so training begins at the dense model
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(up)
        self.choices: list[tuple[Tensor, Tensor]] | None = None  # recorded for the balance loss, while `collecting`
        self.sorts = False  # see `sort_on_cpu`

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """`x` is the feed-forward block's input and `h` its output, both (N, d)."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 would make ties of close choices
            logits = self.router(x.to(self.router.weight.dtype)).float()  # (N, E)
        top, chosen = logits.topk(self.k)  # (N, k)
        gates = top.softmax(-1)  # (N, k)
        if self.choices is not None:
            self.choices.append((logits, chosen))

        dropped = self.dropout(self.reads(x, h))
        weights = (self.scale * gates).to(self.up.dtype)
        mix = self.mix_sorted if self.sorts else self.mix
        added = mix(dropped, weights, chosen)  # (N, d)
        return h + added.to(h.dtype)

    def reads(self, x: Tensor, h: Tensor) -> Tensor:
        return h

    def activation(self, inner: Tensor) -> Tensor:
        return F.gelu(inner)

    def mix(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """All experts as one wide adapter, with a gate of zero on those that weren't chosen. Nothing is sorted."""
        E = len(self.up)
        down = self.down.flatten(0, 1)  # (E r, d)
        up = self.up.flatten(0, 1)  # (E r, d)
        all_gates = gates.new_zeros(len(h), E)
        all_gates = all_gates.scatter(1, chosen, gates)  # (N, E)

        inner = F.linear(h, down).unflatten(1, (E, -1))
        by_expert = self.activation(inner)  # (N, E, r)
        gated = by_expert * all_gates[..., None]
        return gated.flatten(1) @ up  # (N, d)

    def mix_sorted(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """The same sum in k / E of the work, on tokens sorted by expert."""
        experts, order = chosen.flatten().sort(stable=True)  # (N k,)
        ends = torch.searchsorted(experts, torch.arange(len(self.up)), right=True, out_int32=True)  # (E,)
        tokens = order // self.k
        inner = F.grouped_mm(h.index_select(0, tokens), self.down.mT, offs=ends)  # (N k, r)
        gated = self.activation(inner) * gates.flatten().index_select(0, order)[:, None]
        outer = F.grouped_mm(gated, self.up, offs=ends)  # (N k, d)
        return torch.zeros_like(h).scatter_add_(0, tokens[:, None].expand_as(outer), outer)  # index_add_ keeps `outer`

    # Two hooks join it to a stock layer. They stand here because exports get a copy of this class.

    carried = threading.local()  # x, where it goes from one hook to another. A server has several threads

    def attach(self, layer: Any) -> None:
        if hasattr(layer, "mlp"):
            self.hooks = [layer.mlp.register_forward_hook(self.add)]
        else:  # as in OPT
            self.hooks = [layer.fc1.register_forward_pre_hook(self.read), layer.fc2.register_forward_hook(self.add)]

    def read(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        self.carried.x = inputs[0]

    def add(self, block: nn.Module, inputs: tuple[Tensor], h: Tensor) -> Tensor:
        x = inputs[0] if len(self.hooks) == 1 else vars(self.carried).pop("x")
        output = self(x.flatten(0, -2), h.flatten(0, -2))
        return output.view_as(h)


def feed_forward_layers(lm: nn.Module) -> list[nn.Module]:
    """None, if the model has experts of its own."""
    layers = [m for m in lm.modules() if hasattr(m, "mlp") or hasattr(m, "fc2") and hasattr(m, "self_attn")]
    blocks = [getattr(layer, "mlp", None) for layer in layers]
    return [] if any(hasattr(block, "experts") for block in blocks) else layers


def attach_experts(lm: Any, args: Args) -> None:
    layers = feed_forward_layers(lm) if args.num_experts else []
    kind = SwiGLUExperts if vars(args).get("expert") == "swiglu" else Experts
    lm.experts = nn.ModuleList(kind(lm.config.hidden_size, args) for _ in layers)
    for experts, layer in zip(lm.experts, layers, strict=True):
        experts.attach(layer)


class AdapterExpertsConfig(LlamaConfig):
    model_type = "adapter_experts"  # under the stock type, stock code would load the model and drop the experts


class AdapterExpertsForCausalLM(LlamaForCausalLM):
    config_class = AdapterExpertsConfig

    def __init__(self, config: AdapterExpertsConfig) -> None:
        super().__init__(config)
        attach_experts(self, Args(**config.adapter_experts))
