"""RMT's batches: windows of a corpus, questions hidden in a book, and the demo's pass keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common import Args, UserError
from nanokit import released
from nanokit.steps import order

BLANK = 0  # the token that stands for no text
TURNS = [0, 2, 1, 3]  # in which a sorted pool's batches are taken


class Example(NamedTuple):
    """A text that ends in a question and its answer. Its pieces are views, so its length costs no memory."""

    pieces: list[np.ndarray]
    answer: int  # tokens at the end, which are the scored ones

    def tokens(self, low: int, high: int) -> np.ndarray:
        """Places before and after the text hold BLANK."""
        tokens = np.full(high - low, BLANK, np.int64)
        start = 0
        for piece in self.pieces:
            first = max(low, start)
            last = min(high, start + len(piece))
            if first < last:
                tokens[first - low : last - low] = piece[first - start : last - start]
            start += len(piece)
        return tokens


class Windows(NamedTuple):
    """A batch, as places to read from. A corpus's windows are alike, so nothing is padded."""

    ids: np.ndarray  # (B,) where each starts in a corpus, or which question it asks
    length: int
    history: int  # leading positions that are read but not scored
    examples: Sequence[Example] = ()
    spans: np.ndarray | None = None  # (B, 3): where each example begins, where its scoring does, and where it ends

    @property
    def scored(self) -> int:
        if self.spans is None:
            return len(self.ids) * (self.length - self.history)
        return sum(example.answer for example in self.examples)

    def split(self, size: int, long_apart: bool = False) -> list[Windows]:
        if long_apart:
            return [part for windows in self.split(size) for part in windows.passes()]
        parts = [slice(i, i + size) for i in range(0, len(self.ids), size)]
        if self.spans is None:
            return [self._replace(ids=self.ids[part]) for part in parts]
        return [spanning(self.ids[part], self.examples[part], self.spans[part]) for part in parts]

    def passes(self) -> list[Windows]:
        """A batch costs as if all of its rows were the longest, so rows far longer than the rest go apart."""
        if self.spans is None:
            return [self]
        lengths = self.spans[:, 2] - self.spans[:, 0]
        is_long = lengths > 4 * np.sort(lengths)[(len(lengths) - 1) // 2] + 512
        if not is_long.any():
            return [self]
        parts = []
        for rows in (np.flatnonzero(~is_long), np.flatnonzero(is_long)):
            parts += spanning(self.ids[rows], [self.examples[i] for i in rows.tolist()], self.spans[rows]).passes()
        return parts


def spanning(ids: np.ndarray, examples: Sequence[Example], spans: np.ndarray) -> Windows:
    spans = spans - spans[:, 0].min()
    return Windows(ids, int(spans[:, 2].max()), int(spans[:, 1].min()), examples, spans)


class Corpus:
    """A text, read in windows. Here and below, `size` is the number of tokens in a segment."""

    def __init__(self, tokens: np.ndarray, args: Args, size: int = 0) -> None:
        self.tokens = tokens
        self.args = args
        self.size = size or released.stock_segment_length(args)

    def sample(self, n: int, start: int, count: int) -> Windows:
        """Training windows of n segments, from place `start` of the seeded order."""
        length = n * self.size
        stride = length if self.args.sum_loss else self.size
        windows = (len(self.tokens) - 1 - length) // stride + 1
        picks = order(windows, self.args.seed, start, count)
        return Windows(picks * stride, length, length - stride)

    def cover(self, n: int) -> Iterator[Windows]:
        """Windows that score each token once. The first have less history, and the last may be short."""
        end = len(self.tokens) - 1
        length = n * self.size
        stride = length if self.args.sum_loss else self.size
        if self.args.stream:
            stride = end
        scored_from = np.arange(0, end, stride)
        starts = np.maximum(scored_from - max(length - stride, 0), 0)
        shapes = zip(np.minimum(scored_from + stride, end) - starts, scored_from - starts, starts, strict=True)
        for (length, history), group in itertools.groupby(shapes, lambda window: window[:2]):
            yield Windows(np.array([window[2] for window in group]), int(length), int(history))

    def read(self, windows: Windows, low: int, high: int) -> np.ndarray:
        at = windows.ids[:, None] + np.arange(low, high)
        return np.where(at < 0, BLANK, self.tokens[at.clip(0)]).astype(np.int64)


class Book:
    """Filler, read as a ring."""

    def __init__(self, tokens: np.ndarray, ends_sentence: np.ndarray | None = None) -> None:
        self.tokens = np.asarray(tokens)
        self.starts = np.zeros(1, int) if ends_sentence is None else sentence_starts(self.tokens, ends_sentence)

    def between(self, low: int, high: int) -> list[np.ndarray]:
        size = len(self.tokens)
        return [self.tokens[max(low - lap, 0) : high - lap] for lap in range(low // size * size, high, size)]

    def hide(self, sentences: list[np.ndarray], length: int, rng: np.random.Generator) -> list[np.ndarray]:
        """`length` tokens of the book with these sentences, in their order, at random boundaries of its own.

        The comments follow a book of 10 tokens whose sentences start at 0, 4 and 7, a length of 9, and two sentences.
        """
        size = len(self.tokens)
        count = len(self.starts)
        first = int(rng.integers(count))  # say 2
        low = int(self.starts[first])  # 7, so the stretch is 7 to 16
        laps, rest = divmod(low + length, size)  # it ends after 1 lap and 6 tokens
        after_last = laps * count + np.searchsorted(self.starts, rest, side="right")  # 5: sentences 2, 3, 4
        drawn = np.sort(rng.integers(first, after_last, len(sentences)))  # say 3 4
        laps_of_picks, picks = np.divmod(drawn, count)  # the book's sentences 0 and 1, in its second lap
        places = [low, *(laps_of_picks * size + self.starts[picks]).tolist(), low + length]  # 7 10 14 16
        pieces = self.between(low, places[1])
        for sentence, start, end in zip(sentences, places[1:], places[2:], strict=False):
            pieces += [sentence, *self.between(start, end)]
        return pieces


def sentence_starts(tokens: np.ndarray, ends_sentence: np.ndarray) -> np.ndarray:
    """`ends_sentence` is true for the tokens of the vocabulary that do."""
    blocks = range(0, len(tokens) - 1, 2**20)
    found = [low + 1 + np.flatnonzero(ends_sentence[tokens[:-1][low : low + 2**20]]) for low in blocks]
    return np.concatenate([[0], *found])


class Record(NamedTuple):
    context: np.ndarray
    question: np.ndarray
    answer: np.ndarray  # with its end token

    @property
    def key(self) -> int:
        """Equal for equal inputs."""
        return hash(self.context.tobytes() + self.question.tobytes())


class Asked(Record):
    """A record, with what scoring needs beside its tokens."""

    golds: list[str]  # all of its right answers
    file: str  # its file's name, where a split has several


class Questions:
    """Questions about texts, which a book may lengthen to n segments. Each starts with a fresh memory."""

    def __init__(
        self,
        records: list[Record],
        book: Book | None,
        ends_sentence: np.ndarray,
        args: Args,
        size: int = 0,
        start: Sequence[int] = (),
    ) -> None:
        self.start = np.array(start, np.int32)  # before each text
        self.records = records
        self.book = book
        self.ends_sentence = ends_sentence
        self.args = args
        self.size = size or released.stock_segment_length(args)
        self.count = len(records)
        self.longest = max((sum(map(len, record)) for record in records), default=0)
        self.by_length = np.argsort([len(record.context) for record in records], kind="stable")

    def example(self, i: int, length: int, seed: list[int]) -> Example:
        """Of `length` positions, unless there is no book or the record is longer."""
        context, question, answer = self.records[i]
        room = length + 1 - len(self.start) - len(context) - len(question) - len(answer)
        if not self.book or room <= 0:
            return Example([self.start, context, question, answer], len(answer))
        sentences = np.split(context, sentence_starts(context, self.ends_sentence)[1:])
        text = self.book.hide(sentences, room, np.random.default_rng(seed))
        return Example([self.start, *text, question, answer], len(answer))

    def align(self, ids: np.ndarray, examples: list[Example]) -> Windows:
        """All end in the batch's last segment, and each begins where a segment does, as it would alone."""
        lengths = np.array([sum(map(len, example.pieces)) - 1 for example in examples])
        segments = (lengths - 1) // self.size + 1
        begins = (segments.max() - segments) * self.size
        ends = begins + lengths
        answers = ends - [example.answer for example in examples]
        return spanning(ids, examples, np.stack([begins, answers, ends], axis=1))

    def sample(self, n: int, start: int, count: int, share: float = 1.0) -> Windows:
        """From place `start` of the seeded order, among the shortest `share` of the records. n = 0 has no filler."""
        seed = self.args.seed
        places = order(self.count, seed, start, count)
        if vars(self.args).get("hurry"):  # a batch is as long as its longest record, so deal out sorted pools
            pool, turn = divmod(start // count, len(TURNS))
            pooled = np.sort(order(self.count, seed, pool * len(TURNS) * count, len(TURNS) * count))
            places = pooled.reshape(-1, count)[TURNS[turn]]
        ids = self.by_length[(share * places).astype(int)]
        lengths = n * self.size - np.random.default_rng([seed, start, 1]).integers(self.size, size=count)
        return self.align(ids, [self.example(ids[i], lengths[i], [seed, start + i, 2]) for i in range(count)])

    def cover(self, n: int) -> Iterator[Windows]:
        yield self.align(self.by_length, [self.example(i, n * self.size, [i, 3]) for i in self.by_length])

    def read(self, windows: Windows, low: int, high: int) -> np.ndarray:
        assert windows.spans is not None
        rows = zip(windows.examples, windows.spans[:, 0].tolist(), strict=True)
        return np.stack([example.tokens(low - begin, high - begin) for example, begin in rows])


THINGS = "grass sky sun road river house door field".split()
LOOKS = "green blue warm long wide old open quiet".split()
KEY_ALPHABETS = "0123456789", "BCDEFGHJKL", "pqrstuvwxy"  # a key is one symbol of each, such as 7 K q
FACT = " The pass key is"
QUESTION = " What is the pass key ?"


class PassKeys(Questions):
    """The demo's questions: filler hides a key in some earlier segment, and ends by asking for it."""

    def __init__(self, tokenizer: Any, count: int, seed: Sequence[int], args: Args, size: int = 0) -> None:
        def encode(text: str) -> np.ndarray:
            return np.array(tokenizer.encode(text, add_special_tokens=False))

        rng = np.random.default_rng(seed)
        self.args = args
        self.size = size or released.stock_segment_length(args)
        sentences = zip(rng.choice(THINGS, 5000), rng.choice(LOOKS, 5000), strict=True)
        self.tokens = encode("".join(f" The {thing} is {look} ." for thing, look in sentences))
        self.offsets = rng.integers(len(self.tokens), size=count)
        self.depths = rng.random((count, 2))
        symbols = [[encode(f" {symbol}") for symbol in alphabet] for alphabet in KEY_ALPHABETS]
        if any(len(set(map(len, codes))) > 1 or len(set(map(tuple, codes))) < len(codes) for codes in symbols):
            raise UserError("this tokenizer can't spell all pass keys at one length: pass --data instead")
        self.keys = np.hstack([rng.choice(codes, count) for codes in symbols])
        self.facts = np.hstack([np.tile(encode(FACT), (count, 1)), self.keys, np.tile(encode(" ."), (count, 1))])
        self.endings = np.hstack([np.tile(encode(QUESTION + FACT), (count, 1)), self.keys])
        self.count = count
        self.by_length = np.arange(count)

    def example(self, i: int, length: int, seed: list[int]) -> Example:
        """The fact lies whole in one segment, in place of the filler there."""
        fact = self.facts[i]
        ending = self.endings[i]
        offset = int(self.offsets[i])
        question_at = length + 1 - len(ending)
        segment = int(self.depths[i, 0] * (length // self.size - 1))
        room = min(self.size, question_at) - len(fact)  # in a lone segment, the question takes its share
        fact_at = segment * self.size + int(self.depths[i, 1] * (max(room, 0) + 1))
        fact = fact[: question_at - fact_at]
        before = Book(self.tokens).between(offset, offset + fact_at)
        after = Book(self.tokens).between(offset + fact_at + len(fact), offset + question_at)
        return Example([*before, fact, *after, ending], self.keys.shape[1])

    def windows(self, ids: np.ndarray, n: int) -> Windows:
        return self.align(ids, [self.example(i, n * self.size, []) for i in ids])

    def sample(self, n: int, start: int, count: int, share: float = 1.0) -> Windows:
        return self.windows(order(self.count, self.args.seed, start, count), n)


Data = Corpus | Questions
