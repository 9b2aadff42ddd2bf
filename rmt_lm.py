"""Recurrent Memory Transformer: any causal LM reads a text of any length, one segment at a time.

Each segment is fed as [memory | text | memory]. The text reads the first copy of the memory. The final hidden states
at the second copy, which has seen the text, make the next segment's memory. Gradients flow back through that chain, so
the model learns what is worth keeping. Bulatov, Kuratov and Burtsev, arXiv 2207.06881 and 2304.11062.

    torchrun rmt_lm.py                                     # demo: recall a pass key from far back
    torchrun --nproc_per_node 8 rmt_lm.py --model gpt2 --data corpus.txt --curriculum 2 3 4 --out out/gpt2
    torchrun rmt_lm.py --out out/gpt2 --generate prompt.txt
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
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

# ---- The method. B texts of L tokens, S tokens in a segment, M memory tokens, width d, vocabulary V.


class Batch(NamedTuple):
    tokens: Tensor  # (B, overlap + L + 1): any --overlap tokens of context, then L inputs and the last target
    scored: np.ndarray  # (B, L), true where the next token counts in the loss: by default, in the last segment


class RMT(nn.Module):
    """A causal LM reads a text segment by segment, and each segment leaves a memory, the `state`, for the next.

    The loss is the usual cross-entropy of the next token, and its gradient goes back through the memory.
    """

    def __init__(self, lm: Any, args: Args, stock: Iterable[nn.Parameter] = ()) -> None:
        super().__init__()
        self.lm = lm  # any causal LM of transformers, unmodified
        self.args = args
        self.stock = set(stock)  # the pretrained weights. Checkpoints leave out the frozen ones
        self.segment_length = segment_length(args)  # S = --input_size - 2 M
        M = args.num_mem_tokens
        self.kind = args.memory if M else "paper"  # with M = 0, the paper's memory carries nothing

        # The first memory is learned. It starts at the scale of the embeddings whose place it takes.
        with torch.no_grad():
            V = lm.get_input_embeddings().num_embeddings
            embeddings = self.embed(torch.arange(V))  # (V, d)
        scale = embeddings.float().std()
        d = embeddings.shape[1]
        self.memory = nn.Parameter(torch.randn(M, d) * scale, requires_grad=M > 0)

        if self.kind == "gated":
            gate = 0.1 * scale * torch.ones(d)  # small, so the state starts near the first memory
            self.gate = nn.Parameter(gate)

    def forward(
        self,
        batch: Batch,
        state: Tensor | None = None,  # to continue from an earlier call, which was made with `carry`
        noise: float = 0.0,  # --memory_noise, our addition. It is off except in the demo
        carry: bool = False,  # the last segment writes a memory too
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The recurrence. Returns the last state, the summed loss, and each text's count of wrong predictions."""
        if state is None:
            state = self.first_state(len(batch.tokens))
        loss = self.zero_loss()
        wrong = batch.tokens.new_zeros(len(batch.tokens))
        read = maybe_checkpointed(self)  # `self.segment`, with activation checkpointing under --recompute

        for segment in segments(self, batch, self.segment_length):
            if segment.is_cut:  # truncated backpropagation: --k2 2 cuts the segments a b c d e as a | b c | d e
                state = state.detach()
            if noise and segment.start > 0:
                state = add_noise(state, noise)
            write = carry or not segment.is_last  # nothing would read the last segment's memory
            with torch.set_grad_enabled(segment.needs_grad):  # false where --k2 cuts it off from every loss
                state, part, misses = read(state, segment.text, segment.targets, segment.scored, write)
            loss = loss + part
            wrong = wrong + misses
        return state, loss, wrong

    def segment(
        self,
        state: Tensor,  # (B, M, d)
        text: Tensor,  # (B, S) tokens, or their embeddings
        targets: Tensor,  # (B, S)
        scored: np.ndarray,  # (B, S)
        write: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the recurrence. Returns as `forward` does."""
        if not text.is_floating_point():
            text = self.embed(text)
        x = torch.cat([state, text, state] if write else [state, text], dim=1)  # (B, M + S + M, d)
        end = state.shape[1] + text.shape[1]  # of the text
        hidden, loss, wrong = run_backbone(self, x, end, targets, scored)  # the LM's final states, and its loss
        if write:
            state = self.next_state(state, written=hidden[:, end:])
        return state, loss, wrong

    def first_state(self, B: int) -> Tensor:
        return self.memory.expand(B, -1, -1)

    def next_state(self, state: Tensor, written: Tensor) -> Tensor:
        """The memory update. `written` is (B, M, d), the final hidden states at the second copy of the memory."""
        if self.kind == "paper":
            return written.clone()  # a view would keep all of the hidden states alive

        # --memory gated is ours. Hidden states are far larger than embeddings, so a pretrained model takes the
        # paper's memory for noise. A few channels are huge, too, and would drown the rest in a layer norm.
        sizes = written.detach().abs()
        typical = sizes.median(-1, keepdim=True).values  # (B, M, 1)
        relative = written.float() / (typical + 1e-6)
        normalised = torch.tanh(relative)
        return self.memory + self.gate * normalised

    def embed(self, tokens: Tensor) -> Tensor:
        return self.lm.get_input_embeddings()(tokens)  # the module, not its weight: Gemma scales inside

    def memory_weights(self) -> list[nn.Parameter]:
        """All that aren't the backbone's."""
        backbone = set(self.lm.parameters())
        return [weight for weight in self.parameters() if weight not in backbone]

    def zero_loss(self) -> Tensor:
        """DDP waits for a gradient of every weight, even where truncation cuts the first memory off."""
        sums = [weight.sum() for weight in self.memory_weights()]
        return 0 * torch.stack(sums).sum()

    def reader(self) -> Reader:
        """For generation."""
        return Reader(self)


def add_noise(state: Tensor, noise: float) -> Tensor:
    """A memory that survives noise lasts far beyond the trained length. Each text draws its own strength."""
    draw = torch.rand_like(state[:, :1, :1])  # (B, 1, 1)
    spread = state.std(-1, keepdim=True)  # (B, M, 1)
    strength = noise * draw * spread
    return state + strength * torch.randn_like(state)


# ---- Training


def train(model: RMT, data: dict[str, Data], run: run_folder.Run) -> None:
    """`run` counts the steps, and keeps the log and the checkpoints."""
    args = model.args
    device = model.memory.device
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(model, weights)  # AdamW by default
    scaler = common.grad_scaler(args, device)  # it does nothing except in fp16
    run.start(optimizer, scaler)  # resumes, if --out has a checkpoint
    stock_models.use_cpu_tricks(model, args)  # faster dropout on a CPU
    if args.compile:
        stock_models.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, data["train"], run.step + 1)  # this rank's micro-batches
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)  # the memory's weights have --memory_lr_scale
        noise = memory_noise(args, step / args.steps)

        # The summed loss is divided by the whole step's count of targets, so every token weighs the same.
        ddp.train()
        scored = common.total(sum(batch.scored.sum() for batch in batches))  # `total` sums over the ranks
        loss = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    _, summed, _ = ddp(batch, noise=noise)
                    part = summed / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over the ranks
            loss += part.detach()
        tokens = common.total(sum(tokens_read(model, batch) for batch in batches))
        batches = fetch(model, data["train"], step + 1)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        if args.clip_grad_value:
            nn.utils.clip_grad_value_(weights, args.clip_grad_value)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the step's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)

        if run.due(args.log_every):
            shown = dict(segments=batch.scored.shape[1] // model.segment_length)
            run.log_training(loss, lr, grad_norm, **shown)
        if run.due(args.eval_every):
            metrics = named("val_{}", evaluate(model, data["val"], args.max_n_segments))
            run.log(**metrics)
            run.save_if_best(-metrics["val_loss"])
        run.save_if_due()


def fetch(model: RMT, data: Data, step: int) -> list[Batch]:
    """This rank's micro-batches for a step. All texts of a step have the same number of segments."""
    args = model.args
    count = common.global_batch(args)
    n = segment_count(args, step, done=step - 1, steps=args.steps)
    texts = data.sample(n, (step - 1) * count, count)
    return [collate(model, part) for part in common.share(common.chunks(texts, args.batch_size))]


def segment_count(args: Args, step: int, done: int, steps: int) -> int:
    """The paper's curriculum: its stages share `steps` equally, and `done` of those are over."""
    stage = min(done, steps - 1) * len(args.curriculum) // steps
    n = args.curriculum[stage]
    if args.vary_n_segments:
        rng = np.random.default_rng([args.seed, step])
        return int(rng.integers(1, n + 1))
    return n


def memory_noise(args: Args, done: float) -> float:
    """First learn, then harden: the noise rises from 20% to 60% of the run."""
    return args.memory_noise * float(np.interp(done, [0.2, 0.6], [0, 1]))


def build_optimizer(model: RMT, weights: list[nn.Parameter], more_layers: Iterable[nn.Module] = ()) -> Any:
    """The memory's weights may have their own learning rate. Muon takes the matrices inside the layers."""
    args = model.args
    if not weights:
        raise UserError("--freeze_model_weights leaves nothing to train: add memory, --use_lora or --use_adapter")
    own = model.memory_weights() if args.memory_lr_scale != 1 and args.num_mem_tokens else []
    taken = set(own)
    matrices = []
    if args.optimizer == "muon":
        inside = [w for layer in [*decoder_layers(model.lm), *more_layers] for w in layer.parameters()]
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


@common.entry_point()
def main(argv: Sequence[Any] | None = None) -> dict[str, float]:
    """Chooses the job. Returns the scores, or nothing if the command evaluated nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = run_folder.Run(args, build_parser(), argv)
    model, tokenizer, data = prepare(run, device)
    if args.generate:
        return generate_file(model, tokenizer, args)
    if args.export:
        return export(model, tokenizer, run)
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data))

    train(model, data, run)
    if run.is_interrupted:
        return {}
    run.restore_best()
    results = run.report(final_results(model, tokenizer, data))
    run.end()
    return results


def prepare(run: run_folder.Run, device: torch.device) -> tuple[RMT, Any, dict[str, Data]]:
    """The model with its checkpoint's weights, the tokenizer, and the data if the job needs any."""
    args = run.args
    args.dtype = common.choose_dtype(args, device)
    tokenizer = build_tokenizer(args)
    data: dict[str, Data] = {}
    if args.generate and asks_questions(Files([Path(args.generate)]), args.text_field):
        raise run.referral(f"{args.generate} holds questions")
    if not (args.generate or args.export):
        data, about = load_data(args, tokenizer, segment_length(args))
        if not data:
            raise run.referral("the data holds questions")
        run.check_data(about)
        refuse_other_limits(run, "eval_tokens" if args.data else "eval_keys")
    model = build_model(args, tokenizer, run.extra).to(device)
    run.restore(model, tokenizer)
    stock_models.choose_threads(model.lm)
    return model, tokenizer, data


# ---- Batches and their segments

PADDING = 0  # the token before and after a text. It is a real token too, so it marks nothing


def segment_length(args: Args) -> int:
    """S: what the two copies of the memory and --overlap leave of --input_size."""
    return int(args.input_size - 2 * args.num_mem_tokens - args.overlap)


@dataclass
class Text:
    """Its pieces are views into the cache, so its length costs no memory."""

    pieces: list[np.ndarray]
    scored: int  # tokens at its end that count in the loss
    lead: int = 0  # tokens at its start that are there only for --overlap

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


def collate(model: RMT, texts: Sequence[Text], low: int = 0, high: float = math.inf) -> Batch:
    """The positions from `low` to `high`, of texts that have the same number of segments."""
    lengths = np.array([text.length for text in texts])
    high = int(min(high, lengths.max()))
    rows = [text.tokens(low - model.args.overlap, high + 1) for text in texts]
    left = lengths[:, None] - np.arange(low, high)  # (B, L), positions until each text's end
    scored = (0 < left) & (left <= [[text.scored] for text in texts])
    return Batch(common.to_device(np.stack(rows), model.memory.device), scored)


def tokens_read(model: RMT, batch: Batch) -> int:
    """Without a memory, the segments that are only history are skipped."""
    reads_all = model.args.num_mem_tokens or model.args.sliding_window
    return batch.scored.size if reads_all else int(batch.scored.sum())


class Segment(NamedTuple):
    start: int
    text: Tensor
    targets: Tensor
    scored: np.ndarray
    is_last: bool
    is_cut: bool  # no gradient goes further back
    needs_grad: bool  # some loss's gradient comes this far


def segments(model: RMT, batch: Batch, S: int) -> Iterator[Segment]:
    """With S = 4 and an overlap of 1, the tokens `z a b c d e f g h i` give the texts `z a b c d` and `d e f g h`."""
    args = model.args
    inputs = batch.tokens[:, :-1]
    targets = batch.tokens[:, args.overlap + 1 :]
    L = targets.shape[1]
    S = L if args.sliding_window else S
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
            needs_grad = torch.is_grad_enabled() and start >= graph_from
            yield Segment(start, text, targets[here], batch.scored[here], is_last, is_cut, needs_grad)


def maybe_checkpointed(model: RMT) -> Callable[..., Any]:
    """Activation checkpointing keeps only a segment's inputs, and runs it again in the backward pass."""
    if model.args.recompute and model.training:
        return functools.partial(checkpoint, model.segment, use_reentrant=False)
    return model.segment


def run_backbone(model: RMT, x: Tensor, end: int, targets: Tensor, scored: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """The final hidden states, the summed loss, and each text's wrong predictions. The text in `x` stops at `end`."""
    if not scored.any():  # only history
        with skipping_last_block(model, end):
            hidden = model.lm.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
        return hidden, x.new_zeros(()), x.new_zeros(())
    rows, columns = common.to_device(np.stack(scored.nonzero()), x.device)
    hidden, logits = predict(model, x, rows, columns + end - scored.shape[1])
    wanted = targets[rows, columns]
    misses = logits.argmax(-1) != wanted
    wrong = wanted.new_zeros(len(x)).index_add_(0, rows, misses.long())
    return hidden, F.cross_entropy(logits, wanted, reduction="sum"), wrong


def predict(model: RMT, x: Tensor, rows: Any, columns: Any) -> tuple[Tensor, Tensor]:
    """The backbone's final hidden states, and its logits at these places only."""
    hidden = []

    def select(h: Tensor) -> Tensor:
        hidden.append(h)
        return h[rows, columns]

    mask = None
    if model.args.sliding_window:  # a baseline
        band = x.new_ones(x.shape[1], x.shape[1]).tril().triu(1 - model.segment_length)
        mask = band.log().expand(len(x), 1, -1, -1)  # 0 inside the band, -inf outside
    # A hook, because calling the head ourselves would miss what some families do to their logits.
    with common.hooked(model.lm.get_output_embeddings(), before=select):
        out = model.lm(inputs_embeds=x, attention_mask=mask, use_cache=False)
    return hidden[0], out.logits


# ---- Data: windows of a corpus, and the demo's pass keys


class Data:
    """A split. Texts have n segments of S tokens."""

    def sample(self, n: int, start: int, count: int) -> list[Text]:
        """Training texts, from place `start` of the seeded order."""
        raise NotImplementedError

    def cover(self, n: int) -> list[Text]:
        """Texts for evaluation."""
        raise NotImplementedError


class Corpus(Data):
    def __init__(self, tokens: np.ndarray, S: int, args: Args) -> None:
        self.tokens = tokens
        self.S = S
        self.args = args

    def window(self, start: int, end: int, scored: int) -> Text:
        lead = min(self.args.overlap, start)
        return Text([self.tokens[start - lead : end + 1]], scored, lead)

    def lengths(self, n: int) -> tuple[int, int]:
        """Of a window of n segments, and of its scored part, by which windows advance."""
        length = n * self.S
        return length, length if self.args.sum_loss else length // n

    def sample(self, n: int, start: int, count: int) -> list[Text]:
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


THINGS = "grass sky sun road river house door field".split()
LOOKS = "green blue warm long wide old open quiet".split()
KEY_ALPHABETS = "0123456789", "BCDEFGHJKL", "pqrstuvwxy"  # a key is one symbol of each, such as 7 K q
FACT = " The pass key is"
QUESTION = " What is the pass key ?"


class PassKeys(Data):
    """The demo: filler hides a key in some earlier segment, and ends by asking for it."""

    def __init__(self, tokenizer: Any, count: int, seed: Sequence[int], S: int, args: Args) -> None:
        def encode(text: str) -> np.ndarray:
            return np.array(tokenizer.encode(text, add_special_tokens=False))

        def for_each_key(text: str) -> np.ndarray:
            return np.tile(encode(text), (count, 1))

        self.S = S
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
        if S < self.endings.shape[1]:
            raise UserError(f"the pass-key task needs segments of {self.endings.shape[1]} tokens: raise --input_size")

    def text(self, i: int, n: int) -> Text:
        """The fact lies whole in one segment, in place of the filler there."""
        S = self.S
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


# ---- From files to tokens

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


def read_records(source: Any, field: str) -> Iterator[Row]:
    return readers.read_rows(source, [field, "input_ids", *MASKS], only=True)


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
            raise UserError(
                f"{row.where}: {name} masks real tokens, and all count in the loss here: remove that column"
            )
        real &= ~masked
    return tokens[real].tolist()


def asks_questions(source: Any, field: str) -> bool:
    """By the first record. One that has a text to model is read as that."""
    if not readers.holds_rows(source):
        return False
    row = next(readers.read_rows(source, [field, "input_ids", "question", "input", "context"]), Row({}, ""))
    if field.strip().lower() in row or "input_ids" in row:
        return False
    return "question" in row or ("input" in row and "context" in row)


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    """Questions give nothing."""
    about["has_questions"] = any(asks_questions(source, args.text_field) for source in sources.values())
    if about["has_questions"]:
        return
    read = functools.partial(read_passages, tokenizer, args.text_field)
    for split, source in sources.items():
        passages = readers.without_scored(read, sources) if split == "train" else read(source)
        yield from ((split, tokens) for tokens in encode(tokenizer, passages))


def refuse_unknown(tokens: np.ndarray, tokenizer: Any, title: str) -> None:
    """The demo's tokenizer, for one, knows only the demo's words."""
    share = np.mean(tokens[:100_000] == tokenizer.unk_token_id) if len(tokens) else 0.0
    if share > 0.3 and tokenizer.unk_token_id != tokenizer.eos_token_id:
        raise UserError(
            f"this model's tokenizer lacks {share:.0%} of {title}: use a model that was trained on such text"
        )


def load_corpus(stored: dict, about: dict, tokenizer: Any, S: int, args: Args) -> dict[str, Data]:
    tokens = {split: stored[split].joined() if split in stored else np.zeros(0) for split in about["files"]}
    readers.divide_corpus(tokens, about, held=len(tokens.get("train", [])) // 20)
    for split, text in tokens.items():
        needed = max(args.curriculum) * S + 1 if split == "train" and not args.eval_only else 2
        if len(text) < needed:
            raise UserError(f"the {split} text of {args.data} has {len(text)} tokens and needs {needed}: add more")
        refuse_unknown(text, tokenizer, f"the {split} text")
        if split != "train" and args.eval_tokens:
            tokens[split] = text[: args.eval_tokens + 1]
        say(f"{split}: kept {len(tokens[split]):,} of {len(text):,} tokens")
    about["examples"] = common.digest(*(tokens[split] for split in ("train", "val") if split in tokens))
    about["sizes"] = {split: f"{len(text) - 1:,} tokens" for split, text in tokens.items() if split != "train"}
    return {split: Corpus(text, S, args) for split, text in tokens.items()}


def load_data(args: Args, tokenizer: Any, S: int) -> tuple[dict[str, Data], dict[str, Any]]:
    """The splits, and their fingerprints. There are none if the data is no corpus."""
    if args.data:
        stored, about = readers.cached(tokenise, readers.find_splits(args), tokenizer, args, "text_field")
        return {} if about["has_questions"] else load_corpus(stored, about, tokenizer, S, args), about
    if args.stream:
        raise UserError("--stream needs --data: without it this is the pass-key demo")
    train = PassKeys(tokenizer, 2**17, [args.seed, 0], S, args)
    val = PassKeys(tokenizer, args.eval_keys, [1, 1], S, args)
    about = dict(examples=common.digest(), files=dict(train=""), sizes=dict(val=f"{args.eval_keys:,} pass keys"))
    return dict(train=train, val=val), about


def refuse_other_limits(run: run_folder.Run, own: str) -> None:
    """Each kind of data has its `own` flag for how much of it is evaluated."""
    for other in ("eval_tokens", "eval_examples", "eval_keys"):
        if other != own:
            run.refuse_typed(other, f"is not for this kind of data, which takes --{own}")


# ---- Building the model, and hooks into it

DEMO_CONFIG = dict(model_type="llama", hidden_size=96, intermediate_size=128, num_hidden_layers=1)
DEMO_CONFIG |= dict(num_attention_heads=8)
DEMO_CONFIG |= dict(initializer_range=0.08, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)
POSITION_WISE = "gpt2 gpt_neox llama gemma2 bloom lfm2".split()  # the families that `skipping_last_block` knows


def decoder_layers(lm: Any) -> list[Any]:
    count = lm.config.get_text_config().num_hidden_layers
    for module in lm.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise UserError(f"{type(lm).__name__} has no list of layers, which these flags need: use another model")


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
    if args.model or (args.model_cfg and "config" not in extra):
        config = stock_models.from_pretrained(transformers.AutoConfig, args.model or args.model_cfg, args)
    elif "config" in extra:
        config = transformers.AutoConfig.for_model(**json.loads(extra["config"]))
    else:
        config = transformers.AutoConfig.for_model(**DEMO_CONFIG, vocab_size=len(tokenizer))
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


def build_model(args: Args, tokenizer: Any, extra: dict[str, Any], model_class: Any = RMT) -> Any:
    """`extra` is kept in checkpoints. A model that trains from scratch leaves its config there."""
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
    stock = [*lm.parameters()] if args.model else []
    lm.requires_grad_(not args.freeze_model_weights)
    if args.use_lora:
        add_lora(lm, args)
    if args.use_adapter:
        add_adapters(lm, args)
    return model_class(lm, args, stock)


# ---- Evaluation and generation


def named(pattern: str, scores: dict[str, float]) -> dict[str, float]:
    return {pattern.format(name): value for name, value in scores.items()}


@torch.no_grad()
def read_batch(model: RMT, texts: list[Text], use_memory: bool) -> tuple[Tensor, Tensor]:
    """The loss and each text's wrong predictions. It reads 16 segments at a time, so length costs no memory."""
    S = model.segment_length
    length = max(text.length for text in texts)
    scored_from = min(text.length - text.scored for text in texts) // S * S
    if model.args.sliding_window:
        lows = [0]
    elif use_memory:
        lows = sorted({*range(0, length, 16 * S), scored_from})
    else:
        lows = [*range(scored_from, length, S)]
    state = model.first_state(len(texts))
    loss = torch.zeros((), dtype=torch.float64, device=state.device)
    wrong = torch.zeros(len(texts), device=state.device)
    blocks = list(itertools.pairwise([*lows, length]))
    for low, high in common.progress(blocks, "blocks"):
        carry = use_memory and high < length
        with common.autocast(model.args, state.device):
            written, block_loss, block_wrong, *_ = model(collate(model, texts, low, high), state, carry=carry)
        state = written if carry else state
        loss += block_loss
        wrong += block_wrong
    return loss, wrong


def read_split(model: RMT, texts: list[Text], use_memory: bool) -> tuple[dict[str, float], list[bool]]:
    """The loss and the perplexity, and whether greedy decoding gives each text's ending exactly."""
    counts = [(text.length - 1) // model.segment_length for text in texts]
    by_count = sorted(range(len(texts)), key=lambda i: counts[i])
    alike = itertools.groupby(by_count, key=lambda i: counts[i])  # a batch's texts have as many segments
    size = model.args.eval_batch_size or model.args.batch_size
    batches = [rows for _, group in alike for rows in common.chunks(list(group), size)]
    summed = torch.zeros((), dtype=torch.float64, device=model.memory.device)
    done: list[tuple[int, bool]] = []
    for rows in common.progress(common.share(batches), "evaluating"):
        loss, wrong = read_batch(model.eval(), [texts[i] for i in rows], use_memory)
        summed += loss
        done += zip(rows, (wrong == 0).tolist(), strict=True)
    mean_loss = common.total(summed) / int(sum(text.scored for text in texts))
    scores = dict(loss=mean_loss, ppl=math.exp(min(mean_loss, 700)))
    return scores, [is_right for _, is_right in sorted(common.gather(done))]


def evaluate(model: RMT, data: Data, n: int, use_memory: bool = True) -> dict[str, float]:
    """The scores on texts of n segments."""
    scores, right = read_split(model, data.cover(n), use_memory)
    if isinstance(data, PassKeys):
        scores["accuracy"] = 100 * float(np.mean(right))
    return scores


def evaluate_lengths(model: RMT, split: str, data: Data) -> dict[str, float]:
    """At each length, with the memory and with the memory reset at every segment."""
    args = model.args
    more_lengths = args.eval_lengths if split == "val" else None
    results = dict[str, float]()
    for n in sorted({args.max_n_segments, *(more_lengths or [])}):
        carried = evaluate(model, data, n)
        reset = evaluate(model, data, n, use_memory=False) if args.num_mem_tokens else carried
        results |= side_by_side(split, data, n, carried, reset, args)
    return results


def side_by_side(split: str, data: Data, n: int, carried: dict, reset: dict, args: Args) -> dict[str, float]:
    """Prints the main score with and without the memory, and gives all scores their keys in the results."""
    shown = "accuracy" if "accuracy" in carried else "ppl"
    length = f"texts of up to {max(text.length for text in data.cover(n)):>9,} tokens"
    say(f"{split} {shown}, {length}: {carried[shown]:6.2f} with memory, {reset[shown]:6.2f} without")
    suffix = "" if n == args.max_n_segments else f"_at_{n}"
    return named(f"{split}_{{}}{suffix}", carried) | named(f"{split}_{{}}_no_memory{suffix}", reset)


def final_results(
    model: RMT, tokenizer: Any, data: dict[str, Data], evaluate_split: Callable = evaluate_lengths
) -> dict[str, float]:
    args = model.args
    splits = [split for split in ("val", "test") if split in data]
    results = dict[str, float]()
    for split in splits:
        results |= evaluate_split(model, split, data[split])
    if options.trains(args) and results.get("val_accuracy", 100) < 90:
        advice = "docs/rmt_qa.md says what to do when a run stalls" if args.data else "raise --steps"
        warn(f"the task is not learned: {results['val_accuracy']:.0f}% of the validation answers are right; {advice}")
    if common.rank() == 0:
        for text in data[splits[-1]].cover(args.max_n_segments)[: args.show_valid_examples]:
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

    @torch.no_grad()
    def read(self, tokens: Tensor) -> Tensor:
        """Takes (1, T) more tokens, and returns the (V,) logits for the one after them."""
        model = self.model
        S = model.segment_length
        full = model.args.overlap + S
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        with common.autocast(model.args, tokens.device):
            if model.args.sliding_window:
                self.tokens = self.tokens[:, -S * model.args.max_n_segments :]
                return predict(model, model.embed(self.tokens), [0], [-1])[1][0]
            while self.tokens.shape[1] > full:
                done = self.write_memory()
                self.tokens = self.tokens[:, done * S :].clone()  # a view would keep all of the text, even in a file
                self.cache = None
            with common.hooked(model.lm.get_output_embeddings(), before=lambda h: h[:, -1:]):
                out = self.continue_segment(tokens)
        if self.cache is not None and out.get("cache") is not self.cache:
            raise UserError(f"the code of {type(model.lm).__name__} ignores `cache=`, so it can't generate: update it")
        self.cache = out.get("cache")
        return out.logits[0, -1]

    def continue_segment(self, tokens: Tensor) -> Any:
        """The backbone's output on the new `tokens` or, if there is no cache, on the segment so far."""
        x = self.model.embed(tokens)
        if self.cache is None:
            x = torch.cat([self.memory, self.model.embed(self.tokens)], dim=1)
        return self.model.lm(inputs_embeds=x, cache=self.cache, use_cache=True)

    def write_memory(self) -> int:
        """From the first segment of `self.tokens`. Returns how many segments that has used up."""
        model = self.model
        if len(model.memory):
            self.memory = self.states_after(self.tokens[:, : model.args.overlap + model.segment_length])
        return 1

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
    """To continue a longer text, pass a `reader` that has read what comes before the prompt."""
    reader = reader or model.reader()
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


def read_text(model: RMT, tokens: Any) -> Any:
    """`tokens` are a list, or an array, which may lie on the disk."""
    reader = model.reader()
    for part in common.progress(common.chunks(tokens, 512 * model.segment_length), "reading"):
        reader.read(common.to_device(np.array([part], np.int64), model.memory.device))
    return reader


def without_last_line_end(parts: Iterable[str]) -> Iterator[str]:
    before = ""
    for part in parts:
        yield before
        before = part
    yield before.removesuffix("\n")


def tokens_on_disk(tokenizer: Any, parts: Iterable[str], title: str) -> np.ndarray:
    """So that a text's length costs no memory."""
    with common.blame("can't keep the text's tokens in a temporary file"), tempfile.TemporaryFile() as file:
        file.write(np.array(start_tokens(tokenizer), np.int32).tobytes())
        has_words = False
        for tokens in common.progress(encode(tokenizer, parts), "tokenising"):
            has_words = has_words or bool(tokenizer.decode(tokens).strip())
            file.write(np.array(tokens, np.int32).tobytes())
        file.flush()
        if not has_words:
            raise UserError(f"{title} is empty")
        stored = np.memmap(file, np.int32, "r")
    refuse_unknown(stored, tokenizer, title)
    return stored


def texts_to_continue(args: Args) -> list[Iterable[str]]:
    """Each in parts: the whole of --generate's file, or one text for each of its records."""
    source = Files([Path(args.generate)])
    if readers.holds_rows(source):
        return [[row.text(args.text_field)] for row in read_records(source, args.text_field)]
    return [without_last_line_end(readers.read_blocks(source[0]))]


def decode_after(reader: Reader, prompt: list[int], tokenizer: Any, args: Args) -> str:
    torch.manual_seed(args.seed)
    settings = args.max_new_tokens, args.temperature, args.top_k, tokenizer.eos_token_id
    return str(tokenizer.decode(generate(reader.model, prompt, *settings, reader)))


def generate_file(model: RMT, tokenizer: Any, args: Args) -> dict[str, float]:
    """Continues each text. A record's continuation is printed on one line."""
    if common.rank() > 0:
        return {}
    has_records = readers.holds_rows(Files([Path(args.generate)]))
    for number, parts in enumerate(texts_to_continue(args), 1):
        tokens = tokens_on_disk(tokenizer, parts, f"text {number} of --generate {args.generate}")
        new = decode_after(read_text(model, tokens[:-1]), tokens[-1:].tolist(), tokenizer, args)
        print(" ".join(new.split()) if has_records else new)
    return {}


# ---- Loading and export

USAGE = """
{imports}  # the source that trained it is in this folder

model, tokenizer = {script}.load(".")
print(tokenizer.decode({script}.generate(model, tokenizer.encode("The"), max_new_tokens=20)))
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


def export(model: RMT, tokenizer: Any, run: run_folder.Run, load: Callable = load, more: str = "") -> dict[str, float]:
    """`load` must open the export. The model card says `more` about its input."""
    run_folder.export(
        run,
        write=lambda folder: write_export(model, tokenizer, run, folder, more),
        own_losses=lambda: probe_losses(model),
        exported_losses=lambda folder: probe_losses(load(folder, trust_remote_code=run.args.trust_remote_code)[0]),
        dtype=run.args.dtype,
    )
    return {}


def probe_losses(model: RMT) -> list[float]:
    """Of the last of three short segments, so that the memory counts."""
    S = min(model.segment_length, 8)
    losses = []
    for tokens in torch.tensor(run_folder.probes(model.lm, 3 * S + 1))[:, None]:
        state = model.first_state(1)
        for text, targets in zip(tokens[:, :-1].split(S, dim=1), tokens[:, 1:].split(S, dim=1), strict=True):
            state, loss, _ = model.segment(state, text, targets, np.ones((1, S), bool), write=True)
        losses.append(float(loss) / S)
    return losses


def write_export(model: RMT, tokenizer: Any, run: run_folder.Run, folder: Path, more: str) -> None:
    """The backbone as transformers saves it, with LoRA merged in, and beside it the memory and any adapters."""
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

    inputs = f"Text of any length, read {model.segment_length} tokens at a time. `from_pretrained` loads only the "
    inputs += f"backbone: the {model.kind} memory is in `{common.EXPORT_TENSORS}`. {more}"
    usage = USAGE.format(**run_folder.script_in_card(run))
    run_folder.write_card(run, folder, "A Recurrent Memory Transformer", inputs.strip(), usage)
    changed = dict(model="./", model_cfg=None, tokenizer=None, use_lora=False, eval_lengths=None)
    run_folder.write_run_json(run, folder, ours, changed)


# ---- Flags

DEMO = dict(input_size=20, num_mem_tokens=3, curriculum=[2, 3, 4, 6, 10, 20], steps=720, batch_size=32, lr=6e-3)
DEMO |= dict(warmup=50, memory_noise=0.9, recompute=False, log_every=60, eval_every=0)
DEMO |= dict(eval_batch_size=100, eval_lengths=[2, 100, 300], memory="paper")
PRETRAINED_DEMO = dict(input_size=32, num_mem_tokens=4, curriculum=[2, 3], steps=200, eval_keys=100, memory="paper")

# The authors' run_finetuning_lm_rmt.py: its defaults, and its names for our flags.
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
OF_EXAMPLE = """--memory associative, --model_cfg tiny, --key_width, --exact_writes, --filler, --question,
    --story_warmup, --hurry, --decoys"""


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, SPELLINGS, PLUMBING)
    parser.send_to_example("rmt_qa", OF_EXAMPLE)
    add_flags(parser, memories=["paper", "gated"])
    main_flags = "batch_size memory num_mem_tokens input_size max_n_segments curriculum k2 use_lora eval_lengths paper"
    model = "pretrained causal LM: a Hub id or a folder (default: openai-community/gpt2, and a tiny one in the demo)"
    parser.set_help(main_flags, {"in the demo": DEMO}, model=model)
    return parser


def add_flags(parser: options.Parser, memories: list[str], config_type: Callable = options.place) -> None:
    parser.set_defaults(steps=1000, lr=1e-4, weight_decay=0.001)
    parser.rewrite = functools.partial(re.sub, WIKITEXT, r"\1Salesforce/wikitext:\2")
    parser.refuse("--working_dir", "change to that folder first", unless=".")
    # fmt: off
    flag = parser.section("model")
    flag("--model_cfg", type=config_type, help="a model config, to train from scratch")
    flag("--tokenizer", type=options.place, help="Hub id or folder (default: the model's own)")
    flag("--memory", choices=memories, default="gated", help="how a segment writes the next one's memory")
    flag("--num_mem_tokens", type=WHOLE, default=2, help="memory tokens, M; with 0 each segment is read alone")
    flag("--input_size", type=COUNT, default=128, help="positions that the backbone sees: a segment and the memory")
    flag("--overlap", type=WHOLE, default=0, help="tokens of the previous segment that each one reads again")
    flag("--freeze_model_weights", **SWITCH, help="train only the memory, LoRA and the adapters")
    flag("--use_lora", **SWITCH, help="freeze the backbone, and train LoRA on its attention")
    flag("--lora_attn_dim", type=COUNT, default=8, help="LoRA's rank")
    flag("--lora_attn_alpha", type=REAL, default=32, help="LoRA's alpha")
    flag("--use_adapter", **SWITCH, help="put an adapter beside each feed-forward block")
    flag("--adapter_bottleneck_dim", type=COUNT, default=512, help="the adapters' inner width")
    flag("--adapter_scale", type=REAL, default=4.0, help="multiplies the adapters' output")
    flag = parser.section("training")
    flag("--text_field", default="text", help="the field of a record that holds its text")
    flag("--max_n_segments", type=COUNT, help="segments in a text (default: the last stage of --curriculum, or 2)")
    flag("--input_seq_len", type=COUNT, help="a text's length in tokens, in place of --max_n_segments")
    flag("--curriculum", nargs="+", help="segment counts of successive stages, which share --steps equally")
    flag("--vary_n_segments", **SWITCH, help="each step draws its segment count, from 1 to its stage's")
    flag("--sum_loss", **SWITCH, help="take the loss on every segment of a text, not only on the last")
    flag("--sliding_window", **SWITCH, help="a baseline with no memory: each token sees the last --input_size tokens")
    flag("--k2", type=options.number(int, -1), default=-1, help="segments that get a gradient (default: all)")
    flag("--memory_noise", type=REAL, default=0.0, help="noise on the memory in training, which teaches it to last")
    flag("--optimizer", "--optim", type=str.lower, choices=["adamw", "adafactor", "muon"], default="adamw",
         help="muon takes the layers' matrices, and leaves the rest to AdamW")
    flag("--memory_lr_scale", type=REAL, help="multiplies --lr outside the backbone (default: 100 if gated, else 1)")
    flag("--clip_grad_value", type=REAL, default=0.0, help="clip each element in place of the norm; 0 is off")
    flag("--lora_dropout", type=SHARE, default=0.1, help="dropout on LoRA's input")
    flag("--adapter_dropout", type=SHARE, default=0.1, help="dropout inside the adapters")
    flag("--eval_tokens", type=COUNT, help="evaluate only this many tokens at the start of each split")
    flag("--eval_keys", type=COUNT, default=200, help="pass keys to evaluate in the demo")
    flag("--stream", **SWITCH, help="evaluate a text in one pass, carrying the memory all the way")
    flag = parser.section("free")
    flag("--batch_size", type=COUNT, default=8, help="texts per micro-batch on each rank")
    flag("--recompute", **BOOL, help="activation checkpointing (default: on if gradients cross over 8 segments)")
    flag("--eval_lengths", type=COUNT, nargs="+", help="more segment counts for the final evaluation")
    flag("--show_examples", "--show_valid_examples", dest="show_valid_examples", type=WHOLE, default=0, metavar="N",
         help="at the end, print how the model continues this many texts")
    flag("--max_new_tokens", type=COUNT, default=100, help="tokens to generate")
    flag("--temperature", type=REAL, default=0.0, help="sampling temperature; 0 is greedy")
    flag("--top_k", type=WHOLE, default=0, help="sample among this many tokens; 0 is all")
    flag = parser.section("once")
    flag("--cache_dir", dest="token_cache", metavar="DIR", help="folder for tokenised data (default: OUT/cache)")
    # fmt: on


def preset(args: Args) -> dict[str, Any]:
    if args.data:
        return {}
    return PRETRAINED_DEMO if args.model else DEMO


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, given = build_parser().resolve(argv, preset, PAPER)
    if args.eval_only and "data" in typed and "eval_lengths" not in typed:
        args.eval_lengths = None  # new data is evaluated as it is
    settle_flags(args, typed, given)
    settle_lengths(args, typed, given, segment_length(args))
    return args


def settle_flags(args: Args, typed: set[str], given: set[str]) -> None:
    """Checks the flags, and fills in those that depend on others. `Parser.resolve` explains `typed` and `given`."""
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
    if "clip_grad_value" in typed and "max_grad_norm" not in given:
        args.max_grad_norm = 0.0
    if args.memory_lr_scale is None:
        args.memory_lr_scale = 100.0 if args.memory == "gated" else 1.0


def settle_lengths(args: Args, typed: set[str], given: set[str], S: int) -> None:
    """--input_seq_len, --max_n_segments and --curriculum each fill in the others."""
    if S < 1:
        raise UserError(f"--input_size {args.input_size} leaves no room for text beside the memory and --overlap")
    if "input_seq_len" in typed:
        n = math.ceil(args.input_seq_len / S)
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


if __name__ == "__main__":
    main()
