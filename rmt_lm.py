"""Recurrent Memory Transformer: any causal LM reads a text of any length, one segment at a time.

Each segment is fed as [memory | text | memory]. The text reads the first copy of the memory. The final hidden states
at the second copy, which has seen the text, make the next segment's memory. Gradients flow back through that chain, so
the model learns what is worth keeping. Bulatov, Kuratov and Burtsev, arXiv 2207.06881 and 2304.11062.
With --memory associative, each layer keeps a matrix of keys and values instead. Rodkin et al., arXiv 2407.04841.

    torchrun rmt_lm.py                                     # demo: recall a pass key from far back
    torchrun --nproc_per_node 8 rmt_lm.py --model gpt2 --data corpus.txt --curriculum 2 3 4 --out out/gpt2
    torchrun rmt_lm.py --out out/gpt2 --generate prompt.txt
    torchrun rmt_lm.py --model_cfg tiny --tokenizer gpt2 --memory associative --data qa1 --filler book.txt --out out/qa
    torchrun rmt_lm.py --out out/qa --generate story.txt --question "Where is Mary?"
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import itertools
import json
import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

if not all(map(importlib.util.find_spec, ["common", "nanokit"])):
    raise SystemExit("error: common.py or nanokit/ is missing: copy both here, or `pip install -e .` in their repo")


import common
from common import Args, UserError, say, warn
from nanokit import flags, released, speed
from nanokit.console import entry_point, interrupted, progress
from nanokit.exports import export_dtype, for_serving, make_portable, write_readme
from nanokit.flags import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE
from nanokit.hooks import around, prepare
from nanokit.models import advice_on, check_vocabulary, frozen, has_idle_weights, keep_lora_inputs, pretrained
from nanokit.muon import Muon, layer_matrices
from nanokit.origin import origin, trains
from nanokit.paths import place
from nanokit.prepare import corpus
from nanokit.prepare.windows import BLANK, Data, Questions, Windows
from nanokit.run import Run
from nanokit.steps import chunks, global_batch, learning_rate, seed_dropout, to_device

# ---- The method. B windows, L tokens in a window, S in a segment, M memory tokens, width d, vocabulary V.


class RMT(nn.Module):
    """A causal LM reads a text segment by segment, and each segment leaves a memory for the next.

    The loss is the usual one of the next token, and its gradient goes back through the memory.
    With m0 the learned memory tokens, m the carried memory, and h the final states of the tokens after the text:

    kind          a segment is     the next memory                      its shape
    paper         [m, text, m]     h                                    (B, M, d)
    gated         [m, text, m]     m0 + gate * tanh(h / median |h|)     (B, M, d)
    associative   [text, m0]       `Association.write`, in each layer   (B, layers, 6 key_width, d + 1)
    """

    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm = lm
        self.args = args
        self.segment_length = segment_length(args)
        M = args.num_mem_tokens
        self.kind = args.memory if M else "paper"  # with M = 0, the paper's kind carries nothing

        # The memory tokens start out at the scale of the embeddings whose place they take.
        with torch.no_grad():
            V = lm.get_input_embeddings().num_embeddings
            embeddings = self.embed(torch.arange(V))  # (V, d)
        scale = embeddings.float().std()
        d = embeddings.shape[1]
        m0 = torch.randn(M, d) * scale
        self.memory = nn.Parameter(m0, requires_grad=M > 0)

        if self.kind == "gated":
            gate = 0.1 * scale * torch.ones(d)  # small, so the memory starts near m0
            self.gate = nn.Parameter(gate)

        self.width = lm.config.get_text_config().hidden_size  # d, except in some of OPT
        self.layers = []
        if self.kind == "associative":
            self.layers = decoder_layers(lm)
        self.associations: Any = nn.ModuleList()
        for _ in self.layers:
            self.associations.append(Association(self.width, args.key_width))
        self.shortcuts: list[str] = []  # see `prove_shortcuts`

    def embed(self, tokens: Tensor) -> Tensor:
        return self.lm.get_input_embeddings()(tokens)  # the module, not its weight: Gemma scales inside

    def first_memory(self, B: int) -> Tensor:
        if self.kind == "associative":
            rows = 6 * self.args.key_width
            columns = self.width + 1
            return self.memory.new_zeros(B, len(self.layers), rows, columns)
        return self.memory.expand(B, -1, -1)

    def memory_tokens(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        learned = self.memory.expand(len(memory), -1, -1)
        return around_text(self.kind, memory, learned)

    def next_memory(self, memory: Tensor, written: Tensor, layer_outputs: list[Tensor], noise: float) -> Tensor:
        """The one update of training, evaluation and generation. `written` is (B, M, d), the final hidden states."""
        if self.kind == "paper":
            return written.clone()  # a view would keep all of the hidden states alive
        if self.kind == "gated":
            # Hidden states are far larger than embeddings, and a pretrained model takes them for noise.
            # A few channels are huge, too, and would drown the rest in a layer norm.
            sizes = written.detach().abs()
            typical = sizes.median(-1, keepdim=True).values  # (B, M, 1)
            relative = written.float() / (typical + 1e-6)
            normalised = torch.tanh(relative)
            # This adds to m0. The old memory lives on only through `written`.
            return self.memory + self.gate * normalised
        matrices = []
        for i, association in enumerate(self.associations):
            state = memory[:, i]
            state = association.write(state, layer_outputs[i], noise)
            matrices.append(state)
        return torch.stack(matrices, dim=1)

    def segment(
        self,
        memory: Tensor,
        text: Tensor,  # (B, S) tokens, or their (B, S, d) embeddings
        targets: Tensor,  # (B, T), of the text's last T positions
        write: bool,  # false if nothing will read the next memory
        scored: Tensor | None = None,  # the places that count among those B x T, if not all
        noise: float = 0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the recurrence: the next memory, the summed loss, and each window's count of wrong guesses."""
        if not text.is_floating_point():
            text = self.embed(text)
        before, after = self.memory_tokens(memory)
        parts = [before, text]
        if write:
            parts.append(after)
        x = torch.cat(parts, dim=1)  # (B, M + S + M, d)
        end = before.shape[1] + text.shape[1]  # of the text
        T = targets.shape[1]

        with associating(self, memory) as layer_outputs:  # each layer calls `Association.read` on its input
            if T:
                positions = slice(end - T, end)
                hidden, logits = self.predict(x, positions, scored)
                loss, wrong = judge(logits, targets, scored)
            else:  # only history
                with self.outputs_from(end):
                    out = self.lm.base_model(inputs_embeds=x, use_cache=False)
                hidden = out.last_hidden_state
                loss = wrong = x.new_zeros(())

        if write:
            M = after.shape[1]
            written = last(hidden, M)  # (B, M, d)
            by_layer = [last(h, M) for h in layer_outputs]
            memory = self.next_memory(memory, written, by_layer, noise)
            if noise:
                for association, m in zip(self.associations, by_layer, strict=True):
                    loss = loss + association.cost_of_writing(m)
        return memory, loss, wrong

    def forward(
        self,
        tokens: Tensor,  # (B, overlap + L + 1). A segment first rereads `overlap` tokens of the one before
        history: int,  # predictions before this position are not scored
        memory: Tensor | None = None,  # to read on from an earlier call, which was made with `carry`
        noise: float = 0.0,  # teaches the memory to last: see `add_noise` and `Association.write`
        carry: bool = False,  # the last segment writes a memory too
        spans: np.ndarray | None = None,  # (B, 3), if windows differ: each one's start, answer's start and end
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read the windows segment by segment. Returns as `segment` does."""
        first = self.first_memory(len(tokens))
        if memory is None:
            memory = first
        loss = zero_from(self.memory_weights())
        wrong = tokens.new_zeros(len(tokens))

        for step in plan(self, tokens, history, carry, spans):  # a Step for each segment
            if step.cut:  # truncated backpropagation: with --k2 2, the segments a b c d e are cut as a | b c | d e
                memory = memory.detach()
            if step.start and noise and self.kind != "associative":
                memory = add_noise(memory, noise)
            if step.fresh is not None:  # these windows begin here
                memory = torch.where(step.fresh, first, memory)
            memory, step_loss, step_wrong = run_step(self, memory, step, noise)  # calls self.segment
            loss = loss + step_loss
            wrong = wrong + step_wrong
        return memory, loss, wrong

    def memory_weights(self) -> list[nn.Parameter]:
        """All that isn't the backbone's."""
        backbone = set(self.lm.parameters())
        return [weight for weight in self.parameters() if weight not in backbone]

    def predict(self, x: Tensor, positions: slice, scored: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The stock model's final hidden states, and its logits at `positions` only."""
        mask = None
        if self.args.sliding_window:  # a baseline
            mask = sliding_mask(x, self.segment_length)
        with head_at(self.lm, positions, scored) as hidden:
            out = self.lm(inputs_embeds=x, attention_mask=mask, use_cache=False)
        return hidden[0], out.logits

    def outputs_from(self, start: int) -> AbstractContextManager[None]:
        return shortcut(self, start)  # only for speed


def around_text(kind: str, memory: Tensor, learned: Tensor) -> tuple[Tensor, Tensor]:
    """What stands before the text, to be read, and what stands after it, to be written."""
    if kind == "associative":
        nothing = learned[:, :0]  # this memory is read inside the layers
        return nothing, learned
    return memory, memory


def segment_length(args: Args) -> int:
    """S: what the memory tokens leave of --input_size."""
    tokens = torch.empty(1, args.num_mem_tokens)
    before, after = around_text(args.memory, tokens, tokens)
    return int(args.input_size - before.shape[1] - after.shape[1] - args.overlap)


class Association(nn.Module):
    """One layer's associative memory. Its state is the matrix A with the normaliser z beside it.

    read, at each position x          q = phi(query(x))     x += q A / (q . z)
    write, from each memory token m   k = phi(key(m))       A += k^T beta (value(m) - k A / (k . z))
                                                            z += k^T gamma

    The state is (B, 6k, d + 1): in shapes, k is --key_width, and `phi` makes a key six times as wide.
    """

    EPS = 1e-5
    WRITE_COST = 0.004  # in the loss, under --memory_noise

    def __init__(self, d: int, k: int) -> None:
        super().__init__()
        self.query = nn.Linear(d, k, bias=False)
        self.key = nn.Linear(d, k, bias=False)
        self.value = nn.Linear(d, d, bias=False)
        self.strength = nn.Linear(d, 1)
        nn.init.zeros_(self.value.weight)  # so the untrained model is the backbone

    @staticmethod
    def phi(x: Tensor) -> Tensor:
        """DPFP-3 (Schlag et al.): k numbers become 6k, sparse and never negative, so unlike keys hardly overlap."""
        u = torch.cat([x, -x], dim=-1).relu()
        products = []
        for j in (1, 2, 3):
            neighbours = u.roll(j, dims=-1)
            products.append(u * neighbours)
        return torch.cat(products, dim=-1)

    def look_up(self, state: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The values k A / (k . z) under these keys, and k . z, which says how much was written under each."""
        found = keys @ state  # (B, positions, d + 1)
        sums = found[..., :-1]  # k A
        seen = found[..., -1:] + self.EPS  # k . z
        return sums / seen, seen

    def read(self, state: Tensor, h: Tensor) -> Tensor:
        """`h` is the layer's (B, S, d) input."""
        with torch.autocast(h.device.type, enabled=False):  # EPS is lost in half precision
            queries = self.phi(self.query(h.float()))
            values, _ = self.look_up(state, queries)
        return h + values.to(h.dtype)

    def write(self, state: Tensor, m: Tensor, noise: float = 0.0) -> Tensor:
        """`m` is the layer's (B, M, d) output at the memory tokens."""
        with torch.autocast(m.device.type, enabled=False):
            m = m.float()
            keys = self.phi(self.key(m))  # (B, M, 6k)
            strength = self.strength(m)  # (B, M, 1)
            if noise:
                # Faint writes of irrelevant text add up over thousands of segments.
                # A random push upwards teaches the model to give such text a far lower strength.
                push = torch.rand_like(strength[:, :1])  # (B, 1, 1)
                strength = strength + noise * push
            beta = strength.sigmoid()
            old, seen = self.look_up(state, keys)
            new = self.value(m)  # (B, M, d)
            change = beta * (new - old)  # the new value replaces the old

            # z gains only the part of a key that it doesn't have yet, and all of it in the first segment.
            size = keys.square().sum(-1, keepdim=True) + self.EPS
            gamma = 1 - seen / size  # (B, M, 1)
            gamma = gamma.clamp(0, 1).detach()
            z = state[..., -1:]
            is_empty = (z == 0).all(1, keepdim=True)
            gamma = gamma.masked_fill(is_empty, 1.0)

            # A += k^T change and z += k^T gamma, in one product.
            both = torch.cat([change, gamma], dim=-1)  # (B, M, d + 1)
            return state + keys.mT @ both

    def cost_of_writing(self, m: Tensor) -> Tensor:
        """Without it, irrelevant text is written too, under a key that is never read but leaks into the others."""
        strength = self.strength(m).float()
        return self.WRITE_COST * F.softplus(strength).sum()


def add_noise(memory: Tensor, noise: float) -> Tensor:
    """Each window draws its own strength."""
    draw = torch.rand_like(memory[:, :1, :1])  # (B, 1, 1)
    spread = memory.std(-1, keepdim=True)  # (B, M, 1)
    strength = noise * draw * spread
    return memory + strength * torch.randn_like(memory)


# ---- Training

MASTERED = 0.9  # the share of right answers in training above which --hurry moves on faster


@entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = Run(args, __file__)
    scaler = common.precision(args, device)
    tokenizer = corpus.build_tokenizer(args)
    data = {} if args.generate or args.export else load_data(args, tokenizer)
    model = build_model(args, tokenizer, run.extra).to(device)
    run.restore(model)
    if args.generate:
        generate_file(model, tokenizer, args)
        return {}
    if args.export:
        export(model, tokenizer, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data))

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise UserError("--freeze_model_weights leaves nothing to train: add memory, --use_lora or --use_adapter")
    optimizer = build_optimizer(weight_groups(model, weights), args)
    accuracy = torch.zeros(())  # of the last few updates
    run.start(model, optimizer, scaler, corpus.fingerprint(data), also=dict(accuracy=accuracy))
    hurries = args.hurry > 0 and isinstance(data["train"], Questions)
    speed.use_faster_dropout(model)
    if args.compile:
        speed.compile_layers(model)
    ddp = common.data_parallel(model, find_unused_parameters=has_idle_weights(model.lm))

    batches = fetch(data["train"], args, run.step + 1, device, run.ahead)
    for step in run.steps():
        lr = learning_rate(args, step + run.ahead)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)
        noise = memory_noise(args, step + run.ahead)

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(windows.scored for _, windows in batches))
        loss = torch.zeros((), device=device)
        right = torch.zeros((), device=device)
        for micro, (tokens, windows) in enumerate(batches):
            seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    _, summed, wrong = ddp(tokens, windows.history, noise=noise, spans=windows.spans)
                    part = summed / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += part.detach()
            right += (wrong == 0).sum()
        if hurries and accuracy > MASTERED:  # the rate, the noise and the curriculum all move on
            run.ahead += min(args.hurry, args.steps - step - run.ahead)
        batches = fetch(data["train"], args, step + 1, device, run.ahead)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        if args.clip_grad_value:
            nn.utils.clip_grad_value_(weights, args.clip_grad_value)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(global_batch(args) * windows.length, finite)
        shown = dict[str, float](segments=math.ceil(windows.length / model.segment_length))
        if hurries:
            accuracy.lerp_(common.summed(right).cpu() / global_batch(args), 0.1)
            shown |= dict(accuracy=100 * accuracy.item(), schedule=(step + run.ahead) / args.steps)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm, **shown)
        if run.due(args.eval_every):
            run.log_validation(*validate(model, data))
        stop = interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    return run.report(final_results(model, tokenizer, data))


def build_optimizer(weights: Any, args: Args) -> torch.optim.Optimizer:
    """`weights` is a list of parameters, or of groups of them."""
    if args.optimizer == "adafactor":
        from transformers import Adafactor

        return Adafactor(weights, args.lr, weight_decay=args.weight_decay, scale_parameter=False, relative_step=False)
    if args.optimizer == "muon":
        return Muon(weights, args.lr, betas=(0.9, 0.99), weight_decay=args.weight_decay)
    return torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)


def weight_groups(model: RMT, weights: list[nn.Parameter]) -> list[dict[str, Any]]:
    """The memory's weights may have a rate of their own, and Muon takes the matrices inside the layers."""
    args = model.args
    groups: list[dict[str, Any]] = []
    taken: set[nn.Parameter] = set()
    if args.memory_lr_scale != 1 and len(model.memory):
        groups.append(dict(params=model.memory_weights(), scale=args.memory_lr_scale))
        taken |= set(model.memory_weights())
    if args.optimizer == "muon":
        matrices = layer_matrices([*decoder_layers(model.lm), *model.associations])
        groups.append(dict(params=[w for w in matrices if len(w) > 1 and w not in taken], muon=True))
        taken |= set(groups[-1]["params"])
    groups.append(dict(params=[weight for weight in weights if weight not in taken]))
    return [group for group in groups if group["params"]]


def memory_noise(args: Args, step: int) -> float:
    """First learn, then harden."""
    warmup = int(args.story_warmup * args.steps)
    done = (step - warmup) / max(args.steps - warmup, 1)
    return args.memory_noise * float(np.interp(done, [0.2, 0.6], [0, 1]))


def load_data(args: Args, tokenizer: Any) -> dict[str, Data]:
    return corpus.load_splits(args, tokenizer, segment_length(args))


def fetch(data: Data, args: Args, step: int, device: torch.device, ahead: int = 0) -> list[tuple[Tensor, Windows]]:
    """This rank's micro-batches for an update. The curriculum is `ahead` of the step by so much."""
    done = min(step + ahead - 1, args.steps - 1)
    count = global_batch(args)
    warmup = int(args.story_warmup * args.steps) if type(data) is Questions else 0
    if isinstance(data, Questions) and done < warmup:
        # Met with all stories at once, a new model settles for naming the last place that was mentioned.
        share = np.interp(done / warmup, [0.25, 0.8], [0.2, 1.0])
        update = data.sample(0, (step - 1) * count, count, float(share))
    else:
        n = args.curriculum[(done - warmup) * len(args.curriculum) // (args.steps - warmup)]
        if args.vary_n_segments:
            n = int(np.random.default_rng([args.seed, step]).integers(1, n + 1))
        update = data.sample(n, (step - 1) * count, count)
    batches = []
    for windows in common.share(update.split(args.batch_size, long_apart=not released.reads_as_before(args))):
        tokens = data.read(windows, -args.overlap, windows.length + 1)
        batches.append((to_device(tokens, device), windows))
    return batches


# ---- Planning the segments, hooks into the stock model, and speed tricks


class Step(NamedTuple):
    start: int
    text: Tensor  # (B, overlap + S) tokens, or their embeddings
    targets: Tensor  # (B, T), of its last T positions
    scored: Tensor | None  # the places that count among those B x T, if not all
    fresh: Tensor | None  # true for the windows that begin in this segment, if any do
    write: bool  # nothing would read the last segment's memory
    cut: bool  # no gradient goes further back
    graph: bool  # some loss's gradient comes this far


def plan(model: RMT, tokens: Tensor, history: int, carry: bool, spans: np.ndarray | None) -> Iterator[Step]:
    """With S = 4, an overlap of 1 and a history of 6, the tokens `z a b c d e f g h i` give two steps:

    start   text         targets   write
    0       z a b c d              yes
    4       d e f g h    h i       only with `carry`
    """
    args = model.args
    device = tokens.device
    inputs = tokens[:, :-1]
    targets = tokens[:, args.overlap + 1 :]
    length = targets.shape[1]
    size = length if args.sliding_window else model.segment_length
    starts = range(0, length, size)
    # With segments a b c d e and k2 = 2, the cuts are a | b c | d e. If only e is scored, only d e needs a graph.
    cuts = starts[-args.k2 : 0 : -args.k2] if args.k2 > 0 else range(0)
    graph_from = max((start for start in cuts if start <= history), default=0)

    # Each embedding call costs a (V, d) gradient, so make just one, unless memory is to stay flat.
    if not (args.recompute and model.training):
        inputs = model.embed(inputs)
    lead, *texts = inputs.split([args.overlap, *(min(size, length - start) for start in starts)], dim=1)
    for start, text in zip(starts, texts, strict=True):
        end = start + text.shape[1]
        if args.overlap:
            text = torch.cat([lead, text], dim=1)
            lead = text[:, -args.overlap :]
        if end <= history and not len(model.memory):
            continue
        scored = fresh = None
        if spans is not None:
            begins, answers, ends = spans.T[:, :, None]  # (B, 1) each
            at = np.arange(max(start, history), end)
            if len(at):
                scored = to_device(np.flatnonzero((answers <= at) & (at < ends)), device)
            if start in begins:
                fresh = to_device(begins == start, device)
                fresh = fresh[..., None, None] if model.layers else fresh[..., None]
        if start == graph_from > 0:
            torch.clear_autocast_cache()  # weights cast without a graph would get no gradient
        write = carry or end < length
        wanted = targets[:, max(start, history) : end]
        yield Step(start, text, wanted, scored, fresh, write, cut=start in cuts, graph=start >= graph_from)


def run_step(model: RMT, memory: Tensor, step: Step, noise: float) -> tuple[Tensor, Tensor, Tensor]:
    """`model.segment`, with no graph where none is needed, and run again in the backward pass under --recompute."""
    inputs = memory, step.text, step.targets, step.write, step.scored, noise
    with torch.set_grad_enabled(torch.is_grad_enabled() and step.graph):
        if model.args.recompute and model.training:
            return checkpoint(model.segment, *inputs, use_reentrant=False)
        return model.segment(*inputs)


def last(h: Tensor, count: int) -> Tensor:
    """h[:, -count:], also for a count of 0."""
    return h[:, h.shape[1] - count :]


def judge(logits: Tensor, targets: Tensor, scored: Tensor | None) -> tuple[Tensor, Tensor]:
    """The summed loss, and each window's count of wrong guesses."""
    B, T = targets.shape
    counts_misses = scored is not None or not logits.requires_grad  # training on a corpus has no use for them
    if scored is None:
        scored = torch.arange(B * T, device=targets.device)
    logits = logits.flatten(0, -2)  # (scored, V)
    wanted = targets.flatten()[scored]
    loss = F.cross_entropy(logits, wanted, reduction="sum")
    wrong = targets.new_zeros(B)
    if counts_misses:
        misses = logits.argmax(-1) != wanted
        wrong.index_add_(0, scored // T, misses.long())
    return loss, wrong


def zero_from(weights: list[nn.Parameter]) -> Tensor:
    """A zero that depends on each of these weights, since DDP wants a gradient for all that train."""
    sums = [weight.sum() for weight in weights]
    return 0 * torch.stack(sums).sum()


def decoder_layers(lm: Any) -> list[nn.Module]:
    count = lm.config.get_text_config().num_hidden_layers
    for module in lm.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise UserError(f"--memory associative finds no list of layers in {type(lm).__name__}: try --memory gated")


@contextmanager
def associating(model: RMT, memory: Tensor) -> Iterator[list[Tensor]]:
    """Each layer reads its associative memory before it runs, and its output is collected. Other kinds have none."""
    outputs: list[Tensor] = []

    def read_first(i: int, layer: Any, h: Tensor, *more: Any, **named: Any) -> Any:
        h = model.associations[i].read(memory[:, i], h)
        output = layer(h, *more, **named)
        outputs.append(output[0] if isinstance(output, tuple) else output)
        return output

    with ExitStack() as hooks:
        for i, layer in enumerate(model.layers):
            hooks.enter_context(around(layer, functools.partial(read_first, i)))
        yield outputs


@contextmanager
def head_at(lm: Any, positions: slice, scored: Tensor | None) -> Iterator[list[Tensor]]:
    """The head runs only at these positions, and its whole input is collected.

    A hook, because calling the head ourselves would miss what some families do to their logits.
    """
    hidden: list[Tensor] = []

    def select(head: Any, h: Tensor) -> Tensor:
        hidden.append(h)
        wanted = h[:, positions].to(lm.get_output_embeddings().weight.dtype)
        if scored is not None:
            wanted = wanted.flatten(0, 1).index_select(0, scored)
        with torch.autocast(h.device.type, enabled=False):  # a bf16 head ruins Pythia's loss
            return head(wanted)

    with around(lm.get_output_embeddings(), select):
        yield hidden


def shortcut(model: RMT, start: int) -> AbstractContextManager[None]:
    """Within it, the last layer may pass over the positions before `start`."""
    has_dropout = model.training and model.lm.config.model_type != "lfm2"
    if "layer" in model.shortcuts and not has_dropout:
        return shortening_last_layer(model.lm, start)
    if "block" in model.shortcuts:
        return skipping_last_block(model.lm, start)
    return nullcontext()


@torch.no_grad()
def prove_shortcuts(model: RMT) -> None:
    lm = model.lm
    tricks: dict[str, Any] = dict(block=skipping_last_block)
    if lm.config.model_type in ("llama", "lfm2") and hasattr(lm.base_model.layers[-1], "self_attn"):
        tricks["layer"] = shortening_last_layer
    was_training = lm.training
    x = model.embed(torch.arange(2 * min(model.args.input_size, 8)).view(2, -1))
    for name, trick in tricks.items():
        with speed.Proof(f"shortening the last {name}", model.args) as proof, common.autocast(model.args, x.device):
            stock = lm.eval().base_model(inputs_embeds=x, use_cache=False).last_hidden_state
            with trick(lm, x.shape[1] - 2):
                ours = lm.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
            proof.check(last(ours, 2), last(stock, 2))
        if proof.holds:
            model.shortcuts.append(name)
    lm.train(was_training)


def skipping_last_block(lm: Any, start: int) -> AbstractContextManager[None]:
    """When only the positions from `start` on are wanted, the last feed-forward block passes over the others."""
    layers = getattr(lm.base_model, "layers", None) or getattr(lm.base_model, "h", [None])
    mlp = getattr(layers[-1], "mlp", None) or getattr(layers[-1], "feed_forward", None)

    def skip(block: Any, *inputs: Tensor) -> Tensor:
        output = block(*(x[:, start:].contiguous() for x in inputs))
        return F.pad(output, (0, 0, start, 0))

    return nullcontext() if mlp is None or hasattr(mlp, "experts") else around(mlp, skip)


def shortening_last_layer(lm: Any, start: int) -> AbstractContextManager[None]:
    """The same, taken further for a Llama or an LFM2: before `start`, it computes only keys and values."""
    layer = lm.base_model.layers[-1]
    return around(layer, lambda _, *inputs, **named: llama_layer_from(start, layer, *inputs, **named))


def llama_layer_from(start: int, layer: Any, hidden: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
    """A layer's output at the positions from `start` on, and no others."""
    attention = layer.self_attn
    if hasattr(layer, "mlp"):
        norm, out, second_norm, mlp = layer.input_layernorm, attention.o_proj, layer.post_attention_layernorm, layer.mlp
    else:  # LFM2's names
        norm, out, second_norm, mlp = layer.operator_norm, attention.out_proj, layer.ffn_norm, layer.feed_forward
    heads = (-1, attention.head_dim)
    x = norm(hidden)  # (B, L, d)
    q = attention.q_proj(x[:, start:]).unflatten(2, heads)  # (B, L - start, heads, width)
    k = attention.k_proj(x).unflatten(2, heads)  # (B, L, heads, width)
    v = attention.v_proj(x).unflatten(2, heads)
    if hasattr(attention, "q_layernorm"):
        q = attention.q_layernorm(q)
        k = attention.k_layernorm(k)
    cos, sin = position_embeddings  # (1, L, width)
    q = rotate(q, cos[:, start:], sin[:, start:])
    k = rotate(k, cos, sin)

    causal = x.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(start)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    read = F.scaled_dot_product_attention(q, k, v, causal, scale=attention.scaling, enable_gqa=True)
    h = hidden[:, start:] + out(read.transpose(1, 2).flatten(2))
    return h + mlp(second_norm(h))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions, on (B, L, heads, width)."""
    first, second = x.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    return x * cos[:, :, None] + turned * sin[:, :, None]


def sliding_mask(x: Tensor, width: int) -> Tensor:
    """Additive: 0 inside the band, -inf outside."""
    band = x.new_ones(x.shape[1], x.shape[1]).tril().triu(1 - width)
    return band.log().expand(len(x), 1, -1, -1)


# ---- Building the model

TINY_LLAMA = dict(model_type="llama", hidden_size=96, intermediate_size=128, num_hidden_layers=1, num_attention_heads=8)
TINY_LLAMA |= dict(initializer_range=0.08, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)
# --model_cfg tiny. A short convolution ties each word to those before it, which attention alone is slow to learn.
TINY_CONFIG = TINY_LLAMA | dict(model_type="lfm2", hidden_size=64, num_hidden_layers=3, pad_token_id=None)
TINY_CONFIG |= dict(layer_types=["conv", "full_attention", "full_attention"], conv_L_cache=8)
TINY_CONFIG |= dict(num_attention_heads=4, num_key_value_heads=4, block_auto_adjust_ff_dim=False)
TINY_CONFIG |= dict(rope_parameters=dict(rope_type="default", rope_theta=1000.0))


class Adapter(nn.Sequential):
    """A bottleneck beside a feed-forward block: it reads the input of `first` and adds to the output of `last`."""

    carried = threading.local()  # that input, on its way from one hook to the other

    def __init__(self, first: nn.Module, last: nn.Module, width: int, args: Args) -> None:
        down = nn.Linear(width, args.adapter_bottleneck_dim)
        up = nn.Linear(args.adapter_bottleneck_dim, width)
        super().__init__(nn.LayerNorm(width), down, nn.ReLU(), nn.Dropout(args.adapter_dropout), up)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        self.scale = args.adapter_scale
        self.is_one_block = first is last
        if not self.is_one_block:  # as in OPT
            first.register_forward_pre_hook(self.read)
        last.register_forward_hook(self.add)

    def read(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        self.carried.x = inputs[0]

    def add(self, block: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        x = inputs[0] if self.is_one_block else vars(self.carried).pop("x")
        return output + self.scale * self(x)


def add_adapters(lm: Any, args: Args) -> None:
    layers = [layer for layer in lm.modules() if hasattr(layer, "mlp")]
    layers = layers or [layer for layer in lm.modules() if hasattr(layer, "fc2")]
    if not layers:
        raise UserError(f"--use_adapter finds no feed-forward block (mlp, or fc1 and fc2) in {lm.config.model_type}")
    for layer in layers:
        first, last = (layer.mlp, layer.mlp) if hasattr(layer, "mlp") else (layer.fc1, layer.fc2)
        layer.adapter = Adapter(first, last, lm.config.hidden_size, args)


def add_lora(lm: Any, args: Args) -> None:
    import peft

    lora = peft.LoraConfig(r=args.lora_attn_dim, lora_alpha=args.lora_attn_alpha, lora_dropout=args.lora_dropout)
    lora.fan_in_fan_out = lm.config.model_type == "gpt2"
    if lm.config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        lora.target_modules = "all-linear"
    with common.blame(f"can't put LoRA on a {type(lm).__name__} (leave out --use_lora)"):
        peft.inject_adapter_in_model(lora, lm)
    for weight in lm.parameters():
        if weight.requires_grad:  # it was made in the backbone's dtype
            weight.data = weight.data.float()
    keep_lora_inputs(lm)


def build_config(args: Args, tokenizer: Any, extra: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    with common.blame(f"can't load {args.model or args.model_cfg} {advice_on(args.model or args.model_cfg)}"):
        if args.model or args.model_cfg not in (None, "tiny") and "config" not in extra:
            config = AutoConfig.from_pretrained(args.model or args.model_cfg, trust_remote_code=args.trust_remote_code)
        else:
            built_in = (TINY_CONFIG if args.model_cfg else TINY_LLAMA) | dict(vocab_size=len(tokenizer))
            settings = json.loads(extra["config"]) if "config" in extra else built_in
            config = AutoConfig.for_model(**settings)
    for name, value in config.to_dict().items():
        if args.dropout is not None and re.search("dropout|pdrop", name) and isinstance(value, int | float):
            setattr(config, name, args.dropout)
        if value == "gelu_new":
            setattr(config, name, "gelu_pytorch_tanh")  # the same function in one kernel instead of eight
    longest = max(args.max_n_segments, *args.curriculum, *args.eval_lengths or []) if args.sliding_window else 1
    limit = getattr(config.get_text_config(), "max_position_embeddings", math.inf)
    if args.input_size * longest > limit:
        raise UserError(f"{longest} x --input_size {args.input_size} is beyond the model's {limit} positions")
    return config


def build_model(args: Args, tokenizer: Any, extra: dict[str, Any]) -> RMT:
    """`extra` is kept in checkpoints. A random start leaves its config there."""
    from transformers import AutoModelForCausalLM

    config = build_config(args, tokenizer, extra)
    if args.model:
        load_backbone = frozen if args.freeze_model_weights or args.use_lora else pretrained
        lm = load_backbone(AutoModelForCausalLM, args.model, args, config=config)
    else:
        with common.blame(f"--model_cfg {args.model_cfg} is no causal LM"):
            lm = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", 0):
        raise UserError(f"{type(lm).__name__} has per-layer token embeddings, which memory tokens lack: use another")
    check_vocabulary(tokenizer, lm)

    lm.requires_grad_(not args.freeze_model_weights)
    if args.use_lora:
        add_lora(lm, args)
    if args.use_adapter:
        add_adapters(lm, args)
    model = RMT(lm, args)
    prepare(lm.get_output_embeddings(), *model.layers)
    if not args.compile:  # a shortcut would recompile the layer
        prove_shortcuts(model)
    return model


# ---- Evaluation and generation


@torch.no_grad()
def read_windows(model: RMT, data: Data, windows: Windows, use_memory: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As `model.forward`, but a block at a time, so that length costs no memory.

    The memory that it returns is the one that the first scored segment starts with.
    """
    args = model.args
    device = model.memory.device
    size = model.segment_length
    scored_from = windows.history // size * size
    if args.sliding_window:
        lows = [0]
    elif use_memory:
        lows = sorted({*range(0, windows.length, 16 * size), scored_from})
    else:
        lows = list(range(scored_from, windows.length, size))
    memory = kept = model.first_memory(len(windows.ids))
    loss = torch.zeros((), dtype=torch.float64, device=device)
    wrong = torch.zeros(len(windows.ids), device=device)
    for low, high in progress(list(itertools.pairwise([*lows, windows.length])), "blocks"):
        if low == scored_from:
            kept = memory
        tokens = to_device(data.read(windows, low - args.overlap, high + 1), device)
        history = max(windows.history - low, 0)
        spans = None if windows.spans is None else windows.spans - low
        carry = use_memory and high < windows.length
        with common.autocast(args, device):
            written, block_loss, block_wrong = model(tokens, history, memory, carry=carry, spans=spans)
        if carry:
            memory = written
        loss += block_loss
        wrong += block_wrong
    return kept, loss, wrong


def answer_of(model: RMT, windows: Windows, row: int, memory: Tensor, stop: int) -> list[int]:
    """The model's own answer to one question of a batch, going on from the memory that `read_windows` kept.

    The comments follow segments of 10, and an example that begins at 20 in its batch, with its question ending at 47.
    """
    assert windows.spans is not None
    args = model.args
    example = windows.examples[row]
    begin, last_of_question, _ = windows.spans[row].tolist()
    scored_from = windows.history // model.segment_length * model.segment_length  # 40, where the memory is
    reader = Reader(model)
    start = 0
    if scored_from > begin and not args.sliding_window:
        start = scored_from - begin  # 20, among the example's own tokens
        reader.memory = memory[row : row + 1]
        reader.tokens = to_device(example.tokens(start - args.overlap, start)[None], memory.device)
    prompt = example.tokens(start, last_of_question + 1 - begin).tolist()  # its tokens 20 to 27
    return generate(model, prompt, min(2 * example.answer + 4, args.max_new_tokens), stop=stop, reader=reader)


def score(
    model: RMT, data: Data, n: int, use_memory: bool = True, stop: int | None = None
) -> tuple[dict[str, float], dict[int, list[int]]]:
    """The scores on windows of n segments and, given the `stop` token, the answer to each question."""
    size = model.args.eval_batch_size or model.args.batch_size
    batches = [part for windows in data.cover(n) for part in windows.split(size, long_apart=True)]
    summed = torch.zeros((), dtype=torch.float64, device=model.memory.device)
    right: list[tuple[int, bool]] = []
    answers = []
    model.eval()
    for windows in progress(common.share(batches), "evaluating"):
        memory, loss, wrong = read_windows(model, data, windows, use_memory)
        summed += loss
        if isinstance(data, Questions):  # greedy decoding gives the answer and its end just when no guess is wrong
            right += zip(windows.ids.tolist(), (wrong == 0).tolist(), strict=True)
        if stop is not None and isinstance(data, Questions):
            for row, i in enumerate(windows.ids.tolist()):
                gold = data.records[i].answer[:-1].tolist()
                answers.append((i, answer_of(model, windows, row, memory, stop) if wrong[row] else gold))
    (total_loss,) = common.total(summed.item())
    mean_loss = total_loss / sum(windows.scored for windows in batches)
    scores = dict(loss=mean_loss, ppl=math.exp(min(mean_loss, 700)))
    if isinstance(data, Questions):
        scores |= corpus.percentages(data, "accuracy", [is_right for _, is_right in sorted(common.gather(right))])
    return scores, dict(common.gather(answers))


def evaluate(model: RMT, data: Data, n: int, use_memory: bool = True) -> dict[str, float]:
    return score(model, data, n, use_memory)[0]


def validate(model: RMT, data: dict[str, Data]) -> tuple[dict[str, float], float]:
    metrics = {f"val_{name}": value for name, value in evaluate(model, data["val"], model.args.max_n_segments).items()}
    return metrics, -metrics["val_loss"]


def final_results(model: RMT, tokenizer: Any, data: dict[str, Data]) -> dict[str, float]:
    """Each split at each length, with the memory and with the memory reset at every segment."""
    args = model.args
    results = dict[str, float]()
    for split in [split for split in ("val", "test") if split in data]:
        source = data[split]
        is_users = type(source) is Questions
        more_lengths = args.eval_lengths if split == "val" or is_users else None
        if is_users and more_lengths and not args.filler:
            warn("--eval_lengths does nothing without --filler: each record has its own length")
            more_lengths = None
        for n in sorted({args.max_n_segments, *(more_lengths or [])}):
            is_main = n == args.max_n_segments
            carried, answers = score(model, source, n, stop=tokenizer.eos_token_id if is_users and is_main else None)
            reset = evaluate(model, source, n, use_memory=False) if len(model.memory) else carried
            shown = list(carried)[-1]
            length = corpus.describe_length(source, n, args)
            say(f"{split} {shown}, {length}: {carried[shown]:6.2f} with memory, {reset[shown]:6.2f} without")
            if answers and isinstance(source, Questions):
                corpus.write_predictions(Path(args.out, f"{split}_predictions.jsonl"), source, answers, tokenizer)
                carried = carried | corpus.answer_scores(source, answers, tokenizer)
            suffix = "" if is_main else f"_at_{n}"
            results |= {f"{split}_{name}{suffix}": value for name, value in carried.items()}
            results |= {f"{split}_{name}_no_memory{suffix}": value for name, value in reset.items()}
    if trains(args) and results.get("val_accuracy", 100) < 100 * MASTERED:
        advice = "raise --steps, or give it more questions or a pretrained --model"
        warn(f"the task is not learned: {results['val_accuracy']:.0f}% of the validation answers are right; {advice}")
    if common.rank() == 0 and args.show_valid_examples:
        show_examples(model, tokenizer, data.get("val") or data["test"])
    return results


def show_examples(model: RMT, tokenizer: Any, data: Data) -> None:
    examples = (one for windows in data.cover(model.args.max_n_segments) for one in windows.split(1))
    for windows in itertools.islice(examples, model.args.show_valid_examples):
        tokens = data.read(windows, 0, min(windows.length, windows.history + 24) + 1)[0].tolist()
        prompt = tokens[: windows.history + 1]
        truth = tokens[windows.history + 1 :]
        texts = [tokenizer.decode(ids) for ids in (prompt[-24:], truth, generate(model, prompt, len(truth)))]
        say("after {!r}\n   text: {!r}\n  model: {!r}".format(*texts))


class Reader:
    """Reads a text as it grows, with a KV cache inside the segment and the memory across segments."""

    def __init__(self, model: RMT) -> None:
        self.model = model.eval()
        self.memory = model.first_memory(1)
        self.tokens = torch.full((1, model.args.overlap), BLANK, device=model.memory.device)  # of this segment
        self.cache = None

    def fork(self) -> Reader:
        """Another reader at the same place. No tensor is changed in place but the cache, which it makes anew."""
        other = copy.copy(self)
        other.cache = None
        return other

    @torch.no_grad()
    def read(self, tokens: Tensor) -> Tensor:
        """Take (1, T) more tokens, and return the (V,) logits for the one after them."""
        with common.autocast(self.model.args, tokens.device):
            return self.advance(tokens)

    def advance(self, tokens: Tensor) -> Tensor:
        model = self.model
        size = self.model.segment_length
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        if model.args.sliding_window:
            self.tokens = self.tokens[:, -size * model.args.max_n_segments :]
            return model.predict(model.embed(self.tokens), slice(-1, None))[1][0, 0]
        full = model.args.overlap + size
        while self.tokens.shape[1] > full:
            if len(model.memory):
                self.memory = model.segment(self.memory, self.tokens[:, :full], tokens[:, :0], write=True)[0]
            self.tokens = self.tokens[:, size:]
            self.cache = None
        if self.cache is None:
            before, _ = model.memory_tokens(self.memory)
            x = torch.cat([before, model.embed(self.tokens)], dim=1)
        else:
            x = model.embed(tokens)
        with associating(model, self.memory), head_at(model.lm, slice(-1, None), None):
            out = model.lm(inputs_embeds=x, cache=self.cache, use_cache=True)
        self.cache = out.cache
        return out.logits[0, -1]


def generate(
    model: RMT,
    prompt: list[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int = 0,
    stop: int = -1,
    reader: Reader | None = None,
) -> list[int]:
    """Give a `reader` that has read what comes before the prompt, to go on from there."""
    reader = reader or Reader(model)
    tokens = torch.tensor([prompt], device=model.memory.device)
    new: list[int] = []
    while len(new) < max_new_tokens:
        logits = reader.read(tokens)
        V = len(logits)
        candidates = min(top_k or V, V) if temperature else 1
        logits, ids = logits.topk(candidates)
        probabilities = (logits / (temperature or 1)).softmax(-1)
        tokens = ids[torch.multinomial(probabilities, 1)][None]  # (1, 1)
        token = int(tokens)
        if token == stop:
            break
        new.append(token)
    return new


def read_text(model: RMT, tokens: list[int]) -> Reader:
    reader = Reader(model)
    for block in progress(chunks(tokens, 100 * model.segment_length), "reading"):
        reader.read(torch.tensor([block], device=model.memory.device))
    return reader


def generate_file(model: RMT, tokenizer: Any, args: Args) -> None:
    """The file is read once, however many questions there are."""
    text, prompts = corpus.read_prompts(args, tokenizer)
    if common.rank() == 0:
        reader = read_text(model, text)
        settings = args.max_new_tokens, args.temperature, args.top_k, tokenizer.eos_token_id
        for prompt in prompts:
            torch.manual_seed(args.seed)
            new = tokenizer.decode(generate(model, prompt, *settings, reader.fork()))
            print(" ".join(new.split()) if args.question else new)


# ---- Loading and export

USAGE = """
import rmt_lm  # the script that trained it is in this folder, and needs nano-methods installed

model, tokenizer = rmt_lm.load(".")
print(tokenizer.decode(rmt_lm.generate(model, tokenizer.encode("The"), max_new_tokens=20)))
"""


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[RMT, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    saved = common.read_checkpoint(path, __file__)
    args = build_parser().reopen(saved, path, model, dtype="fp32", trust_remote_code=trust_remote_code)
    tokenizer = corpus.build_tokenizer(args)
    rmt = build_model(args, tokenizer, saved["extra"])
    common.restore(rmt, saved)
    return rmt.to(device).eval(), tokenizer


def export(model: RMT, tokenizer: Any, run: Run) -> None:
    """A stock backbone with LoRA merged into it, and beside it the memory's weights and any adapters."""
    for name, module in list(model.lm.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.lm.set_submodule(name, module.base_layer)
    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.") or ".adapter." in name}
    model.lm.to(export_dtype(model.args))  # ours stay in fp32
    stock = {name: w for name, w in model.lm.state_dict().items() if f"lm.{name}" not in ours}
    inputs = (
        f"Text of any length, read {model.segment_length} tokens at a time. Stock `from_pretrained` loads the "
        f"backbone alone: the {model.kind} memory is in `{common.EXPORT_TENSORS}`. To ask about a text, "
        'run `python rmt_lm.py --out . --generate FILE --question "..."`.'
    )
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.save_pretrained(folder, state_dict=stock)
                for_serving(tokenizer, causal=True).save_pretrained(folder)
                write_readme(run, folder, "A Recurrent Memory Transformer", inputs, USAGE)
                changed = dict(model="./", model_cfg=None, tokenizer=None, use_lora=False, filler=None)
                make_portable(run, folder, ours, "lm.", {}, **changed)


# ---- Flags

DEMO = dict(input_size=20, num_mem_tokens=3, curriculum=[2, 3, 4, 6, 10, 20], steps=720, batch_size=32, lr=6e-3)
DEMO |= dict(warmup=50, memory_noise=0.9, recompute=False, log_every=60, eval_every=0)
DEMO |= dict(eval_batch_size=100, eval_lengths=[2, 100, 300], memory="paper")
PRETRAINED_DEMO = dict(input_size=32, num_mem_tokens=4, curriculum=[2, 3], steps=200, eval_keys=100, memory="paper")
# The defaults of --model_cfg tiny, which learn bAbI's questions in a book.
TINY: dict[str, Any] = dict(input_size=108, num_mem_tokens=4, overlap=8, key_width=16, recompute=False)
TINY |= dict(steps=6000, hurry=2, story_warmup=0.35, curriculum=[2, 2, 2, 3, 4, 6, 8, 8], vary_n_segments=True)
TINY |= dict(optimizer="muon", lr=3e-3, memory_lr_scale=1.0, schedule="warmup_stable_decay", warmup=50)
TINY |= dict(batch_size=32, weight_decay=0.1, log_every=100, eval_examples=100, eval_batch_size=25)
TINY_ASSOCIATIVE = TINY | dict(memory_noise=12.0)
OPTIMIZERS = ["adamw", "adafactor", "muon"]
MEMORIES = ["paper", "gated", "associative"]
PLUMBING = "--model_type --model_cls --backbone_cls --memory_cell_cls --recurrent_wrapper_cls".split()
PLUMBING += "--target_seq_len --k1 --data_n_workers --save_best --input_prefix --segment_ordering".split()
PLUMBING += "--memory_forward_func --memory_layers --share_memory_layers --reconstruction_loss_coef".split()
PLUMBING += "--retain_graph --use_truncated_backward --scale_parameter --relative_step --warmup_init".split()


# The reference code, run_finetuning_lm_rmt.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(memory="paper", memory_lr_scale=1.0, num_mem_tokens=0, max_n_segments=1, seed=42)
PAPER |= dict(schedule="constant", warmup=0.0, weight_decay=0.0, max_grad_norm=0.0)
SPELLINGS = dict(
    model="--from_pretrained",
    data="--task_name",
    k2="--bptt_depth",
    steps="--iters",
    grad_accum="--gradient_accumulation_steps",
    schedule="--lr_scheduler",
    warmup="--num_warmup_steps",
    max_grad_norm="--clip_grad_norm",
    out="--model_path",
    log_every="--log_interval",
    eval_every="--valid_interval",
    save_every="--save_interval",
    patience="--early_stopping_patience",
    init_from="--model_cpt --backbone_cpt",
    eval_only="--validate_only",
)


def build_parser() -> flags.Parser:
    """Add a flag with plain `flag(...)`. flags.Section says what .base, .fixed, .free and .once change."""
    parser = flags.Parser(__file__, __doc__, SPELLINGS)
    # fmt: off
    flag = parser.section("model")
    flag("--paper", **SWITCH, help="every flag that is left out is as in the authors' code: the table PAPER")
    flag.base("--model", type=place, help="Hub id or folder (GPT-2 if only --data is given)")
    flag.base("--model_cfg", type=place, help="a config to start from at random, or tiny, the built-in one")
    flag.base("--tokenizer", type=place, help="Hub id or folder, if not the model's own")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag("--memory", choices=MEMORIES, default="gated", was="paper", help="how a segment's memory reaches the next")
    flag("--num_mem_tokens", type=WHOLE, default=2, help="memory tokens, M; 0 reads each segment alone")
    flag("--input_size", type=COUNT, default=128, help="positions the backbone sees: a segment and the memory")
    flag("--overlap", type=WHOLE, default=0, help="tokens of the segment before that each one reads again")
    flag("--key_width", type=COUNT, default=64, help="of the associative memory, k")
    flag.fixed("--sliding_window", **SWITCH, help="baseline: no memory, one pass, each token sees --input_size tokens")
    flag.fixed("--dropout", type=SHARE, help="replaces the backbone's dropout rates")
    flag.fixed("--frozen_dtype", **flags.FROZEN_DTYPE)
    flag("--freeze_model_weights", **SWITCH, help="train only memory, LoRA and adapters")
    flag("--use_lora", **SWITCH, help="train LoRA on the attention in place of the backbone")
    flag("--lora_attn_dim", type=COUNT, default=8, help="LoRA's rank")
    flag("--lora_attn_alpha", type=REAL, default=32, help="LoRA's scale, times its rank")
    flag.fixed("--lora_dropout", type=SHARE, default=0.1, help="on LoRA's input")
    flag("--use_adapter", **SWITCH, help="put an adapter beside each feed-forward block")
    flag("--adapter_bottleneck_dim", type=COUNT, default=512, help="the adapters' inner width")
    flag.fixed("--adapter_dropout", type=SHARE, default=0.1, help="inside the adapters")
    flag("--adapter_scale", type=REAL, default=4.0, help="multiplies the adapters' output")
    flag = parser.section("data")
    flag.free("--data", type=place, help="file, folder of splits or Hub id; left out, the pass-key demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else the end of the training text")
    flag.fixed("--data_version", **flags.DATA_VERSION)
    flag.fixed("--text_field", default="text", help="the field of a record that holds its text")
    flag.free("--filler", type=place, metavar="BOOK", help="hide the sentences of each question's record in this text")
    flag.once("--cache_dir", help="where tokens are kept; left out, under --out")
    flag.fixed("--max_n_segments", type=COUNT, help="segments in a window; left out, the curriculum's last, else 2")
    flag.fixed("--input_seq_len", type=COUNT, help="a window's length in tokens, in place of --max_n_segments")
    flag.fixed("--curriculum", nargs="+", help="segment counts of successive stages, which share --steps equally")
    flag.fixed("--story_warmup", type=SHARE, default=0.0, help="share of --steps: no filler, short records first")
    flag.fixed("--hurry", type=WHOLE, default=0, help="steps leapt at each update while 90%% of answers are right")
    flag.fixed("--vary_n_segments", **SWITCH, help="each update draws its segment count, from 1 to its stage's")
    flag.fixed("--sum_loss", **SWITCH, help="score every segment of a window, not only the last")
    flag = parser.section("training")
    flag.fixed("--k2", type=flags.number(int, -1), default=-1, help="segments with a gradient, or -1")
    flag.free("--recompute", **BOOL, help="rerun segments in the backward pass; left out, above 8")
    flag.fixed("--memory_noise", type=REAL, default=0.0, help="noise on the carried memory, which teaches it to last")
    flag.free("--steps", type=COUNT, default=1000, help="optimizer updates")
    flag.free("--batch_size", type=COUNT, default=8, help="windows per micro-batch on each rank")
    flag.free("--grad_accum", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--optimizer", type=str.lower, choices=OPTIMIZERS, default="adamw", help="muon suits a random start")
    flag.fixed("--lr", type=REAL, default=1e-4, help="peak learning rate")
    flag.fixed("--memory_lr_scale", type=REAL, was=1.0, help="of the memory; left out, 100 if it is gated")
    flag.fixed("--schedule", choices=flags.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=0.001, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", type=REAL, default=1.0, help="0 doesn't clip")
    flag.fixed("--clip_grad_value", type=REAL, default=0.0, help="clip each element instead; 0 doesn't")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", default="out/rmt_lm", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=10, help="updates between log lines; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, default=500, help="updates between validations; 0 is only at the end")
    flag.free("--save_every", type=WHOLE, default=500, help="updates between checkpoints; 0 is only at the end")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 never does")
    flag.once("--resume", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_tokens", type=COUNT, help="score only this many tokens at the start of each split")
    flag.fixed("--eval_keys", type=COUNT, default=200, help="pass keys to score")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many questions at the start of each split")
    flag.free("--eval_lengths", type=COUNT, nargs="+", help="more segment counts for the final evaluation")
    flag.fixed("--stream", **SWITCH, help="score a text in one pass, carrying the memory all the way")
    flag.free("--show_valid_examples", type=WHOLE, default=0, help="print this many at the end, continued")
    flag.once("--generate", metavar="FILE", help="continue the text in this file")
    flag.once("--question", action=flags.Repeated, help="answer this about --generate's file; may be repeated")
    flag.free("--max_new_tokens", type=COUNT, default=100, help="tokens to generate")
    flag.free("--temperature", type=REAL, default=0.0, help="0 is greedy")
    flag.free("--top_k", type=WHOLE, default=0, help="sample among this many tokens; 0 is all")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.epilog = f"--model_cfg tiny has these defaults instead:\n{flags.as_flags(TINY)}"
    parser.preset = tiny_defaults
    parser.paper = PAPER
    parser.ignore(PLUMBING)
    parser.refuse("--working_dir", "change to that folder first", unless=".")
    return parser


def tiny_defaults(args: Args) -> dict[str, Any]:
    if args.model_cfg != "tiny":
        return {}
    return TINY_ASSOCIATIVE if args.memory == "associative" else TINY


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: PRETRAINED_DEMO if args.model else DEMO)
    settle_model_flags(args, typed)
    settle_lengths(args, typed)
    return args


def is_associative(args: Args) -> bool:
    return args.memory == "associative" and args.num_mem_tokens > 0


def settle_model_flags(args: Args, typed: set[str]) -> None:
    given = typed | origin(args).inherited

    if args.data and re.fullmatch(r"wikitext-(2|103)(-raw)?-v1", args.data):
        args.data = f"Salesforce/wikitext:{args.data}"
    if args.data and not (args.model or args.model_cfg or args.init_from) and trains(args):
        args.model = "openai-community/gpt2"
    if args.data and args.model_cfg and not (args.model or args.tokenizer):
        raise UserError("--model_cfg needs --tokenizer")
    if "clip_grad_value" in typed and "max_grad_norm" not in given:
        args.max_grad_norm = 0.0
    if args.sliding_window:
        if args.stream or "num_mem_tokens" in typed and args.num_mem_tokens:
            raise UserError("--sliding_window has no memory: leave out --num_mem_tokens and --stream")
        if "k2" in typed:
            warn("--k2 does nothing under --sliding_window, which reads a window in one pass")
        args.num_mem_tokens = args.overlap = 0
    if args.k2 == 0:
        raise UserError("--k2 0 leaves no gradient: use 1 or more, or -1 for all segments")
    if is_associative(args) and args.compile:
        raise UserError("--compile doesn't work with --memory associative, whose hooks change with each segment")
    if args.memory_lr_scale is None:
        args.memory_lr_scale = 100.0 if args.memory == "gated" else 1.0
    if args.question and not args.generate:
        raise UserError("--question needs the text that it is about: name the file with --generate")


def settle_lengths(args: Args, typed: set[str]) -> None:
    given = typed | origin(args).inherited
    if segment_length(args) < 1:
        raise UserError(f"--input_size {args.input_size} leaves no room for text beside the memory and --overlap")
    if "input_seq_len" in typed:
        n = math.ceil(args.input_seq_len / segment_length(args))
        if "max_n_segments" in typed and n != args.max_n_segments:
            raise UserError(f"--input_seq_len makes {n} segments, not --max_n_segments {args.max_n_segments}: give one")
        args.max_n_segments = n
        args.input_seq_len = None
    stages = [n for word in args.curriculum or [] for n in str(word).split(",") if n]
    if not all(n.isdecimal() and int(n) for n in stages):
        raise UserError("--curriculum takes segment counts of at least 1, such as 2 4 8")
    args.curriculum = [int(n) for n in stages]
    if "curriculum" in typed and not given & {"max_n_segments", "input_seq_len"}:  # it beats --paper's one segment
        args.max_n_segments = None
    args.max_n_segments = args.max_n_segments or (args.curriculum or [2])[-1]
    if "curriculum" not in (given if trains(args) else typed):  # the demo's stages give way to a typed length
        args.curriculum = [min(n, args.max_n_segments) for n in args.curriculum[:-1]] + [args.max_n_segments]
    if args.recompute is None:
        args.recompute = max(args.curriculum) > 8 and not 0 < args.k2 <= 8


if not TYPE_CHECKING:  # so that mypy still sees typos
    __getattr__ = released.forwarder("rmt_lm", globals())  # names that have moved

if __name__ == "__main__":
    main()
