"""Functions of the seed and the step, which need no saved state, and a batch's arrays. Steps count from 1."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import Args, T, rank, world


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
