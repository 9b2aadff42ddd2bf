"""Questions about very long texts: an RMT with associative memory finds a few facts that are hidden in a book.

It builds on rmt_lm.py. Each layer keeps a matrix of keys and values in place of memory tokens (ARMT: Rodkin, Kuratov,
Bulatov and Burtsev, arXiv 2407.04841). Short stories are scattered in a book, as in BABILong (arXiv 2406.10149).
Without --model, --model_cfg or --init_from, a tiny model trains from scratch with the defaults in the table TINY.

    torchrun examples/rmt_qa.py --data data/babi/qa1 --filler data/war_and_peace.txt --out out/qa1
    torchrun examples/rmt_qa.py --out out/qa1 --generate story.txt --question "Where is Mary?"
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if __name__ == "__main__" and Path(__file__).parent.name == "examples":
    sys.path.insert(1, str(Path(__file__).parent.parent))  # this clone's scripts, whether or not it is installed

import common
import options
import readers
import rmt_lm
import run_folder
import stock_models
from common import Args, UserError, say
from options import COUNT, SHARE, SWITCH, WHOLE
from readers import Files, Row
from rmt_lm import Data, Text, generate, read_text, ring

# ---- The method. B texts of L tokens, S tokens in a segment, M memory tokens, width d, key width k.

Noise = float | Tensor  # one for all texts, or (B, 1, 1)


def is_noisy(noise: Noise) -> bool:
    return isinstance(noise, Tensor) or noise > 0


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
            if is_noisy(noise):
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


class Batch(NamedTuple):
    """rmt_lm's Batch, for texts of different lengths."""

    tokens: Tensor  # (B, overlap + L + 1)
    scored: np.ndarray  # (B, L), true where the next token counts in the loss
    begins: np.ndarray = np.zeros(1, int)  # (B,). All texts end in the last segment, so a shorter one begins later
    segment_length: int = 0  # S, if it is less than the model's, as in --story_warmup


class QuestionRMT(rmt_lm.RMT):
    """Each text of a batch gets a fresh memory in the segment where it begins."""

    def forward(self, batch: Any, state: Tensor | None = None, noise: float = 0.0, carry: bool = False) -> Any:
        """Returns as `RMT.forward` does, and then the summed cost of writing."""
        batch = Batch(*batch)  # evaluation passes rmt_lm's
        S = batch.segment_length or self.segment_length
        first = self.first_state(len(batch.tokens))
        state = first if state is None else state
        loss = self.zero_loss()
        wrong = batch.tokens.new_zeros(len(batch.tokens))
        cost = torch.zeros_like(loss)
        read = rmt_lm.maybe_checkpointed(self)

        for segment in rmt_lm.segments(self, batch, S):
            if segment.is_cut:
                state = state.detach()
            more = {}
            if noise and isinstance(self, ARMT):
                more["noise"] = self.noise_by_text(batch, segment.start, noise)
            elif noise and segment.start > 0:
                state = rmt_lm.add_noise(state, noise)
            if segment.start > 0 and segment.start in batch.begins:
                is_new = common.to_device(batch.begins == segment.start, state.device)
                state = torch.where(is_new.view(-1, *[1] * (state.ndim - 1)), first, state)
            write = carry or not segment.is_last
            with torch.set_grad_enabled(segment.needs_grad):
                state, part, misses, *costs = read(state, segment.text, segment.targets, segment.scored, write, **more)
            loss = loss + part
            wrong = wrong + misses
            cost = cost + sum(costs)
        return state, loss, wrong, cost

    def reader(self) -> Reader:
        return Reader(self)


class ARMT(QuestionRMT):
    """A segment is [text | memory tokens]. Each layer reads its matrix first, and writes it from those tokens after.

    The state is (B, layers, 6k, d + 1): see `Association`.
    """

    def __init__(self, lm: Any, args: Args, stock: Iterable[nn.Parameter] = ()) -> None:
        super().__init__(lm, args, stock)
        self.segment_length = segment_length(args)
        self.width = lm.config.get_text_config().hidden_size  # d, except in some of OPT
        self.layers = rmt_lm.decoder_layers(lm)
        self.associations: Any = nn.ModuleList(Association(self.width, args) for _ in self.layers)

    def first_state(self, B: int) -> Tensor:
        return self.memory.new_zeros(B, len(self.layers), 6 * self.args.key_width, self.width + 1)

    def segment(
        self, state: Tensor, text: Tensor, targets: Tensor, scored: np.ndarray, write: bool, noise: Noise = 0.0
    ) -> Any:
        """Returns as `RMT.segment` does, and then each layer's cost of writing, if there is `noise`."""
        if not text.is_floating_point():
            text = self.embed(text)
        memory_tokens = self.memory.expand(len(text), -1, -1)
        x = torch.cat([text, memory_tokens], dim=1) if write else text  # (B, S + M, d)
        end = text.shape[1]
        with self.reading(state) as layer_outputs:
            _, loss, wrong = rmt_lm.run_backbone(self, x, end, targets, scored)
        if not write:
            return state, loss, wrong

        written = [output[:, end:] for output in layer_outputs]  # (B, M, d) for each layer
        matrices = []
        for i, association in enumerate(self.associations):
            matrices.append(association.write(state[:, i], written[i], noise))
        state = torch.stack(matrices, dim=1)
        if not is_noisy(noise):
            return state, loss, wrong
        costs = [memory.cost_of_writing(m, noise) for memory, m in zip(self.associations, written, strict=True)]
        return state, loss, wrong, *costs

    @contextmanager
    def reading(self, state: Tensor) -> Iterator[list[Tensor]]:
        """Meanwhile each layer reads its memory before it runs. Yields a list that collects the layers' outputs."""
        outputs: list[Tensor] = []

        def read(i: int, h: Tensor, *more: Any) -> tuple:
            return self.associations[i].read(state[:, i], h), *more

        def collect(output: Any) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for i, layer in enumerate(self.layers):
                hooks.enter_context(common.hooked(layer, functools.partial(read, i), collect))
            yield outputs

    def noise_by_text(self, batch: Batch, start: int, noise: float) -> Noise:
        """--memory_noise in the segment at `start`. A text that is still padding gets none, and writes at no cost."""
        has_begun = batch.begins <= start  # (B,)
        if has_begun.all():
            return noise
        return noise * common.to_device(has_begun, self.memory.device)[:, None, None]


def segment_length(args: Args) -> int:
    """S. An associative memory has one copy of the memory tokens, where RMT has two."""
    spare = args.num_mem_tokens if args.memory == "associative" else 0
    return rmt_lm.segment_length(args) + spare


# ---- Training

MASTERED = 0.97  # the training accuracy above which --hurry skips ahead
LATE = 0.85  # validation on long texts is slow, so it begins after this fraction of the schedule


def train(model: QuestionRMT, data: dict[str, Data], run: run_folder.Run) -> None:
    """rmt_lm's loop, with a curriculum that watches the training accuracy."""
    args = model.args
    device = model.memory.device
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = rmt_lm.build_optimizer(model, weights, getattr(model, "associations", []))
    accuracy = torch.zeros(1)  # on the training texts of the last few steps
    may_hurry = args.hurry > 0 and not isinstance(data["train"], rmt_lm.Corpus)
    scaler = common.grad_scaler(args, device)
    run.start(optimizer, scaler, accuracy=accuracy)
    stock_models.use_cpu_tricks(model, args)
    if args.compile:
        stock_models.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, data["train"], run.step + 1, run.ahead)
    for step in run.steps():
        lr = common.learning_rate(args, step + run.ahead)  # --hurry has skipped `run.ahead` steps of the schedule
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)
        warmup = int(args.story_warmup * args.steps)
        noise = rmt_lm.memory_noise(args, (step + run.ahead - warmup) / max(args.steps - warmup, 1))

        ddp.train()
        scored = common.total(sum(batch.scored.sum() for batch in batches))
        loss = torch.zeros((), device=device)
        cost = torch.zeros((), device=device)
        right = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    _, summed, wrong, summed_cost = ddp(batch, noise=noise)
                    part = (summed + summed_cost) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += summed.detach() / scored
            cost += summed_cost.detach() / scored
            right += (wrong == 0).sum()
        tokens = common.total(sum(tokens_read(model, batch) for batch in batches))
        if may_hurry and accuracy > MASTERED:  # so the learning rate, the noise and the curriculum move on
            run.ahead += min(args.hurry, args.steps - step - run.ahead)
        batches = fetch(model, data["train"], step + 1, run.ahead)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        if args.clip_grad_value:
            nn.utils.clip_grad_value_(weights, args.clip_grad_value)
        finite = bool(grad_norm.isfinite())
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)
        shown = dict[str, float](segments=math.ceil(batch.scored.shape[1] / batch.segment_length))
        if may_hurry:
            accuracy.lerp_(common.summed(right).cpu() / common.global_batch(args), 0.1)
            shown |= dict(accuracy=100 * accuracy.item(), schedule=(step + run.ahead) / args.steps)

        if run.due(args.log_every):
            if args.memory_noise and model.kind == "associative":
                shown["write_cost"] = common.total(cost)
            run.log_training(loss, lr, grad_norm, **shown)
        if run.due(args.eval_every):
            metrics, score = validate(model, data["val"], (step + run.ahead) / args.steps)
            run.log(**metrics)
            run.save_if_best(score)
        run.save_if_due()


def validate(model: QuestionRMT, data: Data, done: float) -> tuple[dict[str, float], float]:
    """The metrics, and the score that chooses best.pt. `done` is the fraction of the schedule that is over."""
    args = model.args
    metrics = rmt_lm.named("val_{}", evaluate(model, data, args.max_n_segments))
    n = args.val_segments
    has_long_texts = args.filler and n > args.max_n_segments
    if not (has_long_texts and args.num_mem_tokens and done > LATE):
        return metrics, -metrics["val_loss"]
    # Two models may be equal at the trained length while only one has a memory that lasts.
    long = evaluate(model, data, n)
    tie_break = 1 / long["ppl"]
    score = long["accuracy"] + tie_break  # it is positive, so it beats every earlier validation's negative loss
    return metrics | rmt_lm.named(f"val_{{}}_at_{n}", long), score


def fetch(model: QuestionRMT, data: Data, step: int, ahead: int = 0) -> list[Batch]:
    """This rank's micro-batches for a step. The curriculum is `ahead` of the step by so much."""
    args = model.args
    done = min(step + ahead - 1, args.steps - 1)
    count = common.global_batch(args)
    warmup = int(args.story_warmup * args.steps) if isinstance(data, Questions) else 0
    start = (step - 1) * count
    rng = np.random.default_rng([args.seed, step])
    shrink = 1  # segments are so many times shorter than the model's
    if isinstance(data, Questions) and done < warmup:
        # Met with all stories at once, a new model settles for naming the last place that was mentioned.
        fraction = np.interp(done / warmup, [0.1, 0.6], [0.2, 1.0])
        texts = data.sample(0, start, count, float(fraction))
        if done > 0.2 * warmup and args.num_mem_tokens:
            # Short segments hold a fact or two each, as they will in a book. So the memory learns, without the filler.
            shrink = int(rng.choice([2, 3, 4, 6]))
    else:
        n = rmt_lm.segment_count(args, step, done - warmup, args.steps - warmup)
        texts = data.sample(n, start, count)
    parts = [part for micro_batch in common.chunks(texts, args.batch_size) for part in long_apart(micro_batch)]
    return [collate(model, part, shrink) for part in common.share(parts)]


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


def prepare(run: run_folder.Run, device: torch.device) -> tuple[QuestionRMT, Any, dict[str, Data]]:
    """The model with its checkpoint's weights, the tokenizer, and the data if the job needs any."""
    args = run.args
    args.dtype = common.choose_dtype(args, device)
    tokenizer = rmt_lm.build_tokenizer(args)
    data: dict[str, Data] = {}
    if not (args.generate or args.export):
        data, about = load_data(args, tokenizer, run.notes)
        run.check_data(about)
        refuse_unused_flags(run, data)
        if options.trains(args):
            run.extra["has_questions"] = "places" in about  # for the model card
    model = build_model(args, tokenizer, run.extra).to(device)
    run.restore(model, tokenizer)
    stock_models.choose_threads(model.lm)
    return model, tokenizer, data


def refuse_unused_flags(run: run_folder.Run, data: dict[str, Data]) -> None:
    """Each kind of data has flags of its own."""
    split = next(iter(data.values()))
    if isinstance(split, Questions):
        rmt_lm.refuse_other_limits(run, "eval_examples")
        return
    rmt_lm.refuse_other_limits(run, "eval_tokens" if run.args.data else "eval_keys")
    for name in ["story_warmup", "hurry"] if run.args.data else ["story_warmup"]:
        if run.typed.get(name):
            run.refuse_typed(name, "is for questions, and this data has none")


# ---- Batches


def long_apart(texts: Sequence[Text]) -> list[Sequence[Text]]:
    """A batch costs as if all of its texts were the longest, so those far longer than the rest go apart."""
    limit = 4 * sorted(text.length for text in texts)[(len(texts) - 1) // 2] + 512
    short = [text for text in texts if text.length <= limit]
    long = [text for text in texts if text.length > limit]
    return long_apart(short) + long_apart(long) if long else [texts]


def collate(model: QuestionRMT, texts: Sequence[Text], shrink: int = 1) -> Batch:
    """Whole segments of padding come before a shorter text, so its segments are those that it would have alone."""
    S = max(model.segment_length // shrink, 1)  # see `fetch`
    counts = np.array([(text.length - 1) // S + 1 for text in texts])  # of segments
    begins = (counts.max() - counts) * S
    padded = []
    for text, begin in zip(texts, begins, strict=True):
        padded.append(replace(text, pieces=[np.full(begin, rmt_lm.PADDING), *text.pieces]))
    return Batch(*rmt_lm.collate(model, padded), begins, S)


def tokens_read(model: QuestionRMT, batch: Batch) -> int:
    """Padding doesn't count and, without a memory, nor do the segments that are only history."""
    ends = batch.scored.shape[1] - batch.scored[:, ::-1].argmax(1)
    begins = batch.begins
    if not (model.args.num_mem_tokens or model.args.sliding_window):
        begins = batch.scored.argmax(1) // batch.segment_length * batch.segment_length
    return int((ends - begins).sum())


# ---- Questions about stories that are hidden in a book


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

    def stretch(self, low: int, high: int, alter: Callable = np.asarray) -> list[np.ndarray]:
        return [alter(tokens) for tokens in ring(self.tokens, low, high)]

    def hide(self, story: np.ndarray, length: int, rng: Any, alter: Callable = np.asarray) -> list[np.ndarray]:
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
        pieces = self.stretch(low, places[1], alter)
        for sentence, start, end in zip(sentences, places[1:], places[2:], strict=False):
            pieces += [sentence, *self.stretch(start, end, alter)]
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


class Questions(Data):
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
        return Text([self.start, *pieces, question, answer], scored=len(answer))

    def picks(self, start: int, count: int, fraction: float) -> np.ndarray:
        """From place `start` of the seeded order, among the shortest `fraction` of records."""
        seed = self.args.seed
        places = common.order(len(self.records), seed, start, count)
        batches_by_length = self.args.hurry > 0  # the second thing that --hurry does for speed
        if batches_by_length:  # a batch is as long as its longest record, so deal out sorted pools of four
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

    def cover(self, n: int) -> list[Text]:
        return [self.text(i, n * segment_length(self.args), [i, 3]) for i in range(len(self.records))]


# ---- From files to tokens

STORIES = ("input", "context")
ANSWERS = ("target", "answer", "answers")


def encode_part(tokenizer: Any, text: str) -> list[int]:
    """Of a question's record. After a space, so that its first word has the tokens that it has in a sentence."""
    return [*itertools.chain(*rmt_lm.encode(tokenizer, [" " + text.strip()] if text.strip() else []))]


def read_records(source: Any) -> Iterator[Row]:
    return readers.read_rows(source, [*STORIES, "question", *ANSWERS], only=True)


def read_question(row: Row) -> tuple[str, str]:
    if all(row.get(name) for name in STORIES):
        advice = "put the whole text in 'context' and the question in 'question', and remove 'input'"
        raise UserError(f"{row.where} has both 'input' and 'context', and either may be the text: {advice}")
    return row.text(*sorted(STORIES, key=lambda name: not row.get(name))), row.text("question")


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    kinds = {rmt_lm.asks_questions(source, args.text_field) for source in sources.values()}
    if len(kinds) > 1:
        raise UserError("some splits of --data and --val_data are questions and some are text: make them alike")
    return (tokenise_questions if True in kinds else rmt_lm.tokenise)(sources, tokenizer, args, about)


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
            for row in readers.naming_columns(part, read_records(part)):
                texts = read_question(row)
                golds = row.texts(*ANSWERS)  # the first is trained on
                if not texts[1].strip() or not golds:
                    raise UserError(f"{row.where}: the question or its answer is blank")
                inputs.setdefault(split, []).append(common.digest([text.strip() for text in texts]))
                about.setdefault(split, []).append([golds, name])
                yield from ((split, encode_part(tokenizer, text)) for text in texts)
                yield split, [*encode_part(tokenizer, golds[0]), tokenizer.eos_token_id]
    about["places"] = readers.divide(inputs, about, args.split_seed)


def load_books(args: Args, tokenizer: Any, notes: run_folder.Notes) -> dict[str, Book]:
    """Evaluation has the last fifth of the book, or all of one that isn't the book noted in the checkpoint."""
    stored, _ = readers.cached(rmt_lm.tokenise, readers.list_splits(args.filler), tokenizer, args, "text_field")
    if not stored:
        raise UserError(f"--filler {args.filler} holds no running text: name a book")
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
        data[split] = Questions(kept, books.get(split), rmt_lm.start_tokens(tokenizer), args)
        if split != "test":
            arrays += [part for record in kept for part in record[:3]]
            arrays += [books[split].tokens] if split in books else []
        if split != "train":
            about.setdefault("sizes", {})[split] = f"{len(kept):,} questions"
    about["examples"] = common.digest(*arrays)
    about["filler"] = common.digest(books["val"].tokens) if books else None
    return data


def load_data(args: Args, tokenizer: Any, notes: run_folder.Notes) -> tuple[dict[str, Data], dict[str, Any]]:
    """The splits, and their fingerprints. `notes` are the run's, and gain that of the filler."""
    if args.data:
        stored, about = readers.cached(tokenise, readers.find_splits(args), tokenizer, args, "text_field split_seed")
        if "places" in about:
            return load_questions(stored, about, tokenizer, args, notes), about
    if args.filler:
        raise UserError("--filler needs --data with records of input, question and target")
    if args.data:
        return rmt_lm.load_corpus(stored, about, tokenizer, segment_length(args), args), about
    return rmt_lm.load_data(args, tokenizer, segment_length(args))


# ---- Building the model

# --model_cfg tiny. A short convolution ties each word to those before it, which attention alone is slow to learn.
TINY_CONFIG = rmt_lm.DEMO_CONFIG | dict(model_type="lfm2", hidden_size=64, num_hidden_layers=4, pad_token_id=None)
TINY_CONFIG |= dict(layer_types=["conv"] + 3 * ["full_attention"], conv_L_cache=8, initializer_range=0.04)
TINY_CONFIG |= dict(num_attention_heads=4, num_key_value_heads=4, block_auto_adjust_ff_dim=False)
TINY_CONFIG |= dict(rope_parameters=dict(rope_type="default", rope_theta=100.0))


def build_model(args: Args, tokenizer: Any, extra: dict[str, Any]) -> QuestionRMT:
    if args.model_cfg == "tiny" and not args.model:
        extra.setdefault("config", json.dumps(TINY_CONFIG | dict(vocab_size=len(tokenizer))))
    is_associative = args.memory == "associative" and args.num_mem_tokens
    model = rmt_lm.build_model(args, tokenizer, extra, ARMT if is_associative else QuestionRMT)
    stock_models.keep_convolutions_plain(model.lm)
    return model


# ---- Evaluation


def evaluate(model: QuestionRMT, data: Data, n: int, use_memory: bool = True, answers: Any = None) -> dict[str, float]:
    """The scores on texts of n segments. `answers(texts, right)` may add some, from the model's own answers."""
    if not isinstance(data, Questions):
        return rmt_lm.evaluate(model, data, n, use_memory)
    texts = data.cover(n)
    scores, right = rmt_lm.read_split(model, texts, use_memory)
    scores |= percentages(data, "accuracy", right)
    return scores | answers(texts, right) if answers else scores


def percentages(data: Questions, metric: str, values: Sequence[float]) -> dict[str, float]:
    """The mean of a value for each question: of each file, where there are several, and then of all."""
    files = np.array([record.file for record in data.records])
    means = {}
    for file in filter(None, dict.fromkeys(files)):
        means[f"{file}_{metric}"] = np.array(values)[files == file].mean()
    means[metric] = np.mean(values)
    return {name: 100 * float(mean) for name, mean in means.items()}


def answer_all(model: QuestionRMT, texts: list[Text], right: list[bool], stop: int) -> list[list[int]]:
    """The tokens of the model's greedy answer to each question."""
    done = []
    for i in common.progress(common.share(range(len(texts))), "answering"):
        text = texts[i]
        answer = text.pieces[-1][:-1].tolist()  # decoding gives this whenever no prediction was wrong
        if not right[i]:
            *context, last = text.tokens(0, text.length + 1 - text.scored).tolist()
            most = min(2 * text.scored + 4, model.args.max_new_tokens)
            answer = generate(model, [last], most, stop=stop, reader=read_text(model, context))
        done.append((i, answer))
    return [answer for _, answer in sorted(common.gather(done))]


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


def final_results(model: QuestionRMT, tokenizer: Any, data: dict[str, Data]) -> dict[str, float]:
    return rmt_lm.final_results(model, tokenizer, data, functools.partial(evaluate_lengths, tokenizer))


def evaluate_lengths(tokenizer: Any, model: QuestionRMT, split: str, data: Data) -> dict[str, float]:
    """At each length, with the memory and with it reset. At the trained length the answers are written out too."""
    if not isinstance(data, Questions):
        return rmt_lm.evaluate_lengths(model, split, data)
    args = model.args

    def answers(texts: list[Text], right: list[bool]) -> dict[str, float]:
        tokens = answer_all(model, texts, right, tokenizer.eos_token_id)
        return score_answers(data, tokens, tokenizer, Path(args.out, f"{split}_predictions.jsonl"))

    results = dict[str, float]()
    for n in sorted({args.max_n_segments, *(args.eval_lengths or [])}):
        carried = evaluate(model, data, n, answers=answers if n == args.max_n_segments else None)
        reset = evaluate(model, data, n, use_memory=False)
        results |= rmt_lm.side_by_side(split, data, n, carried, reset, args)
    return results


# ---- Reading a text once, and asking about it


class Reader(rmt_lm.Reader):
    model: Any
    block = 1  # segments to try at once: see `write_memory`

    def fork(self) -> Reader:
        """Another reader at the same place. No tensor is changed in place but the cache, which it makes anew."""
        other = copy.copy(self)
        other.cache = None
        return other

    def continue_segment(self, tokens: Tensor) -> Any:
        if self.model.kind != "associative":
            return super().continue_segment(tokens)
        x = self.model.embed(self.tokens if self.cache is None else tokens)
        with self.model.reading(self.memory):
            return self.model.lm(inputs_embeds=x, cache=self.cache, use_cache=True)

    def write_memory(self) -> int:
        """Under --exact_writes most segments leave the memory as it is, so a block of them is read as one batch.

        That is right up to the first segment that writes. The block halves after a write, and doubles after none.
        """
        model = self.model
        if not (model.kind == "associative" and model.args.exact_writes):
            return super().write_memory()
        S = model.segment_length
        block = self.tokens[0, :-1].unfold(0, model.args.overlap + S, S)[: self.block]  # (segments, overlap + S)
        states = self.states_after(block)
        has_written = (states != self.memory).flatten(1).any(1).tolist()
        if not any(has_written):
            by_tokens = (2**15 if block.is_cuda else 2**12) // model.args.input_size  # a CPU's cache holds no more
            by_size = 2**28 // self.memory.nbytes  # each segment of a block writes a state of its own
            self.block = max(min(2 * self.block, by_tokens, by_size), 1)
            return len(block)
        first = has_written.index(True)
        # A batch may round differently, so the state that is kept comes from that segment alone.
        self.memory = states if len(block) == 1 else self.states_after(block[first : first + 1])
        self.block = max(self.block // 2, 1)
        return first + 1


def stripped(parts: Iterable[str]) -> Iterator[str]:
    """As `str.strip`, of a text that comes in parts."""
    gap = None  # the white space since the last word, once there has been one
    for part in parts:
        text = part.lstrip() if gap is None else gap + part
        if text:
            yield text.rstrip()
            gap = text[len(text.rstrip()) :]


def generate_file(model: QuestionRMT, tokenizer: Any, args: Args) -> dict[str, float]:
    """Answers the questions about each text, which is read once however many they are. With none, it continues."""
    source = Files([Path(args.generate)])
    tasks: list[tuple[Iterable[str], list[str]]]  # a text in parts, and the questions
    if rmt_lm.asks_questions(source, args.text_field):
        asked = map(read_question, read_records(source))
        tasks = [([story], args.question or [question]) for story, question in asked]
    elif args.question:
        tasks = [(parts, args.question) for parts in rmt_lm.texts_to_continue(args)]
    else:
        return rmt_lm.generate_file(model, tokenizer, args)
    if tokenizer.eos_token_id is None:
        raise UserError("this model can't answer questions, as its tokenizer has no end token: train one with --data")
    if common.rank() > 0:
        return {}
    for number, (parts, questions) in enumerate(tasks, 1):
        title = f"text {number} of --generate {args.generate}"
        if not all(question.strip() for question in questions):
            raise UserError(f"the question about {title} is empty")
        story = itertools.chain([" "], stripped(parts))  # so it has the tokens that `encode_part` gives in training
        reader = read_text(model, rmt_lm.tokens_on_disk(tokenizer, story, title))
        for question in questions:
            answer = rmt_lm.decode_after(reader.fork(), encode_part(tokenizer, question), tokenizer, args)
            print(" ".join(answer.split()))
    return {}


# ---- Loading and export


def load(path: str | Path, device: Any = "cpu", trust_remote_code: bool = False, model: Any = None) -> tuple[Any, Any]:
    """As `rmt_lm.load`, for the runs and exports of either script."""
    args, saved = build_parser().reopen(path, model, trust_remote_code)
    tokenizer = rmt_lm.build_tokenizer(args)
    rmt = build_model(args, tokenizer, saved["extra"])
    common.restore(rmt, tokenizer, saved)
    return rmt.to(device).eval(), tokenizer


def export(model: QuestionRMT, tokenizer: Any, run: run_folder.Run) -> dict[str, float]:
    run.args.filler = None  # the book stays behind
    command = f'python -B {run.parser.script.name} --out . --generate FILE --question "..."'
    advice = f"To ask about a text, run `{command}`." if run.extra.get("has_questions") else ""
    return rmt_lm.export(model, tokenizer, run, load, advice)


# ---- Flags

# The defaults of the tiny model, which learn questions about stories in a book.
TINY: dict[str, Any] = dict(input_size=108, num_mem_tokens=4, overlap=8, key_width=16, recompute=False)
TINY |= dict(steps=10000, hurry=3, story_warmup=0.6, curriculum=[3, 4, 6, 8], vary_n_segments=True)
TINY |= dict(decoys=0.02, val_segments=256)
TINY |= dict(optimizer="muon", lr=2e-3, memory_lr_scale=1.0, schedule="warmup_stable_decay", warmup=50)
TINY |= dict(batch_size=32, weight_decay=0.1, log_every=100, eval_examples=100, eval_batch_size=25)
TINY |= dict(model_cfg="tiny", tokenizer="openai-community/gpt2")
TINY_ASSOCIATIVE = TINY | dict(memory="associative", memory_noise=12.0, exact_writes=True)


def config_place(text: str) -> str | None:
    """`tiny` is the built-in model, even where a folder has that name. `./tiny` is the folder."""
    return text if text == "tiny" else options.place(text)


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, rmt_lm.SPELLINGS, rmt_lm.PLUMBING)
    rmt_lm.add_flags(parser, memories=["paper", "gated", "associative"], config_type=config_place)
    parser.set_defaults(memory=None)  # see `preset`
    # fmt: off
    flag = parser.section("model")
    flag("--key_width", type=COUNT, default=64, help="width of the associative memory's keys, k")
    flag("--exact_writes", **SWITCH, help="a closed gate of the associative memory writes nothing at all")
    flag = parser.section("training")
    flag("--story_warmup", type=SHARE, default=0.0, help="fraction of --steps that trains first, without filler")
    flag("--hurry", type=WHOLE, default=0, help="skip this many steps after each one while the training accuracy is "
         "over 97%%; above 0, it also batches questions by length")
    flag("--decoys", type=SHARE, default=0.0, help="fraction of the training filler where words of the story appear")
    flag("--val_segments", type=WHOLE, default=0, help="late in training, choose best.pt by the validation accuracy "
         "on texts of this many segments; 0 chooses by the loss at the trained length")
    flag = parser.section("free")
    flag("--filler", type=options.place, metavar="BOOK", help="hide each story's sentences in this text")
    flag = parser.section("once")
    flag("--question", action="append", help="answer this about the text of --generate; may be repeated")
    # fmt: on
    parser.set_help(
        "filler question eval_lengths eval_examples batch_size memory num_mem_tokens input_size curriculum hurry",
        {"for the tiny model": TINY_ASSOCIATIVE},
        model="pretrained causal LM: a Hub id or a folder (default: a tiny model that trains from scratch)",
        memory="what a segment leaves the next (default: gated)",
    )
    return parser


def preset(args: Args) -> dict[str, Any]:
    if not args.data:
        return rmt_lm.preset(args)
    names_no_model = not (args.model or args.model_cfg or args.init_from)
    if not (names_no_model or args.model_cfg == "tiny"):
        return dict(memory="gated")
    memory = args.memory or ("associative" if names_no_model else "gated")
    return TINY_ASSOCIATIVE if memory == "associative" else TINY | dict(memory=memory)


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, given = build_parser().resolve(argv, preset, rmt_lm.PAPER)
    if args.eval_only and "data" in typed and "eval_lengths" not in typed and not args.filler:
        args.eval_lengths = None  # new data is evaluated as it is
    rmt_lm.settle_flags(args, typed, given)
    if args.memory == "associative" and args.num_mem_tokens and args.compile:
        raise UserError("--compile doesn't work with --memory associative, whose hooks change with each segment")
    if args.exact_writes and args.memory != "associative":
        raise UserError("--exact_writes is a rule of --memory associative: pass that, or --exact_writes False")
    if "key_width" in typed and args.memory != "associative":
        raise UserError("--key_width is a size of --memory associative: pass that, or leave it out")
    for name in ("decoys", "val_segments"):
        if name in typed and vars(args)[name] and not args.filler:
            raise UserError(f"--{name} works on the filler: name a book with --filler, or leave it out")
    if args.question and not args.generate:
        raise UserError("--question needs the text that it is about: name the file with --generate")
    rmt_lm.settle_lengths(args, typed, given, segment_length(args))
    return args


if __name__ == "__main__":
    main()
