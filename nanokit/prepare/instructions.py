"""From files to moe_sft's examples, with a count of what became of the records."""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

import common
from common import Args, UserError, say
from nanokit import released
from nanokit.console import progress
from nanokit.prepare.chats import COLUMNS, Chat, completion_only, demo_splits, read_chat, reason_to_drop, says_something
from nanokit.prepare.templates import Example, Template
from nanokit.read.cache import cached_examples
from nanokit.read.records import read_rows
from nanokit.read.splits import find_splits, first_of, held_out, hold_out_seed, warn_of_overlap
from nanokit.read.tables import Row, naming_columns
from nanokit.read.tokens import SpecialText, clip

Data = dict[str, Any]  # by split: a list of Example or, for training, a Stored
SETTINGS = ["masks", "data_version", "max_length", "eval_examples"]  # the flags that the examples depend on


def notices(chat: Chat, examples: int, template: Template) -> Iterator[str]:
    """What became of a record, to be counted."""
    if examples > 1:
        yield "gave several examples, since the template rewrites earlier turns"
    if any(message.role == "user" and not says_something(message) for message in chat.messages):
        yield "have a blank prompt"
    if any(message.calls for message in chat.messages) and not template.style.arguments:
        yield "have tool calls written as JSON, since the template has no form for them"
    if any(m.role == "assistant" and not (m.learn and says_something(m)) for m in chat.messages):
        yield "have answers that are only context, being in a prompt, blank or marked as not to be learned"


def write_record(row: Row, template: Template, args: Args, special: SpecialText, counts: Any) -> list[str]:
    """Its marked texts. `counts` gains what was dropped, and what else there is to say."""
    if args.masks == "marked":
        turns = [(role, clip(text, args.max_length)) for role, text in released.read_turns(row)]
        special.count(*(text for _, text in turns))
        return [template.render(turns)]
    chat = read_chat(row)
    if not released.reads_as_before(args):
        chat = completion_only(row, chat)
    reason = reason_to_drop(chat)
    if reason:
        counts["dropped", reason] += 1
        return []
    short = functools.partial(clip, tokens=args.max_length)
    messages = [
        message._replace(text=short(message.text), reasoning=short(message.reasoning)) for message in chat.messages
    ]
    special.count(*(message.text for message in messages))
    texts = template.write(chat._replace(messages=messages), most=64 * args.max_length)
    counts.update(("noticed", notice) for notice in notices(chat, len(texts), template))
    return texts or [""]  # an answer with nothing before it is counted as none


def load_split(split: str, rows: list[Row], template: Template, args: Args) -> list[Example]:
    return list(_encode_split(split, rows, template, args))


def _encode_split(split: str, rows: Iterable[Row], template: Template, args: Args) -> Iterator[Example]:
    counts: Counter[tuple[str, str]] = Counter({("dropped", "with no answer within --max_length"): 0})
    special = SpecialText(template.tokenizer)

    def marked_texts() -> Iterator[str]:
        for row in naming_columns(split, rows):
            with common.blame(f"{row.where}: the chat template refuses this record"):
                texts = write_record(row, template, args, special, counts)
            yield from texts

    kept = 0
    texts = marked_texts()
    while chunk := list(itertools.islice(texts, 256)):
        for example in filter(None, (cut_example(whole, args.max_length, counts) for whole in template.encode(chunk))):
            kept += 1
            yield example
    special.report(split)
    dropped = ", ".join(f"{n:,} {reason}" for (kind, reason), n in counts.items() if kind == "dropped")
    say(f"{split}: kept {kept:,}, truncated {counts['cut', '']:,} of them, dropped {dropped}")
    for (kind, notice), n in counts.items():
        if kind == "noticed":
            say(f"{split}: {n:,} records {notice}")
    if not kept:
        raise UserError(f"no {split} example has an answer within --max_length {args.max_length}: dropped {dropped}")


def cut_example(example: Example, limit: int, counts: Counter[tuple[str, str]]) -> Example | None:
    """Up to its last scored token within the limit."""
    places = np.flatnonzero(example.scored[1:limit])
    if not len(places):
        counts["dropped", "with no answer within --max_length"] += 1
        return None
    if len(example.tokens) > limit:
        counts["cut", ""] += 1
    end = places[-1] + 2
    return Example(example.tokens[:end], example.scored[:end])


def show_example(example: Example, tokenizer: Any) -> None:
    parts = []
    for is_scored, pairs in itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in pairs])
        parts.append(f"⟦{text}⟧" if is_scored else text)
    say("an example, with its scored part in ⟦ ⟧:\n" + "".join(parts))


def _input_of(row: Row) -> Hashable:
    with suppress(Exception):  # a bad record is named when it is tokenised
        messages = read_chat(row).messages
        return hash(tuple(message.text for message in messages[:-1] or messages))
    return row.where


def _split_rows(sources: dict[str, Any], args: Args) -> dict[str, Iterable[Row]]:
    """The training records are streamed, and so read more than once."""

    def training() -> Iterator[tuple[int, Row]]:
        return enumerate(read_rows(sources["train"], COLUMNS) if "train" in sources else [])

    inputs = [_input_of(row) for _, row in progress(training(), "reading")]
    scored = {split: list(read_rows(sources[split], COLUMNS)) for split in sorted({*sources} - {"train"}, reverse=True)}
    for split, rows in scored.items():
        warn_of_overlap(split, [*map(_input_of, rows)], inputs)
    held = set()
    if "train" in sources and "val" not in sources:
        held = held_out(inputs, args)
        scored = dict(val=[row for i, row in training() if i in held]) | scored
    splits: dict[str, Iterable[Row]] = {}
    if "train" in sources:
        splits["train"] = (row for i, row in training() if i not in held)
    return splits | {split: first_of(split, rows, args.eval_examples) for split, rows in scored.items()}


def _from_json(signed: list[int]) -> Example:
    tokens = np.array(signed, np.int32)
    return Example(np.where(tokens < 0, ~tokens, tokens), tokens < 0)


def load_data(args: Args, template: Template) -> Data:
    """`data["train"].about["fingerprint"]` is that of the training and validation examples."""
    sources = find_splits(args) if args.data else demo_splits()

    def produce(about: dict[str, Any]) -> Iterator[tuple[str, int, Any]]:
        sha = hashlib.sha256()
        for split, rows in _split_rows(sources, args).items():
            for tokens, scored in _encode_split(split, rows, template, args):
                if split != "test":
                    sha.update(tokens.tobytes() + scored.tobytes())
                yield split, 0, np.where(scored, ~tokens, tokens).tolist()  # a scored token is stored below zero
        about["fingerprint"] = sha.hexdigest()[:16]

    tokenizer = template.tokenizer
    settings = [[*sources], template.kind, tokenizer.chat_template]
    settings += [vars(args).get(name) for name in SETTINGS]
    settings.append(None if "val" in sources else hold_out_seed(args))
    under_out = Args(out=args.out)  # this script's --cache_dir is for models, and may be read-only or a node's own
    stored = cached_examples([*sources.values()], tokenizer, settings, produce, _from_json, under_out)
    data = {split: examples if split == "train" else examples[:] for split, examples in stored.items()}
    first_few = next(iter(data.values()))[:20]
    show_example(min(first_few, key=lambda example: len(example.tokens)), tokenizer)
    return data
