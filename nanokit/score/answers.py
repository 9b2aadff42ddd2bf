"""Scores of short answers."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable


def words(text: str, ignored: str = "a an the") -> list[str]:
    """As SQuAD compares answers."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in bare.split() if word not in ignored.split()]


def exact_words(text: str) -> list[str]:
    """For a user's own answers, where 3.5 is not 35 and -5 is not 5."""
    return re.findall(r"-?\d+(?:[.,:/]\d+)*|\w+|[^\w\s.,!?]", unicodedata.normalize("NFC", text).lower())


def token_f1(answer: str, gold: str, split: Callable[[str], list[str]] = words) -> float:
    ours = Counter(split(answer))
    theirs = Counter(split(gold))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0
