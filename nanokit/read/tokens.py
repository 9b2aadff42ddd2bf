"""Tokenising users' text, and the token cache."""

from __future__ import annotations

import fcntl
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from common import Args, UserError, atomic, blame, gather, listening, rank, say, together, warn
from nanokit.console import listing, progress
from nanokit.paths import digest
from nanokit.read.records import holds_rows, is_documents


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
            warn(f"{title} spells out special tokens, which are read as plain text: {counts}")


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
                warnings.write_bytes("\n".join(heard).encode())
        elif warnings.exists():  # what reading the data found is still true
            for line in warnings.read_text(encoding="utf-8").splitlines():
                warn(line.removeprefix("warning: "))
    if not all(gather([path.exists()])):
        raise UserError(f"only some ranks see {path}: it must be on a disk that all nodes share")
    return path


def cached_tokens(sources: Sequence[Any], tokenizer: Any, settings: Any, content: Iterable[bytes], args: Args) -> Any:
    """The int32 tokens in `content`, memory-mapped. They depend on the sources, the tokenizer and the `settings`."""
    kinds = [(holds_rows(source), is_documents(source)) for source in sources]  # a name may change how bytes are read
    path = cached(digest(*sources, kinds, tokenizer_identity(tokenizer), settings) + ".int32", content, args)
    return np.memmap(path, np.int32, "r") if path.stat().st_size else np.zeros(0, np.int32)
