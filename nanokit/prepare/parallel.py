"""From files to seq2seq's pairs of texts, or its plain text."""

import glob
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common import Args, UserError, warn
from nanokit import released
from nanokit.console import progress
from nanokit.paths import PACKED, Shards, as_source, files_of
from nanokit.read.cache import remembered
from nanokit.read.records import holds_rows, read_rows
from nanokit.read.splits import find_splits, folder_files, held_out, hold_out_seed, list_splits, warn_of_overlap
from nanokit.read.tables import Row, naming_columns
from nanokit.read.text import read_lines

# Tried in turn without --suffixes. A lone `text` is plain text.
COLUMNS = [("source", "target"), ("src", "tgt"), ("input", "output"), ("text",)]
MORE_COLUMNS = [(name, "summary") for name in ("text", "document", "dialogue", "article")]
MORE_COLUMNS += [("article", "highlights"), ("context", "response"), ("text", "target"), ("text", "output")]
TURN_MARK = " | "  # a line of --generate can hold it, and T5 has a token for it
GERMAN = "eins zwei drei vier fünf sechs sieben acht neun zwanzig dreißig vierzig fünfzig sechzig siebzig".split()
ENGLISH = "one two three four five six seven eight nine twenty thirty forty fifty sixty seventy".split()


def demo_splits() -> dict[str, Any]:
    """Numbers in words. German says the units before the tens, so the model must reorder."""

    def spell(hundreds: int, tens: int, units: int) -> tuple[str, str]:
        german = f"{GERMAN[hundreds]} hundert {GERMAN[units]} und {GERMAN[9 + tens]}".replace("eins ", "ein ")
        return german, f"{ENGLISH[hundreds]} hundred {ENGLISH[9 + tens]}-{ENGLISH[units]}"

    groups = [spell(*digits) for digits in itertools.product(range(9), range(6), range(9))]
    picks = [divmod(pick, len(groups)) for pick in np.random.default_rng(0).permutation(len(groups) ** 2)[:20_200]]
    parts = [(*groups[i], *groups[j]) for i, j in picks]
    rows = [dict(source=f"{a} tausend {c}", target=f"{b} thousand {d}") for a, b, c, d in parts]
    return dict(train=rows[200:], val=rows[:200])


def other_side(file: Path, suffix: str) -> Path:
    """train.de.gz has train.en or train.en.gz beside it."""
    stem = re.sub(r"\.[^.]+" + PACKED, "", file.name, count=1)
    pattern = re.escape(f"{stem}.{suffix}") + PACKED
    found = [path for path in file.parent.glob(glob.escape(stem) + ".*") if re.match(pattern, path.name, re.I)]
    if not found:
        raise UserError(f"{file} has only one side: add {stem}.{suffix}, or remove it")
    return min(found)


def list_sources(data: str, suffixes: list[str]) -> dict[str, Any]:
    """Each split as a tuple: two line-aligned sides, or one source of rows or plain text."""

    def side_of(file: Path) -> str | None:
        return next((s for s in suffixes if re.search(re.escape(f".{s}") + PACKED, file.name, re.I)), None)

    def both_sides(files: Iterable[Path]) -> tuple[Any, ...]:
        sources = as_source({other_side(file, suffixes[0]) for file in files})
        targets = [other_side(file, suffixes[1]) for file in files_of(sources)]
        return sources, Shards(targets) if len(targets) > 1 else targets[0]

    if Path(data).is_dir() and suffixes and any(map(side_of, folder_files(Path(data)))):
        source, target = (list_splits(data, f".{suffix}") for suffix in suffixes)
        lone = {"train", "val"} & (source.keys() ^ target.keys())
        if lone:
            raise UserError(f"{data} has only one side of the {lone.pop()} split: add the other, or remove it")
        lone_test = {"test"} & (source.keys() ^ target.keys())
        if lone_test:
            warn(f"{data}: left out the {lone_test.pop()} split, which has only one side")
        files = {s: [*files_of(source[s]), *files_of(target[s])] for s in source if s in target}
        return {split: both_sides(files[split]) for split in files}
    splits = list_splits(data)
    named = files_of(splits.get("train"))
    if named and all(map(side_of, named)):
        return dict(train=both_sides(named))
    return {split: (source,) for split, source in splits.items()}


def find_sources(args: Args) -> dict[str, Any]:
    if not args.data:
        return {split: (rows,) for split, rows in demo_splits().items()}
    return find_splits(args, look=lambda data: list_sources(data, args.suffixes or []))


class Dialogue(str):
    """A source that was a list of turns."""


def read_texts(source: tuple[Any, ...], args: Args) -> Iterator[tuple[str, ...]]:
    """To train on: (source, target) for each of an example's references, or (piece,) of plain text."""
    for text, *references in read_examples(source, args):
        if not references:
            yield (text,)
        yield from ((text, reference) for reference in references)


def read_examples(source: tuple[Any, ...], args: Args) -> Iterator[tuple[str, ...]]:
    """Yields (source, reference, any more references), or (piece,) of plain text."""
    if len(source) == 2:
        for files in zip(*map(files_of, source), strict=True):
            yield from aligned_lines(*files)
    elif args.suffixes or holds_rows(source[0]):
        yield from record_texts(source[0], [name.lower() for name in args.suffixes or []], _known_columns(args))
    else:
        if not released.reads_as_before(args):
            _refuse_table(source[0])
        for line in read_lines(source[0]):
            yield from pieces(line)


def _known_columns(args: Args) -> list[Any]:
    return COLUMNS if released.reads_as_before(args) else [*COLUMNS[:-1], *MORE_COLUMNS, COLUMNS[-1]]


def _refuse_table(source: Any) -> None:
    lines = [line.strip() for line in itertools.islice(read_lines(source), 100) if line.strip()]
    if lines and sum("\t" in line for line in lines) > 0.9 * len(lines):
        advice = "pass --suffixes 0 1, or the names in its header. For span corruption, replace the tabs"
        raise UserError(f"{source} has a tab within its lines, so it looks like pairs: {advice}")


def aligned_lines(*files: Path) -> Iterator[tuple[str, str]]:
    for left, right in itertools.zip_longest(*map(read_lines, files)):
        if left is not None and right is not None:
            yield left.strip(), right.strip()
        elif (left or right or "").strip():  # blank last lines harm nothing
            counts = " but ".join(f"{file} has {sum(1 for _ in read_lines(file))} lines" for file in files)
            raise UserError(f"{counts}: line n of one must translate line n of the other")


def record_texts(source: Any, names: list[str], known: list[Any] = COLUMNS) -> Iterator[tuple[str, ...]]:
    """With no `names`, the first record chooses among the `known` ones."""
    columns = names or [*itertools.chain(*known)]
    for row in naming_columns(source, read_rows(source, columns, only=[*columns, "translation"])):
        if isinstance(row.get("translation"), dict):
            row = Row(row["translation"], row.where)
        names = names or next((list(names) for names in known if set(names) <= row.keys()), [])
        if not names:
            raise UserError(f"{row.where}: name the two sides with --suffixes; found: {', '.join(row)}")
        if len(names) == 1:
            yield from pieces(row.text(names[0]).strip())
        else:
            turns, references = (_texts_in(row, name) for name in names)
            yield Dialogue(TURN_MARK.join(turns)) if isinstance(row[names[0]], list) else turns[0], *references


def _texts_in(row: Row, name: str) -> list[str]:
    """A text, or a list of texts or of turns."""
    if not isinstance(row[name], list):
        return [row.text(name).strip()]
    items = [Row(item if isinstance(item, dict) else dict(text=item), row.where) for item in row[name]]
    return [item.text("text", "content", "value").strip() for item in items] or [""]


def survey(sources: dict[str, Any], args: Args) -> dict[str, Any]:
    """What a start must know of the splits, beside the training tokens.

    are_pairs    or else plain text, and then there is no more
    is_dialogue  the sources are lists of turns
    held         the numbers of the training pairs that are held out
    texts        the examples of each split that is scored
    """
    settings = [[*sources], args.suffixes, released.reads_as_before(args), hold_out_seed(args)]
    sides = [side for source in sources.values() for side in source]
    return remembered(sides, settings, lambda: _survey(sources, args), args)


def _survey(sources: dict[str, Any], args: Args) -> dict[str, Any]:
    firsts = [first for source in sources.values() if (first := next(read_examples(source, args), None))]
    kinds = {len(first) > 1 for first in firsts}
    if len(kinds) > 1:
        raise UserError("some splits of --data and --val_data are pairs and some are plain text: make them alike")
    if kinds != {True}:
        return dict(are_pairs=False)
    texts = {split: list(read_examples(source, args)) for split, source in sources.items() if split != "train"}
    inputs = []
    counts = []  # of pairs, for each example
    for text, *references in progress(read_examples(sources["train"], args), "reading") if "train" in sources else []:
        inputs.append(hash(text))
        counts.append(len(references))
    for split, examples in texts.items():
        warn_of_overlap(split, [hash(example[0]) for example in examples if example[0]], inputs)
    held = set()
    if "train" in sources and "val" not in sources:
        held = held_out(inputs, args)
        texts["val"] = [example for i, example in enumerate(read_examples(sources["train"], args)) if i in held]
    pairs = np.flatnonzero(np.repeat(np.isin(np.arange(len(inputs)), [*held]), np.array(counts, int)))
    return dict(are_pairs=True, is_dialogue=isinstance(firsts[0][0], Dialogue), held=pairs.tolist(), texts=texts)


def pieces(text: str) -> Iterator[tuple[str]]:
    """A long line goes to the tokenizer in parts, cut at spaces."""
    return ((part[0].strip(),) for part in re.finditer(r"\S.{0,1999}(?=\s|$)|\S{1,2000}", text, re.S))
