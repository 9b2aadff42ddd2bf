"""Tokenising users' text."""

import json
import re
from collections import Counter
from typing import Any

from common import warn
from nanokit.console import listing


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
    if not tokenizer.is_fast:
        return json.dumps(tokenizer.get_vocab())
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    return json.dumps(settings | dict(truncation=None, padding=None))  # each call sets those two anew
