"""Unmodified transformers models: loading them, faster stand-ins for parts (Muon too), and what servers need."""

from __future__ import annotations

import copy
import functools
import importlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import CLEANUP, DTYPES, Args, UserError, blame, chunks, is_gone, say

# ---- Loading


def from_pretrained(auto_class: Any, name: str, args: Args, **settings: Any) -> Any:
    """A config, a tokenizer or a model."""
    advice = "check the id or folder, and the network"
    if is_gone(name):
        advice = "it isn't there: if it has moved, say where with --model, or with load(path, model=...)"
    elif Path(name, "adapter_config.json").exists():
        advice = "it is a peft adapter: name its base model, or a folder that peft's merge_and_unload() was saved to"
    with blame(f"can't load {name} ({advice})"):
        return auto_class.from_pretrained(name, trust_remote_code=args.trust_remote_code, **settings)


def load_tokenizer(name: str, args: Args, **settings: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = from_pretrained(AutoTokenizer, name, args, **settings)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} holds no tokenizer: save one there, or name another")
    return tokenizer


def load_model(auto_class: Any, args: Args, frozen: bool = False, **settings: Any) -> Any:
    """In fp32 or, if its weights are `frozen`, in the compute dtype. No tensor may start at random."""
    may_round = frozen and args.frozen_dtype == "auto" and not args.export
    dtype = DTYPES[args.dtype] if may_round else torch.float32
    settings["use_kernels"] = False  # on CUDA it would download them from the Hub, and fail on a node that is offline
    lm, report = from_pretrained(auto_class, args.model, args, dtype=dtype, output_loading_info=True, **settings)
    if report["missing_keys"]:
        raise UserError(f"--model {args.model} has no weights for {min(report['missing_keys'])}: is it the right kind?")
    if dtype != torch.float32:
        for module in lm.modules():
            if module is lm.get_output_embeddings() or isinstance(module, nn.LayerNorm):  # these take fp32 inputs
                module.float()
        lm.get_input_embeddings().register_forward_hook(lambda *call: call[-1].to(dtype))  # it may be the head's matrix
    return lm


def import_offline(name: str) -> Any:
    """peft or bitsandbytes. On some CPUs the latter fetches and runs a kernel from the Hub, if it finds `kernels`."""
    if "bitsandbytes" not in sys.modules:
        found = sys.modules.get("kernels")
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        log.disabled = True  # it would advise installing that package
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("bitsandbytes")
        finally:
            log.disabled = False
            del sys.modules["kernels"]
            if found:
                sys.modules["kernels"] = found
    return importlib.import_module(name)


class PreciseHead(nn.Linear):
    """Computes in its own dtype, under autocast too. A bf16 head alone takes Pythia's loss from 4.5 to 6."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))


def keep_head_precise(lm: Any) -> None:
    if type(lm.get_output_embeddings()) is nn.Linear:
        lm.get_output_embeddings().__class__ = PreciseHead


def head_alone(lm: Any, hidden: Tensor) -> Tensor:
    """The logits of (N, d) final states, with whatever the original model does to them, such as Gemma 2's cap."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    headless = copy.copy(lm)
    headless._modules = lm._modules | {lm.base_model_prefix: lambda *_, **__: BaseModelOutputWithPast(hidden[None])}
    return type(lm).forward(headless, inputs_embeds=hidden[None]).logits[0]


def keep_convolutions_plain(lm: Any) -> None:
    """Where the package causal-conv1d is installed, LFM2 calls its kernels, and those take only widths 2 to 4."""
    for module in lm.modules():
        if type(module).__name__ == "Lfm2ShortConv" and module.conv.kernel_size[0] > 4:
            module.__class__ = ShortConvolution


class ShortConvolution(nn.Module):
    """LFM2's gated convolution, by torch's own kernel. It takes no mask, since our texts need none."""

    def forward(self: Any, hidden_states: Tensor, cache: Any = None, **_: Any) -> Tensor:
        T = hidden_states.shape[1]
        in_gate, out_gate, x = self.in_proj(hidden_states).mT.chunk(3, dim=1)  # (B, d, T) each
        x = in_gate * x
        if cache is not None:  # which puts the last few positions in front
            x = cache.update_conv_state(x, self.layer_idx, conv_kernel_size=self.conv.kernel_size[0])
        end = x.shape[2]
        mixed = self.conv(x)[:, :, end - T : end]  # it pads both sides, so its later outputs would look ahead
        return self.out_proj((out_gate * mixed).mT.contiguous())


def check_vocabulary(tokenizer: Any, lm: Any) -> None:
    """Special tokens may lie beyond the model's, as Gemma 3's for images does."""
    size = lm.get_input_embeddings().num_embeddings
    if len(tokenizer) > size:
        spare = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        spare -= {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        if not spare.issuperset(range(size, len(tokenizer))):
            raise UserError(f"the tokenizer has {len(tokenizer)} tokens, more than the model's {size}: is it its own?")


# ---- Speed and memory. A script turns each of these on by name


def use_cpu_tricks(model: Any, args: Args) -> None:
    """On a CPU, dropout and T5's feed-forward block become the two classes below."""
    if model.lm.device.type != "cpu":
        return
    may_be_sparse = args.dtype == "fp32" and not args.compile
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
        is_relu_block = type(module).__name__ == "T5DenseActDense" and type(module.act) is nn.ReLU
        if is_relu_block and may_be_sparse:
            module.__class__ = SparseBlock


def choose_threads(lm: Any) -> None:
    """A tiny model gains little from a second thread, and is ten times slower on two if another job holds a core."""
    is_tiny = lm.config.get_text_config(decoder=True).hidden_size <= 128
    if is_tiny and lm.device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        CLEANUP.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)


class Dropout(nn.Dropout):
    """On a CPU, torch draws Bernoulli numbers several times more slowly than uniform ones."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1:
            return super().forward(x)
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)


class SparseBlock(nn.Module):
    """T5's feed-forward block, for a CPU. Some 95% of what a trained one's ReLU gives is zero, and is passed over."""

    def forward(self: Any, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)  # (N, d)
        h = self.wi(flat).relu_()  # (N, inner)
        rows, columns = h.nonzero().T.contiguous()
        if len(rows) > 0.15 * h.numel():
            return self.wo(self.dropout(h)).view_as(x)
        values = Nonzeros.apply(flat, self.wi.weight, h.detach()[rows, columns], rows, columns)
        return sparse_product(self.dropout(values), rows, columns, len(flat), self.wo.weight.T).view_as(x)


class Nonzeros(torch.autograd.Function):
    """Gives some `values` of x @ weight.T their gradient, at a cost that goes by their number."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, rows, columns)
        ctx.N = len(x)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, rows, columns = ctx.saved_tensors
        of_weight = None
        if x is not None:
            by = columns.argsort(stable=True)
            of_weight = sparse_product(grad[by], columns[by], rows[by], len(weight), x)
        return sparse_product(grad, rows, columns, ctx.N, weight), of_weight, None, None, None


def sparse_product(values: Tensor, rows: Tensor, columns: Tensor, N: int, dense: Tensor) -> Tensor:
    """A matrix of N rows, given by its nonzeros in the order of their rows, times `dense`."""
    starts = torch.searchsorted(rows, torch.arange(N))
    return F.embedding_bag(columns, dense.contiguous(), starts, mode="sum", per_sample_weights=values)


def has_flash(x: Tensor) -> bool:
    """Whether SDPA has a lean kernel for grouped keys like these. Its other choice holds all T x T scores."""
    return not x.is_cuda or (x.dtype != torch.float32 and torch.cuda.get_device_capability(x.device) >= (8, 0))


def compile_layers(model: nn.Module) -> None:
    """Layer by layer: all layers share one graph, and the Python around them stays free."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
            # A hook's side effect would leave a whole recomputed layer uncompiled, so compile within the hooks.
            for child in layer.children():
                for part in child if isinstance(child, nn.ModuleList) else [child]:
                    part.forward = torch.compile(part.forward, dynamic=True)
        elif isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)


def should_recompute(lm: Any, tokens: int, args: Args) -> bool:
    """Whether to rerun the layers in the backward pass: as --recompute says or, without it, if memory is short."""
    if args.recompute is not None:
        return args.recompute
    config = lm.config.get_text_config(decoder=True)
    size = tokens * config.num_hidden_layers * config.hidden_size
    is_short = size > 2**26
    if lm.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(lm.device)
        activations = size * (180 if args.dtype == "fp32" else 90)  # bytes, as counted on a 7B model
        trained = sum(weight.numel() for weight in lm.parameters() if weight.requires_grad)
        is_short = activations + 12 * trained > 0.7 * free  # 12 bytes for a gradient and Adam's two means
    if is_short:
        say("memory is short, so activation checkpointing is on; --recompute False is faster")
    return is_short


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) on the groups marked `muon`, and AdamW on the rest, as one optimizer with one rate.

    The settings and the update are torch.optim.Muon's. That takes one matrix at a time, which on a small model costs
    as much as the forward pass, so here the matrices of one shape are stacked.
    """

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        muon = functools.partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
        adam = functools.partial(torch.optim.AdamW, betas=betas, fused=True)
        kinds: list[Any] = [muon if group.get("muon") else adam for group in groups]
        self.parts = [kind([group], lr, weight_decay=weight_decay) for kind, group in zip(kinds, groups, strict=True)]
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            if group.get("muon"):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for shape in dict.fromkeys(weight.shape for weight in weights):
                    alike = [weight for weight in weights if weight.shape == shape]
                    for stack in chunks(alike, max(2**24 // shape.numel(), 1)):  # a stack is copied several times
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
        updates = orthogonalise(torch.stack(nesterov), group)
        updates = updates.to(weights[0], memory_format=torch.contiguous_format)
        rate = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5  # as large a step as AdamW's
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


# ---- What servers and converters need


def for_serving(tokenizer: Any, causal: bool) -> Any:
    """A copy that reads special tokens as the base's does and, for a causal model, pads a batch on the left."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.split_special_tokens = False
    tokenizer.init_kwargs.pop("split_special_tokens", None)
    if causal:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content, which is then written back."""
    content = json.loads(path.read_text(encoding="utf-8"))
    yield content
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def suit_transformers_4(folder: Path) -> None:
    """Servers and converters often have it. It would crash on the tokenizer, and misread the config in silence."""
    with editing(folder / "tokenizer_config.json") as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings["tokenizer_class"] == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # it would add token_type_ids
            splitter = json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"] or {}
            if splitter.get("add_prefix_space"):
                settings["add_prefix_space"] = True
    if not (folder / "config.json").exists():  # only what was trained
        return
    with editing(folder / "config.json") as config:
        is_tied = config.get("tie_word_embeddings", True)
        config["tie_word_embeddings"] = config.get("scale_decoder_outputs", is_tied)  # there, T5's two are one setting
        add_old_rope_names(config)
        for part in config.keys() & {"text_config", "encoder", "decoder"}:
            add_old_rope_names(config[part])


def add_old_rope_names(config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters") or {}
    if "full_attention" in rope:  # Gemma 3 has two
        config["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
        rope = rope["full_attention"]
    if rope.get("rope_type", "default") not in ("default", "proportional"):  # the latter is Gemma 4's own
        config["rope_scaling"] = rope
    if "rope_theta" in rope:
        config["rope_theta"] = config["rotary_emb_base"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = config["rotary_pct"] = rope["partial_rotary_factor"]
