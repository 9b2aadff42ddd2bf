"""A dense LM becomes a mixture of adapter experts, fine-tuned on instructions over a frozen base (QLoRA).

No feed-forward block is copied. Each gains E small adapters and a router: the router reads the block's input and picks
k of them, and they read the block's output and add to it. The adapters start at zero, so training begins at the dense
model. The base has LoRA on its projections, and a large one is kept in 4 bits. Wu, Zheng, He and Yu, arXiv 2401.02731.

    torchrun moe_sft.py                                    # demo: SmolLM2-135M learns four small skills
    torchrun --nproc_per_node 8 moe_sft.py --model Qwen/Qwen2.5-7B-Instruct --data chats.jsonl --out out/qwen
    torchrun moe_sft.py --out out/qwen --generate questions.txt > answers.jsonl
"""

from __future__ import annotations

import datetime
import functools
import hashlib
import inspect
import itertools
import json
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import common
import options
import readers
import run_folder
import stock_models
from common import Args, UserError, say
from options import BOOL, COUNT, POSITIVE, REAL, SHARE, SWITCH, WHOLE
from readers import Files, Row

# ---- The method. B examples packed into one row of N tokens, width d, E experts of width r, k chosen, vocabulary V.


class Experts(nn.Module):
    """One layer's router and adapters. Each matrix is stacked over the experts.

        gates  = softmax of the top k of router(x)
        output = h + scale * sum over the k chosen e of  gate_e * up_e(gelu(down_e(dropout(h))))

    All experts share the original feed-forward block, which turns x into h, and differ only in an adapter after it.
    So the router reads x, as in any mixture of experts, and the adapters read h.
    """

    def __init__(self, d: int, args: Args) -> None:
        super().__init__()
        E = args.num_experts
        r = args.adapter_dim
        self.k = args.topk
        self.scale = args.moe_scaling
        self.dropout = nn.Dropout(args.dropout)
        self.router = nn.Linear(d, E, bias=False)
        bound = d**-0.5  # as nn.Linear starts
        down = torch.empty(E, r, d).uniform_(-bound, bound)
        up = torch.zeros(E, r, d)  # so training begins at the dense model
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(up)
        self.choices: list[tuple[Tensor, Tensor]] | None = None  # recorded for the balance loss, while `collecting`

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """`x` is the feed-forward block's input and `h` its output, both (N, d)."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 would make ties of close choices
            logits = self.router(x.to(self.router.weight.dtype)).float()  # (N, E)
        top, chosen = logits.topk(self.k)  # (N, k)
        gates = top.softmax(-1)  # (N, k)
        if self.choices is not None:
            self.choices.append((logits, chosen))

        dropped = self.dropout(self.reads(x, h))
        weights = (self.scale * gates).to(self.up.dtype)
        added = self.mix(dropped, weights, chosen)  # (N, d)
        return h + added.to(h.dtype)

    def reads(self, x: Tensor, h: Tensor) -> Tensor:
        return h

    def activation(self, inner: Tensor) -> Tensor:
        return F.gelu(inner)

    def mix(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """All experts run as one wide adapter, with a gate of zero on those that weren't chosen."""
        E = len(self.up)
        down = self.down.flatten(0, 1)  # (E r, d)
        up = self.up.flatten(0, 1)  # (E r, d)
        all_gates = gates.new_zeros(len(h), E)
        all_gates = all_gates.scatter(1, chosen, gates)  # (N, E)

        inner = F.linear(h, down).unflatten(1, (E, -1))
        by_expert = self.activation(inner)  # (N, E, r)
        gated = by_expert * all_gates[..., None]
        return gated.flatten(1) @ up  # (N, d)

    # Two hooks join it to a layer of the base model. They stand here because exports get a copy of this class.

    carried = threading.local()  # x, where it goes from one hook to another. A server has several threads

    def attach(self, layer: Any) -> None:
        if hasattr(layer, "mlp"):
            self.hooks = [layer.mlp.register_forward_hook(self.add)]
        else:  # as in OPT
            self.hooks = [layer.fc1.register_forward_pre_hook(self.read), layer.fc2.register_forward_hook(self.add)]

    def read(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        self.carried.x = inputs[0]

    def add(self, block: nn.Module, inputs: tuple[Tensor], h: Tensor) -> Tensor:
        x = inputs[0] if len(self.hooks) == 1 else vars(self.carried).pop("x")
        output = self(x.flatten(0, -2), h.flatten(0, -2))
        return output.view_as(h)


class Batch(NamedTuple):
    lengths: list[int]  # of the B examples, on the host
    tokens: Tensor  # (1, N)
    positions: Tensor  # (1, N), from 0 again in each example
    members: Tensor  # (B, N), 1 where a token belongs to an example
    scored: Tensor  # the places whose next token is in the loss: the answers
    targets: Tensor  # those next tokens


class Losses(NamedTuple):
    """The loop minimises prediction + balance_coef x balance. Both are summed over the answers' tokens."""

    prediction: Tensor
    balance: Tensor
    counts: Tensor  # (layers, E), of the routing choices
    right: Tensor | None = None  # in evaluation, true for each target that was the likeliest token


class MoE(nn.Module):
    """The base is frozen. LoRA, the routers and the adapters learn."""

    def __init__(self, lm: Any, args: Args, stock: set[nn.Parameter]) -> None:
        super().__init__()
        self.lm = lm  # with LoRA, and with the experts hooked onto its layers
        self.args = args
        self.stock = stock  # the weights that --model brings back, which no checkpoint needs
        self.experts = lm.experts
        self.packs = False  # examples share a pass, and still don't see each other: see `choose_fast_paths`
        self.attends_apart = False  # attention runs on each packed example alone, and not under one large mask
        self.has_plain_head = False  # the logits are the head's output and no more
        self.runs_head_apart = False  # the LM head can be called by itself, so logits are made in chunks

    def forward(self, batch: Batch, shares: Tensor | None = None) -> Losses:
        """`shares` is (layers, E): how the previous step's choices fell on the experts."""
        with collecting(self.experts) as choices:
            states = self.final_states(batch)
        prediction = self.prediction_loss(states, batch.targets)
        balance = torch.zeros_like(prediction)  # plain QLoRA has none
        counts = prediction.new_zeros(0, 0)
        if self.experts:
            logits, chosen = stack_choices(choices)  # (layers, N, E) and (layers, N, k)
            balance, counts = balance_loss(logits, chosen, batch, shares)
        if self.training:
            return Losses(prediction, balance, counts)
        guesses = in_chunks(lambda part: self.logits(part).argmax(-1), states)
        return Losses(prediction, balance, counts, guesses == batch.targets)

    def prediction_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy. All of the logits at once would take more memory than the rest of the model."""
        if self.has_plain_head:
            return fused_cross_entropy(self.lm.get_output_embeddings(), states, targets)

        def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(states), targets, reduction="none")

        return in_chunks(of_chunk, states, targets).sum()

    def final_states(self, batch: Batch) -> Tensor:
        """(scored, d). They are the logits already, where the head can't run apart."""
        module = backbone(self.lm) if self.runs_head_apart else self.lm
        return self.run(module, batch).index_select(0, batch.scored)

    def logits(self, states: Tensor) -> Tensor:
        """(tokens, V)"""
        if self.has_plain_head:
            return self.lm.get_output_embeddings()(states).float()
        if self.runs_head_apart:
            return stock_models.head_alone(without_peft(self.lm), states).float()
        return states.float()

    def run(self, module: nn.Module, batch: Batch) -> Tensor:
        """A module's output at the N tokens. Positions that start again at 0 tell it where each example begins."""
        if self.packs:
            hint = dict(example_lengths=batch.lengths) if self.attends_apart else {}
            return module(input_ids=batch.tokens, position_ids=batch.positions, use_cache=False, **hint)[0][0]
        examples = batch.tokens.split(batch.lengths, dim=1)
        return torch.cat([module(input_ids=tokens, use_cache=False)[0][0] for tokens in examples])


def balance_loss(
    logits: Tensor,  # (layers, N, E)
    chosen: Tensor,  # (layers, N, k)
    batch: Batch,
    shares: Tensor | None = None,  # (layers, E)
) -> tuple[Tensor, Tensor]:
    """E x the sum over experts of f x P, in each layer: 1 when the load is even, and E / k when it has collapsed.

    P is an expert's mean probability, and f its share of the choices. By default the loop passes `shares`, which is f
    over the whole of the previous step. Then only the step must be even, and an example may keep to a few experts.
    Without it, f is each example's own.
    """
    E = logits.shape[2]
    with torch.autocast(logits.device.type, enabled=False):
        # A product with `members` sums over each example's tokens.
        members = batch.members  # (B, N)
        lengths = members.sum(1, keepdim=True)  # (B, 1)
        picked = torch.zeros_like(logits).scatter(2, chosen, 1.0)  # (layers, N, E)
        counts = members @ picked  # (layers, B, E)
        probabilities = logits.softmax(-1)
        P = members @ probabilities / lengths  # (layers, B, E)
        if shares is None:
            f = counts / counts.sum(2, keepdim=True)
            by_layer = (f * P).sum(2)  # (layers, B)
            balance = E * by_layer.mean(0)  # (B,)
        else:
            # E sum f P = 1 + E sum (f - 1 / E) P, since P adds up to 1.
            # In this form an even load has no gradient at all, and no rounding noise for Adam to magnify.
            f = shares[:, None]
            excess = f - 1 / E
            by_layer = (excess * P).sum(2)
            balance = 1 + E * by_layer.mean(0)

        # Each example is weighted by its answer tokens, so the split into micro-batches doesn't change the loss.
        scored_members = members.index_select(1, batch.scored)
        weights = scored_members.sum(1)  # (B,)
        return balance @ weights, counts.sum(1)


Choices = list[list[tuple[Tensor, Tensor]]]  # for each layer, the logits and the chosen experts of each call


@contextmanager
def collecting(layers: Any) -> Iterator[Choices]:
    """Meanwhile each layer's `Experts` records its router's choices in the list that this yields."""
    choices: Choices = [[] for _ in layers]
    for experts, calls in zip(layers, choices, strict=True):
        experts.choices = calls
    try:
        yield choices
    finally:
        for experts in layers:
            experts.choices = None  # or a recomputed layer would keep its activations alive


def stack_choices(choices: Choices) -> tuple[Tensor, Tensor]:
    """The logits (layers, N, E) and the chosen experts (layers, N, k)."""
    calls = [call for layer in choices for call in layer]
    logits = torch.cat([logits for logits, _ in calls])
    chosen = torch.cat([chosen for _, chosen in calls])
    return logits.unflatten(0, (len(choices), -1)), chosen.unflatten(0, (len(choices), -1))


# ---- Training


def train(model: MoE, data: dict[str, Any], run: run_folder.Run) -> None:
    """`run` counts the steps, and keeps the log and the checkpoints."""
    args = model.args
    device = model.lm.device
    if args.steps < 0:
        args.steps = math.ceil(args.epochs * len(data["train"]) / common.global_batch(args))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(weights, args)  # AdamW by default
    scaler = common.grad_scaler(args, device)  # it does nothing except in fp16
    shares = even_shares(model)  # (layers, E), the f of `balance_loss`
    run.start(optimizer, scaler, shares=shares)  # resumes, if --out has a checkpoint
    fit_to_device(model, optimizer, data["train"])  # paging, activation checkpointing and compiling, where needed
    ddp = common.data_parallel(model)

    batches = fetch(data["train"], args, run.step + 1, device)  # this rank's micro-batches
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The summed loss is divided by the whole step's count of targets, so every token weighs the same.
        ddp.train()
        scored = common.total(sum(len(batch.targets) for batch in batches))  # `total` sums over the ranks
        loss = torch.zeros((), device=device)
        balance = torch.zeros((), device=device)
        objective = torch.zeros((), device=device)
        counts = torch.zeros_like(shares)
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    losses = ddp(batch, shares if args.balance == "update" else None)
                    part = (losses.prediction + args.balance_coef * losses.balance) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over the ranks
            loss += losses.prediction.detach() / scored
            balance += losses.balance.detach() / scored
            objective += part.detach()
            counts += losses.counts
        tokens = common.total(sum(sum(batch.lengths) for batch in batches))
        batches = fetch(data["train"], args, step + 1, device)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the step's one wait for the device
        if finite:
            scaler.step(optimizer)
            all_counts = common.summed(counts)
            shares.copy_(all_counts / all_counts.sum(1, keepdim=True))
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)

        if run.due(args.log_every):
            terms = dict(objective=common.total(objective), balance=common.total(balance))
            run.log_training(loss, lr, grad_norm, **terms, **describe_routing(counts))
        if run.due(args.eval_every):
            metrics = evaluate(model, data["val"], "val")
            run.log(**metrics)
            run.save_if_best(-metrics["val_loss"])
        run.save_if_due()


def even_shares(model: MoE) -> Tensor:
    E = model.args.num_experts
    return torch.full((len(model.experts), E), 1 / max(E, 1), device=model.lm.device)


def build_optimizer(weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    if not weights:
        raise UserError("--lora_r 0 and --num_experts 0 leave nothing to train")
    beta2 = args.adam_beta2 or (0.99 if "lion" in args.optim else 0.999)
    settings: dict[str, Any] = dict(lr=args.lr, betas=(0.9, beta2), weight_decay=args.weight_decay)
    name = OPTIMIZERS[args.optim]
    if not name:
        return torch.optim.AdamW(weights, **settings, fused=True)
    bitsandbytes = stock_models.import_offline("bitsandbytes")
    optimizer = getattr(bitsandbytes.optim, name)(weights, **settings)
    optimizer.load_state_dict = functools.partial(optimizer.load_state_dict, move_to_device=False)  # see `repage`
    return optimizer


def fit_to_device(model: MoE, optimizer: torch.optim.Optimizer, examples: Sequence[Example]) -> None:
    """Savings of memory and time, which change no result."""
    args = model.args
    if OPTIMIZERS[args.optim]:
        repage(optimizer)
    if stock_models.should_recompute(model.lm, largest_pass(examples, args, model.lm.device), args):
        model.lm.activation_checkpointing_enable()
    stock_models.use_cpu_tricks(model, args)
    if args.compile:
        stock_models.compile_layers(model)


def repage(optimizer: Any) -> None:
    """A loaded state waits on the host. It goes to the device a tensor at a time, paged if this device can."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name in ("state1", "state2"):
                state[name] = optimizer.get_state_buffer(weight, value.dtype).copy_(value)
            elif isinstance(value, Tensor):
                state[name] = value.to(weight.device)


@common.entry_point()
def main(argv: Sequence[Any] | None = None) -> dict[str, float]:
    """Chooses the job. Returns the scores, or nothing if the command evaluated nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = run_folder.Run(args, build_parser(), argv)
    template, config, data, _ = prepare_inputs(run, device, tokenise)
    model = prepare_model(run, config, template, device, MoE)
    if args.generate:
        return generate_file(model, template, args)
    if args.export:
        return export(model, template, run)
    if args.eval_only:
        return run.report(final_results(model, template, data))

    if not run.resuming:
        start_model(model, template, data)
    train(model, data, run)
    if run.is_interrupted:
        return {}
    run.restore_best()
    results = run.report(final_results(model, template, data))
    export(model, template, run, data["val"])
    run.end()
    return results


def prepare_inputs(run: run_folder.Run, device: torch.device, tokenise: Callable) -> tuple[Template, Any, dict, dict]:
    """The chat template, the base's config and, if the job needs data, its splits and what `tokenise` found."""
    args = run.args
    args.dtype = common.choose_dtype(args, device)
    template = build_template(args, run.extra)
    config = build_config(args)
    args.template = template_kind(args, template.tokenizer)  # where these were left out
    args.bits = base_bits(args, config)
    if args.generate or args.export:
        return template, config, {}, {}
    data, about = load_data(args, template, config, tokenise)
    run.check_data(about)
    args.max_length = length_limit(args, config)
    return template, config, data, about


def prepare_model(run: run_folder.Run, config: Any, template: Template, device: torch.device, model_class: Any) -> MoE:
    """With its checkpoint's weights."""
    model = build_model(run.args, config, device, bool(run.args.export), model_class)
    stock_models.check_vocabulary(template.tokenizer, model.lm)
    run.restore(model, template.tokenizer)
    return model


# ---- Batches


class Example(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # true on the tokens to be predicted


def fetch(data: Sequence[Example], args: Args, step: int, device: torch.device) -> list[Batch]:
    """This rank's micro-batches for a step."""
    return [collate(examples, device) for examples in step_examples(data, args, step, device)]


def step_examples(data: Sequence[Any], args: Args, step: int, device: torch.device) -> Sequence[list[Any]]:
    """The examples of each of this rank's forward passes."""
    count = common.global_batch(args)
    examples = [data[i] for i in common.order(len(data), args.seed, (step - 1) * count, count)]
    parts = [part for micro in common.chunks(examples, args.batch_size) for part in passes(micro, args, device)]
    return common.share(parts)


def pass_tokens(args: Args, device: torch.device) -> float:
    """Only one pass's activations are held, but each pass reads all of the weights."""
    if args.pass_tokens is None:
        return 896 if device.type == "cpu" else 4096
    return args.pass_tokens or math.inf


def passes(examples: Sequence[Any], args: Args, device: torch.device) -> list[list[Any]]:
    """A micro-batch in parts of at most --pass_tokens tokens, or of one example."""
    parts: list[list[Example]] = []
    room = 0.0
    for example in examples:
        if len(example.tokens) > room:
            parts.append([])
            room = pass_tokens(args, device)
        parts[-1].append(example)
        room -= len(example.tokens)
    return parts


def collate(examples: Sequence[Any], device: torch.device) -> Batch:
    """Pack examples into one row. An example's last token is only a target, so it isn't fed."""
    lengths = [len(example.tokens) - 1 for example in examples]
    tokens = np.concatenate([example.tokens[:-1] for example in examples], dtype=np.int64)
    targets = np.concatenate([example.tokens[1:] for example in examples], dtype=np.int64)
    scored = np.flatnonzero(np.concatenate([example.scored[1:] for example in examples]))
    positions = np.concatenate([np.arange(n) for n in lengths])
    members = np.repeat(np.eye(len(lengths), dtype=np.float32), lengths, axis=1)
    arrays = tokens[None], positions[None], members, scored, targets[scored]
    return Batch(lengths, *(common.to_device(array, device) for array in arrays))


def stretches(example: Any) -> list[tuple[bool, int]]:
    """Its targets in stretches that are an answer or are context: which of the two, and how many tokens."""
    return [(is_answer, len(list(run))) for is_answer, run in itertools.groupby(example.scored[1:].tolist())]


# ---- From a record of any usual shape to a chat

REASONING_FIELDS = ["reasoning_content", "reasoning", "thinking"]
ROLES = dict(human="user", gpt="assistant", model="assistant", bot="assistant", function_call="assistant")
ROLES |= dict(observation="tool", function="tool", developer="system")
KNOWN_ROLES = ["system", "user", "assistant", "tool", "ipython", "corpus"]  # the last is plain text, scored whole
LEARN_MARKS = "weight train training loss loss_mask step_loss_mask kto_tag".split()  # 0 or false: not to be learned
PROMPTS = ("instruction", "prompt", "question", "input")
ANSWERS = ("output", "response", "completion", "answer")
MEDIA = "(input_)?(image|video|audio)(s|_url)?"
COLUMNS = [*PROMPTS, *ANSWERS, "messages", "conversations", "text"]
DEMO_SKILLS = [
    lambda a, b: (f"Shout: {a}", f"{a.upper()}!"),
    lambda a, b: (f"Swap: {a} {b}", f"{b} {a}"),
    lambda a, b: (f"As JSON: {a} {b}", f'["{a}", "{b}"]'),
    lambda a, b: (f"Tag: {a} {b}", f"#{a} #{b}"),
]
WORDS = "red dog sun map tree fish book rain star milk road bird door king moon ship cold gold hand wind".split()


def demo_splits() -> dict[str, Any]:
    """The validation prompts start with words that no training prompt has."""
    pairs = [skill(a, b) for a, b in itertools.permutations(WORDS[4:], 2) for skill in DEMO_SKILLS]
    unseen = [DEMO_SKILLS[(i + i // 4) % 4](WORDS[i % 4], WORDS[4 + i]) for i in range(16)]
    splits = dict(train=pairs, val=unseen)
    return {split: [dict(prompt=p, completion=c) for p, c in rows] for split, rows in splits.items()}


class Message(NamedTuple):
    role: str
    text: str
    reasoning: str = ""
    calls: Any = None  # tool calls, as the record has them
    reply_to: dict[str, str] | None = None  # the id and name of the call that a tool's result answers
    learn: bool = True


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any = None  # a list, or its JSON


def joined(row: Row, *names: str) -> str:
    """Those of these fields that the row has."""
    texts = [row.text(name) for name in names if name in row]
    return "\n\n".join(text for text in texts if text.strip())


def is_to_learn(row: Row) -> bool:
    if str(dict(row).get("label")).lower() == "false" or str(row.get("mask")).lower() == "true":  # 0 may be a class
        return False
    return all(str(row.get(name)).lower() not in ("0", "0.0", "false") for name in LEARN_MARKS)


def refuse_media(row: Row) -> None:
    """The text that asks about a picture would teach the model to answer without looking."""
    named = [name for name, value in row.items() if value not in ("", [], "[]")] + [str(dict(row).get("type"))]
    if media := [name for name in named if re.fullmatch(MEDIA, name)]:
        advice = "leave out such records or, if their text stands alone, remove that field"
        raise UserError(f"{row.where} has {media[0]!r}, and only text is trained on: {advice}")


def read_message(message: Row) -> Message:
    """One turn of OpenAI's or ShareGPT's shape."""
    role = message.text("role", "from").strip().lower()
    calls = message.get("tool_calls") or None
    content = message.get("content")
    if isinstance(content, list):
        parts = [Row(part, message.where) for part in content]
        for part in parts:
            refuse_media(part)
        message["content"] = "".join(part.text("text") for part in parts)
    refuse_media(message)
    if calls:
        message.setdefault("content", "")
    text = message.text("content", "value")
    if role == "function_call":  # ShareGPT writes the call in place of the text
        calls = text
        text = ""
    reasoning = joined(message, *[name for name in REASONING_FIELDS if name in message][:1])
    reply_to = {name: message.text(name) for name in ("tool_call_id", "name") if name in message}
    return Message(ROLES.get(role, role), text, reasoning, calls, reply_to, is_to_learn(message))


def read_list(row: Row, name: str) -> list[Message]:
    with common.blame(f"{row.where}: {name!r} should be a list of turns, in JSON"):
        items = json.loads(row[name]) if isinstance(row[name], str) else row[name]  # as in a CSV cell
        items = [Row(item, row.where) for item in items]
    messages = []
    for item in items:
        if "output" in item:  # the reference's shape
            messages.append(Message("user", item.text("input")))
            messages.append(Message("assistant", item.text("output"), learn=is_to_learn(item)))
        else:
            messages.append(read_message(item))
    return messages


def holds_turns(value: Any) -> bool:
    """A list, or one of turns that was written into a table's cell."""
    if not isinstance(value, str):
        return isinstance(value, list)
    if not re.match(r"\s*\[\s*\{", value):
        return False
    text = value.replace("'", '"')  # pandas writes Python's quotes, which `read_list` refuses
    has_role = re.search(r'"(role|from)":\s*"(system|user|human|assistant|gpt)"', text)
    return bool(has_role and re.search(r'"(content|value)":', text))


def read_field(row: Row, name: str, role: str) -> list[Message]:
    """A field that may hold a text, a turn or a list of turns."""
    if holds_turns(row[name]):
        return read_list(row, name)
    if isinstance(row[name], dict):
        return [read_message(Row(row[name], row.where))]
    return [Message(role, row.text(name))]


def read_instruction(row: Row) -> list[Message]:
    """The prompt of Alpaca's shape and its like, after any earlier exchanges."""
    name = next((name for name in PROMPTS if name in row), PROMPTS[0])
    row.text(name)  # it must be there, even if blank
    messages = []
    with common.blame(f"{row.where}: 'history' should be a list of [prompt, response]"):
        history = row.get("history") or []
        for prompt, response in json.loads(history) if isinstance(history, str) else history:
            messages += [Message("user", prompt.strip()), Message("assistant", response.strip())]
    parts = dict.fromkeys([name, "question", "input", "context"])
    return [*messages, Message("user", joined(row, *parts))]


def read_chat(row: Row, answered: bool = True) -> Chat:
    """Any of the usual shapes of a record. Unless it is `answered`, it may lack its answer.

    {"system": "Be brief.", "instruction": "Add 2 and 3.", "output": "5"}
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add 2 and 3."}, ...]}
    Both give Chat([Message("system", "Be brief."), Message("user", "Add 2 and 3."), Message("assistant", "5")]).
    """
    refuse_media(row)
    if joined(row, "corpus"):
        return Chat([Message("corpus", row.text("corpus"))])
    system = joined(row, "system", "system_prompt")
    conversation = next((name for name in ("messages", "conversations", "conversation") if name in row), None)
    is_transcript = isinstance(row.get("chosen"), str) and not holds_turns(row["chosen"])
    if is_transcript and not (conversation or row.keys() & {*PROMPTS}):
        advice = "put the question in 'prompt' and only the answer in 'chosen', or make it a list of turns"
        raise UserError(f"{row.where}: 'chosen' is a whole transcript in one text, with no prompt: {advice}")
    if conversation:
        system = system or joined(row, "instruction")
        messages = read_list(row, conversation)
    elif any(holds_turns(row.get(name)) for name in ("prompt", "completion", "chosen")):
        messages = read_field(row, "prompt", "user") if "prompt" in row or "chosen" not in row else []
        if "completion" in row or answered and "chosen" not in row:
            messages = as_context(messages) + read_field(row, "completion", "assistant")
    elif "text" in row and not row.keys() & {*PROMPTS, *ANSWERS}:
        return Chat([Message("corpus", row.text("text"))])
    else:
        messages = read_instruction(row)
        if answered and "chosen" not in row:
            reasoning = joined(row, *[name for name in REASONING_FIELDS if name in row][:1])
            messages = as_context(messages) if "completion" in row else messages
            messages.append(Message("assistant", row.text(*ANSWERS), reasoning))
    if "chosen" in row:  # a preference pair teaches its chosen answer, which may repeat the conversation before it
        chosen = read_field(row, "chosen", "assistant")
        is_whole = chosen and chosen[0].role in ("system", "user")
        messages = as_context(chosen[:-1]) + chosen[-1:] if is_whole else as_context(messages) + chosen
    if system:
        messages.insert(0, Message("system", system))
    if not is_to_learn(row):
        messages = as_context(messages)
    tools = row.get("tools")
    return Chat(messages, None if tools in ([], "[]", "") else tools)


def as_context(messages: list[Message]) -> list[Message]:
    """Answers within a prompt are not learned, as in TRL."""
    return [message._replace(learn=False) for message in messages]


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    listed = f"Tools: {as_json(chat.tools)}"
    first, *rest = chat.messages
    if first.role == "system":
        return Chat([first._replace(text=f"{first.text}\n\n{listed}".strip()), *rest])
    return Chat([Message("system", listed), first, *rest])


def reason_to_drop(chat: Chat) -> str | None:
    unknown = [message.role for message in chat.messages if message.role not in KNOWN_ROLES]
    answers = [message for message in chat.messages if message.role in ("assistant", "corpus")]
    learned = [answer for answer in answers if answer.learn]
    if unknown:
        return f"with the unknown role {unknown[0]!r}"
    if answers and not learned:
        return "marked as not to be learned"
    if not any(map(says_something, learned)):
        return "with no answer, or a blank one"
    return None


def is_learned(message: Message) -> bool:
    return message.role == "assistant" and message.learn and says_something(message)


def says_something(message: Message) -> bool:
    return bool(message.text.strip() or message.calls)


# ---- From a chat to its tokens, and which of them are in the loss

# Noncharacters, which Unicode keeps for a program's own use. An answer stands between OPEN and CLOSE, and a BREAK
# inside a user's "</s>" keeps it from being read as one token.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
BREAK = "\ufdd2"
CALL_ID = "call00000"  # where a record has none. Mistral's templates want nine characters
REFERENCE_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ '### ' + ('Human' if m.role == 'user' else m.role | title) + ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Small chats that find out what a template can write.
ASK = Message("user", "q1q")
REPLY = Message("assistant", "q2q")
CALL = Message("assistant", "", calls=[dict(name="q3q", arguments=dict(q4q=1))])
RESULT = Message("tool", "q5q")
TOOL = dict(name="q3q", description="q6q", parameters=dict(type="object", properties={}, required=[]))


class Style(NamedTuple):
    """How a template wants its messages. What it has no form for is written into their text."""

    parts: bool = False  # content is a list of typed parts
    reasoning: bool = False  # in a field of its own
    arguments: str = ""  # of a tool call: "dict" or "string", and empty if it has no form for calls
    results: bool = False  # it has the role "tool"
    tools: bool = False  # it lists the tools


def split_reasoning(message: Message) -> tuple[str, str]:
    """The reasoning, from its field or from <think> tags, and the answer."""
    inline = re.match(r"\s*<think>(.*?)</think>\s*(.*)", message.text, re.S)
    if inline and not message.reasoning:
        return inline[1].strip(), inline[2]
    return message.reasoning, message.text


def as_functions(items: Any) -> list[dict[str, Any]]:
    """Tools or calls in the form that templates take, however the record wraps them."""
    items = json.loads(items) if isinstance(items, str) else items
    items = items if isinstance(items, list) else [items]
    return [dict(type="function") | (item if "function" in item else dict(function=item)) for item in items]


def has_words(text: str, rendered: str) -> bool:
    """Templates may trim and escape a text, so look for its longest word."""
    return max(re.findall(r"\w+", text), key=len, default="") in rendered


class Template:
    """Writes a chat as text with the answers between OPEN and CLOSE, and tokenises the pieces between the marks.

    An answer is what the template adds to its own generation prompt. With turns q1 a1 q2 a2 it is asked four times:

        q1 <generate>             q1 a1           so a1 is the difference, up to the end token
        q1 a1 q2 <generate>       q1 a1 q2 a2     and likewise a2

    If it writes a1 otherwise once a later turn follows, as when it drops old reasoning, the two are separate examples.
    """

    def __init__(self, tokenizer: Any, source: str, today: str) -> None:
        """`source` is the template's Jinja text. Some print the date, which must not change while a run lasts."""
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end token, so answers couldn't end")
        self.tokenizer = tokenizer
        self.source = source
        self.today = today
        date = datetime.date.fromisoformat(today)
        self.dated = re.sub(r"strftime_now\(.([^)]*).\)", lambda call: repr(date.strftime(call[1])), source)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special = "|".join(map(re.escape, sorted(added | {*tokenizer.all_special_tokens}, key=len, reverse=True)))
        with common.blame(f"can't use the chat template of {tokenizer.name_or_path}"):
            self.style = self.find_style()
            self.trailer = self.find_trailer()
            self.end = self.last_token(REPLY)
            self.stops = [self.end, tokenizer.eos_token_id]
            if self.style.arguments and self.last_token(CALL) not in self.stops:
                self.stops.append(self.last_token(CALL))

    def find_style(self) -> Style:
        """Renders small chats with marked words in each form, and looks which words come through.

        A template that writes `m.content` and `m.tool_calls[0].function.arguments | tojson` keeps the call's q3q
        and q4q, and drops the reasoning's q7q. So it gets Style(arguments="dict", reasoning=False).
        """

        def writes(words: str, messages: list[Message], listed: Any = None, **style: Any) -> bool:
            with suppress(Exception):  # a template may raise anything at a shape that it doesn't know
                text = self.apply(Chat(messages, listed), Style(**style), thinking=style.get("reasoning"))
                return all(word in text for word in words.split()) and "\\" + '"q4q' not in text
            return False

        found: dict[str, Any] = dict(parts=not writes("q1q q2q", [ASK, REPLY]))
        found["reasoning"] = writes("q7q", [ASK, REPLY._replace(reasoning="q7q")], **found, reasoning=True)
        found["tools"] = writes("q6q", [ASK, REPLY], [TOOL], **found, tools=True)
        for form in ("dict", "string"):
            if "arguments" not in found and writes("q3q q4q", [ASK, CALL], [TOOL], **found, arguments=form):
                found["arguments"] = form
        found["results"] = writes("q5q", [ASK, CALL, RESULT, REPLY], **found, results=True)
        return Style(**found)

    def find_trailer(self) -> str:
        """What the template writes after any last turn's end token, which the model never has to write."""
        backwards = [self.apply(Chat(messages), self.style)[::-1] for messages in ([ASK], [ASK, REPLY])]
        ending = os.path.commonprefix(backwards)[::-1]
        return "".join(re.split(self.special, ending, maxsplit=1)[1:])

    def last_token(self, answer: Message) -> int:
        (example,) = self.encode(self.write(Chat([ASK, answer])))
        return int(example.tokens[-1])

    def escape(self, value: Any) -> Any:
        """Users' text stays text, at any depth."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub("[\ufdd0-\ufdd2]", "\ufffd", value)
        return re.sub(self.special, lambda match: match[0][0] + BREAK + match[0][1:], text)

    def styled(self, message: Message, style: Style) -> dict[str, Any]:
        """A message as the template takes it."""
        fields: dict[str, Any] = dict(role=message.role)
        reasoning, text = split_reasoning(message) if message.role == "assistant" else ("", message.text)
        if reasoning and style.reasoning:
            fields |= dict.fromkeys(REASONING_FIELDS, reasoning)
        elif message.reasoning:
            text = f"<think>\n{reasoning}\n</think>\n\n{text}"
        else:
            text = message.text
        if message.calls and style.arguments:
            fields["tool_calls"] = [styled_call(call, style) for call in as_functions(message.calls)]
        elif message.calls:
            text += as_json(message.calls)
        if message.role in ("tool", "ipython"):
            fields |= dict(tool_call_id=CALL_ID) | (message.reply_to or {}) if style.results else dict(role="user")
        fields["content"] = [dict(type="text", text=text)] if style.parts else text
        return self.escape(fields)

    def apply(self, chat: Chat, style: Style, generate: bool = False, thinking: bool | None = None) -> str:
        """The template's own rendering."""
        settings: dict[str, Any] = dict(chat_template=self.dated, tokenize=False, add_generation_prompt=generate)
        if thinking is not None:
            settings |= dict(enable_thinking=thinking, thinking=thinking)
        if chat.tools and style.tools:
            settings["tools"] = self.escape(as_functions(chat.tools))
        else:
            chat = tools_as_text(chat)
        messages = [self.styled(message, style) for message in chat.messages]
        return self.tokenizer.apply_chat_template(messages, **settings)

    def exchange(self, chat: Chat) -> tuple[str, str]:
        """The generation prompt for the last message of a chat, and what the model must write after it."""
        *earlier, last = chat.messages
        before = chat._replace(messages=earlier)
        reasoning, text = split_reasoning(last)
        for thinking in (None, bool(reasoning)):  # the template's default, or the mode that this answer is in
            prompt = self.apply(before, self.style, True, thinking)
            whole = self.apply(chat, self.style, False, thinking)
            if whole.startswith(prompt) and has_words(self.escape(reasoning), whole[len(prompt) :]):
                answer = whole[len(prompt) :]
                break
        else:
            prompt, answer = self.exchange_with_prefill(chat, reasoning)
        called = [call["function"]["name"] for call in as_functions(last.calls or [])] if self.style.arguments else []
        if not all(has_words(self.escape(part), answer) for part in [text, reasoning, *called]):
            raise ValueError("it loses a part of an answer")
        if earlier[-1].role == "user" and not has_words(self.escape(earlier[-1].text), prompt):
            raise ValueError("it loses a user's turn")
        answer = answer.removesuffix(self.trailer)
        ended = re.fullmatch(rf"(.*(?:{self.special}))\s*", answer, re.S)
        return prompt, ended[1] if ended else answer + self.tokenizer.eos_token

    def exchange_with_prefill(self, chat: Chat, reasoning: str) -> tuple[str, str]:
        """Some generation prompts begin the answer, as with <think>, in a way that no finished turn shows."""
        earlier = chat.messages[:-1]
        prompt = self.apply(chat._replace(messages=earlier), self.style, generate=True)
        dummy = self.apply(chat._replace(messages=[*earlier, REPLY]), self.style)
        heading = dummy[: dummy.rindex(REPLY.text)]
        whole = self.apply(chat, self.style)
        if not whole.startswith(heading):
            raise ValueError("its finished turns don't go on from its generation prompt")
        answer = whole[len(heading) :]
        if prompt.rstrip().endswith("<think>"):
            answer = f"{self.escape(reasoning)}\n</think>\n\n{answer.split('</think>')[-1].lstrip()}"
        return prompt, answer

    def write(self, chat: Chat, most: float = math.inf) -> list[str]:
        """A marked text for each example that a chat gives. Turns that start past `most` characters are left out."""
        if chat.messages[0].role == "corpus":
            text = self.escape(chat.messages[0].text)
            return [f"{self.tokenizer.bos_token or ''}{OPEN}{text}{self.tokenizer.eos_token}{CLOSE}"]
        texts: list[str] = []
        written = ""  # the last text, without its marks
        for i, message in enumerate(chat.messages):
            if i == 0 or not is_learned(message):
                continue
            prompt, answer = self.exchange(chat._replace(messages=chat.messages[: i + 1]))
            if not texts or not prompt.startswith(written):
                texts.append("")
                written = ""
            texts[-1] += prompt[len(written) :] + OPEN + answer + CLOSE
            written = prompt + answer
            if len(written) > most:
                break
        return [text.replace(" " + OPEN, OPEN + " ") for text in texts]  # a word's token has the space before it

    def encode(self, texts: list[str]) -> list[Example]:
        """What follows the last answer is left out. No special token is added, so there is never a second BOS."""
        examples = []
        for text in texts:
            parts = re.split(f"[{OPEN}{CLOSE}]", text)[:-1]  # context, answer, context, answer...
            pieces = [(piece, i % 2 == 1) for i, part in enumerate(parts) for piece in part.split(BREAK)]
            rows = self.tokenizer([piece for piece, _ in pieces], add_special_tokens=False, verbose=False)["input_ids"]
            scored = np.repeat([is_answer for _, is_answer in pieces], [*map(len, rows)])
            examples.append(Example(np.array([*itertools.chain(*rows)], np.int32), scored))
        return examples

    def prompts(self, chats: list[Chat]) -> list[np.ndarray]:
        """The tokens from which the next assistant turn is generated."""
        texts = [self.apply(chat, self.style, generate=True).removesuffix(" ") + OPEN for chat in chats]
        return [example.tokens for example in self.encode(texts)]


def styled_call(call: dict[str, Any], style: Style) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):  # as OpenAI's API gives them
        arguments = json.loads(arguments)
    function = call["function"] | dict(arguments=arguments if style.arguments == "dict" else as_json(arguments))
    return dict(id=CALL_ID) | call | dict(function=function)


def template_kind(args: Args, tokenizer: Any) -> str:
    if args.template == "chat" and not tokenizer.chat_template:
        raise UserError(f"the tokenizer of {args.model} has no chat template: leave out --template")
    return args.template or ("chat" if tokenizer.chat_template else "reference")


def build_template(args: Args, extra: dict[str, Any]) -> Template:
    """`extra` is kept in checkpoints, so a run keeps its template whatever becomes of the base's."""
    tokenizer = stock_models.load_tokenizer(args.model, args, cache_dir=args.hub_cache)
    kind = template_kind(args, tokenizer)
    if "template" not in extra or extra["template"][0] != kind:
        source = tokenizer.get_chat_template() if kind == "chat" else REFERENCE_TEMPLATE
        today = common.gather([str(datetime.date.today())])[0]
        extra["template"] = [kind, source, today]
    _, source, today = extra["template"]
    return Template(tokenizer, source, today)


# ---- From files to examples


def prefix_keys(messages: list[Message]) -> list[str]:
    """For each answer, or for a chat with none, `common.digest` of the list of the texts before it, in one pass."""
    sha = hashlib.sha256(b"[")

    def key() -> str:
        closed = sha.copy()
        closed.update(b"]")
        return closed.hexdigest()[:16]

    keys = []
    for i, message in enumerate(messages):
        if message.role == "assistant":
            keys.append(key())
        sha.update(b", " if i else b"")
        sha.update(json.dumps(message.text).encode())
    return keys or [key()]


def input_keys(sources: dict[str, Any]) -> dict[str, list[str]]:
    """A chat is known by the shortest whole input, in any split, that it starts with, so its prefixes stay with it."""
    prefixes: dict[str, list[list[str]]] = {split: [] for split in sources}
    for split, source in sources.items():
        for row in common.progress(readers.read_rows(source, COLUMNS), "reading"):
            prefixes[split].append(prefix_keys(read_chat(row).messages))
    whole = {keys[-1] for chats in prefixes.values() for keys in chats}
    return {split: [next(key for key in keys if key in whole) for keys in chats] for split, chats in prefixes.items()}


def clipped(chat: Chat, limit: int, keep_end: bool = False) -> Chat:
    short = functools.partial(readers.clip, tokens=limit, keep_end=keep_end)
    return chat._replace(messages=[m._replace(text=short(m.text), reasoning=short(m.reasoning)) for m in chat.messages])


def record_examples(row: Row, template: Template, limit: int, counts: Counter[str]) -> Iterator[Example]:
    """Each ends at its last scored token within the limit. `counts` gains what became of the record."""
    chat = read_chat(row)
    if reason := reason_to_drop(chat):
        counts[f"dropped {reason}"] += 1
        return
    messages = clipped(chat, limit).messages
    readers.warn_of_special_text(template.tokenizer, [message.text for message in messages])
    with common.blame(f"{row.where}: the chat template refuses this record"):
        texts = template.write(chat._replace(messages=messages), most=64 * limit)
    counts["dropped with nothing before the answer"] += not texts
    counts["gave several examples, since the template rewrites earlier turns"] += len(texts) > 1
    counts["with answers that are only context"] += any(m.role == "assistant" and not m.learn for m in messages)
    for tokens, scored in template.encode(texts):
        places = np.flatnonzero(scored[1:limit])
        counts["answer tokens"] += int(scored[1:].sum())
        counts["answer tokens cut"] += int(scored[limit:].sum())
        counts["kept" if len(places) else "dropped with no answer within --max_length"] += 1
        if len(places):
            counts["truncated"] += len(tokens) > limit
            yield Example(tokens[: places[-1] + 2], scored[: places[-1] + 2])


Splits = dict[str, Callable[[], Iterator[Row]]]  # each reads its records anew


def divide_rows(sources: dict, args: Args, about: dict) -> Splits:
    """Where no validation split is given, some of the training records become one."""
    places = readers.divide(input_keys(sources), about, args.split_seed)

    def placed(split: str) -> Iterator[Row]:
        if split in sources and split != "train":
            return readers.read_rows(sources[split], COLUMNS)
        rows = readers.read_rows(sources["train"], COLUMNS)
        return (row for row, place in zip(rows, places, strict=True) if place == split)

    splits = [split for split in readers.SPLITS if split in sources or split in places]
    return {split: functools.partial(placed, split) for split in splits}


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, np.ndarray]]:
    template = Template(tokenizer, args.template, args.today)
    return tokenise_splits(divide_rows(sources, args, about), template, args, about)


def tokenise_splits(splits: Splits, template: Template, args: Args, about: dict) -> Iterator[tuple[str, np.ndarray]]:
    """A token that is in the loss is stored below zero."""
    sha = hashlib.sha256()
    for split, read in splits.items():
        rows = read() if split == "train" else readers.first_of(split, list(read()), args.eval_examples)
        counts = Counter(kept=0)
        for row in readers.naming_columns(split, rows):
            for tokens, scored in record_examples(row, template, args.max_length, counts):
                sha.update(b"" if split == "test" else tokens.tobytes() + scored.tobytes())
                yield split, np.where(scored, ~tokens, tokens)
        summary = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "kept")
        if not counts["kept"]:
            raise UserError(f"no {split} example is left: {summary}")
        say(f"{split}: {summary}")
        about.setdefault("share_cut", counts["answer tokens cut"] / counts["answer tokens"])
    about["examples"] = sha.hexdigest()[:16]


class Examples(Sequence[Example]):
    def __init__(self, rows: readers.Stored) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: Any) -> Any:
        signed = self.rows[i]
        return Example(np.where(signed < 0, ~signed, signed), signed < 0)


def length_limit(args: Args, config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", 2**31)
    if args.max_length and args.max_length > positions:
        raise UserError(f"--max_length {args.max_length} is beyond the model's {positions} positions")
    return args.max_length or min(2048, positions)


def load_data(args: Args, template: Template, config: Any, tokenise: Callable = tokenise) -> tuple[dict, dict]:
    """The splits, and their fingerprints."""
    limit = length_limit(args, config)
    sources = readers.find_splits(args) if args.data else demo_splits()
    more = dict(template=template.source, today=template.today, max_length=limit)
    stored, about = readers.cached(tokenise, sources, template.tokenizer, args, "eval_examples split_seed", **more)
    if about["share_cut"] > 0.1 and args.max_length is None:
        problem = f"{about['share_cut']:.0%} of the answers' tokens lie past {limit:,}, and would be cut"
        raise UserError(f"{problem}: raise --max_length, or accept that with --max_length {limit}")
    data = {split: Examples(rows) if split == "train" else list(Examples(rows)) for split, rows in stored.items()}
    about["sizes"] = {split: f"{len(examples):,} examples" for split, examples in data.items() if split != "train"}
    show_example(next(iter(data.values())), template.tokenizer)
    return data, about


def show_example(examples: Sequence[Example], tokenizer: Any) -> None:
    shortest = min(itertools.islice(examples, 20), key=lambda example: len(example.tokens))
    marked = ""
    pairs = zip(shortest.tokens, shortest.scored, strict=True)
    for is_scored, run in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        marked += f"⟦{text}⟧" if is_scored else text
    say(f"an example, with the tokens of the loss in ⟦ ⟧:\n{marked}")


# ---- Building the model, and speed tricks

LARGE = 3e9  # weights in the layers, from which a base is kept in 4 bits. Rounding costs a small one too much
# Where multimodal checkpoints keep the weights of their language model.
TEXT_KEYS = {r"^(?:model\.)?language_model\.lm_head": "lm_head", r"^(?:model\.)?language_model\.(?:model\.)?": "model."}
ONLY_CAUSAL = "llama mistral granite qwen2 qwen3 phi3 olmo2 smollm3".split()  # the families that `attention` knows


class SwiGLUExperts(Experts):
    """--expert swiglu: small feed-forward blocks that read x, as a standard mixture of experts has them.

    x is small, and SwiGLU multiplies two small numbers, so as it stands such an expert never learns. It therefore reads
    x at unit size and writes at the size of h. Both sizes are measured once, and the export folds them into weights.
    """

    def __init__(self, d: int, args: Args) -> None:
        super().__init__(d, args)
        E, r, _ = self.up.shape
        self.down = nn.Parameter(torch.empty(E, 2 * r, d).uniform_(-(d**-0.5), d**-0.5))  # gates, then values
        self.x_size = nn.Buffer(torch.ones(()))
        self.h_size = nn.Buffer(torch.ones(()))

    def reads(self, x: Tensor, h: Tensor) -> Tensor:
        return x / self.x_size

    def activation(self, inner: Tensor) -> Tensor:
        gate, value = inner.chunk(2, dim=-1)
        return F.silu(gate) * value * self.h_size


def without_peft(lm: Any) -> Any:
    """The transformers model inside peft's wrapper. LoRA stays in its layers."""
    return lm.get_base_model() if hasattr(lm, "get_base_model") else lm


def backbone(lm: Any) -> Any:
    """The transformers model less its head."""
    return without_peft(lm).base_model


def fused_cross_entropy(head: Any, states: Tensor, targets: Tensor) -> Tensor:
    settings: dict[str, Any] = dict(reduction="sum", options=nn.LinearCrossEntropyOptions(batch_chunk_size=256))
    with torch.autocast(states.device.type, enabled=False):
        return F.linear_cross_entropy(states.float(), head.weight, targets, linear_bias=head.bias, **settings)


def in_chunks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` of a few rows at a time. The backward pass reruns it, so only one chunk's logits are ever held."""
    chunks = zip(*(tensor.split(128) for tensor in tensors), strict=True)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])


def attention(layer: Any, *inputs: Any, example_lengths: list[int] | None = None, **more: Any) -> Any:
    """SDPA on each example of a packed row in turn. Under a mask, it would compute all N x N scores."""
    if example_lengths is None:  # generation
        return sdpa_attention_forward(layer, *inputs, **more)
    q, k, v, _mask = inputs  # (1, heads, N, width). Several of q's heads may share one of k's and v's
    if not stock_models.has_flash(v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    is_grouped = k.shape[1] < q.shape[1]
    settings = dict(is_causal=True, enable_gqa=is_grouped, scale=more["scaling"], dropout_p=more["dropout"])
    examples = zip(*(x.split(example_lengths, dim=2) for x in (q, k, v)), strict=True)
    outputs = [F.scaled_dot_product_attention(*example, **settings).transpose(1, 2) for example in examples]
    return torch.cat(outputs, dim=1), None


def attend_apart(model: MoE) -> None:
    """Under a name of our own, so that other models of this process keep the original attention."""
    transformers.AttentionInterface.register("each_example", attention)
    transformers.AttentionMaskInterface.register("each_example", sdpa_mask)
    model.lm.config._attn_implementation = "each_example"
    model.attends_apart = True


@torch.no_grad()
def choose_fast_paths(model: MoE) -> None:
    """Each is taken only if it gives this very model's result."""

    def probe(first: int) -> Batch:
        rows = np.arange(first, first + 4), np.arange(20, 24)
        return collate([Example(row, row > 0) for row in rows], model.lm.device)

    config = model.lm.config
    if config.model_type in ONLY_CAUSAL and not getattr(config, "sliding_window", None) and not model.args.compile:
        attend_apart(model)
    model.packs = True
    with common.blame(f"can't train {model.args.model}"), common.autocast(model.args, model.lm.device):
        one, other = (model.run(model.lm, probe(first)).float() for first in (10, 30))
        states = model.run(backbone(model.lm), probe(10))
        model.has_plain_head = torch.equal(one, model.lm.get_output_embeddings()(states))  # Gemma, for one, caps them
        with suppress(AttributeError, TypeError):  # as a family raises that looks inside its backbone
            model.runs_head_apart = torch.equal(one, stock_models.head_alone(without_peft(model.lm), states).float())
    model.runs_head_apart |= model.has_plain_head
    model.packs = torch.equal(one[3:], other[3:])  # the second example must not feel the first
    if not model.packs:
        say("this model would let packed examples see each other, so they run one at a time")


def feed_forward_layers(lm: nn.Module) -> list[nn.Module]:
    """None, if the model has experts of its own."""
    layers = [m for m in lm.modules() if hasattr(m, "mlp") or hasattr(m, "fc2") and hasattr(m, "self_attn")]
    blocks = [getattr(layer, "mlp", None) for layer in layers]
    return [] if any(hasattr(block, "experts") for block in blocks) else layers


def attach_experts(lm: Any, args: Args) -> None:
    layers = feed_forward_layers(lm) if args.num_experts else []
    kind = SwiGLUExperts if vars(args).get("expert") == "swiglu" else Experts
    lm.experts = nn.ModuleList(kind(lm.config.hidden_size, args) for _ in layers)
    for experts, layer in zip(lm.experts, layers, strict=True):
        experts.attach(layer)


def build_config(args: Args) -> Any:
    if Path(args.model, MODELING_FILE).exists():  # an export: we take its stock part, and attach the experts
        settings = json.loads(Path(args.model, "config.json").read_text(encoding="utf-8"))
        del settings["auto_map"]
        stock = settings.pop("adapter_experts")["stock"]
        return transformers.AutoConfig.for_model(**settings | stock)
    whole = stock_models.from_pretrained(transformers.AutoConfig, args.model, args, cache_dir=args.hub_cache)
    config = whole.get_text_config()
    if config is not whole:
        say(f"{args.model} is a multimodal {whole.model_type}: only its language model is trained and exported")
        config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", config.tie_word_embeddings)
    is_plain = not getattr(config, "sliding_window", None) and not getattr(config, "mlp_bias", False)
    if args.expert == "swiglu" and not (config.model_type in AS_GRANITE and is_plain and config.hidden_act == "silu"):
        needs = f"a {', '.join(AS_GRANITE)} with SiLU, no sliding window and no feed-forward bias"
        raise UserError(f"--expert swiglu needs {needs}, and {args.model} is a {config.model_type}: leave the flag out")
    return config


def is_multimodal(args: Args) -> bool:
    return "text_config" in transformers.PreTrainedConfig.get_config_dict(args.model, cache_dir=args.hub_cache)[0]


def base_bits(args: Args, config: Any) -> int:
    if args.bits is not None:
        return args.bits
    in_layers = 12 * config.num_hidden_layers * config.hidden_size**2
    return 4 if in_layers > LARGE else 0


def load_base(args: Args, config: Any, device: torch.device) -> Any:
    settings: dict[str, Any] = dict(config=config, device_map={"": device}, cache_dir=args.hub_cache)
    if base_bits(args, config):
        stock_models.import_offline("bitsandbytes")  # before transformers does
        nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        compute = dict(bnb_4bit_compute_dtype=common.DTYPES[args.dtype])
        settings["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4, **compute)
    if is_multimodal(args):
        settings["key_mapping"] = TEXT_KEYS
    with ExitStack() as restore:
        if Path(args.model, MODELING_FILE).exists():  # transformers would report the experts as left out
            restore.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        base = stock_models.load_model(transformers.AutoModelForCausalLM, args, frozen=True, **settings)
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # that kernel repacks the weights and has no gradient
    return base.requires_grad_(False)


def build_model(args: Args, config: Any, device: torch.device, dequantise: bool = False, model_class: Any = MoE) -> MoE:
    base = load_base(args, config, device)
    name = type(base).__name__
    adds_residual = config.model_type == "bloom"  # inside its block, whose output is then no h
    if args.num_experts and (adds_residual or not feed_forward_layers(base)):
        raise UserError(f"can't attach experts to {args.model}: {name} has no plain dense mlp, or fc1 and fc2")
    if dequantise and base_bits(args, config):
        base = base.dequantize(torch.float32).requires_grad_(False)
    stock = set(base.parameters())
    stock_models.keep_head_precise(base)

    lm = base
    if args.lora_r:  # first: its targets would catch the routers, and it freezes all that isn't its own
        peft = stock_models.import_offline("peft")
        lora = dict(r=args.lora_r, lora_alpha=args.lora_alpha, lora_dropout=args.dropout, target_modules="all-linear")
        with common.blame(f"can't put LoRA on {args.model}, a {name}"):
            lm = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        for layer in lm.modules():
            if hasattr(layer, "lora_A"):
                layer.cast_input_dtype_enabled = False  # peft would keep an fp32 copy, which autocast then casts back
    attach_experts(base, args)
    base.experts.to(device)
    model = model_class(lm, args, stock).eval()
    if not args.export:
        choose_fast_paths(model)
    return model


def largest_pass(data: Any, args: Args, device: torch.device) -> int:
    """In tokens."""
    lengths = data.rows.lengths if isinstance(data, Examples) else [len(example.tokens) for example in data]
    longest = int(np.max(lengths))
    most = max(pass_tokens(args, device), longest)
    return int(min(args.batch_size * longest, most))


@torch.no_grad()
def start_model(model: MoE, template: Template, data: dict[str, Any]) -> None:
    """What a run does once, before its first step."""
    # Tokens that a base model never met keep like rows in its head, and a frozen head can't tell those apart.
    head = model.lm.get_output_embeddings().weight  # (V, d)
    distances = torch.cat([(rows - head[template.end]).norm(dim=1) for rows in head.split(4096)])
    if distances.kthvalue(2).values < 0.05 * distances.median():  # the nearest after itself
        problem = f"{model.args.model} has never learned {template.tokenizer.decode([template.end])}"
        raise UserError(f"{problem}, so answers wouldn't stop: use its instruct model, or --template reference")

    def measure(experts: Any, x: Tensor, h: Tensor) -> None:
        for size, states in ((experts.x_size, x), (experts.h_size, h)):
            size.copy_(states.float().square().mean(1).sqrt().median())  # the median, since a few tokens are huge

    if model.args.expert == "swiglu" and not model.experts[0].up.any():
        with ExitStack() as hooks, common.autocast(model.args, model.lm.device):
            for experts in model.experts:
                hooks.enter_context(common.hooked(experts, before=functools.partial(measure, experts)))
            model.run(backbone(model.lm), collate([*itertools.islice(data["train"], 4)], model.lm.device))
    show_answers(model, template, data["val"], "before")


# ---- Evaluation and generation


def describe_routing(counts: Tensor, prefix: str = "") -> dict[str, Any]:
    """Each layer's shares of the routing choices, and the extremes as multiples of an even share."""
    if not counts.numel():
        return {}
    totals = common.summed(counts.double().cpu()).numpy()
    shares = totals / totals.sum(1, keepdims=True)
    E = shares.shape[1]
    return {
        f"{prefix}min_load": E * shares.min().item(),
        f"{prefix}max_load": E * shares.max().item(),
        f"{prefix}expert_load": shares.round(4).tolist(),
    }


@torch.no_grad()
def evaluate(model: MoE, data: list[Example], split: str) -> dict[str, Any]:
    args = model.args
    device = model.lm.device
    loss = torch.zeros((), dtype=torch.float64, device=device)
    counts = loss.new_zeros(len(model.experts), args.num_experts)
    exact = 0
    micro_batches = common.chunks(data, args.eval_batch_size or args.batch_size)
    parts = [part for micro_batch in micro_batches for part in passes(micro_batch, args, device)]
    model.eval()
    for examples in common.progress(common.share(parts), "evaluating"):
        with common.autocast(args, device):
            losses = model(collate(examples, device))
        loss += losses.prediction
        counts += losses.counts
        # Greedy decoding gives an answer and its end just when no guess in it is wrong.
        exact += sum(bool(answer.all()) for answer in losses.right.cpu().split(answer_sizes(examples)))
    sizes = answer_sizes(data)
    scores = dict(loss=common.total(loss) / sum(sizes), accuracy=100 * common.total(exact) / len(sizes))
    return {f"{split}_{name}": value for name, value in scores.items()} | describe_routing(counts, f"{split}_")


def answer_sizes(examples: Sequence[Example]) -> list[int]:
    return [size for example in examples for is_answer, size in stretches(example) if is_answer]


@contextmanager
def as_base(model: MoE) -> Iterator[None]:
    """Without LoRA and the experts."""
    for experts in model.experts:
        experts.scale = 0.0
    with model.lm.disable_adapter() if model.args.lora_r else nullcontext():
        yield
    for experts in model.experts:
        experts.scale = model.args.moe_scaling


def final_results(model: MoE, template: Template, data: dict[str, Any]) -> dict[str, float]:
    results: dict[str, Any] = {}
    for split in [split for split in ("val", "test") if split in data]:
        results |= evaluate(model, data[split], split)
        if not Path(model.args.model, common.EXPORT_FLAGS).exists():  # an export has its training merged in
            with as_base(model):
                untrained = evaluate(model, data[split], split)
            results |= {f"{name}_untrained": untrained[name] for name in (f"{split}_loss", f"{split}_accuracy")}
    show_answers(model, template, data.get("val", []), "after")
    return {name: value for name, value in results.items() if not isinstance(value, list)}


def set_decoding(lm: Any, template: Template, args: Args) -> None:
    """In place of the base's own settings, so that an export decodes as the run did."""
    settings = dict(max_new_tokens=args.max_new_tokens, eos_token_id=template.stops, pad_token_id=template.end)
    if args.temperature:
        settings |= dict(do_sample=True, temperature=args.temperature, top_p=args.top_p, top_k=0)
    lm.generation_config = transformers.GenerationConfig(**settings, use_cache=True)
    without_peft(lm).generation_config = lm.generation_config


@torch.no_grad()
def generate(model: MoE, template: Template, prompts: list[np.ndarray], most: int | None = None) -> list[str]:
    """An answer to each prompt, in order, on every rank. Answers of a few tokens at `most` go in larger batches."""
    args = model.args
    lm = model.eval().lm
    set_decoding(lm, template, args)
    size = args.eval_batch_size or max(args.batch_size, 24 if most else 8)
    length = min(args.max_new_tokens, most or math.inf)
    stops = template.stops
    by_length = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    done: list[tuple[int, str]] = []
    for rows in common.progress(common.share(common.chunks(by_length, size)), "generating"):
        backwards = readers.pad([prompts[i][::-1] for i in rows], stops[0])
        tokens, mask = (common.to_device(array, lm.device).flip(1) for array in backwards)  # padded on the left
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(input_ids=tokens, attention_mask=mask.long(), max_new_tokens=length)
        out = out[:, tokens.shape[1] :]
        answers = [list(itertools.takewhile(lambda token: token not in stops, row)) for row in out.tolist()]
        done += zip(rows, map(template.tokenizer.decode, answers), strict=True)
    return [answer.removeprefix(" ") for _, answer in sorted(common.gather(done))]


def show_answers(model: MoE, template: Template, data: list[Example], title: str) -> None:
    prompts = [tokens[: max(scored.argmax(), 1)] for tokens, scored in data[: model.args.show_examples]]
    for prompt, answer in zip(prompts, generate(model, template, prompts), strict=True):
        say(f"{title}: {template.tokenizer.decode(prompt, skip_special_tokens=True)[-80:]!r} -> {answer!r}")


def read_requests(source: Files) -> Iterator[tuple[Chat, Message | None]]:
    """Lines of text, or records: each up to its last answer, and that answer if it has one."""
    if not readers.holds_rows(source):
        yield from ((Chat([Message("user", line)]), None) for line in readers.read_lines(source[0]))
        return
    for row in readers.read_rows(source, COLUMNS):
        has_prompt = any(name in row for name in PROMPTS)
        messages, tools = read_chat(row, answered=has_prompt and any(name in row for name in ANSWERS))
        messages = [message._replace(role="user") if message.role == "corpus" else message for message in messages]
        answer = messages.pop() if messages and messages[-1].role == "assistant" else None
        if not messages:
            raise UserError(f"{row.where}: the record has no turn to answer")
        yield Chat(messages, tools), answer if answer and answer.learn else None


def generate_file(model: MoE, template: Template, args: Args) -> dict[str, float]:
    chats = [chat for chat, _ in read_requests(Files([Path(args.generate)]))]
    room = getattr(model.lm.config, "max_position_embeddings", 2**31) - args.max_new_tokens
    if room < 1:
        raise UserError(f"--max_new_tokens {args.max_new_tokens} leaves the model no positions for a prompt: lower it")
    asked = [i for i, chat in enumerate(chats) if any(map(says_something, chat.messages))]
    with common.blame(f"the chat template refuses a record of {args.generate}"):
        prompts = template.prompts([clipped(chats[i], room, keep_end=True) for i in asked])
    cut = sum(len(prompt) > room for prompt in prompts)
    say(f"{args.generate}: kept {len(prompts):,}, truncated {cut:,} at the start")
    answers = dict(zip(asked, generate(model, template, [prompt[-room:] for prompt in prompts]), strict=True))
    if common.rank() == 0:
        for i, chat in enumerate(chats):
            print(json.dumps(dict(prompt=chat.messages[-1].text, response=answers.get(i, "")), ensure_ascii=False))
    return {}


# ---- Loading and export

MODELING_FILE = "modeling_adapter_experts.py"
MODELING = '''"""A standard language model with adapter experts beside each feed-forward block (arXiv 2401.02731)."""

import threading
from argparse import Namespace as Args
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import {config}, {model}


{code}

class AdapterExpertsConfig({config}):
    model_type = "adapter_experts"  # under the original type, stock code would load the model and drop the experts


class AdapterExpertsForCausalLM({model}):
    config_class = AdapterExpertsConfig

    def __init__(self, config: AdapterExpertsConfig) -> None:
        super().__init__(config)
        attach_experts(self, Args(**config.adapter_experts))
'''
INPUTS = "A chat, as this tokenizer's `apply_chat_template` writes it."
USAGE = """
{imports}  # of nano-methods

model, tokenizer = {script}.load(".")
"""
STOCK_USAGE = """
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code={remote}, use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".", trust_remote_code={remote})
chat = [dict(role="user", content="Hello")]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens={most})[0]))
"""

AS_GRANITE = ["llama", "mistral", "granite", "qwen2"]  # the families whose SwiGLU experts have a standard class
GRANITE_KEEPS = """vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings attention_bias bos_token_id eos_token_id
    pad_token_id embedding_multiplier residual_multiplier attention_multiplier logits_scaling""".split()


def for_users(model: MoE, template: Template, merge: bool) -> tuple[Any, Any]:
    """The language model with its experts, and the tokenizer with the template that was trained on."""
    lm = model.lm.merge_and_unload() if merge and model.args.lora_r else model.lm
    for experts, layer in zip(model.experts, feed_forward_layers(lm), strict=False):  # merging replaces OPT's fc1, fc2
        for hook in experts.hooks:
            hook.remove()
        experts.attach(layer)
    set_decoding(lm, template, model.args)
    tokenizer = stock_models.for_serving(template.tokenizer, causal=True)
    tokenizer.chat_template = template.source
    return lm.eval(), tokenizer


def load(
    path: str | Path, device: Any = "cpu", merge: bool = False, trust_remote_code: bool = False, model: Any = None
) -> tuple[Any, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or either kind of export.

    `merge` folds LoRA into the dequantised base, which is the model that it was trained on. The experts stay apart.
    `model` is where the base model is now, if it has moved.
    """
    args, saved = build_parser().reopen(path, model, trust_remote_code)
    moe, template = rebuild(args, saved, torch.device(device), dequantise=merge)
    return for_users(moe, template, merge)


def rebuild(args: Args, saved: common.Saved, device: torch.device, dequantise: bool = False) -> tuple[MoE, Template]:
    template = build_template(args, saved["extra"])
    model = build_model(args, build_config(args), device, dequantise)
    common.restore(model, template.tokenizer, saved)
    return model, template


def export(model: MoE, template: Template, run: run_folder.Run, val: Sequence = (), **card: str) -> dict[str, float]:
    """--export writes the whole model, for transformers. A run's own export/ has only what was trained.

    It is checked on some of the `val` examples, whose losses training has moved. `card` goes to `write_card`.
    """
    args = model.args
    device = model.lm.device
    probes = sorted(val, key=lambda example: len(example.tokens))[:8]
    probes = probes or [Example(tokens, tokens >= 0) for tokens in run_folder.probes(model.lm)]

    def own_losses(model: MoE = model) -> list[float]:
        """Of each token."""
        losses = []
        for batch in (collate([example], device) for example in probes):
            with nullcontext() if args.export else common.autocast(args, device):
                logits = model.logits(model.final_states(batch)[:64])
            losses += F.cross_entropy(logits, batch.targets[:64], reduction="none").tolist()
        return losses

    def reloaded_losses(folder: Path) -> list[float]:
        """As `load` does it, but in the run's dtype, so that it fits where the run did."""
        flags, saved = run.parser.reopen(folder, None, args.trust_remote_code)
        flags.dtype = args.dtype
        flags.hub_cache = args.hub_cache
        return own_losses(rebuild(flags, saved, device)[0])

    def stock_losses(folder: Path) -> list[float]:
        settings = dict(dtype=torch.float32, trust_remote_code=has_own_code(args) or args.trust_remote_code)
        lm = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **settings)
        rows = [torch.tensor(example.tokens) for example in probes]
        losses = [F.cross_entropy(lm(row[None, :-1]).logits[0], row[1:], reduction="none") for row in rows]
        return torch.cat(losses).tolist()

    write = functools.partial(write_whole if args.export else write_trained, template, run, card)
    if args.export:
        run_folder.export(run, write, own_losses, stock_losses, args.dtype)
    else:
        run_folder.export(run, write, own_losses, reloaded_losses)
    return {}


def has_own_code(args: Args) -> bool:
    return args.num_experts > 0 and args.expert == "adapter"


def write_trained(template: Template, run: run_folder.Run, card: dict, folder: Path) -> None:
    lm, tokenizer = for_users(run.model, template, merge=False)
    tokenizer.save_pretrained(folder)
    if not run.args.num_experts:
        write_adapter(lm, run.args, folder)
    stock_models.suit_transformers_4(folder)
    usage = USAGE.format(**run_folder.script_in_card(run))
    run_folder.write_card(run, folder, "Trained weights for a language model", INPUTS, usage, **card)
    run_folder.write_run_json(run, folder, run.checkpoint()["model"], {})


def write_whole(template: Template, run: run_folder.Run, card: dict, folder: Path) -> None:
    args = run.args
    trained = list(run.checkpoint()["model"])
    lm, tokenizer = for_users(run.model, template, merge=True)
    lm.generation_config.max_new_tokens = None  # servers would take it as a cap on every request
    tokenizer.save_pretrained(folder)
    inputs = INPUTS
    changed: dict[str, Any] = dict(model="./", bits=0)
    if args.expert == "swiglu":  # to our scripts too, it is then a standard model with experts of its own
        inputs += f" It runs in {write_granite(lm, args, folder)}."
        changed |= dict(expert="adapter", num_experts=0)
    else:
        is_stock_layout = not args.num_experts and not is_multimodal(args)
        lm.to(common.DTYPES[args.dtype]).save_pretrained(folder, save_original_format=is_stock_layout)
    stock_models.suit_transformers_4(folder)
    experts = {}  # our names for them
    if has_own_code(args):
        write_modeling_file(lm, run, folder)
        experts = {name[name.index("experts.") :]: name for name in trained if ".experts." in name}
    hub = dict(library_name="transformers", pipeline_tag="text-generation")
    usage = STOCK_USAGE.format(remote=has_own_code(args), most=args.max_new_tokens)
    run_folder.write_card(run, folder, "A fine-tuned language model", inputs, usage, **card, **hub)
    trained_with = dict(bits=args.bits, model=None if os.path.isabs(args.model) else args.model)  # `changed` hides them
    trained_on = common.describe_base(args, template.tokenizer)
    run_folder.write_run_json(
        run, folder, {}, changed, in_stock_files=experts, trained_with=trained_with, trained_on=trained_on
    )


def write_adapter(lm: Any, args: Args, folder: Path) -> None:
    """Plain LoRA is a peft adapter. peft's users load a multimodal base whole, where layers have longer names."""
    lm.save_pretrained(folder, save_embedding_layers=False)
    if is_multimodal(args):
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        tensors = {name.replace(".model.model.", ".model.model.language_model.", 1): w for name, w in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", dict(format="pt"))
        with stock_models.editing(
            folder / "adapter_config.json"
        ) as config:  # by their last names, the towers' would match
            layers = {name.removeprefix("base_model.model.").split(".lora_")[0] for name in tensors}
            config["target_modules"] = sorted(layers)


def write_modeling_file(lm: Any, run: run_folder.Run, folder: Path) -> None:
    """It gets a copy of `Experts`, so a changed router is exported with its change."""
    if not type(lm).__module__.startswith("transformers."):
        raise UserError(f"--export needs a model that transformers has, and {run.args.model} brings its own code")
    parts: list[Any] = [Experts, feed_forward_layers, attach_experts]
    code = "\n\n".join(map(inspect.getsource, parts))
    text = MODELING.format(config=type(lm.config).__name__, model=type(lm).__name__, code=code)
    (folder / MODELING_FILE).write_text(text, encoding="utf-8")

    flags = {name: vars(run.args)[name] for name in run.parser.named("model") if name != "model"} | dict(dropout=0.0)
    module = Path(MODELING_FILE).stem
    with stock_models.editing(folder / "config.json") as config:
        config["adapter_experts"] = dict(flags, stock={name: config[name] for name in ("model_type", "architectures")})
        config |= dict(model_type="adapter_experts", architectures=["AdapterExpertsForCausalLM"])
        classes = dict(AutoConfig="AdapterExpertsConfig", AutoModelForCausalLM="AdapterExpertsForCausalLM")
        config["auto_map"] = {auto: f"{module}.{name}" for auto, name in classes.items()}


def write_granite(lm: Any, args: Args, folder: Path) -> str:
    """As Granite's standard mixture of experts, whose shared expert is our dense block. Returns what can run it."""
    from huggingface_hub import save_torch_state_dict

    dense = lm.config.to_dict()
    is_hybrid = dense["model_type"] == "qwen2"  # only that class has Qwen2's biases in llama.cpp
    tensors = {name: w for name, w in lm.state_dict().items() if not name.startswith("experts.")}
    if dense["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    padding = -args.adapter_dim % 8  # zeros, since the original kernel needs whole multiples of 16 bytes
    for i, experts in enumerate(lm.experts):
        layer = f"model.layers.{i}"
        gate, up, down = (tensors.pop(f"{layer}.mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = torch.cat([gate, up])
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = down
        tensors[f"{layer}.block_sparse_moe.router.layer.weight"] = experts.router.weight  # (E, d)
        halves = [F.pad(half, (0, 0, 0, padding)) for half in experts.down.chunk(2, dim=1)]
        writes = F.pad(experts.up.mT, (0, padding))  # (E, d, r)
        tensors[f"{layer}.block_sparse_moe.input_linear.weight"] = torch.cat(halves, dim=1) / experts.x_size
        tensors[f"{layer}.block_sparse_moe.output_linear.weight"] = writes * experts.scale * experts.h_size
        if is_hybrid:
            tensors[f"{layer}.self_attn.o_proj.bias"] = torch.zeros(dense["hidden_size"])
    dtype = common.DTYPES[args.dtype]
    save_torch_state_dict({name: w.detach().to(dtype).contiguous() for name, w in tensors.items()}, folder)
    lm.generation_config.save_pretrained(folder)

    even_width = dense["hidden_size"] // dense["num_attention_heads"]
    width = dense.get("head_dim") or even_width
    config: dict[str, Any] = dict(model_type="granitemoeshared", architectures=["GraniteMoeSharedForCausalLM"])
    config |= dict(attention_multiplier=width**-0.5, embedding_multiplier=1.0, residual_multiplier=1.0)
    config |= dict(logits_scaling=1.0, head_dim=width, dtype=str(dtype).removeprefix("torch."))
    config |= {name: dense[name] for name in GRANITE_KEEPS if dense.get(name) is not None}
    config |= dict(intermediate_size=args.adapter_dim + padding, shared_intermediate_size=dense["intermediate_size"])
    config |= dict(num_local_experts=args.num_experts, num_experts_per_tok=args.topk)
    if is_hybrid:  # it wants sizes for its Mamba layers, though there are none
        config |= dict(model_type="granitemoehybrid", architectures=["GraniteMoeHybridForCausalLM"])
        config["attention_bias"] = True
        config |= dict(position_embedding_type="rope", layer_types=["attention"] * dense["num_hidden_layers"])
        config |= dict(mamba_n_heads=1, mamba_n_groups=1, mamba_expand=2, mamba_d_state=16, mamba_d_conv=4)
        config["mamba_d_head"] = 2 * dense["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))
    has_plain_rope = dense["rope_parameters"]["rope_type"] == "default"
    is_usual = has_plain_rope and width == even_width and not dense.get("attention_bias")
    return "transformers and llama.cpp" if is_usual else "transformers only: servers misread its heads or positions"


# ---- Flags

DEMO = dict(steps=30, batch_size=8, lr=1e-3, schedule="linear", warmup=3, lora_r=16, adapter_dim=16, bits=4)
DEMO |= dict(log_every=5, show_examples=4, max_new_tokens=12)
NO_LORA = dict(lr=2e-3, schedule="linear")  # the defaults under --lora_r 0: experts alone need a higher learning rate
OPTIMIZERS = dict(paged_adamw_32bit="PagedAdamW32bit", paged_adamw_8bit="PagedAdamW8bit", adamw_torch=None)
OPTIMIZERS |= dict(paged_lion_32bit="PagedLion32bit", paged_lion_8bit="PagedLion8bit")

# The authors' train_moe.py: its defaults, and its names for our flags.
PAPER = dict(bits=4, max_length=2048, template="reference", dropout=0.1, balance_coef=0.0, recompute=True, seed=42)
PAPER |= dict(optim="paged_adamw_32bit", lr=5e-5, schedule="constant", warmup=0.0, max_grad_norm=1.0)
PAPER |= dict(batch_size=8, epochs=3.0)
SPELLINGS = """
    --model --model_name_or_path; --data --data_path; --out --output_dir; --max_length --model_max_length;
    --recompute --gradient_checkpointing; --steps --max_steps; --epochs --num_train_epochs; --lr --learning_rate;
    --batch_size --per_device_train_batch_size; --grad_accum --gradient_accumulation_steps; --keep --save_total_limit;
    --schedule --lr_scheduler_type; --warmup --warmup_steps --warmup_ratio; --resume --resume_from_checkpoint;
    --log_every --logging_steps; --eval_every --eval_steps; --save_every --save_steps"""
PLUMBING = "--evaluation_strategy --save_strategy --logging_strategy --per_device_eval_batch_size --report_to"


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, SPELLINGS, PLUMBING)
    parser.send_to_example("moe_skills", "--experts_from, --requests")
    add_flags(parser)
    main_flags = "epochs batch_size grad_accum max_length num_experts topk adapter_dim expert lora_r bits paper"
    parser.set_help(main_flags, {"in the demo": DEMO})
    return parser


def add_flags(parser: options.Parser) -> None:
    parser.set_defaults(lr=2e-4, schedule="constant", warmup=0.03, max_grad_norm=0.3, dropout=0.0)
    # fmt: off
    flag = parser.section("model")
    flag("--bits", type=int, choices=[4, 0], help="4 quantises the base to NF4 (default: 4 from 3B parameters, else 0)")
    flag("--template", choices=["reference", "chat"], help="the authors' ### Human, or the tokenizer's (the default)")
    flag("--num_experts", type=WHOLE, default=8, help="experts in each layer, E; 0 is plain QLoRA")
    flag("--expert", choices=["adapter", "swiglu"], default="adapter", help="the paper's, or one that llama.cpp runs")
    flag("--topk", type=COUNT, default=2, help="experts for each token, k")
    flag("--adapter_dim", type=COUNT, default=64, help="an expert's inner width, r")
    flag("--moe_scaling", type=REAL, default=1.0, help="multiplies the experts' output")
    flag("--lora_r", type=WHOLE, default=64, help="LoRA's rank; 0 is no LoRA, and makes the default --lr 2e-3")
    flag("--lora_alpha", type=REAL, default=16, help="LoRA's alpha")
    flag = parser.section("training")
    flag("--max_length", type=options.number(int, 2), help="longer examples are truncated (default: 2048)")
    flag("--balance", choices=["update", "example"], default="update", help="even the load over a step, or an example")
    flag("--balance_coef", type=REAL, default=1.0, help="weight of the load-balancing loss; the paper has 0.01")
    flag("--optimizer", "--optim", dest="optim", choices=OPTIMIZERS, default="adamw_torch", metavar="NAME",
         help=", ".join(OPTIMIZERS))
    flag("--adam_beta2", type=SHARE, help="the optimizer's beta2 (default: 0.999 for AdamW, 0.99 for Lion)")
    flag = parser.section("free")
    flag("--epochs", type=POSITIVE, default=1.0, help="passes over the data, unless --steps is given")
    flag("--batch_size", type=COUNT, default=4, help="examples per micro-batch on each rank")
    flag("--pass_tokens", type=WHOLE, help="most tokens in a forward pass; 0 is no limit (default: GPU 4096, CPU 896)")
    flag("--recompute", **BOOL, help="activation checkpointing (default: on if memory is short)")
    flag("--show_examples", "--show_valid_examples", type=WHOLE, default=0, metavar="N",
         help="answer this many validation prompts before and after training")
    flag("--max_new_tokens", type=COUNT, default=256, help="most tokens in a generated answer")
    flag("--temperature", type=REAL, default=0.0, help="sampling temperature; 0 is greedy")
    flag("--top_p", type=SHARE, default=1.0, help="nucleus sampling; 1 is off")
    flag = parser.section("once")
    flag("--hub_cache", "--cache_dir", metavar="DIR", help="folder for the models that are downloaded")
    flag("--bf16", **SWITCH, help="the same as --dtype bf16")
    flag("--fp16", **SWITCH, help="the same as --dtype fp16")
    # fmt: on
    model = "pretrained causal LM: a Hub id or a folder (default: HuggingFaceTB/SmolLM2-135M)"
    parser.set_help("", {}, model=model, steps="optimizer steps (default: as many as --epochs takes)")


def preset(args: Args) -> dict[str, Any]:
    if args.generate:  # with an untrained --model, which is no demo
        return {}
    if not args.data:
        return DEMO
    return NO_LORA if args.lora_r == 0 else {}


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, _ = build_parser().resolve(argv, preset, PAPER)
    settle_flags(args, typed)
    if args.topk == 1 and args.num_experts > 1 and options.trains(args):
        problem = "with --topk 1 the one gate is always 1, so only the balance loss trains the router"
        common.warn(f"{problem}. docs/hacking.md#another-router shows a change that lets the task train it")
    return args


def settle_flags(args: Args, typed: set[str]) -> None:
    """Checks the flags, and fills in those that depend on others. `typed` are those on the command line."""
    args.model = args.model or "HuggingFaceTB/SmolLM2-135M"
    args.dtype = "bf16" if args.bf16 else "fp16" if args.fp16 else args.dtype
    if "model" in typed and any(Path(args.model, name).exists() for name in (MODELING_FILE, common.EXPORT_TENSORS)):
        advice = "open the run or its --export with --out, or train on from it with --init_from"
        raise UserError(f"--model {args.model} is an export, and would lose its experts as a base: {advice}")
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.num_experts == 1 and "topk" not in typed:
        args.topk = 1
    if args.expert == "swiglu" and not args.num_experts:
        raise UserError("--expert swiglu needs experts: raise --num_experts")
    if 0 < args.num_experts < args.topk:
        raise UserError(f"--topk {args.topk} is above --num_experts {args.num_experts}")


if __name__ == "__main__":
    main()
