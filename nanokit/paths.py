"""What a path stands for, and its fingerprint."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import blame

SPLITS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test"}
PACKED = r"(?:\.(?:gz|bz2|xz|zst|zstd))?$"  # how a compressed file's name may end
LEDGER = ".written"  # lists the names in a folder that are the run's own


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


def split_of(name: str) -> str | None:
    """The last split that a name speaks of: blood_test_train.csv is for training."""
    words = re.split(r"[\W_]", name.lower())
    named = [split for word in words for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)]
    return named[-1] if named else None


def is_one_split(data: str) -> bool:
    """Whether --data names its examples, and not a place where splits are to be found."""
    if os.path.isdir(data):
        return not any(split_of(path.name) for path in Path(data).rglob("*"))
    return os.path.isfile(data) or is_glob(data) or data.count(":") >= 2


def written_by_runs(folder: Path) -> set[Path]:
    """The files that our own runs wrote, anywhere below a folder."""
    ours: set[Path] = set()
    for ledger in folder.rglob(LEDGER):
        for pattern in [*ledger.read_text(encoding="utf-8").splitlines(), "cache/*", "earlier/**/*", "tensorboard/*"]:
            ours.update(ledger.parent.glob(pattern))
    return ours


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
