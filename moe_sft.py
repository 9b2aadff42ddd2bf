"""A dense LM becomes a mixture of adapter experts, fine-tuned on instructions over a 4-bit base (QLoRA).

No feed-forward block is copied. Each gains E small adapters and a router: the router reads the block's input and picks
k of them, and they read the block's output and add to it. The adapters start at zero, so training begins at the dense
model. The base stays frozen in NF4, with LoRA on its projections. Wu, Zheng, He and Yu, arXiv 2401.02731 (Camelidae).

    torchrun moe_sft.py                                    # demo: SmolLM2-135M learns four small skills
    torchrun --nproc_per_node 8 moe_sft.py --model Qwen/Qwen2.5-7B --data chats.jsonl --out out/qwen
    torchrun moe_sft.py --out out/qwen --generate questions.txt > answers.jsonl
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import itertools
import json
import math
import runpy
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if not all(map(importlib.util.find_spec, ["common", "nanokit"])):
    raise SystemExit("error: common.py or nanokit/ is missing: copy both here, or `pip install -e .` in their repo")


import common
from common import Args, UserError, say, warn
from nanokit import flags, granite, released, speed
from nanokit.console import entry_point, interrupted, progress
from nanokit.exports import export_dtype, for_serving, make_portable, mend_adapter, write_readme
from nanokit.flags import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE
from nanokit.hooks import around
from nanokit.models import (
    advice_on,
    check_vocabulary,
    frozen,
    keep_head_precise,
    keep_lora_inputs,
    pretrained_tokenizer,
)
from nanokit.origin import origin, trains
from nanokit.paths import place
from nanokit.prepare.chats import read_questions, says_something
from nanokit.prepare.instructions import Data, load_data
from nanokit.prepare.templates import REFERENCE_TEMPLATE, Example, Template
from nanokit.run import Run
from nanokit.steps import chunks, global_batch, learning_rate, order, pad, seed_dropout, to_device

# ---- The method. B examples packed into one row of N tokens, width d, E experts of width r, k chosen, vocabulary V.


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

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """`x` is the feed-forward block's input and `h` its output, both (N, d)."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 would make ties of close choices
            logits = self.router(x.to(self.router.weight.dtype)).float()  # (N, E)
        top, chosen = logits.topk(self.k)  # (N, k)
        gates = top.softmax(-1)  # (N, k)
        if self.choices is not None:
            self.choices.append((logits, chosen))

        mix = self.dense
        if self.can_group(h):  # the same sum, faster
            mix = self.grouped
        dropped = self.dropout(self.reads(x, h))
        weights = (self.scale * gates).to(self.up.dtype)
        added = mix(dropped, weights, chosen)  # (N, d)
        return h + added.to(h.dtype)

    def reads(self, x: Tensor, h: Tensor) -> Tensor:
        return h

    def activation(self, inner: Tensor) -> Tensor:
        return F.gelu(inner)

    def dense(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """The definition: all experts as one wide adapter, with a gate of zero on those that weren't chosen."""
        E = len(self.up)
        down = self.down.flatten(0, 1)  # (E r, d)
        up = self.up.flatten(0, 1)  # (E r, d)
        all_gates = gates.new_zeros(len(h), E)
        all_gates = all_gates.scatter(1, chosen, gates)  # (N, E)

        inner = F.linear(h, down).unflatten(1, (E, -1))
        by_expert = self.activation(inner)  # (N, E, r)
        gated = by_expert * all_gates[..., None]
        return gated.flatten(1) @ up  # (N, d)

    # The rest of this class is a speed trick and two hooks. It stands here because exports get a copy of the class.

    def can_group(self, h: Tensor) -> bool:
        """On most GPUs, `grouped_mm` makes the host wait."""
        _, r, d = self.up.shape
        aligned = r % 8 == 0 and d % 8 == 0
        return aligned and h.is_cpu and not torch.compiler.is_compiling()

    def grouped(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """The same sum in k / E of the work, on tokens sorted by expert."""
        experts, order = chosen.flatten().sort(stable=True)  # (N k,)
        all_experts = torch.arange(len(self.up))
        ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)  # (E,)
        tokens = order // self.k
        inputs = h.to(self.up.dtype).index_select(0, tokens)  # (N k, d)
        weights = gates.flatten().index_select(0, order)  # (N k,)
        inner = F.grouped_mm(inputs, self.down.mT, offs=ends)  # (N k, r)
        gated = self.activation(inner) * weights[:, None]
        outer = F.grouped_mm(gated, self.up, offs=ends)  # (N k, d)
        total = outer.new_zeros(h.shape)
        return total.index_add_(0, tokens, outer)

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


class SwiGLUExperts(Experts):
    """--expert swiglu: small feed-forward blocks that read x, as a stock mixture of experts has them.

    x is small, and SwiGLU multiplies two small numbers, so as it stands such an expert never learns. It therefore reads
    x at unit size and writes at the size of h. Both sizes are measured once, and the export folds them into weights.
    """

    def __init__(self, d: int, args: Args) -> None:
        super().__init__(d, args)
        E, r, _ = self.up.shape
        self.down = nn.Parameter(torch.empty(E, 2 * r, d).uniform_(-(d**-0.5), d**-0.5))  # gates, then values
        self.x_size = nn.Buffer(torch.ones(()))
        self.h_size = nn.Buffer(torch.ones(()))

    def reads(self, x: Tensor, h: Tensor) -> Tensor:
        return x / self.x_size

    def activation(self, inner: Tensor) -> Tensor:
        gate, value = inner.chunk(2, dim=-1)
        return F.silu(gate) * value * self.h_size


class Batch(NamedTuple):
    lengths: list[int]  # of the B examples, on the host
    tokens: Tensor  # (1, N)
    positions: Tensor  # (1, N), from 0 again in each example
    members: Tensor  # (B, N), 1 where a token belongs to an example
    scored: Tensor  # the places whose next token is scored
    targets: Tensor  # those next tokens


class Losses(NamedTuple):
    """The loop minimises entropy + balance_coef x balance. Both are summed over the scored tokens."""

    entropy: Tensor
    balance: Tensor
    counts: Tensor  # (layers, E), of the routing choices


class MoE(nn.Module):
    """The base is frozen, in 4 bits by default. LoRA, the routers and the adapters learn."""

    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm = lm  # with LoRA, and with the experts hooked onto its layers
        self.args = args
        self.experts = lm.get_base_model().experts
        self.attention = "packed"  # how a row's examples are kept from seeing each other: see `run_packed`

    def forward(self, batch: Batch, shares: Tensor | None = None) -> Losses:
        with collecting(self.experts) as choices:
            hidden = self.hidden_states(batch)  # (N, d)
        hidden = hidden.index_select(0, batch.scored)
        entropy = self.cross_entropy(hidden, batch.targets)

        balance = torch.zeros_like(entropy)  # plain QLoRA has none
        counts = entropy.new_zeros(0, 0)
        if self.experts:
            logits, chosen = stack_choices(choices)  # (layers, N, E) and (layers, N, k)
            balance, counts = balance_loss(logits, chosen, batch, shares)
        return Losses(entropy, balance, counts)

    def hidden_states(self, batch: Batch) -> Tensor:
        lm = self.lm.get_base_model()
        return run_packed(lm if self.attention == "stock" else lm.base_model, batch, self.attention)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float() if self.attention == "stock" else head_logits(self.lm, hidden)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, chunk_logits: int = 2**24) -> Tensor:
        """The plain summed loss, without ever holding all (N, V) logits."""
        return chunked_loss(self, hidden, targets, chunk_logits)


def balance_loss(
    logits: Tensor,  # (layers, N, E)
    chosen: Tensor,  # (layers, N, k)
    batch: Batch,
    shares: Tensor | None = None,  # (layers, E)
) -> tuple[Tensor, Tensor]:
    """E x the sum over experts of f x P, in each layer: 1 when the load is even, and E / k when it has collapsed.

    P is an expert's mean probability, and f its share of the choices. By default the loop passes `shares`, which is f
    over the whole of the previous update. Then only the update must be even, and an example may keep to a few experts.
    Without it, f is each example's own.
    """
    E = logits.shape[2]
    with torch.autocast(logits.device.type, enabled=False):
        # A product with `members` sums over each example's tokens.
        members = batch.members  # (B, N)
        lengths = members.sum(1, keepdim=True)  # (B, 1)
        picked = torch.zeros_like(logits).scatter(2, chosen, 1.0)  # (layers, N, E)
        counts = members @ picked  # (layers, B, E)
        probabilities = logits.softmax(-1)
        P = members @ probabilities / lengths  # (layers, B, E)
        if shares is None:
            f = counts / counts.sum(2, keepdim=True)
            by_layer = (f * P).sum(2)  # (layers, B)
            balance = E * by_layer.mean(0)  # (B,)
        else:
            # E sum f P = 1 + E sum (f - 1 / E) P, since P adds up to 1.
            # In this form an even load has no gradient at all, and no rounding noise for Adam to magnify.
            f = shares[:, None]
            excess = f - 1 / E
            by_layer = (excess * P).sum(2)
            balance = 1 + E * by_layer.mean(0)

        # An example weighs as much as in the cross-entropy, however the update is divided.
        scored_members = members.index_select(1, batch.scored)
        weights = scored_members.sum(1)  # (B,)
        return balance @ weights, counts.sum(1)


# ---- Training


@entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = Run(args, __file__)
    scaler = common.precision(args, device)
    template = Template(pretrained_tokenizer(args.model, args, cache_dir=args.cache_dir), args.template)
    if template.tokenizer.chat_template and "template" not in origin(args).given:
        warn("using the paper's ### Human form, though the tokenizer has its own: see --template chat")
    data = {} if args.generate or args.export else load_data(args, template)
    model = build_model(args, device, dequantise=bool(args.export))
    check_vocabulary(template.tokenizer, model.lm, used=[*template.prompts(["a"])[0], *template.stops])
    run.restore(model)
    if args.generate:
        generate_file(model, template, args)
        return {}
    if args.export:
        export_merged(model, template, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, template, data, {}))

    if args.expert == "swiglu" and not any(name.endswith("x_size") for name in run.saved.get("model", {})):
        measure_sizes(model, data["train"][:4])
    if args.steps < 0:
        args.steps = math.ceil(args.epochs * len(data["train"]) / global_batch(args))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(weights, args)
    shares = torch.full((len(model.experts), args.num_experts), 1 / max(args.num_experts, 1), device=device)
    run.start(model, optimizer, scaler, data["train"].about["fingerprint"], also=dict(shares=shares))
    check_end_token(model, template)
    if run.step == 0:
        show_answers(model, template, data["val"], "before")
    elif OPTIMIZERS[args.optim]:
        repage(optimizer)
    speed.use_faster_dropout(model)
    if args.compile:
        speed.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(data["train"], args, run.step + 1, device)
    for step in run.steps():
        lr = learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(len(batch.targets) for batch in batches))
        loss = torch.zeros((), device=device)
        balance = torch.zeros((), device=device)
        objective = torch.zeros((), device=device)
        counts = torch.zeros_like(shares)
        for micro, batch in enumerate(batches):
            seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    losses = ddp(batch, shares if args.balance == "update" else None)
                    part = (losses.entropy + args.balance_coef * losses.balance) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += losses.entropy.detach() / scored
            balance += losses.balance.detach() / scored
            objective += part.detach()
            counts += losses.counts
        batches = fetch(data["train"], args, step + 1, device)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
            all_counts = common.summed(counts)
            shares.copy_(all_counts / all_counts.sum(1, keepdim=True))
        scaler.update()
        optimizer.zero_grad()
        run.count(scored, finite)

        if run.due(args.log_every):
            totals = common.total(objective.item(), balance.item())
            run.log_training(loss, lr, grad_norm, objective=totals[0], balance=totals[1], **load_summary(counts))
        if run.due(args.eval_every):
            run.log_validation(*validate(model, data))
        stop = interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, template, data, run.best_metrics))
    export(model, template.tokenizer, run)
    return results


def build_optimizer(weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    beta2 = args.adam_beta2
    if beta2 is None:
        beta2 = 0.99 if "lion" in args.optim else 0.999
    settings: dict[str, Any] = dict(lr=args.lr, betas=(0.9, beta2), weight_decay=args.weight_decay)
    name = OPTIMIZERS[args.optim]
    if not name:
        return torch.optim.AdamW(weights, **settings, fused=True)
    import bitsandbytes

    optimizer = getattr(bitsandbytes.optim, name)(weights, **settings)
    optimizer.load_state_dict = functools.partial(optimizer.load_state_dict, move_to_device=False)  # see `repage`
    return optimizer


def repage(optimizer: Any) -> None:
    """A loaded state waits on the host. It goes to the device a tensor at a time, paged if this device can."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name in ("state1", "state2"):
                state[name] = optimizer.get_state_buffer(weight, value.dtype).copy_(value)
            elif isinstance(value, Tensor):
                state[name] = value.to(weight.device)


def fetch(data: Sequence[Example], args: Args, step: int, device: torch.device) -> list[Batch]:
    """This rank's micro-batches for an update."""
    count = global_batch(args)
    examples = [data[i] for i in order(len(data), args.seed, (step - 1) * count, count)]
    most = args.pass_tokens
    if most is None and device.type == "cpu":  # where longer passes gain little
        most = 512
    parts = []
    for micro_batch in chunks(examples, args.batch_size):
        parts += passes(micro_batch, most or math.inf)
    return [collate(part, device) for part in common.share(parts)]


def passes(examples: Sequence[Example], most: float) -> list[list[Example]]:
    """A micro-batch in parts of at most so many tokens, or of one example. Only one part's activations are held."""
    parts: list[list[Example]] = []
    room = 0.0
    for example in examples:
        if len(example.tokens) > room:
            parts.append([])
            room = most
        parts[-1].append(example)
        room -= len(example.tokens)
    return parts


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    """Pack examples into one row. An example's last token is only a target, so it isn't fed."""
    lengths = [len(example.tokens) - 1 for example in examples]
    tokens = np.concatenate([example.tokens[:-1] for example in examples], dtype=np.int64)
    targets = np.concatenate([example.tokens[1:] for example in examples], dtype=np.int64)
    scored = np.flatnonzero(np.concatenate([example.scored[1:] for example in examples]))
    positions = np.concatenate([np.arange(n) for n in lengths])
    members = np.repeat(np.eye(len(lengths), dtype=np.float32), lengths, axis=1)
    arrays = tokens[None], positions[None], members, scored, targets[scored]
    return Batch(lengths, *(to_device(array, device) for array in arrays))


# ---- Collecting the routing, and speed tricks

Choices = list[list[tuple[Tensor, Tensor]]]  # for each layer, the logits and the chosen experts of each call


@contextmanager
def collecting(layers: Any) -> Iterator[Choices]:
    choices: Choices = [[] for _ in layers]
    for experts, calls in zip(layers, choices, strict=True):
        experts.choices = calls
    try:
        yield choices
    finally:
        for experts in layers:
            experts.choices = None  # or a recomputed layer would keep its activations alive


def stack_choices(choices: Choices) -> tuple[Tensor, Tensor]:
    calls = [call for layer in choices for call in layer]
    logits = torch.cat([logits for logits, _ in calls])
    chosen = torch.cat([chosen for _, chosen in calls])
    return logits.unflatten(0, (len(choices), -1)), chosen.unflatten(0, (len(choices), -1))


def head_logits(lm: Any, hidden: Tensor) -> Tensor:
    """The head in fp32, with what Cohere, Granite and Gemma do after it. `enable_packing` catches any other."""
    scale = getattr(lm.config, "logit_scale", None) or 1
    scale /= getattr(lm.config, "logits_scaling", 1)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = lm.get_output_embeddings()(hidden.float() * scale)
    cap = getattr(lm.config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits


def chunked_loss(model: MoE, hidden: Tensor, targets: Tensor, chunk_logits: int) -> Tensor:
    """A frozen head lets each chunk of logits give its gradient at once, and be freed."""
    if model.lm.get_output_embeddings().weight.requires_grad:
        return F.cross_entropy(model.logits(hidden), targets, reduction="sum")
    rows = max(chunk_logits // model.lm.config.vocab_size, 256)
    loss = hidden.new_zeros((), dtype=torch.float32)
    grads: list[Tensor] = []
    for chunk, wanted in zip(hidden.detach().float().split(rows), targets.split(rows), strict=True):
        chunk.requires_grad_(hidden.requires_grad)
        with torch.autocast(hidden.device.type, enabled=False):  # the backward pass too: it has no loss scale yet
            part = F.cross_entropy(model.logits(chunk), wanted, reduction="sum")
            if hidden.requires_grad:
                grads += torch.autograd.grad(part, chunk)
        loss = loss + part.detach()
    if not grads:
        return loss
    # The added term is zero, and its gradient is the one just taken.
    return loss + ((hidden - hidden.detach()) * torch.cat(grads)).sum()


def run_packed(backbone: Any, batch: Batch, attention: str) -> Tensor:
    """The (N, d) final hidden states. `enable_packing` chooses the attention:

    packed   one pass over the row, whose attention loops over the examples
    varlen   the same, with one CUDA kernel in place of that loop
    apart    a pass for each example, where other layers than attention mix positions too
    stock    the same through the whole model, whose head we can't copy. It gives (N, V) logits in place of states
    """
    if attention in ("apart", "stock"):
        examples = batch.tokens.split(batch.lengths, dim=1)
        return torch.cat([backbone(tokens, use_cache=False)[0][0] for tokens in examples])
    no_mask = batch.members.new_zeros(1, 1, 1, 1)  # any 4-D mask keeps transformers from building an (N, N) one
    packed = dict(attention_mask=no_mask, position_ids=batch.positions, lengths=batch.lengths, use_cache=False)
    if attention == "varlen":
        packed["bounds"] = to_device(np.cumsum([0, *batch.lengths], dtype=np.int32), batch.tokens.device)
    return backbone(batch.tokens, **packed).last_hidden_state[0]


def packed_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, lengths: list[int] | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Each example of a packed row attends to itself alone, at its own cost. q is (1, heads, N, width)."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    if lengths is None:  # generation
        return attend(module, q, k, v, mask, **options)
    bounds = options.pop("bounds", None)
    window = options.get("sliding_window") or math.inf
    if bounds is not None and max(lengths) <= window and not options.get("dropout"):
        return flash_attention(q, k, v, bounds, max(lengths), options.get("scaling")), None
    outputs = []
    for n, *example in zip(lengths, q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True):
        band = None
        if n > window:
            band = q.new_ones(1, 1, n, n, dtype=torch.bool).tril().triu(1 - int(window))
        outputs.append(attend(module, *example, band, **options)[0])
    return torch.cat(outputs, dim=1), None


def flash_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, scale: float | None) -> Tensor:
    """All examples in one kernel, on Ampere and later in half precision."""
    from torch.nn.attention import varlen

    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))  # (N, heads, width)
    causal: dict[str, Any] = dict(scale=scale, window_size=(-1, 0), enable_gqa=True)
    out: Any = varlen.varlen_attn(q, k, v, bounds, bounds, longest, longest, **causal)
    return out[None]


def probe(model: MoE) -> tuple[Tensor, Tensor]:
    """The logits of two packed examples, and the gradient of the second's with respect to both's embeddings."""
    rows = np.arange(10, 26).reshape(2, 8)
    batch = collate([Example(row, row > 0) for row in rows], model.lm.device)
    embedded: list[Tensor] = []

    def track(embedding: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.lm.get_input_embeddings().register_forward_hook(track):
        with common.autocast(model.args, model.lm.device):
            logits = model.logits(model.hidden_states(batch))  # (14, V)
        second = logits[7:].log_softmax(-1)[:, 10].sum()
        gradients = torch.autograd.grad(second, embedded, materialize_grads=True)
    return logits.detach(), torch.cat(gradients, dim=1)[0].float()


@torch.no_grad()
def enable_packing(model: MoE) -> None:
    """Choose the fastest way that proves, on this very model, to give the stock logits."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("packed", packed_attention)
    AttentionMaskInterface.register("packed", AttentionMaskInterface()["sdpa"])
    args = model.args
    lm = model.lm
    own = lm.config._attn_implementation
    rows = torch.arange(10, 26, device=lm.device).view(2, 8)[:, :-1]  # as many tokens at once as `probe` has
    with common.blame(f"can't train {args.model}, a {type(lm.get_base_model()).__name__}"):
        with common.autocast(args, lm.device):
            together = lm(rows, use_cache=False).logits
            apart = torch.cat([lm(row[None], use_cache=False).logits for row in rows])

    model.attention = "packed"
    with speed.Proof("packing examples into one row", args) as proof:
        lm.set_attn_implementation("packed")
        logits, gradient = probe(model)
        if gradient[:7].any():  # exactly zero in any precision, if examples are independent
            raise ValueError("they leak into each other")
        proof.check(logits, together)
    if proof.holds:
        if args.dtype != "fp32" and lm.device.type == "cuda":
            try_varlen(model, logits, gradient)
        return

    lm.set_attn_implementation(own)
    model.attention = "apart"
    with speed.Proof("running the head on scored tokens only", args) as proof:
        proof.check(probe(model)[0], apart)
    if not proof.holds:
        model.attention = "stock"


def try_varlen(model: MoE, logits: Tensor, gradient: Tensor) -> None:
    """Keep the one-kernel attention only if this card has it, and it is attention.

    The kernel is compared alone. Through many layers in half precision, its rounding would pass for an error.
    """
    model.attention = "varlen"
    with speed.Proof("the variable-length attention kernel", model.args) as proof:
        numbers = torch.arange(3 * 2 * 14 * 64, device=logits.device).square().sin()
        q, k, v = numbers.view(3, 1, 2, 14, 64).to(common.DTYPES[model.args.dtype])
        bounds = torch.tensor([0, 7, 14], dtype=torch.int32, device=logits.device)
        in_a_loop, _ = packed_attention(nn.Identity(), q, k, v, None, [7, 7], scaling=0.3)
        proof.check(flash_attention(q, k, v, bounds, 7, 0.3), in_a_loop)
        new_logits, new_gradient = probe(model)
        if new_gradient[:7].any() or not speed.is_near(new_logits, logits, 0.5):
            raise ValueError("the model doesn't run on it as on the plain one")
    if not proof.holds:
        model.attention = "packed"


# ---- Building the model

# Where multimodal checkpoints keep the weights of their language model.
TEXT_KEYS = {r"^(?:model\.)?language_model\.lm_head": "lm_head", r"^(?:model\.)?language_model\.(?:model\.)?": "model."}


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


@torch.no_grad()
def measure_sizes(model: MoE, examples: Sequence[Example]) -> None:
    """For SwiGLU experts that have none yet. The median token's, since a few tokens have huge states."""

    def measure(experts: Any, forward: Any, x: Tensor, h: Tensor) -> Tensor:
        for size, states in ((experts.x_size, x), (experts.h_size, h)):
            size.copy_(states.float().square().mean(1).sqrt().median())
        return h

    with ExitStack() as hooks, common.autocast(model.args, model.lm.device):
        for experts in model.experts:
            hooks.enter_context(around(experts, functools.partial(measure, experts)))
        model.eval().hidden_states(collate(examples, model.lm.device))


def load_base(args: Args, device: torch.device) -> Any:
    import transformers

    options: dict[str, Any] = dict(device_map={"": device}, cache_dir=args.cache_dir)
    if args.bits:
        compute = common.DTYPES[args.dtype]
        nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=compute)
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    is_export = Path(args.model, MODELING_FILE).exists()
    if is_export:  # we take its stock part, and attach the experts ourselves
        settings = json.loads(Path(args.model, "config.json").read_text())
        del settings["auto_map"]
        settings |= settings.pop("adapter_experts")["stock"]
        options["config"] = transformers.AutoConfig.for_model(**settings)
    else:
        with common.blame(f"can't load --model {args.model} {advice_on(args.model)}"):
            found = dict(cache_dir=args.cache_dir, trust_remote_code=args.trust_remote_code)
            config = transformers.AutoConfig.from_pretrained(args.model, **found)
        if vars(args).get("expert") == "swiglu":
            granite.check_family(config.get_text_config(), args.model)
        if config.get_text_config() is not config:
            say(f"{args.model} is a multimodal {config.model_type}: only its language model is trained and exported")
            text = config.get_text_config()
            text.tie_word_embeddings = getattr(config, "tie_word_embeddings", text.tie_word_embeddings)
            options |= dict(config=text, key_mapping=TEXT_KEYS)
    with ExitStack() as restore:
        if is_export:  # transformers would report the experts as left out
            restore.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        base = frozen(transformers.AutoModelForCausalLM, args.model, args, **options)
    if "key_mapping" in options:
        base.was_multimodal = True
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # that kernel repacks the weights and has no gradient
    return base


def build_model(args: Args, device: torch.device, dequantise: bool = False) -> MoE:
    import peft

    base = load_base(args, device)
    name = type(base).__name__
    limit = getattr(base.config, "max_position_embeddings", math.inf)
    if args.max_length > limit:
        raise UserError(f"--max_length {args.max_length} is beyond the model's {limit} positions")
    adds_residual = base.config.model_type == "bloom"  # inside its block, whose output is then no h
    if args.num_experts and (adds_residual or not feed_forward_layers(base)):
        raise UserError(f"can't attach experts to {args.model}: {name} has no plain dense mlp, or fc1 and fc2")
    if args.bits and dequantise:
        base = base.dequantize(torch.float32)

    # LoRA first: its targets would catch the routers, and it freezes all that isn't its own.
    lora = dict(r=args.lora_r, lora_alpha=args.lora_alpha, lora_dropout=args.dropout, target_modules="all-linear")
    with common.blame(f"can't put LoRA on {args.model}, a {name}"):
        lm = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    keep_lora_inputs(lm)
    attach_experts(base, args)
    base.experts.to(device)
    speed.settle_recompute(base, args.batch_size * args.max_length, args)
    model = MoE(lm, args).eval()
    if not vars(args).get("export"):
        keep_head_precise(base)
        enable_packing(model)
    return model


@torch.no_grad()
def check_end_token(model: MoE, template: Template) -> None:
    """Tokens that a base model never met keep like rows in its head, and a frozen head can't tell those apart."""
    head = model.lm.get_output_embeddings().weight  # (V, d)
    distances = torch.cat([(rows - head[template.end]).norm(dim=1) for rows in head.split(4096)])
    nearest = distances.kthvalue(2).values  # after itself
    if nearest < 0.05 * distances.median():
        token = template.tokenizer.decode([template.end])
        advice = "use the instruction-tuned model, or --template reference"
        warn(f"{model.args.model} seems never to have learned {token}, so answers may not stop: {advice}")


# ---- Evaluation and generation


def load_summary(counts: Tensor, prefix: str = "") -> dict[str, Any]:
    """Each layer's shares of the routing choices, and the extremes as multiples of an even share."""
    if not counts.numel():
        return {}
    totals = np.reshape(common.total(*counts.flatten().tolist()), counts.shape)
    shares = totals / totals.sum(1, keepdims=True)
    summary = dict(min_load=shares.min().item() * shares.shape[1], max_load=shares.max().item() * shares.shape[1])
    return {prefix + name: value for name, value in (summary | dict(expert_load=shares.round(4).tolist())).items()}


@torch.no_grad()
def evaluate(model: MoE, data: list[Example], split: str) -> dict[str, Any]:
    args = model.args
    device = model.lm.device
    size = model.args.eval_batch_size or model.args.batch_size
    loss = torch.zeros((), dtype=torch.float64, device=device)
    counts = loss.new_zeros(len(model.experts), args.num_experts)
    model.eval()
    for examples in progress(common.share(chunks(data, size)), "evaluating"):
        with common.autocast(args, device):
            losses = model(collate(examples, device))
        loss += losses.entropy
        counts += losses.counts
    scored = sum(int(example.scored[1:].sum()) for example in data)
    return {f"{split}_loss": common.total(loss.item())[0] / scored} | load_summary(counts, f"{split}_")


def validate(model: MoE, data: Data) -> tuple[dict[str, Any], float]:
    metrics = evaluate(model, data["val"], "val")
    return metrics, -metrics["val_loss"]


def final_results(model: MoE, template: Template, data: Data, known: dict[str, Any]) -> dict[str, float]:
    """`known` is the validation of these same weights, if it has been done."""
    results = known or (evaluate(model, data["val"], "val") if "val" in data else {})
    results = results | (evaluate(model, data["test"], "test") if "test" in data else {})
    show_answers(model, template, data.get("val", []), "after" if not model.args.eval_only else "answers")
    load = results.get("val_expert_load")
    if load:
        extremes = f"{results['val_min_load']:.2f} to {results['val_max_load']:.2f} of an even share"
        say(f"experts' load: {extremes}; in the last layer " + " ".join(f"{share:.0%}" for share in load[-1]))
    return {name: value for name, value in results.items() if not isinstance(value, list)}


@torch.no_grad()
def generate(model: MoE, template: Template, prompts: list[np.ndarray]) -> list[str]:
    """An answer to each prompt, in order, on every rank."""
    args = model.args
    lm = model.eval().lm
    tokenizer = template.tokenizer
    size = args.eval_batch_size or max(args.batch_size, 8)
    stops = template.stops
    by_length = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    options = dict(max_new_tokens=args.max_new_tokens, eos_token_id=stops, pad_token_id=stops[0], use_cache=True)
    sampling = dict(do_sample=True, temperature=args.temperature, top_p=args.top_p, top_k=0)
    options |= sampling if args.temperature else dict(do_sample=False)
    done: list[tuple[int, str]] = []
    for rows in progress(common.share(chunks(by_length, size)), "generating"):
        backwards = pad([prompts[i][::-1] for i in rows], stops[0])
        tokens, mask = (to_device(array, lm.device).flip(1) for array in backwards)  # padded on the left
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(input_ids=tokens, attention_mask=mask.long(), **options)[:, tokens.shape[1] :]
        answers = [list(itertools.takewhile(lambda token: token not in stops, row)) for row in out.tolist()]
        done += zip(rows, map(tokenizer.decode, answers), strict=True)
    return [answer.removeprefix(" ") for _, answer in sorted(common.gather(done))]


def show_answers(model: MoE, template: Template, data: list[Example], title: str) -> None:
    prompts = [tokens[: max(scored.argmax(), 1)] for tokens, scored in data[: model.args.show_examples]]
    for prompt, answer in zip(prompts, generate(model, template, prompts), strict=True):
        say(f"{title}: {template.tokenizer.decode(prompt, skip_special_tokens=True)[-80:]!r} -> {answer!r}")


def generate_file(model: MoE, template: Template, args: Args) -> None:
    chats = read_questions(Path(args.generate))
    room = getattr(model.lm.config, "max_position_embeddings", 2**31) - args.max_new_tokens
    if room < 1:
        raise UserError(f"--max_new_tokens {args.max_new_tokens} leaves the model no positions for a prompt: lower it")
    asked = [i for i, chat in enumerate(chats) if any(map(says_something, chat.messages))]
    with common.blame(f"the chat template refuses a record of {args.generate}"):
        prompts = template.chat_prompts([chats[i] for i in asked])
    cut = sum(len(prompt) > room for prompt in prompts)
    say(f"{args.generate}: kept {len(prompts):,}, truncated {cut:,} at the start")
    answers = dict(zip(asked, generate(model, template, [prompt[-room:] for prompt in prompts]), strict=True))
    if common.rank() == 0:
        for i, chat in enumerate(chats):
            print(json.dumps(dict(prompt=chat.messages[-1].text, response=answers.get(i, "")), ensure_ascii=False))


# ---- Loading and export

EXPERTS = "lm.base_model.model.experts"  # their name in a checkpoint
MODELING_FILE = "modeling_adapter_experts.py"
MODELING = '''"""A stock language model with adapter experts beside each feed-forward block (arXiv 2401.02731)."""

import threading
from argparse import Namespace as Args
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import {config}, {model}


{code}

class AdapterExpertsConfig({config}):
    model_type = "adapter_experts"  # under the stock type, stock code would load the model and drop the experts


class AdapterExpertsForCausalLM({model}):
    config_class = AdapterExpertsConfig

    def __init__(self, config: AdapterExpertsConfig) -> None:
        super().__init__(config)
        attach_experts(self, Args(**config.adapter_experts))
'''
INPUTS = dict(
    reference="The start token if there is one, then `### Human:\\n{message}\\n### Assistant:\\n`.",
    chat="A chat, in the tokenizer's own template.",
)
USAGE = """
import moe_sft  # of nano-methods. peft alone would load only the LoRA part

model, tokenizer = moe_sft.load(".")
"""
STOCK_USAGE = """
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code={remote}, use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".", trust_remote_code={remote})
chat = [dict(role="user", content="Hello")]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=50)[0]))
"""


def read_adapters(folder: str | Path) -> dict[str, Any]:
    """A run's small `export/`, in the form of a checkpoint."""
    from safetensors.torch import load_file

    with common.blame(f"{folder} is not a whole export"):
        saved = json.loads(Path(folder, "moe_config.json").read_text())
        lora = load_file(Path(folder, "adapter_model.safetensors"))
        experts = load_file(Path(folder, "experts.safetensors"))
    common.check_format(saved, folder)
    lora = {name.replace(".language_model.", "."): tensor for name, tensor in lora.items()}
    saved["model"] = {"lm." + name.replace(".weight", ".default.weight"): tensor for name, tensor in lora.items()}
    saved["model"] |= {f"{EXPERTS}.{name}": tensor for name, tensor in experts.items()}
    return saved


def unwrapped(model: MoE, template: Template, merge: bool) -> Any:
    """The language model with its experts, set to stop where our answers end."""
    lm = model.lm.merge_and_unload() if merge else model.lm
    for experts, layer in zip(model.experts, feed_forward_layers(lm), strict=False):  # merging replaces OPT's fc1, fc2
        for hook in experts.hooks:
            hook.remove()
        experts.attach(layer)
    lm.generation_config.update(eos_token_id=template.stops, pad_token_id=template.end)
    return lm.eval()


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    merge: bool = False,
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[Any, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or either kind of export.

    `merge` folds LoRA into the dequantised base, which is the model that it was trained on. The experts stay apart.
    `model` is where the base model is now, if it has moved.
    """
    is_adapters = Path(path, "moe_config.json").exists()
    saved = read_adapters(path) if is_adapters else common.read_checkpoint(path, __file__)
    here = dict(dtype="fp32", export=None, recompute=False, cache_dir=None, trust_remote_code=trust_remote_code)
    args = build_parser().reopen(saved, path, model, **here)
    moe = build_model(args, torch.device(device), dequantise=merge)
    common.restore(moe, saved)
    tokenizer = pretrained_tokenizer(str(path) if is_adapters else args.model, args)
    return unwrapped(moe, Template(tokenizer, args.template), merge), as_trained(tokenizer, args)


def as_trained(tokenizer: Any, args: Args) -> Any:
    tokenizer = for_serving(tokenizer, causal=True)
    if args.template == "reference":
        tokenizer.chat_template = REFERENCE_TEMPLATE
    return tokenizer


def export(model: MoE, tokenizer: Any, run: Run) -> None:
    """The small export of a finished run: a peft adapter, and the experts beside it."""
    from safetensors.torch import save_file

    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.save_pretrained(folder, save_embedding_layers=False)
                mend_adapter(folder, model.lm, has_experts=bool(model.experts))
                as_trained(tokenizer, model.args).save_pretrained(folder)
                save_file(model.experts.state_dict(), folder / "experts.safetensors")
                settings = dict(format=common.FORMAT, args=vars(model.args), notes=origin(model.args).notes)
                (folder / "moe_config.json").write_text(json.dumps(settings, indent=1))
                write_readme(run, folder, "LoRA and adapter experts", INPUTS[model.args.template], USAGE, "peft")


def export_merged(model: MoE, template: Template, run: Run) -> None:
    """--export: the base with LoRA merged into it in fp32, and the experts, which transformers loads by itself."""
    args = model.args
    lm = unwrapped(model, template, merge=True)
    has_own_code = args.num_experts > 0 and args.expert == "adapter"
    changed: dict[str, Any] = dict(model="./", bits=0)
    dtype = export_dtype(args, args.cache_dir)
    experts = {}
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                if args.expert == "swiglu":  # to our scripts too, it is then a stock model with experts of its own
                    granite.write_granite(lm, args, dtype, folder)
                    changed |= dict(expert="adapter", num_experts=0)
                else:
                    is_stock_layout = not args.num_experts and not hasattr(lm, "was_multimodal")
                    lm.to(dtype).save_pretrained(folder, save_original_format=is_stock_layout)
                as_trained(template.tokenizer, args).save_pretrained(folder)
                if has_own_code:
                    write_modeling_file(lm, args, folder)
                    experts = {f"experts.{name}": f"{EXPERTS}.{name}" for name in lm.experts.state_dict()}
                inputs = INPUTS[args.template] + " `apply_chat_template` writes it."
                usage = STOCK_USAGE.format(remote=has_own_code)
                write_readme(run, folder, "A fine-tuned language model", inputs, usage)
                make_portable(run, folder, {}, "lm.", experts, **changed)


def write_modeling_file(lm: Any, args: Args, folder: Path) -> None:
    """It gets a copy of `Experts`, so a changed router is exported with its change."""
    if not type(lm).__module__.startswith("transformers."):
        raise UserError(f"--export needs a model that transformers has, and {args.model} brings its own code")
    parts: list[Any] = [Experts, feed_forward_layers, attach_experts]
    code = "\n\n".join(map(inspect.getsource, parts))
    text = MODELING.format(config=type(lm.config).__name__, model=type(lm).__name__, code=code)
    (folder / MODELING_FILE).write_text(text, encoding="utf-8")

    config = json.loads((folder / "config.json").read_text())
    settings = {name: vars(args)[name] for name in origin(args).named("model")}
    stock = {name: config[name] for name in ("model_type", "architectures")}
    module = Path(MODELING_FILE).stem
    config["adapter_experts"] = dict(sorted(settings.items()), dropout=0.0, stock=stock)
    config["model_type"] = "adapter_experts"
    config["architectures"] = ["AdapterExpertsForCausalLM"]
    config["auto_map"] = dict(
        AutoConfig=f"{module}.AdapterExpertsConfig", AutoModelForCausalLM=f"{module}.AdapterExpertsForCausalLM"
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    check_modeling_file(folder / MODELING_FILE, Args(**config["adapter_experts"]), lm)


@torch.no_grad()
def check_modeling_file(file: Path, flags: Args, lm: Any) -> None:
    """A changed `Experts` may use a name or a flag that the copy doesn't have."""
    trained = lm.experts[0].float()
    d = lm.config.hidden_size
    x, h = torch.randn(2, 8, d, device=lm.device)
    advice = "it has only the names in MODELING, and the flags that were added with plain flag(...)"
    with common.blame(f"the export's copy of Experts doesn't work ({advice})"):
        copy = runpy.run_path(str(file))["Experts"](d, flags).to(lm.device).eval()
        copy.load_state_dict(trained.state_dict())
        torch.testing.assert_close(copy(x, h), trained(x, h))


# ---- Flags

DEMO = dict(steps=30, batch_size=8, lr=1e-3, schedule="linear", warmup=3, lora_r=16, adapter_dim=16, dropout=0.0)
DEMO |= dict(log_every=5, show_examples=4, max_new_tokens=12)
OPTIMIZERS = dict(paged_adamw_32bit="PagedAdamW32bit", paged_adamw_8bit="PagedAdamW8bit", adamw_torch=None)
OPTIMIZERS |= dict(paged_lion_32bit="PagedLion32bit", paged_lion_8bit="PagedLion8bit")
PLUMBING = "--evaluation_strategy --save_strategy --logging_strategy --per_device_eval_batch_size --report_to".split()
FRACTION = flags.number(float, 0, 0.999)


def snapshot(text: str) -> str | None:
    """The reference writes True for the latest checkpoint, which is where we resume from anyway."""
    return None if text.lower() == "true" else place(text)


# The reference code, train_moe.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(max_length=2048, template="reference", dropout=0.1, balance_coef=0.0, recompute=True)
PAPER |= dict(lr=5e-5, schedule="constant", warmup=0.0, max_grad_norm=1.0, batch_size=8, epochs=3.0, seed=42)
SPELLINGS = dict(
    model="--model_name_or_path",
    data="--data_path",
    max_length="--model_max_length",
    recompute="--gradient_checkpointing",
    steps="--max_steps",
    epochs="--num_train_epochs",
    batch_size="--per_device_train_batch_size",
    grad_accum="--gradient_accumulation_steps",
    lr="--learning_rate",
    schedule="--lr_scheduler_type",
    warmup="--warmup_steps",
    out="--output_dir",
    log_every="--logging_steps",
    eval_every="--eval_steps",
    save_every="--save_steps",
    keep="--save_total_limit",
    resume="--resume_from_checkpoint",
)


def build_parser() -> flags.Parser:
    """Add a flag with plain `flag(...)`. flags.Section says what .base, .fixed, .free and .once change."""
    parser = flags.Parser(__file__, __doc__, SPELLINGS)
    # fmt: off
    flag = parser.section("model")
    flag("--paper", **SWITCH, help="every flag that is left out is as in the authors' code: the table PAPER")
    flag.base("--model", type=place, help="Hub id or folder; left out, SmolLM2-135M")
    flag.once("--cache_dir", help="where the Hub's models are kept")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag("--bits", type=int, choices=[4, 0], default=4, help="of the frozen base: NF4, or 0 for unquantised")
    flag.fixed("--frozen_dtype", **flags.FROZEN_DTYPE)
    flag("--num_experts", type=WHOLE, default=8, help="in each layer, E; 0 is plain QLoRA")
    flag("--expert", choices=["adapter", "swiglu"], default="adapter", help="the paper's, or one that exports as stock")
    flag("--topk", type=COUNT, default=2, help="experts for each token, k")
    flag("--adapter_dim", type=COUNT, default=64, help="an expert's inner width, r")
    flag("--moe_scaling", type=REAL, default=1.0, help="multiplies the experts' output")
    flag("--lora_r", type=COUNT, default=64, help="LoRA's rank")
    flag("--lora_alpha", type=REAL, default=16, help="LoRA's scale, times its rank")
    flag.fixed("--dropout", type=SHARE, default=0.1, help="on the input of LoRA and of the experts")
    flag = parser.section("data")
    flag.free("--data", type=place, help="file, folder of splits or Hub id; left out, the demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--data_version", **flags.DATA_VERSION)
    flag("--template", choices=["reference", "chat"], default="reference", help="### Human, or the tokenizer's own")
    flag.fixed("--masks", choices=["checked", "marked"], default="checked", was="marked", help="marked: earlier runs'")
    flag.fixed("--max_length", type=flags.number(int, 2), default=512, help="cuts examples")
    flag = parser.section("training")
    flag.fixed("--balance", choices=["update", "example"], default="update", was="example", help="where load is even")
    flag.fixed("--balance_coef", type=REAL, default=1.0, help="weight of the load-evening loss; the paper's is 0.01")
    flag.free("--recompute", **BOOL, help="rerun layers backwards; left out, if large")
    flag.free("--steps", type=flags.number(int, -1), default=-1, help="updates; -1: by --epochs")
    flag.free("--epochs", type=flags.number(float, 1e-9), default=1.0, help="over the data")
    flag.free("--batch_size", type=COUNT, default=4, help="per micro-batch and rank")
    flag.free("--grad_accum", type=COUNT, default=1, help="micro-batches per update")
    flag.free("--pass_tokens", type=WHOLE, was=0, help="splits micro-batches; 0 doesn't; left out, 512 on a CPU")
    flag.fixed("--optim", choices=OPTIMIZERS, default="paged_adamw_32bit", help="bitsandbytes', or torch's fused AdamW")
    flag.fixed("--adam_beta2", type=SHARE, help="left out, 0.999 for AdamW and 0.99 for Lion")
    flag.fixed("--lr", type=REAL, default=2e-4, help="peak learning rate")
    flag.fixed("--schedule", choices=flags.SCHEDULES, default="constant", help="after warm-up")
    flag.fixed("--warmup", type=REAL, default=0.03, help="updates, or a fraction when below 1")
    flag.fixed("--warmup_ratio", dest="warmup", type=FRACTION, default=0.03, help="--warmup, as a fraction only")
    flag.fixed("--weight_decay", type=REAL, default=0.0, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", type=REAL, default=0.3, help="0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", default="out/moe_sft", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--bf16", **SWITCH, help="the same as --dtype bf16")
    flag.once("--fp16", **SWITCH, help="the same as --dtype fp16")
    flag.free("--tf32", **BOOL, default=True, help="for fp32 products, on cards that have it")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=10, help="updates between log lines; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, default=500, help="updates between validations; 0 is only at the end")
    flag.free("--save_every", type=WHOLE, default=500, help="updates between checkpoints; 0 is only at the end")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 never does")
    flag.once("--resume", type=snapshot, help="continue from this one, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many examples at the start of each split")
    flag.free("--show_examples", type=WHOLE, default=0, help="validation prompts to answer before and after training")
    flag.once("--generate", metavar="FILE", help="answer each line or record of this file")
    flag.free("--max_new_tokens", type=COUNT, default=256, help="in an answer, at most")
    flag.free("--temperature", type=REAL, default=0.0, help="0 is greedy")
    flag.free("--top_p", type=SHARE, default=1.0, help="sample among the likeliest tokens with this much probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.paper = PAPER
    parser.ignore(PLUMBING)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: DEMO)

    args.model = args.model or "HuggingFaceTB/SmolLM2-135M"
    for dtype in ("bf16", "fp16"):
        if vars(args).pop(dtype):
            args.dtype = dtype
    if "model" in typed and any(Path(args.model, name).exists() for name in (MODELING_FILE, "moe_config.json")):
        advice = "open the run or its --export with --out, or train on from it with --init_from"
        raise UserError(f"--model {args.model} is an export, and would lose its experts as a base: {advice}")
    if trains(args) and "bits" in origin(args).inherited and Path(args.model, common.EXPORT_FLAGS).exists():
        warn(f"the base is an export, with LoRA merged in, and is loaded with --bits {args.bits}: 4 takes less memory")
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.steps == 0:
        raise UserError("--steps 0 trains nothing: to score the untrained model, pass --eval_only")
    if args.expert == "swiglu" and not args.num_experts:
        raise UserError("--expert swiglu needs experts: raise --num_experts")
    if 0 < args.num_experts < args.topk:
        raise UserError(f"--topk {args.topk} is above --num_experts {args.num_experts}")
    return args


if not TYPE_CHECKING:  # so that mypy still sees typos
    __getattr__ = released.forwarder("moe_sft", globals())  # names that have moved

if __name__ == "__main__":
    main()
