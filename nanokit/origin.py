"""What is known of a command beside its flags' values."""

import sys
from dataclasses import dataclass, field
from typing import Any

from common import Args
from nanokit import released


@dataclass
class Origin:
    """What is known of a command's flags, beside their values."""

    kinds: dict[str, str]  # see Section
    earlier: dict[str, Any]  # each flag's value for a checkpoint that has never heard of it
    command: list[str] = field(default_factory=lambda: sys.argv)
    inherited: set[str] = field(default_factory=set)  # taken from a checkpoint
    given: set[str] = field(default_factory=set)  # those, and the typed ones
    notes: dict[str, Any] = field(default_factory=dict)  # see `checkpoint_notes`
    marked: bool = True  # false for a script of the first release
    texts: set[str] = field(default_factory=set)  # flags that are never paths, even if they start with a slash

    def named(self, *kinds: str) -> set[str]:
        return {name for name, kind in self.kinds.items() if kind in kinds}


class Flags(Args):
    """A command's flags, with their Origin."""

    __slots__ = ["_origin"]  # a slot keeps it out of vars(), and so out of checkpoints
    _origin: Origin


def origin(args: Args) -> Origin:
    return args._origin if isinstance(args, Flags) else released.origin_from_lists(vars(args), [])


def with_origin(values: dict[str, Any], about: Origin) -> Args:
    args = Flags(**values)
    args._origin = about
    return args


def trains(args: Args) -> bool:
    return not (args.eval_only or args.generate or vars(args).get("export"))


def checkpoint_notes(args: Args) -> dict[str, Any]:
    """Fingerprints of what a run depends on and doesn't save: its base model, its hold-out, its filler.

    They come from the checkpoint that the command starts from, and **what is written here goes into the next one**.
    """
    return origin(args).notes
