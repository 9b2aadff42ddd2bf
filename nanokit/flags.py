"""The types of flags, and a parser that knows which value of a flag wins."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from common import Args, UserError, warn
from nanokit import released
from nanokit.origin import Origin, origin, with_origin
from nanokit.paths import is_one_split, place
from nanokit.resume import inherited_flags, warn_of_other_source, warn_of_unknown_flags


def number(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        limits = f"from {low} to {high}" if high < sys.float_info.max else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"expected {'an integer' if kind is int else 'a number'} {limits}, got {text}")

    return convert


def as_flags(values: dict[str, Any]) -> str:
    """For --help, a line a flag."""
    return "\n".join(f"  --{name} {value}" for name, value in values.items())


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


COUNT = number(int, 1)
WHOLE = number(int, 0)
REAL = number(float, 0)
SHARE = number(float, 0, 1)
BOOL: dict[str, Any] = dict(type=boolean, nargs="?", const=True, metavar="BOOL")  # both --flag and --flag False
SWITCH: dict[str, Any] = dict(BOOL, default=False)
SCHEDULES = ["constant", "linear", "cosine", "inverse_sqrt", "constant_with_warmup", "cosine_with_restarts"]
SCHEDULES += ["warmup_stable_decay"]
FROZEN_DTYPE: dict[str, Any] = dict(choices=["auto", "fp32"], default="auto", was="fp32", help="auto is as --dtype")

DATA_VERSION: dict[str, Any] = dict(type=int, choices=[1, 2], default=2, was=1, help="1 reads data as earlier runs did")


class Repeated(argparse.Action):
    """The values of a flag that may be given several times, as a list."""

    def __call__(self, parser: Any, namespace: Args, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*earlier, value] if isinstance(earlier, list) else [value])


class Section:
    """A group of flags. How a flag is added says how it is treated, and the plain way is the safe one.

                   --init_from       resuming        --eval_only, --generate, --export
    flag           inherits it       can't change    can't change
    flag.base      can't change      can't change    can't change
    flag.fixed     doesn't inherit   can't change    may change
    flag.free      doesn't inherit   may change      may change
    flag.once      belongs to one command, and is never taken from a checkpoint

    A checkpoint that has never heard of a flag gets its default, or the value given as `was`.
    """

    def __init__(self, parser: Parser, title: str) -> None:
        self.parser = parser
        self.group = parser.add_argument_group(title)
        self.base, self.fixed, self.free, self.once = (
            functools.partial(self, kind=kind) for kind in ("base", "fixed", "free", "once")
        )

    def __call__(self, *names: str, kind: str = "model", was: Any = ..., **options: Any) -> None:
        spellings = self.parser.spellings.get(names[0].removeprefix("--"), "").split()
        name = self.group.add_argument(*names, *spellings, **options).dest
        self.parser.kinds[name] = kind
        if options.get("type") is not place:
            self.parser.texts.add(name)
        if was is not ...:
            self.parser.was[name] = was


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, script: str, doc: str | None, spellings: dict[str, str] | None = None) -> None:
        """`spellings` has, for some of our flags, the reference code's names for them."""
        super().__init__(Path(script).stem, "torchrun %(prog)s.py [flags]", doc, None, [], Help, allow_abbrev=False)
        self.script = Path(script)
        self.spellings = spellings or {}
        self.kinds: dict[str, str] = {}
        self.was: dict[str, Any] = {}
        self.texts: set[str] = set()
        self.preset: Callable[[Args], dict] = lambda args: {}  # defaults that depend on other flags
        self.paper: dict[str, Any] = {}  # and those that --paper puts in their place
        self.foreign: dict[str, tuple[str, str]] = {}  # the reference code's flags that we lack: see `refuse`

    def error(self, message: str) -> NoReturn:
        if re.match("unrecognized arguments: [^-]", message):
            message += "; if a glob made these, put it in quotes"
        raise UserError(f"{message} (see --help)")

    def section(self, title: str) -> Section:
        return Section(self, title)

    def ignore(self, flags: Iterable[str]) -> None:
        """Accept these flags of the reference code with a warning."""
        for flag in flags:
            self.refuse(flag, "")

    def refuse(self, flag: str, reason: str, unless: str = "") -> None:
        """`unless` is a value that asks for what we do anyway."""
        self.add_argument(flag, dest=flag, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self.foreign[flag] = reason, unless

    def describe(self) -> tuple[dict[str, Any], Origin]:
        defaults = vars(self.parse_args([]))
        kinds = dict.fromkeys(defaults, "model") | self.kinds
        return defaults, Origin(kinds, defaults | self.was, texts=self.texts)

    def resolve(
        self,
        argv: Sequence[str] | None,
        demo: Callable[[Args], dict],
        model_flags: list[str] | None = None,
        plumbing: Sequence[str] = (),
    ) -> tuple[Args, set[str]]:
        """The flags, and which were typed. These beat a checkpoint's, then the paper's, the demo's or a preset's."""
        defaults, about = self.describe()
        if model_flags is not None:
            about = released.origin_from_lists(defaults, model_flags)
        about.command = sys.argv if argv is None else [f"{self.prog}.py", *argv]
        self.ignore(plumbing)

        typed = self._typed(argv, defaults)
        inherited = inherited_flags(with_origin(defaults | typed, about), typed, model_flags or [], self.prog)
        about.inherited = inherited.keys() - typed.keys()
        about.given = inherited.keys() | typed.keys()
        suited = self._suited(Args(**defaults | inherited | typed), demo)
        args = with_origin(defaults | suited | inherited | typed, about)

        self._point_to_paper(args, about)
        is_new = typed.get("data") and typed["data"] != inherited.get("data")
        _check_files(args, bool(is_new))
        return args, set(typed)

    def _typed(self, argv: Sequence[str] | None, defaults: dict[str, Any]) -> dict[str, Any]:
        parsed = vars(self.parse_args(argv, Args(**dict.fromkeys(defaults, ...))))  # ... marks what wasn't typed
        foreign = [flag for flag in self.foreign if flag in parsed]
        for flag in foreign:
            reason, unless = self.foreign[flag]
            if reason and parsed[flag] != [unless]:
                raise UserError(f"{flag} of the reference code is not supported: {reason}")
        if foreign:
            warn(f"ignoring the reference's plumbing flags {' '.join(foreign)}")
        typed = {name: parsed[name] for name in defaults if parsed[name] is not ...}
        if typed.get("dtype") == "auto":  # as good as left out
            del typed["dtype"]
        if typed.get("export") and (typed.get("eval_only") or typed.get("generate")):
            raise UserError("--export is a command of its own: leave out --eval_only and --generate")
        return typed

    def _suited(self, args: Args, demo: Callable[[Args], dict]) -> dict[str, Any]:
        """The defaults that suit this command."""
        paper = self.paper if vars(args).get("paper") else {}
        if args.data or vars(args).get("datasets"):
            return paper or self.preset(args)
        if args.val_data:
            raise UserError("--val_data needs --data: without it this is the demo")
        return demo(args) | paper

    def _point_to_paper(self, args: Args, about: Origin) -> None:
        """A launch line of the reference code relies on that code's defaults."""
        theirs = {*" ".join(self.spellings.values()).split(), *self.foreign}
        used = [flag for flag in _flags_in(about.command) if flag in theirs]
        left_out = {name: value for name, value in self.paper.items() if name not in about.given}
        differing = [f"--{name} {value}" for name, value in left_out.items() if vars(args)[name] != value]
        if used and differing and "paper" not in about.given:
            settings = ", ".join(differing)
            warn(f"{used[0]} is the reference code's flag, but its defaults are not ours. --paper would set {settings}")

    def reopen(self, saved: dict[str, Any], source: str | Path, model: str | Path | None, **flags: Any) -> Args:
        """A checkpoint's flags, for a script's load(). `model` is where its base model is now."""
        about = self.describe()[1]
        about.notes = saved.get("notes", {})
        args = with_origin(about.earlier | saved["args"] | flags, about)
        warn_of_unknown_flags(args, saved, source)
        warn_of_other_source(self.script, Path(source))
        if model:
            args.tokenizer = None if vars(args).get("tokenizer") == args.model else vars(args).get("tokenizer")
            args.model = place(str(model))
        return args


def _flags_in(command: list[str]) -> list[str]:
    return [word.split("=")[0] for word in command if word.startswith("-")]


def _check_files(args: Args, has_new_data: bool) -> None:
    for flag in ("--data", "--val_data"):
        if _flags_in(origin(args).command).count(flag) > 1:
            warn(f"{flag} is given more than once, and only the last is read: name a folder, or a glob in quotes")
    if args.eval_only and has_new_data and not args.val_data and is_one_split(args.data):
        args.val_data = args.data  # a new file is scored whole
    if args.generate and not os.path.exists(args.generate):
        raise UserError(f"--generate {args.generate}: no such file")
