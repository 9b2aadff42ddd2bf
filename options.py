"""The flags that every run has, and where their values come from: the command, a checkpoint or a preset."""

from __future__ import annotations

import argparse
import ast
import functools
import json
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from glob import escape, glob
from pathlib import Path
from typing import Any, NoReturn

import common
from common import DTYPES, Args, Saved, UserError, listing, read_checkpoint, warn

# ---- The values that flags take


def number(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        limits = f"from {low} to {high}" if high < sys.float_info.max else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} {limits}, got {text}")

    return convert


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def place(text: str) -> str | None:
    """A Hub id as it is, a local path or glob made absolute. The papers' launch lines write None for nothing."""
    if text in ("None", "True"):  # and True for the latest checkpoint, which is our default
        return None
    if os.path.exists(text):
        return os.path.abspath(text)
    if glob(text, recursive=True):
        return os.path.join(escape(os.getcwd()), text)
    return text


def not_empty(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """An unset shell variable leaves an empty word, which must not pass for a flag that was left out."""

    @functools.wraps(convert, updated=())
    def checked(text: str) -> Any:
        if not text.strip():
            raise argparse.ArgumentTypeError("its value is empty: give one, or leave the flag out")
        return convert(text)

    return checked


COUNT = number(int, 1)
WHOLE = number(int, 0)
REAL = number(float, 0)
POSITIVE = number(float, 1e-9)
SHARE = number(float, 0, 1)
BOOL: dict[str, Any] = dict(type=boolean, nargs="?", const=True, metavar="BOOL")  # both --flag and --flag False
SWITCH: dict[str, Any] = dict(BOOL, default=False)
SCHEDULES = "constant linear cosine inverse_sqrt warmup_stable_decay constant_with_warmup cosine_with_restarts".split()
BASE = ["model", "model_cfg", "config", "size", "tokenizer", "vocab_size"]  # flags that not even --init_from may change

# ---- The parser

KINDS = dict(
    model="the model: these never change in a run, and --init_from inherits them",
    training="training and data: these can't change when a run resumes",
    free="these may change when a run resumes",
    once="these apply to one command, and are never taken from a checkpoint",
)
COMMON = "data val_data out model steps lr seed eval_every restart init_from eval_only generate export dtype"


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default is not None and action.default != argparse.SUPPRESS
        return f"{action.help} (default: %(default)s)" if has_default else action.help or ""


class ShortHelp(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        print(parser.short_help())
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Has the flags of every run. A script adds its own with `flag = parser.section(kind)`, for a kind in KINDS.

    A script's `parse_args` calls `resolve`, which says where each value comes from.
    """

    def __init__(self, script: str, doc: str | None, spellings: str, plumbing: str) -> None:
        """`spellings` has our flags, each with the authors' names for it. `plumbing` are their flags that we ignore."""
        super().__init__(Path(script).stem, "torchrun %(prog)s.py [flags]", doc, formatter_class=Help, add_help=False)
        self.allow_abbrev = False
        self.epilog = "The demo, --paper and the presets at the end of the script change some of these defaults."
        self.add_argument("-h", "--help", action=ShortHelp, nargs=0, default=argparse.SUPPRESS, help="the main flags")
        self.add_argument("--help_all", action="help", help="all flags")
        self.flags: dict[str, argparse.Action] = {}  # by their names in `args`
        self.main_flags = COMMON.split()
        self.presets: dict[str, dict[str, Any]] = {}
        self.rewrite: Callable[[str], str] = str  # a script may spell out the authors' short words
        self.spellings = {ours: theirs for ours, *theirs in map(str.split, spellings.split(";"))}
        self.plumbing = plumbing.split()
        self.script = Path(script)
        self.example = ""  # see `send_to_example`
        self.moved = "(?!)"
        self.groups = {kind: self.add_argument_group(title) for kind, title in KINDS.items()}
        self.kinds: dict[str, str] = {}  # of each flag, by its name in `args`
        for name in self.plumbing:
            self.add_argument(name, dest=name, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self.add_shared_flags()

    def add_shared_flags(self) -> None:
        """Scripts give --lr, and some others, their own defaults with `set_defaults`."""
        # fmt: off
        flag = self.section("model")
        flag("--paper", **SWITCH, help="use the defaults of the authors' code, which are in the script's table PAPER")
        flag("--model", type=place, help="pretrained model: a Hub id or a folder")
        flag("--split_seed", type=WHOLE, default=0, help="seed of the validation split, where one is held out")
        flag = self.section("training")
        flag("--init_from", type=place, metavar="RUN", help="start a new run from the weights of this one")
        flag("--lr", type=REAL, help="peak learning rate")
        flag("--schedule", choices=SCHEDULES, default="linear", help="of the learning rate, after the warm-up")
        flag("--warmup", type=REAL, default=0.1, help="warm-up steps, or a fraction of --steps if below 1")
        flag("--weight_decay", type=REAL, default=0.0, help="decoupled weight decay, on all trained weights")
        flag("--max_grad_norm", type=REAL, default=1.0, help="clip the gradient to this norm; 0 is off")
        flag("--dropout", type=SHARE, help="dropout probability, in place of the model's own")
        flag("--frozen_dtype", choices=["auto", "fp32"], default="auto", help="of frozen weights; auto follows --dtype")
        flag("--eval_examples", type=COUNT, help="evaluate at most this many examples of each split")
        flag("--seed", type=WHOLE, default=0, help="seed of new weights, the order of examples and dropout")
        flag = self.section("free")
        flag("--data", type=place, help="a file, a folder of splits or a Hub id; without it, the demo runs")
        flag("--val_data", type=place, help="validation data (default: the validation split, or a part of --data)")
        flag("--steps", type=number(int, -1), default=-1, help="optimizer steps")
        flag("--grad_accum", type=COUNT, default=1, help="micro-batches per step")
        flag("--eval_batch_size", type=COUNT, help="batch size in evaluation, if not the one of training")
        flag("--log_every", type=WHOLE, default=10, help="steps between log lines; 0 logs only at the end")
        flag("--eval_every", type=WHOLE, default=500, help="steps between validations; 0 validates only at the end")
        flag("--save_every", type=WHOLE, default=500, help="steps between checkpoints; 0 saves only at the end")
        flag("--keep", type=WHOLE, default=0, help="numbered checkpoints to keep, beside last.pt and best.pt")
        flag("--patience", type=WHOLE, default=0, help="stop after this many validations with no gain; 0 is off")
        flag("--tf32", **BOOL, default=True, help="use TF32 for fp32 products, on GPUs that have it")
        flag = self.section("once")
        flag("--out", default=f"out/{self.prog}", help="the run's folder; a run that is there resumes")
        flag("--restart", **SWITCH, help="move the run in --out to its earlier/ folder, and train from the start")
        flag("--resume", type=place, metavar="FILE", help="resume from this checkpoint, and not from last.pt")
        flag("--eval_only", **SWITCH, help="evaluate the run in --out")
        flag("--generate", metavar="FILE", help="print the model's output for the text or the records in this file")
        flag("--export", metavar="DIR", help="write the best weights of --out to this folder, for another machine")
        flag("--skip_export", **SWITCH, help="don't write OUT/export at the end of training")
        flag("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA if there is a GPU")
        flag("--dtype", choices=["auto", *DTYPES], default="auto", help="auto is bf16 on a GPU, and fp32 on a CPU")
        flag("--compile", **SWITCH, help="run torch.compile on each layer")
        flag("--tensorboard", **SWITCH, help="also write the log for TensorBoard")
        flag("--trust_remote_code", **SWITCH, help="run the code that comes with a model")
        # fmt: on

    def section(self, kind: str) -> Callable[..., None]:
        def flag(name: str, *aliases: str, **settings: Any) -> None:
            theirs = [spelling for ours in (name, *aliases) for spelling in self.spellings.get(ours, [])]
            if settings.get("default") != "":
                settings["type"] = not_empty(settings.get("type", str))
            added = self.groups[kind].add_argument(name, *aliases, *theirs, **settings)
            self.kinds[added.dest] = kind
            self.flags.setdefault(added.dest, added)

        return flag

    def set_help(self, main_flags: str, presets: dict[str, dict[str, Any]], **texts: str) -> None:
        """--help shows `main_flags` too, and their defaults in `presets`. `texts` replace those of shared flags."""
        self.main_flags += main_flags.split()
        self.presets = presets
        for name, text in texts.items():
            self.flags[name].help = text

    def short_help(self) -> str:
        lines = [self.description or ""]
        for name in self.main_flags:
            flag = self.flags[name]
            value = "|".join(map(str, flag.choices)) if flag.choices else flag.metavar or ""
            title = f"  {flag.option_strings[0]} {'' if value == 'BOOL' else value}".ljust(31) + " "
            text = (flag.help or "").replace("%%", "%") + self.describe_defaults(name)
            lines += textwrap.wrap(text, 120, initial_indent=title, subsequent_indent=" " * 32)
        return "\n".join([*lines, "", "These are the flags that most runs need. --help_all lists all of them."])

    def describe_defaults(self, name: str) -> str:
        usual = self.get_default(name)
        values = {"": usual} | {where: preset[name] for where, preset in self.presets.items() if name in preset}
        parts = []
        for where, value in values.items():
            is_stated = value is not None and value is not False and value != -1  # else the help text explains it
            if is_stated and (not where or value != usual):
                parts.append(" ".join(map(str, [*(value if isinstance(value, list) else [value]), where])).strip())
        if not parts:
            return ""
        text = "; ".join(parts)
        return f"; {text}" if "default" in (self.flags[name].help or "") else f" (default: {text})"

    def refuse(self, names: str, reason: str, unless: str = "") -> None:
        """Flags of the authors' code for what we lack. `unless` is a value that asks for what we do anyway."""

        def check(value: str) -> None:
            if value != unless:
                raise UserError(f"{names.split()[0]} {value} of the authors' code is not supported: {reason}")

        self.add_argument(*names.split(), type=check, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def send_to_example(self, name: str, flags: str) -> None:
        """These `flags`, separated by commas and each perhaps with a value, belong to a script in examples/."""
        self.example = name
        self.moved = rf"(?<!\S)({'|'.join(flag.strip() for flag in flags.split(','))})(?![^\s=])"

    def referral(self, reason: str, words: Sequence[str] | None) -> UserError:
        """Gives the command that works or, with no `words`, the Python call."""
        name = self.example
        if words is None:
            return UserError(f"{reason}: open it with `from nano_examples import {name}` and `{name}.load`")
        file = Path(__file__).with_name("examples") / f"{name}.py"
        program = [os.path.relpath(file)] if file.exists() else ["-m", f"nano_examples.{name}"]
        return UserError(f"{reason}: run `{shlex.join(['torchrun', *program, *words])}`")

    def find_moved(self, words: Iterable[str]) -> str | None:
        found = re.search(self.moved, " ".join(word.replace("=", " ") for word in words))
        return found[0] if found else None

    def read(self, path: str | Path, is_own: bool, words: Sequence[str] | None) -> Saved:
        """A checkpoint that this script can open. --init_from, which is not `is_own`, takes another script's too."""
        saved = read_checkpoint(path)
        has_moved_flag = self.find_moved(f"--{name} {value}" for name, value in saved["args"].items() if value)
        if has_moved_flag or (is_own and saved["script"] == self.example):
            raise self.referral(f"{path} is a run of the example {self.example}.py", words)
        if is_own:
            common.check_script(saved, path, [file.stem for file in scripts_of(self.script)])
        return saved

    def error(self, message: str) -> NoReturn:
        if re.match("unrecognized arguments: [^-]", message):
            message += "; if a glob made these, put it in quotes"
        raise UserError(f"{message} (see --help_all)")

    def words(self, argv: Sequence[Any] | None) -> list[str]:
        return [self.rewrite(str(word)) for word in (sys.argv[1:] if argv is None else argv)]

    def typed(self, argv: Sequence[Any] | None) -> dict[str, Any]:
        """The flags that stand on the command line."""
        nothing = Args(**dict.fromkeys(self.kinds))  # argparse gives no default to a name that is there already
        parsed = vars(self.parse_args(self.words(argv), nothing))
        return {name: parsed[name] for name in self.kinds if parsed[name] is not None}

    def resolve(self, argv: Any, preset: Callable[[Args], dict], paper: dict) -> tuple[Args, set[str], set[str]]:
        """Returns `args`, `typed` and `given`. The last two are names: of the flags on the command line, and of those
        that are either there or in the checkpoint.

        A typed flag beats the checkpoint's, then `paper`'s under --paper, then the `preset`'s, then the default.
        """
        words = self.words(argv)
        typed = self.checked_flags(argv)
        given = self.inherited(self.with_defaults(typed), typed, words) | typed

        so_far = self.with_defaults(given)  # enough to choose a preset by
        from_preset = preset(so_far) if is_demo(so_far) or not so_far.paper else {}
        from_paper = paper if so_far.paper else {}
        args = self.with_defaults(from_preset | from_paper | given)

        if is_demo(args) and args.val_data:
            raise UserError("--val_data needs --data: without it this is the demo")
        differing = {name: value for name, value in paper.items() if name not in given and vars(args)[name] != value}
        self.check_spellings(words, {} if "paper" in given else differing)
        return args, set(typed), set(given)

    def with_defaults(self, flags: dict[str, Any]) -> Args:
        return Args(**vars(self.parse_args([])) | flags)

    def checked_flags(self, argv: Any) -> dict[str, Any]:
        """The typed flags, if they make a command. A requeued job loses its --restart, so that it resumes."""
        words = self.words(argv)
        if flag := self.find_moved(words):
            raise self.referral(f"{flag} belongs to the example {self.example}.py", words)
        typed = self.typed(argv)
        args = self.with_defaults(typed)
        check_command(args)
        if args.restart and not common.Requeue.is_ruled_out and self.is_requeued(Path(args.out), words):
            common.Requeue.is_assumed = True
            del typed["restart"]
        return typed

    def check_spellings(self, words: list[str], differing: dict[str, Any]) -> None:
        """`differing` has the authors' defaults, where this command takes others."""
        flags = [word.split("=")[0] for word in words if word.startswith("-")]
        theirs = [flag for flag in flags if flag in sum(self.spellings.values(), self.plumbing)]
        if theirs and differing:
            changes = ", ".join(f"--{name} {value}" for name, value in differing.items())
            warn(f"{theirs[0]} is the authors' flag, but our defaults differ. --paper would set {changes}")
        if ignored := [flag for flag in flags if flag in self.plumbing]:
            warn(f"ignoring the reference's plumbing flags {' '.join(ignored)}")
        for name in ("--data", "--val_data"):
            spellings = [name, *self.spellings.get(name, [])]
            if sum(flag in spellings for flag in flags) > 1:
                raise UserError(f"{name} is given more than once: name a folder, or a glob in quotes")

    def is_requeued(self, out: Path, words: list[str]) -> bool:
        """Whether this very command and code began the run in `out`, and it hasn't ended."""
        state = common.read_state(out)
        if state.get("phase") != "training":
            return False
        today = code_digest(self.script)
        return self.words(state["command"][1:]) == words and state.get("source", today) == today

    def inherited(self, args: Args, typed: dict[str, Any], words: Sequence[str] = ()) -> dict[str, Any]:
        """The flags that a command takes from its checkpoint. `args` has only what was typed, and the defaults."""
        source, is_own = find_checkpoint(args)
        flags = {}
        if source:
            same_folder = ["--out", args.out] if is_own and "out" not in typed else []  # the defaults differ
            saved = self.read(source, is_own, [*words, *same_folder])
            kinds = ["model", "training", "free"] if is_own or not trains(args) else ["model"]
            flags = {name: saved["args"].get(name, self.get_default(name)) for name in self.named(*kinds)}
            unaccumulated = Args(**flags | dict(grad_accum=1) | typed)
            if common.global_batch(unaccumulated) == saved.get("global_batch"):
                flags.pop("grad_accum", None)  # more ranks have taken its place
        else:
            check_new_start(args)

        if (
            not trains(args) and args.data and args.data != flags.get("data")
        ):  # new data is evaluated as it is, and whole
            flags |= dict.fromkeys(flags.keys() & {"val_data", "filler", "eval_examples", "eval_tokens"})
            has_tasks = (flags | typed).get("datasets") and not os.path.isfile(args.data)  # each with its own splits
            if not has_tasks:
                flags["val_data"] = args.data
        return flags

    def named(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def reopen(self, path: str | Path, model: str | Path | None, trust_remote_code: bool) -> tuple[Args, Saved]:
        """A checkpoint and its flags, for a script's load(). `model` is where its base model is now."""
        saved = self.read(path, is_own=True, words=None)
        stored = {name: value for name, value in saved["args"].items() if self.kinds.get(name) != "once"}
        args = Args(**vars(self.parse_args(["--dtype=fp32", f"--trust_remote_code={trust_remote_code}"])) | stored)
        self.warn_of_unknown_flags(saved, path)
        if self.is_edited(saved):
            warn(f"the source was edited after it trained {path}: if the method has changed, use the copy there")
        if model:
            args.tokenizer = None if stored.get("tokenizer") == args.model else stored.get("tokenizer")
            args.model = place(str(model))
        return args, saved

    def code_digests(self) -> list[str]:
        """Of this script's code, and of each script that it builds on, whose runs it opens too."""
        return [code_digest(file) for file in scripts_of(self.script)]

    def is_edited(self, saved: Saved) -> bool:
        return saved["notes"].get("source") not in [None, *self.code_digests()]

    def warn_of_unknown_flags(self, saved: Saved, path: Any) -> None:
        if unknown := [f"--{name} {value}" for name, value in saved["args"].items() if name not in self.kinds]:
            warn(f"{path} was trained with {listing(unknown)}, which this script doesn't have")


def check_command(args: Args) -> None:
    if args.steps == 0:
        raise UserError("--steps 0 trains nothing: to evaluate the untrained model, pass --eval_only")
    exports_and_more = args.export and (args.eval_only or args.generate)
    restarts_and_more = args.restart and (args.resume or not trains(args))
    if exports_and_more or restarts_and_more:
        raise UserError("--export and --restart are commands of their own: leave out the other")
    if args.export and Path(args.export).resolve() == Path.cwd():
        raise UserError("--export would replace the current directory: name a new folder, such as --export model")
    if args.generate and not os.path.exists(args.generate):
        raise UserError(f"--generate {args.generate}: no such file")


def is_demo(args: Args) -> bool:
    return not (args.data or vars(args).get("datasets"))


def trains(args: Args) -> bool:
    return not (args.eval_only or args.generate or args.export)


# ---- The checkpoint that a command starts from


def find_checkpoint(args: Args) -> tuple[Path | None, bool]:
    """Its file, and whether it is the run's own and not --init_from's."""
    own = None
    if not args.restart:
        own = common.best_file(Path(args.out, "last.pt") if trains(args) else args.out)
    if own and own.name in files_on_the_move(Path(args.out)):
        own = None
    if args.resume and not (own and trains(args) and has_gone_back(own, args.resume)):
        own = common.best_file(args.resume)
        if not own:
            raise UserError(f"--resume {args.resume}: no such file")
        if trains(args) and os.path.isdir(args.resume):
            raise UserError(f"--resume {args.resume} is a folder: name a file in it, such as last.pt")
    if own:
        return own, True
    if args.init_from:
        return common.best_file(args.init_from) or Path(args.init_from), False
    return None, False


def files_on_the_move(out: Path) -> list[str]:
    """Those that a killed command had begun to move to earlier/. They are no longer the run's."""
    with suppress(OSError):
        return json.loads((out / common.MOVING).read_bytes())["files"]
    return []


def has_gone_back(last: Path, snapshot: str) -> bool:
    """Whether the run has obeyed this --resume before. A requeued job then resumes, and doesn't rewind."""
    with suppress(UserError):  # --resume is the way round a damaged last.pt
        return read_checkpoint(last).get("resumed_from") == os.path.abspath(snapshot)
    return False


def check_new_start(args: Args) -> None:
    """Of a command that has no checkpoint."""
    if args.export or not (trains(args) or args.model):
        raise UserError(f"no checkpoint in {args.out}: name a trained run with --out, or a model with --model")
    state = common.read_state(Path(args.out))
    if trains(args) and is_demo(args) and not state.get("is_demo", True):  # `--out` alone would mean the demo
        first = state["command"]
        if args.restart and "--restart" not in first:
            first = [*first, "--restart"]
        advice = f"repeat `{shlex.join(first)}`, or give the demo another --out"
        raise UserError(f"{args.out} can't give its flags to a run that starts anew: {advice}")


# ---- Whether the code is the one that trained it

SHARED_FILES = ["common.py", "options.py", "run_folder.py", "stock_models.py", "readers.py"]


def scripts_of(script: str | Path) -> list[Path]:
    """A script, and then the files that it imports from its own folder or from ours, less the shared files."""
    files = [Path(script)]
    folders = Path(script).resolve().parent, Path(__file__).resolve().parent
    for file in files:  # it grows meanwhile
        for name in re.findall(r"^(?:import|from) (\w+)", file.read_text(encoding="utf-8"), re.M):
            found = Path(getattr(sys.modules.get(name), "__file__", None) or "/")
            is_new = found.name not in [*SHARED_FILES, *(known.name for known in files)]
            if is_new and found.suffix == ".py" and found.resolve().parent in folders:
                files.append(found)
    return files


def source_of(script: str | Path) -> dict[str, str]:
    """All of the code that a script needs, by file name."""
    files = [*scripts_of(script), *(Path(__file__).with_name(name) for name in SHARED_FILES)]
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def code_digest(script: str | Path) -> str:
    """A fingerprint of that code, which comments, docstrings and layout don't change."""
    return common.digest([syntax_digest(text) for text in source_of(script).values()])


@functools.lru_cache(maxsize=16)
def syntax_digest(text: str) -> str:
    def plain(node: Any) -> Any:
        """As ast.dump, whose text differs between Pythons."""
        if isinstance(node, list):
            return [plain(item) for item in node if not is_docstring(item)]
        if isinstance(node, ast.AST):
            fields = {name: plain(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
            return type(node).__name__, fields
        return repr(node)

    return common.digest(plain(ast.parse(text)))


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
