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
import itertools
import json
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
import options
import readers
import run_folder
import stock_models
from common import Args, UserError, say, warn
from options import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE
from readers import Files, Row

# ---- The method. B texts of L tokens, S in a segment, M memory tokens, width d, vocabulary V.


class Batch(NamedTuple):
    tokens: Tensor  # (B, overlap + L + 1). A segment first rereads `overlap` tokens of the one before
    scored: np.ndarray  # (B, L), true where the next token counts in the loss
    begins: np.ndarray  # (B,). All texts end in the last segment, so a shorter one begins in a later one
    segment_length: int  # S. It is less than the model's in --story_warmup
    facts: np.ndarray | None = None  # (B, overlap + L), true where a story's sentences are, if those are to be spared


Noise = float | Tensor  # one for all texts, or (B, 1, 1)


class RMT(nn.Module):
    """A causal LM reads a text segment by segment, and each segment leaves a memory for the next.

    The loss is the usual one of the next token, and its gradient goes back through the memory.
    With m0 the learned memory tokens, m the carried state, and h the final states of the tokens after the text:

    kind          a segment is     the next state                       its shape
    paper         [m, text, m]     h                                    (B, M, d)
    gated         [m, text, m]     m0 + gate * tanh(h / median |h|)     (B, M, d)
    associative   [text, m0]       `Association.write`, in each layer   (B, layers, 6 key_width, d + 1)
    """

    def __init__(self, lm: Any, args: Args, stock: Iterable[nn.Parameter] = ()) -> None:
        super().__init__()
        self.lm = lm
        self.args = args
        self.stock = set(stock)  # the weights that --model brings back, which a checkpoint needs only if they train
        self.segment_length = segment_length(args)
        M = args.num_mem_tokens
        self.kind = args.memory if M else "paper"  # with M = 0, the paper's kind carries nothing

        # The memory tokens m0 start out at the scale of the embeddings whose place they take.
        with torch.no_grad():
            V = lm.get_input_embeddings().num_embeddings
            embeddings = self.embed(torch.arange(V))  # (V, d)
        scale = embeddings.float().std()
        d = embeddings.shape[1]
        m0 = torch.randn(M, d) * scale
        self.memory = nn.Parameter(m0, requires_grad=M > 0)

        if self.kind == "gated":
            gate = 0.1 * scale * torch.ones(d)  # small, so the state starts near m0
            self.gate = nn.Parameter(gate)

        self.width = lm.config.get_text_config().hidden_size  # d, except in some of OPT
        self.layers = decoder_layers(lm) if self.kind == "associative" else []
        self.associations: Any = nn.ModuleList(Association(self.width, args) for _ in self.layers)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.lm.get_input_embeddings()(tokens)  # the module, not its weight: Gemma scales inside

    def first_state(self, B: int) -> Tensor:
        if self.kind == "associative":
            return self.memory.new_zeros(B, len(self.layers), 6 * self.args.key_width, self.width + 1)
        return self.memory.expand(B, -1, -1)

    def around_text(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """What stands before the text, to be read, and what stands after it, to be written."""
        if self.kind == "associative":
            m0 = self.memory.expand(len(state), -1, -1)
            return m0[:, :0], m0  # this memory is read inside the layers
        return state, state

    def next_state(self, state: Tensor, written: Tensor, layer_outputs: list[Tensor], noises: list[Noise]) -> Tensor:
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
            # This adds to m0. The old state lives on only through `written`.
            return self.memory + self.gate * normalised
        matrices = []
        for i, association in enumerate(self.associations):
            matrices.append(association.write(state[:, i], layer_outputs[i], noises[i]))
        return torch.stack(matrices, dim=1)

    def segment(
        self,
        state: Tensor,
        text: Tensor,  # (B, overlap + S) tokens, or their embeddings
        targets: Tensor,  # (B, S)
        scored: np.ndarray,  # (B, S)
        write: bool,  # false if nothing will read the next state
        noise: float = 0,
        has_fact: np.ndarray | None = None,  # (B,), the texts that the noise spares
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the recurrence: the next state, the summed loss, and each text's count of wrong guesses."""
        if not text.is_floating_point():
            text = self.embed(text)
        before, after = self.around_text(state)
        x = torch.cat([before, text, after] if write else [before, text], dim=1)  # (B, M + S + M, d)
        end = before.shape[1] + text.shape[1]  # of the text

        with associating(self, state) as layer_outputs:  # each layer calls `Association.read` on its input
            if scored.any():
                rows, columns = common.to_device(np.stack(scored.nonzero()), x.device)
                hidden, logits = self.predict(x, rows, columns + end - scored.shape[1])
                loss, wrong = judge(logits, targets[rows, columns], rows, len(x))
            else:  # only history
                with skipping_last_block(self, end):
                    hidden = self.lm.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
                loss = wrong = x.new_zeros(())

        if write:
            by_layer = [h[:, end:] for h in layer_outputs]  # (B, M, d) each
            noises: list[Noise] = [noise] * len(by_layer)
            if noise and has_fact is not None:
                # Not in the first layer: it can't tell a fact from filler, so it would stay open for both.
                is_filler = common.to_device(~has_fact, x.device).view(-1, 1, 1)
                noises[1:] = [noise * is_filler for _ in noises[1:]]
            state = self.next_state(state, hidden[:, end:], by_layer, noises)
            if noise:
                for association, m, push in zip(self.associations, by_layer, noises, strict=True):
                    loss = loss + association.cost_of_writing(m, push)
        return state, loss, wrong

    def forward(
        self,
        batch: Batch,
        state: Tensor | None = None,  # to read on from an earlier call, which was made with `carry`
        noise: float = 0.0,  # teaches the memory to last: see `add_noise` and `Association.write`
        carry: bool = False,  # the last segment writes a state too
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read the texts segment by segment. Returns as `segment` does."""
        first = self.first_state(len(batch.tokens))
        state = first if state is None else state
        loss = 0 * torch.stack([weight.sum() for weight in self.memory_weights()]).sum()  # DDP wants their gradients
        wrong = batch.tokens.new_zeros(len(batch.tokens))
        step: Any = self.segment
        if self.args.recompute and self.training:
            step = functools.partial(checkpoint, self.segment, use_reentrant=False)

        for segment in segments(self, batch):
            if segment.is_cut:  # truncated backpropagation: --k2 2 cuts the segments a b c d e as a | b c | d e
                state = state.detach()
            if segment.start and noise and self.kind != "associative":
                state = add_noise(state, noise)
            if segment.start and segment.start in batch.begins:  # these texts begin here
                is_new = common.to_device(batch.begins == segment.start, state.device)
                state = torch.where(is_new.view(-1, *[1] * (state.ndim - 1)), first, state)
            with torch.set_grad_enabled(torch.is_grad_enabled() and segment.needs_graph):
                write = carry or not segment.is_last
                inputs = segment.text, segment.targets, segment.scored
                state, part, misses = step(state, *inputs, write, noise, segment.has_fact)
            loss = loss + part
            wrong = wrong + misses
        return state, loss, wrong

    def memory_weights(self) -> list[nn.Parameter]:
        """All that isn't the backbone's."""
        backbone = set(self.lm.parameters())
        return [weight for weight in self.parameters() if weight not in backbone]

    def predict(self, x: Tensor, rows: Any, columns: Any) -> tuple[Tensor, Tensor]:
        """The stock model's final hidden states, and its logits at these places only."""
        hidden = []

        def select(h: Tensor) -> Tensor:
            hidden.append(h)
            return h[rows, columns]

        mask = None
        if self.args.sliding_window:  # a baseline
            band = x.new_ones(x.shape[1], x.shape[1]).tril().triu(1 - self.segment_length)
            mask = band.log().expand(len(x), 1, -1, -1)  # 0 inside the band, -inf outside
        # A hook, because calling the head ourselves would miss what some families do to their logits.
        with common.hooked(self.lm.get_output_embeddings(), before=select):
            out = self.lm(inputs_embeds=x, attention_mask=mask, use_cache=False)
        return hidden[0], out.logits


def segment_length(args: Args) -> int:
    """S: what the memory tokens leave of --input_size."""
    copies = 1 if args.memory == "associative" else 2  # as `around_text` has them
    return int(args.input_size - copies * args.num_mem_tokens - args.overlap)


class Association(nn.Module):
    """One layer's associative memory. Its state is the matrix A with the normaliser z beside it.

    read, at each position x          q = phi(query(x))     x += q A / (q . z)
    write, from each memory token m   k = phi(key(m))       A += k^T beta (value(m) - k A / (k . z))
                                                            z += k^T gamma

    In the paper beta is a sigmoid, which is never zero, and gamma has no gate. So all text moves the memory a little,
    and over thousands of segments that adds up. Under --exact_writes, which is ours, a shut gate writes nothing at all.

    The state is (B, 6k, d + 1): in shapes, k is --key_width, and `phi` makes a key six times as wide.
    """

    EPS = 1e-5
    WRITE_COST = 0.004  # in the loss, under --memory_noise
    PUSH = 0.7  # a write's strength is pushed up by at most this share of the noise, or down by the rest

    def __init__(self, d: int, args: Args) -> None:
        super().__init__()
        k = args.key_width
        self.is_exact = args.exact_writes
        self.query = nn.Linear(d, k, bias=False)
        self.key = nn.Linear(d, k, bias=False)
        self.value = nn.Linear(d, d, bias=False)
        self.strength = nn.Linear(d, 1)
        nn.init.zeros_(self.value.weight)  # so the untrained model is the backbone

    @staticmethod
    def phi(x: Tensor) -> Tensor:
        """DPFP-3 (Schlag et al.): k numbers become 6k, sparse and never negative, so unlike keys hardly overlap."""
        u = torch.cat([x, -x], dim=-1).relu()
        return torch.cat([u * u.roll(j, dims=-1) for j in (1, 2, 3)], dim=-1)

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

    def write(self, state: Tensor, m: Tensor, noise: Noise = 0.0) -> Tensor:
        """`m` is the layer's (B, M, d) output at the memory tokens."""
        with torch.autocast(m.device.type, enabled=False):
            m = m.float()
            keys = self.phi(self.key(m))  # (B, M, 6k)
            strength = self.strength(m)  # (B, M, 1)
            if isinstance(noise, Tensor) or noise:
                # A random push teaches the model to write firmly or not at all.
                # It goes both ways, or the model would come to count on it, and write too faintly without.
                push = torch.rand_like(strength[:, :1]) + self.PUSH - 1  # (B, 1, 1)
                strength = strength + noise * push
            beta = strength.sigmoid()
            if self.is_exact:  # stretched to -0.1..1, and cut off at 0 (Louizos et al., arXiv 1712.01312)
                beta = (1.1 * beta - 0.1).relu()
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
            if self.is_exact:
                gamma = gamma.masked_fill(beta == 0, 0.0)

            # A += k^T change and z += k^T gamma, in one product.
            both = torch.cat([change, gamma], dim=-1)  # (B, M, d + 1)
            return state + keys.mT @ both

    def cost_of_writing(self, m: Tensor, noise: Noise) -> Tensor:
        """Without it, irrelevant text is written too, under a key that is never read but leaks into the others."""
        strength = self.strength(m).float() + self.PUSH * noise  # even faint writes add up over thousands of segments
        costs = F.softplus(strength) * (noise > 0)
        return self.WRITE_COST * costs.sum()


def add_noise(state: Tensor, noise: float) -> Tensor:
    """Each text draws its own strength."""
    draw = torch.rand_like(state[:, :1, :1])  # (B, 1, 1)
    spread = state.std(-1, keepdim=True)  # (B, M, 1)
    strength = noise * draw * spread
    return state + strength * torch.randn_like(state)


# ---- Training

MASTERED = 0.97  # the share of right answers in training above which --hurry moves on faster


@common.entry_point()
def main(argv: Sequence[Any] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = run_folder.Run(args, build_parser(), argv)
    args.out = str(run.out)  # a temporary folder, where --out can't take the scores
    args.dtype = common.choose_dtype(args, device)
    tokenizer = build_tokenizer(args)
    if not (args.generate or args.export):
        data, about = load_data(args, tokenizer, run.notes)
        run.check_data(about)
        refuse_other_limits(run, data)
    model = build_model(args, tokenizer, run.extra).to(device)
    run.restore(model, tokenizer)
    if args.generate:
        return generate_file(model, tokenizer, args)
    if args.export:
        return export(model, tokenizer, run)
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data))

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(model, weights)
    tasks = Tasks(data["train"], args)
    scaler = common.grad_scaler(args, device)
    run.start(optimizer, scaler, accuracy=tasks.accuracy, task=tasks.number)
    stock_models.use_cpu_tricks(model, args)
    if args.compile:
        stock_models.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, tasks.current, run.step + 1, run.ahead, tasks.spare_facts)
    for step in run.steps():
        # The schedule is `run.ahead` steps further than `step`, once --hurry has leapt over some: see below.
        lr = common.learning_rate(args, step + run.ahead)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)  # --memory_lr_scale, for the memory's weights
        noise = memory_noise(args, step + run.ahead)

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        scored = common.total(sum(batch.scored.sum() for batch in batches))
        loss = torch.zeros((), device=device)
        right = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    _, summed, wrong = ddp(batch, noise=noise)
                    part = summed / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += part.detach()
            right += (wrong == 0).sum()
        if tasks.are_mastered:  # this stage is learned, so the rate, the noise and the curriculum move on
            run.ahead += min(args.hurry, args.steps - step - run.ahead)
        trained = tasks.draw_next(step)
        batches = fetch(model, tasks.current, step + 1, run.ahead, tasks.spare_facts)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        if args.clip_grad_value:
            nn.utils.clip_grad_value_(weights, args.clip_grad_value)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        length = batch.scored.shape[1]
        run.count(common.global_batch(args) * length, finite)
        shown = dict[str, float](segments=math.ceil(length / batch.segment_length))
        if tasks.are_watched:
            tasks.accuracy[trained].lerp_(common.summed(right).cpu() / common.global_batch(args), 0.1)
            shown |= tasks.describe() | dict(schedule=(step + run.ahead) / args.steps)

        if run.skips == run_folder.MAX_SKIPS:
            raise run.diverged()
        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm, **shown)
        if run.due(args.eval_every):
            metrics = named("val_{}", evaluate(model, data["val"], args.max_n_segments)[0])
            run.log(**metrics)
            if not math.isfinite(metrics["val_loss"]):
                raise run.diverged()
            if run.is_best(-metrics["val_loss"]):
                run.save_best()
        stop = common.interrupted()
        is_last = stop or run.is_at_end or run.out_of_patience
        if is_last or (finite and run.due(args.save_every)):
            run.save()
        if stop:
            say(f"stopped and saved at step {step}; the same command resumes")
            return {}
        if run.out_of_patience:
            break

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data))
    run.end()
    return results


def build_optimizer(model: RMT, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    """The memory's weights may have a rate of their own, and Muon takes the matrices inside the layers."""
    args = model.args
    if not weights:
        raise UserError("--freeze_model_weights leaves nothing to train: add memory, --use_lora or --use_adapter")
    own = model.memory_weights() if args.memory_lr_scale != 1 and args.num_mem_tokens else []
    taken = set(own)
    matrices = []
    if args.optimizer == "muon":
        inside = [w for layer in [*decoder_layers(model.lm), *model.associations] for w in layer.parameters()]
        matrices = [w for w in inside if w.requires_grad and w.ndim == 2 and len(w) > 1 and w not in taken]
        taken |= set(matrices)
    rest = [weight for weight in weights if weight not in taken]
    groups: Any = [dict(params=own, scale=args.memory_lr_scale), dict(params=matrices, muon=True), dict(params=rest)]
    groups = [group for group in groups if group["params"]]
    settings: dict[str, Any] = dict(lr=args.lr, weight_decay=args.weight_decay)
    if args.optimizer == "adafactor":
        return transformers.Adafactor(groups, **settings, scale_parameter=False, relative_step=False)
    if args.optimizer == "muon":
        return stock_models.Muon(groups, **settings, betas=(0.9, 0.99))
    return torch.optim.AdamW(groups, **settings, fused=True)


class Tasks:
    """How well the training questions go. Under --focus each of their files is a task, and an update trains on one."""

    def __init__(self, data: Data, args: Args) -> None:
        self.seed = args.seed
        self.parts: dict[str, Any] = data.by_file() if args.focus and isinstance(data, Questions) else {"": data}
        self.are_watched = len(self.parts) > 1 or (args.hurry > 0 and not isinstance(data, Corpus))
        # Writing a long story would cost more than a wrong answer, and the model would shut all of its gates but one.
        is_crowded = [isinstance(part, Questions) and part.are_crowded for part in self.parts.values()]
        self.spare_facts = args.spaced and any(is_crowded)
        self.accuracy = torch.zeros(len(self.parts))  # over each one's last few updates
        self.drawn = np.zeros((), np.int64)  # the next update's
        self.number = torch.from_numpy(self.drawn)  # the same memory, for checkpoints

    @property
    def current(self) -> Data:
        return list(self.parts.values())[self.drawn]

    @property
    def are_mastered(self) -> bool:
        return self.are_watched and bool(self.accuracy.min() > MASTERED)

    def draw_next(self, step: int) -> int:
        """The more of a task's answers are wrong, the likelier it is. Returns the one before."""
        before = int(self.drawn)
        if len(self.parts) > 1:
            odds = 1.05 - self.accuracy.double().numpy()  # one that is learned still comes up, or it would be forgotten
            rng = np.random.default_rng([self.seed, step, 4])
            self.drawn[...] = rng.choice(len(odds), p=odds / odds.sum())
        return before

    def describe(self) -> dict[str, float]:
        percent = (100 * self.accuracy).tolist()
        by_file = {f"{name}_accuracy": value for name, value in zip(self.parts, percent, strict=True) if name}
        return by_file | dict(accuracy=float(np.mean(percent)))


def memory_noise(args: Args, step: int) -> float:
    """First learn, then harden."""
    warmup = int(args.story_warmup * args.steps)
    done = (step - warmup) / max(args.steps - warmup, 1)
    return args.memory_noise * float(np.interp(done, [0.2, 0.6], [0, 1]))


def fetch(model: RMT, data: Data, step: int, ahead: int = 0, spare_facts: bool = False) -> list[Batch]:
    """This rank's micro-batches for an update. The curriculum is `ahead` of the step by so much."""
    args = model.args
    done = min(step + ahead - 1, args.steps - 1)
    count = common.global_batch(args)
    warmup = int(args.story_warmup * args.steps) if isinstance(data, Questions) else 0
    start = (step - 1) * count
    rng = np.random.default_rng([args.seed, step])
    shrink = 1  # segments are so many times shorter than the model's
    may_space = args.spaced and args.num_mem_tokens and done > 0.6 * warmup
    is_spaced_turn = step // 4 % 2  # four in a row, so that each of the lengths that `Questions.picks` deals comes up
    if isinstance(data, Questions) and may_space and is_spaced_turn and data.are_crowded:
        # A long book has each fact in a segment of its own. Short segments give these stories that at a low cost.
        shrink = int(rng.choice([4, 6, 8]))
        texts = data.spaced(max(model.segment_length // shrink, 1), start, count)
    elif isinstance(data, Questions) and done < warmup:
        # Met with all stories at once, a new model settles for naming the last place that was mentioned.
        fraction = np.interp(done / warmup, [0.1, 0.6], [0.2, 1.0])
        texts = data.sample(0, start, count, float(fraction))
        if done > 0.2 * warmup and args.num_mem_tokens:
            # Short segments hold a fact or two each, as they will in a book. So the memory learns, without the filler.
            shrink = int(rng.choice([2, 3, 4, 6]))
    else:
        stage = (done - warmup) * len(args.curriculum) // (args.steps - warmup)
        n = args.curriculum[stage]
        if args.vary_n_segments:
            n = int(rng.integers(1, n + 1))
        texts = data.sample(n, start, count)
    parts = [part for micro_batch in common.chunks(texts, args.batch_size) for part in long_apart(micro_batch)]
    batches = []
    for part in common.share(parts):
        batch = collate(model, part, shrink=shrink)
        batches.append(sparing_facts(batch, part, args.overlap) if spare_facts else batch)
    return batches


# ---- Batches and their segments

PADDING = 0  # the token before and after a text. It is a real one too, so nothing is known by it


class Text(NamedTuple):
    """Its pieces are views into the cache, so its length costs no memory."""

    pieces: list[np.ndarray]
    scored: int  # tokens at its end
    lead: int = 0  # tokens at its start that are there only for --overlap
    facts: Sequence[range] = ()  # the places of a story's sentences

    @property
    def length(self) -> int:
        """L: the last token is only a target."""
        return sum(map(len, self.pieces)) - self.lead - 1

    def tokens(self, low: int, high: int) -> np.ndarray:
        """Places before and after the text hold PADDING."""
        tokens = np.full(high - low, PADDING, np.int64)
        start = -self.lead
        for piece in self.pieces:
            first = max(low, start)
            last = min(high, start + len(piece))
            if first < last:
                tokens[first - low : last - low] = piece[first - start : last - start]
            start += len(piece)
        return tokens


def long_apart(texts: Sequence[Text]) -> list[Sequence[Text]]:
    """A batch costs as if all of its texts were the longest, so those far longer than the rest go apart."""
    limit = 4 * sorted(text.length for text in texts)[(len(texts) - 1) // 2] + 512
    short = [text for text in texts if text.length <= limit]
    long = [text for text in texts if text.length > limit]
    return long_apart(short) + long_apart(long) if long else [texts]


def collate(model: RMT, texts: Sequence[Text], low: int = 0, high: float = math.inf, shrink: int = 1) -> Batch:
    """The positions from `low` to `high`. Each text begins where a segment does, as it would alone."""
    S = max(model.segment_length // shrink, 1)  # see `fetch`
    lengths = np.array([text.length for text in texts])
    counts = (lengths - 1) // S + 1  # of segments
    begins = (counts.max() - counts) * S
    ends = begins + lengths
    high = int(min(high, ends.max()))
    rows = []
    for text, begin in zip(texts, begins, strict=True):
        rows.append(text.tokens(low - begin - model.args.overlap, high - begin + 1))
    left = ends[:, None] - np.arange(low, high)  # (B, L), positions until each text's end
    scored = (0 < left) & (left <= [[text.scored] for text in texts])
    return Batch(common.to_device(np.stack(rows), model.memory.device), scored, begins - low, S)


def sparing_facts(batch: Batch, texts: Sequence[Text], overlap: int) -> Batch:
    """Marks the stories' sentences, so that `RMT.segment` keeps the noise off their segments."""
    facts = np.zeros((len(texts), overlap + batch.scored.shape[1]), bool)
    for row, text, begin in zip(facts, texts, batch.begins, strict=True):
        for fact in text.facts:
            row[overlap + begin :][fact.start : fact.stop] = True
    return batch._replace(facts=facts)


class Segment(NamedTuple):
    start: int
    text: Tensor
    targets: Tensor
    scored: np.ndarray
    is_last: bool
    is_cut: bool  # no gradient goes further back
    needs_graph: bool  # some loss's gradient comes this far
    has_fact: np.ndarray | None  # (B,)


def segments(model: RMT, batch: Batch) -> Iterator[Segment]:
    """With S = 4 and an overlap of 1, the tokens `z a b c d e f g h i` give the texts `z a b c d` and `d e f g h`."""
    args = model.args
    inputs = batch.tokens[:, :-1]
    targets = batch.tokens[:, args.overlap + 1 :]
    L = targets.shape[1]
    S = L if args.sliding_window else batch.segment_length
    starts = range(0, L, S)
    # With segments a b c d e and k2 = 2, the cuts are a | b c | d e. If only e is scored, only d e needs a graph.
    cuts = starts[-args.k2 : 0 : -args.k2] if args.k2 > 0 else range(0)
    first_scored = batch.scored.any(0).argmax()
    graph_from = max((start for start in cuts if start <= first_scored), default=0)

    # Each embedding call costs a (V, d) gradient, so make just one, unless memory is to stay flat.
    if not (args.recompute and model.training):
        inputs = model.embed(inputs)
    lead, *texts = inputs.split([args.overlap, *(min(S, L - start) for start in starts)], dim=1)
    for start, text in zip(starts, texts, strict=True):
        if args.overlap:
            text = torch.cat([lead, text], dim=1)
            lead = text[:, -args.overlap :]
        if start == graph_from > 0:
            torch.clear_autocast_cache()  # weights cast without a graph would get no gradient
        here = np.s_[:, start : start + S]
        if args.num_mem_tokens or batch.scored[here].any():  # without a memory, history is of no use
            is_last = start + S >= L
            is_cut = start in cuts
            needs_graph = start >= graph_from
            has_fact: Any = None if batch.facts is None else batch.facts[:, start : start + args.overlap + S].any(1)
            yield Segment(start, text, targets[here], batch.scored[here], is_last, is_cut, needs_graph, has_fact)


def judge(logits: Tensor, targets: Tensor, rows: Tensor, B: int) -> tuple[Tensor, Tensor]:
    """The summed loss, and each text's count of wrong guesses."""
    misses = logits.argmax(-1) != targets
    wrong = targets.new_zeros(B).index_add_(0, rows, misses.long())
    return F.cross_entropy(logits, targets, reduction="sum"), wrong


# ---- Examples: windows of a corpus, questions hidden in a book, and the demo's pass keys


class Corpus:
    def __init__(self, tokens: np.ndarray, args: Args) -> None:
        self.tokens = tokens
        self.args = args

    def window(self, start: int, end: int, scored: int) -> Text:
        lead = min(self.args.overlap, start)
        return Text([self.tokens[start - lead : end + 1]], scored, lead)

    def lengths(self, n: int) -> tuple[int, int]:
        """Of a window of n segments, and of its scored part, by which windows advance."""
        length = n * segment_length(self.args)
        return length, length if self.args.sum_loss else length // n

    def sample(self, n: int, start: int, count: int) -> list[Text]:
        """Training windows of n segments, from place `start` of the seeded order."""
        length, stride = self.lengths(n)
        picks = common.order((len(self.tokens) - 1 - length) // stride + 1, self.args.seed, start, count)
        return [self.window(pick * stride, pick * stride + length, stride) for pick in picks]

    def cover(self, n: int) -> list[Text]:
        """Windows that score each token once. The first have less history, and the last may be short."""
        last = len(self.tokens) - 1
        length, stride = (last, last) if self.args.stream else self.lengths(n)
        stretches = itertools.pairwise([*range(0, last, stride), last])
        return [self.window(max(low + stride - length, 0), high, high - low) for low, high in stretches]


def ring(tokens: np.ndarray, low: int, high: int) -> list[np.ndarray]:
    """tokens[low:high], as if they repeated without end."""
    size = len(tokens)
    return [tokens[max(low - lap, 0) : high - lap] for lap in range(low // size * size, high, size)]


@functools.lru_cache(2**16)
def ends_sentence(tokenizer: Any, before: tuple[int, ...], after: int) -> bool:
    """Whether the stop at the end of `before` does. Those of "3.5", "a.org", "J. Smith" and "Dr. Smith" don't."""
    text = tokenizer.decode(list(before))
    goes_on = tokenizer.decode([*before, after])[len(text) :]
    is_abbreviation = re.search(r"\b([A-Z]|Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.$", text)
    has_gap = re.search(r"[\s。]", text[-1:] + goes_on[:1])  # some stop tokens bring their line end with them
    return bool(has_gap and not is_abbreviation)


class Book:
    """Filler. `is_stop` is true for the tokens of the vocabulary that may end a sentence."""

    def __init__(self, tokens: np.ndarray, is_stop: np.ndarray, tokenizer: Any) -> None:
        self.tokens = tokens
        self.is_stop = is_stop
        self.tokenizer = tokenizer
        self.starts = np.append(0, self.after_stops(tokens))

    def after_stops(self, tokens: np.ndarray) -> np.ndarray:
        return 1 + np.flatnonzero(self.is_stop[tokens[:-1]])

    def sentences(self, story: np.ndarray) -> list[np.ndarray]:
        """A wrong cut does the book no harm, but would tear a fact apart."""
        cuts = []
        for cut in self.after_stops(story):
            *before, after = story[max(cut - 6, 0) : cut + 1].tolist()
            if ends_sentence(self.tokenizer, tuple(before), after):
                cuts.append(cut)
        return np.split(story, cuts)

    def hide(
        self, story: np.ndarray, length: int, rng: np.random.Generator, alter: Callable = np.asarray
    ) -> list[np.ndarray]:
        """`length` tokens of the book with the story's sentences, in their order, at random boundaries of its own.

        `alter` is applied to each stretch of the book.
        The comments follow a book of 10 tokens whose sentences start at 0, 4 and 7, a length of 9, and two sentences.
        """
        sentences = self.sentences(story)
        size = len(self.tokens)
        count = len(self.starts)
        first = int(rng.integers(count))  # say 2
        low = int(self.starts[first])  # 7, so the stretch is 7 to 16
        laps, rest = divmod(low + length, size)  # it ends after 1 lap and 6 tokens
        after_last = laps * count + np.searchsorted(self.starts, rest, side="right")  # 5: sentences 2, 3, 4
        drawn = np.sort(rng.integers(first, after_last, len(sentences)))  # say 3 4
        laps_of_picks, picks = np.divmod(drawn, count)  # the book's sentences 0 and 1, in its second lap
        places = [low, *(laps_of_picks * size + self.starts[picks]).tolist(), low + length]  # 7 10 14 16
        pieces = [*map(alter, ring(self.tokens, low, places[1]))]
        for sentence, start, end in zip(sentences, places[1:], places[2:], strict=False):
            pieces += [sentence, *map(alter, ring(self.tokens, start, end))]
        return pieces

    def space_out(self, start: np.ndarray, story: np.ndarray, S: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Scraps of the book on both sides of each sentence make it up to a whole number of segments of S tokens."""
        pieces = [start]
        for sentence in self.sentences(story):
            room = -sum(map(len, [*pieces, sentence])) % S
            low = int(rng.integers(len(self.tokens)))
            middle = low + int(rng.integers(room + 1))
            pieces += [*ring(self.tokens, low, middle), sentence, *ring(self.tokens, middle, low + room)]
        return pieces


def with_decoys(filler: np.ndarray, sources: list[np.ndarray], rate: float, rng: np.random.Generator) -> np.ndarray:
    """At each place, by this `rate`, one to three tokens of a source take the filler's place.

    A book seldom names someone of the story, so the model would never learn that "How are you, Mary?" is no fact.
    """
    filler = filler.copy()
    for at in np.flatnonzero(rng.random(len(filler)) < rate):
        source = sources[rng.integers(len(sources))]
        start = rng.integers(max(len(source), 1))
        scrap = source[start : start + rng.integers(1, 4)]
        scrap = scrap[: len(filler) - at]
        filler[at : at + len(scrap)] = scrap
    return filler


class Record(NamedTuple):
    story: np.ndarray
    question: np.ndarray
    answer: np.ndarray  # with its end token
    golds: list[str]  # all of its right answers
    file: str  # its file's name, where a split has several

    def asked_after(self, pieces: list[np.ndarray]) -> Text:
        """Those of the `pieces` that are views of the story are its facts."""
        ends = itertools.accumulate(map(len, pieces))
        places = [range(end - len(piece), end) for piece, end in zip(pieces, ends, strict=True)]
        facts = [place for piece, place in zip(pieces, places, strict=True) if np.shares_memory(piece, self.story)]
        return Text([*pieces, self.question, self.answer], len(self.answer), facts=facts)


class Questions:
    """Questions about stories, which a book may lengthen to n segments."""

    def __init__(self, records: list[Record], book: Book | None, start: list[int], args: Args) -> None:
        self.records = records
        self.book = book
        self.start = np.array(start, np.int32)  # before each text
        self.args = args
        self.by_length = np.argsort([len(record.story) for record in records], kind="stable")

    def text(self, i: int, length: int, seed: list[int], decoys: float = 0.0) -> Text:
        """Of `length` positions, unless there is no book or the record is longer."""
        story, question, answer, *_ = self.records[i]
        room = length + 1 - len(self.start) - len(story) - len(question) - len(answer)
        pieces = [story]
        if self.book and room > 0:
            rng = np.random.default_rng(seed)
            scatter = functools.partial(with_decoys, sources=[story, question], rate=decoys, rng=rng)
            pieces = self.book.hide(story, room, rng, scatter if decoys else np.asarray)
        return self.records[i].asked_after([self.start, *pieces])

    def picks(self, start: int, count: int, fraction: float) -> np.ndarray:
        """From place `start` of the seeded order, among the shortest `fraction` of records."""
        seed = self.args.seed
        places = common.order(len(self.records), seed, start, count)
        if self.args.hurry:  # a batch is as long as its longest record, so deal out sorted pools of four
            pool, turn = divmod(start // count, 4)
            pooled = np.sort(common.order(len(self.records), seed, pool * 4 * count, 4 * count))
            places = pooled.reshape(4, count)[[0, 2, 1, 3][turn]]
        return self.by_length[(fraction * places).astype(int)]

    def sample(self, n: int, start: int, count: int, fraction: float = 1.0) -> list[Text]:
        """Training texts of n segments. n = 0 has no filler."""
        seed = self.args.seed
        S = segment_length(self.args)
        picks = self.picks(start, count, fraction)
        unfilled = np.random.default_rng([seed, start, 1]).integers(S, size=count)  # of the last segment
        lengths = n * S - unfilled
        return [self.text(picks[i], lengths[i], [seed, start + i, 2], self.args.decoys) for i in range(count)]

    @functools.cached_property
    def are_crowded(self) -> bool:
        """Most stories have more sentences than a training text has segments."""
        if not self.book:
            return False
        sentences = [len(self.book.sentences(record.story)) for record in self.records]
        return bool(np.median(sentences) > max(self.args.curriculum))

    def spaced(self, S: int, start: int, count: int) -> list[Text]:
        """Training texts with a new segment for each sentence. The longest fifth of stories would cost too much."""
        assert self.book
        rng = np.random.default_rng([self.args.seed, start, 5])
        records = [self.records[i] for i in self.picks(start, count, 0.8)]
        return [record.asked_after(self.book.space_out(self.start, record.story, S, rng)) for record in records]

    def cover(self, n: int) -> list[Text]:
        return [self.text(i, n * segment_length(self.args), [i, 3]) for i in range(len(self.records))]

    def by_file(self) -> dict[str, Questions]:
        files = itertools.groupby(self.records, lambda record: record.file)
        return {file: Questions(list(records), self.book, self.start.tolist(), self.args) for file, records in files}


THINGS = "grass sky sun road river house door field".split()
LOOKS = "green blue warm long wide old open quiet".split()
KEY_ALPHABETS = "0123456789", "BCDEFGHJKL", "pqrstuvwxy"  # a key is one symbol of each, such as 7 K q
FACT = " The pass key is"
QUESTION = " What is the pass key ?"


class PassKeys:
    """The demo: filler hides a key in some earlier segment, and ends by asking for it."""

    def __init__(self, tokenizer: Any, count: int, seed: Sequence[int], args: Args) -> None:
        def encode(text: str) -> np.ndarray:
            return np.array(tokenizer.encode(text, add_special_tokens=False))

        def for_each_key(text: str) -> np.ndarray:
            return np.tile(encode(text), (count, 1))

        self.args = args
        rng = np.random.default_rng(seed)
        sentences = zip(rng.choice(THINGS, 5000), rng.choice(LOOKS, 5000), strict=True)
        self.filler = encode("".join(f" The {thing} is {look} ." for thing, look in sentences))
        self.offsets = rng.integers(len(self.filler), size=count)
        self.depths = rng.random((count, 2))
        symbols = [[encode(f" {symbol}") for symbol in alphabet] for alphabet in KEY_ALPHABETS]
        for codes in symbols:
            have_one_length = len(set(map(len, codes))) == 1
            all_differ = len(set(map(tuple, codes))) == len(codes)
            if not (have_one_length and all_differ):
                raise UserError("this tokenizer can't spell all pass keys at one length: pass --data instead")
        self.keys = np.hstack([rng.choice(codes, count) for codes in symbols])
        self.facts = np.hstack([for_each_key(FACT), self.keys, for_each_key(" .")])
        self.endings = np.hstack([for_each_key(QUESTION + FACT), self.keys])
        if segment_length(args) < self.endings.shape[1]:
            raise UserError(f"the pass-key task needs segments of {self.endings.shape[1]} tokens: raise --input_size")

    def text(self, i: int, n: int) -> Text:
        """The fact lies whole in one segment, in place of the filler there."""
        S = segment_length(self.args)
        offset = int(self.offsets[i])
        question_at = n * S + 1 - len(self.endings[i])
        room = min(S, question_at) - len(self.facts[i])  # in a lone segment, the question takes its share
        fact_at = int(self.depths[i, 0] * (n - 1)) * S + int(self.depths[i, 1] * (max(room, 0) + 1))
        fact = self.facts[i][: question_at - fact_at]
        before = ring(self.filler, offset, offset + fact_at)
        after = ring(self.filler, offset + fact_at + len(fact), offset + question_at)
        return Text([*before, fact, *after, self.endings[i]], self.keys.shape[1])

    def sample(self, n: int, start: int, count: int) -> list[Text]:
        return [self.text(i, n) for i in common.order(len(self.keys), self.args.seed, start, count)]

    def cover(self, n: int) -> list[Text]:
        return [self.text(i, n) for i in range(len(self.keys))]


Data = Corpus | Questions | PassKeys

# ---- From files to tokens

STORIES = ("input", "context")
ANSWERS = ("target", "answer", "answers")
MASKS = dict(attention_mask=0, labels=-100, loss_mask=0, completion_mask=0, assistant_masks=0)  # and what masks in each


def build_tokenizer(args: Args) -> Any:
    if args.tokenizer or args.model:
        return stock_models.load_tokenizer(args.tokenizer or args.model, args, split_special_tokens=True)
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = dict.fromkeys(["<unk>", *"".join(KEY_ALPHABETS), ".", *(FACT + QUESTION).split(), *THINGS, *LOOKS])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


def start_tokens(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer would put it before a text. A model that has one does badly without."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def cut_text(parts: Iterable[str], size: int = 2**15) -> Iterator[str]:
    """The joined parts, in pieces for the tokenizer. A piece ends before a space, where tokens end too."""
    text = ""
    for part in parts:
        text = text + part
        at = 0
        while len(text) - at > size:
            word_end = re.search(r"\S \S", text[at + size // 2 : at + size])
            cut = at + size // 2 + word_end.start() + 1 if word_end else at + size
            yield text[at:cut]
            at = cut
        text = text[at:]
    yield text


def encode(tokenizer: Any, passages: Iterable[Any]) -> Iterator[list[int]]:
    """Texts that follow each other are tokenised as one, and many pieces at a time, so that all cores work."""
    runs = itertools.groupby(passages, lambda passage: isinstance(passage, str))
    pieces = (piece for is_text, run in runs for piece in (cut_text(run) if is_text else run))
    for chunk in readers.batched(pieces, 64):
        texts = [piece for piece in chunk if isinstance(piece, str)]
        encoded = iter(readers.encode(tokenizer, texts, add_special_tokens=False))
        yield from (next(encoded) if isinstance(piece, str) else piece for piece in chunk)


def encode_part(tokenizer: Any, text: str) -> list[int]:
    """Of a question's record. After a space, so that its first word has the tokens that it has in a sentence."""
    return [*itertools.chain(*encode(tokenizer, [" " + text.strip()] if text.strip() else []))]


def read_records(source: Any, field: str) -> Iterator[Row]:
    return readers.read_rows(source, [field, "input_ids", *MASKS, *STORIES, "question", *ANSWERS], only=True)


def read_passages(tokenizer: Any, field: str, source: Any) -> Iterator[str | list[int]]:
    """A corpus's lines or records, and between them what is tokens already."""
    start = start_tokens(tokenizer)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if readers.is_documents(source):
        for path in source:
            yield from itertools.chain([start], readers.read_blocks(path), [end])
    elif not readers.holds_rows(source):
        yield start
        yield from (line + "\n" for path in source for line in readers.read_lines(path))
    else:
        is_line = False  # WikiText's records are lines, not documents
        for row in readers.naming_columns(source, read_records(source, field)):
            if "input_ids" in row:
                yield ready_tokens(row, tokenizer)
                continue
            text = row.text(field)
            yield [] if is_line else start
            yield text
            is_line = text.find("\n") == len(text) - 1
            yield [] if is_line else end


def ready_tokens(row: Row, tokenizer: Any) -> list[int]:
    """Less what the record's own columns mark as padding. Every other token is scored, so other masks are refused."""
    ids = row["input_ids"]
    V = len(tokenizer)
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < V for token in ids):
        raise UserError(f"{row.where}: input_ids should be a list of this tokenizer's {V} ids")
    tokens = np.array(ids, int)
    real = np.ones(len(ids), bool)
    for name in [name for name in MASKS if isinstance(row.get(name), list)]:
        with common.blame(f"{row.where}: {name} and input_ids differ in length"):
            masked = real & (np.array(row[name]) == MASKS[name])
        if name != "attention_mask" and (tokens[masked] != tokenizer.pad_token_id).any():
            raise UserError(f"{row.where}: {name} masks real tokens, and all are scored here: remove that column")
        real &= ~masked
    return tokens[real].tolist()


def asks_questions(source: Any, field: str) -> bool:
    """By the first record. One that has a text to model is read as that."""
    if not readers.holds_rows(source):
        return False
    row = next(read_records(source, field), Row({}, ""))
    if field.strip().lower() in row or "input_ids" in row:
        return False
    return "question" in row or all(name in row for name in STORIES)


def read_question(row: Row) -> tuple[str, str]:
    if all(row.get(name) for name in STORIES):
        advice = "put the whole text in 'context' and the question in 'question', and remove 'input'"
        raise UserError(f"{row.where} has both 'input' and 'context', and either may be the text: {advice}")
    return row.text(*sorted(STORIES, key=lambda name: not row.get(name))), row.text("question")


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    kinds = {asks_questions(source, args.text_field) for source in sources.values()}
    if len(kinds) > 1:
        raise UserError("some splits of --data and --val_data are questions and some are text: make them alike")
    return (tokenise_questions if True in kinds else tokenise_corpus)(sources, tokenizer, args, about)


def tokenise_corpus(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    read = functools.partial(read_passages, tokenizer, args.text_field)
    for split, source in sources.items():
        passages = readers.without_scored(read, sources) if split == "train" else read(source)
        yield from ((split, tokens) for tokens in encode(tokenizer, passages))


def short_names(files: Files) -> list[str]:
    """Without their endings, unless those are all that tells two apart."""
    paths = [os.path.relpath(file, os.path.commonpath(files)) for file in files]
    stems = [re.sub(r"(\.[a-z]\w*)+$", "", path.replace("/", "_")) for path in paths]
    return stems if len(set(stems)) == len(stems) else paths


def tokenise_questions(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    """Three rows for each record. `about` gets, by split, its right answers and its file, and where training's go."""
    if tokenizer.eos_token_id is None:
        raise UserError("the tokenizer has no end token, so answers couldn't end: name another with --tokenizer")
    inputs: dict[str, list[str]] = {}
    for split, source in sources.items():
        parts = {"": source}
        if isinstance(source, Files) and len(source) > 1 and not re.search(readers.SHARD, source[0].name):
            parts = {name: Files([file]) for name, file in zip(short_names(source), source, strict=True)}
        for name, part in parts.items():
            for row in readers.naming_columns(part, read_records(part, args.text_field)):
                texts = read_question(row)
                golds = row.texts(*ANSWERS)  # the first is trained on
                if not texts[1].strip() or not golds:
                    raise UserError(f"{row.where}: the question or its answer is blank")
                inputs.setdefault(split, []).append(common.digest([text.strip() for text in texts]))
                about.setdefault(split, []).append([golds, name])
                yield from ((split, encode_part(tokenizer, text)) for text in texts)
                yield split, [*encode_part(tokenizer, golds[0]), tokenizer.eos_token_id]
    about["places"] = readers.divide(inputs, about, args.seed)


def load_books(args: Args, tokenizer: Any, notes: run_folder.Notes) -> dict[str, Book]:
    """Evaluation has the last fifth of the book, or all of one that isn't the book noted in the checkpoint."""
    stored, _ = readers.cached(tokenise_corpus, readers.list_splits(args.filler), tokenizer, args, "text_field")
    first, *others = (rows.joined() for rows in stored.values())
    if options.trains(args):
        notes["filler"] = common.digest(first)
    cut = len(first) * 4 // 5
    parts = dict(train=first[:cut], val=first[cut:], test=first[cut:])
    if others:  # a folder with splits of its own
        parts = dict(train=first, val=others[0], test=others[-1])
    elif notes.get("filler") not in (None, common.digest(first)):
        parts = dict(val=first, test=first)
    if min(map(len, parts.values())) < 2:
        raise UserError(f"--filler {args.filler} has too little text")
    say("filler: " + ", ".join(f"{len(tokens):,} tokens for {split}" for split, tokens in parts.items()))
    words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    is_stop = np.array([bool(re.search(r"[.!?。]\W*$", word)) for word in words])
    return {split: Book(tokens, is_stop, tokenizer) for split, tokens in parts.items()}


def load_questions(stored: dict, about: dict, tokenizer: Any, args: Args, notes: run_folder.Notes) -> dict[str, Data]:
    if args.stream or args.sum_loss or (args.sliding_window and not args.filler):
        raise UserError("questions take neither --stream nor --sum_loss, and --sliding_window only with --filler")
    if args.eval_lengths and not args.filler:
        raise UserError("--eval_lengths needs --filler: without it, each record has its own length")
    records: dict[str, list[Record]] = {split: [] for split in ("train", "val", "test", "")}
    for split, rows in stored.items():
        for i, (golds, file) in enumerate(about[split]):
            place = about["places"][i] if split == "train" else split
            story, question, answer = (rows[3 * i + part] for part in range(3))
            records[place].append(Record(story, question, answer, golds, file))
    books = load_books(args, tokenizer, notes) if args.filler else {}
    data: dict[str, Data] = {}
    arrays: list[np.ndarray] = []
    for split in [split for split in readers.SPLITS if records[split]]:
        kept = records[split]
        if split != "train":  # --eval_examples limits each file
            files = itertools.groupby(kept, lambda record: record.file)
            kept = [one for _, group in files for one in readers.first_of(split, list(group), args.eval_examples)]
        lengths = [sum(map(len, record[:3])) for record in kept]
        if args.sliding_window and max(lengths) > min(args.curriculum) * segment_length(args):
            raise UserError(f"a {split} record has {max(lengths):,} tokens, more than a window of --sliding_window")
        say(f"{split}: kept {len(kept):,} questions of {min(lengths):,} to {max(lengths):,} tokens")
        data[split] = Questions(kept, books.get(split), start_tokens(tokenizer), args)
        if split != "test":
            arrays += [part for record in kept for part in record[:3]]
            arrays += [books[split].tokens] if split in books else []
    about["examples"] = common.digest(*arrays)
    return data


def load_corpus(stored: dict, about: dict, args: Args) -> dict[str, Data]:
    tokens = {split: stored[split].joined() if split in stored else np.zeros(0) for split in about["files"]}
    readers.divide_corpus(tokens, about, held=len(tokens.get("train", [])) // 20)
    for split, text in tokens.items():
        needed = max(args.curriculum) * segment_length(args) + 1 if split == "train" and not args.eval_only else 2
        if len(text) < needed:
            raise UserError(f"the {split} text of {args.data} has {len(text)} tokens and needs {needed}: add more")
        if split != "train" and args.eval_tokens:
            tokens[split] = text[: args.eval_tokens + 1]
        say(f"{split}: kept {len(tokens[split]):,} of {len(text):,} tokens")
    about["examples"] = common.digest(*(tokens[split] for split in ("train", "val") if split in tokens))
    return {split: Corpus(text, args) for split, text in tokens.items()}


def load_data(args: Args, tokenizer: Any, notes: run_folder.Notes) -> tuple[dict[str, Data], dict[str, Any]]:
    """The splits, and their fingerprints. `notes` are the run's, and gain that of the filler."""
    if args.data:
        stored, about = readers.cached(tokenise, readers.find_splits(args), tokenizer, args, "text_field seed")
        if "places" in about:
            return load_questions(stored, about, tokenizer, args, notes), about
    if args.filler:
        raise UserError("--filler needs --data with records of input, question and target")
    if args.data:
        return load_corpus(stored, about, args), about
    if args.stream:
        raise UserError("--stream needs --data: without it this is the pass-key demo")
    train = PassKeys(tokenizer, 2**17, [args.seed, 0], args)
    val = PassKeys(tokenizer, args.eval_keys, [1, 1], args)
    return dict(train=train, val=val), dict(examples=common.digest(), files=dict(train=""))


def refuse_other_limits(run: run_folder.Run, data: dict[str, Data]) -> None:
    """Each kind of data has its own flag for how much of it is scored."""
    limits = {Corpus: "eval_tokens", Questions: "eval_examples", PassKeys: "eval_keys"}
    own = limits.pop(type(next(iter(data.values()))))
    for other in limits.values():
        run.refuse_typed(other, f"is not for this kind of data, which takes --{own}")


# ---- Building the model, and hooks into it

DEMO_CONFIG = dict(model_type="llama", hidden_size=96, intermediate_size=128, num_hidden_layers=1)
DEMO_CONFIG |= dict(num_attention_heads=8)
DEMO_CONFIG |= dict(initializer_range=0.08, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)
# --model_cfg tiny. A short convolution ties each word to those before it, which attention alone is slow to learn.
TINY_CONFIG = DEMO_CONFIG | dict(model_type="lfm2", hidden_size=64, num_hidden_layers=4, pad_token_id=None)
TINY_CONFIG |= dict(layer_types=["conv"] + 3 * ["full_attention"], conv_L_cache=8, initializer_range=0.04)
TINY_CONFIG |= dict(num_attention_heads=4, num_key_value_heads=4, block_auto_adjust_ff_dim=False)
TINY_CONFIG |= dict(rope_parameters=dict(rope_type="default", rope_theta=100.0))
POSITION_WISE = "gpt2 gpt_neox llama gemma2 bloom lfm2".split()  # the families that `skipping_last_block` knows


def decoder_layers(lm: Any) -> list[Any]:
    count = lm.config.get_text_config().num_hidden_layers
    for module in lm.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise UserError(f"{type(lm).__name__} has no list of layers, which --memory associative and Muon need")


@contextmanager
def associating(model: RMT, state: Tensor) -> Iterator[list[Tensor]]:
    """Each layer reads its associative memory before it runs, and its output is collected. Other kinds have none."""
    outputs: list[Tensor] = []

    def read(i: int, h: Tensor, *more: Any) -> tuple:
        return model.associations[i].read(state[:, i], h), *more

    def collect(output: Any) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks:
        for i, layer in enumerate(model.layers):
            hooks.enter_context(common.hooked(layer, functools.partial(read, i), collect))
        yield outputs


def skipping_last_block(model: RMT, start: int) -> AbstractContextManager[None]:
    """For speed. When only the positions from `start` on are wanted, the last feed-forward block skips the others."""
    if model.lm.config.model_type not in POSITION_WISE or model.args.compile:  # it would recompile the layer
        return nullcontext()
    layer = decoder_layers(model.lm)[-1]
    return common.hooked(
        layer.mlp if hasattr(layer, "mlp") else layer.feed_forward,
        before=lambda *inputs: tuple(x[:, start:].contiguous() for x in inputs),
        after=lambda output: F.pad(output, (0, 0, start, 0)),
    )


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
            first.register_forward_pre_hook(lambda block, inputs: setattr(self.carried, "x", inputs[0]))
        last.register_forward_hook(self.add)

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
    peft = stock_models.import_offline("peft")
    lora = peft.LoraConfig(r=args.lora_attn_dim, lora_alpha=args.lora_attn_alpha, lora_dropout=args.lora_dropout)
    lora.fan_in_fan_out = lm.config.model_type == "gpt2"
    if lm.config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        lora.target_modules = "all-linear"
    with common.blame(f"can't put LoRA on a {type(lm).__name__} (leave out --use_lora)"):
        peft.inject_adapter_in_model(lora, lm)
    for layer in lm.modules():
        if hasattr(layer, "lora_A"):
            layer.lora_A.float()  # they were made in the backbone's dtype
            layer.lora_B.float()
            layer.cast_input_dtype_enabled = False  # peft would keep an fp32 copy, which autocast then casts back


def build_config(args: Args, tokenizer: Any, extra: dict[str, Any]) -> Any:
    if args.model or args.model_cfg not in (None, "tiny") and "config" not in extra:
        config = stock_models.from_pretrained(transformers.AutoConfig, args.model or args.model_cfg, args)
    else:
        built_in = (TINY_CONFIG if args.model_cfg else DEMO_CONFIG) | dict(vocab_size=len(tokenizer))
        config = transformers.AutoConfig.for_model(**json.loads(extra["config"]) if "config" in extra else built_in)
    for name, value in config.to_dict().items():
        if args.dropout is not None and re.search("dropout|pdrop", name) and isinstance(value, int | float):
            setattr(config, name, args.dropout)
        if value == "gelu_new":
            setattr(config, name, "gelu_pytorch_tanh")  # the same function in one kernel instead of eight
    longest = max(args.max_n_segments, *args.curriculum, *args.eval_lengths or []) if args.sliding_window else 1
    limit = getattr(config.get_text_config(), "max_position_embeddings", math.inf)
    if args.input_size * longest > limit:
        raise UserError(f"{longest} x --input_size {args.input_size} is beyond the model's {limit} positions")
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", 0):
        raise UserError(f"{config.model_type} has per-layer token embeddings, which memory tokens lack: use another")
    return config


def build_model(args: Args, tokenizer: Any, extra: dict[str, Any]) -> RMT:
    """`extra` is kept in checkpoints. A random start leaves its config there."""
    auto = transformers.AutoModelForCausalLM
    config = build_config(args, tokenizer, extra)
    if args.model:
        lm = stock_models.load_model(auto, args, frozen=args.freeze_model_weights or args.use_lora, config=config)
    else:
        with common.blame(f"--model_cfg {args.model_cfg} is no causal LM"):
            lm = auto.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    stock_models.check_vocabulary(tokenizer, lm)
    stock_models.keep_head_precise(lm)
    stock_models.keep_convolutions_plain(lm)
    stock = [*lm.parameters()] if args.model else []
    lm.requires_grad_(not args.freeze_model_weights)
    if args.use_lora:
        add_lora(lm, args)
    if args.use_adapter:
        add_adapters(lm, args)
    return RMT(lm, args, stock)


# ---- Evaluation and generation


def named(pattern: str, scores: dict[str, float]) -> dict[str, float]:
    return {pattern.format(name): value for name, value in scores.items()}


@torch.no_grad()
def read_texts(model: RMT, texts: list[Text], use_memory: bool) -> tuple[Tensor, Tensor, int, Tensor]:
    """As `model.forward`, on texts of as many segments, but 16 segments at a time, so that length costs no memory.

    Returns the loss, each text's wrong guesses, where the first scored segment starts, and the state there.
    """
    S = model.segment_length
    length = max(text.length for text in texts)
    scored_from = min(text.length - text.scored for text in texts) // S * S
    if model.args.sliding_window:
        scored_from = 0
        lows = [0]
    elif use_memory:
        lows = sorted({*range(0, length, 16 * S), scored_from})
    else:
        lows = [*range(scored_from, length, S)]
    state = kept = model.first_state(len(texts))
    loss = torch.zeros((), dtype=torch.float64, device=state.device)
    wrong = torch.zeros(len(texts), device=state.device)
    blocks = list(itertools.pairwise([*lows, length]))
    for low, high in common.progress(blocks, "blocks"):
        kept = state if low == scored_from else kept
        carry = use_memory and high < length
        with common.autocast(model.args, state.device):
            written, block_loss, block_wrong = model(collate(model, texts, low, high), state, carry=carry)
        state = written if carry else state
        loss += block_loss
        wrong += block_wrong
    return loss, wrong, scored_from, kept


def answer_of(model: RMT, text: Text, start: int, state: Tensor, stop: int) -> list[int]:
    """The model's own answer to a question, going on from the state that its segment at `start` begins with."""
    reader = Reader(model)
    reader.memory = state[None]
    reader.tokens = common.to_device(text.tokens(start - model.args.overlap, start)[None], state.device)
    prompt = text.tokens(start, text.length + 1 - text.scored).tolist()
    return generate(model, prompt, min(2 * text.scored + 4, model.args.max_new_tokens), stop=stop, reader=reader)


def evaluate(
    model: RMT, data: Data, n: int, use_memory: bool = True, stop: int | None = None
) -> tuple[dict[str, float], list[list[int]]]:
    """The scores on texts of n segments and, given the `stop` token, the answer to each question."""
    texts = data.cover(n)
    counts = [(text.length - 1) // model.segment_length for text in texts]
    by_count = sorted(range(len(texts)), key=lambda i: counts[i])
    alike = itertools.groupby(by_count, key=lambda i: counts[i])  # a batch's texts have as many segments
    size = model.args.eval_batch_size or model.args.batch_size
    batches = [rows for _, group in alike for rows in common.chunks(list(group), size)]
    summed = torch.zeros((), dtype=torch.float64, device=model.memory.device)
    done = []
    for rows in common.progress(common.share(batches), "evaluating"):
        loss, wrong, start, states = read_texts(model.eval(), [texts[i] for i in rows], use_memory)
        summed += loss
        for i, misses, state in zip(rows, wrong.tolist(), states, strict=True):
            # Greedy decoding gives the right answer and its end just when no guess is wrong.
            answer = [] if stop is None else texts[i].pieces[-1][:-1].tolist()
            if misses and stop is not None:
                answer = answer_of(model, texts[i], start, state, stop)
            done.append((i, not misses, answer))
    _, right, answers = zip(*sorted(common.gather(done)), strict=True)
    mean_loss = common.total(summed) / int(sum(text.scored for text in texts))
    scores = dict(loss=mean_loss, ppl=math.exp(min(mean_loss, 700)))
    if not isinstance(data, Corpus):
        scores |= percentages(data, "accuracy", right)
    return scores, list(answers)


def percentages(data: Data, metric: str, values: Sequence[float]) -> dict[str, float]:
    """The mean of a value for each question: of each file, where there are several, and then of all."""
    files = np.array([record.file for record in data.records] if isinstance(data, Questions) else [])
    means = {}
    for file in filter(None, dict.fromkeys(files)):
        means[f"{file}_{metric}"] = np.array(values)[files == file].mean()
    means[metric] = np.mean(values)
    return {name: 100 * float(mean) for name, mean in means.items()}


def score_answers(data: Questions, answers: list[list[int]], tokenizer: Any, predictions: Path) -> dict[str, float]:
    """F1 of the words and exact match, against the best of each question's right answers."""
    f1 = []
    exact = []
    lines = []
    for record, tokens in zip(data.records, answers, strict=True):
        question, answer = (tokenizer.decode(part).strip() for part in (record.question, tokens))
        said, *golds = map(readers.answer_words, [answer, *record.golds])
        f1.append(max(readers.overlap_f1(said, gold) for gold in golds))
        exact.append(said in golds)
        line = dict(question=question, prediction=answer, gold=record.golds[0], golds=record.golds)
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    common.write(predictions, "".join(lines))
    return percentages(data, "f1", f1) | percentages(data, "exact_match", exact)


def final_results(model: RMT, tokenizer: Any, data: dict[str, Data]) -> dict[str, float]:
    """Each split at each length, with the memory and with the memory reset at every segment."""
    args = model.args
    results = dict[str, float]()
    for split in [split for split in ("val", "test") if split in data]:
        source = data[split]
        more_lengths = args.eval_lengths if split == "val" or isinstance(source, Questions) else None
        for n in sorted({args.max_n_segments, *(more_lengths or [])}):
            suffix = "" if n == args.max_n_segments else f"_at_{n}"
            is_answered = isinstance(source, Questions) and not suffix
            carried, answers = evaluate(model, source, n, stop=tokenizer.eos_token_id if is_answered else None)
            reset = evaluate(model, source, n, use_memory=False)[0] if args.num_mem_tokens else carried
            shown = list(carried)[-1]
            length = f"texts of up to {max(text.length for text in source.cover(n)):>9,} tokens"
            say(f"{split} {shown}, {length}: {carried[shown]:6.2f} with memory, {reset[shown]:6.2f} without")
            if isinstance(source, Questions) and is_answered:
                file = Path(args.out, f"{split}_predictions.jsonl")
                carried = carried | score_answers(source, answers, tokenizer, file)
            results |= named(f"{split}_{{}}{suffix}", carried) | named(f"{split}_{{}}_no_memory{suffix}", reset)
    if options.trains(args) and results.get("val_accuracy", 100) < 90:
        advice = "docs/rmt.md says what to do when a run stalls"
        warn(f"the task is not learned: {results['val_accuracy']:.0f}% of the validation answers are right; {advice}")
    if common.rank() == 0:
        for text in source.cover(args.max_n_segments)[: args.show_valid_examples]:
            show_continuation(model, tokenizer, text)
    return results


def show_continuation(model: RMT, tokenizer: Any, text: Text) -> None:
    tokens = text.tokens(0, text.length + 1)
    prompt = tokens[: -text.scored]
    truth = tokens[-text.scored :][:24]
    written = generate(model, prompt.tolist(), len(truth))
    say(f"after {tokenizer.decode(prompt[-24:])!r}")
    say(f"   text: {tokenizer.decode(truth)!r}")
    say(f"  model: {tokenizer.decode(written)!r}")


class Reader:
    """Reads a text as it grows, with a KV cache inside the segment and the memory across segments."""

    def __init__(self, model: RMT) -> None:
        self.model = model.eval()
        self.memory = model.first_state(1)
        self.tokens = torch.full((1, model.args.overlap), PADDING, device=model.memory.device)  # of this segment
        self.cache = None
        self.block = 1  # segments to try at once: see `advance`

    def fork(self) -> Reader:
        """Another reader at the same place. No tensor is changed in place but the cache, which it makes anew."""
        other = copy.copy(self)
        other.cache = None
        return other

    @torch.no_grad()
    def read(self, tokens: Tensor) -> Tensor:
        """Take (1, T) more tokens, and return the (V,) logits for the one after them."""
        model = self.model
        S = model.segment_length
        full = model.args.overlap + S
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        with common.autocast(model.args, tokens.device):
            if model.args.sliding_window:
                self.tokens = self.tokens[:, -S * model.args.max_n_segments :]
                return model.predict(model.embed(self.tokens), [0], [-1])[1][0]
            while self.tokens.shape[1] > full:
                self.advance()
            x = model.embed(tokens)
            if self.cache is None:
                before, _ = model.around_text(self.memory)
                x = torch.cat([before, model.embed(self.tokens)], dim=1)
            with associating(model, self.memory), common.hooked(model.lm.get_output_embeddings(), lambda h: h[:, -1:]):
                out = model.lm(inputs_embeds=x, cache=self.cache, use_cache=True)
        if self.cache is not None and out.get("cache") is not self.cache:
            raise UserError(f"the code of {type(model.lm).__name__} ignores `cache=`, so it can't generate: update it")
        self.cache = out.get("cache")
        return out.logits[0, -1]

    def advance(self) -> None:
        """Past the first full segment or, under --exact_writes, past a block of them.

        Most segments then leave the memory as it is, so a block is read as one batch, against the same memory. That is
        right up to the first one that writes. The block halves after a write, and doubles after none.
        """
        model = self.model
        S = model.segment_length
        full = model.args.overlap + S
        block = self.tokens[0, :-1].unfold(0, full, S)[: self.block]  # (segments, overlap + S)
        done = 1
        if len(model.memory):
            states = self.states_after(block)
            writers = [0]
            if model.args.exact_writes:
                writers = (states != self.memory).flatten(1).any(1).nonzero().flatten().tolist()
            if writers:
                done = writers[0] + 1
                # A batch may round otherwise, so the state that is kept comes from that segment alone.
                self.memory = states if len(block) == 1 else self.states_after(block[done - 1 : done])
                self.block = max(self.block // 2, 1)
            else:
                done = len(block)
                most = (2**15 if block.is_cuda else 2**12) // model.args.input_size  # a CPU's cache holds no more
                self.block = max(min(2 * self.block, most), 1)
        self.tokens = self.tokens[:, done * S :]
        self.cache = None

    def states_after(self, segments: Tensor) -> Tensor:
        memory = self.memory.expand(len(segments), *self.memory.shape[1:])
        nothing_scored = np.zeros(1)
        return self.model.segment(memory, segments, segments, nothing_scored, write=True)[0]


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
        logits, ids = logits.topk(min(top_k or V, V) if temperature else 1)
        probabilities = (logits / (temperature or 1)).softmax(-1)
        tokens = ids[torch.multinomial(probabilities, 1)][None]  # (1, 1)
        if int(tokens) == stop:
            break
        new.append(int(tokens))
    return new


def read_text(model: RMT, tokens: Any) -> Reader:
    """`tokens` are a list, or an array, which may lie on the disk."""
    reader = Reader(model)
    for part in common.progress(common.chunks(tokens, 512 * model.segment_length), "reading"):
        reader.read(common.to_device(np.array([part], np.int64), model.memory.device))
    return reader


def stripped(parts: Iterable[str]) -> Iterator[str]:
    """As `str.strip`, of a text that comes in parts."""
    gap = None  # the white space since the last word, once there has been one
    for part in parts:
        text = part.lstrip() if gap is None else gap + part
        if text:
            yield text.rstrip()
            gap = text[len(text.rstrip()) :]


def without_last_line_end(parts: Iterable[str]) -> Iterator[str]:
    before = ""
    for part in parts:
        yield before
        before = part
    yield before.removesuffix("\n")


def tokens_on_disk(tokenizer: Any, parts: Iterable[str], is_story: bool) -> np.ndarray:
    """So that a text's length costs no memory. A story has the tokens that `encode_part` would give it."""
    if is_story:
        parts = itertools.chain([" "], stripped(parts))
    with common.blame("can't keep the text's tokens in a temporary file"), tempfile.TemporaryFile() as file:
        file.write(np.array(start_tokens(tokenizer), np.int32).tobytes())
        has_words = False
        for tokens in common.progress(encode(tokenizer, parts), "tokenising"):
            has_words = has_words or bool(tokenizer.decode(tokens).strip())
            file.write(np.array(tokens, np.int32).tobytes())
        file.flush()
        return np.memmap(file, np.int32, "r") if has_words else np.zeros(0, np.int32)


def generate_file(model: RMT, tokenizer: Any, args: Args) -> dict[str, float]:
    """Continues each text, or answers the questions about it. A text is read once, however many those are."""
    source = Files([Path(args.generate)])
    has_records = readers.holds_rows(source)
    tasks: list[tuple[Iterable[str], list[str]]]  # a text in parts, and the questions
    if not has_records:
        tasks = [(without_last_line_end(readers.read_blocks(source[0])), args.question)]
    elif asks_questions(source, args.text_field):
        asked = map(read_question, read_records(source, args.text_field))
        tasks = [([story], args.question or [question]) for story, question in asked]
    else:
        tasks = [([row.text(args.text_field)], args.question) for row in read_records(source, args.text_field)]
    if common.rank() > 0:
        return {}
    for number, (parts, questions) in enumerate(tasks, 1):
        tokens = tokens_on_disk(tokenizer, parts, is_story=bool(questions))
        if not len(tokens) or not all(question.strip() for question in questions or []):
            raise UserError(f"text {number} of --generate {args.generate}, or its question, is empty")
        if questions:
            reader = read_text(model, tokens)
            prompts = [encode_part(tokenizer, question) for question in questions]
        else:
            reader = read_text(model, tokens[:-1])
            prompts = [tokens[-1:].tolist()]
        settings = args.max_new_tokens, args.temperature, args.top_k, tokenizer.eos_token_id
        for prompt in prompts:
            torch.manual_seed(args.seed)
            new = tokenizer.decode(generate(model, prompt, *settings, reader.fork()))
            print(" ".join(new.split()) if questions or has_records else new)
    return {}


# ---- Loading and export

USAGE = """
import rmt_lm  # the source that trained it is in this folder

model, tokenizer = rmt_lm.load(".")
print(tokenizer.decode(rmt_lm.generate(model, tokenizer.encode("The"), max_new_tokens=20)))
"""


def load(path: str | Path, device: Any = "cpu", trust_remote_code: bool = False, model: Any = None) -> tuple[RMT, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    args, saved = build_parser().reopen(path, model, trust_remote_code)
    tokenizer = build_tokenizer(args)
    rmt = build_model(args, tokenizer, saved["extra"])
    common.restore(rmt, tokenizer, saved)
    return rmt.to(device).eval(), tokenizer


def export(model: RMT, tokenizer: Any, run: run_folder.Run) -> dict[str, float]:
    run_folder.export(
        run,
        write=lambda folder: write_export(model, tokenizer, run, folder),
        own_losses=lambda: probe_losses(model),
        exported_losses=lambda folder: probe_losses(load(folder, trust_remote_code=run.args.trust_remote_code)[0]),
        dtype=run.args.dtype,
    )
    return {}


def probe_losses(model: RMT) -> list[float]:
    """Of texts of a few short segments, so that the memory counts."""
    S = min(model.segment_length, 8)
    shrink = model.segment_length // S
    texts = [Text([tokens], scored=S) for tokens in run_folder.probes(model.lm, 3 * S)]
    return [float(model(collate(model, [text], shrink=shrink))[1]) / S for text in texts]


def write_export(model: RMT, tokenizer: Any, run: run_folder.Run, folder: Path) -> None:
    """A stock backbone with LoRA merged into it, and beside it the memory's weights and any adapters."""
    lm = model.lm
    for name, module in list(lm.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            lm.set_submodule(name, module.base_layer)
    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.") or ".adapter." in name}
    lm.to(common.DTYPES[model.args.dtype])  # ours stay in fp32
    lm.generation_config = transformers.GenerationConfig.from_model_config(lm.config)
    stock = {name: weight for name, weight in lm.state_dict().items() if f"lm.{name}" not in ours}
    lm.save_pretrained(folder, state_dict=stock)
    stock_models.for_serving(tokenizer, causal=True).save_pretrained(folder)
    stock_models.suit_transformers_4(folder)

    inputs = (
        f"Text of any length, read {model.segment_length} tokens at a time. Stock `from_pretrained` loads the "
        f"backbone alone: the {model.kind} memory is in `{common.EXPORT_TENSORS}`. To ask about a text, "
        'run `python -B rmt_lm.py --out . --generate FILE --question "..."`.'
    )
    run_folder.write_card(run, folder, "A Recurrent Memory Transformer", inputs, USAGE)
    changed = dict(model="./", model_cfg=None, tokenizer=None, use_lora=False, filler=None, eval_lengths=None)
    run_folder.write_run_json(run, folder, ours, changed)


# ---- Flags

DEMO = dict(input_size=20, num_mem_tokens=3, curriculum=[2, 3, 4, 6, 10, 20], steps=720, batch_size=32, lr=6e-3)
DEMO |= dict(warmup=50, memory_noise=0.9, recompute=False, log_every=60, eval_every=0)
DEMO |= dict(eval_batch_size=100, eval_lengths=[2, 100, 300], memory="paper")
PRETRAINED_DEMO = dict(input_size=32, num_mem_tokens=4, curriculum=[2, 3], steps=200, eval_keys=100, memory="paper")
# The defaults of --model_cfg tiny, which learn questions about stories in a book.
TINY: dict[str, Any] = dict(input_size=108, num_mem_tokens=4, overlap=8, key_width=16, recompute=False)
TINY |= dict(steps=10000, hurry=3, story_warmup=0.6, curriculum=[3, 4, 6, 8], vary_n_segments=True)
TINY |= dict(focus=True, decoys=0.02, spaced=True)
TINY |= dict(optimizer="muon", lr=2e-3, memory_lr_scale=1.0, schedule="warmup_stable_decay", warmup=50)
TINY |= dict(batch_size=32, weight_decay=0.1, log_every=100, eval_examples=100, eval_batch_size=25)

# The authors' run_finetuning_lm_rmt.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(memory="paper", memory_lr_scale=1.0, num_mem_tokens=0, max_n_segments=1, seed=42)
PAPER |= dict(schedule="constant", warmup=0.0, weight_decay=0.0, max_grad_norm=0.0)
SPELLINGS = """
    --model --from_pretrained; --data --task_name; --out --model_path; --init_from --model_cpt --backbone_cpt;
    --k2 --bptt_depth; --steps --iters; --grad_accum --gradient_accumulation_steps; --schedule --lr_scheduler;
    --warmup --num_warmup_steps; --max_grad_norm --clip_grad_norm; --patience --early_stopping_patience;
    --log_every --log_interval; --eval_every --valid_interval; --save_every --save_interval;
    --eval_only --validate_only"""
WIKITEXT = r"^(--data=|--task_name=|)(wikitext-(2|103)(-raw)?-v1)$"  # the authors name it without its owner
PLUMBING = """
    --model_type --model_cls --backbone_cls --memory_cell_cls --recurrent_wrapper_cls --target_seq_len --k1
    --data_n_workers --save_best --input_prefix --segment_ordering --memory_forward_func --memory_layers
    --share_memory_layers --reconstruction_loss_coef --retain_graph --use_truncated_backward --scale_parameter
    --relative_step --warmup_init"""


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, SPELLINGS, PLUMBING)
    parser.set_defaults(steps=1000, lr=1e-4, weight_decay=0.001)
    parser.rewrite = functools.partial(re.sub, WIKITEXT, r"\1Salesforce/wikitext:\2")
    parser.refuse("--working_dir", "change to that folder first", unless=".")
    # fmt: off
    flag = parser.section("model")
    flag("--model_cfg", type=options.place, help="a config to start from at random, or tiny, which has the table TINY")
    flag("--tokenizer", type=options.place, help="Hub id or folder, if not the model's own")
    flag("--memory", choices=["paper", "gated", "associative"], default="gated", help="what a segment leaves the next")
    flag("--num_mem_tokens", type=WHOLE, default=2, help="memory tokens, M; 0 reads each segment alone")
    flag("--input_size", type=COUNT, default=128, help="positions the backbone sees: a segment and the memory")
    flag("--overlap", type=WHOLE, default=0, help="tokens of the segment before that each one reads again")
    flag("--key_width", type=COUNT, default=64, help="of the associative memory, k")
    flag("--exact_writes", **SWITCH, help="a shut gate of the associative memory writes nothing at all")
    flag("--freeze_model_weights", **SWITCH, help="train only memory, LoRA and adapters")
    flag("--use_lora", **SWITCH, help="train LoRA on the attention in place of the backbone")
    flag("--lora_attn_dim", type=COUNT, default=8, help="LoRA's rank")
    flag("--lora_attn_alpha", type=REAL, default=32, help="LoRA's scale, times its rank")
    flag("--use_adapter", **SWITCH, help="put an adapter beside each feed-forward block")
    flag("--adapter_bottleneck_dim", type=COUNT, default=512, help="the adapters' inner width")
    flag("--adapter_scale", type=REAL, default=4.0, help="multiplies the adapters' output")
    flag = parser.section("training")
    flag("--text_field", default="text", help="the field of a record that holds its text")
    flag("--max_n_segments", type=COUNT, help="segments in a window; left out, the curriculum's last, else 2")
    flag("--input_seq_len", type=COUNT, help="a window's length in tokens, in place of --max_n_segments")
    flag("--curriculum", nargs="+", help="segment counts of successive stages, which share --steps equally")
    flag("--story_warmup", type=SHARE, default=0.0, help="share of --steps without filler, in short segments")
    flag("--hurry", type=WHOLE, default=0, help="steps leapt at each update while 97%% of answers are right")
    flag("--focus", **SWITCH, help="an update trains on one file of questions, most often on the least learned")
    flag("--decoys", type=SHARE, default=0.0, help="share of training's filler that starts a scrap of the story")
    flag("--spaced", **SWITCH, help="long stories also come a sentence a segment, and only filler gets noise")
    flag("--vary_n_segments", **SWITCH, help="each update draws its segment count, from 1 to its stage's")
    flag("--sum_loss", **SWITCH, help="score every segment of a window, not only the last")
    flag("--sliding_window", **SWITCH, help="baseline: no memory, one pass, each token sees --input_size tokens")
    flag("--k2", type=options.number(int, -1), default=-1, help="segments with a gradient, or -1")
    flag("--memory_noise", type=REAL, default=0.0, help="noise on the carried memory, which teaches it to last")
    flag("--optimizer", "--optim", type=str.lower, choices=["adamw", "adafactor", "muon"], default="adamw", help=" ")
    flag("--memory_lr_scale", type=REAL, help="of all weights outside the backbone; left out, 100 if gated, else 1")
    flag("--clip_grad_value", type=REAL, default=0.0, help="clip each element in place of the norm; 0 doesn't")
    flag("--lora_dropout", type=SHARE, default=0.1, help="on LoRA's input")
    flag("--adapter_dropout", type=SHARE, default=0.1, help="inside the adapters")
    flag("--eval_tokens", type=COUNT, help="score only this many tokens at the start of each split")
    flag("--eval_keys", type=COUNT, default=200, help="pass keys to score")
    flag("--stream", **SWITCH, help="score a text in one pass, carrying the memory all the way")
    flag = parser.section("free")
    flag("--filler", type=options.place, metavar="BOOK", help="hide each story's sentences in this text")
    flag("--batch_size", type=COUNT, default=8, help="texts per micro-batch on each rank")
    flag("--recompute", **BOOL, help="rerun segments in the backward pass; left out, if gradients cross more than 8")
    flag("--eval_lengths", type=COUNT, nargs="+", help="more segment counts for the final evaluation")
    flag("--show_valid_examples", type=WHOLE, default=0, help="print this many at the end, continued")
    flag("--max_new_tokens", type=COUNT, default=100, help="tokens to generate")
    flag("--temperature", type=REAL, default=0.0, help="of sampling; 0 is greedy")
    flag("--top_k", type=WHOLE, default=0, help="sample among this many tokens; 0 is all")
    flag = parser.section("once")
    flag("--cache_dir", dest="token_cache", metavar="DIR", help="where tokens are kept, if not under --out")
    flag("--question", action="append", help="answer this about --generate's text; may be repeated")
    # fmt: on
    return parser


def preset(args: Args) -> dict[str, Any]:
    if not args.data:
        return PRETRAINED_DEMO if args.model else DEMO
    if args.model_cfg != "tiny":
        return {}
    return TINY | dict(memory_noise=12.0, exact_writes=True) if args.memory == "associative" else TINY


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, given = build_parser().resolve(argv, preset, PAPER)
    if "data" in typed and "eval_lengths" not in typed and not args.filler and args.eval_only:
        args.eval_lengths = None  # new data is scored as it is
    if args.data and not (args.model or args.model_cfg or args.init_from) and options.trains(args):
        args.model = "openai-community/gpt2"
    if args.data and args.model_cfg and not (args.model or args.tokenizer):
        raise UserError("--model_cfg needs --tokenizer")
    if "memory" in typed and args.memory != "paper" and not args.num_mem_tokens and "num_mem_tokens" not in given:
        raise UserError(f"--paper has no memory tokens, so --memory {args.memory} needs --num_mem_tokens")
    if args.sliding_window:
        if args.stream or "num_mem_tokens" in typed and args.num_mem_tokens:
            raise UserError("--sliding_window has no memory: leave out --num_mem_tokens and --stream")
        args.num_mem_tokens = args.overlap = 0
    if args.k2 == 0 or args.steps < 0:
        raise UserError("--k2 and --steps should be at least 1, though --k2 -1 is all segments")
    if args.memory == "associative" and args.num_mem_tokens and args.compile:
        raise UserError("--compile doesn't work with --memory associative, whose hooks change with each segment")
    if args.exact_writes and args.memory != "associative":
        raise UserError("--exact_writes is a rule of --memory associative: pass that, or --exact_writes False")
    for name in ("decoys", "spaced"):
        if name in typed and vars(args)[name] and not args.filler:
            raise UserError(f"--{name} works on the filler: name a book with --filler, or leave it out")
    if args.question and not args.generate:
        raise UserError("--question needs the text that it is about: name the file with --generate")
    if segment_length(args) < 1:
        raise UserError(f"--input_size {args.input_size} leaves no room for text beside the memory and --overlap")
    if "clip_grad_value" in typed and "max_grad_norm" not in given:
        args.max_grad_norm = 0.0
    if args.memory_lr_scale is None:
        args.memory_lr_scale = 100.0 if args.memory == "gated" else 1.0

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
    if "curriculum" not in (given if options.trains(args) else typed):  # a preset's stages give way to a typed length
        args.curriculum = [min(n, args.max_n_segments) for n in args.curriculum[:-1]] + [args.max_n_segments]
    if args.recompute is None:
        args.recompute = max(args.curriculum) > 8 and not 0 < args.k2 <= 8
    return args


if __name__ == "__main__":
    main()
