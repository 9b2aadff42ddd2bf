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

import bisect
import copy
import functools
import itertools
import json
import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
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
from common import Args, UserError, listing, say, warn
from options import BOOL, COUNT, POSITIVE, REAL, SHARE, SWITCH, WHOLE
from readers import Files, Row

# ---- The method. B examples, sources of S and targets of T tokens, prompt length L and rank r, width d, K labels.


class Batch(NamedTuple):
    source: Tensor  # (B, S)
    mask: Tensor  # (B, S), true on real tokens
    shifted: Tensor  # (B, T), the decoder's input
    scored: Tensor  # places of the real targets among the B x T
    targets: Tensor  # those targets
    tree: LabelTree | None = None  # if the task's classes are ranked
    classes: Tensor | None = None  # (B,) and then the right one of each example


class Encoded(NamedTuple):
    states: Tensor  # (B, L + S, d)
    mask: Tensor  # (B, L + S)
    layers: Sequence[Tensor] = ()  # the states before each layer, and then the final ones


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
        self.stock = set(lm.parameters())  # the weights that --model brings back, which no checkpoint needs
        self.is_fast = False  # T5's layers run by our shorter way: see `choose_fast_path`
        self.use_prompts = True  # false in the copy that is the "no prompt" baseline
        self.extra: dict[str, Any] = {}  # the task's details, which checkpoints keep for `classify`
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

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> Encoded:
        """What the decoder needs of the source. The mask gains L leading ones, for cross-attention too."""
        x = self.embed(input_ids, self.encoder_prompt())  # (B, L + S, d)
        L = x.shape[1] - input_ids.shape[1]
        mask = F.pad(attention_mask.bool(), (L, 0), value=True)
        layers = run_encoder(self, x, mask)
        return Encoded(layers[-1], mask, layers)

    def decode(self, inputs: Tensor, encoded: Encoded, tree: LabelTree | None = None) -> Tensor:
        """(B, T, d): what the head reads after each of the inputs. The decoder prompt's outputs are left out."""
        x = self.embed(inputs, self.decoder_prompt)
        return run_decoder(self, x, encoded, tree)[:, -inputs.shape[1] :]

    def label_likelihoods(self, tree: LabelTree, encoded: Encoded) -> Tensor:
        """(B, K): the log-probability that T5 writes each label whole, and then stops.

        The labels' prefixes form a tree of N nodes, so that one pass of the decoder scores them all. For "not sure" and
        "not bad" it is fed `start not bad sure`, where `bad` and `sure` both stand third and don't see each other.
        Then s("not bad") = log p(not | start) + log p(bad | start not) + log p(end | start not bad).
        """
        if not self.is_fast:
            return likelihoods_one_by_one(self, tree, encoded)
        K, T = tree.tokens.shape
        prefixes = tree.inputs.expand(len(encoded.mask), -1)  # (B, N), the last token of each prefix of a label
        hidden = self.decode(prefixes, encoded, tree)  # (B, N, d)
        log_probs = log_probs_of(tree.tokens.flatten(), hidden, self.lm)  # (B, N, K T)
        places = torch.arange(K * T, device=prefixes.device).view(K, T)
        of_tokens = log_probs[:, tree.nodes, places]  # (B, K, T), each token at the node before it
        return (of_tokens * tree.real).sum(-1)  # `real` is false past a label's end

    def forward(self, batch: Batch, encoded: Encoded | None = None) -> Tensor:
        """The summed loss."""
        encoded = encoded or self.encode(batch.source, batch.mask)
        if batch.tree is None or batch.classes is None:  # a free text
            hidden = self.decode(batch.shifted, encoded).flatten(0, 1).index_select(0, batch.scored)
            return F.cross_entropy(self.lm.lm_head(hidden), batch.targets, reduction="sum")

        likelihoods = self.label_likelihoods(batch.tree, encoded)  # (B, K)
        ranking_loss = F.cross_entropy(likelihoods, batch.classes, reduction="sum")  # -log softmax(s)[right]
        # That alone would never teach T5 to write a label, as peft's `generate` has it do.
        writing_loss = F.nll_loss(likelihoods, batch.classes, reduction="sum")  # -s[right]
        return ranking_loss + self.args.writing_weight * writing_loss

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,  # (B, S)
        attention_mask: Tensor,  # (B, S)
        max_new_tokens: int = 20,
        encoded: Encoded | None = None,  # `encode` of those, if it is at hand
    ) -> Tensor:
        """Greedy. The decoder prompt goes into the cache with the start token, and is never fed again."""
        config = self.lm.config
        encoded = encoded or self.encode(input_ids, attention_mask)
        tokens = torch.full_like(input_ids[:, :1], config.decoder_start_token_id)
        x = self.embed(tokens, self.decoder_prompt)
        cache = None
        done = torch.zeros_like(tokens, dtype=torch.bool)
        while tokens.shape[1] <= max_new_tokens and not done.all():
            out = self.lm(**as_stock(encoded), decoder_inputs_embeds=x, cache=cache, use_cache=True)
            if out.get("cache") is None or cache is not None and out.cache is not cache:
                raise UserError(f"{type(self.lm).__name__} ignores `cache=`, so it can't generate: update its code")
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


def train(model: PromptT5, tokenizer: Any, data: Data, run: run_folder.Run) -> None:
    """`run` counts the steps, and keeps the log and the checkpoints."""
    args = model.args
    device = model.lm.device
    weights = [weight for weight in model.parameters() if weight.requires_grad]  # A and B
    optimizer = torch.optim.AdamW(weights, args.lr, (0.9, args.adam_beta2), weight_decay=args.weight_decay, fused=True)
    scaler = common.grad_scaler(args, device)  # it does nothing except in fp16
    run.start(optimizer, scaler)  # resumes, if --out has a checkpoint
    if run.step == 0 and has_useful_start(model):  # the start is best.pt until training beats it
        validate(model, tokenizer, data, run)
    sampler = Sampler(data.training, args)
    trees = label_trees(model, tokenizer)
    stock_models.use_cpu_tricks(model, args)  # faster dropout and feed-forward blocks on a CPU
    if args.compile:
        stock_models.compile_layers(model)
    ddp = common.data_parallel(model)

    batches = fetch(model, sampler, run.step + 1, trees)  # this rank's micro-batches
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The summed loss is divided by the whole step's number of target tokens, also where it is a loss over classes.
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
        tokens = common.summed(sum(batch.mask.sum() for batch in batches))
        batches = fetch(model, sampler, step + 1, trees)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the step's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)

        if run.due(args.log_every):
            run.log_training(loss, lr, grad_norm)
        if run.due(args.eval_every):
            validate(model, tokenizer, data, run)  # which writes best.pt
        if run.save_if_due() and "val" not in data.scored and not isinstance(model, Classifier):
            # A very small table has no validation split, so its latest weights count as best.
            # With a linear head (`Classifier`, below) `validate` saves them, once it has fitted the head.
            run.save_if_best(step)


def has_useful_start(model: PromptT5) -> bool:
    return model.args.prompt_init == "text" or isinstance(model, Classifier)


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
        return export(model, run)
    if args.eval_only:
        return report(final_results(model, tokenizer, data), run)

    plan_steps(model, data)
    train(model, tokenizer, data, run)
    if run.is_interrupted:
        return {}
    run.restore_best()
    results = report(final_results(model, tokenizer, data), run)
    export(model, run)
    run.end()
    return results


def prepare(run: run_folder.Run, device: torch.device) -> tuple[PromptT5, Any, Data]:
    """The model with its checkpoint's weights, the tokenizer, and the data if the job needs any."""
    args = run.args
    args.dtype = common.choose_dtype(args, device, allow_fp16=False)  # T5 overflows in fp16
    tokenizer = stock_models.load_tokenizer(args.model, args, split_special_tokens=True)
    if options.trains(args) and not run.resuming:
        forget_table(run)
    tasks = find_tasks(args, run.extra)
    data = Data({}, {})
    if not (args.generate or args.export):
        data, about = load_data(args, tokenizer, run.extra)
        run.check_data(about)
    model = build_model(args, run.extra).to(device)
    stock_models.check_vocabulary(tokenizer, model.lm)
    if args.prompt_init == "text" and args.enc_prompt_tokens and not run.saved:
        start_prompt(model, tokenizer, tasks)
    run.restore(model, tokenizer)
    if not options.trains(args):
        check_head(model, run.loaded_from or args.model)
    return model, tokenizer, data


def forget_table(run: run_folder.Run) -> None:
    """A new run takes only the prompt from --init_from, and not what is known of that run's classes."""
    run.extra.pop("table", None)
    run.extra["offsets"] = {}  # see `load_data`
    if run.saved:
        run.saved["model"] = {name: w for name, w in run.saved["model"].items() if not name.startswith("heads.")}


FEW_ROWS_STEPS = 60
HEAD_STEPS = 250


def plan_steps(model: PromptT5, data: Data) -> None:
    """Fills in --steps and --eval_every, where they were left out."""
    args = model.args
    K = len(model.heads[0].bias) if isinstance(model, Classifier) else 0  # the head's classes
    if args.steps < 0 and "val" not in data.scored and args.epochs is None:
        args.steps = FEW_ROWS_STEPS
    if args.steps < 0:
        rows = sum(len(examples.sources) for examples in data.training.values())
        args.steps = math.ceil((args.epochs or 10) * rows / common.global_batch(args))
        # A head finds topics at once. Two or three classes are often sentiment or entailment, which take longer.
        if K > 3 and args.epochs is None:
            args.steps = min(args.steps, HEAD_STEPS)
    if args.eval_every is None:  # fitting a head takes a pass over the training rows
        args.eval_every = max(args.steps // 25, HEAD_STEPS if K else 25)


def start_prompt(model: PromptT5, tokenizer: Any, tasks: dict[str, Task]) -> None:
    """From words that leave T5 doing what it does without them, or that tell it of the table's labels."""
    args = model.args
    text = " ".join(tasks)
    if "table" in tasks:
        labels = dict.fromkeys(class_targets(tasks["table"], args))
        text = f"summarize: {' '.join(labels)}"  # T5 knows no instructions, but this task makes it read for the gist
        if model.lm.config.is_gated_act:  # Flan-T5 would obey that, and write a summary
            text = f"Which of these is it: {', '.join(labels)}?"
        if not labels:
            text = f"Give the {tasks['table'].label_fields[0]}."
    text = args.prompt_text or text
    (tokens,) = readers.encode(tokenizer, [text], add_special_tokens=False)
    cut = f", cut from {len(tokens)} tokens to --enc_prompt_tokens" if len(tokens) > args.enc_prompt_tokens else ""
    say(f"the prompt starts as {text[:200]!r}{cut}")
    model.start_from(tokens)


# ---- Batches


class Training(NamedTuple):
    """A task's training examples."""

    sources: readers.Stored
    targets: readers.Stored
    classes: np.ndarray  # all 0 where the answers are free text

    def copies(self, power: float, K: int = 0) -> np.ndarray:
        """How often a row of each class is drawn. Many steps would otherwise hold no row of a rare class."""
        sizes = np.bincount(self.classes, minlength=K)
        return np.round((sizes.max() / sizes.clip(min=1)) ** power).astype(int)

    def with_rare_repeated(self, power: float) -> Training:
        picks = np.repeat(np.arange(len(self.classes)), self.copies(power)[self.classes])
        return Training(self.sources[picks], self.targets[picks], self.classes[picks])


SAMPLING: dict[str, Callable[[int, int], float]] = dict(  # a task's weight, from its size and --size_limit
    uniform=lambda n, limit: n, stratified=lambda n, limit: math.log(max(n, 2)), t5=min, unifiedqa=lambda n, limit: 1
)


class Sampler:
    """A step is examples of one task and of like length, so next to nothing is padded."""

    POOL = 50  # steps whose examples are sorted together

    def __init__(self, tasks: dict[str, Training], args: Args) -> None:
        self.tasks = {name: examples.with_rare_repeated(args.repeat_rare) for name, examples in tasks.items()}
        self.seed = args.seed
        self.size = common.global_batch(args)
        weigh = SAMPLING[args.sampling_method]
        weights = np.array([weigh(len(examples.sources), args.size_limit) for examples in self.tasks.values()])
        rng = np.random.default_rng([args.seed, 0, 1])
        self.draws = rng.choice(len(weights), args.steps + 1, p=weights / weights.sum())  # each step's task
        self.pool = functools.lru_cache(len(tasks))(self.sort_pool)

    def sort_pool(self, name: str, number: int, updates: int) -> np.ndarray:
        lengths = self.tasks[name].sources.lengths
        count = updates * self.size
        picks = common.order(len(lengths), self.seed, number * count, count)
        batches = picks[np.argsort(lengths[picks], kind="stable")].reshape(updates, self.size)
        return np.random.default_rng([self.seed, number, 2]).permutation(batches)

    def __getitem__(self, step: int) -> tuple[str, list[int]]:
        """A step's task, and the numbers of its examples."""
        task = self.draws[step - 1]
        name = list(self.tasks)[task]
        updates = min(max(len(self.tasks[name].sources) // self.size, 1), self.POOL)  # in one pool
        earlier = int(np.count_nonzero(self.draws[: step - 1] == task))  # steps of this task
        number, i = divmod(earlier, updates)
        return name, self.pool(name, number, updates)[i].tolist()


def fetch(model: PromptT5, sampler: Sampler, step: int, trees: dict[str, LabelTree]) -> list[Batch]:
    """This rank's micro-batches for a step. `trees` has the tasks whose classes are ranked."""
    name, picks = sampler[step]
    sources, targets, classes = sampler.tasks[name]
    batches = []
    for rows in map(np.array, common.share(common.chunks(picks, model.args.batch_size))):
        batch = collate(list(sources[rows]), list(targets[rows]), model.lm)
        batches.append(batch._replace(tree=trees.get(name), classes=common.to_device(classes[rows], model.lm.device)))
    return batches


def collate(sources: Sequence[Any], targets: Sequence[Any], lm: Any) -> Batch:
    source, mask = readers.pad(sources, lm.config.pad_token_id)
    target, real = readers.pad(targets, lm.config.pad_token_id)
    shifted = np.insert(target[:, :-1], 0, lm.config.decoder_start_token_id, axis=1)
    arrays = source, mask, shifted, np.flatnonzero(real), target[real]
    tensors: list[Any] = [common.to_device(array, lm.device) for array in arrays]
    return Batch(*tensors)


class LabelTree(NamedTuple):
    """K labels as a tree of N prefixes: see `PromptT5.label_likelihoods`."""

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
    nodes, real = readers.pad([[number[prefix] for prefix in path] for path in paths], 0)
    arrays = inputs, sees.sum(1) - 1, sees, nodes, readers.pad(labels, 0)[0], real
    return LabelTree(*(common.to_device(array, model.lm.device) for array in arrays))


def label_trees(model: PromptT5, tokenizer: Any) -> dict[str, LabelTree]:
    """Of the tasks whose classes are ranked."""
    args = model.args
    tasks = {name: task for name, task in find_tasks(args, model.extra).items() if is_ranked(task, args)}
    return {name: label_tree(encode_labels(task, tokenizer, args), model) for name, task in tasks.items()}


def is_ranked(task: Task, args: Args) -> bool:
    """Whether the decoder scores each label. Beside a head it does so only where that is cheap."""
    if has_head(task, args):
        return len(task.classes) <= FEW_CLASSES
    return args.classes != "written" and bool(task.classes)


# ---- The tasks


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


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
    t5: Wording = Wording()
    spellings: Sequence[str] = ()  # yet another way to write each class
    prepare: Callable[[Row], dict[str, str]] | None = None  # rewrites some fields
    target: Callable[[Row, str], str] | None = None  # makes the target from the row and its gold answer
    group: Callable[[Row], str] | None = None  # see Example
    names_referent: bool = False  # T5 writes a noun, and that decides the class
    headless: Sequence[str] = ()  # the columns of a download that has no header
    most_rows: int | None = None
    validates_on_test: bool = False
    is_exact: bool = False  # --exact_labels

    def spelling(self, label: Any) -> str:
        """Two labels are the same if this is."""
        return str(label).strip() if self.is_exact else plain(label)

    @property
    def classes(self) -> list[str]:
        """The labels that T5 chooses among. Several of a table's values may share one."""
        return [] if self.names_referent else list(dict.fromkeys(self.labels))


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
             prepare=star_pronoun, names_referent=True, group=lambda row: row.text("span1_text"),
             target=lambda row, gold: row.text("span1_text") if gold == "true" else ""),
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
OTHER_COLUMNS += ["id", "qid"]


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
    task = TASKS[name]
    if task.subset and "subset" in getattr(source, "column_names", []):  # much faster than row by row
        source = source.select(np.flatnonzero(np.array(source["subset"][:]) == task.subset))
    columns = [*task.fields, *task.label_fields, *OTHER_COLUMNS]
    if task.headless and isinstance(source, Files) and re.match(r"[^\t]*\t[01]\t", readers.start_of(source[0])):
        columns = [*task.headless]
    rows = []
    records = readers.read_rows(source, columns, only=True)
    for row in itertools.islice(records, task.most_rows):
        with common.blame(f"{row.where}: not in the shape of {name}"):
            if row.get("subset", task.subset) == task.subset:
                rows += [row if fields is row else Row(fields, row.where) for fields in flatten(row)]
    if next(records, None):
        say(f"{name}: dropped all past the first {len(rows):,}, as the paper does")
    return rows


def mrqa_splits(name: str, files: list[Path], args: Args) -> dict[str, Any]:
    """As MRQA ships them: train/NewsQA.jsonl.gz and dev/NewsQA.jsonl.gz."""
    val = [path for path in files if re.search("dev|val", str(path.relative_to(args.data)), re.I)]
    train = [path for path in files if path not in val]
    if len(train) != 1 or len(val) > 1:
        raise UserError(f"which files in {args.data} are for {name}? Name one with --data, and one with --val_data")
    if args.val_data:
        val = [Path(args.val_data)]
    return {split: Files(paths) for split, paths in dict(train=train, val=val).items() if paths}


def find_sources(name: str, args: Args) -> dict[str, Any]:
    """The splits of a benchmark task: on the Hub, or in the folder or files under --data that bear its name."""
    if not args.datasets:
        return readers.find_splits(args) if args.data else demo_splits()
    task = TASKS[name]
    root = Path(args.data or "")
    below = []
    if args.data and root.is_dir():
        below = sorted([*root.glob("*"), *root.glob("*/*")])
    folders = [str(path) for path in below if path.is_dir() and re.sub(r"[\W_]", "", path.name.lower()) == name]
    if task.subset and not folders:
        stem = task.subset.lower().removesuffix("short")
        if files := [path for path in below if stem in path.name.lower()]:
            return mrqa_splits(name, files, args)
    if not folders and args.data and len(args.datasets) > 1:
        raise UserError(f"{root} has no folder for {name}")
    sources = readers.find_splits(args, folders[0] if folders else args.data or task.hub)
    if task.validates_on_test and "val" not in sources and "test" in sources:
        sources["val"] = sources.pop("test")
    return sources


# ---- A table of your own, as a task

LABEL_COLUMNS = "label labels target class category sentiment answer output answers".split()
ID_COLUMN = r"(.*[ _])?id|qid|idx|index"
DEMO_TOPICS = dict(
    food="pizza soup bread cheese pasta salad cake rice butter chicken sandwich chocolate",
    sport="football tennis golf hockey basketball baseball soccer rugby cricket boxing volleyball skiing",
    music="guitar piano jazz violin opera song concert drum choir melody orchestra album",
)
SENTENCES = "I was thinking about {}.|Tell me more about {}.|My sister loves {}.|We talked about {} all day.".split("|")
SENTENCES += ["Is {} popular here?", "There is a new book on {}.", "He knows nothing about {}.", "Today it is all {}."]


def demo_splits() -> dict[str, Any]:
    """Validation has sentences that training hasn't."""
    rows = [
        dict(message=sentence.format(word), label=topic)
        for sentence in SENTENCES
        for topic, words in DEMO_TOPICS.items()
        for word in words.split()
    ]
    return dict(train=rows[72:], val=rows[:72])


def plain(label: Any) -> str:
    """Labels are the same whatever their case, spaces, underscores and Unicode form, and +1.0 is 1."""
    text = unicodedata.normalize("NFC", str(label)).lower().replace("_", " ")
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", " ".join(text.split()))


def table_rows(source: Any, args: Args) -> list[Row]:
    """A column that only some rows lack is empty there."""
    columns = [*(args.text_fields or []), *([args.label_field] if args.label_field else LABEL_COLUMNS)]
    rows = list(readers.read_rows(source, columns))
    if not rows:
        raise UserError(f"{source} is empty")
    for column in {name for row in rows for name in row}:
        for row in rows:
            row.setdefault(column, "")
    return rows


def text_columns(rows: list[Row], label: str) -> list[str]:
    """All but the label and ids. One with few values may be a second label, and give the first away."""
    columns = dict.fromkeys(name for row in rows for name in row)
    others = [name for name in columns if name != label and not re.fullmatch(ID_COLUMN + "|unnamed.*", name)]
    few = [name for name in others if len({str(row[name]) for row in rows}) <= min(len(rows) // 2, 200)]
    if few and len(others) > 1:
        texts = ",".join(name for name in others if name not in few) or others[0]
        everything = shlex.quote(",".join(others))
        advice = f"pass --text_fields {shlex.quote(texts)} or, to read all, --text_fields {everything}"
        raise UserError(f"{listing(few)} has few values, and may give the label away: {advice}")
    return others


def has_several_answers(row: Row, field: str) -> bool:
    """As in SQuAD. A list under another name may be several labels, which no prompt here learns."""
    return isinstance(row[field], dict) or (isinstance(row[field], list) and field == "answers")


def table_answers(row: Row, field: str) -> list[str]:
    """The first is trained on, and all are right."""
    answers = row.texts(field) if has_several_answers(row, field) else [row.text(field).strip()]
    return [answer for answer in dict.fromkeys(answers) if answer]


def describe_table(sources: dict, _: None, args: Args, about: dict) -> list:
    """`about` gets the table's Task, from its columns and the labels that occur."""
    rows = table_rows(next(iter(sources.values())), args)
    usual = next((name for name in LABEL_COLUMNS if name in rows[0]), "")
    label = (args.label_field or usual).strip().lower()
    fields = []
    if label:
        fields = [name.lower() for name in args.text_fields or text_columns(rows, label)]
    if not fields:
        raise UserError(f"{rows[0].where}: pass --label_field and --text_fields; found: {', '.join(rows[0])}")
    about["table"] = dict(hub="", fields=fields, labels=[], metrics=QA.split(), label_fields=[label])
    about["table"]["is_exact"] = args.exact_labels

    spellings = Counter(answer for row in rows for answer in table_answers(row, label)[:1])
    same = str if args.exact_labels else plain
    spelled = {same(word): word for word, _ in reversed(spellings.most_common())}  # the commonest spelling wins
    is_numeric = all(re.fullmatch(r"[-+]?\d+(\.\d+)?", value) for value in spelled)
    values = sorted(sorted(spelled), key=float if is_numeric else str)
    counts = Counter(map(same, spellings.elements()))
    say(f"reading {', '.join(fields)} as the text, and {label} as the answer, with {len(values):,} values")
    warn_of_odd_labels(label, values, is_numeric)

    most_classes = min(max(len(rows) // 2, 2), 200)
    if args.label_names:
        values = named_values(values, args.label_names)
        about["table"] |= describe_classes(args.label_names, values, counts)
    elif has_several_answers(rows[0], label) or not 1 < len(values) <= most_classes:
        say("these are not classes, so the answers are free text")
    else:
        about["table"] |= describe_classes([spelled[value] for value in values], values, counts)
    return []


def warn_of_odd_labels(field: str, values: list[str], is_numeric: bool) -> None:
    if is_numeric and len(values) > 10 and "." in "".join(values):
        warn(f"{field} holds scores, but this is no regression, and a near miss is wrong: round them to a few classes")
    if not is_numeric and (mixed := next(mixes_of_labels(values), None)):
        advice = "for multi-label data, train a separate run for each label"
        warn(f"{field} has several labels in a cell, as in {mixed!r}, and each combination is a class: {advice}")


def mixes_of_labels(values: list[str]) -> Iterator[str]:
    """Those whose parts, between marks of any one kind, are labels too or come in another order elsewhere."""

    def bare(text: str) -> str:
        return re.sub(r"^\W+|\W+$", "", plain(text))

    known = set(map(bare, values))
    orders: dict[frozenset[str], list[str]] = {}
    for value in values:
        for mark in set(re.findall(r"\W", value)):
            parts = [part for part in map(bare, value.split(mark)) if part]
            is_reordered = mark != " " and orders.setdefault(frozenset(parts), parts) != parts
            if len(known.intersection(parts)) > 1 or is_reordered:
                yield value


def named_values(values: list[str], label_names: list[str]) -> list[str]:
    """The table's value for each of --label_names."""
    indices = [str(i) for i in range(len(label_names))]
    if "0" in values and set(values) <= set(indices):  # then a number may be absent
        values = indices
    if len(label_names) != len(values):
        raise UserError(f"--label_names needs a word for each of the labels {listing(values, 20)}")
    pairs = zip(values, label_names, strict=True)
    say("labels: " + ", ".join(f"{value} is {name}" for value, name in pairs))
    return values


def describe_classes(labels: list[str], values: list[str], rows: Counter[str]) -> dict[str, Any]:
    """The fields of a Task that go by its classes. `rows` counts each of the values."""
    label_of = dict(zip(values, labels, strict=True))
    sizes = Counter(label_of[value] for value in rows.elements()).most_common()
    counts = [f"{name} {size:,}" for name, size in reversed(sizes)]
    say(f"rows in each class: {listing(counts, 20)}")  # so that a typo shows
    metrics = ["accuracy", "f1" if len(set(labels)) == 2 else "macro_f1"]
    _, largest = sizes[0]
    rarest, smallest = sizes[-1]
    if 2 * smallest < largest:  # accuracy would favour a prompt that never names the rare class
        return dict(labels=labels, values=values, metrics=metrics[::-1], positive=rarest)
    return dict(labels=labels, values=values, metrics=metrics)


def find_tasks(args: Args, extra: dict[str, Any]) -> dict[str, Task]:
    """`extra` is kept in checkpoints. A table leaves its task there."""
    if args.datasets:
        return {name: TASKS[name] for name in args.datasets}
    if "table" not in extra:
        flags = "text_fields label_field label_names exact_labels"
        extra["table"] = readers.cached(describe_table, find_sources("table", args), None, args, flags)[1]["table"]
    task = Task(**extra["table"])
    if len(args.text_fields or task.fields) != len(task.fields):
        raise UserError(f"--text_fields needs a column for each that the run was trained on: {', '.join(task.fields)}")
    return dict(table=task._replace(label_fields=[args.label_field.strip().lower()]) if args.label_field else task)


# ---- --classes head: a linear classifier on the encoder's states. It is our addition, for a table of classes

FEW_CLASSES = 8  # up to so many, the decoder ranks the labels too
SHRINKAGE = 0.6  # of the covariance, towards a multiple of the identity
HEAD_ROWS = 20_000  # the most that it is fitted to


def has_head(task: Task, args: Args) -> bool:
    return args.classes == "head" and bool(task.classes) and not task.hub


class Head(nn.Module):
    """It is fitted in closed form, so all of its tensors are buffers."""

    def __init__(self, K: int, d: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(3, d))
        self.weight = nn.Buffer(torch.zeros(K, 3 * d))
        self.bias = nn.Buffer(torch.zeros(K))
        self.label_weight = nn.Buffer(torch.zeros(()))  # of the decoder's log-likelihood of each label
        self.prompt_sample = nn.Buffer(torch.zeros(d))  # of the prompt under which it was fitted

    def features(self, means: Tensor) -> Tensor:
        return F.normalize(means - self.centre, dim=-1).flatten(1)  # (B, 3 d)


class Classifier(PromptT5):
    """score(class) = head(mean states of the text) + label_weight * log p(label), in place of log p(label) alone.

    With few classes the prompt trains as without a head. With many it trains through the head, and needs no decoder.
    """

    def __init__(self, lm: Any, args: Args, K: int) -> None:
        super().__init__(lm, args)
        self.heads: Any = nn.ModuleList(Head(K, lm.config.d_model) for _ in range(2))  # without the prompt, and with

    def evidence(self, batch: Batch, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """(B, 3, d) weighted means over the source, at the first, middle and last layer, and (B, K) log p(label)."""
        layers = encoded.layers[0], encoded.layers[len(encoded.layers) // 2], encoded.states
        S = batch.mask.shape[1]
        states = torch.stack([layer[:, -S:].float() for layer in layers], dim=1)  # (B, 3, S, d)
        rarity = batch.source.where(batch.mask, 1).log().sqrt()  # (B, S). T5's ids go from common tokens to rare ones
        shares = rarity / rarity.sum(1, keepdim=True)
        means = (states * shares[:, None, :, None]).sum(2)
        if batch.tree and self.use_prompts:
            return means, self.label_likelihoods(batch.tree, encoded).log_softmax(-1)
        return means, means.new_zeros(len(means), len(self.heads[0].bias))

    def class_scores(self, batch: Batch, encoded: Encoded) -> Tensor:
        head = self.heads[self.use_prompts]
        means, likelihoods = self.evidence(batch, encoded)
        with torch.autocast(means.device.type, enabled=False):
            return F.linear(head.features(means), head.weight, head.bias) + head.label_weight * likelihoods

    def forward(self, batch: Batch, encoded: Encoded | None = None) -> Tensor:
        if batch.tree or batch.classes is None:
            return super().forward(batch, encoded)
        scores = self.class_scores(batch, self.encode(batch.source, batch.mask))
        return F.cross_entropy(scores, batch.classes, reduction="sum")


def discriminant(x: Tensor, classes: Tensor, K: int) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis of (N, D) rows: the (K, D) weight and the bias, without the classes' priors."""
    members = F.one_hot(classes, K).to(x.dtype)  # (N, K)
    means = members.T @ x / members.sum(0).clamp(min=1)[:, None]  # (K, D)
    residuals = x - means[classes]
    covariance = residuals.T @ residuals / len(x)
    sphere = covariance.diagonal().mean().clamp(min=1e-6) * torch.eye(len(covariance))
    weight = torch.linalg.solve(covariance.lerp(sphere, SHRINKAGE), means.T).T
    return weight, -0.5 * (weight * means).sum(1)


def calibrate(held_out: Tensor, likelihoods: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of two (N, K) scores, and each class's offset, that make their sum the log of a probability."""
    priors = (torch.bincount(classes, minlength=held_out.shape[1]) + 1e-3).log()
    spread = held_out.std(1).mean().clamp(min=1e-6)
    free = torch.zeros(2 + len(priors), requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=100, line_search_fn="strong_wolfe")

    def fitted() -> tuple[Tensor, Tensor, Tensor]:
        return free[0].exp() / spread, free[1].sigmoid(), priors + free[2:]

    def loss() -> Tensor:
        optimizer.zero_grad()
        scale, label_weight, offsets = fitted()
        scores = scale * held_out + label_weight * likelihoods + offsets
        total = F.cross_entropy(scores, classes, reduction="sum") + free.square().sum()  # a few rows change little
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return fitted()


@torch.no_grad()
def fit_head(model: Classifier, tokenizer: Any, training: Training) -> None:
    """To the training rows, under today's prompt. The first call also fits the baseline, which has no prompt."""
    if model.use_prompts and not model.heads[0].bias.any():
        fit_head(without_prompts(model), tokenizer, training)
    picks: Any = common.permutation(len(training.classes), 0, 0)[:HEAD_ROWS]
    picks = picks[np.argsort(training.sources.lengths[picks], kind="stable")]
    tree = label_trees(model, tokenizer).get("table")
    found = []
    for rows in map(np.array, common.progress(common.share(common.chunks(picks, 32)), "fitting the head")):
        batch = collate(list(training.sources[rows]), list(training.targets[rows]), model.lm)._replace(tree=tree)
        with common.autocast(model.args, model.lm.device):
            evidence = model.eval().evidence(batch, model.encode(batch.source, batch.mask))
        found.append((rows.tolist(), *(tensor.cpu() for tensor in evidence)))
    numbers, *parts = zip(*sorted(common.gather(found), key=lambda part: part[0]), strict=True)
    means, likelihoods = map(torch.cat, parts)
    classes = torch.tensor(training.classes[np.concatenate(numbers)])

    head = model.heads[model.use_prompts]
    K = len(head.bias)
    head.centre.copy_(means.mean(0))
    x = head.features(means.to(head.centre)).cpu()
    held_out = torch.zeros(len(x), K)  # on its own rows the head would be far too sure, so cross-validate
    for fold in (classes.argsort(stable=True)[i::5] for i in range(5)):
        rest = ~torch.isin(torch.arange(len(x)), fold)
        held_out[fold] = F.linear(x[fold], *discriminant(x[rest], classes[rest], K))
    scale, label_weight, offsets = calibrate(held_out, likelihoods, classes)
    weight, bias = discriminant(x, classes, K)
    head.weight.copy_((scale * weight).half())  # as an export has it
    head.bias.copy_(scale * bias + offsets)
    head.label_weight.copy_(label_weight)
    head.prompt_sample.copy_(model.encoder_prompt().sum(0))


def check_head(model: PromptT5, path: Any) -> None:
    """Between two validations the prompt moves on, and the head doesn't."""
    if isinstance(model, Classifier):
        head = model.heads[1]
        if not head.bias.any() or not torch.allclose(head.prompt_sample, model.encoder_prompt().sum(0), 1e-2, 0.1):
            raise UserError(f"{path} has no head that is fitted to its prompt: use a run's best.pt, or train it on")


# ---- From rows to examples


class Example(NamedTuple):
    source: str
    target: str  # to train on. WSC's wrong candidates have none
    golds: list[str]  # the right answers
    group: str = ""  # MultiRC's question, or WSC's candidate
    id: Any = None  # the row's own
    source_ids: Any = ()
    target_ids: Any = ()
    fields: Sequence[str] = ()  # the parts of a table's source, until it is tokenised


class Data(NamedTuple):
    training: dict[str, Training]  # by task
    scored: dict[str, dict[str, list[Example]]]  # by split, then by task


def wording(task: Task, args: Args) -> Wording:
    return task.t5 if args.wording == "t5" else Wording()


def class_targets(task: Task, args: Args) -> list[str]:
    """What T5 is to write for each of the task's labels."""
    if args.targets == "digits":
        return [str(task.labels.index(word) if args.classes != "written" else i) for i, word in enumerate(task.labels)]
    return names(wording(task, args).labels) or [word if task.is_exact else word.lower() for word in task.labels]


def source_parts(name: str, task: Task, row: Row, args: Args) -> list[str]:
    own = wording(task, args)
    values = task.prepare(row) if task.prepare else {}
    for field, column in zip(task.fields, args.text_fields or task.fields, strict=True):  # a later table may rename
        if field not in values:
            values[field] = row.text(column, *ALIASES.get(column, [])).strip()
    parts = []
    if args.add_task_prefix and task.hub:
        parts.append(name if own.prefix is None else own.prefix)
    if args.add_verbalizer and task.classes:  # no curly braces: T5's vocabulary lacks them
        legend = [f"{i} is {word}" for i, word in enumerate(task.labels)] if args.targets == "digits" else task.labels
        parts.append(f"labels: {', '.join(legend)}.")
    for field in own.fields.split() or task.fields:
        shown, ours = field.split("=") if own.fields and "=" in field else (field, field)
        parts.append(f"{shown}: {own.clean(values[ours])}")
    return [part for part in parts if part]


def source_text(name: str, task: Task, row: Row, args: Args) -> str:
    return " ".join(source_parts(name, task, row, args))


def make_example(name: str, task: Task, row: Row, args: Args) -> Example:
    """With no answer yet. A benchmark's source is cut as its published scores had it, and so needs no `fields`."""
    parts = source_parts(name, task, row, args)
    return Example(" ".join(parts), "", [], id=row_id(row), fields=() if task.hub else parts)


def label_map(task: Task) -> dict[str, str]:
    """The label for each way that the data may write one."""
    ways = task.labels, task.spellings, task.values or range(len(task.labels))
    return {task.spelling(key): label for keys in ways for key, label in zip(keys, task.labels, strict=False)}


def gold_answers(task: Task, row: Row, labels: dict[str, str]) -> list[str]:
    """Empty where the label is secret or blank. `labels` is the task's `label_map`."""
    if task.hub and "token_f1" in task.metrics:
        return list(dict.fromkeys(row.texts("answers"))) if "answers" in row else []
    field = next((field for field in task.label_fields if field in row and field not in task.fields), None)
    if field and not task.hub and has_several_answers(row, field):
        return table_answers(row, field)
    value = row.text(field).strip() if field else ""
    if task.spelling(value) in labels:
        return [labels[task.spelling(value)]]
    if not value or (task.hub or labels) and plain(value) in ("-1", "-"):
        return []
    if labels:
        raise UserError(f"{row.where}: the label {value!r} is none of: {listing(labels, 20)}")
    return [value]


def row_id(row: Row) -> Any:
    found = next((row[name] for name in row if re.fullmatch(ID_COLUMN, name)), None)
    return found if isinstance(found, int | str | dict | None) else str(found)


def has_text(task: Task, row: Row, args: Args) -> bool:
    return bool(task.hub) or any(row.text(column).strip() for column in args.text_fields or task.fields)


def read_examples(name: str, task: Task, split: str, source: Any, args: Args) -> list[Example]:
    rows = task_rows(name, source) if task.hub else table_rows(source, args)
    labels = label_map(task)
    if split == "test" and not any(gold_answers(task, row, labels) for row in rows):
        say(f"{name} test: dropped all {len(rows):,}, which have no labels; see --hold_out_test")
        return []
    blank = [row for row in rows if not has_text(task, row, args)]
    if len(blank) == len(rows):
        raise UserError(f"{name} {split}: no row has any text in {', '.join(task.fields)}: see --text_fields")
    if blank:
        warn(f"{name} {split}: {len(blank):,} of {len(rows):,} rows have no text, the first at {blank[0].where}")
    if task.classes and not task.hub:
        warn_of_merged_labels(split, task, rows)
    targets = dict(reversed([*zip(task.labels, class_targets(task, args), strict=True)]))
    examples = []
    for row in readers.naming_columns(name, rows):
        golds = gold_answers(task, row, labels)
        if not golds:
            raise UserError(f"{row.where}: no value for the label (-1 stands for none); found: {', '.join(row)}")
        target = task.target(row, golds[0]) if task.target else targets.get(golds[0], golds[0])
        group = task.group(row) if task.group else ""
        examples.append(make_example(name, task, row, args)._replace(target=target, golds=golds, group=group))
    return examples


def warn_of_merged_labels(split: str, task: Task, rows: list[Row]) -> None:
    """They may be one label as different people typed it, or two, as Mb and MB are."""
    (field,) = task.label_fields
    trained = {task.spelling(label): label for label in task.labels}
    spellings: dict[str, Counter[str]] = {}
    for word in (row.text(field).strip() for row in rows if field in row):
        same = task.spelling(word)
        spellings.setdefault(same, Counter({trained.get(same, word): 0}))[word] += 1
    for counts in spellings.values():
        if len(counts) > 1:
            merged = " and ".join(f"{word!r} ({count:,} rows)" for word, count in counts.items())
            warn(f"{split}: {merged} count as one class. To keep them apart, train with --exact_labels")


def grouped(examples: list[Example]) -> list[list[Example]]:
    """The answers to one MultiRC question stay together."""
    return [list(group) for _, group in itertools.groupby(examples, lambda example: example.group or id(example))]


def split_examples(name: str, task: Task, sources: dict[str, Any], args: Args, about: dict) -> dict[str, list[Example]]:
    groups = {}
    inputs = {}
    for split, source in sources.items():
        groups[split] = grouped(read_examples(name, task, split, source, args))
        inputs[split] = [group[0].source for group in groups[split]]
    least = max(200, 10 * len(task.classes)) if has_head(task, args) else 200
    has_few_rows = sum(map(len, groups.get("train", []))) < least
    is_only_task = len(args.datasets or []) < 2
    if task.classes and has_few_rows and is_only_task and not args.hold_out_test:
        inputs.setdefault("val", [])  # with under 20 rows to choose by, chance would pick the best weights
    classes = [group[0].golds[0] for group in groups.get("train", [])] if task.classes else []
    places = readers.divide(inputs, about, args.split_seed, 0.1, classes)
    for group, place in zip(groups.pop("train", []), places, strict=True):
        groups.setdefault(place, []).append(group)
    if args.hold_out_test and not groups.get("test"):
        whole = groups["val"]
        shuffled = common.permutation(len(whole), 0, 2**31).tolist()  # the same half for every seed
        held = set(shuffled[: math.ceil(len(whole) / 2)])
        groups["val"] = [group for i, group in enumerate(whole) if i not in held]
        groups["test"] = [group for i, group in enumerate(whole) if i in held]
    return {split: [*itertools.chain(*groups[split])] for split in readers.SPLITS if groups.get(split)}


def mixed_sample(title: str, examples: list[Example], most: int | None) -> list[Example]:
    """With each class in its share, since a file may be sorted by class."""
    if most and len(examples) > most:
        groups = sorted(grouped(examples), key=lambda group: group[0].golds)
        count = math.ceil(most * len(groups) / len(examples))
        picks = ((np.arange(count) + 0.5) * len(groups) / count).astype(int)
        chosen = {id(example) for i in picks for example in groups[i]}
        examples = sorted(examples, key=lambda example: id(example) not in chosen)
    return readers.first_of(title, examples, most)


def with_tokens(title: str, task: Task, examples: list[Example], tokenizer: Any, args: Args) -> Iterator[Example]:
    S = args.max_source_length
    T = args.max_target_length
    tail = min(wording(task, args).tail, S // 2)
    cut = 0
    for chunk in common.chunks(examples, 1000):
        sources = readers.encode(tokenizer, [readers.clip(example.source, S) for example in chunk])
        targets = readers.encode(tokenizer, [readers.clip(example.target, T) for example in chunk])
        for example, source, target in zip(chunk, sources, targets, strict=True):
            cut += len(source) > S or len(target) > T
            target = target[:-1][: T - 1] + target[-1:] if example.target else []  # the end token stays
            if len(source) > S and len(example.fields) > 1:
                source = cut_longest(example.fields, S - 1, tokenizer) + source[-1:]
            source = source[:-tail][: S - tail] + source[-tail:]
            yield example._replace(source_ids=source, target_ids=target, fields=())
    if title:
        say(f"{title}: kept {len(examples):,}, truncated {cut:,} of them")


def cut_longest(fields: Sequence[str], room: int, tokenizer: Any) -> list[int]:
    """Each field keeps as many tokens as the room allows all to, so a question outlasts the passage before it."""
    texts = [fields[0], *(" " + field for field in fields[1:])]
    rows = readers.encode(tokenizer, [readers.clip(text, room) for text in texts], add_special_tokens=False)
    first_too_many = bisect.bisect(range(room + 1), room, key=lambda most: sum(min(len(row), most) for row in rows))
    return [token for row in rows for token in row[: first_too_many - 1]]


def encode_labels(task: Task, tokenizer: Any, args: Args) -> list[list[int]]:
    """The tokens of each class, in the order of `task.classes`."""
    targets = [class_targets(task, args)[task.labels.index(label)] for label in task.classes]
    labels = readers.encode(tokenizer, targets)
    for target, ids in zip(targets, labels, strict=True):
        if len(ids) > args.max_target_length or plain(tokenizer.decode(ids, skip_special_tokens=True)) != plain(target):
            raise UserError(f"T5 can't write the label {target!r}: pass --label_names, or --targets digits")
    return labels


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, list[int]]]:
    """A task's training sources and targets in turn. `about` gets their classes, and the examples to evaluate."""
    name = args.name
    task = find_tasks(args, dict(table=args.table))[name]
    labels = encode_labels(task, tokenizer, args)
    splits = split_examples(name, task, sources, args, about)
    first = next(iter(splits.values()))
    readers.check_unknown(f"{name}'s texts", [re.sub(r"\S+: ", "", e.source[:1000]) for e in first], tokenizer)
    readers.check_unknown(f"{name}'s answers", [example.target for example in first], tokenizer)
    training = [example for example in splits.pop("train", []) if example.target]
    if "val" not in splits and training:
        say(f"{name} has too few rows to hold any out. All are trained on, and the last weights are kept")
        splits["train"] = training
    about["classes"] = [task.classes.index(example.golds[0]) if task.classes else 0 for example in training]
    about["longest"] = max(map(len, labels), default=0)  # generation stops there
    title = f"{name} train" if training else ""
    for example in with_tokens(title, task, training, tokenizer, args):
        about["longest"] = max(about["longest"], len(example.target_ids))
        yield "train", example.source_ids
        yield "train", example.target_ids
    about["scored"] = {}
    for split, examples in splits.items():
        sample = mixed_sample(f"{name} {split}", examples, args.eval_examples)
        title = "" if split == "train" else f"{name} {split}"
        about["scored"][split] = list(with_tokens(title, task, sample, tokenizer, args))
    watched = about["scored"].get("val") or about["scored"].get("train", [])
    about["examples"] = common.digest([example[:2] for example in training + watched])


def load_data(args: Args, tokenizer: Any, extra: dict[str, Any]) -> tuple[Data, dict[str, Any]]:
    """The splits, and their fingerprints. `extra` gains the length of each task's longest target."""
    flags = "datasets text_fields label_field targets wording classes add_task_prefix add_verbalizer split_seed"
    flags += " max_source_length max_target_length hold_out_test eval_examples"
    data = Data({}, {})
    abouts = []
    for name, task in find_tasks(args, extra).items():
        sources = find_sources(name, args)
        stored, about = readers.cached(tokenise, sources, tokenizer, args, flags, name=name, table=extra.get("table"))
        if options.trains(args):
            if "train" not in stored:
                raise UserError(f"no training example of {name} is left")
            data.training[name] = Training(stored["train"][::2], stored["train"][1::2], np.array(about["classes"]))
            extra["longest"] = extra.get("longest", {}) | {name: about["longest"]}
            if "offsets" in extra:  # a class that is drawn twice as often would seem twice as likely
                extra["offsets"][name] = (
                    -np.log(data.training[name].copies(args.repeat_rare, len(task.classes)))
                ).tolist()
        for split, examples in about["scored"].items():
            data.scored.setdefault(split, {})[name] = [Example(*fields) for fields in examples]
        abouts.append(about)
    if len(abouts) > 1:
        held = [about["hold_out"] for about in abouts if "hold_out" in about]
        about = about | dict(
            examples=common.digest([one["examples"] for one in abouts]),
            hold_out=held or None,
            held_keys=[key for one in abouts for key in one.get("held_keys", [])],
            inputs=functools.reduce(run_folder.with_earlier, [one["inputs"] for one in abouts]),
        )
    about["sizes"] = {split: f"{sum(map(len, tasks.values())):,} rows" for split, tasks in data.scored.items()}
    return data, about


# ---- Building the model, and a shorter way through T5's layers


def load_t5(args: Args) -> Any:
    config = stock_models.from_pretrained(transformers.AutoConfig, args.model, args)
    if "t5" not in config.model_type or "gemma" in config.model_type:
        raise UserError(f"--model {args.model} is a {config.model_type}, not a T5: try google-t5/t5-small")
    if args.dropout is not None:
        config.dropout_rate = args.dropout
    if getattr(config, "decoder_start_token_id", None) is None:  # as in a bare T5Config
        config.decoder_start_token_id = config.pad_token_id
    lm = stock_models.load_model(transformers.AutoModelForSeq2SeqLM, args, frozen=True, config=config)
    stock_models.keep_head_precise(lm)
    return lm


def wrap(lm: Any, args: Args, extra: dict[str, Any]) -> PromptT5:
    """`extra` is the checkpoint's, and has a table's task."""
    task = find_tasks(args, extra).get("table") if "table" in extra else None
    model = Classifier(lm, args, len(task.classes)) if task and has_head(task, args) else PromptT5(lm, args)
    model.extra = extra
    return model.eval()


def build_model(args: Args, extra: dict[str, Any] | None = None) -> PromptT5:
    model = wrap(load_t5(args), args, {} if extra is None else extra)
    choose_fast_path(model)
    return model


@torch.no_grad()
def choose_fast_path(model: PromptT5) -> None:
    """It is taken only if it gives this very model's result. In fp16 the original layers guard against overflow."""
    source = torch.arange(10, 26).view(2, 8)

    def output(is_fast: bool) -> Tensor:
        model.is_fast = is_fast
        with common.autocast(model.args, source.device):
            encoded = model.encode(source, source < 23)
            return model.decode(source[:, :3], encoded).float()

    error = math.inf
    with suppress(AttributeError, TypeError):  # as LongT5's layers raise
        stock = output(is_fast=False)
        ours = output(is_fast=True)
        error = float((ours - stock).norm() / stock.norm())
    tolerance = dict(fp32=1e-4, bf16=0.05, fp16=0)[model.args.dtype]
    model.is_fast = error < tolerance


def as_stock(encoded: Encoded) -> dict[str, Any]:
    return dict(encoder_outputs=(encoded.states,), attention_mask=encoded.mask.long())


def run_encoder(model: PromptT5, x: Tensor, mask: Tensor) -> Sequence[Tensor]:
    encoder = model.lm.encoder
    if not model.is_fast or model.args.compile:  # it is the original layers that are compiled
        return encoder(inputs_embeds=x, attention_mask=mask.long(), output_hidden_states=True).hidden_states
    # All layers share one bias, which gives the positions. The padding is hidden in that, and not again in each layer.
    bias = position_bias(encoder, x).where(mask[:, None, None], -math.inf)  # (B, heads, L + S, L + S)
    return run_layers(encoder, x, bias)


def run_decoder(model: PromptT5, x: Tensor, encoded: Encoded, tree: LabelTree | None) -> Tensor:
    lm = model.lm
    if not model.is_fast:  # by a hook, so as not to miss the rescaling that T5 has and Flan-T5 lacks
        read = []
        with common.hooked(lm.lm_head, before=lambda hidden: read.append(hidden) or hidden[:, :0]):  # type: ignore[func-returns-value]
            lm(**as_stock(encoded), decoder_inputs_embeds=x, use_cache=False)
        return read[0]
    bias = position_bias(lm.decoder, x)  # (1, heads, T, T)
    sees = torch.ones_like(bias[0, 0], dtype=torch.bool).tril()
    if tree:  # each node has the position of its depth, and sees only its own branch
        bias = bias[:, :, tree.depths[:, None], tree.depths]
        sees = tree.sees
    hidden = run_layers(lm.decoder, x, bias.where(sees, -math.inf), encoded)[-1]
    return hidden * lm.config.d_model**-0.5 if getattr(lm.config, "scale_decoder_outputs", False) else hidden


def position_bias(stack: Any, x: Tensor) -> Tensor:
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(x.shape[1], x.shape[1]).contiguous()
    return bias.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else bias


def run_layers(stack: Any, x: Tensor, bias: Tensor, encoded: Encoded | None = None) -> list[Tensor]:
    """The states before each layer, and then the final ones."""

    def normed(norm: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon).to(norm.weight.dtype)

    x = stack.dropout(x)
    states = []
    for block in stack.block:
        states.append(x)
        first = block.layer[0]  # self-attention
        middle = block.layer[1]  # cross-attention, in the decoder
        last = block.layer[-1]  # the feed-forward block
        h = normed(first.layer_norm, x)
        x = x + first.dropout(attend(first.SelfAttention, h, h, bias))
        if encoded:
            h = normed(middle.layer_norm, x)
            read = attend(middle.EncDecAttention, h, encoded.states, encoded.mask[:, None, None])
            x = x + middle.dropout(read)
        h = normed(last.layer_norm, x)
        x = x + last.dropout(last.DenseReluDense(h))
    return [*states, stack.dropout(normed(stack.final_layer_norm, x))]


def attend(attention: Any, y: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """From the (B, T, d) `y` to the (B, L + S, d) `x`. Where T is small, the products go in another order:

    q (x K)^T is (q K^T) x^T, and p (x V) is (p x) V. So K and V meet the few targets, and not the whole source.
    """
    heads = (attention.n_heads, -1)
    q = attention.q(y).unflatten(2, heads)  # (B, T, heads, width)
    dropout = attention.dropout if attention.training else 0.0
    settings: dict[str, Any] = dict(attn_mask=mask, dropout_p=dropout, scale=1.0)
    if x is y or 2 * q.shape[1] > q.shape[3]:
        k, v = (linear(x).unflatten(2, heads).transpose(1, 2) for linear in (attention.k, attention.v))
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **settings).transpose(1, 2)
    else:
        k, v = (linear.weight.unflatten(0, heads) for linear in (attention.k, attention.v))  # (heads, width, d)
        q = torch.einsum("bthw,hwd->bthd", q, k)
        read = F.scaled_dot_product_attention(q.flatten(1, 2)[:, None], x[:, None], x[:, None], **settings)
        out = torch.einsum("bthd,hwd->bthw", read.reshape(q.shape), v)
    return attention.o(out.flatten(2))


def log_probs_of(wanted: Tensor, hidden: Tensor, lm: Any) -> Tensor:
    """Of the `wanted` tokens, 256 rows at a time. With many labels, all logits at once would take gigabytes."""

    def of_rows(part: Tensor) -> Tensor:
        return lm.lm_head(part).log_softmax(-1)[:, wanted]

    *parts, last = hidden.flatten(0, 1).split(256)
    done = [checkpoint(of_rows, part, use_reentrant=False) for part in parts]
    return torch.cat([*done, of_rows(last)]).unflatten(0, hidden.shape[:2])


def likelihoods_one_by_one(model: PromptT5, tree: LabelTree, encoded: Encoded) -> Tensor:
    """`label_likelihoods` on the original path: a pass of the decoder for each label."""
    columns = []
    for nodes, tokens, real in zip(tree.nodes, tree.tokens, tree.real, strict=True):
        hidden = model.decode(tree.inputs[nodes].expand(len(encoded.mask), -1), encoded)  # (B, T, d)
        columns.append((log_probs_of(tokens, hidden, model.lm).diagonal(dim1=1, dim2=2) * real).sum(-1))
    return torch.stack(columns, dim=1)


# ---- Scores

DETERMINERS = "a an the few her his each every many much my our some that their these this those which whose your"


def correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x * 1.0) and np.ptp(y * 1.0) else 0.0


def ranks(x: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(x), x, "left") + np.searchsorted(np.sort(x), x, "right")  # ties share their mean


def f1(said: np.ndarray, true: np.ndarray) -> float:
    return 2 * (said & true).sum() / max(said.sum() + true.sum(), 1)


def as_numbers(texts: np.ndarray) -> np.ndarray:
    return np.array([float(text) if re.fullmatch(r"[0-5](\.\d*)?", text) else -1 for text in texts])


def exact_words(text: str) -> list[str]:
    """For a user's own answers, where 3.5 is not 35 and -5 is not 5."""
    return re.findall(r"-?\d+(?:[.,:/]\d+)*|\w+|[^\w\s.,!?。，！？]", readers.spaced_out(text))


def measure(metric: str, task: Task, answers: list[str], examples: list[Example]) -> float:
    """From 0 to 1."""
    ours = np.array(answers, object)
    golds = np.array([example.golds[0] for example in examples], object)
    right = ours == golds
    pairs = zip(answers, examples, strict=True)
    split = readers.squad_words if task.hub else exact_words
    match metric:
        case "accuracy":
            return right.mean()
        case "f1" | "matthews":
            true = golds == (task.positive or task.labels[-1])
            said = right == true  # an answer that is no label counts as the wrong one
            return f1(said, true) if metric == "f1" else correlation(said, true)
        case "macro_f1":
            seen = [label for label in task.classes if label in ours or label in golds]
            return np.mean([f1(ours == label, golds == label) for label in seen]).item()
        case "question_exact_match":
            questions = [example.group for example in examples]
            return 1 - len(set(itertools.compress(questions, ~right))) / len(set(questions))
        case "pearson":
            return correlation(as_numbers(ours), as_numbers(golds))
        case "spearman":
            return correlation(ranks(as_numbers(ours)), ranks(as_numbers(golds)))
        case "token_f1":
            best = [max(readers.overlap_f1(split(answer), split(gold)) for gold in e.golds) for answer, e in pairs]
            return sum(best) / len(best)
        case "exact_match":
            return sum(split(answer) in map(split, example.golds) for answer, example in pairs) / len(answers)
    raise UserError(f"there is no metric named {metric}")


SHORT_NAMES = dict(macro_f1="f1", token_f1="f1", question_exact_match="exact_match")  # as the results have them


def score(task: Task, answers: list[str], examples: list[Example]) -> dict[str, float]:
    """The task's metrics, from 0 to 100."""
    return {SHORT_NAMES.get(name, name): 100 * float(measure(name, task, answers, examples)) for name in task.metrics}


def report_classes(title: str, task: Task, answers: list[str], examples: list[Example]) -> None:
    """Precision and recall for each class, and the commonest confusions."""
    golds = [example.golds[0] for example in examples]
    pairs = Counter(zip(golds, answers, strict=True))
    width = max(map(len, [title, *task.labels]))
    say(f"{title:<{width}}  precision  recall   rows")
    for label in dict.fromkeys(task.labels):
        precision, recall = (100 * pairs[label, label] / max(side.count(label), 1) for side in (answers, golds))
        say(f"{label:<{width}}{precision:>11.1f}{recall:>8.1f}{golds.count(label):>7,}")
    confusions = [f"{gold} taken for {said} {n:,} times" for (gold, said), n in pairs.most_common() if gold != said]
    say("commonest confusions: " + ("; ".join(confusions[:5]) or "none"))


def interpret(task: Task, output: str, example: Example, written: dict[str, str]) -> str:
    """What T5 wrote, as a label's word if `written` has one for it. On WSC: whether it names the candidate."""
    if task.names_referent and example.group:
        said, asked = (set(readers.squad_words(text, DETERMINERS)) for text in (output, example.group))
        return str(bool(said) and (said <= asked or asked <= said)).lower()
    return written.get(task.spelling(output), output.strip())


# ---- Evaluation and generation


class Answer(NamedTuple):
    label: str  # or free text
    probabilities: dict[str, float]  # empty if no classes were ranked


def longest_answer(model: PromptT5, name: str, task: Task, examples: list[Example]) -> int:
    """The tokens after which generation stops."""
    limit = model.args.max_target_length
    longest = model.extra.get("longest", {}).get(name, limit)  # anything longer is no label
    if not task.classes:  # scoring doesn't wait for an answer that runs on to twice the length of any right one
        gold = max((len(example.target_ids) for example in examples), default=0)
        longest = 2 * max(longest, gold) if gold else limit
    spare = 0 if model.use_prompts else 8  # plain T5 may spell a label otherwise
    return min(longest, limit) + spare


@torch.no_grad()
def answer(
    model: PromptT5, tokenizer: Any, name: str, examples: list[Example], with_probabilities: bool = False
) -> tuple[list[Answer], float]:
    """To each example, in order, on every rank, and the summed loss of writing the targets."""
    args = model.args
    task = find_tasks(args, model.extra)[name]
    chooses = is_ranked(task, args) or has_head(task, args)  # else T5 writes its answer
    needs_tree = is_ranked(task, args) or (with_probabilities and task.classes and not chooses)
    tree = label_tree(encode_labels(task, tokenizer, args), model) if needs_tree else None
    written = dict(zip(map(task.spelling, class_targets(task, args)), task.labels, strict=True))
    longest = longest_answer(model, name, task, examples)
    offsets = torch.tensor(class_offsets(model, name, task))

    loss = 0.0
    done = []
    model.eval()
    by_length = sorted(range(len(examples)), key=lambda i: -len(examples[i].source_ids))
    batches = common.chunks(by_length, args.eval_batch_size or args.batch_size)
    for rows in common.progress(common.share(batches), "answering"):
        sources = [examples[i].source_ids for i in rows]
        targets = [examples[i].target_ids for i in rows]
        batch = collate(sources, targets, model.lm)
        log_p = torch.zeros(len(rows), len(offsets))  # (B, K)
        with common.autocast(args, model.lm.device):
            encoded = model.encode(batch.source, batch.mask)
            if isinstance(model, Classifier):
                log_p = model.class_scores(batch._replace(tree=tree), encoded).log_softmax(-1).double().cpu()
            elif tree:
                log_p = model.label_likelihoods(tree, encoded).double().cpu()
            if not chooses:
                loss += float(model(batch, encoded)) if len(batch.targets) else 0
                tokens = model.generate(batch.source, batch.mask, longest, encoded)
        probabilities = (log_p + offsets).softmax(-1)
        for row, i in enumerate(rows):
            if chooses:
                label = task.classes[probabilities[row].argmax()]
                loss -= sum(float(log_p[row, task.classes.index(gold)]) for gold in examples[i].golds)
            else:
                output = tokenizer.decode(tokens[row], skip_special_tokens=True)
                label = interpret(task, output, examples[i], written)
            by_label = dict(zip(task.classes, probabilities[row].tolist(), strict=True))
            done.append((i, Answer(label, by_label if chooses or tree else {})))
    return [found for _, found in sorted(common.gather(done))], common.total(loss)


def class_offsets(model: PromptT5, name: str, task: Task) -> list[float]:
    """What undoes --repeat_rare in the labels' log-probabilities. A head is fitted to the table's own shares."""
    is_inflated = model.use_prompts and task.classes and not isinstance(model, Classifier)
    offsets = model.extra.get("offsets", {}).get(name) if is_inflated else None
    return offsets or [0.0] * len(task.classes)


def key(split: str, name: str, metric: str, args: Args) -> str:
    metric = SHORT_NAMES.get(metric, metric)
    return f"{split}_{name}_{metric}" if len(args.datasets or []) > 1 else f"{split}_{metric}"


def evaluate(
    model: PromptT5, tokenizer: Any, split: str, data: Data
) -> tuple[dict[str, float], dict[str, list[Answer]]]:
    """The metrics under their keys, and each task's answers."""
    tasks = find_tasks(model.args, model.extra)
    count = sum(len(example.target_ids) for examples in data.scored[split].values() for example in examples)
    if isinstance(model, Classifier):  # its loss is of each row
        count = len(data.scored[split]["table"])
    metrics = {f"{split}_loss": 0.0}
    answers = {}
    for name, examples in data.scored[split].items():
        answers[name], loss = answer(model, tokenizer, name, examples)
        metrics[f"{split}_loss"] += loss / max(count, 1)
        scores = score(tasks[name], [found.label for found in answers[name]], examples)
        metrics |= {key(split, name, metric, model.args): value for metric, value in scores.items()}
    return metrics, answers


def validate(model: PromptT5, tokenizer: Any, data: Data, run: run_folder.Run) -> None:
    """best.pt has the best mean of the tasks' first metrics, and the loss settles a tie."""
    if isinstance(model, Classifier):
        fit_head(model, tokenizer, data.training["table"])
    split = "val" if "val" in data.scored else "train"
    metrics, _ = evaluate(model, tokenizer, split, data)
    run.log(**metrics)
    tasks = find_tasks(model.args, model.extra)
    chosen = {name: choosing_metric(task, data.scored[split][name]) for name, task in tasks.items()}
    firsts = [metrics[key(split, name, metric, model.args)] if metric else 0.0 for name, metric in chosen.items()]
    merit = float(np.mean(firsts)) - 1e-6 * metrics[f"{split}_loss"]
    if split == "train" and math.isfinite(merit):  # a very small table has no rows to choose by, so the last is kept
        merit = run.step
    run.save_if_best(merit)


def choosing_metric(task: Task, examples: list[Example]) -> str | None:
    """The first of the task's metrics that is defined on these examples. With none, the loss decides."""
    golds = {example.golds[0] for example in examples}
    undefined = ["matthews", "pearson", "spearman"] if len(golds) == 1 else []
    if task.labels and (task.positive or task.labels[-1]) not in golds:
        undefined.append("f1")
    metric = next((metric for metric in task.metrics if metric not in undefined), None)
    if metric != task.metrics[0]:
        problem = f"the validation rows have only {listing(sorted(golds))}, so their {task.metrics[0]} is always 0"
        warn(f"{problem}, and {metric or 'the loss'} picks the best weights")
    return metric


def without_prompts(model: Any) -> Any:
    """The baseline. It shares the model's T5."""
    bare = copy.copy(model)
    bare.use_prompts = False
    return bare


def details(found: Answer, row_id: Any) -> dict[str, Any]:
    known = dict(probabilities=found.probabilities or None, id=row_id)
    return {name: value for name, value in known.items() if value is not None}


def final_results(model: PromptT5, tokenizer: Any, data: Data) -> dict[str, float]:
    """Each score beside those of T5 with no prompt at all, and of always giving the commonest answer."""
    args = model.args
    results = dict[str, float]()
    for split in data.scored:
        metrics, answers = evaluate(model, tokenizer, split, data)
        untrained, _ = evaluate(without_prompts(model), tokenizer, split, data)
        results |= metrics
        lines = []
        for name, examples in data.scored[split].items():
            task = find_tasks(args, model.extra)[name]
            if task.labels:
                report_classes(f"{name} {split}", task, [found.label for found in answers[name]], examples)
            commonest = Counter(example.golds[0] for example in examples).most_common(1)[0][0]
            for metric, majority in score(task, [commonest] * len(examples), examples).items():
                at = key(split, name, metric, args)
                results |= {f"{at}_untrained": untrained[at], f"{at}_majority": majority}
            for example, found in zip(examples, answers[name], strict=True):
                line = dict(task=name, input=example.source, prediction=found.label, gold=example.golds)
                lines.append(json.dumps(line | details(found, example.id), ensure_ascii=False) + "\n")
        common.write(Path(args.out, f"{split}_predictions.jsonl"), "".join(lines))
    return results


def report(results: dict[str, float], run: run_folder.Run) -> dict[str, float]:
    """The prompt at step 0 is not the same as no prompt, so the table has both."""
    first = next(run_folder.read_log(run.out / run_folder.LOG), {})
    if first.get("step") == 0 and options.trains(run.args):
        scores = ", ".join(f"{name} {first[name]:.4g}" for name in results if name in first)
        say(f"the prompt before training, at step 0: {scores}")
    baseline = "head, no prompt" if isinstance(run.model, Classifier) else "no prompt"
    return run.report(results, dict(_untrained=baseline, _majority="commonest answer"))


def only_task(model: PromptT5, name: str | None) -> tuple[str, Task]:
    tasks = find_tasks(model.args, model.extra)
    name = name or ",".join(tasks)
    if name not in tasks:
        raise UserError(f"say which of the tasks {', '.join(tasks)} is meant: with --datasets, or task= from Python")
    return name, tasks[name]


def label_rows(
    model: PromptT5, tokenizer: Any, name: str, rows: list[Row], with_probabilities: bool, title: str = ""
) -> list[dict]:
    """A row with no text gets no label."""
    args = model.args
    name, task = only_task(model, name)
    wanted = {column.lower() for column in args.text_fields or task.fields}
    for column in wanted & {column for row in rows for column in row}:  # a row that lacks it has no text there
        for row in rows:
            row.setdefault(column, "")
    lines: list[dict[str, Any]] = [dict(label=None) | details(Answer("", {}), row_id(row)) for row in rows]
    filled = [i for i, row in enumerate(rows) if row and has_text(task, row, args)]
    examples = [make_example(name, task, rows[i], args) for i in filled]
    examples = list(with_tokens(title, task, examples, tokenizer, args))
    answers, _ = answer(model, tokenizer, name, examples, with_probabilities)
    for i, example, found in zip(filled, examples, answers, strict=True):
        lines[i] = dict(label=found.label) | details(found, example.id)
    return lines


def classify(model: PromptT5, tokenizer: Any, inputs: Any, task: str | None = None) -> list[dict[str, Any]]:
    """A `label` and the `probabilities` of all labels, for each text, dict or row of a DataFrame."""
    name, found = only_task(model, task)
    column = (model.args.text_fields or found.fields)[0]
    items = [inputs] if isinstance(inputs, str | dict) else inputs
    if hasattr(inputs, "columns"):  # a DataFrame
        items = inputs.to_dict("records")
    rows = []
    for i, item in enumerate(items):
        fields = item if isinstance(item, dict) else {column: item}
        rows.append(Row(dict.fromkeys(fields, ""), f"input {i}"))
        rows[-1].update(Row(fields, f"input {i}"))  # so None and NaN are empty texts
    lines = label_rows(model, tokenizer, name, rows, with_probabilities=True)
    return [line | dict(probabilities=line.get("probabilities", {})) for line in lines]


def generate_file(model: PromptT5, tokenizer: Any, args: Args) -> dict[str, float]:
    name, task = only_task(model, None)
    if args.probabilities and not task.classes:
        raise UserError(f"--probabilities needs classes, and the answers of {name} are free text")
    source = Files([Path(args.generate)])
    columns = args.text_fields or task.fields
    rows: list[Row] = []
    if len(columns) == 1 and not task.prepare and not readers.holds_rows(source):  # plain text, an input a line
        rows = [Row({columns[0]: line}, f"{source}:{i}") for i, line in enumerate(readers.read_lines(source[0]), 1)]
    else:
        for row in task_rows(name, source) if task.hub else readers.read_rows(source, columns):
            rows += [Row({}, row.where)] * row.blanks_above + [row]  # so that the labels line up with the table
    for line in label_rows(model, tokenizer, name, rows, args.probabilities, args.generate):
        if common.rank() == 0:
            label = " ".join((line["label"] or "").splitlines())
            print(json.dumps(line, ensure_ascii=False) if args.probabilities else label)
    return {}


# ---- Loading and export

USAGE = """
from peft import PeftModel
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

base = {base}  # if that was a local folder, give its path
model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(base, use_kernels=False), ".").eval()
tokenizer = AutoTokenizer.from_pretrained(base)
inputs = tokenizer({source}, truncation=True, max_length={length}, return_tensors="pt")
"""
WRITING = "print(tokenizer.decode(model.generate(**inputs, max_new_tokens={})[0], skip_special_tokens=True))"
RANKING = """

def likelihood(label):
    tokens = tokenizer(label, return_tensors="pt").input_ids
    return offsets[label] - model(**inputs, labels=tokens).loss.item() * tokens.numel()


offsets = {{{}}}  # they undo the repetition of rare classes in training
print(max(offsets, key=likelihood))
"""
HEAD_USAGE = """
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

base = {base}  # if that was a local folder, give its path
t5 = AutoModelForSeq2SeqLM.from_pretrained(base, dtype=torch.float32, use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(base)
prompt = load_file("prompt.safetensors")["prompt"]
head = {{name.removeprefix("heads.1."): tensor.float() for name, tensor in load_file("trained.safetensors").items()}}
labels = [{labels}]
words = [{words}]  # that the decoder ranks too, if any


@torch.no_grad()
def probabilities(tokens):
    encoded = t5.encoder(inputs_embeds=torch.cat([prompt, t5.shared(tokens)])[None], output_hidden_states=True)
    layers = encoded.hidden_states
    shares = tokens.log().sqrt() / tokens.log().sqrt().sum()
    means = torch.cat([shares @ layers[i][:, len(prompt) :] for i in (0, len(layers) // 2, -1)])
    scores = head["weight"] @ torch.nn.functional.normalize(means - head["centre"]).flatten() + head["bias"]
    for i, word in enumerate(words):
        target = tokenizer(word, return_tensors="pt").input_ids
        scores[i] -= head["label_weight"] * t5(encoder_outputs=encoded, labels=target).loss * target.numel()
    return scores.softmax(0)


tokens = tokenizer({source}, truncation=True, max_length={length}, return_tensors="pt").input_ids[0]
print(labels[probabilities(tokens).argmax()])
"""
OUR_USAGE = """
{imports}  # in this folder. peft has no decoder prompt

model, tokenizer = {script}.load(".", model={base})
print({script}.classify(model, tokenizer, [{row}], task={name!r}))
"""


def load(
    path: str | Path, device: Any = "cpu", trust_remote_code: bool = False, model: Any = None
) -> tuple[PromptT5, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or an export.

    `model` is where the base model is now, if it has moved. Or it is another prompt's model, as `load` gave it: then
    the two share its T5, on the device where that is, and its tokenizer.
    """
    shares_t5 = isinstance(model, PromptT5)
    args, saved = build_parser().reopen(path, None if shares_t5 else model, trust_remote_code)
    if shares_t5:
        trained_on = saved["notes"] if "base" in saved["notes"] else common.describe_base(args, model.tokenizer)
        if common.base_differences(trained_on, model.args, model.tokenizer):
            raise UserError(f"{path} was trained on {args.model}, whose weights are not those of {model.args.model}")
        args.model = model.args.model
        device = model.lm.device
        prompted = wrap(model.lm, args, saved["extra"])
        prompted.is_fast = model.is_fast
    else:
        prompted = build_model(args, saved["extra"])
    shared = model.tokenizer if shares_t5 else None
    prompted.tokenizer = shared or stock_models.load_tokenizer(args.model, args, split_special_tokens=True)
    common.restore(prompted, prompted.tokenizer, saved)
    check_head(prompted, path)
    return prompted.to(device).eval(), prompted.tokenizer


@torch.no_grad()
def prompt_as_fed(model: PromptT5) -> Tensor:
    """(L, d): what the encoder really gets, so that a change to `encode` reaches the export."""
    source = torch.ones(1, 1, dtype=torch.long, device=model.lm.device)
    with common.autocast(model.args, source.device):
        return model.eval().encode(source, source).layers[0][0, :-1].float().cpu().clone()


def write_adapter(model: PromptT5, base: str, folder: Path) -> None:
    """An ordinary prompt-tuning adapter of peft."""
    peft = stock_models.import_offline("peft")
    prompt = prompt_as_fed(model)
    safetensors.torch.save_file(dict(prompt_embeddings=prompt), folder / "adapter_model.safetensors")
    config = model.lm.config
    sizes = dict(token_dim=config.d_model, num_layers=config.num_layers, num_attention_heads=config.num_heads)
    sizes |= dict(num_virtual_tokens=len(prompt), num_transformer_submodules=1)
    config = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", base_model_name_or_path=base, **sizes)
    config.save_pretrained(str(folder))


def export(model: PromptT5, run: run_folder.Run) -> dict[str, float]:
    args = model.args
    if args.dec_prompt_tokens and not args.export:
        say("no export/: peft has no decoder prompt. Use --export, or prompt_t5_ddp.load() on the run folder")
        return {}
    device = model.lm.device
    dtype = "fp32" if args.export else args.dtype  # in which the run's T5 computes
    precision = functools.partial(common.autocast, Args(dtype=dtype), device)
    probes = run_folder.probes(model.lm, count=48)
    sources = common.to_device(probes[:, :4], device)
    task = [*find_tasks(args, run.extra).values()][-1]
    labels = encode_labels(task, run.tokenizer, args) if is_ranked(task, args) else []
    targets = labels[:2] or [probes[0, 4:].tolist()]

    def own_losses(model: PromptT5 = model) -> list[float]:
        """Of each target after each source, by the way that the run scores its own."""
        with precision():
            if isinstance(model, Classifier):
                batch = collate(list(probes[:, :4]), targets[:1] * len(probes), model.lm)
                batch = batch._replace(tree=label_tree(labels, model) if labels else None)
                scores = model.class_scores(batch, model.encode(sources, batch.mask))
                return scores.log_softmax(-1).flatten().tolist()
            if labels:
                likelihoods = model.label_likelihoods(label_tree(labels, model), model.encode(sources, sources >= 0))
                return [-float(row[k]) / len(target) for k, target in enumerate(targets) for row in likelihoods]
            batch = collate(list(probes[:, :4]), targets * len(probes), model.lm)
            return mean_losses(
                model.lm.lm_head(model.decode(batch.shifted, model.encode(sources, batch.mask))), *targets
            )

    def mean_losses(logits: Tensor, target: list[int]) -> list[float]:
        wanted = torch.tensor([target] * len(logits), device=device)
        return F.cross_entropy(logits.float().mT, wanted, reduction="none").mean(1).tolist()

    def exported_losses(folder: Path) -> list[float]:
        if args.dec_prompt_tokens:
            return own_losses(load(folder, trust_remote_code=args.trust_remote_code, model=args.model)[0])
        if isinstance(model, Classifier):
            return run_head_usage(model, run, folder, sources.cpu())
        peft = stock_models.import_offline("peft")
        prompted = peft.PeftModel.from_pretrained(load_t5(args).to(device), folder).eval()
        losses = []
        for target in targets:
            with precision():
                out = prompted(input_ids=sources, labels=torch.tensor([target] * len(sources), device=device))
            losses += mean_losses(out.logits, target)
        return losses

    run_folder.export(run, functools.partial(write_export, model, run), own_losses, exported_losses)
    return {}


def head_usage(model: Classifier, base: str, source: str) -> str:
    task = find_tasks(model.args, model.extra)["table"]
    labels = ", ".join(map(run_folder.literal, task.classes))
    words = dict.fromkeys(class_targets(task, model.args) if is_ranked(task, model.args) else [])
    quoted = ", ".join(map(run_folder.literal, words))
    return HEAD_USAGE.format(base=base, labels=labels, words=quoted, source=source, length=model.args.max_source_length)


def run_head_usage(model: Classifier, run: run_folder.Run, folder: Path, sources: Tensor) -> list[float]:
    """The log-probabilities that the model card's own code gives. Users' text is in it only as string literals."""
    base = run_folder.literal(run.args.model)
    code = head_usage(model, base, "'a'").replace('load_file("', f'load_file({str(folder)!r} + "/')
    names: dict[str, Any] = dict(print=lambda _: None)
    exec(code, names)
    return torch.cat([names["probabilities"](tokens) for tokens in sources]).log().tolist()


def write_export(model: PromptT5, run: run_folder.Run, folder: Path) -> None:
    args = model.args
    base = run_folder.public_name(args.model) if args.export else args.model
    inputs = ["Each input is written out with the names of its fields:", ""]
    for name, task in find_tasks(args, run.extra).items():
        blank = dict.fromkeys(args.text_fields or task.fields, "...")
        if task.names_referent:
            blank["span2_index"] = "0"
        source = run_folder.literal(source_text(name, task, Row(blank, name), args))
        labels = [run_folder.literal(label) for label in dict.fromkeys(class_targets(task, args))]
        inputs.append(f"- `{source}`, answered by " + (f"`{', '.join(labels)}`" if task.classes else "free text"))

    # The model card's code is for the last of the tasks.
    quoted = run_folder.literal(base)
    if args.dec_prompt_tokens:
        usage = OUR_USAGE.format(
            base=quoted, row=run_folder.literal(blank), name=name, **run_folder.script_in_card(run)
        )
    elif isinstance(model, Classifier):  # peft would load an adapter without its head, so this is none
        usage = head_usage(model, quoted, source)
        safetensors.torch.save_file(dict(prompt=prompt_as_fed(model)), folder / "prompt.safetensors")
    else:
        usage = USAGE.format(base=quoted, source=source, length=args.max_source_length)
        if is_ranked(task, args):
            offsets = zip(labels, class_offsets(model, name, task), strict=True)
            usage += RANKING.format(", ".join(f"{label}: {offset:z.4g}" for label, offset in offsets))
        else:
            usage += WRITING.format(args.max_target_length)
        write_adapter(model, base, folder)
    library = "peft" if (folder / "adapter_config.json").exists() else None
    run_folder.write_card(run, folder, "A soft prompt for T5", "\n".join(inputs), usage, library_name=library)
    tensors = run.checkpoint()["model"]
    halved = {name: tensor.half() for name, tensor in tensors.items() if re.fullmatch(r"heads\.\d\.weight", name)}
    run_folder.write_run_json(run, folder, tensors | halved, {})


# ---- Flags

DEMO = dict(steps=100)
TABLE = dict(lr=0.5, patience=6, repeat_rare=0.5)  # the defaults for a table of your own

# The authors' main_ddp.py: what it uses where a launch line is silent, and its names for our flags.
PAPER = dict(model="google-t5/t5-base", enc_prompt_tokens=100, prompt_init="uniform", dropout=0.1)
PAPER |= dict(wording="plain", classes="written", targets="digits", adam_beta2=0.999, max_grad_norm=1.0)
PAPER |= dict(scale_lr=True, batch_size=32, epochs=20.0, patience=10, seed=42)
SPELLINGS = """
    --model --model_name; --enc_prompt_tokens -el; --bottle_neck -bn; --data -lp --local_file_prefix; --size_limit -sl;
    --add_verbalizer -vb; --sampling_method -sm; --steps --max_train_steps; --epochs -e --n_epochs;
    --eval_batch_size -es;
    --batch_size -ts --train_batch_size; --grad_accum --accumulate_steps; --schedule --lr_scheduler_type;
    --warmup --num_warmup_steps; --out --save_ckpt_dir; --save_every --saving_steps; --init_from --load_source_path;
    --patience --early_stopping_patience; --resume -ckpt --from_checkpoint"""
PLUMBING = """
    --auto_resume --saving_each_epoch --latest_ckpt_name --model_output_path --eval_in_train --close_tqdm -c --port -p
    --gupids -gp"""


def is_eval_mode(mode: str) -> bool:
    if mode not in ("train", "eval"):
        raise UserError(f"--mode {mode} is not supported: to predict, name the rows with --generate")
    return mode == "eval"


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, SPELLINGS, PLUMBING)
    parser.set_defaults(lr=0.3, weight_decay=1e-5, dropout=0.0, eval_every=None, save_every=100)
    parser.set_defaults(max_grad_norm=0.05)  # low, like --adam_beta2, since the first gradients are huge
    parser.refuse("--prompt_type -pt", "the prompt is always a parameter", unless="param")
    sharing = "--is_dynamic_share --sharing_ratio -sr --share_seed -ss --stoch_task -st"
    parser.refuse(sharing, "all tasks share one whole prompt, and --sampling_method mixes them")
    parser.refuse("--min_training_epoch --max_epochs_before_stop -me", "--patience stops a run early")
    # fmt: off
    flag = parser.section("model")
    flag("--enc_prompt_tokens", type=WHOLE, default=20, help="length of the encoder's prompt, L")
    flag("--bottle_neck", type=WHOLE, default=10, help="the prompt's rank, r; 0 is full rank")
    flag("--dec_prompt_tokens", type=WHOLE, default=0, help="length of a full-rank prompt for the decoder")
    flag("--wording", choices=["t5", "plain"], default="t5", help="t5 words a task as in T5's own training")
    flag("--classes", choices=["head", "ranked", "written"], default="ranked",
         help="choose a class by a linear head, by each label's likelihood, or by generating it")
    flag = parser.section("training")
    flag("--prompt_init", choices=["text", "uniform", "vocab"], default="text", help="uniform is the paper's")
    flag("--prompt_text", help="the prompt starts as this text (default: the task's name, or its labels)")
    flag("--datasets", type=lambda text: names(text.lower()), help=f"benchmark tasks, with commas: {', '.join(TASKS)}")
    flag("--hold_out_test", **SWITCH, help="where test labels are secret, test on half of the validation split")
    flag("--text_fields", type=names, help="input columns, by name or number from 0 (default: all others)")
    flag("--label_field", help="label column, by name or number from 0 (default: the one named label)")
    flag("--label_names", type=names, help="words for your table's labels, in their sorted order")
    flag("--exact_labels", **SWITCH, help="keep apart labels that differ only in case, spaces or a final .0")
    flag("--targets", choices=["words", "digits"], default="words", help="how T5 is to write a class")
    flag("--add_task_prefix", **BOOL, default=True, help="start each source with its task's name")
    flag("--add_verbalizer", **SWITCH, help="start each source with a legend of the labels")
    flag("--max_source_length", type=options.number(int, 2), default=256, help="longer sources are truncated")
    flag("--max_target_length", type=options.number(int, 2), default=128, help="longer targets are cut")
    flag("--sampling_method", choices=SAMPLING, default="uniform", help="tasks by n, ln n, capped n, or equally")
    flag("--size_limit", type=COUNT, default=2**18, help="the cap on a task's size under --sampling_method t5")
    flag("--repeat_rare", type=REAL, default=0.0, help="a class k times rarer is drawn k^this as often")
    flag("--writing_weight", type=REAL, default=0.3, help="of the usual loss, beside that among ranked labels")
    flag("--scale_lr", **SWITCH, help="multiply --lr by the square root of the number of ranks")
    flag("--adam_beta2", type=SHARE, default=0.95, help="Adam's beta2")
    flag = parser.section("free")
    flag("--epochs", type=POSITIVE, help="passes over the data, in place of --steps")
    flag("--batch_size", type=COUNT, default=16, help="examples per micro-batch on each rank")
    flag = parser.section("once")
    flag("--cache_dir", dest="token_cache", metavar="DIR", help="folder for tokenised data (default: OUT/cache)")
    flag("--mode", dest="eval_only", type=is_eval_mode, default=False, help="train, or eval for --eval_only")
    flag("--probabilities", **SWITCH, help="--generate writes JSON Lines, with each label's probability")
    # fmt: on
    parser.set_help(
        "text_fields label_field classes probabilities datasets epochs batch_size enc_prompt_tokens bottle_neck paper",
        {"for a table": TABLE | dict(classes="head"), "in the demo": DEMO},
        model="pretrained T5: a Hub id or a folder (default: google-t5/t5-small)",
        steps=f"optimizer steps (default: ten epochs; with a head and over 3 classes, at most {HEAD_STEPS})",
        eval_every=f"steps between validations (default: --steps / 25, at least 25; with a head, {HEAD_STEPS})",
    )
    return parser


def preset(args: Args) -> dict[str, Any]:
    if args.datasets:
        return {}
    if not args.data:
        return DEMO
    can_have_head = options.trains(args) and not args.dec_prompt_tokens
    return TABLE | dict(classes="head") if can_have_head else TABLE


def first_ranks(args: Args) -> int:
    """A run keeps the learning rate that it began with, on any number of ranks."""
    source, is_own = options.find_checkpoint(args)
    notes = common.read_checkpoint(source)["notes"] if source and is_own else {}
    return notes.get("ranks", common.world())


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, given = build_parser().resolve(argv, preset, PAPER)
    args.model = args.model or "google-t5/t5-small"
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.scale_lr and "lr" not in given - typed:  # a checkpoint's is scaled already
        args.lr *= math.sqrt(first_ranks(args))
    if not args.enc_prompt_tokens and not args.dec_prompt_tokens:
        raise UserError("--enc_prompt_tokens 0 leaves nothing to train without --dec_prompt_tokens")
    unknown = [name for name in args.datasets or [] if name not in TASKS]
    if unknown:
        raise UserError(f"--datasets has no task {unknown[0]}; choose from {', '.join(TASKS)}")
    if args.datasets and (args.text_fields or args.label_field or args.label_names or args.exact_labels):
        raise UserError("--text_fields and the flags about labels describe your own table: leave out --datasets")
    if args.classes == "head" and (args.dec_prompt_tokens or (args.datasets and "classes" in typed)):
        raise UserError("--classes head takes neither --datasets nor --dec_prompt_tokens: pass --classes ranked")
    if "prompt_text" in typed and (args.prompt_init != "text" or args.init_from):
        raise UserError("--prompt_text takes neither --init_from nor another --prompt_init")
    if args.val_data and len(args.datasets or []) > 1:
        raise UserError("--val_data serves one task: with several, each has its own validation split")
    return args


if __name__ == "__main__":
    main()
