"""What all four loops stand on: DDP setup, the scaler, and checkpoints. The rest of the plumbing is in nanokit/."""

from __future__ import annotations

import argparse
import atexit
import ctypes
import importlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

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
    wants_cuda = args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available())
    if wants_cuda and not vars(args).get("export"):  # a merged model may not fit the card that trained it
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


def keep_freed_memory() -> None:
    """For the next tensor, as CUDA's allocator does. glibc would hand it back, and fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """The model as the loop calls it. Evaluation and checkpoints use the bare one."""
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


def read_export(path: Path) -> dict[str, Any]:
    from safetensors import safe_open
    from safetensors.torch import load_file

    saved = json.loads(path.read_text())
    for name, value in saved["args"].items():
        if name not in saved["texts"] and isinstance(value, str) and value.startswith("./"):
            saved["args"][name] = os.path.abspath(path.parent / value)
    tensors = load_file(path.with_name(EXPORT_TENSORS)) if EXPORT_TENSORS in saved["files"] else {}
    ours = saved.get("in_stock_files", {})  # our names for the tensors there that --model doesn't load
    for shard in path.parent.glob("model*.safetensors") if ours else []:
        with safe_open(shard, "pt") as file:
            tensors |= {ours[name]: file.get_tensor(name) for name in file.keys() if name in ours}
    if len(tensors) < len(ours):
        raise UserError(f"{path.parent} is not a whole export: a weight file is missing")
    return saved | dict(model=tensors)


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
        for head in vars(places[name]).get("untied", []):  # the fp32 head of a frozen model in half precision
            head.data.copy_(places[name])


def restore(model: nn.Module, saved: dict[str, Any], allow_new: bool = False) -> None:
    """Load a checkpoint or an export. The weights in an export's stock files came in with --model."""
    stock = saved.get("stock_prefix", ())  # a checkpoint has none, and no name starts with ()
    loaded = {name: weight for name, weight in named_weights(model).items() if name.startswith(stock)}
    load_weights(model, loaded | saved["model"], allow_new)


# ---- Messages

LISTENERS: list[list[str]] = []  # each list collects what is said


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


def say(message: str, once: bool = False) -> None:
    """`once` a command, however often its cause is met."""
    if rank() == 0:
        if not (once and LISTENERS and message in LISTENERS[0]):
            tqdm.write(message, file=sys.stderr)
        for heard in LISTENERS:
            heard.append(message)


def warn(message: str) -> None:
    say(f"warning: {message}", once=True)


@contextmanager
def listening() -> Iterator[list[str]]:
    LISTENERS.append([])
    try:
        yield LISTENERS[-1]
    finally:
        LISTENERS.pop()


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


if not TYPE_CHECKING:  # so that mypy still sees typos

    def __getattr__(name: str) -> Any:
        """Names that have moved to nanokit/."""
        from nanokit import released

        return released.forwarder("common", globals())(name)
