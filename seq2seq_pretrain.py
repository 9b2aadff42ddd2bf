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
import importlib.util
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from nanokit import flags, released, speed
from nanokit.console import entry_point, interrupted, progress
from nanokit.exports import export_dtype, for_serving, literal, make_portable, write_readme
from nanokit.flags import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE
from nanokit.hooks import around
from nanokit.models import advice_on, check_vocabulary, has_idle_weights, pretrained
from nanokit.muon import Muon, layer_matrices
from nanokit.origin import origin, trains
from nanokit.paths import digest, place
from nanokit.prepare import vocabulary
from nanokit.prepare.parallel import find_sources, survey
from nanokit.read import splits
from nanokit.read.splits import hold_out_seed
from nanokit.read.text import read_lines
from nanokit.read.tokens import clip
from nanokit.run import Run
from nanokit.score.texts import bleu, has_sacrebleu, text_scores
from nanokit.steps import chunks, global_batch, learning_rate, order, pad, seed_dropout, to_device

# ---- The method. B pairs, sources padded to S and targets to T tokens, N real target tokens, vocabulary V.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # (N,) places of the real targets among the B x T
    targets: Tensor  # (N,)


class Seq2Seq(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm = lm
        self.args = args

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the real target tokens."""
        # The decoder needs no mask: its padding is on the right, where no real token looks.
        with head_at(self.lm, batch.scored):  # logits only at the real targets
            out = self.lm(
                input_ids=batch.source,
                attention_mask=batch.mask.long(),  # LongT5 subtracts from it
                decoder_input_ids=batch.shifted,
                use_cache=False,
            )
        logits = out.logits.float()  # (N, V)
        if self.args.temperature != 1:
            logits = logits * self.args.temperature  # times, not divided by, as in Hao et al.'s code
        smoothing = self.args.label_smoothing if self.training else 0.0
        return cross_entropy(logits, batch.targets, label_smoothing=smoothing, reduction="sum")

    def collate(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        padding = self.lm.config.pad_token_id
        sources, targets = zip(*pairs, strict=True)
        source, mask = pad(sources, padding)  # (B, S)
        target, real = pad(targets, padding)  # (B, T)

        # Teacher forcing: to predict a token, the decoder is given the true one before it.
        # Pad tokens must stay at the end: the built-in model is an M2M100, which gives them no position.
        start = self.lm.config.decoder_start_token_id
        all_but_last = target[:, :-1]
        shifted = np.insert(all_but_last, 0, start, axis=1)  # (B, T)

        scored = np.flatnonzero(real)  # (N,)
        arrays = source, mask, shifted, scored, target[real]
        device = self.lm.device
        return Batch(*(to_device(array, device) for array in arrays))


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
        (i,) = order(len(self), self.seed, position, 1)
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
    """A running mean of the weights, which smooths out the noise of single updates.

    Validation, best.pt and the export use it.
    Its horizon is `share` of the updates so far. With a share of 0 it does nothing.
    """

    def __init__(self, weights: list[nn.Parameter], share: float) -> None:
        self.share = share
        self.weights = weights if share else []
        self.means = [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def update(self, step: int) -> None:
        horizon = max(self.share * step, 1)  # in updates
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


@entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = Run(args, __file__)
    config = build_config(args, run.extra)
    scaler = common.precision(args, device, allow_fp16="t5" not in config.model_type)  # T5 overflows in fp16
    tokenizer = vocabulary.build_tokenizer(args, run.extra)
    data = {} if args.generate or args.export else load_data(args, tokenizer)
    model = build_model(args, config, tokenizer, run.extra).to(device)
    run.restore(model)
    if not (run.training and run.resuming):
        restore_average(model, run.saved)
    if args.generate:
        generate_file(model, tokenizer, args)
        return {}
    if args.export:
        export(model, tokenizer, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data))

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(model.lm, weights, args)
    average = Average(weights, args.average)
    fingerprint = digest(data["train"].tokens, data["val"].tokens)
    run.start(model, optimizer, scaler, fingerprint, also={f"mean {i}": mean for i, mean in enumerate(average.means)})
    speed.settle_recompute(model.lm, args.max_tokens, args)
    speed.use_faster_dropout(model)
    if args.compile:
        speed.compile_layers(model)
    ddp = common.data_parallel(model, find_unused_parameters=has_idle_weights(model.lm))

    batches = fetch(model, data["train"], args, run.step + 1)
    for step in run.steps():
        lr = learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(len(batch.targets) for batch in batches))
        loss = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    part = ddp(batch) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += part.detach()
        batches = fetch(model, data["train"], args, step + 1)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
            average.update(step)
        scaler.update()
        optimizer.zero_grad()
        run.count(scored, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm, epoch=step * global_batch(args) / len(data["train"].batches))
        if run.due(args.eval_every):
            with average.in_place_of_weights():  # so best.pt has the average too
                run.log_validation(*validate(model, data, tokenizer))
        stop = interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data))
    export(model, tokenizer, run)
    return results


def build_optimizer(lm: Any, weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    """Muon takes the matrices inside the layers. Embeddings, biases and norms are Adam's."""
    settings: dict[str, Any] = dict(lr=args.lr, betas=(0.9, args.adam_beta2), weight_decay=args.weight_decay)
    if args.optim == "adam":
        return torch.optim.AdamW(weights, **settings, fused=True)
    matrices = layer_matrices(module for module in lm.modules() if isinstance(module, nn.ModuleList))
    taken = dict.fromkeys(matrices)  # lists inside lists name some twice
    rest = [weight for weight in weights if weight not in taken]
    return Muon([dict(params=list(taken), muon=True), dict(params=rest)], **settings)


def fetch(model: Seq2Seq, data: Pairs, args: Args, step: int) -> list[Batch]:
    """This rank's micro-batches for an update."""
    positions = range((step - 1) * global_batch(args), step * global_batch(args))
    return [make_batch(model, data, position) for position in common.share(positions)]


def make_batch(model: Seq2Seq, data: Pairs, position: int) -> Batch:
    rng = np.random.default_rng([model.args.seed, position, 2])
    return model.collate([data.get(i, rng) for i in data.batches[position]])


# ---- Speed tricks, and building the model

# What a pretrained model's generation config may ask for, which suits its own task and not a new one.
DECODING_HABITS = "min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size repetition_penalty"


def head_at(lm: Any, scored: Tensor) -> AbstractContextManager[None]:
    """No logits on padding. A hook, because calling the head ourselves would miss T5's rescaling and BART's bias."""

    def select(head: Any, hidden: Tensor) -> Tensor:
        return head(hidden.flatten(0, 1).index_select(0, scored))

    return around(lm.get_output_embeddings(), select)


def cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, **options: Any) -> Tensor:
    """F.cross_entropy, which is faster here for a plain sum."""
    if options == dict(reduction="sum"):
        return SmoothedCrossEntropy.apply(logits, targets, label_smoothing)
    return F.cross_entropy(logits, targets, label_smoothing=label_smoothing, **options)


class SmoothedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy with label_smoothing and reduction="sum", in half as many passes over the (N, V) logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        log_probs = logits.log_softmax(-1)
        ctx.save_for_backward(log_probs, targets)
        ctx.smoothing = smoothing
        loss = (1 - smoothing) * F.nll_loss(log_probs, targets, reduction="sum")
        return loss - smoothing * log_probs.mean(-1).sum() if smoothing else loss

    @staticmethod
    def backward(ctx: Any, scale: Any) -> Any:
        """The gradient is the probabilities less the smoothed targets."""
        log_probs, targets = ctx.saved_tensors
        smoothing = ctx.smoothing
        N, V = log_probs.shape
        gradient = log_probs.exp()
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((N, 1), smoothing - 1))
        return torch.addcmul(-scale * smoothing / V, gradient, scale, out=gradient), None, None


def build_config(args: Args, extra: dict[str, Any]) -> Any:
    """`extra` is kept in checkpoints. A random start leaves its config and a new tokenizer there."""
    from transformers import AutoConfig, M2M100Config

    if "config" in extra:
        config = AutoConfig.for_model(**json.loads(extra["config"]))
    elif args.config or args.model:
        name = args.config or args.model
        with common.blame(f"can't load {name} {advice_on(name)}"):
            config = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
        if not config.is_encoder_decoder:
            raise UserError(f"{name} is a {config.model_type}, not an encoder-decoder: try google-t5/t5-small")
    else:  # pre-norm layers, scaled embeddings, sinusoidal positions: BART's post-norm barely learns from scratch
        encoder, decoder, d, inner = SIZES[args.size]
        side = dict(ffn_dim=inner, attention_heads=max(d // 64, 4), layerdrop=0.0)
        sides = {f"{name}_{key}": value for name in ("encoder", "decoder") for key, value in side.items()}
        sides |= dict(encoder_layers=encoder, decoder_layers=decoder)
        config = M2M100Config(d_model=d, init_std=(8 * d) ** -0.5, attention_dropout=0.0, **sides)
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
    from transformers import AutoModelForSeq2SeqLM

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
        lm = pretrained(AutoModelForSeq2SeqLM, args.model, args, config=config)
    else:
        lm = AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    check_vocabulary(tokenizer, lm)
    if args.languages != []:
        config.decoder_start_token_id = lm.config.decoder_start_token_id = decoder_start(lm, tokenizer)
    set_decoding(lm, tokenizer, args)
    return Seq2Seq(lm, args)


def decoder_start(lm: Any, tokenizer: Any) -> int:
    """As the stock model shifts its labels: mBART-25 starts from the language's code, and T5Gemma from BOS."""
    if not hasattr(lm, "prepare_decoder_input_ids_from_labels"):
        return lm.config.decoder_start_token_id
    labels = torch.tensor(vocabulary.encode_targets(tokenizer, [("a", "a")]))
    return int(lm.prepare_decoder_input_ids_from_labels(labels=labels)[0, 0])


def set_decoding(lm: Any, tokenizer: Any, args: Args) -> None:
    """In the generation config, so that the export decodes as we do."""
    settings = lm.generation_config
    habits = [name for name in DECODING_HABITS.split() if getattr(settings, name, None) not in (None, 0, 1)]
    if habits:
        say("not using the model's own decoding settings: " + ", ".join(f"{n} {getattr(settings, n)}" for n in habits))
    settings.update(
        **dict.fromkeys(habits),
        decoder_start_token_id=lm.config.decoder_start_token_id,
        num_beams=args.num_beams,
        length_penalty=args.length_penalty if args.num_beams > 1 else 1.0,
        max_new_tokens=length_cap(args.max_length, lm.config, args),
        max_length=None,
    )
    if vocabulary.is_multilingual(tokenizer, args):
        first = vocabulary.encode_targets(tokenizer, [("a", "a")])[0][0]
        if first == vocabulary.language_tokens(tokenizer)[tokenizer.tgt_lang]:
            settings.forced_bos_token_id = first


# ---- Data


class Pairs:
    """Pairs in a run of tokens. `starts` and `lengths` are (n, 2), for the source and the target."""

    def __init__(
        self,
        tokens: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        args: Args,
        tail: int = 1,  # tokens that stay at the end of a side that is cut
        head: int | None = None,  # or, for a source that loses its start, those that stay there
        limits: np.ndarray | None = None,  # (n, 2), in place of --max_length
    ) -> None:
        self.tokens = tokens
        self.starts = starts
        self.stored = lengths
        self.lengths = lengths.clip(max=args.max_length if limits is None else limits)
        self.tail = tail
        self.head = head
        self.batches = TokenBatches(self.lengths, args.max_tokens, args.seed)
        self.texts: list[tuple[str, ...]] = []  # raw sources and their references, if these are to be translated
        self.sources: list[list[int]] = []  # and the sources' tokens

    def get(self, i: int, rng: np.random.Generator) -> Any:
        sides = zip(self.starts[i], self.stored[i], strict=True)
        source, target = (self.tokens[start : start + stored] for start, stored in sides)
        S, T = self.lengths[i]
        tail = self.tail if self.head is None else max(S - self.head, 1)
        return [vocabulary.shorten(source, S, tail), vocabulary.shorten(target, T, self.tail)]


class Spans(Pairs):
    """Plain text in chunks, each corrupted afresh when it is read."""

    def __init__(self, tokens: np.ndarray, tokenizer: Any, args: Args) -> None:
        self.args = args
        self.end = tokenizer.eos_token_id
        self.size = max(min(args.max_length - 2, args.max_tokens // 2), 1)
        self.sentinels = np.array(vocabulary.sentinels(tokenizer))
        needed = noise_counts(self.size, args)[1]
        if len(self.sentinels) < needed:
            problem = f"span corruption needs {needed} <extra_id_N> tokens and the tokenizer has {len(self.sentinels)}"
            raise UserError(f"{problem}: use T5's or a new one, or lower --max_length")
        starts = np.arange(0, len(tokens), self.size)
        sizes = np.minimum(len(tokens) - starts, self.size)
        hidden, spans = np.array([noise_counts(size, args) for size in sizes.tolist()]).T
        super().__init__(tokens, starts, np.stack([sizes - hidden, hidden], axis=1) + spans[:, None] + 1, args)

    def get(self, i: int, rng: np.random.Generator) -> Any:
        chunk = self.tokens[self.starts[i] : self.starts[i] + self.size]
        return [np.append(side, self.end) for side in corrupt(chunk, self.sentinels, rng, self.args)]


def training_pairs(
    tokens: np.ndarray, hold_out: bool | list[int], args: Args, tail: int = 1, head: int | None = None
) -> tuple[Pairs, set[int]]:
    """The pairs that pass the filters, and the numbers of those held out: the given ones or, with True, a sample."""
    ends = np.flatnonzero(tokens < 0)
    stored = np.diff(ends, prepend=-1).reshape(-1, 2) - 1  # (n, 2)
    source, target = stored.T
    held = splits.hold_out([*range(len(stored))], hold_out_seed(args))[1] if hold_out is True else hold_out or []
    limits = np.full_like(stored, args.max_length)
    if args.truncate_sources and not released.reads_as_before(args):  # a source gives way to its target in the budget
        limits[:, 0] = np.clip(args.max_tokens - target, tail + (head or 0) + 1, args.max_length)
    is_long = (target if args.truncate_sources else stored.max(1)) >= args.max_length
    reasons = {
        "held out": np.isin(np.arange(len(stored)), held),
        "with an empty side": stored.min(1) == 0,
        "not under --max_length": is_long,
        "over --length_ratio": stored.max(1) > (args.length_ratio or 2**31) * stored.min(1),
        "over --max_tokens": source.clip(max=limits[:, 0]) + target > args.max_tokens,
    }
    keep = np.ones(len(stored), bool)
    dropped = []
    for reason, hit in reasons.items():
        dropped.append(f"{(keep & hit).sum():,} {reason}")
        keep &= ~hit
    cut = (keep & (source > limits[:, 0])).sum()
    say(f"train: kept {keep.sum():,} pairs, truncated {cut:,}, dropped {', '.join(dropped)}")
    if (is_long & (target < args.max_length)).any():
        say("--truncate_sources would keep the pairs whose source alone is too long")
    if not keep.any():
        raise UserError(f"no training pair is left in {args.data}: see the counts above")
    starts = ends.reshape(-1, 2) - stored
    return Pairs(tokens, starts[keep], stored[keep], args, tail, head, limits[keep]), set(held)


def scoring_pairs(split: str, texts: list[tuple[str, ...]], tokenizer: Any, args: Args) -> Pairs:
    """Every line stays. One that is too long is cut for the model, but its reference is not."""
    sources = vocabulary.encode_sources(split, [source for source, *_ in texts], tokenizer, args)
    clipped = [(source, clip(target, args.max_length)) for source, target, *_ in texts]
    targets = vocabulary.encode_targets(tokenizer, clipped)
    cut = sum(len(ids) > args.max_length for ids in targets)
    if cut:
        say(f"{split}: truncated {cut:,} targets for the loss; the other scores use them whole")
    tail = vocabulary.tail_length(tokenizer)
    targets = [list(vocabulary.shorten(ids, args.max_length, tail)) for ids in targets]
    sides = list(zip(sources, targets, strict=True))
    lengths = np.array([[len(source), len(target)] for source, target in sides])
    starts = lengths.cumsum().reshape(-1, 2) - lengths
    counted = np.array([any(pair) for pair in texts])
    if not counted.all():
        say(f"{split}: {(~counted).sum():,} lines are blank on both sides, and count in no score")
    tokens = np.concatenate([source + target for source, target in sides])
    pairs = Pairs(tokens, starts[counted], lengths[counted], args)
    pairs.texts = texts
    pairs.sources = sources
    return pairs


def count_unknown(split: str, pairs: Pairs, tokenizer: Any) -> None:
    """What a tokenizer lacks becomes <unk>, which can be neither read nor written."""
    places = np.flatnonzero(pairs.tokens == tokenizer.unk_token_id)
    for side, starts, lengths in zip(("sources", "targets"), pairs.starts.T, pairs.stored.T, strict=True):
        counts = places.searchsorted(starts + lengths) - places.searchsorted(starts)
        if counts.any():
            where = f"{np.count_nonzero(counts):,} of {len(counts):,} {side}"
            warn(f"{split}: {where} have characters that the tokenizer lacks, {counts.sum():,} <unk> in all")


def load_spans(sources: dict[str, Any], tokenizer: Any, args: Args) -> dict[str, Pairs]:
    if args.best_by == "bleu":
        raise UserError("--best_by bleu needs pairs of texts, and this is plain text")
    if args.eval_examples:
        warn("--eval_examples does nothing on plain text, of which nothing is decoded")
    tokens = {split: vocabulary.tokenised(source, tokenizer, args) for split, source in sources.items()}
    if "val" not in tokens and "train" in tokens:
        text = tokens["train"]
        cut = len(text) - min(len(text) // 20 + 1, 100_000)
        tokens |= dict(train=text[:cut], val=text[cut:])
    for split, text in tokens.items():
        say(f"{split}: kept {len(text):,} tokens of plain text for span corruption, dropped 0")
        if not len(text):
            raise UserError(f"{args.data} has too little text to train on")
        unknown = np.count_nonzero(text == tokenizer.unk_token_id)
        if unknown:
            warn(f"{split}: {unknown:,} of them are <unk>, for characters that the tokenizer lacks")
    return {split: Spans(text, tokenizer, args) for split, text in tokens.items()}


def load_pairs(sources: dict[str, Any], tokenizer: Any, args: Args) -> dict[str, Pairs]:
    data = {}
    found = survey(sources, args)
    if args.truncate_from is None:
        args.truncate_from = "start" if found["is_dialogue"] else "end"
    if "train" in sources:
        tokens = vocabulary.tokenised(sources["train"], tokenizer, args)
        kept = vocabulary.tail_length(tokenizer), vocabulary.head_length(tokenizer, args)
        data["train"], _ = training_pairs(tokens, found["held"], args, *kept)
    for split, pairs in found["texts"].items():
        if not any(map(any, pairs)):
            raise UserError(f"{sources.get(split, [args.data])[0]} is empty: fill it or remove it")
        texts = splits.first_of(split, [*map(tuple, pairs)], args.eval_examples)
        data[split] = scoring_pairs(split, texts, tokenizer, args)
    for split in data:
        count_unknown(split, data[split], tokenizer)
    return data


def load_data(args: Args, tokenizer: Any) -> dict[str, Pairs]:
    sources = find_sources(args)
    return (load_pairs if survey(sources, args)["are_pairs"] else load_spans)(sources, tokenizer, args)


# ---- Evaluation and generation


@torch.no_grad()
def evaluate(model: Seq2Seq, data: Pairs) -> float:
    """The mean loss, without smoothing. Corrupted spans are the same each time."""
    loss = torch.zeros((), dtype=torch.float64, device=model.lm.device)
    model.eval()
    for position in progress(common.share(range(len(data.batches))), "evaluating"):
        with common.autocast(model.args, model.lm.device):
            loss += model(make_batch(model, data, position))
    return common.total(loss.item())[0] / int(data.lengths[:, 1].sum())


def validate(model: Seq2Seq, data: dict[str, Pairs], tokenizer: Any = None) -> tuple[dict[str, float], float]:
    """Given a tokenizer, with greedy BLEU on a sample that is spread evenly over the lines."""
    args = model.args
    pairs = data["val"]
    metrics = dict(val_loss=evaluate(model, pairs))
    if tokenizer and pairs.texts and args.bleu_examples and has_sacrebleu():
        stride = math.ceil(len(pairs.texts) / args.bleu_examples)
        texts = pairs.texts[::stride]
        outputs = translate(model, tokenizer, [line for line, *_ in texts], pairs.sources[::stride], greedy=True)
        metrics["val_bleu"] = bleu(outputs, [references for _, *references in texts])
    if args.best_by == "bleu":
        return metrics, metrics["val_bleu"] - 1e-6 * metrics["val_loss"]  # the loss settles a tie
    return metrics, -metrics["val_loss"]


def length_cap(source_length: int, config: Any, args: Args) -> int:
    positions = getattr(config, "max_position_embeddings", 2**31)
    return min(args.max_new_tokens or int(1.5 * source_length) + 50, positions - 2)


def end_at(caps: Tensor, eos: int, tokens: Tensor, scores: Tensor) -> Tensor:
    """A logits processor. Each line has its own cap, so its output doesn't depend on its batch."""
    beams = len(scores) // len(caps)
    over = caps.repeat_interleave(beams)[:, None] < tokens.shape[1]  # (B x beams, 1)
    is_end = torch.arange(scores.shape[1], device=scores.device) == eos  # (V,)
    only_the_end = torch.where(is_end, scores.clamp(min=-1e4), -math.inf)
    return torch.where(over, only_the_end, scores)


@torch.no_grad()
def translate(
    model: Seq2Seq, tokenizer: Any, lines: list[str], sources: Sequence[Any], greedy: bool = False
) -> list[str]:
    """One line out for each line in, in order, on every rank. `sources` are the lines' tokens."""
    args = model.args
    lm = model.eval().lm
    by_length = sorted((i for i, line in enumerate(lines) if line), key=lambda i: -len(sources[i]))
    options: dict[str, Any] = dict(do_sample=False)
    if greedy:
        options |= dict(num_beams=1, length_penalty=1.0)
    elif args.do_sample:
        options = dict(do_sample=True, temperature=args.sample_temperature, top_p=args.top_p, top_k=0)
    done: list[tuple[int, str]] = []
    for rows in progress(common.share(chunks(by_length, args.eval_batch_size)), "translating"):
        caps = np.array([length_cap(len(sources[i]), lm.config, args) for i in rows])
        tokens, mask = pad([sources[i] for i in rows], lm.config.pad_token_id)
        end = functools.partial(end_at, to_device(caps, lm.device), tokenizer.eos_token_id)
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(
                to_device(tokens, lm.device),
                attention_mask=to_device(mask, lm.device).long(),
                logits_processor=[end],
                max_new_tokens=int(caps.max()) + 1,
                **options,
            )
        done += zip(rows, vocabulary.decode(tokenizer, out.tolist(), [sources[i] for i in rows]), strict=True)
    outputs = dict(common.gather(done))
    return [" ".join(outputs.get(i, "").splitlines()).strip() for i in range(len(lines))]


def final_results(model: Seq2Seq, tokenizer: Any, data: dict[str, Pairs]) -> dict[str, float]:
    out = Path(model.args.out)
    results: dict[str, float] = {}
    for split in [split for split in ("val", "test") if split in data]:
        pairs = data[split]
        scores = dict(loss=evaluate(model, pairs))
        if pairs.texts:
            lines = [line for line, *_ in pairs.texts]
            outputs = translate(model, tokenizer, lines, pairs.sources)
            common.write(out / f"{split}_predictions.txt", "".join(line + "\n" for line in outputs))
            if split == "val":
                for line, output in zip(lines[:3], outputs, strict=False):
                    say(f"    {line[:200]}\n -> {output[:200]}")
            scores |= text_scores(outputs, [references for _, *references in pairs.texts], out)
        say(f"{split}: " + ", ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        results |= {f"{split}_{name}": value for name, value in scores.items()}
    return results


def generate_file(model: Seq2Seq, tokenizer: Any, args: Args) -> None:
    lines = [line.strip() for line in read_lines(args.generate)]
    sources = vocabulary.encode_sources(args.generate, lines, tokenizer, args, gaps=True)
    for output in translate(model, tokenizer, lines, sources):
        if common.rank() == 0:
            print(output)


# ---- Loading and export

USAGE = """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(".", use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".")
output = model.generate(**tokenizer({prefix} + "A source", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""


def restore_average(model: Seq2Seq, saved: dict[str, Any]) -> None:
    """A snapshot has the raw weights, to train on from, and beside them the average, which is what was scored."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for i, weight in enumerate(weights):
        weight.data.copy_(saved.get("also", {}).get(f"mean {i}", weight.data))


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[Any, Any]:
    """The stock model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    saved = common.read_checkpoint(path, __file__)
    args = build_parser().reopen(saved, path, model, trust_remote_code=trust_remote_code)
    tokenizer = vocabulary.build_tokenizer(args, saved["extra"])
    wrapped = build_model(args, build_config(args, saved["extra"]), tokenizer, saved["extra"])
    common.restore(wrapped, saved)
    restore_average(wrapped, saved)
    return wrapped.lm.to(device).eval(), for_serving(tokenizer, causal=False)


def export(model: Seq2Seq, tokenizer: Any, run: Run) -> None:
    """A stock model, with its tokenizer and its decoding settings."""
    args = model.args
    inputs = f"One source of fewer than {args.max_length} tokens"
    prefix = literal(args.source_prefix)
    inputs += f", after the prefix `{prefix}`." if args.source_prefix else "."
    inputs += " It maps `{}` to `{}`.".format(*map(literal, args.suffixes)) if args.suffixes else ""
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.to("cpu", export_dtype(args)).save_pretrained(folder)
                for_serving(tokenizer, causal=False).save_pretrained(folder)
                write_readme(run, folder, "An encoder-decoder", inputs, USAGE.format(prefix=prefix))
                if args.export:
                    make_portable(run, folder, {}, "lm.", model="./", config=None, tokenizer=None)


# ---- Flags

# The defaults of the built-in sizes, which start from nothing.
SCRATCH = dict(optim="muon", average=0.1, schedule="warmup_stable_decay", warmup=0.05, weight_decay=0.1)
SCRATCH |= dict(vocab_size=4000, max_tokens=2048, steps=3500, length_penalty=1.3)
DEMO = dict(size="tiny", vocab_size=600, steps=400, dropout=0.0, log_every=50, eval_every=200)
DEMO |= dict(optim="muon", average=0.1)
# Encoder layers, decoder layers, width, feed-forward width.
SIZES = dict(tiny=(2, 2, 128, 256), small=(3, 2, 192, 512), base=(6, 6, 512, 2048), big=(6, 6, 1024, 4096))
PLUMBING = "--criterion --num-workers --world-size".split()
RATIO = flags.number(float, 1, math.inf)


# The reference code, train.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(label_smoothing=0.0, optim="adam", adam_beta2=0.999, average=0.0, weight_decay=0.0)
PAPER |= dict(schedule="linear", length_penalty=1.0)
SPELLINGS = dict(
    model="-mn --model-name",
    config="-cn --config-name",
    tokenizer="-tn --tokenizer-name",
    data="-d",
    suffixes="-s",
    max_length="--max-length",
    length_ratio="--length-ratio",
    label_smoothing="--label-smoothing",
    steps="--num-training-steps",
    max_tokens="--max-tokens",
    grad_accum="--iter-per-update",
    lr="-lr --learning-rate",
    schedule="--scheduler",
    warmup="--num-warmup-steps",
    weight_decay="--weight-decay",
    max_grad_norm="--max-norm",
    out="--save-dir",
    log_every="--update-per-log",
    save_every="--update-per-save",
)


def build_parser() -> flags.Parser:
    """Add a flag with plain `flag(...)`. flags.Section says what .base, .fixed, .free and .once change."""
    parser = flags.Parser(__file__, __doc__, SPELLINGS)
    # fmt: off
    flag = parser.section("model")
    flag("--paper", **SWITCH, help="every flag that is left out is as in the authors' code: the table PAPER")
    flag.base("--model", type=place, help="Hub id or folder; left out, a random start")
    flag.base("--config", type=place, help="the architecture, in place of --size")
    flag.base("--size", choices=SIZES, default="small", help="of the built-in pre-norm Transformer")
    flag.base("--tokenizer", type=place, help="left out, the model's, or a new BPE")
    flag.base("--vocab_size", type=flags.number(int, 358), default=6000, help="of a new BPE, with its 100 sentinels")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag.fixed("--dropout", type=SHARE, help="replaces the config's main dropout rate")
    flag = parser.section("data")
    flag.free("--data", type=place, help="folder of splits, file or Hub id; left out, the demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--data_version", **flags.DATA_VERSION)
    flag.fixed("--suffixes", nargs=2, metavar=("SRC", "TGT"), help="file endings or columns, for pairs")
    flag.fixed("--languages", nargs="*", was=[], help="a multilingual model's two codes; left out, --suffixes")
    flag.fixed("--source_prefix", default="", help="starts each source, as T5 expects")
    flag.once("--cache_dir", help="where tokens are kept; left out, under --out")
    flag.fixed("--max_length", type=flags.number(int, 8), default=512, help="each side is shorter")
    flag.fixed("--truncate_sources", **SWITCH, help="cut a longer training source, in place of dropping its pair")
    flag.fixed("--truncate_from", choices=["end", "start"], was="end", help="of a source; left out, a dialogue's start")
    flag.fixed("--length_ratio", type=RATIO, help="drop pairs more lopsided than this")
    flag.fixed("--noise_density", type=SHARE, default=0.15, help="share of plain text that is hidden")
    flag.fixed("--mean_span", type=flags.number(float, 1), default=3.0, help="tokens in a hidden span")
    flag = parser.section("training")
    flag.fixed("--label_smoothing", type=SHARE, default=0.1, help="in training only")
    flag.fixed("--temperature", type=flags.number(float, 1e-6), default=1.0, help="multiplies the logits in the loss")
    flag.free("--steps", type=COUNT, default=4000, help="optimizer updates")
    flag.fixed("--max_tokens", type=COUNT, default=1024, help="per micro-batch: both sides, padded")
    flag.free("--recompute", **BOOL, was=False, help="rerun layers in the backward pass; left out, if memory is short")
    flag.free("--grad_accum", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--optim", type=str.lower, choices=["adam", "muon"], default="adam", help="muon for the built-in sizes")
    flag.fixed("--adam_beta2", type=SHARE, default=0.98, help="how slowly Adam forgets a gradient's size")
    flag.fixed("--average", type=SHARE, default=0.0, help="keep weights averaged over about this share of the updates")
    flag.fixed("--lr", type=REAL, help="peak learning rate; left out, it suits the model")
    flag.fixed("--schedule", choices=flags.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=0.0, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", type=REAL, default=1.0, help="0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", default="out/seq2seq_pretrain", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--fp32", **SWITCH, help="the same as --dtype fp32")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=100, help="updates between log lines; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, default=1000, help="updates between validations; 0 is only at the end")
    flag.free("--save_every", type=WHOLE, default=1000, help="updates between checkpoints; 0 is only at the end")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.fixed("--best_by", choices=["loss", "bleu"], default="loss", help="what picks best.pt")
    flag.fixed("--bleu_examples", type=WHOLE, default=200, help="validation lines for greedy BLEU while training")
    flag.free("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 never does")
    flag.once("--resume", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, default=64, help="lines decoded at once")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many pairs at the start of each split")
    flag.once("--generate", metavar="FILE", help="translate each line of this file")
    flag.free("--num_beams", "--beams", type=COUNT, default=4, help="1 is greedy")
    flag.free("--length_penalty", type=float, default=1.0, help="a beam's score is divided by its length to this power")
    flag.free("--max_new_tokens", type=COUNT, help="left out, 1.5 x the source's length + 50")
    flag.free("--do_sample", **SWITCH, help="sample in place of beam search")
    flag.free("--sample_temperature", type=flags.number(float, 1e-6), default=1.0, help="divides sampled logits")
    flag.free("--top_p", type=SHARE, default=1.0, help="sample among the likeliest tokens with this much probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.epilog = (
        f"Without --model or --config, a run on --data has these defaults instead:\n{flags.as_flags(SCRATCH)}"
    )
    parser.preset = lambda args: {} if args.model or args.config else SCRATCH
    parser.paper = PAPER
    parser.ignore(PLUMBING)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: dict(steps=100) if args.model else DEMO)

    if vars(args).pop("fp32"):
        args.dtype = "fp32"
    if args.length_ratio == math.inf:
        args.length_ratio = None
    if args.paper and args.config and not Path(args.config).is_file() and "tokenizer" not in origin(args).given:
        args.tokenizer = args.config  # the reference trains no BPE
    if args.lr is None:
        args.lr = usual_rate(args)
    if "temperature" in typed and args.generate:
        warn("--temperature scales the training loss; to sample, pass --do_sample and --sample_temperature")
    if args.languages and len(args.languages) != 2:
        raise UserError("--languages takes the source's code and the target's")
    if args.best_by == "bleu" and trains(args) and not (args.bleu_examples and has_sacrebleu()):
        raise UserError("--best_by bleu needs `pip install sacrebleu`, and --bleu_examples above 0")
    if not 0 < args.noise_density <= 0.5:
        raise UserError("--noise_density should be above 0 and at most 0.5")
    if args.do_sample and "num_beams" not in typed:
        args.num_beams = 1
    return args


def usual_rate(args: Args) -> float:
    if args.model:
        return 1e-4
    if args.config:
        return 7e-4
    width = SIZES[args.size][2]
    return (1.1 if args.optim == "muon" else 0.25) / width


if not TYPE_CHECKING:  # so that mypy still sees typos
    __getattr__ = released.forwarder("seq2seq_pretrain", globals())  # names that have moved

if __name__ == "__main__":
    main()
