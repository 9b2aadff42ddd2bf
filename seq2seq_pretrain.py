"""Token-batched encoder-decoder training: from two text files to a model that translates.

Pairs of like length share a batch, as many as fit a token budget, so almost nothing computed is padding. The decoder
learns by teacher forcing: it sees the target shifted right and predicts each next token. Given plain text instead of
pairs, the pairs are made by T5's span corruption. Hao, Liu and Mou, arXiv 2210.08708; Raffel et al., arXiv 1910.10683.

    torchrun seq2seq_pretrain.py                           # demo: numbers in words, German to English
    torchrun --nproc_per_node 8 seq2seq_pretrain.py --data multi30k --suffixes de en --out out/de-en
    torchrun seq2seq_pretrain.py --out out/de-en --generate news.de > news.en
"""

from __future__ import annotations

import functools
import html
import importlib.util
import itertools
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import common
import options
import readers
import run_folder
import stock_models
from common import Args, UserError, say, warn
from options import BOOL, COUNT, POSITIVE, SHARE, SWITCH, WHOLE
from readers import HAN, UNSPACED, Files, Row

# ---- The method. B pairs, sources padded to S and targets to T tokens, N real target tokens, vocabulary V.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # (N,) places of the real targets among the B x T
    targets: Tensor  # (N,)


HEADROOM = 50  # decoding stops at 1.5 x the source's length + this, which is raised if training targets need more


class Seq2Seq(nn.Module):
    def __init__(self, lm: Any, args: Args, headroom: int = HEADROOM) -> None:
        super().__init__()
        self.lm = lm
        self.headroom = headroom
        self.args = args
        self.stock = set(lm.parameters() if args.model else [])  # a checkpoint needs these only if they train

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the real target tokens."""

        def real_targets(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1).index_select(0, batch.scored)  # so there are no logits on padding

        # The decoder needs no mask: its padding is on the right, where no real token looks.
        # A hook, because calling the head ourselves would miss T5's rescaling and BART's bias.
        with common.hooked(self.lm.get_output_embeddings(), before=real_targets):
            out = self.lm(
                input_ids=batch.source,
                attention_mask=batch.mask.long(),  # LongT5 does arithmetic on it, which fails on booleans
                decoder_input_ids=batch.shifted,
                use_cache=False,
            )
        logits = out.logits.float()  # (N, V)
        if self.args.temperature != 1:
            logits = logits * self.args.temperature  # times, not divided by, as in Hao et al.'s code
        smoothing = self.args.label_smoothing if self.training else 0.0
        return F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=smoothing)

    def collate(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        padding = self.lm.config.pad_token_id
        sources, targets = zip(*pairs, strict=True)
        source, mask = readers.pad(sources, padding)  # (B, S)
        target, real = readers.pad(targets, padding)  # (B, T)

        # Teacher forcing: to predict a token, the decoder is given the true one before it.
        # Padding must stay at the end: our default model, an M2M100, skips pad tokens when it numbers positions.
        start = self.lm.config.decoder_start_token_id
        all_but_last = target[:, :-1]
        shifted = np.insert(all_but_last, 0, start, axis=1)  # (B, T)

        scored = np.flatnonzero(real)  # (N,)
        arrays = source, mask, shifted, scored, target[real]
        return Batch(*(common.to_device(array, self.lm.device) for array in arrays))


class TokenBatches:
    """Groups pairs, known by their (source, target) lengths, so that rows x (S + T) stays within the budget."""

    def __init__(self, lengths: np.ndarray, max_tokens: int, seed: int) -> None:
        self.seed = seed
        self.sorted = functools.lru_cache(2)(self.sort)

        # By target length, then by source length going up and down in turn, so that neighbours are always alike.
        source, target = lengths.T
        zigzag = np.where(target % 2, source, -source)
        self.keys = target * 2**32 + zigzag  # the target's length counts first
        in_order = lengths[self.keys.argsort()].tolist()

        # Walk along that order, and end a batch where one more pair would break the budget.
        self.ends = [0]
        rows = 0
        widest = 0
        for i, (S, T) in enumerate(in_order):
            rows += 1
            widest = max(widest, S)
            padded = rows * (widest + T)  # by the sort, T is the longest target so far
            if rows > 1 and padded > max_tokens:
                self.ends.append(i)
                rows = 1
                widest = S
        self.ends.append(len(lengths))

    def sort(self, epoch: int) -> np.ndarray:
        """Pairs of equal lengths change places each epoch: the batches keep their shapes and get new members."""
        rng = np.random.default_rng([self.seed, epoch, 1])  # the 1 keeps it apart from the order of the batches
        shuffled = rng.permutation(len(self.keys))
        keys = self.keys[shuffled]
        by_key = keys.argsort(kind="stable")  # ties stay as they were shuffled
        return shuffled[by_key]

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, position: int) -> np.ndarray:
        """The members of the batch at this place in an endless run of shuffled epochs."""
        epoch = position // len(self)
        (i,) = common.order(len(self), self.seed, position, 1)
        first = self.ends[i]
        end = self.ends[i + 1]
        return self.sorted(epoch)[first:end]


def noise_counts(length: int, args: Args) -> tuple[int, int]:
    """Plain text becomes pairs by span corruption. This is how many tokens are hidden, and in how many spans."""
    hidden = max(round(length * args.noise_density), 1)
    spans = max(round(hidden / args.mean_span), 1)
    return hidden, spans


def corrupt(tokens: np.ndarray, sentinels: np.ndarray, rng: np.random.Generator, args: Args) -> list[np.ndarray]:
    """`a b c d e f` becomes the source `a <0> d e <1>` and the target `<0> b c <1> f`. The comments follow that."""
    hidden, spans = noise_counts(len(tokens), args)  # 3 tokens in 2 spans
    kept = len(tokens) - hidden

    # Where each span begins among the hidden tokens.
    cuts = 1 + rng.choice(hidden - 1, spans - 1, replace=False)
    begins = np.sort(np.append(cuts, 0))  # 0 2
    sizes = np.diff(begins, append=hidden)  # 2 1

    # How many kept tokens stand before it. No two spans draw the same number, so none touch.
    slots = rng.choice(kept + 1, spans, replace=False)
    slots = np.sort(slots)  # 1 3
    kept_before = np.repeat(slots, sizes)  # 1 1 3
    places = np.arange(hidden) + kept_before  # 1 2 5

    marks = sentinels[:spans]  # <0> <1>
    shown = np.delete(tokens, places)  # a d e
    removed = tokens[places]  # b c f
    source = np.insert(shown, slots, marks)
    target = np.insert(removed, begins, marks)
    return [source, target]


class Average:
    """A running mean of the weights, which smooths out the noise of single steps.

    Validation, best.pt and the export use it.
    Its horizon is a `fraction` of the steps so far. With 0 it does nothing.
    """

    def __init__(self, weights: list[nn.Parameter], fraction: float) -> None:
        self.fraction = fraction
        self.weights = weights if fraction else []
        self.means = [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def update(self, step: int) -> None:
        horizon = max(self.fraction * step, 1)  # in steps
        for mean, weight in zip(self.means, self.weights, strict=True):
            mean.lerp_(weight, 1 / horizon)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        own = [weight.data for weight in self.weights]
        for weight, mean in zip(self.weights, self.means, strict=True):
            weight.data = mean
        yield
        for weight, data in zip(self.weights, own, strict=True):
            weight.data = data


# ---- Training


def train(model: Seq2Seq, tokenizer: Any, data: dict[str, Pairs], run: run_folder.Run) -> None:
    """`run` counts the steps, and keeps the log and the checkpoints."""
    args = model.args
    device = model.lm.device
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(model, weights)  # AdamW, or Muon for a built-in model
    average = Average(weights, args.average)
    scaler = common.grad_scaler(args, device)  # it does nothing except in fp16
    means = {f"mean {i}": mean for i, mean in enumerate(average.means)}
    run.start(optimizer, scaler, **means)  # resumes, if --out has a checkpoint
    if stock_models.should_recompute(model.lm, args.max_tokens, args):
        model.lm.activation_checkpointing_enable()
    stock_models.use_cpu_tricks(model, args)  # faster dropout and feed-forward blocks on a CPU
    if args.compile:
        stock_models.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, data["train"], run.step + 1)  # this rank's micro-batches
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The summed loss is divided by the whole step's count of targets, so every token weighs the same.
        ddp.train()
        scored = common.total(sum(len(batch.targets) for batch in batches))  # `total` sums over the ranks
        loss = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    part = ddp(batch) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over the ranks
            loss += part.detach()
        tokens = common.summed(sum(batch.mask.sum() + len(batch.targets) for batch in batches))  # of both sides
        batches = fetch(model, data["train"], step + 1)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the step's one wait for the device
        if finite:
            scaler.step(optimizer)
            average.update(step)
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm, epoch=step * common.global_batch(args) / len(data["train"].batches))
        if run.due(args.eval_every):
            with average.in_place_of_weights():  # so best.pt has the average too
                metrics, merit = validate(model, tokenizer, data["val"])
                run.log(**metrics)
                run.save_if_best(merit)
        run.save_if_due()


def fetch(model: Seq2Seq, data: Pairs, step: int) -> list[Batch]:
    """This rank's micro-batches for a step."""
    count = common.global_batch(model.args)
    return [make_batch(model, data, position) for position in common.share(range((step - 1) * count, step * count))]


def make_batch(model: Seq2Seq, data: Pairs, position: int) -> Batch:
    rng = np.random.default_rng([data.batches.seed, position, 2])
    return model.collate([data.get(i, rng) for i in data.batches[position]])


def build_optimizer(model: Seq2Seq, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Muon takes the matrices inside the layers. Embeddings, biases and norms are Adam's."""
    args = model.args
    settings: dict[str, Any] = dict(lr=args.lr, betas=(0.9, args.adam_beta2), weight_decay=args.weight_decay)
    if args.optim == "adam":
        return torch.optim.AdamW(weights, **settings, fused=True)
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
    inside = [named for stack in stacks for named in stack.named_parameters()]
    matrices = dict.fromkeys(w for name, w in inside if w.requires_grad and w.ndim == 2 and "bias" not in name)
    rest = [weight for weight in weights if weight not in matrices]
    return stock_models.Muon([dict(params=list(matrices), muon=True), dict(params=rest)], **settings)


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

    train(model, tokenizer, data, run)
    if run.is_interrupted:
        return {}
    run.restore_best()
    results = run.report(final_results(model, tokenizer, data))
    export(model, tokenizer, run)
    run.end()
    return results


def prepare(run: run_folder.Run, device: torch.device) -> tuple[Seq2Seq, Any, dict[str, Pairs]]:
    """The model with its checkpoint's weights, the tokenizer, and the data if the job needs any."""
    args = run.args
    config = build_config(args, run.extra)
    args.dtype = common.choose_dtype(args, device, allow_fp16="t5" not in config.model_type)  # T5 overflows in fp16
    tokenizer = build_tokenizer(args, run.extra)
    data: dict[str, Pairs] = {}
    if not (args.generate or args.export):
        data, about = load_data(args, tokenizer, is_new=not run.resuming)
        run.check_data(about)
        args.truncate_from = about.get("truncate_from", args.truncate_from)  # left out, it goes by the data
        if "headroom" in about:
            run.extra["headroom"] = about["headroom"]
    model = build_model(args, config, tokenizer, run.extra).to(device)
    run.restore(model, tokenizer)
    stock_models.choose_threads(model.lm)
    if not (options.trains(args) and run.resuming):
        restore_average(model, run.saved)
    return model, tokenizer, data


# ---- Examples: pairs, and chunks of plain text


class Pairs:
    """`lengths` is (n, 2), for the source and the target. A source that has more tokens than that is cut."""

    def __init__(self, sources: Any, targets: Any, lengths: np.ndarray, args: Args, kept: tuple = (None, 1)) -> None:
        self.sources = sources
        self.targets = targets
        self.lengths = lengths
        self.kept = kept  # see `shorten`
        self.batches = TokenBatches(lengths, args.max_tokens, args.seed)
        self.texts: list[list[str]] = []  # each line's source and references, if these are to be translated

    def get(self, i: int, rng: np.random.Generator) -> Any:
        return [shorten(self.sources[i], self.lengths[i, 0], *self.kept), self.targets[i]]


class Spans(Pairs):
    """Plain text in chunks, each corrupted afresh when it is read."""

    def __init__(self, tokens: np.ndarray, tokenizer: Any, args: Args) -> None:
        self.args = args
        self.end = tokenizer.eos_token_id
        self.sentinels = np.array(sentinels(tokenizer))
        size = max(min(args.max_length - 2, args.max_tokens // 2), 1)
        needed = noise_counts(size, args)[1]
        if len(self.sentinels) < needed:
            problem = f"span corruption needs {needed} <extra_id_N> tokens and the tokenizer has {len(self.sentinels)}"
            raise UserError(f"{problem}: use T5's or a new one, or lower --max_length")
        starts = np.arange(0, len(tokens), size)
        ends = np.minimum(starts + size, len(tokens))
        pieces = readers.Stored(tokens, np.stack([starts, ends], axis=1))
        hidden, spans = np.array([noise_counts(length, args) for length in pieces.lengths.tolist()]).T
        added = spans + 1  # each side gains a sentinel for each span, and the end token
        lengths = np.stack([pieces.lengths - hidden + added, hidden + added], axis=1)
        super().__init__(pieces, None, lengths, args)

    def get(self, i: int, rng: np.random.Generator) -> Any:
        return [np.append(side, self.end) for side in corrupt(self.sources[i], self.sentinels, rng, self.args)]


def shorten(ids: Any, limit: int, head: int | None, tail: int) -> Any:
    """With a `head`, so many tokens stay at the start and what follows is cut. Else the `tail` at the end stays."""
    tail = tail if head is None else max(limit - head, 1)
    return ids if len(ids) <= limit else np.concatenate([ids[: limit - tail], ids[-tail:]])


def kept_ends(tokenizer: Any, args: Args) -> tuple[int | None, int]:
    """A source's head is any start token and the prefix. The tail is the end token and mBART-25's language code."""
    one, other = readers.encode(tokenizer, [args.source_prefix + "a", args.source_prefix + "the"])
    head = len(os.path.commonprefix([one, other]))
    (target,) = encode_targets(tokenizer, ["a"])
    return head if args.truncate_from == "start" else None, len(target) - target.index(tokenizer.eos_token_id)


def training_pairs(sources: Any, targets: Any, tokenizer: Any, args: Args, is_new: bool) -> Pairs:
    """The pairs that pass the filters."""
    head, tail = kept_ends(tokenizer, args)
    S = sources.lengths
    T = targets.lengths
    cut = S
    if args.truncate_sources:  # a source gives way to its target in the budget
        least = (head or 0) + 1 + tail
        room = np.clip(args.max_tokens - T, least, args.max_length)
        cut = np.minimum(S, room)
    reasons = {
        "with an empty side": np.minimum(S, T) == 0,
        "too long for --max_length": (T if args.truncate_sources else np.maximum(S, T)) >= args.max_length,
        "over --length_ratio": np.maximum(S, T) > (args.length_ratio or 2**31) * np.minimum(S, T),
        "over --max_tokens": cut + T > args.max_tokens,
    }
    keep = np.ones(len(S), bool)
    dropped = []
    for reason, hit in reasons.items():
        dropped.append(f"{(keep & hit).sum():,} {reason}")
        keep &= ~hit
    truncated = keep & (cut < S)
    say(f"train: kept {keep.sum():,} pairs, truncated {truncated.sum():,}, dropped {', '.join(dropped)}")
    too_long = np.mean(reasons["too long for --max_length"] | reasons["over --max_tokens"])
    if is_new and too_long > 0.1:
        advice = "raise --max_length and --max_tokens"
        if not args.truncate_sources:
            advice += ", or pass --truncate_sources"
        raise UserError(f"{too_long:.0%} of the training pairs are too long, and would be dropped: {advice}")
    if not keep.any():
        raise UserError(f"no training pair is left in {args.data}: see the counts above")
    lengths = np.stack([cut, T], axis=1)
    return Pairs(sources[keep], targets[keep], lengths[keep], args, (head, tail))


def scoring_pairs(split: str, texts: list[list[str]], tokenizer: Any, args: Args) -> Pairs:
    """Every line stays. One that is too long is cut for the model, but its reference is not."""
    filled = [line for line in texts if any(line)]
    if not filled:
        raise UserError(f"the {split} split is empty: fill it or remove it")
    sources = encode_sources(split, [line[0] for line in filled], tokenizer, args)
    targets = encode_targets(tokenizer, [readers.clip(line[1], args.max_length) for line in filled])
    if cut := sum(len(ids) > args.max_length for ids in targets):
        say(f"{split}: truncated {cut:,} targets for the loss; the other scores use them whole")
    _, tail = kept_ends(tokenizer, args)
    targets = [shorten(ids, args.max_length, None, tail) for ids in targets]
    pairs = Pairs(sources, targets, np.array([[*map(len, sources)], [*map(len, targets)]]).T, args)
    pairs.texts = texts
    return pairs


def load_spans(stored: dict, about: dict, tokenizer: Any, args: Args, is_new: bool) -> dict[str, Pairs]:
    if is_new and (args.best_by == "bleu" or args.eval_examples):
        raise UserError("--best_by bleu and --eval_examples need pairs of texts, and this is plain text")
    tokens = {split: stored[split].joined() if split in stored else np.zeros(0) for split in about["files"]}
    readers.divide_corpus(tokens, about, held=len(tokens.get("train", [])) // 20 + 1)
    for split, text in tokens.items():
        say(f"{split}: kept {len(text):,} tokens of plain text for span corruption")
        if not len(text):
            raise UserError(f"the {split} split of {args.data} has too little text")
    about["examples"] = common.digest(*(tokens[split] for split in ("train", "val") if split in tokens))
    about["sizes"] = {split: f"{len(text):,} tokens" for split, text in tokens.items() if split != "train"}
    fixed = Args(**vars(args) | dict(seed=args.split_seed))  # so every seed is evaluated on the same spans
    return {split: Spans(text, tokenizer, args if split == "train" else fixed) for split, text in tokens.items()}


def load_data(args: Args, tokenizer: Any, is_new: bool = True) -> tuple[dict[str, Pairs], dict[str, Any]]:
    """The splits, and their fingerprints."""
    languages = [tokenizer.src_lang, tokenizer.tgt_lang] if is_multilingual(tokenizer, args) else None
    flags = f"{READING} source_prefix split_seed"
    stored, about = readers.cached(tokenise, find_sources(args), tokenizer, args, flags, languages=languages)
    if "texts" not in about:
        return load_spans(stored, about, tokenizer, args, is_new), about

    about["truncate_from"] = args.truncate_from or ("start" if about["is_dialogue"] else "end")
    args = Args(**vars(args) | dict(truncate_from=about["truncate_from"]))
    data = {}
    if options.trains(args):
        sources = stored["train"][::2]
        targets = stored["train"][1::2]
        data["train"] = training_pairs(sources, targets, tokenizer, args, is_new)
        S, T = data["train"].lengths.T
        about["headroom"] = max(int(np.ceil(T - 1.5 * S).max()), HEADROOM)
    for split, texts in about["texts"].items():
        kept = readers.first_of(split, texts, args.eval_examples)
        data[split] = scoring_pairs(split, kept, tokenizer, args)
        about.setdefault("sizes", {})[split] = f"{len(data[split].lengths):,} lines"
    if "train" in stored and "val" in data:
        scored = [side for pair in zip(data["val"].sources, data["val"].targets, strict=True) for side in pair]
        stream = stored["ends"].tokens[: stored["ends"].places[-1, 1]]
        about["examples"] = common.digest(stream, np.concatenate(scored))
    return data, about


# ---- From files to tokens

READING = "suffixes source_list target_list max_length"  # the flags that `read_examples` and `clipped` go by
COLUMNS = [("source", "target"), ("src", "tgt"), ("input", "output")]  # tried in turn without --suffixes
COLUMNS += [(name, "summary") for name in ("text", "document", "dialogue", "article")]
COLUMNS += [("article", "highlights"), ("context", "response"), ("text", "target"), ("text", "output")]
COLUMNS += [("source", "references")]
TURN_MARK = " | "  # a line of --generate can hold it, and T5 has a token for it
GERMAN = "eins zwei drei vier fünf sechs sieben acht neun zwanzig dreißig vierzig fünfzig sechzig siebzig".split()
ENGLISH = "one two three four five six seven eight nine twenty thirty forty fifty sixty seventy".split()


def demo_splits() -> dict[str, Any]:
    """Numbers in words. German says the units before the tens, so the model must reorder."""

    def spell(hundreds: int, tens: int, units: int) -> tuple[str, str]:
        german = f"{GERMAN[hundreds]} hundert {GERMAN[units]} und {GERMAN[9 + tens]}".replace("eins ", "ein ")
        return german, f"{ENGLISH[hundreds]} hundred {ENGLISH[9 + tens]}-{ENGLISH[units]}"

    groups = [spell(*digits) for digits in itertools.product(range(9), range(6), range(9))]
    picks = [divmod(pick, len(groups)) for pick in np.random.default_rng(0).permutation(len(groups) ** 2)[:20_200]]
    parts = [(*groups[i], *groups[j]) for i, j in picks]
    rows = [dict(source=f"{a} tausend {c}", target=f"{b} thousand {d}") for a, b, c, d in parts]
    return dict(train=rows[200:], val=rows[:200])


def other_side(file: Path, suffix: str) -> Path | None:
    """train.de.gz has train.en or train.en.gz beside it."""
    stem = re.sub(r"\.[^.]+" + readers.PACKED, "", file.name, count=1)
    pattern = re.escape(f"{stem}.{suffix}") + readers.PACKED
    return min((path for path in file.parent.iterdir() if re.match(pattern, path.name, re.I)), default=None)


def find_sources(args: Args) -> dict[str, Any]:
    """Where a split is two line-aligned sides, the second is under a name of its own, such as "train targets"."""
    if not args.data:
        return demo_splits()
    sources = readers.find_splits(args, suffix=f".{args.suffixes[0]}" if args.suffixes else "")
    for split, files in list(sources.items()):
        if not args.suffixes or not isinstance(files, Files):
            continue
        sides: Any = [[other_side(file, suffix) for file in files] for suffix in args.suffixes]
        if not any(files[0] in side for side in sides):
            continue
        if os.path.isdir(args.data):
            for file in files[0].parent.glob(f"*.{args.suffixes[1]}"):
                is_needed = readers.split_of(file.name) in ("train", "val")
                if is_needed and not other_side(file, args.suffixes[0]):
                    raise UserError(f"{file} has only one side: add the other, or remove it")
        if lone := [file for file, *both in zip(files, *sides, strict=True) if None in both]:
            if split != "test":
                raise UserError(f"{lone[0]} has only one side: add the other, or remove it")
            say(f"left out {sources.pop(split)}, which has only one side")
        else:
            sources[split], sources[f"{split} targets"] = map(Files, sides)
    return sources


def read_examples(sources: dict[str, Any], split: str, args: Args) -> Iterator[list[str]]:
    """Yields a source and its references, or one piece of plain text."""
    source = sources[split]
    if f"{split} targets" in sources:
        for files in zip(source, sources[f"{split} targets"], strict=True):
            for left, right in itertools.zip_longest(*map(readers.read_lines, files)):
                if left is not None and right is not None:
                    yield [left.strip(), right.strip()]
                elif (left or right or "").strip():  # blank last lines harm nothing
                    counts = " but ".join(f"{f} has {sum(1 for _ in readers.read_lines(f))} lines" for f in files)
                    raise UserError(f"{counts}: line n of one must translate line n of the other")
    elif args.suffixes or readers.holds_rows(source):
        for row, names in read_records(source, args):
            if not names and "text" not in row:
                raise UserError(f"{row.where}: name the two sides with --suffixes; found: {', '.join(row)}")
            if names:
                yield [read_source(row, names[0], args), *read_references(row, names[1], args)]
            else:
                yield from pieces(row.text("text"))
    else:
        lines = [line.strip() for line in itertools.islice(readers.read_lines(source[0]), 100) if line.strip()]
        if sum("\t" in line for line in lines) > 0.9 * len(lines):
            advice = "pass --suffixes 0 1, or the names in its header. For span corruption, replace the tabs"
            raise UserError(f"{source} has a tab within its lines, so it looks like pairs: {advice}")
        yield from (piece for path in source for line in readers.read_lines(path) for piece in pieces(line))


def read_records(source: Any, args: Args, sides: int = 2) -> Iterator[tuple[Row, Sequence[str]]]:
    """Each record, with the names of its two sides. Without --suffixes, the first record chooses among COLUMNS."""
    names: Sequence[str] = [name.lower() for name in args.suffixes or []][:sides]
    columns = list(names or itertools.chain(*COLUMNS))
    if not "".join(names).isdigit():  # numbers alone say that a table has no header
        columns.append("translation")
    for row in readers.naming_columns(source, readers.read_rows(source, columns, only=True)):
        if isinstance(row.get("translation"), dict):
            row = Row(row["translation"], row.where)
        names = names or next((pair for pair in COLUMNS if row.keys() >= {*pair}), ())
        yield row, names


class Dialogue(str):
    """A source that was a list of turns."""


def read_source(row: Row, name: str, args: Args) -> str:
    kind = args.source_list or ("turns" if name in ("context", "dialogue") else None)
    if isinstance(row[name], list) and not kind:
        advice = "pass --source_list turns for a dialogue, or --source_list parts for words or sentences"
        raise UserError(f"{row.where}: {name!r} is a list: {advice}")
    is_dialogue = isinstance(row[name], list) and kind == "turns"
    return Dialogue(TURN_MARK.join(row.texts(name))) if is_dialogue else " ".join(row.texts(name))


def read_references(row: Row, name: str, args: Args) -> list[str]:
    kind = args.target_list or ("references" if name == "references" else None)
    if isinstance(row[name], list) and not kind:
        advice = "pass --target_list references if each is a whole answer, or --target_list parts if not"
        raise UserError(f"{row.where}: {name!r} is a list: {advice}")
    return [" ".join(row.texts(name))] if kind == "parts" else row.texts(name) or [""]


def pieces(text: str) -> Iterator[list[str]]:
    """A long line goes to the tokenizer in parts, cut at spaces."""
    return ([part[0].strip()] for part in re.finditer(r"\S.{0,1999}(?=\s|$)|\S{1,2000}", text, re.S))


def clipped(text: str, args: Args) -> str:
    """Either end of a huge source may be the one that stays."""
    start = readers.clip(text, args.max_length)
    return start + text[len(start) :][-len(start) :]


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    splits = [split for split in readers.SPLITS if split in sources]
    firsts = [list(itertools.islice(read_examples(sources, split, args), 1000)) for split in splits]
    are_pairs = [len(examples[0]) > 1 for examples in firsts if examples]
    if any(are_pairs) and not all(are_pairs):
        raise UserError("some splits of --data and --val_data are pairs and some are plain text: make them alike")
    if not any(are_pairs):
        readers.check_unknown("the text", [example[0] for example in firsts[0]], tokenizer)
        return tokenise_text(sources, splits, tokenizer, args)
    readers.check_unknown("the sources", [example[0] for example in firsts[0]], tokenizer)
    readers.check_unknown("the targets", [example[1] for example in firsts[0]], tokenizer, "text_target")
    first_source, *_ = next(itertools.chain(*firsts))
    about["is_dialogue"] = isinstance(first_source, Dialogue)
    return tokenise_pairs(sources, splits, tokenizer, args, about)


def tokenise_text(sources: dict, splits: list[str], tokenizer: Any, args: Args) -> Iterator[tuple[str, list[int]]]:
    def read(split: str) -> Iterator[str]:
        return (example[0] for example in read_examples(sources, split, args))

    for split in splits:
        passages = read(split)
        if split == "train":
            passages = readers.without_scored(read, {name: name for name in splits})
        for chunk in readers.batched(passages, 1000):
            rows = readers.encode(tokenizer, chunk, add_special_tokens=False)
            yield split, list(itertools.chain(*rows))


def tokenise_pairs(sources: dict, splits: list[str], tokenizer: Any, args: Args, about: dict) -> Iterator[tuple]:
    """The training sources and targets in turn. `about` gets the texts of the splits that are evaluated."""
    texts = {split: list(read_examples(sources, split, args)) for split in splits if split != "train"}
    inputs = {split: [common.digest(example[0]) for example in read_examples(sources, split, args)] for split in splits}
    places = readers.divide(inputs, about, args.split_seed)
    training = read_examples(sources, "train", args) if "train" in sources else []
    for chunk in readers.batched(zip(training, places, strict=True), 1000):
        held = [example for example, place in chunk if place == "val"]
        texts["val"] = texts.get("val", []) + held
        pairs = [(source, target, place) for (source, *targets), place in chunk for target in targets if place]
        source_rows = readers.encode(tokenizer, [args.source_prefix + clipped(source, args) for source, _, _ in pairs])
        target_rows = encode_targets(tokenizer, [readers.clip(target, args.max_length) for _, target, _ in pairs])
        for (source, target, place), source_ids, target_ids in zip(pairs, source_rows, target_rows, strict=True):
            for text, ids in [(source, source_ids), (target, target_ids)]:
                yield place, ids if text else []
                yield "ends", [-1]  # so that the fingerprint knows where the sides end
    about["texts"] = {split: with_all_references(split, lines) for split, lines in texts.items()}


def with_all_references(split: str, lines: list[list[str]]) -> list[list[str]]:
    """Where most sources repeat, the data has a row for each reference."""
    references: dict[str, list[str]] = {}
    for source, *targets in lines:
        references.setdefault(source, []).extend(targets)
    counts = Counter(source for source, *_ in lines if source)
    if 2 * sum(count for count in counts.values() if count > 1) <= len(lines):
        return lines
    say(f"{split}: most sources repeat, so the {len(lines):,} targets are the references of {len(references):,} lines")
    return [[source, *targets] for source, targets in references.items()]


# ---- The tokenizer

SPECIALS = dict(bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>")  # CTranslate2 needs this order
SENTINELS = [f"<extra_id_{i}>" for i in range(100)]


def train_bpe(sources: dict, _: None, args: Args, about: dict) -> list:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    specials = [*SPECIALS.values(), *SENTINELS]
    bpe.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", specials.index("</s>"))])
    settings: dict[str, Any] = dict(special_tokens=specials, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    examples = read_examples(sources, "train", args)
    texts = (text for source, *targets in examples for text in [source] * max(len(targets), 1) + targets)
    trainer = trainers.BpeTrainer(vocab_size=args.vocab_size, show_progress=False, **settings)
    bpe.train_from_iterator((readers.clip(text, args.max_length) for text in texts), trainer)
    about["bpe"] = bpe.to_str()
    return []


def build_tokenizer(args: Args, extra: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer

    if name := args.tokenizer or args.model:
        tokenizer = stock_models.load_tokenizer(name, args, split_special_tokens=True)
        if tokenizer.eos_token_id is None:
            raise UserError(f"the tokenizer of {name} has no end token: name another")
        if is_multilingual(tokenizer, args):
            set_languages(tokenizer, args)
        elif args.languages:
            raise UserError("--languages is for NLLB, M2M100 and mBART; Marian takes its >>code<< as --source_prefix")
        return tokenizer
    if "tokenizer" not in extra:
        _, made = readers.cached(train_bpe, find_sources(args), None, args, f"{READING} vocab_size")
        extra["tokenizer"] = made["bpe"]
    bpe = Tokenizer.from_str(extra["tokenizer"])
    specials = {role: token for role, token in SPECIALS.items() if bpe.token_to_id(token) is not None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, **specials, split_special_tokens=True)


def is_multilingual(tokenizer: Any, args: Args) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens") and args.languages != []


def set_languages(tokenizer: Any, args: Args) -> None:
    """NLLB, M2M100 and mBART mark each side with its language, and take both for English unless told."""
    code = r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}"  # deu_Latn or de_DE
    codes = [token for token in tokenizer.get_vocab() if re.fullmatch(code, token)]
    codes = sorted(tokenizer.lang_code_to_id if hasattr(tokenizer, "lang_token_to_id") else codes)  # M2M100's, or those
    names = args.languages or args.suffixes or [tokenizer.src_lang, tokenizer.tgt_lang]
    found = [[code for code in codes if name in (code, code.split("_")[0])] for name in names]  # de is de_DE
    if [*map(len, found)] != [1, 1]:
        advice = f"name them with --languages SRC TGT, among {common.listing(codes, 12)}"
        raise UserError(f"{args.tokenizer or args.model} needs the code of each side's language: {advice}")
    (tokenizer.src_lang,), (tokenizer.tgt_lang,) = found
    tokenizer.init_kwargs |= dict(src_lang=tokenizer.src_lang, tgt_lang=tokenizer.tgt_lang)  # for the export
    say(f"translating from {tokenizer.src_lang} to {tokenizer.tgt_lang}")


def sentinels(tokenizer: Any) -> list[int]:
    known = tokenizer.get_vocab()
    return [known[name] for name in SENTINELS if name in known]


def encode_targets(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """With an end token, even where the tokenizer adds none, as GPT-2's."""
    rows = readers.encode(tokenizer, texts, "text_target")
    return [ids if tokenizer.eos_token_id in ids else [*ids, tokenizer.eos_token_id] for ids in rows]


def encode_sources(name: str, lines: list[str], tokenizer: Any, args: Args, gaps: bool = False) -> list[Any]:
    """With `gaps`, <extra_id_0> and its like are sentinels, and not text."""
    texts = [args.source_prefix + clipped(line, args) for line in lines]
    has_gaps = gaps and bool(sentinels(tokenizer))
    gapped = {i: text for i, text in enumerate(texts) if has_gaps and "<extra_id_" in text}
    rows = readers.encode(tokenizer, ["" if i in gapped else text for i, text in enumerate(texts)])
    for i, text in gapped.items():  # in training, the space before a gap goes with the hidden word
        rows[i] = tokenizer(re.sub(r"\s+(?=<extra_id_)", "", text), split_special_tokens=False)["input_ids"]
    say(f"{name}: kept {len(rows):,} lines, truncated {sum(len(ids) > args.max_length for ids in rows):,}")
    kept = kept_ends(tokenizer, args)
    return [shorten(ids or [tokenizer.eos_token_id], args.max_length, *kept) for ids in rows]


# ---- Building the model

# Encoder layers, decoder layers, width, feed-forward width.
SIZES = dict(tiny=(2, 2, 128, 256), small=(3, 2, 192, 512), base=(6, 6, 512, 2048), big=(6, 6, 1024, 4096))


def build_config(args: Args, extra: dict[str, Any]) -> Any:
    """`extra` is kept in checkpoints. A random start leaves its config and a new tokenizer there."""
    if "config" in extra:
        config = transformers.AutoConfig.for_model(**json.loads(extra["config"]))
    elif args.config or args.model:
        name = args.config or args.model
        config = stock_models.from_pretrained(transformers.AutoConfig, name, args)
        if config.model_type in ("marian", "m2m_100") and not importlib.util.find_spec("sentencepiece"):
            warn("the tokenizers of Marian and M2M100 need `pip install sentencepiece`")
        if not config.is_encoder_decoder:
            raise UserError(f"{name} is a {config.model_type}, not an encoder-decoder: try google-t5/t5-small")
    else:  # pre-norm layers, scaled embeddings, sinusoidal positions: BART's post-norm barely learns from scratch
        encoder, decoder, d, inner = SIZES[args.size]
        side = dict(ffn_dim=inner, attention_heads=max(d // 64, 4), layerdrop=0.0)
        sides = {f"{name}_{key}": value for name in ("encoder", "decoder") for key, value in side.items()}
        sides |= dict(encoder_layers=encoder, decoder_layers=decoder)
        config = transformers.M2M100Config(d_model=d, init_std=(8 * d) ** -0.5, attention_dropout=0.0, **sides)
        config.activation_function = "gelu"
        config.max_position_embeddings = max(1024, 2 * args.max_length)
    for name in ("dropout", "dropout_rate"):
        if args.dropout is not None and hasattr(config, name):
            setattr(config, name, args.dropout)
    limit = getattr(config, "max_position_embeddings", math.inf)
    if args.max_length > limit:
        raise UserError(f"--max_length {args.max_length} is beyond the model's {limit} positions")
    return config


def build_model(args: Args, config: Any, tokenizer: Any, extra: dict[str, Any]) -> Seq2Seq:
    auto = transformers.AutoModelForSeq2SeqLM
    if not args.model and "config" not in extra:
        if not (args.config and args.tokenizer and config.vocab_size >= len(tokenizer)):
            config.vocab_size = len(tokenizer)
            config.forced_bos_token_id = None
            config.forced_eos_token_id = None
            config.decoder_start_token_id = tokenizer.eos_token_id
        config.pad_token_id = tokenizer.pad_token_id
        config.eos_token_id = tokenizer.eos_token_id
        config.bos_token_id = tokenizer.bos_token_id
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.eos_token_id
    if getattr(config, "decoder_start_token_id", None) is None:  # as in a bare T5Config
        config.decoder_start_token_id = config.pad_token_id
    if args.model:
        lm = stock_models.load_model(auto, args, config=config)
    else:
        lm = auto.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    stock_models.check_vocabulary(tokenizer, lm)
    (target,) = encode_targets(tokenizer, ["a"])
    if args.languages != [] and hasattr(lm, "prepare_decoder_input_ids_from_labels"):
        # As the original model shifts its labels: mBART-25 starts from the language's code, and T5Gemma from BOS.
        shifted = lm.prepare_decoder_input_ids_from_labels(labels=torch.tensor([target]))
        lm.config.decoder_start_token_id = int(shifted[0, 0])

    lm.generation_config = decoding_settings(lm, tokenizer, args)
    model = Seq2Seq(lm, args, extra.get("headroom", HEADROOM))
    lm.generation_config.max_new_tokens = length_cap(args.max_length, model)
    return model


def decoding_settings(lm: Any, tokenizer: Any, args: Args) -> Any:
    """The export decodes as we do. What else a base asks for, such as a minimum length, suits only its own task."""
    (target,) = encode_targets(tokenizer, ["a"])
    own = lm.generation_config.to_diff_dict()
    settings = {name: value for name, value in own.items() if name.endswith("token_id") or name == "bad_words_ids"}
    settings |= dict(decoder_start_token_id=lm.config.decoder_start_token_id, num_beams=args.num_beams)
    if args.num_beams > 1:
        settings["length_penalty"] = args.length_penalty
    if args.do_sample:
        settings |= dict(do_sample=True, temperature=args.sample_temperature, top_p=args.top_p, top_k=0)
    if is_multilingual(tokenizer, args) and tokenizer.tgt_lang in tokenizer.convert_ids_to_tokens(target[0]):
        settings["forced_bos_token_id"] = target[0]
    left = [name for name in own if name not in settings and not re.search("^_|version|^use|^out|max_new", name)]
    if unused := [f"{name} {own[name]}" for name in left]:
        say(f"not using the model's own decoding settings: {', '.join(unused)}")
    return transformers.GenerationConfig(**settings)


# ---- Evaluation and generation


@torch.no_grad()
def evaluate(model: Seq2Seq, data: Pairs) -> dict[str, float]:
    """For the log and for the results: the mean loss, without smoothing. Corrupted spans are the same each time."""
    loss = torch.zeros((), dtype=torch.float64, device=model.lm.device)
    model.eval()
    for position in common.progress(common.share(range(len(data.batches))), "evaluating"):
        with common.autocast(model.args, model.lm.device):
            loss += model(make_batch(model, data, position))
    count = int(data.lengths[:, 1].sum())
    return dict(loss=common.total(loss) / count)


def validate(model: Seq2Seq, tokenizer: Any, data: Pairs) -> tuple[dict[str, float], float]:
    """With greedy BLEU on a sample that is spread evenly over the lines. The second value picks best.pt."""
    args = model.args
    metrics = {f"val_{name}": value for name, value in evaluate(model, data).items()}
    if data.texts and args.bleu_examples and importlib.util.find_spec("sacrebleu"):
        filled = [line for line in data.texts if any(line)]
        stride = math.ceil(len(filled) / args.bleu_examples)
        outputs = translate(model, tokenizer, data.sources[::stride], num_beams=1, length_penalty=1.0, do_sample=False)
        metrics["val_bleu"] = corpus_scores(*as_scored(outputs, filled[::stride]))[0]["bleu"]
    if args.best_by == "bleu":
        return metrics, metrics["val_bleu"] - 1e-6 * metrics["val_loss"]  # the loss settles a tie
    return metrics, -metrics["val_loss"]


def length_cap(source_length: int, model: Seq2Seq) -> int:
    positions = getattr(model.lm.config, "max_position_embeddings", 2**31)
    cap = model.args.max_new_tokens or math.floor(1.5 * source_length) + model.headroom
    return min(cap, positions - 2)


def end_at(caps: Tensor, eos: int, tokens: Tensor, scores: Tensor) -> Tensor:
    """A logits processor. Each line has its own cap, so its output doesn't depend on its batch."""
    beams = len(scores) // len(caps)
    over = caps.repeat_interleave(beams)[:, None] < tokens.shape[1]  # (B x beams, 1)
    is_end = torch.arange(scores.shape[1], device=scores.device) == eos  # (V,)
    only_the_end = torch.where(is_end, scores.clamp(min=-1e4), -math.inf)
    return torch.where(over, only_the_end, scores)


@torch.no_grad()
def translate(model: Seq2Seq, tokenizer: Any, sources: Sequence[Any], **settings: Any) -> list[str]:
    """An output for each source's tokens, in order, on every rank."""
    args = model.args
    lm = model.eval().lm
    marks = set(sentinels(tokenizer))
    by_length = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    done: list[tuple[int, str]] = []
    capped = 0
    for rows in common.progress(common.share(common.chunks(by_length, args.eval_batch_size)), "translating"):
        caps = np.array([length_cap(len(sources[i]), model) for i in rows])
        arrays = *readers.pad([sources[i] for i in rows], lm.config.pad_token_id), caps
        tokens, mask, limits = (common.to_device(array, lm.device) for array in arrays)
        settings["logits_processor"] = [functools.partial(end_at, limits, tokenizer.eos_token_id)]
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(tokens, attention_mask=mask.long(), max_new_tokens=int(caps.max()) + 1, **settings)
        for i, cap, output in zip(rows, caps, out.tolist(), strict=True):
            capped += tokenizer.eos_token_id not in output[1 : cap + 1]  # after the start token
            has_gaps = bool(marks.intersection(sources[i]))  # then the sentinels stay, and say what fills which
            dropped = set(tokenizer.all_special_ids) - marks if has_gaps else set()
            kept = [token for token in output if token not in dropped]
            done.append((i, tokenizer.decode(kept, skip_special_tokens=not has_gaps).strip()))
    if count := int(common.total(capped)):
        say(f"{count:,} of {len(sources):,} outputs reached their length cap, which --max_new_tokens sets")
    return [output for _, output in sorted(common.gather(done))]


def one_line(text: str) -> str:
    return " ".join(text.splitlines())


def as_scored(outputs: list[str], lines: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The outputs and each line's references, as words if the references are subword pieces or Moses's tokens."""
    rows = [[output, *references] for output, (_, *references) in zip(outputs, lines, strict=True)]
    seen = "\n".join(row[1] for row in rows)
    if "@@ " in seen:
        rows = [[re.sub("@@( |$)", "", text) for text in row] for row in rows]
    in_pieces = sum(row[1].startswith("\u2581") for row in rows)
    if 2 * in_pieces > len(rows):
        rows = [[text.replace(" ", "").replace("\u2581", " ").strip() for text in row] for row in rows]
    if re.search("&apos;| &quot; | @-@ ", seen):
        joints = r" (?=&apos;\w)|(?<=\w&apos;) | @(?=-@ )|(?<=@-)@ | (?=[.,!?;:])"
        rows = [[html.unescape(re.sub(joints, "", text)) for text in row] for row in rows]
    if seen != "\n".join(row[1] for row in rows):
        warn("the references are tokenised, so both they and the outputs are joined into words for the scores")
    return [row[0] for row in rows], [row[1:] for row in rows]


def corpus_scores(outputs: list[str], references: list[list[str]]) -> tuple[dict[str, float], str]:
    """BLEU, chrF and their signatures. BLEU's usual tokeniser splits only at spaces and punctuation."""
    import sacrebleu

    text = "".join(texts[0] for texts in references)
    han, others = (len(re.findall(f"[{letters}]", text)) for letters in (HAN, UNSPACED))
    tokeniser = "13a" if 5 * (han + others) <= len(text) else "char" if 10 * others > han else "zh"
    metrics = dict(bleu=sacrebleu.BLEU(tokenize=tokeniser), chrf=sacrebleu.CHRF())
    streams = [*itertools.zip_longest(*([*map(one_line, texts)] for texts in references))]
    scores = {name: metric.corpus_score([*map(one_line, outputs)], streams).score for name, metric in metrics.items()}
    return scores, "".join(f"{name} {metric.get_signature()}\n" for name, metric in metrics.items())


def rouge_scores(outputs: list[str], references: list[list[str]]) -> dict[str, float]:
    """F1 with stemming, against each line's best reference. rougeLsum takes the sentences one by one."""
    from rouge_score import rouge_scorer, tokenizers

    english = tokenizers.DefaultTokenizer(use_stemmer=True)  # it keeps only Latin letters and digits

    def tokenize(text: str) -> list[str]:
        bare = "".join(" " if unicodedata.category(letter)[0] in "PS" else letter for letter in text.lower())
        words = re.sub(f"[{HAN}{UNSPACED}]", r" \g<0> ", bare).split()
        return [token for word in words for token in (english.tokenize(word) if word.isascii() else [word])]

    names = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    scorer = rouge_scorer.RougeScorer(names, tokenizer=Args(tokenize=tokenize))
    in_lines = functools.partial(re.sub, r"(?<=[.!?]) +|(?<=[。！？])", "\n")
    pairs = zip(outputs, references, strict=True)
    lines = [scorer.score_multi([*map(in_lines, texts)], in_lines(output)) for output, texts in pairs]
    return {name: 100 * sum(line[name].fmeasure for line in lines) / len(lines) for name in names}


def text_scores(outputs: list[str], lines: list[list[str]], out: Path) -> dict[str, float]:
    """Each of the `lines` is a source and its references."""
    outputs, references = as_scored(outputs, lines)
    exact = [one_line(output) in map(one_line, texts) for output, texts in zip(outputs, references, strict=True)]
    scores = dict(exact_match=100 * sum(exact) / len(exact))
    if importlib.util.find_spec("rouge_score"):
        scores |= rouge_scores(outputs, references)
    if importlib.util.find_spec("sacrebleu"):
        found, signatures = corpus_scores(outputs, references)
        common.write(out / "signatures.txt", signatures)
        scores |= found
    if not {"rouge1", "bleu"} <= scores.keys():
        say("for BLEU, chrF and ROUGE, `pip install sacrebleu rouge-score` and run again with --eval_only")
    return scores


def final_results(model: Seq2Seq, tokenizer: Any, data: dict[str, Pairs]) -> dict[str, float]:
    out = Path(model.args.out)
    results: dict[str, float] = {}
    for split in [split for split in ("val", "test") if split in data]:
        scores = evaluate(model, data[split])
        if filled := [line for line in data[split].texts if any(line)]:  # a line blank on both sides is in no score
            outputs = translate(model, tokenizer, data[split].sources)
            outputs = [output if line[0] else "" for output, line in zip(outputs, filled, strict=True)]
            for line, output in zip(filled[:3], outputs, strict=False):
                say(f"    {line[0][:200]}\n -> {output[:200]}")
            scores |= text_scores(outputs, filled, out)
            written = (one_line(outputs.pop(0)) if any(line) else "" for line in data[split].texts)
            common.write(out / f"{split}_predictions.txt", "".join(line + "\n" for line in written))
        results |= {f"{split}_{name}": value for name, value in scores.items()}
    return results


def generate_file(model: Seq2Seq, tokenizer: Any, args: Args) -> dict[str, float]:
    """One line out for each line or record in."""
    source = Files([Path(args.generate)])
    lines = []
    if readers.holds_rows(source):
        for row, names in read_records(source, args, sides=1):
            name = names[0] if names else next((name for name, _ in COLUMNS if name in row), "source")
            lines += [""] * row.blanks_above  # so that the outputs line up with the table
            lines.append(read_source(row, name, args))
    else:
        lines = [line.strip() for line in readers.read_lines(source[0])]
    sources = encode_sources(args.generate, [line for line in lines if line], tokenizer, args, gaps=True)
    outputs = iter(translate(model, tokenizer, sources))
    if common.rank() == 0:
        for line in lines:
            print(one_line(next(outputs)) if line else "")
    return {}


# ---- Loading and export

USAGE = """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(".", use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".")
output = model.generate(**tokenizer({prefix} + "A source", return_tensors="pt"), max_new_tokens={most})
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""


def restore_average(model: Seq2Seq, saved: dict[str, Any]) -> None:
    """A snapshot has the raw weights, to train on from, and beside them the average, which is what was evaluated."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for i, weight in enumerate(weights):
        weight.data.copy_(saved.get("also", {}).get(f"mean {i}", weight.data))


def load(path: str | Path, device: Any = "cpu", trust_remote_code: bool = False, model: Any = None) -> tuple[Any, Any]:
    """The transformers model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    args, saved = build_parser().reopen(path, model, trust_remote_code)
    tokenizer = build_tokenizer(args, saved["extra"])
    wrapped = build_model(args, build_config(args, saved["extra"]), tokenizer, saved["extra"])
    common.restore(wrapped, tokenizer, saved)
    restore_average(wrapped, saved)
    return wrapped.lm.to(device).eval(), stock_models.for_serving(tokenizer, causal=False)


def export(model: Seq2Seq, tokenizer: Any, run: run_folder.Run) -> dict[str, float]:
    dtype = run.args.dtype if run.args.export else "fp32"
    pairs = [(tokens[:4], tokens[4:]) for tokens in run_folder.probes(model.cpu().lm)]

    def own_losses() -> list[float]:
        return [float(model(model.collate([pair]))) / len(pair[1]) for pair in pairs]

    def exported_losses(folder: Path) -> list[float]:
        auto = transformers.AutoModelForSeq2SeqLM
        lm = stock_models.from_pretrained(auto, str(folder), run.args, dtype=torch.float32, use_kernels=False)
        losses = []
        for source, target in pairs:
            shifted = [lm.generation_config.decoder_start_token_id, *target[:-1]]
            logits = lm(input_ids=torch.tensor(source[None]), decoder_input_ids=torch.tensor([shifted])).logits[0]
            losses.append(float(F.cross_entropy(logits * run.args.temperature, torch.tensor(target))))
        return losses

    write = functools.partial(write_export, model.lm, tokenizer, run, dtype)
    run_folder.export(run, write, own_losses, exported_losses, dtype)
    return {}


def write_export(lm: Any, tokenizer: Any, run: run_folder.Run, dtype: str, folder: Path) -> None:
    """A standard model, with its tokenizer and its decoding settings."""
    args = run.args
    if not getattr(lm.config, "scale_decoder_outputs", True):  # transformers 4 ties no such T5's head
        lm.lm_head.weight = nn.Parameter(lm.lm_head.weight.clone())
    lm._keys_to_ignore_on_save = None  # Marian would leave out its positions, which have been trained
    most = lm.generation_config.max_new_tokens
    lm.generation_config.max_new_tokens = None  # servers would take it as a cap on every request
    lm.to(common.DTYPES[dtype]).save_pretrained(folder)
    stock_models.for_serving(tokenizer, causal=False).save_pretrained(folder)
    stock_models.suit_transformers_4(folder)

    prefix = run_folder.literal(args.source_prefix)
    inputs = f"One source of fewer than {args.max_length} tokens"
    inputs += f", after the prefix `{prefix}`." if args.source_prefix else "."
    if args.suffixes:
        inputs += " It maps `{}` to `{}`.".format(*map(run_folder.literal, args.suffixes))
    usage = USAGE.format(prefix=prefix, most=most)
    run_folder.write_card(run, folder, "An encoder-decoder", inputs, usage, library_name="transformers")
    run_folder.write_run_json(run, folder, {}, dict(model="./", config=None, tokenizer=None))


# ---- Flags

# The defaults of the built-in sizes, which train from scratch.
SCRATCH = dict(optim="muon", average=0.1, schedule="warmup_stable_decay", warmup=0.05, weight_decay=0.1)
SCRATCH |= dict(vocab_size=4000, max_tokens=2048, steps=3500, length_penalty=1.3)
DEMO = dict(size="tiny", vocab_size=600, steps=400, dropout=0.0, log_every=50, eval_every=200)
DEMO |= dict(optim="muon", average=0.1)

# The authors' train.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(label_smoothing=0.0, optim="adam", adam_beta2=0.999, average=0.0, weight_decay=0.0)
PAPER |= dict(schedule="linear", length_penalty=1.0)
SPELLINGS = """
    --model -mn --model-name; --config -cn --config-name; --tokenizer -tn --tokenizer-name; --data -d; --suffixes -s;
    --max_length --max-length; --length_ratio --length-ratio; --max_tokens --max-tokens; --out --save-dir;
    --steps --num-training-steps; --grad_accum --iter-per-update; --label_smoothing --label-smoothing;
    --lr -lr --learning-rate; --schedule --scheduler; --warmup --num-warmup-steps; --weight_decay --weight-decay;
    --max_grad_norm --max-norm; --log_every --update-per-log; --save_every --update-per-save"""


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, SPELLINGS, "--criterion --num-workers --world-size")
    # --lr, left out, is `default_rate`'s.
    parser.set_defaults(steps=4000, log_every=100, eval_every=1000, save_every=1000, eval_batch_size=64)
    # fmt: off
    flag = parser.section("model")
    flag("--model_cfg", "--config", dest="config", type=options.place, help="a model config, to train from scratch")
    flag("--size", choices=SIZES, default="small", help="of the built-in Transformer")
    flag("--tokenizer", type=options.place, help="Hub id or folder (default: the model's, or a new BPE)")
    flag("--vocab_size", type=options.number(int, 358), default=6000, help="of a new BPE, with its 100 sentinels")
    flag = parser.section("training")
    flag("--suffixes", nargs="+", metavar="NAME", help="the source's and the target's file endings or columns")
    flag("--source_list", choices=["turns", "parts"], help="what a source that is a list holds")
    flag("--target_list", choices=["references", "parts"], help="what a target that is a list holds")
    flag("--languages", nargs="*", help="a multilingual model's two codes (default: --suffixes)")
    flag("--source_prefix", default="", help="text to put before each source, as T5 expects")
    flag("--max_length", type=options.number(int, 8), default=512, help="longer training pairs are dropped")
    flag("--truncate_sources", **SWITCH, help="truncate a longer training source, and keep its pair")
    flag("--truncate_from", choices=["end", "start"], help="of a source (default: end, start if a dialogue)")
    flag("--length_ratio", type=options.number(float, 1, math.inf), help="drop pairs with a higher length ratio")
    flag("--noise_density", type=options.number(float, 1e-6, 0.5), default=0.15, help="share of plain text to hide")
    flag("--mean_span", type=options.number(float, 1), default=3.0, help="tokens in a hidden span")
    flag("--label_smoothing", type=SHARE, default=0.1, help="label smoothing of the training loss")
    flag("--temperature", type=POSITIVE, default=1.0, help="multiplies the logits in the loss; it is not for sampling")
    flag("--max_tokens", type=COUNT, default=1024, help="source and target tokens per micro-batch, with padding")
    flag("--optimizer", "--optim", dest="optim", type=str.lower, choices=["adam", "muon"], default="adam",
         help="a built-in size has muon")
    flag("--adam_beta2", type=SHARE, default=0.98, help="Adam's beta2")
    flag("--average", type=SHARE, default=0.0, help="average the weights over this fraction of the steps")
    flag("--best_by", choices=["loss", "bleu"], default="loss", help="the validation score that picks best.pt")
    flag("--bleu_examples", type=WHOLE, default=200, help="validation lines for greedy BLEU while training")
    flag = parser.section("free")
    flag("--recompute", **BOOL, help="activation checkpointing (default: on if memory is short)")
    flag("--num_beams", "--beams", type=COUNT, default=4, help="beams in decoding; 1 is greedy")
    flag("--length_penalty", type=float, default=1.0, help="a beam's score is divided by its length to this power")
    flag("--max_new_tokens", type=COUNT, help="most output tokens (default: 1.5 x the source + 50, or more)")
    flag("--do_sample", **SWITCH, help="sample in place of beam search")
    flag("--sample_temperature", type=POSITIVE, default=1.0, help="divides sampled logits")
    flag("--top_p", type=SHARE, default=1.0, help="nucleus sampling; 1 is off")
    flag = parser.section("once")
    flag("--cache_dir", dest="token_cache", metavar="DIR", help="folder for tokenised data (default: OUT/cache)")
    flag("--fp32", **SWITCH, help="the same as --dtype fp32")
    # fmt: on
    parser.set_help(
        "suffixes size max_tokens grad_accum max_length source_prefix truncate_sources label_smoothing num_beams paper",
        {"from scratch": SCRATCH, "in the demo": DEMO},
        model="pretrained encoder-decoder: a Hub id or a folder (default: a model of --size, trained from scratch)",
        lr="peak learning rate (default: 1e-4 with --model, 7e-4 with --model_cfg, and 1.1 / width from scratch)",
    )
    return parser


def preset(args: Args) -> dict[str, Any]:
    if not args.data:
        return dict(steps=100) if args.model else DEMO
    return {} if args.model or args.config else SCRATCH


def default_rate(args: Args) -> float:
    if args.model:
        return 1e-4
    if args.config:
        return 7e-4
    _, _, width, _ = SIZES[args.size]
    return (1.1 if args.optim == "muon" else 0.25) / width  # a wider model needs a lower one


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, given = build_parser().resolve(argv, preset, PAPER)
    if args.steps < 0:
        raise UserError("--steps -1 means --epochs, which this script lacks: give the number of steps")
    if args.suffixes and len(args.suffixes) != 2:
        advice = 'for several references, give JSON Lines such as {"source": "...", "references": ["...", "..."]}'
        raise UserError(f"--suffixes takes two names, the source's and the target's: {advice}")
    if args.fp32:
        args.dtype = "fp32"
    if args.length_ratio == math.inf:
        args.length_ratio = None
    if args.paper and args.config and not Path(args.config).is_file() and "tokenizer" not in given:
        args.tokenizer = args.config  # the authors train no BPE
    if args.lr is None:
        args.lr = default_rate(args)
    if args.do_sample and "num_beams" not in typed:
        args.num_beams = 1
    if "temperature" in typed and args.generate:
        raise UserError("--temperature scales the training loss; to sample, pass --do_sample and --sample_temperature")
    has_bleu = args.bleu_examples and importlib.util.find_spec("sacrebleu")
    if args.best_by == "bleu" and options.trains(args) and not has_bleu:
        raise UserError("--best_by bleu needs `pip install sacrebleu`, and --bleu_examples above 0")
    return args


if __name__ == "__main__":
    main()
