"""Recurrent Memory Transformer: any causal LM reads a text of any length, one segment at a time.

Each segment is fed as [memory | text | memory]. The text reads the first copy of the memory. The final hidden states
at the second copy, which has seen the text, are the next segment's memory. Gradients flow back through that chain, so
the model learns what is worth keeping. Bulatov, Kuratov and Burtsev, arXiv 2207.06881 and 2304.11062.

    torchrun rmt_lm.py                                     # demo: recall a pass key from far back
    torchrun --nproc_per_node 8 rmt_lm.py --model gpt2 --data corpus.txt --curriculum 2 3 4 --out out/gpt2
    torchrun rmt_lm.py --out out/gpt2 --generate prompt.txt
"""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
from common import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE, Args, UserError, place, say

# ---- Flags

DEMO = dict(input_size=20, num_mem_tokens=3, curriculum=[2, 3, 4, 6, 10, 20], steps=720, batch_size=32, lr=6e-3)
DEMO |= dict(warmup=50, memory_noise=0.9, recompute=False, log_every=60, eval_every=0)
DEMO |= dict(eval_batch_size=100, eval_lengths=[2, 100, 300])
PRETRAINED_DEMO = dict(input_size=32, num_mem_tokens=4, curriculum=[2, 3], steps=200, eval_keys=100)
PLUMBING = "--model_type --model_cls --backbone_cls --memory_cell_cls --recurrent_wrapper_cls".split()
PLUMBING += "--target_seq_len --k1 --data_n_workers --save_best --input_prefix --segment_ordering".split()
PLUMBING += "--memory_forward_func --memory_layers --share_memory_layers --reconstruction_loss_coef".split()
PLUMBING += "--retain_graph --use_truncated_backward --scale_parameter --relative_step --warmup_init".split()


def build_parser() -> common.Parser:
    """Add a flag with plain `flag(...)`. common.Section says what .base, .fixed, .free and .once change."""
    parser = common.Parser(__file__, __doc__)
    # fmt: off
    flag = parser.section("model")
    flag.base("--model", "--from_pretrained", type=place, help="Hub id or folder (GPT-2 if only --data is given)")
    flag.base("--model_cfg", type=place, help="a config to start from at random, in place of --model")
    flag.base("--tokenizer", type=place, help="Hub id or folder, if not the model's own")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag("--num_mem_tokens", type=WHOLE, default=2, help="memory tokens, M; 0 reads each segment alone")
    flag("--input_size", type=COUNT, default=128, help="positions the backbone sees: a segment and 2M of memory")
    flag.fixed("--sliding_window", **SWITCH, help="baseline: no memory, one pass, each token sees --input_size tokens")
    flag.fixed("--dropout", type=SHARE, help="replaces the backbone's dropout rates")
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
    flag.free("--data", "--task_name", type=place, help="file, folder of splits or Hub id; left out, the pass-key demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else the end of the training text")
    flag.fixed("--text_field", default="text", help="the field of a record that holds its text")
    flag.once("--cache_dir", help="where tokens are kept; left out, under --out")
    flag.fixed("--max_n_segments", type=COUNT, help="segments in a window; left out, the curriculum's last, else 2")
    flag.fixed("--input_seq_len", type=COUNT, help="the same in tokens")
    flag.fixed("--curriculum", nargs="+", help="segment counts of successive stages, which share --steps equally")
    flag.fixed("--vary_n_segments", **SWITCH, help="each update draws its segment count, from 1 to its stage's")
    flag.fixed("--sum_loss", **SWITCH, help="score every segment of a window, not only the last")
    flag = parser.section("training")
    flag.fixed("--k2", "--bptt_depth", type=common.number(int, -1), default=-1, help="segments with a gradient, or -1")
    flag.free("--recompute", **BOOL, help="rerun segments in the backward pass; left out, above 8")
    flag.fixed("--memory_noise", type=REAL, default=0.0, help="noise on the carried memory, which teaches it to last")
    flag.free("--steps", "--iters", type=COUNT, default=1000, help="optimizer updates")
    flag.free("--batch_size", type=COUNT, default=8, help="windows per micro-batch on each rank")
    flag.free("--grad_accum", "--gradient_accumulation_steps", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--optimizer", type=str.lower, choices=["adamw", "adafactor"], default="adamw", help="AdamW is fused")
    flag.fixed("--lr", type=REAL, default=1e-4, help="peak learning rate")
    flag.fixed("--schedule", "--lr_scheduler", choices=common.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", "--num_warmup_steps", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=0.001, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", "--clip_grad_norm", type=REAL, default=1.0, help="0 doesn't clip")
    flag.fixed("--clip_grad_value", type=REAL, default=0.0, help="clip each element instead; 0 doesn't")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", "--model_path", default="out/rmt_lm", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", "--log_interval", type=WHOLE, default=10, help="in updates; 0 is only at the end")
    flag.free("--eval_every", "--valid_interval", type=WHOLE, default=500, help="likewise")
    flag.free("--save_every", "--save_interval", type=WHOLE, default=500, help="likewise")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", "--early_stopping_patience", type=WHOLE, default=0, help="evaluations with no gain; 0: any")
    flag.once("--resume", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", "--model_cpt", "--backbone_cpt", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", "--validate_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_tokens", type=COUNT, help="score only this many tokens at the start of each split")
    flag.fixed("--eval_keys", type=COUNT, default=200, help="pass keys to score")
    flag.free("--eval_lengths", type=COUNT, nargs="+", help="more segment counts for the final evaluation")
    flag.fixed("--stream", **SWITCH, help="score a text in one pass, carrying the memory all the way")
    flag.free("--show_valid_examples", type=WHOLE, default=0, help="print this many at the end, continued")
    flag.once("--generate", metavar="FILE", help="continue the text in this file")
    flag.free("--max_new_tokens", type=COUNT, default=100, help="tokens to generate")
    flag.free("--temperature", type=REAL, default=0.0, help="0 is greedy")
    flag.free("--top_k", type=WHOLE, default=0, help="sample among this many tokens; 0 is all")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.ignore(PLUMBING)
    parser.refuse("--working_dir", "change to that folder first", unless=".")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: PRETRAINED_DEMO if args.model else DEMO)
    given = typed | common.origin(args).inherited

    if args.data and re.fullmatch(r"wikitext-(2|103)(-raw)?-v1", args.data):
        args.data = f"Salesforce/wikitext:{args.data}"
    if args.data and not (args.model or args.model_cfg or args.init_from) and common.trains(args):
        args.model = "openai-community/gpt2"
    if args.data and args.model_cfg and not (args.model or args.tokenizer):
        raise UserError("--model_cfg needs --tokenizer")
    if "clip_grad_value" in typed and "max_grad_norm" not in given:
        args.max_grad_norm = 0.0
    if args.sliding_window:
        if args.stream or "num_mem_tokens" in typed and args.num_mem_tokens:
            raise UserError("--sliding_window has no memory: leave out --num_mem_tokens and --stream")
        if "k2" in typed:
            say("warning: --k2 does nothing under --sliding_window, which reads a window in one pass")
        args.num_mem_tokens = 0
    if args.k2 == 0:
        raise UserError("--k2 0 leaves no gradient: use 1 or more, or -1 for all segments")
    if segment_length(args) < 1:
        raise UserError(f"--input_size {args.input_size} leaves no room for text beside 2 x --num_mem_tokens")
    if "input_seq_len" in typed:
        n = math.ceil(args.input_seq_len / segment_length(args))
        if "max_n_segments" in typed and n != args.max_n_segments:
            raise UserError(f"--input_seq_len makes {n} segments, not --max_n_segments {args.max_n_segments}: give one")
        args.max_n_segments, args.input_seq_len = n, None
    stages = [n for word in args.curriculum or [] for n in str(word).split(",") if n]
    if not all(n.isdecimal() and int(n) for n in stages):
        raise UserError("--curriculum takes segment counts of at least 1, such as 2 4 8")
    args.curriculum = [int(n) for n in stages]
    args.max_n_segments = args.max_n_segments or (args.curriculum or [2])[-1]
    if "curriculum" not in (given if common.trains(args) else typed):  # the demo's stages give way to a typed length
        args.curriculum = [min(n, args.max_n_segments) for n in args.curriculum[:-1]] + [args.max_n_segments]
    if args.recompute is None:
        args.recompute = max(args.curriculum) > 8 and not 0 < args.k2 <= 8
    return args


def segment_length(args: Args) -> int:
    return int(args.input_size - 2 * args.num_mem_tokens)


# ---- The method. B windows, L tokens in a window, S in a segment, M memory tokens, width d, vocabulary V.


class RMT(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args, self.segment_length = lm, args, segment_length(args)
        with torch.no_grad():
            embeddings = self.embed(torch.arange(lm.get_input_embeddings().num_embeddings))
        first = torch.randn(args.num_mem_tokens, embeddings.shape[1]) * embeddings.std()
        self.memory = nn.Parameter(first, requires_grad=args.num_mem_tokens > 0)  # (M, d)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.lm.get_input_embeddings()(tokens)  # the module, not its weight: Gemma scales inside

    def segment(self, memory: Tensor, text: Tensor, targets: Tensor, write: bool) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the recurrence: the next memory, the summed loss, and each window's count of wrong guesses.

        `text` is (B, S) tokens or their (B, S, d) embeddings. `targets` belong to its last positions, or to none.
        """
        text = text if text.is_floating_point() else self.embed(text)
        x = torch.cat([memory, text, memory] if write else [memory, text], dim=1)  # (B, M + S + M, d)
        end = memory.shape[1] + text.shape[1]
        if not targets.shape[1]:
            with self.outputs_from(end):
                hidden = self.lm.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
            return hidden[:, end:].clone(), x.new_zeros(()), x.new_zeros(())  # a view would keep all of `hidden`
        hidden, logits = self.predict(x, slice(end - targets.shape[1], end))
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        wrong = x.new_zeros(()) if self.training else (logits.argmax(-1) != targets).sum(1)
        return hidden[:, end:].clone(), loss, wrong

    def forward(
        self, tokens: Tensor, history: int, memory: Tensor | None = None, noise: float = 0.0, carry: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read (B, L + 1) tokens, scoring the predictions made from position `history` on. Returns as `segment`.

        To read on in another call, pass `carry` to this one and the memory that it returns to the next.
        """
        inputs, targets, k2 = tokens[:, :-1], tokens[:, 1:], self.args.k2
        size = inputs.shape[1] if self.args.sliding_window else self.segment_length
        starts = range(0, inputs.shape[1], size)
        # With segments a b c d e and k2 = 2, the cuts are a | b c | d e. If only e is scored, only d e needs a graph.
        cuts = starts[-k2:0:-k2] if k2 > 0 else range(0)
        graph_from = max((start for start in cuts if start <= history), default=0)
        recompute = self.args.recompute and self.training
        # Each embedding call costs a (V, d) gradient, so make just one, unless memory is to stay flat.
        texts = (inputs if recompute else self.embed(inputs)).split(size, dim=1)
        memory = self.memory.expand(len(tokens), -1, -1) if memory is None else memory  # (B, M, d)
        loss, wrong = 0 * self.memory.sum(), tokens.new_zeros(len(tokens))  # DDP wants a gradient even behind a cut
        for start, text in zip(starts, texts, strict=True):
            if start + size <= history and not len(self.memory):
                continue
            if start in cuts:
                memory = memory.detach()
            if start == graph_from > 0:
                torch.clear_autocast_cache()  # weights cast without a graph would get no gradient
            if start and noise:  # each window draws its own strength
                strength = noise * torch.rand_like(memory[:, :1, :1]) * memory.std(-1, keepdim=True)
                memory = memory + strength * torch.randn_like(memory)
            scored, write = targets[:, max(start, history) : start + size], carry or start != starts[-1]
            step = memory, text, scored, write
            with torch.set_grad_enabled(torch.is_grad_enabled() and start >= graph_from):
                out = checkpoint(self.segment, *step, use_reentrant=False) if recompute else self.segment(*step)
            memory, loss, wrong = out[0], loss + out[1], wrong + out[2]
        return memory, loss, wrong

    def predict(self, x: Tensor, positions: slice) -> tuple[Tensor, Tensor]:
        """The stock model's final hidden states, and its logits at `positions` only."""
        hidden, mask = x, None
        if self.args.sliding_window:
            band = x.new_ones(x.shape[1], x.shape[1]).tril().triu(1 - self.segment_length)
            mask = band.log().expand(len(x), 1, -1, -1)  # additive: 0 inside the band, -inf outside

        def before_head(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            nonlocal hidden
            hidden = inputs[0]
            scope.enter_context(torch.autocast(x.device.type, enabled=False))  # a bf16 head ruins Pythia's loss
            return hidden[:, positions].float()

        # A hook, because calling the head ourselves would miss what some families do to their logits.
        with ExitStack() as scope, self.lm.get_output_embeddings().register_forward_pre_hook(before_head):
            logits = self.lm(inputs_embeds=x, attention_mask=mask, use_cache=False).logits
        return hidden, logits

    @contextmanager
    def outputs_from(self, start: int) -> Iterator[None]:
        """When only the positions from `start` on are wanted, the last feed-forward block passes over the others."""
        layers = getattr(self.lm.base_model, "layers", None) or getattr(self.lm.base_model, "h", [None])
        mlp = getattr(layers[-1], "mlp", None)
        if mlp is None or hasattr(mlp, "experts") or self.args.compile:  # each new hook would be compiled anew
            yield
            return
        with mlp.register_forward_pre_hook(lambda _, xs: tuple(x[:, start:].contiguous() for x in xs), prepend=True):
            with mlp.register_forward_hook(lambda _, inputs, output: F.pad(output, (0, 0, start, 0))):
                yield


class Adapter(nn.Sequential):
    """A bottleneck beside a feed-forward block: it reads the input of `first` and adds to the output of `last`."""

    def __init__(self, first: nn.Module, last: nn.Module, width: int, args: Args) -> None:
        down, up = nn.Linear(width, args.adapter_bottleneck_dim), nn.Linear(args.adapter_bottleneck_dim, width)
        super().__init__(nn.LayerNorm(width), down, nn.ReLU(), nn.Dropout(args.adapter_dropout), up)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        self.scale = args.adapter_scale
        first.register_forward_pre_hook(self.read)
        last.register_forward_hook(self.add)

    def read(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        self.input = inputs[0]

    def add(self, block: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        x, self.input = self.input, output.new_empty(0)
        return output + self.scale * self(x)


def build_model(args: Args, tokenizer: Any, extra: dict[str, Any]) -> RMT:
    """`extra` is kept in checkpoints. A random start leaves its config there."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with common.blame(f"can't load {args.model or args.model_cfg} {common.advice_on(args.model or args.model_cfg)}"):
        if args.model or args.model_cfg and "config" not in extra:
            config = AutoConfig.from_pretrained(args.model or args.model_cfg, trust_remote_code=args.trust_remote_code)
        else:
            settings = json.loads(extra["config"]) if extra else TINY_LLAMA | dict(vocab_size=len(tokenizer))
            config = AutoConfig.for_model(**settings)
    for name, value in config.to_dict().items():
        if args.dropout is not None and re.search("dropout|pdrop", name) and isinstance(value, int | float):
            setattr(config, name, args.dropout)
        if value == "gelu_new":
            setattr(config, name, "gelu_pytorch_tanh")  # the same function in one kernel instead of eight
    longest = max(args.max_n_segments, *args.curriculum, *args.eval_lengths or []) if args.sliding_window else 1
    if args.input_size * longest > (limit := getattr(config, "max_position_embeddings", math.inf)):
        raise UserError(f"{longest} x --input_size {args.input_size} is beyond the model's {limit} positions")
    if args.model:
        lm = common.pretrained(AutoModelForCausalLM, args.model, args, config=config)
    else:
        with common.blame(f"--model_cfg {args.model_cfg} is no causal LM"):
            lm = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=args.trust_remote_code)
        extra["config"] = config.to_json_string()
    if len(tokenizer) > lm.get_input_embeddings().num_embeddings:
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens, more than the model: is --tokenizer its own?")

    lm.requires_grad_(not args.freeze_model_weights)
    if args.use_lora:
        import peft

        lora = peft.LoraConfig(r=args.lora_attn_dim, lora_alpha=args.lora_attn_alpha, lora_dropout=args.lora_dropout)
        lora.fan_in_fan_out = config.model_type == "gpt2"
        if config.model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
            lora.target_modules = "all-linear"
        peft.inject_adapter_in_model(lora, lm)
    if args.use_adapter:
        layers = [layer for layer in lm.modules() if hasattr(layer, "mlp")]
        layers = layers or [layer for layer in lm.modules() if hasattr(layer, "fc2")]
        if not layers:
            raise UserError(f"--use_adapter finds no feed-forward block (mlp, or fc1 and fc2) in {config.model_type}")
        for layer in layers:
            first, last = (layer.mlp, layer.mlp) if hasattr(layer, "mlp") else (layer.fc1, layer.fc2)
            layer.adapter = Adapter(first, last, config.hidden_size, args)
    return RMT(lm, args)


# ---- Data


class Windows(NamedTuple):
    """A batch, as places to read from. Its windows are alike, so nothing is padded."""

    ids: np.ndarray  # (B,) where each starts in a corpus, or which pass key it holds
    length: int
    history: int  # leading positions that are read but not scored

    @property
    def scored(self) -> int:
        return len(self.ids) * (self.length - self.history)

    def split(self, size: int) -> list["Windows"]:
        return [self._replace(ids=self.ids[i : i + size]) for i in range(0, len(self.ids), size)]


class Corpus:
    def __init__(self, tokens: np.ndarray, args: Args) -> None:
        self.tokens, self.args, self.size = tokens, args, segment_length(args)

    def sample(self, n: int, start: int, count: int) -> Windows:
        """Training windows of n segments, from place `start` of the seeded order."""
        length = n * self.size
        stride = length if self.args.sum_loss else self.size
        picks = common.order((len(self.tokens) - 1 - length) // stride + 1, self.args.seed, start, count)
        return Windows(picks * stride, length, length - stride)

    def cover(self, n: int) -> Iterator[Windows]:
        """Windows that score each token once. The first have less history, and the last may be short."""
        end, length = len(self.tokens) - 1, n * self.size
        stride = end if self.args.stream else length if self.args.sum_loss else self.size
        scored_from = np.arange(0, end, stride)
        starts = np.maximum(scored_from - max(length - stride, 0), 0)
        shapes = zip(np.minimum(scored_from + stride, end) - starts, scored_from - starts, starts, strict=True)
        for (length, history), group in itertools.groupby(shapes, lambda window: window[:2]):
            yield Windows(np.array([window[2] for window in group]), int(length), int(history))

    def read(self, windows: Windows, low: int, high: int) -> np.ndarray:
        return self.tokens[windows.ids[:, None] + np.arange(low, high)].astype(np.int64)


THINGS, LOOKS = "grass sky sun road river house door field".split(), "green blue warm long wide old open quiet".split()
KEY_ALPHABETS = "0123456789", "BCDEFGHJKL", "pqrstuvwxy"  # a key is one symbol of each, such as 7 K q
FACT, QUESTION = " The pass key is", " What is the pass key ?"
TINY_LLAMA = dict(model_type="llama", hidden_size=96, intermediate_size=128, num_hidden_layers=1, num_attention_heads=8)
TINY_LLAMA |= dict(initializer_range=0.08, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)


class PassKeys:
    """The demo: filler that hides a key in some earlier segment, and ends by asking for it."""

    def __init__(self, tokenizer: Any, count: int, seed: Sequence[int], args: Args) -> None:
        def encode(text: str) -> np.ndarray:
            return np.array(tokenizer.encode(text, add_special_tokens=False))

        rng, self.args, self.size = np.random.default_rng(seed), args, segment_length(args)
        sentences = zip(rng.choice(THINGS, 5000), rng.choice(LOOKS, 5000), strict=True)
        self.tokens = encode("".join(f" The {thing} is {look} ." for thing, look in sentences))  # read as a ring
        self.offsets, self.depths = rng.integers(len(self.tokens), size=count), rng.random((count, 2))
        symbols = [[encode(f" {symbol}") for symbol in alphabet] for alphabet in KEY_ALPHABETS]
        if any(len(set(map(len, codes))) > 1 or len(set(map(tuple, codes))) < len(codes) for codes in symbols):
            raise UserError("this tokenizer can't spell all pass keys at one length: pass --data instead")
        self.keys = np.hstack([rng.choice(codes, count) for codes in symbols])
        self.facts = np.hstack([np.tile(encode(FACT), (count, 1)), self.keys, np.tile(encode(" ."), (count, 1))])
        self.endings = np.hstack([np.tile(encode(QUESTION + FACT), (count, 1)), self.keys])

    def windows(self, ids: np.ndarray, n: int) -> Windows:
        return Windows(ids, n * self.size, n * self.size - self.keys.shape[1])

    def sample(self, n: int, start: int, count: int) -> Windows:
        return self.windows(common.order(len(self.keys), self.args.seed, start, count), n)

    def cover(self, n: int) -> Iterator[Windows]:
        yield self.windows(np.arange(len(self.keys)), n)

    def read(self, windows: Windows, low: int, high: int) -> np.ndarray:
        ids, at = windows.ids, np.arange(low, high)
        ending = windows.length + 1 - self.endings.shape[1]
        segment = (self.depths[ids, :1] * (windows.length // self.size - 1)).astype(int)
        room = min(self.size, ending) - self.facts.shape[1]  # in a lone segment, the question takes its share
        fact = segment * self.size + (self.depths[ids, 1:] * (max(room, 0) + 1)).astype(int)
        tokens = self.tokens[(self.offsets[ids, None] + at) % len(self.tokens)]
        for text, start in ((self.facts[ids], fact), (self.endings[ids], ending)):
            inside = np.broadcast_to(at - start, tokens.shape)
            piece = np.take_along_axis(text, inside.clip(0, text.shape[1] - 1), axis=1)
            tokens = np.where((inside >= 0) & (inside < text.shape[1]), piece, tokens)
        return tokens


Data = Corpus | PassKeys


def build_tokenizer(args: Args) -> Any:
    if args.tokenizer or args.model:
        return common.pretrained_tokenizer(args.tokenizer or args.model, args, split_special_tokens=True)
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = dict.fromkeys(["<unk>", *"".join(KEY_ALPHABETS), ".", *(FACT + QUESTION).split(), *THINGS, *LOOKS])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


def cut_text(parts: Iterable[str], size: int = 2**15) -> Iterator[str]:
    """The joined parts, in pieces for the tokenizer. A piece ends before a space, where tokens end too."""
    text = ""
    for part in parts:
        text, at = text + part, 0
        while len(text) - at > size:
            word_end = re.search(r"\S \S", text[at + size // 2 : at + size])
            cut = at + size // 2 + word_end.start() + 1 if word_end else at + size
            yield text[at:cut]
            at = cut
        text = text[at:]
    yield text


def read_pieces(source: Any, tokenizer: Any, field: str) -> Iterator[str | list[int]]:
    """Text, and what is tokens already."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if common.is_documents(source):
        for path in source:
            yield from cut_text(common.read_blocks(path))
            yield end
    elif not common.holds_rows(source):
        yield from cut_text(line + "\n" for line in common.read_lines(source))
    else:
        for row in common.naming_columns(source, common.read_rows(source, [field], only=[field, "input_ids"])):
            if "input_ids" in row:
                yield ready_tokens(row, len(tokenizer))
                continue
            text = row.text(field)
            yield from cut_text([text])
            is_line = text.find("\n") == len(text) - 1  # WikiText's records are lines, not documents
            yield [] if is_line else end


def ready_tokens(row: common.Row, vocabulary: int) -> list[int]:
    ids = row["input_ids"]
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise UserError(f"{row.where}: input_ids should be a list of this tokenizer's {vocabulary} ids")
    return ids


def encode_pieces(pieces: Iterator[str | list[int]], tokenizer: Any) -> Iterator[list[int]]:
    """Many at a time, so that the tokenizer can use all cores."""
    special = common.SpecialText(tokenizer)
    while chunk := list(itertools.islice(pieces, 64)):
        texts = [piece for piece in chunk if isinstance(piece, str)]
        special.count(*texts)
        encoded = iter(common.encode(tokenizer, texts, add_special_tokens=False))
        yield from (next(encoded) if isinstance(piece, str) else piece for piece in chunk)
    special.report("the text")


def cached_tokens(source: Any, tokenizer: Any, args: Args) -> np.ndarray:
    pieces = encode_pieces(read_pieces(source, tokenizer, args.text_field), tokenizer)
    content = (np.array(ids, np.int32).tobytes() for ids in pieces)
    return common.cached_tokens([source], tokenizer, args.text_field, content, args)


def load_data(args: Args, tokenizer: Any) -> dict[str, Data]:
    if not args.data:
        if args.stream:
            raise UserError("--stream needs --data: without it this is the pass-key demo")
        train, val = PassKeys(tokenizer, 2**17, [args.seed, 0], args), PassKeys(tokenizer, args.eval_keys, [1, 1], args)
        if segment_length(args) < (needed := max(val.facts.shape[1], val.endings.shape[1])):
            raise UserError(f"the pass-key task needs segments of {needed} tokens: raise --input_size")
        return dict(train=train, val=val)
    tokens = {split: cached_tokens(source, tokenizer, args) for split, source in common.find_splits(args).items()}
    if "val" not in tokens and "train" in tokens:  # one piece, since scattered windows would overlap training's
        cut = len(tokens["train"]) - min(len(tokens["train"]) // 20, 100_000)
        tokens |= dict(train=tokens["train"][:cut], val=tokens["train"][cut:])
    for split, text in tokens.items():
        needed = max(args.curriculum) * segment_length(args) + 1 if split == "train" and not args.eval_only else 2
        if len(text) < needed:
            raise UserError(f"the {split} text of {args.data} has {len(text)} tokens and needs {needed}: add more")
        if split != "train" and args.eval_tokens:
            tokens[split] = text[: args.eval_tokens + 1]
        dropped = len(text) - len(tokens[split])
        say(f"{split}: kept {len(tokens[split]):,} tokens, dropped {dropped:,}" + " past --eval_tokens" * bool(dropped))
    return {split: Corpus(text, args) for split, text in tokens.items()}


def fetch(data: Data, args: Args, step: int, device: torch.device) -> list[tuple[Tensor, Windows]]:
    """This rank's micro-batches for an update."""
    n = args.curriculum[min(step - 1, args.steps - 1) * len(args.curriculum) // args.steps]
    if args.vary_n_segments:
        n = int(np.random.default_rng([args.seed, step]).integers(1, n + 1))
    update = data.sample(n, (step - 1) * common.global_batch(args), common.global_batch(args))
    mine = common.share(update.split(args.batch_size))
    return [(common.to_device(data.read(windows, 0, windows.length + 1), device), windows) for windows in mine]


# ---- Evaluation and generation


@torch.no_grad()
def evaluate(model: RMT, data: Data, n: int, use_memory: bool = True) -> dict[str, float]:
    """Score windows of n segments. They are read a block at a time, so their length costs no memory."""
    args, device, size = model.args, model.memory.device, model.segment_length
    block = size * (n if args.sliding_window else 16 if use_memory else 1)
    batches = [part for windows in data.cover(n) for part in windows.split(args.eval_batch_size or args.batch_size)]
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    model.eval()
    for windows in common.progress(common.share(batches), "evaluating"):
        memory, wrong = None, torch.zeros(len(windows.ids), device=device)
        first = 0 if use_memory else windows.history // block * block
        for low in common.progress(range(first, windows.length, block), "blocks"):
            high = min(low + block, windows.length)
            tokens = common.to_device(data.read(windows, low, high + 1), device)
            with common.autocast(args, device):
                carry = use_memory and high < windows.length
                memory, loss, errors = model(tokens, max(windows.history - low, 0), memory, carry=carry)
            memory, wrong = memory if use_memory else None, wrong + errors
            sums[0] += loss
        sums[1] += (wrong == 0).sum()
    loss, right = common.total(*sums.tolist())
    loss /= sum(windows.scored for windows in batches)
    accuracy = dict(accuracy=100 * right / len(data.keys)) if isinstance(data, PassKeys) else {}
    return dict(loss=loss, ppl=math.exp(min(loss, 700)), **accuracy)


def validate(model: RMT, data: dict[str, Data]) -> tuple[dict[str, float], float]:
    metrics = {f"val_{name}": value for name, value in evaluate(model, data["val"], model.args.max_n_segments).items()}
    return metrics, -metrics["val_loss"]


def final_results(model: RMT, tokenizer: Any, data: dict[str, Data]) -> dict[str, float]:
    """Each split at each length, with the memory and with the memory reset at every segment."""
    args, results = model.args, dict[str, float]()
    for split in [split for split in ("val", "test") if split in data]:
        for n in sorted({args.max_n_segments, *((args.eval_lengths or []) if split == "val" else [])}):
            carried = evaluate(model, data[split], n)
            reset = evaluate(model, data[split], n, use_memory=False) if len(model.memory) else carried
            suffix, shown = "" if n == args.max_n_segments else f"_at_{n}", list(carried)[-1]
            results |= {f"{split}_{name}{suffix}": value for name, value in carried.items()}
            results |= {f"{split}_{name}_no_memory{suffix}": value for name, value in reset.items()}
            length = "streamed" if args.stream else f"{n:>6,} segments, {n * model.segment_length:>9,} tokens"
            say(f"{split} {shown}, {length}: {carried[shown]:6.2f} with memory, {reset[shown]:6.2f} without")
    source = data.get("val") or data["test"]
    examples = (one for windows in source.cover(args.max_n_segments) for one in windows.split(1))
    for windows in itertools.islice(examples, args.show_valid_examples * (common.rank() == 0)):
        tokens = source.read(windows, 0, min(windows.length, windows.history + 24) + 1)[0].tolist()
        prompt, truth = tokens[: windows.history + 1], tokens[windows.history + 1 :]
        texts = [tokenizer.decode(ids) for ids in (prompt[-24:], truth, generate(model, prompt, len(truth)))]
        say("after {!r}\n   text: {!r}\n  model: {!r}".format(*texts))
    return results


class Reader:
    """Reads a text as it grows, with a KV cache inside the segment and the memory across segments."""

    def __init__(self, model: RMT) -> None:
        self.model, self.memory, self.cache = model.eval(), model.memory[None], None
        self.tokens = model.memory.new_zeros(1, 0, dtype=torch.long)  # of the current segment

    @torch.no_grad()
    def read(self, tokens: Tensor) -> Tensor:
        """Take (1, T) more tokens, and return the (V,) logits for the one after them."""
        model, size = self.model, self.model.segment_length
        if model.args.sliding_window:
            self.tokens = torch.cat([self.tokens, tokens], dim=1)[:, -size * model.args.max_n_segments :]
            return model.predict(model.embed(self.tokens), slice(-1, None))[1][0, 0]
        while tokens.shape[1]:
            if self.tokens.shape[1] == size:
                if len(model.memory):
                    self.memory = model.lm.base_model(inputs_embeds=self.memory, cache=self.cache).last_hidden_state
                self.cache, self.tokens = None, tokens[:, :0]
            part, tokens = tokens.tensor_split([size - self.tokens.shape[1]], dim=1)
            x = torch.cat([self.memory, model.embed(part)], dim=1) if self.cache is None else model.embed(part)
            out = model.lm(inputs_embeds=x, cache=self.cache, use_cache=True, logits_to_keep=1)
            self.cache, self.tokens = out.cache, torch.cat([self.tokens, part], dim=1)
        return out.logits[0, -1]


def generate(
    model: RMT, prompt: list[int], max_new_tokens: int, temperature: float = 0.0, top_k: int = 0, stop: int = -1
) -> list[int]:
    reader, tokens, new = Reader(model), torch.tensor([prompt], device=model.memory.device), list[int]()
    while len(new) < max_new_tokens:
        logits = reader.read(tokens)
        logits, ids = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
        tokens = ids[torch.multinomial((logits / (temperature or 1)).softmax(-1), 1)][None]
        if (token := int(tokens)) == stop:
            break
        new.append(token)
    return new


def generate_file(model: RMT, tokenizer: Any, args: Args) -> None:
    text = "\n".join(common.read_lines(args.generate))
    prompt = [token for piece in encode_pieces(cut_text([text]), tokenizer) for token in piece]
    if not prompt:
        raise UserError(f"--generate {args.generate} is empty: write the start of a text in it")
    if common.rank() == 0:
        new = generate(model, prompt, args.max_new_tokens, args.temperature, args.top_k, tokenizer.eos_token_id)
        print(tokenizer.decode(new))


# ---- Loading and export

USAGE = """
import rmt_lm  # with common.py, from nano-methods

model, tokenizer = rmt_lm.load(".")
print(tokenizer.decode(rmt_lm.generate(model, tokenizer.encode("The", add_special_tokens=False), max_new_tokens=20)))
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
    tokenizer = build_tokenizer(args)
    rmt = build_model(args, tokenizer, saved["extra"])
    common.restore(rmt, saved)
    return rmt.to(device).eval(), tokenizer


def export(model: RMT, tokenizer: Any, run: common.Run) -> None:
    """A stock backbone with LoRA merged into it, and beside it the memory's weights and any adapters."""
    for name, module in list(model.lm.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.lm.set_submodule(name, module.base_layer)
    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.") or ".adapter." in name}
    stock = {name: w for name, w in model.lm.state_dict().items() if f"lm.{name}" not in ours}
    inputs = (
        f"Text of any length, read {model.segment_length} tokens at a time. Stock `from_pretrained` loads the "
        f"backbone alone: the memory is in `{common.EXPORT_TENSORS}`."
    )
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.save_pretrained(folder, state_dict=stock)
                tokenizer.save_pretrained(folder)
                common.write_readme(run, folder, "A Recurrent Memory Transformer", inputs, USAGE)
                flags = dict(model="./", model_cfg=None, tokenizer=None, use_lora=False)
                common.make_portable(run, folder, ours, "lm.", **flags)


# ---- Training


def build_optimizer(weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    if args.optimizer == "adafactor":
        from transformers import Adafactor

        return Adafactor(weights, args.lr, weight_decay=args.weight_decay, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)


@common.entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = common.Run(args, __file__)
    scaler = common.precision(args, device)
    tokenizer = build_tokenizer(args)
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

    if not args.model:
        run.also_save |= common.named_weights(model).keys() - {"memory"}  # frozen random weights are nowhere else
    if not (weights := [weight for weight in model.parameters() if weight.requires_grad]):
        raise UserError("--freeze_model_weights leaves nothing to train: add memory, --use_lora or --use_adapter")
    optimizer = build_optimizer(weights, args)
    run.start(model, optimizer, scaler, common.digest(*[data[s].tokens for s in ("train", "val")] if args.data else []))
    ddp = common.distribute(model, args)

    batches = fetch(data["train"], args, run.step + 1, device)
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr
        noise = args.memory_noise * np.interp(step / args.steps, [0.2, 0.6], [0, 1])  # first learn, then harden

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(windows.scored for _, windows in batches))
        loss = torch.zeros((), device=device)
        for micro, (tokens, windows) in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    part = ddp(tokens, windows.history, noise=float(noise))[1] / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += part.detach()
        batches = fetch(data["train"], args, step + 1, device)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        if args.clip_grad_value:
            nn.utils.clip_grad_value_(weights, args.clip_grad_value)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(common.global_batch(args) * windows.length, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm, segments=windows.length // model.segment_length)
        if run.due(args.eval_every):
            run.log_validation(*validate(model, data))
        stop = common.interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    return run.report(final_results(model, tokenizer, data))


if __name__ == "__main__":
    main()
