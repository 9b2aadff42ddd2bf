"""A dense LM becomes a mixture of adapter experts, fine-tuned on instructions over a 4-bit base (QLoRA).

No feed-forward block is copied. Each gains E small adapters and a router: the router reads the block's input and picks
k of them, and they read the block's output and add to it. The adapters start at zero, so training begins at the dense
model. The base stays frozen in NF4, with LoRA on its projections. Wu, Zheng, He and Yu, arXiv 2401.02731 (Camelidae).

    torchrun moe_sft.py                                    # demo: SmolLM2-135M learns four small skills
    torchrun --nproc_per_node 8 moe_sft.py --model Qwen/Qwen2.5-7B --data chats.jsonl --recompute --out out/qwen
    torchrun moe_sft.py --out out/qwen --generate questions.txt > answers.jsonl
"""

import inspect
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import BOOL, COUNT, REAL, SHARE, SWITCH, WHOLE, Args, UserError, place, say

# ---- Flags

DEMO = dict(steps=30, batch_size=8, lr=1e-3, schedule="linear", warmup=3, lora_r=16, adapter_dim=16, dropout=0.0)
DEMO |= dict(balance_coef=1.0, log_every=5, show_examples=4, max_new_tokens=12)
OPTIMIZERS = dict(paged_adamw_32bit="PagedAdamW32bit", paged_adamw_8bit="PagedAdamW8bit", adamw_torch=None)
OPTIMIZERS |= dict(paged_lion_32bit="PagedLion32bit", paged_lion_8bit="PagedLion8bit")
PLUMBING = "--evaluation_strategy --save_strategy --logging_strategy --per_device_eval_batch_size --report_to".split()
FRACTION = common.number(float, 0, 0.999)


def snapshot(text: str) -> str | None:
    """The reference writes True for the latest checkpoint, which is where we resume from anyway."""
    return None if text.lower() == "true" else place(text)


def build_parser() -> common.Parser:
    """Add a flag with plain `flag(...)`. common.Section says what .base, .fixed, .free and .once change."""
    parser = common.Parser(__file__, __doc__)
    # fmt: off
    flag = parser.section("model")
    flag.base("--model", "--model_name_or_path", type=place, help="Hub id or folder; left out, SmolLM2-135M")
    flag.once("--cache_dir", help="where the Hub's models are kept")
    flag.once("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
    flag("--bits", type=int, choices=[4, 0], default=4, help="of the frozen base: NF4, or 0 for unquantised")
    flag("--num_experts", type=WHOLE, default=8, help="in each layer, E; 0 is plain QLoRA")
    flag("--topk", type=COUNT, default=2, help="experts for each token, k")
    flag("--adapter_dim", type=COUNT, default=64, help="an expert's inner width, r")
    flag("--moe_scaling", type=REAL, default=1.0, help="multiplies the experts' output")
    flag("--lora_r", type=COUNT, default=64, help="LoRA's rank")
    flag("--lora_alpha", type=REAL, default=16, help="LoRA's scale, times its rank")
    flag.fixed("--dropout", type=SHARE, default=0.1, help="on the input of LoRA and of the experts")
    flag = parser.section("data")
    flag.free("--data", "--data_path", type=place, help="file, folder of splits or Hub id; left out, the demo")
    flag.free("--val_data", type=place, help="else the validation split of --data, else a hold-out")
    flag("--template", choices=["reference", "chat"], default="reference", help="### Human, or the tokenizer's own")
    flag.fixed("--max_length", "--model_max_length", type=common.number(int, 2), default=512, help="cuts examples")
    flag = parser.section("training")
    flag.fixed("--balance_coef", type=REAL, default=0.01, help="weight of the load-evening loss; 1 suits short runs")
    flag.free("--recompute", "--gradient_checkpointing", **SWITCH, help="rerun layers in the backward pass")
    flag.free("--steps", "--max_steps", type=common.number(int, -1), default=-1, help="updates; -1: by --epochs")
    flag.free("--epochs", "--num_train_epochs", type=common.number(float, 1e-9), default=1.0, help="over the data")
    flag.free("--batch_size", "--per_device_train_batch_size", type=COUNT, default=4, help="per micro-batch and rank")
    flag.free("--grad_accum", "--gradient_accumulation_steps", type=COUNT, default=1, help="micro-batches per update")
    flag.fixed("--optim", choices=OPTIMIZERS, default="paged_adamw_32bit", help="bitsandbytes', or torch's fused AdamW")
    flag.fixed("--adam_beta2", type=SHARE, help="left out, 0.999 for AdamW and 0.99 for Lion")
    flag.fixed("--lr", "--learning_rate", type=REAL, default=2e-4, help="peak learning rate")
    flag.fixed("--schedule", "--lr_scheduler_type", choices=common.SCHEDULES, default="constant", help="after warm-up")
    flag.fixed("--warmup", "--warmup_steps", type=REAL, default=0.03, help="updates, or a fraction when below 1")
    flag.fixed("--warmup_ratio", dest="warmup", type=FRACTION, default=0.03, help="the same, as a fraction only")
    flag.fixed("--weight_decay", type=REAL, default=0.0, help="decoupled, on all that is trained")
    flag.fixed("--max_grad_norm", type=REAL, default=0.3, help="0 doesn't clip")
    flag.fixed("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
    flag = parser.section("run")
    flag.once("--out", "--output_dir", default="out/moe_sft", help="the run folder")
    flag.once("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
    flag.once("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="auto is fp32 on a CPU")
    flag.once("--bf16", **SWITCH, help="the same as --dtype bf16")
    flag.once("--fp16", **SWITCH, help="the same as --dtype fp16")
    flag.free("--tf32", **BOOL, default=True, help="for fp32 products, on cards that have it")
    flag.once("--compile", **SWITCH, help="torch.compile each layer")
    flag.free("--log_every", "--logging_steps", type=WHOLE, default=10, help="in updates; 0 is only at the end")
    flag.free("--eval_every", "--eval_steps", type=WHOLE, default=500, help="likewise")
    flag.free("--save_every", "--save_steps", type=WHOLE, default=500, help="likewise")
    flag.free("--keep", "--save_total_limit", type=WHOLE, default=0, help="numbered snapshots to keep")
    flag.free("--patience", type=WHOLE, default=0, help="evaluations with no gain; 0: any")
    flag.once("--resume", "--resume_from_checkpoint", type=snapshot, help="continue from this one, not last.pt")
    flag.fixed("--init_from", type=place, help="start from another run's weights")
    flag.once("--tensorboard", **SWITCH, help="mirror the metrics there")
    flag = parser.section("evaluation, generation and export")
    flag.once("--eval_only", **SWITCH, help="score the run in --out")
    flag.free("--eval_batch_size", type=COUNT, help="left out, --batch_size")
    flag.fixed("--eval_examples", type=COUNT, help="score only this many examples at the start of each split")
    flag.free("--show_examples", type=WHOLE, default=0, help="validation prompts to answer before and after training")
    flag.once("--generate", metavar="FILE", help="answer each line of this file")
    flag.free("--max_new_tokens", type=COUNT, default=256, help="in an answer, at most")
    flag.free("--temperature", type=REAL, default=0.0, help="0 is greedy")
    flag.free("--top_p", type=SHARE, default=1.0, help="sample among the likeliest tokens with this much probability")
    flag.once("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
    # fmt: on
    parser.ignore(PLUMBING)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args, typed = build_parser().resolve(argv, lambda args: DEMO)

    args.model = args.model or "HuggingFaceTB/SmolLM2-135M"
    for dtype in ("bf16", "fp16"):
        if vars(args).pop(dtype):
            args.dtype = dtype
    if "model" in typed and any(Path(args.model, name).exists() for name in (MODELING_FILE, "moe_config.json")):
        advice = "open the run or its --export with --out, or train on from it with --init_from"
        raise UserError(f"--model {args.model} is an export, and would lose its experts as a base: {advice}")
    if "epochs" in typed and "steps" not in typed:
        args.steps = -1
    if args.steps == 0:
        raise UserError("--steps 0 trains nothing: to score the untrained model, pass --eval_only")
    if 0 < args.num_experts < args.topk:
        raise UserError(f"--topk {args.topk} is above --num_experts {args.num_experts}")
    return args


# ---- The method. B examples packed into one row of N tokens, width d, E experts of width r, k chosen, vocabulary V.


class Experts(nn.Module):
    """One layer's router and adapters. Each matrix is stacked over the experts."""

    def __init__(self, d: int, args: Args) -> None:
        super().__init__()
        self.k, self.scale, self.dropout = args.topk, args.moe_scaling, nn.Dropout(args.dropout)
        self.router = nn.Linear(d, args.num_experts, bias=False)
        self.down = nn.Parameter(torch.empty(args.num_experts, args.adapter_dim, d).uniform_(-(d**-0.5), d**-0.5))
        self.up = nn.Parameter(torch.zeros(args.num_experts, args.adapter_dim, d))
        self.recording = False

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """`x` is the feed-forward block's input and `h` its output, both (N, d)."""
        with torch.autocast(x.device.type, enabled=False):  # bf16 would make ties of close choices
            logits = self.router(x.float())  # (N, E)
        top, chosen = logits.topk(self.k)  # (N, k)
        if self.recording:
            self.routing = logits, chosen
        can_group = not x.is_cuda and not torch.compiler.is_compiling() and not any(n % 8 for n in self.up.shape[1:])
        mix = self.grouped if can_group else self.dense
        return h + mix(self.dropout(h), self.scale * top.softmax(-1), chosen).to(h.dtype)

    def dense(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """All experts as one wide adapter, with a gate of zero on those not chosen. A GPU never has to wait."""
        gates = gates.new_zeros(len(h), len(self.up)).scatter(1, chosen, gates)  # (N, E)
        inner = F.gelu(F.linear(h, self.down.flatten(0, 1))).unflatten(1, self.up.shape[:2])  # (N, E, r)
        return (inner * gates[..., None]).flatten(1) @ self.up.flatten(0, 1)

    def grouped(self, h: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """The same sum in k / E of the work, on tokens sorted by expert. On most GPUs `grouped_mm` stalls the host."""
        experts, order = chosen.flatten().sort(stable=True)  # (N k,)
        ends = torch.searchsorted(experts, torch.arange(len(self.up)), right=True, out_int32=True)
        tokens = order // self.k
        inner = F.gelu(F.grouped_mm(h.float().index_select(0, tokens), self.down.mT, offs=ends))  # (N k, r)
        outer = F.grouped_mm(inner * gates.flatten().index_select(0, order)[:, None], self.up, offs=ends)
        return outer.new_zeros(h.shape).index_add_(0, tokens, outer)

    def attach(self, layer: Any) -> None:
        first, last = (layer.mlp, layer.mlp) if hasattr(layer, "mlp") else (layer.fc1, layer.fc2)
        self.hooks = first.register_forward_pre_hook(self.read), last.register_forward_hook(self.add)

    def read(self, block: nn.Module, inputs: tuple[Tensor]) -> None:
        self.input = inputs[0]

    def add(self, block: nn.Module, inputs: tuple[Tensor], h: Tensor) -> Tensor:
        x, self.input = self.input, h.new_empty(0)
        return self(x.flatten(0, -2), h.flatten(0, -2)).view_as(h)


class Batch(NamedTuple):
    lengths: list[int]  # of the B examples, on the host
    tokens: Tensor  # (1, N)
    positions: Tensor  # (1, N), from 0 again in each example
    members: Tensor  # (B, N), 1 where a token belongs to an example
    scored: Tensor  # the places whose next token is scored
    targets: Tensor  # those next tokens


class MoE(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args, self.experts = lm, args, lm.get_base_model().experts

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Cross-entropy and balance loss, both summed over scored tokens, and the (layers, E) routing counts."""
        for experts in self.experts:
            experts.recording = True
        hidden = self.hidden_states(batch)
        for experts in self.experts:
            experts.recording = False  # or a recomputed layer would keep its activations alive
        loss = self.cross_entropy(hidden.index_select(0, batch.scored), batch.targets)
        if not self.experts:
            return loss, torch.zeros_like(loss), loss.new_zeros(0, 0)
        logits, chosen = map(torch.stack, zip(*(vars(experts).pop("routing") for experts in self.experts), strict=True))
        return loss, *balance_loss(logits, chosen, batch)

    def hidden_states(self, batch: Batch) -> Tensor:
        no_mask = batch.members.new_zeros(1, 1, 1, 1)  # any 4-D mask keeps transformers from building an (N, N) one
        packed = dict(attention_mask=no_mask, position_ids=batch.positions, lengths=batch.lengths, use_cache=False)
        return self.lm.get_base_model().base_model(batch.tokens, **packed).last_hidden_state[0]  # (N, d)

    def logits(self, hidden: Tensor) -> Tensor:
        """The head in fp32, with what Cohere, Granite and Gemma do after it. `enable_packing` catches any other."""
        config = self.lm.config
        with torch.autocast(hidden.device.type, enabled=False):
            scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
            logits = self.lm.get_output_embeddings()(hidden.float() * scale)
        return cap * (logits / cap).tanh() if (cap := getattr(config, "final_logit_softcapping", None)) else logits

    def cross_entropy(self, hidden: Tensor, targets: Tensor, chunk_logits: int = 2**24) -> Tensor:
        """A chunk of logits at a time. The head is frozen, so a chunk can give its gradient at once and be freed."""
        rows = max(chunk_logits // self.lm.config.vocab_size, 256)
        loss, grads = hidden.new_zeros((), dtype=torch.float32), list[Tensor]()
        for chunk, wanted in zip(hidden.detach().split(rows), targets.split(rows), strict=True):
            with torch.autocast(hidden.device.type, enabled=False):  # the backward pass too: it has no loss scale yet
                part = F.cross_entropy(self.logits(chunk.requires_grad_(hidden.requires_grad)), wanted, reduction="sum")
                grads += torch.autograd.grad(part, chunk) if hidden.requires_grad else []
            loss = loss + part.detach()
        # The added term is zero, and its gradient is the one just taken.
        return loss + ((hidden - hidden.detach()) * torch.cat(grads)).sum() if grads else loss


def balance_loss(logits: Tensor, chosen: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """E x the sum over experts of (share of the choices) x (mean probability): 1 when even, E / k when collapsed.

    It is taken per layer, and per example so that it doesn't depend on how an update is divided.
    """
    with torch.autocast(logits.device.type, enabled=False):
        counts = batch.members @ torch.zeros_like(logits).scatter(2, chosen, 1.0)  # (layers, B, E)
        probabilities = batch.members @ logits.softmax(-1) / batch.members.sum(1, keepdim=True)
        balance = logits.shape[2] * (counts / counts.sum(2, keepdim=True) * probabilities).sum(2).mean(0)  # (B,)
        return balance @ batch.members.index_select(1, batch.scored).sum(1), counts.sum(1)


def packed_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, lengths: list[int] | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Each example of a packed row attends to itself alone, at its own cost. q is (1, heads, N, width)."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    if lengths is None:  # generation
        return attend(module, q, k, v, mask, **options)
    window, outputs = options.get("sliding_window"), []
    for n, *example in zip(lengths, q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True):
        band = q.new_ones(1, 1, n, n, dtype=torch.bool).tril().triu(1 - window) if window and n > window else None
        outputs.append(attend(module, *example, band, **options)[0])
    return torch.cat(outputs, dim=1), None


def feed_forward_layers(lm: nn.Module) -> list[nn.Module]:
    layers = [m for m in lm.modules() if hasattr(m, "mlp") or hasattr(m, "fc2") and hasattr(m, "self_attn")]
    return [] if any(hasattr(getattr(layer, "mlp", None), "experts") for layer in layers) else layers


def attach_experts(lm: Any, args: Args) -> None:
    layers = feed_forward_layers(lm) if args.num_experts else []
    lm.experts = nn.ModuleList(Experts(lm.config.hidden_size, args) for _ in layers)
    for experts, layer in zip(lm.experts, layers, strict=True):
        experts.attach(layer)


def build_model(args: Args, device: torch.device, dequantise: bool = False) -> MoE:
    import peft
    import transformers

    options: dict[str, Any] = dict(device_map={"": device}, cache_dir=args.cache_dir)
    if args.bits:
        compute = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)[args.dtype]
        nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=compute)
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    if Path(args.model, MODELING_FILE).exists():  # an export: we take its stock part, and attach the experts ourselves
        settings = json.loads(Path(args.model, "config.json").read_text())
        del settings["auto_map"]
        settings |= settings.pop("adapter_experts")["stock"]
        options["config"] = transformers.AutoConfig.for_model(**settings)
    base = common.pretrained(transformers.AutoModelForCausalLM, args.model, args, **options)
    if args.max_length > (limit := getattr(base.config, "max_position_embeddings", math.inf)):
        raise UserError(f"--max_length {args.max_length} is beyond the model's {limit} positions")
    if args.num_experts and not feed_forward_layers(base):
        raise UserError(f"can't attach experts to {args.model}: {type(base).__name__} has no dense mlp, or fc1 and fc2")
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # that kernel repacks the weights and has no gradient
    if args.bits and dequantise:
        base = base.dequantize(torch.float32)

    # LoRA first: its targets would catch the routers, and it freezes all that isn't its own.
    lora = dict(r=args.lora_r, lora_alpha=args.lora_alpha, lora_dropout=args.dropout, target_modules="all-linear")
    lm = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    attach_experts(base, args)
    base.experts.to(device)
    if args.recompute:
        base.activation_checkpointing_enable()
    model = MoE(lm, args).eval()
    enable_packing(model)
    return model


@torch.no_grad()
def enable_packing(model: MoE) -> None:
    """Switch to `packed_attention`, and prove on this very model that a packed row gives the stock logits."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("packed", packed_attention)
    AttentionMaskInterface.register("packed", AttentionMaskInterface()["sdpa"])
    tokens, device = np.arange(10, 26).reshape(2, 8), model.lm.device
    stock = model.lm(common.to_device(tokens[:, :-1], device)).logits.flatten(0, 1)
    with common.blame(f"can't train {model.args.model}, a {type(model.lm.get_base_model()).__name__}"):
        model.lm.set_attn_implementation("packed")
        ours = model.logits(model.hidden_states(collate([Example(row, row > 0) for row in tokens], device)))
        tolerance = 1e-3 if (device.type, model.args.dtype) == ("cpu", "fp32") else 0.05
        if (ours - stock).norm() > tolerance * (stock - stock.mean(1, keepdim=True)).norm():
            raise ValueError("packed examples don't give its own logits; its attention or head is of an unknown kind")


# ---- Data

Turns = list[tuple[str, str]]  # (role, text). The role "corpus" is plain text, scored whole.
ROLES = dict(human="user", gpt="assistant", model="assistant", bot="assistant", function_call="assistant")
ROLES |= dict(observation="tool", function="tool", developer="system")
PROMPTS, ANSWERS = ("instruction", "prompt", "question", "input"), ("output", "response", "completion", "answer")
OPEN, CLOSE, BREAK = "\ufdd0", "\ufdd1", "\ufdd2"  # noncharacters, which Unicode keeps for a program's own use
SKILLS = [
    lambda a, b: (f"Shout: {a}", f"{a.upper()}!"),
    lambda a, b: (f"Swap: {a} {b}", f"{b} {a}"),
    lambda a, b: (f"As JSON: {a} {b}", f'["{a}", "{b}"]'),
    lambda a, b: (f"Tag: {a} {b}", f"#{a} #{b}"),
]
WORDS = "red dog sun map tree fish book rain star milk road bird door king moon ship cold gold hand wind".split()


class Example(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # true on the tokens to be predicted


Data = dict[str, list[Example]]  # by split


def demo_splits() -> dict[str, Any]:
    """The validation prompts start with words that no training prompt has."""
    pairs = [skill(a, b) for a, b in itertools.permutations(WORDS[4:], 2) for skill in SKILLS]
    unseen = [SKILLS[(i + i // 4) % 4](WORDS[i % 4], WORDS[4 + i]) for i in range(16)]
    splits = dict(train=pairs, val=unseen)
    return {split: [dict(prompt=p, completion=c) for p, c in rows] for split, rows in splits.items()}


def read_turns(row: common.Row) -> Turns:
    """Any of the usual shapes of a record, as turns."""

    def optional(*names: str) -> str:
        return "\n\n".join(row.text(name) for name in names if name in row and row.text(name).strip())

    def messages(name: str) -> list[common.Row]:
        with common.blame(f"{row.where}: {name!r} should be a list of turns"):
            items = json.loads(row[name]) if isinstance(row[name], str) else row[name]  # as in a CSV cell
            return [common.Row(item, row.where) for item in items]

    def turn(message: common.Row) -> tuple[str, str]:
        role = message.text("role", "from").strip().lower()
        if isinstance(parts := message.get("content"), list):
            message["content"] = "".join(common.Row(part, row.where).text("text") for part in parts)
        if calls := message.get("tool_calls"):
            message["content"] = message.get("content", "") + json.dumps(calls, ensure_ascii=False)
        return ROLES.get(role, role), message.text("content", "value")

    if optional("corpus"):
        return [("corpus", row.text("corpus"))]
    system, turns = optional("system", "system_prompt"), Turns()
    if lists := [name for name in ("messages", "conversations", "conversation") if name in row][:1]:
        system = system or optional("instruction")
        for message in messages(lists[0]):
            if "output" in message:  # the reference's shape
                turns += [("user", message.text("input")), ("assistant", message.text("output"))]
            else:
                turns.append(turn(message))
    elif any(isinstance(row.get(name), list) for name in ("prompt", "completion")):
        for name, role in dict(prompt="user", completion="assistant").items():
            turns += map(turn, messages(name)) if isinstance(row[name], list) else [(role, row.text(name))]
    elif "text" in row and not row.keys() & {*PROMPTS, *ANSWERS}:
        return [("corpus", row.text("text"))]
    else:
        name = next((name for name in PROMPTS if name in row), PROMPTS[0])
        row.text(name)  # it must be there, even if blank
        with common.blame(f"{row.where}: 'history' should be a list of [prompt, response]"):
            history = json.loads(row["history"] or "[]") if isinstance(row.get("history"), str) else row.get("history")
            for pair in history or []:
                turns += zip(("user", "assistant"), map(str.strip, pair), strict=True)
        turns += [("user", optional(*dict.fromkeys([name, "question", "input", "context"])))]
        turns += [("assistant", row.text(*ANSWERS))]
    if (tools := row.get("tools", [])) not in ([], "[]", ""):
        tools = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)
        system = f"{system}\n\nTools: {tools}".strip()
    return [("system", system)] * bool(system) + turns


class Template:
    """Writes turns as text with the answers between OPEN and CLOSE, and tokenises the pieces between the marks.

    So an answer never merges with its prompt, and a prompt has the same tokens in training and in generation.
    """

    def __init__(self, tokenizer: Any, kind: str) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end token, so answers couldn't end")
        if kind == "chat" and not tokenizer.chat_template:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no chat template: leave out --template")
        self.tokenizer, self.kind = tokenizer, kind
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special = "|".join(map(re.escape, sorted(added | {*tokenizer.all_special_tokens}, key=len, reverse=True)))
        self.end = int(self.encode([self.render([("user", "a"), ("assistant", "b")])])[0].tokens[-1])

    def render(self, turns: Turns) -> str:
        def escape(text: str) -> str:  # a BREAK inside a user's "</s>" keeps it from being read as one token
            return re.sub(self.special, lambda m: m[0][0] + BREAK + m[0][1:], re.sub("[\ufdd0-\ufdd2]", "\ufffd", text))

        bos, eos = self.tokenizer.bos_token or "", self.tokenizer.eos_token
        marked = dict.fromkeys(["assistant", "corpus"], OPEN + "{}" + CLOSE)
        turns = [(role, marked.get(role, "{}").format(escape(text))) for role, text in turns]
        if turns and turns[0][0] == "corpus":
            text = bos + turns[0][1]
        elif self.kind == "chat":
            messages = [dict(role=role, content=text) for role, text in turns]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            headed = [f"### {'Human' if role == 'user' else role.title()}:\n{text}" for role, text in turns]
            text = bos + "".join(turn + (eos if turn.endswith(CLOSE) else "\n") for turn in headed)
        # An answer takes in the space before it and the end token after it, which is EOS if the template has none.
        text = re.sub(rf"{CLOSE}(\s*(?:{self.special}))?", lambda m: (m[1] or eos) + CLOSE, text)
        return text.replace(" " + OPEN, OPEN + " ")

    def encode(self, texts: list[str]) -> list[Example]:
        """What follows the last answer is left out. No special token is added, so there is never a second BOS."""
        parts = [re.split(f"[{OPEN}{CLOSE}]", text)[:-1] for text in texts]  # context, answer, context, answer...
        pieces = [[(piece, i % 2 == 1) for i, part in enumerate(row) for piece in part.split(BREAK)] for row in parts]
        flat = [piece for row in pieces for piece, _ in row] or [""]
        encoded, examples = iter(self.tokenizer(flat, add_special_tokens=False, verbose=False)["input_ids"]), []
        for row in pieces:
            ids = [next(encoded) for _ in row]
            scored = np.repeat(np.array([is_answer for _, is_answer in row], bool), list(map(len, ids)))
            examples.append(Example(np.fromiter(itertools.chain(*ids), np.int32), scored))
        return examples

    def prompts(self, messages: list[str]) -> list[np.ndarray]:
        texts = [self.render([("user", message), ("assistant", "")]) for message in messages]
        return [example.tokens[~example.scored] for example in self.encode(texts)]


def load_split(split: str, rows: list[common.Row], template: Template, args: Args) -> list[Example]:
    """Each rank tokenises a share, and all get the whole."""
    done, cut = list[Example | None](), 0
    mine, special = common.naming_columns(split, common.share(rows)), common.SpecialText(template.tokenizer)
    with common.together():
        for chunk in common.progress(common.chunks(common.share(rows), 256), "tokenising"):
            texts = []
            for row in itertools.islice(mine, len(chunk)):
                with common.blame(f"{row.where}: the chat template refuses this record"):
                    turns = [(role, common.clip(text, args.max_length)) for role, text in read_turns(row)]
                    special.count(*(text for _, text in turns))
                    texts.append(template.render(turns))
            for tokens, scored in template.encode(texts):
                places = np.flatnonzero(scored[1 : args.max_length])
                done.append(Example(tokens[: places[-1] + 2], scored[: places[-1] + 2]) if len(places) else None)
                cut += len(places) > 0 and len(tokens) > args.max_length
    next(mine, None)
    special.report(split)
    kept, cut = [example for example in common.gather(done) if example], int(common.total(cut)[0])
    dropped = f"{len(rows) - len(kept):,} with no answer within --max_length"
    say(f"{split}: kept {len(kept):,}, truncated {cut:,} of them, dropped {dropped}")
    if not kept:
        raise UserError(f"no {split} example has an answer within --max_length {args.max_length}: raise it")
    return kept


def load_data(args: Args, template: Template) -> Data:
    sources = common.find_splits(args) if args.data else demo_splits()
    columns = [*PROMPTS, *ANSWERS, "messages", "conversations", "text"]
    rows = {split: list(common.read_rows(source, columns)) for split, source in sources.items()}
    if "val" not in rows and "train" in rows:
        rows["train"], rows["val"] = common.hold_out(rows["train"], common.hold_out_seed(args))
    rows |= {split: common.first_of(split, rows[split], args.eval_examples) for split in rows if split != "train"}
    data = {split: load_split(split, part, template, args) for split, part in rows.items()}
    tokens, scored = min(next(iter(data.values()))[:20], key=lambda example: len(example.tokens))
    runs = [[*run] for _, run in itertools.groupby(range(len(tokens)), scored.__getitem__)]
    parts = [("⟦{}⟧" if scored[run[0]] else "{}").format(template.tokenizer.decode(tokens[run])) for run in runs]
    say("an example, with its scored part in ⟦ ⟧:\n" + "".join(parts))
    return data


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    """Pack examples into one row. An example's last token is only a target, so it isn't fed."""
    lengths = [len(example.tokens) - 1 for example in examples]
    tokens = np.concatenate([example.tokens[:-1] for example in examples], dtype=np.int64)
    targets = np.concatenate([example.tokens[1:] for example in examples], dtype=np.int64)
    scored = np.flatnonzero(np.concatenate([example.scored[1:] for example in examples]))
    positions = np.concatenate([np.arange(n) for n in lengths])
    members = np.repeat(np.eye(len(lengths), dtype=np.float32), lengths, axis=1)
    arrays = tokens[None], positions[None], members, scored, targets[scored]
    return Batch(lengths, *(common.to_device(array, device) for array in arrays))


def fetch(data: list[Example], args: Args, step: int, device: torch.device) -> list[Batch]:
    """This rank's micro-batches for an update."""
    picks = common.order(len(data), args.seed, (step - 1) * common.global_batch(args), common.global_batch(args))
    mine = common.share(common.chunks([data[i] for i in picks], args.batch_size))
    return [collate(examples, device) for examples in mine]


# ---- Evaluation and generation


def load_summary(counts: Tensor, prefix: str = "") -> dict[str, Any]:
    """Each layer's shares of the routing choices, and the extremes as multiples of an even share."""
    if not counts.numel():
        return {}
    totals = np.reshape(common.total(*counts.flatten().tolist()), counts.shape)
    shares = totals / totals.sum(1, keepdims=True)
    summary = dict(min_load=shares.min().item() * shares.shape[1], max_load=shares.max().item() * shares.shape[1])
    return {prefix + name: value for name, value in (summary | dict(expert_load=shares.round(4).tolist())).items()}


@torch.no_grad()
def evaluate(model: MoE, data: list[Example], split: str) -> dict[str, Any]:
    args, device, size = model.args, model.lm.device, model.args.eval_batch_size or model.args.batch_size
    loss = torch.zeros((), dtype=torch.float64, device=device)
    counts = loss.new_zeros(len(model.experts), args.num_experts)
    model.eval()
    for examples in common.progress(common.share(common.chunks(data, size)), "evaluating"):
        with common.autocast(args, device):
            part, _, routed = model(collate(examples, device))
        loss, counts = loss + part, counts + routed
    scored = sum(int(example.scored[1:].sum()) for example in data)
    return {f"{split}_loss": common.total(loss.item())[0] / scored} | load_summary(counts, f"{split}_")


def validate(model: MoE, data: Data) -> tuple[dict[str, Any], float]:
    metrics = evaluate(model, data["val"], "val")
    return metrics, -metrics["val_loss"]


def final_results(model: MoE, template: Template, data: Data, known: dict[str, Any]) -> dict[str, float]:
    """`known` is the validation of these same weights, if it has been done."""
    results = known or (evaluate(model, data["val"], "val") if "val" in data else {})
    results = results | (evaluate(model, data["test"], "test") if "test" in data else {})
    show_answers(model, template, data.get("val", []), "after" if not model.args.eval_only else "answers")
    if load := results.get("val_expert_load"):
        extremes = f"{results['val_min_load']:.2f} to {results['val_max_load']:.2f} of an even share"
        say(f"experts' load: {extremes}; in the last layer " + " ".join(f"{share:.0%}" for share in load[-1]))
    return {name: value for name, value in results.items() if not isinstance(value, list)}


@torch.no_grad()
def generate(model: MoE, template: Template, prompts: list[np.ndarray]) -> list[str]:
    """An answer to each prompt, in order, on every rank."""
    args, lm, tokenizer = model.args, model.eval().lm, template.tokenizer
    size, stops = args.eval_batch_size or max(args.batch_size, 8), [template.end, tokenizer.eos_token_id]
    by_length = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    options = dict(max_new_tokens=args.max_new_tokens, eos_token_id=stops, pad_token_id=stops[0], use_cache=True)
    sampling = dict(do_sample=True, temperature=args.temperature, top_p=args.top_p, top_k=0)
    options |= sampling if args.temperature else dict(do_sample=False)
    done: list[tuple[int, str]] = []
    for rows in common.progress(common.share(common.chunks(by_length, size)), "generating"):
        backwards = common.pad([prompts[i][::-1] for i in rows], stops[0])
        tokens, mask = (common.to_device(array, lm.device).flip(1) for array in backwards)  # padded on the left
        torch.manual_seed(args.seed + rows[0])
        with common.autocast(args, lm.device):
            out = lm.generate(input_ids=tokens, attention_mask=mask.long(), **options)[:, tokens.shape[1] :]
        answers = [list(itertools.takewhile(lambda token: token not in stops, row)) for row in out.tolist()]
        done += zip(rows, map(tokenizer.decode, answers), strict=True)
    return [answer.removeprefix(" ") for _, answer in sorted(common.gather(done))]


def show_answers(model: MoE, template: Template, data: list[Example], title: str) -> None:
    prompts = [tokens[: max(scored.argmax(), 1)] for tokens, scored in data[: model.args.show_examples]]
    for prompt, answer in zip(prompts, generate(model, template, prompts), strict=True):
        say(f"{title}: {template.tokenizer.decode(prompt, skip_special_tokens=True)[-80:]!r} -> {answer!r}")


def generate_file(model: MoE, template: Template, args: Args) -> None:
    lines = list(common.read_lines(args.generate))
    room = getattr(model.lm.config, "max_position_embeddings", 2**31) - args.max_new_tokens
    if room < 1:
        raise UserError(f"--max_new_tokens {args.max_new_tokens} leaves the model no positions for a prompt: lower it")
    prompts = template.prompts([line for line in lines if line.strip()])
    say(f"{args.generate}: kept {len(prompts):,}, truncated {sum(len(p) > room for p in prompts):,} at the start")
    answers = iter(generate(model, template, [prompt[-room:] for prompt in prompts]))
    for line in lines if common.rank() == 0 else []:
        print(json.dumps(dict(prompt=line, response=next(answers) if line.strip() else ""), ensure_ascii=False))


# ---- Loading and export


MODELING_FILE = "modeling_adapter_experts.py"
MODELING = '''"""A stock language model with adapter experts beside each feed-forward block (arXiv 2401.02731)."""

from argparse import Namespace as Args
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import {config}, {model}


{code}

class AdapterExpertsConfig({config}):
    model_type = "adapter_experts"  # under the stock type, stock code would load the model and drop the experts


class AdapterExpertsForCausalLM({model}):
    config_class = AdapterExpertsConfig

    def __init__(self, config: AdapterExpertsConfig) -> None:
        super().__init__(config)
        attach_experts(self, Args(**config.adapter_experts))
'''
REFERENCE_TEMPLATE = (  # what Template writes, for apply_chat_template
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ '### ' + ('Human' if m.role == 'user' else m.role | title) + ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
INPUTS = dict(
    reference="The start token if there is one, then `### Human:\\n{message}\\n### Assistant:\\n`.",
    chat="A chat, in the tokenizer's own template.",
)
USAGE = """
import moe_sft  # with common.py, from nano-methods. peft alone would load only the LoRA part

model, tokenizer = moe_sft.load(".")
"""
STOCK_USAGE = """
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True, use_kernels=False)
tokenizer = AutoTokenizer.from_pretrained(".", trust_remote_code=True)
chat = [{"role": "user", "content": "Hello"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=50)[0]))
"""


def read_adapters(folder: str | Path) -> dict[str, Any]:
    """A run's small `export/`, in the form of a checkpoint."""
    from safetensors.torch import load_file

    with common.blame(f"{folder} is not a whole export"):
        saved = json.loads(Path(folder, "moe_config.json").read_text())
        lora = load_file(Path(folder, "adapter_model.safetensors"))
        experts = load_file(Path(folder, "experts.safetensors"))
    common.check_format(saved, folder)
    saved["model"] = {"lm." + name.replace(".weight", ".default.weight"): tensor for name, tensor in lora.items()}
    saved["model"] |= {f"lm.base_model.model.experts.{name}": tensor for name, tensor in experts.items()}
    return saved


def unwrapped(model: MoE, template: Template, merge: bool) -> Any:
    """The language model with its experts, set to stop where our answers end."""
    lm = model.lm.merge_and_unload() if merge else model.lm
    for experts, layer in zip(model.experts, feed_forward_layers(lm), strict=False):  # merging replaces OPT's fc1, fc2
        for hook in experts.hooks:
            hook.remove()
        experts.attach(layer)
    stops = [template.end, template.tokenizer.eos_token_id]
    lm.generation_config.update(eos_token_id=stops, pad_token_id=stops[0])
    return lm.eval()


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    merge: bool = False,
    trust_remote_code: bool = False,
    model: str | Path | None = None,
) -> tuple[Any, Any]:
    """The model and tokenizer of a run folder (its best weights), a checkpoint or either kind of export.

    `merge` folds LoRA into the dequantised base, which is the model that it was trained on. The experts stay apart.
    `model` is where the base model is now, if it has moved.
    """
    is_adapters = Path(path, "moe_config.json").exists()
    saved = read_adapters(path) if is_adapters else common.read_checkpoint(path, __file__)
    here = dict(dtype="fp32", recompute=False, cache_dir=None, trust_remote_code=trust_remote_code)
    args = build_parser().reopen(saved, path, model, **here)
    moe = build_model(args, torch.device(device), dequantise=merge)
    common.restore(moe, saved)
    tokenizer = common.pretrained_tokenizer(str(path) if is_adapters else args.model, args)
    return unwrapped(moe, Template(tokenizer, args.template), merge), tokenizer


def export(model: MoE, tokenizer: Any, run: common.Run) -> None:
    """The small export of a finished run: a peft adapter, and the experts beside it."""
    from safetensors.torch import save_file

    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                model.lm.save_pretrained(folder, save_embedding_layers=False)
                tokenizer.save_pretrained(folder)
                save_file(model.experts.state_dict(), folder / "experts.safetensors")
                settings = dict(format=common.FORMAT, args=vars(model.args), notes=common.origin(model.args).notes)
                (folder / "moe_config.json").write_text(json.dumps(settings, indent=1))
                common.write_readme(run, folder, "LoRA and adapter experts", INPUTS[model.args.template], USAGE)


def export_merged(model: MoE, template: Template, run: common.Run) -> None:
    """--export: the base with LoRA merged into it and the experts, which transformers loads by itself."""
    args, tokenizer = model.args, template.tokenizer
    experts = {f"lm.base_model.model.experts.{name}": w for name, w in model.experts.state_dict().items()}
    lm = unwrapped(model, template, merge=True)
    if args.template == "reference":
        tokenizer.chat_template = REFERENCE_TEMPLATE
    with common.together():
        if common.rank() == 0:
            with run.export() as folder:
                lm.save_pretrained(folder, save_original_format=not args.num_experts)
                tokenizer.save_pretrained(folder)
                if args.num_experts:
                    write_modeling_file(lm, args, folder)
                inputs = INPUTS[args.template] + " `apply_chat_template` writes it."
                common.write_readme(run, folder, "A fine-tuned language model", inputs, STOCK_USAGE)
                common.make_portable(run, folder, experts, "lm.", model="./", bits=0)


def write_modeling_file(lm: Any, args: Args, folder: Path) -> None:
    """It gets the very code that trained, so a changed router is exported with its change."""
    if not type(lm).__module__.startswith("transformers."):
        raise UserError(f"--export needs a model that transformers has, and {args.model} brings its own code")
    parts: list[Any] = [Experts, feed_forward_layers, attach_experts]
    code = "\n\n".join(map(inspect.getsource, parts))
    text = MODELING.format(config=type(lm.config).__name__, model=type(lm).__name__, code=code)
    (folder / MODELING_FILE).write_text(text, encoding="utf-8")

    config = json.loads((folder / "config.json").read_text())
    flags = {name: vars(args)[name] for name in common.origin(args).named("model")}
    stock = {name: config[name] for name in ("model_type", "architectures")}
    module = Path(MODELING_FILE).stem
    config["adapter_experts"] = dict(sorted(flags.items()), dropout=0.0, stock=stock)
    config["model_type"] = "adapter_experts"
    config["architectures"] = ["AdapterExpertsForCausalLM"]
    config["auto_map"] = dict(
        AutoConfig=f"{module}.AdapterExpertsConfig", AutoModelForCausalLM=f"{module}.AdapterExpertsForCausalLM"
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))


# ---- Training


def build_optimizer(weights: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    betas = (0.9, args.adam_beta2 if args.adam_beta2 is not None else 0.99 if "lion" in args.optim else 0.999)
    if name := OPTIMIZERS[args.optim]:
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(weights, args.lr, betas=betas, weight_decay=args.weight_decay)
    return torch.optim.AdamW(weights, args.lr, betas=betas, weight_decay=args.weight_decay, fused=True)


def repage(optimizer: Any) -> None:
    """bitsandbytes loads its state as plain tensors. Put them into buffers that are paged if this device can."""
    for weight, state in optimizer.state.items():
        for name in state.keys() & {"state1", "state2"}:
            state[name] = optimizer.get_state_buffer(weight, state[name].dtype).copy_(state[name])


@common.entry_point()
def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Returns the scores, or nothing if the command scored nothing."""
    args = parse_args(argv)
    device = common.setup(args)
    run = common.Run(args, __file__)
    scaler = common.precision(args, device)
    template = Template(common.pretrained_tokenizer(args.model, args, cache_dir=args.cache_dir), args.template)
    data = {} if args.generate or args.export else load_data(args, template)
    model = build_model(args, device, dequantise=bool(args.export))
    run.restore(model)
    if args.generate:
        generate_file(model, template, args)
        return {}
    if args.export:
        export_merged(model, template, run)
        return {}
    if args.eval_only:
        return run.report(final_results(model, template, data, {}))

    if args.steps < 0:
        args.steps = math.ceil(args.epochs * len(data["train"]) / common.global_batch(args))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = build_optimizer(weights, args)
    run.start(model, optimizer, scaler, common.digest(*itertools.chain(*data["train"], *data["val"])))
    if run.step == 0:
        show_answers(model, template, data["val"], "before")
    elif OPTIMIZERS[args.optim]:
        repage(optimizer)
    ddp = common.distribute(model, args)

    batches = fetch(data["train"], args, run.step + 1, device)
    for step in run.steps():
        lr = common.learning_rate(args, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        # The loss is a sum divided by the whole update's count, so each token weighs the same wherever it fell.
        ddp.train()
        (scored,) = common.total(sum(len(batch.targets) for batch in batches))
        objective, loss, balance, counts = (torch.zeros((), device=device) for _ in range(4))
        for micro, batch in enumerate(batches):
            common.seed_dropout(args, step, micro)
            with common.sync_gradients(ddp, micro == len(batches) - 1):
                with common.autocast(args, device):
                    entropy, imbalance, routed = ddp(batch)
                    part = (entropy + args.balance_coef * imbalance) / scored
                scaler.scale(part * common.world()).backward()  # DDP averages over ranks
            objective += part.detach()
            loss += entropy.detach() / scored
            balance, counts = balance + imbalance.detach() / scored, counts + routed
        batches = fetch(data["train"], args, step + 1, device)  # while the device works

        scaler.unscale_(optimizer)
        grad_norm = common.clip_gradients(weights, args.max_grad_norm)
        finite = bool(grad_norm.isfinite())  # the same on all ranks, and the update's one wait for the device
        if finite:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.count(scored, finite)

        if run.due(args.log_every):
            terms = dict(zip(("objective", "balance"), common.total(objective.item(), balance.item()), strict=True))
            run.log_training(loss, lr, grad_norm, **terms, **load_summary(counts))
        if run.due(args.eval_every):
            run.log_validation(*validate(model, data))
        stop = common.interrupted()
        if run.save_due() or stop:
            run.save()
        if stop:
            return run.stopped()

    run.restore_best()
    results = run.report(final_results(model, template, data, run.best_metrics))
    export(model, template.tokenizer, run)
    return results


if __name__ == "__main__":
    main()
