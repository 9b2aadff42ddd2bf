"""From files to the prompt script's tokenised splits."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import Args, UserError, say, warn
from nanokit import released
from nanokit.console import listing, progress
from nanokit.origin import trains
from nanokit.paths import digest
from nanokit.prepare.labels import (
    LABEL_COLUMNS,
    TABLE_FIELDS,
    Example,
    Extra,
    count_blank,
    encode_labels,
    fill_empty_cells,
    find_tasks,
    gold_answers,
    label_map,
    make_examples,
    row_id,
    source_text,
    table_task,
    wording,
)
from nanokit.prepare.tasks import TASKS, Task, task_rows, task_sources
from nanokit.read.cache import Stored, cached_examples
from nanokit.read.records import holds_rows, read_rows
from nanokit.read.splits import find_splits, first_of, held_out, hold_out, hold_out_seed, parted, warn_of_overlap
from nanokit.read.tables import Row, naming_columns
from nanokit.read.text import read_lines
from nanokit.read.tokens import SpecialText, clip, encode, truncate
from nanokit.steps import chunks

TOPICS = dict(
    food="pizza soup bread cheese pasta salad cake rice butter chicken sandwich chocolate",
    sport="football tennis golf hockey basketball baseball soccer rugby cricket boxing volleyball skiing",
    music="guitar piano jazz violin opera song concert drum choir melody orchestra album",
)
SENTENCES = "I was thinking about {}.|Tell me more about {}.|My sister loves {}.|We talked about {} all day.".split("|")
SENTENCES += ["Is {} popular here?", "There is a new book on {}.", "He knows nothing about {}.", "Today it is all {}."]
Data = dict[str, dict[str, Any]]  # by split, then by task: a list of Example or, for training, a Stored
FEWEST_HELD = 20  # rows. With fewer, chance would pick the best weights
# The flags that the examples depend on.
SETTINGS = "datasets text_fields label_field label_names targets wording classes add_task_prefix add_verbalizer".split()
SETTINGS += "max_source_length max_target_length hold_out_test eval_examples eval_sample data_version".split()


def demo_splits() -> dict[str, Any]:
    """Validation has sentences that training hasn't."""
    rows = [
        dict(message=sentence.format(word), label=topic)
        for sentence in SENTENCES
        for topic, words in TOPICS.items()
        for word in words.split()
    ]
    return dict(train=rows[72:], val=rows[:72])


def count_unknown(title: str, examples: list[Example], tokenizer: Any, args: Args) -> None:
    """T5's vocabulary lacks most scripts but the Latin one, and makes <unk> of what it lacks."""
    hit = [example for example in examples if tokenizer.unk_token_id in example.source_ids]
    if not hit:
        return
    warn(f"{title}: {len(hit):,} of {len(examples):,} texts have characters that T5 reads as <unk>")
    sample = examples[:: len(examples) // 500 + 1]
    texts = [re.sub(r"\S+: ", "", example.source[:1000]) for example in sample]  # less the fields' names
    written = tokenizer.batch_decode(encode(tokenizer, texts), skip_special_tokens=True)
    if 2 * len("".join("".join(written).split())) < len("".join("".join(texts).split())):
        raise UserError(f"{title}: most of the text is <unk> to --model {args.model}: try google/mt5-small")


def tokenise(title: str, examples: list[Example], tokenizer: Any, args: Args, dropped: str = "0") -> list[Example]:
    done = []
    cut = 0
    special = SpecialText(tokenizer)
    for chunk in progress(chunks(examples, 1000), "tokenising"):
        special.count(*(example.source for example in chunk))
        sources = encode(tokenizer, [clip(example.source, args.max_source_length) for example in chunk])
        targets = encode(tokenizer, [clip(example.target, args.max_target_length) for example in chunk])
        for example, source, target in zip(chunk, sources, targets, strict=True):
            if len(source) > args.max_source_length or len(target) > args.max_target_length:
                cut += 1
            tail = wording(TASKS[example.task], args).tail if example.task in TASKS else 1
            tail = min(tail, args.max_source_length // 2)
            source = source[:-tail][: args.max_source_length - tail] + source[-tail:]
            target = truncate(target, args.max_target_length) if example.target else []
            done.append(example._replace(source_ids=np.array(source, np.int32), target_ids=np.array(target, np.int32)))
    say(f"{title}: kept {len(examples):,}, truncated {cut:,} of them, dropped {dropped}")
    special.report(title)
    count_unknown(title, done, tokenizer, args)
    return done


def _sources(name: str, args: Args) -> dict[str, Any]:
    if args.datasets:
        return task_sources(name, args)
    return find_splits(args) if args.data else demo_splits()


def read_task(name: str, args: Args, extra: Extra, sources: dict[str, Any] | None = None) -> dict[str, list[Example]]:
    sources = sources or _sources(name, args)
    if args.datasets:
        rows = {split: task_rows(name, source) for split, source in sources.items()}
    else:
        columns = [*(args.text_fields or []), *([args.label_field] if args.label_field else LABEL_COLUMNS)]
        rows = {split: list(read_rows(source, columns)) for split, source in sources.items()}
    empty = [split for split in rows if not rows[split] and (split != "test" or len(rows) == 1)]
    if empty:
        raise UserError(f"the {empty[0]} split of {args.data or name} is empty")
    if not args.datasets and "table" not in extra:
        table = table_task(next(iter(rows.values())), args)
        extra["table"] = {field: getattr(table, field) for field in TABLE_FIELDS}
    spec = find_tasks(args, extra)[name]
    labels = label_map(spec)
    if "test" in rows and len(rows) > 1 and not any(gold_answers(name, spec, row, labels) for row in rows["test"]):
        say(f"{name} test: dropped all {len(rows.pop('test')):,}, which have no labels; see --hold_out_test")
    splits = {}
    for split in rows:
        if not spec.hub:
            fill_empty_cells(rows[split], args.text_fields or spec.fields)
        if not args.datasets:
            count_blank(f"{name} {split}", rows[split], args.text_fields or spec.fields)
        splits[split] = make_examples(name, spec, naming_columns(name, rows[split]), args)
    for split in [split for split in splits if split != "train"]:
        trained_on = (example.source for example in splits.get("train", []))
        warn_of_overlap(f"{name} {split}", [example.source for example in splits[split]], trained_on)
    if "val" not in splits and "train" in splits:
        splits["train"], splits["val"] = _hold_out(splits["train"], spec, args)
        if splits["val"] is splits["train"]:
            extra["few"] = [*extra.get("few", []), name]
            warn(f"{name} has too few rows to hold any out. All are trained on, and the last weights are kept")
    if args.hold_out_test and "test" not in splits:
        splits["val"], splits["test"] = hold_out_groups(splits["val"], 0, 0.5, len(splits["val"]))
    if "train" in splits and spec.classes:
        trained = {example.golds[0] for example in splits["train"]}
        unseen = [label for label in spec.classes if label not in trained]
        if unseen:
            warn(f"{name}: no training example has the label {listing(unseen)}")
    return splits


def _hold_out(examples: list[Example], spec: Task, args: Args) -> tuple[list[Example], list[Example]]:
    groups = grouped(examples)
    is_new = not released.reads_as_before(args)
    if spec.classes and is_new and not args.hold_out_test and 0.1 * len(examples) < FEWEST_HELD:
        return examples, examples
    classes = [group[0].golds[0] for group in groups] if spec.classes else []
    rest, held = parted(groups, held_out([group[0].source for group in groups], args, 0.1, classes))
    return list(itertools.chain(*rest)), list(itertools.chain(*held))


def eval_sample(title: str, examples: list[Example], args: Args) -> list[Example]:
    """At most --eval_examples, with each class in its share, since a file may be sorted by class."""
    most = args.eval_examples
    if most and len(examples) > most and args.eval_sample == "mixed":
        groups = sorted(grouped(examples), key=lambda group: group[0].golds)
        count = math.ceil(most * len(groups) / len(examples))
        picks = ((np.arange(count) + 0.5) * len(groups) / count).astype(int)
        chosen = {id(example) for i in picks for example in groups[i]}
        examples = sorted(examples, key=lambda example: id(example) not in chosen)
    return first_of(title, examples, most)


def load_data(args: Args, tokenizer: Any, extra: Extra) -> Data:
    """`extra` gains what the data shows. Any task's `data["train"][name].about["fingerprint"]` is that of all."""
    sources = {name: _sources(name, args) for name in args.datasets or ["table"]}

    def produce(about: dict[str, Any]) -> Iterator[tuple[str, int, Any]]:
        found: Extra = dict(known, few=[])
        about["extra"] = found
        data = _tokenised(sources, tokenizer, args, found)
        parts = [*data["train"].values(), *data["val"].values()]
        about["fingerprint"] = digest([(example.source, example.target) for part in parts for example in part])
        for split, tasks in data.items():
            for name, examples in tasks.items():
                classes = find_tasks(args, found)[name].classes
                for example in examples:
                    lists = dict(source_ids=example.source_ids.tolist(), target_ids=example.target_ids.tolist())
                    tag = classes.index(example.golds[0]) if classes else 0
                    yield f"{split} {name}", tag, example._replace(**lists)

    # Training finds its table in the data, again when it resumes. Scoring, and earlier runs, take the checkpoint's.
    finds_table = trains(args) and not released.reads_as_before(args)
    known = {"table": extra["table"]} if "table" in extra and not finds_table else {}
    settings = [known, *(vars(args).get(name) for name in SETTINGS)]
    settings += [hold_out_seed(args), {name: [*splits] for name, splits in sources.items()}]
    settings += [TASKS[name][: len(TABLE_FIELDS)] for name in args.datasets or []]
    files = [source for splits in sources.values() for source in splits.values()]
    stored = cached_examples(files, tokenizer, settings, produce, _from_json, args)
    data: Data = dict(train={}, val={}, test={})
    for title, examples in stored.items():
        split, name = title.split()
        data[split][name] = examples if split == "train" else examples[:]
    extra |= examples.about["extra"]
    return data


def _from_json(fields: list[Any]) -> Example:
    example = Example(*fields)
    source, target = (np.array(ids, np.int32) for ids in (example.source_ids, example.target_ids))
    return example._replace(source_ids=source, target_ids=target)


def _tokenised(sources: dict[str, dict[str, Any]], tokenizer: Any, args: Args, extra: Extra) -> Data:
    data: Data = dict(train={}, val={}, test={})
    for name in sources:
        splits = read_task(name, args, extra, sources[name])
        spec = find_tasks(args, extra)[name]
        labels = encode_labels(spec, tokenizer, args)
        examples = splits.pop("train", None)
        if examples:
            kept = [example for example in examples if example.target]
            reason = " whose candidate is not the referent" if spec.names_referent else ""
            dropped = f"{len(examples) - len(kept):,}{reason}"
            data["train"][name] = kept = tokenise(f"{name} train", kept, tokenizer, args, dropped)
            if not kept:
                raise UserError(f"no training example of {name} is left: see the counts above")
            longest = max(map(len, labels + [example.target_ids for example in kept]))  # generation stops there
            extra["longest"] = extra.get("longest", {}) | {name: longest}
        for split, examples in splits.items():
            title = f"{name} {split}"
            data[split][name] = tokenise(title, eval_sample(title, examples, args), tokenizer, args)
    return data


def grouped(examples: list[Example]) -> list[list[Example]]:
    """The answers to one MultiRC question stay together."""
    return [list(group) for _, group in itertools.groupby(examples, lambda example: example.group or id(example))]


def hold_out_groups(
    examples: list[Example], seed: int, fraction: float, most: int
) -> tuple[list[Example], list[Example]]:
    rest, held = hold_out(grouped(examples), seed, fraction, most)
    return list(itertools.chain(*rest)), list(itertools.chain(*held))


def repeat_rare(examples: Sequence[Example], spec: Task, power: float) -> Sequence[Example]:
    """Many updates would otherwise hold no row of a rare class."""
    if not spec.classes or not power:
        return examples
    if isinstance(examples, Stored):
        classes = examples.places[:, 2]
    else:
        classes = np.array([spec.classes.index(example.golds[0]) for example in examples])
    sizes = np.bincount(classes)
    copies = np.round((sizes.max() / sizes[classes]) ** power).astype(int)
    picks = np.repeat(np.arange(len(examples)), copies)
    return examples.take(picks) if isinstance(examples, Stored) else [examples[i] for i in picks.tolist()]


def read_inputs(path: Path, name: str, spec: Task, args: Args) -> list[Row]:
    """The rows of --generate's file."""
    columns = args.text_fields or spec.fields
    if not path.is_file():  # a pipe can't be read twice, and has no name to tell its format by
        raise UserError(f"--generate {path} is not a file: save the rows as .txt, .csv or .jsonl")
    if len(spec.fields) == 1 and not spec.prepare and not holds_rows(path):  # plain text, an input a line
        return [Row({columns[0]: line}, f"{path}:{i}") for i, line in enumerate(read_lines(path), 1)]
    rows = []
    for row in task_rows(name, path) if args.datasets else read_rows(path, columns):
        rows += [Row({}, row.where) for _ in range(row.blanks_above)]  # so that the labels line up with the table
        rows.append(row)
    return rows


def unlabelled(name: str, spec: Task, rows: list[Row], args: Args) -> list[Example]:
    fill_empty_cells(rows, args.text_fields or spec.fields)
    return [Example(source_text(name, spec, row, args), "", [], "", task=name, id=row_id(row)) for row in rows]
