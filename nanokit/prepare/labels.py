"""From a row of a task or a user's table to what T5 reads and writes."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from common import Args, UserError, say, warn
from nanokit.console import listing
from nanokit.prepare.tasks import ALIASES, TASKS, Task, Wording, names
from nanokit.read.tables import Row
from nanokit.read.tokens import encode, truncate

LABEL_COLUMNS = "label labels target class category sentiment answer output".split()
ID_COLUMN = r"(.*[ _])?id|idx|index"


# What the prompt script keeps in its checkpoints, beside the flags:
#   "table"     a user's table as a Task, by the names in TABLE_FIELDS
#   "longest"   by task, the tokens of its longest training target
#   "few"       the tasks that have too few rows for a hold-out, and so are scored on their training rows
Extra = dict[str, Any]
TABLE_FIELDS = ["hub", "fields", "labels", "metrics", "subset", "label_fields", "values", "positive"]


class Example(NamedTuple):
    source: str
    target: str  # to train on. WSC's wrong candidates have none
    golds: list[str]  # the right answers
    group: str  # MultiRC's question, or WSC's candidate
    source_ids: Any = ()
    target_ids: Any = ()
    task: str = ""
    id: Any = None  # the row's own


def plain(label: Any) -> str:
    """Labels are the same whatever their case, spaces, underscores and Unicode form, and +1.0 is 1."""
    text = unicodedata.normalize("NFC", str(label)).lower().replace("_", " ")
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", " ".join(text.split()))


def text_columns(rows: list[Row], columns: list[str], label: str) -> list[str]:
    """All but the label, ids, and columns that are the label in another spelling."""
    others = [name for name in columns if name != label and not re.fullmatch(ID_COLUMN + "|unnamed.*", name)]
    labels = [plain(dict(row).get(label)) for row in rows]

    def is_label_again(name: str) -> bool:
        cells = [str(dict(row).get(name)) for row in rows]
        return 1 < len(set(labels)) == len(set(cells)) == len(set(zip(cells, labels, strict=True))) <= len(rows) // 2

    leaks = [name for name in others if is_label_again(name)]
    if not leaks or leaks == others:
        return others
    warn(f"left out {', '.join(leaks)}, which would give the answer away; --text_fields overrides this")
    return [name for name in others if name not in leaks]


def named_values(values: list[str], label_names: list[str]) -> list[str]:
    """The table's value for each of --label_names. Numbers may be absent only where they plainly count from 0."""
    indices = [str(i) for i in range(len(label_names))]
    if "0" in values and set(values) <= set(indices):
        values = indices
    if len(label_names) != len(values):
        raise UserError(f"--label_names needs a word for each of the labels {listing(values, 20)}")
    say("labels: " + ", ".join(f"{value} is {name}" for value, name in zip(values, label_names, strict=True)))
    return values


def list_classes(sizes: list[tuple[str, int]]) -> None:
    """A mistyped label becomes a class of its own, so show the rarest first."""
    say("rows in each class: " + listing([f"{label} {rows:,}" for label, rows in reversed(sizes)], 20))
    labels = [label for label, _ in sizes]
    for one, other in itertools.combinations(labels, 2):
        if plain(one).strip(".,;:!\"' ") == plain(other).strip(".,;:!\"' "):
            warn(f"{one!r} and {other!r} differ only in punctuation, and are taken as two classes")


def count_blank(title: str, rows: list[Row], columns: Sequence[str]) -> None:
    blank = [row for row in rows if not any(row.text(name, *ALIASES.get(name, [])).strip() for name in columns)]
    if len(blank) == len(rows):
        raise UserError(f"{title}: no row has any text in {', '.join(columns)}: see --text_fields")
    if blank:
        warn(f"{title}: {len(blank):,} of {len(rows):,} rows have no text, the first at {blank[0].where}")


def _warn_of_other_kinds(values: list[str], column: str) -> None:
    """Two kinds of answer that would pass for classes or for free text."""
    if len(values) > 10 and all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in values) and "." in "".join(values):
        warn(f"{column} holds scores, but this is no regression, and a near miss is wrong: round them to a few classes")
    parts = [{part.strip(" '\"[]") for part in re.split("[|,;]", value)} for value in values]
    mixes = [value for value, names in zip(values, parts, strict=True) if len(names) > 1]
    alone = {name for names in parts if len(names) == 1 for name in names}
    if any(len(names & alone) > 1 for names in parts):
        warn(f"{column} has several labels in a row, as in {mixes[0]!r}, and each mix is a class: train one per label")


def table_task(rows: list[Row], args: Args) -> Task:
    """A task for the user's own table, from its columns and the labels that occur."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    label = (args.label_field or next((name for name in LABEL_COLUMNS if name in columns), "")).strip().lower()
    fields = [name.lower() for name in args.text_fields or text_columns(rows, columns, label)]
    if not label or not fields:
        raise UserError(f"{rows[0].where}: pass --label_field and --text_fields; found: {', '.join(columns)}")
    spellings = Counter(filter(None, (row.text(label).strip() for row in rows)))
    spelled = {plain(word): word for word, _ in reversed(spellings.most_common())}  # the commonest spelling wins
    numeric = all(re.fullmatch(r"[-+]?\d+(\.\d+)?", value) for value in spelled)
    values = sorted(spelled, key=float if numeric else str)
    say(f"reading {', '.join(fields)} as the text, and {label} as the answer, with {len(values):,} values")
    _warn_of_other_kinds(values, label)
    if args.label_names:
        values = named_values(values, args.label_names)
    elif not 1 < len(values) <= min(max(len(rows) // 2, 2), 200):
        say("these are not classes, so the answers are free text")
        return Task("", fields, [], ["token_f1", "exact_match"], "", [label])
    labels = args.label_names or (values if numeric else [spelled[value] for value in values])

    # Where a class is rare, accuracy would favour a prompt that never names it.
    label_of = dict(zip(values, labels, strict=True))
    sizes = Counter(label_of[plain(word)] for word in spellings.elements()).most_common()
    list_classes(sizes)
    _, most = sizes[0]
    rarest, fewest = sizes[-1]
    metrics = ["accuracy", "f1" if len(set(labels)) == 2 else "macro_f1"]
    if 2 * fewest < most:
        return Task("", fields, labels, metrics[::-1], "", [label], values, positive=rarest)
    return Task("", fields, labels, metrics, "", [label], values)


def wording(spec: Task, args: Args) -> Wording:
    return spec.t5 if args.wording == "t5" else Wording()


def class_targets(spec: Task, args: Args) -> list[str]:
    """What T5 is to write for each of the task's labels."""
    if args.targets == "digits":
        return [str(spec.labels.index(word) if args.classes == "ranked" else i) for i, word in enumerate(spec.labels)]
    return names(wording(spec, args).labels) or [word.lower() for word in spec.labels]


def source_text(name: str, spec: Task, row: Row, args: Args) -> str:
    own = wording(spec, args)
    values = spec.prepare(row) if spec.prepare else {}
    for field, column in zip(spec.fields, args.text_fields or spec.fields, strict=True):  # a later table may rename
        if field not in values:
            values[field] = row.text(column, *ALIASES.get(column, [])).strip()
    parts = []
    if args.add_task_prefix and spec.hub:
        parts.append(name if own.prefix is None else own.prefix)
    if args.add_verbalizer and spec.classes:  # no curly braces: T5's vocabulary lacks them
        legend = [f"{i} is {word}" for i, word in enumerate(spec.labels)] if args.targets == "digits" else spec.labels
        parts.append(f"labels: {', '.join(legend)}.")
    for field in own.fields.split() or spec.fields:
        shown, ours = field.split("=") if own.fields and "=" in field else (field, field)
        parts.append(f"{shown}: {own.clean(values[ours])}")
    return " ".join(filter(None, parts))


def blank_source(name: str, spec: Task, args: Args) -> str:
    """How a source is written, with dots for its texts."""
    blank = dict.fromkeys([*spec.fields, *(args.text_fields or [])], "...") | dict(span2_index=0)
    return source_text(name, spec, Row(blank, name), args)


def label_map(spec: Task) -> dict[str, str]:
    """The label for each way that the data may write one."""
    codes = spec.values or [str(i) for i in range(len(spec.labels))]
    labels: dict[str, str] = {}
    for keys in (spec.labels, spec.spellings, codes):
        labels |= dict(zip(map(plain, keys), spec.labels, strict=False))
    return labels


def gold_answers(name: str, spec: Task, row: Row, labels: dict[str, str] | None = None) -> list[str]:
    """Empty where the label is secret or blank. `labels` is the task's `label_map`."""
    if spec.has_answer_lists:
        answers = row.get("answers", [])
        answers = answers["text"] if isinstance(answers, dict) else answers
        return list(dict.fromkeys(answer["text"] if isinstance(answer, dict) else answer for answer in answers))
    labels = label_map(spec) if labels is None else labels
    field = next((field for field in spec.label_fields if field in row and field not in spec.fields), None)
    value = row.text(field).strip() if field else ""
    if plain(value) in labels:
        return [labels[plain(value)]]
    if not value or (spec.hub or labels) and plain(value) in ("-1", "-"):
        return []
    if labels:
        raise UserError(f"{row.where}: the label {value!r} is none of: {listing(labels, 20)}")
    return [value]


def row_id(row: Row) -> Any:
    found = next((row[name] for name in row if re.fullmatch(ID_COLUMN, name)), None)
    return found if isinstance(found, int | str | dict | None) else str(found)


def make_examples(name: str, spec: Task, rows: Iterable[Row], args: Args) -> list[Example]:
    labels = label_map(spec)
    targets = dict(reversed([*zip(spec.labels, class_targets(spec, args), strict=True)]))
    examples = []
    for row in rows:
        golds = gold_answers(name, spec, row, labels)
        if not golds:
            field = "answers" if spec.has_answer_lists else spec.label_fields[0]
            raise UserError(f"{row.where}: no value for {field!r} (-1 stands for none); found: {', '.join(row)}")
        target = spec.target(row, golds[0]) if spec.target else targets.get(golds[0], golds[0])
        group = spec.group(row) if spec.group else ""
        examples.append(Example(source_text(name, spec, row, args), target, golds, group, task=name, id=row_id(row)))
    return examples


def find_tasks(args: Args, extra: Extra) -> dict[str, Task]:
    if args.datasets:
        return {name: TASKS[name] for name in args.datasets}
    table = extra["table"]
    spec = Task(**table) if isinstance(table, dict) else Task(*table)  # earlier releases saved no names
    if len(args.text_fields or spec.fields) != len(spec.fields):
        raise UserError(f"--text_fields needs a column for each that the run was trained on: {', '.join(spec.fields)}")
    return dict(table=spec._replace(label_fields=[args.label_field.strip().lower()]) if args.label_field else spec)


def only_task(args: Args, extra: Extra, name: str | None = None) -> tuple[str, Task]:
    tasks = find_tasks(args, extra)
    if name is None and len(tasks) == 1:
        (name,) = tasks
    if name is None or name not in tasks:
        raise UserError(f"say which of the tasks {', '.join(tasks)} is meant: with --datasets, or task= from Python")
    return name, tasks[name]


def fill_empty_cells(rows: list[Row], columns: Sequence[str]) -> None:
    """A column that only some rows lack is empty there."""
    for column in map(str.lower, columns):
        if any(column in row for row in rows):
            for row in rows:
                row.setdefault(column, "")


def encode_labels(spec: Task, tokenizer: Any, args: Args) -> list[list[int]]:
    """The tokens of each class, in the order of `spec.classes`."""
    targets = [class_targets(spec, args)[spec.labels.index(label)] for label in spec.classes]
    labels = encode(tokenizer, targets)
    for target, ids in zip(targets, labels, strict=True):
        written = tokenizer.decode(truncate(ids, args.max_target_length), skip_special_tokens=True)
        if plain(written) != plain(target):
            raise UserError(f"T5 can't write the label {target!r}: pass --label_names, or --targets digits")
    return labels
