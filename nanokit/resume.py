"""Which checkpoint a command starts from, which flags it takes from there, and what it may change."""

import json
import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from common import Args, UserError, best_file, read_checkpoint, say, warn
from nanokit import released
from nanokit.console import listing
from nanokit.origin import Flags, Origin, origin, trains
from nanokit.paths import is_gone
from nanokit.steps import global_batch

# The kinds of flag (see flags.Section) that must be as a checkpoint has them, by what a command does with it.
LOCKED = dict(start=["base"], use=["base", "model"], resume=["base", "model", "fixed"])


def find_checkpoint(args: Args) -> tuple[Path | None, bool]:
    """The checkpoint that a command starts from, and whether it is the run's own and not --init_from's."""
    own = best_file(Path(args.out, "last.pt") if trains(args) else args.out)
    requeued = False
    if args.resume and own and trains(args):
        with suppress(UserError):  # --resume is the way round a damaged last.pt
            requeued = read_checkpoint(own, None).get("resumed_from") == os.path.abspath(args.resume)
    if args.resume and not requeued:
        own = best_file(args.resume)
        if not own or trains(args) and os.path.isdir(args.resume):
            raise UserError(f"--resume {args.resume}: no such file")
    if own or not args.init_from:
        return own, bool(own)
    return best_file(args.init_from) or Path(args.init_from), False


def inherited_flags(args: Args, typed: dict[str, Any], model_flags: list[str], script: str) -> dict[str, Any]:
    """The flags that a command takes from its checkpoint, as the table of Section has it."""
    about = args._origin if isinstance(args, Flags) else released.origin_from_lists(vars(args), model_flags)
    source, own = find_checkpoint(args)
    if not source:
        if trains(args) and not (args.data or vars(args).get("datasets")):
            _refuse_demo_over_run(Path(args.out))
        if trains(args) or args.model and not vars(args).get("export"):
            return {}
        raise UserError(f"no checkpoint in {args.out}: name a trained run with --out, or a model with --model")
    checkpoint = read_checkpoint(source, script if own else None)
    saved = {name: checkpoint["args"].get(name, about.earlier[name]) for name in about.kinds}
    about.notes = dict(checkpoint.get("notes", {}))
    if not (own and trains(args)):  # Run checks a resumed run, once the script has settled its flags
        check_locked("use" if own else "start", saved, typed, source, about)

    names = about.named("base", "model")
    if not trains(args) or own and about.marked:
        names |= about.named("fixed", "free")
    else:
        about.notes.pop("hold_out", None)
    if not trains(args) and typed.get("data", saved["data"]) != saved["data"]:
        _forget_old_data(saved, typed)
    batch = global_batch(Args(**saved | dict(grad_accum=args.grad_accum) | typed))
    if batch == checkpoint.get("global_batch"):  # more ranks may have taken the place of --grad_accum
        names.discard("grad_accum")
    return {name: saved[name] for name in names}


def _forget_old_data(saved: dict[str, Any], typed: dict[str, Any]) -> None:
    """New --data is scored as it is, and whole."""
    for name in ("val_data", "filler", "eval_examples", "eval_tokens"):
        if saved.get(name) and name not in typed:
            saved[name] = None
            if name != "val_data":
                say(f"--data is not the run's, so the run's --{name} doesn't apply unless you give it again")


def _refuse_demo_over_run(out: Path) -> None:
    """A run that was killed with no checkpoint in place has no flags to give, so `--out` alone would mean the demo."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((out / ("config.json" if (out / "config.json").exists() else ".lock")).read_text())
        if config["args"]["data"] or config["args"]["datasets"]:
            command = shlex.join(config["command"])
            raise UserError(
                f"{out} has no last.pt to go on from: run `{command}` again, or give the demo another --out"
            )


def check_locked(purpose: str, saved: dict[str, Any], now: dict[str, Any], source: Path, about: Origin) -> None:
    """The one rule for whether a flag may change. A value that no flag gave counts as fixed."""
    locked = {name: value for name, value in now.items() if about.kinds.get(name, "fixed") in LOCKED[purpose]}
    refuse_changes(about.earlier | saved, locked, source, about.texts)


def refuse_changes(saved: dict[str, Any], now: dict[str, Any], source: str | Path, texts: Collection[str] = ()) -> None:
    """A path that is gone may change, since what it named has moved."""
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    changed = [name for name in changed if name in texts or not is_gone(saved[name])]
    if changed:
        changes = ", ".join(f"--{name} {saved[name]} (now {now[name]})" for name in changed)
        raise UserError(f"{source} was trained with {changes}: restore that, or choose another --out")


def warn_of_unknown_flags(args: Args, saved: dict[str, Any], source: str | Path | None) -> None:
    unknown = [f"--{name} {value}" for name, value in saved["args"].items() if name not in origin(args).kinds]
    if unknown:
        warn(f"{source} was trained with {listing(unknown)}, which this script doesn't have")


def script_that_trained(script: Path, weights: Path) -> Path:
    """The copy that is kept beside a checkpoint or in an export or, if there is none, `script` itself."""
    folder = weights if weights.is_dir() else weights.parent
    copies = [folder / "source" / script.name, folder / script.name]
    return next((copy for copy in copies if copy.is_file()), script)


def warn_of_other_source(script: Path, weights: Path) -> None:
    copy = script_that_trained(script, weights)
    if copy.read_bytes() != script.read_bytes():
        warn(f"these weights were trained by {copy}, which differs from {script}: if the method does, run that one")


def check_same_flags(args: Args, saved: dict[str, Any], source: Path, free: Collection[str]) -> None:
    """Before a run resumes. `free` names more flags that may change."""
    if "optimizer" not in saved:
        raise UserError(f"{source} holds weights only: --resume a snapshot, or use it as --init_from")
    now = {name: value for name, value in vars(args).items() if name not in free}
    if not args.init_from:  # it has done its work and may be left out
        now.pop("init_from", None)
    check_locked("resume", saved["args"], now, source, origin(args))


def check_same_training(args: Args, saved: dict[str, Any], data: str, optimizer: torch.optim.Optimizer) -> None:
    """What the flags don't show, and is known only once the data and the model are there."""
    if saved["data"] != data:
        raise UserError(f"--data or --val_data is not what {args.out} was trained on: choose another --out")
    if saved["global_batch"] != global_batch(args):
        was = f"--batch_size x --grad_accum x ranks was {saved['global_batch']} and is now {global_batch(args)}"
        raise UserError(f"{was}: restore the product, or choose another --out")
    if saved["step"] > args.steps:
        raise UserError(f"{args.out} is at step {saved['step']}, past --steps {args.steps}: raise --steps")
    if not same_optimizer(optimizer, saved):
        advice = "restore it, or start from these weights with --init_from and another --out"
        raise UserError(f"the optimizer is not the one that {args.out} was trained with: {advice}")


def same_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> bool:
    """Loading its state would overwrite changed settings without a word."""
    name = type(optimizer).__name__
    groups = saved["optimizer"]["param_groups"]
    if saved.get("optimizer_class", name) != name or len(groups) != len(optimizer.param_groups):
        return False
    for old, new in zip(groups, optimizer.state_dict()["param_groups"], strict=True):
        if any(new.get(key) != value for key, value in old.items() if key != "lr"):
            return False
    return True
