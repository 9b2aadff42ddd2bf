"""Low-rank soft prompts for a frozen T5, on GLUE, SuperGLUE, question answering or a table of your own.

T5 doesn't change. What is learned is L vectors that stand before the encoder's input, and these are the product of an
L x r and an r x d matrix. They start as the embeddings of a text, and a class is chosen by the likelihood of its label.
Xiao, Xu, Li, Lu and Li, "Decomposed Prompt Tuning via Low-Rank Reparameterization", Findings of EMNLP 2023.

    torchrun prompt_t5_ddp.py                              # demo: t5-small learns to sort messages by topic
    torchrun --nproc_per_node 8 prompt_t5_ddp.py --model t5-base --datasets rte,cb --epochs 100 --out out/nli
    torchrun prompt_t5_ddp.py --data reviews.csv --out out/reviews
    torchrun prompt_t5_ddp.py --out out/reviews --generate new_reviews.csv
"""

import copy
import functools
import itertools
import json
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE, Args, Row, UserError, place, say

# ---- Flags

DEMO = dict(steps=100)
TABLE = dict(lr=0.5, patience=6, repeat_rare=0.5)  # the defaults for a table of your own
PLUMBING = "--auto_resume --saving_each_epoch --latest_ckpt_name --model_output_path --eval_in_train".split()
PLUMBING += "--close_tqdm -c --port -p --gupids -gp".split()
SAMPLING: dict[str, Callable[[int, int], float]] = dict(  # a task's weight, from its size and --size_limit
    uniform=lambda n, limit: n, stratified=lambda n, limit: math.log(max(n, 2)), t5=min, unifiedqa=lambda n, limit: 1
)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def is_eval_mode(mode: str) -> bool:
    if mode not in ("train", "eval"):
        raise UserError(f"--mode {mode} is not supported: to predict, name the rows with --generate")
    return mode == "eval"


def build_parser() -> common.Parser:
    """Add a flag with plain `flag(...)`. common.Section says what .base, .fixed, .free and .once change."""
    parser = common.Parser(__file__, __doc__)
    # fmt: off
    flag = parser.section("model")
    flag.base("--model", "--model_name", type=place, help="Hub id or folder of a T5; left out, t5-small")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag.fixed("--frozen_dtype", **common.FROZEN_DTYPE)
    flag("--enc_prompt_tokens", "-el", type=WHOLE, default=20, help="length of the encoder's prompt, L")
    flag("--bottle_neck", "-bn", type=WHOLE, default=10, help="its rank, r; 0 is full rank")
    flag("--dec_prompt_tokens", type=WHOLE, default=0, help="length of a full-rank prompt for the decoder")
    flag.fixed("--prompt_init", choices=["text", "uniform", "vocab"], default="text", help="uniform is the paper's")
    flag.fixed("--prompt_text", help="to start from; left out, the task's name or a sentence of the labels")
    flag("--wording", choices=["t5", "plain"], default="t5", was="plain", help="t5: as T5 was trained on the task")
    flag("--classes", choices=["ranked", "written"], default="ranked", was="written", help="by likelihood, or as text")
    flag.fixed("--dropout", type=SHARE, default=0.0, help="replaces T5's dropout rate, which is 0.1")
    flag = parser.section("data")
    flag.fixed("--datasets", type=lambda text: names(text.lower()), help=f"with commas, of: {', '.join(TASKS)}")
    flag.free("--data", "-lp", "--local_file_prefix", type=place, help="your table, or a folder of tasks")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--hold_out_test", **SWITCH, help="where test labels are secret, test on half of the validation split")
    flag.fixed("--text_fields", type=names, help="your inputs, by name or number from 0; left out, all others")
    flag.fixed("--label_field", help="your table's answers, likewise; left out, a column such as label")
    flag.fixed("--label_names", type=names, help="words for your table's labels, in their sorted order")
    flag.fixed("--targets", choices=["words", "digits"], default="words", help="how T5 is to write a class")
    flag.fixed("--add_task_prefix", **BOOL, default=True, help="start each source with its task's name")
    flag.fixed("--add_verbalizer", "-vb", **SWITCH, help="start each source with a legend of the labels")
    flag.fixed("--max_source_length", type=common.number(int, 2), default=256, help="the prompt doesn't count")
    flag.fixed("--max_target_length", type=common.number(int, 2), default=128, help="longer targets are cut")
    flag.fixed("--sampling_method", "-sm", choices=SAMPLING, default="uniform", help="by n, ln n, capped n, or equal")
    flag.fixed("--size_limit", "-sl", type=COUNT, default=2**18, help="that cap")
    flag.fixed("--repeat_rare", type=REAL, default=0.0, was=0.0, help="a class k times rarer is drawn k^this as often")
    flag = parser.section("training")
    flag.free("--steps", "--max_train_steps", type=common.number(int, -1), default=-1, help="updates; -1: by --epochs")
    flag.free("--epochs", "-e", "--n_epochs", type=common.number(float, 1e-9), default=10.0, help="over the data")
    flag.free("--batch_size", "-ts", "--train_batch_size", type=COUNT, default=16, help="per micro-batch on each rank")
    flag.free("--grad_accum", "--accumulate_steps", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--lr", type=REAL, default=0.3, help="peak learning rate")
    flag.fixed("--writing_weight", type=REAL, default=0.3, help="of the usual loss, beside that among ranked labels")
    flag.fixed("--scale_lr", **SWITCH, help="multiply it by the square root of the number of ranks")
    flag.fixed("--schedule", "--lr_scheduler_type", choices=common.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", "--num_warmup_steps", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=1e-5, help="decoupled, on all that is trained")
    flag.fixed("--adam_beta2", type=SHARE, default=0.95, was=0.999, help="low, since the first gradients are huge")
    flag.fixed("--max_grad_norm", type=REAL, default=0.05, help="likewise; 0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", "--save_ckpt_dir", default="out/prompt_t5_ddp", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=10, help="in updates; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, help="likewise; left out, 25 times a run, and at least 25 apart")
    flag.free("--save_every", "--saving_steps", type=WHOLE, default=100, help="likewise")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", "--early_stopping_patience", type=WHOLE, default=0, help="evaluations with no gain; 0: any")
    flag.once("--resume", "-ckpt", "--from_checkpoint", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", "--load_source_path", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.once("--mode", dest="eval_only", type=is_eval_mode, default=False, help="train, or eval for --eval_only")
    flag.free("--eval_batch_size", "-es", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many examples of each split")
    flag.fixed("--eval_sample", choices=["mixed", "first"], default="mixed", was="first", help="which of them")
    flag.once("--generate", metavar="FILE", help="label each row of this file")
    flag.once("--probabilities", **SWITCH, help="and write JSON Lines, with each label's probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.preset = lambda args: {} if args.datasets else TABLE
    parser.ignore(PLUMBING)
    for name in ("--prompt_type", "-pt"):
        parser.refuse(name, "the prompt is always a parameter", unless="param")
    for name in ("--is_dynamic_share", "--sharing_ratio", "-sr", "--share_seed", "-ss", "--stoch_task", "-st"):
        parser.refuse(name, "all tasks share one whole prompt, and --sampling_method mixes them")
    for name in ("--min_training_epoch", "--max_epochs_before_stop", "-me"):
        parser.refuse(name, "--patience stops a run early")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: DEMO)

    args.model = args.model or "google-t5/t5-small"
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.steps == 0:
        raise UserError("--steps 0 trains nothing: to score the untrained model, pass --eval_only")
    if args.scale_lr and "lr" not in common.origin(args).inherited:  # a checkpoint's is scaled already
        args.lr *= math.sqrt(common.world())
    if not args.enc_prompt_tokens and not args.dec_prompt_tokens:
        raise UserError("--enc_prompt_tokens 0 leaves nothing to train without --dec_prompt_tokens")
    unknown = [name for name in args.datasets or [] if name not in TASKS]
    if unknown:
        raise UserError(f"--datasets has no task {unknown[0]}; choose from {', '.join(TASKS)}")
    if args.datasets and (args.text_fields or args.label_field or args.label_names):
        raise UserError("--text_fields, --label_field and --label_names describe your own table: leave out --datasets")
    if "prompt_text" in typed and (args.prompt_init != "text" or args.init_from or not args.prompt_text.strip()):
        raise UserError("--prompt_text needs some text, and neither --init_from nor another --prompt_init")
    if args.val_data and len(args.datasets or []) > 1:
        raise UserError("--val_data serves one task: with several, each has its own validation split")
    return args


# ---- The method. B examples, sources of S and targets of T tokens, prompt length L and rank r, width d, K labels.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # places of the real targets among the B x T
    targets: Tensor  # those targets
    tree: "LabelTree | None" = None  # if the task's classes are ranked
    classes: Tensor | None = None  # (B,) and then the right one of each example


class PromptT5(nn.Module):
    """A frozen T5 whose encoder reads [A @ B, source]. Only those two factors learn, and a decoder prompt if any.

    With s the log-probability that T5 writes each label, a class's loss is

        -log softmax(s)[right] - writing_weight * s[right]

    A and B are the paper's names. In a shape, B is always the number of examples.
    """

    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm = lm.requires_grad_(False)
        self.args = args
        self.use_prompts = True  # false in the copy that is the "no prompt" baseline
        self.extra: dict[str, Any] = {}  # the checkpoint's, from which `classify` knows the task

        L = args.enc_prompt_tokens
        r = args.bottle_neck
        d = lm.config.d_model
        # By default these random factors only give the shapes, and `start_from` fills them from a text.
        if args.prompt_init == "vocab":
            frequent = min(5000, lm.config.vocab_size)  # the low ids
            tokens = torch.randint(frequent, (L,))
            factors = factorise(self.embed(tokens).float(), r)
        elif r:  # the paper's start
            A = torch.rand(L, r) - 0.5
            B = torch.rand(r, d) - 0.5
            factors = [A, B]
        else:
            factors = [torch.rand(L, d) - 0.5]
        self.factors = nn.ParameterList(factors if L else [])

        P = args.dec_prompt_tokens
        self.decoder_prompt = nn.Parameter(torch.randn(P, d), requires_grad=P > 0)

    @torch.no_grad()
    def start_from(self, tokens: list[int]) -> None:
        """Begin as a text, repeated to L tokens. To T5, the paper's random start is only noise."""
        L = self.args.enc_prompt_tokens
        repeated = torch.tensor(np.resize(tokens, L), device=self.lm.device)
        prompt = self.embed(repeated).float().cpu()  # (L, d)
        jitter = 0.05 * prompt.std()
        prompt += jitter * torch.randn_like(prompt)  # or the copies of a token would learn alike
        starts = factorise(prompt, self.args.bottle_neck)
        for factor, start in zip(self.factors, starts, strict=True):
            rows, columns = start.shape  # smaller than the factor's only where r is above L
            factor.zero_()
            factor[:rows, :columns] = start

    def encoder_prompt(self) -> Tensor:
        """(L, d)"""
        if len(self.factors) == 0:
            return self.decoder_prompt[:0]  # empty, with the right width and device
        if len(self.factors) == 1:  # full rank
            return self.factors[0]
        A, B = self.factors  # (L, r) and (r, d)
        with torch.autocast(A.device.type, enabled=False):
            return A @ B

    def embed(self, tokens: Tensor, prompt: Tensor | None = None) -> Tensor:
        x = self.lm.get_input_embeddings()(tokens)  # (B, S, d)
        if prompt is None or not self.use_prompts:
            return x
        copies = prompt.expand(len(x), -1, -1)  # (B, L, d)
        return torch.cat([copies, x], dim=1)

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """What the decoder needs of the source. The mask gains L leading ones, for cross-attention too."""
        x = self.embed(input_ids, self.encoder_prompt())  # (B, L + S, d)
        L = x.shape[1] - input_ids.shape[1]
        mask = F.pad(attention_mask, (L, 0), value=1)
        states = self.lm.encoder(inputs_embeds=x, attention_mask=mask)
        return dict(encoder_outputs=states, attention_mask=mask)

    def logits(self, batch: Batch, encoded: dict[str, Any]) -> Tensor:
        """For the real targets only. The decoder prompt's outputs are not among them."""
        T = batch.shifted.shape[1]

        def keep_scored(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hidden = inputs[0][:, -T:]  # (B, T, d)
            return hidden.flatten(0, 1).index_select(0, batch.scored)

        # A hook, because calling the head ourselves would miss the rescaling that T5 has and Flan-T5 lacks.
        x = self.embed(batch.shifted, self.decoder_prompt)
        head = self.lm.get_output_embeddings()
        with head.register_forward_pre_hook(keep_scored):
            out = self.lm(**encoded, decoder_inputs_embeds=x, use_cache=False)
        return out.logits.float()

    def label_likelihoods(self, tree: "LabelTree", encoded: dict[str, Any]) -> Tensor:
        """(B, K): the log-probability that T5 writes each label whole, and then stops.

        The labels' prefixes form a tree of N nodes, so that one pass of the decoder scores them all.
        """
        B = len(encoded["attention_mask"])
        N = len(tree.inputs)
        prefixes = tree.inputs.expand(B, N)  # the last token of each prefix of a label
        x = self.embed(prefixes, self.decoder_prompt)
        with attending_along(tree, self.lm.decoder):
            out = self.lm(**encoded, decoder_inputs_embeds=x, use_cache=False)
        logits = out.logits[:, -N:]  # (B, N, vocabulary)
        log_probs = logits.float().log_softmax(-1)
        of_tokens = log_probs[:, tree.nodes, tree.tokens]  # (B, K, T), each token at the node before it
        return (of_tokens * tree.real).sum(-1)  # `real` is false past a label's end

    def forward(self, batch: Batch, encoded: dict[str, Any] | None = None) -> Tensor:
        """The summed loss."""
        encoded = encoded or self.encode(batch.source, batch.mask)
        if batch.tree is None or batch.classes is None:
            logits = self.logits(batch, encoded)  # of a free text
            return F.cross_entropy(logits, batch.targets, reduction="sum")

        likelihoods = self.label_likelihoods(batch.tree, encoded)  # (B, K)
        ranking_loss = F.cross_entropy(likelihoods, batch.classes, reduction="sum")  # -log softmax(s)[right]
        # That alone would never teach T5 to write a label, which is all that the export can do.
        writing_loss = F.nll_loss(likelihoods, batch.classes, reduction="sum")  # -s[right]
        return ranking_loss + self.args.writing_weight * writing_loss

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,  # (B, S)
        attention_mask: Tensor,  # (B, S)
        max_new_tokens: int = 20,
        encoded: dict[str, Any] | None = None,  # `encode` of those, if it is at hand
    ) -> Tensor:
        """Greedy. The decoder prompt goes into the cache with the start token, and is never fed again."""
        config = self.lm.config
        encoded = encoded or self.encode(input_ids, attention_mask)
        tokens = torch.full_like(input_ids[:, :1], config.decoder_start_token_id)
        x = self.embed(tokens, self.decoder_prompt)
        cache = None
        done = torch.zeros_like(tokens, dtype=torch.bool)
        while tokens.shape[1] <= max_new_tokens and not done.all():
            out = self.lm(**encoded, decoder_inputs_embeds=x, cache=cache, use_cache=True)
            likeliest = out.logits[:, -1:].argmax(-1)  # (B, 1)
            new = likeliest.masked_fill(done, config.pad_token_id)
            tokens = torch.cat([tokens, new], dim=1)
            done = done | (new == config.eos_token_id)
            x = self.embed(new)
            cache = out.cache
        return tokens


def factorise(prompt: Tensor, r: int) -> list[Tensor]:
    """A and B of like scale, whose product is the nearest matrix of rank r. With r = 0, the prompt as it is."""
    if not r:
        return [prompt]
    u, s, v = torch.linalg.svd(prompt, full_matrices=False)
    root = s[:r].sqrt()
    A = u[:, :r] * root
    B = root[:, None] * v[:r]
    return [A.contiguous(), B.contiguous()]


# ---- Speed tricks, and building the model. A first reading can skip these.


class LabelTree(NamedTuple):
    """K labels as a tree of their prefixes, so that one pass of the decoder over its N nodes scores them all.

    With "not sure" and "not bad", the nodes are start, start-not, start-not-sure and start-not-bad.
    Both labels read the probabilities of their first two tokens from the same two nodes.
    """

    inputs: Tensor  # (N,) each node's token. The root has the start token
    depths: Tensor  # (P + N,) positions, behind a decoder prompt of P vectors
    sees: Tensor  # (P + N, P + N), true where the column is on the way to the row
    nodes: Tensor  # (K, T) the node that predicts each token of each label
    tokens: Tensor  # (K, T) those tokens
    real: Tensor  # (K, T), false on padding


def label_tree(labels: list[list[int]], model: PromptT5) -> LabelTree:
    """`labels` are their tokens, with the end token."""
    start = model.lm.config.decoder_start_token_id
    paths = [[(start, *label[:t]) for t in range(len(label))] for label in labels]
    prefixes = sorted({prefix for path in paths for prefix in path})  # a node comes after those on the way to it
    number = {prefix: i for i, prefix in enumerate(prefixes)}
    P = model.args.dec_prompt_tokens if model.use_prompts else 0
    sees = np.tri(P + len(prefixes), dtype=bool)
    sees[P:, P:] = False
    for i, prefix in enumerate(prefixes):
        for length in range(1, len(prefix) + 1):
            sees[P + i, P + number[prefix[:length]]] = True
    inputs = np.array([prefix[-1] for prefix in prefixes])
    nodes, real = common.pad([[number[prefix] for prefix in path] for path in paths], 0)
    arrays = inputs, sees.sum(1) - 1, sees, nodes, common.pad(labels, 0)[0], real
    return LabelTree(*(common.to_device(array, model.lm.device) for array in arrays))


@contextmanager
def attending_along(tree: LabelTree, decoder: nn.Module) -> Iterator[None]:
    """T5 knows positions only by a bias on its attention. Give each node that of its depth, and hide other branches."""

    def rewrite(table: nn.Module, inputs: Any, bias: Tensor) -> Tensor:  # (nodes, nodes, heads)
        by_depth = bias[tree.depths[:, None], tree.depths]
        return by_depth.masked_fill(~tree.sees[..., None], -1e4)

    tables = [
        module for name, module in decoder.named_modules() if name.endswith("SelfAttention.relative_attention_bias")
    ]
    with ExitStack() as hooks:
        for table in tables:
            hooks.enter_context(table.register_forward_hook(rewrite))
        yield


class CrossAttention(nn.Module):
    """T5's cross-attention with its products in another order, since targets are short and sources long.

    q (x K)^T is (q K^T) x^T, and p (x V) is (p x) V: so K and V meet the T targets, not the L + S source positions.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.q = stock.q
        self.k = stock.k
        self.v = stock.v
        self.o = stock.o
        self.heads = (stock.n_heads, -1)
        self.dropout = stock.dropout

    def forward(self, y: Tensor, key_value_states: Tensor, mask: Tensor | None, **_: Any) -> tuple[Tensor, None, None]:
        x = key_value_states  # (B, L + S, d)
        q = self.q(y).unflatten(2, self.heads)  # (B, T, heads, width)
        mask = None if mask is None else mask[:, :, :1]  # the same for every query
        dropout = self.dropout if self.training else 0.0
        options: dict[str, Any] = dict(attn_mask=mask, dropout_p=dropout, scale=1.0)
        if 2 * q.shape[1] > q.shape[3]:  # for a long target, the usual order is cheaper
            k, v = (linear(x).unflatten(2, self.heads).transpose(1, 2) for linear in (self.k, self.v))
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **options).transpose(1, 2)
        else:
            k, v = (linear.weight.unflatten(0, self.heads) for linear in (self.k, self.v))  # (heads, width, d)
            q = torch.einsum("bthw,hwd->bthd", q, k)
            read = F.scaled_dot_product_attention(q.flatten(1, 2)[:, None], x[:, None], x[:, None], **options)
            out = torch.einsum("bthd,hwd->bthw", read.reshape(q.shape), v)
        return self.o(out.flatten(2)), None, None


def mask_once(encoder: Any) -> None:
    """All layers share the first one's position bias. Hide the padding in that, and not again in each layer."""
    first = encoder.block[0].layer[0].SelfAttention

    def masked_bias(mask: Tensor | None, *sizes: int, **options: Any) -> Tensor:
        bias = type(first).compute_bias(first, *sizes, **options).contiguous()  # (1, heads, L + S, L + S)
        if mask is None:
            return bias
        return bias + mask[:, None, None].to(bias.dtype).log()  # 0 on real tokens, -inf on padding

    def move_mask(module: nn.Module, inputs: Any, named: dict[str, Any]) -> None:
        first.compute_bias = functools.partial(masked_bias, named.pop("attention_mask", None))

    encoder.register_forward_pre_hook(move_mask, with_kwargs=True)


def build_model(args: Args) -> PromptT5:
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    with common.blame(f"can't load --model {args.model} {common.advice_on(args.model)}"):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    if "t5" not in config.model_type or "gemma" in config.model_type:
        raise UserError(f"--model {args.model} is a {config.model_type}, not a T5: try google-t5/t5-small")
    if args.dropout is not None:
        config.dropout_rate = args.dropout
    lm = common.frozen(AutoModelForSeq2SeqLM, args.model, args, config=config)
    if getattr(lm.config, "decoder_start_token_id", None) is None:  # as in a bare T5Config
        lm.config.decoder_start_token_id = lm.config.pad_token_id
    if lm.config.model_type == "t5":
        if not args.compile:  # it would recompile for each mask
            mask_once(lm.encoder)
        for block in lm.decoder.block:
            block.layer[1].EncDecAttention = CrossAttention(block.layer[1].EncDecAttention)
    return PromptT5(lm, args)


# ---- Tasks


class Wording(NamedTuple):
    """How T5 met a task in its own training, where that differs from our plain way."""

    prefix: str | None = None  # in place of the task's name
    fields: str = ""  # their order, and as new=old where T5 had another name
    labels: str = ""
    clean: Callable[[str], str] = str
    tail: int = 1  # tokens at the end that stay when a source is cut


class Task(NamedTuple):
    hub: str  # empty for a user's table
    fields: list[str]
    labels: list[str]  # the words for classes 0, 1, 2...; none where the answer is free text
    metrics: list[str]  # the first picks the best checkpoint
    subset: str = ""  # MRQA's name for the task
    label_fields: Sequence[str] = ("label", "gold_label", "is_duplicate", "quality", "score", "answer")
    values: Sequence[str] = ()  # how the data writes each class, if not as its number
    positive: str = ""  # the class of a binary F1, if not the last
    # A table's task is saved in checkpoints, and has only the fields above.
    t5: Wording = Wording()
    spellings: Sequence[str] = ()  # yet another way to write each class
    prepare: Callable[[Row], dict[str, str]] | None = None  # rewrites some fields
    target: Callable[[Row, str], str] | None = None  # makes the target from the row and its gold answer
    group: Callable[[Row], str] | None = None  # see Example
    names_referent: bool = False  # T5 writes a noun, and that decides the class
    headless: Sequence[str] = ()  # the columns of a download that has no header
    most_rows: int | None = None
    validates_on_test: bool = False

    @property
    def classes(self) -> list[str]:
        """The labels that T5 chooses among. Several of a table's values may share one."""
        return [] if self.names_referent else list(dict.fromkeys(self.labels))

    @property
    def has_answer_lists(self) -> bool:
        return bool(self.hub) and "token_f1" in self.metrics


def task(hub: str, fields: str, labels: str, metrics: str = "accuracy", subset: str = "", **more: Any) -> Task:
    return Task(hub, fields.split(), names(labels), metrics.split(), subset, **more)


def rounded_score(row: Row, gold: str) -> str:
    if not re.fullmatch(r"\d(\.\d*)?", gold):
        raise UserError(f"{row.where}: the score {gold!r} should be a number from 0 to 5")
    return f"{round(float(gold) * 5) / 5:.1f}"


def star_pronoun(row: Row) -> dict[str, str]:
    with common.blame(f"{row.where}: span2_index should count the words before the pronoun"):
        words = row.text("text").split(" ")
        at = int(row["span2_index"])
        words[at] = re.sub(r"\w+", r"*\g<0>*", words[at], count=1)
    return dict(text=" ".join(words))


def candidate(row: Row) -> str:
    return row.text("span1_text")


def referent(row: Row, gold: str) -> str:
    return candidate(row) if gold == "true" else ""


def question_id(row: Row) -> str:
    idx = row["idx"]
    return f"{idx['paragraph']}/{idx['question']}" if isinstance(idx, dict) else idx


def join_entities(row: Row) -> dict[str, str]:
    entities = row["entities"]
    return dict(entities=", ".join(dict.fromkeys(entities))) if isinstance(entities, list) else {}


def without_markup(text: str) -> str:
    return re.sub("</?b>", "", text.replace("<br>", " "))


def without_highlights(text: str) -> str:
    return re.sub(r"([.?!\"'])?\n@highlight\n", lambda match: (match[1] or ".") + " ", text)


GLUE = "nyu-mll/glue:"
SUPER = "aps/super_glue:"
MRQA = "mrqa-workshop/mrqa"
QA = "token_f1 exact_match"
PAIR = "sentence1 sentence2"
NLI = Wording(fields="hypothesis premise")
TRUTH = Wording(labels="False, True")
ENTAILS = Wording(labels="entailment, not_entailment")
# fmt: off
TASKS = dict(
    cola=task(GLUE + "cola", "sentence", "unacceptable, acceptable", "matthews", headless=["1", "3"]),
    sst2=task(GLUE + "sst2", "sentence", "negative, positive"),
    mrpc=task(GLUE + "mrpc", PAIR, "not equivalent, equivalent", "accuracy f1",
              t5=Wording(labels="not_equivalent, equivalent")),
    qqp=task(GLUE + "qqp", "question1 question2", "not duplicate, duplicate", "accuracy f1",
             t5=Wording(labels="not_duplicate, duplicate")),
    stsb=task(GLUE + "stsb", PAIR, "", "pearson spearman", target=rounded_score),
    mnli=task(GLUE + "mnli", "premise hypothesis", "entailment, neutral, contradiction", t5=NLI),
    qnli=task(GLUE + "qnli", "question sentence", "entailment, not entailment", t5=ENTAILS),
    rte=task(GLUE + "rte", PAIR, "entailment, not entailment",
             t5=ENTAILS._replace(fields="hypothesis=sentence2 premise=sentence1")),
    wnli=task(GLUE + "wnli", PAIR, "not entailment, entailment", t5=Wording(labels="not_entailment, entailment")),
    boolq=task(SUPER + "boolq", "question passage", "false, true",
               t5=TRUTH._replace(fields="passage question", tail=32)),
    cb=task(SUPER + "cb", "premise hypothesis", "entailment, contradiction, neutral", "accuracy macro_f1", t5=NLI),
    copa=task(SUPER + "copa", "premise question choice1 choice2", "first, second",
              t5=Wording(fields="choice1 choice2 premise question", labels="choice1, choice2")),
    multirc=task(SUPER + "multirc", "question answer paragraph", "false, true", "f1 question_exact_match",
                 t5=TRUTH._replace(clean=without_markup), group=question_id),
    wic=task(SUPER + "wic", "sentence1 sentence2 word", "false, true", t5=TRUTH),
    wsc=task(SUPER + "wsc.fixed", "text", "false, true", t5=Wording(prefix="", fields="wsc=text"),
             prepare=star_pronoun, target=referent, group=candidate, names_referent=True),
    record=task(SUPER + "record", "query entities passage", "", QA,
                t5=Wording(clean=without_highlights), prepare=join_entities),
    squad=task("rajpurkar/squad", "question context", "", QA, "SQuAD", t5=Wording(prefix="")),
    nq=task(MRQA, "question context", "", QA, "NaturalQuestionsShort"),
    hotpotqa=task(MRQA, "question context", "", QA, "HotpotQA"),
    searchqa=task(MRQA, "question context", "", QA, "SearchQA"),
    newsqa=task(MRQA, "question context", "", QA, "NewsQA"),
    winogrande=task("allenai/winogrande:winogrande_xl", "sentence option1 option2", "first, second", values=["1", "2"]),
    scitail=task("allenai/scitail:snli_format", PAIR, "entailment, neutral", spellings=["entails", "neutral"]),
    paws=task("google-research-datasets/paws:labeled_final", PAIR, "not paraphrase, paraphrase"),
    yelp=task("fancyzhx/yelp_polarity", "text", "negative, positive", most_rows=100_000, validates_on_test=True),
)
# fmt: on
# What the benchmarks' own downloads call a field of the Hub's.
ALIASES = dict(sentence1=["#1 string", "premise"], sentence2=["#2 string", "hypothesis"])
ALIASES |= dict(premise=["sentence1"], hypothesis=["sentence2"])
OTHER_COLUMNS = [*ALIASES, "answers", "subset", "idx", "span1_text", "span2_index", "target", "qas", "passage", "data"]
DETERMINERS = "a an the few her his each every many much my our some that their these this those which whose your"
LABEL_COLUMNS = "label labels target class category sentiment answer output".split()
ID_COLUMN = r"(.*[ _])?id|idx|index"

# ---- Data

TOPICS = dict(
    food="pizza soup bread cheese pasta salad cake rice butter chicken sandwich chocolate",
    sport="football tennis golf hockey basketball baseball soccer rugby cricket boxing volleyball skiing",
    music="guitar piano jazz violin opera song concert drum choir melody orchestra album",
)
SENTENCES = "I was thinking about {}.|Tell me more about {}.|My sister loves {}.|We talked about {} all day.".split("|")
SENTENCES += ["Is {} popular here?", "There is a new book on {}.", "He knows nothing about {}.", "Today it is all {}."]


class Example(NamedTuple):
    source: str
    target: str  # to train on. WSC's wrong candidates have none
    golds: list[str]  # the right answers
    group: str  # MultiRC's question, or WSC's candidate
    source_ids: Any = ()
    target_ids: Any = ()
    task: str = ""
    id: Any = None  # the row's own


Data = dict[str, dict[str, list[Example]]]  # by split, then by task


def demo_splits() -> dict[str, Any]:
    """Validation has sentences that training hasn't."""
    rows = [
        dict(message=sentence.format(word), label=topic)
        for sentence in SENTENCES
        for topic, words in TOPICS.items()
        for word in words.split()
    ]
    return dict(train=rows[72:], val=rows[:72])


def plain(label: Any) -> str:
    """Labels are the same whatever their case, spaces, underscores and Unicode form, and +1.0 is 1."""
    text = unicodedata.normalize("NFC", str(label)).lower().replace("_", " ")
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", " ".join(text.split()))


def flatten(row: Row) -> Iterator[dict[str, Any]]:
    """A record of a benchmark's own download, as rows like the Hub's."""
    passage = row.get("passage")
    if "data" in row:  # SQuAD
        paragraphs = (paragraph for article in row["data"] for paragraph in article["paragraphs"])
        yield from (dict(qa, context=paragraph["context"]) for paragraph in paragraphs for qa in paragraph["qas"])
    elif isinstance(passage, dict) and "qas" in row:  # ReCoRD
        entities = [passage["text"][entity["start"] : entity["end"] + 1] for entity in passage["entities"]]
        yield from (dict(qa, passage=passage["text"], entities=entities) for qa in row["qas"])
    elif isinstance(passage, dict):  # MultiRC
        for i, question in enumerate(passage["questions"]):
            shared = dict(paragraph=passage["text"], question=question["question"], idx=f"{row.where}/{i}")
            yield from (dict(shared, answer=one["text"], label=one.get("label", -1)) for one in question["answers"])
    elif "qas" in row:  # MRQA
        yield from (dict(qa, context=row["context"]) for qa in row["qas"])
    elif "3" in row:  # CoLA
        yield dict(label=row["1"], sentence=row["3"])
    elif "header" not in row:
        yield row | row["target"] if isinstance(row.get("target"), dict) else row  # WSC


def task_rows(name: str, source: Any) -> list[Row]:
    spec = TASKS[name]
    rows = []
    if spec.subset and "subset" in getattr(source, "column_names", []):  # much faster than row by row
        source = source.select(np.flatnonzero(np.array(source["subset"][:]) == spec.subset))
    headless = bool(spec.headless) and isinstance(source, Path) and ".tsv" in source.name
    headless = headless and spec.fields[0] not in next(common.read_lines(source), "").lower().split("\t")
    columns = spec.headless if headless else [*spec.fields, *spec.label_fields]
    records = common.read_rows(source, columns, only=[*columns, *OTHER_COLUMNS])
    for row in itertools.islice(records, spec.most_rows):
        with common.blame(f"{row.where}: not in the shape of {name}"):
            if row.get("subset", spec.subset) == spec.subset:
                rows += [row if fields is row else Row(fields, row.where) for fields in flatten(row)]
    if next(records, None):
        say(f"{name}: dropped all past the first {len(rows):,}, as the paper does")
    return rows


def task_sources(name: str, args: Args) -> dict[str, Any]:
    """The splits of a benchmark task: on the Hub, or in the folder or files under --data that bear its name."""
    spec = TASKS[name]
    root = Path(args.data or "")
    below = sorted([*root.glob("*"), *root.glob("*/*")]) if args.data and root.is_dir() else []
    folders = [str(path) for path in below if path.is_dir() and re.sub(r"[\W_]", "", path.name.lower()) == name]
    files = [path for path in below if spec.subset and spec.subset.lower().removesuffix("short") in path.name.lower()]
    if files and not folders:  # as MRQA ships them: train/NewsQA.jsonl.gz, dev/NewsQA.jsonl.gz
        val = [path for path in files if re.search("dev|val", str(path.relative_to(root)), re.I)]
        train = [path for path in files if path not in val]
        if len(train) != 1 or len(val) > 1:
            raise UserError(f"which files in {root} are for {name}? Name one with --data, and one with --val_data")
        val = [Path(args.val_data)] if args.val_data else val
        return dict(train=train[0], val=val[0]) if val else dict(train=train[0])
    if not folders and args.data and len(args.datasets) > 1:
        raise UserError(f"{root} has no folder for {name}")
    sources = common.find_splits(args, folders[0] if folders else args.data or spec.hub)
    if spec.validates_on_test and "val" not in sources and "test" in sources:
        sources["val"] = sources.pop("test")
    return sources


def text_columns(rows: list[Row], columns: list[str], label: str) -> list[str]:
    """All but the label, ids, and columns that are the label in another spelling."""
    others = [name for name in columns if name != label and not re.fullmatch(ID_COLUMN + "|unnamed.*", name)]
    labels = [plain(dict(row).get(label)) for row in rows]

    def is_label_again(name: str) -> bool:
        cells = [str(dict(row).get(name)) for row in rows]
        return 1 < len(set(labels)) == len(set(cells)) == len(set(zip(cells, labels, strict=True))) <= len(rows) // 2

    leaks = [name for name in others if is_label_again(name)]
    if not leaks or leaks == others:
        return others
    say(f"warning: left out {', '.join(leaks)}, which would give the answer away; --text_fields overrides this")
    return [name for name in others if name not in leaks]


def named_values(values: list[str], label_names: list[str]) -> list[str]:
    """The table's value for each of --label_names. Numbers may be absent only where they plainly count from 0."""
    indices = [str(i) for i in range(len(label_names))]
    if "0" in values and set(values) <= set(indices):
        values = indices
    if len(label_names) != len(values):
        raise UserError(f"--label_names needs a word for each of the labels {common.listing(values, 20)}")
    say("labels: " + ", ".join(f"{value} is {name}" for value, name in zip(values, label_names, strict=True)))
    return values


def list_classes(sizes: list[tuple[str, int]]) -> None:
    """A mistyped label becomes a class of its own, so show the rarest first."""
    say("rows in each class: " + common.listing([f"{label} {rows:,}" for label, rows in reversed(sizes)], 20))
    labels = [label for label, _ in sizes]
    for one, other in itertools.combinations(labels, 2):
        if plain(one).strip(".,;:!\"' ") == plain(other).strip(".,;:!\"' "):
            say(f"warning: {one!r} and {other!r} differ only in punctuation, and are taken as two classes")


def count_blank(title: str, rows: list[Row], columns: Sequence[str]) -> None:
    blank = [row for row in rows if not any(row.text(name, *ALIASES.get(name, [])).strip() for name in columns)]
    if len(blank) == len(rows):
        raise UserError(f"{title}: no row has any text in {', '.join(columns)}: see --text_fields")
    if blank:
        say(f"warning: {title}: {len(blank):,} of {len(rows):,} rows have no text, the first at {blank[0].where}")


def table_task(rows: list[Row], args: Args) -> Task:
    """A task for the user's own table, from its columns and the labels that occur."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    label = (args.label_field or next((name for name in LABEL_COLUMNS if name in columns), "")).strip().lower()
    fields = [name.lower() for name in args.text_fields or text_columns(rows, columns, label)]
    if not label or not fields:
        raise UserError(f"{rows[0].where}: pass --label_field and --text_fields; found: {', '.join(columns)}")
    spellings = Counter(filter(None, (row.text(label).strip() for row in rows)))
    spelled = {plain(word): word for word, _ in reversed(spellings.most_common())}  # the commonest spelling wins
    numeric = all(re.fullmatch(r"[-+]?\d+(\.\d+)?", value) for value in spelled)
    values = sorted(spelled, key=float if numeric else str)
    say(f"reading {', '.join(fields)} as the text, and {label} as the answer, with {len(values):,} values")
    if args.label_names:
        values = named_values(values, args.label_names)
    elif not 1 < len(values) <= min(max(len(rows) // 2, 2), 200):
        say("these are not classes, so the answers are free text")
        return Task("", fields, [], ["exact_match", "token_f1"], "", [label])
    labels = args.label_names or (values if numeric else [spelled[value] for value in values])

    # Where a class is rare, accuracy would favour a prompt that never names it.
    label_of = dict(zip(values, labels, strict=True))
    sizes = Counter(label_of[plain(word)] for word in spellings.elements()).most_common()
    list_classes(sizes)
    _, most = sizes[0]
    rarest, fewest = sizes[-1]
    metrics = ["accuracy", "f1" if len(set(labels)) == 2 else "macro_f1"]
    if 2 * fewest < most:
        return Task("", fields, labels, metrics[::-1], "", [label], values, positive=rarest)
    return Task("", fields, labels, metrics, "", [label], values)


def wording(spec: Task, args: Args) -> Wording:
    return spec.t5 if args.wording == "t5" else Wording()


def class_targets(spec: Task, args: Args) -> list[str]:
    """What T5 is to write for each of the task's labels."""
    if args.targets == "digits":
        return [str(spec.labels.index(word) if args.classes == "ranked" else i) for i, word in enumerate(spec.labels)]
    return names(wording(spec, args).labels) or [word.lower() for word in spec.labels]


def source_text(name: str, spec: Task, row: Row, args: Args) -> str:
    own = wording(spec, args)
    values = spec.prepare(row) if spec.prepare else {}
    for field, column in zip(spec.fields, args.text_fields or spec.fields, strict=True):  # a later table may rename
        if field not in values:
            values[field] = row.text(column, *ALIASES.get(column, [])).strip()
    parts = []
    if args.add_task_prefix and spec.hub:
        parts.append(name if own.prefix is None else own.prefix)
    if args.add_verbalizer and spec.classes:  # no curly braces: T5's vocabulary lacks them
        legend = [f"{i} is {word}" for i, word in enumerate(spec.labels)] if args.targets == "digits" else spec.labels
        parts.append(f"labels: {', '.join(legend)}.")
    for field in own.fields.split() or spec.fields:
        shown, ours = field.split("=") if own.fields and "=" in field else (field, field)
        parts.append(f"{shown}: {own.clean(values[ours])}")
    return " ".join(filter(None, parts))


def label_map(spec: Task) -> dict[str, str]:
    """The label for each way that the data may write one."""
    codes = spec.values or [str(i) for i in range(len(spec.labels))]
    labels: dict[str, str] = {}
    for keys in (spec.labels, spec.spellings, codes):
        labels |= dict(zip(map(plain, keys), spec.labels, strict=False))
    return labels


def gold_answers(name: str, spec: Task, row: Row, labels: dict[str, str] | None = None) -> list[str]:
    """Empty where the label is secret or blank. `labels` is the task's `label_map`."""
    if spec.has_answer_lists:
        answers = row.get("answers", [])
        answers = answers["text"] if isinstance(answers, dict) else answers
        return list(dict.fromkeys(answer["text"] if isinstance(answer, dict) else answer for answer in answers))
    labels = label_map(spec) if labels is None else labels
    field = next((field for field in spec.label_fields if field in row and field not in spec.fields), None)
    value = row.text(field).strip() if field else ""
    if plain(value) in labels:
        return [labels[plain(value)]]
    if not value or (spec.hub or labels) and plain(value) in ("-1", "-"):
        return []
    if labels:
        raise UserError(f"{row.where}: the label {value!r} is none of: {common.listing(labels, 20)}")
    return [value]


def row_id(row: Row) -> Any:
    found = next((row[name] for name in row if re.fullmatch(ID_COLUMN, name)), None)
    return found if isinstance(found, int | str | dict | None) else str(found)


def make_examples(name: str, spec: Task, rows: Iterable[Row], args: Args) -> list[Example]:
    labels = label_map(spec)
    targets = dict(reversed([*zip(spec.labels, class_targets(spec, args), strict=True)]))
    examples = []
    for row in rows:
        golds = gold_answers(name, spec, row, labels)
        if not golds:
            field = "answers" if spec.has_answer_lists else spec.label_fields[0]
            raise UserError(f"{row.where}: no value for {field!r} (-1 stands for none); found: {', '.join(row)}")
        target = spec.target(row, golds[0]) if spec.target else targets.get(golds[0], golds[0])
        group = spec.group(row) if spec.group else ""
        examples.append(Example(source_text(name, spec, row, args), target, golds, group, task=name, id=row_id(row)))
    return examples


def make_example(name: str, spec: Task, row: Row, args: Args) -> Example:
    return make_examples(name, spec, [row], args)[0]


def count_unknown(title: str, examples: list[Example], tokenizer: Any, args: Args) -> None:
    """T5's vocabulary lacks most scripts but the Latin one, and makes <unk> of what it lacks."""
    hit = [example for example in examples if tokenizer.unk_token_id in example.source_ids]
    if not hit:
        return
    say(f"warning: {title}: {len(hit):,} of {len(examples):,} texts have characters that T5 reads as <unk>")
    sample = examples[:: len(examples) // 500 + 1]
    texts = [re.sub(r"\S+: ", "", example.source[:1000]) for example in sample]  # less the fields' names
    written = tokenizer.batch_decode(common.encode(tokenizer, texts), skip_special_tokens=True)
    if 2 * len("".join("".join(written).split())) < len("".join("".join(texts).split())):
        raise UserError(f"{title}: most of the text is <unk> to --model {args.model}: try google/mt5-small")


def tokenise(title: str, examples: list[Example], tokenizer: Any, args: Args, dropped: str = "0") -> list[Example]:
    """Each rank tokenises a share, and all get the whole."""
    done = []
    cut = 0
    special = common.SpecialText(tokenizer)
    for chunk in common.progress(common.chunks(common.share(examples), 1000), "tokenising"):
        special.count(*(example.source for example in chunk))
        sources = common.encode(tokenizer, [common.clip(example.source, args.max_source_length) for example in chunk])
        targets = common.encode(tokenizer, [common.clip(example.target, args.max_target_length) for example in chunk])
        for example, source, target in zip(chunk, sources, targets, strict=True):
            if len(source) > args.max_source_length or len(target) > args.max_target_length:
                cut += 1
            tail = wording(TASKS[example.task], args).tail if example.task in TASKS else 1
            tail = min(tail, args.max_source_length // 2)
            source = source[:-tail][: args.max_source_length - tail] + source[-tail:]
            target = common.truncate(target, args.max_target_length) if example.target else []
            done.append(example._replace(source_ids=np.array(source, np.int32), target_ids=np.array(target, np.int32)))
    say(f"{title}: kept {len(examples):,}, truncated {int(common.total(cut)[0]):,} of them, dropped {dropped}")
    special.report(title)
    done = common.gather(done)
    count_unknown(title, done, tokenizer, args)
    return done


def find_tasks(args: Args, extra: dict[str, Any]) -> dict[str, Task]:
    """`extra` is kept in checkpoints. A user's table leaves its columns and labels there."""
    if args.datasets:
        return {name: TASKS[name] for name in args.datasets}
    spec = Task(*extra["table"])
    if len(args.text_fields or spec.fields) != len(spec.fields):
        raise UserError(f"--text_fields needs a column for each that the run was trained on: {', '.join(spec.fields)}")
    return dict(table=spec._replace(label_fields=[args.label_field.strip().lower()]) if args.label_field else spec)


def fill_empty_cells(rows: list[Row], columns: Sequence[str]) -> None:
    """A column that only some rows lack is empty there."""
    for column in map(str.lower, columns):
        if any(column in row for row in rows):
            for row in rows:
                row.setdefault(column, "")


def read_task(name: str, args: Args, extra: dict[str, Any]) -> dict[str, list[Example]]:
    if args.datasets:
        rows = {split: task_rows(name, source) for split, source in task_sources(name, args).items()}
    else:
        columns = [*(args.text_fields or []), *([args.label_field] if args.label_field else LABEL_COLUMNS)]
        sources = common.find_splits(args) if args.data else demo_splits()
        rows = {split: list(common.read_rows(source, columns)) for split, source in sources.items()}
    empty = [split for split in rows if not rows[split] and (split != "test" or len(rows) == 1)]
    if empty:
        raise UserError(f"the {empty[0]} split of {args.data or name} is empty")
    if not args.datasets and "table" not in extra:
        extra["table"] = table_task(next(iter(rows.values())), args)[: Task._fields.index("t5")]
    spec = find_tasks(args, extra)[name]
    labels = label_map(spec)
    if "test" in rows and len(rows) > 1 and not any(gold_answers(name, spec, row, labels) for row in rows["test"]):
        say(f"{name} test: dropped all {len(rows.pop('test')):,}, which have no labels; see --hold_out_test")
    splits = {}
    for split in rows:
        if not spec.hub:
            fill_empty_cells(rows[split], args.text_fields or spec.fields)
        if not args.datasets:
            count_blank(f"{name} {split}", rows[split], args.text_fields or spec.fields)
        splits[split] = make_examples(name, spec, common.naming_columns(name, rows[split]), args)
    if "val" not in splits and "train" in splits:
        splits["train"], splits["val"] = hold_out(splits["train"], common.hold_out_seed(args), 0.1, 1000)
    if args.hold_out_test and "test" not in splits:
        splits["val"], splits["test"] = hold_out(splits["val"], 0, 0.5, len(splits["val"]))
    if "train" in splits and spec.classes:
        trained = {example.golds[0] for example in splits["train"]}
        unseen = [label for label in spec.classes if label not in trained]
        if unseen:
            say(f"warning: {name}: no training example has the label {common.listing(unseen)}")
    return splits


def eval_sample(title: str, examples: list[Example], args: Args) -> list[Example]:
    """At most --eval_examples, with each class in its share, since a file may be sorted by class."""
    most = args.eval_examples
    if most and len(examples) > most and args.eval_sample == "mixed":
        groups = sorted(grouped(examples), key=lambda group: group[0].golds)
        count = math.ceil(most * len(groups) / len(examples))
        picks = ((np.arange(count) + 0.5) * len(groups) / count).astype(int)
        chosen = {id(example) for i in picks for example in groups[i]}
        examples = sorted(examples, key=lambda example: id(example) not in chosen)
    return common.first_of(title, examples, most)


def encode_labels(spec: Task, tokenizer: Any, args: Args) -> list[list[int]]:
    """The tokens of each class, in the order of `spec.classes`."""
    targets = [class_targets(spec, args)[spec.labels.index(label)] for label in spec.classes]
    labels = common.encode(tokenizer, targets)
    for target, ids in zip(targets, labels, strict=True):
        written = tokenizer.decode(common.truncate(ids, args.max_target_length), skip_special_tokens=True)
        if plain(written) != plain(target):
            raise UserError(f"T5 can't write the label {target!r}: pass --label_names, or --targets digits")
    return labels


def load_data(args: Args, tokenizer: Any, extra: dict[str, Any]) -> Data:
    data: Data = dict(train={}, val={}, test={})
    for name in args.datasets or ["table"]:
        splits = read_task(name, args, extra)
        spec = find_tasks(args, extra)[name]
        labels = encode_labels(spec, tokenizer, args)
        examples = splits.pop("train", None)
        if examples:
            kept = [example for example in examples if example.target]
            reason = " whose candidate is not the referent" if spec.names_referent else ""
            dropped = f"{len(examples) - len(kept):,}{reason}"
            data["train"][name] = kept = tokenise(f"{name} train", kept, tokenizer, args, dropped)
            if not kept:
                raise UserError(f"no training example of {name} is left: see the counts above")
            longest = max(map(len, labels + [example.target_ids for example in kept]))  # generation stops there
            extra["longest"] = extra.get("longest", {}) | {name: longest}
        for split, examples in splits.items():
            title = f"{name} {split}"
            data[split][name] = tokenise(title, eval_sample(title, examples, args), tokenizer, args)
    return data


def starting_text(tasks: dict[str, Task], args: Args) -> str:
    """Words that leave T5 doing what it does without them, or that tell it of the table's labels."""
    if args.prompt_text:
        return args.prompt_text
    if args.datasets:
        return " ".join(tasks)
    labels = dict.fromkeys(class_targets(tasks["table"], args))
    if not labels:
        return f"Give the {tasks['table'].label_fields[0]}."
    return f"summarize: {' '.join(labels)}"  # T5 knows no instructions, but this task makes it read for the gist


def start_prompt(model: PromptT5, tokenizer: Any, tasks: dict[str, Task]) -> None:
    args = model.args
    text = starting_text(tasks, args)
    (tokens,) = common.encode(tokenizer, [text], add_special_tokens=False)
    cut = f", cut from {len(tokens)} tokens to --enc_prompt_tokens" if len(tokens) > args.enc_prompt_tokens else ""
    say(f"the prompt starts as {text[:200]!r}{cut}")
    model.start_from(tokens)


def grouped(examples: list[Example]) -> list[list[Example]]:
    """The answers to one MultiRC question stay together."""
    return [list(group) for _, group in itertools.groupby(examples, lambda example: example.group or id(example))]


def hold_out(examples: list[Example], seed: int, fraction: float, most: int) -> tuple[list[Example], list[Example]]:
    rest, held = common.hold_out(grouped(examples), seed, fraction, most)
    return list(itertools.chain(*rest)), list(itertools.chain(*held))


def repeat_rare(examples: list[Example], spec: Task, power: float) -> list[Example]:
    """Many updates would otherwise hold no row of a rare class."""
    if not spec.classes:
        return examples
    sizes = Counter(example.golds[0] for example in examples)
    most = max(sizes.values())
    copies = {label: round((most / size) ** power) for label, size in sizes.items()}
    return [example for example in examples for _ in range(copies[example.golds[0]])]


class Sampler:
    """An update is examples of one task and of like length, so next to nothing is padded."""

    POOL = 50  # updates whose examples are sorted together

    def __init__(self, tasks: dict[str, list[Example]], args: Args) -> None:
        self.tasks = list(tasks.values())
        self.seed = args.seed
        self.size = common.global_batch(args)
        weights = np.array([SAMPLING[args.sampling_method](len(examples), args.size_limit) for examples in self.tasks])
        rng = np.random.default_rng([args.seed, 0, 1])
        self.draws = rng.choice(len(weights), args.steps + 1, p=weights / weights.sum())  # each update's task
        self.pool = functools.lru_cache(len(self.tasks))(self.sort_pool)

    def sort_pool(self, task: int, number: int, updates: int) -> np.ndarray:
        examples = self.tasks[task]
        count = updates * self.size
        picks = common.order(len(examples), self.seed, number * count, count)
        lengths = [len(examples[i].source_ids) for i in picks]
        batches = picks[np.argsort(lengths, kind="stable")].reshape(updates, self.size)
        return np.random.default_rng([self.seed, number, 2]).permutation(batches)

    def __getitem__(self, step: int) -> list[Example]:
        task = int(self.draws[step - 1])
        examples = self.tasks[task]
        updates = min(max(len(examples) // self.size, 1), self.POOL)  # in one pool
        earlier = int(np.count_nonzero(self.draws[: step - 1] == task))  # updates of this task
        number, i = divmod(earlier, updates)
        return [examples[pick] for pick in self.pool(task, number, updates)[i]]


def collate(examples: Sequence[Example], lm: Any) -> Batch:
    source, mask = common.pad([example.source_ids for example in examples], lm.config.pad_token_id)
    target, real = common.pad([example.target_ids for example in examples], lm.config.pad_token_id)
    shifted = np.insert(target[:, :-1], 0, lm.config.decoder_start_token_id, axis=1)
    arrays = source, mask, shifted, np.flatnonzero(real), target[real]
    tensors: list[Any] = [common.to_device(array, lm.device) for array in arrays]
    return Batch(*tensors)


class Classes(NamedTuple):
    labels: list[str]
    tree: LabelTree


def ranked_classes(model: PromptT5, tokenizer: Any, spec: Task) -> Classes:
    return Classes(spec.classes, label_tree(encode_labels(spec, tokenizer, model.args), model))


def is_ranked(spec: Task, args: Args) -> bool:
    return args.classes == "ranked" and bool(spec.classes)


def fetch(
    model: PromptT5, sampler: Sampler, args: Args, step: int, ranked: dict[str, Classes] | None = None
) -> list[Batch]:
    """This rank's micro-batches for an update. `ranked` has the tasks whose classes are."""
    batches = []
    for examples in common.share(common.chunks(sampler[step], args.batch_size)):
        batch = collate(examples, model.lm)
        if ranked and examples[0].task in ranked:
            labels, tree = ranked[examples[0].task]
            classes = np.array([labels.index(example.golds[0]) for example in examples])
            batch = batch._replace(tree=tree, classes=common.to_device(classes, model.lm.device))
        batches.append(batch)
    return batches


# ---- Evaluation and generation


def words(text: str, ignored: str = "a an the") -> list[str]:
    """As SQuAD compares answers."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in bare.split() if word not in ignored.split()]


def exact_words(text: str) -> list[str]:
    """For a user's own answers, where 3.5 is not 35 and -5 is not 5."""
    return re.findall(r"-?\d+(?:[.,:/]\d+)*|\w+|[^\w\s.,!?]", unicodedata.normalize("NFC", text).lower())


def token_f1(answer: str, gold: str, split: Callable[[str], list[str]] = words) -> float:
    ours = Counter(split(answer))
    theirs = Counter(split(gold))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0


def correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x * 1.0) and np.ptp(y * 1.0) else 0.0


def ranks(x: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(x), x, "left") + np.searchsorted(np.sort(x), x, "right")  # ties share their mean


def f1(said: np.ndarray, true: np.ndarray) -> float:
    return 2 * (said & true).sum() / max(said.sum() + true.sum(), 1)


def as_numbers(texts: np.ndarray) -> np.ndarray:
    return np.array([float(text) if re.fullmatch(r"[0-5](\.\d*)?", text) else -1 for text in texts])


def positive_class(spec: Task) -> str:
    return spec.positive or spec.labels[-1]


def measure(metric: str, spec: Task, answers: list[str], examples: list[Example]) -> float:
    """From 0 to 1."""
    ours = np.array(answers, object)
    golds = np.array([example.golds[0] for example in examples], object)
    right = ours == golds
    pairs = zip(answers, examples, strict=True)
    split = words if spec.hub else exact_words
    match metric:
        case "accuracy":
            return right.mean()
        case "f1" | "matthews":
            true = golds == positive_class(spec)
            said = right == true  # an answer that is no label counts as the wrong one
            return f1(said, true) if metric == "f1" else correlation(said, true)
        case "macro_f1":
            seen = [label for label in spec.classes if label in ours or label in golds]
            return np.mean([f1(ours == label, golds == label) for label in seen]).item()
        case "question_exact_match":
            questions = [example.group for example in examples]
            return 1 - len(set(itertools.compress(questions, ~right))) / len(set(questions))
        case "pearson":
            return correlation(as_numbers(ours), as_numbers(golds))
        case "spearman":
            return correlation(ranks(as_numbers(ours)), ranks(as_numbers(golds)))
        case "token_f1":
            best = [max(token_f1(answer, gold, split) for gold in example.golds) for answer, example in pairs]
            return sum(best) / len(best)
        case "exact_match":
            return sum(split(answer) in map(split, example.golds) for answer, example in pairs) / len(answers)
    raise UserError(f"there is no metric named {metric}")


SHORT_NAMES = dict(macro_f1="f1", token_f1="f1", question_exact_match="exact_match")  # as the results have them


def score(spec: Task, answers: list[str], examples: list[Example]) -> dict[str, float]:
    """The task's metrics, from 0 to 100."""
    return {SHORT_NAMES.get(name, name): 100 * float(measure(name, spec, answers, examples)) for name in spec.metrics}


def report_classes(title: str, spec: Task, answers: list[str], examples: list[Example]) -> None:
    """Precision and recall for each class, and the commonest confusions."""
    golds = [example.golds[0] for example in examples]
    pairs = Counter(zip(golds, answers, strict=True))
    width = max(map(len, [title, *spec.labels]))
    say(f"{title:<{width}}  precision  recall     F1   rows")
    for label in dict.fromkeys(spec.labels):
        right = pairs[label, label]
        said = answers.count(label)
        true = golds.count(label)
        precision = right / max(said, 1)
        recall = right / max(true, 1)
        both = 2 * right / max(said + true, 1)
        say(f"{label:<{width}}{100 * precision:>11.1f}{100 * recall:>8.1f}{100 * both:>7.1f}{true:>7,}")
    confusions = [f"{gold} taken for {said} {n:,} times" for (gold, said), n in pairs.most_common() if gold != said]
    say("commonest confusions: " + ("; ".join(confusions[:5]) or "none"))


def interpret(name: str, spec: Task, output: str, example: Example, args: Args) -> str:
    """What T5 wrote, as a label's word if it is one. On WSC: whether it names the candidate."""
    if spec.names_referent and example.group:
        said = set(words(output, DETERMINERS))
        asked = set(words(example.group, DETERMINERS))
        return str(bool(said) and (said <= asked or asked <= said)).lower()
    return written_labels(tuple(class_targets(spec, args)), tuple(spec.labels)).get(plain(output), output.strip())


@functools.cache
def written_labels(targets: tuple[str, ...], labels: tuple[str, ...]) -> dict[str, str]:
    return dict(zip(map(plain, targets), labels, strict=True))


def eval_batches(model: PromptT5, examples: list[Example]) -> Iterator[tuple[Sequence[int], Batch]]:
    """This rank's batches, of like lengths, with the numbers of their examples."""
    size = model.args.eval_batch_size or model.args.batch_size
    by_length = sorted(range(len(examples)), key=lambda i: -len(examples[i].source_ids))
    model.eval()
    for rows in common.progress(common.share(common.chunks(by_length, size)), "evaluating"):
        yield rows, collate([examples[i] for i in rows], model.lm)


@torch.no_grad()
def predict(model: PromptT5, tokenizer: Any, examples: list[Example], longest: int) -> tuple[list[str], float]:
    """T5's output for each example, in order, on every rank, and the summed loss. The encoder runs once for both."""
    loss = torch.zeros((), dtype=torch.float64, device=model.lm.device)
    done = list[tuple[int, str]]()
    for rows, batch in eval_batches(model, examples):
        with common.autocast(model.args, model.lm.device):
            encoded = model.encode(batch.source, batch.mask)
            if len(batch.targets) and model.use_prompts:
                loss += model(batch, encoded)
            tokens = model.generate(batch.source, batch.mask, longest, encoded)
        done += zip(rows, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True)
    return [output for _, output in sorted(common.gather(done))], common.total(loss.item())[0]


@torch.no_grad()
def likelihoods_of(model: PromptT5, tree: LabelTree, examples: list[Example]) -> Tensor:
    """(examples, K), in order, on every rank."""
    done: list[tuple[int, list[float]]] = []
    for rows, batch in eval_batches(model, examples):
        with common.autocast(model.args, model.lm.device):
            likelihoods = model.label_likelihoods(tree, model.encode(batch.source, batch.mask))
        done += zip(rows, likelihoods.tolist(), strict=True)
    return torch.tensor([row for _, row in sorted(common.gather(done))], dtype=torch.float64)


class Answers(NamedTuple):
    labels: list[str]  # or free text
    probabilities: list[dict[str, float]]  # empty if no classes were ranked
    loss: float  # of writing the targets, summed


def answer_task(
    model: PromptT5, tokenizer: Any, name: str, examples: list[Example], extra: dict[str, Any], rank: bool = False
) -> Answers:
    """`rank` asks for probabilities even where the run's classes are written."""
    args = model.args
    spec = find_tasks(args, extra)[name]
    probabilities = []
    if is_ranked(spec, args) or rank and spec.classes:
        labels, tree = ranked_classes(model, tokenizer, spec)
        likelihoods = likelihoods_of(model, tree, examples)
        probabilities = [dict(zip(labels, row, strict=True)) for row in likelihoods.softmax(-1).tolist()]
    if is_ranked(spec, args):
        golds = [(i, labels.index(example.golds[0])) for i, example in enumerate(examples) if example.golds]
        loss = -sum(float(likelihoods[gold]) for gold in golds)
        return Answers([labels[k] for k in likelihoods.argmax(-1).tolist()], probabilities, loss)
    longest = extra.get("longest", {}).get(name, args.max_target_length)
    if not model.use_prompts:
        longest += 8  # stock T5 may spell a label at greater length than we do
    outputs, loss = predict(model, tokenizer, examples, longest)
    labels = [interpret(name, spec, *pair, args) for pair in zip(outputs, examples, strict=True)]
    return Answers(labels, probabilities, loss)


def split_metrics(
    split: str, tasks: dict[str, list[Example]], answers: dict[str, Answers], args: Args, extra: dict[str, Any]
) -> dict[str, float]:
    scored = sum(len(example.target_ids) for examples in tasks.values() for example in examples)
    metrics = {f"{split}_loss": sum(answered.loss for answered in answers.values()) / max(scored, 1)}
    for name, examples in tasks.items():
        scores = score(find_tasks(args, extra)[name], answers[name].labels, examples)
        metrics |= {key(split, name, metric, args): value for metric, value in scores.items()}
    return metrics


def evaluate(
    model: PromptT5, tokenizer: Any, split: str, tasks: dict[str, list[Example]], extra: dict[str, Any]
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """The metrics under their keys, and each task's answers."""
    answers = {name: answer_task(model, tokenizer, name, examples, extra) for name, examples in tasks.items()}
    return split_metrics(split, tasks, answers, model.args, extra), {name: answers[name].labels for name in tasks}


def key(split: str, name: str, metric: str, args: Args) -> str:
    metric = SHORT_NAMES.get(metric, metric)
    return f"{split}_{name}_{metric}" if len(args.datasets or []) > 1 else f"{split}_{metric}"


def validate(model: PromptT5, tokenizer: Any, data: Data, extra: dict[str, Any]) -> tuple[dict[str, float], float]:
    """The best checkpoint has the best mean of the tasks' first metrics. The loss settles a tie."""
    metrics = evaluate(model, tokenizer, "val", data["val"], extra)[0]
    tasks = find_tasks(model.args, extra)
    firsts = [metrics[key("val", name, spec.metrics[0], model.args)] for name, spec in tasks.items()]
    return metrics, float(np.mean(firsts)) - 1e-6 * metrics["val_loss"]


def without_prompts(model: PromptT5) -> PromptT5:
    """The baseline. It shares the model's T5."""
    bare = copy.copy(model)
    bare.use_prompts = False
    return bare


def prediction_lines(name: str, examples: list[Example], answers: Answers) -> Iterator[str]:
    for i, example in enumerate(examples):
        line: dict[str, Any] = dict(task=name, input=example.source, prediction=answers.labels[i], gold=example.golds)
        if answers.probabilities:
            line["probabilities"] = answers.probabilities[i]
        if example.id is not None:
            line["id"] = example.id
        yield json.dumps(line, ensure_ascii=False) + "\n"


def check_writing(model: PromptT5, tokenizer: Any, name: str, spec: Task, examples: list[Example]) -> None:
    """Stock peft can't rank labels, so the export is of use only if T5 also writes them."""
    longest = max(map(len, encode_labels(spec, tokenizer, model.args)))
    outputs, _ = predict(model, tokenizer, examples, longest)
    labels = [interpret(name, spec, *pair, model.args) for pair in zip(outputs, examples, strict=True)]
    junk = sum(label not in spec.labels for label in labels)
    if 10 * junk > len(labels):
        problem = f"on {junk} of {len(labels)} rows T5 writes no label, and neither will peft's generate on the export"
        say(f"warning: {name}: {problem}. Use `classify`, train for longer or raise --writing_weight")


def final_results(model: PromptT5, tokenizer: Any, data: Data, extra: dict[str, Any]) -> dict[str, float]:
    """Each score beside those of T5 with no prompt at all, and of always giving the commonest answer."""
    args = model.args
    results = dict[str, float]()
    for split in [split for split in ("val", "test") if data[split]]:
        tasks = data[split]
        lines = list[str]()
        answers = {name: answer_task(model, tokenizer, name, examples, extra) for name, examples in tasks.items()}
        results |= split_metrics(split, tasks, answers, args, extra)
        untrained, _ = evaluate(without_prompts(model), tokenizer, split, tasks, extra)
        for name, examples in tasks.items():
            spec = find_tasks(args, extra)[name]
            if spec.labels:
                report_classes(f"{name} {split}", spec, answers[name].labels, examples)
            if is_ranked(spec, args) and split == "val":
                check_writing(model, tokenizer, name, spec, examples[:32])
            commonest = Counter(example.golds[0] for example in examples).most_common(1)[0][0]
            for metric, majority in score(spec, [commonest] * len(examples), examples).items():
                at = key(split, name, metric, args)
                results |= {f"{at}_untrained": untrained[at], f"{at}_majority": majority}
                title = f"{at} of {positive_class(spec)}" if metric == "f1" and "f1" in spec.metrics else at
                say(f"{title}: {results[at]:.1f} (untrained T5 {untrained[at]:.1f}, majority class {majority:.1f})")
            lines += prediction_lines(name, examples, answers[name])
        common.write(Path(args.out, f"{split}_predictions.jsonl"), "".join(lines))
    return results


def only_task(args: Args, extra: dict[str, Any], name: str | None = None) -> tuple[str, Task]:
    tasks = find_tasks(args, extra)
    if name is None and len(tasks) == 1:
        (name,) = tasks
    if name is None or name not in tasks:
        raise UserError(f"say which of the tasks {', '.join(tasks)} is meant: with --datasets, or task= from Python")
    return name, tasks[name]


def label_rows(model: PromptT5, tokenizer: Any, name: str, rows: list[Row], rank: bool) -> list[dict[str, Any]]:
    args = model.args
    spec = find_tasks(model.args, model.extra)[name]
    if not rows:
        return []
    fill_empty_cells(rows, args.text_fields or spec.fields)
    examples = [Example(source_text(name, spec, row, args), "", [], "", task=name, id=row_id(row)) for row in rows]
    answers = answer_task(model, tokenizer, name, tokenise("inputs", examples, tokenizer, args), model.extra, rank)
    labelled: list[dict[str, Any]] = [dict(label=label) for label in answers.labels]
    for i, line in enumerate(labelled):
        if answers.probabilities:
            line["probabilities"] = answers.probabilities[i]
        if examples[i].id is not None:
            line["id"] = examples[i].id
    return labelled


def classify(
    model: PromptT5, tokenizer: Any, inputs: Iterable[str | dict[str, Any]], task: str | None = None
) -> list[dict[str, Any]]:
    """A `label` and the `probabilities` of all labels, for each text or row. `model` and `tokenizer` are load()'s."""
    name, spec = only_task(model.args, model.extra, task)
    column = (model.args.text_fields or spec.fields)[0]
    rows = []
    for i, item in enumerate([inputs] if isinstance(inputs, str | dict) else inputs):
        rows.append(Row({column: item} if isinstance(item, str) else item, f"input {i}"))
    return label_rows(model, tokenizer, name, rows, rank=True)


def generate_file(model: PromptT5, tokenizer: Any, args: Args, extra: dict[str, Any]) -> None:
    model.extra = extra
    name, spec = only_task(args, extra)
    path = Path(args.generate)
    columns = args.text_fields or spec.fields
    if not path.is_file():  # a pipe can't be read twice, and has no name to tell its format by
        raise UserError(f"--generate {path} is not a file: save the rows as .txt, .csv or .jsonl")
    if args.probabilities and not spec.classes:
        raise UserError(f"--probabilities needs classes, and the answers of {name} are free text")
    if len(spec.fields) == 1 and not spec.prepare and not common.holds_rows(path):  # plain text, an input a line
        rows = [Row({columns[0]: line}, f"{path}:{i}") for i, line in enumerate(common.read_lines(path), 1)]
    else:
        rows = []
        for row in task_rows(name, path) if args.datasets else common.read_rows(path, columns):
            rows += [Row({}, row.where) for _ in range(row.blanks_above)]  # so that the labels line up with the table
            rows.append(row)
    for line in label_rows(model, tokenizer, name, rows, rank=args.probabilities):
        if common.rank() == 0:
            print(json.dumps(line, ensure_ascii=False) if args.probabilities else line["label"])


# ---- Loading and export


USAGE = """
from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

base = {base!r}
model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(base, use_kernels=False), ".")
tokenizer = AutoTokenizer.from_pretrained(base)
output = model.generate(**tokenizer({source!r}, return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
OUR_USAGE = """
import prompt_t5_ddp  # with common.py, from nano-methods. peft has no decoder prompt

model, tokenizer = prompt_t5_ddp.load(".", model={base!r})
print(tokenizer.decode(model.generate(**tokenizer({source!r}, return_tensors="pt"))[0], skip_special_tokens=True))
"""


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[PromptT5, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved.
    """
    saved = common.read_checkpoint(path, __file__)
    args = build_parser().reopen(saved, path, model, dtype="fp32", trust_remote_code=trust_remote_code)
    prompted = build_model(args)
    common.restore(prompted, saved)
    prompted.extra = saved["extra"]
    return prompted.to(device).eval(), common.pretrained_tokenizer(args.model, args, split_special_tokens=True)


def write_adapter(model: PromptT5, base: str, folder: Path) -> None:
    """A stock peft adapter, with the factors multiplied out."""
    from peft import PromptTuningConfig
    from safetensors.torch import save_file

    config = model.lm.config
    adapter = PromptTuningConfig(
        task_type="SEQ_2_SEQ_LM",
        base_model_name_or_path=base,
        num_virtual_tokens=model.args.enc_prompt_tokens,
        num_transformer_submodules=1,
        token_dim=config.d_model,
        num_layers=config.num_layers,
        num_attention_heads=config.num_heads,
    )
    adapter.save_pretrained(str(folder))
    save_file(dict(prompt_embeddings=prompt_as_fed(model)), folder / "adapter_model.safetensors")


@torch.no_grad()
def prompt_as_fed(model: PromptT5) -> Tensor:
    """The (L, d) vectors that the encoder is really given, so that a change to `encode` reaches the export."""
    fed = []

    def keep(encoder: nn.Module, inputs: Any, named: dict[str, Any]) -> None:
        fed.append(named["inputs_embeds"])

    source = torch.ones(1, 1, dtype=torch.long, device=model.lm.device)
    with model.lm.encoder.register_forward_pre_hook(keep, with_kwargs=True), common.autocast(model.args, source.device):
        model.encode(source, torch.ones_like(source))
    return fed[0][0, :-1].float().clone()


def export(model: PromptT5, run: common.Run) -> None:
    args = model.args
    if args.dec_prompt_tokens and not args.export:
        return say("no export/: peft has no decoder prompt. Use --export, or prompt_t5_ddp.load() on the run folder")
    base = common.public_name(args.model) if args.export else args.model
    inputs = ["Each input is written out with the names of its fields:", ""]
    for name, spec in find_tasks(args, run.extra).items():
        blank = Row(dict.fromkeys([*spec.fields, *(args.text_fields or [])], "...") | dict(span2_index=0), name)
        source = source_text(name, spec, blank, args)
        inputs.append(
            f"- `{source}`, answered by {', '.join(class_targets(spec, args) if spec.classes else ['free text'])}"
        )
    usage = (OUR_USAGE if args.dec_prompt_tokens else USAGE).format(base=base, source=source)
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                if not args.dec_prompt_tokens:
                    write_adapter(model, base, folder)
                common.write_readme(run, folder, "A soft prompt for T5", "\n".join(inputs), usage)
                if args.export:
                    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.")}
                    common.make_portable(run, folder, ours, "lm.")


# ---- Training


@common.entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = common.Run(args, __file__)
    scaler = common.precision(args, device, allow_fp16=False)  # T5 overflows in fp16
    tokenizer = common.pretrained_tokenizer(args.model, args, split_special_tokens=True)
    if run.training and not run.resuming:
        run.extra.pop("table", None)  # that of --init_from
    knows_tasks = args.datasets or "table" in run.extra
    data = {} if knows_tasks and (args.generate or args.export) else load_data(args, tokenizer, run.extra)
    tasks = find_tasks(args, run.extra)
    model = build_model(args).to(device)
    if args.prompt_init == "text" and args.enc_prompt_tokens and not run.saved:
        start_prompt(model, tokenizer, tasks)
    run.restore(model)
    if args.generate:
        generate_file(model, tokenizer, args, run.extra)
        return {}
    if args.export:
        export(model, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, tokenizer, data, run.extra))

    if args.steps < 0:
        args.steps = math.ceil(args.epochs * sum(map(len, data["train"].values())) / common.global_batch(args))
    if args.eval_every is None:
        args.eval_every = max(args.steps // 25, 25)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.lr, (0.9, args.adam_beta2), weight_decay=args.weight_decay, fused=True)
    parts = [*data["train"].values(), *data["val"].values()]
    texts = [(example.source, example.target) for examples in parts for example in examples]
    run.start(model, optimizer, scaler, common.digest(texts))
    if run.step == 0 and args.prompt_init == "text":  # if training only does harm, this is the prompt to keep
        run.log_validation(*validate(model, tokenizer, data, run.extra))
    drawn = {name: repeat_rare(examples, tasks[name], args.repeat_rare) for name, examples in data["train"].items()}
    sampler = Sampler(drawn, args)
    ranked = {name: ranked_classes(model, tokenizer, spec) for name, spec in tasks.items() if is_ranked(spec, args)}
    ddp = common.distribute(model, args)

    batches = fetch(model, sampler, args, run.step + 1, ranked)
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
        batches = fetch(model, sampler, args, step + 1, ranked)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(scored, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm)
        if run.due(args.eval_every):
            run.log_validation(*validate(model, tokenizer, data, run.extra))
        stop = common.interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data, run.extra))
    export(model, run)
    return results


if __name__ == "__main__":
    main()
