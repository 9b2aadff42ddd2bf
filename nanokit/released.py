"""What exists only for earlier releases: their names, their scripts and their run folders. New code needs none of it.

Everything may import this module, so it imports the rest of nanokit only inside its functions.
"""

import importlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn

import common
from common import Args

# ---- Names that have moved

SHARED = "released console steps paths origin resume flags logs run folder exports models muon speed"
SHARED += " read.text read.tables read.records read.splits read.tokens read.cache"
HOMES = dict(  # the modules in which to look for each file's names, before the shared ones
    common="",
    rmt_lm="prepare.windows prepare.corpus",
    seq2seq_pretrain="prepare.parallel prepare.vocabulary score.texts",
    moe_sft="prepare.chats prepare.templates prepare.instructions",
    prompt_t5_ddp="prepare.tasks prepare.labels prepare.examples score.tasks score.answers",
)
FLAG_LISTS = dict(MODEL_FLAGS=["base", "model"], FREE_FLAGS=["free"])  # of the first release's scripts
RENAMED = {("rmt_lm", "cached_tokens"): "corpus_tokens", ("prompt_t5_ddp", "hold_out"): "hold_out_groups"}


def forwarder(file: str, own: dict[str, Any]) -> Callable[[str], Any]:
    """A module's `__getattr__`. `own` is its globals. Assignment is not forwarded: patch a name where it now lives."""

    def find(name: str) -> Any:
        if name in FLAG_LISTS and file != "common":
            return sorted(own["build_parser"]().describe()[1].named(*FLAG_LISTS[name]))
        if name == "__all__" or not name.startswith("_"):
            homes = [importlib.import_module(f"nanokit.{home}") for home in f"{HOMES[file]} {SHARED}".split()]
            if name == "__all__":
                lists = FLAG_LISTS if file != "common" else {}
                return [name for names in [own, lists, *map(vars, homes)] for name in names if not name.startswith("_")]
            now = RENAMED.get((file, name), name)
            for home in homes:
                if now in vars(home):
                    return vars(home)[now]
        raise AttributeError(f"module {file!r} has no attribute {name!r}")

    return find


# ---- Functions that today's scripts don't call


def distribute(model: nn.Module, args: Args, **options: Any) -> nn.Module:
    from nanokit.speed import compile_layers, use_faster_dropout

    use_faster_dropout(model)
    if args.compile:
        compile_layers(model)
    return common.data_parallel(model, **options)


def read_json(path: Path, lines: Iterator[tuple[int, str]]) -> Any:
    """Records from numbered lines of JSON."""
    from nanokit.read.records import json_rows

    first, line = next(lines)
    return json_rows(path, itertools.chain(["\n" * (first - 1) + line], ("\n" + line for _, line in lines)), ())


def first_line(path: Path) -> str:
    """The start of it, if it is long."""
    from nanokit.read.text import read_blocks

    return next((piece for piece in read_blocks(path) if piece.strip()), "")


def make_example(name: str, spec: Any, row: Any, args: Args) -> Any:
    from nanokit.prepare.labels import make_examples

    return make_examples(name, spec, [row], args)[0]


def stock_segment_length(args: Args) -> int:
    """For callers of RMT's data classes who don't give one."""
    copies = 1 if vars(args).get("memory") == "associative" else 2
    return int(args.input_size - copies * args.num_mem_tokens - vars(args).get("overlap", 0))


# ---- Scripts of the first release, which give `resolve` a list of their model flags and don't mark each flag

BACKBONE = ["model", "model_cfg", "config", "size", "tokenizer", "vocab_size"]
ONE_OFF = set("out resume eval_only generate device dtype compile tensorboard trust_remote_code cache_dir".split())
FREE = ONE_OFF | set("steps epochs log_every eval_every save_every keep patience".split())
FREE |= {"data", "val_data", "batch_size", "grad_accum"}


def origin_from_lists(defaults: dict[str, Any], model_flags: Collection[str]) -> Any:
    from nanokit.origin import Origin

    kinds = dict.fromkeys(defaults, "fixed")
    for kind, names in dict(model=model_flags, base=BACKBONE, free=FREE, once=ONE_OFF).items():
        kinds |= {name: kind for name in names if name in defaults}
    return Origin(kinds, defaults, marked=False)


# ---- Runs of earlier releases


def reads_as_before(args: Args) -> bool:
    """--data_version 1: hold-outs drawn row by row, no start token, and masks and context in records passed over."""
    return vars(args).get("data_version", 1) == 1


def name_of_run(out: Path) -> str:
    """A run that has no name of its own goes by its path, as its exports know it."""
    from nanokit.paths import digest

    return digest(str(out.resolve()))


def owned_without_ledger(folder: Any) -> set[str]:
    """Such a `Folder` is known for a run's by how its files begin."""
    from nanokit.folder import CHECKPOINTS, saved_step

    beginnings = {"config.json": rb'\{\n "args"', "results.json": rb'\{"(val|test)_loss'}
    ours = {file.name: re.match(beginnings[file.name], file.read_bytes()) for file in folder.files(beginnings)}
    if not all(ours.values()):
        return set()
    if "config.json" in ours or any(saved_step(file) < float("inf") for file in folder.files(CHECKPOINTS)):
        exported = folder.files(f"export/*.{kind}" for kind in ("json", "safetensors", "jinja", "model", "spm", "md"))
        return {*folder.of_training, *(f"export/{file.name}" for file in exported)}
    return set(folder.of_scoring) if ours else set()


def list_results(out: Path) -> None:
    """A run from before evaluations.jsonl has its scores only in results.json."""
    from nanokit.logs import strict_json

    results = out / "results.json"
    if results.is_file() and not (out / "evaluations.jsonl").is_file():
        with common.blame(f"can't read {results}"), common.atomic(out / "evaluations.jsonl") as file:
            row = dict(command=None, results=json.loads(results.read_text()))
            file.write(strict_json(row).encode() + b"\n")


def read_turns(row: Any) -> list[tuple[str, str]]:
    """A record as bare turns, for moe_sft's --masks marked: with no reasoning, no preferences and no marks."""
    from nanokit.prepare.chats import ANSWERS, as_json, read_chat, tools_as_text

    if any(name in row for name in ("messages", "conversations", "conversation", *ANSWERS)):
        row.pop("chosen", None)
    messages = tools_as_text(read_chat(row)).messages
    return [(message.role, message.text + as_json(message.calls or "")) for message in messages]
