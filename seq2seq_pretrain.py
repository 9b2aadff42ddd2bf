"""Token-batched encoder-decoder training: from two text files to a model that translates.

Pairs of like length share a batch, as many as fit a token budget, so almost nothing computed is padding. The decoder
learns by teacher forcing: it sees the target shifted right and predicts each next token. Given plain text instead of
pairs, the pairs are made by T5's span corruption. Hao, Liu and Mou, arXiv 2210.08708; Raffel et al., arXiv 1910.10683.

    torchrun seq2seq_pretrain.py                           # demo: numbers in words, German to English
    torchrun --nproc_per_node 8 seq2seq_pretrain.py --data multi30k --suffixes de en --out out/de-en
    torchrun seq2seq_pretrain.py --out out/de-en --generate news.de > news.en
"""

import functools
import glob
import importlib.util
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import COUNT, REAL, SHARE, SWITCH, WHOLE, Args, UserError, place, say

# ---- Flags

# The defaults of the built-in sizes, which start from nothing.
SCRATCH = dict(optim="muon", average=0.1, schedule="warmup_stable_decay", warmup=0.05, weight_decay=0.1)
SCRATCH |= dict(vocab_size=4000, max_tokens=2048, steps=3500, length_penalty=1.3)
DEMO = dict(size="tiny", vocab_size=600, steps=400, dropout=0.0, log_every=50, eval_every=200)
DEMO |= dict(optim="muon", average=0.1)
# Encoder layers, decoder layers, width, feed-forward width.
SIZES = dict(tiny=(2, 2, 128, 256), small=(3, 2, 192, 512), base=(6, 6, 512, 2048), big=(6, 6, 1024, 4096))
PLUMBING = "--criterion --num-workers --world-size".split()
RATIO = common.number(float, 1, math.inf)


def build_parser() -> common.Parser:
    """Add a flag with plain `flag(...)`. common.Section says what .base, .fixed, .free and .once change."""
    parser = common.Parser(__file__, __doc__)
    # fmt: off
    flag = parser.section("model")
    flag.base("--model", "-mn", "--model-name", type=place, help="Hub id or folder; left out, a random start")
    flag.base("--config", "-cn", "--config-name", type=place, help="the architecture, in place of --size")
    flag.base("--size", choices=SIZES, default="small", help="of the built-in pre-norm Transformer")
    flag.base("--tokenizer", "-tn", "--tokenizer-name", type=place, help="left out, the model's, or a new BPE")
    flag.base("--vocab_size", type=common.number(int, 358), default=6000, help="of a new BPE, with its 100 sentinels")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag.fixed("--dropout", type=SHARE, help="replaces the config's main dropout rate")
    flag = parser.section("data")
    flag.free("--data", "-d", type=place, help="folder of splits, file or Hub id; left out, the demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--suffixes", "-s", nargs=2, metavar=("SRC", "TGT"), help="file endings or columns, for pairs")
    flag.fixed("--languages", nargs="*", was=[], help="a multilingual model's two codes; left out, --suffixes")
    flag.fixed("--source_prefix", default="", help="starts each source, as T5 expects")
    flag.once("--cache_dir", help="where tokens are kept; left out, under --out")
    flag.fixed("--max_length", "--max-length", type=common.number(int, 8), default=512, help="each side is shorter")
    flag.fixed("--truncate_sources", **SWITCH, help="cut a longer training source, in place of dropping its pair")
    flag.fixed("--length_ratio", "--length-ratio", type=RATIO, help="drop pairs more lopsided than this")
    flag.fixed("--noise_density", type=SHARE, default=0.15, help="share of plain text that is hidden")
    flag.fixed("--mean_span", type=common.number(float, 1), default=3.0, help="tokens in a hidden span")
    flag = parser.section("training")
    flag.fixed("--label_smoothing", "--label-smoothing", type=SHARE, default=0.1, help="in training only")
    flag.fixed("--temperature", type=common.number(float, 1e-6), default=1.0, help="multiplies the logits in the loss")
    flag.free("--steps", "--num-training-steps", type=COUNT, default=4000, help="optimizer updates")
    flag.fixed("--max_tokens", "--max-tokens", type=COUNT, default=1024, help="per micro-batch: both sides, padded")
    flag.free("--grad_accum", "--iter-per-update", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--optim", type=str.lower, choices=["adam", "muon"], default="adam", help="muon for the built-in sizes")
    flag.fixed("--average", type=SHARE, default=0.0, help="keep weights averaged over about this share of the updates")
    flag.fixed("--lr", "-lr", "--learning-rate", type=REAL, help="peak learning rate; left out, it suits the model")
    flag.fixed("--schedule", "--scheduler", choices=common.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", "--num-warmup-steps", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", "--weight-decay", type=REAL, default=0.0, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", "--max-norm", type=REAL, default=1.0, help="0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", "--save-dir", default="out/seq2seq_pretrain", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--fp32", **SWITCH, help="the same as --dtype fp32")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", "--update-per-log", type=WHOLE, default=100, help="in updates; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, default=1000, help="likewise")
    flag.free("--save_every", "--update-per-save", type=WHOLE, default=1000, help="likewise")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.fixed("--best_by", choices=["loss", "bleu"], default="loss", help="what picks best.pt")
    flag.fixed("--bleu_examples", type=WHOLE, default=200, help="validation lines for greedy BLEU while training")
    flag.free("--patience", type=WHOLE, default=0, help="evaluations with no gain; 0: any")
    flag.once("--resume", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, default=64, help="lines decoded at once")
    flag.once("--generate", metavar="FILE", help="translate each line of this file")
    flag.free("--num_beams", "--beams", type=COUNT, default=4, help="1 is greedy")
    flag.free("--length_penalty", type=float, default=1.0, help="a beam's score is divided by its length to this power")
    flag.free("--max_new_tokens", type=COUNT, help="left out, 1.5 x the source's length + 50")
    flag.free("--do_sample", **SWITCH, help="sample in place of beam search")
    flag.free("--sample_temperature", type=common.number(float, 1e-6), default=1.0, help="divides sampled logits")
    flag.free("--top_p", type=SHARE, default=1.0, help="sample among the likeliest tokens with this much probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.epilog = (
        f"Without --model or --config, a run on --data has these defaults instead:\n{common.as_flags(SCRATCH)}"
    )
    parser.preset = lambda args: {} if args.model or args.config else SCRATCH
    parser.ignore(PLUMBING)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: dict(steps=100) if args.model else DEMO)

    if vars(args).pop("fp32"):
        args.dtype = "fp32"
    if args.length_ratio == math.inf:
        args.length_ratio = None
    if args.lr is None:
        args.lr = usual_rate(args)
    if "temperature" in typed and args.generate:
        say("warning: --temperature scales the training loss; to sample, pass --do_sample and --sample_temperature")
    if args.languages and len(args.languages) != 2:
        raise UserError("--languages takes the source's code and the target's")
    if args.best_by == "bleu" and common.trains(args) and not (args.bleu_examples and has_sacrebleu()):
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


def has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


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
                attention_mask=batch.mask,
                decoder_input_ids=batch.shifted,
                use_cache=False,
            )
        logits = out.logits.float()  # (N, V)
        if self.args.temperature != 1:
            logits = logits * self.args.temperature  # times, not divided by, as in Hao et al.'s code
        smoothing = self.args.label_smoothing if self.training else 0.0
        # A faster F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="sum").
        return SmoothedCrossEntropy.apply(logits, batch.targets, smoothing)

    def collate(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        pad = self.lm.config.pad_token_id
        sources, targets = zip(*pairs, strict=True)
        source, mask = common.pad(sources, pad)  # (B, S)
        target, real = common.pad(targets, pad)  # (B, T)

        # Teacher forcing: to predict a token, the decoder is given the true one before it.
        # Pad tokens must stay at the end: the built-in model is an M2M100, which gives them no position.
        start = self.lm.config.decoder_start_token_id
        all_but_last = target[:, :-1]
        shifted = np.insert(all_but_last, 0, start, axis=1)  # (B, T)

        scored = np.flatnonzero(real)  # (N,)
        arrays = source, mask, shifted, scored, target[real]
        device = self.lm.device
        return Batch(*(common.to_device(array, device) for array in arrays))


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


# ---- Speed tricks, and building the model. A first reading can skip these.

# What a pretrained model's generation config may ask for, which suits its own task and not a new one.
DECODING_HABITS = "min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size repetition_penalty"


@contextmanager
def head_at(lm: Any, scored: Tensor) -> Iterator[None]:
    """No logits on padding. A hook, because calling the head ourselves would miss T5's rescaling and BART's bias."""

    def select(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].flatten(0, 1).index_select(0, scored)

    head = lm.get_output_embeddings()
    with head.register_forward_pre_hook(select):
        yield


class SmoothedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy with label_smoothing and reduction="sum", in half as many passes over the (N, V) logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        log_probs = logits.log_softmax(-1)
        ctx.kept = log_probs, targets, smoothing
        loss = (1 - smoothing) * F.nll_loss(log_probs, targets, reduction="sum")
        return loss - smoothing * log_probs.mean(-1).sum() if smoothing else loss

    @staticmethod
    def backward(ctx: Any, scale: Any) -> Any:
        """The gradient is the probabilities less the smoothed targets, and takes the place of `log_probs`."""
        log_probs, targets, smoothing = ctx.kept
        del ctx.kept
        N, V = log_probs.shape
        gradient = log_probs.exp_()
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((N, 1), smoothing - 1))
        return torch.addcmul(-scale * smoothing / V, gradient, scale, out=gradient), None, None


def build_config(args: Args, extra: dict[str, Any]) -> Any:
    """`extra` is kept in checkpoints. A random start leaves its config and a new tokenizer there."""
    from transformers import AutoConfig, M2M100Config

    if "config" in extra:
        config = AutoConfig.for_model(**json.loads(extra["config"]))
    elif args.config or args.model:
        name = args.config or args.model
        with common.blame(f"can't load {name} {common.advice_on(name)}"):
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
        lm = common.pretrained(AutoModelForSeq2SeqLM, args.model, args, config=config)
    else:
        lm = AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    if len(tokenizer) > lm.get_input_embeddings().num_embeddings:
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens, more than the model: is --tokenizer its own?")
    if args.languages != []:
        config.decoder_start_token_id = lm.config.decoder_start_token_id = decoder_start(lm, tokenizer)
    set_decoding(lm, tokenizer, args)
    return Seq2Seq(lm, args)


def decoder_start(lm: Any, tokenizer: Any) -> int:
    """As the stock model shifts its labels: mBART-25 starts from the language's code, and T5Gemma from BOS."""
    if not hasattr(lm, "prepare_decoder_input_ids_from_labels"):
        return lm.config.decoder_start_token_id
    labels = torch.tensor(encode_targets(tokenizer, [("a", "a")]))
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
    if is_multilingual(tokenizer, args):
        first = encode_targets(tokenizer, [("a", "a")])[0][0]
        if first == language_tokens(tokenizer)[tokenizer.tgt_lang]:
            settings.forced_bos_token_id = first


# ---- Data

SPECIALS = dict(bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>")  # CTranslate2 needs this order
SENTINELS = [f"<extra_id_{i}>" for i in range(100)]
LANGUAGE_CODE = r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}"  # NLLB's and mBART's
COLUMNS = [("source", "target"), ("src", "tgt"), ("input", "output"), ("text",)]  # tried without --suffixes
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


def other_side(file: Path, suffix: str) -> Path:
    """train.de.gz has train.en or train.en.gz beside it."""
    stem = re.sub(r"\.[^.]+" + common.PACKED, "", file.name, count=1)
    pattern = re.escape(f"{stem}.{suffix}") + common.PACKED
    found = [path for path in file.parent.glob(glob.escape(stem) + ".*") if re.match(pattern, path.name, re.I)]
    if not found:
        raise UserError(f"{file} has only one side: add {stem}.{suffix}, or remove it")
    return min(found)


def list_sources(data: str, suffixes: list[str]) -> dict[str, Any]:
    """Each split as a tuple: two line-aligned sides, or one source of rows or plain text."""

    def side_of(file: Path) -> str | None:
        return next((s for s in suffixes if re.search(re.escape(f".{s}") + common.PACKED, file.name, re.I)), None)

    def both_sides(files: Iterable[Path]) -> tuple[Any, ...]:
        sources = common.as_source({other_side(file, suffixes[0]) for file in files})
        targets = [other_side(file, suffixes[1]) for file in common.files_of(sources)]
        return sources, common.Shards(targets) if len(targets) > 1 else targets[0]

    if Path(data).is_dir() and suffixes and any(map(side_of, Path(data).rglob("*"))):
        source, target = (common.list_splits(data, f".{suffix}") for suffix in suffixes)
        lone = {"train", "val"} & (source.keys() ^ target.keys())
        if lone:
            raise UserError(f"{data} has only one side of the {lone.pop()} split: add the other, or remove it")
        lone_test = {"test"} & (source.keys() ^ target.keys())
        if lone_test:
            say(f"warning: {data}: left out the {lone_test.pop()} split, which has only one side")
        files = {s: [*common.files_of(source[s]), *common.files_of(target[s])] for s in source if s in target}
        return {split: both_sides(files[split]) for split in files}
    splits = common.list_splits(data)
    named = common.files_of(splits.get("train"))
    if named and all(map(side_of, named)):
        return dict(train=both_sides(named))
    return {split: (source,) for split, source in splits.items()}


def find_sources(args: Args) -> dict[str, Any]:
    if not args.data:
        return {split: (rows,) for split, rows in demo_splits().items()}
    return common.find_splits(args, look=lambda data: list_sources(data, args.suffixes or []))


def read_texts(source: tuple[Any, ...], args: Args) -> Iterator[tuple[str, ...]]:
    """Yields (source, target), or (piece,) of plain text."""
    if len(source) == 2:
        for files in zip(*map(common.files_of, source), strict=True):
            yield from aligned_lines(*files)
    elif args.suffixes or common.holds_rows(source[0]):
        yield from record_texts(source[0], [name.lower() for name in args.suffixes or []])
    else:
        for line in common.read_lines(source[0]):
            yield from pieces(line)


def aligned_lines(*files: Path) -> Iterator[tuple[str, str]]:
    for left, right in itertools.zip_longest(*map(common.read_lines, files)):
        if left is not None and right is not None:
            yield left.strip(), right.strip()
        elif (left or right or "").strip():  # blank last lines harm nothing
            counts = " but ".join(f"{file} has {sum(1 for _ in common.read_lines(file))} lines" for file in files)
            raise UserError(f"{counts}: line n of one must translate line n of the other")


def record_texts(source: Any, names: list[str]) -> Iterator[tuple[str, ...]]:
    """With no `names`, the first record chooses among COLUMNS."""
    columns = names or [*itertools.chain(*COLUMNS)]
    for row in common.naming_columns(source, common.read_rows(source, columns, only=[*columns, "translation"])):
        if isinstance(row.get("translation"), dict):
            row = common.Row(row["translation"], row.where)
        names = names or next((list(names) for names in COLUMNS if set(names) <= row.keys()), [])
        if not names:
            raise UserError(f"{row.where}: name the two sides with --suffixes; found: {', '.join(row)}")
        texts = tuple(row.text(name).strip() for name in names)
        yield from pieces(texts[0]) if len(texts) == 1 else [texts]


def pieces(text: str) -> Iterator[tuple[str]]:
    """A long line goes to the tokenizer in parts, cut at spaces."""
    return ((part[0].strip(),) for part in re.finditer(r"\S.{0,1999}(?=\s|$)|\S{1,2000}", text, re.S))


cached = common.cached


def train_bpe(source: tuple[Any, ...], args: Args) -> Iterator[bytes]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    specials = [*SPECIALS.values(), *SENTINELS]
    bpe.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", specials.index("</s>"))])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=args.vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    texts = itertools.chain.from_iterable(read_texts(source, args))
    bpe.train_from_iterator((common.clip(text, args.max_length) for text in texts), trainer)
    yield bpe.to_str().encode()


def is_multilingual(tokenizer: Any, args: Args) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens") and args.languages != []


def language_tokens(tokenizer: Any) -> dict[str, int]:
    if hasattr(tokenizer, "lang_token_to_id"):  # M2M100
        return tokenizer.lang_code_to_id
    return {token: i for token, i in tokenizer.get_vocab().items() if re.fullmatch(LANGUAGE_CODE, token)}


def set_languages(tokenizer: Any, args: Args) -> None:
    """NLLB, M2M100 and mBART mark each side with its language, and take both for English unless told."""
    codes = sorted(language_tokens(tokenizer))
    names = args.languages or args.suffixes or [tokenizer.src_lang, tokenizer.tgt_lang]
    found = [[code for code in codes if name in (code, code.split("_")[0])] for name in names]  # de is de_DE
    if any(len(matches) != 1 for matches in found):
        advice = f"name them with --languages SRC TGT, among {common.listing(codes, 12)}"
        raise UserError(f"{args.tokenizer or args.model} needs the code of each side's language: {advice}")
    (tokenizer.src_lang,), (tokenizer.tgt_lang,) = found
    tokenizer.init_kwargs |= dict(src_lang=tokenizer.src_lang, tgt_lang=tokenizer.tgt_lang)  # for the export
    say(f"translating from {tokenizer.src_lang} to {tokenizer.tgt_lang}")


def load_tokenizer(name: str, args: Args) -> Any:
    from transformers import AutoConfig

    try:
        return common.pretrained_tokenizer(name, args, split_special_tokens=True)
    except UserError:
        if not importlib.util.find_spec("sentencepiece"):
            with common.blame(f"can't load the tokenizer of {name} {common.advice_on(name)}"):
                family = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code).model_type
            if family in ("marian", "m2m_100"):
                raise UserError(f"the tokenizer of {name} needs `pip install sentencepiece`") from None
        raise


def build_tokenizer(args: Args, extra: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if args.tokenizer or args.model:
        tokenizer = load_tokenizer(args.tokenizer or args.model, args)
        if tokenizer.eos_token_id is None:
            raise UserError(f"the tokenizer of {args.tokenizer or args.model} has no end token: name another")
        if is_multilingual(tokenizer, args):
            set_languages(tokenizer, args)
        elif args.languages:
            raise UserError("--languages is for NLLB, M2M100 and mBART; Marian takes its >>code<< as --source_prefix")
        return tokenizer
    if "tokenizer" not in extra:
        source = find_sources(args)["train"]
        kinds = [common.holds_rows(side) for side in source]
        name = common.digest(*source, kinds, args.suffixes, args.vocab_size, SPECIALS) + ".json"
        extra["tokenizer"] = cached(name, train_bpe(source, args), args).read_text(encoding="utf-8")
    bpe = Tokenizer.from_str(extra["tokenizer"])
    added = [token.content for token in bpe.get_added_tokens_decoder().values()]
    specials = {role: token for role, token in SPECIALS.items() if token in added}  # earlier runs have only two
    return PreTrainedTokenizerFast(tokenizer_object=bpe, **specials, split_special_tokens=True)


def encode_source(source: tuple[Any, ...], tokenizer: Any, args: Args) -> Iterator[bytes]:
    """Plain text is one run of tokens. Of pairs, each side ends with -1, and a blank side has no tokens."""
    special = common.SpecialText(tokenizer)
    texts = (tuple(common.clip(text, args.max_length) for text in sides) for sides in read_texts(source, args))
    while chunk := list(itertools.islice(texts, 1000)):
        special.count(*itertools.chain(*chunk))
        if len(chunk[0]) == 1:
            rows = common.encode(tokenizer, [text for (text,) in chunk], add_special_tokens=False)
        else:
            sources = common.encode(tokenizer, [args.source_prefix + source for source, _ in chunk])
            encoded = zip(sources, encode_targets(tokenizer, chunk), strict=True)
            sides = zip(itertools.chain(*chunk), itertools.chain(*encoded), strict=True)
            rows = [[*ids, -1] if text else [-1] for text, ids in sides]
        yield np.fromiter(itertools.chain.from_iterable(rows), np.int32).tobytes()
    special.report(source[0])


def encode_targets(tokenizer: Any, pairs: Sequence[tuple[str, ...]]) -> list[list[int]]:
    """With an end token, even where the tokenizer adds none, as GPT-2's."""
    rows = common.encode(tokenizer, [target for _, target in pairs], "text_target")
    return [ids if tokenizer.eos_token_id in ids else [*ids, tokenizer.eos_token_id] for ids in rows]


def shorten(ids: Any, limit: int, tail: int) -> Any:
    """The last tokens stay: they are the end token and, in mBART-25, the language's code."""
    return ids if len(ids) <= limit else np.concatenate([ids[: limit - tail], ids[-tail:]])


def tail_length(tokenizer: Any) -> int:
    (ids,) = encode_targets(tokenizer, [("a", "a")])
    return len(ids) - ids.index(tokenizer.eos_token_id)


class Pairs:
    """Pairs in a run of tokens. `starts` and `lengths` are (n, 2), for the source and the target."""

    def __init__(self, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, args: Args, tail: int = 1) -> None:
        self.tokens = tokens
        self.starts = starts
        self.stored = lengths
        self.lengths = lengths.clip(max=args.max_length)
        self.tail = tail
        self.batches = TokenBatches(self.lengths, args.max_tokens, args.seed)
        self.texts: list[tuple[str, ...]] = []  # raw, where there is something to translate
        self.sources: list[list[int]] = []  # and their tokens

    def get(self, i: int, rng: np.random.Generator) -> Any:
        sides = zip(self.starts[i], self.stored[i], self.lengths[i], strict=True)
        return [shorten(self.tokens[start : start + stored], length, self.tail) for start, stored, length in sides]


class Spans(Pairs):
    """Plain text in chunks, each corrupted afresh when it is read."""

    def __init__(self, tokens: np.ndarray, tokenizer: Any, args: Args) -> None:
        self.args = args
        self.end = tokenizer.eos_token_id
        self.size = max(min(args.max_length - 2, args.max_tokens // 2), 1)
        vocabulary = tokenizer.get_vocab()
        self.sentinels = np.array([vocabulary[name] for name in SENTINELS if name in vocabulary])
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


def training_pairs(tokens: np.ndarray, hold_out: bool, args: Args, tail: int = 1) -> tuple[Pairs, set[int]]:
    """The pairs that pass the filters, and the numbers of those held out."""
    ends = np.flatnonzero(tokens < 0)
    stored = np.diff(ends, prepend=-1).reshape(-1, 2) - 1  # (n, 2)
    source, target = stored.T
    held = common.hold_out(list(range(len(stored))), common.hold_out_seed(args))[1] if hold_out else []
    is_long = (target if args.truncate_sources else stored.max(1)) >= args.max_length
    reasons = {
        "held out": np.isin(np.arange(len(stored)), held),
        "with an empty side": stored.min(1) == 0,
        "not under --max_length": is_long,
        "over --length_ratio": stored.max(1) > (args.length_ratio or 2**31) * stored.min(1),
        "over --max_tokens": source.clip(max=args.max_length) + target > args.max_tokens,
    }
    keep = np.ones(len(stored), bool)
    dropped = []
    for reason, hit in reasons.items():
        dropped.append(f"{(keep & hit).sum():,} {reason}")
        keep &= ~hit
    cut = (keep & (source > args.max_length)).sum()
    say(f"train: kept {keep.sum():,} pairs, truncated {cut:,}, dropped {', '.join(dropped)}")
    if (is_long & (target < args.max_length)).any():
        say("--truncate_sources would keep the pairs whose source alone is too long")
    if not keep.any():
        raise UserError(f"no training pair is left in {args.data}: see the counts above")
    starts = ends.reshape(-1, 2) - stored
    return Pairs(tokens, starts[keep], stored[keep], args, tail), set(held)


def scoring_pairs(split: str, texts: list[tuple[str, ...]], tokenizer: Any, args: Args) -> Pairs:
    """Every line stays. One that is too long is cut for the model, but its reference is not."""
    sources = encode_sources(split, [source for source, _ in texts], tokenizer, args)
    clipped = [(source, common.clip(target, args.max_length)) for source, target in texts]
    targets = encode_targets(tokenizer, clipped)
    cut = sum(len(ids) > args.max_length for ids in targets)
    if cut:
        say(f"{split}: truncated {cut:,} targets for the loss; the other scores use them whole")
    tail = tail_length(tokenizer)
    targets = [list(shorten(ids, args.max_length, tail)) for ids in targets]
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


def encode_sources(name: str, lines: list[str], tokenizer: Any, args: Args) -> list[list[int]]:
    rows = common.encode(tokenizer, [args.source_prefix + common.clip(line, args.max_length) for line in lines])
    cut = sum(len(ids) > args.max_length for ids in rows)
    say(f"{name}: kept {len(rows):,} lines, truncated {cut:,}, dropped 0")
    tail = tail_length(tokenizer)
    return [list(shorten(ids, args.max_length, tail)) or [tokenizer.eos_token_id] for ids in rows]


def count_unknown(split: str, pairs: Pairs, tokenizer: Any) -> None:
    """What a tokenizer lacks becomes <unk>, which can be neither read nor written."""
    places = np.flatnonzero(pairs.tokens == tokenizer.unk_token_id)
    for side, starts, lengths in zip(("sources", "targets"), pairs.starts.T, pairs.stored.T, strict=True):
        counts = places.searchsorted(starts + lengths) - places.searchsorted(starts)
        if counts.any():
            where = f"{np.count_nonzero(counts):,} of {len(counts):,} {side}"
            say(f"warning: {split}: {where} have characters that the tokenizer lacks, {counts.sum():,} <unk> in all")


def tokenised(source: tuple[Any, ...], tokenizer: Any, args: Args) -> np.ndarray:
    languages = [tokenizer.src_lang, tokenizer.tgt_lang] if is_multilingual(tokenizer, args) else None
    settings = [args.suffixes, languages, args.source_prefix, max(args.max_length, 2048)]  # where common.clip cuts
    tokens = common.cached_tokens(source, tokenizer, settings, encode_source(source, tokenizer, args), args)
    if not len(tokens):
        raise UserError(f"{source[0]} is empty")
    return tokens


def load_spans(sources: dict[str, Any], tokenizer: Any, args: Args) -> dict[str, Pairs]:
    if args.best_by == "bleu":
        raise UserError("--best_by bleu needs pairs of texts, and this is plain text")
    tokens = {split: tokenised(source, tokenizer, args) for split, source in sources.items()}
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
            say(f"warning: {split}: {unknown:,} of them are <unk>, for characters that the tokenizer lacks")
    return {split: Spans(text, tokenizer, args) for split, text in tokens.items()}


def load_pairs(sources: dict[str, Any], tokenizer: Any, args: Args) -> dict[str, Pairs]:
    data = {}
    texts = {split: list(read_texts(source, args)) for split, source in sources.items() if split != "train"}
    if "train" in sources:
        tokens = tokenised(sources["train"], tokenizer, args)
        data["train"], held = training_pairs(tokens, "val" not in sources, args, tail_length(tokenizer))
        if held:
            texts["val"] = [pair for i, pair in enumerate(read_texts(sources["train"], args)) if i in held]
    for split, pairs in texts.items():
        if not any(map(any, pairs)):
            raise UserError(f"{sources.get(split, [args.data])[0]} is empty: fill it or remove it")
        data[split] = scoring_pairs(split, pairs, tokenizer, args)
    for split in data:
        count_unknown(split, data[split], tokenizer)
    return data


def load_data(args: Args, tokenizer: Any) -> dict[str, Pairs]:
    sources = find_sources(args)
    firsts = [next(read_texts(source, args), None) for source in sources.values()]
    sides = {len(first) for first in firsts if first}
    if len(sides) > 1:
        raise UserError("some splits of --data and --val_data are pairs and some are plain text: make them alike")
    return (load_pairs if sides == {2} else load_spans)(sources, tokenizer, args)


def make_batch(model: Seq2Seq, data: Pairs, position: int) -> Batch:
    rng = np.random.default_rng([model.args.seed, position, 2])
    return model.collate([data.get(i, rng) for i in data.batches[position]])


def fetch(model: Seq2Seq, data: Pairs, args: Args, step: int) -> list[Batch]:
    """This rank's micro-batches for an update."""
    positions = range((step - 1) * common.global_batch(args), step * common.global_batch(args))
    return [make_batch(model, data, position) for position in common.share(positions)]


# ---- Evaluation and generation


@torch.no_grad()
def evaluate(model: Seq2Seq, data: Pairs) -> float:
    """The mean loss, without smoothing. Corrupted spans are the same each time."""
    loss = torch.zeros((), dtype=torch.float64, device=model.lm.device)
    model.eval()
    for position in common.progress(common.share(range(len(data.batches))), "evaluating"):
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
        lines, references = map(list, zip(*pairs.texts[::stride], strict=True))
        outputs = translate(model, tokenizer, lines, pairs.sources[::stride], greedy=True)
        metrics["val_bleu"] = bleu_for(references).corpus_score(outputs, [references]).score
    if args.best_by == "bleu":
        return metrics, metrics["val_bleu"] - 1e-6 * metrics["val_loss"]  # the loss settles a tie
    return metrics, -metrics["val_loss"]


def bleu_for(references: list[str]) -> Any:
    """With the tokeniser that the references' script needs: the usual one splits only at spaces and punctuation."""
    from sacrebleu import BLEU

    text = "".join(references)
    han = len(re.findall("[\u4e00-\u9fff]", text))
    others = len(re.findall("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]", text))  # kana, Thai and its like
    if 5 * (han + others) <= len(text):
        return BLEU()
    return BLEU(tokenize="char" if 10 * others > han else "zh")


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
    for rows in common.progress(common.share(common.chunks(by_length, args.eval_batch_size)), "translating"):
        caps = np.array([length_cap(len(sources[i]), lm.config, args) for i in rows])
        tokens, mask = common.pad([sources[i] for i in rows], lm.config.pad_token_id)
        end = functools.partial(end_at, common.to_device(caps, lm.device), tokenizer.eos_token_id)
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(
                common.to_device(tokens, lm.device),
                attention_mask=common.to_device(mask, lm.device),
                logits_processor=[end],
                max_new_tokens=int(caps.max()) + 1,
                **options,
            )
        done += zip(rows, tokenizer.batch_decode(out, skip_special_tokens=True), strict=True)
    outputs = dict(common.gather(done))
    return [" ".join(outputs.get(i, "").splitlines()).strip() for i in range(len(lines))]


def text_scores(outputs: list[str], references: list[str], out: Path) -> dict[str, float]:
    counted = [
        (output, reference) for output, reference in zip(outputs, references, strict=True) if output or reference
    ]
    scores = dict(exact_match=100 * sum(output == reference for output, reference in counted) / max(len(counted), 1))
    if not has_sacrebleu():
        say("for BLEU and chrF, `pip install sacrebleu` and run again with --eval_only")
        return scores
    from sacrebleu import CHRF

    metrics = dict(bleu=bleu_for(references), chrf=CHRF())
    for name, metric in metrics.items():
        scores[name] = metric.corpus_score(outputs, [references]).score
    signatures = "\n".join(f"{name} {metric.get_signature()}" for name, metric in metrics.items())
    common.write(out / "signatures.txt", signatures + "\n")
    say(signatures)
    return scores


def final_results(model: Seq2Seq, tokenizer: Any, data: dict[str, Pairs]) -> dict[str, float]:
    out = Path(model.args.out)
    results: dict[str, float] = {}
    for split in [split for split in ("val", "test") if split in data]:
        pairs = data[split]
        scores = dict(loss=evaluate(model, pairs))
        if pairs.texts:
            lines, references = map(list, zip(*pairs.texts, strict=True))
            outputs = translate(model, tokenizer, lines, pairs.sources)
            common.write(out / f"{split}_predictions.txt", "".join(line + "\n" for line in outputs))
            if split == "val":
                for line, output in zip(lines[:3], outputs, strict=False):
                    say(f"    {line[:200]}\n -> {output[:200]}")
            scores |= text_scores(outputs, references, out)
        say(f"{split}: " + ", ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        results |= {f"{split}_{name}": value for name, value in scores.items()}
    return results


def generate_file(model: Seq2Seq, tokenizer: Any, args: Args) -> None:
    lines = [line.strip() for line in common.read_lines(args.generate)]
    for output in translate(model, tokenizer, lines, encode_sources(args.generate, lines, tokenizer, args)):
        if common.rank() == 0:
            print(output)


# ---- Loading and export


USAGE = """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(".", use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".")
output = model.generate(**tokenizer({prefix!r} + "A source", return_tensors="pt"))
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""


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
    tokenizer = build_tokenizer(args, saved["extra"])
    wrapped = build_model(args, build_config(args, saved["extra"]), tokenizer, saved["extra"])
    common.restore(wrapped, saved)
    return wrapped.lm.to(device).eval(), tokenizer


def export(model: Seq2Seq, tokenizer: Any, run: common.Run) -> None:
    """A stock model, with its tokenizer and its decoding settings."""
    args = model.args
    inputs = f"One source of fewer than {args.max_length} tokens"
    inputs += f", after the prefix `{args.source_prefix}`." if args.source_prefix else "."
    inputs += " It maps `{}` to `{}`.".format(*args.suffixes) if args.suffixes else ""
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                common.write_readme(run, folder, "An encoder-decoder", inputs, USAGE.format(prefix=args.source_prefix))
                if args.export:
                    common.make_portable(run, folder, {}, "lm.", model="./", config=None, tokenizer=None)


# ---- Training


def build_optimizer(lm: Any, weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    """Muon takes the matrices inside the layers. Embeddings, biases and norms are Adam's."""
    settings: dict[str, Any] = dict(lr=args.lr, betas=(0.9, 0.98), weight_decay=args.weight_decay)
    if args.optim == "adam":
        return torch.optim.AdamW(weights, **settings, fused=True)
    matrices = common.layer_matrices(module for module in lm.modules() if isinstance(module, nn.ModuleList))
    taken = dict.fromkeys(matrices)  # lists inside lists name some twice
    rest = [weight for weight in weights if weight not in taken]
    return common.Muon([dict(params=list(taken), muon=True), dict(params=rest)], **settings)


@common.entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = common.Run(args, __file__)
    config = build_config(args, run.extra)
    scaler = common.precision(args, device, allow_fp16="t5" not in config.model_type)  # T5 overflows in fp16
    tokenizer = build_tokenizer(args, run.extra)
    data = {} if args.generate or args.export else load_data(args, tokenizer)
    model = build_model(args, config, tokenizer, run.extra).to(device)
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
    optimizer = build_optimizer(model.lm, weights, args)
    average = Average(weights, args.average)
    fingerprint = common.digest(data["train"].tokens, data["val"].tokens)
    run.start(model, optimizer, scaler, fingerprint, also={f"mean {i}": mean for i, mean in enumerate(average.means)})
    drops_layers = any(value for name, value in config.to_dict().items() if name.endswith("layerdrop"))
    ddp = common.distribute(model, args, find_unused_parameters=drops_layers)

    batches = fetch(model, data["train"], args, run.step + 1)
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(len(batch.targets) for batch in batches))
        loss = torch.zeros((), device=device)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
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
            run.log_training(loss, lr, grad_norm, epoch=step * common.global_batch(args) / len(data["train"].batches))
        if run.due(args.eval_every):
            with average.in_place_of_weights():  # so best.pt has the average too
                run.log_validation(*validate(model, data, tokenizer))
        stop = common.interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data))
    export(model, tokenizer, run)
    return results


if __name__ == "__main__":
    main()
