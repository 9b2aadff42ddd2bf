"""What all four loops stand on: DDP setup, the scaler, checkpoints, and the flags and the log that every run has."""

from __future__ import annotations

import argparse
import atexit
import copy
import ctypes
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from glob import escape, glob
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import filelock
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

T = TypeVar("T")
Args = argparse.Namespace
Saved = dict[str, Any]  # a checkpoint or an export, in memory
VERSION = "0.3.0"  # raise it with each release of the source: it tells an upgrade from a user's edit
FORMAT = 1  # of checkpoints and exports
DTYPES = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)

# ---- DDP setup

DISK_DELAY = 90  # seconds. On NFS, a node may not see another's new file for a minute


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def setup(args: Args) -> torch.device:
    """Choose the device, join the process group and seed."""
    from transformers import logging

    device = torch.device("cpu")
    if args.device != "cpu" and not args.export and has_gpu(args):  # a merged model may not fit the card
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"there is no GPU {device.index}: lower --nproc_per_node, or pass --device cpu")
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and our shapes vary
    else:
        keep_freed_memory()
    say(f"device: {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'cpu'}, {world()} rank(s)")
    if world() > 1 and not dist.is_initialized():
        join_ranks(device)
    if rank() > 0 or not sys.stderr.isatty():
        logging.disable_progress_bar()
    torch.manual_seed(args.seed)
    return device


def has_gpu(args: Args) -> bool:
    """A card that this torch can't use is an error. torch itself would only warn, and leave us on the CPU."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and (complaints or torch.cuda.device_count() or os.path.exists("/dev/nvidia0")):
        wheel = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
        problem = f"there is a GPU, but torch {torch.__version__} can't use it or its driver"
        raise UserError(f"{problem}: run `{wheel}`, which suits older drivers too, or pass --device cpu")
    return args.device == "cuda"


def join_ranks(device: torch.device) -> None:
    # Imported any later, this module keeps the group in its default arguments. gloo's threads then outlive
    # destroy_process_group, and now and then abort a finished run while Python shuts down.
    importlib.import_module("torch.distributed.nn")

    timeout = timedelta(hours=6)  # the others wait while rank 0 tokenises
    store = next(dist.rendezvous("env://", timeout=timeout))[0]
    # After a restart the store still has the old keys. torchrun's own count of restarts differs between nodes.
    attempt = store.add(f"starts of rank {rank()}", 1)
    store = dist.PrefixStore(str(attempt), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # host numbers never wait for the GPU
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world(), timeout=timeout)
    atexit.register(dist.destroy_process_group)


def keep_freed_memory() -> None:
    """For the next tensor, as CUDA's allocator does. glibc would hand it back, and fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


def data_parallel(model: Any, args: Args) -> nn.Module:
    """The model as the loop calls it. Evaluation and checkpoints use the bare one."""
    use_cpu_tricks(model, args)
    if args.compile:
        compile_layers(model)
    if world() == 1:
        return model
    # DDP waits for every weight's gradient, unless it is told of towers for images or of layers dropped at random.
    has_towers = any(re.search("vision|visual|audio", name) for name, _ in model.named_modules())
    drops_layers = any(value for name, value in model.lm.config.to_dict().items() if name.endswith("layerdrop"))
    options: dict[str, Any] = dict(find_unused_parameters=has_towers or drops_layers, gradient_as_bucket_view=True)
    return nn.parallel.DistributedDataParallel(model, **options)


def sync_gradients(model: nn.Module, now: bool) -> AbstractContextManager[Any]:
    """Ranks exchange gradients only in an update's last micro-batch."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and not now:
        return model.no_sync()
    return nullcontext()


def summed(tensor: Tensor) -> Tensor:
    """Over the ranks."""
    tensor = tensor.clone()
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def total(value: float | Tensor) -> float:
    """A number summed over the ranks, on the host."""
    return summed(torch.tensor([float(value)], dtype=torch.float64)).tolist()[0]


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's items, dealt like cards. Nothing is repeated to even out the hands."""
    return items[rank() :: world()]


def gather(items: list[T]) -> list[T]:
    """Every rank's items, rank by rank, on every rank."""
    hands = [items] * world()
    if world() > 1:
        dist.all_gather_object(hands, items)
    return [item for hand in hands for item in hand]


@contextmanager
def together() -> Iterator[None]:
    """A barrier behind work that one rank does. If it fails, all ranks stop with its message."""
    errors = []
    try:
        yield
    except UserError as error:
        errors.append(str(error))
    for message in gather(errors):
        raise UserError(message)


def wait_to_see(path: Path, look: Callable[[], Any]) -> None:
    """Until `look()` gives every rank what it gives rank 0."""
    wanted = gather([look()])[0]
    deadline = time.monotonic() + DISK_DELAY
    with together():
        while look() != wanted:
            if time.monotonic() > deadline:
                raise UserError(f"rank {rank()} doesn't see rank 0's {path}: it must be on a disk that all nodes share")
            time.sleep(1)


# ---- FP32, AMP and the scaler


def precision(args: Args, device: torch.device, allow_fp16: bool = True) -> torch.amp.GradScaler:
    """Settle --dtype auto. The scaler does nothing except in fp16."""
    if args.dtype == "auto":
        if device.type != "cuda":
            args.dtype = "fp32"
        elif torch.cuda.is_bf16_supported(including_emulation=False):
            args.dtype = "bf16"
        else:
            args.dtype = "fp16" if allow_fp16 else "fp32"
    return torch.amp.GradScaler(device.type, enabled=args.dtype == "fp16")


def autocast(args: Args, device: torch.device) -> torch.autocast:
    half = torch.bfloat16 if args.dtype == "bf16" else torch.float16
    return torch.autocast(device.type, half, enabled=args.dtype != "fp32")


def clip_gradients(weights: list[nn.Parameter], limit: float) -> Tensor:
    """Returns the norm before clipping. A limit of 0 only measures."""
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    if limit:
        nn.utils.clip_grads_with_norm_(weights, limit, norm)
    return norm


# ---- An update's examples, dropout and rate: functions of the seed and the step (from 1), so none is saved


@functools.lru_cache(maxsize=64)
def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.min_scalar_type(size))


def order(size: int, seed: int, start: int, count: int) -> np.ndarray:
    """`count` indices, from position `start` of an endless run of shuffled epochs."""
    end = start + count
    parts = []
    for epoch in range(start // size, (end - 1) // size + 1):
        before = epoch * size  # positions in earlier epochs
        parts.append(permutation(size, seed, epoch)[max(start - before, 0) : end - before])
    return np.concatenate(parts).astype(np.int64)


def global_batch(args: Args) -> int:
    batch_size = vars(args).get("batch_size", 1)  # seq2seq counts whole batches
    return int(batch_size * args.grad_accum * world())


def seed_dropout(args: Args, step: int, micro: int) -> None:
    """Seeded by the micro-batch's place in the update, whichever rank runs it."""
    position = micro * world() + rank()
    (seed,) = np.random.SeedSequence([args.seed, step, position]).generate_state(1)
    torch.manual_seed(seed)


def learning_rate(args: Args, step: int) -> float:
    warmup = round(args.warmup * args.steps if args.warmup < 1 else args.warmup)
    if step <= warmup:
        return args.lr * step / warmup
    done = (step - 1 - warmup) / (args.steps - warmup)
    decay = {
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "cosine_with_restarts": (1 + math.cos(math.pi * done)) / 2,  # one cycle, as in transformers
        "inverse_sqrt": (max(warmup, 1) / step) ** 0.5,
        "warmup_stable_decay": min((1 - done) / 0.3, 1),  # flat, then down over the last 30%
    }
    return args.lr * decay.get(args.schedule, 1.0)  # the others are constant


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def pad(rows: Sequence[Any], value: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows padded on the right, and their mask. It comes from the lengths, since pad may be a real token."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    padded = np.full(mask.shape, value, np.int64)
    padded[mask] = np.concatenate(rows)
    return padded, mask


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) on the groups marked `muon`, and AdamW on the rest, as one optimizer with one rate.

    The settings and the update are torch.optim.Muon's. That takes one matrix at a time, which on a small model costs
    as much as the forward pass, so here the matrices of one shape are stacked.
    """

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        muon = functools.partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
        adam = functools.partial(torch.optim.AdamW, betas=betas, fused=True)
        kinds: list[Any] = [muon if group.get("muon") else adam for group in groups]
        self.parts = [kind([group], lr, weight_decay=weight_decay) for kind, group in zip(kinds, groups, strict=True)]
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            if group.get("muon"):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for shape in dict.fromkeys(weight.shape for weight in weights):
                    alike = [weight for weight in weights if weight.shape == shape]
                    for stack in chunks(alike, max(2**24 // shape.numel(), 1)):  # a stack is copied several times
                        self.step_alike(list(stack), group)
            else:
                part.param_groups = [group]  # loading a checkpoint replaces both of these
                part.state = self.state
                part.step()

    def step_alike(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        means = [self.state[weight]["momentum_buffer"] for weight in weights]
        grads = [weight.grad for weight in weights]
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])
        nesterov = torch._foreach_lerp(grads, means, group["momentum"])
        updates = orthogonalise(torch.stack(nesterov), group).to(weights[0], memory_format=torch.contiguous_format)
        rate = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5  # as large an update as AdamW's
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-rate)


def orthogonalise(x: Tensor, settings: dict[str, Any]) -> Tensor:
    """Newton-Schulz steps take the singular values of each matrix of (count, rows, columns) to about 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, settings).mT
    if x.is_cuda or torch.cpu.get_capabilities().get("avx512_bf16"):  # other CPUs only emulate it
        x = x.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=settings["eps"])
    a, b, c = settings["ns_coefficients"]
    for _ in range(settings["ns_steps"]):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


# ---- Stock models

HOOKING = threading.Lock()  # torch numbers its hooks with a plain counter


def from_pretrained(auto_class: Any, name: str, args: Args, **options: Any) -> Any:
    """A config, a tokenizer or a model."""
    advice = "check the id or folder, and the network"
    if is_gone(name):
        advice = "it isn't there: if it has moved, say where with --model, or with load(path, model=...)"
    elif Path(name, "adapter_config.json").exists():
        advice = "it is a peft adapter: name its base model, or a folder that peft's merge_and_unload() was saved to"
    with blame(f"can't load {name} ({advice})"):
        return auto_class.from_pretrained(name, trust_remote_code=args.trust_remote_code, **options)


def load_tokenizer(name: str, args: Args, **options: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = from_pretrained(AutoTokenizer, name, args, **options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} holds no tokenizer: save one there, or name another")
    return tokenizer


def load_model(auto_class: Any, args: Args, frozen: bool = False, **options: Any) -> Any:
    """In fp32 or, if its weights are `frozen`, in the compute dtype. No tensor may start at random."""
    dtype = DTYPES[args.dtype] if frozen and args.frozen_dtype == "auto" and not args.export else torch.float32
    options["use_kernels"] = False  # on CUDA it would download them from the Hub, and fail on a node that is offline
    lm, report = from_pretrained(auto_class, args.model, args, dtype=dtype, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise UserError(f"--model {args.model} has no weights for {min(report['missing_keys'])}: is it the right kind?")
    if dtype != torch.float32:
        for module in lm.modules():
            if module is lm.get_output_embeddings() or isinstance(module, nn.LayerNorm):  # these take fp32 inputs
                module.float()
        lm.get_input_embeddings().register_forward_hook(lambda *call: call[-1].to(dtype))  # it may be the head's matrix
    return lm


class PreciseHead(nn.Linear):
    """Computes in its own dtype, under autocast too. A bf16 head alone takes Pythia's loss from 4.5 to 6."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))


def keep_head_precise(lm: Any) -> None:
    if type(lm.get_output_embeddings()) is nn.Linear:
        lm.get_output_embeddings().__class__ = PreciseHead


def check_vocabulary(tokenizer: Any, lm: Any) -> None:
    """Special tokens may lie beyond the model's, as Gemma 3's for images does."""
    size = lm.get_input_embeddings().num_embeddings
    if len(tokenizer) > size:
        spare = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        spare -= {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        if not spare.issuperset(range(size, len(tokenizer))):
            raise UserError(f"the tokenizer has {len(tokenizer)} tokens, more than the model's {size}: is it its own?")


@contextmanager
def hooked(module: nn.Module, before: Callable | None = None, after: Callable | None = None) -> Iterator[None]:
    """`before(*inputs)` and `after(output)` may replace those. They pass over the calls of a server's other threads."""
    thread = threading.get_ident()

    def call(hook: Callable | None, *values: Any) -> Any:
        return hook(*values) if hook and threading.get_ident() == thread else None

    with HOOKING:
        first = module.register_forward_pre_hook(lambda _, inputs: call(before, *inputs))
        second = module.register_forward_hook(lambda _, inputs, output: call(after, output))
    with first, second:
        yield


class Dropout(nn.Dropout):
    """On a CPU, torch draws Bernoulli numbers several times more slowly than uniform ones."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1:
            return super().forward(x)
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)


class SparseBlock(nn.Module):
    """T5's feed-forward block, for a CPU. Some 95% of what a trained one's ReLU gives is zero, and is passed over."""

    def forward(self: Any, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)  # (N, d)
        h = self.wi(flat).relu_()  # (N, inner)
        rows, columns = h.nonzero().T.contiguous()
        if len(rows) > 0.15 * h.numel():
            return self.wo(self.dropout(h)).view_as(x)
        values = Nonzeros.apply(flat, self.wi.weight, h.detach()[rows, columns], rows, columns)
        return sparse_product(self.dropout(values), rows, columns, len(flat), self.wo.weight.T).view_as(x)


class Nonzeros(torch.autograd.Function):
    """Gives some `values` of x @ weight.T their gradient, at a cost that goes by their number."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, rows, columns)
        ctx.N = len(x)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, rows, columns = ctx.saved_tensors
        of_weight = None
        if x is not None:
            by = columns.argsort(stable=True)
            of_weight = sparse_product(grad[by], columns[by], rows[by], len(weight), x)
        return sparse_product(grad, rows, columns, ctx.N, weight), of_weight, None, None, None


def sparse_product(values: Tensor, rows: Tensor, columns: Tensor, N: int, dense: Tensor) -> Tensor:
    """A matrix of N rows, given by its nonzeros in the order of their rows, times `dense`."""
    starts = torch.searchsorted(rows, torch.arange(N))
    return F.embedding_bag(columns, dense.contiguous(), starts, mode="sum", per_sample_weights=values)


def use_cpu_tricks(model: Any, args: Args) -> None:
    for module in model.modules() if model.lm.device.type == "cpu" else []:
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
        is_relu_block = type(module).__name__ == "T5DenseActDense" and type(module.act) is nn.ReLU
        if is_relu_block and args.dtype == "fp32" and not args.compile:
            module.__class__ = SparseBlock


def compile_layers(model: nn.Module) -> None:
    """Layer by layer: all layers share one graph, and the Python around them stays free."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
            # A hook's side effect would leave a whole recomputed layer uncompiled, so compile within the hooks.
            for child in layer.children():
                for part in child if isinstance(child, nn.ModuleList) else [child]:
                    part.forward = torch.compile(part.forward, dynamic=True)
        elif isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True)


def settle_recompute(lm: Any, tokens: int, args: Args) -> None:
    """Rerun a stock model's layers in the backward pass if --recompute says so or, without it, if memory is short."""
    if args.recompute is None:
        config = lm.config.get_text_config(decoder=True)
        size = tokens * config.num_hidden_layers * config.hidden_size
        needed = size * (180 if args.dtype == "fp32" else 90)  # bytes of activations, as counted on a 7B model
        args.recompute = size > 2**26
        if lm.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(lm.device)
            trained = sum(weight.numel() for weight in lm.parameters() if weight.requires_grad)
            args.recompute = needed + 12 * trained > 0.7 * free  # 12 bytes for a gradient and Adam's two means
        if args.recompute:
            say("memory is short, so layers are rerun in the backward pass; --recompute False is faster")
    if args.recompute:
        lm.activation_checkpointing_enable()


# ---- Flags


def number(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        limits = f"from {low} to {high}" if high < sys.float_info.max else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} {limits}, got {text}")

    return convert


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def place(text: str) -> str | None:
    """A Hub id as it is, a local path or glob made absolute. The papers' launch lines write None for nothing."""
    if os.path.exists(text):
        return os.path.abspath(text)
    if glob(text, recursive=True):
        return os.path.join(escape(os.getcwd()), text)
    return None if text in ("None", "True") else text  # and True for the latest checkpoint, which is our default


def is_gone(value: Any) -> bool:
    """Whether a flag's value is a local path that is there no more."""
    is_path = isinstance(value, str) and os.path.isabs(value)
    return is_path and not os.path.exists(value) and not glob(value, recursive=True)


def trains(args: Args) -> bool:
    return not (args.eval_only or args.generate or args.export)


COUNT = number(int, 1)
WHOLE = number(int, 0)
REAL = number(float, 0)
POSITIVE = number(float, 1e-9)
SHARE = number(float, 0, 1)
BOOL: dict[str, Any] = dict(type=boolean, nargs="?", const=True, metavar="BOOL")  # both --flag and --flag False
SWITCH: dict[str, Any] = dict(BOOL, default=False)
SCHEDULES = "constant linear cosine inverse_sqrt warmup_stable_decay constant_with_warmup cosine_with_restarts".split()
BASE = ["model", "model_cfg", "config", "size", "tokenizer", "vocab_size"]  # flags that not even --init_from may change
PLACES = ["model", "model_cfg", "config", "tokenizer", "data", "val_data", "filler", "init_from"]  # may be paths
KINDS = dict(
    model="the model: these never change, and --init_from inherits them",
    training="training and data: these can't change when a run goes on",
    free="these may change when a run goes on",
    once="these belong to one command, and are never taken from a checkpoint",
)


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class Parser(argparse.ArgumentParser):
    """Has the flags of every run. A script adds its own with `flag = parser.section(kind)`, for a kind in KINDS."""

    def __init__(self, script: str, doc: str | None, spellings: str, plumbing: str) -> None:
        """`spellings` has our flags, each with the authors' names for it. `plumbing` are their flags that we ignore."""
        super().__init__(Path(script).stem, "torchrun %(prog)s.py [flags]", doc, None, [], Help, allow_abbrev=False)
        self.spellings = {ours: theirs for ours, *theirs in map(str.split, spellings.split(";"))}
        self.plumbing = plumbing.split()
        self.script = script
        self.groups = {kind: self.add_argument_group(title) for kind, title in KINDS.items()}
        self.kinds: dict[str, str] = {}
        for name in self.plumbing:
            self.add_argument(name, dest=name, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        # fmt: off
        flag = self.section("model")
        flag("--paper", **SWITCH, help="every flag that is left out is as in the authors' code: the table PAPER")
        flag("--model", type=place, help="Hub id or folder")
        flag = self.section("training")
        flag("--init_from", type=place, help="start from another run's weights")
        flag("--lr", type=REAL, help="peak learning rate")
        flag("--schedule", choices=SCHEDULES, default="linear", help="after warm-up")
        flag("--warmup", type=REAL, default=0.1, help="updates, or a fraction when below 1")
        flag("--weight_decay", type=REAL, default=0.0, help="decoupled, on all that is trained")
        flag("--max_grad_norm", type=REAL, default=1.0, help="0 doesn't clip")
        flag("--dropout", type=SHARE, help="left out, the model's own")
        flag("--frozen_dtype", choices=["auto", "fp32"], default="auto", help="of frozen weights; auto is as --dtype")
        flag("--eval_examples", type=COUNT, help="score only this many examples of each split")
        flag("--seed", type=WHOLE, default=0, help="of new weights, example order and dropout")
        flag = self.section("free")
        flag("--data", type=place, help="file, folder of splits or Hub id; left out, the demo")
        flag("--val_data", type=place, help="else the validation split of --data, else a hold-out")
        flag("--steps", type=number(int, -1), default=-1, help="optimizer updates")
        flag("--grad_accum", type=COUNT, default=1, help="micro-batches per update")
        flag("--eval_batch_size", type=COUNT, help="left out, --batch_size")
        flag("--log_every", type=WHOLE, default=10, help="updates between log lines; 0 is only at the end")
        flag("--eval_every", type=WHOLE, default=500, help="updates between validations; 0 is only at the end")
        flag("--save_every", type=WHOLE, default=500, help="updates between checkpoints; 0 is only at the end")
        flag("--keep", type=WHOLE, default=0, help="numbered snapshots to keep")
        flag("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 never does")
        flag("--tf32", **BOOL, default=True, help="for fp32 products, on cards that have it")
        flag = self.section("once")
        flag("--out", default=f"out/{self.prog}", help="the run folder")
        flag("--restart", **SWITCH, help="set the run in --out aside, and train anew")
        flag("--resume", type=place, help="continue from this snapshot, not last.pt")
        flag("--eval_only", **SWITCH, help="score the run in --out")
        flag("--generate", metavar="FILE", help="write the model's output for the text or the records in this file")
        flag("--export", metavar="DIR", help="write the best weights of --out there, for another machine")
        flag("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA when there is one")
        flag("--dtype", choices=["auto", *DTYPES], default="auto", help="auto is bf16 on a GPU, and fp32 on a CPU")
        flag("--compile", **SWITCH, help="torch.compile each layer")
        flag("--tensorboard", **SWITCH, help="mirror the metrics there")
        flag("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
        flag("--cache_dir", help="where tokens are kept, if not under --out; in moe_sft.py, where the Hub's models are")
        # fmt: on

    def section(self, kind: str) -> Callable[..., None]:
        def flag(name: str, *aliases: str, **options: Any) -> None:
            theirs = self.spellings.get(name, [])
            self.kinds[self.groups[kind].add_argument(name, *aliases, *theirs, **options).dest] = kind

        return flag

    def refuse(self, names: str, reason: str, unless: str = "") -> None:
        """Flags of the authors' code for what we lack. `unless` is a value that asks for what we do anyway."""

        def check(value: str) -> None:
            if value != unless:
                raise UserError(f"{names.split()[0]} {value} of the authors' code is not supported: {reason}")

        self.add_argument(*names.split(), type=check, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        if re.match("unrecognized arguments: [^-]", message):
            message += "; if a glob made these, put it in quotes"
        raise UserError(f"{message} (see --help)")

    def resolve(self, argv: Any, preset: Callable[[Args], dict], paper: dict) -> tuple[Args, set[str], set[str]]:
        """The flags, the names of those that were typed, and of those that were typed or come from a checkpoint.

        A typed flag beats the checkpoint's, then `paper`'s under --paper, then the `preset`'s, then the default.
        """
        words = command(argv)
        defaults = vars(self.parse_args([]))
        parsed = vars(self.parse_args(words, Args(**dict.fromkeys(defaults))))  # None marks what wasn't typed
        typed = {name: parsed[name] for name in defaults if parsed[name] is not None}
        if typed.get("restart") and self.has_restarted(Path(typed.get("out", defaults["out"])), words):
            del typed["restart"]
        given = self.inherited(Args(**defaults | typed), typed) | typed
        args = Args(**defaults | given)
        is_demo = not (args.data or given.get("datasets"))
        suited = preset(args) if is_demo or not args.paper else {}
        args = Args(**defaults | suited | (paper if args.paper else {}) | given)

        named = [word.split("=")[0] for word in words if word.startswith("-")]
        theirs = [flag for flag in named if flag in sum(self.spellings.values(), self.plumbing)]
        left_out = [name for name in paper if name not in given]
        differing = [f"--{name} {paper[name]}" for name in left_out if vars(args)[name] != paper[name]]
        if theirs and differing and "paper" not in given:
            warn(f"{theirs[0]} is the authors' flag, but our defaults differ. --paper would set {', '.join(differing)}")
        if ignored := [flag for flag in named if flag in self.plumbing]:
            warn(f"ignoring the reference's plumbing flags {' '.join(ignored)}")
        for name in ("--data", "--val_data"):
            if sum(flag in [name, *self.spellings.get(name, [])] for flag in named) > 1:
                raise UserError(f"{name} is given more than once: name a folder, or a glob in quotes")
        if is_demo and args.val_data:
            raise UserError("--val_data needs --data: without it this is the demo")
        if args.steps == 0:
            raise UserError("--steps 0 trains nothing: to score the untrained model, pass --eval_only")
        if args.export and (args.eval_only or args.generate) or args.restart and (args.resume or not trains(args)):
            raise UserError("--export and --restart are commands of their own: leave out the other")
        if args.generate and not os.path.exists(args.generate):
            raise UserError(f"--generate {args.generate}: no such file")
        return args, set(typed), set(given)

    def has_restarted(self, out: Path, words: list[str]) -> bool:
        """Whether this very command and code began the unfinished run in `out`. A requeued job then goes on."""
        with suppress(OSError, ValueError, KeyError):
            is_same = json.loads((out / "config.json").read_text())["command"][1:] == words
            is_unedited = source_of(out / Path(self.script).name, out) == source_of(self.script)
            return is_same and is_unedited and not (out / "results.json").exists()
        return False

    def inherited(self, args: Args, typed: dict[str, Any]) -> dict[str, Any]:
        """The flags that a command takes from its checkpoint."""
        source, is_own = find_checkpoint(args)
        if not source:
            if not trains(args) and (args.export or not args.model):
                raise UserError(f"no checkpoint in {args.out}: name a trained run with --out, or a model with --model")
            with suppress(OSError, ValueError, KeyError, TypeError):  # `--out` alone would mean the demo
                config = json.loads(Path(args.out, "config.json").read_text())
                if not {"data", "datasets"} & {*typed} and (config["args"]["data"] or config["args"]["datasets"]):
                    first = shlex.join(config["command"] + ["--restart"] * args.restart)
                    advice = f"repeat `{first}`, or give the demo another --out"
                    raise UserError(f"{args.out} can't give its flags to a run that starts anew: {advice}")
            return {}
        saved = read_checkpoint(source, self.prog if is_own else None)
        kinds = ["model", "training", "free"] if is_own or not trains(args) else ["model"]
        flags = {name: saved["args"].get(name, self.get_default(name)) for name in self.named(*kinds)}
        if not trains(args) and typed.get("data", flags["data"]) != flags["data"]:  # new data is scored as it is
            flags |= {name: None for name in ("val_data", "filler", "eval_examples", "eval_tokens") if name in flags}
            if os.path.isfile(args.data) or not os.path.exists(args.data) and args.data.count(":") != 1:
                flags["val_data"] = args.data
        if global_batch(Args(**flags | dict(grad_accum=1) | typed)) == saved.get("global_batch"):
            flags.pop("grad_accum", None)  # more ranks have taken its place
        return flags

    def named(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def reopen(self, path: str | Path, model: str | Path | None, trust_remote_code: bool) -> tuple[Args, Saved]:
        """A checkpoint and its flags, for a script's load(). `model` is where its base model is now."""
        saved = read_checkpoint(path, self.prog)
        stored = {name: value for name, value in saved["args"].items() if self.kinds.get(name) != "once"}
        args = Args(**vars(self.parse_args(["--dtype=fp32", f"--trust_remote_code={trust_remote_code}"])) | stored)
        self.warn_of_unknown_flags(saved, path)
        if self.is_edited(saved):
            warn(f"the source was edited after it trained {path}: if the method has changed, use the copy there")
        if model:
            args.tokenizer = None if stored.get("tokenizer") == args.model else stored.get("tokenizer")
            args.model = place(str(model))
        return args, saved

    def is_edited(self, saved: Saved) -> bool:
        return saved["version"] == VERSION and saved["notes"]["source"] != digest(source_of(self.script))

    def warn_of_unknown_flags(self, saved: Saved, path: Any) -> None:
        if unknown := [f"--{name} {value}" for name, value in saved["args"].items() if name not in self.kinds]:
            warn(f"{path} was trained with {listing(unknown)}, which this script doesn't have")


def command(argv: Sequence[Any] | None) -> list[str]:
    return sys.argv[1:] if argv is None else [str(word) for word in argv]


# ---- Checkpoints

EXPORT_FLAGS = "run.json"
EXPORT_TENSORS = "trained.safetensors"


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    with blame(f"can't write {path} (check the free space and the permissions; earlier saves are intact)"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def write(path: Path, content: str | Saved) -> None:
    """Text or a checkpoint, written by rank 0. Every rank must call."""
    with together():
        if rank() == 0:
            with atomic(path) as file:
                if isinstance(content, str):
                    file.write(content.encode())
                else:
                    torch.save(content, file)


def best_file(run: str | Path) -> Path | None:
    """The weights that a checkpoint, a run folder or an export stands for."""
    names = ["", "best.pt", "last.pt", EXPORT_FLAGS, "moe_config.json"]
    return next((Path(run, name) for name in names if Path(run, name).is_file()), None)


def find_checkpoint(args: Args) -> tuple[Path | None, bool]:
    """The checkpoint that a command starts from, and whether it is the run's own and not --init_from's."""
    own = None if args.restart else best_file(Path(args.out, "last.pt") if trains(args) else args.out)
    is_requeued = False
    if args.resume and own and trains(args):
        with suppress(UserError):  # --resume is the way round a damaged last.pt
            is_requeued = read_checkpoint(own).get("resumed_from") == os.path.abspath(args.resume)
    if args.resume and not is_requeued:
        own = best_file(args.resume)
        if not own or trains(args) and os.path.isdir(args.resume):
            raise UserError(f"--resume {args.resume}: no such file")
    if own or not args.init_from:
        return own, bool(own)
    return best_file(args.init_from) or Path(args.init_from), False


def read_checkpoint(source: str | Path, script: str | None = None) -> Saved:
    """With no `script`, any script's checkpoint will do."""
    path = best_file(source)
    if not path:
        raise UserError(f"no checkpoint at {source}: name a run folder, a .pt file or an export")
    with blame(f"{path} is damaged or is no checkpoint (--resume takes another snapshot)"):
        if path.suffix == ".json":
            saved = read_export(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if saved["format"] > FORMAT:
            raise UserError(f"{path} has format {saved['format']}, and this code reads up to {FORMAT}: update the code")
        saved = upgrade(saved)
    if script and saved["script"] != script:
        authors = f"{saved['script']}.py, not {script}.py"
        raise UserError(f"{path} was written by {authors}: choose another --out, and start from it with --init_from")
    return saved


def read_export(path: Path) -> Saved:
    saved = json.loads(path.read_text(encoding="utf-8"))
    load = safetensors.torch.load_file
    if path.name != EXPORT_FLAGS:
        lora, experts = (load(path.with_name(f"{name}.safetensors")) for name in ("adapter_model", "experts"))
        return saved | dict(lora=lora, experts=experts)
    for name in PLACES:
        if str(saved["args"].get(name)).startswith("./"):
            saved["args"][name] = os.path.abspath(path.parent / saved["args"][name])
    tensors = load(path.with_name(EXPORT_TENSORS)) if EXPORT_TENSORS in saved["files"] else {}
    ours = saved.get("in_stock_files", {})  # our names for the tensors there that --model doesn't load
    for shard in path.parent.glob("model*.safetensors") if ours else []:
        with safetensors.safe_open(shard, "pt") as file:
            tensors |= {ours[name]: file.get_tensor(name) for name in file.keys() if name in ours}
    if len(tensors) < len(ours):
        raise UserError(f"{path.parent} is not a whole export: a weight file is missing")
    return saved | dict(model=tensors)


def upgrade(saved: Saved) -> Saved:
    """What any release saved, in today's form."""
    if "version" in saved:
        return saved
    if "lora" in saved:  # moe_sft's own export/, which had a moe_config.json
        lora = {name.replace(".language_model.", "."): tensor for name, tensor in saved.pop("lora").items()}
        tensors = {"lm." + name.replace(".weight", ".default.weight"): tensor for name, tensor in lora.items()}
        tensors |= {f"lm.base_model.model.experts.{name}": tensor for name, tensor in saved.pop("experts").items()}
        saved = {"script": "moe_sft", "step": 0, "extra": {}, "model": tensors, **saved}

    meant: dict[str, Any] = dict(frozen_dtype="fp32")  # by a flag that was missing
    if "input_size" in saved["args"]:  # by its flags, since a copy of a script may have any name
        meant |= dict(memory="paper", memory_lr_scale=1.0)
    elif "max_tokens" in saved["args"]:
        meant |= dict(languages=[], truncate_from="end", recompute=False, source_list="turns", target_list="references")
    elif "num_experts" in saved["args"]:
        meant |= dict(balance="example", pass_tokens=0)
    else:
        meant |= dict(wording="plain", classes="written", adam_beta2=0.999)
    gone = ("data_version", "masks", "eval_sample")
    saved["args"] = meant | {name: value for name, value in saved["args"].items() if name not in gone}

    if isinstance(saved["extra"].get("table"), list | tuple):
        names = "hub fields labels metrics subset label_fields values positive".split()
        saved["extra"]["table"] = dict(zip(names, saved["extra"]["table"], strict=False))
    saved["notes"] = {name: value for name, value in saved.get("notes", {}).items() if name != "hold_out"}
    return dict(version="0.1.0", also={}, ahead=0) | saved


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """By the names that they had before peft wrapped their layers."""
    return {name.replace(".base_layer.", "."): weight for name, weight in model.named_parameters()}


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """State that isn't a weight. A buffer registered with persistent=False is not saved."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def restore(model: Any, tokenizer: Any, saved: Saved, allow_new: bool = False) -> None:
    """Every tensor must find its place and, unless `allow_new`, every trained weight its tensor."""
    tensors = saved["model"]
    weights = named_weights(model)
    for name, found in describe_base(model.args, tokenizer).items():
        is_used = name == "tokenizer" or weights.keys() - tensors.keys()
        if is_used and saved["notes"].get(name, found) != found:
            what = f"the {'tokenizer' if name == 'tokenizer' else 'weights'} of {model.args.model or 'this run'}"
            raise UserError(f"{what} changed after the run was trained: put the old files back, or train anew")
    places = weights | named_buffers(model)
    loaded = saved.get("stock_prefix") or ()  # an export's stock files came in with --model
    missing = [name for name, w in weights.items() if w.requires_grad and not name.startswith(loaded)]
    missing = [name for name in missing if name not in tensors]
    misfits = [name for name in tensors if name not in places or places[name].shape != tensors[name].shape]
    if misfits or missing and not allow_new:
        problem = f"{misfits[0]} doesn't fit this model" if misfits else f"{missing[0]} is missing"
        raise UserError(f"the saved tensor {problem}: use the flags and the script of the run that saved it")
    if missing:
        say(f"{len(missing)} trained tensors are not in --init_from and start afresh, such as {missing[0]}")
    for name, tensor in tensors.items():
        places[name].data.copy_(tensor)


def describe_base(args: Args, tokenizer: Any) -> dict[str, str]:
    """Fingerprints of what a run depends on and doesn't save."""
    from huggingface_hub import try_to_load_from_cache

    found = dict(tokenizer=digest(sorted(tokenizer.get_vocab().items())))
    if args.model:
        folder = Path(args.model)
        if not folder.is_dir():
            configs = (try_to_load_from_cache(args.model, "config.json", cache) for cache in (args.cache_dir, None))
            folder = Path(next(filter(None, configs), "")).parent
        found["base"] = sampled(sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")))
    return found


def sampled(files: Iterable[Path]) -> str:
    """A fingerprint of 64 samples from each file, so that it costs nothing on large ones."""
    sha = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            for i in range(64):
                file.seek(i * path.stat().st_size // 64)
                sha.update(file.read(2**14))
    return sha.hexdigest()[:16]


def digest(*parts: Any) -> str:
    """A fingerprint of arrays, and of anything that JSON can hold."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part.data if isinstance(part, np.ndarray) else json.dumps(part).encode())
    return sha.hexdigest()[:16]


def source_of(script: str | Path, folder: Path = Path(__file__).parent) -> dict[str, str]:
    files = [Path(script), folder / "common.py", folder / "readers.py"]
    return {file.name: file.read_text(encoding="utf-8") for file in files}


# ---- The run: its folder, its log and how far it has come

MAX_SKIPS = 25  # non-finite updates in a row; a fresh fp16 scaler may need 16 to find its scale
SNAPSHOTS = "step_" + "[0-9]" * 8 + ".pt"
CHECKPOINTS = ["best.pt", "last.pt", SNAPSHOTS]
PREDICTIONS = [f"{split}_predictions.{kind}" for split in ("train", "val", "test") for kind in ("txt", "jsonl")]
SCORES = ["results.json", "signatures.txt", *PREDICTIONS]
WRITTEN = [*CHECKPOINTS, *SCORES, "evaluations.jsonl", "metrics.jsonl", "config.json", "export"]
LIBRARIES = ["torch", "transformers", "peft", "datasets", "bitsandbytes"]


def is_run(folder: Path) -> bool:
    """Whether one of our scripts has trained or scored there."""
    for name, start in {"config.json": b'{\n "args"', "evaluations.jsonl": b'{"command"'}.items():
        with suppress(OSError), open(folder / name, "rb") as file:
            if file.read(len(start)) == start:
                return True
    return False


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text().splitlines() if path.is_file() else []:
        with suppress(ValueError):  # a kill may have torn it
            yield json.loads(line)


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None)) + "\n"  # NaN becomes null


class Run:
    """Finds the checkpoint that a command starts from, guards --out, and logs and saves when the loop says so."""

    def __init__(self, args: Args, parser: Parser, script: str, argv: Sequence[Any] | None) -> None:
        self.args = args
        self.parser = parser
        self.script = Path(script)
        self.command = [self.script.name, *command(argv)]
        self.out = Path(args.out)
        self.step = 0
        self.ahead = 0  # steps of the schedule that the loop has leapt over, so that the run ends that much sooner
        self.skips = 0  # updates in a row with a non-finite gradient
        self.stale = 0  # validations in a row without a gain
        self.best = -math.inf
        self.board: Any = None
        self.scores_training_data = False

        wait_to_see(self.out, lambda: find_checkpoint(args))
        self.source, self.resuming = find_checkpoint(args)
        self.saved = read_checkpoint(self.source) if self.source else {}
        self.extra: dict[str, Any] = self.saved.get("extra", {})  # what rebuilds the model, beside the flags
        self.notes: dict[str, Any] = dict(self.saved.get("notes", {}))  # fingerprints of what the run doesn't save
        self.resumed_from = self.saved.get("resumed_from") if self.resuming else None
        self.weights = dict(weights=str(self.source or "untrained"), step=self.saved.get("step", 0))
        self.weights["weights_id"] = self.saved.get("id")  # by which their scores are found again
        self.source_code = source_of(script)
        if self.saved:
            self.check_checkpoint()
        if not trains(args):
            say("weights: {weights}, step {step}".format(**self.weights))

        # A run is known by a name in its checkpoints, wherever its folder is. A branch gets its own.
        self.is_same = bool(self.source and self.resuming and self.source.parent.resolve() == self.out.resolve())
        self.notes.setdefault("run", digest(str(self.out.resolve())))
        if trains(args) and not self.is_same:
            self.notes["run"] = gather([uuid.uuid4().hex])[0]
        with together(), blame(f"can't write to --out {self.out}"):
            if rank() == 0 and (trains(args) or args.eval_only):
                self.claim_folder()
        args.out = gather([args.out])[0]
        self.out = Path(args.out)

    def check_checkpoint(self) -> None:
        args = self.args
        saved = self.saved
        self.parser.warn_of_unknown_flags(saved, self.source)
        goes_on = self.resuming and trains(args)
        if goes_on and "optimizer" not in saved:
            raise UserError(f"{self.source} holds weights only: --resume a snapshot, or use it as --init_from")
        locked = self.parser.named("model", "training" if goes_on else "") if self.resuming else BASE
        changes = []
        for name in [name for name in locked if name in self.parser.kinds]:
            before = saved["args"].get(name, self.parser.get_default(name))
            has_moved = name in PLACES and is_gone(before)
            if before != vars(args)[name] and not has_moved:
                changes.append(f"--{name} {before} (now {vars(args)[name]})")
        if changes:
            advice = "restore that, or train anew with --restart or another --out"
            raise UserError(f"{self.source} was trained with {', '.join(changes)}: {advice}")

        if self.parser.is_edited(saved) and self.resuming and not args.resume:
            problem = f"the source was edited after it trained {self.source}"
            advice = f"run the copy in {args.out}, or pass --resume {self.source} to use those weights with this code"
            if goes_on or args.export:
                raise UserError(f"{problem}: {'pass --restart to train anew, ' * goes_on}{advice}")
            warn(f"{problem}: if the method has changed, run the copy in {args.out}")

    def claim_folder(self) -> None:
        """In a run's folder the names that a run writes are its own. Elsewhere they may be someone's."""
        training = trains(self.args)
        if training and (self.out / EXPORT_FLAGS).exists():
            raise UserError(f"{self.out} is an export: choose another --out, and start from it with --init_from")
        if not (self.is_same or is_run(self.out)):
            for file in self.files([*WRITTEN, *self.source_code] if training else [*SCORES, "evaluations.jsonl"]):
                raise UserError(f"this run would replace {file}, which it didn't write: move it, or change --out")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError:
            if training:
                raise
            say(f"{self.out} can't be written to, so the scores are only shown")
            self.args.out = CLEANUP.enter_context(tempfile.TemporaryDirectory())
        if training:
            lock(self.out / ".lock", f"another run is using {self.out}: stop it, or choose another --out")

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.out.glob(pattern))]

    def check_data(self, about: dict[str, Any]) -> None:
        """`about` has fingerprints: "examples" of training and validation, "hold_out" if one was drawn, and "files"."""
        self.data = about.get("examples")
        trained_on = self.saved.get("data")
        if self.source and self.source.with_name("last.pt").exists() and not trained_on:
            trained_on = read_checkpoint(self.source.with_name("last.pt")).get("data")
        if self.resuming and trains(self.args) and self.data != trained_on:
            # Another version may make other examples of the same files.
            was = self.saved["args"]
            is_elsewhere = was["data"] != self.args.data and not is_gone(was["data"])
            has_changed = self.notes.get("files") not in (None, about["files"]["train"])
            if self.saved["version"] == VERSION or is_elsewhere or has_changed:
                advice = "restore it, pass --restart, or change --out"
                raise UserError(f"--data or --val_data is not what {self.out} was trained on: {advice}")
        is_new_hold_out = about.get("hold_out") not in (None, self.notes.get("hold_out"))
        if self.resuming and self.data != trained_on and is_new_hold_out:
            problem = "the data, or how it is read, has changed, so its hold-out may have been trained on"
            raise UserError(f"{problem}: name the data to score with --val_data")
        if trains(self.args):
            self.notes |= dict(hold_out=about.get("hold_out"), files=about["files"]["train"])
        elif self.resuming and "val" in about["files"]:
            self.scores_training_data = about["files"]["val"] == self.notes.get("files")

    def restore(self, model: Any, tokenizer: Any) -> None:
        if self.saved:
            restore(model, tokenizer, self.saved, allow_new=not self.resuming)
        self.notes |= describe_base(self.args, tokenizer)
        self.model = model
        self.tokenizer = tokenizer
        # A checkpoint has all that trains, and all else that loading the base model wouldn't bring back.
        weights = named_weights(model)
        ours = {name for name, w in weights.items() if w.requires_grad or w.numel() and w not in model.stock}
        self.to_save = ours | self.saved.get("model", {}).keys()

    def start(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, **also: Tensor) -> None:
        """Take up where the checkpoint left off. `also` are the loop's own tensors, which resuming fills in place."""
        args = self.args
        self.optimizer = optimizer
        self.scaler = scaler
        self.also = also
        if self.resuming:
            self.resume()
        self.is_finished = self.is_at_end or self.out_of_patience
        gather([None])  # all ranks have read what is about to move
        with together(), blame(f"can't write to {self.out} (check the free space; earlier saves are intact)"):
            if rank() == 0:
                self.prepare_folder()
        if not gather([(self.out / "best.pt").exists()])[0]:
            self.best = -math.inf
            self.stale = 0
        if self.source and self.resuming and self.source.resolve() != (self.out / "last.pt").resolve():
            self.resumed_from = os.path.abspath(self.source)  # so that the same command doesn't go back again
            self.save()
        self.saved = {}
        with together(), blame("--tensorboard needs `pip install tensorboard`"):
            if args.tensorboard and rank() == 0:
                writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
                self.board = CLEANUP.enter_context(writer(str(self.out / "tensorboard"), purge_step=self.step + 1))
        trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        if self.is_finished:
            say(f"the run ended at step {self.step}, so nothing is trained: raise --steps, or pass --restart")
        else:
            say(f"training {trained:,} parameters for {args.steps:,} updates in {args.dtype}")

    def resume(self) -> None:
        args = self.args
        saved = self.saved
        if saved["global_batch"] != global_batch(args):
            was = f"--batch_size x --grad_accum x ranks was {saved['global_batch']} and is now {global_batch(args)}"
            raise UserError(f"{was}: restore the product, or choose another --out")
        if saved["step"] > args.steps:
            raise UserError(f"{args.out} is at step {saved['step']}, past --steps {args.steps}: raise --steps")
        # Loading its state would overwrite an optimizer's changed settings without a word.
        pairs = itertools.zip_longest(saved["optimizer"]["param_groups"], self.optimizer.state_dict()["param_groups"])
        is_same = all(old and new and all(new.get(k) == old[k] for k in old if k != "lr") for old, new in pairs)
        if not is_same or saved.get("optimizer_class") not in (None, type(self.optimizer).__name__):
            advice = "restore it, or start from these weights with --init_from and another --out"
            raise UserError(f"the optimizer is not the one that {args.out} was trained with: {advice}")

        self.optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in saved["also"].items():
            self.also[name].copy_(tensor)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.step = saved["step"]
        self.ahead = saved["ahead"]
        say(f"resuming after step {self.step}, from {self.source}")
        if saved["data"] == self.data:
            self.best = saved["best"]
            self.stale = saved["stale"]
        else:
            warn(f"the examples are not those that version {saved['version']} had, so the best weights are chosen anew")

    def prepare_folder(self) -> None:
        """Make it the folder of a run at this step. What that would replace is first set aside."""
        last_kept = self.step if self.is_same else -1
        moved = []
        for file in self.files(CHECKPOINTS):
            step = math.inf
            with suppress(UserError):
                step = read_checkpoint(file)["step"]
            if step > last_kept or file.name == "best.pt" and self.best == -math.inf and not self.is_finished:
                moved.append(file)
        moved += self.files([*SCORES, "export"]) if moved else []  # and what was made from them
        rows = list(read_log(self.out / "metrics.jsonl"))
        kept = [row for row in rows if row["step"] <= last_kept]
        copies = self.files(self.source_code)
        is_edited = any(file.read_text(encoding="utf-8") != self.source_code[file.name] for file in copies)
        is_anothers = not self.is_same and (self.out / "config.json").exists()
        if moved or kept != rows or is_anothers or is_edited and not self.is_finished:
            self.set_aside(moved, copied=copies + self.files(["metrics.jsonl", "config.json"]))

        versions = {found.name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
        began = self.command
        with suppress(OSError, ValueError, KeyError):  # a later command may be no more than --out
            began = json.loads((self.out / "config.json").read_text())["command"] if self.is_same else began
        config = json.dumps(dict(args=vars(self.args), command=began, versions=versions), indent=1)
        texts = {"config.json": config, "metrics.jsonl": "".join(map(json_line, kept))} | self.source_code
        for name, text in texts.items():
            if name == "metrics.jsonl" or not (self.is_finished and (self.out / name).exists()):
                with atomic(self.out / name) as written:
                    written.write(text.encode())
        if not self.is_finished:
            self.notes["source"] = digest(self.source_code)

    def set_aside(self, moved: list[Path], copied: Sequence[Path] = ()) -> None:
        numbered = (self.out / f"earlier/{n}" for n in itertools.count(1))
        earlier = next(path for path in numbered if not path.exists())
        earlier.mkdir(parents=True)
        for file in copied:
            shutil.copy(file, earlier)
        for file in moved:
            file.rename(earlier / file.name)
        say(f"what this command would replace is set aside in {earlier}")

    def steps(self) -> Iterator[int]:
        """The updates still to make. Meanwhile SIGTERM and Ctrl-C only ask for a stop: see `interrupted`."""
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():  # no other may handle signals
                for code in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, code, signal.signal(code, lambda code, _: SIGNALS.add(code)))
            self.restart_clock()
            for step in progress(range(self.step + 1, self.args.steps + 1), "training"):
                if self.is_at_end or self.is_finished:
                    return
                self.step = step
                yield step

    @property
    def is_at_end(self) -> bool:
        return self.step + self.ahead >= self.args.steps

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.args.patience <= self.stale

    def due(self, every: int) -> bool:
        return self.is_at_end or every > 0 and self.step % every == 0

    def count(self, tokens: float, finite: bool) -> None:
        self.tokens += tokens
        self.skips = 0 if finite else self.skips + 1

    def diverged(self) -> UserError:
        advice = "Lower --lr or try --dtype fp32; the last checkpoint is kept"
        return UserError(f"the gradient or the validation loss is non-finite at step {self.step}. {advice}")

    def is_best(self, score: float) -> bool:
        """Whether a validation's score is the highest yet. Otherwise it counts against --patience."""
        self.stale = 0 if score > self.best else self.stale + 1
        self.best = max(self.best, float(score))
        return self.stale == 0

    def restart_clock(self) -> None:
        self.clock = time.perf_counter()
        self.tokens = 0.0  # since then

    def log(self, **row: Any) -> None:
        """To the console, to metrics.jsonl and, if asked, to TensorBoard."""
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        say(" | ".join([f"step {self.step}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
        self.append("metrics.jsonl", dict(step=self.step) | row)
        for name, value in numbers.items() if self.board else []:
            self.board.add_scalar(name, value, self.step)
        self.restart_clock()

    def log_training(self, loss: Tensor, lr: float, grad_norm: Tensor, **more: Any) -> None:
        row = dict(loss=total(loss), lr=lr, grad_norm=grad_norm.item())
        row["tokens_per_s"] = round(self.tokens / (time.perf_counter() - self.clock), 1)
        if loss.is_cuda:
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 2**30
        if not math.isfinite(row["loss"]) and not self.skips:
            warn("the loss is non-finite though its gradient is finite: a term of it trains nothing")
        self.log(**row, **more)

    def append(self, name: str, row: dict[str, Any]) -> None:
        with together(), blame(f"can't write to {self.out / name} (check the free space; earlier saves are intact)"):
            if rank() == 0:
                with open(self.out / name, "a") as file:
                    file.write(json_line(row))

    def header(self) -> Saved:
        notes = dict(source=digest(self.source_code)) | self.notes
        header = dict(format=FORMAT, version=VERSION, script=self.script.stem, step=self.step, id=uuid.uuid4().hex)
        return header | dict(args=vars(self.args), extra=self.extra, notes=notes)

    def checkpoint(self) -> Saved:
        weights = {name: weight.detach() for name, weight in named_weights(self.model).items() if name in self.to_save}
        return self.header() | dict(model=weights | named_buffers(self.model))

    def save_best(self) -> None:
        write(self.out / "best.pt", self.checkpoint())

    def save(self) -> None:
        """The weights, and all that resuming needs."""
        state = self.checkpoint() | dict(
            optimizer=self.optimizer.state_dict(),
            optimizer_class=type(self.optimizer).__name__,
            scaler=self.scaler.state_dict(),
            also=self.also,
            ahead=self.ahead,
            best=self.best,
            stale=self.stale,
            data=self.data,
            global_batch=global_batch(self.args),
            resumed_from=self.resumed_from,
        )
        if self.args.keep:
            write(self.out / f"step_{self.step:08}.pt", state)
        write(self.out / "last.pt", state)
        for old in self.files([SNAPSHOTS])[: -self.args.keep] if self.args.keep and rank() == 0 else []:
            old.unlink()

    def restore_best(self) -> None:
        if self.out_of_patience:
            say(f"stopped early: no gain in {self.stale} validations")
        self.optimizer.state.clear()  # evaluation may use the room
        wait_to_see(self.out, lambda: best_file(self.out) and read_checkpoint(self.out).get("id"))
        saved = read_checkpoint(self.out)
        restore(self.model, self.tokenizer, saved)
        self.weights = dict(weights=str(best_file(self.out)), step=saved["step"], weights_id=saved.get("id"))
        say("weights: {weights}, step {step}".format(**self.weights))

    def report(self, results: dict[str, float]) -> dict[str, float]:
        """results.json is the latest evaluation, and evaluations.jsonl has them all."""
        if self.scores_training_data:
            say("this is the data that the run was trained on, so its scores are named train")
            results = {re.sub("^val_", "train_", name): value for name, value in results.items()}
        if not (self.out / "evaluations.jsonl").exists() and rank() == 0:
            for earlier in read_log(self.out / "results.json"):
                (self.out / "evaluations.jsonl").write_text(json_line(dict(command=None, results=earlier)))
        data = {name: vars(self.args).get(name) for name in ("data", "val_data", "datasets")}
        about = dict(command=self.command, end_of_training=trains(self.args)) | self.weights | data
        self.append("evaluations.jsonl", about | dict(results=results))
        write(self.out / "results.json", json_line(results))
        say(f"{self.out / 'results.json'}: " + ", ".join(f"{name} {value:.5g}" for name, value in results.items()))
        return results


# ---- Exports


@contextmanager
def exporting(run: Run) -> Iterator[Path]:
    """A new folder to fill, which then becomes --export or, without that flag, the run's own export/."""
    target = Path(run.args.export or run.out / "export").resolve()
    partial = target.with_name(f".{target.name}.partial")
    with blame(f"can't write {target} (check the free space; the checkpoints are intact)"):
        target.parent.mkdir(parents=True, exist_ok=True)
        lock(partial.with_suffix(".lock"), f"another command is exporting to {target}: name a new folder")
        ours = []
        with suppress(OSError, ValueError, KeyError):
            earlier = json.loads((target / EXPORT_FLAGS).read_text(encoding="utf-8"))
            if earlier["run"] == run.notes["run"]:  # and what scoring or importing from there has added
                ours = [*earlier["files"], *SCORES, "evaluations.jsonl", "cache", "__pycache__", ".written"]
        others = [target] if target.is_file() else [file for file in target.glob("*") if file.name not in ours]
        if others and run.args.export:
            raise UserError(f"--export would replace {others[0]}, which this run didn't write: name a new folder")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        CLEANUP.callback(shutil.rmtree, partial, ignore_errors=True)
        yield partial
        for file in partial.iterdir():
            file.chmod(partial.stat().st_mode & 0o666)  # safetensors writes for the owner alone
        old = Path(CLEANUP.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=target.parent)))
        if others:
            run.set_aside([target])
        elif target.exists():
            target.rename(old / "export")  # so that a kill never leaves half of either
        partial.rename(target)
    say(f"exported to {target}")


def for_serving(tokenizer: Any, causal: bool) -> Any:
    """A copy that reads special tokens as the base's does and, for a causal model, pads a batch on the left."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.split_special_tokens = False
    tokenizer.init_kwargs.pop("split_special_tokens", None)
    if causal:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content, which is then written back."""
    content = json.loads(path.read_text(encoding="utf-8"))
    yield content
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def suit_transformers_4(folder: Path) -> None:
    """Servers and converters often have it. It would crash on the tokenizer, and misread the config in silence."""
    with editing(folder / "tokenizer_config.json") as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings["tokenizer_class"] == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            splitter = json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"] or {}
            if splitter.get("add_prefix_space"):
                settings["add_prefix_space"] = True
    if not (folder / "config.json").exists():  # only what was trained
        return
    with editing(folder / "config.json") as config:
        config["tie_word_embeddings"] = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        for part in [config, *(config[name] for name in ("text_config", "encoder", "decoder") if name in config)]:
            rope = part.get("rope_parameters") or {}
            if "full_attention" in rope:  # Gemma 3 has two
                part["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
                rope = rope["full_attention"]
            if rope.get("rope_type", "default") not in ("default", "proportional"):  # the latter is Gemma 4's own
                part["rope_scaling"] = rope
            names = dict(rope_theta="rope_theta", rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor")
            names["partial_rotary_factor"] = "partial_rotary_factor"
            part |= {old: rope[new] for old, new in names.items() if new in rope}


def literal(text: Any) -> str:
    """Users' text as Python would write it, which can end neither a line nor a piece of code in a card."""
    return repr(text).replace("`", r"\x60")


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def write_card(run: Run, folder: Path, title: str, inputs: str, code: str, **hub: Any) -> None:
    """The Hub's metadata, the scores of these very weights, the input format and how to load them."""
    from huggingface_hub import ModelCardData

    args = run.args
    step = run.weights["step"]
    logs = Path(run.weights["weights"]).parent
    scores = {}
    for row in read_log(logs / "metrics.jsonl"):
        if row["step"] == step and "val_loss" in row:
            scores = row | dict(val_bleu=None)  # that one was greedy, and of a sample
    for row in read_log(logs / "evaluations.jsonl"):
        if row.get("end_of_training") and (row["step"], row.get("weights_id")) == (step, run.weights["weights_id"]):
            scores = row["results"]
    table = [f"| `{name}` | {value:.4g} |" for name, value in scores.items() if isinstance(value, float)]
    if table and args.export and args.dtype != "fp32":
        table.append(f"\nThese are from before the weights were rounded to {args.dtype}.")
    base = public_name(args.model or "none, a random start")
    data = public_name(args.data or "") or ", ".join(vars(args).get("datasets") or ["the script's demo"])
    is_on_hub = args.model and not os.path.isabs(args.model)
    card = ModelCardData(base_model=args.model if is_on_hub else None, tags=["nano-methods"], **hub)
    sections = [
        f"---\n{card.to_yaml()}\n---",
        f"# {title}",
        f"Trained by `{run.script.name}` of nano-methods for {step:,} updates.",
        f"Base model: `{literal(base)[1:-1]}`. Data: `{literal(data)[1:-1]}`.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        "## Input",
        inputs,
        "## Loading",
        f"In this folder:\n\n```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")


def write_run_json(run: Run, folder: Path, tensors: dict[str, Tensor], flags: dict, **more: Any) -> None:
    """What lets our scripts open an export. `tensors` are what its stock files lack. `flags` replace the run's.

    "./" stands for the export. What --export writes names no path of this machine.
    """
    header = run.header()
    args = {name: value for name, value in header["args"].items() if run.parser.kinds.get(name) != "once"}
    for name in PLACES if run.args.export else []:
        if os.path.isabs(args.get(name) or ""):
            args[name] = f"./{Path(args[name]).name}"
    if "model" in flags:  # the base is now the export itself
        header["extra"] = {name: value for name, value in run.extra.items() if name not in ("config", "tokenizer")}
        header["notes"] = {name: value for name, value in header["notes"].items() if name not in ("base", "tokenizer")}
        header["stock_prefix"] = "lm."
    if tensors:
        copies = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, folder / EXPORT_TENSORS)
    for name, text in run.source_code.items() if run.args.export else []:
        (folder / name).write_text(text, encoding="utf-8")
    files = sorted({EXPORT_FLAGS, *(file.name for file in folder.iterdir())})
    header["args"] = args | dict(init_from=None) | flags
    header |= dict(step=run.weights["step"], run=run.notes["run"], files=files)
    (folder / EXPORT_FLAGS).write_text(json.dumps(header | more, indent=1), encoding="utf-8")


# ---- Messages, and how a command ends

SAID: list[str] = []  # by this command
SIGNALS: set[int] = set()  # that have asked it to stop
CLEANUP = ExitStack()  # closed when it ends


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


def say(message: str) -> None:
    SAID.append(message)
    if rank() == 0:
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    """Of what the user may well mean. Once, however often its cause is met."""
    if f"warning: {message}" not in SAID:
        say(f"warning: {message}")


def listing(names: Iterable[Any], most: int = 6) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Report a library's failure as the fault of the path or flag that it was given."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0][:400] or type(error).__name__
        raise UserError(f"{what}: {reason}") from error


def lock(path: Path, refusal: str) -> None:
    """Until the command ends."""
    try:
        CLEANUP.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        raise UserError(refusal) from None


def progress(items: Iterable[T], name: str) -> Iterator[T]:
    """A bar on a terminal, and a plain line each half minute elsewhere."""
    began = shown = time.monotonic()
    for done, item in enumerate(tqdm(items, name, leave=False, disable=rank() > 0 or not sys.stderr.isatty())):
        if done and time.monotonic() - shown > 30 and rank() == 0 and not sys.stderr.isatty():
            shown = time.monotonic()
            line = f"{name}: {done:,}"
            if isinstance(items, Collection):
                line += f" of {len(items):,}, {tqdm.format_interval((shown - began) * (len(items) / done - 1))} left"
            print(line, file=sys.stderr)
        yield item


def interrupted() -> bool:
    """Whether any rank was asked to stop."""
    return total(len(SIGNALS)) > 0


@contextmanager
def entry_point() -> Iterator[None]:
    """Decorates main(): a user's mistake becomes one message and exit code 1."""
    SAID.clear()
    SIGNALS.clear()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # generated text, whatever the locale
    try:
        with CLEANUP:
            yield
        sys.stdout.flush()
        if signal.SIGINT in SIGNALS:  # the run has saved, and whoever started it should stop too
            raise KeyboardInterrupt
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except UserError as error:
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(20)  # most mistakes strike every rank. The first speaks, and torchrun then ends the others
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception:
        atexit.unregister(dist.destroy_process_group)  # NCCL would wait for the ranks that wait for this one
        raise
