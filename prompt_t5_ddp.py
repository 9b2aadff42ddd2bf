"""Low-rank soft prompts for a frozen T5, on GLUE, SuperGLUE, question answering or a table of your own.

T5 doesn't change. What is learned is L vectors that stand before the encoder's input, and these are the product of an
L x r and an r x d matrix. They start as the embeddings of a text, and a class is chosen by the likelihood of its label.
Xiao, Xu, Li, Lu and Li, "Decomposed Prompt Tuning via Low-Rank Reparameterization", Findings of EMNLP 2023.

    torchrun prompt_t5_ddp.py                              # demo: t5-small learns to sort messages by topic
    torchrun --nproc_per_node 8 prompt_t5_ddp.py --model t5-base --datasets rte,cb --epochs 100 --out out/nli
    torchrun prompt_t5_ddp.py --data reviews.csv --out out/reviews
    torchrun prompt_t5_ddp.py --out out/reviews --generate new_reviews.csv
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from nanokit.exports import literal, make_portable, public_name, write_readme
from nanokit.flags import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE
from nanokit.hooks import around
from nanokit.models import (
    advice_on,
    check_vocabulary,
    frozen,
    keep_head_precise,
    pretrained_tokenizer,
    weights_fingerprint,
)
from nanokit.origin import origin
from nanokit.paths import place
from nanokit.prepare.examples import Data, load_data, read_inputs, repeat_rare, tokenise, unlabelled
from nanokit.prepare.labels import Example, Extra, blank_source, class_targets, encode_labels, find_tasks, only_task
from nanokit.prepare.tasks import TASKS, Task, names
from nanokit.read.tables import Row
from nanokit.read.tokens import encode
from nanokit.run import Run
from nanokit.score import tasks as scoring
from nanokit.score.tasks import Answers, interpret, key, score
from nanokit.steps import chunks, global_batch, learning_rate, order, pad, seed_dropout, to_device

# ---- The method. B examples, sources of S and targets of T tokens, prompt length L and rank r, width d, K labels.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # places of the real targets among the B x T
    targets: Tensor  # those targets
    tree: LabelTree | None = None  # if the task's classes are ranked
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
        self.extra: Extra = {}  # the checkpoint's, from which `classify` knows the task
        self.tokenizer: Any = None  # `load` keeps it here, for other prompts to share

        L = args.enc_prompt_tokens
        r = args.bottle_neck
        d = lm.config.d_model
        # By default these random factors only give the shapes, and `start_from` fills them from a text.
        if args.prompt_init == "vocab":
            frequent = min(5000, lm.config.vocab_size)  # the low ids
            tokens = torch.randint(frequent, (L,)).to(lm.device)
            factors = factorise(self.embed(tokens).float().cpu(), r)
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
        mask = F.pad(attention_mask.long(), (L, 0), value=1)
        states = self.lm.encoder(inputs_embeds=x, attention_mask=mask)
        return dict(encoder_outputs=states, attention_mask=mask)

    def logits(self, batch: Batch, encoded: dict[str, Any]) -> Tensor:
        """For the real targets only. The decoder prompt's outputs are not among them."""
        T = batch.shifted.shape[1]

        def keep_scored(head: Any, hidden: Tensor) -> Tensor:
            hidden = hidden[:, -T:]  # (B, T, d)
            return head(hidden.flatten(0, 1).index_select(0, batch.scored))

        # A hook, because calling the head ourselves would miss the rescaling that T5 has and Flan-T5 lacks.
        x = self.embed(batch.shifted, self.decoder_prompt)
        with around(self.lm.get_output_embeddings(), keep_scored):
            out = self.lm(**encoded, decoder_inputs_embeds=x, use_cache=False)
        return out.logits.float()

    def label_likelihoods(self, tree: LabelTree, encoded: dict[str, Any]) -> Tensor:
        """(B, K): the log-probability that T5 writes each label whole, and then stops.

        The labels' prefixes form a tree of N nodes, so that one pass of the decoder scores them all. For "not sure" and
        "not bad" it is fed `start not bad sure`, where `bad` and `sure` both stand third and don't see each other.
        Then s("not bad") = log p(not | start) + log p(bad | start not) + log p(end | start not bad).
        """
        B = len(encoded["attention_mask"])
        K, T = tree.tokens.shape
        if not getattr(self.lm, "follows_trees", False):  # see `prove_tricks`
            return likelihoods_one_by_one(self, tree, encoded)
        prefixes = tree.inputs.expand(B, -1)  # (B, N), the last token of each prefix of a label
        with attending_along(tree, self.lm.decoder):
            log_probs = self.log_probs(prefixes, tree.tokens.flatten(), encoded)  # (B, N, K T)
        places = torch.arange(K * T, device=prefixes.device).view(K, T)
        of_tokens = log_probs[:, tree.nodes, places]  # (B, K, T), each token at the node before it
        return (of_tokens * tree.real).sum(-1)  # `real` is false past a label's end

    def log_probs(self, inputs: Tensor, wanted: Tensor, encoded: dict[str, Any]) -> Tensor:
        """After each of the decoder's (B, N) inputs, the log-probability of each of the `wanted` tokens."""
        x = self.embed(inputs, self.decoder_prompt)
        with around(self.lm.get_output_embeddings(), functools.partial(head_in_parts, wanted)):
            out = self.lm(**encoded, decoder_inputs_embeds=x, use_cache=False)
        return out.logits[:, -inputs.shape[1] :]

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


# ---- Training

FEW_ROWS_STEPS = 60


@entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = Run(args, __file__)
    scaler = common.precision(args, device, allow_fp16=False)  # T5 overflows in fp16
    tokenizer = pretrained_tokenizer(args.model, args, split_special_tokens=True)
    if run.training and not run.resuming:
        run.extra.pop("table", None)  # that of --init_from
    knows_tasks = args.datasets or "table" in run.extra
    data = {} if knows_tasks and (args.generate or args.export) else load_data(args, tokenizer, run.extra)
    tasks = find_tasks(args, run.extra)
    model = build_model(args).to(device)
    check_vocabulary(tokenizer, model.lm)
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

    keeps_last = bool(run.extra["few"])  # there is no validation data to choose by
    if args.steps < 0 and keeps_last and not args.paper and "epochs" not in origin(args).given:
        args.steps = FEW_ROWS_STEPS
    if args.steps < 0:
        args.steps = math.ceil(args.epochs * sum(map(len, data["train"].values())) / global_batch(args))
    if args.eval_every is None:
        args.eval_every = max(args.steps // 25, 25)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.lr, (0.9, args.adam_beta2), weight_decay=args.weight_decay, fused=True)
    run.start(model, optimizer, scaler, next(iter(data["train"].values())).about["fingerprint"])
    if run.step == 0 and args.prompt_init == "text" and not keeps_last:  # kept if training only does harm
        run.log_validation(*validate(model, tokenizer, data, run.extra))
    drawn = {name: repeat_rare(examples, tasks[name], args.repeat_rare) for name, examples in data["train"].items()}
    sampler = Sampler(drawn, args)
    ranked = {name: ranked_classes(model, tokenizer, spec) for name, spec in tasks.items() if is_ranked(spec, args)}
    speed.use_faster_dropout(model)
    if args.compile:
        speed.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, sampler, args, run.step + 1, ranked)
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
            metrics, merit = validate(model, tokenizer, data, run.extra)
            run.log_validation(metrics, step if keeps_last else merit)
        stop = interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, tokenizer, data, run.extra))
    export(model, run)
    return results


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
    (tokens,) = encode(tokenizer, [text], add_special_tokens=False)
    cut = f", cut from {len(tokens)} tokens to --enc_prompt_tokens" if len(tokens) > args.enc_prompt_tokens else ""
    say(f"the prompt starts as {text[:200]!r}{cut}")
    model.start_from(tokens)


SAMPLING: dict[str, Callable[[int, int], float]] = dict(  # a task's weight, from its size and --size_limit
    uniform=lambda n, limit: n, stratified=lambda n, limit: math.log(max(n, 2)), t5=min, unifiedqa=lambda n, limit: 1
)


class Sampler:
    """An update is examples of one task and of like length, so next to nothing is padded."""

    POOL = 50  # updates whose examples are sorted together

    def __init__(self, tasks: dict[str, Sequence[Example]], args: Args) -> None:
        self.tasks = list(tasks.values())
        self.seed = args.seed
        self.size = global_batch(args)
        weights = np.array([SAMPLING[args.sampling_method](len(examples), args.size_limit) for examples in self.tasks])
        rng = np.random.default_rng([args.seed, 0, 1])
        self.draws = rng.choice(len(weights), args.steps + 1, p=weights / weights.sum())  # each update's task
        self.pool = functools.lru_cache(len(self.tasks))(self.sort_pool)

    def sort_pool(self, task: int, number: int, updates: int) -> np.ndarray:
        examples = self.tasks[task]
        count = updates * self.size
        picks = order(len(examples), self.seed, number * count, count)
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


def fetch(
    model: PromptT5, sampler: Sampler, args: Args, step: int, ranked: dict[str, Classes] | None = None
) -> list[Batch]:
    """This rank's micro-batches for an update. `ranked` has the tasks whose classes are."""
    batches = []
    for examples in common.share(chunks(sampler[step], args.batch_size)):
        batch = collate(examples, model.lm)
        if ranked and examples[0].task in ranked:
            labels, tree = ranked[examples[0].task]
            classes = np.array([labels.index(example.golds[0]) for example in examples])
            batch = batch._replace(tree=tree, classes=to_device(classes, model.lm.device))
        batches.append(batch)
    return batches


def collate(examples: Sequence[Example], lm: Any) -> Batch:
    source, mask = pad([example.source_ids for example in examples], lm.config.pad_token_id)
    target, real = pad([example.target_ids for example in examples], lm.config.pad_token_id)
    shifted = np.insert(target[:, :-1], 0, lm.config.decoder_start_token_id, axis=1)
    arrays = source, mask, shifted, np.flatnonzero(real), target[real]
    tensors: list[Any] = [to_device(array, lm.device) for array in arrays]
    return Batch(*tensors)


# ---- Ranking labels, speed tricks, and building the model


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
    nodes, real = pad([[number[prefix] for prefix in path] for path in paths], 0)
    arrays = inputs, sees.sum(1) - 1, sees, nodes, pad(labels, 0)[0], real
    return LabelTree(*(to_device(array, model.lm.device) for array in arrays))


@contextmanager
def attending_along(tree: LabelTree, decoder: nn.Module) -> Iterator[None]:
    """T5 knows positions only by a bias on its attention. Give each node that of its depth, and hide other branches."""

    def rewrite(table: Any, buckets: Tensor) -> Tensor:
        bias = table(buckets)  # (nodes, nodes, heads)
        by_depth = bias[tree.depths[:, None], tree.depths]
        return by_depth.masked_fill(~tree.sees[..., None], -1e4)

    tables = [
        module for name, module in decoder.named_modules() if name.endswith("SelfAttention.relative_attention_bias")
    ]
    with ExitStack() as hooks:
        for table in tables:
            hooks.enter_context(around(table, rewrite))
        yield


def likelihoods_one_by_one(model: PromptT5, tree: LabelTree, encoded: dict[str, Any]) -> Tensor:
    """`label_likelihoods` on the stock path: a pass of the decoder for each label."""
    columns = []
    for nodes, tokens, real in zip(tree.nodes, tree.tokens, tree.real, strict=True):
        shifted = tree.inputs[nodes].expand(len(encoded["attention_mask"]), -1)  # (B, T)
        of_tokens = model.log_probs(shifted, tokens, encoded).diagonal(dim1=1, dim2=2)
        columns.append((of_tokens * real).sum(-1))
    return torch.stack(columns, dim=1)


def head_in_parts(wanted: Tensor, head: Any, hidden: Tensor, rows: int = 256) -> Tensor:
    """Log-probabilities of the `wanted` tokens. With many labels, all logits at once would take gigabytes."""

    def of_rows(part: Tensor) -> Tensor:
        return head(part).float().log_softmax(-1)[:, wanted]

    *parts, last = hidden.flatten(0, 1).split(rows)
    done = [checkpoint(of_rows, part, use_reentrant=False) for part in parts]
    return torch.cat([*done, of_rows(last)]).unflatten(0, hidden.shape[:2])


class Classes(NamedTuple):
    labels: list[str]
    tree: LabelTree


def ranked_classes(model: PromptT5, tokenizer: Any, spec: Task) -> Classes:
    return Classes(spec.classes, label_tree(encode_labels(spec, tokenizer, model.args), model))


def is_ranked(spec: Task, args: Args) -> bool:
    return args.classes == "ranked" and bool(spec.classes)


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


def mask_once(encoder: Any) -> list[Any]:
    """All layers share the first one's position bias. Hide the padding in that, and not again in each layer."""

    def fold(attention: Any, inputs: Any, named: dict[str, Any]) -> None:
        mask = named.pop("mask")
        if named["position_bias"] is None:
            x = inputs[0]  # (B, L + S, d)
            bias = attention.compute_bias(x.shape[1], x.shape[1]).contiguous()  # (1, heads, L + S, L + S)
            if torch.is_autocast_enabled(x.device.type):  # or each layer would cast it
                bias = bias.to(torch.get_autocast_dtype(x.device.type))
            named["position_bias"] = bias if mask is None else bias.where(mask, -math.inf)

    return [block.layer[0].SelfAttention.register_forward_pre_hook(fold, with_kwargs=True) for block in encoder.block]


@torch.no_grad()
def prove_tricks(model: PromptT5) -> None:
    """Keep each of the three only if it gives this very model's result."""
    lm = model.lm
    args = model.args
    source = torch.arange(10, 26).view(2, 8)
    mask = source < 23  # the second row is padded
    tree = label_tree([[11, 12, 1], [11, 13, 1], [14, 1]], model)

    def states() -> Tensor:
        encoded = model.encode(source, mask)
        x = model.embed(source[:, :2])
        return lm(**encoded, decoder_inputs_embeds=x, use_cache=False).logits

    with common.autocast(args, source.device):
        if lm.config.model_type == "t5":
            stock = states()
            hooks = []
            with speed.Proof("masking the encoder once", args) as proof:
                hooks = mask_once(lm.encoder)
                proof.check(states(), stock)
            if not proof.holds or args.compile:  # hooks would keep its layers from sharing a graph
                for hook in hooks:
                    hook.remove()

            own = {block.layer[1]: block.layer[1].EncDecAttention for block in lm.decoder.block}
            with speed.Proof("the reordered cross-attention", args) as proof:
                for layer, attention in own.items():
                    layer.EncDecAttention = CrossAttention(attention).eval()
                proof.check(states(), stock)
            if not proof.holds:
                for layer, attention in own.items():
                    layer.EncDecAttention = attention

        with speed.Proof("ranking all labels in one pass", args) as proof:
            encoded = model.encode(source, mask)
            lm.follows_trees = True
            proof.check(model.label_likelihoods(tree, encoded), likelihoods_one_by_one(model, tree, encoded))
        lm.follows_trees = proof.holds


def build_model(args: Args) -> PromptT5:
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    with common.blame(f"can't load --model {args.model} {advice_on(args.model)}"):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    if "t5" not in config.model_type or "gemma" in config.model_type:
        raise UserError(f"--model {args.model} is a {config.model_type}, not a T5: try google-t5/t5-small")
    if args.dropout is not None:
        config.dropout_rate = args.dropout
    lm = frozen(AutoModelForSeq2SeqLM, args.model, args, config=config)
    if getattr(lm.config, "decoder_start_token_id", None) is None:  # as in a bare T5Config
        lm.config.decoder_start_token_id = lm.config.pad_token_id
    keep_head_precise(lm)
    model = PromptT5(lm, args)
    prove_tricks(model)
    return model


# ---- Evaluation and generation


def eval_batches(model: PromptT5, examples: list[Example]) -> Iterator[tuple[Sequence[int], Batch]]:
    """This rank's batches, of like lengths, with the numbers of their examples."""
    size = model.args.eval_batch_size or model.args.batch_size
    by_length = sorted(range(len(examples)), key=lambda i: -len(examples[i].source_ids))
    model.eval()
    for rows in progress(common.share(chunks(by_length, size)), "evaluating"):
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


def answer_task(
    model: PromptT5, tokenizer: Any, name: str, examples: list[Example], extra: Extra, rank: bool = False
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
    longest = extra.get("longest", {}).get(name, args.max_target_length)  # anything longer is no label
    if not spec.classes:  # scoring doesn't wait for an answer that runs on to twice the length of any right one
        gold = max(len(example.target_ids) for example in examples)
        longest = 2 * max(longest, gold) if gold else args.max_target_length
    longest = min(longest, args.max_target_length)
    if not model.use_prompts:
        longest += 8  # stock T5 may spell a label at greater length than we do
    outputs, loss = predict(model, tokenizer, examples, longest)
    labels = [interpret(name, spec, *pair, args) for pair in zip(outputs, examples, strict=True)]
    return Answers(labels, probabilities, loss)


def evaluate(
    model: PromptT5, tokenizer: Any, split: str, tasks: dict[str, list[Example]], extra: Extra
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """The metrics under their keys, and each task's answers."""
    answers = {name: answer_task(model, tokenizer, name, examples, extra) for name, examples in tasks.items()}
    return scoring.split_metrics(split, tasks, answers, model.args, extra), {
        name: answers[name].labels for name in tasks
    }


def validate(model: PromptT5, tokenizer: Any, data: Data, extra: Extra) -> tuple[dict[str, float], float]:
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


def check_writing(model: PromptT5, tokenizer: Any, name: str, spec: Task, examples: list[Example]) -> None:
    """Stock peft can't rank labels, so the export is of use only if T5 also writes them."""
    longest = max(map(len, encode_labels(spec, tokenizer, model.args)))
    outputs, _ = predict(model, tokenizer, examples, longest)
    labels = [interpret(name, spec, *pair, model.args) for pair in zip(outputs, examples, strict=True)]
    junk = sum(label not in spec.labels for label in labels)
    if 10 * junk > len(labels):
        problem = f"on {junk} of {len(labels)} rows T5 writes no label, and neither will peft's generate on the export"
        warn(f"{name}: {problem}. Use `classify`, train for longer or raise --writing_weight")


def final_results(model: PromptT5, tokenizer: Any, data: Data, extra: Extra) -> dict[str, float]:
    """Each score beside those of T5 with no prompt at all, and of always giving the commonest answer."""
    args = model.args
    results = dict[str, float]()
    for split in [split for split in ("val", "test") if data[split]]:
        tasks = data[split]
        lines = list[str]()
        answers = {name: answer_task(model, tokenizer, name, examples, extra) for name, examples in tasks.items()}
        results |= scoring.split_metrics(split, tasks, answers, args, extra)
        untrained, _ = evaluate(without_prompts(model), tokenizer, split, tasks, extra)
        for name, examples in tasks.items():
            spec = find_tasks(args, extra)[name]
            if spec.labels:
                scoring.report_classes(f"{name} {split}", spec, answers[name].labels, examples)
            if is_ranked(spec, args) and split == "val":
                check_writing(model, tokenizer, name, spec, examples[:32])
            commonest = Counter(example.golds[0] for example in examples).most_common(1)[0][0]
            for metric, majority in score(spec, [commonest] * len(examples), examples).items():
                at = key(split, name, metric, args)
                results |= {f"{at}_untrained": untrained[at], f"{at}_majority": majority}
                title = f"{at} of {scoring.positive_class(spec)}" if metric == "f1" and "f1" in spec.metrics else at
                say(f"{title}: {results[at]:.1f} (untrained T5 {untrained[at]:.1f}, majority class {majority:.1f})")
            lines += scoring.prediction_lines(name, examples, answers[name])
        common.write(Path(args.out, f"{split}_predictions.jsonl"), "".join(lines))
    if extra.get("few"):
        warn("there is no score to trust: those named val are of the training rows. Score others with --val_data")
        results["val_is_train"] = 1.0
    return results


def label_rows(model: PromptT5, tokenizer: Any, name: str, rows: list[Row], rank: bool) -> list[dict[str, Any]]:
    args = model.args
    spec = find_tasks(model.args, model.extra)[name]
    if not rows:
        return []
    examples = unlabelled(name, spec, rows, args)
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


def generate_file(model: PromptT5, tokenizer: Any, args: Args, extra: Extra) -> None:
    model.extra = extra
    name, spec = only_task(args, extra)
    if args.probabilities and not spec.classes:
        raise UserError(f"--probabilities needs classes, and the answers of {name} are free text")
    rows = read_inputs(Path(args.generate), name, spec, args)
    for line in label_rows(model, tokenizer, name, rows, rank=args.probabilities):
        if common.rank() == 0:
            print(json.dumps(line, ensure_ascii=False) if args.probabilities else " ".join(line["label"].splitlines()))


# ---- Loading and export

USAGE = """
from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

base = {base!r}  # if that was a local folder, give its path
model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(base, use_kernels=False), ".")
tokenizer = AutoTokenizer.from_pretrained(base)
output = model.generate(**tokenizer({source}, return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
OUR_USAGE = """
import prompt_t5_ddp  # in this folder, and needs nano-methods installed. peft has no decoder prompt

model, tokenizer = prompt_t5_ddp.load(".", model={base!r})
print(tokenizer.decode(model.generate(**tokenizer({source}, return_tensors="pt"))[0], skip_special_tokens=True))
"""


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    model: str | Path | PromptT5 | None = None,
) -> tuple[PromptT5, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved. Or it is another prompt's model, as `load` gave it: then
    the two share its T5, on the device where that is, and its tokenizer.
    """
    saved = common.read_checkpoint(path, __file__)
    here = dict(dtype="fp32", compile=False, trust_remote_code=trust_remote_code)
    if isinstance(model, PromptT5):
        args = build_parser().reopen(saved, path, None, **here)
        trained_on = saved.get("notes", {}).get("base") or weights_fingerprint(args.model, None)
        if trained_on != model.lm.fingerprint:
            raise UserError(f"{path} was trained on {args.model}, whose weights are not those of {model.args.model}")
        device = model.lm.device
        prompted = PromptT5(model.lm, args)
        prompted.tokenizer = model.tokenizer
    else:
        args = build_parser().reopen(saved, path, model, **here)
        prompted = build_model(args)
        prompted.tokenizer = pretrained_tokenizer(args.model, args, split_special_tokens=True)
    common.restore(prompted, saved)
    prompted.extra = saved["extra"]
    return prompted.to(device).eval(), prompted.tokenizer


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


def export(model: PromptT5, run: Run) -> None:
    args = model.args
    if args.dec_prompt_tokens and not args.export:
        return say("no export/: peft has no decoder prompt. Use --export, or prompt_t5_ddp.load() on the run folder")
    base = public_name(args.model) if args.export else args.model
    inputs = ["Each input is written out with the names of its fields:", ""]
    for name, spec in find_tasks(args, run.extra).items():
        source = literal(blank_source(name, spec, args))
        labels = ", ".join(f"`{literal(label)}`" for label in class_targets(spec, args))
        inputs.append(f"- `{source}`, answered by {labels if spec.classes else 'free text'}")
    usage = (OUR_USAGE if args.dec_prompt_tokens else USAGE).format(base=base, source=source)
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                if not args.dec_prompt_tokens:
                    write_adapter(model, base, folder)
                write_readme(run, folder, "A soft prompt for T5", "\n".join(inputs), usage, library="peft")
                if args.export:
                    ours = {name: w for name, w in model.state_dict().items() if not name.startswith("lm.")}
                    make_portable(run, folder, ours, "lm.")


# ---- Flags

DEMO = dict(steps=100)
TABLE = dict(lr=0.5, patience=6, repeat_rare=0.5)  # the defaults for a table of your own
PLUMBING = "--auto_resume --saving_each_epoch --latest_ckpt_name --model_output_path --eval_in_train".split()
PLUMBING += "--close_tqdm -c --port -p --gupids -gp".split()


def is_eval_mode(mode: str) -> bool:
    if mode not in ("train", "eval"):
        raise UserError(f"--mode {mode} is not supported: to predict, name the rows with --generate")
    return mode == "eval"


# The reference code, main_ddp.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(model="google-t5/t5-base", enc_prompt_tokens=100, prompt_init="uniform", dropout=0.1)
PAPER |= dict(wording="plain", classes="written", targets="digits", adam_beta2=0.999, max_grad_norm=1.0)
PAPER |= dict(scale_lr=True, batch_size=32, epochs=20.0, patience=10, seed=42)
SPELLINGS = dict(
    model="--model_name",
    enc_prompt_tokens="-el",
    bottle_neck="-bn",
    data="-lp --local_file_prefix",
    add_verbalizer="-vb",
    sampling_method="-sm",
    size_limit="-sl",
    steps="--max_train_steps",
    epochs="-e --n_epochs",
    batch_size="-ts --train_batch_size",
    grad_accum="--accumulate_steps",
    schedule="--lr_scheduler_type",
    warmup="--num_warmup_steps",
    out="--save_ckpt_dir",
    save_every="--saving_steps",
    patience="--early_stopping_patience",
    resume="-ckpt --from_checkpoint",
    init_from="--load_source_path",
    eval_batch_size="-es",
)


def build_parser() -> flags.Parser:
    """Add a flag with plain `flag(...)`. flags.Section says what .base, .fixed, .free and .once change."""
    parser = flags.Parser(__file__, __doc__, SPELLINGS)
    # fmt: off
    flag = parser.section("model")
    flag("--paper", **SWITCH, help="every flag that is left out is as in the authors' code: the table PAPER")
    flag.base("--model", type=place, help="Hub id or folder of a T5; left out, t5-small")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag.fixed("--frozen_dtype", **flags.FROZEN_DTYPE)
    flag("--enc_prompt_tokens", type=WHOLE, default=20, help="length of the encoder's prompt, L")
    flag("--bottle_neck", type=WHOLE, default=10, help="the prompt's rank, r; 0 is full rank")
    flag("--dec_prompt_tokens", type=WHOLE, default=0, help="length of a full-rank prompt for the decoder")
    flag.fixed("--prompt_init", choices=["text", "uniform", "vocab"], default="text", help="uniform is the paper's")
    flag.fixed("--prompt_text", help="to start from; left out, the task's name or a sentence of the labels")
    flag("--wording", choices=["t5", "plain"], default="t5", was="plain", help="t5: as T5 was trained on the task")
    flag("--classes", choices=["ranked", "written"], default="ranked", was="written", help="by likelihood, or as text")
    flag.fixed("--dropout", type=SHARE, default=0.0, help="replaces T5's dropout rate, which is 0.1")
    flag = parser.section("data")
    flag.fixed("--datasets", type=lambda text: names(text.lower()), help=f"with commas, of: {', '.join(TASKS)}")
    flag.free("--data", type=place, help="your table, or a folder of tasks")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag.fixed("--data_version", **flags.DATA_VERSION)
    flag.once("--cache_dir", help="where tokens are kept; left out, under --out")
    flag.fixed("--hold_out_test", **SWITCH, help="where test labels are secret, test on half of the validation split")
    flag.fixed("--text_fields", type=names, help="your inputs, by name or number from 0; left out, all others")
    flag.fixed("--label_field", help="your answers, by name or number from 0; left out, one such as label")
    flag.fixed("--label_names", type=names, help="words for your table's labels, in their sorted order")
    flag.fixed("--targets", choices=["words", "digits"], default="words", help="how T5 is to write a class")
    flag.fixed("--add_task_prefix", **BOOL, default=True, help="start each source with its task's name")
    flag.fixed("--add_verbalizer", **SWITCH, help="start each source with a legend of the labels")
    flag.fixed("--max_source_length", type=flags.number(int, 2), default=256, help="the prompt doesn't count")
    flag.fixed("--max_target_length", type=flags.number(int, 2), default=128, help="longer targets are cut")
    flag.fixed("--sampling_method", choices=SAMPLING, default="uniform", help="tasks by n, ln n, capped n, or equally")
    flag.fixed("--size_limit", type=COUNT, default=2**18, help="the cap on a task's size under --sampling_method t5")
    flag.fixed("--repeat_rare", type=REAL, default=0.0, was=0.0, help="a class k times rarer is drawn k^this as often")
    flag = parser.section("training")
    flag.free("--steps", type=flags.number(int, -1), default=-1, help="updates; -1: by --epochs")
    flag.free("--epochs", type=flags.number(float, 1e-9), default=10.0, help="over the data")
    flag.free("--batch_size", type=COUNT, default=16, help="per micro-batch on each rank")
    flag.free("--grad_accum", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--lr", type=REAL, default=0.3, help="peak learning rate")
    flag.fixed("--writing_weight", type=REAL, default=0.3, help="of the usual loss, beside that among ranked labels")
    flag.fixed("--scale_lr", **SWITCH, help="multiply --lr by the square root of the number of ranks")
    flag.fixed("--schedule", choices=flags.SCHEDULES, default="linear", help="after warm-up")
    flag.fixed("--warmup", type=REAL, default=0.1, help="updates, or a fraction when below 1")
    flag.fixed("--weight_decay", type=REAL, default=1e-5, help="decoupled, on all that is trained")
    flag.fixed("--adam_beta2", type=SHARE, default=0.95, was=0.999, help="low, since the first gradients are huge")
    flag.fixed("--max_grad_norm", type=REAL, default=0.05, help="low, as early gradients are huge; 0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", default="out/prompt_t5_ddp", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", type=WHOLE, default=10, help="updates between log lines; 0 is only at the end")
    flag.free("--eval_every", type=WHOLE, help="updates between validations; left out, 25 a run")
    flag.free("--save_every", type=WHOLE, default=100, help="updates between checkpoints; 0 is only at the end")
    flag.free("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 never does")
    flag.once("--resume", type=place, help="continue from this snapshot, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.once("--mode", dest="eval_only", type=is_eval_mode, default=False, help="train, or eval for --eval_only")
    flag.free("--eval_batch_size", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many examples of each split")
    flag.fixed("--eval_sample", choices=["mixed", "first"], default="mixed", was="first", help="of --eval_examples")
    flag.once("--generate", metavar="FILE", help="label each row of this file")
    flag.once("--probabilities", **SWITCH, help="and write JSON Lines, with each label's probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.preset = lambda args: {} if args.datasets else TABLE
    parser.paper = PAPER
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
    if args.scale_lr and "lr" not in origin(args).inherited:  # a checkpoint's is scaled already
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


if not TYPE_CHECKING:  # so that mypy still sees typos
    __getattr__ = released.forwarder("prompt_t5_ddp", globals())  # names that have moved

if __name__ == "__main__":
    main()
