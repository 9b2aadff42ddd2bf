"""From --data to its training, validation and test splits."""

import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common import Args, T, UserError, blame, say, warn
from nanokit import released
from nanokit.console import listing
from nanokit.origin import checkpoint_notes, origin, trains
from nanokit.paths import (
    PACKED,
    SPLITS,
    as_source,
    digest,
    files_of,
    is_glob,
    is_gone,
    is_one_split,
    split_of,
    written_by_runs,
)
from nanokit.read.cache import content_digest
from nanokit.read.records import is_documents
from nanokit.steps import permutation

NOT_DATA = r"(readme|licen[sc]e|citation|changelog)(\..*)?|.*\.(py|ipynb|sh)"
MARKERS = r"_[^.]*|config\.json|dataset_(infos?|dict)\.json|dummy_data\.zip"  # Spark's _SUCCESS, and `datasets`' own


def find_splits(args: Args, data: str = "", look: Callable[[str], dict[str, Any]] | None = None) -> dict[str, Any]:
    """The splits that this run needs, from --data (or `data`) and --val_data. `look` stands in for `list_splits`."""
    data = data or args.data
    look = look or list_splits
    if args.eval_only and is_gone(data) and not args.val_data:
        raise UserError(f"{data}: no such file or folder; name the data to score with --data or --val_data")
    splits = {} if args.eval_only and (is_gone(data) or data == args.val_data and is_one_split(data)) else look(data)
    if args.val_data:
        other = look(args.val_data)
        splits["val"] = next(other[split] for split in ("val", "test", "train") if split in other)
    if not args.eval_only and "train" not in splits:
        raise UserError(f"{data} has no split named train, only {' and '.join(splits)}")
    if "val" not in splits and "train" in splits:
        check_hold_out(args, data, splits["train"])
    elif args.eval_only:
        splits.pop("train", None)
        known = checkpoint_notes(args).get("hold_out")
        if known and "val" in splits and _fingerprint(splits["val"], args) in known.values():
            warn("this is the data that the run was trained on, and all of it is scored")
    for split, source in splits.items():
        for side in source if type(source) is tuple else [source]:
            name = side if files_of(side) else f"{data}, split {getattr(side, 'split', None) or split}"
            say(f"{split}: reading {name}" + (", each a document" if is_documents(side) else ""))
    return splits


def _fingerprint(source: Any, args: Args) -> str:
    return content_digest(source if type(source) is tuple else [source], args)


def check_hold_out(args: Args, data: str, source: Any) -> None:
    """Training notes its data in its checkpoints: a hold-out drawn from changed data would hold trained examples."""
    found = _fingerprint(source, args)
    known = checkpoint_notes(args).setdefault("hold_out", {})
    if trains(args):
        known |= {digest(data): found, "seed": args.seed}
    elif known and found not in known.values():  # by its content, wherever it is now
        problem = f"{data} has changed since training or is other data, and has no validation split"
        raise UserError(f"{problem}: name the data to score with --val_data")
    elif not known and "data" in origin(args).inherited:
        warn(f"the hold-out is drawn again, which is right only if {data} is as it was in training")


def hold_out_seed(args: Args) -> int:
    """That of the training run, whatever --seed a later evaluation has."""
    return args.seed if trains(args) else checkpoint_notes(args).get("hold_out", {}).get("seed", args.seed)


def list_splits(data: str, suffix: str = "") -> dict[str, Any]:
    """What a path, glob or Hub id holds as "train", "val" and "test": each a Path, Shards or a `datasets` split."""
    path = Path(data)
    if path.is_file():
        return {"train": path}
    if is_glob(data):
        files = _data_files(map(Path, glob.glob(data, recursive=True)), but=r"_[^.]*")
        if not files:
            raise UserError(f"{data} matches only folders: name one of them, or end the glob in /*")
        named = {split_of(file.name) for file in files} - {None}
        if len(named) > 1:
            warn(f"{data} is read as one split, though its files are named for {len(named)}")
        return {"train": as_source(files)}
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        import datasets

        with blame(f"can't load {data}"):
            loaded = datasets.load_from_disk(data)
        return choose_splits(data, dict(loaded), "name its folder") if isinstance(loaded, dict) else {"train": loaded}
    if path.is_dir():
        return folder_splits(path, suffix)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", data) and not Path(data.split("/")[0]).exists():
        return hub_splits(data)
    raise UserError(f"{data}: no such file or folder (a Hub data set is written owner/name[:config[:split]])")


def hub_splits(data: str) -> dict[str, Any]:
    import datasets

    name, config, split = [*data.split(":", 2), "", ""][:3]
    names = [name, config] if config else [name]
    with blame(f"{data} is no local path, and can't be loaded from the Hub (check the id and the network)"):
        if split:
            return {"train": datasets.load_dataset(*names, split=split)}
        found = dict(datasets.load_dataset(*names))  # memory-mapped: a split costs nothing until it is read
    return choose_splits(data, found, f"choose one as {name}:{config}:SPLIT")


def choose_splits(data: str | Path, found: dict[str, Any], advice: str) -> dict[str, Any]:
    """At most one of the `found` sources for each split, by their names. What is left is named."""
    named = {name: split_of(name) for name in found}
    if "train" not in named.values():  # train_val.csv
        named |= {name: "train" for name in found if "train" in map(split_of, re.split(r"[\W_]", name))}
    chosen = {}
    for split, words in SPLITS.items():
        names = [name for name in found if named[name] == split]
        names = [name for name in names if "mismatched" in name] or names  # MNLI has two
        names = [name for name in names if re.fullmatch(rf"({words})(\..*|/)?", name, re.I)] or names
        names = [name for name in names if not name.endswith("/")] or names
        if len(names) == 1:
            chosen[split] = names[0]
        elif names and split != "test":  # training needs no test split
            raise UserError(f"{data} has several {split} splits, {listing(sorted(names))}: {advice}")
    if not chosen:
        raise UserError(f"{data} has no train, valid or test split; found {listing(found) or 'none'}: {advice}")
    left = sorted(found.keys() - chosen.values())
    if left:
        warn(f"{data}: left out {listing(left)}")
    return {split: found[name] for split, name in chosen.items()}


def folder_files(folder: Path) -> list[Path]:
    """Through links, and without hidden files, a repo's own papers, and what our runs wrote."""
    ours = written_by_runs(folder)
    files = _data_files((path for path in _walk(folder) if path not in ours), but=MARKERS)
    data = [file for file in files if not re.fullmatch(NOT_DATA, file.name, re.I)]
    kinds = {file.suffix for file in data}
    alike = sorted(file for file in {*files} - {*data} if file.suffix in kinds)  # license.txt, among books
    if alike:
        warn(f"{folder}: left out {listing(file.relative_to(folder) for file in alike)}, by name")
    return data


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    above = (*above, folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above and not path.name.startswith("__"):  # a link may lead in a circle
            yield from _walk(path, above)


def _data_files(paths: Iterable[Path], but: str) -> list[Path]:
    files = [path for path in paths if not path.is_dir() and not re.fullmatch(but, path.name)]
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is a link to {file.readlink()}, which isn't there: mend it or remove it")
    return files


def folder_splits(folder: Path, suffix: str) -> dict[str, Any]:
    """Files are grouped under the name that gives their split: a sub-folder's, or their own less its numbers."""
    files = [file for file in folder_files(folder) if re.search(re.escape(suffix) + PACKED, file.name, re.I)]
    if not files:
        raise UserError(f"{folder} has no train{suffix}, valid or test, and no other data file")
    groups: dict[str, list[Path]] = {}
    for file in files:
        *folders, name = file.relative_to(folder).parts
        depth = next((i for i, part in enumerate(folders) if split_of(part)), None)
        if depth is not None:
            key = "/".join(folders[: depth + 1]) + "/"
        elif split_of(name) and not name.endswith(".md"):
            is_edition = split_of(name) != "train" and re.search(r"(?<!\d)(19|20)\d\d(?!\d)", name)  # test_2016
            family = re.sub(r"(?<=-)[0-9a-f]{16}\b|\d+", "*", re.sub(PACKED, "", name))
            key = "/".join([*folders, name if is_edition and "-of-" not in name else family])
        else:
            key = ""
        groups.setdefault(key, []).append(file)

    unnamed = groups.pop("", [])
    top = min((key.rstrip("/").count("/") for key in groups), default=0)
    deeper = [file for key in list(groups) if key.rstrip("/").count("/") > top for file in groups.pop(key)]
    if unnamed and not any(re.search(r"(?<![^\W_])train(ing)?(?![^\W_])", key, re.I) for key in groups):
        groups["train/"] = unnamed
        unnamed = []
    if unnamed or deeper:
        warn(f"{folder}: left out {listing(file.relative_to(folder) for file in unnamed + deeper)}")
    advice = "name the one to read, or give a glob"
    advice += " (name a translation's sides train.de and train.en, for --suffixes de en)"
    for key in [key for key, group in groups.items() if len(group) == 1 and not key.endswith("/")]:
        lone = groups.pop(key)
        groups[str(lone[0].relative_to(folder))] = lone  # so that messages give its real name
    splits = choose_splits(folder, groups, advice)
    for split, group in splits.items():
        check_shards(f"the {split} split of {folder}", group, advice)
    return {split: as_source(group) for split, group in splits.items()}


def check_shards(title: str, files: list[Path], advice: str) -> None:
    unpacked = Counter(Path(re.sub(PACKED, "", str(file))) for file in files)
    (commonest, copies), *_ = unpacked.most_common()
    if copies > 1:
        raise UserError(f"{title} has {commonest.name} twice, one of them compressed: {advice}")
    kinds = {re.sub(r"^\.\d+$", "", file.suffix.lower()) for file in unpacked}
    if len(kinds) > 1:
        raise UserError(f"{title} has files of several kinds, {listing(sorted(kinds))}: {advice}")
    promised = re.search(r"\d-of-(\d+)", files[0].name)
    if promised and int(promised[1]) > len(files):
        warn(f"{title} has only {len(files):,} of its {int(promised[1]):,} shards")


def first_of(split: str, rows: list[T], most: int | None) -> list[T]:
    if most and len(rows) > most:
        say(f"{split}: dropped {len(rows) - most:,} past --eval_examples {most}")
    return rows[:most]


def hold_out(rows: list[T], seed: int, fraction: float = 0.05, most: int = 1000) -> tuple[list[T], list[T]]:
    """The rows, and a small seeded sample taken out of them."""
    if len(rows) < 2:
        raise UserError(f"{len(rows)} example(s) can't be split for validation: add more, or pass --val_data")
    count = min(math.ceil(fraction * len(rows)), most)
    shuffled = permutation(len(rows), seed, 2**31)  # an epoch that training never reaches
    held = set(shuffled[:count].tolist())
    rest = [row for i, row in enumerate(rows) if i not in held]
    return rest, [rows[i] for i in sorted(held)]


def held_out(inputs: Sequence[Hashable], args: Args, fraction: float = 0.05, classes: Sequence[str] = ()) -> set[int]:
    """The numbers of the examples to validate on: a share of each class, with equal inputs on one side."""
    seed = hold_out_seed(args)
    class_of = dict(zip(inputs, classes or itertools.repeat(""), strict=False))
    members: dict[str, list[Hashable]] = {}
    for key, name in class_of.items():
        members.setdefault(name, []).append(key)
    chosen: set[Hashable] = set()
    for keys in members.values():
        if len(keys) > 1:
            chosen.update(hold_out(keys, seed, fraction, math.ceil(1000 * len(keys) / len(class_of)))[1])
    if chosen and not released.reads_as_before(args):
        held = {i for i, key in enumerate(inputs) if key in chosen}
        if len(held) > 3 * fraction * len(inputs) + 10:
            warn(f"{len(held):,} of {len(inputs):,} examples are held out, since many share an input: see --val_data")
        return held
    held = set(hold_out(list(range(len(inputs))), seed, fraction)[1])
    warn_of_overlap("val", [inputs[i] for i in held], (key for i, key in enumerate(inputs) if i not in held))
    return held


def parted(rows: Sequence[T], held: set[int]) -> tuple[list[T], list[T]]:
    return [row for i, row in enumerate(rows) if i not in held], [rows[i] for i in sorted(held)]


def warn_of_overlap(split: str, inputs: Sequence[Hashable], trained: Iterable[Hashable]) -> None:
    shared = set(inputs).intersection(trained)
    if shared:
        count = f"{sum(key in shared for key in inputs):,} of {len(inputs):,} examples"
        warn(f"{split}: {count} have an input that is also in the training data, so its scores flatter the model")
