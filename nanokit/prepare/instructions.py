"""From files to moe_sft's examples, with a count of what became of the records."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

import common
from common import Args, UserError, say
from nanokit import released
from nanokit.console import progress
from nanokit.prepare.chats import COLUMNS, Chat, completion_only, demo_splits, read_chat, reason_to_drop, says_something
from nanokit.prepare.templates import Example, Template
from nanokit.read.records import read_rows
from nanokit.read.splits import find_splits, first_of, hold_out, hold_out_seed
from nanokit.read.tables import Row, naming_columns
from nanokit.read.tokens import SpecialText, clip
from nanokit.steps import chunks

Data = dict[str, list[Example]]  # by split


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
    """Each rank tokenises a share, and all get the whole."""
    done: list[list[Example]] = []  # for each record
    counts: Counter[tuple[str, str]] = Counter({("dropped", "with no answer within --max_length"): 0})
    mine = naming_columns(split, common.share(rows))
    special = SpecialText(template.tokenizer)
    with common.together():
        for chunk in progress(chunks(common.share(rows), 256), "tokenising"):
            records = []
            for row in itertools.islice(mine, len(chunk)):
                with common.blame(f"{row.where}: the chat template refuses this record"):
                    records.append(write_record(row, template, args, special, counts))
            examples = iter(template.encode([text for texts in records for text in texts]))
            for texts in records:
                cut = [cut_example(next(examples), args.max_length, counts) for _ in texts]
                done.append([example for example in cut if example])
    next(mine, None)  # names the columns that were left out
    special.report(split)
    kept = [example for examples in common.gather(done) for example in examples]
    counts, *others = common.gather([counts])
    for other in others:
        counts.update(other)
    dropped = ", ".join(f"{n:,} {reason}" for (kind, reason), n in counts.items() if kind == "dropped")
    say(f"{split}: kept {len(kept):,}, truncated {counts['cut', '']:,} of them, dropped {dropped}")
    for (kind, notice), n in counts.items():
        if kind == "noticed":
            say(f"{split}: {n:,} records {notice}")
    if not kept:
        raise UserError(f"no {split} example has an answer within --max_length {args.max_length}: dropped {dropped}")
    return kept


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


def load_data(args: Args, template: Template) -> Data:
    sources = find_splits(args) if args.data else demo_splits()
    rows = {split: list(read_rows(source, COLUMNS)) for split, source in sources.items()}
    if "val" not in rows and "train" in rows:
        rows["train"], rows["val"] = hold_out(rows["train"], hold_out_seed(args))
    for split in sorted(rows.keys() - {"train"}, reverse=True):
        rows[split] = first_of(split, rows[split], args.eval_examples)
    data = {split: load_split(split, part, template, args) for split, part in rows.items()}
    first_few = next(iter(data.values()))[:20]
    show_example(min(first_few, key=lambda example: len(example.tokens)), template.tokenizer)
    return data
