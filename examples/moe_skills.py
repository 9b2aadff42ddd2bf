"""Skills that are trained apart, and then joined into one model that picks the skill by itself at each turn.

It builds on moe_sft.py. A skill is one SwiGLU expert in each layer of a frozen base, so different people can train
skills on their own data and hand over only a small export/. A join freezes those experts side by side, and trains
only the routers. After Branch-Train-MiX: Sukhbaatar et al., arXiv 2403.07816.

    torchrun examples/moe_skills.py --model Qwen/Qwen2.5-7B-Instruct --data maths.jsonl --out out/maths
    torchrun examples/moe_skills.py --experts_from out/maths/export out/german/export --requests a.txt b.txt \\
        --data chats.jsonl --out out/all
"""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if __name__ == "__main__" and Path(__file__).parent.name == "examples":
    sys.path.insert(1, str(Path(__file__).parent.parent))  # this clone's scripts, whether or not it is installed

import common
import moe_sft
import options
import run_folder
import stock_models
from common import Args, UserError, say, warn
from moe_sft import Chat, Losses, Message, MoE, Template, says_something
from readers import Files

# ---- The method. N tokens in a forward pass, width d, E experts: one for each skill, and an empty one last.

ROUTING = 0.3  # the weight of the routers' own loss
ANSWER = 20  # each answer weighs as much as so many tokens, or a skill of short answers would count for nothing
FIT_SIZE = 2**27  # the most numbers that the routers' first fit holds on the device
RIDGE = 1e-2  # holds back the first fit of the routers, which sees only a few dozen requests of a skill


class Routed(NamedTuple):
    """A batch whose tokens know their expert."""

    batch: moe_sft.Batch
    routes: Tensor  # (N,) the expert of the request that each token belongs to
    weights: Tensor  # (N,). Those of one request, or of one answer, add up to 1


class Joined(MoE):
    """--experts_from: a frozen expert for each skill, and an empty one for other requests. Only the routers learn.

    They learn from chats in which the topic changes. The teacher is this same model, told each request's expert:

        loss = KL(teacher || model) on the answers + ROUTING * cross-entropy(router, that expert) on all tokens

    So a skill's answer is to be its specialist's, and any other the base's. Given answers are only context.
    """

    def __init__(self, lm: Any, args: Args, stock: set[nn.Parameter]) -> None:
        super().__init__(lm, args, stock)
        for experts in self.experts:
            experts.down.requires_grad = False
            experts.up.requires_grad = False

    def forward(self, batch: Any, shares: Tensor | None = None) -> Losses:
        """Training takes a `Routed` batch. Evaluation is moe_sft's."""
        if not self.training:
            return super().forward(batch, shares)
        batch, routes, weights = batch
        with torch.no_grad(), routed(self, routes):
            wanted = self.final_states(batch)
        with moe_sft.collecting(self.experts) as choices:
            said = self.final_states(batch)
        divergence = moe_sft.in_chunks(self.divergence, said, wanted) * weights[batch.scored]

        logits, chosen = moe_sft.stack_choices(choices)  # (layers, N, E) and (layers, N, k)
        by_layer = F.cross_entropy(logits.mT, routes.expand(len(logits), -1), reduction="none")
        routing = by_layer.mean(0) * weights  # (N,)
        loss = ANSWER * (divergence.sum() + ROUTING * routing.sum())
        return Losses(loss, *moe_sft.balance_loss(logits, chosen, batch, shares))

    def divergence(self, said: Tensor, wanted: Tensor) -> Tensor:
        """KL at each token, from the two models' final states."""
        log_p = self.logits(wanted).log_softmax(-1)
        log_q = self.logits(said).log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


@contextmanager
def routed(model: MoE, routes: Tensor | int) -> Iterator[None]:
    """Each token goes to the expert that `routes` has for it. With one for all tokens, the model is that specialist."""
    one_hot = F.one_hot(torch.as_tensor(routes, device=model.lm.device), model.args.num_experts)
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # compiled layers would miss the hooks
        for experts in model.experts:
            hooks.enter_context(common.hooked(experts.router, after=lambda logits: 100.0 * one_hot.expand_as(logits)))
        yield


# ---- Training. A skill trains in moe_sft's loop, and a join in this one


def train(model: MoE, data: dict[str, Any], run: run_folder.Run) -> None:
    args = model.args
    device = model.lm.device
    if args.steps < 0:
        args.steps = math.ceil(args.epochs * len(data["train"]) / common.global_batch(args))
    weights = [weight for weight in model.parameters() if weight.requires_grad]  # the routers
    optimizer = moe_sft.build_optimizer(weights, args)
    scaler = common.grad_scaler(args, device)
    shares = moe_sft.even_shares(model)  # for --balance_coef, which is 0 by default
    run.start(optimizer, scaler, shares=shares)
    moe_sft.fit_to_device(model, optimizer, data["train"])
    ddp = common.data_parallel(model)

    batches = fetch(data["train"], args, run.step + 1, device)
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        ddp.train()
        scored = common.total(sum(len(batch.targets) for batch, _, _ in batches))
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
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            loss += losses.prediction.detach() / scored
            balance += losses.balance.detach() / scored
            objective += part.detach()
            counts += losses.counts
        tokens = common.total(sum(sum(batch.lengths) for batch, _, _ in batches))
        batches = fetch(data["train"], args, step + 1, device)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())
        if finite:
            scaler.step(optimizer)
            all_counts = common.summed(counts)
            shares.copy_(all_counts / all_counts.sum(1, keepdim=True))
        scaler.update()
        optimizer.zero_grad()
        run.count(tokens, finite)

        if run.due(args.log_every):
            terms = dict(objective=common.total(objective), balance=common.total(balance))
            run.log_training(loss, lr, grad_norm, **terms, **moe_sft.describe_routing(counts))
        if run.due(args.eval_every):
            metrics = moe_sft.evaluate(model, data["val"], "val")
            run.log(**metrics)
            if not math.isfinite(metrics["val_loss"]):
                raise run.diverged()
            run.save_if_best(step)  # so the last weights are kept: that loss measures no skill
        run.save_if_due()


def fetch(data: Sequence[Conversation], args: Args, step: int, device: torch.device) -> list[Routed]:
    return [collate(examples, device) for examples in moe_sft.step_examples(data, args, step, device)]


def collate(examples: Sequence[Conversation], device: torch.device) -> Routed:
    routes = np.concatenate([example.routes[1:] for example in examples])
    sizes = np.array([size for example in examples for _, size in moe_sft.stretches(example)])
    weights = np.repeat(1 / sizes, sizes).astype(np.float32)
    return Routed(
        moe_sft.collate(examples, device), common.to_device(routes, device), common.to_device(weights, device)
    )


@common.entry_point()
def main(argv: Sequence[Any] | None = None) -> dict[str, float]:
    """Chooses the job. Returns the scores, or nothing if the command evaluated nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = run_folder.Run(args, build_parser(), argv)
    model, template, data = prepare(run, device)
    if args.generate:
        return moe_sft.generate_file(model, template, args)
    if args.export:
        return export(model, template, run)
    if args.eval_only:
        return run.report(final_results(model, template, data), BASELINES)

    if args.experts_from and not run.saved:
        fit_routers(model, data["first_round"])
    if not run.resuming:
        moe_sft.start_model(model, template, data)
    loop = train if args.experts_from else moe_sft.train
    loop(model, data, run)
    if run.is_interrupted:
        return {}
    run.restore_best()
    results = run.report(final_results(model, template, data), BASELINES)
    export(model, template, run, data["val"])
    run.end()
    return results


def prepare(run: run_folder.Run, device: torch.device) -> tuple[MoE, Template, dict[str, Any]]:
    """The model with its weights, the chat template, and the data if the job needs any."""
    args = run.args
    if args.experts_from and not run.saved:
        run.extra |= shared_template(args.experts_from)
    template, config, data, about = moe_sft.prepare_inputs(run, device, tokenise)
    if not args.experts_from:
        if is_skill(vars(args)) and options.trains(args):
            run.extra["rows"] = keep_sample(about["sample"])  # for a later join
        return moe_sft.prepare_model(run, config, template, device, MoE), template, data

    if data:
        run.refuse_typed("patience", "is not for a join, which keeps its last weights")
        run.extra["rows"] = gather_requests(args, run.extra.get("rows"), "requests" in run.typed)
    model = moe_sft.prepare_model(run, config, template, device, Joined)
    if not run.saved:
        copy_experts(model, template.tokenizer)
    elif "experts_from" in run.typed and options.trains(args) and has_changed_skill(model):
        raise run.input_changed("experts_from")
    if data:
        rows = run.extra["rows"]
        if not run.saved:
            refuse_shared_requests(rows, about, args)
            refuse_swapped_requests(model, template, rows)
        write_missing_answers(model, template, rows)
        if not run.saved:
            show_skills(rows, args)
        data |= join_data(template, rows, about, args)
    return model, template, data


# ---- The routers' starting point


@torch.no_grad()
def fit_routers(model: MoE, examples: list[Conversation]) -> None:
    """Before the first step: from the bottom up, each router is fitted to what the fitted layers below hand it."""
    device = model.lm.device
    batches = [collate(part, device) for part in moe_sft.passes(examples, model.args, device)]
    routes = torch.cat([batch.routes for batch in batches])  # (N,)
    weights = torch.cat([batch.weights for batch in batches])
    stride = math.ceil(len(routes) * model.lm.config.hidden_size / FIT_SIZE)  # a large model is fitted to a sample
    picks = (torch.arange(len(routes), device=device) % stride == 0).split([len(batch.routes) for batch in batches])
    layers = moe_sft.feed_forward_layers(model.lm)
    states = []  # each batch's input to the next layer. They wait on the host
    keywords = []  # and the layers' other arguments
    for batch, _, _ in batches:
        with common.autocast(model.args, device):
            h, more = inputs_of(layers[0], model.run, moe_sft.backbone(model.lm), batch)
        states.append(h.cpu())
        keywords.append(more)

    for layer, experts in common.progress(list(zip(layers, model.experts, strict=True)), "fitting the routers"):
        samples = []
        for h, more, picked in zip(states, keywords, picks, strict=True):
            with common.autocast(model.args, device):
                x, _ = inputs_of(layer.mlp, layer, h.to(device), **more)  # (1, tokens, d)
            samples.append(x[0, picked].float())
        fitted = logistic_regression(torch.cat(samples), routes[::stride], weights[::stride], model.args.num_experts)
        experts.router.weight.copy_(fitted)
        for i, more in enumerate(keywords):
            with common.autocast(model.args, device):
                states[i] = layer(states[i].to(device), **more).cpu()


def inputs_of(module: Any, function: Callable, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Any]]:
    """Runs a function only until it calls the module. Returns that call's first argument, and its keywords."""

    def stop(_: nn.Module, inputs: tuple, keywords: dict[str, Any]) -> None:
        raise StopIteration(inputs[0], keywords)

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            function(*args, **kwargs)
        except StopIteration as reached:
            return reached.args
    raise RuntimeError(f"{type(module).__name__} was never called")


def logistic_regression(x: Tensor, classes: Tensor, weights: Tensor, E: int) -> Tensor:
    """The (E, d) matrix that best tells the classes of (N, d) tokens. Like a router, it has no bias."""
    weights = weights / weights.sum()
    moments = x.T @ (weights[:, None] * x)  # (d, d)
    # A few directions of x are huge. The search takes a few steps only if all are of one size.
    sizes, directions = torch.linalg.eigh(moments.double())
    whiten = (directions / (sizes + 0.1 * sizes.mean()).sqrt()).float()
    matrix = torch.zeros(x.shape[1], E, device=x.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([matrix], max_iter=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        by_token = F.cross_entropy(x @ (whiten @ matrix), classes, reduction="none")
        total = by_token @ weights + RIDGE * matrix.square().sum() / E
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return (whiten @ matrix).T


# ---- A join's experts

SHARED = ["template", "bits", "adapter_dim"]  # the flags that all skills must have alike
SKILL_FLAGS = dict(expert="swiglu", num_experts=1, lora_r=0)


def is_skill(flags: dict[str, Any]) -> bool:
    return all(flags.get(name) == value for name, value in SKILL_FLAGS.items())


def read_skills(paths: list[str]) -> list[common.Saved]:
    """Their checkpoints, if they can be joined. An export's gets the flags that it was trained with."""
    skills = [common.read_checkpoint(path) for path in paths]
    for path, skill in zip(paths, skills, strict=True):
        flags = skill["args"]
        if "stock_prefix" in skill:  # --export has made a standard model of it
            config = json.loads(Path(path, "config.json").read_text(encoding="utf-8"))
            flags |= dict(expert="swiglu", num_experts=config.get("num_local_experts"), model=None)
            flags |= skill.get("trained_with", {})
        if not is_skill(flags):
            raise UserError(f"{path} is no skill: train it with this script's defaults for --expert and --lora_r")
        for name in SHARED:
            if flags[name] != skills[0]["args"][name]:
                raise UserError(f"{path} has --{name} {flags[name]}, unlike {paths[0]}: train skills alike")
    return skills


def skill_names(args: Args) -> list[str]:
    """Their folders' names, and "other" last. A name that is taken gets a number."""
    names = ["other"]
    for path in map(Path, args.experts_from):
        folder = path.parent if path.name == "export" or path.suffix == ".pt" else path
        name = re.sub(r"[^\w.-]", "_", folder.name)
        candidates = [name, *(f"{name}_{n}" for n in range(2, len(names) + 2))]
        names.insert(-1, next(one for one in candidates if one not in names))
    return names


def shared_template(paths: list[str]) -> dict[str, Any]:
    """What a checkpoint's `extra` has of the chat template. A join writes its chats as the skills were trained."""
    found = {path: skill["extra"].get("template") for path, skill in zip(paths, read_skills(paths), strict=True)}
    known = [(path, template) for path, template in found.items() if template]
    for path, (_, source, _) in known:
        first_path, (_, first_source, _) = known[0]
        if source != first_source:
            problem = f"{path} was trained with another chat template than {first_path}"
            raise UserError(f"{problem}: train both on the same copy of the base, with the same chat_template.jinja")
    return dict(template=known[0][1]) if known else {}


def skill_matrices(path: str, layer: int, r: int, skill: common.Saved) -> tuple[Tensor, Tensor]:
    """An expert's `down` and `up`, with the skill's constants folded into them, as they are in a whole export."""
    if "stock_prefix" in skill:  # see `moe_sft.write_granite`
        stem = f"model.layers.{layer}.block_sparse_moe"
        halves = exported_tensor(path, f"{stem}.input_linear.weight")[0].chunk(2)
        return torch.cat([half[:r] for half in halves]), exported_tensor(path, f"{stem}.output_linear.weight")[0].T[:r]
    own = {name: skill["model"][f"lm.experts.{layer}.{name}"] for name in ("down", "up", "x_size", "h_size")}
    return own["down"][0] / own["x_size"], own["up"][0] * skill["args"]["moe_scaling"] * own["h_size"]


@torch.no_grad()
def copy_experts(model: MoE, tokenizer: Any) -> None:
    args = model.args
    for e, (path, skill) in enumerate(zip(args.experts_from, read_skills(args.experts_from), strict=True)):
        differences = common.base_differences(skill.get("trained_on") or skill["notes"], args, tokenizer)
        if "stock_prefix" in skill and "trained_on" not in skill and not has_base_of_export(model, path):
            differences.append("weights")
        if differences:
            problem = f"{path} was trained on another base than {args.model}, with other {differences[0]}"
            raise UserError(f"{problem}: name its base with --model")
        for i, experts in enumerate(model.experts):
            experts.down[e], experts.up[e] = skill_matrices(path, i, args.adapter_dim, skill)
        for other in range(e):
            if all(are_alike(experts.up[e], experts.up[other]) for experts in model.experts):
                raise UserError(f"{path} and {args.experts_from[other]} are the same skill: name it once")


def are_alike(one: Tensor, other: Tensor) -> bool:
    """To within the rounding of bf16."""
    return one.shape == other.shape and torch.allclose(one.float().cpu(), other.float().cpu(), rtol=2**-6, atol=1e-6)


def has_changed_skill(model: MoE) -> bool:
    """Whether a skill has been retrained since the join copied it. One that has gone is no change."""
    for e, path in enumerate(model.args.experts_from):
        if not common.best_file(path):
            continue
        (skill,) = read_skills([path])
        for i, experts in enumerate(model.experts):
            if not are_alike(experts.up[e], skill_matrices(path, i, model.args.adapter_dim, skill)[1]):
                return True
    return False


def exported_tensor(folder: str, name: str) -> Any:
    """It stays on the disk until it is indexed. None, if there is no such tensor."""
    for path in Path(folder).glob("model*.safetensors"):
        file = safetensors.safe_open(path, "pt")
        if name in file.keys():
            return file.get_slice(name)
    return None


def has_base_of_export(model: MoE, folder: str) -> bool:
    """For an export that has no fingerprint of its base: the first rows of each of its matrices must be ours."""
    dequantised = stock_models.import_offline("peft.utils.integrations").dequantize_module_weight
    least = 0.7 if model.args.bits else 1.0  # NF4 rounds up to a tenth of the weights differently on another machine
    for name, module in model.lm.named_modules():
        if not name.endswith(("embed_tokens", "_proj")):
            continue
        stored = re.sub(r"mlp\.(gate|up)_proj", "shared_mlp.input_linear", name)  # the gate's rows, and then up's
        theirs = exported_tensor(folder, stored.replace("mlp.down_proj", "shared_mlp.output_linear") + ".weight")
        ours = dequantised(module)
        first = len(ours) if name.endswith("up_proj") else 0
        if theirs is None or theirs[first : first + 8].shape != ours[:8].shape:
            return False
        agree = torch.isclose(ours[:8].float().cpu(), theirs[first : first + 8].float(), rtol=2**-6, atol=1e-6)
        if agree.float().mean() < least:
            return False
    return True


# ---- A join's conversations

SAMPLE = 128  # requests that are kept of each split of --data
SCORED = 12  # requests of each kind that are evaluated, on first turns and on later ones
ROUNDS = 8  # in an epoch of a join. A round has each skill's requests once
Request = list  # a Chat, as JSON and checkpoints hold it: its messages up to its first answer, and its tools


class Conversation(NamedTuple):
    """moe_sft's Example, with the expert of each token."""

    tokens: np.ndarray
    scored: np.ndarray
    routes: np.ndarray


def tokenise(sources: dict, tokenizer: Any, args: Args, about: dict) -> Iterator[tuple[str, np.ndarray]]:
    """As moe_sft's. `about` also gets a sample of each split's requests, and the keys of all of them."""
    template = Template(tokenizer, args.template, args.today)
    splits = moe_sft.divide_rows(sources, args, about)
    yield from moe_sft.tokenise_splits(splits, template, args, about)

    about["sample"] = {}
    about["keys"] = {}
    for split, read in splits.items():
        keys = about["keys"][split] = [moe_sft.prefix_keys(moe_sft.read_chat(row).messages)[0] for row in read()]
        drawn = set(range(SAMPLE)[: args.eval_examples])
        if split == "train":  # its file may be sorted
            drawn = set(common.permutation(len(keys), args.split_seed, 0)[:SAMPLE].tolist())
        sample = about["sample"][split] = []
        for i, row in enumerate(read()):
            if i in drawn and list(moe_sft.record_examples(row, template, args.max_length, Counter())):
                sample += first_request(moe_sft.clipped(moe_sft.read_chat(row), args.max_length))


def first_request(chat: Chat) -> list[Request]:
    """None, of plain text."""
    answers = [i for i, message in enumerate(chat.messages) if i and moe_sft.is_learned(message)]
    return [[[list(message) for message in chat.messages[: i + 1]], chat.tools] for i in answers[:1]]


def as_chat(request: Request) -> Chat:
    messages, tools = request
    return Chat([Message(*fields) for fields in messages], tools)


def request_key(request: Request) -> str:
    return moe_sft.prefix_keys(as_chat(request).messages)[0]


def keep_sample(sample: dict[str, list[Request]]) -> dict[str, list[Request]]:
    return dict(train=sample["train"][:48], val=sample["val"][:SCORED])


def gather_requests(args: Args, kept: dict[str, Any] | None, are_typed: bool = True) -> dict[str, Any]:
    """Each skill's training and validation requests. A join keeps them, so it needs their files only once."""
    if kept and not (args.requests and are_typed):
        return kept
    if kept and args.requests == kept["paths"] and not all(map(os.path.exists, args.requests)):
        return kept  # the first command again, after they have gone
    if args.requests:
        skills = [read_typical_requests(path, args) for path in args.requests]
        found = dict(skills=skills, paths=args.requests, files=common.digest(skills), written=[])
        if kept and kept["files"] != found["files"]:
            raise common.InputChanged("--requests are not those that this join has: leave them out, or add --restart")
        return kept or found
    if not options.trains(args):
        warn("this join has kept no requests, so its skills are not evaluated: name a file for each with --requests")
        return dict(skills=[])
    skills = []
    for path in args.experts_from:
        if not os.path.exists(path) or "rows" not in (extra := common.read_checkpoint(path)["extra"]):
            raise UserError(f"{path} holds no sample of its requests: name a file for each skill with --requests")
        skills.append(extra["rows"])
    return dict(skills=skills, paths=None, files=None)


def read_typical_requests(path: str, args: Args) -> dict[str, list[Request]]:
    """A quarter is held out. An answer that is missing is blank, until `write_missing_answers`."""
    source = Files([Path(path)])
    if not source[0].is_file():
        raise UserError(f"--requests {path}: no such file")
    distinct = {}
    for chat, answer in moe_sft.read_requests(source):
        if any(map(says_something, chat.messages)):
            messages = [
                *moe_sft.as_context(moe_sft.clipped(chat, args.max_length).messages),
                answer or Message("assistant", ""),
            ]
            request = [[list(message) for message in messages], chat.tools]
            distinct[request_key(request)] = request
    if len(distinct) < 4:
        raise UserError(f"--requests {path} has {len(distinct)} distinct requests: give a few dozen")
    requests = list(distinct.values())
    drawn = [requests[i] for i in common.permutation(len(requests), args.split_seed, 0)[:SAMPLE]]
    held = len(drawn) // 4
    say(f"{path}: of {len(requests):,} requests, {len(drawn) - held} are trained on and {held} are evaluated")
    return dict(train=drawn[held:], val=drawn[:held])


def refuse_shared_requests(rows: dict[str, Any], about: dict[str, Any], args: Args) -> None:
    """A request has one expert. A few that coincide do no harm."""
    owners = {"--data": set(about["keys"]["train"])}
    for path, splits in zip(args.experts_from, rows["skills"], strict=True):
        keys = {request_key(request) for request in splits["train"] + splits["val"]}
        for owner, others in owners.items():
            if len(keys & others) > 0.1 * min(len(keys), len(others)):
                problem = f"{len(keys & others)} of the {len(keys)} requests for {path} are also those of {owner}"
                raise UserError(f"{problem}: give each skill its own --requests, and --data only requests of no skill")
        owners[path] = keys


def refuse_swapped_requests(model: MoE, template: Template, rows: dict[str, Any]) -> None:
    """Where a file of --requests has answers, its own specialist should have the lowest loss on them."""
    args = model.args
    best = {}  # by file
    for e, splits in enumerate(rows["skills"] if args.requests else []):
        chats = [chat for chat in map(as_chat, splits["train"]) if says_something(chat.messages[-1])]
        examples = [example for chat in chats[:8] for example in conversation(template, [(e, chat)], args)]
        losses = []
        for specialist in range(len(rows["skills"]) if examples else 0):
            with routed(model, specialist):
                losses.append(moe_sft.evaluate(model, examples, "val")["val_loss"])
        best[e] = int(np.argmin(losses)) if losses else None
    for e, found in best.items():
        if found not in (e, None) and best[found] != found:  # a strong skill may beat a weak one on both files
            problem = f"the answers in {args.requests[e]} fit {args.experts_from[found]}, not {args.experts_from[e]}"
            raise UserError(f"{problem}: give --requests in the order of --experts_from")


def show_skills(rows: dict[str, Any], args: Args) -> None:
    """So that a wrong order of --requests shows."""
    for name, splits in zip(skill_names(args), rows["skills"], strict=False):
        *_, request, answer = as_chat(splits["train"][0]).messages
        say(f"skill {name}: {request.text[:150]!r} -> {answer.text[:150]!r}")


def write_missing_answers(model: MoE, template: Template, rows: dict[str, Any]) -> None:
    """Each by its specialist, in place. One that stays blank goes."""
    for e, splits in enumerate(rows["skills"]):
        requests = splits["train"] + splits["val"]
        unanswered = [request for request in requests if not says_something(as_chat(request).messages[-1])]
        chats = [chat._replace(messages=chat.messages[:-1]) for chat in map(as_chat, unanswered)]
        with common.blame(f"the chat template refuses a request of {model.args.experts_from[e]}"):
            prompts = [prompt[-model.args.max_length // 2 :] for prompt in template.prompts(chats)]
        with routed(model, e):
            answers = moe_sft.generate(model, template, prompts, most=96)  # its start shows what kind of answer it is
        for (messages, _), answer in zip(unanswered, answers, strict=True):
            messages[-1] = list(Message("assistant", answer))
        for split in splits:
            splits[split] = [one for one in splits[split] if says_something(as_chat(one).messages[-1])]
        if unanswered and not (splits["train"] and splits["val"]):
            problem = f"{model.args.experts_from[e]} answers its requests with nothing"
            raise UserError(f"{problem}: check that they are its own, train it longer, or put answers in --requests")
        if unanswered:
            rows["written"].append(e)


def join_data(template: Template, rows: dict[str, Any], about: dict[str, Any], args: Args) -> dict[str, Any]:
    """Conversations to train on, and each skill's validation requests as first turns and as later ones."""
    if not rows["skills"]:
        return dict(skills={})
    kinds = [*rows["skills"], about["sample"]]  # by expert
    names = skill_names(args)
    scored = [kind.get("val", []) for kind in kinds]
    chats = [list(map(as_chat, requests[:SCORED])) for requests in scored]
    data: dict[str, Any] = dict(skills=dict(zip(names, first_and_later(template, chats, args), strict=True)))
    written = rows.get("written", range(len(rows["skills"])) if rows["paths"] else [])
    data["written"] = [names[e] for e in written]  # the skills whose specialist wrote the answers
    if not options.trains(args):
        return data

    held = {request_key(request) for request in itertools.chain(*scored)}
    held.update(about["keys"].get("val", []), about["keys"].get("test", []))
    trained = []
    for name, kind in zip(names, kinds, strict=True):
        trained.append([as_chat(request) for request in kind["train"] if request_key(request) not in held])
        if not trained[-1]:
            raise UserError(
                f"{name} has no answered request that isn't also evaluated: add some to --requests or --data"
            )
    rounds = [deal(template, trained, number, args) for number in range(ROUNDS)]
    return data | dict(first_round=rounds[0], train=list(itertools.chain(*rounds)))


def first_and_later(template: Template, kinds: list[list[Chat]], args: Args) -> Iterator[dict[str, list[Any]]]:
    """For each kind, its requests alone, and after one or two turns of other kinds. The keys end the results' names."""
    rng = np.random.default_rng([args.split_seed, 0, 1])
    turns = [(e, with_short_answer(chat, 200)) for e, chats in enumerate(kinds) for chat in chats]
    for e, chats in enumerate(kinds):
        elsewhere = [turn for turn in turns if turn[0] != e]
        first = []
        later = []
        for i, chat in enumerate(chats):
            first += conversation(template, [(e, chat)], args)
            if elsewhere:
                earlier = [elsewhere[pick] for pick in rng.integers(len(elsewhere), size=1 + i % 2)]
                later += conversation(template, [*earlier, (e, chat)], args, only_last=True)
        yield {"": first, "_later": later}


def with_short_answer(chat: Chat, characters: int) -> Chat:
    *asked, answer = chat.messages
    return chat._replace(messages=[*asked, answer._replace(text=answer.text[:characters])])


def deal(template: Template, kinds: list[list[Chat]], number: int, args: Args) -> list[Any]:
    """A round: 36 requests of each skill and 96 others, in a random order, cut into conversations of 1 to 4 turns."""
    rng = np.random.default_rng([args.seed, number, 2])
    turns = []
    for e, chats in enumerate(kinds):
        count = 96 if e == len(kinds) - 1 else 36
        turns += [(e, chats[i]) for i in common.order(len(chats), args.seed, number * count, count)]
    conversations: list[list[tuple[int, Chat]]] = []
    room = 0
    for i in rng.permutation(len(turns)):
        e, chat = turns[i]
        if room == 0 or chat.tools or chat.messages[0].role == "system":  # those can only open one
            conversations.append([])
            room = int(rng.integers(1, 5))
        conversations[-1].append((e, with_short_answer(chat, 600)))
        room -= 1
    conversations += after_short_answers(kinds, rng)
    conversations = [conversations[i] for i in rng.permutation(len(conversations))]
    return [example for turns in conversations for example in conversation(template, turns, args)]


def after_short_answers(kinds: list[list[Chat]], rng: np.random.Generator) -> list[list[tuple[int, Chat]]]:
    """A skill that answers with a label tends to take the next request too, above all a short one.

    So a round has more such turns. Each request is one sentence of an ordinary one, and the base is its teacher.
    """
    *skills, others = kinds
    lengths = [np.median([len(chat.messages[-1].text) for chat in chats]) for chats in skills]
    short = [e for e, length in enumerate(lengths) if length < 40]  # characters
    requests = [Chat([request, other.messages[-1]]) for other in others for request in sentences_of(other)]
    conversations = []
    for i in range(64 if short and requests else 0):
        e = short[i % len(short)]
        first = skills[e][rng.integers(len(skills[e]))]
        then = with_short_answer(requests[rng.integers(len(requests))], 30)  # an answer's start settles its form
        conversations.append([(e, first), (len(skills), then)])
    return conversations


def sentences_of(chat: Chat) -> list[Message]:
    """Of its request: the first, the last and any questions. Those ask for something, where the rest is material."""
    parts = [part.strip() for part in re.split(r"(?<=[.?!])\s|\n", chat.messages[-2].text)]
    parts = [part for part in parts if 10 < len(part) < 200]
    asking = dict.fromkeys([*parts[:1], *parts[-1:], *(part for part in parts if part.endswith("?"))])
    return [Message("user", part) for part in asking]


def conversation(template: Template, turns: list[tuple[int, Chat]], args: Args, only_last: bool = False) -> list[Any]:
    """Requests and their answers as one chat, each with its expert. A token is routed as the next answer is."""
    lead = turns[-1][1] if only_last else turns[0][1]  # it gives the system prompt and the tools
    messages = [message for message in lead.messages if message.role == "system"]
    for i, (_, chat) in enumerate(turns, 1):
        own = [message for message in chat.messages if message.role != "system"]
        messages += moe_sft.as_context(own) if only_last and i < len(turns) else own
    with common.blame("the chat template refuses a conversation of the skills' requests"):
        texts = template.write(Chat(messages, lead.tools))

    (usual,) = template.prompts([Chat([moe_sft.ASK])])
    experts = iter([e for e, _ in (turns[-1:] if only_last else turns)])
    examples = []
    for tokens, scored in template.encode(texts):
        ends = 1 + np.flatnonzero(scored & ~np.append(scored[1:], False))  # of the answers
        routes = np.repeat([next(experts) for _ in ends], np.diff(ends, prepend=0))
        opening = len(os.path.commonprefix([tokens.tolist(), usual.tolist()]))
        routes[:opening] = args.num_experts - 1  # what all chats begin with can tell of no skill
        kept = np.flatnonzero(scored[: args.max_length])
        if len(kept):
            examples.append(Conversation(*(array[: kept[-1] + 1] for array in (tokens, scored, routes))))
    return examples


# ---- Evaluation

BASELINES = dict(_untrained="base model", _base="base model", _alone="specialist")


def final_results(model: MoE, template: Template, data: dict[str, Any]) -> dict[str, float]:
    results = moe_sft.final_results(model, template, data)
    for e, (name, by_place) in enumerate(data.get("skills", {}).items()):
        alone = "_base" if name == "other" else "_alone"
        for place, examples in by_place.items():
            if not examples:
                continue
            scores, specialists = compare_with_specialist(model, e, examples, name in data["written"])
            for metric, score in scores.items():
                results[f"val_{name}_{metric}{place}"] = score
                results[f"val_{name}_{metric}{place}{alone}"] = specialists[metric]
            results[f"val_{name}_rows{place}"] = float(len(examples))
    return results


@torch.no_grad()
def compare_with_specialist(model: MoE, e: int, examples: list[Any], is_written: bool) -> tuple[dict, dict]:
    """The scores of the joined model, and of expert `e` alone. For other requests that is the base.

    Where the specialist wrote the answers, there is nothing to be accurate against. The accuracy is then the agreement:
    the percentage of answers in which both models predict the same token at every position.
    """
    rows = []
    for example in common.progress(common.share(examples), "evaluating"):
        batch = moe_sft.collate([example], model.lm.device)
        loss, said = loss_and_predictions(model, batch)
        with routed(model, e):
            own_loss, own = loss_and_predictions(model, batch)
        wanted = own if is_written else batch.targets
        rows.append([len(wanted), loss, torch.equal(said, wanted), own_loss, torch.equal(own, wanted)])
    tokens, loss, right, own_loss, own_right = np.sum(common.gather(rows), axis=0).tolist()
    names = ["accuracy", "agreement"] if is_written else ["accuracy"]
    scores = dict(loss=loss / tokens) | dict.fromkeys(names, 100 * right / len(examples))
    return scores, dict(loss=own_loss / tokens) | dict.fromkeys(names, 100 * own_right / len(examples))


def loss_and_predictions(model: MoE, batch: moe_sft.Batch) -> tuple[float, Tensor]:
    """The summed cross-entropy of an answer, and the likeliest token at each of its positions."""
    with common.autocast(model.args, model.lm.device):
        states = model.eval().final_states(batch)
        loss = model.prediction_loss(states, batch.targets)
        return float(loss), moe_sft.in_chunks(lambda part: model.logits(part).argmax(-1), states)


# ---- Loading and export

JOINING = """## Joining

This is a skill: it can be joined with others into one model that picks the skill by itself. They must have the same
base, and `--template {template} --bits {bits} --adapter_dim {adapter_dim}`. This folder holds none of its data.
So write a few dozen typical requests for each skill, one a line, and take some chats that belong to no skill:

    torchrun -m nano_examples.moe_skills --model {model} --experts_from THIS_FOLDER ANOTHER \\
        --requests a.txt b.txt --data chats.jsonl
"""
JOINED = """## Skills

The model picks the skill at each turn. In brackets is each specialist alone, and for other requests the base."""
MEASURES = dict(accuracy="Exact answers", agreement="Agreement with the specialist")


def load(
    path: str | Path, device: Any = "cpu", merge: bool = False, trust_remote_code: bool = False, model: Any = None
) -> tuple[Any, Any]:
    """As `moe_sft.load`, for the runs and exports of either script."""
    args, saved = build_parser().reopen(path, model, trust_remote_code)
    moe, template = moe_sft.rebuild(args, saved, torch.device(device), dequantise=merge)
    return moe_sft.for_users(moe, template, merge)


def export(model: MoE, template: Template, run: run_folder.Run, val: Sequence = ()) -> dict[str, float]:
    card = dict(more=about_skills(run))
    if run.args.experts_from:  # that section has the skills' scores
        card["omit"] = f"val_({'|'.join(map(re.escape, skill_names(run.args)))})_(loss|accuracy|agreement|rows)"
    if run.args.export:  # it is a whole model, and no longer a join
        run.args.experts_from = None
        run.args.requests = None
    return moe_sft.export(model, template, run, val, **card)


def about_skills(run: run_folder.Run) -> str:
    """The model card's section on how to join a skill, or on what a join can do."""
    args = run.args
    if is_skill(vars(args)):
        return JOINING.format(
            model=run_folder.literal(run_folder.public_name(args.model)), **{n: vars(args)[n] for n in SHARED}
        )
    if not args.experts_from:
        return ""
    scores = run_folder.scores_of(run)
    tables = {metric: "" for metric in MEASURES}
    for name in skill_names(args):
        metric = "agreement" if f"val_{name}_agreement" in scores else "accuracy"
        alone = "_base" if name == "other" else "_alone"
        keys = [f"val_{name}_{one}{place}" for one in ("loss", metric) for place in ("", "_later")]
        cells = [f"{scores[key]:.3g} ({scores[key + alone]:.3g})" if key + alone in scores else "" for key in keys]
        if f"val_{name}_rows" in scores:
            tables[metric] += f"\n| `{name}` | {' | '.join(cells)} | {scores[f'val_{name}_rows']:.0f} |"
    header = "| Requests | Loss | On later turns | {}, % | On later turns | Rows |\n" + "|---" * 6 + "|"
    return "\n\n".join([JOINED, *(header.format(MEASURES[metric]) + rows for metric, rows in tables.items() if rows)])


# ---- Flags

JOIN = dict(epochs=1.5 / ROUNDS, batch_size=6, lr=3e-3, schedule="linear", warmup=4, balance_coef=0.0, eval_examples=24)


def build_parser() -> options.Parser:
    parser = options.Parser(__file__, __doc__, moe_sft.SPELLINGS, moe_sft.PLUMBING)
    moe_sft.add_flags(parser)
    # fmt: off
    flag = parser.section("model")
    flag("--experts_from", type=os.path.abspath, nargs="+", metavar="SKILL", help="the runs or exports to join")
    flag = parser.section("free")
    flag("--requests", type=os.path.abspath, nargs="+", metavar="FILE", help="typical requests, a file for each skill")
    # fmt: on
    parser.set_help(
        "experts_from requests epochs batch_size max_length adapter_dim bits",
        {"for a skill": moe_sft.NO_LORA, "for a join": JOIN},
        data="a skill's records or, in a join, requests of no skill with their answers; without it, the demo runs",
    )
    return parser


def preset(args: Args) -> dict[str, Any]:
    if args.experts_from:
        return JOIN
    if args.generate:  # with an untrained --model
        return {}
    return (moe_sft.NO_LORA if args.data else moe_sft.DEMO) | SKILL_FLAGS


def flags_of_join(args: Args, typed: set[str]) -> dict[str, Any]:
    """What the skills settle."""
    if not args.data:
        raise UserError("a join needs --data: requests of no skill, or the experts would answer those too")
    if not options.trains(args):
        raise UserError(f"there is no join in {args.out} yet: train it first, with neither --eval_only nor --generate")
    skills = [skill["args"] for skill in read_skills(args.experts_from)]
    flags = {name: skills[0][name] for name in [*SHARED, "expert", "lora_r"]}
    flags |= dict(num_experts=len(skills) + 1, moe_scaling=1.0)
    for name in typed & flags.keys():
        if vars(args)[name] != flags[name]:
            raise UserError(f"--experts_from sets --{name} {flags[name]}: leave that flag out")
    bases = [args.model, *(skill["model"] for skill in skills if not common.is_gone(skill["model"]))]
    if not any(bases):
        raise UserError("the skills' base was a folder, and is not where it was: say where it is with --model")
    return flags | dict(model=next(filter(None, bases)))


def parse_args(argv: Sequence[Any] | None = None) -> Args:
    args, typed, _ = build_parser().resolve(argv, preset, moe_sft.PAPER)
    if args.experts_from and not options.find_checkpoint(args)[0]:  # a join that has begun needs its skills no more
        vars(args).update(flags_of_join(args, typed))
    if "experts_from" in typed and args.init_from:
        raise UserError("--experts_from takes all of its weights from the skills: leave out --init_from")
    if args.requests and len(args.requests) != len(args.experts_from or []):
        raise UserError("--requests needs a file for each skill of --experts_from, in their order")
    moe_sft.settle_flags(args, typed)
    return args


if __name__ == "__main__":
    main()
