"""A run's logs: the console, metrics.jsonl and TensorBoard."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import Args, blame, rank, say, together, total
from nanokit.console import CLEANUP, time_left


class Log:
    """A row of numbers goes to the console, to metrics.jsonl and, if asked, to TensorBoard."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.board: Any = None
        self.restart_clock()
        self.began = self.clock, 0  # the time and the step at which this process started to train

    def open_board(self, step: int) -> None:
        with together(), blame("--tensorboard needs `pip install tensorboard`"):
            if self.args.tensorboard and rank() == 0:
                from torch.utils.tensorboard import SummaryWriter

                board = SummaryWriter(str(Path(self.args.out, "tensorboard")), purge_step=step + 1)
                self.board = CLEANUP.enter_context(board)

    def begin(self, step: int) -> None:
        self.restart_clock()
        self.began = self.clock, step

    def restart_clock(self) -> None:
        self.clock = time.perf_counter()
        self.tokens = 0.0  # since then

    def training_row(self, loss: Tensor, lr: float, grad_norm: Tensor) -> dict[str, float]:
        row = dict(loss=total(loss.item())[0], lr=lr, grad_norm=grad_norm.item())
        row["tokens_per_s"] = round(self.tokens / (time.perf_counter() - self.clock), 1)
        if loss.is_cuda:
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 2**30
        return row

    def write(self, step: int, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        cells = [f"step {step}", *(f"{name} {value:.5g}" for name, value in numbers.items())]
        since, first = self.began
        if first < step < self.args.steps and not sys.stderr.isatty():  # a terminal has the bar
            cells.append(time_left(time.perf_counter() - since, step - first, self.args.steps - first))
        say(" | ".join(cells))
        append(Path(self.args.out, "metrics.jsonl"), {"step": step} | row)
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, step)


def append(path: Path, row: dict[str, Any]) -> None:
    with together(), blame(f"can't write to {path} (check the free space; earlier saves are intact)"):
        if rank() == 0:
            with open(path, "ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                is_torn = file.read(1) not in (b"", b"\n")  # by a kill
                file.write(b"\n" * is_torn + strict_json(row).encode() + b"\n")


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text().splitlines() if path.is_file() else []:
        with suppress(ValueError):  # a kill may have torn it
            yield json.loads(line)


def strict_json(row: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))  # NaN and Infinity become null
