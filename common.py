"""Plumbing for the four scripts. Nothing here belongs to a method, and nothing here runs a model.

Read the first three sections, which stand alone: DDP setup, the scaler, and checkpoints.
Each of the others can be skipped until you need it. In order, they are:

    the seed and the step    the examples' order, dropout and the learning rate, which need no saved state
    the run                  `Run`, which the loops ask what is due, and which logs and saves for them
    the run folder           its guards, and exports
    messages, flags          errors without tracebacks, and which value of a flag wins
    models                   loading them and their tokenizers, the token cache, and Muon
    two tricks for a CPU     cheaper dropout, and keeping freed memory
    users' files             splits, text, records and tables
"""

from __future__ import annotations

import argparse
import atexit
import bz2
import codecs
import csv
import ctypes
import fcntl
import functools
import glob
import gzip
import hashlib
import importlib
import io
import itertools
import json
import lzma
import math
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

T = TypeVar("T")
Args = argparse.Namespace
FORMAT = 1  # of checkpoints and exports
DTYPES = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)

# ---- DDP setup


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def setup(args: Args) -> torch.device:
    """Choose the device, join the process group and seed."""
    device = torch.device("cpu")
    if args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available()):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"there is no GPU {device.index}: lower --nproc_per_node, or pass --device cpu")
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if vars(args).get("tf32", True) else "highest")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and our shapes vary
    else:
        keep_freed_memory()
    if world() > 1 and not dist.is_initialized():
        join_ranks(device)
    if rank() > 0 or not sys.stderr.isatty():
        from transformers import logging

        logging.disable_progress_bar()
    torch.manual_seed(args.seed)
    return device


def join_ranks(device: torch.device) -> None:
    # Imported any later, this module keeps the group in its default arguments. gloo's threads then outlive
    # destroy_process_group, and now and then abort a finished run while Python shuts down.
    importlib.import_module("torch.distributed.nn")

    timeout = timedelta(hours=6)  # the others wait while rank 0 tokenises
    store = next(dist.rendezvous("env://", timeout=timeout))[0]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(attempt, store)  # hides the keys left from before torchrun restarted us
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # host numbers never wait for the GPU
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world(), timeout=timeout)
    atexit.register(dist.destroy_process_group)


def distribute(model: nn.Module, args: Args, **options: Any) -> nn.Module:
    """The model as the loop calls it. Evaluation and checkpoints use the bare one."""
    use_faster_dropout(model)
    if args.compile:  # layer by layer: all layers share one graph, and the Python around them stays free
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.compile(dynamic=True)
    if world() == 1:
        return model
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def sync_gradients(model: nn.Module, now: bool) -> AbstractContextManager[Any]:
    """Ranks exchange gradients only in an update's last micro-batch."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and not now:
        return model.no_sync()
    return nullcontext()


def total(*values: float) -> list[float]:
    """Each value summed over the ranks."""
    sums = torch.tensor(values, dtype=torch.float64)
    if world() > 1:
        dist.all_reduce(sums)
    return sums.tolist()


def summed(tensor: Tensor) -> Tensor:
    """A tensor summed over the ranks, on its device."""
    tensor = tensor.clone()
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's items, dealt like cards. Nothing is repeated to even out the hands."""
    return items[rank() :: world()]


def gather(items: list[T]) -> list[T]:
    """Undoes `share`: every rank's items, in order, on every rank."""
    hands = [items] * world()
    if world() > 1:
        dist.all_gather_object(hands, items)
    gathered = []
    for i in range(max(map(len, hands))):
        gathered += [hand[i] for hand in hands if i < len(hand)]
    return gathered


@contextmanager
def together() -> Iterator[None]:
    """A barrier behind work that one rank does. If it fails, all ranks stop with its message."""
    errors = []
    try:
        yield
    except UserError as error:
        errors.append(str(error))
    errors = gather(errors)
    if errors:
        raise UserError(errors[0])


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


# ---- Checkpoints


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


def write(path: Path, content: str | dict[str, Any]) -> None:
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
    candidates = [Path(run), Path(run, "best.pt"), Path(run, "last.pt"), Path(run, EXPORT_FLAGS)]
    return next((path for path in candidates if path.is_file()), None)


def check_format(saved: dict[str, Any], path: str | Path) -> None:
    if saved["format"] > FORMAT:
        raise UserError(f"{path} has format {saved['format']}, and this code reads up to {FORMAT}: update the code")


def read_checkpoint(source: str | Path, script: str | None) -> dict[str, Any]:
    """With no `script`, any script's checkpoint will do."""
    path = best_file(source)
    if not path:
        raise UserError(f"no checkpoint at {source}: name a run folder, a .pt file or a folder that --export wrote")
    with blame(f"{path} is damaged or is no checkpoint (--resume takes another snapshot)"):
        if path.name == EXPORT_FLAGS:
            saved = read_export(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        check_format(saved, path)
    if script and saved.get("script") != Path(script).stem:
        authors = f"{saved.get('script')}.py, not {Path(script).stem}.py"
        raise UserError(f"{path} was written by {authors}: choose another --out, and start from it with --init_from")
    return saved


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they had before peft wrapped their layers."""
    return {name.replace(".base_layer.", "."): weight for name, weight in model.named_parameters()}


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """State that isn't a weight. A buffer registered with persistent=False is not saved."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def load_weights(model: nn.Module, tensors: dict[str, Tensor], allow_new: bool = False) -> None:
    """Every tensor must find its place and, unless `allow_new`, every trained weight its tensor."""
    places = named_weights(model) | named_buffers(model)
    missing = [name for name, place in places.items() if place.requires_grad and name not in tensors]
    misfits = [name for name in tensors if name not in places or places[name].shape != tensors[name].shape]
    if misfits or missing and not allow_new:
        problem = f"{misfits[0]} doesn't fit this model" if misfits else f"{missing[0]} is missing"
        raise UserError(f"the saved tensor {problem}: use the flags and the script of the run that saved it")
    if missing:
        say(f"{len(missing)} trained tensors are not in --init_from and start afresh, such as {missing[0]}")
    for name, tensor in tensors.items():
        places[name].data.copy_(tensor)


def restore(model: nn.Module, saved: dict[str, Any], allow_new: bool = False) -> None:
    """Load a checkpoint or an export. The weights in an export's stock files came in with --model."""
    stock = saved.get("stock_prefix", ())  # a checkpoint has none, and no name starts with ()
    loaded = {name: weight for name, weight in named_weights(model).items() if name.startswith(stock)}
    load_weights(model, loaded | saved["model"], allow_new)


# ---- Batches, and functions of the seed and the step. Steps count from 1.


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


# ---- The run

MAX_SKIPS = 25  # non-finite updates in a row; a fresh fp16 scaler may need 16 to find its scale
STOP = threading.Event()  # set by SIGTERM and Ctrl-C
CTRL_C = threading.Event()
CLEANUP = ExitStack()  # closed when main() ends


class Run:
    """How far a run has come: what the loop asks, logs and saves."""

    # These come with `start`, so only a run that trains has them.
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    data: str
    also: dict[str, Tensor]

    def __init__(self, args: Args, script: str, free: Collection[str] = ()) -> None:
        """Claim the folder and find the checkpoint to start from. `free` names more flags that may change."""
        self.args = args
        self.script = Path(script)
        self.out = Path(args.out)
        self.training = trains(args)
        self.step = 0
        self.skips = 0  # updates in a row with a non-finite gradient
        self.stale = 0  # evaluations in a row without a gain
        self.best = -math.inf
        self.best_metrics: dict[str, Any] = {}  # of best.pt, if this process wrote it
        self.also_save: set[str] = set()  # frozen tensors that --model can't bring back
        self.clock = time.perf_counter()  # of the last logged line
        self.tokens = 0.0  # since then
        self.began = self.clock, 0  # the time and the step at which this process started to train
        self.board: Any = None

        self.folder = Folder(args, self.script)
        self.source, self.resuming = find_checkpoint(args)
        if len(set(gather([self.resuming]))) > 1:
            raise UserError(f"only some ranks see a checkpoint in {self.out}: --out must be on a shared disk")
        self.saved = read_checkpoint(self.source, script if self.resuming else None) if self.source else {}
        self.extra: dict[str, Any] = self.saved.get("extra", {})  # what rebuilds the model, beside the flags
        self.resumed_from = self.saved.get("resumed_from") if self.resuming else None
        self.scored = dict(weights=str(self.source or "untrained"), step=self.saved.get("step", 0))
        if not self.training:
            self.announce()
        if self.saved:
            warn_of_unknown_flags(args, self.saved, self.source)
        if self.training and self.resuming:
            if "optimizer" not in self.saved:
                raise UserError(f"{self.source} holds weights only: --resume a snapshot, or use it as --init_from")
            may_change = {*origin(args).named("free", "once"), *free}
            if not args.init_from:  # it has done its work and may be left out
                may_change.add("init_from")
            fixed = {name: value for name, value in vars(args).items() if name not in may_change}
            refuse_changes(origin(args).earlier | self.saved["args"], fixed, str(self.source), origin(args).texts)
        if args.eval_only:
            self.out = self.folder.open_for_scores()

    def announce(self) -> None:
        if self.scored["weights"] == "untrained":
            say(f"weights: untrained. {self.out} holds no checkpoint, so this is --model {self.args.model} as it is")
        else:
            say("weights: {weights}, step {step}".format(**self.scored))

    def restore(self, model: nn.Module) -> None:
        if self.saved:
            restore(model, self.saved, allow_new=not self.resuming)
            self.also_save |= self.saved["model"].keys()

    def start(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        data: str,
        also: dict[str, Tensor] | None = None,
    ) -> None:
        """Take up where the checkpoint left off.

        `data` is the fingerprint of the examples. `also` are tensors of the loop's own, which resuming fills in place.
        """
        self.also = also or {}
        self.model = model
        self.optimizer = optimizer
        self.scaler = scaler
        self.data = data
        if self.resuming:
            self.resume()
        snapshot = self.source if self.resuming else None
        finished = self.step == self.args.steps or self.out_of_patience
        self.folder.prepare(snapshot, self.step, finished)
        if not (self.out / "best.pt").exists():
            self.best = -math.inf
            self.stale = 0
        if snapshot and snapshot.resolve() != (self.out / "last.pt").resolve():
            self.resumed_from = os.path.abspath(snapshot)  # so that the same command doesn't go back again
            write(self.out / "last.pt", self.state())
        self.saved = {}
        with together(), blame("--tensorboard needs `pip install tensorboard`"):
            if self.args.tensorboard and rank() == 0:
                from torch.utils.tensorboard import SummaryWriter

                board = SummaryWriter(str(self.out / "tensorboard"), purge_step=self.step + 1)
                self.board = CLEANUP.enter_context(board)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        if finished:
            say(f"the run ended at step {self.step}, so nothing is trained: raise --steps, or choose another --out")
        else:
            where = f"in {self.args.dtype} on {world()} rank(s)"
            say(f"training {trained:,} parameters for {self.args.steps:,} updates {where}")

    def resume(self) -> None:
        args = self.args
        saved = self.saved
        if saved["data"] != self.data:
            raise UserError(f"--data or --val_data is not what {self.out} was trained on: choose another --out")
        if saved["global_batch"] != global_batch(args):
            was = f"--batch_size x --grad_accum x ranks was {saved['global_batch']} and is now {global_batch(args)}"
            raise UserError(f"{was}: restore the product, or choose another --out")
        if saved["step"] > args.steps:
            raise UserError(f"{self.out} is at step {saved['step']}, past --steps {args.steps}: raise --steps")
        if not same_optimizer(self.optimizer, saved):
            advice = "restore it, or start from these weights with --init_from and another --out"
            raise UserError(f"the optimizer is not the one that {self.source} was trained with: {advice}")
        self.optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in saved.get("also", {}).items():
            self.also[name].copy_(tensor)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.step = saved["step"]
        self.best = saved["best"]
        self.stale = saved["stale"]
        say(f"resuming after step {self.step}, from {self.source}")
        if saved["args"]["dtype"] != args.dtype:
            say(f"warning: the run had --dtype {saved['args']['dtype']} until now, and goes on in {args.dtype}")

    def steps(self) -> Iterator[int]:
        """The updates still to make. Meanwhile SIGTERM and Ctrl-C only ask for a stop."""
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():  # no other may handle signals
                for code in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, code, signal.signal(code, ask_to_stop))
            self.restart_clock()
            self.began = self.clock, self.step
            for step in progress(range(self.step + 1, self.args.steps + 1), "training"):
                if self.out_of_patience:
                    return say(f"stopping early: no gain in {self.stale} evaluations")
                self.step = step
                yield step

    @property
    def out_of_patience(self) -> bool:
        return bool(self.args.patience and self.stale >= self.args.patience)

    def due(self, every: int) -> bool:
        return self.step == self.args.steps or every > 0 and self.step % every == 0

    def save_due(self) -> bool:
        """Amid skipped updates only the end of the run is saved, so that the last good checkpoint stays."""
        return self.due(0 if self.skips else self.args.save_every) or self.out_of_patience

    def count(self, tokens: float, finite: bool) -> None:
        """Count an update's tokens, and end the run if too many updates in a row were skipped."""
        self.tokens += tokens
        self.skips = 0 if finite else self.skips + 1
        if self.skips >= MAX_SKIPS:
            self.diverged(f"{MAX_SKIPS} updates in a row had a non-finite gradient")

    def diverged(self, sign: str) -> NoReturn:
        raise UserError(f"{sign} at step {self.step}. Lower --lr or try --dtype fp32; the last checkpoint is kept")

    def restart_clock(self) -> None:
        self.clock = time.perf_counter()
        self.tokens = 0.0

    def log(self, **row: Any) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        cells = [f"step {self.step}", *(f"{name} {value:.5g}" for name, value in numbers.items())]
        since, first = self.began
        if first < self.step < self.args.steps and not sys.stderr.isatty():  # a terminal has the bar
            cells.append(time_left(time.perf_counter() - since, self.step - first, self.args.steps - first))
        say(" | ".join(cells))
        append(self.out / "metrics.jsonl", {"step": self.step} | row)
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, self.step)

    def log_training(self, loss: Tensor, lr: float, grad_norm: Tensor, **more: Any) -> None:
        row = dict(loss=total(loss.item())[0], lr=lr, grad_norm=grad_norm.item())
        row["tokens_per_s"] = round(self.tokens / (time.perf_counter() - self.clock), 1)
        if loss.is_cuda:
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 2**30
        self.log(**row, **more)
        for name, value in (row | more).items():
            if isinstance(value, float) and not math.isfinite(value) and not self.skips:
                say(f"warning: {name} is non-finite though the gradient is finite: a term of it trains nothing")
        self.restart_clock()

    def log_validation(self, metrics: dict[str, float], score: float) -> None:
        """Log an evaluation, and keep the weights if `score` is the highest yet."""
        self.log(**metrics)
        if not math.isfinite(metrics["val_loss"]):
            self.diverged("the validation loss was non-finite")
        if score > self.best:
            self.best = float(score)
            self.best_metrics = metrics
            self.stale = 0
            write(self.out / "best.pt", self.weights())
        else:
            self.stale += 1
        self.restart_clock()

    def weights(self) -> dict[str, Any]:
        weights = named_weights(self.model)
        tensors = {name: w.detach() for name, w in weights.items() if w.requires_grad or name in self.also_save}
        header = dict(format=FORMAT, script=self.script.stem, step=self.step, args=vars(self.args))
        return header | dict(extra=self.extra, notes=origin(self.args).notes, model=tensors | named_buffers(self.model))

    def state(self) -> dict[str, Any]:
        """The weights, and all that resuming needs."""
        return self.weights() | dict(
            optimizer=self.optimizer.state_dict(),
            optimizer_class=type(self.optimizer).__name__,
            scaler=self.scaler.state_dict(),
            also=self.also,
            best=self.best,
            stale=self.stale,
            data=self.data,
            global_batch=global_batch(self.args),
            resumed_from=self.resumed_from,
        )

    def save(self) -> None:
        state = self.state()
        if self.args.keep:
            write(self.out / f"step_{self.step:08}.pt", state)
        write(self.out / "last.pt", state)
        if self.args.keep and rank() == 0:
            for old in sorted(self.out.glob(SNAPSHOTS))[: -self.args.keep]:
                old.unlink()

    def stopped(self) -> dict[str, float]:
        say(f"stopped and saved at step {self.step}; the same command resumes")
        return {}

    def restore_best(self) -> None:
        self.optimizer.state.clear()  # evaluation may use the room
        saved = read_checkpoint(self.out, self.script.stem)
        load_weights(self.model, saved["model"])
        self.scored = dict(weights=str(best_file(self.out)), step=saved["step"])
        self.announce()

    def report(self, results: dict[str, float]) -> dict[str, float]:
        """results.json is the latest evaluation, and evaluations.jsonl has them all."""
        data = {name: vars(self.args).get(name) for name in ("data", "val_data", "datasets")}
        about = dict(command=origin(self.args).command, end_of_training=self.training) | self.scored | data
        append(self.out / "evaluations.jsonl", about | dict(results=results))
        write(self.out / "results.json", strict_json(results) + "\n")
        if self.out == self.folder.path:
            say(f"val_loss {results.get('val_loss', math.nan):.4f}; all scores are in {self.out / 'results.json'}")
        else:
            say(f"{self.folder.path} can't be written to, so these scores are not saved: {strict_json(results)}")
        return results

    def export(self) -> AbstractContextManager[Path]:
        """A folder for rank 0 to fill, which then becomes --export or, without that flag, the run's `export/`."""
        return self.folder.export()


def same_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> bool:
    """Loading its state would overwrite changed settings without a word."""
    name = type(optimizer).__name__
    groups = saved["optimizer"]["param_groups"]
    if saved.get("optimizer_class", name) != name or len(groups) != len(optimizer.param_groups):
        return False
    for old, new in zip(groups, optimizer.state_dict()["param_groups"], strict=True):
        if any(new.get(key) != value for key, value in old.items() if key != "lr"):
            return False
    return True


def ask_to_stop(code: int, frame: Any) -> None:
    STOP.set()
    if code == signal.SIGINT:
        CTRL_C.set()


def interrupted() -> bool:
    """Whether any rank was asked to stop."""
    return total(STOP.is_set())[0] > 0


# ---- The run folder's guards, and exports

SNAPSHOTS = "step_" + "[0-9]" * 8 + ".pt"
CHECKPOINTS = ["best.pt", "last.pt", SNAPSHOTS]
PREDICTIONS = [f"{split}_predictions.{kind}" for split in ("val", "test") for kind in ("txt", "jsonl")]
SCORES = ["results.json", "signatures.txt", *PREDICTIONS]
LEDGER = ".written"  # lists the names in a folder that are the run's own
LIBRARIES = ["torch", "transformers", "peft", "datasets", "bitsandbytes"]
EXPORT_FLAGS = "run.json"
EXPORT_TENSORS = "trained.safetensors"


def trains(args: Args) -> bool:
    return not (args.eval_only or args.generate or vars(args).get("export"))


def find_checkpoint(args: Args) -> tuple[Path | None, bool]:
    """The checkpoint that a command starts from, and whether it is the run's own and not --init_from's."""
    own = best_file(Path(args.out, "last.pt") if trains(args) else args.out)
    requeued = False
    if args.resume and own and trains(args):
        with suppress(UserError):  # --resume is the way round a damaged last.pt
            requeued = read_checkpoint(own, None).get("resumed_from") == os.path.abspath(args.resume)
    if args.resume and not requeued:
        own = best_file(args.resume)
        if not own or trains(args) and os.path.isdir(args.resume):
            raise UserError(f"--resume {args.resume}: no such file")
    if own or not args.init_from:
        return own, bool(own)
    return best_file(args.init_from) or Path(args.init_from), False


def saved_step(path: Path) -> float:
    """Infinite for a file that is no checkpoint."""
    with suppress(UserError):
        return read_checkpoint(path, None)["step"]
    return math.inf


class Folder:
    """A run replaces only what it wrote, and sets aside what was trained before it replaces that."""

    def __init__(self, args: Args, script: Path) -> None:
        self.args = args
        self.path = Path(args.out)
        beside = "source/" if self.path.resolve() == script.parent.resolve() else ""
        self.sources = {beside + file.name: file.read_text(encoding="utf-8") for file in (script, Path(__file__))}
        self.of_scoring = [*SCORES, "evaluations.jsonl"]
        self.of_training = [*self.of_scoring, *CHECKPOINTS, "metrics.jsonl", "config.json", *self.sources]
        if vars(args).get("export"):
            self.refuse_other_export(Path(args.export))
        with together(), blame(f"can't write to --out {self.path}"):
            if trains(args) and rank() == 0:
                self.refuse_others([*self.of_training, "export", "export/**/*"])
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    fcntl.flock(CLEANUP.enter_context(open(self.path / ".lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"another run is using {self.path}: stop it, or choose another --out") from None
                self.claim(self.of_training)

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.path.glob(pattern)) if file.is_file()]

    def owned(self) -> set[str]:
        if (self.path / LEDGER).is_file():
            return set((self.path / LEDGER).read_text(encoding="utf-8").splitlines())
        # A folder without a ledger is known for a run's by how its files begin.
        beginnings = {"config.json": rb'\{\n "args"', "results.json": rb'\{"(val|test)_loss"'}
        ours = {file.name: re.match(beginnings[file.name], file.read_bytes()) for file in self.files(beginnings)}
        if not all(ours.values()):
            return set()
        if "config.json" in ours or any(saved_step(file) < math.inf for file in self.files(CHECKPOINTS)):
            exported = self.files(f"export/*.{kind}" for kind in ("json", "safetensors", "jinja", "model", "spm", "md"))
            return {*self.of_training, *(f"export/{file.name}" for file in exported)}
        return set(self.of_scoring) if ours else set()

    def refuse_others(self, patterns: list[str]) -> None:
        owned = self.owned()
        for file in self.files(pattern for pattern in patterns if pattern not in owned):
            is_checkpoint = file.suffix == ".pt" and file.parent == self.path and saved_step(file) < math.inf
            if str(file.relative_to(self.path)) not in owned and not is_checkpoint:
                raise UserError(f"this run would replace {file}, which it didn't write: move it, or change --out")

    def claim(self, names: Iterable[str]) -> None:
        lines = "".join(name + "\n" for name in sorted({*self.owned(), *names}))
        with atomic(self.path / LEDGER) as file:
            file.write(lines.encode())

    def open_for_scores(self) -> Path:
        """Where an evaluation writes: the run folder or, if that is read-only, one that is thrown away."""
        place = str(self.path)
        with together():
            if rank() == 0:
                self.refuse_others(self.of_scoring)
                try:
                    self.claim(self.of_scoring)
                    self.keep_unlisted_results()
                except UserError:
                    place = CLEANUP.enter_context(tempfile.TemporaryDirectory())
        self.args.out = gather([place])[0]
        return Path(self.args.out)

    def keep_unlisted_results(self) -> None:
        """A run from before evaluations.jsonl has its scores only in results.json."""
        if self.files(["results.json"]) and not self.files(["evaluations.jsonl"]):
            with blame(f"can't read {self.path / 'results.json'}"), atomic(self.path / "evaluations.jsonl") as file:
                row = dict(command=None, results=json.loads((self.path / "results.json").read_text()))
                file.write(strict_json(row).encode() + b"\n")

    def prepare(self, snapshot: Path | None, step: int, finished: bool) -> None:
        """Make the folder that of a run at `step`, which came from `snapshot` or starts afresh."""
        gather([None])  # all ranks have read what is about to move
        with together(), blame(f"can't write to {self.path} (check the free space; earlier saves are intact)"):
            if rank() == 0:
                self.keep_unlisted_results()
                self.go_back(snapshot, step, finished)
        if finished and self.files(["config.json"]):
            return
        versions = {p.name: p.version for name in LIBRARIES for p in metadata.distributions(name=name)}
        config = dict(args=vars(self.args), command=origin(self.args).command, versions=versions)
        write(self.path / "config.json", json.dumps(config, indent=1))
        if not finished:
            for name, text in self.sources.items():
                write(self.path / name, text)

    def go_back(self, snapshot: Path | None, step: int, finished: bool) -> None:
        same_run = snapshot is not None and snapshot.parent.resolve() == self.path.resolve()
        last_kept = step if same_run else -1
        moved = [file for file in self.files(CHECKPOINTS) if saved_step(file) > last_kept]
        if moved:  # and what was made from them
            moved += self.files([*SCORES, "export/**/*"])

        log = self.path / "metrics.jsonl"
        rows = log.read_text().split("\n")[:-1] if log.exists() else []  # a kill may have torn the last line
        kept = [row for row in rows if json.loads(row)["step"] <= last_kept]
        saved = {name: (self.path / name).read_text(encoding="utf-8") for name in self.sources if self.files([name])}
        edited = [name for name, text in saved.items() if text != self.sources[name]]
        if edited and same_run:
            say(f"warning: {' and '.join(edited)} changed after the first {step:,} updates were made")

        if moved or kept != rows or edited and not finished:
            numbered = (self.path / f"earlier/{n}" for n in itertools.count(1))
            earlier = next(path for path in numbered if not path.exists())
            for file in [*self.files(["metrics.jsonl", "config.json", *saved]), *moved]:
                target = earlier / file.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if file in moved:
                    file.rename(target)
                else:
                    shutil.copy(file, target)
            say(f"what this command would replace is set aside in {earlier}")
        with atomic(log) as cut_back:
            cut_back.write("".join(row + "\n" for row in kept).encode())

    @contextmanager
    def export(self) -> Iterator[Path]:
        asked = vars(self.args).get("export")
        target = Path(asked or self.path / "export").resolve()
        partial = target.with_name(f".{target.name}.partial")
        if not asked:
            self.refuse_others(["export", "export/**/*"])
        with blame(f"can't write {target} (check the free space; the checkpoints are intact)"):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            CLEANUP.callback(shutil.rmtree, partial, ignore_errors=True)
            yield partial
            files = [file for file in partial.rglob("*") if file.is_file()]
            for file in files:
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors writes for the owner alone
            if not asked:
                self.claim(f"export/{file.relative_to(partial)}" for file in files)
            shutil.rmtree(target, ignore_errors=True)
            partial.rename(target)
        say(f"exported to {target}")

    def refuse_other_export(self, target: Path) -> None:
        """--export takes a new or empty folder, or replaces this same run's export."""
        ours: list[str] = []
        with suppress(OSError, ValueError, KeyError):
            about = json.loads((target / EXPORT_FLAGS).read_text())
            ours = about["files"] if about["run"] == digest(str(self.path.resolve())) else []
        for file in [target] if target.is_file() else sorted(target.glob("*")):
            if file.name not in ours:
                raise UserError(f"--export would replace {file}, which it didn't write: name a new folder")


def make_portable(run: Run, folder: Path, tensors: dict[str, Tensor], stock_prefix: str, **flags: Any) -> None:
    """Add to an export what lets our scripts open it, with no path of this machine.

    Its stock files have the weights that start with `stock_prefix`, and `tensors` are the rest. `flags` replace the
    run's, and "./" stands for the export.
    """
    from safetensors.torch import save_file

    known = origin(run.args)
    args = {name: value for name, value in vars(run.args).items() if known.kinds.get(name) != "once"}
    for name, value in args.items():
        if name not in known.texts and isinstance(value, str) and os.path.isabs(value):
            args[name] = f"./{Path(value).name}"
    if tensors:
        save_file({name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}, folder / EXPORT_TENSORS)
    about = dict(
        format=FORMAT,
        script=run.script.stem,
        step=run.scored["step"],
        args=args | dict(init_from=None) | flags,
        extra={name: value for name, value in run.extra.items() if name not in ("config", "tokenizer")},
        notes={name: value for name, value in origin(run.args).notes.items() if name != "base" or "model" not in flags},
        stock_prefix=stock_prefix,
        texts=sorted(name for name in known.texts if str(args.get(name)).startswith("./")),
        run=digest(str(run.out.resolve())),
        files=sorted({EXPORT_FLAGS, "README.md", *(file.name for file in folder.iterdir())}),
    )
    (folder / EXPORT_FLAGS).write_text(json.dumps(about, indent=1))


def read_export(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    saved = json.loads(path.read_text())
    for name, value in saved["args"].items():
        if name not in saved["texts"] and isinstance(value, str) and value.startswith("./"):
            saved["args"][name] = os.path.abspath(path.parent / value)
    return saved | dict(model=load_file(path.with_name(EXPORT_TENSORS)) if EXPORT_TENSORS in saved["files"] else {})


def public_name(place: str) -> str:
    """A Hub id as it is, and a local path without its folders."""
    return Path(place).name if os.path.isabs(place) else place


def write_readme(run: Run, folder: Path, what: str, inputs: str, code: str) -> None:
    """An export's README: the base model, the scores of these weights, the input format and how to load it."""
    step = run.scored["step"]
    scores = {}
    for row in read_log(run.out / "metrics.jsonl"):
        if row["step"] == step and "val_loss" in row:
            scores = row
    for row in read_log(run.out / "evaluations.jsonl"):
        if row.get("end_of_training") and row["step"] == step:
            scores = row["results"]
    table = [f"| `{name}` | {value:.4g} |" for name, value in scores.items() if isinstance(value, float)]
    base = f"`{public_name(run.args.model)}`" if run.args.model else "none, a random start"
    data = public_name(run.args.data or "") or ", ".join(vars(run.args).get("datasets") or ["the script's demo"])
    sections = [
        f"# {what}",
        f"Trained by `{run.script.name}` of nano-methods for {step:,} updates. Base model: {base}. Data: {data}.",
        "## Scores",
        "\n".join(["| Score | Value |", "|---|---|", *table]) if table else "These weights were not evaluated.",
        "## Input",
        inputs,
        "## Loading",
        "In this folder:",
        f"```python\n{code.strip()}\n```\n",
    ]
    (folder / "README.md").write_text("\n\n".join(sections), encoding="utf-8")


def append(path: Path, row: dict[str, Any]) -> None:
    with together(), blame(f"can't write to {path} (check the free space; earlier saves are intact)"):
        if rank() == 0:
            with open(path, "a") as file:
                file.write(strict_json(row) + "\n")


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text().splitlines() if path.is_file() else []:
        with suppress(ValueError):  # a kill may have torn it
            yield json.loads(line)


def strict_json(row: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))  # NaN and Infinity become null


# ---- Messages

LISTENERS: list[list[str]] = []  # each list collects what is said


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


def say(message: str) -> None:
    if rank() == 0:
        is_repeat = message.startswith("warning") and LISTENERS and message in LISTENERS[0]
        if not is_repeat:
            tqdm.write(message, file=sys.stderr)
        for heard in LISTENERS:
            heard.append(message)


@contextmanager
def listening() -> Iterator[list[str]]:
    LISTENERS.append([])
    try:
        yield LISTENERS[-1]
    finally:
        LISTENERS.pop()


def listing(names: Iterable[Any], most: int = 6) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def time_left(seconds: float, done: int, count: int) -> str:
    return f"{tqdm.format_interval(seconds * (count - done) / done)} left"


def progress(items: Iterable[T], name: str) -> Iterator[T]:
    """A bar on a terminal, and a plain line each half minute elsewhere."""
    began = shown = time.monotonic()
    for done, item in enumerate(tqdm(items, name, leave=False, disable=rank() > 0 or not sys.stderr.isatty())):
        if done and time.monotonic() - shown > 30 and not sys.stderr.isatty():
            shown = time.monotonic()
            if isinstance(items, Collection):
                say(f"{name}: {done:,} of {len(items):,}, {time_left(shown - began, done, len(items))}")
            else:
                say(f"{name}: {done:,}")
        yield item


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


@contextmanager
def entry_point() -> Iterator[None]:
    """Decorates main(): a user's mistake becomes one message and exit code 1."""
    STOP.clear()
    CTRL_C.clear()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # generated text, whatever the locale
    try:
        with CLEANUP, listening():
            yield
        sys.stdout.flush()
        if CTRL_C.is_set():  # the run has saved, and whoever started it should stop too
            raise KeyboardInterrupt
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except UserError as error:
        # Most mistakes strike every rank. Let the first speak; torchrun then ends those that wait here.
        if int(os.environ.get("LOCAL_RANK", 0)) and STOP.wait(20):
            raise SystemExit(1) from None
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception:
        atexit.unregister(dist.destroy_process_group)  # NCCL would wait for the ranks that wait for this one
        raise


# ---- Flags


def number(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        limits = f"from {low} to {high}" if high < sys.float_info.max else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} {limits}, got {text}")

    return convert


def as_flags(values: dict[str, Any]) -> str:
    """For --help, a line a flag."""
    return "\n".join(f"  --{name} {value}" for name, value in values.items())


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[") and not os.path.exists(text) and bool(glob.glob(text, recursive=True))


def place(text: str) -> str | None:
    """A Hub id as it is, a local path made absolute. The reference's launch lines write None for nothing."""
    if os.path.exists(text):
        return os.path.abspath(text)
    if is_glob(text):
        return os.path.join(glob.escape(os.getcwd()), text)
    return None if text == "None" else text


def is_gone(value: Any) -> bool:
    """Whether a flag's value is a local path that is there no more."""
    return isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value) and not is_glob(value)


COUNT = number(int, 1)
WHOLE = number(int, 0)
REAL = number(float, 0)
SHARE = number(float, 0, 1)
BOOL: dict[str, Any] = dict(type=boolean, nargs="?", const=True, metavar="BOOL")  # both --flag and --flag False
SWITCH: dict[str, Any] = dict(BOOL, default=False)
SCHEDULES = ["constant", "linear", "cosine", "inverse_sqrt", "constant_with_warmup", "cosine_with_restarts"]
SCHEDULES += ["warmup_stable_decay"]
# Copies of earlier scripts give `resolve` a list of their model flags, and don't mark each flag. They get these.
BACKBONE = ["model", "model_cfg", "config", "size", "tokenizer", "vocab_size"]
ONE_OFF = set("out resume eval_only generate device dtype compile tensorboard trust_remote_code cache_dir".split())
FREE = ONE_OFF | set("steps epochs log_every eval_every save_every keep patience".split())
FREE |= {"data", "val_data", "batch_size", "grad_accum"}


@dataclass
class Origin:
    """What is known of a command's flags, beside their values."""

    kinds: dict[str, str]  # see Section
    earlier: dict[str, Any]  # each flag's value for a checkpoint that has never heard of it
    command: list[str] = field(default_factory=lambda: sys.argv)
    inherited: set[str] = field(default_factory=set)  # taken from a checkpoint
    given: set[str] = field(default_factory=set)  # those, and the typed ones
    notes: dict[str, Any] = field(default_factory=dict)  # fingerprints of the base model and the hold-out
    marked: bool = True
    texts: set[str] = field(default_factory=set)  # flags that are never paths, even if they start with a slash

    def named(self, *kinds: str) -> set[str]:
        return {name for name, kind in self.kinds.items() if kind in kinds}


class Flags(Args):
    __slots__ = ["_origin"]  # a slot keeps it out of vars(), and so out of checkpoints
    _origin: Origin


def origin(args: Args) -> Origin:
    return args._origin if isinstance(args, Flags) else origin_from_lists(vars(args), [])


def origin_from_lists(defaults: dict[str, Any], model_flags: Collection[str]) -> Origin:
    kinds = dict.fromkeys(defaults, "fixed")
    for kind, names in dict(model=model_flags, base=BACKBONE, free=FREE, once=ONE_OFF).items():
        kinds |= {name: kind for name in names if name in defaults}
    return Origin(kinds, defaults, marked=False)


def with_origin(values: dict[str, Any], about: Origin) -> Args:
    args = Flags(**values)
    args._origin = about
    return args


class Section:
    """A group of flags. How a flag is added says how it is treated, and the plain way is the safe one.

                   --init_from       resuming        --eval_only, --generate, --export
    flag           inherits it       can't change    can't change
    flag.base      can't change      can't change    can't change
    flag.fixed     doesn't inherit   can't change    may change
    flag.free      doesn't inherit   may change      may change
    flag.once      belongs to one command, and is never taken from a checkpoint

    A checkpoint that has never heard of a flag gets its default, or the value given as `was`.
    """

    def __init__(self, parser: Parser, title: str) -> None:
        self.parser = parser
        self.group = parser.add_argument_group(title)
        self.base, self.fixed, self.free, self.once = (
            functools.partial(self, kind=kind) for kind in ("base", "fixed", "free", "once")
        )

    def __call__(self, *names: str, kind: str = "model", was: Any = ..., **options: Any) -> None:
        name = self.group.add_argument(*names, **options).dest
        self.parser.kinds[name] = kind
        if options.get("type") is not place:
            self.parser.texts.add(name)
        if was is not ...:
            self.parser.was[name] = was


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, script: str, doc: str | None) -> None:
        super().__init__(Path(script).stem, "torchrun %(prog)s.py [flags]", doc, None, [], Help, allow_abbrev=False)
        self.kinds: dict[str, str] = {}
        self.was: dict[str, Any] = {}
        self.texts: set[str] = set()
        self.preset: Callable[[Args], dict] = lambda args: {}  # defaults that depend on other flags
        self.foreign: dict[str, tuple[str, str]] = {}  # the reference code's flags that we lack: see `refuse`

    def error(self, message: str) -> NoReturn:
        if re.match("unrecognized arguments: [^-]", message):
            message += "; if a glob made these, put it in quotes"
        raise UserError(f"{message} (see --help)")

    def section(self, title: str) -> Section:
        return Section(self, title)

    def ignore(self, flags: Iterable[str]) -> None:
        """Accept these flags of the reference code with a warning."""
        for flag in flags:
            self.refuse(flag, "")

    def refuse(self, flag: str, reason: str, unless: str = "") -> None:
        """`unless` is a value that asks for what we do anyway."""
        self.add_argument(flag, dest=flag, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self.foreign[flag] = reason, unless

    def describe(self) -> tuple[dict[str, Any], Origin]:
        defaults = vars(self.parse_args([]))
        kinds = dict.fromkeys(defaults, "model") | self.kinds
        return defaults, Origin(kinds, defaults | self.was, texts=self.texts)

    def resolve(
        self,
        argv: Sequence[str] | None,
        demo: Callable[[Args], dict],
        model_flags: list[str] | None = None,
        plumbing: Sequence[str] = (),
    ) -> tuple[Args, set[str]]:
        """The flags, and which were typed. These beat a checkpoint's, then the demo's or a preset's, then defaults."""
        defaults, about = self.describe()
        if model_flags is not None:
            about = origin_from_lists(defaults, model_flags)
        about.command = sys.argv if argv is None else [f"{self.prog}.py", *argv]
        self.ignore(plumbing)
        parsed = vars(self.parse_args(argv, Args(**dict.fromkeys(defaults, ...))))  # ... marks what wasn't typed
        foreign = [flag for flag in self.foreign if flag in parsed]
        for flag in foreign:
            reason, unless = self.foreign[flag]
            if reason and parsed[flag] != [unless]:
                raise UserError(f"{flag} of the reference code is not supported: {reason}")
        if foreign:
            say(f"warning: ignoring the reference's plumbing flags {' '.join(foreign)}")
        typed = {name: parsed[name] for name in defaults if parsed[name] is not ...}
        if typed.get("export") and (typed.get("eval_only") or typed.get("generate")):
            raise UserError("--export is a command of its own: leave out --eval_only and --generate")

        inherited = inherited_flags(with_origin(defaults | typed, about), typed, model_flags or [], self.prog)
        about.inherited = inherited.keys() - typed.keys()
        about.given = inherited.keys() | typed.keys()
        args = Args(**defaults | inherited | typed)
        is_demo = not args.data and not vars(args).get("datasets")
        if is_demo and args.val_data:
            raise UserError("--val_data needs --data: without it this is the demo")
        args = with_origin(defaults | (demo if is_demo else self.preset)(args) | inherited | typed, about)
        is_new = typed.get("data") and typed["data"] != inherited.get("data")
        if args.eval_only and is_new and not args.val_data and is_one_split(args.data):
            args.val_data = args.data  # a new file is scored whole
        if args.generate and not os.path.exists(args.generate):
            raise UserError(f"--generate {args.generate}: no such file")
        return args, set(typed)

    def reopen(self, saved: dict[str, Any], source: str | Path, model: str | Path | None, **flags: Any) -> Args:
        """A checkpoint's flags, for a script's load(). `model` is where its base model is now."""
        about = self.describe()[1]
        about.notes = saved.get("notes", {})
        args = with_origin(about.earlier | saved["args"] | flags, about)
        warn_of_unknown_flags(args, saved, source)
        if model:
            args.tokenizer = None if vars(args).get("tokenizer") == args.model else vars(args).get("tokenizer")
            args.model = place(str(model))
        return args


def inherited_flags(args: Args, typed: dict[str, Any], model_flags: list[str], script: str) -> dict[str, Any]:
    """The flags that a command takes from its checkpoint, as the table of Section has it."""
    about = args._origin if isinstance(args, Flags) else origin_from_lists(vars(args), model_flags)
    source, own = find_checkpoint(args)
    if not source:
        if trains(args) or args.model and not vars(args).get("export"):
            return {}
        raise UserError(f"no checkpoint in {args.out}: name a trained run with --out, or a model with --model")
    checkpoint = read_checkpoint(source, script if own else None)
    saved = {name: checkpoint["args"].get(name, about.earlier[name]) for name in about.kinds}
    about.notes = dict(checkpoint.get("notes", {}))
    if not (own and trains(args)):  # Run checks a resumed run, once the script has settled its flags
        locked = about.named("base", "model") if own else about.named("base")
        refuse_changes(saved, {name: value for name, value in typed.items() if name in locked}, source, about.texts)

    names = about.named("base", "model")
    if not trains(args) or own and about.marked:
        names |= about.named("fixed", "free")
    else:
        about.notes.pop("hold_out", None)
    if not trains(args) and typed.get("data", saved["data"]) != saved["data"]:
        saved["val_data"] = None
    batch = global_batch(Args(**saved | dict(grad_accum=args.grad_accum) | typed))
    if batch == checkpoint.get("global_batch"):  # more ranks may have taken the place of --grad_accum
        names.discard("grad_accum")
    return {name: saved[name] for name in names}


def refuse_changes(saved: dict[str, Any], now: dict[str, Any], source: str | Path, texts: Collection[str] = ()) -> None:
    """A path that is gone may change, since what it named has moved."""
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    changed = [name for name in changed if name in texts or not is_gone(saved[name])]
    if changed:
        changes = ", ".join(f"--{name} {saved[name]} (now {now[name]})" for name in changed)
        raise UserError(f"{source} was trained with {changes}: restore that, or choose another --out")


def warn_of_unknown_flags(args: Args, saved: dict[str, Any], source: str | Path | None) -> None:
    unknown = [f"--{name} {value}" for name, value in saved["args"].items() if name not in origin(args).kinds]
    if unknown:
        say(f"warning: {source} was trained with {listing(unknown)}, which this script doesn't have")


# ---- Models, tokenizers and the token cache


def pretrained(auto_class: Any, name: str, args: Args, **options: Any) -> Any:
    """`from_pretrained` in fp32, with an error where transformers would start a tensor at random."""
    usual = dict(dtype=torch.float32, trust_remote_code=args.trust_remote_code, output_loading_info=True)
    usual["use_kernels"] = False  # on CUDA it would download them from the Hub, and fail on a node that is offline
    with blame(f"can't load --model {name} {advice_on(name)}"):
        model, report = auto_class.from_pretrained(name, **usual | options)
    if report["missing_keys"]:
        raise UserError(f"--model {name} has no weights for {min(report['missing_keys'])}: is it the right kind?")
    notes = origin(args).notes
    found = weights_fingerprint(name, options.get("cache_dir"))
    if notes.setdefault("base", found) != found:
        say(f"warning: the weight files of --model {name} are not those that this run was trained on")
    return model


FROZEN_DTYPE: dict[str, Any] = dict(choices=["auto", "fp32"], default="auto", was="fp32", help="auto is as --dtype")


def frozen(auto_class: Any, name: str, args: Args, **options: Any) -> Any:
    """`pretrained` for weights that won't train: in the compute dtype, but with a head that computes in fp32."""
    dtype = DTYPES.get(args.dtype, torch.float32)
    if args.frozen_dtype == "fp32" or dtype == torch.float32 or vars(args).get("export"):
        return pretrained(auto_class, name, args, **options)
    model = pretrained(auto_class, name, args, dtype=dtype, **options)
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.float(), requires_grad=False)  # a tied embedding stays as it is
    for module in model.modules():
        if module is head or isinstance(module, nn.LayerNorm):  # these take fp32 inputs
            module.float()
    return model


def keep_lora_inputs(model: nn.Module) -> None:
    """peft would keep an fp32 copy of each input, which autocast then casts back."""
    module: Any
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def advice_on(name: str) -> str:
    if is_gone(name):
        return "(it isn't there: if it has moved, say where with --model, or with load(path, model=...))"
    return "(check the id or folder, and the network)"


def weights_fingerprint(name: str, cache_dir: str | None) -> str:
    """Of 64 samples from each weight file, so that it costs nothing on a large model."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name)
    if not folder.is_dir():
        folder = Path(str(try_to_load_from_cache(name, "config.json", cache_dir))).parent
    sha = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with open(path, "rb") as file:
            for i in range(64):
                file.seek(i * path.stat().st_size // 64)
                sha.update(file.read(2**14))
    return sha.hexdigest()[:16]


def pretrained_tokenizer(name: str, args: Args, **options: Any) -> Any:
    from transformers import AutoTokenizer

    with blame(f"can't load the tokenizer of {name} {advice_on(name)}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code, **options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} holds no tokenizer: save one there, or name another")
    return tokenizer


def encode(tokenizer: Any, texts: list[str], side: str = "text", **options: Any) -> list[list[int]]:
    """Tokenise users' text. T5 finds `</s>` in it even with `split_special_tokens`, so that becomes <unk>."""
    if not texts:
        return []
    out = tokenizer(**{side: texts}, return_special_tokens_mask=True, verbose=False, **options)
    unk = tokenizer.unk_token_id
    special = set(tokenizer.all_special_ids)
    rows = out["input_ids"]
    for text, ids, added in zip(texts, rows, out["special_tokens_mask"], strict=True):
        if "<" in text and unk is not None:
            ids[:] = [unk if token in special and not added[i] else token for i, token in enumerate(ids)]
    return rows


def truncate(ids: list[int], limit: int) -> list[int]:
    """The end token stays."""
    return ids[:-1][: limit - 1] + ids[-1:]


def clip(text: str, tokens: int) -> str:
    """No more of a text than `tokens` could use, since tokenising takes a hundred times a text's size in memory."""
    return text[: max(64 * tokens, 2**17)]


class SpecialText:
    """Counts the places where users' text spells out a special token, which stays text."""

    def __init__(self, tokenizer: Any) -> None:
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        tokens = sorted(added | {*tokenizer.all_special_tokens}, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self.found: Counter[str] = Counter()

    def count(self, *texts: str) -> None:
        for text in texts:
            self.found.update(self.pattern.findall(text))

    def report(self, title: Any) -> None:
        if self.found:
            counts = listing(f"{token} {n:,} times" for token, n in self.found.most_common())
            say(f"warning: {title} spells out special tokens, which are read as plain text: {counts}")


def digest(*parts: Any) -> str:
    """A fingerprint of files, arrays, Hub splits and anything that JSON can hold."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, Shards):
            sha.update(digest(*part).encode())
        elif isinstance(part, Path):
            with blame(f"can't read {part}"), open(part, "rb") as file:
                sha.update(hashlib.file_digest(file, "sha256").digest())
        elif isinstance(part, np.ndarray):
            sha.update(part.data)
        else:
            sha.update(json.dumps(getattr(part, "_fingerprint", part)).encode())
    return sha.hexdigest()[:16]


def tokenizer_identity(tokenizer: Any) -> str:
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())


def cached(name: str, content: Iterable[bytes], args: Args) -> Path:
    """A file that rank 0 makes once. Its name must hold a fingerprint of all that it depends on."""
    path = Path(args.cache_dir or Path(args.out, "cache"), name)
    warnings = path.with_name(f"{name}.warnings")
    with together(), ExitStack() as scope:
        if rank() == 0 and not path.exists():
            with blame(f"can't write to {path.parent}"):
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(scope.enter_context(open(warnings, "a")), fcntl.LOCK_EX)  # another run may be making it
        if rank() == 0 and not path.exists():
            say(f"tokenising into {path}")
            with listening() as heard, atomic(path) as file:
                file.writelines(progress(content, "pieces"))
                warnings.write_bytes("\n".join(line for line in heard if line.startswith("warning")).encode())
        elif warnings.exists():  # what reading the data found is still true
            for line in warnings.read_text(encoding="utf-8").splitlines():
                say(line)
    if not all(gather([path.exists()])):
        raise UserError(f"only some ranks see {path}: it must be on a disk that all nodes share")
    return path


def cached_tokens(sources: Sequence[Any], tokenizer: Any, settings: Any, content: Iterable[bytes], args: Args) -> Any:
    """The int32 tokens in `content`, memory-mapped. They depend on the sources, the tokenizer and the `settings`."""
    kinds = [(holds_rows(source), is_documents(source)) for source in sources]  # a name may change how bytes are read
    path = cached(digest(*sources, kinds, tokenizer_identity(tokenizer), settings) + ".int32", content, args)
    return np.memmap(path, np.int32, "r") if path.stat().st_size else np.zeros(0, np.int32)


# ---- Muon


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) on the groups marked `muon`, and AdamW on the rest, as one optimizer with one rate.

    The settings and the update are torch.optim.Muon's. That takes one matrix at a time, which on a small model costs
    as much as the forward pass, so here the matrices of one shape are stacked.
    """

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        self.parts: list[torch.optim.Optimizer] = []
        for group in groups:
            settings: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay)
            if group.get("muon"):
                self.parts.append(torch.optim.Muon([group], adjust_lr_fn="match_rms_adamw", **settings))
            else:
                self.parts.append(torch.optim.AdamW([group], betas=betas, fused=True, **settings))
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            if group.get("muon"):
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for shape in dict.fromkeys(weight.shape for weight in weights):
                    self.step_alike([weight for weight in weights if weight.shape == shape], group)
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


def layer_matrices(layers: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The weights that Muon suits."""
    weights = [(name, weight) for layer in layers for name, weight in layer.named_parameters()]
    return [weight for name, weight in weights if weight.requires_grad and weight.ndim == 2 and "bias" not in name]


# ---- Two speed tricks for a CPU


class Dropout(nn.Dropout):
    """On a CPU, torch draws Bernoulli numbers several times more slowly than uniform ones."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or not self.training or not 0 < self.p < 1:
            return super().forward(x)
        return x * torch.rand(x.shape).ge_(self.p).div_(1 - self.p).to(x.dtype)


def use_faster_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p))


def keep_freed_memory() -> None:
    """For the next tensor, as CUDA's allocator does. glibc would hand it back, and fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


# ---- Users' files: finding the splits

SPLITS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test"}
PACKED = r"(?:\.(?:gz|bz2|xz|zst|zstd))?$"  # how a compressed file's name may end
NOT_DATA = r"(readme|licen[sc]e|citation|changelog)(\..*)?|.*\.(py|ipynb|sh)"


class Shards(tuple[Path, ...]):
    """The files of one split, in their order."""

    def __str__(self) -> str:
        return f"{self[0]} and {len(self) - 1:,} more files"


def files_of(source: Any) -> Sequence[Path]:
    """Empty for a split from `datasets`."""
    if isinstance(source, Shards):
        return source
    return [Path(source)] if isinstance(source, str | Path) else []


def as_source(files: Iterable[Path]) -> Path | Shards:
    """Numbers count as numbers, so that part-9 comes before part-10."""
    ordered = sorted(files, key=lambda file: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)), file))
    return ordered[0] if len(ordered) == 1 else Shards(ordered)


def is_one_split(data: str) -> bool:
    """Whether --data names its examples, and not a place where splits are to be found."""
    if os.path.isdir(data):
        return not any(split_of(path.name) for path in Path(data).rglob("*"))
    return os.path.isfile(data) or is_glob(data) or data.count(":") >= 2


def is_documents(source: Any) -> bool:
    """Files of plain text are each a document, unless their names say that they are pieces of one text."""
    if not isinstance(source, Shards) or holds_rows(source):
        return False
    return not all(
        split_of(file.name) or re.search(r"(shard|part|chunk)[\W_]*\d|\d-of-\d", file.name) for file in source
    )


def find_splits(args: Args, data: str = "", look: Callable[[str], dict[str, Any]] | None = None) -> dict[str, Any]:
    """The splits that this run needs, from --data (or `data`) and --val_data. `look` stands in for `list_splits`."""
    data = data or args.data
    look = look or list_splits
    if args.eval_only and is_gone(data) and not args.val_data:
        raise UserError(f"{data}: no such file or folder; name the data to score with --data or --val_data")
    splits = {} if args.eval_only and (is_gone(data) or data == args.val_data and is_one_split(data)) else look(data)
    if args.val_data:
        other = look(args.val_data)
        splits["val"] = next(other[split] for split in ("val", "test", "train") if split in other)
    if not args.eval_only and "train" not in splits:
        raise UserError(f"{data} has no split named train, only {' and '.join(splits)}")
    if "val" not in splits and "train" in splits:
        check_hold_out(args, data, splits["train"])
    elif args.eval_only:
        splits.pop("train", None)
    for split, source in splits.items():
        for side in source if type(source) is tuple else [source]:
            name = side if files_of(side) else f"{data}, split {getattr(side, 'split', None) or split}"
            say(f"{split}: reading {name}" + (", each a document" if is_documents(side) else ""))
    return splits


def check_hold_out(args: Args, data: str, source: Any) -> None:
    """A hold-out that is drawn again from changed data would hold examples that were trained on."""
    about = origin(args)
    found = digest(*source) if type(source) is tuple else digest(source)
    known = about.notes.setdefault("hold_out", {})
    if trains(args):
        known |= {digest(data): found, "seed": args.seed}
    elif known.get(digest(data), found) != found:
        raise UserError(f"{data} has changed since training, so its hold-out is lost: name the data with --val_data")
    elif not known and "data" in about.inherited:
        say(f"warning: the hold-out is drawn again, which is right only if {data} is as it was in training")


def hold_out_seed(args: Args) -> int:
    """That of the training run, whatever --seed a later evaluation has."""
    return args.seed if trains(args) else origin(args).notes.get("hold_out", {}).get("seed", args.seed)


def list_splits(data: str, suffix: str = "") -> dict[str, Any]:
    """What a path, glob or Hub id holds as "train", "val" and "test": each a Path, Shards or a `datasets` split."""
    path = Path(data)
    if path.is_file():
        return {"train": path}
    if is_glob(data):
        files = [Path(name) for name in glob.glob(data, recursive=True) if os.path.isfile(name)]
        if not files:
            raise UserError(f"{data} matches only folders: name one of them, or end the glob in /*")
        named = {split_of(file.name) for file in files} - {None}
        if len(named) > 1:
            say(f"warning: {data} is read as one split, though its files are named for {len(named)}")
        return {"train": as_source(files)}
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        import datasets

        with blame(f"can't load {data}"):
            loaded = datasets.load_from_disk(data)
        return choose_splits(data, dict(loaded), "name its folder") if isinstance(loaded, dict) else {"train": loaded}
    if path.is_dir():
        return folder_splits(path, suffix)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", data) and not Path(data.split("/")[0]).exists():
        return hub_splits(data)
    raise UserError(f"{data}: no such file or folder (a Hub data set is written owner/name[:config[:split]])")


def hub_splits(data: str) -> dict[str, Any]:
    import datasets

    name, config, split = [*data.split(":", 2), "", ""][:3]
    names = [name, config] if config else [name]
    with blame(f"{data} is no local path, and can't be loaded from the Hub (check the id and the network)"):
        if split:
            return {"train": datasets.load_dataset(*names, split=split)}
        found = dict(datasets.load_dataset(*names))  # memory-mapped: a split costs nothing until it is read
    return choose_splits(data, found, f"choose one as {name}:{config}:SPLIT")


def split_of(name: str) -> str | None:
    """The last split that a name speaks of: blood_test_train.csv is for training."""
    words = re.split(r"[\W_]", name.lower())
    named = [split for word in words for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)]
    return named[-1] if named else None


def choose_splits(data: str | Path, found: dict[str, Any], advice: str) -> dict[str, Any]:
    """At most one of the `found` sources for each split, by their names. What is left is named."""
    named = {name: split_of(name) for name in found}
    if "train" not in named.values():  # train_val.csv
        named |= {name: "train" for name in found if "train" in map(split_of, re.split(r"[\W_]", name))}
    chosen = {}
    for split, words in SPLITS.items():
        names = [name for name in found if named[name] == split]
        names = [name for name in names if "mismatched" in name] or names  # MNLI has two
        names = [name for name in names if re.fullmatch(rf"({words})(\..*|/)?", name, re.I)] or names
        names = [name for name in names if not name.endswith("/")] or names
        if len(names) == 1:
            chosen[split] = names[0]
        elif names and split != "test":  # training needs no test split
            raise UserError(f"{data} has several {split} splits, {listing(sorted(names))}: {advice}")
    if not chosen:
        raise UserError(f"{data} has no train, valid or test split; found {listing(found) or 'none'}: {advice}")
    left = sorted(found.keys() - chosen.values())
    if left:
        say(f"warning: {data}: left out {listing(left)}")
    return {split: found[name] for split, name in chosen.items()}


def folder_files(folder: Path) -> list[Path]:
    """Without hidden files, a repo's own papers, and what our runs wrote."""
    from datasets.data_files import resolve_pattern

    try:
        found = resolve_pattern("**", glob.escape(os.path.abspath(folder)))
    except FileNotFoundError:
        return []
    files = [folder / os.path.relpath(file, folder) for file in found]
    ours: set[Path] = set()
    for ledger in folder.rglob(LEDGER):
        for pattern in [*ledger.read_text(encoding="utf-8").splitlines(), "cache/*", "earlier/**/*", "tensorboard/*"]:
            ours.update(ledger.parent.glob(pattern))
    return [file for file in files if file not in ours and not re.fullmatch(NOT_DATA, file.name, re.I)]


def folder_splits(folder: Path, suffix: str) -> dict[str, Any]:
    """Files are grouped under the name that gives their split: a sub-folder's, or their own less its numbers."""
    files = [file for file in folder_files(folder) if re.search(re.escape(suffix) + PACKED, file.name, re.I)]
    if not files:
        raise UserError(f"{folder} has no train{suffix}, valid or test, and no other data file")
    groups: dict[str, list[Path]] = {}
    for file in files:
        *folders, name = file.relative_to(folder).parts
        depth = next((i for i, part in enumerate(folders) if split_of(part)), None)
        if depth is not None:
            key = "/".join(folders[: depth + 1]) + "/"
        elif split_of(name) and not name.endswith(".md"):
            is_edition = split_of(name) != "train" and re.search(r"(?<!\d)(19|20)\d\d(?!\d)", name)  # test_2016
            family = re.sub(r"(?<=-)[0-9a-f]{16}\b|\d+", "*", re.sub(PACKED, "", name))
            key = "/".join([*folders, name if is_edition and "-of-" not in name else family])
        else:
            key = ""
        groups.setdefault(key, []).append(file)

    unnamed = groups.pop("", [])
    top = min((key.rstrip("/").count("/") for key in groups), default=0)
    deeper = [file for key in list(groups) if key.rstrip("/").count("/") > top for file in groups.pop(key)]
    if unnamed and not any(re.search(r"(?<![^\W_])train(ing)?(?![^\W_])", key, re.I) for key in groups):
        groups["train/"] = unnamed
        unnamed = []
    if unnamed or deeper:
        say(f"warning: {folder}: left out {listing(file.relative_to(folder) for file in unnamed + deeper)}")
    advice = "name the one to read, or give a glob (a translation's two sides need --suffixes)"
    for key in [key for key, group in groups.items() if len(group) == 1 and not key.endswith("/")]:
        lone = groups.pop(key)
        groups[str(lone[0].relative_to(folder))] = lone  # so that messages give its real name
    splits = choose_splits(folder, groups, advice)
    for split, group in splits.items():
        check_shards(f"the {split} split of {folder}", group, advice)
    return {split: as_source(group) for split, group in splits.items()}


def check_shards(title: str, files: list[Path], advice: str) -> None:
    unpacked = Counter(Path(re.sub(PACKED, "", str(file))) for file in files)
    (commonest, copies), *_ = unpacked.most_common()
    if copies > 1:
        raise UserError(f"{title} has {commonest.name} twice, one of them compressed: {advice}")
    kinds = {re.sub(r"^\.\d+$", "", file.suffix.lower()) for file in unpacked}
    if len(kinds) > 1:
        raise UserError(f"{title} has files of several kinds, {listing(sorted(kinds))}: {advice}")
    promised = re.search(r"\d-of-(\d+)", files[0].name)
    if promised and int(promised[1]) > len(files):
        say(f"warning: {title} has only {len(files):,} of its {int(promised[1]):,} shards")


def first_of(split: str, rows: list[T], most: int | None) -> list[T]:
    if most and len(rows) > most:
        say(f"{split}: dropped {len(rows) - most:,} past --eval_examples {most}")
    return rows[:most]


def hold_out(rows: list[T], seed: int, fraction: float = 0.05, most: int = 1000) -> tuple[list[T], list[T]]:
    """The rows, and a small seeded sample taken out of them."""
    if len(rows) < 2:
        raise UserError(f"{len(rows)} example(s) can't be split for validation: add more, or pass --val_data")
    count = min(math.ceil(fraction * len(rows)), most)
    shuffled = permutation(len(rows), seed, 2**31)  # an epoch that training never reaches
    held = set(shuffled[:count].tolist())
    rest = [row for i, row in enumerate(rows) if i not in held]
    return rest, [rows[i] for i in sorted(held)]


# ---- Users' files: text

MAX_RECORD = 2**27  # characters
BLOCK = 2**20
BAD_BYTE = re.compile("[\ud800-\udfff]")  # a surrogate: what a byte that can't be decoded becomes


@contextmanager
def open_bytes(path: Path, piped: bytes | None = None) -> Iterator[Any]:
    """A file's bytes, decompressed. A pipe can be read only once, so its bytes are handed in."""
    with blame(f"can't read {path}"), open(path, "rb") if piped is None else io.BytesIO(piped) as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull` in its repo")
        if start.startswith(b"\x28\xb5\x2f\xfd"):
            import pyarrow

            yield pyarrow.CompressedInputStream(file, "zstd")
            return
        openers: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
        yield next((opener(file) for magic, opener in openers.items() if re.match(magic, start)), file)


def find_encoding(path: Path, raw: IO[bytes]) -> tuple[str, str]:
    """The encoding and the line end. Valid UTF-8 is UTF-8; otherwise charset-normalizer sees the first bad block."""
    utf8 = codecs.getincrementaldecoder("utf-8")()
    end = "\r"
    try:
        while block := raw.read(BLOCK):
            end = "\n" if b"\n" in block else end
            utf8.decode(block)
        utf8.decode(b"", final=True)
        return "utf-8", end
    except UnicodeDecodeError as error:
        sample = error.object
    from charset_normalizer import from_bytes

    if len(sample) >= BLOCK and b"\n\0" in sample:  # don't end inside a character of UTF-16
        sample = sample[: sample.rfind(b"\n\0") // 2 * 2]
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    encoding = match.encoding if match else "utf-8"  # reading it then fails, and names the line
    if encoding == "cp1252":
        as_utf8 = sample.decode("utf-8", "replace")
        if len(re.findall("[^\0-\x7f\ufffd]", as_utf8)) > as_utf8.count("\ufffd"):
            return "utf-8", end  # with a few damaged bytes: all of its other accents would be garbled
        say(f"warning: {path} is not UTF-8; reading it as Windows-1252")
    return encoding, end


def read_blocks(path: Path) -> Iterator[str]:
    """A text file in pieces of bounded size, none longer than a line. Every line ends in a plain \\n."""
    with blame(f"can't read {path}"):
        piped = None if path.is_file() else path.read_bytes()
    with open_bytes(path, piped) as raw:
        encoding, end = find_encoding(path, raw)
    with open_bytes(path, piped) as raw:
        text = io.TextIOWrapper(raw, encoding, "surrogateescape", newline=end)
        number = 1
        starts_line = True
        while piece := text.readline(BLOCK):
            if piece.endswith("\r") and end == "\n":  # don't part a \r\n
                piece += text.read(1)
            if "\0" in piece:
                raise UserError(f"{path} is not text: unpack it, or save it as UTF-8 text, CSV or JSON")
            if not piece.isascii() and BAD_BYTE.search(piece):
                problem = "damaged utf-8, or an encoding other than UTF-8, UTF-16 and Windows-1252"
                raise UserError(f"{path}:{number}: {problem}; mend the line, or save it as UTF-8")
            if starts_line:
                piece = piece.removeprefix("\ufeff")
            starts_line = piece.endswith(end)
            if starts_line:
                number += 1
                piece = piece.removesuffix("\n").removesuffix("\r") + "\n"
            yield piece


def join_lines(path: Path, blocks: Iterable[str], limit: float = math.inf, number: int = 1) -> Iterator[str]:
    pieces: list[str] = []
    size = 0
    for piece in blocks:
        pieces.append(piece)
        size += len(piece)
        if size > limit + 1:
            raise too_long(f"{path}:{number}")
        if piece.endswith("\n"):
            yield "".join(pieces)[:-1]
            pieces = []
            size = 0
            number += 1
    if size:
        yield "".join(pieces).removesuffix("\r")


def read_lines(path: str | Path | Shards) -> Iterator[str]:
    """The lines of a text file, or of a split's files, without their ends."""
    for file in files_of(path):
        yield from join_lines(file, read_blocks(file))


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record may have at most {MAX_RECORD:,} characters; split it")


# ---- Users' files: records

STRAY_RETURN = "\udc0d"  # hides a \r from the csv module, which would end the row there
WRAPPERS = ["data", "rows", "records", "examples", "items", "instances"]  # as in {"data": [record, record]}


class Row(dict[str, Any]):
    """One record, with its place in the file. Field names ignore case and outer spaces. Null and NaN are no value."""

    def __init__(self, fields: Any, where: str) -> None:
        if not isinstance(fields, dict):
            raise UserError(f"{where}: expected a record with named fields, found {str(fields)[:60]}")
        present = {name: value for name, value in fields.items() if value is not None and value == value}
        super().__init__({name.strip().lower(): value for name, value in present.items()})
        self.where = where
        self.used: set[str] = set()
        self.blanks_above = 0  # blank rows of a table, between this and the row before

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"{self.where}: no field {name!r}; found: {', '.join(self) or 'none'}")

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def text(self, *names: str) -> str:
        """The first of these fields that the row has."""
        keys = [name.strip().lower() for name in names]
        value = self[next((key for key in keys if key in self), names[0])]
        if isinstance(value, list | dict) or BAD_BYTE.search(str(value)):
            raise UserError(f"{self.where}: {names[0]!r} should be valid text, found {value!a:.60}")
        return str(value)


def naming_columns(title: Any, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows. Once they have been gone through, the columns that nobody read are named."""
    seen: dict[str, None] = {}
    used: set[str] = set()
    for row in rows:
        yield row
        seen |= dict.fromkeys(row)
        used |= row.used
    if seen.keys() - used:
        left = listing(name for name in seen if name not in used)
        say(f"warning: {title}: read the columns {listing(name for name in seen if name in used)}, and left out {left}")


def is_json(path: Path, line: str) -> bool:
    named = re.search(r"\.jsonl?" + PACKED, path.name, re.I)
    return bool(named or re.match(r'\{\s*("|\}|$)|\[\s*(\{|\]?\s*$)', line.lstrip()))


def first_line(path: Path) -> str:
    """The start of it, if it is long."""
    return next((piece for piece in read_blocks(path) if piece.strip()), "")


def holds_rows(source: Any) -> bool:
    """Records, as against plain text. A split's first file speaks for all."""
    if not files_of(source):
        return True
    path = files_of(source)[0]
    if re.search(r"\.(csv|tsv|parquet|jsonl?)" + PACKED, path.name, re.I):
        return True
    return is_json(path, first_line(path))


def read_rows(source: Any, columns: Collection[str] = (), only: Collection[str] = ()) -> Iterator[Row]:
    """Records from JSON, JSON Lines, CSV, TSV, Parquet, documents or a `datasets` split.

    `columns` are names by which a table's header is known. If they are all numbers, the table has none.
    `only` are all the columns that may be needed. Where columns are stored apart, no others are loaded.
    """
    if "text" in columns and is_documents(source):
        for path in source:
            yield Row(dict(text="".join(read_blocks(path))), str(path))
    elif files_of(source):
        for path in files_of(source):
            yield from read_file(path, columns, only)
    else:
        name = getattr(source, "split", None) or "data"
        if hasattr(source, "column_names"):
            source = source.select_columns(needed_columns(name, source.column_names, only))
        yield from (Row(fields, f"{name}:{number}") for number, fields in enumerate(source, 1))


def needed_columns(title: Any, names: list[str], only: Collection[str]) -> list[str]:
    wanted = {name.strip().lower() for name in only}
    needed = [name for name in names if name.strip().lower() in wanted] or names
    if needed != names:
        say(f"warning: {title}: left out the columns {listing(name for name in names if name not in needed)}")
    return needed


def read_file(path: Path, columns: Collection[str], only: Collection[str]) -> Iterator[Row]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        with open_bytes(path) as file:  # by name, a [ in it would be a pattern
            table = pyarrow.parquet.ParquetFile(file)
            batches = table.iter_batches(1000, columns=needed_columns(path, table.schema_arrow.names, only))
            records = (fields for batch in batches for fields in batch.to_pylist())
            yield from (Row(fields, f"{path}:{number}") for number, fields in enumerate(records, 1))
        return
    blocks = read_blocks(path)
    head = [""]
    while not head[-1].strip():
        head.append(next(blocks, "\0"))
    if head[-1] == "\0":
        raise UserError(f"{path} is empty")
    if is_json(path, head[-1]):
        yield from json_rows(path, itertools.chain(head, blocks), columns)
    else:
        lines = list(join_lines(path, itertools.chain(head[-1:], blocks), MAX_RECORD, len(head) - 1))
        yield from read_table(path, len(head) - 1, lines, columns)


def read_json(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
    """Records from numbered lines of JSON."""
    first, line = next(lines)
    return json_rows(path, itertools.chain(["\n" * (first - 1) + line], ("\n" + line for _, line in lines)), ())


def json_rows(path: Path, blocks: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    known = {name.strip().lower() for name in columns}
    for _, values in itertools.groupby(json_values(path, blocks), key=lambda value: value[0]):
        _, where, fields = next(values)
        is_turn = isinstance(fields, dict) and ({"role", "content"} <= {*fields} or {"from", "value"} <= {*fields})
        if is_turn and "messages" in known:  # a bare list of messages is one record
            yield Row(dict(messages=[fields, *(turn for _, _, turn in values)]), where)
            continue
        yield from unwrap(fields, where, known)
        for _, where, fields in values:  # noqa: B031 - the rest of the group
            yield from unwrap(fields, where, known)


def unwrap(fields: Any, where: str, known: set[str]) -> Iterator[Row]:
    """The record that a JSON value is, or the records that it holds."""
    row = Row(dict(messages=fields) if isinstance(fields, list) and "messages" in known else fields, where)
    by_column = row and all(isinstance(cells, dict) and next(iter(cells), "").isdigit() for cells in row.values())
    if by_column or row.keys() == {"columns", "index", "data"}:
        raise UserError(f'{where} holds a table by columns: save it with to_json(orient="records")')
    inside = next((fields[name] for name in WRAPPERS if name in fields), None) if not known & row.keys() else None
    if isinstance(inside, list) and inside and isinstance(inside[0], dict) and known & Row(inside[0], where).keys():
        yield from (Row(record, f"{where}, record {number}") for number, record in enumerate(inside, 1))
    else:
        yield row


def json_values(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str, Any]]:
    """The values of a JSON text, one in memory at a time. An outer array gives its items, each with its number."""
    decode = json.JSONDecoder().raw_decode
    gap = re.compile(r"[^\s,]|\Z")
    text = ""  # what is read
    at = 0  # how far it is used
    line = 1  # and the line there
    arrays = 0
    inside = False

    def read_on() -> bool:
        """Doubles what is unused, so that a long record is parsed only a few times."""
        nonlocal text, at
        pieces = [text[at:]]
        size = len(text) - at
        if size > MAX_RECORD:
            raise too_long(f"{path}:{line}")
        goal = min(2 * size + 2**16, MAX_RECORD + 1)
        while size < goal and (piece := next(blocks, None)) is not None:
            pieces.append(piece)
            size += len(piece)
        text = "".join(pieces)
        at = 0
        return len(pieces) > 1

    def move(to: int) -> None:
        nonlocal at, line
        line += text.count("\n", at, to)
        at = to

    while True:
        move(gap.search(text, at).start())  # type: ignore[union-attr]
        if at == len(text):
            if not read_on():
                break
        elif text[at] == ("]" if inside else "["):
            inside = not inside
            arrays += 1
            move(at + 1)
        else:
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise UserError(f"{path}:{line}: the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                found = line + text.count("\n", at, error.pos)
                if may_go_on and read_on():
                    continue
                raise UserError(f"{path}:{line}: not valid JSON ({error.msg}, line {found})") from None
            except ValueError as error:
                raise UserError(f"{path}:{line}: not valid JSON ({error})") from None
            if end - at > MAX_RECORD:
                raise too_long(f"{path}:{line}")
            yield arrays if inside else -line, f"{path}:{line}", value
            move(end)
    if inside:
        raise UserError(f"{path}:{line}: not valid JSON (the file ends inside an array)")


# ---- Users' files: tables


def split_cells(lines: Iterable[str], separator: str, strict: bool = False, spaced: bool = True) -> Any:
    """In a `spaced` table, the spaces after a separator belong to no cell."""
    csv.field_size_limit(MAX_RECORD)
    hidden = (line.replace("\r", STRAY_RETURN) + "\n" for line in lines)
    return csv.reader(hidden, delimiter=separator, strict=strict, skipinitialspace=spaced and separator != "\t")


def numbered(reader: Any) -> Iterator[tuple[int, list[str]]]:
    """Rows with the line, from 0, on which each starts. Blank ones are passed over."""
    start = 0
    for cells in reader:
        if "".join(cells).strip():
            yield start, [cell.replace(STRAY_RETURN, "\r") for cell in cells]
        start = reader.line_num


def find_header(lines: list[str], separator: str, known: set[str]) -> tuple[tuple[int, bool, int], int, list[str]]:
    """How well this separator explains the top of a table, and the header's line and names under it.

    The best separator finds the most `known` names, then more than one column, then the most rows of one width.
    """
    rows = {i: [cell.strip().lower() for cell in cells] for i, cells in numbered(split_cells(lines, separator))}
    rows = rows or {0: []}
    width, agreeing = Counter(map(len, rows.values())).most_common(1)[0]
    if separator == "\t" and all(len(cells) > 1 for cells in rows.values()):
        agreeing = len(lines)  # prose may have a comma on every line, but never a tab
    full = [i for i, cells in rows.items() if len(cells) == width and sum(map(bool, cells)) >= min(width, 2)]
    candidates = full[:2] + [i for i in rows if not full or i < full[0]]  # a title may stand above, even a wide one
    top = max(candidates, key=lambda i: len(known & set(rows[i])))
    return (len(known & set(rows[top])), len(rows[top]) > 1, agreeing), top, rows[top]


def table_rows(path: Path, first: int, lines: list[str], separator: str, width: int) -> dict[int, list[str]]:
    """The cells of each row, by its line."""
    # In GLUE's TSVs quotes are only text. That shows when every line has the right width, and quoting would spoil it.
    bare = {i: line.split("\t") for i, line in enumerate(lines) if line.strip()} if separator == "\t" else {}
    bare_fits = bool(bare) and all(len(cells) >= width and not any(cells[width:]) for cells in bare.values())
    spaced = lines[0].count(separator + " ") == lines[0].count(separator)
    reader = split_cells(lines, separator, strict=True, spaced=spaced)
    rows = {}
    read = 0
    try:
        for i, cells in numbered(reader):
            rows[i] = cells
            read = reader.line_num
    except csv.Error as error:
        if not bare_fits:
            raise UserError(f"{path}:{first + read}: a badly quoted or oversized cell ({error})") from None
        return bare
    if bare_fits and width > 1 and [*map(len, rows.values())] != [*map(len, bare.values())]:
        return bare
    for i, cells in rows.items() if separator == "\t" and width > 1 else []:
        swallowed = [line.split("\t") for cell in cells for line in cell.split("\n")[1:-1]]
        if any(len(row) == width and all(row) for row in swallowed):
            raise UserError(f"{path}:{first + i}: a quote opens a cell that takes in the rows below; remove it")
    return rows


def read_table(path: Path, first: int, lines: list[str], columns: Collection[str]) -> Iterator[Row]:
    """`first` is the number of the first of these lines in the file."""
    known = {name.strip().lower() for name in columns}
    headless = bool(known) and all(name.isdigit() for name in known)
    with blame(f"{path}: an oversized cell"):
        headers = {mark: find_header(lines[:100], mark, set() if headless else known) for mark in "\t;,|"}
    separator = max(headers, key=lambda mark: headers[mark][0])
    _, top, names = headers[separator]
    if top:
        say(f"warning: {path}: taking what stands above line {first + top} for a title")
    first += top
    if headless:
        names = [str(i) for i in range(len(names))]
    twice = [name for name in names if name and names.count(name) > 1]
    if twice:
        raise UserError(f"{path}:{first}: two columns are named {twice[0]!r}; is the header missing?")

    headings = below = 0
    for i, cells in table_rows(path, first, lines[top:], separator, len(names)).items():
        if not headless and (i == 0 or len(names) > 1 and [cell.strip().lower() for cell in cells] == names):
            headings += 1
        elif "".join(cells[len(names) :]).strip():
            raise UserError(f"{path}:{first + i}: {len(cells)} cells under {len(names)} columns; quote the text")
        else:
            row = Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, f"{path}:{first + i}")
            row.blanks_above = i - below
            yield row
        below = i + 1 + "".join(cells).count("\n")
    if headings > 1:
        say(f"warning: {path}: dropped {headings - 1:,} repeats of the header")
