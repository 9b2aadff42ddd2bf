"""Users' data, for any method: a path or a Hub id becomes splits of records, cached tokens, and answers' words."""

from __future__ import annotations

import bz2
import codecs
import csv
import functools
import glob
import gzip
import hashlib
import heapq
import io
import itertools
import json
import lzma
import math
import os
import re
import string
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import charset_normalizer
import filelock
import numpy as np
import pyarrow.parquet

import common
import options
import run_folder
from common import Args, UserError, blame, digest, listing, say, warn

Sources = dict[str, Any]  # by split: its Files, a split from `datasets`, or a list of records
MAX_RECORD = 2**27  # characters
BLOCK = 2**20
SAMPLE = 4096  # inputs by which a checkpoint knows its training data
BAD_BYTE = re.compile("[\ud800-\udfff]")  # a surrogate: what a byte that can't be decoded becomes
PACKED = r"(?:\.(?:gz|bz2|xz|zst|zstd))?$"  # how a compressed file's name may end
SHARD = r"(shard|part|chunk)[\W_]*\d|\d-of-\d"
SPLITS = dict(train="train|training", val="val|valid|validation|dev", test="test")
NOT_DATA = r"_[^.]*|(readme|licen[sc]e|citation|changelog)(\..*)?|.*\.(py|ipynb|sh)"  # the first is Spark's _SUCCESS
NOT_DATA += r"|config\.json|dataset_(infos?|dict)\.json|dummy_data\.zip|[0-9a-f]{16}\.tokens.*"

# ---- Splits


class Files(tuple[Path, ...]):
    def __str__(self) -> str:
        return f"{self[0]} and {len(self) - 1:,} more files" if len(self) > 1 else str(self[0])


def find_splits(args: Args, data: str = "", suffix: str = "") -> Sources:
    """The splits that this command needs, from --data (or `data`) and --val_data. `suffix` picks a folder's files."""
    data = data or args.data
    if args.eval_only and common.is_gone(data) and not args.val_data:
        raise UserError(f"{data}: no such file or folder; name the data to evaluate with --data or --val_data")
    if args.eval_only and args.val_data and (common.is_gone(data) or data == args.val_data):
        given = list_splits(args.val_data, suffix)  # it is evaluated as it is, and whole
        splits = {split: source for split, source in given.items() if split != "train"} or dict(val=given["train"])
    else:
        splits = list_splits(data, suffix)
        if args.val_data:
            given = list_splits(args.val_data, suffix)
            splits["val"] = next(given[split] for split in ("val", "test", "train") if split in given)
    if args.eval_only and "val" in splits:
        splits.pop("train", None)
    elif not args.eval_only and "train" not in splits:
        raise UserError(f"{data} has no split named train, only {' and '.join(splits)}")
    for split, source in splits.items():
        name = source if isinstance(source, Files) else f"{data}, split {source.split or split}"
        how = ", each a document" if is_documents(source) else ""
        say(f"{split}: reading {name}{how}")
    return {split: splits[split] for split in SPLITS if split in splits}


def list_splits(data: str, suffix: str = "") -> Sources:
    path = Path(data)
    if path.is_file():
        return dict(train=Files([path]))
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        import datasets

        with blame(f"can't load {data}"):
            found = datasets.load_from_disk(data)
        return choose_splits(data, found, "name its folder") if isinstance(found, dict) else dict(train=found)
    if path.is_dir() or glob.glob(data, recursive=True):
        return file_splits(data, suffix)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", data) or Path(data.split("/")[0]).exists():
        raise UserError(f"{data}: no such file or folder (a Hub data set is written owner/name[:config[:split]])")
    import datasets

    name, config, split = [*data.split(":", 2), "", ""][:3]
    with blame(f"{data} is no local path, and can't be loaded from the Hub (check the id and the network)"):
        found = datasets.load_dataset(*filter(None, [name, config]), **dict(split=split) if split else {})
    return dict(train=found) if split else choose_splits(data, found, f"choose one as {name}:{config}:SPLIT")


def split_of(name: str) -> str | None:
    """The last split that a name speaks of: blood_test_train.csv is for training."""
    words = re.split(r"[\W_]", name.lower())
    named = [split for word in words for split, pattern in SPLITS.items() if re.fullmatch(pattern, word)]
    return named[-1] if named else None


def is_plain(name: str) -> bool:
    """Whether a name is a split's word and no title, as train.csv, dev/ and test-00001.txt are."""
    return bool(re.fullmatch(rf"(.*/)?({'|'.join(SPLITS.values())})([\W_][\d*].*|\..*|/)?", name, re.I))


def choose_splits(data: str, found: dict[str, Any], advice: str) -> Sources:
    """At most one of the `found` sources for each split, by their names. What is left is named."""
    chosen = {}
    for split, words in SPLITS.items():
        names = [name for name in found if split_of(name) == split]
        names = [name for name in names if "mismatched" in name] or names  # MNLI has two
        names = [name for name in names if re.fullmatch(rf"({words})(\..*|/)?", name, re.I)] or names
        if len(names) == 1:
            chosen[split] = names[0]
        elif names and split != "test":  # training needs no test split
            raise UserError(f"{data} has several {split} splits, {listing(sorted(names))}: {advice}")
    if not chosen:
        raise UserError(f"{data} has no train, valid or test split; found {listing(found) or 'none'}: {advice}")
    if left := sorted(found.keys() - chosen.values()):
        say(f"{data}: left out {listing(left)}")
    return {split: found[name] for split, name in chosen.items()}


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Through links, and without hidden files and what our runs wrote."""
    above = (*above, folder.resolve())
    ours = [*run_folder.WRITTEN, "cache", "earlier", "tensorboard"] if common.read_state(folder) else []
    for path in sorted(folder.glob("[!.]*")):
        if any(map(path.match, ours)) or path.name.startswith("__") or (path / common.EXPORT_FLAGS).is_file():
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:  # a link may lead in a circle
            yield from walk(path, above)


def data_files(data: str, suffix: str) -> list[Path]:
    """Of a folder or a glob, with 9 before 10. Where some end in `suffix`, only those."""
    paths = list(walk(Path(data)) if Path(data).is_dir() else map(Path, glob.glob(data, recursive=True)))
    files = [path for path in paths if not path.is_dir() and not re.fullmatch(NOT_DATA, path.name, re.I)]
    if not files:
        raise UserError(f"{data} has no train, valid or test, and no other data file (a folder's glob ends in /*)")
    left_out = set(paths) - set(files)
    if alike := [path.name for path in left_out if path.suffix and path.suffix == files[0].suffix]:
        say(f"{data}: left out {listing(sorted(alike))}, by name")  # such as license.txt among books
    ending = re.escape(suffix) + PACKED
    files = [file for file in files if re.search(ending, file.name, re.I)] or files
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is a link to {file.readlink()}, which isn't there: fix it or remove it")

    def with_padded_numbers(file: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), str(file))

    return sorted(files, key=with_padded_numbers)


def group_name(file: Path) -> str:
    """The name that gives a file's split: a sub-folder's, or its own less its numbers. It is empty if none does."""
    *folders, name = file.parts
    for depth, folder in enumerate(folders, 1):
        if split_of(folder):
            return "/".join(folders[:depth]) + "/"
    if not split_of(name):
        return ""
    has_year = re.search(r"(?<![\d-])(19|20)\d\d(?!\d)", name)
    if has_year and split_of(name) != "train":  # test_2016 and test_2017 are two sets, and not shards of one
        return "/".join([*folders, name])
    numbers = r"(?<=-)[0-9a-f]{16}\b|\d+"
    family = re.sub(numbers, "*", re.sub(PACKED, "", name))
    return "/".join([*folders, family])


def file_splits(data: str, suffix: str) -> Sources:
    files = data_files(data, suffix)
    is_glob = not Path(data).is_dir()
    root = os.path.commonpath([file.parent for file in files]) if is_glob else data
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(group_name(file.relative_to(root)), []).append(file)

    named = {split_of(key) for key in groups}
    is_one_split = is_glob and (len(named) == 1 or named == {"train", None})
    is_lone_training_file = len(files) == 1 and "train" in re.split(r"[\W_]", files[0].name)
    if is_one_split or is_lone_training_file:
        together = [file for group in groups.values() for file in group]
        return dict(train=checked(data, together, ""))

    advice = "name the one to read, or put each split's files in a sub-folder, such as train/"
    advice += " (name a translation's sides train.de and train.en, for --suffixes de en)"
    unnamed = groups.pop("", [])
    titles = [group[0] for key, group in groups.items() if not is_plain(key)]  # such as the_last_train.txt
    stems = {tuple(word for word in re.split(r"[\W_]", file.name) if not split_of(word)) for file in titles}
    share_a_stem = len(stems) < len(titles)  # as wiki.train and wiki.test do
    is_clear = len(named) > 2 and (share_a_stem or any(map(is_plain, groups)))
    look_alike = {file.suffix for file in titles} & {file.suffix for file in unnamed}
    if look_alike and not is_clear:
        question = f"is {titles[0].name} a split of its own, or a file like {unnamed[0].name}?"
        raise UserError(f"{question} In {data}, {advice}")
    if unnamed and "train" not in named:
        groups["train/"] = unnamed
    elif unnamed:
        say(f"{data}: left out {listing(file.relative_to(root) for file in unnamed)}")

    for key, group in list(groups.items()):
        if len(group) == 1 and not key.endswith("/"):  # messages should give its real name
            groups[str(group[0].relative_to(root))] = groups.pop(key)
    chosen = choose_splits(data, groups, advice)
    return {split: checked(f"the {split} split of {data}", group, advice) for split, group in chosen.items()}


def checked(title: str, files: list[Path], advice: str) -> Files:
    """`advice` is empty for a glob, which may mix kinds of file."""
    unpacked = Counter(Path(re.sub(PACKED, "", str(file))) for file in files)
    if len(unpacked) < len(files):
        raise UserError(f"{title} has {unpacked.most_common(1)[0][0].name} twice, one of them compressed: remove one")
    kinds = {re.sub(r"^\.\d+$", "", file.suffix.lower()) for file in unpacked}
    if len(kinds) > 1 and advice:
        raise UserError(f"{title} has files of several kinds, {listing(sorted(kinds))}: {advice}")
    if shard := re.match(r"(.*?)\d+(-of-(\d+))", files[0].name):
        there = {file.name.split("-of-")[0] for file in files[0].parent.glob(f"{glob.escape(shard[1])}*{shard[2]}*")}
        if len(there) < int(shard[3]):
            raise UserError(f"{title} has only {len(there):,} of its {int(shard[3]):,} shards: fetch the rest")
    return Files(files)


def divide(
    inputs: dict[str, list[str]], about: dict, seed: int, fraction: float = 0.05, classes: Sequence[str] = ()
) -> list[str]:
    """Where each training example goes: to "train", to "val" if no such split is given, or, as "", nowhere.

    `inputs` has, by split, a key for each example's input. Equal ones stay together, and each class gives its share.
    """
    keys = inputs.get("train", [])
    scored = {key for split in ("val", "test") for key in inputs.get(split, [])}
    sizes = Counter(key for key in keys if key not in scored)
    if sizes.total() < len(keys):
        say(f"train: dropped {len(keys) - sizes.total():,} of {len(keys):,} examples, whose inputs are also evaluated")
    if keys and not sizes:
        raise UserError("all of the training data is also in the validation or test data: give those other examples")
    held: set[Hashable] = set()
    if keys and "val" not in inputs:
        class_of = {key: name for key, name in zip(keys, classes or [""] * len(keys), strict=True) if key in sizes}
        for name in dict.fromkeys(class_of.values()):
            members = [key for key in class_of if class_of[key] == name]
            most = math.ceil(1000 * len(members) / len(sizes))  # this class's part of a thousand
            held |= hold_out(members, seed, fraction, most, sizes)
        if not held:
            raise UserError(f"{len(sizes)} distinct input(s) can't be split for validation: add more, or --val_data")
        about["hold_out"] = digest(sorted(held))
        about["held_keys"] = [as_number(key) for key in held]
    trained = len(sizes) - len(held)
    # The smallest numbers, so that two samples of much the same data have much the same.
    sample = heapq.nsmallest(SAMPLE, (as_number(key) for key in sizes if key not in held))
    about["inputs"] = run_folder.Inputs(keys=sample, is_whole=trained <= SAMPLE)
    return ["" if key in scored else "val" if key in held else "train" for key in keys]


def as_number(key: Hashable) -> int:
    return int(digest(key)[:12], 16)


def divide_corpus(tokens: dict[str, np.ndarray], about: dict, held: int) -> None:
    """As `divide`, for one long text. If no validation split is given, its last `held` tokens become that."""
    if "train" not in tokens:
        return
    if "val" not in tokens:  # one piece, since scattered windows would overlap training's
        cut = len(tokens["train"]) - min(held, 100_000)
        tokens |= dict(train=tokens["train"][:cut], val=tokens["train"][cut:])
        about["hold_out"] = digest(tokens["val"])
        about["held_keys"] = passage_keys(tokens["val"], step=1)
    # Passages from all over the text, and the very last, which a longer hold-out would reach first.
    step = max(len(tokens["train"]) // SAMPLE, 1)
    about["inputs"] = run_folder.Inputs(keys=passage_keys(tokens["train"], step), is_whole=True)


def passage_keys(tokens: np.ndarray, step: int, length: int = 32) -> list[int]:
    """A number for every `step`-th passage, from the end backwards."""
    if len(tokens) < length:
        return []
    passages = np.lib.stride_tricks.sliding_window_view(tokens, length)[::-step]
    factors = 1_000_003 ** np.arange(1, length + 1, dtype=np.uint64)  # these wrap around
    return (passages.astype(np.uint64) @ factors % 2**48).tolist()


def hold_out(keys: list[Any], seed: int, fraction: float, most: int, sizes: Counter) -> set[Any]:
    """A seeded share of the keys. One that stands for so many examples that it would swamp the rest is passed over."""
    examples = sum(sizes[key] for key in keys)
    limit = max(fraction * examples, 3 * sorted(sizes[key] for key in keys)[(len(keys) - 1) // 2])
    shuffled = [keys[i] for i in common.permutation(len(keys), seed, 2**31)]  # an epoch that training never reaches
    fit = [key for key in shuffled if sizes[key] <= limit]
    if len(fit) < len(keys):  # those that fit make up for the others
        fraction = min(fraction * examples / sum(sizes[key] for key in fit), 0.5)
    count = min(math.ceil(fraction * len(fit)), most, len(keys) - 1)
    return set(fit[:count])


def without_scored(passages: Callable[[Any], Iterable[Any]], sources: Sources) -> Iterator[Any]:
    """A corpus's training passages, as text or as tokens, less those that are evaluated too."""

    def key(passage: str | list[int]) -> int | None:
        """Short ones, such as headings, repeat by chance."""
        if isinstance(passage, str):
            return hash(passage.strip()) if len(passage.strip()) >= 40 else None
        return hash(tuple(passage)) if len(passage) >= 8 else None

    others = [source for split, source in sources.items() if split != "train"]
    scored = {key(passage) for source in others for passage in passages(source)} - {None}
    dropped = 0
    for passage in passages(sources["train"]):
        if key(passage) in scored:
            dropped += 1
        else:
            yield passage
    if dropped:
        say(f"train: dropped {dropped:,} passages that are also evaluated")


def first_of(split: str, rows: Any, most: int | None) -> Any:
    if most and len(rows) > most:
        say(f"{split}: dropped {len(rows) - most:,} past --eval_examples {most}")
    return rows[:most]


# ---- Text


@contextmanager
def open_bytes(path: Path, piped: bytes | None = None) -> Iterator[Any]:
    """A file's bytes, decompressed. A pipe can be read only once, so its bytes are handed in."""
    with blame(f"can't read {path}"), open(path, "rb") if piped is None else io.BytesIO(piped) as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull` in its repo")
        openers: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
        openers[rb"\x28\xb5\x2f\xfd"] = lambda file: pyarrow.CompressedInputStream(file, "zstd")
        yield next((opener(file) for magic, opener in openers.items() if re.match(magic, start)), file)


def find_encoding(raw: Any) -> tuple[str, str]:
    """The encoding and the line end. Valid UTF-8 is UTF-8; otherwise charset-normalizer sees the first bad block."""
    utf8 = codecs.getincrementaldecoder("utf-8")()
    end = "\r"
    try:
        while block := raw.read(BLOCK):
            end = "\n" if b"\n" in block else end
            utf8.decode(block)
        utf8.decode(b"", final=True)
        return "utf-8", end
    except UnicodeDecodeError as error:
        sample = error.object
    if len(sample) >= BLOCK and b"\n\0" in sample:  # don't end inside a character of UTF-16
        sample = sample[: sample.rfind(b"\n\0") // 2 * 2]
    match = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    as_utf8 = sample.decode("utf-8", "replace")
    is_damaged_utf8 = len(re.findall("[^\0-\x7f\ufffd]", as_utf8)) > as_utf8.count("\ufffd")
    if not match or match.encoding == "cp1252" and is_damaged_utf8:
        return "utf-8", end  # reading it then fails, and names the line
    return match.encoding, end


def read_blocks(path: Path) -> Iterator[str]:
    """A text file in pieces of bounded size, none longer than a line. Every line ends in a plain \\n."""
    with blame(f"can't read {path}"):
        piped = None if path.is_file() else path.read_bytes()
    with open_bytes(path, piped) as raw:
        encoding, end = find_encoding(raw)
    if encoding == "cp1252":
        warn(f"{path} is not UTF-8; reading it as Windows-1252")
    with open_bytes(path, piped) as raw:
        text = io.TextIOWrapper(raw, encoding, "surrogateescape", newline=end)
        number = 1
        while piece := text.readline(BLOCK):
            if piece.endswith("\r") and end == "\n":  # don't part a \r\n
                piece += text.read(1)
            if "\0" in piece:
                raise UserError(f"{path} is not text: unpack it, or save it as UTF-8 text, CSV or JSON")
            if not piece.isascii() and BAD_BYTE.search(piece):
                problem = "damaged utf-8, or an encoding other than UTF-8, UTF-16 and Windows-1252"
                raise UserError(f"{path}:{number}: {problem}; fix the line, or save it as UTF-8")
            if piece.endswith(end):
                number += 1
                piece = piece.removesuffix("\n").removesuffix("\r") + "\n"
            yield piece.removeprefix("\ufeff")


def read_lines(path: Path, limit: float = math.inf) -> Iterator[str]:
    """Without their ends."""
    line = ""
    number = 1
    for piece in read_blocks(path):
        line += piece
        if len(line) > limit + 1:
            raise too_long(f"{path}:{number}")
        if piece.endswith("\n"):
            yield line[:-1]
            line = ""
            number += 1
    if line:
        yield line.removesuffix("\r")


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record may have at most {MAX_RECORD:,} characters; split it")


def start_of(path: Path) -> str:
    """A glance at a file, past any blank lines. ASCII tells its format in any encoding, so the rest isn't decoded."""
    with open_bytes(path) as raw:
        return raw.read(2**16).replace(b"\0", b"").decode("latin-1").lstrip("\xef\xbb\xbf\xff\xfe \t\r\n")


def is_json(path: Path) -> bool:
    begins_so = re.match(r'\{\s*("|\}|$)|\[\s*(\{|\]?\s*$)', start_of(path).split("\n")[0])
    return bool(begins_so or re.search(r"\.jsonl?" + PACKED, path.name, re.I))


def holds_rows(source: Any) -> bool:
    """Records, as against plain text. A split's first file with any text speaks for all, and a pipe is text."""
    if not isinstance(source, Files) or not source[0].is_file():
        return not isinstance(source, Files)
    path = next(filter(start_of, source), source[0])
    return is_json(path) or bool(re.search(r"\.(csv|tsv|parquet)" + PACKED, path.name, re.I))


def is_documents(source: Any) -> bool:
    """Files of plain text are each a document, unless their names say that they are pieces of one text."""
    if holds_rows(source) or len(source) == 1:
        return False
    return not all(split_of(file.name) or re.search(SHARD, file.name) for file in source)


# ---- Records


class Row(dict[str, Any]):
    """One record, with its place in the file. Field names ignore case and outer spaces. Null and NaN are no value."""

    def __init__(self, fields: Any, where: str) -> None:
        if not isinstance(fields, dict):
            raise UserError(f"{where}: expected a record with named fields, found {str(fields)[:60]}")
        present = {name: value for name, value in fields.items() if value is not None and value == value}
        super().__init__({str(name).strip().lower(): value for name, value in present.items()})
        self.where = where
        self.used: set[str] = set()
        self.blanks_above = 0  # blank rows of a table, between this and the row before

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"{self.where}: no field {name!r}; found: {', '.join(self) or 'none'}")

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def text(self, *names: str) -> str:
        """The first of these fields that the row has."""
        keys = [name.strip().lower() for name in names]
        value = self[next((key for key in keys if key in self), names[0])]
        if isinstance(value, list | dict) or BAD_BYTE.search(str(value)):
            raise UserError(f"{self.where}: {names[0]!r} should be valid text, found {value!a:.60}")
        if isinstance(value, float) and value.is_integer():  # a column of numbers makes 5.0 of 5
            return str(int(value))
        return str(value)

    def texts(self, *names: str) -> list[str]:
        """A text, or a list of texts or of turns, or SQuAD's {"text": [...]}. Blank ones are left out."""
        value = self[next((name for name in names if name in self), names[0])]
        value = value.get("text", value) if isinstance(value, dict) else value
        items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
        rows = [Row(item if isinstance(item, dict) else dict(text=item), self.where) for item in items]
        return [text for row in rows if (text := row.text("text", "content", "value").strip())]


def naming_columns(title: Any, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows. Once they have been gone through, the columns that nobody read are named."""
    seen: set[str] = set()
    used: set[str] = set()
    for row in rows:
        yield row
        seen |= row.keys()
        used |= row.used
    if seen - used:
        say(f"{title}: read the columns {listing(sorted(seen & used))}, and left out {listing(sorted(seen - used))}")


def read_rows(source: Any, columns: Collection[str] = (), only: bool = False) -> Iterator[Row]:
    """Records from JSON, JSON Lines, CSV, TSV, Parquet, documents or a `datasets` split.

    `columns` are names by which a table's header is known. If they are all numbers, the table has none.
    With `only`, no others are loaded where columns are stored apart.
    """
    known = {name.strip().lower() for name in columns}

    def needed(names: list[str]) -> list[str]:
        wanted = [name for name in names if only and name.strip().lower() in known] or names
        if wanted != names:
            warn(f"left out the columns {listing(name for name in names if name not in wanted)}")
        return wanted

    if not isinstance(source, Files):
        records = source if isinstance(source, list) else source.select_columns(needed(source.column_names))
        for i, fields in enumerate(records, 1):
            yield Row(without_nulls(fields), f"{getattr(source, 'split', '')} row {i}")
        return
    are_documents = "text" in known and is_documents(source)
    paths = [path for path in source if start_of(path)]  # one shard among several may be empty
    if not paths:
        raise UserError(f"{source} is empty")
    for path in paths:
        if are_documents:
            yield Row(dict(text="".join(read_blocks(path))), str(path))
        elif path.suffix.lower() == ".parquet":
            with open_bytes(path) as file:  # by name, a [ in it would be a pattern
                table = pyarrow.parquet.ParquetFile(file)
                batches = table.iter_batches(1000, columns=needed(table.schema_arrow.names))
                records = (fields for batch in batches for fields in batch.to_pylist())
                yield from (Row(without_nulls(fields), f"{path}:{i}") for i, fields in enumerate(records, 1))
        elif is_json(path):
            yield from json_rows(path, known)
        else:
            yield from read_table(path, known)


def without_nulls(value: Any) -> Any:
    """Arrow gives each struct of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | str):
        return [without_nulls(item) for item in value]
    return value


def json_rows(path: Path, known: set[str]) -> Iterator[Row]:
    for _, group in itertools.groupby(json_values(path), key=lambda value: value[0]):
        for _, where, fields in group:
            is_turn = isinstance(fields, dict) and ({"role", "content"} <= {*fields} or {"from", "value"} <= {*fields})
            if "messages" in known and (is_turn or isinstance(fields, list)):  # a bare list of messages is one record
                fields = dict(messages=[fields, *(turn for _, _, turn in group)] if is_turn else fields)  # noqa: B031
            row = Row(fields, where)
            wrapped = [fields[name] for name in "data rows records examples items instances".split() if name in fields]
            first = wrapped[0][0] if wrapped and isinstance(wrapped[0], list) and wrapped[0] else None
            is_by_columns = row and all(isinstance(cells, dict) and "0" in cells for cells in row.values())
            if not known & row.keys() and isinstance(first, dict) and known & Row(first, where).keys():
                yield from (Row(record, f"{where}, record {i}") for i, record in enumerate(wrapped[0], 1))
            elif isinstance(dict(row).get("train"), list):
                raise UserError(f"{where} holds whole splits: save each as a file of named fields, as train.jsonl")
            elif is_by_columns or row.keys() >= {"columns", "data"}:
                raise UserError(f'{where} holds a table by columns: save it with to_json(orient="records")')
            else:
                yield row


def json_values(path: Path) -> Iterator[tuple[int, str, Any]]:
    """The values of a JSON text, one in memory at a time. An outer array gives its items, each with its number."""
    blocks = read_blocks(path)
    decode = json.JSONDecoder().raw_decode
    gap = re.compile(r"[\s,]*")
    text = ""  # what is read
    at = 0  # how far it is used
    line = 1  # and the line there
    brackets = 0  # odd inside an outer array

    def read_on() -> bool:
        """Doubles what is unused, so that a long record is parsed only a few times."""
        nonlocal text, at
        unused = len(text) - at
        if unused > MAX_RECORD:
            raise too_long(f"{path}:{line}")
        more = ""
        while len(more) < min(unused + 2**16, MAX_RECORD + 1 - unused) and (piece := next(blocks, None)) is not None:
            more += piece
        text = text[at:] + more
        at = 0
        return bool(more)

    while at < len(text) or read_on():
        end = gap.match(text, at).end()  # type: ignore[union-attr]
        if end == at and text[at] == "[]"[brackets % 2]:
            brackets += 1
            end += 1
        elif end == at:
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise UserError(f"{path}:{line}: the record is nested too deeply") from None
            except ValueError as error:
                is_cut = str(error).startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 16
                if is_cut and read_on():
                    continue
                raise UserError(f"{path}:{line}: not valid JSON ({getattr(error, 'msg', error)})") from None
            if end - at > MAX_RECORD:
                raise too_long(f"{path}:{line}")
            is_in_array = brackets % 2 == 1
            group = brackets if is_in_array else -line  # an array's items share theirs
            yield group, f"{path}:{line}", value
        line += text.count("\n", at, end)
        at = end
    if brackets % 2:
        raise UserError(f"{path}:{line}: not valid JSON (the file ends inside an array)")


def split_cells(lines: list[str], separator: str, strict: bool = False, spaced: bool = True) -> Iterator[Any]:
    """Each row that isn't blank, with its first line. In a `spaced` table a separator has a space after it."""
    csv.field_size_limit(MAX_RECORD)
    hidden = (line.replace("\r", "\udc0d") + "\n" for line in lines)  # csv would end the row at a stray \r
    reader = csv.reader(hidden, delimiter=separator, strict=strict, skipinitialspace=spaced and separator != "\t")
    start = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start, [cell.replace("\udc0d", "\r") for cell in cells]
            start = reader.line_num
    except csv.Error:
        yield start, []


def find_header(lines: list[str], separator: str, known: set[str]) -> tuple[tuple[int, bool, int], int, list[str]]:
    """How well this separator explains the top of a table, and the header's line and names under it.

    The best separator finds the most `known` names, then more than one column, then the most rows of one width.
    """
    rows = {i: [cell.strip().lower() for cell in cells] for i, cells in split_cells(lines, separator)} or {0: []}
    width, agreeing = Counter(map(len, rows.values())).most_common(1)[0]
    if separator == "\t" and all(len(cells) > 1 for cells in rows.values()):
        agreeing = len(lines)  # prose may have a comma on every line, but never a tab
    full = [i for i, cells in rows.items() if len(cells) == width and sum(map(bool, cells)) >= min(width, 2)]
    candidates = full[:2] + [i for i in rows if not full or i < full[0]]  # a title may stand above, even a wide one
    found = {i: len(known & set(rows[i])) for i in candidates}
    top = max(candidates, key=lambda i: found[i])
    merit = found[top], len(rows[top]) > 1, agreeing
    return merit, top, rows[top]


def table_rows(path: Path, first: int, lines: list[str], separator: str, width: int) -> dict[int, list[str]]:
    """The cells of each row, by its line."""
    spaced = lines[0].count(separator + " ") == lines[0].count(separator)
    rows = dict(split_cells(lines, separator, strict=True, spaced=spaced))
    if separator == "\t":
        # In GLUE's TSVs quotes are only text. Then every line has the right width, and quoting would spoil it.
        bare = {i: line.split("\t") for i, line in enumerate(lines) if line.replace('""', "").strip()}
        fits = all(len(cells) >= width and not any(cells[width:]) for cells in bare.values())
        is_broken = [] in rows.values()
        is_reshaped = width > 1 and [*map(len, rows.values())] != [*map(len, bare.values())]
        if fits and (is_broken or is_reshaped):
            return bare
    for i, cells in rows.items():
        if not cells:
            raise UserError(f"{path}:{first + i}: a badly quoted or oversized cell")
        own_lines = lines[i : i + 1 + "".join(cells).count("\n")]
        if len(own_lines) > 2 and width > 1 and has_swallowed_rows(own_lines, separator, width, spaced):
            raise UserError(f"{path}:{first + i}: a quote opens a cell that takes in the rows below; remove it")
    return rows


def has_swallowed_rows(lines: list[str], separator: str, width: int, spaced: bool) -> bool:
    """Whether the lines of one quoted row are really rows of their own, between two stray quotes."""
    rows = [line.split(separator) for line in lines]
    is_full = [len(cells) == width and all(cells) for cells in rows]
    if separator == "\t":
        return any(is_full[1:-1])
    is_prose = not spaced and any(separator + " " in line for line in lines)  # which has commas of its own
    return all(is_full) and not is_prose


def check_equal_lengths(path: Path, rows: dict[int, list[str]], separator: str) -> None:
    """With no header, a longer row may be a text that is cut at a separator of its own."""
    short = min(rows, key=lambda i: len(rows[i]), default=0)
    for i, cells in rows.items():
        if not "".join(cells[len(rows[short]) :]).strip():
            continue
        problem = f"{path}:{i + 1} has {len(cells)} cells, and line {short + 1} has {len(rows[short])}"
        advice = f'put "double quotes" around a text that holds {separator!r}, and give every row all of its cells'
        if any(cell.startswith("'") for cell in cells):
            read = f'pandas.read_csv({str(path)!r}, sep={separator!r}, quotechar="\'", header=None, dtype=str)'
            write = "to_csv('fixed.csv', header=False, index=False)"
            advice = f"single quotes don't count as quotes here, so save it as ordinary CSV with `{read}.{write}`"
        raise UserError(f"{problem}: {advice}")


def read_table(path: Path, known: set[str]) -> Iterator[Row]:
    lines = list(read_lines(path, MAX_RECORD))
    headless = bool(known) and all(name.isdigit() for name in known)
    headers = {mark: find_header(lines[:100], mark, set() if headless else known) for mark in "\t;,|"}
    separator = max(headers, key=lambda mark: headers[mark][0])
    if known == {"0"} and re.search(r"\.tsv" + PACKED, path.name, re.I):
        separator = "\t"  # one column shows none, and its commas are text
    _, top, names = headers[separator]
    if headless:
        top = 0  # it has no title either
    if "".join(lines[:top]).strip():
        warn(f"{path}: taking what stands above line {top + 1} for a title")
    if len(names) == 1 and names[0] not in known:
        needs_more = known - {"0"} if headless else known & set(names[0].split())
        if needs_more:
            advice = "part the cells by tabs or commas, since a space doesn't"
            raise UserError(f"{path}:{top + 1}: only one column; {advice}")
    if headless:
        names = [str(i) for i in range(len(names))]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}:{top + 1}: two columns are named {twice[0]!r}; is the header missing?")

    rows = table_rows(path, top + 1, lines[top:], separator, len(names))
    if headless:
        check_equal_lengths(path, rows, separator)

    below = 0  # the line after the row before
    for i, cells in rows.items():
        where = f"{path}:{top + 1 + i}"
        is_header = not headless and [cell.strip().lower() for cell in cells] == names
        if is_header and i > 0 and len(names) > 1:
            warn(f"{path}: dropped the repeats of the header")
        elif "".join(cells[len(names) :]).strip():
            raise UserError(f"{where}: {len(cells)} cells under {len(names)} columns; quote the text")
        elif i or headless:
            row = Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, where)
            row.blanks_above = i - below
            yield row
        below = i + 1 + "".join(cells).count("\n")


# ---- Tokens, and their cache


def encode(tokenizer: Any, texts: list[str], side: str = "text", **settings: Any) -> list[list[int]]:
    """Tokenise users' text. T5 finds `</s>` in it even with `split_special_tokens`, so that becomes <unk>."""
    if not texts:
        return []
    warn_of_special_text(tokenizer, texts)
    out = tokenizer(**{side: texts}, return_special_tokens_mask=True, verbose=False, **settings)
    for text, ids, added in zip(texts, out["input_ids"], out["special_tokens_mask"], strict=True):
        if "<" in text and tokenizer.unk_token_id is not None:
            special = set(tokenizer.all_special_ids)
            ids[:] = [tokenizer.unk_token_id if t in special and not added[i] else t for i, t in enumerate(ids)]
    return out["input_ids"]


def warn_of_special_text(tokenizer: Any, texts: list[str]) -> None:
    marked = "\n".join(text for text in texts if "<" in text or "[" in text)
    if not marked:
        return
    for token in tokenizer.all_special_tokens:
        if token in marked:
            warn(f"the data spells out {token}, which is read as plain text")


def check_unknown(title: str, texts: Sequence[str], tokenizer: Any, side: str = "text") -> None:
    """What a tokenizer lacks becomes <unk>, which can be neither read nor written. T5 lacks most scripts."""
    sample = [text[:1000] for text in texts[:: len(texts) // 1000 + 1]]
    rows = encode(tokenizer, sample, side, add_special_tokens=False)
    if any(tokenizer.unk_token_id in ids for ids in rows):
        kept = "".join(tokenizer.batch_decode(rows, skip_special_tokens=True))
        lost = 1 - len("".join(kept.split())) / len("".join("".join(sample).split()))
        problem = f"{title}: {lost:.1%} of the characters are <unk> to this tokenizer"
        if lost > 0.3:
            raise UserError(f"{problem}: use a model that has them, such as google/mt5-small")
        if lost > 0.001:
            warn(problem)


def clip(text: str, tokens: int, keep_end: bool = False) -> str:
    """No more of a text than `tokens` could use, since tokenising takes a hundred times a text's size in memory."""
    most = max(64 * tokens, 2**17)
    return text[-most:] if keep_end else text[:most]


def pad(rows: Sequence[Any], value: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows padded on the right, and their mask. It comes from the lengths, since pad may be a real token."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    padded = np.full(mask.shape, value, np.int64)
    padded[mask] = np.concatenate(rows)
    return padded, mask


def batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while chunk := list(itertools.islice(items, size)):
        yield chunk


HAN = "\u4e00-\u9fff"
UNSPACED = "\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # kana, Thai and its like
NUMBER = r"(?<!\w)-?\d+(?:[.,:/]\d+)*(?!\w)"


def squad_words(text: str, ignored: str = "a an the") -> list[str]:
    """As SQuAD compares answers."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in bare.split() if word not in ignored.split()]


def spaced_out(text: str) -> str:
    """An answer in lower case, with 5.0 as 5. Where a script has no spaces, each character is a word, as in MLQA."""
    text = unicodedata.normalize("NFC", text).lower()
    text = re.sub(f"[{HAN}{UNSPACED}]", r" \g<0> ", text)
    return re.sub(NUMBER, lambda number: re.sub(r"^(-?\d+)\.0{1,2}$", r"\1", number[0]), text)


def answer_words(text: str) -> list[str]:
    """SQuAD's rule, less what makes wrong answers right in other data: 3.5 is not 35, and "A" is not nothing."""
    words = []
    for i, part in enumerate(re.split(f"({NUMBER})", spaced_out(text))):
        if i % 2:  # a number
            words.append(re.sub(r",(?=\d{3}\b)", "", part))
        else:
            letters = (letter for letter in part if not unicodedata.category(letter).startswith("P"))
            words += squad_words("".join(letters), ignored="")
    before_last = [word for word in words[:-1] if word not in ("a", "an", "the")]  # an article never comes last
    return before_last + words[-1:] or text.split()


def overlap_f1(ours: list[str], theirs: list[str]) -> float:
    return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs)) if ours or theirs else 1.0


class Stored(Sequence[Any]):
    """Rows of tokens, which stay on the disk until one is asked for. `places` has where each starts and ends."""

    def __init__(self, tokens: np.ndarray, places: np.ndarray) -> None:
        self.tokens = tokens
        self.places = places
        self.lengths = places[:, 1] - places[:, 0]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice | np.ndarray):
            return Stored(self.tokens, self.places[i])
        return self.tokens[slice(*self.places[i])]

    def joined(self) -> np.ndarray:
        """Of rows that were written one after another."""
        return self.tokens[self.places[0, 0] : self.places[-1, 1]]


def cached(produce: Any, sources: Sources, tokenizer: Any, args: Args, flags: str, **more: Any) -> tuple[dict, dict]:
    """Rank 0 runs `produce(sources, tokenizer, settings, about)` once. It yields rows of tokens, each under a name.

    Returns the Stored rows by name, and the facts that `produce` left in `about`. The file is named after all that made
    it, the source code too. So that nothing else can count, `settings` has only these `flags`, and `more`.
    """
    settings = Args(**{name: vars(args)[name] for name in flags.split()} | more)
    stamps = {split: stamp(source) for split, source in sources.items()}
    code = options.code_digest(produce.__code__.co_filename)
    name = digest(stamps, vars(settings), tokenizer and describe_tokenizer(tokenizer), code, produce.__name__)
    folder = vars(args).get("token_cache") or Path(args.out, "cache")
    path = Path(folder, common.gather([name])[0] + ".tokens")

    is_made_now = False
    with common.together():
        if common.rank() == 0 and not read_index(path):
            with blame(f"can't write to {path.parent}"):
                lock = filelock.FileLock(path.with_suffix(".tokens.lock")).acquire()  # another run may be making it
            with lock:
                is_made_now = not read_index(path)
                if is_made_now:
                    about = dict(files=fingerprints(sources))
                    write_tokens(path, functools.partial(produce, sources, tokenizer, settings, about), about)
    common.wait_to_see(path, lambda: bool(read_index(path)))
    index = read_index(path)
    if not is_made_now:
        for message in index["messages"]:  # what reading the data found is still true
            tell = warn if message.startswith("warning: ") else say
            tell(message.removeprefix("warning: "))

    tokens = np.asarray(np.memmap(path, np.int32, "r"))
    stored = {}
    for title, (start, size) in index["tables"].items():
        places = tokens[start : start + size].view(np.int64).reshape(-1, 2)
        stored[title] = Stored(tokens, places)
    return stored, index["about"]


def stamp(source: Any) -> Any:
    """What changes whenever a source does, and costs nothing to look at."""
    if not isinstance(source, Files):
        return getattr(source, "_fingerprint", source)
    stats = {str(file): file.stat() for file in source}
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]


def fingerprints(sources: Sources) -> dict[str, str]:
    """Of each split's content, wherever it lies."""
    files = {}
    for split, source in sources.items():
        files[split] = common.sampled(source) if isinstance(source, Files) else digest(stamp(source))
    if "train" in files and files["train"] in (files.get("val"), files.get("test")):
        raise UserError("all of the training data is also in the validation or test data: give those other examples")
    return files


def write_tokens(path: Path, rows: Callable[[], Iterable[tuple[str, Any]]], about: dict) -> None:
    """The rows' tokens, and after them a table for each name, of where its rows start and end. The index goes last."""
    say(f"tokenising into {path}")
    places: dict[str, array] = {}
    with common.recording() as messages, common.atomic(path) as file:
        for title, tokens in common.progress(rows(), "rows"):
            start = file.tell() // 4
            file.write(np.asarray(tokens, np.int32).tobytes())
            places.setdefault(title, array("q")).extend([start, start + len(tokens)])
        tables = {}
        for title, table in places.items():
            start = file.tell() // 4
            size = file.write(table) // 4
            tables[title] = start, size
        file.write(b"done")  # an empty file can't be mapped
    index = dict(size=path.stat().st_size, tables=tables, about=about, messages=messages)
    with common.atomic(path.with_suffix(".tokens.json")) as file:
        file.write(json.dumps(index).encode())


def read_index(path: Path) -> Any:
    """None unless the tokens are there, and whole."""
    with suppress(OSError, ValueError):
        index = json.loads(path.with_suffix(".tokens.json").read_bytes())
        if index["size"] == path.stat().st_size:
            return index
    return None


def describe_tokenizer(tokenizer: Any) -> str:
    settings = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    settings |= dict(truncation=None, padding=None)  # each call sets those two anew
    return hashlib.sha256(json.dumps([settings, tokenizer.special_tokens_map]).encode()).hexdigest()
