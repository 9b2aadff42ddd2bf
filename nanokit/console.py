"""What a command shows while it works, and how it stops."""

import atexit
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

from common import T, UserError, listening, rank, total

STOP = threading.Event()  # set by SIGTERM and Ctrl-C
CTRL_C = threading.Event()
CLEANUP = ExitStack()  # closed when main() ends


def listing(names: Iterable[Any], most: int = 6) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def time_left(seconds: float, done: int, count: int) -> str:
    return f"{tqdm.format_interval(seconds * (count - done) / done)} left"


def progress(items: Iterable[T], name: str) -> Iterator[T]:
    """A bar on a terminal, and a plain line each half minute elsewhere."""
    began = shown = time.monotonic()
    for done, item in enumerate(tqdm(items, name, leave=False, disable=rank() > 0 or not sys.stderr.isatty())):
        if done and time.monotonic() - shown > 30 and rank() == 0 and not sys.stderr.isatty():
            shown = time.monotonic()
            line = f"{name}: {done:,}"
            if isinstance(items, Collection):
                line += f" of {len(items):,}, {time_left(shown - began, done, len(items))}"
            tqdm.write(line, file=sys.stderr)  # not by `say`, or a cache would say it again
        yield item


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


def ask_to_stop(code: int, frame: Any) -> None:
    STOP.set()
    if code == signal.SIGINT:
        CTRL_C.set()


@contextmanager
def stopping_gently() -> Iterator[None]:
    """Within it, SIGTERM and Ctrl-C only ask for a stop."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for code in (signal.SIGTERM, signal.SIGINT):
                handlers.callback(signal.signal, code, signal.signal(code, ask_to_stop))
        yield


def interrupted() -> bool:
    """Whether any rank was asked to stop."""
    return total(STOP.is_set())[0] > 0
