"""The benchmark tasks of the prompt script, and how to read their own downloads."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import common
from common import Args, UserError, say
from nanokit.read.records import read_rows
from nanokit.read.splits import find_splits
from nanokit.read.tables import Row
from nanokit.read.text import read_lines


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


class Wording(NamedTuple):
    """How T5 met a task in its own training, where that differs from our plain way."""

    prefix: str | None = None  # in place of the task's name
    fields: str = ""  # their order, and as new=old where T5 had another name
    labels: str = ""
    clean: Callable[[str], str] = str
    tail: int = 1  # tokens at the end that stay when a source is cut


class Task(NamedTuple):
    hub: str  # empty for a user's table
    fields: list[str]
    labels: list[str]  # the words for classes 0, 1, 2...; none where the answer is free text
    metrics: list[str]  # the first picks the best checkpoint
    subset: str = ""  # MRQA's name for the task
    label_fields: Sequence[str] = ("label", "gold_label", "is_duplicate", "quality", "score", "answer")
    values: Sequence[str] = ()  # how the data writes each class, if not as its number
    positive: str = ""  # the class of a binary F1, if not the last
    t5: Wording = Wording()
    spellings: Sequence[str] = ()  # yet another way to write each class
    prepare: Callable[[Row], dict[str, str]] | None = None  # rewrites some fields
    target: Callable[[Row, str], str] | None = None  # makes the target from the row and its gold answer
    group: Callable[[Row], str] | None = None  # see Example
    names_referent: bool = False  # T5 writes a noun, and that decides the class
    headless: Sequence[str] = ()  # the columns of a download that has no header
    most_rows: int | None = None
    validates_on_test: bool = False

    @property
    def classes(self) -> list[str]:
        """The labels that T5 chooses among. Several of a table's values may share one."""
        return [] if self.names_referent else list(dict.fromkeys(self.labels))

    @property
    def has_answer_lists(self) -> bool:
        return bool(self.hub) and "token_f1" in self.metrics


def task(hub: str, fields: str, labels: str, metrics: str = "accuracy", subset: str = "", **more: Any) -> Task:
    return Task(hub, fields.split(), names(labels), metrics.split(), subset, **more)


def rounded_score(row: Row, gold: str) -> str:
    if not re.fullmatch(r"\d(\.\d*)?", gold):
        raise UserError(f"{row.where}: the score {gold!r} should be a number from 0 to 5")
    return f"{round(float(gold) * 5) / 5:.1f}"


def star_pronoun(row: Row) -> dict[str, str]:
    with common.blame(f"{row.where}: span2_index should count the words before the pronoun"):
        words = row.text("text").split(" ")
        at = int(row["span2_index"])
        words[at] = re.sub(r"\w+", r"*\g<0>*", words[at], count=1)
    return dict(text=" ".join(words))


def candidate(row: Row) -> str:
    return row.text("span1_text")


def referent(row: Row, gold: str) -> str:
    return candidate(row) if gold == "true" else ""


def question_id(row: Row) -> str:
    idx = row["idx"]
    return f"{idx['paragraph']}/{idx['question']}" if isinstance(idx, dict) else idx


def join_entities(row: Row) -> dict[str, str]:
    entities = row["entities"]
    return dict(entities=", ".join(dict.fromkeys(entities))) if isinstance(entities, list) else {}


def without_markup(text: str) -> str:
    return re.sub("</?b>", "", text.replace("<br>", " "))


def without_highlights(text: str) -> str:
    return re.sub(r"([.?!\"'])?\n@highlight\n", lambda match: (match[1] or ".") + " ", text)


GLUE = "nyu-mll/glue:"
SUPER = "aps/super_glue:"
MRQA = "mrqa-workshop/mrqa"
QA = "token_f1 exact_match"
PAIR = "sentence1 sentence2"
NLI = Wording(fields="hypothesis premise")
TRUTH = Wording(labels="False, True")
ENTAILS = Wording(labels="entailment, not_entailment")
# fmt: off
TASKS = dict(
    cola=task(GLUE + "cola", "sentence", "unacceptable, acceptable", "matthews", headless=["1", "3"]),
    sst2=task(GLUE + "sst2", "sentence", "negative, positive"),
    mrpc=task(GLUE + "mrpc", PAIR, "not equivalent, equivalent", "accuracy f1",
              t5=Wording(labels="not_equivalent, equivalent")),
    qqp=task(GLUE + "qqp", "question1 question2", "not duplicate, duplicate", "accuracy f1",
             t5=Wording(labels="not_duplicate, duplicate")),
    stsb=task(GLUE + "stsb", PAIR, "", "pearson spearman", target=rounded_score),
    mnli=task(GLUE + "mnli", "premise hypothesis", "entailment, neutral, contradiction", t5=NLI),
    qnli=task(GLUE + "qnli", "question sentence", "entailment, not entailment", t5=ENTAILS),
    rte=task(GLUE + "rte", PAIR, "entailment, not entailment",
             t5=ENTAILS._replace(fields="hypothesis=sentence2 premise=sentence1")),
    wnli=task(GLUE + "wnli", PAIR, "not entailment, entailment", t5=Wording(labels="not_entailment, entailment")),
    boolq=task(SUPER + "boolq", "question passage", "false, true",
               t5=TRUTH._replace(fields="passage question", tail=32)),
    cb=task(SUPER + "cb", "premise hypothesis", "entailment, contradiction, neutral", "accuracy macro_f1", t5=NLI),
    copa=task(SUPER + "copa", "premise question choice1 choice2", "first, second",
              t5=Wording(fields="choice1 choice2 premise question", labels="choice1, choice2")),
    multirc=task(SUPER + "multirc", "question answer paragraph", "false, true", "f1 question_exact_match",
                 t5=TRUTH._replace(clean=without_markup), group=question_id),
    wic=task(SUPER + "wic", "sentence1 sentence2 word", "false, true", t5=TRUTH),
    wsc=task(SUPER + "wsc.fixed", "text", "false, true", t5=Wording(prefix="", fields="wsc=text"),
             prepare=star_pronoun, target=referent, group=candidate, names_referent=True),
    record=task(SUPER + "record", "query entities passage", "", QA,
                t5=Wording(clean=without_highlights), prepare=join_entities),
    squad=task("rajpurkar/squad", "question context", "", QA, "SQuAD", t5=Wording(prefix="")),
    nq=task(MRQA, "question context", "", QA, "NaturalQuestionsShort"),
    hotpotqa=task(MRQA, "question context", "", QA, "HotpotQA"),
    searchqa=task(MRQA, "question context", "", QA, "SearchQA"),
    newsqa=task(MRQA, "question context", "", QA, "NewsQA"),
    winogrande=task("allenai/winogrande:winogrande_xl", "sentence option1 option2", "first, second", values=["1", "2"]),
    scitail=task("allenai/scitail:snli_format", PAIR, "entailment, neutral", spellings=["entails", "neutral"]),
    paws=task("google-research-datasets/paws:labeled_final", PAIR, "not paraphrase, paraphrase"),
    yelp=task("fancyzhx/yelp_polarity", "text", "negative, positive", most_rows=100_000, validates_on_test=True),
)
# fmt: on
# What the benchmarks' own downloads call a field of the Hub's.
ALIASES = dict(sentence1=["#1 string", "premise"], sentence2=["#2 string", "hypothesis"])
ALIASES |= dict(premise=["sentence1"], hypothesis=["sentence2"])
OTHER_COLUMNS = [*ALIASES, "answers", "subset", "idx", "span1_text", "span2_index", "target", "qas", "passage", "data"]


def flatten(row: Row) -> Iterator[dict[str, Any]]:
    """A record of a benchmark's own download, as rows like the Hub's."""
    passage = row.get("passage")
    if "data" in row:  # SQuAD
        paragraphs = (paragraph for article in row["data"] for paragraph in article["paragraphs"])
        yield from (dict(qa, context=paragraph["context"]) for paragraph in paragraphs for qa in paragraph["qas"])
    elif isinstance(passage, dict) and "qas" in row:  # ReCoRD
        entities = [passage["text"][entity["start"] : entity["end"] + 1] for entity in passage["entities"]]
        yield from (dict(qa, passage=passage["text"], entities=entities) for qa in row["qas"])
    elif isinstance(passage, dict):  # MultiRC
        for i, question in enumerate(passage["questions"]):
            shared = dict(paragraph=passage["text"], question=question["question"], idx=f"{row.where}/{i}")
            yield from (dict(shared, answer=one["text"], label=one.get("label", -1)) for one in question["answers"])
    elif "qas" in row:  # MRQA
        yield from (dict(qa, context=row["context"]) for qa in row["qas"])
    elif "3" in row:  # CoLA
        yield dict(label=row["1"], sentence=row["3"])
    elif "header" not in row:
        yield row | row["target"] if isinstance(row.get("target"), dict) else row  # WSC


def task_rows(name: str, source: Any) -> list[Row]:
    spec = TASKS[name]
    rows = []
    if spec.subset and "subset" in getattr(source, "column_names", []):  # much faster than row by row
        source = source.select(np.flatnonzero(np.array(source["subset"][:]) == spec.subset))
    headless = bool(spec.headless) and isinstance(source, Path) and ".tsv" in source.name
    headless = headless and spec.fields[0] not in next(read_lines(source), "").lower().split("\t")
    columns = spec.headless if headless else [*spec.fields, *spec.label_fields]
    records = read_rows(source, columns, only=[*columns, *OTHER_COLUMNS])
    for row in itertools.islice(records, spec.most_rows):
        with common.blame(f"{row.where}: not in the shape of {name}"):
            if row.get("subset", spec.subset) == spec.subset:
                rows += [row if fields is row else Row(fields, row.where) for fields in flatten(row)]
    if next(records, None):
        say(f"{name}: dropped all past the first {len(rows):,}, as the paper does")
    return rows


def task_sources(name: str, args: Args) -> dict[str, Any]:
    """The splits of a benchmark task: on the Hub, or in the folder or files under --data that bear its name."""
    spec = TASKS[name]
    root = Path(args.data or "")
    below = sorted([*root.glob("*"), *root.glob("*/*")]) if args.data and root.is_dir() else []
    folders = [str(path) for path in below if path.is_dir() and re.sub(r"[\W_]", "", path.name.lower()) == name]
    files = [path for path in below if spec.subset and spec.subset.lower().removesuffix("short") in path.name.lower()]
    if files and not folders:  # as MRQA ships them: train/NewsQA.jsonl.gz, dev/NewsQA.jsonl.gz
        val = [path for path in files if re.search("dev|val", str(path.relative_to(root)), re.I)]
        train = [path for path in files if path not in val]
        if len(train) != 1 or len(val) > 1:
            raise UserError(f"which files in {root} are for {name}? Name one with --data, and one with --val_data")
        val = [Path(args.val_data)] if args.val_data else val
        return dict(train=train[0], val=val[0]) if val else dict(train=train[0])
    if not folders and args.data and len(args.datasets) > 1:
        raise UserError(f"{root} has no folder for {name}")
    sources = find_splits(args, folders[0] if folders else args.data or spec.hub)
    if spec.validates_on_test and "val" not in sources and "test" in sources:
        sources["val"] = sources.pop("test")
    return sources
