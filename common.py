"""What the loops stand on: messages, DDP setup, the scaler, example order, the learning rate, and checkpoints."""

from __future__ import annotations

import argparse
import atexit
import ctypes
import functools
import hashlib
import importlib
import io
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from glob import glob
from pathlib import Path
from typing import IO, Any, TypedDict, TypeVar

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

T = TypeVar("T")
Args = argparse.Namespace
Saved = dict[str, Any]  # a checkpoint or an export, in memory
VERSION = "0.5.0"  # raise it with each release of the source: it tells an upgrade from a user's edit
FORMAT = 1  # of checkpoints and exports
DTYPES = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16)

# ---- Messages, and how a command ends

WARNED: set[str] = set()  # by this command
RECORDINGS: list[list[str]] = []  # see `recording`
SIGNALS: set[int] = set()  # that have asked it to stop
CLEANUP = ExitStack()  # closed when it ends


class UserError(Exception):
    """A mistake that the user can fix. It is shown without a traceback."""


class InputChanged(UserError):
    """The data, the base model or another input is not the one that the run in --out was trained on."""


class Requeue:
    """A repeated --restart resumes, so that a requeued job loses nothing. That is, unless an input has changed."""

    is_assumed = False  # the command resumes in spite of its --restart
    is_ruled_out = False  # it has found a changed input, and now starts anew


def say(message: str) -> None:
    for messages in RECORDINGS:
        messages.append(message)
    if rank() == 0:
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    """Of what the user may well mean. Once, however often its cause is met."""
    if message not in WARNED:
        WARNED.add(message)
        say(f"warning: {message}")


@contextmanager
def recording() -> Iterator[list[str]]:
    """What is said meanwhile."""
    RECORDINGS.append([])
    try:
        yield RECORDINGS[-1]
    finally:
        RECORDINGS.pop()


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


def progress(items: Iterable[T], name: str) -> Iterator[T]:
    """A bar on a terminal, and a plain line each half minute elsewhere."""
    began = shown = time.monotonic()
    has_bar = rank() == 0 and sys.stderr.isatty()
    has_lines = rank() == 0 and not has_bar
    for done, item in enumerate(tqdm(items, name, leave=False, disable=not has_bar)):
        if has_lines and done and time.monotonic() - shown > 30:
            shown = time.monotonic()
            line = f"{name}: {done:,}"
            if isinstance(items, Collection):
                seconds_left = (shown - began) * (len(items) / done - 1)
                line += f" of {len(items):,}, {tqdm.format_interval(seconds_left)} left"
            print(line, file=sys.stderr)
        yield item


@contextmanager
def noting_signals() -> Iterator[None]:
    """Meanwhile SIGTERM and Ctrl-C only ask for a stop: see `interrupted`."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for code in (signal.SIGTERM, signal.SIGINT):
                usual = signal.signal(code, lambda code, _: SIGNALS.add(code))
                handlers.callback(signal.signal, code, usual)
        yield


def interrupted() -> bool:
    """Whether any rank was asked to stop."""
    return total(len(SIGNALS)) > 0


def entry_point() -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorates main(): a user's mistake becomes one message and exit code 1."""

    def decorate(main: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(main)
        def command(*args: Any, **kwargs: Any) -> T:
            Requeue.is_assumed = Requeue.is_ruled_out = False
            with ending_cleanly():
                try:
                    return main(*args, **kwargs)
                except InputChanged:
                    if not Requeue.is_assumed:
                        raise
                say("an input has changed since this command began the run, so --restart starts anew")
                Requeue.is_ruled_out = True
                CLEANUP.close()
                return main(*args, **kwargs)

        return command

    return decorate


@contextmanager
def ending_cleanly() -> Iterator[None]:
    WARNED.clear()
    SIGNALS.clear()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # generated text, whatever the locale
    try:
        with CLEANUP:
            yield
        sys.stdout.flush()
        if signal.SIGINT in SIGNALS:  # the run has saved, and whoever started it should stop too
            raise KeyboardInterrupt
        if signal.SIGTERM in SIGNALS:
            raise SystemExit(128 + signal.SIGTERM)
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


# ---- DDP setup

DISK_DELAY = 90  # seconds. On NFS, a node may not see another's new file for a minute
INSTALL_TORCH = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/"


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def setup(args: Args) -> torch.device:
    """Choose the device, join the process group and seed."""
    from transformers import logging

    device = torch.device("cpu")
    if args.device != "cpu" and not args.export and has_gpu(args):  # a merged model may not fit the GPU
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"there is no GPU {device.index}: lower --nproc_per_node, or pass --device cpu")
        try_gpu(device)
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
    """A GPU that this torch can't use is an error. torch itself would only warn, and leave us on the CPU."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and (complaints or torch.cuda.device_count() or os.path.exists("/dev/nvidia0")):
        problem = f"there is a GPU, but torch {torch.__version__} can't use it or its driver"
        advice = f"update the driver or, for a GPU before Blackwell, run `{INSTALL_TORCH}cu126`"
        raise UserError(f"{problem}: {advice}, or pass --device cpu")
    return args.device == "cuda"


def try_gpu(device: torch.device) -> None:
    """A wheel may see a GPU and have no kernels for it: cu130 has none for a V100, and cu126 none for Blackwell."""
    with blame(f"can't use GPU {device.index} (see nvidia-smi, or pass --device cpu)"):
        torch.cuda.set_device(device)
        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            wheel = "cu130" if torch.cuda.get_device_capability(device) >= (10, 0) else "cu126"
            problem = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
            raise UserError(f"{problem}: run `{INSTALL_TORCH}{wheel}`, or pass --device cpu") from None


def join_ranks(device: torch.device) -> None:
    # Imported any later, this module keeps the group in its default arguments. gloo's threads then outlive
    # destroy_process_group, and now and then abort a finished run while Python shuts down.
    importlib.import_module("torch.distributed.nn")

    timeout = timedelta(hours=6)  # the others wait while rank 0 tokenises
    store = next(dist.rendezvous("env://", timeout=timeout))[0]
    store = dist.PrefixStore(name_of_attempt(store), store)  # after a restart the store still has the old keys
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # host numbers never wait for the GPU
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world(), timeout=timeout)
    atexit.register(dist.destroy_process_group)


def name_of_attempt(store: Any) -> str:
    """Rank 0 draws it, and tells whichever processes are alive now. A count of restarts would differ between ranks."""
    me = uuid.uuid4().hex
    if rank() > 0:
        store.set(f"process of rank {rank()}", me)
        attempt = store.get(f"attempt of {me}").decode()
        store.add(f"ranks in {attempt}", 1)
        return attempt
    while store.add(f"ranks in {me}", 0) < world() - 1:
        for other in range(1, world()):
            process = store.get(f"process of rank {other}").decode()
            store.set(f"attempt of {process}", me)
        time.sleep(0.05)
    return me


def keep_freed_memory() -> None:
    """For the next tensor, as CUDA's allocator does. glibc would hand it back, and fault it in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


def data_parallel(model: Any) -> nn.Module:
    """The model as the loop calls it. Evaluation and checkpoints use the bare one."""
    if world() == 1:
        return model
    # DDP waits for every weight's gradient, unless it is told of towers for images or of layers dropped at random.
    has_towers = any(re.search("vision|visual|audio", name) for name, _ in model.named_modules())
    drops_layers = any(value for name, value in model.lm.config.to_dict().items() if name.endswith("layerdrop"))
    has_unused = has_towers or drops_layers
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=has_unused, gradient_as_bucket_view=True)


def sync_gradients(model: nn.Module, now: bool) -> AbstractContextManager[Any]:
    """Ranks exchange gradients only in a step's last micro-batch."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and not now:
        return model.no_sync()
    return nullcontext()


def summed(tensor: Any) -> Tensor:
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
    if errors := gather(errors):
        raise UserError(errors[0])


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


def choose_dtype(args: Args, device: torch.device, allow_fp16: bool = True) -> str:
    """What --dtype auto means here."""
    if args.dtype != "auto":
        return args.dtype
    if device.type != "cuda":
        return "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp16" if allow_fp16 else "fp32"


def grad_scaler(args: Args, device: torch.device) -> torch.amp.GradScaler:
    """It does nothing except in fp16."""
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


# ---- A step's examples, dropout and learning rate: functions of the seed and the step (from 1), so none is saved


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


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


HOOKING = threading.Lock()  # torch numbers its hooks with a plain counter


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


# ---- Checkpoints

EXPORT_FLAGS = "run.json"
EXPORT_TENSORS = "trained.safetensors"
PLACES = ["model", "model_cfg", "config", "tokenizer", "data", "val_data", "filler", "init_from"]  # may be paths
STATE_FILE = "run_state.json"
MOVING = "earlier/.moving.json"  # the files that are on their way to earlier/: see `Run.set_aside`


class State(TypedDict, total=False):
    """What a folder is, and how far its run has come. It is empty for a folder that we have never written to."""

    phase: str  # "scored" if it is no run's; else "training", then "ended", and "extended" while it trains further
    command: list[str]  # that began the run
    is_demo: bool
    source: str  # a fingerprint of the code that trains it
    wrote: dict[str, str]  # fingerprints of files that the run replaces, as long as nobody has touched them


def read_state(folder: Path) -> State:
    if not (folder / STATE_FILE).exists():
        return upgrade_state(folder)
    with blame(f"{folder / STATE_FILE} is damaged or is not ours (move it, or change --out)"):
        state = json.loads((folder / STATE_FILE).read_bytes())
        return {"phase": state["phase"], **state}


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
    if os.path.isfile(run):
        return Path(run)
    names = ["best.pt", "last.pt", EXPORT_FLAGS, "moe_config.json"]
    return next((Path(run, name) for name in names if Path(run, name).is_file()), None)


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
        saved = upgrade(saved, path)
    if script:
        check_script(saved, path, [script])
    return saved


def check_script(saved: Saved, path: str | Path, scripts: list[str]) -> None:
    if saved["script"] not in scripts:
        authors = f"{saved['script']}.py, not {scripts[0]}.py"
        raise UserError(f"{path} was written by {authors}: choose another --out, and start from it with --init_from")


def read_export(path: Path) -> Saved:
    saved = json.loads(path.read_text(encoding="utf-8"))
    if path.name != EXPORT_FLAGS:
        return saved  # `upgrade` finds its tensors
    for name in PLACES:
        if str(saved["args"].get(name)).startswith("./"):
            saved["args"][name] = os.path.abspath(path.parent / saved["args"][name])
    check_export(path.parent, saved)
    tensors = {}
    if EXPORT_TENSORS in saved["files"]:
        tensors = safetensors.torch.load_file(path.with_name(EXPORT_TENSORS))
    ours = saved.get("in_stock_files", {})  # our names for the tensors there that --model doesn't load
    for shard in path.parent.glob("model*.safetensors"):
        with safetensors.safe_open(shard, "pt") as file:
            tensors |= {ours[name]: file.get_tensor(name) for name in file.keys() if name in ours}
    return saved | dict(model=tensors)


def check_export(folder: Path, saved: Saved) -> None:
    """The files that hold its model must be there, and be the ones that were written."""
    for name in saved["files"]:
        if not re.fullmatch(r"config\.json|.*\.safetensors.*", name):
            continue
        problem = f"{folder} is a damaged export (copy it again, or export the run to a new folder): {name}"
        if not (folder / name).exists():
            raise UserError(f"{problem} is missing")
        with blame(f"{problem} can't be read"):
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            else:
                safetensors.safe_open(folder / name, "pt")
        if saved.get("samples", {}).get(name) not in (None, sampled([folder / name])):
            raise UserError(f"{problem} has changed")


def upgrade(saved: Saved, path: Path) -> Saved:
    """What any release saved, in today's form. Only this and the next five know that there were releases."""
    if saved.get("version") == VERSION:
        return saved
    if "version" not in saved:
        saved = upgrade_from_0_1(saved, path)
    drop_tasks(saved)
    drop_moved_flags(saved)
    saved["args"].pop("cache_dir", None)
    saved["args"].setdefault("split_seed", saved["args"].get("seed", 0))  # up to 0.4.0, --seed drew the split too
    saved["notes"].pop("source", None)  # today's code differs from it, and that is no edit
    saved["examples_may_differ"] = True  # from those that today's rules make of the same files
    last = path.with_name("last.pt")
    if "data" not in saved and last.exists():  # best.pt didn't have that fingerprint
        with suppress(Exception):
            saved["data"] = torch.load(last, map_location="cpu", weights_only=True, mmap=True)["data"]
    return saved


def drop_tasks(saved: Saved) -> None:
    """Up to 0.4.0, --focus and --spaced changed how questions were trained. Neither is part of the model."""
    args = saved["args"]
    if "input_size" not in args:  # by its flags, since a copy of a script may have any name
        return
    for name in ("focus", "spaced"):
        if not args.get(name):  # a run that used one keeps it, and is told that it is gone
            args.pop(name, None)
    also = saved.get("also", {})
    also.pop("task", None)
    if "accuracy" in also:  # there was one for each task
        also["accuracy"] = also["accuracy"].mean().view(1)


def drop_moved_flags(saved: Saved) -> None:
    """Up to 0.4.0 every run had the flags and the loop state of today's examples. A run that used them keeps them."""
    args = saved["args"]
    unused: dict[str, Any] = dict(key_width=64, exact_writes=False, story_warmup=0, hurry=0, decoys=0)
    unused |= dict(filler=None, question=None, experts_from=None, requests=None)
    if args.get("memory") == "associative" or any(args.get(name, off) != off for name, off in unused.items()):
        return
    for name in unused:
        args.pop(name, None)
    if "input_size" in args:  # by its flags, since a copy of a script may have any name
        saved.get("also", {}).pop("accuracy", None)


def earlier_fingerprints(args: Args) -> list[str]:
    """Up to 0.4.0 a base was known by the bytes of all its safetensors files, even of one that isn't loaded."""
    folder = base_folder(args)
    return [sampled(weight_files(folder)), sampled(sorted(folder.glob("*.safetensors")))]


def upgrade_state(folder: Path) -> State:
    """Releases up to 0.3.0 recorded none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        is_demo = not (config["args"]["data"] or config["args"].get("datasets"))
        phase = "ended" if (folder / "results.json").exists() else "training"
        return State(phase=phase, command=config.get("command", []), is_demo=is_demo)
    with suppress(OSError), open(folder / "evaluations.jsonl", "rb") as file:
        if file.readline().startswith(b'{"command"'):
            return State(phase="scored")
    return State()


def upgrade_from_0_1(saved: Saved, path: Path) -> Saved:
    if path.name == "moe_config.json":  # moe_sft's own export/
        lora = safetensors.torch.load_file(path.with_name("adapter_model.safetensors"))
        experts = safetensors.torch.load_file(path.with_name("experts.safetensors"))
        lora = {name.replace(".language_model.", "."): tensor for name, tensor in lora.items()}
        tensors = {"lm." + name.replace(".weight", ".default.weight"): tensor for name, tensor in lora.items()}
        tensors |= {f"lm.base_model.model.experts.{name}": tensor for name, tensor in experts.items()}
        saved = {"script": "moe_sft", "step": 0, "extra": {}, "model": tensors, **saved}

    meant: dict[str, Any] = dict(frozen_dtype="fp32")  # by a flag that was missing
    if "input_size" in saved["args"]:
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
    needs_weights = bool(weights.keys() - tensors.keys())
    for part in base_differences(saved["notes"], model.args, tokenizer):
        if part != "weights" or needs_weights:
            what = f"the {part} of {model.args.model or 'this run'} changed after the run was trained"
            raise InputChanged(f"{what}: put the old files back, or train from the start with --restart")
    places = weights | named_buffers(model)
    loaded = saved.get("stock_prefix") or ()  # an export's stock files came in with --model
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    missing = [name for name in trained if name not in tensors and not name.startswith(loaded)]
    misfits = [name for name in tensors if name not in places or places[name].shape != tensors[name].shape]
    advice = "use the flags and the script of the run that saved it"
    if misfits:
        raise UserError(f"the saved tensor {misfits[0]} doesn't fit this model: {advice}")
    if missing and not allow_new:
        raise UserError(f"the saved tensor {missing[0]} is missing: {advice}")
    if missing:
        say(f"{len(missing)} trained tensors are not in --init_from and start afresh, such as {missing[0]}")
    for name, tensor in tensors.items():
        places[name].data.copy_(tensor)


# ---- Fingerprints: an input is known by its content, and never by its path

NO_SETTING = "^_|version|dtype|architectures|auto_map|use_cache|dropout|pdrop|token_id"  # these keys change no output


def describe_base(args: Args, tokenizer: Any) -> dict[str, Any]:
    """Fingerprints of what a run depends on and doesn't save."""
    found: dict[str, Any] = dict(tokenizer=digest(sorted(tokenizer.get_vocab().items())))
    if args.model:
        folder = base_folder(args)
        found["base"] = describe_weight_files(folder)
        with blame(f"can't read the config of {args.model}"):
            config = json.loads((folder / "config.json").read_bytes())
        plain = {name: value for name, value in config.items() if not isinstance(value, dict) or "rope" in name}
        found["settings"] = {name: value for name, value in plain.items() if not re.search(NO_SETTING, name)}
    return found


def base_differences(notes: Mapping[str, Any], args: Args, tokenizer: Any) -> list[str]:
    """The parts of --model that are not those that a checkpoint's `notes` describe."""
    found = describe_base(args, tokenizer)
    parts = []
    if notes.get("tokenizer", found["tokenizer"]) != found["tokenizer"]:
        parts.append("tokenizer")
    if args.model and notes.get("base", found["base"]) not in [found["base"], *earlier_fingerprints(args)]:
        parts.append("weights")
    for name, value in found.get("settings", {}).items():
        if notes.get("settings", {}).get(name, value) != value:
            parts.append(f"setting {name} in config.json")
    return parts


def base_folder(args: Args) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if Path(args.model).is_dir():
        return Path(args.model)
    caches = vars(args).get("hub_cache"), None
    configs = (try_to_load_from_cache(args.model, "config.json", cache) for cache in caches)
    return Path(next(filter(None, configs), "")).parent


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers loads."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            return sorted({folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()})
    return []


def describe_weight_files(folder: Path) -> str:
    """It is the same however the weights are sharded."""
    files = weight_files(folder)
    if any(file.suffix == ".bin" for file in files):
        return sampled(files)
    samples: dict[str, str] = {}
    for file in files:
        with safetensors.safe_open(file, "pt") as tensors:
            samples |= {name: describe_tensor(tensors.get_tensor(name)) for name in tensors.keys()}
    return digest(sorted(samples.items()))


def describe_tensor(tensor: Tensor) -> str:
    """From the starts of eight stretches, so that little of a large one is read from the disk."""
    sample = torch.cat([stretch[:256] for stretch in tensor.flatten().tensor_split(8)])
    return digest(list(tensor.shape), sample.float().numpy())


def describe_checkpoint(saved: Saved, path: Path) -> str:
    """Of the weights in a checkpoint or an export."""
    own = sorted((name, describe_tensor(tensor)) for name, tensor in saved["model"].items())
    return digest(own, describe_weight_files(path.parent) if path.suffix == ".json" else "")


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


def is_gone(value: Any) -> bool:
    """Whether a flag's value is a local path that is there no more."""
    is_path = isinstance(value, str) and os.path.isabs(value)
    return is_path and not os.path.exists(value) and not glob(value, recursive=True)
